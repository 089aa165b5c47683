"""The minimax contrast for the residuals of a pilot fit."""

import jax
import jax.numpy as jnp

from .._core.least_favorable import DEFAULT_BETAS, LeastFavorable
from .._core.quantiles import compute_central_widths
from .._data.options import SmoothingOptions
from .._execution.arrays import Array, get_working_dtype, pad_to
from .._execution.jit import get_padded_length, jitted

# In scales. Without noise the widths vanish, and the contrast tends to absolute values.
_MIN_WIDTH = 0.02
_MAX_RESIDUAL = 1e4  # in scales


def with_minimax_contrast(
    options: SmoothingOptions, y: Array, fitted: Array, scale: Array
) -> SmoothingOptions:
    """Return `options` with the least favorable contrast for ``(y - fitted) / scale``.

    The arrays are normalized vectors, and NaN marks a missing row.
    """
    length = get_padded_length(len(y), y, fitted, scale)
    padded = (pad_to(array, (length,), constant_values=jnp.nan) for array in (y, fitted, scale))
    return options._replace(
        contrast=_fit_contrast(*padded), has_explicit_contrast=True, is_minimax=False
    )


@jitted
def _fit_contrast(y: Array, fitted: Array, scale: Array) -> LeastFavorable:
    """Return the loss for the central interval widths of ``(y - fitted) / scale``."""
    is_present = ~jnp.isnan(y - fitted)
    scale = jnp.where(is_present, scale, 1)
    residuals = jnp.where(is_present, y - fitted, 0)
    residuals = jnp.clip(residuals, -_MAX_RESIDUAL * scale, _MAX_RESIDUAL * scale) / scale
    widths = jnp.maximum(compute_central_widths(residuals, is_present, DEFAULT_BETAS), _MIN_WIDTH)
    contrast = LeastFavorable(DEFAULT_BETAS, widths)
    return jax.tree.map(lambda leaf: leaf.astype(get_working_dtype()), contrast)
