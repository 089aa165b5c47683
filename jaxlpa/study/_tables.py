"""A study's main table, as plain text, Markdown and LaTeX."""

import re
from pathlib import Path
from typing import NamedTuple

from .._data.atomic import atomic_write
from .._data.display import format_table
from ._summary import ResultRow, group_rows

_SCENARIO_COLUMNS = ("signal", "noise", "design", "n")
_RISK_NAMES = {1: "Mean absolute error", 2: "Root-mean-square error"}  # by power
_MAX_ESTIMATOR_COLUMNS = 4  # with more, as in a sweep, a table that is wide is transposed
_LATEX_COMMANDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


class _RiskTable(NamedTuple):
    """A table of text."""

    caption: str
    label_column_count: int
    """The number of leading columns that hold labels."""
    cells: list[list[str]]
    """By row, beginning with the header."""


def _build_risk_table(rows: list[ResultRow]) -> _RiskTable:
    """Tabulate risk ** (1 / power) from the result `rows`, by scenario and estimator.

    One risk is shown, preferably the integrated one with power 2.
    """
    risk_rows = [row for row in rows if row["measure"] == "risk"]
    if not risk_rows:
        return _RiskTable("No risk is measured", 1, [["estimator"]])
    preferred = max(risk_rows, key=lambda row: (row["at"] == "integrated", row["parameter"] == 2))
    at = preferred["at"]
    power = preferred["parameter"]
    risk_rows = group_rows(risk_rows, "at", "parameter")[at, power]
    name = _RISK_NAMES.get(power, f"Root of risk {power:g}")
    location = at if at == "integrated" else f"at {at}"
    caption = f"{name}, {location}, with its Monte Carlo standard error"

    varying_columns = [key for key in _SCENARIO_COLUMNS if len(group_rows(risk_rows, key)) > 1]
    label_columns = varying_columns or ["n"]
    estimators = [label for (label,) in group_rows(risk_rows, "estimator")]
    cells = [[*label_columns, *estimators]]
    for labels, scenario_rows in group_rows(risk_rows, *label_columns).items():
        texts = {row["estimator"]: _format_risk(row) for row in scenario_rows}
        cells.append([*map(str, labels), *(texts.get(label, "") for label in estimators)])

    if len(estimators) > max(len(cells), _MAX_ESTIMATOR_COLUMNS):
        header = ["estimator", *(", ".join(row[: len(label_columns)]) for row in cells[1:])]
        estimator_columns = list(zip(*cells, strict=True))[len(label_columns) :]
        return _RiskTable(caption, 1, [header, *map(list, estimator_columns)])
    return _RiskTable(caption, len(label_columns), cells)


def _format_risk(row: ResultRow) -> str:
    """Format risk ** (1 / power) of `row`, its delta-method standard error, and any failures."""
    power = row["parameter"]
    root = row["value"] ** (1 / power)
    stderr = root * row["stderr"] / (power * row["value"] or 1)
    failures = f", {row['failed']} failed" if row["failed"] else ""
    return f"{root:.4g} ({stderr:.2g}){failures}"


def format_risk_table(rows: list[ResultRow]) -> str:
    """Format the main table of the result `rows` as text for a terminal."""
    table = _build_risk_table(rows)
    return f"{table.caption}:\n{format_table(table.cells)}"


def write_tables(directory: Path, rows: list[ResultRow]) -> None:
    """Write the main table of the result `rows` to table.md and table.tex in `directory`."""
    table = _build_risk_table(rows)
    value_column_count = len(table.cells[0]) - table.label_column_count
    alignments = "l" * table.label_column_count + "r" * value_column_count
    for name, format_lines in (("table.md", _format_markdown), ("table.tex", _format_latex)):
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_text("\n".join(format_lines(table, alignments)) + "\n", "utf-8")


def _format_markdown(table: _RiskTable, alignments: str) -> list[str]:
    """Return the Markdown lines of `table`. `alignments` has "l" or "r" for each column."""
    header, *body = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in table.cells)
    separator = "|" + "".join({"l": "---|", "r": "--:|"}[alignment] for alignment in alignments)
    return [f"{table.caption}:", "", header, separator, *body]


def _format_latex(table: _RiskTable, alignments: str) -> list[str]:
    """Return the LaTeX lines of `table`. `alignments` has "l" or "r" for each column."""
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table.cells)
    return [
        f"% {table.caption}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]


def _escape_markdown(text: str) -> str:
    """Collapse the whitespace in `text` and escape Markdown's special characters."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    """Collapse the whitespace in `text` and escape LaTeX's special characters."""

    def escape_match(match: re.Match) -> str:
        character = match[0]
        if character in _LATEX_COMMANDS:
            return f"\\{_LATEX_COMMANDS[character]}{{}}"
        if character in "[*":  # LaTeX would parse these as part of the preceding row's \\
            return f"{{{character}}}"
        return f"\\{character}"

    return re.sub(r"[\\~^<>|&%$#_{}\[*]", escape_match, " ".join(text.split()))
