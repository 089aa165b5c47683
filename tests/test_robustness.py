"""Invariants of every estimator of a series or a table, on random compositions of data."""

import numpy as np
import pytest
from random_problems import NOISY_EVERYWHERE, draw_problem

from jaxlpa import Neighbors, Quantile, regress, smooth, smooth_grid

pytestmark = pytest.mark.filterwarnings("ignore:.*(values of y are equal|counts as missing)")

CAUSAL_WARMUP = 4  # rows that are too few to outvote an outlier


def wrap_smooth(first_row=0, **options):
    def fit(x, y):
        result = smooth(x, y, **options)
        return result.value[first_row:], result.stderr[first_row:]

    return fit


def fit_grid(_, y):
    result = smooth_grid(y.reshape(20, 20))
    return result.value, result.stderr


def fit_line(x, y):
    design = np.c_[np.ones(len(x)), x]
    line = regress(design, y)
    return line.predict(design.mean(axis=0)[None]), line.stderr[:1]


ESTIMATORS = {  # the function, and the arguments of `draw_problem`
    "two-sided": (wrap_smooth(), {}),
    "causal": (wrap_smooth(CAUSAL_WARMUP, causal=True), {"row_counts": (30, 250)}),
    "fixed": (wrap_smooth(bandwidth=Neighbors(9), degree=1), {}),
    "quantile": (wrap_smooth(contrast=Quantile(0.7)), {"row_counts": (60, 250)}),
    "regress": (fit_line, {"row_counts": (20, 250)}),
    "multivariate": (wrap_smooth(), {"row_counts": (40, 120), "dimension": 2}),
    "grid": (fit_grid, {"row_counts": (400, 400), "design": "even"}),
    "long": (wrap_smooth(), {"row_counts": (9000, 30000)}),
}
QUICK_ESTIMATORS = ("two-sided", "causal", "regress")
LONG_CASE_COUNTS = {"multivariate": 60, "grid": 60, "long": 30}


def list_cases():
    quick = [(name, range(40)) for name in QUICK_ESTIMATORS]
    slow = [(name, range(40, 40 + LONG_CASE_COUNTS.get(name, 500))) for name in ESTIMATORS]
    return [pytest.param(*case, id=case[0]) for case in quick] + [
        pytest.param(*case, id=f"{case[0]}-many", marks=pytest.mark.slow) for case in slow
    ]


def find_violations(name, seeds, holds):
    """Return the seed and the labels of each problem for which `holds(fit, problem)` is false."""
    fit, arguments = ESTIMATORS[name]
    problems = {seed: draw_problem(seed, **arguments) for seed in seeds}
    return [
        (seed, *problem.labels) for seed, problem in problems.items() if not holds(fit, problem)
    ]


@pytest.mark.parametrize(("name", "seeds"), list_cases())
def test_gross_outliers_act_like_missing_rows(name, seeds):
    """The results are finite, and differ by less than twice the range of the clean responses."""

    def holds(fit, problem):
        value, stderr = fit(problem.x, problem.corrupted)
        expected, _ = fit(problem.x, np.where(problem.corrupted == problem.y, problem.y, np.nan))
        tolerance = 2 * np.ptp(problem.y) + 1e-3 * problem.unit
        is_finite = np.isfinite(value).all() and np.isfinite(stderr).all()
        return is_finite and np.nanmax(np.abs(value - expected)) < tolerance

    assert not find_violations(name, seeds, holds)


@pytest.mark.parametrize(("name", "seeds"), list_cases())
def test_small_change_of_one_response_has_small_effect(name, seeds):
    def holds(fit, problem):
        changed = problem.y.copy()
        changed[len(changed) // 3] += 1e-3 * problem.unit
        difference = fit(problem.x, changed)[0] - fit(problem.x, problem.y)[0]
        return np.sqrt(np.mean(difference**2)) < 0.1 * problem.unit

    # Without any noise, or on a few discrete values, one broken tie can change the noise model.
    violations = find_violations(name, seeds, holds)
    assert len(violations) <= np.ceil(0.02 * len(seeds)), violations


@pytest.mark.parametrize(("name", "seeds"), list_cases())
def test_standard_error_is_positive_on_noisy_data(name, seeds):
    def holds(fit, problem):
        is_noisy = problem.labels[2] in NOISY_EVERYWHERE
        return not is_noisy or np.median(fit(problem.x, problem.y)[1]) > 1e-4 * problem.unit

    # One or two departures from a constant, in a dozen rows, are as likely outliers as noise.
    violations = find_violations(name, seeds, holds)
    assert len(violations) <= 0.005 * len(seeds), violations
