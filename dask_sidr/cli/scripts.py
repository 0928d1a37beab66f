"""The command that runs a user's own script: ``accelerate``."""

import os
import runpy
import sys
from collections.abc import Sequence

import click

import dask_sidr as sidr


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--force", is_flag=True, help="Take even the calls that are too small to gain.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def accelerate(force: bool, script: str, args: Sequence[str]) -> None:
    """Run a Python script under sidr.accelerate(), and report on its calls at the end."""
    sys.argv, sys.path[0] = [script, *args], os.path.dirname(os.path.realpath(script))
    with sidr.accelerate(force=force) as report:
        try:
            runpy.run_path(script, run_name="__main__")
        except Exception as error:
            # Click would take some of these for its own, and show no traceback.
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(1)
        finally:
            click.echo(report, err=True)
