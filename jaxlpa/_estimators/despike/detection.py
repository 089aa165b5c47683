"""Detection of spikes and tracks that are sharper than the point spread function (PSF) permits.

A sample is an outlier when it lies far above the median of the ring around it, and farther than
either the PSF or the image's texture could explain. Neither bound depends on the sample itself.
Arrays are tiles of shape (frames, channels, *space), with NaN for what is missing.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.linalg import append_broadcast_axes
from ..._execution.arrays import Array, Number, to_working_scalars
from ..._execution.xla import clamp, cpu_fusion_barrier, optimization_barrier
from ..._geometry import stencil

DEFAULT_THRESHOLD = 5.0

_RING_RADIUS = {1: 4, 2: 2, 3: 1}  # by dimension
_RING_PROBABILITIES = (1 / 16, 1 / 5, 1 / 2, 4 / 5, 15 / 16)
_BLOB_PROBABILITIES = (1 / 8, 1 / 2, 7 / 8)
_MIN_BLOB_WIDTH = 3  # a smaller `spike_width` needs no ring of its size
_DILATION_STEPS = 3  # how many samples a detection spreads into its rim
_RIM_THRESHOLD_FRACTION = 0.6
# How far a plateau protects samples that are no higher: its corners, or the tip of a blooming star.
_PLATEAU_RADIUS = 3
_PLATEAU_SPREAD_GAIN = 3  # times a ring's upper spread; lowers the plateau of an uneven ring
_SCALE_FILTER_STEP = 2  # between the samples of the median filter of the scale
# Bounds that keep the squared height of a peak finite, relative to the sample's height.
_MAX_NEIGHBOR_RATIO = 1e9
_MAX_LOG_PEAK_RATIO = 12
_UNCONSTRAINED_SQUARED_HEIGHT = 1e12


class DetectorHyperparameters(NamedTuple):
    """The constants that experiments/training/tune_detection.py derives, in noise scales."""

    neighbor_slack: Number
    """How much noise may have lowered a neighbor."""
    psf_noise_bias: Number
    """How much of the PSF's bound the noise alone explains."""
    lower_spread_gain: Number
    """The factor of the distance from the ring's median to its 20% quantile."""
    upper_spread_gain: Number
    """The factor of the distance to its 80% quantile, which a thin track does not affect."""
    texture_noise_bias: Number
    """How much of the sum of those two terms the noise alone explains."""
    rim_drop: Number
    """A sample beside an outlier, and this much lower, needs no test of sharpness."""
    crowding_discount: Number
    """Subtracted from the bounds where a faint blob is likely to be an outlier."""


DETECTOR_HYPERPARAMETERS = DetectorHyperparameters(
    neighbor_slack=0.97,
    psf_noise_bias=3.03,
    lower_spread_gain=0.95,
    upper_spread_gain=1.7,
    texture_noise_bias=0.27,
    rim_drop=13.96,
    crowding_discount=10.0,
)


class Detections(NamedTuple):
    """The result of `OutlierDetector` for each sample."""

    is_outlier: Array
    """1 or 0, in the dtype of the values."""
    median: Array
    """Of the ring around the sample."""


class _RingQuantiles(NamedTuple):
    """The quantiles of each sample's ring at `_RING_PROBABILITIES`."""

    background: Array
    lower: Array
    median: Array
    upper: Array
    top: Array

    def multiply(self, sign: int) -> _RingQuantiles:
        """Return the quantiles of the values times `sign`, which is 1 or -1."""
        return _RingQuantiles(*(sign * quantile for quantile in self[::sign]))

    def crop(self, region: tuple[int, ...]) -> _RingQuantiles:
        """Return the central `region`."""
        return _RingQuantiles(*(stencil.crop(quantile, region) for quantile in self))


class _Candidates(NamedTuple):
    """The tests of each sample for an outlier of one sign."""

    height: Array
    """Above the ring's median."""
    is_seed: Array
    """It is an outlier by itself."""
    is_sharp_rim: Array
    """It is an outlier if it touches one."""
    is_faint_rim: Array
    """It is an outlier if it touches one that is higher by `rim_drop`."""


