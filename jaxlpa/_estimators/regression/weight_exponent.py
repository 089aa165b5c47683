"""A test of whether the weights of a regression are inverse variances or frequencies."""

import jax.numpy as jnp

from ..._execution import control_flow
from ..._execution.arrays import Array
from ..._execution.guards import SMALL
from ..._execution.xla import ramp

_STEP_COUNT = 8  # of reweighted least squares
_HUBER_THRESHOLD = 0.5  # for the logarithm of an absolute residual
_EXPONENT_DEVIATION = 2.4  # times 1 / sqrt(sum(log_weights**2)), under Gaussian noise
_SIGNIFICANCE_RANGE = (2, 3)  # in standard errors
# The error of the preliminary fit hides the smallest variances, which biases the estimate down.
_EXPONENT_RANGE = (0.2, 0.7)


def estimate_weight_exponent(magnitudes: Array, log_weights: Array, present: Array) -> Array:
    """Return the p in [0, 1] for which the noise variance is proportional to ``weights**-p``.

    It comes from a Huber regression of the logarithms of the absolute residuals, `magnitudes`, on
    the centered `log_weights`, and is 0 unless it is significant. The arrays have shape (n,).
    """
    responses = jnp.log(magnitudes)

    def refit(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, _ = state
        x, y = (
            a - jnp.sum(weights * a) / (weights.sum() + SMALL) for a in (log_weights, responses)
        )
        slope = jnp.sum(weights * x * y) / (jnp.sum(weights * x**2) + SMALL)
        return present / jnp.maximum(jnp.abs(y - slope * x), _HUBER_THRESHOLD), slope

    _, slope = control_flow.fori_loop(0, _STEP_COUNT, refit, (present, jnp.zeros_like(present[0])))
    exponent = -2 * slope
    significance = exponent * jnp.linalg.norm(log_weights) / _EXPONENT_DEVIATION
    return ramp(exponent, *_EXPONENT_RANGE) * ramp(significance, *_SIGNIFICANCE_RANGE)
