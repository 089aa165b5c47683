"""FITS images and tables. An output image keeps the other extensions of its source file."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits

from .._data.inputs import cast_saturating
from .image_file import ImageFile, UnsupportedFileError, check_decoded_size, select_representable

_STRUCTURAL_KEYWORD = re.compile(r"SIMPLE|BITPIX|NAXIS\d*|EXTEND|BSCALE|BZERO|BLANK|")
_DTYPES = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")))


class _FitsSource(NamedTuple):
    """The extension that an image was read from, with its EXTVER."""

    path: Path
    extension_index: int
    version: int | None


@contextlib.contextmanager
def _open_extensions(source: Path | io.BytesIO) -> Iterator[Any]:
    """Yield the HDU list of `source` with unscaled data, ignoring nonstandard header cards."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*(truncated|Error validating header)")
        with fits.open(source, memmap=False, do_not_scale_image_data=True) as extensions:
            extensions.readall()  # astropy's lazy loading fails on a list that has been modified
            yield extensions


def _filter_extensions(extensions: Any, kind: str) -> dict[int, Any]:
    """Return the `extensions` of `kind` ("table" or "image"), keyed by index."""

    def matches_kind(extension: Any) -> bool:
        if kind == "table":
            return isinstance(extension, fits.BinTableHDU | fits.TableHDU)
        if extension.is_image:
            check_decoded_size(*extension.shape)
        return extension.is_image and len(extension.shape) > 0

    return {index: hdu for index, hdu in enumerate(extensions) if matches_kind(hdu)}


def _find_extension(extensions: Any, key: str | None, kind: str, version: int | None = None) -> int:
    """Return the index of the extension of `kind` that `key` (NAME, NAME,VERSION or index) selects.

    The default is SCI, or else the first of that kind. A name without a version matches the
    extension whose EXTVER is `version` or absent.
    """
    candidates = _filter_extensions(extensions, kind)
    requested = (key or "SCI").upper().replace(" ", "")
    names = {index: hdu.name.upper().replace(" ", "") for index, hdu in candidates.items()}
    for index in sorted(candidates, key=lambda index: candidates[index].ver != version):
        extension = candidates[index]
        if requested in (str(index), f"{names[index]},{extension.ver}"):
            return index
        version_matches = version is None or extension.header.get("EXTVER", version) == version
        if requested == names[index] and version_matches:
            return index
    if key is None and candidates:
        return next(iter(candidates))
    key = f"{key},{version}" if requested in names.values() else key
    remedy = f"; choose one of {_format_extensions(candidates)}" if candidates else ""
    raise UnsupportedFileError(f"it has no {kind} {key or 'extension'}{remedy}")


def _format_extensions(extensions: dict[int, Any]) -> str:
    """List the index, name and version of each of `extensions`, as in ``1 SCI,1, 4 SCI,2``."""
    labels = []
    for index, extension in extensions.items():
        version = f",{extension.ver}" if "EXTVER" in extension.header else ""
        labels.append(f"{index} {extension.name}{version}".strip())
    return ", ".join(labels)


def _get_storage_type(dtype: np.dtype) -> tuple[np.dtype, int]:
    """Return the FITS storage dtype and the BZERO offset that represent `dtype`.

    FITS has unsigned bytes and signed wider integers. The offset gives the other signedness.
    """
    if dtype.kind == "f":
        return dtype, 0
    storage_dtype = np.dtype(f"{'u' if dtype.itemsize == 1 else 'i'}{dtype.itemsize}")
    return storage_dtype, np.iinfo(dtype).min - np.iinfo(storage_dtype).min


def _get_scaling(extension: Any) -> tuple[float, float, np.dtype]:
    """Return BSCALE, BZERO and the dtype of the physical values of `extension`."""
    dtype = extension.data.dtype.newbyteorder("=")
    factor = extension.header.get("BSCALE", 1)
    offset = extension.header.get("BZERO", 0)
    if dtype.kind in "iu" and factor == 1:
        opposite_dtype = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
        _, opposite_offset = _get_storage_type(opposite_dtype)
        if offset == opposite_offset:
            return factor, offset, opposite_dtype
    return factor, offset, dtype if (factor, offset) == (1, 0) else np.dtype(float)


