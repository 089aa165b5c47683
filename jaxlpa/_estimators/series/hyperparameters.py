"""Hyperparameters of the default series smoother, fitted by experiments/training/tune_series.py."""

from typing import NamedTuple

from ..._execution.arrays import Number


class SeriesHyperparameters(NamedTuple):
    """The priors and the calibration factors of the two-sided estimator."""

    inverse_temperature: Number
    """A factor on the sums of squares in a window's log marginal likelihood."""
    prior_variance: Number
    """The prior variance of a window's constant term, in squared scales. It penalizes each term."""
    prior_variance_decay: Number
    """The factor on `prior_variance` for each higher degree."""
    split_prior_odds: Number
    """The prior odds of splitting a window, against any one of its polynomial degrees."""
    neighbor_prior_variance: Number
    """The counterpart of `prior_variance` in the leave-one-out fits."""
    term_penalty: Number
    """The penalty on the log likelihood for each term of a leave-one-out fit."""
    prior_dof: Number
    """The degrees of freedom of the prior on the noise variance of a leave-one-out fit."""
    one_sided_prior_odds: Number
    """The prior odds that only the neighbors on one side predict an observation."""
    max_working_residual: Number
    """The limit on a working residual, in standard deviations of its prediction error."""
    min_scale_in_steps: Number
    """The lower bound on the scale of quantized data, in quantization steps."""
    autocorrelation_penalty: Number
    """The penalty on the log posterior of autocorrelated noise."""
    stderr_factor: Number
    """A factor on the standard error that calibrates the coverage of the 95% interval."""


SERIES_HYPERPARAMETERS = SeriesHyperparameters(
    inverse_temperature=1.45,
    prior_variance=5610.0,
    prior_variance_decay=0.139,
    split_prior_odds=2.92,
    neighbor_prior_variance=49.6,
    term_penalty=2.21,
    prior_dof=9.16,
    one_sided_prior_odds=0.00779,
    max_working_residual=9.71,
    min_scale_in_steps=0.366,
    autocorrelation_penalty=7.83,
    stderr_factor=1.07,
)
