"""Windows in a cloud of points: which observations are near each point of evaluation.

A window is a ball of the infinity-norm, which is the paper's cube. Its `size` is a scalar number
of neighbors, or an array of shape (d,) that holds its full widths.
"""

import functools

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._execution.arrays import Array, ceil_div, stop_gradient
from .._execution.guards import TINY
from .._execution.jit import jitted
from .._execution.neighbor_search import Query, count_max_rows_within, find_nearest_rows
from .points import MIN_WIDTH, CompensatedArray, Interpolation, Neighborhoods, PointSet

TIE_RATIO = 0.999
"""Two distances whose ratio is above this are equal but for rounding."""
_HALF_WIDTH = 0.5 * (1 + 1e-6)  # so that rounding keeps an observation on a window's edge inside
_INTERPOLATED_CENTERS = 4
# An interpolation weight vanishes at this multiple of the farthest distance: that of the first
# center left out, or of the last one if there are too few.
_VANISHING_RADIUS = 1.001
_SPARSE_VANISHING_RADIUS = 2.0
_SPACING_NEIGHBORS = 9  # an observation and the 8 others whose distance is the local spacing
_MORTON_BITS = 30
_MAX_BITS_PER_AXIS = 10
_RANK_OFFSET = 1e-3  # keeps a rank on a cell boundary from rounding into the cell below


class NearestNeighbors(eqx.Module):
    """The result of `find_neighbors`. Its properties have shape (points, neighbors)."""

    cloud: PointSet
    points: CompensatedArray
    indices: Array
    norm: float = eqx.field(static=True)

    @property
    def is_valid(self) -> Array:
        """False where there are too few observations."""
        return self.indices < self.cloud.row_count

    @property
    def rows(self) -> Array:
        """The rows of the observations, nearest first. An invalid one is the last observation."""
        return jnp.minimum(self.indices, jnp.maximum(self.cloud.row_count - 1, 0))

    @property
    def distances(self) -> Array:
        """The differentiable distances, in the cloud's `unit`. An invalid neighbor has 0."""
        offsets = [
            self.cloud.x.take((self.rows, axis)).minus(self.points.take((..., [axis]))) / unit
            for axis, unit in enumerate(self.cloud.unit)
        ]
        if self.norm == 2:
            distances = jnp.sqrt(sum(offset**2 for offset in offsets) + TINY)
        else:
            distances = functools.reduce(jnp.maximum, map(jnp.abs, offsets))
        return jnp.where(self.is_valid, distances, 0)

    def select_untied(self) -> tuple[Array, Array]:
        """Return all rows but the last as (neighbors, points), and which are nearer than that.

        Neither rounding nor the method of search then decides among the points of a raster.
        """
        distances = self.distances
        is_nearer = (distances < TIE_RATIO * distances[:, -1:]) | (distances[:, -1:] == 0)
        return self.rows[:, :-1].T, (self.is_valid & is_nearer)[:, :-1].T

    def compute_interpolation(self) -> Interpolation:
        """Return weights that fall to zero before a neighbor drops out, and so have no jumps."""
        distances = self.distances
        is_valid = self.is_valid
        factor = jnp.where(is_valid[:, -1:], _VANISHING_RADIUS, _SPARSE_VANISHING_RADIUS)
        radius = factor * distances.max(axis=1, keepdims=True) + MIN_WIDTH
        weights = is_valid * (1 - distances / radius) ** 2
        weights /= weights.sum(axis=1, keepdims=True) + ~is_valid[:, :1]
        return Interpolation(self.rows.T, weights.T)


def find_neighbors(
    cloud: PointSet, points: CompensatedArray, count: int, norm: float = np.inf
) -> NearestNeighbors:
    """Find the `count` observations of `cloud` nearest to each of `points` (points, d)."""
    query = Query(cloud.x, cloud.row_count, points, cloud.unit)
    return NearestNeighbors(cloud, points, find_nearest_rows(query, count, norm), norm)


def find_interpolation_centers(centers: PointSet, targets: CompensatedArray) -> NearestNeighbors:
    """Find the `centers` from which each target is interpolated. The 2-norm has fewer ties."""
    return find_neighbors(centers, targets, _INTERPOLATED_CENTERS + 1, 2)


def count_max_taps(cloud: PointSet, centers: CompensatedArray, widths: Array) -> int:
    """Return the most rows in a window of `widths` at `centers`. Nothing may be traced."""
    return count_max_rows_within(Query(cloud.x, cloud.row_count, centers, widths), _HALF_WIDTH)


