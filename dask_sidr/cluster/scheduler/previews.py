"""Passes the page's requests for previews to whoever can read the blocks, and keeps nothing."""

import asyncio
import functools
import uuid
from contextlib import suppress

from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.cluster.scheduler.record import JobRecord
from dask_sidr.compat.gate import Gate

_PATIENCE_SECONDS = 20
# A worker finds it by name, so the scheduler never imports what reads results.
_ON_WORKER = "dask_sidr.cluster.client.previews:on_worker"


async def fetch_previews(dispatcher: Dispatcher, job: JobRecord, request: dict) -> dict | None:
    """Return summaries of the final blocks that the page requests, or None if nobody can make them.

    A worker reads the blocks of a Zarr store. Any others come from the job's own client.
    """
    with suppress(OSError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            if not job.packed:
                return await _from_client(dispatcher.gate, job, request)
            if workers := dispatcher.available():
                name = workers[hash(job.id) % len(workers)].name
                ask = functools.partial(dispatcher.gate.run_on, name, _ON_WORKER, job.id)
                return await ask(None, request) or await ask(job.packed, request)
    return None


async def _from_client(gate: Gate, job: JobRecord, request: dict) -> dict | None:
    """Ask the job's client for previews and wait for its reply. Return None if it has gone.

    The reply comes as the command ``previewed``, with the ticket of its request.
    """
    if job.owner not in gate.scheduler.clients:
        return None
    ticket = uuid.uuid4().hex
    job.awaited_previews[ticket] = asyncio.get_running_loop().create_future()
    try:
        gate.publish(f"sidr-previews-{job.owner}", {**request, "job": job.id, "ticket": ticket})
        return await job.awaited_previews[ticket]
    finally:
        del job.awaited_previews[ticket]
