"""Processes arrays of any size in chunks: some whole frames, or a box of one large frame.

The data may be anything that can be sliced. A chunk is read while the previous one is computed. A
large frame is read three times, for its normalization, its noise and the result, so that its boxes
meet without a seam.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from ..._data.axes import AxisLayout
from ..._data.fill_values import Extremes, detect_fill_value, measure_extremes, warn_of_fill_value
from ..._data.inputs import Observations
from ..._data.normalization import (
    AffineNormalization,
    choose_normalization,
    compute_max_magnitude,
    subsample,
)
from ..._estimators.denoise.model import PYRAMID_CELL_SIDE
from ..._estimators.denoise.patch_statistics import extract_patches, list_patch_corners
from ..._execution import devices
from ..._execution.arrays import Array, ceil_div, round_up_to_multiple, take_rows
from ..._execution.threads import bind_settings
from ..._execution.tiling import BLOCK_SIDE
from ..._noise.block_scale import BlockNoise, compute_block_statistics, pool_block_scales
from .chunks import (
    Chunk,
    ChunkReader,
    FrameSummary,
    Index,
    list_space_axes,
    prepare_chunk,
    replace_known_fill_value,
)

CHUNK_SIZE = 2**22
"""The samples in a chunk on a CPU, without its halo. About 30 such arrays are held at once."""
_MAX_CHUNK_MULTIPLIER = 8  # an accelerator's chunks are larger, but the host holds them too
# A chunk of several frames is smaller, so that a long stack needs no more memory than a short one.
_STACK_CHUNK_DIVISOR = 4


class _Box(NamedTuple):
    """The position of a chunk in the user's array."""

    outer: Index
    """With its halo."""
    inner: Index
    """Without it."""

    @property
    def relative_inner(self) -> Index:
        """`inner` as an index into the samples of `outer`."""
        return tuple(
            slice(inner.start - outer.start, inner.stop - outer.start)
            for outer, inner in zip(self.outer, self.inner, strict=True)
        )


class _Job(NamedTuple):
    """A chunk that has been read, with the summary of its frame if that is larger."""

    box: _Box
    frame: FrameSummary | None
    raw: Array
    data: Observations


def map_chunks(
    function: Callable[[Chunk], tuple],
    reader: ChunkReader,
    layout: AxisLayout,
    halo: Sequence[int],
    outputs: tuple,
    progress: bool | None,
) -> Any:
    """Apply `function` to each chunk of `reader`, and join its results.

    It returns a tuple of pytrees of arrays in the chunk's shape, which depend on samples up to
    `halo` away along the axes of space. `outputs` holds for each an array to write it to, or None.
    `progress` is as in `denoise`. JAX data are one chunk, and stay on their device.
    """
    groups = [] if reader.is_on_device else _plan_boxes(layout, halo)
    chunk_count = sum(map(len, groups))
    results = list(outputs)
    if chunk_count <= 1:
        parts = function(prepare_chunk(*reader.read(None), layout, reader.noise_model, None))
        for position, (output, part) in enumerate(zip(outputs, parts, strict=True)):
            if output is None:
                results[position] = part
            else:
                output[tuple(slice(0, length) for length in layout.shape)] = part
        return tuple(results)

    def run_job(job: _Job) -> tuple[Index, tuple]:
        parts = function(prepare_chunk(job.raw, job.data, layout, reader.noise_model, job.frame))
        return job.box.inner, jax.tree.map(lambda array: array[job.box.relative_inner], parts)

    is_hidden = None if progress is None else not progress
    with tqdm(total=chunk_count, unit=" chunks", disable=is_hidden, leave=False) as progress_bar:
        for index, parts in _map_on_devices(run_job, _read_jobs(reader, layout, groups)):
            for position, part in enumerate(parts):
                results[position] = _store_part(results[position], layout.shape, index, part)
            progress_bar.update()
    return tuple(results)


