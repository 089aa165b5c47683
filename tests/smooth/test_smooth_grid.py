"""`smooth_grid`, compared with `local_fit`, SciPy's filters and known signals."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import draw_shapes_image, list_grid_points, rms
from scipy import ndimage, signal

from jaxlpa import Absolute, Huber, Lepski, Squared, Status, local_fit, smooth_grid

BOX_OPTIONS = {"bandwidth": 7, "degree": 1, "kernel": "box", "contrast": Huber()}


@pytest.mark.usefixtures("both_code_paths")
def test_fast_path_matches_local_fit_including_corners(rng):
    y = draw_shapes_image(100) + 5 * rng.standard_cauchy((100, 100))
    fit = smooth_grid(y, scale=7.4, **BOX_OPTIONS)
    options = {"degree": 1, "kernel": "box", "contrast": Huber(1.345 * 7.4)}
    exact = local_fit(list_grid_points(y.shape), y.ravel(), None, [7], **options).value.reshape(
        y.shape
    )
    is_mismatch = np.abs(fit.value - exact) > 0.01 * 7.4
    assert is_mismatch.mean() <= 0.001
    assert np.all(fit.status[is_mismatch] & Status.NOT_CONVERGED)
    assert np.mean(fit.status != Status.OK) <= 0.001


@pytest.mark.parametrize(
    ("shape", "bandwidth", "degree"), [((90,), (21.0,), 3), ((9, 8, 10), (5.0, 6.5, 7.0), 2)]
)
@pytest.mark.slow
@pytest.mark.usefixtures("both_code_paths")
def test_weights_masks_and_widths_per_axis_match_local_fit(rng, shape, bandwidth, degree):
    y = rng.standard_cauchy(shape)
    weights = rng.uniform(1, 3, shape)
    mask = rng.random(shape) < 0.1
    options = {"degree": degree, "contrast": Huber()}
    fit = smooth_grid(y, bandwidth=bandwidth, weights=weights, mask=mask, scale=1, **options)
    weights = (weights * ~mask).ravel()
    exact = local_fit(
        list_grid_points(shape), y.ravel(), None, [bandwidth], weights=weights, **options
    )
    assert np.quantile(np.abs(fit.value.ravel() - exact.value[0]), 0.99) < 0.01
    assert_array_equal(fit.status & Status.FILLED > 0, mask)
    assert_allclose(fit.bandwidth, np.broadcast_to(bandwidth, (*shape, len(shape))))


@pytest.mark.slow
@pytest.mark.usefixtures("both_code_paths")
def test_least_squares_matches_savitzky_golay_filter(rng):
    y = rng.standard_normal(200)
    fit = smooth_grid(
        y, bandwidth=5.5, spacing=0.5, degree=2, kernel="box", contrast=Squared(), scale=1
    )
    for order in range(3):
        expected = signal.savgol_filter(y, 11, 2, deriv=order, delta=0.5)
        assert_allclose(fit.derivative(order)[5:-5], expected[5:-5], atol=1e-4)


@pytest.mark.slow
def test_absolute_loss_at_degree_zero_matches_median_filter(rng):
    y = rng.standard_cauchy((20, 20))
    fit = smooth_grid(y, bandwidth=5, degree=0, kernel="box", contrast=Absolute())
    assert_allclose(fit.value[2:-2, 2:-2], ndimage.median_filter(y, 5)[2:-2, 2:-2], atol=2e-3)


def test_polynomial_and_derivatives_are_recovered_at_spikes_and_borders():
    u, v = np.meshgrid(0.5 * np.arange(24), 2.0 * np.arange(30), indexing="ij")
    clean = 3 + u - 0.2 * v + 0.1 * u * v + 0.05 * u**2
    y = clean.copy()
    y[12, 12] = 1e9
    fit = smooth_grid(y, spacing=(0.5, 2), bandwidth=(4.5, 18), degree=2, scale=0.01)
    assert_allclose(fit.value, clean, atol=2e-3)
    assert_allclose(fit.derivative((1, 0)), 1 + 0.1 * v + 0.1 * u, atol=2e-3)
    assert_allclose(fit.derivative((1, 1)), 0.1, atol=2e-3)
    assert_array_equal(np.argwhere(fit.outliers), [[12, 12]])
    assert fit.robustness[12, 12] < 1e-3
    with pytest.raises(ValueError, match="degree"):
        fit.derivative((3, 0))


@pytest.mark.parametrize(
    ("distribution", "scale"), [("standard_normal", 1), ("standard_cauchy", 1.4826)]
)
@pytest.mark.slow
def test_scale_and_interval_are_calibrated(rng, distribution, scale):
    fit = smooth_grid(10 + getattr(rng, distribution)((200, 200)), **BOX_OPTIONS)
    low, high = fit.interval(0.95)
    assert_allclose(np.median(fit.scale), scale, rtol=0.06)
    assert 0.92 < np.mean((low < 10) & (high > 10)) < 0.98


def test_scale_tracks_heteroscedastic_noise(rng):
    scale = np.tile(np.geomspace(1, 8, 200), (200, 1))
    fit = smooth_grid(scale * rng.standard_normal(scale.shape), **BOX_OPTIONS)
    assert rms(np.log(fit.scale / scale)) < 0.15


def test_given_scale_sets_inverse_variance_weights(rng):
    scale = np.where(np.arange(60) % 2, 10.0, 1.0)
    y = scale * rng.standard_normal(60)
    fit = smooth_grid(y, bandwidth=9, degree=0, kernel="box", contrast=Squared(), scale=scale)
    sums = [np.convolve(terms / scale**2, np.ones(9), "same") for terms in (y, 1)]
    assert_allclose(fit.value, sums[0] / sums[1], atol=1e-4)


@pytest.mark.slow
def test_lepski_outperforms_narrowest_and_widest_window(rng):
    clean = draw_shapes_image(96)
    clean += 25 * np.sin(np.arange(96) * 0.9) * (np.arange(96)[:, None] < 12)
    y = clean + 5 * rng.standard_cauchy(clean.shape)
    fit = smooth_grid(y)
    fixed_width_errors = [rms(smooth_grid(y, bandwidth=width).value - clean) for width in (5, 16)]
    assert rms(fit.value - clean) < min(fixed_width_errors)
    assert fit.bandwidth[:10].mean() < 0.6 * fit.bandwidth[30:45, 35:50].mean()


@pytest.mark.slow
def test_lepski_with_large_threshold_selects_widest_window(rng):
    y = rng.standard_cauchy((16, 16))
    options = {"degree": 0, "contrast": Huber()}
    fit = smooth_grid(y, bandwidth=Lepski(threshold=1e6, widths=[4, 8]), **options)
    assert_allclose(fit.value, smooth_grid(y, bandwidth=8, **options).value, atol=0.01)
    assert_allclose(fit.bandwidth, 8, rtol=1e-3)


def test_default_removes_noise_and_preserves_edge(rng):
    clean = np.tile(np.repeat([0.0, 20.0], 8), (16, 1))
    fit = smooth_grid(clean + rng.standard_t(2, clean.shape))
    assert np.median(np.abs(fit.value - clean)) < 0.4  # half the noise's median magnitude
    assert np.median(fit.value[:, 8] - fit.value[:, 7]) > 15


@pytest.mark.usefixtures("both_code_paths")
def test_iteration_limit_sets_not_converged_status(rng, monkeypatch):
    monkeypatch.setattr("jaxlpa._estimators.grid.tile_fit.MAX_STEPS", 1)
    y = rng.standard_cauchy(16)
    fit = smooth_grid(y, bandwidth=7, degree=0, kernel="triangle", contrast=Huber(), scale=0.1)
    assert np.mean(fit.status == Status.NOT_CONVERGED) > 0.5


def test_frames_and_channels_are_smoothed_independently(rng):
    y = rng.standard_cauchy((20, 2, 24, 3)) * np.array([1, 1e3, 1e-3]) + 5
    fit = smooth_grid(y, axes=(0, 2), channel_axis=-1, **BOX_OPTIONS)
    for frame, channel in np.ndindex(2, 3):
        separate = smooth_grid(y[:, frame, :, channel], **BOX_OPTIONS)
        assert (
            np.max(np.abs(fit.value[:, frame, :, channel] - separate.value) / separate.scale) < 0.01
        )


def test_missing_regions_are_flagged_and_nan_does_not_propagate(rng):
    y = 5 + 0.1 * rng.standard_normal((20, 24))
    y[4:15, 4:15] = np.nan
    fit = smooth_grid(y, **BOX_OPTIONS)
    assert_array_equal(np.isnan(fit.value), fit.status == Status.NO_DATA)
    assert_array_equal(np.argwhere(np.isnan(fit.value))[[0, -1]], [[7, 7], [11, 11]])
    assert fit.status[9, 6] == Status.FILLED | Status.DEGREE_REDUCED
    assert_allclose(fit.value[~np.isnan(y)], 5, atol=0.25)


@pytest.mark.slow
def test_callable_kernel_matches_builtin_kernel(rng):
    y = rng.standard_cauchy(90)
    user_defined = smooth_grid(y, bandwidth=21, kernel=lambda z: jnp.prod(1 - 4 * z**2))
    assert_allclose(user_defined.value, smooth_grid(y, bandwidth=21).value, atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bandwidth": (3, 3, 3)}, "bandwidth has shape"),
        ({"bandwidth": -3}, "bandwidth has the value -3"),
        ({"bandwidth": "auto"}, "bandwidth has type"),
        ({"bandwidth": 1e4}, "narrow it"),
        ({"spacing": 0}, "spacing has the value 0"),
        ({"axes": (0, 0)}, "name each once"),
        ({"axes": 2}, "axes is 2"),
        ({"mask": np.ones(3)}, "mask has shape"),
        ({"scale": -1}, "scale has the value -1"),
    ],
)
def test_invalid_input_error_names_argument(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        smooth_grid(np.zeros((300, 300)), **options)
