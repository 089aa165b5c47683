"""Normalize and sort the positions of scattered points: for NumPy, on the host in float64."""

import numpy as np

from .._data.design import Design
from .._estimators.problem import Positions
from .._execution.arrays import (
    Array,
    get_array_namespace,
    get_working_dtype,
    pad_rows,
    stop_gradient,
)
from .._execution.guards import SQRT_HUGE
from .._execution.jit import evaluate_eagerly, jitted_unless_numpy
from .._geometry.points import CompensatedArray


def prepare_positions(design: Design, row_capacity: int, point_capacity: int) -> Positions:
    """Return the positions of `design`, with x and `at` padded to the two capacities.

    Positions that are not traced stay so, even inside `jit`.
    """

    def prepare(x: Array, at: Array | None) -> Positions:
        x = pad_rows(x, row_capacity, constant_values=np.nan)
        at = pad_rows(at, point_capacity, constant_values=np.nan)
        if at is not None and get_array_namespace(x) is not get_array_namespace(at):
            x, at = _subtract_host_origin(x, at)
        return _normalize_positions(x, at)

    return evaluate_eagerly(prepare, design.x, design.at)


def _subtract_host_origin(x: Array, at: Array) -> tuple[Array, Array]:
    """Take the offset out of the NumPy one of `x` and `at`, before the device rounds it."""
    on_host = np.asarray(x if isinstance(x, np.ndarray) else at)
    finite_rows = on_host[np.isfinite(on_host).all(axis=1)]
    origin = np.median(finite_rows, axis=0, keepdims=True) if len(finite_rows) else 0
    origin = np.asarray(origin, get_working_dtype())
    return x - origin, at - origin


@jitted_unless_numpy
def _normalize_positions(x: Array, at: Array | None) -> Positions:
    """Subtract an origin and divide by a power of two, so that a point on an edge stays there."""
    namespace = get_array_namespace(x, at)
    row_count = len(x)
    targets = (x if at is None else namespace.concatenate([x, at])).astype(float)
    has_position = namespace.isfinite(targets).all(axis=1)
    is_observed = has_position[:row_count, None]
    rows = stop_gradient(targets[:row_count])
    low = namespace.where(is_observed, rows, np.inf).min(axis=0)
    high = namespace.where(is_observed, rows, -np.inf).max(axis=0)
    low, high = (namespace.where(is_observed.any(), end, 0) for end in (low, high))
    # The point of the range nearest to zero: subtracting it makes no position larger.
    origin = namespace.minimum(namespace.maximum(low, 0), high)[None]
    extent = (
        (high - low) / namespace.maximum(is_observed.sum(), 1) if x.shape[1] == 1 else high - low
    )
    exponent = namespace.round(namespace.log2(namespace.where(extent > 0, extent, 1)))
    unit = namespace.ldexp(namespace.ones_like(extent), exponent.astype(int))
    targets = (namespace.where(has_position[:, None], targets, origin) - origin) / unit[None]
    targets = targets.clip(-SQRT_HUGE, SQRT_HUGE)

    keys = namespace.where(
        has_position, stop_gradient(targets[:, 0]) if x.shape[1] == 1 else 0, np.inf
    )
    row_order = namespace.argsort(keys[:row_count], stable=True).astype(np.int32)
    target_order = (
        row_order if at is None else namespace.argsort(keys, stable=True).astype(np.int32)
    )
    targets = CompensatedArray.split(targets, get_working_dtype())
    return Positions(targets, has_position, row_order, target_order, unit)


def normalize_widths(widths: Array, positions: Positions) -> Array:
    """Convert `widths` (..., 1 or d) from the user's units to those of `positions`, as (..., d)."""
    return evaluate_eagerly(_divide_by_unit, widths, positions.unit)


@jitted_unless_numpy
def _divide_by_unit(widths: Array, unit: Array) -> Array:
    """Return ``widths / unit`` in the working dtype, with `unit` (d,) along the last axis."""
    return (widths / unit.reshape(*[1] * (widths.ndim - 1), -1)).astype(get_working_dtype())
