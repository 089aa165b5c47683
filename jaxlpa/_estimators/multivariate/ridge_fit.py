"""The ridge-penalized polynomial fit of one window, and its prediction at a point.

Positions are in units of the learned length scales.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._core.basis import list_exponents
from ..._core.contrasts import Contrast
from ..._core.criterion import Window
from ..._core.linalg import invert_positive_definite
from ..._core.quantiles import compute_quantile_brackets, compute_quantile_of_rows
from ..._execution import control_flow
from ..._execution.arrays import Array, Number
from ..._execution.guards import LARGE, SQRT_HUGE, TINY
from ..._execution.xla import clamp, contract, safe_rsqrt
from ..._geometry.cloud import TIE_RATIO
from .length_scales import KERNEL_RADIUS, MAX_BASIS_OFFSET, KernelHyperparameters, evaluate_kernel

_MAX_OFFSET = 1e4  # in length scales; larger offsets are clipped, so that their squares are finite
# Added to a sum of weights. It is far below the kernel's minimum; its square is a normal number.
_MIN_WEIGHT_SUM = 1e-18
_GROSS_DISTANCE = 40  # in interquartile ranges
_ROBUST_ITERATION_COUNT = 3
_MAX_EXTRAPOLATION = 1.5 * KERNEL_RADIUS  # a polynomial is constant beyond this basis offset
_VARIANCE_RANGE = (1e-20, 1e20)  # in squared scales; keeps the square root's derivative finite
_MAX_LEVERAGE = 0.99  # keeps the leave-one-out formulas finite


class CloudRows(NamedTuple):
    """Observations, or evaluation points with weight zero."""

    x: Array
    y: Array
    weights: Array
    scale: Any
    """The noise scale; None until it is known."""


class WindowGeometry(NamedTuple):
    """The position and extent of a window."""

    center: Array
    radius: Array
    """The distance of the farthest observation that the window may hold."""
    widening: Array
    """The width of the window's kernel, relative to the learned kernel's."""

    def compute_basis_factor(self) -> Array:
        """Return the factor that converts an offset from `center` to the argument of the basis.

        It makes the effective radius `KERNEL_RADIUS`, so that one ridge penalty suits any width.
        """
        return jnp.maximum(KERNEL_RADIUS / self.radius, 1 / self.widening)


class RidgeFit(NamedTuple):
    """The polynomial that was fitted in one window."""

    geometry: WindowGeometry
    coefficients: Array
    covariance: Array
    """The posterior covariance of the coefficients, in units of ``scale**2``."""
    scale: Array


class PointPrediction(NamedTuple):
    """One fit's estimate of the signal at a point."""

    taylor: Array
    """The Taylor coefficients at the point, in the order of `list_exponents`."""
    stderr: Array
    """(1 + d,): the standard errors of the value and of the slopes; only the first at degree 0."""
    log_radius: Array
    """The logarithm of the window's effective radius."""
    loo_value: Array
    """The leave-one-out value: the estimate without the observation at the point."""
    loo_variance: Array
    """The variance of `loo_value`, in squared scales."""


def compute_taper(distances: Array, radius: Array) -> Array:
    """Return the biweight ``(1 - (distances / radius)**2)**2``, or zero beyond `radius`.

    With it, the fit is continuous as an observation enters the window.
    """
    relative_distances = (distances / radius).clip(max=1)
    return (1 - relative_distances**2) ** 2


