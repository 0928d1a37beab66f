"""Time one run on a cluster, with its workers' peak memory and reads. Those need Linux."""

import ctypes
import gc
import re
import threading
import time
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import dask
from distributed import Future

from benchmarks.clusters import wait_for


class Timed(NamedTuple):
    seconds: float
    peaks: list[int]
    bytes_read: int
    value: Any

    @property
    def peak_bytes(self):
        return sum(self.peaks)


def reset_peak(pid="self"):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _start_afresh():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak()


def peak_bytes(pid="self"):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def bytes_read(pid="self"):
    """What the kernel has handed a process from files, which leaves out its sockets."""
    return int(re.search(r"rchar:\s*(\d+)", Path(f"/proc/{pid}/io").read_text())[1])


def _is_idle(dask_worker):
    return not dask_worker.state.tasks


def timed(client, run, limit=None):
    """Time ``run()``, or give None if it outlasts ``limit`` seconds.

    With no client, it runs on Dask's threaded scheduler, to its end.
    """
    everywhere = (lambda step: list(client.run(step).values())) if client else lambda step: [step()]
    gc.collect()
    if client:
        wait_for(lambda: all(everywhere(_is_idle)))
    everywhere(_start_afresh)
    before = sum(everywhere(bytes_read))
    with dask.config.set(scheduler=client or "threads"), cancelling(client, limit) as expired:
        start = time.perf_counter()
        try:
            value = run()
        except CancelledError:
            if not expired.is_set():
                raise
            return None
        seconds = time.perf_counter() - start
    return Timed(seconds, everywhere(peak_bytes), sum(everywhere(bytes_read)) - before, value)


@contextmanager
def cancelling(client, limit):
    """Cancel the client's work after ``limit`` seconds. Yields an event that is set then."""
    ended, expired = threading.Event(), threading.Event()

    def cancel():
        # The graph may not have been sent yet when the time is up.
        seconds = limit
        while client and not ended.wait(seconds):
            expired.set()
            client.cancel([Future(key, client) for key in list(client.futures)])
            seconds = 0.5

    thread = threading.Thread(target=cancel)
    thread.start()
    try:
        yield expired
    finally:
        ended.set()
        thread.join()
