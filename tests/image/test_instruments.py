"""`denoise` on the kinds of noise and of images that real instruments record."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import draw_shapes_image, rms
from scipy import ndimage

from jaxlpa import Poisson, denoise

SHAPE = (256, 256)
ROWS, COLUMNS = np.indices(SHAPE)


def test_correlated_noise_is_removed_and_its_scale_estimated(rng):
    noise = ndimage.gaussian_filter(rng.normal(size=SHAPE), 1.2)
    fit = denoise(noise, return_fit=True)
    assert fit.value.std() < 0.45 * noise.std()
    assert_allclose(np.median(fit.scale), noise.std(), rtol=0.2)


def test_denoise_outperforms_gaussian_filters_on_upsampled_image(rng):
    clean = draw_shapes_image(128)
    clean, noisy = (ndimage.zoom(image, 2) for image in (clean, rng.normal(clean, 15)))
    best_error = min(rms(ndimage.gaussian_filter(noisy, width) - clean) for width in (1, 1.5, 2, 3))
    assert rms(denoise(noisy) - clean) < 0.7 * best_error


@pytest.mark.parametrize(
    "draw_signal",
    [
        *(lambda rng, p=p: 20 * rng.gamma(4 * rng.poisson(p, SHAPE), 1 / 4) for p in (0.3, 1, 3)),
        lambda rng: rng.poisson(0.3, SHAPE),
        lambda rng: rng.exponential(size=SHAPE),
    ],
    ids=["dim multiplier", "multiplier", "bright multiplier", "counts", "speckle"],
)
def test_denoise_preserves_flux_and_removes_hot_pixels(draw_signal, rng):
    signal = draw_signal(rng)
    assert_allclose(denoise(2 + signal).mean() - 2, signal.mean(), rtol=0.03)
    hot = rng.random(SHAPE) < 1e-3
    fit = denoise(signal + hot * 100 * signal.max(), return_fit=True)
    assert_allclose(fit.value.mean(), signal.mean(), rtol=0.03)
    assert fit.value.std() < 0.25 * signal.std()
    assert fit.outliers[hot].all() and fit.outliers[~hot].mean() < 1e-3


def test_residual_noise_does_not_increase_with_strength(rng):
    noise = rng.normal(size=SHAPE)
    residuals = [denoise(noise, strength=strength).std() for strength in (0.5, 1, 2, 4, 8)]
    # From 2 on the widest window is in use, and the residual varies by 0.1% of the noise.
    assert residuals[0] > residuals[1] > max(residuals[2:]) - 0.002 and residuals[1] < 0.1
    assert np.ptp(residuals[2:]) < 0.003


@pytest.mark.parametrize("period", [4, 5, 6, 6.3])
def test_denoise_preserves_lattice(period, rng):
    lattice = 100 * np.sin(2 * np.pi * COLUMNS / period) * np.sin(2 * np.pi * ROWS / period)
    assert rms(denoise(rng.normal(lattice)) - lattice) < 2


@pytest.mark.parametrize("step", [20, 60])
def test_denoise_recovers_quantized_plane(step, rng):
    plane = 5000 + 3.2 * COLUMNS + 2.4 * ROWS
    depth = np.uint16(rng.normal(step * np.round(plane / step), 2).round())
    assert rms(denoise(depth) - plane) < 0.35 * rms(depth - plane)


def test_denoise_removes_banding(rng):
    banded = rng.normal(100, 5, (128, 128)) + rng.normal(0, 4, (128, 1))
    assert denoise(banded).mean(axis=1).std() < 1


@pytest.mark.parametrize("fraction", [0.5, 0.7])
def test_denoise_outperforms_median_filters_on_dense_salt_and_pepper(fraction, rng):
    clean = draw_shapes_image(128)
    noisy = np.where(
        rng.random(clean.shape) < fraction, 255 * rng.integers(2, size=clean.shape), clean
    )
    best_error = min(rms(ndimage.median_filter(noisy, size) - clean) for size in (5, 7, 9, 13))
    assert rms(denoise(noisy) - clean) < 0.7 * best_error


def compute_flux_ratios(rng, width, height):
    """Return the denoised over the true flux of 64 stars of FWHM `width` and peak `height`."""
    sky = np.zeros(SHAPE)
    for row, column in 16 + 32 * np.indices((8, 8)).reshape(2, -1).T + rng.random((64, 2)):
        sky += height * 0.5 ** (4 * ((row - ROWS) ** 2 + (column - COLUMNS) ** 2) / width**2)
    images = np.stack([denoise(rng.normal(100 + sky)) - 100, sky])
    flux, true_flux = images.reshape(2, 8, 32, 8, 32)[:, :, 12:22, :, 12:22].sum(axis=(2, 4))
    return flux / true_flux


@pytest.mark.parametrize("width", [2, 2.5])
def test_bright_sharp_stars_keep_their_flux(width, rng):
    for height in (30, 100, 1000):
        ratios = compute_flux_ratios(rng, width, height)
        assert ratios.min() > 0.9 and ratios.max() < 1.2


def test_faint_stars_keep_80_percent_of_their_flux(rng):
    ratios = [
        compute_flux_ratios(rng, width, height) for width in (2, 2.5, 3) for height in (3, 4, 5)
    ]
    assert np.mean(ratios) > 0.8


def test_explicit_scale_reduces_error(rng):
    texture = 100 + 10 * ndimage.gaussian_filter(rng.normal(size=SHAPE), 0.7) / 0.4
    noisy = rng.normal(texture, 2)
    assert rms(denoise(noisy, scale=2) - texture) < min(2.7, rms(denoise(noisy) - texture))
    counts = rng.poisson(30 * texture)
    errors = [rms(denoise(counts, scale=scale) - 30 * texture) for scale in (Poisson(), None)]
    assert errors[0] < errors[1]


@pytest.mark.slow
def test_denoise_removes_low_frequency_chroma_noise(rng):
    clean = draw_shapes_image(128)[..., None] * [1, 0.9, 0.7]
    chroma_noise = ndimage.gaussian_filter(rng.normal(size=clean.shape), (2.5, 2.5, 0))
    chroma_noise -= chroma_noise.mean(axis=2, keepdims=True)
    noisy = clean + 5 * chroma_noise / chroma_noise.std() + rng.normal(0, 3, (128, 128, 1))
    errors = denoise(noisy, channel_axis=-1) - clean
    assert rms(errors - errors.mean(axis=2, keepdims=True)) < 0.55 * 5
