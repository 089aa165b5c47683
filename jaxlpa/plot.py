"""Plots of results. They require matplotlib, and return a figure without showing it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from ._data.design import get_time_kind, is_duration, to_datetime64, to_seconds
from ._data.inputs import ArrayLike
from ._data.results import Fit

_DISPLAY_PERCENTILES = (0.2, 99.8)  # of the denoised image, shown as black and white
_RESIDUAL_DISPLAY_LIMIT = 4  # in noise scales
_ASPECT_RATIO_RANGE = (0.3, 1.6)  # of an image's panel
_RANGE_MARGIN = 0.06  # added at each end of the values' range, as a fraction of it
_BANDWIDTH_MARGIN_FACTOR = 1.1  # likewise on the bandwidth's log axis
_TOTAL_MARKER_AREA = 4e4  # of a scatter plot, in square points
_MARKER_AREA_RANGE = (1, 30)  # of one marker
_SECONDS_PER_DAY = 86400


def denoising(image: ArrayLike, fit: Fit) -> Figure:
    """Plot the input image, the denoised image, the residual and the bandwidth map side by side.

    Parameters
    ----------
    image : array of shape (rows, columns) or (rows, columns, channels)
        The input of `denoise`. Three channels are shown in color, any other number in gray.
    fit : Fit
        The result of ``denoise(image, return_fit=True)``.
    """
    if np.ndim(image) not in (2, 3) or np.shape(image) != fit.value.shape:
        raise ValueError(
            f"image has shape {np.shape(image)} and fit {fit.value.shape}; "
            "give one image, with any channels last, and the fit of that image."
        )
    noisy, denoised, scale, bandwidth = (
        np.atleast_3d(np.ma.filled(np.ma.masked_invalid(np.asanyarray(array, float)), np.nan))
        for array in (image, fit.value, fit.scale, fit.bandwidth)
    )
    finite_values = denoised[np.isfinite(denoised)]
    low, high = np.percentile(finite_values, _DISPLAY_PERCENTILES) if finite_values.size else (0, 1)
    limit = _RESIDUAL_DISPLAY_LIMIT * np.median(np.nan_to_num(scale))

    aspect_ratio = np.clip(noisy.shape[0] / noisy.shape[1], *_ASPECT_RATIO_RANGE)
    figure = Figure(figsize=(14, 3.5 * aspect_ratio + 0.9), layout="constrained")
    panels, colorbar_panels = figure.subplots(2, 4, height_ratios=[3.4 * aspect_ratio, 0.12])
    for axes, values, title in zip(panels[:2], (noisy, denoised), ("Input", "Result"), strict=True):
        normalized = np.clip((values - low) / ((high - low) or 1), 0, 1)
        is_rgb = normalized.shape[2] == 3
        axes.imshow(normalized if is_rgb else normalized.mean(2), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
    maps = (
        ((noisy - denoised).mean(2), "Removed", {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}),
        (bandwidth.mean(2), "Effective bandwidth (pixels)", {"cmap": "viridis"}),
    )
    for axes, colorbar_axes, (values, title, style) in zip(
        panels[2:], colorbar_panels[2:], maps, strict=True
    ):
        figure.colorbar(axes.imshow(values, **style), cax=colorbar_axes, orientation="horizontal")
        axes.set_title(title)
    for axes in (*panels, *colorbar_panels[:2]):
        axes.set_axis_off()
    return figure


def smoothing(
    x: ArrayLike,
    y: ArrayLike,
    fit: Fit,
    at: ArrayLike | None = None,
    *,
    simultaneous: bool = False,
    y_period: float | None = None,
) -> Figure:
    """Plot the data, the fit, its 95% confidence band and the outliers, with the bandwidth below.

    Points in two dimensions are drawn as maps of the data, the fit and the bandwidth. An outlier
    outside the axis limits is drawn as an arrow on the edge.

    Parameters
    ----------
    x, y, at, y_period
        The arguments of `smooth`; `y` may hold several series.
    fit : Fit
        The result of `smooth`.
    simultaneous : bool
        Draw the simultaneous band, which holds along the whole curve, instead of the pointwise one.
    """
    y = np.ma.filled(np.ma.asarray(y, float), np.nan)
    if y.ndim == 1:
        series = {"y": y}
        fits = {"y": fit}
    else:
        series = {f"y[:, {index}]": column for index, column in enumerate(y.T)}
        fits = {
            name: jax.tree.map(lambda array, index=index: array[:, index], fit)
            for index, name in enumerate(series)
        }
    return _plot_named_series(x, series, fits, at, ("x", ""), simultaneous, y_period)


def _plot_named_series(
    x: Any,
    series: dict[str, Any],
    fits: dict[str, Fit],
    at: Any = None,
    labels: Sequence[str] = ("x", ""),
    simultaneous: bool = False,
    y_period: float | None = None,
) -> Figure:
    """Plot each of the named `series` with its entry in `fits`, as `smoothing` does.

    `labels` names the columns of `x`.
    """
    at = _convert_positions(x if at is None else at)
    x = _convert_positions(x)
    dimension = x.shape[1]
    if dimension > 2:
        raise ValueError(f"x has {dimension} columns; only one or two can be drawn.")
    figure = Figure(figsize=(10 if dimension == 1 else 14, 4.2 * len(series)), layout="constrained")
    subfigures = figure.subfigures(len(series), squeeze=False)[:, 0]
    for subfigure, (name, y) in zip(subfigures, series.items(), strict=True):
        fit = jax.tree.map(np.asarray, fits[name])
        if y_period:
            y = y % y_period
        if dimension == 1:
            _draw_series(
                subfigure, x[:, 0], y, at[:, 0], fit, name, labels[0], simultaneous, y_period
            )
        else:
            _draw_maps(subfigure, x, y, at, fit, name, labels)
    return figure


def _convert_positions(positions: Any) -> np.ndarray:
    """Return `positions` as an array of shape (n, d), with timestamps as datetime64."""
    array = np.asarray(to_datetime64(positions) if get_time_kind(positions) == "M" else positions)
    return array.reshape(len(array), -1)


def _compute_display_bandwidths(fit: Fit) -> tuple[np.ndarray, str]:
    """Return one bandwidth for each point of `fit`, and its axis label.

    Durations are converted to days or seconds, and widths by axis to their geometric mean.
    """
    if is_duration(fit.bandwidth):
        days = to_seconds(fit.bandwidth) / _SECONDS_PER_DAY
        if np.median(days) > 1:
            return days, "Width (days)"
        return days * _SECONDS_PER_DAY, "Width (s)"
    widths = fit.bandwidth.reshape(len(fit.value), -1)
    return np.prod(widths, axis=1) ** (1 / widths.shape[1]), "Bandwidth"


def _compute_value_limits(y: np.ndarray, fit: Fit) -> tuple[float, float]:
    """Return the range of the inliers of `y` and of the fitted values, with a margin."""
    values = np.r_[y[~fit.outliers], fit.value]
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    margin = _RANGE_MARGIN * (high - low) or 1
    return low - margin, high + margin


def _draw_series(
    subfigure: Any,
    x: np.ndarray,
    y: np.ndarray,
    at: np.ndarray,
    fit: Fit,
    y_label: str,
    x_label: str,
    simultaneous: bool,
    y_period: float | None,
) -> None:
    """Draw in `subfigure` the data and `fit` of one series, above a panel of the bandwidth.

    `x` and `y` have shape (n,), and `at` has one value for each point of `fit`.
    """
    top, bottom = subfigure.subplots(2, sharex=True, height_ratios=[3.5, 1])
    limits = _compute_value_limits(y, fit)
    _draw_observations(top, x, y, np.asarray(fit.outliers), limits)
    _draw_fitted_curve(top, at, fit, simultaneous, y_period)
    top.set_ylim(*limits)
    top.set_ylabel(y_label, parse_math=False, wrap=True)
    top.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=6, frameon=False, fontsize="small")
    _draw_bandwidths(bottom, at, fit)
    bottom.set_xlabel(x_label, parse_math=False)
    if x.dtype.kind == "M":
        bottom.xaxis.set_major_formatter(ConciseDateFormatter(bottom.xaxis.get_major_locator()))


def _draw_observations(
    axes: Any, x: np.ndarray, y: np.ndarray, is_outlier: np.ndarray, limits: tuple[float, float]
) -> None:
    """Draw inliers as dots, outliers as crosses, and values of `y` outside `limits` as arrows."""
    low, high = limits
    inliers = x[~is_outlier], y[~is_outlier]
    axes.plot(*inliers, ".", color="0.65", markersize=3, label="data", rasterized=True)
    style = {"color": "C3", "markersize": 4, "clip_on": False}
    is_visible_outlier = is_outlier & (low <= y) & (y <= high)
    axes.plot(x[is_visible_outlier], y[is_visible_outlier], "x", label="outliers", **style)
    for is_outside, marker, side in ((y > high, "^", "above"), (y < low, "v", "below")):
        if is_outside.any():
            clipped = y[is_outside].clip(low, high)
            axes.plot(x[is_outside], clipped, marker, label=f"{side} the axes", **style)


def _draw_fitted_curve(
    axes: Axes, at: np.ndarray, fit: Fit, simultaneous: bool, y_period: float | None
) -> None:
    """Draw the values of `fit` against `at`, with the pointwise or `simultaneous` 95% band."""
    order = np.argsort(at)
    values = fit.value[order]
    # NaN breaks the curve of an angle where it wraps around.
    wraps = np.abs(np.diff(values, append=values[-1])) > (y_period or np.inf) / 2
    breaks = np.where(wraps, np.nan, 0)
    lower, upper = fit.interval(simultaneous=simultaneous)
    axes.fill_between(
        at[order],
        lower[order] + breaks,
        upper[order] + breaks,
        color="C0",
        alpha=0.35,
        linewidth=0,
        label="95% band for the whole curve" if simultaneous else "95% band",
        zorder=3,
    )
    axes.plot(at[order], values + breaks, color="C0", linewidth=1.2, label="fit", zorder=4)


def _draw_bandwidths(axes: Axes, at: np.ndarray, fit: Fit) -> None:
    """Draw the bandwidths of `fit` against `at`, on a log axis."""
    order = np.argsort(at)
    widths, label = _compute_display_bandwidths(fit)
    axes.semilogy(at[order], np.where(widths > 0, widths, np.nan)[order], color="C2", linewidth=1)
    positive = widths[widths > 0]
    if positive.size:  # the axis is too short for ticks other than the minimum and the maximum
        ticks = np.unique([float(f"{width:.2g}") for width in (positive.min(), positive.max())])
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_ylim(ticks[0] / _BANDWIDTH_MARGIN_FACTOR, ticks[-1] * _BANDWIDTH_MARGIN_FACTOR)
    axes.tick_params(axis="y", which="minor", left=False, labelleft=False)
    axes.set_ylabel(label, fontsize="small")


def _draw_maps(
    subfigure: Any,
    x: np.ndarray,
    y: np.ndarray,
    at: np.ndarray,
    fit: Fit,
    y_label: str,
    x_labels: Sequence[str],
) -> None:
    """Draw in `subfigure` scatter maps of `y` at `x` (n, 2), and of `fit` and its bandwidth."""
    panels = subfigure.subplots(1, 3, sharex=True, sharey=True)
    widths, width_label = _compute_display_bandwidths(fit)
    low, high = _compute_value_limits(y, fit)
    value_style = {"vmin": low, "vmax": high}
    maps = (
        (x, y, f"{y_label}, outliers in red", value_style),
        (at, fit.value, "Fit", value_style),
        (at, widths, width_label, {"cmap": "cividis"}),
    )
    for axes, (points, values, title, style) in zip(panels, maps, strict=True):
        area = np.clip(_TOTAL_MARKER_AREA / len(points), *_MARKER_AREA_RANGE)
        markers = axes.scatter(*points.T, s=area, c=values, linewidths=0, rasterized=True, **style)
        subfigure.colorbar(markers, ax=axes)
        axes.set_title(title, parse_math=False)
        axes.locator_params(nbins=4)
        axes.set_xlabel(x_labels[0], parse_math=False)
    panels[0].plot(*x[fit.outliers].T, ".", color="C3", markersize=2)
    panels[0].set_ylabel(x_labels[1], parse_math=False)
