"""An array of a Zarr store that is read by requests: at a URL, in a store object, by references."""

import itertools
import math
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import zarr

from dask_sidr.compat.zarr import get_bytes
from dask_sidr.errors import SidrFileNotFoundError
from dask_sidr.io.files import File, is_version, version_of
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.formats.zarr_chunks import ABSENT, ChunkFormat, chunk_format_of, key_format_of
from dask_sidr.io.formats.zarr_objects import (
    NODE_METADATA,
    Check,
    Objects,
    StoreObjects,
    UrlObjects,
)
from dask_sidr.io.formats.zarr_versions import (
    Pins,
    Versions,
    agreed_version,
    digest_of,
    seconds_of,
    tag_of,
)
from dask_sidr.io.read import codecs
from dask_sidr.io.read.buffers import Buffers, as_bytes
from dask_sidr.io.read.layout import ChunkVersions, ChunkWalk, Fill, Layout, chunks_in
from dask_sidr.io.read.source import Box, Positions
from dask_sidr.io.remote import ahead
from dask_sidr.io.remote.requests import Range, Reply

_LISTED_ON_OPENING = 10_000
_MOST_ASKED = 4096
"""The most objects that making a query asks for their versions one by one."""
_LARGE = 200_000
"""An array of more objects is never looked at whole, but only where it is read."""
_METADATA = ("zarr.json", ".zarray", ".zmetadata")
Position = tuple[int, ...]


@dataclass(frozen=True)
class Opened:
    """How a group stood when it was opened.

    ``versions`` has all its objects if it was ``listed``, and otherwise its metadata. ``small``
    says that it has few enough chunks to be listed. ``seconds`` is the time of the opening.
    """

    digest: str
    small: bool
    listed: bool
    seconds: float
    versions: Versions

    @classmethod
    def of(cls, objects: Objects, node: str, n_chunks: float) -> Self:
        now = time.time()
        if not isinstance(objects, UrlObjects):
            # References may name files of any date, so only pins can show that those have changed.
            seconds = now if isinstance(objects, StoreObjects) else 0
            return cls(digest_of({}, objects.file), True, False, seconds, {})
        small = n_chunks <= _LISTED_ON_OPENING
        listing = objects.listing(node) if small else None
        versions = listing or objects.versions(posixpath.join(node, name) for name in _METADATA)
        # The server's clock counts, where it tells its time.
        infos = filter(None, versions.values())
        times = (max(seconds_of(info, ["Date"]) or now, seconds_of(info)) for info in infos)
        digest = digest_of(versions, objects.file)
        return cls(digest, small, bool(listing), max(times, default=now), versions)


@dataclass
class Learnt:
    """What has been found out about an array's objects since its store was opened.

    ``digest`` covers all of them, once all have been looked at, and is empty if none has a target.
    ``unversioned`` says that one of those that were looked at has no version.
    """

    pins: Pins
    digest: str | None = None
    unversioned: bool = False


class _Shard(NamedTuple):
    extents: np.ndarray
    version: object


