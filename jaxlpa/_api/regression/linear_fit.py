"""The linear fit in the user's units: whiten the design, fit, and restore the units.

NumPy data are transformed on the host in float64. Only the fit itself uses the working dtype.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.contrasts import Contrast
from ..._core.quantiles import estimate_log_mad
from ..._data.estimate import Status
from ..._data.inputs import Observations
from ..._data.normalization import ResponseUnits
from ..._data.results import OUTLIER_SCALES, Line
from ..._estimators.regression.m_estimator import (
    RegressionRows,
    RegressionSolution,
    fit_linear_model,
)
from ..._execution.arrays import (
    Array,
    get_array_namespace,
    get_working_dtype,
    pad_to,
    stop_gradient,
    take_rows,
)
from ..._execution.guards import MAX_NORMALIZED
from ..._execution.jit import get_padded_length, jitted_unless_numpy
from .leverage import compute_leverage_weights
from .whitening import WhitenedDesign, multiply_matrices, whiten_design

# Whitened entries are clipped to this, so that high-leverage rows do not overflow in float32.
_MAX_WHITENED_ENTRY = 1e9
_MAX_REFINEMENT_COUNT = 2
_MIN_RESOLVED_NOISE = 1e-3  # relative to the coefficients; a fit with less noise is refined


class CollinearError(ValueError):
    """The design's `column`, which counts from 0, is spanned by the preceding columns."""

    def __init__(self, column: int) -> None:
        super().__init__(
            f"design is collinear: column {column} (from 0) is zero or a combination of the other "
            "columns; remove it."
        )
        self.column = column


class Epsilons(NamedTuple):
    """The machine epsilons of the narrowest dtypes that the design and the response have had."""

    design: float
    y: float


class RegressionProblem(NamedTuple):
    """The validated input of a regression."""

    design: Array
    """(n, m): the user's design, times `centering` if there is one."""
    data: Observations
    contrast: Any
    """The loss function, or ARLI's tuple of tail probabilities."""
    epsilons: Epsilons
    centering: Array | None
    """(m, m), from `center_columns`."""


class _ScaledSolution(NamedTuple):
    """A fit of responses that were divided by `unit`."""

    solution: RegressionSolution
    """After a refinement, this is the last fit, whose coefficients are only a correction."""
    unit: Array
    coefficients: Array
    """The complete coefficients of the whitened columns, in the units of the responses."""


def is_nonconvex(contrast: Any) -> bool:
    """Return whether `contrast` is a nonconvex loss, whose fit starts from an S-estimate."""
    return isinstance(contrast, Contrast) and not contrast.convex


@jitted_unless_numpy
def fit_line(problem: RegressionProblem, raises_if_ill_posed: bool) -> Line:
    """Fit `problem`, and return the result for the user's columns and units.

    Too few rows and collinear columns raise ValueError if `raises_if_ill_posed`, and otherwise give
    NaN and a status.
    """
    design = problem.design
    data = problem.data
    epsilons = problem.epsilons
    namespace = get_array_namespace(design, data)
    is_present = ~get_array_namespace(data.values).isnan(data.values)
    weights = is_present if data.weights is None else data.weights * is_present
    leverage_weights = None
    if is_nonconvex(problem.contrast):
        leverage_weights = compute_leverage_weights(design, is_present)
    factors = namespace.asarray(1 if leverage_weights is None else leverage_weights, design.dtype)
    whitened = whiten_design(design, weights * factors, epsilons.design)
    if problem.centering is not None:
        transform = multiply_matrices(problem.centering, whitened.transform)
        whitened = whitened._replace(transform=transform)
    if raises_if_ill_posed:
        _check_well_posed(whitened, is_present)

    offset, y, magnitude = _center_responses(data.values, whitened.intercept.any())
    rows = RegressionRows(
        design=namespace.clip(whitened.columns, -_MAX_WHITENED_ENTRY, _MAX_WHITENED_ENTRY),
        y=y,
        weights=weights,
        scale=data.scale,
        rounding_error=epsilons.y * (namespace.abs(offset) + magnitude) / 4,
        leverage_weights=leverage_weights,
        units=ResponseUnits(offset, namespace.ones_like(offset)),
    )
    fit = _fit_and_refine(rows, problem.contrast, magnitude, epsilons.y, _MAX_REFINEMENT_COUNT)
    return _build_line(fit, whitened, offset, is_present, data.scale)


