"""The benchmark section that compares an accelerator with the CPU of the same machine."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.cases import CASES
from experiments.benchmarks.timing import format_duration, print_table, time_call
from jaxlpa._execution.threads import get_cpu_count

CALLS = (
    ("`denoise`", (512, 512)),
    ("`denoise`", (4096, 4096)),
    ("`denoise`, color", (3, 512, 512)),
    ("`denoise`, a volume", (64, 128, 128)),
    ("`despike`", (2048, 2048)),
    ("`smooth_grid`", (1024, 1024)),
    ("`smooth_grid`, 7 x 7", (2048, 2048)),
    ("`smooth`", (1_000_000,)),
    ("`smooth`, a cloud", (100_000, 2)),
    ("`vmap(arli)`", (10_000, 100, 2)),
)


def _compile_calls(name: str, size: tuple[int, ...]) -> tuple[list[Callable[[], Any]], list[str]]:
    """Compile the case `name` at `size` inside `jit`, on JAX and NumPy arrays, on the CPU.

    Return the calls, and table cells with the accelerator's error, the CPU's error, and the mean
    absolute difference between the two.
    """
    case = CASES[name]
    *design, y, truth = case.data(*size)
    compiled = jax.jit(lambda y: case.function(*design, y))
    device_design, device_y = list(map(jnp.asarray, design)), jnp.asarray(y)

    def call_on_cpu() -> Any:
        with jax.default_device(jax.devices("cpu")[0]):
            return case.function(*design, y)

    calls = [
        lambda: compiled(device_y),
        lambda: case.function(*device_design, device_y),
        lambda: case.function(*design, y),
        call_on_cpu,
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        *device_results, expected = pool.map(lambda call: np.asarray(call()), calls)
    cpu_error = np.abs(expected - truth).mean()
    max_difference = max(np.abs(result - expected).mean() for result in device_results)
    return calls, [
        f"{np.abs(device_results[0] - truth).mean():.4g}",
        f"{cpu_error:.4g}",
        f"{max_difference:.1g}",
    ]


def benchmark_accelerator(_: Path | None, name_filter: str = "") -> None:
    """Print the warm times and errors of the `CALLS` whose names contain `name_filter`."""
    selected = [(name, size) for name, size in CALLS if name_filter in name]
    with ThreadPoolExecutor(get_cpu_count()) as pool:  # compile every call before timing any
        prepared = list(pool.map(lambda call: _compile_calls(*call), selected))
    header = [
        "Call",
        "Size",
        "Inside `jit`",
        "From JAX arrays",
        "From NumPy",
        f"{get_cpu_count()} CPU cores",
    ]
    rows = (
        [name, " x ".join(f"{length:,}" for length in size)]
        + [format_duration(time_call(call, budget=0.3, exclude_first=False).warm) for call in calls]
        + errors
        for (name, size), (calls, errors) in zip(selected, prepared, strict=True)
    )
    print_table("Warm calls", [*header, "Error", "On the CPU", "Mean difference"], rows)
