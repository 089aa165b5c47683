"""Map a function over batches of one shape: in threads on a CPU, and by `lax.map` otherwise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from . import control_flow, devices
from .arrays import (
    Array,
    ceil_div,
    concatenate_trees,
    fetch_integer,
    has_jax_array,
    is_traced,
    pad_rows,
    round_down_to_power_of_two,
    round_up_to_bucket,
    round_up_to_multiple,
    stack_trees,
    take_rows,
    to_numpy,
)
from .jit import call_jitted, jitted
from .sharding import find_mesh
from .threads import get_cpu_count, map_in_threads
from .xla import rematerialize


class BatchBudget(NamedTuple):
    """Which fraction of `devices.get_batch_element_count` a batch fills."""

    thread_divisor: int
    """In a thread of a CPU, where it should fit a cache."""
    device_divisor: int
    min_item_count: int = 1
    """Fewer items use the program for this many, if they fit."""


_ROW_BUDGET = BatchBudget(thread_divisor=8, device_divisor=4, min_item_count=64)


class Batches(NamedTuple):
    """A sequence of batches that are loaded on demand, and so are never all in memory."""

    data: Any
    """The arrays that all the batches read."""
    load: Callable[[Any, Any], Any]
    """A pure function that returns one batch, given `data` and the batch's index."""
    batch_count: int
    active_count: Array | None = None
    """How many batches, from the first, hold more than padding. The others' results are zeros."""
    load_from_numpy: Callable[[Any, np.ndarray], Any] | None = None
    """Stacks several batches of NumPy `data` on the host, so that no new size compiles."""


def map_batches(
    function: Callable[[Any], Any],
    batches: Batches,
    *,
    batches_per_task: int = 1,
    batches_per_step: int = 1,
) -> Any:
    """Apply the callable pytree `function` to each batch, and stack the results.

    An eager call on a CPU gives each thread up to `batches_per_task` batches at a time, in one
    program for any number of batches. Otherwise a compiled loop vectorizes `batches_per_step`.
    """
    if devices.is_eager_on_cpu(function, batches):
        return _map_in_threads(function, batches, batches_per_task)
    return call_jitted(_map_on_device, function, batches, batches_per_step)


def get_batch_size(item_count: int, budget: BatchBudget, item_elements: int, *trees: object) -> int:
    """Return how many of `item_count` items, of `item_elements` numbers each, go into a batch.

    Traced items are split evenly. Otherwise it is a power of two, so that programs are shared.
    """
    is_threaded = devices.is_eager_on_cpu(trees)
    divisor = budget.thread_divisor if is_threaded else budget.device_divisor
    max_size = round_down_to_power_of_two(
        devices.get_batch_element_count() // divisor // item_elements
    )
    if devices.is_tracing(trees):
        return ceil_div(item_count, ceil_div(item_count, max_size))
    return min(max_size, round_up_to_bucket(item_count, budget.min_item_count))


def map_rows(
    function: Callable[[Any, Any], Any],
    table: Any,
    indices: Array,
    row_arguments: Any,
    *,
    elements_per_row: int,
    active_count: Array,
) -> Any:
    """Stack ``function(table[indices[k]], row_arguments[k])`` over the rows k of `indices`.

    One call holds about `elements_per_row` numbers. Rows from `active_count` on may be skipped.
    """
    row_count = len(indices)
    data = table, indices, row_arguments
    batch_size = get_batch_size(row_count, _ROW_BUDGET, elements_per_row, function, data)
    batches = Batches(
        data,
        eqx.Partial(_load_rows, batch_size),
        ceil_div(row_count, batch_size),
        ceil_div(active_count, batch_size),
    )
    return flatten_batches(map_batches(eqx.Partial(_apply_to_rows, function), batches), row_count)


