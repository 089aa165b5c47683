"""The training loss. It differentiates the whole estimator: kernels, contrast and Lepski's rule."""

from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp

from experiments.training.training_examples import OUTLIER_THRESHOLD, TrainingExample
from jaxlpa._estimators.denoise import model, network, tiling
from jaxlpa._estimators.denoise.aggregation import WeightedImage, bin_cells
from jaxlpa._estimators.denoise.model import KernelPredictionNetwork, PixelPredictions
from jaxlpa._execution import codegen, convolution
from jaxlpa._execution.guards import LARGE, SQRT_HUGE, TINY

_WINOGRAD_CONVOLUTION = convolution.convolve_winograd
_SAME_PADDING = ((1, 1), (1, 1))
_NO_PADDING = ((0, 0), (0, 0))
_PIXEL_AXES = (-2, -1)

_MAX_GRADIENT_RATIO = 2.2  # of a plane's gradient norm to the median norm in the batch
# Of the reconstruction, outlier, scale and standard error losses.
_LOSS_WEIGHTS = (1, 0.06, 0.06, 0.02)
_MISSING_PIXEL_WEIGHT = 0.1  # relative to an observed pixel

# The reconstruction loss. Errors are in units of `Targets.tolerance`.
_CAUCHY_WIDTH = 12  # squared errors up to here, and logarithms beyond
_BIAS_CLIP = 6  # the largest error that enters a block's bias
_BIAS_BLOCK_LEVELS = 4  # blocks of 16 x 16 pixels
_BIAS_WEIGHT_FLOOR = 0.05  # shrinks the bias of a nearly empty block
_BLOCK_BIAS_WEIGHT = 1.5
_PLANE_BIAS_WEIGHT = 12
_RECONSTRUCTION_FLOOR = 0.08  # bounds the gradient from a nearly exact plane

# The outlier loss.
_INLIER_THRESHOLD = 2  # in noise scales; samples from here to `OUTLIER_THRESHOLD` have no label
_MAX_MARGIN = 10  # in log odds
_SEVERE_ERROR = 6  # a misclassification with this error has severity 1/2
_SEVERE_LOSS_WEIGHT = 10
_SEVERE_LOSS_KNEE = 20  # the penalty is linear in the severe losses up to here, then a square root
_CROSS_ENTROPY_FLOOR = 0.01  # bounds the gradient from a plane without misclassifications

# The scale loss.
_SCALE_RATIO_RANGE = (0.02, 1e3)  # of the target scale to the network's input scale
_CHARBONNIER_OFFSET = 0.01  # smooths the absolute value at 0

_STDERR_DOF = 7  # of the Student's t likelihood in the standard error loss


@jax.custom_vjp
def clip_per_example_gradients(feature_maps: list[jax.Array]) -> list[jax.Array]:
    """Return `feature_maps`, and clip the gradient norm of each plane in the backward pass.

    This keeps a few hard planes from dominating the batch. Each map has shape
    (frames, planes, height, width, features).
    """
    return feature_maps


def _clip_gradients(_: None, gradients: list[jax.Array]) -> tuple[list[jax.Array]]:
    """Limit each plane's norm over all `gradients` to `_MAX_GRADIENT_RATIO` times the median.

    A plane whose norm is not finite gets a zero gradient.
    """
    norms = jnp.sqrt(
        sum(jnp.sum(jnp.float32(gradient) ** 2, (2, 3, 4), keepdims=True) for gradient in gradients)
    )
    factors = jnp.minimum(_MAX_GRADIENT_RATIO * jnp.nanmedian(norms) / (norms + TINY), 1)
    clipped = [
        jnp.where(factors > 0, factors * gradient, 0).astype(gradient.dtype)
        for gradient in gradients
    ]
    return (clipped,)


clip_per_example_gradients.defvjp(lambda feature_maps: (feature_maps, None), _clip_gradients)


@jax.custom_vjp
def _convolve(features: jax.Array, weights: jax.Array) -> jax.Array:
    """Convolve `features` with the 3 x 3 `weights` by Winograd's algorithm, with same padding.

    The backward pass uses that algorithm too, and does not support higher derivatives.
    """
    return _WINOGRAD_CONVOLUTION(features, weights, _SAME_PADDING)


