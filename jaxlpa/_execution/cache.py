"""Compiled programs on disk, so that a new process neither traces nor compiles them again.

JAX's compilation cache is a setting of the whole process, and saves no tracing. An entry here is
named by a hash of everything that its code depends on, and begins with a checksum.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import platform
import sys
import tempfile
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

from . import devices
from .threads import get_cpu_count

MAX_CACHE_BYTES = 2**30
_SUFFIX = ".program"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CPU_INFO_PATH = Path("/proc/cpuinfo")
_CPU_INFO_KEYS = ("model name", "flags", "Features", "CPU implementer", "CPU part")
# The installation's description covers the code of these packages.
_VERSIONED_PACKAGES = frozenset(
    ("jaxlpa", "jax", "jaxlib", "equinox", "numpy", "ml_dtypes", "builtins", "functools", "copyreg")
)
# Only `jax.jit` itself honors these.
_DEBUG_SETTINGS = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
# These choose where arguments go. The key holds the resulting device instead.
_PLACEMENT_SETTINGS = ("jax_default_device", "jax_transfer_guard_host_to_device")
# JAX rejects a program with constants or host callbacks by one of these.
_SERIALIZATION_ERRORS = (
    jax.errors.JaxRuntimeError,
    NotImplementedError,
    pickle.PicklingError,
    ValueError,
)


class StoredProgram:
    """A function under `jax.jit` whose executables are stored on disk.

    `build_jitted` returns the jitted function. `description` is a picklable value that identifies
    its code; with None, nothing is stored.
    """

    def __init__(self, build_jitted: Callable[[], Any], description: object) -> None:
        self._build_jitted = build_jitted
        self._description = description
        self._executables: dict[tuple, Callable] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def jitted(self) -> Any:
        """The jitted function. It is built lazily, since that may start the compiler."""
        return self._build_jitted()

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        if devices.is_tracing(leaves):
            return self.jitted(*arguments)
        device = devices.get_default_device()
        settings = jax.config.values
        is_elsewhere = any(
            isinstance(leaf, jax.Array) and list(leaf.devices()) != [device] for leaf in leaves
        )
        is_debugging = any(settings[name] for name in _DEBUG_SETTINGS)
        if is_elsewhere or is_debugging or not isinstance(device, jax.Device):
            return self.jitted(*arguments)
        settings |= dict.fromkeys(_PLACEMENT_SETTINGS)
        key = device, tuple(settings.values()), describe_arrays(leaves)
        with self._lock:  # threads that call one program wait for one compilation
            executable = self._executables.get(key)
            if executable is None:
                executable = self._executables[key] = self._load_or_compile(
                    arguments, device, settings
                )
        return executable(*arguments)

    def _load_or_compile(self, arguments: tuple, device: Any, settings: dict) -> Callable:
        """Return the executable for `arguments` from the disk, or compile and store it."""
        signature = describe_arrays(jax.tree.leaves(arguments))
        cache_key = self._description, device.id, device.device_kind, str((settings, signature))
        path = None if self._description is None else _get_entry_path(cache_key)
        if path is None:
            return self.jitted
        if (executable := _load_entry(path, arguments, device)) is not None:
            return executable
        # An executable that JAX's cache has loaded would be serialized without its machine code.
        if settings["jax_compilation_cache_dir"]:
            return self.jitted
        executable = self.jitted.lower(*arguments).compile()
        _store_entry(path, executable)
        return executable


def describe_arrays(leaves: list) -> tuple:
    """Return what a compiled program depends on in each leaf: shape, dtype and weak type."""
    return tuple(
        (leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
        if eqx.is_array(leaf)
        else type(leaf).__name__
        for leaf in leaves
    )


class _KeyPickler(pickle.Pickler):
    """Serializes a cache key. It rejects user code, which can change while its name stays."""

    def reducer_override(self, obj: Any) -> Any:
        if typing.get_origin(obj):  # a bound method carries its annotations
            return str, (repr(obj),)
        definition = obj if isinstance(obj, type | FunctionType) else type(obj)
        if (definition.__module__ or "").partition(".")[0] not in _VERSIONED_PACKAGES:
            raise pickle.PicklingError
        if isinstance(obj, FunctionType) and "<" not in obj.__qualname__:  # no closure or lambda
            return str, (f"{obj.__module__}.{obj.__qualname__}",)
        return NotImplemented


def _get_entry_path(cache_key: object) -> Path | None:
    """Return the path of an entry; None if the cache is off or `cache_key` holds user code."""
    directory = _open_directory(os.environ.get("JAXLPA_CACHE_DIR"))
    if directory is None:
        return None
    serialized = io.BytesIO()
    pickler = _KeyPickler(serialized)
    pickler.fast = True  # without memoization, equal values give equal bytes
    capacity = devices.get_batch_element_count(), get_cpu_count()
    runtime = devices.get_default_device().client.platform_version, os.environ.get("XLA_FLAGS")
    try:
        pickler.dump((cache_key, capacity, runtime, _describe_code(), _describe_processor()))
    except pickle.PicklingError, AttributeError, TypeError, ValueError:
        return None
    return directory / (hashlib.sha256(serialized.getvalue()).hexdigest() + _SUFFIX)


@functools.cache
def _describe_code() -> tuple:
    """Return a hash of this package's source, and the versions of Python and the libraries."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    versions = [vars(library).get("__version__") for library in (jax, jaxlib, eqx, np)]
    return source_hash, versions, sys.version