def read_fits(path: Path, key: str | None, main_image: ImageFile | None) -> ImageFile:
    """Read the physical values of the image extension that `key` selects.

    For a mask or a noise map, the extension has the same EXTVER as `main_image`.
    """
    main_source = main_image and main_image.format_metadata.get("FITS")
    version = main_source.version if main_source else None
    with _open_extensions(path) as extensions:
        index = _find_extension(extensions, key, "image", version)
        image_extensions = _filter_extensions(extensions, "image")
        extension = extensions[index]
        stored = extension.data
        header = extension.header
        factor, offset, dtype = _get_scaling(extension)
    if key is None and main_image is None:
        _warn_about_other_images(path, image_extensions, index)
    extra_metadata = {}
    if not all(map(_STRUCTURAL_KEYWORD.fullmatch, header)):
        extra_metadata["the FITS header"] = ("FITS",)
    if len(extensions) > 1:
        extra_metadata["the other extensions"] = ("FITS",)
    metadata: dict[str, Any] = {
        "label": header.get("UTYPE") or extension.name,
        "mosaic": True if "BAYERPAT" in header and stored.ndim == 2 else None,
        "extra_metadata": extra_metadata,
        "format_metadata": {"FITS": _FitsSource(path, index, header.get("EXTVER"))},
    }
    is_integer = stored.dtype.kind in "iu"
    blanks = [header["BLANK"]] if is_integer and "BLANK" in header else []
    if dtype.kind == "f" and (factor, offset) != (1, 0):
        pixels = np.where(np.isin(stored, blanks), np.nan, stored.astype(float) * factor + offset)
        return ImageFile(pixels, quantization_step=abs(factor) if is_integer else None, **metadata)
    pixels = stored.astype(dtype, copy=False) + dtype.type(offset) if offset else stored
    nodata = select_representable(dtype, [blank + int(offset) for blank in blanks])
    return ImageFile(pixels, nodata=nodata, **metadata)


def _warn_about_other_images(path: Path, extensions: dict[int, Any], selected_index: int) -> None:
    """Warn about the unselected image `extensions`; if a SCI is selected, only about other SCIs."""
    is_science = extensions[selected_index].name == "SCI"
    others = {
        index: extension
        for index, extension in extensions.items()
        if index != selected_index and (not is_science or extension.name == "SCI")
    }
    if others:
        warnings.warn(
            f"{path} has other images, which are not processed: {_format_extensions(others)}. "
            "Select one with --ext.",
            stacklevel=1,
        )


def find_unsupported_fits_feature(image: ImageFile) -> str | None:
    """Describe a feature of `image` that FITS cannot store, or return None."""
    if len(image.shape) == 1 and image.dtype != np.float16:
        return None
    return image.find_unsupported_layout(
        *_DTYPES, supports_stacks=True, supports_color=False, supports_alpha=False
    )


def write_fits(path: Path, image: ImageFile, compress: bool) -> None:
    """Write `image` with all the headers and other extensions of its source FITS file, if any.

    The image is tile-compressed if `compress` is set or the source extension was.
    """
    source = image.format_metadata.get("FITS")
    index = source.extension_index if source else 0
    context = _open_extensions(source.path) if source else fits.HDUList([fits.PrimaryHDU()])
    with context as extensions:
        extension: Any = extensions[index]
        was_compressed = isinstance(extension, fits.CompImageHDU)
        stored_header: Any = {}
        if source:
            stored_header = fits.getheader(source.path, index, disable_image_compression=True)
        has_checksum = "CHECKSUM" in stored_header or "DATASUM" in stored_header
        _store_pixels(extension, image)
        if image.history:
            _update_header(extension.header, image)
        if was_compressed or compress:
            tile_shape = extension.tile_shape if was_compressed else None
            primary, table = _compress_extension(extension, tile_shape, has_checksum)
            extensions[index] = table if index else primary
            if index == 0:  # the primary array cannot be compressed
                extensions.insert(1, table)
        elif has_checksum:
            extension.add_checksum()
        extensions.writeto(path, output_verify="ignore")


