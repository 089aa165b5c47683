"""`denoise`: accuracy, equivariance, missing data, options and tiling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import draw_shapes_image, rms
from scipy import ndimage

from jaxlpa import Status, denoise
from jaxlpa._estimators.denoise import network, tiling
from jaxlpa._execution import codegen

CLEAN = draw_shapes_image()


@pytest.fixture
def noisy(rng):
    return CLEAN + 5 * rng.standard_cauchy(CLEAN.shape)


def compute_best_median_error(noisy, clean):
    """Return the lowest RMS error of median filters of three sizes on `noisy`."""
    return min(rms(ndimage.median_filter(noisy, size) - clean) for size in (3, 5, 7))


@pytest.mark.parametrize(
    "noise",
    [
        lambda rng, shape: 15 * rng.standard_normal(shape),
        lambda rng, shape: 10 * rng.standard_t(3, shape),
        lambda rng, shape: 5 * rng.standard_cauchy(shape),
        lambda rng, shape: (
            rng.normal(0, 5, shape) + (rng.random(shape) < 0.1) * rng.exponential(300, shape)
        ),
    ],
    ids=["normal", "t3", "cauchy", "hot"],
)
def test_denoise_outperforms_best_median_filter(rng, noise):
    noisy = CLEAN + noise(rng, CLEAN.shape)
    assert rms(denoise(noisy) - CLEAN) < 0.85 * compute_best_median_error(noisy, CLEAN)


@pytest.mark.parametrize(("factor", "offset"), [(-1, 0), (1e-12, 0), (1e25, 0), (1, 1e9)])
def test_denoise_is_equivariant_to_scale_offset_and_sign(noisy, factor, offset):
    assert_allclose((denoise(noisy * factor + offset) - offset) / factor, denoise(noisy), atol=0.05)


def test_result_is_independent_of_dtype_and_memory_layout(noisy):
    integers = np.clip(noisy, 0, 255).round()
    expected = denoise(integers)
    read_only = integers.copy()
    read_only.flags.writeable = False
    for variant in (
        integers.astype(np.uint8),
        integers.astype(">i2"),
        integers.astype(">f4"),
        read_only,
        np.asfortranarray(integers),
        integers.tolist(),
    ):
        result = denoise(variant)
        assert isinstance(result, np.ndarray) and result.dtype.kind == "f"
        assert_allclose(result, expected, atol=0.01)


@pytest.mark.parametrize("spike", [5000, 3e38, -np.inf])
def test_denoise_removes_spikes_at_border(rng, spike):
    image = (CLEAN + 5 * rng.standard_normal(CLEAN.shape)).astype(np.float32)
    indices = ([0, 63, 10, 25], [0, 30, 0, 30])
    expected = denoise(image)
    image[indices] = spike
    result = denoise(image)
    assert_allclose(result[indices], CLEAN[indices], atol=10)
    assert rms(result - expected) < 0.5


def test_denoise_removes_blobs_and_preserves_stars_and_lines(rng):
    rows, columns = np.mgrid[:64, :64]
    clean = 100 + 500 * np.exp(-((rows - 15.3) ** 2 + (columns - 15) ** 2) / (2 * 1.4**2))
    clean[:, 50:52] += 200
    image = clean + 5 * rng.standard_normal(clean.shape)
    image[40:43, 20:23] += 1000
    result = denoise(image)
    assert_allclose(result[38:45, 18:25], 100, atol=15)
    assert_allclose(
        (result - 100)[10:21, 10:21].sum(), (clean - 100)[10:21, 10:21].sum(), rtol=0.05
    )
    assert_allclose(result[:, 50:52], 300, atol=20)


def test_spike_width_removes_wider_blobs(rng):
    image = 100 + 5 * rng.standard_normal((64, 64))
    image[4:10, 50:56] += 1000
    image[30:45, 20:35] += 1000
    assert denoise(image)[6, 52] > 1000
    assert_allclose(denoise(image, spike_width=15), 100, atol=15)


def test_denoise_preserves_noise_free_data():
    assert_allclose(denoise(np.full((64, 64), 0.3)), 0.3, rtol=1e-6)
    assert_array_equal(denoise(np.zeros((64, 64))), 0)
    step = np.tile(np.repeat([1.0, 4.0], 32), (64, 1))
    spiked = step.copy()
    spiked[20, 20] = 70
    assert_allclose(denoise(spiked), step, atol=1e-3)


@pytest.mark.parametrize(
    "shape", [(2, 3), *(pytest.param((1, n), marks=pytest.mark.slow) for n in (1, 48))]
)
def test_tiny_images_keep_their_shape_and_range(noisy, shape):
    image = noisy[: shape[0], : shape[1]]
    result = denoise(image)
    assert result.shape == shape
    assert image.min() - 1e-3 <= result.min() <= result.max() <= image.max() + 1e-3
    assert result.std() <= 0.9 * image.std()


def test_missing_pixels_have_no_effect_and_are_returned_unchanged(noisy):
    mask = np.zeros(noisy.shape, bool)
    mask[20:24, 26:30] = mask[0, 0] = True
    with_nan, with_sentinel = np.where(mask, np.nan, noisy), np.where(mask, -999, noisy)
    expected = denoise(with_nan)
    assert_array_equal(np.isnan(expected), mask)
    assert_allclose(denoise(with_sentinel, mask=mask), np.where(mask, -999, expected))
    masked = denoise(np.ma.array(with_sentinel, mask=mask))
    assert_array_equal(masked.mask, mask)
    assert_allclose(masked.filled(np.nan), expected)
    fit = denoise(with_nan, fill=True, return_fit=True)
    assert_allclose(fit.value[mask], CLEAN[mask], atol=10)
    assert_array_equal(fit.status, mask * Status.FILLED)


def test_fill_returns_nan_far_from_data(noisy):
    noisy[:, 30:] = np.nan
    fit = denoise(noisy, fill=True, return_fit=True)
    assert np.isnan(fit.value[:, 40:]).all() and np.all(fit.status[:, 40:] == Status.NO_DATA)
    assert np.isnan(denoise(np.full((64, 64), np.nan), fill=True)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gain", "max_error_ratio"), [(0.2, 0.9), (-0.2, 1.1)], ids=["correlated", "anticorrelated"]
)
def test_joint_color_denoising_helps_correlated_channels_without_leakage(
    gain, max_error_ratio, rng
):
    clean = np.dstack([CLEAN / 4, 60 + gain * CLEAN, CLEAN / 3, np.full_like(CLEAN, 30)])
    noisy = clean + 6 * rng.standard_cauchy(clean.shape) * [1, 1, 1, 0]
    joint = denoise(noisy, channel_axis=-1)
    separate = np.dstack([denoise(noisy[..., k]) for k in range(4)])
    assert rms(joint - clean) < max_error_ratio * rms(separate - clean)
    assert_allclose(joint[..., 3], 30, rtol=1e-6)
    with pytest.raises(ValueError, match="channel_axis=-1"):
        denoise(noisy)


@pytest.mark.slow
def test_volume_outperforms_slices_and_frames_are_independent(rng):
    clean = np.stack([np.roll(CLEAN, k // 3, axis=0) for k in range(8)])
    noisy = clean + 10 * rng.standard_cauchy(clean.shape)
    frames = denoise(noisy, axes=(1, 2))
    assert_allclose(frames[5], denoise(noisy[5]), atol=0.01)
    assert rms(denoise(noisy) - clean) < 0.9 * rms(frames - clean)


@pytest.mark.slow
def test_signal_dependent_noise_is_removed_at_all_levels(rng):
    clean = np.tile(np.repeat([1000.0, 30000.0], 64), (128, 1))
    fit = denoise(rng.poisson(clean / 3) * 3, return_fit=True)
    for side in (np.s_[:, :40], np.s_[:, -40:]):
        noise = np.sqrt(3 * clean[side].mean())
        assert_allclose(np.median(fit.scale[side]), noise, rtol=0.15)
        assert rms(fit.value[side] - clean[side]) < noise / 4


def test_strength_and_scale_control_smoothing(noisy):
    detail = noisy + 8 * np.sin(np.arange(64) * 1.3)
    roughness = [rms(np.diff(denoise(detail, strength=strength)[:8])) for strength in (0.4, 1, 2)]
    assert roughness == sorted(roughness, reverse=True)
    assert_allclose(denoise(noisy, scale=14), denoise(noisy, scale=7, strength=2), atol=1e-3)


def test_leniency_preserves_small_spikes_and_removes_huge_ones(rng):
    clean = 100 + 60.0 * (rng.random((64, 64)) < 0.03)
    image = clean + 5 * rng.standard_normal(clean.shape)
    image[30, 30] = 1e30
    assert rms(denoise(image, leniency=6) - clean) < 0.4 * rms(denoise(image) - clean)


@pytest.mark.parametrize("degrees_of_freedom", [1, 3, 1000])
def test_denoise_outperforms_wide_median_on_flat_field(rng, degrees_of_freedom):
    noise = 10 * rng.standard_t(degrees_of_freedom, (128, 128))
    assert rms(denoise(noise)) < rms(ndimage.median_filter(noise, 9))


def test_noise_free_drawing_keeps_psnr_above_45_decibels():
    drawing = draw_shapes_image(128)
    drawing[20], drawing[:, 100:102] = 250, 0
    assert rms(denoise(drawing) - drawing) < 255 * 10 ** (-45 / 20)


def test_block_of_fill_values_is_removed_without_artifacts(rng):
    image = 100 + 5 * rng.standard_normal((64, 64))
    image[20:23, 40:43] = -1e30
    assert_allclose(denoise(image), 100, atol=10)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((152, 141), {}),
        pytest.param((3, 150, 141), {"channel_axis": 0}, marks=pytest.mark.slow),
        pytest.param((50, 130, 61), {}, marks=pytest.mark.slow),
        pytest.param((700,), {}, marks=pytest.mark.slow),
    ],
)
def test_tiled_result_matches_untiled_result(shape, options, rng, monkeypatch):
    values = rng.standard_t(2, shape).cumsum(-1).cumsum(0) / 10 + rng.standard_t(3, shape)
    values[rng.random(shape) < 0.05] = np.nan
    dimension = len(shape) - len(options)
    monkeypatch.setattr(tiling, "_TILE_SAMPLES", {1: 2**9, 2: 2**14, 3: 2**12}[dimension])
    tiled = denoise(values, fill=True, **options)
    map_tiles = tiling.map_tiles

    def map_single_tile(*arguments, **options):
        overrides = {"max_whole_length": 10**6, "use_common_tile": False, "cache_elements": 2**30}
        return map_tiles(*arguments, **options | overrides)

    monkeypatch.setattr(tiling, "map_tiles", map_single_tile)
    assert_allclose(tiled, denoise(values, fill=True, **options), atol=2e-3)


def test_network_weights_are_below_8_megabytes():
    assert network.load_weights(np.dtype("f4")).nbytes < 8e6


@pytest.mark.slow
def test_bfloat16_network_preserves_error(rng, monkeypatch):
    clean = draw_shapes_image(128)
    noisy = clean + 10 * rng.standard_t(3, clean.shape)
    full = denoise(noisy)
    monkeypatch.setattr(codegen, "has_native_bfloat16", lambda: True)
    reduced = denoise(noisy)
    assert 0 < abs(20 * np.log10(rms(reduced - clean) / rms(full - clean))) < 0.02


def test_outliers_are_pixels_with_low_robustness_weight(rng):
    image = CLEAN + 5 * rng.standard_normal(CLEAN.shape)
    is_outlier = rng.random(image.shape) < 0.02
    fit = denoise(image + 100 * is_outlier, return_fit=True)
    assert fit.outliers[is_outlier].mean() > 0.95 and fit.outliers[~is_outlier].mean() < 0.003
    assert_array_equal(fit.outliers, fit.robustness < 0.5)
    assert 0.85 < np.mean(np.abs(fit.value - CLEAN) < 2 * fit.stderr) < 0.99


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((2, 9, 9, 9)), {}, "axes="),
        (np.zeros((0, 9)), {}, "at least one sample"),
        (3.0, {}, "image has shape"),
        ([[1, 2], [3]], {}, "image is not an array"),
        (np.zeros((9, 9), complex), {}, "real numbers"),
        (np.zeros((9, 9)), {"channel_axis": 2}, "channel_axis is 2"),
        (np.zeros((9, 9)), {"strength": 0}, "strength has the value 0"),
        (np.zeros((9, 9)), {"scale": np.nan}, "scale has the value nan"),
        (np.zeros((9, 9)), {"spike_width": 99}, "spike_width is 99"),
    ],
)
def test_invalid_input_error_names_argument(image, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        denoise(image, **options)


@pytest.mark.parametrize("fill", [1e7, 1e20, -3.4e38])
def test_fill_value_regions_do_not_affect_other_pixels(fill, rng):
    rows, columns = np.indices((64, 64))
    filled = rows + columns < 36
    filled[45, 10:13] = filled[55, 30:36] = filled[20:26, 50] = True
    image = np.where(filled, fill, 100 + 5 * rng.standard_normal((64, 64)))
    with pytest.warns(UserWarning, match="counts as missing"):
        result = denoise(image)
    errors = np.abs(result - 100)[~filled]
    assert_array_equal(result[filled], fill)
    assert errors.max() < 15
    assert np.median(errors) < 0.7
