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
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, TypeVar
from urllib.parse import unquote, urljoin

from toolz import partition_all
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)

from dask_sidr.compat.zarr import get_bytes
from dask_sidr.errors import SidrOSError
from dask_sidr.io.files import NODE_METADATA, File
from dask_sidr.io.formats.zarr_versions import Versions
from dask_sidr.io.remote.faults import retried, status_of
from dask_sidr.io.remote.requests import Info, Range, Reply, Target, Url, in_background, is_http
from dask_sidr.io.stores import Backing

T = TypeVar("T")
Check = Callable[[str, Range, Reply | None], None]
"""A function of a chunk's key, range and reply, which raises if the chunk has changed."""

_METADATA = (*NODE_METADATA, ".zattrs", ".zmetadata")
_HEADS_AT_ONCE = 1024
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=(["'])(?P<url>.*?)\1""", re.IGNORECASE)


def is_denial(error: BaseException) -> bool:
    """Return whether an error means that access was refused."""
    return isinstance(error, PermissionError) or status_of(error) in (401, 403)


def number_in_grid(key: str, grid: Sequence[int]) -> int:
    """Return the number, counted row by row, of the chunk with a key such as "c/1/2" or "1.2"."""
    number = 0
    for digits, count in zip(re.findall(r"\d+", key), grid, strict=False):
        number = number * count + int(digits)
    return number


def _head(target: Target) -> "Future[Reply]":
    """Start a request for a target's version, without its contents."""
    return target.head() if isinstance(target, Url) else target.fetch(0, 0)


@dataclass(frozen=True)
class Objects(ABC):
    """A store's objects, by their keys. It is pickled without anything that it has cached."""

    file: File

    def __getstate__(self) -> dict[str, File]:
        """Pickle only the store's location."""
        return {"file": self.file}

    @abstractmethod
    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        """Return where an object's bytes are, or None if it is known to be absent."""

    def names(self, folder: str) -> list[str]:
        """Return the names of the objects and folders in a folder."""
        raise NotImplementedError("zarr-python lists a user's store itself")

    @property
    def has_version(self) -> bool:
        """Return whether the store's own description, such as its references, has a version."""
        return True

    @property
    def other_files(self) -> list[File]:
        """Return the files and folders that are read besides ``file``."""
        return []

    def check_unchanged(self) -> None:
        """Raise if a local archive that holds the store has been replaced."""
        self.file.check_archives()

    def listing(self, folder: str) -> Versions | None:
        """Return the versions of all objects under a folder, or None if they cannot be listed."""
        return None

    def versions(self, keys: Iterable[str]) -> Versions:
        """Ask the targets of these objects for their versions, and return those by path."""
        located = ((key, self.locate(key)) for key in keys)
        targets = {at.target.path: (key, at.target) for key, at in located if at and not at.reply}
        found: dict[str, Info | None] = {}
        for some in partition_all(_HEADS_AT_ONCE, targets.values()):
            for key, target, request in [(key, target, _head(target)) for key, target in some]:
                reply = self._unless_absent(key, request.result)
                found[target.path] = reply and reply.info
        return found

    def read(self, key: str, where: Range, fetch: Callable[[], Reply]) -> Reply | None:
        """Return the reply that ``fetch`` gets for a range, or None if the object is absent."""
        return where.reply or self._unless_absent(key, fetch)

    def _unless_absent(self, key: str, fetch: Callable[[], Reply]) -> Reply | None:
        """Return the reply of ``fetch``, or None if its error means that the object is absent."""
        try:
            return fetch()
        except FileNotFoundError:
            return None
        except OSError as error:
            if is_denial(error) and self._is_other_metadata(key):
                return None
            raise

    def _is_other_metadata(self, key: str) -> bool:
        """Return whether a key names metadata that its readable group or array does not need.

        A bucket that may not be listed denies access to keys that do not exist, and Zarr finds the
        kind and format of a node by trying them all. A denied chunk is never taken for absent.
        """
        folder, name = posixpath.split(key)
        if name not in _METADATA:
            return False
        if name != ".zattrs":
            others = (posixpath.join(folder, other) for other in NODE_METADATA if other != name)
            return any(self._readable(other) is not None for other in others)
        if self._readable(posixpath.join(folder, "zarr.json")) is not None:
            return True
        consolidated = self._readable(posixpath.join(folder, ".zmetadata"))
        return consolidated is not None and not json.loads(consolidated)["metadata"].get(name)

    def _readable(self, key: str) -> bytes | None:
        """Return an object's contents, or None if it is absent or access to it is denied."""
        try:
            where = self.locate(key)
            return where and bytes(where.target.fetch(where.start, where.stop).result().data)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or is_denial(error):
                return None
            raise

    def store(self, check: Check | None = None) -> Store:
        """Return the same objects as a store for zarr-python."""
        return _ObjectStore(self, check)


class UrlObjects(Objects):
    """The objects under a URL."""

    @cached_property
    def _top(self) -> Url:
        """Return the URL of the top of the store."""
        return Url(*self.file.locate())

    @cached_property
    def on_web_server(self) -> bool:
        """Return whether the store is read over plain HTTP, which has no true listings."""
        return is_http(self._top.system)

    def url_of(self, key: str) -> Url:
        """Return the URL of an object, with the store's query string at its end."""
        path = self._top.path
        root, mark, query = path.partition("?") if self.on_web_server else (path, "", "")
        return Url(self._top.system, posixpath.join(root, key) + mark + query)

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        """Return the range ``[start:stop]`` of the URL of an object."""
        return Range(self.url_of(key), start, stop, (stop or start) - start)

    def names(self, folder: str) -> list[str]:
        """Return the names in a folder, or raise an error with advice if it cannot be listed."""
        names: set[str] = set()
        try:
            names = self._linked(folder) if self.on_web_server else self._listed(folder)
        except OSError as error:
            if not (isinstance(error, FileNotFoundError) or is_denial(error)):
                raise
        # A node holds its metadata at least, so an empty list is a failure to list it.
        if not names:
            raise SidrOSError(
                f"the arrays of {self.file!r} cannot be found, since it has no consolidated "
                "metadata and its folders cannot be listed; run zarr.consolidate_metadata on it, "
                "or give the URL of one array"
            )
        return sorted(names)

    def _listed(self, folder: str) -> set[str]:
        """Return the names that the file system lists in a folder."""
        url = self.url_of(folder)
        url.system.invalidate_cache()
        paths = {path.rstrip("/") for path in retried(url.system.ls, url.path, detail=False)}
        return {posixpath.basename(path) for path in paths - {url.path.rstrip("/")}}

    def _linked(self, folder: str) -> set[str]:
        """Return the names in a folder that the web server's index page links to."""
        url = self.url_of(f"{folder}/".lstrip("/"))
        page = bytes(url.fetch(0, None).result().data).decode(errors="replace")
        base = url.path.partition("?")[0]
        links = (urljoin(base, html.unescape(link["url"])) for link in _LINK.finditer(page))
        paths = (posixpath.split(unquote(re.sub("[?#].*", "", at)).rstrip("/")) for at in links)
        return {name for parent, name in paths if parent == unquote(base).rstrip("/")}

    def listing(self, folder: str) -> Versions | None:
        """Return the versions of all objects under a folder, or None if they cannot be listed."""
        if self.on_web_server:  # Its pages give names at best.
            return None
        url = self.url_of(folder)
        url.system.invalidate_cache()
        try:
            return retried(url.system.find, url.path, detail=True) or None
        except OSError as error:
            if is_denial(error):
                return None
            raise


@dataclass(frozen=True, repr=False)
class _StoreKey:
    """One key of a user's store. ``behind`` is the file or URL that holds it, and has its date."""

    store: Store
    path: str
    behind: Url | None

    def fetch(self, start: int, stop: int | None) -> "Future[Reply]":
        """Start reading the bytes ``[start:stop]`` in the background."""
        return in_background(retried, self._get, start, stop)

    def _get(self, start: int, stop: int | None) -> Reply:
        """Read the bytes ``[start:stop]``, and then the version of the file or URL behind them."""
        suffix = SuffixByteRequest(-start) if start < 0 else None
        part = suffix if stop is None else RangeByteRequest(start, stop)
        if (data := get_bytes(self.store, self.path, part)) is None:
            raise FileNotFoundError
        if self.behind:
            self.behind.system.invalidate_cache(self.behind.path)
            with suppress(FileNotFoundError):  # The store may keep it under another key.
                return Reply(data.data, self.behind.system.info(self.behind.path))
        return Reply(data.data, {})


class StoreObjects(Objects):
    """The objects of a user's own store, such as an Icechunk session's."""

    @property
    def _backing(self) -> Backing:
        """Return what is known of the place where the store keeps its data."""
        return self.file.options["backing"]

    @cached_property
    def _behind(self) -> UrlObjects | None:
        """Return the folder or URL behind the store, if its objects can change one by one."""
        place = self._backing.place
        return UrlObjects(place) if place and self._backing.can_change and not place.stamp else None

    @property
    def has_version(self) -> bool:
        """Return whether a change to the store's values would change its recorded version."""
        return self._backing.has_version

    @property
    def other_files(self) -> list[File]:
        """Return the folder, archive, URL or repository behind the store, if it is known."""
        return [self._backing.place] if self._backing.place else []

    def check_unchanged(self) -> None:
        """Raise if the archive behind the store has been replaced."""
        if (archive := self._backing.place) and archive.stamp:
            archive.check_unchanged()

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        """Return the range ``[start:stop]`` of a key of the user's store."""
        target = _StoreKey(
            self.file.options["store"], key, self._behind.url_of(key) if self._behind else None
        )
        return Range(target, start, stop, (stop or start) - start)

    def store(self, check: Check | None = None) -> Store:
        """Return the user's store, wrapped if its chunks are to be passed to ``check``."""
        return super().store(check) if check else self.file.options["store"]


async def _in_thread(function: Callable[..., T], *args: object) -> T:
    """Make a blocking call in a thread of its own, since it may wait for any shared pool."""
    pool = ThreadPoolExecutor(1, "sidr-object")
    try:
        return await asyncio.wrap_future(pool.submit(function, *args))
    finally:
        pool.shutdown(wait=False)


class _ObjectStore(Store):
    """A read-only store that passes every object but metadata to ``check``."""

    supports_writes = supports_deletes = False
    supports_listing = True
    __eq__ = object.__eq__

    def __init__(self, objects: Objects, check: Check | None) -> None:
        """Offer ``objects`` to zarr as a read-only store."""
        super().__init__(read_only=True)
        self._objects, self._check = objects, check

    def __repr__(self) -> str:
        """Return the store's name, for zarr's messages."""
        return self._objects.file.name

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        """Return an object or a part of it, or None if it is absent."""
        start, stop = 0, None
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif byte_range is not None:
            start = -byte_range.suffix
        reply = await _in_thread(self._get, key, start, stop)
        return reply and prototype.buffer.from_bytes(bytes(reply.data))

    def _get(self, key: str, start: int, stop: int | None) -> Reply | None:
        """Fetch and check ``[start:stop]`` of an object, or return None if it is absent."""
        if (where := self._objects.locate(key, start, stop)) is None:
            return None
        reply = self._objects.read(
            key, where, lambda: where.target.fetch(where.start, where.stop).result()
        )
        if self._check and posixpath.basename(key) not in _METADATA:
            self._check(key, where, reply)
        return reply

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        """Return parts of several objects, which are fetched at the same time."""
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Yield the names of the objects and folders in a folder."""
        for name in await _in_thread(self._objects.names, prefix.strip("/")):
            yield name

    def _unsupported(self, *args: object) -> NoReturn:
        """Refuse to write, delete or search, which opening and reading never need."""
        raise NotImplementedError("the store is only read, and by name")

    exists = set = delete = list = list_prefix = _unsupported  # type: ignore[assignment]
