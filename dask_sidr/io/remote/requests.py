"""Asks for a range of an object's bytes, and gets the object's version in the same answer.

fsspec supplies the connections, and so gives meaning to users' ``storage_options``. Its own reads
do not say which version they got, so HTTP and S3 are asked through its sessions.
"""

import asyncio
import functools
import os
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import fsspec
import tenacity
from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem

from dask_sidr.compat import fsspec as internals
from dask_sidr.errors import SidrValueError
from dask_sidr.io.remote.bodies import body_of
from dask_sidr.io.remote.faults import RETRY, Refused, retried
from dask_sidr.io.remote.origins import OriginGuard
from dask_sidr.io.remote.secrets import parts_of, without_credentials

if TYPE_CHECKING:
    from aiohttp import StreamReader

T = TypeVar("T")
Span = tuple[int, int | None]
"""The start and stop of some bytes, as in a slice."""
Info = Mapping[str, Any]
"""An object's size and version, under fsspec's names."""
CONCURRENCY = 100
"""The most requests that one process has under way. It is aiohttp's limit on connections."""
# From a server that ignores ranges, no larger object is fetched whole.
_MOST_UNRANGED_BYTES = 16 << 20
_SILENT_SECONDS = 60
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_WEB_URL = re.compile(r"(?:^|::)(?P<url>(?P<scheme>https?)://.*)")
# What follows the first colon is no port, so it is a password, and a parser would cut it short.
_BROKEN_LOGIN = re.compile(r"[^:]*:(?!\d+/).*[/?#]")
_one_at_a_time = threading.Lock()


class Reply(NamedTuple):
    """The bytes that a request gave, and the size and version of the object that they are from."""

    data: bytes | memoryview
    info: Info


class Target(Protocol):
    """An object that ranges are read from. ``path`` tells it from others, and may be secret."""

    @property
    def path(self) -> str:
        """Return the object's address."""

    def fetch(self, start: int, stop: int | None) -> "Future[Reply]":
        """Start fetching the bytes ``[start:stop]``. A negative ``start`` counts from the end."""


class Range(NamedTuple):
    """Bytes that will be needed. ``size`` may be a guess, and ``reply`` is set if they are here."""

    target: Target
    start: int
    stop: int | None
    size: int
    reply: Reply | None = None


def connect(url: str, options: Mapping[str, Any]) -> tuple[AbstractFileSystem, str]:
    """Return a URL's file system, and its path there."""
    if any(_BROKEN_LOGIN.match(parts.login) for parts in parts_of(url)):
        raise SidrValueError(
            f"the password in {without_credentials(url)!r} holds '/', '?' or '#'; write those as "
            "%2F, %3F and %23, or pass the password in storage_options"
        )
    url, options = _without_caches(url, options)
    if web := _WEB_URL.search(url):
        options = _guarded(web, options)
    if url.startswith(("s3://", "s3a://")):
        # botocore has ten connections, and would repeat each of our tries after long waits.
        tuned = {"max_pool_connections": CONCURRENCY, "retries": {"total_max_attempts": 1}}
        options = {**options, "config_kwargs": tuned | dict(options.get("config_kwargs") or {})}
    return fsspec.url_to_fs(url, **options)


def _without_caches(url: str, options: Info) -> tuple[str, Info]:
    """Leave out fsspec's caches, which would give old bytes under the server's new version."""
    *outer, last = url.split("::")
    kept = [link for link in outer if link.removesuffix("://") not in _CACHES]
    if kept == outer:
        return url, options
    protocols = {link.partition("://")[0] for link in (*kept, last)}
    # Options that name no protocol are for the first link of the chain.
    keeps_first = kept[:1] == outer[:1]
    names = options.keys() - set(_CACHES) if keeps_first else options.keys() & protocols
    return "::".join([*kept, last]), {name: options[name] for name in names}


