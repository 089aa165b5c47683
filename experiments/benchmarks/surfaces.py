"""The benchmark section on the accuracy of `smooth` with several predictors."""

import itertools
import warnings
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

import jaxlpa
from experiments.benchmarks.checks import Z_95
from experiments.benchmarks.peers import fit_gaussian_process
from experiments.benchmarks.timing import print_table
from experiments.data.surfaces import NOISES, SIGNALS, draw_surface


def benchmark_surfaces(_: Path | None) -> None:
    """Compare `smooth` with a Gaussian process and boosted trees, on seeds not used in tuning."""
    warnings.filterwarnings("ignore", module="sklearn")

    def measure_row(noise_index: int, noise: str) -> list[str]:
        ratios = []
        covered = []
        for replication, signal_index in itertools.product(range(2), range(len(SIGNALS))):
            # `draw_surface` derives the signal and the noise from the seed.
            seed = 2400 + 24 * replication + 6 * noise_index + signal_index
            x, y, at, truth = draw_surface(seed, rows=250)
            fit = jaxlpa.smooth(x, y, at)
            trees = HistGradientBoostingRegressor("absolute_error")
            values = fit.value, fit_gaussian_process(x, y, at), trees.fit(x, y).predict(at)
            error, *peer_errors = (np.sqrt(np.mean((value - truth) ** 2)) for value in values)
            ratios.append(np.log(error / np.array(peer_errors)))
            covered.append(np.abs(fit.value - truth) < Z_95 * fit.stderr)
        return [
            noise,
            *(f"{value:.2f}" for value in np.exp(np.mean(ratios, 0))),
            f"{np.mean(covered):.0%}",
        ]

    header = ["Noise", "Gaussian process", "Boosted trees", "Covered"]
    print_table(
        "Our error over each peer's", header, (measure_row(*pair) for pair in enumerate(NOISES))
    )
