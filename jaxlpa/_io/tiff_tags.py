"""Image file directories (IFDs) of TIFF and EXIF data, copied without interpreting their tags.

tifffile cannot write EXIF and GPS directories or per-page tags, and it adds a default resolution.
Values keep their byte order, on which some vendors' private blocks depend.
"""

import contextlib
import dataclasses
import io
import struct
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from tifffile import TIFF

# Data types.
BYTE = 1
ASCII = 2
SHORT = 3
LONG = 4
RATIONAL = 5
UNDEFINED = 7
IFD = 13
LONG8 = 16
IFD8 = 18

# Tag codes.
NEW_SUBFILE_TYPE = 254
SUBFILE_TYPE = 255
IMAGE_WIDTH = 256
IMAGE_LENGTH = 257
BITS_PER_SAMPLE = 258
COMPRESSION = 259
PHOTOMETRIC_INTERPRETATION = 262
DESCRIPTION = 270
STRIP_OFFSETS = 273
SAMPLES_PER_PIXEL = 277
ROWS_PER_STRIP = 278
STRIP_BYTE_COUNTS = 279
X_RESOLUTION = 282
Y_RESOLUTION = 283
PLANAR_CONFIGURATION = 284
RESOLUTION_UNIT = 296
PAGE_NUMBER = 297
SOFTWARE = 305
COLOR_MAP = 320
EXTRA_SAMPLES = 338
SAMPLE_FORMAT = 339
XMP = 700
ICC_PROFILE = 34675
GDAL_METADATA = 42112
NODATA = 42113

_SUBDIRECTORY_CODES = {400, 34665, 34853, 40965}  # global parameters, EXIF, GPS, interoperability
# These describe how the pixels are stored, so they are not copied.
_STORAGE_CODES = {
    *(256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 288, 289, 292, 293, 317),
    *(322, 323, 324, 325, 330, 339, 347, *range(512, 522), *range(32995, 32999), 50674),
}
# Vendors' blocks that contain absolute file offsets: Olympus, MetaMorph, Zeiss LSM and TVIPS.
_UNRELOCATABLE_CODES = {33471, 33560, 33628, 33631, 34412, 37706}
_MAX_DIRECTORY_DEPTH = 3  # bounds the recursion in a corrupt file


class Tag(NamedTuple):
    """An entry of a directory."""

    code: int
    data_type: int
    value: Any
    """Bytes, or a subdirectory as a list of tags."""

    @property
    def name(self) -> str:
        return TIFF.TAGS.get(self.code, f"tag {self.code}")


def exclude_tags(tags: list[Tag], codes: Collection[int]) -> list[Tag]:
    """Return the `tags` whose code is not in `codes`."""
    return [tag for tag in tags if tag.code not in codes]


