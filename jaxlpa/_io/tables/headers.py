"""Header detection: which of the rows above the data contains the column names."""

from typing import NamedTuple

import numpy as np

from .rows import TokenizedText


class Header(NamedTuple):
    """The rows above the data."""

    names: list[str]
    """The column names as written. There may be too few, or none."""
    line: int | None
    """The line number of the names."""
    first_data_line: int
    extra_rows: dict[int, list[str]]
    """The rows of group names or units adjacent to the names, keyed by line number."""


def find_header(
    text: TokenizedText, rows: np.ndarray, has_number: np.ndarray, column_count: int
) -> Header:
    """Find the header among `rows`: indices into `text` that end with the first valid data row.

    `has_number[i]` is whether `rows[i]` contains a number, a date or a clock time.
    """
    cells = [text.get_row(row) for row in rows]
    lines = text.line_numbers[rows].tolist()
    data_start = len(rows) - 1
    has_quoted_labels = text.starts_with_quote(rows[-1])

    def is_candidate(index: int) -> bool:
        return _could_be_header(cells[index], column_count, has_quoted_labels)

    start = data_start
    index_name = ""
    # pandas may write the name of its index on a separate row, below the other names.
    if start > 1 and column_count > 1 and not has_number[start - 1]:
        first_cell, *other_cells = cells[start - 1]
        if other_cells == [""] * (column_count - 1) and is_candidate(start - 2):
            index_name = first_cell
            start -= 1
    while start and is_candidate(start - 1):
        # A blank row or a comment separates a title, unless only malformed data rows follow.
        has_blank_row = (text.nonempty_counts[rows[start - 1] : rows[start]] == 0).any()
        if (column_count == 1 or has_blank_row) and not has_number[start:data_start].all():
            break
        start -= 1
    if start == data_start:
        names, line = _find_names_in_comments(text, rows[-1], column_count)
        return Header(names, line, lines[data_start], {})

    def score_row(index: int) -> tuple[int, bool, int]:
        first_name, *other_names = (cell.strip() for cell in cells[index][:column_count])
        name_count = len({first_name, *filter(None, other_names)}) - first_name.endswith(":")
        return name_count, not has_number[index], has_number[start:index].sum()

    # Maximize the number of distinct names. A tie goes to the first row below any export metadata,
    # because units follow the names.
    candidates = [start, *(i for i in range(start + 1, data_start) if not has_number[i])]
    best = max(candidates, key=score_row)
    # Below the names, a row that contains a number is a malformed data row.
    data_start = next((i for i in range(best + 1, data_start) if has_number[i]), data_start)
    extra_rows = {lines[i]: cells[i] for i in range(start, data_start) if i != best}
    names = [index_name or cells[best][0], *cells[best][1:column_count]]
    return Header(names, lines[best], lines[data_start], extra_rows)


def _could_be_header(cells: list[str], column_count: int, has_quoted_labels: bool) -> bool:
    """Return whether `cells` name over half the columns, or follow an unnamed index column."""
    name_count = sum(bool(cell.strip()) for cell in cells)
    if name_count == column_count or max(1, column_count / 2) < name_count < column_count:
        return True
    has_empty_index_name = len(cells) == column_count and not cells[0]
    return has_empty_index_name or (has_quoted_labels and len(cells) == column_count - 1)


def _find_names_in_comments(
    text: TokenizedText, first_data_row: int, column_count: int
) -> tuple[list[str], int | None]:
    """Return the column names in a comment above `first_data_row` and their line, or ([], None).

    NumPy writes them in the last comment, and the IPAC format in the first row delimited by bars.
    """
    comment_rows = np.flatnonzero(text.is_comment[:first_data_row]).tolist()
    if not comment_rows:
        return [], None
    ipac_rows = [row for row in comment_rows if text.get_row(row)[0].startswith("|")]
    row = ipac_rows[0] if ipac_rows else comment_rows[-1]
    marker, *cells = text.get_row(row)
    if ipac_rows:
        names = [name.strip(" -") for name in " ".join([marker, *cells]).strip("|").split("|")]
    elif marker in ("#", "%") and (text.is_space_separated or len(cells) == column_count):
        names = cells
    else:
        names = [marker.lstrip("# ") or marker, *cells]
    return (names, int(text.line_numbers[row])) if len(names) == column_count else ([], None)
