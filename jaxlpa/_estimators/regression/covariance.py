"""Sandwich estimators of the covariance of regression coefficients, in squared scales."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._core.contrasts import Contrast
from ..._core.criterion import Window
from ..._core.linalg import solve_symmetric
from ..._core.solver import compute_final_curvature
from ..._execution import control_flow
from ..._execution.arrays import Array
from ..._execution.batching import compute_if
from ..._execution.guards import TINY
from ..._execution.xla import contract, ramp


def drop_interpolated_rows(residuals: Array, weights: Array, count: int) -> Array:
    """Zero the `weights` of the `count` smallest `residuals`, which an LAD fit makes exactly 0."""
    magnitudes = jnp.where(weights > 0, jnp.abs(lax.stop_gradient(residuals)), jnp.inf)
    _, indices = lax.top_k(-magnitudes, min(count, len(magnitudes)))
    return jnp.asarray(weights).at[indices].set(False)


def _invert_hessian(hessian: Array) -> Array:
    """Invert one symmetric `hessian`. The result is finite even if it is singular."""
    identity = jnp.eye(len(hessian), dtype=hessian.dtype)
    free = jnp.ones(len(hessian), bool)
    return jax.vmap(lambda column: solve_symmetric(hessian, column, free))(identity)


def _compute_sandwich(inverse_hessian: Array, window: Window, variances: Array) -> Array:
    """Return ``H^-1 G H^-1``, where G is the score's covariance, from the rows' `variances`."""
    score_covariance = window.compute_gram(window.weights * variances)
    return contract(contract(inverse_hessian, score_covariance), inverse_hessian)


_MIN_MEAN_CURVATURE = 1e-3
_MAX_LEVERAGE = 0.9  # limits the leverage correction to a factor of 10
_POOLED_LEVERAGE_RANGE = (0.25, 0.5)  # the pooled variance becomes a lower bound on a row's


def estimate_sandwich_covariance(
    window: Window, contrast: Contrast, coefficients: Array, correct_leverage: bool
) -> Array:
    """Return the covariance of `coefficients` in squared scales: HC3 if `correct_leverage`."""
    residuals = window.compute_residuals(coefficients)
    free = jnp.ones(len(coefficients), bool)
    curvature = compute_final_curvature(window, contrast, residuals, free)
    influence = contrast.psi(residuals)
    inverse_hessian = _invert_hessian(window.compute_gram(curvature))
    if correct_leverage:
        leverage = _compute_quadratic_forms(window, inverse_hessian) * window.weights * curvature
        # The residual of a row that nearly determines its own fit shows little of its noise.
        is_present = window.weights > 0
        residual_dof = jnp.maximum(is_present.sum() - len(coefficients), 1).astype(influence.dtype)
        pooled_variance = jnp.sum(is_present * influence**2) / residual_dof
        mean_curvature = jnp.sum(is_present * curvature) / jnp.maximum(is_present.sum(), 1)
        pooled_variance *= (curvature / jnp.maximum(mean_curvature, _MIN_MEAN_CURVATURE)) ** 2
        variances = (influence / (1 - jnp.clip(leverage, 0, _MAX_LEVERAGE))) ** 2
        variances = jnp.maximum(
            variances, pooled_variance * ramp(leverage, *_POOLED_LEVERAGE_RANGE)
        )
        return _compute_sandwich(inverse_hessian, window, variances)
    return _compute_sandwich(inverse_hessian, window, influence**2)


def _compute_quadratic_forms(window: Window, matrix: Array) -> Array:
    """Return ``u' matrix u`` for each row u of the design times its precision."""
    products = contract(window.basis, matrix) * window.basis
    return window.apply_precision(contract(products, jnp.ones_like(matrix[0])), 2)


_GROSS_RESIDUAL_RANGE = (20, 40)  # in scales; a row beyond it is no evidence of more noise
_EXCESS_REJECTION_RANGE = (0.1, 0.25)
_MAX_SCALE_FACTOR = 5
_REFIT_STEP_COUNT = 6


