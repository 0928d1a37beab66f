"""Receive large HTTP replies straight into reused memory.

aiohttp would copy each byte twice more, both times into fresh pages, which costs several times as
much as receiving it.
"""

import asyncio
from typing import TYPE_CHECKING, cast

from dask_sidr import buffers
from dask_sidr.compat.aiohttp import end_body, note_activity

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_SMALLEST_BYTES, _LARGEST_BYTES = 128 << 10, 16 << 20
# At most so much of a body arrives in one read with its headers, and so passes through aiohttp.
_PASSED_BYTES = 16 << 10


async def body_of(response: "ClientResponse") -> bytes | memoryview:
    """Return the whole body of an HTTP response."""
    is_encoded = "Content-Encoding" in response.headers or "Transfer-Encoding" in response.headers
    n_bytes = 0 if is_encoded else response.content_length or 0
    if not _SMALLEST_BYTES <= n_bytes <= _LARGEST_BYTES:
        return await response.read()
    # Rounding up to a power of two lets replies of different lengths use the same blocks.
    body = room = buffers.shared.lend(1 << (n_bytes - 1).bit_length()).data[:n_bytes]
    while part := response.content.read_nowait():
        room[: len(part)], room = part, room[len(part) :]
    if room:
        if not (transport := response.connection and response.connection.transport):
            raise ConnectionError(f"the answer ended {len(room):,} bytes early")
        if not isinstance(receiver := transport.get_protocol(), _Receiver):
            transport.set_protocol(receiver := _Receiver(cast(asyncio.Protocol, receiver)))
        await receiver.fill(room, response)
    return body


class _Receiver(asyncio.BufferedProtocol):
    """Stands between a connection and aiohttp, and passes on all but the rest of a large body."""

    def __init__(self, handler: asyncio.Protocol) -> None:
        """Pass the connection's bytes, and its end, on to aiohttp's ``handler``."""
        self._handler, self._passed = handler, memoryview(bytearray(_PASSED_BYTES))
        self._room = self._passed[:0]
        self._response: ClientResponse | None = None

    async def fill(self, room: memoryview, response: "ClientResponse") -> None:
        """Fill ``room`` with the rest of a response's body, or raise as aiohttp's own read does."""
        self._room, self._response = room, response
        try:
            await response.content.readany()  # It gets no bytes, but has aiohttp's time limits.
            if self._response is response:
                raise ConnectionError(f"the answer ended {len(self._room):,} bytes early")
        finally:
            # Once the body is complete, the connection may already serve another response.
            if self._response is response:
                self._room, self._response = self._passed[:0], None
                response.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        """Return the memory that the next bytes are to be received into."""
        return self._room or self._passed

    def buffer_updated(self, nbytes: int) -> None:
        """Count the bytes that have arrived for a body, or hand any others to aiohttp."""
        if (response := self._response) is None:
            self._handler.data_received(bytes(self._passed[:nbytes]))
        elif nbytes < len(self._room):
            self._room = self._room[nbytes:]
            note_activity(response)
        else:
            self._room, self._response = self._passed[:0], None
            end_body(response)

    def connection_lost(self, exc: Exception | None) -> None:
        """Tell aiohttp that the connection has ended, which fails any unfinished body."""
        self._handler.connection_lost(exc)
