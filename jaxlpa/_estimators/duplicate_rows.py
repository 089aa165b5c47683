"""Rows that duplicate each other, as after a merge of tables or in a bootstrap sample.

A duplicate predicts its original without error, so an estimator that selects its bandwidth would
see no noise. Replicates of a discrete response also agree, but no more often than neighbors do.
"""

import jax.numpy as jnp

from .._execution.arrays import Array, stop_gradient, take_rows
from .._execution.batching import compute_if
from .._execution.jit import jitted
from .._geometry.points import PointSet
from .problem import Problem

# Rows at one position are duplicates if they differ this many times less often than neighbors do.
_DISAGREEMENT_RATIO = 4


def merge_duplicate_rows(problem: Problem) -> Problem:
    """Put the weight of all the duplicates of a row on one of them."""
    points, y = stop_gradient((problem.points, problem.y))
    weights = problem.weights
    merged = compute_if(has_ties(points), lambda: _merge_weights(points, y, weights), weights)
    return problem._replace(weights=merged)


@jitted
def has_ties(points: PointSet) -> Array:
    """Return whether two observations may have the same position: they do in the first column."""
    is_observed = jnp.arange(points.capacity) < points.row_count
    if points.dimension == 1:
        return jnp.any((points.x.diff()[:, 0] == 0) & is_observed[1:])
    column = jnp.sort(jnp.where(is_observed, points.x.high[:, 0], jnp.nan))
    return jnp.any(column[1:] == column[:-1])


@jitted
def _merge_weights(points: PointSet, y: Array, weights: Array) -> Array:
    """Return `weights` with the sum over each group of duplicates on its first row."""
    is_missing = weights <= 0
    keys = [part for pair in zip(points.x.low.T, points.x.high.T, strict=True) for part in pair]
    order = jnp.lexsort((*keys, is_missing))
    x, y, is_present, weights = take_rows((points.x, y, ~is_missing, weights), order)
    starts_group = jnp.append(True, (x.diff() != 0).any(axis=1)) | ~is_present
    groups = jnp.cumsum(starts_group) - 1
    differs_from_previous = jnp.append(False, y[1:] != y[:-1])

    def sum_over_group(values: Array) -> Array:
        return jnp.bincount(groups, values.astype(weights.dtype), length=len(y))[groups]

    def compute_fraction(flags: Array, is_counted: Array) -> Array:
        return (flags & is_counted).sum() / jnp.maximum(is_counted.sum(), 1)

    is_mixed = sum_over_group(differs_from_previous & ~starts_group) > 0
    within_groups = compute_fraction(is_mixed, starts_group & (sum_over_group(is_present) > 1))
    differs_from_neighbor = differs_from_previous | is_mixed | jnp.append(False, is_mixed[:-1])
    between_groups = compute_fraction(differs_from_neighbor, starts_group & is_present)
    is_duplicated = ~is_mixed & (_DISAGREEMENT_RATIO * within_groups < between_groups)
    merged = jnp.where(is_duplicated, starts_group * sum_over_group(weights), weights)
    return jnp.zeros_like(weights).at[order].set(merged)
