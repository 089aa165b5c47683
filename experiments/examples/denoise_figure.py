"""Plot the crops of docs/comparison.md, from photographs that scikit-image and matplotlib ship.

python -m experiments.examples.denoise_figure OUTPUT_PATH
"""

import sys

import skimage
from matplotlib.figure import Figure

import jaxlpa
from experiments.benchmarks import peers
from experiments.data.images import add_noise, compute_psnr, load_portrait

CROPS = {
    "Cauchy noise": (skimage.data.camera()[60:220, 170:330], "cauchy10"),
    "20% impulses": (skimage.color.rgb2gray(load_portrait()[::2, ::2])[40:200, 50:210], "mixed"),
    "10% hot pixels": (skimage.data.coins()[90:250, 110:270], "hot"),
    "Normal noise": (skimage.data.brick()[100:260, 100:260], "normal"),
}
METHODS = {
    "Noisy": lambda noisy, _: noisy,
    "3 x 3 median": peers.apply_median_3x3,
    "Non-local means": peers.run_non_local_means,
    "Two rounds of BM3D": peers.run_bm3d_twice,
    "jaxlpa": lambda noisy, _: jaxlpa.denoise(noisy),
}

figure = Figure((12, 10.2), layout="constrained")
grid = figure.subplots(len(CROPS), len(METHODS), subplot_kw={"xticks": [], "yticks": []})
for row, (label, (clean, noise)) in zip(grid, CROPS.items(), strict=True):
    row[0].set_ylabel(label)
    for axes, (name, method) in zip(row, METHODS.items(), strict=True):
        result = method(add_noise(1.0 * clean, noise, 0), noise)
        axes.imshow(result, cmap="gray", vmin=0, vmax=255)
        axes.set_title(f"{name}, {compute_psnr(result, clean):.1f} dB", fontsize=10)
figure.savefig(sys.argv[1], dpi=100)
