"""Merged windows, compared with direct weighted least squares on the same rows."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxlpa._geometry import pyramid
from jaxlpa._geometry.points import CompensatedArray


def compute_residual_squares(x, y, weights, degree):
    fit = np.polynomial.Polynomial.fit(x, y, degree, w=np.sqrt(weights))
    return np.sum(weights * (y - fit(x)) ** 2)


def test_merge_windows_matches_weighted_least_squares(rng, float64):
    x = np.cumsum(rng.uniform(0.2, 3, 40))
    y = rng.normal(size=40)
    weights = rng.lognormal(size=40)
    ones = np.ones(40)
    merge_windows = jax.jit(pyramid.merge_windows, static_argnums=2)
    windows = pyramid.build_unit_windows(
        CompensatedArray(x, 0 * x), ones / 10, y, weights, ones, ones
    )
    for offset in (1, 2, 4, 8):
        windows, statistics = merge_windows(windows, np.int64(offset), 8)
    for start in (0, 7, 24):
        columns = [a[start : start + 16] for a in (x, y, weights)]
        _, window_y, window_weights = columns
        squares = [compute_residual_squares(*columns, degree) for degree in range(5)]
        child_squares = sum(
            compute_residual_squares(*(a[k : k + 8] for a in columns), 4) for k in (0, 8)
        )
        assert_allclose(windows.mean[start], np.average(window_y, weights=window_weights))
        assert_allclose(statistics.coefficients[1:, start] ** 2, -np.diff(squares), atol=1e-8)
        assert_allclose(statistics.lack_of_fit[start], squares[4] - child_squares, atol=1e-8)
        assert_allclose(statistics.lack_of_fit_dof[start], 5, atol=0.01)
