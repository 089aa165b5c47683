"""The minimax loss function: the negative logarithm of the least favorable density."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial.chebyshev import chebval

from .._execution import control_flow
from .._execution.arrays import Array, is_traced
from .contrasts import Contrast
from .least_favorable_roots import (
    Oscillator,
    compute_zone_boundaries,
    count_series_terms,
    count_significant_terms,
    interpolate_middle_zone,
    map_to_chebyshev_domain,
    solve_angle,
)

DEFAULT_BETAS = (0.5, 0.1)
# Outside this range the power series are inaccurate in float32.
_MIN_BETA = 1e-3
_MAX_BETA = 0.99
_MIN_BETA_RATIO = 1.01  # of the inner interval's tail mass to the outer one's


def check_betas(betas: Any) -> tuple[float, ...]:
    """Validate `betas`, one tail probability or two in descending order, and return a tuple."""
    try:
        masses = tuple(np.asarray(betas, float).reshape(-1).tolist())
    except TypeError, ValueError:
        masses = ()
    if len(masses) not in (1, 2) or not all(_MIN_BETA <= beta <= _MAX_BETA for beta in masses):
        raise ValueError(
            f"betas is {betas!r}; give one or two untraced numbers from {_MIN_BETA} to {_MAX_BETA}."
        )
    if len(masses) == 2 and masses[0] < _MIN_BETA_RATIO * masses[1]:
        raise ValueError(
            f"betas is {betas!r}; give the inner interval's tail probability first, with "
            f"betas[0] >= {_MIN_BETA_RATIO} * betas[1]."
        )
    return masses


def _check_widths(widths: Array | float | Sequence, count: int) -> Array:
    """Validate `count` ascending positive `widths`, and return them as a vector.

    It is a JAX array if any of `widths` is one, and otherwise a NumPy array.
    """
    is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(widths))
    vector = jnp.asarray(widths, float) if is_jax else np.asarray(widths, float)
    if vector.size != count:
        raise ValueError(f"widths has {vector.size} values and betas {count}; give one per beta.")
    if not is_traced(widths):
        # Compare on the host: under jit, a comparison is traced even if its JAX array is concrete.
        values = np.asarray(widths, float).reshape(-1)
        if not 0 < values[0] <= values[-1] < np.inf:
            raise ValueError(f"widths is {values}; give positive, finite, ascending numbers.")
    return vector.reshape(-1)


class LeastFavorable(Contrast):
    """The loss function with minimax variance, given the noise's mass in central intervals.

    Among all distributions with a mass of no more than ``betas[i]`` outside ``[-widths[i] / 2,
    widths[i] / 2]``, one minimizes the Fisher information I. With its negative log density as the
    loss, no distribution of that class gives a fit a variance factor above 1 / I. The loss is
    convex, and its influence is bounded.

    Parameters
    ----------
    betas : float or pair of floats
        The tail probability outside each interval, the inner one's first; from 0.001 to 0.99. They
        are static.
    widths : float or pair of floats, optional
        The intervals' full widths, in units of `scale`. They may be traced. The default is those
        of standard Gaussian noise.
    form : "exact" or "paper"
        Where both constraints are active, the exact density has three pieces. The paper's has two,
        and does not guarantee the variance bound.

    Examples
    --------
    >>> import jaxlpa
    >>> contrast = jaxlpa.LeastFavorable((0.5, 0.1), (2.0, 5.4))
    >>> print(contrast.zone, round(float(contrast.fisher_information), 3))
    2 0.399
    """

    betas: tuple[float, ...] = eqx.field(static=True)
    widths: Array
    form: str = eqx.field(static=True)
    convex = True

    def __init__(
        self,
        betas: float | Sequence[float] = DEFAULT_BETAS,
        widths: Array | float | Sequence | None = None,
        form: str = "exact",
    ) -> None:
        self.betas = check_betas(betas)
        if form not in ("exact", "paper"):
            raise ValueError(f"form is {form!r}; give 'exact' or 'paper'.")
        self.form = form
        if widths is None:
            widths = [2 * statistics.NormalDist().inv_cdf(1 - beta / 2) for beta in self.betas]
        self.widths = _check_widths(widths, len(self.betas))

    def prepared(self) -> _PiecewiseContrast:
        return _build_piecewise_contrast(self.betas, self.form == "exact", self.widths)

    def rho(self, r: Array) -> Array:
        return self.prepared().rho(r)

    def psi(self, r: Array) -> Array:
        return self.prepared().psi(r)

    def psi_deriv(self, r: Array) -> Array:
        return self.prepared().psi_deriv(r)

    def weight(self, r: Array) -> Array:
        return self.prepared().weight(r)

    @property
    def corner(self) -> Array:
        return self.prepared().corner

    @property
    def zone(self) -> Array:
        """The active constraints: 1 for the outer interval (a mild loss), 3 the inner, 2 both."""
        if len(self.betas) == 1:
            return jnp.array(1)
        min_ratio, max_ratio = compute_zone_boundaries(self.betas)
        ratio = jnp.asarray(self.widths[1] / self.widths[0])
        return 1 + (ratio > min_ratio) + (ratio >= max_ratio).astype(int)

    @property
    def fisher_information(self) -> Array:
        """The Fisher information I of the density. 1 / I bounds the variance factor of a fit."""
        pieces = self.prepared()
        center_mass, middle_mass, tail_mass = pieces.masses
        information = (
            4 * pieces.frequency**2 * center_mass
            + 4 * pieces.q * middle_mass
            - pieces.max_influence**2 * tail_mass
        )
        return information / (center_mass + middle_mass + tail_mass) / pieces.knot**2

    def density(self, r: Array) -> Array:
        """Evaluate the least favorable density at `r`."""
        pieces = self.prepared()
        return jnp.exp(-pieces.rho(r)) / (sum(pieces.masses) * pieces.knot)

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw an array of `shape` from the density. The draws are differentiable in `widths`."""
        pieces = self.prepared()
        magnitude_key, sign_key = jax.random.split(key)
        probability = 1 - jax.random.uniform(magnitude_key, shape, pieces.knot.dtype)
        signs = jax.random.rademacher(sign_key, shape, probability.dtype)
        return signs * _invert_survival_function(pieces, probability)


