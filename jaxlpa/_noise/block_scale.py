"""The noise of a grid: its local scale, and how heavy its tails are.

A sample's residual from the median of its neighbors is noise plus texture. The median absolute
residual (MAD) is measured in blocks of 64 samples. In pure noise it is the same when the neighbors
are twice as far away, while texture increases it, so blocks with such an increase are downweighted.
"""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.contrasts import Contrast
from .._core.linalg import append_broadcast_axes, masked_reciprocal
from .._core.quantiles import compute_influence_terms, compute_variance_factor, estimate_log_mad
from .._execution.arrays import Array, Number, ceil_div, crop_to, pad_to
from .._execution.guards import HUGE, MAX_NORMALIZED, TINY
from .._execution.jit import call_jitted, jitted
from .._execution.tiling import BLOCK_SIDE, get_padded_space, map_tiles
from .._execution.xla import clamp, contract, cpu_fusion_barrier, reciprocal, with_elementwise_jvp
from .._geometry import stencil
from .quantization import MIN_SCALE_IN_STEPS

SCALE_FLOOR = 1e-6
"""Relative to the magnitude of the data. A smaller scale is rounding error."""

_NEIGHBOR_RADIUS = {1: 3.0, 2: 1.5, 3: 1.0}  # by dimension; it holds 6, 8 and 6 other samples
_GAUSSIAN_MAD = 0.6745
_MAX_RESIDUAL = 1e4  # in scales; its sixth power is finite
_LOG_NOISE_MARGIN = 2  # a block has noise if its log MAD exceeds its log floor by this
_SHOULDER_START = 2  # in scales
_TAIL_START = 6
_GAUSSIAN_SHOULDER_FRACTION = 0.075  # `BlockStatistics.shoulder_fraction` in Gaussian noise
_REFERENCE_TAIL_FRACTION = 0.005  # the tail heaviness is log1p(tail fraction / this)
_TEXTURE_BLUR_WEIGHT = 0.2  # of each adjacent block
_MIN_BLOCK_WEIGHT = 1e-3  # keeps an estimate where all blocks are textured
_LEVEL_KNOT_COUNT = 4
_MIN_KNOT_WEIGHT = 1e-3  # keeps an estimate at a level that no block has
# How far the frame's log MAD may shift a local one. Texture only ever increases a MAD.
_LOG_SHIFT_RANGE = (-math.log(2.0), math.log(1.1))
# The fraction of nonzero residuals in sparse data. The minimum is more than outliers make up.
_MIN_SPARSE_FRACTION = 0.02
_MAX_SPARSE_FRACTION = 0.6


class Calibration(NamedTuple):
    """The constants that experiments/training/calibrate_noise.py derives."""

    gaussian_mad: Number
    """The MAD of the residuals under standard Gaussian noise."""
    shoulder_gain: Number
    """Broad shoulders add more to the error of the neighbors' median; this removes that bias."""
    texture_penalty: Number = 20.0
    """A block's weight is ``exp(-texture_penalty * increase of the log MAD with distance)``."""
    frame_weight: Number = 0.3
    """The weight of the frame's scale beside the blocks around a sample, which have up to 1."""


CALIBRATION = {1: Calibration(0.73, 3.42), 2: Calibration(0.713, 2.54), 3: Calibration(0.726, 3.55)}


class GridNoise(NamedTuple):
    """The noise of normalized values of shape (frames, channels, *space)."""

    scale: Array
    """At each sample; never zero."""
    stderr_factor: Array | None
    """(frames, channels): the root of the variance factor V of the contrast, if one was given."""
    tail_heaviness: Array
    """(frames, channels): how common residuals over 6 scales are.

    It is logarithmic: near zero for Gaussian noise, and 2.6 for Cauchy noise.
    """


class BlockNoise(NamedTuple):
    """The noise of each block. `stderr_factor` and `tail_heaviness` are as in `GridNoise`."""

    scale: Array
    scale_floor: Array
    stderr_factor: Array | None
    tail_heaviness: Array
    sparse_scale: Array
    """The geometric mean of the nonzero absolute residuals, where many are zero and many are not,
    as in sparse counts and in clean text. Elsewhere it is zero."""

    def select_blocks(self, index: tuple) -> BlockNoise:
        """Apply `index` to the fields that have one value for each block."""
        return self._replace(
            scale=self.scale[index],
            scale_floor=self.scale_floor[index],
            sparse_scale=self.sparse_scale[index],
        )


