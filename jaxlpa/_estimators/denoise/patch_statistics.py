"""Statistics of a sample of a frame's patches, from which the network infers the noise.

They describe each patch's spectrum, tails, skewness and level, in units of its roughness. The
network decides which patches show noise and which texture. Its weights were trained with the gains
and bounds of this module.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.linalg import masked_reciprocal
from ..._core.quantiles import compute_weighted_quantiles, estimate_log_mad
from ..._execution.arrays import Array, ceil_div, pad_to
from ..._execution.guards import HUGE, SMALL, TINY
from ..._execution.xla import clamp, contract, cpu_fusion_barrier, with_elementwise_jvp
from ..._geometry import stencil
from .network import EvenOddFeatures, mix_planes

PATCH_SIDE = 16
MAX_PATCH_COUNT = 256
PATCH_FEATURE_COUNTS = (57, 7)
"""The numbers of even and of odd features of a patch."""
MAX_DIFFERENCE = 1e7
"""In noise scales. The network cannot tell larger differences apart."""

# By dimension d, the root of x^(d + 1) = x + 1, which generates a low-discrepancy sequence.
_GOLDEN_RATIOS = {1: 1.618033989, 2: 1.324717957, 3: 1.220744085}
_COMPRESSION_GAIN = 1.5
_COMPRESSION_KNEE = 2  # in noise scales
_RANGE_DISTANCE_GAIN = 40  # resolves small distances from an end of the range
_RANGE_FEATURE_DIVISOR = 6
_RANGE_FEATURE_OFFSET = 2

_MIN_DIFFERENCE = 1e-25  # neighbors that differ by less are equal
_SCALE_FLOOR_GAIN = 1.2
_ROUGHNESS_FLOOR = 1e-3  # of the frame's roughness; added to a patch's
_ROUGHNESS_RATIO_RANGE = (1e-2, 1e2)  # of a patch's roughness to the frame's
# In units of a patch's roughness.
_MAX_RESIDUAL = 1e4
_MAX_DETAIL_RESIDUAL = 6
_MAX_DETAIL_MEDIAN = 300
_TAIL_THRESHOLDS = (0.3, 1.0, 3.0, 10.0, 100.0)
_TAIL_GAIN = 30  # resolves small fractions of residuals beyond a threshold
_VARIANCE_FLOOR = 0.01  # in the denominator of the skewness
_POWER_FLOOR = 1e-4  # under the logarithm of the spectrum

_BAND_EDGES = (1, 2, 4, 8, 12)  # in DCT frequencies along one axis
_AXIS_BANDS = np.searchsorted(_BAND_EDGES, np.arange(PATCH_SIDE), side="right")
# For each 2-D frequency, the index of its pair of bands, and the higher of the two.
_BANDS = np.add.outer((len(_BAND_EDGES) + 1) * _AXIS_BANDS, _AXIS_BANDS).ravel()
_RINGS = np.maximum.outer(_AXIS_BANDS, _AXIS_BANDS).ravel()
_SIGNAL_FREQUENCIES = np.flatnonzero(_RINGS < 3)
_NOISE_FREQUENCIES = np.flatnonzero(_RINGS > 4)


class FrameStatistics(NamedTuple):
    """Medians over the patches of each frame and channel."""

    roughness: Array
    """The median nonzero absolute difference between neighbors; zero if there is none."""
    scale_floor: Array
    """A noise scale for data whose neighbors are often equal, such as sparse counts or terraces."""
    low: Array
    """The median of the minima of the patches."""
    high: Array
    """The median of their maxima."""
    slice_correlation: Array
    """The correlation between the signals of a volume's adjacent slices; 1 without a signal."""


class PatchStatistics(NamedTuple):
    """The inputs of the noise encoder."""

    frame: FrameStatistics
    features: EvenOddFeatures
    """(frames, channels, patches, features)"""
    weights: Array
    """(frames, channels, patches): lower for a patch with missing samples."""


