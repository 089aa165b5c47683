"""Parsing of positions and bandwidths: numbers or dates, in one or more columns."""

import contextlib
import datetime
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._execution.arrays import (
    Array,
    concatenate_trees,
    get_array_namespace,
    is_traced,
    pad_rows,
    to_numpy,
)
from .._execution.jit import evaluate_eagerly, get_padded_length, jitted, jitted_unless_numpy
from . import inputs

_UNIX_DAY = 2440587.5  # 1970-01-01 as a Julian day
_MICROSECONDS_PER_DAY = 86400e6
_SECONDS_PER_DAY = 86400
_MAX_ROUNDED_TIE_FRACTION = 0.1
_TIME_KIND_NAMES = {"M": "dates", "m": "time spans", "": "numbers"}


class Design(NamedTuple):
    """Floating-point positions of shape (n, d) and (points, d). Times are in seconds."""

    x: Array
    at: Array | None
    has_time_units: bool

    def with_x_among_points(self) -> Design:
        """Return the design with the rows of `x` put before those of `at`, if there are any."""
        if self.at is None:
            return self
        return self._replace(at=evaluate_eagerly(concatenate_trees, [self.x, self.at]))


def parse_positions(x: Any, at: Any) -> Design:
    """Validate the positions `x` of the observations and the evaluation points `at`."""
    return evaluate_eagerly(_parse_positions, x, at)


def _parse_positions(x: Any, at: Any) -> Design:
    """Implement `parse_positions`, which evaluates this eagerly."""
    for name, positions in (("x", x), ("at", at)):
        if getattr(positions, "nlevels", 1) > 1:
            raise TypeError(
                f"{name} is a MultiIndex with the levels {list(positions.names)}; give one level, "
                "as in index.get_level_values(-1), and smooth each group by itself."
            )
    time_kind = get_time_kind(x)
    if at is not None and get_time_kind(at) != time_kind:
        raise TypeError(
            f"x and at differ in kind: x has {_TIME_KIND_NAMES[time_kind]} and at has "
            f"{_TIME_KIND_NAMES[get_time_kind(at)]}; give the same kind for both."
        )
    if time_kind == "M":
        dates = to_datetime64(x)
        origin = next(iter(dates[~np.isnat(dates)]), np.datetime64(0, "s"))
        x = dates - origin
        at = None if at is None else to_datetime64(at) - origin
    if time_kind:
        x = to_seconds(x)
        at = None if at is None else to_seconds(at)
    if isinstance(x, jax.Array) and x.dtype.kind in "iu" and x.size:
        x, at = _subtract_median(x, None if at is None else jnp.asarray(at))
    elif not isinstance(x, jax.Array):  # NumPy positions keep their precision on the host
        at = to_numpy(at)
    x = inputs.as_floats("x", x)
    if x.ndim not in (1, 2) or x.size == 0:
        raise ValueError(f"x has shape {x.shape}; give one or more positions, as (n,) or (n, d).")
    x = x.reshape(len(x), -1)
    _check_resolution(x)
    if at is not None:
        at = _parse_evaluation_points(at, x.shape[1])
    return Design(x, at, bool(time_kind))


def _check_resolution(x: Array) -> None:
    """Raise if rounding to the dtype of `x`, of shape (n, d), has merged neighboring positions."""
    if x.dtype.itemsize > 4 or is_traced(x):
        return
    padded = pad_rows(x, get_padded_length(len(x), x), constant_values=np.nan)
    column, magnitude = to_numpy(_find_collapsed_column(padded))
    if column >= 0:
        raise ValueError(
            f"x is {x.dtype}, which has rounded positions near {magnitude:.3g} in column {column} "
            "into ties; give them as NumPy float64, as integers or as dates, or subtract the first "
            "one before rounding."
        )


@jitted_unless_numpy
@np.errstate(invalid="ignore")
def _find_collapsed_column(x: Array) -> tuple[Array, Array]:
    """Return the first column with many ties on adjacent floats, or -1, and its magnitude."""
    namespace = get_array_namespace(x)
    ordered = namespace.sort(x, axis=0)
    gaps = namespace.diff(ordered, axis=0)
    is_adjacent = ordered[1:] == namespace.nextafter(ordered[:-1], x.dtype.type(np.inf))
    adjacent_count = namespace.sum(is_adjacent & (gaps > 0), axis=0)
    is_collapsed = 2 * adjacent_count > namespace.sum(gaps > 0, axis=0)
    tie_count = namespace.sum(gaps == 0, axis=0)
    is_collapsed &= tie_count > _MAX_ROUNDED_TIE_FRACTION * namespace.sum(gaps >= 0, axis=0)
    column = namespace.argmax(is_collapsed)
    magnitude = namespace.abs(namespace.nan_to_num(x[:, column])).max()
    return namespace.where(is_collapsed.any(), column, -1), magnitude


def to_local_time(x: Any, at: Any, period: Any) -> tuple[Any, Any]:
    """Return `x` and `at` as wall-clock times in the zone of `x`, if `period` is whole days.

    Other positions and periods leave them unchanged.
    """
    if get_time_kind(x) != "M" or _is_astropy_time(x):
        return x, at
    first = x[0] if isinstance(x, list | tuple) else None
    zone = getattr(getattr(x, "dtype", None), "tz", getattr(first, "tzinfo", None))
    seconds = parse_bandwidths("period", period, Design(np.empty(0), None, True))
    if zone is None or np.any(seconds % _SECONDS_PER_DAY):
        return x, at
    import pandas

    def convert(dates: Any) -> Any:
        if get_time_kind(dates) != "M":
            return dates
        utc = pandas.DatetimeIndex(np.ravel(to_datetime64(dates)), tz="UTC")
        return utc.tz_convert(zone).tz_localize(None)

    return convert(x), at if at is None else convert(at)


