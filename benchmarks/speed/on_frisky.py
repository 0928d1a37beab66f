"""The peer's code on the dask-array package, with Frisky as its scheduler.

Both replace parts of xarray and Dask for good, so their client is a process of its own.
"""

import importlib.util
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache

import psutil

from benchmarks.speed.sides import Written
from benchmarks.speed.stopwatch import Timed, bytes_read, peak_bytes, reset_peak

INSTALLED = all(map(importlib.util.find_spec, ["dask_array", "frisky"]))
_WORKERS = 2


class Frisky:
    """Two worker processes of one thread on loopback, which start when they are first needed."""

    def __init__(self):
        self._pool = self._process = None

    def timed(self, sides, name, limit=None):
        """Time a formulation, or give None if it outlasts ``limit`` seconds."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process = psutil.Process(self._pool.submit(_pid).result())
        self._pool.submit(_run, sides.small(), name).result()
        try:
            return self._pool.submit(_run, sides, name).result(limit)
        except TimeoutError:
            return self.close()

    def close(self):
        if self._pool is not None:
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._pool.shutdown()
            self._pool = None


def _pid():
    return multiprocessing.current_process().pid


@cache
def _client():
    """Start the cluster. Its client becomes Dask's scheduler."""
    import frisky
    from dask_array.xarray import register

    register()
    cluster = frisky.LocalCluster(
        n_workers=_WORKERS,
        threads_per_worker=1,
        processes=True,
        transport="tcp",
        memory_limit=0,
        dashboard_address="127.0.0.1:0",
        silence_summary=True,
    )
    return cluster, cluster.get_client()


def _run(sides, name):
    _client()
    workers = [process.pid for process in multiprocessing.active_children()]
    for pid in workers:
        reset_peak(pid)
    before, start = sum(map(bytes_read, workers)), time.perf_counter()
    value = sides.peer(name)
    seconds = time.perf_counter() - start
    peaks, read = list(map(peak_bytes, workers)), sum(map(bytes_read, workers)) - before
    return Timed(seconds, peaks, read, value.sample() if isinstance(value, Written) else value)
