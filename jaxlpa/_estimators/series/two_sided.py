"""The default, two-sided estimator on one chunk of a sorted series.

It fits the outlier model, takes one IRLS step in all dyadic windows, estimates the autocorrelation
of the noise from their lack of fit, and averages their polynomials by posterior probability.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp

from ..._core.contrasts import Contrast, Squared
from ..._data.normalization import ResponseUnits
from ..._execution.arrays import Array
from ..._execution.guards import SQRT_HUGE, TINY
from ..._execution.xla import clamp, cpu_fusion_barrier, reciprocal, safe_rsqrt, stack_rows
from ..._geometry import pyramid
from ..._noise import autocorrelation
from . import model_averaging
from .hyperparameters import SeriesHyperparameters
from .model_averaging import MixtureMoments, WindowPyramid
from .outlier_model import (
    NormalizedSeries,
    SeriesChunk,
    compute_working_data,
    detect_noise,
    fit_outlier_model,
)

MIN_CHUNK_LENGTH = 2**8  # a shorter series is padded to this length
SLOPE_STDERR_FACTOR = 9.7
"""A slope's standard error is this factor times the value's standard error over the bandwidth.

experiments/training/calibrate_slopes.py derives it. The mixture's variance of the slope is not
used, because very narrow windows with negligible weight would dominate it.
"""

_NOISE_DOF_PER_WEIGHT = 10  # a row with a relative weight below 0.1 adds less than 1 to the dof
_KURTOSIS_INFLATION = 4  # a level's variance grows by this * excess kurtosis / window size
_KURTOSIS_RIDGE = 0.01  # added to the squared variance, so noise-free data have no excess kurtosis
_CORRELATION_LENGTHS_PER_STAIR = 4
_MIN_VARIANCE = 1e-20  # keeps the derivative of the standard error finite
_MAX_NARROW_MEAN_SQUARE = 2  # in squared scales; any more lack of fit at the first level is signal


class SeriesEstimate(NamedTuple):
    """A local polynomial estimate at each of n points, which run along the last axis."""

    taylor: Array
    """Shape (terms, n): the coefficients of the polynomial in the offset from the point."""
    stderr: Array
    """Shape (2, n): the standard errors of the value and of the slope."""
    width: Array
    """The weighted geometric mean of the window widths."""
    scale: Array
    """The noise scale."""


class TwoSidedEstimator(eqx.Module):
    """The two-sided estimator, for a `SeriesChunk` whose length is a power of two."""

    hyperparameters: SeriesHyperparameters
    units: ResponseUnits
    max_magnitude: Array
    """The largest absolute response in any chunk, outliers included."""
    contrast: Contrast | None
    """The loss function. None selects the likelihood of the fitted noise distribution."""
    threshold: Array
    """A factor on the noise scale in the model comparison. Larger values favor wider windows."""
    allowed_degrees: Array
    """A boolean mask of the allowed polynomial degrees, starting at 0."""
    spike_width: int | None = eqx.field(static=True)
    derivative_order: int = eqx.field(static=True)
    """The order of the highest derivative in the result."""

    def __call__(self, data: SeriesChunk) -> SeriesEstimate:
        """Estimate the signal at every row of `data`."""
        is_present = data.weights > 0
        present = is_present.astype(data.y.dtype)
        count = jnp.sum(is_present)

        def compute_mean(values: Array) -> Array:
            return jnp.sum(present * values) / jnp.maximum(count, 1)

        series, state = fit_outlier_model(
            data, self.units, self.max_magnitude, self.spike_width, self.hyperparameters
        )
        responses, robustness_weights, residuals = compute_working_data(
            series, state, self.hyperparameters, self.contrast
        )
        floor = series.resolution.min_scale
        base_scale = state.scale_model.base_scale
        scale = state.scale_model.evaluate(series.log_weights, floor)
        is_least_squares = isinstance(self.contrast, Squared) and not self.spike_width
        if is_least_squares:
            residuals = series.y - responses + residuals
            responses = series.y
            if data.scale is None:  # weights from a robust local scale would bias a skewed mean
                root_mean_square = jnp.sqrt(compute_mean(residuals**2 + floor**2))
                floor = scale = base_scale = root_mean_square * jnp.ones_like(floor)

        # Normalize the weights so that precision * scale**2 has mean 1.
        weights = data.weights * reciprocal(clamp(compute_mean(data.weights), TINY))
        relative_variances = (scale * reciprocal(base_scale)) ** 2
        weights *= reciprocal(clamp(compute_mean(weights * relative_variances), TINY))
        precision = cpu_fusion_barrier(weights * reciprocal(base_scale) ** 2)
        weights = cpu_fusion_barrier(robustness_weights * precision)
        noise_dof = clamp(_NOISE_DOF_PER_WEIGHT * weights * scale**2, high=1)
        noise_dof *= detect_noise(series, scale)
        unit_windows = pyramid.build_unit_windows(
            data.x,
            series.half_spacings,
            responses,
            weights,
            robustness_weights * present,
            noise_dof,
        )
        levels = model_averaging.build_pyramid(unit_windows)

        dof = state.mixture.degrees_of_freedom
        expected_variance = dof / (dof + 1)  # the mean of IRLS weight * z**2 under Student's t
        relative_variance_by_level, variance = self._estimate_noise_variances(levels)
        variance = variance if data.scale is None else expected_variance
        # The rounding errors of a staircase are correlated over the length of a stair.
        correlation_length = clamp(series.stair_length / _CORRELATION_LENGTHS_PER_STAIR, 1)
        min_variance = compute_mean(floor**2 * precision) * correlation_length
        noise_variance_by_level = jnp.maximum(relative_variance_by_level * variance, min_variance)
        if is_least_squares:  # the mean of a narrow window has heavier tails than a Gaussian
            squares = cpu_fusion_barrier(clamp(weights * residuals**2, high=SQRT_HUGE))
            inverse_squared_variance = reciprocal(compute_mean(squares) ** 2 + _KURTOSIS_RIDGE)
            excess_kurtosis = clamp(compute_mean(squares**2) * inverse_squared_variance - 3, 0)
            window_sizes = jnp.concatenate([part.window_sizes for part in levels])[:, None]
            noise_variance_by_level *= 1 + _KURTOSIS_INFLATION * excess_kurtosis / window_sizes
        else:  # the variance of an M-estimate, over that of least squares with its weights
            noise_variance_by_level *= 1 + 2 / dof
        posterior = model_averaging.average_models(
            levels,
            noise_variance_by_level * self.threshold**2,
            self.allowed_degrees,
            count,
            self.hyperparameters,
        )
        scale = scale * state.mixture.normalized_mad * jnp.sqrt(variance / expected_variance)
        return self._build_curve(posterior, series, weights, jnp.maximum(scale, floor))

    def _estimate_noise_variances(self, levels: WindowPyramid) -> tuple[Array, Array]:
        """Fit the AR(1) noise model to the lack of fit of `levels`.

        Returns the relative variances, with shape (levels, terms + 1), and the variance of one
        observation, as `autocorrelation.fit_ar1_model` does.
        """
        dense_count = len(levels.dense.window_sizes)
        first_level = autocorrelation.FIRST_LEVEL
        stop_level = first_level + autocorrelation.LEVEL_COUNT
        selections = slice(first_level, None), slice(stop_level - dense_count)
        mean_squares = []
        degrees_of_freedom = []
        for part, selection in zip(levels, selections, strict=True):
            mean_square, dof = autocorrelation.estimate_mean_squares(
                part.statistics.lack_of_fit[selection], part.statistics.lack_of_fit_dof[selection]
            )
            overlap_count = 2 * part.child_offsets[selection]  # windows that contain each row
            mean_squares.append(mean_square)
            degrees_of_freedom.append(dof / overlap_count)
        relative_variances, variance = autocorrelation.fit_ar1_model(
            jnp.concatenate(mean_squares),
            jnp.concatenate(degrees_of_freedom),
            level_count=dense_count + len(levels.strided.window_sizes),
            penalty=self.hyperparameters.autocorrelation_penalty,
        )
        max_variance = _MAX_NARROW_MEAN_SQUARE / relative_variances[first_level, -1]
        return relative_variances, jnp.minimum(variance, max_variance)

    def _build_curve(
        self, posterior: MixtureMoments, series: NormalizedSeries, weights: Array, scale: Array
    ) -> SeriesEstimate:
        """Convert `posterior` and the noise `scale` to Taylor coefficients in the data's units.

        The basis of a unit window is the Hermite polynomials, divided by ``sqrt(weights)``.
        """
        factor = cpu_fusion_barrier(safe_rsqrt(weights) * series.unit)
        point_width = pyramid.get_relative_point_width(weights.dtype) * series.half_spacings
        inverse_width = cpu_fusion_barrier(reciprocal(point_width))
        taylor = [
            math.prod([inverse_width] * k, start=coefficient * factor) / math.factorial(k) ** 0.5
            for k, coefficient in enumerate(posterior.mean[: self.derivative_order + 1])
        ]
        variance = clamp(posterior.covariance[0, 0], _MIN_VARIANCE)
        stderr = self.hyperparameters.stderr_factor * jnp.sqrt(variance) * factor
        stderr /= jnp.minimum(self.threshold, 1)  # a lower threshold does not reduce the noise
        width = cpu_fusion_barrier(jnp.exp(posterior.log_span))
        slope_stderr = SLOPE_STDERR_FACTOR * stderr * reciprocal(width)
        return SeriesEstimate(
            taylor=stack_rows(taylor),
            stderr=stack_rows([stderr, slope_stderr]),
            width=width,
            scale=scale * series.unit,
        )
