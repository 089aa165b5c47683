"""The local scale and the distribution of a sorted series' noise, from its prediction residuals.

In every array the first `count` entries are observations, and the rest is padding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.guards import SMALL
from .._execution.xla import clamp, contract, cpu_fusion_barrier, reciprocal, stack_rows
from .._geometry import stencil

MAX_STANDARDIZED_RESIDUAL = 1e9
"""The densities are constant beyond this many scales, so that they do not underflow."""
INITIAL_OUTLIER_ODDS = 0.05

_OUTLIER_SCALE = 10.0  # the scale of the outliers, relative to that of the inliers
# First-order corrections to the Gaussian, as coefficients of 1 / degrees_of_freedom.
_PEAK_CORRECTION = 0.23  # of the density at zero, which is then accurate to 0.3%
_MAD_CORRECTION = 0.4  # of the median absolute deviation

_CANDIDATE_DOF = np.array([2.0, 4.0, 10.0, 100.0])
_MAX_SAMPLE_SIZE = 2**10  # the mixture is fitted to this many residuals
_INVERSE_GOLDEN_RATIO = 0.6180339887  # its multiples modulo 1 are a low-discrepancy sequence
_MAX_SAMPLE_RESIDUAL = 1e8  # in scales
_MIN_SQUARE = SMALL**2  # with a weight of `SMALL`, the pseudo-observation of an empty sample
_EM_ITERATIONS = 6
_INITIAL_SCALE_FACTOR = 1.5  # times the geometric mean of the absolute residuals
# Pseudo-counts for the odds of an outlier, because a clean series may still have one or two.
_PRIOR_OUTLIER_COUNT = 0.3
_PRIOR_INLIER_COUNT = 10
_ROWS_PER_PRIOR_OUTLIER = 1000

_RHO_SQUARED_SCALE = 3  # the M-scale uses rho(z) = z**2 / (z**2 + this)
_MIN_RHO_DERIVATIVE = 0.1  # limits the length of a Newton step
_EXPONENT_RIDGE = 0.01  # added to the mean square of the log weights, which may all be 0

_BLOCK_SIZE = 8  # the local scale is estimated on blocks of this many observations
_GLOBAL_MEAN_WEIGHT = 0.1  # in observations; shrinks each local mean toward the global mean
_CONSTANT_SCALE_LOG_ODDS = 2  # the prior preference for a constant scale


class Resolution(NamedTuple):
    """The precision of the responses."""

    quantization_tolerance: Array
    """Slightly more than the quantization step, or 0. A residual this small is not an outlier."""
    min_scale: Array
    """The lower bound on the scale at each observation."""


class StudentCauchyMixture(NamedTuple):
    """A mixture of Student's t inliers and much wider Cauchy outliers."""

    degrees_of_freedom: Array
    outlier_odds: Array

    def compute_inlier_density(self, z: Array) -> tuple[Array, Array]:
        """Return Student's t density at the standardized residuals `z`, and their IRLS weights.

        The weight is ``1 / (1 + z**2 / degrees_of_freedom)``.
        """
        dof = self.degrees_of_freedom
        z = clamp(z, -MAX_STANDARDIZED_RESIDUAL, MAX_STANDARDIZED_RESIDUAL)
        weight = cpu_fusion_barrier(reciprocal(1 + z**2 * reciprocal(dof)))
        peak = (1 - _PEAK_CORRECTION * reciprocal(dof)) / (2 * np.pi) ** 0.5
        density = cpu_fusion_barrier(peak * jnp.exp((dof + 1) / 2 * jnp.log(weight)))
        return density, weight

    def compute_outlier_density(self, z: Array) -> Array:
        """Return the Cauchy density at the standardized residuals `z`, times `outlier_odds`."""
        z = clamp(z, -MAX_STANDARDIZED_RESIDUAL, MAX_STANDARDIZED_RESIDUAL)
        return self.outlier_odds * _OUTLIER_SCALE / np.pi * reciprocal(_OUTLIER_SCALE**2 + z**2)

    @property
    def normalized_mad(self) -> Array:
        """Return 1.4826 times the median absolute deviation of inliers of unit scale."""
        return 1 + _MAD_CORRECTION * reciprocal(self.degrees_of_freedom)


class LocalScaleModel(NamedTuple):
    """A heteroscedastic noise scale: ``base_scale * weights ** (-weight_exponent / 2)``."""

    base_scale: Array
    """Shape (n,): the scale for a weight of 1, which varies smoothly along the series."""
    weight_exponent: Array
    """From 0, if the variance is independent of the weights, to 1, if they are precisions."""

    def evaluate(self, log_weights: Array, floor: Array) -> Array:
        """Return the scale of each observation, bounded below by `floor`."""
        scale = self.base_scale * jnp.exp(-self.weight_exponent / 2 * log_weights)
        return cpu_fusion_barrier(jnp.maximum(scale, floor))


