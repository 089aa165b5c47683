"""The entry points of a study: `run` and `draw`."""

import contextlib
import functools
import importlib.util
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from tqdm.auto import tqdm

from .._data.inputs import check_integer
from ._config import ConfigSource, StudyConfig, StudyTask, read_config
from ._engine import SimulatedData, SimulationEngine, simulate_data
from ._store import TASK_COLUMNS, ReplicationStore, lock_directory, write_csv
from ._summary import (
    RATE_COLUMNS,
    RESULT_COLUMNS,
    ResultRow,
    fit_convergence_rates,
    group_rows,
    summarize_results,
)
from ._tables import write_tables
from ._user_functions import squeeze_positions

# A replication that is run again must match the stored one to these tolerances.
_RERUN_RELATIVE_TOLERANCE = 0.02
_RERUN_ABSOLUTE_TOLERANCE = 1e-9


def run(
    config: ConfigSource,
    out: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    progress: bool | None = True,
    plots: bool = True,
) -> list[dict[str, str | float]]:
    """Run or resume a Monte Carlo simulation study, and write its tables and plots.

    Parameters
    ----------
    config : path or dict
        A TOML file, or the same as a dictionary. In a dictionary, signals, noises, designs,
        estimators and measures may be user-defined functions.
    out : path
        The output directory. Replications that it holds are kept; if `config` conflicts with
        their settings, ValueError is raised.
    batch_size : int, optional
        The number of replications in one call on each device. It changes memory and speed, not
        the results.
    progress : bool or None
        Show a progress bar; with None, only on a terminal.
    plots : bool
        Write the plots, which requires matplotlib.

    Returns
    -------
    list of dict
        The rows of results.csv. With several processes, only process 0 returns them and writes
        files.

    Examples
    --------
    >>> import tempfile, jaxlpa
    >>> estimators = {"mean": lambda x, y, at: 0 * at + y.mean()}
    >>> config = {"signals": "linear", "sizes": 100, "estimators": estimators}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     rows = jaxlpa.study.run(config, directory, progress=False, plots=False)
    >>> print(rows[2]["measure"], rows[2]["parameter"], round(rows[2]["value"], 1))
    risk 2.0 0.1
    """
    study = read_config(config)
    is_main_process = jax.process_index() == 0
    if batch_size is not None:
        batch_size = check_integer("batch_size", batch_size, 1)
    if plots and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plots=True requires matplotlib; install it, or pass plots=False.")
    tasks = study.tasks
    store: ReplicationStore | None = None  # remains None on all but the main process

    def open_store() -> list[int]:
        nonlocal store
        exit_stack.enter_context(lock_directory(Path(out)))
        store = ReplicationStore(Path(out), study)
        return [store.count_replications(task) for task in tasks]

    with jax.enable_x64(study.precision == "float64"), contextlib.ExitStack() as exit_stack:
        engine = SimulationEngine(study, batch_size)
        stored_counts = _call_on_main_process(open_store, len(tasks))
        for task, stored_count in zip(tasks, stored_counts, strict=True):
            if _requires_rerun_check(study, task, stored_count):
                metrics = engine.compute_metrics(task, 0, 1)[0]
                _call_on_main_process(functools.partial(_check_unchanged, store, task, metrics))
        _call_on_main_process(lambda: store.write_metadata() if store else None)
        _run_remaining_replications(
            study, engine, store, stored_counts, progress if is_main_process else False
        )
        return [] if store is None else _write_reports(study, store, plots)


def _call_on_main_process(
    function: Callable[[], list[int] | None], result_length: int = 1
) -> list[int]:
    """Call `function` on process 0, which alone accesses the directory, and broadcast its result.

    The result is `result_length` nonnegative integers, or None, which is returned as zeros. If
    `function` raises, every process raises.
    """
    zeros = [0] * result_length
    if jax.process_count() == 1:
        return function() or zeros
    result = np.full(result_length, -1, np.int32)  # signals an exception
    try:
        result[:] = (function() or zeros) if jax.process_index() == 0 else zeros
    finally:
        result = np.asarray(broadcast_one_to_all(result))
    if result[0] < 0:
        raise ValueError("process 0 could not start the study; see its error message.")
    return result.tolist()


def _requires_rerun_check(config: StudyConfig, task: StudyTask, stored_count: int) -> bool:
    """Return whether `task` has stored replications, and will be extended or calls user code."""
    calls_user_code = bool(config.measures.user_metrics) or any(
        entry.is_user_defined for entry in task.entries
    )
    return stored_count > 0 and (calls_user_code or stored_count < config.replication_count)


