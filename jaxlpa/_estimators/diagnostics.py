"""What every estimator at scattered points reports beside its fit: status and robustness."""

import jax.numpy as jnp
import numpy as np

from .._core.contrasts import Contrast, Quantile
from .._data.estimate import Estimate, Status
from .._execution.arrays import Array
from .._execution.batching import compute_if
from .._execution.guards import LARGE
from .._execution.jit import jitted
from .._geometry.neighborhoods import find_extrapolated
from .problem import Positions, Problem, drop_missing_rows


def add_diagnostics(estimate: Estimate, problem: Problem, y: Array, contrast: Contrast) -> Estimate:
    """Add `Status.EXTRAPOLATED` and the robustness weights, and put NaN where there is no data.

    `y` is the normalized response in the user's order.
    """

    def flag_targets() -> Array:
        return find_extrapolated(drop_missing_rows(problem).points, problem.positions.targets)

    has_unobserved_targets, no_flags = _find_unobserved_targets(problem)
    is_extrapolated = compute_if(has_unobserved_targets, flag_targets, no_flags)
    return _complete(estimate, problem.positions, y, contrast, is_extrapolated)


@jitted
def _find_unobserved_targets(problem: Problem) -> tuple[Array, Array]:
    """Return whether any target has no response, and an array of False for the targets."""
    has_position = problem.positions.has_position
    return jnp.sum(problem.weights > 0) < has_position.sum(), jnp.zeros_like(has_position)


@jitted
def _complete(
    estimate: Estimate, positions: Positions, y: Array, contrast: Contrast, is_extrapolated: Array
) -> Estimate:
    """Implement `add_diagnostics`, given the flags `is_extrapolated` of the targets."""
    status = estimate.status | is_extrapolated * np.uint8(Status.EXTRAPOLATED)
    is_empty = (status & np.uint8(Status.NO_DATA) > 0) | ~positions.has_position
    is_present = ~jnp.isnan(y)
    scale = estimate.scale[: len(y)]
    residuals = jnp.where(is_present, y - estimate.taylor[0][: len(y)], 0)
    residuals = jnp.clip(residuals, -LARGE * scale, LARGE * scale) / scale
    location = estimate.location
    if location is None and isinstance(contrast, Quantile):
        location = estimate.taylor[0] - contrast.offset * estimate.scale
    return Estimate(
        taylor=[jnp.where(is_empty, jnp.nan, term) for term in estimate.taylor],
        stderr=jnp.where(is_empty, jnp.nan, estimate.stderr),
        bandwidth=estimate.bandwidth,
        status=jnp.where(is_empty, np.uint8(Status.NO_DATA), status),
        scale=jnp.where(positions.has_position, estimate.scale, jnp.nan),
        robustness=jnp.where(is_present, contrast.robustness(residuals), 0),
        slope_stderrs=[jnp.where(is_empty, jnp.nan, stderr) for stderr in estimate.slope_stderrs],
        location=location,
    )
