"""Parsing and validation of a study's config, and its expansion into tasks."""

import dataclasses
import hashlib
import inspect
import itertools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.contrasts import Contrast
from .._data.bandwidth import Rule
from .._data.inputs import as_floats
from .._data.poisson import Poisson
from .._tuning import serialization
from .._tuning.serialization import as_list, parse_choice, parse_integer, prefix_errors
from ._designs import DESIGNS, compute_grid_side
from ._measures import USER_DEFINED, Measures
from ._methods import parse_estimator
from ._noises import NOISES
from ._signals import MAX_DIMENSION, SIGNALS
from ._sweeps import KeyPath, expand_sweeps
from ._user_functions import wrap_design, wrap_estimator, wrap_noise, wrap_signal

FORMAT_VERSION = 1
SECTIONS = ("signals", "noises", "designs", "estimators")
"""The keys of a config that list entries. In the singular they are columns of the results."""

_CONFIG_KEYS = ("seed", "replications", "precision", "sizes", *SECTIONS, "measures", "versions")
_DEFAULTS = {
    "seed": 0,
    "replications": 100,
    "precision": "float32",
    "noises": "normal",
    "designs": "uniform",
    "estimators": "smooth",
    "measures": {},
}
_CONSTRUCTORS: dict[str, Mapping[str, Callable[..., Any]]] = {
    "signals": SIGNALS,
    "noises": NOISES,
    "designs": DESIGNS,
}
_MAX_OBSERVATION_COUNT = 10**7
_MAX_REPLICATION_COUNT = 10**9
_MAX_SEED = 2**31 - 1

ConfigSource = str | os.PathLike[str] | Mapping[str, object]


class ConfigEntry(NamedTuple):
    """A signal, noise, design or estimator."""

    label: str
    spec: dict[str, Any]
    """Its name and all its settings, as plain values."""
    implementation: Any
    """A `Signal`, `NoiseSampler`, `SamplingDesign` or `StudyEstimator`."""
    signal_labels: tuple[str, ...] | None = None
    """The signals that an estimator is restricted to; None for all."""
    sweep_label: str = ""
    """The label in the config, without the swept values."""
    swept_values: tuple[tuple[KeyPath, Any], ...] = ()
    """The key path and the value of each swept setting."""

    @property
    def is_user_defined(self) -> bool:
        return self.spec["name"] == USER_DEFINED


class Scenario(NamedTuple):
    """A data-generating process and a sample size."""

    signal: ConfigEntry
    noise: ConfigEntry
    design: ConfigEntry
    n: int

    @property
    def entries(self) -> tuple[ConfigEntry, ConfigEntry, ConfigEntry]:
        return self.signal, self.noise, self.design

    @property
    def labels(self) -> tuple[str, str, str, int]:
        return self.signal.label, self.noise.label, self.design.label, self.n


class StudyTask(NamedTuple):
    """One estimator in one scenario."""

    scenario: Scenario
    estimator: ConfigEntry

    @property
    def entries(self) -> tuple[ConfigEntry, ...]:
        """Return the task's entry of each of `SECTIONS`."""
        return *self.scenario.entries, self.estimator

    @property
    def labels(self) -> tuple[Any, ...]:
        return *self.scenario.labels, self.estimator.label


@dataclasses.dataclass(frozen=True)
class StudyConfig:
    """A validated config."""

    seed: int
    replication_count: int
    precision: str
    sizes: tuple[int, ...]
    measures: Measures
    entries: dict[str, list[ConfigEntry]]
    """By section, with the sweeps expanded."""
    raw_entries: dict[str, dict[str, Any]]
    """The entries as they were given, by section and label."""

    @property
    def scenarios(self) -> list[Scenario]:
        """Return every combination of signal, noise, design and size."""
        combinations = itertools.product(
            self.entries["signals"], self.entries["noises"], self.entries["designs"], self.sizes
        )
        return list(itertools.starmap(Scenario, combinations))

    @property
    def tasks(self) -> list[StudyTask]:
        """Return every pair of a scenario and an estimator that is run on its signal."""
        return [
            StudyTask(scenario, estimator)
            for scenario, estimator in itertools.product(self.scenarios, self.entries["estimators"])
            if estimator.signal_labels is None
            or scenario.signal.label in estimator.signal_labels
            or scenario.signal.sweep_label in estimator.signal_labels
        ]

    @property
    def sweep_columns(self) -> dict[tuple[str, KeyPath], str]:
        """Return the results' column name of each swept setting, by section and key path.

        The name is the setting's key if that is unambiguous, and otherwise its dotted path.
        """
        settings = dict.fromkeys(
            (section, key_path)
            for section in SECTIONS
            for entry in self.entries[section]
            for key_path, _ in entry.swept_values
        )
        keys = [key_path[-1] for _, key_path in settings]
        columns = {}
        for (section, key_path), key in zip(settings, keys, strict=True):
            is_unambiguous = keys.count(key) == 1 and key != "name"
            dotted_path = ".".join([section.removesuffix("s"), *key_path])
            columns[section, key_path] = key if is_unambiguous else dotted_path
        return columns

    def to_table(self, *, expand: bool = False) -> dict[str, Any]:
        """Return the config as plain values, with all defaults filled in.

        If `expand`, each value of a sweep is a separate entry.
        """
        table = {
            "format_version": FORMAT_VERSION,
            "seed": self.seed,
            "replications": self.replication_count,
            "precision": self.precision,
            "sizes": self.sizes,
            "measures": self.measures.to_table(),
        }
        for section, entries in self.entries.items():
            specs = {}
            for entry in entries:
                if expand or not entry.swept_values or entry.is_user_defined:
                    restriction = {"signals": entry.signal_labels} if entry.signal_labels else {}
                    specs[entry.label] = entry.spec | restriction
                else:
                    specs[entry.sweep_label] = self.raw_entries[section][entry.sweep_label]
            table[section] = specs
        return json.loads(json.dumps(table, default=str))  # converts tuples to lists


