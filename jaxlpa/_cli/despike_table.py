"""``jaxlpa despike`` for a table."""

from pathlib import Path
from typing import Any

from .table_options import (
    MAX_LISTED_COLUMNS,
    READER_OPTIONS,
    describe_x,
    load_table,
    log_table_layout,
    select_columns,
)

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".tbl", ".ecsv", ".prn", ".xy"}
_FORWARDED_OPTIONS = ("psf_width", "threshold", "side", "spike_width", "scale")
_SUPPORTED_OPTIONS = {
    *_FORWARDED_OPTIONS,
    *READER_OPTIONS,
    *("x_keys", "y_keys", "date_format", "mask", "overwrite"),
}


def has_table_suffix(path: Path) -> bool:
    """Return whether `path` has the suffix of a text table, optionally followed by .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix in _TABLE_SUFFIXES


def despike_table(source: Path, target: Path, options: dict[str, Any]) -> str:
    """Copy the table `source` to `target` with its outliers replaced, and return a report.

    `options` are those of the command. The caller has checked that `target` may be written.
    """
    import numpy as np

    from .._data.atomic import atomic_write
    from .._io.tables.write import compress_for_path, encode_with_replacements

    options = {
        key: value
        for key, value in options.items()
        if value is not None and value is not False and value != ()
    }
    if unsupported := options.keys() - _SUPPORTED_OPTIONS:
        name = min(unsupported).replace("_", "-")
        raise ValueError(f"--{name} is for images; omit it for the table {source}.")
    if not has_table_suffix(target):
        raise ValueError(f"{source} is a table, and OUT is {target}; use the suffix of IN.")
    table = load_table(source, **{key: options[key] for key in READER_OPTIONS if key in options})
    if table.text is None:
        raise ValueError(f"{source} is a FITS file; rename it with the suffix .fits.")
    mask_columns = [table.find_column("--mask", options["mask"])] if "mask" in options else []
    selection = select_columns(
        table,
        options.get("x_keys", ()),
        options.get("y_keys", ()),
        options.get("date_format"),
        mask_columns,
    )
    x_columns, y_columns, x = selection
    if x.ndim > 1:
        raise ValueError(f"despike requires a series, but got {len(x_columns)} --x; pass one.")
    # Repeated positions indicate several concatenated series, so the row order is kept.
    order = np.argsort(x, kind="stable")
    sorted_x = x[order]
    if (sorted_x[1:] == sorted_x[:-1]).any() or np.isnan(x).any():
        order = np.arange(len(order))
    y = np.array([table.parse_measurements(column)[order] for column in y_columns])
    arguments = {key: options[key] for key in _FORWARDED_OPTIONS if key in options}
    arguments["mask"] = table.parse_measurements(mask_columns[0])[order] if mask_columns else None

    import jaxlpa

    from .runtime import run_with_cpu_fallback

    (clean, outliers), timing = run_with_cpu_fallback(
        lambda: jaxlpa.despike(y, axes=1, **arguments)
    )
    replacements = {
        column: (order[is_outlier], values[is_outlier])
        for column, values, is_outlier in zip(y_columns, np.asarray(clean), outliers, strict=True)
    }
    with atomic_write(target) as temporary_path:
        data = encode_with_replacements(table, replacements)
        temporary_path.write_bytes(compress_for_path(data, target))
    log_table_layout(table, describe_x(table, selection), y_columns)
    counts = [
        f"{len(rows):,} in {table.get_name(column)}"
        for column, (rows, _) in replacements.items()
        if len(rows)
    ]
    list_counts = 0 < len(counts) <= MAX_LISTED_COLUMNS and len(replacements) > 1
    details = f" ({', '.join(counts)})" if list_counts else ""
    return f"replaced {outliers.sum():,} values{details}, {timing}"
