"""Parsing the text of table cells as numbers."""

from collections.abc import Sequence

import numpy as np
import polars as pl

_MISSING_TOKENS = [
    *("", "-", "--", "---", "\u2013", "\u2014", ".", "?"),
    *("na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "none", "null"),
]
_DIGIT_GROUP_PATTERN = "[ \u00a0\u202f'\u2019]"  # spaces and apostrophes


def clean_cells(cells: pl.Series, missing: Sequence[str] = ()) -> pl.Series:
    """Strip `cells`, and empty those that are a standard or a non-numeric `missing` token."""
    tokens = [token.strip().lower() for token in missing if np.isnan(parse_missing([token])[0])]
    cells = cells.str.strip_chars()
    return cells.set(cells.str.to_lowercase().is_in(_MISSING_TOKENS + tokens), "")


def parse_missing(missing: Sequence[str]) -> np.ndarray:
    """Parse the values of --missing as floats, with NaN for the non-numeric ones."""
    tokens = [token.strip().replace(",", ".") for token in missing]
    return parse_numbers(pl.Series(tokens, dtype=pl.String), ".")


def parse_numbers(cells: pl.Series, decimal: str) -> np.ndarray:
    """Parse stripped `cells` as floats with the separator `decimal`; NaN where that fails."""
    values = parse_plain_numbers(cells, decimal)
    unparsed = np.flatnonzero(np.isnan(values) & (cells != "").to_numpy())
    if unparsed.size:
        normalized = _normalize_notation(cells.gather(unparsed), decimal)
        values[unparsed] = parse_plain_numbers(normalized, decimal)
    return values


def parse_plain_numbers(cells: pl.Series, decimal: str) -> np.ndarray:
    """Parse only the `cells` that are plain float literals: the fast path of `parse_numbers`."""
    if decimal == ",":
        is_invalid = cells.str.contains(".", literal=True) | cells.str.ends_with(",")
        cells = cells.set(is_invalid, "").str.replace(",", ".", literal=True)
    return cells.cast(pl.Float64, strict=False).to_numpy(writable=True)


def _normalize_notation(cells: pl.Series, decimal: str) -> pl.Series:
    """Rewrite formatted numbers in `cells` as plain literals with the separator `decimal`.

    Handles the Unicode minus, percent and currency signs, the accounting negatives (1) and 1-,
    Fortran's D exponent, and digit grouping.
    """
    cell = pl.first().str.replace("\u2212", "-").str.replace(r"\s*%$|\s*[$€£¥]\s*", "")
    cell = cell.str.replace(r"^\((\d.*)\)$|^(\d.*)-$", "-$1$2")
    cell = cell.str.replace(r"(\d)[dD]([-+]\d+)$|([.,]\d+)[dD](\d+)$", "${1}${3}e${2}${4}")
    thousands = ("," if decimal == "." else r"\.") + "|" + _DIGIT_GROUP_PATTERN
    grouped_pattern = rf"^[-+]?[1-9]\d{{0,2}}(?:(?:{thousands})\d{{3}})+(?:[{decimal}]\d+)?$"
    is_grouped = cell.str.contains(grouped_pattern)
    ungrouped = pl.when(is_grouped).then(cell.str.replace_all(thousands, "")).otherwise(cell)
    return cells.to_frame().select(ungrouped).to_series()
