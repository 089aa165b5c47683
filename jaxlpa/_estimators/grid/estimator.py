"""The local polynomial M-estimator on whole frames of a regular grid."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._core.linalg import append_broadcast_axes
from ..._data.estimate import Estimate
from ..._data.normalization import ResponseUnits
from ..._execution.arrays import Array, pad_to
from ..._execution.jit import jitted
from ..._execution.tiling import map_tiles
from ..._noise.block_scale import measure_noise
from ..._noise.quantization import estimate_series_quantization
from .tile_fit import GridData, GridEstimator

_STEP_SAMPLE_COUNT = 2**11
_MIN_TILE_ELEMENTS = 2**15
# The halo that Lepski's rule needs is wasted work, so its tiles are larger.
_FIXED_TILE_SAMPLES = 2**6
_LEPSKI_TILE_SAMPLES = 2**12


def fit_grid(
    fit: GridEstimator,
    values: Array,
    weights: Array | None,
    given_scale: Array | None,
    units: ResponseUnits,
) -> Estimate:
    """Apply `fit` to normalized `values` (frames, 1, *space), under their local noise scale.

    `units` has an entry for each frame.
    """
    steps = None
    if given_scale is None:
        steps = _estimate_steps(_take_central_samples(values), units)
    noise = measure_noise(values, given_scale, fit.contrast, steps)
    assert noise.stderr_factor is not None
    tile_samples = _FIXED_TILE_SAMPLES if len(fit.radii) == 1 else _LEPSKI_TILE_SAMPLES
    estimate = map_tiles(
        eqx.Partial(_fit_tile, fit),
        (values, noise.scale, noise.stderr_factor, weights),
        fit.halo,
        elements_per_sample=fit.values_per_sample,
        cache_elements=max(_MIN_TILE_ELEMENTS, fit.values_per_sample * tile_samples),
        multiple=fit.strides[0],
        use_common_tile=False,
    )
    return estimate._replace(scale=noise.scale)


def _take_central_samples(values: Array) -> Array:
    """Return `_STEP_SAMPLE_COUNT` consecutive samples of each frame, padded with NaN."""
    flat = values.reshape(len(values), -1)
    start = max(flat.shape[1] - _STEP_SAMPLE_COUNT, 0) // 2
    samples = flat[:, start : start + _STEP_SAMPLE_COUNT]
    return pad_to(samples, (_STEP_SAMPLE_COUNT,), constant_values=np.nan)


@jitted
def _estimate_steps(samples: Array, units: ResponseUnits) -> Array:
    """Return the quantization step of each row of `samples`, in which NaN is missing."""
    estimate = jax.vmap(estimate_series_quantization)
    return estimate(jnp.nan_to_num(samples), ~jnp.isnan(samples), units).step


def _fit_tile(fit: GridEstimator, tile: tuple) -> Estimate:
    """Apply `fit` to a `tile` of (values, noise scale, standard error factor, weights)."""
    values, scale, stderr_factor, weights = tile
    # The scale is NaN beyond the border, which must not reach the factor's gradient.
    sigma = jnp.nan_to_num(scale) * append_broadcast_axes(stderr_factor, scale)
    return fit(GridData(values, scale, jnp.where(jnp.isnan(scale), np.nan, sigma), weights))
