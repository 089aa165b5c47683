"""Input from tensors, masked arrays, lazy arrays and date containers."""

import dask.array
import netCDF4
import numpy as np
import pandas as pd
import pytest
from astropy.time import Time
from numpy.testing import assert_array_equal

import jaxlpa
from jaxlpa import Lepski, Settings, Status, denoise, smooth

X = np.arange(200)
Y = np.sin(X / 20) + 0.1 * np.random.default_rng(0).standard_normal(200)
MASKED = np.ma.masked_equal(np.where((X > 80) & (X < 95), -9999, Y), -9999)
DAYS = np.datetime64("2024-01-01") + X.astype("timedelta64[D]")


class StridedTensor:
    """A mock of a strided PyTorch tensor, which NumPy can convert and DLPack cannot."""

    dtype = "float64"

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __dlpack__(self, **_):
        raise BufferError("only compact tensors")


def test_smooth_accepts_strided_tensor():
    table = np.c_[X, Y]
    fit = smooth(StridedTensor(table[:, 0]), StridedTensor(table[:, 1]))
    assert_array_equal(fit.value, smooth(X, Y).value)


def test_smooth_accepts_columns_of_pytorch_tensor():
    table = pytest.importorskip("torch").tensor(np.c_[X, Y])
    assert_array_equal(smooth(table[:, 0], table[:, 1]).value, smooth(X, Y).value)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf_variable_keeps_its_mask(tmp_path):
    with netCDF4.Dataset(tmp_path / "log.nc", "w") as file:
        file.createDimension("time", 200)
        variable = file.createVariable("y", "f8", ("time",), fill_value=-9999)
        variable[:] = MASKED
        assert_array_equal(smooth(X, variable).value, smooth(X, MASKED).value)


def test_dask_array_keeps_its_mask(rng):
    dask_array = dask.array.from_array(MASKED, asarray=False)
    assert_array_equal(smooth(X, dask_array).value, smooth(X, MASKED).value)
    image = np.ma.masked_equal(
        np.where(rng.random((64, 64)) < 0.1, -9999, rng.random((64, 64))), -9999
    )
    dask_array = dask.array.from_array(image, asarray=False)
    assert_array_equal(denoise(dask_array, fill=True), denoise(image, fill=True))


def test_smooth_accepts_masked_dates_and_pandas_periods():
    fit = smooth(np.ma.array(DAYS, mask=X == 7), Y)
    assert fit.status[7] == Status.NO_DATA
    assert_array_equal(
        fit.value, smooth(np.where(X == 7, np.datetime64("NaT", "s"), DAYS), Y).value
    )
    months = pd.period_range("2010-01", periods=200, freq="M")
    for x in (months, pd.Series(months)):
        assert_array_equal(smooth(x, Y).value, smooth(months.to_timestamp(), Y).value)


def test_astropy_times_match_datetime64():
    times = Time(60310.0 + X, format="mjd", scale="tdb")
    fit, expected = smooth(times, Y, times[5:9]), smooth(DAYS, Y, DAYS[5:9])
    assert_array_equal([fit.value, fit.derivative(1)], [expected.value, expected.derivative(1)])
    times[7] = np.ma.masked
    assert smooth(times, Y).status[7] == Status.NO_DATA


def test_lepski_widths_must_be_time_spans_for_dates(tmp_path):
    with pytest.raises(TypeError, match=r"widths is .* give a time span"):
        smooth(DAYS, Y, bandwidth=Lepski(widths=[7]))
    rule = Lepski(widths=[np.timedelta64(20, "D")])
    Settings("smooth", bandwidth=rule).save(tmp_path / "settings.toml")
    for options in ({"bandwidth": rule}, Settings.load(tmp_path / "settings.toml")):
        assert np.all(
            smooth(DAYS, Y, **options).bandwidth.astype("m8[h]") > np.timedelta64(479, "h")
        )


def test_plot_module_is_a_package_attribute():
    assert callable(jaxlpa.__getattr__("plot").smoothing)
