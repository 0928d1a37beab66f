"""The cluster that a job gets when the user has none.

Its workers are threads of this process, as readers and kernels release the GIL. So it starts at
once, needs no ``__main__`` guard, and cannot outlive the program. Its parts talk through queues in
memory, so no other process can send it work. Its one port, on loopback, serves the live page alone.
"""

import asyncio
import os
import threading
import time
from typing import Any

import dask
from distributed import Client, LocalCluster

from dask_sidr.cluster.client.driver import Driver, cancel_jobs, unfinished
from dask_sidr.compat import distributed as compat
from dask_sidr.errors import SidrRuntimeError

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
# The clients of the processes that this one was forked from, kept so that none is ever closed.
_inherited: list[Client] = []


class _Cluster(LocalCluster):
    @property
    def dashboard_link(self) -> str:
        """The address of the live page's port, whichever host the ``inproc://`` address names."""
        return compat.format_dashboard_link(_LOOPBACK, self.scheduler_info["services"]["dashboard"])


def embedded_client(workers: int | None = None) -> Client:
    """A client that is not Dask's default: of ``workers`` one-thread workers, or of all cores."""
    with _lock:
        if workers not in _clients or _clients[workers].status != "running":
            _clients[workers] = _start(workers)
        return _clients[workers]


def is_embedded(client: Client) -> bool:
    return client in _clients.values()


def _start(workers: int | None) -> Client:
    if _inherited and not _clients:
        _recover_from_fork()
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
    cluster.sync(_close_web_ports, cluster)
    client = Client(cluster, set_as_default=False)
    compat.before_threads_exit(_stop, client, cluster)
    return client


async def _close_web_ports(cluster: LocalCluster) -> None:
    for worker in cluster.workers.values():
        compat.close_web_port(worker)


def _stop(client: Client, cluster: LocalCluster) -> None:
    if client in _inherited:
        return
    cancel_jobs(client)
    client.close()
    if cluster.workers:
        cluster.sync(_close_workers, cluster)
    cluster.close()


async def _close_workers(cluster: LocalCluster) -> None:
    await asyncio.gather(*(w.close(timeout=EXIT_SECONDS) for w in cluster.workers.values()))


def _is_arriving(job: Driver) -> bool:
    """Whether the scheduler may still be taking in the job's graph, which it does under locks."""
    return not job.ended and not job.keys <= job.client.cluster.scheduler.tasks.keys()


def _await_paused_jobs() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for job in (job for client in [*_clients.values()] for job in unfinished(client)):
        while job.progress.status == "paused" and _is_arriving(job) and time.monotonic() < deadline:
            time.sleep(0.005)


def _disown_clusters() -> None:
    """In a forked child: leave the parent's clusters, and their folders, alone at exit too."""
    global _lock
    _lock = threading.Lock()
    while _clients:
        _inherited.append(client := _clients.popitem()[1])
        cluster: Any = client.cluster
        cluster.shutdown_on_close = False
        for server in (cluster.scheduler, *cluster.workers.values()):
            compat.keep_folder_at_exit(server)


def _recover_from_fork() -> None:
    jobs = [job for client in _inherited for job in unfinished(client) if not job.ended]
    if any(job.progress.status != "paused" or _is_arriving(job) for job in jobs):
        raise SidrRuntimeError(
            "this process was forked while a job ran in its parent's threads, whose locks it can "
            "never take; fork before or after that job, or start the process with "
            "multiprocessing's 'spawn' method."
        )
    compat.renew_thread_pools()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_await_paused_jobs, after_in_child=_disown_clusters)
