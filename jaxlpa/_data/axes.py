"""Conversion between the user's axes and the internal layout (frames, channels, *space)."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._execution.arrays import Array
from .inputs import check_integer, warn_caller
from .mosaics import join_mosaic, split_mosaic

# The slice axis of a volume differs from both other axes by this ratio in spacing, or in length.
_MIN_SPACING_RATIO = 1.1
_MIN_LENGTH_RATIO = 2
_LOG_RATIO_TOLERANCE = 1e-9  # so that a ratio of exactly the minimum passes
_COLOR_CHANNEL_COUNTS = (3, 4)  # RGB and RGBA
_MIN_IMAGE_SIDE = 8  # a smaller array is not assumed to be a color image


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """The role of each axis of an array of `shape`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    channel_axis: int | None
    mosaic_period: int = 1
    """The period of the color filter array: 2 for a mosaic, whose 4 planes become frames."""

    @property
    def space_indices(self) -> list[int]:
        """The indices into `axes` of the spatial axes: those longer than 1, or else the first."""
        return [index for index, axis in enumerate(self.axes) if self.shape[axis] > 1] or [0]

    @property
    def _space_shape(self) -> list[int]:
        """The lengths of the spatial axes."""
        return [self.shape[self.axes[index]] for index in self.space_indices]

    @property
    def _permutation(self) -> list[int]:
        """The user's axes in the internal order: frames, channels, space."""
        trailing = [] if self.channel_axis is None else [self.channel_axis]
        trailing += [self.axes[index] for index in self.space_indices]
        return [axis for axis in range(len(self.shape)) if axis not in trailing] + trailing

    def with_slice_axis_first(self, spacing: np.ndarray | None = None) -> AxisLayout:
        """Return the layout with the slice axis of a volume first in `axes`.

        That is the axis whose `spacing` differs from that of both others, or else whose length
        does, or else the first. A layout with fewer than three spatial axes is unchanged.
        """
        if len(self.space_indices) < 3:
            return self
        index = None if spacing is None else _find_distinct_size(spacing, _MIN_SPACING_RATIO)
        if index is None:
            lengths = [self.shape[axis] for axis in self.axes]
            index = _find_distinct_size(lengths, _MIN_LENGTH_RATIO)
        slice_axis = self.axes[0 if index is None else index]
        other_axes = (axis for axis in self.axes if axis != slice_axis)
        return dataclasses.replace(self, axes=(slice_axis, *other_axes))

    def expand_order(self, order: tuple[int, ...]) -> tuple[int, ...]:
        """Extend a derivative `order` along the spatial axes to all of `axes`, with zeros."""
        orders = dict(zip(self.space_indices, order, strict=True))
        return tuple(orders.get(index, 0) for index in range(len(self.axes)))

    def to_grid(self, array: Array) -> Array:
        """Convert `array` from `shape` to (frames, channels, *space)."""
        channel_count = 1 if self.channel_axis is None else self.shape[self.channel_axis]
        grid = array.transpose(self._permutation).reshape(-1, channel_count, *self._space_shape)
        return grid if self.mosaic_period == 1 else split_mosaic(grid)

    def from_grid(self, array: Array) -> Array:
        """Convert `array` from (frames, channels, *space) to `shape`; the inverse of `to_grid`."""
        if self.mosaic_period == 2:
            array = join_mosaic(array, *self._space_shape)
        permuted = array.reshape([self.shape[axis] for axis in self._permutation])
        return permuted.transpose(np.argsort(self._permutation).tolist())


def _find_distinct_size(sizes: Any, min_ratio: float) -> int | None:
    """Return the index of the size farthest from all other `sizes`, if by `min_ratio` or more."""
    log_sizes = np.log(sizes)
    nearest_distances = np.sort(np.abs(log_sizes[:, None] - log_sizes), axis=1)[:, 1]
    is_distinct = nearest_distances.max() >= np.log(min_ratio) - _LOG_RATIO_TOLERANCE
    return int(np.argmax(nearest_distances)) if is_distinct else None


def parse_layout(name: str, shape: tuple[int, ...], axes: Any, channel_axis: Any) -> AxisLayout:
    """Validate `axes` and `channel_axis` against the `shape` of the argument `name`."""
    if not shape or math.prod(shape) == 0:
        raise ValueError(f"{name} has shape {shape}; give an array with at least one sample.")

    def parse_axis(option: str, axis: Any) -> int:
        return check_integer(option, axis, -len(shape), len(shape) - 1) % len(shape)

    channel = None if channel_axis is None else parse_axis("channel_axis", channel_axis)
    if axes is None:
        if channel is None:
            _check_undeclared_channels(name, shape)
        smoothed_axes = tuple(axis for axis in range(len(shape)) if axis != channel)
    else:
        smoothed_axes = tuple(
            parse_axis("axes", axis) for axis in (axes if np.ndim(axes) else [axes])
        )
    if len({*smoothed_axes, channel}) != len(smoothed_axes) + 1:
        raise ValueError(
            f"axes={axes} repeats an axis or contains channel_axis={channel_axis}; name each once."
        )
    if not 1 <= len(smoothed_axes) <= 3:
        raise ValueError(
            f"{name} has shape {shape} and {len(smoothed_axes)} axes to smooth along; "
            "name one to three of them with axes=, and the color axis with channel_axis=."
        )
    return AxisLayout(shape, smoothed_axes, channel)


def _check_undeclared_channels(name: str, shape: tuple[int, ...]) -> None:
    """Raise if `shape` is clearly that of a color image, and warn if it may be."""
    if len(shape) != 3:
        return

    def format_message(channel_axis: int) -> str:
        return (
            f"{name} has shape {shape}, like a color image; pass channel_axis={channel_axis}, "
            "or axes=(0, 1, 2) if it is a volume."
        )

    if shape[2] in _COLOR_CHANNEL_COUNTS:
        if min(shape[:2]) >= _MIN_IMAGE_SIDE:
            raise ValueError(format_message(-1))
        warn_caller(format_message(-1))
    elif shape[0] == 3 and min(shape[1:]) >= _MIN_IMAGE_SIDE:
        warn_caller(format_message(0))
