"""The command line: ``dask-sidr``, ``dask sidr`` and ``python -m dask_sidr``."""

import gc
import importlib
import sys
import warnings
from types import ModuleType

import click

from dask_sidr.cli.messages import one_line_errors, show_warning

# Each command's module and summary. The module is imported only to run it, which takes seconds.
_COMMANDS = {
    "run": ("queries", "Compute a query and write its result."),
    "explain": ("queries", "Print what a query would read, move and hold."),
    "accelerate": ("scripts", "Run a script with its xarray and xclim calls sped up."),
    "jobs": ("steering", "List the jobs on a cluster."),
    "wait": ("steering", "Wait for a job to end."),
    "pause": ("steering", "Start no more of a job's tasks."),
    "resume": ("steering", "Continue a paused job."),
    "prioritize": ("steering", "Finish a region of a job's output next."),
    "cancel": ("steering", "Stop a job."),
}


def _import_quickly(name: str) -> ModuleType:
    """Import a module with the garbage collector paused, and exempt its objects from collection.

    The libraries' objects live until the program ends, so scanning them only costs time.
    """
    if name not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module(name)
        finally:
            gc.freeze()
            gc.enable()
    return importlib.import_module(name)


class _Group(click.Group):
    """The group of all commands, which imports a command's module only when that command is run.

    It shows every mistake as one line. That is not left to ``main``, since under ``dask sidr`` that
    method is Dask's.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the names of the subcommands of ``dask-sidr``."""
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return the command of this name, or None if there is none."""
        home = _COMMANDS.get(cmd_name)
        return getattr(_import_quickly(f"{__name__}.{home[0]}"), cmd_name) if home else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the help's list of commands, without importing any of them."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the command line, and note its URLs so that no message shows their credentials."""
        ctx.meta["urls"] = [word for word in args if "://" in word]
        with one_line_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        """Parse and run the chosen command, printing any mistake as one line."""
        with one_line_errors():
            return super().invoke(ctx)


@click.group("sidr", cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dask-sidr", prog_name="dask-sidr")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Exact tile, calendar and rolling statistics of huge arrays.

    \b
    dask-sidr run 'tas_*.nc' --var tas --over time=MS --op quantile:0.95 -o hot.zarr
    """
    # A script's warnings are its own, and are shown as Python shows them.
    if ctx.invoked_subcommand != "accelerate":
        ctx.with_resource(warnings.catch_warnings())
        warnings.showwarning = show_warning