def compute_local_geometric_mean(values: Array, weights: Array, count: Array) -> Array:
    """Return the weighted geometric mean of `values`, of shape (n,), in the five nearest blocks."""
    sums = jnp.pad(_sum_blocks(jnp.log(values), weights), [(0, 0), (2, 2)])
    log_sum, weight_sum = stencil.blur(stencil.blur(sums, 1, 1 / 3), 1, 1 / 3)
    return _interpolate_log_scale(log_sum / (weight_sum + SMALL), count)


def fit_noise_mixture(
    residuals: Array,
    scale: Array,
    resolution: Resolution,
    weights: Array,
    count: Array,
    estimate_scale: bool,
) -> tuple[Array, StudentCauchyMixture]:
    """Fit a `StudentCauchyMixture` to ``residuals / scale`` by expectation-maximization (EM).

    `residuals`, `scale` and the observations' `weights` have shape (n,). EM runs on a subsample
    for each of `_CANDIDATE_DOF`, and the results are averaged by their likelihood. Returns a factor
    on `scale` and the mixture. The mixture assumes that factor if `estimate_scale`, and else 1.
    """
    columns = jnp.stack([residuals, resolution.min_scale, scale, weights])
    # Each has shape (1, sample size); the first axis broadcasts over the candidates.
    residuals, floor, scale, weights = columns[:, None, _select_sample(len(residuals), count)]
    z, floor, step = (
        clamp(a * reciprocal(scale), -_MAX_SAMPLE_RESIDUAL, _MAX_SAMPLE_RESIDUAL)
        for a in (residuals, floor, resolution.quantization_tolerance)
    )
    dof = jnp.asarray(_CANDIDATE_DOF[:, None], z.dtype)

    def sum_sample(*terms: Array) -> Array:
        return contract(stack_rows(terms), weights[0])[..., None]

    sample_size, log_square_sum = sum_sample(
        jnp.ones_like(z), jnp.log(z**2 + floor**2 + _MIN_SQUARE)
    )

    def run_em_step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        factor, odds = state
        bounded_factor = jnp.maximum(factor if estimate_scale else 1, floor)
        inverse_scale = cpu_fusion_barrier(lax.rsqrt(bounded_factor**2 + step**2))
        mixture = StudentCauchyMixture(dof, odds)
        inlier_density, irls_weight = mixture.compute_inlier_density(z * inverse_scale)
        density = cpu_fusion_barrier(
            inlier_density + mixture.compute_outlier_density(z * inverse_scale)
        )
        inlier_probability = cpu_fusion_barrier(inlier_density * reciprocal(density))
        log_density_sum, inlier_count, weight_sum, square_sum = sum_sample(
            jnp.log(density * inverse_scale),
            inlier_probability,
            inlier_probability * irls_weight,
            inlier_probability * irls_weight * z**2,
        )
        log_likelihood = log_density_sum - sample_size * jnp.log1p(odds)
        factor = jnp.sqrt((square_sum + _MIN_SQUARE) / (weight_sum + SMALL))
        outlier_count = sample_size - inlier_count + _PRIOR_OUTLIER_COUNT
        outlier_count += sample_size / _ROWS_PER_PRIOR_OUTLIER
        return (factor, outlier_count / (inlier_count + _PRIOR_INLIER_COUNT)), log_likelihood

    geometric_mean = jnp.exp(log_square_sum / (2 * sample_size + SMALL))
    initial_factor = _INITIAL_SCALE_FACTOR * geometric_mean + jnp.zeros_like(dof)
    initial_odds = jnp.full_like(dof, INITIAL_OUTLIER_ODDS)
    (factor, odds), log_likelihoods = control_flow.scan(
        run_em_step, (initial_factor, initial_odds), length=_EM_ITERATIONS
    )
    probabilities = jax.nn.softmax(log_likelihoods[-1], axis=0)
    parameters = jnp.stack([factor, odds, 1 / dof])
    factor, odds, inverse_dof = jnp.sum(probabilities[None] * parameters, (1, 2))
    return factor, StudentCauchyMixture(1 / inverse_dof, odds)


def _select_sample(length: int, count: Array) -> Array:
    """Return up to `_MAX_SAMPLE_SIZE` of `length` indices, spread over the first `count`."""
    size = min(length, _MAX_SAMPLE_SIZE)
    fractions = jnp.asarray(np.arange(size) * _INVERSE_GOLDEN_RATIO % 1, np.float32)
    return jnp.where(count > _MAX_SAMPLE_SIZE, (fractions * count).astype(int), jnp.arange(size))


