"""Reading TIFF files. A stack that requires no conversion stays on disk."""

import contextlib
import dataclasses
import decimal
import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from . import tiff_tags as tags
from .image_file import (
    ImageFile,
    Index,
    LazyArray,
    UnsupportedFileError,
    check_decoded_size,
    collapse_gray_channels,
    select_representable,
)
from .raw import RawArray
from .tiff_tags import Tag, TiffCodec, exclude_tags

_UNITS_PER_INCH = {tifffile.RESUNIT.INCH: 1, tifffile.RESUNIT.CENTIMETER: 2.54}
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_YCBCR_CODES = (529, 530, 531, 532)
_EXIF_CODES = (269, 270, 271, 272, 274, 285, 305, 306, 315, 316, 33432, 34665, 34853)
# These are not extra metadata: `ImageFile` has fields for them, or they do not justify a warning.
_UNREPORTED_CODES = (
    *(tags.NEW_SUBFILE_TYPE, tags.SUBFILE_TYPE, tags.PAGE_NUMBER, tags.EXTRA_SAMPLES),
    *(tags.X_RESOLUTION, tags.Y_RESOLUTION, tags.RESOLUTION_UNIT),
    *(tags.NODATA, tags.SOFTWARE, tags.ICC_PROFILE, tags.XMP),
)
_SHAPE_ONLY_DESCRIPTION = re.compile(rb'\{"shape": [^"]*$')
_SIDECAR_TEMPLATES = ("{stem}.tfw", "{stem}.wld", "{stem}.prj", "{name}.aux.xml", "{name}.msk")
_MIN_GRAY_RAMP_FRACTION = 0.5  # a palette with more entries than this on the gray ramp is grayscale


@dataclasses.dataclass(frozen=True)
class TiffMetadata:
    """The tags and the sample layout of a TIFF file."""

    codec: TiffCodec
    directories: dict[int, list[Tag]]
    """The tags of each page, keyed by its index in the image and listed in file order."""
    photometric: int
    dtype: np.dtype
    is_planar: bool = False
    packed_bits: int | None = None
    """The bits per sample, if that is not a multiple of 8."""
    is_imagej: bool = False
    ome_set_name: str | None = None
    """The file name by which the other files of a multi-file OME set refer to this one."""


class _RaisingLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError("the file is corrupt or truncated")


