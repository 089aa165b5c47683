"""jit, vmap, grad, and the programs that a GPU would get."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import draw_shapes_image

from jaxlpa import Huber, Lepski, arli, denoise, lepski, local_fit, smooth, smooth_grid

X = np.linspace(0, 1, 32 * 32)
FUNCTIONS = {
    "denoise": denoise,
    "fixed": lambda y: smooth_grid(y, bandwidth=7, contrast=Huber()).value,
    "adaptive": lambda y: smooth_grid(y, degree=0, bandwidth=Lepski(widths=[4, 8])).value,
    "local_fit": lambda y: (
        local_fit(X, y.ravel(), X[::50], [0.1, 0.2], contrast=Huber(9), bound=150).value
    ),
    "series": lambda y: smooth(X[:200], y.ravel()[:200]).value,
    "cloud": lambda y: smooth(np.c_[X, X * 31 % 1], y.ravel()).value,
    "arli": lambda y: arli(np.c_[X**0, X], y.ravel()).coefficients,
    "lepski": lambda y: lepski(y, 50),
}


@pytest.fixture
def images(rng):
    return (draw_shapes_image(32) + 5 * rng.standard_cauchy((2, 32, 32))).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_new_data_do_not_trace_again(name, images, compilations):
    function = FUNCTIONS[name]
    first = function(images[0])
    jax.jit(lambda: 0)()  # the listener hears this one
    assert compilations
    compilations.clear()
    function(images[1])
    assert not compilations
    assert isinstance(first, np.ndarray) and isinstance(function(jnp.asarray(images[0])), jax.Array)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_jit_and_vmap_agree_with_a_loop(name, images):
    function = FUNCTIONS[name]
    differences = np.abs(
        jax.jit(jax.vmap(function))(images) - np.array(list(map(function, images)))
    )
    if name == "cloud":  # rounding moves the learned length scales; the noise scale is 5
        assert differences.mean() < 0.05 and differences.max() < 1
    else:
        assert differences.max() < 0.05


def test_new_settings_do_not_trace_again(images, compilations):
    for value in (6.5, 7.5):
        compilations.clear()
        smooth_grid(images[0], bandwidth=value, contrast=Huber(value), scale=value)
        denoise(images[0], strength=value, scale=value)
    assert not compilations


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n not in ("denoise", "fixed")))
        for n in FUNCTIONS
    ],
)
def test_lowers_for_cuda_at_full_precision_without_callbacks(name, images):
    program = jax.export.export(jax.jit(FUNCTIONS[name]), platforms=["cuda"])(
        images[0]
    ).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", program)
    assert products or name == "lepski"
    assert all(product.count("HIGHEST") == 2 or "bf16" in product for product in products)
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)", program)


@pytest.mark.slow
def test_a_traced_bandwidth_needs_max_bandwidth(rng):
    y = rng.standard_cauchy(2000)
    traced = jax.jit(lambda h: smooth_grid(y, bandwidth=h, max_bandwidth=30))
    assert_allclose(traced(21.0).value, smooth_grid(y, bandwidth=21).value, atol=0.01)
    assert not traced(21.0).status.any() and traced(40.0).status.all()
    with pytest.raises(TypeError, match="max_bandwidth"):
        jax.jit(lambda h: smooth_grid(y, bandwidth=h))(21.0)


def test_importing_changes_no_setting_and_needs_no_extra():
    script = (
        "import sys, jaxlpa; assert 'jax' not in sys.modules;"
        "import jax; before = dict(jax.config.values); from jaxlpa import *;"
        "assert all(jax.config.values[key] == value for key, value in before.items());"
        "assert not {'click', 'matplotlib', 'pandas', 'tifffile', 'sklearn'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
