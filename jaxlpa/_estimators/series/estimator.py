"""The default estimators of a time series: fit it in chunks, then evaluate at the targets."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.contrasts import Squared
from ..._data.bandwidth import Lepski, Neighbors, Rule
from ..._data.estimate import Estimate
from ..._data.options import SmoothingOptions
from ..._execution.arrays import (
    Array,
    ceil_div,
    get_working_dtype,
    pad_rows,
    round_up_to_bucket,
    stop_gradient,
    take_rows,
    to_working_scalars,
)
from ..._execution.batching import Batches, compute_if, map_batches
from ..._execution.devices import get_batch_multiplier
from ..._execution.guards import MAX_NORMALIZED
from ..._execution.jit import call_jitted, jitted
from ..._geometry.line import SortedLine
from ..._geometry.pyramid import TERM_COUNT
from ..duplicate_rows import has_ties, merge_duplicate_rows
from ..problem import Problem, select_rows
from .causal import CAUSAL_TERM_COUNT, HISTORY_LENGTH, CausalEstimator
from .evaluation import evaluate_at_targets
from .gross_outliers import screen_gross_outliers
from .hyperparameters import SERIES_HYPERPARAMETERS
from .outlier_model import SeriesChunk
from .two_sided import MIN_CHUNK_LENGTH, SeriesEstimate, TwoSidedEstimator

DEFAULT_THRESHOLD = 2.0
"""At this `Lepski.threshold`, the tuned hyperparameters apply as they are."""
_CAUSAL_SPIKE_WIDTH = 2
_CHUNK_LENGTH = 2**13  # longer chunks are slower per observation
_OVERLAP = 2**9  # of two-sided chunks; the middle half of it is a cross-fade
_CHUNKS_PER_TASK = 4
_HASH_FACTORS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)
_HASH_SHIFT = 15


def fit_two_sided(problem: Problem, options: SmoothingOptions) -> Estimate:
    """Average polynomials of degrees 0 to 4 over dyadic windows, by their posterior probability."""
    problem = arrange_rows(problem)
    max_magnitude = _compute_max_magnitude(problem)
    if not isinstance(options.contrast, Squared):
        problem = _drop_gross_outliers(problem, options.spike_width)
    threshold = options.get_threshold(DEFAULT_THRESHOLD)
    fit = TwoSidedEstimator(
        hyperparameters=to_working_scalars(SERIES_HYPERPARAMETERS),
        units=problem.units,
        max_magnitude=max_magnitude,
        contrast=options.contrast if options.has_explicit_contrast else None,
        threshold=threshold / DEFAULT_THRESHOLD,
        allowed_degrees=(np.arange(TERM_COUNT) == options.degree)
        | (not options.has_explicit_degree),
        spike_width=options.spike_width,
        derivative_order=options.degree,
    )
    curve = _fit_chunks(fit, problem, _OVERLAP, _cross_fade_chunks)
    return evaluate_at_targets(curve, problem, options.degree, False)


def fit_causal(problem: Problem, options: SmoothingOptions) -> Estimate:
    """Average polynomials over the windows that end at each row, by their recent forecasts."""
    problem = _drop_unusable_rows(problem)
    rule = options.bandwidth
    selects_degree = isinstance(rule, Lepski) and not options.has_explicit_degree
    fit = CausalEstimator(
        units=problem.units,
        contrast=options.contrast,
        allowed_degrees=(np.arange(CAUSAL_TERM_COUNT) == options.degree) | selects_degree,
        width=None if isinstance(rule, Rule) else rule.reshape(()),
        neighbor_count=get_working_dtype().type(rule.k) if isinstance(rule, Neighbors) else None,
        spike_width=options.spike_width or _CAUSAL_SPIKE_WIDTH,
    )
    curve = _fit_chunks(fit, problem, HISTORY_LENGTH, _concatenate_chunks)
    return evaluate_at_targets(curve, problem, options.degree, True)


def arrange_rows(problem: Problem) -> Problem:
    """Return the distinct, usable rows of a series, in an order independent of the input's."""
    problem = _drop_unusable_rows(merge_duplicate_rows(problem))
    return compute_if(has_ties(problem.points), lambda: _shuffle_ties(problem), problem)


@jitted
def _drop_unusable_rows(problem: Problem) -> Problem:
    """Keep the rows that are neither missing nor infinite."""
    return select_rows(problem, (problem.weights > 0) & (jnp.abs(problem.y) < MAX_NORMALIZED))


@jitted
def _drop_gross_outliers(problem: Problem, spike_width: int | None) -> Problem:
    """Keep the rows that pass `screen_gross_outliers`, with the responses that it returns."""
    y, is_gross = screen_gross_outliers(problem, spike_width)
    return select_rows(problem._replace(y=y), (problem.weights > 0) & ~is_gross)


@jitted
def _compute_max_magnitude(problem: Problem) -> Array:
    """Return the largest absolute response of `problem`, without a gradient."""
    return jnp.where(problem.weights > 0, jnp.abs(stop_gradient(problem.y)), 0).max()


