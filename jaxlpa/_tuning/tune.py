"""`tune`: hyperparameter optimization for `smooth` and `denoise`, with optax."""

import datetime
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
from tqdm.auto import tqdm

from .._api.images.denoise import denoise
from .._api.smooth import smooth
from .._data import inputs
from .._data.axes import parse_layout
from .._data.bandwidth import Lepski, Rule
from .._data.design import parse_bandwidths, parse_positions
from .._data.estimate import Status
from .._data.inputs import ArrayLike
from .._estimators.series import estimator as series
from .._estimators.windows import estimator as windows
from .._execution.arrays import is_traced
from .serialization import parse_choice
from .settings import OPTION_KEYS, Settings

_FOLD_COUNT = 10
_SIGNIFICANT_DIGITS = 4  # of the tuned values

_Loss = Callable[[np.ndarray, int], float]
"""Maps the logarithms of the tuned parameters and the optimizer's step index to a loss."""


class _TuningProblem(NamedTuple):
    """The data, the estimator, and the positive parameters to tune."""

    y: np.ndarray
    predict: Callable[..., Any]
    """Takes options, including `mask`, and returns a `Fit` with an estimate at every sample."""
    build_options: Callable[[np.ndarray], dict[str, Any]]
    """Maps a parameter vector to options of `predict`."""
    initial_parameters: np.ndarray
    """Candidate starting points, of shape (candidates, parameters)."""
    fold_indices: np.ndarray
    """Each sample's cross-validation fold, broadcastable to `y`. Neighbors differ in fold."""


