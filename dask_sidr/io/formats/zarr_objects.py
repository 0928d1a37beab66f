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
    """Return the number, counted row by row, of the chunk with a key such as "c/1/2" or "1.2"."""
    number = 0
    for digits, count in zip(re.findall(r"\d+", key), grid, strict=False):
        number = number * count + int(digits)
    return number


@dataclass(frozen=True)
class Objects(ABC):
    """A store's objects, by their keys. It is pickled without anything that it has cached."""

    file: File

    def __getstate__(self) -> dict[str, File]:
        """Pickle only the store's location."""
        return {"file": self.file}

    @abstractmethod
    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        """Return where an object's bytes ``[start:stop]`` are, or None if it is surely absent."""

    def path_of(self, key: str) -> str:
        """Return the path of the file or URL that holds an object, or "" if none does."""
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
        """Return the files and folders that are read besides ``file``."""
        return []

    def listing(self, folder: str) -> Versions | None:
        """Return the versions of all objects under a folder, or None if they cannot be listed."""
        return None

    def versions(self, keys: Iterable[str]) -> Versions:
        """Ask the targets of these objects for their versions, and return those by path."""
        located = ((key, self.locate(key)) for key in keys)
        targets = {at.target.path: (key, at.target) for key, at in located if at and not at.request}
        found: dict[str, Info | None] = {}
        for some in partition_all(_HEADS_AT_ONCE, targets.values()):
            for key, asked in [(key, Range(target, request=target.head())) for key, target in some]:
                reply = self.read(key, asked)
                found[asked.target.path] = reply and reply.info
        return found

    def get(self, key: str, start: int = 0, stop: int | None = None) -> Reply | None:
        """Fetch the bytes ``[start:stop]`` of an object, or return None if it is absent."""
        where = self.locate(key, start, stop)
        return where and self.read(key, where)

    def read(self, key: str, where: Range) -> Reply | None:
        """Wait for a range of the object at ``key``. Return None if its target does not exist."""
        try:
            return (not where.request and ahead.announced(where)) or where.fetch().result()
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            if is_missing or (is_denial(error) and self._is_other_metadata(key)):
                return None
            raise

    def _is_other_metadata(self, key: str) -> bool:
        """Return whether a key names metadata that its readable group or array does not need.

        A bucket that may not be listed denies access to keys that do not exist, and Zarr finds the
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
        """Return an object's contents, or b"" if it is absent or access to it is denied."""
        with _unless_absent_or_denied():
            if where := self.locate(posixpath.join(folder, name)):
                return bytes(where.fetch().result().data)
        return b""

    def store(self) -> Store:
        """Return the same objects as a store for zarr-python."""
        return ReadOnlyStore(self, self.get)


class UrlObjects(Objects):
    """The objects under a URL."""

    @cached_property
    def _top(self) -> tuple[AbstractFileSystem, str]:
        """Return the store's file system, and the path of its top there."""
        return self.file.locate()

    @cached_property
    def on_web_server(self) -> bool:
        """Return whether the store is read over plain HTTP, which has no true listings."""
        return is_http(self._top[0])

    def place_of(self, key: str) -> tuple[AbstractFileSystem, str]:
        """Return an object's file system, and its path there with any query string at the end."""
        system, path = self._top
        root, mark, query = path.partition("?") if self.on_web_server else (path, "", "")
        return system, posixpath.join(root, key) + mark + query

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        """Return the range ``[start:stop]`` of the URL of an object."""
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
        """Return the URLs in a folder that the web server's index page links to."""
        target = self.locate(f"{folder}/".lstrip("/")).target
        page = bytes(target.fetch().result().data).decode(errors="replace")
        base = target.path.partition("?")[0]
        links = (urljoin(base, html.unescape(link["url"])) for link in _LINK.finditer(page))
        paths = (unquote(re.sub("[?#].*", "", at)).rstrip("/") for at in links)
        return [path for path in paths if posixpath.dirname(path) == unquote(base).rstrip("/")]

    def listing(self, folder: str) -> Versions | None:
        """Return the versions of all objects under a folder, or None if they cannot be listed."""
        with _unless_absent_or_denied():
            # A web server's pages give names at best.
            return None if self.on_web_server else files_under(*self.place_of(folder)) or None
        return None


def _from_store(store: Store, key: str, behind: UrlObjects | None, span: Span) -> Reply:
    """Read a span of one key of a user's store, and then the version of the file ``behind`` it."""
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
    """The objects of a user's own store, such as an Icechunk session's."""

    file: StoreFile

    @cached_property
    def _behind(self) -> UrlObjects | None:
        """Return the folder or URL behind the store, if its objects can change one by one."""
        return UrlObjects(self.file.place) if self.file.place and self.file.can_change else None

    @property
    def other_files(self) -> list[File]:
        """Return the folder, archive, URL or repository behind the store, if it is known."""
        return [self.file.place] if self.file.place else []

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        """Return the range ``[start:stop]`` of a key of the user's store."""
        ask = partial(in_background, retried, _from_store, self.store(), key, self._behind)
        return Range(Target(key, ask), start, stop, (stop or start) - start)

    def versions(self, keys: Iterable[str]) -> Versions:
        """Return no versions, since only the store as a whole has one."""
        return {}

    def store(self) -> Store:
        """Return the user's store."""
        return self.file.options["store"]


def _in_thread(function: Callable[..., T], *args: object) -> "asyncio.Future[T]":
    """Make a blocking call in a thread of its own, since it may wait for any shared pool."""
    pool = ThreadPoolExecutor(1, "sidr-object")
    future = pool.submit(function, *args)
    pool.shutdown(wait=False)
    return asyncio.wrap_future(future)


class ReadOnlyStore(Store):
    """Offers a store's objects to zarr-python, which may read them and list their folders."""

    supports_writes = supports_deletes = False
    supports_listing = True
    __eq__ = object.__eq__

    def __init__(
        self, objects: Objects, get: Callable[[str, int, int | None], Reply | None]
    ) -> None:
        """Keep ``objects`` for their names, and ``get``, which reads as ``Objects.get`` does."""
        super().__init__(read_only=True)
        self._objects, self._get = objects, get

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
        """Return parts of several objects, which are fetched at the same time."""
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
        """Refuse to write, delete or search, which opening and reading never need."""
        raise NotImplementedError("the store is only read, and by name")

    exists = set = delete = list = list_prefix = _unsupported  # type: ignore[assignment]
