"""What the geometries of scattered points have in common: coordinates and windows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._execution import control_flow
from .._execution.arrays import Array, stop_gradient, take_rows

MIN_WIDTH = 1e-9
"""The half width of a window whose observations are all tied, in normalized units."""


class CompensatedArray(NamedTuple):
    """An array as the sum of its rounded value and the rounding error.

    Differences of nearby entries then keep their digits in float32, whatever the offset.
    """

    high: Any
    low: Any

    @staticmethod
    def split(values: Array, dtype: np.dtype) -> CompensatedArray:
        """Split `values`, whose dtype may be wider than `dtype`."""
        high = values.astype(dtype)
        return CompensatedArray(high, stop_gradient(values - high).astype(dtype))

    def minus(self, other: CompensatedArray) -> Any:
        """Return the plain difference from an array that broadcasts with this one."""
        return (self.high - other.high) + (self.low - other.low)

    def shift(self, offsets: Array) -> CompensatedArray:
        """Add small `offsets`."""
        return CompensatedArray(self.high, self.low + offsets)

    def take(self, index: Any) -> CompensatedArray:
        """Return ``array[index]``."""
        return take_rows(self, index)

    def diff(self) -> Array:
        """Return the differences of consecutive entries along the first axis."""
        return self.take(slice(1, None)).minus(self.take(slice(-1)))

    def searchsorted(self, points: CompensatedArray, side: str = "left") -> Array:
        """Return insertion indices of `points` in this sorted vector, as `numpy.searchsorted`."""
        entries, points = stop_gradient((self, points))
        length = len(entries.high)
        step_count = length.bit_length()
        precedes = jnp.less if side == "left" else jnp.less_equal

        def bisect(step: Array, counts: Array) -> Array:
            candidates = jnp.minimum(counts + (1 << step_count - 1 - step), length)
            differences = entries.take(candidates - 1).minus(points)
            return jnp.where(precedes(differences, 0), candidates, counts)

        return control_flow.fori_loop(0, step_count, bisect, jnp.zeros(points.high.shape, int))


class PointSet(NamedTuple):
    """The positions of observations. With one predictor they are sorted."""

    x: CompensatedArray
    """(rows, d). The rows from `row_count` on repeat the last observation."""
    row_count: Array
    unit: Array
    """(d,) the length that counts as 1 along each axis in a search for neighbors."""

    @property
    def dimension(self) -> int:
        """The number of predictors, d."""
        return self.x.high.shape[1]

    @property
    def capacity(self) -> int:
        """The number of rows, padding included."""
        return len(self.x.high)


class Interpolation(NamedTuple):
    """The nearby centers of each target and their weights, both of shape (a few, targets)."""

    centers: Array
    weights: Array

    def interpolate(self, values: Array) -> Array:
        """Return the weighted mean at each target of `values`, which has one entry per center."""
        return jnp.sum(self.weights * jnp.take(values, self.centers, mode="clip"), axis=0)


class Neighborhoods(NamedTuple):
    """Windows around some centers, each as a run of entries in a list of rows."""

    centers: CompensatedArray
    """(centers, d)."""
    widths: Array
    """(centers, d) full widths."""
    starts: Array
    """The entry of each window's first tap."""
    steps: Array
    """1 or -1: the direction of each run."""
    tap_counts: Array
    rows: Array | None = None
    """The list. None stands for 0, 1, 2, ..., as on a sorted line."""

    def list_taps(self, windows: Array, taps: Array) -> tuple[Array, Array]:
        """Return the rows at `taps` (windows, taps) of some `windows`, and which of them exist."""
        entries = self.starts[windows][:, None] + self.steps[windows][:, None] * taps
        rows = entries if self.rows is None else jnp.take(self.rows, entries, mode="clip")
        return rows, taps < self.tap_counts[windows][:, None]
