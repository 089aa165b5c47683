"""Options and helper functions common to several commands."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(path_type=Path)

Command = Callable[..., None]

_CONTRAST_NAMES = ["huber", "absolute", "squared", "cauchy", "tukey", "minimax"]


def combine_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return one decorator that adds the click `options` to a command, in the given order."""

    def add_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


contrast_options = combine_options(
    click.option(
        "--contrast",
        type=click.Choice(_CONTRAST_NAMES, case_sensitive=False),
        help="The loss function.",
    ),
    click.option("--quantile", type=float, help="Estimate this conditional quantile, such as 0.9."),
)
scale_option = click.option(
    "--scale", type=float, help="The noise standard deviation. Default: estimated."
)
settings_option = click.option(
    "--settings", type=INPUT_FILE, help="A TOML file from jaxlpa.tune. Other options override it."
)


def build_contrast(name: str | None, quantile: float | None) -> Any:
    """Return the `contrast` argument for the values of --contrast (`name`) and --quantile."""
    import jaxlpa

    if quantile is not None and name is not None:
        raise click.UsageError(
            f"--contrast {name} is incompatible with --quantile {quantile}; pass only one."
        )
    if quantile is not None:
        return jaxlpa.Quantile(quantile)
    return name if name in (None, "minimax") else getattr(jaxlpa, name.title())()


def merge_settings(function: str, path: Path | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings for `function` in the file `path`, overridden by non-None `options`."""
    import jaxlpa

    settings = jaxlpa.Settings(function) if path is None else jaxlpa.Settings.load(path)
    if settings.function != function:
        raise ValueError(
            f"--settings {path} is for {settings.function}; pass a settings file for {function}."
        )
    return {**settings, **{key: value for key, value in options.items() if value is not None}}


def check_plot_format(path: Path | None) -> None:
    """Raise ValueError if the suffix of `path`, the value of --plot, is not supported."""
    if path is not None and path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
        raise ValueError(f"cannot write --plot {path}; use the suffix .png, .pdf, .svg or .jpg.")


def save_plot(figure: Any, path: Path, exit_stack: contextlib.ExitStack) -> None:
    """Write `figure` to a temporary file, which becomes `path` if `exit_stack` exits normally."""
    from .._data.atomic import atomic_write

    figure.savefig(exit_stack.enter_context(atomic_write(path)), format=path.suffix[1:].lower())
