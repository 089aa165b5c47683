"""Adapters that give the library's estimators the one interface that a study calls."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._api.images.denoise import denoise
from .._api.local_fit import local_fit
from .._api.regression.regress import arli, regress
from .._api.smooth import smooth
from .._api.smooth_grid import smooth_grid
from .._core.basis import evaluate_monomials
from .._core.contrasts import Cauchy, Huber, Quantile, Tukey
from .._data.bandwidth import Lepski, Minimax, Neighbors, TheoreticalLepski
from .._data.estimate import Status
from .._data.results import Fit
from .._execution.arrays import Array, get_array_namespace
from .._execution.xla import contract
from .._tuning import serialization
from .._tuning.settings import OPTION_KEYS
from ._designs import compute_grid_side
from ._measures import EstimatorOutput

_FAILURE_FLAGS = np.uint8(
    Status.NOT_CONVERGED | Status.NO_DATA | Status.TRUNCATED | Status.COLLINEAR
)

# Rough figures for the memory of one fit, in array elements. They only set the batch size.
ELEMENTS_PER_OBSERVATION = 32  # in addition to the windows
MAX_PAIRS_PER_OBSERVATION = 1024  # for an estimator whose cost is quadratic
_ELEMENTS_PER_GRID_SAMPLE = 256
_ELEMENTS_PER_DESIGN_ENTRY = 4  # in a regression
_PILOT_FIT_COUNT = 64  # `smooth` also fits at a strided subset of the observations

# A window holds up to mean + 6 * sqrt(mean) + 10 observations. The margin covers small means.
_TAIL_BOUND_SIGMAS = 6
_TAIL_BOUND_MARGIN = 10


class DataShape(NamedTuple):
    """The static properties of the data that an estimator is compiled for."""

    n: int
    dimension: int
    point_count: int
    """The number of evaluation points."""
    max_density: float
    """As in `SamplingDesign`."""
    is_grid: bool


class PreparedEstimator(NamedTuple):
    """An estimator specialized to one `DataShape`."""

    fit: Callable[[Any, Any, Any], EstimatorOutput]
    """Takes x of shape (n, d), y of shape (n,), and the evaluation points, (points, d)."""
    element_count: int
    """The approximate peak memory of one fit, in array elements."""
    snap_points: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Maps the requested evaluation points to those at which `fit` estimates."""
    runs_on_host: bool = False


class StudyEstimator(NamedTuple):
    """An estimator with its options.

    Those with equal `cache_key` differ only in `traced_options`, and use one compiled program.
    """

    prepare: Callable[[DataShape, dict[str, Any]], PreparedEstimator]
    """Takes the data's shape and `traced_options`, or tracers of them."""
    traced_options: dict[str, Any]
    cache_key: str


def extract_output(fit: Fit, index: Any = slice(None)) -> EstimatorOutput:
    """Return the values, first derivatives and standard errors of `fit` at `index`."""

    def select_first_derivatives(by_order: Mapping[tuple[int, ...], Any]) -> list[Any]:
        orders = sorted(by_order, reverse=True)  # (1, 0) precedes (0, 1)
        return [by_order[order][index] for order in orders if sum(order) == 1]

    return EstimatorOutput(
        derivatives=select_first_derivatives(fit._derivatives),
        derivative_stderrs=select_first_derivatives(fit._derivative_stderrs),
        values=_mask_failures(fit.value, fit.status)[index],
        stderr=fit.stderr[index],
        outliers=fit.outliers.ravel(),
    )


def _mask_failures(values: Array, status: Array) -> Array:
    """Return `values` with NaN where `status` has a failure flag.

    The arrays are NumPy's if a user's estimator returned them in a `Fit` on the host.
    """
    return get_array_namespace(values, status).where(status & _FAILURE_FLAGS == 0, values, np.nan)


def _bound_window_count(widths: Any, shape: DataShape) -> int:
    """Return an upper bound on the observations in a window of `widths`.

    For a random design it is a Poisson tail bound, exceeded with a probability of about 1e-9.
    """
    widths = np.broadcast_to(widths, shape.dimension)
    if shape.is_grid:
        side = compute_grid_side(shape.n, shape.dimension)
        return int(min(shape.n, np.prod(np.ceil(widths * side) + 1)))
    mean = shape.n * shape.max_density * np.prod(np.minimum(widths, 1))
    return int(min(shape.n, mean + _TAIL_BOUND_SIGMAS * math.sqrt(mean) + _TAIL_BOUND_MARGIN))


