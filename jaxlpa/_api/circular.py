"""Periodic positions and angular responses, both reduced to fits of nonperiodic data."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from .._data.design import Design
from .._data.estimate import Status
from .._data.inputs import Observations
from .._data.results import OUTLIER_SCALES, Fit, map_target_fields
from .._execution.arrays import Array, get_array_namespace, stop_gradient
from .._execution.guards import SMALL
from .._execution.jit import evaluate_eagerly

Smoother = Callable[[Design, Observations], Fit]

_GAP_TOLERANCE = 0.25  # relative to the median gap
_MAX_SLOW_INCREMENT = 0.1  # in radians per row
_MIN_SIGNIFICANCE = 2


def smooth_periodic(smooth: Smoother, period: Array, design: Design, data: Observations) -> Fit:
    """Apply `smooth` to `data` whose one predictor repeats after `period`.

    The data are extended by half a period at either end. Each phase thus gets two fits, which are
    cross-faded.
    """
    namespace = get_array_namespace(design, period)

    def duplicate_positions(x: Array) -> Array:
        phase = x % period
        shifted = phase + namespace.where(phase < period / 2, period, -period)
        return namespace.concatenate([phase, shifted])

    # `period` is an argument so that the evaluation is traced if it is.
    x, at = evaluate_eagerly(
        lambda positions, _: jax.tree.map(duplicate_positions, positions),
        (design.x, design.at),
        period,
    )
    duplicated = jax.tree.map(
        lambda array: get_array_namespace(array).concatenate([array, array]), data
    )
    fit = smooth(design._replace(x=x, at=at), duplicated)
    phases = (design.x if design.at is None else design.at)[:, 0] % period / period
    weights = namespace.nan_to_num(namespace.cos(math.pi / 2 * (phases - 0.5)) ** 2, nan=1)
    return _merge_duplicated_fit(fit, weights, data.values)


def _merge_duplicated_fit(fit: Fit, weights: Array, y: Array) -> Fit:
    """Cross-fade the two halves of `fit`, a fit to `y` and its shifted copy, at each point.

    `weights`, of shape (points,), are those of the first half.
    """
    namespace = get_array_namespace(fit, weights)
    point_count = len(weights)

    def cross_fade(field: Array) -> Array:
        original = field[:point_count]
        shifted = field[point_count:]
        if field.dtype.kind != "f":  # the status: a point is extrapolated only if both copies are
            return (original & ~np.uint8(Status.EXTRAPOLATED)) | (original & shifted)
        weight = weights.reshape(-1, *[1] * (field.ndim - 1)).astype(field.dtype)
        blended = shifted + weight * (original - shifted)
        return namespace.where(namespace.isnan(shifted), original, blended)

    fit = map_target_fields(cross_fade, fit)
    row_count = len(y)
    scale = fit.scale[:row_count]
    # A wide window may hold both copies of a row, so bound the error by that of the overall mean.
    is_present = ~get_array_namespace(y).isnan(y)
    present_count = namespace.maximum(namespace.sum(is_present, axis=0, keepdims=True), 1)
    known_scale = namespace.where(namespace.isnan(scale), np.inf, scale)
    min_stderr = namespace.min(known_scale, axis=0, keepdims=True) / present_count**0.5
    return dataclasses.replace(
        fit,
        stderr=namespace.maximum(fit.stderr, min_stderr.astype(fit.stderr.dtype)),
        scale=scale,
        robustness=fit.robustness[:row_count],
        outliers=fit.outliers[:row_count],
    )


def smooth_angles(
    smooth: Smoother, period: Array, removes_rotation: bool, design: Design, data: Observations
) -> Fit:
    """Apply `smooth` to angles with the full turn `period`, through their cosines and sines.

    The result is the direction of the smoothed unit vector, in [0, period). If
    `removes_rotation`, a fast mean rotation along one predictor is subtracted first.
    """
    namespace = get_array_namespace(data, period)
    row_count = len(design.x)
    radian = period / (2 * math.pi)  # in the units of the data
    design = design.with_x_among_points()
    angles = namespace.where(namespace.isfinite(data.values), data.values, np.nan) / radian
    given_scale = None if data.scale is None else data.scale / radian
    carrier = None
    if removes_rotation and design.x.shape[1] == 1:
        carrier = _estimate_carrier(design, angles)
        angles = angles - carrier.phases[:row_count]
    # The angle's scale is only an upper bound on a component's, so each fit estimates its scale.
    cos_fit = smooth(design, Observations(namespace.cos(angles), data.weights, None))
    sin_fit = smooth(design, Observations(namespace.sin(angles), data.weights, None))
    fit = _combine_components(cos_fit, sin_fit, angles, given_scale, period)
    if carrier is not None:
        fit = _add_carrier(fit, carrier, period)
    return fit if design.at is None else map_target_fields(lambda field: field[row_count:], fit)


class _Carrier(NamedTuple):
    """A uniform rotation, in radians."""

    rate: Array
    """Per unit of x, for each series."""
    phases: Array
    """At each evaluation point."""


def _estimate_carrier(design: Design, angles: Array) -> _Carrier:
    """Return the mean rotation of `angles`, if it is too fast to smooth their sines, and else 0.

    It is the circular mean of the increments between the rows that are about a median gap apart.
    The first evaluation points of `design` are its observations.
    """
    x, angles = stop_gradient((design.x[:, 0], angles))
    order, gaps, spacing = evaluate_eagerly(_measure_gaps, x)
    namespace = get_array_namespace(design, angles)
    per_row = (slice(None), *[None] * (angles.ndim - 1))
    is_typical = (abs(gaps / spacing - 1) < _GAP_TOLERANCE)[per_row]
    increments = namespace.diff(namespace.asarray(angles)[order], axis=0, append=np.nan)
    increments = namespace.where(is_typical, increments, np.nan)
    cos_sum, sin_sum = (
        namespace.nansum(function(increments), axis=0, keepdims=True)
        for function in (namespace.cos, namespace.sin)
    )
    increment = namespace.arctan2(sin_sum, cos_sum)
    pair_count = namespace.sum(~namespace.isnan(increments), axis=0, keepdims=True)
    # This is the statistic of Rayleigh's test, for the increments beyond a slow rotation.
    excess = namespace.hypot(cos_sum, sin_sum) * namespace.clip(
        abs(increment) - _MAX_SLOW_INCREMENT, 0, 1
    )
    significance = excess / namespace.sqrt(namespace.maximum(pair_count, 1))
    rate = namespace.clip(significance - _MIN_SIGNIFICANCE, 0, 1) * increment / spacing
    points = design.x if design.at is None else design.at
    offsets = evaluate_eagerly(lambda x, at, order: at[:, 0] - x[order[0]], x, points, order)
    phases = rate * offsets[per_row] % (2 * math.pi)
    return _Carrier(rate.astype(angles.dtype), phases.astype(angles.dtype))


def _measure_gaps(x: Array) -> tuple[Array, Array, Array]:
    """Return the order of `x`, the gap after each sorted position, and the median positive gap."""
    namespace = get_array_namespace(x)
    order = namespace.argsort(x, stable=True)
    gaps = namespace.diff(x[order], append=np.nan)
    sorted_gaps = namespace.sort(namespace.where(gaps > 0, gaps, np.inf))
    spacing = sorted_gaps[namespace.sum(gaps > 0) // 2]
    return order, gaps, namespace.where(namespace.isfinite(spacing), spacing, 1)


def _add_carrier(fit: Fit, carrier: _Carrier, period: Array) -> Fit:
    """Add `carrier` to `fit`, a fit of angles with the full turn `period`."""
    radian = period / (2 * math.pi)
    derivatives = {
        order: slope + carrier.rate * radian for order, slope in fit._derivatives.items()
    }
    value = (fit.value + carrier.phases * radian) % period
    return dataclasses.replace(fit, value=value, _derivatives=derivatives)


def _combine_components(
    cos_fit: Fit, sin_fit: Fit, angles: Array, given_scale: Array | None, period: Array
) -> Fit:
    """Return the fit of an angle with the full turn `period`, from those of its cosine and sine.

    The observed `angles` and `given_scale` are in radians. They belong to the first points.
    """
    namespace = get_array_namespace(cos_fit, sin_fit)
    radian = period / (2 * math.pi)
    squared_length = namespace.maximum(cos_fit.value**2 + sin_fit.value**2, SMALL**2)
    fitted_angles = namespace.arctan2(sin_fit.value, cos_fit.value)

    def to_angular_error(cos_error: Array, sin_error: Array) -> Array:
        """Convert the components' errors, which are tangential to the circle, to radians."""
        return namespace.hypot(cos_error, sin_error) / squared_length[: len(cos_error)] ** 0.5

    scale = to_angular_error(cos_fit.scale, sin_fit.scale) if given_scale is None else given_scale
    residuals = (angles - fitted_angles[: len(angles)] + math.pi) % (2 * math.pi) - math.pi
    derivatives = {}
    derivative_stderrs = {}
    for order, cos_derivative in cos_fit._derivatives.items():
        if sum(order) != 1:
            continue
        cross_product = cos_fit.value * sin_fit._derivatives[order] - sin_fit.value * cos_derivative
        derivatives[order] = cross_product / squared_length * radian
        stderrs = cos_fit._derivative_stderrs[order], sin_fit._derivative_stderrs[order]
        derivative_stderrs[order] = to_angular_error(*stderrs) * radian
    return Fit(
        value=fitted_angles * radian % period,
        stderr=to_angular_error(cos_fit.stderr, sin_fit.stderr) * radian,
        bandwidth=namespace.minimum(cos_fit.bandwidth, sin_fit.bandwidth),
        status=cos_fit.status | sin_fit.status,
        scale=scale * radian,
        robustness=namespace.minimum(cos_fit.robustness, sin_fit.robustness),
        outliers=abs(residuals) > OUTLIER_SCALES * scale,
        _derivatives=derivatives,
        _derivative_stderrs=derivative_stderrs,
        _crossing_count=cos_fit._crossing_count,
    )
