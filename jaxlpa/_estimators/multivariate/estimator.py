"""The default estimator for several predictors: learn the length scales, then stack local fits.

The narrowest windows hold robust planes, one at each point. Wider ones hold polynomials under a
ridge, at a few centers. From narrow to wide, leave-one-out stacking combines them. The residuals
that remain give the noise scale, and the robustness weights for another round.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._core.basis import evaluate_monomials
from ..._core.contrasts import Cauchy
from ..._data.bandwidth import Lepski
from ..._data.estimate import Estimate, build_status
from ..._data.options import SmoothingOptions
from ..._execution.arrays import (
    Array,
    Number,
    fetch_integer,
    stop_gradient,
    take_rows,
    to_working_scalars,
)
from ..._execution.batching import map_rows
from ..._execution.guards import MAX_NORMALIZED, SQRT_HUGE, TINY
from ..._execution.jit import call_jitted, jitted
from ..._geometry.cloud import compute_morton_codes
from ..._geometry.points import CompensatedArray, PointSet
from ..duplicate_rows import merge_duplicate_rows
from ..local_scale import find_local_pools
from ..problem import Problem, measure_axes
from . import hyperparameters
from .lack_of_fit import Majorities, limit_majority
from .length_scales import MAX_DEGREE, KernelHyperparameters, learn_kernel, list_linear_terms
from .levels import WindowLevel, find_narrowest_level, find_wider_level
from .noise import NoiseEstimator
from .ridge_fit import CloudRows, PointPrediction, RidgeFit, RidgeFitter
from .stacking import stack_predictions

DEFAULT_THRESHOLD = 1.0
_SMALL_SAMPLE, _LARGE_SAMPLE = 256, 768  # rows that the kernel is learned on
_MIN_WINDOW_SIZE = 32
_MIN_ROWS_PER_TERM = 4
_SIZE_RATIO = 4
_WIDER_WINDOW_SIZES = tuple(128 * _SIZE_RATIO**level for level in range(4))
_ROUND_COUNT = 2
_ARRAYS_PER_TAP = 4  # about how many numbers a fit holds for each tap and predictor
_VARIANCE_OFFSET = 0.05  # in squared scales; it bounds the weight of a very precise prediction
_MIN_WEIGHT = 1e-20  # so that the mean is defined where no center is near


class LearnedLepski(Lepski):
    """The default rule with the kernel that was learned on one data set, for reuse with it."""

    learned: tuple[KernelHyperparameters, Array]
    """The kernel, and the quantization step of the response."""

    def __init__(self, problem: Problem, options: SmoothingOptions) -> None:
        super().__init__(options.bandwidth.threshold)
        ordered = _order_targets(merge_duplicate_rows(problem))
        self.learned = _learn(ordered, problem, options)


class _OrderedTargets(NamedTuple):
    """The observations along a Morton curve, then the other targets, then padding."""

    rows: CloudRows
    """Their positions are standardized. A scale that was not given at a target is NaN."""
    observation_count: Array
    target_count: Array
    ranks: Array
    """The index in this order of each target of the problem."""
    spreads: Array
    """(d,) the unit of the standardized positions."""


def fit_multivariate(problem: Problem, options: SmoothingOptions) -> Estimate:
    """Fit by leave-one-out stacking. The result does not depend on the order of the rows.

    The learned kernel has no derivative.
    """
    ordered = _order_targets(merge_duplicate_rows(problem))
    rule = options.bandwidth
    capacity = problem.points.capacity
    dimension = problem.positions.dimension
    is_learned = isinstance(rule, LearnedLepski)
    kernel, step = rule.learned if is_learned else _learn(ordered, problem, options)
    rows, observations, points = _apply_length_scales(ordered, kernel, capacity)
    tuned = to_working_scalars(hyperparameters.MULTIVARIATE_HYPERPARAMETERS)

    majority_count = 2 * options.get_blob_size(dimension) + 1
    min_size = max(_MIN_WINDOW_SIZE, _MIN_ROWS_PER_TERM * (dimension + 1), majority_count + 1)
    levels = [find_narrowest_level(observations, points, min_size)]
    # A size is a candidate unless the previous one already holds every observation.
    max_row_count = fetch_integer(observations.row_count, capacity)
    min_counts = [-1, *(size for size in _WIDER_WINDOW_SIZES[:-1] if size < max_row_count)]
    for size in _WIDER_WINDOW_SIZES[: len(min_counts)]:
        levels.append(find_wider_level(observations, points, size, levels[-1].typical_radius))

    contrast = options.contrast if options.has_explicit_contrast else None
    pools = find_local_pools(observations, points.x)
    majorities = _find_majorities(levels[0], observations, majority_count, not options.spike_width)
    noise = NoiseEstimator(rows, observations.row_count, pools, step, contrast, majorities)
    noise, initial = _start_noise(noise, levels[0])
    planes = kernel._replace(terms=list_linear_terms(dimension, options.degree))
    fit_plane = eqx.Partial(
        RidgeFitter(planes, tuned.prior_tail_scale, options.degree).fit_robust_plane,
        to_working_scalars(Cauchy()) if contrast is None else contrast,
        majority_count,
        majorities.tap_count,
        step,
    )
    pilot = _map_windows(fit_plane, initial, levels[0], points.row_count, initial)

    fitter = RidgeFitter(kernel, tuned.prior_tail_scale, options.degree)
    threshold = options.get_threshold(DEFAULT_THRESHOLD)
    prediction = pilot
    for _ in range(_ROUND_COUNT):
        weighted = call_jitted(NoiseEstimator.apply_robustness_weights, noise, prediction)
        prediction = pilot
        for previous, level, min_count in zip(levels, levels[1:], min_counts, strict=False):
            fits = _map_windows(fitter.fit, weighted, level, level.center_count)
            wide = _predict_at_points(fitter, fits, level, weighted, points.row_count)
            is_candidate = min_count < observations.row_count
            prediction = stack_predictions(
                prediction, wide, weighted, levels[0], previous, tuned, threshold, is_candidate
            )
    return _to_estimate(prediction, noise, ordered, kernel, tuned.stderr_factor, options.degree)


@jitted
def _order_targets(problem: Problem) -> _OrderedTargets:
    """Standardize the targets, and put them in an order that does not depend on the input's."""
    positions = problem.positions

    def scatter_to_targets(values: Array, fill: Any) -> Array:
        filled = jnp.full(len(positions.has_position), fill, values.dtype)
        return filled.at[problem.target_indices].set(values)

    y = scatter_to_targets(problem.y, 0)
    weights = scatter_to_targets(problem.weights, 0)
    scale = None if problem.scale is None else scatter_to_targets(problem.scale, np.nan)
    is_present = (weights > 0) & (jnp.abs(y) < MAX_NORMALIZED)
    origin, spreads = measure_axes(positions.targets, is_present)
    x = positions.targets.minus(origin) / spreads[None]
    x = jnp.where(positions.has_position[:, None], x, 0)
    y = jnp.clip(jnp.where(is_present, y, 0), -SQRT_HUGE, SQRT_HUGE)
    observation_count = jnp.sum(is_present)
    weights = is_present * weights
    weights *= observation_count / (weights.sum() + TINY)
    keys = y, *x.T, compute_morton_codes(x, is_present) + ~positions.has_position
    order = jnp.lexsort(stop_gradient(keys))
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    rows = take_rows(CloudRows(x, y, weights, scale), order)
    return _OrderedTargets(rows, observation_count, jnp.sum(positions.has_position), ranks, spreads)


