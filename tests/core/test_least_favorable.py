import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import draw_shapes_image, load_oracle, rms
from scipy import stats

from jaxlpa import Huber, LeastFavorable, smooth, smooth_grid

REFERENCE = load_oracle("least_favorable")


@pytest.mark.parametrize(("use_float64", "tolerance"), [(False, 1e-4), (True, 1e-8)])
def test_contrast_matches_stored_reference(use_float64, tolerance, build_contrast):
    @jax.jit
    def evaluate_contrast(contrast, x):
        x = jnp.asarray(x)
        return {
            "rho": contrast.rho(x),
            "psi": contrast.psi(x),
            "dpsi": contrast.psi_deriv(x),
            "A": contrast.density(0.0),
            "fisher": contrast.fisher_information,
            "zone": contrast.zone,
        }

    with jax.enable_x64(use_float64):
        for case in REFERENCE["cases"]:
            outputs = evaluate_contrast(build_contrast(case), np.resize(case["x"], 12))
            for key, value in outputs.items():
                assert_allclose(value, np.resize(case.get(key, 1), value.shape), atol=tolerance)


@pytest.mark.parametrize("case", REFERENCE["switches"])
def test_psi_is_continuous_across_zone_boundaries(case, float64):
    r = jnp.linspace(0, 30, 301)
    for zone, ratio in enumerate((case["k1"], case["k2"]), start=1):
        below, above = (LeastFavorable(case["beta"], (1, ratio + d)) for d in (-1e-7, 1e-7))
        assert (below.zone, above.zone) == (zone, zone + 1)
        assert_allclose(below.psi(r), above.psi(r), atol=1e-5)


def compute_max_relative_variance(contrast, rng):
    """Return the maximum of V I over random discrete distributions in the class of `contrast`."""
    inner, outer = contrast.widths / 2
    edges = np.array([[0, inner], [inner, outer], [outer, 10 * outer]])
    # Many atoms lie just beside an edge, where psi' jumps.
    positions = np.clip(rng.beta(0.2, 0.2, (20_000, 3, 2)), 1e-9, 1 - 1e-9)
    atoms = edges[:, :1] + np.diff(edges) * positions
    tails = np.array(contrast.betas) * np.minimum(3 * rng.random((20_000, 2)), 1)
    tails[:, 1] = tails.min(axis=1)
    masses = -np.diff(tails, prepend=1, append=0)[..., None] * rng.dirichlet([0.3] * 2, (20_000, 3))
    psi = np.asarray(contrast.psi(jnp.asarray(atoms)))
    psi_deriv = np.asarray(contrast.psi_deriv(jnp.asarray(atoms)))
    mean_curvature = np.sum(masses * psi_deriv, axis=(1, 2))
    variances = np.sum(masses * psi**2, axis=(1, 2)) / mean_curvature**2
    return variances.max() * contrast.fisher_information


@pytest.mark.parametrize("betas", [(0.5, 0.1), (0.9, 0.1), (0.3, 0.01)])
def test_exact_form_satisfies_variance_bound(betas, rng, float64):
    zones = set()
    for ratio in (1, 2, 2.4, 2.66, 3, 5, 13, 16.31, 21, 40):
        contrast = LeastFavorable(betas, (2, 2 * ratio))
        assert compute_max_relative_variance(contrast, rng) <= 1 + 1e-9
        zones.add(int(contrast.zone))
    assert zones == {1, 2, 3}


def test_paper_form_violates_variance_bound(rng, float64):
    assert compute_max_relative_variance(LeastFavorable((0.5, 0.1), (2, 5.32), "paper"), rng) > 2


@pytest.mark.parametrize("ratio", [1.5, 2.7, 5])
def test_samples_follow_density_and_attain_variance_bound(ratio):
    contrast = LeastFavorable((0.5, 0.1), (2, 2 * ratio))
    r = np.linspace(-40, 40, 80_001)
    density = np.asarray(contrast.density(r), float)
    cumulative = np.cumsum(density) * 1e-3
    assert_allclose(cumulative[-1], 1, atol=1e-4)
    draws = contrast.sample(jax.random.key(0), r.shape)
    assert stats.kstest(draws, lambda x: np.interp(x, r, cumulative)).pvalue > 0.01
    variance = np.mean(contrast.psi(draws) ** 2) / np.mean(contrast.psi_deriv(draws)) ** 2
    assert_allclose(variance * contrast.fisher_information, 1, atol=0.03)


