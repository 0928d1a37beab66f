"""Adds the waves of a large job to the scheduler as they fall due."""

import asyncio
import itertools
import pickle

import numpy as np

from dask_sidr.cluster.scheduler import waves
from dask_sidr.cluster.scheduler.record import DROPPED, JobRecord
from dask_sidr.compat.gate import serialize_bytes


async def feed(job: JobRecord, pickled: bytes) -> None:
    """Add a large job's tasks to the scheduler in batches (waves), as earlier ones finish.

    ``pickled`` is the ``Supply`` that makes the batches. It works in a thread, since the scheduler
    must go on meanwhile. Any error fails the job.
    """
    try:
        supply: waves.Supply = await asyncio.to_thread(pickle.loads, pickled)
        early = supply.early_waves()
        while wave := await asyncio.to_thread(next, early, None):
            _submit(job, wave)
            await job.until(lambda: len(job.numbers) < waves.AHEAD)
        await job.until(lambda: not job.numbers)
        while len(job.unsent):
            await job.until(lambda: len(_due(job)))
            _submit(job, await asyncio.to_thread(supply.wave, _due(job).tolist()))
    except Exception as error:
        job.fail(f"{type(error).__name__}: {error}", serialize_bytes(error))


def _due(job: JobRecord) -> np.ndarray:
    """Return the numbers of the output chunks whose tasks a large job should submit next.

    The array is empty while the scheduler has enough of the job's tasks. Prioritised chunks do not
    wait for the others to drain, nor a new request for priority for an older one.
    """
    head, room = job.unsent[: waves.WAVE_TASKS], waves.AHEAD
    if (rank := job.ranks[head[0]]) < 0:
        head = head[job.ranks[head] < 0]
        room *= 4 if rank < job.lowest_rank + waves.WAVE_TASKS else 2
    stats = job.scheduled.stats
    unfinished = max(stats.tasks_left - stats.unsent, len(job.numbers))
    return head if unfinished < room and not job.is_over else head[:0]


def _submit(job: JobRecord, wave: waves.Wave) -> None:
    """Add one batch (wave) of a job's tasks to the scheduler.

    Just those results are kept that later batches need. The job fails if the scheduler has lost one
    that this batch needs.
    """
    needed = set(wave.keys).union(*(task.dependencies for task in wave.tasks.values()))
    if any(key not in job.gate.scheduler.tasks for key in needed.difference(wave.tasks)):
        return job.fail(DROPPED)
    sent = list(itertools.chain(*wave.keys.values()))
    job.unsent = job.unsent[np.isin(job.unsent, sent, invert=True)]
    job.submit(wave.tasks, wave.order, wave.keys)
    job.gate.scheduler.client_desires_keys(wave.keep, job.keeper)
    job.gate.release(list(wave.drop), job.keeper)
