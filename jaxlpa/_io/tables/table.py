"""A parsed table: its original cells, and access to its columns as numbers."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from .cells import clean_cells, parse_missing, parse_numbers, parse_plain_numbers
from .rows import TokenizedText


class Dialect(NamedTuple):
    """The separators and the encoding of a text table."""

    separator: str = "comma"
    decimal: str | None = "."
    """The decimal separator, or None if the first rows do not determine it."""
    encoding: str = "ascii"
    byte_order_mark: str = ""
    """Empty if the file has none, or if the codec of `encoding` writes one itself."""


@dataclasses.dataclass(frozen=True)
class Table:
    """The data rows of a table. Column indices start at 0."""

    source: str
    """The file name, for messages."""
    names: list[str]
    cells: list[pl.Series]
    """The text of each column."""
    line_numbers: np.ndarray
    """The line of the file on which each row starts."""
    numeric_columns: list[int]
    """The columns of numbers, excluding an unnamed index."""
    parsed_columns: list[int]
    """The columns of numbers, dates or clock times."""
    missing: Sequence[str] = ()
    """The values of --missing."""
    dialect: Dialect = Dialect()  # noqa: RUF009
    notes: Sequence[str] = ()
    """Messages that say which line is the header, and which lines were skipped."""
    alternative_names: Sequence[list[str]] = ()
    """The other header rows, such as group names and units."""
    text: TokenizedText | None = None
    """The whole file, or None for FITS."""

    def get_name(self, column: int) -> str:
        """Return the name of `column`, or its 1-based number if it has none."""
        return self.names[column].strip() or str(column + 1)

    def join_names(self, columns: Sequence[int]) -> str:
        """Return a label for `columns` that form one value, such as ``date + time``."""
        return " + ".join(map(self.get_name, columns))

    def find_column(self, option: str, key: str) -> int:
        """Return the index of the column `key`: a case-insensitive name or a 1-based number.

        `option` is the command option that supplied `key`, for error messages.
        """
        for names in (self.names, *self.alternative_names):
            for normalize in (str.strip, lambda name: name.strip().lstrip("#").casefold()):
                matches = [i for i, name in enumerate(names) if normalize(name) == normalize(key)]
                if len(matches) > 1:
                    raise ValueError(
                        f"{option} {key} matches several columns; pass a column number."
                    )
                if matches:
                    return matches[0]
            if key.isdecimal() and 1 <= int(key) <= len(self.names):
                return int(key) - 1
        choices = ", ".join(map(self.get_name, range(len(self.names))))
        raise ValueError(
            f"{option} {key} is not a column of {self.source}; "
            f"pass one of {choices}, or a number from 1 to {len(self.names)}."
        )

    def clean_column(self, column: int) -> pl.Series:
        """Return the stripped cells of `column`, with "" for non-numeric missing-value tokens."""
        return clean_cells(self.cells[column], self.missing)

    def parse_column(self, column: int) -> np.ndarray:
        """Parse `column` as floats. Raises ValueError if a cell is neither numeric nor missing."""
        decimal = self.dialect.decimal or "."
        values = parse_plain_numbers(self.cells[column], decimal)
        unparsed = np.flatnonzero(np.isnan(values))
        if not unparsed.size and (self.dialect.decimal or (values == np.rint(values)).all()):
            return values
        cells = self.clean_column(column)
        values[unparsed] = parse_numbers(cells.gather(unparsed), decimal)
        if self.dialect.decimal is None:
            problem = (
                "is ambiguous (decimal separator or thousands separator). "
                "Pass --decimal ',' or --decimal '.'"
            )
            self.check_cells(_find_ambiguous_numbers(cells, values), cells, [column], problem)
        problem = "is not a number. Correct it, pass it as --missing, or select other columns"
        self.check_cells(np.isnan(values), cells, [column], problem)
        return values

    def parse_measurements(self, column: int) -> np.ndarray:
        """Parse `column` as floats, with NaN also for the numeric values of --missing."""
        values = self.parse_column(column)
        values[np.isin(values, parse_missing(self.missing))] = np.nan
        return values

    def check_cells(
        self, is_invalid: np.ndarray, cells: pl.Series, columns: list[int], problem: str
    ) -> None:
        """Raise ValueError with `problem` for the first non-empty of `cells` where `is_invalid`."""
        invalid_rows = np.flatnonzero(is_invalid & (cells != "").to_numpy())
        if invalid_rows.size:
            row = int(invalid_rows[0])
            raise ValueError(
                f"{self.source}, line {self.line_numbers[row]}, "
                f"column {self.join_names(columns)!r}: {cells[row]!r} {problem}."
            )


def _find_ambiguous_numbers(cells: pl.Series, values: np.ndarray) -> np.ndarray:
    """Return a mask of the `cells` whose separator may be a decimal or a thousands separator.

    These are cells such as 1,234, and cells such as 1.234 among integer `values` such as 987.
    """
    has_point = cells.str.contains(".", literal=True).to_numpy()
    all_grouped = cells.filter(has_point).str.contains(r"^[-+]?[1-9]\d{0,2}\.\d{3}$").all()
    scales_differ = (abs(values[~has_point]) >= 100).any() and (abs(values[has_point]) < 10).any()
    has_comma = cells.str.contains(r"^[^.]*\d,\d+$").to_numpy()
    return has_comma | (has_point & bool(all_grouped and scales_differ))
