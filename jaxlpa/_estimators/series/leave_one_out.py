"""Leave-one-out predictions and running medians of a sorted series."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.basis import fit_orthogonal_polynomials, shrink_terms
from ..._core.linalg import masked_reciprocal
from ..._core.quantiles import compute_quantile_of_rows
from ..._execution.arrays import Array
from ..._execution.guards import SQRT_HUGE
from ..._execution.xla import (
    clamp,
    cpu_fusion_barrier,
    cumsum_rows,
    reciprocal,
    softmax_rows,
    stack_rows,
    sum_rows,
)
from ..._geometry import stencil
from ..._geometry.points import CompensatedArray
from .hyperparameters import SeriesHyperparameters

_MAX_DEGREE = 3
# Shape (neighbors, stencils): the two-sided stencil, the backward one and the forward one.
_STENCIL_OFFSETS = np.array([[-4, -3, -2, -1, 1, 2, 3, 4], range(-8, 0), range(1, 9)]).T
_NEIGHBOR_COUNT, STENCIL_COUNT = _STENCIL_OFFSETS.shape
TWO_SIDED_STENCIL = 0
"""The index of the two-sided stencil along the stencil axis."""

_GAP_RADII = 8  # a running median excludes rows beyond this many radii at the local spacing
_MEDIAN_PASSES = 2  # the second pass removes what remains where outliers cluster by chance
_MAX_EXTRAPOLATION = 1e3  # the limit on a target's position, in stencil widths
_PRIOR_VARIANCE_GROWTH = 8  # per degree; each degree divides the squared norm by about 16

# These limits are coupled: they keep the products of a stencil's variance, its lack of fit and its
# prior probability within the range of float32. They are in units of the noise scale.
_MAX_TERM = 1e15
_MAX_RESIDUAL_SQUARES = 1e15
_MAX_LEVERAGE = 1e12
_MAX_PREDICTION_ERROR = 1e18
_MIN_PRIOR_FACTOR = 1e-9
_MIN_PRIOR_SUM = 1e-32
_MIN_PROBABILITY = 1e-20


class Predictions(NamedTuple):
    """Alternative predictions of each observation. Every array has shape (predictors, n)."""

    value: Array
    variance: Array
    """The variance of the prediction, which adds to that of the noise, in squared scales."""
    prior_probability: Array


class Stencils(NamedTuple):
    """The geometry of each observation's two-sided, backward and forward sets of neighbors."""

    positions: Array
    """Shape (neighbors, stencils, n): the neighbors' positions, normalized to [0, 1]."""
    target_position: Array
    """Shape (stencils, n): the observation's position in the same coordinates."""
    prior_odds: Array
    """Shape (stencils, n)."""


def gather_neighbors(array: Array, offsets: np.ndarray, **pad_options: Any) -> Array:
    """Return ``array[i + offsets]`` for each index i, with shape (*offsets.shape, n).

    `pad_options` go to `jnp.pad`, and define the values beyond the ends.
    """
    padded = jnp.pad(cpu_fusion_barrier(array), np.abs(offsets).max(), **pad_options)
    rows = cpu_fusion_barrier(stencil.stack_shifted(padded, offsets.reshape(-1, 1), array.shape))
    return rows.reshape(*offsets.shape, -1)


def compute_running_median(values: Array, radius: int) -> Array:
    """Return the median of the ``2 * radius + 1`` samples around each of `values`, ignoring NaN."""
    padded = cpu_fusion_barrier(stencil.pad(cpu_fusion_barrier(values), 1, radius))
    offsets = stencil.list_box_offsets([radius])
    return cpu_fusion_barrier(stencil.apply_median_filter(padded, offsets, values.shape))