def _parse_evaluation_points(at: Any, dimension: int) -> Array:
    """Return `at` as floats of shape (points, dimension), or raise if it has another shape."""
    points = inputs.as_floats("at", at)
    if dimension == 1 and points.ndim < 2:
        points = points.reshape(-1, 1)
    if points.ndim != 2 or points.shape[1] != dimension or len(points) == 0:
        raise ValueError(
            f"at has shape {points.shape}; give one or more points, as (points, {dimension})."
        )
    return points


@jitted
def _subtract_median(x: jax.Array, at: jax.Array | None) -> tuple[Array, Array | None]:
    """Center integer positions before they are rounded, so that Unix time keeps its seconds."""
    origin = jnp.sort(x, axis=0)[len(x) // 2] if x.ndim else x
    centered_x = inputs.subtract_integer(x, origin)
    centered_at = None if at is None else inputs.subtract_integer(at, origin)
    return centered_x, centered_at


def parse_bandwidths(name: str, value: Any, design: Design) -> Array:
    """Return the argument `name` as positive widths in the units of `design`; seconds for times."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = parse_duration(value)
    if is_duration(value) != design.has_time_units or isinstance(value, str):
        expected = "a time span, such as '7D' or '90min'" if design.has_time_units else "numbers"
        raise TypeError(
            f"{name} is {value!r}, which does not match the type of x; give {expected}."
        )
    return inputs.check_positive(
        name, to_seconds(value) if design.has_time_units else to_numpy(value)
    )


def parse_duration(text: str) -> np.timedelta64:
    """Parse a time span in pandas' syntax, such as "7D". Raise ValueError if it has no unit."""
    import pandas

    if not text[-1:].isalpha():
        raise ValueError(f"the time span {text!r} has no unit; add one, as in '7D' or '90min'.")
    return np.timedelta64(pandas.Timedelta(text).to_numpy())


def get_time_kind(value: Any) -> str:
    """Return NumPy's dtype kind for any container: "M" for dates, "m" for time spans, or ""."""
    if _is_astropy_time(value):
        return "M"
    is_tensor = hasattr(value, "__dlpack__") and hasattr(value, "dtype")
    dtype_kind = getattr(getattr(value, "dtype", None), "kind", "f" if is_tensor else "O")
    if dtype_kind != "O":
        return dtype_kind if dtype_kind in "Mm" else ""
    items = value if isinstance(value, list | tuple) else np.ravel(np.array(value, dtype=object))
    first = next((item for item in items if item is not None), None)
    if isinstance(first, datetime.date | np.datetime64) or hasattr(first, "start_time"):
        return "M"
    return "m" if isinstance(first, datetime.timedelta | np.timedelta64) else ""


def _is_astropy_time(value: Any) -> bool:
    """Return whether `value` is an `astropy.time.Time`, without importing astropy."""
    return hasattr(type(value), "jd1") and hasattr(type(value), "light_travel_time")


def is_duration(value: Any) -> bool:
    """Return whether `value` holds time spans."""
    return get_time_kind(value) == "m"


def to_datetime64(dates: Any) -> np.ndarray:
    """Convert `dates` to `datetime64`, with NaT where masked. Those with a time zone become UTC."""
    if _is_astropy_time(dates):
        return _convert_astropy_time(dates)
    if getattr(getattr(dates, "dtype", None), "tz", None) is not None:
        return np.asarray(dates, "datetime64[ns]")
    array = np.asanyarray(dates)
    if array.dtype != object:  # months and years vary in length, so use their first seconds
        array = array.astype(np.result_type(array.dtype, "datetime64[s]"))
        return np.ma.filled(array, np.datetime64("NaT", "s"))
    naive_dates = [_to_naive_date(date) for date in array.ravel()]
    return np.array(naive_dates, "datetime64[us]").reshape(array.shape)


def _convert_astropy_time(times: Any) -> np.ndarray:
    """Convert astropy `times` to `datetime64` in their time scale, with NaT where masked.

    This uses the two-part Julian day, which unlike `Time.datetime64` is defined in a leap second.
    """

    def to_timedelta(days: Any) -> np.ndarray:
        filled = np.asarray(np.ma.filled(np.ma.array(days), 0))
        return np.rint(_MICROSECONDS_PER_DAY * filled).astype("timedelta64[us]")

    since_epoch = to_timedelta(times.jd1 - _UNIX_DAY) + to_timedelta(times.jd2)
    return np.where(times.mask, np.datetime64("NaT", "s"), np.datetime64(0, "us") + since_epoch)


def _to_naive_date(date: Any) -> Any:
    """Return `date` in UTC without a time zone, or None if it is missing."""
    date = getattr(date, "start_time", date)  # a pandas period is represented by its start
    if getattr(date, "tzinfo", None) is not None:
        return date.astimezone(datetime.UTC).replace(tzinfo=None)
    is_missing = date != date  # true of NaN and of pandas' NaT, which no NumPy predicate accepts
    return None if is_missing else date


def to_seconds(spans: Any) -> np.ndarray:
    """Convert the time `spans` to seconds as floats, with NaN where they are missing."""
    array = np.asanyarray(spans)
    array = array.astype("timedelta64[us]") if array.dtype == object else array
    return np.asarray(np.ma.filled(array, np.timedelta64("NaT", "s")) / np.timedelta64(1, "s"))
