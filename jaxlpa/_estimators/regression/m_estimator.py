"""Linear M-regression, as the fit of one window that holds all the rows.

A convex fit starts from least absolute deviations (LAD), whose residuals give the scale and ARLI's
widths. A nonconvex fit starts from an S-estimate. The columns must be orthonormal and the responses
of moderate magnitude.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._core.contrasts import Absolute, Contrast, Huber, Quantile, Squared
from ..._core.criterion import Window
from ..._core.interior_point import get_duality_gap_tolerance
from ..._core.least_favorable import LeastFavorable
from ..._core.quantiles import compute_central_widths, compute_weighted_quantiles, estimate_log_mad
from ..._core.solver import minimize_criterion
from ..._data.normalization import ResponseUnits
from ..._execution import control_flow
from ..._execution.arrays import Array
from ..._execution.guards import LARGE, SMALL, TINY
from ..._execution.jit import call_jitted
from ..._execution.xla import contract
from ..._noise.quantization import estimate_quantization_step
from .covariance import (
    drop_interpolated_rows,
    estimate_quantile_covariance,
    estimate_robust_covariance,
    estimate_sandwich_covariance,
)
from .s_estimator import compute_m_scale, compute_s_estimate
from .weight_exponent import estimate_weight_exponent


class RegressionRows(NamedTuple):
    """A design of shape (n, m) and n finite responses. A missing row has weight zero."""

    design: Array
    y: Array
    weights: Array
    """Booleans if the rows are unweighted."""
    scale: Array | None
    """The noise scale if it is given: one number, or one per row."""
    rounding_error: Array
    """The rounding error of the responses."""
    leverage_weights: Array | None
    """Weights that decrease with a row's leverage. If given, the fit starts from an S-estimate."""
    units: ResponseUnits | None
    """None if `y` holds the residuals of an earlier fit, whose ties are no quantization."""
    precision: Array | None = None
    """The estimated scale over that of each row, if the noise follows the weights."""


class RegressionSolution(NamedTuple):
    """A fitted linear model, in the units of its input rows."""

    coefficients: Array
    covariance: Array
    """In units of the square of `unit`."""
    unit: Array
    """The scale by which the residuals were divided in the fit."""
    residuals: Array
    scale: Array
    residual_scale: Array
    """The typical magnitude of the residuals, even if a different scale was given."""
    widths: Array | None
    """The widths of ARLI's central intervals."""
    robustness: Array
    precision: Array | None
    """As in `RegressionRows`."""
    converged: Array


class _InitialFit(NamedTuple):
    """The LAD fit or the S-estimate, as ``baseline + coefficients``."""

    window: Window
    """The rows, with the fitted values of `baseline` subtracted from the responses."""
    baseline: Array
    coefficients: Array
    converged: Array
    noise_floor: Array
    """The magnitude below which a residual is rounding error."""
    given_scale: Array | None
    """The geometric mean of the given scales."""
    s_scale: Array | None = None
    """The scale of the S-estimate."""
    inverse_transform: Array | None = None
    """The matrix from coefficients of the window's columns to the design's, if they differ."""


def fit_linear_model(
    rows: RegressionRows, contrast: Contrast | tuple[float, ...]
) -> RegressionSolution:
    """Fit `rows` under `contrast`, or by ARLI if that is a tuple of tail probabilities."""
    if rows.weights.dtype != bool and rows.scale is None and not isinstance(contrast, Absolute):
        rows = call_jitted(_attach_precision, rows)
    initial = call_jitted(_compute_initial_fit, rows)
    return call_jitted(_compute_final_fit, initial, rows, contrast)


def _attach_precision(rows: RegressionRows) -> RegressionRows:
    """Return `rows` with a noise variance proportional to ``weights**-exponent``, as fits them.

    The weights lose that power, so that an inlier's weight in the normal equations is unchanged.
    """
    design, y, weights, rounding_error = lax.stop_gradient(
        (rows.design, rows.y, rows.weights, rows.rounding_error)
    )
    present = (weights > 0).astype(y.dtype)
    discounts = 1 if rows.leverage_weights is None else rows.leverage_weights
    window = Window(design, jnp.ones_like(y), y, present * discounts, jnp.ones_like(y[0]))
    baseline, _, noise_floor = _fit_baseline(window, rounding_error)
    magnitudes = jnp.abs(y - window.evaluate_polynomial(baseline)) + noise_floor
    log_weights = jnp.log(jnp.where(present > 0, rows.weights, 1))
    log_weights = present * (log_weights - log_weights.sum() / jnp.maximum(present.sum(), 1))
    exponent = estimate_weight_exponent(magnitudes, lax.stop_gradient(log_weights), present)
    precision = jnp.exp(exponent / 2 * log_weights)
    return rows._replace(weights=rows.weights / precision**2, precision=precision)


