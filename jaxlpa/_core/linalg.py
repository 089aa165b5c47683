"""Batched linear algebra on tiny systems, in the forms that XLA runs fastest.

The systems run along the trailing axes, so that every operation is elementwise over them. That is
several times faster than a batched LAPACK call and requires no pivoting: the matrices are symmetric
and positive semidefinite.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement

import jax.numpy as jnp
from jax import lax

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.codegen import get_codegen_limits
from .._execution.xla import contract, cpu_fusion_barrier, reciprocal, stack_rows

_MAX_LOOPED_UNKNOWNS = 16  # LAPACK is faster on a single system that is larger
_RANK_TOLERANCE = 300  # in rounding errors of the diagonal; a smaller pivot is a dependent column
_MIN_PIVOT = 4  # in rounding errors of the diagonal
_MIN_DIAGONAL = 1e-18  # keeps the equilibration of a zero column finite

type _PivotInverter = Callable[[Array, Array | int], Array]
"""A function from a pivot and its index to its reciprocal, or to zero to drop the column."""


def sum_taps(terms: Array) -> Array:
    """Sum `terms` along a long leading axis, as a matrix product: XLA's reduction is slow there."""
    return contract(jnp.ones(len(terms), terms.dtype), terms)


def append_broadcast_axes(vector: Array, like: Array) -> Array:
    """Append axes of length 1 to `vector`, to align it with the leading axes of `like`."""
    return vector.reshape(vector.shape + (1,) * (like.ndim - vector.ndim))


def masked_reciprocal(values: Array, mask: Array) -> Array:
    """Return ``1 / values`` where `mask` is true and zero elsewhere, with a finite gradient."""
    return jnp.where(mask, reciprocal(jnp.where(mask, values, 1)), 0)


def find_independent_columns(matrix: Array) -> Array:
    """Return which columns are linearly independent of the preceding ones, as (terms, ...).

    `matrix` is the columns' Gram matrix, of shape (terms, terms, ...).
    """
    limits = jnp.finfo(matrix.dtype)

    def invert_pivot(pivot: Array, k: Array | int) -> Array:
        tolerance = _RANK_TOLERANCE * limits.eps * matrix[k, k] + limits.tiny
        return masked_reciprocal(pivot, pivot > tolerance)

    def eliminate_column(reduced: Array, k: Array) -> tuple[Array, Array]:
        inverse_pivot = invert_pivot(reduced[k, k], k)
        update = reduced[:, k][:, None] * (reduced[k] * inverse_pivot[None])[None]
        return reduced - update, inverse_pivot

    if len(matrix) > get_codegen_limits().max_unrolled_unknowns:
        _, inverse_pivots = control_flow.scan(eliminate_column, matrix, jnp.arange(len(matrix)))
        return inverse_pivots > 0
    _, inverse_pivots = _factorize_ldl(matrix, invert_pivot)
    return jnp.stack([inverse_pivot > 0 for inverse_pivot in inverse_pivots])


def _factorize_ldl(
    matrix: Array, invert_pivot: _PivotInverter
) -> tuple[dict[tuple, Array], list[Array]]:
    """Factorize `matrix` as ``U' D U``; return U above its unit diagonal, and the inverse of D.

    U is keyed by (row, column). The code is unrolled entry by entry, so that it can be one kernel.
    """
    size = len(matrix)
    reduced = {(i, j): matrix[i, j] for i, j in combinations_with_replacement(range(size), 2)}
    upper = {}
    inverse_pivots = []
    for k in range(size):
        inverse_pivots.append(invert_pivot(reduced[k, k], k))
        upper |= {(k, j): reduced[k, j] * inverse_pivots[k] for j in range(k + 1, size)}
        for i, j in combinations_with_replacement(range(k + 1, size), 2):
            reduced[i, j] -= reduced[k, i] * upper[k, j]
    return upper, inverse_pivots


