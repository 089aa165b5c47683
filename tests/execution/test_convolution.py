import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

from jaxlpa._execution.convolution import convolve


@pytest.mark.parametrize(
    ("shape", "padding"), [((9, 14), ((0, 0), (1, 1))), ((1, 8), ((1, 1), (0, 0)))]
)
def test_convolve_and_its_jvp_match_scipy(shape, padding, rng):
    features, tangent = np.float32(rng.normal(size=(2, 2, *shape, 3)))
    weights = np.float32(rng.normal(size=(3, 3, 3, 2)))

    def correlate(planes):
        planes = np.pad(planes, [(0, 0), *padding, (0, 0)])
        parts = [signal.correlate(planes, weights[None, ..., k], "valid") for k in range(2)]
        return np.concatenate(parts, axis=-1)

    convolve_jvp = jax.jit(lambda a, b: jax.jvp(lambda a: convolve(a, weights, padding), [a], [b]))
    expected = [correlate(features), correlate(tangent)]
    assert_allclose(convolve_jvp(features, tangent), expected, atol=1e-4)
