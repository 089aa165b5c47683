"""The inputs of the denoiser's network: the data with their noise scale, statistics and options."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._core.linalg import append_broadcast_axes
from ..._execution.arrays import Array, get_working_dtype
from ..._execution.guards import SMALL
from ..._execution.jit import jitted
from ..._execution.tiling import call_padded, map_tiles
from ..._geometry import stencil
from ..._noise.block_scale import list_neighbor_offsets
from ..despike import detection
from ..despike.estimator import detect_outliers
from ..despike.psf import PsfEstimate
from .model import Conditioning, Planes
from .patch_statistics import PatchStatistics, extract_patches, list_patch_corners
from .tiling import compute_group_statistics, group_channels

_LEVEL_HALO = 5  # of `estimate_local_level`
_MAX_LENIENCY = 10.0  # the network was not trained beyond this, nor below its reciprocal


class DenoiseOptions(NamedTuple):
    """The validated options of `denoise`."""

    has_counts: bool
    strength: Array
    leniency: Array
    spike_width: int | None

    @property
    def detection_rounds(self) -> int:
        """Searches for blobs wider than the network rejects. The second finds what those hid."""
        return 2 if self.spike_width and self.spike_width > 1 else 0

    @property
    def detector(self) -> detection.OutlierDetector:
        """The detector of those searches."""
        threshold = get_working_dtype().type(detection.DEFAULT_THRESHOLD)
        return detection.build_detector(threshold, (1, -1), self.spike_width)

    def get_halo(self, dimension: int) -> int:
        """Return how far from a sample the preprocessing looks."""
        return (
            self.detection_rounds * self.detector.get_halo(dimension)
            + _LEVEL_HALO * self.has_counts
        )


class NetworkInputs(NamedTuple):
    """The arguments of `denoise_planes`. The channels are grouped."""

    planes: Planes
    statistics: PatchStatistics
    conditioning: Conditioning


def build_network_inputs(
    values: Array,
    estimated_scale: Array,
    known_scale: Array | None,
    patches: Array | None,
    options: DenoiseOptions,
) -> NetworkInputs:
    """Prepare normalized `values` (frames, channels, *space) for the network.

    `patches` come from the whole frames; None means that `values` hold those. `options.strength`
    multiplies the scale, and `options.leniency` conditions the network. Neither acts elsewhere.
    """
    dimension = values.ndim - 2
    if patches is None:
        patches = extract_patches(values, list_patch_corners(values.shape[2:]))
    statistics = compute_group_statistics(patches)
    floor = statistics.frame.scale_floor.reshape(len(values), -1)[:, : values.shape[1]]
    estimated_scale, scale, smoothing_scale = call_padded(
        _select_scales, (estimated_scale, known_scale), floor, options.strength
    )
    for _ in range(options.detection_rounds):
        detections = detect_outliers(options.detector, values, scale, PsfEstimate())
        values = call_padded(_mask_detections, (values, detections.is_outlier))
    flags = known_scale is not None, options.has_counts, options.spike_width == 1, dimension == 1
    planes = Planes(values, smoothing_scale, estimated_scale)
    planes = jax.tree.map(lambda array: group_channels(array, dimension), planes)
    return NetworkInputs(planes, statistics, _build_conditioning(options.leniency, *flags))


def _select_scales(
    scales: tuple[Array, Array | None], floor: Array, strength: Array
) -> tuple[Array, ...]:
    """Return the estimated scale raised to `floor`, the scale in use, and that times `strength`."""
    estimated, known = scales
    estimated = jnp.maximum(estimated, append_broadcast_axes(floor, estimated))
    scale = estimated if known is None else known
    return estimated, scale, strength * scale


def _mask_detections(arrays: tuple[Array, Array]) -> Array:
    """Return the values with NaN at the outliers, given the arrays (values, flags)."""
    values, is_outlier = arrays
    return jnp.where(is_outlier > 0, jnp.nan, values)


@jitted
def _build_conditioning(
    leniency: Array,
    is_scale_known: bool,
    has_counts: bool,
    has_single_spikes: bool,
    is_series: bool,
) -> Conditioning:
    """Return the options as the scalars that condition the network."""
    log_leniency = jnp.log(jnp.clip(leniency, 1 / _MAX_LENIENCY, _MAX_LENIENCY)) / 2
    fields = is_scale_known, has_counts, log_leniency, has_single_spikes, is_series
    return Conditioning(*(jnp.asarray(field, get_working_dtype()) for field in fields))


def estimate_local_level(values: Array) -> Array:
    """Return a blurred running median of `values` (frames, channels, *space), ignoring NaN."""
    return map_tiles(_blur_medians, values, [_LEVEL_HALO] * (values.ndim - 2))


def _blur_medians(values: Array) -> Array:
    """Return the twice blurred neighborhood median of a tile with a halo of `_LEVEL_HALO`."""
    dimension = values.ndim - 2
    region = stencil.get_inner_shape(values, dimension, _LEVEL_HALO - 2)
    medians = stencil.apply_median_filter(values, list_neighbor_offsets(dimension), region)
    sums = jnp.stack([jnp.nan_to_num(medians), ~jnp.isnan(medians)])
    total, weight = stencil.blur(stencil.blur(sums, dimension), dimension)
    return total / jnp.maximum(weight, SMALL)