def invert_positive_definite(matrix: Array) -> Array:
    """Invert one `matrix`, after scaling it to a unit diagonal and adding a rounding-size ridge."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    column_scaling = lax.rsqrt(lax.stop_gradient(jnp.diagonal(matrix)) + _MIN_DIAGONAL)
    scaling = column_scaling[:, None] * column_scaling[None]
    ridge = _MIN_PIVOT * len(matrix) ** 0.5 * jnp.finfo(matrix.dtype).eps
    scaled = matrix * scaling + ridge * identity
    if len(matrix) <= get_codegen_limits().max_unrolled_unknowns:
        free = jnp.ones(matrix.shape, bool)
        return solve_symmetric(scaled[..., None], identity, free) * scaling
    lower = lax.linalg.cholesky(scaled, symmetrize_input=False)
    inverse_lower = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    return contract(inverse_lower.T, inverse_lower) * scaling


def solve_symmetric(matrix: Array, vector: Array, free: Array) -> Array:
    """Solve ``matrix @ x = vector`` for the `free` entries of x; the others are zero.

    `matrix` has shape (terms, terms, ...), and `vector` and the mask `free` (terms, ...). A pivot
    below the rounding error is raised to that level, so a singular system gets a long but finite
    step along its null space.
    """
    limits = jnp.finfo(matrix.dtype)
    if matrix.ndim == 2 and len(matrix) > _MAX_LOOPED_UNKNOWNS:
        free = free & (jnp.diag(matrix) > limits.tiny)
        ridge = jnp.diag(jnp.where(free, _MIN_PIVOT * limits.eps * jnp.diag(matrix), 1))
        return jnp.linalg.solve(matrix * (free[:, None] & free[None]) + ridge, vector * free)

    def invert_pivot(pivot: Array, k: Array | int) -> Array:
        pivot = jnp.maximum(pivot, _MIN_PIVOT * limits.eps * matrix[k, k])
        return masked_reciprocal(pivot, free[k] & (pivot > limits.tiny))

    if len(matrix) > get_codegen_limits().max_unrolled_unknowns:
        return _solve_gauss_jordan(matrix, vector, invert_pivot)
    return _solve_ldl(matrix, vector, invert_pivot)


def _solve_gauss_jordan(matrix: Array, vector: Array, invert_pivot: _PivotInverter) -> Array:
    """Solve ``matrix @ x = vector`` by Gauss-Jordan elimination, in a loop over the columns."""

    def eliminate_column(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        reduced, solution = state
        is_pivot_row = append_broadcast_axes(jnp.arange(len(solution)) == k, solution)
        column = jnp.where(is_pivot_row, -1, reduced[:, k])
        factors = cpu_fusion_barrier(column * invert_pivot(reduced[k, k], k)[None])
        other_rows = jnp.where(is_pivot_row[:, None], 0, reduced)
        reduced = other_rows - factors[:, None] * cpu_fusion_barrier(reduced[k])[None]
        other_entries = jnp.where(is_pivot_row, 0, solution)
        solution = other_entries - factors * cpu_fusion_barrier(solution[k])[None]
        return (reduced, solution), None

    columns = jnp.arange(len(matrix))
    (_, solution), _ = control_flow.scan(eliminate_column, (matrix, vector), columns)
    return solution


def _solve_ldl(matrix: Array, vector: Array, invert_pivot: _PivotInverter) -> Array:
    """Solve ``matrix @ x = vector`` by an unrolled LDL factorization and two substitutions."""
    upper, inverse_pivots = _factorize_ldl(matrix, invert_pivot)
    rows = list(vector)
    for k, j in upper:
        rows[j] -= upper[k, j] * rows[k]
    rows = list(map(jnp.multiply, rows, inverse_pivots, strict=True))
    for k, j in reversed(upper):
        rows[k] -= upper[k, j] * rows[j]
    return stack_rows(rows)
