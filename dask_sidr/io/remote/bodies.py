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
    """Read the whole body of an HTTP response, straight into reused memory if it is large."""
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
    """An asyncio protocol that receives large HTTP bodies straight into a given buffer.

    It stands between a connection and aiohttp, to which it passes all other bytes.
    """

    def __init__(self, handler: asyncio.Protocol) -> None:
        """Wrap aiohttp's protocol ``handler``, so that large bodies can be received around it.

        All the connection's other bytes, and its end, are passed on to ``handler``.
        """
        self._handler, self._passed = handler, memoryview(bytearray(_PASSED_BYTES))
        self._room = self._passed[:0]
        self._response: ClientResponse | None = None

    async def fill(self, room: memoryview, response: "ClientResponse") -> None:
        """Receive the rest of an HTTP response's body straight into the buffer ``room``.

        Raise on a timeout or a broken connection, as aiohttp's own read does.
        """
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
        """Return the memory into which asyncio is to receive the connection's next bytes.

        That is the unfilled part of a large body's buffer, or else a small buffer for aiohttp.
        """
        return self._room or self._passed

    def buffer_updated(self, nbytes: int) -> None:
        """Handle asyncio's notice that ``nbytes`` bytes were received on the connection.

        If they belong to a large body that is received directly, move on in its buffer, and end the
        response once that is full. Otherwise pass them to aiohttp.
        """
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
