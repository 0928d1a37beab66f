"""The scheduler's side of the conversation with clients: one ``on_`` method for each command.

A command about a job that the plugin does not know is answered with None.
"""

import time

from dask.typing import Key

from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.elastic import until
from dask_sidr.cluster.scheduler.record import JobRecord

# Raise this whenever a command, a reply or the pickled block map changes.
PROTOCOL = 2
# How long a command waits for a graph that is on its way.
PATIENCE_SECONDS = 60.0
# How long the end of a job waits for writes under way to land.
LANDING_SECONDS = 3.0


class Commands:
    """The jobs on one scheduler, by id."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._gate = dispatcher, dispatcher.gate
        self.jobs: dict[str, JobRecord] = {}
        self._written: list[tuple[Key, str]] = []

    def attach(self, client: str, keys: set[Key], tasks: list[Key]) -> None:
        """Match a graph to the job that announced it. Any other graph is Dask's to schedule."""
        job = next((job for job in self._announced_by(client) if job.keys == keys), None)
        if job is None:
            return self._dispatcher.free(tasks)
        job.scheduled = self._dispatcher.add_job(job.blocks.values())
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

    def note_result(self, key: Key) -> None:
        for job in self.jobs.values():
            if job.written and key in job.keys:
                self._written.append((key, job.owner))

    def release_written(self) -> None:
        """Let go of finished writes at once, so that no worker's death can bring them back."""
        while self._written:
            key, owner = self._written.pop()
            self._gate.release([key], owner)

    def drop_jobs_of(self, client: str) -> None:
        for job in [job for job in self.jobs.values() if job.owner == client]:
            job.set_state("cancelled")
            self._drop(job)

    def abandon_jobs(self) -> None:
        self.jobs.clear()

    def _drop(self, job: JobRecord) -> None:
        # Its tasks stay held until the client's release arrives and Dask forgets them.
        if self.jobs.pop(job.id, None):
            self._gate.log({"id": job.id, "progress": self._progress(job)})
            if job.scheduled:
                self._dispatcher.policy.jobs.remove(job.scheduled)

    def _progress(self, job: JobRecord) -> dict:
        threads = [view.threads for view in self._dispatcher.available()]
        return job.progress(len(threads), sum(threads))

    async def _graph_of(self, job: JobRecord) -> None:
        await until(
            lambda: job.scheduled or job.refused or job.id not in self.jobs, PATIENCE_SECONDS
        )

    def handle(self, command: str, arguments: dict) -> object:
        if "id" in arguments and command not in ("open", "progress"):
            job = self.jobs.get(arguments.pop("id"))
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

    def on_list(self) -> list[str]:
        return [job.id for job in self.jobs.values() if job.state in ("running", "paused")]

    def on_block_map(self, job: JobRecord) -> bytes:
        return job.block_map

    async def on_progress(self, id: str) -> dict | None:
        if job := self.jobs.get(id):
            await self._graph_of(job)
            return self._progress(job)
        return next((end["progress"] for end in self._gate.logged() if end["id"] == id), None)

    def on_report(self, job: JobRecord, delivered: list[int]) -> dict:
        """The owner's regular call: it names the blocks that it has, and hears how things stand."""
        job.delivered.update(delivered)
        for key in job.keys_of(delivered) if job.scheduled else ():
            job.scheduled.ready_queue.delivered(key)  # type: ignore[union-attr]
        losses = self._dispatcher.losses
        return {"progress": self._progress(job), "seconds": job.active_seconds(), "losses": losses}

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
            lambda: overtaken() or not any(self._can_arrive(job, n) for n in owed - job.delivered),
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
        job.set_state("running")
        return True

    def on_cancel(self, job: JobRecord) -> bool:
        job.set_state("cancelled")
        return True

    async def on_close(self, job: JobRecord, status: str, delivered: list[int], sent: bool) -> dict:
        """End a job. ``sent`` says that its graph has arrived or still may."""
        job.set_state(status)
        job.delivered.update(delivered)
        if sent:  # a release that overtook the graph would be ignored, and the graph would run
            await self._graph_of(job)
        if job.written:  # a late write could land in whatever replaces the output
            await until(lambda: job.keys.isdisjoint(self._dispatcher.policy.runs), LANDING_SECONDS)
        self._drop(job)
        return self._progress(job)
