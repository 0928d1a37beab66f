"""Sees through the jobs that have no client: it holds their keys, and ends them."""

from typing import Any

from dask.typing import Key

from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.record import JobRecord

_FORGOTTEN = (
    "the scheduler dropped its tasks, as it does when the cluster is restarted; the store keeps "
    "its finished blocks, so submit the query again to resume it."
)


def adopt(job: JobRecord, dispatcher: Dispatcher) -> None:
    """Become the client that wants the job's keys. Its last task waits for all the others."""
    job.owner = f"sidr-job-{job.id}"
    dispatcher.gate.want(job.keys, job.owner)
    dispatcher.withheld.add(job.commit)


def advance(job: JobRecord, settled: list[Key], dispatcher: Dispatcher) -> None:
    """Take in the job's tasks that have finished or failed. The job's state says if it is over."""
    gate = dispatcher.gate
    for key in settled:
        if failure := gate.failure(key):
            return _fail(job, *failure)
        if key == job.commit:
            return job.set_state("done")
        job.deliver(job.numbers[key])
    if not gate.has_task(job.commit):
        return _fail(job, _FORGOTTEN, None)
    if job.scheduled and len(job.delivered) == len(job.blocks):
        dispatcher.let_go(job.commit)
    if job.timeout is not None and job.active_seconds() > job.timeout:
        _fail(job, f"it did not finish within timeout={job.timeout:g} seconds", "timeout")


def _fail(job: JobRecord, text: str, error: Any) -> None:
    job.reason, job.error = text, error
    job.set_state("failed")
