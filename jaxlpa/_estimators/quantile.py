"""Quantile regression with an adaptive bandwidth, from two fits of a default estimator.

The first gives the location and the noise scale. The second follows the quantile of the
residuals, which changes with the shape of the noise distribution. On a series it
smooths the exact minimizers of the pinball loss in blocks of rows. With several predictors it
smooths one Newton step of that loss. A final shift puts the right fraction of the rows below.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._core.contrasts import Quantile, Squared
from .._core.quantiles import compute_weighted_quantiles
from .._data.estimate import Estimate
from .._data.options import SmoothingOptions
from .._execution.arrays import Array, Number, stop_gradient, take_rows
from .._execution.guards import LARGE, SMALL, TINY
from .._execution.jit import jitted
from .._execution.xla import reciprocal
from .problem import Problem, select_rows
from .series.estimator import arrange_rows

_MAX_LEVERAGE = 0.5
_MAX_TAIL_FRACTION = 0.9  # of the nearer tail, that the estimate of the density may span
_INDICATOR_SOFTNESS = 0.1  # of the span of that estimate
_MIN_TAIL_QUANTILE = 0.8  # of the absolute residuals
_GROSS_RATIO = 300  # of a residual to that quantile; skewed data such as rainfall stay below it
_MIN_BLOCK_LENGTH = 8
_MIN_TAIL_ROW_COUNT = 1  # a block has at least this many rows on each side of its quantile


def fit_quantile(
    fit_location: Callable[[Problem, SmoothingOptions], Estimate],
    problem: Problem,
    options: SmoothingOptions,
) -> Estimate:
    """Estimate the quantile of `options.contrast`."""
    assert isinstance(options.contrast, Quantile)
    q = options.contrast.q
    options = options._replace(has_explicit_contrast=False)
    location = fit_location(problem, options)
    options = options._replace(spike_width=None)
    if problem.positions.dimension == 1:
        residuals = _drop_gross_residuals(
            q, _standardize_responses(arrange_rows(problem), location)
        )
        blocks = _compute_block_quantiles(q, residuals, location.scale)
        local_quantiles = _divide_estimate(fit_location(blocks, options), location.scale)
    else:
        residuals = _standardize_responses(problem, location)
        least_squares = options._replace(contrast=Squared(), has_explicit_contrast=True)
        local_quantiles = fit_location(_compute_newton_steps(q, residuals), least_squares)
    return _combine_fits(q, residuals, location, local_quantiles)


@jitted
def _standardize_responses(problem: Problem, location: Estimate) -> Problem:
    """Return `problem` with its residuals from `location` as responses, in units of the scale."""
    fields = location.taylor[0], location.scale, location.stderr
    fitted, scale, stderr = take_rows(fields, problem.target_indices)
    is_present = problem.weights > 0
    scale = jnp.where(is_present, scale, 1)
    residuals = jnp.where(is_present, problem.y - fitted, 0)
    residuals = jnp.clip(residuals, -LARGE * scale, LARGE * scale) / scale
    # A new observation would lie farther off than one that the fit has seen.
    leverages = jnp.minimum((jnp.where(is_present, stderr, 0) / scale) ** 2, _MAX_LEVERAGE)
    return problem._replace(y=residuals / jnp.sqrt(1 - leverages), scale=None)


@jitted
def _drop_gross_residuals(q: Number, residuals: Problem) -> Problem:
    """Drop the standardized `residuals` far beyond the tail that holds the `q`-quantile."""
    is_present = residuals.weights > 0
    magnitudes = jnp.abs(stop_gradient(residuals.y))
    fraction = jnp.maximum(jnp.maximum(q, 1 - q), _MIN_TAIL_QUANTILE)
    (tail,) = compute_weighted_quantiles(magnitudes, is_present, fraction[None])
    return select_rows(residuals, is_present & (magnitudes < _GROSS_RATIO * jnp.maximum(tail, 1)))


@jitted
def _compute_block_quantiles(q: Number, problem: Problem, scale: Array) -> Problem:
    """Return a series with the weighted `q`-quantile of each block of `problem` at its middle row.

    The other rows become missing. `problem` holds standardized residuals, and no missing rows but
    its padding. They are multiplied by the targets' `scale` first, whose error would add to theirs.
    """
    row_count = problem.points.row_count
    rows = jnp.arange(problem.points.capacity)
    min_length = jnp.maximum(_MIN_TAIL_ROW_COUNT / jnp.minimum(q, 1 - q), _MIN_BLOCK_LENGTH)
    block_length = jnp.round(stop_gradient(min_length)).astype(rows.dtype)
    last_block = jnp.maximum(row_count // block_length - 1, 0)  # it takes the remaining rows too
    blocks = jnp.minimum(rows // block_length, last_block)
    first = blocks * block_length
    last = jnp.where(blocks == last_block, row_count, first + block_length) - 1

    y = problem.y * jnp.where(rows < row_count, scale[problem.target_indices], 0)
    order = jnp.lexsort((stop_gradient(y), blocks + (rows >= row_count)))
    y, weights = take_rows((y, problem.weights), order)
    weights = weights / (weights.max() + TINY)
    upper_ranks = jnp.cumsum(weights)
    block_weights = upper_ranks[last] - upper_ranks[first] + weights[first]
    ranks = upper_ranks - weights / 2
    targets = upper_ranks[last] - (1 - q) * block_weights
    quantiles = jnp.interp(jnp.clip(targets, ranks[first], ranks[last]), ranks, y)
    is_middle = rows == (first + last) // 2
    return problem._replace(y=quantiles, weights=is_middle * block_weights)


@jitted
def _divide_estimate(estimate: Estimate, scale: Array) -> Estimate:
    """Return `estimate` with its coefficients and standard errors in units of `scale`."""
    taylor, stderr, slope_stderrs = jax.tree.map(
        lambda field: field * reciprocal(scale),
        (estimate.taylor, estimate.stderr, estimate.slope_stderrs),
    )
    return estimate._replace(taylor=taylor, stderr=stderr, slope_stderrs=slope_stderrs)


def _estimate_sparsity(q: Number, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the `q`-quantile of `y`, the reciprocal of the density there, and the span used."""
    row_count = jnp.maximum(jnp.sum(weights > 0), 1).astype(y.dtype)
    half_span = jnp.minimum(
        _MAX_TAIL_FRACTION * jnp.minimum(q, 1 - q),
        2 * jnp.sqrt(q * (1 - q)) * row_count ** (-1 / 3),
    )
    fractions = jnp.stack([q - half_span, q, q + half_span])
    low, quantile, high = compute_weighted_quantiles(y, weights, fractions)
    return quantile, (high - low) / (2 * half_span), high - low


