"""The minimizer of the criterion, equation (2.5), and its derivatives.

The step is Newton's, damped toward the iteratively reweighted least-squares (IRLS) step, which
always descends. A step is accepted by the directional derivative at its end, never by the value of
the criterion, whose rounding error one huge outlier would dominate.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.codegen import get_codegen_limits
from .._execution.xla import cpu_fusion_barrier, save_for_gradient, split_rows, sum_rows
from .contrasts import Absolute, Cauchy, Contrast, Huber
from .criterion import Window
from .interior_point import solve_least_absolute
from .l1_ball import L1Ball
from .linalg import append_broadcast_axes, find_independent_columns, solve_symmetric


class _SwitchedContrast(Contrast):
    """The contrast `first` at the points where `use_first` is true, and `second` elsewhere."""

    use_first: Array
    first: Contrast
    second: Contrast

    def rho(self, r: Array) -> Array:
        return jnp.where(self.use_first, self.first.rho(r), self.second.rho(r))

    def psi(self, r: Array) -> Array:
        return jnp.where(self.use_first, self.first.psi(r), self.second.psi(r))

    def psi_deriv(self, r: Array) -> Array:
        return jnp.where(self.use_first, self.first.psi_deriv(r), self.second.psi_deriv(r))

    def weight(self, r: Array) -> Array:
        return jnp.where(self.use_first, self.first.weight(r), self.second.weight(r))


class _SmoothedAbsolute(Huber):
    """The loss ``c * (|r| + tilt * r)``, with its kink made quadratic over ``|r| < c``."""

    tilt: Array | float = 0.0

    def psi(self, r: Array) -> Array:
        return super().psi(r) + self.tilt * self.c


_THRESHOLD_DECAY = 0.2  # the factor by which each stage shrinks the threshold of `Absolute`
_TOLERANCE_PER_THRESHOLD = 0.01  # the tolerance of such a stage, relative to its threshold
_INITIAL_STAGE_TOLERANCE = 0.1  # in scales, for a fit that only initializes the next


class ContinuationSchedule(eqx.Module):
    """The sequence of losses that leads to `contrast`. Points pass its stages independently.

    A smooth convex contrast is solved directly. A nonconvex one starts from the fit under
    `initial_contrast`. `Absolute` with an L1 constraint is the limit of Huber losses with a
    shrinking threshold; the last of those also gives its derivatives.
    """

    contrast: Contrast
    initial_contrast: Contrast | None

    @staticmethod
    def build(contrast: Contrast, warm: bool) -> ContinuationSchedule:
        """Return the schedule for `contrast`. `warm` means that the start is close to the signal.

        A cold start begins with Huber's fit, which is unique, but an outlier at the end of a window
        can dominate that fit. From a warm start the Cauchy loss, which redescends slowest, is
        safer, and it preserves discontinuities.
        """
        contrast = contrast.prepared()
        if contrast.convex or (warm and isinstance(contrast, Cauchy)):
            return ContinuationSchedule(contrast, None)
        cauchy = Cauchy(contrast.corner * (Cauchy().c / Huber().c))
        return ContinuationSchedule(contrast, cauchy if warm else Huber(contrast.corner))

    def get_last_stage(self, dtype: np.dtype) -> int:
        """Return the index of the final stage. For `Absolute` its threshold is about sqrt(eps)."""
        if isinstance(self.contrast, Absolute):
            return math.ceil(math.log(jnp.finfo(dtype).eps, _THRESHOLD_DECAY) / 2)
        return int(self.initial_contrast is not None)

    def select_stage(self, stage: Array, final_tolerance: Array) -> tuple[Contrast, Array]:
        """Return the contrast and the tolerance at each point's `stage`."""
        if isinstance(self.contrast, Absolute):
            threshold = _THRESHOLD_DECAY**stage
            smoothed = _SmoothedAbsolute(tilt=self.contrast.tilt)
            # The constructor accepts only a scalar threshold.
            smoothed = eqx.tree_at(lambda huber: huber.c, smoothed, threshold[None])
            return smoothed, _TOLERANCE_PER_THRESHOLD * threshold
        if self.initial_contrast is None:
            return self.contrast, final_tolerance
        is_initial = stage == 0
        contrast = _SwitchedContrast(is_initial[None], self.initial_contrast, self.contrast)
        return contrast, jnp.where(is_initial, _INITIAL_STAGE_TOLERANCE, final_tolerance)

    def is_convex_at(self, stage: Array) -> Array:
        """Return whether the contrast at each point's `stage` is convex."""
        return ((stage == 0) & isinstance(self.initial_contrast, Huber)) | self.contrast.convex

    def get_final_contrast(self, dtype: np.dtype) -> Contrast:
        """Return the smooth contrast whose minimizer the solver returns in `dtype`."""
        if isinstance(self.contrast, Absolute):
            threshold = _THRESHOLD_DECAY ** self.get_last_stage(dtype)
            return _SmoothedAbsolute(threshold, self.contrast.tilt)
        return self.contrast


