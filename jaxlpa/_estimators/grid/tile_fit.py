"""The local polynomial M-estimator with Lepski's rule, on one tile of a regular grid."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.basis import evaluate_monomials, recenter_polynomial
from ..._core.contrasts import Contrast
from ..._core.criterion import Window
from ..._core.fit import InitialEstimate, WindowFit, fit_windows
from ..._core.kernels import Kernel, evaluate_kernel
from ..._core.lepski import compute_selection_weights
from ..._core.linalg import append_broadcast_axes
from ..._core.solver import MAX_CANDIDATE_STEPS, MAX_STEPS
from ..._data.estimate import Estimate, Status, build_status
from ..._execution.arrays import Array, round_up_to_bucket
from ..._execution.codegen import get_codegen_limits
from ..._execution.guards import LARGE, SMALL, TINY
from ..._execution.xla import clamp, cpu_fusion_barrier, reciprocal, stack_rows, sum_rows
from ..._geometry import stencil
from ..._noise.block_scale import list_neighbor_offsets
from .sliding import SlidingWindow

_POOLING_RADIUS = 2  # in samples, of the average over Lepski's tests
_SELECTION_SOFTNESS = 0.1  # the width of the soft test, relative to its threshold
_MAX_STRIDE = 4  # between the centers of wide windows
_SLIDING_VALUES_PER_SAMPLE = 16  # about how many arrays a `SlidingWindow` materializes
# Small windows have heavier-tailed errors than their standard errors suggest, so their thresholds
# are multiplied by 1 + this times the relative variance.
_THRESHOLD_INFLATION = 2
# A window of greater relative variance, as in a corner, has too few samples to reject a spike.
_MAX_CANDIDATE_VARIANCE = 0.45
# At a missing sample, a fit with more variance than one observation is an extrapolation.
_MAX_INTERPOLATION_VARIANCE = 1.001


class GridData(NamedTuple):
    """Normalized arrays of shape (frames, 1, *space). NaN marks a missing sample."""

    values: Array
    scale: Array
    sigma: Array
    """The scale of Gaussian noise under which least squares would be as precise as this fit."""
    weights: Array | None


class GridEstimator(eqx.Module):
    """The estimator for candidate `widths` of shape (levels, dimension), in samples, widest first.

    `radii` holds the integer radius of each level along each axis, and `threshold` is that of
    Lepski's rule, in standard errors.
    """

    contrast: Contrast
    widths: Array
    threshold: Array
    radii: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    degree: int = eqx.field(static=True)
    kernel: Kernel = eqx.field(static=True)
    spike_width: int | None = eqx.field(static=True)
    scale_is_given: bool = eqx.field(static=True)
    fits_every_sample: bool = eqx.field(static=True)
    """Whether every level is fitted at every sample."""

    @property
    def _pooling_margin(self) -> int:
        """The number of samples beyond a tile at which Lepski's rule reads the fits."""
        return _POOLING_RADIUS if len(self.radii) > 1 else 0

    @property
    def strides(self) -> list[int]:
        """Each level's spacing of window centers: about a quarter width, and 1 at the narrowest."""
        max_stride = 1 if self.fits_every_sample else _MAX_STRIDE
        strides = [round_up_to_bucket(min(radii) + 2) // 2 for radii in self.radii[:-1]]
        return [*(min(stride, max_stride) for stride in strides), 1]

    @property
    def values_per_sample(self) -> int:
        """The approximate number of values that the fit keeps in memory per sample."""
        counts = []
        for radii, stride in zip(self.radii, self.strides, strict=True):
            if self._uses_sliding_window(radii, stride):
                values_per_window = _SLIDING_VALUES_PER_SAMPLE
            else:
                values_per_window = len(stencil.list_box_offsets(radii))
            counts.append(values_per_window // stride ** len(radii))
        return max(1, *counts)

    def _uses_sliding_window(self, radii: Sequence[int], stride: int) -> bool:
        """Return whether the level with `radii` and `stride` is small enough to unroll its sums."""
        tap_count = math.prod(2 * radius + 1 for radius in radii)
        term_count = tap_count * math.comb(self.degree + len(radii), self.degree)
        return stride == 1 and term_count <= get_codegen_limits().max_sliding_terms

    @property
    def _center_margin(self) -> int:
        """The maximum distance of a window center beyond the tile, in samples."""
        if self._pooling_margin == 0:
            return 0
        widest_stride = self.strides[0]
        return max(widest_stride, _POOLING_RADIUS) + (widest_stride > 1)

    @property
    def _pilot_offsets(self) -> np.ndarray:
        """The offsets of the median filter that initializes the fits."""
        dimension = len(self.radii[0])
        if self.spike_width:
            return stencil.list_disk_offsets(self.spike_width, dimension)
        return list_neighbor_offsets(dimension)

    @property
    def _repair_radius(self) -> int:
        """The radius of the pilot's second pass. A convex fit does not depend on its start."""
        return 0 if self.contrast.convex else int(list_neighbor_offsets(len(self.radii[0])).max())

    @property
    def halo(self) -> tuple[int, ...]:
        """The number of samples beyond a tile that its result depends on, along each axis."""
        pilot_radius = int(self._pilot_offsets.max()) + self._repair_radius
        return tuple(max(radius, pilot_radius) + self._center_margin for radius in self.radii[0])

    def __call__(self, data: GridData) -> Estimate:
        """Fit the tile that `data` holds inside its `halo`.

        Derivatives are per sample, and the bandwidth is a fraction of the widest.
        """
        axes = zip(data.values.shape[2:], self.halo, strict=True)
        tile_shape = tuple(length - 2 * halo for length, halo in axes)
        region_shape = _add_margin(tile_shape, self._pooling_margin)
        pilot_shape = _add_margin(tile_shape, self._center_margin)
        pilot = cpu_fusion_barrier(jnp.nan_to_num(self._compute_pilot(data.values, pilot_shape)))
        levels = zip(self.widths, self.radii, self.strides, strict=True)
        fits = [self._fit_level(data, pilot, region_shape, *level) for level in levels]
        fits = jax.tree.map(lambda *fields: stack_rows(fields), *fits)
        return self._aggregate_levels(data, fits, region_shape, tile_shape)

    def _compute_pilot(self, values: Array, shape: tuple) -> Array:
        """Return the median filter of `values` on the central `shape`.

        Where most neighbors are missing, as in a corner, two outliers are half of the window. There
        the result is the median of the neighbors' medians.
        """
        wide_shape = _add_margin(shape, self._repair_radius)
        medians = stencil.apply_median_filter(values, self._pilot_offsets, wide_shape)
        if not self._repair_radius:
            return medians
        offsets = list_neighbor_offsets(len(shape))
        is_missing = jnp.isnan(stencil.crop(values, wide_shape))
        present_medians = cpu_fusion_barrier(jnp.where(is_missing, np.nan, medians))
        repaired = stencil.apply_median_filter(present_medians, offsets, shape)
        missing = is_missing.astype(values.dtype)
        missing_count = sum_rows([stencil.crop(missing, shape, offset) for offset in offsets])
        return jnp.where(2 * missing_count > len(offsets), repaired, stencil.crop(medians, shape))

    def _aggregate_levels(
        self, data: GridData, fits: WindowFit, region_shape: tuple, tile_shape: tuple
    ) -> Estimate:
        """Average `fits`, stacked by level over `region_shape`, into the estimate on the tile."""
        sigma = stencil.crop(data.sigma, region_shape)
        level_stderrs = jnp.nan_to_num(sigma, nan=1)[None] * jnp.sqrt(fits.variance)
        level_weights = self._compute_level_weights(fits, level_stderrs, ~jnp.isnan(sigma))

        def average_levels(per_level: Array) -> Array:
            return stencil.crop(sum_rows(level_weights * per_level), tile_shape)

        coefficients = average_levels(fits.coefficients)
        is_empty = ~stencil.crop(fits.has_data[0], tile_shape)
        values = stencil.crop(data.values, tile_shape)
        is_missing = jnp.isnan(values)
        scale = jnp.nan_to_num(stencil.crop(data.scale, tile_shape), nan=1)
        residuals = (jnp.where(is_missing, 0, values) - coefficients[:, :1]) / scale
        residuals = jnp.clip(residuals, -LARGE, LARGE)
        robustness = jnp.where(is_missing, 0, self.contrast.robustness(residuals))

        is_reduced = average_levels(fits.is_rank_deficient) > 0.5
        is_unconverged = average_levels(~fits.converged) > 0.5
        status = build_status(is_empty, is_reduced, is_unconverged)
        has_high_variance = average_levels(fits.variance) > _MAX_INTERPOLATION_VARIANCE
        status |= (is_missing & ~is_empty & has_high_variance) * np.uint8(Status.EXTRAPOLATED)

        coefficients = jnp.where(is_empty, jnp.nan, coefficients)
        stderr = jnp.where(is_empty, jnp.nan, average_levels(level_stderrs))
        log_widths = jnp.log(self.widths[:, 0] / self.widths[0, 0])
        bandwidth = jnp.exp(average_levels(append_broadcast_axes(log_widths, level_weights)))
        terms = jnp.split(coefficients, coefficients.shape[1], axis=1)
        return Estimate(terms, stderr, bandwidth, status, None, robustness)

    def _fit_level(
        self,
        data: GridData,
        pilot: Array,
        region_shape: tuple,
        widths: Array,
        radii: tuple,
        stride: int,
    ) -> WindowFit:
        """Fit one bandwidth from the start `pilot`, on the central `region_shape` of `data`.

        The fields have shape (frames, terms or 1, *region_shape). With a `stride` above 1 they are
        interpolated between the window centers.
        """
        centers = _CenterGrid(region_shape, -self._pooling_margin % stride, stride)
        offsets = stencil.list_box_offsets(radii)
        basis_factors = evaluate_monomials(1 / widths[None], self.degree)
        window = self._build_window(data, centers, widths, radii, basis_factors)

        nearest_taps = None
        if not self.contrast.convex:
            nearest_count = max(len(self._pilot_offsets), 2 * window.basis.shape[1] + 1)
            by_distance = np.argsort(np.linalg.norm(offsets, axis=1), kind="stable")
            nearest_taps = by_distance[:nearest_count]
        start = InitialEstimate(centers.sample(pilot), nearest_taps, len(radii))
        max_steps = MAX_STEPS if len(self.radii) == 1 else MAX_CANDIDATE_STEPS
        fit = fit_windows(window, self.contrast, start, max_steps)
        fit = fit._replace(coefficients=fit.coefficients * basis_factors.T)

        field_shape = (-1, len(data.values), *centers.shape)
        fit = jax.tree.map(lambda field: jnp.moveaxis(field.reshape(field_shape), 0, 1), fit)
        if stride == 1:
            return fit
        covered_shape = _add_margin(region_shape, centers.margin)
        scale = stencil.crop(jnp.nan_to_num(data.scale, nan=1), covered_shape)
        fit = _interpolate_fits(fit, stencil.crop(pilot, covered_shape), scale, stride)
        return jax.tree.map(lambda field: stencil.crop(field, region_shape), fit)

    def _build_window(
        self,
        data: GridData,
        centers: _CenterGrid,
        widths: Array,
        radii: tuple,
        basis_factors: Array,
    ) -> Window:
        """Return the windows of `widths` around `centers`, flattened along one batch axis.

        `basis_factors`, of shape (1, terms), is the basis at an offset of one sample per axis.
        """
        offsets = stencil.list_box_offsets(radii)
        z = jnp.asarray(offsets, widths.dtype) / widths[None]
        taps = stencil.StridedStencil(
            offsets=tuple(map(tuple, offsets.tolist())),
            origin=centers.find_origin(data.values),
            shape=centers.shape,
            stride=centers.stride,
        )
        is_present = ~jnp.isnan(data.values)
        weights = jnp.where(is_present, 1 if data.weights is None else data.weights, 0)
        # Beyond the border any scale is valid whose ratio to the others cannot overflow.
        inverse_scale = jnp.nan_to_num(1 / data.scale, nan=TINY) if self.scale_is_given else None
        images = jnp.where(is_present, data.values, 0), weights.astype(widths.dtype), inverse_scale
        images = jax.tree.map(taps.split_phases, images)

        scale = data.scale
        if centers.stride > 1:  # a center may lie beyond the border, where the scale is NaN
            dilated = stencil.pad(_dilate_scale(scale, centers.stride), len(radii), centers.stride)
            scale = jnp.where(jnp.isnan(scale), dilated, scale)
        scale = jnp.nan_to_num(centers.sample(scale), nan=1)

        responses, weights, inverse_scale = jax.tree.map(taps.gather_taps, images)
        precision = None if inverse_scale is None else scale[None] * inverse_scale
        basis = evaluate_monomials(z, self.degree)
        fields = (basis, evaluate_kernel(self.kernel, z), responses, weights, scale, precision)
        if not self._uses_sliding_window(radii, centers.stride):
            return Window(*fields)
        return SlidingWindow(
            *fields, images=images, stencil=taps, degree=self.degree, basis_factors=basis_factors[0]
        )

    def _compute_level_weights(self, fits: WindowFit, stderr: Array, is_inside: Array) -> Array:
        """Return the mixture weights of the soft Lepski rule, in the shape of `stderr`.

        The test statistics are averaged over the neighboring samples where `is_inside` is true.
        """
        if len(self.radii) == 1:
            return jnp.ones_like(stderr)
        dimension = len(self.halo)

        def pool_excess(excess: Array) -> Array:
            sums = jnp.concatenate([jnp.where(is_inside[None], excess, 0), is_inside[None]])
            for _ in range(_POOLING_RADIUS):
                sums = stencil.blur(sums, dimension)
            pooled = sums[:-1] / jnp.maximum(sums[-1:], SMALL)
            return stencil.pad(pooled, dimension, _POOLING_RADIUS, "constant")

        thresholds = self.threshold * stderr * (1 + _THRESHOLD_INFLATION * fits.variance)
        is_widest = append_broadcast_axes(jnp.arange(len(self.radii)) == 0, fits.has_data)
        is_candidate = fits.has_data & (is_widest | (fits.variance < _MAX_CANDIDATE_VARIANCE))
        estimates = jnp.where(is_candidate, fits.coefficients[:, :, :1], jnp.nan)
        return compute_selection_weights(estimates, thresholds, _SELECTION_SOFTNESS, pool_excess)


class _CenterGrid(NamedTuple):
    """Window centers at multiples of `stride` from the tile's corner that enclose a region."""

    region_shape: tuple[int, ...]
    margin: int
    """The distance from the first center to the start of the region."""
    stride: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of centers along each axis."""
        covered_shape = _add_margin(self.region_shape, self.margin)
        return tuple(length // self.stride + (self.stride > 1) for length in covered_shape)

    def find_origin(self, array: Array) -> tuple[int, ...]:
        """Return the index of the first center in `array`, which is concentric with the region."""
        axes = zip(array.shape[2:], self.region_shape, strict=True)
        return tuple((length - size) // 2 - self.margin for length, size in axes)

    def sample(self, array: Array) -> Array:
        """Return the values of `array`, (frames, 1, *space), at the centers, as a vector."""
        slices = (
            slice(start, start + self.stride * (count - 1) + 1, self.stride)
            for start, count in zip(self.find_origin(array), self.shape, strict=True)
        )
        return cpu_fusion_barrier(array[..., *slices].ravel())


def _add_margin(shape: Sequence[int], margin: int) -> tuple[int, ...]:
    """Return `shape` enlarged by `margin` at both ends of each axis."""
    return tuple(length + 2 * margin for length in shape)


def _dilate_scale(scale: Array, radius: int) -> Array:
    """Return the maximum of `scale` within `radius` of each sample, or NaN if all are missing."""
    scale = jnp.nan_to_num(lax.stop_gradient(scale))
    for axis in range(2, scale.ndim):
        scale = stencil.apply_max_filter(scale, axis, radius)
    return jnp.where(scale > 0, scale, np.nan)


_TENT_HEIGHT = 1.01  # above 1, so that a center one whole stride away keeps a positive weight
_MAX_PILOT_DEVIATION = 1e3  # in scales
_EMPTY_WINDOW_WEIGHT = 1e-20  # relative to a window with data
_MIN_WEIGHT_SUM = 1e-36  # the weights of empty windows can underflow


def _interpolate_fits(fits: WindowFit, pilot: Array, scale: Array, stride: int) -> WindowFit:
    """Interpolate `fits` from centers `stride` apart to every sample of `pilot`.

    A sample averages the polynomials of the centers at the corners of its cell, recentered on it.
    A center's weight is its multilinear weight over ``variance * (1 + deviation**2)**2``, where the
    deviation is its prediction minus `pilot`, over `scale`. Beside an edge, this selects the
    centers on the sample's side.
    """
    spatial_shape = pilot.shape[2:]
    dtype = pilot.dtype
    term_count = fits.coefficients.shape[1]
    indices = np.indices(spatial_shape, sparse=True)
    cell_positions = [(index % stride).astype(dtype)[None, None] for index in indices]
    fields = jnp.concatenate([field.astype(dtype) for field in fits], axis=1)
    for axis in reversed(range(2, pilot.ndim)):
        fields = cpu_fusion_barrier(jnp.repeat(fields, stride, axis))

    weights = []
    corner_fields = []
    for corner in itertools.product((0, stride), repeat=len(spatial_shape)):
        axes = zip(corner, spatial_shape, strict=True)
        shifted = fields[..., *(slice(start, start + length) for start, length in axes)]
        *coefficients, variance, is_reduced, converged, has_data = jnp.split(
            shifted, shifted.shape[1], 1
        )
        offsets = list(map(np.subtract, cell_positions, corner, strict=True))
        coefficients = recenter_polynomial(coefficients, [a.astype(dtype) for a in offsets])
        tents = (_TENT_HEIGHT - np.abs(offset) / stride for offset in offsets)
        linear_weight = np.asarray(math.prod(tents), dtype)
        deviation = (coefficients[0] - pilot) / scale
        deviation = clamp(deviation, -_MAX_PILOT_DEVIATION, _MAX_PILOT_DEVIATION)
        weight = linear_weight * (has_data + _EMPTY_WINDOW_WEIGHT)
        weights.append(cpu_fusion_barrier(weight / (variance * (1 + deviation**2) ** 2)))
        corner_fields.append([*coefficients, variance, is_reduced, converged, has_data])

    normalizer = cpu_fusion_barrier(reciprocal(sum_rows(weights) + _MIN_WEIGHT_SUM))
    averages = []
    for per_corner in zip(*corner_fields, strict=True):
        weighted_sum = sum_rows(list(map(jnp.multiply, weights, per_corner, strict=True)))
        averages.append(cpu_fusion_barrier(weighted_sum * normalizer))
    variance, *flags = averages[term_count:]
    coefficients = jnp.concatenate(averages[:term_count], 1)
    return WindowFit(coefficients, variance, *(flag > 0.5 for flag in flags))
