"""Derive the constants of the noise estimate in jaxlpa/_noise/block_scale.py.

    python -m experiments.training.calibrate_noise TUNING_IMAGES

`gaussian_mad` and `shoulder_gain` make the estimate unbiased on pure Gaussian and Cauchy noise. The
table then shows its error on photographs, with constant and with varying noise, for the two
constants that downweight textured blocks.
"""

import itertools
import sys
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np

from experiments.data.images import load_images
from jaxlpa._noise.block_scale import CALIBRATION, Calibration, measure_noise

SHAPES = {1: (2**19,), 2: (768, 768), 3: (80, 80, 80)}
ITERATION_COUNT = 12  # of the fixed-point iteration for the two constants
MAD_TO_SIGMA = 1.4826


def estimate_scale(values: np.ndarray, calibration: Calibration) -> np.ndarray:
    """Estimate the noise scale at each sample of `values`, with the constants `calibration`."""
    grid = jnp.asarray(values[None, None], jnp.float32)
    # As arrays, so that new values do not compile again.
    with mock.patch.dict(CALIBRATION, {grid.ndim - 2: Calibration(*np.float32(calibration))}):
        return np.asarray(measure_noise(grid, None).scale)[0, 0]


def main(image_directory: Path) -> None:
    """Print the calibrated constants, and the errors on the PNG files of `image_directory`."""
    rng = np.random.default_rng(0)
    for dimension, shape in SHAPES.items():
        normal = rng.standard_normal(shape)
        cauchy = rng.standard_cauchy(shape) / MAD_TO_SIGMA
        calibration = CALIBRATION[dimension]
        for _ in range(ITERATION_COUNT):
            calibration = calibration._replace(
                gaussian_mad=calibration.gaussian_mad * estimate_scale(normal, calibration).mean()
            )
            calibration = calibration._replace(
                shoulder_gain=calibration.shoulder_gain
                * estimate_scale(cauchy, calibration).mean() ** 4
            )
        print(
            f"{dimension}-D: Gaussian MAD {calibration.gaussian_mad:.3f}, "
            f"shoulder gain {calibration.shoulder_gain:.2f}"
        )

    images = [image[:320, :320] for image in load_images(image_directory)]
    constant = np.full((320, 320), 8.0)
    ramp = np.tile(np.geomspace(4, 24, 320), (320, 1))
    noises = [rng.standard_normal((320, 320)) for _ in images]
    print("texture_penalty  frame_weight  RMS log error: even  varying")
    for penalty, weight in itertools.product((5.0, 10.0, 20.0, 40.0), (0.03, 0.1, 0.3, 1.0)):
        trial = CALIBRATION[2]._replace(texture_penalty=penalty, frame_weight=weight)
        errors = [
            [
                np.log(estimate_scale(image + scale * noise, trial) / scale)
                for image, noise in zip(images, noises, strict=True)
            ]
            for scale in (constant, ramp)
        ]
        print(
            f"{penalty:15}  {weight:12}",
            *(f"{np.sqrt(np.mean(np.square(error))):13.3f}" for error in errors),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