def _convolve_backward(
    inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the gradients of the features and the weights, the `inputs` of `_convolve`."""
    features, weights = inputs
    feature_blocks = convolution.transform_blocks(features, _SAME_PADDING)
    cotangent_blocks = convolution.transform_blocks(
        cotangent, _NO_PADDING, convolution.OUTPUT_TRANSFORM
    )
    products = jnp.einsum("kbc,kbd->kcd", feature_blocks, cotangent_blocks)
    weight_gradient = jnp.tensordot(convolution.FILTER_TRANSFORM, products, (0, 0))
    feature_gradient = _WINOGRAD_CONVOLUTION(cotangent, weights[::-1, ::-1].mT, _SAME_PADDING)
    return feature_gradient, weight_gradient


_convolve.defvjp(lambda *inputs: (_convolve(*inputs), inputs), _convolve_backward)


@mock.patch.object(
    convolution, "convolve_winograd", lambda features, weights, *_: _convolve(features, weights)
)
def denoise_batch(
    weights: jax.Array, batch: TrainingExample
) -> tuple[WeightedImage, PixelPredictions]:
    """Denoise `batch` with the flat network `weights`, as `denoise` does in each tile.

    Return the estimate and the network's predictions for each pixel.
    """
    denoiser = network.unflatten(KernelPredictionNetwork, weights)
    unet = denoiser.unet
    denoiser = eqx.tree_at(
        lambda tree: tree.unet, denoiser, lambda *inputs: clip_per_example_gradients(unet(*inputs))
    )
    frame_statistics = batch.statistics.frame
    context = tiling.encode_noise(weights, batch.statistics, batch.conditioning)
    channel_mixing = None
    if batch.mixing_matrix is not None:
        is_valid = jnp.ones(batch.is_volume.shape, bool)
        channel_mixing = tiling.build_channel_mixing(
            batch.mixing_matrix, is_valid, frame_statistics.roughness, batch.is_volume
        )
    has_halo = (False, False)
    finest, predictions = model.fit_pixels(
        denoiser,
        batch.planes,
        frame_statistics,
        context,
        channel_mixing,
        tiling.AGGREGATION,
        has_halo,
        codegen.get_network_dtype(),
    )
    return model.fit_pyramid(denoiser, finest, channel_mixing, tiling.AGGREGATION), predictions


def _average_pixels(values: jax.Array, pixel_weights: jax.Array) -> jax.Array:
    """Return sum(`values` * `pixel_weights`) / (sum(`pixel_weights`) + 1) for each plane."""
    total = jnp.sum(values * pixel_weights, _PIXEL_AXES)
    return total / (jnp.sum(pixel_weights, _PIXEL_AXES) + 1)


def _compute_reconstruction_loss(errors: jax.Array, pixel_weights: jax.Array) -> jax.Array:
    """Return the log of each plane's mean Cauchy loss of `errors` plus its squared biases.

    The logarithm of a mean squared error is the negative PSNR, up to a factor and an offset.
    """
    # A loss that is concave in large errors makes the network keep or remove a track, not halve it.
    cauchy_losses = _CAUCHY_WIDTH**2 * jnp.log1p((errors / _CAUCHY_WIDTH) ** 2)
    mean_loss = _average_pixels(cauchy_losses, pixel_weights)
    # Errors that do not cancel over a block are a change of flux, or low-frequency artifacts.
    pad_widths = [(0, 0)] * 2 + [(0, -errors.shape[-1] % 2**_BIAS_BLOCK_LEVELS)] * 2
    block_errors = jnp.pad(jnp.clip(errors, -_BIAS_CLIP, _BIAS_CLIP) * pixel_weights, pad_widths)
    block_weights = jnp.pad(pixel_weights, pad_widths)
    for _ in range(_BIAS_BLOCK_LEVELS):
        block_errors = bin_cells(block_errors)
        block_weights = bin_cells(block_weights)
    bias = block_errors / (block_weights + _BIAS_WEIGHT_FLOOR)
    block_penalty = _BLOCK_BIAS_WEIGHT * _average_pixels(bias**2, block_weights)
    plane_penalty = _PLANE_BIAS_WEIGHT * _average_pixels(bias, block_weights) ** 2
    return jnp.log(mean_loss + (block_penalty + plane_penalty) + _RECONSTRUCTION_FLOOR)


def _compute_outlier_loss(
    inlier_log_odds: jax.Array,
    outlier_magnitude: jax.Array,
    errors: jax.Array,
    is_observed: jax.Array,
    pixel_weights: jax.Array,
) -> jax.Array:
    """Return the log of each plane's mean cross-entropy, plus a penalty for severe errors.

    A confident misclassification gets no gradient from the reconstruction loss, so
    `inlier_log_odds` is supervised directly, with a margin that grows with `outlier_magnitude`.
    The penalty sums the cross-entropy where `errors` is large: a few undetected hits or removed
    stars are negligible in the mean.
    """
    margin = jnp.clip(2 * jnp.log(outlier_magnitude / OUTLIER_THRESHOLD + TINY), 0, _MAX_MARGIN)
    is_outlier = outlier_magnitude > OUTLIER_THRESHOLD
    is_inlier = outlier_magnitude < _INLIER_THRESHOLD
    cross_entropy = jnp.where(is_outlier, jax.nn.softplus(inlier_log_odds + margin), 0)
    cross_entropy += jnp.where(is_inlier, jax.nn.softplus(-inlier_log_odds), 0)
    cross_entropy *= is_observed
    relative_errors = jnp.minimum(jnp.abs(errors) / _SEVERE_ERROR, 10)  # severity 0.9999
    severity = jax.lax.stop_gradient(1 - 1 / (1 + relative_errors**4))
    severe_loss = jnp.sum(cross_entropy * severity, _PIXEL_AXES)
    log_mean = jnp.log(_average_pixels(cross_entropy, pixel_weights) + _CROSS_ENTROPY_FLOOR)
    penalty = _SEVERE_LOSS_WEIGHT * jnp.sqrt(1 + severe_loss / _SEVERE_LOSS_KNEE)
    return log_mean + penalty - _SEVERE_LOSS_WEIGHT


def _compute_scale_loss(
    predicted_scale: jax.Array,
    true_scale: jax.Array,
    input_scale: jax.Array,
    pixel_weights: jax.Array,
) -> jax.Array:
    """Return each plane's mean Charbonnier loss of log(`predicted_scale` / `true_scale`).

    `true_scale` is clipped to `_SCALE_RATIO_RANGE` times `input_scale`.
    """
    min_ratio, max_ratio = _SCALE_RATIO_RANGE
    true_scale = jnp.clip(true_scale, min_ratio * input_scale, max_ratio * input_scale)
    log_ratio = jnp.log(predicted_scale / true_scale)
    return _average_pixels(jnp.sqrt(log_ratio**2 + _CHARBONNIER_OFFSET), pixel_weights)


def _compute_stderr_loss(
    stderr: jax.Array, residuals: jax.Array, input_scale: jax.Array, pixel_weights: jax.Array
) -> jax.Array:
    """Return each plane's mean negative Student's t log likelihood of `residuals` at `stderr`.

    Only `stderr` gets a gradient. Dividing it by `input_scale` makes the loss dimensionless.
    """
    standardized = jnp.clip(jax.lax.stop_gradient(residuals) / stderr, -LARGE, LARGE)
    tail_loss = (_STDERR_DOF + 1) / 2 * jnp.log1p(standardized**2 / _STDERR_DOF)
    return _average_pixels(jnp.log(stderr / input_scale) + tail_loss, pixel_weights)


def compute_loss(weights: jax.Array, batch: TrainingExample) -> tuple[jax.Array, jax.Array]:
    """Return the loss of the network `weights` on `batch`, and its four unweighted terms.

    The terms are the reconstruction, outlier, scale and standard error losses, as plane means.
    """
    fit, predictions = denoise_batch(weights, batch)
    targets = jax.tree.map(lambda array: jnp.nan_to_num(array, nan=1), batch.targets)
    is_inside = ~jnp.isnan(batch.planes.input_scale)
    is_observed = ~jnp.isnan(batch.planes.values)
    is_filled = fit.confidence > 0.5
    pixel_weights = jnp.where(is_observed, 1, _MISSING_PIXEL_WEIGHT * is_inside * is_filled)
    errors = jnp.clip((fit.value - targets.value) / targets.tolerance, -SQRT_HUGE, SQRT_HUGE)
    errors = jnp.where(pixel_weights > 0, errors, 0)
    input_scale = jnp.nan_to_num(batch.planes.input_scale, nan=1)

    reconstruction_loss = _compute_reconstruction_loss(errors, pixel_weights)
    outlier_loss = _compute_outlier_loss(
        predictions.inlier_log_odds, targets.outlier_magnitude, errors, is_observed, pixel_weights
    )
    scale_loss = _compute_scale_loss(predictions.scale, targets.scale, input_scale, pixel_weights)
    stderr_loss = _compute_stderr_loss(
        predictions.stderr, errors * targets.tolerance, input_scale, pixel_weights
    )
    terms = jnp.stack([reconstruction_loss, outlier_loss, scale_loss, stderr_loss]).mean(
        axis=(1, 2)
    )
    return terms @ jnp.array(_LOSS_WEIGHTS), terms
