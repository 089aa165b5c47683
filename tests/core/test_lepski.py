import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlpa import lepski
from jaxlpa._core.lepski import compute_selection_weights


def select_with_loop(estimates, thresholds):
    for k, estimate in enumerate(estimates):
        if all(abs(estimate - estimates[j]) <= thresholds[j] for j in range(k + 1, len(estimates))):
            return k


@pytest.mark.parametrize("level_count", [1, 2, 6])
def test_lepski_matches_reference_loop(rng, level_count):
    # Integers put many differences exactly on their threshold.
    estimates, thresholds = rng.integers(0, 6, (2, level_count, 500))
    expected = [select_with_loop(e, t) for e, t in zip(estimates.T, thresholds.T, strict=True)]
    assert_array_equal(lepski(estimates, thresholds), expected)
    assert_array_equal(lepski(estimates + 1e12, thresholds), expected)
    assert set(expected) == set(range(level_count))


def test_thresholds_align_with_first_axis(rng):
    estimates = rng.standard_normal((4, 4, 4))
    thresholds = np.array([0.5, 1, 1.5, 2])
    expected = np.apply_along_axis(select_with_loop, 0, estimates, thresholds)
    assert_array_equal(lepski(estimates, thresholds), expected)


def test_lepski_skips_missing_estimates():
    assert_array_equal(lepski([[np.nan, 1], [1, 1], [1, np.nan]], 0.5), [1, 0])


def test_soft_rule_converges_to_hard_rule(rng):
    estimates = rng.standard_normal((5, 400))
    thresholds = rng.uniform(0.5, 2, (5, 400))
    weights = compute_selection_weights(jnp.asarray(estimates), jnp.asarray(thresholds), 1e-9)
    assert_allclose(weights, np.eye(5)[:, lepski(estimates, thresholds)], atol=1e-6)
    soft_weights = compute_selection_weights(jnp.asarray(estimates), jnp.asarray(thresholds), 0.5)
    assert_allclose(soft_weights.sum(0), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("estimates", "thresholds", "message"),
    [
        (1.0, 1.0, "estimates has shape"),
        ([1, 2], [1, 2, 3], "thresholds has shape"),
        ([1], -1, "negative"),
    ],
)
def test_invalid_argument_error_names_parameter(estimates, thresholds, message):
    with pytest.raises(ValueError, match=message):
        lepski(estimates, thresholds)
