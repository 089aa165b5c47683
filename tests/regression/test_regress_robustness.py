"""Robust regression with leverage outliers, discrete responses and small samples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from jaxlpa import Cauchy, Huber, Quantile, arli, regress


def add_intercept(x):
    """Prepend a column of ones to `x`."""
    return np.c_[np.ones(len(x)), x]


@pytest.mark.parametrize("corrupt_value", [-9999, 1e8, 1e30])
@pytest.mark.parametrize("contrast", [None, Cauchy()])
def test_single_corrupt_design_entry_is_flagged(rng, corrupt_value, contrast):
    x = rng.standard_normal((200, 2))
    y = 1 + 2 * x[:, 0] + 0.5 * rng.standard_normal(200)
    x[0, 0] = corrupt_value
    line = regress(add_intercept(x), y, contrast=contrast)
    assert_allclose(line.coefficients, [1, 2, 0], atol=0.15)
    assert_allclose(line.stderr, 0.5 / 200**0.5, rtol=0.3)
    assert line.outliers[0] and line.outliers.sum() < 3


@pytest.mark.parametrize("outlier_shift", [3, 1000])
@pytest.mark.parametrize(
    ("row_count", "column_count", "indicator_count"),
    [(200, 2, 0), pytest.param(5000, 10, 5, marks=pytest.mark.slow)],
)
def test_fit_tolerates_30_percent_leverage_outliers_in_any_order(
    rng, outlier_shift, row_count, column_count, indicator_count
):
    x = rng.standard_normal((row_count, column_count))
    is_outlier = np.arange(row_count) < 0.3 * row_count
    x[:, column_count - indicator_count :] = rng.random((row_count, indicator_count)) < 0.08
    y = np.where(is_outlier, -10, 2 * x.sum(axis=1)) + 0.3 * rng.standard_normal(row_count)
    x[is_outlier, : column_count - indicator_count] += outlier_shift
    line = regress(add_intercept(x), y)
    order = rng.permutation(row_count)
    assert_allclose(line.coefficients[1:], 2, atol=0.1)
    assert line.outliers[is_outlier].mean() > 0.97
    shuffled = regress(add_intercept(x[order]), y[order])
    assert_allclose(shuffled.coefficients, line.coefficients, atol=1e-4)


def test_default_scale_matches_s_estimate(rng):
    design = add_intercept(rng.standard_normal((200, 2)))
    y = design.sum(axis=1) + rng.standard_t(2, 200)

    def compute_m_scale(coefficients):
        def compute_rho_excess(scale):
            bisquare_base = 1 - np.minimum(((y - design @ coefficients) / scale / 1.5476) ** 2, 1)
            return np.sum(1 - bisquare_base**3) - (200 - 3) / 2

        return optimize.brentq(compute_rho_excess, 0.01, 100)

    min_scale = optimize.minimize(compute_m_scale, np.ones(3), method="Nelder-Mead").fun
    assert_allclose(regress(design, y).scale, min_scale, rtol=3e-3)


@pytest.mark.parametrize("fit", [arli, lambda *data: regress(*data, contrast=Huber())])
def test_convex_fit_warns_only_for_influential_leverage_points(rng, fit):
    x = rng.standard_normal((200, 2))
    x[7, 0] = 500
    y = 2 * x[:, 0] + rng.standard_normal(200)
    assert_allclose(fit(add_intercept(x), y).coefficients[1], 2, atol=0.01)
    y[7] = 0
    with pytest.warns(UserWarning, match=r"high-leverage rows of design, such as \[7"):
        fit(add_intercept(x), y)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rounded", "binary", "counts"])
@pytest.mark.parametrize("contrast", [None, Huber()])
def test_discrete_responses_give_fit_close_to_least_squares(rng, kind, contrast):
    x = rng.standard_normal((200, 2))
    y = {
        "rounded": np.round(5 + 0.2 * x[:, 0] + 0.3 * rng.standard_normal(200)),
        "binary": rng.random(200) < 0.3 + 0.1 * x[:, 0],
        "counts": rng.poisson(0.4 * np.exp(0.3 * x[:, 0])),
    }[kind]
    line = regress(add_intercept(x), y, contrast=contrast)
    expected, residual_squares, *_ = np.linalg.lstsq(add_intercept(x), y)
    expected_stderr = np.sqrt(residual_squares[0] / 197 / 200)
    assert_allclose(line.coefficients, expected, atol=expected_stderr)
    assert_allclose(line.stderr, expected_stderr, rtol=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [2, 5])
def test_intervals_are_calibrated_on_twenty_rows(rng, column_count):
    designs = (add_intercept(rng.standard_normal((20, column_count - 1))) for _ in range(1000))
    intervals = np.array([regress(d, rng.standard_normal(20)).interval() for d in designs])[..., 1]
    assert 0.93 < np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) < 0.97


def draw_noise(kind, x, rng):
    """Return responses that do not depend on `x` in their location."""
    if kind == "noisy group":
        return (1 + 4 * x) * rng.standard_normal(len(x))
    if kind == "zero-inflated":
        return (rng.random(len(x)) < 0.35) * rng.gamma(3, 20, len(x))
    ratings = rng.choice([4.0, 5.0], len(x), p=[0.7, 0.3])
    return np.r_[4.2, ratings[1:]] if kind == "imputed" else rng.standard_normal(len(x))


@pytest.mark.parametrize(
    ("kind", "group_size"),
    [("noisy group", 40), ("zero-inflated", 60), ("imputed", 60), ("gaussian", 1), ("gaussian", 2)],
)
def test_false_positive_rate_is_near_nominal(rng, kind, group_size):
    x = np.arange(150) >= 150 - group_size
    design = np.c_[add_intercept(x), rng.standard_normal(150)]
    low, high = np.transpose(
        [regress(design, draw_noise(kind, x, rng)).interval() for _ in range(150)], (1, 2, 0)
    )
    assert np.mean((low[1] >= 0) | (high[1] <= 0)) < 0.11


@pytest.mark.parametrize("dropout", [0, -9999, 1e18])
def test_dropouts_from_constant_response_are_outliers(rng, dropout):
    is_dropout = rng.random(200) < 0.1
    line = regress(add_intercept(rng.random((200, 2))), np.where(is_dropout, dropout, 7.5))
    assert_allclose(line.coefficients, [7.5, 0, 0], atol=1e-6)
    assert np.array_equal(line.outliers, is_dropout)


@pytest.mark.slow
def test_weights_are_inverse_variances_only_if_residuals_show_it(rng):
    design = add_intercept(rng.standard_normal((200, 2)))
    noise_scale = rng.lognormal(0, 1.2, 200)
    noise = rng.standard_normal(200)
    y = design.sum(axis=1) + noise_scale * noise
    line = regress(design, y, weights=noise_scale**-2)
    expected = np.linalg.lstsq(design / noise_scale[:, None], y / noise_scale)[0]
    assert line.outliers.sum() < 4 and np.all(np.abs(line.coefficients - expected) < line.stderr)
    counts = rng.integers(1, 5, 200)
    rows = np.repeat(np.arange(200), counts)
    expected = regress(design[rows], noise[rows]).coefficients
    assert_allclose(regress(design, noise, weights=counts).coefficients, expected, atol=5e-3)


@pytest.mark.slow
def test_quantile_intervals_cover_under_unequal_noise(rng):
    x = rng.exponential(size=(200, 2))
    lines = [
        regress(
            add_intercept(x), (0.3 + x[:, 0]) * rng.standard_normal(200), contrast=Quantile(0.5)
        )
        for _ in range(200)
    ]
    assert np.mean([abs(line.coefficients[1]) < 1.96 * line.stderr[1] for line in lines]) > 0.87