def _check_well_posed(whitened: WhitenedDesign, is_present: Array) -> None:
    """Raise if there are fewer present rows than columns, or if the columns are collinear."""
    row_count = is_present.sum()
    column_count = whitened.columns.shape[1]
    if row_count < column_count:
        raise ValueError(
            f"design has {column_count} columns but only {row_count} complete rows; "
            "give more rows or fewer columns."
        )
    if whitened.is_dependent.any():
        raise CollinearError(int(np.argmax(whitened.is_dependent)))


def _center_responses(y: Array, has_intercept: Any) -> tuple[Array, Array, Any]:
    """Return an offset, ``y - offset`` with zero where missing, and its median nonzero magnitude.

    The offset is zero unless the design `has_intercept`.
    """
    namespace = get_array_namespace(y)
    is_present = ~namespace.isnan(y)
    detached = stop_gradient(namespace.where(is_present.any(), y, 0))
    # Subtracting the point of the range that is nearest zero enlarges no value, even with outliers.
    minimum = namespace.nanmin(detached)
    maximum = namespace.nanmax(detached)
    offset = namespace.minimum(namespace.maximum(minimum, 0), maximum)
    offset = namespace.where(has_intercept & namespace.isfinite(offset), offset, 0)
    magnitudes = namespace.abs(namespace.nan_to_num(detached - offset, posinf=0, neginf=0))
    if namespace is np:
        magnitude = np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 1.0
    else:
        magnitude = jnp.exp(estimate_log_mad(magnitudes, (magnitudes > 0).astype(y.dtype)))
    return offset, namespace.where(is_present, y - offset, 0), magnitude


def _fit_and_refine(
    rows: RegressionRows, contrast: Any, unit: Array, y_epsilon: float, max_refinement_count: int
) -> _ScaledSolution:
    """Fit `rows` with their responses divided by `unit`, with iterative refinement for NumPy rows.

    float32 cannot resolve noise that is tiny relative to the signal. The residuals are then
    computed in float64 and fitted again, up to `max_refinement_count` times.
    """
    solution = _fit_padded(_normalize_rows(rows, unit), contrast)
    coefficients = unit * solution.coefficients.astype(rows.y.dtype)
    can_refine = get_array_namespace(rows) is np and max_refinement_count > 0
    if not can_refine or _resolves_noise(solution):
        return _ScaledSolution(solution, unit, coefficients)
    residual_rows = rows._replace(
        y=rows.y - rows.design @ coefficients,
        units=None,
        rounding_error=np.maximum(rows.rounding_error, y_epsilon * np.abs(coefficients).sum()),
    )
    residual_unit = unit * float(solution.residual_scale)
    correction = _fit_and_refine(
        residual_rows, contrast, residual_unit, y_epsilon, max_refinement_count - 1
    )
    return correction._replace(coefficients=coefficients + correction.coefficients)


def _resolves_noise(solution: RegressionSolution) -> bool:
    """Return whether the residuals of a NumPy `solution` are far above float32's rounding error."""
    signal_magnitude = 1 + np.abs(solution.coefficients).sum()
    return bool(solution.residual_scale > _MIN_RESOLVED_NOISE * signal_magnitude)


def _normalize_rows(rows: RegressionRows, unit: Array) -> RegressionRows:
    """Divide the responses of `rows` and their scales by `unit`, and cast to the working dtype."""
    namespace = get_array_namespace(rows)
    dtype = get_working_dtype()
    normalized = rows._replace(
        y=namespace.clip(rows.y / unit, -MAX_NORMALIZED, MAX_NORMALIZED),
        scale=None if rows.scale is None else namespace.nan_to_num(rows.scale) / unit,
        rounding_error=rows.rounding_error / unit,
        units=jax.tree.map(lambda value: value / unit, rows.units),
    )
    return jax.tree.map(
        lambda array: array if array.dtype == bool else array.astype(dtype), normalized
    )


