"""The distinction between a cluster of outliers and a feature that a fit has missed."""

from typing import NamedTuple

import jax.numpy as jnp

from ..._core.quantiles import compute_quantile_of_rows
from ..._execution.arrays import Array

_ROWS_PER_MAJORITY_ROW = 6
_MIN_MAJORITY_COUNT = 5


class Majorities(NamedTuple):
    """The neighbors of each point, of which under half can be a cluster of outliers."""

    rows: Array
    """(points, taps): the nearest observations, in order."""
    tap_count: Array | int
    """How many of the taps are used."""

    def measure_lack_of_fit(self, residuals: Array, is_present: Array) -> Array:
        """Return at each point the median absolute value of its neighbors' `residuals`.

        A residual of that size is not an outlier, however small the noise is.
        """
        is_counted = (jnp.arange(self.rows.shape[1]) < self.tap_count)[:, None]
        magnitudes = jnp.where(is_present, jnp.abs(residuals), jnp.nan)
        neighbors = jnp.where(is_counted, magnitudes[self.rows.T], jnp.nan)
        return jnp.nan_to_num(compute_quantile_of_rows(neighbors))


def limit_majority(majority_count: int, row_count: Array) -> Array:
    """Return `majority_count`, or less on a small table, where a cluster that large is signal."""
    return jnp.clip(row_count // _ROWS_PER_MAJORITY_ROW, _MIN_MAJORITY_COUNT, majority_count)
