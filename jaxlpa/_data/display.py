"""Text formatting of results, and the pandas labels that are attached to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._execution.arrays import is_traced

_PRINT_OPTIONS: dict[str, Any] = {"precision": 4, "threshold": 8, "edgeitems": 3, "separator": ", "}


class Labels(NamedTuple):
    """The pandas index and columns of a result; None where the input had none."""

    rows: Any = None
    columns: Any = None
    at_observations: bool = True
    """Whether the evaluation points are the observations."""


def attach_labels[Result](result: Result, labels: Labels) -> Result:
    """Attach `labels` to `result` outside its pytree, so that new labels cause no compilation."""
    object.__setattr__(result, "_labels", labels)
    return result


def get_labels(result: object) -> Labels:
    """Return the labels that were attached to `result`, or empty ones."""
    return getattr(result, "_labels", Labels())


def format_result(result: Any, fields: Sequence[str]) -> str:
    """Return a repr of `result` with the abbreviated arrays `fields` and its outlier count."""
    lines = [type(result).__name__ + "("]
    for name in fields:
        array = getattr(result, name)
        prefix = f"  {name}="
        if is_traced(array) or not hasattr(array, "__array__"):
            text = repr(array)
        else:
            text = np.array2string(np.asarray(array), prefix=prefix, **_PRINT_OPTIONS)
        lines.append(f"{prefix}{text},")
    outliers = result.outliers
    if hasattr(outliers, "__array__") and not is_traced(outliers):
        lines.append(f"  outliers={np.sum(outliers)} of {np.size(outliers)},")
    return "\n".join([*lines, ")"])


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as a table, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)])
        for first, *rest in rows
    )
