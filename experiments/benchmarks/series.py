"""The benchmark sections on the accuracy of `smooth` on series."""

import itertools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats
from statsmodels.nonparametric.smoothers_lowess import lowess

import jaxlpa
from experiments.benchmarks import peers
from experiments.benchmarks.checks import Z_95
from experiments.benchmarks.timing import print_table
from experiments.data.leaves import draw_log_uniform
from experiments.data.series import NOISE_WEIGHTS, draw_series
from jaxlpa.study._signals import CURVES

CLASSIC_SIGNALS = {name: lambda x, f=f: np.array(f(x), float) for name, f in CURVES.items()}
CLASSIC_NOISES = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "t3": lambda rng, n: rng.standard_t(3, n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
}
OTHER_SIGNALS = {
    "cusps": lambda x: np.abs(np.sin(7 * x)) ** 0.5,
    "zigzag": lambda x: np.abs(5 * x % 1 - 0.5),
    "narrow peaks": lambda x: np.maximum(1 - np.abs(7 * x % 1 - 0.5) / 0.05, 0) + x,
    "ringing": lambda x: (x > 0.2) * np.exp(-6 * x) * np.sin(70 * (x - 0.2)),
    "logistic": lambda x: special.expit(12 * (x - 0.4)),
    "straight": lambda x: x,
}
# Each draws the positions and the noise.
SETTINGS = {
    "Laplace": lambda rng, n: (np.linspace(0, 1, n), rng.laplace(size=n)),
    "uneven design": lambda rng, n: (np.sort(rng.beta(0.5, 1.5, n)), rng.standard_t(4, n)),
    "varying scale": lambda rng, n: (
        x := np.sort(rng.random(n)),
        (0.2 + 2 * x) * rng.normal(size=n),
    ),
    "one-sided": lambda rng, n: (
        np.sort(rng.random(n)),
        rng.normal(size=n) + (rng.random(n) < 0.1) * rng.uniform(4, 30, n),
    ),
    "100 points": lambda rng, _: (np.sort(rng.random(100)), rng.standard_t(3, 100)),
}


def benchmark_test_signals(_: Path | None) -> None:
    """Print the error of `smooth` on the classic test signals, and its ratio to lowess on others.

    None of these signals is used in tuning.
    """

    def measure_classic_row(noise: str) -> list[str]:
        errors = np.zeros((len(CLASSIC_SIGNALS), 10))
        covered = []
        for (index, name), seed in itertools.product(enumerate(CLASSIC_SIGNALS), range(10)):
            rng = np.random.default_rng(seed)
            x = np.sort(rng.uniform(size=2048))
            truth = CLASSIC_SIGNALS[name](x)
            truth *= 7 * np.sqrt(2) if name == "sine" else 7 / truth.std()
            fit = jaxlpa.smooth(x, truth + CLASSIC_NOISES[noise](rng, 2048))
            errors[index, seed] = np.abs(fit.value - truth).mean()
            if name == "sine":
                low, high = fit.interval(0.95)
                covered.append(np.mean((low < truth) & (truth < high)))
        cells = (f"{error:.3f}" for error in (*errors.mean(1), stats.gmean(errors.mean(1))))
        return [noise, *cells, f"{np.mean(covered):.1%}"]

    header = ["Noise", *CLASSIC_SIGNALS, "Geometric mean", "Coverage of the sine"]
    print_table(
        "Mean absolute error of `smooth`, n = 2048, ten seeds",
        header,
        map(measure_classic_row, CLASSIC_NOISES),
    )

    def compute_error_ratio(name: str, setting: str) -> float:
        errors = []
        lowess_errors = []
        for seed in range(20):
            x, noise = SETTINGS[setting](np.random.default_rng(seed), 1000)
            truth = 5 * stats.zscore(OTHER_SIGNALS[name](x))
            spans = np.geomspace(6 / len(x), 1, 14)
            fits = [
                lowess(truth + noise, x, span, delta=span / 20, return_sorted=False)
                for span in spans
            ]
            lowess_errors.append(np.abs(np.array(fits) - truth).mean(1))
            errors.append(np.abs(jaxlpa.smooth(x, truth + noise).value - truth).mean())
        return np.mean(errors) / np.nanmin(np.mean(lowess_errors, axis=0))

    ratios = np.array(
        [[compute_error_ratio(name, setting) for name in OTHER_SIGNALS] for setting in SETTINGS]
    )
    rows = (
        [name, *(f"{ratio:.2f}" for ratio in row)]
        for name, row in zip(SETTINGS, ratios, strict=True)
    )
    title = "Error over that of lowess with the best span, n = 1000, 20 seeds"
    print_table(f"{title} (mean {ratios.mean():.2f})", ["Setting", *OTHER_SIGNALS], rows)


def benchmark_random_series(data_directory: Path | None) -> None:
    """Compare `smooth` with R's automatic smoothers on random series. This needs R with mgcv.

    The series come from the generator used in tuning, with other seeds. Tables in
    `data_directory`/tables are cross-validated too.
    """
    rng = np.random.default_rng(2**20)
    cases = [
        draw_series(rng, int(draw_log_uniform(rng, 20, 2000)), noise)
        for noise in [*NOISE_WEIGHTS] * 40
    ]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fits = [jaxlpa.smooth(case.x, case.y) for case in cases]
    values = {"ours": [fit.value for fit in fits]} | peers.fit_r_smoothers(
        [(case.x, case.y) for case in cases]
    )
    truths = [case.truth for case in cases]
    log_errors, *peer_log_errors = (
        np.log(
            [np.mean((value - truth) ** 2) for value, truth in zip(estimates, truths, strict=True)]
        )
        / 2
        for estimates in values.values()
    )
    pairs = zip(fits, truths, strict=True)
    covered = np.array(
        [np.mean(np.abs(fit.value - truth) < Z_95 * fit.stderr) for fit, truth in pairs]
    )

    def format_row(noise: str) -> list[str]:
        has_noise = np.array([case.noise == noise for case in cases])
        ratios = (
            np.exp(np.nanmean((log_errors - peer_errors)[has_noise]))
            for peer_errors in peer_log_errors
        )
        return [noise, *(f"{ratio:.2f}" for ratio in ratios), f"{covered[has_noise].mean():.0%}"]

    print_table(
        "Our error over the peer's",
        ["Noise", *peers.R_SMOOTHERS, "Covered"],
        map(format_row, NOISE_WEIGHTS),
    )
    if data_directory is not None and (data_directory / "tables").exists():
        print_table(
            "Cross-validated error",
            ["Table", "Ours", "Best peer"],
            _cross_validate_tables(data_directory / "tables"),
        )


def _cross_validate_tables(directory: Path) -> Iterator[list[str]]:
    """Yield the cross-validated RMS error of `smooth` and of the best peer for each table.

    Each CSV file in `directory` has a predictor, `y` and `fold`; `peers.json` has the peers'
    errors.
    """
    for name, peer_errors in json.loads((directory / "peers.json").read_text())["smooth"].items():
        data = pd.read_csv(directory / f"{name}.csv")
        y = data.pop("y").to_numpy()
        folds = data.pop("fold").to_numpy()
        if data.shape[1] == 1:
            x = data.to_numpy()
            test_masks = (folds == fold for fold in set(folds))
            residuals = [
                jaxlpa.smooth(x[~is_test], y[~is_test], at=x[is_test]).value - y[is_test]
                for is_test in test_masks
            ]
            error = np.sqrt(np.mean(np.concatenate(residuals) ** 2))
            yield [name, f"{error:.4g}", f"{min(peer_errors.values()):.4g}"]
