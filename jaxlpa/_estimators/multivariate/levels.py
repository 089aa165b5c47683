"""The windows of each size: their centers, their observations, and sums over them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._execution.arrays import Array, fetch_integer, round_up_to_bucket
from ..._execution.jit import jitted
from ..._execution.xla import ramp
from ..._geometry import cloud
from ..._geometry.cloud import NearestNeighbors
from ..._geometry.points import CompensatedArray, Interpolation, PointSet
from .length_scales import KERNEL_RADIUS
from .ridge_fit import WindowGeometry, compute_taper

_WINDOWS_PER_ROW = 10  # so many windows of each size hold an observation
_MIN_CENTER_COUNT = 192
_MIN_TAP_BUCKET = 128
_TAP_BUCKET_STEP = 256
# A window ends just beyond the first observation that it leaves out.
_RADIUS_FACTOR = 1.001
_MIN_RADIUS = 1e-6
_UNBOUNDED_RADIUS = 1e9  # of a window that holds every observation
_MAX_KERNEL_WIDENING = 1e3
# With fewer rows the narrowest window spans most of the table, and a wider kernel would blur it.
_WIDENING_COUNT_RANGE = (64, 128)
_TIE_CANDIDATES = 9
_TIE_TOLERANCE = 1e-4


class WindowLevel(NamedTuple):
    """The windows of one size."""

    geometry: WindowGeometry
    center_count: Array
    """How many of the centers, the first, are observations."""
    rows: Array
    """(centers, taps)."""
    tap_weights: Array
    """The weight of each tap in a sum over its window; zero on padding."""
    interpolation: Interpolation | None
    """None if every point is a center."""
    typical_radius: Array

    def pool(self, values: Array) -> Array:
        """Return the sum of `values`, one per observation, over the windows around each point."""
        sums = (values[self.rows] * self.tap_weights).sum(axis=1)
        return sums if self.interpolation is None else self.interpolation.interpolate(sums)

    def find_nearest_other_rows(self) -> Array:
        """Return the nearest row to each center but its own; among tied ones, the first."""
        rows = self.rows[:, :_TIE_CANDIDATES]
        weights = self.tap_weights[:, :_TIE_CANDIDATES]
        is_nearest = weights > weights[:, 1:2] - _TIE_TOLERANCE
        is_nearest &= rows != np.arange(len(rows))[:, None]
        return jnp.where(is_nearest, rows, rows.max()).min(axis=1)


def find_narrowest_level(observations: PointSet, points: PointSet, size: int) -> WindowLevel:
    """Return a window of the `size` nearest `observations` at each of `points`."""
    members = _find_members(observations, points.x, size)
    return _build_level(members, observations.row_count, None, None)


def find_wider_level(
    observations: PointSet, points: PointSet, size: int, narrower_radius: Array
) -> WindowLevel:
    """Return windows of `size` at some `observations`, which are interpolated to `points`.

    If `narrower_radius`, the previous level's typical one, held the whole learned kernel, this
    level widens the kernel.
    """
    centers = _select_centers(observations, size)
    members = _find_members(observations, centers.x, size)
    nearby_centers = cloud.find_interpolation_centers(centers, points.x)
    return _build_level(members, centers.row_count, nearby_centers, narrower_radius)


@jitted
def _select_centers(observations: PointSet, size: int) -> PointSet:
    """Return evenly spread observations, so that several windows of `size` hold each one."""
    capacity = observations.capacity
    row_count = observations.row_count
    max_count = min(max(capacity * _WINDOWS_PER_ROW // size, _MIN_CENTER_COUNT), capacity)
    count = jnp.maximum(row_count * _WINDOWS_PER_ROW // size, _MIN_CENTER_COUNT)
    return cloud.subsample_evenly(
        observations, jnp.minimum(count, jnp.maximum(row_count, 1)), max_count
    )


def _find_members(observations: PointSet, centers: CompensatedArray, size: int) -> NearestNeighbors:
    """Find the `size` nearest observations to each center, and the next one."""
    max_row_count = fetch_integer(observations.row_count, observations.capacity)
    all_rows = round_up_to_bucket(max_row_count, _MIN_TAP_BUCKET, _TAP_BUCKET_STEP)
    return cloud.find_neighbors(observations, centers, min(size, all_rows) + 1, 2)


@jitted
def _build_level(
    members: NearestNeighbors,
    center_count: Array,
    nearby_centers: NearestNeighbors | None,
    narrower_radius: Array | None,
) -> WindowLevel:
    """Return the windows that end at the last of each center's `members`."""
    distances = members.distances
    is_valid = members.is_valid
    is_bounded = is_valid[:, -1]
    radius = jnp.where(
        is_bounded, _RADIUS_FACTOR * distances[:, -1] + _MIN_RADIUS, _UNBOUNDED_RADIUS
    )
    is_counted = is_bounded & (jnp.arange(len(radius)) < center_count)
    log_radius_sum = jnp.where(is_counted, jnp.log(radius), 0).sum()
    widening = jnp.ones_like(radius)
    if narrower_radius is not None:
        factor = jnp.clip(narrower_radius / KERNEL_RADIUS, 1, _MAX_KERNEL_WIDENING)
        widening *= factor ** ramp(center_count.astype(radius.dtype), *_WIDENING_COUNT_RANGE)
    return WindowLevel(
        geometry=WindowGeometry(members.points.high, radius, widening),
        center_count=center_count,
        rows=members.rows[:, :-1],
        tap_weights=(is_valid * compute_taper(distances, radius[:, None]))[:, :-1],
        interpolation=None if nearby_centers is None else nearby_centers.compute_interpolation(),
        typical_radius=jnp.exp(log_radius_sum / jnp.maximum(center_count, 1)),
    )