def _store_pixels(extension: Any, image: ImageFile) -> None:
    """Replace the data of `extension` with `image`, keeping its scaling if the dtypes match."""
    header = extension.header
    pixels = image.pixels
    if extension.data is not None:
        factor, offset, dtype = _get_scaling(extension)
        stored = extension.data
        if dtype == image.dtype and (image.quantization_step or stored.dtype.kind == "f"):
            pixels = (pixels - offset) / factor if (factor, offset) != (1, 0) else pixels
            is_blank = np.isnan(pixels) if image.quantization_step else False
            stored[...] = cast_saturating(np.where(is_blank, stored, pixels), stored.dtype)
            return
        if dtype == image.dtype and dtype.kind != "f":
            stored[...] = pixels - dtype.type(offset)
            return
    for keyword in ("BSCALE", "BZERO", "BLANK"):
        header.remove(keyword, ignore_missing=True)
    storage_dtype, offset = _get_storage_type(image.dtype)
    extension.data = (image.to_samples() - image.dtype.type(offset)).view(storage_dtype)
    if offset:
        header.update({"BSCALE": 1, "BZERO": offset})
    if image.nodata:
        header["BLANK"] = image.nodata[0] - offset


def _update_header(header: Any, image: ImageFile) -> None:
    """Recompute DATAMIN and DATAMAX where `header` has them, and append `image.history`."""
    valid = image.pixels[np.isfinite(image.pixels) & ~image.find_missing((), image.pixels)]
    for keyword, reduction in (("DATAMIN", np.min), ("DATAMAX", np.max)):
        if keyword in header and valid.size:
            header[keyword] = float(reduction(valid))
    for line in image.history:
        header.add_history(line)


def _compress_extension(extension: Any, tile_shape: Any, add_checksum: bool) -> tuple[Any, Any]:
    """Return an empty primary HDU, and a binary table with `extension` losslessly compressed."""
    data = extension.data
    header = extension.header.copy()
    for keyword in ("CHECKSUM", "DATASUM"):  # the table's checksums replace these
        header.remove(keyword, ignore_missing=True)
    method = "RICE_1" if data.dtype.kind in "iu" and data.itemsize <= 4 else "GZIP_2"
    options: dict[str, Any] = {
        "compression_type": method,
        "tile_shape": tile_shape,
        "quantize_level": 0,
    }
    compressed = fits.CompImageHDU(data, header, do_not_scale_image_data=True, **options)
    compressed.header.update({key: header[key] for key in ("BSCALE", "BZERO") if key in header})
    buffer = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), compressed]).writeto(buffer, "ignore", checksum=add_checksum)
    buffer.seek(0)
    primary, table = fits.open(buffer, disable_image_compression=True, lazy_load_hdus=False)
    return primary, table


def read_fits_table(data: bytes, key: str | None) -> dict[str, Any]:
    """Return the columns, by name, of the table that `key` selects in the FITS file `data`.

    Each value becomes its shortest round-trip string, and a missing value an empty string.
    """
    from astropy.table import Table  # slow to import, and images do not require it

    with _open_extensions(io.BytesIO(data)) as extensions:
        table = Table.read(extensions[_find_extension(extensions, key, "table")])
    columns = {name: np.ma.asarray(table[name]) for name in table.colnames}
    if len(table) == 1 and len({column.shape for column in columns.values()}) == 1:
        # A spectrum may be stored as one row of array-valued cells.
        columns = {name: column.ravel() for name, column in columns.items()}

    def format_column(column: Any) -> Any:
        strings = column.astype(str).filled("")
        return strings if strings.ndim == 1 else [" ".join(row.ravel()) for row in strings]

    return {name: format_column(column) for name, column in columns.items()}
