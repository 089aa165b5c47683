"""The `denoise` estimator on one tile: the kernel prediction network, and the fits that it weights.

`fit_pixels` runs the network and fits the finest windows. `fit_pyramid` fits the inliers again at a
half, a quarter and an eighth of the resolution, and merges the four fits. The network sees only
differences in units of the noise scale, so the result is equivariant to scaling and offsets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._execution.arrays import Array, round_up_to_multiple
from ..._execution.convolution import get_precision
from ..._execution.xla import clamp, cpu_fusion_barrier
from ..._geometry import stencil
from . import network
from .aggregation import (
    COARSE_DISK,
    FINE_DISK,
    MERGE_LOGIT_COUNT,
    ChannelMixing,
    ScaleAggregation,
    WeightedImage,
    apply_influence,
    apply_predicted_kernel,
    decode_scale,
    decode_window_scale,
)
from .network import FEATURE_MAP_WIDTHS, EvenOddFeatures, Initializer
from .patch_statistics import (
    MAX_DIFFERENCE,
    PATCH_FEATURE_COUNTS,
    FrameStatistics,
    compress_difference,
    encode_range_position,
)

PIXEL_CELL_SIDE = 4
"""The side of the network's coarsest cell, in pixels."""
PYRAMID_CELL_SIDE = 8
"""The side of the pyramid's coarsest cell, in pixels."""
PYRAMID_HALO = 32
"""How far from a pixel the result of `fit_pyramid` looks."""
CONDITION_GAIN = 2
"""The factor of every condition that the network is given."""

_PIXEL_FEATURE_COUNTS = (6, 4)  # even and odd
_PIXEL_FEATURE_HALO = 2
_MIXING_CONDITION_COUNT = 2
_FINE_RADIUS = int(FINE_DISK.max())
_SCALE_RATIO_RANGE = (0.05, 20)  # of another measure of the noise to the input scale
_HEAD_GAIN = 0.2  # before training
# The inlier log odds are linear in a pixel's compressed residual. The weights were trained with
# these values.
_INTERCEPT_BIAS = 4
_INTERCEPT_GAIN = 2
_RESIDUAL_COEFFICIENT_BIAS = -0.5
_MISSING_LOG_ODDS = -30
_LOG_STDERR_BIAS = -1
_INLIER_WEIGHT_AMPLITUDE = 0.51  # above 1/2, so that the weight is exactly 0 or 1 at finite odds


class Conditioning(NamedTuple):
    """The caller's options as inputs of the network, which was trained under each."""

    is_scale_known: Array
    has_counts: Array
    log_leniency: Array
    has_single_spikes: Array
    """Only single pixels are outliers; strokes and dots are signal."""
    is_series: Array


class PredictionHead(eqx.Module):
    """An affine map from the features of each pixel to its logits."""

    weights: Array
    bias: Array

    def __init__(self, initialize: Initializer, feature_count: int, logit_count: int) -> None:
        self.weights = initialize((feature_count, logit_count), _HEAD_GAIN)
        self.bias = initialize((logit_count,), 0.0)

    def __call__(self, features: Array, axis: int) -> Array:
        """Map `features`, which run along `axis`, to logits along a new first axis."""
        features = jnp.moveaxis(features, axis, -1)
        weights = self.weights.astype(features.dtype)
        rows = lax.collapse(features, 0, -1)
        logits = jnp.matmul(
            weights.T,
            rows.T,
            precision=get_precision(features),
            preferred_element_type=self.bias.dtype,
        )
        return (logits + self.bias[:, None]).reshape(-1, *features.shape[:-1])


