"""`denoise` on volumes: the slice axis, the spacing, and the min_gain over single slices."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose
from references import draw_shapes_image, rms
from scipy import ndimage

from jaxlpa import denoise
from jaxlpa._data.axes import AxisLayout


@pytest.mark.parametrize(
    ("shape", "spacing", "axis"),
    [
        ((64, 64, 64), None, 0),
        ((1000, 64, 64), None, 0),
        ((100, 64, 64), None, 0),
        ((256, 200, 20), None, 2),
        ((64, 64, 64), (0.5, 3, 0.5), 1),
        ((256, 200, 20), (2, 2, 2), 2),
    ],
)
def test_slice_axis_has_distinct_spacing_or_length(shape, spacing, axis):
    assert AxisLayout(shape, (0, 1, 2), None).with_slice_axis_first(spacing).axes[0] == axis


@pytest.mark.parametrize("spacing", [(1, 2), (1, 0, 1), "wide"])
def test_invalid_spacing_is_rejected(spacing):
    with pytest.raises((ValueError, TypeError), match="spacing"):
        denoise(np.zeros((8, 8, 8)), spacing=spacing)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "min_gain"), [(1, 1), (2, 0.3), (4, -0.1), (8, -0.1)])
def test_volume_gain_depends_on_slice_correlation(rng, step, min_gain):
    beads = 800 * ndimage.gaussian_filter(1.0 * (rng.random((256, 96, 96)) < 4e-4), 1.5)
    clean = beads[::step][:32]
    noisy = clean + rng.standard_normal(clean.shape)
    separate_error, joint_error = (
        rms(denoise(noisy, axes=axes) - clean) for axes in ((1, 2), None)
    )
    assert 20 * np.log10(separate_error / joint_error) > min_gain


@pytest.mark.slow
def test_static_movie_averages_all_frames_and_preserves_flash(rng):
    static = np.stack([draw_shapes_image() / 10] * 32)
    noisy = static + rng.standard_normal(static.shape)
    blurred = (ndimage.gaussian_filter(noisy, (16, sigma, sigma)) for sigma in (0, 0.5, 1))
    assert rms(denoise(noisy) - static) < min(rms(movie - static) for movie in blurred)
    flash = 5 * np.exp(-np.sum((np.indices(static.shape[1:]) - 20) ** 2, axis=0) / 18)
    noisy[15] += flash
    assert (denoise(noisy) - static)[15][flash > 0.1].sum() > 0.85 * flash.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "spacing": 2.0}},
        {"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeZ": 2.0}},
    ],
)
def test_cli_reads_spacing_from_file(run_cli, rng, options):
    volume = rng.standard_normal((32, 32, 12)).astype(np.float32)
    tifffile.imwrite("in.tif", volume, **options)
    run_cli("denoise --volume in.tif out.tif")
    assert_allclose(tifffile.imread("out.tif"), denoise(volume, spacing=(4, 1, 1)), atol=1e-4)
    run_cli("denoise --volume --spacing 1,1,4 in.tif other.tif")
    assert_allclose(tifffile.imread("other.tif"), denoise(volume), atol=1e-4)
