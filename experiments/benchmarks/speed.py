"""The benchmark sections on speed. In `paths`, each cell is measured in a separate process."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.cases import CASES, Case, Data, build_study_config
from experiments.benchmarks.timing import (
    Timing,
    format_duration,
    format_peak_memory,
    print_table,
    run_in_subprocess,
    time_call,
)

PEER_LABELS = {
    "run_bm3d_twice": "two rounds of BM3D",
    "run_bm3d_once": "one round",
    "run_non_local_means": "non-local means",
    "apply_median_3x3": "3 x 3 median",
    "apply_median_7x7": "scipy's median",
    "run_astroscrappy": "astroscrappy",
    "apply_thresholded_median": "thresholded median",
    "fit_lowess": "R's `lowess(delta = 0)`",
    "fit_loess": "`loess`",
    "fit_coarse_lowess": "`lowess`, default `delta`",
    "fit_default_lowess": "R's `lowess(x, y)`",
    "fit_rlm": "`RLM`",
    "fit_lmrob": "`lmrob`",
    "fit_gaussian_process": "scikit-learn's Gaussian process",
}
HEADLINE_CASES = [
    "`denoise`",
    "`despike`",
    "`smooth_grid`",
    "`smooth_grid`, 7 x 7",
    "`smooth`",
    "`smooth`, causal",
    "`smooth`, periodic",
    "`smooth`, a quantile",
    "`smooth`, many series",
    "`smooth`, 101 points",
    "`smooth`, span 2/3",
    "`smooth`, a cloud",
    "`smooth`, 5 predictors",
    "`regress`",
    "`vmap(arli)`",
]
FIRST_CALLS = {
    "`smooth`, 200 points": "smooth(np.arange(200), draw(200))",
    "`denoise`, 200 x 200": "denoise(draw((200, 200)))",
    "`regress`, 200 x 3": "regress(draw((200, 3)), draw(200))",
    "`smooth`, 200 x 3": "smooth(draw((200, 3)), draw(200))",
    "`despike`, 200 x 200": "despike(draw((200, 200)))",
}


def _format_error(value: np.ndarray, truth: np.ndarray) -> str:
    """Format the mean absolute error of `value`, or return "" if it is NaN."""
    error = np.abs(np.asarray(value) - truth).mean()
    return "" if np.isnan(error) else f"{error:.3g}"


def measure_case(name: str, size: tuple[int, ...], mode: str) -> None:
    """Print the first and the warm time, the peak memory and the error of case `name` at `size`.

    `mode` is "NumPy" for an eager call, "jit", or "grad" for a jitted value and gradient.
    """
    case = CASES[name]
    *design, y, truth = case.data(*size)

    def run_case(y: np.ndarray) -> np.ndarray:
        return case.function(*design, y)

    def compute_sum_of_squares(y: jax.Array) -> jax.Array:
        return jnp.sum(run_case(y) ** 2)

    function = run_case
    if mode != "NumPy":
        y = jnp.asarray(y)
        function = jax.jit(
            jax.value_and_grad(compute_sum_of_squares) if mode == "grad" else run_case
        )
    timing = time_call(lambda: function(y), budget=1)
    error = _format_error(timing.result, truth) if mode == "NumPy" else ""
    print(timing.first, timing.warm, format_peak_memory(), error, sep="|")


def run_command(*arguments: str) -> None:
    """Run `jaxlpa` with `arguments` in this process, and print the peak memory."""
    from jaxlpa._cli import main

    sys.argv = ["jaxlpa", *arguments]
    main()
    print(format_peak_memory())


def _write_input_files(command: str, data: Data, directory: str) -> list[str]:
    """Write `data` to `directory` as the input of `command`, and return its file arguments."""
    import pandas as pd
    import tifffile
    import tomli_w

    if command in ("denoise", "despike"):
        tifffile.imwrite(f"{directory}/in.tif", data[0])
        return [f"{directory}/in.tif", f"{directory}/out.tif"]
    if command == "study":
        Path(directory, "in.toml").write_text(tomli_w.dumps(build_study_config(*data[0].shape)))
    elif command != "demo":
        columns = pd.DataFrame(data[0]).add_prefix("x").assign(y=data[1])
        columns.to_csv(f"{directory}/in.csv", index=False, float_format="%.8g")
    output_arguments = [] if command == "regress" else ["--out", f"{directory}/out"]
    return [*map(str, Path(directory).glob("in.*")), *output_arguments]


def _measure_command(case: Case, data: Data) -> str:
    """Time the command of `case` on `data` in a new process, with a cold and then a warm cache."""
    (command, *options) = case.command.split()
    seconds = []
    with tempfile.TemporaryDirectory() as directory:
        files = _write_input_files(command, data, directory)
        for _ in range(2):
            for path in Path(directory).glob("out*"):  # an existing output is resumed or rejected
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            environment = os.environ | {"JAXLPA_CACHE_DIR": directory}
            start = time.perf_counter()
            (peak,) = run_in_subprocess(run_command, command, *files, *options, env=environment)
            seconds.append(time.perf_counter() - start)
    return ", ".join([*map(format_duration, seconds), peak])


def _measure_peers(case: Case, data: Data, jaxlpa_seconds: float) -> str:
    """Format the time, its ratio to `jaxlpa_seconds` and the error of each peer of `case`."""
    from experiments.benchmarks import peers

    def measure_peer(name: str) -> str:
        timing = time_call(
            lambda: getattr(peers, name)(*data[:-1]), budget=0.5, exclude_first=False
        )
        result = timing.result
        if result is None:
            return f"{PEER_LABELS[name]}: not installed"
        value, seconds = result if isinstance(result, peers.SelfTimed) else (result, timing.warm)
        speedup = seconds / jaxlpa_seconds
        error = _format_error(value, data[-1])
        return f"{PEER_LABELS[name]}: {format_duration(seconds)}, **{speedup:.3g}**, {error}"

    return "<br>".join(map(measure_peer, case.peers))


def _measure_rows(name: str, case: Case) -> Iterator[list[str]]:
    """Yield one table row for each size of `case`, whose key in `CASES` is `name`."""

    def measure_in_subprocess(size: tuple[int, ...], mode: str) -> tuple[str, float, str]:
        first, warm, peak, error = run_in_subprocess(measure_case, name, size, mode)
        return (
            f"{format_duration(float(first))}, {format_duration(float(warm))}, {peak}",
            float(warm),
            error,
        )

    for size in case.sizes:
        data = case.data(*size)
        is_typical_size = size == case.sizes[len(case.sizes) // 2]
        cell, warm, error = measure_in_subprocess(size, "NumPy")
        yield [
            name,
            " x ".join(f"{length:,}" for length in size),
            cell,
            f"{1e9 * warm / data[-2].size:,.0f}",
            error,
            _measure_peers(case, data, warm) if is_typical_size else "",
            measure_in_subprocess(size, "jit")[0] if case.traceable and len(case.sizes) > 1 else "",
            measure_in_subprocess(size, "grad")[0] if case.gradient and is_typical_size else "",
            _measure_command(case, data) if case.command else "",
        ]


def benchmark_paths(_: Path | None, name_filter: str = "") -> None:
    """Print the times and the peak memory of the `CASES` whose names contain `name_filter`."""
    header = ["Call", "Size", "NumPy", "ns per value", "Error", "Peers: time, our lead, error"]
    header += ["Inside `jit`", "With gradient", "Command"]
    rows = (
        row
        for name, case in CASES.items()
        if name_filter in name
        for row in _measure_rows(name, case)
    )
    print_table("Every path: first call, warm call, peak memory", header, rows)


def benchmark_headline(_: Path | None) -> None:
    """Print the warm NumPy times of `HEADLINE_CASES` and their peers, measured in one process."""

    def measure_row(name: str, case: Case) -> list[str]:
        def time_case(data: Data) -> Timing:
            return time_call(lambda: case.function(*data[:-1]), budget=1)

        typical_size, *larger_sizes = case.sizes[len(case.sizes) // 2 :]
        data = case.data(*typical_size)
        timing = time_case(data)
        growth = [f"{time_case(case.data(*size)).warm / timing.warm:.1f}" for size in larger_sizes]
        cells = [
            " x ".join(f"{length:,}" for length in typical_size),
            format_duration(timing.warm),
            "".join(growth),
        ]
        return [
            name,
            *cells,
            _format_error(timing.result, data[-1]),
            _measure_peers(case, data, timing.warm),
        ]

    header = ["Call", "Size", "Time", "Factor for 10 times the data", "Error"]
    rows = (measure_row(name, CASES[name]) for name in HEADLINE_CASES)
    print_table("Warm calls", [*header, "Peers: time, how many times faster we are, error"], rows)


def benchmark_startup(_: Path | None) -> None:
    """Print the time of whole scripts, with a cold and then a warm compilation cache."""

    def time_script(script: str, cache_directory: str) -> str:
        start_time = time.perf_counter()
        environment = os.environ | {"JAXLPA_CACHE_DIR": cache_directory}
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        return f"{time.perf_counter() - start_time:.2g} s"

    def measure_row(name: str, script: str) -> list[str]:
        with tempfile.TemporaryDirectory() as cache_directory:
            return [name, *(time_script(script, cache_directory) for _ in range(2))]

    preamble = (
        "import jaxlpa, numpy as np; draw = np.random.default_rng(0).standard_normal; jaxlpa."
    )
    scripts = {"`import jax` alone": "import jax"} | {
        name: preamble + call for name, call in FIRST_CALLS.items()
    }
    print_table(
        "A new process",
        ["Script", "First run", "Later runs"],
        map(measure_row, scripts, scripts.values(), strict=True),
    )
