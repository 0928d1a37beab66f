"""Passes the page's requests for previews to whoever can read the blocks, and keeps nothing."""

import asyncio
import functools
import uuid
from contextlib import suppress

from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.record import JobRecord

_PATIENCE_SECONDS = 20
# A worker finds it by name, so the scheduler never imports what reads results.
_ON_WORKER = "dask_sidr.cluster.client.previews:on_worker"


class Previews:
    """Fetches previews, which are summaries of a job's final blocks, for the live page."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        """Start with no preview awaited."""
        self._dispatcher, self._gate = dispatcher, dispatcher.gate
        self._awaited: dict[str, asyncio.Future] = {}

    async def fetch(self, job: JobRecord, request: dict) -> dict | None:
        """Return the previews that the page requests, or None if nobody can make them now.

        A worker reads the blocks of a Zarr store. Any others come from the job's own client.
        """
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                if not job.packed:
                    return await self._from_client(job, request)
                if workers := self._dispatcher.available():
                    name = workers[hash(job.id) % len(workers)].name
                    ask = functools.partial(self._gate.run_on, name, _ON_WORKER, job.id)
                    return await ask(None, request) or await ask(job.packed, request)
        return None

    async def _from_client(self, job: JobRecord, request: dict) -> dict | None:
        """Ask the job's client for previews and wait for its reply. Return None if it has gone."""
        if job.owner not in self._gate.scheduler.clients:
            return None
        ticket = uuid.uuid4().hex
        self._awaited[ticket] = asyncio.get_running_loop().create_future()
        try:
            message = {**request, "job": job.id, "ticket": ticket}
            self._gate.publish(f"sidr-previews-{job.owner}", message)
            return await self._awaited[ticket]
        finally:
            del self._awaited[ticket]

    def deliver(self, ticket: str, reply: dict | None) -> None:
        """Pass a client's reply to the request that is waiting under this ticket, if it still
        is.
        """
        if (future := self._awaited.get(ticket)) and not future.done():
            future.set_result(reply)
