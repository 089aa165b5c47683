"""The sharpness of a frame's point spread function (PSF), estimated from its bright peaks.

On a Gaussian peak of standard deviation s, every sample is exp(1 / (2 s^2)) times the geometric
mean of its two neighbors along an axis, and on a sum of such peaks it is no more. The logarithm of
that ratio is the sharpness. All stars have the same sharpness, while outliers have any.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._execution.arrays import Array, get_working_dtype, pad_to, stop_gradient
from ..._execution.jit import jitted
from ..._execution.tiling import BLOCK_SIDE, get_padded_space, map_tiles
from ..._execution.xla import clamp, cpu_fusion_barrier
from ..._geometry import stencil

_SHARPNESS_MARGIN = 1.08  # for stars that are not quite Gaussian
_DEFAULT_SHARPNESS = 0.75  # a full width at half maximum (FWHM) of 2 samples
_STARLESS_SHARPNESS = 0.5  # an FWHM of 2.4
_HISTOGRAM_EDGES = np.arange(0.125, 1.51, 0.125)  # up to an FWHM of 1.5, and two bins beyond
_CROWDED_TAIL_HEAVINESS = 1.4  # `GridNoise.tail_heaviness` when 1.5% of the samples are outliers
_CROWDING_GAIN = 2  # per unit of tail heaviness beyond that
_MAX_PEAKS_PER_STAR = 200  # with more, a frame counts as starless
_BACKGROUND_RADIUS = 4  # the background is sampled this far from a peak, and one sample nearer
_BACKGROUND_PROBABILITIES = (0.15, 0.3, 0.7)  # the middle quantile is the background's level
_MIN_PEAK_HEIGHT = 8  # in distances between the outer two quantiles
_MIN_NEIGHBOR_RATIO = 1e-3  # of a neighbor's height to the peak's


class PsfEstimate(NamedTuple):
    """Each field is a scalar, or has shape (frames, channels)."""

    sharpness: Array | float = _DEFAULT_SHARPNESS
    crowding: Array | float = 0.0
    """Up to 1 where outliers are so common, and stars so rare, that a faint blob is an outlier."""

    @staticmethod
    def from_width(width: Array) -> PsfEstimate:
        """Return the estimate for a PSF whose full width at half maximum is `width` samples."""
        return PsfEstimate(_SHARPNESS_MARGIN * 4 * math.log(2) / width**2)


@jitted
def broadcast_to_frames(psf: PsfEstimate, shape: tuple[int, ...]) -> PsfEstimate:
    """Return `psf` with arrays of `shape`, which is (frames, channels)."""
    return PsfEstimate(*(jnp.full(shape, field, get_working_dtype()) for field in psf))


def estimate_psf(values: Array, tail_heaviness: Array) -> PsfEstimate:
    """Estimate the sharpness as the greatest at which the peaks of `values` suddenly become rare.

    `values` has shape (frames, channels, *space), and `tail_heaviness` is that of its `GridNoise`.
    """
    dimension = values.ndim - 2
    halo = [_BACKGROUND_RADIUS] * dimension
    peaks = map_tiles(_measure_peak_sharpness, stop_gradient(values), halo)
    space = get_padded_space(peaks.shape, BLOCK_SIDE[dimension], peaks, tail_heaviness)
    return _fit_sharpness(pad_to(peaks, space), tail_heaviness)


@jitted
def _fit_sharpness(peaks: Array, tail_heaviness: Array) -> PsfEstimate:
    """Find the cutoff in each frame's histogram of `peaks`, from `_measure_peak_sharpness`.

    Without a cutoff or wide peaks, a high `tail_heaviness` marks the frame as crowded.
    """
    peaks = peaks.reshape(*peaks.shape[:2], -1)

    def count_sharper(sharpness: float) -> Array:
        return jnp.count_nonzero(peaks > sharpness, axis=-1)

    counts = jnp.stack([count_sharper(edge) for edge in _HISTOGRAM_EDGES.tolist()])
    # The peaks in the two bins on either side of each inner edge.
    count_below = counts[:-4] - counts[2:-2]
    count_above = counts[2:-2] - counts[4:]
    # At a cutoff their number falls by more than half, and by two standard deviations more.
    is_cutoff = count_below - 2 * count_above > 2 * jnp.sqrt(count_below + 4.0 * count_above)
    cutoff = jnp.where(is_cutoff, _HISTOGRAM_EDGES[2:-2, None, None], 0).max(axis=0)
    sharpness = jnp.maximum(cutoff, _DEFAULT_SHARPNESS)

    peak_count = count_sharper(0)
    star_count = peak_count - count_sharper(_STARLESS_SHARPNESS)
    is_starless = ~is_cutoff.any(axis=0) & (peak_count > _MAX_PEAKS_PER_STAR * (star_count + 1))
    crowding = jnp.clip(_CROWDING_GAIN * (tail_heaviness - _CROWDED_TAIL_HEAVINESS), 0, 1)
    crowding *= is_starless
    return PsfEstimate(sharpness + (_STARLESS_SHARPNESS - sharpness) * crowding, crowding)


def _measure_peak_sharpness(values: Array) -> Array:
    """Return the sharpness of each bright maximum along its sharpest axis, and zero elsewhere.

    `values` is a tile with a halo of `_BACKGROUND_RADIUS`.
    """
    dimension = values.ndim - 2
    tile = stencil.get_inner_shape(values, dimension, _BACKGROUND_RADIUS)
    steps = np.eye(dimension, dtype=int)
    radii = _BACKGROUND_RADIUS, _BACKGROUND_RADIUS - 1
    offsets = np.concatenate([sign * radius * steps for radius in radii for sign in (1, -1)])
    quantiles = stencil.apply_quantile_filter(values, offsets, tile, _BACKGROUND_PROBABILITIES)
    low, background, high = map(cpu_fusion_barrier, quantiles)
    height = stencil.crop(values, tile) - background
    pairs = [
        [stencil.crop(values, tile, sign * step) - background for sign in (1, -1)] for step in steps
    ]
    max_neighbor = functools.reduce(jnp.maximum, [neighbor for pair in pairs for neighbor in pair])
    ratio_products = [
        clamp(ahead / height, _MIN_NEIGHBOR_RATIO) * clamp(behind / height, _MIN_NEIGHBOR_RATIO)
        for ahead, behind in pairs
    ]
    sharpness = -lax.log(cpu_fusion_barrier(functools.reduce(jnp.minimum, ratio_products))) / 2
    is_peak = (height >= max_neighbor) & (height > _MIN_PEAK_HEIGHT * (high - low))
    return jnp.where(is_peak, sharpness, 0)
