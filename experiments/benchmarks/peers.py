"""The other tools that the benchmarks compare with, each with the preprocessing that it needs.

Functions that call R return None if it is not installed.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import astroscrappy
import bm3d
import numpy as np
import skimage
from scipy import ndimage
from statsmodels.api import RLM

from experiments.data.images import NOISES

# (outlier threshold, sigma) for each of `NOISES`, tuned against the truth on other photographs.
NON_LOCAL_MEANS_PARAMETERS = [
    (75, 16.2),
    (50, 16.2),
    (112, 16.2),
    (50, 16.2),
    (75, 13.0),
    (169, 13.0),
]
BM3D_ONCE_PARAMETERS = [(112, 20.3), (75, 20.3), (169, 16.2), (75, 20.3), (112, 16.2), (169, 16.2)]
BM3D_TWICE_PARAMETERS = [(50, 13.0), (50, 16.2), (75, 13.0), (50, 16.2), (75, 16.2), (112, 16.2)]


class SelfTimed(NamedTuple):
    """The result of a peer in another process, with the seconds that the fit alone took."""

    value: np.ndarray
    seconds: float


def apply_thresholded_median(noisy: np.ndarray, threshold: float = 50) -> np.ndarray:
    """Replace the pixels of `noisy` that differ from their 3 x 3 median by over `threshold`."""
    median = ndimage.median_filter(noisy, 3)
    return np.where(np.abs(noisy - median) > threshold, median, noisy)


def apply_median_3x3(noisy: np.ndarray, _: str = "") -> np.ndarray:
    """Apply a 3 x 3 median filter to `noisy`."""
    return ndimage.median_filter(noisy, 3)


def apply_median_7x7(noisy: np.ndarray) -> np.ndarray:
    """Apply a 7 x 7 median filter to `noisy`."""
    return ndimage.median_filter(noisy, 7)


def run_non_local_means(noisy: np.ndarray, noise: str = "cauchy10") -> np.ndarray:
    """Despike `noisy` and apply non-local means, with the parameters tuned for `noise`."""
    threshold, sigma = NON_LOCAL_MEANS_PARAMETERS[NOISES.index(noise)]
    pilot = apply_thresholded_median(noisy, threshold)
    return skimage.restoration.denoise_nl_means(pilot, 5, 6, h=0.7 * sigma, sigma=sigma)


def run_bm3d_once(noisy: np.ndarray, noise: str = "cauchy10") -> np.ndarray:
    """Despike `noisy` and apply BM3D, with the parameters tuned for `noise`."""
    threshold, sigma = BM3D_ONCE_PARAMETERS[NOISES.index(noise)]
    return bm3d.bm3d(apply_thresholded_median(noisy, threshold), sigma)


def run_bm3d_twice(noisy: np.ndarray, noise: str = "cauchy10") -> np.ndarray:
    """Apply BM3D twice to `noisy`, with the parameters tuned for `noise`.

    Each round's input is the previous estimate plus its residuals times their Cauchy weights.
    """
    threshold, sigma = BM3D_TWICE_PARAMETERS[NOISES.index(noise)]
    estimate = apply_median_3x3(noisy)
    for cauchy_width, round_sigma in ((threshold, sigma), (0.75 * threshold, 0.8 * sigma)):
        residuals = noisy - estimate
        estimate = bm3d.bm3d(
            estimate + residuals / (1 + (residuals / cauchy_width) ** 2), round_sigma
        )
    return estimate


def run_astroscrappy(frame: np.ndarray) -> np.ndarray:
    """Return `frame` cleaned by L.A.Cosmic with its default parameters."""
    return astroscrappy.detect_cosmics(frame)[1]


def fit_rlm(design: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the coefficients of statsmodels' `RLM`, for `design` (n, p) or a batch (k, n, p)."""
    if design.ndim == 3:
        return np.array(list(map(fit_rlm, design, y, strict=True)))
    return RLM(y, design).fit().params


