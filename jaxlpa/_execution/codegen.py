"""Limits that select among equivalent forms of an operation, for the compiler of each platform.

Every form gives the same result on any device, up to rounding.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .arrays import get_working_dtype
from .devices import has_native_bfloat16, is_cpu


class CodegenLimits(NamedTuple):
    """Up to which sizes code is unrolled, so that the compiler can fuse it into one kernel."""

    max_unrolled_unknowns: int
    """The largest linear system that is solved without a loop."""
    max_unrolled_steps: int
    """The longest fixed-length iteration that is unrolled."""
    max_fused_terms: int
    """The most columns of one window whose sums are reductions, and not a matrix product."""
    max_sliding_terms: int
    """The largest product of taps and monomials that a grid sums from shifted views."""
    max_unblocked_rows: float
    """The most rows whose Gram matrix is one product, and not a loop over cache-sized blocks."""
    straggler_ratio: int
    """The solver gathers the unconverged windows once they are one in this many."""


# XLA's CPU backend recomputes an unrolled term for every sum that reads it.
_CPU_LIMITS = CodegenLimits(
    max_unrolled_unknowns=3,
    max_unrolled_steps=1,
    max_fused_terms=0,
    max_sliding_terms=0,
    max_unblocked_rows=2**12,
    straggler_ratio=8,
)
# Larger limits would take too long to compile.
_ACCELERATOR_LIMITS = CodegenLimits(
    max_unrolled_unknowns=10,
    max_unrolled_steps=10,
    max_fused_terms=4,
    max_sliding_terms=500,
    max_unblocked_rows=math.inf,
    straggler_ratio=64,
)


def get_codegen_limits() -> CodegenLimits:
    """Return the limits for the device that code is being traced for."""
    return _CPU_LIMITS if is_cpu() else _ACCELERATOR_LIMITS


def get_network_dtype() -> np.dtype:
    """Return the dtype of the denoiser's network: bfloat16 where the hardware multiplies in it."""
    dtype = get_working_dtype()
    return np.dtype(jnp.bfloat16) if dtype == np.float32 and has_native_bfloat16() else dtype
