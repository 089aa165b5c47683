"""Conversion between estimator options and TOML values, for settings files and study configs.

A contrast, bandwidth rule or noise model is written as a spec: a name, or a table of its `name` and
its constructor's arguments. Parsing calls only the constructors that are registered here.

In the `parse_*` functions, `key` is the name that error messages give to `value`.
"""

import contextlib
import dataclasses
import datetime
import inspect
import math
import numbers
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._core.contrasts import Absolute, Cauchy, Huber, Quantile, Squared, Tukey
from .._core.least_favorable import LeastFavorable, check_betas
from .._data import design, inputs
from .._data.bandwidth import Lepski, Minimax, Neighbors, Seconds, TheoreticalLepski
from .._data.options import MAX_SPIKE_WIDTH, MAX_TERMS, check_kernel
from .._data.poisson import Poisson

_MAX_DEGREE = MAX_TERMS - 1  # in one dimension; an estimator checks the limit for its data


def _build_time_span(seconds: float) -> datetime.timedelta:
    """Return a duration of `seconds`, which must be positive."""
    return datetime.timedelta(seconds=float(inputs.check_positive("seconds", seconds)))


CONTRASTS: dict[str, Callable[..., Any]] = {
    "huber": Huber,
    "absolute": Absolute,
    "quantile": Quantile,
    "squared": Squared,
    "cauchy": Cauchy,
    "tukey": Tukey,
    "least_favorable": LeastFavorable,
    "minimax": lambda: "minimax",
}
BANDWIDTHS: dict[str, Callable[..., Any]] = {
    "lepski": Lepski,
    "neighbors": Neighbors,
    "minimax": Minimax,
    "theoretical_lepski": TheoreticalLepski,
    "time_span": _build_time_span,
}
SCALES: dict[str, Callable[..., Any]] = {"poisson": Poisson}


class SettingError(ValueError):
    """An invalid setting. The message begins with the file or key that holds it."""


@contextlib.contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Re-raise validation errors as `SettingError`, with `prefix` (a path or key) prepended."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise SettingError(f"{prefix}: {error}") from None


def read_toml(path: Path, max_version: int) -> dict[str, Any]:
    """Read the TOML file at `path`, and check and remove its optional `format_version`."""
    return strip_format_version(tomllib.loads(path.read_text(encoding="utf-8-sig")), max_version)


def strip_format_version(table: Mapping[str, Any], max_version: int) -> dict[str, Any]:
    """Return a copy of `table` without `format_version`, which must not exceed `max_version`."""
    table = dict(table)
    version = parse_integer("format_version", table.pop("format_version", 1), 1)
    if version > max_version:
        raise ValueError(f"format_version is {version}, newer than {max_version}; upgrade jaxlpa.")
    return table


def check_keys(table: Any, allowed: Collection[str]) -> None:
    """Raise ValueError unless `table` is a mapping whose keys are all in `allowed`."""
    keys = ", ".join(allowed) or "none"
    if not isinstance(table, Mapping):
        raise ValueError(f"{table!r} is not a table; its keys are {keys}.")
    for key in table:
        if key not in allowed:
            raise ValueError(f"{key} is not a known key; the keys are {keys}.")


def as_list(value: Any) -> list[Any]:
    """Convert a sequence `value` to a list, and wrap any other value in a list of one."""
    return list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]


def parse_choice(key: str, value: Any, allowed: Collection[str]) -> str:
    """Return the string `value` in lower case, which must be in `allowed`."""
    if not isinstance(value, str) or value.lower() not in allowed:
        raise ValueError(f"{key} is {value!r}; give one of {', '.join(allowed)}.")
    return value.lower()


def parse_integer(key: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an integer from `minimum` to `maximum`. Booleans are rejected."""
    if isinstance(value, bool):
        value = str(value)  # a bool would pass as an int
    return inputs.check_integer(key, value, minimum, maximum)


def parse_float(key: str, value: Any) -> float:
    """Return `value` as a finite float. Booleans are rejected."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{key} is {value!r}; give a finite number.")
    return float(value)


