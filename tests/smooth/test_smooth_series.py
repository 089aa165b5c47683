"""`smooth` on a series, with the default bandwidth selection."""

import datetime

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import rms
from scipy import ndimage

from jaxlpa import Huber, Lepski, Neighbors, Status, smooth, smooth_grid

X = np.arange(200)
SINE = np.sin(X / 20)
NOISE = np.random.default_rng(0).standard_normal(200)
Y = SINE + 0.1 * NOISE


@pytest.fixture(scope="module")
def default_fit():
    return smooth(X, Y)


@pytest.mark.parametrize("distribution", ["standard_normal", "standard_cauchy"])
def test_smooth_outperforms_running_median_and_preserves_steps_and_peaks(rng, distribution):
    x = np.sort(rng.uniform(size=2000))
    truth = 5 * np.cos(7 * x) + 15 * (x > 0.6) + 20 * np.exp(-(((x - 0.3) / 0.006) ** 2))
    y = truth + getattr(rng, distribution)(2000)
    fit = smooth(x, y)
    baseline_error = min(
        np.abs(ndimage.median_filter(y, k) - truth).mean() for k in range(5, 200, 6)
    )
    assert np.abs(fit.value - truth).mean() < 0.7 * baseline_error
    step, peak = np.searchsorted(x, [0.6, 0.3])
    assert_allclose(
        fit.value[[step - 2, step + 1, peak]], truth[[step - 2, step + 1, peak]], atol=3
    )
    assert fit.bandwidth[peak] < 0.12 * np.median(fit.bandwidth)


@pytest.mark.parametrize("degrees_of_freedom", [1, 3, 1e6])
@pytest.mark.slow
def test_interval_covers_smooth_signals(rng, degrees_of_freedom):
    x = np.sort(rng.uniform(size=2000))
    truth = 8 * np.cos(x[:, None] * np.linspace(2, 12, 30)[None])
    low, high = smooth(x, truth + rng.standard_t(degrees_of_freedom, (2000, 30))).interval(0.95)
    assert 0.9 < np.mean((low < truth) & (truth < high)) < 0.99


def test_scale_tracks_noise_independently_of_trend(rng):
    x = np.sort(rng.uniform(size=2000))
    scale = 1e-3 * 5**x
    fit = smooth(x, 30 * x + np.sin(6 * x) + scale * rng.standard_normal(2000))
    assert rms(np.log(fit.scale / scale)) < 0.25
    assert rms(fit.derivative(1) - 30 - 6 * np.cos(6 * x)) < 0.15


def test_fit_is_equivariant_to_order_offset_units_and_sign(default_fit, rng):
    order = rng.permutation(200)
    assert_allclose(smooth(X[order], Y[order]).value, default_fit.value[order], atol=1e-6)
    assert_allclose(
        smooth(2460000.5 + X / 720, 1e9 - Y).value, 1e9 - default_fit.value, atol=1e-3, rtol=0
    )
    rescaled = smooth(X * 1e-20, Y * 1e30, weights=np.full(200, 7))
    assert_allclose(rescaled.derivative(1), default_fit.derivative(1) * 1e50, atol=1e46)
    assert_allclose(rescaled.stderr, default_fit.stderr * 1e30, rtol=1e-2)


HOURS = pd.date_range("2024-03-30", periods=200, freq="h", tz="Europe/Paris")


@pytest.mark.parametrize(
    "dates",
    [
        HOURS,
        pd.Series(HOURS),
        list(HOURS.to_pydatetime()),
        np.datetime64("2024-05-01T00") + X.astype("m8[h]"),
    ],
    ids=["index", "series", "list", "numpy"],
)
def test_datetimes_give_timedelta_bandwidths_and_derivatives_per_second(default_fit, dates):
    fit = smooth(dates, Y)
    assert_allclose(fit.value, default_fit.value, atol=1e-3)
    assert_allclose(fit.derivative(1) * 3600, default_fit.derivative(1), atol=1e-4)
    assert_allclose(fit.bandwidth / np.timedelta64(1, "h"), default_fit.bandwidth, atol=2)
    assert_allclose(smooth(dates, Y, at=dates[5:7]).value, default_fit.value[5:7], atol=1e-3)


