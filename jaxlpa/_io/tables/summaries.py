"""Detection of rows that are not observations: totals, means and footnotes."""

import numpy as np
import polars as pl

from . import times
from .cells import clean_cells, parse_numbers

_TOTAL_PATTERN = r"(?i)^\W*(?:sub-?|grand )?totals?\W*$"
_LABELS = "sum|summe|somme|suma|gesamt|totale|totaal|mean|average|avg|median|mittelwert|moyenne"
_SUMMARY_PATTERN = rf"{_TOTAL_PATTERN}|^\W*(?:{_LABELS})\W*$"
_AMBIGUOUS_PATTERN = r"(?i)^\W*(?:all|std|stdev|sd|min|minimum|max|maximum|count|n)\W*$"
_MAX_FOOTER_ROWS = 8
_MIN_SUMMED_ROWS = 5  # fewer rows may add up to the next one by coincidence
_SUM_RELATIVE_TOLERANCE = 1e-3  # a total may be rounded


def find_summary_rows(
    columns: list[pl.Series], parsed_columns: list[int], decimal: str
) -> np.ndarray:
    """Return a mask of the subtotals and of the summary rows at the end of the table `columns`.

    `parsed_columns` are the indices of the columns of numbers, dates or clock times.
    """
    row_count = len(columns[0])
    is_summary = columns[0].str.contains(_TOTAL_PATTERN).to_numpy(writable=True)
    if 2 * is_summary.sum() >= row_count:  # then "total" is the name of the measured quantity
        is_summary[:] = False
    has_position_column = 0 in parsed_columns
    footer_start = row_count
    for row in range(row_count - 1, max(row_count - 1 - _MAX_FOOTER_ROWS, 1), -1):
        cells = clean_cells(pl.Series([column[row] for column in columns]))
        is_parsed = ~np.isnan(parse_numbers(cells, decimal))
        is_parsed |= cells.str.contains(times.DATE_PATTERN).to_numpy()
        is_parsed |= cells.str.contains(times.CLOCK_PATTERN).to_numpy()
        if is_parsed[0] and has_position_column:  # a row with a position is an observation
            break
        # A label counts unless the first half of its column has such labels too.
        has_label = any(
            not columns[column][: row_count // 2].str.contains(_SUMMARY_PATTERN).any()
            for column in np.flatnonzero(cells.str.contains(_SUMMARY_PATTERN).to_numpy())
        )
        is_footnote = len(columns) > 1 and bool(cells[0]) and not is_parsed.any()
        is_ambiguous = cells.str.contains(_AMBIGUOUS_PATTERN).any()  # "Max" may be a name
        replaces_position = has_position_column and (is_footnote or is_ambiguous)
        if has_label or replaces_position or _is_sum_row(columns, row, decimal):
            footer_start = row
        elif not is_ambiguous:
            break
    is_summary[footer_start:] = True
    return is_summary


def _is_sum_row(columns: list[pl.Series], row: int, decimal: str) -> bool:
    """Return whether every number in `row` is the sum of the cells above it in `columns`."""
    values = parse_numbers(pl.Series([column[row].strip() for column in columns]), decimal)
    numeric_columns = np.flatnonzero(~np.isnan(values)).tolist()

    def equals_sum(column: int) -> bool:
        total = np.nansum(parse_numbers(columns[column][:row].str.strip_chars(), decimal))
        return bool(np.isclose(total, values[column], rtol=_SUM_RELATIVE_TOLERANCE, atol=0))

    has_nonzero = bool(values[numeric_columns].any())
    return row >= _MIN_SUMMED_ROWS and has_nonzero and all(map(equals_sum, numeric_columns))
