"""Compiled programs on the disk."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from numpy.testing import assert_array_equal

from jaxlpa import Contrast, Huber, lepski
from jaxlpa._execution import cache, jit


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLPA_CACHE_DIR", str(tmp_path))
    jax_cache_directory = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    yield tmp_path / "programs"
    jax.config.update("jax_compilation_cache_dir", jax_cache_directory)
    reset_cache()
    jit._get_program.cache_clear()


def call_with_empty_memory_cache(count=2):
    """Call a program as a new process would."""
    jit._get_program.cache_clear()
    return lepski(np.eye(count), np.full(count, 0.5))


def test_stored_program_is_not_retraced_and_damaged_entry_is_rebuilt(cache_directory, compilations):
    settings, expected = dict(jax.config.values), call_with_empty_memory_cache()
    (entry,), entry_size = cache_directory.iterdir(), next(cache_directory.iterdir()).stat().st_size
    compilations.clear()
    assert_array_equal(call_with_empty_memory_cache(), expected)
    assert not compilations and jax.config.values == settings
    entry.write_bytes(entry.read_bytes()[: entry_size // 2])
    assert_array_equal(call_with_empty_memory_cache(), expected)
    assert compilations and entry.stat().st_size > 0.9 * entry_size


def test_nothing_is_stored_while_the_jax_cache_is_enabled(cache_directory):
    jax.config.update("jax_compilation_cache_dir", str(cache_directory.parent / "jax"))
    call_with_empty_memory_cache()
    assert not list(cache_directory.iterdir())


def test_the_cache_is_bounded(cache_directory, monkeypatch):
    call_with_empty_memory_cache(2)
    (old,) = cache_directory.iterdir()
    os.utime(old, (0, 0))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1.7 * old.stat().st_size)
    call_with_empty_memory_cache(3)
    assert len(list(cache_directory.iterdir())) == 1 and not old.exists()


@pytest.mark.skipif(os.name != "posix", reason="it tests permissions")
def test_world_writable_or_uncreatable_directory_is_not_used(cache_directory, monkeypatch):
    expected = call_with_empty_memory_cache()
    assert cache_directory.stat().st_mode & 0o077 == 0
    cache_directory.chmod(0o777)
    call_with_empty_memory_cache(3)
    (entry,) = cache_directory.iterdir()
    monkeypatch.setenv("JAXLPA_CACHE_DIR", str(entry))
    assert_array_equal(call_with_empty_memory_cache(), expected)


class Doubled(Contrast):
    def rho(self, r):
        return 2 * r**2


def test_user_defined_code_is_not_stored(cache_directory):
    assert jit.call_jitted(Doubled().psi, np.ones(2, np.float32))[0] == 4
    assert not list(cache_directory.iterdir())
    assert jit.call_jitted(Huber().psi, np.ones(2, np.float32))[0] == 1
    assert list(cache_directory.iterdir())


def test_any_jax_setting_selects_another_entry(cache_directory):
    call_with_empty_memory_cache()
    with jax.numpy_dtype_promotion("strict"):
        jit.call_jitted(Huber().psi, np.ones(2, np.float32))
    jit.call_jitted(Huber().psi, np.ones(2, np.float32))
    assert len(list(cache_directory.iterdir())) == 3


def test_another_processor_selects_another_entry(cache_directory, tmp_path, monkeypatch, request):
    request.addfinalizer(cache._describe_processor.cache_clear)
    monkeypatch.setattr(cache, "_CPU_INFO_PATH", tmp_path / "cpuinfo")
    for flags in ("avx2", "avx2 sse4a", "avx2"):
        (tmp_path / "cpuinfo").write_text(f"model name : A\nflags : {flags}\n")
        cache._describe_processor.cache_clear()
        call_with_empty_memory_cache()
    assert len(list(cache_directory.iterdir())) == 2


def test_a_read_only_cache_is_used(cache_directory, compilations, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    expected = call_with_empty_memory_cache()
    monkeypatch.setattr(os, "utime", raise_permission_error)
    compilations.clear()
    assert_array_equal(call_with_empty_memory_cache(), expected)
    assert not compilations


def test_a_program_with_a_host_callback_runs_and_is_not_stored(cache_directory):
    def negate_on_host(array):
        return jax.pure_callback(np.negative, array, array)

    program = jit.store_program(negate_on_host, "description", False)
    assert_array_equal(program(np.ones(2, np.float32)), -1)
    assert not list(cache_directory.iterdir())


def test_an_unexpected_error_is_not_swallowed(cache_directory, monkeypatch):
    monkeypatch.setattr(cache.serialize_executable, "serialize", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call_with_empty_memory_cache()


@pytest.mark.slow
def test_a_second_process_compiles_no_estimator(tmp_path):
    script = """
import jax, jaxlpa, numpy as np
seconds = []
jax.monitoring.register_event_duration_secs_listener(lambda _, time, **__: seconds.append(time))
x = np.random.default_rng(0).normal(size=(200, 3))
fits = jaxlpa.regress(x, x[:, 0] ** 2).coefficients, jaxlpa.smooth(*x.T[:2], bandwidth=1).value
print(len(seconds), np.concatenate(fits).sum())
"""
    environment = {k: v for k, v in os.environ.items() if not k.endswith("CACHE_DIR")}
    options = {"env": environment | {"XDG_CACHE_HOME": str(tmp_path)}, "text": True}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], **options).split() for _ in range(2)
    )
    assert first[1] == second[1] and int(second[0]) < 10 < int(first[0])
    assert sys.platform != "linux" or list(tmp_path.glob("jaxlpa/programs/*"))