def test_datetimes_require_timedelta_bandwidth():
    fit = smooth(HOURS, Y, bandwidth=datetime.timedelta(days=1))
    assert_allclose(fit.value, smooth(X, Y, bandwidth=24).value, atol=1e-3)
    with pytest.raises(TypeError, match="time span"):
        smooth(HOURS, Y, bandwidth=24)


@pytest.mark.slow
def test_missing_values_are_imputed_and_have_no_effect():
    is_missing = np.isin(X, [0, 70, 71, 150])
    expected = smooth(X[~is_missing], Y[~is_missing], at=X).value
    y_with_sentinel = np.where(is_missing, -999, Y)
    for fit in (
        smooth(X, np.where(is_missing, np.nan, Y)),
        smooth(X, np.ma.array(y_with_sentinel, mask=is_missing)),
        smooth(X, y_with_sentinel, mask=is_missing),
        smooth(X, y_with_sentinel, weights=~is_missing),
        jax.jit(lambda y: smooth(X, y, mask=is_missing))(y_with_sentinel),
    ):
        assert_allclose(fit.value, expected, atol=1e-3)
        assert_array_equal(fit.status & Status.FILLED > 0, is_missing)
    assert np.isnan(smooth(np.where(X == 30, np.nan, X), Y).value).nonzero()[0].tolist() == [30]


@pytest.mark.slow
def test_columns_are_smoothed_independently(default_fit):
    fit = smooth(X, np.c_[Y, np.full(200, np.nan), 1000 * Y])
    assert_allclose(
        fit.value[:, [0, 2]] / [[1, 1000]], np.c_[default_fit.value, default_fit.value], atol=1e-4
    )
    assert np.isnan(fit.value[:, 1]).all() and np.all(fit.status[:, 1] == Status.NO_DATA)
    assert_allclose(smooth_grid(np.stack([Y, -Y]), axes=1).value[1], -default_fit.value, atol=1e-4)


@pytest.mark.parametrize("amplitude", [8, 1e30, np.inf])
def test_spikes_are_removed_and_flagged_including_at_boundaries(amplitude):
    y = Y.copy()
    y[[0, 60, 140, 199]] += amplitude * np.array([1, 1, -1, -1])
    for fit in (smooth(X, y), smooth(X, y, contrast=Huber())):
        assert_allclose(fit.value, SINE, atol=0.25)
        assert fit.outliers.nonzero()[0].tolist() == [0, 60, 140, 199]
        assert fit.robustness[60] < 0.05 and np.median(fit.robustness) > 0.9


@pytest.mark.slow
def test_spike_width_controls_removal_of_long_runs():
    y = Y + 5.0 * (np.abs(X - 100) <= 5)
    assert smooth(X, y).value[100] > SINE[100] + 4
    assert_allclose(smooth(X, y, spike_width=11).value, SINE, atol=0.25)


@pytest.mark.parametrize(
    ("clean", "spikes"),
    [(3 - 0.25 * X, [77]), (0.0 * X, [20, 90, 91]), (1 + 3.0 * (X >= 100), []), (0 * X - 2.5, [])],
    ids=["line", "zeros", "step", "constant"],
)
def test_noise_free_signal_is_reproduced(clean, spikes):
    assert_allclose(smooth(X, clean + 40 * np.isin(X, spikes)).value, clean, atol=1e-3)


def test_tied_positions_get_equal_values():
    x = X // 40
    fit = smooth(x, 2 * x + 0.3 * NOISE)
    assert np.ptp(fit.value.reshape(5, 40), axis=1).max() == 0
    assert_allclose(fit.value, 2 * x, atol=0.25)
    interpolated = smooth(x, 2 * x + 0.3 * NOISE, at=[0.5, 3.5])
    assert_allclose(interpolated.value, [1, 7], atol=0.5)
    all_tied = smooth(0 * X, 5 + NOISE)
    assert_allclose(all_tied.value, 5, atol=0.3)
    assert np.all(all_tied.status == Status.DEGREE_REDUCED)


