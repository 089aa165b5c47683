"""Parsing the bytes of a file into a `Table`."""

import gzip
import io
import zlib
from collections.abc import Sequence

import charset_normalizer
import numpy as np
import polars as pl

from . import times
from .cells import clean_cells, parse_numbers
from .dialect import DialectCandidate, detect_dialect
from .rows import TokenizedText
from .summaries import find_summary_rows
from .table import Dialect, Table

MAX_TABLE_BYTES = 2**29
_ENCODING_REMEDY = "save it as CSV, or pass its --encoding"
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_MAX_LISTED_ITEMS = 6  # in a message


def read_table(
    data: bytes,
    source: str,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    missing: Sequence[str] = (),
    ext: str | None = None,
) -> Table:
    """Parse `data`, a text or FITS table that may be gzipped. `source` names it in messages.

    The other arguments are the command options of the same names. `separator` is a key of
    `SEPARATORS`.
    """
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_TABLE_BYTES:
        try:
            data = gzip.open(io.BytesIO(data)).read(MAX_TABLE_BYTES + 1)  # noqa: SIM115
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(
                f"cannot decompress {source} ({error}); pass an intact file."
            ) from error
    if len(data) > MAX_TABLE_BYTES:
        raise ValueError(
            f"{source} exceeds the limit of {MAX_TABLE_BYTES // 2**20} MiB; "
            "split it, or use the Python API."
        )
    if data.startswith(b"SIMPLE  ="):
        return _parse_fits_table(data, source, missing, ext)
    if ext is not None:
        raise ValueError(f"--ext {ext} requires a FITS file, and {source} is not one; omit --ext.")
    return _parse_text_table(data, source, separator, decimal, encoding, missing)


def _parse_text_table(
    data: bytes,
    source: str,
    separator: str | None,
    decimal: str | None,
    encoding: str | None,
    missing: Sequence[str],
) -> Table:
    """Parse `data` as delimited text, detecting each option that is None."""
    content, used_encoding = _decode_text(data, source, encoding)
    byte_order_mark = "\ufeff" if content.startswith("\ufeff") else ""
    content = content.removeprefix("\ufeff")
    candidate = detect_dialect(content, source, separator, decimal, missing)
    text = TokenizedText(content, candidate.separator)
    header = candidate.header
    rows = _find_data_rows(text, candidate, source)
    columns = [text.get_column(rows, column) for column in range(candidate.column_count)]
    is_summary = find_summary_rows(columns, candidate.parsed_columns, candidate.decimal or ".")
    summary_rows = {int(text.line_numbers[row]): text.get_row(row) for row in rows[is_summary]}
    columns = [column.filter(~is_summary) for column in columns]
    rows = rows[~is_summary]
    _check_row_lengths(text, rows, candidate, source)
    names = _complete_names(candidate, columns, text.starts_with_quote(rows[0]), source)

    notes = _build_notes(header.line, names, header.extra_rows | summary_rows)
    if used_encoding == "cp1252" and not encoding:
        notes.append("assumed Windows-1252 (override with --encoding)")
    # A single column has no separator, and semicolons are conventional with decimal commas.
    use_semicolon = len(columns) == 1 and candidate.decimal == ","
    separator = "semicolon" if use_semicolon else candidate.separator
    return Table(
        source,
        names,
        columns,
        line_numbers=text.line_numbers[rows],
        numeric_columns=_find_numeric_columns(candidate, names, columns, missing),
        parsed_columns=candidate.parsed_columns,
        missing=missing,
        dialect=Dialect(separator, candidate.decimal, used_encoding, byte_order_mark),
        notes=notes,
        alternative_names=[cells[: len(names)] for cells in header.extra_rows.values()],
        text=text,
    )


def _find_numeric_columns(
    candidate: DialectCandidate, names: list[str], columns: list[pl.Series], missing: Sequence[str]
) -> list[int]:
    """Return the numeric columns, including those blank in the sample, but no unnamed index."""
    first_values = candidate.values[:, 0][~np.isnan(candidate.values[:, 0])]
    is_unnamed = names[0].strip() in ("", "Unnamed: 0")
    has_index = is_unnamed and (first_values == np.rint(first_values)).all()
    numeric_columns = candidate.numeric_columns + [
        column
        for column in candidate.blank_columns
        if _is_numeric(columns[column], candidate.decimal or ".", missing)
    ]
    return [column for column in sorted(numeric_columns) if column > 0 or not has_index]


def _build_notes(
    header_line: int | None, names: list[str], skipped_rows: dict[int, list[str]]
) -> list[str]:
    """Describe the header and `skipped_rows` (cells keyed by line number) for the user."""
    notes = ["no header"]
    if header_line:
        notes = [f"the header is line {header_line} ({_format_list(names)})"]
    if skipped_rows:
        lines = [f"line {line} ({_format_list(cells)})" for line, cells in skipped_rows.items()]
        notes.append(f"skipped {_format_list(lines)}")
    return notes


def _format_list(items: list[str]) -> str:
    """Join the non-blank `items` with commas, truncating a long list."""
    items = [" ".join(item.split()) for item in items if item.strip()]
    if len(items) > _MAX_LISTED_ITEMS:
        items = [*items[:_MAX_LISTED_ITEMS], "..."]
    return ", ".join(items)


