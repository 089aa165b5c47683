"""The noise model for responses with ties: counts, ratings, rounded or zero-inflated values.

Where many responses are equal, a median of residuals is zero, and every other value would be an
outlier. The quantization step is the size of the small departures from the ties. A residual of one
or two steps is noise, and a much larger one is an outlier. The step is a low order statistic, so no
single row determines it. It has no gradient.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.quantiles import compute_weighted_quantiles, sort_floats
from .._data.normalization import ResponseUnits
from .._execution.arrays import Array
from .._execution.batching import compute_if
from .._execution.guards import TINY
from .._execution.xla import clamp, cpu_fusion_barrier, ramp, stack_rows

MIN_SCALE_IN_STEPS = 0.4
"""The lower bound on the scale of a fit with a given window, whose median residual may be zero."""

_STEP_QUANTILE = 0.15  # of the nonzero departures
_SPACING_LAG = 3  # in sorted values; one row between two levels splits only two of these spacings
_DIFFERENCES_PER_ROW = 5  # one row enters two first differences and three second differences

# Each kind of evidence grows linearly from 0 at the first value of its range to 1 at the second.
_TIE_FRACTION_RANGE = (0.25, 0.5)
_ALTERNATION_RATE_RANGE = (0.08, 0.16)  # of starts and ends of ties, per row that is not tied
_LEVEL_CHANGE_COUNT_RANGE = (3, 6)
_SHORT_ROW_COUNT = 24  # fewer rows need proportionally fewer level changes
_STAIRCASE_FRACTION_RANGE = (0.7, 0.9)  # of the nonzero changes that are exactly one step
_STAIR_LENGTH_RANGE = (1, 2)  # in rows
_THIRD_LEVEL_COUNT_RANGE = (1, 3)  # rows on neither of the two most common levels
_LEVEL_DISTANCE_RANGE = (0.1, 0.3)  # in steps; from there on a row is not on a level
_MINORITY_FRACTION_RANGE = (0.3, 0.4)  # of the rows that are not on the most common level
_UNIT_MISMATCH_RANGE = (0.015, 0.005)  # of the logarithm of a step that should be 1
_RELATIVE_STEP_RANGE = (0.2, 0.1)  # of a step to the magnitude of the values

_RESIDUAL_STEP_RANGE = (0.25, 1.5)  # a residual of one level, in steps
_SECOND_DIFFERENCE_STEP_RANGE = (0.25, 2.5)  # a change by one level gives 1 or 2
_STAIRCASE_TOLERANCE = 0.05  # in steps
_BULK_FRACTIONS = (0.1, 0.5, 0.9)

_VALUE_TOLERANCE = 3e-5  # a difference below this fraction of the value is a rounding error


def _match_unit_step(step: Array, units: ResponseUnits) -> Array:
    """Return 1 if `step` is about 1 in the user's units, as for 0/1 outcomes, and else 0."""
    return ramp(jnp.abs(jnp.log(step + TINY) - jnp.log(units.one)), *_UNIT_MISMATCH_RANGE)


def weigh_departure(step: Array, level: Array, units: ResponseUnits) -> Array:
    """Return the prior probability that a departure by `step` from a constant `level` is noise.

    Data with two values do not show whether the rarer one is noise or a dropout. It is noise
    if it differs from the other by 1, or by a small fraction.
    """
    relative_step = step / (jnp.abs(level + units.offset) + TINY)
    return jnp.maximum(_match_unit_step(step, units), ramp(relative_step, *_RELATIVE_STEP_RANGE))


