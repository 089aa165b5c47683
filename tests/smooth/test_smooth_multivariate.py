"""The default `smooth` with several predictors."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import rms
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from jaxlpa import smooth

pytestmark = pytest.mark.slow


def evaluate_friedman(x):
    """Evaluate the Friedman #1 function, which depends on the first five columns of `x`."""
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:5] @ [10, 5]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dimension", [5, 10])
def test_smooth_approaches_gaussian_process_and_ignores_irrelevant_columns(rng, dimension):
    x, at = rng.random((2, 400, dimension))
    y = evaluate_friedman(x) + rng.standard_normal(400)
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(dimension)) + kernels.WhiteKernel(0.1)
    baseline = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y).predict(at)
    fit = smooth(x, y, at)
    assert rms(fit.value - evaluate_friedman(at)) < 1.4 * rms(baseline - evaluate_friedman(at))
    assert np.mean(np.abs(fit.value - evaluate_friedman(at)) < 1.96 * fit.stderr) > 0.85
    widths = np.median(fit.bandwidth, axis=0)
    assert (widths[5:] > 3 * widths[:2].max()).all()


@pytest.mark.parametrize("kind", ["dummy", "line", "ties", "constant"])
def test_degenerate_designs_give_stable_fits(rng, kind):
    x = rng.random((400, 5))
    x[:, 1] = {"dummy": np.arange(400) < 4, "line": 2 * x[:, 0], "constant": 3}.get(kind, x[:, 1])
    x = x.round() if kind == "ties" else x
    truth = np.sin(3 * x[:, 0]) + x[:, 2]
    fit = smooth(x, truth + 0.1 * rng.standard_t(3, 400), np.r_[x, x[:50] + np.eye(5)[1] * 5])
    assert np.abs(fit.value[:400] - truth).max() < 0.4 and np.abs(fit.value).max() < 6
    assert np.median(fit.stderr[400:]) > np.median(fit.stderr[:400])


def test_small_sample_recovers_curved_surface(rng):
    x = rng.random((28, 2))
    at = rng.uniform(0.2, 0.8, (50, 2))
    fit = smooth(x, 4 * x[:, 0] ** 2 * x[:, 1] + 0.03 * rng.standard_normal(28), at)
    assert rms(fit.value - 4 * at[:, 0] ** 2 * at[:, 1]) < 0.06


def test_binary_responses_give_probability_estimate(rng):
    x = rng.random((700, 2))
    probability = 0.05 + 0.5 * x[:, 0]
    fit = smooth(x, rng.random((700, 6)) < probability[:, None])
    assert rms(fit.value - probability[:, None]) < 0.06 and fit.scale.min() > 0.15


def test_fit_is_invariant_to_row_order_and_missing_rows(rng):
    x = rng.random((400, 5))
    y = evaluate_friedman(x) + rng.standard_t(3, 400)
    order = rng.permutation(500)
    fit = smooth(x, y)
    shuffled = smooth(np.r_[x, x[:100] / 2][order], np.r_[y, np.full(100, np.nan)][order])
    assert_allclose(shuffled.value[np.argsort(order)][:400], fit.value, atol=0.02)


def test_large_traced_point_cloud_uses_kd_tree_callback(rng):
    x = rng.random((6000, 2), np.float32)
    y = np.sin(9 * x[:, 0]) * x[:, 1] + 0.2 * rng.standard_t(3, 6000)
    program = jax.jit(smooth).lower(x, y)
    fit = smooth(x, y)
    assert "callback" in program.as_text()
    assert np.max(np.abs(program.compile()(x, y).value - fit.value) / fit.stderr) < 1


def test_bootstrap_sample_is_as_accurate_as_weighted_unique_rows(rng):
    x = rng.random((200, 2))
    truth = 4 * np.sin(6 * x[:, 0]) * x[:, 1]
    y = truth + rng.standard_normal(200)
    rows = rng.integers(200, size=200)
    unique_rows, inverse_index, counts = np.unique(rows, return_inverse=True, return_counts=True)
    expected = smooth(x[unique_rows], y[unique_rows], weights=counts).value[inverse_index]
    assert rms(smooth(x[rows], y[rows]).value - truth[rows]) < 1.2 * rms(expected - truth[rows])


def test_discontinuity_between_grid_columns_does_not_bias_scale(rng):
    x = np.indices((48, 48)).reshape(2, -1).T / 47
    truth = np.sin(5 * x[:, 0]) + 6 * (x[:, 0] > 0.45)
    fit = smooth(x, truth + 0.2 * rng.standard_normal(len(x)))
    assert_allclose(np.quantile(fit.scale, [0.1, 0.9]), 0.2, rtol=0.25)
    assert fit.outliers.mean() < 0.01 and rms(fit.value - truth) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("side", [6, 8])
def test_smooth_peak_on_small_grid_is_kept(rng, side):
    x = np.indices((side, side)).reshape(2, -1).T / (side - 1) - 0.5
    truth = 30 * np.exp(-9 * np.sum(x**2, axis=1))
    assert np.abs(smooth(x, truth + 0.3 * rng.standard_normal(len(x))).value - truth).max() < 2
