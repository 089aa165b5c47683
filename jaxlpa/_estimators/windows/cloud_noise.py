"""The noise of scattered points, from the residuals of leave-one-out fits."""

import jax.numpy as jnp
import numpy as np

from ..._core.contrasts import Contrast
from ..._core.quantiles import compute_influence_terms, compute_variance_factor
from ..._data.normalization import ResponseUnits
from ..._execution.arrays import Array
from ..._execution.jit import jitted
from ..._geometry import cloud
from ..._geometry.cloud import TIE_RATIO, NearestNeighbors
from ..._geometry.neighborhoods import TapCapacity, map_neighborhoods
from ..._geometry.points import Neighborhoods
from ..._noise.quantization import MIN_SCALE_IN_STEPS, estimate_quantization_step
from ..local_scale import LocalPools, compute_scale_floor, find_local_pools
from ..problem import Problem
from .batches import fit_neighborhoods
from .point_fit import BandwidthFit, PointFit, ScaledObservations

_TIE_TOLERANCE = 0.0  # only equal responses are tied
_MAX_RESIDUAL = 1e4  # in scales


def estimate_cloud_noise(
    problem: Problem, fit: PointFit, neighbor_count: int
) -> tuple[ScaledObservations, Array]:
    """Return the observations with their scale, and the contrast's variance factor V.

    A rough scale from the differences of neighbors serves a robust fit to `neighbor_count` others.
    Its residuals are free of the signal's slope, and give the scale.
    """
    points = problem.points
    pools = find_local_pools(points, points.x)
    neighbors = None
    if problem.scale is None:  # a point of a raster has 2 d equally near ones
        neighbors = cloud.find_neighbors(points, points.x, 2 * points.dimension + 2, 2)
    observations = _attach_initial_scale(problem, pools, neighbors)

    def fit_without_centers(windows: Neighborhoods, first_row: int) -> Array:
        rows = first_row + np.arange(len(windows.starts), dtype=np.int32)
        return fit_neighborhoods(
            fit,
            observations,
            windows,
            neighbor_count,
            column_length=neighbor_count,
            left_out_rows=rows,
        )

    size = np.asarray(neighbor_count, np.int32)
    capacity = TapCapacity(neighbor_count, False)
    packed = map_neighborhoods(fit_without_centers, points, points.x, size, capacity)
    return _refine_scale(
        observations, pools, packed, fit.contrast, problem.units, problem.scale is None
    )


@jitted
def _attach_initial_scale(
    problem: Problem, pools: LocalPools, neighbors: NearestNeighbors | None
) -> ScaledObservations:
    """Use the given scale, or that of the difference from each row's nearest other one."""
    y = jnp.nan_to_num(problem.y)
    is_present = problem.weights > 0
    if neighbors is None:
        assert problem.scale is not None
        scale = jnp.nan_to_num(problem.scale)
    else:
        rows = jnp.arange(len(y))
        distances = neighbors.distances
        is_nearest = neighbors.is_valid & (neighbors.rows != rows[:, None])
        is_nearest &= TIE_RATIO * distances <= distances[:, 1:2]
        others = jnp.where(is_nearest, neighbors.rows, len(y) - 1).min(axis=1)
        is_usable = is_present & is_present[others] & (others != rows)
        scale = pools.estimate_scale((y - y[others]) / 2**0.5, is_usable)
    scale = jnp.maximum(scale, compute_scale_floor(y))
    return ScaledObservations(problem.points.x, y, problem.weights, scale, y)


@jitted
def _refine_scale(
    observations: ScaledObservations,
    pools: LocalPools,
    packed: Array,
    contrast: Contrast,
    units: ResponseUnits,
    estimates_scale: bool,
) -> tuple[ScaledObservations, Array]:
    """Return the scale and the variance factor of the residuals from the leave-one-out fits."""
    others = BandwidthFit.unpack(packed.T, observations.x.high.shape[1])
    residuals = (observations.y - others.taylor[0]) / jnp.sqrt(1 + others.variance)
    is_usable = (observations.weights > 0) & (others.has_data > 0)
    scale = observations.scale
    if estimates_scale:
        step = estimate_quantization_step(
            observations.y, residuals, is_usable, _TIE_TOLERANCE, units
        )
        floor = jnp.maximum(compute_scale_floor(observations.y), MIN_SCALE_IN_STEPS * step)
        scale = jnp.maximum(pools.estimate_scale(residuals, is_usable), floor)
    residuals = jnp.clip(residuals, -_MAX_RESIDUAL * scale, _MAX_RESIDUAL * scale) / scale
    usable_count = jnp.maximum(is_usable.sum(), 1)
    terms = compute_influence_terms(contrast, residuals)
    factor = compute_variance_factor(*(jnp.sum(is_usable * term) / usable_count for term in terms))
    return observations._replace(scale=scale), factor
