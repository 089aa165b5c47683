"""Nearest-neighbor search: exhaustive on the device, or through a k-d tree on the host.

NumPy points use the tree. JAX points are all compared on their device, unless there are too many
pairs; then their coordinates, and nothing else, go to the host.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import devices
from .arrays import Array, has_jax_array, pad_to, stop_gradient, to_jax, to_numpy
from .jit import jitted
from .sharding import mark_varying

_MAX_EXHAUSTIVE_PAIRS = 2**24
_MIN_THREADED_RESULTS = 2**17  # a smaller query of the tree is faster on one thread


class Query(NamedTuple):
    """Observations and query points. Each is a pair of arrays (rows, d) that sum to it."""

    x: tuple[Array, Array]
    row_count: Array
    """How many rows of `x`, from the first, are observations."""
    points: tuple[Array, Array]
    unit: Array
    """(d,) the length that counts as 1 along each axis."""


def find_nearest_rows(query: Query, neighbor_count: int, norm: float) -> Array:
    """Return the rows nearest to each point in the 2- or the infinity-`norm`, nearest first.

    The result has shape (points, `neighbor_count`). Where there are too few observations, it is
    filled with indices of at least `query.row_count`.
    """
    query = stop_gradient(query)
    search_tree = functools.partial(_search_tree, neighbor_count, norm)
    if devices.is_tracing(query):
        if _is_small(query) or not devices.has_cpu_backend():
            return _search_exhaustively(query, neighbor_count, norm)
        shape = jax.ShapeDtypeStruct((len(query.points[0]), neighbor_count), np.int32)
        return mark_varying(jax.pure_callback(search_tree, shape, query, vmap_method="sequential"))
    if not has_jax_array(query):
        return search_tree(query)
    if _is_small(query):
        return _search_exhaustively(query, neighbor_count, norm)
    return to_jax(search_tree(to_numpy(query)))


def count_max_rows_within(query: Query, radius: float) -> int:
    """Return the largest number of rows within `radius` of a point, in the infinity-norm.

    Nothing in `query` may be traced.
    """
    if has_jax_array(query) and _is_small(query):
        return int(to_numpy(_count_exhaustively(query, radius)))
    tree, points = _build_kd_tree(to_numpy(query))
    return int(tree.query_ball_point(points, radius, np.inf, return_length=True, workers=-1).max())


def _is_small(query: Query) -> bool:
    """Return whether `query` has few enough pairs of a point and a row to compare them all."""
    return len(query.x[0]) * len(query.points[0]) <= _MAX_EXHAUSTIVE_PAIRS


def _build_kd_tree(query: Query) -> tuple[Any, np.ndarray]:
    """Return a k-d tree of the observations, and the query points in the tree's coordinates."""
    from scipy.spatial import KDTree  # slow to import, and only scattered points need it

    def to_coordinates(parts: tuple[Array, Array]) -> np.ndarray:
        high, low = (np.asarray(part, np.float64) for part in parts)
        return np.nan_to_num((high + low) / np.asarray(query.unit))

    return KDTree(to_coordinates(query.x)[: int(query.row_count)]), to_coordinates(query.points)


def _search_tree(neighbor_count: int, norm: float, query: Query) -> np.ndarray:
    """Implement `find_nearest_rows` on the host, with a k-d tree."""
    tree, points = _build_kd_tree(query)
    workers = -1 if len(points) * neighbor_count > _MIN_THREADED_RESULTS else 1
    _, rows = tree.query(points, neighbor_count, p=norm, workers=workers)
    return rows.reshape(len(points), neighbor_count).astype(np.int32)


def _map_distances(function: Any, query: Query, norm: float) -> Array:
    """Apply `function` to the distances from each point to all rows, squared in the 2-norm."""
    high, low = (part.T for part in query.x)
    capacity = high.shape[1]

    def apply(point: tuple[Array, Array]) -> Array:
        offsets = [
            jnp.abs((high[axis] - point[0][axis]) + (low[axis] - point[1][axis])) / unit
            for axis, unit in enumerate(query.unit)
        ]
        if norm == 2:
            distances = sum(offset**2 for offset in offsets)
        else:
            distances = functools.reduce(jnp.maximum, offsets)
        distances = jnp.minimum(distances, jnp.finfo(high.dtype).max)
        return function(jnp.where(jnp.arange(capacity) < query.row_count, distances, jnp.inf))

    batch_size = max(devices.get_batch_element_count() // capacity, 1)
    return lax.map(apply, query.points, batch_size=batch_size)


@jitted
def _search_exhaustively(query: Query, neighbor_count: int, norm: float) -> Array:
    """Implement `find_nearest_rows` on the device, by comparing all pairs."""
    capacity = len(query.x[0])
    found_count = min(neighbor_count, capacity)
    rows = _map_distances(lambda distances: lax.top_k(-distances, found_count)[1], query, norm)
    return pad_to(rows, (neighbor_count,), constant_values=capacity)


@jitted
def _count_exhaustively(query: Query, radius: float) -> Array:
    """Implement `count_max_rows_within` on the device, by comparing all pairs."""
    return _map_distances(lambda distances: jnp.sum(distances <= radius), query, np.inf).max()
