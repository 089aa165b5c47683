"""Local polynomial M-estimation with a given bandwidth, or with Lepski's rule over candidates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.lepski import compute_selection_weights, select_bandwidth
from ..._data.bandwidth import Lepski, Minimax, Neighbors, TheoreticalLepski
from ..._data.estimate import Estimate, Status, build_status
from ..._data.options import SmoothingOptions
from ..._execution.arrays import Array, fetch_integer, get_working_dtype, is_traced
from ..._execution.jit import evaluate_eagerly, jitted
from ..._execution.xla import sum_rows
from ..._geometry import cloud
from ..._geometry.cloud import NearestNeighbors
from ..._geometry.neighborhoods import count_max_taps
from ..._geometry.points import MIN_WIDTH, PointSet
from ..problem import Problem
from ..series.estimator import DEFAULT_THRESHOLD as DEFAULT_LINE_THRESHOLD
from .fitter import WindowFitter
from .line_safeguards import EXTRAPOLATION_VARIANCE_RANGE
from .point_fit import BandwidthFit

DEFAULT_THRESHOLD = 1.0
"""In standard errors, for several predictors. From experiments/training/calibrate_lepski.py."""
_SOFTNESS = 0.1  # of Lepski's test, as a fraction of its threshold
_POOLED_NEIGHBORS = 12  # observations whose tests are averaged with a target's
_TARGET_WEIGHT = 2  # of the target's test in that average
_MAX_CANDIDATE_NEIGHBORS = 3072
# An interpolated flag is set if more than this fraction of the weight has it.
_MAJORITY = 0.5
_UNCONVERGED_FRACTION = 0.4
_TRUNCATED_FRACTION = 0.01


def fit_fixed_window(problem: Problem, options: SmoothingOptions) -> Estimate:
    """Fit with the given widths, or with the given number of neighbors."""
    fitter = WindowFitter(problem, options)
    size = options.bandwidth
    return _to_estimate(
        fitter.fit(size, options.max_neighbors), fitter.variance_factor, options.degree
    )


def fit_minimax_bandwidth(problem: Problem, options: SmoothingOptions) -> Estimate:
    """Fit with the bandwidth (3.5), which is minimax for a known smoothness."""
    fitter = WindowFitter(problem, options)
    (fit,) = _fit_relative_widths(fitter, options.bandwidth, 1)
    return _to_estimate(fit, fitter.variance_factor, options.degree)


def fit_theoretical_lepski(problem: Problem, options: SmoothingOptions) -> Estimate:
    """Select among the bandwidths (4.3) by Lepski's rule (4.5), with the constant (4.6)."""
    fitter = WindowFitter(problem, options)
    rule = options.bandwidth
    assert isinstance(rule, TheoreticalLepski)
    row_count = fitter.max_row_count
    dimension = problem.positions.dimension
    thresholds = rule.thresholds(
        row_count, dimension, options.degree, options.kernel, options.contrast
    )
    widest = Minimax(options.degree)  # h_max of (4.3)
    fits = _fit_relative_widths(fitter, widest, len(thresholds))

    def count_effective_rows(count: Any) -> Any:
        return count * widest.width(count, dimension) ** dimension

    # If the number of observations is traced, the thresholds are those of its bound until here.
    ratio = count_effective_rows(row_count) / count_effective_rows(_get_row_count(fitter.points))
    thresholds = (thresholds * ratio**0.5).astype(get_working_dtype())
    return _to_estimate(_select_fit(fits, thresholds), fitter.variance_factor, options.degree)


