"""Run a `PointFit` over windows of any lengths, in batches of one shape.

Each shape compiles anew, so a long window is split into a power of two of equally long columns.
Vector instructions run across the columns, so this also suits a few very long windows.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._core.basis import recenter_polynomial
from ..._execution.arrays import (
    Array,
    ceil_div,
    fetch_integer,
    round_up_to_bucket,
    round_up_to_multiple,
)
from ..._execution.batching import BatchBudget, Batches, get_batch_size, map_batches
from ..._execution.jit import jitted
from ..._geometry.points import CompensatedArray, Interpolation, Neighborhoods
from .point_fit import BandwidthFit, ColumnBatch, PointFit, ScaledObservations

_MAX_COLUMN_LENGTH = 2**8
_BATCH_BUDGET = BatchBudget(thread_divisor=64, device_divisor=16, min_item_count=2**9)
_TASK_TAPS = 2**16  # enough to hide the cost of a call from Python
_MIN_SKIPPABLE_BATCHES = 8


class _ColumnLayout(NamedTuple):
    """Windows in order of falling length, so that no batch ends inside one."""

    order: Array
    ends: Array
    """The column after the last one of each window, in that order."""
    first_columns: Array
    """The first column of each window, in the windows' original order."""
    column_count: Array


class _BatchShape(eqx.Module):
    column_count: int = eqx.field(static=True)
    column_length: int = eqx.field(static=True)
    is_segmented: bool = eqx.field(static=True)


def fit_neighborhoods(
    fit: PointFit,
    observations: ScaledObservations,
    windows: Neighborhoods,
    tap_count: int,
    *,
    column_length: int | None = None,
    window_count: Array | None = None,
    left_out_rows: Array | None = None,
) -> Array:
    """Return the packed `BandwidthFit` of each window, as (windows, fields).

    Parameters
    ----------
    tap_count
        The length of the longest window.
    column_length
        The taps in a column. By default a window is one column unless it is long.
    window_count
        How many windows, from the first, are not padding. By default all are.
    left_out_rows
        For each window, a row that has no part in its fit.
    """
    if fit.ball is not None:  # a constrained fit takes its window whole
        column_length = tap_count
    is_segmented = column_length is not None and fit.ball is None
    column_length = column_length or _choose_column_length(tap_count)
    max_segments = round_up_to_bucket(ceil_div(tap_count, column_length))
    max_columns = len(windows.starts) * max_segments

    # If some windows may be padding, there must be several batches for any to be skipped.
    column_count = (
        max_columns if window_count is None else ceil_div(max_columns, _MIN_SKIPPABLE_BATCHES)
    )
    batch_size = get_batch_size(
        column_count, _BATCH_BUDGET, column_length, fit, observations, windows
    )
    batch_size = round_up_to_multiple(batch_size, max_segments)

    shape = _BatchShape(batch_size, column_length, is_segmented or max_segments > 1)
    layout, table = _lay_out_columns(
        observations, windows, window_count, column_length, max_segments
    )
    max_columns = min(
        max_columns, round_up_to_bucket(fetch_integer(layout.column_count, max_columns))
    )
    batches = Batches(
        (table, windows, layout, left_out_rows),
        eqx.Partial(_load_columns, shape),
        ceil_div(max_columns, batch_size),
        ceil_div(layout.column_count, batch_size),
    )
    batches_per_task = max(1, _TASK_TAPS // (batch_size * column_length))
    return _collect_windows(map_batches(fit, batches, batches_per_task=batches_per_task), layout)


def _choose_column_length(tap_count: int) -> int:
    """Return `tap_count` divided by the least power of two that makes it short enough."""
    return ceil_div(tap_count, round_up_to_bucket(ceil_div(tap_count, _MAX_COLUMN_LENGTH)))


@jitted
def _lay_out_columns(
    observations: ScaledObservations,
    windows: Neighborhoods,
    window_count: Array | None,
    column_length: int,
    max_segments: int,
) -> tuple[_ColumnLayout, Array]:
    """Assign columns to the windows; also return the table of `observations` that they read."""
    indices = jnp.arange(len(windows.starts))
    segment_counts = jnp.ones_like(indices)
    order = indices
    for doubling in range(max_segments.bit_length() - 1):
        is_longer = windows.tap_counts > column_length << doubling
        segment_counts = jnp.where(is_longer, 2 << doubling, segment_counts)
    if window_count is not None:
        segment_counts *= indices < window_count
    if max_segments > 1:
        order = jnp.argsort(-segment_counts, stable=True)
    ends = jnp.cumsum(segment_counts[order])
    first_columns = jnp.zeros_like(ends).at[order].set(ends - segment_counts[order])
    # Padding repeats the first column's fit, which is finite.
    first_columns = jnp.where(segment_counts > 0, first_columns, 0)
    return _ColumnLayout(order, ends, first_columns, ends[-1]), observations.to_table()


def _load_columns(shape: _BatchShape, data: tuple, batch_index: Array) -> ColumnBatch:
    """Gather one batch. A column after the last is a copy of a window's first, and stands alone."""
    table, windows, layout, left_out_rows = data
    columns = batch_index * shape.column_count + jnp.arange(shape.column_count)
    ranks = jnp.searchsorted(layout.ends, columns, side="right") if shape.is_segmented else columns
    is_used = columns < layout.column_count
    indices = layout.order[jnp.where(is_used, ranks, 0)]
    segment_index = jnp.where(is_used, columns - layout.first_columns[indices], 0)
    taps = shape.column_length * segment_index[:, None] + jnp.arange(shape.column_length)[None]
    rows, is_valid = windows.list_taps(indices, taps)
    if left_out_rows is not None:
        is_valid &= rows != left_out_rows[indices][:, None]
    return ColumnBatch(
        jnp.take(table, rows, axis=0, mode="clip"),
        is_valid & is_used[:, None],
        windows.centers.take(indices),
        windows.widths[indices],
        segment_index if shape.is_segmented else None,
    )


@jitted
def _collect_windows(results: Array, layout: _ColumnLayout) -> Array:
    """Return each window's row from `results` (batches, fields, columns)."""
    batch_indices, columns = jnp.divmod(layout.first_columns, results.shape[2])
    return results[batch_indices, :, columns]


def interpolate_fits(
    packed: Array,
    centers: CompensatedArray,
    targets: CompensatedArray,
    interpolation: Interpolation,
) -> Array:
    """Average the polynomials of nearby `centers` at `targets`, which keeps a polynomial signal.

    `packed` has shape (fields, centers), and the result (fields, targets).
    """
    dimension = targets.high.shape[1]
    has_data = BandwidthFit.unpack(packed, dimension).has_data
    weights = interpolation.weights * has_data[interpolation.centers]
    total = weights.sum(axis=0, keepdims=True)
    weights = jnp.where(total > 0, weights / jnp.where(total > 0, total, 1), interpolation.weights)

    def compute_term(indices: Array, weights: Array) -> Array:
        weighted = jnp.take(packed, indices, axis=1, mode="clip") * weights[None]
        offsets = targets.minus(centers.take(indices)).T
        taylor = recenter_polynomial(
            list(BandwidthFit.unpack(weighted, dimension).taylor), list(offsets)
        )
        return jnp.concatenate([jnp.stack(taylor), weighted[len(taylor) :]])

    return jax.vmap(compute_term)(interpolation.centers, weights).sum(axis=0)
