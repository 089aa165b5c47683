"""Uncompressed on-disk arrays, such as NumPy's .npy, read and written one slice at a time."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from .image_file import ImageFile, Index


@dataclasses.dataclass(frozen=True)
class RawArray:
    """A C-ordered array stored at byte `offset` of the file at `path`.

    Unlike a memory map, it keeps no pages resident, and a full disk raises OSError instead of
    crashing the process.
    """

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def check_file_size(self) -> None:
        """Raise ValueError if the file ends before the array does."""
        if self.path.stat().st_size < self.offset + math.prod(self.shape) * self.dtype.itemsize:
            raise ValueError("the file is truncated")

    def __getitem__(self, index: Index) -> np.ndarray:
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[index])

    def __setitem__(self, index: Index, values: np.ndarray) -> None:
        starts = [item.indices(size)[0] for item, size in zip(index, self.shape, strict=True)]
        values = np.ascontiguousarray(values, self.dtype)
        # The values are contiguous in the file from the last partially covered axis onward.
        partial_axes = [axis for axis, size in enumerate(self.shape) if values.shape[axis] < size]
        contiguous_axis = max(partial_axes, default=0)
        inner_zeros = (0,) * (values.ndim - contiguous_axis)
        with self.path.open("r+b") as file:
            for outer_index in np.ndindex(values.shape[:contiguous_axis]):
                corner = np.add(starts, outer_index + inner_zeros)
                flat_index = int(np.ravel_multi_index(tuple(corner), self.shape))
                file.seek(self.offset + flat_index * self.dtype.itemsize)
                file.write(values[outer_index].data)


def read_npy(path: Path) -> ImageFile:
    """Open a .npy file without loading its data. Pickled objects are rejected."""
    memory_map = np.lib.format.open_memmap(path, "r")
    if not memory_map.flags.c_contiguous:
        return ImageFile(memory_map)
    return ImageFile(RawArray(path, memory_map.offset, memory_map.shape, memory_map.dtype))


def create_npy(path: Path, image: ImageFile) -> RawArray:
    """Write a .npy header with the shape and dtype of `image`, and return the writable array."""
    with path.open("wb") as file:
        header = {"descr": image.dtype.str, "fortran_order": False, "shape": image.shape}
        np.lib.format.write_array_header_1_0(file, header)
        return RawArray(path, file.tell(), image.shape, image.dtype)
