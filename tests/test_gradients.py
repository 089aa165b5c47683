"""Derivatives of every estimator, against finite differences and on degenerate data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import draw_shapes_image

import jaxlpa
from jaxlpa import Huber, Lepski, Neighbors, arli, denoise, regress, smooth, smooth_grid
from jaxlpa._api.columns import learn_rule
from jaxlpa._data.design import parse_positions
from jaxlpa._data.inputs import Observations
from jaxlpa._data.options import check_options

RNG = np.random.default_rng(1)
X, CLOUD = RNG.random(120), RNG.random((120, 2))
Y = np.sin(5 * X) + 0.1 * RNG.standard_t(3, 120)
WEIGHTS, IMAGE = RNG.uniform(0.5, 1, 120), draw_shapes_image(24) + 5 * RNG.standard_t(3, (24, 24))


def _smooth_with_fixed_width(y, x, at, weights, width, huber_threshold):
    options = {"degree": 1, "contrast": Huber(huber_threshold), "max_neighbors": 60}
    return smooth(x, y, at, weights=weights, bandwidth=width, **options).value


def _fit_huber_intercept(y, x, weights, huber_threshold):
    line = regress(_add_intercept(x), y, weights=weights, contrast=Huber(huber_threshold))
    return line.coefficients[:1]


# Each function takes y first, and is differentiated in all its arguments.
CASES = {
    "series": (
        lambda y, x, at, weights, threshold: (
            smooth(x, y, at, weights=weights, degree=1, bandwidth=Lepski(threshold)).value
        ),
        (Y, X, X[:9] + 0.003, WEIGHTS, 2.0),
    ),
    "fixed": (_smooth_with_fixed_width, (Y, X, X[:9] + 0.003, WEIGHTS, 0.2, 1.2)),
    "cloud": (
        lambda y, x, width, scale: smooth(x, y, degree=1, bandwidth=width, scale=scale).value,
        (Y, CLOUD, np.array([0.5, 0.7]), 0.5),
    ),
    "adaptive cloud": (
        lambda y, x: smooth(x, y, degree=0, bandwidth=_learn_cloud_rule()).value,
        (Y, CLOUD),
    ),
    "grid": (
        lambda y, weights, width: (
            smooth_grid(y, weights=weights, degree=1, bandwidth=width, max_bandwidth=7).value
        ),
        (IMAGE, RNG.uniform(0.5, 1, IMAGE.shape), 5.5),
    ),
    "adaptive grid": (
        lambda y, scale, threshold: (
            smooth_grid(y, degree=0, scale=scale, bandwidth=Lepski(threshold, [4, 7])).value
        ),
        (IMAGE, 6.0, 1.0),
    ),
    "denoise": (
        lambda y, strength, leniency: denoise(y, strength=strength, leniency=leniency, fill=True),
        (IMAGE, 1.1, 0.9),
    ),
    "regress": (_fit_huber_intercept, (Y, CLOUD, WEIGHTS, 1.0)),
    "arli": (lambda y, x: arli(_add_intercept(x), y).coefficients[:1], (Y, CLOUD)),
}
FAST_CASES = ("grid", "regress")  # the solver's derivative rule, for many windows and for one


def _learn_cloud_rule():
    """Learn the length scales once, since the gradient treats them as constants."""
    options = check_options(2, None, 0, None, None, None)
    return learn_rule(parse_positions(CLOUD, None), Observations(Y, None, None), options)


def _add_intercept(x):
    return jnp.c_[jnp.ones(len(x)), x]


def build_degenerate_data(y):
    """Return constant data, data with zero noise scale, and `y` with NaN and huge outliers."""
    spiked = np.zeros(y.size)
    spiked[[7, 50]] = 9
    corrupted = y.flatten()
    corrupted[[3, 40, 41, 70]] = np.nan, 1e30, np.nan, -1e30
    return [values.reshape(y.shape) for values in (np.full(y.size, 2.5), spiked, corrupted)]


def build_value_and_grad(function, arguments):
    """Return the compiled value and gradient of a random weighted mean of `function`'s output."""
    weights = np.random.default_rng(2).uniform(0.5, 1.5, jax.eval_shape(function, *arguments).shape)
    weights /= weights.sum()
    return jax.jit(jax.value_and_grad(lambda arguments: jnp.sum(weights * function(*arguments))))


