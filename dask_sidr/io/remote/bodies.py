"""Receives large answers into memory that is used again: fresh pages cost as much as the bytes."""

import weakref
from collections import deque
from typing import Any

import numpy as np

_SMALLEST_BYTES, _LARGEST_BYTES = 128 << 10, 8 << 20
# Freed blocks by their size, which is a power of two. Each size keeps the same amount.
_spare: dict[int, deque[np.ndarray]] = {
    size: deque(maxlen=_LARGEST_BYTES // size) for size in (_SMALLEST_BYTES << n for n in range(7))
}


def _room(n_bytes: int) -> memoryview:
    size = 1 << (n_bytes - 1).bit_length()
    try:
        block = _spare[size].pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    # Every view keeps this array alive, so its end means that the block is unused.
    lent = np.frombuffer(block.data, np.uint8, n_bytes)
    weakref.finalize(lent, _spare[size].append, block).atexit = False
    return lent.data


async def body_of(response: Any) -> Any:
    """All the bytes of an aiohttp response."""
    n_bytes = 0 if "Content-Encoding" in response.headers else response.content_length or 0
    if not _SMALLEST_BYTES <= n_bytes <= _LARGEST_BYTES:
        return await response.read()
    room, filled = _room(n_bytes), 0
    async for part, _ in response.content.iter_chunks():
        room[filled : filled + len(part)] = part
        filled += len(part)
    return room[:filled]
