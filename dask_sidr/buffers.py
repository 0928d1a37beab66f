"""Keep freed blocks of memory, and hand them out again.

A Dask worker gives freed memory straight back to the system. Faulting it in again costs as much as
filling it, and more than most kernels do.

There is one kind of ``Pool``. Each task has its own for temporary arrays, limited by the task's
memory budget. File readers and network replies use ``shared``, which serves the whole process and
is limited by the worker's threads and memory. A worker short of memory keeps no idle blocks.
"""

import itertools
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np
from numpy.typing import DTypeLike

from dask_sidr.compat.worker import host, unload_compiler

_SMALLEST_BYTES = 64 << 10
"""Smaller temporary arrays are quick to allocate, and do not come from a pool."""
PAGE_BYTES = mmap.PAGESIZE
_LINE_BYTES = 64
_MOST_BLOCKS = 64
"""The most idle blocks in a pool, since each request searches them."""
_SHARED_BYTES_PER_THREAD, _SHARED_SHARE = 64 << 20, 1 / 16
"""The shared pool's limit for each thread, and as a share of the worker's memory."""
_TIGHT_SHARE = 0.7
"""A worker is short of memory above this share of its limit, where Dask starts to spill."""
_keys = itertools.count()
"""Gives each idle block a key that is never used again."""


class Pool:
    """A store of freed blocks of memory, which are handed out again instead of new ones.

    It holds up to ``limit_bytes``, and also one block that is larger than that limit. A request may
    get a block of up to ``oversize`` times its size. Each block starts at a page, so it can be
    written to a disk as it is. Blocks come back from any thread, even during garbage collection, so
    there is no lock: whoever pops a block owns it.
    """

    def __init__(self, limit_bytes: int, oversize: float) -> None:
        """Start an empty pool of reusable memory that keeps up to ``limit_bytes`` idle.

        A request may be given a block of up to ``oversize`` times the size that it asks for.
        """
        self.limit_bytes, self._oversize = limit_bytes, oversize
        self.idle: dict[int, np.ndarray] = {}
        self._large: dict[int, np.ndarray] = {}

    def take(self, n_bytes: int) -> np.ndarray:
        """Return a uint8 array of at least ``n_bytes``, reusing an idle block if one fits."""
        idle = self.idle if n_bytes <= self.limit_bytes else self._large
        most_bytes = self._oversize * n_bytes
        fitting = [key for key, block in idle.copy().items() if n_bytes <= block.size <= most_bytes]
        with suppress(IndexError, KeyError):  # None fits, or another thread has just taken it.
            return idle.pop(fitting[-1])
        if idle is self._large:
            idle.clear()  # The large block is freed before another is allocated.
        return aligned(np.empty, n_bytes, np.uint8, PAGE_BYTES)

    def keep(self, block: np.ndarray) -> None:
        """Store an unused block of memory for reuse, and free the oldest beyond the limits."""
        if block.size > self.limit_bytes:
            self._large = {next(_keys): block}
            return
        self.idle[next(_keys)] = block
        held_bytes = 0
        for count, (key, idle) in enumerate(reversed(self.idle.copy().items())):
            held_bytes += idle.size
            if held_bytes > self.limit_bytes or count >= _MOST_BLOCKS:
                self.idle.pop(key, None)

    def clear(self) -> None:
        """Free all the memory that the pool keeps for reuse."""
        self.idle, self._large = {}, {}

    def lend(self, n_bytes: int) -> np.ndarray:
        """Return an array of ``n_bytes`` uninitialised bytes from the pool.

        The memory goes back to the pool once that array and all its views have been garbage
        collected.
        """
        block = self.take(n_bytes)
        # Every view keeps this array alive, so its end means that the block is unused.
        lent = np.frombuffer(block.data, np.uint8, n_bytes)
        weakref.finalize(lent, _give_back, weakref.ref(self), block).atexit = False
        return lent


def _give_back(owner: weakref.ref[Pool], block: np.ndarray) -> None:
    """Put a block of memory back in the pool that lent it, if that pool still exists."""
    if pool := owner():
        pool.keep(block)