def _learn(
    ordered: _OrderedTargets, problem: Problem, options: SmoothingOptions
) -> tuple[KernelHyperparameters, Array]:
    """Return the kernel and the quantization step, from a sample of the `ordered` rows."""
    sample_size = _SMALL_SAMPLE if problem.points.capacity <= _SMALL_SAMPLE else _LARGE_SAMPLE
    sample = _take_sample(stop_gradient(ordered.rows), ordered.observation_count, sample_size)
    degree = options.degree if options.has_explicit_degree else MAX_DEGREE
    return call_jitted(
        learn_kernel,
        *sample,
        problem.units,
        degree,
        to_working_scalars(hyperparameters.MULTIVARIATE_HYPERPARAMETERS),
    )


@jitted
def _take_sample(rows: CloudRows, row_count: Array, sample_size: int) -> tuple[Array, Array, Array]:
    """Return x, y and the weights of evenly spread rows. Padding has weight zero."""
    indices = (jnp.arange(sample_size) * jnp.maximum(row_count / sample_size, 1)).astype(int)
    sample = take_rows(rows, jnp.minimum(indices, jnp.maximum(row_count - 1, 0)))
    return sample.x, sample.y, sample.weights * (indices < row_count)


@jitted
def _apply_length_scales(
    ordered: _OrderedTargets, kernel: KernelHyperparameters, capacity: int
) -> tuple[CloudRows, PointSet, PointSet]:
    """Divide the positions by the length scales; return the rows, observations and all points."""
    x = ordered.rows.x * jnp.exp(kernel.log_inverse_length_scales)[None]
    points = PointSet(
        CompensatedArray(x, jnp.zeros_like(x)), ordered.target_count, jnp.ones_like(x[0])
    )
    observations = PointSet(points.x.take(slice(capacity)), ordered.observation_count, points.unit)
    return ordered.rows._replace(x=x), observations, points


