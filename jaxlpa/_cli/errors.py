"""Reporting user errors as one line with a remedy."""

import os
import sys
from pathlib import Path

EXPECTED_ERRORS = (ValueError, TypeError, OSError, MemoryError)
"""The exceptions that are reported without a traceback."""


def print_error(error: BaseException | str, path: Path | None = None) -> None:
    """Print `error` as one line on standard error, prefixed with `path` unless it names it."""
    message = str(error)
    if isinstance(error, MemoryError):
        message = "out of memory; split the input, or save it as a TIFF stack, .npy or HDF5."
    elif isinstance(error, OSError):
        file_name = f" ({error.filename})" if error.filename else ""
        cause = os.strerror(error.errno) if error.errno else error  # HDF5's message is verbose
        message = f"{cause}{file_name}; check the path, its permissions and free space."
    prefix = [] if path is None or str(path) in message else [f"{path}:"]
    print("Error:", *prefix, *message.split(), file=sys.stderr)
