"""The metrics of one replication, and the points at which they are evaluated."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._tuning.serialization import (
    as_list,
    check_keys,
    parse_float,
    parse_integer,
    parse_positive_float,
    prefix_errors,
)
from ._designs import compute_cell_centers

OBSERVATIONS = "observations"
"""The value of `grid` that evaluates the integrated metrics at the observations' positions."""
USER_DEFINED = "your own function"
"""The name of a user-defined function in stored files. It also enters the random key."""

_MAX_GRID_POINT_COUNT = 2**16
_MAD_TO_SIGMA = 1.4826  # for Gaussian noise
# Noise above this many robust standard deviations is an outlier, and up to that many an inlier.
_OUTLIER_THRESHOLD = 5
_INLIER_THRESHOLD = 3

# The keys of the table [measures], and the fields of `Measures` that hold them.
_BASIC_KEYS = ("points", "grid", "powers", "level", "thresholds")
_FIELD_BY_KEY = {key: key for key in _BASIC_KEYS} | {
    "slopes": "derivative_axes",
    "largest": "has_max_error",
    "outliers": "has_outlier_rates",
    "own": "user_metrics",
    "against": "baseline_label",
}


class MetricColumn(NamedTuple):
    """The identity of one metric. The fields are columns of results.csv."""

    at: str
    """A point's coordinates, "integrated" or "overall"."""
    measure: str
    parameter: float | str
    """The power, confidence level or threshold; "" if the measure has none."""

    @property
    def title(self) -> str:
        """Return the column's header in a replications file."""
        return " ".join(str(field) for field in self if field != "")


class EstimatorOutput(NamedTuple):
    """An estimator's output at the evaluation points. `values` is NaN where the fit failed."""

    values: Any
    stderr: Any = None
    derivatives: Sequence[Any] = ()
    """The first derivative along each axis."""
    derivative_stderrs: Sequence[Any] = ()
    outliers: Any = None
    """A flag for each observation."""


class GroundTruth(NamedTuple):
    """The signal at the evaluation points, and the noise."""

    values: Any
    derivatives: Sequence[Any]
    """The first derivative along each of `Measures.derivative_axes`."""
    noise: Any
    """At each observation; None unless outlier rates are measured."""


