"""The package's layering, as described in docs/architecture.md."""

import ast
import collections
import graphlib
import inspect
from importlib.util import resolve_name
from pathlib import Path

import jaxlpa
from jaxlpa.sklearn import LPARegressor

LAYERS = ["_execution", "_core", "_geometry", "_data", "_noise", "_estimators", "_api", "_tuning"]
LAYERS += ["study", "_io", "plot", "sklearn", "_cli", "__main__"]
PURE_LAYERS = ("_core", "_geometry", "_noise", "_estimators")
ROOT = Path(jaxlpa.__file__).parent
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
}


def list_imports(module):
    """Yield the jaxlpa modules that `module` imports. The top-level package counts as `_tuning`."""
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            submodules = (f"{base}.{alias.name}" for alias in node.names)
            names = [name if name in MODULE_PATHS else base for name in submodules]
        else:
            continue
        internal = (name for name in names if name.split(".")[0] == "jaxlpa")
        yield from ("jaxlpa._tuning" if name == "jaxlpa" else name for name in internal)


IMPORT_GRAPH = {
    module: set(list_imports(module)) for module in MODULE_PATHS if module != "jaxlpa.__init__"
}


def test_no_module_imports_a_higher_layer():
    def get_layer_index(module):
        return LAYERS.index(module.split(".")[1])

    assert "jaxlpa._core.fit" in IMPORT_GRAPH["jaxlpa._estimators.local_polynomial"]
    upward_imports = [
        (module, imported)
        for module, imports in IMPORT_GRAPH.items()
        for imported in imports
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert not upward_imports


def list_identifiers(module):
    """Return the names, attributes and imports of a module."""
    identifiers = set()
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Name | ast.alias):
            identifiers.add(node.id if isinstance(node, ast.Name) else node.name)
        elif isinstance(node, ast.Attribute):
            identifiers |= {node.attr, ast.unparse(node)}
    return identifiers


# Identifiers that read data on the host, query the platform, start a thread or warn.
IMPURE_IDENTIFIERS = {
    *("get_array_namespace", "__array_namespace__", "jitted_unless_numpy", "has_jax_array"),
    *("to_numpy", "device_get", "pure_callback", "scipy.spatial"),
    *("is_cpu", "is_eager_on_cpu", "get_default_device", "default_backend", "platform"),
    *("threading", "map_in_threads", "ThreadPoolExecutor", "warnings"),
}


def test_pure_layers_use_no_host_data_platform_check_thread_or_warning():
    pure_modules = [module for module in IMPORT_GRAPH if module.split(".")[1] in PURE_LAYERS]
    found = {module: list_identifiers(module) & IMPURE_IDENTIFIERS for module in pure_modules}
    assert len(found) > 50 and not {module: names for module, names in found.items() if names}


def test_only_control_flow_module_calls_lax_control_flow():
    """Its wrappers put loops and branches in the form that `shard_map` accepts."""
    primitives = {f"lax.{name}" for name in ("scan", "fori_loop", "while_loop", "cond")}
    primitives |= {f"jax.{name}" for name in primitives}
    users = [module for module in IMPORT_GRAPH if list_identifiers(module) & primitives]
    assert users == ["jaxlpa._execution.control_flow"]


def test_import_graph_has_no_cycles():
    assert set(graphlib.TopologicalSorter(IMPORT_GRAPH).static_order()) >= set(IMPORT_GRAPH)


def test_no_directory_exceeds_15_modules():
    assert max(collections.Counter(path.parent for path in MODULE_PATHS.values()).values()) <= 15


def test_public_annotations_do_not_use_any():
    public_objects = [getattr(jaxlpa, name) for name in jaxlpa.__all__]
    public_objects += [jaxlpa.study.run, jaxlpa.study.draw]
    public_objects += [jaxlpa.plot.smoothing, jaxlpa.plot.denoising]
    members = [
        member
        for cls in filter(inspect.isclass, (*public_objects, LPARegressor))
        for name, member in vars(cls).items()
        if not name.startswith("_") or name == "__init__"
    ]
    hints = list(map(inspect.get_annotations, filter(callable, public_objects + members)))
    assert len(hints) > 50 and not [hint for hint in hints if "Any" in str(hint)]
