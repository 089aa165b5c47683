"""The options of the commands that read a table, and their conversion to columns."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from .options import combine_options

if TYPE_CHECKING:
    import numpy as np

    from .._io.tables.table import Table

TABLE_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
READER_OPTIONS = ("separator", "decimal", "encoding", "missing", "ext")
"""The options that `load_table` accepts."""
MAX_LISTED_COLUMNS = 19
"""The number of column names above which a message abbreviates them."""

column_options = combine_options(
    click.option(
        "--x",
        "x_keys",
        metavar="COL",
        multiple=True,
        help="A column of positions or dates. Default: the time, or the first numeric column.",
    ),
    click.option(
        "--y",
        "y_keys",
        metavar="COL",
        multiple=True,
        help="A column of values. Default: all other numeric columns.",
    ),
)
dialect_options = combine_options(
    click.option(
        "--separator",
        type=click.Choice(["comma", "semicolon", "tab", "bar", "space"]),
        help="The column delimiter. Default: detected.",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal separator. Default: detected."
    ),
    click.option("--date-format", help="A strptime format, such as %d/%m/%Y. Default: detected."),
    click.option(
        "--encoding", metavar="NAME", help="The text encoding, such as cp1251. Default: detected."
    ),
)
table_options = combine_options(
    click.option(
        "--missing",
        metavar="VALUE",
        multiple=True,
        help="A number or string that marks a missing value.",
    ),
    dialect_options,
    click.option("--ext", metavar="NAME", help="The FITS extension that contains the table."),
)


def load_table(path: Path, **reader_options: Any) -> Table:
    """Read the table at `path`, or from standard input if `path` is ``-``."""
    from .._io.tables.read import MAX_TABLE_BYTES, read_table

    if str(path) == "-":
        data = sys.stdin.buffer.read(MAX_TABLE_BYTES + 1)
        return read_table(data, "standard input", **reader_options)
    with path.open("rb") as file:
        return read_table(file.read(MAX_TABLE_BYTES + 1), str(path), **reader_options)


class ColumnSelection(NamedTuple):
    """The column indices of --x and --y, and the parsed positions `x`."""

    x_columns: list[int]
    y_columns: list[int]
    x: np.ndarray


def select_columns(
    table: Table,
    x_keys: Sequence[str],
    y_keys: Sequence[str],
    date_format: str | None,
    reserved_columns: Sequence[int] = (),
) -> ColumnSelection:
    """Resolve the values of --x (`x_keys`) and --y (`y_keys`), or their defaults, in `table`.

    The defaults exclude `reserved_columns`, such as the weights and the mask.
    """
    from .._io.tables import positions

    y_columns = list(dict.fromkeys(table.find_column("--y", key) for key in y_keys))
    x_columns = [table.find_column("--x", key) for key in x_keys]
    x_columns = positions.expand_date_column(table, x_columns)
    numeric_columns = [column for column in table.numeric_columns if column not in reserved_columns]
    if not x_keys:
        unreserved = dataclasses.replace(
            table,
            numeric_columns=numeric_columns,
            parsed_columns=[i for i in table.parsed_columns if i not in reserved_columns],
        )
        x_columns = positions.find_default_columns(unreserved)
        x_columns = [] if set(x_columns) & set(y_columns) else x_columns
    y_columns = y_columns or [column for column in numeric_columns if column not in x_columns]
    if not y_columns:
        raise ValueError(f"{table.source} has no numeric column left for y; select one with --y.")
    x = positions.parse_x_columns(table, x_columns, date_format)
    if not x_keys:
        positions.check_default_columns(table, x_columns, x)
    return ColumnSelection(x_columns, y_columns, x)


def log_table_layout(table: Table, x_description: str, y_columns: list[int]) -> None:
    """Print the header, the skipped lines and the x and y columns of `table` to standard error."""
    labels = _get_column_labels(table, y_columns)
    y_description = ", ".join(labels)
    if len(labels) > MAX_LISTED_COLUMNS:
        y_description = f"{len(labels)} columns, {labels[0]} to {labels[-1]}"
    notes = "; ".join([*table.notes, f"x is {x_description}", f"y is {y_description}"])
    click.echo(" ".join(f"Read {table.source}: {notes}.".split()), err=True)


def describe_x(table: Table, selection: ColumnSelection) -> str:
    """Describe the x columns of `selection` for a message."""
    labels = _get_column_labels(table, selection.x_columns)
    if selection.x.dtype.kind == "M":
        return f"{' + '.join(labels)}, as times"
    return ", ".join(labels) or "the row number"


def _get_column_labels(table: Table, columns: list[int]) -> list[str]:
    """Return the name of each of `columns`, or ``column N`` if it has none."""
    names = [(table.get_name(column), str(column + 1)) for column in columns]
    return [f"column {number}" if name == number else name for name, number in names]
