"""`despike`: replace the outliers, and leave every other sample as it was measured."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._data import inputs
from ..._data.axes import AxisLayout, parse_layout
from ..._data.inputs import ArrayLike, Output
from ..._data.normalization import SAMPLE_SIZE, AffineNormalization, normalize, pick_spread_indices
from ..._data.options import MAX_SPIKE_WIDTH
from ..._data.poisson import Poisson
from ..._estimators.despike import detection
from ..._estimators.despike.estimator import despike_frames, get_halo
from ..._estimators.despike.psf import PsfEstimate, estimate_psf
from ..._execution import devices
from ..._execution.arrays import Array, get_array_namespace, to_jax, to_numpy
from ..._execution.jit import jitted, jitted_unless_numpy
from ..._execution.sharding import on_argument_devices
from ..._noise.block_scale import interpolate_scale
from .chunks import Chunk, ChunkReader, resolve_mosaic
from .containers import preserve_container
from .out_of_core import map_chunks

_STEPS_PER_INTEGER = 64
_MAX_EXACT_INTEGER = 2**24  # in float32
_SIGNS_BY_SIDE = {"both": (1, -1), "bright": (1,), "dark": (-1,)}


@preserve_container
@on_argument_devices
def despike(
    data: ArrayLike,
    *,
    threshold: ArrayLike = detection.DEFAULT_THRESHOLD,
    side: str = "both",
    channel_axis: int | str | None = None,
    axes: int | str | tuple[int | str, ...] | None = None,
    mask: ArrayLike | None = None,
    scale: ArrayLike | Poisson | None = None,
    spike_width: int | None = None,
    psf_width: ArrayLike | None = None,
    mosaic: bool | None = None,
    out: Output | None = None,
    outliers_out: Output | None = None,
    progress: bool | None = False,
) -> tuple[Array, Array]:
    """Replace hot pixels, cosmic rays and spikes in a series, an image or a volume.

    A sample is an outlier when it lies far from the median of those around it, allowing for the
    noise, for texture, and for a smooth peak such as a star. So is the faint rim of one. Outliers
    are interpolated from their neighbors, and all other samples are preserved bit for bit.

    Parameters
    ----------
    data : array
        Or anything with a `shape` that can be sliced, such as an HDF5 data set or a memory map; it
        is read in chunks.
    threshold : float
        The detection threshold, in units of the local noise scale.
    side : "both", "bright" or "dark"
        The sign of the outliers to detect.
    channel_axis, axes : optional
        As in `denoise`. Each channel is processed independently.
    mask : array, optional
        True marks a missing sample. It is neither used nor changed.
    scale : float, array or `Poisson`, optional
        As in `denoise`.
    spike_width : int, optional
        Blobs up to this many samples wide are outliers too, even smooth ones. By default only
        spikes and tracks that are sharper than the point spread function are outliers.
    psf_width : float, optional
        The full width at half maximum of the sharpest real feature, in samples. By default it is
        2, or as little as 1.5 if many stars in the center of the frame are that sharp.
    mosaic : bool, optional
        As in `denoise`.
    out, outliers_out : array, optional
        Where to write the two results: anything of the data's shape that supports slice
        assignment.
    progress : bool or None
        Show a progress bar for data of several chunks; with None, only on a terminal.

    Returns
    -------
    clean : array
        Of the type of `data`. Both results are an xarray or a dask array if that is.
    outliers : array of booleans
        What was replaced. It has no derivative.

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> frame = np.random.default_rng(0).poisson(1000, (64, 64)).astype(np.uint16)
    >>> frame[20, 30:35] = 9000
    >>> clean, outliers = jaxlpa.despike(frame)
    >>> print(clean.dtype, outliers.sum(), clean.max() < 1200)
    uint16 5 True
    """
    returns_jax = devices.returns_jax(data, mask, scale, threshold, psf_width)
    origin = None
    values = data
    if isinstance(data, jax.Array) and _has_wide_integers(data) and not isinstance(scale, Poisson):
        origin, values = _split_integer_origin(data)
    reader = ChunkReader("data", values, mask, scale, threshold, psf_width)
    layout = resolve_mosaic(reader, parse_layout("data", reader.shape, axes, channel_axis), mosaic)
    if not isinstance(side, str) or side not in _SIGNS_BY_SIDE:
        raise ValueError(f"side is {side!r}; pass 'both', 'bright' or 'dark'.")
    dimension = len(layout.space_indices)
    threshold = inputs.check_positive_scalar("threshold", threshold)
    if spike_width is not None:
        spike_width = inputs.check_integer(
            "spike_width", spike_width, 1, MAX_SPIKE_WIDTH[dimension]
        )
    if psf_width is not None:
        psf_width = inputs.check_positive_scalar("psf_width", psf_width)
    detector = detection.build_detector(threshold, _SIGNS_BY_SIDE[side], spike_width)
    inputs.check_output("out", out, reader.data, returns_jax)
    inputs.check_output("outliers_out", outliers_out, reader.data, returns_jax)

    def despike_chunk(chunk: Chunk) -> tuple[Array, Array]:
        normalized = chunk.normalized
        noise = chunk.noise
        if noise is None:  # after Anscombe's transform the noise is standard Gaussian
            noise_scale = np.broadcast_to(normalized.dtype.type(1), normalized.shape)
            tail_heaviness = np.zeros(normalized.shape[:2], normalized.dtype)
        else:
            noise_scale = interpolate_scale(
                noise, chunk.given_scale, normalized.shape[2:], includes_sparse_scale=True
            )
            tail_heaviness = noise.tail_heaviness
        if psf_width is None:
            psf = estimate_psf(normalize(chunk.center, 2)[0], tail_heaviness)
        else:
            psf = PsfEstimate.from_width(psf_width / layout.mosaic_period)
        results = despike_frames(detector, normalized, noise_scale, psf)
        results = results if reader.is_on_device else to_numpy(results)
        raw = chunk.raw if origin is None else jnp.asarray(data)
        cleaned, is_outlier = _replace_outliers(
            raw, origin, *results, chunk.normalization, reader.noise_model, chunk.layout
        )
        dtype = raw.dtype if out is None else out.dtype  # with its byte order
        return inputs.cast_saturating(cleaned, dtype), is_outlier

    halo = [get_halo(detector, dimension)] * dimension
    cleaned, is_outlier = map_chunks(
        despike_chunk, reader, layout, halo, (out, outliers_out), progress
    )
    if returns_jax:
        return to_jax((cleaned, is_outlier))
    if out is None and np.ma.isMaskedArray(data):
        cleaned = np.ma.array(cleaned, mask=np.ma.getmaskarray(data).copy())
    return cleaned, is_outlier


def _has_wide_integers(data: jax.Array) -> bool:
    """Return whether `data` has integers that float32 may not represent exactly."""
    return data.dtype.kind in "iu" and data.dtype.itemsize > 2 and data.size > 0


@jitted
def _split_integer_origin(data: jax.Array) -> tuple[Array, Array]:
    """Return an integer and `data` less that, as floats. It is 0 unless they would lose digits."""
    median = jnp.sort(data.ravel()[pick_spread_indices(data.size)])[SAMPLE_SIZE // 2]
    origin = median - lax.rem(median, data.dtype.type(_MAX_EXACT_INTEGER // 2))
    return origin, inputs.subtract_integer(data, origin)


@jitted_unless_numpy
def _replace_outliers(
    raw: Array,
    origin: Array | None,
    is_outlier: Array,
    replacements: Array,
    normalization: AffineNormalization,
    noise_model: Poisson | None,
    layout: AxisLayout,
) -> tuple[Array, Array]:
    """Return `raw` with the normalized `replacements` at its outliers, and their flags."""
    where = get_array_namespace(raw, is_outlier).where
    replacements = normalization.denormalize(replacements)
    replacements = noise_model.counts(replacements) if noise_model else replacements
    is_outlier = layout.from_grid(is_outlier)
    replacements = layout.from_grid(replacements)
    replacements = where(is_outlier, replacements, 0)
    if raw.dtype.kind in "iu":
        # A mean of integers is often a half, which the error of float32 must not round either way.
        replacements = (replacements * _STEPS_PER_INTEGER).round() / _STEPS_PER_INTEGER
    if origin is None:
        return where(is_outlier, inputs.cast_saturating(replacements, raw.dtype), raw), is_outlier
    above, below = (
        inputs.cast_saturating((sign * replacements).clip(0), raw.dtype) for sign in (1, -1)
    )
    return where(is_outlier, origin + above - below, raw), is_outlier
