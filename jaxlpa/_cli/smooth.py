"""``jaxlpa smooth``."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import (
    INPUT_FILE,
    OUTPUT_FILE,
    build_contrast,
    check_plot_format,
    contrast_options,
    merge_settings,
    save_plot,
    scale_option,
    settings_option,
)
from .overwrite import overwrite_option
from .table_options import (
    READER_OPTIONS,
    TABLE_FILE,
    ColumnSelection,
    column_options,
    describe_x,
    load_table,
    log_table_layout,
    select_columns,
    table_options,
)

if TYPE_CHECKING:
    from .._data.results import Fit
    from .._io.tables.table import Table

_MAX_NEIGHBOR_COUNT = 10**15  # more than any table has rows; it makes --neighbors inf an integer


@click.command(short_help="Smooth columns of a CSV or whitespace-separated table.")
@click.argument("source", metavar="FILE", type=TABLE_FILE)
@column_options
@click.option("--at", "points_path", type=INPUT_FILE, help="A table of evaluation points.")
@click.option(
    "--out",
    "output_path",
    type=OUTPUT_FILE,
    metavar="FILE",
    help="The output file. Default: standard output.",
)
@click.option(
    "--plot", type=OUTPUT_FILE, metavar="FILE", help="Plot the data, the fit and the bandwidth."
)
@overwrite_option
@click.option(
    "--bandwidth", metavar="WIDTH", help="A fixed full window width: 0.5, 2,30 (per axis) or 7D."
)
@click.option(
    "--neighbors", type=float, help="A fixed number of neighbors, or below 1 a fraction of rows."
)
@click.option(
    "--threshold", type=float, help="The threshold of Lepski's rule; larger smooths more."
)
@click.option("--per-axis", is_flag=True, help="Select a bandwidth per axis with Lepski's rule.")
@click.option("--degree", type=int, help="The degree of the local polynomial.")
@contrast_options
@click.option("--kernel", help="The kernel: box, triangle, epanechnikov, biweight or tricube.")
@click.option("--weights", metavar="COL", help="The column of row weights.")
@click.option("--mask", metavar="COL", help="A column that is nonzero in the rows to ignore.")
@scale_option
@click.option("--spike-width", type=int, help="The maximum outlier width, in consecutive rows.")
@click.option("--causal", is_flag=True, help="Use only the rows up to each position.")
@click.option("--period", metavar="WIDTH", help="The period of --x, such as 24 or 1D.")
@click.option("--y-period", type=float, help="The period of an angular --y, such as 360.")
@click.option(
    "--slope",
    is_flag=True,
    help="Also write the slope and its standard error (per second if --x is a date).",
)
@click.option(
    "--band",
    type=click.Choice(["pointwise", "simultaneous"], case_sensitive=False),
    help="Also write and plot this 95% confidence band.",
)
@settings_option
@table_options
def smooth(
    source: Path,
    x_keys: tuple[str, ...],
    y_keys: tuple[str, ...],
    points_path: Path | None,
    output_path: Path | None,
    plot: Path | None,
    settings: Path | None,
    overwrite: bool,
    date_format: str | None,
    slope: bool,
    band: str | None,
    **options: Any,
) -> None:
    """Smooth columns of the table FILE (- for standard input), and output it with result columns.

    COL is a column name or a 1-based number. Repeat --x for multivariate positions.
    """
    from .._data.atomic import atomic_write
    from .._io.files import lock_outputs
    from .._io.tables.write import compress_for_path, encode_with_new_columns

    click.get_current_context().with_resource(
        lock_outputs([output_path, plot], [source, points_path, settings], overwrite)
    )
    check_plot_format(plot)
    reader_options = {key: options.pop(key) for key in READER_OPTIONS}
    table = load_table(source, **reader_options)
    reserved_columns = {
        name: table.find_column(f"--{name}", options[name])
        for name in ("weights", "mask")
        if options[name]
    }
    selection = select_columns(table, x_keys, y_keys, date_format, [*reserved_columns.values()])
    x_columns, y_columns, x = selection
    dimension = x[0].size
    if plot is not None and dimension > 2:
        raise ValueError(f"--plot supports one or two --x columns, got {dimension}; omit --plot.")
    if slope and dimension > 1:
        raise ValueError(f"--slope supports one --x column, got {dimension}; omit --slope.")
    output_table = table
    dialect = table.dialect
    points = None
    if points_path is not None:
        output_table = load_table(points_path, **reader_options | {"ext": None})
        points = _parse_evaluation_points(table, selection, output_table, date_format)
        encodings = {dialect.encoding, output_table.dialect.encoding} - {"ascii"}
        dialect = dialect._replace(encoding=encodings.pop() if len(encodings) == 1 else "utf_8")
    options |= {name: table.parse_measurements(column) for name, column in reserved_columns.items()}
    series = {table.get_name(column): table.parse_measurements(column) for column in y_columns}

    import jax
    import numpy as np

    import jaxlpa

    from .runtime import run_with_cpu_fallback

    arguments = merge_settings("smooth", settings, _build_arguments(x.dtype.kind == "M", **options))
    y = np.column_stack(list(series.values()))
    batched_fit, timing = run_with_cpu_fallback(lambda: jaxlpa.smooth(x, y, points, **arguments))
    fits = {
        name: jax.tree.map(lambda array, index=index: array[:, index], batched_fit)
        for index, name in enumerate(series)
    }
    new_columns = {
        f"{name}_{suffix}": values
        for name, fit in fits.items()
        for suffix, values in _build_result_columns(fit, points_path is None, slope, band).items()
    }
    _check_unique_names([table.get_name(column) for column in y_columns])
    _check_unique_names([*new_columns, *set(output_table.names)])
    data = encode_with_new_columns(output_table, new_columns, dialect)
    with contextlib.ExitStack() as exit_stack:
        if plot is not None:
            from ..plot import _plot_named_series

            x_names = [table.get_name(column) for column in x_columns] or ["row"]
            labels = x_names if x.ndim > 1 else [" ".join(x_names)]
            figure = _plot_named_series(
                x, series, fits, points, labels, band == "simultaneous", arguments.get("y_period")
            )
            save_plot(figure, plot, exit_stack)
        if output_path is not None:
            temporary_path = exit_stack.enter_context(atomic_write(output_path))
            temporary_path.write_bytes(compress_for_path(data, output_path))
    log_table_layout(table, describe_x(table, selection), y_columns)
    if output_path is None:
        click.echo(data, nl=False)
    else:
        click.echo(f"Wrote {output_path}: {len(output_table.line_numbers)} rows, {timing}.")


def _check_unique_names(names: list[str]) -> None:
    """Raise ValueError if `names` has a duplicate, which would make a result column ambiguous."""
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(
                f"the column name {name!r} would be duplicated in the output; "
                "rename or remove that column."
            )
        seen.add(name)


def _parse_evaluation_points(
    table: Table, selection: ColumnSelection, points_table: Table, date_format: str | None
) -> Any:
    """Parse the positions in `points_table`, the file of --at.

    Uses the columns with the names of the x columns of `table`, else its timestamp, else all its
    columns if their number matches.
    """
    from .._io.tables.positions import expand_date_column, find_time_columns, parse_x_columns

    x_names = [table.get_name(column).casefold() for column in selection.x_columns]
    point_names = [name.strip().casefold() for name in points_table.names]
    if x_names and set(x_names) <= set(point_names):
        columns = expand_date_column(points_table, [point_names.index(name) for name in x_names])
    elif selection.x.dtype.kind == "M" and find_time_columns(points_table):
        columns = find_time_columns(points_table)
    elif len(point_names) == max(len(x_names), 1):
        columns = list(range(len(point_names)))
    else:
        columns = [
            points_table.find_column("--at: column", table.get_name(column))
            for column in selection.x_columns or [0]
        ]
    return parse_x_columns(points_table, columns, date_format)


def _build_arguments(
    x_is_datetime: bool,
    bandwidth: str | None,
    neighbors: float | None,
    threshold: float | None,
    per_axis: bool,
    contrast: str | None,
    quantile: float | None,
    period: str | None,
    **options: Any,
) -> dict[str, Any]:
    """Convert the command's options to keyword arguments of `jaxlpa.smooth`."""
    import jaxlpa

    uses_lepski = threshold is not None or per_axis
    if sum((bandwidth is not None, neighbors is not None, uses_lepski)) > 1:
        raise click.UsageError(
            "Pass only one of --bandwidth, --neighbors, and --threshold or --per-axis."
        )
    rule: Any = None
    if uses_lepski:
        rule = jaxlpa.Lepski(threshold, per_axis=per_axis)
    if neighbors is not None:
        count = round(min(neighbors, _MAX_NEIGHBOR_COUNT)) if neighbors >= 1 else None
        rule = jaxlpa.Neighbors(count, fraction=None if count else neighbors)
    if bandwidth is not None:
        rule = _parse_widths("--bandwidth", bandwidth, x_is_datetime)
    options["period"] = period and _parse_widths("--period", period, x_is_datetime)
    return options | {"bandwidth": rule, "contrast": build_contrast(contrast, quantile)}


