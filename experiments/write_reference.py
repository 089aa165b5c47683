"""Write docs/reference.md from the docstrings.

python -m experiments.write_reference > docs/reference.md
"""

import enum
import inspect
import re
from collections.abc import Iterator
from typing import Any

import jaxlpa
from jaxlpa import plot, study
from jaxlpa.sklearn import LPARegressor

GROUPS = {
    "Estimators": "denoise despike smooth smooth_grid regress arli local_fit lepski",
    "Results": "Fit Line LocalFit Status",
    "Bandwidths": "Lepski Neighbors Minimax TheoreticalLepski",
    "Contrasts and noise": (
        "Contrast Huber Cauchy Tukey Absolute Quantile Squared LeastFavorable Poisson"
    ),
    "Pipelines": "SmoothingLayer tune Settings sklearn.LPARegressor",
    "Studies and plots": "study.run study.draw plot.smoothing plot.denoising",
}
HEADER = """# Reference

This page is made from the docstrings by `experiments/write_reference.py`; `help()` also shows their
examples. For the commands, run `jaxlpa --help` and `jaxlpa COMMAND --help`.
"""


def _resolve_name(name: str) -> Any:
    """Return the public object that `name`, such as "study.run", refers to."""
    module, _, name = name.rpartition(".")
    if module == "sklearn":
        return LPARegressor
    return getattr({"": jaxlpa, "plot": plot, "study": study}[module], name)


def _format_signature(function: Any) -> str:
    """Format the signature of `function` without annotations, `self` or `cls`."""
    parameters = inspect.signature(function).parameters.values()
    unannotated = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name not in ("self", "cls")
    ]
    return str(inspect.Signature(unannotated))


def _convert_to_markdown(docstring: str) -> str:
    """Convert the NumPy-style `docstring` to Markdown, without its Examples section."""
    text, *parts = re.split(r"\n\n(\w+)\n-{3,}\n", docstring.replace("``", "`"))
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        if title != "Examples":
            body = re.sub(r"^([^ \n].*?)(?: : (.*))?$", _format_list_item, body, flags=re.MULTILINE)
            text += f"\n\n{title}:\n\n" + re.sub(r"^    ", "  ", body, flags=re.MULTILINE)
    return text


def _format_list_item(match: re.Match) -> str:
    """Format a `match` of a "name : type" line as a Markdown list item."""
    return f"- `{match[1].replace('`', '')}`" + (f" ({match[2]})" if match[2] else "")


def _format_members(cls: type) -> Iterator[str]:
    """Yield the signature and summary line of each public method and property defined in `cls`."""
    for name in vars(cls):
        if name.startswith("_"):
            continue
        member = getattr(cls, name)
        is_property = isinstance(member, property)
        is_from_jaxlpa = getattr(member, "__module__", "jaxlpa").startswith("jaxlpa")
        if is_from_jaxlpa and (is_property or inspect.isroutine(member)) and member.__doc__:
            signature = "" if is_property else _format_signature(member)
            summary = member.__doc__.splitlines()[0].replace("``", "`")
            yield f"`.{name}{signature}`: {summary}"


def _format_entry(name: str) -> Iterator[str]:
    """Yield the Markdown paragraphs that document the public object `name`."""
    api_object = _resolve_name(name)
    yield f"### `{name}`"
    if name not in GROUPS["Results"].split() and not inspect.isabstract(api_object):
        function = api_object.__init__ if inspect.isclass(api_object) else api_object
        yield f"`jaxlpa.{name}{_format_signature(function)}`"
    yield _convert_to_markdown(inspect.getdoc(api_object))
    if isinstance(api_object, enum.EnumMeta):
        source = inspect.getsource(api_object)
        flags = re.findall(r'(\w+) = \d+\n    """(.*)"""', source)
        yield "\n".join(f"- `{flag}`: {meaning}" for flag, meaning in flags)
    elif inspect.isclass(api_object):
        yield from _format_members(api_object)


def build_reference() -> str:
    """Return the text of docs/reference.md."""
    parts = [HEADER.strip()]
    for title, names in GROUPS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in _format_entry(name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(build_reference(), end="")