shared = Pool(64 << 20, oversize=2)
_task_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)
# The idle blocks that tasks have left for later ones: no more lists than tasks have run at once.
_left: deque[list[np.ndarray]] = deque()


def _follow_worker() -> None:
    """Set how much freed memory the process keeps, from its Dask worker's threads and memory.

    If the worker is short of memory, also free the blocks that all pools keep for reuse, and unload
    numba's compiler. Dask cannot spill those, so they could keep a worker paused for ever.
    """
    threads, limit_bytes, used_bytes = host()
    wanted_bytes = max(threads, 2) * _SHARED_BYTES_PER_THREAD
    shared.limit_bytes = min(wanted_bytes, int(_SHARED_SHARE * limit_bytes))
    if used_bytes > _TIGHT_SHARE * limit_bytes:
        shared.clear()
        _left.clear()
        unload_compiler()


@contextmanager
def recycling(limit_bytes: int) -> Iterator[None]:
    """Return a context in which this module's `empty` reuses the memory of freed arrays.

    The context applies to this thread, and keeps up to ``limit_bytes`` of freed memory. On exit
    that memory is left for the next such context.
    """
    pool = Pool(limit_bytes, oversize=1.25)
    with suppress(IndexError):
        for block in [block for block in _left.pop() if block.size <= limit_bytes]:
            pool.keep(block)
    token = _task_pool.set(pool)
    try:
        yield
    finally:
        _task_pool.reset(token)
        _left.append(list(pool.idle.copy().values()))
        pool.clear()
        _follow_worker()


def empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialised array, which reuses freed memory inside a ``recycling`` block."""
    pool, dtype = _task_pool.get(), np.dtype(dtype)
    n_bytes = math.prod(shape) * dtype.itemsize
    if pool is None or n_bytes < _SMALLEST_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return pool.lend(n_bytes).view(dtype).reshape(shape)


class Buffers:
    """The scratch arrays of one file reader. Each has a name, its *role*, such as "chunk".

    Asking for a role again gives the same memory, if that is large enough.
    """

    def __init__(self) -> None:
        """Start with no scratch arrays. Each is allocated when it is first asked for."""
        self.blocks: dict[str, np.ndarray] = {}

    def bytes(self, role: str, count: int) -> np.ndarray:
        """Return ``count`` uninitialised bytes of the scratch buffer named ``role``.

        The next request with that name reuses the memory, so the result is valid only until then.
        """
        if role not in self.blocks or self.blocks[role].size < count:
            self.blocks.pop(role, None)
            # Compressed sizes vary a little, and pages never touched cost nothing.
            self.blocks[role] = shared.take(count + count // 32)
        return self.blocks[role][:count]

    def array(self, role: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialised array in the scratch buffer named ``role``.

        The next request with that name reuses the memory, so the result is valid only until then.
        """
        dtype = np.dtype(dtype)
        if dtype.hasobject or not dtype.itemsize:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.bytes(role, math.prod(shape) * dtype.itemsize))


@contextmanager
def borrow_buffers() -> Iterator[Buffers]:
    """Yield a set of named scratch arrays for one file reader.

    On exit their memory goes to the process's pool of freed memory, for other readers to reuse.
    """
    buffers = Buffers()
    yield buffers
    while buffers.blocks:
        _, block = buffers.blocks.popitem()
        if block.size <= shared.limit_bytes:
            shared.keep(block)
    _follow_worker()


def aligned(
    allocate: Callable[[int, DTypeLike], np.ndarray],
    length: int,
    dtype: DTypeLike,
    unit_bytes: int = _LINE_BYTES,
) -> np.ndarray:
    """Return a new 1-d array whose address is a multiple of ``unit_bytes``: a cache line or page.

    ``allocate`` is ``np.empty`` or ``np.zeros``. Vector instructions that straddle two lines take
    twice as long. A large allocation starts 16 bytes into a page, and on AMD's Zen 3 copying a
    file's pages to there takes four times as long.
    """
    room = allocate(length + unit_bytes, dtype)
    return room[-room.ctypes.data % unit_bytes // room.itemsize :][:length]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return the memory of a C-contiguous array as a vector of bytes, without copying."""
    return np.frombuffer(array.data, np.uint8)
