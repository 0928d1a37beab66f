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
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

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


@dataclass(frozen=True, repr=False)
class Target:
    """A file, URL or key of a store, whose bytes are fetched in the background.

    ``path`` tells it from others, and may hold secrets. ``ask`` starts a request for a span of its
    bytes or, given None, for its version alone.
    """

    path: str
    ask: Callable[[Span | None], "Future[Reply]"]

    def fetch(self, start: int = 0, stop: int | None = None) -> "Future[Reply]":
        """Start fetching the bytes ``[start:stop]``. A negative ``start`` counts from the end."""
        return self.ask((start, stop))

    def head(self) -> "Future[Reply]":
        """Start fetching the object's size and version, without its contents."""
        return self.ask(None)


class Range(NamedTuple):
    """The bytes ``[start:stop]`` of a target, of which there are about ``size``.

    ``request`` is set once they have been asked for. If it fetches neighbouring ranges too, its
    bytes begin ``lead`` bytes before ``start``.
    """

    target: Target
    start: int = 0
    stop: int | None = None
    size: int = 0
    request: "Future[Reply] | None" = None
    lead: int = 0

    def fetch(self) -> "Future[Reply]":
        """Return a future of this byte range's contents, starting a request unless it has one."""
        return self.request or self.target.fetch(self.start, self.stop)


def connect(url: str, options: Mapping[str, Any]) -> tuple[AbstractFileSystem, str]:
    """Return the fsspec file system for a URL and storage options, and the URL's path on it."""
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
    """Return a chained URL and its options without fsspec's caches, such as ``simplecache::``.

    A cache would give old bytes under the server's new version.
    """
    *outer, last = url.split("::")
    kept = [link for link in outer if link.removesuffix("://") not in _CACHES]
    protocols = {link.partition("://")[0] for link in (*kept, last)}
    # Options that name no protocol are for the first link of the chain.
    wanted = options.keys() - set(_CACHES) if kept[:1] == outer[:1] else protocols
    return "::".join([*kept, last]), {k: v for k, v in options.items() if k in wanted}


