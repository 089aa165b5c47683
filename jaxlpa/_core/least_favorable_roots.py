"""The equations of the least favorable density, and their solution in the middle zone.

Lengths are in units of the inner interval's half-width, and `ratio` is the outer width over the
inner one, b2 / b1. The square root of the density solves u'' = -q u with a constant q on each
piece. Between the two zone boundaries the unknowns are smooth functions of the ratio, so they are
solved once on the host, at Chebyshev nodes. The device then evaluates a polynomial, which can be
differentiated to any order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

_CHEBYSHEV_DEGREES = (16, 32, 64, 128)  # tried in this order
_CHEBYSHEV_TOLERANCE = 1e-11  # the relative magnitude of a negligible coefficient
_MAX_SERIES_TERMS = 99
_ROOT_TOLERANCE = 1e-15
# The root finder evaluates the series below float64 rounding, and at a q beyond the solution's.
_HOST_SERIES_TOLERANCE = 1e-17
_HOST_EXTRA_TERMS = 6


class Oscillator(NamedTuple):
    """The solution of ``v'' = -q v`` with ``v(0) = 1`` and ``v'(0) = -a``.

    It is evaluated as a power series of `term_count` terms, which has no branch where q changes
    sign.
    """

    q: Any
    a: Any
    term_count: int

    def sum_series(self, t: Any, order: int, q_factor: int = 1) -> Any:
        """Sum ``(-q_factor q t**2)**k / (2 k + order)!`` over k: order 0 is cos, order 1 sinc."""
        z = -q_factor * self.q * t**2
        term_count = 2 * self.term_count if q_factor > 1 else self.term_count
        total = 0.0
        for k in reversed(range(term_count)):
            total = total * z + 1 / math.factorial(2 * k + order)
        return total

    def evaluate(self, t: Any) -> Any:
        """Return v(t)."""
        return self.sum_series(t, 0) - self.a * t * self.sum_series(t, 1)

    def evaluate_decay(self, t: Any) -> Any:
        """Return -v'(t)."""
        return self.a * self.sum_series(t, 0) + self.q * t * self.sum_series(t, 1)

    def integrate_mass(self, t: Any) -> Any:
        """Return twice the integral of v**2 from 0 to `t`."""
        cosine = self.sum_series(t, 0)
        sinc = self.sum_series(t, 1)
        a_t = self.a * t
        return t * (1 + sinc * cosine - 2 * a_t * sinc**2 + 4 * a_t**2 * self.sum_series(t, 3, 4))


def count_series_terms(betas: tuple[float, ...], tolerance: float) -> int:
    """Return the `term_count` at which an `Oscillator` for `betas` has an error of `tolerance`."""
    max_argument = max(solve_angle(betas[-1]), math.log(betas[0] / betas[-1]) / 2)
    return next(
        k
        for k in range(2, _MAX_SERIES_TERMS)
        if max_argument ** (2 * k) / math.factorial(2 * k) < tolerance / 4
    )


def _find_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Find the root of `function` between `low` and `high` by Brent's method."""
    from scipy.optimize import brentq  # slow to import, and only this contrast uses it

    return float(brentq(function, low, high, xtol=_ROOT_TOLERANCE, rtol=_ROOT_TOLERANCE))  # pyright: ignore[reportArgumentType]


def _compute_tail_mass(angle: float) -> float:
    """Return the mass in the exponential tails of a density whose cosine ends at `angle`."""
    return math.cos(angle) ** 2 / (1 + angle * math.tan(angle))


@functools.cache
def solve_angle(beta: float) -> float:
    """Return w(beta): the cosine's angle at the end of a single interval with tail mass `beta`."""
    return _find_root(lambda angle: _compute_tail_mass(angle) - beta, 0, math.pi / 2)


def _solve_inner_angle(angle: float, beta: float) -> float:
    """Return s(w): the angle that encloses the mass ``1 - beta`` if the cosine ends at `angle`."""
    target = (1 - beta) * (angle + 1 / math.tan(angle))
    return _find_root(lambda s: s + math.sin(s) * math.cos(s) - target, 0, math.pi / 2)


@functools.cache
def compute_zone_boundaries(betas: tuple[float, ...]) -> tuple[float, float]:
    """Return the width ratios k1 and k2 that separate the three zones of two `betas`.

    Up to k1 only the outer interval's constraint is active, and from k2 only the inner one's.
    """
    inner_angle, outer_angle = map(solve_angle, betas)
    lower = outer_angle / _solve_inner_angle(outer_angle, betas[0])
    upper = 1 + math.log(betas[0] / betas[1]) / (2 * inner_angle * math.tan(inner_angle))
    return lower, upper


