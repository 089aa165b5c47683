"""The noise scale of a cloud and its robustness weights, from leave-one-out residuals."""

from typing import NamedTuple

import jax.numpy as jnp

from ..._core.contrasts import Contrast
from ..._execution.arrays import Array, stop_gradient
from ..._execution.guards import SQRT_HUGE
from ..._execution.xla import clamp
from ..._noise.residual_scale import Resolution, fit_noise_mixture
from ..local_scale import LocalPools, compute_scale_floor
from .lack_of_fit import Majorities
from .ridge_fit import CloudRows, PointPrediction

_STEPS_WITHIN_NOISE = 1.5  # a residual of so many quantization steps is no outlier
_MAX_LACK_OF_FIT = 40  # in scales; it keeps a cluster of gross outliers from excusing itself


class NoiseEstimator(NamedTuple):
    """Estimates the noise at `points`, whose first `row_count` rows are the observations."""

    points: CloudRows
    """Their `scale` is the given one, or None."""
    row_count: Array
    pools: LocalPools
    quantization_step: Array
    contrast: Contrast | None
    """None stands for the likelihood of the noise distribution that the residuals show."""
    majorities: Majorities

    def estimate_initial_scale(self, neighbor_rows: Array) -> Array:
        """Return a rough scale at each point, from its difference to the row in `neighbor_rows`."""
        y = self.points.y
        return self.estimate_scale(y[neighbor_rows], jnp.ones_like(y))

    def estimate_scale(self, loo_value: Array, loo_variance: Array) -> Array:
        """Return the scale at each point; for discrete data, their root mean square residual."""
        floor = compute_scale_floor(stop_gradient(loo_value))
        if self.points.scale is not None:
            return jnp.maximum(self.points.scale, floor)
        residuals = self._standardize(loo_value, loo_variance)
        is_present = self.points.weights > 0
        bounded = jnp.minimum(jnp.abs(residuals), _STEPS_WITHIN_NOISE * self.quantization_step)
        discrete_scale = jnp.sqrt(self.pools.compute_mean(bounded**2, is_present) + floor**2)
        return jnp.maximum(self.pools.estimate_scale(residuals, is_present), discrete_scale)

    def apply_robustness_weights(self, prediction: PointPrediction) -> CloudRows:
        """Return the points with their scale, and with their weights times robustness weights."""
        scale = self.estimate_scale(prediction.loo_value, prediction.loo_variance)
        residuals = self._standardize(prediction.loo_value, prediction.loo_variance)
        tolerance = jnp.maximum(scale, _STEPS_WITHIN_NOISE * self.quantization_step)
        lack_of_fit = self.majorities.measure_lack_of_fit(residuals, self.points.weights > 0)
        residuals /= jnp.clip(lack_of_fit, tolerance, _MAX_LACK_OF_FIT * tolerance)
        robustness = self._compute_robustness_weights(clamp(residuals, -SQRT_HUGE, SQRT_HUGE))
        return self.points._replace(weights=self.points.weights * robustness, scale=scale)

    def _standardize(self, loo_value: Array, loo_variance: Array) -> Array:
        return (self.points.y - loo_value) / jnp.sqrt(1 + loo_variance)

    def _compute_robustness_weights(self, residuals: Array) -> Array:
        if self.contrast is not None:
            return self.contrast.robustness(residuals)
        ones = jnp.ones_like(residuals)
        resolution = Resolution(0 * ones[0], 0 * ones)
        weights = (self.points.weights > 0) * ones
        _, mixture = fit_noise_mixture(residuals, ones, resolution, weights, self.row_count, False)
        inlier_density, inlier_weight = mixture.compute_inlier_density(residuals)
        return (
            inlier_weight
            * inlier_density
            / (inlier_density + mixture.compute_outlier_density(residuals))
        )
