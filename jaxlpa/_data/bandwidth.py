"""The bandwidth selection rules."""

import datetime
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core import theory
from .._core.contrasts import Contrast
from .._core.kernels import Kernel
from .design import is_duration, to_seconds
from .inputs import ArrayLike, check_integer, check_positive, check_positive_scalar

_MIN_NEIGHBOR_COUNT = 2  # for a fraction
# Added before ``fraction * n`` is truncated, so that rounding does not lower an integer product.
_ABSOLUTE_TOLERANCE = 1e-7  # in float64
_RELATIVE_TOLERANCE = 2e-7  # in float32


class Seconds(tuple):
    """Widths that are valid for dates: they were given as time spans, or in a settings file."""


def _to_positive_float(name: str, value: Any) -> float:
    """Return `value` as a float, or raise if the argument `name` is not a positive scalar."""
    check_positive_scalar(name, value)
    return float(value)


class Neighbors(eqx.Module):
    """The k-nearest-neighbor bandwidth: at each point, the window that holds k observations.

    Parameters
    ----------
    k : int, optional
        The number of observations in a window.
    fraction : float, optional
        That number as a fraction of all the observations, like the span of `lowess`.
    """

    k: int | None = eqx.field(static=True)
    fraction: float | None = eqx.field(static=True)

    def __init__(self, k: int | None = None, *, fraction: float | None = None) -> None:
        if (k is None) == (fraction is None):
            raise ValueError(
                f"Neighbors needs k or fraction, and got k={k} and fraction={fraction}; "
                "give exactly one."
            )
        if fraction is not None and _to_positive_float("fraction", fraction) > 1:
            raise ValueError(f"fraction is {fraction}; give a number of at most 1.")
        self.k = None if k is None else check_integer("k", k, 1)
        self.fraction = None if fraction is None else float(fraction)

    def count[Count: (int, jax.Array)](self, n: Count) -> Count:
        """Return the number of neighbors, k, for `n` observations."""
        fraction = self.fraction or 0
        if not isinstance(n, jax.Array):
            from_fraction = int(fraction * n + _ABSOLUTE_TOLERANCE)
            return min(n, self.k or max(_MIN_NEIGHBOR_COUNT, from_fraction))
        from_fraction = (jnp.asarray(n) * (fraction * (1 + _RELATIVE_TOLERANCE))).astype(int)
        return jnp.minimum(n, self.k or jnp.maximum(_MIN_NEIGHBOR_COUNT, from_fraction))


class Lepski(eqx.Module):
    """The adaptive bandwidth, chosen at each point. The default of `smooth` and `smooth_grid`.

    Despite its name, it selects one of three methods:

    - On one predictor, Bayesian model averaging over dyadic windows and degrees.
    - On several predictors, leave-one-out stacking with learned length scales.
    - With `widths`, with a degree above 3, and in `smooth_grid` on images and volumes, Lepski's
      rule with calibrated thresholds: a window is used if its fit agrees with that of every
      narrower one. The test is pooled over nearby points and the selection is soft, so the result
      is a differentiable weighted average.

    Parameters
    ----------
    threshold : float, optional
        Larger values smooth more. In Lepski's rule it is the number of standard errors by which two
        fits may differ. In model averaging and stacking it scales tuned hyperparameters, and does
        not count standard errors. The default is 2 on one predictor, and 1 otherwise.
    widths : sequence of numbers or time spans, optional
        The full widths that Lepski's rule chooses from, in any order.
    per_axis : bool
        In `smooth_grid`, use leave-one-out stacking on an image or a volume too, which learns a
        width for each axis. `smooth` does so by default. With `widths` or a degree above 3, the
        method remains Lepski's rule.
    """

    threshold: ArrayLike | None
    widths: tuple[float, ...] | None = eqx.field(static=True)
    per_axis: bool = eqx.field(static=True)

    def __init__(
        self,
        threshold: ArrayLike | None = None,
        widths: ArrayLike | None = None,
        per_axis: bool = False,
    ) -> None:
        if threshold is not None:
            check_positive_scalar("threshold", threshold)
        self.threshold = threshold
        self.widths = None if widths is None else _parse_candidate_widths(widths)
        self.per_axis = bool(per_axis)


