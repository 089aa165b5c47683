"""The tuned constants of the multivariate estimator, from experiments/training/tune_surfaces.py."""

from typing import NamedTuple

from ..._execution.arrays import Number


class MultivariateHyperparameters(NamedTuple):
    """The constants that are tuned once, on synthetic surfaces, and not learned from the data."""

    learning_rate: Number
    """Adam's initial step size, for the logarithms of the length scales and the ridge penalties."""
    initial_ridge: Number
    """The prior precision of a coefficient, before it is learned."""
    prior_tail_scale: Number
    """A coefficient of this many prior standard deviations has its prior variance doubled."""
    global_weight: Number
    """The local sum of squared differences between two fits, in squared noise scales, at which the
    local and the global stacking weight contribute equally."""
    excess_loss_limit: Number
    """The excess loss on the nearest observations at which a wide fit loses half its weight."""
    stderr_factor: Number
    """The factor on the standard error that gives the 95% interval its nominal coverage."""


MULTIVARIATE_HYPERPARAMETERS = MultivariateHyperparameters(
    learning_rate=0.7,
    initial_ridge=0.2,
    prior_tail_scale=1.0,
    global_weight=100.0,
    excess_loss_limit=1.5,
    stderr_factor=1.13,
)
