"""Training examples for the denoiser: a clean image, a noise model, options and the targets."""

from typing import NamedTuple

import jax
import numpy as np
from scipy import ndimage

from experiments.data import cameras, corruption
from experiments.data.clean_images import CleanImage
from experiments.data.corruption import NoisyImage
from experiments.data.leaves import draw_key, draw_log_uniform
from jaxlpa import Poisson
from jaxlpa._api.images.chunks import prepare_chunk
from jaxlpa._api.images.denoise import prepare_network_inputs
from jaxlpa._data import inputs
from jaxlpa._data.axes import AxisLayout
from jaxlpa._estimators.denoise import patch_statistics, tiling
from jaxlpa._estimators.denoise.model import Conditioning, Planes
from jaxlpa._estimators.denoise.preprocessing import DenoiseOptions

OUTLIER_THRESHOLD = 4.0  # in units of the noise scale

# The relative frequency of each noise model for photographs, cells and all other images.
NOISE_MODEL_WEIGHTS = {
    "normal": (13, 8, 22),
    "heavy": (25, 5, 13),
    "impulses": (24, 4, 10),
    "counts": (5, 33, 16),
    "speckle": (3, 3, 4),
    "skewed": (1.5, 3, 2),
    "correlated": (15, 30, 12),
    "camera": (5, 13, 1),
    "quiet": (1.5, 1, 17),
}


_NOISE_FUNCTIONS = {
    "normal": corruption.add_gaussian_noise,
    "heavy": corruption.add_student_noise,
    "counts": corruption.add_poisson_noise,
    "speckle": corruption.add_speckle_noise,
    "skewed": corruption.add_skewed_noise,
    "correlated": corruption.add_correlated_noise,
    "camera": corruption.add_camera_noise,
    "rounded": corruption.add_quantization_noise,
}
_QUANTIZATION_SIGMA = 0.29  # 1 / sqrt(12), the error of rounding to integers
_SOFTPLUS_WIDTH = 0.58  # in noise scales; softplus then approximates the mean of a clipped Gaussian
# Floors for images without noise, in gray levels and their square.
_MIN_CLIPPING_SCALE = 1e-6
_MIN_NOISE_POWER = 1e-12
_MIN_EXPLICIT_SCALE = 1e-3


class Targets(NamedTuple):
    """The ground truth for each sample, in the units of the normalized data."""

    value: np.ndarray
    tolerance: np.ndarray
    """The unit in which the loss measures the error of the estimate."""
    scale: np.ndarray
    outlier_magnitude: np.ndarray
    """The absolute error of an outlier, in noise scales; 0 for a certain inlier."""


class TrainingExample(NamedTuple):
    """The network's inputs and targets for one frame. Each array's first axis is the planes."""

    planes: Planes
    targets: Targets
    statistics: patch_statistics.PatchStatistics
    conditioning: Conditioning
    is_volume: np.ndarray
    mixing_matrix: np.ndarray | None
    """The weights (planes, planes) with which planes are mixed; None if they are independent."""

    @property
    def plane_count(self) -> int:
        return len(self.is_volume)


