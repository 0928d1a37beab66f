"""The commands that take a query: ``run`` and ``explain``."""

import os
import shlex
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import click
import numcodecs
import xarray as xr
from distributed import KilledWorker

import dask_sidr as sidr
from dask_sidr.api.request import COMMAND, Request
from dask_sidr.cli.building import build
from dask_sidr.cli.clusters import connect, local_client
from dask_sidr.cli.messages import fail
from dask_sidr.cli.regions import labelled, parse_region
from dask_sidr.cli.steps import OPERATOR_USAGE
from dask_sidr.cli.syntax import THEN, parse_lengths
from dask_sidr.cluster.client.result import Labelled
from dask_sidr.cluster.client.threads import run_on_threads
from dask_sidr.io.remote.secrets import without_credentials
from dask_sidr.io.trees import nodes_of, variables_of
from dask_sidr.io.write.output_path import locate
from dask_sidr.io.write.table import ENDINGS
from dask_sidr.rules.definitions import RULES

# A job within these limits takes about a second, and runs on threads without a cluster.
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
    click.Argument(["sources"], metavar="SOURCE...", nargs=-1, required=True),
    click.Option(
        ["--var", "variables"], metavar="NAME", multiple=True, help="A variable; all by default."
    ),
    click.Option(["--group"], metavar="PATH", help="The HDF5, NetCDF or Zarr group to read."),
    click.Option(
        ["--concat-dim"], metavar="NAME", help="Stack the files along this new dimension."
    ),
    click.Option(
        ["--overlap"],
        type=click.Choice(["first", "last"], case_sensitive=False),
        help="Which file supplies a step that two have.",
    ),
    click.Option(["--drop-variables"], metavar="NAME", multiple=True, help="A variable to ignore."),
    click.Option(["--no-decode-times"], is_flag=True, help="Keep times as the stored numbers."),
    click.Option(
        ["--filter-by-keys"], metavar="KEY=VALUE", multiple=True, help="The GRIB messages to use."
    ),
    click.Option(
        ["--sel"], metavar="REGION", multiple=True, help="Read only DIM=LABEL or DIM=START..STOP."
    ),
    click.Option(
        ["--expr", "exprs"],
        metavar="NAME=EXPRESSION",
        multiple=True,
        help="Derive a variable first, as in 'speed=hypot(u, v)'.",
    ),
    click.Option(
        ["--regrid"],
        metavar="FILE[:METHOD]",
        multiple=True,
        help="Move to this file's grid: conservative (default), bilinear or nearest.",
    ),
    click.Option(
        ["--weights"], metavar="FILE", multiple=True, help="Regrid by a file of ESMF, CDO or NCO."
    ),
    click.Option(
        ["--at"],
        metavar="STATIONS.csv[:METHOD]",
        multiple=True,
        help="Sample at stations: bilinear (default) or nearest.",
    ),
    click.Option(
        ["--by"],
        metavar="NAME=FILE:VARIABLE",
        multiple=True,
        help="Group by a map, or by the polygons of NAME=SHAPES.geojson:COLUMN.",
    ),
    click.Option(["--over"], metavar="DIM=RULE", multiple=True, help="A rule; repeat for more."),
    click.Option(
        ["--boundary"],
        type=click.Choice(["exact", "trim", "pad"], case_sensitive=False),
        default="exact",
        help="For tiles that cross an end; exact by default.",
    ),
    click.Option(
        ["--op", "ops"],
        metavar="OPERATOR",
        multiple=True,
        help="The statistic; with none, a copy. Repeat LABEL=OPERATOR for several from one read.",
    ),
    click.Option(["--then"], is_flag=True, expose_value=False, help="Query the result so far."),
    click.Option(
        ["--memory"], metavar="SIZE", help="For one task; by default, what suits the workers."
    ),
    click.Option(
        ["--chunks"], metavar="DIM=LENGTH", multiple=True, help="The output's; -1 is the whole DIM."
    ),
    click.Option(["--keyblocks"], type=int, help="About how many blocks the output should have."),
)


class _QueryCommand(click.Command):
    """A command that takes a query, whose steps ``--then`` separates."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, turning each ``--then`` into a separator among options' values.

        ``--then`` starts the next query of a chain. Click forgets the order between different
        options, so each needs a separator of its own. The command line is also recorded as it was
        typed, for the output's history.
        """
        options = ("--over", "--by", "--op", "--regrid", "--weights", "--at")
        marks = [f"{option}={THEN}" for option in options]
        marked = [each for arg in args for each in (marks if arg == "--then" else [arg])]
        ctx.meta["typed"] = shlex.join(
            ["dask-sidr", str(self.name), *map(without_credentials, args)]
        )
        return super().parse_args(ctx, marked)


