"""The cluster that a job gets when the user has none.

Its workers are threads of this process, as readers and kernels release the GIL. So it starts at
once, needs no ``__main__`` guard, and cannot outlive the program. Its parts talk through queues in
memory, so no other process can send it work. Its one port, on loopback, serves the live page alone.
"""

import asyncio
import threading

import dask
from distributed import Client, LocalCluster

from dask_sidr.cluster.client.connection import is_inherited
from dask_sidr.cluster.client.runner import cancel_jobs
from dask_sidr.compat import distributed as compat

# How long the end of the program waits for a task, which may never return.
EXIT_SECONDS = 3
_LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    # Dask's own pages show logs, errors and call stacks to anyone, and one of them is a proxy.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}

_clients: dict[int | None, Client] = {}
_lock = threading.Lock()


class _Cluster(LocalCluster):
    """A cluster within this process, whose dashboard link is on loopback."""

    @property
    def dashboard_link(self) -> str:
        """Return the loopback URL of the scheduler's web port, whatever host its address names."""
        return compat.format_dashboard_link(_LOOPBACK, self.scheduler_info["services"]["dashboard"])


def embedded_client(workers: int | None = None) -> Client:
    """Return a client of a cluster inside this process, for jobs of a user who has no cluster.

    It starts on first use and closes at exit. It has ``workers`` workers of one thread, or else one
    worker with a thread for each core. The client does not become Dask's default.
    """
    with _lock:
        if workers not in _clients or _clients[workers].status != "running":
            _clients[workers] = _start(workers)
        return _clients[workers]


def is_embedded(client: Client) -> bool:
    """Return whether the client belongs to a cluster that dask_sidr started in this process."""
    return client in _clients.values()


def _start(workers: int | None) -> Client:
    """Start a cluster in this process, arrange for it to close at exit, and return its client."""
    cores, memory_bytes = compat.machine_size()
    compat.name_in_process_host(_LOOPBACK)
    with dask.config.set(_SETTINGS):
        cluster = _Cluster(
            n_workers=workers or 1,
            threads_per_worker=1 if workers else cores,
            memory_limit=memory_bytes,  # each worker measures the memory of the whole process
            processes=False,
            protocol="inproc://",
            dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
        )
    cluster.sync(compat.close_web_ports, cluster.workers.values())
    client = Client(cluster, set_as_default=False)
    compat.before_threads_exit(_stop, client, cluster)
    return client


def _stop(client: Client, cluster: LocalCluster) -> None:
    """Cancel the client's jobs and close the cluster, unless it belongs to a parent process."""
    if is_inherited(client):
        return compat.leave_alone_at_exit(cluster)
    cancel_jobs(client)
    client.close()
    if cluster.workers:
        cluster.sync(_close_workers, cluster)
    cluster.close()


async def _close_workers(cluster: LocalCluster) -> None:
    """Close the cluster's workers, waiting only briefly for the tasks that are running."""
    await asyncio.gather(*(w.close(timeout=EXIT_SECONDS) for w in cluster.workers.values()))
