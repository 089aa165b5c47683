"""NumPy, JAX, `jit` and `vmap` give one estimate, within a standard error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxlpa import (
    Huber,
    Lepski,
    Minimax,
    Neighbors,
    TheoreticalLepski,
    denoise,
    despike,
    regress,
    smooth,
    smooth_grid,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def compute_distance(fit, expected):
    """Return the largest difference between two fits, in standard errors of `expected`."""
    assert_array_equal(np.isnan(fit.value), np.isnan(expected.value))
    return np.nanmax(np.abs(fit.value - expected.value) / expected.stderr)


def draw_response(x, seed, missing):
    """Draw a sine with a step under heteroscedastic t3 noise, with a `missing` fraction of NaN."""
    rng = np.random.default_rng(seed)
    first, last = x.reshape(len(x), -1).T[[0, -1]]
    y = np.sin(5 * first) + rng.uniform(1, 10) * (first > rng.uniform(0.3, 0.7))
    y = y + (0.05 + 0.3 * last) * rng.standard_t(3, len(x))
    return np.float32(np.where(rng.random(len(x)) < missing, np.nan, y))


def build_raster(side):
    return np.indices((side, side)).reshape(2, -1).T / (side - 1)


def wrap_for_grid(function, **options):
    return lambda _, y: jax.tree.map(lambda a: a.ravel(), function(y.reshape(24, 24), **options))


LINE, CLOUD = np.random.default_rng(0).random(3000), np.random.default_rng(1).random((300, 2))
PLAIN = {"degree": 1, "contrast": Huber()}
CASES = {
    "series": (LINE[:200], smooth),
    "width": (LINE, functools.partial(smooth, bandwidth=0.1, max_neighbors=400, **PLAIN)),
    "neighbors": (LINE, functools.partial(smooth, bandwidth=Neighbors(fraction=0.1), **PLAIN)),
    "widths": (LINE[:500], functools.partial(smooth, bandwidth=Lepski(1, [0.05, 0.2]), **PLAIN)),
    "cloud": (CLOUD, functools.partial(smooth, **PLAIN)),
    "raster": (build_raster(48), smooth),
    "grid": (build_raster(24), wrap_for_grid(smooth_grid, bandwidth=5, **PLAIN)),
    "adaptive grid": (build_raster(24), wrap_for_grid(smooth_grid)),
    "denoise": (build_raster(24), wrap_for_grid(denoise, fill=True, return_fit=True)),
}
QUICK = {"series": "vmap", "grid": "vmap"}


def take_member(fits, k):
    return jax.tree.map(lambda a: np.asarray(a)[k], fits)


@pytest.mark.parametrize(
    ("name", "transformation"),
    [
        (name, transformation) if QUICK.get(name) == transformation else slow(name, transformation)
        for name in CASES
        for transformation in ("vmap", "jit", "jit of y")
    ],
)
def test_eager_and_transformed_calls_agree(name, transformation):
    x, function = CASES[name]
    x = np.float32(x)
    jitted, jitted_in_y = jax.jit(function), jax.jit(lambda y: function(x, y))
    mapped = jax.jit(jax.vmap(function, (None, 0)))
    traced = {
        "jit": lambda y: jitted(x, y),
        "jit of y": jitted_in_y,
        "vmap": lambda y: take_member(mapped(x, np.stack([-y[::-1], y])), 1),
    }[transformation]

    @settings(max_examples=6, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 2**16), st.sampled_from([0, 0.3]))
    def check(seed, missing):
        y = draw_response(x, seed, missing)
        expected, from_jax = function(x, y), function(jnp.asarray(x), jnp.asarray(y))
        assert isinstance(expected.value, np.ndarray) and isinstance(from_jax.value, jax.Array)
        # On a raster, rounding decides among equally near neighbors.
        assert compute_distance(from_jax, expected) < (0.5 if name == "raster" else 0.1)
        assert compute_distance(traced(y), expected) < 1

    check()


def test_traced_width_uses_the_same_centers_beside_a_step(rng):
    x = np.linspace(0, 1, 8000)
    y = 10 * (x > 0.5) + 0.3 * rng.standard_normal(8000)
    traced = jax.jit(lambda h: smooth(x, y, bandwidth=h, max_neighbors=420, **PLAIN))
    assert compute_distance(traced(0.05), smooth(x, y, bandwidth=0.05, **PLAIN)) < 0.1


@pytest.mark.parametrize(
    ("x", "rule", "degree"),
    [(LINE[:300], Minimax(2), 1), slow(CLOUD, Minimax(2), 1), slow(LINE, TheoreticalLepski(), 3)],
)
def test_theoretical_bandwidths_ignore_missing_rows(x, rule, degree):
    y = draw_response(x, 0, 0.8)
    fit = jax.jit(lambda y: smooth(x, y, bandwidth=rule, degree=degree))(y)
    expected = smooth(x[~np.isnan(y)], y[~np.isnan(y)], x, bandwidth=rule, degree=degree)
    assert_allclose(fit.bandwidth, expected.bandwidth, rtol=1e-4)
    assert compute_distance(fit, expected) < 1


@pytest.mark.slow
def test_missing_rows_do_not_move_the_chunks_of_a_long_series():
    x = np.linspace(0, 1, 40_000)
    y = draw_response(x, 0, 0.4)
    assert compute_distance(jax.jit(lambda y: smooth(x, y))(y), smooth(x, y)) < 0.1


def test_jax_offsets_are_subtracted_before_rounding(rng):
    t = np.arange(200)
    seconds, y = np.int32(t + 1_700_000_000), np.sin(t / 20) + 0.1 * rng.standard_normal(200)
    assert compute_distance(smooth(jnp.asarray(seconds), jnp.asarray(y)), smooth(t, y)) < 0.01
    design, y = np.c_[np.ones(200), seconds], np.float32(y + 0.3 * t)
    expected = regress(design, y).coefficients
    assert_allclose(regress(design, jnp.asarray(y)).coefficients, expected, rtol=1e-5)
    frame = np.int32(2**30 + np.round(10 * rng.standard_normal((64, 64))))
    frame[::9, ::9] += 200
    clean, outliers = despike(jnp.asarray(frame))
    assert_array_equal(outliers, despike(frame - 2**30)[1])
    assert np.abs(np.asarray(clean) - 2**30).max() < 50


@pytest.mark.slow
def test_offsets_are_subtracted_under_jit(rng):
    t = np.arange(200)
    seconds, y = np.int32(t + 1_700_000_000), np.sin(t / 20) + 0.1 * rng.standard_normal(200)
    assert compute_distance(jax.jit(smooth)(seconds, y), smooth(t, y)) < 0.01
    design, y = np.c_[np.ones(200), seconds], y + 0.3 * t
    line = jax.jit(lambda y: regress(design, y))(y)
    assert_allclose(line.coefficients, regress(design, y).coefficients, rtol=1e-4)
    x, y = 5.4e6 + 100 * CLOUD, draw_response(CLOUD, 0, 0.2)
    assert compute_distance(jax.jit(lambda y: smooth(x, y, **PLAIN))(y), smooth(x, y, **PLAIN)) < 1
