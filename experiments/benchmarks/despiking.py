"""The benchmark sections on `despike` and on large inputs."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import astroscrappy
import numpy as np
import tifffile
from scipy import ndimage

import jaxlpa
from experiments.benchmarks.timing import format_peak_memory, print_table, run_in_subprocess
from experiments.data.images import load_test_images
from experiments.data.skies import compute_detection_rates, draw_sharp_hits, draw_star_field

Result = tuple[np.ndarray, np.ndarray]  # the cleaned frame and the mask of detections


def apply_thresholded_median(frame: np.ndarray, sigma: float) -> Result:
    """Replace pixels over 5 `sigma` above their 3 x 3 median, like tomopy's `remove_outlier`."""
    median = ndimage.median_filter(frame, 3)
    found = frame - median > 5 * sigma
    return np.where(found, median, frame), found


def run_astroscrappy(frame: np.ndarray, sigma: float) -> Result:
    """Run L.A.Cosmic on `frame`, with the true noise scale `sigma`."""
    found, cleaned = astroscrappy.detect_cosmics(frame, invar=np.full_like(frame, sigma**2))
    return cleaned, found


METHODS: dict[str, Callable[[np.ndarray, float], Result]] = {
    "`despike`": lambda frame, _: jaxlpa.despike(frame),
    "astroscrappy": run_astroscrappy,
    "Thresholded 3 x 3 median": apply_thresholded_median,
}


def benchmark_detection(data_directory: Path | None) -> None:
    """Print the recall of each of `METHODS`, and its false positives on stars and photographs."""
    rng = np.random.default_rng(1)

    def add_hits_and_noise(clean: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
        added = draw_sharp_hits(rng, clean.shape)
        return np.float32(clean + sigma * (added + rng.standard_normal(clean.shape))), added

    photographs = {
        sigma: [add_hits_and_noise(clean, sigma) for clean in load_test_images(data_directory)]
        for sigma in (2, 5, 10)
    }

    skies = {}
    for fwhm, moffat in itertools.product((2, 2.5, 4), (False, True)):
        stars, positions = draw_star_field(rng, 1024, fwhm, moffat)
        name = f"{'Moffat' if moffat else 'Gaussian'} stars, {fwhm} pixels"
        skies[name] = *add_hits_and_noise(10 * stars, 10), tuple(positions.round().astype(int).T)

    def score_star_field(
        method: Callable, frame: np.ndarray, added: np.ndarray, positions: tuple
    ) -> str:
        clean, found = method(frame, 10)
        is_unaffected = ndimage.maximum_filter(added, 9)[positions] == 0
        before, after = (
            ndimage.uniform_filter(image - 200, 5)[positions][is_unaffected]
            for image in (frame, clean)
        )
        return f"{compute_detection_rates(found, added)[0]:.1%}, {np.sum(after < 0.9 * before)}"

    def score_photographs(method: Callable, sigma: float) -> str:
        rates = [
            compute_detection_rates(method(y, sigma)[1], added) for y, added in photographs[sigma]
        ]
        return "{:.1%}, {:.2%}".format(*np.mean(rates, axis=0))

    rows = (
        [name, *(score_star_field(method, *case) for method in METHODS.values())]
        for name, case in skies.items()
    )
    print_table("Hits found, and stars of 1,000 whose flux fell by 10%", ["Sky", *METHODS], rows)
    rows = (
        [str(sigma), *(score_photographs(method, sigma) for method in METHODS.values())]
        for sigma in photographs
    )
    print_table("Hits found on photographs, and other pixels changed", ["Noise", *METHODS], rows)


def measure_large_image(side: int) -> None:
    """Print the times and the peak memory of `denoise` on `side` x `side` pixels."""
    image = np.random.default_rng(0).standard_normal((side, side), np.float32)
    jaxlpa.denoise(image[:1000, :1000])
    start = time.perf_counter()
    jaxlpa.denoise(image)
    seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s", f"{1e9 * seconds / image.size:.0f} ns", format_peak_memory(), sep="|")


def measure_tiff_stack(frame_count: int) -> None:
    """Print the times and the peak memory of `jaxlpa despike` on a TIFF of `frame_count` frames."""
    from jaxlpa._cli import main

    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        pages = (rng.integers(900, 1100, (1024, 1024), np.uint16) for _ in range(frame_count))
        tifffile.imwrite(
            f"{directory}/in.tif", pages, shape=(frame_count, 1024, 1024), dtype=np.uint16
        )
        sys.argv = ["jaxlpa", "despike", f"{directory}/in.tif", f"{directory}/out.tif"]
        start = time.perf_counter()
        main()
        seconds = time.perf_counter() - start
    print(
        f"{seconds:.1f} s",
        f"{1e9 * seconds / frame_count / 2**20:.0f} ns",
        format_peak_memory(),
        sep="|",
    )


def measure_dask_stack(frame_count: int) -> None:
    """Print the times and a worker's peak memory of `despike` on a zarr of `frame_count` frames."""
    import dask.array
    import distributed

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with tempfile.TemporaryDirectory() as directory, distributed.Client(**options) as client:
        shape = (frame_count, 1024, 1024)
        chunks = (4, -1, -1)
        dask.array.random.default_rng(0).normal(size=shape, chunks=chunks).to_zarr(
            f"{directory}/in"
        )
        start = time.perf_counter()
        clean, _ = jaxlpa.despike(dask.array.from_zarr(f"{directory}/in"), axes=(1, 2))
        clean.to_zarr(f"{directory}/out")
        seconds = time.perf_counter() - start
        peak = max(client.run(format_peak_memory).values())
    print(f"{seconds:.1f} s", f"{1e9 * seconds / frame_count / 2**20:.0f} ns", peak, sep="|")


def benchmark_memory(_: Path | None) -> None:
    """Print the time and the peak memory on large inputs, each in a new process."""
    runs = [
        (f"`denoise`, {size:,} x {size:,} float32", measure_large_image, size)
        for size in (1000, 10_000)
    ]
    runs += [
        (f"`jaxlpa despike`, {size} frames of 1024 x 1024", measure_tiff_stack, size)
        for size in (20, 200)
    ]
    runs += [
        ("`despike`, 2 GiB from zarr to zarr, each of two dask workers", measure_dask_stack, 256)
    ]
    rows = ([name, *run_in_subprocess(function, size)] for name, function, size in runs)
    print_table("Large inputs", ["Call", "Time", "Per pixel", "Peak memory"], rows)
