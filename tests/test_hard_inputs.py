"""Small inputs of the kinds on which smoothers and denoisers commonly fail."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import jaxlpa
from jaxlpa import Status, denoise

INDEX = np.arange(200)
NOISE = np.random.default_rng(0).standard_normal(200)
SINE = np.sin(INDEX / 20)
Y = SINE + 0.1 * NOISE
IMAGE_NOISE = np.random.default_rng(1).standard_normal((48, 48))
EDGE = np.tile(np.where(np.arange(48) < 24, 50.0, 150.0), (48, 1))
IMAGE = EDGE + 5 * IMAGE_NOISE
for constant in (INDEX, Y, IMAGE):  # so that modifying an input fails
    constant.flags.writeable = False


def smooth(*arguments, **options):
    """Return only the values of `jaxlpa.smooth`."""
    return jaxlpa.smooth(*arguments, **options).value


def assert_within(actual, expected, tolerance):
    assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def replace_at(array, index, values):
    """Return a float copy of `array` with `values` at `index`."""
    array = np.array(array, float)
    array[index] = values
    return array


@pytest.fixture(scope="module")
def baseline():
    return smooth(INDEX, Y)


def test_missing_values_do_not_propagate_or_shift_results(baseline):
    assert_within(smooth(INDEX, replace_at(Y, [0, 70, 71, 150], np.nan))[1:], baseline[1:], 0.05)
    result = smooth(replace_at(INDEX, 30, np.nan), Y)
    assert np.isnan(result[30])
    assert_within(np.delete(result, 30), np.delete(baseline, 30), 0.05)
    with_nan = replace_at(replace_at(IMAGE, (5, 5), np.nan), np.s_[20:23, 30:33], np.nan)
    result = denoise(with_nan)
    assert_array_equal(np.isnan(result), np.isnan(with_nan))
    assert np.nanmax(np.abs(result - EDGE)) < 10
    assert np.isnan(smooth(INDEX[:20], np.full(20, np.nan))).all()
    result = smooth(INDEX, np.c_[Y, np.full(200, np.nan)])
    assert np.isnan(result[:, 1]).all()
    assert_within(result[:, 0], baseline, 1e-5)


def test_smooth_recovers_noise_free_signals():
    line = 3 - 0.25 * INDEX
    assert_within(smooth(INDEX, replace_at(line, 77, line[77] + 40)), line, 1e-3)
    assert_within(smooth(INDEX, replace_at(0 * INDEX, [20, 90, 91], 7)), 0, 1e-3)
    step = np.repeat([1.0, 4.0], 100)
    result = smooth(INDEX, step)
    assert_within(np.delete(result, [99, 100]), np.delete(step, [99, 100]), 1e-3)
    assert_within(result, 2.5, 1.501)


def test_constant_input_is_unchanged():
    assert_within(smooth(INDEX[:50], np.full(50, -2.5)), -2.5, 1e-6)
    assert_within(denoise(np.zeros((16, 16))), 0, 1e-12)
    assert_within(denoise(np.full((13, 9), 0.3)), 0.3, 1e-7)


def test_tied_positions_get_equal_estimates():
    x = INDEX // 40
    result = smooth(x, 2.0 * x + 0.3 * NOISE).reshape(5, 40)
    assert not np.ptp(result, axis=1).any()
    assert_within(result[:, 0], 2 * np.arange(5), 0.25)
    between = smooth(x, 2.0 * x + 0.3 * NOISE, np.arange(4) + 0.5)
    assert np.all((result[:-1, 0] <= between) & (between <= result[1:, 0]))
    result = smooth(np.full(200, 3.0), 5 + NOISE)
    assert np.ptp(result) == 0 and abs(result[0] - 5) < 0.3


def test_unsorted_positions_give_the_sorted_result(baseline):
    for order in (np.random.default_rng(2).permutation(200), INDEX[::-1]):
        assert_within(smooth(INDEX[order], Y[order]), baseline[order], 1e-5)


def test_huge_and_infinite_outliers_are_rejected(baseline):
    for magnitude in (1e30, np.inf):
        assert_within(
            smooth(INDEX, replace_at(Y, [60, 140], [magnitude, -magnitude])), baseline, 0.15
        )
    assert_within(denoise(np.float32(replace_at(IMAGE, (10, 10), 3e38))), EDGE, 10)


def test_integer_input_matches_float_input():
    pixels = (
        np.clip(np.where(EDGE < 100, 4, 251) + 2 * IMAGE_NOISE, 0, 255).round().astype(np.uint8)
    )
    result = denoise(pixels)
    assert_within([result[:, :22].mean(), result[:, 26:].mean()], [4, 251], 0.3)
    assert_within(denoise(pixels.astype(float)), result, 1e-3)
    assert_within(denoise(pixels.astype(np.uint16) * 257) / 257, result, 1e-2)
    y = (100 * Y).round().astype(np.int8)
    assert_within(smooth(INDEX.astype(np.uint8), y), smooth(1.0 * INDEX, 1.0 * y), 1e-3)


def test_masked_values_are_equivalent_to_nan():
    def mark_missing(array, index):
        masked = np.ma.masked_equal(replace_at(array, index, -999), -999)
        return masked, replace_at(array, index, np.nan)

    masked, with_nan = mark_missing(Y, np.s_[80:95])
    assert_array_equal(smooth(INDEX, masked), smooth(INDEX, with_nan))
    masked, with_nan = mark_missing(IMAGE, np.s_[10:20, 5:15])
    assert_array_equal(denoise(masked).filled(np.nan), denoise(with_nan))
    assert denoise(np.ma.masked_all((48, 48))).mask.all()
    assert np.isnan(smooth(INDEX, np.ma.masked_all(200))).all()


def test_large_offsets_and_dates_lose_no_precision(baseline):
    dates = np.datetime64("2024-05-01", "ns") + INDEX * np.timedelta64(1, "s")
    for x in (1.75e9 + 0.5 * INDEX, 2460000.5 + INDEX / 720, dates):
        assert_within(smooth(x, Y), baseline, 1e-3)
    assert_within(smooth(INDEX, Y + 1e9) - 1e9, baseline, 1e-3)


def test_points_in_gaps_or_outside_the_data_are_flagged_extrapolated():
    x = np.r_[0:100, 400:500]
    y = 10 * (x > 200) + 0.1 * NOISE
    assert_within(smooth(x, y), 10 * (x > 200), 0.3)
    fit = jaxlpa.smooth(x, y, [-500, 50.5, 250, 2000])
    assert list(fit.status & Status.EXTRAPOLATED > 0) == [True, False, True, True]
    assert abs(fit.value[1]) < 0.15 and fit.value[1] == smooth(x, y, [50.5])


def test_spikes_on_the_border_are_removed():
    assert_within(
        smooth(INDEX, replace_at(Y, [0, 199], Y[[0, 199]] + [8, -8]))[[0, 199]], SINE[[0, 199]], 0.3
    )
    assert_within(denoise(replace_at(IMAGE, ([0, 47, 10], [0, 30, 0]), 5000)), EDGE, 10)


def test_smooth_fits_tiny_input_and_rejects_empty_input():
    with pytest.raises(ValueError, match="one or more"):
        smooth([], [])
    for y in ([4.0], [4.0, 6.0], [4.0, 6.0, 8.0]):
        assert_within(
            smooth(np.arange(len(y)), y), np.full(len(y), np.mean(y)), np.ptp(y) / 2 + 1e-5
        )
    wide = smooth(INDEX[:20], Y[:20], bandwidth=1000)
    assert_within(wide, np.polyval(np.polyfit(INDEX[:20], Y[:20], 2), INDEX[:20]), 0.03)


def test_pandas_input_matches_numpy_input(baseline):
    flow = pd.Series(Y, index=1000 + 3 * INDEX, name="flow")
    across_dst_change = pd.date_range("2024-03-30", periods=200, freq="h", tz="Europe/Paris")
    for x in (
        flow.index,
        across_dst_change,
        across_dst_change.to_series(),
        list(across_dst_change),
    ):
        result = smooth(x, flow)
        assert type(result) is np.ndarray
        assert_within(result, baseline, 1e-3)
    nullable = flow.astype("Float64").mask(INDEX == 70)
    for y in (nullable, nullable.astype(object), pd.DataFrame({"a": nullable, "b": INDEX})):
        assert_within(smooth(INDEX, y).reshape(200, -1)[:, 0], baseline, 0.15)


class DLPackOnlyArray:
    """An array that supports the DLPack protocol and no other."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_smooth_accepts_xarray_dlpack_and_other_float_types(baseline):
    days = xarray.DataArray(Y, {"time": pd.date_range("2024-01-01", periods=200)})
    assert_within(smooth(days.time, days), baseline, 1e-3)
    assert_within(smooth(INDEX, DLPackOnlyArray(1e9 + Y)) - 1e9, baseline, 1e-3)
    assert_within(smooth(INDEX, Y.astype(np.longdouble)), baseline, 1e-5)
    for half_precision in (
        Y.astype(np.float16),
        Y.astype(jnp.bfloat16),
        DLPackOnlyArray(jnp.bfloat16(Y)),
    ):
        result = smooth(INDEX, half_precision)
        assert result.dtype == np.float32
        assert_within(result, baseline, 0.02)


def test_byte_order_and_memory_layout_do_not_change_results(baseline):
    for image in (IMAGE.astype(">f4"), IMAGE.astype(">i2"), np.asfortranarray(IMAGE), IMAGE[::-1]):
        native = np.ascontiguousarray(image, image.dtype.newbyteorder("="))
        assert_array_equal(denoise(image), denoise(native))
    for y in (Y.astype(">f8"), Y.tolist()):
        assert_array_equal(smooth(INDEX, y), baseline)


@pytest.mark.slow
def test_denoise_handles_color_and_alpha_channels():
    alpha = np.where(INDEX[:48, None] < 40, 255, 0) * np.ones(48)
    image = np.dstack([IMAGE, 200 - IMAGE, np.full_like(IMAGE, 30), alpha]).round().astype(np.uint8)
    result = denoise(image, channel_axis=-1)
    assert_within(result[..., 2], np.full((48, 48), 30), 1e-4)
    assert_within(result[1:-2, :, 0], EDGE[1:-2], 10)
    assert_within(result[..., 0], EDGE, 15)
    with pytest.raises(ValueError, match="channel_axis"):
        denoise(image)
