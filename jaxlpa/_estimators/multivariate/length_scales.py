"""Learn the kernel by gradient descent on a robust leave-one-out loss.

Each axis has a length scale, so that an irrelevant predictor drops out (automatic relevance
determination). Each degree has a ridge penalty, so that the data select the degree and no window is
singular. A scaled position is a position divided by the length scales.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.criterion import Window
from ..._core.linalg import invert_positive_definite
from ..._core.quantiles import compute_weighted_quantiles, estimate_log_mad
from ..._data.normalization import ResponseUnits
from ..._execution import control_flow
from ..._execution.arrays import Array, ceil_div
from ..._execution.guards import LARGE, TINY
from ..._execution.xla import clamp, contract
from ..._noise.quantization import estimate_quantization_step
from .hyperparameters import MultivariateHyperparameters

MAX_DEGREE = 3
KERNEL_RADIUS = 3.0  # in length scales; there the kernel has fallen to a hundredth
MAX_BASIS_OFFSET = 30  # larger scaled offsets are clipped before the monomials are evaluated

_KERNEL_SQUARED_SCALE = 8
_KERNEL_EXPONENT = -6
_MAX_SQUARED_DISTANCE = 1e3  # beyond this the kernel is constant, so that it does not underflow


class KernelHyperparameters(NamedTuple):
    """The length scales, ridge penalties and monomials that were learned from one data set."""

    log_inverse_length_scales: Array
    """(d,): one for each axis."""
    log_ridge: Array
    """(MAX_DEGREE,): the logarithm of the penalty for each degree from 1."""
    terms: Array
    """(degree, terms): the axes whose product is each monomial, from 1; zero is the factor 1."""

    def evaluate_basis(self, offsets: Array) -> Array:
        """Return the monomials, of shape (..., terms), at `offsets` of shape (..., d)."""
        padded = jnp.concatenate([jnp.ones_like(offsets[..., :1]), offsets], axis=-1)
        selectors = jax.nn.one_hot(self.terms, offsets.shape[-1] + 1, dtype=offsets.dtype, axis=1)
        first_factor = contract(padded, selectors[0])
        other_factors = (contract(padded, selector) for selector in selectors[1:])
        return math.prod(other_factors, start=first_factor)

    @property
    def ridge(self) -> Array:
        """Each term's prior precision, relative to an observation's. The constant's is zero."""
        degrees = jnp.sum(self.terms > 0, axis=0)
        return jnp.append(0, jnp.exp(self.log_ridge))[degrees]


def evaluate_kernel(squared_distances: Array) -> Array:
    """Return the rational quadratic kernel, ``(1 + squared_distances / 8)**-6``.

    The distances are in length scales. The tails are heavy, so no window is empty.
    """
    clipped = clamp(squared_distances, high=_MAX_SQUARED_DISTANCE)
    return (1 + clipped / _KERNEL_SQUARED_SCALE) ** _KERNEL_EXPONENT


def list_linear_terms(dimension: int, degree: int) -> np.ndarray:
    """Return `KernelHyperparameters.terms` for the constant and, if `degree` > 0, the slopes."""
    return np.arange(1 + dimension * (degree > 0), dtype=np.int32)[None]


class _TrainingData(NamedTuple):
    """The rows that the kernel is learned on. Padding comes last, and has weight zero."""

    x: Array
    y: Array
    """Centered on its median."""
    weights: Array
    row_count: Array
    """Without the padding, but at least 1."""
    min_scale: Array
    """A lower bound on the noise scale."""


class _LogParameters(NamedTuple):
    """The fields of `KernelHyperparameters` that gradient descent optimizes."""

    log_inverse_length_scales: Array
    log_ridge: Array


_MAX_RESPONSE = 1e12  # centered responses are clipped to this, so that the gradients stay finite
_QUANTIZATION_TOLERANCE = 1e-5  # in normalized units; a smaller difference is rounding error
_MIN_RELATIVE_SCALE = 1e-4  # of the noise scale to the median absolute response
_FULL_RATE_ROW_COUNT = 256  # fewer rows overfit sooner, so they get a smaller learning rate
_INITIAL_LOG_INVERSE_LENGTH_SCALE = 0.8
_LOG_WIDENING = 0.3  # the nonlinear terms start from windows that are wider by this logarithm
_LINEAR_STEP_COUNT = 24
_NONLINEAR_STEP_COUNT = 24


