"""The command line: ``dask-sidr``, ``dask sidr`` and ``python -m dask_sidr``."""

import click

from dask_sidr.cli import queries, steering
from dask_sidr.cli.messages import OneLineGroup

__all__ = ["main"]


@click.group("sidr", cls=OneLineGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dask-sidr", prog_name="dask-sidr")
def main() -> None:
    """Exact tile, calendar and rolling statistics of huge arrays.

    \b
    dask-sidr run 'tas_*.nc' --var tas --over time=MS --op quantile:0.95 -o hot.zarr
    """


for _command in (*queries.COMMANDS, *steering.COMMANDS):
    main.add_command(_command)
