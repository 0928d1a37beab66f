"""The limits that a query is planned for: those given, or a share of what is there."""

import math

import dask
from distributed import Client

from dask_sidr import checks
from dask_sidr.compat.distributed import machine_size
from dask_sidr.planner.budget import THREADS, Budget

_TASK_BYTES = 256 * 2**20
_TASKS_HELD = 4
# Dask starts to spill at 0.6 of a worker's memory. Its libraries and running tasks take the rest.
_SAFE_SHARE = 0.3


def budget_of(memory: object, keyblocks: object) -> Budget:
    memory_bytes = _TASK_BYTES if memory is None else checks.size_bytes("memory", memory)
    threads, available = _cluster_size()
    if (held := dask.config.get("sidr.held-memory", None)) is not None:
        held_bytes = checks.size_bytes("sidr.held-memory", held)
    elif memory is None and available:
        # A power of two, so that clusters of nearly the same size get the same plan.
        held_bytes = 2 ** int(math.log2(_SAFE_SHARE * available))
    else:
        held_bytes = _TASKS_HELD * memory_bytes
    wanted = None if keyblocks is None else checks.whole("keyblocks", keyblocks, least=1)
    # One split would leave a second thread nothing to do, should there be one after all.
    return Budget(memory_bytes, held_bytes, wanted, min(max(threads or THREADS, 2), THREADS))


def _cluster_size() -> tuple[int, int]:
    """The threads and the memory of the current cluster or, with no cluster, of this machine."""
    cores, machine = machine_size()
    try:
        client = Client.current()
    except ValueError:
        return cores, machine
    if client.status != "running":
        return cores, machine
    workers = client.scheduler_info(n_workers=-1).get("workers", {}).values()
    threads = sum(worker["nthreads"] for worker in workers)
    if client.cluster is not None and all(w["host"] in ("127.0.0.1", "localhost") for w in workers):
        return threads, min(sum(worker["memory_limit"] or machine for worker in workers), machine)
    # A remote worker without a limit is of unknown size.
    return threads, sum(worker["memory_limit"] or 0 for worker in workers)
