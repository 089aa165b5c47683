"""Synthetic star fields and cosmic-ray hits, in units of the noise scale."""

import numpy as np
from scipy import ndimage


def draw_star_field(
    rng: np.random.Generator, size: int = 256, fwhm: float = 3.0, moffat: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Draw a `size` x `size` star field on a background of 20.

    The stars have the full width at half maximum `fwhm`, and a Gaussian profile or, if `moffat`, a
    Moffat profile. Return the image and the stars' rows and columns, of shape (star_count, 2).
    """
    image = np.full((size, size), 20.0)
    positions = rng.uniform(8, size - 8, (size**2 // 1000, 2))
    for position in positions:
        box = tuple(
            slice(max(int(coordinate) - 20, 0), min(int(coordinate) + 21, size))
            for coordinate in position
        )
        squared_radius = (
            np.sum((np.mgrid[box] - position[:, None, None]) ** 2, axis=0) / (fwhm / 2) ** 2
        )
        profile = (1 + (2 ** (1 / 3) - 1) * squared_radius) ** -3 if moffat else 0.5**squared_radius
        image[box] += 10 ** rng.uniform(0.7, 3.3) * profile
    return image, positions


def apply_blooming(image: np.ndarray, full_well: float) -> np.ndarray:
    """Saturate `image` at `full_well`, and spill part of the excess along columns like a CCD."""
    for _ in range(4):
        excess = (image - full_well).clip(0)
        image = image - excess + 0.25 * (np.roll(excess, 1, 0) + np.roll(excess, -1, 0))
    return image.clip(max=full_well)


def draw_sharp_hits(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw an image of `shape` with single pixels and tracks of amplitude 10 or more.

    The amplitude is constant along some tracks and log-normal along the others.
    """
    added = np.zeros(shape)
    for _ in range(added.size // 600):
        length = 1 if rng.random() < 0.6 else rng.integers(2, 16)
        start = rng.random(2) * shape
        angle = rng.uniform(0, np.pi)
        path = start + np.arange(length)[:, None] * [np.sin(angle), np.cos(angle)]
        indices = tuple(np.clip(path.round(), 0, np.array(shape) - 1).astype(int).T)
        log_variation = rng.choice([0, 0.5]) * rng.standard_normal(length)
        added[indices] = np.maximum(10 ** (1 + rng.random() ** 1.5) * np.exp(log_variation), 10)
    return added


def draw_diffuse_hits(
    rng: np.random.Generator, shape: tuple[int, ...], max_sigma: float = 0.9
) -> np.ndarray:
    """Draw an image of `shape` with strong tracks and blobs whose charge has diffused unevenly.

    They have a faint rim. `max_sigma` is the largest standard deviation of a blob, in pixels.
    """
    added = np.zeros(shape)
    coordinates = np.mgrid[: shape[0], : shape[1]]
    for _ in range(added.size // 2500):
        start = rng.random(2) * shape
        angle = rng.uniform(0, np.pi)
        charge = 10 ** rng.uniform(1.2, 2.5)
        sigma = rng.uniform(0.3, 0.65)
        for step in np.arange(0, rng.choice([1, 3, 30]) * rng.random(), 0.5):
            center = start + step * np.array([np.sin(angle), np.cos(angle)])
            box = tuple(
                slice(max(int(coordinate) - 3, 0), max(int(coordinate) + 5, 0))
                for coordinate in center
            )
            squared_radius = np.sum((coordinates[:, *box] - center[:, None, None]) ** 2, axis=0)
            added[box] += charge * rng.lognormal(0, 0.5) * np.exp(-squared_radius / (2 * sigma**2))
    spots = (rng.random(shape) < 0.003) * 10 ** rng.uniform(1.7, 2.6, shape)
    added += ndimage.gaussian_filter(spots, rng.uniform(max_sigma - 0.3, max_sigma))
    return np.where(added > 0.5, added * rng.lognormal(0, 0.3, shape), 0)


def compute_detection_rates(flagged: np.ndarray, added: np.ndarray) -> tuple[float, float]:
    """Return the recall and the false positive rate of the mask `flagged` for the hits `added`.

    Recall counts pixels with `added >= 10`. False positives count pixels not adjacent to any hit.
    """
    is_near_hit = ndimage.binary_dilation(added > 0, np.ones((3, 3)))
    return flagged[added >= 10].mean(), flagged[~is_near_hit].mean()
