"""Benchmark accuracy and speed against other tools. This needs the extra `bench`.

    python -m experiments.benchmarks [--data DIR] [--only TEXT] [SECTION ...]

DIR contains `images/test`, a directory of clean grayscale PNG files. Without it, scikit-image's
photographs are used. `denoise-real` needs `images/pairs`, with one directory per instrument of
files named `*_noisy.*` and `*_clean.*`.
"""

import argparse
import os
import pkgutil
import platform
from pathlib import Path

import jax

# A section is imported when it runs, so `accelerator` needs none of the peers.
# Each is a function of the data directory, which is None without --data.
SECTIONS = {
    "paths": "speed:benchmark_paths",
    "headline": "speed:benchmark_headline",
    "start": "speed:benchmark_startup",
    "accelerator": "accelerator:benchmark_accelerator",
    "denoise": "denoising:benchmark_denoise",
    "denoise-peers": "denoising:benchmark_peers",
    "denoise-real": "denoising:benchmark_real_pairs",
    "denoise-limits": "denoising:benchmark_limits",
    "despike": "despiking:benchmark_detection",
    "memory": "despiking:benchmark_memory",
    "series": "series:benchmark_test_signals",
    "series-everyday": "series:benchmark_random_series",
    "surfaces": "surfaces:benchmark_surfaces",
    "tables": "tables:benchmark_long_tables",
    "study": "studies:benchmark_studies",
    "minimax": "contrasts:benchmark_minimax",
}
FILTERABLE_SECTIONS = ("paths", "accelerator")  # these also take the text of --only


def main() -> None:
    """Run the sections named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--data", type=Path)
    parser.add_argument(
        "--only",
        default="",
        help="in paths and accelerator, run only the calls whose names contain this text",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"SECTION {unknown.pop()!r} is unknown; use any of {', '.join(SECTIONS)}")
    # Preallocation would leave no GPU memory for the child processes.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["JAXLPA_CACHE_DIR"] = ""  # so that a first call compiles
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, device: {device}")
    for name in arguments.sections or SECTIONS:
        run_section = pkgutil.resolve_name(f"experiments.benchmarks.{SECTIONS[name]}")
        if name in FILTERABLE_SECTIONS:
            run_section(arguments.data, arguments.only)
        else:
            run_section(arguments.data)


if __name__ == "__main__":
    main()
