"""Bayesian model averaging over the dyadic windows of a `pyramid` and over polynomial degrees.

The upward pass compares, in each window, the polynomials of degrees 0 to 4 with a split into the
best models of its two children, by marginal likelihood: the residual sum of squares plus a penalty
for each term. In the downward pass a window sends its polynomial to its children with the posterior
probability that it is not split, and otherwise leaves the choice to them. Each observation gets a
mixture over all the windows that contain it, so next to a discontinuity those on its side dominate.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.basis import shrink_terms
from ..._execution import control_flow
from ..._execution.arrays import Array, ceil_div
from ..._execution.guards import SQRT_HUGE, TINY
from ..._execution.xla import (
    clamp,
    cpu_fusion_barrier,
    cumsum_rows,
    max_rows,
    reciprocal,
    safe_rsqrt,
    softmax_rows,
    sum_rows,
)
from ..._geometry import pyramid
from ..._geometry.pyramid import TERM_COUNT, MergeStatistics, OrthogonalPolynomialFit
from .hyperparameters import SeriesHyperparameters

_MAX_DENSE_SIZE = 32  # windows of up to this many observations start at every observation
_STRIDE = 8  # wider windows start at every 8th
_COVARIANCE_TERM_COUNT = 3  # the variances of the higher terms are added to that of the last one
_COVARIANCE_INDICES = list(
    itertools.combinations_with_replacement(range(_COVARIANCE_TERM_COUNT), 2)
)
_EXCLUDED_COST = 1e18  # the cost of a model that is not allowed; far above any sum of squares
_MIN_SPLIT_PROBABILITY = 1e-12  # keeps the weight of the narrower windows positive


class PyramidLevels(NamedTuple):
    """Levels of windows with a common stride, stacked along the first axis, narrowest first."""

    statistics: MergeStatistics
    window_sizes: Array
    child_offsets: Array
    """The index of a window's right child minus that of the window."""


class WindowPyramid(NamedTuple):
    """All levels, from windows of 2 observations to windows of twice the length of the series."""

    dense: PyramidLevels
    """The windows of up to `_MAX_DENSE_SIZE` observations, with stride 1."""
    strided: PyramidLevels
    """The wider windows, with stride `_STRIDE`."""


class MixtureMoments(NamedTuple):
    """The moments of a mixture of polynomials, in the orthonormal basis of each window."""

    weight: Array
    log_span: Array
    """The mean logarithm of the widths of the windows that the polynomials were fitted in."""
    mean: list[Array]
    """One coefficient for each degree."""
    covariance: dict[tuple[int, int], Array]
    """The upper triangle: the noise covariance plus the covariance between the components."""


class _ModelPosterior(NamedTuple):
    """The posterior over the models of each window."""

    probabilities: Array
    """Shape (terms + 1, windows): the probability of each degree, then that of a split."""
    shrinkage_factors: Array
    """Shape (terms, windows): each coefficient's posterior mean over its least-squares value."""


class _DownwardState(NamedTuple):
    """What the windows of one level receive from the wider windows that contain them."""

    visit_probability: Array
    """The probability that the ancestors are split, so that the window selects the model."""
    mixture: MixtureMoments


def _scan_levels(
    step: Callable, state: Any, levels: Any, max_offset: int, reverse: bool = False
) -> Any:
    """Scan ``step(state, level, max_offset)`` over `levels`, with gradient checkpointing."""
    step = jax.checkpoint(functools.partial(step, max_offset=max_offset), prevent_cse=False)
    return control_flow.scan(step, state, levels, reverse=reverse)