def estimate_robust_covariance(
    window: Window, contrast: Contrast, coefficients: Array, leverage_weights: Array | None
) -> Array:
    """Return the HC3 covariance of `coefficients`, allowing for groups with more noise.

    In such a group the loss rejects many rows, and those that remain agree by selection. So it is
    refitted with a larger scale. The result is the covariance of that fit plus the square of its
    difference from `coefficients`.
    """
    factors = _estimate_scale_factors(
        *lax.stop_gradient((window, contrast, coefficients, leverage_weights))
    )
    widened = dataclasses.replace(window, precision=window.apply_precision(1 / factors))
    free = jnp.ones(len(coefficients), bool)

    def take_step(_: Array, estimate: Array) -> Array:
        residuals = widened.compute_residuals(estimate)
        weights = contrast.weight(residuals)
        score = widened.compute_score(weights * residuals)
        return estimate + window.scale * solve_symmetric(widened.compute_gram(weights), score, free)

    refitted = compute_if(
        jnp.any(factors > 1),
        lambda: control_flow.fori_loop(0, _REFIT_STEP_COUNT, take_step, coefficients),
        coefficients,
    )
    difference = (refitted - coefficients) / window.scale
    covariance = estimate_sandwich_covariance(widened, contrast, refitted, True)
    return covariance + difference[:, None] * difference[None]


def _estimate_scale_factors(
    window: Window, contrast: Contrast, coefficients: Array, leverage_weights: Array | None
) -> Array:
    """Return a factor of at least 1 on each row's scale, from the rejections among similar rows.

    Rows are similar as far as the hat matrix links them; the columns must be about orthonormal.
    Gross outliers and rejected leverage points neither count nor get a factor.
    """
    residuals = window.compute_residuals(coefficients)
    rejections = 1 - contrast.robustness(residuals)
    relevance = 1 - ramp(jnp.abs(residuals), *_GROSS_RESIDUAL_RANGE)
    if leverage_weights is not None:
        relevance *= 1 - rejections * (1 - leverage_weights**2)
    rejected, total = (
        _compute_quadratic_forms(window, window.compute_gram(weights))
        for weights in (relevance * rejections, relevance)
    )
    mean_rejection = window.compute_weighted_sum(relevance * rejections)
    mean_rejection /= window.compute_weighted_sum(relevance) + TINY
    excess = ramp(rejected / (total + TINY) - mean_rejection, *_EXCESS_REJECTION_RANGE)
    return 1 + (_MAX_SCALE_FACTOR - 1) * excess * relevance * (window.weights > 0)


_DENSITY_BANDWIDTH_FACTOR = 1.5  # the bandwidth is this times count**(-1/3), in scales
_MAX_KERNEL_DISTANCE = 20  # in bandwidths; the Gaussian kernel is zero in float32 beyond it
_HALF_NORMAL_PEAK = 0.7979  # sqrt(2 / pi): twice the Gaussian density at zero
_POOLED_FRACTION = 0.05  # of each row's curvature; it keeps the Hessian invertible


def estimate_quantile_covariance(
    window: Window, coefficients: Array, weights: Array, tilt: Any
) -> Array:
    """Return the covariance of `coefficients` under the loss ``|r| + tilt * r``, in squared scales.

    The expected curvature of this loss is twice the noise density at zero, which a Gaussian kernel
    of each row's residual estimates (Powell's sandwich). The noise may differ between the rows.
    """
    residuals = window.compute_residuals(coefficients)
    weights = drop_interpolated_rows(residuals, weights, len(coefficients))
    influence_variance = 1 - tilt**2
    effective_count = jnp.maximum(jnp.sum(weights > 0) * influence_variance, 1)
    bandwidth = _DENSITY_BANDWIDTH_FACTOR * effective_count ** (-1 / 3)
    distances = jnp.minimum(jnp.abs(residuals) / bandwidth, _MAX_KERNEL_DISTANCE)
    kernel_values = jnp.exp(-(distances**2) / 2) * _HALF_NORMAL_PEAK / bandwidth
    mean_curvature = jnp.sum(weights * kernel_values) / jnp.maximum(jnp.sum(weights), TINY)
    mean_curvature = jnp.maximum(mean_curvature, _MIN_MEAN_CURVATURE)
    curvatures = jnp.where(weights > 0, kernel_values, mean_curvature)
    hessian = window.compute_gram(curvatures + _POOLED_FRACTION * (mean_curvature - curvatures))
    return _compute_sandwich(_invert_hessian(hessian), window, influence_variance)
