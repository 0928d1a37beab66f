"""The cluster that a job gets when the user has none.

Its workers are threads of this process, as readers and kernels release the GIL. So it starts at
once, needs no ``__main__`` guard, and cannot outlive the program.
"""

import threading

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from dask_sidr.cluster.driver import cancel_jobs

_clients: dict[int | None, Client] = {}
_lock = threading.Lock()


def embedded_client(workers: int | None = None) -> Client:
    """A client that is not Dask's default: of ``workers`` one-thread workers, or of all cores."""
    with _lock:
        if workers not in _clients or _clients[workers].status != "running":
            _clients[workers] = _start(workers)
        return _clients[workers]


def _start(workers: int | None) -> Client:
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        cluster = LocalCluster(
            n_workers=workers or 1,
            threads_per_worker=1 if workers else CPU_COUNT,
            memory_limit=MEMORY_LIMIT,  # each worker measures the memory of the whole process
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
    client = Client(cluster, set_as_default=False)
    # By the time of atexit, Python has shut down the thread pools that the scheduler needs.
    threading._register_atexit(_stop, client, cluster)  # type: ignore[attr-defined]
    return client


def _stop(client: Client, cluster: LocalCluster) -> None:
    cancel_jobs(client)
    client.close()
    cluster.close()
