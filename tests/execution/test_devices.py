"""JAX arrays stay on their device, keep their dtype, and may be sharded."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import device_checks
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device_checks import ALL, ESTIMATORS
from numpy.testing import assert_allclose

import jaxlpa
from jaxlpa._execution import neighbor_search


def select(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def run_on_four_devices():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, device_checks.create_devices) as pool:
        yield lambda check, *arguments: pool.submit(check, *arguments).result()


@pytest.mark.parametrize("name", select(ALL, ("despike", "lepski", "arli")))
def test_an_eager_call_keeps_its_data_on_their_device(name, run_on_four_devices):
    run_on_four_devices(device_checks.check_residency, name)


@pytest.mark.parametrize("name", select(ALL, ESTIMATORS))
def test_shard_map_and_explicit_meshes_trace(name, run_on_four_devices):
    run_on_four_devices(device_checks.check_tracing, name)


@pytest.mark.parametrize("name", select(ESTIMATORS, ("lepski", "local_fit")))
def test_a_sharded_batch_equals_plain_calls(name, run_on_four_devices):
    run_on_four_devices(device_checks.check_sharded_results, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layer", "smooth_grid", "regress"])
def test_a_sharded_gradient_equals_the_plain_one(name, run_on_four_devices):
    run_on_four_devices(device_checks.check_sharded_gradients, name)


@pytest.mark.slow
def test_a_replicated_input_of_shard_map_gives_a_replicated_result(run_on_four_devices):
    run_on_four_devices(device_checks.check_replicated_input_gives_a_replicated_result)


@pytest.mark.slow
def test_eager_calls_work_on_sharded_arrays_and_under_a_mesh(run_on_four_devices):
    run_on_four_devices(device_checks.check_eager_calls_under_a_mesh)


@pytest.mark.parametrize(
    "name", [name for name in ESTIMATORS if name not in ("lepski", "regress", "arli")]
)
def test_a_bfloat16_array_gives_bfloat16(name):
    function, shape = ESTIMATORS[name]
    assert jax.eval_shape(function, jax.ShapeDtypeStruct(shape, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.slow
def test_a_large_cloud_fetches_its_positions_and_never_its_responses(monkeypatch):
    x, y = (
        jnp.asarray(device_checks.POINTS),
        jnp.asarray(device_checks.draw_data(len(device_checks.POINTS))),
    )
    options = {"bandwidth": jaxlpa.Neighbors(48), "degree": 1}
    expected, queries = jaxlpa.smooth(x, y, **options).value, []
    build_kd_tree = neighbor_search._build_kd_tree
    monkeypatch.setattr(neighbor_search, "_MAX_EXHAUSTIVE_PAIRS", 0)
    monkeypatch.setattr(
        neighbor_search,
        "_build_kd_tree",
        lambda query: queries.append(query) or build_kd_tree(query),
    )
    assert_allclose(jaxlpa.smooth(x, y, **options).value, expected, atol=1e-4)
    fetched = [leaf for query in queries for leaf in jax.tree.leaves(query) if leaf.size > 2]
    assert fetched and all(
        isinstance(leaf, np.ndarray) and leaf.shape[1:] == (2,) for leaf in fetched
    )
