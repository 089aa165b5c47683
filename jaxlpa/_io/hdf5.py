"""HDF5 files, including NeXus and netCDF-4.

An input dataset stays on disk. The output is written into a copy of the source file.
"""

import contextlib
import math
import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  # it registers the filters of detectors, such as Bitshuffle
import numpy as np

from .._data.inputs import cast_saturating
from . import raw
from .image_file import ImageFile, UnsupportedFileError, select_representable

# Deflate, shuffle, Fletcher32, SZIP, bzip2, LZF, Blosc, LZ4, Bitshuffle, Zstandard and Blosc2.
_LOSSLESS_FILTERS = {1, 2, 3, 4, 307, 32000, 32001, 32004, 32008, 32015, 32026}
_NODATA_ATTRIBUTES = ("_FillValue", "missing_value")
# These must have the dtype of their dataset.
_TYPED_ATTRIBUTES = (*_NODATA_ATTRIBUTES, "valid_min", "valid_max", "valid_range", "actual_range")
_DIMENSION_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST")
_MATLAB_CLASSES = {"float32": "single", "float64": "double"}
_MAX_LISTED_DATASETS = 8  # in an error message


class _Hdf5Source(NamedTuple):
    """The dataset that an image was read from."""

    file: Any
    name: str
    """The path within `file`. It may pass through a link to another file."""


def read_hdf5(path: Path, name: str | None, exit_stack: contextlib.ExitStack) -> ImageFile:
    """Open the dataset `name`, or the default dataset of the group `name` or of the whole file.

    The file stays open until `exit_stack` closes.
    """
    file = exit_stack.enter_context(h5py.File(path, "r"))
    name = _find_dataset(file, _normalize_name(name or "/"))
    dataset: Any = file[name]
    for filter_id in _get_filter_ids(dataset):
        if not h5py.h5z.filter_avail(filter_id):
            raise UnsupportedFileError(
                f"it requires HDF5 filter {filter_id}; add its plugin to HDF5_PLUGIN_PATH"
            )

    def get_numbers(attribute: str) -> list[Any]:
        values = np.ravel(dataset.attrs.get(attribute, []))
        return values.tolist() if values.dtype.kind in "iuf" else []

    bounds = get_numbers("valid_range") or [-np.inf, np.inf]
    low = max(get_numbers("valid_min") + bounds[:1])
    high = min(get_numbers("valid_max") + bounds[-1:])
    nodata = [value for attribute in _NODATA_ATTRIBUTES for value in get_numbers(attribute)]
    has_metadata = any(_iterate_other_contents(file, name)) or len(dataset.attrs)
    return ImageFile(
        dataset,
        nodata=select_representable(dataset.dtype, nodata),
        valid_range=(low, high) if np.isfinite([low, high]).any() else None,
        label=posixpath.basename(name),
        extra_metadata={"the attributes and other contents": ("HDF5",)} if has_metadata else {},
        source_files=tuple(_iterate_storage_files(dataset)),
        format_metadata={"HDF5": _Hdf5Source(file, name)},
    )


def _normalize_name(name: str) -> str:
    """Return `name` as a normalized absolute path within an HDF5 file."""
    return posixpath.normpath("/" + name.lstrip("/"))


def _collect_links(group: Any) -> dict[str, Any]:
    """Return every link below `group`, recursively, keyed by its relative path."""
    links: dict[str, Any] = {}
    group.visititems_links(links.__setitem__)
    return links


def _get_string_attribute(item: Any, attribute: str) -> str:
    """Return the first element of `attribute` of `item` as a string, or "" if it is absent."""
    values: Any = np.ravel(item.attrs.get(attribute, ""))[:1].tolist() or [""]
    return values[0].decode(errors="replace") if isinstance(values[0], bytes) else str(values[0])


