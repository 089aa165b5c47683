"""Overwrite protection for output files: path checks, file locks and a journal."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock


def check_outputs(
    outputs: Sequence[Path | None],
    inputs: Sequence[Path | None] = (),
    new_directory: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Raise ValueError if one of `outputs` cannot be written or would replace a file.

    With `overwrite`, existing files may be replaced, except for `inputs`. `new_directory` need not
    exist, because the caller creates it. Entries that are None are ignored.
    """
    used_paths = {path.resolve() for path in inputs if path is not None}
    input_ids = {_get_file_id(path) for path in used_paths} - {None}
    for path in filter(None, outputs):
        if path.resolve() in used_paths or _get_file_id(path) in input_ids:
            raise ValueError(f"{path} is also an input or another output; choose a new name.")
        if path.is_dir():
            raise ValueError(f"output {path} is a directory; pass a file name.")
        if path.exists() and not overwrite:
            raise ValueError(f"output {path} exists; choose a new name, or pass --overwrite.")
        directory = path.parent.parent if path.parent == new_directory else path.parent
        if not directory.is_dir():
            raise ValueError(f"output directory {directory} does not exist; create it first.")
        used_paths.add(path.resolve())


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers of `path`, or None if it is not a file.

    Unlike resolved paths, these also match on a case-insensitive file system.
    """
    return (path.stat().st_dev, path.stat().st_ino) if path.is_file() else None


@contextlib.contextmanager
def lock_outputs(
    outputs: Sequence[Path | None], inputs: Sequence[Path | None] = (), overwrite: bool = False
) -> Iterator[None]:
    """Hold an inter-process lock on each of `outputs`, and validate them with `check_outputs`.

    Blocks until no other command is writing these files.
    """
    check_outputs(outputs, inputs, overwrite=True)
    with contextlib.ExitStack() as locks:
        for path in sorted(path.resolve() for path in filter(None, outputs)):
            lock_path = path.with_name(f".jaxlpa-{path.name}.lock")
            locks.enter_context(filelock.FileLock(lock_path))
            # Removal is safe, because filelock does not acquire an unlinked file.
            locks.callback(_remove_lock_file, lock_path)
        check_outputs(outputs, overwrite=overwrite)
        yield


def _remove_lock_file(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot remove an open file
        path.unlink()


class Journal:
    """A log of the files written to `directory`, which lets an interrupted batch resume.

    An entry is a hash of `settings` and of the name, size and modification time of one source, of
    its target, and of the `inputs` that are common to the batch.
    """

    def __init__(self, directory: Path, settings: object, inputs: Sequence[Path | None]) -> None:
        self._path = directory / ".jaxlpa-written"
        self._batch_key = (settings, *map(_get_file_stamp, inputs))
        self._entries = set(self._path.read_bytes().split()) if self._path.exists() else set()

    def has_entry(self, source: Path, member: str | None, target: Path) -> bool:
        """Return whether `target` was written from `member` of `source`, and is up to date."""
        return self._hash_entry(source, member, target) in self._entries

    def add_entry(self, source: Path, member: str | None, target: Path) -> None:
        """Record that `target` was written from `member` of `source`."""
        with self._path.open("ab") as file:
            file.write(self._hash_entry(source, member, target) + b"\n")

    def _hash_entry(self, source: Path, member: str | None, target: Path) -> bytes:
        key = (self._batch_key, _get_file_stamp(source), member, _get_file_stamp(target))
        return hashlib.sha256(repr(key).encode(errors="replace")).hexdigest().encode()


def _get_file_stamp(path: Path | None) -> tuple[str, int, int] | None:
    """Return the name, size and modification time of `path`, or None if it is not a file."""
    if path is None or not path.is_file():
        return None
    return path.name, path.stat().st_size, path.stat().st_mtime_ns
