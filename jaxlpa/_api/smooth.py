"""`smooth`: the robust local polynomial estimator for series and scattered points."""

import dataclasses
import datetime
import functools
from typing import Any

import numpy as np

from .._core.contrasts import Contrast, Quantile
from .._core.kernels import Kernel
from .._data import inputs
from .._data.bandwidth import Bandwidth, Lepski, Neighbors, Rule
from .._data.design import Design, parse_bandwidths, parse_positions, to_local_time
from .._data.display import Labels, attach_labels
from .._data.fill_values import flag_fill_values, mask_fill_values
from .._data.inputs import ArrayLike
from .._data.options import SmoothingOptions, check_options
from .._data.poisson import Poisson, split_scale
from .._data.results import Fit
from .._execution import devices
from .._execution.arrays import Array
from .._execution.sharding import on_argument_devices
from .circular import Smoother, smooth_angles, smooth_periodic
from .counts import smooth_points
from .dispatch import warn_if_degree_leaves_default
from .results import to_jax_fit

_MAX_CAUSAL_DEGREE = 2
_MICROSECONDS_PER_SECOND = 1e6


@on_argument_devices
def smooth(
    x: ArrayLike,
    y: ArrayLike | None = None,
    at: ArrayLike | None = None,
    *,
    degree: int | None = None,
    contrast: Contrast | str | None = None,
    bandwidth: Bandwidth | str | None = None,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: ArrayLike | Poisson | None = None,
    spike_width: int | None = None,
    max_neighbors: int | None = None,
    causal: bool = False,
    period: ArrayLike | str | datetime.timedelta | None = None,
    y_period: ArrayLike | None = None,
) -> Fit:
    """Smooth a series or scattered points, rejecting outliers and preserving steps and peaks.

    This is robust local polynomial regression. The default on one predictor is Bayesian model
    averaging over dyadic windows and degrees. On several it is leave-one-out stacking with learned
    length scales. ``Lepski(widths=...)``, a degree above 3 and `TheoreticalLepski` select the
    bandwidth by Lepski's rule instead.

    Each estimate uses the observations on both sides of it, unless it is `causal`. The cost is
    about proportional to the number of observations.

    Parameters
    ----------
    x : array of shape (n,) or (n, d)
        Numbers or dates, in any order; ties are allowed. Columns may be in different units.
    y : array of shape (n,) or (n, k)
        One series or k of them, with separate scales and bandwidths. NaN marks a missing value.
        Without `y`, `x` is a pandas Series or DataFrame or a 1-D xarray, indexed by the positions.
    at : array of shape (points,) or (points, d), optional
        The evaluation points. The default is `x`, in its order.
    degree : int, optional
        The degree of the polynomial. By default the data choose it; with a `bandwidth` it is 2, or
        1 in more than two dimensions.
    contrast : Contrast or "minimax", optional
        The loss function, with its constants in units of `scale`. The default is Cauchy's or,
        without a `bandwidth`, the negative log-likelihood of a noise distribution that is fitted to
        the residuals. "minimax" fits twice, and derives a `LeastFavorable` loss from the residuals
        of the first fit.
    bandwidth : optional
        The full width of the window in the units of `x`, for all axes or for each; a time span,
        such as "7D", if `x` holds dates. Or a rule: `Lepski` (the default, which stands for the
        adaptive methods above), `Neighbors`, `Minimax` or `TheoreticalLepski`.
    kernel : str or callable, optional
        As in `smooth_grid`. Model averaging and stacking do not use it.
    weights : array of shape (n,) or that of `y`, optional
        They multiply the kernel. Zero marks a missing observation.
    mask : array of shape (n,) or that of `y`, optional
        True marks a missing observation. Its position is estimated and flagged `Status.FILLED`.
    scale : float, array or `Poisson`, optional
        The noise's standard deviation if it is Gaussian, and in general 1.4826 times its median
        absolute value. By default it is estimated locally.
    spike_width : int, optional
        The widest run or blob, in samples, that counts as an outlier. By default it is about
        3, but a series keeps a sharp peak that its neighbors predict.
    max_neighbors : int, optional
        The maximum number of observations in a window. A large problem needs it if a fixed
        `bandwidth`, `x` or `at` is traced.
    causal : bool
        Each value, with its scale and bandwidth, uses only the observations up to its position.
    period : float or time span, optional
        The period of `x`, if that is a phase or the hour of the day, for example. A whole number of
        days follows the local time of dates that have a time zone.
    y_period : float, optional
        The full turn, such as 360, if `y` is an angle. The result lies from 0 up to it.

    Returns
    -------
    Fit
        Values per point of `at`; the scale and the outliers per observation. Its arrays are JAX
        if any argument is.

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> x = np.linspace(0, 6, 200)
    >>> y = np.sin(x) + 0.05 * np.random.default_rng(0).standard_cauchy(200)
    >>> fit = jaxlpa.smooth(x, y)
    >>> bool(np.abs(fit.value - np.sin(x)).mean() < 0.04)
    True
    """
    returns_jax = devices.returns_jax(
        x, y, at, contrast, bandwidth, weights, mask, scale, period, y_period
    )
    if y is None:
        x, y = _split_labeled_series(x)
    labels = _read_labels(y, at)
    if period is not None:
        x, at = to_local_time(x, at, period)
    design = parse_positions(x, at)
    values = inputs.as_floats("y", y)
    row_count, dimension = design.x.shape
    if values.ndim not in (1, 2) or len(values) != row_count or values.size == 0:
        raise ValueError(
            f"x has {row_count} rows and y the shape {values.shape}; give one y per row of x."
        )
    bandwidth = _check_bandwidth(bandwidth, design)
    options = check_options(dimension, bandwidth, degree, contrast, kernel, spike_width)
    warn_if_degree_leaves_default(bandwidth, options.degree)
    if max_neighbors is not None:
        max_neighbors = inputs.check_integer("max_neighbors", max_neighbors, 1)
        options = options._replace(max_neighbors=max_neighbors)
    noise_model, scale = split_scale(scale)
    data = inputs.merge_missing(
        values,
        mask=_expand_per_row_argument("mask", mask, values.shape),
        weights=_expand_per_row_argument("weights", weights, values.shape),
        scale=_expand_per_row_argument("scale", scale, values.shape),
    )
    if causal:
        _check_causal(dimension, options, noise_model, period)
        options = options._replace(is_causal=True)
        masked_values = data.values
    else:
        masked_values = mask_fill_values(data.values.T, values.ndim - 1).T

    smoother = _build_smoother(design, options, noise_model, period, y_period)
    fit = smoother(design, data._replace(values=masked_values))
    fit = flag_fill_values(fit, data.values, masked_values)
    if design.has_time_units and not returns_jax:
        fit = dataclasses.replace(fit, bandwidth=_to_time_spans(fit.bandwidth))
    return attach_labels(to_jax_fit(fit, y) if returns_jax else fit, labels)