@dataclass(frozen=True)
class RemoteZarrLayout(Layout):
    """Its chunks are decoded here if it has a ``chunk_format``, and otherwise by zarr-python.

    ``unit`` is the shape of what one object holds: a shard, or else a chunk. Objects are numbered
    row by row.
    """

    chunks: tuple[int, ...]
    unit: tuple[int, ...]
    key_format: str
    chunk_format: ChunkFormat | None
    objects: Objects
    opened: Opened
    learnt: Learnt = field(compare=False, repr=False)

    @classmethod
    def of(cls, objects: Objects, array: zarr.Array, dtype: np.dtype, opened: Opened) -> Self:
        chunk_format = chunk_format_of(array)
        place = objects.file, array.path, array.shape, chunk_format.dtype if chunk_format else dtype
        grid = tuple(array.chunks), tuple(array.shards or array.chunks), key_format_of(array)
        state = replace(opened, versions={}), Learnt(Pins(opened.seconds))
        layout = cls(*place, *grid, chunk_format, objects, *state)
        if opened.listed:
            own = layout._look(layout._numbers(None), opened.versions)
            layout.learnt.digest = digest_of(own, layout.file) if own else ""
        return layout

    @property
    def fetched(self) -> bool:
        return True

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunks

    @property
    def files(self) -> list[File]:
        return [self.file, *self.objects.other_files]

    @property
    def has_version(self) -> bool:
        self._digest(_MOST_ASKED)
        return self.objects.has_version and not self.learnt.unversioned

    @property
    def _grid(self) -> tuple[int, ...]:
        return tuple(-(-n // length) for n, length in zip(self.shape, self.unit, strict=True))

    @property
    def _count(self) -> int:
        return math.prod(self._grid)

    def _key(self, position: Sequence[int]) -> str:
        return posixpath.join(self.name, self.key_format.format(*position))

    def _keys(self, numbers: np.ndarray) -> list[str]:
        if not (self.shape and numbers.size):
            return [self._key(())] * numbers.size if not self.shape else []
        return list(map(self._key, np.transpose(np.unravel_index(numbers, self._grid)).tolist()))

    def _numbers(self, positions: Sequence[Positions] | None) -> np.ndarray:
        """Return the sorted numbers of the objects that hold these positions, or of them all."""
        numbers = np.zeros(1, np.int64)
        for along, length, count in zip(
            positions or map(range, self.shape), self.unit, self._grid, strict=True
        ):
            numbers = np.add.outer(numbers * count, _units_met(along, length)).ravel()
        return numbers

    def _listing(self) -> Versions | None:
        with self.file.blamed(f"the listing of {self.name!r}"):
            return self.objects.listing(self.name)

    def _look(self, numbers: np.ndarray, listing: Versions | None) -> Versions:
        """Pin some objects to the versions in a listing, or else to those that they have now."""
        if isinstance(self.objects, StoreObjects):
            return {}
        with self.file.blamed(f"the versions of {self.name!r}"):
            paths = self._paths(keys := self._keys(numbers))
            found = (
                {p: listing.get(p) for p in paths if p} if listing else self.objects.versions(keys)
            )
        if not (pins := self.learnt.pins.adding(numbers, (found.get(path) for path in paths))):
            raise self.file.changed()
        self.learnt.pins = pins
        self.learnt.unversioned |= any(not is_version(version_of(i)) for i in found.values() if i)
        return found

    def _paths(self, keys: Sequence[str]) -> list[str]:
        """Return the paths of these objects' targets. An object that has none has an empty one."""
        return [where.target.path if where else "" for where in map(self.objects.locate, keys)]

    def _digest(self, most_asked: int) -> str | None:
        """Return a hash of all the objects' versions, unless too many must be asked for."""
        if self.learnt.digest is None and self._count <= _LARGE:
            listing = self._listing()
            if listing or self._count <= most_asked or not isinstance(self.objects, UrlObjects):
                found = self._look(self._numbers(None), listing)
                self.learnt.digest = digest_of(listing or found, self.file) if found else ""
        return self.learnt.digest

    def pin(self, positions: Sequence[Positions]) -> None:
        if self._digest(_MOST_ASKED) is not None or isinstance(self.objects, StoreObjects):
            return
        wanted = math.prod(map(len, map(_units_met, positions, self.unit)))
        if wanted <= (_MOST_ASKED if isinstance(self.objects, UrlObjects) else _LARGE):
            numbers = self._numbers(positions)
            self._look(numbers[~self.learnt.pins.holds(numbers)], None)

    def cropped(self, positions: Sequence[Positions]) -> Self:
        if self.learnt.pins.numbers.size <= _MOST_ASKED:
            return self
        pins = self.learnt.pins.only(self._numbers(positions))
        return replace(self, learnt=replace(self.learnt, pins=pins))

    def version(self, thorough: bool) -> tuple:
        if self.file.stamp:
            return self.file.stamp
        if not thorough or self.opened.small:
            return self.opened.digest, None
        assert isinstance(self.objects, UrlObjects)
        listed = not self.objects.on_web_server and self._digest(_MOST_ASKED)
        return listed or self._metadata_digest, None

    @cached_property
    def _metadata_digest(self) -> str:
        keys = (posixpath.join(self.name, name) for name in _METADATA)
        with self.file.blamed(f"the metadata of {self.name!r}"):
            return digest_of(self.objects.versions(keys), self.file)

    def name_version(self, thorough: bool) -> tuple | None:
        is_whole = self.opened.listed or isinstance(self.objects, StoreObjects)
        if not (is_whole or (thorough and self._digest(_MOST_ASKED) is not None)):
            return None
        versioned = self.objects.has_version and not self.learnt.unversioned
        return (*self.version(False), self.learnt.digest if thorough else "") if versioned else None

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        if isinstance(self.objects, StoreObjects):
            return None
        if self._count > _LARGE:
            return fingerprint(self._versions(cache(self._listing), self._numbers(positions)))
        if self.learnt.digest is not None:  # The objects may have changed since it was made.
            self._look(self._numbers(None), self._listing())
        return self._digest(_LARGE) or None

    def chunk_versions(self) -> ChunkVersions | None:
        if isinstance(self.objects, StoreObjects) or not self._count:
            return None
        # Stores know a smaller array that is not read directly from a URL by its ``contents``.
        if self._count <= _LARGE and not (
            isinstance(self.objects, UrlObjects) and self.chunk_format
        ):
            return None
        return ChunkVersions(self.unit, partial(self._versions, cache(self._listing)))

    def _versions(self, listing: Callable[[], Versions | None], numbers: np.ndarray) -> list:
        """Return the versions that these objects have now, in the form that checkpoints hold."""
        found = self._look(
            numbers, listing() if self._count <= max(_LARGE, 4 * numbers.size) else None
        )
        infos = map(found.get, self._paths(self._keys(numbers)))
        absent = self.chunk_format and repr(self.chunk_format.fill)
        tags = [
            tag_of(info) or self.file.recorded_version(info) if info else absent for info in infos
        ]
        if isinstance(self.objects, UrlObjects) and self.chunk_format:
            return tags
        # The references or the codecs decide what an object's bytes mean.
        meaning = fingerprint(self.version(True))
        return [(meaning, tag) for tag in tags]

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        if self.chunk_format is None:
            return []
        located = map(self._divided, chunks_in(boxes, self.chunks))
        if self.chunk_format.per_shard is None:
            # A chunk is seldom larger than its values.
            guess = math.prod(self.chunks) * self.dtype.itemsize
            found = filter(None, (self.objects.locate(self._key(outer)) for outer, _ in located))
            return [each._replace(size=each.size or guess) for each in found]
        return list(self._shard_ranges(list(located)))

    def _divided(self, index: Position) -> tuple[Position, Position]:
        """The position of a chunk's object, and its own within that."""
        per_object = (unit // length for unit, length in zip(self.unit, self.chunks, strict=True))
        outer, inner = zip(*map(divmod, index, per_object), strict=True)
        return outer, inner

    def _index_range(self, outer: Position) -> Range | None:
        assert self.chunk_format
        return self.objects.locate(self._key(outer), *self.chunk_format.index_span)

    def _shard_ranges(self, chunks: list[tuple[Position, Position]]) -> Iterator[Range]:
        assert self.chunk_format
        wanted = {outer: self._index_range(outer) for outer, _ in chunks}
        requests = {at: r.target.fetch(r.start, r.stop) for at, r in wanted.items() if r}
        for outer, some in itertools.groupby(chunks, key=lambda chunk: chunk[0]):
            where = wanted[outer]
            if where and (
                reply := self.objects.read(self._key(outer), where, requests[outer].result)
            ):
                yield where._replace(reply=reply, size=len(reply.data))
                extents = self.chunk_format.extents(reply.data, self.file)
                for offset, count in (extents[inner].tolist() for _, inner in some):
                    if offset != ABSENT:
                        yield self.objects.locate(self._key(outer), offset, offset + count)  # type: ignore[misc]

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        self.objects.check_unchanged()
        check = partial(self._check, cache(self._check_still_there))
        if self.chunk_format is not None:
            decode = partial(
                self._decode, self.chunk_format, buffers, partial(self._read, check), {}
            )
            yield ChunkWalk(self.chunks, self.dtype, decode, buffers)
        else:
            try:
                array = zarr.open_array(self.objects.store(check), path=self.name, mode="r")
            except FileNotFoundError:
                self._check_still_there()
                raise
            if array.shape != self.shape:
                raise self.file.changed()

            def fill(box: Box, out: np.ndarray) -> None:
                out[...] = array[box]

            yield fill
        self.objects.check_unchanged()

    def _check(
        self, check_still_there: Callable[[], None], key: str, where: Range, reply: Reply | None
    ) -> None:
        """Raise unless a read of a chunk's object has found what it should."""
        if reply is None:
            check_still_there()
        number = 0
        for digits, count in zip(
            re.findall(r"\d+", key[len(self.name) :]), self._grid, strict=False
        ):
            number = number * count + int(digits)
        is_inline = not where.target.path
        if not (is_inline or self.learnt.pins.allow(number, reply and reply.info)):
            raise self.file.changed()

    def _check_still_there(self) -> None:
        """An absent chunk holds the fill value only if the array itself has not gone."""
        store = self.objects.store()
        if all(get_bytes(store, posixpath.join(self.name, n), None) is None for n in NODE_METADATA):
            raise SidrFileNotFoundError(
                f"the array {self.name!r} of {self.file!r} does not exist or was removed, though "
                "the store lists it; put its folder back, or leave it out with drop_variables="
            )

    def _read(
        self, check: Check, outer: Position, start: int = 0, stop: int | None = None
    ) -> Reply | None:
        if (where := self.objects.locate(key := self._key(outer), start, stop)) is None:
            return None
        fetch = partial(ahead.read, where.target, where.start, where.stop)
        check(key, where, reply := self.objects.read(key, where, fetch))
        return reply

    def _decode(
        self,
        form: ChunkFormat,
        buffers: Buffers,
        read: Callable[..., Reply | None],
        latest: dict[Position, _Shard | None],
        index: Position,
        out: np.ndarray,
    ) -> None:
        """``latest`` keeps the index of the shard that was read last."""
        outer, inner = self._divided(index)
        if form.per_shard is None:
            reply = read(outer)
        else:
            if outer not in latest:
                latest.clear()
                reply = read(outer, *form.index_span)
                latest[outer] = reply and _Shard(
                    form.extents(reply.data, self.file), agreed_version(reply.info)
                )
            shard = latest[outer]
            reply = shard and self._read_in_shard(partial(read, outer), shard, inner)
        if reply is None:
            out[...] = form.fill
        else:
            data = np.frombuffer(reply.data, np.uint8)
            codecs.decode_chunk(form.codecs, data, as_bytes(out), buffers)

    def _read_in_shard(
        self, read: Callable[[int, int], Reply | None], shard: _Shard, inner: Position
    ) -> Reply | None:
        offset, count = shard.extents[inner].tolist()
        if offset == count == ABSENT:
            return None
        reply = read(offset, offset + count)
        if reply is None or agreed_version(reply.info) != shard.version:
            raise self.file.changed()
        return reply


def _units_met(positions: Positions, length: int) -> np.ndarray:
    """Return the sorted numbers of the stretches of ``length`` in which some positions lie."""
    if isinstance(positions, range) and positions and abs(positions.step) <= length:
        low, high = sorted((positions[0], positions[-1]))
        return np.arange(low // length, high // length + 1)
    return np.unique(np.asarray(positions, np.int64) // length)