@dataclasses.dataclass(frozen=True)
class TiffCodec:
    """Reads and encodes directories in one byte order, with 32-bit or 64-bit (BigTIFF) offsets."""

    byte_order: Literal["<", ">"] = "<"
    is_bigtiff: bool = False

    def make_tag(self, code: int, data_type: int, *numbers: int) -> Tag:
        """Build a tag from the integers `numbers`. A rational value takes two."""
        struct_format = TIFF.DATA_FORMATS[data_type][1] * len(numbers)
        return Tag(code, data_type, self._pack(struct_format, *numbers))

    def read_directory(
        self, file: Any, offset: int, dropped_metadata: list[str], depth: int = 0
    ) -> list[Tag]:
        """Read the directory at `offset` in `file`, with its subdirectories, except storage tags.

        The names of corrupt and unrelocatable tags are appended to `dropped_metadata`.
        """
        file_size = file.seek(0, io.SEEK_END)

        def read_bytes(start: int, length: int) -> bytes:
            if start + length > file_size or depth > _MAX_DIRECTORY_DEPTH:
                raise ValueError("the file is corrupt or truncated")
            file.seek(start)
            return file.read(length)

        header, entry = self._directory_structs
        (entry_count,) = header.unpack(read_bytes(offset, header.size))
        entries = read_bytes(offset + header.size, entry_count * entry.size)
        tags = []
        for code, data_type, count, field in entry.iter_unpack(entries):
            if code in _STORAGE_CODES and depth == 0:
                continue
            tag = Tag(code, data_type, None)
            with contextlib.suppress(ValueError, KeyError):  # corrupt, or of an unknown data type
                byte_count = count * _get_item_size(data_type)
                if byte_count <= len(field):
                    value = field[:byte_count]
                else:
                    value = read_bytes(self._decode_offset(field), byte_count)
                if code in _SUBDIRECTORY_CODES or data_type in (IFD, IFD8):
                    subdirectory = self.read_directory(
                        file, self._decode_offset(value), dropped_metadata, depth + 1
                    )
                    tag = Tag(code, LONG if code in _SUBDIRECTORY_CODES else IFD, subdirectory)
                elif code not in _UNRELOCATABLE_CODES:
                    tag = Tag(code, data_type, value)
            if tag.value is None:
                dropped_metadata.append(tag.name)
            else:
                tags.append(tag)
        return tags

    def encode_directories(self, directories: Sequence[list[Tag]]) -> bytes:
        """Return the start of a TIFF file: its header, then `directories` as a linked list."""
        # The magic number is 42 in classic TIFF and 43 in BigTIFF, where the offset size follows.
        header = self._pack("HHHQ", 43, 8, 0, 0) if self.is_bigtiff else self._pack("HI", 42, 0)
        buffer = bytearray((b"II" if self.byte_order == "<" else b"MM") + header)
        link_offset = len(buffer) - struct.calcsize(self._offset_format)
        for tags in directories:
            offset, next_link_offset = self._append_directory(buffer, tags)
            struct.pack_into(self._offset_format, buffer, link_offset, offset)
            link_offset = next_link_offset
        return bytes(buffer)

    def _append_directory(self, buffer: bytearray, tags: list[Tag]) -> tuple[int, int]:
        """Append a directory of `tags` to `buffer`. Return its offset and that of its next link."""

        def append_aligned(data: bytes) -> int:
            buffer.extend(bytes(len(buffer) % 2) + data)
            return len(buffer) - len(data)

        header, entry = self._directory_structs
        offset_size = struct.calcsize(self._offset_format)
        entries_size = len(tags) * entry.size
        offset = append_aligned(header.pack(len(tags)) + bytes(entries_size + offset_size))
        for index, (code, data_type, value) in enumerate(sorted(tags, key=lambda tag: tag.code)):
            if isinstance(value, list):
                subdirectory_offset, _ = self._append_directory(buffer, value)
                value = self._pack("I", subdirectory_offset)
            if len(value) <= offset_size:
                field = value
            else:
                field = struct.pack(self._offset_format, append_aligned(value))
            count = len(value) // _get_item_size(data_type)
            entry_offset = offset + header.size + index * entry.size
            entry.pack_into(buffer, entry_offset, code, data_type, count, field)
        return offset, offset + header.size + entries_size

    @property
    def _offset_format(self) -> str:
        return self.byte_order + ("Q" if self.is_bigtiff else "I")

    @property
    def _directory_structs(self) -> tuple[struct.Struct, struct.Struct]:
        """The layouts of a directory's entry count and of one entry."""
        header, entry = ("Q", "HHQ8s") if self.is_bigtiff else ("H", "HHI4s")
        return struct.Struct(self.byte_order + header), struct.Struct(self.byte_order + entry)

    def _pack(self, struct_format: str, *numbers: int) -> bytes:
        return struct.pack(self.byte_order + struct_format, *numbers)

    def _decode_offset(self, data: bytes) -> int:
        return int.from_bytes(data, "little" if self.byte_order == "<" else "big")


def _get_item_size(data_type: int) -> int:
    """Return the size in bytes of one value of the TIFF `data_type`."""
    return struct.calcsize("<" + TIFF.DATA_FORMATS[data_type])


def read_exif(data: bytes, dropped_metadata: list[str]) -> tuple[TiffCodec, list[Tag]]:
    """Return the codec and the tags of the EXIF block `data`, which is a TIFF without pixels.

    Corrupt data gives no tags, and is reported in `dropped_metadata`.
    """
    codec = TiffCodec(">" if data.startswith(b"MM") else "<")
    try:
        (offset,) = struct.unpack_from(f"{codec.byte_order}I", data, 4)
        return codec, codec.read_directory(io.BytesIO(data), offset, dropped_metadata)
    except ValueError, struct.error:
        dropped_metadata.append("corrupt EXIF data")
        return codec, []
