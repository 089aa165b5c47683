"""Sweeps, user-defined functions, optional measures and tables."""

import shutil
from pathlib import Path

import filelock
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_study import CONSTANT_SIGNAL_CONFIG, estimate_mean, estimate_mean_on_host, run_study

import jaxlpa
from jaxlpa import study
from jaxlpa.study._config import read_config

SWEEP = {"name": "local_fit", "bandwidth": 2.0, "degree": 0}
SWEEP["contrast"] = {"name": "huber", "c": {"sweep": [0.5, 1, 4]}}


def test_sweep_matches_single_runs_without_recompiling(tmp_path, compilations):
    config = CONSTANT_SIGNAL_CONFIG | {"replications": 6, "measures": {"grid": 1}}
    unswept = run_study(
        config | {"estimators": SWEEP | {"contrast": jaxlpa.Huber(4.0)}}, tmp_path / "a"
    )
    compilations.clear()
    swept = run_study(config | {"estimators": {"huber": SWEEP}}, tmp_path / "b")
    assert not [event for event in compilations if "backend_compile" in event]
    assert_array_equal(swept.c.unique(), [0.5, 1, 4])
    assert_allclose(swept.value[swept.c == 4], unswept.value)
    assert swept.value[swept.measure == "bias"].nunique() == 3
    resumed = run_study(tmp_path / "b" / "resolved.toml", tmp_path / "b")
    pd.testing.assert_frame_equal(resumed, swept)


def test_paired_metrics_match_stored_replications(tmp_path):
    estimators = {
        "mean": estimate_mean_on_host,
        "median": lambda x, y, at: 0 * at + float(np.median(y)),
    }
    measures = {"grid": 1, "powers": 2, "against": "mean", "largest": True}
    measures["own"] = {"above": lambda estimate, truth: estimate[0] > truth[0]}
    config = CONSTANT_SIGNAL_CONFIG | {
        "replications": 400,
        "estimators": estimators,
        "measures": measures,
    }
    rows = run_study(config, tmp_path).query("estimator == 'median'").set_index("measure")
    mean_errors, median_errors = (
        pd.read_csv(next(tmp_path.glob(f"replications/*_{label}_*")))["integrated bias"]
        for label in estimators
    )
    differences = median_errors**2 - mean_errors**2
    ratio = (mean_errors**2).mean() / (median_errors**2).mean()
    ratio_stderr = (mean_errors**2 - ratio * median_errors**2).sem() / (median_errors**2).mean()
    for name, expected in (
        ("risk difference", [differences.mean(), differences.sem()]),
        ("efficiency", [ratio, ratio_stderr]),
    ):
        assert_allclose(rows.loc[name, ["value", "stderr"]].astype(float), expected, rtol=1e-3)
    assert_allclose(
        rows.value[["largest error", "above"]],
        [abs(median_errors).mean(), np.mean(median_errors > 0)],
    )


@pytest.mark.slow
def test_derivative_and_outlier_metrics_under_leverage_design(tmp_path):
    config = {"signals": {"name": "linear", "slopes": 2}, "sizes": 200, "designs": "leverage"}
    config["estimators"] = {"mm": "regress", "plain": {"name": "regress", "contrast": "squared"}}
    config["measures"] = {"points": [0], "grid": 0, "slopes": [1], "outliers": True}
    config["noises"] = {"name": "normal", "scale": 0.2}
    rows = run_study(config, tmp_path).groupby(["estimator", "measure"]).value.first()
    assert abs(rows["mm", "slope 1 bias"]) < 0.02 and rows["plain", "slope 1 bias"] < -1.5
    assert rows["mm", "slope 1 coverage"] > 0.88 and rows["mm", "outliers found"] > 0.99
    assert rows["mm", "false alarms"] < 0.01


@pytest.mark.slow
def test_study_bias_matches_direct_calls_of_smooth(tmp_path):
    config = {"signals": "sine", "sizes": 100, "replications": 2, "measures": {"points": [0.3]}}
    rows = run_study(config | {"estimators": {"name": "smooth", "bandwidth": 0.3}}, tmp_path)
    fits = [jaxlpa.smooth(*study.draw(config, k)[:2], [0.3], bandwidth=0.3) for k in range(2)]
    assert_allclose(
        rows.value[0], np.mean([fit.value for fit in fits]) - np.sin(0.6 * np.pi), atol=5e-3
    )


def test_draw_supports_user_defined_designs_and_noises_and_ar1_noise():
    positions = np.linspace(0, 1, 25) ** 2
    config = {"signals": {"name": "linear", "intercept": 3}, "sizes": 25, "designs": positions}
    poisson_noise = {"noises": [lambda key, x, signal: jax.random.poisson(key, signal)]}
    x, y, _ = study.draw(config | poisson_noise, 0)
    assert_allclose(x, positions, atol=1e-7)
    assert_array_equal(y, y.round())
    random_design = {"designs": [lambda key, n: jax.random.normal(key, (n,))], "sizes": 5000}
    x, y, truth = study.draw(
        config | random_design | {"noises": {"name": "ar1", "correlation": 0.7}}, 0
    )
    noise = pd.Series((y - truth)[np.argsort(x)])
    assert_allclose([x.std(), noise.std(), noise.autocorr()], [1, 1, 0.7], atol=0.06)


@pytest.mark.parametrize(
    "overrides",
    [
        {"noises": [lambda key, x: np.random.default_rng().normal(size=len(x))]},
        {"designs": [lambda key, n: np.random.default_rng().random(n)]},
    ],
)
def test_sampler_that_ignores_its_key_is_rejected(overrides, tmp_path):
    with pytest.raises(ValueError, match="ignores its key"):
        run_study(CONSTANT_SIGNAL_CONFIG | {"estimators": [estimate_mean]} | overrides, tmp_path)


def test_markdown_and_latex_tables_escape_labels(tmp_path):
    run_study(
        CONSTANT_SIGNAL_CONFIG
        | {"replications": 3, "estimators": {"a_b|50% & $x$": estimate_mean_on_host}},
        tmp_path,
    )
    assert r"| n | a\_b\|50% \& \$x\$ |" in (tmp_path / "table.md").read_text()
    assert r"n & a\_b\textbar{}50\% \& \$x\$ \\" in (tmp_path / "table.tex").read_text()


def test_locked_directory_is_rejected(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="another study"):
        run_study(CONSTANT_SIGNAL_CONFIG | {"estimators": [estimate_mean_on_host]}, tmp_path)


@pytest.mark.slow
def test_results_of_changed_estimator_are_reported_but_not_extended(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "study_1_smooth"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    rows = run_study(tmp_path / "resolved.toml", tmp_path)
    assert_allclose(rows.value, pd.read_csv(stored / "results.csv").value)
    with pytest.raises(ValueError, match="has changed"):
        run_study(
            read_config(tmp_path / "resolved.toml").to_table() | {"replications": 5}, tmp_path
        )