@contextlib.contextmanager
def _raise_on_logged_errors() -> Iterator[None]:
    """Raise ValueError when tifffile logs an error, after which it would return partial data."""
    logger = logging.getLogger("tifffile")
    handler = _RaisingLogHandler(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def read_tiff(path: Path, exit_stack: contextlib.ExitStack) -> ImageFile:
    """Read the full-resolution pages of a TIFF. The file stays open until `exit_stack` closes."""
    with _raise_on_logged_errors():
        file = exit_stack.enter_context(tifffile.TiffFile(path))
        is_in_ome_set = _is_in_ome_set(file)
        if is_in_ome_set:  # otherwise tifffile would gather the pages of every file of the set
            file = exit_stack.enter_context(tifffile.TiffFile(path, is_ome=False))
        image_series, mask_series, dropped_metadata = _classify_series(file)
        page = image_series[0].keyframe
        stack_shape, page_axes = _get_stack_layout(image_series)
        check_decoded_size(*page.shape)
        bits = page.bitspersample
        metadata = TiffMetadata(
            TiffCodec(file.byteorder, file.is_bigtiff),
            _read_directories(file, image_series, math.prod(stack_shape), dropped_metadata),
            int(page.photometric),
            image_series[0].dtype,
            is_planar="S" in page.axes[:-1],
            packed_bits=bits if isinstance(bits, int) and bits % 8 else None,
            is_imagej=file.is_imagej,
            ome_set_name=path.name if is_in_ome_set else None,
        )
        is_jpeg = page.compression in _JPEG_COMPRESSIONS
        if page.photometric == PHOTOMETRIC.YCBCR and is_jpeg and not metadata.is_planar:
            # The JPEG decoder converts to RGB.
            metadata = _replace_photometric(metadata, PHOTOMETRIC.RGB, _YCBCR_CODES)
        nodata_text = page.tags.valueof(tags.NODATA, "nan").replace(",", ".").strip() or "nan"
        nodata = select_representable(metadata.dtype, [decimal.Decimal(nodata_text)])

        image = _read_pixels(path, file, image_series, stack_shape, metadata)
        image = dataclasses.replace(image, page_axes=page_axes, nodata=nodata)
        if metadata.photometric == PHOTOMETRIC.PALETTE and not (file.is_imagej or page.is_ome):
            image, metadata = _apply_palette(image, metadata, np.asarray(page.colormap))
        if mask_series:
            shape = [image.shape[axis] for axis in image.non_channel_axes]
            mask = np.reshape([series.asarray() == 0 for series in mask_series], shape)
            image = dataclasses.replace(image, mask=mask)
        sidecars = (name.format(stem=path.stem, name=path.name) for name in _SIDECAR_TEMPLATES)
        dropped_metadata += [name for name in sidecars if path.with_name(name).exists()]
        return _attach_metadata(image, file, page, metadata, dropped_metadata)


def _is_in_ome_set(file: tifffile.TiffFile) -> bool:
    """Return whether the OME-XML of `file` refers to other files.

    Bio-Formats also refers to the file itself by UUID, so only a second UUID counts.
    """
    xml = file.ome_metadata or ""
    referenced_uuids = set(re.findall(r"<(?:\w+:)?UUID\b[^>]*>\s*([^<\s]+)", xml))
    file_uuids = set(re.findall(r"<(?:\w+:)?OME\b[^>]*\sUUID=[\"']([^\"']+)", xml))
    return len(referenced_uuids | file_uuids) > 1 or "BinaryOnly" in xml


def _classify_series(file: tifffile.TiffFile) -> tuple[list[Any], list[Any], list[str]]:
    """Return the full-resolution image series of `file`, its mask series, and what is dropped.

    A series of up to half the maximum size along both axes is treated as a thumbnail.
    """
    all_series = [level for series in file.series for level in series.levels]
    unreduced = [series for series in all_series if not series.keyframe.is_reduced]
    sizes = [(series.keyframe.imagelength, series.keyframe.imagewidth) for series in unreduced]
    half_size = (np.max(sizes, axis=0) + 1) // 2
    full_size = [
        series
        for series, size in zip(unreduced, sizes, strict=True)
        if (size > half_size).any() or size == max(sizes)
    ]
    image_series = [series for series in full_size if not series.keyframe.is_mask]
    mask_series = [series for series in full_size if series.keyframe.is_mask]
    if len({(series.shape, series.dtype) for series in image_series}) != 1:
        raise UnsupportedFileError("its pages differ in size or dtype; save them as separate files")
    dropped_metadata = ["overviews or thumbnails"] if len(full_size) < len(all_series) else []
    return image_series, mask_series, dropped_metadata


def _get_stack_layout(image_series: list[Any]) -> tuple[tuple[int, ...], str]:
    """Return the lengths and the letters of the page axes of `image_series`."""
    first_series = image_series[0]
    page = first_series.keyframe
    shape = first_series.shape
    stack_ndim = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) == page.size)
    shape = shape[:stack_ndim]
    axes = first_series.axes[:stack_ndim]
    if len(image_series) > 1:
        shape = (len(image_series), *shape)
        axes = "Q" + axes
    return ((*shape, page.imagedepth), axes + "Z") if page.imagedepth > 1 else (shape, axes)


def _read_directories(
    file: tifffile.TiffFile, image_series: list[Any], page_count: int, dropped_metadata: list[str]
) -> dict[int, list[Tag]]:
    """Return the tags of each of `page_count` pages, as in `TiffMetadata.directories`."""
    codec = TiffCodec(file.byteorder, file.is_bigtiff)
    pages = [page for series in image_series for page in series]
    if any(page is None for page in pages):
        raise ValueError("some pages are missing")
    directories = {}
    for index, page in sorted(enumerate(pages), key=lambda pair: pair[1].index):
        directories[index] = []
        if page.offset:
            directories[index] = codec.read_directory(
                file.filehandle, page.offset, dropped_metadata
            )
    # A long stack may have a directory for its first page only.
    return directories | {index: [] for index in range(len(pages), page_count)}


