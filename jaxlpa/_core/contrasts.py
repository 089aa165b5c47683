"""Loss functions (contrasts): the rho whose sum over the residuals a fit minimizes."""

import abc
import math
from statistics import NormalDist
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from .._execution.arrays import Array, is_traced
from .._execution.xla import elementwise_derivative, with_elementwise_jvp

# The tuning constants that give 95% efficiency under Gaussian noise.
_HUBER_CONSTANT = 1.345
_CAUCHY_CONSTANT = 2.385
_TUKEY_CONSTANT = 4.685

_MIN_ABSOLUTE_RESIDUAL = 1e-12  # keeps the weight 1 / |r| finite at zero


def _is_scalar_between(value: object, low: float, high: float) -> bool:
    """Return whether `value` is a scalar in the open interval, or a traced scalar."""
    if not eqx.is_array_like(value) or np.ndim(value) != 0:  # pyright: ignore[reportArgumentType]
        return False
    # Compare on the host: under jit, a comparison is traced even if its JAX array is concrete.
    return is_traced(value) or bool(low < np.asarray(value) < high)


class Contrast(eqx.Module):
    """Base class of loss functions. A subclass defines only an even, elementwise `rho`.

    The other methods follow by automatic differentiation. Fields are pytree leaves, so constants
    can be traced. Set ``convex = True`` on a convex contrast to skip the Huber fit that
    initializes a nonconvex one.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxlpa
    >>> class PseudoHuber(jaxlpa.Contrast):
    ...     c: float = 1.0
    ...     convex = True
    ...
    ...     def rho(self, r):
    ...         return self.c**2 * (jnp.hypot(1, r / self.c) - 1)
    >>> round(float(PseudoHuber().psi(jnp.array(0.75))), 3)
    0.6
    """

    convex: ClassVar[bool] = False

    @abc.abstractmethod
    def rho(self, r: Array) -> Array:
        """Return the loss of the residuals `r`, which are in units of the noise scale."""

    def psi(self, r: Array) -> Array:
        """Return the derivative of `rho` at `r`: the influence function, up to a factor."""
        return elementwise_derivative(self.rho, r)

    def psi_deriv(self, r: Array) -> Array:
        """Return the derivative of `psi` at `r`."""
        return elementwise_derivative(self.psi, r)

    def weight(self, r: Array) -> Array:
        """Return the reweighted least-squares weight ``psi(r) / r``, or its limit at zero."""
        is_zero = r == 0
        safe_r = jnp.where(is_zero, 1, r)
        return jnp.where(is_zero, self.psi_deriv(jnp.zeros_like(r)), self.psi(safe_r) / safe_r)

    def robustness(self, r: Array) -> Array:
        """Return the robustness weight ``weight(r) / weight(0)``, clipped to [0, 1]."""
        return jnp.clip(self.weight(r) / self.weight(jnp.zeros_like(r)), 0, 1)

    def prepared(self) -> Contrast:
        """Return an equivalent contrast whose derived constants are precomputed."""
        return self

    @property
    def corner(self) -> Array | float:
        """The threshold of the Huber loss that is closest to this loss near zero."""
        return _HUBER_CONSTANT

    @property
    def offset(self) -> Array | float:
        """The location that this loss estimates under standard Gaussian noise."""
        return 0.0


class _TunableContrast(Contrast):
    """A contrast with one positive tuning constant `c`, in units of the noise scale."""

    c: eqx.AbstractVar[Array | float]

    def __check_init__(self) -> None:
        if not _is_scalar_between(self.c, 0, math.inf):
            name = type(self).__name__
            raise ValueError(f"{name} got c={self.c!r}; give one positive, finite number.")


class Huber(_TunableContrast):
    """Huber loss, equation (5.3): ``r**2 / 2`` up to `c`, then linear. Bounded influence."""

    c: Array | float = _HUBER_CONSTANT
    convex = True

    def rho(self, r: Array) -> Array:
        influence = self.psi(r)
        return influence * (r - influence / 2)

    def psi(self, r: Array) -> Array:
        return jnp.clip(r, -self.c, self.c)

    def psi_deriv(self, r: Array) -> Array:
        return jnp.where(jnp.abs(r) <= self.c, jnp.ones_like(r), 0)

    def weight(self, r: Array) -> Array:
        return self.c / jnp.maximum(self.c, jnp.abs(r))

    @property
    def corner(self) -> Array | float:
        return self.c