class BlockStatistics(NamedTuple):
    """Summaries of shape (frames, channels, *blocks)."""

    near_log_mad: Array
    """Of the residuals from the median of the nearest neighbors."""
    far_log_mad: Array
    """The same with neighbors twice as far away."""
    valid_fraction: Array
    level: Array
    """The mean of the neighbors' medians."""
    scale_floor: Array
    nonzero_fraction: Array
    """Of the residuals."""
    nonzero_log_moment: Array
    """That fraction times the mean logarithm of the nonzero absolute residuals."""
    shoulder_fraction: Array
    """Of the residuals from `_SHOULDER_START` to `_TAIL_START` scales."""
    tail_fraction: Array
    """Of the larger residuals."""
    influence_moments: tuple[Array, ...]
    """The means of psi^2 and psi', if a contrast was given."""


def list_neighbor_offsets(dimension: int) -> np.ndarray:
    """Return the zero offset, followed by those of a sample's 6 or 8 nearest neighbors."""
    return stencil.list_disk_offsets(_NEIGHBOR_RADIUS[dimension], dimension)


def measure_noise(
    values: Array,
    given_scale: Array | None,
    contrast: Contrast | None = None,
    quantization_steps: Array | None = None,
) -> GridNoise:
    """Measure the noise of normalized `values`. A `given_scale` replaces the estimated one.

    `quantization_steps`, one per frame, bound the scale from below where the residuals are sparse.
    """
    noise = pool_block_scales(compute_block_statistics(values, given_scale, contrast))
    if quantization_steps is not None:
        noise = _raise_quantized_scale(noise, quantization_steps)
    scale = interpolate_scale(noise, given_scale, values.shape[2:])
    return GridNoise(scale, noise.stderr_factor, noise.tail_heaviness)


@jitted
def _raise_quantized_scale(noise: BlockNoise, steps: Array) -> BlockNoise:
    """Return `noise` with a scale of at least a fraction of its frame's step, in sparse blocks."""
    sizes = jnp.minimum(noise.sparse_scale, append_broadcast_axes(steps, noise.scale))
    return noise._replace(scale=jnp.maximum(noise.scale, MIN_SCALE_IN_STEPS * sizes))


def compute_block_statistics(
    values: Array, given_scale: Array | None = None, contrast: Contrast | None = None
) -> BlockStatistics:
    """Summarize each block of `values`: the first step of `measure_noise`, which is local.

    `given_scale` standardizes the residuals for the influence moments of `contrast`.
    """
    dimension = values.ndim - 2
    halo = [2 * int(_NEIGHBOR_RADIUS[dimension])] * dimension
    summarizer = _BlockSummarizer(contrast, CALIBRATION[dimension].gaussian_mad)
    arrays = (values, None if contrast is None else given_scale)
    return map_tiles(summarizer, arrays, halo, multiple=BLOCK_SIDE[dimension])


