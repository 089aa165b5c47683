"""Random multivariate regression problems: smooth and rough signals on tabular designs."""

from typing import NamedTuple

import numpy as np

SIGNALS = ("waves", "additive", "bumps", "products", "step", "plane")
NOISES = ("normal", "t3", "spikes", "varying")


class Surface(NamedTuple):
    """Training data `x` (n, d) and `y` (n,), and test points `at` with their true values."""

    x: np.ndarray
    y: np.ndarray
    at: np.ndarray
    truth: np.ndarray
    """The signal at `at`, which has 250 more points from the distribution of `x`."""


def draw_signal(rng: np.random.Generator, kind: str, x: np.ndarray) -> np.ndarray:
    """Draw a function of `kind`, one of `SIGNALS`, and evaluate it at standardized `x` (n, d)."""
    dimension = x.shape[1]
    if kind == "waves":
        frequencies = (
            rng.normal(size=(dimension, 12)) * rng.uniform(0.3, 2, (dimension, 1)) / dimension**0.5
        )
        return np.cos(x @ frequencies + rng.uniform(0, 7, 12)) @ rng.normal(size=12)
    if kind == "additive":
        sigmoids = np.tanh(rng.uniform(0.5, 3, dimension) * (x - rng.normal(0, 0.5, dimension)))
        return (sigmoids + rng.normal(0, 0.3, dimension) * x**2) @ rng.normal(size=dimension)
    if kind == "bumps":
        centers = x[rng.integers(len(x), size=4)]
        squared_distances = ((x[:, None] - centers) ** 2).mean(axis=2)
        return np.exp(-squared_distances / rng.uniform(0.15, 1, 4)) @ rng.normal(size=4)
    first, second = (x @ rng.normal(size=(dimension, 2)) / dimension**0.5).T
    if kind == "products":
        return first * np.sin(1.5 * second) + 0.3 * first**2
    return first + 3 * (second > 0.2) * (kind == "step")


def draw_surface(seed: int, rows: int | None = None, columns: int | None = None) -> Surface:
    """Draw the problem for `seed`. Some predictors are correlated, skewed, discrete or irrelevant.

    `seed` also selects the signal (`seed % 6`) and the noise (`seed // 6 % 4`). `rows` and
    `columns` give the shape of `x`, and are random if None.
    """
    rng = np.random.default_rng([29, seed])
    dimension = columns or int(rng.choice([2, 2, 3, 4, 6, 10]))
    row_count = rows or int(np.exp(rng.uniform(np.log(25 * dimension), np.log(760))))
    x = rng.random((row_count + 250, dimension))
    x = x + rng.choice([0, 0, 0.7]) * x[:, ::-1] * rng.random(dimension)
    x = x ** rng.choice([1, 1, 1, 2.5], dimension)
    if dimension > 2 and rng.random() < 0.4:
        x[:, 1] = rng.binomial(rng.choice([1, 4]), rng.uniform(0.08, 0.5), len(x))
    relevant_columns = x[:, : rng.integers(2, min(dimension, 5) + 1)]
    truth = draw_signal(
        rng,
        SIGNALS[seed % 6],
        (relevant_columns - relevant_columns.mean(0)) / relevant_columns.std(0),
    )
    truth = (truth - truth.mean()) / truth.std()
    gaussian_noise = rng.normal(size=row_count)
    noise = {
        "normal": gaussian_noise,
        "t3": rng.standard_t(3, row_count),
        "spikes": gaussian_noise
        + (rng.random(row_count) < 0.08) * rng.lognormal(2.7, 0.7, row_count),
        "varying": gaussian_noise * (0.3 + 2 * x[:row_count, 0] / x[:, 0].max()),
    }[NOISES[seed // 6 % 4]]
    y = truth[:row_count] + np.exp(rng.uniform(np.log(0.04), np.log(0.6))) * noise
    return Surface(x[:row_count], y, x[row_count:], truth[row_count:])
