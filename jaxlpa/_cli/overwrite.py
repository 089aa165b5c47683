"""The --overwrite option."""

import click

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing outputs.")