@pytest.mark.parametrize(
    "name",
    [name if name in FAST_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_gradients_match_finite_differences(name, rng, float64):
    function, arguments = CASES[name]
    arguments = [np.asarray(argument) for argument in arguments]
    value_and_grad = build_value_and_grad(function, arguments)
    gradients = value_and_grad(arguments)[1]
    for index, gradient in enumerate(gradients):
        argument = arguments[index]
        step = 1e-7 * np.abs(argument).mean() * rng.standard_normal(gradient.shape)
        forward, backward = (
            value_and_grad([*arguments[:index], argument + sign * step, *arguments[index + 1 :]])[0]
            for sign in (1, -1)
        )
        expected = (forward - backward) / 2
        assert_allclose(np.sum(gradient * step), expected, rtol=2e-3, err_msg=str(index))
    assert_allclose(gradients[0].sum(), 1, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_finite_and_sum_to_one_on_degenerate_data(name):
    function, (y, *others) = CASES[name]
    value_and_grad = build_value_and_grad(function, (y, *others))
    for index, values in enumerate(build_degenerate_data(y)):
        gradients = value_and_grad((values, *others))[1]
        assert all(np.isfinite(gradient).all() for gradient in gradients), index
        assert not gradients[0][np.isnan(values)].any()
        assert_allclose(gradients[0].sum(), 1, atol=0.01, err_msg=str(index))


@pytest.mark.slow
def test_second_derivatives_match_differences_of_the_gradient(float64):
    def compute_squared_fit(constants):
        width, constant = constants
        contrast = jaxlpa.Cauchy(constant)
        local = jaxlpa.local_fit(X, Y, [0.5], width[None], contrast=contrast, kernel="biweight")
        return local.value[0, 0] ** 2

    point, gradient = jnp.array([0.4, 0.3]), jax.jit(jax.grad(compute_squared_fit))
    expected = [
        (gradient(point + step) - gradient(point - step)) / 2e-6 for step in 1e-6 * np.eye(2)
    ]
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_allclose(jax.jit(jacobian(gradient))(point), expected, rtol=1e-4)


@pytest.mark.slow
def test_grad_and_vmap_commute():
    def fit_slope(y):
        return arli(np.c_[X**0, X], y).coefficients[1]

    batch = jnp.stack([Y, Y[::-1]])
    vmap_of_grad = jax.vmap(jax.jit(jax.grad(fit_slope)))(batch)
    grad_of_vmap = jax.grad(lambda batch: jax.jit(jax.vmap(fit_slope))(batch).sum())(batch)
    assert_allclose(vmap_of_grad, grad_of_vmap, atol=1e-4)
    assert_allclose(vmap_of_grad @ np.c_[X**0, X], [[0, 1], [0, 1]], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "options", "traces_positions"),
    [
        (X, {"degree": 0}, True),
        (X, {"degree": 1, "bandwidth": 0.2}, True),
        (X, {"degree": 1, "bandwidth": 0.2}, False),
        (X, {"degree": 1, "bandwidth": Neighbors(25)}, False),
        (CLOUD, {"degree": 1, "bandwidth": Neighbors(30), "scale": 0.3}, True),
    ],
)
def test_zero_weight_padding_does_not_change_the_fit(x, options, traces_positions):
    padded = np.concatenate([x[:50], 0.5 + 0 * np.repeat(x, 2, axis=0), x[50:]])
    weights = np.r_[np.ones(50), np.zeros(240), np.ones(70)]

    def fit_padded(positions, y, weights):
        return smooth(
            positions if traces_positions else padded, y, weights=weights, **options
        ).value

    values = jax.jit(fit_padded)(padded, np.r_[Y[:50], np.full(240, 99.0), Y[50:]], weights)
    assert_allclose(values[weights > 0], smooth(x, Y, **options).value, atol=2e-3)


@pytest.mark.slow
def test_layer_learns_its_bandwidth_on_padded_batch(rng):
    x = rng.random((6, 150))
    weights = 1.0 * (np.arange(150) < rng.integers(90, 150, (6, 1)))
    truth = np.sin(8 * x)
    y = truth + 0.1 * rng.standard_cauchy(x.shape)
    x, y = x * weights, y * weights

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def compute_loss(layer, y):
        return jnp.sum(weights * jnp.abs(jax.vmap(layer)(x, y, weights) - truth)) / weights.sum()

    def build_layer(width):
        return jaxlpa.SmoothingLayer(width, degree=1)

    layer = build_layer(0.9)
    initial_loss, gradient = compute_loss(layer, y)
    assert eqx.tree_equal(gradient, compute_loss(layer, y + 50 * (1 - weights))[1])
    for _ in range(40):
        layer = eqx.apply_updates(layer, jax.tree.map(jnp.negative, compute_loss(layer, y)[1]))
    best_loss = min(compute_loss(build_layer(width), y)[0] for width in np.geomspace(0.08, 0.9, 12))
    assert compute_loss(layer, y)[0] < min(1.03 * best_loss, 0.5 * initial_loss)


@pytest.mark.slow
def test_bandwidth_gradient_matches_finite_difference_for_strided_fits(rng, float64):
    x = rng.random(4000)
    y = np.sin(9 * x) + 0.3 * rng.standard_t(3, 4000)

    def compute_loss(width):
        fit = smooth(x, y, bandwidth=width, degree=1, contrast=Huber(), max_neighbors=600)
        return jnp.mean((fit.value - np.sin(9 * x)) ** 2)

    value_and_grad = jax.jit(jax.value_and_grad(compute_loss))
    expected = (value_and_grad(0.12 + 1e-6)[0] - value_and_grad(0.12 - 1e-6)[0]) / 2e-6
    assert_allclose(value_and_grad(0.12)[1], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("x", "bandwidth"),
    [
        (X, Neighbors(20)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(X, 0.2), (X, None), (CLOUD, None)]
        ),
    ],
)
def test_grad_works_without_jit(x, bandwidth):
    y = np.where(np.arange(120) == 5, np.nan, Y)
    gradient = jax.grad(lambda y: smooth(x, y, bandwidth=bandwidth, degree=0).value[3])(y)
    assert gradient[5] == 0
    assert_allclose(gradient.sum(), 1, atol=1e-3)