_MIN_SCALE_RATIO = 1e-6  # of a row's given scale to the largest
_LAD_ERROR_FACTOR = 10  # the error of the LAD fit, in multiples of its duality gap tolerance


def _compute_initial_fit(rows: RegressionRows) -> _InitialFit:
    """Return the S-estimate of `rows` if they have leverage discounts, and else the LAD fit."""
    ones = jnp.ones_like(rows.y)
    weights = rows.weights.astype(rows.y.dtype)
    given_scale = rows.scale
    precision = rows.precision
    if given_scale is not None and given_scale.ndim:
        min_scale = _MIN_SCALE_RATIO * lax.stop_gradient(given_scale.max()) + TINY
        row_scales = jnp.maximum(given_scale, min_scale)
        given_scale = jnp.exp(jnp.sum(weights * jnp.log(row_scales)) / jnp.sum(weights))
        precision = given_scale / row_scales
    window = Window(rows.design, ones, rows.y, weights, ones[0], precision)

    discounted_weights = (
        weights if rows.leverage_weights is None else weights * rows.leverage_weights
    )
    discounted = dataclasses.replace(window, weights=discounted_weights)
    baseline, spread, noise_floor = _fit_baseline(
        *lax.stop_gradient((discounted, rows.rounding_error))
    )
    # With the baseline subtracted, the solver sums small numbers and avoids cancellation.
    responses = rows.y - window.evaluate_polynomial(baseline)
    window = dataclasses.replace(window, responses=responses, scale=spread)
    if rows.leverage_weights is not None:
        return _initialize_from_s_estimate(
            window, rows.leverage_weights, baseline, noise_floor, given_scale
        )
    free = jnp.ones(len(baseline), bool)
    coefficients, converged = minimize_criterion(window, Absolute(), 0 * baseline, free, 0)
    noise_floor += _LAD_ERROR_FACTOR * get_duality_gap_tolerance(noise_floor.dtype) * spread
    return _InitialFit(window, baseline, coefficients, converged, noise_floor, given_scale)


_MAX_INLIER_RESIDUAL = 5  # in scales
_QR_RIDGE = 1e-3  # keeps the triangular factor invertible if the inliers are collinear


def _initialize_from_s_estimate(
    window: Window, discounts: Array, baseline: Array, noise_floor: Array, given_scale: Any
) -> _InitialFit:
    """Add the S-estimate of `window` to `baseline`, and orthonormalize over its inliers.

    In the orthonormalization, outlying rows are weighted by their leverage `discounts`.
    """
    estimate = compute_s_estimate(*lax.stop_gradient((window, discounts, noise_floor)))
    noise_floor += 8 * jnp.finfo(noise_floor.dtype).eps * jnp.abs(estimate).sum()
    relative_scale = compute_m_scale(window, estimate)
    is_inlier = jnp.abs(window.compute_residuals(estimate)) < _MAX_INLIER_RESIDUAL * relative_scale
    row_weights = jnp.where(is_inlier, 1, discounts) * window.weights
    row_factors = jnp.sqrt(row_weights / (row_weights.sum() + TINY))
    weighted_design = lax.stop_gradient(window.basis * row_factors[:, None])
    identity = jnp.eye(len(estimate), dtype=estimate.dtype)
    triangle = jnp.linalg.qr(jnp.concatenate([weighted_design, _QR_RIDGE * identity]), mode="r")
    inverse_transform = jax.scipy.linalg.solve_triangular(triangle, identity)

    s_scale = relative_scale * window.scale
    window = dataclasses.replace(
        window,
        responses=window.responses - window.evaluate_polynomial(estimate),
        scale=lax.stop_gradient(jnp.maximum(s_scale, noise_floor)),
        basis=contract(window.basis, inverse_transform),
    )
    return _InitialFit(
        window=window,
        baseline=baseline + estimate,
        coefficients=0 * estimate,
        converged=jnp.asarray(True),
        noise_floor=noise_floor,
        given_scale=given_scale,
        s_scale=s_scale,
        inverse_transform=inverse_transform,
    )


_GAUSSIAN_MAD = 0.6744897501960817  # the median of |Z| for a standard Gaussian Z
_QUANTIZATION_FACTOR = 1.5  # the minimum unit, in quantization steps: one step is not an outlier
_NOISE_FLOOR_MARGIN = 8  # a residual of this many noise floors is certainly not rounding error


class _ScaleCalibration(NamedTuple):
    """The loss and the scales of the final fit, as estimated from the initial residuals."""

    contrast: Contrast
    scale: Array
    """The noise scale to report."""
    unit: Array
    """The positive scale by which the fit divides the residuals."""
    min_unit: Array | float
    """The lower bound that the quantization of the responses puts on `unit`."""
    is_noise_free: Array | bool
    """Whether the scale is below the noise floor, so that the initial fit is final."""
    is_scale_estimated: bool
    widths: Array | None


