"""Small samples of final blocks, for the live page. They are made where the blocks are at hand.

Workers read those of a Zarr store. Any others are with the job's own client.
"""

import asyncio
import functools
import math
import pickle
import time
import weakref
from collections.abc import Callable

import numpy as np
from distributed import Client

from dask_sidr.cluster.client.destinations import Destination

_destinations: weakref.WeakValueDictionary[str, Destination] = weakref.WeakValueDictionary()
_subscribed: weakref.WeakSet[Client] = weakref.WeakSet()


def _samples(destination: Destination, request: dict) -> dict:
    """Return the values of the requested blocks at the sampled positions, for as many as time
    allows.

    ``request`` has the numbers of the ``blocks``, the ``seconds`` allowed, and ``picks``: for
    each axis, ascending positions in the whole variable.
    """
    start, found = time.perf_counter(), []
    block_map, picks = destination.job_result.block_map, list(map(np.asarray, request["picks"]))
    for number in request["blocks"]:
        box = block_map.index(number).values()
        inside = [p[(s.start <= p) & (p < s.stop)] for p, s in zip(picks, box, strict=True)]
        values = destination.read(number)
        if destination.job_result.sparse:
            edges = block_map.edges(block_map.address(number).variable).values()
            values = _hits_at(values, tuple(along[-1] for along in edges), inside)
        else:
            values = values[np.ix_(*(p - s.start for p, s in zip(inside, box, strict=True)))]
        found.append([number, _numbers(values)])
        if time.perf_counter() - start > request["seconds"]:
            break
    return {"blocks": found, "seconds": time.perf_counter() - start}


def _hits_at(hits: np.ndarray, shape: tuple[int, ...], positions: list[np.ndarray]) -> np.ndarray:
    """Return a filter's values at all combinations of the positions, with NaN where it has no
    hit.
    """
    cells = np.ravel(np.ravel_multi_index(np.ix_(*positions), shape))
    hits = hits[np.isin(hits["index"], cells)]
    values = np.full(len(cells), np.nan)
    shown = "value" if "value" in (hits.dtype.names or ()) else "length"  # that of an event
    values[np.searchsorted(cells, hits["index"])] = hits[shown].astype(float)
    return values


def _numbers(values: np.ndarray) -> list[float | None]:
    """Convert values to a flat list of floats for JSON, with None for NaN and text, and times in
    days.
    """
    values = np.ravel(values)
    if values.dtype.kind in "mM":
        values = (values - np.zeros((), values.dtype)) / np.timedelta64(1, "D")
    values = abs(values) if values.dtype.kind == "c" else values
    numbers = (
        values.astype(float).tolist() if values.dtype.kind in "biuf" else [math.nan] * values.size
    )
    return [number if math.isfinite(number) else None for number in numbers]


# The job that this worker last made previews for. A large job is slow to send and to unpack.
_latest: dict[str, Destination] = {}


async def on_worker(id: str, packed: bytes | None, request: dict) -> dict | None:
    """Make previews of a job's store in a spare thread of a worker, or return None if that
    fails.

    ``packed`` is the job's pickled destination. It may be None if this worker's last call had
    it.
    """

    def destination() -> Destination:
        """Return the job's destination, unpickling and remembering it if it was sent."""
        if packed is not None:
            _latest.clear()
            _latest[id] = pickle.loads(packed)
        return _latest[id]

    return await asyncio.to_thread(_attempt, destination, request)


def _attempt(destination: Callable[[], Destination], request: dict) -> dict | None:
    """Return the requested samples of the blocks in ``destination()``, or None after any error."""
    try:
        return _samples(destination(), request)
    except Exception:  # The output is gone, or was replaced. The page says that it has no values.
        return None


def offer(client: Client, id: str, destination: Destination) -> None:
    """Answer the scheduler's requests for a job's previews, for as long as its handle lives."""
    _destinations[id] = destination
    if client not in _subscribed:
        _subscribed.add(client)
        client.subscribe_topic(
            f"sidr-previews-{client.id}", functools.partial(_answer, weakref.ref(client))
        )


async def _answer(client: weakref.ref[Client], event: tuple[float, dict]) -> None:
    """Make the previews that an event from the scheduler asks for, and send them back."""
    request = event[1]
    reply = await asyncio.to_thread(_attempt, lambda: _destinations[request["job"]], request)
    if own := client():
        arguments = {"ticket": request["ticket"], "reply": reply}
        await own.scheduler.sidr(command="previewed", arguments=arguments)
