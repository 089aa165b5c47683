"""Array types, size buckets, and the operations that move data without computing on them."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

Array = np.ndarray | jax.Array
Number = float | Array

_BUCKETS_PER_DOUBLING = 16  # among large sizes, so that padding adds at most a sixteenth


def has_jax_array(*trees: object) -> bool:
    """Return whether any leaf is a JAX array or a tracer."""
    # The exact type test is faster than isinstance with JAX's metaclass.
    leaves = (leaf for leaf in jax.tree.leaves(trees) if type(leaf) is not np.ndarray)
    return any(isinstance(leaf, jax.Array) for leaf in leaves)


def get_array_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf is a JAX array, and otherwise `numpy`.

    It serves code that works in the user's units, where NumPy data must stay in float64.
    """
    return jnp if has_jax_array(trees) else np


def is_traced(*trees: object) -> bool:
    """Return whether any leaf is a tracer of a JAX transformation."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def to_numpy[Tree](tree: Tree) -> Tree:
    """Fetch the JAX arrays of `tree` to the host. Tracers and other leaves are unchanged."""

    def is_concrete(leaf: object) -> bool:
        return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)

    leaves, structure = jax.tree.flatten(tree)
    if not any(map(is_concrete, leaves)):
        return tree
    # Like `jax.device_get`, this is an explicit transfer. It has less overhead for each array.
    with jax.transfer_guard_device_to_host("allow"):
        return structure.unflatten(
            np.asarray(leaf) if is_concrete(leaf) else leaf for leaf in leaves
        )


def to_jax[Tree](tree: Tree) -> Tree:
    """Put the NumPy arrays of `tree` on the default device, without compiling anything."""
    convert = jnp.asarray if is_traced(tree) else jax.device_put
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else convert(leaf), tree)


def fetch_integer(value: Array, if_traced: Any = None) -> Any:
    """Return the scalar `value` as a Python integer, or `if_traced` if it is a tracer."""
    return if_traced if is_traced(value) else int(to_numpy(value))


def stop_gradient[Tree](tree: Tree) -> Tree:
    """Apply `lax.stop_gradient` to the tracers of `tree`, and leave NumPy arrays on the host."""
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def take_rows[Tree](tree: Tree, index: Any) -> Tree:
    """Return ``leaf[index]`` for each leaf, also for a NumPy leaf and a traced `index`."""
    return jax.tree.map(lambda leaf: get_array_namespace(leaf, index).asarray(leaf)[index], tree)


def concatenate_trees[Tree](trees: Sequence[Tree], axis: int = 0) -> Tree:
    """Concatenate the corresponding leaves of `trees` along `axis`."""
    if len(trees) == 1:
        return trees[0]
    concatenate = get_array_namespace(trees).concatenate
    return jax.tree.map(lambda *leaves: concatenate(leaves, axis=axis), *trees)


def stack_trees[Tree](trees: Sequence[Tree]) -> Tree:
    """Stack the corresponding leaves of `trees` along a new first axis."""
    stack = get_array_namespace(trees).stack
    return jax.tree.map(lambda *leaves: stack(leaves), *trees)


def get_working_dtype() -> np.dtype:
    """Return float32, or float64 in JAX's 64-bit mode."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def to_working_scalars[Tree](tree: Tree) -> Tree:
    """Convert Python numbers to scalars of the working dtype, which `call_jitted` traces."""
    return jax.tree.map(get_working_dtype().type, tree)


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """Return the quotient of two integers or integer arrays, rounded up."""
    return (numerator + denominator - 1) // denominator


def round_up_to_multiple(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def round_up_to_bucket(size: int, minimum: int = 1, step: int | None = None) -> int:
    """Return the smallest size bucket that holds `size`, so that similar sizes share a program.

    Buckets double from `minimum`. With a `step` they grow by that instead once they have reached
    it, and by a sixteenth of a power of two once that is larger.
    """
    size = max(int(size), minimum)
    doubled = minimum << (ceil_div(size, minimum) - 1).bit_length()
    if step is None:
        return doubled
    return round_up_to_multiple(
        size, min(doubled, max(step, doubled // 2 // _BUCKETS_PER_DOUBLING))
    )


def round_down_to_power_of_two(size: int) -> int:
    """Return the largest power of two that is at most `size`, or 1."""
    return 1 << max(int(size), 1).bit_length() - 1


def pad_to(array: Array, shape: tuple[int, ...], **options: Any) -> Array:
    """Extend the last axes of `array` at their ends to `shape`, with `options` of `numpy.pad`."""
    padded_shape = array.shape[: array.ndim - len(shape)] + shape
    if padded_shape == array.shape:
        return array
    if isinstance(array, np.ndarray) and not options:  # pages of zeros are allocated lazily
        padded = np.zeros(padded_shape, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded
    widths = [(0, new - old) for old, new in zip(array.shape, padded_shape, strict=True)]
    return get_array_namespace(array).pad(array, widths, **options)


def pad_rows[Tree](tree: Tree, row_count: int, **options: Any) -> Tree:
    """Extend the first axis of each leaf to `row_count`, with `options` of `numpy.pad`."""
    return jax.tree.map(lambda leaf: pad_to(leaf, (row_count, *leaf.shape[1:]), **options), tree)


def crop_to[Tree](tree: Tree, shape: tuple[int, ...]) -> Tree:
    """Keep the start of the last axes of each leaf, which undoes `pad_to`."""
    return jax.tree.map(lambda leaf: leaf[(..., *map(slice, shape))], tree)
