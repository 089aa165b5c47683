"""The devices of a call's arguments: one device, a mesh with explicit axes, or `jax.shard_map`."""

import functools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from .arrays import is_traced
from .devices import is_tracing
from .threads import call_in_new_thread


def on_argument_devices[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a public function so that it runs on the devices of its JAX arguments."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        def call_with(inputs: tuple[tuple, dict]) -> Any:
            return function(*inputs[0], **inputs[1])

        inputs = arguments, options
        arrays = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.Array)]
        if not is_tracing(arrays):
            return _call_eagerly(call_with, inputs, arrays)
        mesh = find_mesh(arrays)
        if mesh.manual_axes:
            call_with = functools.partial(_call_with_varying_inputs, call_with, mesh)
        if mesh.explicit_axes:
            return _call_with_auto_axes(call_with, mesh, inputs)
        return call_with(inputs)

    return cast(Function, call)


def find_mesh(tree: object) -> AbstractMesh:
    """Return the mesh of the context, or else that of a tracer in `tree`. It may be empty."""
    context_mesh = jax.sharding.get_abstract_mesh()
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if is_traced(leaf)]
    return next((mesh for mesh in (context_mesh, *meshes) if not mesh.empty), context_mesh)


def mark_varying[Tree](tree: Tree) -> Tree:
    """Mark every leaf as varying over all the mesh axes of an enclosing `jax.shard_map`."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes

    def mark(leaf: jax.Array) -> jax.Array:
        invariant_axes = tuple(axis for axis in manual_axes if axis not in _get_varying_axes(leaf))
        return lax.pcast(leaf, invariant_axes, to="varying") if invariant_axes else leaf

    return jax.tree.map(mark, tree) if manual_axes else tree


def _has_mesh(array: jax.Array) -> bool:
    """Return whether `array` is laid out on a device mesh."""
    return isinstance(array.sharding, NamedSharding)


def _get_varying_axes(array: Any) -> frozenset:
    """Return the axes of an enclosing `jax.shard_map` over which `array` may differ."""
    return jax.typeof(array).manual_axis_type.varying


def _call_eagerly(function: Callable, inputs: Any, arrays: list[jax.Array]) -> Any:
    """Call `function` with the device of the largest of `arrays` as the default device.

    Arrays that span several devices are gathered on one of them, and the results are distributed
    again.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        return call_in_new_thread(_call_eagerly, function, inputs, arrays)
    if not arrays:
        return function(inputs)
    largest = max(arrays, key=lambda array: (array.committed, array.size))
    device = min(largest.devices(), key=lambda device: device.id)
    # Constants and settings start on the host. A guard on copies to the host stays in force.
    with jax.default_device(device), jax.transfer_guard_host_to_device("allow"):
        if not any(map(_has_mesh, arrays)):
            return function(inputs)
        on_device, others = eqx.partition(inputs, lambda leaf: isinstance(leaf, jax.Array))
        results = function(eqx.combine(jax.device_put(on_device, device), others))
    if not isinstance(sharding := largest.sharding, NamedSharding):
        return results
    replicated = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.tree.map(
        lambda leaf: jax.device_put(leaf, sharding if leaf.shape == largest.shape else replicated),
        results,
    )


def _call_with_auto_axes(function: Callable, mesh: AbstractMesh, inputs: Any) -> Any:
    """Call `function` with the explicit axes of `mesh` left to the compiler.

    An axis that `vmap` maps over keeps its sharding, and the other axes of a result are replicated.
    """
    tracers, others = eqx.partition(inputs, is_traced)
    call_with_auto_axes: Any = jax.sharding.auto_axes(
        lambda tracers: function(eqx.combine(tracers, others)),
        axes=mesh.explicit_axes,
        out_sharding=PartitionSpec(),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return call_with_auto_axes(tracers)


def _call_with_varying_inputs(function: Callable, mesh: AbstractMesh, inputs: Any) -> Any:
    """Call `function` under `jax.shard_map`, with all its tracers varying over the whole `mesh`.

    Custom derivative rules then see one type. The results vary over the axes that an input did.
    """
    tracers, others = eqx.partition(inputs, is_traced)
    varying_axes = frozenset().union(*map(_get_varying_axes, jax.tree.leaves(tracers)))

    def restore_invariance(leaf: jax.Array) -> jax.Array:
        added_axes = _get_varying_axes(leaf) - varying_axes
        axes = tuple(axis for axis in mesh.manual_axes if axis in added_axes)
        if not axes:
            return leaf
        # The leaf is equal on all these devices, so either reduction returns it unchanged.
        reduce = lax.pmean if jnp.issubdtype(leaf.dtype, jnp.floating) else lax.pmax
        return reduce(leaf, axes)

    return jax.tree.map(restore_invariance, function(eqx.combine(mark_varying(tracers), others)))
