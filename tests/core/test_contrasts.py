import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from jaxlpa import Absolute, Cauchy, Contrast, Huber, LeastFavorable, Quantile, Squared, Tukey
from jaxlpa._core.basis import evaluate_monomials
from jaxlpa._core.kernels import KERNEL_PROFILES, evaluate_kernel


class LogCosh(Contrast):
    def rho(self, r):
        return jnp.log(jnp.cosh(r))


@pytest.mark.parametrize(
    "contrast",
    [Huber(), Absolute(), Squared(), Cauchy(), Tukey(), LogCosh(), LeastFavorable(widths=(1.8, 5))],
    ids=repr,
)
def test_rho_psi_psi_deriv_and_weight_are_consistent(contrast, float64):
    r = jnp.array([-9, -3.1, -0.4, 0.2, 1.1, 2.2, 6])

    def differentiate(function):
        return (function(r + 1e-6) - function(r - 1e-6)) / 2e-6

    assert_allclose(contrast.psi(r), differentiate(contrast.rho), atol=1e-6)
    assert_allclose(contrast.psi_deriv(r), differentiate(contrast.psi), atol=1e-6)
    assert_allclose(contrast.weight(r) * r, contrast.psi(r), atol=1e-12)
    assert_allclose(contrast.rho(-r), contrast.rho(r))
    assert contrast.rho(jnp.zeros(())) == 0
    assert 0 < contrast.weight(jnp.zeros(())) < np.inf


@pytest.mark.parametrize("contrast", [Huber(), Cauchy(), Tukey()], ids=repr)
def test_default_constants_are_95_percent_efficient(contrast):
    r = np.linspace(-8, 8, 20001)
    psi = np.asarray(contrast.psi(jnp.asarray(r)))
    density = stats.norm.pdf(r)
    efficiency = np.trapezoid(r * psi * density, r) ** 2 / np.trapezoid(psi**2 * density, r)
    assert_allclose(efficiency, 0.95, atol=1e-3)


def test_contrast_classes_have_distinct_tree_structures():
    for a, b in itertools.combinations([Huber(), Cauchy(), Tukey(), Absolute(), Squared()], 2):
        assert jax.tree.structure(a) != jax.tree.structure(b)


@pytest.mark.parametrize("c", [0, -1.0, np.nan, np.inf, "1", np.ones(2)])
def test_invalid_tuning_constant_raises(c):
    with pytest.raises(ValueError, match="Huber got c="):
        Huber(c)


@pytest.mark.parametrize(
    "build_contrast",
    [
        Huber,
        Cauchy,
        Tukey,
        Quantile,
        pytest.param(lambda width: LeastFavorable(0.5, width), id="scalar_width"),
        pytest.param(lambda width: LeastFavorable(widths=(width, 3)), id="tuple_of_widths"),
    ],
)
def test_captured_jax_constant_is_validated_inside_jit(build_contrast):
    r = jnp.array([-2.0, 0.1, 3.0])

    def compute_psi_in_jit(constant):
        return jax.jit(lambda r: build_contrast(constant).psi(r))(r)

    assert_allclose(compute_psi_in_jit(jnp.array(0.75)), build_contrast(0.75).psi(r), rtol=1e-5)
    with pytest.raises(ValueError, match=r"got [cq]=|widths is"):
        compute_psi_in_jit(jnp.array(-0.75))


@pytest.mark.parametrize("name", KERNEL_PROFILES)
def test_kernels_integrate_to_one_and_vanish_outside(name):
    z = np.linspace(-0.5, 0.5, 201)
    square = jnp.asarray(list(itertools.product(z, z)))
    weights = np.asarray(evaluate_kernel(name, square)).reshape(201, 201)
    assert_allclose(integrate.simpson(integrate.simpson(weights, x=z), x=z), 1, rtol=1e-4)
    assert evaluate_kernel(name, jnp.array([[0.0, 0.501]])) == 0


def test_monomials_are_ordered_by_degree():
    assert_allclose(
        evaluate_monomials(jnp.array([[2.0, 3.0]]), 3), [[1, 2, 3, 4, 6, 9, 8, 12, 18, 27]]
    )
