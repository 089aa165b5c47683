"""The ``jaxlpa`` command. Each subcommand imports large libraries lazily, so --help is fast."""

import gc
import signal
import sys
import warnings
from typing import NoReturn

from .errors import EXPECTED_ERRORS, print_error

# Imports and long tables allocate many objects but little garbage, so collect rarely.
_GC_THRESHOLD = 100_000
_INTERRUPT_EXIT_CODE = 128 + signal.SIGINT


def main() -> None:
    """Run the command line. A user error prints one line and exits with a nonzero status."""
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            # Raise KeyboardInterrupt, so that temporary files are removed.
            signal.signal(signal_number, signal.default_int_handler)
    gc.set_threshold(_GC_THRESHOLD)
    try:
        _run_subcommand()
    except ModuleNotFoundError as error:
        _exit_with_error(
            f"the command requires {error.name}; "
            "install jaxlpa[cli], in a clone: pip install '.[cli]'"
        )
    except EXPECTED_ERRORS as error:
        _exit_with_error(error)
    except KeyboardInterrupt:
        _exit_with_error("interrupted.", _INTERRUPT_EXIT_CODE)


def _run_subcommand() -> None:
    """Parse `sys.argv` and run the subcommand that it names."""
    import click

    from .demo import demo
    from .denoise import denoise
    from .despike import despike
    from .regress import regress
    from .smooth import smooth
    from .study import study

    group = click.Group(
        commands=[demo, denoise, despike, regress, smooth, study],
        help="Recover signals from heavy-tailed noise: spikes, hot pixels, cosmic rays.",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    group = click.version_option(package_name="jaxlpa")(group)
    try:
        group.main(sys.argv[1:] or ["--help"], "jaxlpa", standalone_mode=False)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "jaxlpa"
        _exit_with_error(f"{error.format_message()} See '{command} --help'.", error.exit_code)
    except click.Abort:
        _exit_with_error("interrupted.", _INTERRUPT_EXIT_CODE)


def _exit_with_error(error: BaseException | str, exit_code: int = 1) -> NoReturn:
    print_error(error)
    sys.exit(exit_code)