def estimate_quantization_step(
    y: Array, residuals: Array, is_present: Array, tolerance: Array | float, units: ResponseUnits
) -> Array:
    """Return the quantization step of unordered responses `y`, or 0 if they are continuous.

    It is the spacing of their levels or, if larger, a low quantile of the `residuals` of the rows
    that differ from the most common value. It applies only if noise puts some residuals about one
    step from zero, so noise-free values on a lattice give 0. Differences up to `tolerance` are
    rounding errors. The arrays have shape (n,).
    """
    y, magnitudes, tolerance = lax.stop_gradient((y, jnp.abs(residuals), tolerance))
    sorted_values = sort_floats(jnp.where(is_present, y, np.inf))
    is_tied = jnp.diff(sorted_values, prepend=-np.inf) <= tolerance
    tie_fraction = jnp.sum(is_tied, dtype=y.dtype) / (jnp.sum(is_present, dtype=y.dtype) + 1)
    tie_evidence = ramp(tie_fraction, *_TIE_FRACTION_RANGE)

    def estimate() -> Array:
        ahead = jnp.pad(sorted_values, (0, _SPACING_LAG), constant_values=np.inf)[_SPACING_LAG:]
        spacings = ahead - sorted_values
        spacing = _find_low_quantile(spacings, spacings > tolerance, _SPACING_LAG - 1)
        ranks = jnp.arange(len(y))
        mode = sorted_values[jnp.argmax(ranks - lax.cummax(jnp.where(is_tied, 0, ranks)))]
        is_departure = is_present & (jnp.abs(y - mode) > tolerance)
        step = jnp.maximum(spacing, _find_low_quantile(magnitudes, is_departure, 1))
        low, high = _RESIDUAL_STEP_RANGE
        is_level_change = is_present & (magnitudes > low * step) & (magnitudes < high * step)
        level_change_count = jnp.sum(is_level_change, dtype=y.dtype)
        return step * tie_evidence * _weigh_step(step, level_change_count, y, is_present, units)

    return compute_if(tie_evidence > 0, estimate, jnp.zeros_like(tie_evidence))


class SeriesQuantization(NamedTuple):
    """The quantization of a series."""

    step: Array
    stair_length: Array
    """The median number of rows between two changes if the series is a staircase, and else 0."""


def estimate_series_quantization(
    y: Array, is_present: Array, units: ResponseUnits
) -> SeriesQuantization:
    """Return the quantization of the ordered series `y`. Its step is 0 if `y` is continuous.

    That is a low quantile of the first and second differences that are not rounding errors. It
    needs no fit. `y` must be finite even where `is_present`, of the same shape (n,), is false.
    """
    y = lax.stop_gradient(y)
    first_differences = jnp.diff(y, prepend=y[:1])
    absolute_first = jnp.abs(first_differences)
    absolute_second = jnp.abs(jnp.diff(first_differences, prepend=first_differences[:1]))
    differences = stack_rows([absolute_first, absolute_second])
    tolerance = _VALUE_TOLERANCE * jnp.abs(y)
    padded = jnp.pad(is_present, (2, 0))
    is_counted = is_present & padded[1:-1] & padded[:-2]
    is_nonzero = is_counted[None] & (differences > tolerance[None])
    # Ties must alternate with changes. A constant segment beside continuous noise has no step.
    is_untied = is_nonzero.all(axis=0)
    is_alternation = is_counted[1:] & is_counted[:-1] & (is_untied[1:] != is_untied[:-1])
    alternation_count = jnp.sum(is_alternation, dtype=y.dtype) - 1
    alternation_rate = alternation_count / (jnp.sum(is_untied, dtype=y.dtype) + 1)
    tie_evidence = ramp(alternation_rate, *_ALTERNATION_RATE_RANGE)

    def estimate() -> SeriesQuantization:
        step = _find_low_quantile(differences.ravel(), is_nonzero.ravel(), _DIFFERENCES_PER_ROW)
        # Noise alternates between levels, whereas a jump or a kink is isolated. So a small second
        # difference counts only if another follows it 2 to 4 rows later.
        low, high = _SECOND_DIFFERENCE_STEP_RANGE
        is_small = is_nonzero[1] & (absolute_second > low * step) & (absolute_second < high * step)
        is_small = cpu_fusion_barrier(jnp.pad(is_small, (0, 4)).astype(y.dtype))
        is_repeated = clamp(is_small[2:-2] + is_small[3:-1] + is_small[4:], high=1)
        level_change_count = jnp.sum(is_small[:-4] * is_repeated)
        level_change_count *= clamp(_SHORT_ROW_COUNT / (jnp.sum(is_present, dtype=y.dtype) + 1), 1)
        run_length = _measure_runs(is_nonzero[0]).astype(y.dtype)
        stair_count = _count_stairs(step, y, is_present, absolute_first, is_nonzero[0])
        stair_count *= ramp(run_length, *_STAIR_LENGTH_RANGE)
        evidence = _weigh_step(step, level_change_count + stair_count, y, is_present, units)
        stair_length = ramp(stair_count, *_LEVEL_CHANGE_COUNT_RANGE) * run_length
        return SeriesQuantization(step * tie_evidence * evidence, stair_length)

    zero = jnp.zeros_like(tie_evidence)
    return compute_if(tie_evidence > 0, estimate, SeriesQuantization(zero, zero))


