import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import stats

import jaxlpa
from jaxlpa import study
from jaxlpa.study._config import read_config

CONFIG_TEXT = """
replications = 40
sizes = [50, 200]
signals = ["sine"]
noises = ["cauchy"]
measures = { points = [0.5], grid = 8, thresholds = [0.3] }
estimators.fit = { name = "local_fit", bandwidth = 0.4 }
"""
CONSTANT_SIGNAL_CONFIG = {"signals": {"name": "linear", "slopes": 0}, "sizes": 25}


def estimate_mean(x, y, at):
    """Return the sample mean and its standard error under unit noise. JAX can trace it."""
    return 0 * at + y.mean(), 0 * at + 1 / np.sqrt(len(y))


def estimate_mean_on_host(x, y, at):
    """Return the same for n = 25, in code that runs only on the host."""
    return np.full(len(at), float(np.mean(y))), np.full(len(at), 0.2)


def run_study(config, output_directory, **options):
    """Run a study without a progress bar or plots, and return its results as a DataFrame."""
    return pd.DataFrame(study.run(config, output_directory, progress=False, plots=False, **options))


def test_metrics_of_sample_mean_match_theory(tmp_path):
    measures = {"points": [0.5], "grid": 0, "thresholds": [0.2], "level": 0.9}
    config = CONSTANT_SIGNAL_CONFIG | {
        "replications": 5000,
        "estimators": [estimate_mean],
        "measures": measures,
    }
    rows = run_study(config, tmp_path)
    assert list(rows.measure) == ["bias", "risk", "risk", "coverage", "length", "tail"]
    expected = [0, 0.2 * np.sqrt(2 / np.pi), 0.04, 0.9, 0.4 * 1.64485, 2 * stats.norm.sf(1)]
    assert np.all(np.abs(rows.value - expected) < 3 * rows.stderr + 1e-5)
    assert_allclose(rows.stderr[[0, 3]], np.array([0.2, 0.3]) / np.sqrt(5000), rtol=0.05)


def test_estimators_get_identical_data_that_draw_reproduces(tmp_path):
    config = CONSTANT_SIGNAL_CONFIG | {
        "replications": 30,
        "estimators": [estimate_mean, estimate_mean_on_host],
    }
    rows = run_study(config, tmp_path / "a").groupby("estimator").value
    assert_allclose(
        rows.get_group("estimate_mean"), rows.get_group("estimate_mean_on_host"), rtol=1e-4
    )
    stored = pd.read_csv(next((tmp_path / "a" / "replications").glob("*_estimate-mean_*")))
    # Other sizes, labels and spellings in the config do not change these data.
    equivalent_config = {"signals": {"flat": {"name": "linear", "slopes": 0.0}}, "sizes": [10, 25]}
    assert_allclose(
        stored["integrated bias"][17], study.draw(equivalent_config, 17, n=25).y.mean(), atol=1e-6
    )
    assert not np.allclose(study.draw(config | {"seed": 1}, 17).y, study.draw(config, 17).y)


def test_failed_fits_are_counted(tmp_path):
    def raise_if_positive(x, y, at):
        if y[0] > 0:
            raise ArithmeticError("too high")
        return 0 * at

    config = CONSTANT_SIGNAL_CONFIG | {"replications": 12, "estimators": [raise_if_positive]}
    with pytest.warns(UserWarning, match="too high|fits failed"):
        rows = run_study(config, tmp_path)
    assert set(rows.failed) == {sum(study.draw(config, k).y[0] > 0 for k in range(12))} != {0}


@pytest.mark.parametrize(
    ("noise", "expected_cdf"),
    [
        ({"name": "student", "freedom": 2.5, "scale": 2}, stats.t(2.5, scale=2).cdf),
        ("laplace", stats.laplace.cdf),
        ("contaminated", lambda e: 0.9 * stats.norm.cdf(e) + 0.1 * stats.norm.cdf(e / 10)),
        ("one_sided", lambda e: 0.9 * stats.norm.cdf(e) + 0.1 * stats.exponnorm(10).cdf(e)),
    ],
)
def test_noises_and_designs_match_their_distributions(noise, expected_cdf):
    x, y, truth = study.draw(
        {"signals": "doppler", "sizes": 20_000, "noises": noise, "designs": "uneven"}, 0
    )
    assert stats.kstest(y - truth, expected_cdf).pvalue > 0.001
    assert stats.kstest(x, lambda x: (1 - 10.0**-x) / 0.9).pvalue > 0.001


