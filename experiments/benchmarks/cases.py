"""The cases that the benchmark times: every public function, on typical and on irregular shapes."""

import io
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxlpa
from experiments.data.images import add_noise
from experiments.data.skies import draw_sharp_hits, draw_star_field
from jaxlpa import Huber, Neighbors

Data = tuple[np.ndarray, ...]
"""The arguments of a call, the last of which is the noisy data, followed by the ground truth."""


class Case(NamedTuple):
    """A `function` to time, and the generator `data` of its arguments and ground truth."""

    function: Callable[..., Any]
    data: Callable[..., Data]
    sizes: tuple[tuple[int, ...], ...]
    """The arguments of `data`: one size, or a small, a typical and a ten times larger one."""
    peers: tuple[str, ...] = ()
    """Functions of the module `peers`."""
    command: str = ""
    """The equivalent subcommand and its options, without file arguments."""
    traceable: bool = True
    gradient: bool = False


def make_photograph_data(*shape: int) -> Data:
    """Tile a photograph to `shape` and add Cauchy noise. Each plane shifts by one column."""
    from skimage.data import camera

    indices = np.indices(shape, sparse=True)
    drift = sum(indices[:-2])
    clean = np.pad(camera(), (0, 512), "symmetric")[
        indices[-2] % 1024, (indices[-1] + drift) % 1024
    ]
    return add_noise(clean, "cauchy10", 0), 1.0 * clean


def make_star_data(side: int, _: int) -> Data:
    """Generate a `side` x `side` star field with cosmic-ray hits and Gaussian noise."""
    rng = np.random.default_rng(0)
    clean = 10 * draw_star_field(rng, side)[0]
    return np.float32(
        clean + 10 * (draw_sharp_hits(rng, clean.shape) + rng.normal(size=clean.shape))
    ), clean


def _add_student_noise(x: np.ndarray, truth: np.ndarray) -> Data:
    """Return `x`, `truth` plus Student's t noise with 3 degrees of freedom, and `truth`."""
    return x, truth + np.random.default_rng(1).standard_t(3, truth.shape), truth


def _evaluate_sine_with_step(t: np.ndarray) -> np.ndarray:
    """Evaluate two periods of a sine with a step at 0.3, for `t` in [0, 1]."""
    return 4 * np.sin(4 * np.pi * t) + 2 * (t > 0.3)


def make_series_data(row_count: int, *column_shape: int) -> Data:
    """Generate sorted uniform x, and y of shape (row_count, *column_shape)."""
    x = np.sort(np.random.default_rng(0).random(row_count))
    return _add_student_noise(
        x, np.multiply.outer(_evaluate_sine_with_step(x), np.ones(column_shape))
    )


def make_cloud_data(row_count: int, dimension: int) -> Data:
    """Generate uniform x of shape (row_count, dimension), and y that depends on its row means."""
    x = np.random.default_rng(0).random((row_count, dimension))
    return _add_student_noise(x, _evaluate_sine_with_step(x.mean(1)))


def make_friedman_data(row_count: int, dimension: int) -> Data:
    """Generate Friedman's first regression problem. `dimension` is at least 5."""
    x = np.random.default_rng(0).random((row_count, dimension))
    nonlinear_terms = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
    return _add_student_noise(x, nonlinear_terms + x[:, 3:5] @ [10, 5])


def make_cluster_data(row_count: int, dimension: int) -> Data:
    """Generate x of shape (row_count, dimension) in 20 unequal Gaussian clusters, and y."""
    rng = np.random.default_rng(0)
    centers = rng.random((20, dimension))
    sigmas = 10 ** rng.uniform(-3, -1, (20, 1))
    group = rng.integers(20, size=row_count)
    x = centers[group] + sigmas[group] * rng.standard_normal((row_count, dimension))
    return _add_student_noise(x, _evaluate_sine_with_step(x.mean(1)))


def make_regression_data(*shape: int) -> Data:
    """Generate a design matrix of `shape` with an intercept, y, and the true coefficients."""
    design = np.random.default_rng(0).standard_normal(shape)
    truth = np.arange(shape[-1]) / 3
    design[..., 0] = 1
    _, y, _ = _add_student_noise(design, design @ truth)
    return design, y, truth


