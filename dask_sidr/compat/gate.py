"""Access to the state of distributed's scheduler, none of which is a stable interface.

A task is *held* by a worker restriction that no worker meets, so that it waits in the state
``no-worker`` once its inputs exist. It is admitted by naming a real worker instead.
The *gate* is this mechanism. It lets the plugin decide when and where each task of a job runs.
"""

import asyncio
import pickle
import pkgutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

from dask.task_spec import Task
from dask.typing import Key
from distributed import Scheduler
from distributed.metrics import monotonic
from distributed.protocol import deserialize, dumps, loads
from distributed.protocol import serialize_bytes as serialize_bytes
from distributed.scheduler import WorkerState as WorkerState
from distributed.scheduler import heartbeat_interval
from tornado.web import Application

# Dask's own annotations allow None for much that is never None in the states that we meet.
TaskState = Any

HELD = "held-by-sidr"
# The names of the stand-in clients that keep results for later waves begin with this.
KEEPER = "sidr-keeper-"


def call_by_name(function: str, *args: object) -> object:
    """Import the function ``module:name``, and call it.

    The scheduler can send this to a worker without importing that module itself.
    """
    return pkgutil.resolve_name(function)(*args)


def _stimulus() -> str:
    """Return a label under which the scheduler logs the transitions that the plugin causes."""
    return f"sidr-{time.time()}"


def _unpack(frames: list[bytearray]) -> object:
    """Deserialise a task's result that was saved on the scheduler when its worker left."""
    return loads(frames)[0]


def _is_barrier(ts: TaskState) -> bool:
    """Return whether a task is the barrier of Dask's peer-to-peer shuffle."""
    return isinstance(ts.key, str) and ts.key.startswith("shuffle-barrier-")


def _has_own_worker(ts: TaskState) -> bool:
    """Return whether the user or Dask's peer-to-peer shuffle decides where this task runs."""
    restricted = ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions
    return bool(restricted or ts.actor or any(map(_is_barrier, (ts, *ts.dependencies))))


def _is_awaited(ts: TaskState) -> bool:
    """Return whether a client wants a task's result.

    It does not count if the plugin only keeps the result for a later batch of a job's tasks.
    """
    return any(not cs.client_key.startswith(KEEPER) for cs in ts.who_wants or ())


