"""Clusters on loopback, and the changes that the experiments make to them."""

import logging
import time
from contextlib import contextmanager

from distributed import Client, LocalCluster, Nanny, Worker

from dask_sidr.compat.distributed import name_in_process_host

PATIENCE_SECONDS = 120


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {condition}")
        time.sleep(0.005)
    return value


class _Worker(Worker):
    # Dask guesses a clock offset from a heartbeat's round trip, which a busy scheduler stretches,
    # and adds it to every task's times. On one machine the true offset is zero.
    scheduler_delay = property(lambda self: 0.0, lambda self, guess: None)


class _SocketlessWorker(_Worker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **{**kwargs, "dashboard_address": "127.0.0.1:0"})


class _Nanny(Nanny):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, worker_class=_Worker, **kwargs)


@contextmanager
def local_client(workers, processes=False, memory_limit=0, sockets=True):
    """Workers of one thread. Unless ``processes``, they are in this one and start at once.

    Without ``sockets``, their messages go through queues.
    """
    name_in_process_host("127.0.0.1")
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=processes,
            worker_class=_Nanny if processes else _Worker if sockets else _SocketlessWorker,
            memory_limit=memory_limit,
            protocol="tcp://" if sockets else "inproc://",
            host="127.0.0.1" if sockets else None,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def size(client):
    return len(client.cluster.scheduler.running)


def resize(client, workers):
    """``cluster.scale``, and a wait for it to take effect."""
    client.cluster.scale(workers)
    client.sync(_settled, client.cluster)
    wait_for(lambda: size(client) == workers)


async def _settled(cluster):
    await cluster


def retire(client, count):
    """Remove the oldest workers in the way that is gentlest with stock Dask: data moves first."""
    cluster = client.cluster
    names = sorted(cluster.worker_spec)[:count]
    client.sync(client.scheduler.retire_workers, names=names, remove=True)
    client.sync(cluster.scale_down, names)


def replace(client, count):
    """Start new workers, then retire as many old ones."""
    resize(client, len(client.cluster.worker_spec) + count)
    retire(client, count)