def _find_dataset(file: Any, name: str) -> str:
    """Resolve `name`, a dataset or a group of `file`, to the path of a dataset.

    Follows the NeXus attributes `signal` and `default`. Without them, the group must contain
    exactly one dataset of two or more dimensions.
    """
    item = file.get(name)
    if isinstance(item, h5py.Dataset):
        return name
    if isinstance(item, h5py.Group):
        child = _get_string_attribute(item, "signal") or _get_string_attribute(item, "default")
        if child and item.get(child) not in (None, item):
            return _find_dataset(file, posixpath.join(name, child))
    root = name if isinstance(item, h5py.Group) else "/"
    keys = [posixpath.join(root, key) for key in _collect_links(file[root])]
    image_keys = [key for key in keys if getattr(file.get(key), "ndim", 0) > 1]
    unique_keys = list({file[key]: key for key in image_keys}.values())  # one link per dataset
    candidates = [key for key in image_keys if _is_nexus_signal(file, key)] or unique_keys
    if item is not None and len(candidates) == 1:
        return candidates[0]
    file_name = Path(file.filename).name
    choices = ", ".join(f"{file_name}:{key}" for key in unique_keys[:_MAX_LISTED_DATASETS])
    raise UnsupportedFileError(f"specify one of its image datasets: {choices or 'it has none'}")


def _is_nexus_signal(file: Any, name: str) -> bool:
    """Return whether the dataset `name` of `file` is the signal of an NXdata group."""
    group, key = posixpath.split(name)
    is_signal = (
        _get_string_attribute(file[group], "signal") == key
        or _get_string_attribute(file[name], "signal") == "1"
    )
    return is_signal and _get_string_attribute(file[group], "NX_class") == "NXdata"


def _get_filter_ids(dataset: Any) -> list[int]:
    """Return the identifiers of the filters in the pipeline of `dataset`."""
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def _iterate_storage_files(dataset: Any) -> Iterator[Path]:
    """Yield the files that store the values of `dataset`, including external and virtual sources.

    Raises for a missing virtual source, which HDF5 would silently read as the fill value.
    """
    path = Path(dataset.file.filename)
    yield path
    yield from (Path(name) for name, _, _ in dataset.external or ())
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for name, key in {(source.file_name, source.dset_name) for source in sources}:
        candidates = [path] if name == "." else [path.parent / name, path.parent / Path(name).name]
        source_path = next(filter(Path.is_file, [*candidates, Path(name)]), None)
        with h5py.File(source_path, "r") if source_path else contextlib.nullcontext({}) as file:
            if (source := file.get(key)) is None:
                raise UnsupportedFileError(
                    f"its virtual source {name}:{key} does not exist; restore it"
                )
            yield from _iterate_storage_files(source)


def _iterate_other_contents(file: Any, name: str) -> Iterator[tuple[str, str | None]]:
    """Yield the contents of `file` other than the dataset `name`.

    These are (group, attribute) for each attribute of its ancestors, and (path, None) for each
    other link.
    """
    ancestors = [str(group) for group in Path(name).parents]
    yield from ((group, attribute) for group in ancestors for attribute in file[group].attrs)
    for key in _collect_links(file):
        if f"/{key}" not in (*ancestors, name):
            yield f"/{key}", None


def get_output_name(name: str | None, image: ImageFile) -> str:
    """Return the path of the output dataset: `name`, else the source's path, else /data."""
    source = image.format_metadata.get("HDF5")
    return _normalize_name(name or (source.name if source else "data"))


def has_member(path: Path, name: str) -> bool:
    """Return whether `name` exists in the HDF5 file at `path`, or contains an external link."""
    with h5py.File(path, "r") as file:
        resolved_name, _ = _resolve_soft_links(file, name)
        return resolved_name in file