def _compute_max_width(bandwidth: Any, degree: int | None, shape: DataShape) -> Any:
    """Return the widest window that `bandwidth` can select, or None if that depends on the data."""
    if isinstance(bandwidth, Minimax):
        return bandwidth.width(shape.n, shape.dimension)
    if isinstance(bandwidth, TheoreticalLepski):
        return bandwidth.widths(shape.n, shape.dimension, 2 if degree is None else degree)[0]
    if isinstance(bandwidth, Lepski):
        return bandwidth.widths and bandwidth.widths[0]
    if np.size(bandwidth) not in (1, shape.dimension):
        raise ValueError(f"bandwidth has {len(bandwidth)} values; give 1 or {shape.dimension}.")
    return None if isinstance(bandwidth, Neighbors) else bandwidth


def _prepare_smooth(options: dict[str, Any], shape: DataShape) -> PreparedEstimator:
    """Specialize `smooth` with `options` to data of `shape`."""
    bandwidth = options.get("bandwidth")
    max_width = _compute_max_width(bandwidth, options.get("degree"), shape)
    max_neighbors = None if max_width is None else _bound_window_count(max_width, shape)
    options = {"max_neighbors": max_neighbors} | options

    def fit(x: Array, y: Array, at: Array) -> EstimatorOutput:
        return extract_output(smooth(x, y, at, **options))

    window_count = shape.point_count + min(shape.n, _PILOT_FIT_COUNT)
    window_size = bandwidth.count(shape.n) if isinstance(bandwidth, Neighbors) else max_neighbors
    element_count = window_count * (window_size or 0) + ELEMENTS_PER_OBSERVATION * shape.n
    if shape.dimension > 1 or (isinstance(bandwidth, Lepski) and bandwidth.widths):
        element_count += shape.n * min(shape.n, MAX_PAIRS_PER_OBSERVATION)  # a fit at every sample
    return PreparedEstimator(fit, element_count)


def _prepare_local_fit(options: dict[str, Any], shape: DataShape) -> PreparedEstimator:
    """Specialize `local_fit` with `options`, which must fix one bandwidth, to data of `shape`."""
    options = dict(options)
    bandwidth = options.pop("bandwidth", None)
    if not isinstance(bandwidth, Minimax | float | tuple):
        raise ValueError(
            f"bandwidth is {bandwidth!r}; give local_fit a number, one for each axis, or minimax."
        )
    if isinstance(bandwidth, Minimax):
        options.setdefault("degree", bandwidth.degree)
    widths = np.broadcast_to(_compute_max_width(bandwidth, None, shape), (1, shape.dimension))
    max_neighbors = options.setdefault("max_neighbors", _bound_window_count(widths[0], shape))

    def fit(x: Array, y: Array, at: Array) -> EstimatorOutput:
        result = local_fit(x, y, at, widths, **options)
        linear_terms = result.coefficients[0].T[1 : 1 + shape.dimension]  # none at degree 0
        derivatives = [term / width for term, width in zip(linear_terms, widths[0], strict=False)]
        values = _mask_failures(result.value[0], result.status[0])
        return EstimatorOutput(values, derivatives=derivatives)

    distance_count = shape.n if shape.dimension > 1 else 0
    return PreparedEstimator(fit, shape.point_count * (max_neighbors + distance_count) + shape.n)


def _prepare_grid_estimator(
    function: Callable[..., Any], options: dict[str, Any], shape: DataShape
) -> PreparedEstimator:
    """Specialize `function`, `smooth_grid` or `denoise`, with `options` to data of `shape`.

    The estimate at a point is that of the grid cell that contains it.
    """
    if not shape.is_grid:
        raise ValueError(f"{function.__name__} needs a grid design; give designs = ['grid'].")
    side = compute_grid_side(shape.n, shape.dimension)
    extra_options = {"return_fit": True} if function is denoise else {"spacing": 1 / side}

    def compute_cell_indices(at: Any) -> Any:
        return (at * side).astype(int).clip(0, side - 1)

    def snap_to_cell_centers(at: np.ndarray) -> np.ndarray:
        return (compute_cell_indices(at) + 0.5) / side

    def fit(_: Array, y: Array, at: Array) -> EstimatorOutput:
        axes = tuple(range(shape.dimension))
        result = function(y.reshape([side] * len(axes)), axes=axes, **options, **extra_options)
        return extract_output(result, tuple(compute_cell_indices(at).T))

    return PreparedEstimator(fit, _ELEMENTS_PER_GRID_SAMPLE * shape.n, snap_to_cell_centers)


