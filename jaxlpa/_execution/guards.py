"""Numerical guards, derived from float32: the narrowest type that a fit is computed in.

The data are normalized to a magnitude of about 1, so the same guards serve in float64.
"""

import numpy as np

_FLOAT32 = np.finfo(np.float32)

EPSILON = float(_FLOAT32.eps)
"""The relative rounding error, 1.2e-7."""
TINY = float(_FLOAT32.tiny) / EPSILON
"""A floor for a denominator, 1e-31. Its rounding error is still a normal number."""
HUGE = 1 / TINY
"""A ceiling for any value, 1e31. A sum of millions of them is finite."""
SQRT_TINY = TINY**0.5
"""A floor for a denominator that will be squared, 3e-16."""
SQRT_HUGE = HUGE**0.5
"""A ceiling for a value that will be squared, 3e15."""
SMALL = 8 * EPSILON
"""A quantity that is negligible beside 1 and still above its rounding error, 1e-6."""
LARGE = 1 / SMALL
"""A ceiling for a residual in units of the noise scale, 1e6. Its fourth power is below `HUGE`."""
MAX_NORMALIZED = HUGE / 8
"""The ceiling for normalized data, 1e30. Anything larger is just as much of an outlier."""
