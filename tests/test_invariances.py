"""Equivariance of the estimators to the scale, the offset and the sign of the data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from references import draw_shapes_image

from jaxlpa import denoise, despike, regress, smooth

X = np.linspace(0, 1, 200)
ESTIMATORS = {
    "denoise": (draw_shapes_image() / 10, denoise),
    "despike": (draw_shapes_image() / 10, lambda y: despike(y)[0]),
    "smooth": (10 * np.sin(9 * X) + 8 * (X > 0.6), lambda y: smooth(X, y).value),
    "regress": (10 * X, lambda y: y - regress(np.c_[X**0, X], y).residuals),
}
factors = st.builds(
    lambda sign, power: sign * 10**power, st.sampled_from([-1, 1]), st.floats(-30, 30)
)
few_examples = settings(max_examples=15, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("name", ESTIMATORS)
@few_examples
@given(seed=st.integers(0, 999), factor=factors, offset=st.floats(-1e9, 1e9))
def test_estimate_is_affine_equivariant_in_the_values(name, seed, factor, offset):
    clean, estimate = ESTIMATORS[name]
    y = clean + np.random.default_rng(seed).standard_cauchy(clean.shape)
    assert_allclose(estimate(factor * (y + offset)) / factor - offset, estimate(y), atol=0.01)


@few_examples
@given(seed=st.integers(0, 999), factor=factors.map(abs), offset=st.floats(-1e6, 1e6))
def test_smooth_is_invariant_to_scale_offset_and_order_of_positions(seed, factor, offset):
    rng = np.random.default_rng(seed)
    x = rng.random(200)
    y, order = np.sin(9 * x) + 0.1 * rng.standard_cauchy(200), rng.permutation(200)
    transformed = smooth(factor * (x[order] + offset), y[order])
    assert_allclose(transformed.value, smooth(x, y).value[order], atol=1e-3)