def fit_lmrob(design: np.ndarray, y: np.ndarray) -> SelfTimed | None:
    """Return the coefficients of R's `robustbase::lmrob`."""
    return _time_in_r("robustbase::lmrob(y ~ x - 1)$coefficients", design, y)


def fit_gaussian_process(x: np.ndarray, y: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
    """Fit a Gaussian process with an anisotropic RBF kernel, and predict at `at` or else at `x`."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.RBF(x.std(axis=0)) + kernels.WhiteKernel(0.1)
    model = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)
    return model.predict(x if at is None else at)


def fit_lowess(x: np.ndarray, y: np.ndarray) -> SelfTimed | None:
    """Run R's `lowess` with 101 neighbors, fitting at every point."""
    return _time_in_r("lowess(x, y, f = 101 / n, delta = 0)$y", x, y)


def fit_coarse_lowess(x: np.ndarray, y: np.ndarray) -> SelfTimed | None:
    """Run R's `lowess` with 101 neighbors and the default `delta`, which interpolates."""
    return _time_in_r("lowess(x, y, f = 101 / n)$y", x, y)


def fit_default_lowess(x: np.ndarray, y: np.ndarray) -> SelfTimed | None:
    """Run R's `lowess` with its defaults."""
    return _time_in_r("lowess(x, y)$y", x, y)


def fit_loess(x: np.ndarray, y: np.ndarray) -> SelfTimed | None:
    """Run R's robust linear `loess` with 101 neighbors."""
    options = 'span = 101 / n, degree = 1, family = "symmetric", statistics = "none"'
    return _time_in_r(f"loess(y ~ x, {options})$fitted", x, y)


R_SMOOTHERS = {
    "mgcv": "fitted(bam(y ~ s(x, bs = 'cr', k = min(length(unique(x)) %/% 2, 100))))",
    "`smooth.spline`": "predict(smooth.spline(x, y, all.knots = length(x) < 1000), x)$y",
    "robust `loess`": "fitted(loess(y ~ x, span = max(0.1, 10 / length(x)), family = 'symmetric'))",
}


def fit_r_smoothers(series: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, list[np.ndarray]]:
    """Fit each (x, y) of `series` with each of `R_SMOOTHERS`. It needs R; failures are NaN."""
    fits = ", ".join(f"tryCatch({fit}, error = function(e) NA * x)" for fit in R_SMOOTHERS.values())
    script = f"""library(mgcv); f <- commandArgs(TRUE)[1]; d <- read.table(f)
        one <- function(d) {{ x <- d[[2]]; y <- d[[3]]; suppressWarnings(cbind({fits})) }}
        write.table(do.call(rbind, lapply(split(d, d[[1]]), one)), f, row.names = FALSE)"""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data")
        np.savetxt(
            path, np.vstack([np.c_[0 * x + index, x, y] for index, (x, y) in enumerate(series)])
        )
        subprocess.run(["Rscript", "-e", script, path], check=True, capture_output=True)
        columns = np.genfromtxt(path, skip_header=1).T
    ends = np.cumsum([len(x) for x, _ in series])[:-1]
    return {name: np.split(column, ends) for name, column in zip(R_SMOOTHERS, columns, strict=True)}


def _time_in_r(expression: str, x: np.ndarray, y: np.ndarray) -> SelfTimed | None:
    """Evaluate the R `expression` of the sorted `x`, `y` and their length n for half a second.

    Return its value and its mean time, or None if R is not installed.
    """
    if not shutil.which("Rscript"):
        return None
    script = f"""f <- commandArgs(TRUE)[1]; n <- {len(x)}
        d <- readBin(f, "double", n + {x.size}); y <- d[1:n]; x <- drop(matrix(d[-(1:n)], n))
        t <- 0; k <- 0
        while (t < 0.5) {{
            t <- t + system.time(v <- {expression}, gcFirst = FALSE)[[3]]; k <- k + 1
        }}
        writeBin(c(t / k, as.vector(v)), f)"""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data")
        np.r_[y, x.T.ravel()].tofile(path)
        subprocess.run(["Rscript", "-e", script, path], check=True)
        result = np.fromfile(path)
    return SelfTimed(result[1:], result[0])
