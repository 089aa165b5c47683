"""Small neighborhood operations over the last `dimension` axes of an array.

The filters do not pad: the result is smaller by the filter's radius on every side.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.quantiles import (
    MAX_SORTING_NETWORK_SIZE,
    compute_quantile_brackets,
    compute_quantile_of_rows,
)
from .._execution.arrays import Array, ceil_div, pad_to
from .._execution.xla import cpu_fusion_barrier, save_for_gradient


def list_box_offsets(radii: Sequence[int]) -> np.ndarray:
    """List the integer offsets of a box with one of `radii` per axis, as (taps, dimension)."""
    ranges = (range(-radius, radius + 1) for radius in radii)
    return np.array(list(itertools.product(*ranges)), np.int32)


def list_disk_offsets(radius: float, dimension: int) -> np.ndarray:
    """List the integer offsets no longer than `radius`, shortest first, as (taps, dimension)."""
    offsets = list_box_offsets([int(radius)] * dimension)
    lengths = np.linalg.norm(offsets, axis=1)
    return offsets[np.argsort(lengths, kind="stable")[: np.sum(lengths <= radius)]]


_MAX_RING_TAPS = 24
_RING_THICKNESS = 0.99  # in samples; excludes the next integer radius
_RING_THICKNESS_1D = 2  # gives three taps on each side


@functools.cache
def list_ring_offsets(radius: int, dimension: int) -> np.ndarray:
    """List up to 24 offsets of length `radius` or slightly more, by farthest-point sampling.

    From any sample of a blob that is `radius` wide, they all lie outside the blob.
    """
    thickness = _RING_THICKNESS_1D if dimension == 1 else _RING_THICKNESS
    offsets = list_disk_offsets(radius + thickness, dimension)
    offsets = offsets[np.linalg.norm(offsets, axis=1) >= radius]
    selected = [0]
    while len(selected) < min(len(offsets), _MAX_RING_TAPS):
        distances = np.linalg.norm(offsets[:, None] - offsets[selected][None], axis=2)
        selected.append(int(np.argmax(distances.min(axis=1))))
    return offsets[selected]


def pad(array: Array, dimension: int, width: int, mode: str = "missing") -> Array:
    """Pad both ends of the last `dimension` axes by `width`, with NaN or by a `jnp.pad` `mode`."""
    pad_widths = [(0, 0)] * (array.ndim - dimension) + [(width, width)] * dimension
    if mode == "missing":
        return jnp.pad(array, pad_widths, constant_values=jnp.nan)
    return jnp.pad(array, pad_widths, mode=mode)


def pad_axes_without_halo(
    array: Array, has_halo: Sequence[bool], width: int, value: float
) -> Array:
    """Pad with `width` copies of `value` both ends of each last axis whose `has_halo` is false."""
    leading_widths = [(0, 0)] * (array.ndim - len(has_halo))
    pad_widths = [(0, 0) if axis_has_halo else (width, width) for axis_has_halo in has_halo]
    return jnp.pad(array, leading_widths + pad_widths, constant_values=value)


def crop(
    array: Array, shape: Sequence[int], offset: Sequence[int] | np.ndarray | None = None
) -> Array:
    """Crop the last axes of `array` to `shape`, around their center moved by `offset`."""
    if offset is None:
        offset = [0] * len(shape)
    slices = []
    for length, size, shift in zip(array.shape[-len(shape) :], shape, offset, strict=False):
        start = (length - size) // 2 + shift
        slices.append(slice(start, start + size))
    return array[..., *slices]


def crop_or_pad(array: Array, shape: Sequence[int]) -> Array:
    """Crop or zero-pad the last axes of `array` to `shape`, around their center."""
    lengths = array.shape[-len(shape) :]
    margins = [max(size - length, 0) // 2 for length, size in zip(lengths, shape, strict=True)]
    if any(margins):
        leading_widths = [(0, 0)] * (array.ndim - len(shape))
        array = jnp.pad(array, leading_widths + [(margin, margin) for margin in margins])
    return crop(array, shape)


def get_inner_shape(array: Array, has_halo: int | Sequence[bool], halo: int) -> tuple[int, ...]:
    """Return the shape of the last axes without `halo` samples at both ends.

    `has_halo` has a flag for each of those axes, or is their number if all have a halo.
    """
    if isinstance(has_halo, int):
        has_halo = [True] * has_halo
    axes = zip(array.shape[-len(has_halo) :], has_halo, strict=True)
    return tuple(length - 2 * halo * axis_has_halo for length, axis_has_halo in axes)


def stack_shifted(array: Array, offsets: np.ndarray, shape: Sequence[int]) -> Array:
    """Stack the central crops of `shape`, moved by each of `offsets`, along a new first axis."""
    corners = offsets + (np.array(array.shape[-len(shape) :]) - shape) // 2
    return _gather_blocks(cpu_fusion_barrier(array), corners, shape)


def _gather_blocks(array: Array, corners: np.ndarray, shape: Sequence[int]) -> Array:
    """Stack the blocks of `shape` whose start indices on the last axes are the `corners`."""
    leading_shape = array.shape[: -len(shape)]
    dimension_numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(1, array.ndim + 1)),
        collapsed_slice_dims=(),
        start_index_map=tuple(range(len(leading_shape), array.ndim)),
    )
    corners = corners.astype(np.int32)
    slice_sizes = (*leading_shape, *shape)
    return lax.gather(array, corners, dimension_numbers, slice_sizes, mode="promise_in_bounds")


class StridedStencil(NamedTuple):
    """The taps at `offsets` from every `stride`-th sample of an array, beginning at `origin`."""

    offsets: tuple[tuple[int, ...], ...]
    origin: tuple[int, ...]
    shape: tuple[int, ...]
    """The number of window centers along each axis."""
    stride: int

    def split_phases(self, array: Array) -> Array:
        """Return the polyphase layout of `array`, in which each tap is one contiguous block.

        The ``stride**dimension`` subsampled grids are concatenated along the first spatial axis.
        """
        dimension = len(self.shape)
        leading_shape = array.shape[:-dimension]
        cell_counts = [ceil_div(length, self.stride) for length in array.shape[-dimension:]]
        array = pad_to(array, tuple(count * self.stride for count in cell_counts))
        split_shape = [size for count in cell_counts for size in (count, self.stride)]
        array = array.reshape(*leading_shape, *split_shape)
        cell_axes = range(len(leading_shape), array.ndim, 2)
        phase_axes = range(len(leading_shape) + 1, array.ndim, 2)
        array = array.transpose(*range(len(leading_shape)), *phase_axes, *cell_axes)
        return cpu_fusion_barrier(array.reshape(*leading_shape, -1, *cell_counts[1:]))

    def _find_corners(self, polyphase: Array) -> np.ndarray:
        """Return the index in `polyphase` at which each tap's block begins, (taps, dimension)."""
        dimension = len(self.shape)
        corners, phases = np.divmod(np.add(self.offsets, self.origin), self.stride)
        rows_per_phase = polyphase.shape[-dimension] // self.stride**dimension
        corners[:, 0] += rows_per_phase * np.ravel_multi_index(phases.T, (self.stride,) * dimension)
        return corners

    def gather_taps(self, polyphase: Array) -> Array:
        """Materialize the windows of a result of `split_phases`, as (taps, centers)."""
        corners = self._find_corners(polyphase)
        return _gather_blocks(polyphase, corners, self.shape).reshape(len(corners), -1)

    def slice_taps(self, polyphase: Array) -> list[Array]:
        """Return the rows of `gather_taps` as separate slices, each in the shape of the grid."""
        taps = []
        for corner in self._find_corners(polyphase).tolist():
            axes = zip(corner, self.shape, strict=True)
            taps.append(polyphase[..., *(slice(start, start + size) for start, size in axes)])
        return taps


