"""Weighted polynomial least squares in dyadic windows of a sorted series, in linear time per level.

A window is a run of 2, 4, 8, ... observations, and is merged from two children of half its size.
It stores the three-term recurrence of the polynomials that are orthonormal under its weights, and
the coefficients of the responses in that basis. The Lanczos process merges two children, and gives
the matrices that restrict a polynomial to them: Alpert's multiwavelets, for arbitrary positions and
weights. No power of x is formed, so gaps and very unequal weights lose little precision.

The last axis indexes the windows by their first observation. Those at the ends include padding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._execution.arrays import Array
from .._execution.guards import SQRT_TINY, TINY
from .._execution.xla import clamp, cpu_fusion_barrier, reciprocal, safe_rsqrt, stack_rows, sum_rows
from .points import CompensatedArray

TERM_COUNT = 5
"""The number of polynomial terms: degrees 0 to 4."""

_POINT_WIDTH_EXPONENT = 0.43  # an observation's relative width is this power of the machine epsilon
_LANCZOS_RIDGE = 1e-4  # regularizes a polynomial's norm, in units of relative point width * span
_MAX_NORM_RATIO = 4  # limits the information that one degree gains over the previous one
_RANK_TOLERANCE = 1e-4  # a term with this information per observation adds 1/2 to the rank


class OrthogonalPolynomialFit(NamedTuple):
    """The least-squares fits of all windows of one size. Every array has shape (windows,)."""

    x: CompensatedArray
    """The position of the first observation. `start`, `end` and `center` are offsets from it."""
    start: Array
    end: Array
    center: Array
    """The weighted mean of the positions."""
    weight_sum: Array
    mean: Array
    """The weighted mean of the responses."""
    observation_count: Array
    """The effective number of observations, to which an outlier adds less than 1."""
    rank: Array
    """The effective number of terms that absorb noise."""
    diagonal: tuple[Array, ...]
    """The diagonal of the Jacobi matrix in offsets from `center`, without its first entry, 0."""
    off_diagonal: tuple[Array, ...]
    """The off-diagonal of the Jacobi matrix."""
    coefficients: tuple[Array, ...]
    """The coefficients of the orthonormal polynomials of degree 1 and higher."""


class MergeStatistics(NamedTuple):
    """The fits of merged windows, and their relation to the fits of their children."""

    coefficients: Array
    """Shape (terms, windows). If the weights are precisions, their noise has variance 1."""
    information: Array
    """Shape (terms, windows): the observation count times how well positions determine a term."""
    span: Array
    """The width of the window, in units of x."""
    lack_of_fit: Array
    """The residual sum of squares of the window minus those of its two children."""
    lack_of_fit_dof: Array
    """The degrees of freedom of `lack_of_fit`."""
    child_transforms: tuple[tuple[Array, ...], ...]
    """Entry [k][j], of shape (2, windows), is coefficient j of polynomial k in each child."""


class _LanczosResult(NamedTuple):
    """The orthonormal basis of merged windows, and the fit in it."""

    polynomials: tuple[tuple[Array, ...], ...]
    """In the bases of the children, as `MergeStatistics.child_transforms`."""
    diagonal: tuple[Array, ...]
    off_diagonal: tuple[Array, ...]
    coefficients: tuple[Array, ...]
    residual_squares: Array


def get_relative_point_width(dtype: np.dtype) -> float:
    """Return the standard deviation of a single observation's position, in half spacings.

    The nonzero width gives a window of one observation a basis that can represent derivatives.
    """
    return float(jnp.finfo(dtype).eps ** _POINT_WIDTH_EXPONENT)


def build_unit_windows(
    x: CompensatedArray,
    half_spacings: Array,
    y: Array,
    weights: Array,
    observation_counts: Array,
    noise_dof: Array,
) -> OrthogonalPolynomialFit:
    """Build a window for each observation, which covers ``x ± half_spacings``.

    All arguments have shape (n,). `observation_counts` is each row's contribution to the sample
    size and `noise_dof` its contribution to the degrees of freedom of the noise, both in [0, 1].
    The position is treated as a narrow Gaussian, so the basis is that of the Hermite polynomials.
    """
    zeros = jnp.zeros_like(y)
    point_width = get_relative_point_width(y.dtype) * half_spacings
    return OrthogonalPolynomialFit(
        x=x,
        start=-half_spacings,
        end=half_spacings,
        center=zeros,
        weight_sum=weights,
        mean=y,
        observation_count=observation_counts,
        rank=noise_dof,
        diagonal=(zeros,) * (TERM_COUNT - 2),
        off_diagonal=tuple(point_width * degree**0.5 for degree in range(1, TERM_COUNT)),
        coefficients=(zeros,) * (TERM_COUNT - 1),
    )


def prepend_empty_windows(windows: OrthogonalPolynomialFit, count: int) -> OrthogonalPolynomialFit:
    """Prepend `count` windows of weight zero, at the position of the first of `windows`."""
    padded = jax.tree.map(lambda a: jnp.pad(a, (count, 0)), windows)
    x, start = jax.tree.map(lambda a: jnp.pad(a, (count, 0), "edge"), (windows.x, windows.start))
    return padded._replace(x=x, start=start)


def shift_rows(
    rows: Sequence[Array], offsets: Sequence[Array | int], max_offset: int
) -> list[Array]:
    """Return, for each of `rows`, the array with ``row[i + offsets[k]]`` at index [k, i].

    The rows have equal lengths, and are zero beyond their ends. The offsets may be traced, and
    `max_offset` is a static bound on their absolute values.
    """
    length = len(rows[0])
    margin = jnp.zeros(max_offset, rows[0].dtype)
    parts = [margin]
    for row in rows:
        parts += [cpu_fusion_barrier(row), margin]
    concatenated = cpu_fusion_barrier(jnp.concatenate(parts))
    row_starts = max_offset + (length + max_offset) * np.arange(len(rows))
    starts = (row_starts[:, None] + jnp.stack(offsets)[None]).reshape(-1, 1)
    dimensions = lax.GatherDimensionNumbers(
        offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)
    )
    shifted = lax.gather(concatenated, starts, dimensions, (length,), mode="promise_in_bounds")
    return list(cpu_fusion_barrier(shifted).reshape(len(rows), len(offsets), length))


def merge_windows(
    windows: OrthogonalPolynomialFit, offset: Array, max_offset: int
) -> tuple[OrthogonalPolynomialFit, MergeStatistics]:
    """Merge each window i with window ``i + offset``, and return the next level of the pyramid.

    `offset` may be traced, and `max_offset` is a static bound on it.
    """
    leaves, structure = jax.tree.flatten(windows)
    children = jax.tree.unflatten(structure, shift_rows(leaves, [0, offset], max_offset))
    left = jax.tree.map(lambda a: a[0], children)
    right = jax.tree.map(lambda a: a[1], children)

    weight_sum = cpu_fusion_barrier(left.weight_sum + right.weight_sum)
    inverse_norm = cpu_fusion_barrier(safe_rsqrt(weight_sum))
    child_norms = cpu_fusion_barrier(children.weight_sum * safe_rsqrt(children.weight_sum))
    constant_polynomial = cpu_fusion_barrier(child_norms * inverse_norm[None])
    weight_fractions = constant_polynomial**2
    left_fraction = weight_fractions[0]
    right_fraction = weight_fractions[1]

    has_right = right.weight_sum > 0
    right_origin = cpu_fusion_barrier(jnp.where(has_right, right.x.minus(left.x), 0))
    end = cpu_fusion_barrier(jnp.where(has_right, right_origin + right.end, left.end))
    span = cpu_fusion_barrier(end - left.start)
    center_difference = right_origin + right.center - left.center
    mean_difference = right.mean - left.mean

    # Times a right-minus-left difference, these give each child's deviation from the merged mean.
    deviation_factors = stack_rows([-right_fraction, left_fraction])
    center_offsets = cpu_fusion_barrier(deviation_factors * center_difference[None])
    mean_residuals = cpu_fusion_barrier(child_norms * deviation_factors * mean_difference[None])
    fit = _run_lanczos(
        constant_polynomial,
        child_diagonal=[center_offsets, *(center_offsets + a for a in children.diagonal)],
        child_off_diagonal=children.off_diagonal,
        responses=[mean_residuals, *children.coefficients],
        ridge=(_LANCZOS_RIDGE * get_relative_point_width(weight_sum.dtype) * span) ** 2,
    )

    count = cpu_fusion_barrier(left.observation_count + right.observation_count)
    information = _compute_information(count, fit.off_diagonal, span)
    is_determined = information * reciprocal(information + _RANK_TOLERANCE * count[None] + TINY)
    child_rank = left.rank + right.rank
    rank = jnp.minimum(cpu_fusion_barrier(sum_rows(is_determined)), child_rank)
    # Starting from the child with more weight reproduces a constant exactly.
    mean = jnp.where(
        left_fraction > 0.5,
        left.mean + right_fraction * mean_difference,
        right.mean - left_fraction * mean_difference,
    )
    merged = OrthogonalPolynomialFit(
        x=left.x,
        start=left.start,
        end=end,
        center=left.center + right_fraction * center_difference,
        weight_sum=weight_sum,
        mean=cpu_fusion_barrier(mean),
        observation_count=count,
        rank=rank,
        diagonal=fit.diagonal,
        off_diagonal=fit.off_diagonal,
        coefficients=fit.coefficients,
    )
    statistics = MergeStatistics(
        coefficients=stack_rows([merged.mean * weight_sum * inverse_norm, *fit.coefficients]),
        information=information,
        span=span,
        lack_of_fit=fit.residual_squares,
        lack_of_fit_dof=cpu_fusion_barrier(clamp(child_rank - rank, 0)),
        child_transforms=fit.polynomials,
    )
    return merged, statistics


def _run_lanczos(
    constant_polynomial: Array,
    child_diagonal: Sequence[Array],
    child_off_diagonal: Sequence[Array],
    responses: Sequence[Array],
    ridge: Array,
) -> _LanczosResult:
    """Orthonormalize the polynomials on two children, and project `responses` onto them.

    A vector is a sequence, by degree, of its coefficients in the children's bases, each of shape
    (2, windows). Multiplication by x is the children's Jacobi matrix, which `child_diagonal` and
    `child_off_diagonal` give. `responses` is centered. `ridge` is added to each squared norm.
    """
    polynomials: list[tuple[Array, ...]] = [(constant_polynomial,)]
    diagonal = []
    off_diagonal = []
    coefficients = []
    residuals = list(responses)
    for degree in range(1, TERM_COUNT):
        previous = polynomials[-1]
        vector: list[Any] = [d * q for d, q in zip(child_diagonal, previous, strict=False)]
        vector.append(0)
        for j, entry in enumerate(child_off_diagonal[:degree]):
            vector[j + 1] += entry * previous[j]
            vector[j] += entry * previous[j + 1] if j + 1 < degree else 0
        if degree > 1:  # x is centered, so it is already orthogonal to the constant
            for j, q in enumerate(polynomials[-2]):
                vector[j] -= off_diagonal[-1][None] * q
            diagonal.append(_compute_inner_product(vector, previous))
            for j, q in enumerate(previous):
                vector[j] -= diagonal[-1][None] * q
        squared_norm = _compute_inner_product(vector, vector)
        inverse_norm = cpu_fusion_barrier(safe_rsqrt(squared_norm + ridge))
        off_diagonal.append(cpu_fusion_barrier(squared_norm * inverse_norm))
        polynomials.append(tuple(cpu_fusion_barrier(a * inverse_norm[None]) for a in vector))
        coefficients.append(_compute_inner_product(residuals, polynomials[-1]))
        for j, q in enumerate(polynomials[-1]):
            residuals[j] -= coefficients[-1][None] * q
    return _LanczosResult(
        polynomials=tuple(polynomials),
        diagonal=tuple(diagonal),
        off_diagonal=tuple(off_diagonal),
        coefficients=tuple(coefficients),
        residual_squares=_compute_inner_product(residuals, residuals),
    )


def _compute_information(count: Array, off_diagonal: Sequence[Array], span: Array) -> Array:
    """Return the information about each term, with shape (terms, windows).

    For degree k it is ``count * prod((4 * off_diagonal[:k] / span) ** 2)``. For evenly spaced
    positions every factor is near 1, because the Legendre recurrence tends to ``span / 4``.
    """
    inverse_quarter_span = cpu_fusion_barrier(4 * reciprocal(clamp(span, SQRT_TINY)))
    information = [count]
    for entry in off_diagonal:
        ratio = clamp(entry * inverse_quarter_span, high=_MAX_NORM_RATIO)
        information.append(information[-1] * ratio**2)
    return stack_rows(information)


def _compute_inner_product(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """Sum ``first[j] * second[j]``, of shape (2, windows), over their common j and the children."""
    child_sums = sum_rows([a * b for a, b in zip(first, second, strict=False)])
    return cpu_fusion_barrier(sum_rows(child_sums))
