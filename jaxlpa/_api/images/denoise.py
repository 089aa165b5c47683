"""`denoise`: recover an image or a volume from heavy-tailed noise, with no settings."""

import dataclasses
from typing import Literal, overload

import equinox as eqx
import numpy as np

from ..._data import inputs
from ..._data.axes import AxisLayout, parse_layout
from ..._data.estimate import Estimate
from ..._data.inputs import ArrayLike, Output
from ..._data.normalization import AffineNormalization
from ..._data.options import MAX_SPIKE_WIDTH
from ..._data.poisson import Poisson, compute_robust_fit_scale, split_scale
from ..._data.results import Fit
from ..._estimators.denoise.estimator import denoise_frames, get_halo, to_estimate
from ..._estimators.denoise.preprocessing import (
    DenoiseOptions,
    NetworkInputs,
    build_network_inputs,
    estimate_local_level,
)
from ..._execution import devices
from ..._execution.arrays import Array, get_array_namespace, has_jax_array, to_jax, to_numpy
from ..._execution.jit import jitted_unless_numpy
from ..._execution.sharding import on_argument_devices
from ..._noise.block_scale import interpolate_scale
from ..results import build_fit, match_dtype
from .chunks import Chunk, ChunkReader, resolve_mosaic
from .containers import preserve_container
from .out_of_core import map_chunks

_MAX_OUTLIER_WEIGHT = 0.5


@overload
def denoise(image: ArrayLike, *, return_fit: Literal[True], **options: object) -> Fit: ...
@overload
def denoise(image: ArrayLike, *, return_fit: Literal[False] = ..., **options: object) -> Array: ...
@preserve_container
@on_argument_devices
def denoise(  # pyright: ignore[reportInconsistentOverload]
    image: ArrayLike,
    *,
    channel_axis: int | str | None = None,
    axes: int | str | tuple[int | str, ...] | None = None,
    spacing: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    fill: bool = False,
    scale: ArrayLike | Poisson | None = None,
    strength: ArrayLike = 1.0,
    leniency: ArrayLike = 1.0,
    spike_width: int | None = None,
    mosaic: bool | None = None,
    return_fit: bool = False,
    out: Output | None = None,
    progress: bool | None = False,
) -> Array | Fit:
    """Remove noise and outliers from an image or a volume.

    Each pixel becomes a robust weighted mean of the pixels around it. A small CNN estimates the
    frame's noise, which may be correlated, skewed or signal-dependent, and predicts the kernels.
    Fits at coarser resolutions correct that mean, and Lepski's rule selects them where the image
    is flat. At a border a window holds only the pixels that exist. The cost is proportional to the
    number of pixels.

    Parameters
    ----------
    image : array
        Of any real type and in any units; integers are not rescaled. NaN marks a missing pixel.
        Anything with a `shape` that can be sliced, such as an HDF5 data set, is read in chunks.
    channel_axis : int, optional
        The axis of the colors. Up to four adjacent channels are denoised jointly where they agree.
    axes : int or tuple of int, optional
        The one to three axes to smooth along; the others index independent frames. The default is
        all but `channel_axis`. For an xarray, both options take names too.
    spacing : float or tuple of float, optional
        The distance between samples along each of `axes`. A volume is sliced across the axis whose
        spacing differs from the others. The correlation of the slices is always estimated.
    mask : array, optional
        True marks a missing pixel, which has no effect on any other.
    fill : bool
        Inpaint the missing pixels; those over about 6 pixels from any data become NaN. By default
        they are returned unchanged.
    scale : float, array or `Poisson`, optional
        The noise's standard deviation if it is Gaussian, in general 1.4826 times its median
        absolute value. By default it is estimated, locally.
    strength : float
        The smoothing factor: above 1 smooths more, below 1 less. It multiplies the scale.
    leniency : float
        The outlier threshold factor: above 1 a pixel must deviate more to count as an outlier,
        which preserves fine detail. It is clipped to the range from 0.1 to 10.
    spike_width : int, optional
        The widest blob or track, in pixels, that counts as an outlier. By default abrupt blobs of
        up to about 3 pixels and short, isolated tracks are removed. Stars and long lines are kept.
    mosaic : bool, optional
        Whether a frame is a raw 2 x 2 color mosaic (Bayer pattern), whose four planes are then
        processed separately. By default it is detected in the first frame; traced data are assumed
        not to be a mosaic.
    return_fit : bool
        Return a `Fit`. Its outliers are the pixels that were given less than half their weight,
        and its bandwidth is the diameter of a disk whose plain mean would be as precise.
    out : array, optional
        Where to write the result: anything of the image's shape that supports slice assignment.
        Integers are rounded and clipped.
    progress : bool or None
        Show a progress bar for data of several chunks; with None, only on a terminal.

    Returns
    -------
    array or Fit
        Floating point, in the shape and units of `image`. It is JAX if any argument is. An xarray
        keeps its coordinates, and a dask array stays lazy.

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> clean = np.tile(np.repeat([50.0, 150.0], 32), (64, 1))
    >>> noisy = clean + 5 * np.random.default_rng(0).standard_cauchy(clean.shape)
    >>> bool(np.abs(jaxlpa.denoise(noisy) - clean).mean() < 2)
    True
    """
    returns_jax = devices.returns_jax(image, mask, scale, strength, leniency)
    noise_model, given_scale = split_scale(scale)
    reader = ChunkReader("image", image, mask, given_scale, noise_model, strength, leniency)
    layout = parse_layout("image", reader.shape, axes, channel_axis)
    if spacing is not None:
        spacing = inputs.check_spacing(spacing, len(layout.axes))
    layout = resolve_mosaic(reader, layout.with_slice_axis_first(spacing), mosaic)
    inputs.check_output("out", out, reader.data, returns_jax)
    strength = inputs.check_positive_scalar("strength", strength)
    leniency = inputs.check_positive_scalar("leniency", leniency)
    if spike_width is not None:
        spike_width = inputs.check_integer("spike_width", spike_width, 1, MAX_SPIKE_WIDTH[2])
    options = DenoiseOptions(noise_model is not None, strength, leniency, spike_width)

    def denoise_chunk(chunk: Chunk) -> tuple[Array, Fit | None]:
        network_inputs, known_scale = prepare_network_inputs(chunk, options, noise_model)
        result = denoise_frames(network_inputs, chunk.normalized, fill or return_fit)
        value = result.value
        fit_inputs = None
        if return_fit:
            estimate = to_estimate(result, chunk.normalized, known_scale, layout.mosaic_period)
            fit_inputs = estimate, chunk.normalized
        if not reader.is_on_device:
            value, fit_inputs = to_numpy((value, fit_inputs))
        originals = None if fill else (chunk.data.values, chunk.raw)
        value = _restore_value(value, chunk.normalization, chunk.layout, originals)
        if out is not None and np.dtype(out.dtype).kind in "iu":
            value = np.asarray(value)
            value = np.where(np.isnan(value), np.nan_to_num(chunk.raw), value)
            value = inputs.cast_saturating(value, out.dtype)
        if fit_inputs is None:
            return value, None
        return value, _to_fit(*fit_inputs, chunk.normalization, chunk.layout)

    halo = get_halo(options, len(layout.space_indices))
    value, fit = map_chunks(denoise_chunk, reader, layout, halo, (out, None), progress)
    if returns_jax:
        value, fit = to_jax((value, fit))
        value = match_dtype(value, image)
    elif not fill and out is None and np.ma.isMaskedArray(image):
        value = np.ma.array(value, mask=np.ma.getmaskarray(image).copy())
    return dataclasses.replace(fit, value=value) if return_fit else value


