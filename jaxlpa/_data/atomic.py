"""Atomic file writes."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    The temporary file has another name and no suffix, so a killed process leaves nothing that could
    be mistaken for the output.
    """
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxlpa-") as directory:
        temporary_path = Path(directory) / "unfinished"
        yield temporary_path
        temporary_path.replace(target)