class OutlierDetector(eqx.Module):
    """Flags the samples of a tile that exceed what is explainable by `threshold` noise scales."""

    threshold: Number
    hyperparameters: DetectorHyperparameters
    signs: tuple[int, ...] = eqx.field(static=True)
    """1 for bright outliers, -1 for dark ones."""
    spike_width: int | None = eqx.field(static=True)

    def get_halo(self, dimension: int) -> int:
        """Return how far from a sample the result looks."""
        blob_radius = int(np.abs(stencil.list_ring_offsets(self.spike_width or 1, dimension)).max())
        return max(_RING_RADIUS[dimension] + _PLATEAU_RADIUS, blob_radius) + _DILATION_STEPS

    def __call__(self, arrays: tuple[Array, ...], has_halo: Sequence[bool] = ()) -> Detections:
        """Detect outliers in `arrays`: the values, their scale and the fields of `PsfEstimate`.

        The axes for which `has_halo` is true, by default all, have a halo of `get_halo`. The others
        end with the data.
        """
        values, scale, sharpness, crowding = lax.stop_gradient(arrays)
        sharpness = append_broadcast_axes(sharpness, values)
        crowding = append_broadcast_axes(crowding, values)
        dimension = values.ndim - 2
        has_halo = has_halo or [True] * dimension
        halo = self.get_halo(dimension)
        filter_halo = halo - _DILATION_STEPS
        tile = stencil.get_inner_shape(values, has_halo, halo)
        region = stencil.get_inner_shape(values, has_halo, filter_halo)
        values = stencil.pad_axes_without_halo(values, has_halo, filter_halo, np.nan)
        values = cpu_fusion_barrier(values)
        scale = _median_filter_scale(scale, region, has_halo)
        ring = _compute_ring_quantiles(values, [side + 2 * _PLATEAU_RADIUS for side in region])
        blob_ring = self._compute_blob_quantiles(values, region)

        median = stencil.crop(ring.median, region)
        is_outlier = jnp.zeros(values.shape[:2] + tile, bool)
        for sign in self.signs:
            height, is_seed, is_sharp_rim, is_faint_rim = self._find_candidates(
                sign * values, sign * median, ring.multiply(sign), scale, sharpness, crowding
            )
            if blob_ring is not None:
                _, blob_median, blob_edge = blob_ring[::sign]
                center = stencil.crop(values, region)
                excess = sign * (center - blob_edge) - sign * (blob_edge - blob_median)
                limit = self.threshold * scale
                is_blob_rim = excess > _RIM_THRESHOLD_FRACTION * limit
                is_seed |= excess > limit
                is_sharp_rim |= is_blob_rim
                median = jnp.where(is_blob_rim, blob_median, median)
            required_height = height + self.hyperparameters.rim_drop * scale
            required_height = jnp.where(is_faint_rim, required_height, jnp.inf)
            required_height = jnp.where(is_sharp_rim, 0, required_height)
            is_outlier |= _dilate_detections(
                is_seed, jnp.maximum(height, scale), required_height, has_halo
            )
        return Detections(is_outlier.astype(values.dtype), stencil.crop(median, tile))

    def _compute_blob_quantiles(self, values: Array, region: tuple[int, ...]) -> list[Array] | None:
        """Return `_BLOB_PROBABILITIES` quantiles of a ring around any blob of `spike_width`."""
        if self.spike_width is None or self.spike_width < _MIN_BLOB_WIDTH:
            return None
        offsets = stencil.list_ring_offsets(self.spike_width, len(region))
        quantiles = stencil.apply_quantile_filter(values, offsets, region, _BLOB_PROBABILITIES)
        return list(map(cpu_fusion_barrier, quantiles))

    def _find_candidates(
        self,
        values: Array,
        median: Array,
        ring: _RingQuantiles,
        scale: Array,
        sharpness: Array,
        crowding: Array,
    ) -> _Candidates:
        """Test the height of `values` over `median` against the PSF, texture and plateau bounds.

        The result has the shape of `median` and `scale`; `values` and `ring` have a halo.
        `sharpness` and `crowding` are the fields of `PsfEstimate`.
        """
        constants = self.hyperparameters
        region = median.shape[2:]
        plateau_bound = _compute_max_plateau(ring, region) - median
        ring = ring.crop(region)
        height = stencil.crop(values, region) - median

        slack = constants.neighbor_slack * scale
        peak = _compute_max_peak(values, ring.background, slack, sharpness)
        psf_bound = cpu_fusion_barrier(peak - (median - ring.background))
        psf_bound -= constants.psf_noise_bias * scale

        lower_spread = median - ring.lower
        texture_bound = constants.lower_spread_gain * lower_spread
        texture_bound += constants.upper_spread_gain * (ring.upper - median)
        texture_bound -= constants.texture_noise_bias * scale

        def exceeds_bound(bound: Array, margin: Array) -> Array:
            return height - clamp(jnp.maximum(bound, plateau_bound), 0) > margin

        limit = self.threshold * scale
        rim_limit = _RIM_THRESHOLD_FRACTION * limit
        discount = constants.crowding_discount * crowding * scale
        return _Candidates(
            height=height,
            is_seed=exceeds_bound(jnp.maximum(psf_bound, texture_bound) - discount, limit),
            is_sharp_rim=exceeds_bound(psf_bound - discount, rim_limit),
            is_faint_rim=exceeds_bound(lower_spread, rim_limit),
        )


def build_detector(
    threshold: Array, signs: tuple[int, ...], spike_width: int | None
) -> OutlierDetector:
    """Return an `OutlierDetector` with the package's hyperparameters."""
    hyperparameters = to_working_scalars(DETECTOR_HYPERPARAMETERS)
    return OutlierDetector(threshold, hyperparameters, signs, spike_width)


