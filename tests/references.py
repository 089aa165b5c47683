"""Slow, simple reference implementations and test images that use no code of the package."""

import itertools
import json
from pathlib import Path

import numpy as np
from scipy import optimize


def load_oracle(name):
    """Load the expected values in stored/`name`.json."""
    return json.loads((Path(__file__).parent / "stored" / f"{name}.json").read_text())


def build_design_matrix(offsets, degree):
    """Return the monomials up to `degree` of `offsets` (rows, axes), in graded order."""
    candidates = itertools.product(range(degree + 1), repeat=offsets.shape[1])
    exponents = [powers for powers in candidates if sum(powers) <= degree]
    exponents.sort(key=lambda powers: (sum(powers), [-power for power in powers]))
    return np.stack([np.prod(offsets**powers, axis=1) for powers in np.array(exponents)], axis=1)


def compute_epanechnikov_weights(offsets):
    """Return the product Epanechnikov kernel on [-1/2, 1/2] at `offsets` (rows, axes)."""
    return np.prod(1.5 * np.clip(1 - 4 * offsets**2, 0, None), axis=1)


def fit_huber(design, y, weights, threshold):
    """Return the coefficients under Huber's loss with `threshold`, by IRLS far past convergence."""
    robustness_weights = np.ones(len(y))
    for _ in range(500):
        root_weights = np.sqrt(weights * robustness_weights)
        weighted_design = design * root_weights[:, None]
        coefficients = np.linalg.lstsq(weighted_design, y * root_weights, rcond=None)[0]
        robustness_weights = threshold / np.maximum(threshold, np.abs(y - design @ coefficients))
    return coefficients


def minimize_absolute_sum(design, y, weights):
    """Return the minimum weighted sum of absolute residuals, by linear programming."""
    row_count, term_count = design.shape
    result = optimize.linprog(
        np.r_[np.zeros(term_count), weights, weights],
        A_eq=np.c_[design, np.eye(row_count), -np.eye(row_count)],
        b_eq=y,
        bounds=[(None, None)] * term_count + [(0, None)] * (2 * row_count),
    )
    return result.fun


def list_grid_points(shape):
    """Return the coordinates (samples, axes) of a grid of `shape`, in row-major order."""
    return np.indices(shape).reshape(len(shape), -1).T.astype(float)


def draw_shapes_image(size=64):
    """Draw a ramp, a disk and a bar with gray levels from 40 to 210, `size` pixels square."""
    rows, columns = np.mgrid[:size, :size] / size
    image = np.where(np.hypot(rows - 0.4, columns - 0.45) < 0.25, 210.0, 40 + 60 * columns)
    return np.where(np.abs(rows + 0.2 * columns - 0.9) < 0.05, 150.0, image)


def rms(error):
    """Return the root mean square of `error`."""
    return float(np.sqrt(np.mean(np.square(error))))
