"""xarray and dask arrays as inputs and results of `denoise` and `despike`."""

import dask.array
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

from jaxlpa import denoise, despike


@pytest.fixture
def stack(rng):
    frames = rng.poisson(100, (3, 128, 128)).astype(np.uint16)
    frames[:, 20, 30] = 5000
    return frames


def test_xarray_keeps_labels_and_accepts_dimension_names(stack):
    coordinates = {"time": [10, 20, 30], "x": np.arange(128) / 2}
    data = xarray.DataArray(stack, coordinates, ("time", "y", "x"), "scan", {"units": "adu"})
    mask = xarray.DataArray(np.arange(128) == 20, dims="y")
    clean, outliers = despike(data.transpose("y", "time", "x"), axes=("y", "x"))
    expected = data.copy(data=despike(stack, axes=(1, 2))[0])
    xarray.testing.assert_identical(clean.transpose(*data.dims), expected)
    assert outliers.sel(time=20, x=15)[20] and not outliers.attrs
    assert not despike(data, axes=("y", "x"), mask=mask)[1][:, 20].any()
    with pytest.raises(ValueError, match="axes names 'z'"):
        despike(data, axes=("z", "x"))


def test_dask_array_stays_lazy_and_matches_eager_result(stack):
    read_sizes = []

    def record_read(block):
        read_sizes.append(block.size)
        return block

    lazy = dask.array.from_array(stack, (1, 64, 128)).map_blocks(record_read, meta=stack[:0])
    mask = np.arange(128) == 77
    results = *despike(lazy, axes=(1, 2), mask=mask), denoise(lazy, axes=(1, 2))
    assert (
        sum(read_sizes) <= 2 * stack[0].size
    )  # each call tests whether the first frame is a mosaic
    expected = *despike(stack, axes=(1, 2), mask=mask), denoise(stack, axes=(1, 2))
    for result, eager in zip(results, expected, strict=True):
        assert result.dtype == eager.dtype
        assert_allclose(result.compute(), eager, atol=1e-3)


def test_chunked_xarray_stays_labeled_and_lazy(stack):
    data = xarray.DataArray(stack, dims=("time", "y", "x")).chunk(time=1)
    clean, _ = despike(data, axes=("y", "x"))
    assert clean.chunks == data.chunks
    assert_array_equal(clean, despike(stack, axes=(1, 2))[0])
