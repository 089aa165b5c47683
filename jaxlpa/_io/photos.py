"""PNG and JPEG files.

Pillow reads their headers. imagecodecs decodes PNG pixels, because Pillow truncates 16-bit color to
8 bits.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from .image_file import ImageFile, UnsupportedFileError, check_decoded_size, collapse_gray_channels

_STORAGE_CHUNKS = b"IHDR PLTE IDAT IEND tRNS hIST iDOT".split()
# A lowercase last letter marks a chunk as safe to copy after the pixels change. These lack the mark
# but are known to be safe.
_COPYABLE_CHUNKS = b"iCCP gAMA cHRM sRGB cICP mDCV cLLI tIME sCAL sPLT sTER".split()
# These stay valid only while the bit depth and the color type are unchanged.
_TYPE_DEPENDENT_CHUNKS = b"sBIT bKGD pCAL".split()
_FIELD_BY_CHUNK = {b"pHYs": "dpi", b"iCCP": "icc_profile", b"eXIf": "exif"}
_PNG_SIGNATURE_BYTES = 8
_CHUNK_OVERHEAD_BYTES = 12  # the length, the type and the CRC
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_DEPTH_AND_COLOR_TYPE = slice(24, 26)
_INCHES_PER_METER = 1 / 0.0254
_EXIF_PREFIX = b"Exif\0\0"
_PNG_XMP_PREFIX = b"XML:com.adobe.xmp\0"

_JPEG_QUALITY = 95
_MAX_JPEG_SIDE = 65_500
_MAX_SEGMENT_BYTES = 65_500
_APP0_MARKER = 0xFFE0
_COMMENT_MARKER = 0xFFFE
_STORAGE_SEGMENTS = (b"JFIF\0", b"Adobe")  # Pillow writes these itself
# These are stored in fields of `ImageFile`.
_FIELD_SEGMENTS = (_EXIF_PREFIX, b"ICC_PROFILE\0", b"http://ns.adobe.com/xap/1.0/\0")
_SEGMENT_DESCRIPTIONS = {"COM": "the comment", "APP13": "IPTC and Photoshop resources"}


def _read_common_metadata(file: Image.Image) -> dict[str, Any]:
    """Check the size of `file`, and return the `ImageFile` fields that PNG and JPEG both have."""
    check_decoded_size(file.height, file.width, len(file.getbands()))
    metadata = {key: file.info.get(key) for key in ("dpi", "icc_profile", "xmp")}
    metadata["exif"] = file.info.get("exif", b"").removeprefix(_EXIF_PREFIX) or None
    return metadata


def read_png(path: Path) -> ImageFile:
    """Read a PNG at its stored bit depth. A palette is expanded to color or gray values."""
    with PngImagePlugin.PngImageFile(path) as file:
        metadata = _read_common_metadata(file)
        has_palette = file.mode == "P"
        if file.is_animated:
            raise UnsupportedFileError("it is animated; save its frames as separate files")
    data = path.read_bytes()
    samples = np.atleast_3d(imagecodecs.png_decode(data))
    if has_palette and not metadata["icc_profile"]:
        samples = collapse_gray_channels(samples)
    chunks = []
    extra_metadata = {}
    for chunk_type, content in _iterate_png_chunks(data):
        if chunk_type in _STORAGE_CHUNKS:
            continue
        is_known = chunk_type in (*_COPYABLE_CHUNKS, *_TYPE_DEPENDENT_CHUNKS)
        is_copyable = is_known or chunk_type[3:].islower()
        if is_copyable:
            chunks.append((chunk_type, content))
        is_xmp = content.startswith(_PNG_XMP_PREFIX)
        field = "xmp" if is_xmp else _FIELD_BY_CHUNK.get(chunk_type, "")
        if not metadata.get(field):
            extra_metadata[chunk_type.decode("latin-1")] = ("PNG",) if is_copyable else ()
    return ImageFile.from_samples(
        samples,
        has_alpha=samples.shape[2] in (2, 4),
        extra_metadata=extra_metadata,
        format_metadata={"PNG": (data[_DEPTH_AND_COLOR_TYPE], chunks)},
        **metadata,
    )


def _iterate_png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the content of each chunk of the PNG file `data`, up to IEND."""
    offset = _PNG_SIGNATURE_BYTES
    chunk_type = b""
    while offset + _CHUNK_OVERHEAD_BYTES <= len(data) and chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        start = offset + struct.calcsize(">I4s")
        yield chunk_type, data[start : start + length]
        offset += length + _CHUNK_OVERHEAD_BYTES


def find_unsupported_png_feature(image: ImageFile) -> str | None:
    """Describe a feature of `image` that PNG cannot store, or return None."""
    return image.find_unsupported_layout(
        np.uint8, np.uint16, supports_stacks=False, supports_color=True, supports_alpha=True
    )


