"""Encoding tables as bytes, in the dialect of the input."""

import gzip
import io
from pathlib import Path

import numpy as np
import polars as pl

from ..._data.formulas import FORMULA_PATTERN, HARMLESS_PATTERN, escape_formula
from .rows import SEPARATORS
from .table import Dialect, Table

_GZIP_LEVEL = 6


def encode_with_new_columns(
    table: Table, new_columns: dict[str, np.ndarray | pl.Series], dialect: Dialect
) -> bytes:
    """Encode the header and the original cells of `table`, then `new_columns`, in `dialect`."""
    decimal = dialect.decimal or "."
    is_space_separated = dialect.separator == "space"
    columns = list(table.cells)
    if table.dialect.decimal not in (None, decimal):
        for column in table.numeric_columns:
            columns[column] = columns[column].str.replace_many([".", ","], [",", "."])
    columns = [_escape_formulas(cells) for cells in columns]
    # In a space-separated table, an empty cell must be written explicitly, as "" or nan.
    if not is_space_separated:
        columns = [cells.set(cells == "", None) for cells in columns]
    columns += [pl.Series(values=values, nan_to_null=True) for values in new_columns.values()]
    names = [escape_formula(name) for name in (*table.names, *new_columns)]
    empty_name = "" if is_space_separated else None
    header = [pl.Series([name or empty_name], dtype=pl.String) for name in names]
    buffer = io.BytesIO()
    buffer.write(dialect.byte_order_mark.encode())
    for section in (header, columns):
        pl.DataFrame({str(index): cells for index, cells in enumerate(section)}).write_csv(
            buffer,
            include_header=False,
            separator=SEPARATORS[dialect.separator],
            decimal_comma=decimal == ",",
            null_value="nan" if is_space_separated else "",
        )
    data = buffer.getvalue()
    if dialect.encoding in ("ascii", "utf_8"):
        return data
    return data.decode().encode(dialect.encoding)


def encode_with_replacements(
    table: Table, replacements: dict[int, tuple[np.ndarray, np.ndarray]]
) -> bytes:
    """Encode the whole source file of `table`, with some cells replaced and formulas escaped.

    `replacements` maps a column index to its row indices and their new values.
    """
    text = table.text
    assert text is not None
    dialect = table.dialect
    decimal = dialect.decimal or "."
    row_starts = text.row_starts[np.searchsorted(text.line_numbers, table.line_numbers)]
    # The words of a comment are not cells, although spaces separate them.
    is_comment_word = np.repeat(text.is_comment & text.is_space_separated, text.row_lengths)
    is_formula = (_escape_formulas(text.cells) != text.cells).to_numpy() & ~is_comment_word
    new_tokens = {}
    for index in np.flatnonzero(is_formula).tolist():
        raw_cell = text.raw_cells[index]
        new_tokens[index] = text.tokens[index].replace(raw_cell, _insert_apostrophe(raw_cell), 1)
    for column, (rows, values) in replacements.items():
        format_spec = _infer_number_format(table.clean_column(column), decimal)
        for index, value in zip((row_starts[rows] + column).tolist(), values.tolist(), strict=True):
            old_cell = text.cells[index].strip()
            new_cell = format(value, format_spec).replace(".", decimal)
            if "," in new_cell and dialect.separator == "comma" and not text.is_quoted[index]:
                new_cell = f'"{new_cell}"'
            if old_cell.endswith("%"):
                new_cell += "%"
            new_tokens[index] = text.tokens[index].replace(old_cell, new_cell, 1)
    tokens = text.tokens
    if new_tokens:
        tokens = tokens.clone().scatter(list(new_tokens), list(new_tokens.values()))
    content = tokens.str.join("").item()[:-1]  # without the newline that tokenization appended
    return (dialect.byte_order_mark + content).encode(dialect.encoding)


def compress_for_path(data: bytes, path: Path) -> bytes:
    """Return `data`, gzipped if `path` ends in .gz."""
    return gzip.compress(data, _GZIP_LEVEL) if path.suffix.lower() == ".gz" else data


def _escape_formulas(cells: pl.Series) -> pl.Series:
    """Prefix an apostrophe to the `cells` that a spreadsheet would evaluate as formulas."""
    is_formula = cells.str.contains(FORMULA_PATTERN)
    candidates = is_formula.arg_true()
    is_harmless = cells.gather(candidates).str.contains(HARMLESS_PATTERN)
    is_formula = is_formula.scatter(candidates, ~is_harmless)
    return ("'" + cells).zip_with(is_formula, cells) if is_formula.any() else cells


def _insert_apostrophe(raw_cell: str) -> str:
    """Return `raw_cell` with an apostrophe before its text, inside any quotes."""
    return raw_cell.replace('"', "\"'", 1) if raw_cell.lstrip().startswith('"') else "'" + raw_cell


def _infer_number_format(cells: pl.Series, decimal: str) -> str:
    """Return a format spec with the notation and the maximum number of decimals of `cells`."""
    fractions = cells.str.extract(rf"[{decimal}](\d+)")
    precision = fractions.str.len_bytes().fill_null(0).to_numpy().max()
    has_exponent = cells.str.contains(r"\d[eEdD][-+\d]").any()
    return f"z.{precision}e" if has_exponent else f"z.{precision}f"
