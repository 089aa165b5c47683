"""Evaluate the local polynomials of a series' observations at any targets."""

import jax.numpy as jnp
import numpy as np

from ..._core.basis import recenter_polynomial
from ..._core.linalg import masked_reciprocal
from ..._data.estimate import Estimate, build_status
from ..._execution.arrays import Array
from ..._execution.guards import LARGE, TINY
from ..._execution.jit import jitted
from ..._geometry.line import SortedLine
from ..._geometry.points import MIN_WIDTH, CompensatedArray, Interpolation
from ..problem import Problem
from .two_sided import SeriesEstimate

_STDERR_GROWTH = 4  # per bandwidth of distance from the observation


@jitted
def evaluate_at_targets(
    curve: SeriesEstimate, problem: Problem, degree: int, is_causal: bool
) -> Estimate:
    """Interpolate the polynomials of the rows on both sides of each target, or use the one before.

    `curve` has an entry for each row of `problem`, and `degree` is that of the result.
    """
    line = SortedLine.from_points(problem.points)
    targets = problem.positions.targets.take((..., 0))
    if is_causal:
        rows = line.compute_interpolation(targets).centers[:1]
        weights = jnp.ones(rows.shape, curve.width.dtype)
    else:
        rows, weights = _find_sides(line, targets)
    # One row stands for all that are tied with it, so that they get the same estimate.
    first_tied, last_tied = line.find_ties()
    rows = (last_tied if is_causal else (first_tied + last_tied) // 2)[rows]
    sides = SeriesEstimate(*(jnp.take(field, rows, axis=-1, mode="clip") for field in curve))
    offsets = targets.take(None).minus(line.x.take(rows))
    growth = 1 + _STDERR_GROWTH * jnp.abs(offsets) / jnp.maximum(sides.width, MIN_WIDTH)
    # A polynomial is not extrapolated far beyond its window, where it would diverge.
    shifts = jnp.clip(offsets, -sides.width, sides.width)
    gap = offsets[0] - offsets[-1]
    agreement = jnp.ones_like(offsets) if is_causal else _measure_agreement(sides, gap)[None]

    def interpolate(field: Array) -> Array:
        return sum(weight * side for weight, side in zip(weights, field, strict=True))  # pyright: ignore[reportReturnType]

    taylor = recenter_polynomial(list(sides.taylor), [shifts * agreement])[: degree + 1]
    taylor = list(map(interpolate, taylor))
    slope_stderr = interpolate(sides.stderr[1] * growth)
    if degree and not is_causal:
        correction = _correct_slope(sides, gap, agreement, weights)
        taylor[1] += correction
        slope_stderr = slope_stderr + jnp.abs(correction) / 2
    is_empty = jnp.broadcast_to(line.row_count == 0, offsets[0].shape)
    is_empty |= is_causal and targets.minus(line.x.take(0)) < 0
    distinct_count = jnp.sum((first_tied == np.arange(len(first_tied))) & (problem.weights > 0))
    is_reduced = not is_causal and distinct_count < len(curve.taylor)
    return Estimate(
        taylor=taylor,
        stderr=interpolate(sides.stderr[0] * growth),
        bandwidth=interpolate(sides.width)[None],
        status=build_status(is_empty, is_reduced),
        scale=interpolate(sides.scale),
        slope_stderrs=[slope_stderr],
    )


def _find_sides(line: SortedLine, targets: CompensatedArray) -> Interpolation:
    """Return the rows on both sides of each target, and their interpolation weights.

    Beyond an end, the other side is the row as far inside. It has weight 0, but it must agree.
    """
    first = line.x.take(0)
    last = line.x.take(-1)
    is_before = targets.minus(first) < 0
    is_after = targets.minus(last) > 0
    is_beyond = jnp.stack([is_before, is_after])
    is_outside = is_before | is_after
    end = line.x.take(jnp.where(is_before, 0, -1))
    mirrored = end.shift(end.minus(targets))
    parts = (jnp.where(is_outside, *pair) for pair in zip(mirrored, targets, strict=True))
    rows, weights = line.compute_interpolation(CompensatedArray(*parts))
    end_rows = jnp.stack([0, line.last_row])[:, None]
    return Interpolation(
        jnp.where(is_beyond, end_rows, rows), jnp.where(is_outside[None], is_beyond, weights)
    )


def _correct_slope(sides: SeriesEstimate, gap: Array, agreement: Array, weights: Array) -> Array:
    """Return the term that makes the interpolated slope integrate to the rise across `gap`.

    It is zero at both rows and quadratic between them, as in cubic Hermite interpolation. The
    interpolated slope is integrated by Simpson's rule.
    """
    shifts = jnp.clip(jnp.stack([gap, -gap]) / 2, -sides.width, sides.width) * agreement
    middle_slopes = recenter_polynomial(list(sides.taylor), [shifts])[1]
    mean_slope = (sides.taylor[1].sum(axis=0) + 2 * middle_slopes.sum(axis=0)) / 6
    secant = (sides.taylor[0, 1] - sides.taylor[0, 0]) * masked_reciprocal(gap, gap > 0)
    return 6 * weights[0] * weights[1] * (secant - mean_slope)


def _measure_agreement(sides: SeriesEstimate, gap: Array) -> Array:
    """Return, from 0 to 1, how well the polynomial at each end of a `gap` predicts the other end.

    One from a tight burst can be far too steep. Between ends that disagree the curve is straight.
    """
    ends = sides.taylor[0]
    shifts = jnp.clip(jnp.stack([gap, -gap]), -sides.width, sides.width)
    errors = jnp.abs(recenter_polynomial(list(sides.taylor), [shifts])[0] - ends[::-1])
    tolerance = 2 * (jnp.abs(ends[1] - ends[0]) + sides.scale[0] + sides.scale[1]) + TINY
    return 1 / (1 + (jnp.minimum(errors[0] + errors[1], LARGE * tolerance) / tolerance) ** 2)
