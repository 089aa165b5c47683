"""Running JAX computations on the default device, with a fallback to the CPU."""

import os
import time
import warnings
from collections.abc import Callable

import jax

from .._execution.devices import has_cpu_backend


def run_with_cpu_fallback[Result](function: Callable[[], Result]) -> tuple[Result, str]:
    """Call `function`, retrying on the CPU if the accelerator fails.

    Returns its result, and a phrase with the device and the duration: ``on the CPU in 1.2 s``.
    """
    # JAX would preallocate 75% of GPU memory, leaving too little for a second command.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    start_time = time.perf_counter()
    try:
        device = jax.devices()[0]
    except RuntimeError, AssertionError:  # JAX raises either for an unavailable platform
        warnings.warn("the accelerator could not be initialized; using the CPU.", stacklevel=1)
        jax.config.update("jax_platforms", "cpu")
        device = jax.devices()[0]
    try:
        result = function()
    except jax.errors.JaxRuntimeError:
        # One process of a distributed job cannot retry independently.
        if device.platform == "cpu" or jax.process_count() > 1 or not has_cpu_backend():
            raise
        warnings.warn(
            f"{device.device_kind} failed or is out of memory; using the CPU.", stacklevel=1
        )
        device = jax.devices("cpu")[0]
        with jax.default_device(device):
            result = function()
    device_name = "the CPU" if device.platform == "cpu" else device.device_kind
    return result, f"on {device_name} in {time.perf_counter() - start_time:.1f} s"