def build_neighborhoods(
    cloud: PointSet, centers: CompensatedArray, size: Array, tap_count: int, min_tap_count: int
) -> Neighborhoods:
    """Return the windows of `size` at `centers`, with up to `tap_count` rows, nearest first.

    A window of given widths lists at least `min_tap_count` rows, even if some lie outside it.
    """
    cloud = cloud._replace(unit=size) if size.ndim else cloud
    return _list_neighbors(find_neighbors(cloud, centers, tap_count), size, min_tap_count)


@jitted
def _list_neighbors(neighbors: NearestNeighbors, size: Array, min_tap_count: int) -> Neighborhoods:
    """Implement `build_neighborhoods`, given the nearest `neighbors` of each center."""
    center_count, tap_count = neighbors.indices.shape
    taps = jnp.arange(tap_count)[None]
    distances = neighbors.distances
    if size.ndim:
        is_listed = neighbors.is_valid & ((distances <= _HALF_WIDTH) | (taps < min_tap_count))
        widths = jnp.broadcast_to(size, neighbors.points.high.shape)
    else:
        is_listed = neighbors.is_valid & (taps < size)
        radii = jnp.maximum((distances * is_listed).max(axis=1, keepdims=True), MIN_WIDTH)
        widths = 2 * radii * neighbors.cloud.unit[None]
    starts = tap_count * jnp.arange(center_count)
    steps = jnp.ones_like(starts)
    tap_counts = is_listed.sum(axis=1)
    return Neighborhoods(
        neighbors.points, widths, starts, steps, tap_counts, neighbors.rows.ravel()
    )


def compute_morton_codes(x: Array, is_present: Array) -> Array:
    """Return each row's index along a Morton curve through the ranks of `x` (rows, d).

    Rows that are not present come last.
    """
    dimension = x.shape[1]
    bit_count = min(max(_MORTON_BITS // dimension, 1), _MAX_BITS_PER_AXIS)
    codes = jnp.zeros(len(x), np.int32)
    for axis, column in enumerate(stop_gradient(x).T[:_MORTON_BITS]):
        ranks = jnp.searchsorted(jnp.sort(jnp.where(is_present, column, np.inf)), column)
        fractions = ranks / jnp.maximum(is_present.sum(), 1)
        cells = (fractions * 2**bit_count + _RANK_OFFSET).astype(np.int32)
        for bit in range(bit_count):
            codes += (cells >> bit & 1) << (bit * dimension + axis)
    return jnp.where(is_present, codes, 2**_MORTON_BITS)


@jitted
def subsample_by_step(cloud: PointSet, step: int) -> PointSet:
    """Return one in `step` observations along a Morton curve, so that they spread as all do."""
    is_present = jnp.arange(cloud.capacity) < cloud.row_count
    order = jnp.argsort(compute_morton_codes(cloud.x.high, is_present), stable=True)
    middles = jnp.arange(0, cloud.capacity, step) + step // 2
    rows = order[jnp.clip(middles, 0, jnp.maximum(cloud.row_count - 1, 0))]
    return PointSet(cloud.x.take(rows), ceil_div(cloud.row_count, step), cloud.unit)


def subsample_evenly(cloud: PointSet, count: Array, capacity: int) -> PointSet:
    """Return `count` observations, evenly spread through their order, padded to `capacity`."""
    half_step = (cloud.row_count / (2 * count)).astype(np.float32)
    rows = ((2 * jnp.arange(capacity) + 1) * half_step).astype(int)
    rows = jnp.minimum(rows, jnp.maximum(cloud.row_count - 1, 0))
    return PointSet(cloud.x.take(rows), count, cloud.unit)


def find_extrapolated(cloud: PointSet, targets: CompensatedArray) -> Array:
    """Flag the `targets` farther from their nearest observation than that is from its neighbors."""
    nearest = find_neighbors(cloud, targets, 1)
    return _exceeds_spacing(nearest, find_neighbors(cloud, cloud.x, _SPACING_NEIGHBORS))


@jitted
def _exceeds_spacing(nearest: NearestNeighbors, neighbors: NearestNeighbors) -> Array:
    """Flag the targets farther from their `nearest` row than that is from its `neighbors`."""
    return nearest.distances[:, 0] > neighbors.distances.max(axis=1)[nearest.rows[:, 0]]