@functools.cache
def _describe_processor() -> tuple:
    """Return the processor's model and instruction set extensions, for which XLA compiles."""
    if not _CPU_INFO_PATH.exists():
        extensions = (np.show_config("dicts") or {}).get("SIMD Extensions")
        return platform.machine(), platform.processor(), str(extensions)
    first_core = _CPU_INFO_PATH.read_text().partition("\n\n")[0].splitlines()
    return platform.machine(), *(line for line in first_core if line.startswith(_CPU_INFO_KEYS))


def _open_directory(selected: str | None) -> Path | None:
    """Return the cache directory; None if it is off, or if another user could put code in it."""
    if selected == "":
        return None
    directory = Path(selected or platformdirs.user_cache_dir("jaxlpa")) / "programs"
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return None
    if os.name != "posix":
        return directory
    is_private = status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022
    return directory if is_private else None


def _load_entry(path: Path, arguments: tuple, device: Any) -> Callable | None:
    """Return the executable at `path`, or None if it is absent, damaged or rejected by XLA."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum = entry[:_CHECKSUM_BYTES]
    payload = entry[_CHECKSUM_BYTES:]
    if hashlib.sha256(payload).digest() != checksum:
        return None
    with contextlib.suppress(OSError):  # the cache may be read-only
        os.utime(path)
    code, outputs = pickle.loads(payload)
    input_tree = jax.tree.structure((arguments, {}))
    output_tree = jax.tree.structure(outputs)
    try:
        return serialize_executable.deserialize_and_load(
            code, input_tree, output_tree, device.client, [device]
        )
    except jax.errors.JaxRuntimeError:
        return None


def _store_entry(path: Path, executable: Any) -> None:
    """Write `executable` to `path` atomically, unless it cannot be serialized or written."""
    try:
        code, _, output_tree = serialize_executable.serialize(executable)
    except _SERIALIZATION_ERRORS:
        return
    # A tree of zeros stands for its structure, since that of a module does not survive pickling.
    payload = pickle.dumps((code, output_tree.unflatten([0] * output_tree.num_leaves)))
    # The disk may be full or read-only, and another process may delete entries meanwhile.
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as file:
            file.write(hashlib.sha256(payload).digest() + payload)
        os.replace(file.name, path)
        _evict_entries(path.parent)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_CACHE_BYTES`."""
    statuses = {path: path.stat() for path in directory.glob("*" + _SUFFIX)}
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
