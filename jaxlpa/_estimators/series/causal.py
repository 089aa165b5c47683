"""The causal smoother of a series, which fits the dyadic windows that end at each observation.

Their polynomials are averaged with weights from their recent one-step-ahead prediction errors.
Every step depends only on the current and earlier rows, so later rows do not change a result.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.contrasts import Contrast, Squared
from ..._core.linalg import masked_reciprocal, sum_taps
from ..._data.normalization import ResponseUnits
from ..._execution import control_flow
from ..._execution.arrays import Array
from ..._execution.guards import LARGE, SQRT_HUGE, SQRT_TINY, TINY
from ..._execution.xla import (
    clamp,
    cpu_fusion_barrier,
    reciprocal,
    safe_rsqrt,
    stack_rows,
)
from ..._geometry import pyramid
from ..._geometry.points import CompensatedArray
from .causal_outliers import (
    WARMUP_ROW_COUNT,
    TrailingPilot,
    compute_causal_working_data,
    compute_trailing_sums,
    fit_trailing_pilot,
)
from .outlier_model import SeriesChunk
from .two_sided import SeriesEstimate

HISTORY_LENGTH = 2**11
"""The number of observations in the longest window."""
CAUSAL_TERM_COUNT = 3
"""The number of polynomial terms: degrees 0 to 2."""

_LOSS_DOF = 5  # the loss is the negative log likelihood of Student's t
_LOSS_WINDOWS = ((16, 0.35), (128, 0.25), (1024, 0.1))  # (length, weight) of each trailing sum
_TERM_PENALTY = 0.5  # subtracted from a model's score for each degree
_EXCLUDED_PENALTY = 1e9  # subtracted from the score of a degree that is not allowed
_SIZE_PENALTY = 8  # times the squared log ratio of a window's size to the requested size
_MAX_RESTART_MISFIT = 100  # in scales
_MIN_SIZE_RATIO = 1e-9  # keeps that logarithm finite for an empty window

_SCALE_WINDOW_LENGTH = 256  # the reported scale uses this many prediction errors
_MAX_SCALE_ERROR = 5  # in initial scales; they are winsorized at this value
_INITIAL_SCALE_WEIGHT = 0.01  # in observations
_MIN_VARIANCE = (
    1e-36  # far below the squared scale of constant data; keeps the derivative of its root finite
)


class _TrailingFits(NamedTuple):
    """The fits of the windows that end at each of n observations."""

    taylor: list[Array]
    """The three Taylor coefficients at the observation, each of shape (sizes, degrees, n)."""
    variances: list[Array]
    """The variances of the first two coefficients, in squared scales."""
    spans: Array
    """Shape (sizes, n): the widths of the windows."""
    observation_counts: Array
    """Shape (sizes, n)."""


class CausalEstimator(eqx.Module):
    """The causal estimator, for a `SeriesChunk` whose length is a power of two."""

    units: ResponseUnits
    contrast: Contrast
    allowed_degrees: Array
    """A boolean mask of the allowed polynomial degrees, starting at 0."""
    width: Array | None
    """The requested window width in units of x, if any."""
    neighbor_count: Array | None
    """The requested number of observations in a window, if any."""
    spike_width: int = eqx.field(static=True)

    def __call__(self, data: SeriesChunk) -> SeriesEstimate:
        """Estimate the signal at every row of `data` from that row and the earlier ones."""
        present = (data.weights > 0).astype(data.y.dtype)
        gaps = jnp.pad(data.x.take(slice(1, None)).minus(data.x.take(slice(-1))), (1, 0))
        pilot = fit_trailing_pilot(data, self.spike_width)
        responses, robustness_weights, scale, restart_weights = compute_causal_working_data(
            data, pilot, self.units, self.contrast, self.spike_width
        )
        fits = _fit_trailing_windows(
            data.x, gaps, responses, robustness_weights * data.weights, present
        )

        # The axes are the window size, the degree and the observation.
        errors = responses[None, None] - _predict_next_row(fits, gaps)
        errors = clamp(errors * reciprocal(scale)[None, None], -LARGE, LARGE)
        # The first row has no prediction.
        error_weights = (jnp.arange(len(present)) > 0) * present * robustness_weights
        scores = self._score_models(fits, errors, error_weights * (1 - restart_weights))
        # After a long gap, only a model that fits the new row is plausible.
        misfits = (responses[None, None] - fits.taylor[0]) * reciprocal(scale)[None, None]
        misfits = clamp(misfits, -_MAX_RESTART_MISFIT, _MAX_RESTART_MISFIT)
        scores = cpu_fusion_barrier(scores - restart_weights[None, None] * misfits**2 / 2)
        probabilities = cpu_fusion_barrier(jax.nn.softmax(scores, axis=(0, 1)))

        def average_models(values: Array) -> Array:
            return sum_taps(cpu_fusion_barrier((probabilities * values).reshape(-1, len(present))))

        taylor = [average_models(coefficients) for coefficients in fits.taylor]
        if data.scale is None:  # prediction errors measure the noise without the trend
            squared_errors = average_models(clamp(errors, -_MAX_SCALE_ERROR, _MAX_SCALE_ERROR) ** 2)
            scale = _refine_scale(scale, squared_errors, error_weights)
        variances = []
        for variance, coefficients, mean in zip(fits.variances, fits.taylor, taylor, strict=False):
            deviations = clamp(coefficients - mean[None, None], -SQRT_HUGE, SQRT_HUGE)
            variances.append(average_models(variance * scale[None, None] ** 2 + deviations**2))
        curve = SeriesEstimate(
            taylor=stack_rows(taylor),
            stderr=jnp.sqrt(stack_rows(variances) + _MIN_VARIANCE),
            width=jnp.exp(average_models(jnp.log(clamp(fits.spans, TINY))[:, None])),
            scale=scale,
        )
        if isinstance(self.contrast, Squared):
            return curve
        return _replace_warmup_rows(curve, pilot, gaps, data.scale)

    def _score_models(self, fits: _TrailingFits, errors: Array, error_weights: Array) -> Array:
        """Return the unnormalized log weight of each model, with shape (sizes, degrees, n).

        If a window size is requested, the score measures the closeness to it. Otherwise it is minus
        the recent loss of the standardized prediction `errors`, whose rows have `error_weights`.
        """
        if self.neighbor_count is not None:
            scores = _score_window_sizes(fits.observation_counts / self.neighbor_count)
        elif self.width is not None:
            scores = _score_window_sizes(fits.spans / self.width)
        else:
            loss_weights = error_weights[None, None] * ((_LOSS_DOF + 1) / 2)
            losses = cpu_fusion_barrier(loss_weights * jnp.log1p(errors**2 / _LOSS_DOF))
            degrees = np.arange(CAUSAL_TERM_COUNT, dtype=error_weights.dtype)[None, :, None]
            scores = -compute_trailing_sums(losses, _LOSS_WINDOWS) - _TERM_PENALTY * degrees
        return scores - _EXCLUDED_PENALTY * ~self.allowed_degrees[None, :, None]


def _replace_warmup_rows(
    curve: SeriesEstimate, pilot: TrailingPilot, gaps: Array, given_scale: Array | None
) -> SeriesEstimate:
    """Use `pilot` on the first rows, where the working data of `curve` depend on later rows."""
    inverse_gaps = masked_reciprocal(gaps, gaps > 0)
    scale = pilot.scale if given_scale is None else given_scale
    first = SeriesEstimate(
        taylor=jnp.stack([pilot.value, pilot.slope * inverse_gaps, jnp.zeros_like(gaps)]),
        stderr=jnp.stack([scale, scale * inverse_gaps]),
        width=jnp.cumsum(gaps[:WARMUP_ROW_COUNT]),
        scale=scale,
    )
    rows = (..., slice(WARMUP_ROW_COUNT))
    return jax.tree.map(lambda field, head: field.at[rows].set(head[rows]), curve, first)


def _fit_trailing_windows(
    x: CompensatedArray, gaps: Array, responses: Array, weights: Array, present: Array
) -> _TrailingFits:
    """Fit degrees 0 to 2 to the last 2, 4, ..., `HISTORY_LENGTH` `responses` at every row.

    `gaps` is each row's distance from the previous one. All arguments have shape (n,).
    """
    half_spacings = _fill_zero_gaps(lax.stop_gradient(gaps)) / 2
    # A window of the pyramid starts at its index, so the series is reversed. Negating the positions
    # keeps them in increasing order.
    reversed_x = CompensatedArray(*(-part[::-1] for part in x))
    columns = half_spacings, responses, weights, present, present
    unit_windows = pyramid.build_unit_windows(reversed_x, *(a[::-1] for a in columns))
    offsets = 1 << np.arange(int(np.log2(min(len(present), HISTORY_LENGTH))))

    def double_windows(
        windows: pyramid.OrthogonalPolynomialFit, offset: Array
    ) -> tuple[pyramid.OrthogonalPolynomialFit, _TrailingFits]:
        windows, _ = pyramid.merge_windows(windows, offset, int(offsets[-1]))
        taylor, variances = _compute_taylor_coefficients(windows)
        spans = windows.end - windows.start
        return windows, _TrailingFits(taylor, variances, spans, windows.observation_count)

    _, fits = control_flow.scan(
        jax.checkpoint(double_windows, prevent_cse=False), unit_windows, jnp.asarray(offsets)
    )
    return jax.tree.map(lambda a: cpu_fusion_barrier(a[..., ::-1]), fits)


def _compute_taylor_coefficients(
    windows: pyramid.OrthogonalPolynomialFit,
) -> tuple[list[Array], list[Array]]:
    """Expand the fits of degrees 0 to 2 about the latest row of `windows`, whose rows are reversed.

    Returns the three Taylor coefficients, and the variances of the first two in squared scales.
    Each has shape (degrees, windows).
    """
    position = -windows.center
    constant = safe_rsqrt(windows.weight_sum)
    zeros = 0 * constant
    linear_factor, quadratic_factor = (
        reciprocal(clamp(entry, SQRT_TINY)) for entry in windows.off_diagonal[:2]
    )
    shifted_position = position - windows.diagonal[0]
    # The orthonormal polynomials in powers of the offset, whose sign is flipped by the reversal.
    linear = [position * linear_factor * constant, -linear_factor * constant, zeros]
    quadratic = [
        (shifted_position * linear[0] - windows.off_diagonal[0] * constant) * quadratic_factor,
        (shifted_position * linear[1] - linear[0]) * quadratic_factor,
        -linear[1] * quadratic_factor,
    ]
    taylor = [[windows.mean, zeros, zeros]]
    variances = [[constant**2, zeros]]
    for degree, polynomial in enumerate((linear, quadratic), start=1):
        is_determined = windows.rank > degree + 0.5
        coefficient = windows.coefficients[degree - 1] * is_determined
        taylor.append([a + coefficient * q for a, q in zip(taylor[-1], polynomial, strict=True)])
        squares = [clamp(q, -SQRT_HUGE, SQRT_HUGE) ** 2 * is_determined for q in polynomial[:2]]
        variances.append([a + q for a, q in zip(variances[-1], squares, strict=True)])
    return (
        [stack_rows(by_degree) for by_degree in zip(*taylor, strict=True)],
        [stack_rows(by_degree) for by_degree in zip(*variances, strict=True)],
    )


def _predict_next_row(fits: _TrailingFits, gaps: Array) -> Array:
    """Extrapolate the `fits` at row i - 1 by ``gaps[i]``, to give shape (sizes, degrees, n)."""
    constant, linear, quadratic = (
        jnp.pad(a[..., :-1], [(0, 0), (0, 0), (1, 0)]) for a in fits.taylor
    )
    offsets = gaps[None, None]
    return constant + offsets * (linear + offsets * quadratic)


def _score_window_sizes(size_ratios: Array) -> Array:
    """Return a Gaussian log weight in ``log(size_ratios)``, from (sizes, n) to (sizes, 1, n)."""
    return -_SIZE_PENALTY * jnp.log(clamp(size_ratios, _MIN_SIZE_RATIO))[:, None] ** 2


def _refine_scale(scale: Array, squared_errors: Array, weights: Array) -> Array:
    """Return the trailing weighted root mean square of ``sqrt(squared_errors) * scale``.

    Where there are no errors yet, the result is `scale`. All arguments have shape (n,).
    """
    terms = stack_rows([weights * squared_errors * scale**2, weights])
    square_sum, weight_sum = compute_trailing_sums(terms, ((_SCALE_WINDOW_LENGTH, 1),))
    square_sum += _INITIAL_SCALE_WEIGHT * scale**2
    return jnp.sqrt(square_sum / (weight_sum + _INITIAL_SCALE_WEIGHT))


def _fill_zero_gaps(gaps: Array) -> Array:
    """Replace each zero in `gaps` by the last positive gap before it.

    Leading zeros take the first positive gap, or 1. No slope is defined there, so any value works.
    """
    index = lax.cummax(jnp.where(gaps > 0, jnp.arange(len(gaps)), -1))
    gaps = gaps[jnp.where(index < 0, jnp.argmax(gaps > 0), index)]
    return cpu_fusion_barrier(jnp.where(gaps > 0, gaps, 1))
