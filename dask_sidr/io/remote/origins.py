"""Keeps a web server's credentials from reaching any other server."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from aiohttp import ClientHandlerType, ClientRequest, ClientResponse
    from yarl import URL

_PUBLIC_HEADERS = {
    *("host", "range", "accept", "accept-encoding", "user-agent", "proxy-authorization"),
}
# aiohttp also makes these headers for each host, from .netrc and from the cookies that it was sent.
_HEADER_OF_OPTION = {"auth": "authorization", "cookies": "cookie"}


def _origin(url: "URL") -> str:
    """Return the scheme, host and port of a URL, which together name one server."""
    return f"{url.scheme}://{url.raw_host}:{url.port}"


@dataclass(frozen=True)
class OriginGuard:
    """An aiohttp middleware that removes the user's headers from requests to any other server.

    aiohttp itself sends all but a few headers on to wherever a redirect points. ``trusted``
    names the servers that get all headers, and ``allowed`` the headers that any server gets.
    """

    trusted: tuple[str, ...]
    allowed: tuple[str, ...]

    @classmethod
    def of(cls, url: str, *options: Mapping[str, object]) -> Self:
        """Make an aiohttp middleware that sends the user's headers only to the server of ``url``.

        It keeps credentials from following a redirect. ``options`` are those of the session and of
        its requests, and show which headers the user set.
        """
        from yarl import URL

        given = {_HEADER_OF_OPTION.get(name) for each in options for name in each}
        for each in options:
            if isinstance(headers := each.get("headers"), Mapping):
                given.update(name.lower() for name in headers)
        allowed = _PUBLIC_HEADERS | (set(_HEADER_OF_OPTION.values()) - given)
        # A plain web server may redirect to the encrypted service of the same host.
        own = _origin(URL(url))
        encrypted = re.sub("^http(://.*):80$", r"https\1:443", own)
        return cls((own, encrypted), tuple(sorted(allowed)))

    async def __call__(
        self, request: "ClientRequest", send: "ClientHandlerType"
    ) -> "ClientResponse":
        """Send an HTTP request, first removing the user's headers if it goes to another server.

        Only the server that the user named is trusted with them, and not one that it redirects to.
        """
        if _origin(request.url) not in self.trusted:
            for name in {name.lower() for name in request.headers}.difference(self.allowed):
                del request.headers[name]
        return await send(request)
