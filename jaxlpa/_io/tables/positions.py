"""Selecting and parsing the x columns of a table. A timestamp may span several columns."""

import re

import numpy as np
import polars as pl

from . import times
from .table import Table

_SAMPLE_ROW_COUNT = 300  # the number of rows from which a column's type is detected
_MIN_MATCH_FRACTION = 0.6  # of the sampled cells, for a column to match a pattern
_MIN_DATE_FIELD_FRACTION = 0.99  # the same for a year, month or day column
_MIN_TIES_FOR_FINER_COLUMN = 11  # with fewer ties, the next column may increase by coincidence
_MAX_ABBREVIATION_LENGTH = 3
_TIME_NAME_PATTERN = r"date|time|datum|zeit|fecha|hora|heure|stamp|yyyy|^(day|month|utc)$"
# The patterns of the column name and of the cells, for year, month and day.
_DATE_FIELD_PATTERNS = [
    ("yy|yyyy|yr|year|jahr", r"^(\d\d){1,2}(\.0*)?$"),
    ("m|mm|mo|mon|month|monat", r"^(0?[1-9]|1[0-2])(\.0*)?$|^[A-Za-z]{3}"),
    ("d|dd|dy|day|tag", r"^[0-3]?\d(\.0*)?$"),
]
_CLOCK_FIELD_NAME_PATTERNS = ["h|hh|hr|hour|stunde", "m|mm|mi|mn|min|minute", "s|ss|sec|second"]


def find_default_columns(table: Table) -> list[int]:
    """Return the default x columns: the timestamp, or else the first numeric column.

    Returns an empty list if no numeric column would remain for y.
    """
    time_columns = find_time_columns(table)
    columns = time_columns or table.numeric_columns[:1]
    has_index = (
        0 in table.parsed_columns
        and 0 not in table.numeric_columns
        and _cells_match(table, 0, r"^[\d.]+$")
    )
    if has_index and not time_columns and np.nanmin(table.parse_column(0)) > 1:
        raise ValueError(
            f"the first column of {table.source} has no name, and may be positions or row labels; "
            "select the positions with --x."
        )
    return columns if set(table.numeric_columns) - set(columns) else []


def check_default_columns(table: Table, columns: list[int], x: np.ndarray) -> None:
    """Raise ValueError if `x`, parsed from the default `columns`, does not distinguish the rows.

    That is, if it is constant, or is the coarse part (the year) of a position that the next column
    (the month) refines.
    """
    is_tied = x[1:] == x[:-1]
    if not columns or 2 * is_tied.sum() < max(len(is_tied), 4):
        return
    is_coarse = is_tied.all()
    next_column = max(columns) + 1
    if not is_coarse and next_column in table.numeric_columns[:-1]:
        differences = np.diff(table.parse_column(next_column))
        increases_within_ties = (differences[is_tied] >= 0).all() and differences.any()
        is_coarse = is_tied.sum() >= _MIN_TIES_FOR_FINER_COLUMN and increases_within_ties
    if is_coarse:
        raise ValueError(
            f"column {table.join_names(columns)} of {table.source} does not distinguish the rows; "
            "select the positions with --x. For a date in several columns pass them all, with a "
            "--date-format such as '%Y %m %d'."
        )


def find_time_columns(table: Table) -> list[int]:
    """Return the columns of the first date and its time of day, else of a clock time, else []."""
    all_columns = range(len(table.names))
    text_columns = [column for column in all_columns if column not in table.numeric_columns]
    clock_columns = [column for column in text_columns if _is_clock_column(table, column)]
    columns = next(([column] for column in all_columns if _is_date_column(table, column)), None)
    columns = columns or _find_date_fields(table)
    if not columns:
        for column in clock_columns:
            precedes_numbers = column < min(table.numeric_columns, default=column + 1)
            if precedes_numbers or _has_time_name(table, column):
                return _append_am_pm_column(table, column)
        # Select dates in an unknown format too, so that they raise an error and are not ignored.
        return [
            column
            for column in text_columns[:1]
            if _has_time_name(table, column) and _cells_match(table, column, r"\d\D+\d")
        ]
    sample = _sample_cells(table, columns[-1])
    has_time_of_day = sample.str.contains(r":0*[1-9]|[1-9]0?:|^\d{10}|\d[Tt_]\d{4}").any()
    if len(columns) == 2 or has_time_of_day:  # two columns are a year and a month
        return columns
    for column in clock_columns:
        follows_date = column == max(columns) + 1 and _has_time_name(table, column)
        if follows_date or sample.is_duplicated().any():
            return columns + _append_am_pm_column(table, column)
    return _append_clock_fields(table, columns)


