"""Test images, noise models and PSNR for the experiments. Gray levels run from 0 to 255."""

from pathlib import Path

import numpy as np
from PIL import Image

NOISES = ("cauchy5", "cauchy10", "t3", "mixed", "hot", "normal")
_MSE_FLOOR = 1e-10  # limits the PSNR of an exact estimate to 148 dB


def load_images(directory: Path) -> list[np.ndarray]:
    """Load the PNG files of `directory` as grayscale arrays, sorted by name."""
    paths = sorted(directory.glob("*.png"))
    if not paths:
        raise SystemExit(
            f"directory '{directory}' has no *.png file; pass a directory of PNG images."
        )
    return [np.asarray(Image.open(path).convert("L"), float) for path in paths]


def load_test_images(data_directory: Path | None) -> list[np.ndarray]:
    """Load `data_directory`/images/test, or three scikit-image photographs if it is None."""
    if data_directory is not None:
        return load_images(data_directory / "images" / "test")
    from skimage.data import brick, camera, coins

    return [1.0 * load() for load in (camera, coins, brick)]


def load_portrait() -> np.ndarray:
    """Load the color portrait of Grace Hopper from matplotlib's sample data."""
    from matplotlib.cbook import get_sample_data

    return np.asarray(Image.open(get_sample_data("grace_hopper.jpg", False)), float)


def add_noise(clean: np.ndarray, noise: str, seed: int, noise_factor: float = 1.0) -> np.ndarray:
    """Add `noise`, one of `NOISES`, to `clean`. `noise_factor` scales all but the impulses."""
    rng = np.random.default_rng(seed)
    shape = clean.shape

    def add_gaussian_noise(sigma: float) -> np.ndarray:
        return clean + noise_factor * sigma * rng.standard_normal(shape)

    match noise:
        case "cauchy5" | "cauchy10":
            noisy = clean + noise_factor * int(noise.removeprefix("cauchy")) * rng.standard_cauchy(
                shape
            )
        case "t3":
            noisy = clean + noise_factor * 10 * rng.standard_t(3, shape)
        case "mixed":
            is_impulse = rng.random(shape) < 0.2
            impulses = rng.uniform(0, 255, shape)
            noisy = np.where(is_impulse, impulses, add_gaussian_noise(10))
        case "hot":
            noisy = add_gaussian_noise(10) + (rng.random(shape) < 0.1) * rng.exponential(300, shape)
        case "normal":
            noisy = add_gaussian_noise(15)
        case _:
            raise ValueError(f"noise={noise!r} is unknown; use one of {NOISES}.")
    return noisy.astype(np.float32)


def compute_psnr(estimate: np.ndarray, clean: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio in dB of `estimate`, clipped to [0, 255]."""
    error = np.clip(np.asarray(estimate, float), 0, 255) - clean
    return float(10 * np.log10(255**2 / (np.mean(error**2) + _MSE_FLOOR)))


def draw_shapes(rng: np.random.Generator, size: int = 192) -> np.ndarray:
    """Draw a `size` x `size` image of shaded disks, thin lines and stars on a flat background.

    Photographs have few of these features.
    """
    rows, columns = np.mgrid[:size, :size]
    image = np.full((size, size), rng.uniform(40, 120))
    for _ in range(rng.integers(2, 14)):
        row, column = rng.uniform(0, size, 2)
        radius = rng.uniform(5, size / 3)
        coverage = np.clip(radius - np.hypot(rows - row, columns - column), 0, 1)
        shade = rng.uniform(30, 200) + rng.normal(0, 0.4) * (rows - row)
        image += coverage * (shade - image)
    for _ in range(rng.integers(0, 5)):
        angle = rng.uniform(0, np.pi)
        (row, column) = rng.uniform(0, size, 2)
        distance = np.abs((rows - row) * np.cos(angle) + (columns - column) * np.sin(angle))
        coverage = np.clip(rng.uniform(1, 2) - distance, 0, 1)
        image += coverage * (rng.uniform(0, 255) - image)
    for _ in range(rng.integers(0, 20)):
        (row, column) = rng.uniform(0, size, 2)
        sigma = rng.uniform(1.1, 2)
        distance = np.hypot(rows - row, columns - column)
        image += rng.uniform(30, 150) * np.exp(-((distance / sigma) ** 2) / 2)
    return np.clip(image, 0, 255)
