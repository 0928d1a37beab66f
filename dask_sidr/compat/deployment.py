"""The undocumented names with which clusters are sized, and tasks reach their scheduler."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from dask.utils import parse_bytes
from distributed import Scheduler, SchedulerPlugin, Worker
from distributed.utils import sync


class AdaptiveSize(NamedTuple):
    """The most workers that a cluster may have, and their threads and bytes, or 0 if unknown."""

    workers: float
    threads: int
    memory_bytes: int


def adaptive_size(cluster: object) -> AdaptiveSize | None:
    """Return the most workers that an adaptive cluster may have, and each one's threads and memory.

    Return None if the cluster does not adapt.
    """
    adaptive = getattr(cluster, "_adaptive", None)
    if adaptive is None or adaptive.state not in ("starting", "running"):
        return None
    options = (getattr(cluster, "new_spec", None) or {}).get("options", {})
    # A job of dask-jobqueue is several workers, among which its cores and memory are divided.
    processes = options.get("processes") or 1
    threads = options.get("nthreads") or (options.get("cores") or 0) // processes
    memory = 0
    with suppress(ValueError):
        memory = parse_bytes(options.get("memory_limit") or options.get("memory") or 0) // processes
    return AdaptiveSize(adaptive.maximum, threads, memory)


def register_from_worker(worker: Worker, plugin: SchedulerPlugin) -> None:
    """Add a plugin to the scheduler from inside a task, unless one of its name is there."""
    register = worker.scheduler.register_scheduler_plugin
    sync(worker.loop, register, plugin=pickle.dumps(plugin), name=plugin.name, idempotent=True)  # type: ignore[attr-defined]


async def run_on_a_worker(scheduler: Scheduler, function: Callable[[], object]) -> None:
    """Call a function on one of a scheduler's workers, if it has any. A failure is ignored."""
    message = {"op": "run", "function": pickle.dumps(function)}
    await scheduler.broadcast(msg=message, workers=list(scheduler.workers)[:1], on_error="ignore")
