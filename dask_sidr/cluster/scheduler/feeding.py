"""Adds the waves of large jobs to the scheduler as they fall due."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from dask.typing import Key

from dask_sidr.cluster.policy.task_stats import TaskStats
from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.record import DROPPED, JobRecord
from dask_sidr.cluster.scheduler.waves import Backlog, Wave
from dask_sidr.compat.gate import serialize_bytes


class Feeder:
    """Makes each job's next wave in a thread, and then submits it on the event loop.

    ``note_result`` is called for a block that has finished or failed before its wave arrives.
    """

    def __init__(self, dispatcher: Dispatcher, note_result: Callable[[Key, bool], None]) -> None:
        self._dispatcher, self._gate = dispatcher, dispatcher.gate
        self._note_result = note_result
        self._making: dict[JobRecord, asyncio.Task] = {}
        self._arriving: tuple[JobRecord, Wave] | None = None

    def begin(self, job: JobRecord, n_tasks: int, n_splits: int) -> None:
        """Schedule a job that has no task yet, and will have so many tasks and splits in all."""
        job.scheduled = self._dispatcher.add_job([])
        job.scheduled.in_waves, job.scheduled.stats = True, TaskStats(n_tasks, n_splits)
        if job.commit:
            job.owner = job.stand_in

    def prioritize(self, job: JobRecord, numbers: Sequence[int]) -> None:
        """Put blocks ahead of the job's others, whether or not they have been sent."""
        if job.backlog and numbers:
            job.backlog.prioritize(numbers)
            self._rank(job, [number for number in numbers if number in job.blocks])

    def _rank(self, job: JobRecord, numbers: Iterable[int]) -> None:
        """Tell the policy the ranks of blocks that are on the scheduler."""
        assert job.backlog and job.scheduled
        ranks: dict[Key, int] = {}
        for rank, number in sorted((int(job.backlog.ranks[n]), n) for n in numbers):
            ranks.setdefault(job.blocks[number], rank)
        self._dispatcher.rank(job.scheduled, ranks)

    def feed(self, job: JobRecord, finished: Iterable[Key]) -> None:
        """Release the early tasks among those just ``finished``, and start on any wave that is due.

        A detached job's last wave has only its commit.
        """
        if not job.backlog or not job.scheduled or job.is_over:
            return
        stats, queue = job.scheduled.stats, job.scheduled.ready_queue
        for key in job.backlog.running.intersection(finished):
            job.backlog.running.remove(key)
            queue.delivered(key)
            self._gate.release([key], job.stand_in)
        if job in self._making:
            return
        numbers = job.backlog.due(max(stats.tasks_left - stats.unsent, queue.n_undelivered))
        is_written = job.commit and len(job.final) == job.total
        is_last = is_written and job.commit not in self._gate.scheduler.tasks
        if numbers or is_last or job.backlog.is_early_due:
            self._making[job] = asyncio.create_task(self._send(job, job.backlog, numbers))

    async def _send(self, job: JobRecord, backlog: Backlog, numbers: list[int]) -> None:
        """Make a wave of early tasks, or else of these blocks, and submit it.

        Any error fails the job.
        """
        try:
            wave = await asyncio.to_thread(
                lambda: (
                    backlog.supply.early_wave() if backlog.n_early else backlog.supply.wave(numbers)
                )
            )
            if job.backlog and not job.is_over:
                backlog.sent(wave)
                self._submit(job, wave)
        except Exception as error:
            job.fail(f"{type(error).__name__}: {error}", serialize_bytes(error))
        finally:
            del self._making[job]

    def _submit(self, job: JobRecord, wave: Wave) -> None:
        """Add a wave's tasks to the scheduler, and keep just what later waves need."""
        keys = set(wave.blocks.values() or wave.early or wave.tasks)
        needed = keys.union(*(task.dependencies for task in wave.tasks.values()))
        if any(key not in self._gate.scheduler.tasks for key in needed.difference(wave.tasks)):
            return job.fail(DROPPED)
        self._arriving = job, wave
        try:
            self._gate.submit(wave.tasks, wave.order, keys, job.stand_in)
        finally:
            self._arriving = None
        self._gate.scheduler.client_desires_keys(wave.keep, job.keeper)
        self._gate.release(list(wave.drop), job.keeper)
        for key in keys:
            if (state := self._gate.state(key)) in ("memory", "erred"):
                self._note_result(key, state == "erred")

    def attach(self) -> bool:
        """Take charge of the graph that is arriving if it is a wave, and return whether it is."""
        if self._arriving is None:
            return False
        job, wave = self._arriving
        job.add_blocks(wave.blocks)
        self._rank(job, wave.blocks)
        if wave.early and job.scheduled and job.backlog:
            # Their ranks follow those of the blocks and the commit, and rise from wave to wave.
            first = 2**30 - job.backlog.n_early - len(wave.early)
            self._dispatcher.rank(job.scheduled, {k: n for n, k in enumerate(wave.early, first)})
        if job.commit in wave.tasks and job.commit and job.scheduled:
            self._dispatcher.rank(job.scheduled, {job.commit: job.total})
        return True
