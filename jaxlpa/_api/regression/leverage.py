"""Weights that downweight the high-leverage rows of a design, before it is whitened."""

import numpy as np

from ..._data.normalization import SAMPLE_SIZE, pick_spread_indices
from ..._execution.arrays import Array, get_array_namespace, stop_gradient
from .whitening import map_row_blocks

_MAX_DEVIATION = 4.0  # in a column's median absolute deviations; a row beyond is downweighted


def compute_leverage_weights(design: Array, is_present: Array) -> Array:
    """Return ``min(1, (4 / z)**2)`` for each row, with z its largest robust z-score in a column.

    `design` has shape (n, m). The medians and deviations come from a sample of the rows for which
    `is_present` is true.
    """
    namespace = get_array_namespace(design, is_present)
    design = stop_gradient(design)
    is_large = len(design) > SAMPLE_SIZE
    ranks = pick_spread_indices(is_present.sum()) if is_large else np.arange(len(design))
    rows = namespace.searchsorted(namespace.cumsum(is_present), ranks + 1)
    sample = namespace.take(design, rows, axis=0, mode="clip").T
    sample = namespace.where((rows < len(design))[None], sample, np.nan)

    def compute_medians(columns: Array) -> Array:
        value_counts = (~namespace.isnan(columns)).sum(axis=1, keepdims=True)
        middles = value_counts // 2 % columns.shape[1]
        return namespace.take_along_axis(namespace.sort(columns, axis=1), middles, axis=1)

    medians = compute_medians(sample)
    # Rows that are tied with the median are excluded, so that a dummy variable has no outliers.
    deviations = compute_medians(namespace.where(sample != medians, abs(sample - medians), np.nan))
    precisions = namespace.nan_to_num(1 / deviations).T
    scores = map_row_blocks(lambda rows: (abs(rows - medians.T) * precisions).max(axis=1), design)
    return (_MAX_DEVIATION / namespace.fmax(scores, _MAX_DEVIATION)) ** 2
