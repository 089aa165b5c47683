"""The options common to the estimators: their types, defaults and validation."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax

from .._core.contrasts import Cauchy, Contrast, Huber
from .._core.kernels import DEFAULT_KERNEL, KERNEL_PROFILES, Kernel
from .._execution.arrays import Array, get_working_dtype, to_numpy
from .bandwidth import Lepski, Minimax, TheoreticalLepski
from .inputs import check_integer, check_positive_scalar

DEFAULT_SPIKE_WIDTH = 3
MAX_SPIKE_WIDTH = {1: 100, 2: 15, 3: 7}  # by dimension, in samples
_DEFAULT_BLOB_SIZE = 15  # in observations
MAX_TERMS = 56  # degree 5 in three dimensions; the solver's code grows with the square of this


class SmoothingOptions(NamedTuple):
    """Validated options. `degree` and `contrast` hold the default where the user gave none."""

    bandwidth: Any
    """A rule, or widths. An estimator gets those in normalized units, one for each axis."""
    degree: int
    contrast: Contrast
    kernel: Kernel
    spike_width: int | None
    has_explicit_degree: bool
    has_explicit_contrast: bool
    is_minimax: bool
    """Whether `contrast` serves only a pilot fit, whose residuals give the minimax contrast."""
    max_neighbors: int | None = None
    is_causal: bool = False
    candidate_widths: tuple[Array, ...] | None = None
    """`Lepski.widths` in normalized units, one for each axis."""

    def get_threshold(self, default: float) -> Array:
        """Return `Lepski.threshold`, or `default`, as a scalar of the working dtype."""
        threshold = self.bandwidth.threshold if isinstance(self.bandwidth, Lepski) else None
        return check_positive_scalar("threshold", default if threshold is None else threshold)

    def get_blob_size(self, dimension: int) -> int:
        """Return how many adjacent outliers a window among `dimension` predictors must resist."""
        return self.spike_width ** min(dimension, 3) if self.spike_width else _DEFAULT_BLOB_SIZE


def check_options(
    dimension: int, bandwidth: Any, degree: Any, contrast: Any, kernel: Any, spike_width: Any
) -> SmoothingOptions:
    """Validate the options of a smoother for `dimension` predictors, and fill in the defaults."""
    if isinstance(bandwidth, Minimax):
        if degree not in (None, bandwidth.degree):
            raise ValueError(
                f"degree is {degree}, but Minimax sets {bandwidth.degree}; omit degree."
            )
        degree = bandwidth.degree
    if spike_width is not None:
        max_spike_width = MAX_SPIKE_WIDTH[min(dimension, 3)]
        spike_width = check_integer("spike_width", spike_width, 1, max_spike_width)
    is_minimax = isinstance(contrast, str) and contrast == "minimax"
    contrast = None if is_minimax else contrast
    # The paper's two rules assume a convex contrast.
    default_contrast = Huber() if isinstance(bandwidth, Minimax | TheoreticalLepski) else Cauchy()
    default_degree = 2 if dimension <= 2 else 1
    return SmoothingOptions(
        bandwidth=Lepski() if bandwidth is None else to_numpy(bandwidth),
        degree=check_degree(degree, default_degree, dimension),
        contrast=check_contrast(contrast, default_contrast),
        kernel=check_kernel(kernel),
        spike_width=spike_width,
        has_explicit_degree=degree is not None,
        has_explicit_contrast=contrast is not None,
        is_minimax=is_minimax,
    )


def check_contrast(contrast: Any, default: Contrast) -> Contrast:
    """Return `contrast` or `default` with array constants, so new values cause no compilation."""
    contrast = default if contrast is None else contrast
    if not isinstance(contrast, Contrast):
        raise TypeError(
            f"contrast is {contrast!r}; give an instance of a Contrast, such as jaxlpa.Huber()."
        )

    dtype = get_working_dtype()

    def to_working_dtype(leaf: Any) -> Any:
        return leaf.astype(dtype) if eqx.is_array(leaf) else dtype.type(leaf)

    return jax.tree.map(to_working_dtype, to_numpy(contrast))


def check_kernel(kernel: Kernel | None) -> Kernel:
    """Return `kernel`, or the default if it is None. It must be a known name or callable."""
    kernel = DEFAULT_KERNEL if kernel is None else kernel
    kernel = kernel.lower() if isinstance(kernel, str) else kernel
    if not (callable(kernel) or (isinstance(kernel, str) and kernel in KERNEL_PROFILES)):
        raise ValueError(
            f"kernel is {kernel!r}; give a function or one of {', '.join(KERNEL_PROFILES)}."
        )
    return kernel


def check_degree(degree: Any, default: int, dimension: int) -> int:
    """Return `degree` or `default`, or raise if its basis is too large to compile."""
    degree = default if degree is None else check_integer("degree", degree, 0)
    term_count = math.comb(degree + dimension, dimension)
    if term_count > MAX_TERMS:
        raise ValueError(
            f"degree={degree} in {dimension} dimensions has {term_count} terms; "
            f"lower it to at most {MAX_TERMS} terms."
        )
    return degree
