"""Clusters that change size: drains workers before they retire, and sizes adaptive clusters.

No plugin hook covers either, so these wrap two of the scheduler's handlers. With no job on the
cluster they pass every call through.
"""

import asyncio
import math
import time
from collections.abc import Callable

import dask
from dask.utils import parse_timedelta

from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.settings import setting_seconds

# The most that the scheduler keeps for the jobs while they have no worker at all.
PARKED_BYTES = 2**28


async def until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    """Wait until ``condition()`` is true, or ``seconds`` have passed."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


class Elasticity:
    """Stands in for the ``retire_workers`` and ``adaptive_target`` handlers."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        """Replace the scheduler's two handlers, and keep the originals to call."""
        self._dispatcher, self._gate = dispatcher, dispatcher.gate
        self._retire = self._gate.scheduler.handlers["retire_workers"]
        self._target = self._gate.scheduler.handlers["adaptive_target"]
        self._gate.replace_handler("retire_workers", self.retire_workers)
        self._gate.replace_handler("adaptive_target", self.adaptive_target)

    async def retire_workers(
        self,
        workers: list | None = None,
        *,
        names: list | None = None,
        close_workers: bool = False,
        remove: bool = True,
        stimulus_id: str | None = None,
        **choice: object,
    ) -> dict:
        """Retire workers as Dask does, but first let the jobs' tasks on them finish.

        Dask alone moves a worker's data and abandons its tasks.
        """
        options = {"close_workers": close_workers, "remove": remove, "stimulus_id": stimulus_id}
        if not self._gate.keys:
            return await self._retire(workers, names=names, **options, **choice)
        # Scaling a cluster down passes names as `workers`, which Dask silently ignores.
        wanted = workers if workers is not None else names
        wanted = self._gate.scheduler.workers_to_close(**choice) if wanted is None else wanted
        leaving = self._gate.find_workers(wanted)
        self._dispatcher.draining.extend(leaving)
        try:
            await self._drain(leaving)
            return await self._retire(leaving, **options)
        finally:
            for name in leaving:
                self._dispatcher.draining.remove(name)

    async def _drain(self, leaving: list[str]) -> None:
        """Wait for the tasks on workers that are leaving. If none stays, save their results on
        the scheduler.
        """
        patience = setting_seconds("drain-timeout")
        await until(lambda: not self._dispatcher.is_busy(leaving), patience)
        await until(
            lambda: self._has_staying_worker() or not self._gate.results_on(leaving, True), patience
        )
        keys = [] if self._has_staying_worker() else self._gate.results_on(leaving, final=False)
        if keys and sum(map(self._gate.nbytes, keys)) <= PARKED_BYTES:
            parking = asyncio.ensure_future(self._dispatcher.park(keys))
            silence = self._dispatcher.silence
            await until(lambda: parking.done() or silence.silent.intersection(leaving), patience)
            if not parking.cancel():
                parking.result()

    def _has_staying_worker(self) -> bool:
        """Return whether a worker stays, to which Dask can move the data of those that leave."""
        draining = self._dispatcher.draining
        return any(view.name not in draining for view in self._dispatcher.available())

    def adaptive_target(self, target_duration: float | str | None = None) -> int:
        """Return the number of workers that the jobs need, or that other work needs if that is
        more.
        """
        if not self._gate.keys:
            return self._target(target_duration=target_duration)
        default = dask.config.get("distributed.adaptive.target-duration")
        seconds = parse_timedelta(target_duration or default)
        policy = self._dispatcher.policy
        threads = [view.threads for view in self._gate.workers()] or [1]
        to_work = math.ceil(policy.threads_wanted(seconds) * len(threads) / sum(threads))
        to_hold = policy.workers_to_hold() if policy.held_bytes > PARKED_BYTES else 0
        return max(to_work, to_hold, self._gate.target_of_other_work(seconds))
