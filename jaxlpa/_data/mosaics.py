"""Raw frames from a 2 x 2 color filter array, such as a Bayer mosaic."""

import numpy as np

from .._execution.arrays import Array, ceil_div, get_array_namespace, pad_to, to_numpy
from .._execution.jit import jitted_unless_numpy

_BLOCK_SIDE = 16  # in pixels; the alternation must keep its phase over a block
_MIN_ALTERNATION = 0.3  # noise gives 0.07, and a pattern at least 0.5


def is_mosaic(frames: Array) -> bool:
    """Return whether pixels alternate along the last two axes, in phase over whole blocks."""
    is_large = min(frames.shape[-2:]) >= _BLOCK_SIDE + 2
    return is_large and bool(to_numpy(_measure_alternation(frames)) > _MIN_ALTERNATION)


@jitted_unless_numpy
def _measure_alternation(frames: Array) -> Array:
    """Return how consistently the second differences of `frames` alternate in sign, from 0 to 1.

    This is the mean absolute block average of ``(-1)**index * sign``, minimized over the two axes.
    """
    namespace = get_array_namespace(frames)

    def measure_along_rows(values: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            signs = namespace.nan_to_num(namespace.sign(namespace.diff(values, 2)))
        signs = signs.reshape(-1, *signs.shape[-2:])
        signs = signs * (1 - 2 * (np.arange(signs.shape[-1]) % 2))[None, None]
        row_count, column_count = (length // _BLOCK_SIDE for length in signs.shape[-2:])
        signs = signs[:, : row_count * _BLOCK_SIDE, : column_count * _BLOCK_SIDE]
        blocks = signs.reshape(-1, row_count, _BLOCK_SIDE // 2, 2, column_count, _BLOCK_SIDE)
        return abs(blocks.mean(axis=(2, 5))).mean()

    return namespace.minimum(measure_along_rows(frames), measure_along_rows(frames.mT))


def split_mosaic(grid: Array) -> Array:
    """Split (frames, channels, height, width) into 4 times as many frames, one per color filter.

    An odd height or width is padded with NaN.
    """
    rows, columns = (ceil_div(length, 2) for length in grid.shape[2:])
    grid = pad_to(grid, (2 * rows, 2 * columns), constant_values=np.nan)
    cells = grid.reshape(*grid.shape[:2], rows, 2, columns, 2).transpose(0, 3, 5, 1, 2, 4)
    return cells.reshape(-1, grid.shape[1], rows, columns)


def join_mosaic(planes: Array, height: int, width: int) -> Array:
    """Interleave `planes` into frames of `height` x `width`; the inverse of `split_mosaic`."""
    channels, rows, columns = planes.shape[1:]
    cells = planes.reshape(-1, 2, 2, channels, rows, columns)
    grid = cells.transpose(0, 3, 4, 1, 5, 2).reshape(-1, channels, 2 * rows, 2 * columns)
    return grid[..., :height, :width]