def update_local_scale(
    model: LocalScaleModel,
    squared_residuals: Array,
    log_weights: Array,
    noisy_weights: Array,
    inclusion_weights: Array,
    count: Array,
) -> LocalScaleModel:
    """Take one Newton step of a local M-estimator of the log variance, starting from `model`.

    `squared_residuals` are standardized by `model`, and `log_weights` are centered. The local scale
    is averaged with `inclusion_weights`. The global moments are averaged with `noisy_weights`,
    which also exclude the rows whose noise is only rounding error. All have shape (n,).
    """
    rho = cpu_fusion_barrier(squared_residuals * reciprocal(squared_residuals + _RHO_SQUARED_SCALE))
    terms = stack_rows([rho, rho * (1 - rho), log_weights, log_weights**2, log_weights * rho])
    means = contract(terms, noisy_weights) / (noisy_weights.sum() + SMALL)
    mean_rho, mean_derivative, mean_log_weight, log_weight_variance, mean_product = means
    mean_derivative = clamp(mean_derivative, _MIN_RHO_DERIVATIVE)

    covariance = mean_product - mean_log_weight * mean_rho
    exponent_step = covariance / mean_derivative / (log_weight_variance + _EXPONENT_RIDGE)
    exponent = clamp(model.weight_exponent - exponent_step, 0, 1)

    log_variance_steps = (exponent - model.weight_exponent) * log_weights
    log_variance_steps += (rho - mean_rho) / mean_derivative
    log_scales = jnp.log(model.base_scale) + log_variance_steps / 2
    block_log_scales = _smooth_blocks(_sum_blocks(log_scales, inclusion_weights), count)
    return LocalScaleModel(_interpolate_log_scale(block_log_scales, count), exponent)


def _smooth_blocks(block_sums: Array, count: Array) -> Array:
    """Return smoothed block means, with shape (blocks,), from the result of `_sum_blocks`.

    Triangular kernels of dyadic widths and the global mean are averaged by their likelihood under
    leave-one-block-out cross-validation.
    """
    block_count = block_sums.shape[1]

    def double_kernel_width(sums: Array, shift: Array) -> tuple[Array, Array]:
        padded = jnp.pad(sums, [(0, 0), (block_count, block_count)])
        left, right = (
            lax.dynamic_slice_in_dim(padded, block_count + offset, block_count, 1)
            for offset in (-shift, shift)
        )
        sums = sums + (left + right) / 2
        return sums, sums

    shifts = 2 ** np.arange(int(np.log2(block_count)))
    global_sums = block_sums.sum(1, keepdims=True)
    _, kernel_sums = control_flow.scan(double_kernel_width, block_sums, jnp.asarray(shifts))
    kernel_sums = jnp.concatenate(
        [kernel_sums[1:], jnp.broadcast_to(global_sums, block_sums.shape)[None]]
    )
    # The residuals of adjacent blocks are correlated through their predictions, so the two
    # neighbors of a held-out block are held out too.
    padded = jnp.pad(block_sums, [(0, 0), (1, 1)])
    adjacent_weights = np.append(1 - 0.5 / shifts[1:], 1).astype(block_sums.dtype)
    adjacent_sums = (padded[:, 2:] + padded[:, :-2])[None] * adjacent_weights[:, None, None]

    def compute_mean(sums: Array) -> Array:
        global_mean = global_sums[0, 0] / (global_sums[1, 0] + SMALL)
        value_sum = sums[..., 0, :] + _GLOBAL_MEAN_WEIGHT * global_mean
        return value_sum * reciprocal(clamp(sums[..., 1, :], 0) + _GLOBAL_MEAN_WEIGHT)

    predictions = compute_mean(kernel_sums - block_sums[None] - adjacent_sums)
    squared_errors = contract((predictions - compute_mean(block_sums)[None]) ** 2, block_sums[1])
    log_likelihoods = -jnp.log(squared_errors + SMALL) * count / _BLOCK_SIZE / 2
    is_candidate = jnp.append(_BLOCK_SIZE * shifts[1:] < count, True)
    log_posterior = log_likelihoods.at[-1].add(_CONSTANT_SCALE_LOG_ODDS)
    return contract(jax.nn.softmax(log_posterior, where=is_candidate), compute_mean(kernel_sums))


def _sum_blocks(values: Array, weights: Array) -> Array:
    """Sum ``values * weights`` and `weights` in each block. The result has shape (2, blocks)."""
    terms = stack_rows([values * weights, weights]).reshape(2, -1, _BLOCK_SIZE)
    return contract(terms, jnp.ones(_BLOCK_SIZE, values.dtype))


def _interpolate_log_scale(block_log_scales: Array, count: Array) -> Array:
    """Return each observation's scale, interpolating its logarithm between the block centers."""
    index = np.arange(len(block_log_scales))[None] + np.array([[-1], [0], [1]])
    last_block = (jnp.maximum(count, 1) - 1) // _BLOCK_SIZE
    before, center, after = block_log_scales[jnp.clip(index, 0, last_block)][..., None]
    offsets = (np.arange(_BLOCK_SIZE)[None] + 0.5) / _BLOCK_SIZE - 0.5
    offsets = offsets.astype(block_log_scales.dtype)
    log_scales = center + np.abs(offsets) * (jnp.where(offsets < 0, before, after) - center)
    return cpu_fusion_barrier(jnp.exp(cpu_fusion_barrier(log_scales).ravel()))
