"""Timing, memory measurement and table output for the benchmarks."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax

MAX_CALL_COUNT = 50  # for one timing, however fast the call is


class Timing(NamedTuple):
    """Seconds for the first call, compilation included, and the median of the later ones."""

    first: float
    warm: float
    result: Any


def time_call(
    call: Callable[[], object], budget: float = 2.0, exclude_first: bool = True
) -> Timing:
    """Time `call` once, and repeat it for about `budget` seconds, waiting for the device each time.

    With `exclude_first`, the first call, which compiles, counts toward neither the budget nor the
    warm time.
    """
    warm_start = 1 if exclude_first else 0
    seconds = []
    while len(seconds) <= warm_start or (
        sum(seconds[warm_start:]) < budget and len(seconds) < MAX_CALL_COUNT
    ):
        start = time.perf_counter()
        result = None  # free the previous result, which would add to the peak memory
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return Timing(seconds[0], statistics.median(seconds[warm_start:]), result)


def run_in_subprocess(
    function: Callable[..., None], *arguments: object, env: Any = None
) -> list[str]:
    """Call `function(*arguments)` in a new process, so that its peak memory is measured separately.

    Return the last line that it prints, split at "|". `env` replaces the environment variables.
    """
    script = f"import {function.__module__} as m; m.{function.__name__}(*{arguments!r})"
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env)
    return output.decode().splitlines()[-1].split("|")


def format_peak_memory() -> str:
    """Format this process's peak resident memory, or return "unknown" outside Linux.

    It reads VmHWM, because `getrusage` includes the peak of the parent process.
    """
    status = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return f"{int(match[1]) / 2**20:.2f} GiB" if match else "unknown"


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, or in ms if it is below 1."""
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
