"""`local_fit`, compared with stored oracle values and independent solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import (
    build_design_matrix,
    compute_epanechnikov_weights,
    fit_huber,
    load_oracle,
    minimize_absolute_sum,
)
from scipy import optimize

import jaxlpa
from jaxlpa import Absolute, Huber, Status, local_fit

CASES = load_oracle("local_fits")["cases"]


def fit_case(case, **overrides):
    """Call `local_fit` on an oracle `case`, with `overrides` replacing its arguments."""
    arguments = {
        "x": case["x"],
        "y": case["y"],
        "at": [case["x0"]],
        "bandwidths": [case["h"]],
        "degree": case["degree"],
        "kernel": case["kernel"],
        "bound": case["M"],
    }
    return local_fit(**arguments | overrides)


@pytest.mark.parametrize("use_float64", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", [*CASES[:7], *(pytest.param(c, marks=pytest.mark.slow) for c in CASES[7:])]
)
@pytest.mark.usefixtures("both_code_paths")
def test_local_fit_matches_oracle(case, use_float64, build_contrast):
    with jax.enable_x64(use_float64):
        local = fit_case(case, contrast=build_contrast(case["contrast"]))
    tolerance = 1e-6 if use_float64 else 1e-3
    assert_allclose(
        local.coefficients[0, 0],
        case["theta"],
        rtol=0,
        atol=tolerance * (10 if case["contrast"]["name"] == "absolute" else 1),
    )
    assert_allclose(local.criterion[0, 0], case["criterion"], rtol=1e-4)
    assert local.status[0, 0] == Status.OK


@pytest.mark.slow
@pytest.mark.parametrize("use_float64", [False, True])
@pytest.mark.parametrize("case", [case for case in CASES if "dtheta_dh" in case])
@pytest.mark.usefixtures("both_code_paths")
def test_derivatives_match_oracle(case, use_float64, build_contrast):
    spec = case["contrast"]
    key = "gamma" if "gamma" in spec else "b"

    def fit_coefficients(y, log_weights, h, bound, constants):
        overrides = {"y": y, "weights": jnp.exp(log_weights), "bandwidths": h[None], "bound": bound}
        contrast = build_contrast(spec | {key: constants})
        return fit_case(case, **overrides, contrast=contrast).coefficients[0, 0]

    with jax.enable_x64(use_float64):
        y = jnp.array(case["y"])
        bound = case["M"] and jnp.array(case["M"])
        arguments = (y, 0 * y, jnp.array(case["h"]), bound, jnp.array(spec[key]))
        differentiate = jax.jacrev if use_float64 else jax.jacfwd
        d_y, d_weights, d_h, d_bound, d_constants = jax.jit(
            differentiate(fit_coefficients, range(5))
        )(*arguments)
    tolerance = 1e-4 if use_float64 else 2e-3
    assert_allclose(d_y[0], case["dtheta0_dy"], atol=tolerance)
    assert_allclose(d_weights[0], case["dtheta0_dlogw"], atol=tolerance)
    assert_allclose(d_h, case["dtheta_dh"], atol=tolerance)
    assert_allclose(
        np.reshape(d_constants, (len(d_h), -1)).T, case["dtheta_dcontrast"], atol=tolerance
    )
    if bound is not None:
        assert_allclose(d_bound, case["dtheta_dM"], atol=tolerance)


def test_batched_bandwidths_and_points_match_loop(rng):
    x = rng.uniform(size=(900, 2))
    at = rng.uniform(size=(6, 2))
    y = np.sin(3 * x[:, 0]) + x[:, 1] + 0.1 * rng.standard_cauchy(900)
    weights = rng.uniform(0.5, 2, 900)
    widths = np.array([[0.5, 0.7], [0.4, 0.3]])
    local = local_fit(x, y, at, widths, degree=2, contrast=Huber(0.2), weights=weights)
    for width_index, point_index in np.ndindex(2, 6):
        z = (x - at[point_index]) / widths[width_index]
        expected = fit_huber(
            build_design_matrix(z, 2), y, weights * compute_epanechnikov_weights(z), 0.2
        )
        assert_allclose(local.coefficients[width_index, point_index], expected, atol=2e-3)


@pytest.fixture
def series(rng):
    """Return x, a sine with Cauchy noise, and the evaluation points."""
    x = rng.uniform(size=60)
    return x, 1 + np.sin(5 * x) + 0.2 * rng.standard_cauchy(60), np.linspace(0, 1, 12)


def test_bounded_fit_is_no_worse_than_general_optimizer(series, float64):
    x, y, at = series
    for bound in (0.3, 1.5, 3.0, 6.0):
        local = local_fit(x, y, at, [0.8], degree=3, contrast=Huber(0.1), bound=bound)
        assert_array_equal(local.status, 0)
        for theta, point in zip(local.coefficients[0], at, strict=True):
            z = (x[:, None] - point) / 0.8

            def compute_criterion(t, z=z):
                r = np.abs(y - build_design_matrix(z, 3) @ t)
                return compute_epanechnikov_weights(z) @ np.where(
                    r < 0.1, r**2 / 2, 0.1 * (r - 0.05)
                )

            reference = optimize.minimize(
                lambda parts, compute_criterion=compute_criterion: compute_criterion(
                    parts[:4] - parts[4:]
                ),
                np.zeros(8),
                bounds=[(0, None)] * 8,
                constraints=optimize.LinearConstraint(np.ones(8), ub=bound),
                tol=1e-12,
            )
            assert np.abs(theta).sum() <= bound + 1e-9
            assert compute_criterion(theta) <= reference.fun + 1e-7


def test_absolute_loss_matches_linear_program(series):
    x, y, at = series
    local = local_fit(x, y, at, [0.6], degree=2, contrast=Absolute())
    for theta, point in zip(local.coefficients[0], at, strict=True):
        z = (x[:, None] - point) / 0.6
        criterion = compute_epanechnikov_weights(z) @ np.abs(y - build_design_matrix(z, 2) @ theta)
        assert criterion <= minimize_absolute_sum(
            build_design_matrix(z, 2), y, compute_epanechnikov_weights(z)
        ) * (1 + 1e-3)


class PseudoHuber(jaxlpa.Contrast):
    c: float = 0.3

    def rho(self, r):
        return jnp.hypot(self.c, r) - self.c


@pytest.mark.parametrize(
    "contrast", [jaxlpa.Squared(), jaxlpa.Cauchy(0.6), jaxlpa.Tukey(1.2), PseudoHuber()], ids=repr
)
def test_other_contrasts_converge_to_stationary_point_near_signal(series, contrast):
    x, y, at = series
    local = local_fit(x, y, at, [0.6], contrast=contrast, kernel="epanechnikov")
    for theta, point in zip(local.coefficients[0], at, strict=True):
        z = (x[:, None] - point) / 0.6
        influence = np.asarray(contrast.psi(jnp.asarray(y - build_design_matrix(z, 1) @ theta)))
        assert_allclose(
            build_design_matrix(z, 1).T @ (compute_epanechnikov_weights(z) * influence),
            0,
            atol=2e-3,
        )
    if not isinstance(contrast, jaxlpa.Squared):
        assert_allclose(local.value[0], 1 + np.sin(5 * at), atol=0.6)


def test_large_offsets_and_extreme_outliers_preserve_precision(series):
    x, y, at = series
    y[3] = 1e4
    y[7] = -1e4
    expected = local_fit(x, y, at, [0.6], contrast=Huber(0.3)).value
    y[3] = np.inf
    y[7] = -1e30
    shifted = local_fit(x + 1.75e9, y + 1e6, at + 1.75e9, [0.6], contrast=Huber(0.3)).value
    assert_allclose(shifted - 1e6, expected, atol=1e-3)


def test_missing_observations_have_no_effect(series):
    x, y, at = series
    expected = local_fit(x[3:], y[3:], at, [0.6], contrast=Huber(0.3))
    x[0] = np.nan
    y[1] = np.nan
    actual = local_fit(x, y, at, [0.6], contrast=Huber(0.3), weights=7.0 * (np.arange(60) != 2))
    assert_allclose(actual.coefficients, expected.coefficients, atol=1e-3)
    assert_allclose(actual.criterion, expected.criterion, rtol=1e-4)


def test_empty_and_degenerate_windows_are_flagged():
    local = local_fit([0, 0, 0, 5, 6], [1, 2, 3, 4, 6], [0, 5.5, 20, np.nan], [3.0])
    assert_array_equal(local.status[0], [Status.DEGREE_REDUCED, 0, Status.NO_DATA, Status.NO_DATA])
    assert_allclose(local.value[0], [2, 5, np.nan, np.nan], atol=1e-5)


def test_box_kernel_includes_its_endpoints():
    x = np.arange(11) / 10
    local = local_fit(x, x**2, [0.5], [0.6], degree=0, contrast=jaxlpa.Squared(), kernel="box")
    assert_allclose(local.value, np.mean(x[2:9] ** 2), rtol=1e-5)


@pytest.mark.slow
def test_traced_design_uses_max_neighbors(rng):
    x = np.sort(rng.uniform(size=5000))
    y = x + rng.standard_normal(5000)
    fit_jitted = jax.jit(
        lambda x, max_neighbors: local_fit(x, y, None, [0.004], max_neighbors=max_neighbors),
        static_argnums=1,
    )
    with pytest.raises(ValueError, match="max_neighbors"):
        fit_jitted(x, None)
    expected = local_fit(x.astype(np.float32), y, None, [0.004])
    actual = fit_jitted(x, 24)
    counts = np.sum(np.abs(x[:, None] - x) < 0.002, axis=1)
    is_truncated = np.asarray(actual.status[0] & Status.TRUNCATED) > 0
    assert np.mean(is_truncated == (counts > 24)) > 0.999
    assert_allclose(actual.value[0][~is_truncated], expected.value[0][~is_truncated], atol=2e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": np.zeros(4)}, "one y per row of x"),
        ({"x": []}, "x has shape"),
        ({"at": np.zeros((2, 3))}, "at has shape"),
        ({"bandwidths": [0.0]}, "bandwidths has the value 0"),
        ({"bandwidths": np.ones((2, 3))}, "bandwidths has shape"),
        ({"degree": -1}, "degree is -1"),
        ({"degree": 1.5}, "degree is 1.5"),
        ({"degree": 500}, "lower it"),
        ({"kernel": "gauss"}, "one of box"),
        ({"kernel": lambda z: jnp.ones(3)}, "return one weight"),
        ({"contrast": Huber}, "instance of a Contrast"),
        ({"bound": -1}, "bound has the value -1"),
        ({"weights": -np.ones(5)}, "weights has the value -1"),
        ({"y": list("abcde")}, "y has type"),
    ],
)
def test_invalid_input_error_names_argument(overrides, message):
    arguments = {"x": np.arange(5), "y": np.arange(5), "at": [2], "bandwidths": [3]}
    with pytest.raises((ValueError, TypeError), match=message):
        local_fit(**arguments | overrides)