def _apply_random_noise(rng: np.random.Generator, source: CleanImage) -> tuple[NoisyImage, str]:
    """Apply a random noise model and artifacts to `source`. Return it with the model's name."""
    clean = source.image
    is_2d = source.image.ndim == 3
    column = {"photograph": 0, "cells": 1}.get(source.kind, 2)
    weights = {name: row[column] for name, row in NOISE_MODEL_WEIGHTS.items()}
    weights["camera"] *= is_2d * {1: 1, 3: (18, 3, 3)[column]}.get(len(clean), 0)
    weights["rounded"] = {"terrain": 150, "photograph": 0.3}.get(source.kind, 0)
    weights["quiet"] *= {"drawing": 3, "lattice": 4, "stars": 0.3, "flat": 0.3}.get(source.kind, 1)
    noise_model = draw_key(rng, weights)
    noise_level = 12.5 * 2 ** rng.triangular(-2.6, 0, 2.2)
    if noise_model == "quiet":
        noise_probability = 0.2 if source.kind == "lattice" else 0.6
        noise_level = draw_log_uniform(rng, 0.03, 3) * (rng.random() < noise_probability)
        noise_level = noise_level or (source.kind == "lattice") * rng.uniform(0, 2)
        return corruption.add_gaussian_noise(rng, clean, noise_level), noise_model
    if noise_model == "impulses":
        add_base_noise = (
            corruption.add_gaussian_noise
            if rng.random() < 0.88
            else corruption.add_correlated_noise
        )
        noisy_image = add_base_noise(rng, clean, 0.8 * noise_level * (rng.random() < 0.8))
        return corruption.add_impulses(rng, noisy_image, dense=True), noise_model
    noisy_image = _NOISE_FUNCTIONS[noise_model](rng, clean, noise_level)
    if noise_model in ("counts", "speckle", "skewed") and rng.random() < 0.25:
        noisy_image = corruption.correlate_noise(rng, noisy_image)
    if noise_model in ("normal", "counts", "correlated") and clean.ndim > 2 and rng.random() < 0.08:
        noisy_image = corruption.add_stripes(rng, noisy_image)
    elif noise_model in ("normal", "correlated", "camera") and is_2d and column < 2:
        if rng.random() < (0.5 if noise_model == "normal" else 0.15):
            upscaled = cameras.upscale_corner(rng, noisy_image.clean, noisy_image.noisy)
            noisy_image = corruption.attach_empirical_scale(*upscaled)
        if noise_model != "camera" and rng.random() < 0.1:
            compressed = cameras.compress_jpeg(rng, noisy_image.clean, noisy_image.noisy, 40)
            noisy_image = corruption.attach_empirical_scale(*compressed)
    if noise_model not in ("heavy", "rounded") and rng.random() < 0.14:
        noisy_image = _apply_saturation(rng, noisy_image)
    return noisy_image, noise_model


def _apply_saturation(rng: np.random.Generator, noisy_image: NoisyImage) -> NoisyImage:
    """Clip the noisy image at two random quantiles, like a sensor or a contrast stretch.

    The clean image becomes the expectation of the clipped one under Gaussian noise.
    """
    probabilities = draw_log_uniform(rng, 1e-3, 0.15), 1 - draw_log_uniform(rng, 1e-3, 0.05)
    low, high = np.quantile(noisy_image.noisy.ravel()[::5], probabilities)
    width = _SOFTPLUS_WIDTH * np.float32(noisy_image.scale + _MIN_CLIPPING_SCALE)

    def compute_mean_shortfall(bound: float) -> np.ndarray:
        """Approximate the expectation of max(`bound` - noisy, 0)."""
        return width * np.logaddexp(0, (bound - noisy_image.clean) / width)

    clean = (high + compute_mean_shortfall(low) - compute_mean_shortfall(high)).clip(low, high)
    return noisy_image._replace(
        clean=clean, noisy=noisy_image.noisy.clip(low, high), poisson_model=None
    )


def _apply_wiener_filter(image: np.ndarray, noise_scale: np.ndarray) -> np.ndarray:
    """Remove from `image` the detail that noise of `noise_scale` would hide.

    Each of four octave bands is multiplied by its local power / (local power + noise power).
    """
    axes = tuple(range(1, image.ndim))[-2:]
    detail = 0
    for sigma in (0.8, 1.6, 3.2, 6.4):
        low_pass = ndimage.gaussian_filter(image, sigma, axes=axes, truncate=3)
        band = image - low_pass
        power = ndimage.uniform_filter(band**2, int(2 * sigma) * 2 + 1, axes=axes)
        band_gain = 0.8 if sigma < 1 else 0.15 / sigma ** len(axes)
        noise_power = noise_scale**2 * band_gain + _MIN_NOISE_POWER
        detail = detail + band * power / (power.clip(0) + noise_power)
        image = low_pass
    return detail + image


