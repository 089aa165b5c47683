"""A mixture model of the noise and the outliers of a sorted series.

A running median is the pilot estimate. Each iteration then predicts every observation from its
neighbors, leaving it out, and fits the noise model to the residuals. An observation's posterior
probability of being an outlier compares the outlier density with that under all the predictions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.contrasts import Contrast
from ..._core.quantiles import compute_quantile_of_rows
from ..._data.normalization import ResponseUnits
from ..._data.options import DEFAULT_SPIKE_WIDTH
from ..._execution import control_flow
from ..._execution.arrays import Array
from ..._execution.guards import LARGE, SMALL
from ..._execution.xla import clamp, cpu_fusion_barrier, reciprocal, sum_rows
from ..._geometry import pyramid, stencil
from ..._geometry.points import CompensatedArray
from ..._noise import residual_scale
from ..._noise.quantization import estimate_series_quantization
from ..._noise.residual_scale import (
    INITIAL_OUTLIER_ODDS,
    MAX_STANDARDIZED_RESIDUAL,
    LocalScaleModel,
    Resolution,
    StudentCauchyMixture,
)
from . import leave_one_out
from .hyperparameters import SeriesHyperparameters
from .leave_one_out import STENCIL_COUNT, TWO_SIDED_STENCIL, Predictions

_ITERATIONS = 3
_INITIAL_DOF = 4
_SPIKE_THRESHOLD = 4  # in scales from the pilot; with `spike_width`, farther rows are excluded
_MIN_NOISY_WEIGHT = 0.001  # the weight of a noise-free row in the fit of the noise distribution
_NOISE_THRESHOLD = 4  # in rounding errors; a smaller scale counts as no noise

_PREDICTION_DOF = 3  # a prediction's variance comes from few neighbors, so its tails are heavy
_MIN_ROBUSTNESS_WEIGHT = 1e-3
_MIN_PRECISION_SUM = 1e-36  # far below the inverse of the largest variance of a prediction

# In these normalized units, the precisions and their derivatives are within the range of float32.
_MAX_SIGNAL = 1e4
_MAX_RESPONSE = 1e16
_MAX_SCALE = 1e14
# Constant data arrive as zeros in a tiny unit. This magnitude keeps their gradient from underflow.
_CONSTANT_DATA_MAGNITUDE = 1e14

_ROUNDING_RADIUS = 8  # rounding errors propagate from the rows within this distance
_ROUNDING_EPSILONS = 8  # the relative error of a fit, in machine epsilons
_MIN_RELATIVE_MAGNITUDE = 1e-7  # of `_MAX_SIGNAL`; keeps the rounding error positive at zero
_STEP_TOLERANCE = 1.5  # a residual of up to this many quantization steps is not an outlier
_MAD_TO_SIGMA = 1.4826
_PILOT_ERROR_EXTRA_RADIUS = 2  # the pilot's error is measured in a slightly wider window
_SPACING_QUANTILE = 1 / 3  # of the four nearest gaps

_ADJACENT_THRESHOLD = 3  # in scales; values closer than this count as equal
_ADJACENT_PRIOR_COUNT = 10  # pseudo-observations that do not need the adjacent predictor
_ADJACENT_RAMP_SLOPE = 10  # its prior grows from 0 to 1 as 10% to 20% of the rows need it

_INDICATOR_EXPONENT = 8  # the steepness of `_soft_indicator`
_MAX_INDICATOR_ARGUMENT = 1e2  # keeps that power finite


class SeriesChunk(NamedTuple):
    """Observations sorted by x, followed by padding with zero weights and finite values."""

    x: CompensatedArray
    y: Array
    weights: Array
    scale: Array | None
    """The noise scale of each observation, or None if it is to be estimated."""


class NormalizedSeries(NamedTuple):
    """A chunk whose responses are divided by `unit`, so that the pilot is within `_MAX_SIGNAL`."""

    unit: Array
    y: Array
    pilot: Array
    """The detrended running median of `y`."""
    half_spacings: Array
    """Half the typical distance between the positions near each observation."""
    resolution: Resolution
    stair_length: Array
    """As in `SeriesQuantization`."""
    rounding_error: Array
    """The floating-point error of a fit at each observation."""
    log_weights: Array
    """The logarithms of the weights, minus their mean."""


class OutlierModelState(NamedTuple):
    """The leave-one-out predictions, and the model of their residuals."""

    predictions: Predictions
    mixture: StudentCauchyMixture
    scale_model: LocalScaleModel
    inclusion_weights: Array
    """Near 0 on the runs that `spike_width` removes, and otherwise near 1."""


class WorkingData(NamedTuple):
    """The data of one step of iteratively reweighted least squares (IRLS), each of shape (n,)."""

    responses: Array
    robustness_weights: Array
    residuals: Array


def fit_outlier_model(
    data: SeriesChunk,
    units: ResponseUnits,
    max_magnitude: Array,
    spike_width: int | None,
    hyperparameters: SeriesHyperparameters,
) -> tuple[NormalizedSeries, OutlierModelState]:
    """Normalize `data`, and alternate between leave-one-out prediction and fitting the noise.

    If `spike_width` is given, runs of up to that many rows that are far from the running median are
    excluded. The returned state is in the units of the returned series. `max_magnitude` is the
    largest absolute response of the whole series.
    """
    is_present = data.weights > 0
    present = is_present.astype(data.y.dtype)
    count = jnp.sum(is_present)
    estimate_scale = data.scale is None
    series, initial = _initialize_model(
        data, units, max_magnitude, spike_width or DEFAULT_SPIKE_WIDTH, hyperparameters
    )
    log_weights = series.log_weights
    floor = series.resolution.min_scale
    stencils = leave_one_out.build_stencils(data.x, series.half_spacings, count, hyperparameters)
    median_bias = _estimate_median_bias(series.pilot, count, spike_width) if spike_width else 0

    def update_state(state: OutlierModelState, _: None) -> tuple[OutlierModelState, None]:
        scale = state.scale_model.evaluate(log_weights, floor)
        working = compute_working_data(series, state, hyperparameters)
        robustness_weights = working.robustness_weights * present
        predictions, error_factor = leave_one_out.predict_from_neighbors(
            stencils, working.responses, robustness_weights, scale, hyperparameters
        )
        residuals = series.y - predictions.value[TWO_SIDED_STENCIL]
        residuals = cpu_fusion_barrier(residuals / error_factor)

        inclusion_weights = state.inclusion_weights
        if spike_width:  # a run that the median removes is excluded even if it predicts itself
            noise_tolerance = _SPIKE_THRESHOLD * jnp.hypot(
                scale, series.resolution.quantization_tolerance
            )
            inverse_tolerance = reciprocal(jnp.hypot(noise_tolerance, median_bias))
            inclusion_weights = _soft_indicator((series.y - series.pilot) * inverse_tolerance) ** 2
        included = present * inclusion_weights
        noisy = cpu_fusion_barrier(included * (_MIN_NOISY_WEIGHT + detect_noise(series, scale)))

        scale_model = initial.scale_model
        if estimate_scale:
            squares = clamp(residuals * reciprocal(scale), -LARGE, LARGE) ** 2
            scale_model = residual_scale.update_local_scale(
                state.scale_model, squares, log_weights, noisy, included, count
            )
        scale = scale_model.evaluate(log_weights, floor)
        fitted_factor, mixture = residual_scale.fit_noise_mixture(
            residuals, scale, series.resolution, noisy, count, estimate_scale
        )
        factor = fitted_factor if estimate_scale else 1 / mixture.normalized_mad
        base_scale = jnp.maximum(scale_model.base_scale * factor, floor)
        scale_model = scale_model._replace(base_scale=base_scale)
        return OutlierModelState(predictions, mixture, scale_model, inclusion_weights), None

    state, _ = control_flow.scan(
        jax.checkpoint(update_state, prevent_cse=False), initial, length=_ITERATIONS
    )
    return series, state if spike_width else _add_adjacent_predictor(series, state, present)


def compute_working_data(
    series: NormalizedSeries,
    state: OutlierModelState,
    hyperparameters: SeriesHyperparameters,
    contrast: Contrast | None = None,
) -> WorkingData:
    """Compute IRLS responses and weights under `contrast`, or if it is None, under `state.mixture`.

    A large residual is shrunk and its weight is increased by the same factor. Its influence is
    unchanged, but model selection cannot mistake it for a feature of the signal.
    """
    predictions = state.predictions
    mixture = state.mixture
    scale = state.scale_model.evaluate(series.log_weights, series.resolution.min_scale)
    inverse_scale = _compute_inverse_scale(scale, series.resolution.quantization_tolerance)
    # The standard deviation of the noise over that of each prediction's error.
    noise_ratios = lax.rsqrt(1 + predictions.variance * (scale * inverse_scale)[None] ** 2)
    noise_ratios = cpu_fusion_barrier(noise_ratios)
    z = (series.y[None] - predictions.value) * inverse_scale[None]
    z = cpu_fusion_barrier(clamp(z, -MAX_STANDARDIZED_RESIDUAL, MAX_STANDARDIZED_RESIDUAL))
    noise_fractions = noise_ratios**2
    inverse_dof = (
        noise_fractions / mixture.degrees_of_freedom + (1 - noise_fractions) / _PREDICTION_DOF
    )
    predictive = mixture._replace(degrees_of_freedom=cpu_fusion_barrier(reciprocal(inverse_dof)))
    densities, irls_weights = predictive.compute_inlier_density(z * noise_ratios)
    densities = cpu_fusion_barrier(densities * noise_ratios * predictions.prior_probability)

    # If the observation is an outlier, the signal is the precision-weighted mean prediction.
    precisions = cpu_fusion_barrier(predictions.prior_probability * noise_fractions)
    inverse_sum = reciprocal(sum_rows(precisions) + _MIN_PRECISION_SUM)
    precision_weights = cpu_fusion_barrier(precisions * inverse_sum[None])
    outlier_density = cpu_fusion_barrier(
        mixture.compute_outlier_density(sum_rows(precision_weights * z))
    )
    inverse_density = cpu_fusion_barrier(reciprocal(sum_rows(densities) + outlier_density))
    probabilities = cpu_fusion_barrier(densities * inverse_density[None])
    outlier_probability = outlier_density * inverse_density
    mixing = cpu_fusion_barrier(probabilities + outlier_probability[None] * precision_weights)
    fitted = cpu_fusion_barrier(sum_rows(mixing * predictions.value))
    z = cpu_fusion_barrier(sum_rows(mixing * z))
    excess_error = sum_rows(probabilities * (reciprocal(noise_ratios) - 1))
    tolerance = cpu_fusion_barrier(1 + excess_error * (1 - outlier_probability))

    included = state.inclusion_weights
    if contrast is None:
        weight = cpu_fusion_barrier(sum_rows(probabilities * irls_weights) * included)
    else:
        weight = contrast.robustness(z * reciprocal(tolerance * mixture.normalized_mad)) * included
    max_residual = hyperparameters.max_working_residual * tolerance
    increased_weight = weight * clamp(jnp.abs(z) * reciprocal(max_residual), 1)
    robustness_weights = cpu_fusion_barrier(clamp(increased_weight, _MIN_ROBUSTNESS_WEIGHT, 1))
    shrinkage = weight * reciprocal(robustness_weights)
    residuals = cpu_fusion_barrier(shrinkage * z * reciprocal(inverse_scale))
    lower_bound = jnp.minimum(series.y, series.pilot)
    upper_bound = jnp.maximum(series.y, series.pilot)
    responses = jnp.clip(fitted + residuals, lower_bound, upper_bound)
    responses = included * responses + (1 - included) * series.pilot
    return WorkingData(cpu_fusion_barrier(responses), robustness_weights, residuals)


def detect_noise(series: NormalizedSeries, scale: Array) -> Array:
    """Return about 1 where `scale` exceeds the rounding error of `series`, and about 0 elsewhere.

    A noise-free segment has no information about the distribution of the noise.
    """
    return 1 - _soft_indicator(scale * reciprocal(_NOISE_THRESHOLD * series.rounding_error))


def _initialize_model(
    data: SeriesChunk,
    units: ResponseUnits,
    max_magnitude: Array,
    radius: int,
    hyperparameters: SeriesHyperparameters,
) -> tuple[NormalizedSeries, OutlierModelState]:
    """Normalize `data`, and build the initial state from a running median with this `radius`."""
    dtype = data.y.dtype
    is_present = data.weights > 0
    present = is_present.astype(dtype)
    count = jnp.sum(is_present)
    masked_y = jnp.where(is_present, data.y, np.nan)
    slope = leave_one_out.compute_running_slope(data.x, masked_y, radius)
    pilot = leave_one_out.compute_detrended_median(data.x, masked_y, slope, radius)
    unit = _compute_unit(data.y, pilot, max_magnitude)
    y, pilot, slope = (
        cpu_fusion_barrier(clamp(a / unit, -_MAX_RESPONSE, _MAX_RESPONSE))
        for a in (data.y, pilot, slope)
    )
    gaps = cpu_fusion_barrier(data.x.take(slice(1, None)).minus(data.x.take(slice(-1))))
    half_spacings = _compute_half_spacings(lax.stop_gradient(gaps), is_present)
    rounding_error = _estimate_rounding_error(pilot, slope, half_spacings)

    step, stair_length = estimate_series_quantization(data.y, is_present, units)
    step = clamp(step / unit, high=_MAX_SCALE)
    if data.scale is None:
        floor = cpu_fusion_barrier(rounding_error + hyperparameters.min_scale_in_steps * step)
        differences = cpu_fusion_barrier(jnp.abs(y[1:] - y[:-1] - slope[1:] * gaps) + floor[1:])
        differences = jnp.pad(differences, (1, 0), "edge")
        scale = residual_scale.compute_local_geometric_mean(differences, present, count)
    else:
        floor = rounding_error
        scale = clamp(data.scale / unit, high=_MAX_SCALE)
    scale = jnp.maximum(scale, floor)
    log_weights = jnp.log(jnp.where(is_present, data.weights, 1))
    mean_log_weight = log_weights.sum() / jnp.maximum(count, 1)
    series = NormalizedSeries(
        unit=unit,
        y=y,
        pilot=pilot,
        half_spacings=half_spacings,
        resolution=Resolution(_STEP_TOLERANCE * step, floor),
        stair_length=stair_length,
        rounding_error=rounding_error,
        log_weights=cpu_fusion_barrier(present * (log_weights - mean_log_weight)),
    )

    variance = _estimate_pilot_variance(series, is_present, scale, radius)
    fields = pilot, variance, present / STENCIL_COUNT
    state = OutlierModelState(
        predictions=Predictions(*(jnp.broadcast_to(a, (STENCIL_COUNT, len(y))) for a in fields)),
        mixture=StudentCauchyMixture(
            jnp.asarray(_INITIAL_DOF, dtype), jnp.asarray(INITIAL_OUTLIER_ODDS, dtype)
        ),
        scale_model=LocalScaleModel(scale, weight_exponent=jnp.zeros((), dtype)),
        inclusion_weights=present,
    )
    return series, state


def _compute_unit(y: Array, pilot: Array, max_magnitude: Array) -> Array:
    """Return the divisor that scales `pilot`, or `y` if the pilot is zero, to `_MAX_SIGNAL`.

    If `y` is zero too, it comes from `max_magnitude`, that of the whole series.
    """
    max_pilot = jnp.abs(lax.stop_gradient(pilot)).max()
    max_response = jnp.abs(lax.stop_gradient(y)).max()
    zero_magnitude = clamp(SMALL * max_magnitude, SMALL, _CONSTANT_DATA_MAGNITUDE)
    zero_magnitude = jnp.where(max_magnitude > 0, zero_magnitude, _CONSTANT_DATA_MAGNITUDE)
    fallback = jnp.where(max_response > 0, max_response, zero_magnitude)
    return jnp.where(max_pilot > 0, max_pilot, fallback) / _MAX_SIGNAL


def _estimate_rounding_error(pilot: Array, slope: Array, half_spacings: Array) -> Array:
    """Return the numerical error of a fit at each row, without a gradient.

    It is the rounding error of the largest nearby `pilot`, plus the change along `slope` over the
    nonzero width that the pyramid gives an observation.
    """
    padded = jnp.pad(lax.stop_gradient(jnp.abs(pilot)), _ROUNDING_RADIUS)
    magnitude = stencil.apply_max_filter(padded, 0, _ROUNDING_RADIUS)
    magnitude += _MIN_RELATIVE_MAGNITUDE * _MAX_SIGNAL
    arithmetic_error = _ROUNDING_EPSILONS * jnp.finfo(pilot.dtype).eps * magnitude
    width_error = 2 * pyramid.get_relative_point_width(pilot.dtype) * jnp.abs(slope) * half_spacings
    return cpu_fusion_barrier(lax.stop_gradient(arithmetic_error + width_error))


def _estimate_pilot_variance(
    series: NormalizedSeries, is_present: Array, scale: Array, radius: int
) -> Array:
    """Return the pilot's variance in units of ``scale**2``, from its running absolute residual.

    It is large where the median of this `radius` is far from a majority of the observations, as at
    the top of a noise-free peak.
    """
    absolute_residuals = jnp.where(is_present, jnp.abs(series.y - series.pilot), np.nan)
    mad = leave_one_out.compute_running_median(
        absolute_residuals, radius + _PILOT_ERROR_EXTRA_RADIUS
    )
    error = _MAD_TO_SIGMA * jnp.nan_to_num(mad) * reciprocal(scale)
    return cpu_fusion_barrier(clamp(error, high=MAX_STANDARDIZED_RESIDUAL) ** 2)


def _estimate_median_bias(pilot: Array, count: Array, radius: int) -> Array:
    """Return how far a running median of this `radius` may flatten a broad peak.

    It is a third of the second difference of `pilot`, at a lag of ``2 * radius``.
    """
    index = np.arange(len(pilot))[None] + np.array([[-2], [2]]) * radius
    before, after = pilot[jnp.clip(index, 0, jnp.maximum(count - 1, 0))]
    return cpu_fusion_barrier((before + after - 2 * pilot) / 3)


def _add_adjacent_predictor(
    series: NormalizedSeries, state: OutlierModelState, present: Array
) -> OutlierModelState:
    """Append to `state.predictions` the closer in value of each row's two adjacent observations.

    It has full prior weight if a fifth of the rows are far from the pilot and close to an adjacent
    one. So the two low days of every week are signal, although one such pair would be outliers.
    Isolated outliers count against it, because frequent outliers also form pairs by chance.
    """
    y = series.y
    scale = state.scale_model.evaluate(series.log_weights, series.resolution.min_scale)
    inverse_threshold = (
        _compute_inverse_scale(scale, series.resolution.quantization_tolerance)
        / _ADJACENT_THRESHOLD
    )
    before, after = leave_one_out.gather_neighbors(y, np.array([-1, 1]), mode="reflect")
    adjacent = jnp.where(jnp.abs(before - y) < jnp.abs(after - y), before, after)
    is_far = cpu_fusion_barrier(1 - _soft_indicator((y - series.pilot) * inverse_threshold))
    is_paired = _soft_indicator((y - adjacent) * inverse_threshold)
    net_paired_count = jnp.sum(present * is_far * (2 * is_paired - 1))
    paired_fraction = net_paired_count / (jnp.sum(present) + _ADJACENT_PRIOR_COUNT)
    prediction = Predictions(
        value=adjacent,
        variance=jnp.ones_like(y),
        prior_probability=clamp(_ADJACENT_RAMP_SLOPE * paired_fraction - 1, 0, 1) * is_far,
    )
    predictions = jax.tree.map(
        lambda rows, row: jnp.append(rows, cpu_fusion_barrier(row)[None], 0),
        state.predictions,
        prediction,
    )
    return state._replace(predictions=predictions)


def _compute_inverse_scale(scale: Array, quantization_step: Array) -> Array:
    """Return ``1 / hypot(scale, quantization_step)``."""
    return cpu_fusion_barrier(lax.rsqrt(scale**2 + quantization_step**2))


def _soft_indicator(z: Array) -> Array:
    """Return ``1 / (1 + z**8)``, a smooth approximation of ``abs(z) < 1``."""
    z = clamp(z, -_MAX_INDICATOR_ARGUMENT, _MAX_INDICATOR_ARGUMENT)
    return reciprocal(1 + z**_INDICATOR_EXPONENT)


def _compute_half_spacings(gaps: Array, is_present: Array) -> Array:
    """Return half the typical distance between rows near each of n rows, from the n - 1 `gaps`.

    A low quantile of the nearby gaps is used, so that two rows that are much closer than their
    neighbors do not determine a slope. Tied rows get the smallest positive gap of the series.
    """
    gaps = jnp.append(jnp.where(is_present[1:], gaps, np.inf), np.inf)
    nearby_gaps = leave_one_out.gather_neighbors(gaps, np.arange(-2, 2), constant_values=np.inf)
    nearest_gap = jnp.minimum(nearby_gaps[1], nearby_gaps[2])
    min_gap = jnp.min(jnp.where(gaps > 0, gaps, np.inf))
    min_gap = jnp.where(min_gap < np.inf, min_gap, 1)
    typical_gap = jnp.fmax(nearest_gap, compute_quantile_of_rows(nearby_gaps, _SPACING_QUANTILE))
    is_separated = (nearest_gap > 0) & (nearest_gap < np.inf)
    return cpu_fusion_barrier(jnp.where(is_separated, typical_gap, min_gap) / 2)
