"""Polynomial bases: the monomials U(z) of equation (2.1), and 1-D orthogonal polynomials."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from .._execution.arrays import Array
from .._execution.guards import SQRT_HUGE, TINY
from .._execution.xla import (
    clamp,
    cpu_fusion_barrier,
    cumsum_rows,
    reciprocal,
    stack_rows,
    sum_rows,
)


def list_exponents(dimension: int, degree: int) -> tuple[tuple[int, ...], ...]:
    """List the exponents of the monomials up to `degree`, in the order 1, x, y, x^2, xy, ..."""
    return tuple(
        tuple(factors.count(axis) for axis in range(dimension))
        for total_degree in range(degree + 1)
        for factors in itertools.combinations_with_replacement(range(dimension), total_degree)
    )


def evaluate_monomials(z: Array, degree: int) -> Array:
    """Evaluate U up to `degree` at offsets `z` of shape (taps, d, ...), as (taps, terms, ...)."""
    ones = jnp.ones_like(z[:, 0])
    columns = []
    for exponents in list_exponents(z.shape[1], degree):
        factors = (z[:, axis] ** power for axis, power in enumerate(exponents) if power)
        columns.append(math.prod(factors, start=ones))
    return jnp.stack(columns, axis=1)


def recenter_polynomial(coefficients: Sequence[Any], offsets: Sequence[Any]) -> list[Any]:
    """Return the coefficients of ``p(z + offsets)``, given those of p (a Taylor shift).

    `coefficients` has one array per monomial, in the order of `list_exponents`, and `offsets` one
    per axis. The method is Horner's scheme, repeated for each order of derivative.
    """
    dimension = len(offsets)
    degree = next(b for b in itertools.count() if math.comb(b + dimension, b) >= len(coefficients))
    terms = dict(zip(list_exponents(dimension, degree), coefficients, strict=True))
    for axis, offset in enumerate(offsets):
        for order in range(degree):
            for exponents in sorted(terms, key=lambda exponents: -exponents[axis]):
                higher = (*exponents[:axis], exponents[axis] + 1, *exponents[axis + 1 :])
                if exponents[axis] >= order and higher in terms:
                    terms[exponents] = terms[exponents] + offset * terms[higher]
    return list(terms.values())


class OrthogonalExpansion(NamedTuple):
    """A least-squares fit in monic orthogonal polynomials, one of each degree along axis 0.

    The fit of a lower degree is a prefix of the same terms, and no linear system is solved.
    """

    coefficients: Array
    squared_norms: Array
    """The weighted sum of squares of each polynomial."""
    values: Array
    """Each polynomial at the evaluation point."""
    residual_sum_of_squares: Array
    """The weighted residual sum of squares at the highest degree. It has no axis of degrees."""


_RELATIVE_RIDGE = 1e-10  # added to each squared norm, as a fraction of the sum of the weights


def fit_orthogonal_polynomials(
    z: Array, weights: Array, y: Array, at: Array, degree: int
) -> OrthogonalExpansion:
    """Fit `y` by weighted least squares, with Stieltjes' three-term recurrence up to `degree`.

    `z`, `weights` and `y` have shape (taps, ...), and the evaluation point `at` has shape (...).
    The offsets `z` must be of order 1.
    """

    def sum_weighted_products(*factors: Sequence[Array]) -> Array:
        # The zip ends with the weights, and so excludes the evaluation point.
        taps = zip(weights, *factors, strict=False)
        return sum_rows([functools.reduce(jnp.multiply, tap) for tap in taps])

    # Only per-window scalars are materialized. Each sum recomputes the polynomials.
    positions = [*z, at]
    residuals = list(y)
    previous = [0.0] * len(positions)
    current = [jnp.ones_like(at)] * len(positions)
    inverse_norm = 0.0
    ridge = _RELATIVE_RIDGE * sum_rows(weights) + TINY
    terms = []
    for _ in range(degree + 1):
        norm = cpu_fusion_barrier(sum_weighted_products(current, current))
        norm_ratio = norm * inverse_norm
        inverse_norm = cpu_fusion_barrier(reciprocal(norm + ridge))
        coefficient = cpu_fusion_barrier(sum_weighted_products(current, residuals) * inverse_norm)
        residuals = [r - coefficient * q for r, q in zip(residuals, current, strict=False)]
        terms.append((coefficient, norm, current[-1]))
        first_moment = sum_weighted_products(current, current, positions)
        center = cpu_fusion_barrier(first_moment * inverse_norm)
        following = [
            (x - center) * q - norm_ratio * p
            for x, q, p in zip(positions, current, previous, strict=True)
        ]
        previous = current
        current = following
    residual_squares = cpu_fusion_barrier(sum_weighted_products(residuals, residuals))
    coefficients, norms, values = map(stack_rows, zip(*terms, strict=True))
    return OrthogonalExpansion(coefficients, norms, values, residual_squares)


_PRIOR_TAIL_SQUARE = 10  # the prior variance of a term doubles at this squared z-score
_MAX_PRIOR_SQUARE = 1e9  # keeps the inflated prior variance finite in float32


def shrink_terms(squares: Array, variance_ratios: Array) -> tuple[Array, Array]:
    """Return each orthogonal term's shrinkage factor, and the penalized misfit at each degree.

    `squares` holds the terms' squared z-scores and `variance_ratios` their prior variances over
    their noise variances, both of shape (degrees, ...). The factor is ``v / (1 + v)`` with
    ``v = ratio * (1 + (square / 10)**2)``. This prior is heavy-tailed: a term far above the noise
    is not shrunk. Nor is the constant. The misfit at degree k is the sum of
    ``square * (1 - factor)`` up to k, plus the sum of the squares above k.
    """
    degrees = jnp.arange(len(squares)).reshape(-1, *[1] * (squares.ndim - 1))
    squares = cpu_fusion_barrier(clamp(squares * (degrees > 0), high=SQRT_HUGE))
    inflation = 1 + (clamp(squares, high=_MAX_PRIOR_SQUARE) / _PRIOR_TAIL_SQUARE) ** 2
    removed = cpu_fusion_barrier(reciprocal(1 + variance_ratios * inflation) * (degrees > 0))
    omitted = sum_rows([(degrees < k) * squares[k][None] for k in range(1, len(squares))])
    return 1 - removed, cumsum_rows(squares * removed) + omitted
