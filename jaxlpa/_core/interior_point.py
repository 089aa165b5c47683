"""Unconstrained least absolute deviations, by Mehrotra's predictor-corrector interior-point method.

It takes about ten steps for any number of observations. Newton steps with a shrinking Huber
threshold take hundreds in some windows, along the flat edges of the criterion.

A residual is split into ``positive - negative``. Its dual variable, the subgradient of ``|r|``, is
``1 - upper_slack`` and also ``lower_slack - 1``. At the minimum the score of the dual variables is
zero and ``positive * upper_slack == negative * lower_slack == 0``. On the central path both
products equal the duality gap.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.guards import TINY
from .criterion import Window
from .linalg import solve_symmetric
from .quantiles import estimate_log_mad

_MAX_STEPS = 100
_FRACTION_TO_BOUNDARY = 0.995  # the longest step, as a fraction of the distance to the boundary
_INFEASIBILITY_TOLERANCE = 1e-3  # as a fraction of the initial dual infeasibility
_MIN_RELATIVE_GAP = 1e-3  # a floor for the duality gap, as a fraction of its tolerance


class _PrimalDual(NamedTuple):
    """The nonnegative variables, or a direction in them. Each has shape (taps, ...)."""

    positive: Array
    negative: Array
    upper_slack: Array
    lower_slack: Array


class _InteriorPointState(NamedTuple):
    step_count: Array | int
    coefficients: Array
    variables: _PrimalDual
    gap: Array
    infeasibility: Array
    """The remaining fraction of the initial score of the dual variables."""


def get_duality_gap_tolerance(dtype: np.dtype) -> float:
    """Return the stopping tolerance in `dtype`: about the distance to the minimum, in scales."""
    return 20 * float(jnp.finfo(dtype).eps)


def solve_least_absolute(
    window: Window, start: Array, free: Array, tilt: Array | float
) -> tuple[Array, Array]:
    """Minimize ``sum(w * (|r| + tilt * r))``; return the coefficients and a convergence mask.

    `start` and the mask `free` have shape (terms, ...). If `start` is a minimizer, it is returned.
    """
    weight_sum = jnp.maximum(window.compute_weighted_sum(), TINY)
    residuals = jnp.where(window.weights > 0, window.compute_residuals(start), 0)
    tolerance = get_duality_gap_tolerance(start.dtype)

    def compute_mean(values: Array) -> Array:
        return window.compute_weighted_sum(values) / weight_sum

    def compute_gap(variables: _PrimalDual) -> Array:
        positive, negative, upper_slack, lower_slack = variables
        return compute_mean(positive * upper_slack + negative * lower_slack) / 2

    def is_active(state: _InteriorPointState) -> Array:
        is_infeasible = state.infeasibility > _INFEASIBILITY_TOLERANCE
        return free[0] & ((state.gap > tolerance) | is_infeasible)

    def take_step(state: _InteriorPointState) -> _InteriorPointState:
        variables = state.variables
        system = _NewtonSystem.build(window, variables, free, tilt)
        _, predictor = system.solve_direction(0, 0)
        predicted = _add_scaled(variables, predictor, _find_max_step(window, variables, predictor))
        target_gap = (state.gap * (compute_gap(predicted) / state.gap) ** 3)[None]
        step, corrector = system.solve_direction(
            target_gap - predictor.positive * predictor.upper_slack,
            target_gap - predictor.negative * predictor.lower_slack,
        )
        length = jnp.where(is_active(state), _find_max_step(window, variables, corrector), 0)
        variables = _add_scaled(variables, corrector, length)
        return _InteriorPointState(
            step_count=state.step_count + 1,
            coefficients=state.coefficients + (length * window.scale)[None] * step,
            variables=variables,
            gap=jnp.maximum(compute_gap(variables), _MIN_RELATIVE_GAP * tolerance),
            infeasibility=state.infeasibility * (1 - length),
        )

    state = control_flow.while_loop(
        lambda state: (state.step_count < _MAX_STEPS) & is_active(state).any(),
        take_step,
        _initialize_state(window, start, residuals),
    )
    shift = window.compute_residual_decrease((state.coefficients - start) / window.scale[None])
    # |r| - |r - shift|, in a form without cancellation for a large outlier r.
    signed_shift = jnp.where(residuals < 0, -1, 1) * shift
    decrease = jnp.minimum(signed_shift, 2 * jnp.abs(residuals) - signed_shift)
    improvement = compute_mean(decrease + tilt * shift)
    rounding_error = 4 * jnp.finfo(improvement.dtype).eps * compute_mean(jnp.abs(shift))
    keeps_start = improvement <= rounding_error
    return jnp.where(keeps_start[None], start, state.coefficients), ~is_active(state)


def _initialize_state(window: Window, start: Array, residuals: Array) -> _InteriorPointState:
    """Return the state on the central path at the coefficients `start`, with these `residuals`.

    There an outlier of any magnitude has the same complementarity products as any other residual.
    """
    residual_scale = jnp.exp(estimate_log_mad(residuals, window.weights))
    gap = window.segments.broadcast_first(jnp.maximum(residual_scale, 1))
    larger = (jnp.hypot(residuals, gap[None]) + jnp.abs(residuals)) / 2
    smaller = gap[None] / larger * gap[None] / 4
    positive, negative = (
        jnp.where(sign * residuals > 0, larger, smaller) + gap[None] / 2 for sign in (1, -1)
    )
    variables = _PrimalDual(positive, negative, gap[None] / positive, gap[None] / negative)
    return _InteriorPointState(0, start, variables, gap, jnp.ones_like(gap))


class _NewtonSystem(NamedTuple):
    """The normal equations at one iterate, which serve both the predictor and the corrector."""

    window: Window
    variables: _PrimalDual
    free: Array
    tilt: Array | float
    curvature: Array
    hessian: Array

    @staticmethod
    def build(
        window: Window, variables: _PrimalDual, free: Array, tilt: Array | float
    ) -> _NewtonSystem:
        """Linearize the optimality conditions of `window` at `variables`."""
        positive, negative, upper_slack, lower_slack = variables
        curvature = upper_slack * lower_slack / (positive * lower_slack + negative * upper_slack)
        return _NewtonSystem(
            window, variables, free, tilt, curvature, window.compute_gram(curvature)
        )

    def solve_direction(
        self, upper_target: Array | float, lower_target: Array | float
    ) -> tuple[Array, _PrimalDual]:
        """Return Newton's step of the coefficients, in scales, and of the variables.

        It aims at ``positive * upper_slack == upper_target`` and
        ``negative * lower_slack == lower_target``.
        """
        positive, negative, upper_slack, lower_slack = self.variables
        mismatch = upper_target / upper_slack - positive - lower_target / lower_slack + negative
        influence = (lower_slack - upper_slack) / 2 + self.tilt - self.curvature * mismatch
        step = solve_symmetric(self.hessian, self.window.compute_score(influence), self.free)
        dual_step = -self.curvature * (self.window.compute_residual_decrease(step) + mismatch)
        positive_step = (upper_target + positive * dual_step) / upper_slack - positive
        negative_step = (lower_target - negative * dual_step) / lower_slack - negative
        is_present = self.window.weights > 0
        changes = (positive_step, negative_step, -dual_step, dual_step)
        return step, _PrimalDual(*(is_present * change for change in changes))


def _add_scaled(variables: _PrimalDual, direction: _PrimalDual, length: Array) -> _PrimalDual:
    """Return ``variables + length * direction``, with one `length` per window."""
    return jax.tree.map(lambda value, change: value + length[None] * change, variables, direction)


def _find_max_step(window: Window, variables: _PrimalDual, direction: _PrimalDual) -> Array:
    """Return each window's longest step along `direction`, up to 1, that keeps `variables` > 0."""
    rates = jax.tree.map(lambda value, change: -change / value, variables, direction)
    primal_rate = jnp.maximum(rates.positive, rates.negative)
    dual_rate = jnp.maximum(rates.upper_slack, rates.lower_slack)
    max_rate = window.segments.max(jnp.max(jnp.maximum(primal_rate, dual_rate), axis=0))
    return 1 / jnp.maximum(max_rate / _FRACTION_TO_BOUNDARY, 1)
