"""The result types of the public functions."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from .._execution.arrays import Array, get_array_namespace, is_traced, stop_gradient
from .._execution.xla import contract
from .display import format_result, format_table, get_labels
from .inputs import ArrayLike, as_floats

if TYPE_CHECKING:
    import pandas

OUTLIER_SCALES = 3.5  # Gaussian noise exceeds this once in 2,000 observations
_CROSSINGS_PER_EXTRA_AXIS = (
    2.5  # the factor on the crossing count for each predictor after the first
)
# The degrees of freedom at which Student's t quantile is tabulated: all to 63, then geometrically.
_TABULATED_DEGREES_OF_FREEDOM = np.r_[1:64, 64 * 2 ** np.arange(0, 24, 0.25)]
_SUMMARY_DIGITS = (7, 4, 5, 5, 2)  # significant digits of the numeric columns of `Line.summary`


class Fit(eqx.Module):
    """A smoothed signal. It is a pytree, and its arrays have the shape of the result.

    Attributes
    ----------
    value
        The estimate at each point.
    stderr
        Its standard error. It excludes the bias and the bandwidth selection, except in
        `denoise` and by default on a series.
    bandwidth
        The window's full width; where several are averaged, their weighted geometric mean. It has
        an extra last axis if the width differs between the axes.
    status
        `Status` flags, as integers.
    scale
        The noise scale at each observation.
    robustness
        The robustness weight of each observation: 1 for an inlier, 0 if it is rejected or missing.
    outliers
        Whether each observation lies more than 3.5 scales from the fit.
    """

    value: Array
    stderr: Array
    bandwidth: Array
    status: Array
    scale: Array
    robustness: Array
    outliers: Array
    _derivatives: dict[tuple[int, ...], Array]
    _derivative_stderrs: dict[tuple[int, ...], Array] = eqx.field(default_factory=dict)
    _crossing_count: Array | None = None
    """The effective number of independent errors in the whole fit, repeated at each point."""

    def __repr__(self) -> str:
        return format_result(self, ("value", "stderr", "bandwidth", "scale"))

    def derivative(self, order: int | tuple[int, ...] = 1) -> Array:
        """Return a derivative in the units of `x`; `order` has one entry per smoothed axis."""
        return _select_by_order(order, self.value, self._derivatives, "derivatives")

    def interval(
        self, level: float = 0.95, order: int | tuple[int, ...] = 0, simultaneous: bool = False
    ) -> tuple[Array, Array]:
        """Return the pointwise or simultaneous confidence bounds of the value or a slope."""
        squared_quantile = statistics.NormalDist().inv_cdf(_to_upper_probability(level)) ** 2
        center = self.derivative(order)
        stderr = _select_by_order(order, self.stderr, self._derivative_stderrs, "intervals")
        if simultaneous:  # widen by the expected number of times that the error crosses the band
            crossing_count = self._crossing_count
            if crossing_count is None:
                crossing_count = count_crossings(self.stderr, self.scale, self.value.ndim, None)
            crossing_count = crossing_count * (1 + np.sum(order) / 2)
            squared_quantile = 2 * get_array_namespace(center).log(
                math.exp(squared_quantile / 2) + crossing_count / (1 - level)
            )
        half_width = squared_quantile**0.5 * stderr
        return center - half_width, center + half_width

    def to_frame(self, level: float = 0.95) -> "pandas.DataFrame":  # noqa: UP037
        """Return a pandas DataFrame with a row for each point, under the index of the data."""
        import pandas

        if self.value.ndim > 2:
            raise ValueError(
                f"the fit has shape {self.value.shape}, but to_frame needs one or two axes; "
                "use the arrays of the fit instead."
            )
        low, high = self.interval(level)
        widths = self.bandwidth
        if widths.ndim > self.value.ndim:
            widths = np.prod(widths, axis=-1) ** (1 / widths.shape[-1])
        fields = {"value": self.value, "stderr": self.stderr, "low": low, "high": high}
        fields |= {"bandwidth": widths, "status": self.status}
        labels = get_labels(self)
        if self.outliers.shape == self.value.shape and labels.at_observations:
            fields |= {"scale": self.scale, "outlier": self.outliers}
        if self.value.ndim == 1:
            return pandas.DataFrame(jax.tree.map(np.asarray, fields), labels.rows, list(fields))
        frames = {
            name: pandas.DataFrame(np.asarray(field), labels.rows, labels.columns)
            for name, field in fields.items()
        }
        return pandas.concat(frames, axis=1)


def _to_upper_probability(level: float) -> float:
    """Return the cumulative probability at the upper bound of a central interval of `level`."""
    if not 0 < level < 1:
        raise ValueError(f"level is {level}; give a probability between 0 and 1, such as 0.95.")
    return (1 + level) / 2


def _compute_student_quantile(probability: float, degrees_of_freedom: Array) -> Array:
    """Return a quantile of Student's t; interpolated if `degrees_of_freedom` is a JAX array."""
    from scipy.special import stdtrit

    namespace = get_array_namespace(degrees_of_freedom)
    if namespace is np:
        return np.asarray(stdtrit(degrees_of_freedom, probability))
    quantiles = stdtrit(_TABULATED_DEGREES_OF_FREEDOM, probability)
    return namespace.interp(degrees_of_freedom, _TABULATED_DEGREES_OF_FREEDOM, quantiles)