class Measures(NamedTuple):
    """The validated table ``[measures]`` of a config.

    The evaluation points are `points`, followed by the grid or by the observations' positions.
    """

    points: tuple[tuple[float, ...], ...] = ()
    grid: int | str = 64
    powers: tuple[float, ...] = (1.0, 2.0)
    level: float = 0.95
    thresholds: tuple[float, ...] = ()
    derivative_axes: tuple[int, ...] = ()
    """Numbered from 1."""
    has_max_error: bool = False
    has_outlier_rates: bool = False
    user_metrics: tuple[tuple[str, Callable[[np.ndarray, np.ndarray], float]], ...] = ()
    """Pairs of a label and a function of the estimate and the truth."""
    baseline_label: str = ""
    """The estimator with which the others' risks are compared."""

    @staticmethod
    def from_table(table: Any) -> Measures:
        """Validate the config's `table` and fill in its defaults."""
        check_keys(table, _FIELD_BY_KEY)
        table = Measures().to_table(include_unset=True) | dict(table)
        points = _parse_points(table["points"])
        grid = table["grid"]
        if isinstance(grid, str) and grid != OBSERVATIONS:
            raise ValueError(f"grid is {grid!r}; give a number of points or {OBSERVATIONS!r}.")
        if grid != OBSERVATIONS:
            grid = parse_integer("grid", grid, 0 if points else 1, _MAX_GRID_POINT_COUNT)
        if parse_positive_float("level", table["level"]) >= 1:
            raise ValueError(f"level is {table['level']}; give a probability below 1.")
        for key, value_type in (("largest", bool), ("outliers", bool), ("against", str)):
            if not isinstance(table[key], value_type):
                raise ValueError(f"{key} is {table[key]!r}; give a {value_type.__name__}.")
        functions = table["own"]
        if not (isinstance(functions, Mapping) and all(map(callable, functions.values()))):
            raise ValueError(
                f"own is {functions!r}; give a mapping from labels to functions f(estimate, truth)."
            )
        axes = {parse_integer("slopes", axis, 1) for axis in as_list(table["slopes"])}
        return Measures(
            points=points,
            grid=grid,
            powers=_parse_positive_set("powers", table["powers"]),
            level=table["level"],
            thresholds=_parse_positive_set("thresholds", table["thresholds"]),
            derivative_axes=tuple(sorted(axes)),
            has_max_error=table["largest"],
            has_outlier_rates=table["outliers"],
            user_metrics=tuple(functions.items()),
            baseline_label=table["against"],
        )

    def to_table(self, *, include_unset: bool = False) -> dict[str, Any]:
        """Return the settings as plain values. Unset optional keys need `include_unset`."""
        table = {key: getattr(self, field) for key, field in _FIELD_BY_KEY.items()}
        table["own"] = {label: USER_DEFINED for label, _ in self.user_metrics}
        return {
            key: value
            for key, value in table.items()
            if include_unset or key in _BASIC_KEYS or value
        }

    def build_fixed_points(self, dimension: int) -> np.ndarray:
        """Return the evaluation points that do not depend on the data: (points, dimension)."""
        for point in self.points:
            if len(point) not in (1, dimension):
                raise ValueError(
                    f"points has {list(point)}, but a signal has dimension {dimension}; "
                    "give one coordinate, or one for each axis."
                )
        if (max_axis := max(self.derivative_axes, default=0)) > dimension:
            raise ValueError(
                f"slopes has axis {max_axis}, but a signal has dimension {dimension}; "
                f"give 1 to {dimension}."
            )
        rows = [np.broadcast_to(point, (1, dimension)) for point in self.points]
        if isinstance(self.grid, int) and self.grid:
            rows.append(compute_cell_centers(round(self.grid ** (1 / dimension)), dimension))
        return np.concatenate([np.empty((0, dimension)), *rows])

    def count_observation_points(self, n: int) -> int:
        """Return how many of `n` observations are evaluation points: all or none."""
        return n if self.grid == OBSERVATIONS else 0

    @property
    def columns(self) -> list[MetricColumn]:
        """Return the identity of each metric, in the order of `compute_metrics`."""
        error_metrics = [("bias", ""), *(("risk", power) for power in self.powers)]
        error_metrics += [("coverage", self.level), ("length", self.level)]
        pointwise = error_metrics + [("tail", threshold) for threshold in self.thresholds]
        for axis in self.derivative_axes:
            pointwise += [(f"slope {axis} {name}", parameter) for name, parameter in error_metrics]

        locations = [" ".join(map(str, point)) for point in self.points]
        if self.grid:
            locations.append("integrated")

        overall = ["largest error"] if self.has_max_error else []
        if self.has_outlier_rates:
            overall += ["outliers found", "false alarms"]
        overall += [label for label, _ in self.user_metrics]

        columns = [MetricColumn(at, *metric) for at in locations for metric in pointwise]
        return columns + [MetricColumn("overall", str(name), "") for name in overall]

    def select_outputs(self, output: EstimatorOutput, namespace: ModuleType) -> EstimatorOutput:
        """Keep the fields of `output` that are measured, with NaN for those that it lacks.

        `namespace` is `numpy` for an estimator that runs on the host, and otherwise `jax.numpy`.
        """
        unavailable = namespace.full(len(output.values), np.nan)

        def select_axes(arrays: Sequence[Any]) -> list[Any]:
            return [arrays[axis - 1] if arrays else unavailable for axis in self.derivative_axes]

        outliers = None
        if self.has_outlier_rates:
            outliers = unavailable[:1] if output.outliers is None else output.outliers
        return EstimatorOutput(
            values=namespace.asarray(output.values),
            stderr=unavailable if output.stderr is None else namespace.asarray(output.stderr),
            derivatives=select_axes(output.derivatives),
            derivative_stderrs=select_axes(output.derivative_stderrs),
            outliers=outliers,
        )

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def compute_metrics(self, output: EstimatorOutput, truth: GroundTruth) -> np.ndarray:
        """Return a failure flag and the `columns` for a batch: (replications, 1 + columns).

        The arrays of `output` and `truth` have shape (replications, points or observations). All
        metrics of a failed replication are NaN.
        """
        errors = output.values - truth.values
        has_failed = ~np.isfinite(errors).all(axis=1, keepdims=True)
        metrics = self._compute_error_metrics(errors, output.stderr)
        metrics += [np.abs(errors) > threshold for threshold in self.thresholds]
        for derivative, stderr, true_derivative in zip(
            output.derivatives, output.derivative_stderrs, truth.derivatives, strict=True
        ):
            metrics += self._compute_error_metrics(derivative - true_derivative, stderr)
        pointwise = np.stack(metrics, axis=2)

        columns: list[np.ndarray] = [pointwise[:, : len(self.points)].reshape(len(pointwise), -1)]
        if self.grid:
            columns.append(pointwise[:, len(self.points) :].mean(axis=1))
        if self.has_max_error:
            columns.append(np.abs(errors).max(axis=1))
        if self.has_outlier_rates:
            columns += _compute_outlier_rates(output.outliers, truth.noise)
        for label, metric in self.user_metrics:
            values = np.full(len(errors), np.nan)
            with prefix_errors(f"measures.own.{label}"):
                for row in np.flatnonzero(~has_failed):
                    values[row] = float(metric(output.values[row], truth.values[row]))
            columns.append(values)
        return np.c_[has_failed, np.where(has_failed, np.nan, np.column_stack(columns))]

    def _compute_error_metrics(self, errors: np.ndarray, stderr: np.ndarray) -> list[np.ndarray]:
        """Return `errors`, their absolute powers, and the coverage and length of the intervals.

        The intervals are Gaussian, at `level`. Coverage is NaN where `stderr` is.
        """
        magnitudes = np.abs(errors)
        half_width = statistics.NormalDist().inv_cdf((1 + self.level) / 2) * stderr
        coverage = np.where(np.isnan(half_width), np.nan, magnitudes <= half_width)
        return [errors, *(magnitudes**power for power in self.powers), coverage, 2 * half_width]


