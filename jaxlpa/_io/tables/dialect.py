"""Dialect detection: the column and decimal separators under which a table parses as numbers.

General-purpose sniffers misread ordinary numeric tables: they split ``1,5;2,5`` at the commas.
"""

import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from . import times
from .cells import clean_cells, parse_numbers
from .headers import Header, find_header
from .rows import SEPARATORS, TokenizedText

_SAMPLE_LINE_COUNT = 300  # not counting comments and empty lines
_SAMPLE_PATTERN = re.compile(
    rf"(?:(?:[#\\][^\r\n]*+[\r\n]++)*+[^\r\n]*+[\r\n]*+){{{_SAMPLE_LINE_COUNT}}}"
)
_DECIMAL_POINT_PATTERN = r"\.(?<!\.\d\.)(?<!\.\d\d\.)\d++(?!\.)"  # does not match 31.01.2024
_SEVERAL_NUMBERS_PATTERN = r"^[-+\d.,:eE]+(?: +[-+\d.,:eE]+)+$"


class DialectCandidate(NamedTuple):
    """A pair of separators, and the result of parsing the sample (the first rows) with it."""

    separator: str
    decimal: str | None
    """The decimal separator, or None if the sample does not determine it."""
    header: Header
    values: np.ndarray
    """The sample's data, of shape (row_count, column_count), with NaN for non-numeric cells."""
    numeric_columns: list[int]
    """The columns that are mainly numbers."""
    parsed_columns: list[int]
    """The columns that are mainly numbers, dates or clock times."""
    blank_columns: list[int]
    """The columns that are empty in the second half of the sample."""
    parsed_fraction: float
    """The fraction of cells that are numbers, dates or clock times."""
    has_all_names: bool
    """Whether the header has a cell for each column."""
    excludes_spaces: bool
    """Whether it splits all rows consistently, so that a space can only be part of a cell."""

    @property
    def column_count(self) -> int:
        return self.values.shape[1]

    @property
    def score(self) -> tuple[float, bool, bool, bool]:
        """The sort key of candidates; higher is better."""
        has_numbers = bool(self.numeric_columns)
        return self.parsed_fraction, has_numbers, self.has_all_names, bool(self.header.names)


def detect_dialect(
    text: str, source: str, separator: str | None, decimal: str | None, missing: Sequence[str]
) -> DialectCandidate:
    """Return the best dialect for `text`, trying every `separator` and `decimal` that is None.

    Raises ValueError, naming the file `source`, if none fits or two fit with different results.
    """
    sample = next(_SAMPLE_PATTERN.finditer(text))[0]
    candidates: list[DialectCandidate] = []
    for name in [separator] if separator else SEPARATORS:
        if separator or name in ("comma", "space") or SEPARATORS[name] in sample:
            tokenized = TokenizedText(sample, name)
            for symbol in decimal or ".,":
                if candidate := _evaluate_dialect(tokenized, name, symbol, missing):
                    candidates.append(candidate)
    if not candidates:
        raise ValueError(
            f"{source} has no numeric column; pass a table of one observation per row."
        )

    def is_excluded(candidate: DialectCandidate) -> bool:
        return candidate.separator == "space" and any(
            other.excludes_spaces and other.has_all_names >= candidate.has_all_names
            for other in candidates
        )

    remaining = [candidate for candidate in candidates if not is_excluded(candidate)]
    best_score = max(candidate.score for candidate in remaining)
    best, *ties = (candidate for candidate in remaining if candidate.score == best_score)
    conflicts = [tie for tie in ties if len(tie.numeric_columns) != len(best.numeric_columns)]
    # An increasing first column is a counter, not the integer part of a decimal number.
    if conflicts and not (np.diff(best.values[:, 0]) > 0).all():
        raise ValueError(
            f"{source} is ambiguous: it parses with the separator {best.separator}, or with "
            f"{conflicts[0].separator} and the decimal separator '{conflicts[0].decimal}'; "
            "pass --separator."
        )
    if any(tie.separator == best.separator for tie in ties):  # both decimal separators fit
        is_european = best.separator == "semicolon" and not re.search(_DECIMAL_POINT_PATTERN, text)
        return best._replace(decimal="," if is_european else None)
    return best


def _match_cells(cells: pl.Series, pattern: str, column_count: int) -> np.ndarray:
    """Match the row-major `cells` against `pattern`; the shape is (row_count, column_count)."""
    return cells.str.contains(pattern).to_numpy().reshape(-1, column_count)


