"""The benchmark section on the minimax contrast."""

from pathlib import Path

import numpy as np
import skimage
from scipy import stats

import jaxlpa
from experiments.benchmarks.series import CLASSIC_NOISES, CLASSIC_SIGNALS, SETTINGS
from experiments.benchmarks.timing import print_table
from experiments.data.images import NOISES, add_noise, compute_psnr


def benchmark_minimax(_: Path | None) -> None:
    """Compare the smoothers' default contrast with Huber's and with the minimax contrast."""
    contrasts = {"default": None, "`Huber()`": jaxlpa.Huber(), '`"minimax"`': "minimax"}
    noise_models = CLASSIC_NOISES | {
        "one-sided": lambda rng, row_count: SETTINGS["one-sided"](rng, row_count)[1]
    }
    clean = 1.0 * skimage.data.camera()[64:320, 128:384]

    def compute_series_error(contrast: object, noise: str) -> float:
        errors = []
        for seed, signal in enumerate([*CLASSIC_SIGNALS.values()] * 4):
            rng = np.random.default_rng(seed)
            x = np.sort(rng.random(2048))
            truth = 7 * stats.zscore(signal(x))
            fit = jaxlpa.smooth(x, truth + noise_models[noise](rng, 2048), contrast=contrast)
            errors.append(np.abs(fit.value - truth).mean())
        return stats.gmean(errors)

    def compute_image_psnr(contrast: object, noise: str) -> float:
        return compute_psnr(
            jaxlpa.smooth_grid(add_noise(clean, noise, 0), contrast=contrast).value, clean
        )

    rows = (
        [name, *(f"{compute_series_error(contrast, noise):.3f}" for noise in noise_models)]
        for name, contrast in contrasts.items()
    )
    print_table("Mean absolute error of `smooth` by contrast", ["Contrast", *noise_models], rows)
    rows = (
        [name, *(f"{compute_image_psnr(contrast, noise):.2f}" for noise in NOISES)]
        for name, contrast in contrasts.items()
    )
    print_table("PSNR of `smooth_grid` by contrast", ["Contrast", *NOISES], rows)