class Absolute(Contrast):
    """L1 loss ``|r|``, which gives the local median at degree 0. It is the slowest contrast."""

    convex = True

    def rho(self, r: Array) -> Array:
        return jnp.abs(r)

    def psi(self, r: Array) -> Array:
        return jnp.sign(r)

    def psi_deriv(self, r: Array) -> Array:
        return jnp.zeros_like(r)

    def weight(self, r: Array) -> Array:
        return 1 / jnp.maximum(jnp.abs(r), _MIN_ABSOLUTE_RESIDUAL)

    def robustness(self, r: Array) -> Array:
        return Huber().robustness(r)

    @property
    def tilt(self) -> Array | float:
        """The asymmetry of the loss ``|r| + tilt * r``."""
        return 0.0


class Quantile(Absolute):
    """Quantile (pinball) loss ``|r| + (2 q - 1) r``, which estimates the quantile `q`."""

    q: Array | float

    def __check_init__(self) -> None:
        if not _is_scalar_between(self.q, 0, 1):
            raise ValueError(f"Quantile got q={self.q!r}; give one number between 0 and 1.")

    def rho(self, r: Array) -> Array:
        return jnp.abs(r) + self.tilt * r

    def psi(self, r: Array) -> Array:
        return jnp.sign(r) + self.tilt

    def robustness(self, r: Array) -> Array:
        return Huber().robustness(r + self.offset)

    @property
    def tilt(self) -> Array | float:
        return 2 * self.q - 1

    @property
    def offset(self) -> Array | float:
        if isinstance(self.q, jax.Array):
            return ndtri(self.q)
        return NormalDist().inv_cdf(float(self.q))


class Squared(Contrast):
    """Least-squares loss ``r**2 / 2``. The influence of an outlier is unbounded."""

    convex = True

    def rho(self, r: Array) -> Array:
        return r**2 / 2

    def psi(self, r: Array) -> Array:
        return r

    def weight(self, r: Array) -> Array:
        return jnp.ones_like(r)

    @property
    def corner(self) -> float:
        return math.inf


class Cauchy(_TunableContrast):
    """Cauchy loss ``c**2 / 2 * log(1 + (r / c)**2)``. Its influence redescends beyond `c`."""

    c: Array | float = _CAUCHY_CONSTANT

    def rho(self, r: Array) -> Array:
        return self.c**2 / 2 * jnp.log1p((r / self.c) ** 2)

    def psi(self, r: Array) -> Array:
        return r * self.weight(r)

    def psi_deriv(self, r: Array) -> Array:
        weight = self.weight(r)
        return weight * (2 * weight - 1)

    def weight(self, r: Array) -> Array:
        return with_elementwise_jvp(lambda u: 1 / (1 + u**2))(r / self.c)

    @property
    def corner(self) -> Array | float:
        return self.c * (_HUBER_CONSTANT / _CAUCHY_CONSTANT)


class Tukey(_TunableContrast):
    """Tukey's biweight loss ``c**2 / 6 * (1 - (1 - (r / c)**2)**3)``, constant beyond `c`."""

    c: Array | float = _TUKEY_CONSTANT

    def _compute_sqrt_weight(self, r: Array) -> Array:
        """Return ``max(1 - (r / c)**2, 0)``, the square root of the weight."""
        return 1 - jnp.clip(r / self.c, -1, 1) ** 2

    def rho(self, r: Array) -> Array:
        return self.c**2 / 6 * (1 - self._compute_sqrt_weight(r) ** 3)

    def psi(self, r: Array) -> Array:
        return r * self.weight(r)

    def psi_deriv(self, r: Array) -> Array:
        sqrt_weight = self._compute_sqrt_weight(r)
        return sqrt_weight * (5 * sqrt_weight - 4)

    def weight(self, r: Array) -> Array:
        return self._compute_sqrt_weight(r) ** 2

    @property
    def corner(self) -> Array | float:
        return self.c * (_HUBER_CONSTANT / _TUKEY_CONSTANT)