MAX_STEPS = 400
MAX_CANDIDATE_STEPS = 40
"""The limit for a candidate of Lepski's rule. A slower one fits badly and is rarely selected."""

_INITIAL_DAMPING = 0.3
_MIN_DAMPING = 1e-4
# With this damping a step decreases the criterion of a redescending loss. A longer step could leave
# the basin undetected, because the gradient is small everywhere outside it.
_MIN_NONCONVEX_DAMPING = 0.5
# A short step shows convergence only below this damping, since damping also shortens steps.
_MAX_CONVERGED_DAMPING = 0.1
_DAMPING_INCREASE = 4  # the factor after a rejected step
_DAMPING_DECREASE = 0.2  # the factor after an accepted step
_MAX_OVERSHOOT = (
    0.5  # the ascent rate at the end of an accepted step, over its initial descent rate
)
_MIN_STRAGGLER_COUNT = 32  # gathering fewer unconverged points into a second loop saves no time


class _SolverState(NamedTuple):
    """The iterate of each point. The lists are blocks of rows, as `split_rows` returns them."""

    coefficients: list[Array]
    step: list[Array]
    """The next trial point is ``coefficients + step``."""
    descent_rate: Array
    """The negative directional derivative along `step`, at its start."""
    damping: Array
    """0 gives Newton's step, and 1 the IRLS step."""
    stage: Array
    """The index into the `ContinuationSchedule`."""
    done: Array


def minimize_criterion(
    window: Window,
    contrast: Contrast,
    start: Array,
    free: Array,
    tolerance: Array | float,
    ball: L1Ball | None = None,
    *,
    warm: bool = False,
    direct: bool = False,
    max_steps: int = MAX_STEPS,
) -> tuple[Array, Array]:
    """Return the minimizing coefficients, of shape (terms, ...), and a convergence mask.

    Only the `free` coefficients move from `start`, within `ball`. A fit has converged when its step
    is below `tolerance`, in scales; it gets `max_steps` steps per stage. A nonconvex `contrast`
    gives the local minimum next to Huber's fit, or next to `start` if that is `warm`. `direct`
    skips the initial stage. Derivatives come from the implicit function theorem: one linear solve.
    """
    start, tolerance = lax.stop_gradient((start, jnp.asarray(tolerance, start.dtype)))
    if direct:
        schedule = ContinuationSchedule(contrast.prepared(), None)
    else:
        schedule = ContinuationSchedule.build(contrast, warm)
    schedule = jax.tree.map(lambda constant: jnp.asarray(constant, start.dtype), schedule)
    stage_count = 1 + schedule.get_last_stage(start.dtype)
    return _run_schedule(window, schedule, ball, start, free, tolerance, max_steps * stage_count)


def take_irls_step(window: Window, contrast: Contrast, start: Array, ridge: Array) -> Array:
    """Return the coefficients after one IRLS step from `start`, differentiated explicitly.

    `ridge`, one per point, penalizes the step. It matters only where every observation is rejected,
    and then keeps the coefficients at `start`.
    """
    score, hessian = compute_score_and_hessian(window, contrast, start, None)
    score = cpu_fusion_barrier(score)
    hessian = cpu_fusion_barrier(hessian)
    identity = append_broadcast_axes(jnp.eye(len(score), dtype=score.dtype), hessian)
    hessian += ridge[None, None] * identity
    step = solve_symmetric(hessian, score, jnp.ones(score.shape, bool))
    return start + window.scale[None] * step


