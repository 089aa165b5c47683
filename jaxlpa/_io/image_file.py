"""The pixels and metadata of an image file, independent of its format."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

MAX_DECODED_VALUES = 2**30
"""The size limit for data decoded in one call: a PNG, a JPEG, a FITS extension or a TIFF page."""
PHOTO_FORMATS = ("PNG", "JPEG", "TIFF")

Index = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """A read-only array that is computed on demand: `read_region` takes one slice per axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_region: Callable[[Index], np.ndarray]

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.read_region(index + (slice(None),) * (len(self.shape) - len(index)))


@dataclasses.dataclass(frozen=True)
class ImageFile:
    """The contents of an image file.

    Attributes
    ----------
    pixels : (*pages, rows, columns), plus a channel axis if there are several channels
        In the file's dtype. A stack may still be on disk, and is read by slicing.
    channel_axis
    alpha : (*pages, rows, columns, 1) or None
    mask : (*pages, rows, columns) or None
        The file's internal mask: True at missing pixels.
    nodata, valid_range
        The values that mark missing pixels, and the range outside which every value does.
    reserved_levels
        Gray levels that the palette maps to other colors, for annotations. They are preserved.
    quantization_step
        The spacing of representable values, if the file stores floats as scaled integers.
    page_axes
        One letter per page axis, if the file names them: Z is depth, T time and C channel.
    depth_spacing
        The distance between pages along Z, in pixels, if the file specifies it.
    mosaic
        True if the file declares a color filter array.
    label
        The name of this image within the file.
    dpi, icc_profile, exif, xmp
        The metadata that PNG, JPEG and TIFF all support.
    extra_metadata
        Maps the name of each other metadata item to the output formats that preserve it.
    photometric_note
        A description of the photometric interpretation or bit depth, if only TIFF supports it.
    source_files
        Additional files that the pixels are read from.
    format_metadata
        Maps a format name to the state that its writer requires to preserve the metadata.
    history
        The processing steps applied to the pixels. Entries may be appended during writing.
    """

    pixels: Any
    channel_axis: int | None = None
    alpha: np.ndarray | None = None
    mask: np.ndarray | None = None
    nodata: tuple[float, ...] = ()
    valid_range: tuple[float, float] | None = None
    reserved_levels: tuple[int, ...] = ()
    quantization_step: float | None = None
    page_axes: str = ""
    depth_spacing: float | None = None
    mosaic: bool | None = None
    label: str = ""
    dpi: tuple[float, float] | None = None
    icc_profile: bytes | None = None
    exif: bytes | None = None
    xmp: bytes | None = None
    extra_metadata: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    photometric_note: str | None = None
    source_files: tuple[Path, ...] = ()
    format_metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: list[str] = dataclasses.field(default_factory=list)

    @staticmethod
    def from_samples(samples: np.ndarray, has_alpha: bool, **metadata: Any) -> ImageFile:
        """Build an image from `samples`, whose last axis holds the channels and then any alpha."""
        colors = samples[..., :-1] if has_alpha else samples
        alpha = samples[..., -1:] if has_alpha else None
        if colors.shape[-1] == 1:
            return ImageFile(colors[..., 0], None, alpha, **metadata)
        return ImageFile(colors, -1, alpha, **metadata)

    def to_samples(self) -> np.ndarray:
        """Invert `from_samples`. The last axis is dropped if its length is 1."""
        if self.channel_axis is None:
            samples = self.pixels[..., None]
        else:
            samples = np.moveaxis(self.pixels, self.channel_axis, -1)
        if self.alpha is not None:
            samples = np.concatenate([samples, self.alpha], axis=-1)
        if samples.shape[-1] == 1:
            samples = samples[..., 0]
        return np.ascontiguousarray(samples, self.dtype)

    def make_blank(self, dtype: Any) -> ImageFile:
        """Return read-only zeros of `dtype` with this shape and channel axis, and no metadata."""
        return ImageFile(np.broadcast_to(np.zeros((), dtype), self.shape), self.channel_axis)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the pixels, in native byte order."""
        return self.pixels.dtype.newbyteorder("=")

    @property
    def channel_count(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    @property
    def non_channel_axes(self) -> list[int]:
        """The page axes, then the row axis and the column axis."""
        axes = list(range(len(self.shape)))
        if self.channel_axis is not None:
            del axes[self.channel_axis]
        return axes

    @property
    def page_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.non_channel_axes[:-2])

    @property
    def declares_missing(self) -> bool:
        """Whether the file has any metadata that `find_missing` uses."""
        has_mask = self.alpha is not None or self.mask is not None
        return bool(has_mask or self.nodata or self.valid_range)

    def find_missing(self, index: Index, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` (the pixels at `index`) that the file declares missing."""
        is_nodata = np.isin(values, np.array(self.nodata, self.dtype))
        is_missing = is_nodata | self.find_transparent(index)
        if self.valid_range:
            low, high = self.valid_range
            is_missing |= (values < low) | (values > high)
        if self.mask is not None:
            is_missing |= self._slice_for_channels(self.mask, index)
        return is_missing

    def find_transparent(self, index: Index) -> Any:
        """Return a mask of the pixels at `index` whose alpha is 0, or False without alpha."""
        return self.alpha is not None and self._slice_for_channels(self.alpha[..., 0], index) == 0

    def _slice_for_channels(self, array: np.ndarray, index: Index) -> np.ndarray:
        """Slice `array`, which has no channel axis, so that it broadcasts with `pixels[index]`."""
        region = array[index[: array.ndim]]
        return region if self.channel_axis is None else region[..., None]

    def find_unsupported_layout(
        self, *dtypes: Any, supports_stacks: bool, supports_color: bool, supports_alpha: bool
    ) -> str | None:
        """Describe the first property of this image that exceeds a format's capabilities, if any.

        `dtypes` are the pixel types that the format supports; none means all.
        """
        if dtypes and self.dtype not in dtypes:
            return f"{self.dtype} pixels"
        if len(self.non_channel_axes) < 2:
            return "a one-dimensional array"
        if not supports_stacks and self.page_count > 1:
            return "a stack of pages"
        if self.channel_count not in ((1, 3) if supports_color else (1,)):
            return f"{self.channel_count} channels"
        if not supports_alpha and self.alpha is not None:
            return "transparency"
        return self.photometric_note


