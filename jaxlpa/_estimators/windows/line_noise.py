"""The noise of a sorted series and a pilot estimate of its signal, for windows of a given size."""

import jax.numpy as jnp

from ..._core.contrasts import Contrast
from ..._execution.arrays import Array
from ..._execution.jit import jitted
from ..._geometry.line import SortedLine
from ..._noise.block_scale import GridNoise, measure_noise
from ..._noise.quantization import MIN_SCALE_IN_STEPS, estimate_series_quantization
from ..problem import Problem
from ..series.leave_one_out import compute_running_median, compute_running_slope
from .point_fit import ScaledObservations

_SPACING_RADIUS = 3  # gaps on each side whose median is the local spacing
_MAX_STEP_RATIO = 16  # a slope is followed over at most this many local spacings
_MAX_TREND_STEP = 4.0  # in normalized units


def estimate_line_noise(
    problem: Problem, contrast: Contrast, spike_width: int
) -> tuple[ScaledObservations, Array]:
    """Return the observations with their scale and a pilot estimate, and the variance factor V.

    The trend is removed first. On an uneven design a steep signal would otherwise pass for noise.
    """
    pilot, detrended = _detrend(problem, spike_width)
    given_scale = None if problem.scale is None else problem.scale[None, None]
    return _attach_noise(problem, pilot, measure_noise(detrended, given_scale, contrast))


@jitted
def _detrend(problem: Problem, spike_width: int) -> tuple[Array, Array]:
    """Return a running median, and y less its integrated running slope as a grid (1, 1, rows)."""
    x = SortedLine.from_points(problem.points).x
    y = jnp.where(problem.weights > 0, problem.y, jnp.nan)
    slope = compute_running_slope(x, y, spike_width)
    steps = x.diff()
    steps = jnp.minimum(steps, _MAX_STEP_RATIO * compute_running_median(steps, _SPACING_RADIUS))
    increments = jnp.clip(steps * (slope[1:] + slope[:-1]) / 2, -_MAX_TREND_STEP, _MAX_TREND_STEP)
    trend = jnp.pad(jnp.cumsum(increments), (1, 0))
    detrended = y - trend
    # The second pass removes what the first leaves where outliers cluster by chance.
    median = compute_running_median(detrended, spike_width)
    median = compute_running_median(jnp.where(jnp.isnan(y), jnp.nan, median), spike_width)
    return jnp.nan_to_num(median + trend), detrended[None, None]


@jitted
def _attach_noise(
    problem: Problem, pilot: Array, noise: GridNoise
) -> tuple[ScaledObservations, Array]:
    """Return the observations with the scale of `noise` and the `pilot`, and the factor V."""
    assert noise.stderr_factor is not None
    y = jnp.nan_to_num(problem.y)
    scale = noise.scale[0, 0]
    if problem.scale is None:
        step = estimate_series_quantization(y, problem.weights > 0, problem.units).step
        scale = jnp.maximum(scale, MIN_SCALE_IN_STEPS * step)
    observations = ScaledObservations(problem.points.x, y, problem.weights, scale, pilot)
    return observations, noise.stderr_factor.reshape(()) ** 2
