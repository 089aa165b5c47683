"""Monte Carlo simulation studies of estimators, with results as tables and plots."""

from ._runner import draw, run

__all__ = ["draw", "run"]
