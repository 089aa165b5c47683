"""The outlier model of the causal smoother: a trailing median, a noise scale, and working data."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.contrasts import Contrast, Squared
from ..._core.quantiles import compute_quantile_of_rows
from ..._data.normalization import ResponseUnits
from ..._execution.arrays import Array, stop_gradient
from ..._execution.batching import compute_if
from ..._execution.guards import SMALL, SQRT_HUGE
from ..._execution.xla import (
    clamp,
    cpu_fusion_barrier,
    max_rows,
    ramp,
    reciprocal,
    stack_rows,
    sum_rows,
)
from ..._geometry.points import CompensatedArray
from ..._noise.quantization import weigh_departure
from .gross_outliers import GROSS_RESIDUAL_RANGE
from .leave_one_out import compute_signed_distances, gather_neighbors
from .outlier_model import SeriesChunk

WARMUP_ROW_COUNT = 4
"""So many first rows are tested for gross outliers only when the next one arrives."""

_SCALE_WINDOW_LENGTH = 64  # the scale uses this many first differences
_GEOMETRIC_MEAN_TO_SIGMA = 1.89  # the geometric mean of a standard Gaussian's magnitude is 0.53
_NEGLIGIBLE_FRACTION = 0.02  # of the power mean; a smaller difference gets less weight
_MIN_RELATIVE_SCALE = 1e-6  # relative to the pilot; above the rounding error of float32
_MIN_SCALE = 1e-15  # the scale of constant data
_MAX_RESPONSE = 1e15  # its square is within the range of float32
_MAX_WORKING_RESIDUAL = 3  # in scales
_MIN_ROBUSTNESS_WEIGHT = 0.02

_SPREAD_WINDOW_LENGTH = 15  # the local spread is the median of this many absolute residuals
_RANGE_WINDOW_LENGTH = 8  # or the range of this many values of the pilot
_TIE_QUANTILE = 1 / 3  # of those residuals; if it is a rounding error, the rows are tied
_TIE_SPREAD_RANGE = (4, 2)  # in rounding errors
_SUPPORT_WINDOW_LENGTH = 32
_SUPPORT_COUNT = 3  # earlier departures from the ties that make another one noise
_VALUE_DISTANCE_RANGE = (0.1, 0.3)  # in residuals; from there on two departures differ in value
_GAP_HISTORY_LENGTH = 16
_GAP_RATIO_RANGE = (1, 2)  # of a gap to the span of that many rows before it


class TrailingPilot(NamedTuple):
    """A detrended trailing median. Each field has shape (n,)."""

    value: Array
    slope: Array
    """Per row."""
    scale: Array
    """The noise scale of the raw responses."""


class CausalWorkingData(NamedTuple):
    """The data of one step of iteratively reweighted least squares (IRLS), each of shape (n,)."""

    responses: Array
    robustness_weights: Array
    scale: Array
    restart_weights: Array
    """1 on the first rows after a long gap, which the earlier ones do not predict, and else 0."""


def fit_trailing_pilot(data: SeriesChunk, spike_width: int) -> TrailingPilot:
    """Return the median of the last ``2 * spike_width + 1`` rows, after removing their slope."""
    y = clamp(data.y, -_MAX_RESPONSE, _MAX_RESPONSE)
    max_lag = 2 * spike_width
    differences = jnp.diff(y, prepend=y[:1])
    slope = compute_quantile_of_rows(_gather_history(differences, 2 * max_lag + 1))
    # Shrink the slope toward zero unless it is large relative to the noise.
    difference_scale = _estimate_trailing_scale(differences - slope, data.weights > 0)
    slope *= slope**2 * reciprocal(slope**2 + difference_scale**2)
    slope = cpu_fusion_barrier(slope)
    lags = np.arange(max_lag, -1, -1, dtype=y.dtype)[:, None]
    detrended = cpu_fusion_barrier(_gather_history(y, max_lag + 1) + lags * slope[None])
    value = cpu_fusion_barrier(compute_quantile_of_rows(detrended))
    return TrailingPilot(value, slope, difference_scale / 2**0.5)


def compute_causal_working_data(
    data: SeriesChunk,
    pilot: TrailingPilot,
    units: ResponseUnits,
    contrast: Contrast,
    spike_width: int,
) -> CausalWorkingData:
    """Shrink the responses of `data` toward `pilot` under `contrast`, and gross outliers onto it.

    Each row depends only on itself, on earlier rows, and on the first ``WARMUP_ROW_COUNT + 1``.
    """
    y = clamp(data.y, -_MAX_RESPONSE, _MAX_RESPONSE)
    is_present = data.weights > 0
    is_warmup = np.arange(len(y)) < WARMUP_ROW_COUNT
    center = jnp.where(is_warmup, compute_quantile_of_rows(y[: WARMUP_ROW_COUNT + 1]), pilot.value)
    restart_weights = _detect_restarts(stop_gradient(data.x), spike_width)
    # During a long gap the signal may have moved anywhere within its range so far.
    drift = restart_weights * (
        lax.cummax(stop_gradient(center)) - lax.cummin(stop_gradient(center))
    )
    inlier_weights = is_present.astype(y.dtype)
    if not isinstance(contrast, Squared):
        grossness = _measure_grossness(y, center, drift, data.scale, units)
        y = cpu_fusion_barrier((1 - grossness) * y + grossness * center)
        inlier_weights *= 1 - grossness

    if data.scale is None:
        residuals = jnp.diff(y, prepend=y[:1]) - jnp.where(is_warmup, 0, pilot.slope)
        scale = _estimate_trailing_scale(residuals, is_present) / 2**0.5
        scale = cpu_fusion_barrier(scale + _MIN_RELATIVE_SCALE * jnp.abs(center))
    else:
        scale = cpu_fusion_barrier(clamp(data.scale, _MIN_SCALE))
    if isinstance(contrast, Squared):
        return CausalWorkingData(y, inlier_weights, scale, restart_weights)

    center = jnp.where(is_warmup, y, center)
    tolerance = scale + drift
    z = clamp((y - center) * reciprocal(tolerance), -SQRT_HUGE, SQRT_HUGE)
    weight = contrast.robustness(z) * inlier_weights
    # Shrinking a large residual and increasing its weight leaves its influence unchanged.
    increased_weight = weight * clamp(jnp.abs(z) / _MAX_WORKING_RESIDUAL, 1)
    robustness_weights = cpu_fusion_barrier(clamp(increased_weight, _MIN_ROBUSTNESS_WEIGHT, 1))
    responses = cpu_fusion_barrier(center + weight * reciprocal(robustness_weights) * z * tolerance)
    return CausalWorkingData(responses, robustness_weights, scale, restart_weights)


def compute_trailing_sums(values: Array, windows: tuple[tuple[int, float], ...]) -> Array:
    """Return the sum over `windows` of weight * (the sum of the last `length` of `values`).

    `windows` holds (length, weight) pairs, whose lengths are increasing powers of two. The sums run
    along the last axis, and each is built from up to four shorter ones.
    """

    def delay_by(array: Array, lag: int) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(lag, 0)])[..., : array.shape[-1]]

    sums = cpu_fusion_barrier(values)
    summed_length = 1
    terms = []
    for length, weight in windows:
        while summed_length < length:
            part_count = min(4, length // summed_length)
            parts = [delay_by(sums, k * summed_length) for k in range(part_count)]
            sums = cpu_fusion_barrier(sum_rows(parts))
            summed_length *= part_count
        terms.append(weight * sums)
    return sum_rows(terms)


def _gather_history(values: Array, length: int) -> Array:
    """Return the last `length` of `values` at each row, as (length, n); NaN before the first."""
    return gather_neighbors(values, np.arange(1 - length, 1), constant_values=np.nan)


def _detect_restarts(x: CompensatedArray, spike_width: int) -> Array:
    """Return 1 on the first `spike_width` rows after a gap that is long beside the rows before."""
    offsets = np.array([-spike_width - _GAP_HISTORY_LENGTH, -spike_width])
    far, near = -compute_signed_distances(x, offsets)
    history_span = far - near
    ratios = jnp.where(history_span > 0, near / jnp.where(history_span > 0, history_span, 1), 0)
    return ramp(ratios, *_GAP_RATIO_RANGE) * (np.arange(len(near)) >= -offsets[0])


def _measure_grossness(
    y: Array, center: Array, drift: Array, given_scale: Array | None, units: ResponseUnits
) -> Array:
    """Return, from 0 to 1, how far each of `y` is a gross outlier from the trailing `center`."""
    magnitudes = jnp.abs(y - center)
    y, center, detached = stop_gradient((y, center, magnitudes))
    rounding_error = _MIN_RELATIVE_SCALE * jnp.abs(center) + _MIN_SCALE
    history = _gather_history(detached, _SPREAD_WINDOW_LENGTH)
    rows = np.maximum(np.arange(len(y)), WARMUP_ROW_COUNT)
    noise, low_quantile = (
        cpu_fusion_barrier(compute_quantile_of_rows(history, fraction))[rows]
        for fraction in (0.5, _TIE_QUANTILE)
    )
    recent = gather_neighbors(center, np.arange(1 - _RANGE_WINDOW_LENGTH, 1), mode="edge")
    spreads = [noise, max_rows(recent) + max_rows(-recent), drift, rounding_error]
    if given_scale is not None:
        spreads.append(stop_gradient(given_scale))
    grossness = ramp(magnitudes / max_rows(spreads), *GROSS_RESIDUAL_RANGE)

    tie_weights = ramp(low_quantile / rounding_error, *_TIE_SPREAD_RANGE)
    noise_probabilities = compute_if(
        jnp.any(tie_weights * grossness > 0),
        lambda: _weigh_departures(y, center, detached, units),
        jnp.zeros_like(y),
    )
    return cpu_fusion_barrier(grossness * (1 - tie_weights * noise_probabilities))


def _weigh_departures(y: Array, center: Array, magnitudes: Array, units: ResponseUnits) -> Array:
    """Return the probability that each departure of `y` from a tied `center` is discrete noise.

    It is noise a priori, or if comparable departures came before and not all had the same value.
    """
    offsets = np.arange(-_SUPPORT_WINDOW_LENGTH, 0)
    inverse_magnitudes = 1 / (magnitudes + _MIN_SCALE)[None]
    relative_sizes = gather_neighbors(magnitudes, offsets) * inverse_magnitudes
    is_comparable = ramp(relative_sizes * GROSS_RESIDUAL_RANGE[0], 1, 2)
    is_comparable *= ramp(relative_sizes, *GROSS_RESIDUAL_RANGE[::-1])
    distances = jnp.abs(gather_neighbors(y, offsets) - y[None]) * inverse_magnitudes
    different_count = jnp.sum(is_comparable * ramp(distances, *_VALUE_DISTANCE_RANGE), axis=0)
    support = ramp(is_comparable.sum(axis=0), _SUPPORT_COUNT - 1, _SUPPORT_COUNT)
    support *= clamp(different_count, high=1)
    return jnp.maximum(support, weigh_departure(magnitudes, center, units))


def _estimate_trailing_scale(residuals: Array, is_present: Array) -> Array:
    """Estimate the standard deviation of the latest `residuals` at each row, robustly.

    It is the scaled geometric mean of the magnitudes, times the square root of their total weight
    per present row. A magnitude far below the others' power mean gets less weight, so that zeros
    get none and the result is continuous. Both arguments have shape (n,).
    """
    present = is_present.astype(residuals.dtype)
    magnitudes = present * jnp.abs(residuals)
    is_nonzero = magnitudes > 0
    roots = jnp.sqrt(jnp.sqrt(stop_gradient(magnitudes)))
    root_sum, nonzero_count, row_count = compute_trailing_sums(
        stack_rows([roots, is_nonzero * present, present]), ((_SCALE_WINDOW_LENGTH, 1),)
    )
    threshold = _NEGLIGIBLE_FRACTION * (root_sum / clamp(nonzero_count, 1)) ** 4 + _MIN_SCALE

    offsets = np.arange(1 - _SCALE_WINDOW_LENGTH, 1)
    weights = gather_neighbors(stop_gradient(magnitudes), offsets) / threshold[None]
    weights = clamp(weights, high=1)
    log_magnitudes = gather_neighbors(jnp.log(jnp.where(is_nonzero, magnitudes, 1)), offsets)
    weight_sum = sum_rows(weights)
    mean_log = sum_rows(weights * log_magnitudes) / (weight_sum + SMALL)
    scale = _GEOMETRIC_MEAN_TO_SIGMA * jnp.exp(mean_log)
    return cpu_fusion_barrier(scale * jnp.sqrt(weight_sum / clamp(row_count, 1)) + _MIN_SCALE)
