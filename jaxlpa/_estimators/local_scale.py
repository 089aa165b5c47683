"""The local noise scale in a cloud: pooled around a few centers, and interpolated between them."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from .._core.quantiles import estimate_log_mad
from .._execution.arrays import Array
from .._execution.guards import SMALL
from .._execution.jit import jitted
from .._geometry import cloud
from .._geometry.cloud import NearestNeighbors
from .._geometry.points import CompensatedArray, Interpolation, PointSet
from .._noise.block_scale import SCALE_FLOOR

_POOL_SIZE = 256  # observations behind one local scale
_ROWS_PER_CENTER = 64
_NORMAL_MAD = 0.66  # what `estimate_log_mad` finds in standard normal noise
_MAX_FLOOR_LEVEL = 10.0  # in normalized units; an outlier does not raise the floor beyond this


class LocalPools(NamedTuple):
    """The observations around each center, and the interpolation from the centers to the points."""

    rows: Array
    """(members, centers)."""
    is_member: Array
    interpolation: Interpolation

    def estimate_scale(self, residuals: Array, is_usable: Array) -> Array:
        """Return the scale of the usable `residuals` around each point, from their median size."""
        log_mads = estimate_log_mad(*self._gather(residuals, is_usable))
        log_mads = jnp.maximum(log_mads, math.log(SCALE_FLOOR))
        return jnp.exp(self.interpolation.interpolate(log_mads)) / _NORMAL_MAD

    def compute_mean(self, values: Array, is_usable: Array) -> Array:
        """Return the mean of the usable `values` around each point."""
        values, weights = self._gather(values, is_usable)
        means = (values * weights).sum(axis=0) / (weights.sum(axis=0) + SMALL)
        return self.interpolation.interpolate(means)

    def _gather(self, values: Array, is_usable: Array) -> tuple[Array, Array]:
        weights = (is_usable[self.rows] & self.is_member).astype(values.dtype)
        return values[self.rows] * self.is_member, weights


def find_local_pools(observations: PointSet, points: CompensatedArray) -> LocalPools:
    """Return the pools of `observations` that give a scale at each of `points`."""
    centers = cloud.subsample_by_step(observations, _ROWS_PER_CENTER)
    members = cloud.find_neighbors(observations, centers.x, _POOL_SIZE + 1)
    return _build_pools(members, cloud.find_interpolation_centers(centers, points))


@jitted
def _build_pools(members: NearestNeighbors, centers: NearestNeighbors) -> LocalPools:
    """Return the pools from the `members` near each center and the `centers` near each point."""
    return LocalPools(*members.select_untied(), centers.compute_interpolation())


def compute_scale_floor(level: Array) -> Array:
    """Return the scale below which the noise of a signal at `level` is only rounding."""
    return SCALE_FLOOR * (1 + jnp.minimum(jnp.abs(level), _MAX_FLOOR_LEVEL))