class _BlockSummarizer(eqx.Module):
    """Computes the `BlockStatistics` of a tile of values, with any given scale."""

    contrast: Contrast | None
    gaussian_mad: Number

    def __call__(self, arrays: tuple[Array, Array | None]) -> BlockStatistics:
        values, given_scale = arrays
        dimension = values.ndim - 2
        ring = list_neighbor_offsets(dimension)[1:]
        tile = stencil.get_inner_shape(values, dimension, 2 * int(ring.max()))

        def compute_block_medians(offsets: np.ndarray) -> Array:
            medians = cpu_fusion_barrier(stencil.apply_median_filter(values, offsets, tile))
            return cpu_fusion_barrier(_split_into_blocks(medians))

        center = cpu_fusion_barrier(_split_into_blocks(stencil.crop(values, tile)))
        level = compute_block_medians(ring)
        residuals = center - level
        far_residuals = center - compute_block_medians(2 * ring)
        is_valid = ~jnp.isnan(residuals)
        level = jnp.where(is_valid, level, 0)
        residuals = cpu_fusion_barrier(jnp.where(is_valid, residuals, 0))
        far_residuals = jnp.where(jnp.isnan(far_residuals), residuals, far_residuals)
        weights = cpu_fusion_barrier(is_valid.astype(residuals.dtype))
        ones = jnp.ones(len(weights), weights.dtype)
        valid_count = contract(ones, weights)

        def average(terms: Array) -> Array:
            return contract(ones, weights * terms) / jnp.maximum(valid_count, 1)

        near_log_mad, far_log_mad = estimate_log_mad(
            cpu_fusion_barrier(jnp.stack([residuals, cpu_fusion_barrier(far_residuals)], axis=1)),
            cpu_fusion_barrier(jnp.stack([weights, weights], axis=1)),
        )
        # In noise the floor follows the geometric mean, which a blob of huge outliers cannot raise.
        magnitudes = 1 + lax.stop_gradient(jnp.abs(level))
        log_floor = jnp.log(SCALE_FLOOR) + average(jnp.log(magnitudes))
        floor = jnp.where(
            near_log_mad > log_floor + _LOG_NOISE_MARGIN,
            jnp.exp(log_floor),
            SCALE_FLOOR * jnp.maximum(average(magnitudes), 1),
        )

        def standardize(mad: Array) -> Array:
            # The MAD includes the error of the neighbors' median, so the division cancels that.
            precision = _GAUSSIAN_MAD / jnp.maximum(mad, floor[None])
            return clamp(residuals * precision, -_MAX_RESIDUAL, _MAX_RESIDUAL)

        standardized = standardize(jnp.exp(near_log_mad)[None])
        beyond_core = _compute_exceedance(standardized / _SHOULDER_START)
        in_tail = _compute_exceedance(standardized / _TAIL_START)
        if given_scale is not None:
            given_scale = jnp.nan_to_num(_split_into_blocks(stencil.crop(given_scale, tile)))
            standardized = standardize(given_scale * self.gaussian_mad)
        influence_terms = (
            () if self.contrast is None else compute_influence_terms(self.contrast, standardized)
        )
        sizes = lax.stop_gradient(clamp(jnp.abs(residuals), TINY, MAX_NORMALIZED))
        is_nonzero = cpu_fusion_barrier((sizes > floor[None]).astype(residuals.dtype))
        return BlockStatistics(
            near_log_mad=near_log_mad,
            far_log_mad=far_log_mad,
            valid_fraction=valid_count / len(weights),
            level=average(level),
            scale_floor=floor,
            nonzero_fraction=average(is_nonzero),
            nonzero_log_moment=average(is_nonzero * jnp.log(sizes)),
            shoulder_fraction=average(beyond_core - in_tail),
            tail_fraction=average(in_tail),
            influence_moments=tuple(map(average, influence_terms)),
        )


@with_elementwise_jvp
def _compute_exceedance(ratio: Array) -> Array:
    """Return ``1 - 1 / (1 + ratio^6)``, a smooth indicator of ``|ratio| > 1``."""
    return 1 - 1 / (1 + ratio**6)


