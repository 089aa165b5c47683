"""Derive the default Lepski thresholds of `smooth_grid` for images and volumes.

    python -m experiments.training.calibrate_lepski TUNING_IMAGES

Each entry is the mean squared error divided by that of the oracle's choice among the default
bandwidths, as a geometric mean over signals and noises.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import ndimage, stats

import jaxlpa
from experiments.data.images import add_noise, draw_shapes, load_images
from jaxlpa._api.smooth_grid import DEFAULT_WIDTHS

THRESHOLDS = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0)


def main(image_directory: Path) -> None:
    """Print the error ratio at each of `THRESHOLDS`, using the PNG files of `image_directory`."""
    rng = np.random.default_rng(0)

    def draw_smooth_field(shape: tuple[int, ...], sigma: float) -> np.ndarray:
        return 128 + 30 * stats.zscore(ndimage.gaussian_filter(rng.normal(size=shape), sigma), None)

    images = [image[64:192, 64:192] for image in load_images(image_directory)[::4]]
    images += [draw_shapes(rng, 128) for _ in range(3)] + [
        draw_smooth_field((128, 128), sigma) for sigma in (3, 10)
    ]
    volumes = [draw_smooth_field((32, 32, 32), sigma) for sigma in (2, 6)]
    volumes += [50 + 100.0 * (draw_smooth_field((32, 32, 32), sigma) > 128) for sigma in (4, 8)]
    print("thresholds", *(f"{threshold:6}" for threshold in THRESHOLDS))
    for signals in (images, volumes):
        dimension = signals[0].ndim
        ratios = []
        bandwidths = [*DEFAULT_WIDTHS[dimension], *map(jaxlpa.Lepski, THRESHOLDS)]
        for seed, clean in enumerate(signals):
            for noise in ("normal", "cauchy10", "hot"):
                noisy = add_noise(clean, noise, seed)
                fits = (
                    jaxlpa.smooth_grid(noisy, bandwidth=bandwidth).value for bandwidth in bandwidths
                )
                errors = np.array([np.mean((fit - clean) ** 2) for fit in fits])
                ratios.append(errors[-len(THRESHOLDS) :] / errors[: -len(THRESHOLDS)].min())
        print(f"{dimension}-D       ", *(f"{ratio:6.3f}" for ratio in stats.gmean(ratios)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
