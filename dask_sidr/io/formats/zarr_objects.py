"""Find the objects of a Zarr store that is not a local folder, and ask for their versions.

An *object* is what a store keeps under one key: a chunk, a shard or some metadata. Its *target* is
the URL or file that has its bytes. With references, one target may hold many objects.
"""

import asyncio
import html
import json
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NoReturn, TypeVar
from urllib.parse import unquote, urljoin

from fsspec import AbstractFileSystem
from toolz import partition_all
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import (
    ByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)

from dask_sidr.compat.zarr import get_bytes
from dask_sidr.errors import SidrOSError
from dask_sidr.io.files import NODE_METADATA, File
from dask_sidr.io.formats.zarr_versions import Versions
from dask_sidr.io.remote import ahead
from dask_sidr.io.remote.faults import retried, status_of
from dask_sidr.io.remote.listing import children_of, files_under
from dask_sidr.io.remote.requests import (
    Info,
    Range,
    Reply,
    Span,
    Target,
    current_info,
    in_background,
    is_http,
    target_at,
)
from dask_sidr.io.stores import StoreFile

T = TypeVar("T")
METADATA = (*NODE_METADATA, ".zattrs", ".zmetadata")
_HEADS_AT_ONCE = 1024
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=(["'])(?P<url>.*?)\1""", re.IGNORECASE)


def is_denial(error: BaseException) -> bool:
    """Return whether an error means that access was refused."""
    return isinstance(error, PermissionError) or status_of(error) in (401, 403)


@contextmanager
def _unless_absent_or_denied() -> Iterator[None]:
    """Suppress an error which says that a path does not exist, or that access to it is refused."""
    try:
        yield
    except OSError as error:
        if not (isinstance(error, FileNotFoundError) or is_denial(error)):
            raise


def number_in_grid(key: str, grid: Sequence[int]) -> int:
    """Return the flat index, in C order, of the chunk with a Zarr key such as "c/1/2" or "1.2".

    ``grid`` is the number of chunks along each axis.
    """
    number = 0
    for digits, count in zip(re.findall(r"\d+", key), grid, strict=False):
        number = number * count + int(digits)
    return number


@dataclass(frozen=True)
class Objects(ABC):
    """Fetches a Zarr store's chunks, shards and metadata by key. Its caches are not pickled."""

    file: File

    def __getstate__(self) -> dict[str, File]:
        """Pickle only the store's location."""
        return {"file": self.file}

    @abstractmethod
    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        """Return the file or URL, and the range in it, of bytes ``start:stop`` of a Zarr object.

        They are not fetched. Return None if ``key`` is known to be absent.
        """

    def path_of(self, key: str) -> str:
        """Return the path or URL of the file that holds the Zarr object ``key``, or "" if none."""
        return where.target.path if (where := self.locate(key)) else ""

    def names(self, folder: str) -> set[str]:
        """Return the names in a folder of the store, or an empty set if it cannot be listed."""
        return set()

    @property
    def on_web_server(self) -> bool:
        """Return whether the store is read over plain HTTP, which has no true listings."""
        return False

    @property
    def other_files(self) -> list[File]:
        """Return the files and folders, other than its own path, that hold the Zarr store's data.

        There are none by default.
        """
        return []

    def listing(self, folder: str) -> Versions | None:
        """Return the size, date and ETag of each file under a folder of the Zarr store, by path.

        Return None if the store cannot be listed, which is the default.
        """
        return None

    def versions(self, keys: Iterable[str]) -> Versions:
        """Request the size, date and ETag of the files that hold these Zarr keys, concurrently.

        The result is by each file's path or URL, with None for one that does not exist.
        """
        located = ((key, self.locate(key)) for key in keys)
        targets = {at.target.path: (key, at.target) for key, at in located if at and not at.request}
        found: dict[str, Info | None] = {}
        for some in partition_all(_HEADS_AT_ONCE, targets.values()):
            for key, asked in [(key, Range(target, request=target.head())) for key, target in some]:
                reply = self.read(key, asked)
                found[asked.target.path] = reply and reply.info
        return found

    def get(self, key: str, start: int = 0, stop: int | None = None) -> Reply | None:
        """Fetch bytes ``start:stop`` of the Zarr object ``key``, or return None if it is absent.

        The reply also has the size and version of the file that the bytes are from.
        """
        where = self.locate(key, start, stop)
        return where and self.read(key, where)

    def read(self, key: str, where: Range) -> Reply | None:
        """Fetch the byte range ``where`` of the Zarr object ``key``, or take it from the prefetch.

        Return the bytes with their version, or None if the file does not exist. Denied access to
        metadata that the store does not need also gives None.
        """
        try:
            return (not where.request and ahead.announced(where)) or where.fetch().result()
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            if is_missing or (is_denial(error) and self._is_other_metadata(key)):
                return None
            raise

    def _is_other_metadata(self, key: str) -> bool:
        """Return whether ``key`` is Zarr metadata that may count as absent when access is denied.

        That is so if its group or array has other, readable metadata, and does not need this. A
        bucket that may not be listed denies access to keys that do not exist, and Zarr finds the
        kind and format of a node by trying them all. A denied chunk is never taken for absent.
        """
        folder, name = posixpath.split(key)
        if name in (*NODE_METADATA, ".zmetadata"):
            return any(self._readable(folder, other) for other in NODE_METADATA if other != name)
        if name != ".zattrs":
            return False
        if self._readable(folder, "zarr.json"):
            return True
        consolidated = self._readable(folder, ".zmetadata")
        return bool(consolidated) and not json.loads(consolidated)["metadata"].get(name)

    def _readable(self, folder: str, name: str) -> bytes:
        """Fetch the file ``name`` in a folder of the store. Return b"" if absent or forbidden."""
        with _unless_absent_or_denied():
            if where := self.locate(posixpath.join(folder, name)):
                return bytes(where.fetch().result().data)
        return b""

    def store(self) -> Store:
        """Return a read-only zarr-python store that reads its keys through this object."""
        return ReadOnlyStore(self, self.get)


class UrlObjects(Objects):
    """Fetches the chunks, shards and metadata of a Zarr store that lies under a URL."""

    @cached_property
    def _top(self) -> tuple[AbstractFileSystem, str]:
        """Return the Zarr store's fsspec file system, and the path of the store's root on it."""
        return self.file.locate()

    @cached_property
    def on_web_server(self) -> bool:
        """Return whether the store is read over plain HTTP, which has no true listings."""
        return is_http(self._top[0])

    def place_of(self, key: str) -> tuple[AbstractFileSystem, str]:
        """Return the fsspec file system and the path of the Zarr object ``key``.

        On a web server, any query string of the store's URL is moved to the end of the path.
        """
        system, path = self._top
        root, mark, query = path.partition("?") if self.on_web_server else (path, "", "")
        return system, posixpath.join(root, key) + mark + query

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        """Return a deferred request for bytes ``start:stop`` of the Zarr object ``key``."""
        return Range(target_at(*self.place_of(key)), start, stop, (stop or start) - start)

    def names(self, folder: str) -> set[str]:
        """Return the names in a folder of the store, or an empty set if it cannot be listed."""
        system, path = self.place_of(folder)
        system.invalidate_cache()
        with _unless_absent_or_denied():
            paths = self._linked(folder) if self.on_web_server else children_of(system, path)
            return set(map(posixpath.basename, paths))
        return set()

    def _linked(self, folder: str) -> Iterable[str]:
        """Fetch a web server's index page for a folder, and return the URLs in that folder."""
        target = self.locate(f"{folder}/".lstrip("/")).target
        page = bytes(target.fetch().result().data).decode(errors="replace")
        base = target.path.partition("?")[0]
        links = (urljoin(base, html.unescape(link["url"])) for link in _LINK.finditer(page))
        paths = (unquote(re.sub("[?#].*", "", at)).rstrip("/") for at in links)
        return [path for path in paths if posixpath.dirname(path) == unquote(base).rstrip("/")]

    def listing(self, folder: str) -> Versions | None:
        """Return the size, date and ETag of each file under a folder of the Zarr store, by path.

        Return None on a web server, or if the folder is empty, missing or may not be listed.
        """
        with _unless_absent_or_denied():
            # A web server's pages give names at best.
            return None if self.on_web_server else files_under(*self.place_of(folder)) or None
        return None


def _from_store(store: Store, key: str, behind: UrlObjects | None, span: Span) -> Reply:
    """Read the bytes ``span`` (start, stop) of ``key`` from a Zarr store object.

    The reply also has the file's details, such as its ETag or date, by which a later change is
    noticed. They are looked up after the read in ``behind``, the folder or URL in which the store
    keeps its data, and are empty without that. Raise FileNotFoundError if the key is absent.
    """
    start, stop = span
    suffix = SuffixByteRequest(-start) if start < 0 else None
    part = suffix if stop is None else RangeByteRequest(start, stop)
    if (data := get_bytes(store, key, part)) is None:
        raise FileNotFoundError
    with suppress(FileNotFoundError):  # The store may keep it under another key.
        if behind:
            return Reply(data.data, current_info(*behind.place_of(key)))
    return Reply(data.data, {})


class StoreObjects(Objects):
    """Fetches chunks and metadata through a user's Zarr store object, such as Icechunk's."""

    file: StoreFile

    @cached_property
    def _behind(self) -> UrlObjects | None:
        """Return a reader of the folder or URL in which the user's Zarr store keeps its data.

        It serves to look up each chunk's version. Return None if that place is unknown, or if its
        chunks cannot change one by one.
        """
        return UrlObjects(self.file.place) if self.file.place and self.file.can_change else None

    @property
    def other_files(self) -> list[File]:
        """List the folder, archive, URL or repository that holds the store's data, if known."""
        return [self.file.place] if self.file.place else []

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        """Return a deferred read of bytes ``start:stop`` of ``key`` in the user's Zarr store."""
        ask = partial(in_background, retried, _from_store, self.store(), key, self._behind)
        return Range(Target(key, ask), start, stop, (stop or start) - start)

    def versions(self, keys: Iterable[str]) -> Versions:
        """Return an empty dict: a user's Zarr store has a version only as a whole, not by key."""
        return {}

    def store(self) -> Store:
        """Return the Zarr store object that the user passed in."""
        return self.file.options["store"]


def _in_thread(function: Callable[..., T], *args: object) -> "asyncio.Future[T]":
    """Start ``function(*args)`` in a new thread, and return an asyncio future of its result.

    It gets a thread of its own because it may block while waiting for any shared pool.
    """
    pool = ThreadPoolExecutor(1, "sidr-object")
    future = pool.submit(function, *args)
    pool.shutdown(wait=False)
    return asyncio.wrap_future(future)


class ReadOnlyStore(Store):
    """A zarr-python store that only reads keys and lists folders, by dask_sidr's own requests."""

    supports_writes = supports_deletes = False
    supports_listing = True
    __eq__ = object.__eq__

    def __init__(
        self, objects: Objects, get: Callable[[str, int, int | None], Reply | None]
    ) -> None:
        """Make a Zarr store that lists folders with ``objects``, and reads bytes with ``get``.

        ``get(key, start, stop)`` returns None if the key is absent.
        """
        super().__init__(read_only=True)
        self._objects, self._get = objects, get

    def __repr__(self) -> str:
        """Return the store's name, for zarr's messages."""
        return self._objects.file.name

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        """Fetch the bytes of a Zarr key, or a range of them. Return None if the key is absent."""
        start, stop = 0, None
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif byte_range is not None:
            start = (
                -byte_range.suffix
                if isinstance(byte_range, SuffixByteRequest)
                else byte_range.offset
            )
        reply = await _in_thread(self._get, key, start, stop)
        return reply and prototype.buffer.from_bytes(bytes(reply.data))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        """Fetch byte ranges of several Zarr keys concurrently. An absent key gives None."""
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Yield the names in a folder, or raise an error with advice if it cannot be listed."""
        # A group holds its metadata at least, so an empty list is a failure to list it.
        if not (names := await _in_thread(self._objects.names, prefix.strip("/"))):
            raise SidrOSError(
                f"the arrays of {self._objects.file!r} cannot be found, since it has no "
                "consolidated metadata and its folders cannot be listed; run "
                "zarr.consolidate_metadata on it, or give the URL of one array"
            )
        for name in sorted(names):
            yield name

    def _unsupported(self, *args: object) -> NoReturn:
        """Raise NotImplementedError, in place of the store methods that write, delete or search.

        Opening and reading never need those.
        """
        raise NotImplementedError("the store is only read, and by name")

    exists = set = delete = list = list_prefix = _unsupported  # type: ignore[assignment]
