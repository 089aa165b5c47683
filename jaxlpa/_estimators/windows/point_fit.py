"""The local polynomial M-estimator (2.5) on one batch of windows around scattered points."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core.basis import evaluate_monomials
from ..._core.contrasts import Contrast
from ..._core.criterion import Segments, Window
from ..._core.fit import InitialEstimate, fit_windows
from ..._core.kernels import Kernel, evaluate_kernel
from ..._core.l1_ball import L1Ball
from ..._core.quantiles import compute_quantile_of_rows
from ..._execution.arrays import Array
from ..._execution.guards import SQRT_TINY
from ..._execution.xla import contract, cpu_fusion_barrier
from ..._geometry.cloud import TIE_RATIO
from ..._geometry.points import CompensatedArray

_MAX_PLANE_TAPS = 15  # nearest taps whose residuals set the scale of the initial plane


class ScaledObservations(NamedTuple):
    """Normalized observations, all finite. A missing one has weight zero."""

    x: CompensatedArray
    y: Array
    weights: Array
    scale: Array
    pilot: Array
    """A rough estimate without outliers."""

    def to_table(self) -> Array:
        """Return the fields side by side as (rows, 2 d + 4), so that one gather reads a row."""
        return jnp.concatenate([*self.x, jnp.stack(self[1:], axis=1)], axis=1)


class BandwidthFit(NamedTuple):
    """The fits with one bandwidth at some points, which run along the last axis."""

    taylor: Array
    """(terms, points): the coefficients of the local polynomial in the offset from the point."""
    scale: Array
    variance: Array
    """The variance of a least-squares fit, in squared scales."""
    slope_stderrs: Array
    """(d, points): the standard error of each slope of that fit, in scales."""
    widths: Array
    """(d, points)."""
    is_reduced: Array
    """This flag and the next three are 0 or 1, and fractions after interpolation."""
    is_truncated: Array
    is_unconverged: Array
    has_data: Array

    @staticmethod
    def unpack(packed: Array, dimension: int) -> BandwidthFit:
        """Split an array (fields, points) that holds all the fields, and is faster to gather."""
        other_sizes = [1, 1, dimension, dimension, 1, 1, 1, 1]
        boundaries = np.cumsum([len(packed) - sum(other_sizes), *other_sizes[:-1]])
        taylor, scale, variance, slope_stderrs, widths, *flags = jnp.split(packed, boundaries)
        flags = (flag[0] for flag in flags)
        return BandwidthFit(taylor, scale[0], variance[0], slope_stderrs, widths, *flags)


class ColumnBatch(NamedTuple):
    """Windows, or equally long segments of them, as columns along the first axis."""

    taps: Array
    """(columns, taps, fields): rows of `ScaledObservations.to_table`."""
    is_valid: Array
    """(columns, taps)."""
    centers: CompensatedArray
    widths: Array
    """(columns, d), like `centers`."""
    segment_index: Array | None
    """Which segment of its window each column is; None if every window is one column."""


class PointFit(eqx.Module):
    """Fits a `ColumnBatch`."""

    contrast: Contrast
    ball: L1Ball | None
    """The bound on the coefficients, in scales."""
    degree: int = eqx.field(static=True)
    kernel: Kernel = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    median_tap_count: int = eqx.field(static=True)
    """Start from the median of this many nearest taps, or if 0 from a fit to the pilot estimate."""

    def __call__(self, batch: ColumnBatch) -> Array:
        """Return the packed `BandwidthFit` of each column's window, as (fields, columns)."""
        widths = batch.widths.T
        is_valid = batch.is_valid.T
        segment_index = batch.segment_index
        dimension = len(widths)
        # Stored flat, or XLA would keep the order in memory and read every field with a stride.
        taps = batch.taps.transpose(1, 2, 0)
        taps = cpu_fusion_barrier(taps.ravel()).reshape(taps.shape)
        x = CompensatedArray(taps[:, :dimension], taps[:, dimension : 2 * dimension])
        y, weights, scales, pilot = jnp.unstack(taps[:, 2 * dimension :], axis=1)
        z = x.minus(jax.tree.map(lambda part: part.T[None], batch.centers)) / widths[None]
        kernel = is_valid * jax.vmap(functools.partial(evaluate_kernel, self.kernel), -1, -1)(z)

        ones = jnp.ones(len(y), y.dtype)
        tap_weights = cpu_fusion_barrier(kernel * weights)
        segments = Segments(
            None if segment_index is None else jnp.arange(len(segment_index)) - segment_index
        )
        terms = tap_weights, tap_weights / scales, is_valid.astype(y.dtype)
        total, precision, tap_count = segments.sum(
            jnp.stack([contract(ones, term) for term in terms])
        )
        scale = jnp.where(total > 0, total / jnp.where(total > 0, precision, 1), 1)
        basis = evaluate_monomials(jnp.clip(z, -1, 1), self.degree)
        window = Window(basis, ones, y, tap_weights, scale, scale[None] / scales, segments)
        window = jax.tree.map(cpu_fusion_barrier, window)

        initial = InitialEstimate(pilot)
        if self.median_tap_count:
            initial = self._start_from_median(z, y, is_valid, weights > 0, segments)
        ball = self.ball and L1Ball(self.ball.radius * scale, self.ball.shift)
        fit = fit_windows(window, self.contrast, initial, self.max_steps, ball)

        last_tap = tap_count - 1 - len(y) * (0 if segment_index is None else segment_index)
        is_last_inside = (jnp.arange(len(y))[:, None] == last_tap[None]) & (kernel > 0)
        packed = BandwidthFit(
            taylor=fit.coefficients * evaluate_monomials(1 / widths[None], self.degree)[0],
            scale=scale,
            variance=fit.variance,
            slope_stderrs=self._compute_slope_stderrs(window, widths),
            widths=widths,
            is_reduced=fit.is_rank_deficient,
            is_truncated=segments.sum(contract(ones, is_last_inside.astype(y.dtype))),
            is_unconverged=~fit.converged,
            has_data=fit.has_data,
        )
        return jnp.vstack(packed, dtype=y.dtype)

    def _start_from_median(
        self, z: Array, y: Array, is_valid: Array, is_present: Array, segments: Segments
    ) -> InitialEstimate:
        """Return the median of the nearest taps, given the offsets `z` (taps, d, columns)."""
        distances = jnp.abs(z).max(axis=1)

        def select_nearest(count: int) -> Array:
            """Flag the first `count` taps, less any that are tied with the next one."""
            count = min(count, len(y) - 1)
            has_next = is_valid[count] & (distances[count] > 0)
            limit = jnp.where(has_next, TIE_RATIO * distances[count], np.inf)
            return (is_valid & is_present)[:count] & (distances[:count] < limit[None])

        is_nearest = select_nearest(self.median_tap_count)
        nearest_y = lax.stop_gradient(jnp.where(is_nearest, y[: len(is_nearest)], jnp.nan))
        median = cpu_fusion_barrier(jnp.nan_to_num(compute_quantile_of_rows(nearest_y)))
        in_plane = select_nearest(min(self.median_tap_count, _MAX_PLANE_TAPS))
        return InitialEstimate(
            segments.broadcast_first(median), np.arange(len(in_plane)), z.shape[1], in_plane
        )

    def _compute_slope_stderrs(self, window: Window, widths: Array) -> Array:
        """Return the standard errors (d, columns) of the least-squares slopes, in scales."""
        if not self.degree:
            return jnp.zeros_like(widths)
        compute_variance = functools.partial(
            window.compute_relative_variance, window.find_identified_terms()
        )
        variances = jax.vmap(compute_variance)(jnp.arange(1, len(widths) + 1))
        return jnp.sqrt(jnp.maximum(variances, SQRT_TINY)) / widths