def _check_unchanged(store: ReplicationStore | None, task: StudyTask, metrics: np.ndarray) -> None:
    """Raise ValueError unless `metrics`, of replication 0 of `task`, match the stored ones.

    This detects a change of code, which a config does not show. It compares the failure flag and
    the metrics that rounding cannot change by a large factor.
    """
    assert store is not None
    stored_metrics = next(store.read_metrics(task))[0]
    measures = store.config.measures
    stable_measures = ("risk", "length", *dict(measures.user_metrics))
    is_compared = [True, *(column.measure in stable_measures for column in measures.columns)]
    if not np.allclose(
        stored_metrics[is_compared],
        metrics[is_compared],
        rtol=_RERUN_RELATIVE_TOLERANCE,
        atol=_RERUN_ABSOLUTE_TOLERANCE,
        equal_nan=True,
    ):
        raise ValueError(
            f"{store.directory} holds results for {', '.join(map(str, task.labels))} that the "
            "current code does not reproduce; an estimator or a function has changed; use another "
            "directory or label."
        )


def _run_remaining_replications(
    config: StudyConfig,
    engine: SimulationEngine,
    store: ReplicationStore | None,
    stored_counts: list[int],
    progress: bool | None,
) -> None:
    """Run each task from its entry in `stored_counts` on, and append to `store` if there is one."""
    stop = config.replication_count
    with tqdm(
        total=stop * len(stored_counts),
        initial=sum(min(count, stop) for count in stored_counts),
        unit=" fits",
        disable=None if progress is None else not progress,
    ) as bar:
        for task, stored_count in zip(config.tasks, stored_counts, strict=True):
            start_time = time.perf_counter()
            start = stored_count
            while start < stop:
                metrics = engine.compute_metrics(task, start, stop)
                if store is not None:
                    store.append_metrics(task, start, metrics)
                start += len(metrics)
                bar.update(len(metrics))
            if store is not None and start > stored_count:
                store.log_timing(task, start - stored_count, time.perf_counter() - start_time)


def _write_reports(config: StudyConfig, store: ReplicationStore, plots: bool) -> list[ResultRow]:
    """Write the tables and, if `plots`, the plots; warn of failed fits; return the result rows."""
    rows = summarize_results(config, store)
    rate_rows = fit_convergence_rates(config, rows)
    header = (*RESULT_COLUMNS, *config.sweep_columns.values())
    write_csv(store.directory / "results.csv", rows, header)
    write_tables(store.directory, rows)
    write_csv(store.directory / "slopes.csv", rate_rows, RATE_COLUMNS)
    if plots:
        from ._plots import write_plots

        write_plots(store.directory / "plots", config, rows, rate_rows)
    rows_by_task = group_rows(rows, *TASK_COLUMNS)
    if failed_count := sum(task_rows[0]["failed"] for task_rows in rows_by_task.values()):
        warnings.warn(
            f"{failed_count} fits failed, and the means exclude them; see the column 'failed'.",
            stacklevel=3,
        )
    return rows


def draw(
    config: ConfigSource,
    replication: int,
    *,
    signal: str | None = None,
    noise: str | None = None,
    design: str | None = None,
    n: int | None = None,
) -> SimulatedData:
    """Regenerate the data of one replication: `x`, `y` and `truth`, as NumPy arrays.

    `signal`, `noise` and `design` are labels, as in results.csv, and `n` is a size. Each may be
    omitted if `config` has only one.

    Examples
    --------
    >>> import jaxlpa
    >>> x, y, truth = jaxlpa.study.draw({"signals": "sine", "sizes": [50, 80]}, 7, n=80)
    >>> x.shape
    (80,)
    """
    study = read_config(config)
    scenarios = study.scenarios
    requested = {"signal": signal, "noise": noise, "design": design, "n": n}
    for index, (name, label) in enumerate(requested.items()):
        labels = list(dict.fromkeys(scenario.labels[index] for scenario in scenarios))
        if label not in labels and (label is not None or len(labels) > 1):
            raise ValueError(f"{name} is {label!r}; give one of {', '.join(map(repr, labels))}.")
        scenarios = [scenario for scenario in scenarios if label in (None, scenario.labels[index])]
    replication_index = np.uint32(check_integer("replication", replication, 0, 2**31))
    with jax.enable_x64(study.precision == "float64"):
        data = simulate_data(study.seed, scenarios[0], jnp.asarray(replication_index))
        x, y, truth = map(np.array, data)
    return SimulatedData(squeeze_positions(x), y, truth)
