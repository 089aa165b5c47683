"""Which estimator `smooth` selects."""

import numpy as np
import pytest

from jaxlpa import Lepski, Minimax, Neighbors, TheoreticalLepski, smooth
from jaxlpa._api.dispatch import select_method
from jaxlpa._data.options import check_options


@pytest.mark.parametrize(
    ("dimension", "bandwidth", "degree", "expected"),
    [
        (1, None, None, "fit_two_sided"),
        (1, Lepski(3), 3, "fit_two_sided"),
        (2, None, None, "fit_multivariate"),
        (2, Lepski(per_axis=True), None, "fit_multivariate"),
        (1, Lepski(), 4, "fit_lepski"),
        (2, Lepski(widths=[1, 2]), None, "fit_lepski"),
        (1, TheoreticalLepski(), 3, "fit_theoretical_lepski"),
        (1, Minimax(2), None, "fit_minimax_bandwidth"),
        (2, Neighbors(9), None, "fit_fixed_window"),
        (1, np.ones(1), 4, "fit_fixed_window"),
    ],
)
def test_options_select_the_documented_estimator(dimension, bandwidth, degree, expected):
    options = check_options(dimension, bandwidth, degree, None, None, None)
    assert select_method(options, dimension).estimator.__name__ == expected


@pytest.mark.slow
def test_degree_above_three_warns_unless_lepski_is_requested(rng):
    x = np.linspace(-1, 1, 150)
    y = x**4 + 0.01 * rng.standard_normal(150)
    with pytest.warns(UserWarning, match=r"degree=4 .* bandwidth=jaxlpa.Lepski\(\)") as record:
        fit = smooth(x, y, degree=4)
    assert record[0].filename == __file__
    np.testing.assert_array_equal(smooth(x, y, degree=4, bandwidth=Lepski()).value, fit.value)
    np.testing.assert_allclose(fit.value, x**4, atol=0.02)
