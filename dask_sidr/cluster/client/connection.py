"""Sends a client's commands to the scheduler's plugin, and waits for the replies.

Every wait ends when the client closes, and by default also after a timeout.
"""

import asyncio
import os
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any, cast

import dask
from dask.utils import parse_timedelta
from distributed import Client
from tornado.platform.asyncio import BaseAsyncIOLoop

from dask_sidr.cluster.scheduler.plugin import PROTOCOL, SidrPlugin
from dask_sidr.compat.distributed import all_clients
from dask_sidr.errors import SidrImportError, SidrRuntimeError, SidrTimeoutError

# Whatever the plugin's method for a command returns.
Reply = Any

POLL_SECONDS = 0.1

_inherited: weakref.WeakSet[Client] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.update(all_clients()))


def is_inherited(client: Client) -> bool:
    """Return whether the client was made by a parent process, and came here through ``fork``."""
    return client in _inherited


def require_own(client: Client) -> None:
    """Raise if this process inherited the client through ``fork``, which copies no threads."""
    if is_inherited(client):
        raise SidrRuntimeError(
            "this process was forked after its Dask client or embedded cluster was made, and a "
            "fork copies none of the threads that they need; start the process with "
            "multiprocessing's 'spawn' method."
        )


def install_plugin(client: Client) -> None:
    """Register dask_sidr's plugin on the client's scheduler, unless it is there.

    Raise if the scheduler cannot import it, or if it speaks another version of the protocol.
    """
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


def call(
    client: Client, command: str, seconds: float | None = None, /, **arguments: object
) -> Reply:
    """Send a command to dask_sidr's scheduler plugin, wait for the reply, and return it.

    Return None if the job, the plugin or the client has gone. After ``seconds``, by default Dask's
    connection timeout, this raises a ``TimeoutError``.
    """
    return answer(client, send(client, command, **arguments), seconds)


def send(client: Client, command: str, **arguments: object) -> futures.Future:
    """Send a command to the scheduler plugin, and return a future of its reply without waiting."""
    return begin(client, lambda: client.scheduler.sidr(command=command, arguments=arguments))


def begin(client: Client, request: Callable[[], Awaitable]) -> futures.Future:
    """Start an asynchronous request on the client's event loop, and return a future of its
    result.

    If the client has closed, the future never finishes.
    """

    async def run() -> Reply:
        """Call and await ``request`` on the client's event loop, where Dask's methods are async."""
        return await request()

    require_own(client)
    if client.status != "running":
        return futures.Future()
    return asyncio.run_coroutine_threadsafe(run(), cast(BaseAsyncIOLoop, client.loop).asyncio_loop)


def patience() -> float:
    """Return the seconds in which a scheduler must answer, which are Dask's connection timeout."""
    return parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))


def answer(
    client: Client,
    reply: futures.Future,
    seconds: float | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> Reply:
    """Wait for the future ``reply``; return its result, or None if cancelled or the client closed.

    ``meanwhile`` is called about ten times a second. After ``seconds``, by default Dask's
    connection timeout, this raises a ``TimeoutError``.
    """
    seconds = patience() if seconds is None else seconds
    deadline = time.monotonic() + seconds
    while client.status == "running" and not reply.done():
        if time.monotonic() > deadline:
            raise SidrTimeoutError(
                f"the scheduler has not answered for {seconds:g} seconds; check that it is "
                "running and try again, or raise the Dask setting "
                "distributed.comm.timeouts.connect."
            )
        if not futures.wait([reply], POLL_SECONDS).done:
            meanwhile()
    if not reply.done() or reply.cancelled():
        return None
    return None if reply.exception() and client.status != "running" else reply.result()


def ask_about(client: Client, id: str, command: str, **arguments: object) -> Reply:
    """Send the scheduler plugin a command about the job ``id``, and return the reply.

    Raise if the connection is lost or the scheduler does not know the job.
    """
    try:
        reply = call(client, command, id=id, **arguments)
    except SidrTimeoutError:
        raise
    except OSError as error:
        raise unreachable(id) from error
    if reply is None:
        raise unreachable(id)
    return reply


def unreachable(id: str) -> SidrRuntimeError:
    """Return the error for a job whose scheduler is out of reach, or has forgotten it."""
    return SidrRuntimeError(
        f"job {id} has failed or is out of reach: the connection to its scheduler was lost or "
        "closed, or the scheduler no longer knows the job. If the scheduler still runs, connect "
        "again and look in sidr.jobs(client, ended=True). Otherwise submit the query again: a Zarr "
        "store keeps its finished blocks, and the new job resumes it."
    )
