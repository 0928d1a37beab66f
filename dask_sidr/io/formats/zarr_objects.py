"""The objects of a Zarr store that is no local folder: where each is, and which version it has."""

import asyncio
import datetime
import email.utils
import hashlib
import posixpath
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from dask_sidr.compat.zarr import get_bytes
from dask_sidr.io.files import File, version_of, without_credentials
from dask_sidr.io.remote.faults import retried
from dask_sidr.io.remote.requests import Info, Range, Reply, Url, in_background, is_http

Versions = Mapping[str, Info | None]
"""By the path of a request's target: its version, or None if it is absent."""
# A task carries the hashes of so many versions. Beyond that it goes by their dates.
MOST_PINNED = 4096
_HEADS_AT_ONCE = 1024


@dataclass(frozen=True)
class Pins:
    """The versions that an array's objects had, small enough for each task to carry."""

    digest: str
    hashes: np.ndarray | None
    newest_seconds: float
    # Whether every object existed.
    full: bool

    @classmethod
    def of(cls, versions: Versions, digest: str | None = None) -> Self:
        hashes = None
        if len(versions) <= MOST_PINNED:
            hashes = np.array([_hash(*pair) for pair in versions.items()], np.uint64)
        dates = (seconds_of(info) for info in versions.values() if info)
        return cls(
            digest or digest_of(versions), hashes, max(dates, default=0), all(versions.values())
        )

    def allow(self, path: str, info: Info | None) -> bool:
        if self.hashes is not None:
            return np.uint64(_hash(path, info)) in self.hashes
        if info is None:
            return not self.full
        return not self.newest_seconds or seconds_of(info) <= self.newest_seconds


def digest_of(versions: Versions) -> str:
    """Checkpoints hold this, so it must not change."""
    known = ((without_credentials(path), info) for path, info in versions.items())
    listed = sorted((path, version_of(info)) for path, info in known if info)
    return hashlib.sha256(repr(listed).encode()).hexdigest()


def tag_of(info: Info | None) -> Any:
    """What a listing and a read agree on while an object stays the same."""
    if info is None:
        return None
    return info.get("ETag") or info.get("etag") or info.get("generation") or version_of(info)


def _hash(path: str, info: Info | None) -> int:
    return int.from_bytes(
        hashlib.blake2b(repr((path, tag_of(info))).encode(), digest_size=8).digest()
    )


def seconds_of(info: Info, names: Iterable[str] = ("LastModified", "Last-Modified")) -> float:
    """When an object was written, or 0 if that is not known."""
    date = next((info[name] for name in names if name in info), None)
    if isinstance(date, datetime.datetime):
        return date.timestamp()
    parsed = email.utils.parsedate_tz(date)
    return email.utils.mktime_tz(parsed) if parsed else 0


def heads(targets: Iterable[Any]) -> Versions:
    """Ask each for its version."""
    found: dict[str, Info | None] = {}
    waiting = list(targets)
    for first in range(0, len(waiting), _HEADS_AT_ONCE):
        for target, request in [(t, t.head()) for t in waiting[first : first + _HEADS_AT_ONCE]]:
            absent = isinstance(request.exception(), FileNotFoundError)
            found[target.path] = None if absent else request.result().info
    return found


@dataclass(frozen=True)
class Objects(ABC):
    """Small to pickle."""

    file: File

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @abstractmethod
    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        """Where an object's bytes are, or None if it is known to be absent."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Those of the objects and folders in a folder."""

    def versions(self, keys: Iterable[str]) -> Versions:
        """Those of the targets that hold these objects. Empty if the store cannot change."""
        ranges = filter(None, map(self.locate, keys))
        targets = {each.target.path: each.target for each in ranges if not each.reply}
        return heads(targets.values())

    def refusal_of_absent(self, path: str) -> Exception | None:
        """By default, an object that is not there is a chunk that was never written."""
        return None

    def checked(self, where: Range, read: Any, pins: Pins | None) -> Reply | None:
        """The reply that ``read`` gets for a range. Only a definite "not found" gives None."""
        try:
            reply = where.reply or read()
        except FileNotFoundError:
            if refusal := self.refusal_of_absent(where.target.path):
                raise refusal from None
            reply = None
        if pins and not where.reply and not pins.allow(where.target.path, reply and reply.info):
            raise self.file.changed()
        return reply

    def store(self, pins: Pins | None = None) -> Store:
        """The same objects, for zarr-python."""
        return _ObjectStore(self, pins)