def _guarded(web: re.Match[str], options: Info) -> Info:
    """Add the middleware that keeps a web server's credentials from following its redirects."""
    scheme, is_chained = web["scheme"], web.start("url") > 0
    others = {name: value for name, value in options.items() if name != scheme}
    own = {**options.get(scheme, {}), **({} if is_chained else others)}
    session = own.get("client_kwargs") or {}
    guard = OriginGuard.of(web["url"], own, session)
    own["middlewares"] = (*own.get("middlewares", session.get("middlewares", ())), guard)
    return {**others, scheme: own} if is_chained else own


def is_concurrent(system: AbstractFileSystem) -> bool:
    """Return whether a file system can serve many requests at once.

    Archives, caches and sessions such as SFTP's cannot.
    """
    return isinstance(system, AsyncFileSystem) and not hasattr(system, "references")


def is_http(system: AbstractFileSystem) -> bool:
    """Return whether a file system is that of a plain web server."""
    return is_concurrent(system) and "http" in system.protocol


def concurrently(function: Callable[..., T], items: Iterable[object]) -> list[T]:
    """Call ``function`` on each item in threads, and return the results in order.

    The first error cancels the calls that have not begun.
    """
    pool = ThreadPoolExecutor(CONCURRENCY // 2, "sidr-request")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def meanwhile(check: Callable[..., object], items: Iterable[object]) -> Iterator[None]:
    """Call ``check`` on each item in threads while the block runs.

    The first item's error is raised afterwards, also in place of an error of the block.
    """
    pool = ThreadPoolExecutor(CONCURRENCY // 2, "sidr-request")
    outcomes = pool.map(check, items)
    try:
        try:
            yield
        except Exception:
            list(outcomes)
            raise
        list(outcomes)
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the threads in which the process with this id makes blocking requests."""
    return ThreadPoolExecutor(CONCURRENCY // 2, "sidr-request")


@functools.cache
def _turns(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Return the semaphore that limits how many requests an event loop has under way."""
    return asyncio.Semaphore(CONCURRENCY)


def in_background(function: Callable[..., T], *args: Any) -> "Future[T]":
    """Run a blocking request in a shared thread, and return its future.

    It must not wait for another request that was started here, or the threads could run out.
    """
    return _pool(os.getpid()).submit(function, *args)


@dataclass(frozen=True, repr=False)
class Url:
    """An object of an fsspec file system."""

    system: AbstractFileSystem
    path: str

    def fetch(self, start: int, stop: int | None) -> "Future[Reply]":
        """Start fetching the bytes ``[start:stop]`` of the object, with its version."""
        return self._ask((start, stop))

    def head(self) -> "Future[Reply]":
        """Fetch the object's version without its contents."""
        return self._ask(None)

    def _ask(self, span: Span | None) -> "Future[Reply]":
        """Start a request for ``span``, or for the version alone, in the file system's own way."""
        if is_http(self.system) or (is_concurrent(self.system) and "s3" in self.system.protocol):
            request = self._over_http if is_http(self.system) else self._from_s3
            return asyncio.run_coroutine_threadsafe(_in_turn(request, span), self.system.loop)
        return in_background(retried, self._from_any, span)

    def _from_any(self, span: Span | None) -> Reply:
        """Read ``span`` and then the version through fsspec's ordinary, blocking methods."""
        with nullcontext() if is_concurrent(self.system) else _one_at_a_time:
            data = self.system.cat_file(self.path, span[0] or None, span[1]) if span else b""
            # Asked for second, so that it shows any change that the data may have.
            self.system.invalidate_cache(self.path)
            if (info := self.system.info(self.path))["type"] == "directory":
                raise FileNotFoundError
            return Reply(data, info)

    async def _over_http(self, span: Span | None, ranged: bool = True) -> Reply:
        """Make one HTTP request for ``span``, or for the version alone, and check the answer.

        If not ``ranged``, the whole object is fetched and the span is cut out of it.
        """
        import aiohttp

        session, options = await self.system.set_session(), dict(self.system.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        wanted = span and _range_header(*span)
        headers |= {"Range": wanted} if ranged and wanted else {}
        if "timeout" not in self.system.client_kwargs:
            silent = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
            options.setdefault("timeout", silent)
        url, method = self.system.encode_url(self.path), "GET" if span else "HEAD"
        async with session.request(method, url, headers=headers, **options) as response:
            status, given = response.status, response.headers
            if not span and status in (403, 405, 501):  # A signed URL is good for GET alone.
                return await self._over_http((0, 1))
            if status == 404:
                raise FileNotFoundError
            if status not in (200, 206, 416):
                raise Refused(status, given)
            info: dict = {k: given[k] for k in ("ETag", "Last-Modified", "Date") if k in given}
            is_compressed = given.get("Content-Encoding", "identity") not in ("", "identity")
            if status != 200:
                try:
                    data = await body_of(response) if status == 206 else b""
                    return _ranged(data, span or (0, None), given.get("Content-Range", ""), info)
                except (OSError, aiohttp.ClientPayloadError):
                    if not (is_compressed and ranged):
                        raise
                # The range was one of the compressed bytes, which are of use only as a whole.
                return await self._over_http(span, ranged=False)
            if not span:
                # Without an ETag, the size is part of the version, and must be the object's own.
                if "ETag" not in info and (is_compressed or response.content_length is None):
                    return await self._over_http((0, 1))
                return Reply(b"", {"size": response.content_length, **info})
            data = await _whole(response.content) if wanted else await body_of(response)
            return Reply(data[slice(*span)], {"size": len(data), **info})

    async def _from_s3(self, span: Span | None) -> Reply:
        """Make one S3 request for ``span``, or for the version alone, and check the answer."""
        wanted = span and _range_header(*span)
        answer = await internals.ask_s3(self.system, self.path, bool(span), wanted)
        info = {k: answer[k] for k in ("ETag", "LastModified") if k in answer}
        data = b""
        if span:
            try:
                data = await answer["Body"].read()
            finally:
                answer["Body"].close()
        if span and "ContentRange" in answer:
            return _ranged(data, span, answer["ContentRange"], info)
        return Reply(data[slice(*span or (0, 0))], {"size": answer["ContentLength"], **info})


async def _in_turn(request: Callable[[Span | None], Awaitable[Reply]], span: Span | None) -> Reply:
    """Make a request once fewer than ``CONCURRENCY`` are under way. Retry transient failures."""
    # tenacity's asynchronous class would take half as long as the request itself.
    waits: list[float] = []
    for attempt in tenacity.Retrying(**RETRY, sleep=waits.append):
        if waits:
            await asyncio.sleep(waits.pop())
        with attempt:
            async with _turns(asyncio.get_running_loop()):
                return await request(span)
    raise AssertionError("tenacity raises the last failure")


def _range_header(start: int, stop: int | None) -> str | None:
    """Return the HTTP Range header for ``[start:stop]``, or None for the whole object."""
    if stop is not None:
        return f"bytes={start}-{stop - 1}"
    return None if not start else f"bytes={start}" + "-" * (start > 0)


def _ranged(data: bytes | memoryview, span: Span, header: str, info: Info) -> Reply:
    """Return a partial answer as a Reply, after checking its Content-Range ``header``.

    It is an error if the bytes are not those of ``span``, or are too few.
    """
    if not (found := re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+)", header.strip())):
        raise OSError("the server does not say which bytes it sent, so it cannot be read in parts")
    due = range(int(found[2]))[slice(*span)]
    if due and (found[1] is None or int(found[1]) != due.start or len(data) > len(due)):
        raise OSError("the server sent other bytes than those asked for")
    if len(data) < len(due):
        raise ConnectionError(f"the answer ended after {len(data):,} of {len(due):,} bytes")
    return Reply(data, {"size": int(found[2]), **info})


async def _whole(content: "StreamReader") -> bytes:
    """Read the whole body from a server that ignored the range. Raise if it is too large."""
    data = bytearray()
    async for part in content.iter_any():
        data += part
        if len(data) > _MOST_UNRANGED_BYTES:
            raise OSError(
                "the server ignores requests for byte ranges, and the file is too large to fetch "
                "whole for each read, so download it"
            )
    return bytes(data)
