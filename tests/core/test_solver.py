import jax
import jax.numpy as jnp
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxlpa import Cauchy
from jaxlpa._core.criterion import Window
from jaxlpa._core.solver import minimize_criterion


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_second_derivative_inside_scan_matches_finite_difference(differentiate, float64):
    y = jnp.array([0.1, 0.5, -0.3, 2.0, 0.7])
    ones = jnp.ones_like(y)

    def estimate_location(responses):
        window = Window(ones[:, None], ones, responses, ones, ones[0])
        coefficients, _ = minimize_criterion(window, Cauchy(), jnp.zeros(1), ones[:1] > 0, 1e-12)
        return coefficients[0]

    def iterate_estimate(factor):
        def update(carry, _):
            # One fit depends on the carry, and the other is loop invariant.
            return estimate_location(carry * y) + estimate_location(factor * y), None

        return lax.scan(update, factor, length=2)[0]

    gradient = jax.jit(jax.grad(iterate_estimate))
    expected = (gradient(1 + 1e-5) - gradient(1 - 1e-5)) / 2e-5
    assert_allclose(jax.jit(differentiate(gradient))(1.0), expected, rtol=1e-5)
