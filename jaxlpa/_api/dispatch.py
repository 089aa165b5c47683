"""The table from which `smooth` selects its estimator."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .._core.contrasts import Quantile
from .._data.bandwidth import Lepski, Minimax, TheoreticalLepski
from .._data.estimate import Estimate
from .._data.inputs import warn_caller
from .._data.options import SmoothingOptions
from .._estimators.multivariate.estimator import fit_multivariate
from .._estimators.problem import Problem
from .._estimators.quantile import fit_quantile
from .._estimators.series.estimator import fit_causal, fit_two_sided
from .._estimators.windows.estimator import (
    fit_fixed_window,
    fit_lepski,
    fit_minimax_bandwidth,
    fit_theoretical_lepski,
)

MAX_DEFAULT_DEGREE = 3

Estimator = Callable[[Problem, SmoothingOptions], Estimate]


class Method(NamedTuple):
    """A row of the table."""

    estimator: Estimator
    applies: Callable[[SmoothingOptions, int], bool]
    """Takes the options and the number of predictors."""
    solves_any_contrast: bool = True
    """If not, a quantile comes from two fits of its location."""
    has_static_windows: bool = False
    """Whether `max_neighbors` suffices to trace it at full speed, as a loop over series does."""


def _is_default(options: SmoothingOptions) -> bool:
    """Return whether `options` give neither a window size nor a degree above the default's."""
    rule = options.bandwidth
    return isinstance(rule, Lepski) and rule.widths is None and options.degree <= MAX_DEFAULT_DEGREE


def _has_rule(rule_type: type) -> Callable[[SmoothingOptions, int], bool]:
    """Return a predicate for options whose bandwidth is a `rule_type`."""
    return lambda options, _: isinstance(options.bandwidth, rule_type)


# The first row that applies is selected.
METHODS = (
    Method(fit_causal, lambda options, _: options.is_causal, has_static_windows=True),
    Method(
        fit_two_sided,
        lambda options, dimension: _is_default(options) and dimension == 1,
        solves_any_contrast=False,
        has_static_windows=True,
    ),
    Method(fit_multivariate, lambda options, _: _is_default(options), solves_any_contrast=False),
    Method(fit_lepski, _has_rule(Lepski)),
    Method(fit_theoretical_lepski, _has_rule(TheoreticalLepski)),
    Method(fit_minimax_bandwidth, _has_rule(Minimax)),
    Method(fit_fixed_window, lambda *_: True, has_static_windows=True),
)


def select_method(options: SmoothingOptions, dimension: int) -> Method:
    """Return the row of `METHODS` for `options` and `dimension` predictors."""
    return next(method for method in METHODS if method.applies(options, dimension))


def select_estimator(options: SmoothingOptions, dimension: int) -> Estimator:
    """Return the function that fits a `Problem` with `dimension` predictors under `options`."""
    method = select_method(options, dimension)
    if isinstance(options.contrast, Quantile) and not method.solves_any_contrast:
        return functools.partial(fit_quantile, method.estimator)
    return method.estimator


def warn_if_degree_leaves_default(bandwidth: object, degree: int) -> None:
    """Warn if the user gave no `bandwidth`, and `degree` alone selects another estimator."""
    if bandwidth is None and degree > MAX_DEFAULT_DEGREE:
        warn_caller(
            f"degree={degree} is above {MAX_DEFAULT_DEGREE}, the highest of the default estimator, "
            "so Lepski's rule selects among nearest-neighbor windows instead; lower the degree, or "
            "pass bandwidth=jaxlpa.Lepski() to ask for that."
        )
