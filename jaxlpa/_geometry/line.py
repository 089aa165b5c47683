"""Windows on a sorted line, where each is a run of consecutive observations.

A window's `size` is a scalar number of neighbors, or an array of shape (1,) that holds its width.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from .._execution.arrays import Array, stop_gradient
from .._execution.jit import jitted
from .points import MIN_WIDTH, CompensatedArray, Interpolation, Neighborhoods, PointSet

_HALF_WIDTH = 0.5000001  # so that rounding keeps an observation on a window's edge inside
_GRID_PHASE = 0.618034  # the golden ratio: no cell boundary falls on a point of a regular design
_SPACINGS_PER_DOUBLING = 4
_PROBE_COUNT = 64  # windows that estimate the mean number of taps
_SPACING_ROWS = 8  # observations whose span is the local spacing


class SortedLine(NamedTuple):
    """Sorted positions of shape (rows,). Those from `row_count` on repeat the last observation."""

    x: CompensatedArray
    row_count: Array

    @staticmethod
    def from_points(points: PointSet) -> SortedLine:
        """Drop the axis of predictors."""
        return SortedLine(points.x.take((..., 0)), points.row_count)

    @property
    def last_row(self) -> Array:
        """The index of the last observation, or 0 if there is none."""
        return jnp.maximum(self.row_count - 1, 0)

    def find_nearest(self, points: CompensatedArray, count: Array | int) -> tuple[Array, ...]:
        """Return the first of each point's `count` nearest rows, and its distances to both ends."""
        # The run moves on by one row when the point passes the middle of its two candidates.
        ahead = self.x.take(jnp.minimum(jnp.arange(len(self.x.high)) + count, self.last_row))
        first = self.x.shift(ahead.minus(self.x) / 2).searchsorted(points)
        first = jnp.clip(first, 0, jnp.maximum(self.row_count - count, 0))
        last = jnp.maximum(jnp.minimum(first + count, self.row_count) - 1, 0)
        return first, points.minus(self.x.take(first)), self.x.take(last).minus(points)

    def compute_widths(self, points: CompensatedArray, size: Array) -> Array:
        """Return the full width of the window of `size` at each point."""
        if size.ndim:
            return jnp.broadcast_to(size[0], points.high.shape)
        _, before, after = self.find_nearest(points, size)
        return 2 * jnp.maximum(jnp.maximum(before, after), MIN_WIDTH)

    def find_runs(self, points: CompensatedArray, widths: Array) -> tuple[Array, Array]:
        """Return the first row and the row count of the window of `widths` at each point."""
        first = self.x.searchsorted(points.shift(-_HALF_WIDTH * widths))
        stop = self.x.searchsorted(points.shift(_HALF_WIDTH * widths))
        first = jnp.minimum(first, self.row_count)
        return first, jnp.minimum(stop, self.row_count) - first

    def find_ties(self) -> tuple[Array, Array]:
        """Return, for each row, the first and the last observation at the same position."""
        rows = jnp.arange(len(self.x.high))
        is_gap = stop_gradient(self.x).diff() > 0
        first = lax.cummax(jnp.where(jnp.append(True, is_gap), rows, 0))
        last = lax.cummin(jnp.where(jnp.append(is_gap, True), rows, len(rows)), reverse=True)
        return first, jnp.minimum(last, self.last_row)

    def compute_interpolation(self, targets: CompensatedArray) -> Interpolation:
        """Return the weights of linear interpolation at `targets`; beyond an end, that end."""
        after = self.x.searchsorted(targets, side="right")
        left = jnp.clip(after - 1, 0, self.last_row)
        right = jnp.minimum(after, self.last_row)
        gap = self.x.take(right).minus(self.x.take(left))
        offset = targets.minus(self.x.take(left))
        fraction = jnp.where(gap > 0, offset / jnp.where(gap > 0, gap, 1), 0)
        return Interpolation(jnp.stack([left, right]), jnp.stack([1 - fraction, fraction]))


