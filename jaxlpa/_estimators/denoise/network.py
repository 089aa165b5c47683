"""The layers of the small convolutional network of `denoise`, which predicts weights, not values.

Every feature is even or odd: it keeps or changes its sign when the image is negated. No layer mixes
the two but the rectifier, which treats an image and its negative alike. The fits read only even
features, so ``denoise(-y)`` is exactly ``-denoise(y)``.

Arrays have shape (frames, planes, height, width, features). The planes of a frame are its colors or
its slices. experiments/training/train_denoiser.py trains the weights. The order in which the layers
are created defines the layout of weights.npy.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._execution.arrays import Array
from ..._execution.convolution import convolve, get_precision
from ..._execution.xla import cpu_fusion_barrier
from ..._geometry import stencil

Shape = tuple[int, ...]
Initializer = Callable[[Shape, float], Array]
"""Returns the weights of a shape. The second argument is their gain before training."""

FEATURE_MAP_WIDTHS = (24, 12, 16)
"""The number of output features at full, half and quarter resolution."""
RECEPTIVE_RADIUS = 26
"""How many pixels the output features look beyond their inputs."""

# Features of each parity.
_FINE_WIDTH = 32  # at half resolution
_COARSE_WIDTH = 48  # at quarter resolution
_ENCODER_WIDTH = 48
_CONTEXT_WIDTH = 32
# The input of each rectifier of `UNet`, in the order of their use.
_RECTIFIER_WIDTHS = (
    [_FINE_WIDTH] * 3 + [_COARSE_WIDTH] * 5 + [_FINE_WIDTH] * 3 + [4 * FEATURE_MAP_WIDTHS[0]]
)
_ATTENTION_HEAD_COUNT = 4
_MAX_ATTENTION_LOGIT = 8
_ATTENTION_FLOOR = 1e-8  # added to the sum of the attention weights, which is 0 without data


class EvenOddFeatures(NamedTuple):
    """The features of both parities, along the last axis."""

    even: Array
    odd: Array


class Linear(eqx.Module):
    """A convolution of each parity, or a matrix product if `kernel_size` is 1. It has no bias."""

    even: Array
    odd: Array

    def __init__(
        self,
        initialize: Initializer,
        input_width: int | Shape,
        output_width: int,
        gain: float,
        kernel_size: int = 1,
    ) -> None:
        """Create the weights. `input_width` is one number for both parities, or (even, odd)."""
        widths = (input_width, input_width) if isinstance(input_width, int) else input_width
        taps = (kernel_size, kernel_size) if kernel_size > 1 else ()
        self.even, self.odd = (initialize((*taps, width, output_width), gain) for width in widths)

    def __call__(self, features: EvenOddFeatures, has_halo: Sequence[bool] = ()) -> EvenOddFeatures:
        """Apply the layer to `features`. `has_halo` is as in `_apply_weights`."""
        return EvenOddFeatures(
            _apply_weights(self.even, features.even, has_halo),
            _apply_weights(self.odd, features.odd, has_halo),
        )


def _apply_weights(weights: Array, features: Array, has_halo: Sequence[bool] = ()) -> Array:
    """Multiply `features` by a matrix of `weights`, or convolve them with a kernel of `weights`.

    A convolution shrinks the axes for which `has_halo` is true, and zero-pads the others. A kernel
    of 2 x 2 taps has stride 2.
    """
    weights = weights.astype(features.dtype)
    if weights.ndim == 2:
        return jnp.tensordot(features, weights, 1, precision=get_precision(features))
    padding = tuple((0, 0) if axis_has_halo else (1, 1) for axis_has_halo in has_halo)
    stride = 2 if len(weights) == 2 else 1
    planes = convolve(features.reshape(-1, *features.shape[2:]), weights, padding, stride)
    return planes.reshape(*features.shape[:2], *planes.shape[1:])


def _rectify(features: EvenOddFeatures) -> EvenOddFeatures:
    """Return the sum and the difference of ``relu(even + odd)`` and ``relu(even - odd)``."""
    positive, negative = (jax.nn.relu(features.even + odd) for odd in (features.odd, -features.odd))
    return EvenOddFeatures(positive + negative, positive - negative)


def _append_bias_feature(features: EvenOddFeatures, *conditions: Array) -> EvenOddFeatures:
    """Append any `conditions` and a constant 1 to the even `features`."""
    ones = jnp.ones_like(features.even[..., :1])
    return features._replace(even=jnp.concatenate([features.even, *conditions, ones], axis=-1))


class NoiseEncoder(eqx.Module):
    """Encodes a frame's noise as a context vector, by attention pooling over its patches."""

    patch_layers: tuple[Linear, Linear]
    attention: Array
    frame_layers: tuple[Linear, Linear]

    def __init__(self, initialize: Initializer, input_widths: Shape, condition_count: int) -> None:
        even_width, odd_width = input_widths
        hidden_widths = (_ENCODER_WIDTH + 1, _ENCODER_WIDTH)
        pooled_widths = (_ENCODER_WIDTH + condition_count + 1, _ENCODER_WIDTH)
        self.patch_layers = (
            Linear(initialize, (even_width + 1, odd_width), _ENCODER_WIDTH, gain=1),
            Linear(initialize, hidden_widths, _ENCODER_WIDTH, gain=0.7),
        )
        self.attention = initialize((_ENCODER_WIDTH, _ATTENTION_HEAD_COUNT), 0.3)
        self.frame_layers = (
            Linear(initialize, pooled_widths, _ENCODER_WIDTH, gain=1),
            Linear(initialize, hidden_widths, _CONTEXT_WIDTH, gain=0.7),
        )

    def __call__(
        self, patches: EvenOddFeatures, weights: Array, conditions: Array
    ) -> EvenOddFeatures:
        """Return the context (..., features) of `patches` (..., patches, features).

        `weights` (..., patches) multiplies the attention. `conditions` has shape (..., conditions).
        """
        for layer in self.patch_layers:
            patches = _rectify(layer(_append_bias_feature(patches)))
        logits = _apply_weights(self.attention, patches.even)
        attention = jnp.exp(_MAX_ATTENTION_LOGIT * jnp.tanh(logits / _MAX_ATTENTION_LOGIT))
        attention = attention * weights[..., None]
        attention = attention / (attention.sum(axis=-2, keepdims=True) + _ATTENTION_FLOOR)
        attention = jnp.repeat(attention, _ENCODER_WIDTH // _ATTENTION_HEAD_COUNT, axis=-1)
        pooled = EvenOddFeatures(*(jnp.sum(attention * features, axis=-2) for features in patches))
        hidden = _rectify(self.frame_layers[0](_append_bias_feature(pooled, conditions)))
        return _rectify(self.frame_layers[1](_append_bias_feature(hidden)))


class UNet(eqx.Module):
    """A residual U-Net on cells of 2 x 2 pixels, with a bottleneck on cells of 4 x 4."""

    film: Linear
    """Feature-wise linear modulation: from the context, gains and biases for each rectifier."""
    stem: Linear
    encoder: list[Linear]
    downsampling: Linear
    bottleneck: list[Linear]
    upsampling: Linear
    decoder: list[Linear]
    plane_mixing: tuple[Linear, Linear]
    """What a plane takes from the related planes, at each of the two resolutions."""
    output_projection: Linear
    """To the feature map at full resolution."""
    feature_map_projections: tuple[Array, Array]
    """To the feature maps at half and quarter resolution."""

    def __init__(self, initialize: Initializer, input_widths: Shape, condition_count: int) -> None:
        def build_residual_layers(width: int, count: int) -> list[Linear]:
            return [Linear(initialize, width, width, gain=0.4, kernel_size=3) for _ in range(count)]

        context_widths = (_CONTEXT_WIDTH + condition_count + 1, _CONTEXT_WIDTH)
        cell_widths = tuple(4 * width for width in input_widths)
        self.film = Linear(initialize, context_widths, 2 * sum(_RECTIFIER_WIDTHS), gain=0.1)
        self.stem = Linear(initialize, cell_widths, _FINE_WIDTH, gain=1.5, kernel_size=3)
        self.encoder = build_residual_layers(_FINE_WIDTH, 2)
        self.downsampling = Linear(initialize, _FINE_WIDTH, _COARSE_WIDTH, gain=0.7, kernel_size=2)
        self.bottleneck = build_residual_layers(_COARSE_WIDTH, 4)
        self.upsampling = Linear(initialize, _COARSE_WIDTH, 4 * _FINE_WIDTH, gain=0.3)
        self.decoder = build_residual_layers(_FINE_WIDTH, 2)
        self.plane_mixing = (
            Linear(initialize, _FINE_WIDTH, _FINE_WIDTH, gain=0.3),
            Linear(initialize, _COARSE_WIDTH, _COARSE_WIDTH, gain=0.3),
        )
        full_width, half_width, quarter_width = FEATURE_MAP_WIDTHS
        self.output_projection = Linear(initialize, _FINE_WIDTH, 4 * full_width, gain=0.4)
        self.feature_map_projections = (
            initialize((_FINE_WIDTH, half_width), 0.4),
            initialize((_COARSE_WIDTH, quarter_width), 0.4),
        )

    def _compute_modulations(
        self, context: EvenOddFeatures, conditions: Array, dtype: np.dtype
    ) -> Iterator[tuple[Array, ...]]:
        """Return (gain, even bias, odd bias) for each rectifier, as (frames, planes, features)."""
        outputs = self.film(_append_bias_feature(context, conditions))
        gain_offsets, even_biases = jnp.split(outputs.even, 2, axis=-1)
        parameters = 1 + gain_offsets, even_biases, jnp.split(outputs.odd, 2, axis=-1)[0]
        boundaries = np.cumsum(_RECTIFIER_WIDTHS)[:-1]
        parts = (jnp.split(parameter.astype(dtype), boundaries, -1) for parameter in parameters)
        return zip(*parts, strict=True)

    def __call__(
        self,
        pixels: EvenOddFeatures,
        is_inside: Array,
        context: EvenOddFeatures,
        conditions: Array,
        mixing_matrix: Array | None,
        has_halo: Sequence[bool],
    ) -> list[Array]:
        """Return the even feature maps of `pixels` at full, half and quarter resolution.

        Features are zeroed where `is_inside` is false, so padding there changes nothing. `context`
        and `conditions` have shape (frames, planes, features), and `mixing_matrix` is
        `ChannelMixing.matrix`. The axes for which `has_halo` is true shrink in each convolution.
        """
        dtype = pixels.even.dtype
        modulations = self._compute_modulations(context, conditions, dtype)

        def activate(state: EvenOddFeatures, mask: Array | None = None) -> EvenOddFeatures:
            shape = state.even.shape
            gain, even_bias, odd_bias = (
                _broadcast_to_pixels(parameter, shape) for parameter in next(modulations)
            )
            modulated = EvenOddFeatures(gain * state.even + even_bias, gain * state.odd + odd_bias)
            rectified = _rectify(modulated)
            return rectified if mask is None else _mask_features(rectified, mask)

        def apply_residual_layers(
            state: EvenOddFeatures, layers: list[Linear], mask: Array
        ) -> EvenOddFeatures:
            for layer in layers:
                update = layer(activate(state, mask), has_halo)
                state = EvenOddFeatures(*map(cpu_fusion_barrier, _add_features(update, state)))
            return state

        def add_other_planes(state: EvenOddFeatures, layer: Linear) -> EvenOddFeatures:
            if mixing_matrix is None:
                return state
            identity = jnp.eye(mixing_matrix.shape[-1])[None]
            difference_matrix = (mixing_matrix - identity).astype(dtype)
            differences = (mix_planes(difference_matrix, features) for features in state)
            return _add_features(state, layer(EvenOddFeatures(*differences)))

        fine_mask = _space_to_depth(is_inside[..., None]).any(axis=-1, keepdims=True)
        fine = self.stem(EvenOddFeatures(*map(_space_to_depth, pixels)), has_halo)
        fine = add_other_planes(fine, self.plane_mixing[0])
        fine = apply_residual_layers(fine, self.encoder, fine_mask)

        coarse_mask = _space_to_depth(_crop_like(fine_mask, fine)).any(axis=-1, keepdims=True)
        coarse = self.downsampling(activate(fine, fine_mask), (True, True))
        coarse = apply_residual_layers(coarse, self.bottleneck[:2], _crop_like(coarse_mask, coarse))
        coarse = add_other_planes(coarse, self.plane_mixing[1])
        coarse = apply_residual_layers(coarse, self.bottleneck[2:], _crop_like(coarse_mask, coarse))
        coarse = activate(coarse)

        upsampled = (cpu_fusion_barrier(_depth_to_space(part)) for part in self.upsampling(coarse))
        fine = _add_features(EvenOddFeatures(*upsampled), fine)
        fine = activate(apply_residual_layers(fine, self.decoder, fine_mask))
        output = activate(self.output_projection(fine))
        return [
            _depth_to_space(cpu_fusion_barrier(output.even)),
            _apply_weights(self.feature_map_projections[0], fine.even),
            _apply_weights(self.feature_map_projections[1], coarse.even),
        ]


def mix_planes(matrix: Array, array: Array) -> Array:
    """Multiply `array` (frames, planes, ...) by `matrix` (frames, planes, planes), per frame."""
    return jnp.einsum("fpq,fq...->fp...", matrix, array, precision=get_precision(array))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _broadcast_to_pixels(features: Array, shape: Shape) -> Array:
    """Broadcast `features` (frames, planes, features) over the height and width of `shape`."""
    return jnp.broadcast_to(features[:, :, None, None], shape)


@_broadcast_to_pixels.defjvp
def _broadcast_to_pixels_jvp(
    shape: Shape, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Broadcast the tangent by a matrix product, whose transpose is faster on a CPU than a sum."""
    ones = cpu_fusion_barrier(jnp.ones((*shape[:2], shape[2] * shape[3], 1), primals[0].dtype))
    tangent = jnp.matmul(ones, tangents[0][:, :, None], precision=get_precision(ones))
    return _broadcast_to_pixels(primals[0], shape), tangent.reshape(shape)


def _crop_like(array: Array, reference: EvenOddFeatures) -> Array:
    """Crop `array` around its center to the height and width of `reference`."""
    return stencil.crop(array, (*reference.even.shape[2:4], array.shape[-1]))


def _mask_features(state: EvenOddFeatures, mask: Array) -> EvenOddFeatures:
    """Zero `state` where the central crop of `mask` is false."""
    return EvenOddFeatures(*(jnp.where(_crop_like(mask, state), features, 0) for features in state))


def _add_features(state: EvenOddFeatures, larger: EvenOddFeatures) -> EvenOddFeatures:
    """Add the central crop of `larger` to `state`."""
    return EvenOddFeatures(
        state.even + _crop_like(larger.even, state), state.odd + _crop_like(larger.odd, state)
    )


def _space_to_depth(array: Array) -> Array:
    """Halve the height and width of `array`, and concatenate the features of each 2 x 2 cell."""
    *batch_shape, height, width, feature_count = array.shape
    array = array.reshape(*batch_shape, height // 2, 2, width // 2, 2 * feature_count)
    return array.swapaxes(-2, -3).reshape(*batch_shape, height // 2, width // 2, 4 * feature_count)


def _depth_to_space(array: Array) -> Array:
    """Invert `_space_to_depth`."""
    *batch_shape, height, width, feature_count = array.shape
    array = array.reshape(*batch_shape, height, width, 2, feature_count // 2)
    return array.swapaxes(-2, -3).reshape(*batch_shape, 2 * height, 2 * width, feature_count // 4)


def unflatten[Module: eqx.Module](build: Callable[[Initializer], Module], vector: Array) -> Module:
    """Call `build` with consecutive slices of `vector`, which takes one transfer to a device."""
    sizes = [math.prod(shape) for shape, _ in list_weights(build)]
    parts = iter(jnp.split(vector, np.cumsum(sizes)[:-1]))
    return build(lambda shape, _: next(parts).reshape(shape))


@functools.cache
def list_weights(build: Callable[[Initializer], eqx.Module]) -> list[tuple[Shape, float]]:
    """Return the shape and the initial gain of each array that `build` creates, in order."""
    layout = []

    def record_array(shape: Shape, gain: float) -> Array:
        layout.append((shape, gain))
        return np.zeros(0)

    build(record_array)
    return layout


@functools.cache
def load_weights(dtype: np.dtype) -> np.ndarray:
    """Load the package's trained weights as one vector of `dtype`."""
    with (resources.files(__package__) / "weights.npy").open("rb") as file:
        return np.load(file).astype(dtype)
