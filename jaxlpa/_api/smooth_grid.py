"""`smooth_grid`: the robust local polynomial estimator on a regular grid."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core.basis import list_exponents
from .._core.contrasts import Contrast
from .._core.kernels import Kernel
from .._core.linalg import append_broadcast_axes
from .._data import inputs
from .._data.axes import AxisLayout, parse_layout
from .._data.bandwidth import Bandwidth, Lepski, Minimax, Neighbors, Rule, TheoreticalLepski
from .._data.design import Design
from .._data.estimate import Status
from .._data.fill_values import flag_fill_values, mask_fill_values
from .._data.inputs import ArrayLike, Observations
from .._data.normalization import normalize
from .._data.options import SmoothingOptions, check_options
from .._data.poisson import Poisson, split_scale
from .._data.results import Fit
from .._estimators.grid.estimator import fit_grid
from .._estimators.grid.tile_fit import GridEstimator
from .._estimators.minimax import with_minimax_contrast
from .._estimators.windows.estimator import DEFAULT_THRESHOLD
from .._execution import devices
from .._execution.arrays import Array, has_jax_array, is_traced, to_numpy
from .._execution.batching import map_staged
from .._execution.guards import SMALL
from .._execution.sharding import on_argument_devices
from .._noise.block_scale import compute_local_sums
from .counts import fit_counts, smooth_points
from .dispatch import warn_if_degree_leaves_default
from .results import build_fit, to_jax_fit

DEFAULT_WIDTHS = {2: (16, 10, 7, 5), 3: (8, 6, 4)}  # by dimension, in samples
MAX_TAPS = 2**18  # samples in a window
# Up to this many samples, a traced bandwidth needs no limit: every window covers the whole frame.
_MAX_UNLIMITED_SAMPLE_COUNT = 1024
_EDGE_TOLERANCE = 1e-7  # relative; so that rounding does not decide on a sample at a window's edge


@on_argument_devices
def smooth_grid(
    y: ArrayLike,
    *,
    channel_axis: int | None = None,
    axes: int | tuple[int, ...] | None = None,
    spacing: ArrayLike | None = None,
    degree: int | None = None,
    contrast: Contrast | str | None = None,
    bandwidth: Bandwidth | None = None,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: ArrayLike | Poisson | None = None,
    spike_width: int | None = None,
    max_bandwidth: ArrayLike | None = None,
) -> Fit:
    """Fit a robust local polynomial at every sample of a 1-D, 2-D or 3-D grid.

    The default on an image or a volume selects the bandwidth by Lepski's rule. On a 1-D grid it is
    Bayesian model averaging over dyadic windows and degrees, as in `smooth`.
    ``Lepski(per_axis=True)`` selects the default of `smooth` for several predictors: leave-one-out
    stacking, which learns a width for each axis.

    At a border the window holds only the samples that exist; nothing is mirrored or padded. The
    cost is proportional to the number of samples times the number in a window.

    Parameters
    ----------
    y : array
        The data, of any real type and in any units. NaN marks a missing sample.
    channel_axis : int, optional
        The color axis. Each channel is smoothed independently.
    axes : int or tuple of int, optional
        The one to three axes to smooth along; the others index independent frames. The default is
        all but `channel_axis`.
    spacing : float or tuple of float, optional
        The distance between samples: the unit of bandwidths and derivatives. The default is 1.
    degree : int, optional
        The degree of the polynomial. The default is 2, and 1 for a volume.
    contrast : Contrast or "minimax", optional
        The loss function, with its constants in units of `scale`. The default is ``Cauchy()``, or
        that of `smooth` under model averaging and stacking. "minimax" fits twice, and derives a
        `LeastFavorable` loss for each frame from the residuals of the first fit.
    bandwidth : optional
        The full width of the window, for all axes or for each. Or a rule: `Lepski` (the default),
        `Neighbors` (a cube of that many samples), `Minimax` or `TheoreticalLepski`.
    kernel : str or callable, optional
        "box", "triangle", "epanechnikov" (the default), "biweight", "tricube", or a function from
        an offset of shape (d,) in [-1/2, 1/2]^d to its weight.
    weights : array, optional
        They multiply the kernel. Zero marks a missing sample.
    mask : array, optional
        True marks a missing sample. Its position is estimated and flagged `Status.FILLED`.
    scale : float, array or `Poisson`, optional
        The noise's standard deviation if it is Gaussian, and in general 1.4826 times its median
        absolute value. By default it is estimated locally.
    spike_width : int, optional
        The widest run or blob, in samples, that counts as an outlier.
    max_bandwidth : float or tuple of float, optional
        An upper bound on `bandwidth`, which is required if that is traced.

    Returns
    -------
    Fit
        Its arrays have the shape of `y`. They are JAX arrays if any argument is one.

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> y = 0.5 * np.arange(50.0) + 0.01 * np.random.default_rng(0).standard_normal(50)
    >>> y[20] = 1000
    >>> fit = jaxlpa.smooth_grid(y, bandwidth=15, degree=1)
    >>> print(fit.value[20].round(1), fit.derivative(1)[20].round(2), fit.outliers[20])
    10.0 0.5 True
    """
    returns_jax = devices.returns_jax(y, spacing, contrast, bandwidth, weights, mask, scale)
    values = inputs.as_floats("y", y)
    layout = parse_layout("y", values.shape, axes, channel_axis)
    noise_model, given_scale = split_scale(scale)
    data = inputs.merge_missing(values, mask=mask, weights=weights, scale=given_scale)
    unmasked_grid = layout.to_grid(data.values)
    data = data._replace(values=layout.from_grid(mask_fill_values(unmasked_grid, 2)))
    dimension = len(layout.space_indices)
    options = check_options(dimension, bandwidth, degree, contrast, kernel, spike_width)
    rule = options.bandwidth
    axis_spacing = inputs.check_spacing(1 if spacing is None else spacing, len(layout.axes))

    scale_is_given = noise_model is not None or np.ndim(given_scale) > 0
    fit_frames = functools.partial(_fit_on_grid, axis_spacing, max_bandwidth, scale_is_given)
    if options.is_minimax:
        fit_frames = functools.partial(_fit_with_minimax_contrast, fit_frames)

    def sum_locally(values: Array) -> Array:
        return layout.from_grid(compute_local_sums(layout.to_grid(values)))

    is_adaptive_scattered = isinstance(rule, Lepski) and (dimension == 1 or rule.per_axis)
    if is_adaptive_scattered or isinstance(rule, TheoreticalLepski):
        warn_if_degree_leaves_default(bandwidth, options.degree)
        fit = _fit_as_scattered_points(data, layout, axis_spacing, options, noise_model)
    elif noise_model is None:
        fit = fit_frames(data, layout, options)
    else:
        fit = fit_counts(
            noise_model, data, lambda data: fit_frames(data, layout, options), sum_locally
        )
    fit = flag_fill_values(fit, layout.from_grid(unmasked_grid), data.values)
    return to_jax_fit(fit, y) if returns_jax else fit


def _fit_on_grid(
    spacing: np.ndarray,
    max_bandwidth: Any,
    scale_is_given: bool,
    data: Observations,
    layout: AxisLayout,
    options: SmoothingOptions,
) -> Fit:
    """Normalize `data`, apply the grid estimator, and return the fit in the user's units and axes.

    `spacing` has one entry for each of `layout.axes`.
    """
    rule = options.bandwidth
    dimension = len(layout.space_indices)
    widths = _list_candidate_widths(options, spacing, layout)
    width_limits = _compute_width_limits(widths, max_bandwidth, spacing, layout)
    widths_in_samples = (widths / spacing[None])[:, np.array(layout.space_indices)]

    data = jax.tree.map(layout.to_grid, data)
    # Each channel becomes a frame.
    data = jax.tree.map(lambda array: array.reshape(-1, 1, *array.shape[2:]), data)
    normalized, normalization = normalize(data.values, 2)
    estimator = GridEstimator(
        contrast=options.contrast,
        widths=widths_in_samples.astype(normalized.dtype),
        threshold=options.get_threshold(DEFAULT_THRESHOLD),
        radii=_compute_window_radii(width_limits, options.kernel, normalized.shape[2:]),
        degree=options.degree,
        kernel=options.kernel,
        spike_width=options.spike_width,
        scale_is_given=scale_is_given,
        fits_every_sample=not isinstance(rule, Lepski) or rule.widths is not None,
    )
    scale = None if data.scale is None else normalization.normalize_scale(data.scale)
    units = normalization.get_units((len(normalized),))
    estimate = fit_grid(estimator, *devices.put_on_device((normalized, data.weights, scale, units)))
    estimate = estimate if has_jax_array(data) else to_numpy(estimate)

    # The estimator's bandwidth is relative to the widest candidate.
    if _has_per_axis_widths(rule, spacing, dimension):
        relative_widths = estimate.bandwidth[None]
        bandwidth = append_broadcast_axes(widths[0], relative_widths) * relative_widths
    else:
        bandwidth = widths[0, 0] * estimate.bandwidth
    status = estimate.status
    if max_bandwidth is not None:
        is_truncated = (widths_in_samples > width_limits * (1 + SMALL)).any()
        status = status | (is_truncated * np.uint8(Status.TRUNCATED))
    estimate = estimate._replace(bandwidth=bandwidth, status=status)
    orders = map(layout.expand_order, list_exponents(dimension, options.degree)[1:])
    offset_units = {order: (spacing**order).prod() for order in orders}
    to_user_axes = eqx.Partial(AxisLayout.from_grid, layout)
    return build_fit(estimate, normalized, normalization, offset_units, to_user_axes)


def _has_per_axis_widths(bandwidth: Any, spacing: np.ndarray, dimension: int) -> bool:
    """Return whether `Fit.bandwidth` needs a width for each axis under the argument `bandwidth`."""
    if not isinstance(bandwidth, Rule):
        return np.ndim(bandwidth) > 0
    return bool(np.ptp(spacing) > 0) or (isinstance(bandwidth, Minimax) and dimension > 1)


def _fit_with_minimax_contrast(
    fit: Callable[..., Fit], data: Observations, layout: AxisLayout, options: SmoothingOptions
) -> Fit:
    """Apply `fit` twice to each frame: as a pilot, and under the minimax loss for its residuals."""
    frame_shape = tuple(layout.shape[axis] for axis in layout.axes)
    frame_layout = AxisLayout(frame_shape, tuple(range(len(frame_shape))), None)

    def fit_frame(frame: Observations) -> Fit:
        pilot = fit(frame, frame_layout, options)
        y, normalization = normalize(frame.values, 0)
        pilot_value = normalization.normalize(pilot.value)
        pilot_scale = normalization.normalize_scale(pilot.scale)
        minimax_options = with_minimax_contrast(
            options, y.ravel(), pilot_value.ravel(), pilot_scale.ravel()
        )
        return fit(frame, frame_layout, minimax_options)

    frames = jax.tree.map(lambda array: layout.to_grid(array).reshape(-1, *frame_shape), data)
    map_frames = jax.lax.map if devices.is_tracing(data, options) else map_staged
    fits = map_frames(fit_frame, frames)
    return jax.tree.map(functools.partial(_restore_layout, layout, 1 + len(frame_shape)), fits)


def _restore_layout(layout: AxisLayout, ndim: int, field: Array) -> Array:
    """Convert a `field` of a `Fit`, with the frames first, to the user's `layout`.

    If `field` has an axis after its first `ndim`, as per-axis bandwidths do, that stays last.
    """
    if field.ndim == ndim:
        return layout.from_grid(field)
    components = [layout.from_grid(field[..., index]) for index in range(field.shape[-1])]
    return field.__array_namespace__().stack(components, axis=-1)


def _fit_as_scattered_points(
    data: Observations,
    layout: AxisLayout,
    spacing: np.ndarray,
    options: SmoothingOptions,
    noise_model: Poisson | None,
) -> Fit:
    """Fit the samples with the estimators of `smooth`, with one response column for each frame."""
    space_shape = [layout.shape[layout.axes[index]] for index in layout.space_indices]
    x = np.indices(space_shape).reshape(len(space_shape), -1).T * spacing[layout.space_indices]
    columns = jax.tree.map(lambda array: layout.to_grid(array).reshape(-1, len(x)).T, data)
    fit = smooth_points(Design(x, at=None, has_time_units=False), columns, options, noise_model)
    fit = jax.tree.map(lambda field: _restore_layout(layout, 2, field.swapaxes(0, 1)), fit)
    derivatives = {layout.expand_order(order): field for order, field in fit._derivatives.items()}
    return dataclasses.replace(fit, _derivatives=derivatives)


def _broadcast_to_axes(name: str, value: Any, layout: AxisLayout) -> Array:
    """Validate the positive argument `name`, and return one number for each of `layout.axes`."""
    axis_count = len(layout.axes)
    return inputs.broadcast_argument(
        name, inputs.check_per_axis(name, value, axis_count), (axis_count,)
    )


def _list_candidate_widths(
    options: SmoothingOptions, spacing: np.ndarray, layout: AxisLayout
) -> Array:
    """Return the widths to fit, widest first, as (candidates, axes) in the units of `spacing`."""
    rule = options.bandwidth
    dimension = len(layout.space_indices)
    lengths = np.array([layout.shape[axis] for axis in layout.axes])
    sample_count = int(lengths.prod())
    if isinstance(rule, Neighbors):
        return rule.count(sample_count) ** (1 / dimension) * spacing[None]
    if isinstance(rule, Minimax):
        extents = np.maximum(lengths - 1, 1) * spacing
        return rule.width(sample_count, dimension) * extents[None]
    if not isinstance(rule, Lepski):
        return _broadcast_to_axes("bandwidth", rule, layout)[None]
    if rule.widths is not None:
        return np.outer(rule.widths, np.ones(len(spacing)))
    widths = np.array(DEFAULT_WIDTHS[dimension], float)
    # A blob of outliers must be a minority even in the narrowest window.
    widths *= max(1, 2 * (options.spike_width or 0) / widths[-1])
    max_width = max(2 * lengths.max(), widths[-1])
    return widths[widths <= max_width][:, None] * spacing[None]


def _compute_width_limits(
    widths: Array, max_bandwidth: Any, spacing: Array, layout: AxisLayout
) -> np.ndarray:
    """Return concrete upper bounds on `widths` in samples, which set the shapes of the windows.

    The result has shape (candidates, spatial axes).
    """
    if max_bandwidth is not None:
        max_widths = np.asarray(_broadcast_to_axes("max_bandwidth", max_bandwidth, layout))[None]
        if is_traced(widths):
            widths = max_widths.repeat(len(widths), 0)
        else:
            widths = np.minimum(widths, max_widths)
    elif is_traced(widths):
        if math.prod(layout.shape[axis] for axis in layout.axes) > _MAX_UNLIMITED_SAMPLE_COUNT:
            raise TypeError(
                "bandwidth is traced and max_bandwidth is None; "
                "give max_bandwidth, an upper bound on the bandwidth."
            )
        return np.full((1, len(layout.space_indices)), 2.0 * _MAX_UNLIMITED_SAMPLE_COUNT)
    return (np.asarray(widths) / np.asarray(spacing))[:, layout.space_indices]


def _compute_window_radii(
    widths: np.ndarray, kernel: Kernel, space_shape: tuple[int, ...]
) -> tuple[tuple, ...]:
    """Return the integer radius of each window along each axis, for full `widths` in samples."""
    vanishes_at_edge = isinstance(kernel, str) and kernel != "box"
    tolerance = -_EDGE_TOLERANCE if vanishes_at_edge else _EDGE_TOLERANCE
    radii = np.floor(widths / 2 * (1 + tolerance))
    radii = np.minimum(radii, np.array(space_shape) - 1).astype(int)
    tap_count = math.prod(2 * radii[0] + 1)
    if tap_count > MAX_TAPS:
        raise ValueError(
            f"bandwidth gives a window of {tap_count} samples; narrow it to at most {MAX_TAPS}, "
            "or bin the data first."
        )
    return tuple(map(tuple, radii.tolist()))
