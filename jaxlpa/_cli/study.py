"""``jaxlpa study``."""

import re
from pathlib import Path

import click

from .options import INPUT_FILE


@click.command(short_help="Run a simulation study from a TOML file.")
@click.argument("config", type=INPUT_FILE)
@click.option(
    "--out",
    "output_directory",
    metavar="DIR",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The output directory for tables and plots. A study in it is resumed or extended.",
)
@click.option(
    "--batch-size", type=click.IntRange(1), help="The number of replications per device batch."
)
@click.option("--cluster", is_flag=True, help="Join the other processes of a Slurm or MPI job.")
@click.option(
    "--coordinator", metavar="HOST:PORT", help="The address of process 0, for a manual launch."
)
@click.option(
    "--processes",
    "process_count",
    type=click.IntRange(1),
    help="The number of processes, with --coordinator.",
)
@click.option("--process-id", type=click.IntRange(0), help="The 0-based index of this process.")
@click.option(
    "--device",
    "local_devices",
    type=click.IntRange(0),
    multiple=True,
    help="The index of a GPU for this process. Default under Slurm: the local task index.",
)
def study(
    config: Path,
    output_directory: Path,
    batch_size: int | None,
    cluster: bool,
    coordinator: str | None,
    process_count: int | None,
    process_id: int | None,
    local_devices: tuple[int, ...],
) -> None:
    """Simulate and fit the replications that CONFIG describes, and write tables and plots."""
    is_set = [option is not None for option in (coordinator, process_count, process_id)]
    if any(is_set) and not (all(is_set) and (process_id or 0) < (process_count or 0)):
        raise click.UsageError(
            f"Got --coordinator {coordinator}, --processes {process_count} and --process-id "
            f"{process_id}; pass all three, with --process-id less than --processes."
        )
    if coordinator is not None and not re.fullmatch(r".+:\d+", coordinator):
        raise click.UsageError(
            f"--coordinator is {coordinator}; pass HOST:PORT, such as node0:9876."
        )

    import jax

    from ..study import run
    from ..study._tables import format_risk_table
    from .runtime import run_with_cpu_fallback

    local_device_ids = list(local_devices) or None
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    if coordinator is not None:
        is_loopback = coordinator.startswith(("127.", "localhost:"))
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_id,
            local_device_ids,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if is_loopback else None,
        )
    elif cluster:
        jax.distributed.initialize(local_device_ids=local_device_ids)
    rows, timing = run_with_cpu_fallback(
        lambda: run(config, output_directory, batch_size=batch_size, progress=None)
    )
    if jax.process_index() == 0:
        click.echo(format_risk_table(rows))
        results_path = output_directory / "results.csv"
        click.echo(f"Wrote {len(rows)} rows to {results_path}, with tables and plots, {timing}.")
