"""Lepski's rule, equation (4.5). Bandwidths run along axis 0, widest first."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._execution import control_flow
from .._execution.arrays import Array
from .._execution.xla import clamp, cpu_fusion_barrier


def compute_pairwise_excess(estimates: Array, thresholds: Array) -> Array:
    """Return ``|estimates[k] - estimates[l]| - thresholds[l]`` at [k, l].

    It is minus infinity for a pair that is not tested: l is not narrower than k, or either
    estimate is NaN.
    """
    is_missing = jnp.isnan(estimates)
    estimates = jnp.where(is_missing, 0, estimates)
    index = jnp.arange(len(estimates)).reshape((-1,) + (1,) * (estimates.ndim - 1))
    is_tested = (index[None] > index[:, None]) & ~is_missing[None] & ~is_missing[:, None]
    excess = jnp.abs(estimates[:, None] - estimates[None]) - thresholds[None]
    return jnp.where(is_tested, excess, -jnp.inf)


def select_bandwidth(estimates: Array, thresholds: Array) -> Array:
    """Return the index of the widest of `estimates` within `thresholds` of every narrower one."""
    is_accepted = jnp.all(compute_pairwise_excess(estimates, thresholds) <= 0, axis=1)
    return jnp.argmax(is_accepted & ~jnp.isnan(estimates), axis=0)


_SCAN_UNROLL = 4  # bandwidths per loop iteration


def compute_selection_weights(
    estimates: Array,
    thresholds: Array,
    softness: Array | float,
    pool: Callable[[Array], Array] = lambda excess: excess,
    max_excess: float = 2.0,
) -> Array:
    """Return mixture weights of `estimates` that sum to 1: a smooth `select_bandwidth`.

    Each estimate's maximum excess, relative to the threshold, is clipped at `max_excess`, so that
    one point cannot dominate its neighbors, and `pool` averages it over nearby points. The estimate
    is accepted with probability ``sigmoid(-excess / softness)``. Its weight is the probability that
    it is the first to be accepted.
    """
    thresholds = jnp.broadcast_to(thresholds, estimates.shape)
    excess, _, is_tested = _find_max_relative_excess(estimates, thresholds)
    acceptance = jax.nn.sigmoid(-pool(clamp(excess, high=max_excess)) / softness)
    # An estimate with no narrower one to test against is accepted, whatever the pooled excess.
    acceptance = jnp.where(is_tested, acceptance, 1) * ~jnp.isnan(estimates)

    def assign_weight(remaining: Array, probability: Array) -> tuple[Array, Array]:
        return remaining * (1 - probability), remaining * probability

    ones = jnp.ones_like(acceptance[0])
    _, weights = control_flow.scan(assign_weight, ones, acceptance, unroll=_SCAN_UNROLL)
    return weights


@jax.custom_jvp
def _find_max_relative_excess(estimates: Array, thresholds: Array) -> tuple[Array, Array, Array]:
    """Maximize ``|estimates[k] - estimates[l]| / thresholds[l] - 1`` over the l narrower than k.

    Return the maximum, its l, and whether any l was tested, each in the shape of `estimates`.
    Without a test the maximum is -1.
    """
    excess = compute_pairwise_excess(estimates, thresholds)
    is_tested = excess > -jnp.inf
    relative = jnp.where(is_tested, jnp.where(is_tested, excess, 0) / thresholds[None], -1)
    maximum = relative[:, 0]
    argmax = jnp.zeros(estimates.shape, int)
    any_tested = is_tested[:, 0]
    for narrower in range(1, len(estimates)):  # unrolled, so that it fuses
        argmax = jnp.where(relative[:, narrower] > maximum, narrower, argmax)
        maximum = jnp.maximum(maximum, relative[:, narrower])
        any_tested = any_tested | is_tested[:, narrower]
    return maximum, argmax, any_tested


@_find_max_relative_excess.defjvp
def _differentiate_max_relative_excess(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple, tuple]:
    """Differentiate the maximizing pair only, and not the table of all pairs."""
    maximum, argmax, any_tested = map(cpu_fusion_barrier, _find_max_relative_excess(*primals))
    is_active = maximum > -1

    def compute_pair_ratio(estimates: Array, thresholds: Array) -> Array:
        take = functools.partial(jnp.take_along_axis, axis=0, mode="promise_in_bounds")
        narrower_estimates = take(estimates, argmax)
        narrower_thresholds = take(thresholds, argmax)
        distance = jnp.abs(jnp.where(is_active, estimates - narrower_estimates, 0))
        return distance / jnp.where(is_active, narrower_thresholds, 1)

    _, tangent = jax.jvp(compute_pair_ratio, primals, tangents)
    no_tangent = np.zeros(any_tested.shape, jax.dtypes.float0)
    return (maximum, argmax, any_tested), (tangent, no_tangent, no_tangent)