def test_draw_uses_user_defined_signal_and_noise():
    config = {
        "signals": {"bowl": {"name": lambda x: np.hypot(*np.asarray(x).T), "dimension": 2}},
        "noises": [lambda key, x: jax.random.rademacher(key, x.shape[:1])],
        "designs": "grid",
        "sizes": 16,
    }
    x, y, _ = study.draw(config, 0)
    assert_array_equal(np.unique(x), [0.125, 0.375, 0.625, 0.875])
    assert_allclose(np.abs(y - np.hypot(*x.T)), 1, atol=1e-6)


def test_resume_extends_study_and_repairs_truncated_line(tmp_path):
    small_config = CONSTANT_SIGNAL_CONFIG | {"replications": 10, "estimators": [estimate_mean]}
    large_config = small_config | {
        "replications": 33,
        "estimators": [estimate_mean_on_host, estimate_mean],
    }
    initial = run_study(small_config, tmp_path / "a")
    path = next((tmp_path / "a" / "replications").glob("*.csv"))
    path.write_bytes(path.read_bytes()[:-9])
    resumed = run_study(large_config, tmp_path / "a")
    fresh = run_study(large_config, tmp_path / "b", batch_size=3)
    pd.testing.assert_frame_equal(resumed, fresh, rtol=1e-5)
    assert list(pd.read_csv(tmp_path / "a" / "timings.csv").replications) == [10, 33, 24]
    pd.testing.assert_frame_equal(run_study(small_config, tmp_path / "a"), initial, rtol=1e-5)
    assert len(pd.read_csv(path)) == 33


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"seed": 1}, "seed"),
        ({"measures": {"level": 0.5}}, "measures"),
        ({"noises": {"normal": "cauchy"}}, "noises.normal"),
        ({"estimators": {"estimate_mean": lambda x, y, at: 0 * at + jnp.median(y)}}, "has changed"),
    ],
)
def test_conflicting_config_is_rejected_and_directory_is_unchanged(
    change, expected_message, tmp_path
):
    config = CONSTANT_SIGNAL_CONFIG | {"replications": 4, "estimators": [estimate_mean]}
    run_study(config, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(ValueError, match=expected_message):
        run_study(config | change | {"replications": 8}, tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("replications", "replication", "replication is not a known key.*replications"),
        ("40", "0", "replications is 0"),
        ("40", "40\nformat_version = 2", "format_version"),
        ('"sine"', '"__import__(1)"', "signals.*give one of blocks"),
        ('"cauchy"', '{name = "student", df = 3}', "noises.*df.*freedom"),
        ('"cauchy"', '"cauchy", "cauchy"', "twice"),
        ("[0.5]", "[[0.5, 0.5]]", "points"),
        ("0.4", '0.4, contrast = "hubert"', "estimators.fit: contrast.*huber"),
        ("0.4", '0.4, signals = ["sin"]', "signals has 'sin'"),
        ('"local_fit"', '"smooth_grid"', "estimators.fit.*grid"),
        (
            '"local_fit", bandwidth = 0.4',
            '"smooth", bandwidth = "theoretical_lepski", degree = 1',
            "empty",
        ),
    ],
)
def test_invalid_config_is_rejected_before_writing_output(old, new, expected_message, tmp_path):
    (tmp_path / "c.toml").write_text(CONFIG_TEXT.replace(old, new))
    with pytest.raises(ValueError, match=expected_message):
        run_study(tmp_path / "c.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "configs").glob("*.toml")))
def test_example_configs_round_trip_through_to_table(path):
    resolved = read_config(path).to_table()
    assert read_config(resolved).to_table() == resolved


def test_cli_writes_tables_and_plots(run_cli):
    Path("c.toml").write_text(CONFIG_TEXT)
    assert run_cli("study c.toml --out out")[0] == 0
    results = pd.read_csv("out/results.csv").query(
        "measure == 'risk' & parameter == 2 & at == '0.5'"
    )
    errors = []
    for k in range(40):
        x, y, _ = study.draw("out/resolved.toml", k, n=50)
        errors.append(jaxlpa.local_fit(x, y, [0.5], [0.4]).value.item())
    assert_allclose(results.value.iloc[0], np.mean(np.square(errors)), rtol=1e-3)
    slope = pd.read_csv("out/slopes.csv").query("parameter == 2 & at == '0.5'").slope.item()
    assert_allclose(
        slope, np.log(results.value.iloc[1] / results.value.iloc[0]) / np.log(16), atol=1e-3
    )
    assert Image.open("out/plots/risk_2_at_0.5.png").width > 300


def test_directory_of_format_version_1_is_resumed(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "study_1"
    for path in stored.rglob("*.*"):
        (tmp_path / path.relative_to(stored)).parent.mkdir(exist_ok=True)
        (tmp_path / path.relative_to(stored)).write_bytes(path.read_bytes())
    rows = run_study(tmp_path / "resolved.toml", tmp_path)
    assert_allclose(rows.value, pd.read_csv(stored / "results.csv").value)
    assert not (tmp_path / "timings.csv").exists()


@pytest.mark.slow
def test_smooth_accepts_poisson_scale(tmp_path):
    estimator = {"name": "smooth", "bandwidth": 0.5, "degree": 0, "scale": "poisson"}
    config = {
        "signals": {"flat": lambda x: 0 * x + 20},
        "noises": {"counts": lambda key, x: jax.random.poisson(key, 20, x.shape) - 20.0},
    }
    rows = run_study(config | {"estimators": estimator, "sizes": 200, "replications": 4}, tmp_path)
    assert rows.groupby("measure").value.first().risk < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "signal", "design"),
    [
        ({"name": "smooth", "bandwidth": 0.2, "degree": 1}, "sine", "uneven"),
        ({"name": "smooth_grid", "bandwidth": 0.3, "degree": 1}, "franke", "grid"),
        ({"name": "denoise"}, "franke", "grid"),
        ({"name": "arli"}, "linear", "uniform"),
    ],
)
def test_built_in_estimator_recovers_signal(estimator, signal, design, tmp_path):
    config = {"signals": signal, "designs": design, "estimators": estimator, "sizes": 1024}
    rows = run_study(
        config | {"noises": {"name": "cauchy", "scale": 0.1}, "replications": 4}, tmp_path
    )
    values = rows.groupby("measure").value.first()
    assert values.risk < 0.07 and values.coverage > 0.4