def write_png(path: Path, image: ImageFile, dropped_metadata: list[str]) -> None:
    """Write `image` with the metadata chunks of its source PNG, or else with those of its fields.

    The names of omitted chunks are appended to `dropped_metadata`.
    """
    source_type, chunks = image.format_metadata.get("PNG", (None, _build_png_chunks(image)))
    encoded = bytes(imagecodecs.png_encode(_get_single_page(image)))
    buffer = io.BytesIO()
    for chunk_type, content in chunks:
        if chunk_type in _TYPE_DEPENDENT_CHUNKS and source_type != encoded[_DEPTH_AND_COLOR_TYPE]:
            dropped_metadata.append(chunk_type.decode())
        elif content:
            PngImagePlugin.putchunk(buffer, chunk_type, content)
    path.write_bytes(encoded[:_PNG_HEADER_BYTES] + buffer.getvalue() + encoded[_PNG_HEADER_BYTES:])


def _build_png_chunks(image: ImageFile) -> list[tuple[bytes, bytes]]:
    """Encode the resolution, color profile, EXIF and XMP of `image` as (type, content) chunks."""
    chunks = []
    pixels_per_meter = [round(float(dpi) * _INCHES_PER_METER) for dpi in image.dpi or ()]
    if pixels_per_meter and max(pixels_per_meter) <= np.iinfo(np.int32).max:
        chunks.append((b"pHYs", struct.pack(">IIB", *pixels_per_meter, 1)))
    if image.icc_profile:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(image.icc_profile)))
    if image.exif:
        chunks.append((b"eXIf", image.exif))
    if image.xmp:
        chunks.append((b"iTXt", _PNG_XMP_PREFIX + bytes(4) + image.xmp))
    return chunks


def _get_single_page(image: ImageFile) -> np.ndarray:
    """Return the samples of a one-page `image` without its page axes."""
    samples = image.to_samples()
    return samples.reshape(samples.shape[len(image.non_channel_axes) - 2 :])


def read_jpeg(path: Path) -> ImageFile:
    """Read a JPEG without applying its orientation, which stays in the EXIF data."""
    with JpegImagePlugin.JpegImageFile(path) as file:
        metadata = _read_common_metadata(file)
        if file.mode not in ("L", "RGB"):
            raise UnsupportedFileError(f"its color mode is {file.mode}; save it as RGB")
        has_jfif_resolution = file.info.get("jfif_unit") in (1, 2)
        if not has_jfif_resolution and ExifTags.Base.XResolution not in file.getexif():
            metadata["dpi"] = None  # Pillow substitutes a default
        segments = b""
        extra_metadata = {}
        for name, content in file.applist:
            if content.startswith(b"MPF\0"):
                extra_metadata["the additional embedded images"] = ()
            elif not content.startswith(_STORAGE_SEGMENTS):
                marker = _COMMENT_MARKER if name == "COM" else _APP0_MARKER + int(name[3:])
                segments += struct.pack(">HH", marker, len(content) + 2) + content
                if not content.startswith(_FIELD_SEGMENTS):
                    extra_metadata[_SEGMENT_DESCRIPTIONS.get(name, name)] = ("JPEG",)
        return ImageFile.from_samples(
            np.atleast_3d(np.array(file)),
            has_alpha=False,
            extra_metadata=extra_metadata,
            format_metadata={"JPEG": segments},
            **metadata,
        )


def find_unsupported_jpeg_feature(image: ImageFile) -> str | None:
    """Describe a feature of `image` that JPEG cannot store, or return None."""
    if max(image.shape) > _MAX_JPEG_SIDE:
        return f"more than {_MAX_JPEG_SIDE:,} pixels per side"
    return image.find_unsupported_layout(
        np.uint8, supports_stacks=False, supports_color=True, supports_alpha=False
    )


def write_jpeg(path: Path, image: ImageFile, dropped_metadata: list[str]) -> None:
    """Write `image` at high quality and without chroma subsampling.

    The names of metadata too large for a segment are appended to `dropped_metadata`.
    """
    options: dict[str, Any] = {"dpi": image.dpi, "extra": image.format_metadata.get("JPEG")}
    if "JPEG" not in image.format_metadata:
        options["icc_profile"] = image.icc_profile
        segments = {"exif": image.exif and _EXIF_PREFIX + image.exif, "xmp": image.xmp}
        for key, content in segments.items():
            if len(content or b"") > _MAX_SEGMENT_BYTES:
                dropped_metadata.append(key.upper())
            else:
                options[key] = content
    options = {key: value for key, value in options.items() if value}
    page = Image.fromarray(_get_single_page(image))
    page.save(path, "JPEG", quality=_JPEG_QUALITY, subsampling=0, **options)
