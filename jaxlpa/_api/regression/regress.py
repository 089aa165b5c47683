"""`regress` and `arli`: robust linear regression, with its validation and warnings."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.contrasts import Contrast, Squared, Tukey
from ..._core.least_favorable import DEFAULT_BETAS, check_betas
from ..._data import inputs
from ..._data.display import Labels, attach_labels
from ..._data.fill_values import mask_fill_values
from ..._data.inputs import ArrayLike, Observations, warn_caller
from ..._data.options import check_contrast
from ..._data.results import Line
from ..._execution import devices
from ..._execution.arrays import (
    Array,
    get_array_namespace,
    get_working_dtype,
    has_jax_array,
    is_traced,
    pad_rows,
    to_jax,
    to_numpy,
)
from ..._execution.jit import get_padded_length, jitted_unless_numpy
from ..._execution.sharding import on_argument_devices
from .leverage import compute_leverage_weights
from .linear_fit import Epsilons, RegressionProblem, fit_line, is_nonconvex
from .whitening import center_columns

MAX_COLUMNS = 500
_LEVERAGE_WEIGHT_CUTOFF = 0.5  # a row with a smaller leverage weight is a leverage point
# The sum of the leverage points' reciprocal weights per row, at a leverage of about 0.15.
_MIN_LEVERAGE_MASS = 0.02
# Two fits agree within this many standard errors plus this fraction of the largest coefficient.
_MAX_STDERRS = 3
_RELATIVE_TOLERANCE = 1e-3
_EXAMPLE_COUNT = 5  # rows that the warning lists


@on_argument_devices
def regress(
    design: ArrayLike,
    y: ArrayLike,
    *,
    contrast: Contrast | str | None = None,
    scale: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Line:
    """Minimize ``sum(weights * rho((y - design @ coefficients) / scale))``.

    By default this is an MM-estimator. Its breakdown point is nearly 50%, for outliers in `y`, in
    `design` or in both.

    Parameters
    ----------
    design : array of shape (n, m) or (n,)
        Used as given: add a column of ones for an intercept. Columns may have any scale and offset.
    y : array of shape (n,)
        A row with NaN here or in `design` is missing.
    contrast : Contrast or "minimax", optional
        The loss function, with its constants in units of `scale`. The default is ``Tukey()``;
        "minimax" is `arli`. A nonconvex loss gives the local minimum next to an S-estimate. Under a
        convex one, high-leverage rows of `design` can determine the fit, which gives a warning.
    scale : float or array of shape (n,), optional
        The default is that of the S-estimate; under a convex contrast, 1.4826 times the median
        absolute residual of the least absolute deviations fit. If it is zero, the result is that
        initial fit.
    weights : array of shape (n,), optional
        Zero marks a missing row. A common factor changes nothing.

    Returns
    -------
    Line
        Its arrays are JAX if any argument is. Collinear columns and too few rows then give NaN and
        a status; with NumPy they raise ValueError.

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> x = np.arange(30.0)
    >>> y = 2 + 0.5 * x + 0.01 * np.random.default_rng(0).standard_normal(30)
    >>> y[7] = 100
    >>> line = jaxlpa.regress(np.c_[np.ones(30), x], y)
    >>> print(line.coefficients.round(1), line.outliers[7])
    [2.  0.5] True
    """
    if isinstance(contrast, str) and contrast == "minimax":
        if scale is not None and np.ndim(scale) == 0:  # the widths come from the residuals
            scale = None
        return _regress(design, y, scale, weights, None, DEFAULT_BETAS)
    return _regress(design, y, scale, weights, contrast)


@on_argument_devices
def arli(
    design: ArrayLike,
    y: ArrayLike,
    *,
    betas: float | Sequence[float] = DEFAULT_BETAS,
    weights: ArrayLike | None = None,
) -> Line:
    """Fit a linear model under the minimax loss function for the noise in its residuals.

    It fits least absolute deviations, measures the widths of central intervals of the residuals,
    and refits once under `LeastFavorable`. One `vmap` fits thousands of data sets.

    Parameters
    ----------
    design, y, weights
        As in `regress`.
    betas : float or pair of floats
        The tail probabilities: the fraction of the residuals outside each interval, inner first.

    Returns
    -------
    Line
        Its `widths` are those of the intervals. If the inner one is zero, as with many ties, the
        result is the least absolute deviations fit.

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> x = np.linspace(-1, 1, 500)
    >>> y = 1 + 3 * x + 0.1 * np.random.default_rng(0).standard_cauchy(500)
    >>> print(jaxlpa.arli(np.c_[np.ones(500), x], y).coefficients.round(1))
    [1. 3.]
    """
    return _regress(design, y, None, weights, None, check_betas(betas))


def _regress(
    design: Any, y: Any, scale: Any, weights: Any, contrast: Any, betas: Any = None
) -> Line:
    """Validate the arguments and fit under `contrast`, or by ARLI if `betas` is given."""
    returns_jax = devices.returns_jax(design, y, contrast, scale, weights)
    contrast = check_contrast(contrast, Tukey()) if betas is None else betas
    labels = Labels(columns=getattr(design, "columns", None))
    design, y = _check_design_and_response(design, y)
    is_complete = get_array_namespace(design).isfinite(design).all(axis=1)
    data = inputs.merge_missing(y, mask=~is_complete, weights=weights, scale=scale)
    if data.scale is not None and np.ndim(scale) == 0:
        data = data._replace(scale=data.scale[0])
    epsilons = Epsilons(float(jnp.finfo(design.dtype).eps), float(jnp.finfo(y.dtype).eps))
    problem = RegressionProblem(design, data, contrast, epsilons, centering=None)
    with np.errstate(all="ignore"):
        if devices.returns_jax(design, data) or is_traced(contrast):
            problem = _prepare_for_device(problem, is_complete)
        else:
            problem = _prepare_for_host(problem)
        problem = _replace_responses(problem, mask_fill_values(problem.data.values, 0))
        line = fit_line(problem, not returns_jax)
        if not (is_traced(line) or is_nonconvex(contrast) or isinstance(contrast, Squared)):
            _warn_about_leverage(line, problem)
    line = _crop_line(line, len(y))
    return attach_labels(to_jax(line) if returns_jax else line, labels)


def _check_design_and_response(design: Any, y: Any) -> tuple[Array, Array]:
    """Return `design` and `y` as floats of shapes (n, m) and (n,), or raise if they are not."""
    design = inputs.as_floats("design", design)
    y = inputs.as_floats("y", y)
    design = design[:, None] if design.ndim == 1 else design
    if design.ndim != 2 or design.size == 0 or design.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"design has shape {design.shape}; give rows of 1 to {MAX_COLUMNS} columns."
        )
    if y.shape != design.shape[:1]:
        raise ValueError(
            f"design has {len(design)} rows and y the shape {y.shape}; give one y per row."
        )
    return design, y


def _replace_responses(problem: RegressionProblem, y: Array) -> RegressionProblem:
    """Return `problem` with the responses `y`."""
    return problem._replace(data=problem.data._replace(values=y))


def _prepare_for_host(problem: RegressionProblem) -> RegressionProblem:
    """Cast the NumPy design and responses of `problem` to float64."""
    problem = problem._replace(design=problem.design.astype(float, copy=False))
    return _replace_responses(problem, problem.data.values.astype(float))


def _prepare_for_device(problem: RegressionProblem, is_complete: Array) -> RegressionProblem:
    """Cast `problem` to the working dtype and pad it. `is_complete` flags finite design rows."""
    design = problem.design
    centering = None
    if not has_jax_array(design):  # subtract the offsets on the host, before they are rounded
        design, centering = center_columns(np.asarray(design, float), is_complete)
    dtype = get_working_dtype()
    design, data, centering = jax.tree.map(
        lambda array: array.astype(dtype), (design, problem.data, centering)
    )
    working_epsilon = float(np.finfo(dtype).eps)
    epsilons = Epsilons(*(max(epsilon, working_epsilon) for epsilon in problem.epsilons))
    design, data = _pad_with_missing_rows(design, data)
    return RegressionProblem(design, data, problem.contrast, epsilons, centering)


def _pad_with_missing_rows(design: Array, data: Observations) -> tuple[Array, Observations]:
    """Pad `design` and `data` with missing rows to a size bucket."""
    length = get_padded_length(len(design), design, data)
    has_scale_per_row = data.scale is not None and data.scale.ndim > 0
    scale = pad_rows(data.scale, length, mode="edge") if has_scale_per_row else data.scale
    values = pad_rows(data.values, length, constant_values=np.nan)
    return pad_rows(design, length), Observations(values, pad_rows(data.weights, length), scale)


def _crop_line(line: Line, row_count: int) -> Line:
    """Remove the padding from the fields that have an entry for each row."""
    names = ["robustness", "outliers", "residuals"]
    if line.scale.ndim:
        names.append("scale")
    return dataclasses.replace(line, **{name: getattr(line, name)[:row_count] for name in names})


def _warn_about_leverage(line: Line, problem: RegressionProblem) -> None:
    """Warn if the fit of `problem` without its leverage points differs from `line`."""
    has_leverage, is_leverage_point, remaining_y = _find_leverage_points(
        problem.design, problem.data.values, line.residuals
    )
    if not to_numpy(has_leverage):
        return
    refit = fit_line(_replace_responses(problem, remaining_y), False)
    differs, point_count, examples = to_numpy(_compare_lines(line, refit, is_leverage_point))
    if differs:
        warn_caller(
            f"the fit is determined by {point_count} high-leverage rows of design, such as "
            f"{examples[:point_count].tolist()} (from 0); check them, or use the default "
            "contrast of regress."
        )


@jitted_unless_numpy
def _find_leverage_points(design: Array, y: Array, residuals: Array) -> tuple[Array, Array, Array]:
    """Find the rows that are outliers in `design`, among those whose `residuals` are not NaN.

    Returns whether their total leverage is high, their flags, and `y` with NaN in those rows.
    """
    namespace = get_array_namespace(design, y, residuals)
    is_present = ~namespace.isnan(residuals)
    leverage_weights = compute_leverage_weights(design, is_present)
    is_leverage_point = is_present & (leverage_weights < _LEVERAGE_WEIGHT_CUTOFF)
    leverage_mass = namespace.where(is_leverage_point, 1 / leverage_weights, 0).sum()
    has_leverage = leverage_mass >= _MIN_LEVERAGE_MASS * is_present.sum()
    remaining_y = namespace.where(is_leverage_point | ~is_present, np.nan, y)
    return has_leverage, is_leverage_point, remaining_y


@jitted_unless_numpy
def _compare_lines(line: Line, refit: Line, is_leverage_point: Array) -> tuple[Any, Any, Array]:
    """Return whether `line` and `refit` differ, the leverage points' count and first indices."""
    tolerance = _MAX_STDERRS * refit.stderr + _RELATIVE_TOLERANCE * abs(refit.coefficients).max()
    differs = (abs(line.coefficients - refit.coefficients) > tolerance).any()
    indices = get_array_namespace(is_leverage_point).argsort(~is_leverage_point, stable=True)
    return differs, is_leverage_point.sum(), indices[:_EXAMPLE_COUNT]
