"""The default `smooth` on ties, gaps, steps, angles and time axes, compared with known signals."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from references import rms
from scipy import stats

from jaxlpa import Quantile, Status, smooth

TIME = np.arange(2000.0)
SHORT_TIME = TIME[:200]

pytestmark = pytest.mark.filterwarnings("ignore:most values of y are equal")


@pytest.mark.parametrize(("level", "dropout"), [(3.3, 0), (0, 255), (-40, 1e6), (0.02, -1)])
def test_dropouts_from_constant_are_outliers(rng, level, dropout):
    is_dropout = (SHORT_TIME % 4 == 1) & (rng.random(200) < 0.5)
    fit = smooth(SHORT_TIME, np.where(is_dropout, dropout, level))
    assert_allclose(fit.value, level, rtol=1e-5, atol=1e-6)
    assert_array_equal(fit.outliers, is_dropout)


@pytest.mark.parametrize("transform", [np.log1p, lambda k: np.round(k * 1.8 + 0.3, 1), np.positive])
def test_imputed_cell_does_not_hide_quantization(rng, transform):
    y = transform(rng.poisson(0.4, 200)).astype(float)
    expected = smooth(SHORT_TIME, y)
    y[77] = y.mean()
    fit = smooth(SHORT_TIME, y)
    assert_allclose(fit.value, y.mean(), atol=0.3 * y.std())
    assert_allclose(np.median(fit.stderr), np.median(expected.stderr), rtol=0.2)


def test_rounded_ramp_has_its_slope():
    slope = smooth(TIME, np.round(TIME / 45)).derivative(1)
    assert_allclose(slope[50:-50], 1 / 45, rtol=0.1)


def test_spike_beside_step_is_removed(rng):
    truth = 8.0 * (SHORT_TIME >= 120)
    errors = []
    for row in np.tile(np.arange(116, 124), 4):
        y = truth + 0.2 * rng.standard_normal(200)
        y[row] += rng.uniform(2.5, 6) * np.sign(row - 119.5)
        errors.append(np.abs(smooth(SHORT_TIME, y).value - truth).max())
    assert np.mean(np.array(errors) > 0.8) < 0.1


def test_slope_across_gap_integrates_to_rise(rng):
    x = np.r_[0:90, 115:200]
    at = np.linspace(89, 115, 101)
    fit = smooth(x, 30 * np.cos(x / 25) + 0.3 * rng.standard_normal(len(x)), at)
    assert_allclose(np.trapezoid(fit.derivative(1), at), fit.value[-1] - fit.value[0], rtol=0.01)
    assert rms(fit.derivative(1) + 1.2 * np.sin(at / 25)) < 0.1


@pytest.mark.parametrize("rate", [-2.5, 0.02, 0.9])
def test_rotation_rate_is_recovered(rng, rate):
    angles = rate * SHORT_TIME + np.sin(SHORT_TIME / 40)
    y = (angles + 0.1 * rng.standard_normal(200)) % (2 * np.pi)
    fit = smooth(SHORT_TIME, y, y_period=2 * np.pi)
    assert rms(fit.derivative(1) - rate - np.cos(SHORT_TIME / 40) / 40) < 0.01
    assert rms(np.angle(np.exp(1j * (fit.value - angles)))) < 0.05


def test_daily_period_follows_local_time(rng):
    dates = pd.date_range("2023-10-20", periods=800, freq="h", tz="America/Chicago")
    truth = 4.0 * (dates.hour >= 7) * (dates.hour < 19)
    y = truth + 0.1 * rng.standard_normal(800)
    assert_allclose(smooth(dates, y, period="1D").value, truth, atol=0.15)
    at = dates[-24:].tz_convert("Asia/Tokyo")
    assert_allclose(smooth(list(dates), y, at, period="1D").value, truth[-24:], atol=0.15)


def test_xarray_series_equals_pandas_series(rng):
    series = pd.Series(rng.standard_normal(200), pd.date_range("2020", periods=200, name="time"))
    assert_array_equal(smooth(xr.DataArray(series)).value, smooth(series).value)
    with pytest.raises(ValueError, match="select one series"):
        smooth(xr.DataArray(np.zeros((3, 9))))


def test_unusable_time_axes_are_refused():
    with pytest.raises(ValueError, match="x is float32"):
        smooth(np.float32(1.7e9 + 10 * SHORT_TIME), SHORT_TIME)
    index = pd.MultiIndex.from_product([["a", "b"], range(100)], names=["site", "day"])
    with pytest.raises(TypeError, match="MultiIndex with the levels"):
        smooth(pd.Series(SHORT_TIME, index))


def test_causal_fit_restarts_after_gap_and_forgets_first_outlier(rng):
    x = SHORT_TIME + 1000 * (SHORT_TIME >= 150)
    truth = 5 * np.sin(x / 20)
    y = truth + 0.1 * rng.standard_normal(200)
    y[1] = 1e7
    fit = smooth(x, y, causal=True)
    assert_allclose(fit.value[4:], truth[4:], atol=0.6)
    assert not fit.outliers[150:152].any() and fit.stderr[30:140].max() < 0.3


@pytest.mark.slow
def test_long_constant_segment_has_finite_fit_and_no_noise():
    truth = 7.0 * (np.arange(25_000) > 17_000)
    fit = smooth(np.arange(25_000), truth)
    assert_allclose(fit.value, truth, atol=1e-3)
    assert fit.scale.max() < 1e-3


@pytest.mark.slow
def test_fixed_window_is_bounded_and_flagged_in_gap(rng):
    at = np.arange(0, 199, 0.25)
    for start in range(60, 90, 3):
        x = np.r_[0:start, start + 27 : 200]
        fit = smooth(x, np.sin(x / 25) + 0.1 * rng.standard_normal(len(x)), at, bandwidth=30)
        errors = np.abs(fit.value - np.sin(at / 25))
        assert errors.max() < 1 and errors[fit.status == Status.OK].max() < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("q", [0.8, 0.95])
def test_quantile_of_zero_inflated_data_has_local_coverage(rng, q):
    probability = 0.5 + 0.25 * np.cos(TIME / 200)
    y = (rng.random(2000) < probability) * rng.exponential(4, 2000)
    expected = stats.expon.ppf(1 - (1 - q) / probability, scale=4)
    value = smooth(TIME, y, contrast=Quantile(q)).value
    assert rms(value - expected) < 0.25 * expected.mean()
    assert_allclose(np.mean((y <= value).reshape(4, -1), axis=1), q, atol=0.05)
