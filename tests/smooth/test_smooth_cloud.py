"""`smooth` on scattered points, and the scikit-learn regressor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import rms
from scipy.spatial import KDTree
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxlpa import Absolute, Huber, Lepski, Status, local_fit, smooth
from jaxlpa.sklearn import LPARegressor


@pytest.fixture
def x(rng):
    return rng.uniform(size=(2000, 2))


@pytest.mark.slow
def test_smooth_outperforms_knn_median_and_is_invariant_to_units(x, rng):
    truth = 4 * np.sin(5 * x[:, 0]) * x[:, 1] + 6 * (np.hypot(*(x.T - 0.5)) < 0.2)
    y = truth + 0.3 * rng.standard_cauchy(2000)
    fit = smooth(x, y)
    neighbors = KDTree(x).query(x, 60)[1]
    baseline_error = min(
        np.abs(np.median(y[neighbors[:, :k]], axis=1) - truth).mean() for k in range(5, 60, 4)
    )
    assert np.abs(fit.value - truth).mean() < baseline_error
    assert 0.9 < np.median(fit.scale) / (0.3 * 1.4826) < 1.4  # biased upward by Cauchy noise
    rescaled = smooth(x * [[1e-3, 1e4]] + [[0, 5.4e6]], y)
    assert np.quantile(np.abs(rescaled.value - fit.value), 0.99) < 0.01
    assert_allclose(np.median(rescaled.bandwidth / fit.bandwidth, axis=0), [1e-3, 1e4], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [Lepski(), Lepski(per_axis=True)])
def test_anisotropic_windows_outperform_knn_median_on_ridges(x, rng, rule):
    truth = 3 * np.sin(25 * x[:, 0])
    y = truth + 0.5 * rng.standard_t(3, 2000)
    fit = smooth(x, y, degree=1, bandwidth=rule)
    neighbors = KDTree(x).query(x, 40)[1]
    assert rms(fit.value - truth) < 0.5 * min(
        rms(np.median(y[neighbors[:, :k]], 1) - truth) for k in (5, 10, 20)
    )
    assert np.median(fit.bandwidth[:, 1] / fit.bandwidth[:, 0]) > 4


@pytest.mark.slow
@pytest.mark.parametrize("contrast", [Huber(), Absolute()])
def test_fixed_bandwidth_matches_local_fit(x, rng, contrast):
    y = x[:, 0] + rng.standard_cauchy(2000)
    at = rng.uniform(size=(30, 2))
    options = {"degree": 1, "contrast": contrast}
    fit = smooth(x, y, at, bandwidth=(0.15, 0.3), scale=1, **options)
    exact = local_fit(x, y, at, [[0.15, 0.3]], **options).coefficients[0]
    assert_allclose(fit.value, exact[:, 0], atol=0.01)
    assert_allclose(fit.derivative((0, 1)), exact[:, 2] / 0.3, atol=0.1)
    assert fit.outliers.shape == (2000,)


def test_plane_fit_rejects_outlier_cluster_and_flags_extrapolation(x):
    x = x[np.abs(x[:, 1] - 0.5) > 0.15]
    plane = 1 + 2 * x[:, 0] - x[:, 1]
    y = plane.copy()
    y[KDTree(x).query([0.5, 0.2], 6)[1]] -= 30
    y[3] = np.nan
    fit = smooth(x, y, np.r_[x, [[0.5, 0.5], [2, 2]]], degree=1)
    assert_allclose(fit.value[:-2], plane, atol=1e-3)
    assert (fit.status & Status.EXTRAPOLATED).nonzero()[0].tolist() == [len(x), len(x) + 1]
    assert fit.outliers.sum() == 6


@pytest.mark.slow
def test_regressor_accepts_weights_and_does_not_refit_in_predict(x, rng, monkeypatch):
    y = np.sin(5 * x[:, 0]) + 0.1 * rng.standard_normal(2000)
    weights = rng.random(2000)
    expected = smooth(x, y, x[:9], weights=weights).value
    model = LPARegressor().fit(x, y, sample_weight=weights)
    monkeypatch.setattr("jaxlpa._estimators.multivariate.estimator.learn_kernel", None)
    assert_allclose(model.predict(x[:9]), expected, atol=1e-5)


@pytest.mark.slow
@parametrize_with_checks(
    [LPARegressor()],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "a repeated row is a neighbor of itself"
    },
)
def test_regressor_passes_scikit_learn_checks(estimator, check):
    check(estimator)
