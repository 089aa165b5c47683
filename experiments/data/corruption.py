"""Noise models and artifacts for training, on arrays of shape (channels, *spatial_shape).

Each noise model takes `(rng, clean, noise_level)` and returns a `NoisyImage`. `noise_level` is the
approximate noise scale in gray levels.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import fft, ndimage, stats

from experiments.data import cameras, skies
from experiments.data.leaves import draw_log_uniform, draw_random_field
from jaxlpa import Poisson
from jaxlpa._execution.guards import TINY

# The largest standard deviation of a cosmic-ray blob, in pixels. A wider one could be a star.
_MAX_BLOB_SIGMA = 0.68
_NORMAL_UPPER_QUARTILE = 0.6745


class NoisyImage(NamedTuple):
    """A noisy image with its ground truth. The arrays have shape (channels, *spatial_shape)."""

    clean: np.ndarray
    noisy: np.ndarray
    scale: np.ndarray
    """The true noise scale at each sample."""
    outlier_mask: np.ndarray | bool = False
    """Where a large error makes the sample an outlier. Elsewhere its expectation is `clean`."""
    poisson_model: Poisson | None = None
    """The `scale` argument of `denoise` that describes the noise exactly, if there is one."""


def _draw_standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw float32 standard normal values of `shape`."""
    return rng.standard_normal(shape, np.float32)


def _draw_scale_map(
    rng: np.random.Generator,
    clean: np.ndarray,
    noise_level: float,
    signal_dependence_probability: float,
) -> np.ndarray:
    """Draw a noise scale of about `noise_level` for each sample of `clean`.

    It is a power of the intensity with probability `signal_dependence_probability`, and sometimes
    varies with the channel or the position.
    """
    scale = np.full(clean.shape, noise_level, np.float32)
    if len(clean) > 1 and rng.random() < 0.4:
        scale *= draw_log_uniform(rng, 0.6, 1.6, len(clean)).reshape(-1, *[1] * (clean.ndim - 1))
    if rng.random() < 0.06:
        scale *= np.exp(rng.uniform(0.1, 0.7) * draw_random_field(rng, clean.shape[1:], 20))
    if rng.random() < signal_dependence_probability:
        intensity = np.maximum(clean, 0) + draw_log_uniform(rng, 1, 100)
        scale *= (intensity / intensity.mean()) ** rng.choice([0.5, 0.5, rng.uniform(-0.3, 0.6)])
    return scale


def add_gaussian_noise(
    rng: np.random.Generator, clean: np.ndarray, noise_level: float
) -> NoisyImage:
    """Add white Gaussian noise to `clean`."""
    scale = _draw_scale_map(rng, clean, noise_level, 0.1)
    return NoisyImage(clean, clean + scale * _draw_standard_normal(rng, clean.shape), scale)


def add_student_noise(
    rng: np.random.Generator, clean: np.ndarray, noise_level: float
) -> NoisyImage:
    """Add Student's t noise with 1 (Cauchy) to 6 degrees of freedom, scaled by its MAD."""
    dof = 1 if rng.random() < 0.5 else draw_log_uniform(rng, 1.3, 6)
    scale = _draw_scale_map(rng, clean, noise_level, 0.04)
    errors = rng.standard_t(dof, clean.shape) * (_NORMAL_UPPER_QUARTILE / stats.t.ppf(0.75, dof))
    return NoisyImage(clean, clean + scale * errors, scale, True)


def add_skewed_noise(rng: np.random.Generator, clean: np.ndarray, noise_level: float) -> NoisyImage:
    """Add Rician noise (a complex magnitude), log-gamma (log speckle) or uniform noise."""
    shape = clean.shape
    scale = np.full(clean.shape, noise_level)
    if rng.random() < 0.35:
        clean = np.abs(clean - rng.random() * np.median(clean))
        noisy = np.hypot(
            clean + noise_level * _draw_standard_normal(rng, shape),
            noise_level * _draw_standard_normal(rng, shape),
        )
        rician_mean = np.hypot(
            clean, noise_level * np.sqrt(1 + 0.57 / (1 + (clean / noise_level) ** 2))
        )
        return NoisyImage(rician_mean, noisy, scale)
    errors = (
        np.log(rng.gamma(draw_log_uniform(rng, 1, 8), size=shape))
        if rng.random() < 0.7
        else rng.random(shape)
    )
    return NoisyImage(clean, clean + noise_level * (errors - errors.mean()) / errors.std(), scale)