def learn_kernel(
    x: Array,
    y: Array,
    weights: Array,
    units: ResponseUnits,
    degree: int,
    tuned: MultivariateHyperparameters,
) -> tuple[KernelHyperparameters, Array]:
    """Return the kernel for polynomials of up to `degree`, and the quantization step of `y`.

    `x` has shape (n, d), and `y` and `weights` have shape (n,). Consecutive rows are near each
    other, and padding has weight zero. The descent uses local linear fits first, then all terms.
    """
    dimension = x.shape[1]
    is_present = weights > 0
    row_count = jnp.maximum(is_present.sum(), 1)
    median = compute_weighted_quantiles(y, is_present, [0.5])[0]
    y = clamp(jnp.where(is_present, y - median, 0), -_MAX_RESPONSE, _MAX_RESPONSE)
    quantization_step = estimate_quantization_step(
        y,
        jnp.diff(y, prepend=y[:1]),
        is_present,
        _QUANTIZATION_TOLERANCE,
        units._replace(offset=units.offset + median),
    )
    median_magnitude = jnp.exp(estimate_log_mad(y, (y != 0).astype(y.dtype)))
    min_scale = jnp.maximum(_MIN_RELATIVE_SCALE * median_magnitude, quantization_step)
    data = _TrainingData(x, y, weights, row_count, min_scale)
    learning_rate = tuned.learning_rate * jnp.minimum(row_count / _FULL_RATE_ROW_COUNT, 1)

    parameters = _LogParameters(
        jnp.full(dimension, _INITIAL_LOG_INVERSE_LENGTH_SCALE, y.dtype),
        jnp.full(MAX_DEGREE, jnp.log(tuned.initial_ridge), y.dtype),
    )
    terms = jnp.asarray(list_linear_terms(dimension, degree))
    parameters, residuals = _run_adam(data, parameters, y, terms, learning_rate, _LINEAR_STEP_COUNT)
    if degree > 1:
        terms = _select_terms(parameters.log_inverse_length_scales, degree)
        widened = parameters._replace(
            log_inverse_length_scales=parameters.log_inverse_length_scales - _LOG_WIDENING
        )
        parameters, _ = _run_adam(
            data, widened, residuals, terms, learning_rate, _NONLINEAR_STEP_COUNT
        )
    return KernelHyperparameters(*parameters, terms), quantization_step


_BATCH_SIZE = 128  # rows that are left out in turn in one step
_FINAL_RATE_FACTOR = 0.1  # the learning rate decays linearly to this fraction
_ADAM_DECAY_RATES = (0.7, 0.95)  # of the first and second moments; fast, as there are few steps
_ADAM_EPSILON = 3e-4
_NORMALIZED_MAD = 0.66  # the median absolute residual, in noise scales
_OUTLIER_SCALE = 5  # a residual of this many noise scales halves a row's robustness weight
_LOSS_SQUARED_SCALE = 6  # of the Cauchy loss, in squared noise scales
_AVERAGING_DIVISOR = 3  # the result is the mean over the last third of the steps


def _run_adam(
    data: _TrainingData,
    parameters: _LogParameters,
    residuals: Array,
    terms: Array,
    learning_rate: Array,
    step_count: int,
) -> tuple[_LogParameters, Array]:
    """Minimize the Cauchy loss of the leave-one-out residuals over minibatches of `data`.

    `residuals` holds the latest residual of each row, which gives the noise scale and the
    robustness weights. Returns the optimized `parameters` and the updated `residuals`.
    """
    import optax  # slow to import, and only this needs it

    schedule = optax.linear_schedule(1.0, _FINAL_RATE_FACTOR, step_count)
    optimizer = optax.adam(schedule, *_ADAM_DECAY_RATES, eps=_ADAM_EPSILON)
    batch_size = min(_BATCH_SIZE, len(data.y))
    batch_count = ceil_div(data.row_count, batch_size)

    def take_step(carry: tuple, step_index: Array) -> tuple[tuple, _LogParameters]:
        parameters, optimizer_state, residuals = carry
        scale = jnp.exp(estimate_log_mad(residuals, data.weights)) / _NORMALIZED_MAD
        scale = jnp.maximum(scale, data.min_scale)
        relative_residuals = clamp(residuals / (_OUTLIER_SCALE * scale), -LARGE, LARGE)
        robust_weights = data.weights / (1 + relative_residuals**4)
        rows = step_index % batch_count + batch_count * jnp.arange(batch_size)
        batch_weights = jnp.where(rows < data.row_count, data.weights[rows], 0)

        def compute_loss(parameters: _LogParameters) -> tuple[Array, Array]:
            kernel = KernelHyperparameters(*parameters, terms)
            predictions = _predict_leave_one_out(kernel, data.x, data.y, robust_weights, rows)
            batch_residuals = data.y[rows] - predictions
            standardized = clamp(batch_residuals / scale, -LARGE, LARGE)
            losses = jnp.log1p(standardized**2 / _LOSS_SQUARED_SCALE)
            return jnp.sum(batch_weights * losses) / (batch_weights.sum() + TINY), batch_residuals

        gradients, batch_residuals = jax.grad(compute_loss, has_aux=True)(parameters)
        gradients = jax.tree.map(jnp.nan_to_num, gradients)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        parameters = jax.tree.map(
            lambda parameter, update: parameter + learning_rate * update, parameters, updates
        )
        residuals = residuals.at[rows].set(jnp.nan_to_num(batch_residuals), mode="drop")
        return (parameters, optimizer_state, residuals), parameters

    initial = parameters, optimizer.init(parameters), residuals
    (_, _, residuals), iterates = control_flow.scan(take_step, initial, jnp.arange(step_count))
    # The last iterates fluctuate around the minimum, and their mean is closer (Polyak averaging).
    averaged_count = ceil_div(step_count, _AVERAGING_DIVISOR)
    return jax.tree.map(lambda values: values[-averaged_count:].mean(axis=0), iterates), residuals


