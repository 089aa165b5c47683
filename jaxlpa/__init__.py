"""Robust local polynomial smoothing and denoising with adaptive bandwidths, in JAX."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so that --help needs no JAX.
# `import *` leaves out `plot`, whose matplotlib is optional.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "plot"]  # pyright: ignore[reportUnsupportedDunderAll]
