"""Parameter sweeps: a setting written ``{ sweep = [...] }`` expands to one entry per value."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from .._tuning.serialization import as_list

KeyPath = tuple[str, ...]
"""The keys that lead to a setting in nested tables."""

_MAX_SWEEP_SIZE = 10**4  # values of one sweep, and combinations of several


def _find_sweeps(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, list]]:
    """Yield the key path and the values of each sweep in `value`, which is at `key_path`."""
    if not isinstance(value, Mapping):
        return
    if "sweep" not in value:
        for key, child in value.items():
            yield from _find_sweeps(child, (*key_path, key))
    elif len(value) > 1 or not 0 < len(as_list(value["sweep"])) <= _MAX_SWEEP_SIZE:
        raise ValueError(
            f"sweep is {value!r}; give a list of 1 to {_MAX_SWEEP_SIZE} values, and no other key."
        )
    else:
        yield key_path, as_list(value["sweep"])


def _replace_setting(table: Any, key_path: KeyPath, value: Any) -> Any:
    """Return a copy of the nested `table` with `value` at `key_path`."""
    if not key_path:
        return value
    key = key_path[0]
    return dict(table) | {key: _replace_setting(table.get(key, {}), key_path[1:], value)}


def expand_sweeps(table: dict[str, Any]) -> Iterator[tuple[dict[KeyPath, Any], dict[str, Any]]]:
    """Yield each combination of the swept values by key path, and `table` with them substituted."""
    sweeps = dict(_find_sweeps(table))
    for index, values in enumerate(itertools.product(*sweeps.values())):
        if index == _MAX_SWEEP_SIZE:
            raise ValueError(
                f"the sweeps have over {_MAX_SWEEP_SIZE} combinations; give fewer values."
            )
        combination = dict(zip(sweeps, values, strict=True))
        expanded = table
        for key_path, value in combination.items():
            expanded = _replace_setting(expanded, key_path, value)
        yield combination, expanded