def _fit_padded(rows: RegressionRows, contrast: Any) -> RegressionSolution:
    """Fit `rows`, padded with missing rows to a size bucket, and remove the padding again."""
    row_count = len(rows.y)
    length = get_padded_length(row_count, rows)
    padded = jax.tree.map(
        lambda array: pad_to(array, (length, *array.shape[1:])) if array.ndim else array, rows
    )
    solution = fit_linear_model(padded, contrast)
    residuals, robustness, precision = take_rows(
        (solution.residuals, solution.robustness, solution.precision), slice(row_count)
    )
    return solution._replace(residuals=residuals, robustness=robustness, precision=precision)


def _build_line(
    fit: _ScaledSolution,
    whitened: WhitenedDesign,
    offset: Array,
    is_present: Array,
    given_scale: Array | None,
) -> Line:
    """Convert `fit` to the user's columns and units, and add the responses' `offset` again."""
    namespace = get_array_namespace(whitened, offset, is_present, given_scale)
    solution = fit.solution
    degrees_of_freedom = is_present.sum() - whitened.columns.shape[1]
    has_too_few_rows = degrees_of_freedom < 0
    is_collinear = whitened.is_dependent.any()
    is_ill_posed = has_too_few_rows | is_collinear
    is_fitted = is_present & ~is_ill_posed

    def mask_if_ill_posed(array: Array) -> Array:
        return namespace.where(is_ill_posed, np.nan, array)

    coefficients = multiply_matrices(whitened.transform, fit.coefficients)
    stderr, covariance = _transform_covariance(
        solution.covariance, whitened.transform, fit.unit * solution.unit
    )
    has_no_stderr = is_ill_posed | (degrees_of_freedom == 0)
    scale = fit.unit * solution.scale if given_scale is None else given_scale
    residuals = namespace.where(is_fitted, fit.unit * solution.residuals, np.nan)
    precision = 1 if solution.precision is None else solution.precision
    status = namespace.where(solution.converged, Status.OK.value, Status.NOT_CONVERGED.value)
    status = namespace.where(is_collinear, Status.COLLINEAR.value, status)
    status = namespace.where(has_too_few_rows, Status.NO_DATA.value, status)
    return Line(
        coefficients=mask_if_ill_posed(coefficients + offset * whitened.intercept),
        stderr=namespace.where(has_no_stderr, np.nan, stderr),
        covariance=namespace.where(has_no_stderr, np.nan, covariance),
        scale=mask_if_ill_posed(scale),
        robustness=namespace.where(is_fitted, solution.robustness, 0),
        outliers=namespace.abs(residuals) * precision > OUTLIER_SCALES * scale,
        residuals=residuals,
        widths=None if solution.widths is None else mask_if_ill_posed(fit.unit * solution.widths),
        status=status.astype(np.uint8),
        _degrees_of_freedom=namespace.asarray(degrees_of_freedom, stderr.dtype),
    )


def _transform_covariance(covariance: Array, transform: Array, unit: Array) -> tuple[Array, Array]:
    """Return the square root of the diagonal of ``unit**2 T covariance T'``, and that matrix.

    The rows of T, which is `transform`, are normalized first, so that the standard errors are
    representable even if their squares are not.
    """
    namespace = get_array_namespace(covariance, transform, unit)
    row_scales = namespace.abs(transform).max(axis=1, keepdims=True)
    normalized = transform / row_scales
    relative_covariance = multiply_matrices(multiply_matrices(normalized, covariance), normalized.T)
    scales = row_scales * unit
    variances = namespace.diagonal(relative_covariance)
    is_positive = variances > 0  # the square root has no derivative at zero
    stderr = namespace.sqrt(namespace.where(is_positive, variances, 1)) * is_positive * scales[:, 0]
    return stderr, scales * relative_covariance * scales.T
