"""The commands that take a query: ``run`` and ``explain``."""

import contextvars
import logging
import os
import shlex
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import click
import numcodecs
import xarray as xr

import dask_sidr as sidr
from dask_sidr.api.request import COMMAND, Request
from dask_sidr.cli.building import OPERATOR_USAGE, build, parse_lengths
from dask_sidr.cli.messages import OneLineCommand, fail
from dask_sidr.cli.regions import labelled, parse_region
from dask_sidr.cli.syntax import THEN
from dask_sidr.cluster.client.result import Labelled
from dask_sidr.cluster.client.threads import run_on_threads
from dask_sidr.io.remote.secrets import without_credentials
from dask_sidr.io.trees import nodes_of, variables_of
from dask_sidr.io.write.output_path import locate
from dask_sidr.io.write.table import ENDINGS
from dask_sidr.rules.definitions import RULES

if TYPE_CHECKING:
    from distributed import Client

# A job within these limits takes about a second, and runs without importing distributed.
_SMALL_BYTES, _SMALL_TASKS = 2**28, 500
_SYNTAX = "\n".join(
    [
        "\b\nRules, for --over DIM=RULE:",
        *(f"  {form:<29}{meaning}".rstrip() for rule in RULES for form, meaning in rule._usage),
        "\n\b\nOperators, for --op NAME[:VALUES][:KEY=VALUE]:",
        *textwrap.wrap(", ".join(OPERATOR_USAGE), initial_indent="  ", subsequent_indent="  "),
        *(f"  {name}{usage}" for name, usage in OPERATOR_USAGE.items() if usage),
    ]
)
_QUERY_OPTIONS = (
    click.argument("sources", metavar="SOURCE...", nargs=-1, required=True),
    click.option(
        "--var", "variables", metavar="NAME", multiple=True, help="A variable; all by default."
    ),
    click.option("--group", metavar="PATH", help="The HDF5, NetCDF or Zarr group to read."),
    click.option("--concat-dim", metavar="NAME", help="Stack the files along this new dimension."),
    click.option(
        "--overlap",
        type=click.Choice(["first", "last"], case_sensitive=False),
        help="Which file supplies a step that two have.",
    ),
    click.option("--drop-variables", metavar="NAME", multiple=True, help="A variable to ignore."),
    click.option("--no-decode-times", is_flag=True, help="Keep times as the stored numbers."),
    click.option(
        "--filter-by-keys", metavar="KEY=VALUE", multiple=True, help="The GRIB messages to use."
    ),
    click.option(
        "--sel", metavar="REGION", multiple=True, help="Read only DIM=LABEL or DIM=START..STOP."
    ),
    click.option(
        "--expr",
        "exprs",
        metavar="NAME=EXPRESSION",
        multiple=True,
        help="Derive a variable first, as in 'speed=hypot(u, v)'.",
    ),
    click.option(
        "--regrid",
        metavar="FILE[:METHOD]",
        multiple=True,
        help="Move to this file's grid: conservative (default), bilinear or nearest.",
    ),
    click.option(
        "--weights", metavar="FILE", multiple=True, help="Regrid by a file of ESMF, CDO or NCO."
    ),
    click.option(
        "--at",
        metavar="STATIONS.csv[:METHOD]",
        multiple=True,
        help="Sample at stations: bilinear (default) or nearest.",
    ),
    click.option(
        "--by",
        metavar="NAME=FILE:VARIABLE",
        multiple=True,
        help="Group by a map, or by the polygons of NAME=SHAPES.geojson:COLUMN.",
    ),
    click.option("--over", metavar="DIM=RULE", multiple=True, help="A rule; repeat for more."),
    click.option(
        "--boundary",
        type=click.Choice(["exact", "trim", "pad"], case_sensitive=False),
        default="exact",
        help="For tiles that cross an end; exact by default.",
    ),
    click.option(
        "--op",
        "ops",
        metavar="OPERATOR",
        multiple=True,
        help="The statistic; with none, a copy. Repeat LABEL=OPERATOR for several from one read.",
    ),
    click.option("--then", is_flag=True, expose_value=False, help="Query the result so far."),
    click.option(
        "--memory", metavar="SIZE", help="For one task; by default, what suits the workers."
    ),
    click.option(
        "--chunks", metavar="DIM=LENGTH", multiple=True, help="The output's; -1 is the whole DIM."
    ),
    click.option("--keyblocks", type=int, help="About how many blocks the output should have."),
)


