"""Labeled and lazy arrays: an xarray keeps its coordinates, and a dask array stays lazy."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ..._data import inputs
from ..._data.axes import AxisLayout, parse_layout
from ..._data.poisson import Poisson
from ..._execution.arrays import get_working_dtype
from ..._execution.threads import bind_settings
from .chunks import ChunkReader, resolve_mosaic

_AXIS_OPTIONS = ("axes", "channel_axis")
_PER_SAMPLE_OPTIONS = ("mask", "scale")  # they may have the shape of the data
_OUTPUT_OPTIONS = ("out", "outliers_out")


def preserve_container[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function`, which is `denoise` or `despike`, return an xarray or dask array for one.

    With an output array or `return_fit`, only the names of the axes are used.
    """
    data_name = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        data: Any = arguments[0] if len(arguments) == 1 else options.get(data_name)
        is_labeled = _is_instance(data, "xarray", "DataArray")
        if not (is_labeled or _is_instance(data, "dask.array", "Array")):
            return function(*arguments, **options)
        options.pop(data_name, None)
        if is_labeled:
            options = _resolve_dimension_names(data.dims, options)
        has_output = any(options.get(option) is not None for option in _OUTPUT_OPTIONS)
        if options.get("return_fit") or has_output:
            return function(data, **options)
        if data.chunks is None:
            results = function(data, **options)
        else:
            results = _map_dask_array(
                wrapper, data_name, data.data if is_labeled else data, options
            )
        if not is_labeled:
            return results
        if not isinstance(results, tuple):
            return _copy_labels(data, results)
        cleaned, is_outlier = results
        return _copy_labels(data, cleaned), _copy_labels(data, is_outlier).drop_attrs(deep=False)

    return cast(Function, wrapper)


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return whether `value` is an instance of the named class, without importing its module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _copy_labels(data: Any, values: Any) -> Any:
    """Return `values` as an xarray with the coordinates and attributes of `data`."""
    labeled = data.copy(data=values)
    # The encoding for another dtype would round the result when it is saved.
    return labeled if values.dtype == data.dtype else labeled.drop_encoding()


def _resolve_dimension_names(dimensions: tuple, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with indices for names of `dimensions`, and xarrays in that axis order."""

    def resolve_axis(option: str, axis: Any) -> Any:
        if isinstance(axis, tuple | list):
            return tuple(resolve_axis(option, item) for item in axis)
        if not isinstance(axis, str):
            return axis
        if axis not in dimensions:
            raise ValueError(
                f"{option} names {axis!r}, which is not a dimension of the data; "
                f"use one of {dimensions}."
            )
        return dimensions.index(axis)

    def align_array(option: str, value: Any) -> Any:
        if not _is_instance(value, "xarray", "DataArray"):
            return value
        if not set(value.dims) <= set(dimensions):
            raise ValueError(
                f"{option} has the dimensions {value.dims}; "
                f"use a subset of the data's dimensions {dimensions}."
            )
        return value.variable.set_dims(dimensions).data

    axes = {key: resolve_axis(key, options[key]) for key in _AXIS_OPTIONS if key in options}
    arrays = {key: align_array(key, options[key]) for key in _PER_SAMPLE_OPTIONS if key in options}
    return options | axes | arrays


def _rechunk_to_whole_frames(data: Any, layout: AxisLayout) -> Any:
    """Return the dask array `data` with one chunk along each axis of `layout` and its channels."""
    whole_axes = [axis for axis in (*layout.axes, layout.channel_axis) if axis is not None]
    chunks = dict.fromkeys(whole_axes, -1)
    if any(len(data.chunks[axis]) > 1 for axis in whole_axes):
        chunks = dict.fromkeys(range(data.ndim), "auto") | chunks
    return data.rechunk(chunks)


def _map_dask_array(
    function: Callable[..., Any], data_name: str, data: Any, options: dict[str, Any]
) -> Any:
    """Apply `function` with `options` lazily to the dask array `data`, in tasks of whole frames."""
    import dask.array

    reader = ChunkReader(data_name, data, options.get("mask"), options.get("scale"))
    layout = parse_layout(data_name, reader.shape, options.get("axes"), options.get("channel_axis"))
    is_mosaic = resolve_mosaic(reader, layout, options.get("mosaic")).mosaic_period == 2
    data = _rechunk_to_whole_frames(data, layout)

    def broadcast_option(option: str) -> Any:
        array = dask.array.asanyarray(inputs.as_sliceable(option, options[option]))
        return dask.array.broadcast_to(array, data.shape).rechunk(data.chunks)

    def map_blocks(task: Callable[..., Any], dtype: Any, *arguments: Any) -> Any:
        meta = np.empty((0,) * data.ndim, dtype)
        return dask.array.map_blocks(task, *arguments, dtype=dtype, meta=meta)

    array_options = [
        option
        for option in _PER_SAMPLE_OPTIONS
        if not isinstance(options.get(option), Poisson | float | int | None)
    ]
    fixed_options = {key: value for key, value in options.items() if key not in array_options}
    fixed_options |= {"axes": layout.axes, "mosaic": is_mosaic, "progress": False}
    task = bind_settings(
        functools.partial(_call_on_block, function, array_options, fixed_options),
        jax_default_device=None,
    )
    arrays = data, *map(broadcast_option, array_options)
    if function.__name__ == "denoise":
        floats = inputs.as_floats(data_name, np.zeros(0, data.dtype))
        return map_blocks(task, np.result_type(floats, get_working_dtype()), *arrays)
    pairs = map_blocks(task, object, *arrays)
    cleaned = map_blocks(operator.getitem, data.dtype, pairs, 0)
    is_outlier = map_blocks(operator.getitem, bool, pairs, 1)
    return cleaned, is_outlier


def _call_on_block(
    function: Callable[..., Any],
    array_options: list[str],
    fixed_options: dict[str, Any],
    data: Any,
    *arrays: Any,
) -> Any:
    """Call `function` on one block of `data`. `arrays` are the blocks of the `array_options`."""
    return function(data, **fixed_options, **dict(zip(array_options, arrays, strict=True)))
