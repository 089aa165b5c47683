"""Simulation and fitting of batches of replications, on all devices of all processes."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather
from jax.sharding import Mesh, PartitionSpec

from .._execution import devices, threads
from .._execution.arrays import ceil_div, get_working_dtype
from .._execution.jit import store_program
from .._tuning.serialization import prefix_errors
from ._config import Scenario, StudyConfig, StudyTask
from ._measures import EstimatorOutput, GroundTruth, Measures
from ._methods import DataShape, PreparedEstimator, StudyEstimator, differentiate_along

_MAX_PROGRAM_COUNT = 64  # in memory; each holds up to 50 MiB
_BATCHES_PER_ROUND = 16  # for each thread, between two writes to the disk
_MEMORY_SAFETY_FACTOR = 4  # on an estimator's `element_count`, for the default batch size


class SimulatedData(NamedTuple):
    """One replication's data."""

    x: Array | np.ndarray
    y: Array | np.ndarray
    truth: Array | np.ndarray
    """The signal at `x`."""


def _derive_scenario_key(seed: int, scenario: Scenario) -> Array:
    """Return a random key from `seed` and a hash of the specs and the size of `scenario`."""
    text = json.dumps([*(entry.spec for entry in scenario.entries), scenario.n], sort_keys=True)
    text = json.dumps(json.loads(text, parse_int=float), sort_keys=True)  # 1 hashes like 1.0
    digest_words = np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], "<u4")
    key_data = jnp.asarray(digest_words ^ np.array([0, seed], np.uint32))
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def simulate_data(seed: int, scenario: Scenario, replication: Array) -> SimulatedData:
    """Draw x of shape (n, d), y and the truth for the replication with index `replication`.

    The data depend only on `seed`, the settings of `scenario` and `replication`.
    """
    key = jax.random.fold_in(_derive_scenario_key(seed, scenario), replication)
    design_key, noise_key = jax.random.split(key)
    design = scenario.design.implementation
    signal = scenario.signal.implementation
    x = design.draw(design_key, scenario.n, signal.dimension)
    truth = signal.function(x).astype(x.dtype)
    y = scenario.noise.implementation(noise_key, x, truth).astype(x.dtype)
    if design.corrupt_positions is not None:
        x = design.corrupt_positions(jax.random.fold_in(design_key, 1), x)
        truth = signal.function(x).astype(x.dtype)
    return SimulatedData(x, y, truth)


@dataclasses.dataclass(frozen=True)
class _ProgramSpec:
    """A function to compile. Specs that are equal apart from `function` use one program."""

    cache_key: tuple
    run_token: object | None
    """None unless `function` calls user-defined code, which may change between runs."""
    mesh: Mesh
    function: Callable = dataclasses.field(compare=False)
    """Takes the traced options and one replication's input."""


@functools.lru_cache(_MAX_PROGRAM_COUNT)
def _build_batched_program(spec: _ProgramSpec) -> Any:
    """Return `spec.function` jitted, mapped over replications and sharded over `spec.mesh`."""
    batched = jax.vmap(spec.function, (None, 0))
    if spec.mesh.size > 1:
        sharded = PartitionSpec("replications")
        batched = jax.shard_map(
            batched,
            mesh=spec.mesh,
            in_specs=(PartitionSpec(), sharded),
            out_specs=sharded,
            check_vma=False,
        )
    is_persistent = spec.run_token is None and spec.mesh.size == 1
    description = spec.cache_key if is_persistent else None
    return store_program(batched, description, devices.is_eager_on_cpu())


def _simulate_replication(
    seed: int,
    scenario: Scenario,
    measures: Measures,
    snap_points: Callable[[np.ndarray], np.ndarray],
    _: None,
    replication: Array,
) -> tuple[tuple, GroundTruth]:
    """Return (x, y) of `replication`, and the truth at the evaluation points of `measures`.

    `snap_points` is the estimator's. The unused argument stands for the traced options.
    """
    data = simulate_data(seed, scenario, replication)
    signal = scenario.signal.implementation
    points = jnp.asarray(snap_points(measures.build_fixed_points(signal.dimension)), data.x.dtype)
    points = jnp.concatenate([points, data.x[: measures.count_observation_points(scenario.n)]])
    derivatives = [
        differentiate_along(signal.function, points, axis - 1) for axis in measures.derivative_axes
    ]
    values = signal.function(points)
    noise = data.y - data.truth if measures.has_outlier_rates else None
    return (data.x, data.y), GroundTruth(values, derivatives, noise)


