"""The plots of a study: a figure for each measure and location, with a panel for each scenario."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._data.atomic import atomic_write
from ._config import StudyConfig
from ._summary import CURVE_COLUMNS, ResultRow, group_rows

_MAX_PANELS_PER_FIGURE = 12
_DPI = 90
# In inches.
_PANEL_WIDTH = 4.2
_PANEL_HEIGHT = 3.4
_LEGEND_ROW_HEIGHT = 0.16
_MARGIN_WIDTH = 0.8
_TITLE_HEIGHT = 0.4

_LOG_SCALE_MEASURES = ("risk", "tail")
_MAX_LOWER_BAR_FRACTION = 0.7  # of the value: on a log axis, a bar down to zero is infinite
_THEORY_LINE_FACTOR = 0.85  # shifts the theoretical line just below the lowest curve
_RISK_NAMES = {1: "mean absolute error", 2: "root-mean-square error"}  # by power


class _FigureContent(NamedTuple):
    """What one figure shows."""

    file_stem: str
    title: str
    panels: tuple[tuple[tuple, list[ResultRow]], ...]
    """Each panel's scenario labels and rows."""


def write_plots(
    directory: Path, config: StudyConfig, rows: list[ResultRow], rate_rows: list[ResultRow]
) -> None:
    """Plot the result `rows` and convergence rates to PNG and PDF files in `directory`.

    The x axis is n, and in further plots each swept number. Error bars are two Monte Carlo
    standard errors.
    """
    directory.mkdir(exist_ok=True)
    rows_by_sweep = dict(_select_sweep_rows(config, rows))
    swept_row_count = sum(map(len, rows_by_sweep.values()))
    if not rows_by_sweep or len(config.sizes) > 1 or swept_row_count < len(rows):
        _write_figures(directory, "n", rows, rate_rows)
    for column, sweep_rows in rows_by_sweep.items():
        sweep_rows = [row for row in sweep_rows if row["measure"] != "tail"]
        _write_figures(directory, column, sweep_rows, [])


def _select_sweep_rows(
    config: StudyConfig, rows: list[ResultRow]
) -> Iterator[tuple[str, list[ResultRow]]]:
    """Yield each numeric sweep's column and its `rows`, with that setting removed from labels."""
    for (section, key_path), column in config.sweep_columns.items():
        short_labels = {}
        for entry in config.entries[section]:
            settings = dict(entry.swept_values)
            if isinstance(settings.pop(key_path, None), int | float):
                suffixes = (f"{path[-1]}={value}" for path, value in settings.items())
                short_labels[entry.label] = " ".join([entry.sweep_label, *suffixes])
        if short_labels:
            key = section.removesuffix("s")
            sweep_rows = [row for row in rows if row[key] in short_labels]
            yield column, [row | {key: short_labels[row[key]]} for row in sweep_rows]


def _write_figures(
    directory: Path, x_column: str, rows: list[ResultRow], rate_rows: list[ResultRow]
) -> None:
    """Write the figures of `rows` against the column `x_column` to `directory`."""
    colors = {label: f"C{index}" for index, (label,) in enumerate(group_rows(rows, "estimator"))}
    for content in _split_into_figures(rows, x_column):
        panel_count = len(content.panels)
        column_count = 2 if panel_count == 4 else min(panel_count, 3)
        row_count = math.ceil(panel_count / column_count)
        width = _MARGIN_WIDTH + _PANEL_WIDTH * column_count
        height = _TITLE_HEIGHT + (_PANEL_HEIGHT + _LEGEND_ROW_HEIGHT * len(colors)) * row_count
        figure = Figure((width, height), layout="constrained")
        figure.suptitle(_escape_mathtext(content.title))
        for index, (labels, panel_rows) in enumerate(content.panels, start=1):
            axes = figure.add_subplot(row_count, column_count, index)
            title = _escape_mathtext(", ".join(map(str, labels)))
            axes.set_title(title, fontsize="medium", wrap=True)
            _draw_panel(axes, x_column, panel_rows, rate_rows, colors)
        for extension in ("png", "pdf"):
            with atomic_write(directory / f"{content.file_stem}.{extension}") as temporary_path:
                figure.savefig(temporary_path, format=extension, dpi=_DPI)
            figure.set_layout_engine("none")  # the layout is slow, and need not be computed again


def _escape_mathtext(text: str) -> str:
    """Escape the dollar signs in `text`, which matplotlib would parse as mathtext."""
    return text.replace("$", r"\$")