def _resolve_soft_links(file: Any, name: str) -> tuple[str, bool]:
    """Return `name` with soft links resolved, and whether it contains an external link.

    If it does, the returned path ends at that link.
    """
    prefix = "/"
    components = name.strip("/").split("/")
    for index, component in enumerate(components):
        link = file.get(posixpath.join(prefix, component), getlink=True)
        if isinstance(link, h5py.SoftLink):
            target = posixpath.join(prefix, link.path, *components[index + 1 :])
            return _resolve_soft_links(file, _normalize_name(target))
        prefix = posixpath.join(prefix, component)
        if isinstance(link, h5py.ExternalLink):
            return prefix, True
    return prefix, False


@contextlib.contextmanager
def create_hdf5(
    temporary_path: Path,
    path: Path,
    name: str | None,
    image: ImageFile,
    dropped_metadata: list[str],
) -> Iterator[Any]:
    """Yield a writable dataset `name` with the shape and dtype of `image`, at `temporary_path`.

    That file starts as a copy of the HDF5 file at `path` if there is one, or else of the source of
    `image` if the dataset keeps its name. Omitted metadata is appended to `dropped_metadata`.
    """
    source = image.format_metadata.get("HDF5")
    name = get_output_name(name, image)
    with contextlib.ExitStack() as exit_stack:
        base_file: Any = source.file if source and source.name == name else {}
        if h5py.is_hdf5(path):
            base_file = exit_stack.enter_context(h5py.File(path, "r"))
        if isinstance(base_file, h5py.File):
            shutil.copyfile(base_file.filename, temporary_path)
        old_dataset = base_file.get(name)
        if isinstance(old_dataset, h5py.Group):
            raise ValueError(f"output {path}:{name} is a group; pass the name of a dataset.")
        file = exit_stack.enter_context(_open_unbuffered(temporary_path))
        if source and base_file is source.file and _can_reuse(old_dataset, base_file, image):
            dataset: Any = file[name]
        else:
            dataset = _replace_dataset(file, base_file, name, image, dropped_metadata)
        if source and base_file is not source.file:
            links = {"/", *(f"/{key}" for key in _collect_links(file))}
            for key, attribute in _iterate_other_contents(source.file, source.name):
                if key not in links or (attribute and attribute not in file[key].attrs):
                    dropped_metadata.append("the other contents of the source file")
        if not _get_filter_ids(dataset) or math.prod(dataset.chunks[:-2]) == 1:
            yield dataset
            return
        # Frames arrive a few at a time, and each write would recompress the chunks that span them.
        staging_array = raw.create_npy(temporary_path.with_name("frames"), image)
        yield staging_array
        for index in dataset.iter_chunks():
            dataset[index] = staging_array[index]


