"""Run a function over a grid tile by tile, so that memory is bounded by the tile.

Arrays have shape (frames, channels, *space). A tile holds some frames and all the channels.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import devices
from .arrays import (
    Array,
    ceil_div,
    crop_to,
    get_array_namespace,
    pad_to,
    round_up_to_bucket,
    round_up_to_multiple,
)
from .batching import Batches, fold_vmap, map_batches
from .jit import call_jitted, jitted_unless_numpy
from .xla import cpu_fusion_barrier

BLOCK_SIDE = {1: 64, 2: 8, 3: 4}
"""The side of a block of 64 samples, by dimension. Size buckets hold whole blocks."""
_MIN_CUBE_BLOCKS, _MAX_CUBE_BLOCKS = 32, 2**14  # along a side, and in all
_SAMPLES_PER_TASK = 2**15  # enough to hide the cost of a call from Python
_COMMON_TILE_SIDE = 128
_FREE_PADDING_SAMPLES = 2**18  # so much padding costs far less than compiling another tile
_MAX_PADDING_RATIO = 1.3  # of the covered area to the data's
_MIN_FITTED_SAMPLES = 2**12  # smaller grids keep tiles whose sides are powers of two
_DEVICE_BATCH_DIVISOR = 4  # a tile fills this fraction of a device's batch
_MIN_LENGTH_PER_HALO = 3.6  # a shorter axis is cheaper to process whole
# The last axis counts as shorter than it is when a tile is halved, so it stays long for vector
# instructions. With a wide halo that matters less than the area of the halo.
_WIDE_HALO = 16
_LAST_AXIS_FACTORS = {False: 0.24, True: 0.9}
_LAST_AXIS_OFFSET = 0.8


def map_tiles(
    function: Callable[..., Any],
    arrays: Any,
    halo: Sequence[int],
    *,
    elements_per_sample: int = 8,
    cache_elements: int = 2**17,
    multiple: int | Sequence[int] = 1,
    max_whole_length: int | None = None,
    use_common_tile: bool = True,
    samples_per_task: int = _SAMPLES_PER_TASK,
) -> Any:
    """Apply the callable pytree `function` to each tile of the pytree `arrays`; join the results.

    A tile has `halo` more samples on every side, which are NaN beyond the border. The function
    returns arrays of shape (frames, any, *space), whose space is the tile's, or that divided by a
    factor of `multiple`. Arrays after the first may be coarser in that way too, or have shape
    (frames, any).

    Parameters
    ----------
    elements_per_sample, cache_elements
        How many numbers the function holds for each sample, and how many in all suit one core.
    max_whole_length
        If given, an axis up to this length, or short beside its halo, is passed whole and without
        a halo. The function's second argument then says which axes have one.
    use_common_tile
        Let planes of all sizes use one square tile, and so one program, where that wastes little.
    samples_per_task
        How many samples a thread takes at once. A cheap function needs more to amortize a call.
    """
    multiples = tuple(np.broadcast_to(multiple, len(halo)).tolist())
    planner = _TilePlanner(
        tuple(halo),
        elements_per_sample,
        cache_elements,
        multiples,
        max_whole_length,
        use_common_tile,
        samples_per_task,
    )
    if devices.is_tracing(function, arrays):
        return call_jitted(fold_vmap, planner, function, arrays)
    return planner(function, arrays)


@dataclasses.dataclass(frozen=True)
class _TilePlanner:
    """Chooses a `_Tiling` for the shape of the data, and maps a function over it."""

    halo: tuple[int, ...]
    elements_per_sample: int
    cache_elements: int
    multiples: tuple[int, ...]
    max_whole_length: int | None
    use_common_tile: bool
    samples_per_task: int

    def __call__(self, function: Callable[..., Any], arrays: Any) -> Any:
        frame_count, _, *space = jax.tree.leaves(arrays)[0].shape
        extent = frame_count, *space
        if devices.is_eager_on_cpu(function, arrays):
            tiling = self._plan_common_tile(extent)
            tiling = tiling or self._plan_fitted_tile(extent, self.cache_elements, False)
        else:
            device_elements = devices.get_batch_element_count() // _DEVICE_BATCH_DIVISOR
            max_elements = max(self.cache_elements, device_elements)
            is_exact = devices.is_tracing(function, arrays)
            tiling = self._plan_fitted_tile(extent, max_elements, is_exact)
        batches = Batches(
            _pad_to_tiles(tiling, extent, arrays),
            eqx.Partial(_load_tile, tiling),
            math.prod(tiling.counts),
            load_from_numpy=eqx.Partial(_load_numpy_tiles, tiling),
        )
        extra_arguments = () if self.max_whole_length is None else (tiling.has_halo,)
        tiles = map_batches(
            eqx.Partial(_apply_to_tile, function, extra_arguments),
            batches,
            batches_per_task=max(1, self.samples_per_task // math.prod(tiling.tile)),
        )
        return _join_tiles(tiling, extent, tiles)

    def _plan_common_tile(self, extent: tuple[int, ...]) -> _Tiling | None:
        """Return square tiles that do not depend on the size of a plane, unless they waste much."""
        if len(extent) != 3 or not self.use_common_tile:
            return None
        tile = 1, _COMMON_TILE_SIDE, _COMMON_TILE_SIDE
        tiling = _Tiling(tile, _count_tiles(extent, tile), self.halo, (True, True))
        sample_count = math.prod(extent)
        max_covered = max(sample_count + _FREE_PADDING_SAMPLES, _MAX_PADDING_RATIO * sample_count)
        return tiling if math.prod(tiling.counts) * math.prod(tile) < max_covered else None

    def _plan_fitted_tile(
        self, extent: tuple[int, ...], max_elements: int, is_exact: bool
    ) -> _Tiling:
        """Return tiles of up to `max_elements`, whose sides are powers of two if that fits well.

        Other sides are rounded up to a size bucket, unless `is_exact`.
        """

        def round_side(length: int) -> int:
            return length if is_exact else round_up_to_bucket(length, step=1)

        frame_count, *space = extent
        max_samples = max(1, max_elements // self.elements_per_sample)
        has_halo = tuple(
            self.max_whole_length is None
            or length > max(_MIN_LENGTH_PER_HALO * halo, self.max_whole_length)
            for length, halo in zip(space, self.halo, strict=True)
        )
        halo = tuple(width * flag for width, flag in zip(self.halo, has_halo, strict=True))
        sides = _halve_sides(list(map(round_up_to_bucket, space)), halo, has_halo, max_samples)
        counts = _count_tiles(space, sides)
        max_covered = max(_MAX_PADDING_RATIO * math.prod(space), _MIN_FITTED_SAMPLES / frame_count)
        if len(sides) > 1 and math.prod(counts) * math.prod(sides) > max_covered:
            sides = [round_side(ceil_div(*pair)) for pair in zip(space, counts, strict=True)]
        sides = list(map(round_up_to_multiple, sides, self.multiples, strict=True))
        tile = min(round_side(frame_count), max(1, max_samples // math.prod(sides))), *sides
        return _Tiling(tile, _count_tiles(extent, tile), halo, has_halo)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    tile: tuple[int, ...]
    """The tile's size along (frames, *space)."""
    counts: tuple[int, ...]
    """The number of tiles along those axes."""
    halo: tuple[int, ...]
    has_halo: tuple[bool, ...]


