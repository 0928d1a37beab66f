"""Passes the page's requests for previews to whoever can read the blocks, and keeps nothing."""

import asyncio
import functools
import itertools
from contextlib import suppress
from typing import Any

from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.record import JobRecord

_PATIENCE_SECONDS = 20
# A worker finds it by name, so the scheduler never imports what reads results.
_ON_WORKER = "dask_sidr.cluster.client.previews:on_worker"


class Previews:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._gate = dispatcher, dispatcher.gate
        self._tickets = itertools.count()
        self._awaited: dict[int, asyncio.Future] = {}

    async def fetch(self, job: JobRecord, request: dict[str, Any]) -> dict[str, Any] | None:
        """None if nobody can make them now."""
        ticket = next(self._tickets)
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                if not job.packed:
                    return await self._from_client(job, ticket, request)
                if workers := self._dispatcher.available():
                    name = workers[hash(job.id) % len(workers)].name
                    ask = functools.partial(self._gate.run_on, name, _ON_WORKER, job.id)
                    return await ask(None, request) or await ask(job.packed, request)
        return None

    async def _from_client(self, job: JobRecord, ticket: int, request: dict) -> dict | None:
        if not self._gate.has_client(job.owner):
            return None
        self._awaited[ticket] = asyncio.get_running_loop().create_future()
        try:
            message = {**request, "job": job.id, "ticket": ticket}
            self._gate.publish(f"sidr-previews-{job.owner}", message)
            return await self._awaited[ticket]
        finally:
            del self._awaited[ticket]

    def deliver(self, ticket: int, reply: dict | None) -> None:
        if (future := self._awaited.get(ticket)) and not future.done():
            future.set_result(reply)
