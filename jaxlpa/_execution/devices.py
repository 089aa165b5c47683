"""The device that runs the work, and how much work it takes at once."""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from .arrays import has_jax_array, is_traced, round_down_to_power_of_two, to_jax

_CPU_BATCH_ELEMENTS = 2**20  # from this size on, XLA spreads an operation well over the cores
_BYTES_PER_ELEMENT = 256  # a batch and its gradient hold some tens of arrays of the batch's size
_DEFAULT_MEMORY_BYTES = 2**33  # for an accelerator that reports no memory statistics
_FIRST_BFLOAT16_CAPABILITY = 8  # NVIDIA's Ampere


def is_tracing(*trees: object) -> bool:
    """Return whether a program would give tracers for these arguments, as all do inside `jit`."""
    # Binding a primitive shows whether a trace is active, and this one compiles nothing.
    return is_traced(trees) or is_traced(checkpoint_name(0, "probe"))


def returns_jax(*arguments: object) -> bool:
    """Return whether a public function gives JAX arrays: if it got one, or is inside `jit`."""
    return has_jax_array(arguments) or is_tracing()


def get_default_device() -> Any:
    """Return the device that runs a program of NumPy arrays."""
    selected = jax.default_device.value
    return selected if isinstance(selected, jax.Device) else jax.local_devices(backend=selected)[0]


def list_devices() -> list[Any]:
    """Return the devices of this process, or the one that `jax.default_device` has selected."""
    return [get_default_device()] if jax.default_device.value else jax.local_devices()


def list_worker_devices() -> list[Any]:
    """Return a device for each thread. An accelerator gets two, to overlap copies with its work."""
    return list_devices() * (1 if is_cpu() else 2)


def is_cpu() -> bool:
    """Return whether code is traced for a CPU."""
    return get_default_device().platform == "cpu"


def has_cpu_backend() -> bool:
    """Return whether `jax_platforms` allows the CPU, which a host callback needs."""
    platforms = getattr(jax.config, "jax_platforms", None)
    return not platforms or "cpu" in platforms


def is_eager_on_cpu(*trees: object) -> bool:
    """Return whether programs run immediately and on a CPU, so that threads can split the work."""
    return is_cpu() and not is_tracing(trees)


def put_on_device[Tree](tree: Tree) -> Tree:
    """Copy NumPy arrays to an accelerator once, so that results stay there between programs."""
    return tree if is_cpu() or is_tracing(tree) else to_jax(tree)


def has_native_bfloat16() -> bool:
    """Return whether the default device is an accelerator that multiplies in bfloat16."""
    major, dot, _ = getattr(get_default_device(), "compute_capability", "").partition(".")
    is_old_nvidia_gpu = bool(dot) and int(major) < _FIRST_BFLOAT16_CAPABILITY
    return not is_cpu() and not is_old_nvidia_gpu


def get_batch_element_count() -> int:
    """Return the size of the largest array in a batch that is to occupy the whole device."""
    if is_cpu():
        return _CPU_BATCH_ELEMENTS
    statistics = get_default_device().memory_stats() or {}
    byte_limit = statistics.get("bytes_limit", _DEFAULT_MEMORY_BYTES)
    free_bytes = byte_limit - statistics.get("bytes_in_use", 0)
    return max(_CPU_BATCH_ELEMENTS, round_down_to_power_of_two(free_bytes // _BYTES_PER_ELEMENT))


def get_batch_multiplier() -> int:
    """Return how many CPU-sized batches the device takes at once."""
    return get_batch_element_count() // _CPU_BATCH_ELEMENTS
