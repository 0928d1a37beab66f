"""The commands that watch and steer the jobs of a running cluster."""

import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import click
import pandas as pd
import xarray as xr
from dask.utils import format_time

import dask_sidr as sidr
from dask_sidr.cli.clusters import connect
from dask_sidr.cli.messages import fail
from dask_sidr.cli.regions import labelled, parse_region
from dask_sidr.cluster.client.connection import call
from dask_sidr.cluster.client.progress import ENDED
from dask_sidr.cluster.client.runner import unpacked_error
from dask_sidr.cluster.client.views import wait_with_bar
from dask_sidr.errors import SidrValueError, with_notes
from dask_sidr.io.remote.secrets import without_credentials

_scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    envvar="DASK_SCHEDULER_ADDRESS",
    show_envvar=True,
    required=True,
    help="The cluster's scheduler, as in tcp://127.0.0.1:8786.",
)
_job_id = click.argument("job_id", metavar="[JOB]", required=False)


@click.command()
@_scheduler
@click.option("--ended", is_flag=True, help="Add the last 100 detached jobs that have ended.")
def jobs(scheduler: str, ended: bool) -> None:
    """List the jobs on a cluster, with the addresses of their live pages."""
    with connect(scheduler) as client:
        rows = [_row(job) for job in sidr.jobs(client, ended=ended)]
    table = [("JOB", "STATUS", "KEYBLOCKS", "SPLITS", "WORKERS", "ETA", "PAGE"), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@click.command()
@_job_id
@_scheduler
def wait(job_id: str | None, scheduler: str) -> None:
    """Wait for a job to end, and fail if it did. Without JOB: the unfinished one, or the last."""
    with _steered(scheduler, job_id, ended=True) as job:

        def has_ended(seconds: float) -> bool:
            """Return whether the job has ended, after sleeping for ``seconds`` if it has not."""
            if not (over := job.progress().status in ENDED):
                time.sleep(seconds)
            return over

        wait_with_bar(has_ended, job.progress, math.inf)
        if (status := job.progress().status) != "done":
            news = call(job._client, "news", id=job.id) or {}
            ending = "failed" if status == "failed" else "was cancelled"
            error = unpacked_error(news.get("error", b""), "")
            fail(with_notes(f"job {job.id} {ending}. {news.get('reason', '')}".strip(), error))


@click.command()
@_job_id
@_scheduler
def pause(job_id: str | None, scheduler: str) -> None:
    """Start no more of a job's tasks, and wait for the running ones."""
    with _steered(scheduler, job_id) as job:
        job.pause()


@click.command()
@_job_id
@_scheduler
def resume(job_id: str | None, scheduler: str) -> None:
    """Continue a paused job."""
    with _steered(scheduler, job_id) as job:
        job.resume()


@click.command()
@_job_id
@_scheduler
def cancel(job_id: str | None, scheduler: str) -> None:
    """Stop a job. Blocks already in a Zarr output are kept."""
    with _steered(scheduler, job_id) as job:
        job.cancel()


@click.command()
@click.argument("words", metavar="[JOB] REGION...", nargs=-1)
@click.option("--first", metavar="REGION", multiple=True, help="A REGION, spelt as for run.")
@_scheduler
def prioritize(words: Sequence[str], first: Sequence[str], scheduler: str) -> None:
    """Finish a region of a job's output next: DIM=LABEL or DIM=START..STOP."""
    job_id, texts = (words[0], words[1:]) if words and "=" not in words[0] else (None, words)
    if not (region := parse_region([*texts, *first], "prioritize")):
        raise click.UsageError("prioritize needs a region, as in time=2020.")
    with _steered(scheduler, job_id) as job:
        if block_map := job._block_map():
            grids = [_grid(axes) for axes in block_map._axes.values()]
            job.prioritize(labelled(region, grids, "prioritize"))


def _grid(axes: Mapping[Hashable, pd.Index | int]) -> xr.Dataset:
    """Return a Dataset of only these coordinates. A bare length stands for 0, 1, 2 and so on."""
    return xr.Dataset(coords={d: range(a) if isinstance(a, int) else a for d, a in axes.items()})


@contextmanager
def _steered(address: str, job_id: str | None, ended: bool = False) -> Iterator[sidr.Job]:
    """Connect to a scheduler and yield the job whose id starts with ``job_id``, or the only job.

    It is an error unless exactly one matches. The job's status is printed afterwards. With
    ``ended``, a detached job that has ended can match too.
    """
    with connect(address) as client:
        active = sidr.jobs(client, ended=ended and bool(job_id))
        active = active or (sidr.jobs(client, ended=True)[-1:] if ended else [])
        matches = [job for job in active if job.id.startswith(job_id or "")]
        if len(matches) != 1:
            raise _no_single_job(address, job_id, active, matches)
        yield matches[0]
        click.echo(f"{matches[0].id} {matches[0].progress().status}")


def _no_single_job(
    address: str, job_id: str | None, active: list[sidr.Job], matches: list[sidr.Job]
) -> SidrValueError:
    """Return the error for a job id that matches none of the ``active`` jobs, or several."""
    fault = f"{len(matches)} unfinished jobs" if matches else "no unfinished job"
    which = f" matching {job_id!r}" if job_id else ""
    way_out = f"name one of {', '.join(job.id for job in active)}" if active else "run one first"
    return SidrValueError(f"{without_credentials(address)} has {fault}{which}; {way_out}.")


def _row(job: sidr.Job) -> tuple[str, ...]:
    """Return the cells of a job's line in the table that ``jobs`` prints."""
    progress = job.progress()
    return (
        job.id,
        progress.status,
        f"{progress.keyblocks_done}/{progress.keyblocks_total}",
        f"{progress.splits_done}/{progress.splits_total}",
        str(progress.workers),
        "-" if progress.eta is None else format_time(progress.eta),
        job.url,
    )
