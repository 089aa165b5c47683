"""Validation and conversion of the arrays and numbers that users pass."""

import contextlib
import operator
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._execution.arrays import Array, get_array_namespace, get_working_dtype, is_traced, to_numpy
from .._execution.jit import evaluate_eagerly, jitted_unless_numpy


class ArrayContainer(Protocol):
    """An object that converts to NumPy: a pandas column, an xarray, a tensor, an HDF5 data set."""

    def __array__(self) -> np.ndarray: ...


class Output(Protocol):
    """An object that supports slice assignment: an array, a memory map, an HDF5 data set."""

    dtype: np.dtype

    def __setitem__(self, key: tuple[slice, ...], value: np.ndarray, /) -> None: ...


ArrayLike = Array | ArrayContainer | Sequence | float | np.generic


def warn_caller(message: str) -> None:
    """Issue a `UserWarning` that points at the first calling line outside this package."""
    warnings.warn(
        message, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,)
    )


def as_floats(name: str, value: object) -> Array:
    """Convert the argument `name` to a floating-point array, with NaN where `value` is masked.

    A JAX array stays on its device. Anything else becomes a NumPy array, in float64 if float32
    cannot represent its dtype exactly.
    """
    try:
        is_jax = isinstance(value, jax.Array) or is_traced(value)
        array = evaluate_eagerly(jnp.asarray, value) if is_jax else read_array(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} is not an array of numbers: it is a {type(value).__name__} that NumPy cannot "
            "convert; give a rectangular array."
        ) from error
    if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
        raise TypeError(f"{name} has type {array.dtype}; give real numbers.")
    needs_float64 = array.dtype.itemsize > (4 if array.dtype.kind == "f" else 2)
    if isinstance(array, jax.Array):
        dtype = get_working_dtype() if needs_float64 else np.float32
        return evaluate_eagerly(lambda array: array.astype(dtype), array)
    floats = np.asarray(array).astype(np.float64 if needs_float64 else np.float32, copy=False)
    return np.where(np.ma.getmask(array), np.nan, floats) if np.ma.is_masked(array) else floats


def read_array(value: Any) -> np.ndarray:
    """Convert `value` to a NumPy array, and keep its mask if it has one."""
    if hasattr(value, "compute"):  # dask's `__array__` drops the mask
        value = value.compute()
    is_tensor = hasattr(value, "__dlpack__") and not isinstance(value, Array)
    if hasattr(value, "__array__") or not is_tensor:
        fallback_errors = [TypeError] if is_tensor else []  # after these, DLPack is tried
        with contextlib.suppress(*fallback_errors):
            array = np.asanyarray(value)
            if array.dtype == object and (isna := getattr(value, "isna", None)):  # pandas.NA
                array = np.where(isna(), np.nan, array)
            return array.astype(np.float64) if array.dtype == object else array
    # JAX reads half precision and a GPU's memory, but would round 64 bits to 32.
    with jax.enable_x64(True):
        return np.asarray(jnp.from_dlpack(value, copy=True))


def as_sliceable(name: str, value: Any) -> Any:
    """Return `value` as a real array in its original dtype, without reading it if it is on disk."""
    has_numpy_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    is_sliceable = has_numpy_dtype and hasattr(value, "__getitem__") and hasattr(value, "shape")
    is_in_memory = hasattr(value, "iloc") or hasattr(value, "__dlpack__")
    if isinstance(value, Array) or (is_sliceable and not is_in_memory):
        if value.dtype.kind in "biuf" or value.dtype == jnp.bfloat16:
            return value
    elif not is_traced(value):
        with contextlib.suppress(TypeError, ValueError):
            return as_sliceable(name, read_array(value))
    return as_floats(name, value)


def check_output(name: str, out: Any, data: Any, returns_jax: bool) -> None:
    """Raise unless `out`, the argument `name`, is None or can store a result shaped like `data`."""
    if out is None:
        return
    if returns_jax or isinstance(out, jax.Array) or not hasattr(out, "__setitem__"):
        raise TypeError(
            f"{name} has type {type(out).__name__}, but it must support slice assignment and "
            "cannot be combined with JAX arrays; omit it."
        )
    if tuple(getattr(out, "shape", ())) != tuple(data.shape):
        raise ValueError(f"{name} has shape {np.shape(out)}; give the data's {tuple(data.shape)}.")
    are_numpy = isinstance(out, np.ndarray) and isinstance(data, np.ndarray)
    if out is data or (are_numpy and np.may_share_memory(out, data)):
        raise ValueError(f"{name} is the input, which is still being read; give another array.")


def cast_saturating(values: Array, dtype: np.dtype) -> Array:
    """Cast finite `values` to `dtype`. For an integer type, round them and clip to its range."""
    namespace = get_array_namespace(values)
    if np.dtype(dtype).kind in "iu" and values.dtype != dtype:
        limits = np.iinfo(dtype)
        values = values.astype(namespace.result_type(values.dtype, np.float32))
        max_value = np.nextafter(limits.max + 1.0, 0, dtype=values.dtype)
        values = namespace.clip(namespace.rint(values), limits.min, max_value)
    return values.astype(dtype)