class KernelPredictionNetwork(eqx.Module):
    """All the learned weights. The order of their creation defines the layout of weights.npy."""

    noise_encoder: network.NoiseEncoder
    unet: network.UNet
    pixel_head: PredictionHead
    """The two terms of the inlier log odds, the log noise scale and the log standard error."""
    kernel_heads: list[PredictionHead]
    """For each resolution, the kernel and the residual scale of the fit to one plane."""
    mean_kernel_heads: list[PredictionHead]
    """The same for the mean of the planes, then the logits that merge that fit into each plane."""
    merge_heads: list[PredictionHead]
    """For each lower resolution, the logits that merge its fit into the next finer one."""

    def __init__(self, initialize: Initializer) -> None:
        widths = [*FEATURE_MAP_WIDTHS, FEATURE_MAP_WIDTHS[-1]]
        kernel_logit_counts = [len(disk) + 1 for disk in (FINE_DISK, *[COARSE_DISK] * 3)]
        levels = list(zip(widths, kernel_logit_counts, strict=True))
        self.noise_encoder = network.NoiseEncoder(
            initialize, PATCH_FEATURE_COUNTS, len(Conditioning._fields)
        )
        self.unet = network.UNet(initialize, _PIXEL_FEATURE_COUNTS, _MIXING_CONDITION_COUNT)
        self.pixel_head = PredictionHead(initialize, widths[0], 4)
        self.kernel_heads = [PredictionHead(initialize, width, count) for width, count in levels]
        self.mean_kernel_heads = [
            PredictionHead(initialize, width, count + MERGE_LOGIT_COUNT) for width, count in levels
        ]
        self.merge_heads = [
            PredictionHead(initialize, width, MERGE_LOGIT_COUNT) for width in widths[1:]
        ]


class Planes(NamedTuple):
    """Arrays (frames, planes, height, width), whose sides are multiples of `PIXEL_CELL_SIDE`."""

    values: Array
    """NaN where missing."""
    input_scale: Array
    """The noise scale that the network is given. It is NaN beyond the border, and only there."""
    estimated_scale: Array
    """What that would be without the caller's `scale` and `strength`."""


class PixelFit(NamedTuple):
    """The input of `fit_pyramid`. All fields but `fit` have half the resolution or less."""

    fit: WeightedImage
    observed: WeightedImage
    """The data, with the outliers replaced by the fit."""
    input_scale: Array
    """Zero beyond the border."""
    feature_maps: tuple[Array, Array]
    """(frames, features, planes, height, width), at half and at quarter resolution."""


class PixelPredictions(NamedTuple):
    """The network's predictions for each pixel."""

    inlier_log_odds: Array
    scale: Array
    """Of the noise."""
    stderr: Array
    """Of the denoised value."""

    @property
    def inlier_weight(self) -> Array:
        """The pixel's weight in every window. An exact zero excludes an outlier of any size."""
        weight = 0.5 + _INLIER_WEIGHT_AMPLITUDE * jnp.tanh(self.inlier_log_odds / 2)
        return jnp.where(weight > 0, jnp.minimum(weight, 1), 0)


def get_pixel_halo(mixes_channels: bool) -> int:
    """Return how far from a pixel `fit_pixels` looks, rounded up to whole cells."""
    window_radii = (2 if mixes_channels else 1) * _FINE_RADIUS
    radius = _PIXEL_FEATURE_HALO + network.RECEPTIVE_RADIUS + window_radii
    return round_up_to_multiple(radius, PIXEL_CELL_SIDE)


