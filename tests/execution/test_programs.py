"""What compiles, how often, and what is kept."""

import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlpa import Huber, arli, denoise, despike, local_fit, regress, smooth, smooth_grid
from jaxlpa._execution import batching, codegen, devices, jit, threads
from jaxlpa._execution.arrays import round_up_to_bucket


def draw_image(rng):
    return rng.standard_t(3, rng.integers(200, 461, 2)).astype(np.float32)


def draw_rows(rng, min_count, max_count, column_count):
    n = rng.integers(min_count, max_count + 1)
    return rng.random((n, column_count)), rng.standard_t(3, n)


SIZES = {
    "denoise": lambda rng: denoise(draw_image(rng)),
    "despike": lambda rng: despike(draw_image(rng)),
    "regress": lambda rng: regress(*draw_rows(rng, 20, 240, 3)),
    "cloud": lambda rng: smooth(*draw_rows(rng, 300, 900, 2)),
    "series": lambda rng: smooth(*draw_rows(rng, 100, 256, 1)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=pytest.mark.slow) if k == "cloud" else k for k in SIZES]
)
def test_few_of_nine_sizes_compile(name, rng, compilations):
    compiled = 0
    for _ in range(9):
        compilations.clear()
        SIZES[name](rng)
        compiled += bool(compilations)
    assert compiled <= 3


def test_size_buckets_are_few_and_waste_little():
    sizes = np.arange(1, 2**20, 7)
    padded = np.array([round_up_to_bucket(size, 256, 2**12) for size in sizes.tolist()])
    assert np.all(padded >= sizes) and len(np.unique(padded)) < 100
    assert np.max((padded / sizes)[sizes > 2**16]) <= 1 + 1 / 16


def test_the_least_recently_used_programs_are_freed():
    class Double:
        def __call__(self, array):
            return 2 * array

    function = Double()
    assert_array_equal(jit.call_jitted(function, np.ones(3)), 2)
    function = weakref.ref(function)
    gc.collect()
    assert function() is not None
    jax.eval_shape(lambda: [jit.call_jitted(jnp.negative, jnp.ones(n)) for n in range(200)])
    gc.collect()
    assert function() is None


def load_four(table, batch_index):
    return table[4 * batch_index + jnp.arange(4)]


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("batches_per_step", [1, 4])
def test_batches_return_in_order_and_padding_is_skipped(transform, batches_per_step):
    def sum_batches(table):
        batches = batching.Batches(table, load_four, 11, active_count=np.int32(9))
        return batching.map_batches(
            jnp.sum, batches, batches_per_task=3, batches_per_step=batches_per_step
        )

    table = np.arange(44.0) ** 2
    sums = transform(sum_batches)(table)
    assert_array_equal(sums[:9], table.reshape(11, 4).sum(axis=1)[:9])
    assert batches_per_step > 1 or not sums[9:].any()


def test_threads_may_start_threads():
    def sum_up_to(k):
        return sum(threads.map_in_threads(abs, range(-k, 1)))

    sums = list(threads.map_in_threads(sum_up_to, range(40)))
    assert sums == [k * (k + 1) // 2 for k in range(40)]


def read_settings(_):
    names = "debug_nans", "disable_jit", "default_matmul_precision", "enable_x64"
    return [getattr(jax.config, f"jax_{name}") for name in names]


def test_threads_inherit_the_jax_settings_of_their_caller():
    defaults = read_settings(None)
    precision = jax.default_matmul_precision("highest")
    with jax.debug_nans(True), jax.disable_jit(), precision, jax.enable_x64(True):
        inherited = list(threads.map_in_threads(read_settings, range(4)))
    assert inherited == [[True, True, "highest", True]] * 4
    assert list(threads.map_in_threads(read_settings, range(4))) == [defaults] * 4


def test_dask_workers_inherit_64_bit_mode(rng):
    frames = dask.array.from_array(rng.standard_normal((2, 64)), chunks=(1, 64))
    with jax.enable_x64(True):
        lazy = despike(frames + 1000 * (np.arange(64) == 9)[None], axes=1)[0]
        expected = despike(np.asarray(frames) + 1000 * (np.arange(64) == 9)[None], axes=1)[0]
    assert_allclose(lazy.compute(scheduler="threads"), expected, rtol=1e-12)


def test_batches_are_sized_by_the_free_memory_and_bfloat16_by_the_card(monkeypatch):
    statistics = {"bytes_limit": 2**34, "bytes_in_use": 0}
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: statistics, compute_capability="7.5")
    monkeypatch.setattr(devices, "get_default_device", lambda: gpu)
    element_count = devices.get_batch_element_count()
    statistics["bytes_in_use"] = 3 * 2**32
    assert devices.get_batch_element_count() == element_count // 4
    assert codegen.get_network_dtype() == np.float32
    gpu.compute_capability = "9.0"
    assert codegen.get_network_dtype() == jnp.bfloat16


X = 1.7e9 + np.arange(40_000)
Y = 1e9 + np.sin(X / 50) + 0.1 * np.random.default_rng(0).standard_t(3, 40_000)
PLAIN = {"degree": 0, "contrast": Huber()}
CALLS = {
    "width": lambda: smooth(X[:200], Y[:200], bandwidth=24, **PLAIN).value,
    "despike": lambda: despike(Y[:1200].reshape(30, 40))[0],
    "series": lambda: smooth(X[:200], Y[:200]).value,
    "long series": lambda: smooth(X, Y, degree=0).value,
    "many series": lambda: smooth(X[:100], Y[:2000].reshape(20, 100).T, degree=0).value,
    "cloud": lambda: smooth(np.c_[X, X**2 % 97][:300], Y[:300], **PLAIN).value,
    "local_fit": lambda: local_fit(X[:300], Y[:300], None, [30], **PLAIN).value,
    "grid": lambda: smooth_grid(Y[:1200].reshape(30, 40), bandwidth=5, **PLAIN).value,
    "adaptive grid": lambda: smooth_grid(Y[:1200].reshape(30, 40), scale=X[:40] * 0 + 0.1).value,
    "causal": lambda: smooth(X[:200], Y[:200], causal=True).value,
    "regress": lambda: regress(np.c_[X * 0 + 1, np.sin(X / 50)][:300], Y[:300]).residuals + 1e9,
    "arli": lambda: arli(np.c_[X * 0 + 1, np.sin(X / 50)][:300], Y[:300]).residuals + 1e9,
    "denoise": lambda: denoise(Y[:6300].reshape(70, 90), return_fit=True).value,
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (k > 1)) for k, name in enumerate(CALLS)],
)
def test_accelerator_code_matches_cpu_code_and_compiles_once(name, as_accelerator, compilations):
    expected = CALLS[name]()
    as_accelerator()
    compilations.clear()
    first = CALLS[name]()
    assert compilations and isinstance(first, np.ndarray)
    compilations.clear()
    assert_array_equal(CALLS[name](), first)
    assert not compilations
    assert_allclose(first - 1e9, expected - 1e9, atol=0.03 if name == "denoise" else 0.01)


def test_unknown_compiler_option_is_dropped():
    script = """
import numpy as np
from jaxlpa._execution import jit
jit._CPU_COMPILER_OPTIONS = {"xla_no_such_option": 1}
assert jit.call_jitted(lambda array: array.sum(), np.ones(3), is_batch=True) == 3
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