def _guarded(web: re.Match[str], options: Info) -> Info:
    """Return storage options with a middleware that keeps credentials from following redirects.

    ``web`` is the match of the web server's URL, which may be the last link of an fsspec chain.
    """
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
    with ThreadPoolExecutor(CONCURRENCY // 2, "sidr-request") as pool:
        return list(pool.map(function, items))


@contextmanager
def meanwhile(check: Callable[..., object], items: Iterable[object]) -> Iterator[None]:
    """Call ``check`` on each item in background threads while the ``with`` block runs.

    On exit, wait for the calls, and raise the error of the first item that failed. That also
    replaces any error of the block itself.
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
    """Return the cached thread pool for blocking requests of the process with this id."""
    return ThreadPoolExecutor(CONCURRENCY // 2, "sidr-request")


@functools.cache
def _turns(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Return the semaphore that limits how many requests an event loop has under way."""
    return asyncio.Semaphore(CONCURRENCY)


def in_background(function: Callable[..., T], *args: Any) -> "Future[T]":
    """Start the blocking call ``function(*args)`` in a shared thread pool, and return its future.

    The call must not wait for another that was started in this way, or the threads could run out.
    """
    return _pool(os.getpid()).submit(function, *args)


def target_at(system: AbstractFileSystem, path: str) -> Target:
    """Return an object that fetches byte ranges of the file at ``path``, in the background.

    Each reply includes the file's version, and transient failures are retried.
    """
    if is_http(system):
        return Target(path, partial(_on_event_loop, _over_http, system, path))
    if is_concurrent(system) and "s3" in system.protocol:
        return Target(path, partial(_on_event_loop, _from_s3, system, path))
    return Target(path, partial(in_background, retried, _from_any, system, path))


def _from_any(system: AbstractFileSystem, path: str, span: Span | None) -> Reply:
    """Read the bytes ``span`` (start, stop) of a file, and then its size and version.

    This uses fsspec's ordinary, blocking methods, and so suits any file system. If ``span`` is
    None, no bytes are read.
    """
    with nullcontext() if is_concurrent(system) else _one_at_a_time:
        data = system.cat_file(path, span[0] or None, span[1]) if span else b""
        # Asked for second, so that it shows any change that the data may have.
        return Reply(data, current_info(system, path))


def current_info(system: AbstractFileSystem, path: str) -> Info:
    """Ask a file system for a file's size and version, ignoring any listing that it has cached.

    Raise FileNotFoundError if nothing is at the path, or a folder.
    """
    system.invalidate_cache(path)
    if (info := system.info(path))["type"] == "directory":
        raise FileNotFoundError
    return info


async def _over_http(
    system: AsyncFileSystem, path: str, span: Span | None, ranged: bool = True
) -> Reply:
    """Fetch the bytes ``span`` (start, stop) of a file over HTTP, with its size, ETag and date.

    If ``span`` is None, only those details are wanted. Raise on an error status, or if other bytes
    arrive. If not ``ranged``, the whole file is fetched and the span is cut out of it.
    """
    import aiohttp

    session, options = await system.set_session(), dict(system.kwargs)
    headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
    wanted = span and _range_header(*span)
    headers |= {"Range": wanted} if ranged and wanted else {}
    if "timeout" not in system.client_kwargs:
        silent = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        options.setdefault("timeout", silent)
    url, method = system.encode_url(path), "GET" if span else "HEAD"
    async with session.request(method, url, headers=headers, **options) as response:
        status, given = response.status, response.headers
        is_compressed = given.get("Content-Encoding", "identity") not in ("", "identity")
        # Without an ETag, the size is part of the version, and must be the object's own.
        lacks_size = "ETag" not in given and (is_compressed or response.content_length is None)
        # A signed URL is good for GET alone.
        if not span and (status in (403, 405, 501) or (status == 200 and lacks_size)):
            return await _over_http(system, path, (0, 1))
        if status == 404:
            raise FileNotFoundError
        if status not in (200, 206, 416):
            raise Refused(status, given)
        info: dict = {k: given[k] for k in ("ETag", "Last-Modified", "Date") if k in given}
        if status != 200:
            try:
                data = await body_of(response) if status == 206 else b""
                return _ranged(data, span or (0, None), given.get("Content-Range", ""), info)
            except (OSError, aiohttp.ClientPayloadError):
                if not (is_compressed and ranged):
                    raise
            # The range was one of the compressed bytes, which are of use only as a whole.
            return await _over_http(system, path, span, ranged=False)
        if not span:
            return Reply(b"", {"size": response.content_length, **info})
        data = await _whole(response.content) if wanted else await body_of(response)
        return Reply(data[slice(*span)], {"size": len(data), **info})


async def _from_s3(system: AsyncFileSystem, path: str, span: Span | None) -> Reply:
    """Fetch the bytes ``span`` (start, stop) of an S3 object, with its size, ETag and date.

    If ``span`` is None, only those details are fetched. Raise if other bytes arrive.
    """
    answer = await internals.ask_s3(system, path, bool(span), span and _range_header(*span))
    info = {k: answer[k] for k in ("ETag", "LastModified") if k in answer}
    if not span:
        return Reply(b"", {"size": answer["ContentLength"], **info})
    with closing(answer["Body"]) as body:
        data = await body.read()
    if "ContentRange" in answer:
        return _ranged(data, span, answer["ContentRange"], info)
    return Reply(data[slice(*span)], {"size": answer["ContentLength"], **info})


def _on_event_loop(
    request: Callable[..., Awaitable[Reply]], system: AsyncFileSystem, path: str, span: Span | None
) -> "Future[Reply]":
    """Start ``request(system, path, span)`` on the file system's event loop, with retries."""
    coroutine = _in_turn(partial(request, system, path, span))
    return asyncio.run_coroutine_threadsafe(coroutine, system.loop)


async def _in_turn(request: Callable[[], Awaitable[Reply]]) -> Reply:
    """Make a request once fewer than ``CONCURRENCY`` are under way. Retry transient failures."""
    # tenacity's asynchronous class would take half as long as the request itself.
    waits: list[float] = []
    for attempt in tenacity.Retrying(**RETRY, sleep=waits.append):
        if waits:
            await asyncio.sleep(waits.pop())
        with attempt:
            async with _turns(asyncio.get_running_loop()):
                return await request()
    raise AssertionError("tenacity raises the last failure")


def _range_header(start: int, stop: int | None) -> str | None:
    """Return the HTTP Range header for ``[start:stop]``, or None for the whole object."""
    if stop is not None:
        return f"bytes={start}-{stop - 1}"
    return None if not start else f"bytes={start}" + "-" * (start > 0)


def _ranged(data: bytes | memoryview, span: Span, header: str, info: Info) -> Reply:
    """Check the body of a partial HTTP response, and return it with the file's size and ``info``.

    ``header`` is its Content-Range. Raise if the bytes are not those of ``span`` (start, stop), or
    are too few.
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
    """Read the whole body from a server that ignored the Range header. Raise if it is too large."""
    data = bytearray()
    async for part in content.iter_any():
        data += part
        if len(data) > _MOST_UNRANGED_BYTES:
            raise OSError(
                "the server ignores requests for byte ranges, and the file is too large to fetch "
                "whole for each read, so download it"
            )
    return bytes(data)
