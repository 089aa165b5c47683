"""``jaxlpa regress``."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import build_contrast, contrast_options, scale_option
from .table_options import TABLE_FILE, load_table, log_table_layout, table_options

if TYPE_CHECKING:
    import numpy as np

    from .._data.results import Line
    from .._io.tables.table import Table

_MAX_LISTED_OUTLIERS = 20


@click.command(short_help="Fit a robust linear regression to columns of a table.")
@click.argument("source", metavar="FILE", type=TABLE_FILE)
@click.option("--y", "y_key", metavar="COL", required=True, help="The response column.")
@click.option(
    "--x",
    "x_keys",
    metavar="COL",
    multiple=True,
    help="A predictor column. Default: all other numeric columns.",
)
@click.option("--no-intercept", is_flag=True, help="Omit the constant term.")
@contrast_options
@scale_option
@click.option("--weights", metavar="COL", help="The column of row weights.")
@click.option(
    "--all-outliers",
    is_flag=True,
    help=f"List all outliers, not only the {_MAX_LISTED_OUTLIERS} largest.",
)
@table_options
def regress(
    source: Path,
    y_key: str,
    x_keys: tuple[str, ...],
    no_intercept: bool,
    contrast: str | None,
    quantile: float | None,
    scale: float | None,
    weights: str | None,
    all_outliers: bool,
    date_format: str | None,
    **reader_options: Any,
) -> None:
    """Regress one column of the table FILE (- for standard input) on other columns.

    COL is a column name or a 1-based number. Rows with a missing value are skipped. Dates are
    converted to days since the earliest date.
    """
    import numpy as np

    table = load_table(source, **reader_options)
    y_column = table.find_column("--y", y_key)
    weight_column = None if weights is None else table.find_column("--weights", weights)
    default_columns = [i for i in table.numeric_columns if i not in (y_column, weight_column)]
    x_columns = [table.find_column("--x", key) for key in x_keys] or default_columns
    if y_column in x_columns:
        raise ValueError(f"--y {y_key} is also passed as --x; remove it from --x.")
    y = table.parse_measurements(y_column)
    predictors = _parse_predictors(table, x_columns, date_format)
    terms = predictors if no_intercept else [("intercept", np.ones(len(y))), *predictors]
    if not terms:
        raise ValueError(f"{source} has no numeric column other than --y; omit --no-intercept.")
    names = [name for name, _ in terms]
    design = np.column_stack([values for _, values in terms])
    arguments: dict[str, Any] = {
        "scale": scale,
        "weights": None if weight_column is None else table.parse_measurements(weight_column),
    }

    import jaxlpa

    from .._api.regression.linear_fit import CollinearError
    from .runtime import run_with_cpu_fallback

    try:
        arguments["contrast"] = build_contrast(contrast, quantile)
        result, _ = run_with_cpu_fallback(lambda: jaxlpa.regress(design, y, **arguments))
    except CollinearError as error:
        raise ValueError(
            f"the predictors are collinear: {names[error.column]} is constant or a linear "
            "combination of the others; select the columns with --x."
        ) from None
    if result.status & jaxlpa.Status.NOT_CONVERGED:
        raise ValueError("the fit did not converge; try --contrast huber, or a larger --scale.")
    log_table_layout(table, ", ".join(name for name, _ in predictors) or "none", [y_column])
    click.echo(result.summary(names=names))
    _print_outliers(result, y, table.line_numbers, None if all_outliers else _MAX_LISTED_OUTLIERS)


def _parse_predictors(
    table: Table, columns: list[int], date_format: str | None
) -> list[tuple[str, np.ndarray]]:
    """Return the name and values of each of `columns`, with dates as days since the earliest."""
    import numpy as np

    from .._io.tables.positions import expand_date_column, is_timestamp, parse_x_columns

    predictors = []
    for column in columns:
        time_columns = expand_date_column(table, [column])
        uses_format = date_format and (column not in table.numeric_columns or len(columns) == 1)
        if is_timestamp(table, time_columns) or uses_format:
            times = parse_x_columns(table, time_columns, date_format)
            days = (times - np.nanmin(times)) / np.timedelta64(1, "D")
            predictors.append((f"{table.join_names(time_columns)} (days)", days))
        else:
            predictors.append((table.get_name(column), table.parse_measurements(column)))
    return predictors


def _print_outliers(result: Line, y: Any, line_numbers: Any, max_count: int | None) -> None:
    """Print up to `max_count` outlying rows of `result`, by decreasing absolute residual."""
    import numpy as np

    from .._data.display import format_table

    outlier_rows = np.flatnonzero(result.outliers)
    order = np.argsort(-np.abs(result.residuals[outlier_rows]), kind="stable")
    listed_rows = outlier_rows[order][:max_count]
    if len(listed_rows):
        cells = [
            [str(row + 1), str(line_numbers[row]), f"{y[row]:.7g}", f"{result.residuals[row]:.4g}"]
            for row in listed_rows
        ]
        click.echo("\n" + format_table([["row", "line", "y", "residual"], *cells]))
    if len(listed_rows) < len(outlier_rows):
        click.echo(f"--all-outliers lists the other {len(outlier_rows) - len(listed_rows)}.")
