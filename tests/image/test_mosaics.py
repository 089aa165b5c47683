"""`denoise` and `despike` on raw color mosaics (Bayer patterns)."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import draw_shapes_image

from jaxlpa import denoise, despike
from jaxlpa._data.mosaics import is_mosaic

FILTERS = np.array([[1500, 3000], [3000, 900]])
PLANES = [np.s_[i::2, j::2] for i in range(2) for j in range(2)]


def test_hot_pixels_are_detected_in_each_color(rng):
    clean = np.tile(FILTERS, (64, 64))[:127]
    hot = rng.random(clean.shape) < 0.003
    raw = rng.poisson(clean) + hot * 20 * np.sqrt(clean)
    result, is_outlier = despike(raw)
    assert is_outlier[hot].mean() > 0.95 and is_outlier[~hot].mean() < 0.001
    assert_allclose(result[is_outlier], clean[is_outlier], rtol=0.1)
    assert despike(raw, mosaic=False)[1][hot].mean() < 0.5


def test_denoise_processes_color_planes_separately(rng):
    clean = np.tile(FILTERS, (64, 64))
    result = denoise(rng.poisson(clean))
    assert_allclose([result[plane].mean() for plane in PLANES], FILTERS.ravel(), rtol=0.01)
    assert np.std(result - clean) < 10


def test_mosaic_detection_requires_pattern_along_both_axes(rng):
    scene = draw_shapes_image(128) + rng.normal(0, 5, (128, 128))
    assert is_mosaic(scene * np.tile([[0.5, 1], [1, 0.9]], (64, 64)))
    assert not is_mosaic(scene) and not is_mosaic(scene + 50 * (np.arange(128) % 2)[None])


def test_mosaic_requires_two_axes():
    with pytest.raises(ValueError, match="mosaic is True"):
        despike(np.arange(50), mosaic=True)


@pytest.mark.slow
def test_large_mosaic_matches_its_planes_and_chunked_result(rng, monkeypatch):
    scene = np.tile(draw_shapes_image(150), (5, 5))[:701, :587] + 50
    raw = rng.poisson(scene * np.tile(FILTERS / 1000, (351, 294))[:701, :587])
    raw[rng.random(raw.shape) < 0.002] += 2000
    whole, despiked = denoise(raw), despike(raw)[0]
    assert_allclose(
        whole[1::2, ::2],
        denoise(np.pad(raw * 1.0, (0, 1), constant_values=np.nan)[1::2, ::2])[:350],
        atol=0.05,
    )
    monkeypatch.setattr("jaxlpa._api.images.out_of_core.CHUNK_SIZE", 2**18)
    assert_allclose(denoise(raw), whole, atol=0.1)
    assert_array_equal(despike(raw)[0], despiked)