def read_config(source: ConfigSource) -> StudyConfig:
    """Read a config from `source`: a TOML file, or a mapping, which may also hold functions."""
    if isinstance(source, Mapping):
        return _parse_config(serialization.strip_format_version(source, FORMAT_VERSION))
    with prefix_errors(source):
        return _parse_config(serialization.read_toml(Path(source), FORMAT_VERSION))


def _parse_config(table: dict[str, Any]) -> StudyConfig:
    """Validate a config's `table`, fill in its defaults and expand its sweeps."""
    serialization.check_keys(table, ("format_version", *_CONFIG_KEYS))
    table = _convert_to_plain_values(_DEFAULTS | table)
    if isinstance(table.get("sizes"), Mapping):
        table["sizes"] = table["sizes"].get("sweep", [])
    for key in ("sizes", *SECTIONS):
        value = table.get(key, [])
        if not len(value if isinstance(value, Mapping) else as_list(value)):
            raise ValueError(f"{key} is missing or empty; give one or more.")
    sizes = {parse_integer("sizes", n, 2, _MAX_OBSERVATION_COUNT) for n in as_list(table["sizes"])}
    with prefix_errors("measures"):
        measures = Measures.from_table(table["measures"])
    raw_entries = {section: _label_entries(section, table[section]) for section in SECTIONS}
    config = StudyConfig(
        seed=parse_integer("seed", table["seed"], 0, _MAX_SEED),
        replication_count=parse_integer(
            "replications", table["replications"], 1, _MAX_REPLICATION_COUNT
        ),
        precision=parse_choice("precision", table["precision"], ("float32", "float64")),
        sizes=tuple(sorted(sizes)),
        measures=measures,
        entries={section: _parse_section(section, raw_entries[section]) for section in SECTIONS},
        raw_entries=raw_entries,
    )
    _check_label_references(config)
    _check_dimensions(config)
    return config


def _check_label_references(config: StudyConfig) -> None:
    """Raise ValueError if `config` refers to a signal or a baseline estimator that it lacks."""
    signal_labels = dict.fromkeys(
        label for entry in config.entries["signals"] for label in (entry.sweep_label, entry.label)
    )
    for estimator in config.entries["estimators"]:
        for label in estimator.signal_labels or ():
            if label not in signal_labels:
                raise ValueError(
                    f"estimators.{estimator.label}: signals has {label!r}; "
                    f"give some of {', '.join(signal_labels)}."
                )
    estimator_labels = [entry.label for entry in config.entries["estimators"]]
    baseline_label = config.measures.baseline_label
    if baseline_label and baseline_label not in estimator_labels:
        raise ValueError(
            f"measures: against is {baseline_label!r}; give one of {estimator_labels}."
        )


def _check_dimensions(config: StudyConfig) -> None:
    """Raise ValueError if the measures or a grid's size in `config` do not suit a signal."""
    for scenario in config.scenarios:
        dimension = scenario.signal.implementation.dimension
        config.measures.build_fixed_points(dimension)
        if scenario.design.implementation.is_grid:
            compute_grid_side(scenario.n, dimension)


def _convert_to_plain_values(value: Any) -> Any:
    """Recursively serialize the contrasts, rules, noise models and NumPy scalars in `value`."""
    if isinstance(value, Mapping):
        return {key: _convert_to_plain_values(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_plain_values, value))
    if isinstance(value, Contrast | Rule | Poisson):
        return serialization.serialize_option(type(value).__name__, value)
    return value.item() if isinstance(value, np.generic) else value