def _decode_text(data: bytes, source: str, encoding: str | None) -> tuple[str, str]:
    """Return `data` as text, and the encoding that round-trips it (detected if None)."""
    try:
        encoding = encoding or _detect_encoding(data)
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown; pass a name such as cp1251.") from None
    except UnicodeError:
        raise ValueError(f"{source} is not valid {encoding} text; {_ENCODING_REMEDY}.") from None
    if (offset := text.find("\0")) >= 0:
        line = 1 + text.count("\n", 0, offset)
        raise ValueError(f"{source} is not text (line {line} has a NUL byte); {_ENCODING_REMEDY}.")
    return text, encoding


def _detect_encoding(data: bytes) -> str:
    """Return the first of `_ENCODINGS` that decodes `data`, or UTF-8 if none does."""
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=10)
    # Nearly any bytes are valid cp1252, so it comes last however well it scores on a short text.
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")


def _find_data_rows(text: TokenizedText, candidate: DialectCandidate, source: str) -> np.ndarray:
    """Return the indices of the rows below the header that are not blank or comments."""
    # In a column of labels, a cell may begin like a comment.
    has_label = (0 not in candidate.parsed_columns) & (text.row_lengths == candidate.column_count)
    is_in_body = text.line_numbers >= candidate.header.first_data_line
    rows = np.flatnonzero(is_in_body & (text.nonempty_counts > 0) & (has_label | ~text.is_comment))
    invalid_lines = text.line_numbers[rows[text.has_unclosed_quote[rows]]]
    if invalid_lines.size:
        raise ValueError(f"{source}, line {invalid_lines[0]}: unclosed quote. Correct the line.")
    return rows


def _check_row_lengths(
    text: TokenizedText, rows: np.ndarray, candidate: DialectCandidate, source: str
) -> None:
    """Raise ValueError if one of `rows` has extra cells, or too few in a space-separated table.

    Such a table has no empty cells, so a short row does not show which cell is missing.
    """
    lengths = text.row_lengths[rows]
    column_count = candidate.column_count
    is_short = text.is_space_separated & (lengths > 1) & (lengths <= max(candidate.parsed_columns))
    for row in rows[(lengths > column_count) | is_short]:
        if text.is_space_separated or "".join(text.get_row(row)[column_count:]).strip():
            raise ValueError(
                f"{source}, line {text.line_numbers[row]}: found {text.row_lengths[row]} cells, "
                f"expected {column_count}. Correct the line."
            )


def _complete_names(
    candidate: DialectCandidate, columns: list[pl.Series], has_quoted_labels: bool, source: str
) -> list[str]:
    """Return one name for each of `columns`, inserting "" where the header has too few."""
    names = candidate.header.names
    column_count = len(columns)
    if not names:
        return [str(column + 1) for column in range(column_count)]
    if not candidate.has_all_names:
        first_row = [column[0].strip() for column in columns]
        is_clock = pl.Series(first_row).str.contains(times.CLOCK_PATTERN)
        clock_columns = np.flatnonzero(is_clock).tolist()
        if candidate.separator == "space" and clock_columns and clock_columns[0] > 0:
            # One name may cover a date, a clock time and AM or PM.
            am_pm_columns = [i for i, cell in enumerate(first_row) if cell.lower() in ("am", "pm")]
            for column in (clock_columns[0], *am_pm_columns)[: column_count - len(names)]:
                names = [*names[:column], "", *names[column:]]
        parsed_columns = candidate.parsed_columns
        is_counter = (np.diff(candidate.values[:, 0]) == 1).all()
        has_row_numbers = is_counter and column_count - 1 in parsed_columns
        has_row_names = has_quoted_labels or has_row_numbers or 0 not in parsed_columns
        if len(names) == column_count - 1 and has_row_names:
            names = ["", *names]  # R writes no name above its row names
        elif max(parsed_columns) >= len(names):
            raise ValueError(
                f"{source}, line {candidate.header.line}: found {len(names)} names for "
                f"{column_count} columns. Name each column, or prefix a title line with #."
            )
    return names + [""] * (column_count - len(names))


def _is_numeric(cells: pl.Series, decimal: str, missing: Sequence[str]) -> bool:
    """Return whether `cells` contain a number, and only numbers and missing values."""
    cells = clean_cells(cells, missing)
    cells = cells.filter(cells != "")
    return len(cells) > 0 and not np.isnan(parse_numbers(cells, decimal)).any()


def _parse_fits_table(data: bytes, source: str, missing: Sequence[str], ext: str | None) -> Table:
    """Parse the table extension `ext` of the FITS file `data`. Its line numbers count rows."""
    from ..fits import read_fits_table

    try:
        columns = read_fits_table(data, ext)
    except Exception as error:  # astropy raises many types on a corrupt file
        raise ValueError(f"cannot read {source} ({error}); pass an intact FITS table.") from error
    cells = [pl.Series(values=column, dtype=pl.String) for column in columns.values()]
    numeric_columns = [i for i, column in enumerate(cells) if _is_numeric(column, ".", missing)]
    line_numbers = 1 + np.arange(len(cells[0]))
    return Table(
        source, list(columns), cells, line_numbers, numeric_columns, numeric_columns, missing
    )