def fit_lepski(problem: Problem, options: SmoothingOptions) -> Estimate:
    """Average candidate bandwidths by a soft Lepski rule, with thresholds in standard errors."""
    fitter = WindowFitter(problem, options)
    rule = options.bandwidth
    assert isinstance(rule, Lepski)
    if options.candidate_widths is None:
        counts = _list_neighbor_counts(fitter.min_tap_count, fitter.max_row_count)
        sizes = list(map(Neighbors, counts))
        min_row_counts = [*(k // 2 for k in counts[:-1]), -1]
    else:
        sizes = list(options.candidate_widths)
        min_row_counts = [-1] * len(sizes)
    fits = [fitter.fit(size, options.max_neighbors) for size in sizes]
    is_line = problem.positions.dimension == 1
    threshold = options.get_threshold(DEFAULT_LINE_THRESHOLD if is_line else DEFAULT_THRESHOLD)
    neighbors = cloud.find_neighbors(
        fitter.points, problem.positions.targets, _POOLED_NEIGHBORS + 1
    )
    fit = _average_fits(
        fits,
        np.int32(min_row_counts),
        threshold,
        fitter.variance_factor,
        neighbors,
        fitter.problem.target_indices,
    )
    return _to_estimate(fit, fitter.variance_factor, options.degree)


def _list_neighbor_counts(min_count: int, row_count: int) -> list[int]:
    """Return doubling window sizes, widest first, up to the first that holds all the rows."""
    counts = [min_count]
    while 2 * counts[0] <= _MAX_CANDIDATE_NEIGHBORS and counts[0] < row_count:
        counts.insert(0, 2 * counts[0])
    return counts


def _get_row_count(points: PointSet) -> Any:
    """Return the number of observations, at least 1: a Python integer unless it is traced."""
    if is_traced(points.row_count):
        return jnp.maximum(points.row_count, 1)
    return max(fetch_integer(points.row_count), 1)


def _fit_relative_widths(
    fitter: WindowFitter, rule: Minimax, level_count: int
) -> list[BandwidthFit]:
    """Fit with the fraction of the bounding box that `rule` gives, and with its next halves."""
    compute_fraction = functools.partial(rule.width, dimension=fitter.positions.dimension)
    max_neighbors = fitter.options.max_neighbors
    if max_neighbors is None and is_traced(fitter.points) and not is_traced(fitter.design):
        max_neighbors = evaluate_eagerly(_bound_neighbors, fitter.design, compute_fraction)
    fraction = compute_fraction(_get_row_count(fitter.points))
    fractions = (fraction * 0.5 ** np.arange(level_count)).astype(get_working_dtype())
    return [fitter.fit(widths, max_neighbors) for widths in _scale_extent(fitter.points, fractions)]


def _bound_neighbors(design: PointSet, compute_fraction: Callable[[int], float]) -> int:
    """Bound the rows in a window whichever rows of `design` are missing.

    With fewer observations a window is wider, but it cannot hold more than there are.
    """
    bound = fetch_integer(design.row_count)
    for _ in range(2):
        # A window at any point lies inside one of twice its width around any row in it.
        fractions = np.array([2 * compute_fraction(max(bound, 1))], get_working_dtype())
        (widths,) = _scale_extent(design, fractions)
        bound = count_max_taps(design, design.x, widths)
    return bound


@jitted
def _scale_extent(points: PointSet, fractions: Array) -> list[Array]:
    """Return each of `fractions` times the sides (d,) of the bounding box of `points`."""
    offsets = points.x.minus(points.x.take(slice(1)))
    extent = offsets.max(axis=0) - offsets.min(axis=0) + MIN_WIDTH
    return [fraction * extent for fraction in fractions]


@jitted
def _select_fit(fits: list[BandwidthFit], thresholds: Array) -> BandwidthFit:
    """Return at each target the fit that Lepski's rule selects. `thresholds` are in scales."""
    selected = select_bandwidth(_stack_values(fits), thresholds[:, None] * fits[0].scale[None])
    return _mix_fits(fits, selected[None] == np.arange(len(fits))[:, None])


@jitted
def _average_fits(
    fits: list[BandwidthFit],
    min_row_counts: Array,
    threshold: Array,
    variance_factor: Array,
    neighbors: NearestNeighbors,
    target_indices: Array,
) -> BandwidthFit:
    """Average `fits` by Lepski's tests, which are pooled over each target's `neighbors`.

    A fit is a candidate if there are more observations than its entry of `min_row_counts`.
    """
    rows, is_pooled = neighbors.select_untied()

    def pool(excesses: Array) -> Array:
        pairs = zip(target_indices[rows], is_pooled, strict=True)
        total = sum(jnp.take(excesses, indices, axis=1) * flags[None] for indices, flags in pairs)
        return (_TARGET_WEIGHT * excesses + total) / (
            _TARGET_WEIGHT + is_pooled.sum(axis=0, keepdims=True)
        )

    is_candidate = min_row_counts < neighbors.cloud.row_count
    values = jnp.where(is_candidate[:, None], _stack_values(fits), jnp.nan)
    # The estimates of small windows have heavier tails than their standard errors suggest.
    stderrs = [_compute_stderr(fit, variance_factor) * (1 + 2 * fit.variance) for fit in fits]
    return _mix_fits(
        fits, compute_selection_weights(values, threshold * jnp.stack(stderrs), _SOFTNESS, pool)
    )


def _stack_values(fits: Sequence[BandwidthFit]) -> Array:
    """Return the fitted values as (fits, targets), with NaN where a window is empty."""
    return jnp.stack([jnp.where(fit.has_data > _MAJORITY, fit.taylor[0], jnp.nan) for fit in fits])


def _compute_stderr(fit: BandwidthFit, variance_factor: Array) -> Array:
    """Return the standard error of `fit`: that of least squares times sqrt(`variance_factor`)."""
    return fit.scale * jnp.sqrt(variance_factor * fit.variance)


def _mix_fits(fits: Sequence[BandwidthFit], weights: Array) -> BandwidthFit:
    """Return the mean of `fits` under `weights` (fits, targets); geometric for sizes."""

    def average(*fields: Array) -> Array:
        pairs = zip(fields, weights, strict=True)
        return sum_rows([field * jnp.broadcast_to(weight, field.shape) for field, weight in pairs])

    def average_geometrically(*fields: Array) -> Array:
        # Relative to the first, so that a single candidate keeps its value exactly.
        return fields[0] * jnp.exp(average(*(jnp.log(field / fields[0]) for field in fields)))

    return jax.tree.map(average, *fits)._replace(
        scale=fits[0].scale,
        variance=average_geometrically(*(fit.variance for fit in fits)),
        widths=average_geometrically(*(fit.widths for fit in fits)),
    )


@jitted
def _to_estimate(fit: BandwidthFit, variance_factor: Array, degree: int) -> Estimate:
    """Return `fit` with standard errors and status flags. Degree 0 has no slopes."""
    status = build_status(
        is_empty=fit.has_data < _MAJORITY,
        is_reduced=fit.is_reduced > _MAJORITY,
        is_unconverged=fit.is_unconverged > _UNCONVERGED_FRACTION,
        is_truncated=fit.is_truncated > _TRUNCATED_FRACTION,
    )
    if len(fit.widths) == 1:
        is_extrapolated = fit.variance > EXTRAPOLATION_VARIANCE_RANGE[0]
        status |= is_extrapolated * np.uint8(Status.EXTRAPOLATED)
    effective_scale = fit.scale * jnp.sqrt(variance_factor)
    return Estimate(
        taylor=list(fit.taylor),
        stderr=_compute_stderr(fit, variance_factor),
        bandwidth=fit.widths,
        status=status,
        scale=fit.scale,
        slope_stderrs=[effective_scale * stderr for stderr in fit.slope_stderrs] if degree else [],
    )