def _append_clock_fields(table: Table, columns: list[int]) -> list[int]:
    """Return the date `columns` plus the following ones named hour, minute and second."""
    for name_pattern in _CLOCK_FIELD_NAME_PATTERNS:
        column = max(columns) + 1
        if not _name_matches(table, column, name_pattern):
            break
        if not _cells_match(table, column, r"^[0-5]?\d(\.\d+)?$"):
            break
        # h, mm and min may be measurements, unless they are constant or the date alone has ties.
        sample = pl.DataFrame({str(i): table.cells[i].head(_SAMPLE_ROW_COUNT) for i in columns})
        is_abbreviated = len(table.get_name(column)) <= _MAX_ABBREVIATION_LENGTH
        is_constant = _sample_cells(table, column).n_unique() == 1
        if is_abbreviated and not (is_constant or sample.is_duplicated().any()):
            break
        columns = [*columns, column]
    return columns


def expand_date_column(table: Table, columns: list[int]) -> list[int]:
    """Return `columns`, plus the time-of-day columns if it is the table's date column alone."""
    time_columns = find_time_columns(table)
    if time_columns and columns == time_columns[:1] and _is_date_column(table, columns[0]):
        return time_columns
    return columns


def is_timestamp(table: Table, columns: list[int]) -> bool:
    """Return whether `columns` jointly hold dates or clock times."""
    starts_with_time = _is_date_column(table, columns[0]) or _is_clock_column(table, columns[0])
    return (starts_with_time and len(columns) == 1) or columns == find_time_columns(table)


def parse_x_columns(table: Table, columns: list[int], date_format: str | None = None) -> np.ndarray:
    """Parse `columns` as `datetime64` of shape (n,), or as floats of shape (n,) or (n, d).

    Without `columns`, returns the row numbers from 1.
    """
    if not columns:
        return 1 + np.arange(len(table.line_numbers))
    time_columns = find_time_columns(table)
    all_numeric = set(columns) <= set(table.numeric_columns)
    if set(columns) == set(time_columns) and not date_format and not all_numeric:
        columns = time_columns
    if not date_format and not is_timestamp(table, columns):
        numbers = [table.parse_column(column) for column in columns]
        return np.column_stack(numbers) if len(columns) > 1 else numbers[0]
    starts_with_clock = _is_clock_column(table, columns[0])
    starts_with_date = _is_date_column(table, columns[0])
    fields = [table.clean_column(column) for column in columns]
    is_date_and_time = len(columns) > 1 and columns == time_columns and starts_with_date
    if is_date_and_time and date_format and not re.search("%[HIcXT]", date_format):
        # The format has no time of day, so it applies to the date column only.
        days = times.parse_dates(fields[0], date_format)
        problem = f"does not match --date-format {date_format!r}. Correct the cell or the format"
        table.check_cells(np.isnat(days), fields[0], columns[:1], problem)
        fields[0] = pl.Series(days).dt.to_string("%F").fill_null("")
        date_format = None
    if date_format or starts_with_clock:
        cells = _join_fields(fields, " ")
    else:
        cells = _assemble_timestamps(fields, starts_with_date)
    if starts_with_clock and not date_format:
        values = times.parse_clock_times(cells)
    else:
        values = times.parse_dates(cells, date_format)
    problem = "is not a recognized date. Correct it, pass --date-format, or select another --x"
    table.check_cells(np.isnat(values), cells, columns, problem)
    return values


def _join_fields(fields: list[pl.Series], separator: str) -> pl.Series:
    """Join `fields` row by row with `separator`. A row with an empty field gives ""."""
    nullable = [pl.lit(field.set(field == "", None)) for field in fields]
    return pl.select(pl.concat_str(nullable, separator=separator).fill_null("")).to_series()


