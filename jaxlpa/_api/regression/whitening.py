"""Whitening: orthonormal columns for a regression, from columns of any scale and offset."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._execution.arrays import Array, get_array_namespace, stop_gradient
from ..._execution.guards import TINY
from ..._execution.xla import contract

_BLOCK_ELEMENTS = 2**15  # so that a block of rows fits in the CPU cache
_MIN_BLOCK_ROWS_PER_COLUMN = 8  # so that a block's QR factor is much smaller than the block
# Bounds on a column's relative rounding error, in machine epsilons: of the input, and of the QR.
_INPUT_ERROR_FACTOR = 2
_QR_ERROR_FACTOR = 30


class WhitenedDesign(NamedTuple):
    """A design of shape (n, m), transformed so that its weighted columns are orthonormal."""

    columns: Array
    """(n, m): ``design @ transform``."""
    transform: Array
    """(m, m). It also maps coefficients of `columns` to coefficients of the design."""
    intercept: Array
    """(m,): the coefficients that give 1 in every row if a column is constant, or else zeros."""
    is_dependent: Array
    """(m,): whether the preceding columns span each column. Only the first true one is reliable."""


class _ColumnScaling(NamedTuple):
    """The centering and scaling of a design's columns. Each field has shape (m,)."""

    intercept: Array
    """As in `WhitenedDesign`."""
    centers: Array
    """The weighted means; zero for the constant column, and for all if none is constant."""
    scales: Array
    """The largest absolute deviations from `centers`, or 1 where those are zero."""


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return ``left @ right``, at full precision on a GPU too."""
    return left @ right if get_array_namespace(left, right) is np else contract(left, right)


def map_row_blocks(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply `function` to blocks of the rows of `arrays`, and concatenate the results.

    NumPy makes many passes over its input, which is fastest within the CPU cache. JAX arrays form a
    single block.
    """
    if get_array_namespace(arrays) is not np:
        return function(*arrays)
    row_count, column_count = arrays[0].shape
    block_length = max(_BLOCK_ELEMENTS // column_count, _MIN_BLOCK_ROWS_PER_COLUMN * column_count)
    results = [
        function(*(np.asfortranarray(array[start : start + block_length]) for array in arrays))
        for start in range(0, row_count, block_length)
    ]
    return np.concatenate(results)


def center_columns(design: np.ndarray, is_complete: Array) -> tuple[np.ndarray, np.ndarray]:
    """Subtract the medians from the other columns of `design`, if one is a nonzero constant.

    Returns ``design @ centering``, with zeros in the rows where `is_complete` is false, and the
    (m, m) matrix `centering`.
    """
    rows = design[is_complete]
    centering = np.eye(design.shape[1])
    constant_columns = np.flatnonzero((rows == rows[:1]).all(axis=0) & rows[:1].any(axis=0))
    if len(constant_columns):
        constant = constant_columns[0]
        centering[constant] -= np.median(rows, axis=0) / rows[0, constant]
        centering[constant, constant] = 1
    return np.where(is_complete[:, None], design, 0) @ centering, centering


def whiten_design(design: Array, weights: Array, input_epsilon: float) -> WhitenedDesign:
    """Whiten an (n, m) `design` by a weighted QR decomposition.

    Rows of weight zero may hold anything, and become zeros. `input_epsilon` is the machine epsilon
    of the user's dtype. The fit does not depend on the transformation, so that needs no derivative.
    """
    namespace = get_array_namespace(design, weights)
    detached_design, weights = stop_gradient((design, weights))
    weight_sum = namespace.maximum(weights.sum(), TINY)
    scaling = _compute_column_scaling(detached_design, weights, weight_sum)

    def center_rows(rows: Array, weights: Array) -> Array:
        rows = namespace.where(weights[:, None] > 0, rows, 0)
        ones = multiply_matrices(rows, scaling.intercept)
        return rows - (scaling.centers[:, None] * ones[None]).T

    def factorize_block(rows: Array, weights: Array) -> Array:
        scaled = center_rows(rows, weights) * (1 / scaling.scales)[None]
        weighted = scaled * namespace.sqrt(weights / weight_sum)[:, None]
        return namespace.linalg.qr(weighted, mode="r")

    block_factors = map_row_blocks(factorize_block, detached_design, weights)
    # Rows of zeros make the triangular factor square even if there are fewer rows than columns.
    block_factors = namespace.pad(block_factors, [(0, design.shape[1]), (0, 0)])
    triangle = namespace.linalg.qr(block_factors, mode="r")
    inverse, is_dependent = _invert_triangle(triangle, scaling, input_epsilon)
    centered_transform = inverse / scaling.scales[:, None]
    offsets = multiply_matrices(scaling.centers, centered_transform)
    transform = centered_transform - scaling.intercept[:, None] * offsets[None]

    def whiten_block(rows: Array, weights: Array) -> Array:
        return multiply_matrices(center_rows(rows, weights), centered_transform)

    columns = map_row_blocks(whiten_block, design, weights)
    return WhitenedDesign(columns, transform, scaling.intercept, is_dependent)


def _compute_column_scaling(design: Array, weights: Array, weight_sum: Array) -> _ColumnScaling:
    """Return the intercept, centers and scales of `design`, over its rows of positive weight."""
    namespace = get_array_namespace(design, weights)
    first_row = namespace.nan_to_num(design[namespace.argmax(weights > 0)])

    def summarize_block(rows: Array, weights: Array) -> Array:
        rows = namespace.where(weights[:, None] > 0, rows, first_row[None])
        weighted_sum = multiply_matrices(weights / weight_sum, rows)
        return namespace.stack([rows.min(axis=0), rows.max(axis=0), weighted_sum])[None]

    minima, maxima, sums = map_row_blocks(summarize_block, design, weights).transpose(1, 0, 2)
    minimum = minima.min(axis=0)
    maximum = maxima.max(axis=0)
    is_constant = (minimum == maximum) & (first_row != 0)
    is_intercept = is_constant & (namespace.cumsum(is_constant) == 1)
    intercept = namespace.where(is_intercept, 1 / namespace.where(is_intercept, first_row, 1), 0)
    # With an intercept the other columns can be centered, which loses no precision.
    centers = namespace.where(is_intercept | ~is_intercept.any(), 0, sums.sum(axis=0))
    scales = namespace.maximum(namespace.abs(maximum - centers), namespace.abs(minimum - centers))
    return _ColumnScaling(intercept, centers, namespace.where(scales > 0, scales, 1))


def _invert_triangle(
    triangle: Array, scaling: _ColumnScaling, input_epsilon: float
) -> tuple[Array, Array]:
    """Return the inverse of the (m, m) QR factor `triangle`, and flags of the dependent columns.

    If any column is dependent, the identity replaces the inverse.
    """
    namespace = get_array_namespace(triangle)
    identity = namespace.eye(len(triangle), dtype=triangle.dtype)
    column_norms = namespace.linalg.norm(triangle, axis=0)
    has_zero_pivot = namespace.abs(namespace.diagonal(triangle)) <= input_epsilon * column_norms
    solve = np.linalg.solve if namespace is np else jax.scipy.linalg.solve_triangular
    inverse = solve(namespace.where(has_zero_pivot[None], identity, triangle), identity)
    # A column is dependent if the propagated rounding errors are as large as its whitened form.
    input_error = _INPUT_ERROR_FACTOR * input_epsilon
    relative_error = input_error + _QR_ERROR_FACTOR * jnp.finfo(triangle.dtype).eps
    centering_errors = input_error * namespace.abs(scaling.centers) / scaling.scales
    rounding_errors = centering_errors + relative_error * column_norms
    is_resolved = multiply_matrices(rounding_errors, namespace.abs(inverse)) < 1
    is_dependent = has_zero_pivot | ~is_resolved
    return namespace.where(is_dependent.any(), identity, inverse), is_dependent