@jitted
def select_centers(
    points: PointSet,
    targets: CompensatedArray,
    target_count: Array,
    size: Array,
    stride: Array,
    max_exact_taps: int,
) -> PointSet:
    """Select the sorted `targets` (targets, 1) at which to fit windows of `size`.

    These are the first target in each cell of a grid with a spacing of about `stride` window
    widths, and each target before a gap wider than half a cell. Rounding and other targets move few
    of them. If all the windows hold at most `max_exact_taps` rows, every distinct target is one.
    """
    line, positions, size = stop_gradient(
        (SortedLine.from_points(points), targets.take((..., 0)), size)
    )
    start = line.x.take(0)
    extent = jnp.maximum(line.x.take(-1).minus(start), MIN_WIDTH)
    relative_width = size[0] / extent if size.ndim else size / jnp.maximum(line.row_count, 1)
    base_spacing = extent * _round_geometrically(stride * relative_width, _SPACINGS_PER_DOUBLING)
    # Where windows are wider or narrower, the grid has half or twice as many cells.
    widths = line.compute_widths(positions, size)
    spacing = base_spacing * _round_geometrically(stride * widths / base_spacing, 1)
    offsets = positions.minus(start) + _GRID_PHASE * extent
    starts_cell = jnp.floor(offsets[1:] / spacing[1:]) != jnp.floor(offsets[:-1] / spacing[1:])
    gaps = positions.diff()
    is_exact = _estimate_mean_taps(line, size) * target_count <= max_exact_taps
    is_center = jnp.append(True, starts_cell | (is_exact & (gaps > 0)))
    is_center |= jnp.append(gaps > spacing[:-1] / 2, True)
    rows = jnp.flatnonzero(is_center, size=len(is_center), fill_value=len(is_center) - 1)
    return PointSet(targets.take(rows), is_center.sum(), points.unit)


def _round_geometrically(values: Array, steps_per_doubling: int) -> Array:
    """Round positive `values` to the nearest power of ``2 ** (1 / steps_per_doubling)``."""
    return 2 ** (jnp.round(steps_per_doubling * jnp.log2(values)) / steps_per_doubling)


def _estimate_mean_taps(line: SortedLine, size: Array) -> Array:
    """Return about how many observations the window around one of them holds, as a float."""
    if not size.ndim:
        return jnp.minimum(size, line.row_count).astype(line.x.high.dtype)
    fractions = (jnp.arange(_PROBE_COUNT) + 0.5) / _PROBE_COUNT
    probes = line.x.take((fractions * line.row_count).astype(int))
    return line.find_runs(probes, line.compute_widths(probes, size))[1].mean()


@jitted
def count_max_taps(points: PointSet, centers: CompensatedArray, size: Array) -> Array:
    """Return the most rows in a window of `size` at `centers`, whichever of them are missing."""
    line = SortedLine.from_points(points)
    if size.ndim:
        centers = centers.take((..., 0))
        return line.find_runs(centers, line.compute_widths(centers, size))[1].max()
    first, last = line.find_ties()
    return jnp.minimum(size + 2 * (last - first).max() + 1, line.row_count)


@jitted
def build_neighborhoods(
    points: PointSet, centers: CompensatedArray, size: Array, tap_limit: int | None
) -> Neighborhoods:
    """Return the windows of `size` at `centers` (centers, 1).

    With a `tap_limit`, each lists that many nearest rows, and the farthest comes last: if that one
    is inside the window, the limit has truncated it.
    """
    line = SortedLine.from_points(points)
    positions = centers.take((..., 0))
    widths = line.compute_widths(positions, size)
    if tap_limit is None:
        first, tap_counts = line.find_runs(positions, widths)
        return Neighborhoods(centers, widths[:, None], first, jnp.ones_like(first), tap_counts)
    first, before, after = line.find_nearest(positions, tap_limit)
    is_reversed = (before > after) & (tap_limit < line.row_count)
    return Neighborhoods(
        centers,
        widths[:, None],
        starts=jnp.where(is_reversed, first + tap_limit - 1, first),
        steps=jnp.where(is_reversed, -1, 1),
        tap_counts=jnp.minimum(line.row_count - first, tap_limit),
    )


@jitted
def find_extrapolated(points: PointSet, targets: CompensatedArray) -> Array:
    """Flag the `targets` beyond the observations, or in a gap far wider than the local spacing."""
    line = SortedLine.from_points(points)
    targets = targets.take((..., 0))
    left, right = line.compute_interpolation(targets).centers
    # The local spacing is the span of the next few rows outward, and at least passes any ties.
    first_tied, last_tied = line.find_ties()
    before = jnp.maximum(jnp.minimum(left - _SPACING_ROWS, first_tied[left] - 1), 0)
    after = jnp.minimum(jnp.maximum(right + _SPACING_ROWS, last_tied[right] + 1), line.last_row)
    left_x = line.x.take(left)
    right_x = line.x.take(right)
    spacing = jnp.maximum(left_x.minus(line.x.take(before)), line.x.take(after).minus(right_x))
    distance = jnp.minimum(targets.minus(left_x), right_x.minus(targets))
    return (distance < 0) | ((distance > spacing) & (spacing > 0))
