"""Adds the waves of a large job to the scheduler as they fall due."""

import asyncio
import itertools
import pickle

import numpy as np

from dask_sidr.cluster.scheduler import waves
from dask_sidr.cluster.scheduler.record import DROPPED, JobRecord
from dask_sidr.compat.gate import serialize_bytes


async def feed(job: JobRecord, pickled: bytes) -> None:
    """Send all the waves of a job, given their pickled ``Supply``. Any error fails the job.

    The waves are made in a thread, since the scheduler must go on meanwhile.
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
    """Return the numbers of the blocks for a job's next wave, or none if the scheduler has enough.

    Urgent blocks do not wait for the others to drain, nor a new request for an older one.
    """
    head, room = job.unsent[: waves.WAVE_TASKS], waves.AHEAD
    if (rank := job.ranks[head[0]]) < 0:
        head = head[job.ranks[head] < 0]
        room *= 4 if rank < job.lowest_rank + waves.WAVE_TASKS else 2
    stats = job.scheduled.stats
    unfinished = max(stats.tasks_left - stats.unsent, len(job.numbers))
    return head if unfinished < room and not job.is_over else head[:0]


def _submit(job: JobRecord, wave: waves.Wave) -> None:
    """Add a wave's tasks to the scheduler, and keep just the results that later waves need."""
    needed = set(wave.keys).union(*(task.dependencies for task in wave.tasks.values()))
    if any(key not in job.gate.scheduler.tasks for key in needed.difference(wave.tasks)):
        return job.fail(DROPPED)
    sent = list(itertools.chain(*wave.keys.values()))
    job.unsent = job.unsent[np.isin(job.unsent, sent, invert=True)]
    job.submit(wave.tasks, wave.order, wave.keys)
    job.gate.scheduler.client_desires_keys(wave.keep, job.keeper)
    job.gate.release(list(wave.drop), job.keeper)
