"""The signals of a study: regression functions on the unit cube.

The parameter names of the constructors in `SIGNALS` are keys of the config.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._tuning.serialization import parse_float, parse_integer, parse_positive_float

# The test functions of Donoho and Johnstone (1994).
_KNOTS = np.array([[10, 13, 15, 23, 25, 40, 44, 65, 76, 78, 81]]) / 100
_JUMP_HEIGHTS = np.array([[40, -50, 30, -40, 50, -42, 21, 43, -31, 21, -42]]) / 10
_BUMP_HEIGHTS = np.array([[40, 50, 30, 40, 50, 42, 21, 43, 31, 51, 42]]) / 10
_BUMP_WIDTHS = np.array([[5, 5, 6, 10, 10, 30, 10, 10, 5, 8, 5]]) / 1000
CURVES: dict[str, Callable[[Any], Any]] = {
    "blocks": lambda t: jnp.sum((t[:, None] > _KNOTS) * _JUMP_HEIGHTS, axis=1),
    "bumps": lambda t: jnp.sum(
        _BUMP_HEIGHTS / (1 + jnp.abs(t[:, None] - _KNOTS) / _BUMP_WIDTHS) ** 4, axis=1
    ),
    "heavisine": lambda t: 4 * jnp.sin(4 * np.pi * t) - 2 * ((t > 0.3) & (t < 0.72)),
    "doppler": lambda t: jnp.sqrt(t - t**2) * jnp.sin(2.1 * np.pi / (t + 0.05)),
    "sine": lambda t: jnp.sin(2 * np.pi * t),
}
_SURFACES: dict[str, Callable[[Any, Any], Any]] = {
    "franke": lambda u, v: (
        0.75 * jnp.exp(-((9 * u - 2) ** 2 + (9 * v - 2) ** 2) / 4)
        + 0.75 * jnp.exp(-((9 * u + 1) ** 2) / 49 - (9 * v + 1) / 10)
        + 0.5 * jnp.exp(-((9 * u - 7) ** 2 + (9 * v - 3) ** 2) / 4)
        - 0.2 * jnp.exp(-((9 * u - 4) ** 2) - (9 * v - 7) ** 2)
    ),
    "ridges": lambda u, _: jnp.sin(6 * np.pi * u),
    "disc": lambda u, v: 1.0 * (jnp.hypot(u - 0.5, v - 0.5) < 0.3),
}
MAX_DIMENSION = 20


class Signal(NamedTuple):
    """A function from positions of shape (n, dimension) to n values."""

    function: Callable[[Array], Array]
    dimension: int
    rate_exponent: float | None = None
    """The minimax error is proportional to n ** rate_exponent. None if theory gives no rate."""


def _make_signal_constructor(
    function: Callable[..., Array], dimension: int
) -> Callable[..., Signal]:
    """Return a constructor of the signal amplitude * function(*x.T), with x in `dimension` axes."""

    def build_signal(amplitude: float = 1.0) -> Signal:
        factor = parse_float("amplitude", amplitude)
        return Signal(lambda x: factor * function(*x.T), dimension)

    return build_signal


def _build_holder_signal(
    smoothness: float, amplitude: float = 1.0, centre: float = 0.5, dimension: int = 1
) -> Signal:
    """Return the Hölder signal amplitude * norm(x - centre) ** smoothness."""
    exponent = parse_positive_float("smoothness", smoothness)
    factor = parse_float("amplitude", amplitude)
    center = parse_float("centre", centre)
    dimension = parse_integer("dimension", dimension, 1, MAX_DIMENSION)
    return Signal(
        lambda x: factor * jnp.linalg.norm(x - center, axis=1) ** exponent,
        dimension,
        rate_exponent=-exponent / (2 * exponent + dimension),
    )


def _build_linear_signal(intercept: float = 0.0, slopes: Any = (1.0,)) -> Signal:
    """Return the signal intercept + x @ slopes, with one dimension for each of `slopes`."""
    offset = parse_float("intercept", intercept)
    values = slopes if isinstance(slopes, list | tuple) else [slopes]
    gradient = [parse_float("slopes", value) for value in values]
    if not 1 <= len(gradient) <= MAX_DIMENSION:
        raise ValueError(f"slopes has {len(gradient)} values; give 1 to {MAX_DIMENSION}.")
    return Signal(
        lambda x: offset + jnp.sum(x * np.array([gradient]), axis=1),
        len(gradient),
        rate_exponent=-0.5,
    )


SIGNALS: dict[str, Callable[..., Signal]] = {
    **{name: _make_signal_constructor(curve, 1) for name, curve in CURVES.items()},
    **{name: _make_signal_constructor(surface, 2) for name, surface in _SURFACES.items()},
    "holder": _build_holder_signal,
    "linear": _build_linear_signal,
}
