"""Smooth validated columns of responses: pad, normalize, estimate, and restore the user's units."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._core.basis import list_exponents
from .._core.contrasts import Quantile, Squared
from .._data.bandwidth import Lepski, Neighbors, Rule
from .._data.design import Design
from .._data.estimate import Estimate
from .._data.fill_values import mask_fill_values
from .._data.inputs import Observations, warn_caller
from .._data.normalization import (
    AffineNormalization,
    ResponseUnits,
    normalize,
    normalize_by_past,
    subsample,
)
from .._data.options import SmoothingOptions
from .._data.results import Fit, map_target_fields
from .._estimators.diagnostics import add_diagnostics
from .._estimators.minimax import with_minimax_contrast
from .._estimators.multivariate.estimator import LearnedLepski, fit_multivariate
from .._estimators.problem import Positions, build_problem, list_points
from .._estimators.windows.estimator import fit_fixed_window
from .._execution import control_flow, devices
from .._execution.arrays import (
    Array,
    get_array_namespace,
    has_jax_array,
    is_traced,
    pad_rows,
    round_up_to_bucket,
    take_rows,
    to_numpy,
)
from .._execution.batching import Batches, map_batches, map_staged
from .._execution.jit import MIN_ROW_BUCKET, get_padded_length, jitted_unless_numpy
from .._geometry.neighborhoods import count_max_taps
from .dispatch import select_estimator, select_method
from .positions import normalize_widths, prepare_positions
from .results import build_fit

# With fewer series or longer ones, a loop over them is not worth compiling.
_MIN_LOOPED_SERIES = 16
_MAX_LOOPED_LENGTH = 2**12
_MIN_LOOPED_BUCKET = 32
_SERIES_PER_TASK = 8
_TAP_BUCKET_STEP = 8
_MIN_DEPARTURE_COUNT = 5  # fewer departures from a constant are plainly spikes
_GROSS_RESIDUAL = 10  # in scales
_MAX_GROSS_FRACTION = 0.1  # of the departures


class _NormalizedResponses(NamedTuple):
    """Normalized responses, which run along the last axis."""

    y: Array
    weights: Array | None
    scale: Array | None
    units: ResponseUnits


def smooth_columns(design: Design, data: Observations, options: SmoothingOptions) -> Fit:
    """Smooth `data` of shape (n,) or (n, k) at the positions of `design`."""
    row_count, dimension = design.x.shape
    point_count = row_count if design.at is None else len(design.at)
    is_looped = _suits_loop(design, data, options)
    minimum = _MIN_LOOPED_BUCKET if is_looped else MIN_ROW_BUCKET
    row_capacity, point_capacity = (
        get_padded_length(count, design, data, options, minimum=minimum)
        for count in (row_count, point_count)
    )
    positions = prepare_positions(design, row_capacity, point_capacity)
    padded = pad_rows(data, row_capacity, constant_values=np.nan)
    series, normalization = _normalize_responses(padded, positions, options.is_causal)

    arguments = devices.put_on_device((positions, series))
    estimate = _estimate_all(_with_normalized_widths(options, positions), *arguments, is_looped)
    estimate = estimate if has_jax_array(design, data) else to_numpy(estimate)

    is_robust = not (options.is_causal or isinstance(options.contrast, Squared | Quantile))
    if is_robust and data.scale is None and not is_traced(estimate):
        _warn_if_mostly_constant(series.y, estimate)
    rule = options.bandwidth
    is_per_axis = dimension > 1 and (isinstance(rule, Rule) or rule.ndim > 0)
    fit = _to_fit(estimate, series.y, normalization, positions.unit, options.degree, is_per_axis)
    return _crop_fit(fit, row_count, point_count)


def learn_rule(design: Design, data: Observations, options: SmoothingOptions) -> Any:
    """Return the bandwidth rule of `options`, with whatever it learns from one series of `data`."""
    if select_method(options, design.x.shape[1]).estimator is not fit_multivariate:
        return options.bandwidth
    row_capacity = get_padded_length(len(design.x), design, data)
    positions = prepare_positions(design, row_capacity, 0)
    data = data._replace(values=mask_fill_values(data.values, 0))
    series, _ = _normalize_responses(
        pad_rows(data, row_capacity, constant_values=np.nan), positions, False
    )
    return LearnedLepski(build_problem(positions, *series), options)


@jitted_unless_numpy
def _normalize_responses(
    data: Observations, positions: Positions, is_causal: bool
) -> tuple[_NormalizedResponses, AffineNormalization]:
    """Transpose and normalize the padded `data`. A row without a position becomes missing."""
    values, weights, scale = jax.tree.map(lambda array: array.T, data)
    has_position = positions.has_position[: len(data.values)][(None,) * (values.ndim - 1)]
    values = get_array_namespace(values, has_position).where(has_position, values, np.nan)
    if is_causal:
        y, normalization = normalize_by_past(values, positions.row_order)
    else:
        y, normalization = normalize(values, values.ndim - 1)
    scale = None if scale is None else normalization.normalize_scale(scale)
    units = normalization.get_units(values.shape[:-1])
    return _NormalizedResponses(y, weights, scale, units), normalization


def _with_normalized_widths(options: SmoothingOptions, positions: Positions) -> SmoothingOptions:
    """Return `options` with any widths converted to the units of `positions`."""
    rule = options.bandwidth
    if isinstance(rule, Lepski) and rule.widths is not None:
        candidates = (normalize_widths(np.asarray(width), positions) for width in rule.widths)
        return options._replace(candidate_widths=tuple(candidates))
    return (
        options
        if isinstance(rule, Rule)
        else options._replace(bandwidth=normalize_widths(rule, positions))
    )


def _suits_loop(design: Design, data: Observations, options: SmoothingOptions) -> bool:
    """Return whether there are so many short series that Python would take longer than the fits."""
    row_count, dimension = design.x.shape
    target_count = max(row_count, 0 if design.at is None else len(design.at))
    return (
        data.values.size >= _MIN_LOOPED_SERIES * row_count
        and target_count <= _MAX_LOOPED_LENGTH
        and dimension == 1
        and select_method(options, dimension).has_static_windows
        and not devices.is_tracing(design, data, options)
    )


def _estimate_all(
    options: SmoothingOptions, positions: Positions, series: _NormalizedResponses, is_looped: bool
) -> Estimate:
    """Estimate one series, or each along the first axis: by one compiled loop if `is_looped`."""
    if series.y.ndim == 1:
        return _estimate_series(options, positions, series)
    if not is_looped:
        return map_staged(
            functools.partial(_estimate_series, options, positions), series, options, positions
        )
    if select_method(options, 1).estimator is fit_fixed_window:
        options = options._replace(max_neighbors=_bound_neighbors(options.bandwidth, positions))
    return map_batches(
        eqx.Partial(_estimate_series, options, positions),
        Batches(series, take_rows, len(series.y), load_from_numpy=take_rows),
        batches_per_task=_SERIES_PER_TASK,
        batches_per_step=_SERIES_PER_TASK * devices.get_batch_multiplier(),
    )


def _bound_neighbors(size: Neighbors | Array, positions: Positions) -> int:
    """Return a `max_neighbors` that truncates no window of `size`, whichever rows are missing."""
    design = list_points(positions, positions.row_order)
    if isinstance(size, Neighbors):
        size = np.asarray(size.count(int(to_numpy(design.row_count))), np.int32)
    tap_count = count_max_taps(design, positions.targets, size) + 1
    return round_up_to_bucket(tap_count, _TAP_BUCKET_STEP, _TAP_BUCKET_STEP) - 1


def _estimate_series(
    options: SmoothingOptions, positions: Positions, series: _NormalizedResponses
) -> Estimate:
    """Run the estimator that `options` select on one series."""
    problem = build_problem(positions, *series)
    if options.is_minimax:
        pilot = select_estimator(options, positions.dimension)(problem, options)
        fitted, scale = take_rows((pilot.taylor[0], pilot.scale), slice(len(series.y)))
        options = with_minimax_contrast(options, series.y, fitted, scale)
    estimate = select_estimator(options, positions.dimension)(problem, options)
    return add_diagnostics(estimate, problem, series.y, options.contrast)


@jitted_unless_numpy
def _to_fit(
    estimate: Estimate,
    y: Array,
    normalization: AffineNormalization,
    unit: Array,
    degree: int,
    is_per_axis: bool,
) -> Fit:
    """Return the padded `Fit`. `unit` is that of the positions."""
    namespace = get_array_namespace(estimate, unit)
    widths = namespace.moveaxis(estimate.bandwidth, -2, 0) * unit.reshape(-1, *[1] * y.ndim)
    offset_units = {
        order: (unit ** np.array(order)).prod() for order in list_exponents(len(unit), degree)[1:]
    }
    estimate = estimate._replace(bandwidth=widths if is_per_axis else widths[0])
    return build_fit(estimate, y, normalization, offset_units, _transpose, len(unit))


def _transpose(array: Array) -> Array:
    return array.T


@jitted_unless_numpy
def _crop_fit(fit: Fit, row_count: int, point_count: int) -> Fit:
    """Remove the padding from the fields at the observations, and from those at the targets."""
    fit = map_target_fields(lambda field: field[:point_count], fit)
    scale, robustness, outliers = take_rows(
        (fit.scale, fit.robustness, fit.outliers), slice(row_count)
    )
    return dataclasses.replace(fit, scale=scale, robustness=robustness, outliers=outliers)


def _warn_if_mostly_constant(y: Array, estimate: Estimate) -> None:
    """Warn if `estimate` rejects many of the few values of `y` that differ from the rest."""
    if to_numpy(_rejects_departures(y, estimate.taylor[0], estimate.scale)):
        warn_caller(
            "most values of y are equal, so short departures from them count as outliers; for the "
            "local mean, pass contrast=jaxlpa.Squared(), or --contrast squared."
        )


@jitted_unless_numpy
def _rejects_departures(y: Array, fitted: Array, scale: Array) -> Array:
    """Return whether most of a series has one value, and many of the others are gross outliers."""
    namespace = get_array_namespace(y, fitted)
    row_count = y.shape[-1]
    sample = namespace.sort(subsample(y), axis=-1)
    middle = (~namespace.isnan(sample)).sum(axis=-1, keepdims=True) // 2
    median = namespace.take_along_axis(sample, middle, axis=-1)
    departure_count = (~namespace.isnan(y) & (y != median)).sum(axis=-1)
    is_mostly_constant = (y == median).sum(axis=-1) > departure_count
    is_mostly_constant &= departure_count >= _MIN_DEPARTURE_COUNT

    def has_many_gross_residuals() -> Array:
        is_gross = abs(y - fitted[..., :row_count]) > _GROSS_RESIDUAL * scale[..., :row_count]
        return (
            is_mostly_constant & (is_gross.sum(axis=-1) > _MAX_GROSS_FRACTION * departure_count)
        ).any()

    return control_flow.cond(
        is_mostly_constant.any(), has_many_gross_residuals, lambda: np.asarray(False)
    )