def test_widths_support_vmap_and_grad(float64):
    def compute_loss(widths):
        return LeastFavorable((0.5, 0.1), widths).rho(jnp.array([0.3, 1.7, -6.0])).sum()

    widths = jnp.array([[2, 3.0], [2, 5.4], [2, 9.0]])
    step = np.array([[1e-6, -2e-6]])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_loss)))(widths)
    assert_allclose(values, list(map(compute_loss, widths)))
    difference = (jax.vmap(compute_loss)(widths + step) - jax.vmap(compute_loss)(widths - step)) / 2
    assert_allclose(np.sum(gradients * step, axis=1), difference, rtol=1e-5)


def test_widths_stay_numpy_unless_one_is_a_jax_array():
    assert isinstance(LeastFavorable().widths, np.ndarray)
    assert isinstance(LeastFavorable(widths=(2, np.float32(5))).widths, np.ndarray)
    assert isinstance(LeastFavorable(widths=(2, jnp.array(5.0))).widths, jax.Array)


def test_captured_jax_widths_are_validated_inside_jit():
    def compute_rho_in_jit(widths):
        return jax.jit(lambda r: LeastFavorable(widths=widths).rho(r))(1.5)

    expected = LeastFavorable(widths=(2, 5)).rho(1.5)
    assert_allclose(compute_rho_in_jit(jnp.array([2.0, 5.0])), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"^widths is \[5\. 2\.\]"):
        compute_rho_in_jit(jnp.array([5.0, 2.0]))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (((0.1, 0.5), (1, 2)), "betas"),
        ((1.5, 1), "betas"),
        (((0.5, 0.1), 1), "widths"),
        (((0.5, 0.1), (2, 1)), "widths"),
        ((0.5, 0), "widths"),
        ((0.5, 1, "three"), "form"),
    ],
)
def test_invalid_argument_error_names_parameter(arguments, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        LeastFavorable(*arguments)


@pytest.mark.slow
def test_minimax_matches_huber_on_gaussian_noise_and_outperforms_it_on_cauchy(rng):
    x = np.linspace(0, 1, 16_000)
    noise = np.c_[rng.standard_normal(len(x)), 100 * rng.standard_cauchy(len(x))]
    errors = [
        np.std(smooth(x, noise, bandwidth=0.006, degree=0, contrast=contrast).value, axis=0)
        for contrast in ("minimax", Huber())
    ]
    assert np.all(errors[0] / errors[1] < [1.03, 0.95])


@pytest.mark.slow
def test_minimax_contrast_is_estimated_per_frame(rng):
    clean = draw_shapes_image(32)
    frames = np.stack(
        [clean + rng.standard_normal((32, 32)), clean + rng.standard_cauchy((32, 32))], 2
    )
    options = {"bandwidth": (5, 3), "degree": 0, "contrast": "minimax"}
    fit = smooth_grid(frames, channel_axis=-1, **options)
    assert fit.bandwidth.shape == (32, 32, 2, 2)
    assert_allclose(fit.value[..., 1], smooth_grid(frames[..., 1], **options).value, atol=1e-3)
    traced = jax.jit(lambda y: smooth_grid(y, channel_axis=-1, **options).value)(frames)
    assert rms(traced - fit.value) < 0.05


@pytest.mark.slow
def test_adaptive_smoother_supports_minimax_contrast(rng):
    x = np.linspace(0, 6, 1000)
    y = np.sin(x) + 0.1 * rng.standard_cauchy(1000)
    assert rms(smooth(x, y, contrast="minimax").value - np.sin(x)) < 0.05
    assert_allclose(smooth(x, 0 * x + 2, contrast="minimax").value, 2, atol=1e-5)
