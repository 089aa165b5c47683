"""Random series for tuning, with varied signal shapes, lengths, spacings and noise."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special, stats
from scipy.signal import lfilter

from experiments.data import signals
from experiments.data.leaves import draw_key, draw_log_uniform

SHAPES = (*signals.KINDS, "line", "growth", "dose", "root", "season", "drift", "bells", "beats")
# Relative sampling frequencies.
NOISE_WEIGHTS = {
    "normal": 5,
    "student": 4,
    "spikes": 3,
    "varying": 2,
    "serial": 2,
    "rounded": 2,
    "counts": 2,
    "outcomes": 0.5,
    "skewed": 0.5,
}


class Series(NamedTuple):
    """Observations `y` of `truth` at `x`, all of shape (n,), and the signal and noise names."""

    x: np.ndarray
    y: np.ndarray
    truth: np.ndarray
    shape: str
    noise: str


def draw_positions(rng: np.random.Generator, row_count: int) -> np.ndarray:
    """Draw `row_count` sorted positions from 0 to 1, with a random spacing pattern."""
    match rng.choice(6, p=[0.38, 0.22, 0.12, 0.12, 0.11, 0.05]):
        case 0:
            steps = np.ones(row_count)
        case 1:  # at random, or in bursts
            steps = rng.exponential(size=row_count) ** rng.choice([1, 1, 2])
        case 2:  # with decreasing density
            steps = rng.exponential(size=row_count) / np.linspace(
                1, 0.02, row_count
            ) ** rng.uniform(0.4, 1)
        case 3:  # with gaps
            steps = rng.exponential(size=row_count) ** rng.integers(2)
            steps[rng.integers(3, row_count - 2, rng.integers(1, 3))] = row_count * rng.uniform(
                0.1, 0.4
            )
        case 4:  # replicates
            steps = 1.0 * (np.arange(row_count) % rng.integers(2, min(row_count // 5, 6) + 1) == 0)
        case _:
            steps = np.diff(signals.draw_design(rng, row_count + 1, uneven=True))
    x = np.cumsum(steps)
    return (x - x[0]) / (x[-1] - x[0])


def draw_shape(rng: np.random.Generator, kind: str, x: np.ndarray) -> np.ndarray:
    """Draw a signal of `kind`, one of `SHAPES`, at `x`, with mean 0 and standard deviation 1.

    It has no more detail than the distinct positions can resolve.
    """
    position_count = len(np.unique(x))
    match kind:
        case "line":
            values = x
        case "growth":
            values = np.exp(draw_log_uniform(rng, 1.5, min(position_count / 3 + 1, 25)) * x)
        case "dose":
            values = special.expit(
                (x - rng.uniform(0.15, 0.85)) * draw_log_uniform(rng, 5, min(position_count, 80))
            )
        case "root":
            values = (x + draw_log_uniform(rng, 1, 8) / min(position_count, 200)) ** rng.uniform(
                -0.5, 0.6
            )
        case "season":
            phase = 2 * np.pi * x * position_count / draw_log_uniform(rng, 8, 60) + rng.uniform(
                0, 7
            )
            harmonic = 0.4 * rng.random() ** 3 * np.cos(2 * phase)
            values = np.sin(phase) + harmonic + rng.normal() * signals.draw_signal(rng, "trend", x)
        case "drift":
            walk = lfilter([1], [1, -0.999], rng.normal(size=4096))
            walk = ndimage.gaussian_filter(
                walk, 4096 * draw_log_uniform(rng, 4 / max(position_count, 32), 0.13)
            )
            values = np.interp(x, np.linspace(0, 1, 4096), walk)
        case "bells":
            peak_count = rng.integers(1, 3 + min(position_count // 50, 8))
            widths = np.maximum(0.1 / 25 ** rng.random(peak_count), 2 / position_count)
            profile = stats.t(rng.choice([2, 100, 100])).pdf
            offsets = (x[:, None] - rng.choice(x, peak_count)) / widths
            values = profile(offsets) @ (0.3 + rng.random(peak_count))
        case "beats":
            period = draw_log_uniform(rng, 25, 150)
            offsets = (
                position_count * x + rng.uniform(0, min(position_count, period) / 2)
            ) % period - min(position_count, period) / 2
            values = np.exp(-((offsets / draw_log_uniform(rng, 1.1, 4)) ** 2) / 2) + 0.1 * x
        case _:  # a section of the signal, shorter if there are few positions
            fraction = 1 if kind in ("wave", "trend") else min(1, (position_count / 1000) ** 0.6)
            values = np.zeros(1)
            while values.std() < 0.2:
                positions = np.r_[
                    fraction * x + rng.uniform(0, 1 - fraction), np.linspace(0, 1, 200)
                ]
                values = signals.draw_signal(rng, kind, positions)[: len(x)] + 1e-3 * x
    return (values - values.mean()) / values.std()


def draw_series(rng: np.random.Generator, row_count: int, noise: str = "") -> Series:
    """Draw `row_count` rows. `noise` is a key of `NOISE_WEIGHTS`, or "" for a random one."""
    x = draw_positions(rng, row_count)
    shape = str(rng.choice(SHAPES))
    noise = noise or draw_key(rng, NOISE_WEIGHTS)
    truth = draw_shape(rng, shape, x) * draw_log_uniform(rng, 0.8, 120)
    errors = rng.standard_normal(row_count)
    match noise:
        case "student":
            errors = rng.standard_t(rng.choice([1, 1, 2, 3, 4]), row_count)
        case "spikes":
            is_outlier = rng.random(row_count) < draw_log_uniform(rng, 0.01, 0.15)
            is_outlier |= np.roll(is_outlier, 1) & (rng.random(row_count) < rng.choice([0, 0, 0.3]))
            signs = rng.choice([1, rng.choice([1, 1, -1])], row_count)
            errors += (
                is_outlier * signs * (5 + rng.exponential(draw_log_uniform(rng, 8, 60), row_count))
            )
        case "varying":
            errors *= rng.uniform(1.3, 2.5) ** np.sin(
                draw_log_uniform(rng, 2, 9) * x + 7 * rng.random()
            )
        case "serial" if row_count > 60:
            ar1_coefficient = rng.uniform(0.2, 0.9)
            errors = lfilter([np.sqrt(1 - ar1_coefficient**2)], [1, -ar1_coefficient], errors)
        case "rounded":
            step = rng.uniform(1, 4.5)
            errors = step * np.round((truth + errors) / step) - truth
        case "counts":
            truth = (truth - truth.min() + rng.uniform(0.05, 1) * truth.std()) * truth.std() / 4
            errors = rng.poisson(truth) - truth
        case "outcomes":
            truth = special.expit(truth / truth.std() * rng.uniform(0.3, 2) + rng.normal())
            errors = (rng.random(row_count) < truth) - truth
        case "skewed":
            errors = np.expm1(0.5 * errors) * 2
    return Series(x, truth + errors, truth, shape, noise)
