"""Writing uncompressed TIFF files, with every source tag that is still valid."""

import contextlib
import dataclasses
import fractions
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, FILETYPE, PHOTOMETRIC, PLANARCONFIG, RESUNIT

from . import tiff_tags as tags
from .image_file import ImageFile
from .raw import RawArray
from .tiff import TiffMetadata, toggle_lab_sign_bits
from .tiff_tags import ASCII, BYTE, LONG, RATIONAL, SHORT, UNDEFINED, Tag, TiffCodec, exclude_tags

_SAMPLE_RANGE_CODES = (280, 281, 340, 341)
_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3}  # by `dtype.kind`
_OME_TYPES = {"float32": "float", "float64": "double"}
_MAX_CLASSIC_BYTES = 2**32 - 2**26  # the range of 32-bit offsets, minus a margin for the tags
_DATA_ALIGNMENT = 16  # in bytes


def find_unsupported_tiff_feature(image: ImageFile) -> str | None:
    """Describe a feature of `image` that TIFF cannot store, or return None."""
    metadata = image.format_metadata.get("TIFF")
    if metadata and metadata.dtype != image.dtype and metadata.photometric > PHOTOMETRIC.PALETTE:
        return f"{image.dtype} {image.photometric_note}"
    return "a one-dimensional array" if len(image.non_channel_axes) < 2 else None


def can_promote_to_float(image: ImageFile) -> bool:
    """Return whether `image` may be written as a floating-point TIFF by default.

    Viewers infer the range of color values from the dtype, and an OME set has a single dtype.
    """
    metadata = _get_tiff_metadata(image, [])
    is_gray = metadata.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE)
    return is_gray and metadata.ome_set_name is None


