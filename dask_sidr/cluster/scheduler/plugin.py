"""The scheduler plugin: it keeps the jobs, and receives Dask's hooks and clients' commands.

If any step raises, the plugin *fails open*: it hands the jobs' tasks back to Dask.
"""

import asyncio
import logging
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, cast

import numpy as np
from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dask_sidr.cluster.policy.task_stats import TaskStats
from dask_sidr.cluster.scheduler import commands, elastic
from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.feeding import feed
from dask_sidr.cluster.scheduler.page import live_page
from dask_sidr.cluster.scheduler.paused import PausedWorkers
from dask_sidr.cluster.scheduler.record import JobRecord
from dask_sidr.compat.gate import Gate

logger = logging.getLogger(__name__)

# Raise this whenever a command, a reply or the pickled block map changes.
PROTOCOL = 10
# The name of the scheduler's handler for commands, and of the topic under which its event log has
# the last progress of each job.
NAME = "sidr"
TICK_SECONDS = 0.1
# So many jobs that have ended are remembered: detached ones, and others for their pages.
ENDED_DETACHED, ENDED_ATTACHED = 100, 10


class SidrPlugin(SchedulerPlugin):
    """Schedules the jobs of :func:`submit`, and leaves all other work to Dask.

    ``submit`` registers it, as does ``dask scheduler --preload dask_sidr.preload``. It only
    orders, places and reports: if it fails or is removed, Dask runs what is left of each job, and
    the results are the same. Only a job that is detached, or large enough to go in waves, needs it.

    Examples
    --------
    >>> import dask_sidr as sidr
    >>> from distributed import Client
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0") as client:
    ...     client.register_plugin(sidr.SidrPlugin())
    ...     sidr.jobs(client)
    []
    """

    name = "sidr"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        """Create all of the plugin's state, here on the scheduler, and replace any earlier one."""
        if previous := scheduler.handlers.get(NAME):
            cast(SidrPlugin, cast(MethodType, previous).__self__)._detach()
        self._gate = gate = Gate(scheduler)
        self._dispatcher = Dispatcher(gate)
        self._jobs: dict[str, JobRecord] = {}
        self._ended: dict[str, JobRecord] = {}
        self._known = ChainMap(self._jobs, self._ended)
        self._loop = asyncio.get_running_loop()
        self._paused, self._pump_due = PausedWorkers(gate), False
        for wrapper in elastic.retire_workers, elastic.adaptive_target:
            handler = partial(wrapper, self._dispatcher, scheduler.handlers[wrapper.__name__])
            gate.replace_handler(wrapper.__name__, update_wrapper(handler, wrapper))
        gate.replace_handler(NAME, self._handle)
        gate.serve(live_page(self._known, self._wake, gate.has_dashboard()), NAME)
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

    # Dask's hooks

    def update_graph(
        self, scheduler: Scheduler, *, client: str, keys: set[Key], tasks: list[Key], **_: object
    ) -> None:
        """Take control of a newly submitted graph's tasks, if a job has announced that graph.

        If the graph is other work, any of its tasks that were held back for a job are left to Dask.
        """
        self._wake()
        for job in self._jobs.values():
            if client in (job.owner, job.stand_in) and job.expected.keys() == keys:
                return self._guard(job.take_graph)
        self._guard(self._dispatcher.free, tasks)

    def transition(self, key: Key, start: str, finish: str, *_: object, **details: object) -> None:
        """Note a task's change of state, to act on it once the scheduler's transitions are over."""
        if self._jobs or self._gate.keys:
            self._guard(self._dispatcher.observe, key, start, finish, details)
            for job in [job for job in self._jobs.values() if key in job.numbers]:
                self._guard(job.note, key, finish)
            self._wake()

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: object) -> None:
        """Let the other workers take the reads that were reserved for a worker that has left."""
        self._guard(self._dispatcher.policy.remove_worker, worker)
        self._wake()

    def log_event(self, topic: str, msg: object) -> None:
        """Watch the event log for a worker that starts or resumes, and for a refused graph.

        Dask has no hook for either. The first may let more tasks be sent, and the second is noted
        in the jobs of the graph's client.
        """
        event = msg if isinstance(msg, dict) else {}
        if event.get("action") == "worker-status-change":
            self._wake()
        elif event.get("action") == "update-graph" and event.get("status") != "OK":
            for job in self._jobs.values():
                job.refused |= job.owner == topic  # One of the event's topics is the client.

    async def before_close(self) -> None:
        """Cancel the plugin's periodic timer, since the scheduler is closing."""
        self._timer.cancel()

    # Clients' commands

    async def _handle(self, command: str, arguments: dict) -> object:
        """Carry out a client's command, and return the reply, or None if its job is unknown."""
        self._wake()
        if method := getattr(self, f"_on_{command}", None):
            return await method(**arguments)
        arguments = dict(arguments)
        job = self._known.get(arguments.pop("id"))
        return job and await getattr(commands, f"on_{command}")(job, **arguments)

    async def _on_protocol(self) -> int:
        """Return the version of the commands, which a client compares with its own."""
        return PROTOCOL

    async def _on_open(
        self,
        keys: Sequence[tuple[Key, Sequence[int]]],
        waves: dict | None,
        wanted: bytes,
        paused: bool,
        first: list[int],
        **fields: Any,
    ) -> bool:
        """Record a new job that a client announces, and return True.

        ``wanted`` is a mask of the output chunks to compute, and ``first`` has the numbers of the
        most urgent. If there are ``keys``, the client is about to send their graph. Otherwise the
        tasks come in batches, which ``waves`` describes, or the job is detached and its store lacks
        no chunk.
        """
        stats = TaskStats(waves["n_tasks"], waves["n_splits"]) if waves else TaskStats()
        scheduled = self._dispatcher.policy.add_job(self._gate.inputs, stats)
        is_final = ~np.frombuffer(wanted, bool)
        expected = {key: list(numbers) for key, numbers in keys}
        job = JobRecord(self._dispatcher, scheduled, expected, is_final, **fields)
        if waves:
            job.unsent = np.flatnonzero(~is_final)
            job.feeder = asyncio.create_task(feed(job, waves["supply"]))
        job.set_state("paused" if paused else "running")
        job.prioritize(first)
        self._jobs[job.id] = job
        return True

    async def _on_list(self, ended: bool = False) -> list[str]:
        """Return the ids of the unfinished jobs, and with ``ended`` of all the detached ones."""
        return [
            job.id for job in self._known.values() if not job.is_over or (ended and job.detached)
        ]

    async def _on_progress(self, id: str) -> dict | None:
        """Return the fields of a job's ``Progress``, or None if the job is unknown.

        If the job is long over, they come from the scheduler's event log.
        """
        if job := self._known.get(id):
            await commands.on_arrived(job, commands.PATIENCE_SECONDS)
            return job.progress()
        events = self._gate.scheduler.get_events(NAME)
        return next((end["progress"] for _, end in events if end["id"] == id), None)

    # The plugin's own steps

    def _wake(self) -> None:
        """Have the event loop soon check for finished tasks and send out more (``_pump``).

        Nothing is added if such a call is already due.
        """
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        """Act on finished tasks and send more to workers, if the plugin is still registered."""
        self._pump_due = False
        if self in self._gate.scheduler.plugins.values():
            self._guard(self._settle)
            self._guard(self._dispatcher.pump)

    def _tick(self) -> None:
        """Check the jobs for timeouts, stuck workers and slow tasks, and set the next timer.

        If the plugin has been removed, undo its changes instead, since Dask calls no hook on
        removal. The timer also makes up for a missed wake-up.
        """
        if self not in self._gate.scheduler.plugins.values():
            return self._detach()
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)
        self._guard(self._paused.check, self._jobs.values())
        self._guard(self._settle)
        self._guard(self._dispatcher.tick)

    def _settle(self) -> None:
        """Let every job release its finished keys, commit or end, and file those that have ended.

        An ended job's last progress goes to the event log. Only the latest such jobs are
        remembered.
        """
        for job in list(self._jobs.values()):
            job.settle()
            if job.last_progress:
                self._ended[job.id] = self._jobs.pop(job.id)
                self._gate.scheduler.log_event(NAME, {"id": job.id, "progress": job.last_progress})
                alike = [each.id for each in self._ended.values() if each.detached == job.detached]
                for id in alike[: -(ENDED_DETACHED if job.detached else ENDED_ATTACHED)]:
                    del self._ended[id]

    def _guard(self, step: Callable, *arguments: object) -> None:
        """Call ``step``. If it raises, log the error and hand all the jobs' tasks to Dask."""
        try:
            step(*arguments)
        except Exception:
            logger.exception("The sidr plugin failed; Dask's own queue takes over its jobs")
            self._fail_open()

    def _fail_open(self) -> None:
        """Forget all jobs, and let Dask schedule their remaining tasks as it would any others."""
        while self._jobs:
            self._loop.call_soon(self._jobs.popitem()[1].end)
        self._gate.free(list(self._gate.keys))
        self._dispatcher.reset()

    def _detach(self) -> None:
        """Undo the plugin's changes to the scheduler, and hand its jobs' tasks to Dask."""
        self._timer.cancel()
        self._gate.restore()
        self._fail_open()
