"""Adapters for user-defined signals, noises, designs and estimators.

In one dimension, the user's functions receive positions of shape (n,) instead of (n, 1).
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._data.results import Fit
from .._execution import guards
from .._execution.arrays import get_working_dtype
from ._designs import SamplingDesign
from ._measures import EstimatorOutput
from ._methods import (
    ELEMENTS_PER_OBSERVATION,
    MAX_PAIRS_PER_OBSERVATION,
    DataShape,
    PreparedEstimator,
    StudyEstimator,
    extract_output,
)
from ._noises import NoiseSampler
from ._signals import Signal


def squeeze_positions(positions: Any) -> Any:
    """Convert `positions` of shape (n, 1) to (n,), and return those of shape (n, d) unchanged."""
    return positions[:, 0] if positions.shape[1] == 1 else positions


def _make_abstract_array(*shape: int) -> jax.ShapeDtypeStruct:
    """Return an abstract array of `shape` and the working dtype."""
    return jax.ShapeDtypeStruct(shape, get_working_dtype())


def _can_trace(function: Callable[..., Any], *arguments: Any) -> bool:
    """Return whether JAX can trace `function(*arguments)`."""
    try:
        jax.eval_shape(function, *arguments)
    except Exception:  # other libraries raise errors of any type when they get a tracer
        return False
    return True


def _check_length(values: Any, length: int) -> Any:
    """Return `values`, the result of a user's function, which must have shape (length,)."""
    if np.shape(values) != (length,):
        raise ValueError(f"the function returned shape {np.shape(values)}; return ({length},).")
    return values


def wrap_signal(function: Callable[[Any], Any], dimension: int) -> Signal:
    """Adapt the signal `function(x)`. If JAX cannot trace it, it runs in a host callback."""

    def call_function(x: Any) -> Any:
        return function(squeeze_positions(x))

    def evaluate_on_host(x: Any) -> np.ndarray:
        return np.asarray(_check_length(call_function(np.asarray(x)), len(x)), x.dtype)

    def evaluate(x: Array) -> Array:
        if _can_trace(call_function, x):
            return _check_length(call_function(x), len(x))
        result = _make_abstract_array(len(x))
        return jax.pure_callback(evaluate_on_host, result, x, vmap_method="sequential")

    return Signal(evaluate, dimension)


def _call_sampler(function: Callable[..., Any], key: Array, *arguments: Any) -> Any:
    """Return `function(key, *arguments)`, or raise ValueError if it does not depend on `key`."""
    keys = jax.random.split(key, 2)
    values = function(key, *arguments)
    try:  # `out_axes=None` raises if and only if the result depends on the mapped key
        jax.eval_shape(jax.vmap(lambda key: function(key, *arguments), out_axes=None), keys)
    except ValueError:
        return values
    raise ValueError(
        "the function ignores its key, so every replication would get the same draw; "
        "draw with jax.random and that key."
    )


def wrap_noise(function: Callable[..., Array]) -> NoiseSampler:
    """Adapt additive noise, `function(key, x)`, or observations, `function(key, x, signal)`."""
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
        for parameter in inspect.signature(function).parameters.values()
    )
    takes_signal = required_count > 2

    def draw_observations(key: Array, x: Array, truth: Array) -> Array:
        positions = squeeze_positions(x)
        if takes_signal:
            return _check_length(_call_sampler(function, key, positions, truth), len(x))
        return truth + _check_length(_call_sampler(function, key, positions), len(x))

    return draw_observations


def wrap_design(source: Callable[..., Any] | np.ndarray) -> SamplingDesign:
    """Adapt `source`: an array of fixed positions, or a sampler `source(key, n)`."""

    def draw(key: Array, n: int, dimension: int) -> Array:
        positions = _call_sampler(source, key, n) if callable(source) else source
        x = jnp.asarray(positions, get_working_dtype())
        if x.shape not in ((n, dimension), (n,) * (dimension == 1)):
            raise ValueError(
                f"the design has shape {x.shape}; give ({n}, {dimension}), or other sizes."
            )
        return x.reshape(n, dimension)

    # The density is unknown, so any window may contain all the observations.
    return SamplingDesign(draw, max_density=guards.HUGE)


def _check_output(output: EstimatorOutput, point_count: int) -> EstimatorOutput:
    """Return `output`, whose values and standard errors must have shape (point_count,)."""
    _check_length(output.values, point_count)
    if output.stderr is not None:
        _check_length(output.stderr, point_count)
    return output


def wrap_estimator(function: Callable[..., Any], label: str) -> StudyEstimator:
    """Adapt `function(x, y, at)`, which returns values, (values, stderr) or a `Fit`.

    If JAX cannot trace it, it runs on the host, where an exception counts as a failed fit and
    issues a warning that names `label`.
    """

    def call_estimator(x: Any, y: Any, at: Any) -> EstimatorOutput:
        result = function(squeeze_positions(x), y, squeeze_positions(at))
        if isinstance(result, Fit):
            return extract_output(result)
        if hasattr(result, "stderr"):
            return EstimatorOutput(result.value, result.stderr)
        if isinstance(result, tuple):
            return EstimatorOutput(*result[:2])
        return EstimatorOutput(result)

    def call_traced(x: Array, y: Array, at: Array) -> EstimatorOutput:
        return _check_output(call_estimator(x, y, at), len(at))

    def call_catching_errors(x: np.ndarray, y: np.ndarray, at: np.ndarray) -> EstimatorOutput:
        try:
            output = call_estimator(x, y, at)
        except Exception as error:
            warnings.warn(f"{label} raised {error!r}; that fit counts as failed.", stacklevel=1)
            output = EstimatorOutput(np.full(len(at), np.nan))
        if output.outliers is None:
            output = output._replace(outliers=np.full(len(y), np.nan))
        return _check_output(output, len(at))

    @functools.cache
    def prepare(shape: DataShape) -> PreparedEstimator:
        x = _make_abstract_array(shape.n, shape.dimension)
        y = _make_abstract_array(shape.n)
        at = _make_abstract_array(shape.point_count, shape.dimension)
        pair_count = min(shape.point_count, MAX_PAIRS_PER_OBSERVATION)
        element_count = shape.n * max(ELEMENTS_PER_OBSERVATION, pair_count)
        if _can_trace(call_estimator, x, y, at):
            return PreparedEstimator(call_traced, element_count)
        return PreparedEstimator(call_catching_errors, element_count, runs_on_host=True)

    return StudyEstimator(lambda shape, _: prepare(shape), traced_options={}, cache_key=label)
