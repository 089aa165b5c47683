"""`local_fit`: the estimator (2.5) exactly, at any points and bandwidths."""

import numpy as np

from .._core.contrasts import Contrast, Huber
from .._core.kernels import Kernel
from .._data import inputs
from .._data.design import Design, parse_bandwidths, parse_positions
from .._data.estimate import Status
from .._data.inputs import ArrayLike, Observations
from .._data.options import check_contrast, check_degree, check_kernel
from .._data.results import LocalFit
from .._estimators.local_polynomial import LocalPolynomialFit, LocalSolution, fit_local_polynomials
from .._execution import devices
from .._execution.arrays import (
    Array,
    get_array_namespace,
    get_working_dtype,
    pad_rows,
    take_rows,
    to_jax,
    to_numpy,
)
from .._execution.guards import MAX_NORMALIZED, TINY
from .._execution.jit import get_padded_length, jitted_unless_numpy
from .._execution.sharding import on_argument_devices
from .._geometry.points import CompensatedArray
from .positions import normalize_widths, prepare_positions
from .results import match_dtype


@on_argument_devices
def local_fit(
    x: ArrayLike,
    y: ArrayLike,
    at: ArrayLike | None,
    bandwidths: ArrayLike,
    *,
    degree: int | None = None,
    contrast: Contrast | None = None,
    kernel: Kernel | None = None,
    bound: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    max_neighbors: int | None = None,
) -> LocalFit:
    """Minimize the local criterion (2.4) for every bandwidth at every point.

    This is the paper's local polynomial M-estimator, run to convergence, with no scale estimation
    or bandwidth selection. The cost is the number of fits times the largest number of observations
    in a window, and the work proceeds in batches of bounded memory.

    Parameters
    ----------
    x : array of shape (n,) or (n, d)
        The positions, in any order; ties are allowed.
    y : array of shape (n,)
        The responses. NaN here or in `x` marks a missing observation.
    at : array of shape (points,) or (points, d), or None
        The evaluation points. None stands for `x`.
    bandwidths : array of shape (B,) or (B, d)
        Full widths h of the window, in the units of `x`.
    degree : int, optional
        The degree b of the polynomial. The default is 1.
    contrast : Contrast, optional
        The loss function, with its constants in the units of `y`. The default is ``Huber()``.
    kernel : str or callable, optional
        As in `smooth_grid`.
    bound : float, optional
        M of (2.3): the upper bound on the L1 norm of the coefficients.
    weights : array of shape (n,), optional
        They multiply the kernel. Zero marks a missing observation.
    max_neighbors : int, optional
        The maximum number of observations in a window. A large problem needs it if `x`, `at` or
        `bandwidths` is traced. A window that would hold more is flagged `Status.TRUNCATED`.

    Returns
    -------
    LocalFit
        Its `coefficients` have shape (B, points, terms).

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> x = np.linspace(0, 1, 101)
    >>> y = 1 + 2 * x
    >>> y[50] = 100
    >>> local = jaxlpa.local_fit(x, y, [0.5], [0.4, 0.2], contrast=jaxlpa.Huber(0.01))
    >>> print(local.coefficients[:, 0].round(2))
    [[2.  0.8]
     [2.  0.4]]
    """
    returns_jax = devices.returns_jax(x, y, at, bandwidths, contrast, bound, weights)
    design = parse_positions(x, at)
    values = inputs.as_floats("y", y)
    row_count, dimension = design.x.shape
    if values.shape != (row_count,):
        raise ValueError(
            f"x has {row_count} rows and y the shape {values.shape}; give one y per row of x."
        )
    widths = _parse_widths(bandwidths, design)
    if max_neighbors is not None:
        max_neighbors = inputs.check_integer("max_neighbors", max_neighbors, 1)
    data = inputs.merge_missing(values, weights=weights)
    contrast = check_contrast(contrast, Huber())

    arguments = design, data, widths, contrast, bound
    point_count = row_count if design.at is None else len(design.at)
    row_capacity = get_padded_length(row_count, arguments)
    point_capacity = get_padded_length(point_count, arguments, minimum=1)
    positions = prepare_positions(design, row_capacity, point_capacity)
    point_rows = slice(0 if design.at is None else row_capacity, None)
    padded = pad_rows(data, row_capacity, constant_values=np.nan)
    responses, row_weights = _split_responses(padded, positions.has_position)
    fit = LocalPolynomialFit(
        contrast=contrast,
        bound=None if bound is None else inputs.check_positive_scalar("bound", bound),
        widths=normalize_widths(widths, positions),
        degree=check_degree(degree, 1, dimension),
        kernel=check_kernel(kernel),
    )
    on_device = devices.put_on_device((positions, responses, row_weights))
    solution = fit_local_polynomials(fit, *on_device, point_rows, max_neighbors)

    solution, has_position = take_rows(
        (solution, positions.has_position[point_rows]), slice(point_count)
    )
    if not returns_jax:
        solution = to_numpy(solution)
        solution = solution._replace(offset=solution.offset.astype(values.dtype))
    volumes = widths.prod(axis=1) ** (dimension // widths.shape[1])
    local = _to_local_fit(solution, has_position, row_weights, volumes)
    if not returns_jax:
        return local
    return to_jax(LocalFit(match_dtype(local.coefficients, y), local.criterion, local.status))


def _parse_widths(bandwidths: ArrayLike, design: Design) -> Array:
    """Return the validated `bandwidths` as an array of shape (B, 1) or (B, d)."""
    widths = parse_bandwidths("bandwidths", bandwidths, design)
    dimension = design.x.shape[1]
    widths = widths.reshape(-1, 1) if widths.ndim < 2 else widths
    if widths.ndim != 2 or widths.shape[1] not in (1, dimension) or len(widths) == 0:
        raise ValueError(f"bandwidths has shape {widths.shape}; give (B,) or (B, {dimension}).")
    return widths


@jitted_unless_numpy
def _split_responses(data: Observations, has_position: Array) -> tuple[CompensatedArray, Array]:
    """Return finite responses at full precision, and weights that are zero where missing."""
    namespace = get_array_namespace(data, has_position)
    dtype = get_working_dtype()
    is_present = ~namespace.isnan(data.values) & has_position[: len(data.values)]
    values = namespace.where(is_present, data.values.clip(-MAX_NORMALIZED, MAX_NORMALIZED), 0)
    weights = is_present if data.weights is None else namespace.where(is_present, data.weights, 0)
    return CompensatedArray.split(values, dtype), weights.astype(dtype)


@jitted_unless_numpy
def _to_local_fit(
    solution: LocalSolution, has_position: Array, weights: Array, volumes: Array
) -> LocalFit:
    """Restore the offset of y and the factor 1 / (n h^d) of (2.4), with the bandwidths first."""
    namespace = get_array_namespace(solution, weights, volumes)
    has_position = has_position[:, None]
    constant = solution.offset[..., None] + solution.coefficients[..., :1]
    coefficients = namespace.concatenate([constant, solution.coefficients[..., 1:]], axis=-1)
    criterion = solution.loss_sum / (weights.sum() + TINY) / volumes[None]
    return LocalFit(
        coefficients=namespace.where(has_position[..., None], coefficients, np.nan).swapaxes(0, 1),
        criterion=namespace.where(has_position, criterion, 0).astype(constant.dtype).T,
        status=namespace.where(has_position, solution.status, np.uint8(Status.NO_DATA)).T,
    )
