"""Plot the figure of docs/despike.md.

python -m experiments.examples.despike_figure OUTPUT_PATH
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from experiments.benchmarks.despiking import METHODS
from experiments.data.skies import draw_diffuse_hits, draw_sharp_hits, draw_star_field

rng = np.random.default_rng(4)
stars = sum(draw_star_field(rng, 96)[0] - 20 for _ in range(2))
frame = np.float32(100 + stars + draw_sharp_hits(rng, (96, 96)) + draw_diffuse_hits(rng, (96, 96)))
frame += rng.standard_normal(frame.shape, np.float32)
results = {name.strip("`"): method(frame, 1)[0] for name, method in METHODS.items()}

figure = Figure((10, 5.3), layout="constrained")
image_row, error_row = figure.subplots(2, 4, subplot_kw={"xticks": [], "yticks": []})
for image_axes, error_axes, (name, result) in zip(
    image_row, error_row, ({"Input": frame} | results).items(), strict=True
):
    image_axes.imshow(np.arcsinh((result - 100) / 4), cmap="gray", vmin=-0.5, vmax=4)
    image_axes.set_title(name)
    error_axes.imshow(result - 100 - stars, cmap="RdBu_r", vmin=-20, vmax=20)
error_row[0].set_ylabel("Hits left (red), flux removed (blue)")
figure.savefig(sys.argv[1], dpi=85)
