"""Smooth photon counts: a noise scale that follows the signal, and a correction of the flux.

A robust fit is biased low on skewed noise. By how much depends on the contrast, so it is measured:
the residuals of all but the outliers are made to sum to zero over a wide window.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from .._core.contrasts import Squared
from .._data.bandwidth import Neighbors
from .._data.design import Design
from .._data.inputs import Observations
from .._data.options import SmoothingOptions, check_options
from .._data.poisson import Poisson, compute_robust_fit_scale
from .._data.results import OUTLIER_SCALES, Fit, map_target_fields
from .._execution.arrays import Array, get_array_namespace
from .columns import smooth_columns

_POOLED_ROW_COUNT = 512  # observations over which the flux is conserved


def fit_counts(
    noise_model: Poisson,
    data: Observations,
    fit: Callable[[Observations], Fit],
    pool: Callable[[Array], Array],
    take_observed: Callable[[Array], Array] = lambda values: values,
) -> Fit:
    """Apply `fit` to counts, with scales from a pilot fit to their Anscombe transform.

    `fit` and `pool`, a wide local mean, estimate at some points. `take_observed` selects the
    observations among those.
    """
    ones = get_array_namespace(data.values).ones_like(data.values)
    pilot = fit(data._replace(values=noise_model.stabilized(data.values), scale=ones))
    fit_scale = compute_robust_fit_scale(noise_model, noise_model.counts(pilot.value))
    biased = fit(data._replace(scale=take_observed(fit_scale)))
    sums = map(pool, noise_model.imbalance(data.values, take_observed(biased.value)))
    value = noise_model.corrected(biased.value, *sums)
    return dataclasses.replace(
        biased,
        value=value,
        stderr=biased.stderr * noise_model.scale(value) / fit_scale,
        scale=noise_model.scale(take_observed(value)),
        outliers=abs(noise_model.residuals(data.values, take_observed(value))) > OUTLIER_SCALES,
    )


def smooth_points(
    design: Design, data: Observations, options: SmoothingOptions, noise_model: Poisson | None
) -> Fit:
    """Smooth columns at scattered points: as counts if there is a `noise_model`."""
    if noise_model is None:
        return smooth_columns(design, data, options)
    row_count, dimension = design.x.shape
    design = design.with_x_among_points()
    pooling = check_options(dimension, Neighbors(_POOLED_ROW_COUNT), 0, Squared(), None, None)

    def pool(values: Array) -> Array:
        namespace = get_array_namespace(values, data)
        values = namespace.where(namespace.isnan(data.values), np.nan, values)
        return smooth_columns(
            design, data._replace(values=values, scale=namespace.ones_like(values)), pooling
        ).value

    smooth = functools.partial(smooth_columns, design, options=options)
    fit = fit_counts(noise_model, data, smooth, pool, lambda values: values[:row_count])
    return fit if design.at is None else map_target_fields(lambda field: field[row_count:], fit)