def _fit_replication(
    estimator: StudyEstimator,
    shape: DataShape,
    measures: Measures,
    traced_options: dict[str, Any],
    data: tuple,
) -> EstimatorOutput:
    """Fit `estimator` to `data`, one pair (x, y), and return the outputs that `measures` needs."""
    x, y = data
    prepared = estimator.prepare(shape, traced_options)
    namespace = np if prepared.runs_on_host else jnp
    fixed_points = measures.build_fixed_points(shape.dimension).astype(x.dtype)
    points = namespace.concatenate([fixed_points, x[: measures.count_observation_points(len(x))]])
    return measures.select_outputs(prepared.fit(x, y, points), namespace)


class SimulationEngine:
    """Runs the tasks of `config`, with `batch_size` replications on each device (None: automatic).

    The constructor traces every task, so that errors are raised before any work starts.
    """

    def __init__(self, config: StudyConfig, batch_size: int | None) -> None:
        self._config = config
        self._device_batch_size = batch_size
        self._mesh = Mesh(np.array(devices.list_devices()), ("replications",))
        uses_threads = self._mesh.size == 1 and devices.is_eager_on_cpu()
        self._thread_count = threads.get_cpu_count() if uses_threads else 1
        self._run_token = object()
        self._is_blocking_by_signature: dict[tuple, bool] = {}
        self._thread_safe_tasks = {task.labels for task in config.tasks if self._trace_task(task)}

    def _trace_task(self, task: StudyTask) -> bool:
        """Trace the programs of `task`, and return whether its batches may run in threads."""
        scenario = task.scenario
        with prefix_errors(f"estimators.{task.estimator.label}"):
            runs_on_host = self._prepare_estimator(task).runs_on_host
            indices = jax.ShapeDtypeStruct((self._compute_batch_size(task),), np.uint32)
        with prefix_errors(f"signals.{scenario.signal.label} with noises.{scenario.noise.label}"):
            simulate = self._build_simulation_program(task)
            data, _ = simulate.jitted.eval_shape(None, indices)
        if runs_on_host:
            return False
        with prefix_errors(f"estimators.{task.estimator.label}"):
            fit = self._build_fit_program(task)
            traced_options = task.estimator.implementation.traced_options
            fit_arguments = jax.eval_shape(lambda tree: tree, (traced_options, data))
            # No short circuit: lowering each program is what reveals its errors.
            simulation_blocks = self._is_blocking(simulate, (None, indices))
            fit_blocks = self._is_blocking(fit, fit_arguments)
        return not (simulation_blocks or fit_blocks)

    def _is_blocking(self, program: Any, arguments: tuple) -> bool:
        """Return `_has_blocking_call` for `program` and abstract `arguments`, memoized."""
        leaves, structure = jax.tree.flatten(arguments)
        signature = program, tuple(leaves), structure
        if signature not in self._is_blocking_by_signature:
            self._is_blocking_by_signature[signature] = _has_blocking_call(program, *arguments)
        return self._is_blocking_by_signature[signature]

    def _describe_data(self, scenario: Scenario) -> DataShape:
        """Return the static properties of the data and evaluation points in `scenario`."""
        measures = self._config.measures
        dimension = scenario.signal.implementation.dimension
        design = scenario.design.implementation
        point_count = len(measures.build_fixed_points(dimension))
        point_count += measures.count_observation_points(scenario.n)
        return DataShape(scenario.n, dimension, point_count, design.max_density, design.is_grid)

    def _prepare_estimator(self, task: StudyTask) -> PreparedEstimator:
        """Specialize the estimator of `task`, with concrete options, to its scenario."""
        estimator = task.estimator.implementation
        return estimator.prepare(self._describe_data(task.scenario), estimator.traced_options)

    def _build_simulation_program(self, task: StudyTask) -> Any:
        """Return `_simulate_replication` for `task`, batched over replication indices."""
        config = self._config
        scenario = task.scenario
        snap_points = self._prepare_estimator(task).snap_points
        cache_key = (
            json.dumps([entry.spec for entry in scenario.entries]),
            scenario.n,
            config.seed,
            config.measures,
            snap_points is np.asarray,
            get_working_dtype(),
        )
        is_user_defined = any(entry.is_user_defined for entry in scenario.entries)
        run_token = self._run_token if is_user_defined else None
        simulate = functools.partial(
            _simulate_replication, config.seed, scenario, config.measures, snap_points
        )
        return _build_batched_program(_ProgramSpec(cache_key, run_token, self._mesh, simulate))

    def _build_fit_program(self, task: StudyTask) -> Any:
        """Return `_fit_replication` for `task`, batched over data: compiled, or a host loop."""
        estimator = task.estimator.implementation
        shape = self._describe_data(task.scenario)
        measures = self._config.measures
        fit = functools.partial(_fit_replication, estimator, shape, measures)

        def fit_batch_on_host(traced_options: dict[str, Any], data: tuple) -> EstimatorOutput:
            x, y = (np.array(array, float) for array in data)
            outputs = [fit(traced_options, pair) for pair in zip(x, y, strict=True)]
            return jax.tree.map(lambda *arrays: np.stack(arrays), *outputs)

        if self._prepare_estimator(task).runs_on_host:
            return fit_batch_on_host
        cache_key = estimator.cache_key, shape, measures, get_working_dtype()
        run_token = self._run_token if task.estimator.is_user_defined else None
        return _build_batched_program(_ProgramSpec(cache_key, run_token, self._mesh, fit))

    def _compute_batch_size(self, task: StudyTask) -> int:
        """Return the number of replications of `task` in one call, over all local devices."""
        max_per_device = self._device_batch_size
        if max_per_device is None:
            element_count = _MEMORY_SAFETY_FACTOR * self._prepare_estimator(task).element_count
            max_per_device = devices.get_batch_element_count() // element_count
        worker_count = self._mesh.size * self._thread_count
        count_per_worker = ceil_div(self._config.replication_count, worker_count)
        return self._mesh.size * max(1, min(max_per_device, count_per_worker))

    def compute_metrics(self, task: StudyTask, start: int, stop: int) -> np.ndarray:
        """Run one round of replications of `task` from `start`, which may end before `stop`.

        Every process gets the rows of `Measures.compute_metrics` for the whole round.
        """
        fit = self._build_fit_program(task)
        simulate = self._build_simulation_program(task)
        batch_size = self._compute_batch_size(task)
        process_count = jax.process_count()

        def run_batch(batch_start: int) -> np.ndarray:
            indices = np.arange(batch_start, batch_start + batch_size, dtype=np.uint32)
            data, truth = simulate(None, indices)
            output = fit(task.estimator.implementation.traced_options, data)
            output, truth = jax.tree.map(lambda array: np.asarray(array, float), (output, truth))
            return self._config.measures.compute_metrics(output, truth)

        count_per_process = min(
            self._thread_count * _BATCHES_PER_ROUND * batch_size,
            ceil_div(stop - start, process_count),
        )
        if process_count > 1:  # the batch size may differ between machines
            count_per_process = int(broadcast_one_to_all(np.int32(count_per_process)))
        local_start = start + jax.process_index() * count_per_process
        batch_starts = range(local_start, local_start + count_per_process, batch_size)
        uses_threads = self._thread_count > 1 and task.labels in self._thread_safe_tasks
        map_batches = threads.map_in_threads if uses_threads else map
        metrics = np.concatenate(list(map_batches(run_batch, batch_starts)))[:count_per_process]
        if process_count > 1:  # as 32-bit words, since JAX would round float64 in 32-bit mode
            metrics = np.asarray(process_allgather(metrics.view(np.uint32), tiled=True)).view(float)
        return metrics[: stop - start]


def _has_blocking_call(program: Any, *arguments: Any) -> bool:
    """Return whether `program`, lowered for `arguments`, calls LAPACK or a host callback.

    These block inside XLA's thread pool, so two concurrent calls can deadlock.
    """
    return bool(re.search(r"@\w*(lapack|callback)", program.jitted.lower(*arguments).as_text()))
