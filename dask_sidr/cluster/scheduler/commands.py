"""The scheduler's side of the conversation with clients: one ``on_`` method for each command.

A command about a job that the plugin does not know is answered with None.
"""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.task_spec import Task
from dask.typing import Key

from dask_sidr.cluster.policy.admission import ScheduledJob
from dask_sidr.cluster.policy.task_stats import TaskStats
from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.elastic import until
from dask_sidr.cluster.scheduler.feeding import feed
from dask_sidr.cluster.scheduler.record import DROPPED, JobRecord
from dask_sidr.cluster.scheduler.waves import Backlog
from dask_sidr.compat.gate import call_by_name, serialize_bytes
from dask_sidr.errors import SidrTimeoutError

# Raise this whenever a command, a reply or the pickled block map changes.
PROTOCOL = 9
# The scheduler's event log has the last progress of each job under this topic.
TOPIC = "sidr"
# How long a command waits for a graph that is on its way.
PATIENCE_SECONDS = 60.0
# How long the end of a job waits for writes under way to land.
LANDING_SECONDS = 3.0
# So many jobs that have ended are remembered: detached ones, and others for their pages.
ENDED_DETACHED, ENDED_ATTACHED = 100, 10
# A worker finds a detached job's last task by name, so the scheduler never imports the writers.
_COMMIT = "dask_sidr.cluster.client.destinations:commit_packed"