def _count_tiles(extent: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    """Return how many tiles of size `tile` cover `extent` along each axis."""
    return tuple(map(ceil_div, extent, tile, strict=True))


def _halve_sides(
    sides: list[int], halo: Sequence[int], has_halo: Sequence[bool], max_samples: int
) -> list[int]:
    """Halve the side that is longest beside its halo, until a tile has at most `max_samples`."""
    last_axis_factor = _LAST_AXIS_FACTORS[halo[-1] >= _WIDE_HALO]
    while math.prod(sides) > max_samples:
        lengths = [*sides[:-1], sides[-1] * last_axis_factor + _LAST_AXIS_OFFSET]
        axes = [axis for axis, side in enumerate(sides) if has_halo[axis] and side > 1]
        if not axes:
            break
        sides[max(axes, key=lambda axis: lengths[axis] / (halo[axis] + 1))] //= 2
    return sides


def _list_strides(array: Array, space: Sequence[int]) -> list[int]:
    """Return how many samples of `space` one sample of `array` covers, along each of its axes."""
    return [fine // coarse for fine, coarse in zip(space, array.shape[2:], strict=False)]


@jitted_unless_numpy
def _pad_to_tiles(tiling: _Tiling, extent: tuple[int, ...], arrays: Any) -> Any:
    """Pad `arrays` of the given `extent` with NaN, to whole tiles and a halo around them."""
    frame_padding, *paddings = (
        count * side - length
        for count, side, length in zip(tiling.counts, tiling.tile, extent, strict=True)
    )

    def pad(array: Array) -> Array:
        axes = zip(tiling.halo, paddings, _list_strides(array, extent[1:]), strict=False)
        widths = [(halo // stride, (halo + padding) // stride) for halo, padding, stride in axes]
        widths = [(0, frame_padding), (0, 0), *widths]
        return get_array_namespace(array).pad(array, widths, constant_values=np.nan)

    return jax.tree.map(pad, arrays)


def _map_tile_slices(
    function: Callable[[Array, list, tuple], Array], tiling: _Tiling, arrays: Any, position: Any
) -> Any:
    """Call ``function(array, starts, shape)`` on each array, for the tile at `position`."""
    first_frame, *corner = (index * side for index, side in zip(position, tiling.tile, strict=True))
    sides = [side + 2 * halo for side, halo in zip(tiling.tile[1:], tiling.halo, strict=True)]
    padded_space = jax.tree.leaves(arrays)[0].shape[2:]

    def apply(array: Array) -> Array:
        strides = _list_strides(array, padded_space)
        starts = [start // stride for start, stride in zip(corner, strides, strict=False)]
        space = [side // stride for side, stride in zip(sides, strides, strict=False)]
        shape = tiling.tile[0], array.shape[1], *space
        return function(array, [first_frame, 0 * first_frame, *starts], shape)

    return jax.tree.map(apply, arrays)


def _load_tile(tiling: _Tiling, arrays: Any, index: Array) -> Any:
    """Return the tile at the flat `index` of the padded `arrays`, with its halo."""
    return _map_tile_slices(
        lax.dynamic_slice, tiling, arrays, jnp.unravel_index(index, tiling.counts)
    )


def _load_numpy_tiles(tiling: _Tiling, arrays: Any, indices: np.ndarray) -> Any:
    """Stack the tiles at the flat `indices` of the padded NumPy `arrays`, on the host."""

    def take_slices(array: Any, starts: list, shape: tuple) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(array, shape)[tuple(starts)]

    return _map_tile_slices(take_slices, tiling, arrays, np.unravel_index(indices, tiling.counts))


def _apply_to_tile(function: Callable[..., Any], extra_arguments: tuple, tile: Any) -> Any:
    """Call `function` on `tile`, kept apart from the kernels that slice and join the tiles."""
    results = function(jax.tree.map(cpu_fusion_barrier, tile), *extra_arguments)
    return jax.tree.map(cpu_fusion_barrier, results)


@jitted_unless_numpy
def _join_tiles(tiling: _Tiling, extent: tuple[int, ...], tiles: Any) -> Any:
    """Join results of shape (tiles, frames, any, *space) into arrays that cover `extent`."""
    axis_count = len(extent)
    # Each tile index goes just before the axis within the tile that it belongs to.
    space_axes = [axis for k in range(1, axis_count) for axis in (k, axis_count + 1 + k)]
    axis_order = 0, axis_count, axis_count + 1, *space_axes

    def join(array: Array) -> Array:
        sides = array.shape[1], *array.shape[3:]
        frame_count, *space = (
            count * side for count, side in zip(tiling.counts, sides, strict=True)
        )
        array = array.reshape(*tiling.counts, *array.shape[1:]).transpose(axis_order)
        frames, *region = (
            slice(ceil_div(length * side, tile_side))
            for length, side, tile_side in zip(extent, sides, tiling.tile, strict=True)
        )
        return array.reshape(frame_count, -1, *space)[frames, :, *region]

    return jax.tree.map(join, tiles)


def get_padded_space(shape: tuple[int, ...], multiple: int, *trees: object) -> tuple[int, ...]:
    """Return the size bucket for the space of a grid of `shape`, in whole `multiple`s.

    Small frames of any shape use a few cubes. Traced grids compile with their caller.
    """
    counts = [ceil_div(length, multiple) for length in shape[2:]]
    if not devices.is_tracing(trees):
        cube = [round_up_to_bucket(max(counts), _MIN_CUBE_BLOCKS)] * len(counts)
        is_small = shape[0] * math.prod(cube) <= _MAX_CUBE_BLOCKS
        counts = cube if is_small else [round_up_to_bucket(count, step=1) for count in counts]
    return tuple(multiple * count for count in counts)


def call_padded(function: Callable[..., Any], grids: Any, *arguments: Any) -> Any:
    """Call ``function(grids, *arguments)`` under `jit`, on grids padded with NaN to a size bucket.

    The function treats each sample by itself, and returns arrays of the grids' space.
    """
    shape = jax.tree.leaves(grids)[0].shape
    space = get_padded_space(shape, BLOCK_SIDE[len(shape) - 2], grids, arguments)
    padded = jax.tree.map(lambda grid: pad_to(grid, space, constant_values=np.nan), grids)
    return crop_to(call_jitted(function, padded, *arguments), shape[2:])