def tune(
    function: Callable[..., object],
    *data: ArrayLike,
    clean: ArrayLike | None = None,
    steps: int = 30,
    progress: bool = True,
    **options: object,
) -> Settings:
    """Tune the hyperparameters of `smooth` or `denoise` on example data.

    For `denoise` these are `strength` and, given `clean`, `leniency`. For `smooth` it is the
    threshold of Lepski's rule, or with ``bandwidth="fixed"`` one width for each axis. The cost is
    60 to 120 calls of the function, and ten times that on a few thousand samples without `clean`.

    Parameters
    ----------
    function : `smooth` or `denoise`
    *data
        Its noisy data: x and y, or an image. Stack several examples as columns of y, or as frames.
    clean : array, optional
        The ground truth, against which the mean squared error is minimized. Without it, a robust
        loss is minimized by 10-fold cross-validation.
    steps : int
        The number of steps of the Adam optimizer.
    progress : bool
        Show a progress bar.
    **options
        Passed to the function. A setting that is tuned starts from the value given here.

    Returns
    -------
    Settings
        Use them as ``function(*data, **settings)``. They include the options given here, except
        those that describe the data, such as `mask` and `channel_axis`.

    Examples
    --------
    >>> import numpy as np, jaxlpa
    >>> x = np.linspace(0, 6, 200)
    >>> y = np.sin(x) + 0.1 * np.random.default_rng(0).standard_cauchy(200)
    >>> settings = jaxlpa.tune(jaxlpa.smooth, x, y, steps=5, progress=False)
    >>> bool(np.abs(jaxlpa.smooth(x, y, **settings).value - np.sin(x)).mean() < 0.1)
    True
    """
    steps = inputs.check_integer("steps", steps, 1)
    if (function, len(data)) not in ((smooth, 2), (denoise, 1)):
        raise TypeError(
            f"function is {getattr(function, '__name__', function)!r}, with {len(data)} data "
            "arguments; give jaxlpa.smooth with x and y, or jaxlpa.denoise with an image."
        )
    if is_traced(data, clean, options):
        raise TypeError("tune got traced data; call it outside jit, vmap and grad.")
    mask = options.pop("mask", None)
    y = np.asarray(inputs.as_floats("y" if function is smooth else "image", data[-1]))
    if function is smooth:
        problem = _build_smoothing_problem(data[0], y, options)
    else:
        problem = _build_denoising_problem(y, options, is_supervised=clean is not None)

    candidates = problem.initial_parameters
    pilot = problem.predict(**problem.build_options(candidates[len(candidates) // 2]), mask=mask)
    is_missing = np.asarray(pilot.status) & (Status.FILLED | Status.NO_DATA) != 0
    if clean is None:
        loss = _build_cross_validation_loss(problem, is_missing, np.asarray(pilot.scale))
    else:
        truth = np.asarray(inputs.as_floats("clean", clean))
        loss = _build_supervised_loss(problem, is_missing, truth)
    optimum = _minimize_loss(loss, candidates, steps, progress)

    rounded = np.array([float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in optimum])
    fixed_options = {
        key: value
        for key, value in options.items()
        if key in OPTION_KEYS[function.__name__] and np.asarray(value).ndim == 0
    }
    return Settings(function.__name__, **fixed_options | problem.build_options(rounded))


def _build_smoothing_problem(x: Any, y: np.ndarray, options: dict[str, Any]) -> _TuningProblem:
    """Set up the tuning of `smooth(x, y, **options)`, and remove `bandwidth` from `options`.

    The parameters are the threshold if `bandwidth` is Lepski's rule, and otherwise the widths.
    """
    design = parse_positions(x, None)
    positions = np.asarray(design.x)
    dimension = positions.shape[1]
    bandwidth = options.pop("bandwidth", None)
    if bandwidth is None:
        bandwidth = Lepski()

    def build_width_options(widths: np.ndarray) -> dict[str, Any]:
        if design.has_time_units:
            return {"bandwidth": datetime.timedelta(seconds=widths.item())}
        return {"bandwidth": widths.item() if dimension == 1 else tuple(widths.tolist())}

    def build_lepski_options(threshold: np.ndarray) -> dict[str, Any]:
        assert isinstance(bandwidth, Lepski)
        return {"bandwidth": Lepski(threshold.item(), bandwidth.widths, bandwidth.per_axis)}

    if isinstance(bandwidth, Lepski):
        threshold = bandwidth.threshold
        if threshold is None:
            threshold = (series if dimension == 1 else windows).DEFAULT_THRESHOLD
        candidates = np.array([[threshold]])
    elif isinstance(bandwidth, Rule):
        raise ValueError(
            f"bandwidth is {bandwidth!r}, which has no parameter to tune; "
            "give 'fixed', a width or Lepski()."
        )
    elif isinstance(bandwidth, str):
        parse_choice("bandwidth", bandwidth, ["fixed"])
        candidates = _list_candidate_widths(positions)
    else:
        widths = parse_bandwidths("bandwidth", bandwidth, design)
        widths = inputs.check_per_axis("bandwidth", widths, dimension)
        candidates = np.broadcast_to(widths, (1, dimension))

    fold_indices = np.argsort(np.lexsort(positions.T)) % _FOLD_COUNT
    return _TuningProblem(
        y=y,
        predict=functools.partial(smooth, x, y, **options),
        build_options=(
            build_lepski_options if isinstance(bandwidth, Lepski) else build_width_options
        ),
        initial_parameters=candidates.astype(float),
        fold_indices=fold_indices.reshape(-1, *[1] * (y.ndim - 1)),
    )


_CANDIDATE_WIDTH_COUNT = 13
_MAX_RELATIVE_WIDTH = 2  # a window of twice the data's extent covers all samples from any center
_MIN_WINDOW_SAMPLES = 6
# In several dimensions every window is fitted in full, so wider ones would take too long.
_MAX_MULTIVARIATE_WINDOW_SAMPLES = 2000


def _list_candidate_widths(positions: np.ndarray) -> np.ndarray:
    """Return log-spaced window widths, of shape (candidates, d), for `positions` (n, d)."""
    sample_count, dimension = positions.shape
    max_width = _MAX_RELATIVE_WIDTH
    if dimension > 1:
        max_fraction = _MAX_MULTIVARIATE_WINDOW_SAMPLES / sample_count
        max_width = min(max_width, max_fraction ** (1 / dimension))
    min_width = min((_MIN_WINDOW_SAMPLES / sample_count) ** (1 / dimension), max_width / 2)
    relative_widths = np.geomspace(min_width, max_width, _CANDIDATE_WIDTH_COUNT)
    extent = np.nanmax(positions, axis=0) - np.nanmin(positions, axis=0)
    return relative_widths[:, None] * np.where(extent > 0, extent, 1)


_FOLD_STRIDES = (1, 3, 5)  # by spatial axis; adjacent pixels then fall in different folds


def _build_denoising_problem(
    image: np.ndarray, options: dict[str, Any], is_supervised: bool
) -> _TuningProblem:
    """Set up the tuning of `denoise(image, **options)`, and remove the tuned keys from `options`.

    `leniency` is tuned only if `is_supervised`: it sets the weight of a pixel's observed value in
    that pixel's estimate, about which a held-out pixel gives no information.
    """
    names = ("strength", "leniency") if is_supervised else ("strength",)
    initial = [float(inputs.check_positive_scalar(name, options.pop(name, 1.0))) for name in names]
    layout = parse_layout("image", image.shape, options.get("axes"), options.get("channel_axis"))
    indices = np.indices(image.shape, sparse=True)
    strided_index = sum(
        stride * indices[axis] for stride, axis in zip(_FOLD_STRIDES, layout.axes, strict=False)
    )
    return _TuningProblem(
        y=image,
        predict=functools.partial(denoise, image, **options | {"fill": True, "return_fit": True}),
        build_options=lambda parameters: dict(zip(names, parameters.tolist(), strict=True)),
        initial_parameters=np.array([initial]),
        fold_indices=np.asarray(strided_index % _FOLD_COUNT),
    )


def _build_supervised_loss(
    problem: _TuningProblem, is_missing: np.ndarray, clean: np.ndarray
) -> _Loss:
    """Return the loss log(mean squared error against `clean`), without missing samples."""
    if clean.shape != problem.y.shape:
        raise ValueError(
            f"clean has shape {clean.shape}; give that of the data, {problem.y.shape}."
        )
    is_valid = np.isfinite(clean) & ~is_missing
    if not is_valid.any():
        raise ValueError(
            "clean is finite at no sample that is present in the data; give matching examples."
        )

    def compute_loss(log_parameters: np.ndarray, _: int) -> float:
        fit = problem.predict(**problem.build_options(np.exp(log_parameters)), mask=is_missing)
        errors = (np.asarray(fit.value, float) - clean)[is_valid]
        return float(np.log(np.mean(errors**2) + np.finfo(float).tiny))

    return compute_loss


# Small data sets use several folds in each step, which reduces the variance of the gradient.
_HELD_OUT_SAMPLES_PER_STEP = 2**12
_CAUCHY_LOSS_SCALE = 3.0  # in noise scales
_MAX_HELD_OUT_RESIDUAL = 1e6  # in noise scales; also the residual of a sample with no prediction


def _build_cross_validation_loss(
    problem: _TuningProblem, is_missing: np.ndarray, scale: np.ndarray
) -> _Loss:
    """Return the mean Cauchy loss of held-out residuals, which are divided by the noise `scale`.

    Successive steps cycle through the folds. `is_missing` and `scale` have the data's shape.
    """
    if (sample_count := np.sum(~is_missing)) < 2 * _FOLD_COUNT:
        raise ValueError(
            f"the data have {sample_count} samples, too few for cross-validation; "
            f"give {2 * _FOLD_COUNT} or more."
        )
    folds_per_step = _FOLD_COUNT * _HELD_OUT_SAMPLES_PER_STEP // problem.y.size
    folds_per_step = int(np.clip(folds_per_step, 1, _FOLD_COUNT))

    def compute_loss(log_parameters: np.ndarray, step: int) -> float:
        options = problem.build_options(np.exp(log_parameters))
        residuals = []
        for fold in range(step * folds_per_step, (step + 1) * folds_per_step):
            is_held_out = (problem.fold_indices == fold % _FOLD_COUNT) & ~is_missing
            fit = problem.predict(**options, mask=is_held_out | is_missing)
            errors = np.asarray(fit.value, float) - problem.y
            residuals.append(errors[is_held_out] / scale[is_held_out])
        # `fmin` replaces NaN: a sample that a narrow window cannot predict is a gross error.
        magnitudes = np.fmin(np.abs(np.concatenate(residuals)), _MAX_HELD_OUT_RESIDUAL)
        return float(np.mean(np.log1p((magnitudes / _CAUCHY_LOSS_SCALE) ** 2)))

    return compute_loss


# In units of log(parameter).
_DIFFERENCE_STEP = 0.12  # to each side, in a central difference
_MAX_LOG_CHANGE = 4.0  # from the starting point
_INITIAL_LEARNING_RATE = 0.3

# The moving averages are short, since there are few steps.
_ADAM_OPTIONS: dict[str, Any] = {"b1": 0.5, "b2": 0.9, "eps": 1e-12}


def _minimize_loss(
    loss: _Loss, candidates: np.ndarray, step_count: int, progress: bool
) -> np.ndarray:
    """Return the parameters found by Adam on their logarithms, from the best of `candidates`.

    `candidates` has shape (candidates, parameters). The starting point is returned if it has the
    lower loss. Gradients are central differences: for so few parameters they cost less than
    compiling a gradient, work on data of any size, and skip the narrow local minima of a
    cross-validation loss.
    """
    log_candidates = np.log(candidates)
    with tqdm(desc="tune", total=len(candidates) + step_count, disable=not progress) as bar:
        initial_losses = []
        for log_candidate in log_candidates:
            initial_losses.append(loss(log_candidate, 0))
            bar.update()
        log_start = log_candidates[np.nanargmin(initial_losses)]
        bounds = log_start - _MAX_LOG_CHANGE, log_start + _MAX_LOG_CHANGE
        offsets = _DIFFERENCE_STEP * np.eye(len(log_start))
        schedule = optax.cosine_decay_schedule(_INITIAL_LEARNING_RATE, step_count)
        optimizer = optax.adam(schedule, **_ADAM_OPTIONS)
        log_parameters = log_start
        state = optimizer.init(log_parameters)
        for step in range(step_count):
            differences = [
                loss(log_parameters + offset, step) - loss(log_parameters - offset, step)
                for offset in offsets
            ]
            gradient = np.nan_to_num(differences) / (2 * _DIFFERENCE_STEP)
            updates, state = optimizer.update(gradient, state)
            log_parameters = np.clip(log_parameters + np.asarray(updates), *bounds)
            bar.update()
    has_improved = loss(log_parameters, 0) <= np.nanmin(initial_losses)
    return np.exp(log_parameters if has_improved else log_start)
