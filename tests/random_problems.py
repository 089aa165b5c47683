"""Seeded compositions of sampling design, signal, noise, quantization, contamination and size."""

from typing import NamedTuple

import numpy as np


def draw_burst_gaps(rng, row_count):
    starts_burst = rng.random(row_count) < rng.uniform(0.15, 0.6)
    return np.where(starts_burst, 10 ** rng.uniform(1, 3.5), 1.0)


GAPS = {
    "even": lambda rng, n: np.ones(n),
    "lognormal": lambda rng, n: rng.lognormal(0, rng.uniform(0.3, 2), n),
    "bursts": draw_burst_gaps,
    "replicates": lambda rng, n: 1.0 * (np.arange(n) % rng.integers(2, 5) == 0),
    "outage": lambda rng, n: np.where(np.arange(n) == rng.integers(n), 3.0 * n, 1),
}
SIGNALS = {  # on [0, 1], with a range of at most 1
    "flat": lambda rng, t: 0 * t,
    "ramp": lambda rng, t: t,
    "wave": lambda rng, t: np.cos(rng.uniform(2, 6) * t + rng.uniform(0, 6)) / 2,
    "jump": lambda rng, t: 1.0 * (t > rng.uniform(0.3, 0.7)),
}
NOISES = {  # on a signal with a range of up to 5
    "gaussian": lambda rng, f: f + 0.3 * rng.standard_normal(len(f)),
    "laplace": lambda rng, f: f + 0.05 * rng.laplace(size=len(f)),
    "rounded": lambda rng, f: np.round(f + 0.5 * rng.standard_normal(len(f))),
    "counts": lambda rng, f: 1.0 * rng.poisson(f - f.min() + 0.5),
    "log counts": lambda rng, f: np.log1p(rng.poisson(f - f.min() + 0.7)),
    "intermittent": lambda rng, f: (
        f + 0.2 * rng.standard_normal(len(f)) * (np.arange(len(f)) % 90 < 40)
    ),
    "none": lambda rng, f: f,
}
NOISY_EVERYWHERE = ("gaussian", "laplace", "rounded", "counts", "log counts")
MIN_OUTLIER_DISTANCE = 12  # in rows


class Problem(NamedTuple):
    """Responses `y` at the positions `x`, and a copy with gross outliers."""

    x: np.ndarray
    y: np.ndarray
    corrupted: np.ndarray
    unit: float
    """The signal's range is at most 5 of these, and the noise scale about 1 or less."""
    labels: tuple[str, ...]
    """The design, the signal and the noise."""


def draw_problem(seed, row_counts=(12, 250), dimension=1, design=None):
    """Draw a problem whose size lies in `row_counts`. The signal follows the first predictor."""
    rng = np.random.default_rng([41, seed])
    labels = tuple(str(rng.choice(list(factor))) for factor in (GAPS, SIGNALS, NOISES))
    labels = (design or labels[0], *labels[1:])
    row_count = round(np.exp(rng.uniform(*np.log(row_counts))))
    x = np.cumsum(GAPS[labels[0]](rng, row_count))
    signal = 5 * SIGNALS[labels[1]](rng, (x - x[0]) / (x[-1] - x[0]))
    unit = rng.choice([1, 1, 0.01, 37.5])
    y = unit * (rng.choice([0, 12, -300]) + NOISES[labels[2]](rng, signal))
    if dimension > 1:
        x = np.c_[x, rng.random((row_count, dimension - 1))]
    return Problem(x, y, add_gross_outliers(rng, y, unit), unit, labels)


def add_gross_outliers(rng, y, unit):
    """Return `y` with a sentinel in some runs of one or two rows, which may touch either end."""
    slot_count = len(y) // MIN_OUTLIER_DISTANCE
    slots = rng.choice(slot_count, rng.integers(1, 2 + slot_count // 2), replace=False)
    starts = MIN_OUTLIER_DISTANCE * slots + rng.choice([0, rng.integers(MIN_OUTLIER_DISTANCE - 1)])
    rows = (starts[:, None] + np.arange(rng.integers(1, 3))).ravel()
    corrupted = y.copy()
    corrupted[rng.choice([rows, len(y) - 1 - rows])] = unit * rng.choice([-9999, 65535, 1e9, -1e18])
    return corrupted