class Gate:
    """Holds back tasks on one scheduler, sends them to chosen workers, and reads its state.

    ``keys`` has the tasks that are under the gate's control.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        """Wrap a scheduler whose tasks are to be controlled, without changing it yet."""
        self.scheduler: Any = scheduler
        self._undo = ExitStack()
        self._refreshed = 0.0
        self.keys: set[Key] = set()

    # The plugin and its handlers

    def replace_handler(self, name: str, handler: Callable) -> None:
        """Have the scheduler answer requests of this name with ``handler``, until ``restore``."""
        handlers = self.scheduler.handlers
        if name in handlers:
            self._undo.callback(handlers.update, {name: handlers[name]})
        else:
            self._undo.callback(handlers.pop, name)
        handlers[name] = handler

    def has_dashboard(self) -> bool:
        """Return whether the scheduler serves Dask's dashboard, which is a Bokeh application."""
        applications = self.scheduler.http_application.applications
        return any("/status" in getattr(each, "app_paths", ()) for each in applications)

    def serve(self, application: Application, name: str) -> None:
        """Add pages to the dashboard's port and, if the dashboard runs, their name to its menu."""
        lists: list[tuple] = [(self.scheduler.http_application.applications, application)]
        if dashboard := sys.modules.get("distributed.dashboard.scheduler"):
            lists.append((dashboard.template_variables(self.scheduler)["pages"], name))
        for members, member in lists:
            members.append(member)
            self._undo.callback(members.remove, member)

    def restore(self) -> None:
        """Put the scheduler's own handlers back, and remove the pages that were added."""
        self._undo.close()

    def publish(self, topic: str, message: dict) -> None:
        """Send a message to the clients that subscribe to a topic, and keep it out of the event
        log.
        """
        self.scheduler.log_event(topic, message)
        self.scheduler._broker.truncate(topic)

    # Tasks

    def inputs(self, key: Key) -> list[Key]:
        """Return the keys that a task depends on, in Dask's order of priority."""
        ts = self.scheduler.tasks.get(key)
        inputs = sorted(ts.dependencies, key=lambda dep: dep.priority or ()) if ts else ()
        return [dep.key for dep in inputs]

    def kind(self, key: Key) -> str:
        """Return the name of the group of similar tasks that a task belongs to, usually its
        layer.
        """
        ts = self.scheduler.tasks[key]
        return ts.group.name if isinstance(key, tuple) else ts.prefix.name

    def state(self, key: Key) -> str:
        """Return the scheduler's state of a task, such as ``waiting`` or ``memory``."""
        return self.scheduler.tasks[key].state

    def nbytes(self, key: Key) -> int:
        """Return the size of a task's result, or 0 if it is not known."""
        return max(self.scheduler.tasks[key].nbytes, 0)

    def describe(self, key: Key) -> tuple[int, str | None]:
        """Return a task's bytes of input, and the worker that has most of them, or None."""
        ts = self.scheduler.tasks[key]
        local: Counter[str] = Counter()
        for dep in ts.dependencies:
            for ws in dep.who_has or ():
                local[ws.address] += dep.nbytes
        total = sum(dep.nbytes for dep in ts.dependencies)
        home = max(local, key=local.__getitem__, default=None)
        return total, home

    def first_argument(self, key: Key) -> object:
        """Return the first argument of a task's function, or None if it has none."""
        return next(iter(getattr(self.scheduler.tasks[key].run_spec, "args", ())), None)

    def elapsed(self, key: Key) -> float | None:
        """Return the seconds for which an assigned task has executed, or None if it was not seen
        to start.
        """
        ts = self.scheduler.tasks[key]
        seconds = ts.processing_on.executing.get(ts)
        return None if seconds is None else seconds + time.time() - ts.processing_on.last_seen

    def take_suspicion(self, key: Key) -> bool:
        """Return whether the task's worker has just died, and clear Dask's count of such deaths.

        Dask raises ``KilledWorker`` when that count grows, even for a task that never started.
        """
        ts = self.scheduler.tasks[key]
        died, ts.suspicious = ts.suspicious > 0, 0
        return died

    # The gate

    def capture(self, keys: Collection[Key]) -> None:
        """Stop these new tasks of a job from running until ``admit`` sends each to a worker.

        Tasks that other work needs as well, or that must run on a certain worker, are left to Dask.
        """
        tasks = [self.scheduler.tasks[key] for key in keys if key not in self.keys]
        foreign = {ts for ts in tasks if ts.state != "released" or self._feeds_others(ts, keys)}
        stack = list(foreign)
        while stack:
            found = stack.pop().dependencies - foreign
            foreign |= found
            stack.extend(found)
        for ts in tasks:
            if ts not in foreign and not _has_own_worker(ts):
                self.keys.add(ts.key)
                self.hold(ts.key)

    def _feeds_others(self, ts: TaskState, keys: Collection[Key]) -> bool:
        """Return whether a task has a dependent that is neither in ``keys`` nor held for a job."""
        return any(dep.key not in keys and dep.key not in self.keys for dep in ts.dependents)

    def hold(self, key: Key) -> None:
        """Stop a task from running, by restricting it to a worker that does not exist."""
        self.pin(key, HELD)

    def admit(self, key: Key, worker: str, priority: tuple[int, int]) -> None:
        """Send a task that was held back to a worker, with this priority among the tasks there."""
        # The restriction stays on, so that Dask's stealing cannot undo a drain or a placement.
        ts = self.scheduler.tasks[key]
        ts.priority = (ts.priority[0], *priority)
        self.pin(key, worker)
        self.scheduler.transitions({key: "processing"}, _stimulus())

    def free(self, keys: Iterable[Key]) -> None:
        """Stop holding these tasks back, and leave them to Dask's own scheduling.

        Those that are ready are queued once the present transition is over.
        """
        tasks = [self.scheduler.tasks[key] for key in keys if key in self.scheduler.tasks]
        self.keys.difference_update(ts.key for ts in tasks)
        self.scheduler.set_restrictions({ts.key: None for ts in tasks})
        self.scheduler.loop.add_callback(self._requeue, tasks)

    def _requeue(self, tasks: list[TaskState]) -> None:
        """Have Dask schedule afresh those of these tasks that are ready but were held back."""
        ready = [ts for ts in tasks if ts.state == "no-worker"]
        for ts in sorted(ready, key=lambda ts: ts.priority):
            self.restart(ts.key)

    def restart(self, key: Key) -> None:
        """Make the scheduler drop a task's run or result, and schedule it again if it is needed."""
        self.scheduler.transitions({key: "released"}, _stimulus())

    def submit(
        self, tasks: dict[Key, Task], order: dict[Key, int], keys: set[Key], client: str
    ) -> None:
        """Add tasks to the scheduler at once, as if a client had asked for ``keys`` of them."""
        self.scheduler._create_taskstate_from_graph(
            start=time.time(),
            dsk=tasks,
            keys=keys,
            ordered=order,
            client=client,
            annotations_by_type={},
            global_annotations=None,
            stimulus_id=_stimulus(),
            submitting_task=None,
            span_metadata={"collections": []},
        )

    def release(self, keys: list[Key], client: str) -> None:
        """Release keys on behalf of a client, if it is still connected."""
        if client in self.scheduler.clients:
            self.scheduler.client_releases_keys(keys, client, _stimulus())

    def dismiss(self, client: str) -> None:
        """Remove a client from the scheduler, if it is there, which releases all its keys."""
        if client in self.scheduler.clients:
            self.scheduler.remove_client(client, _stimulus())

    def failure(self, key: Key) -> tuple[str, bytes]:
        """Return the exception that has made a task fail, as text and serialised."""
        ts = self.scheduler.tasks[key]
        blamed = ts.exception_blame or ts
        packed = serialize_bytes(blamed.exception)
        return blamed.exception_text or repr(blamed.exception), packed

    async def run_on(self, worker: str, function: str, *args: object) -> dict | None:
        """Call the function ``module:name`` in a spare thread of a worker, and return its result.

        Return None if the call fails.
        """
        message = {
            "op": "run",
            "function": pickle.dumps(asyncio.to_thread),
            "args": pickle.dumps((call_by_name, function, *args)),
        }
        replies = await self.scheduler.broadcast(msg=message, workers=[worker], on_error="ignore")
        result = replies.get(worker, {}).get("result")
        # The scheduler leaves what workers send as it came: as frames, or in a wrapper.
        if hasattr(result, "frames"):
            return deserialize(result.header, result.frames)
        return getattr(result, "data", result)

    def keep_alive(self, now: float) -> None:
        """Restart the clocks of the tasks that the plugin holds back from workers.

        Dask would otherwise fail them after ``no-workers-timeout``, as tasks that no worker can
        run.
        """
        timeout, waiting = self.scheduler.no_workers_timeout, self.scheduler.unrunnable
        if timeout and now - self._refreshed > timeout / 4:
            self._refreshed = now
            for ts in [ts for ts in waiting if ts.key in self.keys]:
                del waiting[ts]  # the scheduler relies on the entries being in order of time
                waiting[ts] = monotonic()

    def request_move(self, key: Key, thief: str) -> None:
        """Ask that a task be moved to the worker ``thief``, through Dask's work stealing.

        Its present worker gives it up only if it has not started.
        """
        if stealing := self.scheduler.extensions.get("stealing"):
            ts = self.scheduler.tasks[key]
            stealing.move_task_request(ts, ts.processing_on, self.scheduler.workers[thief])

    def settled_worker(self, key: Key) -> str | None:
        """Return the address of a task's worker, or None while a request to move it is open."""
        ts, stealing = self.scheduler.tasks[key], self.scheduler.extensions.get("stealing")
        return None if stealing and ts in stealing.in_flight else ts.processing_on.address

    def pin(self, key: Key, worker: str) -> None:
        """Restrict a task to one worker."""
        self.scheduler.set_restrictions({key: worker})

    def results_on(self, workers: Iterable[str], final: bool) -> list[Key]:
        """Return the keys of the jobs' results that are on these workers.

        ``final=True`` selects those that a client waits for, and False the intermediate ones.
        """
        known = filter(None, map(self.scheduler.workers.get, workers))
        tasks = {ts for ws in known for ts in ws.has_what if ts.key in self.keys}
        return [ts.key for ts in tasks if _is_awaited(ts) == final]

    async def park(self, keys: list[Key]) -> None:
        """Copy results to the scheduler, so that they outlast their workers.

        Each one's task is replaced by a task that only unpacks the copy, and is run again.
        """
        values = (await self.scheduler.gather(keys)).get("data", {})
        parked = [key for key in values if key in self.keys and self.state(key) == "memory"]
        for key in parked:
            frames = [bytearray(frame) for frame in dumps([values[key]])]
            self.scheduler.tasks[key].run_spec = Task(key, _unpack, frames)
            self._cut_off_inputs(self.scheduler.tasks[key])
        for key in parked:
            self.restart(key)

    def is_parked(self, key: Key) -> bool:
        """Return whether a task now only unpacks a copy of its result, saved as its worker left."""
        return getattr(self.scheduler.tasks[key].run_spec, "func", None) is _unpack

    def _cut_off_inputs(self, ts: TaskState) -> None:
        """Remove a task's dependencies, and forget those that nothing else needs."""
        inputs, ts.dependencies = ts.dependencies, set()
        for dep in inputs:
            dep.dependents.discard(ts)
        unused = [dep.key for dep in inputs if not dep.dependents and not dep.who_wants]
        self.scheduler.transitions(dict.fromkeys(unused, "forgotten"), _stimulus())

    # Workers

    def heartbeats(self) -> dict[str, float]:
        """Return the time of each worker's last heartbeat, by address."""
        return {ws.address: ws.last_seen for ws in self.scheduler.workers.values()}

    def heartbeat_seconds(self) -> float:
        """Return the seconds between a worker's heartbeats on a cluster of the present size."""
        return heartbeat_interval(len(self.scheduler.workers))

    def holders(self, key: Key) -> set[str]:
        """Return the addresses of the workers that have a task's result."""
        ts = self.scheduler.tasks.get(key)
        return {ws.address for ws in (ts and ts.who_has) or ()}

    def give_up_results(self, worker: str) -> bool:
        """Drop the jobs' results on a worker as if it had died, and return whether it had any."""
        keys = self.results_on([worker], final=False) + self.results_on([worker], final=True)
        for key in keys:
            if (holders := self.holders(key)) == {worker}:
                self.restart(key)
            elif worker in holders:
                self.scheduler.request_remove_replicas(worker, [key], stimulus_id=_stimulus())
        return bool(keys)

    def break_transfers_from(self, worker: str) -> None:
        """Tell the other workers that this one has gone, so that they stop fetching from it.

        A worker does not compute a key while it is fetching it. The workers can connect again
        later.
        """
        message = {"op": "remove-worker", "worker": worker, "stimulus_id": _stimulus()}
        for peer in self.scheduler.workers.keys() - {worker}:
            self.scheduler.worker_send(peer, message)

    def is_executing(self, worker: str) -> bool:
        """Return whether any thread of a worker is busy, if only with a task that was given up."""
        ws = self.scheduler.workers.get(worker)
        counts = ws.metrics.get("task_counts", {}) if ws else {}
        return any(counts.get(state) for state in ("executing", "cancelled", "resumed"))

    def find_workers(self, wanted: Iterable[object]) -> list[str]:
        """Return the addresses of workers given by address, by name, or by the name of their
        group.
        """
        names = set(map(str, wanted))
        return [
            ws.address
            for ws in self.scheduler.workers.values()
            if names & {ws.address, str(ws.name), str(ws.name).rpartition("-")[0]}
        ]

    def target_of_other_work(self, target_seconds: float) -> int:
        """Return how many workers Dask would scale to if the jobs' waiting tasks were absent."""
        if len(self.scheduler.tasks) == len(self.keys):
            return 0
        waiting = self.scheduler.unrunnable
        others = {ts: since for ts, since in waiting.items() if ts.key not in self.keys}
        self.scheduler.unrunnable = others
        try:
            return self.scheduler.adaptive_target(target_seconds)
        finally:
            self.scheduler.unrunnable = waiting
