"""The size and the memory of the Dask worker that runs this thread, by its undocumented names."""

import ctypes
import functools
import mmap
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil
from dask.system import CPU_COUNT


class Host(NamedTuple):
    """The process that runs a task: its threads, its memory limit, and the memory in use."""

    threads: int
    limit_bytes: int
    used_bytes: int = 0


_MACHINE = Host(CPU_COUNT, psutil.virtual_memory().total)


def host() -> Host:
    """Return the threads, memory limit and memory in use of the worker that runs this task.

    Outside a worker, or on one with no limit, return the machine's cores and total memory.
    """
    # Importing distributed takes time, and a process that has not done so has no worker.
    with suppress(KeyError, AttributeError, ValueError):
        worker = sys.modules["distributed"].get_worker()
        if limit := worker.memory_manager.memory_limit:
            return Host(worker.state.nthreads, limit, worker.monitor.get_process_memory())
    return _MACHINE


def unload_compiler() -> None:
    """Take the pages of LLVM's library out of this process's resident memory, on Linux.

    Compiling reads about 70 MiB of the library, and Dask counts that against the worker's limit
    for ever. The system maps a page again, from its file cache, if it is needed.
    """
    if sys.platform == "linux" and "llvmlite.binding" in sys.modules:
        for start, stop in _compiler_addresses():
            size = ctypes.c_size_t(stop - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


@functools.cache
def _compiler_addresses() -> list[list[int]]:
    """Return the start and end of each part of LLVM's library that is a plain copy of its file.

    A part that has been written to, as the loader does to some, would lose its contents. The
    library is never closed, so the addresses stay valid.
    """
    return [
        [int(address, 16) for address in part.addr.split("-")]
        for part in psutil.Process().memory_maps(grouped=False)
        if "libllvmlite" in part.path
        and part.perms in ("r-xp", "r--p")
        and part.rss > 1 << 20  # A library that is still being loaded has hardly been read.
        and not (part.anonymous or part.swap)
    ]