def _read_pixels(
    path: Path,
    file: tifffile.TiffFile,
    image_series: list[Any],
    stack_shape: tuple[int, ...],
    metadata: TiffMetadata,
) -> ImageFile:
    """Return the pixels and alpha of `image_series`, on disk if they require no conversion."""
    first_series = image_series[0]
    page = first_series.keyframe
    page_shape = page.shape[1:] if page.axes[0] == "Z" else page.shape
    shape = (*stack_shape, *page_shape)
    channel_axis = -1 if "S" in page.axes else None
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
    needs_conversion = has_alpha or metadata.is_planar or metadata.photometric == PHOTOMETRIC.CIELAB
    if stack_shape and not needs_conversion and page.imagedepth == 1 and first_series.dtype != bool:
        if len(image_series) == 1 and first_series.dataoffset is not None:
            dtype = first_series.dtype.newbyteorder(file.byteorder)
            raw_array = RawArray(path, first_series.dataoffset, shape, dtype)
            raw_array.check_file_size()
            return ImageFile(raw_array, channel_axis)
        pages = np.fromiter((page for series in image_series for page in series), object)
        pages = pages.reshape(stack_shape)
        lazy_array = LazyArray(shape, first_series.dtype, lambda index: _decode_pages(pages, index))
        return ImageFile(lazy_array, channel_axis)
    check_decoded_size(*shape)
    samples = np.reshape([series.asarray() for series in image_series], (-1, *page.shape))
    samples = np.moveaxis(samples, 1, -1) if metadata.is_planar else samples
    samples = samples.reshape(*stack_shape, page.imagelength, page.imagewidth, -1)
    return ImageFile.from_samples(toggle_lab_sign_bits(samples, metadata), has_alpha)


def _decode_pages(pages: np.ndarray, index: Index) -> np.ndarray:
    """Decode the region `index` of a stack, given as the object array `pages` of tifffile pages."""
    selected = pages[index[: pages.ndim]]
    try:
        with _raise_on_logged_errors():
            regions = [page.asarray()[index[pages.ndim :]] for page in selected.flat]
    except Exception as error:  # the decoders raise many types on a corrupt file
        raise ValueError(f"cannot decode a page ({error}); pass an intact file.") from error
    return np.reshape(regions, selected.shape + regions[0].shape)


def toggle_lab_sign_bits(samples: np.ndarray, metadata: TiffMetadata) -> np.ndarray:
    """Convert CIELab's a and b between two's complement and offset binary, modifying `samples`.

    The conversion is self-inverse. Other color spaces are returned unchanged.
    """
    if metadata.photometric == PHOTOMETRIC.CIELAB and samples.dtype.kind == "u":
        samples[..., 1:3] ^= 1 << (8 * samples.itemsize - 1)
    return samples


def _apply_palette(
    image: ImageFile, metadata: TiffMetadata, palette: Any
) -> tuple[ImageFile, TiffMetadata]:
    """Expand the indices in `image` to the colors of `palette`, of shape (3, entry_count).

    Pixels wider than 8 bits, and those under a gray ramp, are measurements and are not expanded.
    """
    shift = 8 if palette.max() > 255 else 0  # some files store only 8 bits per entry
    colors = (palette.T >> shift).astype(np.uint8)
    is_on_ramp = (colors == np.arange(len(colors))[:, None]).all(axis=1)
    if image.dtype.itemsize > 1 or image.channel_count > 1:
        return image, metadata
    if is_on_ramp.mean() > _MIN_GRAY_RAMP_FRACTION:
        # Colors at the two ends of the ramp only indicate saturation.
        reserved_levels = 1 + np.flatnonzero(~is_on_ramp[1:-1])
        return dataclasses.replace(image, reserved_levels=tuple(reserved_levels.tolist())), metadata
    check_decoded_size(*image.shape, 3)
    indices = image.pixels[()].astype(np.uint8)
    samples = collapse_gray_channels(colors[indices])
    photometric = PHOTOMETRIC.MINISBLACK if samples.shape[-1] == 1 else PHOTOMETRIC.RGB
    alpha = image.alpha
    alpha_tags = []
    if alpha is None and image.nodata:
        alpha = 255 * (indices != image.nodata[0]).astype(np.uint8)[..., None]
        alpha_tags = [
            metadata.codec.make_tag(tags.EXTRA_SAMPLES, tags.SHORT, EXTRASAMPLE.UNASSALPHA)
        ]
    samples = samples if alpha is None else np.concatenate([samples, alpha], axis=-1)
    metadata = _replace_photometric(metadata, photometric, (tags.COLOR_MAP, tags.NODATA))
    directories = {
        index: [_add_channels_to_shape(tag, samples.shape[-1]) for tag in directory] + alpha_tags
        for index, directory in metadata.directories.items()
    }
    metadata = dataclasses.replace(
        metadata, directories=directories, dtype=samples.dtype, packed_bits=None
    )
    return ImageFile.from_samples(samples, alpha is not None, page_axes=image.page_axes), metadata