def compute_running_slope(x: CompensatedArray, y: Array, radius: int) -> Array:
    """Return the local slope of `y` at each `x`, as a running median of secant slopes.

    It is robust to a run of `radius` outliers. `y` has shape (n,), and is padded at its end by NaN.
    """
    last_index = jnp.maximum(jnp.sum(~jnp.isnan(y)) - 1, 0)
    lag = radius + 1

    def compute_secants(later: Any, earlier: Any) -> Array:
        delta_x = x.take(later).minus(x.take(earlier))
        delta_y = y[later] - y[earlier]
        is_valid = (delta_x > 0) & ~jnp.isnan(delta_y)
        secants = jnp.where(is_valid, delta_y, 0) * masked_reciprocal(delta_x, is_valid)
        return jnp.where(is_valid, secants, np.nan)

    secants = cpu_fusion_barrier(compute_secants(slice(lag, None), slice(-lag)))
    secants = jnp.pad(secants, (lag // 2, lag - lag // 2), constant_values=np.nan)
    end_to_end_secant = compute_secants(last_index, 0)
    slope = jnp.where(
        last_index < lag, end_to_end_secant, compute_running_median(secants, 2 * lag + 1)
    )
    return cpu_fusion_barrier(jnp.nan_to_num(slope, posinf=0, neginf=0))


def compute_detrended_median(x: CompensatedArray, y: Array, slope: Array, radius: int) -> Array:
    """Return the running median of `y`, after removing the local `slope` from each window.

    A window has ``2 * radius + 1`` rows, but does not extend across a gap in `x`. The arrays have
    shape (n,). The result is 0 where `y` is NaN.
    """
    offsets = np.arange(-radius, radius + 1)
    distances = compute_signed_distances(x, offsets)
    spacing = lax.stop_gradient(compute_running_median(distances[radius + 1], radius))[None]
    is_across_gap = (jnp.abs(distances) > _GAP_RADII * radius * spacing) & (spacing > 0)
    trend = jnp.where(is_across_gap, np.nan, distances * slope[None])
    pilot = y
    for _ in range(_MEDIAN_PASSES):
        detrended = gather_neighbors(pilot, offsets, constant_values=np.nan) - trend
        median = compute_quantile_of_rows(cpu_fusion_barrier(detrended))
        pilot = jnp.where(jnp.isnan(y), np.nan, median)
    return cpu_fusion_barrier(jnp.nan_to_num(pilot))


def build_stencils(
    x: CompensatedArray, half_spacings: Array, count: Array, hyperparameters: SeriesHyperparameters
) -> Stencils:
    """Build the three stencils of each position in `x`, of which the first `count` are valid.

    A stencil that is truncated by an end of the series gets lower prior odds.
    """
    distances = compute_signed_distances(x, _STENCIL_OFFSETS)
    width = distances[-1] - distances[0] + half_spacings[None]
    inverse_width = cpu_fusion_barrier(reciprocal(width))
    positions = cpu_fusion_barrier((distances - distances[:1]) * inverse_width[None])
    target_position = clamp(-distances[0] * inverse_width, -_MAX_EXTRAPOLATION, _MAX_EXTRAPOLATION)

    index = jnp.arange(len(half_spacings))
    backward_fraction, forward_fraction = (
        clamp(available.astype(half_spacings.dtype) / _NEIGHBOR_COUNT, 0, 1)
        for available in (index, count - 1 - index)
    )
    two_sided_fraction = clamp(2 * backward_fraction, high=1) * clamp(2 * forward_fraction, high=1)
    prior_odds = stack_rows(
        [
            two_sided_fraction**2,
            hyperparameters.one_sided_prior_odds * backward_fraction**2,
            hyperparameters.one_sided_prior_odds * forward_fraction**2,
        ]
    )
    return Stencils(positions, cpu_fusion_barrier(target_position), prior_odds + _MIN_PRIOR_FACTOR)


class _StencilFits(NamedTuple):
    """Polynomial fits in units of the noise scale. Every array has shape (degrees, stencils, n)."""

    terms: Array
    """The contribution of each degree's orthogonal polynomial to the prediction."""
    values: Array
    """The prediction of each degree's fit, minus the observation."""
    variance_factors: Array
    """1 + leverage: the variance of the prediction error over that of the noise."""
    residual_squares: Array
    """Including the pseudo-observations of the prior on the noise variance."""
    noise_variance: Array
    """The posterior estimate within the stencil, bounded below by 1."""
    probabilities: Array
    """The posterior probability of each degree."""


def predict_from_neighbors(
    stencils: Stencils,
    responses: Array,
    robustness_weights: Array,
    scale: Array,
    hyperparameters: SeriesHyperparameters,
) -> tuple[Predictions, Array]:
    """Predict each of `responses` from each stencil, averaging degrees 0 to 3 by their likelihood.

    `responses`, `robustness_weights` and `scale` have shape (n,). The variance of a prediction
    grows with its stencil's lack of fit, so a sharp peak gets more tolerance than a flat region.
    The second result is ``sqrt(1 + leverage)`` of the two-sided stencil, with shape (n,).
    """
    counts = cpu_fusion_barrier(sum_rows(gather_neighbors(robustness_weights, _STENCIL_OFFSETS)))
    fits = _fit_stencils(stencils, responses, robustness_weights, counts, scale, hyperparameters)
    probabilities = fits.probabilities
    value = cpu_fusion_barrier(sum_rows(probabilities * fits.values))
    deviations = clamp(fits.values - value[None], -_MAX_TERM, _MAX_TERM)
    error_variances = fits.variance_factors * fits.noise_variance + deviations**2
    error_variance = sum_rows(probabilities * error_variances)
    # The first omitted term may be as large as the last fitted one.
    error_variance += probabilities[-1] * fits.terms[-1] ** 2

    # A one-sided stencil dominates where a discontinuity is likely: where the two-sided one fits
    # badly. One that extrapolates, as across a gap, is downweighted: it would explain any outlier.
    mean_squares = sum_rows(probabilities * fits.residual_squares)
    prediction_error = mean_squares * sum_rows(probabilities * fits.variance_factors)
    prediction_error = clamp(prediction_error, high=_MAX_PREDICTION_ERROR)
    odds = stencils.prior_odds * clamp(counts, _MIN_PRIOR_FACTOR, 1)
    odds = cpu_fusion_barrier(odds * reciprocal(prediction_error))
    prior_probability = odds * reciprocal(sum_rows(odds) + _MIN_PRIOR_SUM)[None] + _MIN_PROBABILITY

    predictions = Predictions(
        value=cpu_fusion_barrier(responses[None] + scale[None] * value),
        variance=cpu_fusion_barrier(clamp(error_variance - 1, 0)),
        prior_probability=cpu_fusion_barrier(prior_probability),
    )
    two_sided_factor = sum_rows(
        probabilities[:, TWO_SIDED_STENCIL] * fits.variance_factors[:, TWO_SIDED_STENCIL]
    )
    return predictions, cpu_fusion_barrier(lax.sqrt(two_sided_factor))


def _fit_stencils(
    stencils: Stencils,
    responses: Array,
    robustness_weights: Array,
    counts: Array,
    scale: Array,
    hyperparameters: SeriesHyperparameters,
) -> _StencilFits:
    """Fit Bayesian polynomial regressions of each degree to `responses` on every stencil.

    The weights are ``robustness_weights / scale**2``. `counts`, of shape (stencils, n), is the sum
    of `robustness_weights` over each stencil.
    """
    inverse_scale = cpu_fusion_barrier(reciprocal(scale))
    weights = gather_neighbors(robustness_weights * inverse_scale**2, _STENCIL_OFFSETS)
    differences = gather_neighbors(responses, _STENCIL_OFFSETS) - responses[None, None]
    expansion = fit_orthogonal_polynomials(
        stencils.positions, weights, differences, stencils.target_position, _MAX_DEGREE
    )

    degrees = jnp.arange(_MAX_DEGREE + 1, dtype=scale.dtype)[:, None, None]
    prior_variance = hyperparameters.neighbor_prior_variance * _PRIOR_VARIANCE_GROWTH**degrees
    coefficients = expansion.coefficients * inverse_scale[None, None]
    squared_norms = expansion.squared_norms * scale[None, None] ** 2
    variance_ratios = cpu_fusion_barrier(clamp(squared_norms * prior_variance, high=SQRT_HUGE))
    shrinkage_factors, unexplained_squares = shrink_terms(
        coefficients * squared_norms * coefficients, variance_ratios
    )
    prior_fractions = cpu_fusion_barrier(reciprocal(1 + variance_ratios))
    terms = coefficients * shrinkage_factors * expansion.values
    terms = cpu_fusion_barrier(clamp(terms, -_MAX_TERM, _MAX_TERM))
    leverages = expansion.values**2 * prior_variance * prior_fractions
    leverages = cpu_fusion_barrier(clamp(leverages, high=_MAX_LEVERAGE))

    # The noise within a stencil may exceed `scale`: its variance has an inverse-gamma prior.
    prior_dof = hyperparameters.prior_dof
    full_fit_squares = clamp(expansion.residual_sum_of_squares, high=_MAX_RESIDUAL_SQUARES)[None]
    residual_squares = cpu_fusion_barrier(prior_dof + full_fit_squares + unexplained_squares)
    log_likelihood = -(prior_dof + counts[None]) * jnp.log(residual_squares) / 2
    residual_dof = clamp(counts[None] - cumsum_rows(1 - prior_fractions), 0)
    noise_variance = clamp(residual_squares * reciprocal(prior_dof + residual_dof), 1)
    return _StencilFits(
        terms=terms,
        values=cpu_fusion_barrier(cumsum_rows(terms)),
        variance_factors=cpu_fusion_barrier(1 + cumsum_rows(leverages)),
        residual_squares=residual_squares,
        noise_variance=cpu_fusion_barrier(noise_variance),
        probabilities=softmax_rows(log_likelihood - hyperparameters.term_penalty * degrees),
    )


def compute_signed_distances(x: CompensatedArray, offsets: np.ndarray) -> Array:
    """Return ``x[i + offsets] - x[i]``, with shape (*offsets.shape, n). The ends are repeated."""
    neighbors = CompensatedArray(*(gather_neighbors(part, offsets, mode="edge") for part in x))
    return cpu_fusion_barrier(neighbors.minus(x.take((None,) * offsets.ndim)))