def _split_labeled_series(series: Any) -> tuple[Any, Any]:
    """Return the index of a pandas object or a 1-D xarray, and its values as a pandas object."""
    if hasattr(series, "dims") and hasattr(series, "to_series"):
        if series.ndim != 1:
            raise ValueError(
                f"y is None and x is a DataArray with the dimensions {series.dims}; select one "
                "series, or use smooth_grid."
            )
        series = series.to_series()
    if not hasattr(series, "iloc"):
        raise TypeError(
            f"y is None and x is a {type(series).__name__}; give x and y, or one pandas Series or "
            "1-D DataArray."
        )
    return series.index, series


def _read_labels(y: Any, at: Any) -> Labels:
    """Return the pandas index of the evaluation points and the columns of `y`, where they exist."""
    if at is None:
        rows = getattr(y, "index", None) if hasattr(y, "iloc") else None
    elif hasattr(at, "iloc"):  # a Series or a DataFrame
        rows = at.index
    else:
        rows = at if hasattr(at, "get_loc") else None  # an Index
    return Labels(rows, getattr(y, "columns", None), at is None)


def _check_bandwidth(bandwidth: Any, design: Design) -> Any:
    """Validate `bandwidth` against `design`. Return a rule or None as it is, or else the widths."""
    if not isinstance(bandwidth, Rule | None):
        widths = parse_bandwidths("bandwidth", bandwidth, design)
        return inputs.check_per_axis("bandwidth", widths, design.x.shape[1])
    if isinstance(bandwidth, Lepski) and type(bandwidth.widths) is tuple:  # and not `Seconds`
        parse_bandwidths("widths", bandwidth.widths, design)
    return bandwidth


