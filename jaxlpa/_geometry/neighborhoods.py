"""Windows around points, on a line or in a cloud. Their size is described in `line` and `cloud`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._execution.arrays import (
    Array,
    concatenate_trees,
    fetch_integer,
    is_traced,
    round_down_to_power_of_two,
    round_up_to_bucket,
)
from .._execution.jit import evaluate_eagerly
from . import cloud, line
from .points import CompensatedArray, Neighborhoods, PointSet

_MAX_UNBOUNDED_PAIRS = 2**24  # of an observation and a center, in a traced design
_MAX_LISTED_TAPS = 2**24  # neighbors of a cloud that are in memory at once
_MIN_TAP_BUCKET = 32
_TAP_BUCKETS_PER_DOUBLING = 4


class TapCapacity(NamedTuple):
    """The static number of taps that windows are built for."""

    tap_count: int
    may_truncate: bool
    """Whether a window may hold more rows. Its last tap then shows whether it does."""


def count_max_taps(points: PointSet, centers: CompensatedArray, size: Array) -> int:
    """Return the most rows that a window of `size` at `centers` holds. Nothing may be traced."""
    if points.dimension == 1:
        return fetch_integer(evaluate_eagerly(line.count_max_taps, points, centers, size))
    if size.ndim:
        return evaluate_eagerly(cloud.count_max_taps, points, centers, size)
    return fetch_integer(size)


def round_up_tap_count(tap_count: int) -> int:
    """Round the length of a window up to one of a few sizes in each doubling."""
    step = round_up_to_bucket(tap_count, _MIN_TAP_BUCKET) // (2 * _TAP_BUCKETS_PER_DOUBLING)
    return round_up_to_bucket(tap_count, _MIN_TAP_BUCKET, step)


def bound_traced_taps(row_count: int, center_count: int, max_neighbors: int | None) -> TapCapacity:
    """Return the capacity for windows whose size a trace hides: `max_neighbors`, or all rows."""
    if max_neighbors is not None:
        return TapCapacity(min(row_count, max_neighbors + 1), True)
    if row_count * center_count > _MAX_UNBOUNDED_PAIRS:
        raise ValueError(
            f"max_neighbors=None, but x, at or the bandwidth is traced, with {row_count} "
            f"observations and {center_count} points; pass max_neighbors=, the largest number of "
            "observations in a window."
        )
    return TapCapacity(row_count, True)


def map_neighborhoods(
    function: Callable[[Neighborhoods, int], Any],
    points: PointSet,
    centers: CompensatedArray,
    size: Array,
    capacity: TapCapacity,
    min_tap_count: int = 0,
) -> Any:
    """Concatenate ``function(windows, first_center)`` over blocks of the windows at `centers`.

    The blocks bound the memory for a cloud's lists of neighbors. The function returns arrays with
    one row for each window.
    """
    tap_count, may_truncate = capacity
    if points.dimension == 1:
        tap_limit = tap_count if may_truncate else None
        return function(line.build_neighborhoods(points, centers, size, tap_limit), 0)
    center_count = len(centers.high)
    block_size = round_down_to_power_of_two(_MAX_LISTED_TAPS // tap_count)
    block_size = center_count if is_traced(points, centers, size) else block_size
    min_tap_count = tap_count if may_truncate else min_tap_count

    def apply_to_block(first: int) -> Any:
        block = centers.take(slice(first, first + block_size))
        return function(
            cloud.build_neighborhoods(points, block, size, tap_count, min_tap_count), first
        )

    return concatenate_trees(list(map(apply_to_block, range(0, center_count, block_size))))


def find_extrapolated(points: PointSet, targets: CompensatedArray) -> Array:
    """Flag the `targets` that lie beyond the observations, or in a wide gap between them."""
    return (line if points.dimension == 1 else cloud).find_extrapolated(points, targets)
