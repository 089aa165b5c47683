"""A study's output directory, with an append-only CSV file of replications for each task."""

import contextlib
import csv
import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tomli_w

from .._data.atomic import atomic_write
from .._data.formulas import escape_formula
from .._tuning import serialization
from ._config import FORMAT_VERSION, SECTIONS, StudyConfig, StudyTask

TASK_COLUMNS = ("signal", "noise", "design", "n", "estimator")
"""The column names of `StudyTask.labels`."""

_ROWS_PER_CHUNK = 4096
_MAX_BYTES_PER_FIELD = 20  # of a number in the format %.10g, with its delimiter
_MAX_LABEL_LENGTH = 32  # in a file name
_GLOBAL_KEYS = ("seed", "precision", "measures")  # must be equal for all results in a directory
_OUTPUT_NAMES = (
    "results.csv",
    "slopes.csv",
    "timings.csv",
    "resolved.toml",
    "table.md",
    "table.tex",
    "replications",
)


def write_csv(path: Path, rows: Iterable[dict[str, Any]], header: Sequence[str]) -> None:
    """Write the columns `header` of `rows` to `path`, atomically."""
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(_escape_fields(row[key] for key in header) for row in rows)


def _escape_fields(values: Iterable[Any]) -> list[Any]:
    """Escape the strings among `values` that a spreadsheet would run as formulas."""
    return [escape_formula(value) if isinstance(value, str) else value for value in values]


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Raise ValueError if another study holds the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"another study is running in {directory}; wait, or choose another directory."
        ) from None
    with lock:
        yield


class ReplicationStore:
    """The replications of `config` in `directory`.

    The constructor raises ValueError if the directory holds results of conflicting settings.
    """

    def __init__(self, directory: Path, config: StudyConfig) -> None:
        self.directory = directory
        self.config = config
        self._index_path = directory / "replications" / "index.toml"
        self._versions = {name: metadata.version(name) for name in ("jaxlpa", "jax", "numpy")}
        table = config.to_table(expand=True)
        # These two settings affect no replication.
        table["measures"].pop("against", None)
        for spec in table["estimators"].values():
            spec.pop("signals", None)
        # The index lists every entry ever run here, since one may be removed and added again.
        self._index = {key: table[key] for key in (*_GLOBAL_KEYS, *SECTIONS)}
        if self._index_path.exists():
            with serialization.prefix_errors(self._index_path):
                stored_index = serialization.read_toml(self._index_path, FORMAT_VERSION)
            self._merge_index(stored_index)
        elif existing := [name for name in _OUTPUT_NAMES if (directory / name).is_file()]:
            raise ValueError(
                f"{directory} has a file {existing[0]} that no study wrote; "
                "choose another directory."
            )

    def _merge_index(self, stored_index: dict[str, Any]) -> None:
        """Add the entries of `stored_index` to the index. Raise ValueError on a conflict."""
        comparisons = [(key, stored_index.get(key), self._index[key]) for key in _GLOBAL_KEYS]
        for section in SECTIONS:
            stored_specs = stored_index.get(section, {})
            comparisons += [
                (f"{section}.{label}", stored_specs[label], spec)
                for label, spec in self._index[section].items()
                if label in stored_specs
            ]
            self._index[section] = stored_specs | self._index[section]
        for key, stored, current in comparisons:
            if stored != current:
                raise ValueError(
                    f"{self.directory} holds results with {key} = {stored}, but the config has "
                    f"{current}; restore that value, or choose another directory or label."
                )

    def write_metadata(self) -> None:
        """Write the index and resolved.toml, each with the libraries' versions."""
        self._index_path.parent.mkdir(parents=True, exist_ok=True)
        tables = {
            self._index_path: {"format_version": FORMAT_VERSION} | self._index,
            self.directory / "resolved.toml": self.config.to_table(),
        }
        for path, table in tables.items():
            text = tomli_w.dumps(table | {"versions": self._versions})
            with atomic_write(path) as temporary_path:
                temporary_path.write_text(text, "utf-8")

    def get_path(self, task: StudyTask) -> Path:
        """Return the path of the replications file of `task`."""
        slug = "_".join(
            re.sub(r"[^a-z0-9.]+", "-", str(label).lower())[:_MAX_LABEL_LENGTH]
            for label in task.labels
        )
        digest = hashlib.sha256(json.dumps(task.labels).encode()).hexdigest()[:8]
        return self._index_path.with_name(f"{slug}_{digest}.csv")

    def count_replications(self, task: StudyTask) -> int:
        """Return the number of stored replications of `task`."""
        return sum(len(chunk) for chunk in self.read_metrics(task))

    def read_metrics(self, task: StudyTask) -> Iterator[np.ndarray]:
        """Yield the stored metrics of `task` in chunks of shape (replications, 1 + columns).

        An incomplete last line, which a killed process may leave, is skipped.
        """
        path = self.get_path(task)
        if not path.exists():
            return
        start = 0
        with path.open(encoding="utf-8", newline="") as file:
            lines = (line for line in itertools.islice(file, 1, None) if line.endswith("\n"))
            while chunk := list(itertools.islice(lines, _ROWS_PER_CHUNK)):
                with serialization.prefix_errors(f"{path} is damaged; delete it to run it again"):
                    rows = np.loadtxt(chunk, delimiter=",", ndmin=2)
                    if (rows[:, 0] != start + np.arange(len(rows))).any():
                        raise ValueError("its replications are out of order.")
                start += len(rows)
                yield rows[:, 1:]

    def append_metrics(self, task: StudyTask, start: int, metrics: np.ndarray) -> None:
        """Append the rows `metrics` of `task`, whose first is the replication `start`."""
        titles = ["replication", "failed"]
        titles += [" ".join(column.title.split()) for column in self.config.measures.columns]
        text = io.StringIO()
        if start == 0:
            csv.writer(text, lineterminator="\n").writerow(_escape_fields(titles))
        np.savetxt(text, np.c_[start + np.arange(len(metrics)), metrics], "%.10g", ",")
        with self.get_path(task).open("r+b" if start else "wb") as file:
            if start:  # remove an incomplete last line
                file_size = file.seek(0, os.SEEK_END)
                tail_offset = file.seek(max(0, file_size - _MAX_BYTES_PER_FIELD * len(titles)))
                valid_size = tail_offset + file.read().rindex(b"\n") + 1
                file.truncate(valid_size)
                file.seek(valid_size)
            file.write(text.getvalue().encode())

    def log_timing(self, task: StudyTask, replication_count: int, seconds: float) -> None:
        """Append a row for `task` to timings.csv. `seconds` includes any compilation."""
        with (self.directory / "timings.csv").open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not file.tell():
                writer.writerow([*TASK_COLUMNS, "replications", "seconds"])
            writer.writerow([*_escape_fields(task.labels), replication_count, f"{seconds:.3f}"])
