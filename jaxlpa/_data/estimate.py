"""What an estimator returns, before the wrapper restores the user's units and axes."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._execution.arrays import Array


class Status(enum.IntFlag):
    """What is unusual about the fit at a point. Test a flag with ``status & Status.FILLED``."""

    OK = 0
    FILLED = 1
    """The observation here is missing, and the value comes from its neighbors."""
    EXTRAPOLATED = 2
    """The point lies beyond the observations, or in a wide gap between them."""
    DEGREE_REDUCED = 4
    """The window cannot carry every monomial. Those left out have coefficient zero."""
    TRUNCATED = 8
    """`max_bandwidth` or `max_neighbors` cut the window short."""
    NOT_CONVERGED = 16
    """The solver ran out of steps."""
    NO_DATA = 32
    """The window holds no observation, or a regression has too few rows. The value is NaN."""
    COLLINEAR = 64
    """A regression's columns are not independent. Its coefficients are NaN."""


def build_status(
    is_empty: Any, is_reduced: Any = False, is_unconverged: Any = False, is_truncated: Any = False
) -> Array:
    """Return the `Status` flags of fits as uint8, from arrays of booleans."""
    flags = (
        is_reduced * np.uint8(Status.DEGREE_REDUCED)
        | is_unconverged * np.uint8(Status.NOT_CONVERGED)
        | is_truncated * np.uint8(Status.TRUNCATED)
    )
    return jnp.where(is_empty, np.uint8(Status.NO_DATA), flags)


class Estimate(NamedTuple):
    """A fit in normalized units.

    The arrays have the shape of the observations, but the last axis may continue with other points.
    """

    taylor: Sequence[Array]
    """The coefficients of the local polynomial in the offset from the point; NaN without data."""
    stderr: Array
    bandwidth: Array
    """With one more first axis where the axes have widths of their own."""
    status: Array
    scale: Any
    robustness: Any = None
    """At the observations only."""
    slope_stderrs: Sequence[Array] = ()
    """The standard errors of the first few coefficients after the constant."""
    location: Array | None = None
    """The center from which outliers are measured, if that is not the estimate."""
