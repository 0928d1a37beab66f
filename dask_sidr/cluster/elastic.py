"""Clusters that change size: drains workers before they retire, and sizes adaptive clusters.

No plugin hook covers either, so these wrap two of the scheduler's handlers. With no job on the
cluster they pass every call through.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

import dask
from dask.utils import parse_timedelta

from dask_sidr.cluster.dispatch import Dispatcher


async def until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


class Elasticity:
    """Stands in for the ``retire_workers`` and ``adaptive_target`` handlers."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._gate = dispatcher, dispatcher.gate
        self._retire = self._gate.handler("retire_workers")
        self._target = self._gate.handler("adaptive_target")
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
        **choice: Any,
    ) -> dict:
        """Let running tasks finish first: Dask moves a worker's data, but abandons its tasks."""
        options = {"close_workers": close_workers, "remove": remove, "stimulus_id": stimulus_id}
        if not self._gate.keys:
            return await self._retire(workers, names=names, **options, **choice)
        # Scaling a cluster down passes names as `workers`, which Dask silently ignores.
        wanted = workers if workers is not None else names
        leaving = self._gate.find_workers(
            self._gate.workers_to_close(**choice) if wanted is None else wanted
        )
        self._dispatcher.draining.extend(leaving)
        try:
            patience = parse_timedelta(dask.config.get("sidr.drain-timeout", "60s"))
            await until(lambda: not self._dispatcher.is_busy(leaving), patience)
            return await self._retire(leaving, **options)
        finally:
            for name in leaving:
                self._dispatcher.draining.remove(name)

    def adaptive_target(self, target_duration: float | str | None = None) -> int:
        """The workers that the jobs' remaining work calls for, or other work if that is more."""
        if not self._gate.keys:
            return self._target(target_duration=target_duration)
        default = dask.config.get("distributed.adaptive.target-duration")
        seconds = parse_timedelta(target_duration or default)
        threads = [view.threads for view in self._gate.workers()] or [1]
        wanted = self._dispatcher.policy.threads_wanted(seconds) * len(threads) / sum(threads)
        return max(math.ceil(wanted), self._gate.target_of_other_work(seconds))