class RidgeFitter(eqx.Module):
    """Fits and evaluates the polynomial of one window. The `taps` are the window's observations."""

    kernel: KernelHyperparameters
    prior_tail_scale: Number
    derivative_order: int = eqx.field(static=True)
    """The highest order of the derivatives that `predict` returns."""

    def fit(self, taps: CloudRows, geometry: WindowGeometry) -> RidgeFit:
        """Fit by ridge regression, weighted by the kernel, `taps.weights` and the precisions."""
        offsets, kernel_weights = self._compute_offsets_and_weights(geometry, taps.x)
        weights = kernel_weights * taps.weights
        min_scale = jax.lax.stop_gradient(taps.scale.min())
        precision_weights = weights * (min_scale / taps.scale) ** 2
        # Restore the sum of the weights, which sets the relative strength of the ridge penalty.
        ratio = (weights.sum() + _MIN_WEIGHT_SUM) / (precision_weights.sum() + _MIN_WEIGHT_SUM)
        basis = self.kernel.evaluate_basis(offsets)
        ones = jnp.ones_like(kernel_weights)
        window = Window(basis, ones, taps.y, ratio * precision_weights, min_scale)
        weight_sum = window.compute_weighted_sum() + _MIN_WEIGHT_SUM
        mean = window.compute_weighted_sum(taps.y) / weight_sum
        return self._solve_ridge(window, geometry, mean, 1.0, min_scale * jnp.sqrt(ratio))

    def fit_robust_plane(
        self,
        contrast: Contrast,
        max_neighbor_count: int,
        neighbor_count: Array,
        quantization_step: Array,
        taps: CloudRows,
        geometry: WindowGeometry,
        point: CloudRows,
    ) -> PointPrediction:
        """Predict at `point`, the window's center, by iteratively reweighted least squares.

        The fit starts from the median of the `neighbor_count` nearest `taps`, so it rejects a blob
        of outliers, and next to a step it converges to one side. `max_neighbor_count` is a static
        bound on that count.
        """
        offsets, kernel_weights = self._compute_offsets_and_weights(geometry, taps.x)
        basis = self.kernel.evaluate_basis(offsets)
        ones = jnp.ones_like(kernel_weights)
        # The kernel's square root is flatter, so that a blob at the center has less weight.
        root_weights = kernel_weights * safe_rsqrt(kernel_weights)
        window = Window(basis, ones, taps.y, root_weights * taps.weights, ones[0])

        def compute_robustness(residuals: Array) -> Array:
            standardized = residuals / jnp.maximum(point.scale, quantization_step)
            return contrast.robustness(clamp(standardized, -SQRT_HUGE, SQRT_HUGE))

        def reweight_and_refit(_: Array, fit: RidgeFit) -> RidgeFit:
            robustness = compute_robustness(taps.y - contract(basis, fit.coefficients))
            return self._solve_ridge(window, geometry, fit.coefficients[0], robustness, point.scale)

        median = _compute_neighbor_median(
            taps, offsets, window.weights > 0, neighbor_count, max_neighbor_count
        )
        coefficients = jnp.zeros_like(basis[0]).at[0].set(median)
        initial = RidgeFit(geometry, coefficients, jnp.diag(0 * coefficients), point.scale)
        fit = control_flow.fori_loop(0, _ROBUST_ITERATION_COUNT, reweight_and_refit, initial)
        point_weight = point.weights * compute_robustness(point.y - fit.coefficients[0])
        return self.predict(fit, point._replace(weights=point_weight))

    def predict(self, fit: RidgeFit, point: CloudRows) -> PointPrediction:
        """Evaluate `fit` at one `point`, with and without the observation there.

        Far outside the window, the polynomial is evaluated at a nearer point in the same direction.
        """
        offset, kernel_weight = self._compute_offsets_and_weights(fit.geometry, point.x)
        basis_factor = fit.geometry.compute_basis_factor()
        clipped = offset * jax.lax.rsqrt(clamp(jnp.sum(offset**2) / _MAX_EXTRAPOLATION**2, 1))
        taylor_rows = self._compute_taylor_rows(clipped, basis_factor)
        taylor = contract(jnp.stack(taylor_rows), fit.coefficients)

        slope_rows = taylor_rows[1 : 1 + len(offset)]
        rows = jnp.stack([self.kernel.evaluate_basis(offset), *slope_rows])
        variances = clamp(jnp.sum(contract(rows, fit.covariance) * rows, axis=1), *_VARIANCE_RANGE)
        leverage = variances[0] * kernel_weight * point.weights * (fit.scale / point.scale) ** 2
        leverage = clamp(leverage, high=_MAX_LEVERAGE)
        return PointPrediction(
            taylor=taylor,
            stderr=fit.scale * jnp.sqrt(variances),
            log_radius=jnp.log(KERNEL_RADIUS / basis_factor),
            loo_value=taylor[0] - (point.y - taylor[0]) * (leverage / (1 - leverage)),
            loo_variance=variances[0] / (1 - leverage),
        )

    def _compute_offsets_and_weights(
        self, geometry: WindowGeometry, x: Array
    ) -> tuple[Array, Array]:
        """Return the arguments of the basis and the tapered kernel, at `x` of shape (..., d)."""
        offsets = clamp(x - jnp.broadcast_to(geometry.center, x.shape), -_MAX_OFFSET, _MAX_OFFSET)
        squared_distances = jnp.sum(offsets**2, axis=-1)
        kernel_weights = evaluate_kernel(squared_distances / geometry.widening**2)
        kernel_weights *= compute_taper(jnp.sqrt(squared_distances + TINY), geometry.radius)
        basis_offsets = offsets * geometry.compute_basis_factor()
        return clamp(basis_offsets, -MAX_BASIS_OFFSET, MAX_BASIS_OFFSET), kernel_weights

    def _solve_ridge(
        self,
        window: Window,
        geometry: WindowGeometry,
        baseline: Array,
        robustness: Array | float,
        scale: Array,
    ) -> RidgeFit:
        """Solve the ridge regression in `window`, with its weights multiplied by `robustness`.

        The constant `baseline` is subtracted from the responses during the solve. One reweighting
        of the penalty gives the prior heavy tails, so a coefficient that is large relative to the
        noise `scale` is not shrunk.
        """
        gram = window.compute_gram(robustness)
        ridge = self.kernel.ridge
        score = window.compute_score(robustness * (window.responses - baseline))
        coefficients = contract(invert_positive_definite(gram + jnp.diag(ridge)), score)
        standardized = clamp(coefficients / (scale * self.prior_tail_scale), -LARGE, LARGE)
        ridge /= 1 + ridge * standardized**2
        inverse = invert_positive_definite(gram + jnp.diag(ridge))
        remaining_score = score - contract(gram, coefficients) - ridge * coefficients
        coefficients += contract(inverse, remaining_score)
        return RidgeFit(geometry, jnp.asarray(coefficients).at[0].add(baseline), inverse, scale)

    def _compute_taylor_rows(self, offset: Array, basis_factor: Array) -> list[Array]:
        """Return the vectors that map a fit's coefficients to each Taylor coefficient at `offset`.

        `offset` is an argument of the basis, and `basis_factor` converts the derivatives to length
        scales. The vectors are in the order of `list_exponents`.
        """
        derivatives = []
        derivative_function = self.kernel.evaluate_basis
        for order in range(self.derivative_order + 1):
            derivatives.append(derivative_function(offset) * basis_factor**order)
            derivative_function = jax.jacfwd(derivative_function)
        rows = []
        for exponents in list_exponents(len(offset), self.derivative_order):
            axes = [axis for axis, exponent in enumerate(exponents) for _ in range(exponent)]
            factorial = math.prod(map(math.factorial, exponents))
            rows.append(derivatives[sum(exponents)][:, *axes] / factorial)
        return rows


