"""The one rule for sentinels such as -3.4e38 that stand for "no data". They count as missing.

A sentinel repeats, and a peak does not. So a fill value is the largest magnitude in a series or a
frame, if it occurs more often than a blob 3 samples wide has samples and is over 10,000 times as
large as any other value. In an image most of its samples must touch; scattered ones are spikes.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from .._execution import control_flow
from .._execution.arrays import (
    Array,
    get_array_namespace,
    is_traced,
    pad_to,
    stop_gradient,
    to_numpy,
)
from .._execution.jit import get_padded_length, jitted_unless_numpy
from .inputs import warn_caller
from .normalization import compute_max_magnitude, pick_spread_indices
from .results import Fit

_MIN_RATIO = 1e4
_BLOB_WIDTH = 3


class Extremes(NamedTuple):
    """The extreme finite magnitudes in a series or a frame. The last axis runs over its chunks."""

    largest: Array
    repeat_count: Array
    adjacent_count: Array
    """How many of the largest have another one next to them, along the axis where most do."""
    low: Array
    high: Array
    """The range of all the other magnitudes."""


def measure_extremes(values: Array, batch_axes: int) -> Extremes:
    """Measure each series or frame along the first `batch_axes` axes, as a single chunk."""
    namespace = get_array_namespace(values)
    axes = tuple(range(batch_axes, values.ndim))
    magnitudes = namespace.where(namespace.isfinite(values), abs(values), -1)
    largest = magnitudes.max(axes, keepdims=True)
    is_largest = magnitudes == largest
    lines = (namespace.moveaxis(is_largest, axis, -1) for axis in axes)
    adjacent_counts = [(line[..., 1:] & line[..., :-1]).sum(axes) for line in lines]
    extremes = Extremes(
        largest=largest,
        repeat_count=namespace.maximum(
            (values == largest).sum(axes), (values == -largest).sum(axes)
        ),
        adjacent_count=functools.reduce(namespace.maximum, adjacent_counts),
        low=namespace.where(is_largest | (magnitudes < 0), np.inf, magnitudes).min(axes),
        high=namespace.where(is_largest, -1, magnitudes).max(axes),
    )
    return Extremes(*(field.reshape(*values.shape[:batch_axes], 1) for field in extremes))


def detect_fill_value(chunks: Extremes, dimension: int, is_image: bool) -> Array:
    """Return the magnitude of the fill value, or NaN if there is none."""
    namespace = get_array_namespace(chunks)
    largest = chunks.largest.max(-1, keepdims=True)
    has_largest = chunks.largest == largest
    has_other = ~has_largest & (chunks.largest >= 0)
    repeat_count = (has_largest * chunks.repeat_count).sum(-1)
    adjacent_count = (has_largest * chunks.adjacent_count).sum(-1)
    high = namespace.where(has_other, chunks.largest, chunks.high).max(-1)
    low = namespace.minimum(chunks.low, namespace.where(has_other, chunks.largest, np.inf)).min(-1)
    # Beside constant data any other level is enormous, and may well be the signal.
    is_fill = (
        (repeat_count > _BLOB_WIDTH**dimension)
        & (largest[..., 0] / _MIN_RATIO > high)
        & (low < high)
    )
    is_fill &= (2 * adjacent_count > repeat_count) | (not is_image)
    return namespace.where(is_fill, largest[..., 0], np.nan)


@jitted_unless_numpy
def find_fill_value(values: Array, batch_axes: int, is_image: bool = False) -> Array:
    """Return the magnitude of the fill value for each index of the first axes, or NaN."""
    namespace = get_array_namespace(values)
    values = stop_gradient(values)
    flat = values.reshape(*values.shape[:batch_axes], -1)
    largest = compute_max_magnitude(flat)
    sample = abs(flat[..., pick_spread_indices(flat.shape[-1])])
    # Nearly always a small sample shows that there is none.
    is_possible = ~((sample < largest) & (sample >= largest / _MIN_RATIO)).any(axis=-1)
    return control_flow.cond(
        is_possible.any(),
        lambda: detect_fill_value(
            measure_extremes(values, batch_axes), values.ndim - batch_axes, is_image
        ),
        lambda: namespace.full(is_possible.shape, np.nan, values.dtype),
    )


def mask_fill_values(values: Array, batch_axes: int, is_image: bool = False) -> Array:
    """Return `values` with NaN for a fill value, and warn of one unless it is traced."""
    padded = values
    if values.ndim == batch_axes + 1 and get_array_namespace(values) is not np:
        length = get_padded_length(values.shape[-1], values)
        padded = pad_to(values, (length,), constant_values=np.nan)
    fill = find_fill_value(padded, batch_axes, is_image)
    return (
        replace_fill_value(values, fill) if is_traced(fill) or warn_of_fill_value(fill) else values
    )


def warn_of_fill_value(fill: Array) -> bool:
    """Warn if any series or frame has a `fill` value, and return whether one has."""
    magnitude = to_numpy(_find_largest(fill))
    if magnitude > 0:
        warn_caller(
            f"the data repeat a value of magnitude {magnitude:g}, far beyond all the others; it "
            "counts as missing. Mask it or replace it by NaN to say so."
        )
    return bool(magnitude > 0)


@jitted_unless_numpy
def _find_largest(fill: Array) -> Array:
    """Return the largest entry of `fill`, or 0 if all are NaN."""
    return get_array_namespace(fill).nanmax(fill, initial=0)


@jitted_unless_numpy
def replace_fill_value(values: Array, fill: Array) -> Array:
    """Return `values` with NaN for those whose magnitude is their series' or frame's `fill`."""
    fill = fill.reshape(fill.shape + (1,) * (values.ndim - fill.ndim))
    return get_array_namespace(values, fill).where(abs(values) == fill, np.nan, values)


def flag_fill_values(fit: Fit, values: Array, masked: Array) -> Fit:
    """Add to the outliers of `fit` the `values` that `mask_fill_values` replaced in `masked`."""
    namespace = get_array_namespace(values, masked)
    is_fill = namespace.isnan(masked) & ~namespace.isnan(values)
    return dataclasses.replace(fit, outliers=fit.outliers | is_fill)