@contextlib.contextmanager
def create_tiff(
    temporary_path: Path, file_name: str, image: ImageFile, dropped_metadata: list[str]
) -> Iterator[Any]:
    """Yield a writable array with the shape and dtype of `image`, stored at `temporary_path`.

    `file_name` is the final name of the file. Omitted metadata is appended to `dropped_metadata`.
    """
    metadata = _get_tiff_metadata(image, dropped_metadata)
    metadata = _update_for_dtype(metadata, image, dropped_metadata)
    metadata = _update_for_file_name(metadata, file_name, dropped_metadata)
    # tifffile sets this flag for a stack with a single directory.
    metadata = _substitute_in_tag(metadata, tags.DESCRIPTION, rb', "truncated": true', b"")
    layout = _TiffLayout(image, metadata)
    data_offset = (len(layout.encode_header(0)) // _DATA_ALIGNMENT + 1) * _DATA_ALIGNMENT
    dtype = image.dtype.newbyteorder(metadata.codec.byte_order)
    temporary_path.write_bytes(bytes(data_offset))
    needs_conversion = (
        image.alpha is not None
        or image.channel_axis not in (None, -1)
        or metadata.is_planar
        or metadata.packed_bits
        or metadata.photometric == PHOTOMETRIC.CIELAB
    )
    if not needs_conversion:
        yield RawArray(temporary_path, data_offset, image.shape, dtype)
    else:
        pixels = np.empty(image.shape, image.dtype)
        yield pixels
        samples = dataclasses.replace(image, pixels=pixels).to_samples()
        samples = toggle_lab_sign_bits(samples, metadata)
        samples = samples.reshape(
            image.page_count, layout.row_count, layout.column_count, layout.samples_per_pixel
        )
        samples = np.moveaxis(samples, -1, 1)[..., None] if metadata.is_planar else samples
        with temporary_path.open("ab") as file:
            if metadata.packed_bits:
                file.write(_pack_bits(samples, metadata.packed_bits))
            else:
                file.write(samples.astype(dtype, "C").data)
    with temporary_path.open("r+b") as file:
        file.write(layout.encode_header(data_offset))
        if image.mask is not None:
            file.seek(data_offset + image.page_count * layout.page_bytes)
            file.write(np.packbits(~image.mask, axis=-1).tobytes())


def _pack_bits(samples: np.ndarray, bit_count: int) -> bytes:
    """Pack `samples` with `bit_count` bits each. Each row (the last two axes) is byte-aligned."""
    samples = np.minimum(samples, 2**bit_count - 1)[..., None]
    bits = (samples >> np.arange(bit_count, dtype=samples.dtype)[::-1]) & 1
    return np.packbits(bits.reshape(*samples.shape[:-3], -1), axis=-1).tobytes()


def _get_tiff_metadata(image: ImageFile, dropped_metadata: list[str]) -> TiffMetadata:
    """Return the metadata of the source TIFF of `image`, or else build it from the fields."""
    if "TIFF" in image.format_metadata:
        return image.format_metadata["TIFF"]
    codec = TiffCodec()
    exif_tags = []
    if image.exif:
        codec, exif_tags = tags.read_exif(image.exif, dropped_metadata)
    new_tags = _build_tags(image, codec)
    stale_codes = {tag.code for tag in new_tags} | {tags.NEW_SUBFILE_TYPE, tags.SUBFILE_TYPE}
    directories = dict.fromkeys(range(image.page_count), exclude_tags(new_tags, [tags.DESCRIPTION]))
    directories[0] = exclude_tags(exif_tags, stale_codes) + new_tags
    photometric = PHOTOMETRIC.RGB if image.channel_count == 3 else PHOTOMETRIC.MINISBLACK
    return TiffMetadata(codec, directories, photometric, image.dtype)


def _build_tags(image: ImageFile, codec: TiffCodec) -> list[Tag]:
    """Encode the nodata value, extra samples, resolution, profile, XMP and shape of `image`."""
    new_tags = _build_nodata_tags(image)
    color_count = 3 if image.channel_count == 3 else 1
    extra_samples = [EXTRASAMPLE.UNSPECIFIED] * (image.channel_count - color_count)
    if image.alpha is not None:
        extra_samples.append(EXTRASAMPLE.UNASSALPHA)
    if extra_samples:
        new_tags.append(codec.make_tag(tags.EXTRA_SAMPLES, SHORT, *extra_samples))
    if image.dpi:
        for code, dpi in zip((tags.X_RESOLUTION, tags.Y_RESOLUTION), image.dpi, strict=False):
            max_denominator = int(2**31 / (dpi + 1)) + 1  # the numerator must fit in 32 bits
            ratio = fractions.Fraction(float(dpi)).limit_denominator(max_denominator)
            new_tags.append(codec.make_tag(code, RATIONAL, *ratio.as_integer_ratio()))
        new_tags.append(codec.make_tag(tags.RESOLUTION_UNIT, SHORT, RESUNIT.INCH))
    if image.icc_profile:
        new_tags.append(Tag(tags.ICC_PROFILE, UNDEFINED, image.icc_profile))
    if image.xmp:
        new_tags.append(Tag(tags.XMP, BYTE, image.xmp))
    if len(image.non_channel_axes) > 2:  # describe a stack as tifffile does
        shape = [image.shape[axis] for axis in image.non_channel_axes]
        if image.channel_count > 1:
            shape.append(image.channel_count)
        new_tags.append(Tag(tags.DESCRIPTION, ASCII, json.dumps({"shape": shape}).encode() + b"\0"))
    return new_tags


def _build_nodata_tags(image: ImageFile) -> list[Tag]:
    """Return GDAL's nodata tag for the first nodata value of `image`, or an empty list."""
    return [Tag(tags.NODATA, ASCII, f"{value}\0".encode()) for value in image.nodata[:1]]


def _update_for_dtype(
    metadata: TiffMetadata, image: ImageFile, dropped_metadata: list[str]
) -> TiffMetadata:
    """Return `metadata` with its dtype-dependent tags updated for the dtype of `image`."""
    if metadata.dtype == image.dtype:
        return metadata
    stale_codes: list[int] = [*_SAMPLE_RANGE_CODES]
    if image.nodata or image.dtype.kind != "f":
        stale_codes.append(tags.NODATA)
    photometric = metadata.photometric
    if photometric == PHOTOMETRIC.PALETTE:
        photometric = PHOTOMETRIC.MINISBLACK
        if not metadata.is_imagej:  # ImageJ applies its 256-color lookup table to any dtype
            stale_codes.append(tags.COLOR_MAP)
            dropped_metadata.append("ColorMap")
    directories = {
        index: exclude_tags(directory, stale_codes) + _build_nodata_tags(image)
        for index, directory in metadata.directories.items()
    }
    metadata = dataclasses.replace(
        metadata, directories=directories, photometric=photometric, packed_bits=None
    )
    bits_pattern = rb"""\sSignificantBits=["']\d+["']"""
    metadata = _substitute_in_tag(metadata, tags.DESCRIPTION, bits_pattern, b"")
    ome_type = _OME_TYPES.get(image.dtype.name, image.dtype.name).encode()
    type_pattern = rb"""(<(?:\w+:)?Pixels\b[^>]*\s(?:Pixel)?Type=["'])\w+"""
    return _substitute_in_tag(metadata, tags.DESCRIPTION, type_pattern, rb"\g<1>" + ome_type)


def _update_for_file_name(
    metadata: TiffMetadata, file_name: str, dropped_metadata: list[str]
) -> TiffMetadata:
    """Remove the OME-XML that would direct a reader of `file_name` to the input files."""
    if metadata.ome_set_name is None:
        uuid_pattern = rb"<(\w+:|)UUID\s+FileName[^<]*</\1UUID>"
        return _substitute_in_tag(metadata, tags.DESCRIPTION, uuid_pattern, b"")
    if metadata.ome_set_name == file_name:
        return metadata
    dropped_metadata.append("the OME-XML of the multi-file set, which requires the original names")
    return _substitute_in_tag(metadata, tags.DESCRIPTION, rb"(?s)\A.*OME>[^\0]*", b"")


def _substitute_in_tag(
    metadata: TiffMetadata, code: int, pattern: bytes, replacement: bytes
) -> TiffMetadata:
    """Return `metadata` with `re.sub` applied to the value of tag `code` on every page."""

    def substitute(tag: Tag) -> Tag:
        if tag.code != code:
            return tag
        return tag._replace(value=re.sub(pattern, replacement, tag.value))

    directories = {
        index: [substitute(tag) for tag in directory]
        for index, directory in metadata.directories.items()
    }
    return dataclasses.replace(metadata, directories=directories)


class _TiffLayout:
    """The file layout: directories, then the pages (contiguous, as ImageJ requires), then masks."""

    def __init__(self, image: ImageFile, metadata: TiffMetadata) -> None:
        self._image = image
        self._metadata = metadata
        row_axis, column_axis = image.non_channel_axes[-2:]
        self.row_count = image.shape[row_axis]
        self.column_count = image.shape[column_axis]
        self.samples_per_pixel = image.channel_count + (image.alpha is not None)
        self._bits_per_sample = metadata.packed_bits or 8 * image.dtype.itemsize
        self._strip_count = self.samples_per_pixel if metadata.is_planar else 1
        samples_per_row = self.column_count * self.samples_per_pixel // self._strip_count
        row_bytes = math.ceil(samples_per_row * self._bits_per_sample / 8)
        self.page_bytes = self._strip_count * self.row_count * row_bytes
        self._mask_bytes = 0
        if image.mask is not None:
            self._mask_bytes = self.row_count * math.ceil(self.column_count / 8)
        is_large = image.page_count * (self.page_bytes + self._mask_bytes) > _MAX_CLASSIC_BYTES
        # ImageJ stores a large stack as classic TIFF with a single directory.
        self._single_directory = is_large and metadata.is_imagej and not metadata.codec.is_bigtiff
        is_bigtiff = metadata.codec.is_bigtiff or (is_large and not metadata.is_imagej)
        self._codec = TiffCodec(metadata.codec.byte_order, is_bigtiff)

    def encode_header(self, data_offset: int) -> bytes:
        """Return the file header and all directories, for pixels that start at `data_offset`."""
        metadata = self._metadata
        if self._image.history:
            statistics_pattern = rb'[ ]*<Item name="STATISTICS_[^<]*</Item>\n?'
            metadata = _substitute_in_tag(metadata, tags.GDAL_METADATA, statistics_pattern, b"")
        make_tag = self._codec.make_tag
        sample_count = self.samples_per_pixel
        sample_format = _SAMPLE_FORMATS[self._image.dtype.kind]
        planar_configuration = PLANARCONFIG.SEPARATE if metadata.is_planar else PLANARCONFIG.CONTIG
        pixel_tags = [
            make_tag(tags.BITS_PER_SAMPLE, SHORT, *[self._bits_per_sample] * sample_count),
            make_tag(tags.PHOTOMETRIC_INTERPRETATION, SHORT, metadata.photometric),
            make_tag(tags.SAMPLES_PER_PIXEL, SHORT, sample_count),
            make_tag(tags.PLANAR_CONFIGURATION, SHORT, planar_configuration),
            make_tag(tags.SAMPLE_FORMAT, SHORT, *[sample_format] * sample_count),
        ]
        mask_tags = [
            make_tag(tags.NEW_SUBFILE_TYPE, LONG, FILETYPE.MASK),
            make_tag(tags.BITS_PER_SAMPLE, SHORT, 1),
            make_tag(tags.PHOTOMETRIC_INTERPRETATION, SHORT, PHOTOMETRIC.MASK),
            make_tag(tags.SAMPLES_PER_PIXEL, SHORT, 1),
        ]
        first_mask_offset = data_offset + self._image.page_count * self.page_bytes
        directories = []
        for index, source_tags in metadata.directories.items():
            offset = data_offset + index * self.page_bytes
            strip_tags = self._build_strip_tags(offset, self.page_bytes, self._strip_count)
            directories.append(source_tags + pixel_tags + strip_tags)
            if self._mask_bytes:
                offset = first_mask_offset + index * self._mask_bytes
                directories.append(mask_tags + self._build_strip_tags(offset, self._mask_bytes, 1))
            if self._single_directory:
                break
        return self._codec.encode_directories(directories)

    def _build_strip_tags(self, offset: int, byte_count: int, strip_count: int) -> list[Tag]:
        """Return the tags of a page of `byte_count` bytes at `offset`, in `strip_count` strips."""
        make_tag = self._codec.make_tag
        offset_type = tags.LONG8 if self._codec.is_bigtiff else LONG
        strip_bytes = byte_count // strip_count
        strip_offsets = range(offset, offset + byte_count, strip_bytes)
        return [
            make_tag(tags.IMAGE_WIDTH, LONG, self.column_count),
            make_tag(tags.IMAGE_LENGTH, LONG, self.row_count),
            make_tag(tags.COMPRESSION, SHORT, COMPRESSION.NONE),
            make_tag(tags.STRIP_OFFSETS, offset_type, *strip_offsets),
            make_tag(tags.ROWS_PER_STRIP, LONG, self.row_count),
            make_tag(tags.STRIP_BYTE_COUNTS, offset_type, *[strip_bytes] * strip_count),
        ]
