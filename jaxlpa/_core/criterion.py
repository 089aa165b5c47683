"""The windows that a geometry passes to the solver, and the criterion and its derivatives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.codegen import get_codegen_limits
from .._execution.xla import (
    clamp,
    contract,
    cpu_fusion_barrier,
    optimization_barrier,
    repeat_rows,
    save_for_gradient,
    sum_rows,
)
from .contrasts import Contrast
from .linalg import append_broadcast_axes, find_independent_columns, solve_symmetric


class Segments(NamedTuple):
    """Groups of consecutive columns, along the last axis, that each hold one large window.

    Every column receives the sums over its whole segment, so the columns of a segment take the same
    solver steps and converge to the same fit.
    """

    first_columns: Array | None = None
    """For each column, the index of its segment's first; None if every window is one column."""

    def broadcast_first(self, values: Array) -> Array:
        """Broadcast `values`, of shape (..., columns), from the first column of each segment."""
        if self.first_columns is None:
            return values
        values = cpu_fusion_barrier(values)
        return cpu_fusion_barrier(jnp.take(values, self.first_columns, axis=-1, mode="clip"))

    def sum(self, values: Array) -> Array:
        """Replace each column of `values` with the sum over its segment."""
        if self.first_columns is None:
            return values
        return self.broadcast_first(jnp.zeros_like(values).at[..., self.first_columns].add(values))

    def max(self, values: Array) -> Array:
        """Replace each column of `values` with the maximum over its segment."""
        if self.first_columns is None:
            return values
        return self.broadcast_first(jnp.asarray(values).at[..., self.first_columns].max(values))

    def select_columns(self, columns: Array) -> Segments:
        """Return the segments of `columns`, which are ascending indices of whole segments.

        An index that is out of range becomes a segment of one column.
        """
        if self.first_columns is None:
            return self
        index_in_segment = jnp.arange(len(self.first_columns)) - self.first_columns
        index_in_segment = jnp.take(index_in_segment, columns, fill_value=0)
        return Segments(jnp.arange(len(columns)) - index_in_segment)


MAX_RESIDUAL = 1e15  # in scales; residuals are clipped so that their squares fit in float32
_BLOCK_ROW_COUNT = 2**12  # this many rows of one window fit in the CPU cache
_MAX_ELEMENTWISE_TERMS = 4  # with more terms, a matrix product is faster than fused arithmetic

type Linearization = Callable[[Array], tuple[Array, Array]]
"""A function from residuals to their influence (psi) and their curvature."""