def _compute_neighbor_median(
    taps: CloudRows, offsets: Array, has_weight: Array, neighbor_count: Array, max_count: int
) -> Array:
    """Return the median response of the first `neighbor_count` `taps` that have a weight.

    The taps are sorted by the length of their `offsets`. Those that are tied with the next tap are
    excluded, so that the result does not depend on how the neighbor search breaks ties. If none
    remains, the result is the nearest response.
    """
    squared_distances = jnp.sum(offsets**2, axis=1)
    cutoff = squared_distances[neighbor_count]
    ignores_ties = (cutoff == 0) | (taps.weights[neighbor_count] == 0)
    is_included = has_weight & ((squared_distances < TIE_RATIO * cutoff) | ignores_ties)
    is_included &= jnp.arange(len(has_weight)) < neighbor_count
    median = compute_quantile_of_rows(jnp.where(is_included, taps.y, jnp.nan)[:max_count])
    # A few neighbors may all be gross outliers, but a quarter of `max_count` may not.
    values = list(jnp.where(has_weight, jax.lax.stop_gradient(taps.y), jnp.inf)[:max_count])
    low, _, _, high = compute_quantile_brackets(values, [0.25, 0.75])
    is_gross = jnp.abs(median - (low + high) / 2) > _GROSS_DISTANCE * (high - low)
    median = jnp.where(is_gross & (neighbor_count < max_count), (low + high) / 2, median)
    return jnp.where(is_included.any(), median, taps.y[0])
