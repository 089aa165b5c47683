"""Runs the `denoise` estimator over frames of any shape, tile by tile.

A series is a plane of one row. The planes that are mixed are up to four adjacent channels of an
image, or the slices of one channel of a volume.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._core.contrasts import Cauchy
from ..._execution.arrays import (
    Array,
    ceil_div,
    crop_to,
    get_working_dtype,
    pad_rows,
    pad_to,
    round_up_to_multiple,
)
from ..._execution.codegen import get_network_dtype
from ..._execution.jit import call_jitted, get_padded_length
from ..._execution.tiling import map_tiles
from ..._geometry import stencil
from . import model, network
from .aggregation import ChannelMixing, ScaleAggregation
from .model import Conditioning, KernelPredictionNetwork, PixelFit, PixelPredictions, Planes
from .network import EvenOddFeatures
from .patch_statistics import FrameStatistics, PatchStatistics, compute_patch_statistics

AGGREGATION = ScaleAggregation(Cauchy(1.0))
SLICE_WIDTH = 1.2
"""The standard deviation of the Gaussian weights of the slices around one."""

_SLICE_TRUNCATION = 2  # of those weights, in standard deviations
_SLICE_RADIUS = int(_SLICE_TRUNCATION * SLICE_WIDTH)
_PIXEL_SLICE_HALO = 3 * _SLICE_RADIUS  # `fit_pixels` mixes twice in the network, once in the fit
_CORRELATION_RAMP = (0.3, 0.6)  # of slices: from where they are mixed, to where they are fully
_MIN_ROUGHNESS = 1e-3  # bounds a plane's precision in the mean of the planes
_MAX_MIXED_CHANNELS = 4
_MIN_CONFIDENCE = 0.01  # a fit with less is NaN
_TILE_SAMPLES = 2**14  # of each channel; fitting the cache gains more than the halos cost
_VOLUME_TILE_FACTOR = 32  # a volume's tile has this many times more samples
_ELEMENTS_PER_SAMPLE = 8


class DenoiseResult(NamedTuple):
    """Arrays of the shape of the data. `value` is NaN where no window holds an inlier."""

    value: Array
    predictions: PixelPredictions


def get_halo(dimension: int) -> list[int]:
    """Return how far from a sample the result of `denoise_planes` looks along each axis."""
    halo = np.add(_get_pixel_halo(dimension, True), _get_pyramid_halo(dimension))
    return halo[-dimension:].tolist()


def _get_pixel_halo(dimension: int, mixes_channels: bool) -> list[int]:
    """Return the halo of `_PixelStage` along any slice axis, the height and the width."""
    slice_halo = [_PIXEL_SLICE_HALO] if dimension == 3 else []
    return slice_halo + [model.get_pixel_halo(mixes_channels)] * 2


def _get_pyramid_halo(dimension: int) -> list[int]:
    """Return the halo of `_PyramidStage` along any slice axis, the height and the width."""
    slice_halo = [_SLICE_RADIUS] if dimension == 3 else []
    return slice_halo + [model.PYRAMID_HALO] * 2


def group_channels(array: Array, dimension: int) -> Array:
    """Split `array` (frames, channels, ...) into one frame for each group of mixed channels.

    The last group is padded with NaN. If `dimension` is 3, each channel is a group.
    """
    channel_count = array.shape[1]
    group_count = channel_count if dimension == 3 else ceil_div(channel_count, _MAX_MIXED_CHANNELS)
    group_size = ceil_div(channel_count, group_count)
    padded_shape = round_up_to_multiple(channel_count, group_size), *array.shape[2:]
    array = pad_to(array, padded_shape, constant_values=np.nan)
    return array.reshape(-1, group_size, *array.shape[2:])


def compute_group_statistics(patches: Array) -> PatchStatistics:
    """Return the statistics of `patches` (frames, channels, patches, *patch), by channel group."""
    patches = group_channels(patches, patches.ndim - 3)
    padded_count = get_padded_length(len(patches), patches, minimum=1)
    statistics = call_jitted(compute_patch_statistics, pad_rows(patches, padded_count))
    return jax.tree.map(lambda array: array[: len(patches)], statistics)


def denoise_planes(
    planes: Planes, statistics: PatchStatistics, conditioning: Conditioning
) -> DenoiseResult:
    """Denoise `planes` of shape (frames, channels, *space), whose channels are grouped."""
    weights = network.load_weights(get_working_dtype())
    shape = planes.values.shape
    frame_count, channel_count = shape[:2]
    dimension = len(shape) - 2
    space = (1, *shape[2:]) if dimension == 1 else shape[2:]
    padded_plane = tuple(round_up_to_multiple(side, model.PIXEL_CELL_SIDE) for side in space[-2:])
    planes = jax.tree.map(
        lambda array: pad_to(
            array.reshape(*shape[:2], *space), padded_plane, constant_values=np.nan
        ),
        planes,
    )
    padded_count = get_padded_length(frame_count, statistics, conditioning, minimum=1)
    context = call_jitted(encode_noise, weights, pad_rows(statistics, padded_count), conditioning)
    frame_statistics, context = jax.tree.map(
        lambda array: array[:frame_count].reshape(frame_count, -1), (statistics.frame, context)
    )

    is_volume = dimension == 3
    mixes_channels = is_volume or channel_count > 1
    tile_samples = _TILE_SAMPLES * (_VOLUME_TILE_FACTOR if is_volume else 1)

    def run_stage(stage: _Stage, arrays: Any, halo: list[int], cell_side: int) -> Any:
        return map_tiles(
            stage,
            arrays,
            halo,
            elements_per_sample=_ELEMENTS_PER_SAMPLE,
            cache_elements=_ELEMENTS_PER_SAMPLE * tile_samples,
            multiple=(1, cell_side, cell_side)[-len(space) :],
            max_whole_length=0,
        )

    finest, predictions = run_stage(
        _PixelStage(weights, AGGREGATION, mixes_channels, get_network_dtype()),
        (planes, frame_statistics, context),
        _get_pixel_halo(dimension, mixes_channels),
        model.PIXEL_CELL_SIDE,
    )
    value = run_stage(
        _PyramidStage(weights, AGGREGATION, mixes_channels),
        (finest, frame_statistics),
        _get_pyramid_halo(dimension),
        model.PYRAMID_CELL_SIDE,
    )
    result = crop_to(DenoiseResult(value, predictions), space)
    return jax.tree.map(lambda array: array.reshape(shape), result)


def encode_noise(
    weights: Array, statistics: PatchStatistics, conditioning: Conditioning
) -> EvenOddFeatures:
    """Return the context (frames, channels, features) of the noise encoder with flat `weights`.

    Each field of `conditioning` is a scalar, or has shape (frames, channels).
    """
    shape = statistics.frame.low.shape
    conditions = jnp.stack([jnp.broadcast_to(field, shape) for field in conditioning], axis=-1)
    encoder = network.unflatten(KernelPredictionNetwork, weights).noise_encoder
    return encoder(statistics.features, statistics.weights, model.CONDITION_GAIN * conditions)


def compute_slice_weights(depth: int, width: float = SLICE_WIDTH) -> np.ndarray:
    """Return the unnormalized weights (depth, depth) of a truncated Gaussian of sigma `width`."""
    distances = np.abs(np.subtract.outer(np.arange(depth), np.arange(depth))) / width
    return np.exp(-(distances**2) / 2) * (distances <= _SLICE_TRUNCATION)


def build_channel_mixing(
    weights: Array, is_valid: Array, roughness: Array, is_volume: Array
) -> ChannelMixing:
    """Normalize the rows of `weights` (frames, planes, planes), and isolate the invalid planes.

    The other arguments have shape (frames, planes). Planes are mixed in units of their `roughness`.
    """
    matrix = weights * (is_valid[:, None] & is_valid[..., None])
    matrix += jnp.eye(is_valid.shape[1], dtype=matrix.dtype)[None] * ~is_valid[..., None]
    precision = 1 / jnp.maximum(roughness, _MIN_ROUGHNESS)
    matrix = matrix / matrix.sum(axis=-1, keepdims=True)
    return ChannelMixing(matrix, precision[..., None, None], is_volume[..., None, None])


def _flatten_planes(array: Array) -> Array:
    """Reshape `array` (frames, ..., height, width) to (frames, planes, height, width)."""
    return array.reshape(len(array), -1, *array.shape[-2:])


def _repeat_for_planes(array: Array, tile_shape: tuple[int, ...]) -> Array:
    """Expand `array` (frames, channels * features) to (frames, planes, features) of a tile."""
    array = jnp.nan_to_num(array).reshape(*tile_shape[:2], -1)
    return jnp.repeat(array, math.prod(tile_shape[2:-2]), axis=1)


def _repeat_statistics(statistics: FrameStatistics, tile_shape: tuple[int, ...]) -> FrameStatistics:
    """Expand `statistics` from shape (frames, channels) to (frames, planes) of a tile."""
    return FrameStatistics(*(_repeat_for_planes(field, tile_shape)[..., 0] for field in statistics))


def _restore_tile_layout(
    array: Array, tile_shape: tuple[int, ...], has_halo: tuple[bool, ...], slice_halo: int
) -> Array:
    """Reshape planes, or their feature maps, to (frames, any, *space), without any `slice_halo`."""
    array = array.reshape(len(array), -1, *tile_shape[2:-2], *array.shape[-2:])
    return array[:, :, slice_halo:-slice_halo] if len(has_halo) == 3 and has_halo[0] else array


class _Stage(eqx.Module):
    """A step of the estimator that `map_tiles` calls with a tile and its `has_halo` flags."""

    weights: Array
    aggregation: ScaleAggregation
    mixes_channels: bool

    def __call__(self, arrays: Any, has_halo: tuple[bool, ...]) -> Any:
        raise NotImplementedError

    def _build_mixing(
        self, is_inside: Array, statistics: FrameStatistics, is_volume: bool
    ) -> ChannelMixing | None:
        """Return the mixing of the planes that have a pixel for which `is_inside` is true."""
        if not self.mixes_channels:
            return None
        plane_count = is_inside.shape[1]
        dtype = self.weights.dtype
        if is_volume:  # uncorrelated slices are not mixed
            ramp = np.array(_CORRELATION_RAMP, dtype)
            gain = jnp.interp(statistics.slice_correlation, ramp, np.array([0, 1], dtype))
            gains = jnp.maximum(gain[..., None], np.eye(plane_count, dtype=dtype)[None])
            weights = compute_slice_weights(plane_count)[None].astype(dtype) * gains
        else:
            weights = np.ones((1, plane_count, plane_count), dtype)
        # A constant channel has no information for the others.
        is_valid = is_inside.any(axis=(2, 3)) & (statistics.roughness > 0)
        volume_flags = jnp.full(is_valid.shape, is_volume, dtype)
        return build_channel_mixing(weights, is_valid, statistics.roughness, volume_flags)


class _PixelStage(_Stage):
    """Applies `model.fit_pixels` to a tile."""

    network_dtype: np.dtype

    def __call__(
        self, arrays: tuple[Planes, FrameStatistics, EvenOddFeatures], has_halo: tuple[bool, ...]
    ) -> tuple[PixelFit, PixelPredictions]:
        planes, statistics, context = arrays
        tile_shape = planes.values.shape
        planes = Planes(*map(_flatten_planes, planes))
        statistics = _repeat_statistics(statistics, tile_shape)
        context = EvenOddFeatures(*(_repeat_for_planes(array, tile_shape) for array in context))
        mixing = self._build_mixing(~jnp.isnan(planes.input_scale), statistics, len(has_halo) == 3)
        results = model.fit_pixels(
            network.unflatten(KernelPredictionNetwork, self.weights),
            planes,
            statistics,
            context,
            mixing,
            self.aggregation,
            has_halo[-2:],
            self.network_dtype,
        )
        return jax.tree.map(
            lambda array: _restore_tile_layout(array, tile_shape, has_halo, _PIXEL_SLICE_HALO),
            results,
        )


class _PyramidStage(_Stage):
    """Applies `model.fit_pyramid` to a tile, and returns the value."""

    def __call__(
        self, arrays: tuple[PixelFit, FrameStatistics], has_halo: tuple[bool, ...]
    ) -> Array:
        finest, statistics = arrays
        tile_shape = finest.fit.value.shape
        inner_shape = stencil.get_inner_shape(finest.fit.value, has_halo[-2:], model.PYRAMID_HALO)
        finest = jax.tree.map(jnp.nan_to_num, finest)
        statistics = _repeat_statistics(statistics, tile_shape)
        plane_count = statistics.low.shape[1]
        feature_maps = tuple(
            array.reshape(len(array), -1, plane_count, *array.shape[-2:])
            for array in finest.feature_maps
        )
        finest = jax.tree.map(_flatten_planes, finest)._replace(feature_maps=feature_maps)
        mixing = self._build_mixing(finest.input_scale > 0, statistics, len(has_halo) == 3)
        denoiser = network.unflatten(KernelPredictionNetwork, self.weights)
        fit = model.fit_pyramid(denoiser, finest, mixing, self.aggregation).crop_or_pad(inner_shape)
        value = jnp.where(fit.confidence > _MIN_CONFIDENCE, fit.value, jnp.nan)
        return _restore_tile_layout(value, tile_shape, has_halo, _SLICE_RADIUS)
