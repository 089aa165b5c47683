"""The benchmark sections on the accuracy of `denoise`."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import skimage
from PIL import Image
from scipy import ndimage

import jaxlpa
from experiments.benchmarks import peers
from experiments.benchmarks.timing import print_table
from experiments.data.images import (
    NOISES,
    add_noise,
    compute_psnr,
    draw_shapes,
    load_portrait,
    load_test_images,
)
from jaxlpa._estimators.denoise import tiling

Method = Callable[[np.ndarray, str], np.ndarray]


ABLATIONS = {
    "`Squared()` for the contrast": tiling.AGGREGATION._replace(contrast=jaxlpa.Squared()),
}


def denoise_with_ablation(noisy: np.ndarray, ablation: str, **options: int | None) -> np.ndarray:
    """Run `denoise` on `noisy` with `ablation`, a key of `ABLATIONS`."""
    with mock.patch.object(tiling, "AGGREGATION", ABLATIONS[ablation]):
        return jaxlpa.denoise(noisy, **options)


def _compute_mean_psnrs(
    method: Method, images: list[np.ndarray], noise_factor: float = 1.0
) -> np.ndarray:
    """Return the mean PSNR of `method` over `images` for each of `NOISES`.

    An image's noise is seeded by its index, and scaled by `noise_factor`.
    """

    def compute_mean_psnr(noise: str) -> float:
        return np.mean(
            [
                compute_psnr(method(add_noise(clean, noise, seed, noise_factor), noise), clean)
                for seed, clean in enumerate(images)
            ]
        )

    return np.array([compute_mean_psnr(noise) for noise in NOISES])


def _format_row(name: str, scores: np.ndarray) -> list[str]:
    """Format `scores`, one for each of `NOISES`, and the mean of the five with heavy tails."""
    return [name, *(f"{score:.2f}" for score in (*scores, np.mean(scores[:5])))]


def _run_denoise(noisy: np.ndarray, _: str) -> np.ndarray:
    """Run `denoise` as a `Method`, which ignores the name of the noise."""
    return jaxlpa.denoise(noisy)


def _print_psnr_table(title: str, methods: dict[str, Method], data_directory: Path | None) -> None:
    """Print the mean PSNR of each of `methods` on the test images of `data_directory`."""
    images = load_test_images(data_directory)
    rows = (
        _format_row(name, _compute_mean_psnrs(method, images)) for name, method in methods.items()
    )
    print_table(f"{title}: mean PSNR over {len(images)} images", ["", *NOISES, "Heavy tails"], rows)


def benchmark_denoise(data_directory: Path | None) -> None:
    """Print the PSNR of `denoise` and of its `ABLATIONS`."""
    methods = {"`denoise`": _run_denoise} | {
        ablation: lambda y, _, ablation=ablation: denoise_with_ablation(y, ablation)
        for ablation in ABLATIONS
    }
    _print_psnr_table("`denoise` and its ablations", methods, data_directory)


def benchmark_peers(data_directory: Path | None) -> None:
    """Print the PSNR of the peers and of `smooth_grid`."""
    methods = {
        "Two rounds of BM3D": peers.run_bm3d_twice,
        "Despike + BM3D": peers.run_bm3d_once,
        "Despike + non-local means": peers.run_non_local_means,
        "3 x 3 median": peers.apply_median_3x3,
        "`smooth_grid`": lambda noisy, _: jaxlpa.smooth_grid(noisy).value,
    }
    _print_psnr_table("Other methods", methods, data_directory)


def benchmark_real_pairs(data_directory: Path | None) -> None:
    """Print the PSNR on real frames, against the mean of many frames.

    `peers.json` in `data_directory`/images/pairs has the scores of the tuned peers.
    """
    if data_directory is None:
        print("\ndenoise-real is skipped; pass --data DIR, where DIR contains images/pairs.")
        return
    pairs_directory = data_directory / "images" / "pairs"

    def read_images(instrument: str, part: str) -> list[np.ndarray]:
        paths = sorted((pairs_directory / instrument).glob(f"*_{part}.*"))
        return [
            np.float32(np.load(path) if path.suffix == ".npy" else Image.open(path))
            for path in paths
        ]

    def measure_row(instrument: str, peer_scores: dict[str, float]) -> list[str]:
        noisy = read_images(instrument, "noisy")
        clean = read_images(instrument, "clean")
        options = {"channel_axis": -1 if noisy[0].ndim == 3 else None}
        results = [[jaxlpa.denoise(frame, **options) for frame in noisy]]
        results += [
            [denoise_with_ablation(frame, part, **options) for frame in noisy] for part in ABLATIONS
        ]
        scores = [
            np.mean(list(map(compute_psnr, estimates, clean, strict=True))) for estimates in results
        ]
        flux_ratio = np.mean(
            [
                estimate.mean() / reference.mean()
                for estimate, reference in zip(results[0], clean, strict=True)
            ]
        )
        peer_cells = (f"{name} {score}" for name, score in peer_scores.items())
        return [
            instrument,
            *(f"{score:.2f}" for score in scores),
            f"{flux_ratio:.1%}",
            ", ".join(peer_cells),
        ]

    rows = (
        measure_row(*item)
        for item in json.loads((pairs_directory / "peers.json").read_text()).items()
    )
    print_table(
        "Real pairs: mean PSNR", ["", "`denoise`", *ABLATIONS, "Flux retained", "Peers"], rows
    )


def benchmark_limits(data_directory: Path | None) -> None:
    """Print the PSNR for other noise levels, flat fields, color, volumes and noise-free images."""
    images = load_test_images(data_directory)
    flat = [np.full((256, 256), 128.0)]
    color_images = [load_portrait(), skimage.data.stereo_motorcycle()[0]]
    color_images = [1.0 * image[:300, :400] for image in color_images]

    def make_median_filter(size: int) -> Method:
        return lambda noisy, _: ndimage.median_filter(noisy, size)

    def compute_gain(
        clean_images: list[np.ndarray], joint_options: dict, separate_options: dict
    ) -> np.ndarray:
        joint, separate = (
            _compute_mean_psnrs(
                lambda noisy, _, options=options: jaxlpa.denoise(noisy, **options), clean_images
            )
            for options in (joint_options, separate_options)
        )
        return joint - separate

    def measure_rows() -> Iterator[list[str]]:
        for name, noise_factor in (("A third of the noise", 1 / 3), ("Three times the noise", 3)):
            best = np.max(
                [
                    _compute_mean_psnrs(make_median_filter(size), images, noise_factor)
                    for size in (3, 5, 7)
                ],
                axis=0,
            )
            yield _format_row(
                f"{name}, over the best median",
                _compute_mean_psnrs(_run_denoise, images, noise_factor) - best,
            )
        yield _format_row(
            "A flat field, over a 9 x 9 median",
            _compute_mean_psnrs(_run_denoise, flat)
            - _compute_mean_psnrs(make_median_filter(9), flat),
        )
        for ablation in ABLATIONS:
            ablated = _compute_mean_psnrs(
                lambda noisy, _, ablation=ablation: denoise_with_ablation(noisy, ablation), flat
            )
            yield _format_row(
                f"A flat field, over {ablation}", _compute_mean_psnrs(_run_denoise, flat) - ablated
            )
        yield _format_row(
            "Color, over each channel alone",
            compute_gain(color_images, {"channel_axis": 2}, {"axes": (0, 1)}),
        )
        yield _format_row(
            "A volume, over each slice alone",
            compute_gain([make_grain_volume()], {}, {"axes": (1, 2)}),
        )

    print_table("Gains of `denoise` in dB", ["", *NOISES, "Heavy tails"], measure_rows())
    _print_noise_free_table(images)


def _print_noise_free_table(images: list[np.ndarray]) -> None:
    """Print the PSNR of `denoise` on `images` and on synthetic images, without added noise."""
    clean = {
        "The photographs": images,
        "Drawings": [draw_shapes(np.random.default_rng(seed), 256) for seed in range(6)],
        "Shepp and Logan's phantom": [255 * skimage.data.shepp_logan_phantom()],
        "A chessboard": [1.0 * skimage.data.checkerboard()],
    }
    rows = []
    for name, group in clean.items():
        scores = [compute_psnr(jaxlpa.denoise(image), image) for image in group]
        rows.append([name, f"{np.mean(scores):.1f}", f"{np.min(scores):.1f}"])
    print_table("PSNR without added noise", ["", "Mean", "Minimum"], rows)


def make_grain_volume() -> np.ndarray:
    """Generate a volume like a tomogram: packed grains of various gray levels, with pores."""
    rng = np.random.default_rng(0)
    seeds = rng.random((48, 64, 64)) < 5e-4
    distance, nearest = ndimage.distance_transform_edt(~seeds, return_indices=True)
    gray_levels = rng.uniform(90, 230, seeds.shape)[*nearest]
    return ndimage.gaussian_filter(np.where(distance < 8, gray_levels, 30), 0.6)