def _split_into_blocks(array: Array) -> Array:
    """Rearrange (frames, channels, *space) as (samples in a block, frames, channels, *blocks)."""
    side = BLOCK_SIDE[array.ndim - 2]
    block_counts = [length // side for length in array.shape[2:]]
    split_space = [length for count in block_counts for length in (count, side)]
    array = array.reshape(*array.shape[:2], *split_space)
    block_axes = range(2, array.ndim, 2)
    sample_axes = range(3, array.ndim, 2)
    transposed = array.transpose(*sample_axes, 0, 1, *block_axes)
    return transposed.reshape(-1, *array.shape[:2], *block_counts)


def pool_block_scales(blocks: BlockStatistics) -> BlockNoise:
    """Estimate each block's noise from all `blocks` of its frame: step two of `measure_noise`."""
    counts = _count_padded_blocks(blocks.level)
    # The padding has no weight, and the same texture as the border.
    padded = jax.tree.map(lambda array: pad_to(array, counts), blocks)._replace(
        near_log_mad=pad_to(blocks.near_log_mad, counts, mode="edge"),
        far_log_mad=pad_to(blocks.far_log_mad, counts, mode="edge"),
        scale_floor=pad_to(blocks.scale_floor, counts, mode="edge"),
    )
    noise = call_jitted(_estimate_block_noise, padded, CALIBRATION[len(counts)])
    scale, sparse_scale = crop_to((noise.scale, noise.sparse_scale), blocks.level.shape[2:])
    return noise._replace(scale=scale, scale_floor=blocks.scale_floor, sparse_scale=sparse_scale)


def _count_padded_blocks(blocks: Array, *others: object) -> tuple[int, ...]:
    """Return the number of `blocks` along each axis of their size bucket."""
    return get_padded_space(blocks.shape, 1, blocks, others)


def _estimate_block_noise(blocks: BlockStatistics, calibration: Calibration) -> BlockNoise:
    """Pool the MADs of `blocks`, downweighting texture, and convert them to Gaussian scales."""
    has_noise = blocks.near_log_mad > jnp.log(blocks.scale_floor)
    weights = _compute_block_weights(blocks, has_noise, calibration.texture_penalty)
    moments = blocks.shoulder_fraction, blocks.tail_fraction, *blocks.influence_moments
    terms = weights[None] * jnp.stack([jnp.ones_like(weights), *moments])
    sums = jnp.sum(terms, tuple(range(3, terms.ndim)), keepdims=True)
    frame_means = sums[1:] * masked_reciprocal(sums[:1], sums[:1] > 0)
    shoulder_fraction, tail_fraction, *influence_moments = frame_means

    log_mads = jnp.where(has_noise, blocks.near_log_mad, 0)
    frame_log_mads = _estimate_log_mad_by_level(log_mads, weights, blocks.level)
    mad = _shrink_local_mad(log_mads, weights, frame_log_mads, calibration.frame_weight)
    excess_shoulder = jnp.maximum(shoulder_fraction - _GAUSSIAN_SHOULDER_FRACTION, 0)
    inflation = 1 + calibration.shoulder_gain * excess_shoulder

    frame_shape = weights.shape[:2]
    stderr_factor = None
    if influence_moments:
        stderr_factor = jnp.sqrt(compute_variance_factor(*influence_moments)).reshape(frame_shape)
    return BlockNoise(
        scale=jnp.maximum(mad / (calibration.gaussian_mad * inflation), blocks.scale_floor),
        scale_floor=blocks.scale_floor,
        stderr_factor=stderr_factor,
        tail_heaviness=jnp.log1p(tail_fraction / _REFERENCE_TAIL_FRACTION).reshape(frame_shape),
        sparse_scale=lax.stop_gradient(_estimate_sparse_scale(blocks)),
    )


def _compute_block_weights(
    blocks: BlockStatistics, has_noise: Array, texture_penalty: Number
) -> Array:
    """Return each block's weight: 0 unless it `has_noise`, and low if its far MAD is larger."""
    dimension = blocks.level.ndim - 2
    increase = clamp(jnp.where(has_noise, blocks.far_log_mad - blocks.near_log_mad, 0), -1, 1)
    padded = stencil.pad(increase, dimension, 1, "edge")
    texture = clamp(stencil.blur(padded, dimension, _TEXTURE_BLUR_WEIGHT), 0)
    flatness = jnp.exp(-texture_penalty * texture) + _MIN_BLOCK_WEIGHT
    return jnp.where(has_noise, flatness * blocks.valid_fraction, 0)


def _estimate_log_mad_by_level(log_mads: Array, weights: Array, levels: Array) -> Array:
    """Return for each block the weighted median of `log_mads` over the blocks of a similar level.

    It is interpolated between knots that span the frame's `levels`, so that signal-dependent noise,
    such as that of counts, is not compared across levels.
    """
    shape = levels.shape
    log_mads, weights, levels = (
        jnp.moveaxis(array.reshape(*shape[:2], -1), 2, 0) for array in (log_mads, weights, levels)
    )
    low = jnp.min(jnp.where(weights > 0, levels, HUGE), axis=0, keepdims=True)
    high = jnp.max(jnp.where(weights > 0, levels, -HUGE), axis=0, keepdims=True)
    fraction = clamp((levels - low) * reciprocal(clamp(high - low, SCALE_FLOOR)), 0, 1)
    position = fraction * (_LEVEL_KNOT_COUNT - 1)
    knots = jnp.arange(_LEVEL_KNOT_COUNT, dtype=levels.dtype).reshape(1, -1, 1, 1)
    knot_weights = cpu_fusion_barrier(clamp(1 - jnp.abs(position[:, None] - knots), 0))
    mads = jnp.broadcast_to(jnp.exp(log_mads)[:, None], knot_weights.shape)
    knot_log_mads = estimate_log_mad(mads, weights[:, None] * (knot_weights + _MIN_KNOT_WEIGHT))
    interpolated = jnp.sum(knot_weights * knot_log_mads[None], axis=1)
    return jnp.moveaxis(interpolated, 0, 2).reshape(shape)


def _shrink_local_mad(
    log_mads: Array, weights: Array, frame_log_mads: Array, frame_weight: Number
) -> Array:
    """Return the exponential of the local mean of `log_mads`, shrunk toward `frame_log_mads`.

    The shrinkage is ``frame_weight / (frame_weight + local weight)``, so it acts in texture. The
    result is 0 where all nearby `weights` are.
    """
    terms = jnp.stack([weights * log_mads, weights])
    total, weight = _blur_blocks(terms, log_mads.ndim - 2)
    local_mean = total * masked_reciprocal(weight, weight > 0)
    shrinkage = frame_weight * reciprocal(frame_weight + weight)
    shift = clamp(frame_log_mads - local_mean, *_LOG_SHIFT_RANGE)
    return jnp.where(weight > 0, jnp.exp(local_mean + shrinkage * shift), 0)


def _estimate_sparse_scale(blocks: BlockStatistics) -> Array:
    """Return `BlockNoise.sparse_scale`, pooled over the nearby `blocks` with many zeros."""
    fraction = blocks.nonzero_fraction
    has_many_zeros = fraction < _MAX_SPARSE_FRACTION
    terms = jnp.stack([jnp.ones_like(fraction), fraction, blocks.nonzero_log_moment])
    weights = blocks.valid_fraction * has_many_zeros
    weight_sum, nonzero_sum, log_sum = _blur_blocks(terms * weights[None], fraction.ndim - 2)
    is_sparse = has_many_zeros & (nonzero_sum > _MIN_SPARSE_FRACTION * weight_sum)
    return jnp.where(is_sparse, jnp.exp(log_sum * masked_reciprocal(nonzero_sum, is_sparse)), 0)


def _blur_blocks(blocks: Array, dimension: int) -> Array:
    """Blur the last `dimension` axes of `blocks` with radius 2, and zeros beyond the border."""
    padded = stencil.pad(blocks, dimension, 2, "constant")
    return stencil.blur(stencil.blur(padded, dimension, 1 / 3), dimension)


def interpolate_scale(
    noise: BlockNoise,
    given_scale: Array | None,
    space: tuple[int, ...],
    includes_sparse_scale: bool = False,
) -> Array:
    """Return the scale at each sample of `space`: the last step of `measure_noise`.

    A `given_scale` is raised to the floor of `noise`. An estimated one is raised to
    `noise.sparse_scale` if `includes_sparse_scale` is true.
    """
    if given_scale is not None:
        lower_bounds = [noise.scale_floor]
    elif includes_sparse_scale:
        lower_bounds = [noise.scale, noise.sparse_scale]
    else:
        lower_bounds = [noise.scale]
    counts = _count_padded_blocks(noise.scale, given_scale)
    lower_bounds = [pad_to(blocks, counts, mode="edge") for blocks in lower_bounds]
    if given_scale is not None:
        given_scale = pad_to(given_scale, tuple(BLOCK_SIDE[len(space)] * count for count in counts))
    return crop_to(_interpolate_maximum(lower_bounds, given_scale), space)


@jitted
def _interpolate_maximum(blocks: list[Array], samples: Array | None) -> Array:
    """Return the maximum of the interpolated `blocks` and of any `samples`, in which NaN is 0."""
    terms = list(map(_interpolate_blocks, blocks))
    if samples is not None:
        terms.append(jnp.nan_to_num(samples))
    return functools.reduce(jnp.maximum, terms)


def _interpolate_blocks(blocks: Array) -> Array:
    """Expand one value per block to one per sample, linearly between the blocks' centers."""
    side = BLOCK_SIDE[blocks.ndim - 2]
    for axis in reversed(range(2, blocks.ndim)):
        block_count = blocks.shape[axis]
        widths = [(int(other == axis),) * 2 for other in range(blocks.ndim)]
        padded = jnp.expand_dims(jnp.pad(cpu_fusion_barrier(blocks), widths, mode="edge"), axis + 1)
        before, center, after = stencil.slice_neighbors(padded, axis)
        offsets = ((np.arange(side) + 0.5) / side - 0.5).astype(blocks.dtype)
        offsets = offsets.reshape([1] * (axis + 1) + [-1] + [1] * (blocks.ndim - axis - 1))
        samples = center + np.abs(offsets) * (jnp.where(offsets < 0, before, after) - center)
        blocks = samples.reshape(
            *blocks.shape[:axis], block_count * side, *blocks.shape[axis + 1 :]
        )
    return blocks


def compute_local_sums(values: Array) -> Array:
    """Return weighted sums of `values` over the blocks up to three away from each sample's."""
    space = values.shape[2:]
    side = BLOCK_SIDE[len(space)]
    padded = pad_to(values, get_padded_space(values.shape, side, values))
    block_counts = np.array([ceil_div(length, side) for length in space], np.int32)
    return crop_to(_sum_locally(padded, block_counts), space)


@jitted
def _sum_locally(values: Array, block_counts: Array) -> Array:
    """Return `compute_local_sums` of `values` that are padded beyond their `block_counts`."""
    sums = _blur_blocks(_split_into_blocks(values).sum(axis=0), values.ndim - 2)
    for axis, count in enumerate(block_counts, start=2):  # the padding repeats the last block
        sums = jnp.take(sums, jnp.minimum(jnp.arange(sums.shape[axis]), count - 1), axis=axis)
    return _interpolate_blocks(sums)