def _parse_candidate_widths(widths: Any) -> tuple[float, ...]:
    """Return the distinct `widths` in descending order; as `Seconds` if they are time spans."""
    is_time_span = is_duration(widths)
    tuple_type = Seconds if is_time_span or isinstance(widths, Seconds) else tuple
    array = check_positive("widths", to_seconds(widths) if is_time_span else widths)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"widths has shape {array.shape}; give one or more numbers.")
    return tuple_type(sorted(set(array.tolist()), reverse=True))


class Minimax(eqx.Module):
    """The paper's bandwidth (3.5) for a known smoothness, with degree ``ceil(smoothness) - 1``.

    The design's bounding box is mapped to the unit cube.

    Parameters
    ----------
    smoothness : float
        The Hölder exponent beta.
    lipschitz : float
        The Hölder constant L of ``y / scale`` on the unit cube.
    """

    smoothness: float = eqx.field(static=True)
    lipschitz: float = eqx.field(static=True)

    def __init__(self, smoothness: float, lipschitz: float = 1.0) -> None:
        self.smoothness = _to_positive_float("smoothness", smoothness)
        self.lipschitz = _to_positive_float("lipschitz", lipschitz)

    @property
    def degree(self) -> int:
        """The largest integer below the smoothness."""
        return math.ceil(self.smoothness) - 1

    def width(self, n: int, dimension: int) -> float:
        """Return the bandwidth h for `n` observations, as a fraction of the bounding box."""
        return theory.compute_minimax_bandwidth(n, dimension, self.smoothness, self.lipschitz)


class TheoreticalLepski(eqx.Module):
    """Lepski's rule exactly as in the paper, (4.3) to (4.6). The default loss function is Huber's.

    The design's bounding box is mapped to the unit cube, and `y` is divided by `scale`. The
    threshold constant is so large that the rule nearly always selects its widest window, so it is
    meant for studying the theory.

    Parameters
    ----------
    risk_power : float
        r, the power of the risk.
    curvature : float, optional
        c, a lower bound on E psi'(noise). The default is its value for Gaussian noise.
    bound : float, optional
        M, the bound on the L1 norm of the coefficients, for ``y / scale``.
    """

    risk_power: float = eqx.field(static=True)
    curvature: float | None = eqx.field(static=True)
    bound: float | None = eqx.field(static=True)

    def __init__(
        self, risk_power: float = 2, curvature: float | None = None, bound: float | None = None
    ) -> None:
        self.risk_power = _to_positive_float("risk_power", risk_power)
        self.curvature = None if curvature is None else _to_positive_float("curvature", curvature)
        self.bound = None if bound is None else _to_positive_float("bound", bound)

    def widths(self, n: int, dimension: int, degree: int) -> np.ndarray:
        """Return the bandwidth grid (4.3), as fractions of the bounding box, widest first."""
        grid = theory.build_bandwidth_grid(n, dimension, degree)
        if not len(grid):
            min_width, max_width = theory.compute_bandwidth_range(n, dimension, degree)
            raise ValueError(
                f"TheoreticalLepski's grid is empty: at n={n}, d={dimension} and degree={degree}, "
                f"h_max={max_width:.3g} is below h_min={min_width:.3g}; "
                "raise the degree, or use Lepski()."
            )
        return grid

    def thresholds(
        self, n: int, dimension: int, degree: int, kernel: Kernel, contrast: Contrast
    ) -> np.ndarray:
        """Return the threshold C S_n(l) for each of `widths`, in units of the noise scale."""
        constant = theory.compute_lepski_constant(
            dimension, degree, kernel, contrast, self.risk_power, self.curvature
        )
        return constant * theory.compute_deviations(n, dimension, self.widths(n, dimension, degree))


Rule = Neighbors | Lepski | Minimax | TheoreticalLepski
Bandwidth = Rule | ArrayLike | datetime.timedelta