def draw_example(rng: np.random.Generator, source: CleanImage) -> TrainingExample:
    """Draw noise, outliers and `denoise` options for `source`, and build a training example."""
    is_image = source.image.ndim > 2
    is_sparse = source.kind in ("flat", "stars", "drawing")
    option_weights = {"": 84, "strength": 30 if source.kind == "flat" else 7}
    option = draw_key(rng, option_weights | {"lenient": 4.5, "strict": 1.5, "single_pixel": 2})
    has_lines = is_image and rng.random() < {"flat": 0.6, "stars": 0.2}.get(source.kind, 0.02)
    if has_lines:
        lines = 8 * corruption.draw_lines(rng, source.image.shape[-2:])
        source = source._replace(image=source.image + lines)
    noisy_image, noise_model = _apply_random_noise(rng, source)
    hit_probability = 0.35 if is_sparse or noise_model == "counts" else 0.05
    if option == "single_pixel" and is_image:
        tracks = rng.uniform(-10, 10) * corruption.draw_cosmic_rays(
            rng, noisy_image.clean.shape, include_blobs=False
        )
        tracks *= ndimage.uniform_filter(1.0 * (tracks != 0), 3, axes=(-2, -1)) > 0.15
        noisy_image = noisy_image._replace(
            clean=noisy_image.clean + tracks, noisy=noisy_image.noisy + tracks
        )
    elif is_image and rng.random() < (0.8 if option == "strict" or has_lines else hit_probability):
        noisy_image = corruption.add_cosmic_rays(rng, noisy_image, wide=option == "strict")
    impulse_probability = 0.2 if is_sparse else 0.07
    if rng.random() < (0.8 if option == "lenient" else impulse_probability):
        noisy_image = corruption.add_impulses(rng, noisy_image, dense=False)
    if noise_model not in ("counts", "quiet", "rounded") and rng.random() < 0.3:
        total_scale = np.hypot(noisy_image.scale, _QUANTIZATION_SIGMA * noisy_image.scale.any())
        noisy_image = noisy_image._replace(noisy=noisy_image.noisy.round(), scale=total_scale)
    if source.overlay is not None:  # it is added after the recording, so it has no noise
        is_overlay = ~np.isnan(source.overlay)
        noisy_image = NoisyImage(
            clean=np.where(is_overlay, source.overlay, noisy_image.clean),
            noisy=np.where(is_overlay, source.overlay, noisy_image.noisy),
            scale=np.where(is_overlay, 0, noisy_image.scale),
            outlier_mask=np.where(is_overlay, False, noisy_image.outlier_mask),
        )
    return _build_example(rng, source, noisy_image, option)


def _compute_rms_scale(scale: np.ndarray) -> float:
    """Return the root mean square of `scale`, capped at 5 * median + 5."""
    return np.sqrt(np.mean(np.minimum(scale, 5 * np.median(scale) + 5) ** 2))


def _compute_targets(
    source: CleanImage, noisy_image: NoisyImage, strength: float, leniency: float
) -> Targets:
    """Compute what `denoise` should return with `strength` and `leniency`, in gray levels."""
    value = np.float32(noisy_image.clean)
    noisy = np.float32(noisy_image.noisy)
    scale = np.float32(noisy_image.scale)
    tolerance = np.maximum(scale**0.4 * _compute_rms_scale(scale) ** 0.6, 0.3 * scale)
    tolerance = np.maximum(tolerance, 0.4 + 2e-3 * np.abs(value - np.median(value)))
    magnitude = noisy_image.outlier_mask * np.abs(noisy - value) / np.maximum(scale, 1)
    if np.ndim(noisy_image.outlier_mask):  # an impulse near the true value may get either label
        magnitude = np.where(noisy_image.outlier_mask, np.maximum(magnitude, 3), 0)
    is_retained = (magnitude > OUTLIER_THRESHOLD) & (magnitude < OUTLIER_THRESHOLD * leniency)
    value = np.where(is_retained, noisy, value)
    magnitude = np.where(is_retained, 0, magnitude)
    if strength < 1:
        value = value + (1 - strength) ** 1.5 * (noisy - value) * (magnitude < OUTLIER_THRESHOLD)
    elif strength > 1:
        value = _apply_wiener_filter(value, 1.4 * (strength - 1) * scale)
        tolerance = tolerance * (0.15 if source.kind == "flat" else np.sqrt(strength))
    if source.stars is not None:  # faint stars cover few pixels, but their flux matters
        star_weight = 1.2 * (source.stars > 0.5 * scale) * (source.stars < 6 * scale)
        tolerance = tolerance / (1 + star_weight)
    return Targets(value, tolerance, scale, magnitude)


