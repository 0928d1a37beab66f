"""aiohttp's undocumented names."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiohttp import ClientResponse


def end_body(response: "ClientResponse") -> None:
    """Tell aiohttp that a response's body has ended, though its parser did not see all of it.

    The connection then returns to its pool, and gets a new parser with its next request.
    """
    response.content.feed_eof()


def note_activity(response: "ClientResponse") -> None:
    """Restart the clock that limits how long a response's server may be silent."""
    if (connection := response.connection) and connection.protocol:
        connection.protocol.start_timeout()