def _store_part(output: Any, shape: tuple[int, ...], index: tuple, part: Any) -> Any:
    """Write the pytree `part` to `output` at `index`, and return `output`.

    If `output` is None, it is first allocated with arrays of `shape`.
    """
    if output is None:
        output = jax.tree.map(lambda array: np.empty(shape, array.dtype), part)
    for destination, values in zip(jax.tree.leaves(output), jax.tree.leaves(part), strict=True):
        destination[index] = values
    return output


def _read_jobs(reader: ChunkReader, layout: AxisLayout, groups: list[list[_Box]]) -> Iterator[_Job]:
    """Read the boxes of `groups` one at a time, each large frame after the passes over it."""
    for boxes in groups:
        frame = None if len(boxes) == 1 else _summarize_frame(reader, layout, boxes)
        for box in boxes:
            summary = frame
            if frame is not None and frame.noise is not None:
                noise = frame.noise.select_blocks(_to_block_index(box.outer, layout))
                summary = frame._replace(noise=noise)
            yield _Job(box, summary, *reader.read(box.outer))


def _map_on_devices(function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    """Yield `function` of each of `jobs` in order, computed on threads that feed the devices.

    Meanwhile the caller's thread reads the next job and writes the previous result.
    """
    workers = [
        bind_settings(function, jax_default_device=device)
        for device in devices.list_worker_devices()
    ]
    pending: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(len(workers)) as pool:
        for worker, job in zip(itertools.cycle(workers), jobs):
            pending.append(pool.submit(worker, job))
            if len(pending) > len(workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _plan_boxes(layout: AxisLayout, halo: Sequence[int]) -> list[list[_Box]]:
    """Split the array into boxes with a `halo` along each axis of space, grouped by frame.

    A group is one box of whole frames, or all the boxes of one large frame.
    """
    shape = layout.shape
    space_axes = list_space_axes(layout)
    frame_axes = [
        axis for axis in range(len(shape)) if axis not in (*space_axes, layout.channel_axis)
    ]
    # A box starts with a block of the noise estimate, and a cell of the coarsest fit of `denoise`.
    alignment = layout.mosaic_period * max(BLOCK_SIDE[len(space_axes)], PYRAMID_CELL_SIDE)
    # One block more, because the scale is interpolated between blocks.
    margins = {
        axis: round_up_to_multiple(layout.mosaic_period * width, alignment) + alignment
        for axis, width in zip(space_axes, halo, strict=True)
    }
    sides = _choose_box_shape(shape, frame_axes, margins, alignment)

    def split_axis(length: int, side: int) -> list[slice]:
        return [slice(start, min(start + side, length)) for start in range(0, length, side)]

    def add_margin(axis: int, span: slice) -> slice:
        margin = margins.get(axis, 0)
        return slice(max(span.start - margin, 0), min(span.stop + margin, shape[axis]))

    groups: dict[tuple[int, ...], list[_Box]] = {}
    for inner in itertools.product(*map(split_axis, shape, sides, strict=True)):
        outer = tuple(itertools.starmap(add_margin, enumerate(inner)))
        first_frame = tuple(inner[axis].start for axis in frame_axes)
        groups.setdefault(first_frame, []).append(_Box(outer, inner))
    return list(groups.values())


def _choose_box_shape(
    shape: tuple[int, ...], frame_axes: list[int], margins: dict[int, int], alignment: int
) -> list[int]:
    """Return the sides of a box that fits the chunk size, in an array of `shape`.

    `margins` has the halo of each axis of space. Such an axis is split into multiples of
    `alignment` until the halo would dominate. Small frames are stacked along `frame_axes`.
    """
    max_samples = CHUNK_SIZE * min(devices.get_batch_multiplier(), _MAX_CHUNK_MULTIPLIER)
    sides = [1 if axis in frame_axes else length for axis, length in enumerate(shape)]
    box_counts = dict.fromkeys(margins, 1)
    while math.prod(sides) > max_samples:
        axis = max(margins, key=lambda axis: sides[axis] / margins[axis])
        if sides[axis] <= 2 * margins[axis]:
            break
        box_counts[axis] += 1
        sides[axis] = round_up_to_multiple(ceil_div(shape[axis], box_counts[axis]), alignment)
    for axis in reversed(frame_axes):
        frame_count = max_samples // _STACK_CHUNK_DIVISOR // math.prod(sides)
        sides[axis] = min(shape[axis], max(1, frame_count))
    return sides


def _summarize_frame(reader: ChunkReader, layout: AxisLayout, boxes: list[_Box]) -> FrameSummary:
    """Read the large frame of `boxes` for its fill value and normalization, then for its noise."""
    dimension = len(layout.space_indices)
    fill_value = np.full(1, np.nan)

    def read_values(index: Index) -> Array:
        return replace_known_fill_value(reader.read_grid(index, layout), fill_value)

    def sample_box(box: _Box) -> tuple[Extremes, Array]:
        values = read_values(box.inner)
        return measure_extremes(values, 2), subsample(values.reshape(*values.shape[:2], -1))

    def sample_frame() -> tuple[Extremes, Array]:
        return jax.tree.map(lambda *parts: np.concatenate(parts, -1), *map(sample_box, boxes))

    extremes, sample = sample_frame()
    fill_value = detect_fill_value(extremes, dimension, is_image=True)
    if warn_of_fill_value(fill_value):
        extremes, sample = sample_frame()  # now without the fill value
    max_magnitude = compute_max_magnitude(extremes.largest)
    normalization = choose_normalization(sample, max_magnitude, 2 + dimension)
    center = replace_known_fill_value(reader.read_center(boxes[0].inner, layout, None), fill_value)
    noise = patches = None
    if reader.noise_model is None:
        noise, patches = _measure_frame_noise(read_values, normalization, layout, boxes)
    return FrameSummary(fill_value, normalization, noise, patches, center)


def _measure_frame_noise(
    read_values: Callable[[Index], Array],
    normalization: AffineNormalization,
    layout: AxisLayout,
    boxes: list[_Box],
) -> tuple[BlockNoise, Array]:
    """Return the noise and the patches of the frame of `boxes`, as if it were read whole.

    `read_values` returns the frame's values at an index, in the grid layout.
    """
    space_axes = list_space_axes(layout)
    space = tuple(ceil_div(layout.shape[axis], layout.mosaic_period) for axis in space_axes)
    block_counts = [ceil_div(length, BLOCK_SIDE[len(space)]) for length in space]
    corners = list_patch_corners(space)

    def to_grid_bounds(index: Index) -> np.ndarray:
        bounds = [(index[axis].start, index[axis].stop) for axis in space_axes]
        return ceil_div(np.transpose(bounds), layout.mosaic_period)

    blocks: Any = None
    patches = []
    for box in boxes:
        values = normalization.normalize(read_values(box.outer))
        start, stop = to_grid_bounds(box.inner)
        origin, _ = to_grid_bounds(box.outer)
        is_in_box = np.all((start <= corners) & (corners < stop), axis=1)
        patches.append(extract_patches(values, corners[is_in_box] - origin))
        inner_blocks = take_rows(
            compute_block_statistics(values), _to_block_index(box.relative_inner, layout)
        )
        shape = (*values.shape[:2], *block_counts)
        blocks = _store_part(blocks, shape, _to_block_index(box.inner, layout), inner_blocks)
    return pool_block_scales(blocks), np.concatenate(patches, axis=2)


def _to_block_index(index: Index, layout: AxisLayout) -> tuple:
    """Convert an `index` into the user's array to one into the blocks of the noise estimate."""
    spans = [index[axis] for axis in list_space_axes(layout)]
    side = layout.mosaic_period * BLOCK_SIDE[len(spans)]
    return (..., *(slice(span.start // side, ceil_div(span.stop, side)) for span in spans))
