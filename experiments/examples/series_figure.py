"""Plot the figure of docs/time-series.md.

python -m experiments.examples.series_figure docs/figures/series.png
"""

import sys

import numpy as np

import jaxlpa
from jaxlpa import plot

rng = np.random.default_rng(0)
x = np.sort(rng.uniform(0, 10, 1500))
truth = 3 * np.sin(x) + 6 * (x > 6.5) + 9 * np.exp(-(((x - 3) / 0.06) ** 2))
y = truth + 0.5 * rng.standard_cauchy(len(x))
plot.smoothing(x, y, jaxlpa.smooth(x, y)).savefig(sys.argv[1], dpi=90)