def _label_entries(section: str, value: Any) -> dict[str, Any]:
    """Return the items of `value`, the config's `section`, by label.

    The labels are the keys of a table, or are generated for the items of a list.
    """
    if isinstance(value, Mapping) and set(value) == {"sweep"} and isinstance(value["sweep"], list):
        value = value["sweep"]
    if isinstance(value, Mapping) and "name" not in value:
        return {str(label): item for label, item in value.items()}
    items = [value] if _is_position_array(section, value) else as_list(value)
    labels = list(map(_format_label, items))
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(
                f"{section}.{label}: the label occurs twice; remove one entry, "
                "or label both in a table."
            )
    return dict(zip(labels, items, strict=True))


def _is_position_array(section: str, value: Any) -> bool:
    """Return whether `value`, an item of `section`, is a design given as fixed positions."""
    return section == "designs" and hasattr(value, "shape")


def _format_label(item: Any) -> str:
    """Return the default label of `item`: its name, and key=value for each setting not swept."""
    if not isinstance(item, Mapping):
        is_array = np.shape(getattr(item, "T", 0)) != ()
        return "fixed" if is_array else getattr(item, "__name__", str(item))
    settings = {
        key: value
        for key, value in item.items()
        if not (isinstance(value, Mapping) and "sweep" in value)
    }
    name = _format_label(settings.pop("name", "swept"))
    return " ".join([name, *(f"{key}={_format_label(value)}" for key, value in settings.items())])


def _parse_section(section: str, items: dict[str, Any]) -> list[ConfigEntry]:
    """Return the entries of `section` from its `items` by label, with one for each swept value."""
    entries: dict[str, ConfigEntry] = {}
    for sweep_label, item in items.items():
        with prefix_errors(f"{section}.{sweep_label}"):
            table = dict(item) if isinstance(item, Mapping) else {"name": item}
            for combination, spec in expand_sweeps(table):
                label = sweep_label
                swept_values = []
                for key_path, value in combination.items():
                    text = _format_label(value)
                    label += f" {key_path[-1]}={text}"
                    is_number = isinstance(value, int | float)
                    swept_values.append((key_path, value if is_number else text))
                if label in entries:
                    raise ValueError(f"the label {label!r} occurs twice; remove one entry.")
                entries[label] = _parse_entry(section, label, dict(spec))._replace(
                    sweep_label=sweep_label, swept_values=tuple(swept_values)
                )
    return list(entries.values())


def _parse_entry(section: str, label: str, spec: dict[str, Any]) -> ConfigEntry:
    """Build the entry `label` of `section` from a `spec` without sweeps, which is modified."""
    signal_labels = None
    if section == "estimators" and "signals" in spec:
        signal_labels = tuple(map(str, as_list(spec.pop("signals"))))
    if callable(spec.get("name")) or _is_position_array(section, spec.get("name")):
        implementation, spec = _parse_user_defined(section, label, spec)
    elif section == "estimators":
        implementation, spec = parse_estimator(spec)
    else:
        implementation, spec = _parse_built_in(spec, _CONSTRUCTORS[section])
    return ConfigEntry(label, spec, implementation, signal_labels)


def _parse_built_in(
    spec: dict[str, Any], constructors: Mapping[str, Callable[..., Any]]
) -> tuple[Any, dict[str, Any]]:
    """Return what `spec` builds with one of `constructors`, and `spec` with its defaults."""
    implementation = serialization.build_from_spec(None, spec, constructors)
    name = spec["name"].lower()
    complete_spec = {"name": name}
    for key, parameter in inspect.signature(constructors[name]).parameters.items():
        if (value := spec.get(key, parameter.default)) is not None:
            complete_spec[key] = value
    return implementation, complete_spec


def _parse_user_defined(
    section: str, label: str, spec: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the adapted function or array `spec["name"]`, and a placeholder spec to store."""
    serialization.check_keys(spec, ["name", "dimension"] if section == "signals" else ["name"])
    source = spec["name"]
    placeholder = {"name": USER_DEFINED, "label": label}
    if section == "signals":
        dimension = parse_integer("dimension", spec.get("dimension", 1), 1, MAX_DIMENSION)
        return wrap_signal(source, dimension), placeholder | {"dimension": dimension}
    if section == "noises":
        return wrap_noise(source), placeholder
    if section == "estimators":
        return wrap_estimator(source, label), placeholder
    if callable(source):
        return wrap_design(source), placeholder
    positions = np.asarray(as_floats("the design", source), float)
    digest = hashlib.sha256(positions.tobytes()).hexdigest()[:16]
    return wrap_design(positions), placeholder | {"positions": digest}