@click.command(cls=_QueryCommand, params=[*_QUERY_OPTIONS], epilog=_SYNTAX)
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


@click.command(cls=_QueryCommand, params=[*_QUERY_OPTIONS], epilog=_SYNTAX)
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
    if scheduler is not None and workers:
        raise click.UsageError("--workers sizes a local cluster, so it cannot go with --scheduler.")
    if shards and not (zarr_format == 3 and query["chunks"]):
        raise click.UsageError("--shards needs --zarr-format 3, and the --chunks that they hold.")
    if compress and locate(output).suffix in ENDINGS:
        raise click.UsageError("--compress is for Zarr and NetCDF; Parquet is always compressed.")
    # The result is cut into shards, since those are the job's blocks.
    inner = parse_lengths(query["chunks"], "--chunks")
    outer = inner | parse_lengths(shards, "--shards")
    query["chunks"] = [f"{dim}={length}" for dim, length in outer.items()]
    ctx = click.get_current_context()
    ctx.call_on_close(partial(COMMAND.reset, COMMAND.set(ctx.meta["typed"])))

    # A query is planned for the memory of its cluster. A local one starts once the query is valid.
    client = None if scheduler is None else ctx.with_resource(connect(scheduler))
    with client.as_current() if client else nullcontext():
        result = build(**query)
    encoding = _compression(result, output, compress) if compress else {}
    for key, settings in _sharding(result, inner, outer).items() if shards else ():
        encoding[key] = encoding.get(key, {}) | settings
    options: dict[str, Any] = {
        "to": output,
        "first": labelled(region, _datasets(result), "--first") if region else None,
        "overwrite": overwrite,
        "update": update,
        "resume": resume,
        "zarr_format": zarr_format,
        "encoding": encoding,
    }
    if not (client or workers) and timeout is None and _is_small(result):
        destination, _ = Request(result, **options).open()
        run_on_threads(destination)
        written = destination.result()
    else:
        cluster = client or local_client(workers)
        job = sidr.submit(result, cluster, timeout=timeout, detach=detach, **options)
        if detach:
            return click.echo(f"{job.id} {job.url}")
        if client and not client.nthreads():
            click.echo(f"Job {job.id} is waiting for workers.", err=True)
        written = _awaited(job, output)
    with written:
        click.echo(f"{without_credentials(output)} is complete ({_summary(written)})")


def _is_small(result: Labelled) -> bool:
    """Return whether a lazy result is so cheap that threads should compute it, and no cluster.

    It must read straight from files, read and produce few bytes, and have few tasks.
    """
    plan = sidr.explain(result)
    most = max(plan.bytes_read, getattr(result, "nbytes", 0))
    return plan.direct and most <= _SMALL_BYTES and plan.n_tasks <= _SMALL_TASKS


def _awaited(job: "sidr.Job", output: str) -> Labelled:
    """Wait for a job and return its result. Exit with one line if a task keeps killing workers.

    On Ctrl-C, cancel the job and exit, saying whether running the command again would finish the
    store or file ``output``.
    """
    try:
        if sys.stderr.isatty():  # The address has a token, which no log should keep.
            click.echo(f"Watch and steer it at {job.url}", err=True)
        return job.result()  # This draws the progress bar.
    except KilledWorker as error:
        fail(error)
    except KeyboardInterrupt:
        job.cancel()
        shown = without_credentials(output)
        if _is_zarr(output):
            fail(f"cancelled; run the same command, without --overwrite, to finish {shown}.", 130)
        fail(f"cancelled; {shown} was not written.", 130)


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
    """Return the ``encoding`` that gives each lazy variable these chunks and shards.

    Both map dimensions to lengths. A dimension that they leave out keeps its Dask chunks.
    """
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
    """Return the Datasets of a result, or of each group of a DataTree, that have data variables.

    For the list of cells that a filter finds, return one Dataset on the filter's input grid.
    """
    if isinstance(result, sidr.Hits):
        return [xr.Dataset({"<hits>": result._grid})]
    return [node for node in nodes_of(result, inherit=True).values() if node.data_vars]


def _summary(written: Labelled) -> str:
    """Describe a written output by the sizes of its dimensions, or a DataTree's group count."""
    if isinstance(written, xr.DataTree):
        return f"groups: {len(_datasets(written))}"
    return ", ".join(f"{dim}: {size}" for dim, size in written.sizes.items()) or "a scalar"