@pytest.mark.slow
def test_results_are_independent_of_devices_processes_batches_and_interruption(tmp_path):
    (tmp_path / "c.toml").write_text(CONFIG_TEXT.replace("40", "3000").replace("[50, 200]", "[60]"))

    def start_study(out, *options, **environment):
        arguments = [sys.executable, "-m", "jaxlpa", "study", "c.toml", "--out", out, *options]
        environment |= {
            "JAXLPA_CACHE_DIR": str(tmp_path / "cache"),
            "JAX_PLATFORMS": "cpu",
        }
        return subprocess.Popen(arguments, cwd=tmp_path, env=os.environ | environment)

    def wait_for_success(*processes):
        try:
            assert [process.wait(240) for process in processes] == [0] * len(processes)
        finally:
            for process in processes:
                process.kill()

    wait_for_success(
        start_study("one"),
        start_study("four", XLA_FLAGS="--xla_force_host_platform_device_count=4"),
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = ("--coordinator", address, "--processes", "2", "--batch-size", "7", "--process-id")
    wait_for_success(start_study("two", *options, "0"), start_study("two", *options, "1"))

    killed_process = start_study("killed", "--batch-size", "1")
    while killed_process.poll() is None and not list(tmp_path.glob("killed/replications/*.csv")):
        time.sleep(0.01)
    killed_process.kill()
    assert killed_process.wait() and not (tmp_path / "killed" / "results.csv").exists()
    wait_for_success(start_study("killed"))

    expected = pd.read_csv(tmp_path / "one" / "results.csv")
    for out in ("four", "two", "killed"):
        pd.testing.assert_frame_equal(
            pd.read_csv(tmp_path / out / "results.csv"), expected, rtol=1e-3
        )


@pytest.mark.slow
def test_csv_files_escape_formula_labels(tmp_path):
    config = CONSTANT_SIGNAL_CONFIG | {
        "sizes": [25, 50],
        "replications": 2,
        "estimators": {"=1+1": estimate_mean_on_host},
    }
    assert set(run_study(config, tmp_path).estimator) == {"=1+1"}
    for name in ("results", "slopes", "timings"):
        assert set(pd.read_csv(tmp_path / f"{name}.csv").estimator) == {"'=1+1"}
    assert pd.read_csv(tmp_path / "slopes.csv").slope.dtype == float
