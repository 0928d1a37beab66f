"""The undocumented names of distributed's client and local cluster, and of their threads."""

import pkgutil
from collections.abc import Iterable

from dask.system import CPU_COUNT
from dask.typing import Key
from distributed import Client, LocalCluster, Scheduler, Worker
from distributed.comm.inproc import global_manager
from distributed.comm.utils import from_frames, to_frames
from distributed.protocol import deserialize_bytes as deserialize_bytes
from distributed.protocol.pickle import dumps as dumps
from distributed.system import MEMORY_LIMIT
from distributed.utils import format_dashboard_link as format_dashboard_link

# By the time of atexit, Python has shut down the thread pools that a scheduler needs.
before_threads_exit = pkgutil.resolve_name("threading:_register_atexit")


def machine_size() -> tuple[int, int]:
    """Return the number of cores and the bytes of memory that this process may use."""
    return CPU_COUNT, MEMORY_LIMIT


def all_clients() -> Iterable[Client]:
    """Return every Dask client that exists in this process."""
    return Client._instances


async def gather(client: Client, keys: list[Key]) -> dict:
    """Have the scheduler fetch the values of some keys from the workers, and return its reply.

    A scheduler that shares the client's event loop, as a ``LocalCluster``'s does, is called
    directly. That spares the values a second pass through a socket.
    """
    scheduler = getattr(client.cluster, "scheduler", None)
    if (
        not isinstance(scheduler, Scheduler)
        or scheduler.loop is not client.loop
        or scheduler.address.startswith("inproc://")
    ):
        return await client.scheduler.gather(keys=keys)
    reply = await scheduler.handlers["gather"](keys=keys)
    # The scheduler leaves values as they came, in frames that may be split or compressed.
    return await from_frames(await to_frames(reply, allow_offload=False))


def name_in_process_host(host: str) -> None:
    """Choose the host in ``inproc://`` addresses, unless Dask has already chosen one.

    Dask would look for a route to the internet, and warn on a machine that has none.
    """
    global_manager._ip = global_manager._ip or host


async def close_web_ports(workers: Iterable[Worker]) -> None:
    """Stop the web server that each worker starts. Run this on the workers' event loop."""
    for worker in workers:
        worker.http_server.stop()


def leave_alone_at_exit(cluster: LocalCluster) -> None:
    """Stop Dask from closing a cluster and deleting its folders when this process exits."""
    cluster.shutdown_on_close = False
    for server in (cluster.scheduler, *cluster.workers.values()):
        server._workdir._finalizer.detach()