def add_poisson_noise(
    rng: np.random.Generator, clean: np.ndarray, noise_level: float
) -> NoisyImage:
    """Draw photon counts from `clean`, sometimes with electron multiplication and read noise."""
    clean = np.maximum(clean - (rng.random() < 0.4) * clean.min(), 0) + 0.1
    mean_count = (
        draw_log_uniform(rng, 0.07, 5)
        if rng.random() < 0.55
        else np.median(clean) ** 2 / noise_level**2
    )
    gain = np.float32(max(np.median(clean), 0.3 * clean.mean(), 3) / max(mean_count, 0.07))
    photons = rng.poisson(clean / gain)
    excess_variance = 0
    if rng.random() < 0.45:
        excess_variance = 1 / draw_log_uniform(rng, 1, 20)
        photons = excess_variance * rng.gamma(photons / excess_variance)
    read_noise = (
        (rng.random() < 0.5) * draw_log_uniform(rng, 0.02, 1) * max(np.sqrt(mean_count), 0.7)
    )
    noisy = gain * (photons + read_noise * _draw_standard_normal(rng, clean.shape))
    scale = gain * np.sqrt(clean / gain * (1 + excess_variance) + read_noise**2)
    return NoisyImage(
        clean,
        noisy,
        scale,
        poisson_model=None if excess_variance else Poisson(1 / float(gain), float(read_noise)),
    )


def add_speckle_noise(
    rng: np.random.Generator, clean: np.ndarray, _noise_level: float
) -> NoisyImage:
    """Multiply `clean` by gamma-distributed speckle of 1 to 16 looks, in intensity or amplitude."""
    clean = np.maximum(clean, 0) + 1
    look_count = max(1, draw_log_uniform(rng, 0.5, 16))
    gains = rng.gamma(look_count, size=clean.shape) ** rng.choice([1, 1, 1, 0.5])
    return NoisyImage(clean, clean * gains / gains.mean(), clean * gains.std() / gains.mean())


