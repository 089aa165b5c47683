"""Reads one chunk of an array, which may be on a disk, and prepares it for an estimator."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._data import inputs
from ..._data.axes import AxisLayout
from ..._data.fill_values import mask_fill_values, replace_fill_value
from ..._data.inputs import Observations
from ..._data.mosaics import is_mosaic
from ..._data.normalization import AffineNormalization, normalize
from ..._data.poisson import Poisson, split_scale
from ..._execution import devices
from ..._execution.arrays import Array, ceil_div, get_working_dtype, to_numpy
from ..._noise.block_scale import BlockNoise, compute_block_statistics, pool_block_scales

Index = tuple[slice, ...]

_CENTER_SAMPLES = 2**18  # in the central crop from which `despike` estimates the PSF
_MOSAIC_TEST_SAMPLES = 2**14  # in the central crop that is tested for a color mosaic


class Chunk(NamedTuple):
    """Part of the data. The fields from `normalized` on are in the grid layout of `to_grid`."""

    raw: Array
    """As it was read."""
    data: Observations
    layout: AxisLayout
    normalized: Array
    normalization: AffineNormalization
    noise: BlockNoise | None
    """Estimated from the data, even if a scale was given. None after Anscombe's transform."""
    given_scale: Array | None
    patches: Array | None
    """From `extract_patches` on the whole of each frame; None if the chunk holds whole frames."""
    center: Array
    """A central crop of each whole frame, in any units."""


class FrameSummary(NamedTuple):
    """What a chunk needs from the whole of a larger frame. The shared fields are as in `Chunk`."""

    fill_value: Array
    """NaN if there is none."""
    normalization: AffineNormalization
    noise: BlockNoise | None
    patches: Array | None
    center: Array


class ChunkReader:
    """Reads the data with their mask and their given scale, each of which may stay on a disk."""

    def __init__(self, name: str, data: Any, mask: Any, scale: Any, *options: object) -> None:
        """Check the arguments. `name` is that of `data` in error messages.

        The call's other `options` only count toward `is_traced`.
        """
        self.name = name
        self.is_traced = devices.is_tracing(data, mask, scale, options)
        self.data = inputs.as_sliceable(name, data)
        self.is_on_device = self.is_traced or isinstance(self.data, jax.Array)
        self.shape: tuple[int, ...] = tuple(self.data.shape)
        self.noise_model, given_scale = split_scale(scale)
        self._mask = self._check_broadcastable("mask", mask)
        self._scale = self._check_broadcastable("scale", given_scale)

    def _check_broadcastable(self, name: str, value: Any) -> Any:
        """Return the argument `value` as a sliceable array that broadcasts to the data, or None."""
        if value is None:
            return None
        array = inputs.as_sliceable(name, value)
        inputs.broadcast_argument(name, np.broadcast_to(False, array.shape), self.shape)
        return array if self.is_on_device else to_numpy(array)

    def _read_region(self, array: Any, index: Index | None) -> Any:
        """Return the part of `array` that broadcasts to the data at `index`, or None for None."""
        if array is None or (index is None and isinstance(array, Array)):
            return array
        index = index or (slice(None),) * len(self.shape)
        axes = zip(index[len(self.shape) - len(array.shape) :], array.shape, strict=True)
        key = tuple(span if length > 1 else slice(None) for span, length in axes)
        return array[key] if isinstance(array, jax.Array) else inputs.read_array(array[key])

    def read(self, index: Index | None) -> tuple[Array, Observations]:
        """Return the data at `index`, or all for None: as stored, and as floats with NaN masks."""
        raw = self._read_region(self.data, index)
        mask = self._read_region(self._mask, index)
        scale = self._read_region(self._scale, index)
        return raw, inputs.merge_missing(inputs.as_floats(self.name, raw), mask=mask, scale=scale)

    def read_grid(self, index: Index, layout: AxisLayout) -> Array:
        """Return the floats at `index` as (frames, channels, *space), with the axes of `layout`."""
        _, data = self.read(index)
        return dataclasses.replace(layout, shape=data.values.shape).to_grid(data.values)

    def read_center(self, index: Index, layout: AxisLayout, sample_count: int | None) -> Array:
        """Return `read_grid` of a central crop of the frames at `index`.

        Each plane of the crop has up to about `sample_count` samples; for None, as `Chunk.center`.
        """
        space_axes = list_space_axes(layout)
        spans = list(index)
        for axis in space_axes:
            length = layout.shape[axis]
            span = _get_central_slice(
                ceil_div(length, layout.mosaic_period),
                len(space_axes),
                sample_count or _CENTER_SAMPLES,
            )
            spans[axis] = slice(
                layout.mosaic_period * span.start, min(layout.mosaic_period * span.stop, length)
            )
        return self.read_grid(tuple(spans), layout)