class Window(eqx.Module):
    """The observations around one evaluation point, or around a batch of them.

    A batch runs along one trailing axis, written ``...`` below. If all points have the same
    offsets, as on a grid, each sum is a single matrix product. Coefficients have shape
    (terms, ...). In the formulas, sums run over the taps, w is `kernel` times `weights`, and U is
    `basis` times `precision`.

    Attributes
    ----------
    basis : (taps, terms) or (taps, terms, points)
        The monomials at each offset.
    kernel : (taps,)
        The kernel at each offset. If the offsets differ between points, it is part of `weights`.
    responses : (taps, ...)
        Finite everywhere, also where the weight is zero.
    weights : (taps, ...)
        They multiply the kernel. Zero marks a missing observation.
    scale : (...)
        The unit of the residuals.
    precision : (taps, ...) or None
        `scale` divided by each observation's scale, if the noise is heteroscedastic in a window.
    segments : Segments
        Which columns belong to the same window.
    """

    basis: Array
    kernel: Array
    responses: Array
    weights: Array
    scale: Array
    precision: Array | None = None
    segments: Segments = Segments()

    def select_points(self, indices: Array) -> Window:
        """Return the windows at `indices` of the batch axis."""
        take = functools.partial(jnp.take, indices=indices, axis=-1, mode="clip")
        per_point = (self.responses, self.weights, self.scale, self.precision)
        responses, weights, scale, precision = jax.tree.map(take, per_point)
        basis = self.basis if self._has_common_basis else take(self.basis)
        segments = self.segments.select_columns(indices)
        return Window(basis, self.kernel, responses, weights, scale, precision, segments)

    def evaluate_polynomial(self, coefficients: Array) -> Array:
        """Return the fitted values ``basis @ coefficients``, of shape (taps, ...)."""
        if self._has_common_basis and len(coefficients) > _MAX_ELEMENTWISE_TERMS:
            return contract(self.basis, coefficients)
        fitted = self._broadcast_to_taps(coefficients[0])
        # In a batch the first column of the basis is 1. A single window may have any design.
        if self.responses.ndim == 1:
            fitted = fitted * self.basis[:, 0]
        for term in range(1, len(coefficients)):
            column = append_broadcast_axes(self.basis[:, term], self.responses)
            fitted += column * self._broadcast_to_taps(coefficients[term])
        return fitted

    def compute_residual_decrease(self, step: Array) -> Array:
        """Return ``U @ step``: how much a coefficient `step`, in scales, lowers each residual."""
        return self.apply_precision(self.evaluate_polynomial(step))

    def compute_residuals(self, coefficients: Array) -> Array:
        """Return ``responses - basis @ coefficients``, in units of each observation's scale."""
        differences = self.responses - self.evaluate_polynomial(coefficients)
        residuals = self.apply_precision(differences * self._broadcast_to_taps(1 / self.scale))
        return clamp(residuals, -MAX_RESIDUAL, MAX_RESIDUAL)

    def compute_criterion(self, contrast: Contrast, coefficients: Array) -> Array:
        """Return ``sum(w * rho(residuals))``: equation (2.4) without the factor 1 / (n h^d)."""
        return self.compute_weighted_sum(contrast.rho(self.compute_residuals(coefficients)))

    def compute_weighted_sum(self, values: Array | float = 1.0) -> Array:
        """Return ``sum(w * values)``, of shape (...)."""
        return self.segments.sum(contract(self.kernel, self.weights * values))

    def compute_score(self, influence: Array) -> Array:
        """Return ``sum(w * influence * U)``: for psi, the negative gradient of the criterion."""
        weights = self.apply_precision(self.weights * influence)
        return self._sum_columns(self.basis, self.kernel, weights)

    def compute_gram(self, factor: Array | float = 1.0) -> Array:
        """Return ``sum(w * factor * U U')``: for psi', the Hessian of the criterion."""
        weights = self.apply_precision(self.weights * factor, 2)
        return self._sum_outer_products(self.kernel, weights)

    def linearize(self, coefficients: Array, linearization: Linearization) -> tuple[Array, Array]:
        """Return the score and the Hessian at `coefficients`, given the loss's `linearization`."""
        influence, curvature = linearization(self.compute_residuals(coefficients))
        return self.compute_score(influence), self.compute_gram(curvature)

    def compute_design_moments(self, power: int) -> Array:
        """Return ``sum(w**power * U U')``, of shape (terms, terms, ...)."""
        weights = self.apply_precision(self.weights**power, 2)
        return self._sum_outer_products(self.kernel**power, weights)

    def find_identified_terms(self) -> Array:
        """Return which coefficients the design identifies, as booleans of shape (terms, ...)."""
        return save_for_gradient(find_independent_columns(self.compute_design_moments(1)))

    def compute_relative_variance(self, free: Array, term: Array | int = 0) -> Array:
        """Return the variance of coefficient `term` under least squares, in squared scales.

        Only the coefficients in the mask `free` are fitted.
        """
        unit_vector = jnp.zeros(free.shape, self.basis.dtype).at[term].set(1)
        inverse_row = solve_symmetric(self.compute_design_moments(1), unit_vector, free)
        score_covariance = self.compute_design_moments(2)
        variance = sum_rows(inverse_row * sum_rows(score_covariance * inverse_row[:, None]))
        return save_for_gradient(variance)

    def apply_precision(self, values: Array, power: int = 1) -> Array:
        """Multiply `values`, of shape (taps, ...), by ``precision**power``."""
        return values if self.precision is None else values * self.precision**power

    @property
    def _has_common_basis(self) -> bool:
        return self.basis.ndim == 2

    def _broadcast_to_taps(self, per_point: Array) -> Array:
        """Repeat `per_point`, of shape (...), to shape (taps, ...)."""
        return repeat_rows(per_point, len(self.kernel))

    def _sum_columns(self, columns: Array, kernel: Array, weights: Array) -> Array:
        """Return ``sum(kernel * weights * columns)``, for `columns` laid out like `basis`."""
        is_single = weights.ndim == 1
        if is_single and self.basis.shape[1] <= get_codegen_limits().max_fused_terms:
            sums = [contract(kernel * weights, columns[:, k]) for k in range(columns.shape[1])]
            return jnp.stack(optimization_barrier(sums))
        if is_single and len(weights) > _BLOCK_ROW_COUNT:
            return contract(kernel * weights, columns)
        if is_single:  # under vmap this is one matrix product, not a batch of tiny ones
            return contract(columns.T * weights[None], kernel)
        if self._has_common_basis:
            return contract((columns * kernel[:, None]).T, weights)
        return self.segments.sum(contract(kernel, columns * cpu_fusion_barrier(weights)[:, None]))

    def _sum_outer_products(self, kernel: Array, weights: Array) -> Array:
        """Return ``sum(kernel * weights * outer(basis, basis))``, as (terms, terms, ...)."""
        term_count = self.basis.shape[1]
        if weights.ndim == 1 and term_count > _MAX_ELEMENTWISE_TERMS:
            # For a single window, storing the products of the columns costs more than it saves.
            return _compute_blocked_gram(self.basis, kernel * weights)
        rows, columns = np.triu_indices(term_count)
        packed_index = np.empty((term_count, term_count), np.int32)
        packed_index[rows, columns] = packed_index[columns, rows] = np.arange(len(rows))
        products = self.basis[:, rows] * self.basis[:, columns]
        if not self._has_common_basis:
            products = cpu_fusion_barrier(products)
        return self._sum_columns(products, kernel, weights)[packed_index]


def _compute_blocked_gram(design: Array, weights: Array) -> Array:
    """Return ``design.T @ diag(weights) @ design``, in cache-sized blocks of rows if it is long."""

    def compute_gram(design: Array, weights: Array) -> Array:
        return contract((design * weights[:, None]).T, design)

    def add_block(index: Array, gram: Array) -> Array:
        block = (
            lax.dynamic_slice_in_dim(array, index * _BLOCK_ROW_COUNT, _BLOCK_ROW_COUNT)
            for array in (design, weights)
        )
        return gram + compute_gram(*block)

    if len(design) <= get_codegen_limits().max_unblocked_rows:
        return compute_gram(design, weights)
    block_count = len(design) // _BLOCK_ROW_COUNT
    remainder = slice(block_count * _BLOCK_ROW_COUNT, None)
    remainder_gram = compute_gram(design[remainder], weights[remainder])
    return control_flow.fori_loop(0, block_count, add_block, remainder_gram)
