"""Finds out how large a cluster is, so that queries can be planned for it."""

from distributed import Client

from dask_sidr.compat.distributed import machine_size
from dask_sidr.planner.budget import Cluster


def size_of(client: Client | None) -> Cluster:
    """Return the size of a client's cluster or, with no running client, of this machine."""
    cores, machine = machine_size()
    if client is None or client.status != "running":
        return Cluster(cores, machine)
    workers = client.scheduler_info(n_workers=-1).get("workers", {}).values()
    threads = sum(worker["nthreads"] for worker in workers)
    if client.cluster is not None and all(w["host"] in ("127.0.0.1", "localhost") for w in workers):
        return Cluster(threads, min(sum(w["memory_limit"] or machine for w in workers), machine))
    # A remote worker without a limit is of unknown size.
    return Cluster(threads, sum(worker["memory_limit"] or 0 for worker in workers))
