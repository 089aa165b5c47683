"""Kernels K on the closed cube [-1/2, 1/2]^d, each a product of one profile per axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._execution.arrays import Array

Kernel = str | Callable[[Array], Array]
"""A name from `PROFILES`, or a function from one offset of shape (d,) to its weight."""

# Functions of u = 2 |z| on [0, 1], scaled so that the kernel integrates to 1.
KERNEL_PROFILES: dict[str, Callable[[Array], Array]] = {
    "box": jnp.ones_like,
    "triangle": lambda u: 2 * (1 - u),
    "epanechnikov": lambda u: 3 / 2 * (1 - u**2),
    "biweight": lambda u: 15 / 8 * (1 - u**2) ** 2,
    "tricube": lambda u: 140 / 81 * (1 - u**3) ** 3,
}
DEFAULT_KERNEL = "epanechnikov"


def evaluate_kernel(kernel: Kernel, z: Array) -> Array:
    """Evaluate `kernel` at offsets `z` of shape (taps, d), in bandwidths; 0 outside the cube."""
    # A point on the boundary belongs to the window, whichever way its offset was rounded.
    is_inside = jnp.all(jnp.abs(z) <= 0.5 + 2 * jnp.finfo(z.dtype).eps, axis=-1)
    z = jnp.clip(z, -0.5, 0.5)
    if isinstance(kernel, str):
        weights = jnp.prod(KERNEL_PROFILES[kernel](2 * jnp.abs(z)), axis=-1)
    else:
        weights = jnp.asarray(jax.vmap(kernel)(z), z.dtype)
        if weights.size != len(z):
            raise ValueError(
                f"kernel returned shape {weights.shape[1:]} for an offset of shape {z.shape[1:]}; "
                "return one weight, such as the product over the axes."
            )
        weights = jnp.maximum(weights.reshape(len(z)), 0)
    return jnp.where(is_inside, weights, 0)
