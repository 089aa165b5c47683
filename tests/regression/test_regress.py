"""`regress` and `arli`, compared with stored oracle values and independent solvers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import fit_huber, load_oracle, minimize_absolute_sum

from jaxlpa import Absolute, Huber, LeastFavorable, Squared, Status, Tukey, arli, regress

STACKLOSS, SYNTHETIC = load_oracle("linear_m")["datasets"]
TRUE_COEFFICIENTS = np.array([1.0, 2.0, -3.0])
ESTIMATORS = {
    "default": regress,
    "arli": arli,
    "absolute": lambda *a: regress(*a, contrast=Absolute()),
}
parametrize_estimators = pytest.mark.parametrize("fit", ESTIMATORS.values(), ids=ESTIMATORS)


@pytest.fixture
def design(rng):
    return np.c_[np.ones(200), rng.standard_normal((200, 2))]


@pytest.fixture
def y(design, rng):
    return design @ TRUE_COEFFICIENTS + 0.1 * rng.standard_cauchy(200)


@pytest.mark.parametrize("use_float64", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("data", [pytest.param(STACKLOSS, marks=pytest.mark.slow), SYNTHETIC])
@pytest.mark.usefixtures("both_code_paths")
def test_regression_matches_oracle(data, use_float64, build_contrast):
    design = np.c_[np.ones(len(data["y"])), data["X"]]
    y = data["y"]
    tolerance = {"atol": 1e-6 if use_float64 else 2e-3, "rtol": 0}
    with jax.enable_x64(use_float64):
        for contrast, name in ((Squared(), "least_squares"), (Absolute(), "absolute")):
            line = regress(design, y, contrast=contrast)
            assert_allclose(line.coefficients, data[name], **tolerance)
        for case in data["fixed"] + data["arli"]:
            spec = case["contrast"]
            if case.get("rule") == "interpolated" and spec["form"] == "exact":
                line = arli(design, y, betas=spec["beta"])
                assert_allclose(line.widths, spec["b"], **tolerance)
            else:
                line = regress(design, y, contrast=build_contrast(spec), scale=1)
            assert_allclose(line.coefficients, case["theta"], **tolerance)
            assert_allclose(line.stderr, case["se"], **tolerance)
            assert line.status == Status.OK


def test_least_absolute_deviations_match_linear_program(design, rng):
    for k in range(24):
        columns = design.round() if k % 2 else design
        y = columns @ TRUE_COEFFICIENTS + rng.standard_cauchy(200)
        weights = rng.random(200) ** (k % 3)
        y = y.round() if k % 4 > 1 else y
        line = regress(columns, y, contrast=Absolute(), weights=weights)
        criterion = weights @ np.abs(y - columns @ line.coefficients)
        assert_allclose(criterion, minimize_absolute_sum(columns, y, weights), rtol=2e-6)
        assert line.status == Status.OK


def test_weights_and_scales_per_row_match_reweighted_least_squares(design, y, rng):
    weights = rng.random(200)
    scales = rng.uniform(0.05, 0.5, 200)
    line = regress(design, y, contrast=Huber(), weights=7 * weights, scale=scales)
    expected = fit_huber(design / scales[:, None], y / scales, weights, 1.345)
    assert_allclose(line.coefficients, expected, atol=1e-5)


@pytest.mark.slow
def test_huber_scale_is_mad_of_least_absolute_residuals(design, y):
    absolute_residuals = np.sort(np.abs(regress(design, y, contrast=Absolute()).residuals))[3:]
    for weights in (None, np.full(200, 0.3)):
        assert_allclose(
            regress(design, y, contrast=Huber(), weights=weights).scale,
            1.4826 * np.median(absolute_residuals),
            1e-4,
        )


@parametrize_estimators
def test_missing_rows_have_no_effect(fit, design, y):
    expected = fit(design[:100], y[:100])
    y[100:150] = np.nan
    design[150:, 1] = np.nan
    y[150:] = 1e9
    line = fit(design, y)
    assert_allclose(line.coefficients, expected.coefficients, atol=1e-4)
    assert_allclose(line.stderr, expected.stderr, rtol=2e-3)
    assert not line.robustness[100:].any() and not line.outliers[100:].any()


@parametrize_estimators
def test_exact_fit_is_recovered_despite_outliers(fit, design):
    y = design @ TRUE_COEFFICIENTS
    for spikes in ([], [3], range(0, 200, 5)):
        y[list(spikes)] = 50
        line = fit(design, y)
        assert_allclose(line.coefficients, TRUE_COEFFICIENTS, atol=1e-10)
        assert_array_equal(np.flatnonzero(line.outliers), np.flatnonzero(y == 50))
        assert (line.scale, line.stderr.max(), line.status) == (0, 0, Status.OK)
    assert_allclose(fit(design, 0 * y).coefficients, 0)


@pytest.mark.parametrize("fit", [arli, ESTIMATORS["absolute"]])
def test_tied_residuals_give_majority_fit(fit, design, rng):
    design = design.round()
    line = fit(design, design @ TRUE_COEFFICIENTS + rng.choice([-1, 0, 2], 200, p=[0.1, 0.7, 0.2]))
    assert_allclose(line.coefficients, TRUE_COEFFICIENTS, atol=1e-6)


@parametrize_estimators
@pytest.mark.parametrize("factor", [1e-30, -1e12])
def test_fit_is_equivariant_to_units_and_large_offsets(fit, factor, design, y):
    expected = fit(design, y)
    transformed = design * [1, 1e-9, 1e3] + [0, 0, 1.7e9]
    line = fit(transformed[:, ::-1], factor * (y + 1e8 * design[:, 1] + 1e9))
    slopes = line.coefficients[:2][::-1] / factor * [1e-9, 1e3] - [1e8, 0]
    assert_allclose(slopes, expected.coefficients[1:], atol=1e-4)
    assert_allclose(line.stderr[0] * 1e3 / abs(factor), expected.stderr[2], rtol=1e-2)
    assert_allclose(line.residuals / factor, expected.residuals, atol=1e-3)


@parametrize_estimators
def test_extreme_outliers_have_bounded_influence(fit, design, y):
    y[:3] = 1e4, -1e4, 1e4
    expected = fit(design, y).coefficients
    y[:3] = 1e30, -np.inf, 1e300
    assert_allclose(fit(design, y).coefficients, expected, atol=1e-4)


@parametrize_estimators
def test_indicator_column_fits_small_distant_group(fit, design, rng):
    design[:, 2] = np.arange(200) < 10
    for noise_scale, group_offset in ((0.1, 1e6), (0, 7)):
        line = fit(design, group_offset * design[:, 2] + noise_scale * rng.standard_normal(200))
        assert_allclose(line.coefficients, [0, 0, group_offset], atol=0.15)


def test_least_squares_does_not_downweight_outliers(design):
    y = np.where(np.arange(200) < 5, 1e12, 0)
    line = regress(design, y, contrast=Squared())
    assert_allclose(line.coefficients, np.linalg.lstsq(design, y)[0], rtol=1e-4)


def test_redescending_contrasts_reject_one_sided_outliers(design, y):
    y[:70] += 30
    for contrast in (None, Tukey()):
        assert_allclose(
            regress(design, y, contrast=contrast).coefficients, TRUE_COEFFICIENTS, atol=0.06
        )


@pytest.mark.slow
def test_wide_design_matches_reference_huber_fit(rng):
    design = rng.standard_normal((1000, 80))
    y = design.sum(axis=1) + rng.standard_t(2, 1000)
    line = regress(design, y, contrast=Huber(), scale=1)
    assert_allclose(line.coefficients, fit_huber(design, y, np.ones(1000), 1.345), atol=1e-4)


def test_ill_posed_problems_report_their_cause(design, y):
    collinear = design.copy()
    collinear[:, 2] = 0.1 * design[:, 1] + 1e6 / 3
    y_with_two_rows = np.where(np.arange(200) < 2, y, np.nan)
    for arguments, message, status in (
        ((collinear, y), "collinear: column 2", Status.COLLINEAR),
        ((design * [1, 0, 1], y), "collinear: column 1", Status.COLLINEAR),
        ((design, y_with_two_rows), "3 columns but only 2", Status.NO_DATA),
    ):
        with pytest.raises(ValueError, match=message):
            arli(*arguments)
        line = arli(*map(jnp.asarray, arguments))
        assert line.status == status and np.isnan([line.coefficients, line.stderr]).all()
    with pytest.raises(ValueError, match="one y per row"):
        regress(design, y[1:])


def test_float32_device_arrays_keep_precision_with_large_offset(design, y):
    design[:, 1] = 1e6 + np.arange(200)
    y = np.float32(y + 0.5 * np.arange(200))
    line = arli(jnp.asarray(design), jnp.asarray(y))
    assert_allclose(line.coefficients[1:], arli(design, y).coefficients[1:], atol=1e-4)


@pytest.mark.parametrize(
    ("distribution", "max_risk"), [("standard_normal", 1.12), ("standard_cauchy", 3.1)]
)
@pytest.mark.slow
def test_arli_has_bounded_risk_and_calibrated_standard_errors(distribution, max_risk, rng):
    designs = np.stack([np.ones((4000, 100)), rng.uniform(-1, 1, (4000, 100))], axis=-1)
    lines = jax.vmap(arli)(designs, getattr(rng, distribution)((4000, 100)))
    assert not lines.status.any()
    assert np.mean(np.einsum("bnm,bm->bn", designs, lines.coefficients) ** 2) * 50 < max_risk
    assert 0.92 < np.mean(np.abs(lines.coefficients) < 1.96 * lines.stderr) < 0.97


def test_least_absolute_deviations_standard_errors_are_calibrated(design, rng):
    lines = [regress(design, e, contrast=Absolute()) for e in rng.standard_t(3, (400, 200))]
    assert 0.91 < np.mean([np.abs(a.coefficients) < 1.96 * a.stderr for a in lines]) < 0.98


def test_arli_matches_least_favorable_fit_with_same_widths(design, y):
    line = regress(design, y, contrast="minimax")
    refit = regress(design, y, contrast=LeastFavorable(widths=line.widths), scale=1)
    assert_allclose(line.coefficients, refit.coefficients, atol=1e-5)


def test_cli_prints_coefficients_and_outlier_rows(run_cli, design, rng):
    y = design @ TRUE_COEFFICIENTS + rng.uniform(-0.01, 0.01, 200)
    y[[4, 9]] = 70, np.nan
    rows = [f"{u};{v};{a}".replace(".", ",") for a, (_, u, v) in zip(y, design, strict=True)]
    Path("in.csv").write_text("A title\n\nu;v;Flow\n" + "\n".join(rows))
    status, output, errors = run_cli("regress in.csv --y flow")
    lines = [line.split() for line in output.splitlines()]
    assert status == 0 and errors.endswith("line 3 (u, v, Flow); x is u, v; y is Flow.\n")
    assert [line[0] for line in lines[:4]] == ["term", "intercept", "u", "v"]
    assert_allclose([float(line[1]) for line in lines[1:4]], TRUE_COEFFICIENTS, atol=0.003)
    assert "199 of 200 rows" in output and lines[-1][:3] == ["5", "8", "70"]
    assert "intercept" not in run_cli("regress in.csv --y 3 --x u --no-intercept")[1]
    status, _, errors = run_cli("regress in.csv --y 3 --x u --x U")
    assert status == 1 and "collinear: u is" in errors
