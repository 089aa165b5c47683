"""The benchmark section on simulation studies."""

import tempfile
import time
from pathlib import Path

import numpy as np
from statsmodels.nonparametric.smoothers_lowess import lowess

import jaxlpa
from experiments.benchmarks.timing import format_peak_memory, print_table, run_in_subprocess

DATA = {"signals": "heavisine", "noises": "student", "sizes": 2000}
ESTIMATORS = {
    "statsmodels' `lowess`, its default span": lambda x, y, at: lowess(y, x, xvals=at),
    "statsmodels' `lowess`, span 0.1": lambda x, y, at: lowess(y, x, 0.1, xvals=at),
    "`local_fit`, width 0.1": {"name": "local_fit", "bandwidth": 0.1},
    "`smooth`, degree 1, width 0.1": {"name": "smooth", "bandwidth": 0.1, "degree": 1},
    "`smooth`": "smooth",
}


def measure_study(name: str, replications: int) -> None:
    """Print the time, the RMS error and the peak memory of a study of the estimator `name`."""
    config = DATA | {"estimators": {"one": ESTIMATORS[name]}, "replications": replications}
    with tempfile.TemporaryDirectory() as output_directory:
        run = jaxlpa.study.run
        start = time.perf_counter()
        rows = run(config, output_directory, progress=False, plots=False)
        seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s", f"{np.sqrt(rows[2]['value']):.3f}", format_peak_memory(), sep="|")


def benchmark_studies(_: Path | None) -> None:
    """Print the time of a study of each of `ESTIMATORS`, each in a new process."""
    runs = [(name, 1000) for name in ESTIMATORS] + [("`smooth`", 10_000)]
    rows = (
        [name, f"{count:,}", *run_in_subprocess(measure_study, name, count)] for name, count in runs
    )
    header = ["Estimator", "Replications", "Time", "Root-mean-square error", "Peak memory"]
    print_table("A study at n = 2,000, compilation included", header, rows)