class _PiecewiseContrast(Contrast):
    """`LeastFavorable` with its constants precomputed.

    The square root of the density is a cosine up to `knot`, an `Oscillator` with `q` and `a` over
    the next `middle_length`, and then an exponential. The other fields are in units of `knot`, and
    so have the same magnitude for any widths.
    """

    knot: Array
    frequency: Array
    a: Array
    q: Array
    middle_length: Array
    max_influence: Array
    """The bound D of psi."""
    term_count: int = eqx.field(static=True)
    convex = True

    @property
    def center(self) -> Oscillator:
        """The central cosine."""
        return Oscillator(self.frequency**2, 0, self.term_count)

    @property
    def middle(self) -> Oscillator:
        """The piece between the cosine and the tail."""
        return Oscillator(self.q, self.a, self.term_count)

    @property
    def masses(self) -> tuple[Array, Array, Array]:
        """The masses of the center, the middle and the tails, for a density of 1 at zero."""
        knot_density = self.center.evaluate(1) ** 2
        end_value = self.middle.evaluate(self.middle_length)
        tail_mass = 2 * knot_density * end_value**2 / self.max_influence
        middle_mass = knot_density * self.middle.integrate_mass(self.middle_length)
        return self.center.integrate_mass(1), middle_mass, tail_mass

    @property
    def corner(self) -> Array:
        return self.knot * self.max_influence / (2 * self.frequency**2)

    def select_piece(self, is_central: Array) -> Oscillator:
        """Return, elementwise, the cosine where `is_central` and the middle piece elsewhere."""
        q = jnp.where(is_central, self.frequency**2, self.q)
        return Oscillator(q, jnp.where(is_central, 0, self.a), self.term_count)

    def _locate_residuals(self, r: Array) -> tuple[Array, Array, Oscillator, Array]:
        """Return ``|r| / knot``, whether that is in the center, its piece, and its t on that piece.

        A residual in the tail is assigned to the end of the middle piece.
        """
        magnitude = jnp.abs(jnp.asarray(r)) * (1 / self.knot)
        is_central = magnitude <= 1
        piece = self.select_piece(is_central)
        middle_t = jnp.where(magnitude - 1 < self.middle_length, magnitude - 1, self.middle_length)
        return magnitude, is_central, piece, jnp.where(is_central, magnitude, middle_t)

    def rho(self, r: Array) -> Array:
        magnitude, is_central, piece, t = self._locate_residuals(r)
        # v(t) - 1, without cancellation near zero.
        change = -piece.q * t**2 * piece.sum_series(t, 2) - piece.a * t * piece.sum_series(t, 1)
        outer_loss = self.max_influence * (magnitude - 1 - t) - 2 * jnp.log(self.center.evaluate(1))
        return jnp.where(is_central, 0, outer_loss) - 2 * jnp.log1p(change)

    def psi(self, r: Array) -> Array:
        return r * self.weight(r)

    def psi_deriv(self, r: Array) -> Array:
        magnitude, _, piece, t = self._locate_residuals(r)
        decay_rate = piece.evaluate_decay(t) / piece.evaluate(t)
        curvature = 2 * (piece.q + decay_rate**2) / self.knot**2
        return jnp.where(magnitude - 1 <= self.middle_length, curvature, 0)

    def weight(self, r: Array) -> Array:
        magnitude, is_central, piece, t = self._locate_residuals(r)
        # In the center the factor t of the decay cancels against the magnitude.
        decay = jnp.where(is_central, piece.q * piece.sum_series(t, 1), piece.evaluate_decay(t))
        return 2 / self.knot**2 * decay / (piece.evaluate(t) * jnp.where(is_central, 1, magnitude))


