"""The local fit of a batch of windows in any geometry: initialization, solve and variance."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.xla import cpu_fusion_barrier
from .contrasts import Cauchy, Contrast
from .criterion import Window
from .l1_ball import L1Ball
from .linalg import append_broadcast_axes, solve_symmetric
from .quantiles import compute_quantile_of_rows
from .solver import MAX_STEPS, compute_score_and_hessian, minimize_criterion


class InitialEstimate(NamedTuple):
    """A warm start: an estimate that is already close to the signal."""

    value: Array
    """A constant for each window, or a pilot estimate at each tap."""
    nearest_taps: np.ndarray | None = None
    """The indices of the taps nearest the center, if a robust plane is to be fitted first."""
    dimension: int = 1
    nearest_mask: Array | bool = True
    """Which of `nearest_taps` each window uses."""


class WindowFit(NamedTuple):
    """The fits of windows, which run along the last axis if there are several."""

    coefficients: Array
    variance: Array
    """The variance of the intercept under least squares, in squared scales."""
    is_rank_deficient: Array
    """Whether the design is rank deficient, so that some terms were dropped."""
    converged: Array
    has_data: Array
    """Whether the window has data, so that the intercept is identified."""


# Step tolerances in scales, by bytes per float. A convex fit ends within 0.01 and 1e-7 scales.
_DEFAULT_TOLERANCES = {4: 0.03, 8: 1e-7}
_MIN_VARIANCE = 1e-12  # in squared scales; keeps its square root differentiable


def fit_windows(
    window: Window,
    contrast: Contrast,
    start: InitialEstimate | None,
    max_steps: int = MAX_STEPS,
    ball: L1Ball | None = None,
    tolerance: Array | float | None = None,
) -> WindowFit:
    """Minimize the criterion of `contrast` over the coefficients that each window identifies.

    The solver begins at `start`, or at zero, and stops at a step below `tolerance` scales or after
    `max_steps` steps per stage. `ball` constrains the coefficients.
    """
    free = window.find_identified_terms()
    dtype = window.responses.dtype
    if tolerance is None:
        tolerance = _DEFAULT_TOLERANCES[4 if dtype.itemsize == 4 else 8]
    is_warm = start is not None
    if start is None:
        initial = jnp.zeros(free.shape, dtype)
    else:
        initial = _initialize_coefficients(window, start, free)

    def minimize(window: Window, initial: Array, free: Array, ball: L1Ball | None) -> tuple:
        return minimize_criterion(
            window, contrast, initial, free, tolerance, ball, warm=is_warm, max_steps=max_steps
        )

    if ball is not None and free.ndim > 1:  # `L1Ball` handles one window, and the radii differ
        last_axes = jax.tree.map(lambda _: -1, window)
        window_axes = eqx.tree_at(lambda window: window.kernel, last_axes, None)
        minimize = jax.vmap(minimize, (window_axes, -1, -1, L1Ball(0, None)), -1)  # pyright: ignore[reportArgumentType]
    coefficients, converged = minimize(window, initial, free, ball)
    has_data = free[0]
    variance = jnp.where(
        has_data, jnp.maximum(window.compute_relative_variance(free), _MIN_VARIANCE), 1
    )
    return WindowFit(coefficients, variance, ~jnp.all(free, axis=0), converged, has_data)


_PLANE_STEP_COUNT = 3  # reweighted least-squares steps of the initial plane
_PLANE_SCALE_QUANTILE = 1 / 3  # beside a discontinuity, a third of the taps are on the start's side


def _initialize_coefficients(window: Window, start: InitialEstimate, free: Array) -> Array:
    """Return initial coefficients, of shape (terms, ...), from the warm `start`.

    A pilot estimate is fitted by least squares. A constant is refined to a plane if `start` has
    `nearest_taps`: on a steep signal all residuals from a constant are many scales large, and a
    redescending loss would reject them all. Each Cauchy step to the plane therefore inflates the
    scale to a low quantile of the absolute residuals at those taps.
    """
    if start.value.shape == window.responses.shape:
        gram = window.compute_gram()
        return solve_symmetric(
            gram, window.compute_score(window.apply_precision(start.value)), free
        )
    window, value = lax.stop_gradient((window, start.value))
    term_index = append_broadcast_axes(jnp.arange(len(free)), free)

    def take_plane_step(_: Array, coefficients: Array) -> Array:
        magnitudes = jnp.where(
            window.weights > 0, jnp.abs(window.compute_residuals(coefficients)), jnp.nan
        )
        magnitudes = jnp.where(start.nearest_mask, magnitudes[start.nearest_taps], jnp.nan)
        quantile = compute_quantile_of_rows(cpu_fusion_barrier(magnitudes), _PLANE_SCALE_QUANTILE)
        inflation = jnp.fmax(cpu_fusion_barrier(quantile), 1)
        scale = window.scale * window.segments.broadcast_first(inflation)
        rescaled = eqx.tree_at(lambda window: window.scale, window, scale)
        score, hessian = compute_score_and_hessian(rescaled, Cauchy(), coefficients, None)
        # Fit only the linear terms: a curved polynomial could fit a cluster of outliers.
        free_linear = free & (term_index <= start.dimension)
        return coefficients + scale[None] * solve_symmetric(hessian, score, free_linear)

    constant = (term_index == 0) * value[None]
    if start.nearest_taps is None or len(free) == 1:
        return constant
    return control_flow.fori_loop(0, _PLANE_STEP_COUNT, take_plane_step, constant)
