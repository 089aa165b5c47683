"""Fixed bandwidths and selection rules, compared with `local_fit` and the paper's constants."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import rms

from jaxlpa import (
    Huber,
    Lepski,
    Minimax,
    Neighbors,
    Squared,
    Status,
    TheoreticalLepski,
    lepski,
    local_fit,
    smooth,
    smooth_grid,
)
from jaxlpa._core.theory import compute_deviations, compute_lepski_constant

PAPER_CONSTANTS = json.loads(
    (Path(__file__).parents[1] / "stored" / "paper_constants.json").read_text()
)


@pytest.fixture
def series(rng):
    """Return unevenly spaced x and a sine with Student's t noise."""
    x = rng.beta(2, 3, 4000)
    return x, 3 * np.sin(6 * x) + rng.standard_t(3, 4000)


@pytest.mark.parametrize(
    ("kernel", "degree"),
    [
        ("tricube", 0),
        *(pytest.param(*c, marks=pytest.mark.slow) for c in [("box", 1), ("epanechnikov", 2)]),
    ],
)
def test_strided_centers_approximate_local_fit(series, kernel, degree):
    x, y = series
    options = {"kernel": kernel, "degree": degree, "contrast": Huber()}
    fit = smooth(x, y, bandwidth=0.06, scale=1, **options)
    exact = local_fit(x, y, x[::10], [0.06], **options).value[0]
    assert 1e-3 < rms((fit.value[::10] - exact) / fit.stderr[::10]) < 0.3


def test_wide_window_matches_weighted_linear_regression(rng):
    x = np.sort(rng.random(3000))
    y = rng.standard_normal(3000)
    fit = smooth(x, y, bandwidth=1.2, degree=1, contrast=Squared(), scale=1)
    weights = np.clip(1 - ((x - x[0]) / 0.6) ** 2, 0, None)
    expected = np.polyfit(x - x[0], y, 1, w=weights**0.5)
    assert_allclose([fit.derivative(1)[0], fit.value[0]], expected, atol=1e-4)


def test_strided_centers_reproduce_polynomials(series):
    x = series[0]
    fit = smooth(x, 1 + 2 * x - 5 * x**2, bandwidth=Neighbors(100), degree=2)
    assert_allclose(fit.value, 1 + 2 * x - 5 * x**2, atol=1e-5)
    assert_allclose(fit.derivative(1), 2 - 10 * x, atol=1e-2)


def test_neighbors_matches_non_robust_lowess(series):
    x, y = (a[:100] for a in series)
    options = {"degree": 1, "kernel": "tricube", "contrast": Squared(), "scale": 1}
    fit = smooth(x, y, bandwidth=Neighbors(fraction=0.3), **options)
    for value, width, point in zip(fit.value, fit.bandwidth, x, strict=True):
        radius = np.sort(np.abs(x - point))[29]
        weights = np.clip(1 - np.abs((x - point) / radius) ** 3, 0, None) ** 3
        assert_allclose(value, np.polyfit(x - point, y, 1, w=weights**0.5)[1], atol=1e-4)
        assert_allclose(width, 2 * radius, rtol=1e-5)


def test_status_reports_reduced_degree_and_empty_windows():
    x = np.r_[np.linspace(0, 1, 100), 5, 5, 5]
    fit = smooth(x, x**2, at=[0.5, 5, 3], bandwidth=0.2, degree=2)
    assert fit.status.tolist() == [Status.OK, Status.DEGREE_REDUCED, Status.NO_DATA]
    assert_allclose(fit.value, [0.25, 25, np.nan], rtol=1e-4)


@pytest.mark.slow
def test_lepski_selects_among_given_widths(series):
    x, y = (a[:300] for a in series)
    fit = smooth(x, y + 20 * np.abs(x - 0.4), bandwidth=Lepski(widths=[0.1, 0.3]))
    assert np.all((fit.bandwidth > 0.0999) & (fit.bandwidth < 0.3001))
    widest_fit = smooth(x, y, bandwidth=Lepski(threshold=1e6, widths=[0.1, 0.3]))
    assert_allclose(widest_fit.value, smooth(x, y, bandwidth=0.3).value, atol=0.02)