@jitted
def _shuffle_ties(problem: Problem) -> Problem:
    """Put the rows at each position in a pseudorandom order that does not depend on the input's.

    A table that is sorted by y would otherwise pass for a signal without noise.
    """
    line = SortedLine.from_points(problem.points)
    y, weights = stop_gradient((problem.y, problem.weights))
    rows = jnp.arange(len(y), dtype=np.uint32)
    is_present = rows < line.row_count
    groups = jnp.where(is_present, line.find_ties()[0], len(y))
    # The direction of the sort follows the skewness, so that -y gets the same order.
    y = jnp.where(is_present, y, np.nan)
    is_left_skewed = jnp.nanmean(y) < jnp.nanmedian(y)
    order = jnp.lexsort((weights, jnp.where(is_left_skewed, -y, y), groups))
    hashes = rows
    for factor in _HASH_FACTORS:
        hashes = (hashes ^ hashes >> _HASH_SHIFT) * np.uint32(factor)
    order = order[jnp.lexsort((hashes, groups))]
    y, weights, scale = take_rows((problem.y, problem.weights, problem.scale), order)
    return problem._replace(y=y, weights=weights, scale=scale)


def _fit_chunks(
    fit: Callable[[SeriesChunk], SeriesEstimate],
    problem: Problem,
    overlap: int,
    join: Callable[[SeriesEstimate, Array], SeriesEstimate],
) -> SeriesEstimate:
    """Apply `fit` to the whole of a short series, or `join` its results on overlapping chunks."""
    capacity = problem.points.capacity
    row_count = problem.points.row_count
    if capacity <= _CHUNK_LENGTH:
        series = _pad_series(problem, round_up_to_bucket(capacity, MIN_CHUNK_LENGTH))
        return call_jitted(fit, series, is_batch=True)
    hop = _CHUNK_LENGTH - overlap
    chunk_count = ceil_div(capacity - overlap, hop)
    batches = Batches(
        _pad_series(problem, chunk_count * hop + overlap),
        eqx.Partial(_load_chunk, hop),
        chunk_count,
        active_count=ceil_div(row_count - overlap, hop),
    )
    curves = map_batches(
        fit, batches, batches_per_task=_CHUNKS_PER_TASK, batches_per_step=get_batch_multiplier()
    )
    return join(curves, row_count)


@jitted
def _pad_series(problem: Problem, length: int) -> SeriesChunk:
    """Return the rows of `problem`, followed up to `length` by finite rows of weight zero."""
    line = SortedLine.from_points(problem.points)
    is_present = problem.weights > 0
    scale = problem.scale
    scale = None if scale is None else jnp.where(is_present, scale, scale[line.last_row])
    x, scale = pad_rows((line.x, scale), length, mode="edge")
    y, weights = pad_rows((jnp.where(is_present, problem.y, 0), problem.weights), length)
    return SeriesChunk(x, y, weights, scale)


def _load_chunk(hop: int, series: SeriesChunk, index: Array) -> SeriesChunk:
    """Return the `_CHUNK_LENGTH` rows of `series` from row ``hop * index`` on."""
    return jax.tree.map(
        lambda rows: lax.dynamic_slice_in_dim(rows, hop * index, _CHUNK_LENGTH), series
    )


@jitted
def _concatenate_chunks(curves: SeriesEstimate, _row_count: Array) -> SeriesEstimate:
    """Join causal chunks, each of which begins with the last `HISTORY_LENGTH` rows before it."""

    def join(chunks: Array) -> Array:
        later = jnp.moveaxis(chunks[..., HISTORY_LENGTH:], 0, -2)
        return jnp.concatenate([chunks[0, ..., :HISTORY_LENGTH], lax.collapse(later, -2)], axis=-1)

    return jax.tree.map(join, curves)


@jitted
def _cross_fade_chunks(curves: SeriesEstimate, row_count: Array) -> SeriesEstimate:
    """Join two-sided chunks, with a linear cross-fade in the middle half of each overlap."""
    hop = _CHUNK_LENGTH - _OVERLAP
    fade_start = _OVERLAP // 4
    fade_length = _OVERLAP // 2
    ramp = np.clip(np.arange(_OVERLAP - fade_start, dtype=np.float32) / fade_length, 0, 1)
    # A chunk whose rows all lie in its overlap with the previous one gets weight 0, so that
    # padding does not change the result.
    has_new_rows = np.arange(1, len(curves.scale)) * hop + _OVERLAP < row_count
    weights = ramp[None] * has_new_rows[:, None]

    def join(chunks: Array) -> Array:
        chunks = jnp.moveaxis(chunks, 0, -2)
        previous = chunks[..., :-1, hop + fade_start :]
        following = chunks[..., 1:, fade_start:_OVERLAP]
        chunk_weights = jnp.broadcast_to(weights, previous.shape)
        faded = (1 - chunk_weights) * previous + chunk_weights * following
        faded = jnp.where(chunk_weights > 0, faded, previous)
        middles = jnp.concatenate([faded, chunks[..., 1:, _OVERLAP : hop + fade_start]], axis=-1)
        head = chunks[..., 0, : hop + fade_start]
        tail = chunks[..., -1, hop + fade_start :]
        return jnp.concatenate([head, lax.collapse(middles, -2), tail], axis=-1)

    return jax.tree.map(join, curves)