def make_gaussian_data(row_count: int, column_count: int) -> Data:
    """Generate a standard Gaussian matrix. It has no ground truth, which is NaN."""
    return np.random.default_rng(0).standard_normal((row_count, column_count)), np.nan


def _bind_smoother(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Bind `options` to `function`, and make it return the `value` of its fit."""
    return lambda *data: function(*data, **options).value


def _bind_mask(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Bind `options` to `function`, with a `mask` that marks every 11th sample as missing."""

    def call_with_mask(*data: np.ndarray) -> Any:
        mask = np.arange(data[-1].size).reshape(data[-1].shape) % 11 == 0
        return function(*data, mask=mask, **options)

    return call_with_mask


def _run_despike(data: np.ndarray, **options: Any) -> Any:
    """Return the cleaned array of `despike`, without its mask."""
    return jaxlpa.despike(data, **options)[0]


def _bind_regression(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Bind `options` to `function`, and make it return the `coefficients` of its fit."""
    return lambda design, y: function(design, y, **options).coefficients


def _run_local_fit(x: np.ndarray, y: np.ndarray) -> Any:
    """Run `local_fit` with two bandwidths, and return the values at the wider one."""
    return jaxlpa.local_fit(x, y, x, np.array([100, 50]) / len(x)).value[0]


def _tune_and_smooth(x: np.ndarray, y: np.ndarray) -> Any:
    """Tune `smooth` on `x` and `y`, and return its values with those settings."""
    return jaxlpa.smooth(x, y, **jaxlpa.tune(jaxlpa.smooth, x, y, progress=False)).value


def _tune_and_denoise(image: np.ndarray) -> Any:
    """Tune `denoise` on `image`, and return its result with those settings."""
    return jaxlpa.denoise(image, **jaxlpa.tune(jaxlpa.denoise, image, progress=False))


def _run_regressor(x: np.ndarray, y: np.ndarray) -> Any:
    """Fit `LPARegressor`, and predict at the training points."""
    from jaxlpa.sklearn import LPARegressor

    return LPARegressor().fit(x, y).predict(x)


def build_study_config(replications: int, row_count: int) -> dict[str, Any]:
    """Return the config of a study of one signal under Cauchy noise."""
    return {
        "replications": replications,
        "sizes": row_count,
        "signals": "heavisine",
        "noises": "cauchy",
    }


def _run_study(template: np.ndarray) -> float:
    """Run a study whose (replications, row count) is `template.shape`. Return NaN."""
    with tempfile.TemporaryDirectory() as output_directory:
        jaxlpa.study.run(
            build_study_config(*template.shape), output_directory, progress=False, plots=False
        )
    return np.nan


def _draw_study_sample(template: np.ndarray) -> Any:
    """Draw one y of a study whose (replications, row count) is `template.shape`."""
    return jaxlpa.study.draw(build_study_config(*template.shape), 0).y


def _fit_and_plot(*data: np.ndarray) -> float:
    """Fit and plot `data`, an image or x and y. Return NaN, for no estimate."""
    from jaxlpa import plot

    if len(data) == 1:
        figure = plot.denoising(*data, jaxlpa.denoise(*data, return_fit=True))
    else:
        figure = plot.smoothing(*data, jaxlpa.smooth(*data))
    figure.savefig(io.BytesIO())
    return np.nan


def _run_smoothing_layer(x: np.ndarray, y: np.ndarray) -> Any:
    """Apply a linear `SmoothingLayer` of bandwidth 50 / len(`x`) to `x` and `y`."""
    return jaxlpa.SmoothingLayer(50 / len(x), degree=1, max_neighbors=100)(x, y)


denoise = jaxlpa.denoise
make_box_smoother = partial(
    _bind_smoother, jaxlpa.smooth_grid, bandwidth=7, degree=1, kernel="box", contrast=Huber()
)
make_fixed_smoother = partial(_bind_smoother, jaxlpa.smooth, degree=1, bandwidth=Neighbors(101))
smooth = _bind_smoother(jaxlpa.smooth)
IMAGE_SIZES = ((100, 100), (512, 512), (1620, 1620))
SERIES_SIZES = ((2000,), (100_000,), (1_000_000,))
TABLE_SIZES = ((1000, 10), (100_000, 10), (1_000_000, 10))
CLOUD_SIZES = ((500, 2), (10_000, 2), (100_000, 2))
TYPICAL_IMAGE_SIZE = IMAGE_SIZES[1:2]
TYPICAL_SERIES_SIZE = SERIES_SIZES[1:2]
CONTRASTS = {
    f"`{name}()`": getattr(jaxlpa, name)() for name in ("Huber", "Tukey", "Absolute", "Squared")
} | {'`"minimax"`': "minimax"}

CASES = {
    "`denoise`": Case(
        denoise,
        make_photograph_data,
        IMAGE_SIZES,
        ("run_bm3d_twice", "run_bm3d_once", "run_non_local_means", "apply_median_3x3"),
        "denoise",
        gradient=True,
    ),
    "`denoise`, odd": Case(denoise, make_photograph_data, ((601, 437),)),
    "`denoise`, thin": Case(denoise, make_photograph_data, ((13, 20_000),)),
    "`denoise`, a mask": Case(
        _bind_mask(denoise, fill=True), make_photograph_data, TYPICAL_IMAGE_SIZE
    ),
    "`denoise`, color": Case(
        partial(denoise, channel_axis=0), make_photograph_data, ((3, 512, 512),)
    ),
    "`denoise`, frames": Case(
        partial(denoise, axes=(1, 2)), make_photograph_data, ((300, 30, 30),)
    ),
    "`denoise`, a volume": Case(denoise, make_photograph_data, ((64, 128, 128),)),
    "`despike`": Case(
        _run_despike,
        make_star_data,
        ((100, 100), (1024, 1024), (3238, 3238)),
        ("run_astroscrappy", "apply_thresholded_median"),
        "despike",
        gradient=True,
    ),
    "`despike`, thin": Case(_run_despike, make_photograph_data, ((13, 80_000),)),
    "`despike`, a mask": Case(_bind_mask(_run_despike), make_star_data, ((1024, 1024),)),
    "`despike`, color": Case(
        partial(_run_despike, channel_axis=0), make_photograph_data, ((3, 601, 437),)
    ),
    "`despike`, frames": Case(
        partial(_run_despike, axes=(1, 2)), make_photograph_data, ((600, 40, 40),)
    ),
    "`smooth_grid`": Case(
        _bind_smoother(jaxlpa.smooth_grid), make_photograph_data, IMAGE_SIZES, gradient=True
    ),
    "`smooth_grid`, 7 x 7": Case(
        make_box_smoother(), make_photograph_data, IMAGE_SIZES, ("apply_median_7x7",), gradient=True
    ),
    "`smooth_grid`, 7 x 7, degree 0": Case(
        make_box_smoother(degree=0), make_photograph_data, TYPICAL_IMAGE_SIZE, ("apply_median_7x7",)
    ),
    "`smooth_grid`, 7 x 7, degree 3": Case(
        make_box_smoother(degree=3), make_photograph_data, TYPICAL_IMAGE_SIZE
    ),
    "`smooth_grid`, 7 x 7, thin": Case(make_box_smoother(), make_photograph_data, ((13, 20_000),)),
    "`smooth_grid`, 7 x 7, a mask": Case(
        _bind_mask(lambda y, mask: make_box_smoother(mask=mask)(y)),
        make_photograph_data,
        TYPICAL_IMAGE_SIZE,
    ),
    "`smooth`": Case(
        smooth,
        make_series_data,
        SERIES_SIZES,
        ("fit_lowess", "fit_coarse_lowess"),
        "smooth",
        gradient=True,
    ),
    "`smooth`, a mask": Case(
        _bind_mask(lambda x, y, mask: jaxlpa.smooth(x, y, mask=mask).value),
        make_series_data,
        TYPICAL_SERIES_SIZE,
    ),
    "`smooth`, causal": Case(
        _bind_smoother(jaxlpa.smooth, causal=True), make_series_data, TYPICAL_SERIES_SIZE
    ),
    "`smooth`, periodic": Case(
        _bind_smoother(jaxlpa.smooth, period=1), make_series_data, TYPICAL_SERIES_SIZE
    ),
    "`smooth`, a quantile": Case(
        _bind_smoother(jaxlpa.smooth, contrast=jaxlpa.Quantile(0.5)),
        make_series_data,
        TYPICAL_SERIES_SIZE,
    ),
    "`smooth`, many series": Case(smooth, make_series_data, ((200, 1000),)),
    "`smooth`, a few series": Case(smooth, make_series_data, ((2000, 50),)),
    "`smooth`, 101 points": Case(
        make_fixed_smoother(),
        make_series_data,
        SERIES_SIZES,
        ("fit_lowess", "fit_loess", "fit_coarse_lowess"),
        gradient=True,
    ),
    "`smooth`, span 2/3": Case(
        make_fixed_smoother(bandwidth=Neighbors(fraction=2 / 3)),
        make_series_data,
        SERIES_SIZES,
        ("fit_default_lowess",),
    ),
    "`smooth`, 101 points, many series": Case(
        make_fixed_smoother(), make_series_data, ((200, 1000),)
    ),
    "`smooth`, 101 points, degree 3": Case(
        make_fixed_smoother(degree=3), make_series_data, TYPICAL_SERIES_SIZE
    ),
    **{
        f"`smooth`, 101 points, {name}": Case(
            make_fixed_smoother(contrast=contrast), make_series_data, TYPICAL_SERIES_SIZE
        )
        for name, contrast in CONTRASTS.items()
    },
    "`smooth`, a cloud": Case(smooth, make_cloud_data, CLOUD_SIZES, gradient=True),
    "`smooth`, 5 predictors": Case(
        smooth, make_friedman_data, ((700, 5),), ("fit_gaussian_process",)
    ),
    "`smooth`, clusters": Case(smooth, make_cluster_data, ((10_000, 2),)),
    "`smooth`, clusters in space": Case(smooth, make_cluster_data, ((10_000, 3),)),
    "`local_fit`, 2 widths": Case(
        _run_local_fit, make_series_data, ((500,), (10_000,), (100_000,)), gradient=True
    ),
    "`lepski`": Case(
        lambda estimates: jaxlpa.lepski(estimates, 2.0),
        make_gaussian_data,
        tuple((8, *n) for n in SERIES_SIZES),
    ),
    "`regress`": Case(
        _bind_regression(jaxlpa.regress),
        make_regression_data,
        TABLE_SIZES,
        ("fit_lmrob", "fit_rlm"),
        gradient=True,
    ),
    "`regress`, `Huber()`": Case(
        _bind_regression(jaxlpa.regress, contrast=Huber()),
        make_regression_data,
        TABLE_SIZES,
        ("fit_rlm",),
        "regress --y y --no-intercept --contrast huber",
        gradient=True,
    ),
    "`arli`": Case(_bind_regression(jaxlpa.arli), make_regression_data, TABLE_SIZES, gradient=True),
    "`vmap(arli)`": Case(
        jax.vmap(_bind_regression(jaxlpa.arli)),
        make_regression_data,
        ((1000, 100, 2),),
        ("fit_rlm",),
    ),
    "`SmoothingLayer`": Case(
        _run_smoothing_layer, make_series_data, ((200,), (2000,), (20_000,)), gradient=True
    ),
    "`LPARegressor`": Case(_run_regressor, make_cloud_data, CLOUD_SIZES[1:2], traceable=False),
    "`tune`, for `smooth`": Case(
        _tune_and_smooth, make_series_data, SERIES_SIZES[:1], traceable=False
    ),
    "`tune`, for `denoise`": Case(
        _tune_and_denoise, make_photograph_data, ((256, 256),), traceable=False
    ),
    "`study.run`": Case(
        _run_study,
        make_gaussian_data,
        ((20, 1000), (200, 1000), (2000, 1000)),
        (),
        "study",
        traceable=False,
    ),
    "`study.draw`": Case(_draw_study_sample, make_gaussian_data, ((1, 1000),), traceable=False),
    "`plot.denoising`, with its fit": Case(
        _fit_and_plot, make_photograph_data, TYPICAL_IMAGE_SIZE, (), "demo", traceable=False
    ),
    "`plot.smoothing`, with its fit": Case(
        _fit_and_plot, make_series_data, TYPICAL_SERIES_SIZE, traceable=False
    ),
}
