"""Derive `SERIES_HYPERPARAMETERS`, the constants of the default smoother of a series.

    python -m experiments.training.tune_series [STEPS]

It minimizes the mean log error on the random series of data/series.py, starting from the current
constants, and then prints the sensitivity to each. It uses simultaneous perturbation (SPSA) with
large perturbations, because a gradient does not detect an observation changing from outlier to
signal.
"""

import sys
from collections.abc import Iterable

import jax
import numpy as np

from experiments.benchmarks.checks import Z_95
from experiments.benchmarks.timing import print_table
from experiments.data.leaves import draw_log_uniform
from experiments.data.series import Series, draw_series
from jaxlpa._data.normalization import ResponseUnits
from jaxlpa._estimators.series.hyperparameters import SERIES_HYPERPARAMETERS, SeriesHyperparameters
from jaxlpa._estimators.series.outlier_model import SeriesChunk
from jaxlpa._estimators.series.two_sided import TwoSidedEstimator
from jaxlpa._execution.jit import call_jitted
from jaxlpa._execution.threads import map_in_threads
from jaxlpa._geometry.points import CompensatedArray

# Of the logarithms. `stderr_factor` changes no estimate, and is calibrated last.
PERTURBATIONS = np.array(
    SeriesHyperparameters(*[0.4] * len(SERIES_HYPERPARAMETERS))._replace(
        inverse_temperature=0.12, min_scale_in_steps=0.15, stderr_factor=0
    )
)
BATCH_SIZE = 64
LEARNING_RATE = 0.12  # in units of `PERTURBATIONS`
MOMENTUM = 0.7
SECOND_MOMENT_WINDOW = 20  # in steps
COVERAGE = 0.95


def draw_series_batch(rng: np.random.Generator, count: int) -> list[Series]:
    """Draw `count` series with log-uniform lengths from 15 to 2048."""
    return [draw_series(rng, int(draw_log_uniform(rng, 15, 2048))) for _ in range(count)]


def compute_fit_errors(log_constants: np.ndarray, series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Smooth `series` with exp(`log_constants`), and return the errors and standard errors."""
    x = series.x
    row_count = len(series.x)
    pad_count = (256 if row_count <= 256 else 2048) - row_count
    median = np.median(series.y)
    positions = CompensatedArray.split(
        np.pad(row_count * x, (0, pad_count), "edge"), np.dtype(np.float32)
    )
    y, weights = (
        np.pad(np.float32(array), (0, pad_count))
        for array in (series.y - median, np.ones(row_count))
    )
    fit = TwoSidedEstimator(
        SeriesHyperparameters(*np.exp(log_constants, dtype="f4")),
        ResponseUnits(np.float32(median), np.float32(1)),
        np.abs(y).max(),
        None,
        np.float32(1),
        np.ones(5, bool),
        None,
        0,
    )
    curve = call_jitted(fit, SeriesChunk(positions, y, weights, None), is_batch=True)
    # Among rows with equal x, the middle one holds the fit.
    fitted_rows = (np.searchsorted(x, x) + np.searchsorted(x, x, "right") - 1) // 2
    return curve.taylor[0, fitted_rows] + median - series.truth, curve.stderr[0, fitted_rows]


def compute_loss(log_constants: np.ndarray, series: Series) -> float:
    """Return 0.8 log(RMS error) + 0.2 log(mean absolute error) of the fit to `series`."""
    errors, _ = compute_fit_errors(log_constants, series)
    return 0.4 * np.log(np.mean(errors**2)) + 0.2 * np.log(np.mean(np.abs(errors)))


def minimize_loss(
    rng: np.random.Generator, log_constants: np.ndarray, step_count: int
) -> np.ndarray:
    """Improve `log_constants` by `step_count` SPSA steps with momentum and RMS normalization."""
    momentum = second_moment = 0.0

    def estimate_gradient(item: tuple[Series, np.ndarray]) -> np.ndarray:
        series, signs = item
        return signs * (
            compute_loss(log_constants + signs * PERTURBATIONS, series)
            - compute_loss(log_constants - signs * PERTURBATIONS, series)
        )

    for step in range(step_count):
        items = zip(
            draw_series_batch(rng, BATCH_SIZE),
            rng.choice([-1, 1], (BATCH_SIZE, len(log_constants))),
            strict=True,
        )
        gradient = np.mean(list(map_in_threads(estimate_gradient, items)), axis=0)
        second_moment += (np.mean(gradient**2) - second_moment) / min(
            step + 1, SECOND_MOMENT_WINDOW
        )
        momentum = MOMENTUM * momentum + (1 - MOMENTUM) * gradient
        log_constants = log_constants - LEARNING_RATE * (
            1 - step / step_count
        ) * PERTURBATIONS * momentum / np.sqrt(second_moment)
    return log_constants


def calibrate_interval(log_constants: np.ndarray, cases: list[Series]) -> np.ndarray:
    """Rescale the factor in `log_constants` so that the mean coverage of `cases` is `COVERAGE`."""
    results = map_in_threads(lambda case: compute_fit_errors(log_constants, case), cases)
    ratios = [np.abs(errors) / stderr for errors, stderr in results]
    weights = np.concatenate([np.full(len(ratio), 1 / len(ratio)) for ratio in ratios])
    error_quantile = np.quantile(
        np.concatenate(ratios), COVERAGE, weights=weights, method="inverted_cdf"
    )
    return log_constants + np.log(error_quantile / Z_95) * (PERTURBATIONS == 0)


def compute_sensitivity_rows(log_constants: np.ndarray, cases: list[Series]) -> Iterable[list[str]]:
    """Yield for each constant the error increase on `cases` at -4 and +4 times its perturbation."""

    def compute_losses(log_constants: np.ndarray) -> np.ndarray:
        return np.array(list(map_in_threads(lambda case: compute_loss(log_constants, case), cases)))

    baseline = compute_losses(log_constants)
    noises = np.array([case.noise for case in cases])
    for name, perturbation in zip(
        SeriesHyperparameters._fields, np.diag(PERTURBATIONS), strict=True
    ):
        if not perturbation.any():
            continue
        row = [name]
        for multiple in (-4, 4):
            increases = compute_losses(log_constants + multiple * perturbation) - baseline
            max_increase, worst_noise = max(
                (increases[noises == noise].mean(), noise) for noise in set(noises)
            )
            overall = np.expm1(increases.mean())
            row.append(f"{overall:+.1%}; {worst_noise} {np.expm1(max_increase):+.0%}")
        yield row


def main(step_count: int) -> None:
    """Tune for `step_count` steps, and print the constants and the sensitivity table."""
    rng = np.random.default_rng(0)
    log_constants = minimize_loss(rng, np.log(SERIES_HYPERPARAMETERS), step_count)
    cases = draw_series_batch(rng, 1000)
    log_constants = calibrate_interval(log_constants, cases)
    print(
        "SERIES_HYPERPARAMETERS =",
        jax.tree.map(
            lambda log: float(f"{np.exp(log):.3g}"), SeriesHyperparameters(*log_constants)
        ),
    )
    header = ["Constant", "Lower: all; the worst noise", "Higher"]
    print_table(
        "Sensitivity to each constant", header, compute_sensitivity_rows(log_constants, cases)
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 600)