def build_pyramid(unit_windows: OrthogonalPolynomialFit) -> WindowPyramid:
    """Merge `unit_windows`, whose number is a power of two, into windows of every dyadic size."""
    length = len(unit_windows.weight_sum)

    def build_levels(
        windows: OrthogonalPolynomialFit, min_size: int, max_size: int, stride: int
    ) -> tuple[OrthogonalPolynomialFit, PyramidLevels]:
        sizes = min_size << np.arange(int(np.log2(max_size // min_size)) + 1)
        offsets = sizes // 2 // stride
        windows, statistics = _scan_levels(
            pyramid.merge_windows, windows, jnp.asarray(offsets), int(offsets[-1])
        )
        return windows, PyramidLevels(statistics, jnp.asarray(sizes), jnp.asarray(offsets))

    windows = pyramid.prepend_empty_windows(unit_windows, _MAX_DENSE_SIZE)
    windows, dense = build_levels(windows, 2, _MAX_DENSE_SIZE, stride=1)
    windows = jax.tree.map(lambda a: a[::_STRIDE], windows)
    windows = pyramid.prepend_empty_windows(windows, (length - _MAX_DENSE_SIZE) // _STRIDE)
    _, strided = build_levels(windows, 2 * _MAX_DENSE_SIZE, 2 * length, stride=_STRIDE)
    return WindowPyramid(dense, strided)


def average_models(
    levels: WindowPyramid,
    noise_variances: Array,
    allowed_degrees: Array,
    count: Array,
    hyperparameters: SeriesHyperparameters,
) -> MixtureMoments:
    """Return the posterior mixture of polynomials at each row, in the basis of its unit window.

    `noise_variances` has shape (levels, terms + 1): the variances of the coefficients, then the
    mean square lack of fit. `allowed_degrees` is a boolean mask of shape (terms,). The first
    `count` rows are observations.
    """
    dense, strided = levels
    dense_variances, strided_variances = jnp.split(noise_variances, [len(dense.window_sizes)])
    dense_zeros = jnp.zeros_like(dense.statistics.lack_of_fit[0])
    strided_zeros = jnp.zeros_like(strided.statistics.lack_of_fit[0])
    pad_width = len(strided_zeros) - len(dense_zeros) // _STRIDE
    max_dense_offset = _MAX_DENSE_SIZE // 2
    max_strided_offset = len(strided_zeros) // 2

    upward_step = functools.partial(_compute_model_posterior, allowed_degrees, hyperparameters)
    costs, dense_posterior = _scan_levels(
        upward_step, dense_zeros, (dense, dense_variances), max_dense_offset
    )
    costs = jnp.pad(costs[::_STRIDE], (pad_width, 0))
    _, strided_posterior = _scan_levels(
        upward_step, costs, (strided, strided_variances), max_strided_offset
    )

    downward_step = functools.partial(_propagate_to_children, count)
    empty_mixture = MixtureMoments(
        weight=strided_zeros,
        log_span=strided_zeros,
        mean=[strided_zeros] * TERM_COUNT,
        covariance=dict.fromkeys(_COVARIANCE_INDICES, strided_zeros),
    )
    state = _DownwardState(strided_zeros, empty_mixture)
    strided_inputs = strided, strided_variances, strided_posterior
    state, _ = _scan_levels(downward_step, state, strided_inputs, max_strided_offset, reverse=True)
    state = _upsample_state(jax.tree.map(lambda a: a[pad_width:], state), count)
    dense_inputs = dense, dense_variances, dense_posterior
    state, _ = _scan_levels(downward_step, state, dense_inputs, max_dense_offset, reverse=True)
    return jax.tree.map(lambda a: a[_MAX_DENSE_SIZE:], state.mixture)


def _upsample_state(state: _DownwardState, count: Array) -> _DownwardState:
    """Convert `state` from windows with stride `_STRIDE` to windows with stride 1.

    The new windows get an empty mixture. Their visit probability is interpolated linearly between
    the strided windows that contain any of the `count` observations.
    """
    fractions = np.arange(_STRIDE, dtype=state.visit_probability.dtype)[None] / _STRIDE
    mixture = state.mixture._replace(weight=_STRIDE * state.mixture.weight)
    mixture = jax.tree.map(lambda a: jnp.where(fractions == 0, a[:, None], 0).ravel(), mixture)
    index = np.arange(len(state.visit_probability))
    last_nonempty = ceil_div(count + _MAX_DENSE_SIZE, _STRIDE) - 1
    current, following = (
        state.visit_probability[jnp.clip(index + offset, 1, last_nonempty)] for offset in (0, 1)
    )
    visit_probability = current[:, None] * (1 - fractions) + following[:, None] * fractions
    return _DownwardState(visit_probability.ravel(), mixture)


def _compute_model_posterior(
    allowed_degrees: Array,
    hyperparameters: SeriesHyperparameters,
    child_costs: Array,
    inputs: tuple[PyramidLevels, Array],
    max_offset: int,
) -> tuple[Array, _ModelPosterior]:
    """Return each window's minimum cost, and its posterior over degrees 0 to 4 and a split.

    A cost is a negative log marginal likelihood, relative to the window's least-squares fit of
    degree 4. `child_costs` holds those of the level below. `inputs` holds one level and its noise
    variances, of shape (terms + 1,). `max_offset` is a static bound on the level's child offset.
    """
    level, noise_variances = inputs
    statistics = level.statistics
    inverse_temperature = hyperparameters.inverse_temperature
    degrees = jnp.arange(TERM_COUNT, dtype=child_costs.dtype)[:, None]
    precisions = reciprocal(noise_variances)[:, None]
    term_precisions = precisions[:-1]
    lack_of_fit_precision = precisions[-1]

    decay = hyperparameters.prior_variance_decay**degrees
    relative_prior_variances = term_precisions * hyperparameters.prior_variance * decay
    variance_ratios = statistics.information * relative_prior_variances
    variance_ratios = cpu_fusion_barrier(clamp(variance_ratios, high=SQRT_HUGE))
    shrinkage_factors, unexplained_squares = shrink_terms(
        statistics.coefficients**2 * term_precisions, variance_ratios
    )
    penalties = cumsum_rows(cpu_fusion_barrier(jnp.log(1 + variance_ratios)))
    penalties += _EXCLUDED_COST * ~allowed_degrees[:, None]
    degree_costs = (penalties + inverse_temperature * unexplained_squares) / 2

    lack_of_fit = clamp(statistics.lack_of_fit * lack_of_fit_precision, high=SQRT_HUGE)
    is_narrowest = level.window_sizes == 2
    split_penalty = _EXCLUDED_COST * is_narrowest - jnp.log(hyperparameters.split_prior_odds)
    (both_child_costs,) = pyramid.shift_rows([child_costs], [0, level.child_offsets], max_offset)
    split_cost = sum_rows(both_child_costs) - inverse_temperature / 2 * lack_of_fit + split_penalty

    scores = [cpu_fusion_barrier(-degree_costs), cpu_fusion_barrier(-split_cost)[None]]
    scores = cpu_fusion_barrier(jnp.concatenate(scores))
    costs = jnp.where(statistics.information[0] > 0, -max_rows(scores), 0)
    return costs, _ModelPosterior(softmax_rows(scores), cpu_fusion_barrier(shrinkage_factors))


def _propagate_to_children(
    count: Array,
    state: _DownwardState,
    inputs: tuple[PyramidLevels, Array, _ModelPosterior],
    max_offset: int,
) -> tuple[_DownwardState, None]:
    """Add each window's polynomials to the mixture in `state`, and return the children's state.

    `inputs` holds one level, its noise variances and its posterior. `count` is the number of
    observations, and `max_offset` is a static bound on the level's child offset.
    """
    level, noise_variances, posterior = inputs
    size = level.window_sizes
    offset = level.child_offsets
    # The roots are the narrowest windows whose children can each hold all the observations.
    window_count = len(state.visit_probability)
    left_padding = window_count // 2 - jnp.arange(window_count)
    min_child_size = jnp.maximum(count, _MAX_DENSE_SIZE)
    is_root_level = (size >= 2 * min_child_size) & (size < 4 * min_child_size)
    is_root = is_root_level & (left_padding >= 0) & (left_padding < offset)
    # A window passes half its probability to each child, so the children of a root start at 1.
    visit_probability = cpu_fusion_barrier(jnp.where(is_root, 2, state.visit_probability))

    local_mixture = _average_degrees(
        level.statistics, noise_variances, posterior, visit_probability
    )
    mixture = jax.tree.map(cpu_fusion_barrier, _merge_mixtures(state.mixture, local_mixture))

    def shift_to_right_child(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        shifted = pyramid.shift_rows(leaves, [-offset], max_offset)
        return structure.unflatten([a[0] for a in shifted])

    split_probability = posterior.probabilities[-1] + _MIN_SPLIT_PROBABILITY
    left_probability = cpu_fusion_barrier(visit_probability * split_probability / 2)
    left = _restrict_to_child(mixture, level.statistics, child=0)
    left = left._replace(mean=list(map(cpu_fusion_barrier, left.mean)))
    right = _restrict_to_child(mixture, level.statistics, child=1)
    # The covariance is shifted separately, so that XLA can eliminate it if no caller reads it.
    right_probability, shifted = shift_to_right_child(
        (left_probability, right._replace(covariance={}))
    )
    right = shifted._replace(covariance=shift_to_right_child(right.covariance))
    return _DownwardState(left_probability + right_probability, _merge_mixtures(left, right)), None


def _average_degrees(
    statistics: MergeStatistics,
    noise_variances: Array,
    posterior: _ModelPosterior,
    visit_probability: Array,
) -> MixtureMoments:
    """Return the posterior mixture over each window's degrees, given that it is not split.

    Its weight is ``visit_probability * P(not split) * sqrt(observation count)``. The last factor
    favors a wide window by the ratio of the standard errors.
    """
    degrees = np.arange(TERM_COUNT)[:, None]
    # Row k is the probability of a degree of k or more, so that term k is in the model.
    inclusion = [(degrees <= k) * posterior.probabilities[k][None] for k in range(TERM_COUNT)]
    inclusion = cpu_fusion_barrier(sum_rows(inclusion))
    unsplit_probability = inclusion[0]
    count = statistics.information[0]
    weight = visit_probability * unsplit_probability * count * safe_rsqrt(count)
    normalizer = cpu_fusion_barrier(reciprocal(unsplit_probability + TINY))
    inclusion = cpu_fusion_barrier(inclusion * normalizer[None])
    coefficients = cpu_fusion_barrier(statistics.coefficients * posterior.shrinkage_factors)

    def compute_covariance(j: int, k: int) -> Array:
        if j == 0:  # every model includes the constant term
            between = 0 * weight
        else:
            between = coefficients[j] * inclusion[k] * clamp(1 - inclusion[j], 0) * coefficients[k]
        within = inclusion[k] * posterior.shrinkage_factors[k] * noise_variances[k] if j == k else 0
        return between + within

    return MixtureMoments(
        weight=cpu_fusion_barrier(weight),
        log_span=jnp.log(clamp(statistics.span, TINY)),
        mean=list(inclusion * coefficients),
        covariance=_truncate_covariance(compute_covariance),
    )


def _restrict_to_child(
    mixture: MixtureMoments, statistics: MergeStatistics, child: int
) -> MixtureMoments:
    """Transform `mixture` to the basis of `child` 0 (left) or 1 (right), with half its weight."""
    transform = {
        (k, j): entry[child]
        for k, row in enumerate(statistics.child_transforms)
        for j, entry in enumerate(row)
    }
    mean = [
        sum_rows([transform[k, j] * mixture.mean[k] for k in range(j, TERM_COUNT)])
        for j in range(TERM_COUNT)
    ]

    def compute_covariance(i: int, j: int) -> Array:
        terms = [
            transform[k, i] * mixture.covariance[min(k, m), max(k, m)] * transform[m, j]
            for k in range(i, _COVARIANCE_TERM_COUNT)
            for m in range(j, _COVARIANCE_TERM_COUNT)
        ]
        return sum_rows(terms)

    covariance = {index: compute_covariance(*index) for index in _COVARIANCE_INDICES}
    return MixtureMoments(mixture.weight / 2, mixture.log_span, mean, covariance)


def _truncate_covariance(
    compute_entry: Callable[[int, int], Array],
) -> dict[tuple[int, int], Array]:
    """Evaluate ``compute_entry(j, k)`` on the upper triangle of the leading 3 x 3 block.

    The variances of the higher terms are added to the last diagonal entry.
    """
    last = _COVARIANCE_TERM_COUNT - 1
    covariance = {index: compute_entry(*index) for index in _COVARIANCE_INDICES}
    covariance[last, last] = sum_rows([compute_entry(k, k) for k in range(last, TERM_COUNT)])
    return covariance


def _merge_mixtures(first: MixtureMoments, second: MixtureMoments) -> MixtureMoments:
    """Return the moments of the weighted union of two mixtures in the same basis."""
    weight = first.weight + second.weight
    inverse_root = cpu_fusion_barrier(safe_rsqrt(weight))
    first_fraction = cpu_fusion_barrier(first.weight * inverse_root * inverse_root)
    second_fraction = cpu_fusion_barrier(second.weight * inverse_root * inverse_root)
    average = jax.tree.map(lambda a, b: first_fraction * a + second_fraction * b, first, second)
    differences = list(map(jnp.subtract, first.mean, second.mean, strict=True))
    between = _truncate_covariance(
        lambda j, k: (first_fraction * differences[j]) * (second_fraction * differences[k])
    )
    covariance = jax.tree.map(jnp.add, average.covariance, between)
    return average._replace(weight=weight, covariance=covariance)
