"""An AR(1) model of the noise, from how the lack of fit of dyadic windows grows with their size.

Under white noise the mean square lack of fit is the same at every size. Under AR(1) noise it grows
in a known way. A signal only adds to it, and only above some size. So the preferred model matches
as many consecutive sizes as possible from the narrowest, and does not exceed the wider ones.

Level k of the pyramid has windows of ``2 ** (k + 1)`` observations.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from .._execution import control_flow
from .._execution.arrays import Array, Number
from .._execution.xla import clamp, contract, cpu_fusion_barrier, reciprocal
from .._geometry.pyramid import TERM_COUNT

FIRST_LEVEL, LEVEL_COUNT = 2, 7  # the model is fitted to windows of 8 to 512 observations
AR1_COEFFICIENTS = 1 - 0.8 ** np.arange(12)  # the candidates, from 0 to 0.91
_MAX_WINDOW_SIZE = 2**10  # the noise variances of wider windows are the same

_REWEIGHTING_ITERATIONS = 3
_MIN_DOF = 1e-3  # also the weight of a prior mean square of 1, for a level without noise
_MIN_MEAN_SQUARE, _MAX_MEAN_SQUARE = 0.05, 1e12  # limits on a window in the initial geometric mean
_CUTOFF_EXTRA_DOF = 10  # a window has half weight at a lack of fit of (dof + this) variances
_CUTOFF_EXPONENT = 6  # the steepness of that cutoff
_MAX_CUTOFF_RATIO = 1e3  # keeps the power finite
_FULL_WEIGHT_PER_DOF = 10  # a window with under 0.1 degrees of freedom is downweighted

_MODEL_ERROR_VARIANCE = 0.01  # of a log mean square, because the noise is not exactly AR(1)
_SCALE_PRIOR_PRECISION = 0.5  # the known scale is equivalent to one degree of freedom
_SIGNAL_LOG_VARIANCE = 10  # the prior variance of a log mean square that includes signal


def estimate_mean_squares(lack_of_fit: Array, degrees_of_freedom: Array) -> tuple[Array, Array]:
    """Return each level's robust lack of fit per degree of freedom, and its degrees of freedom.

    The arguments have shape (levels, windows) and the results (levels,). Iterative reweighting,
    from the geometric mean, excludes the windows whose lack of fit is far above the others'.
    """
    mean_squares = lack_of_fit * reciprocal(clamp(degrees_of_freedom, _MIN_DOF))
    log_mean_squares = jnp.log(clamp(mean_squares, _MIN_MEAN_SQUARE, _MAX_MEAN_SQUARE))
    ones = jnp.ones(lack_of_fit.shape[-1], lack_of_fit.dtype)

    def reweight_windows(variance: Array, _: None) -> tuple[Array, Array]:
        cutoff = variance[:, None] * (degrees_of_freedom + _CUTOFF_EXTRA_DOF)
        ratio = clamp(lack_of_fit * reciprocal(cutoff), high=_MAX_CUTOFF_RATIO)
        has_noise = clamp(_FULL_WEIGHT_PER_DOF * degrees_of_freedom, high=1)
        weights = cpu_fusion_barrier(reciprocal(1 + ratio**_CUTOFF_EXPONENT) * has_noise)
        total_squares = contract(cpu_fusion_barrier(weights * lack_of_fit), ones)
        total_dof = contract(cpu_fusion_barrier(weights * degrees_of_freedom), ones)
        return (total_squares + _MIN_DOF) / (total_dof + _MIN_DOF), total_dof

    log_sum = contract(cpu_fusion_barrier(degrees_of_freedom * log_mean_squares), ones)
    geometric_mean = jnp.exp(log_sum / (contract(degrees_of_freedom, ones) + _MIN_DOF))
    variance, dof_by_iteration = control_flow.scan(
        reweight_windows, geometric_mean, length=_REWEIGHTING_ITERATIONS
    )
    return variance, dof_by_iteration[-1]


def fit_ar1_model(
    mean_squares: Array, degrees_of_freedom: Array, level_count: int, penalty: Number
) -> tuple[Array, Array]:
    """Average AR(1) models of the noise by their posterior probability given `mean_squares`.

    `mean_squares` and `degrees_of_freedom` describe up to `LEVEL_COUNT` levels from `FIRST_LEVEL`.
    `penalty` is subtracted from the log posterior of every model with nonzero correlation.

    Returns the relative variances at levels 0 to ``level_count - 1``, with shape
    (level_count, terms + 1): those of the coefficients, then the mean square lack of fit. The
    second result is their unit, the variance of one observation.
    """
    sizes = [min(2 << level, _MAX_WINDOW_SIZE) for level in range(level_count)]
    variances = np.stack([_compute_ar1_variances(size) for size in sizes], axis=1)
    log_variances = jnp.asarray(np.log(variances), mean_squares.dtype)

    # The axes are the AR(1) coefficient, the number of levels without signal, and the level.
    expected = log_variances[:, None, FIRST_LEVEL : FIRST_LEVEL + len(mean_squares), -1]
    is_noise = jnp.tri(len(mean_squares), dtype=mean_squares.dtype)[None]
    # The logarithm of a mean square has a sampling variance of 2 / degrees_of_freedom.
    precision = degrees_of_freedom / (2 + _MODEL_ERROR_VARIANCE * degrees_of_freedom)
    precision = precision[None, None]
    log_ratios = jnp.log(mean_squares)[None, None] - expected
    total_precision = (is_noise * precision).sum(-1) + _SCALE_PRIOR_PRECISION
    weighted_sum = (is_noise * precision * log_ratios).sum(-1)
    log_unit = (weighted_sum - _SCALE_PRIOR_PRECISION * expected[..., 0]) / total_precision

    residuals = log_ratios - log_unit[..., None]
    noise_scores = jnp.log1p(_SIGNAL_LOG_VARIANCE * precision) - precision * residuals**2
    # A level with signal is penalized only for lying below the model.
    signal_penalties = (1 - is_noise) * precision * clamp(residuals, high=0) ** 2
    level_scores = is_noise * noise_scores - signal_penalties
    log_likelihood = (level_scores.sum(-1) - jnp.log(total_precision)) / 2
    log_posterior = log_likelihood - penalty * (AR1_COEFFICIENTS > 0)[:, None]
    probabilities = jax.nn.softmax(log_posterior, axis=(0, 1))
    relative_variances = jnp.exp(contract(probabilities.sum(1), log_variances))
    return relative_variances, jnp.exp(jnp.sum(probabilities * log_unit))


@functools.cache
def _compute_ar1_variances(size: int) -> np.ndarray:
    """Return the variances in a window of `size` evenly spaced rows of unit-variance AR(1) noise.

    The shape is (len(AR1_COEFFICIENTS), terms + 1): the variances of the orthonormal polynomials'
    coefficients, then the expected lack of fit per degree of freedom.
    """

    def compute_coefficient_variances(size: int) -> np.ndarray:
        monomials = np.vander(np.linspace(-1, 1, size), TERM_COUNT, increasing=True)
        basis = np.linalg.qr(monomials).Q
        power_spectra = abs(np.fft.rfft(basis, 2 * size, 0)) ** 2
        basis_autocorrelations = np.fft.irfft(power_spectra, axis=0)[:size]
        return 2 * AR1_COEFFICIENTS[:, None] ** np.arange(size) @ basis_autocorrelations - 1

    parent = compute_coefficient_variances(size)
    child = compute_coefficient_variances(size // 2)
    degrees_of_freedom = 2 * child.shape[1] - parent.shape[1]
    if degrees_of_freedom:
        mean_square = (2 * child.sum(1) - parent.sum(1)) / degrees_of_freedom
    else:
        mean_square = parent[:, -1]
    padded = np.pad(parent, [(0, 0), (0, TERM_COUNT - parent.shape[1])], "edge")
    return np.column_stack([padded, mean_square])