@contextlib.contextmanager
def _open_unbuffered(path: Path) -> Iterator[Any]:
    """Open or create the HDF5 file at `path` for writing, with no sieve buffer or chunk cache.

    HDF5 crashes if the disk fills while it flushes them.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 0, 0, 0)
    h5py.File(path, "a").close()
    file = h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDWR, access))
    try:
        yield file
    finally:
        try:
            file.close()
        except RuntimeError as error:
            raise OSError("the HDF5 file could not be closed") from error


def _can_reuse(dataset: Any, file: Any, image: ImageFile) -> bool:
    """Return whether `dataset` is stored inside `file` and can store `image` losslessly."""
    is_internal = dataset.file == file and not dataset.is_virtual and not dataset.external
    has_same_dtype = dataset.dtype.newbyteorder("=") == image.dtype
    return is_internal and has_same_dtype and set(_get_filter_ids(dataset)) <= _LOSSLESS_FILTERS


def _internalize_links(file: Any, base_file: Any, name: str) -> str:
    """Remove the external links along `name` in `file`, and return the resolved name.

    A linked group is copied in from `base_file`. This prevents writes to any other file.
    """
    while True:
        resolved_name, is_external = _resolve_soft_links(file, name)
        if not is_external:
            return resolved_name
        del file[resolved_name]
        if isinstance(group := base_file.get(resolved_name), h5py.Group):
            file.copy(group, resolved_name)


def _replace_dataset(
    file: Any, base_file: Any, name: str, image: ImageFile, dropped_metadata: list[str]
) -> Any:
    """Create the dataset `name` for `image` in `file`, a copy of `base_file`, and return it.

    It inherits the hard links and dimension scales of the dataset that it replaces.
    """
    old_dataset = base_file.get(name)
    name = _internalize_links(file, base_file, name)
    scales = []
    if (
        old_dataset is not None
        and old_dataset.file == base_file
        and "DIMENSION_LIST" in old_dataset.attrs
    ):
        dimensions = enumerate(file[name].dims)
        scales = [(axis, scale) for axis, dimension in dimensions for scale in dimension.values()]
        for axis, scale in scales:
            file[name].dims[axis].detach_scale(scale)
        scales = scales if old_dataset.shape == image.shape else []
    links = {} if old_dataset is None else _collect_links(base_file)
    aliases = [
        key
        for key, link in links.items()
        if not isinstance(link, h5py.SoftLink) and base_file.get(key) == old_dataset
    ]
    for key in (name, *aliases):
        if key in file:
            del file[key]

    source = image.format_metadata.get("HDF5")
    source_dataset = source.file[source.name] if source else None
    options = _get_storage_options(source_dataset, image)
    dataset = file.create_dataset(name, image.shape, image.dtype, **options)
    for key in aliases:
        if key not in file:
            file[key] = dataset
    for axis, scale in scales:
        dataset.dims[axis].attach_scale(scale)
    if source_dataset is None:
        nodata = np.array(image.nodata, image.dtype)
        dataset.attrs.update(zip(_NODATA_ATTRIBUTES, nodata, strict=False))
    else:
        stale_attributes = [] if scales else ["_Netcdf4Coordinates", "_Netcdf4Dimid"]
        nexus_target = _normalize_name(_get_string_attribute(source_dataset, "target"))
        if nexus_target[1:] not in (name[1:], *aliases):
            stale_attributes.append("target")
        _copy_attributes(source_dataset, dataset, stale_attributes, dropped_metadata)
    return dataset


def _get_storage_options(source_dataset: Any, image: ImageFile) -> dict[str, Any]:
    """Return `create_dataset` options: the fill value of `image`, and the source's chunking."""
    options: dict[str, Any] = {"fillvalue": image.nodata[0]} if image.nodata else {}
    if source_dataset is not None and source_dataset.chunks:
        options |= {"chunks": source_dataset.chunks, "maxshape": source_dataset.maxshape}
        # Always use gzip, because the parameters of other filters depend on the dtype.
        if _get_filter_ids(source_dataset):
            is_gzip = source_dataset.compression == "gzip"
            level = source_dataset.compression_opts if is_gzip else None
            options |= {"compression": "gzip", "compression_opts": level, "shuffle": True}
    return options


def _copy_attributes(
    source: Any, target: Any, stale_attributes: list[str], dropped_metadata: list[str]
) -> None:
    """Copy the attributes of dataset `source`, except `stale_attributes`, to dataset `target`.

    Those that depend on the dtype are converted. References are listed in `dropped_metadata`.
    """
    dtype_changed = source.dtype.newbyteorder("=") != target.dtype
    for key in source.attrs:
        if key in (*_DIMENSION_ATTRIBUTES, *stale_attributes):
            continue
        value = source.attrs[key]
        dtype = source.attrs.get_id(key).dtype
        if h5py.check_ref_dtype(dtype):
            dropped_metadata.append(f"the attribute {key}")
        elif dtype_changed and key in _TYPED_ATTRIBUTES and dtype.kind in "iuf":
            if target.dtype.kind == "f" or not np.isnan(value).any():
                target.attrs[key] = cast_saturating(np.asarray(value), target.dtype)
        elif dtype_changed and key == "MATLAB_class":
            target.attrs[key] = np.bytes_(_MATLAB_CLASSES.get(target.dtype.name, target.dtype.name))
        else:
            target.attrs.create(key, value, dtype=dtype)
