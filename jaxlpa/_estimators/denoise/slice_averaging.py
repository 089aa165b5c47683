"""A window that is long across the slices of a volume, for what stays the same in many of them.

The mean of the inliers of 56 slices is denoised as an image with that much less noise. A soft
Lepski test accepts it where it agrees with each slice's estimate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._execution.arrays import Array, crop_to, pad_to, round_up_to_multiple
from ..._execution.guards import SMALL
from ..._execution.jit import call_jitted, jitted
from ..._execution.tiling import BLOCK_SIDE, get_padded_space, map_tiles
from ..._execution.xla import clamp, reciprocal, sum_rows
from ..._geometry import stencil
from . import tiling
from .model import Planes
from .patch_statistics import PatchStatistics
from .preprocessing import NetworkInputs
from .tiling import DenoiseResult

_SLICES_PER_BLOCK = 8
_WINDOW_RADIUS = 3  # blocks on either side of one in its window
_POOLING_RADIUS = 4  # of the test. It stays within one slice, so that a flash stands out
_HALF_WEIGHT_BIAS = 1.5  # the mean squared bias, in standard errors, that halves the wide weight
_MAX_BIAS = 1e3  # in standard errors


def get_halo() -> list[int]:
    """Return how much farther than `tiling.denoise_planes` the result looks along each axis."""
    plane_halo = (width + _POOLING_RADIUS for width in tiling.get_halo(2))
    return [_SLICES_PER_BLOCK * (_WINDOW_RADIUS + 2), *plane_halo]


def average_slices(inputs: NetworkInputs, narrow: DenoiseResult) -> DenoiseResult:
    """Improve the estimate `narrow` of volumes, of shape (frames, 1, slices, height, width)."""
    depth = narrow.value.shape[2]
    means, mean_estimate = _call_on_planes(_average_windows, (inputs.planes, narrow))
    block_shape = mean_estimate.shape
    images = Planes(*(array.reshape(-1, 1, *block_shape[3:]) for array in means))
    wide = tiling.denoise_planes(
        images, _adapt_statistics(inputs.statistics, block_shape[2], depth), inputs.conditioning
    )
    fields = [
        array.reshape(block_shape) for array in (wide.value, wide.predictions.stderr, mean_estimate)
    ]
    arrays = (
        narrow.value,
        narrow.predictions.stderr,
        *_call_on_planes(_interpolate_blocks, fields, depth),
    )
    value, stderr = map_tiles(_combine_estimates, arrays, (0, _POOLING_RADIUS, _POOLING_RADIUS))
    return DenoiseResult(value, narrow.predictions._replace(stderr=stderr))


def _call_on_planes(function: Callable[..., Any], volumes: Any, *arguments: Any) -> Any:
    """Call a `function` that treats each pixel by itself, on planes padded to a size bucket."""
    frame_count, _, depth, *plane = jax.tree.leaves(volumes)[0].shape
    padded_plane = get_padded_space((frame_count * depth, 1, *plane), BLOCK_SIDE[2], volumes)
    padded = jax.tree.map(lambda volume: pad_to(volume, padded_plane), volumes)
    return crop_to(call_jitted(function, padded, *arguments), tuple(plane))


def _average_windows(arrays: tuple[Planes, DenoiseResult]) -> tuple[Planes, Array]:
    """Return each block's window mean of the inliers with its noise scales, and of the estimate."""
    planes, (value, predictions) = arrays
    is_known = ~jnp.isnan(planes.values + value)
    inliers = value + predictions.inlier_weight * jnp.where(is_known, planes.values - value, 0)
    counts = _sum_windows(is_known.astype(value.dtype))
    root_counts = jnp.sqrt(jnp.maximum(counts, 1))

    def average(array: Array) -> Array:
        return _sum_windows(jnp.where(is_known, array, 0)) / root_counts**2

    scales = (jnp.where(counts > 0, average(scale), 1) / root_counts for scale in planes[1:])
    return Planes(jnp.where(counts > 0, average(inliers), np.nan), *scales), average(value)


def _sum_windows(volume: Array) -> Array:
    """Return the sum over the window of each block of slices."""
    frame_count, _, depth, *plane = volume.shape
    volume = pad_to(volume, (round_up_to_multiple(depth, _SLICES_PER_BLOCK), *plane))
    sums = sum_rows(
        jnp.unstack(volume.reshape(frame_count, 1, -1, _SLICES_PER_BLOCK, *plane), axis=3)
    )
    padded = jnp.pad(sums, [(0, 0), (0, 0), (_WINDOW_RADIUS, _WINDOW_RADIUS), (0, 0), (0, 0)])
    return sum_rows([padded[:, :, k : k + sums.shape[2]] for k in range(2 * _WINDOW_RADIUS + 1)])


@jitted
def _adapt_statistics(statistics: PatchStatistics, block_count: int, depth: int) -> PatchStatistics:
    """Return the statistics of each block's mean image, whose roughness is lower."""
    statistics = jax.tree.map(lambda array: array.repeat(block_count, axis=0), statistics)
    window_length = min(depth, _SLICES_PER_BLOCK * (2 * _WINDOW_RADIUS + 1))
    roughness = statistics.frame.roughness / window_length**0.5
    return statistics._replace(frame=statistics.frame._replace(roughness=roughness))


def _interpolate_blocks(fields: list[Array], depth: int) -> list[Array]:
    """Interpolate each of `fields` linearly from the centers of the blocks to `depth` slices."""
    positions = np.clip(
        (np.arange(depth) + 0.5) / _SLICES_PER_BLOCK - 0.5, 0, fields[0].shape[2] - 1
    )
    fractions = (positions % 1).astype(fields[0].dtype).reshape(1, 1, -1, 1, 1)
    before = np.floor(positions).astype(int)
    after = np.ceil(positions).astype(int)
    return [
        field[:, :, before] + (field[:, :, after] - field[:, :, before]) * fractions
        for field in fields
    ]


def _combine_estimates(arrays: tuple[Array, ...]) -> tuple[Array, Array]:
    """Return the value and standard error of a weighted mean of the narrow and the wide estimate.

    The bias of the wide one is how far a slice's narrow estimate lies from their window mean.
    """
    narrow, narrow_stderr, wide, wide_stderr, mean_narrow = arrays
    is_known = ~jnp.isnan(narrow + narrow_stderr + wide)
    difference, bias = (jnp.where(is_known, other - narrow, 0) for other in (wide, mean_narrow))
    bias = clamp(bias * reciprocal(jnp.where(is_known, narrow_stderr, 1)), -_MAX_BIAS, _MAX_BIAS)
    sums = jnp.stack([bias**2, is_known])
    for _ in range(_POOLING_RADIUS):
        sums = stencil.blur(sums, 2, 1 / 3)
    squared_bias = sums[0] * reciprocal(sums[1] + SMALL)
    narrow, narrow_stderr, difference, wide_stderr, is_known = (
        stencil.crop(array, squared_bias.shape[-2:])
        for array in (narrow, narrow_stderr, difference, wide_stderr, is_known)
    )
    weight = is_known * reciprocal(1 + (squared_bias / _HALF_WEIGHT_BIAS) ** 4)
    stderr = jnp.hypot((1 - weight) * narrow_stderr, weight * jnp.nan_to_num(wide_stderr))
    return narrow + weight * difference, stderr