def compute_final_curvature(
    window: Window, contrast: Contrast, residuals: Array, free: Array
) -> Array:
    """Return psi' of `residuals`, or their IRLS weights where psi' gives a singular Hessian.

    With too few residuals in the quadratic part of the loss, the minimum is flat and has no
    derivative. The weights then give a finite one that is still shift equivariant.
    """
    curvature = contrast.psi_deriv(residuals)
    is_regular = jnp.all(find_independent_columns(window.compute_gram(curvature)) | ~free, axis=0)
    return jnp.where(is_regular[None], curvature, contrast.weight(residuals))


def compute_score_and_hessian(
    window: Window, contrast: Contrast, coefficients: Array, damping: Array | None
) -> tuple[Array, Array]:
    """Return the score and the damped Hessian at `coefficients`.

    `damping` interpolates the Hessian between Newton's (0) and that of IRLS (1, or None).
    """

    def linearize_loss(residuals: Array) -> tuple[Array, Array]:
        curvature = contrast.weight(residuals)
        if damping is not None:
            newton_curvature = jnp.maximum(contrast.psi_deriv(residuals), 0)
            curvature = newton_curvature + damping[None] * (curvature - newton_curvature)
        return contrast.psi(residuals), curvature

    return window.linearize(coefficients, linearize_loss)


@partial(jax.custom_jvp, nondiff_argnums=(6,))
def _run_schedule(
    window: Window,
    schedule: ContinuationSchedule,
    ball: L1Ball | None,
    start: Array,
    free: Array,
    tolerance: Array,
    max_steps: int,
) -> tuple[Array, Array]:
    """Minimize through all stages in `max_steps`; return coefficients and a convergence mask."""
    if ball is None and isinstance(schedule.contrast, Absolute):
        return solve_least_absolute(window, start, free, schedule.contrast.tilt)
    if ball is not None:
        start = ball.project(start)
    ones = jnp.ones_like(start[0])
    state = _SolverState(
        coefficients=split_rows(start),
        step=split_rows(0 * start),
        descent_rate=0 * ones,
        damping=_INITIAL_DAMPING * ones,
        stage=0 * ones,
        done=~free[0],
    )
    take_step = partial(_take_damped_step, schedule, ball, tolerance)
    state = _iterate_until_done(take_step, window, free, state, max_steps)
    coefficients = jnp.concatenate(state.coefficients)
    # At an unconverged point the pending step is untested, and may be far too long.
    last_step = jnp.where(state.done[None], jnp.concatenate(state.step), 0)
    return coefficients + last_step, state.done


def _sum_blocks(function: Callable[..., Array], *blocks: list[Array]) -> Array:
    """Apply the elementwise `function` to lists of row blocks, and sum over all the rows."""
    return sum_rows([sum_rows(block) for block in map(function, *blocks, strict=True)])


def _take_damped_step(
    schedule: ContinuationSchedule,
    ball: L1Ball | None,
    final_tolerance: Array,
    window: Window,
    free: Array,
    state: _SolverState,
) -> _SolverState:
    """Test the pending step: accept it and compute the next, or shorten it by the secant rule."""
    contrast, tolerance = schedule.select_stage(state.stage, final_tolerance)
    trial = jax.tree.map(jnp.add, state.coefficients, state.step)
    is_convex = schedule.is_convex_at(state.stage)
    damping = jnp.maximum(state.damping, jnp.where(is_convex, _MIN_DAMPING, _MIN_NONCONVEX_DAMPING))
    score, hessian = compute_score_and_hessian(window, contrast, jnp.concatenate(trial), damping)
    if ball is None:
        step_in_scales = solve_symmetric(hessian, score, free)
        step = [window.scale[None] * block for block in split_rows(step_in_scales)]
    else:
        point = jnp.concatenate(trial)
        step = split_rows(ball.compute_newton_step(point, score, hessian / window.scale, free))

    def compute_descent_rate(step: list[Array]) -> Array:
        return _sum_blocks(lambda a, b: a * (b / window.scale[None]), split_rows(score), step)

    start_rate = state.descent_rate
    end_rate = compute_descent_rate(state.step)
    is_rejected = (end_rate < -_MAX_OVERSHOOT * start_rate) & (start_rate > 0)
    secant_factor = start_rate / jnp.where(is_rejected, start_rate - end_rate, 1)
    shortened_step = [secant_factor[None] * block for block in state.step]

    rounding_error = 4 * jnp.finfo(score.dtype).eps * _sum_blocks(jnp.abs, trial)
    is_short = _sum_blocks(jnp.abs, step) <= tolerance * window.scale + rounding_error
    stage_converged = is_short & ~is_rejected & (state.damping <= _MAX_CONVERGED_DAMPING)
    advances_stage = stage_converged & (state.stage < schedule.get_last_stage(state.stage.dtype))

    damping_factor = jnp.where(is_rejected, _DAMPING_INCREASE, _DAMPING_DECREASE)
    next_damping = jnp.clip(state.damping * damping_factor, _MIN_DAMPING, 1)
    next_rate = compute_descent_rate(step) * ~advances_stage
    where_rejected = partial(jax.tree.map, partial(jnp.where, is_rejected[None]))
    next_state = _SolverState(
        coefficients=where_rejected(state.coefficients, trial),
        step=where_rejected(shortened_step, step),
        descent_rate=jnp.where(is_rejected, secant_factor * start_rate, next_rate),
        damping=jnp.where(advances_stage, _INITIAL_DAMPING, next_damping),
        stage=state.stage + advances_stage,
        done=stage_converged & ~advances_stage,
    )

    def freeze_if_done(old: Array, new: Array) -> Array:
        return jnp.where(jnp.broadcast_to(state.done, old.shape), old, new)

    return jax.tree.map(freeze_if_done, state, next_state)