def list_space_axes(layout: AxisLayout) -> list[int]:
    """Return the axes of the user's array that become the space of the grid layout, in order."""
    return [layout.axes[position] for position in layout.space_indices]


def _get_central_slice(length: int, dimension: int, sample_count: int) -> slice:
    """Return one side of a central cube of `sample_count` samples, along an axis of `length`."""
    side = round(sample_count ** (1 / dimension))
    start = max(length - side, 0) // 2
    return slice(start, min(start + side, length))


def resolve_mosaic(reader: ChunkReader, layout: AxisLayout, mosaic: bool | None) -> AxisLayout:
    """Return `layout`, with a mosaic_period of 2 if the data are a color mosaic.

    If `mosaic` is None, the first frame decides, unless the data are traced.
    """
    dimension = len(layout.space_indices)
    if not isinstance(mosaic, bool | np.bool_ | None):
        raise ValueError(f"mosaic is {mosaic!r}; pass True, False or None.")
    if mosaic and dimension != 2:
        raise ValueError(
            f"mosaic is {mosaic!r}, but the frames are {dimension}-dimensional; "
            "select two axes with axes=, or omit mosaic."
        )
    if mosaic is None and dimension == 2 and layout.channel_axis is None and not reader.is_traced:
        first_frame = (slice(1),) * len(layout.shape)
        mosaic = is_mosaic(reader.read_center(first_frame, layout, _MOSAIC_TEST_SAMPLES))
    return dataclasses.replace(layout, mosaic_period=2) if mosaic else layout


def prepare_chunk(
    raw: Array,
    data: Observations,
    layout: AxisLayout,
    noise_model: Poisson | None,
    frame: FrameSummary | None,
) -> Chunk:
    """Mask the fill values of `raw` and `data` from `ChunkReader.read`, and normalize them.

    `frame` describes the larger frame that they are part of. If it is None they hold whole frames,
    whose noise is measured here. Under a `noise_model`, Anscombe's transform normalizes them.
    """
    layout = dataclasses.replace(layout, shape=data.values.shape)
    values = layout.to_grid(data.values)
    space = values.shape[2:]
    if frame is None:
        values = mask_fill_values(values, 2, True)
        spans = (_get_central_slice(length, len(space), _CENTER_SAMPLES) for length in space)
        center = values[..., *spans]
    else:
        values = replace_known_fill_value(values, frame.fill_value)
        center = frame.center
    data = data._replace(values=layout.from_grid(values))

    if noise_model is not None:  # after Anscombe's transform the noise is known
        stabilized = noise_model.stabilized(values).astype(get_working_dtype())
        normalized = devices.put_on_device(stabilized)
        zeros = np.zeros((*values.shape[:2], *[1] * len(space)), normalized.dtype)
        identity = AffineNormalization(zeros, zeros + 1)
        return Chunk(raw, data, layout, normalized, identity, None, None, None, center)

    if frame is None:
        normalized, normalization = normalize(values, 2)
    else:
        normalization = frame.normalization
        normalized = normalization.normalize(values)
    given_scale = None
    if data.scale is not None:
        given_scale = normalization.normalize_scale(layout.to_grid(data.scale))
    normalized, given_scale = devices.put_on_device((normalized, given_scale))
    if frame is None:
        noise = pool_block_scales(compute_block_statistics(normalized))
        patches = None
    else:
        noise = frame.noise
        patches = frame.patches
    return Chunk(raw, data, layout, normalized, normalization, noise, given_scale, patches, center)


def replace_known_fill_value(values: Array, fill_value: Array) -> Array:
    """Replace `fill_value` in `values` by NaN, with no pass over `values` if there is none."""
    if np.isnan(np.asarray(fill_value)).all():
        return values
    return replace_fill_value(values, fill_value)