def _parse_widths(option: str, text: str, x_is_datetime: bool) -> Any:
    """Parse `text`, the value of `option`, as one or several numbers, or durations for dates."""
    from .._data.design import parse_duration

    parse_width = parse_duration if x_is_datetime else float
    with contextlib.suppress(ValueError):
        widths = [parse_width(item) for item in text.split(",")]
        return widths[0] if len(widths) == 1 else widths
    expected = "a duration, such as 7D or 90min" if x_is_datetime else "a number, or one per --x"
    raise ValueError(f"{option} is {text!r}; pass {expected}.")


def _build_result_columns(
    fit: Fit, include_outliers: bool, include_slope: bool, band: str | None
) -> dict[str, Any]:
    """Return the output columns for the `fit` of one series, keyed by name suffix.

    Per-axis bandwidths are reduced to their geometric mean, and durations are in seconds.
    """
    import numpy as np
    import polars as pl

    from .._data.design import is_duration, to_seconds
    from .._data.estimate import Status

    widths = to_seconds(fit.bandwidth) if is_duration(fit.bandwidth) else fit.bandwidth
    widths = widths if widths.ndim == 1 else widths.prod(axis=1) ** (1 / widths.shape[1])
    status_labels = [
        " ".join(str(flag.name).lower() for flag in Status(code)) or "ok"
        for code in range(Status.COLLINEAR)  # every combination of the lower flags
    ]
    columns = {"smooth": fit.value, "stderr": np.float32(fit.stderr)}
    if band:
        columns["low"], columns["high"] = fit.interval(simultaneous=band == "simultaneous")
    if include_slope:
        slope_stderr = np.float32(fit._derivative_stderrs[1,])
        columns |= {"slope": fit.derivative(1), "slope_stderr": slope_stderr}
    columns["bandwidth"] = np.float32(widths)
    if include_outliers:
        columns["outlier"] = fit.outliers.astype(np.uint8)
    return columns | {"status": pl.Series(status_labels).gather(np.asarray(fit.status))}