def _measure_runs(is_change: Array) -> Array:
    """Return the median distance between consecutive indices where `is_change` is true."""
    rows = jnp.arange(len(is_change))
    run_lengths = jnp.diff(lax.cummax(jnp.where(is_change, rows, 0)), prepend=0)
    return compute_weighted_quantiles(run_lengths.astype(float), is_change, (0.5,))[0]


def _find_low_quantile(values: Array, is_counted: Array, skipped_count: int) -> Array:
    """Return a low quantile of the finite, counted `values`, or 0 if there are none.

    It lies above the `skipped_count` smallest ones, which a single row can produce.
    """
    is_counted &= values < np.inf
    count = jnp.sum(is_counted)
    rank = jnp.maximum((_STEP_QUANTILE * count).astype(int), skipped_count)
    value = sort_floats(jnp.where(is_counted, values, np.inf))[jnp.minimum(rank, count // 2)]
    return jnp.where(count > 0, value, 0)


def _count_stairs(
    step: Array, y: Array, is_present: Array, changes: Array, is_change: Array
) -> Array:
    """Return how many levels the bulk of `y` spans, if nearly all its `changes` are one `step`.

    Such a staircase is a rounded ramp, even without noise.
    """
    is_one_step = is_change & (jnp.abs(changes - step) < _STAIRCASE_TOLERANCE * step)
    fraction = jnp.sum(is_one_step, dtype=y.dtype) / (jnp.sum(is_change, dtype=y.dtype) + TINY)
    low, _, high = compute_weighted_quantiles(y, is_present, _BULK_FRACTIONS)
    level_count = clamp((high - low) / (step + TINY) - 1, 0, _LEVEL_CHANGE_COUNT_RANGE[1])
    return ramp(fraction, *_STAIRCASE_FRACTION_RANGE) * level_count


def _weigh_step(
    step: Array, level_change_count: Array, y: Array, is_present: Array, units: ResponseUnits
) -> Array:
    """Return the probability that departures by `step` are noise, and not jumps or outliers.

    They must be repeated, unless they are 1 in the user's units. They must also be plausible as
    noise a priori, or frequent, or lead to several values: dropouts all have the same one.
    """
    _, median, _ = compute_weighted_quantiles(y, is_present, _BULK_FRACTIONS)

    def measure_distances(level: Array) -> Array:
        return is_present * ramp(jnp.abs(y - level) / (step + TINY), *_LEVEL_DISTANCE_RANGE)

    departures = measure_distances(median)
    row_count = jnp.sum(is_present, dtype=y.dtype) + TINY
    minority_fraction = departures.sum() / row_count
    (other_level,) = compute_weighted_quantiles(y, departures >= 1, (0.5,))
    third_level_count = jnp.sum(departures * measure_distances(other_level))
    plausibilities = [
        weigh_departure(step, median, units),
        ramp(minority_fraction, *_MINORITY_FRACTION_RANGE),
        ramp(third_level_count, *_THIRD_LEVEL_COUNT_RANGE),
    ]
    repetition = jnp.maximum(
        ramp(level_change_count, *_LEVEL_CHANGE_COUNT_RANGE),
        _match_unit_step(step, units) * clamp(level_change_count, high=1),
    )
    return repetition * jnp.stack(plausibilities).max()
