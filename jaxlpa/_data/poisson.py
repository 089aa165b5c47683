"""The noise model of photon counts, with the transforms that the wrappers apply to them."""

from typing import Any

import equinox as eqx

from .._execution.arrays import Array, get_array_namespace, to_numpy
from .._execution.guards import SQRT_HUGE
from . import inputs

_ANSCOMBE_OFFSET = 3 / 8
_MIN_PHOTON_COUNT = 1e-3  # keeps the variance positive where the mean is not
# In scales. Poisson noise stays within this, so excluding larger residuals loses no flux.
_MAX_INLIER_RESIDUAL = 4.5
_HALF_WEIGHT_VARIANCE = 10  # a sample with this variance has half weight in the flux correction


class Poisson(eqx.Module):
    """The `scale` of photon counts: Poisson noise, plus optional Gaussian read noise.

    Zero must mean no light: subtract the detector's offset first, but not the background.

    Parameters
    ----------
    gain : float
        Photons, or electrons, per unit of the data.
    read_noise : float
        The standard deviation of the read noise, in photons.

    Examples
    --------
    >>> import jaxlpa
    >>> print(jaxlpa.Poisson(gain=4, read_noise=3).scale(4.0))
    1.25
    """

    gain: Array | float
    read_noise: Array | float

    def __init__(self, gain: Array | float = 1.0, read_noise: Array | float = 0.0) -> None:
        inputs.check_positive_scalar("gain", gain)
        checked = inputs.check_positive("read_noise", read_noise, or_zero=True)
        if checked.ndim:
            raise ValueError(f"read_noise has shape {checked.shape}; give one number.")
        self.gain = gain
        self.read_noise = read_noise

    def scale(self, mean: Array) -> Array:
        """Return the noise's standard deviation at the signal `mean`, in the units of the data."""
        return self._compute_variance(mean) ** 0.5 / self.gain

    def stabilized(self, values: Array) -> Array:
        """Return the Anscombe transform, whose noise scale is 1, or less below a few photons."""
        namespace = get_array_namespace(values, self)
        photons = namespace.clip(self.gain * values, -SQRT_HUGE, SQRT_HUGE)
        shifted = photons + self.read_noise**2 + _ANSCOMBE_OFFSET
        # Below 1/4 the square root continues along its tangent, so a dark outlier remains one.
        is_curved = shifted > 1 / 4
        root = namespace.sqrt(namespace.where(is_curved, shifted, 1 / 4))
        return namespace.where(is_curved, 2 * root, 2 * shifted + 1 / 2)

    def counts(self, stabilized: Array) -> Array:
        """Return values in the units of the data; the algebraic inverse of `stabilized`."""
        namespace = get_array_namespace(stabilized, self)
        shifted = namespace.where(stabilized > 1, stabilized**2 / 4, stabilized / 2 - 1 / 4)
        return (shifted - self.read_noise**2 - _ANSCOMBE_OFFSET) / self.gain

    def residuals(self, values: Array, mean: Array) -> Array:
        """Return the Anscombe residuals, in noise scales; NaN where `values` or `mean` is."""
        return self.stabilized(values) - self.stabilized(mean)

    def imbalance(self, values: Array, mean: Array) -> tuple[Array, Array]:
        """Return each sample's weighted residual and relative bias, for `corrected`.

        Both are zero at outliers. The ratio of their local sums is the magnitude of the bias.
        """
        namespace = get_array_namespace(values, mean, self)
        is_inlier = namespace.abs(self.residuals(values, mean)) < _MAX_INLIER_RESIDUAL
        # Bright samples are downweighted, so that their noise does not affect dark neighbors.
        weights = is_inlier / (1 + self._compute_variance(mean) / _HALF_WEIGHT_VARIANCE)
        residuals = namespace.where(is_inlier, values - mean, 0)
        return weights * residuals, weights * self._compute_relative_bias(mean)

    def corrected(self, mean: Array, missing: Array, expected: Array) -> Array:
        """Return `mean` without its bias, given the local sums of the two terms of `imbalance`."""
        namespace = get_array_namespace(mean, missing, expected)
        has_inliers = expected > 0
        numerator = self._compute_relative_bias(mean) * namespace.where(has_inliers, missing, 0)
        return mean + numerator / namespace.where(has_inliers, expected, 1)

    def _compute_variance(self, mean: Array) -> Array:
        """Return the variance at the signal `mean`, in squared photons."""
        namespace = get_array_namespace(mean, self)
        photons = self.gain * namespace.nan_to_num(mean)
        return namespace.clip(photons, _MIN_PHOTON_COUNT, SQRT_HUGE) + self.read_noise**2

    def _compute_relative_bias(self, mean: Array) -> Array:
        """Return a robust fit's bias up to a factor: linear in a faint `mean`, then constant."""
        return 1 - 1 / (1 + self._compute_variance(mean))


def compute_robust_fit_scale(noise_model: Poisson, mean: Array) -> Array:
    """Return the scale at one photon above `mean`, so that a single count is never an outlier."""
    return noise_model.scale(mean + 1 / noise_model.gain)


def split_scale(scale: Any) -> tuple[Poisson | None, Any]:
    """Return the argument `scale` as (noise model, numeric scale), with None for the other kind."""
    return (to_numpy(scale), None) if isinstance(scale, Poisson) else (None, scale)
