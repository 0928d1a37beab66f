"""The scheduler plugin: it receives Dask's hooks and clients' commands, and passes them on.

If any step raises, the plugin *fails open*: it hands the jobs' tasks back to Dask.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable
from types import MethodType
from typing import cast

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dask_sidr.cluster.scheduler.commands import Commands
from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.elastic import Elasticity
from dask_sidr.cluster.scheduler.page import live_page
from dask_sidr.cluster.scheduler.paused import PausedWorkers
from dask_sidr.compat.gate import Gate

logger = logging.getLogger(__name__)

HANDLER = "sidr"
TICK_SECONDS = 0.1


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
        gate = Gate(scheduler)
        if previous := scheduler.handlers.get(HANDLER):
            cast(SidrPlugin, cast(MethodType, previous).__self__)._detach()
        self._gate, self._dispatcher = gate, Dispatcher(gate)
        self._commands = Commands(self._dispatcher)
        self._loop = asyncio.get_running_loop()
        self._paused, self._pump_due = PausedWorkers(gate), False
        Elasticity(self._dispatcher)
        gate.replace_handler(HANDLER, self._handle)
        gate.serve(live_page(self._commands, self._wake, gate.has_dashboard()), "sidr")
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

    def update_graph(
        self, scheduler: Scheduler, *, client: str, keys: set[Key], tasks: list[Key], **_: object
    ) -> None:
        """Take charge of a job's graph, or let go of the tasks that another graph needs."""
        self._guard(self._commands.attach, client, keys, tasks)
        self._wake()

    def transition(self, key: Key, start: str, finish: str, *_: object, **details: object) -> None:
        """Note a task's change of state. Acting on it waits until the scheduler's transitions
        are over.
        """
        if self._commands.jobs or self._gate.keys:
            self._guard(self._dispatcher.observe, key, start, finish, details)
            if finish in ("memory", "erred"):
                self._commands.note_result(key, failed=finish == "erred")
            self._wake()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """Give the new worker tasks."""
        self._wake()

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: object) -> None:
        """Offer the splits that were kept for this worker to the others."""
        self._guard(self._dispatcher.policy.remove_worker, worker)
        self._wake()

    def log_event(self, topic: str, msg: object) -> None:
        """Notice the events that have no hook: a worker that starts or resumes, and a refused
        graph.
        """
        event = msg if isinstance(msg, dict) else {}
        action = event.get("action")
        if action == "worker-status-change":
            self._wake()
        elif action == "update-graph" and event.get("status") != "OK":
            self._commands.note_refusal(topic)  # one of the event's topics is the client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """End the jobs of a client that has gone."""
        self._guard(self._commands.drop_jobs_of, client)

    async def before_close(self) -> None:
        """Stop the timer."""
        self._timer.cancel()

    async def _handle(self, command: str, arguments: dict) -> object:
        """Carry out a client's command, and return the reply."""
        reply = self._commands.handle(command, dict(arguments))
        self._wake()
        return await reply if inspect.isawaitable(reply) else reply

    def _wake(self) -> None:
        """Schedule one call of ``_pump`` on the event loop, unless one is already due."""
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        """Act on the tasks that have finished and admit more, if the plugin is still registered."""
        self._pump_due = False
        if self in self._gate.scheduler.plugins.values():
            self._guard(self._commands.settle)
            self._guard(self._dispatcher.pump)

    def _tick(self) -> None:
        """Do the periodic work and set the next timer, or detach if the plugin has been removed.

        Dask calls no hook on removal. The timer also makes up for a missed wake-up.
        """
        if self not in self._gate.scheduler.plugins.values():
            return self._detach()
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)
        self._guard(self._paused.check, self._commands.jobs.values())
        self._guard(self._commands.settle)
        self._guard(self._dispatcher.tick)

    def _guard(self, step: Callable, *arguments: object) -> None:
        """Call ``step``. If it raises, log the error and hand all the jobs' tasks to Dask."""
        try:
            step(*arguments)
        except Exception:
            logger.exception("The sidr plugin failed; Dask's own queue takes over its jobs")
            self._fail_open()

    def _fail_open(self) -> None:
        """Forget all jobs, and let Dask schedule their remaining tasks as it would any others."""
        for owner in self._commands.abandon_jobs():
            self._loop.call_soon(self._gate.dismiss, owner)
        self._loop.call_soon(self._gate.requeue, self._gate.free(list(self._gate.keys)))
        self._loop.call_soon(self._dispatcher.requeue_freed)
        self._dispatcher.reset()

    def _detach(self) -> None:
        """Undo the plugin's changes to the scheduler, and hand its jobs' tasks to Dask."""
        self._timer.cancel()
        self._gate.restore()
        self._fail_open()