class UrlObjects(Objects):
    """Objects under a URL."""

    @cached_property
    def _place(self) -> tuple[Any, str]:
        return self.file.locate()

    @property
    def can_list(self) -> bool:
        """A web server's pages give names at best."""
        return not is_http(self._place[0])

    def path_of(self, key: str) -> str:
        root, mark, query = (
            self._place[1].partition("?") if not self.can_list else (self._place[1], "", "")
        )
        return posixpath.join(root, key) + mark + query

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        return Range(Url(self._place[0], self.path_of(key)), start, stop, (stop or start) - start)

    def names(self, folder: str) -> list[str]:
        system, path = (
            self._place[0],
            self.path_of(folder if self.can_list else f"{folder}/".lstrip("/")),
        )
        system.invalidate_cache()
        try:
            paths = retried(system.ls, path, detail=False)
        except FileNotFoundError:
            if self.can_list:
                return []
            raise self.file.damaged(
                "it has no consolidated metadata, and its server lists no folders, so its arrays "
                "cannot be found without zarr.consolidate_metadata"
            ) from None
        inside = (each.rstrip("/") for each in paths if "?" not in each or self.can_list)
        return sorted({each.rpartition("/")[2] for each in inside if each != path.rstrip("/")})

    def listing(self, folder: str) -> Versions:
        system = self._place[0]
        system.invalidate_cache()
        return retried(system.find, self.path_of(folder), detail=True)


@dataclass(frozen=True, repr=False)
class _StoreKey:
    store: Store
    path: str

    def fetch(self, start: int, stop: int | None) -> "Future[Reply]":
        return in_background(retried, self._get, start, stop)

    def _get(self, start: int, stop: int | None) -> Reply:
        part: Any = SuffixByteRequest(-start) if start < 0 else None
        part = part if stop is None else RangeByteRequest(start, stop)
        if (data := get_bytes(self.store, self.path, part)) is None:
            raise FileNotFoundError
        return Reply(data, {})


class StoreObjects(Objects):
    """The objects of a user's own store, such as an Icechunk session's."""

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range:
        return Range(_StoreKey(self.store(), key), start, stop, (stop or start) - start)

    def names(self, folder: str) -> list[str]:
        raise NotImplementedError("zarr-python lists the store itself")

    def versions(self, keys: Iterable[str]) -> Versions:
        return {}

    def store(self, pins: Pins | None = None) -> Store:
        return self.file.options["store"]


class _ObjectStore(Store):
    """Read-only. With ``pins``, any object but metadata must have its pinned version."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, objects: Objects, pins: Pins | None) -> None:
        super().__init__(read_only=True)
        self._objects, self._pins = objects, pins

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return self._objects.file.name

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        span: Any = ()
        if isinstance(byte_range, RangeByteRequest):
            span = byte_range.start, byte_range.end
        elif byte_range is not None:
            is_offset = isinstance(byte_range, OffsetByteRequest)
            span = (byte_range.offset if is_offset else -byte_range.suffix,)
        if (where := self._objects.locate(key, *span)) is None:
            return None
        request = where.reply or where.target.fetch(where.start, where.stop)
        if isinstance(request, Future):
            await asyncio.gather(asyncio.wrap_future(request), return_exceptions=True)
        is_metadata = posixpath.basename(key).startswith((".z", "zarr.json"))
        pins = None if is_metadata else self._pins
        reply = self._objects.checked(where, getattr(request, "result", None), pins)
        return reply and prototype.buffer.from_bytes(bytes(reply.data))

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self._objects.names, prefix.strip("/")):
            yield name

    def _unsupported(self, *args: Any) -> Any:
        raise NotImplementedError("the store is only read, and by name")

    exists = set = delete = list = list_prefix = _unsupported  # type: ignore[assignment]
