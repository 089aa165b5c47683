"""The estimator (2.5) exactly, at any points and bandwidths: nothing is estimated or selected."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.basis import evaluate_monomials
from .._core.contrasts import Absolute, Contrast
from .._core.criterion import Window
from .._core.fit import fit_windows
from .._core.kernels import Kernel, evaluate_kernel
from .._core.l1_ball import L1Ball
from .._core.quantiles import compute_weighted_median, compute_weighted_quantiles, estimate_log_mad
from .._data.estimate import build_status
from .._execution.arrays import Array, ceil_div, is_traced, round_up_to_bucket, take_rows
from .._execution.batching import (
    BatchBudget,
    Batches,
    flatten_batches,
    get_batch_size,
    list_batch_items,
    map_batches,
)
from .._execution.jit import evaluate_eagerly, jitted
from .._geometry.neighborhoods import (
    TapCapacity,
    bound_traced_taps,
    count_max_taps,
    map_neighborhoods,
)
from .._geometry.points import CompensatedArray, Neighborhoods, PointSet
from .problem import Positions, list_points

_TOLERANCE = {4: 1e-4, 8: 1e-10}  # relative to a window's spread, by the bytes in a float
_MAX_SPREAD_PER_CORNER = 10  # the tolerance follows the contrast's constant if that is far smaller
_TAP_BUCKET_STEP = 8
_BATCH_BUDGET = BatchBudget(thread_divisor=8, device_divisor=16)


class LocalObservations(NamedTuple):
    """Finite observations. A missing one has weight zero."""

    x: CompensatedArray
    y: CompensatedArray
    weights: Array


class LocalSolution(NamedTuple):
    """Fits of shape (points, bandwidths, ...)."""

    offset: Array
    """What was subtracted from y before the fit."""
    coefficients: Array
    loss_sum: Array
    """The sum in (2.4), without the factor 1 / (n h^d)."""
    status: Array


class LocalPolynomialFit(eqx.Module):
    """Fits every bandwidth at a batch of points."""

    contrast: Contrast
    bound: Array | None
    widths: Array
    """(bandwidths, d), in normalized units."""
    degree: int = eqx.field(static=True)
    kernel: Kernel = eqx.field(static=True)

    def __call__(self, batch: tuple[CompensatedArray, LocalObservations, Array]) -> LocalSolution:
        """Fit at some points, given their taps (points or 1, taps) and whether those are limited.

        If they are, the last tap only shows whether the window is truncated.
        """
        points, taps, is_limited = batch

        def fit_point(point: CompensatedArray, taps: LocalObservations) -> LocalSolution:
            offsets = taps.x.minus(point.take(None))
            return jax.vmap(lambda widths: self._fit(offsets / widths[None], taps, is_limited))(
                self.widths
            )

        if len(taps.weights) == 1:
            return jax.vmap(fit_point, (0, None))(points, take_rows(taps, 0))
        return jax.vmap(fit_point)(points, taps)

    def _fit(self, z: Array, taps: LocalObservations, is_limited: Array) -> LocalSolution:
        """Minimize the criterion of one window, whose offsets `z` are in bandwidths."""
        kernel = evaluate_kernel(self.kernel, z)
        weights = jnp.where(is_limited & (np.arange(len(z)) == len(z) - 1), 0, taps.weights)
        y, tap_weights = lax.stop_gradient((taps.y.high, kernel * weights))
        # Only `Absolute` keeps its start, where the minimum is flat. Equal weights sort faster.
        is_scale_free = isinstance(self.contrast, Absolute)
        if is_scale_free:
            median = compute_weighted_median(y, tap_weights)
        else:
            median = compute_weighted_quantiles(y, tap_weights > 0, [0.5])[0]
        responses = (taps.y.high - median) + taps.y.low
        distances = lax.stop_gradient(jnp.abs(responses))
        tap_weights *= distances > 0
        spread = jnp.where(tap_weights.any(), jnp.exp(estimate_log_mad(distances, tap_weights)), 1)

        scale = spread if is_scale_free else jnp.ones_like(spread)
        basis = evaluate_monomials(jnp.clip(z, -1, 1), self.degree)
        window = Window(basis, kernel, responses, weights, scale)
        constant_term = np.eye(basis.shape[1], dtype=z.dtype)[0]
        ball = None if self.bound is None else L1Ball(self.bound, constant_term * median)
        resolution = jnp.minimum(spread, _MAX_SPREAD_PER_CORNER * self.contrast.corner)
        tolerance = _TOLERANCE[z.dtype.itemsize] * resolution
        fit = fit_windows(window, self.contrast, None, ball=ball, tolerance=tolerance)
        return LocalSolution(
            offset=median,
            coefficients=jnp.where(fit.has_data, fit.coefficients, jnp.nan),
            loss_sum=scale * window.compute_criterion(self.contrast, fit.coefficients),
            status=build_status(
                ~fit.has_data, fit.is_rank_deficient, ~fit.converged, is_limited & (kernel[-1] > 0)
            ),
        )


def fit_local_polynomials(
    fit: LocalPolynomialFit,
    positions: Positions,
    y: CompensatedArray,
    weights: Array,
    point_rows: slice,
    max_neighbors: int | None,
) -> LocalSolution:
    """Apply `fit` at the targets `point_rows`, to the responses `y` in the user's order."""
    design = evaluate_eagerly(list_points, positions, positions.row_order)
    points = evaluate_eagerly(take_rows, positions.targets, point_rows)
    widest = evaluate_eagerly(_get_widest, fit.widths)
    capacity = _size_windows(design, points, widest, max_neighbors)
    observations = _sort_observations(design, y, weights, positions.row_order)
    is_limited = np.bool(capacity.may_truncate) & (capacity.tap_count < design.row_count)

    def fit_block(windows: Neighborhoods | None, points: CompensatedArray) -> LocalSolution:
        point_count = len(points.high)
        data = (observations, windows, points, is_limited)
        tap_count = capacity.tap_count * len(fit.widths)
        batch_size = get_batch_size(point_count, _BATCH_BUDGET, tap_count, fit, data)
        load = eqx.Partial(_load_points, batch_size, capacity.tap_count)
        results = map_batches(fit, Batches(data, load, ceil_div(point_count, batch_size)))
        return flatten_batches(results, point_count)

    if capacity.tap_count >= design.capacity:  # every point reads all the rows, so none is gathered
        return fit_block(None, points)
    return map_neighborhoods(
        lambda windows, _: fit_block(windows, windows.centers), design, points, widest, capacity
    )


