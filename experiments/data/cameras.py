"""Simulated camera pipelines, JPEG compression and upscaling.

Images have shape (channels, height, width). Each public function returns a clean and a noisy image.
"""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

from experiments.data.leaves import draw_log_uniform

ImagePair = tuple[np.ndarray, np.ndarray]
_LUMA_WEIGHTS = np.float32([0.3, 0.59, 0.11])


def _blur(planes: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter with standard deviation `sigma` to the last two axes of `planes`."""
    return ndimage.gaussian_filter(planes, sigma, axes=(-2, -1), truncate=3)


def _demosaic(raw: np.ndarray, bayer_masks: np.ndarray, method: str) -> np.ndarray:
    """Interpolate the Bayer mosaic `raw` (height, width) to an RGB image (3, height, width).

    `bayer_masks` (3, height, width) marks the samples of each color. `method` is "bilinear",
    "differences" (bilinear in the color differences), "corrected" (with Laplacian correction) or
    "directed" (Hamilton-Adams, along the axis of the smaller gradient).
    """

    def correlate_axis(array: np.ndarray, taps: list[float], axis: int) -> np.ndarray:
        return ndimage.correlate1d(array, taps, axis, mode="mirror")

    def interpolate_bilinear(array: np.ndarray) -> np.ndarray:
        return correlate_axis(correlate_axis(array, [0.5, 1, 0.5], 0), [0.5, 1, 0.5], 1)

    # These methods add the second difference of the red or blue samples to the green estimate.
    uses_laplacian = method in ("corrected", "directed")
    taps = [-0.25 * uses_laplacian, 0.5, 0.5 * uses_laplacian, 0.5, -0.25 * uses_laplacian]
    vertical, horizontal = (correlate_axis(raw, taps, axis) for axis in (0, 1))
    green = (vertical + horizontal) / 2
    if method == "directed":
        gradient_magnitudes = [
            abs(correlate_axis(raw, [1, 0, -1], index))
            + abs(correlate_axis(raw, [1, 0, -2, 0, 1], index))
            for index in (0, 1)
        ]
        green = np.where(gradient_magnitudes[0] < gradient_magnitudes[1], vertical, horizontal)
    green = np.where(bayer_masks[1], raw, green)
    base = green * (method != "bilinear")
    red, blue = (base + interpolate_bilinear((raw - base) * bayer_masks[index]) for index in (0, 2))
    return np.stack([red, green, blue])


def simulate_camera_pipeline(
    rng: np.random.Generator, image: np.ndarray, noise_level: float
) -> ImagePair:
    """Record the RGB `image` with a random sensor, and process it with and without sensor noise.

    The Bayer mosaic gets shot and read noise of about `noise_level` gray levels. Demosaicing, color
    correction, gamma, a tone curve, chroma blur, denoising and sharpening follow.
    """
    gamma = rng.choice([1, 1.8, 2.2, 2.2])
    red_gain, blue_gain = draw_log_uniform(rng, 1, 2.3, 2)
    white_balance = np.float32([red_gain, 1, blue_gain])
    color_matrix = np.eye(3) + rng.uniform(0, 0.9) * (np.eye(3) - rng.dirichlet([3] * 3, 3))
    color_matrix = np.float32(color_matrix * white_balance)
    radiance = (_blur(image, draw_log_uniform(rng, 0.3, 1.2)).clip(1, 255) / 255) ** np.float32(
        gamma
    )
    radiance = np.tensordot(np.linalg.inv(color_matrix), radiance, 1).clip(0)
    rows, columns = (np.indices(image.shape[1:]) + rng.integers(2, size=(2, 1, 1))) % 2
    bayer_masks = np.stack([rows + columns == k for k in range(3)])
    raw = (radiance * bayer_masks).sum(axis=0)
    shot_gain = (noise_level / 255) ** 2 * rng.uniform(0.5, 2)
    read_variance = (noise_level / 255 * draw_log_uniform(rng, 0.02, 0.5)) ** 2
    noise = rng.standard_normal(raw.shape, np.float32) * np.sqrt(
        shot_gain * raw + read_variance, dtype=np.float32
    )
    method = rng.choice(["bilinear", "differences", "corrected", "directed", "directed"])
    chroma_sigma = draw_log_uniform(rng, 0.6, 4) * (rng.random() < 0.7)
    denoise_strength = rng.uniform(0.3, 1) * (rng.random() < 0.5)
    denoise_sigma = rng.uniform(0.6, 1.6)
    sharpening = rng.uniform(0, 2) * (rng.random() < 0.6)
    sharpen_sigma = rng.uniform(0.6, 2)
    tone_curve_strength = rng.uniform(0, 0.7) * (gamma > 1)
    denoise_threshold = noise_level * draw_log_uniform(rng, 0.5, 3)

    def process_raw(raw: np.ndarray) -> np.ndarray:
        rgb = np.tensordot(color_matrix, _demosaic(raw, bayer_masks, method), 1)
        rgb = np.sign(rgb) * ((abs(rgb) + 0.01) ** (1 / gamma) - 0.01 ** (1 / gamma))
        rgb = np.float32(rgb / (1 - 0.01 ** (1 / gamma) * (gamma > 1))).clip(-0.1, 1.1)
        rgb = 255 * (rgb + tone_curve_strength * rgb * (1 - rgb) * (2 * rgb - 1))
        luma = np.tensordot(_LUMA_WEIGHTS, rgb, 1)
        chroma = _blur(rgb - luma, chroma_sigma)
        detail = luma - _blur(luma, denoise_sigma)
        luma = luma - denoise_strength * detail / (
            1 + (detail / denoise_threshold) ** 2
        )  # a weak denoiser
        sharpened = chroma + luma + sharpening * (luma - _blur(luma, sharpen_sigma))
        return np.float32(sharpened).clip(0, 255)

    return process_raw(raw), process_raw(raw + noise)


def compress_jpeg(
    rng: np.random.Generator, clean: np.ndarray, noisy: np.ndarray, min_quality: int
) -> ImagePair:
    """Pass `noisy` through JPEG at a random quality from `min_quality` to 99.

    `clean` is only clipped, so the detail that JPEG discards counts as noise.
    """
    options = {"quality": int(rng.integers(min_quality, 100)), "subsampling": int(rng.integers(3))}
    pixels = np.moveaxis(noisy.clip(0, 255).round().astype(np.uint8), 0, 2)
    groups = [pixels] if len(noisy) == 3 else np.moveaxis(pixels, 2, 0)

    def encode_and_decode(pixels: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", **options)
        return np.asarray(Image.open(file), np.float32)

    return clean.clip(0, 255), np.moveaxis(np.dstack(list(map(encode_and_decode, groups))), 2, 0)


def upscale_corner(rng: np.random.Generator, clean: np.ndarray, noisy: np.ndarray) -> ImagePair:
    """Resample the top left corner of both images to their full size, by a factor of up to 4."""
    factor = 2 if rng.random() < 0.3 else draw_log_uniform(rng, 1.05, 4)
    method = rng.choice(
        [Image.NEAREST, Image.BILINEAR, Image.BICUBIC, Image.BICUBIC, Image.LANCZOS]
    )
    _, height, width = clean.shape
    box = (0, 0, width / factor, height / factor)

    def resize_image(image: np.ndarray) -> np.ndarray:
        planes = map(Image.fromarray, np.float32(image))
        return np.stack([plane.resize((width, height), method, box) for plane in planes])

    return resize_image(clean), resize_image(noisy)