class _QueryCommand(OneLineCommand):
    """A command that takes a query, whose steps ``--then`` separates."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Record the command line as typed, and turn each ``--then`` into a mark among the
        options' values.

        Click forgets the order between different options, so each needs a mark of its own.
        """
        options = ("--over", "--by", "--op", "--regrid", "--weights", "--at")
        marks = [f"{option}={THEN}" for option in options]
        marked = [each for arg in args for each in (marks if arg == "--then" else [arg])]
        ctx.meta["typed"] = shlex.join(
            ["dask-sidr", str(self.name), *map(without_credentials, args)]
        )
        return super().parse_args(ctx, marked)


def _query_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments and options that describe a query to a command."""
    for option in reversed(_QUERY_OPTIONS):
        command = option(command)
    return command


@click.command(cls=_QueryCommand, epilog=_SYNTAX)
@_query_options
@click.option("--workers", type=int, help="Plan for this many workers, which need not exist.")
@click.option("--threads", type=int, help="Plan for workers with this many threads each.")
@click.option("--memory-limit", metavar="SIZE", help="Plan for workers with this much memory each.")
def explain(
    workers: int | None, threads: int | None, memory_limit: str | None, **query: Any
) -> None:
    """Print what a query would read, move and hold, without reading data."""
    result = build(**query)
    click.echo(
        sidr.explain(
            result, n_workers=workers, threads_per_worker=threads, memory_limit=memory_limit
        )
    )


@click.command(cls=_QueryCommand, epilog=_SYNTAX)
@_query_options
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    required=True,
    help="A .zarr store, or a .nc, .parquet or .csv file.",
)
@click.option("--overwrite", is_flag=True, help="Replace whatever is at the output path.")
@click.option(
    "--first", metavar="REGION", multiple=True, help="Finish DIM=LABEL or DIM=START..STOP first."
)
@click.option(
    "--compress",
    metavar="[LEVEL]",
    type=click.IntRange(1, 9),
    is_flag=False,
    flag_value=4,
    help="Compress the output harder, at level 1 to 9; 4 by default.",
)
@click.option(
    "--zarr-format", type=click.Choice([2, 3]), help="That of a Zarr output; 2 by default."
)
@click.option(
    "--shards", metavar="DIM=LENGTH", multiple=True, help="Keep the --chunks in files of this size."
)
@click.option("--update", is_flag=True, help="Bring a Zarr output up to date with its input.")
@click.option(
    "--resume", is_flag=True, help="Reuse a Zarr output, trusting what cannot be checked."
)
@click.option("--detach", is_flag=True, help="Return at once, and leave the job to --scheduler.")
@click.option("--workers", type=click.IntRange(min=1), help="Local workers; by default all cores.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--timeout", metavar="SECONDS", type=float, help="Fail after this long.")
def run(
    output: str,
    overwrite: bool,
    first: Sequence[str],
    compress: int | None,
    zarr_format: int | None,
    shards: Sequence[str],
    update: bool,
    resume: bool,
    detach: bool,
    workers: int | None,
    scheduler: str | None,
    timeout: float | None,
    **query: Any,
) -> None:
    """Compute a query, or copy the input, and write the result.

    SOURCE is a file, a Zarr store, a URL or a quoted pattern; several are joined. Running the same
    command again finishes an interrupted Zarr output.
    """
    region = parse_region(first, "--first")
    if detach and not (scheduler := scheduler or os.environ.get("DASK_SCHEDULER_ADDRESS")):
        raise click.UsageError(
            "--detach needs --scheduler or DASK_SCHEDULER_ADDRESS, since a local cluster ends "
            "with this command."
        )
    if shards and not (zarr_format == 3 and query["chunks"]):
        raise click.UsageError("--shards needs --zarr-format 3, and the --chunks that they hold.")
    if compress and locate(output).suffix in ENDINGS:
        raise click.UsageError("--compress is for Zarr and NetCDF; Parquet is always compressed.")
    if shards:  # The result is cut into shards, since those are the job's blocks.
        inner = parse_lengths(query["chunks"], "--chunks")
        outer = inner | parse_lengths(shards, "--shards")
        query["chunks"] = [f"{dim}={length}" for dim, length in outer.items()]
    # A query is planned for the memory of its cluster. A local one starts once the query is valid.
    with _connection(workers, scheduler) as client:
        with client.as_current() if client else nullcontext():
            result = build(**query)
        urgent = labelled(region, _datasets(result), "--first") if region else None
        encoding = _compression(result, output, compress) if compress else {}
        for key, settings in _sharding(result, inner, outer).items() if shards else ():
            encoding[key] = encoding.get(key, {}) | settings
        options: dict[str, Any] = {
            "first": urgent,
            "overwrite": overwrite,
            "update": update,
            "resume": resume,
            "zarr_format": zarr_format,
            "encoding": encoding,
        }
        context = contextvars.copy_context()
        context.run(COMMAND.set, click.get_current_context().meta["typed"])
        if not (client or workers) and timeout is None and _is_small(result):
            destination, _ = context.run(Request, result, output, **options).open()
            run_on_threads(destination)
            written = destination.result()
        else:
            options |= {"to": output, "timeout": timeout, "detach": detach}
            job = context.run(sidr.submit, result, client or _local_client(workers), **options)
            if detach:
                return click.echo(f"{job.id} {job.url}")
            if client and not client.nthreads():
                click.echo(f"Job {job.id} is waiting for workers.", err=True)
            written = _awaited(job, output)
        with written:
            click.echo(f"{without_credentials(output)} is complete ({_summary(written)})")


def _is_small(result: Labelled) -> bool:
    """Return whether a result reads so little, straight from files, that it is not worth
    starting a cluster.
    """
    plan = sidr.explain(result)
    most = max(plan.bytes_read, getattr(result, "nbytes", 0))
    return plan.direct and most <= _SMALL_BYTES and plan.n_tasks <= _SMALL_TASKS


def _awaited(job: "sidr.Job", output: str) -> Labelled:
    """Wait for a job and return its result. On Ctrl-C, cancel it and exit with advice about the
    output.
    """
    from distributed import KilledWorker

    try:
        if sys.stderr.isatty():  # The address has a token, which no log should keep.
            click.echo(f"Watch and steer it at {job.url}", err=True)
        return job.result()  # This draws the progress bar.
    except KilledWorker as error:
        fail(error)
    except KeyboardInterrupt:
        job.cancel()
        fail(f"cancelled; {_what_is_left(output)}.", 130)


def _compression(result: Labelled, output: str, level: int) -> dict:
    """Return the ``encoding`` that compresses a result: Zstandard for Zarr, and zlib for NetCDF."""
    chosen: dict = {"zlib": True, "complevel": level, "shuffle": True}
    if _is_zarr(output):
        chosen = {"compressors": [numcodecs.Blosc("zstd", level, numcodecs.Blosc.SHUFFLE)]}
    if isinstance(result, sidr.Hits):
        return {result._label.name: chosen}
    variables = variables_of(result).items()
    return {key: chosen for key, v in variables if v.chunks and v.dtype.kind in "biufmM"}


def _sharding(result: Labelled, chunks: Mapping, shards: Mapping) -> dict:
    """Return the ``encoding`` that has these lengths of chunks and shards, by dimension."""
    encoding = {}
    for key, variable in variables_of(result).items():
        if variable.chunks:
            outer = tuple(map(shards.get, variable.dims, variable.data.chunksize))
            encoding[key] = {
                "chunks": tuple(map(chunks.get, variable.dims, outer)),
                "shards": outer,
            }
    return encoding


def _is_zarr(output: str) -> bool:
    """Return whether an output's path or URL names a Zarr store."""
    return locate(output).suffix == ".zarr"


