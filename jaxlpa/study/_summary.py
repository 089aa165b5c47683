"""Means over the replications, their Monte Carlo standard errors, and rates of convergence."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ._config import SECTIONS, StudyConfig, StudyTask
from ._measures import MetricColumn
from ._store import TASK_COLUMNS, ReplicationStore

ResultRow = dict[str, Any]
RESULT_COLUMNS = (*TASK_COLUMNS, *MetricColumn._fields, "value", "stderr", "replications", "failed")
"""The columns of results.csv, before those of the swept settings."""
CURVE_COLUMNS = ("signal", "noise", "design", "estimator", "at", "parameter")
"""The columns that identify one curve of risk against n."""
RATE_COLUMNS = (*CURVE_COLUMNS, "slope", "stderr", "theory")
"""The columns of slopes.csv."""


class _MetricSummary(NamedTuple):
    """The Monte Carlo estimate of one metric. It excludes the failed replications."""

    column: MetricColumn
    value: float
    stderr: float
    replication_count: int
    failed_count: int


def summarize_results(config: StudyConfig, store: ReplicationStore) -> list[ResultRow]:
    """Return the rows of results.csv: one for each task of `config` and each metric."""
    tasks = {task.labels: task for task in config.tasks}
    sweep_columns = config.sweep_columns
    rows = []
    for task in tasks.values():
        swept_values = dict.fromkeys(sweep_columns.values(), np.nan)
        for section, entry in zip(SECTIONS, task.entries, strict=True):
            for key_path, value in entry.swept_values:
                swept_values[sweep_columns[section, key_path]] = value
        summaries = list(_average_metrics(config, store, task))
        baseline = tasks.get((*task.scenario.labels, config.measures.baseline_label), task)
        if baseline is not task:
            summaries += _compare_risks(config, store, task, baseline)
        for summary in summaries:
            fields = (
                *task.labels,
                *summary.column,
                float(f"{summary.value:.8g}"),
                float(f"{summary.stderr:.4g}"),
                summary.replication_count,
                summary.failed_count,
            )
            rows.append(dict(zip(RESULT_COLUMNS, fields, strict=True)) | swept_values)
    return rows


class _RunningMoments:
    """The count, mean and variance of each column, ignoring NaN, by Chan's stable update."""

    def __init__(self, column_count: int) -> None:
        self.count = np.zeros(column_count)
        self.mean = np.zeros(column_count)
        self.sum_of_squares = np.zeros(column_count)  # of the deviations from the mean

    @np.errstate(over="ignore", invalid="ignore")
    def add_rows(self, rows: np.ndarray) -> None:
        """Update the moments with `rows`, of shape (rows, column_count)."""
        count = np.sum(~np.isnan(rows), axis=0)
        mean = np.nansum(rows, axis=0) / np.maximum(count, 1)
        shift = mean - self.mean
        weight = count / np.maximum(self.count + count, 1)
        within = np.nansum((rows - mean) ** 2, axis=0)
        between = shift**2 * self.count * weight
        self.sum_of_squares += within + between
        self.mean += shift * weight
        self.count += count

    @np.errstate(invalid="ignore", divide="ignore")
    def estimate_means(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's mean and the standard error of that mean."""
        stderr = np.sqrt(self.sum_of_squares / (self.count * (self.count - 1)))
        return np.where(self.count > 0, self.mean, np.nan), stderr


def _read_requested_metrics(
    config: StudyConfig, store: ReplicationStore, task: StudyTask
) -> Iterator[np.ndarray]:
    """Yield the chunks of stored metrics of `task`, truncated to `config.replication_count`."""
    start = 0
    for metrics in store.read_metrics(task):
        yield metrics[: max(config.replication_count - start, 0)]
        start += len(metrics)


def _average_metrics(
    config: StudyConfig, store: ReplicationStore, task: StudyTask
) -> Iterator[_MetricSummary]:
    """Yield the mean of each metric of `task`, except optional ones that are always NaN."""
    columns = config.measures.columns
    moments = _RunningMoments(1 + len(columns))  # the first column is the failure flag
    for metrics in _read_requested_metrics(config, store, task):
        moments.add_rows(metrics)
    means, stderrs = moments.estimate_means()
    replication_count = int(moments.count[0])
    failed_count = round(replication_count * means[0])
    for column, mean, stderr in zip(columns, means[1:], stderrs[1:], strict=True):
        if column.measure in ("bias", "risk", "tail") or not np.isnan(mean):
            yield _MetricSummary(column, mean, stderr, replication_count, failed_count)


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _compare_risks(
    config: StudyConfig, store: ReplicationStore, task: StudyTask, baseline: StudyTask
) -> Iterator[_MetricSummary]:
    """Yield the paired risk difference, task - baseline, and the efficiency, baseline / task.

    A replication counts as failed if either fit failed.
    """
    risk_columns = {
        index: column
        for index, column in enumerate(config.measures.columns, start=1)
        if column.measure.endswith("risk")
    }
    moments = _RunningMoments(3 * len(risk_columns))
    replication_count = 0
    for metrics, baseline_metrics in zip(
        _read_requested_metrics(config, store, task),
        _read_requested_metrics(config, store, baseline),
        strict=False,
    ):
        losses = metrics[:, list(risk_columns)]
        baseline_losses = baseline_metrics[:, list(risk_columns)]
        loss_differences = losses - baseline_losses
        has_failed = np.tile(np.isnan(loss_differences), 3)
        moments.add_rows(
            np.where(has_failed, np.nan, np.c_[losses, baseline_losses, loss_differences])
        )
        replication_count += len(losses)

    means, stderrs = np.reshape(moments.estimate_means(), (2, 3, -1))
    risk, baseline_risk, difference = means
    risk_stderr, baseline_stderr, difference_stderr = stderrs
    efficiency = baseline_risk / risk
    # The delta method, with the covariance of the two risks from the variance of their difference.
    covariance = (risk_stderr**2 + baseline_stderr**2 - difference_stderr**2) / 2
    variance = baseline_stderr**2 - 2 * efficiency * covariance + (efficiency * risk_stderr) ** 2
    efficiency_stderr = np.sqrt(np.maximum(variance, 0)) / risk

    for index, column in enumerate(risk_columns.values()):
        if not moments.count[index]:
            continue
        failed_count = replication_count - int(moments.count[index])
        for name, values, value_stderrs in (
            ("risk difference", difference, difference_stderr),
            ("efficiency", efficiency, efficiency_stderr),
        ):
            yield _MetricSummary(
                column._replace(measure=column.measure.removesuffix("risk") + name),
                values[index],
                value_stderrs[index],
                replication_count,
                failed_count,
            )


def group_rows(rows: list[ResultRow], *keys: str) -> dict[tuple, list[ResultRow]]:
    """Group `rows` by their values of `keys`, in the order of first occurrence."""
    groups: dict[tuple, list[ResultRow]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def fit_convergence_rates(config: StudyConfig, rows: list[ResultRow]) -> list[ResultRow]:
    """Return the rows of slopes.csv from `rows`, those of results.csv.

    Each holds the least-squares slope of log(risk ** (1 / power)) against log n for one curve.
    """
    signals = {entry.label: entry.implementation for entry in config.entries["signals"]}
    risk_rows = [row for row in rows if row["measure"] == "risk" and 0 < row["value"] < np.inf]
    rate_rows = []
    for labels, curve in group_rows(risk_rows, *CURVE_COLUMNS).items():
        if len(curve) < 2:
            continue
        n, risk, stderr = np.array([[row["n"], row["value"], row["stderr"]] for row in curve]).T
        power = curve[0]["parameter"]
        centered = np.log(n) - np.log(n).mean()
        weights = centered / np.sum(centered**2) / power
        slope = round(float(weights @ np.log(risk)), 4)
        slope_stderr = round(float(np.linalg.norm(weights * stderr / risk)), 4)
        fields = (*labels, slope, slope_stderr, signals[curve[0]["signal"]].rate_exponent)
        rate_rows.append(dict(zip(RATE_COLUMNS, fields, strict=True)))
    return rate_rows