def test_fit_does_not_smooth_across_gap_and_flags_extrapolation():
    x = np.r_[0:100, 400:500]
    y = 10 * (x > 200) + 0.1 * NOISE
    fit = smooth(x, y, at=np.r_[x, 50.5, -500, 250, 2000])
    assert_allclose(fit.value[:201], np.r_[10 * (x > 200), 0], atol=0.15)
    assert_array_equal(fit.status, [0] * 201 + [Status.EXTRAPOLATED] * 3)


@pytest.mark.parametrize("y", [[4.0], [4.0, 6.0], [4.0, 8.0, 6.0], [4.0, 8.0, 3.0, 7.0, 5.0]])
def test_very_short_series_shrinks_within_data_range(y):
    value = smooth(np.arange(len(y)), y).value
    assert value.shape == (len(y),) and np.all((min(y) - 1e-3 <= value) & (value <= max(y) + 1e-3))
    assert len(y) < 3 or np.ptp(value) < 0.8 * np.ptp(y)


def test_rows_with_small_weights_have_little_influence():
    weights = np.where(X % 2, 1e-3, 1)
    assert rms(smooth(X, Y + 0.2 * (X % 2), weights=weights).value - SINE) < 0.06


def test_larger_threshold_increases_bandwidth(default_fit):
    wide, narrow = (smooth(X, Y, bandwidth=Lepski(t)).bandwidth.mean() for t in (5, 1))
    assert narrow < default_fit.bandwidth.mean() < wide


def test_long_series_has_no_artifacts_at_chunk_boundaries(rng):
    x = np.arange(40000)
    truth = np.sin(x / 1500)
    error = smooth(x, truth + 0.1 * rng.standard_normal(40000)).value - truth
    assert rms(error) < 0.01 and np.abs(error[100:-100]).max() < 0.06


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": Y[1:]}, "one y per row of x"),
        ({"x": [], "y": []}, "x has shape"),
        ({"at": HOURS}, "differ in kind"),
        ({"bandwidth": np.timedelta64(1, "D")}, "give numbers"),
        ({"bandwidth": (1, 2)}, "bandwidth has shape"),
        ({"weights": np.ones(3)}, "weights has shape"),
        ({"spike_width": 0}, "spike_width is 0"),
    ],
)
def test_invalid_input_error_names_argument(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        smooth(**{"x": X, "y": Y} | overrides)


@pytest.mark.parametrize("fill_value", [9.97e36, -1e20])
def test_long_run_of_fill_values_is_treated_as_missing(fill_value):
    is_filled = (X >= 80) & (X < 130)
    with pytest.warns(UserWarning, match="counts as missing"):
        fit = smooth(X, np.where(is_filled, fill_value, Y))
    assert_allclose(fit.value, smooth(X, Y, mask=is_filled).value, atol=1e-3)
    assert fit.outliers[is_filled].all()


@pytest.mark.parametrize(
    "bandwidth", [Neighbors(31), *(pytest.param(h, marks=pytest.mark.slow) for h in (None, 700.0))]
)
def test_batch_of_short_series_matches_separate_fits(rng, bandwidth):
    x = 1.7e9 + 60 * rng.permutation(X)
    table = 1e9 + rng.standard_t(3, (200, 300)) * np.geomspace(0.01, 100, 300) + Y[:, None]
    table[rng.random(table.shape) < 0.05] = np.nan
    table[:, 7] = np.nan
    fit = smooth(x, table, bandwidth=bandwidth)
    for column in (0, 7, 299):
        separate = smooth(x, table[:, column], bandwidth=bandwidth)
        noise_scale = np.nan_to_num(separate.scale).mean()
        assert_allclose(fit.value[:, column] - 1e9, separate.value - 1e9, atol=0.02 * noise_scale)
        assert_allclose(
            fit.derivative(1)[:, column], separate.derivative(1), atol=1e-3 * noise_scale
        )
        assert_array_equal(fit.status[:, column], separate.status)
    assert_allclose(fit.bandwidth[:, 299], separate.bandwidth, rtol=0.1)