def select_representable(dtype: np.dtype, numbers: Iterable[Any]) -> tuple[float, ...]:
    """Return the `numbers` that `dtype` can represent, without NaN.

    A floating-point `dtype` rounds them, and excludes only those that overflow.
    """
    numbers = [number for number in numbers if not math.isnan(number)]
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            pairs = [(number, float(dtype.type(float(number)))) for number in numbers]
        return tuple(cast for number, cast in pairs if math.isinf(cast) == math.isinf(number))
    limits = np.iinfo(dtype if dtype.kind in "iu" else np.uint8)
    in_range = (number for number in numbers if limits.min <= number <= limits.max)
    return tuple(int(number) for number in in_range if number == int(number))


def collapse_gray_channels(samples: np.ndarray) -> np.ndarray:
    """Reduce RGB or RGBA `samples` (channels last) to gray, with any alpha, if R = G = B."""
    is_gray = (samples[..., :3] == samples[..., :1]).all()
    return samples[..., 2:] if is_gray else samples


class UnsupportedFileError(ValueError):
    """The file may be valid, but is not supported. The message gives the reason and a remedy."""


def check_decoded_size(*shape: int) -> None:
    """Raise UnsupportedFileError if `shape`, from a file header, exceeds `MAX_DECODED_VALUES`."""
    if math.prod(shape) > MAX_DECODED_VALUES:
        raise UnsupportedFileError(
            f"its shape {' x '.join(map(str, shape))} exceeds the limit of "
            f"{MAX_DECODED_VALUES:,} values; save it as .npy or HDF5, which are read in chunks"
        )