def get_patch_shape(space: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a patch of `space`. A volume's has two slices, for their correlation."""
    return (2, PATCH_SIDE, PATCH_SIDE)[-len(space) :]


def list_patch_corners(space: tuple[int, ...]) -> np.ndarray:
    """Return the corners (patches, axes) of patches spread evenly over `space`, without a period.

    Their number is the first power of 4 that could cover `space`, up to `MAX_PATCH_COUNT`.
    """
    shape = get_patch_shape(space)
    covering_count = math.prod(map(ceil_div, space, shape, strict=True))
    count = 4
    while count < min(covering_count, MAX_PATCH_COUNT):
        count *= 4
    periods = _GOLDEN_RATIOS[len(space)] ** np.arange(1, len(space) + 1)
    fractions = (0.5 + np.arange(count)[:, None] / periods) % 1
    return (fractions * np.maximum(np.subtract(space, shape) + 1, 1)).astype(int)


def extract_patches(values: Array, corners: np.ndarray) -> Array:
    """Return the patches of `values` (frames, channels, *space) at `corners`.

    The result has shape (frames, channels, patches, *patch), and is NaN beyond the border.
    """
    shape = get_patch_shape(values.shape[2:])
    padded_space = tuple(map(max, values.shape[2:], shape, strict=True))
    values = pad_to(values, padded_space, constant_values=np.nan)
    axes = zip(corners.T, np.indices(shape, sparse=True), strict=True)
    indices = (starts.reshape(-1, *[1] * len(shape)) + offsets for starts, offsets in axes)
    return values[:, :, *indices]


@with_elementwise_jvp
def compress_difference(difference: Array) -> Array:
    """Return ``1.5 sign(d) log1p(|d| / 2)`` of a `difference` d in noise scales.

    It is linear within the noise and logarithmic beyond, so that ratios show at any magnitude.
    """
    sign = jnp.where(difference < 0, -1, 1).astype(difference.dtype)
    magnitude = clamp(sign * difference, high=MAX_DIFFERENCE)
    return _COMPRESSION_GAIN * sign * jnp.log1p(magnitude / _COMPRESSION_KNEE)


def encode_range_position(
    values: Array, low: Array, high: Array, precision: Array
) -> EvenOddFeatures:
    """Return the sum and difference of the compressed distances of `values` from `low` and `high`.

    `precision` is the reciprocal of the noise scale. Even a small distance from an end shows.
    """

    def encode_distance(distance: Array) -> Array:
        distance = clamp(distance * precision, -MAX_DIFFERENCE, MAX_DIFFERENCE)
        return compress_difference(distance * _RANGE_DISTANCE_GAIN) / _RANGE_FEATURE_DIVISOR

    above_low = encode_distance(values - low)
    below_high = encode_distance(high - values)
    return EvenOddFeatures(above_low + below_high - _RANGE_FEATURE_OFFSET, above_low - below_high)


def compute_patch_statistics(patches: Array) -> PatchStatistics:
    """Describe the `patches` from `extract_patches`, whose channels show the same scene."""
    channel_count = patches.shape[1]
    patches = _arrange_as_planes(patches)
    is_present = ~jnp.isnan(patches)
    values = jnp.nan_to_num(patches)
    coverage = is_present.mean((-2, -1), dtype=values.dtype)
    roughness, distinct_fraction = _measure_roughness(patches)
    frame = _compute_frame_statistics(values, is_present, roughness, distinct_fraction, coverage)

    def expand(array: Array) -> Array:
        return array[..., None, None]

    def average_pixels(array: Array) -> Array:
        pixels = lax.collapse(jnp.where(is_present, array, 0), -2)
        total = contract(pixels, jnp.ones(PATCH_SIDE**2, array.dtype))
        return total * masked_reciprocal(PATCH_SIDE**2 * coverage, coverage > 0)

    frame_roughness = frame.roughness[..., None]
    precision = masked_reciprocal(roughness + _ROUGHNESS_FLOOR * frame_roughness, roughness > 0)
    medians = stencil.apply_median_filter(
        stencil.pad(patches, 2, 1), stencil.list_box_offsets([1, 1]), (PATCH_SIDE, PATCH_SIDE)
    )
    medians = cpu_fusion_barrier(jnp.nan_to_num(medians))
    residuals = (values - medians) * expand(precision)
    residuals = cpu_fusion_barrier(clamp(residuals, -_MAX_RESIDUAL, _MAX_RESIDUAL))

    # The detail is the patch with its outliers clipped and its mean removed.
    detail = (medians - expand(average_pixels(medians))) * expand(precision)
    detail = clamp(detail, -_MAX_DETAIL_MEDIAN, _MAX_DETAIL_MEDIAN)
    detail += clamp(residuals, -_MAX_DETAIL_RESIDUAL, _MAX_DETAIL_RESIDUAL)
    detail = jnp.where(is_present, detail, 0)
    detail = cpu_fusion_barrier(jnp.where(is_present, detail - expand(average_pixels(detail)), 0))
    skewness = average_pixels(detail**3) / (average_pixels(detail**2) + _VARIANCE_FLOOR) ** 1.5

    thresholds = np.array(_TAIL_THRESHOLDS, values.dtype).reshape(-1, 1, 1, 1, 1, 1)
    exceedance = 1 - 1 / (1 + (residuals[None] / thresholds) ** 4)
    tails, signed_tails = (
        compress_difference(_TAIL_GAIN * jax.vmap(average_pixels)(indicator)) / 2
        for indicator in (exceedance, exceedance * jnp.sign(residuals)[None])
    )
    frame_precision = masked_reciprocal(frame_roughness, frame_roughness > 0)
    low, high = (expand(bound[..., None]) for bound in (frame.low, frame.high))
    position = encode_range_position(values, low, high, expand(frame_precision))
    log_roughness = jnp.log(clamp(roughness * frame_precision, *_ROUGHNESS_RATIO_RANGE))

    even = [*tails, average_pixels(position.even), log_roughness, 2 * distinct_fraction, coverage]
    odd = [*signed_tails, average_pixels(position.odd), compress_difference(2 * skewness)]
    features = EvenOddFeatures(
        jnp.concatenate([jnp.stack(even, -1), _compute_spectral_features(detail)], axis=-1),
        jnp.stack(odd, -1),
    )
    slice_count = patches.shape[1] // channel_count
    if slice_count > 1:
        frame = frame._replace(slice_correlation=_estimate_slice_correlation(detail))
    statistics = PatchStatistics(frame, features, coverage**4)
    return jax.tree.map(lambda array: array[:, ::slice_count], statistics)


def _arrange_as_planes(patches: Array) -> Array:
    """Reshape `patches` of any dimension to (frames, channels * slices, patches, side, side)."""
    frame_count, channel_count, patch_count = patches.shape[:3]
    if patches.ndim == 4:  # a series is a plane of one row
        pad_widths = [(0, 0)] * 3 + [(0, PATCH_SIDE - 1), (0, 0)]
        patches = jnp.pad(patches[..., None, :], pad_widths, constant_values=np.nan)
    patches = patches.reshape(frame_count, channel_count, patch_count, -1, PATCH_SIDE, PATCH_SIDE)
    return cpu_fusion_barrier(lax.collapse(jnp.moveaxis(patches, 3, 2), 1, 3))


def _measure_roughness(patches: Array) -> tuple[Array, Array]:
    """Return the median size of each patch's nonzero neighbor differences, and their fraction."""
    values = jnp.nan_to_num(patches)
    is_present = ~jnp.isnan(patches)

    def select_pair_member(array: Array, member: int) -> Array:
        """Return member 0 or 1 of all horizontal and vertical pairs, along a new first axis."""
        span = slice(member, member + PATCH_SIDE - 1)
        views = array[..., span], array[..., span, :]
        parts = [view.reshape(*view.shape[:-2], -1) for view in views]
        return jnp.moveaxis(jnp.concatenate(parts, axis=-1), -1, 0)

    differences = cpu_fusion_barrier(select_pair_member(values, 1) - select_pair_member(values, 0))
    is_valid = select_pair_member(is_present, 1) & select_pair_member(is_present, 0)
    is_distinct = is_valid & (jnp.abs(differences) > _MIN_DIFFERENCE)
    weights = cpu_fusion_barrier(is_distinct.astype(differences.dtype))
    valid_count = is_valid.sum(axis=0, dtype=differences.dtype)
    return _estimate_mad(differences, weights), weights.sum(axis=0) / jnp.maximum(valid_count, 1)


def _estimate_mad(values: Array, weights: Array) -> Array:
    """Return the weighted median of ``|values|`` along the first axis, or 0 if `weights` are 0."""
    return jnp.where(weights.sum(axis=0) > 0, jnp.exp(estimate_log_mad(values, weights)), 0)


def _compute_frame_statistics(
    values: Array, is_present: Array, roughness: Array, distinct_fraction: Array, coverage: Array
) -> FrameStatistics:
    """Pool the patches' `values` (frames, planes, patches, side, side) over each plane.

    `roughness` and `distinct_fraction` are from `_measure_roughness`. `coverage` is the fraction of
    each patch that `is_present`. The slice correlation is left at 1.
    """
    weights = distinct_fraction * coverage
    frame_roughness = _estimate_mad(jnp.moveaxis(roughness, -1, 0), jnp.moveaxis(weights, -1, 0))
    fraction = jnp.sum(weights, axis=-1) / (jnp.sum(coverage, axis=-1) + TINY)
    extremes = jnp.where(is_present[None], jnp.stack([-values, values]), -HUGE).max(axis=(-2, -1))
    compute_medians = jnp.vectorize(
        lambda row, row_weights: compute_weighted_quantiles(row, row_weights, [0.5])[0],
        signature="(n),(n)->()",
    )
    negated_low, high = compute_medians(extremes, jnp.stack([coverage > 0] * 2))
    return FrameStatistics(
        roughness=frame_roughness,
        scale_floor=_SCALE_FLOOR_GAIN * fraction * (1 - fraction) * frame_roughness,
        low=-negated_low,
        high=high,
        slice_correlation=jnp.ones_like(high),
    )


def _estimate_slice_correlation(detail: Array) -> Array:
    """Return the correlation of the low frequencies of `detail` in each pair of adjacent planes.

    The noise power, taken from the highest frequencies, is subtracted. The result has shape
    (frames, planes).
    """

    def average(array: Array, frequencies: np.ndarray) -> Array:
        return array[..., frequencies].mean(axis=(-2, -1))

    first = _compute_dct(detail[:, ::2])
    second = _compute_dct(detail[:, 1::2])
    powers = (first**2 + second**2) / 2
    noise_power = average(powers, _NOISE_FREQUENCIES)
    covariance = average(first * second, _SIGNAL_FREQUENCIES)
    signal_power = clamp(average(powers, _SIGNAL_FREQUENCIES) - noise_power, 0)
    detection_limit = noise_power / 2 + SMALL  # a weaker signal cannot be told from the noise
    correlation = (covariance + detection_limit) / (signal_power + detection_limit)
    return lax.stop_gradient(correlation).repeat(2, axis=1)


def _compute_dct(patches: Array) -> Array:
    """Return the orthonormal 2-D DCT-II of `patches` (..., side, side), as (..., side * side)."""
    indices = np.arange(PATCH_SIDE)
    cosines = np.cos(np.pi / PATCH_SIDE * np.outer(indices + 0.5, indices))
    cosines = (cosines / np.linalg.norm(cosines, axis=0)).astype(patches.dtype)
    spectrum = contract(contract(patches, cosines).swapaxes(-1, -2), cosines)
    return spectrum.reshape(*spectrum.shape[:-2], -1)


def _compute_spectral_features(detail: Array) -> Array:
    """Return 48 features of the spectrum of each patch of `detail`, along the last axis.

    They are the log power in 36 bands; and in 6 rings, the log spectral flatness and the log ratio
    of the power of the planes' mean to the plane's power.
    """
    frame_count, plane_count = detail.shape[:2]
    spectrum = _compute_dct(detail)
    mean_matrix = jnp.full((frame_count, plane_count, plane_count), 1 / plane_count, detail.dtype)
    mean_spectrum = mix_planes(mean_matrix, spectrum)

    def average_groups(array: Array, groups: np.ndarray) -> Array:
        is_member = groups[:, None] == np.arange(groups.max() + 1)
        return contract(array, (is_member / is_member.sum(axis=0)).astype(detail.dtype))

    power = spectrum**2 + _POWER_FLOOR
    common_power = mean_spectrum**2 + _POWER_FLOOR
    log_ring_power = jnp.log(average_groups(power, _RINGS))
    flatness = (average_groups(jnp.log(power), _RINGS) - log_ring_power) / 2
    coherence = jnp.log(average_groups(common_power, _RINGS)) - log_ring_power
    log_band_power = jnp.log(average_groups(power, _BANDS)) / 4
    return jnp.concatenate([log_band_power, flatness, coherence], axis=-1)
