"""The client's side of the conversation with the scheduler. No wait in it is without end."""

import asyncio
import os
import pickle
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client

from dask_sidr.cluster.scheduler.commands import PROTOCOL
from dask_sidr.cluster.scheduler.plugin import SidrPlugin
from dask_sidr.compat.distributed import all_clients
from dask_sidr.errors import SidrImportError, SidrRuntimeError, SidrTimeoutError

POLL_SECONDS = 0.1

_inherited: weakref.WeakSet[Client] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.update(all_clients()))


def require_own(client: Client) -> None:
    """Refuse a client that came through ``fork``, which copies no thread that could serve it."""
    if client in _inherited:
        raise SidrRuntimeError(
            "this process was forked after its Dask client was made, and neither a client nor its "
            "jobs work across a fork; connect a new distributed.Client here, or start the process "
            "with multiprocessing's 'spawn' method."
        )


def install_plugin(client: Client) -> None:
    """Register the plugin, unless it is there, and check that it speaks this client's protocol."""
    try:
        answer(client, begin(client, lambda: client.register_plugin(SidrPlugin())))
    except ImportError as error:
        raise SidrImportError(
            f"the scheduler at {client.scheduler.address} cannot import the plugin ({error}); "
            "install dask-sidr on the scheduler and on every worker."
        ) from error
    if (protocol := call(client, "protocol")) != PROTOCOL:
        raise SidrRuntimeError(
            f"the plugin at {client.scheduler.address} speaks protocol {protocol} and this client "
            f"{PROTOCOL}; install the same version of dask-sidr on both, and restart the scheduler."
        )


def call(client: Client, command: str, **arguments: Any) -> Any:
    """Send a command. None means that the job, the plugin or the connection has gone."""
    return answer(client, send(client, command, **arguments))


def send(client: Client, command: str, **arguments: Any) -> futures.Future:
    """Send a command without waiting for the reply."""
    return begin(client, lambda: client.scheduler.sidr(command=command, arguments=arguments))


def begin(client: Client, request: Callable[[], Awaitable]) -> futures.Future:
    """Make a request on the client's event loop, if that still runs."""

    async def run() -> Any:
        return await request()

    require_own(client)
    loop: Any = client.loop
    if client.status != "running":
        return futures.Future()
    return asyncio.run_coroutine_threadsafe(run(), loop.asyncio_loop)


def patience() -> float:
    """The seconds in which a scheduler must answer: those that Dask allows it for a connection."""
    return parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))


def answer(
    client: Client,
    reply: futures.Future,
    seconds: float | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> Any:
    """Wait for a reply, calling ``meanwhile`` now and then. None if it or the client has gone."""
    seconds = patience() if seconds is None else seconds
    deadline = time.monotonic() + seconds
    while client.status == "running" and not _arrives(reply):
        meanwhile()
        if time.monotonic() > deadline and not reply.done():
            raise SidrTimeoutError(
                f"the scheduler has not answered for {seconds:g} seconds; check that it is "
                "running and try again, or raise the Dask setting "
                "distributed.comm.timeouts.connect."
            )
    if not reply.done() or reply.cancelled():
        return None
    return None if reply.exception() and client.status != "running" else reply.result()


def _arrives(reply: futures.Future) -> bool:
    with suppress(TimeoutError, futures.CancelledError):
        reply.exception(POLL_SECONDS)
    return reply.done()


def announce(
    client: Client, id: str, graph: Any, destination: Any, packed: bytes, **details: Any
) -> bool:
    """Tell the plugin of a job whose graph is about to be sent. False if it is not there."""
    block_map = destination.job_result.block_map
    record = {"id": id, "owner": client.id, "blocks": list(graph.keys.items()), "packed": packed}
    record |= {"total": len(block_map.addresses), "block_map": pickle.dumps(block_map)}
    return call(client, "open", **record, **details) is not None
