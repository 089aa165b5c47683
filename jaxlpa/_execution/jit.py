"""The one way to call compiled code, with a bounded cache of programs."""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax

from . import devices
from .arrays import has_jax_array, is_traced, round_up_to_bucket, to_numpy
from .cache import StoredProgram, describe_arrays
from .threads import call_in_new_thread

_MAX_PROGRAM_COUNT = 128
"""Programs that stay in memory. A call needs up to 30, of which a few hold as much as 50 MiB."""
MIN_ROW_BUCKET = 2**8
_ROW_BUCKET_STEP = 2**12

# The short loops of a batch run a quarter faster when compiled this way.
_CPU_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
_lock = threading.Lock()


@functools.cache
def get_cpu_compiler_options() -> dict[str, Any]:
    """Return the compiler options for cache-sized batches, or none if this XLA rejects them."""
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_COMPILER_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _CPU_COMPILER_OPTIONS


def call_jitted(function: Callable[..., Any], *arguments: object, is_batch: bool = False) -> Any:
    """Call `function` under `jit`. It and `arguments` are pytrees, static but for their arrays.

    NumPy arguments give NumPy results. Under a trace, the program becomes part of the caller's.
    `is_batch` selects the compiler options for cache-sized work, if the call is eager on a CPU.
    """
    leaves, structure = jax.tree.flatten((function, arguments))
    arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
    static = tuple(leaf if array is None else None for leaf, array in zip(leaves, arrays))  # noqa: B905
    signature = describe_arrays(arrays), devices.is_cpu()
    use_cpu_compiler_options = is_batch and devices.is_eager_on_cpu(arrays)
    with _lock:
        program = _get_program(structure, static, signature, use_cpu_compiler_options)
    return program(arrays) if has_jax_array(arrays) else to_numpy(program(arrays))


@functools.lru_cache(_MAX_PROGRAM_COUNT)
def _get_program(
    structure: Any, static: tuple, signature: tuple, use_cpu_compiler_options: bool
) -> StoredProgram:
    """Return a separate `jit` for each `signature`, so that eviction frees its machine code."""

    def program(arrays: list) -> Any:
        pairs = zip(static, arrays, strict=True)
        leaves = (leaf if array is None else array for leaf, array in pairs)
        function, arguments = jax.tree.unflatten(structure, leaves)
        return function(*arguments)

    description = structure, static, use_cpu_compiler_options
    return store_program(program, description, use_cpu_compiler_options)


def store_program(
    function: Callable, description: object, use_cpu_compiler_options: bool
) -> StoredProgram:
    """Apply `jax.jit` to `function`, and keep its code on disk unless `description` is None."""

    def build_jitted() -> Any:
        options = get_cpu_compiler_options() if use_cpu_compiler_options else None
        return jax.jit(function, compiler_options=options)

    return StoredProgram(build_jitted, description)


def jitted[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a pure function of positional arguments so that it runs through `call_jitted`."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return call_jitted(function, *arguments)

    return cast(Function, call)


def jitted_unless_numpy[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function of either array library: compiled for JAX, and plain for NumPy."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if has_jax_array(arguments):
            return call_jitted(function, *arguments)
        return function(*arguments)

    return cast(Function, call)


def evaluate_eagerly[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` outside any enclosing trace, unless one of `arguments` is a tracer.

    A result that depends only on constants, such as the size of a window, can then set a shape.
    """
    if is_traced(arguments) or not devices.is_tracing():
        return function(*arguments)
    return call_in_new_thread(function, *arguments)


def get_padded_length(row_count: int, *trees: object, minimum: int = MIN_ROW_BUCKET) -> int:
    """Return the size bucket for `row_count` rows. Traced data compile with their caller."""
    if devices.is_tracing(trees):
        return row_count
    return round_up_to_bucket(row_count, minimum, _ROW_BUCKET_STEP)
