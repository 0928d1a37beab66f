"""Recycled temporaries.

A Dask worker hands freed memory straight back to the system, and faulting it in again costs
more than most kernels do.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_SMALLEST_BYTES = 2**16
_LINE_BYTES = 64
# Each request searches the idle blocks.
_MOST_BLOCKS = 32


class _Pool:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.idle: list[np.ndarray] = []
        # One block beyond the limit. It goes before any other array of such a size is made.
        self.large: list[np.ndarray] = []

    def take(self, n_bytes: int) -> np.ndarray:
        idle = self.idle if n_bytes <= self.limit_bytes else self.large
        fits = [i for i, block in enumerate(idle) if n_bytes <= block.size <= 1.25 * n_bytes]
        if not fits and idle is self.large:
            idle.clear()
        block = idle.pop(fits[-1]) if fits else _from_line(np.empty, n_bytes, np.uint8)
        # Every view keeps this array alive, so its end means that the block is unused.
        lent = np.frombuffer(block.data, np.uint8, n_bytes)
        weakref.finalize(lent, _give_back, weakref.ref(self), block).atexit = False
        return lent

    def keep(self, block: np.ndarray) -> None:
        if block.size > self.limit_bytes:
            self.large[:] = [block]
            return
        self.idle.append(block)
        del self.idle[:-_MOST_BLOCKS]
        while sum(idle.size for idle in self.idle) > self.limit_bytes:
            del self.idle[0]


def _give_back(owner: weakref.ref[_Pool], block: np.ndarray) -> None:
    if pool := owner():
        pool.keep(block)


_pool: ContextVar[_Pool | None] = ContextVar("pool", default=None)
# The idle blocks that tasks have left for later ones: no more lists than tasks have run at once.
_left: deque[list[np.ndarray]] = deque()


@contextmanager
def recycling(limit_bytes: int) -> Iterator[None]:
    """Within this block, on this thread, keep up to ``limit_bytes`` of freed arrays for reuse."""
    pool = _Pool(limit_bytes)
    with suppress(IndexError):
        for block in [block for block in _left.pop() if block.size <= limit_bytes]:
            pool.keep(block)
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)
        _left.append(pool.idle)
        pool.idle = []


def empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    pool, dtype = _pool.get(), np.dtype(dtype)
    n_bytes = math.prod(shape) * dtype.itemsize
    if pool is None or n_bytes < _SMALLEST_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return pool.take(n_bytes).view(dtype).reshape(shape)


def full(shape: Sequence[int], value: Any, dtype: DTypeLike) -> np.ndarray:
    array = empty(shape, dtype)
    array.fill(value)
    return array


def contiguous(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """``values`` in C order and of ``dtype``, copied only if need be."""
    if values.flags.c_contiguous and values.dtype == dtype:
        return values
    array = empty(values.shape, dtype)
    array[...] = values
    return array


def cast(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """``values`` themselves, wherever they lie, if they are of ``dtype``."""
    return values if values.dtype == dtype else contiguous(values, dtype)


def aligned(length: int, dtype: DTypeLike) -> np.ndarray:
    """Zeros that start at a cache line."""
    return _from_line(np.zeros, length, dtype)


def _from_line(make: Callable, length: int, dtype: DTypeLike) -> np.ndarray:
    """Vectors that straddle two cache lines take twice as long."""
    room = make(length + _LINE_BYTES, dtype)
    return room[-room.ctypes.data % _LINE_BYTES // room.itemsize :][:length]
