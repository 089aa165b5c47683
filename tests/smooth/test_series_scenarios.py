"""The default `smooth` on realistic time series, compared with their known signals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import rms
from scipy.signal import lfilter

from jaxlpa import Huber, Squared, smooth

TIME = np.arange(2000.0)


def compute_coverage(fit, truth):
    """Return the fraction of `truth` that lies in the 95% intervals of `fit`."""
    low, high = fit.interval(0.95)
    return np.mean((low <= truth) & (truth <= high))


def fit_noisy_replicates(rng, signal, noise_scale=1.0, count=8):
    """Return `count` fits of the evenly sampled `signal`, each with independent Gaussian noise."""
    n = len(signal)
    return [smooth(TIME[:n], signal + noise_scale * rng.standard_normal(n)) for _ in range(count)]


def test_steep_boundaries_are_not_treated_as_outliers(rng):
    assert_allclose(smooth(TIME[1:21], TIME[1:21] ** 2).value, TIME[1:21] ** 2, atol=0.01)
    assert all(
        abs(fit.value[0] - 100) < 3
        for fit in fit_noisy_replicates(rng, 100 * np.exp(-TIME[:100] / 5))
    )
    growth = 1.15 ** TIME[:60]
    for fit in fit_noisy_replicates(rng, growth, 0.01 * growth):
        assert_allclose(fit.value, growth, rtol=0.05)
    vapor_pressure = np.exp(18 - 7300 / (273 + 20 * TIME[:19]))
    assert_allclose(
        smooth(TIME[:19], vapor_pressure).value, vapor_pressure, atol=0.02 * vapor_pressure.max()
    )


@pytest.mark.parametrize(
    "seasonal_signal",
    [np.sin(2 * np.pi * TIME / 7), np.sin(2 * np.pi * TIME / 12), 2 / 7 - (TIME % 7 > 4)],
    ids=["7", "12", "weekends"],
)
def test_seasonal_pattern_is_preserved(rng, seasonal_signal):
    (fit,) = fit_noisy_replicates(rng, seasonal_signal, 0.1, 1)
    assert rms(fit.value - seasonal_signal) < 0.12
    assert 0.08 < np.median(fit.scale) < 0.16


def test_randomly_adjacent_dropouts_are_not_treated_as_seasonal(rng):
    truth = 10 + np.sin(TIME / 100)
    is_dropout = rng.random(2000) < 0.3
    value = smooth(TIME, np.where(is_dropout, 0, truth + 0.1 * rng.standard_normal(2000))).value
    assert np.mean(np.abs(value - truth)[is_dropout] < 0.3) > 0.6


def test_short_series_are_fitted_accurately(rng):
    cycle = np.sin(2 * np.pi * TIME[:20] / 20)
    assert rms(smooth(TIME[:20], cycle).value - cycle) < 0.02
    assert (
        np.mean([rms(fit.value - cycle) for fit in fit_noisy_replicates(rng, cycle, 0.3, 40)])
        < 0.17
    )
    assert_allclose(smooth([0, 1, 2], [1, 3, 5]).value, [1, 3, 5], atol=1e-3)


def test_narrow_periodic_peaks_keep_their_height(rng):
    centers = np.arange(50, 2000, 104) + rng.random(19)
    peaks = 60 * np.exp(-(((TIME[:, None] - centers) / 1.1) ** 2) / 2).sum(axis=1)
    peak_indices = np.round(centers).astype(int)
    assert (
        np.min(
            fit_noisy_replicates(rng, peaks, count=1)[0].value[peak_indices] / peaks[peak_indices]
        )
        > 0.85
    )


@pytest.mark.slow
def test_quantized_data_give_smooth_fit(rng):
    truth = 2 * np.sin(6 * TIME[:500] / 500)
    fit = smooth(TIME[:500], np.round(truth + 0.3 * rng.standard_normal(500)))
    assert rms(fit.value - truth) < 0.07 and compute_coverage(fit, truth) > 0.9


@pytest.mark.parametrize(
    "probability", [TIME[:500] / 499, np.full(500, 0.1)], ids=["rising", "rare"]
)
@pytest.mark.slow
def test_binary_responses_give_probability_estimate(rng, probability):
    assert rms(smooth(TIME[:500], rng.random(500) < probability).value - probability) < 0.05


@pytest.mark.parametrize("mean", [0.05, 0.2, 0.5])
def test_fit_of_low_counts_preserves_sum(rng, mean):
    counts = rng.poisson(mean, 2000)
    assert_allclose(smooth(TIME, counts).value.sum(), counts.sum(), rtol=0.03)


@pytest.mark.slow
def test_zero_inflated_data_warn_and_squared_loss_recovers_mean(rng):
    rainfall = (rng.random(2000) < 0.3) * rng.gamma(0.8, 8, 2000)
    with pytest.warns(UserWarning, match=r"Squared\(\)"):
        smooth(TIME, rainfall)
    for y in (rainfall, rng.poisson(0.1, 2000)):
        value = smooth(TIME, y, contrast=Squared()).value
        assert_allclose(value.mean(), y.mean(), rtol=0.03)
        assert rms(value - y.mean()) < 0.15 * y.std()


def test_fit_is_invariant_to_order_of_tied_rows(rng):
    dose = np.repeat(TIME[:10], 20)
    y = dose + rng.standard_normal(200)
    fit = smooth(dose, y[np.lexsort((y, dose))])
    assert_array_equal(fit.value, smooth(dose, y).value)
    assert_allclose(smooth(dose, -y).value, -fit.value, atol=1e-3)
    assert_allclose(fit.scale, 1, atol=0.25)


def test_skewed_replicates_give_low_variance_fit(rng):
    year = np.repeat(TIME[:30], 60)
    ratio = smooth(year, (10 - year / 5) * rng.lognormal(0, 0.8, 1800)).value / (10 - year / 5)
    assert ratio.std() < 0.07 * ratio.mean()


@pytest.mark.parametrize(("ar1_coefficient", "max_error"), [(0.7, 0.4), (0.9, 0.7)])
@pytest.mark.slow
def test_autocorrelated_noise_is_not_fitted_as_signal(rng, ar1_coefficient, max_error):
    truth = 3 * np.sin(TIME[:1000] / 120)
    noise = lfilter(
        [np.sqrt(1 - ar1_coefficient**2)], [1, -ar1_coefficient], rng.standard_normal(1000)
    )
    fit = smooth(TIME[:1000], truth + noise)
    assert rms(fit.value - truth) < max_error and compute_coverage(fit, truth) > 0.85
    assert_allclose(np.median(fit.scale), 1, rtol=0.35)


@pytest.mark.parametrize("isolated_x", [[0], [0, 10, 20]])
def test_isolated_points_keep_their_values(rng, isolated_x):
    y = np.r_[np.zeros(len(isolated_x)), 6 * TIME[:200]] + 2 * rng.standard_normal(
        200 + len(isolated_x)
    )
    value = smooth(np.r_[isolated_x, 720 + 10 * TIME[:200]], y).value
    assert_allclose(value[: len(isolated_x)], y[: len(isolated_x)], atol=10)


@pytest.mark.slow
def test_precision_weights_reduce_error(rng):
    noise_scale = np.tile([0.1, 1], 250)
    truth = np.sin(TIME[:500] / 80)
    y = truth + noise_scale * rng.standard_normal(500)
    fit = smooth(TIME[:500], y, weights=noise_scale**-2)
    assert rms(fit.value - truth) < min(0.027, rms(smooth(TIME[:500], y).value - truth))
    assert fit.outliers.sum() < 4


@pytest.mark.slow
def test_fit_is_continuous_in_responses(rng):
    peak = np.exp(-(((TIME[:200] - 100) / 1.3) ** 2) / 2)
    noise = rng.standard_normal(200)
    height_range = np.array([3.0, 12.0])
    for _ in range(5):  # a discontinuity would persist as the range of heights shrinks
        heights = np.linspace(*height_range, 11)
        peak_values = [
            smooth(TIME[:200], h * peak + noise, contrast=Huber()).value[100] for h in heights
        ]
        steepest = np.argmax(np.abs(np.diff(peak_values)))
        height_range = heights[steepest : steepest + 2]
    assert np.abs(np.diff(peak_values)).max() < 0.01


@pytest.mark.slow
def test_spike_width_excludes_transits_from_trend(rng):
    trend = 3 * np.sin(TIME / 300)
    in_transit = (TIME % 500 > 200) & (TIME % 500 < 287)
    value = smooth(TIME, trend - 10 * in_transit + rng.standard_normal(2000), spike_width=100).value
    assert abs(np.mean((trend - value)[in_transit])) < 0.5


@pytest.mark.parametrize("n", [20, 50])
def test_derivative_of_linear_signal_is_unbiased(rng, n):
    fits = fit_noisy_replicates(rng, 3 * TIME[:n] / n, 0.5, 30)
    assert_allclose(np.mean([fit.derivative(1) for fit in fits]), 3 / n, rtol=0.15)


def test_clusters_separated_by_large_gap_are_fitted_accurately(rng):
    truth = np.sin(TIME / 100)
    fit = smooth(TIME * 1e-3 + 30 * 86400 * (TIME >= 1000), truth + 0.2 * rng.standard_normal(2000))
    assert_allclose(fit.value, truth, atol=0.2)


def test_fit_tracks_signal_over_twelve_orders_of_magnitude(rng):
    truth = 10 ** (12 * TIME / 2000)
    assert_allclose(fit_noisy_replicates(rng, truth, 0.05 * truth, 1)[0].value, truth, rtol=0.1)


@pytest.mark.slow
def test_steep_trend_is_smoothed_in_float64(rng, float64):
    assert rms(fit_noisy_replicates(rng, 1e4 * TIME, 0.2, 1)[0].value - 1e4 * TIME) < 0.05


def test_noise_adjacent_to_constant_segment_is_smoothed(rng):
    is_active = (TIME > 700) & (TIME < 1200)
    value = smooth(TIME, is_active * (20 + rng.standard_normal(2000))).value
    assert np.abs(value[~is_active]).max() < 0.2 and rms(value[is_active] - 20) < 0.4


def draw_clustered_positions(rng, n):
    """Return `n` sorted positions in (0, 1] with lognormal gaps."""
    gaps = rng.lognormal(0, 1.5, n)
    return np.cumsum(gaps) / gaps.sum()


def test_outlier_adjacent_to_gap_is_removed(rng):
    for _ in range(20):
        x = draw_clustered_positions(rng, 250)
        y = rng.standard_normal(250)
        gap_index = 10 + np.argmax(np.diff(x)[10:-10])
        y[gap_index + rng.integers(2)] = rng.choice([-1, 1]) * rng.uniform(30, 300)
        assert np.abs(smooth(x, y).value).max() < 2


def test_interpolation_between_clusters_does_not_overshoot(rng):
    for _ in range(40):
        x = draw_clustered_positions(rng, 250)
        y = 8.0 * (x > 0.41) - 8.0 * (x > 0.73) + rng.standard_t(3, 250)
        curve = smooth(x, y, np.linspace(x[0], x[-1], 2000)).value
        assert curve.min() > -6 and curve.max() < 14


def test_extrapolation_beyond_boundary_outlier_is_bounded(rng):
    for _ in range(60):
        x = draw_clustered_positions(rng, 250)
        y = rng.standard_normal(250)
        y[[0, -1]] += rng.uniform(4, 8, 2)
        assert np.abs(smooth(x, y, np.array([-0.05, -0.01, 1.01, 1.05])).value).max() < 40


def test_duplicate_rows_count_once(rng):
    x = rng.random(120)
    y = np.sin(6 * x) + rng.standard_normal(120)
    original = smooth(x, y)
    duplicated = smooth(np.tile(x, 2), np.tile(y, 2))
    assert_allclose(duplicated.value, np.tile(original.value, 2), atol=0.01)
    assert_allclose(duplicated.stderr, np.tile(original.stderr, 2), rtol=0.02)


def test_binary_replicates_are_not_treated_as_duplicates(rng):
    stderr_ratios = []
    for _ in range(10):
        y = rng.random(240) < 0.2
        stderr_ratios.append(
            np.median(smooth(TIME[:240] // 2, y).stderr / smooth(TIME[:240], y).stderr)
        )
    assert 0.85 < np.median(stderr_ratios) < 1.15
