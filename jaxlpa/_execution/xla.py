"""Array operations in the forms that XLA compiles and runs fastest, with their derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from .arrays import Array
from .devices import is_cpu
from .guards import TINY

_CHECKPOINT_NAME = "saved"


def optimization_barrier[Tree](arrays: Tree) -> Tree:
    """Return `arrays` unchanged, but computed jointly and materialized, as are their derivatives.

    If a long computation has a few results, the compiler for an accelerator would otherwise split
    it into several kernels and store its intermediate values.
    """
    return lax.optimization_barrier(arrays)


def cpu_fusion_barrier(array: Array) -> Array:
    """Apply `optimization_barrier` to `array` on a CPU, and do nothing on an accelerator.

    XLA's CPU backend would otherwise fuse the array's computation into every consumer: once for
    each tap of a window, and often without vector instructions. On an accelerator, XLA's cost model
    makes that decision.
    """
    return optimization_barrier(jnp.asarray(array)) if is_cpu() else jnp.asarray(array)


def rematerialize(function: Callable[..., Any]) -> Callable[..., Any]:
    """Checkpoint `function`: its gradient recomputes all but the `save_for_gradient` values."""
    policy = jax.checkpoint_policies.save_only_these_names(_CHECKPOINT_NAME)
    return jax.checkpoint(function, policy=policy)


def save_for_gradient[Tree](arrays: Tree) -> Tree:
    """Mark `arrays`, small results of a long computation, for `rematerialize` to store."""
    return jax.tree.map(lambda array: checkpoint_name(array, _CHECKPOINT_NAME), arrays)


def contract(a: Array, b: Array) -> Array:
    """Contract the last axis of `a` with the first of `b`, at full precision on a GPU too."""
    tensordot = functools.partial(jnp.tensordot, axes=1, precision=lax.Precision.HIGHEST)
    if a.ndim == 1 and not is_cpu():  # unlike a dot product, a reduction fuses with its producer
        return jnp.sum(a.reshape(-1, *[1] * (b.ndim - 1)) * b, axis=0)
    if a.ndim == 1 and b.ndim > 1:  # on a CPU, two rows times a matrix is 10 times faster than one
        return tensordot(jnp.stack([a, a]), b)[0]
    return tensordot(a, b)


def sum_rows(array: Array | Sequence[Array]) -> Array:
    """Sum `array` along a short leading axis, unrolled so that it fuses with adjacent code."""
    if not isinstance(array, Array):
        return functools.reduce(jnp.add, array)
    return jnp.sum(array) if array.ndim == 1 else _sum_unrolled(array)


# The gradient of this rule is one broadcast; that of the slices would be one padding per row.
_sum_unrolled = jax.custom_jvp(lambda array: sum_rows(list(array)))
_sum_unrolled.defjvps(lambda tangent, *_: jnp.sum(tangent, axis=0))

_MAX_UNROLLED_ROWS = 128  # in the gradient of `repeat_rows`


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def repeat_rows(array: Array, count: int) -> Array:
    """Repeat `array` `count` times along a new leading axis."""
    return jnp.broadcast_to(array[None], (count, *array.shape))


@repeat_rows.defjvp
def _differentiate_repeat_rows(
    count: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Stack the tangent, so that the gradient is an unrolled sum: XLA's reduction is slow."""
    (array,) = primals
    (tangent,) = tangents
    if array.ndim > 0 and count <= _MAX_UNROLLED_ROWS:
        return repeat_rows(array, count), cpu_fusion_barrier(jnp.stack([tangent] * count))
    return repeat_rows(array, count), jnp.broadcast_to(tangent[None], (count, *tangent.shape))


def elementwise_derivative(function: Callable[[Array], Array], x: Array) -> Array:
    """Return the derivative of the elementwise `function` at `x`."""
    x = jnp.asarray(x)
    _, derivative = jax.jvp(function, (x,), (jnp.ones_like(x),))
    return derivative


def with_elementwise_jvp(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Wrap the elementwise `function` so that its gradient stores only the derivative array."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, _, x: tangent * elementwise_derivative(function, x))
    return wrapped


def clamp(array: Array, low: float = -math.inf, high: float = math.inf) -> Array:
    """Clip `array` to [low, high]. The derivative is cheaper than `jnp.clip`'s: 0 at a bound."""
    return lax.clamp(array.dtype.type(low), array, array.dtype.type(high))


def ramp(array: Array, start: float, stop: float) -> Array:
    """Return 0 where `array` is `start`, 1 where it is `stop`, linear between and flat beyond."""
    return clamp((array - start) * (1 / (stop - start)), 0, 1)


@jax.custom_jvp
def reciprocal(array: Array) -> Array:
    """Return ``1 / array``. Its derivative has no division, which XLA would compile separately."""
    return 1 / array


reciprocal.defjvps(lambda tangent, inverse, _: -(tangent * inverse) * inverse)


_MIN_SQUARE = TINY / 10  # below `TINY`, so that a value with that floor still has a root


@jax.custom_jvp
def safe_rsqrt(square: Array) -> Array:
    """Return ``1 / sqrt(square)``, or zero, with a zero derivative, where that might overflow."""
    return jnp.where(square > _MIN_SQUARE, lax.rsqrt(square), 0)


safe_rsqrt.defjvps(lambda tangent, inverse, _: -(tangent * inverse) * inverse * (inverse / 2))


def max_rows(rows: Array | Sequence[Array]) -> Array:
    """Return the maximum along a short leading axis, in fewer instructions than `jnp.maximum`."""
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), list(rows))


def softmax_rows(scores: Array) -> Array:
    """Return the softmax of `scores` along a short leading axis."""
    scores = cpu_fusion_barrier(scores)
    max_score = cpu_fusion_barrier(max_rows(lax.stop_gradient(scores)))
    exponentials = cpu_fusion_barrier(jnp.exp(scores - max_score[None]))
    normalizer = cpu_fusion_barrier(reciprocal(sum_rows(exponentials)))
    return cpu_fusion_barrier(exponentials * normalizer[None])


def stack_rows(rows: Sequence[Array]) -> Array:
    """Stack `rows` between fusion barriers: code fused into a concatenation is not vectorized."""
    return cpu_fusion_barrier(jnp.stack([cpu_fusion_barrier(row) for row in rows]))


def split_rows(array: Array) -> list[Array]:
    """Split `array` into blocks along its leading axis: one block on a CPU, otherwise one per row.

    The compiler for an accelerator fuses operations on single rows into one kernel.
    """
    if is_cpu() or array.ndim == 1:
        return [array]
    return [array[k : k + 1] for k in range(len(array))]


def cumsum_rows(rows: Array) -> Array:
    """Return the cumulative sum of `rows` along a short leading axis, as one fused operation."""
    triangle = np.tri(len(rows), dtype=rows.dtype).reshape(len(rows), -1, *[1] * (rows.ndim - 1))
    return sum_rows([triangle[:, k] * row[None] for k, row in enumerate(rows)])
