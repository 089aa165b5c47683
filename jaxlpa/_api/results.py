"""From an estimator's result to a `Fit` in the user's units, axes and dtype."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._data.estimate import Estimate, Status
from .._data.normalization import AffineNormalization
from .._data.results import OUTLIER_SCALES, Fit, count_crossings
from .._execution.arrays import Array, get_array_namespace, to_jax
from .._execution.jit import jitted_unless_numpy


@jitted_unless_numpy
def build_fit(
    estimate: Estimate,
    observed: Array,
    normalization: AffineNormalization,
    offset_units: dict[tuple[int, ...], Any],
    arrange: Callable[[Array], Array],
    dimension: int = 0,
) -> Fit:
    """Return `estimate` in the user's units, with each array passed through `arrange`.

    `observed` is the normalized response. `offset_units` maps the exponents of each monomial after
    the constant to its unit. Scattered points run along the last axis, and have a `dimension`.
    """
    namespace = get_array_namespace(estimate, observed)
    row_count = observed.shape[-1]
    value = estimate.taylor[0]
    scale = estimate.scale[..., :row_count]
    status = estimate.status
    has_other_targets = value.shape[-1] > row_count
    targets = (..., slice(row_count if has_other_targets else 0, None))
    if not has_other_targets:
        is_filled = namespace.isnan(observed) & ~namespace.isnan(value)
        status = status | is_filled * np.uint8(Status.FILLED)

    def to_derivatives(coefficients: Sequence[Array]) -> dict[tuple[int, ...], Array]:
        derivatives = {}
        # A transformation sorts the keys of a dict, so restore the order of the monomials.
        orders = sorted(offset_units, key=lambda order: (-sum(order), order), reverse=True)
        for order, coefficient in zip(orders, coefficients, strict=False):
            factor = normalization.factor * (
                math.prod(map(math.factorial, order)) / offset_units[order]
            )
            derivatives[order] = arrange(
                coefficient[targets] * factor.astype(normalization.factor.dtype)
            )
        return derivatives

    crossings = None
    if dimension:
        crossings = count_crossings(estimate.stderr[..., :row_count], scale, dimension, -1)
        crossings = arrange(namespace.broadcast_to(crossings, value[targets].shape))
    location = value if estimate.location is None else estimate.location
    widths = estimate.bandwidth[targets]
    is_per_axis = widths.ndim > value.ndim
    return Fit(
        value=arrange(normalization.denormalize(value[targets])),
        stderr=arrange(normalization.denormalize_scale(estimate.stderr[targets])),
        bandwidth=namespace.stack([*map(arrange, widths)], -1) if is_per_axis else arrange(widths),
        status=arrange(status[targets]),
        scale=arrange(normalization.denormalize_scale(scale)),
        robustness=arrange(estimate.robustness),
        outliers=arrange(abs(observed - location[..., :row_count]) > OUTLIER_SCALES * scale),
        _derivatives=to_derivatives(estimate.taylor[1:]),
        _derivative_stderrs=to_derivatives(estimate.slope_stderrs),
        _crossing_count=crossings,
    )


def match_dtype(value: Array, data: object) -> Array:
    """Give `value` the dtype of `data` if that is a floating-point JAX array."""
    if isinstance(data, jax.Array) and jnp.issubdtype(data.dtype, jnp.floating):
        return value.astype(data.dtype)
    return value


def to_jax_fit(fit: Fit, data: object) -> Fit:
    """Return `fit` with JAX arrays, whose `value` has the floating-point dtype of `data`."""
    fit = to_jax(fit)
    return dataclasses.replace(fit, value=match_dtype(fit.value, data))
