"""Settings of an estimator, and the TOML file that stores them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from .._data.atomic import atomic_write
from .._data.options import MAX_SPIKE_WIDTH
from . import serialization

FORMAT_VERSION = 1
OPTION_KEYS = {
    "denoise": ("strength", "leniency", "scale", "spike_width"),
    "smooth": ("bandwidth", "degree", "contrast", "kernel", "scale", "spike_width"),
}


class Settings(Mapping[str, Any]):
    """Keyword arguments for `denoise` or `smooth`, as `tune` returns them.

    Parameters
    ----------
    function : "denoise" or "smooth"
    **options
        Any of that function's options that are not specific to one data set.

    Examples
    --------
    >>> import jaxlpa
    >>> print(jaxlpa.Settings("smooth", bandwidth=0.25, degree=1).to_toml())
    format_version = 1
    <BLANKLINE>
    [smooth]
    bandwidth = 0.25
    degree = 1
    <BLANKLINE>
    """

    def __init__(self, function: str, **options: object) -> None:
        self.function = serialization.parse_choice("function", function, OPTION_KEYS)
        serialization.check_keys(options, OPTION_KEYS[self.function])
        self._options = {key: value for key, value in options.items() if value is not None}

    def __getitem__(self, key: str) -> Any:
        return self._options[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        options = (f", {key}={value!r}" for key, value in self.items())
        return f"Settings({self.function!r}{''.join(options)})"

    def to_toml(self) -> str:
        """Return the TOML text that `save` writes."""
        table = {key: serialization.serialize_option(key, value) for key, value in self.items()}
        _parse_table(self.function, table)  # reject what `load` could not read
        return tomli_w.dumps({"format_version": FORMAT_VERSION, self.function: table})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a TOML file to `path`, for `load` or the command option --settings."""
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_text(self.to_toml(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Settings:
        """Read settings from the TOML file at `path`.

        Raises ValueError for an unknown key, a value out of range or a newer `format_version`.
        """
        with serialization.prefix_errors(path):
            tables = serialization.read_toml(Path(path), FORMAT_VERSION)
            serialization.check_keys(tables, ["format_version", *OPTION_KEYS])
            if len(tables) != 1:
                raise ValueError(
                    f"the file has {len(tables)} tables; give one, [denoise] or [smooth]."
                )
            ((function, table),) = tables.items()
            return cls(function, **_parse_table(function, table))


def _parse_table(function: str, table: Any) -> dict[str, Any]:
    """Convert a TOML `table` to keyword arguments of `function`, "denoise" or "smooth"."""
    options = serialization.parse_options(table, OPTION_KEYS[function])
    if function == "denoise" and "spike_width" in options:
        serialization.parse_integer("spike_width", options["spike_width"], 1, MAX_SPIKE_WIDTH[2])
    return options
