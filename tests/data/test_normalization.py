"""Normalization and fill value detection: which extreme values are masked, and which are not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlpa import Poisson, Status, denoise, despike, regress, smooth
from jaxlpa._data.fill_values import find_fill_value

X = np.arange(2000)


def test_smooth_preserves_peak_far_above_baseline(rng):
    peak = np.exp(-(np.linspace(-60, 60, 2000) ** 2))
    assert_allclose(smooth(X, peak).value, peak, atol=0.02)
    level = np.where(X < 1900, 1e-8, 500)
    errors = smooth(X, level * (1 + 0.002 * rng.standard_normal(2000))).value - level
    assert np.abs(np.delete(errors, range(1897, 1903))).max() < 0.02 * 500


@pytest.mark.parametrize("is_scattered", [True, False])
def test_sparse_series_matches_fit_without_missing_rows(is_scattered, rng):
    rows = (
        np.sort(rng.choice(100_000, 150, replace=False)) if is_scattered else np.arange(5000, 5150)
    )
    y = np.full(100_000, np.nan)
    y[rows] = 1000 + np.sin(np.arange(150) / 20) + 0.1 * rng.standard_normal(150)
    fit = smooth(np.arange(100_000), y)
    assert_allclose(fit.value[rows], smooth(rows, y[rows]).value, rtol=0, atol=1e-3)


@pytest.mark.parametrize("fill_value", [-3.4028235e38, 1e10, 1e20])
def test_fill_value_is_masked_when_it_is_the_majority(fill_value, rng):
    image = np.float32(280 + rng.standard_normal((256, 256)))
    image[:, :230] = fill_value
    with pytest.warns(UserWarning, match="counts as missing") as warnings:
        clean = denoise(image)
    assert len(warnings) == 1
    assert_array_equal(clean[:, :230], image[:, :230])
    assert np.std(clean[:, 230:]) < 0.3 and abs(clean[:, 230:].mean() - 280) < 0.1
    y = np.where(X < 1840, fill_value, 280 + rng.standard_normal(2000))
    with pytest.warns(UserWarning, match="counts as missing"):
        fit = smooth(X, y)
    assert_allclose(fit.value[1840:], 280, atol=0.6)
    assert np.all(fit.status[:1840] & Status.FILLED) and fit.outliers[:1840].all()


def test_fill_value_is_equivalent_to_nan_in_every_estimator(rng):
    image = rng.poisson(100, (64, 64)).astype(float)
    is_fill_value = np.indices(image.shape).sum(axis=0) < 70
    image[50, 50] = 900
    design = np.c_[np.ones(200), rng.random((200, 2))]
    estimators = {
        "despike": lambda image: despike(image)[1],
        "counts": lambda image: denoise(image, scale=Poisson())[~is_fill_value],
        "regress": lambda image: regress(design, image[28:32].ravel()[:200]).coefficients,
    }
    for name, estimate in estimators.items():
        with pytest.warns(UserWarning, match="counts as missing"):
            actual = estimate(np.where(is_fill_value, 1e30, image))
        expected = estimate(np.where(is_fill_value, np.nan, image))
        assert_allclose(actual, expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "values",
    [
        np.r_[np.zeros(90), np.full(10, 1e9)],
        np.r_[np.arange(90.0), np.full(3, 1e9)],
        np.r_[np.arange(90.0), 1e9 + np.arange(10)],
        np.r_[np.arange(90.0), np.full(10, 9999)],
    ],
    ids=["noise-free step", "blob", "no repeats", "moderate magnitude"],
)
def test_other_large_values_are_not_detected_as_fill_values(values):
    assert np.isnan(find_fill_value(values, 0))


def test_denoise_treats_isolated_repeated_extremes_as_spikes(rng):
    image = 100 + rng.standard_normal((64, 64))
    image[::8, ::8] = 1e30
    assert_allclose(denoise(image), 100, atol=1.5)


def test_run_of_infinities_is_equivalent_to_a_mask(rng):
    y = np.sin(X[:200] / 20) + 0.1 * rng.standard_normal(200)
    is_infinite = (X[:200] >= 80) & (X[:200] < 90)
    fit = smooth(X[:200], np.where(is_infinite, np.inf, y))
    assert_allclose(fit.value, smooth(X[:200], y, mask=is_infinite).value, atol=1e-3)
    assert fit.outliers[is_infinite].all()


def test_chunked_frame_uses_scale_and_fill_value_of_whole_frame(rng, monkeypatch):
    image = np.float32(280 + np.linspace(1, 3, 200) * rng.standard_normal((150, 200)))
    image[:, :90], image[40::30, 120::20] = -3e38, 500
    with pytest.warns(UserWarning, match="counts as missing"):
        unchunked = despike(image)
        monkeypatch.setattr("jaxlpa._api.images.out_of_core.CHUNK_SIZE", 2**13)
        chunked = despike(image)
    assert unchunked[1].sum() >= 16
    assert_array_equal(chunked[1], unchunked[1])
    assert_allclose(chunked[0], unchunked[0], rtol=1e-5)