def _parse_points(value: Any) -> tuple[tuple[float, ...], ...]:
    """Return the distinct points of the setting `points`, which must lie in the unit cube."""
    points = [
        tuple(parse_float("points", coordinate) for coordinate in as_list(point))
        for point in as_list(value)
    ]
    for point in points:
        if not all(0 <= coordinate <= 1 for coordinate in point):
            raise ValueError(f"points has {list(point)}, outside the unit cube; give 0 to 1.")
    return tuple(dict.fromkeys(points))


def _parse_positive_set(key: str, value: Any) -> tuple[float, ...]:
    """Return the distinct positive numbers in `value`, the setting `key`, in ascending order."""
    return tuple(sorted({parse_positive_float(key, item) for item in as_list(value)}))


def _compute_outlier_rates(flags: np.ndarray, noise: np.ndarray) -> list[np.ndarray]:
    """Return each replication's recall and false positive rate of the outlier `flags`.

    `noise` has shape (replications, n), and defines the true outliers and inliers.
    """
    magnitudes = np.abs(noise)
    standardized = magnitudes / (_MAD_TO_SIGMA * np.median(magnitudes, axis=1, keepdims=True))
    is_outlier = standardized > _OUTLIER_THRESHOLD
    is_inlier = ~(standardized > _INLIER_THRESHOLD)  # includes the NaN of 0 / 0
    return [(flags * mask).sum(axis=1) / mask.sum(axis=1) for mask in (is_outlier, is_inlier)]