def fit_pixels(
    denoiser: KernelPredictionNetwork,
    planes: Planes,
    statistics: FrameStatistics,
    context: EvenOddFeatures,
    mixing: ChannelMixing | None,
    aggregation: ScaleAggregation,
    has_halo: Sequence[bool],
    network_dtype: np.dtype,
) -> tuple[PixelFit, PixelPredictions]:
    """Run `denoiser` on `planes`, and fit the windows at full resolution.

    `statistics` and the noise encoder's `context` describe each plane. The axes for which
    `has_halo` is true have a halo of `get_pixel_halo`, which the results omit. The network computes
    in `network_dtype`, and the fits in the dtype of the data.
    """
    tile = stencil.get_inner_shape(planes.values, has_halo, get_pixel_halo(mixing is not None))
    pixels, is_inside = _compute_pixel_features(planes, statistics, has_halo)
    features, half_features, quarter_features = denoiser.unet(
        EvenOddFeatures(*(array.astype(network_dtype) for array in pixels)),
        is_inside,
        context,
        _compute_mixing_conditions(mixing, planes.input_scale),
        None if mixing is None else mixing.matrix,
        has_halo,
    )
    features = cpu_fusion_barrier(features)
    values, input_scale, residual_size = (
        stencil.crop(array, features.shape[2:4])
        for array in (planes.values, planes.input_scale, pixels.even[..., 0])
    )
    is_inside = ~jnp.isnan(input_scale)
    input_scale = jnp.nan_to_num(input_scale, nan=1)
    predictions = _decode_predictions(
        denoiser.pixel_head(features, -1), ~jnp.isnan(values), residual_size, input_scale
    )
    observed = WeightedImage(jnp.nan_to_num(values), cpu_fusion_barrier(predictions.inlier_weight))

    # The windows on the mean of the planes need each plane's fit in a margin around the tile.
    margin = 0 if mixing is None else _FINE_RADIUS
    region = [side + 2 * margin * flag for side, flag in zip(tile, has_halo, strict=True)]
    logits = denoiser.kernel_heads[0](_crop_features(features, region), -1)
    fit, observed = _fit_finest_windows(observed, logits, input_scale, is_inside, aggregation)
    fit = fit.crop_or_pad(tile)
    input_scale = stencil.crop(input_scale, tile)
    if mixing is not None:
        logits = denoiser.mean_kernel_heads[0](_crop_features(features, tile), -1)
        fit = _fuse_channels(fit, observed, logits, input_scale, FINE_DISK, mixing, aggregation)

    def crop_feature_map(feature_map: Array, stride: int) -> Array:
        feature_map = _crop_features(feature_map, [side // stride for side in tile])
        return jnp.moveaxis(feature_map, -1, 1).astype(input_scale.dtype)

    scales = WeightedImage(input_scale, stencil.crop(is_inside, tile).astype(input_scale.dtype))
    pixel_fit = PixelFit(
        fit=fit,
        observed=observed.crop_or_pad(tile).downsample(),
        input_scale=scales.downsample().value,
        feature_maps=(crop_feature_map(half_features, 2), crop_feature_map(quarter_features, 4)),
    )
    return pixel_fit, PixelPredictions(*(stencil.crop(array, tile) for array in predictions))


def _crop_features(features: Array, region: Sequence[int]) -> Array:
    """Crop `features` (..., height, width, features) around its center to `region`."""
    return stencil.crop(features, (*region, features.shape[-1]))


def _compute_pixel_features(
    planes: Planes, statistics: FrameStatistics, has_halo: Sequence[bool]
) -> tuple[EvenOddFeatures, Array]:
    """Return the network's input features for `planes`, and which pixels are inside the image.

    The odd features are the residual from the 3 x 3 median and that median's gradient, compressed,
    and the position in the frame's range. The first even feature is the size of that residual.
    """
    padded = stencil.pad_axes_without_halo(planes.values, has_halo, _PIXEL_FEATURE_HALO, np.nan)
    shape = stencil.get_inner_shape(padded, 2, _PIXEL_FEATURE_HALO)
    medians = stencil.apply_median_filter(
        padded, stencil.list_box_offsets([1, 1]), stencil.get_inner_shape(padded, 2, 1)
    )
    medians = cpu_fusion_barrier(medians)
    median = stencil.crop(medians, shape)
    values, input_scale, estimated_scale = (stencil.crop(array, shape) for array in planes)
    is_inside = ~jnp.isnan(input_scale)
    is_present = ~jnp.isnan(values)
    precision = 1 / jnp.where(is_inside, input_scale, 1)

    def encode_difference(other: Array) -> Array:
        difference = jnp.nan_to_num(other - median) * precision
        return compress_difference(clamp(difference, -MAX_DIFFERENCE, MAX_DIFFERENCE))

    def stack_features(features: Sequence[Array | int]) -> Array:
        masked = [jnp.where(is_inside, feature, 0).astype(precision.dtype) for feature in features]
        return cpu_fusion_barrier(jnp.stack(masked, -1))

    residual = encode_difference(values)
    gradient = [encode_difference(stencil.crop(medians, shape, step)) for step in ((0, 1), (1, 0))]
    roughness, low, high = (
        array[..., None, None] for array in (statistics.roughness, statistics.low, statistics.high)
    )
    position = encode_range_position(jnp.nan_to_num(values), low, high, precision)
    log_scale_ratios = (
        jnp.log(clamp(scale * precision, *_SCALE_RATIO_RANGE))
        for scale in (roughness, jnp.where(is_inside, estimated_scale, 1))
    )
    even = [jnp.abs(residual), ~is_present, position.even * is_present, *log_scale_ratios, 1]
    odd = [residual, *gradient, position.odd * is_present]
    return EvenOddFeatures(stack_features(even), stack_features(odd)), is_inside


def _compute_mixing_conditions(mixing: ChannelMixing | None, input_scale: Array) -> Array:
    """Return (frames, planes, 2): the fraction of the noise variance that `mixing` removes.

    The second entry repeats it for a volume, and is otherwise 0. `input_scale` gives the shape.
    """
    if mixing is None:
        return jnp.zeros((*input_scale.shape[:2], _MIXING_CONDITION_COUNT), input_scale.dtype)
    reduction = 1 - jnp.sum(mixing.matrix**2, axis=-1, keepdims=True)
    conditions = jnp.concatenate([reduction, reduction * mixing.is_volume[..., 0]], axis=-1)
    return CONDITION_GAIN * conditions


def _decode_predictions(
    logits: Array, is_present: Array, residual_size: Array, input_scale: Array
) -> PixelPredictions:
    """Convert the pixel head's `logits`. The inlier log odds are linear in `residual_size`."""
    intercept, coefficient, log_scale, log_stderr = logits
    intercept = _INTERCEPT_BIAS + _INTERCEPT_GAIN * intercept
    log_odds = intercept + (coefficient + _RESIDUAL_COEFFICIENT_BIAS) * residual_size
    return PixelPredictions(
        inlier_log_odds=jnp.where(is_present, log_odds, _MISSING_LOG_ODDS),
        scale=decode_scale(log_scale, input_scale),
        stderr=decode_scale(log_stderr + _LOG_STDERR_BIAS, input_scale),
    )


def _fit_finest_windows(
    observed: WeightedImage,
    logits: Array,
    input_scale: Array,
    is_inside: Array,
    aggregation: ScaleAggregation,
) -> tuple[WeightedImage, WeightedImage]:
    """Return the fit to `observed` over the region of `logits`, and the pseudo-observations.

    A pseudo-observation is the fit plus the pixel's inlier weight times its residual's influence.
    """
    region = logits.shape[-2:]
    contrast = aggregation.contrast
    fit = apply_predicted_kernel(observed, logits, input_scale, FINE_DISK, contrast)
    fit = fit.mask(stencil.crop(is_inside, region))
    observed = observed.crop_or_pad(region)
    scale = decode_window_scale(logits[-1], stencil.crop(input_scale, region))
    residual = observed.confidence * apply_influence(observed.value - fit.value, scale, contrast)
    return fit, WeightedImage(cpu_fusion_barrier(fit.value + residual), fit.confidence)


def _fuse_channels(
    fit: WeightedImage,
    observed: WeightedImage,
    logits: Array,
    input_scale: Array,
    disk: np.ndarray,
    mixing: ChannelMixing,
    aggregation: ScaleAggregation,
) -> WeightedImage:
    """Fit the mean of the `observed` planes over `disk`, and merge that into each plane's `fit`."""
    mean_fit = apply_predicted_kernel(
        mixing.average(observed), logits, input_scale, disk, aggregation.contrast
    )
    return aggregation.merge_planes(fit, mean_fit, mixing, logits[-MERGE_LOGIT_COUNT:], input_scale)


def fit_pyramid(
    denoiser: KernelPredictionNetwork,
    finest: PixelFit,
    mixing: ChannelMixing | None,
    aggregation: ScaleAggregation,
) -> WeightedImage:
    """Fit `finest.observed` at three lower resolutions, and merge all four fits, coarse to fine.

    The sides are multiples of `PYRAMID_CELL_SIDE`. The result looks up to `PYRAMID_HALO` away.
    """
    observed = finest.observed
    scales = WeightedImage(
        finest.input_scale, (finest.input_scale > 0).astype(finest.input_scale.dtype)
    )
    fits = [finest.fit]
    merge_inputs = []
    for level in (1, 2, 3):
        if level <= len(finest.feature_maps):
            features = finest.feature_maps[level - 1]
        else:
            coarsest_map = WeightedImage(finest.feature_maps[-1], scales.confidence[:, None])
            features = coarsest_map.downsample().value
        if level > 1:
            observed = observed.downsample()
            scales = scales.downsample()
        is_inside = scales.confidence > 0
        scales = scales._replace(confidence=is_inside * 1.0)
        scale = jnp.where(is_inside, scales.value, 1) / level
        logits = denoiser.kernel_heads[level](features, 1)
        fit = apply_predicted_kernel(observed, logits, scale, COARSE_DISK, aggregation.contrast)
        if mixing is not None:
            logits = denoiser.mean_kernel_heads[level](features, 1)
            fit = _fuse_channels(fit, observed, logits, scale, COARSE_DISK, mixing, aggregation)
        fits.append(fit.mask(is_inside))
        merge_inputs.append((denoiser.merge_heads[level - 1](features, 1), scale, is_inside))
    result = fits.pop()
    while fits:
        logits, scale, is_inside = merge_inputs.pop()
        result = aggregation.merge_resolutions(fits.pop(), result.mask(is_inside), logits, scale)
    return result
