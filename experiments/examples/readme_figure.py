"""Plot the README's figure: a photograph and a series, each compared with other methods.

python -m experiments.examples.readme_figure docs/figures/readme.jpg
"""

import sys

import numpy as np
import skimage
from matplotlib.figure import Figure
from scipy import interpolate, ndimage
from statsmodels.nonparametric.smoothers_lowess import lowess

import jaxlpa
from experiments.benchmarks import peers
from experiments.data.images import add_noise, compute_psnr

figure = Figure((12, 6.3), layout="constrained")
top, bottom = figure.subplots(2, 4, subplot_kw={"xticks": [], "yticks": []})

clean = 1.0 * skimage.data.camera()[60:260, 160:360]
noisy = add_noise(clean, "cauchy10", 0)
images = {"Noisy": noisy, "3 x 3 median": peers.apply_median_3x3(noisy)}
images |= {"Two rounds of BM3D": peers.run_bm3d_twice(noisy), "jaxlpa": jaxlpa.denoise(noisy)}
for axes, (name, image) in zip(top, images.items(), strict=True):
    axes.imshow(image, cmap="gray", vmin=0, vmax=255)
    axes.set_title(name if image is noisy else f"{name}: {compute_psnr(image, clean):.1f} dB")

rng = np.random.default_rng(0)
x = np.linspace(0, 10, 600)
truth = 3 * np.sin(x) + 6 * (x > 6.5) + 7 * np.exp(-(((x - 3) / 0.1) ** 2))
y = truth + 0.5 * rng.standard_t(2, len(x))
candidates = {  # the curve with the lowest true error is shown for each method
    "Best spline": [
        interpolate.make_smoothing_spline(x, y, lam=penalty)(x) for penalty in np.logspace(-5, 0)
    ],
    "Best running median": [ndimage.median_filter(y, width) for width in range(3, 41, 2)],
    "Best lowess": [
        lowess(y, x, span, return_sorted=False) for span in np.geomspace(0.01, 0.3, 20)
    ],
    "jaxlpa": [jaxlpa.smooth(x, y).value],
}
for axes, (name, curves) in zip(bottom, candidates.items(), strict=True):
    errors = [np.abs(curve - truth).mean() for curve in curves]
    best_index = np.argmin(errors)
    error = errors[best_index]
    curve = curves[best_index]
    axes.plot(x, y, ".", color="0.7", markersize=2)
    axes.plot(x, curve, linewidth=1.2)
    axes.set_title(f"{name}: error {error:.2f}")
figure.savefig(sys.argv[1], dpi=90, pil_kwargs={"quality": 88})
