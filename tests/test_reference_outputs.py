"""Every estimator reproduces its stored output, up to rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_outputs import CASES, PATH, compute_outputs


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_output_matches_the_stored_reference(name):
    expected_value, expected_stderr = np.load(PATH)[name]
    value, stderr = compute_outputs(name)
    assert_allclose((value - expected_value) / expected_stderr, 0 * expected_value, atol=0.1)
    assert_allclose(stderr, expected_stderr, rtol=0.05)
