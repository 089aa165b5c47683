"""Leave-one-out stacking: a wide fit replaces a narrow one as far as it predicts as well."""

import jax
import jax.numpy as jnp

from ..._execution.arrays import Array
from ..._execution.guards import LARGE
from ..._execution.jit import jitted
from .hyperparameters import MultivariateHyperparameters
from .levels import WindowLevel
from .ridge_fit import CloudRows, PointPrediction

_LOSS_SCALE = 2  # of the Cauchy loss that compares the two fits, in noise scales
_OUTLIER_SCALE = 4  # a residual of both fits this large, in noise scales, halves a row's weight
# A wide fit with this many times the narrow fit's prediction variance loses half its weight.
_MAX_VARIANCE_RATIO = 30
_MAX_GATE_RATIO = 1e4  # its fourth power is finite


@jitted
def stack_predictions(
    narrow: PointPrediction,
    wide: PointPrediction,
    points: CloudRows,
    narrowest_level: WindowLevel,
    previous_level: WindowLevel,
    tuned: MultivariateHyperparameters,
    threshold: Array,
    is_candidate: Array,
) -> PointPrediction:
    """Return the convex combination of `narrow` and `wide` at each of `points`.

    A larger `threshold` favors `wide`, which gets no weight unless it `is_candidate`.
    """
    residuals = _compute_loo_residuals(points, narrow), _compute_loo_residuals(points, wide)
    # Between the levels of a discrete predictor, a wide window may carry no information.
    variance_ratio = wide.loo_variance / (_MAX_VARIANCE_RATIO * (1 + narrow.loo_variance))
    excess = _compute_excess_loss(*residuals, points.weights, narrowest_level)
    excess /= threshold * tuned.excess_loss_limit
    gate = 1 / (1 + excess**4 + jnp.minimum(variance_ratio, _MAX_GATE_RATIO) ** 4)
    prior_weight = tuned.global_weight * threshold
    weight = _compute_stacking_weight(
        *residuals, points.weights * gate, previous_level, prior_weight, threshold
    )
    weight *= gate * is_candidate

    def combine(narrow_field: Array, wide_field: Array) -> Array:
        weights = weight.reshape(-1, *[1] * (narrow_field.ndim - 1))
        return narrow_field + (wide_field - narrow_field) * weights

    return jax.tree.map(combine, narrow, wide)


def _compute_loo_residuals(points: CloudRows, prediction: PointPrediction) -> Array:
    """Return the leave-one-out residuals in units of the noise scale."""
    return jnp.clip((points.y - prediction.loo_value) / points.scale, -LARGE, LARGE)


def _compute_excess_loss(narrow: Array, wide: Array, weights: Array, level: WindowLevel) -> Array:
    """Return the local sum of the Cauchy loss of `wide` less that of `narrow`, if positive."""
    narrow_loss, wide_loss = (
        jnp.log1p(residuals**2 / _LOSS_SCALE**2) for residuals in (narrow, wide)
    )
    return jnp.maximum(level.pool(weights * (wide_loss - narrow_loss)), 0)


def _compute_stacking_weight(
    narrow: Array,
    wide: Array,
    weights: Array,
    level: WindowLevel,
    prior_weight: Array,
    margin: Array,
) -> Array:
    """Return the w in [0, 1] that minimizes the local sum of ``((1 - w) narrow + w wide)**2``.

    It is shrunk, with `prior_weight`, toward the minimizer over all the rows. There, the narrow fit
    must be better by `margin` standard errors to get any weight.
    """
    difference = narrow - wide
    # A row that both fits predict badly is an outlier, and no single row decides.
    size = jnp.minimum(narrow**2, wide**2) + difference**2 / 4
    weights = weights / (1 + size / _OUTLIER_SCALE**2)
    products = weights * difference * narrow
    squares = weights * difference**2
    total_squares = squares.sum() + 1
    overall = jnp.clip((products.sum() + margin * jnp.sqrt(total_squares)) / total_squares, 0, 1)
    local = (level.pool(products) + prior_weight * overall) / (level.pool(squares) + prior_weight)
    return jnp.clip(local, 0, 1)
