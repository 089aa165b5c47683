"""Derivatives, confidence bands, quantiles, causal and periodic fits, and result formatting."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from references import rms
from scipy import optimize, stats

from jaxlpa import Quantile, Squared, local_fit, plot, regress, smooth

X = np.linspace(0, 1, 200)
slow = pytest.mark.slow


def is_covered(interval, truth):
    """Return where `truth` lies within `interval`, a (low, high) pair."""
    return (interval[0] <= truth) & (truth <= interval[1])


def test_derivative_intervals_and_simultaneous_bands_cover_truth(rng):
    derivative_coverage = []
    band_coverage = []
    for frequency in rng.uniform(3, 25, 40):
        fit = smooth(X, np.sin(frequency * X) + 0.2 * rng.standard_t(3, 200))
        derivative_coverage.append(
            is_covered(fit.interval(order=1), frequency * np.cos(frequency * X))
        )
        band_coverage.append(
            is_covered(fit.interval(simultaneous=True), np.sin(frequency * X)).all()
        )
    assert np.mean(derivative_coverage) > 0.9 and np.mean(band_coverage) >= 0.9
    assert np.all(np.diff(fit.interval(simultaneous=True), axis=0) < 2 * 3.92 * fit.stderr[None])


@pytest.mark.slow
@slow
def test_fixed_bandwidth_slope_stderr_matches_least_squares(rng):
    options = {"bandwidth": 0.5, "degree": 1, "kernel": "box", "contrast": Squared(), "scale": 1}
    low, high = smooth(X, rng.standard_normal(200), [0.5], **options).interval(order=1)
    window_x = X[np.abs(X - 0.5) <= 0.25]
    assert_allclose((high - low) / 3.92, 1 / window_x.std() / len(window_x) ** 0.5, rtol=0.2)


def minimize_pinball_loss(design, y, q):
    """Return the regression coefficients of the quantile `q`, by linear programming."""
    row_count, column_count = design.shape
    costs = np.r_[np.zeros(column_count), np.full(row_count, q), np.full(row_count, 1 - q)]
    bounds = [(None, None)] * column_count + [(0, None)] * (2 * row_count)
    return optimize.linprog(
        costs, A_eq=np.c_[design, np.eye(row_count), -np.eye(row_count)], b_eq=y, bounds=bounds
    ).x[:column_count]


@pytest.mark.parametrize("q", [0.1, 0.75])
def test_quantile_regression_matches_linear_program(rng, q):
    design = np.c_[np.ones(200), X, X**2]
    y = X + (1 + X) * rng.exponential(size=200)
    line = regress(design, y, contrast=Quantile(q))
    assert_allclose(line.coefficients, minimize_pinball_loss(design, y, q), atol=2e-3)


@slow
def test_local_quantile_fit_matches_linear_program(rng):
    y = rng.exponential(size=200)
    local = local_fit(X, y, [0.5], [1.0], contrast=Quantile(0.8), kernel="box")
    assert_allclose(
        local.coefficients[0, 0],
        minimize_pinball_loss(np.c_[X * 0 + 1, X - 0.5], y, 0.8),
        atol=2e-3,
    )


@pytest.mark.slow
@slow
@pytest.mark.parametrize("bandwidth", [None, 0.15])
@pytest.mark.parametrize("q", [0.1, 0.9])
def test_quantile_curve_has_expected_probability_below_it(rng, q, bandwidth):
    x = np.linspace(0, 1, 2000)
    distribution = stats.gamma(2)
    y = np.sin(6 * x) + (0.1 + 0.4 * x) * distribution.rvs(2000, random_state=rng)
    fit = smooth(x, y, contrast=Quantile(q), bandwidth=bandwidth)
    probabilities = distribution.cdf((fit.value - np.sin(6 * x)) / (0.1 + 0.4 * x))
    assert_allclose(probabilities.reshape(2, -1).mean(axis=1), q, atol=0.03)
    assert fit.outliers.mean() < 0.06


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 199), st.sampled_from([1e-9, 3, 1e30, np.nan]), st.booleans())
def test_causal_fit_is_independent_of_later_rows(split_index, factor, truncate):
    rng = np.random.default_rng(split_index)
    x = np.sort(rng.random(200))
    y = 1000 + rng.standard_t(2, 200).cumsum()
    is_later = np.arange(200) >= split_index
    rows = slice(split_index + 1 if truncate else None)
    changed = smooth((x + is_later * 9)[rows], np.where(is_later, factor * y, y)[rows], causal=True)
    fit = smooth(x, y, causal=True)
    for name in ("value", "stderr", "scale", "bandwidth", "outliers"):
        # The first row alone defines no unit, so only its value is compared.
        compared_rows = slice(name != "value", split_index)
        assert_allclose(
            getattr(changed, name)[compared_rows], getattr(fit, name)[compared_rows], rtol=1e-4
        )


@pytest.mark.parametrize("n", [200, pytest.param(20_000, marks=slow)])
def test_causal_fit_outperforms_trailing_means_and_medians(rng, n):
    t = np.arange(n)
    truth = 3 * np.sin(t / 25)
    y = pd.Series(truth + 0.4 * rng.standard_t(3, n))
    baselines = [y.ewm(span=k).mean() for k in range(1, 20)]
    baselines += [y.rolling(k, min_periods=1).median() for k in range(1, 20)]
    assert rms(smooth(y, causal=True).value - truth) < min(rms(a - truth) for a in baselines)


def test_causal_fit_is_nan_before_first_row_and_accepts_fixed_bandwidth():
    fit = smooth(X, 2 * X, [-1, 0.5, 1.001], causal=True, bandwidth=0.08, degree=1)
    assert_allclose(fit.value, [np.nan, 1, 2.002], atol=1e-3)
    assert_allclose(fit.bandwidth[1:], 0.08, rtol=0.2)
    with pytest.raises(ValueError, match="causal=True is incompatible with period"):
        smooth(X, X, causal=True, period=1)


def test_periodic_fit_is_continuous_at_period_boundary(rng):
    hours = rng.uniform(0, 240, 120)
    y = np.sin(np.pi * hours / 12) + 0.2 * rng.standard_normal(120)
    at = np.r_[np.linspace(0, 24, 49), -1e-3, 1e-3]
    fit = smooth(hours, y, at, period=24)
    assert rms(fit.value - np.sin(np.pi * at / 12)) < 0.08 and fit.outliers.shape == (120,)
    assert np.ptp(fit.value[[0, 48, 49, 50]]) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(("n", "max_error"), [(200, 8), pytest.param(2000, 3, marks=slow)])
def test_angular_responses_are_tracked_across_wraparound(rng, n, max_error):
    truth = np.linspace(0, 720, n)
    y = (truth + 15 * rng.standard_normal(n) + 170 * (np.arange(n) == 50)) % 360
    fit = smooth(np.linspace(0, 1, n), y, y_period=360)
    assert rms((fit.value - truth + 180) % 360 - 180) < max_error
    assert_allclose([np.median(fit.scale), np.median(fit.derivative(1))], [15, 720], rtol=0.25)
    assert fit.outliers[50] and fit.outliers.mean() < 0.02


@slow
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"period": 0.5}, {"y_period": 7}, {"contrast": Quantile(0.8)}]
)
def test_options_work_under_jit_vmap_and_grad(rng, options):
    x = X[::2]
    y_batch = np.float32(3 + np.sin(4 * np.pi * x) + 0.2 * rng.standard_normal((2, 100)))

    def compute_mean_and_upper_band(y):
        fit = smooth(x, y, **options)
        return fit.value[50:].mean(), fit.interval(order=0, simultaneous=True)[1]

    gradients, bands = jax.jit(jax.vmap(jax.grad(compute_mean_and_upper_band, has_aux=True)))(
        y_batch
    )
    assert_allclose(bands[1, 9:], compute_mean_and_upper_band(y_batch[1])[1][9:], atol=0.02)
    # The fit is shift equivariant, so each gradient sums to 1.
    assert_allclose(gradients.sum(axis=1), 1, atol=0.05)


def test_pandas_series_keeps_its_index(rng):
    series = pd.Series(rng.standard_normal(200), pd.date_range("2024-01-01", periods=200))
    fit = smooth(series)
    frame = fit.to_frame()
    assert frame.index.equals(series.index) and f"{fit.value[0]:.3f}"[:-1] in repr(fit)
    assert_array_equal(frame["value"], smooth(series.index, series.values).value)
    assert_array_equal(frame["high"], fit.interval()[1])
    weekly = smooth(series, bandwidth="7D", causal=True)
    assert 6 < np.median(weekly.bandwidth / np.timedelta64(1, "D")) < 9
    with pytest.raises(TypeError, match="such as '7D'"):
        smooth(series, bandwidth="7")


def test_regression_result_has_summary_intervals_and_predictions(rng):
    table = pd.DataFrame({"one": 1.0, "dose": X, "noise": rng.standard_normal(200)})
    line = regress(table, 2 * X + rng.standard_normal(200))
    half_width = stats.t(197).ppf(0.95) * line.stderr
    assert_allclose(
        line.interval(0.9), [line.coefficients - half_width, line.coefficients + half_width]
    )
    assert_allclose(jax.jit(lambda line: line.interval(0.9))(line), line.interval(0.9), atol=1e-4)
    assert_allclose(line.predict(table[["noise", "dose", "one"]]), table.values @ line.coefficients)
    name, *_, p_value = repr(line).splitlines()[3].split()
    expected = 2 * stats.t(197).sf(abs(line.coefficients[2] / line.stderr[2]))
    assert name == "noise" and float(p_value) == pytest.approx(expected, rel=0.05)


def test_plot_marks_points_outside_axis_limits(rng):
    y = rng.standard_normal(200) + 1e3 * (np.arange(200) == 7)
    top_axes = plot.smoothing(X, y, smooth(X, y), simultaneous=True).axes[0]
    (arrows,) = (line for line in top_axes.lines if line.get_marker() == "^")
    assert arrows.get_xdata().tolist() == [X[7]]


@pytest.mark.slow
def test_cli_writes_derivative_and_band_columns(run_cli, rng):
    y = np.sin(6 * X) + 0.1 * rng.standard_normal(200)
    pd.DataFrame({"t": X, "y": y}).to_csv("in.csv", index=False)
    assert run_cli("smooth in.csv --causal --slope --band simultaneous --out out.csv")[0] == 0
    output = pd.read_csv(Path("out.csv"))
    fit = smooth(X, y, causal=True)
    assert_allclose(output["y_slope"], fit.derivative(1), rtol=1e-3, atol=1e-3)
    assert_allclose(output["y_high"], fit.interval(simultaneous=True)[1], atol=1e-3)