def _evaluate_dialect(
    text: TokenizedText, separator: str, decimal: str, missing: Sequence[str]
) -> DialectCandidate | None:
    """Parse and score the sample `text` with the separator `decimal`; None if no column parses."""
    rows = np.flatnonzero((text.nonempty_counts > 0) & ~text.is_comment)
    if not rows.size:
        return None
    row_lengths = text.row_lengths[rows]
    column_count = statistics.mode(row_lengths[::-1].tolist())
    cells = text.get_column(rows.repeat(column_count), np.tile(np.arange(column_count), len(rows)))
    cells = clean_cells(cells, missing)

    values = parse_numbers(cells, decimal).reshape(-1, column_count)
    is_number = ~np.isnan(values)
    is_parsed = is_number | _match_cells(cells, times.DATE_PATTERN, column_count)
    is_parsed |= _match_cells(cells, times.CLOCK_PATTERN, column_count)
    is_text = ~is_parsed & _match_cells(cells, ".", column_count)
    is_nonempty = is_parsed | is_text
    second_half = slice(len(rows) // 2, None)  # below any title
    is_parsed_column = is_parsed[second_half].sum(0) > is_text[second_half].sum(0)
    is_numeric_column = is_parsed_column & is_number[second_half].any(0)
    if not is_parsed_column.any():
        return None

    if is_numeric_column.any():
        is_data_cell = is_number[:, is_numeric_column]
    else:
        is_data_cell = is_parsed[:, is_parsed_column]
    has_stray_text = is_text[:, is_parsed_column].any(1)
    is_data_row = is_data_cell.any(1) & ~has_stray_text & (row_lengths == column_count)
    # A header does not consist of non-integers, so such a row is data even with an invalid cell.
    non_integer_counts = (values != np.round(values)).sum(1, where=is_number)
    is_data_row |= 2 * non_integer_counts >= max(column_count, 3)
    data_start = int(np.argmax(is_data_row)) if is_data_row.any() else len(rows) - 1
    # Include the preceding rows that only have missing values.
    while data_start and is_parsed[data_start - 1].any() and not has_stray_text[data_start - 1]:
        data_start -= 1
    if data_start == 0 and _has_integer_header(cells, values):
        data_start = 1
    header = find_header(text, rows[: data_start + 1], is_parsed.any(1), column_count)
    line_numbers = text.line_numbers[rows]
    data_start = int(np.searchsorted(line_numbers, header.first_data_line))
    header_index = int(np.searchsorted(line_numbers, header.line or header.first_data_line))

    body = slice(min(header_index + 1, data_start), None)
    has_short_rows = (row_lengths[body] < column_count).any()
    has_unsplit_header = column_count == 1 and "," in "".join(header.names)
    # Numbers above the header, an unsplit header, and short and long rows count as unparsed cells.
    penalty = is_data_cell[:header_index].sum() + has_unsplit_header + has_short_rows
    penalty += (row_lengths[body] > column_count).sum()
    last_used_column = np.flatnonzero(is_nonempty[data_start:].any(0)).max(initial=0)
    has_all_names = len(header.names) > last_used_column
    is_unsplit = is_text & _match_cells(cells, _SEVERAL_NUMBERS_PATTERN, column_count)
    excludes_spaces = (
        separator != "space"
        and column_count > 1
        and is_numeric_column.any()
        and not is_unsplit[data_start:].any()
        and (has_all_names or (separator != "comma" and not has_short_rows))
    )
    return DialectCandidate(
        separator,
        decimal,
        header,
        values[data_start:],
        numeric_columns=np.flatnonzero(is_numeric_column).tolist(),
        parsed_columns=np.flatnonzero(is_parsed_column).tolist(),
        blank_columns=np.flatnonzero(~is_nonempty[second_half].any(0)).tolist(),
        parsed_fraction=is_parsed[body].sum() / max(is_nonempty[body].sum() + penalty, 1),
        has_all_names=bool(has_all_names),
        excludes_spaces=bool(excludes_spaces),
    )


def _has_integer_header(cells: pl.Series, values: np.ndarray) -> bool:
    """Return whether the first row holds the integer column names that pandas may write.

    Either its first cell is empty above a range index, or it counts from 0 above decimal numbers.
    `cells` is the row-major text of `values`.
    """
    row_count, column_count = values.shape
    if row_count < 2:
        return False
    if not cells[0] and values[1:3, 0].tolist() == [0, 1]:
        return True
    is_range = cells[:column_count].to_list() == list(map(str, range(column_count)))
    return (
        column_count > 1 and is_range and bool(_match_cells(cells, r"\.", column_count)[1:].all())
    )
