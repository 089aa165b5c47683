"""Run the studies that test the papers' claims, check their results, and plot the docs' figures.

    python -m experiments.benchmarks.claims WORK_DIRECTORY [FIGURE_DIRECTORY]

The studies in WORK_DIRECTORY are resumed, so a second run only checks.
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxlpa
from experiments.benchmarks.checks import Check, report_checks

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
FIGURE_NAMES = {
    "rates": "risk_2_at_0.5",
    "adaptation": "risk_2_at_0.5",
    "deviations": "tail_at_0.5",
    "arli": "risk_2_integrated",
}
# n / 2 times the risk, from a simulation independent of jaxlpa, and its replications for each n.
# The columns are the estimators of arli.toml.
ARLI_REPLICATIONS = {20: 10_000, 100: 4000, 1000: 1000}
ARLI_REFERENCE = {
    "normal": ["1.00 1.57 1.05 1.10 1.07", "0.99 1.58 1.05 1.08 1.04", "0.98 1.58 1.02 1.01 0.99"],
    "10% at sigma 3": [
        "1.78 1.81 1.36 1.54 1.42",
        "1.78 1.81 1.29 1.46 1.34",
        "1.84 1.85 1.32 1.39 1.34",
    ],
    "10% at sigma 10": [
        "10.73 1.96 1.69 2.12 1.62",
        "10.78 1.92 1.47 1.76 1.50",
        "10.91 1.92 1.46 1.70 1.49",
    ],
    "Laplace": ["1.99 1.66 1.57 1.73 1.63", "2.03 1.27 1.46 1.35 1.34", "1.88 1.03 1.31 0.99 1.16"],
    "Cauchy": ["nan 3.77 5.32 4.64 4.32", "nan 2.73 3.83 2.63 2.86", "nan 2.44 3.50 2.32 2.59"],
}


def check_rates(results: pd.DataFrame, study_directory: Path) -> Iterator[Check]:
    """Check that the log-log slope of the risk in n is within 0.05 of the theoretical rate.

    Least squares under Cauchy noise must not converge.
    """
    for row in pd.read_csv(study_directory / "slopes.csv").itertuples():
        description = f"{row.signal}, {row.noise}, {row.estimator}"
        rows = results.query(
            "signal == @row.signal & noise == @row.noise & estimator == @row.estimator"
        )
        bias, risk = (rows[rows.measure == name].value.to_numpy() for name in ("bias", "risk"))
        if (row.estimator, row.noise) == ("least squares", "cauchy"):
            yield f"{description}: minimum error at any n", np.sqrt(risk.min()), 5, np.inf
        else:
            yield f"{description}: slope", row.slope, row.theory - 0.05, row.theory + 0.05
            yield (
                f"{description}: minimum bias fraction",
                np.min(np.abs(bias) / np.sqrt(risk)),
                0.25,
                1,
            )


def check_adaptation(results: pd.DataFrame, _: Path) -> Iterator[Check]:
    """Check the error of Lepski's rule against that of the best fixed bandwidth.

    The ratio must be at most 2 log(n)^(beta / (2 beta + 1)), for a signal of smoothness beta.
    """
    risks = results.query("measure == 'risk'")
    for (signal, noise, n), rows in risks.groupby(["signal", "noise", "n"]):
        errors = np.sqrt(rows.set_index("estimator").value)
        beta = float(signal.split()[1])
        ratios = errors / errors.filter(like="h 0").min()
        max_ratio = 2 * np.log(n) ** (beta / (2 * beta + 1))
        yield f"{signal}, {noise}, n = {n}: calibrated over best", ratios.calibrated, 0, max_ratio
        yield f"{signal}, {noise}, n = {n}: theoretical over best", ratios.theoretical, 0, np.inf


def check_deviations(results: pd.DataFrame, _: Path) -> Iterator[Check]:
    """Check that the error has an exponential tail with Huber's loss, unlike least squares."""
    tail_rows = results.query("measure == 'tail'")
    tails = tail_rows.pivot(index="parameter", columns="estimator")["value"]
    well_sampled = tails[tails.Huber * results.replications.max() >= 20]
    # The decreases of the log probability shrink for a polynomial tail, not for an exponential one.
    decreases = -np.diff(np.log(well_sampled.Huber))
    yield (
        "Huber: last over first decrease of log probability",
        decreases[-1] / decreases[0],
        1,
        np.inf,
    )
    yield "Huber: probability at the last threshold", tails.Huber.iloc[-1], 0, 1e-3
    yield "least squares: the same", tails["least squares"].iloc[-1], 0.1, 1


