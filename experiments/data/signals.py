"""Random one-dimensional signals and designs, for tuning and for validation."""

import numpy as np
from scipy import interpolate

KINDS = ("steps", "peaks", "chirp", "spline", "broken", "kinks", "wave", "trend")


def draw_design(rng: np.random.Generator, row_count: int, uneven: bool = False) -> np.ndarray:
    """Draw `row_count` sorted points in [0, 1]: uniform, or if `uneven` from a beta mixture."""
    if uneven:
        return np.sort(
            np.where(
                rng.random(row_count) < 0.5, rng.beta(1, 4, row_count), rng.beta(12, 4, row_count)
            )
        )
    return np.sort(rng.uniform(size=row_count))


def draw_signal(rng: np.random.Generator, kind: str, x: np.ndarray) -> np.ndarray:
    """Draw a function of `kind`, one of `KINDS`, and evaluate it at `x`, with unit variance."""

    def draw_spline(knot_count: int) -> np.ndarray:
        return interpolate.CubicSpline(np.linspace(0, 1, knot_count), rng.normal(size=knot_count))(
            x
        )

    def draw_steps(count: int) -> np.ndarray:
        return (x[:, None] > rng.uniform(0.03, 0.97, count)) @ rng.normal(size=count)

    match kind:
        case "steps":
            values = draw_steps(rng.integers(2, 20))
        case "peaks":
            count = rng.integers(3, 16)
            distances = np.abs(x[:, None] - rng.uniform(size=count)) / (
                0.002 * 5 ** rng.random(count)
            )
            profile = [np.exp(-(distances**2) / 2), 1 / (1 + distances**2), np.exp(-distances)][
                rng.integers(3)
            ]
            values = profile @ rng.uniform(0.3, 1, count)
        case "chirp":
            phase = rng.uniform(6, 30) * x ** rng.uniform(2, 8) + rng.random() + 2 * x
            values = np.sin(2 * np.pi * phase) * (1 + 0.3 * draw_spline(4))
        case "spline":
            values = draw_spline(int(4 * 8 ** rng.random()))
        case "broken":
            values = draw_spline(rng.integers(4, 10)) + 0.6 * draw_steps(rng.integers(1, 5))
        case "kinks":
            knots = np.sort(np.r_[0, 1, rng.uniform(size=rng.integers(2, 12))])
            values = np.interp(x, knots, rng.normal(size=len(knots)))
        case "wave":
            values = np.cos(2 * np.pi * (rng.uniform(0.3, 3) * x + rng.random()))
        case "trend":
            values = np.polynomial.legendre.legval(
                2 * x - 1, rng.normal(size=4) * rng.random() ** (3 * np.arange(4))
            )
        case _:
            raise ValueError(f"kind={kind!r} is unknown; use one of {KINDS}.")
    return values / values.std()
