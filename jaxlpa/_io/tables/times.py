"""Parsing the text of table cells as dates and clock times."""

import functools
from collections.abc import Callable

import numpy as np
import polars as pl

_MONTH_ABBREVIATIONS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH = rf"(?:{_MONTH_ABBREVIATIONS})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}"
    r"|\d{4}[-/]\d\d|\d\d?/\d{4}|\d{4}[- ]?q[1-4]"
    rf"|(?:[a-z0-9]+[-/., ]+){{0,2}}{_MONTH}[-/., ]+\d+(?:st|nd|rd|th)?(?:,? \d{{4}})?"
)
_CLOCK = (
    r"(?P<hours>[0-9]+):(?P<minutes>[0-5]?[0-9])(?::(?P<seconds>[0-5]?[0-9]|60))?"
    r"(?P<fraction>[.,][0-9]+)?\s?(?:(?P<am_pm>[ap])\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?P<zone_sign>[-+])(?P<zone_hours>[0-9][0-9]?):?(?P<zone_minutes>[0-9][0-9])?)?"
)
# AM or PM, a time zone, or the year in the format of C's `ctime`.
_CLOCK_SUFFIX = r"(?:\s?[a-z][a-z.]*){0,2}(?: ?[-+][\d:]+)?(?: \d{4})?"
_COMPACT_MONTH = r"(?:1[89]|2[01])\d\d(?:0[1-9]|1[0-2])"
_COMPACT_CLOCK = r"(?:[01]\d|2[0-4])(?:[0-5]\d){0,2}"
CLOCK_PATTERN = rf"(?i)^{_CLOCK}$"
DATE_PATTERN = (
    rf"(?i)^(?:(?:(?:{_DATE})(?:,?[ t_]+\d\d?:[\d:.,]+{_CLOCK_SUFFIX}| \d\d? ?[ap]m)?)"
    rf"|{_COMPACT_MONTH}\d\d[ t_]\d\d[\d:.]*z?)$"
)
COMPACT_DATE_PATTERN = rf"^{_COMPACT_MONTH}(?:(?:0[1-9]|[12]\d|3[01])(?:{_COMPACT_CLOCK})?)?$"
"""Matches dates without separators, such as 20240131."""

_UNAMBIGUOUS_FORMATS = [
    *("%Y-%m-%d", "%Y-%b-%d", "%d-%b-%Y", "%b-%d-%Y", "%d-%b-%y", "%b-%d-%y"),
    *("%Y-%m", "%m-%Y", "%b-%Y", "%Y-%b"),
]
_FORMATS_BY_FIELD_ORDER = [["%d-%m-%Y", "%d-%m-%y"], ["%m-%d-%Y", "%m-%d-%y"], ["%y-%m-%d"]]
_SECONDS_PER_DAY = 86400
_MICROSECONDS_PER_SECOND = 1e6


def parse_dates(cells: pl.Series, date_format: str | None = None) -> np.ndarray:
    """Parse stripped `cells` as `datetime64` in UTC, with NaT where that fails.

    `date_format` is a `strptime` format. Without it, the format is detected.
    """
    if date_format is not None:
        import pandas as pd  # unlike polars, it uses Python's format codes

        dates = pd.to_datetime(cells.to_numpy(), format=date_format, errors="coerce", utc=True)
        return dates.tz_localize(None).to_numpy("datetime64[us]")
    cells = _normalize_dates(cells)
    clock_offsets = cells.str.find("[0-9]+:").fill_null(cells.str.len_bytes())
    day_cells = cells.str.head(clock_offsets)
    clock_cells = cells.str.slice(clock_offsets)
    clock_cells = clock_cells.set(clock_cells == "", "0:00")
    days = _map_unique(_parse_days, day_cells)
    return days + _to_timedelta(_map_unique(_parse_seconds, clock_cells))


def parse_clock_times(cells: pl.Series) -> np.ndarray:
    """Parse monotonic clock times as `datetime64` from 1900-01-01, unwrapping them at midnight."""
    seconds = _map_unique(_parse_seconds, cells)
    valid_rows = np.flatnonzero(~np.isnan(seconds))
    valid_seconds = seconds[valid_rows]
    for candidate in (valid_seconds, np.unwrap(valid_seconds, period=_SECONDS_PER_DAY)):
        differences = np.diff(candidate)
        if (differences >= 0).all() or (differences <= 0).all():
            seconds[valid_rows] = candidate
            return np.datetime64("1900-01-01") + _to_timedelta(seconds)
    row = int(valid_rows[1:][np.diff(valid_seconds) < 0][0])
    raise ValueError(
        f"the clock times decrease at {cells[row]!r}, and may span several days; "
        "add a date column, or pass --date-format, such as '%H:%M:%S'."
    )