def _select_by_order(order: Any, order_zero: Array, higher_orders: dict, name: str) -> Array:
    """Return the array for the derivative `order`. `name` describes `higher_orders` in errors."""
    exponents = tuple(order) if isinstance(order, tuple | list) else (order,)
    if not any(exponents):
        return order_zero
    if exponents not in higher_orders:
        raise ValueError(
            f"order={order} is not among this fit's {name} {sorted(higher_orders)}; give one entry "
            "per axis, and fit with a degree of at least their sum. Only `smooth` has intervals "
            "for derivatives, and only for first derivatives."
        )
    return higher_orders[exponents]


def count_crossings(stderr: Array, scale: Array, dimension: int, axis: int | None) -> Array:
    """Estimate how often a fit's error can cross a confidence band, along `axis` or all axes.

    This is the fit's effective degrees of freedom, ``sum(min(stderr / scale, 1)**2)``, times a
    factor for the `dimension`. The summed axes are kept.
    """
    namespace = get_array_namespace(stderr, scale)
    has_fit = ~namespace.isnan(stderr)
    ratios = namespace.where(has_fit, stderr, 0) / namespace.where(has_fit, scale, 1)
    degrees_of_freedom = (namespace.minimum(ratios, 1) ** 2).sum(axis=axis, keepdims=True)
    return stop_gradient(degrees_of_freedom) * _CROSSINGS_PER_EXTRA_AXIS ** (dimension - 1)


def map_target_fields(function: Callable[[Array], Array], fit: Fit) -> Fit:
    """Apply `function` to each array of `fit` that has an entry per evaluation point."""
    names = (
        "value",
        "stderr",
        "bandwidth",
        "status",
        "_derivatives",
        "_derivative_stderrs",
        "_crossing_count",
    )
    fields = {name: jax.tree.map(function, getattr(fit, name)) for name in names}
    return dataclasses.replace(fit, **fields)


class LocalFit(eqx.Module):
    """The result of `local_fit`. It is a pytree.

    Attributes
    ----------
    coefficients : (bandwidths, points, terms)
        The minimizers of (2.5), for the monomials 1, x, y, x^2, xy, y^2, ... of ``(x - at) / h``.
    criterion : (bandwidths, points)
        The minimum of (2.4).
    status : (bandwidths, points)
        `Status` flags, as integers.
    """

    coefficients: Array
    criterion: Array
    status: Array

    @property
    def value(self) -> Array:
        """The estimates, of shape (bandwidths, points): the constant terms."""
        return self.coefficients[..., 0]