def _draw_transfer_function(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw the gain of a random filter at the `rfftn` frequencies of an array of `shape`.

    There are five families, because a network trained on one family of noise spectra takes any
    other for signal.
    """
    frequencies = np.meshgrid(
        *map(fft.fftfreq, shape[:-1]), fft.rfftfreq(shape[-1]), indexing="ij", sparse=True
    )
    cutoff = (
        draw_log_uniform(rng, 0.05, 0.45)
        if rng.random() < 0.5
        else draw_log_uniform(rng, 0.11, 0.35)
    )
    axis_scales = np.exp(rng.normal(0, 0.1 if rng.random() < 0.8 else 0.7, len(shape)))
    axis_scales[:-2] *= rng.random() < 0.3  # the noise of different slices is usually independent
    if rng.random() < 0.07:  # a scanner's amplifier correlates the noise along one axis
        axis_scales[rng.integers(len(shape))] *= len(shape) == 1
    frequencies = [
        axis_scale * frequency
        for axis_scale, frequency in zip(axis_scales, frequencies, strict=True)
    ]
    radius = np.sqrt(sum(frequency**2 for frequency in frequencies))
    match rng.integers(5):
        case 0:
            gain = np.exp(-((radius / cutoff) ** 2) / 2)
        case 1:
            gain = np.exp(-((radius / cutoff) ** rng.uniform(1, 3)) / 2)
        case 2:
            gain = 1 / (1 + (radius / cutoff) ** rng.uniform(1.2, 5))
        case 3:
            box_responses = (
                np.abs(np.sinc(frequency / (2.4 * cutoff))) for frequency in frequencies
            )
            gain = np.prod(np.broadcast_arrays(*box_responses), axis=0) ** rng.integers(1, 3)
        case _:  # sharpened, or from a tomogram's ramp filter
            gain = (radius / cutoff + draw_log_uniform(rng, 0.05, 2)) ** rng.uniform(
                0.3, 1
            ) * np.exp(-((radius / cutoff) ** 2) / 2)
    ripple = rng.normal(0, rng.uniform(0, 0.35), 7) * (rng.random() < 0.7)
    gain = gain + draw_log_uniform(rng, 0.003, 0.3) * (rng.random() < 0.6)
    return np.float32(gain * np.exp(np.interp(np.sqrt(radius), np.linspace(0, 0.85, 7), ripple)))


def correlate_noise(rng: np.random.Generator, noisy_image: NoisyImage) -> NoisyImage:
    """Filter the noise of `noisy_image`, to correlate it in space and sometimes across channels."""
    clean = noisy_image.clean
    spatial_shape = noisy_image.clean.shape[1:]
    noise = np.float32(noisy_image.noisy - clean)

    def apply_random_filter(noise: np.ndarray) -> np.ndarray:
        filtered = fft.irfftn(
            fft.rfftn(noise, spatial_shape) * _draw_transfer_function(rng, spatial_shape),
            spatial_shape,
        )
        return filtered * (noise.std() / (filtered.std() + TINY))

    if len(clean) > 1 and rng.random() < 0.6:
        channel_mean = noise.mean(axis=0, keepdims=True)
        filtered = draw_log_uniform(rng, 0.5, 4) * apply_random_filter(
            channel_mean
        ) + apply_random_filter(noise - channel_mean)
    else:
        filtered = apply_random_filter(noise)
    factor = rng.uniform(0.4, 1.1)
    noisy = clean + filtered * (factor * noise.std() / (filtered.std() + TINY))
    return NoisyImage(clean, noisy, factor * noisy_image.scale)


def add_correlated_noise(
    rng: np.random.Generator, clean: np.ndarray, noise_level: float
) -> NoisyImage:
    """Add spatially correlated Gaussian noise to `clean`."""
    scale = _draw_scale_map(rng, clean, noise_level, 0.45)
    return correlate_noise(
        rng, NoisyImage(clean, clean + scale * _draw_standard_normal(rng, clean.shape), scale)
    )


def attach_empirical_scale(clean: np.ndarray, noisy: np.ndarray) -> NoisyImage:
    """Build a `NoisyImage` whose scale is the local RMS of `noisy - clean`, over 13 x 13 pixels.

    This is for noise whose scale has no closed form.
    """
    power = ndimage.uniform_filter(np.float32(noisy - clean) ** 2, 13, axes=(-2, -1))
    return NoisyImage(clean, noisy, np.sqrt(np.maximum(power, 0) + 0.02 * power.mean()))


def add_camera_noise(rng: np.random.Generator, clean: np.ndarray, noise_level: float) -> NoisyImage:
    """Pass `clean`, of 1 or 3 channels, through a simulated camera and sometimes through JPEG.

    A gray image is recorded in color, and reduced to one channel or to the mean of the three.
    """
    tint = draw_log_uniform(rng, 0.5, 1.2, (3, 1, 1)) if len(clean) == 1 else 1
    pair = cameras.simulate_camera_pipeline(
        rng, np.float32(clean * tint), noise_level * draw_log_uniform(rng, 0.3, 1.3)
    )
    if rng.random() < 0.6:
        pair = cameras.compress_jpeg(rng, *pair, rng.choice([70, 92]))
    if len(clean) == 1:
        channel_weights = np.eye(3)[rng.integers(3)] if rng.random() < 0.6 else np.full(3, 1 / 3)
        pair = (np.tensordot(channel_weights, image, 1)[None] for image in pair)
    return attach_empirical_scale(*pair)


def add_quantization_noise(
    rng: np.random.Generator, clean: np.ndarray, _noise_level: float
) -> NoisyImage:
    """Quantize `clean` with a step that exceeds the Gaussian noise added before and after."""
    step = np.abs(np.diff(clean)).mean() * draw_log_uniform(rng, 1, 30) + 0.2
    sigma_before, sigma_after = step * draw_log_uniform(rng, 0.01, 0.3, 2) * (rng.random(2) < 0.5)
    noisy = step * np.round((clean + sigma_before * _draw_standard_normal(rng, clean.shape)) / step)
    scale = np.sqrt(step**2 / 12 + sigma_before**2 + sigma_after**2)
    return NoisyImage(
        clean,
        noisy + sigma_after * _draw_standard_normal(rng, clean.shape),
        np.full(clean.shape, scale),
    )


def add_stripes(rng: np.random.Generator, noisy_image: NoisyImage) -> NoisyImage:
    """Add a Gaussian offset to each row or to each column of `noisy_image`."""
    shape = list(noisy_image.clean.shape)
    shape[rng.choice([-1, -2])] = 1
    relative_scale = draw_log_uniform(rng, 0.25, 1.3)
    offsets = (
        relative_scale * np.median(noisy_image.scale) * _draw_standard_normal(rng, tuple(shape))
    )
    return noisy_image._replace(
        noisy=noisy_image.noisy + offsets,
        scale=noisy_image.scale * np.hypot(1, relative_scale),
        poisson_model=None,
    )


def add_impulses(rng: np.random.Generator, noisy_image: NoisyImage, dense: bool) -> NoisyImage:
    """Add hot or dead pixels; if `dense`, more of them, random values or salt-and-pepper noise."""
    noisy = noisy_image.noisy
    shape = noisy_image.noisy.shape
    kind_draw = rng.random()
    rate = rng.uniform(0.04, 0.3) if dense else draw_log_uniform(rng, 2e-4, 0.03)
    uniform_draws = rng.random(shape if rng.random() < 0.8 else shape[1:])
    if dense and kind_draw < 0.36:
        values = rng.uniform(0, 255, shape)
    elif dense and kind_draw < 0.6:
        rate = rng.uniform(0.03, 0.82)
        values = 255.0 * (rng.random(shape) < (0.5 if rng.random() < 0.85 else rng.random()))
        noisy = noisy.clip(0, 255)
        noisy_image = noisy_image._replace(clean=noisy_image.clean.clip(0, 255))
    else:
        relative_amplitudes = (
            rng.exponential(size=shape) if rng.random() < 0.7 else rng.lognormal(0, 1.5, shape)
        )
        amplitude = (
            draw_log_uniform(rng, 8, 80) if rng.random() < 0.75 else draw_log_uniform(rng, 80, 1e8)
        )
        relative_amplitudes = relative_amplitudes * (
            rng.choice([-1, 1], shape) if rng.random() < 0.2 else rng.choice([1, 1, 1, -1])
        )
        values = noisy + amplitude * _estimate_outlier_unit(noisy_image) * relative_amplitudes
        rate = 0.6 * rate
    is_impulse = np.broadcast_to(uniform_draws < rate, shape)
    return noisy_image._replace(
        noisy=np.where(is_impulse, values, noisy),
        outlier_mask=noisy_image.outlier_mask | is_impulse,
    )


def _estimate_outlier_unit(noisy_image: NoisyImage) -> float:
    """Return a noise scale of which a few multiples are an outlier, even in sparse counts.

    It is at least 2 gray levels, so that an image without noise gets outliers too.
    """
    errors = np.abs(noisy_image.noisy - noisy_image.clean).ravel()[::7]
    tail_scale = 0 if np.any(noisy_image.outlier_mask) else np.quantile(errors, 0.995) / 2.8
    return max(np.median(noisy_image.scale), tail_scale, 2)


def add_cosmic_rays(
    rng: np.random.Generator, noisy_image: NoisyImage, wide: bool = False
) -> NoisyImage:
    """Add cosmic-ray hits of random amplitude and sign; if `wide`, dilate them up to 3 x 3."""
    amplitude = (
        _estimate_outlier_unit(noisy_image)
        * rng.choice([1, 1, -1])
        * draw_log_uniform(rng, 1, 6 if rng.random() < 0.85 else 1e7)
    )
    added = amplitude * draw_cosmic_rays(rng, noisy_image.noisy.shape, include_blobs=True)
    if wide:
        added = ndimage.maximum_filter(np.abs(added), rng.integers(1, 4), axes=(-2, -1))
    return noisy_image._replace(
        noisy=noisy_image.noisy + added, outlier_mask=noisy_image.outlier_mask | (added != 0)
    )


def draw_cosmic_rays(
    rng: np.random.Generator, shape: tuple[int, ...], include_blobs: bool
) -> np.ndarray:
    """Draw an array of `shape` with independent hits in each plane, in units of the noise scale.

    The hits are tracks, blocks up to 3 pixels wide, and with `include_blobs` also blurred spots.
    """
    kind = rng.choice([0, 0, 0, 1, 1, 2, 3, 3] if include_blobs else [0, 0, 1])
    rate = draw_log_uniform(rng, 3e-4, 4e-3)
    is_sparse = rng.random() < 0.4

    def draw_plane(plane_shape: tuple[int, ...]) -> np.ndarray:
        if kind == 0:
            return skies.draw_sharp_hits(rng, plane_shape)
        if kind == 1:
            seeds = (rng.random(plane_shape) < rate / 2) * draw_log_uniform(
                rng, 10, 300, plane_shape
            )
            return ndimage.maximum_filter(seeds, rng.integers(2, 4, 2))
        if kind == 2:
            return skies.draw_diffuse_hits(rng, plane_shape, _MAX_BLOB_SIGMA)
        single_pixels, cores = (
            (rng.random(plane_shape) < probability) * rng.lognormal(2.5, 1.2, plane_shape)
            for probability in (8 * rate, rate)
        )
        rims = ndimage.gaussian_filter(cores, rng.uniform(0.6, 1.1)) * rng.lognormal(
            0, 0.4, plane_shape
        )
        return single_pixels + cores + rng.uniform(1, 3) * rims

    def thin_hits(added: np.ndarray) -> np.ndarray:
        labels, hit_count = ndimage.label(added, np.ones((3, 3)))
        return added * (rng.random(hit_count + 1) < 0.15)[labels] if is_sparse else added

    return np.reshape([thin_hits(draw_plane(shape[-2:])) for _ in np.ndindex(shape[:-2])], shape)


def draw_lines(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw an image of `shape` with straight lines, in units of the noise scale.

    They are 1 or sometimes 2 pixels wide, and at least 28 pixels long.
    """
    image = Image.new("F", shape[::-1])
    for _ in range(rng.integers(2, 6 + np.prod(shape) // 3000)):
        angle = np.pi * (rng.random() if rng.random() < 0.6 else rng.integers(4) / 4)
        half_segment = draw_log_uniform(rng, 14, 150) * np.array([np.cos(angle), np.sin(angle)])
        midpoint = rng.random(2) * shape[::-1]
        amplitude = rng.choice([-1, 1]) * draw_log_uniform(rng, 2, 1000)
        endpoints = np.r_[midpoint - half_segment, midpoint + half_segment].round().tolist()
        ImageDraw.Draw(image).line(endpoints, fill=float(amplitude), width=1 + (rng.random() < 0.2))
    return np.asarray(image)


def draw_missing_mask(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw a mask that broadcasts to `shape`: scattered samples, patches, a region or columns."""
    match rng.integers(4):
        case 0:
            return rng.random(shape) < draw_log_uniform(rng, 0.02, 0.6)
        case 1:
            return draw_random_field(rng, shape[1:], draw_log_uniform(rng, 0.7, 4)) > rng.uniform(
                0.8, 2
            )
        case 2:
            return draw_random_field(rng, shape[1:], 30) > rng.uniform(-0.8, 1)
        case _:
            return rng.random(shape[-1]) < 0.06