def _split_into_figures(rows: list[ResultRow], x_column: str) -> Iterator[_FigureContent]:
    """Group `rows` into figures by location, measure and parameter, and into panels by scenario."""
    panel_columns = ["signal", "noise", "design"]
    if x_column != "n":
        panel_columns.append("n")
    x_suffix = "" if x_column == "n" else f" by {x_column}"
    for (at, measure), measure_rows in group_rows(rows, "at", "measure").items():
        location = at if at in ("integrated", "overall") else f"at {at}"
        if measure == "tail":  # its parameter, the threshold, is the x axis
            panels_by_parameter = {"": group_rows(measure_rows, *panel_columns, "n")}
        else:
            panels_by_parameter = {
                parameter: group_rows(parameter_rows, *panel_columns)
                for (parameter,), parameter_rows in group_rows(measure_rows, "parameter").items()
            }
        for parameter, panels in panels_by_parameter.items():
            metric = f"{measure} {parameter:g}" if parameter else measure
            pages = itertools.batched(panels.items(), _MAX_PANELS_PER_FIGURE, strict=False)
            for page_number, page in enumerate(pages, start=1):
                page_suffix = f" page {page_number}" if page_number > 1 else ""
                file_stem = re.sub(r"[^\w.-]", "_", f"{metric} {location}{x_suffix}{page_suffix}")
                yield _FigureContent(file_stem, f"{metric}, {location}", page)


def _compute_curve(
    rows: list[ResultRow], x_column: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return x, y and the error bars of one estimator's `rows`, sorted by `x_column`.

    A risk is plotted as risk ** (1 / power), with the standard error of the delta method.
    """
    measure = rows[0]["measure"]
    x, y, stderr = np.array(sorted([row[x_column], row["value"], row["stderr"]] for row in rows)).T
    if measure == "risk":
        power = rows[0]["parameter"]
        stderr = stderr * np.maximum(y, np.finfo(float).tiny) ** (1 / power - 1) / power
        y = y ** (1 / power)
    if measure == "tail":
        y = np.where(y > 0, y, np.nan)
    bars = 2 * np.nan_to_num(stderr, posinf=0)
    if measure in _LOG_SCALE_MEASURES:
        bars = np.nan_to_num([np.minimum(bars, _MAX_LOWER_BAR_FRACTION * y), bars], posinf=0)
    return x, y, bars


def _draw_panel(
    axes: Axes,
    x_column: str,
    rows: list[ResultRow],
    rate_rows: list[ResultRow],
    colors: dict[str, str],
) -> None:
    """Draw on `axes` a curve for each estimator in `rows`, which hold one metric and scenario.

    The legend of a risk gives the slopes in `rate_rows`. `colors` is by estimator label.
    """
    measure = rows[0]["measure"]
    rates_by_curve = group_rows(rate_rows if measure == "risk" else [], *CURVE_COLUMNS)
    if measure == "tail":
        x_column = "parameter"
    x_values = np.array([value for (value,) in group_rows(rows, x_column)], float)
    rate_exponent = None
    min_final_error = np.nan
    handles = []
    labels = []
    for index, ((estimator,), curve) in enumerate(group_rows(rows, "estimator").items()):
        x, y, bars = _compute_curve(curve, x_column)
        label = estimator
        for rate in rates_by_curve.get(tuple(curve[0][key] for key in CURVE_COLUMNS), []):
            label += f": slope {rate['slope']:.2f}"
            rate_exponent = rate["theory"]
            min_final_error = np.fmin(min_final_error, y[-1])
        task_rows = curve[:1] if measure == "tail" else curve  # a tail's rows are of one task
        if failed_count := sum(row["failed"] for row in task_rows):
            label += f" ({failed_count} failed)"
        if len(x_values) == 1:
            x = [index]  # side by side
        handles.append(axes.errorbar(x, y, bars, fmt="o-", ms=3, color=colors[estimator]))
        labels.append(_escape_mathtext(label))
    if rate_exponent is not None:
        theory = _THEORY_LINE_FACTOR * min_final_error * (x_values / x_values[-1]) ** rate_exponent
        handles += axes.plot(x_values, theory, "k:")
        labels.append(f"theory: slope {rate_exponent:.2f}")
    _format_axes(axes, x_column, x_values, rows)
    axes.legend(
        handles,
        labels,
        fontsize="x-small",
        loc="upper center",
        bbox_to_anchor=(0.5, -0.2),
        frameon=False,
    )


def _format_axes(axes: Axes, x_column: str, x_values: np.ndarray, rows: list[ResultRow]) -> None:
    """Set the scales, ticks, labels and nominal coverage line of the panel that shows `rows`."""
    measure = rows[0]["measure"]
    parameter = rows[0]["parameter"]
    if measure.endswith("coverage"):
        axes.axhline(parameter, color="k", linestyle=":")
    if measure in _LOG_SCALE_MEASURES and any(0 < row["value"] < np.inf for row in rows):
        axes.set_yscale("log")
    x_label = "threshold" if measure == "tail" else _escape_mathtext(x_column)
    if len(x_values) == 1:
        axes.set(xticks=[], xlabel=f"{x_label} = {x_values[0]:g}")
    elif x_column == "n":
        axes.set(xlabel=x_label, xscale="log")
        axes.set_xticks(x_values, [f"{n:.0f}" for n in x_values])
        axes.set_xticks([], minor=True)
    else:
        axes.set(xlabel=x_label, xscale="linear")
    y_labels = {"risk": _RISK_NAMES.get(parameter, "root of the risk"), "tail": "probability"}
    axes.set_ylabel(_escape_mathtext(y_labels.get(measure, measure)))
