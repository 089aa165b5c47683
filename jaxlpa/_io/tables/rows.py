"""Lossless tokenization of a text into rows and cells.

CSV readers drop quotes, padding and line numbers, which `despike` and the error messages require.
"""

import numpy as np
import polars as pl

SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
_QUOTED_PATTERN = r'"(?:[^"]|"")*"'
_LINE_END_PATTERN = r"\r\n?|\n"


def _split_tokens(text: str, delimiter: str) -> pl.Series:
    """Split `text` into cells, each with quotes, padding and trailing `delimiter` or newline."""
    strings = pl.Series([text]).str
    if delimiter == " ":
        terminator = rf"[ \t]*(?:{_LINE_END_PATTERN})|[ \t]+"
        pattern = rf"[ \t]*(?:{_QUOTED_PATTERN}|[^ \t\r\n]*)(?:{terminator})"
    elif '"' in text or "\r" in text:
        terminator = rf"[{delimiter}]|{_LINE_END_PATTERN}"
        pattern = rf"(?: *{_QUOTED_PATTERN} *|[^{delimiter}\r\n]*)(?:{terminator})"
    else:  # equivalent to the pattern, and twice as fast
        lines = strings.split("\n", inclusive=True)[0]
        return lines.str.split(delimiter, inclusive=True).explode()
    return strings.extract_all(pattern)[0]


class TokenizedText:
    """The cells of all the rows of `text`, in flat series. `separator` is a key of `SEPARATORS`.

    Attributes
    ----------
    tokens : (cell_count,)
        Each cell with its terminator. They concatenate to `text` plus one newline.
    raw_cells, cells : (cell_count,)
        Each cell without its terminator, before and after unquoting.
    is_quoted : (cell_count,)
    row_starts, row_lengths : (row_count,)
        The index of the first cell of each row, and its number of cells.
    line_numbers : (row_count,)
        The 1-based line on which each row starts.
    nonempty_counts : (row_count,)
        The number of cells in each row that are not blank.
    has_unclosed_quote : (row_count,)
    is_comment : (row_count,)
        True for comments and horizontal rules.
    """

    def __init__(self, text: str, separator: str) -> None:
        delimiter = SEPARATORS[separator]
        self.is_space_separated = separator == "space"
        self.tokens = _split_tokens(text + "\n", delimiter)
        strings = self.tokens.str
        if self.is_space_separated:
            self.raw_cells = strings.strip_chars()
        else:
            self.raw_cells = strings.strip_chars_end(delimiter + "\r\n")
        ends_row = (strings.ends_with("\n") | strings.ends_with("\r")).to_numpy()
        self.row_starts = np.r_[0, np.flatnonzero(ends_row)[:-1] + 1]
        self.row_lengths = np.diff(self.row_starts, append=len(ends_row))
        self.line_numbers = np.arange(1, len(self.row_starts) + 1)
        self.cells = self.raw_cells
        self.is_quoted = np.zeros(len(ends_row), bool)
        self.has_unclosed_quote = np.zeros(len(self.row_starts), bool)
        if '"' in text:
            self._unquote_cells()
        self.nonempty_counts = self._sum_by_row(self.cells.str.strip_chars() != "")
        self.is_comment = self._find_comments(may_have_rules="---" in text or "===" in text)

    def _sum_by_row(self, values: pl.Series) -> np.ndarray:
        return np.add.reduceat(values.to_numpy(), self.row_starts, dtype=int)

    def _unquote_cells(self) -> None:
        """Unquote `cells`, and update the quote flags and `line_numbers` for multi-line cells."""
        strings = self.raw_cells.str
        is_quoted = strings.contains(f"^ *{_QUOTED_PATTERN} *$")
        contents = strings.strip_chars(" ").str.strip_prefix('"').str.strip_suffix('"')
        contents = contents.str.replace_all('""', '"', literal=True)
        self.cells = contents.zip_with(is_quoted, self.raw_cells)
        self.is_quoted = is_quoted.to_numpy()
        self.has_unclosed_quote = self._sum_by_row(strings.contains('^ *"(?:[^"]|"")*$')) > 0
        newline_counts = self._sum_by_row(strings.count_matches(_LINE_END_PATTERN))
        self.line_numbers += np.cumsum(newline_counts) - newline_counts

    def get_row(self, row: int) -> list[str]:
        """Return the cells of the row with index `row`."""
        return self.cells.slice(int(self.row_starts[row]), int(self.row_lengths[row])).to_list()

    def get_column(self, rows: np.ndarray, column: int | np.ndarray) -> pl.Series:
        """Return the cell at `column` of each of `rows`, or "" where the row is too short."""
        exists = column < self.row_lengths[rows]
        cells = self.cells.gather(np.where(exists, self.row_starts[rows] + column, 0))
        return cells if exists.all() else cells.scatter(np.flatnonzero(~exists), "")

    def starts_with_quote(self, row: int) -> bool:
        """Return whether the first cell of `row` is quoted."""
        return bool(self.is_quoted[self.row_starts[row]])

    def _find_comments(self, may_have_rules: bool) -> np.ndarray:
        """Return a mask of the rows that are comments or, if `may_have_rules`, horizontal rules."""
        first_cells = self.cells.gather(self.row_starts).str
        markers = r"#$|# |##|```"
        if self.is_space_separated:
            markers += r"|%$|[\\|]"
        starts_with_hash = first_cells.starts_with("#") & ~first_cells.starts_with("#N/A")
        has_marker = first_cells.contains(f"^(?:{markers})").to_numpy()
        is_comment = has_marker | (starts_with_hash.to_numpy() & (self.row_lengths == 1))
        if may_have_rules:
            rule_counts = self._sum_by_row(self.cells.str.contains(r"^[ :+]*[-=]{2}[-=:+| ]*$"))
            has_long_rule = self._sum_by_row(self.cells.str.contains("---|===")) > 0
            is_comment |= (rule_counts == self.nonempty_counts) & has_long_rule
        return is_comment