def parse_positive_float(key: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a finite float that is positive, or nonnegative if `or_zero`."""
    return float(inputs.check_positive(key, parse_float(key, value), or_zero=or_zero))


def parse_fraction(key: str, value: Any) -> float:
    """Return `value` as a float in [0, 1]."""
    if parse_positive_float(key, value, or_zero=True) > 1:
        raise ValueError(f"{key} is {value}; give a fraction from 0 to 1.")
    return float(value)


def build_from_spec(
    key: str | None, spec: Any, constructors: Mapping[str, Callable[..., Any]]
) -> Any:
    """Call the one of `constructors` that `spec` names, with the arguments in `spec`.

    `spec` is a name, or a table of `name` and keyword arguments. So a constructor's parameter names
    are keys of the file format. Errors are prefixed with `key` unless it is None.
    """
    arguments = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = parse_choice(key or "name", arguments.pop("name", None), constructors)
    constructor = constructors[name]
    parameters = inspect.signature(constructor).parameters
    with prefix_errors(key) if key else contextlib.nullcontext():
        check_keys(arguments, parameters)
        for parameter in parameters.values():
            if parameter.default is parameter.empty and parameter.name not in arguments:
                raise ValueError(f"{parameter.name} is missing; give a value for it.")
        return constructor(**arguments)


def _parse_bandwidth(key: str, value: Any) -> Any:
    """Return `value` as a bandwidth rule, a duration, a width, or a tuple of widths by axis."""
    if isinstance(value, str | Mapping):
        rule = build_from_spec(key, value, BANDWIDTHS)
        if isinstance(rule, Lepski) and rule.widths:  # a file stores durations as seconds
            return Lepski(rule.threshold, Seconds(rule.widths), rule.per_axis)
        return rule
    if np.ndim(value):
        return tuple(parse_positive_float(key, width) for width in value)
    return parse_positive_float(key, value)


def _parse_scale(key: str, value: Any) -> Any:
    """Return `value` as a noise model or a nonnegative noise scale."""
    if isinstance(value, str | Mapping):
        return build_from_spec(key, value, SCALES)
    return parse_positive_float(key, value, or_zero=True)


# Any other option is a positive float.
_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "bandwidth": _parse_bandwidth,
    "betas": lambda _, value: check_betas(value),
    "contrast": lambda key, value: build_from_spec(key, value, CONTRASTS),
    "degree": lambda key, value: parse_integer(key, value, 0, _MAX_DEGREE),
    "kernel": lambda _, value: check_kernel(value),
    "max_neighbors": lambda key, value: parse_integer(key, value, 1),
    "scale": _parse_scale,
    "spike_width": lambda key, value: parse_integer(key, value, 1, MAX_SPIKE_WIDTH[1]),
}


def parse_options(table: Any, allowed: Collection[str]) -> dict[str, Any]:
    """Convert a TOML `table`, whose keys must be in `allowed`, to an estimator's keywords."""
    check_keys(table, allowed)
    return {
        key: _PARSERS.get(key, parse_positive_float)(key, value) for key, value in table.items()
    }


def serialize_option(key: str, value: Any) -> Any:
    """Return the TOML value that `parse_options` converts to the option `key=value`."""
    for name, constructor in (*CONTRASTS.items(), *BANDWIDTHS.items(), *SCALES.items()):
        if type(value) is constructor:
            spec = {"name": name}
            for field in dataclasses.fields(value):
                if (argument := getattr(value, field.name)) is not None:
                    spec[field.name] = serialize_option(field.name, argument)
            return spec
    if design.is_duration(value):
        return {"name": "time_span", "seconds": float(design.to_seconds(value))}
    if np.asarray(value).dtype.kind not in "biufU":
        raise ValueError(
            f"{key} has the user-defined type {type(value).__name__}, which a TOML file cannot "
            "store; use a built-in one."
        )
    return np.asarray(value).tolist()
