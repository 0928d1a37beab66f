"""Clusters that change size: drains workers before they retire, and sizes adaptive clusters.

No plugin hook covers either, so these wrap two of the scheduler's handlers. With no job on the
cluster they pass every call through.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import dask
from dask.utils import parse_timedelta

from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.settings import setting_seconds

# The most that the scheduler keeps for the jobs while they have no worker at all.
PARKED_BYTES = 2**28


async def _until(condition: Callable[[], object]) -> None:
    """Wait until ``condition()`` is true, for the setting ``sidr.drain-timeout`` at most."""
    deadline = time.monotonic() + setting_seconds("drain-timeout")
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


async def retire_workers(
    dispatcher: Dispatcher,
    retire: Callable[..., Awaitable[dict]],
    workers: list | None = None,
    *,
    names: list | None = None,
    close_workers: bool = False,
    remove: bool = True,
    stimulus_id: str | None = None,
    **choice: object,
) -> dict:
    """Retire workers with Dask's handler ``retire``, but first let the jobs' tasks on them finish.

    Dask alone moves a worker's data and abandons its tasks.
    """
    gate = dispatcher.gate
    options = {"close_workers": close_workers, "remove": remove, "stimulus_id": stimulus_id}
    if not gate.keys:
        return await retire(workers, names=names, **options, **choice)
    # Scaling a cluster down passes names as `workers`, which Dask silently ignores.
    wanted = workers if workers is not None else names
    wanted = gate.scheduler.workers_to_close(**choice) if wanted is None else wanted
    leaving = gate.find_workers(wanted)
    dispatcher.draining.extend(leaving)
    try:
        await _drain(dispatcher, leaving)
        return await retire(leaving, **options)
    finally:
        for name in leaving:
            dispatcher.draining.remove(name)


async def _drain(dispatcher: Dispatcher, leaving: list[str]) -> None:
    """Wait for the jobs' tasks on the workers that are leaving.

    If no worker stays, also wait until clients have fetched their output chunks, and copy the
    intermediate results to the scheduler if they are small enough.
    """
    gate = dispatcher.gate

    def has_staying_worker() -> bool:
        """Return whether a worker stays, to which Dask can move the data of those that leave."""
        return any(ws.address not in dispatcher.draining for ws in dispatcher.available())

    await _until(lambda: not dispatcher.is_busy(leaving))
    await _until(lambda: has_staying_worker() or not gate.results_on(leaving, final=True))
    keys = [] if has_staying_worker() else gate.results_on(leaving, final=False)
    if keys and sum(map(gate.nbytes, keys)) <= PARKED_BYTES:
        parking = asyncio.ensure_future(gate.park(keys))
        await _until(lambda: parking.done() or dispatcher.silence.silent.intersection(leaving))
        if not parking.cancel():
            parking.result()


def adaptive_target(
    dispatcher: Dispatcher, target: Callable[..., int], target_duration: float | str | None = None
) -> int:
    """Return the number of workers that the jobs need, or that other work needs if that is more.

    ``target`` is Dask's own handler, which answers while there is no job.
    """
    gate, policy = dispatcher.gate, dispatcher.policy
    if not gate.keys:
        return target(target_duration=target_duration)
    default = dask.config.get("distributed.adaptive.target-duration")
    seconds = parse_timedelta(target_duration or default)
    threads = [ws.nthreads for ws in gate.scheduler.workers.values()] or [1]
    to_work = math.ceil(policy.threads_wanted(seconds) * len(threads) / sum(threads))
    to_hold = policy.workers_to_hold() if policy.held_bytes > PARKED_BYTES else 0
    return max(to_work, to_hold, gate.target_of_other_work(seconds))