class _DensityParameters(NamedTuple):
    """The independent fields of a `_PiecewiseContrast`."""

    knot: Any
    frequency: Any
    q: Any
    middle_length: Any


def _solve_one_interval(beta: float, width: Array) -> _DensityParameters:
    """Return the density with mass `beta` outside one interval: it has no middle piece."""
    zero = jnp.zeros_like(width)
    return _DensityParameters(width / 2, solve_angle(beta) + zero, zero, zero)


def _solve_two_intervals(
    betas: tuple[float, ...], is_exact: bool, widths: Array
) -> _DensityParameters:
    """Return the density for two intervals, from the zone that the ratio of `widths` lies in."""
    outer = _solve_one_interval(betas[1], widths[1])
    inner = _solve_one_interval(betas[0], widths[0])
    min_ratio, max_ratio = compute_zone_boundaries(betas)
    ratio = jnp.clip(widths[1] / widths[0], min_ratio, max_ratio)

    coefficients = interpolate_middle_zone(betas, is_exact)
    term_count = count_significant_terms(coefficients, float(jnp.finfo(widths.dtype).eps))
    coefficients = coefficients[:term_count].astype(widths.dtype)
    position = map_to_chebyshev_domain(betas, jnp.log(ratio))
    unknowns = [chebval(position, series) for series in coefficients.T]
    if is_exact:
        frequency, q = unknowns
        both = _DensityParameters(inner.knot, frequency, q, ratio - 1)
    else:
        frequency, cosine_end = unknowns
        both = _DensityParameters(inner.knot * cosine_end, frequency * cosine_end, 0, 0)

    is_outer_zone = widths[1] <= min_ratio * widths[0]
    is_below_inner_zone = widths[1] <= max_ratio * widths[0]

    def select_zone(outer: Any, both: Any, inner: Any) -> Array:
        return jnp.where(is_outer_zone, outer, jnp.where(is_below_inner_zone, both, inner))

    return jax.tree.map(select_zone, outer, both, inner)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _build_piecewise_contrast(
    betas: tuple[float, ...], is_exact: bool, widths: Array
) -> _PiecewiseContrast:
    """Precompute the least favorable density for the tail masses `betas` outside `widths`."""
    if len(betas) == 1:
        knot, frequency, q, middle_length = _solve_one_interval(betas[0], widths[0])
    else:
        knot, frequency, q, middle_length = _solve_two_intervals(betas, is_exact, widths)
    term_count = count_series_terms(betas, float(jnp.finfo(widths.dtype).eps))
    middle = Oscillator(q, frequency * jnp.tan(frequency), term_count)
    max_influence = 2 * middle.evaluate_decay(middle_length) / middle.evaluate(middle_length)
    return _PiecewiseContrast(
        knot, frequency, middle.a, q, middle_length, max_influence, term_count
    )


_INVERSION_STEP_COUNT = 16  # Newton steps that invert the mass of a piece


@jax.jit
def _invert_survival_function(pieces: _PiecewiseContrast, probability: Array) -> Array:
    """Return the magnitude that the absolute value of a draw exceeds with `probability`."""
    center_mass, middle_mass, tail_mass = pieces.masses
    total_mass = center_mass + middle_mass + tail_mass
    outside_mass = probability * total_mass
    is_central = outside_mass > middle_mass + tail_mass
    piece = pieces.select_piece(is_central)
    inside_mass = total_mass - jnp.maximum(outside_mass, tail_mass)
    middle_target = (inside_mass - center_mass) / pieces.center.evaluate(1) ** 2
    target_mass = jnp.where(is_central, inside_mass, middle_target)

    def take_newton_step(_: Array, t: Array) -> Array:
        # The mass is concave in t, so the iterates increase monotonically to the root.
        return t + (target_mass - piece.integrate_mass(t)) / (2 * piece.evaluate(t) ** 2)

    initial_t = jnp.zeros_like(outside_mass)
    t = control_flow.fori_loop(0, _INVERSION_STEP_COUNT, take_newton_step, initial_t)
    tail_distance = jnp.log(jnp.maximum(tail_mass / outside_mass, 1)) / pieces.max_influence
    return pieces.knot * (~is_central + t + tail_distance)
