"""The steps of the `denoise` estimator: a robust fit in each window, and the merging of two fits.

Arrays have shape (frames, planes, height, width), and are zero where they are unknown. The network
controls each step through logits, which run along a new first axis.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.contrasts import Contrast
from ..._core.criterion import Window
from ..._core.lepski import compute_selection_weights
from ..._core.linalg import masked_reciprocal, sum_taps
from ..._core.solver import take_irls_step
from ..._execution.arrays import Array
from ..._execution.guards import SMALL, SQRT_HUGE
from ..._execution.xla import clamp, cpu_fusion_barrier
from ..._geometry import stencil
from .network import mix_planes

FINE_DISK = stencil.list_disk_offsets(3.2, 2)
"""The 37 offsets of a window at full resolution."""
COARSE_DISK = stencil.list_disk_offsets(2.3, 2)
"""The 21 offsets of a window at each lower resolution."""
MERGE_LOGIT_COUNT = 3
"""The logits of a `ScaleAggregation` step: its gain, its residual scale and its threshold."""

# The weights were trained with these values. A bias is a logit's value in the untrained network.
_LOG_SCALE_RANGE = (-4, 7)  # of a predicted scale, relative to the input scale
_KERNEL_SQUARED_RADIUS = 3  # a tap's bias is 1 - its squared distance / this
_WINDOW_SCALE_BIAS = 1.5
_GAIN_BIAS = -1
_CORRECTION_SCALE_BIAS = 1
_THRESHOLD_BIAS = -1
_MAX_PLANE_GAIN = 2  # of the correction from the mean of the planes

_KERNEL_CUTOFF = 1e-4  # a smaller weight is exactly zero, which excludes a value of any size
_FULL_CONFIDENCE_WEIGHT = 0.02  # a fit with less weight in its window defers to a wider one
# The ridge of the IRLS step. It acts only where the contrast rejects every residual.
_RELATIVE_RIDGE = 1e-12
_ABSOLUTE_RIDGE = 1e-15
_UPSAMPLED_CONFIDENCE_GAIN = 4  # an interpolation weight of 1/4 on known cells is enough
_LEPSKI_SOFTNESS = 0.3
_MAX_LEPSKI_DISTANCE = 100  # in thresholds


class WeightedImage(NamedTuple):
    """An observed or fitted image, with a weight for each pixel."""

    value: Array
    confidence: Array
    """From 0, where the value is unknown, to 1."""

    def crop_or_pad(self, shape: tuple[int, ...]) -> WeightedImage:
        """Return the central region of `shape`, with zero confidence beyond the border."""
        return WeightedImage(*(stencil.crop_or_pad(array, shape) for array in self))

    def downsample(self) -> WeightedImage:
        """Return the confidence-weighted mean of each 2 x 2 cell."""
        total = bin_cells(self.value * self.confidence)
        confidence = bin_cells(self.confidence)
        return WeightedImage(_divide_by_confidence(total, confidence), confidence)

    def mask(self, is_inside: Array) -> WeightedImage:
        """Return the image with zero confidence where `is_inside` is false."""
        return self._replace(confidence=self.confidence * is_inside)


class ChannelMixing(NamedTuple):
    """Weighted means over the related planes of a frame: its colors, or nearby slices."""

    matrix: Array
    """(frames, planes, planes): each row holds the weights of a mean."""
    precision: Array
    """(frames, planes, 1, 1): the factor that makes the values of the planes comparable."""
    is_volume: Array
    """(frames, planes, 1, 1): 1 for slices, whose mean may replace each; 0 for colors."""

    def average(self, image: WeightedImage) -> WeightedImage:
        """Return each plane's mean of `image` in that plane's units; unknown if any term is."""
        value = mix_planes(self.matrix, image.value * self.precision) / self.precision
        deficit = mix_planes((self.matrix > 0).astype(value.dtype), 1 - image.confidence)
        return WeightedImage(value, clamp(1 - deficit, low=0))


def _divide_by_confidence(total: Array, confidence: Array) -> Array:
    """Return ``total / confidence``, or 0 where `confidence` is negligible."""
    return total * masked_reciprocal(confidence, confidence > SMALL)


def bin_cells(array: Array) -> Array:
    """Return the mean of each 2 x 2 cell of the last two axes of `array`."""
    row_pairs = array.reshape(*array.shape[:-2], array.shape[-2] // 2, 2, array.shape[-1])
    row_sums = row_pairs[..., 0, :] + row_pairs[..., 1, :]
    column_pairs = row_sums.reshape(*row_sums.shape[:-1], -1, 2)
    return cpu_fusion_barrier((column_pairs[..., 0] + column_pairs[..., 1]) / 4)


def _upsample(array: Array) -> Array:
    """Interpolate the last two axes linearly to twice the resolution, less a cell at each end."""
    for axis in (array.ndim - 1, array.ndim - 2):
        before, center, after = stencil.slice_neighbors(cpu_fusion_barrier(array), axis)
        halves = [0.75 * center + 0.25 * neighbor for neighbor in (before, after)]
        array = lax.collapse(jnp.stack(halves, axis + 1), axis, axis + 2)
    return cpu_fusion_barrier(array)


def decode_scale(logit: Array, input_scale: Array) -> Array:
    """Return the predicted scale ``input_scale * exp(logit)``, with `logit` clipped."""
    return input_scale * jnp.exp(clamp(logit, *_LOG_SCALE_RANGE))


def decode_window_scale(logit: Array, input_scale: Array) -> Array:
    """Return the scale of the residuals in a window, from the `logit` after those of its taps."""
    return decode_scale(logit + _WINDOW_SCALE_BIAS, input_scale)


def apply_predicted_kernel(
    observed: WeightedImage, logits: Array, input_scale: Array, disk: np.ndarray, contrast: Contrast
) -> WeightedImage:
    """Fit a local constant to `observed`: one IRLS step under `contrast` from the kernel mean.

    `logits` has an entry for each offset of `disk`, and then one for the scale of the residuals
    relative to `input_scale`. The result has the shape of one entry.
    """
    shape = logits.shape[1:]
    region = shape[-2:]
    tap_count = len(disk)
    padded = observed.crop_or_pad(tuple(length + 2 * int(disk.max()) for length in region))
    responses, confidence = (
        stencil.stack_shifted(array, disk, region).reshape(tap_count, -1) for array in padded
    )
    squared_distances = np.sum(disk**2, axis=1, keepdims=True)
    biases = (1 - squared_distances / _KERNEL_SQUARED_RADIUS).astype(logits.dtype)
    kernel = lax.logistic(logits[:tap_count].reshape(tap_count, -1) + biases)
    weights = cpu_fusion_barrier(clamp(kernel - _KERNEL_CUTOFF, low=0) * confidence)
    weight_sum = cpu_fusion_barrier(sum_taps(weights))
    weighted_sum = cpu_fusion_barrier(sum_taps(weights * responses))
    mean = cpu_fusion_barrier(weighted_sum / clamp(weight_sum, low=SMALL))

    scale = decode_window_scale(logits[tap_count], stencil.crop_or_pad(input_scale, region))
    ones = jnp.ones(tap_count, logits.dtype)
    window = Window(ones[:, None], ones, responses, weights, cpu_fusion_barrier(scale.ravel()))
    ridge = _RELATIVE_RIDGE * weight_sum + _ABSOLUTE_RIDGE
    value = cpu_fusion_barrier(take_irls_step(window, contrast, mean[None], ridge))
    fit_confidence = clamp(weight_sum / _FULL_CONFIDENCE_WEIGHT, high=1)
    return WeightedImage(value.reshape(shape), fit_confidence.reshape(shape))


def apply_influence(residual: Array, scale: Array, contrast: Contrast) -> Array:
    """Return ``scale * psi(residual / scale)``, where psi is the influence of `contrast`."""
    return scale * contrast.psi(clamp(residual / scale, -SQRT_HUGE, SQRT_HUGE))


class ScaleAggregation(NamedTuple):
    """Merges a narrow fit with one over wider windows: a correction, then Lepski's rule.

    Its methods take `MERGE_LOGIT_COUNT` logits, whose scales are relative to `input_scale`.
    """

    contrast: Contrast

    def merge_planes(
        self,
        plane_fit: WeightedImage,
        mean_fit: WeightedImage,
        mixing: ChannelMixing,
        logits: Array,
        input_scale: Array,
    ) -> WeightedImage:
        """Restore to `plane_fit` the common detail in `mean_fit`, a fit to the planes' mean."""
        averaged = mixing.average(plane_fit)
        is_isolated = jnp.diagonal(mixing.matrix, 0, 1, 2)[..., None, None] == 1
        correction = self._compute_correction(averaged, mean_fit, logits, input_scale)
        correction = _MAX_PLANE_GAIN * correction * ~is_isolated
        wide = mean_fit._replace(confidence=mean_fit.confidence * mixing.is_volume * ~is_isolated)
        threshold = decode_scale(logits[2] + _THRESHOLD_BIAS, input_scale)
        return _apply_lepski_rule(plane_fit, correction, wide, threshold)

    def merge_resolutions(
        self, fine: WeightedImage, coarse: WeightedImage, logits: Array, input_scale: Array
    ) -> WeightedImage:
        """Improve `fine` with `coarse`. All arguments but `fine` have half its resolution."""
        correction = self._compute_correction(fine.downsample(), coarse, logits, input_scale)
        threshold = decode_scale(logits[2] + _THRESHOLD_BIAS, input_scale)
        fields = jnp.stack([correction, coarse.value, threshold])
        weighted = jnp.concatenate([fields * coarse.confidence[None], coarse.confidence[None]])
        *totals, confidence = _upsample(stencil.pad(weighted, 2, 1, "constant"))
        correction, value, threshold = (
            _divide_by_confidence(total, confidence) for total in totals
        )
        wide = WeightedImage(value, clamp(_UPSAMPLED_CONFIDENCE_GAIN * confidence, high=1))
        threshold = jnp.where(confidence > SMALL, threshold, 1)
        return _apply_lepski_rule(fine, correction, wide, threshold)

    def _compute_correction(
        self, averaged: WeightedImage, wide: WeightedImage, logits: Array, input_scale: Array
    ) -> Array:
        """Return a predicted fraction of the influence of ``wide - averaged``.

        `averaged` is the narrow fit, averaged in the same way as the data of the `wide` one.
        """
        scale = decode_scale(logits[1] + _CORRECTION_SCALE_BIAS, input_scale)
        influence = apply_influence(wide.value - averaged.value, scale, self.contrast)
        gain = lax.logistic(logits[0] + _GAIN_BIAS)
        return gain * averaged.confidence * wide.confidence * influence


def _apply_lepski_rule(
    narrow: WeightedImage, correction: Array, wide: WeightedImage, threshold: Array
) -> WeightedImage:
    """Blend ``narrow + correction`` with `wide` by a soft Lepski's rule.

    `wide` is selected where the two agree within `threshold`, and where `narrow` is unknown.
    """
    value = narrow.value + correction
    distance = clamp((wide.value - value) / threshold, -_MAX_LEPSKI_DISTANCE, _MAX_LEPSKI_DISTANCE)
    estimates = jnp.stack([distance, jnp.zeros_like(distance)])
    acceptance = compute_selection_weights(
        estimates, jnp.ones_like(estimates), _LEPSKI_SOFTNESS, max_excess=_MAX_LEPSKI_DISTANCE
    )[0]
    wide_weight = wide.confidence * (1 - narrow.confidence * (1 - acceptance))
    confidence = narrow.confidence + wide.confidence * (1 - narrow.confidence)
    wide_weight = _divide_by_confidence(wide_weight, confidence)
    blended = (1 - wide_weight) * value + wide_weight * wide.value
    return WeightedImage(cpu_fusion_barrier(blended), cpu_fusion_barrier(confidence))
