"""The constraint ||t||_1 <= M of equation (2.3), for one window."""

import equinox as eqx
import jax.numpy as jnp

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.xla import contract
from .linalg import solve_symmetric

_ZERO_TOLERANCE = 16  # a coordinate below this many rounding errors of the radius counts as zero


class L1Ball(eqx.Module):
    """The coefficients t, of shape (terms,), with ``||t + shift||_1 <= radius``.

    `shift` restores the offset that was subtracted from the responses.
    """

    radius: Array
    shift: Array

    def project(self, coefficients: Array) -> Array:
        """Return the Euclidean projection of `coefficients` onto the ball."""
        point = coefficients + self.shift
        is_feasible = self._contains(point)
        return jnp.where(is_feasible, coefficients, self._project_shifted(point) - self.shift)

    def compute_newton_step(
        self, coefficients: Array, score: Array, hessian: Array, free: Array
    ) -> Array:
        """Return the step s that minimizes ``s' hessian s / 2 - score' s`` within the ball.

        Only the `free` coefficients move. This is an active-set method: Newton steps move within a
        face of the ball and stop where a coordinate reaches zero. At the minimum of a face, a
        projected gradient step finds the next face. Both decrease the quadratic model.
        """
        start = coefficients + self.shift
        step_size = 1 / jnp.maximum(jnp.trace(hessian), jnp.finfo(hessian.dtype).tiny)

        def compute_model_score(point: Array) -> Array:
            return jnp.where(free, score - contract(hessian, point - start), 0)

        def take_step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            point, is_face_minimum = state
            projected = self._project_shifted(point + step_size * compute_model_score(point))
            point = jnp.where(is_face_minimum, projected, point)
            signs = jnp.sign(point)
            slack = self.radius - jnp.sum(jnp.abs(point))
            model_score = compute_model_score(point)
            newton, normal, multiplier = _solve_on_face(hessian, model_score, signs, slack)
            step = newton - jnp.maximum(multiplier, 0) * normal
            crosses_zero = signs * (point + step) < 0
            max_lengths = jnp.where(crosses_zero, -point / jnp.where(crosses_zero, step, 1), 1)
            length = max_lengths.min()
            point = jnp.where(crosses_zero & (max_lengths == length), 0, point + length * step)
            return point, ~crosses_zero.any()

        unconstrained = solve_symmetric(hessian, score, free)
        step_count = 2 * len(start) + 2
        minimizer, _ = control_flow.fori_loop(0, step_count, take_step, (start, jnp.array(True)))
        return jnp.where(self._contains(start + unconstrained), unconstrained, minimizer - start)

    def compute_tangent(
        self, coefficients: Array, hessian: Array, free: Array, d_score: Array, d_ball: L1Ball
    ) -> Array:
        """Return the tangent of the minimizer `coefficients`, given those of the score and ball.

        If the constraint is active, the minimizer stays on its face of the ball.
        """
        point = coefficients + self.shift
        tolerance = _ZERO_TOLERANCE * jnp.finfo(point.dtype).eps * self.radius
        signs = jnp.where(jnp.abs(point) > tolerance, jnp.sign(point), 0)
        d_score_on_face = d_score + contract(hessian, d_ball.shift)
        newton, normal, multiplier = _solve_on_face(hessian, d_score_on_face, signs, d_ball.radius)
        is_active = jnp.sum(jnp.abs(point)) >= self.radius - len(point) * tolerance
        tangent_on_face = newton - multiplier * normal - d_ball.shift
        return jnp.where(is_active, tangent_on_face, solve_symmetric(hessian, d_score, free))

    def _contains(self, point: Array) -> Array:
        """Return whether `point`, which includes the shift, has an L1 norm within the radius."""
        return jnp.sum(jnp.abs(point)) <= self.radius

    def _project_shifted(self, point: Array) -> Array:
        """Project `point`, which includes the shift, onto the L1 ball around the origin."""
        from optax.projections import projection_l1_ball  # slow to import, and rarely used

        return projection_l1_ball(point, self.radius)


def _solve_on_face(
    hessian: Array, score: Array, signs: Array, slack: Array
) -> tuple[Array, Array, Array]:
    """Solve the KKT system of a Newton step that increases the L1 norm by `slack`.

    Coordinates whose `signs` are zero stay fixed. Return ``(newton, normal, multiplier)``, where
    the step is ``newton - multiplier * normal`` and `multiplier` is the Lagrange multiplier.
    """
    newton = solve_symmetric(hessian, score, signs != 0)
    normal = solve_symmetric(hessian, signs, signs != 0)
    schur_complement = jnp.sum(signs * normal)
    norm_excess = jnp.sum(signs * newton) - slack
    return newton, normal, norm_excess / jnp.where(schur_complement > 0, schur_complement, 1)
