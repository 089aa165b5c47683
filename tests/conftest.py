"""Configuration and fixtures for all the tests."""

import os
import shlex
import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxlpa import Absolute, Huber, LeastFavorable
from jaxlpa._cli import main
from jaxlpa._execution import devices

jax.config.update("jax_numpy_rank_promotion", "raise")


# These flags halve the compile time and affect only run time. The slow tests run without them.
FAST_COMPILE_FLAGS = (
    "--xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)


def pytest_configure(config):
    """Enable `FAST_COMPILE_FLAGS` for the default test selection, if XLA accepts them."""
    if config.option.markexpr == "not slow" and "XLA_FLAGS" not in os.environ:
        # XLA aborts on a flag that it does not know.
        probe = [sys.executable, "-c", "import jax; jax.devices('cpu')"]
        flags = {"XLA_FLAGS": FAST_COMPILE_FLAGS}
        if subprocess.run(probe, env=os.environ | flags, capture_output=True).returncode == 0:
            os.environ.update(flags)


@pytest.fixture(scope="session", autouse=True)
def _configure_compilation_cache(tmp_path_factory, worker_id):
    """Give the workers of a run one compilation cache, since compiling dominates the run time."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory if worker_id == "master" else directory.parent
    os.environ["JAXLPA_CACHE_DIR"] = ""  # tests count compilations, and patch what is compiled
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    jax.config.update("jax_compilation_cache_max_size", 2**32)  # this makes JAX lock the directory


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def float64():
    """Enables JAX's 64-bit mode for the test."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def as_accelerator(monkeypatch):
    """A function that mocks the default device, so that the CPU runs the GPU code path."""
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 2**30})
    return lambda: monkeypatch.setattr(devices, "get_default_device", lambda: device)


@pytest.fixture(params=["default", pytest.param("accelerator", marks=pytest.mark.slow)])
def both_code_paths(request, as_accelerator):
    """Runs the test on the default device's code path, and again on the GPU code path."""
    if request.param == "accelerator":
        as_accelerator()


@pytest.fixture
def compilations():
    """The names of the tracing and compiling events since the list was last cleared."""
    events = []

    def record_event(event, *_, **__):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture
def build_contrast():
    """A function that builds a `Contrast` from its specification in a file of tests/stored/."""

    def build_from_spec(spec):
        if "beta" in spec:
            return LeastFavorable(spec["beta"], spec["b"], spec.get("form", "exact"))
        return Huber(spec["gamma"]) if "gamma" in spec else Absolute()

    return build_from_spec


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs ``jaxlpa ARGUMENTS`` in an empty directory.

    It returns the exit status, standard output and standard error.
    """
    monkeypatch.chdir(tmp_path)

    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run_command(arguments):
        monkeypatch.setattr("sys.argv", ["jaxlpa", *shlex.split(arguments)])
        status = 0
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            try:
                main()
            except SystemExit as exit_request:
                status = exit_request.code
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def smooth_noisy_image(rng):
    """A smooth 64 x 64 image with values near 100, plus Gaussian noise of standard deviation 2."""
    rows, columns = np.mgrid[:64, :64]
    return 100 + 20 * np.sin(rows / 15) * np.cos(columns / 19) + 2 * rng.standard_normal((64, 64))


@pytest.fixture
def image_with_hot_pixel(smooth_noisy_image):
    """`smooth_noisy_image` with the pixel (20, 20) set to 250."""
    return np.where(np.arange(64 * 64).reshape(64, 64) == 20 * 64 + 20, 250, smooth_noisy_image)


@pytest.fixture
def run_cli_checked(run_cli):
    """Like `run_cli`, but asserts exit status 0 and returns standard output and standard error."""

    def run_command(arguments):
        status, output, errors = run_cli(arguments)
        assert status == 0, errors
        return output, errors

    return run_command