def _predict_leave_one_out(
    kernel: KernelHyperparameters, x: Array, y: Array, robust_weights: Array, rows: Array
) -> Array:
    """Return the local ridge fit at each of `rows`, with that row left out.

    The gradient with respect to `kernel` comes from implicit differentiation of the normal
    equations, and not from differentiating the solver.
    """
    detached = lax.stop_gradient(kernel)
    # The basis is held constant, so a length scale acts on a term through its ridge penalty.
    squared_ratios = jnp.exp(
        2 * (kernel.log_inverse_length_scales - detached.log_inverse_length_scales)
    )
    ridge = kernel.ridge / kernel.evaluate_basis(squared_ratios)

    def predict_row(row: Array) -> Array:
        offsets = (x - x[row][None]) * jnp.exp(detached.log_inverse_length_scales)[None]
        offsets = clamp(offsets, -MAX_BASIS_OFFSET, MAX_BASIS_OFFSET)
        kernel_weights = evaluate_kernel(contract(offsets**2, squared_ratios))
        weights = kernel_weights * robust_weights * (jnp.arange(len(y)) != row)
        basis = detached.evaluate_basis(offsets)
        window = lax.stop_gradient(Window(basis, jnp.ones_like(y), y, weights, jnp.ones_like(y[0])))
        inverse = invert_positive_definite(window.compute_gram() + jnp.diag(detached.ridge))
        coefficients = contract(inverse, window.compute_score(y))
        influences = contract(basis, inverse[0]) * (y - contract(basis, coefficients))
        # The two sums cancel at the solution, and carry its derivative.
        penalty_term = jnp.sum(inverse[0] * ridge * coefficients)
        return coefficients[0] + jnp.sum(weights * influences) - penalty_term

    return jax.vmap(predict_row)(rows)


_MAX_NONLINEAR_TERMS = 30
_MAX_NONLINEAR_AXES = 8  # that the nonlinear terms are built from
_FACTOR_PENALTY = 0.3  # on a term's score for each factor, so that lower degrees are preferred


def _select_terms(log_inverse_length_scales: Array, degree: int) -> Array:
    """Return `KernelHyperparameters.terms`: all linear ones, and the most relevant nonlinear ones.

    The score of a term of up to `degree` is the sum of its factors' `log_inverse_length_scales`,
    relative to the largest.
    """
    dimension = len(log_inverse_length_scales)
    relevances, axes = lax.top_k(log_inverse_length_scales, min(dimension, _MAX_NONLINEAR_AXES))
    products = itertools.combinations_with_replacement(range(len(axes) + 1), degree)
    candidates = np.array([factors for factors in products if np.count_nonzero(factors) > 1]).T
    factor_scores = jnp.append(0, relevances - relevances[0] - _FACTOR_PENALTY)
    scores = factor_scores[candidates].sum(axis=0)
    _, selected = lax.top_k(scores, min(len(scores), _MAX_NONLINEAR_TERMS))
    linear_terms = np.pad(list_linear_terms(dimension, degree), [(0, degree - 1), (0, 0)])
    nonlinear_terms = jnp.append(0, axes + 1)[candidates][:, selected]
    return jnp.concatenate([linear_terms, nonlinear_terms], axis=1)