def _prepare_regression(
    function: Callable[..., Any], options: dict[str, Any], shape: DataShape
) -> PreparedEstimator:
    """Specialize `function`, `regress` or `arli`, to fit one polynomial to data of `shape`."""
    options = dict(options)
    degree = options.pop("degree", 1)

    def evaluate_basis(points: Array) -> Array:
        return evaluate_monomials(2 * points - 1, degree)

    def fit(x: Array, y: Array, at: Array) -> EstimatorOutput:
        line = function(evaluate_basis(x), y, **options)
        bases = [evaluate_basis(at)]
        bases += [differentiate_along(evaluate_basis, at, axis) for axis in range(shape.dimension)]
        values, *derivatives = (contract(basis, line.coefficients) for basis in bases)
        variances = (jnp.sum(contract(basis, line.covariance) * basis, axis=1) for basis in bases)
        stderr, *derivative_stderrs = (jnp.sqrt(jnp.maximum(variance, 0)) for variance in variances)
        values = _mask_failures(values, line.status)
        return EstimatorOutput(values, stderr, derivatives, derivative_stderrs, line.outliers)

    term_count = math.comb(degree + shape.dimension, degree)
    return PreparedEstimator(fit, _ELEMENTS_PER_DESIGN_ENTRY * shape.n * term_count)


def differentiate_along(function: Callable[[Any], Any], points: Array, axis: int) -> Array:
    """Return the partial derivative along `axis` of a row-wise `function` at `points` (m, d)."""
    direction = np.eye(points.shape[1], dtype=points.dtype)[axis]
    _, derivative = jax.jvp(function, (points,), (0 * points + direction[None],))
    return derivative


# By name: the function of options and a `DataShape` that prepares it, and its option keys.
_ESTIMATORS = {
    "smooth": (_prepare_smooth, (*OPTION_KEYS["smooth"], "max_neighbors")),
    "local_fit": (
        _prepare_local_fit,
        ("bandwidth", "degree", "contrast", "kernel", "bound", "max_neighbors"),
    ),
    "smooth_grid": (functools.partial(_prepare_grid_estimator, smooth_grid), OPTION_KEYS["smooth"]),
    "denoise": (functools.partial(_prepare_grid_estimator, denoise), OPTION_KEYS["denoise"]),
    "regress": (functools.partial(_prepare_regression, regress), ("degree", "contrast", "scale")),
    "arli": (functools.partial(_prepare_regression, arli), ("degree", "betas")),
}


def parse_estimator(spec: Mapping[str, Any]) -> tuple[StudyEstimator, dict[str, Any]]:
    """Return the built-in estimator that `spec` describes, and `spec` in canonical form."""
    table = dict(spec)
    name = serialization.parse_choice("name", table.pop("name", None), _ESTIMATORS)
    prepare, option_keys = _ESTIMATORS[name]
    options = serialization.parse_options(table, option_keys)
    canonical = {key: serialization.serialize_option(key, value) for key, value in options.items()}
    traced_options = {}
    # The theoretical rule computes its constant from the contrast's, which must be concrete.
    if not isinstance(options.get("bandwidth"), TheoreticalLepski):
        traced_options = {key: value for key, value in options.items() if _is_traceable(key, value)}
    structures = {key: str(jax.tree.structure(value)) for key, value in traced_options.items()}
    estimator = StudyEstimator(
        prepare=lambda shape, traced: prepare(options | traced, shape),
        traced_options=jax.tree.map(float, traced_options),
        cache_key=json.dumps([name, canonical | structures]),
    )
    return estimator, {"name": name} | canonical


def _is_traceable(key: str, value: Any) -> bool:
    """Return whether the option `key=value` is a pytree of numbers that set no array shape."""
    if isinstance(value, float):
        return key != "bandwidth"
    return isinstance(value, Huber | Cauchy | Tukey | Quantile | Lepski)
