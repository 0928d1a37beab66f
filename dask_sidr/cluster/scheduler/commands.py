"""The scheduler's side of the conversation with clients: one ``on_`` method for each command.

A command about a job that the plugin does not know is answered with None.
"""

import itertools
import time
from collections import defaultdict

from dask.typing import Key

from dask_sidr.cluster.scheduler import detached
from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.elastic import until
from dask_sidr.cluster.scheduler.previews import Previews
from dask_sidr.cluster.scheduler.record import JobRecord

# Raise this whenever a command, a reply or the pickled block map changes.
PROTOCOL = 5
# How long a command waits for a graph that is on its way.
PATIENCE_SECONDS = 60.0
# How long the end of a job waits for writes under way to land.
LANDING_SECONDS = 3.0
# So many jobs that have ended are remembered: detached ones, and others for their pages.
ENDED_DETACHED, ENDED_ATTACHED = 100, 10


class Commands:
    """The jobs on one scheduler, by id."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._gate = dispatcher, dispatcher.gate
        self.jobs: dict[str, JobRecord] = {}
        self.previews = Previews(dispatcher)
        self._ended: dict[str, JobRecord] = {}
        self._settled: dict[JobRecord, list[Key]] = defaultdict(list)

    def attach(self, client: str, keys: set[Key], tasks: list[Key]) -> None:
        """Match a graph to the job that announced it. Any other graph is Dask's to schedule."""
        job = next((job for job in self._announced_by(client) if job.keys == keys), None)
        if job is None:
            return self._dispatcher.free(tasks)
        job.scheduled = self._dispatcher.add_job(
            [*job.blocks.values(), *filter(None, [job.commit])]
        )
        if job.commit:
            detached.adopt(job, self._dispatcher)
        job.set_state(job.state)
        if job.written:
            self._dispatcher.unrescuable |= job.keys & self._gate.keys
        while job.early_requests:
            self.on_prioritize(job, job.early_requests.pop(0))

    def note_refusal(self, client: str) -> None:
        """The scheduler could not take a graph, and does not say which: wait for none."""
        for job in self._announced_by(client):
            job.refused = True

    def _announced_by(self, client: str) -> list[JobRecord]:
        return [job for job in self.jobs.values() if job.owner == client and not job.scheduled]

    def note_result(self, key: Key, failed: bool) -> None:
        for job in self.jobs.values():
            if job.written and key in job.keys and (job.commit or not failed):
                self._settled[job].append(key)

    def settle(self) -> None:
        """Let go of finished writes at once, so that no worker's death can bring them back."""
        for job in list(self.jobs.values()):
            keys = self._settled.pop(job, [])
            if job.commit and job.scheduled:
                detached.advance(job, keys, self._dispatcher)
                if job.state not in ("running", "paused"):
                    self._drop(job)
            if keys:
                self._gate.release(keys, job.owner)

    def drop_jobs_of(self, client: str) -> None:
        for job in [job for job in self.jobs.values() if job.owner == client]:
            job.set_state("cancelled")
            self._drop(job)

    def abandon_jobs(self) -> list[str]:
        """Returns the owners of the detached ones, which nothing could finish now."""
        owners = [job.owner for job in self.jobs.values() if job.commit and job.scheduled]
        self.jobs.clear()
        self._settled.clear()
        return owners

    def _drop(self, job: JobRecord) -> None:
        # Its tasks stay held until the client's release arrives and Dask forgets them.
        if not self.jobs.pop(job.id, None):
            return
        progress, adopted = self.progress_of(job), job.commit and job.scheduled
        self._gate.log({"id": job.id, "progress": progress})
        self._settled.pop(job, None)
        if job.scheduled:
            self._dispatcher.policy.jobs.remove(job.scheduled)
        job.shrink(progress)
        self._ended[job.id] = job
        alike = [each.id for each in self._ended.values() if bool(each.commit) == bool(job.commit)]
        for id in alike[: -(ENDED_DETACHED if job.commit else ENDED_ATTACHED)]:
            del self._ended[id]
        if adopted:
            self._gate.dismiss(job.owner)

    def progress_of(self, job: JobRecord) -> dict:
        threads = [view.threads for view in self._dispatcher.available()]
        return job.last_progress or job.progress(len(threads), sum(threads))

    def find(self, id: str) -> JobRecord | None:
        return self.jobs.get(id) or self._ended.get(id)

    def known_jobs(self) -> list[JobRecord]:
        return [*self._ended.values(), *self.jobs.values()]

    def running_blocks(self, job: JobRecord) -> set[int]:
        """Those for whose sake a task is on a worker."""
        runs = [run for run in self._dispatcher.policy.runs.values() if run.job is job.scheduled]
        keys = (run.job.ready_queue.block_of(run.key) for run in runs)
        return {number for key in keys for number in job.numbers.get(key, ())}

    def steer(self, job: JobRecord, action: str) -> None:
        """Pause, resume or cancel, without waiting for the effect."""
        job.set_state({"pause": "paused", "resume": "running", "cancel": "cancelled"}[action])
        self.settle()

    async def _graph_of(self, job: JobRecord) -> None:
        await until(
            lambda: job.scheduled or job.refused or job.id not in self.jobs, PATIENCE_SECONDS
        )

    def handle(self, command: str, arguments: dict) -> object:
        if "id" in arguments and command not in ("open", "progress"):
            also_ended = command in ("token", "follow", "news", "adopted")
            job = (self.find if also_ended else self.jobs.get)(arguments.pop("id"))
            return job and getattr(self, f"on_{command}")(job, **arguments)
        return getattr(self, f"on_{command}")(**arguments)

    def on_protocol(self) -> int:
        return PROTOCOL

    def on_open(self, blocks: list, paused: bool, first: list[int], **fields: object) -> bool:
        job = JobRecord(blocks=dict(blocks), **fields)  # type: ignore[arg-type]
        job.set_state("paused" if paused else "running")
        job.early_requests.append(first)
        self.jobs[job.id] = job
        return True

    def on_list(self, ended: bool = False) -> list[str]:
        over = [job.id for job in self._ended.values() if ended and job.commit]
        return over + [job.id for job in self.jobs.values() if job.state in ("running", "paused")]

    def on_token(self, job: JobRecord) -> str:
        return job.token

    def on_previewed(self, ticket: int, reply: dict | None) -> None:
        self.previews.deliver(ticket, reply)

    async def on_adopted(self, job: JobRecord) -> bool:
        """Whether a detached job's graph has arrived. If it cannot, the job is forgotten."""
        await until(lambda: job.scheduled or job.refused or job.id not in self.jobs)
        if lost := job.refused and not job.scheduled and job.id in self.jobs:
            del self.jobs[job.id]
        return not lost

    def on_follow(self, job: JobRecord) -> bytes:
        """Return what reads a detached job's store, and no bytes for any other job."""
        return job.packed if job.commit else b""

    def on_news(self, job: JobRecord, seen: int) -> dict:
        """The blocks that became final after the first ``seen``, and how a detached job stands."""
        later = itertools.islice(job.delivered, max(seen - len(job.earlier), 0), None)
        final = [*job.earlier[seen:].tolist(), *later]
        return {
            "final": final,
            "progress": self.progress_of(job),
            "reason": job.reason,
            "error": job.error,
        }

    def on_block_map(self, job: JobRecord) -> bytes:
        return job.block_map

    async def on_progress(self, id: str) -> dict | None:
        if job := self.find(id):
            await self._graph_of(job)
            return self.progress_of(job)
        return next((end["progress"] for end in self._gate.logged() if end["id"] == id), None)

    def on_report(self, job: JobRecord, delivered: list[int]) -> dict:
        """The owner's regular call: it names the blocks that it has, and hears how things stand."""
        job.deliver(delivered)
        losses = self._dispatcher.losses
        return {
            "progress": self.progress_of(job),
            "seconds": job.active_seconds(),
            "losses": losses,
        }

    def on_prioritize(self, job: JobRecord, numbers: list[int]) -> bool:
        if job.scheduled:
            self._dispatcher.policy.prioritize(job.scheduled, job.keys_of(numbers))
        else:
            job.early_requests.append(numbers)
        return True

    async def on_pause(self, job: JobRecord, seconds: float) -> dict:
        """Returns once nothing is running, and the owner has every block that was finished.

        After ``seconds`` it returns anyway, with the number of tasks that are still running.
        """
        job.set_state("paused")
        deadline = time.monotonic() + seconds

        def overtaken() -> bool:
            return job.state != "paused" or job.id not in self.jobs

        await until(lambda: overtaken() or not (job.scheduled and job.scheduled.running), seconds)
        owed = set(job.finished_blocks())
        await until(
            lambda: (
                overtaken()
                or not any(self._can_arrive(job, n) for n in owed.difference(job.delivered))
            ),
            deadline - time.monotonic(),
        )
        if overtaken() or not job.scheduled:
            return {"running": 0}
        runs = [run for run in self._dispatcher.policy.runs.values() if run.job is job.scheduled]
        self._dispatcher.take_back([run for run in runs if self._gate.elapsed(run.key) is None])
        return {"running": job.scheduled.running}

    def _can_arrive(self, job: JobRecord, number: int) -> bool:
        silent = self._dispatcher.silence.silent
        return job.written or bool(self._gate.holders(job.blocks[number]) - silent)

    def on_resume(self, job: JobRecord) -> bool:
        self.steer(job, "resume")
        return True

    def on_cancel(self, job: JobRecord) -> bool:
        self.steer(job, "cancel")
        return True

    async def on_close(
        self, job: JobRecord, status: str, reason: str, delivered: list[int], sent: bool
    ) -> dict:
        """End a job. ``sent`` says that its graph has arrived or still may."""
        job.set_state(status)
        job.reason = reason
        job.deliver(delivered)
        if sent:  # a release that overtook the graph would be ignored, and the graph would run
            await self._graph_of(job)
        if job.written:  # a late write could land in whatever replaces the output
            await until(lambda: job.keys.isdisjoint(self._dispatcher.policy.runs), LANDING_SECONDS)
        self._drop(job)
        return self.progress_of(job)