def _normalize_dates(cells: pl.Series) -> pl.Series:
    """Insert separators into compact dates in `cells`, and move the clock time to the end."""
    if not cells.str.contains(r"^[0-9]{6}| (?:[0-9]{4}|[0-9]+ ?[AaPp][Mm])$").any():
        return cells
    for pattern, replacement in (
        (r"^(\d{8})[ Tt_]?(\d\d)(\d\d)(\d\d)", "$1 $2:$3:$4"),
        (r"^(\d{8})[ Tt_]?(\d\d)(\d\d)", "$1 $2:$3"),
        (r"^(\d{8})[ Tt_]?(\d\d)$", "$1 $2:00"),
        (r"^(\d{4})(\d\d)(\d\d)", "$1-$2-$3"),
        (r"^(\d{4})(\d\d)$", "$1-$2"),
        (r"(?i) (\d\d?) ?([ap]m)$", " $1:00$2"),
        (r"( \d+:.*)( \d{4})$", "$2$1"),
    ):
        cells = cells.str.replace(pattern, replacement)
    return cells


def _map_unique(parse: Callable[[pl.Series], np.ndarray], cells: pl.Series) -> np.ndarray:
    """Return `parse(cells)`, parsing each distinct cell once. Long logs repeat days and times."""
    unique = cells.unique(maintain_order=True)
    return parse(unique)[cells.replace_strict(unique, np.arange(len(unique))).to_numpy()]


def _to_timedelta(seconds: np.ndarray) -> np.ndarray:
    return np.rint(_MICROSECONDS_PER_SECOND * seconds).astype("timedelta64[us]")


def _parse_seconds(cells: pl.Series) -> np.ndarray:
    """Parse clock times as seconds since midnight UTC, with NaN where that fails."""
    fields = cells.str.to_lowercase().str.extract_groups(CLOCK_PATTERN).struct.unnest()

    def parse_field(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64)

    hours = parse_field("hours")
    am_pm = pl.col("am_pm")
    hours = pl.when(am_pm.is_null()).then(hours).otherwise(hours % 12 + 12 * (am_pm == "p"))
    minutes = 60 * hours + parse_field("minutes")
    # Two fields and a fraction, as in 59:30.5, are minutes and seconds.
    has_no_hours = pl.col("seconds").is_null() & pl.col("fraction").is_not_null()
    seconds = pl.when(has_no_hours).then(minutes).otherwise(60 * minutes)
    seconds += parse_field("seconds").fill_null(0) + parse_field("fraction").fill_null(0)
    zone_offset = 3600 * parse_field("zone_hours").fill_null(0)
    zone_offset += 60 * parse_field("zone_minutes").fill_null(0)
    seconds -= pl.when(pl.col("zone_sign") == "-").then(-zone_offset).otherwise(zone_offset)
    return fields.select(seconds).to_series().to_numpy(writable=True)


def _parse_days(cells: pl.Series) -> np.ndarray:
    """Parse dates without a clock time, in the day-month-year order that minimizes failures.

    Raises ValueError if two orders tie and give different dates.
    """
    text = cells.str.to_lowercase().str.replace(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*", "")
    text = text.str.replace(rf"({_MONTH_ABBREVIATIONS})[a-z]*", "$1")
    text = text.str.replace(r"(\d)(st|nd|rd|th|t$)", "$1")
    text = text.str.replace_many(["q1", "q2", "q3", "q4"], ["-1", "-4", "-7", "-10"])
    text = text.str.replace_all(r"[^a-z0-9]+", "-").str.strip_chars("-")
    has_full_year = text.str.contains("[0-9]{4}")
    has_month_name = text.str.contains("[a-z]")

    def parse_with_format(date_format: str) -> np.ndarray:
        # Without this filter, %Y would also accept a two-digit year.
        matches = has_full_year == ("%Y" in date_format)
        matches &= has_month_name == ("%b" in date_format)
        if not matches.any():
            return np.full(len(text), "NaT", "datetime64[us]")
        matching_text = text.set(~matches, "")
        if "%d" not in date_format:  # a month is represented by its first day
            matching_text += "-1"
            date_format += "-%d"
        days = matching_text.str.to_date(date_format, strict=False)
        return days.to_numpy().astype("datetime64[us]")

    unambiguous = functools.reduce(np.fmin, map(parse_with_format, _UNAMBIGUOUS_FORMATS))
    candidates = [
        functools.reduce(np.fmin, map(parse_with_format, formats), unambiguous)
        for formats in _FORMATS_BY_FIELD_ORDER
    ]
    min_failures = min(np.isnat(days).sum() for days in candidates)
    best, *ties = (days for days in candidates if np.isnat(days).sum() == min_failures)
    for tie in ties:
        conflicts = cells.filter((best != tie) & ~np.isnat(best))
        if len(conflicts) and "." not in conflicts[0][:3]:  # with dots, the day comes first
            raise ValueError(
                f"the order of day, month and year in {conflicts[0].strip()!r} is ambiguous; "
                "pass --date-format, such as '%d/%m/%Y'."
            )
    return best