def _solve_exact_form(betas: tuple[float, ...], ratio: float) -> tuple[float, float]:
    """Return the three-piece density's central frequency, and its q between the intervals."""
    inner_beta, outer_beta = betas
    length = ratio - 1
    term_count = count_series_terms(betas, _HOST_SERIES_TOLERANCE) + _HOST_EXTRA_TERMS

    def solve_middle_piece(frequency: float) -> tuple[Oscillator, float]:
        """Return the piece that leaves `outer_beta` in the tails, and the density at its start."""
        a = frequency * math.tan(frequency)
        peak_density = (1 - inner_beta) / (1 + math.sin(2 * frequency) / (2 * frequency))
        density = peak_density * math.cos(frequency) ** 2

        def compute_tail_error(q: float) -> float:
            piece = Oscillator(q, a, term_count)
            return density * piece.evaluate(length) ** 3 - outer_beta * piece.evaluate_decay(length)

        min_q = -(a**2)
        max_q = (math.pi / (2 * length)) ** 2
        if compute_tail_error(min_q) <= 0:
            return Oscillator(min_q, a, term_count), density
        return Oscillator(_find_root(compute_tail_error, min_q, max_q), a, term_count), density

    def compute_mass_error(frequency: float) -> float:
        piece, density = solve_middle_piece(frequency)
        return density * piece.integrate_mass(length) - (inner_beta - outer_beta)

    min_ratio, _ = compute_zone_boundaries(betas)
    min_frequency = solve_angle(outer_beta) / min_ratio
    frequency = _find_root(compute_mass_error, min_frequency, solve_angle(inner_beta))
    piece, _ = solve_middle_piece(frequency)
    return frequency, piece.q


def _solve_paper_form(betas: tuple[float, ...], ratio: float) -> tuple[float, float]:
    """Return the two-piece density's frequency, and the position at which its cosine ends."""
    inner_beta, outer_beta = betas

    def compute_width_error(angle: float) -> float:
        tail_length = math.log(_compute_tail_mass(angle) / outer_beta) / (2 * math.tan(angle))
        return angle + tail_length - ratio * _solve_inner_angle(angle, inner_beta)

    angle = _find_root(compute_width_error, solve_angle(inner_beta), solve_angle(outer_beta))
    frequency = _solve_inner_angle(angle, inner_beta)
    return frequency, angle / frequency


@functools.cache
def interpolate_middle_zone(betas: tuple[float, ...], is_exact: bool) -> np.ndarray:
    """Return Chebyshev coefficients, of shape (terms, 2), of the middle zone's two unknowns.

    The unknowns are those of `_solve_exact_form` if `is_exact`, else of `_solve_paper_form`. The
    variable is that of `map_to_chebyshev_domain`.
    """
    solve_form = _solve_exact_form if is_exact else _solve_paper_form
    low, high = np.log(compute_zone_boundaries(betas))

    def solve_at_nodes(nodes: np.ndarray) -> Any:
        ratios = np.exp(low + (high - low) * (nodes + 1) / 2)
        return np.array([solve_form(betas, ratio) for ratio in ratios.tolist()])

    for degree in _CHEBYSHEV_DEGREES[:-1]:
        coefficients = chebyshev.chebinterpolate(solve_at_nodes, degree)
        if count_significant_terms(coefficients, _CHEBYSHEV_TOLERANCE) < degree:
            return coefficients
    return chebyshev.chebinterpolate(solve_at_nodes, _CHEBYSHEV_DEGREES[-1])


def count_significant_terms(coefficients: np.ndarray, tolerance: float) -> int:
    """Count the rows of `coefficients` up to the last above `tolerance` times a column's peak."""
    is_significant = np.abs(coefficients) > tolerance * np.abs(coefficients).max(axis=0)
    return int(np.flatnonzero(is_significant.any(axis=1))[-1]) + 1


def map_to_chebyshev_domain(betas: tuple[float, ...], log_ratio: Any) -> Any:
    """Map `log_ratio` linearly, so that the zone boundaries of `betas` are at -1 and 1."""
    low, high = map(math.log, compute_zone_boundaries(betas))
    return 2 * (log_ratio - low) / (high - low) - 1
