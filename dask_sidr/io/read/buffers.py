"""Reusable memory for readers: a fresh large array costs as much in page faults as filling it."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

_KEPT_BYTES = 48 << 20
"""The most that one reader leaves allocated for the next."""
_LINE_BYTES = 64
"""Buffers start at a cache line. A large allocation starts 16 bytes into a page, and on AMD's
Zen 3 the system takes four times as long to copy a file's pages to such a place."""


class Buffers:
    """Arrays by role. Asking for a role again gives the same memory."""

    def __init__(self) -> None:
        self._blocks: dict[str, np.ndarray] = {}

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in self._blocks.values())

    def bytes(self, role: str, count: int) -> np.ndarray:
        if role not in self._blocks or self._blocks[role].size < count:
            self._blocks.pop(role, None)
            # Compressed sizes vary a little, and pages never touched cost nothing.
            block = np.empty(count + count // 32 + _LINE_BYTES, np.uint8)
            self._blocks[role] = block[-block.ctypes.data % _LINE_BYTES :]
        return self._blocks[role][:count]

    def array(self, role: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        dtype = np.dtype(dtype)
        if dtype.hasobject or not dtype.itemsize:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.bytes(role, math.prod(shape) * dtype.itemsize))


_idle: deque[Buffers] = deque()


@contextmanager
def borrow_buffers() -> Iterator[Buffers]:
    """Buffers that nobody else is using. No more sets exist than readers have run at once."""
    try:
        buffers = _idle.pop()
    except IndexError:
        buffers = Buffers()
    yield buffers
    if buffers.nbytes <= _KEPT_BYTES:
        _idle.append(buffers)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a C-contiguous array."""
    return np.frombuffer(array.data, np.uint8)
