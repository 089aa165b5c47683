"""`despike`: detection, inpainting, dtypes and out-of-core processing."""

import h5py
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw
from references import draw_shapes_image, rms
from scipy import ndimage

from jaxlpa import Poisson, denoise, despike, smooth, smooth_grid


def draw_stars(rng, size=128):
    """Draw Gaussian stars of random height and width."""
    image = np.zeros((size, size))
    for row, column in (8 + 16 * np.indices((size // 16,) * 2).reshape(2, -1).T)[::3]:
        distance = np.hypot(*(np.indices(image.shape).T - [row, column] - rng.random(2)).T)
        image += 10 ** rng.uniform(1, 4) * 0.5 ** ((2 * distance / rng.uniform(2.5, 4)) ** 2)
    return image


def draw_tracks(rng, shape, count, min_height=12):
    """Draw `count` straight tracks of up to 8 pixels, from 1 to 8 times `min_height` high."""
    added = np.zeros(shape)
    for _ in range(count):
        step = rng.choice([-1, 0, 1], 2) * rng.random(2) ** 0.2
        path = rng.random(2) * shape + np.arange(rng.integers(1, 9))[:, None] * step
        added[*np.clip(path, 0, np.array(shape) - 1).astype(int).T] = min_height * rng.uniform(1, 8)
    return added


def test_despike_removes_tracks_and_preserves_stars_and_other_samples(rng):
    sky = draw_stars(rng)
    added = draw_tracks(rng, sky.shape, 40) * (sky < 1)
    frame = 100 + sky + added + rng.standard_normal(sky.shape)
    clean, outliers = despike(frame)
    assert outliers[added > 0].mean() > 0.95
    assert outliers[~ndimage.binary_dilation(added > 0, np.ones((3, 3)))].mean() < 0.001
    assert_array_equal(clean[~outliers], frame[~outliers])
    assert rms((clean - sky - 100)[outliers]) < 3
    assert_allclose((clean - 100)[sky > 3].sum(), sky[sky > 3].sum(), rtol=0.005)


def draw_star_grid(rng, width, heights):
    """Draw 8 x 8 stars with the FWHM `width`, whose heights are drawn from `heights`."""
    centers = 8 + 16 * np.indices((8, 8)).reshape(2, -1).T + rng.random((64, 2))
    squared_distances = np.sum(
        (np.indices((128, 128))[..., None] - centers.T[:, None, None]) ** 2, axis=0
    )
    return 0.5 ** (4 * squared_distances / width**2) @ rng.choice(heights, 64)


def compute_min_flux_ratio(frame, **options):
    """Return the lowest fraction of its flux that a star of `draw_star_grid` keeps in `despike`."""
    cleaned, _ = despike(frame, **options)
    after, before = (image.reshape(8, 16, 8, 16).sum(axis=(1, 3)) for image in (cleaned, frame))
    return np.min(after / before)


@pytest.mark.parametrize("width", [1.6, 2, 2.5])
def test_sharp_stars_keep_their_flux(width, rng):
    assert compute_min_flux_ratio(rng.normal(draw_star_grid(rng, width, [30, 100, 1000]))) > 0.9


def test_sparse_stars_are_preserved_among_many_hot_pixels(rng):
    stars = draw_star_grid(rng, 3, [0] * 9 + [300])
    hot = (rng.random(stars.shape) < 0.03) * rng.uniform(20, 200, stars.shape) * (stars < 1)
    clean, _ = despike(rng.normal(stars) + hot)
    assert_allclose(clean[stars > 3].sum(), stars[stars > 3].sum(), rtol=0.02)


def test_psf_width_sets_sharpness_limit(rng):
    frame = rng.normal(draw_star_grid(rng, 1.3, [300]))
    assert (
        compute_min_flux_ratio(frame, psf_width=1.2)
        > 0.9
        > compute_min_flux_ratio(frame, psf_width=3)
    )


def test_tip_of_saturated_star_is_preserved(rng):
    rows, columns = np.indices((128, 128)) - 64
    frame = rng.normal(np.minimum(1e5 * 0.5 ** ((rows**2 + columns**2) / 2), 2000))
    frame[64:70, 64:66] = 2000
    assert not despike(frame)[1].any()


def test_despike_preserves_lattices_noise_free_peaks_and_text(rng):
    rows, columns = np.indices((128, 128))
    lattice = 100 * np.sin(np.pi * rows / 3) * np.sin(np.pi * columns / 3)
    assert despike(rng.normal(lattice))[1].mean() < 0.001
    assert not despike(1000 * np.exp(-((rows - 64) ** 2 + (columns - 64) ** 2) / 18))[1].any()
    page = Image.new("L", (128, 128), 255)
    canvas = ImageDraw.Draw(page)
    canvas.fontmode = "1"
    canvas.text((5, 90), "200 nm   EHT = 5 kV", 0)
    canvas.line((5, 110, 60, 110), 0)
    is_text = np.asarray(page) == 0
    assert despike(np.asarray(page))[1][is_text].mean() < 0.1


@pytest.mark.parametrize("mean", [0.1, 0.3])
def test_sparse_counts_keep_their_flux_beside_hot_pixels(mean, rng):
    counts = rng.poisson(mean, (128, 128))
    hot = np.where(rng.random(counts.shape) < 0.002, 1000, counts)
    assert_allclose(despike(hot)[0].mean(), counts.mean(), rtol=0.03)


@pytest.mark.slow
def test_peak_common_to_all_spectra_is_not_flagged(rng):
    cube = rng.normal(200 * 0.5 ** (4 * (np.arange(32) - 15.3) ** 2 / 2.4**2), size=(16, 16, 32))
    assert not despike(cube)[1][..., 13:19].any()


@pytest.mark.parametrize("dtype", [np.uint8, ">i2", np.int64, np.float16, np.float64])
def test_despike_preserves_dtype_and_inliers(dtype, rng):
    frame = (draw_shapes_image(128) / 2 + 30 + rng.standard_normal((128, 128))).astype(dtype)
    frame += 2**60 * (dtype == np.int64) // 2**20
    expected = frame.copy()
    frame[0, 0], frame[60, 20] = frame[0, 0] + 90, frame[60, 20] - 40
    for side, expected_flags in (("both", [1, 1]), ("bright", [1, 0]), ("dark", [0, 1])):
        clean, outliers = despike(frame, side=side)
        assert clean.dtype == frame.dtype and list(outliers[[0, 60], [0, 20]]) == expected_flags
        assert_array_equal(clean[~outliers], frame[~outliers])
        assert np.abs(clean.astype(float) - expected)[outliers].max() < 6


def test_missing_samples_are_neither_used_nor_changed(rng):
    frame = rng.standard_normal((128, 128))
    frame[5, 5], frame[40:50, 40:50], frame[39, 45], frame[90, 90] = np.nan, -999, 50, np.inf
    clean, outliers = despike(np.ma.masked_equal(frame, -999))
    assert np.argwhere(outliers).tolist() == [[39, 45], [90, 90]]
    assert np.isnan(clean[5, 5]) and (clean.data[40:50, 40:50] == -999).all()
    assert np.abs(clean[outliers]).max() < 3


@pytest.mark.slow
def test_despike_handles_series_volumes_and_wide_blobs(rng):
    truth = 20 * np.sin(np.arange(1000) / 40) + 200 * np.exp(-((np.arange(1000) - 500) ** 2) / 8)
    y = truth + rng.standard_normal(1000)
    y[[0, 100, 101, 300]] += 40
    y[700:707] += 60
    assert list(np.flatnonzero(despike(y)[1][:690])) == [0, 100, 101, 300]
    assert np.abs(despike(y, spike_width=7)[0] - truth)[600:].max() < 5
    volume = rng.standard_normal((16, 16, 16))
    volume[3, 4:9, 5] = 30
    assert_array_equal(despike(volume)[1], volume == 30)


@pytest.mark.slow
def test_narrow_image_matches_nan_padded_image(rng):
    strip = rng.standard_normal((13, 128)) + draw_tracks(rng, (13, 128), 12)
    clean, is_outlier = despike(strip, scale=1.0)
    padded = despike(np.pad(strip, [(0, 115), (0, 0)], constant_values=np.nan), scale=1.0)
    assert is_outlier[[0, -1]].any()
    assert_array_equal(is_outlier, padded[1][:13])
    assert_allclose(clean, padded[0][:13], atol=1e-4)


def test_integers_beyond_float_precision_are_preserved_exactly(rng):
    frame = 2**60 + rng.integers(0, 10**5, (64, 64))
    frame[20, 30] += 10**7
    clean, outliers = despike(frame)
    assert outliers.sum() == 1 and 0 < clean[20, 30] - 2**60 < 10**5
    assert_array_equal(clean[~outliers], frame[~outliers])


def test_spike_in_volume_is_inpainted_along_all_axes(rng):
    clean = np.indices((8, 8, 8)).sum(axis=0) / 2
    volume = clean + rng.standard_normal(clean.shape)
    volume[3, 4, 5] += 50
    result, outliers = despike(volume)
    assert np.argwhere(outliers).tolist() == [[3, 4, 5]] and abs(result[3, 4, 5] - 6) < 1


@pytest.mark.slow
def test_despike_supports_jit_vmap_and_grad(rng):
    frames = np.float32(rng.standard_normal((2, 32, 32)))
    frames[:, 9, 9] = 50
    clean, outliers = jax.jit(jax.vmap(despike))(frames)
    assert_allclose(clean, despike(frames, axes=(1, 2))[0], atol=1e-4)
    gradient = jax.jit(jax.grad(lambda y: despike(y)[0][9, 9]))(frames[0])
    assert outliers.sum() == 2 and abs(gradient[9, 9]) < 1e-3
    assert_allclose(gradient.sum(), 1, atol=1e-3)


@pytest.mark.parametrize("line_height", [0, 100])
def test_denoise_removes_short_tracks(line_height, rng):
    clean = np.zeros((64, 64))
    clean[10], clean[30:, 55] = line_height, line_height
    noisy = clean + rng.standard_normal(clean.shape)
    noisy[np.arange(40, 48), np.arange(20, 28)] = 100
    assert np.abs(denoise(noisy) - clean)[:, :50].max() < 4


def test_denoise_keeps_long_lines(rng):
    clean = np.zeros((64, 64))
    clean[10], clean[30:, 55] = 100, 100
    result = denoise(rng.normal(clean))
    assert np.abs(result - clean)[:, :50].max() < 4 and result[34:, 55].min() > 90


@pytest.mark.parametrize("mean", [0.1, 0.5, 5, 50])
def test_flux_of_counts_is_preserved_beside_hot_pixels(mean, rng):
    counts = rng.poisson(mean, (128, 128))
    hot = np.where(rng.random(counts.shape) < 0.002, 1000, counts) / 4
    for result in (denoise(hot, scale=Poisson(4)), despike(hot, scale=Poisson(4))[0]):
        assert_allclose(4 * result.mean(), counts.mean(), rtol=0.02)
    if mean >= 5:
        assert_allclose([denoise(hot).mean(), despike(hot)[0].mean()], counts.mean() / 4, rtol=0.03)


@pytest.mark.slow
def test_smoothers_preserve_flux_of_counts(rng):
    x = np.arange(8000)
    for mean in (0.1, 0.5, 5, 50):
        y = rng.poisson(mean, 8000) + 500 * (x % 997 == 5)
        fit = smooth(x, y, x[::2] + 0.5, scale=Poisson())
        assert_allclose(fit.value.mean(), y[y < 400].mean(), rtol=0.02)
        assert fit.outliers[y > 400].all() and fit.value.shape == (4000,)
        image = rng.poisson(mean, (128, 128))
        fit = smooth_grid(image, scale=Poisson(), bandwidth=7, degree=1)
        assert_allclose(fit.value.mean(), image.mean(), rtol=0.02)


class RecordingArray:
    """A mock of an array on a disk, which records the size of the largest read."""

    def __init__(self, array):
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.max_read_size = 0

    def __getitem__(self, index):
        self.max_read_size = max(self.max_read_size, self.array[index].size)
        return self.array[index]


def test_stack_is_processed_from_disk_to_disk_in_chunks(rng, tmp_path, monkeypatch):
    stack = rng.poisson(100, (7, 128, 128)).astype(np.uint16)
    stack[:, 20, 30] = 5000
    mask = np.zeros((128, 128), bool)
    mask[20, 31] = True
    expected = [despike(frame, mask=mask) for frame in stack]
    monkeypatch.setattr("jaxlpa._api.images.out_of_core.CHUNK_SIZE", 2**16)
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        source = RecordingArray(file.create_dataset("in", data=stack))
        out = file.create_dataset("out", data=0 * stack)
        clean, outliers = despike(source, axes=(1, 2), mask=mask, out=out)
        assert clean is out and source.max_read_size == 128 * 128
        assert_array_equal(out, [frame for frame, _ in expected])
        assert_array_equal(outliers, [is_outlier for _, is_outlier in expected])
    with pytest.raises(ValueError, match="out is the input"):
        despike(stack, axes=(1, 2), out=stack[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("scale", [None, Poisson()])
def test_chunked_large_image_has_no_seams(scale, rng, monkeypatch):
    clean = np.tile(draw_shapes_image(150), (4, 4))[:, :587] * np.linspace(0.2, 3, 587)
    noisy = rng.poisson(clean) + draw_tracks(rng, clean.shape, 300, 500)
    monkeypatch.setattr("jaxlpa._api.images.chunks._CENTER_SAMPLES", 2**16)
    whole = denoise(noisy, scale=scale, return_fit=True)
    despiked = despike(noisy, scale=scale)
    monkeypatch.setattr("jaxlpa._api.images.out_of_core.CHUNK_SIZE", 2**17)
    source = RecordingArray(noisy)
    chunked = denoise(source, scale=scale, return_fit=True)
    assert source.max_read_size < 0.5 * noisy.size
    assert_allclose(chunked.value, whole.value, atol=0.05)
    assert_allclose(chunked.scale, whole.scale, rtol=1e-3)
    assert_array_equal(despike(noisy, scale=scale)[1], despiked[1])


@pytest.mark.parametrize("slant", [0, 1])
@pytest.mark.parametrize(
    "despike_function", [despike, pytest.param(jax.jit(despike), marks=pytest.mark.slow)]
)
def test_track_along_ridge_is_inpainted_to_ridge_height(rng, slant, despike_function):
    rows, columns = np.indices((128, 128))
    clean = 40 * np.exp(-((columns - 64 - slant * (rows - 64)) ** 2) / (2 + 2 * slant) / 1.3**2)
    track = np.arange(60, 68), 64 + slant * np.arange(-4, 4)
    noisy = clean + rng.standard_normal(clean.shape)
    noisy[track] += 400
    assert_allclose(np.asarray(despike_function(noisy)[0])[track], 40, rtol=0.05)
