"""Passes the page's requests for previews to whoever can read the blocks, and keeps nothing."""

import asyncio
import functools
import uuid
import weakref
from contextlib import suppress

from dask_sidr.cluster.scheduler.record import JobRecord

_PATIENCE_SECONDS = 20
# A worker finds it by name, so the scheduler never imports what reads results.
_ON_WORKER = "dask_sidr.cluster.client.previews:on_worker"

# The requests that clients have yet to answer with the command ``previewed``, by ticket.
awaited: weakref.WeakValueDictionary[str, asyncio.Future] = weakref.WeakValueDictionary()


async def fetch_previews(job: JobRecord, request: dict) -> dict | None:
    """Fetch per-pixel summaries of some finished output chunks, for a job's web page to draw.

    A worker reads the chunks of a Zarr store. Any others come from the job's own client. Return
    None if nobody can make the summaries in time.
    """
    with suppress(OSError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            if job.packed and (workers := job.dispatcher.available()):
                address = workers[hash(job.id) % len(workers)].address
                ask = functools.partial(job.gate.run_on, address, _ON_WORKER, job.id)
                return await ask(None, request) or await ask(job.packed, request)
            if not job.packed and job.owner in job.gate.scheduler.clients:
                ticket = uuid.uuid4().hex
                reply = awaited[ticket] = asyncio.Future()
                message = {**request, "job": job.id, "ticket": ticket}
                job.gate.publish(f"sidr-previews-{job.owner}", message)
                return await reply
    return None