def _iterate_until_done(
    take_step: Callable[[Window, Array, _SolverState], _SolverState],
    window: Window,
    free: Array,
    state: _SolverState,
    max_steps: int,
) -> _SolverState:
    """Repeat `take_step` until all points are done, or for `max_steps` steps in all.

    The stragglers, the last few unconverged points, are gathered and continue as a smaller batch.
    """

    def iterate(
        max_active_count: int, window: Window, free: Array, step_count: Any, state: _SolverState
    ) -> tuple[Any, _SolverState]:
        def should_continue(carry: tuple[Any, _SolverState]) -> Array:
            step_count, state = carry
            return (step_count < max_steps) & (jnp.sum(~state.done) > max_active_count)

        def advance(carry: tuple[Any, _SolverState]) -> tuple[Any, _SolverState]:
            step_count, state = carry
            return step_count + 1, take_step(window, free, state)

        return control_flow.while_loop(should_continue, advance, (step_count, state))

    point_count = state.done.size
    straggler_count = point_count // get_codegen_limits().straggler_ratio
    if straggler_count < _MIN_STRAGGLER_COUNT:
        _, state = iterate(0, window, free, 0, state)
        return state
    step_count, state = iterate(straggler_count, window, free, 0, state)
    (indices,) = jnp.nonzero(~state.done, size=straggler_count, fill_value=point_count)
    take = partial(jnp.take, indices=indices, axis=-1, mode="clip")
    stragglers = jax.tree.map(take, state)._replace(done=indices == point_count)
    _, stragglers = iterate(0, window.select_points(indices), take(free), step_count, stragglers)
    return jax.tree.map(lambda whole, part: whole.at[..., indices].set(part), state, stragglers)


@_run_schedule.defjvp
def _differentiate_minimizer(
    max_steps: int, primals: tuple, tangents: tuple
) -> tuple[tuple, tuple]:
    """Differentiate the optimality condition ``score == 0``: the tangent is ``H^-1 d_score``."""
    window, schedule, ball, _, free, _ = primals
    d_window, d_schedule, d_ball, *_ = tangents
    coefficients, converged = save_for_gradient(_run_schedule(*primals, max_steps))

    contrast = schedule.get_final_contrast(coefficients.dtype)
    residuals = window.compute_residuals(coefficients)
    curvature = compute_final_curvature(window, contrast, residuals, free)
    hessian = window.compute_gram(curvature)
    added_curvature = curvature - contrast.psi_deriv(residuals)

    def compute_score(window: Window, schedule: ContinuationSchedule) -> Array:
        perturbed = window.compute_residuals(coefficients)
        influence = schedule.get_final_contrast(perturbed.dtype).psi(perturbed)
        return window.compute_score(influence + added_curvature * (perturbed - residuals))

    _, d_score = jax.jvp(compute_score, (window, schedule), (d_window, d_schedule))
    d_score = window.scale[None] * d_score
    if ball is None:
        tangent = solve_symmetric(hessian, d_score, free)
    else:
        tangent = ball.compute_tangent(coefficients, hessian, free, d_score, d_ball)
    return (coefficients, converged), (tangent, np.zeros(converged.shape, jax.dtypes.float0))
