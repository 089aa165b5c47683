"""Safeguards for windows on a line that hold too few rows to outvote an outlier or fix a curve."""

import jax.numpy as jnp

from ..._execution.arrays import Array, stop_gradient
from ..._execution.batching import compute_if
from ..._execution.guards import SQRT_TINY
from ..._execution.jit import jitted
from ..._execution.xla import ramp
from ..._geometry.line import SortedLine
from ..._geometry.points import CompensatedArray, PointSet
from ..problem import Problem
from ..series.gross_outliers import screen_gross_outliers
from .point_fit import BandwidthFit, ScaledObservations

_GROSS_OUTLIER_WEIGHT = 1e-3
EXTRAPOLATION_VARIANCE_RANGE = (4, 8)
"""In squared scales. A fit whose variance is this far above an observation's extrapolates."""
_SIGNIFICANCE_RANGE = (5, 10)  # in standard errors


@jitted
def downweight_gross_outliers(problem: Problem, spike_width: int | None) -> Problem:
    """Replace the gross outliers of `problem` by a running median, with a negligible weight.

    They are not dropped, so that a window that holds no other row still has a value.
    """
    y, is_gross = screen_gross_outliers(problem, spike_width)
    weights = jnp.where(is_gross, _GROSS_OUTLIER_WEIGHT * problem.weights, problem.weights)
    return problem._replace(y=y, weights=weights)


@jitted
def limit_extrapolation(
    fit: BandwidthFit, observations: ScaledObservations, points: PointSet, targets: CompensatedArray
) -> BandwidthFit:
    """Shrink the values of `fit` that extrapolate toward the interpolated pilot estimate.

    A difference that is far larger than its standard error stays, so a polynomial without noise is
    still reproduced. The standard error is unchanged.
    """
    value = fit.taylor[0]
    extrapolation = ramp(fit.variance, *EXTRAPOLATION_VARIANCE_RANGE)

    def shrink() -> Array:
        interpolation = SortedLine.from_points(points).compute_interpolation(targets.take((..., 0)))
        difference = value - interpolation.interpolate(observations.pilot)
        stderr = stop_gradient(fit.scale * jnp.sqrt(jnp.maximum(fit.variance, 1)))
        significance = ramp(jnp.abs(difference) / (stderr + SQRT_TINY), *_SIGNIFICANCE_RANGE)
        return value - extrapolation * (1 - significance) * difference

    value = compute_if(jnp.any(extrapolation > 0), shrink, value)
    return fit._replace(taylor=jnp.asarray(fit.taylor).at[0].set(value))
