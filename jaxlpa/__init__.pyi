from . import plot as plot
from . import study
from ._core.contrasts import Absolute, Cauchy, Contrast, Huber, Squared, Tukey
from ._core.least_favorable import LeastFavorable
from ._data.results import Fit, Line, LocalFit, Status
from ._image.denoise import denoise
from ._image.despike import despike
from ._noise.poisson import Poisson
from ._regression.regress import arli, regress
from ._smooth.bandwidth import Lepski, Minimax, Neighbors, TheoreticalLepski
from ._smooth.grid.smooth_grid import smooth_grid
from ._smooth.layer import SmoothingLayer
from ._smooth.lepski import lepski
from ._smooth.local_fit import local_fit
from ._smooth.smooth import smooth
from ._tuning.settings import Settings
from ._tuning.tune import tune

__all__ = [
    "Absolute",
    "Cauchy",
    "Contrast",
    "Fit",
    "Huber",
    "LeastFavorable",
    "Lepski",
    "Line",
    "LocalFit",
    "Minimax",
    "Neighbors",
    "Poisson",
    "Settings",
    "SmoothingLayer",
    "Squared",
    "Status",
    "TheoreticalLepski",
    "Tukey",
    "arli",
    "denoise",
    "despike",
    "lepski",
    "local_fit",
    "regress",
    "smooth",
    "smooth_grid",
    "study",
    "tune",
]
