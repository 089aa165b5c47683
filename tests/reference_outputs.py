"""Stored outputs of every estimator, which show that a refactoring changes no result.

After an intended change of results, store them again: python tests/reference_outputs.py
"""

from pathlib import Path

import numpy as np

import jaxlpa
from jaxlpa import Huber, Lepski, Minimax, Neighbors, Poisson, Quantile, TheoreticalLepski

PATH = Path(__file__).parent / "stored" / "reference_outputs.npz"
MAX_STORED_COUNT = 200


def draw_points(row_count, dimension=1):
    """Return x and y: a sine with a step, t3 noise, and 5% missing rows."""
    rng = np.random.default_rng(row_count)
    x = rng.random((row_count, dimension))
    y = np.sin(5 * x.mean(axis=1)) + (x[:, 0] > 0.6) + 0.2 * rng.standard_t(3, row_count)
    return x.squeeze(), np.where(rng.random(row_count) < 0.05, np.nan, y)


def draw_image(*shape):
    """Return a smooth image with an edge, t2 noise, and 1% missing pixels."""
    rng = np.random.default_rng(sum(shape))
    *_, row, column = np.indices(shape)
    image = 100 + 30 * np.sin(row / 9) + 40 * (column > row) + 3 * rng.standard_t(2, shape)
    return np.where(rng.random(shape) < 0.01, np.nan, image)


def draw_counts(*shape):
    return np.random.default_rng(1).poisson(np.nan_to_num(draw_image(*shape)).clip(0) / 20)


def smooth_points(row_count, dimension=1, **options):
    return lambda: jaxlpa.smooth(*draw_points(row_count, dimension), **options)


def smooth_tied_rows():
    x, y = draw_points(120)
    return jaxlpa.smooth(np.round(np.r_[x, x], 2), np.r_[y, y[::-1]] + np.r_[x, x])


def smooth_columns():
    x, y = draw_points(200)
    return jaxlpa.smooth(x, np.stack([np.roll(y[np.argsort(x)], k) for k in range(20)], axis=1))


def fit_line(function, **options):
    x, y = draw_points(200, 2)
    return lambda: function(np.c_[np.ones(200), x], y, **options)


AT = np.linspace(-0.05, 1.05, 50)
CASES = {
    "series": smooth_points(200),
    "series_at": smooth_points(200, at=AT),
    "series_long": smooth_points(20_000),
    "series_ties": smooth_tied_rows,
    "series_columns": smooth_columns,
    "series_causal": smooth_points(200, causal=True),
    "series_quantile": smooth_points(200, contrast=Quantile(0.8)),
    "series_periodic": smooth_points(120, period=1),
    "series_angles": smooth_points(200, y_period=6),
    "line_width": smooth_points(200, bandwidth=0.2, degree=1, at=AT),
    "line_neighbors": smooth_points(20_000, bandwidth=Neighbors(101), degree=1),
    "line_fraction": smooth_points(3000, bandwidth=Neighbors(fraction=0.5), degree=1),
    "line_lepski": smooth_points(200, bandwidth=Lepski(widths=[0.1, 0.3]), degree=1),
    "line_minimax": smooth_points(200, bandwidth=Minimax(2)),
    "line_theoretical": smooth_points(3000, bandwidth=TheoreticalLepski(), degree=3),
    "cloud": smooth_points(300, 2),
    "cloud_large": smooth_points(5000, 2),
    "cloud_width": smooth_points(300, 2, bandwidth=0.4, degree=1),
    "cloud_neighbors": smooth_points(300, 2, bandwidth=Neighbors(60), degree=1),
    "local_fit": lambda: jaxlpa.local_fit(*draw_points(200), AT[3:-3], [0.3, 0.15]),
    "grid": lambda: jaxlpa.smooth_grid(draw_image(40, 50)),
    "grid_width": lambda: jaxlpa.smooth_grid(
        draw_image(40, 50), bandwidth=7, degree=1, contrast=Huber()
    ),
    "denoise": lambda: jaxlpa.denoise(draw_image(150, 140), return_fit=True),
    "denoise_counts": lambda: jaxlpa.denoise(
        draw_counts(60, 70), scale=Poisson(), spike_width=3, return_fit=True
    ),
    "denoise_color": lambda: jaxlpa.denoise(draw_image(3, 60, 70), channel_axis=0, return_fit=True),
    "denoise_volume": lambda: jaxlpa.denoise(draw_image(12, 40, 40), return_fit=True),
    "despike": lambda: jaxlpa.despike(draw_image(150, 140)),
    "regress": fit_line(jaxlpa.regress),
    "regress_huber": fit_line(jaxlpa.regress, contrast=Huber()),
    "arli": fit_line(jaxlpa.arli),
}


def compute_outputs(name):
    """Return the estimates of a case and their tolerance unit, as an array of shape (2, n).

    The unit is the standard error if the estimator has one, and otherwise the noise scale.
    """
    result = CASES[name]()
    if isinstance(result, jaxlpa.Fit):
        outputs = np.stack([result.value, result.stderr])
    elif isinstance(result, jaxlpa.Line):
        outputs = np.stack([result.coefficients, result.stderr])
    elif isinstance(result, jaxlpa.LocalFit):
        outputs = np.stack([result.value, np.full(result.value.shape, 0.2)])
    else:
        cleaned, is_outlier = result
        outputs = np.stack([cleaned[is_outlier], np.full(is_outlier.sum(), 3.0)])
    outputs = outputs.reshape(2, -1)
    return np.float32(outputs[:, :: outputs.shape[1] // MAX_STORED_COUNT + 1])


if __name__ == "__main__":
    np.savez_compressed(PATH, **{name: compute_outputs(name) for name in CASES})
