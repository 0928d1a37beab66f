"""All access to the state of distributed's scheduler, none of which is a stable interface.

A task is *held* by a worker restriction that no worker meets, so that it waits in the state
``no-worker`` once its inputs exist. It is admitted by naming a real worker instead.
"""

import pickle
import pkgutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from dask.task_spec import Task
from dask.typing import Key
from distributed import Scheduler

from dask_sidr.compat import lacking, need

TaskState = Any

HELD = "held-by-sidr"
TOPIC = "sidr"

_NEEDED = {
    "Scheduler": "adaptive_target allowed_failures broadcast client_desires_keys "
    "client_releases_keys clients extensions http_application remove_client "
    "gather get_events handlers log_event no_workers_timeout plugins request_remove_replicas "
    "running set_restrictions tasks transitions unrunnable worker_send workers workers_to_close",
    "TaskState": "actor dependencies dependents group host_restrictions nbytes prefix priority "
    "exception exception_blame exception_text "
    "processing_on resource_restrictions run_spec suspicious waiters who_has who_wants "
    "worker_restrictions",
    "WorkerState": "address executing has_what last_seen memory_limit metrics name nthreads "
    "processing",
}


class WorkerView(NamedTuple):
    name: str
    threads: int
    memory_bytes: int
    running: bool
    tasks: int


class _ByName(str):
    """Unpickles as the object that it names."""

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, (str(self),)


def _stimulus() -> str:
    return f"sidr-{time.time()}"


def _unpack(frames: list[bytearray]) -> Any:
    return need("distributed.protocol:loads")(frames)[0]


def _is_barrier(ts: TaskState) -> bool:
    return isinstance(ts.key, str) and ts.key.startswith("shuffle-barrier-")


def _has_own_worker(ts: TaskState) -> bool:
    """Whether the user or Dask's peer-to-peer shuffle decides where this task runs."""
    restricted = ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions
    return bool(restricted or ts.actor or any(map(_is_barrier, (ts, *ts.dependencies))))