def _draw_scale_arguments(
    rng: np.random.Generator, noisy_image: NoisyImage
) -> tuple[Poisson | None, np.ndarray | None]:
    """Draw the caller's `scale`: a Poisson model, an array of the image's shape, or neither."""
    poisson_model = noisy_image.poisson_model if rng.random() < 0.4 else None
    if poisson_model is not None or rng.random() >= 0.1:
        return poisson_model, None
    scale = np.float32(noisy_image.scale)
    if rng.random() < 0.5 and scale.max() < 2 * scale.min():
        return None, np.full_like(
            scale, _compute_rms_scale(scale) * draw_log_uniform(rng, 0.9, 1.1)
        )
    return None, np.maximum(scale, _MIN_EXPLICIT_SCALE)


def _repeat_statistics(
    statistics: patch_statistics.PatchStatistics, plane_count: int
) -> patch_statistics.PatchStatistics:
    """Broadcast one frame's `statistics` to `plane_count` planes, and zero-pad the patch axis.

    With the maximum patch count in every example, examples can be concatenated.
    """

    def broadcast_to_planes(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array[0], (plane_count, *array.shape[2:]))

    def pad_patches(array: np.ndarray) -> np.ndarray:
        pad_widths = [(0, 0)] * array.ndim
        pad_widths[1] = (0, patch_statistics.MAX_PATCH_COUNT - array.shape[1])
        return np.pad(array, pad_widths)

    frame_statistics, *per_patch = jax.tree.map(broadcast_to_planes, statistics)
    return patch_statistics.PatchStatistics(frame_statistics, *jax.tree.map(pad_patches, per_patch))


def _build_example(
    rng: np.random.Generator, source: CleanImage, noisy_image: NoisyImage, option: str
) -> TrainingExample:
    """Preprocess `noisy_image` as `denoise` does, and pair it with its targets.

    `option` names the argument that differs from its default: "strength", "lenient" or "strict"
    (`leniency`), "single_pixel" (`spike_width=1`), or "" for none. Some examples also get missing
    samples or an explicit `scale`.
    """
    strength = draw_log_uniform(rng, 0.3, 10) if option == "strength" else 1.0
    leniencies = {
        "lenient": draw_log_uniform(rng, 1.2, 10),
        "strict": draw_log_uniform(rng, 0.1, 0.8),
    }
    leniency = leniencies.get(option, 1)
    spike_width = 1 if option == "single_pixel" else None
    targets = _compute_targets(source, noisy_image, strength, leniency)
    noisy = np.float32(noisy_image.noisy)
    if rng.random() < 0.08:
        noisy = np.where(corruption.draw_missing_mask(rng, noisy.shape), np.nan, noisy)
    poisson_model, explicit_scale = _draw_scale_arguments(rng, noisy_image)

    layout = AxisLayout(noisy.shape, tuple(range(1, noisy.ndim)), 0)
    data = inputs.merge_missing(noisy, scale=explicit_scale)
    chunk = prepare_chunk(noisy, data, layout, None, None)
    options = DenoiseOptions(
        poisson_model is not None, np.float32(strength), np.float32(leniency), spike_width
    )
    network_inputs, _ = prepare_network_inputs(chunk, options, poisson_model)
    targets = Targets(
        value=chunk.normalization.normalize(targets.value[None]),
        tolerance=chunk.normalization.normalize_scale(targets.tolerance[None]),
        scale=chunk.normalization.normalize_scale(targets.scale[None]),
        outlier_magnitude=np.float32(targets.outlier_magnitude[None]),
    )

    plane_shape = noisy.shape[-2:] if noisy.ndim > 2 else (1, noisy.shape[-1])
    planes, targets = jax.tree.map(
        lambda array: array.reshape(-1, *plane_shape), (network_inputs.planes, targets)
    )
    plane_count = len(planes.values)
    is_volume = noisy.ndim == 4
    if is_volume:
        mixing_matrix = tiling.compute_slice_weights(plane_count, source.slice_width)
    else:
        mixing_matrix = np.ones((plane_count, plane_count))
    return TrainingExample(
        planes=planes,
        targets=targets,
        statistics=_repeat_statistics(network_inputs.statistics, plane_count),
        conditioning=Conditioning(
            *(np.full(plane_count, value) for value in network_inputs.conditioning)
        ),
        is_volume=np.full(plane_count, is_volume, np.float32),
        mixing_matrix=mixing_matrix,
    )
