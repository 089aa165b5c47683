"""The benchmark section on the time that reading and writing a long table adds to the fit."""

import contextlib
import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import jaxlpa
from experiments.benchmarks.timing import print_table, time_call
from jaxlpa._cli import main

ROW_COUNT = 1_000_000


def _write_tables(directory: Path, y: np.ndarray) -> Iterator[tuple[str, Path]]:
    """Write `y` to `directory`/in.csv in each of four formats, yielding its name and the path."""
    path = directory / "in.csv"
    seconds = np.arange(ROW_COUNT)
    numbers = pd.DataFrame({"t": seconds / 8, "y": y})
    dates = numbers.assign(t=np.datetime64("2024-01-01") + seconds.astype("m8[s]"))
    for name, frame, dialect in (
        ("Numbers", numbers, {}),
        ("Semicolons, decimal commas", numbers, {"sep": ";", "decimal": ","}),
        ("Spaces", numbers, {"sep": " "}),
        ("Dates", dates, {}),
    ):
        frame.to_csv(path, index=False, float_format="%.9g", **dialect)
        yield name, path


def _run_smooth_command(path: Path) -> None:
    """Run `jaxlpa smooth` on `path` in this process, discarding what it prints."""
    sys.argv = ["jaxlpa", "smooth", str(path), "--out", str(path.with_stem("out")), "--overwrite"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        main()


def benchmark_long_tables(_: Path | None) -> None:
    """Compare the warm times of the command and the function, excluding process startup."""
    x = np.arange(ROW_COUNT) / 8
    y = np.sin(x / 5000) + 0.1 * np.random.default_rng(0).standard_t(3, ROW_COUNT)

    def measure_rows(directory: Path) -> Iterator[list[str]]:
        for name, path in _write_tables(directory, y):
            library = time_call(lambda: jaxlpa.smooth(x, y), budget=3).warm
            command = time_call(lambda path=path: _run_smooth_command(path), budget=6).warm
            yield [name, f"{library:.2f} s", f"{command:.2f} s", f"{command / library:.1f}"]

    header = ["Table", "`jaxlpa.smooth`", "`jaxlpa smooth`", "Ratio"]
    with tempfile.TemporaryDirectory() as directory:
        print_table(f"{ROW_COUNT:,} rows, warm", header, measure_rows(Path(directory)))