def flatten_batches[Tree](results: Tree, item_count: int) -> Tree:
    """Merge the first two axes (batches, items) of each leaf, and keep `item_count` items."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:item_count], results)


def list_batch_items(batch_index: Array, batch_size: int, item_count: int) -> Array:
    """Return the item indices of one batch. The last item fills up the last batch."""
    return jnp.minimum(batch_index * batch_size + jnp.arange(batch_size), item_count - 1)


def _load_rows(batch_size: int, data: tuple, batch_index: Array) -> tuple:
    """Return one batch of `map_rows`: the gathered rows of the table, and the row arguments."""
    table, indices, row_arguments = data
    rows = list_batch_items(batch_index, batch_size, len(indices))
    gathered = jax.tree.map(lambda leaf: jnp.take(leaf, indices[rows], axis=0, mode="clip"), table)
    return gathered, take_rows(row_arguments, rows)


def _apply_to_rows(function: Callable[[Any, Any], Any], batch: tuple) -> Any:
    """Vectorize `function` over the rows of a `batch` from `_load_rows`."""
    return jax.vmap(function)(*batch)


def map_staged(function: Callable[[Any], Any], items: Any, *captured: object) -> Any:
    """Map an estimator over the first axis of `items`, reusing the programs of a single call.

    Under a trace of `items` or of the `captured` arguments, this is `jax.vmap`.
    """
    if devices.is_tracing(items, captured):
        return jax.vmap(function)(items)
    indices = range(len(jax.tree.leaves(items)[0]))
    return stack_trees(list(map_in_threads(lambda k: function(take_rows(items, k)), indices)))


def _map_in_threads(function: Callable[[Any], Any], batches: Batches, batches_per_task: int) -> Any:
    """Implement `map_batches` with one loading program and one computing program per task."""
    is_numpy = not has_jax_array(batches.data)
    load_from_numpy = batches.load_from_numpy if is_numpy else None
    data = batches.data if load_from_numpy else jax.device_put(batches.data)

    def run_task(indices: np.ndarray) -> Any:
        padded_indices = np.int32(pad_rows(indices, batches_per_task, mode="edge"))
        if load_from_numpy:
            inputs = load_from_numpy(data, padded_indices)
        else:
            inputs = _load_batches(batches.load, data, padded_indices)
        results = call_jitted(_loop, function, inputs, np.int32(len(indices)), is_batch=True)
        results = to_numpy(results) if is_numpy else jax.block_until_ready(results)
        return take_rows(results, slice(len(indices)))

    active_count = batches.batch_count
    if batches.active_count is not None:
        active_count = min(max(fetch_integer(batches.active_count), 1), active_count)
    task_count = round_up_to_multiple(ceil_div(active_count, batches_per_task), get_cpu_count())
    tasks = np.array_split(np.arange(active_count), min(active_count, task_count))
    return pad_rows(concatenate_trees(list(map_in_threads(run_task, tasks))), batches.batch_count)


@jitted
def _load_batches(load: Callable[[Any, Any], Any], data: Any, indices: Array) -> Any:
    """Stack ``load(data, index)`` over `indices`."""
    return jax.vmap(load, (None, 0))(data, indices)


def _loop(function: Callable[[Any], Any], inputs: Any, active_count: Array) -> Any:
    """Apply `function` to the first `active_count` of the stacked `inputs`, one after another."""
    capacity = len(jax.tree.leaves(inputs)[0])
    if capacity == 1:
        return take_rows(function(take_rows(inputs, 0)), None)
    compute = jax.jit(lambda index: function(take_rows(inputs, index)))

    def store(index: Array, results: Any) -> Any:
        return jax.tree.map(
            lambda stacked, new: stacked.at[index].set(new), results, compute(index)
        )

    shapes = compute.eval_shape(active_count)
    zeros = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), shapes)
    return control_flow.fori_loop(0, active_count, store, zeros)


def _map_on_device(function: Callable[[Any], Any], batches: Batches, batches_per_step: int) -> Any:
    """Implement `map_batches` as one `lax.map`."""
    batch_count = batches.batch_count
    batches_per_step = ceil_div(batch_count, ceil_div(batch_count, batches_per_step))
    # The last batch is repeated, because a remainder would compile the function again.
    indices = jnp.arange(round_up_to_multiple(batch_count, batches_per_step), dtype=np.int32)
    indices = jnp.minimum(indices, batch_count - 1)
    # A vectorized step cannot skip some of its batches.
    can_skip = batches_per_step == 1 and batch_count > 1 and batches.active_count is not None
    active_count = jnp.maximum(max_over_vmap(batches.active_count), 1) if can_skip else batch_count

    @jax.jit
    def compute(index: Array) -> Any:
        return function(batches.load(batches.data, index))

    def compute_if_active(index: Array) -> Any:
        shapes = compute.eval_shape(index)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return control_flow.cond(index < active_count, lambda: compute(index), lambda: zeros)

    # The gradient computes each batch again, and does not store its windows.
    step = rematerialize(compute_if_active if can_skip else compute)
    results = lax.map(step, indices, batch_size=batches_per_step if batches_per_step > 1 else None)
    return take_rows(results, slice(batch_count))


@custom_vmap
def max_over_vmap(count: Any) -> Array:
    """Return an integer, or its maximum over any `vmap`, which would run both sides of a branch."""
    return count


max_over_vmap.def_vmap(lambda _, __, counts: (max_over_vmap(counts.max(axis=0)), False))


def compute_if[Tree](condition: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Skip `compute`, which equals `otherwise` unless `condition` holds.

    Under `vmap` it is skipped if the condition holds for no member.
    """
    if is_traced(condition):
        condition = max_over_vmap(condition.astype(np.int32)) > 0
    return control_flow.cond(condition, compute, lambda: otherwise)


def fold_vmap(function: Callable[[Any, Any], Any], settings: Any, frames: Any) -> Any:
    """Call ``function(settings, frames)``, which treats each index of the first axis by itself.

    The axis of a `vmap` is merged into that one, so that the function can still split its work to
    fit a cache. An axis that may be sharded stays separate, so that each device keeps its part.
    """
    mesh = find_mesh(frames)
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return function(settings, frames)
    arrays, static = eqx.partition(settings, eqx.is_array)

    def call(arrays: Any, frames: Any) -> Any:
        return function(eqx.combine(arrays, static), frames)

    def vmap_rule(axis_size: int, is_batched: list, arrays: Any, frames: Any) -> tuple[Any, Any]:
        setting_axes, frame_axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
        if jax.tree.leaves(setting_axes):
            results = jax.vmap(call, (setting_axes, frame_axes))(arrays, frames)
        else:
            frames = jax.vmap(lambda frames: frames, (frame_axes,))(frames)
            results = folded(arrays, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), frames))
            results = jax.tree.map(
                lambda leaf: leaf.reshape(axis_size, -1, *leaf.shape[1:]), results
            )
        return results, jax.tree.map(lambda _: True, results)

    folded = custom_vmap(call)
    folded.def_vmap(vmap_rule)
    # `custom_vmap` has no reverse mode, so derivatives bypass it.
    differentiable = eqx.filter_custom_jvp(lambda *arguments: folded(*arguments))
    differentiable.def_jvp(lambda primals, tangents: eqx.filter_jvp(call, primals, tangents))
    return differentiable(arrays, frames)
