"""The noise models of a study.

The parameter names of the constructors in `NOISES` are keys of the config.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, random

from .._core.least_favorable import DEFAULT_BETAS, LeastFavorable
from .._tuning.serialization import (
    build_from_spec,
    parse_float,
    parse_fraction,
    parse_positive_float,
)

NoiseSampler = Callable[[Array, Array, Array], Array]
"""Takes a random key, positions of shape (n, d) and the signal there; returns n observations."""


def _build_additive_noise(draw: Callable[[Array, tuple[int]], Array], scale: Any) -> NoiseSampler:
    """Return a sampler of signal + scale * draw(key, shape)."""
    factor = parse_positive_float("scale", scale, or_zero=True)
    return lambda key, x, truth: truth + factor * draw(key, (len(x),))


def _build_student_noise(freedom: float = 3.0, scale: float = 1.0) -> NoiseSampler:
    """Return a sampler of Student's t noise with `freedom` degrees of freedom, times `scale`."""
    dof = parse_positive_float("freedom", freedom)

    def draw(key: Array, shape: tuple[int]) -> Array:
        # Bailey's polar method, in the form that needs no rejection step.
        angle_quantile, radius_quantile = random.uniform(key, (2, *shape))
        squared_radius = dof * jnp.expm1(-2 / dof * jnp.log1p(-radius_quantile))
        return jnp.cos(2 * jnp.pi * angle_quantile) * jnp.sqrt(squared_radius)

    return _build_additive_noise(draw, scale)


def _build_mixture_noise(
    fraction: Any, scale: Any, contaminate: Callable[[Array, Array], Array]
) -> NoiseSampler:
    """Return a sampler of Gaussian noise with a `fraction` of outliers, times `scale`.

    `contaminate` maps a random key and standard normal values to outliers.
    """
    probability = parse_fraction("fraction", fraction)

    def draw(key: Array, shape: tuple[int]) -> Array:
        normal_key, mask_key, outlier_key = random.split(key, 3)
        normal = random.normal(normal_key, shape)
        is_outlier = random.bernoulli(mask_key, probability, shape)
        return jnp.where(is_outlier, contaminate(outlier_key, normal), normal)

    return _build_additive_noise(draw, scale)


def _build_contaminated_noise(
    fraction: float = 0.1, size: float = 10.0, scale: float = 1.0
) -> NoiseSampler:
    """Return a sampler of Gaussian noise, of which a `fraction` is multiplied by `size`."""
    factor = parse_positive_float("size", size)
    return _build_mixture_noise(fraction, scale, lambda _, normal: factor * normal)


def _build_one_sided_noise(
    fraction: float = 0.1, size: float = 10.0, scale: float = 1.0
) -> NoiseSampler:
    """Return a sampler of Gaussian noise plus a `fraction` of exponential spikes of mean `size`."""
    mean = parse_positive_float("size", size)

    def add_spikes(key: Array, normal: Array) -> Array:
        return normal + mean * random.exponential(key, normal.shape)

    return _build_mixture_noise(fraction, scale, add_spikes)


def _build_heteroscedastic_noise(law: Any = "normal", ratio: float = 5.0) -> NoiseSampler:
    """Return a sampler of the noise with spec `law`, multiplied by ratio ** (x[:, 0] - 0.5)."""
    draw_base = build_from_spec("law", law, NOISES)
    scale_ratio = parse_positive_float("ratio", ratio)

    def draw(key: Array, x: Array, truth: Array) -> Array:
        return truth + draw_base(key, x, 0 * truth) * scale_ratio ** (x[:, 0] - 0.5)

    return draw


def _build_autoregressive_noise(correlation: float = 0.5, law: Any = "normal") -> NoiseSampler:
    """Return a sampler of AR(1) noise, in the order of the observations along axis 0.

    The lag-1 autocorrelation is `correlation`, and the variance that of the noise with spec `law`.
    """
    draw_base = build_from_spec("law", law, NOISES)
    coefficient = parse_float("correlation", correlation)
    if abs(coefficient) >= 1:
        raise ValueError(f"correlation is {correlation}; give a number between -1 and 1.")

    def draw(key: Array, x: Array, truth: Array) -> Array:
        order = jnp.argsort(x[:, 0])
        innovations = draw_base(key, x, 0 * truth)[order]
        innovations = innovations.at[1:].multiply((1 - coefficient**2) ** 0.5)
        coefficients = jnp.full_like(innovations, coefficient)
        _, noise = lax.associative_scan(_compose_affine_maps, (coefficients, innovations))
        return truth.at[order].add(noise)

    return draw


def _compose_affine_maps(
    first: tuple[Array, Array], second: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return the (factor, offset) of the affine map that applies `first` and then `second`."""
    first_factor, first_offset = first
    second_factor, second_offset = second
    return first_factor * second_factor, second_factor * first_offset + second_offset


def _build_least_favorable_noise(
    betas: Any = DEFAULT_BETAS, widths: Any = None, scale: float = 1.0
) -> NoiseSampler:
    """Return a sampler of the distribution of `LeastFavorable(betas, widths)`, times `scale`."""
    return _build_additive_noise(LeastFavorable(betas, widths).sample, scale)


def _draw_poisson(key: Array, _: Array, truth: Array) -> Array:
    """Draw Poisson counts with the mean max(truth, 0)."""
    return random.poisson(key, jnp.maximum(truth, 0))


def _draw_bernoulli(key: Array, _: Array, truth: Array) -> Array:
    """Draw binary outcomes with the probability `truth`."""
    return random.bernoulli(key, truth)


NOISES: dict[str, Callable[..., NoiseSampler]] = {
    "normal": lambda scale=1.0: _build_additive_noise(random.normal, scale),
    "laplace": lambda scale=1.0: _build_additive_noise(random.laplace, scale),
    "cauchy": lambda scale=1.0: _build_additive_noise(random.cauchy, scale),
    "student": _build_student_noise,
    "contaminated": _build_contaminated_noise,
    "one_sided": _build_one_sided_noise,
    "varying": _build_heteroscedastic_noise,
    "ar1": _build_autoregressive_noise,
    "poisson": lambda: _draw_poisson,
    "bernoulli": lambda: _draw_bernoulli,
    "least_favorable": _build_least_favorable_noise,
}