def _replace_photometric(
    metadata: TiffMetadata, photometric: int, stale_codes: tuple[int, ...]
) -> TiffMetadata:
    """Return `metadata` with a new `photometric` interpretation and without `stale_codes`."""
    directories = {
        index: exclude_tags(directory, stale_codes)
        for index, directory in metadata.directories.items()
    }
    return dataclasses.replace(metadata, photometric=photometric, directories=directories)


def _add_channels_to_shape(tag: Tag, channel_count: int) -> Tag:
    """Append a channel axis to the shape in `tag`, if it is tifffile's JSON description."""
    if channel_count == 1 or tag.code != tags.DESCRIPTION or not tag.value.startswith(b'{"shape"'):
        return tag
    description = json.loads(tag.value.rstrip(b"\0"))
    description["shape"] += [channel_count]
    if "axes" in description:
        description["axes"] += "S"
    return tag._replace(value=json.dumps(description).encode() + b"\0")


def _attach_metadata(
    image: ImageFile,
    file: tifffile.TiffFile,
    page: Any,
    metadata: TiffMetadata,
    dropped_metadata: list[str],
) -> ImageFile:
    """Return `image` with its metadata fields filled from `metadata` and the key frame `page`."""
    first_tags, *other_directories = metadata.directories.values()
    has_structured_description = file.is_imagej or page.is_ome or file.is_shaped
    exif_codes = set(_EXIF_CODES) - ({tags.DESCRIPTION} if has_structured_description else set())
    exif_tags = [tag for tag in first_tags if tag.code in exif_codes]
    has_exif = bool(exclude_tags(exif_tags, [tags.SOFTWARE]))
    other_tags = [tag for tag in first_tags if tag not in exif_tags]
    for directory in other_directories:
        other_tags += [tag for tag in directory if tag not in first_tags]
    extra_metadata = {
        tag.name: ("TIFF",)
        for tag in exclude_tags(other_tags, _UNREPORTED_CODES)
        if tag.code != tags.DESCRIPTION or not _SHAPE_ONLY_DESCRIPTION.match(tag.value)
    }
    factor = _UNITS_PER_INCH.get(page.resolutionunit) if tags.X_RESOLUTION in page.tags else None
    return dataclasses.replace(
        image,
        dpi=factor and tuple(factor * resolution for resolution in page.resolution),
        depth_spacing=_read_depth_spacing(file, page),
        icc_profile=page.iccprofile,
        exif=TiffCodec(file.byteorder).encode_directories([exif_tags]) if has_exif else None,
        xmp=next((tag.value for tag in first_tags if tag.code == tags.XMP), None),
        extra_metadata=extra_metadata | dict.fromkeys(dropped_metadata, ()),
        photometric_note=_describe_photometric(metadata, page),
        format_metadata={"TIFF": metadata},
    )


def _describe_photometric(metadata: TiffMetadata, page: Any) -> str | None:
    """Describe a color space or bit depth that only TIFF supports, or return None."""
    if metadata.photometric == PHOTOMETRIC.MINISWHITE:
        return "gray levels in which zero is white"
    if metadata.photometric > PHOTOMETRIC.PALETTE:
        return f"pixels in {getattr(page.photometric, 'name', 'a private color space')}"
    return f"pixels of {metadata.packed_bits} bits" if metadata.packed_bits else None


def _read_depth_spacing(file: tifffile.TiffFile, page: Any) -> float | None:
    """Return the Z spacing in pixels from OME or ImageJ metadata; None if absent or invalid."""
    sizes = dict(re.findall(r"PhysicalSize([XZ])=[\"']([^\"']+)", file.ome_metadata or ""))
    with contextlib.suppress(KeyError, ValueError, ZeroDivisionError):
        if sizes:
            spacing = float(sizes["Z"]) / float(sizes["X"])
        else:
            spacing = float((file.imagej_metadata or {})["spacing"]) * page.resolution[0]
        return abs(spacing) if 0 < abs(spacing) < math.inf else None
    return None