def _datasets(result: Labelled) -> list[xr.Dataset]:
    """Return the Datasets in a result that have variables. For a filter, return its input's
    grid.
    """
    if isinstance(result, sidr.Hits):
        return [xr.Dataset({"<hits>": result._grid})]
    return [node for node in nodes_of(result, inherit=True).values() if node.data_vars]


def _summary(written: Labelled) -> str:
    """Describe an output in a few words: the sizes of its dimensions, or its number of groups."""
    if isinstance(written, xr.DataTree):
        return f"groups: {len(_datasets(written))}"
    return ", ".join(f"{dim}: {size}" for dim, size in written.sizes.items()) or "a scalar"


def _connection(
    workers: int | None, scheduler: str | None
) -> "AbstractContextManager[Client | None]":
    """Return a context manager that gives a client of ``--scheduler``, or None if there is no
    such option.
    """
    if scheduler is None:
        return nullcontext()
    if workers is not None:
        raise click.UsageError("--workers sizes a local cluster, so it cannot go with --scheduler.")
    from dask_sidr.cli.steering import connect

    return connect(scheduler)


def _local_client(workers: int | None) -> "Client":
    """Start the embedded cluster, which is closed when the program exits, and return its client."""
    from dask_sidr.cluster.client.embedded import embedded_client

    # The workers share this terminal, and a task's failure is shown once, as the job's.
    logging.getLogger("distributed.worker").setLevel(logging.CRITICAL)
    return embedded_client(workers)


def _what_is_left(output: str) -> str:
    """Return advice on what became of the output of a job that was cancelled."""
    shown = without_credentials(output)
    if _is_zarr(output):
        return f"run the same command, without --overwrite, to finish {shown}"
    return f"{shown} was not written"
