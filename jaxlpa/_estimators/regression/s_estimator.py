"""Rousseeuw and Yohai's S-estimator, with a breakdown point of 50%, which starts an MM fit.

This is the Fast-S algorithm of Salibian-Barrera and Yohai (2006): fits to random subsets of the
rows are improved by a few reweighted steps, and the one with the smallest scale is refined further.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.contrasts import Tukey
from ..._core.criterion import Window
from ..._core.linalg import solve_symmetric
from ..._execution import control_flow
from ..._execution.arrays import Array
from ..._execution.guards import TINY
from ..._execution.xla import clamp

_BISQUARE_CONSTANT = 1.5476  # with it, the mean loss of Gaussian noise is half the maximum loss
_MIN_SAMPLE_SIZE = 2**10  # rows that the search uses
_MIN_SAMPLE_ROWS_PER_COLUMN = 8
_SUBSET_RIDGE = 1e-4
# Reweighted steps: for each candidate, for the best one, and then for that one on all the rows.
_CANDIDATE_STEP_COUNT = 2
_BEST_STEP_COUNT = 40
_FULL_DATA_STEP_COUNT = 3
# Bisection steps for a scale: to start a candidate, to rank it, and for the final estimate.
_INITIAL_BISECTION_COUNT = 6
_RANKING_BISECTION_COUNT = 10
_FINAL_BISECTION_COUNT = 24


class _Candidate(NamedTuple):
    """A linear fit in the search."""

    coefficients: Array
    scale: Array
    """The M-scale of its residuals, in units of `Window.scale`."""


def compute_s_estimate(window: Window, leverage_weights: Array, noise_floor: Array) -> Array:
    """Return the coefficients, of shape (m,), that minimize the M-scale of `window`'s residuals.

    The responses must be the residuals of a preliminary fit. `leverage_weights`, of shape (n,),
    weight the rows in each least squares step, and `noise_floor` is a lower bound on the scale.
    """
    row_count, column_count = window.basis.shape
    dtype = window.basis.dtype
    is_present = window.weights > 0
    present_count = jnp.sum(is_present)
    # Sample by the rank of the residuals, which depends neither on the row order nor on the units.
    order = jnp.argsort(jnp.where(is_present, jnp.abs(window.responses), np.inf), stable=False)
    sample_size = min(row_count, max(_MIN_SAMPLE_SIZE, _MIN_SAMPLE_ROWS_PER_COLUMN * column_count))
    ranks = jnp.arange(sample_size) * jnp.maximum(present_count / sample_size, 1)
    sample_rows = order[ranks.astype(int)]
    sample = _take_rows(window, sample_rows)
    sample_weights = leverage_weights[sample_rows]

    def build_candidate(coefficients: Array, bisection_count: int) -> _Candidate:
        residuals = sample.compute_residuals(coefficients)
        log_scale = _bisect_log_scale(sample, residuals, bisection_count)
        return _Candidate(coefficients, jnp.exp(log_scale))

    def fit_subset(rows: Array) -> _Candidate:
        subset = dataclasses.replace(_take_rows(sample, rows), weights=sample_weights[rows])
        # The ridge leaves a coefficient that the subset does not identify, such as that of an
        # absent dummy variable, as in the preliminary fit.
        zeros = jnp.zeros(column_count, dtype)
        ones = jnp.ones(column_count, dtype)
        coefficients = _take_least_squares_step(subset, zeros, ones, _SUBSET_RIDGE)
        initial = build_candidate(coefficients, _INITIAL_BISECTION_COUNT)
        refined = _refine(sample, sample_weights, initial, noise_floor, _CANDIDATE_STEP_COUNT)
        return build_candidate(refined.coefficients, _RANKING_BISECTION_COUNT)

    subsets_shape = _count_subsets(sample_size, column_count), column_count
    uniforms = np.random.default_rng(0).random(subsets_shape, np.float32)
    subsets = (uniforms * jnp.minimum(present_count, sample_size)).astype(int)
    candidates = jax.vmap(fit_subset)(subsets)
    best_index = jnp.argmin(jnp.nan_to_num(candidates.scale, nan=np.inf))
    best = _Candidate(candidates.coefficients[best_index], candidates.scale[best_index])
    best = _refine(sample, sample_weights, best, noise_floor, _BEST_STEP_COUNT)
    if sample_size < row_count:
        best = _refine(window, leverage_weights, best, noise_floor, _FULL_DATA_STEP_COUNT)
    return best.coefficients


_MIN_LOSS_DERIVATIVE = 1e-3  # bounds the scale's derivative where the loss is flat


def compute_m_scale(window: Window, coefficients: Array) -> Array:
    """Return the M-scale of the residuals from `coefficients`, in units of `window.scale`.

    It is tiny if half the residuals are zero. Its derivative is by implicit differentiation of the
    equation that it solves.
    """
    residuals = window.compute_residuals(coefficients)
    log_scale = lax.stop_gradient(_bisect_log_scale(window, residuals, _FINAL_BISECTION_COUNT))

    def compute_ratio(log_scale: Array) -> Array:
        return _compute_loss_ratio(window, residuals * jnp.exp(-log_scale))

    unit_tangent = log_scale * 0 + 1
    loss_ratio, derivative = jax.jvp(compute_ratio, (log_scale,), (unit_tangent,))
    steepness = lax.stop_gradient(clamp(-derivative, _MIN_LOSS_DERIVATIVE))
    correction = (loss_ratio - lax.stop_gradient(loss_ratio)) / steepness  # zero, with a derivative
    return jnp.exp(log_scale + correction)


_FIRST_BISECTION_STEP = 12  # in the logarithm, so the search covers exp(-24) to exp(24)


def _bisect_log_scale(window: Window, residuals: Array, step_count: int) -> Array:
    """Return the logarithm of the M-scale of `residuals`, after `step_count` bisection steps."""

    def bisect(step_index: Array, log_scale: Array) -> Array:
        is_too_small = _compute_loss_ratio(window, residuals * jnp.exp(-log_scale)) > 1
        first_step = jnp.where(is_too_small, _FIRST_BISECTION_STEP, -_FIRST_BISECTION_STEP)
        return log_scale + first_step * 0.5 ** step_index.astype(log_scale.dtype)

    return control_flow.fori_loop(0, step_count, bisect, jnp.zeros_like(window.scale))


_INLIER_FRACTION = 0.6
_FAILURE_PROBABILITY = 1e-4
_MAX_EXPONENT = 30  # keeps the probability of a clean subset from underflowing
_SUBSET_COUNT_RANGE = (32, 512)
_MAX_SEARCH_ELEMENTS = 2**23  # subsets times rows times columns


def _count_subsets(row_count: int, column_count: int) -> int:
    """Return how many subsets to draw so that one has no outlier, within a bound on the cost."""
    clean_probability = _INLIER_FRACTION ** min(column_count, _MAX_EXPONENT)
    required_count = math.log(_FAILURE_PROBABILITY) / math.log1p(-clean_probability)
    min_count, max_count = _SUBSET_COUNT_RANGE
    max_count = np.clip(_MAX_SEARCH_ELEMENTS // (row_count * column_count), min_count, max_count)
    return int(np.clip(required_count, min_count, max_count))


def _take_rows(window: Window, rows: Array) -> Window:
    """Return the window of the given `rows`. Its scalar fields are unchanged."""
    return jax.tree.map(lambda field: field[rows] if field.ndim else field, window)


_MIN_DEGREES_OF_FREEDOM = 0.5


def _compute_loss_ratio(window: Window, residuals: Array) -> Array:
    """Return the mean bisquare loss of `residuals` over its target, which is 1 at the M-scale.

    For n rows and m columns, the target is half the maximum loss, times ``(n - m) / n``.
    """
    row_count = jnp.sum(window.weights > 0)
    degrees_of_freedom = jnp.maximum(row_count - window.basis.shape[1], _MIN_DEGREES_OF_FREEDOM)
    correction = degrees_of_freedom / jnp.maximum(row_count, 1)
    loss_sum = window.compute_weighted_sum(Tukey(_BISQUARE_CONSTANT).rho(residuals))
    mean_loss = loss_sum / (window.compute_weighted_sum() + TINY)
    # The maximum of the loss with the constant c is c**2 / 6.
    return mean_loss * (12 / _BISQUARE_CONSTANT**2) / correction.astype(mean_loss.dtype)


def _take_least_squares_step(
    window: Window, coefficients: Array, weights: Array, ridge: float
) -> Array:
    """Add to `coefficients` the `ridge` regression of their residuals under `weights`."""
    column_count = len(coefficients)
    hessian = window.compute_gram(weights) + ridge * jnp.eye(column_count, dtype=coefficients.dtype)
    score = window.compute_score(weights * window.compute_residuals(coefficients))
    step = solve_symmetric(hessian, score, jnp.ones(column_count, bool))
    return coefficients + window.scale * step


# A small absolute-loss weight, which recovers a group whose rows have all been rejected.
_TAIL_WEIGHT = 1e-3


def _refine(
    window: Window,
    leverage_weights: Array,
    candidate: _Candidate,
    noise_floor: Array,
    step_count: int,
) -> _Candidate:
    """Improve `candidate` by `step_count` updates of its scale, each with a reweighted fit."""

    def take_step(_: Array, candidate: _Candidate) -> _Candidate:
        residuals = window.compute_residuals(candidate.coefficients)
        loss_ratio = _compute_loss_ratio(window, residuals / candidate.scale)
        scale = jnp.maximum(candidate.scale * jnp.sqrt(loss_ratio), noise_floor / window.scale)
        standardized = residuals / scale
        weights = Tukey(_BISQUARE_CONSTANT).weight(standardized)
        weights += _TAIL_WEIGHT / (1 + jnp.abs(standardized))
        coefficients = _take_least_squares_step(
            window, candidate.coefficients, weights * leverage_weights, 0.0
        )
        return _Candidate(coefficients, scale)

    return control_flow.fori_loop(0, step_count, take_step, candidate)
