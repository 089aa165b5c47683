"""Derive `DETECTOR_HYPERPARAMETERS` in jaxlpa/_estimators/despike/detection.py.

    python -m experiments.training.tune_detection

A random search minimizes a weighted sum of false negatives and false positives, on synthetic star
fields and on the photographs of data/photographs.py. A flagged star has the highest cost, because
its flux is removed.
"""

import sys
from collections.abc import Iterator

import jax
import numpy as np

from experiments.data.photographs import draw_photograph
from experiments.data.skies import (
    apply_blooming,
    compute_detection_rates,
    draw_diffuse_hits,
    draw_sharp_hits,
    draw_star_field,
)
from jaxlpa._estimators.despike.detection import (
    DEFAULT_THRESHOLD,
    DETECTOR_HYPERPARAMETERS,
    OutlierDetector,
)
from jaxlpa._estimators.despike.estimator import detect_outliers
from jaxlpa._estimators.despike.psf import estimate_psf
from jaxlpa._noise.block_scale import measure_noise

IMAGE_SIZE = 256
TRIAL_COUNT = 250
MUTATION_PROBABILITY = 0.3  # that a trial changes a constant
INITIAL_STEP = 0.5  # the standard deviation of a change of a constant's logarithm
STEP_DECREASE = 0.35  # over all trials
# Weights of the false negative rate, the false positive rate and the flagged fraction of star flux.
COSTS = {
    "sky": (4, 200, 3),
    "deep": (1, 200, 3),
    "crowded": (1.5, 100, 0),
    "saturated": (0.5, 100, 3),
    "photographs": (1, 130, 0),
    "shapes": (0.3, 200, 0),
}


def draw_outliers(data_set: str, rng: np.random.Generator) -> np.ndarray:
    """Draw the outliers for one image of `data_set`, a key of `COSTS`."""
    added = (draw_diffuse_hits if data_set in ("deep", "crowded") else draw_sharp_hits)(
        rng, (IMAGE_SIZE, IMAGE_SIZE)
    )
    spots = (rng.random(added.shape) < 0.04) * rng.lognormal(2.5, 1, added.shape)
    return added + spots * (data_set == "crowded")


def draw_clean_images(rng: np.random.Generator) -> dict[str, list[np.ndarray]]:
    """Draw the images of each data set in `COSTS`, in units of the noise scale."""
    return {
        "sky": [
            draw_star_field(rng, IMAGE_SIZE, width, k % 2)[0]
            for k, width in enumerate([2, 2, 2.3, 2.6, 3.2, 4])
        ],
        "deep": [
            20 + (draw_star_field(rng, IMAGE_SIZE, 2 + k / 2, k < 2)[0] - 20) * 30 ** (k % 2)
            for k in range(4)
        ],
        "crowded": [np.full((IMAGE_SIZE, IMAGE_SIZE), 20.0)] * 2,
        "saturated": [
            apply_blooming(20 + 20 * (draw_star_field(rng, IMAGE_SIZE, 2.5, True)[0] - 20), 2000)
            for _ in range(2)
        ],
        "photographs": [
            draw_photograph(rng)[:IMAGE_SIZE, :IMAGE_SIZE].mean(axis=2) / (2 * 6 ** rng.random())
            for _ in range(18)
        ],
        "shapes": [30 * np.kron(rng.integers(3, size=(16, 16)), np.ones((16, 16)))],
    }


def main() -> None:
    """Run the random search, and print the error rates and the best constants."""
    rng = np.random.default_rng(0)
    data_sets = {}
    for name, images in draw_clean_images(rng).items():
        added = [draw_outliers(name, rng) for _ in images]
        noisy = np.float32(np.add(images, added) + rng.standard_normal(np.shape(added)))[:, None]
        noise = measure_noise(noisy, None)
        arrays = noisy, noise.scale, estimate_psf(noisy, noise.tail_heaviness)
        star_flux = np.sqrt(np.concatenate(images).clip(25) - 25)
        data_sets[name] = arrays, np.concatenate(added), star_flux

    def compute_error_rates(log_constants: np.ndarray) -> Iterator[tuple[float, ...]]:
        constants = jax.tree.unflatten(
            jax.tree.structure(DETECTOR_HYPERPARAMETERS), np.float32(np.exp(log_constants))
        )
        detector = OutlierDetector(np.float32(DEFAULT_THRESHOLD), constants, (1, -1), None)
        for arrays, added, star_flux in data_sets.values():
            result = detect_outliers(detector, *arrays)
            flagged = result.is_outlier.reshape(-1, IMAGE_SIZE) > 0
            recall, false_positive_rate = compute_detection_rates(flagged, added)
            yield (
                1 - recall,
                false_positive_rate,
                star_flux[flagged & (added < 3)].sum() / (star_flux.sum() + 1),
            )

    best = np.log(jax.tree.leaves(DETECTOR_HYPERPARAMETERS))
    best_loss = np.inf
    for trial in range(TRIAL_COUNT):
        is_mutated = rng.random(len(best)) < MUTATION_PROBABILITY * (trial > 0)
        log_constants = best + is_mutated * rng.normal(
            0, INITIAL_STEP - STEP_DECREASE * trial / TRIAL_COUNT, len(best)
        )
        loss = np.sum(np.multiply(list(compute_error_rates(log_constants)), list(COSTS.values())))
        if loss < best_loss:
            best = log_constants
            best_loss = loss
    print(np.round(list(compute_error_rates(best)), 4), file=sys.stderr)
    print(
        "DETECTOR_HYPERPARAMETERS =",
        jax.tree.unflatten(
            jax.tree.structure(DETECTOR_HYPERPARAMETERS), np.exp(best).round(2).tolist()
        ),
    )


if __name__ == "__main__":
    main()