@pytest.mark.slow
def test_traced_design_and_bandwidth_match_eager_fit(series):
    x, y = (a[:100] for a in series)
    smooth_jitted = jax.jit(
        lambda x, y, h: smooth(x, y, bandwidth=h, degree=0, contrast=Huber(), max_neighbors=60)
    )
    assert_allclose(
        smooth_jitted(x, y, 0.2).value,
        smooth(x, y, bandwidth=0.2, degree=0, contrast=Huber()).value,
        atol=0.02,
    )
    assert not smooth_jitted(x, y, 0.2).status.any() and np.all(
        smooth_jitted(x, y, 2.0).status & Status.TRUNCATED
    )


@pytest.mark.slow
def test_smooth_supports_theoretical_lepski_and_minimax_contrast(series):
    x, y = series
    options = {"degree": 1, "kernel": "box", "scale": 1}
    fit = smooth(x[:500], y[:500], bandwidth=TheoreticalLepski(), **options)
    assert_allclose(fit.bandwidth, np.ptp(x[:500]) * 500 ** (-1 / 3), rtol=1e-5)
    exact = local_fit(x[:500], y[:500], None, fit.bandwidth[:1], degree=1, kernel="box")
    assert np.quantile(np.abs(fit.value - exact.value[0]), 0.99) < 0.02
    fit = smooth(x[:500], y[:500], bandwidth=0.12, contrast="minimax", **options)
    assert np.median(np.abs(fit.value - 3 * np.sin(6 * x[:500]))) < 0.15


def test_theoretical_constants_match_paper():
    for case in PAPER_CONSTANTS["constants"][::5]:
        constant = compute_lepski_constant(case["d"], case["b"], case["kernel"], Huber(), 2, None)
        assert_allclose(constant, case["C"], rtol=1e-6)
    for case in PAPER_CONSTANTS["minimax"]:
        assert_allclose(Minimax(case["beta"], case["L"]).width(case["n"], case["d"]), case["h"])
    for case in PAPER_CONSTANTS["grids"]:
        if case["h"]:
            widths = TheoreticalLepski().widths(case["n"], case["d"], case["b"])
            assert_allclose(widths, case["h"])
            assert_allclose(compute_deviations(case["n"], case["d"], widths), case["S"])
        else:
            with pytest.raises(ValueError, match=r"grid is empty.*below h_min"):
                TheoreticalLepski().widths(case["n"], case["d"], case["b"])


@pytest.mark.slow
def test_minimax_sets_bandwidth_from_bounding_box_and_degree_from_smoothness(rng):
    x = np.linspace(10, 60, 1000)
    y = rng.standard_normal(1000)
    fit = smooth(x, y, bandwidth=Minimax(2, 10), scale=1)
    assert_allclose(fit.bandwidth, 5, rtol=1e-5)
    assert_allclose(fit.value, local_fit(x, y, x, [5], degree=1).value[0], atol=0.01)
    assert_allclose(smooth_grid(y, bandwidth=Minimax(2, 10), scale=1).value, fit.value, atol=0.01)


@pytest.mark.slow
def test_theoretical_lepski_matches_paper_selection_rule(rng):
    x = np.linspace(0, 1, 1000)
    y = 3e4 * np.abs(x - 0.5) + rng.standard_normal(1000)
    rule = TheoreticalLepski(curvature=2.0, bound=12000)
    fit = smooth(2 * x, 3 * y, degree=1, kernel="box", bandwidth=rule, scale=3)
    local_values = local_fit(x, y, x, [0.1, 0.05], degree=1, kernel="box", bound=12000).value
    selected = lepski(
        local_values, 561.505575479 * 0.821374765431 / 2 * np.array([0.1, 0.184018867541])
    )
    assert 0 < selected.mean() < 0.5
    assert np.mean(np.isclose(fit.bandwidth, np.array([0.2, 0.1])[selected])) > 0.99
    assert np.quantile(np.abs(fit.value / 3 - np.choose(selected, local_values)), 0.98) < 0.1


@pytest.mark.parametrize(
    ("build_rule", "message"),
    [
        (Neighbors, "needs k or fraction"),
        (lambda: Neighbors(0.3), "k is 0.3"),
        (lambda: Neighbors(fraction=2), "at most 1"),
        (lambda: Lepski(threshold=-1), "threshold has the value"),
        (lambda: Minimax(0, 1), "smoothness has the value"),
        (lambda: smooth([1, 2], [1, 2], bandwidth=Minimax(2, 1), degree=3), "Minimax sets 1"),
        (lambda: compute_lepski_constant(1, 1, "box", Squared(), 2, None), "unbounded"),
    ],
)
def test_invalid_bandwidth_rules_raise(build_rule, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_rule()
