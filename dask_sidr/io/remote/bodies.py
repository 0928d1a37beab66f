"""Receive large HTTP replies into reused memory, since fresh pages cost as much as the bytes."""

from typing import TYPE_CHECKING

from dask_sidr import buffers

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_SMALLEST_BYTES, _LARGEST_BYTES = 128 << 10, 8 << 20


async def body_of(response: "ClientResponse") -> bytes | memoryview:
    """Return the whole body of an HTTP response."""
    n_bytes = 0 if "Content-Encoding" in response.headers else response.content_length or 0
    if not _SMALLEST_BYTES <= n_bytes <= _LARGEST_BYTES:
        return await response.read()
    # Rounding up to a power of two lets replies of different lengths use the same blocks.
    room = buffers.shared.lend(1 << (n_bytes - 1).bit_length()).data
    filled = 0
    async for part, _ in response.content.iter_chunks():
        room[filled : filled + len(part)] = part
        filled += len(part)
    return room[:filled]
