"""`SmoothingLayer`: `smooth` as a trainable equinox module."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .._core.contrasts import Contrast, Huber
from .._core.kernels import Kernel
from .._data.inputs import ArrayLike, check_positive
from .._data.options import check_kernel
from .._execution.arrays import get_working_dtype
from .smooth import smooth


class SmoothingLayer(eqx.Module):
    """`smooth` with a fixed bandwidth, whose logarithm is the layer's trainable parameter.

    It is an equinox module that takes one series or point cloud; use `jax.vmap` for a batch.

    Parameters
    ----------
    bandwidth : float or one per axis
        The initial full width of the window.
    contrast : Contrast, optional
        The loss function. The default is ``Huber()``, under which the fit is continuous in the
        data. A constant that is given as a JAX array is trainable too.
    degree, kernel, max_neighbors
        As in `smooth`. The box kernel has no derivative in its bandwidth.

    Examples
    --------
    >>> import jaxlpa
    >>> layer = jaxlpa.SmoothingLayer([1.0, 2.0], degree=1)
    >>> print(layer.bandwidth)
    [1. 2.]
    """

    log_bandwidth: Array
    contrast: Contrast
    degree: int | None = eqx.field(static=True)
    kernel: Kernel = eqx.field(static=True)
    max_neighbors: int | None = eqx.field(static=True)

    def __init__(
        self,
        bandwidth: ArrayLike,
        *,
        degree: int | None = None,
        contrast: Contrast | None = None,
        kernel: Kernel | None = None,
        max_neighbors: int | None = None,
    ) -> None:
        self.kernel = check_kernel(kernel)
        if self.kernel == "box":
            raise ValueError(
                "kernel is 'box', which has no derivative in its bandwidth; "
                "give another, such as 'epanechnikov'."
            )
        initial_bandwidth = check_positive("bandwidth", bandwidth).astype(get_working_dtype())
        self.log_bandwidth = jnp.log(initial_bandwidth)
        self.contrast = Huber() if contrast is None else contrast
        self.degree = degree
        self.max_neighbors = max_neighbors

    @property
    def bandwidth(self) -> Array:
        """The full width of the window."""
        return jnp.exp(self.log_bandwidth)

    def __call__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        weights: ArrayLike | None = None,
        at: ArrayLike | None = None,
    ) -> Array:
        """Return the smoothed `y` at `at`, or at `x`. Give padding the weight zero.

        Where a window is empty, as it may be at padding, the value is 0 and not NaN, which would
        propagate through the model.
        """
        fit = smooth(
            x,
            y,
            at,
            weights=weights,
            bandwidth=self.bandwidth,
            degree=self.degree,
            contrast=self.contrast,
            kernel=self.kernel,
            max_neighbors=self.max_neighbors,
        )
        return jnp.where(jnp.isnan(fit.value), 0, fit.value)
