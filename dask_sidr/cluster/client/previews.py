"""Summaries of final blocks, for the live page. They are made where the blocks are at hand.

Workers read those of a Zarr store. Any others are with the job's own client.
"""

import asyncio
import functools
import pickle
import time
import weakref
from contextlib import suppress

from distributed import Client

from dask_sidr.cluster.client.destinations import Destination
from dask_sidr.cluster.client.summaries import Summary

_destinations: weakref.WeakValueDictionary[str, Destination] = weakref.WeakValueDictionary()
_subscribed: weakref.WeakSet[Client] = weakref.WeakSet()


def _previews(destination: Destination, request: dict) -> dict:
    """Read some finished output chunks, and return per-pixel statistics for the job's web page.

    ``request`` comes from ``Plane.request``, and names the chunks and the pixels. Reading stops
    after its ``seconds``, and the reply's ``seen`` tells the page where to go on.
    """
    start, result = time.perf_counter(), destination.job_result
    summary = Summary(request["shown"], request["starts"], request["at"])
    for number, seen in zip(request["blocks"], request["seen"], strict=True):  # noqa: B007
        box, block = list(result.block_map.index(number).values()), destination.read(number)
        if result.sparse:
            edges = result.block_map.edges[result.block_map.address(number).variable].values()
            summary.add_hits(box, block, tuple(along[-1] for along in edges))
        else:
            summary.add_values(box, block)
        if time.perf_counter() - start > request["seconds"]:
            break
    return summary.reply() | {"seen": seen, "seconds": time.perf_counter() - start}


# The job that this worker last made previews for. A large job is slow to send and to unpack.
_latest: dict[str, Destination] = {}


def on_worker(id: str, packed: bytes | None, request: dict) -> dict | None:
    """Summarise chunks of a job's Zarr store for its web page, on a worker; None if that fails.

    ``packed`` is the job's pickled ``SinkDestination``. It may be None if this worker's last call
    had it.
    """
    try:
        if packed is not None:
            _latest.clear()
            _latest[id] = pickle.loads(packed)
        return _previews(_latest[id], request)
    except Exception:  # The output is gone, or was replaced. The page says that it has no values.
        return None


def offer(client: Client, id: str, destination: Destination) -> None:
    """Have this client supply the values that the web page of job ``id`` draws.

    The scheduler's requests are answered from ``destination``, which has the finished chunks, for
    as long as the job's handle lives.
    """
    _destinations[id] = destination
    if client not in _subscribed:
        _subscribed.add(client)
        client.subscribe_topic(
            f"sidr-previews-{client.id}", functools.partial(_answer, weakref.ref(client))
        )


async def _answer(client: weakref.ref[Client], event: tuple[float, dict]) -> None:
    """Send a running job's web page the figures that it needs to draw some finished chunks.

    ``event`` is the page's request, as the scheduler published it. The reply has the count, sum,
    least and greatest value for each pixel, or is None if the chunks are gone.
    """
    request, reply = event[1], None
    with suppress(Exception):  # The job's handle or its output is gone.
        reply = await asyncio.to_thread(_previews, _destinations[request["job"]], request)
    if own := client():
        arguments = {"id": request["job"], "ticket": request["ticket"], "reply": reply}
        await own.scheduler.sidr(command="previewed", arguments=arguments)
