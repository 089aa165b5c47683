"""The estimator of `denoise` on whole frames."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ..._data.estimate import Estimate, build_status
from ..._execution.arrays import Array
from ..._execution.tiling import call_padded, map_tiles
from ..._geometry import stencil
from . import slice_averaging, tiling
from .preprocessing import DenoiseOptions, NetworkInputs
from .tiling import DenoiseResult

_FILL_RADIUS = 6  # a missing sample is estimated only this near to an observed one
_UNIT_BALL_VOLUME = {1: 2, 2: math.pi, 3: 4 * math.pi / 3}


def get_halo(options: DenoiseOptions, dimension: int) -> list[int]:
    """Return how far from a sample the result looks along each axis."""
    halo = np.add(tiling.get_halo(dimension), slice_averaging.get_halo() if dimension == 3 else 0)
    return (halo + options.get_halo(dimension)).tolist()


def denoise_frames(inputs: NetworkInputs, observed: Array, limits_filling: bool) -> DenoiseResult:
    """Denoise the normalized `observed` (frames, channels, *space), which `inputs` describe.

    If it `limits_filling`, the value is NaN far from any observed sample.
    """
    frame_count, channel_count, *space = observed.shape
    result = tiling.denoise_planes(*inputs)
    if len(space) == 3:
        result = slice_averaging.average_slices(inputs, result)
    result = jax.tree.map(
        lambda array: array.reshape(frame_count, -1, *space)[:, :channel_count], result
    )
    is_near = (
        map_tiles(_find_near_data, observed, [_FILL_RADIUS] * len(space))
        if limits_filling
        else None
    )
    return result._replace(value=call_padded(_complete_value, (result.value, observed, is_near)))


def _find_near_data(values: Array) -> Array:
    """Return 1 within `_FILL_RADIUS` of a sample that is not NaN, and otherwise 0."""
    is_present = (~jnp.isnan(values)).astype(values.dtype)
    for axis in range(2 - values.ndim, 0):
        is_present = stencil.apply_max_filter(is_present, axis, _FILL_RADIUS)
    return is_present


def _complete_value(arrays: tuple[Array, Array, Array | None]) -> Array:
    """Return the estimate, the observation where that is NaN, and NaN where no data are near."""
    value, observed, is_near = arrays
    value = jnp.where(jnp.isnan(value), observed, value)  # its window held no inlier
    return value if is_near is None else jnp.where(is_near > 0, value, np.nan)


def to_estimate(
    result: DenoiseResult, observed: Array, known_scale: Array | None, mosaic_period: int
) -> Estimate:
    """Return `result` with a status and a bandwidth, in samples that lie `mosaic_period` apart.

    The bandwidth is the diameter of a ball whose plain mean would be as precise.
    """
    return call_padded(_to_estimate, (result, observed, known_scale), mosaic_period)


def _to_estimate(arrays: tuple[DenoiseResult, Array, Array | None], mosaic_period: int) -> Estimate:
    """Implement `to_estimate` on the arrays (result, observed, known scale)."""
    (value, predictions), observed, known_scale = arrays
    dimension = value.ndim - 2
    is_empty = jnp.isnan(value)
    scale = predictions.scale if known_scale is None else known_scale
    effective_count = jnp.maximum((scale / predictions.stderr) ** 2, 1)
    diameter = (
        2 * mosaic_period * (effective_count / _UNIT_BALL_VOLUME[dimension]) ** (1 / dimension)
    )
    return Estimate(
        taylor=[value],
        stderr=jnp.where(is_empty, np.nan, predictions.stderr),
        bandwidth=jnp.where(is_empty, np.nan, diameter),
        status=build_status(is_empty),
        scale=scale,
        robustness=jnp.where(jnp.isnan(observed), 0, predictions.inlier_weight),
    )
