"""Adds the waves of large jobs to the scheduler as they fall due."""

import asyncio

from dask.typing import Key

from dask_sidr.cluster.scheduler.record import DROPPED, JobRecord
from dask_sidr.cluster.scheduler.waves import Backlog, Wave
from dask_sidr.compat.gate import Gate, serialize_bytes


def feed(gate: Gate, job: JobRecord, finished: list[Key]) -> None:
    """Release the early tasks among those just ``finished``, and start on any wave that is due."""
    if not job.backlog or not job.scheduled or job.is_over:
        return
    backlog, stats, queue = job.backlog, job.scheduled.stats, job.scheduled.ready_queue
    for key in finished:
        if backlog.running.pop(key, None) is not None:
            queue.delivered(key)
            gate.release([key], job.stand_in)
    if backlog.making:
        return
    numbers = backlog.due(max(stats.tasks_left - stats.unsent, queue.n_undelivered))
    if numbers or backlog.is_early_due:
        backlog.making = asyncio.create_task(_send(gate, job, backlog, numbers))


async def _send(gate: Gate, job: JobRecord, backlog: Backlog, numbers: list[int]) -> None:
    """Make a wave of early tasks, or else of these blocks, in a thread, and then submit it.

    Any error fails the job.
    """
    try:
        wave = await asyncio.to_thread(
            lambda: backlog.supply.early_wave() if backlog.n_early else backlog.supply.wave(numbers)
        )
        if job.backlog and not job.is_over:
            backlog.sent(wave)
            _submit(gate, job, wave)
    except Exception as error:
        job.fail(f"{type(error).__name__}: {error}", serialize_bytes(error))
    finally:
        backlog.making = None


def _submit(gate: Gate, job: JobRecord, wave: Wave) -> None:
    """Add a wave's tasks to the scheduler, and keep just what later waves need."""
    keys = set(wave.blocks.values() or wave.early)
    needed = keys.union(*(task.dependencies for task in wave.tasks.values()))
    if any(key not in gate.scheduler.tasks for key in needed.difference(wave.tasks)):
        return job.fail(DROPPED)
    job.add_blocks(wave.blocks)
    gate.submit(wave.tasks, wave.order, keys, job.stand_in)
    gate.scheduler.client_desires_keys(wave.keep, job.keeper)
    gate.release(list(wave.drop), job.keeper)
    # A task that ended before its wave came makes no further transition for the plugin to see.
    job.settled += [key for key in keys if gate.state(key) in ("memory", "erred")]
