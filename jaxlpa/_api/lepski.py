"""`lepski`: Lepski's rule on any estimates."""

import numpy as np

from .._core.lepski import select_bandwidth
from .._data import inputs
from .._data.inputs import ArrayLike
from .._execution import devices
from .._execution.arrays import (
    Array,
    get_array_namespace,
    get_working_dtype,
    is_traced,
    pad_to,
    to_jax,
    to_numpy,
)
from .._execution.jit import call_jitted, evaluate_eagerly, get_padded_length
from .._execution.sharding import on_argument_devices


@on_argument_devices
def lepski(estimates: ArrayLike, thresholds: ArrayLike) -> Array:
    """Select a bandwidth at each point by Lepski's rule, equation (4.5).

    The result is the smallest k with ``|estimates[k] - estimates[l]| <= thresholds[l]`` for every
    l > k. The last k always passes. A NaN estimate is neither selected nor compared with.

    Parameters
    ----------
    estimates : array of shape (bandwidths, ...)
        The estimates of any estimator, widest bandwidth first.
    thresholds : array
        One number, one per bandwidth, or an array whose axes are the leading ones of `estimates`.

    Returns
    -------
    array of integers, of shape (...)
        The index of the selected bandwidth. It has no useful derivative.

    Examples
    --------
    >>> import jaxlpa
    >>> print(jaxlpa.lepski([[1.0, 5.0], [1.1, 2.0], [0.9, 2.2]], [0.1, 0.2, 0.4]))
    [0 1]
    """
    returns_jax = devices.returns_jax(estimates, thresholds)
    estimates = inputs.as_floats("estimates", estimates)
    thresholds = inputs.as_floats("thresholds", thresholds)
    if estimates.ndim == 0 or len(estimates) == 0:
        raise ValueError(f"estimates has shape {estimates.shape}; put the bandwidths on axis 0.")
    if (
        not is_traced(thresholds)
        and (lowest := to_numpy(evaluate_eagerly(_find_lowest, thresholds))) < 0
    ):
        raise ValueError(
            f"thresholds has the negative value {lowest:g}; pass distances of zero or more."
        )
    dtype = get_working_dtype()
    thresholds = thresholds.reshape(thresholds.shape + (1,) * (estimates.ndim - thresholds.ndim))
    thresholds = inputs.broadcast_argument("thresholds", thresholds.astype(dtype), estimates.shape)
    if isinstance(estimates, np.ndarray) and estimates.itemsize > dtype.itemsize:
        estimates = _subtract_medians(estimates)
    point_count = estimates.size // len(estimates)
    shape = (get_padded_length(point_count, estimates, thresholds),)
    rows = (
        pad_to(array.astype(dtype).reshape(len(array), -1), shape)
        for array in (estimates, thresholds)
    )
    selected = call_jitted(select_bandwidth, *rows)[:point_count].reshape(estimates.shape[1:])
    return to_jax(selected) if returns_jax else selected


def _find_lowest(thresholds: Array) -> Array:
    """Return the minimum of `thresholds` and zero, ignoring NaN."""
    return get_array_namespace(thresholds).nanmin(thresholds, initial=0)


def _subtract_medians(estimates: np.ndarray) -> np.ndarray:
    """Center each point's estimates, so that float32 resolves their differences."""
    ordered = np.sort(np.where(np.isfinite(estimates), estimates, np.nan), axis=0)
    middle = np.sum(~np.isnan(ordered), axis=0, keepdims=True) // 2
    return estimates - np.nan_to_num(np.take_along_axis(ordered, middle, axis=0))
