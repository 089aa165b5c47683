"""`smooth` as a scikit-learn regressor. It needs the extra `sklearn`."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ._api.columns import learn_rule
from ._api.smooth import smooth
from ._core.contrasts import Contrast
from ._core.kernels import Kernel
from ._data.bandwidth import Bandwidth
from ._data.design import Design
from ._data.inputs import ArrayLike, check_positive, merge_missing
from ._data.options import check_options
from ._execution.arrays import Array

_validate: Any = validate_data  # from its defaults, type checkers infer that X and y are str


class LPARegressor(RegressorMixin, BaseEstimator):
    """Robust local polynomial regression with adaptive bandwidths.

    Like a nearest-neighbor model, it stores its training data and fits its windows in `predict`.
    The parameters are those of `jaxlpa.smooth`; `contrast` is the loss function. By default it uses
    Bayesian model averaging on one feature, and leave-one-out stacking with learned length scales
    on several. With a fixed bandwidth, a point whose window is empty is predicted as NaN.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxlpa.sklearn import LPARegressor
    >>> x = np.linspace(0, 1, 100)[:, None]
    >>> y = np.where(np.arange(100) == 50, 99, 2 * x[:, 0])
    >>> print(LPARegressor().fit(x, y).predict([[0.5]]).round(2))
    [1.]
    """

    def __init__(
        self,
        *,
        degree: int | None = None,
        contrast: Contrast | None = None,
        bandwidth: Bandwidth | None = None,
        kernel: Kernel | None = None,
        scale: float | None = None,
        spike_width: int | None = None,
    ) -> None:
        self.degree = degree
        self.contrast = contrast
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.scale = scale
        self.spike_width = spike_width

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> LPARegressor:
        """Store the data and learn the length scales. `sample_weight` multiplies the kernel."""
        self.X_, y = _validate(self, X, y, y_numeric=True, dtype=np.float64, copy=True)
        self.y_ = np.array(y, float)
        self.weights_ = None
        if sample_weight is not None:
            self.weights_ = check_positive("sample_weight", sample_weight, or_zero=True).copy()
            if self.weights_.shape != self.y_.shape or not self.weights_.any():
                raise ValueError(
                    f"sample_weight has shape {self.weights_.shape} and "
                    f"{np.count_nonzero(self.weights_)} nonzero entries; give one weight for each "
                    f"of the {len(self.y_)} rows, not all zero."
                )
        dimension = self.X_.shape[1]
        options = check_options(
            dimension, self.bandwidth, self.degree, self.contrast, self.kernel, self.spike_width
        )
        data = merge_missing(self.y_, weights=self.weights_)
        self.rule_ = learn_rule(Design(self.X_, at=None, has_time_units=False), data, options)
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return the estimate at each row of `X`, and with `return_std` its standard error too."""
        check_is_fitted(self)
        points = _validate(self, X, dtype=np.float64, reset=False)
        options = self.get_params(deep=False) | {"bandwidth": self.rule_, "weights": self.weights_}
        fit = smooth(self.X_, self.y_, points, **options)
        return (fit.value, fit.stderr) if return_std else fit.value