def _calibrate_contrast(
    initial: _InitialFit, rows: RegressionRows, contrast: Contrast | tuple[float, ...]
) -> _ScaleCalibration:
    """Estimate the scale from the residuals of `initial`, and ARLI's loss for a tuple of betas."""
    spread = initial.window.scale
    noise_floor = initial.noise_floor
    residuals = initial.window.compute_residuals(initial.coefficients) * spread
    weights = rows.weights
    scale = initial.s_scale
    if scale is None:
        weights = drop_interpolated_rows(residuals, weights, len(initial.coefficients))
        scale = compute_weighted_quantiles(jnp.abs(residuals), weights, (0.5,))[0] / _GAUSSIAN_MAD
    scale = jnp.where(scale * _GAUSSIAN_MAD > noise_floor, scale, 0)

    widths = None
    min_unit = 0
    is_scale_estimated = False
    if isinstance(contrast, tuple):
        widths = compute_central_widths(residuals, weights, contrast)
        is_noise_free = widths[0] <= noise_floor
        unit = jnp.where(is_noise_free, spread, widths[-1])
        contrast = LeastFavorable(contrast, jnp.where(is_noise_free, 1, widths / unit)).prepared()
    else:
        if initial.given_scale is None:
            is_scale_estimated = True
            if rows.units is not None:
                min_unit = _QUANTIZATION_FACTOR * estimate_quantization_step(
                    rows.y,
                    residuals,
                    rows.weights > 0,
                    _NOISE_FLOOR_MARGIN * noise_floor,
                    rows.units,
                )
        else:
            scale = initial.given_scale
        is_noise_free = jnp.maximum(scale, min_unit) <= noise_floor
        unit = jnp.where(is_noise_free, spread, jnp.maximum(scale, min_unit))
    if isinstance(contrast, Squared):  # it is scale invariant, and no residual may be clipped
        is_noise_free = False
        unit = lax.stop_gradient(jnp.maximum(spread, SMALL * jnp.abs(residuals).max()))
        unit = jnp.maximum(unit, min_unit)
    return _ScaleCalibration(
        contrast, scale, unit, min_unit, is_noise_free, is_scale_estimated, widths
    )


_TOLERANCES = {4: 1e-4, 8: 1e-10}  # in scales, by bytes per float


def _refine_coefficients(
    window: Window, initial: _InitialFit, calibration: _ScaleCalibration, rows: RegressionRows
) -> tuple[Array, Array, Array]:
    """Minimize the calibrated loss; return the coefficients, their covariance, and convergence.

    `window` is that of `initial` in the calibrated unit.
    """
    contrast = calibration.contrast
    start = initial.coefficients
    if isinstance(contrast, Absolute):
        coefficients = start
        converged = initial.converged
        if isinstance(contrast, Quantile):
            free = jnp.ones(len(start), bool)
            coefficients, converged = minimize_criterion(window, contrast, start, free, 0)
        covariance = estimate_quantile_covariance(window, coefficients, rows.weights, contrast.tilt)
        return coefficients, covariance, converged

    spread = jnp.maximum(initial.window.scale, calibration.min_unit)
    tolerance = jnp.minimum(spread / calibration.unit, 1) * _TOLERANCES[start.dtype.itemsize]
    # As the scale tends to zero every loss tends to LAD, so noise-free data keep the initial fit.
    is_noise_free = calibration.is_noise_free
    free = jnp.broadcast_to(~jnp.asarray(is_noise_free), start.shape)
    coefficients, converged = minimize_criterion(
        window, contrast, start, free, tolerance, direct=True
    )
    if calibration.is_scale_estimated:
        covariance = estimate_robust_covariance(
            window, contrast, coefficients, rows.leverage_weights
        )
    else:
        covariance = estimate_sandwich_covariance(window, contrast, coefficients, False)
    coefficients = jnp.where(is_noise_free, start, coefficients)
    return coefficients, covariance, jnp.where(is_noise_free, initial.converged, converged)


