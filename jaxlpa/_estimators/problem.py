"""The input of an estimator at scattered points: normalized positions and one response."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._data.normalization import ResponseUnits
from .._execution.arrays import Array, stop_gradient, take_rows
from .._execution.batching import compute_if
from .._execution.jit import jitted
from .._geometry.points import CompensatedArray, PointSet

_SPREAD_QUANTILES = (0.1, 0.9)


class Positions(NamedTuple):
    """The finite, normalized positions, which all the responses of a call have in common."""

    targets: CompensatedArray
    """(targets, d): the rows of x in the user's order, and then those of `at`."""
    has_position: Array
    """False for a target whose position is missing, and for padding."""
    row_order: Array
    """(rows,): the rows of x that have a position come first; on a line they are sorted."""
    target_order: Array
    """(targets,): the same for all the targets."""
    unit: Array
    """(d,) the length in the user's units of 1 along each axis; a power of two."""

    @property
    def dimension(self) -> int:
        """The number of predictors, d."""
        return self.targets.high.shape[1]


class Problem(NamedTuple):
    """One normalized response. The rows of `points` are those of the next four fields."""

    points: PointSet
    y: Array
    weights: Array
    """Zero where `y` is missing."""
    scale: Array | None
    target_indices: Array
    """Which of the targets each row is."""
    positions: Positions
    units: ResponseUnits


@jitted
def list_points(positions: Positions, order: Array) -> PointSet:
    """Return the targets that have a position, in `order`: `row_order` or `target_order`."""
    count = jnp.sum(positions.has_position[: len(order)])
    x = positions.targets.take(_repeat_last(order, count))
    return PointSet(x, count, jnp.ones(positions.dimension, x.high.dtype))


@jitted
def build_problem(
    positions: Positions, y: Array, weights: Array | None, scale: Array | None, units: ResponseUnits
) -> Problem:
    """Put the rows in `positions.row_order`. NaN in `y` marks a missing row."""
    weights = jnp.where(jnp.isnan(y), 0, jnp.ones_like(y) if weights is None else weights)
    order = positions.row_order
    y, weights, scale = take_rows((y, weights, scale), order)
    return Problem(list_points(positions, order), y, weights, scale, order, positions, units)


def select_rows(problem: Problem, is_selected: Array) -> Problem:
    """Keep the selected rows, in their order. The others follow as padding, with weight zero."""
    selected_count = is_selected.sum()
    points = problem.points._replace(row_count=selected_count)
    columns = problem.y, problem.weights * is_selected, problem.scale, problem.target_indices

    def move_selected_first() -> tuple:
        rows = jnp.arange(points.capacity)
        ranks = jnp.cumsum(is_selected)
        order = rows.at[jnp.where(is_selected, ranks - 1, selected_count + rows - ranks)].set(rows)
        return points.x.take(_repeat_last(order, selected_count)), take_rows(columns, order)

    has_gaps = selected_count < problem.points.row_count
    x, columns = compute_if(has_gaps, move_selected_first, (points.x, columns))
    return Problem(points._replace(x=x), *columns, problem.positions, problem.units)


@jitted
def drop_missing_rows(problem: Problem) -> Problem:
    """Keep the rows with a response, so that the others are nobody's neighbors.

    With several predictors, the spread of each over these rows becomes the unit of distances.
    """
    problem = select_rows(problem, problem.weights > 0)
    points = problem.points
    if points.dimension == 1:
        return problem
    _, spreads = measure_axes(points.x, jnp.arange(points.capacity) < points.row_count)
    return problem._replace(points=points._replace(unit=spreads))


def measure_axes(x: CompensatedArray, is_present: Array) -> tuple[CompensatedArray, Array]:
    """Return the minimum (1, d) and the spread (d,) of the present rows of `x` along each axis.

    The spread is the range between two quantiles; where that is zero, the whole range or 1.
    """
    is_counted = (is_present | ~is_present.any())[:, None]
    lowest_rows = jnp.argmin(jnp.where(is_counted, stop_gradient(x.high), np.inf), axis=0)
    origin = x.take((lowest_rows[None], np.arange(len(lowest_rows))[None]))
    offsets = jnp.where(is_counted, x.minus(origin), np.nan)
    low, high, highest = jnp.nanquantile(
        offsets, np.array([*_SPREAD_QUANTILES, 1], offsets.dtype), axis=0
    )
    spreads = jnp.where(high > low, high - low, highest)
    return origin, jnp.where(spreads > 0, spreads, 1)


def _repeat_last(indices: Array, count: Array) -> Array:
    """Replace the `indices` from `count` on by the last one before them."""
    return indices[jnp.minimum(jnp.arange(len(indices)), jnp.maximum(count - 1, 0))]
