"""Keeps a web server's credentials from reaching any other server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from aiohttp import ClientHandlerType, ClientRequest, ClientResponse

_DEFAULT_PORTS = {"http": 80, "https": 443}
_PUBLIC_HEADERS = {
    *("host", "range", "accept", "accept-encoding", "user-agent", "proxy-authorization"),
}
# aiohttp also makes these headers for each host, from .netrc and from the cookies that it was sent.
_HEADER_OF_OPTION = {"auth": "authorization", "cookies": "cookie"}


@dataclass(frozen=True)
class Origin:
    """The scheme, host and port of a URL, which together name one server."""

    scheme: str
    host: str | None
    port: int | None

    @classmethod
    def of(cls, url: str) -> Self:
        parts = urlsplit(url)
        return cls(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme))

    def trusts(self, other: "Origin") -> bool:
        """Return whether ``other`` is the same server, or the same host's encrypted service."""
        is_plain = self == Origin("http", self.host, 80)
        return other == self or (is_plain and other == Origin("https", self.host, 443))


@dataclass(frozen=True)
class OriginGuard:
    """An aiohttp middleware that removes the user's headers from requests to any other server.

    aiohttp itself sends all but a few headers on to wherever a redirect points.
    """

    origin: Origin
    allowed: tuple[str, ...]

    @classmethod
    def of(cls, url: str, *options: Mapping[str, object]) -> Self:
        """Make the guard for a URL, given the options of its session and of its requests."""
        from yarl import URL

        given = {_HEADER_OF_OPTION.get(name) for each in options for name in each}
        for each in options:
            if isinstance(headers := each.get("headers"), Mapping):
                given.update(name.lower() for name in headers)
        allowed = _PUBLIC_HEADERS | (set(_HEADER_OF_OPTION.values()) - given)
        return cls(Origin.of(str(URL(url))), tuple(sorted(allowed)))

    async def __call__(
        self, request: "ClientRequest", send: "ClientHandlerType"
    ) -> "ClientResponse":
        if not self.origin.trusts(Origin.of(str(request.url))):
            for name in {name.lower() for name in request.headers}.difference(self.allowed):
                del request.headers[name]
        return await send(request)
