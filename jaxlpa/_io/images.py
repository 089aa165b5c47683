"""Format detection and dispatch for reading and writing image files. The dtype is preserved."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from .._data.atomic import atomic_write
from . import hdf5, photos, raw, tiff, tiff_output
from .files import check_outputs
from .image_file import PHOTO_FORMATS, ImageFile, UnsupportedFileError

_SUFFIXES = {
    "PNG": (".png",),
    "JPEG": (".jpg", ".jpeg"),
    "TIFF": (".tif", ".tiff"),
    "FITS": (".fits", ".fit", ".fts", ".fits.gz", ".fz"),
    "NPY": (".npy",),
    "HDF5": (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx5", ".nc", ".nc4"),
}
_SIGNATURES = {
    b"\x89PNG": "PNG",
    b"\xff\xd8": "JPEG",
    b"SIMP": "FITS",
    b"\x93NUM": "NPY",
    b"II": "TIFF",
    b"MM": "TIFF",
}
# Formats that use the same file suffixes as HDF5, each with its remedy.
_UNSUPPORTED_SIGNATURES = {
    b"\x0e\x03\x13\x01": "HDF4; convert it to HDF5 with h4toh5",
    b"CDF": "classic netCDF; convert it with nccopy -k nc4",
    b"MATLAB 5": "a MATLAB 5 file; save it with -v7.3",
}
_MAX_SIGNATURE_BYTES = max(map(len, _SIGNATURES | _UNSUPPORTED_SIGNATURES))


class Location(NamedTuple):
    """A file, and optionally a member of it: an HDF5 dataset or a FITS extension."""

    path: Path
    member: str | None = None

    @staticmethod
    def parse(text: str) -> Location:
        """Parse ``scan.h5:/data``, ``frame.fits[SCI]`` or a path. An existing path is not split."""
        match = re.fullmatch(r"(.+\.\w+)(?::(.+)|\[(.+)\])", text)
        if match is None or Path(text).exists():
            return Location(Path(text))
        path = Path(match[1])
        member = match[2] or match[3]
        if infer_format(path) in ("HDF5", "FITS") or path.is_file() or member.startswith("/"):
            return Location(path, member)
        return Location(Path(text))


def infer_format(path: Path, image: ImageFile | None = None) -> str | None:
    """Return the format that the suffix of `path` denotes, or None if it is unknown.

    HDF5 has many suffixes, so that of the HDF5 file that `image` was read from is accepted too.
    """
    for file_format, suffixes in _SUFFIXES.items():
        if path.name.lower().endswith(suffixes):
            return file_format
    source = image and image.format_metadata.get("HDF5")
    return "HDF5" if source and Path(source.file.filename).suffix == path.suffix else None


def read_image(
    location: Location, exit_stack: contextlib.ExitStack, main_image: ImageFile | None = None
) -> ImageFile:
    """Read the image at `location`. A file that must stay open is registered with `exit_stack`.

    For a mask or a noise map, `main_image` is the image that it describes.
    """
    path, member = location
    if not path.exists():
        raise ValueError(f"{path} does not exist; check the path.")
    file_format = _detect_format(path)
    if member is not None and file_format not in ("FITS", "HDF5"):
        raise ValueError(f"{path} has no member {member}; only FITS and HDF5 files have members.")
    try:
        image = _call_reader(file_format, location, exit_stack, main_image)
    except UnsupportedFileError as error:
        raise ValueError(f"cannot read {path}: {error}.") from None
    except MemoryError, ModuleNotFoundError:
        raise
    except Exception as error:  # the decoders raise many types on a corrupt file
        raise ValueError(
            f"cannot read {path} ({error}); pass an intact file in one of the formats "
            f"{', '.join(_SUFFIXES)}."
        ) from error
    if image.dtype.kind not in "biuf" or not image.shape or 0 in image.shape:
        raise ValueError(
            f"{path} has dtype {image.dtype} and shape {image.shape}; "
            "pass a non-empty array of real numbers."
        )
    return image


def _detect_format(path: Path) -> str | None:
    """Return the format of the file at `path` from its signature, or else from its suffix."""
    with path.open("rb") as file:
        prefix = file.read(_MAX_SIGNATURE_BYTES)
    for signature, file_format in _SIGNATURES.items():
        if prefix.startswith(signature):
            return file_format
    if h5py.is_hdf5(path):
        return "HDF5"
    for signature, message in _UNSUPPORTED_SIGNATURES.items():
        if prefix.startswith(signature):
            raise ValueError(f"{path} is {message}.")
    return infer_format(path)


def _call_reader(
    file_format: str | None,
    location: Location,
    exit_stack: contextlib.ExitStack,
    main_image: ImageFile | None,
) -> ImageFile:
    """Read `location` with the reader for `file_format`."""
    path, member = location
    match file_format:
        case "PNG":
            return photos.read_png(path)
        case "JPEG":
            return photos.read_jpeg(path)
        case "TIFF":
            return tiff.read_tiff(path, exit_stack)
        case "FITS":
            from . import fits  # astropy is slow to import

            return fits.read_fits(path, member, main_image)
        case "NPY":
            return raw.read_npy(path)
        case "HDF5":
            return hdf5.read_hdf5(path, member, exit_stack)
    raise ValueError("unknown format")


def find_unsupported_feature(file_format: str | None, image: ImageFile) -> str | None:
    """Describe a feature of `image` that `file_format` cannot store, or return None."""
    if image.alpha is not None and image.alpha.dtype.newbyteorder("=") != image.dtype:
        return f"{image.dtype} pixels with transparency"
    match file_format:
        case "PNG":
            return photos.find_unsupported_png_feature(image)
        case "JPEG":
            return photos.find_unsupported_jpeg_feature(image)
        case "TIFF":
            return tiff_output.find_unsupported_tiff_feature(image)
        case "FITS":
            from . import fits

            return fits.find_unsupported_fits_feature(image)
    return None if image.alpha is None else "transparency"


def check_output_format(path: Path, image: ImageFile) -> None:
    """Raise ValueError unless the suffix of `path` denotes a format that can store `image`."""
    file_format = infer_format(path, image)
    if file_format is None or path.suffix.lower() == ".gz":
        choices = ", ".join(suffixes[0] for suffixes in _SUFFIXES.values())
        raise ValueError(f"cannot write {path}; use one of the suffixes {choices}.")
    if feature := find_unsupported_feature(file_format, image):
        candidates = (*image.format_metadata, "TIFF", "NPY")
        supported = [name for name in candidates if not find_unsupported_feature(name, image)]
        remedy = f"use the suffix {_SUFFIXES[supported[0]][0]}" if supported else "omit --dtype"
        raise ValueError(f"{path} is {file_format}, which cannot store {feature}; {remedy}.")


def check_output_absent(location: Location, image: ImageFile) -> None:
    """Raise ValueError if writing `image` to `location` would replace a file or HDF5 dataset."""
    path, member = location
    if infer_format(path, image) != "HDF5" or not h5py.is_hdf5(path):
        check_outputs([path])
    elif hdf5.has_member(path, name := hdf5.get_output_name(member, image)):
        raise ValueError(f"output {path}:{name} exists; choose a new name, or pass --overwrite.")


@contextlib.contextmanager
def open_output_image(location: Location, image: ImageFile) -> Iterator[Any]:
    """Yield a writable array with the shape and dtype of `image`, to be stored at `location`.

    The file, with the metadata of `image`, is created atomically if the block succeeds. Warns
    about metadata that the format cannot store.
    """
    path, member = location
    file_format = infer_format(path, image)
    check_output_format(path, image)
    dropped_metadata = _list_dropped_metadata(file_format, image)
    with atomic_write(path) as temporary_path:
        if file_format == "HDF5":
            with hdf5.create_hdf5(temporary_path, path, member, image, dropped_metadata) as pixels:
                yield pixels
        elif file_format == "TIFF":
            with tiff_output.create_tiff(
                temporary_path, path.name, image, dropped_metadata
            ) as pixels:
                yield pixels
        elif file_format == "NPY":
            yield raw.create_npy(temporary_path, image)
        else:
            image = dataclasses.replace(image, pixels=np.empty(image.shape, image.dtype))
            yield image.pixels
            if file_format == "FITS":
                from . import fits

                fits.write_fits(temporary_path, image, compress=path.suffix.lower() == ".fz")
            elif file_format == "PNG":
                photos.write_png(temporary_path, image, dropped_metadata)
            else:
                photos.write_jpeg(temporary_path, image, dropped_metadata)
    if dropped_metadata:
        names = ", ".join(dict.fromkeys(dropped_metadata))
        warnings.warn(f"metadata not copied to {path}: {names}.", stacklevel=1)


def _list_dropped_metadata(file_format: str | None, image: ImageFile) -> list[str]:
    """Return the names of the metadata items of `image` that `file_format` cannot store."""
    photo_metadata = {
        "the resolution": image.dpi,
        "the color profile": image.icc_profile,
        "EXIF": image.exif,
        "XMP": image.xmp,
    }
    formats_by_item = image.extra_metadata | {
        name: PHOTO_FORMATS for name, value in photo_metadata.items() if value
    }
    for index, value in enumerate(image.nodata):
        formats = ("TIFF", "FITS", "HDF5") if index == 0 else tuple(image.format_metadata)
        formats_by_item.setdefault(f"the nodata value {value}", formats)
    if image.mask is not None:
        formats_by_item["the internal mask"] = ("TIFF",)
    if image.photometric_note:
        formats_by_item[f"the interpretation as {image.photometric_note}"] = ("TIFF",)
    return [name for name, formats in formats_by_item.items() if file_format not in formats]