def _assemble_timestamps(fields: list[pl.Series], starts_with_date: bool) -> pl.Series:
    """Combine `fields` into cells such as ``2024-1-31 5:00``.

    They start with a complete date if `starts_with_date`, and otherwise with year, month and day.
    """
    if len(fields) == 1:
        return fields[0]
    fields = [field.str.replace(r"^(\d+)\.0*$", "$1") for field in fields]
    if starts_with_date:
        dates = fields[0].str.replace(r"[ T]00?:00(:00)?$", "")
        clock_fields = fields[1:]
    else:
        years = fields[0].str.replace(r"^([0-5]\d|6[0-8])$", "20$1")
        years = years.str.replace(r"^(\d\d)$", "19$1")
        dates = _join_fields([years, *fields[1:3]], "-")
        clock_fields = fields[3:]
    if not clock_fields:
        return dates
    if clock_fields[0].str.contains(":").any():
        return _join_fields([dates, *clock_fields], " ")
    clock_times = _join_fields(clock_fields, ":").str.replace(r"^(\d+)$", "$1:00")
    return _join_fields([dates, clock_times], " ")


def _sample_cells(table: Table, column: int) -> pl.Series:
    """Return the first cells of `column` that contain a digit or start with two letters."""
    cells = table.cells[column].head(_SAMPLE_ROW_COUNT).str.strip_chars()
    return cells.filter(cells.str.contains(r"\d|^[A-Za-z]{2}"))


def _cells_match(
    table: Table, column: int, pattern: str, min_fraction: float = _MIN_MATCH_FRACTION
) -> bool:
    """Return whether `pattern` matches `min_fraction` or more of the sampled cells of `column`."""
    cells = _sample_cells(table, column)
    return len(cells) > 0 and cells.str.contains(pattern).sum() >= min_fraction * len(cells)


def _name_matches(table: Table, column: int, pattern: str) -> bool:
    """Return whether the name of `column` matches `pattern`, ignoring case and punctuation."""
    name = table.names[column] if column < len(table.names) else ""
    return re.fullmatch(rf"\W*({pattern})\W*", name, re.IGNORECASE) is not None


def _has_time_name(table: Table, column: int) -> bool:
    """Return whether `column` is unnamed, or has a name that suggests a date or a time."""
    name = table.get_name(column)
    return name.isdecimal() or re.search(_TIME_NAME_PATTERN, name, re.IGNORECASE) is not None


def _is_clock_column(table: Table, column: int) -> bool:
    return _cells_match(table, column, times.CLOCK_PATTERN)


def _is_date_column(table: Table, column: int) -> bool:
    """Return whether `column` holds dates.

    Compact dates such as 20240131 count only if no numeric column precedes them, or if the name of
    the column suggests a time.
    """
    if column not in table.numeric_columns and _cells_match(table, column, times.DATE_PATTERN):
        return True
    is_leading = column <= min(table.numeric_columns, default=0)
    may_be_date = is_leading or _name_matches(table, column, f".*({_TIME_NAME_PATTERN}).*")
    return may_be_date and _cells_match(table, column, times.COMPACT_DATE_PATTERN, min_fraction=1)


def _append_am_pm_column(table: Table, column: int) -> list[int]:
    """Return the clock `column`, plus the next if it is AM or PM, as in space-separated tables."""
    has_am_pm = column + 1 < len(table.names) and _cells_match(table, column + 1, "(?i)^[ap]m$")
    return [column, column + 1] if has_am_pm else [column]


def _find_date_fields(table: Table) -> list[int]:
    """Return the columns named year, month and optionally day, if their cells are valid; or []."""
    columns = []
    for name_pattern, cell_pattern in _DATE_FIELD_PATTERNS:
        named = [i for i in range(len(table.names)) if _name_matches(table, i, name_pattern)]
        if not named or not _cells_match(table, named[0], cell_pattern, _MIN_DATE_FIELD_FRACTION):
            break
        columns.append(named[0])
    is_monthly = len(columns) == 2 and min(columns) <= min(table.numeric_columns, default=0)
    return columns if len(columns) == 3 or is_monthly else []
