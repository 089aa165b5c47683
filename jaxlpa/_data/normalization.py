"""An offset and a factor that bring data of any magnitude into the range of float32.

Every estimator is equivariant to both, so they affect nothing but rounding, and need no derivative.
NumPy data are normalized on the host, where float64 still has its digits.
"""

from typing import Any, NamedTuple

import numpy as np

from .._execution import control_flow
from .._execution.arrays import (
    Array,
    get_array_namespace,
    get_working_dtype,
    pad_to,
    round_up_to_multiple,
    stop_gradient,
)
from .._execution.guards import MAX_NORMALIZED
from .._execution.jit import jitted_unless_numpy

SAMPLE_SIZE = 256
_GOLDEN_RATIO = 0.6180339887
_GOLDEN_HASH = 2654435769  # the same, as a fraction of 2**32
_GROUP_COUNT = 251  # a prime, so that no row length of an image coincides with it
_LEADING_COUNT = 5  # values that normalize a causal series
_TRIM_DIVISOR = 10  # the bulk leaves out a tenth of the sample at each end
_FLAT_RATIO = 1e-3  # a bulk this much narrower without the extreme values ignores those
# If the bulk is constant, the factor is this fraction of the largest magnitude within this range.
_MIN_RELATIVE_FACTOR = 1e-20
_MAGNITUDE_RANGE = (1e-10, 1e10)


class ResponseUnits(NamedTuple):
    """The user's units of a normalized response y: the original value is ``(y + offset) / one``."""

    offset: Array
    one: Array


class AffineNormalization(NamedTuple):
    """``data = offset + factor * normalized``, for each series or frame."""

    offset: Array
    factor: Array

    def normalize(self, values: Array) -> Array:
        """Return `values` in normalized units, in the working dtype."""
        with np.errstate(over="ignore"):
            normalized = (values - self.offset) / self.factor
        return normalized.clip(-MAX_NORMALIZED, MAX_NORMALIZED).astype(get_working_dtype())

    def normalize_scale(self, scale: Array) -> Array:
        """Return a difference of values, such as a noise scale, in normalized units."""
        return (scale / self.factor).astype(get_working_dtype())

    def get_units(self, batch_shape: tuple[int, ...]) -> ResponseUnits:
        """Return the offset and the user's 1 in normalized units, each of shape `batch_shape`."""
        return _compute_units(self, batch_shape)

    def denormalize(self, normalized: Array) -> Array:
        """Return a normalized value in the units of the data."""
        return self.denormalize_scale(normalized) + self.offset

    def denormalize_scale(self, normalized: Array) -> Array:
        """Return a difference of normalized values in the units of the data."""
        return normalized * self.factor


@jitted_unless_numpy
@np.errstate(over="ignore")
def _compute_units(normalization: AffineNormalization, shape: tuple[int, ...]) -> ResponseUnits:
    """Implement `AffineNormalization.get_units`."""
    offset = normalization.normalize_scale(normalization.offset)
    one = normalization.normalize_scale(get_array_namespace(offset).ones_like(offset))
    return ResponseUnits(offset.reshape(shape), one.reshape(shape))


@jitted_unless_numpy
def normalize(values: Array, batch_axes: int) -> tuple[Array, AffineNormalization]:
    """Normalize each series or frame along the first `batch_axes` axes by itself."""
    flat = stop_gradient(values).reshape(*values.shape[:batch_axes], -1)
    normalization = choose_normalization(subsample(flat), compute_max_magnitude(flat), values.ndim)
    return normalization.normalize(values), normalization