class Line(eqx.Module):
    """The result of `regress` or `arli`. It is a pytree.

    Attributes
    ----------
    coefficients : (m,)
    stderr : (m,)
        The sandwich estimate. If `regress` estimated the scale, it is corrected for leverage.
    covariance : (m, m)
        The covariance of the coefficients, from the same estimate.
    scale
        The noise scale, as given or estimated.
    robustness : (n,)
        The robustness weight of each row: 1 for an inlier, 0 if it is rejected or missing.
    outliers : (n,)
        Whether each row lies more than 3.5 scales from the fit.
    residuals : (n,)
        NaN in the missing rows.
    widths
        The full widths of ARLI's intervals, in the units of `y`; None under a given contrast.
    status
        `Status` flags, as an integer.
    """

    coefficients: Array
    stderr: Array
    covariance: Array
    scale: Array
    robustness: Array
    outliers: Array
    residuals: Array
    widths: Array | None
    status: Array
    _degrees_of_freedom: Array

    def __repr__(self) -> str:
        if self.coefficients.ndim == 1 and not is_traced(self):
            return self.summary()
        return format_result(self, ("coefficients", "stderr", "scale"))

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the lower and upper confidence bounds of each coefficient, from Student's t."""
        quantile = _compute_student_quantile(_to_upper_probability(level), self._degrees_of_freedom)
        half_width = quantile[..., None] * self.stderr
        return self.coefficients - half_width, self.coefficients + half_width

    def predict(self, design: ArrayLike) -> Array:
        """Return the fitted values at `design`, which has the columns of the original design."""
        names = get_labels(self).columns
        if names is not None and set(names) <= set(getattr(design, "columns", ())):
            design = design[names]  # pyright: ignore[reportIndexIssue, reportCallIssue, reportArgumentType]
        rows = as_floats("design", design)
        column_count = self.coefficients.shape[-1]
        if rows.ndim == 1 and column_count == 1:
            rows = rows[:, None]
        if rows.ndim == 0 or rows.shape[-1] != column_count:
            raise ValueError(f"design has shape {rows.shape}; give rows of {column_count} columns.")
        if get_array_namespace(self, rows) is np:
            return self.coefficients @ rows.T
        return contract(self.coefficients, rows.T)

    def summary(self, level: float = 0.95, names: Sequence[str] | None = None) -> str:
        """Return a table of the coefficients with their standard errors, bounds and p-values."""
        line = jax.tree.map(np.asarray, self)
        column_count = len(self.coefficients)
        names = get_labels(self).columns if names is None else names
        names = [f"x{index}" for index in range(column_count)] if names is None else names
        term_names = list(map(str, names))
        if line.coefficients.ndim > 1 or len(term_names) != column_count:
            raise ValueError(
                f"names has {len(term_names)} entries and the coefficients have shape "
                f"{line.coefficients.shape}; summarize one fit, with one name per coefficient."
            )
        used_count = np.sum(~np.isnan(line.residuals))
        scale = np.nanmedian(line.scale) if line.scale.ndim else line.scale
        return (
            f"{_format_coefficient_table(line, term_names, level)}\n\n"
            f"{used_count} of {len(line.residuals)} rows used. Noise scale {scale:.4g}. "
            f"Outliers, over {OUTLIER_SCALES} scales from the fit: {line.outliers.sum()}."
        )


def _format_coefficient_table(line: Line, term_names: Sequence[str], level: float) -> str:
    """Format a row for each coefficient of `line`, with confidence bounds at `level`."""
    from scipy.special import stdtr

    with np.errstate(all="ignore"):
        p_values = 2 * stdtr(line._degrees_of_freedom, -np.abs(line.coefficients / line.stderr))
    columns = line.coefficients, line.stderr, *line.interval(level), p_values
    bound_names = f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%"
    rows = [["term", "coefficient", "stderr", *bound_names, "p"]]
    for name, *values in zip(term_names, *columns, strict=True):
        pairs = zip(values, _SUMMARY_DIGITS, strict=True)
        rows.append([name, *(f"{value:.{digits}g}" for value, digits in pairs)])
    return format_table(rows)
