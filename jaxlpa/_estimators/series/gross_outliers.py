"""A test for gross outliers in a sorted series, which bounds the influence of any one response.

It compares each row's distance from a running median with the local spread of the series. Both are
order statistics of a fixed number of rows, so neither the size of an outlier nor the spacing of the
positions can weaken the test.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._data.options import DEFAULT_SPIKE_WIDTH
from ..._execution.arrays import Array, pad_rows, stop_gradient, take_rows
from ..._execution.guards import EPSILON, HUGE, SQRT_TINY, TINY
from ..._execution.jit import jitted
from ..._execution.xla import clamp, cpu_fusion_barrier, max_rows, ramp
from ..._geometry import stencil
from ..._geometry.line import SortedLine
from ..._noise.quantization import estimate_series_quantization
from ..problem import Problem
from .leave_one_out import (
    compute_running_median,
    compute_running_slope,
    compute_signed_distances,
    gather_neighbors,
)

GROSS_RESIDUAL_RANGE = (20, 40)
"""In local spreads. Over this range a residual is shrunk to zero; beyond it the row is missing.

The top of a Gaussian peak whose full width at half maximum is two rows is at 15.
"""
_RANGE_RADIUS = 4  # the range of the running median is measured over this many rows on each side
_STEP_HEIGHT_RANGE = (10, 20)  # in noise levels, like the next
_OVERSHOOT_RANGE = (3, 5)
_MAX_SPARSITY = 4
_ROUNDING_EPSILONS = 8
_TREND_FRACTION = 0.1  # of the change along the slope to the supporting rows; twice it is tolerated

# Runs of two or three rows are a pattern, such as weekends, if they are a quarter of a window.
_PATTERN_WINDOW_LENGTH = 64
_PATTERN_DIVISOR = 4
_MIN_PATTERN_ROW_COUNT = 5


class Screening(NamedTuple):
    """The result of the test."""

    y: Array
    """The responses, with the gross outliers replaced by the running median."""
    is_gross: Array


@jitted
def screen_gross_outliers(problem: Problem, spike_width: int | None) -> Screening:
    """Test each row of `problem`, which has no missing rows but its padding.

    A run of up to three rows, or `spike_width` if that is less, can be gross outliers.
    """
    radius = min(spike_width or DEFAULT_SPIKE_WIDTH, DEFAULT_SPIKE_WIDTH)
    line = SortedLine.from_points(problem.points)
    is_present = problem.weights > 0
    y = jnp.where(is_present, problem.y, 0)
    step = estimate_series_quantization(y, is_present, problem.units).step

    # A window at an end of the series is shifted inward, so that it keeps its length.
    def find_centers(radius: int) -> Array:
        margin = jnp.minimum(radius, line.last_row // 2)
        return jnp.clip(jnp.arange(len(y)), margin, line.last_row - margin)

    centers = find_centers(radius)

    def compute_medians(values: Array) -> Array:
        medians = compute_running_median(jnp.where(is_present, values, np.nan), radius)
        return jnp.nan_to_num(medians[centers])

    median = compute_medians(y)
    magnitudes = is_present * jnp.abs(y - median)
    reach = _measure_reach(stop_gradient(line), radius)
    slope = compute_running_slope(line.x, jnp.where(is_present, y, np.nan), radius)
    noise_levels = [
        compute_medians(magnitudes),
        _measure_patterns(magnitudes, line.row_count),
        _TREND_FRACTION * jnp.abs(slope) * reach,
        step + _ROUNDING_EPSILONS * EPSILON * jnp.abs(median) + SQRT_TINY,
    ]
    if problem.scale is not None:
        noise_levels.append(jnp.where(is_present, problem.scale, 0))
    noise = stop_gradient(max_rows(noise_levels))
    envelope = _compute_running_range(median)
    low, high = take_rows(envelope, find_centers(radius + _RANGE_RADIUS))
    # Where rows are sparser than around them, the signal can move farther between them.
    typical_reach = compute_medians(reach)
    sparsity = jnp.where(typical_reach > 0, reach / (typical_reach + TINY), 1)
    leniency = clamp(sparsity, 1, _MAX_SPARSITY) ** 2
    spread = leniency * jnp.maximum(noise, stop_gradient(high - low))
    grossness = ramp(magnitudes / spread, *GROSS_RESIDUAL_RANGE)

    is_interior = is_present & (centers == np.arange(len(y)))
    y = jnp.where(is_interior, _clip_overshoots(y, magnitudes, *envelope, leniency * noise), y)
    shrunk = (1 - grossness) * y + grossness * median
    return Screening(jnp.where(is_present, shrunk, problem.y), grossness >= 1)


def _measure_reach(line: SortedLine, radius: int) -> Array:
    """Return each row's distance to the farthest of its `radius` nearest other rows."""
    offsets = np.arange(-radius, radius + 1)
    rows = jnp.arange(len(line.x.high))[None] + offsets[:, None]
    distances = jnp.abs(compute_signed_distances(line.x, offsets))
    distances = jnp.where((rows >= 0) & (rows < line.row_count), distances, HUGE)
    reach = -max_rows(-jnp.maximum(distances[: radius + 1], distances[radius:]))
    return cpu_fusion_barrier(jnp.where(reach < HUGE, reach, 0))


def _clip_overshoots(y: Array, magnitudes: Array, low: Array, high: Array, noise: Array) -> Array:
    """Clip the single rows of `y` that lie far beyond both levels, `low` and `high`, of a step.

    Beside a step a fit is too uncertain to reject them. The top of a peak is no single row: its
    neighbors' absolute residuals, in `magnitudes`, are large too.
    """
    clipped = jnp.clip(y, low, high)
    adjacent = max_rows(gather_neighbors(stop_gradient(magnitudes), np.array([-1, 1])))
    weights = ramp(jnp.abs(y - clipped) / jnp.maximum(noise, adjacent), *_OVERSHOOT_RANGE)
    weights *= ramp((high - low) / noise, *_STEP_HEIGHT_RANGE)
    return (1 - weights) * y + weights * clipped


def _compute_running_range(values: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum of `values` within `_RANGE_RADIUS` of each index."""
    padded = jnp.pad(jnp.stack([values, -values]), [(0, 0), (_RANGE_RADIUS,) * 2], "edge")
    maximum, negative_minimum = stencil.apply_max_filter(padded, 1, _RANGE_RADIUS)
    return -negative_minimum, maximum


def _measure_patterns(magnitudes: Array, row_count: Array) -> Array:
    """Return at each row the size that a quarter of the nearby residuals reach in adjacent pairs.

    `magnitudes` holds the absolute residuals, and zeros from `row_count` on.
    """
    paired = jnp.minimum(magnitudes, max_rows(gather_neighbors(magnitudes, np.array([-1, 1]))))
    length = len(paired)
    paired = pad_rows(paired, max(length, _PATTERN_WINDOW_LENGTH))
    starts = np.arange(0, length, _PATTERN_WINDOW_LENGTH)
    starts = jnp.minimum(starts, jnp.maximum(row_count - _PATTERN_WINDOW_LENGTH, 0))
    windows = paired[starts[:, None] + np.arange(_PATTERN_WINDOW_LENGTH)[None]]
    max_rank = _PATTERN_WINDOW_LENGTH // _PATTERN_DIVISOR
    rank = jnp.clip(row_count // _PATTERN_DIVISOR, _MIN_PATTERN_ROW_COUNT, max_rank)
    largest, _ = lax.top_k(windows, max_rank)
    return jnp.repeat(largest[:, rank - 1], _PATTERN_WINDOW_LENGTH)[:length]