class Gate:
    """Holds, admits and frees tasks on one scheduler, and reads what the policy must know."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Any = scheduler
        self._check()
        self._clock = need("distributed.metrics:monotonic")
        self._heartbeat_interval = need("distributed.scheduler:heartbeat_interval")
        self._replaced: dict[str, Callable | None] = {}
        self._served = ExitStack()
        self._refreshed = 0.0
        self.keys: set[Key] = set()

    def _check(self) -> None:
        for kind, names in _NEEDED.items():
            owner = (
                self._scheduler if kind == "Scheduler" else need(f"distributed.scheduler:{kind}")
            )
            if missing := [f"{kind}.{name}" for name in names.split() if not hasattr(owner, name)]:
                raise lacking(f"{', '.join(missing)} of distributed")

    # The plugin and its handlers

    def is_registered(self, plugin: object) -> bool:
        return plugin in self._scheduler.plugins.values()

    def handler(self, name: str) -> Any:
        return self._scheduler.handlers.get(name)

    def replace_handler(self, name: str, handler: Callable) -> None:
        self._replaced[name] = self.handler(name)
        self._scheduler.handlers[name] = handler

    def serve(self, application: Any, name: str) -> None:
        """Add pages to the dashboard's port and, if the dashboard runs, their name to its menu."""
        lists = [(self._scheduler.http_application.applications, application)]
        if dashboard := sys.modules.get("distributed.dashboard.scheduler"):
            with suppress(AttributeError, KeyError):
                lists.append((dashboard.template_variables(self._scheduler)["pages"], name))
        for members, member in lists:
            members.append(member)
            self._served.callback(members.remove, member)

    def restore_handlers(self) -> None:
        self._served.close()
        while self._replaced:
            name, handler = self._replaced.popitem()
            self._scheduler.handlers.pop(name)
            if handler:
                self._scheduler.handlers[name] = handler

    def log(self, record: dict) -> None:
        self._scheduler.log_event(TOPIC, record)

    def publish(self, topic: str, message: dict) -> None:
        """To the clients that subscribe. The scheduler would otherwise keep the last thousand."""
        self._scheduler.log_event(topic, message)
        with suppress(AttributeError):
            self._scheduler._broker.truncate(topic)

    def logged(self) -> list[dict]:
        return [record for _, record in self._scheduler.get_events(TOPIC)]

    # Tasks

    def inputs(self, key: Key) -> list[Key]:
        ts = self._scheduler.tasks.get(key)
        inputs = sorted(ts.dependencies, key=lambda dep: dep.priority or ()) if ts else ()
        return [dep.key for dep in inputs]

    def kind(self, key: Key) -> str:
        ts = self._scheduler.tasks[key]
        return ts.group.name if isinstance(key, tuple) else ts.prefix.name

    def state(self, key: Key) -> str:
        return self._scheduler.tasks[key].state

    def nbytes(self, key: Key) -> int:
        return max(self._scheduler.tasks[key].nbytes, 0)

    def describe(self, key: Key) -> tuple[int, str | None]:
        """A task's bytes of input, and the worker that has most of them."""
        ts = self._scheduler.tasks[key]
        local: Counter[str] = Counter()
        for dep in ts.dependencies:
            for ws in dep.who_has or ():
                local[ws.address] += dep.nbytes
        total = sum(dep.nbytes for dep in ts.dependencies)
        home = max(local, key=local.__getitem__, default=None)
        return total, home

    def first_argument(self, key: Key) -> Any:
        return next(iter(getattr(self._scheduler.tasks[key].run_spec, "args", ())), None)

    def worker_of(self, key: Key) -> str:
        return self._scheduler.tasks[key].processing_on.address

    def elapsed(self, key: Key) -> float | None:
        ts = self._scheduler.tasks[key]
        seconds = ts.processing_on.executing.get(ts)
        return None if seconds is None else seconds + time.time() - ts.processing_on.last_seen

    def take_suspicion(self, key: Key) -> bool:
        """Whether the task's worker has just died. Clears the count that ends in KilledWorker."""
        ts = self._scheduler.tasks[key]
        died, ts.suspicious = ts.suspicious > 0, 0
        return died

    # The gate

    def capture(self, keys: Collection[Key]) -> None:
        """Hold the tasks of a job's graph, except those that other work needs as well."""
        tasks = [self._scheduler.tasks[key] for key in keys if key not in self.keys]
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
        return any(dep.key not in keys and dep.key not in self.keys for dep in ts.dependents)

    def hold(self, key: Key) -> None:
        self.pin(key, HELD)

    def admit(self, key: Key, worker: str, priority: tuple[int, int]) -> None:
        # The restriction stays on, so that Dask's stealing cannot undo a drain or a placement.
        ts = self._scheduler.tasks[key]
        ts.priority = (ts.priority[0], *priority)
        self.pin(key, worker)
        self._scheduler.transitions({key: "processing"}, _stimulus())

    def free(self, keys: Iterable[Key]) -> list[Key]:
        """Lift the restrictions. Returns the tasks that are ready, to pass to ``requeue``."""
        tasks = [self._scheduler.tasks[key] for key in keys if key in self._scheduler.tasks]
        self.keys.difference_update(ts.key for ts in tasks)
        self._scheduler.set_restrictions({ts.key: None for ts in tasks})
        return [ts.key for ts in tasks if ts.state == "no-worker"]

    def requeue(self, keys: Iterable[Key]) -> None:
        """Hand freed tasks to Dask. Going by ``waiting`` puts root tasks in its queue."""
        tasks = (self._scheduler.tasks.get(key) for key in keys)
        ready = [ts for ts in tasks if ts and ts.state == "no-worker"]
        for ts in sorted(ready, key=lambda ts: ts.priority):
            self.restart(ts.key)

    def restart(self, key: Key) -> None:
        self._scheduler.transitions({key: "released"}, _stimulus())

    def release(self, keys: list[Key], client: str) -> None:
        if client in self._scheduler.clients:
            self._scheduler.client_releases_keys(keys, client, _stimulus())

    def want(self, keys: Collection[Key], client: str) -> None:
        """Keep tasks alive in the name of a client that has no connection."""
        self._scheduler.client_desires_keys(keys, client)

    def dismiss(self, client: str) -> None:
        self._scheduler.remove_client(client, _stimulus())

    def has_task(self, key: Key) -> bool:
        return key in self._scheduler.tasks

    def has_client(self, client: str) -> bool:
        return client in self._scheduler.clients

    def failure(self, key: Key) -> tuple[str, bytes] | None:
        """If a task has failed: the exception that is to blame, as text and packed."""
        ts = self._scheduler.tasks.get(key)
        if not (blamed := ts and ts.state == "erred" and (ts.exception_blame or ts)):
            return None
        packed = need("distributed.protocol:serialize_bytes")(blamed.exception)
        return blamed.exception_text or repr(blamed.exception), packed

    async def run_on(self, worker: str, function: str, *args: Any) -> Any:
        """The result of the coroutine function at ``module:name``, out of turn, or else None."""
        message = {
            "op": "run",
            "function": pickle.dumps(_ByName(function)),
            "args": pickle.dumps(args),
        }
        replies = await self._scheduler.broadcast(msg=message, workers=[worker], on_error="ignore")
        result = replies.get(worker, {}).get("result")
        # The scheduler leaves what workers send as it came: as frames, or in a wrapper.
        if hasattr(result, "frames"):
            return need("distributed.protocol:deserialize")(result.header, result.frames)
        return getattr(result, "data", result)

    def keep_alive(self, now: float) -> None:
        """Stop ``no-workers-timeout`` from failing held tasks."""
        timeout, waiting = self._scheduler.no_workers_timeout, self._scheduler.unrunnable
        if timeout and now - self._refreshed > timeout / 4:
            self._refreshed = now
            for ts in [ts for ts in waiting if ts.key in self.keys]:
                del waiting[ts]  # the scheduler relies on the entries being in order of time
                waiting[ts] = self._clock()

    def request_move(self, key: Key, thief: str) -> None:
        """Ask a worker to give up a task, which it does only if the task has not started."""
        if stealing := self._scheduler.extensions.get("stealing"):
            ts = self._scheduler.tasks[key]
            stealing.move_task_request(ts, ts.processing_on, self._scheduler.workers[thief])

    def is_moving(self, key: Key) -> bool:
        stealing = self._scheduler.extensions.get("stealing")
        return bool(stealing) and self._scheduler.tasks[key] in stealing.in_flight

    def pin(self, key: Key, worker: str) -> None:
        self._scheduler.set_restrictions({key: worker})

    def results_on(self, workers: Iterable[str], final: bool) -> list[Key]:
        """The jobs' results on these workers: those a client waits for, or the others."""
        known = filter(None, map(self._scheduler.workers.get, workers))
        tasks = {ts for ws in known for ts in ws.has_what if ts.key in self.keys}
        return [ts.key for ts in tasks if bool(ts.who_wants) == final]

    async def park(self, keys: list[Key]) -> list[Key]:
        """Fetch results, and turn their tasks into ones that only unpack them again."""
        values = (await self._scheduler.gather(keys)).get("data", {})
        parked = [key for key in values if key in self.keys and self.state(key) == "memory"]
        for key in parked:
            frames = [
                bytearray(frame) for frame in need("distributed.protocol:dumps")([values[key]])
            ]
            self._scheduler.tasks[key].run_spec = Task(key, _unpack, frames)
            self._cut_off_inputs(self._scheduler.tasks[key])
        return parked

    def _cut_off_inputs(self, ts: TaskState) -> None:
        inputs, ts.dependencies = ts.dependencies, set()
        for dep in inputs:
            dep.dependents.discard(ts)
        unused = [dep.key for dep in inputs if not dep.dependents and not dep.who_wants]
        self._scheduler.transitions(dict.fromkeys(unused, "forgotten"), _stimulus())

    # Workers

    def workers(self) -> Iterator[WorkerView]:
        running = self._scheduler.running
        for ws in self._scheduler.workers.values():
            memory = ws.memory_limit or 0
            yield WorkerView(ws.address, ws.nthreads, memory, ws in running, len(ws.processing))

    def heartbeats(self) -> dict[str, float]:
        return {ws.address: ws.last_seen for ws in self._scheduler.workers.values()}

    def heartbeat_seconds(self) -> float:
        return self._heartbeat_interval(len(self._scheduler.workers))

    def holders(self, key: Key) -> set[str]:
        ts = self._scheduler.tasks.get(key)
        return {ws.address for ws in (ts and ts.who_has) or ()}

    def give_up_results(self, worker: str) -> bool:
        """Do without the jobs' results on a worker, as if it had died. False if it has none."""
        keys = self.results_on([worker], final=False) + self.results_on([worker], final=True)
        for key in keys:
            if (holders := self.holders(key)) == {worker}:
                self.restart(key)
            elif worker in holders:
                self._scheduler.request_remove_replicas(worker, [key], stimulus_id=_stimulus())
        return bool(keys)

    def break_transfers_from(self, worker: str) -> None:
        """A peer does not compute a key that it is fetching. It can connect again later."""
        message = {"op": "remove-worker", "worker": worker, "stimulus_id": _stimulus()}
        for peer in self._scheduler.workers.keys() - {worker}:
            self._scheduler.worker_send(peer, message)

    def is_executing(self, worker: str) -> bool:
        """Whether a thread is in use, if only by a task that has been given up."""
        ws = self._scheduler.workers.get(worker)
        counts = ws.metrics.get("task_counts", {}) if ws else {}
        return any(counts.get(state) for state in ("executing", "cancelled", "resumed"))

    def find_workers(self, wanted: Iterable[object]) -> list[str]:
        """The addresses of workers given by address, by name, or by the name of their group."""
        names = set(map(str, wanted))
        return [
            ws.address
            for ws in self._scheduler.workers.values()
            if names & {ws.address, str(ws.name), str(ws.name).rpartition("-")[0]}
        ]

    def workers_to_close(self, **options: Any) -> list[str]:
        return self._scheduler.workers_to_close(**options)

    def target_of_other_work(self, target_seconds: float) -> int:
        """Dask's own adaptive target, with the held tasks out of its sight."""
        if len(self._scheduler.tasks) == len(self.keys):
            return 0
        waiting = self._scheduler.unrunnable
        others = {ts: since for ts, since in waiting.items() if ts.key not in self.keys}
        self._scheduler.unrunnable = others
        try:
            return self._scheduler.adaptive_target(target_seconds)
        finally:
            self._scheduler.unrunnable = waiting
