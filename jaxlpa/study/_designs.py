"""The designs of a study: distributions of the observations' positions in the unit cube.

The parameter names of the constructors in `DESIGNS` are keys of the config.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from .._tuning.serialization import parse_fraction, parse_positive_float


class SamplingDesign(NamedTuple):
    """A sampler of positions, with the properties that bound a window's observation count."""

    draw: Callable[[Array, int, int], Array]
    """Takes a random key, n and d, and returns positions of shape (n, d)."""
    max_density: float = 1.0
    """The maximum of the positions' probability density."""
    is_grid: bool = False
    corrupt_positions: Callable[[Array, Array], Array] | None = None
    """Takes a random key and the true positions, and returns the recorded positions."""


def compute_grid_side(n: int, dimension: int) -> int:
    """Return the samples per axis of a cubic grid of `n` samples, or raise ValueError."""
    side = round(n ** (1 / dimension))
    if side**dimension != n:
        raise ValueError(
            f"sizes has {n}, which fills no grid in {dimension} dimensions; give {side**dimension}."
        )
    return side


def compute_cell_centers(side: int, dimension: int) -> np.ndarray:
    """Return the cell centers of a regular grid on the unit cube: (side**dimension, dimension)."""
    return (np.indices([side] * dimension).reshape(dimension, -1).T + 0.5) / side


def _build_uniform_design() -> SamplingDesign:
    """Return a design of independent uniform positions."""
    return SamplingDesign(lambda key, n, dimension: random.uniform(key, (n, dimension)))


def _build_grid_design() -> SamplingDesign:
    """Return the deterministic design of a regular grid's cell centers."""

    def draw(_: Array, n: int, dimension: int) -> Array:
        return jnp.asarray(compute_cell_centers(compute_grid_side(n, dimension), dimension))

    return SamplingDesign(draw, is_grid=True)


def _build_uneven_design(ratio: float = 10.0) -> SamplingDesign:
    """Return a design whose density decays exponentially along axis 0, by `ratio` in total."""
    if parse_positive_float("ratio", ratio) <= 1:
        raise ValueError(f"ratio is {ratio}; give a number above 1.")
    rate = math.log(ratio)

    def draw(key: Array, n: int, dimension: int) -> Array:
        x = random.uniform(key, (n, dimension))
        return x.at[:, 0].set(-jnp.log1p(x[:, 0] * (1 / ratio - 1)) / rate)  # inverse CDF

    return SamplingDesign(draw, max_density=rate / (1 - 1 / ratio))


def _build_leverage_design(fraction: float = 0.1, distance: float = 5.0) -> SamplingDesign:
    """Return a uniform design with a `fraction` of leverage points.

    Their recorded positions are shifted by `distance` along axis 0.
    """
    probability = parse_fraction("fraction", fraction)
    shift = parse_positive_float("distance", distance)

    def corrupt_positions(key: Array, x: Array) -> Array:
        return x.at[:, 0].add(shift * random.bernoulli(key, probability, x.shape[:1]))

    return _build_uniform_design()._replace(corrupt_positions=corrupt_positions)


DESIGNS: dict[str, Callable[..., SamplingDesign]] = {
    "uniform": _build_uniform_design,
    "grid": _build_grid_design,
    "uneven": _build_uneven_design,
    "leverage": _build_leverage_design,
}