def _check_causal(
    dimension: int, options: SmoothingOptions, noise_model: Poisson | None, period: Any
) -> None:
    """Raise if the causal estimator does not support one of the arguments."""
    rule = options.bandwidth
    supports_bandwidth = (
        not isinstance(rule, Rule)
        or (isinstance(rule, Neighbors) and rule.k)
        or (isinstance(rule, Lepski) and rule.threshold is None and not rule.widths)
    )
    if dimension > 1:
        conflict = f"x of {dimension} columns"
    elif period is not None:
        conflict = f"period={period}"
    elif noise_model is not None:
        conflict = "scale=Poisson(...)"
    elif options.is_minimax:
        conflict = "contrast='minimax'"
    elif isinstance(options.contrast, Quantile):
        conflict = "contrast=Quantile(...)"
    elif options.degree > _MAX_CAUSAL_DEGREE:
        conflict = f"degree={options.degree}, which is above {_MAX_CAUSAL_DEGREE}"
    elif not supports_bandwidth:
        conflict = f"bandwidth={rule!r}, which is neither a width nor Neighbors(k)"
    else:
        return
    raise ValueError(f"causal=True is incompatible with {conflict}; change one of these arguments.")


def _expand_per_row_argument(name: str, array: Any, y_shape: tuple[int, ...]) -> Any:
    """Reshape an `array` of shape (n,) to (n, 1) if `y_shape` is (n, k), so that it broadcasts."""
    if array is not None and len(y_shape) == 2 and np.shape(array) == y_shape[:1]:
        return inputs.as_floats(name, array)[:, None]
    return array


def _build_smoother(
    design: Design,
    options: SmoothingOptions,
    noise_model: Poisson | None,
    period: Any,
    y_period: Any,
) -> Smoother:
    """Validate `period` and `y_period`, and return the function that fits with these arguments."""
    rule = options.bandwidth
    if period is not None and isinstance(rule, Neighbors) and rule.fraction:
        # A periodic fit duplicates the observations.
        options = options._replace(bandwidth=Neighbors(fraction=rule.fraction / 2))
    smoother = functools.partial(smooth_points, options=options, noise_model=noise_model)
    if period is not None:
        period = parse_bandwidths("period", period, design)
        dimension = design.x.shape[1]
        if dimension > 1 or period.ndim:
            raise ValueError(
                f"period has shape {period.shape} and x has {dimension} columns; "
                "give one number, and x of one column."
            )
        smoother = functools.partial(smooth_periodic, smoother, period)
    if y_period is not None:
        if noise_model is not None or isinstance(options.contrast, Quantile):
            raise ValueError(
                f"y_period={y_period} is incompatible with contrast=Quantile(...) and "
                "scale=Poisson(...); remove one of these arguments."
            )
        removes_rotation = period is None and not options.is_causal
        y_period = inputs.check_positive_scalar("y_period", y_period)
        smoother = functools.partial(smooth_angles, smoother, y_period, removes_rotation)
    return smoother


def _to_time_spans(seconds: Array) -> np.ndarray:
    """Convert `seconds` to `timedelta64` in microseconds. NaN becomes zero."""
    microseconds = np.nan_to_num(_MICROSECONDS_PER_SECOND * seconds.astype(float))
    return microseconds.round().astype("timedelta64[us]")