def blur(array: Array, dimension: int, side_weight: float = 0.25) -> Array:
    """Filter the last `dimension` axes with ``[w, 1 - 2 w, w]``, where w is `side_weight`."""
    for axis in range(array.ndim - dimension, array.ndim):
        array = _blur_axis(array, side_weight, axis)
    return array


def _apply_three_tap_filter(array: Array, side_weight: float, axis: int) -> Array:
    """Filter one `axis` with ``[w, 1 - 2 w, w]``, where w is `side_weight`."""
    left, center, right = slice_neighbors(array, axis)
    return side_weight * (left + right) + (1 - 2 * side_weight) * center


_blur_axis = jax.custom_jvp(_apply_three_tap_filter, nondiff_argnums=(1, 2))


@_blur_axis.defjvp
def _differentiate_blur(
    side_weight: float, axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Filter the tangent, with a barrier so that the cotangent is not recomputed for each tap."""
    blurred = _blur_axis(*primals, side_weight, axis)
    return blurred, cpu_fusion_barrier(_apply_three_tap_filter(*tangents, side_weight, axis))


def slice_neighbors(array: Array, axis: int, step: int = 1) -> list[Array]:
    """Return the slices ``array[i - step]``, ``array[i]`` and ``array[i + step]`` along `axis`."""
    length = array.shape[axis] - 2 * step
    return [lax.slice_in_dim(array, k * step, k * step + length, axis=axis) for k in range(3)]


def apply_max_filter(array: Array, axis: int, radius: int) -> Array:
    """Return the maximum over ``2 * radius + 1`` samples of `axis`. Each pass triples the width."""
    covered_radius = 0
    while step := min(2 * covered_radius + 1, radius - covered_radius):
        neighbors = slice_neighbors(array, axis, step)
        array = cpu_fusion_barrier(functools.reduce(jnp.maximum, neighbors))
        covered_radius += step
    return array


def apply_quantile_filter(
    array: Array, offsets: np.ndarray, shape: Sequence[int], fractions: Sequence[float]
) -> list[Array]:
    """Return a quantile filter over `offsets` for each of `fractions`, on the central `shape`.

    NaN is ignored unless all taps are NaN. A quantile between two values is their mean.
    """

    @jax.custom_jvp
    def compute_brackets(array: Array) -> list[Array]:
        array = jnp.where(jnp.isnan(array), jnp.inf, array)
        taps = [crop(array, shape, offset) for offset in offsets]
        return compute_quantile_brackets(taps, fractions)

    @compute_brackets.defjvp
    def _differentiate_brackets(
        primals: tuple[Array], tangents: tuple[Array]
    ) -> tuple[list[Array], list[Array]]:
        # An order statistic has the mean tangent of the taps that equal it, so the sorting network
        # is not differentiated.
        brackets = save_for_gradient(list(map(cpu_fusion_barrier, compute_brackets(*primals))))
        taps = stack_shifted(*primals, offsets, shape)
        tap_tangents = stack_shifted(*tangents, offsets, shape)
        masks = [(taps == bracket[None]).astype(bracket.dtype) for bracket in brackets]
        return brackets, [
            jnp.sum(mask * tap_tangents, axis=0) / jnp.maximum(mask.sum(0), 1) for mask in masks
        ]

    brackets = compute_brackets(array)
    return [(lower + upper) / 2 for lower, upper in itertools.batched(brackets, 2, strict=True)]


def apply_median_filter(array: Array, offsets: np.ndarray, shape: Sequence[int]) -> Array:
    """Return the median filter over `offsets` on the central `shape`, ignoring NaN."""
    if len(offsets) > MAX_SORTING_NETWORK_SIZE:
        return compute_quantile_of_rows(stack_shifted(array, offsets, shape))
    return apply_quantile_filter(array, offsets, shape, [0.5])[0]