@jitted
def _get_widest(widths: Array) -> Array:
    """Return the largest of `widths` (bandwidths, d) along each axis, without a gradient."""
    return lax.stop_gradient(widths).max(axis=0)


def _size_windows(
    design: PointSet, points: CompensatedArray, widths: Array, max_neighbors: int | None
) -> TapCapacity:
    """Return the static length of the windows, which `max_neighbors` limits."""
    if is_traced(design, points, widths):
        return bound_traced_taps(design.capacity, len(points.high), max_neighbors)
    tap_count = count_max_taps(design, points, widths)
    if max_neighbors is not None and max_neighbors < tap_count:
        return TapCapacity(max_neighbors + 1, True)
    return TapCapacity(round_up_to_bucket(tap_count, _TAP_BUCKET_STEP, _TAP_BUCKET_STEP), False)


@jitted
def _sort_observations(
    design: PointSet, y: CompensatedArray, weights: Array, order: Array
) -> LocalObservations:
    """Pair the sorted positions of `design` with `y` and `weights`, taken in the same `order`."""
    return LocalObservations(design.x, y.take(order), weights[order])


def _load_points(batch_size: int, tap_count: int, data: tuple, batch_index: Array) -> tuple:
    """Gather the argument of `LocalPolynomialFit` for one batch of points."""
    observations, windows, points, is_limited = data
    indices = list_batch_items(batch_index, batch_size, len(points.high))
    if windows is None:
        return points.take(indices), take_rows(observations, None), is_limited
    rows, is_valid = windows.list_taps(indices, jnp.arange(tap_count)[None])
    taps = jax.tree.map(lambda field: jnp.take(field, rows, axis=0, mode="clip"), observations)
    return points.take(indices), taps._replace(weights=taps.weights * is_valid), is_limited