@jitted
def _compute_newton_steps(q: Number, problem: Problem) -> Problem:
    """Return `problem` with responses whose local mean is a Newton step of the pinball loss."""
    weights = problem.weights
    quantile, sparsity, span = _estimate_sparsity(q, problem.y, weights)
    is_below = jax.nn.sigmoid((quantile - problem.y) / (_INDICATOR_SOFTNESS * span + SMALL))
    steps = (jnp.sum(weights * is_below) / (weights.sum() + TINY) - is_below) * sparsity
    return problem._replace(y=jnp.where(weights > 0, steps, np.nan))


@jitted
def _combine_fits(q: Number, residuals: Problem, location: Estimate, local: Estimate) -> Estimate:
    """Return ``location + scale * (local + shift)``, with its standard errors.

    The shift is the `q`-quantile of the standardized `residuals` from the fit `local`.
    """
    weights = residuals.weights
    is_present = weights > 0
    fitted = jnp.where(is_present, local.taylor[0][residuals.target_indices], 0)
    shift, sparsity, _ = _estimate_sparsity(q, residuals.y - fitted, weights)
    row_count = jnp.maximum(is_present.sum(), 1).astype(shift.dtype)
    shift_stderr = sparsity * jnp.sqrt(q * (1 - q) / row_count)

    scale = location.scale
    quantiles = [shift + local.taylor[0], *local.taylor[1:]]
    taylor = [term + scale * z for term, z in zip(location.taylor, quantiles, strict=True)]
    pairs = zip(location.slope_stderrs, local.slope_stderrs, strict=True)
    slope_stderrs = [jnp.hypot(of_location, scale * of_local) for of_location, of_local in pairs]
    # The scale is about as uncertain as the location, and a far quantile moves with it.
    stderr = location.stderr * jnp.hypot(1, quantiles[0] / 2**0.5)
    stderr = jnp.maximum(stderr, scale * jnp.maximum(local.stderr, shift_stderr))
    return location._replace(
        taylor=taylor, stderr=stderr, slope_stderrs=slope_stderrs, location=location.taylor[0]
    )