def broadcast_argument(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast `array` to the `shape` of the data, or raise an error about the argument `name`."""
    try:
        return array.__array_namespace__().broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {array.shape}; give one that broadcasts to the data's {shape}."
        ) from None


def check_positive(name: str, value: Any, *, or_zero: bool = False, or_nan: bool = False) -> Array:
    """Return `value` as floats, or raise if the argument `name` is not finite and positive.

    `or_zero` and `or_nan` also allow those values. A traced `value` is not checked.
    """
    array = as_floats(name, value)
    if not is_traced(array):
        is_invalid, example = to_numpy(evaluate_eagerly(_find_invalid, array, or_zero, or_nan))
        if is_invalid:
            allowed = "zero or more" if or_zero else "above zero"
            raise ValueError(f"{name} has the value {example:g}; give finite numbers {allowed}.")
    return array


@jitted_unless_numpy
def _find_invalid(array: Array, allows_zero: bool, allows_nan: bool) -> tuple[Array, Array]:
    """Return whether any entry of `array` is not finite and positive, and the first such entry."""
    namespace = get_array_namespace(array)
    entries = array.ravel()
    is_valid = ((entries >= 0) if allows_zero else (entries > 0)) & namespace.isfinite(entries)
    is_valid |= namespace.isnan(entries) & allows_nan
    return ~is_valid.all(), entries[is_valid.argmin()] if entries.size else entries.sum()


def check_positive_scalar(name: str, value: Any) -> Array:
    """Return `value` as a scalar of the working dtype, or raise unless it is a positive number."""
    array = check_positive(name, to_numpy(value))
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}; give one number.")
    return array.astype(get_working_dtype())


def check_per_axis(name: str, value: Any, dimension: int) -> Array:
    """Return `value` as floats, or raise unless it is positive and of shape () or (dimension,)."""
    array = check_positive(name, to_numpy(value))
    if array.shape not in ((), (dimension,)):
        raise ValueError(
            f"{name} has shape {array.shape}; give one number, or {dimension} for the axes."
        )
    return array


def check_spacing(value: Any, dimension: int) -> np.ndarray:
    """Validate the argument `spacing`, and return the sample distance along each grid axis."""
    spacing = check_per_axis("spacing", value, dimension)
    if is_traced(spacing):
        raise TypeError("spacing is traced; give concrete numbers, as it sets the window shapes.")
    return np.broadcast_to(np.asarray(spacing, float), dimension)


def check_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as a Python integer, or raise unless it is one in [minimum, maximum]."""
    allowed = f"of {minimum} or more" if maximum is None else f"from {minimum} to {maximum}"
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; give a concrete integer {allowed}.") from None
    if number < minimum or (maximum is not None and number > maximum):
        raise ValueError(f"{name} is {number}; give an integer {allowed}.")
    return number


def subtract_integer(array: jax.Array, origin: jax.Array) -> jax.Array:
    """Return ``array - origin`` as floats. Integers are subtracted exactly, before rounding."""
    origin = jnp.broadcast_to(origin, array.shape)
    if array.dtype.kind not in "iu":
        return array - origin
    distances = jnp.maximum(array, origin) - jnp.minimum(array, origin)
    distances = distances.view(f"u{origin.itemsize}")  # unsigned, in case the difference overflowed
    return jnp.where(array < origin, -1.0, 1.0) * distances


class Observations(NamedTuple):
    """The responses, with NaN where missing, and the weights and noise scale if they were given."""

    values: Array
    weights: Array | None
    scale: Array | None


def merge_missing(
    values: Array, *, mask: Any = None, weights: Any = None, scale: Any = None
) -> Observations:
    """Validate the arguments, set missing `values` to NaN, and divide `weights` by their maximum.

    A value is missing where `mask` is true, where its weight is zero or NaN, or where `scale` is
    NaN.
    """
    if not isinstance(values, jax.Array):  # NumPy data keep their precision on the host
        mask, weights, scale = to_numpy((mask, weights, scale))
    missing_masks = []
    if mask is not None:
        missing_masks.append(broadcast_argument("mask", as_floats("mask", mask), values.shape) != 0)
    if weights is not None:
        weights = check_positive("weights", weights, or_zero=True, or_nan=True)
        weights = broadcast_argument("weights", weights, values.shape)
        missing_masks.append(~(weights > 0))
    if scale is not None:
        scale = as_floats("scale", scale)
        scale = check_positive("scale", scale, or_zero=True, or_nan=scale.ndim > 0)
        scale = broadcast_argument("scale", scale, values.shape)
        missing_masks.append(get_array_namespace(scale).isnan(scale))
    namespace = get_array_namespace(values, missing_masks)
    for is_missing in missing_masks:
        values = namespace.where(is_missing, np.nan, values)
    if weights is not None:
        weights = namespace.where(namespace.isnan(values), 0, weights)
        max_weight = weights.max(initial=0)
        weights = weights / namespace.where(max_weight > 0, max_weight, 1)
        weights = weights.astype(get_working_dtype())
    return Observations(values, weights, scale)