def check_arli(results: pd.DataFrame, _: Path) -> Iterator[Check]:
    """Check that the risks in `results` are within 3.5 standard errors of `ARLI_REFERENCE`."""
    for noise, lines in ARLI_REFERENCE.items():
        for (n, reference_replications), line in zip(ARLI_REPLICATIONS.items(), lines, strict=True):
            rows = results[
                (results.measure == "risk") & (results.noise == noise) & (results.n == n)
            ]
            stderr = n / 2 * rows.stderr * np.sqrt(1 + rows.replications / reference_replications)
            z_scores = (n / 2 * rows.value - np.array(line.split(), float)) / stderr
            measured = " ".join(f"{value:.2f}" for value in n / 2 * rows.value)
            yield (
                f"{noise}, n = {n} ({measured}): largest gap in standard errors",
                z_scores.abs().max(),
                0,
                3.5,
            )


def plot_zones(path: Path) -> None:
    """Plot the density, psi and Fisher information of `LeastFavorable` in each zone to `path`."""
    figure = Figure((10, 3.2), layout="constrained")
    residuals = np.linspace(-6, 6, 601)
    density_axes, influence_axes, information_axes = figure.subplots(1, 3)
    ratios = np.linspace(1.8, 3.6, 91)
    contrasts = [jaxlpa.LeastFavorable(widths=(2, 2 * ratio)) for ratio in ratios]
    zones = np.array([contrast.zone for contrast in contrasts])
    fisher = np.array([contrast.fisher_information for contrast in contrasts])
    for zone, ratio in enumerate((2.0, 2.7, 3.4), start=1):
        contrast = jaxlpa.LeastFavorable(widths=(2, 2 * ratio))
        density_axes.plot(
            residuals, contrast.density(residuals), label=f"zone {zone}: ratio {ratio}"
        )
        influence_axes.plot(residuals, contrast.psi(residuals))
        information_axes.plot(ratios[zones == zone], fisher[zones == zone], linewidth=3)
    density_axes.set(title="Least favorable density", xlabel="residual", ylim=(0, 0.42))
    influence_axes.set(title="Its influence function, psi", xlabel="residual")
    information_axes.set(title="Its Fisher information", xlabel="outer width over inner width")
    density_axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main(work_directory: Path, figure_directory: Path | None = None) -> None:
    """Run and check the studies in `work_directory`, and copy their plots to `figure_directory`."""
    checks = []
    claims = {
        "rates": check_rates,
        "adaptation": check_adaptation,
        "deviations": check_deviations,
        "arli": check_arli,
    }
    for name, check_claim in claims.items():
        jaxlpa.study.run(CONFIG_DIRECTORY / f"{name}.toml", work_directory / name, progress=None)
        results = pd.read_csv(work_directory / name / "results.csv")
        checks += [
            (f"{name}, {description}", *rest)
            for description, *rest in check_claim(results, work_directory / name)
        ]
        # The narrowest fixed window is sometimes empty.
        failure_rate = (results.failed / results.replications).max()
        checks.append((f"{name}, fraction of failed fits", failure_rate, 0, 0.01))
        if figure_directory is not None:
            shutil.copy(
                work_directory / name / "plots" / f"{FIGURE_NAMES[name]}.png",
                figure_directory / f"{name}.png",
            )
    if figure_directory is not None:
        plot_zones(figure_directory / "zones.png")
    report_checks(checks)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
