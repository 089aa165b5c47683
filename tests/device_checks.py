"""Checks that need several devices. `test_devices.py` runs them in a process with four CPUs."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxlpa
from jaxlpa import Huber, Lepski, Neighbors, Poisson, Quantile

DEVICE_COUNT = 4
ROW_COUNT = 100
X = np.random.default_rng(3).random(ROW_COUNT)
POINTS = np.random.default_rng(4).random((ROW_COUNT, 2))
DESIGN = np.c_[np.ones(ROW_COUNT), X]
SERIES, IMAGE = (ROW_COUNT,), (24, 24)
LINEAR = {"degree": 1, "contrast": Huber()}


def smooth_with(x, **options):
    return lambda y: jaxlpa.smooth(x, y, **options).value


# Each maps to a function of the data, and the shape of those.
ESTIMATORS = {
    "denoise": (jaxlpa.denoise, IMAGE),
    "despike": (lambda y: jaxlpa.despike(y)[0], IMAGE),
    "smooth_grid": (lambda y: jaxlpa.smooth_grid(y, bandwidth=5, **LINEAR).value, IMAGE),
    "smooth": (smooth_with(X), SERIES),
    "smooth_causal": (smooth_with(X, causal=True), SERIES),
    "smooth_width": (smooth_with(X, bandwidth=0.3, **LINEAR), SERIES),
    "smooth_multivariate": (smooth_with(POINTS), SERIES),
    "layer": (lambda y: jaxlpa.SmoothingLayer(0.3, degree=1)(X, y), SERIES),
    "local_fit": (lambda y: jaxlpa.local_fit(X, y, X[:9], [0.3]).value, SERIES),
    "lepski": (lambda y: jaxlpa.lepski(y, 1.0), IMAGE),
    "regress": (lambda y: jaxlpa.regress(DESIGN, y).coefficients, SERIES),
    "arli": (lambda y: jaxlpa.arli(DESIGN, y).coefficients, SERIES),
}
VARIANTS = {
    "denoise_volume": (jaxlpa.denoise, (9, *IMAGE)),
    "denoise_counts": (
        lambda y: jaxlpa.denoise(y**2, scale=Poisson(), return_fit=True).stderr,
        IMAGE,
    ),
    "smooth_grid_lepski": (lambda y: jaxlpa.smooth_grid(y).value, IMAGE),
    "smooth_quantile": (smooth_with(X, contrast=Quantile(0.7)), SERIES),
    "smooth_periodic": (smooth_with(X, period=1, y_period=20), SERIES),
    "smooth_columns": (smooth_with(X), (ROW_COUNT, 2)),
    "smooth_minimax": (smooth_with(X, bandwidth=Neighbors(30), contrast="minimax"), SERIES),
    "smooth_lepski": (smooth_with(POINTS, bandwidth=Lepski(widths=[0.5, 1]), **LINEAR), SERIES),
}
ALL = ESTIMATORS | VARIANTS


def create_devices():
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_numpy_rank_promotion", "raise")


def draw_data(*shape):
    return np.float32(np.random.default_rng(0).standard_t(3, shape))


def shard_batch(shape):
    mesh = jax.make_mesh((DEVICE_COUNT,), ("batch",))
    return mesh, jax.device_put(
        draw_data(DEVICE_COUNT, *shape), jax.NamedSharding(mesh, jax.P("batch"))
    )


def map_over_shards(function, mesh):
    specs = {"in_specs": jax.P("batch"), "out_specs": jax.P("batch")}
    return jax.shard_map(jax.vmap(function), mesh=mesh, **specs)


def count_fetched_elements(call):
    """Return the result of `call`, and the size of the largest JAX array that it gave to NumPy."""
    sizes = [0]

    def record(convert):
        def wrapper(array, *arguments, **options):
            sizes.extend(
                leaf.size for leaf in jax.tree.leaves(array) if isinstance(leaf, jax.Array)
            )
            return convert(array, *arguments, **options)

        return wrapper

    converters = {name: record(getattr(np, name)) for name in ("asarray", "asanyarray", "array")}
    with (
        mock.patch.multiple(np, **converters),
        mock.patch("jax.device_get", record(jax.device_get)),
    ):
        return call(), max(sizes)


def check_residency(name):
    function, shape = ALL[name]
    data = jax.device_put(draw_data(*shape), jax.devices()[1])
    function(data)
    with (
        jax.transfer_guard_device_to_host("disallow"),
        jax.transfer_guard_device_to_device("disallow"),
    ):
        result, largest_fetch = count_fetched_elements(lambda: function(data))
    assert largest_fetch <= 5 and result.devices() == data.devices()
    assert_allclose(result, function(np.asarray(data)), atol=0.02)


def check_tracing(name):
    function, shape = ALL[name]
    mesh, batch = shard_batch(shape)
    expected_shape = (DEVICE_COUNT, *jax.eval_shape(function, draw_data(*shape)).shape)
    assert jax.eval_shape(map_over_shards(function, mesh), batch).shape == expected_shape
    with jax.set_mesh(mesh):
        assert jax.eval_shape(jax.vmap(function), batch).shape == expected_shape


def check_sharded_results(name):
    function, shape = ALL[name]
    mesh, batch = shard_batch(shape)
    expected = [function(data) for data in np.asarray(batch)]
    for mapped in (jax.vmap(function), map_over_shards(function, mesh)):
        result = jax.jit(mapped)(batch)
        assert result.sharding.is_equivalent_to(batch.sharding, result.ndim)
        assert_allclose(result, expected, atol=0.02)


def check_sharded_gradients(name):
    function, shape = ALL[name]
    mesh, batch = shard_batch(shape)

    def compute_gradient(mapped, batch):
        return jax.jit(jax.grad(lambda batch: jnp.sum(mapped(batch) ** 2)))(batch)

    expected = compute_gradient(jax.vmap(function), np.asarray(batch))
    with jax.set_mesh(mesh):
        for mapped in (jax.vmap(function), map_over_shards(function, mesh)):
            assert_allclose(
                compute_gradient(mapped, batch), expected, atol=0.02 * abs(expected).max()
            )


def check_replicated_input_gives_a_replicated_result():
    mesh, _ = shard_batch(SERIES)
    function, y = ALL["arli"][0], draw_data(*SERIES)
    replicated = jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    assert_allclose(jax.jit(replicated)(y), function(y), atol=1e-3)


def check_eager_calls_under_a_mesh():
    mesh, batch = shard_batch(IMAGE)
    expected = jaxlpa.despike(np.asarray(batch), axes=(1, 2))[0]
    with jax.set_mesh(mesh):
        cleaned = jaxlpa.despike(batch, axes=(1, 2))[0]
        assert_allclose(jaxlpa.despike(np.asarray(batch), axes=(1, 2))[0], expected)
    assert cleaned.sharding == batch.sharding
    assert_allclose(cleaned, expected, atol=1e-4)
