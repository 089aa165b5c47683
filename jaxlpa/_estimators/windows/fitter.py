"""Fit windows of any size to one problem, and evaluate the fits at its targets."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._core.contrasts import Cauchy
from ..._core.l1_ball import L1Ball
from ..._core.solver import MAX_CANDIDATE_STEPS, MAX_STEPS
from ..._data.bandwidth import Lepski, Neighbors, TheoreticalLepski
from ..._data.options import DEFAULT_SPIKE_WIDTH, SmoothingOptions
from ..._execution.arrays import (
    Array,
    fetch_integer,
    get_working_dtype,
    is_traced,
    round_up_to_bucket,
)
from ..._execution.jit import MIN_ROW_BUCKET, evaluate_eagerly, jitted
from ..._geometry import cloud, line
from ..._geometry.cloud import NearestNeighbors
from ..._geometry.line import SortedLine
from ..._geometry.neighborhoods import (
    TapCapacity,
    bound_traced_taps,
    count_max_taps,
    map_neighborhoods,
    round_up_tap_count,
)
from ..._geometry.points import CompensatedArray, Neighborhoods, PointSet
from ..problem import Problem, drop_missing_rows, list_points
from .batches import fit_neighborhoods, interpolate_fits
from .cloud_noise import estimate_cloud_noise
from .line_noise import estimate_line_noise
from .line_safeguards import downweight_gross_outliers, limit_extrapolation
from .point_fit import BandwidthFit, PointFit

_MIN_CLOUD_TAPS = 48  # in the narrowest window of a cloud
_MIN_TAPS_PER_TERM = 4
# On a line, every target gets a fit if all the windows hold at most so many rows.
_MAX_EXACT_TAPS = 2**18
_MAX_THEORETICAL_EXACT_TAPS = 2**26
# Otherwise so many fits of degree 0 per bandwidth keep the interpolation of a smooth signal within
# 0.3 standard errors. A kernel with a jump needs more.
_CENTERS_PER_WIDTH = 5
_DISCONTINUOUS_CENTERS_PER_WIDTH = 8
_CENTERS_PER_CLOUD_WINDOW = 16  # for the wider candidates of Lepski's rule

WindowSize = Neighbors | Array
"""A number of neighbors, or the full widths (d,) in normalized units."""


class WindowFitter:
    """Estimates the noise of `problem` once, and then fits it with any bandwidth.

    The shapes of the windows follow from the design wherever the responses are traced, so that
    `max_neighbors` is needed only if the design or the bandwidth is traced too.
    """

    def __init__(self, problem: Problem, options: SmoothingOptions) -> None:
        positions = problem.positions
        rule = options.bandwidth
        self.options = options
        self.positions = positions
        self.design = evaluate_eagerly(list_points, positions, positions.row_order)
        self.problem = drop_missing_rows(problem)
        dimension = positions.dimension
        if (
            dimension == 1
            and isinstance(options.contrast, Cauchy)
            and not options.has_explicit_contrast
        ):
            self.problem = downweight_gross_outliers(self.problem, options.spike_width)
        self.points = self.problem.points
        term_count = math.comb(options.degree + dimension, dimension)
        majority_count = 2 * options.get_blob_size(dimension) + 1
        self.min_tap_count = max(_MIN_CLOUD_TAPS, _MIN_TAPS_PER_TERM * term_count, majority_count)
        fit = PointFit(
            contrast=options.contrast,
            ball=None,
            degree=options.degree,
            kernel=options.kernel,
            max_steps=MAX_CANDIDATE_STEPS if isinstance(rule, Lepski) else MAX_STEPS,
            median_tap_count=majority_count if dimension > 1 else 0,
        )
        if dimension == 1:
            spike_width = options.spike_width or DEFAULT_SPIKE_WIDTH
            noise = estimate_line_noise(self.problem, options.contrast, spike_width)
        else:
            noise = estimate_cloud_noise(self.problem, fit, self.min_tap_count)
        self.observations, self.variance_factor = noise
        if isinstance(rule, TheoreticalLepski) and rule.bound is not None:
            radius = get_working_dtype().type(rule.bound)
            fit = dataclasses.replace(
                fit, ball=_build_ball(radius, problem.units.offset, term_count)
            )
        self._fit = fit

    @property
    def max_row_count(self) -> int:
        """The number of observations or, if that is traced, a static bound on it."""
        design_count = fetch_integer(self.design.row_count, self.design.capacity)
        return max(fetch_integer(self.points.row_count, design_count), 1)

    def fit(self, size: WindowSize, max_neighbors: int | None) -> BandwidthFit:
        """Return the fits with windows of `size` at the targets."""
        centers = self._select_centers(size, max_neighbors)
        center_x = self.positions.targets if centers is None else centers.x
        capacity = self._size_windows(center_x, size, max_neighbors)
        is_line = self.positions.dimension == 1

        def fit_block(windows: Neighborhoods, _: int) -> Array:
            return fit_neighborhoods(
                self._fit,
                self.observations,
                windows,
                capacity.tap_count,
                column_length=None if is_line else self.min_tap_count,
                window_count=centers.row_count if centers is not None and is_line else None,
            )

        window_size = _resolve_size(size, self.points)
        packed = map_neighborhoods(
            fit_block, self.points, center_x, window_size, capacity, self.min_tap_count
        )
        targets = self.positions.targets
        neighbors = None
        if centers is not None and not is_line:
            neighbors = cloud.find_interpolation_centers(centers, targets)
        is_limited = capacity.may_truncate and not isinstance(size, Neighbors)
        is_limited = is_limited and capacity.tap_count < self.points.row_count
        fit = _evaluate_fits(packed, centers, targets, neighbors, is_limited)
        return limit_extrapolation(fit, self.observations, self.points, targets) if is_line else fit

    def _select_centers(self, size: WindowSize, max_neighbors: int | None) -> PointSet | None:
        """Return the points to fit at and interpolate between, or None to fit at every target."""
        positions = self.positions
        options = self.options
        if positions.dimension > 1:
            neighbor_count = size.k or 0 if isinstance(size, Neighbors) else 0
            if not isinstance(options.bandwidth, Lepski) or neighbor_count <= self.min_tap_count:
                return None
            return cloud.subsample_by_step(self.points, neighbor_count // _CENTERS_PER_CLOUD_WINDOW)
        is_theoretical = isinstance(options.bandwidth, TheoreticalLepski)
        max_exact_taps = _MAX_THEORETICAL_EXACT_TAPS if is_theoretical else _MAX_EXACT_TAPS
        if is_traced(positions, size):
            tap_count = self._size_windows(positions.targets, size, max_neighbors).tap_count
            if tap_count * len(positions.target_order) <= max_exact_taps:
                return None
        is_continuous = isinstance(options.kernel, str) and options.kernel != "box"
        density = _CENTERS_PER_WIDTH if is_continuous else _DISCONTINUOUS_CENTERS_PER_WIDTH
        stride = get_working_dtype().type(1 / (density * (1 + options.degree / 2)))

        def select(positions: Any, size: Array) -> PointSet:
            targets = list_points(positions, positions.target_order)
            centers = line.select_centers(
                self.design, targets.x, targets.row_count, size, stride, max_exact_taps
            )
            center_count = fetch_integer(centers.row_count, centers.capacity)
            return centers._replace(
                x=centers.x.take(slice(round_up_to_bucket(center_count, MIN_ROW_BUCKET)))
            )

        return evaluate_eagerly(select, positions, _resolve_size(size, self.design))

    def _size_windows(
        self, centers: CompensatedArray, size: WindowSize, max_neighbors: int | None
    ) -> TapCapacity:
        """Return the static length of the windows of `size` at `centers`."""
        points = self.design if is_traced(self.points) else self.points
        if isinstance(size, Neighbors):
            neighbor_count = size.count(self.max_row_count)
            if self.positions.dimension > 1:
                return TapCapacity(round_up_tap_count(neighbor_count), False)
            if is_traced(points, centers):  # ties may need more than the neighbors themselves
                tap_count = max(neighbor_count + 1, max_neighbors or 0)
                return TapCapacity(min(points.capacity, tap_count), True)
            size = np.asarray(neighbor_count, np.int32)
        if is_traced(points, centers, size):
            return bound_traced_taps(
                points.capacity, len(self.positions.target_order), max_neighbors
            )
        return TapCapacity(round_up_tap_count(count_max_taps(points, centers, size)), False)


def _resolve_size(size: WindowSize, points: PointSet) -> Array:
    """Return the widths, or the scalar number of neighbors among `points`."""
    if not isinstance(size, Neighbors):
        return size
    if is_traced(points.row_count):
        return size.count(jnp.maximum(points.row_count, 1))
    return np.asarray(size.count(max(fetch_integer(points.row_count), 1)), np.int32)


@jitted
def _build_ball(radius: Array, offset: Array, term_count: int) -> L1Ball:
    """Return the bound of `radius` on coefficients from which `offset` was subtracted."""
    return L1Ball(radius, jnp.pad(offset[None], (0, term_count - 1)))


@jitted
def _evaluate_fits(
    packed: Array,
    centers: PointSet | None,
    targets: CompensatedArray,
    neighbors: NearestNeighbors | None,
    is_limited: Array | bool,
) -> BandwidthFit:
    """Unpack the fits (windows, fields), and interpolate them unless `centers` is None."""
    packed = packed.T
    if centers is not None:
        if neighbors is None:
            line_targets = targets.take((..., 0))
            interpolation = SortedLine.from_points(centers).compute_interpolation(line_targets)
        else:
            interpolation = neighbors.compute_interpolation()
        packed = interpolate_fits(packed, centers.x, targets, interpolation)
    fit = BandwidthFit.unpack(packed, targets.high.shape[1])
    return fit._replace(is_truncated=fit.is_truncated * is_limited)