def prepare_network_inputs(
    chunk: Chunk, options: DenoiseOptions, noise_model: Poisson | None
) -> tuple[NetworkInputs, Array | None]:
    """Return the network's inputs for `chunk`, and the normalized scale if the user gave one."""
    assert chunk.noise is not None
    values = chunk.normalized
    space = values.shape[2:]
    known_scale = None
    if noise_model is not None:
        level = estimate_local_level(values)
        level = level if has_jax_array(chunk.normalization) else to_numpy(level)
        known_scale = _compute_count_scale(level, noise_model, chunk.normalization)
    elif chunk.given_scale is not None:
        known_scale = interpolate_scale(chunk.noise, chunk.given_scale, space)
    estimated_scale = interpolate_scale(chunk.noise, None, space)
    network_inputs = build_network_inputs(
        values, estimated_scale, known_scale, chunk.patches, options
    )
    return network_inputs, known_scale


@jitted_unless_numpy
def _compute_count_scale(
    level: Array, noise_model: Poisson, normalization: AffineNormalization
) -> Array:
    """Return the normalized noise scale of counts whose normalized mean is `level`."""
    mean = normalization.denormalize(level).clip(0)
    return normalization.normalize_scale(compute_robust_fit_scale(noise_model, mean))


@jitted_unless_numpy
def _restore_value(
    value: Array,
    normalization: AffineNormalization,
    layout: AxisLayout,
    originals: tuple[Array, Array] | None,
) -> Array:
    """Return `value` in the user's units and axes.

    `originals` are the data with NaN for missing samples and as they were read. If they are given,
    missing samples are returned unchanged.
    """
    value = layout.from_grid(normalization.denormalize(value))
    if originals is None:
        return value
    masked, raw = originals
    namespace = get_array_namespace(value, originals)
    return namespace.where(namespace.isnan(masked), raw.astype(value.dtype), value)


@jitted_unless_numpy
def _to_fit(
    estimate: Estimate, observed: Array, normalization: AffineNormalization, layout: AxisLayout
) -> Fit:
    """Return the `Fit` without its `value`. An outlier is a pixel of low robustness weight."""
    fit = build_fit(
        estimate, observed, normalization, {}, eqx.Partial(AxisLayout.from_grid, layout)
    )
    is_present = ~get_array_namespace(observed).isnan(observed)
    is_outlier = is_present & (estimate.robustness < _MAX_OUTLIER_WEIGHT)
    return dataclasses.replace(fit, value=None, outliers=layout.from_grid(is_outlier))
