"""Escaping against formula injection in spreadsheets. The patterns suit `re` and polars."""

import re

FORMULA_PATTERN = "^\\s*[-+=@\uff0b\uff0d\uff1d\uff20]"
_NUMBER = r"[$€£¥]?[\d.,'\s]+(?:[ed][-+]?\d+)?[%$€£¥]?|inf(?:inity)?|nan"
HARMLESS_PATTERN = rf"(?i)^(?:[-+=@\s]*|\s*[-+](?:{_NUMBER})\s*)$"
"""Matches bare signs and signed numbers, which need no escaping."""


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if re.match(FORMULA_PATTERN, cell) and not re.match(HARMLESS_PATTERN, cell):
        return "'" + cell
    return cell