class Commands:
    """The jobs on one scheduler, by id, and the commands that clients send about them."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        """Start with no jobs. ``dispatcher`` will send their tasks to workers."""
        self.dispatcher, self._gate = dispatcher, dispatcher.gate
        self.jobs: dict[str, JobRecord] = {}
        self._ended: dict[str, JobRecord] = {}

    def attach(self, client: str, keys: set[Key], tasks: list[Key]) -> None:
        """Take control of a new graph if it is a job's. Leave any other graph's tasks to Dask.

        A job's graph is the one that its client announced, or one that the plugin has submitted.
        """
        own = [job for job in self.jobs.values() if job.stand_in == client]
        announced = [job for job in self._announced_by(client) if job.numbers.keys() == keys]
        if not own and not announced:
            return self.dispatcher.free(tasks)
        job = (own or announced)[0]
        if announced and job.detached:
            self._gate.scheduler.client_desires_keys(keys, job.stand_in)
        scheduled = job.scheduled or self._schedule(job, TaskStats())
        self.dispatcher.rank(scheduled, job.ranks_of(keys))

    def _schedule(self, job: JobRecord, stats: TaskStats) -> ScheduledJob:
        """Add a job to the policy, with no tasks yet. The plugin becomes a detached job's owner."""
        job.scheduled = self.dispatcher.policy.add_job(self._gate.inputs, stats)
        job.scheduled.in_waves = job.backlog is not None
        job.scheduled.paused = job.state != "running"
        if job.detached:
            job.owner = job.stand_in
        return job.scheduled

    def note_refusal(self, client: str) -> None:
        """Stop waiting for any of a client's graphs, since the scheduler has refused one of
        them.
        """
        for job in self._announced_by(client):
            job.refused = True

    def _announced_by(self, client: str) -> list[JobRecord]:
        """Return the client's jobs whose graphs have not arrived yet."""
        return [job for job in self.jobs.values() if job.owner == client and not job.scheduled]

    def note_result(self, key: Key, failed: bool) -> None:
        """Note a task that has finished or failed, for ``settle`` to act on.

        It acts on all the keys of a managed job, and on the finished writes of any other.
        """
        for job in self.jobs.values():
            is_ours = key in job.numbers or (job.backlog and key in job.backlog.running)
            if is_ours and (job.is_managed or (job.packed and not failed)):
                job.settled.append(key)

    def settle(self) -> None:
        """Advance the jobs that are detached or in waves, and release the finished writes.

        They are released at once so that no worker's death makes Dask run them again.
        """
        for job in list(self.jobs.values()):
            keys, job.settled = job.settled, []
            if job.is_managed and job.scheduled and not job.is_over:
                self._advance(job, keys)
            if job.detached and job.scheduled and job.is_over:
                self._drop(job)
            if keys and job.packed:
                self._release(job, keys)
            feed(self._gate, job, keys)

    def _release(self, job: JobRecord, keys: list[Key]) -> None:
        """Let the scheduler forget final blocks. A managed job forgets them too."""
        self._gate.release(keys, job.stand_in if job.is_managed else job.owner)
        if job.is_managed:
            job.remove_blocks(keys)

    def _advance(self, job: JobRecord, settled: list[Key]) -> None:
        """Take in a managed job's finished or failed tasks, and set its state if it is over.

        Once all the blocks of a detached job are written, this submits its commit.
        """
        for key in settled:
            if failure := self._gate.failure(key):
                return job.fail(*failure)
            if key == job.commit:
                return job.set_state("done")
            if job.packed:
                job.deliver(job.numbers.get(key, ()))
            elif key in job.numbers:
                job.computed[key] = None
        # A restart drops all tasks together, so it is enough to look for one.
        early = job.backlog.running if job.backlog else ()
        held = next(itertools.chain(reversed(job.numbers), early), None)
        if held is not None and held not in self._gate.scheduler.tasks:
            return job.fail(DROPPED)
        if job.detached and len(job.final) == len(job.is_final) and job.commit not in job.numbers:
            job.numbers[job.commit] = []
            commit = Task(job.commit, call_by_name, _COMMIT, job.packed)
            self._gate.submit({job.commit: commit}, {job.commit: 0}, {job.commit}, job.stand_in)
        if job.detached and job.timeout is not None and job.active_seconds() > job.timeout:
            reason = f"it did not finish within timeout={job.timeout:g} seconds"
            error = SidrTimeoutError(f"job {job.id} failed: {reason}; allow it longer.")
            job.fail(reason, serialize_bytes(error))

    def drop_jobs_of(self, client: str) -> None:
        """Cancel and drop all the jobs that a client owns."""
        for job in [job for job in self.jobs.values() if job.owner == client]:
            job.set_state("cancelled")
            self._drop(job)

    def abandon_jobs(self) -> list[str]:
        """Forget all unfinished jobs, and return the names of the clients that the plugin may
        have made for them.
        """
        owners = [name for job in self.jobs.values() for name in (job.stand_in, job.keeper)]
        for job in self.jobs.values():
            job.backlog = None
        self.jobs.clear()
        return owners

    def _drop(self, job: JobRecord) -> None:
        """Move a job from the unfinished to the ended, of which only the latest are remembered."""
        # Its tasks stay held until the client's release arrives and Dask forgets them.
        if not self.jobs.pop(job.id, None):
            return
        progress = self.progress_of(job)
        self._gate.scheduler.log_event(TOPIC, {"id": job.id, "progress": progress})
        if job.scheduled:
            self.dispatcher.policy.jobs.remove(job.scheduled)
        job.shrink(progress)
        self._ended[job.id] = job
        alike = [each.id for each in self._ended.values() if each.detached == job.detached]
        for id in alike[: -(ENDED_DETACHED if job.detached else ENDED_ATTACHED)]:
            del self._ended[id]
        self._gate.dismiss(job.stand_in)
        self._gate.dismiss(job.keeper)

    def progress_of(self, job: JobRecord) -> dict:
        """Return the fields of a job's ``Progress``, as they are now or as they were when it
        ended.
        """
        threads = [view.threads for view in self.dispatcher.available()]
        return job.last_progress or job.progress(len(threads), sum(threads))

    def find(self, id: str) -> JobRecord | None:
        """Return the unfinished or recently ended job with this id, or None."""
        return self.jobs.get(id) or self._ended.get(id)

    def known_jobs(self) -> list[JobRecord]:
        """Return the recently ended jobs, and then the unfinished ones."""
        return [*self._ended.values(), *self.jobs.values()]

    def running_blocks(self, job: JobRecord) -> set[int]:
        """Return the numbers of the job's blocks for which a task is on a worker now."""
        runs = self.dispatcher.policy.runs_of(job.scheduled)
        keys = (run.job.ready_queue.block_of(run.key) for run in runs)
        return {number for key in keys if key for number in job.numbers.get(key, ())}

    def on_steer(self, job: JobRecord, action: str) -> None:
        """Pause, resume or cancel a job, without waiting for the effect."""
        job.set_state({"pause": "paused", "resume": "running", "cancel": "cancelled"}[action])
        self.settle()

    async def _graph_of(self, job: JobRecord, seconds: float) -> None:
        """Wait up to ``seconds`` for the job's graph to arrive or be refused, or the job to end."""
        await until(lambda: job.scheduled or job.refused or job.id not in self.jobs, seconds)

    def handle(self, command: str, arguments: dict) -> object:
        """Call the ``on_`` method of a client's command, with the record of the job whose id it
        gives.

        Return the method's reply, or None if the job is unknown.
        """
        if "id" in arguments and command not in ("open", "progress"):
            also_ended = command in ("field", "news", "adopted", "previewed")
            job = (self.find if also_ended else self.jobs.get)(arguments.pop("id"))
            return job and getattr(self, f"on_{command}")(job, **arguments)
        return getattr(self, f"on_{command}")(**arguments)

    def on_protocol(self) -> int:
        """Return the version of the commands, which a client compares with its own."""
        return PROTOCOL

    def on_open(
        self,
        blocks: list[tuple[int, Key]],
        wanted: bytes,
        waves: dict | None,
        paused: bool,
        first: list[int],
        **fields: Any,
    ) -> bool:
        """Record a new job, which computes the blocks in the mask ``wanted``.

        If it has the keys of ``blocks``, its client is about to send their graph. Otherwise it
        comes in ``waves``, or it is detached and its store lacks no block.
        """
        job = JobRecord(blocks=dict(blocks), is_final=~np.frombuffer(wanted, bool), **fields)
        job.set_state("paused" if paused else "running")
        job.prioritize(first)
        if waves:
            job.backlog = Backlog(waves["supply"], ~job.is_final, job.ranks, waves["n_early"])
            self._schedule(job, TaskStats(waves["n_tasks"], waves["n_splits"]))
        elif not blocks:
            self._schedule(job, TaskStats())
        self.jobs[job.id] = job
        return True

    def on_list(self, ended: bool = False) -> list[str]:
        """Return the ids of the unfinished jobs, and with ``ended`` those of ended detached jobs
        too.
        """
        over = [job.id for job in self._ended.values() if ended and job.detached]
        return over + [job.id for job in self.jobs.values() if not job.is_over]

    def on_field(self, job: JobRecord, name: str) -> str | bytes:
        """Return the job's ``token``, ``block_map`` or ``detached_store``, whichever is named."""
        return getattr(job, name)

    def on_previewed(self, job: JobRecord, ticket: str, reply: dict | None) -> None:
        """Pass on the previews that a client has made for the live page, if it still waits."""
        if (future := job.awaited_previews.get(ticket)) and not future.done():
            future.set_result(reply)

    async def on_adopted(self, job: JobRecord) -> bool:
        """Wait for a detached job's graph, and return whether it arrived. If not, forget the
        job.
        """
        await self._graph_of(job, math.inf)
        if lost := job.refused and not job.scheduled and job.id in self.jobs:
            del self.jobs[job.id]
        return not lost

    def on_news(
        self, job: JobRecord, delivered: Sequence[int] = (), seen: int | None = None, most: int = 0
    ) -> dict:
        """Record the blocks that a job's owner has made final, and return how the job stands.

        With ``seen``, the reply lists the blocks that became final after the first so many. For
        a job in waves, it offers a block of each of ``most`` keys that can be fetched.
        """
        job.deliver(delivered)
        if job.backlog:
            self._release(job, list({job.blocks[number] for number in delivered}))
        present = (key for key in job.computed if self._gate.holders(key))
        return {
            "computed": [job.numbers[key][0] for key in itertools.islice(present, most)],
            "final": [] if seen is None else job.final[seen:].tolist(),
            "progress": self.progress_of(job),
            "seconds": job.active_seconds(),
            "losses": self.dispatcher.losses,
            "reason": job.reason,
            "error": job.error,
        }

    async def on_progress(self, id: str) -> dict | None:
        """Return the fields of a job's ``Progress``, from the event log if the job is long over."""
        if job := self.find(id):
            await self._graph_of(job, PATIENCE_SECONDS)
            return self.progress_of(job)
        events = self._gate.scheduler.get_events(TOPIC)
        return next((end["progress"] for _, end in events if end["id"] == id), None)

    def on_prioritize(self, job: JobRecord, numbers: list[int]) -> dict:
        """Put the blocks with these numbers ahead of the job's others.

        Any that are not on the scheduler yet get their turn when their graph or wave arrives.
        """
        job.prioritize(numbers)
        if job.scheduled:
            keys = {job.blocks[n] for n in numbers if n in job.blocks and not job.is_final[n]}
            self.dispatcher.rank(job.scheduled, job.ranks_of(keys))
        return {"sent": True}

    async def on_pause(self, job: JobRecord, seconds: float) -> dict:
        """Pause a job, and wait until nothing of it runs and its owner has every finished block.

        Wait for ``seconds`` at most. The reply has the number of tasks that are still running.
        """
        job.set_state("paused")
        deadline = time.monotonic() + seconds

        def overtaken() -> bool:
            """Return whether the job has been resumed or has ended since the pause began."""
            return job.state != "paused" or job.id not in self.jobs

        await until(lambda: overtaken() or not (job.scheduled and job.scheduled.running), seconds)
        stats = job.scheduled.stats if job.scheduled else TaskStats()
        owed = np.array([n for n, key in job.blocks.items() if stats.has_finished(key)], int)
        await until(
            lambda: (
                overtaken() or not any(self._can_arrive(job, n) for n in owed[~job.is_final[owed]])
            ),
            deadline - time.monotonic(),
        )
        if overtaken() or not job.scheduled:
            return {"running": 0}
        runs = self.dispatcher.policy.runs_of(job.scheduled)
        self.dispatcher.take_back([run for run in runs if self._gate.elapsed(run.key) is None])
        return {"running": job.scheduled.running}

    def _can_arrive(self, job: JobRecord, number: int) -> bool:
        """Return whether a computed block can still become final while its job is paused."""
        silent = self.dispatcher.silence.silent
        return bool(job.packed or self._gate.holders(job.blocks[number]) - silent)

    async def on_close(
        self, job: JobRecord, status: str, reason: str, delivered: list[int], sent: bool
    ) -> dict:
        """End a job as its owner says, and return its last progress.

        ``sent`` says that the job's graph has arrived or still may.
        """
        job.set_state(status)
        job.reason = reason
        job.deliver(delivered)
        if sent:  # a release that overtook the graph would be ignored, and the graph would run
            await self._graph_of(job, PATIENCE_SECONDS)
        if job.packed:  # a late write could land in whatever replaces the output
            await until(
                lambda: job.numbers.keys().isdisjoint(self.dispatcher.policy.runs), LANDING_SECONDS
            )
        self._drop(job)
        return self.progress_of(job)