@jitted
def _find_majorities(
    level: WindowLevel, observations: PointSet, max_count: int, adapts_count: bool
) -> Majorities:
    """Return the `max_count` nearest rows in `level`; if `adapts_count`, fewer on a small table."""
    count = limit_majority(max_count, observations.row_count) if adapts_count else max_count
    return Majorities(level.rows[:, :max_count], count)


@jitted
def _start_noise(noise: NoiseEstimator, narrowest: WindowLevel) -> tuple[NoiseEstimator, CloudRows]:
    """Extend a given scale to every point, and return the points with an initial scale too."""
    points = noise.points
    if points.scale is not None:
        scale = jnp.where(jnp.isnan(points.scale), points.scale[narrowest.rows[:, 0]], points.scale)
        noise = noise._replace(points=points._replace(scale=jnp.nan_to_num(scale)))
    initial_scale = noise.estimate_initial_scale(narrowest.find_nearest_other_rows())
    return noise, points._replace(scale=initial_scale)


def _map_windows(
    function: Callable,
    points: CloudRows,
    level: WindowLevel,
    window_count: Array,
    *others: CloudRows,
) -> Any:
    """Stack ``function(taps, geometry, *others)`` over the first `window_count` windows."""
    return map_rows(
        eqx.Partial(_apply_to_window, function),
        points,
        level.rows,
        (level.tap_weights, level.geometry, *others),
        elements_per_row=_ARRAYS_PER_TAP * level.rows.shape[1] * points.x.shape[1],
        active_count=window_count,
    )


def _apply_to_window(function: Callable, taps: CloudRows, arguments: tuple) -> Any:
    """Call `function` on `taps`, with weight zero for those outside the window."""
    tap_weights, *others = arguments
    return function(taps._replace(weights=taps.weights * (tap_weights > 0)), *others)


def _predict_at_points(
    fitter: RidgeFitter, fits: RidgeFit, level: WindowLevel, points: CloudRows, point_count: Array
) -> PointPrediction:
    """Return the prediction at each point from the `fits` at the nearby centers of `level`."""
    assert level.interpolation is not None
    centers, weights = (array.T for array in level.interpolation)
    return map_rows(
        eqx.Partial(_average_predictions, fitter),
        fits,
        centers,
        (points, weights),
        elements_per_row=centers.shape[1] * fits.coefficients.shape[1] ** 2 // _ARRAYS_PER_TAP + 1,
        active_count=point_count,
    )


def _average_predictions(
    fitter: RidgeFitter, fits: RidgeFit, arguments: tuple[CloudRows, Array]
) -> PointPrediction:
    """Average the predictions of `fits` at one point, by interpolation weight over variance."""
    point, interpolation_weights = arguments
    predictions = jax.vmap(fitter.predict, (0, None))(fits, point)
    weights = interpolation_weights / (predictions.loo_variance + _VARIANCE_OFFSET) + _MIN_WEIGHT
    weights /= weights.sum()
    return jax.tree.map(
        lambda field: jnp.sum(field.T * weights[(None,) * (field.ndim - 1)], axis=-1), predictions
    )


@jitted
def _to_estimate(
    prediction: PointPrediction,
    noise: NoiseEstimator,
    ordered: _OrderedTargets,
    kernel: KernelHyperparameters,
    stderr_factor: Number,
    degree: int,
) -> Estimate:
    """Return `prediction` in the order and the units of the problem's targets."""
    scale = noise.estimate_scale(prediction.loo_value, prediction.loo_variance)
    prediction, scale = take_rows((prediction, scale), ordered.ranks)
    inverse_lengths = jnp.exp(kernel.log_inverse_length_scales) / ordered.spreads
    factors = evaluate_monomials(inverse_lengths[None], degree)[0]
    stderr, *slope_stderrs = (
        stderr_factor * column * factor
        for column, factor in zip(prediction.stderr.T, factors, strict=False)
    )
    return Estimate(
        taylor=list(prediction.taylor.T * factors[:, None]),
        stderr=stderr,
        bandwidth=2 * jnp.exp(prediction.log_radius)[None] / inverse_lengths[:, None],
        status=build_status(jnp.broadcast_to(ordered.observation_count == 0, scale.shape)),
        scale=scale,
        slope_stderrs=slope_stderrs,
    )