def list_directions(dimension: int) -> np.ndarray:
    """Return one of each pair of opposite offsets to the adjacent samples, diagonals included."""
    return stencil.list_box_offsets([1] * dimension)[: 3**dimension // 2]


def _compute_ring_quantiles(values: Array, region: Sequence[int]) -> _RingQuantiles:
    """Return the quantiles of the 8, 24 or 26 nearest other `values`, over the central `region`."""
    dimension = len(region)
    offsets = stencil.list_box_offsets([_RING_RADIUS[dimension]] * dimension)
    offsets = offsets[offsets.any(axis=1)]
    quantiles = stencil.apply_quantile_filter(values, offsets, region, _RING_PROBABILITIES)
    return _RingQuantiles(*optimization_barrier(quantiles))


def _median_filter_scale(scale: Array, region: tuple[int, ...], has_halo: Sequence[bool]) -> Array:
    """Return the median of `scale` over a small cross around each sample of `region`.

    A variance map includes the shot noise of the outliers, which must not raise their threshold.
    """
    padded = stencil.pad_axes_without_halo(scale, has_halo, _SCALE_FILTER_STEP, np.nan)
    offsets = _SCALE_FILTER_STEP * stencil.list_disk_offsets(1, len(region))
    medians = stencil.apply_median_filter(cpu_fusion_barrier(padded), offsets, region)
    return cpu_fusion_barrier(medians)


def _compute_max_plateau(ring: _RingQuantiles, region: tuple[int, ...]) -> Array:
    """Return the level of the highest plateau within `_PLATEAU_RADIUS` of each sample of `region`.

    A `ring` lies on a plateau to the extent that its upper half is level.
    """
    plateau = cpu_fusion_barrier(ring.median - _PLATEAU_SPREAD_GAIN * (ring.upper - ring.median))
    steps = stencil.list_box_offsets([1] * len(region))
    offsets = np.concatenate([steps, _PLATEAU_RADIUS * steps])
    neighbors = [stencil.crop(plateau, region, offset) for offset in offsets]
    return cpu_fusion_barrier(functools.reduce(jnp.fmax, neighbors))


def _compute_max_peak(values: Array, background: Array, slack: Array, sharpness: Array) -> Array:
    """Return the greatest height above `background` that the PSF permits at each sample.

    It is the minimum over the directions d of ``exp(|d|^2 sharpness) sqrt(a b)``, where a and b are
    the heights of the two opposite neighbors among `values`, plus `slack`.
    """
    region = background.shape[2:]
    # Heights are divided by this, so that their product does not overflow.
    unit = cpu_fusion_barrier(jnp.abs(stencil.crop(values, region) - background) + slack)
    inverse_unit = cpu_fusion_barrier(1 / unit)

    def normalize_height(height: Array) -> Array:
        height = jnp.where(jnp.isnan(height), unit, height)  # a peak may continue beyond a border
        return clamp((clamp(height, 0) + slack) * inverse_unit, high=_MAX_NEIGHBOR_RATIO)

    squared_heights = []
    for step in list_directions(len(region)):
        ahead = stencil.crop(values, region, step) - background
        behind = stencil.crop(values, region, -step) - background
        product = normalize_height(ahead) * normalize_height(behind)
        ratio = jnp.exp(clamp(2 * np.sum(step**2).item() * sharpness, high=_MAX_LOG_PEAK_RATIO))
        is_missing = jnp.isnan(ahead) & jnp.isnan(behind)
        squared_heights.append(
            jnp.where(is_missing, _UNCONSTRAINED_SQUARED_HEIGHT, ratio * product)
        )
    return unit * jnp.sqrt(functools.reduce(jnp.minimum, squared_heights))


def _dilate_detections(
    is_seed: Array, height: Array, required_height: Array, has_halo: Sequence[bool]
) -> Array:
    """Grow the outliers from `is_seed` by `_DILATION_STEPS` samples, and return their flags.

    Each outlier carries the greatest `height` on its path from a seed. An adjacent sample joins if
    that exceeds its `required_height`. The axes for which `has_halo` is true shrink at each step.
    """
    peak_height = cpu_fusion_barrier(jnp.where(is_seed, height, 0))
    height = cpu_fusion_barrier(height)
    required_height = cpu_fusion_barrier(required_height)
    offsets = stencil.list_box_offsets([1] * len(has_halo))
    for _ in range(_DILATION_STEPS):
        shape = stencil.get_inner_shape(peak_height, has_halo, 1)
        padded = stencil.pad_axes_without_halo(peak_height, has_halo, 1, 0)
        neighbors = (stencil.crop(padded, shape, offset) for offset in offsets)
        adjacent_peak = functools.reduce(jnp.maximum, neighbors)
        is_outlier = adjacent_peak > stencil.crop(required_height, shape)
        is_outlier |= stencil.crop(padded, shape) > 0
        peak_height = jnp.maximum(adjacent_peak, stencil.crop(height, shape))
        peak_height = cpu_fusion_barrier(jnp.where(is_outlier, peak_height, 0))
    return peak_height > 0
