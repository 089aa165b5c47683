"""Replacements for outliers, interpolated along the structure that each lies on."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._execution.arrays import Array
from ..._execution.guards import LARGE
from ..._execution.xla import cpu_fusion_barrier
from ..._geometry import stencil
from .detection import Detections, list_directions

MIN_SEARCH_RADIUS = 9
"""How far the valid samples on either side of an outlier are searched for."""
_HALF_WEIGHT_ROUGHNESS = 36.0  # in squared scales; noise alone gives a roughness of 6
_MAX_ROUGHNESS = 1e4
_MEDIAN_WEIGHT = 1e-20  # it decides only where no line has two ends


class _LineEnd(NamedTuple):
    """The nearest valid sample in one direction. Values are in scales from the local median."""

    value: Array
    next_value: Array
    distance: Array
    exists: Array


class MarkedSamples(NamedTuple):
    """The input of inpainting, in as few arrays as possible, since each is copied tile by tile."""

    values: Array
    """With the median of its ring in place of each outlier."""
    signed_scale: Array
    """The noise scale, negated at the outliers."""


def mark_outliers(values: Array, scale: Array, detections: Detections) -> MarkedSamples:
    """Combine `detections` with the central `values` and `scale` of their tile."""
    values, scale = (stencil.crop(a, detections.median.shape[2:]) for a in (values, scale))
    is_outlier = detections.is_outlier > 0
    return MarkedSamples(
        jnp.where(is_outlier, detections.median, values), jnp.where(is_outlier, -scale, scale)
    )


def inpaint_tile(radius: int, samples: MarkedSamples) -> tuple[Array, Array]:
    """Return outlier flags and a replacement for each sample of a tile with a halo of `radius`.

    The replacement is a weighted mean of linear interpolations along each direction, between the
    nearest valid samples. Short, level lines weigh more. Across a ridge the two ends are
    alike too, so a line is level only if the samples just beyond them agree.
    """
    values, signed_scale = samples
    is_outlier = signed_scale < 0
    shape = stencil.get_inner_shape(values, values.ndim - 2, radius)
    valid = cpu_fusion_barrier(jnp.where(is_outlier, np.nan, values))
    median = jnp.nan_to_num(stencil.crop(values, shape))
    scale = jnp.nan_to_num(jnp.abs(stencil.crop(signed_scale, shape)), nan=1)
    total = 0
    total_weight = _MEDIAN_WEIGHT
    for step in list_directions(len(shape)):
        ahead, behind = (
            _find_line_end(valid, median, scale, sign * step, radius) for sign in (1, -1)
        )
        roughness = (ahead.value - behind.value) ** 2
        roughness += (ahead.value - ahead.next_value) ** 2 + (behind.value - behind.next_value) ** 2
        flatness = 1 / (1 + jnp.minimum(roughness, _MAX_ROUGHNESS) / _HALF_WEIGHT_ROUGHNESS)
        length_product = np.sum(step**2).item() * ahead.distance * behind.distance
        weight = (ahead.exists & behind.exists) * flatness**4 / length_product
        interpolated = ahead.value * behind.distance + behind.value * ahead.distance
        total += weight * interpolated / (ahead.distance + behind.distance)
        total_weight += weight
    return stencil.crop(is_outlier, shape), median + scale * total / total_weight


def _find_line_end(
    valid: Array, median: Array, scale: Array, step: np.ndarray, radius: int
) -> _LineEnd:
    """Search `valid` from each sample by multiples of `step`, up to `radius` of them."""
    shape = median.shape[2:]
    farther = stencil.crop(valid, shape, radius * step)
    value = farther
    next_value = farther
    distance = jnp.full_like(median, radius)
    for multiple in range(radius - 1, 0, -1):
        sample = stencil.crop(valid, shape, multiple * step)
        is_invalid = jnp.isnan(sample)
        value = jnp.where(is_invalid, value, sample)
        next_value = jnp.where(is_invalid, next_value, farther)
        distance = jnp.where(is_invalid, distance, multiple)
        farther = sample
    exists = ~jnp.isnan(value)

    def standardize(sample: Array) -> Array:
        difference = jnp.where(exists, sample, median) - median
        return jnp.clip(difference, -LARGE * scale, LARGE * scale) / scale

    next_value = jnp.where(jnp.isnan(next_value), value, next_value)
    return _LineEnd(standardize(value), standardize(next_value), distance, exists)
