"""Order statistics, and the robust summaries of residuals that are built on them."""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.codegen import get_codegen_limits
from .._execution.guards import SMALL
from .._execution.xla import cpu_fusion_barrier, save_for_gradient, sum_rows, with_elementwise_jvp
from .contrasts import Contrast
from .linalg import append_broadcast_axes, sum_taps

MAX_SORTING_NETWORK_SIZE = 32  # a sorting network for more values takes too long to compile


@jax.custom_jvp
def sort_floats(values: Array) -> Array:
    """Sort the NaN-free vector `values` by its bits: a CPU sorts integers four times as fast."""

    def flip_negatives(bits: Array) -> Array:
        """Map float bits to integers of the same order. The map is an involution."""
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    keys = flip_negatives(values.view(f"i{values.dtype.itemsize}"))
    return flip_negatives(jnp.sort(keys, stable=False)).view(values.dtype)


@sort_floats.defjvp
def _differentiate_sort(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Permute the tangent like the values."""
    (values,) = primals
    (tangent,) = tangents
    order = jnp.argsort(values)
    return values[order], tangent[order]


def compute_quantile_brackets(values: Sequence[Array], fractions: Sequence[float]) -> list[Array]:
    """Return the order statistics just below and above each quantile: lower, upper, lower, ...

    The quantiles at `fractions` are taken elementwise across the arrays `values`, with a sorting
    network. Infinity marks a missing value. The result is NaN where all are missing.
    """
    values = list(values)
    count = sum_rows([(value < jnp.inf).astype(value.dtype) for value in values])
    for i, j in _generate_sorting_network(len(values)):
        a = values[i]
        b = values[j]
        # Each of these is one instruction, unlike `minimum` and `maximum`, which handle NaN.
        values[i] = lax.select(a < b, a, b)
        values[j] = lax.select(b > a, b, a)
    brackets = []
    for fraction in fractions:
        position = fraction * (count - 1)
        lower = upper = jnp.where(count > 0, values[0], jnp.nan)
        for rank in range(1, math.ceil(fraction * (len(values) - 1)) + 1):
            lower = jnp.where(position >= rank, values[rank], lower)
            upper = jnp.where(position > rank - 1, values[rank], upper)
        brackets += [lower, upper]
    return brackets


def compute_quantile_of_rows(rows: Array, fraction: float = 0.5) -> Array:
    """Return the quantile `fraction` of `rows` along axis 0, by the midpoint rule, ignoring NaN."""
    if len(rows) > MAX_SORTING_NETWORK_SIZE:
        return jnp.nanquantile(rows, fraction, axis=0, method="midpoint")
    values = list(jnp.where(jnp.isnan(rows), jnp.inf, rows))
    lower, upper = compute_quantile_brackets(values, [fraction])
    return (lower + upper) / 2


def _generate_sorting_network(size: int) -> Iterator[tuple[int, int]]:
    """Yield the index pairs that Batcher's odd-even merge sort of `size` values compares.

    Unlike a sort, the network runs elementwise over whole arrays.
    """
    for run_length in (2**k for k in range(size.bit_length())):
        for distance in (run_length >> k for k in range(run_length.bit_length())):
            for start in range(distance % run_length, size - distance, 2 * distance):
                for i in range(start, min(start + distance, size - distance)):
                    if i // (2 * run_length) == (i + distance) // (2 * run_length):
                        yield i, i + distance


def compute_weighted_quantiles(
    values: Array, weights: Array, fractions: Sequence[float] | Array
) -> Array:
    """Return the linearly interpolated quantiles of the vector `values` at `fractions`.

    With equal `weights` they are those of `numpy.quantile`, and with no positive weight they are
    zero. Boolean weights are the fastest.
    """
    is_present = weights > 0
    fractions = jnp.asarray(fractions, values.dtype)
    values = jnp.where(is_present, values, jnp.inf)
    last_rank = jnp.maximum(jnp.sum(is_present) - 1, 0)
    if weights.dtype == bool:
        values = sort_floats(values)
        lower_rank = (fractions * last_rank).astype(int)
        upper_weight = fractions * last_rank - lower_rank
    else:
        order = jnp.argsort(lax.stop_gradient(values), stable=False)
        values = values[order]
        positions = jnp.cumsum(weights[order]) - weights[order] / 2
        targets = positions[0] + fractions * (positions[last_rank] - positions[0])
        lower_rank = jnp.sum(positions[None] <= targets[:, None], axis=1) - 1
        lower_rank = jnp.clip(lower_rank, 0, last_rank)
        spacing = positions[jnp.minimum(lower_rank + 1, last_rank)] - positions[lower_rank]
        safe_spacing = jnp.where(spacing > 0, spacing, 1)
        upper_weight = jnp.where(spacing > 0, (targets - positions[lower_rank]) / safe_spacing, 0)
    upper_rank = jnp.minimum(lower_rank + 1, last_rank)
    lower = jnp.where(is_present.any(), values[lower_rank], 0)
    upper = jnp.where(is_present.any(), values[upper_rank], 0)
    return lower + upper_weight * (upper - lower)


def compute_central_widths(residuals: Array, weights: Array, betas: Sequence[float]) -> Array:
    """Return the widths of the central intervals of `residuals` with tail probabilities `betas`."""
    fractions = [fraction for beta in betas for fraction in (beta / 2, 1 - beta / 2)]
    endpoints = compute_weighted_quantiles(residuals, weights, fractions)
    return endpoints[1::2] - endpoints[::2]


def compute_weighted_median(values: Array, weights: Array) -> Array:
    """Return the weighted median of the vector `values`; the midpoint if it is not unique."""
    values, weights = lax.sort_key_val(jnp.asarray(values), jnp.asarray(weights))
    cumulative = jnp.cumsum(weights)
    half = cumulative[-1] / 2
    return values[jnp.argmax(cumulative >= half)] / 2 + values[jnp.argmax(cumulative > half)] / 2


_MAX_LOG_SCALE = 64.0  # the search covers scales from exp(-64) to exp(64)
_BISECTION_STEP_COUNT = 7  # these locate the log scale to within `_MAX_NEWTON_STEP`
_NEWTON_STEP_COUNT = 3
_MAX_NEWTON_STEP = 0.5
_NEWTON_DAMPING = 1e-3  # added to the derivative, as a fraction of half the weight sum
_MAX_RESIDUAL_RATIO = 1e4  # of a residual to the scale; its eighth power is finite in float32
_MIN_DENOMINATOR = 1e-12  # for zero weights; its inverse square is finite in float32


@jax.custom_jvp
def estimate_log_mad(residuals: Array, weights: Array) -> Array:
    """Return the logarithm of a smoothed weighted median of ``|residuals|`` along axis 0.

    The scale s solves ``mean(r**4 / (r**4 + s**4)) = 1/2``. Unlike the median itself, it requires
    no sort, is differentiable, and does not jump between the levels of quantized data.
    """
    half_weight = sum_taps(weights) / 2

    def refine_log_scale(step: Array, log_scale: Array) -> Array:
        is_below = _compute_soft_indicator(residuals, log_scale)
        deficit = half_weight - sum_taps(weights * is_below)
        derivative = _compute_cdf_derivative(is_below, weights, _NEWTON_DAMPING * half_weight)
        newton_step = jnp.clip(deficit / derivative, -_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        bisection_step = jnp.where(deficit > 0, 0.5, -0.5) * _MAX_LOG_SCALE / 2**step
        return log_scale + jnp.where(step < _BISECTION_STEP_COUNT, bisection_step, newton_step)

    return control_flow.fori_loop(
        0,
        _BISECTION_STEP_COUNT + _NEWTON_STEP_COUNT,
        refine_log_scale,
        jnp.zeros_like(half_weight),
        unroll=get_codegen_limits().max_unrolled_steps,
    )


@estimate_log_mad.defjvp
def _differentiate_log_mad(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Differentiate the equation of the scale implicitly."""
    residuals, weights = primals
    log_scale = save_for_gradient(estimate_log_mad(residuals, weights))

    def compute_deficit(residuals: Array, weights: Array) -> Array:
        return sum_taps(weights * (0.5 - _compute_soft_indicator(residuals, log_scale)))

    is_below = _compute_soft_indicator(residuals, log_scale)
    derivative = _compute_cdf_derivative(is_below, weights, SMALL * sum_taps(weights))
    _, d_deficit = jax.jvp(compute_deficit, primals, tangents)
    return log_scale, d_deficit / derivative


def _compute_soft_indicator(residuals: Array, log_scale: Array) -> Array:
    """Return ``1 / (1 + (residuals / scale)**4)``, a smooth ``|residuals| < scale``."""
    max_residual = _MAX_RESIDUAL_RATIO * jnp.exp(lax.stop_gradient(log_scale))[None]
    clipped = jnp.where(jnp.abs(residuals) < max_residual, residuals, max_residual)
    ratios = clipped * jnp.exp(-log_scale)[None]
    return with_elementwise_jvp(lambda ratio: 1 / (1 + ratio**4))(ratios)


def _compute_cdf_derivative(is_below: Array, weights: Array, damping: Array) -> Array:
    """Return the derivative of ``sum(weights * is_below)`` in the log scale, plus `damping`."""
    return 4 * sum_taps(weights * is_below * (1 - is_below)) + damping + _MIN_DENOMINATOR


_DIFFERENCE_STEP = 0.25  # in scales; the half-width of the central difference of psi
_MAX_VARIANCE_FACTOR = 1e4


def compute_influence_terms(contrast: Contrast, residuals: Array) -> tuple[Array, Array]:
    """Return psi^2 and psi' of `residuals`, in scales, for the variance factor E psi^2 / E^2 psi'.

    psi' is a central difference, so that it is also defined for `Absolute`.
    """
    shifts = jnp.array([-_DIFFERENCE_STEP, 0, _DIFFERENCE_STEP], residuals.dtype)
    shifts = append_broadcast_axes(shifts, residuals[None])
    influences = contrast.psi(residuals[None] - contrast.offset + shifts)
    lower, center, upper = cpu_fusion_barrier(influences)
    return center**2, (upper - lower) / (2 * _DIFFERENCE_STEP)


def compute_variance_factor(mean_square: Array, mean_derivative: Array) -> Array:
    """Return ``V = E psi^2 / (E psi')^2`` from the means of `compute_influence_terms`.

    It is 1 for data without noise.
    """
    min_denominator = (1 / _MAX_VARIANCE_FACTOR) * mean_square + _MIN_DENOMINATOR
    variance_factor = mean_square / jnp.maximum(mean_derivative**2, min_denominator)
    return jnp.where(mean_square > 0, variance_factor, 1)
