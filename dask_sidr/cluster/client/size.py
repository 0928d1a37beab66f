"""Finds out how large a cluster is, so that queries can be planned for it."""

import math
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace

import dask
from distributed import Client, LocalCluster

from dask_sidr import checks
from dask_sidr.compat.deployment import adaptive_size
from dask_sidr.compat.distributed import machine_size
from dask_sidr.errors import SidrTypeError
from dask_sidr.planner.budget import Cluster
from dask_sidr.settings import setting

# An adaptive cluster with no maximum is planned for this many workers.
_UNBOUNDED_WORKERS = 32


def size_of(client: Client | None) -> Cluster:
    """Return the size of a client's cluster or, with no running client, of this machine.

    An adaptive cluster has the size that it may grow to.
    """
    cores, machine = machine_size()
    if client is None or client.status != "running":
        return with_scratch(Cluster(1, cores, machine), is_local=True)
    workers = list(client.scheduler_info(n_workers=-1).get("workers", {}).values())
    cluster = Cluster(
        len(workers),
        max((worker["nthreads"] for worker in workers), default=0),
        min((worker["memory_limit"] or 0 for worker in workers), default=0),
    )
    if grown := adaptive_size(client.cluster):
        most, threads, limit = grown
        most = max(_UNBOUNDED_WORKERS if math.isinf(most) else int(most), cluster.workers)
        cluster = Cluster(
            most, cluster.threads_per_worker or threads, cluster.worker_bytes or limit
        )
    on_loopback = all(worker["host"] in ("127.0.0.1", "localhost") for worker in workers)
    is_local = isinstance(client.cluster, LocalCluster)
    if is_local and cluster.workers:
        limit = min(cluster.worker_bytes or machine, machine // cluster.workers)
        cluster = replace(cluster, worker_bytes=limit)
    return with_scratch(cluster, is_local or (bool(workers) and on_loopback and not grown))


def imagined(base: Cluster, workers: object, threads: object, limit: object) -> Cluster:
    """Describe a hypothetical cluster to plan for, from its workers, threads and memory limit.

    ``threads`` and ``limit`` are for each worker. Any size that is None is that of ``base``, and if
    all are, ``base`` is returned. Otherwise the cluster is taken to have a scratch folder with room
    enough, unless the user has turned that off.
    """
    if workers is None and threads is None and limit is None:
        return base
    return replace(
        with_scratch(base, is_local=True),
        workers=checks.whole(
            "n_workers", max(base.workers, 1) if workers is None else workers, least=1
        ),
        threads_per_worker=checks.whole(
            "threads_per_worker",
            max(base.threads_per_worker, 1) if threads is None else threads,
            least=1,
        ),
        worker_bytes=base.worker_bytes
        if limit is None
        else checks.size_bytes("memory_limit", limit),
        scratch_bytes=math.inf,
    )


def with_scratch(cluster: Cluster, is_local: bool) -> Cluster:
    """Return a cluster's description with the folder for temporary files, and the room in it.

    That is the setting ``sidr.scratch``, or else the temporary directory if the cluster
    ``is_local``, or else none: workers on other hosts are never assumed to share a folder.
    """
    folder = setting("scratch")
    if folder is False or (folder is None and not is_local):
        return replace(cluster, scratch=None)
    if folder is None:
        folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        free = 0
        with suppress(OSError):
            free = shutil.disk_usage(folder).free
        # A power of two, so that small changes of the free space change no plan.
        return replace(
            cluster, scratch=os.path.abspath(folder), scratch_bytes=2 ** free.bit_length() // 2
        )
    if not isinstance(folder, str | os.PathLike):
        raise SidrTypeError(
            f"the Dask setting sidr.scratch is {folder!r}; give a folder, a URL or false"
        )
    path = os.fspath(folder)
    path = path if "://" in path else os.path.abspath(os.path.expanduser(path))
    return replace(cluster, scratch=path, scratch_bytes=math.inf)