@jitted_unless_numpy
def normalize_by_past(values: Array, time_order: Array) -> tuple[Array, AffineNormalization]:
    """Normalize series along the last axis by their first values in `time_order`.

    Later values then do not change even the rounding of earlier results. The offset is the median
    of the first few, so that an outlier among them does not cost the others their digits.
    """
    namespace = get_array_namespace(values, time_order)
    ordered = stop_gradient(values)[..., time_order]
    is_finite = namespace.isfinite(ordered)
    finite_counts = namespace.cumsum(is_finite, axis=-1)

    def take(values: Array, indices: Array) -> Array:
        return namespace.take_along_axis(values, indices, axis=-1)

    rows = [namespace.argmax(finite_counts > k, axis=-1) for k in range(_LEADING_COUNT)]
    leading = namespace.sort(take(ordered, namespace.stack(rows, axis=-1)), axis=-1)
    offset = namespace.nan_to_num(leading[..., _LEADING_COUNT // 2, None], posinf=0, neginf=0)
    distances = abs(ordered - offset)
    is_distinct = is_finite & (distances > 0)
    first_distance = take(distances, namespace.argmax(is_distinct, axis=-1, keepdims=True))
    factor = namespace.where(is_distinct & (finite_counts <= _LEADING_COUNT), distances, np.inf)
    factor = namespace.minimum(factor.min(axis=-1, keepdims=True), first_distance)
    factor = namespace.where(is_distinct.any(axis=-1, keepdims=True), factor, 1)
    normalization = AffineNormalization(offset, factor)
    return normalization.normalize(values), normalization


def compute_max_magnitude(flat: Array) -> Array:
    """Return the largest absolute value along the last axis, which is kept. NaN is ignored."""
    return get_array_namespace(flat).nanmax(abs(flat), axis=-1, keepdims=True, initial=0)


def pick_spread_indices(length: Any) -> Array:
    """Return `SAMPLE_SIZE` indices below `length`, by golden-ratio steps, which match no period."""
    fractions = (np.arange(SAMPLE_SIZE) * _GOLDEN_RATIO % 1).astype(np.float32)
    return (fractions * length).astype(int)


def subsample(flat: Array) -> Array:
    """Return up to `SAMPLE_SIZE` of the finite values along the last axis, padded with NaN."""
    namespace = get_array_namespace(flat)
    length = flat.shape[-1]
    if length <= SAMPLE_SIZE:
        return namespace.where(namespace.isfinite(flat), flat, np.nan)

    def sample_finite() -> Array:
        """Take the finite value with the largest hash from each of some interleaved groups."""
        padded_length = round_up_to_multiple(length, _GROUP_COUNT)
        groups = pad_to(flat, (padded_length,), constant_values=np.nan)
        groups = groups.reshape(*flat.shape[:-1], -1, _GROUP_COUNT)
        hashes = namespace.arange(padded_length, dtype=np.uint32) * np.uint32(_GOLDEN_HASH) | 1
        hashes = hashes.reshape(*[1] * (flat.ndim - 1), -1, _GROUP_COUNT)
        members = namespace.argmax(hashes * namespace.isfinite(groups), axis=-2, keepdims=True)
        sample = namespace.take_along_axis(groups, members, axis=-2)[..., 0, :]
        sample = namespace.where(namespace.isfinite(sample), sample, np.nan)
        return pad_to(sample, (SAMPLE_SIZE,), constant_values=np.nan)

    sample = flat[..., pick_spread_indices(length)]
    return control_flow.cond(namespace.isfinite(sample).all(), lambda: sample, sample_finite)


@np.errstate(over="ignore")
def choose_normalization(sample: Array, max_magnitude: Array, ndim: int) -> AffineNormalization:
    """Return the normalization of data with `ndim` axes, from their `subsample` and magnitude."""
    namespace = get_array_namespace(sample)
    sample = namespace.sort(sample, axis=-1)

    def take_ranks(ranks: Array) -> Array:
        ranks = namespace.clip(ranks, 0, sample.shape[-1] - 1)
        return namespace.nan_to_num(namespace.take_along_axis(sample, ranks, axis=-1))

    def count(flags: Array) -> Array:
        return flags.sum(axis=-1, keepdims=True)

    def find_bulk(first: Array, stop: Array) -> Array:
        trimmed = namespace.maximum(stop - first, 0) // _TRIM_DIVISOR
        return take_ranks(namespace.concatenate([first + trimmed, stop - 1 - trimmed], axis=-1))

    # A flat region far from the rest, such as a border of zeros, needs no digits.
    value_count = count(~namespace.isnan(sample))
    bulk = find_bulk(0 * value_count, value_count)
    inner_bulk = find_bulk(
        count(sample == sample[..., :1]), count(sample < take_ranks(value_count - 1))
    )
    inner_width, width = (namespace.diff(ends / 2, axis=-1) for ends in (inner_bulk, bulk))
    bulk = namespace.where(
        (inner_width > 0) & (inner_width < _FLAT_RATIO * width), inner_bulk, bulk
    )
    low = bulk[..., :1]
    high = bulk[..., 1:]
    # No offset unless the bulk lies away from zero: it would cost small values their digits.
    offset = namespace.minimum(namespace.maximum(low, 0), high)
    # Where the bulk is constant, what stands out of it must not overflow.
    min_factor = _MIN_RELATIVE_FACTOR * namespace.clip(max_magnitude, *_MAGNITUDE_RANGE)
    shape = sample.shape[:-1] + (1,) * (ndim + 1 - sample.ndim)
    return AffineNormalization(
        offset.reshape(shape), namespace.maximum(high - low, min_factor).reshape(shape)
    )