def _compute_final_fit(
    initial: _InitialFit, rows: RegressionRows, contrast: Contrast | tuple[float, ...]
) -> RegressionSolution:
    """Fit `rows` under `contrast`, or ARLI's betas, from `initial`, and compute the diagnostics."""
    calibration = _calibrate_contrast(initial, rows, contrast)
    unit = calibration.unit
    window = dataclasses.replace(initial.window, scale=unit)
    coefficients, covariance, converged = _refine_coefficients(window, initial, calibration, rows)

    residuals = window.responses - window.evaluate_polynomial(coefficients)
    max_rounding_error = _NOISE_FLOOR_MARGIN * initial.noise_floor
    rescaling = jnp.where(calibration.is_noise_free, unit / max_rounding_error, 1)
    standardized = window.compute_residuals(coefficients) * rescaling
    robustness = calibration.contrast.robustness(jnp.clip(standardized, -LARGE, LARGE))

    # If quantization dominates the noise, report the weighted root mean square as the scale.
    clipped = jnp.clip(standardized, -_MAX_INLIER_RESIDUAL, _MAX_INLIER_RESIDUAL)
    mean_square = window.compute_weighted_sum(
        robustness * clipped**2
    ) / window.compute_weighted_sum(robustness)
    is_quantized = calibration.min_unit > calibration.scale
    root_mean_square = unit * jnp.sqrt(jnp.where(is_quantized, mean_square, 1))
    scale = jnp.where(is_quantized, root_mean_square, calibration.scale)

    if (transform := initial.inverse_transform) is not None:
        coefficients = contract(transform, coefficients)
        covariance = contract(contract(transform, covariance), transform.T)
    exceeds_rounding = jnp.abs(residuals) > max_rounding_error
    # Rounding errors scale with the outliers if all other responses are zero, so make that exact.
    is_zero = calibration.is_noise_free & jnp.all(exceeds_rounding | (rows.y == 0))
    coefficients += initial.baseline
    return RegressionSolution(
        coefficients=coefficients - lax.stop_gradient(jnp.where(is_zero, coefficients, 0)),
        covariance=jnp.where(calibration.is_noise_free, 0, covariance),
        unit=unit,
        residuals=jnp.where(exceeds_rounding, residuals, residuals * (scale > 0)),
        scale=scale,
        residual_scale=jnp.maximum(initial.window.scale, calibration.min_unit),
        widths=calibration.widths,
        robustness=robustness,
        precision=rows.precision,
        converged=converged,
    )


_MAX_BASELINE_ROUNDS = 64  # each round but the last halves the residual scale, or better
# Each round is a coarse fit under a Huber loss that is close to LAD.
_BASELINE_THRESHOLD = 0.4
_BASELINE_TOLERANCE = 0.1
_BASELINE_MAX_STEPS = 8
_MIN_RESPONSE_SCALE = 1e-15  # for responses that are all zero
_MAX_RESPONSE_RATIO = 1e12  # responses are clipped at this multiple of their median magnitude


class _BaselineState(NamedTuple):
    round_count: Array | int
    coefficients: Array
    spread: Array
    previous_spread: Array


def _fit_baseline(window: Window, resolution: Array) -> tuple[Array, Array, Array]:
    """Return coefficients accurate to about the noise, their residual scale, and the noise floor.

    It proceeds from least squares through Huber fits, each in the scale of the previous residuals.
    The noise floor is the rounding error of the data, `resolution`, plus that of the arithmetic.
    """
    y = window.responses
    term_count = window.basis.shape[1]
    response_scale = jnp.exp(estimate_log_mad(y, window.weights * (y != 0)))
    response_scale = jnp.maximum(response_scale, _MIN_RESPONSE_SCALE)
    max_response = _MAX_RESPONSE_RATIO * response_scale
    window = dataclasses.replace(window, responses=jnp.clip(y, -max_response, max_response))

    def compute_noise_floor(coefficients: Array) -> Array:
        magnitude = response_scale + jnp.abs(coefficients).sum()
        return 8 * resolution + 4 * jnp.finfo(y.dtype).eps * magnitude

    def should_continue(state: _BaselineState) -> Array:
        has_halved = state.spread < state.previous_spread / 2
        return (state.round_count < _MAX_BASELINE_ROUNDS) & has_halved

    def refit(state: _BaselineState) -> _BaselineState:
        scaled = dataclasses.replace(window, scale=state.spread)
        coefficients, _ = minimize_criterion(
            scaled,
            Huber(_BASELINE_THRESHOLD),
            state.coefficients,
            jnp.ones(term_count, bool),
            _BASELINE_TOLERANCE,
            max_steps=_BASELINE_MAX_STEPS,
        )
        log_ratio = estimate_log_mad(scaled.compute_residuals(coefficients), window.weights)
        spread = jnp.maximum(jnp.exp(log_ratio) * state.spread, compute_noise_floor(coefficients))
        return _BaselineState(state.round_count + 1, coefficients, spread, state.spread)

    initial_spread = jnp.maximum(jnp.abs(window.responses).max(), response_scale)
    state = _BaselineState(0, jnp.zeros(term_count, y.dtype), initial_spread, 4 * initial_spread)
    state = control_flow.while_loop(should_continue, refit, state)
    return state.coefficients, state.spread, compute_noise_floor(state.coefficients)
