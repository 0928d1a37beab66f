"""Read a Zarr array by requests: from a URL, from a user's store object, or through references.

An object is *pinned* once its version has been noted. A later read that finds another version then
raises, so that a result never mixes old data with new. Small arrays are pinned whole, and large
ones only where a query reads them.
"""

import itertools
import math
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Self

import numpy as np
import zarr

from dask_sidr.buffers import Buffers
from dask_sidr.compat.zarr import get_bytes
from dask_sidr.errors import SidrFileNotFoundError
from dask_sidr.io.files import NODE_METADATA, File, is_version, version_of
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.formats.zarr_codecs import ABSENT, ChunkFormat
from dask_sidr.io.formats.zarr_layout import ChunkReader, Position, ZarrLayout
from dask_sidr.io.formats.zarr_objects import (
    Objects,
    StoreObjects,
    UrlObjects,
    number_in_grid,
)
from dask_sidr.io.formats.zarr_versions import (
    Pins,
    Versions,
    agreed_version,
    digest_of,
    seconds_of,
    tag_of,
)
from dask_sidr.io.read.layout import ChunkVersions, chunks_in
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote import ahead
from dask_sidr.io.remote.requests import Range, Reply, in_background
from dask_sidr.positions import Positions

_LISTED_ON_OPENING = 10_000
_MOST_ASKED = 4096
"""The most objects that making a query asks for their versions one by one."""
_LARGE = 200_000
"""An array of more objects is never looked at whole, but only where it is read."""
_METADATA = ("zarr.json", ".zarray", ".zmetadata")

Asked = Future[Versions] | None


def ask_early(objects: Objects | None, node: str) -> Asked:
    """Start to find the versions of a node's metadata, if no listing will give them."""
    is_on_web = isinstance(objects, UrlObjects) and objects.on_web_server
    return in_background(_metadata_versions, objects, node) if is_on_web else None


def _metadata_versions(objects: Objects, node: str) -> Versions:
    """Ask for the versions of the metadata of the group or array at ``node``."""
    return objects.versions(posixpath.join(node, name) for name in _METADATA)


@dataclass(frozen=True)
class Opened:
    """The state of a remote group when it was opened.

    ``versions`` has all its objects if it was ``listed``, and otherwise its metadata. ``small``
    says that it has few enough chunks to be listed. ``seconds`` is the time of the opening.
    """

    digest: str
    small: bool
    listed: bool
    seconds: float
    versions: Versions

    @classmethod
    def of(cls, objects: Objects, node: str, n_chunks: float, asked: Asked = None) -> Self:
        """Record the versions of the group or array at ``node``, listing it if it is small.

        ``asked`` is what ``ask_early`` gave for that node.
        """
        now = time.time()
        if not isinstance(objects, UrlObjects):
            # References may name files of any date, so only pins can show that those have changed.
            seconds = now if isinstance(objects, StoreObjects) else 0
            return cls(digest_of({}, objects.file), True, False, seconds, {})
        small = n_chunks <= _LISTED_ON_OPENING
        listing = objects.listing(node) if small else None
        versions = listing or (asked.result() if asked else _metadata_versions(objects, node))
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


def remote_layout(
    objects: Objects, array: zarr.Array, dtype: np.dtype, opened: Opened
) -> "RemoteZarrLayout":
    """Return an array's layout, with its objects pinned if the group was listed on opening."""
    learnt = Learnt(Pins(opened.seconds))
    layout = RemoteZarrLayout.of(
        objects.file, array, dtype, objects, replace(opened, versions={}), learnt
    )
    if opened.listed:
        own = layout._pin_versions(layout._numbers(None), opened.versions)
        learnt.digest = digest_of(own, layout.file) if own else ""
    return layout


@dataclass(frozen=True)
class RemoteZarrLayout(ZarrLayout):
    """A Zarr array whose objects are fetched by requests. They are numbered row by row."""

    objects: Objects
    opened: Opened
    learnt: Learnt = field(compare=False, repr=False)

    @property
    def fetched(self) -> bool:
        """Return True, since the array is read by requests."""
        return True

    @property
    def files(self) -> list[File]:
        """Return the store, and the other files that hold its chunks."""
        return [self.file, *self.objects.other_files]

    @property
    def has_version(self) -> bool:
        """Return whether the store and all the objects seen so far have versions.

        The objects of a small array are looked up first.
        """
        self._digest(_MOST_ASKED)
        return self.objects.has_version and not self.learnt.unversioned

    @property
    def _count(self) -> int:
        """Return the number of objects in the array."""
        return math.prod(self.grid)

    def key_of(self, position: Sequence[int]) -> str:
        """Return the key in the store of the object at a position of the grid."""
        return posixpath.join(self.name, self.key_format.format(*position))

    def number_of(self, key: str) -> int:
        """Return the number of the object that has this key in the store."""
        return number_in_grid(key[len(self.name) :], self.grid)

    def _keys(self, numbers: np.ndarray) -> list[str]:
        """Return the keys in the store of the objects with these numbers."""
        return list(map(self.key_of, self.positions_of(numbers)))

    def _numbers(self, positions: Sequence[Positions] | None) -> np.ndarray:
        """Return the sorted numbers of the objects that hold these positions, or of them all."""
        numbers = np.zeros(1, np.int64)
        for along, length, count in zip(
            positions or map(range, self.shape), self.unit, self.grid, strict=True
        ):
            numbers = np.add.outer(numbers * count, _units_met(along, length)).ravel()
        return numbers

    def _listing(self) -> Versions | None:
        """List the versions of all the array's objects, or return None if the store cannot."""
        with self.file.blamed(f"the listing of {self.name!r}"):
            return self.objects.listing(self.name)

    def _pin_versions(self, numbers: np.ndarray, listing: Versions | None) -> Versions:
        """Pin the numbered objects, and return their versions by path.

        The versions come from ``listing``, or else from a request for each. Raises if an object is
        already pinned to another version.
        """
        if isinstance(self.objects, StoreObjects):
            return {}
        with self.file.blamed(f"the versions of {self.name!r}"):
            paths = self._paths(keys := self._keys(numbers))
            found = (
                {p: listing.get(p) for p in paths if p} if listing else self.objects.versions(keys)
            )
        if not (pins := self.learnt.pins.adding(numbers, list(map(found.get, paths)))):
            raise self.file.changed()
        self.learnt.pins = pins
        self.learnt.unversioned |= any(not is_version(version_of(i)) for i in found.values() if i)
        return found

    def _paths(self, keys: Sequence[str]) -> list[str]:
        """Return the path of the file or URL that holds each object, or "" if none does."""
        return [where.target.path if where else "" for where in map(self.objects.locate, keys)]

    def _digest(self, most_asked: int) -> str | None:
        """Pin all the objects and return a hash of their versions, or None if that costs too much.

        Without a listing, at most ``most_asked`` objects are asked for their versions.
        """
        if self.learnt.digest is None and self._count <= _LARGE:
            listing = self._listing()
            if listing or self._count <= most_asked or not isinstance(self.objects, UrlObjects):
                found = self._pin_versions(self._numbers(None), listing)
                self.learnt.digest = digest_of(listing or found, self.file) if found else ""
        return self.learnt.digest

    def pin(self, positions: Sequence[Positions]) -> None:
        """Note the versions of the objects that hold these positions, unless they are too many."""
        if self._digest(_MOST_ASKED) is not None or isinstance(self.objects, StoreObjects):
            return
        wanted = math.prod(map(len, map(_units_met, positions, self.unit)))
        if wanted <= (_MOST_ASKED if isinstance(self.objects, UrlObjects) else _LARGE):
            numbers = self._numbers(positions)
            self._pin_versions(numbers[~self.learnt.pins.holds(numbers)], None)

    def cropped(self, positions: Sequence[Positions]) -> Self:
        """Return the layout with only the pins for these positions, if it has many pins."""
        if self.learnt.pins.numbers.size <= _MOST_ASKED:
            return self
        pins = self.learnt.pins.only(self._numbers(positions))
        return replace(self, learnt=replace(self.learnt, pins=pins))

    def version(self, thorough: bool) -> tuple:
        """Return a hash of the store's state when it was opened.

        For a store that was too large to list then, ``thorough`` gives a hash of the array's
        objects instead, or of its metadata if those cannot be listed.
        """
        if self.file.stamp:
            return self.file.stamp
        if not thorough or self.opened.small:
            return self.opened.digest, None
        assert isinstance(self.objects, UrlObjects)
        listed = not self.objects.on_web_server and self._digest(_MOST_ASKED)
        return listed or self._metadata_digest, None

    @cached_property
    def _metadata_digest(self) -> str:
        """Return a hash of the versions of the array's metadata objects."""
        with self.file.blamed(f"the metadata of {self.name!r}"):
            return digest_of(_metadata_versions(self.objects, self.name), self.file)

    def name_version(self, thorough: bool) -> tuple | None:
        """Return a version for Dask's names, or None unless it covers every object."""
        is_whole = self.opened.listed or isinstance(self.objects, StoreObjects)
        if not (is_whole or (thorough and self._digest(_MOST_ASKED) is not None)):
            return None
        versioned = self.objects.has_version and not self.learnt.unversioned
        return (*self.version(False), self.learnt.digest if thorough else "") if versioned else None

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        """Pin the objects and return a hash of their versions, or None if there are none.

        A very large array is covered only at ``positions``.
        """
        if isinstance(self.objects, StoreObjects):
            return None
        if self._count > _LARGE:
            return fingerprint(self._versions(cache(self._listing), self._numbers(positions)))
        if self.learnt.digest is not None:  # The objects may have changed since it was made.
            self._pin_versions(self._numbers(None), self._listing())
        return self._digest(_LARGE) or None

    def chunk_versions(self) -> ChunkVersions | None:
        """Return a way to look up each object's version, or None if only the whole has one."""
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
        found = self._pin_versions(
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
        """Return the byte ranges that reading these boxes needs, so they can be fetched ahead."""
        if self.chunk_format is None:
            return []
        if self.chunk_format.per_shard:
            return list(filter(None, self._shard_ranges(self.chunk_format, boxes)))
        keys = map(self.key_of, chunks_in(boxes, self.chunks))
        found = ((key, self.objects.locate(key)) for key in keys)
        return [at._replace(size=at.size or self._size_of(key)) for key, at in found if at]

    def _size_of(self, key: str) -> int:
        """Return a chunk's bytes if it is pinned, or else its values', which are seldom fewer."""
        pinned_bytes = self.learnt.pins.size_of(self.number_of(key))
        return pinned_bytes or math.prod(self.chunks) * self.dtype.itemsize

    def _shard_ranges(self, form: ChunkFormat, boxes: Sequence[Box]) -> Iterator[Range | None]:
        """Fetch the indexes of the shards that boxes meet; yield their ranges and the chunks'."""
        chunks = list(map(self.find_chunk, chunks_in(boxes, self.chunks)))
        wanted = {at: self.objects.locate(self.key_of(at), *form.index_span) for at, _ in chunks}
        requests = {at: r.target.fetch(r.start, r.stop) for at, r in wanted.items() if r}
        for outer, some in itertools.groupby(chunks, key=lambda chunk: chunk[0]):
            key, where = self.key_of(outer), wanted[outer]
            if where and (reply := self.objects.read(key, where, requests[outer].result)):
                yield where._replace(reply=reply, size=len(reply.data))
                extents = form.extents(reply.data, self.file)
                for offset, count in (extents[inner].tolist() for _, inner in some):
                    if offset != ABSENT:
                        yield self.objects.locate(key, offset, offset + count)

    def chunk_reader(self, buffers: Buffers) -> ChunkReader:
        """Return a reader that checks the store's archive, if it has one, first and last."""
        self.objects.check_unchanged()
        reader = _RequestReader(self, buffers)
        reader.callback(self.objects.check_unchanged)
        return reader


class _RequestReader(ChunkReader):
    """Fetches an array's objects, and checks each reply against the pinned versions."""

    layout: RemoteZarrLayout
    _array_found = False

    def move_to(self, position: Position) -> None:
        """Make ``read`` use the object at a position of the grid. No request is made yet."""
        self._key = self.layout.key_of(position)
        self._versions_seen: set[object] = set()

    def read(self, start: int, stop: int | None, room: np.ndarray | None) -> np.ndarray | None:
        """Return the bytes ``[start:stop]`` of the current object, or None if it is absent."""
        objects = self.layout.objects
        if (where := objects.locate(self._key, start, stop)) is None:
            return None
        fetch = partial(ahead.read, where.target, where.start, where.stop)
        reply = objects.read(self._key, where, fetch)
        self._check(self._key, where, reply)
        # A shard's chunks must come from the same version as its index.
        self._versions_seen.add(agreed_version(reply and reply.info))
        if len(self._versions_seen) > 1:
            raise self.file.changed()
        return None if reply is None else np.frombuffer(reply.data, np.uint8)

    def open_array(self) -> zarr.Array:
        """Return the array as zarr-python opens it, on a store that checks every chunk."""
        store = self.layout.objects.store(self._check)
        try:
            return zarr.open_array(store, path=self.layout.name, mode="r")
        except FileNotFoundError:
            self._check_array_exists()
            raise

    def _check(self, key: str, where: Range, reply: Reply | None) -> None:
        """Raise unless a read of an object found the version, or the absence, that is pinned."""
        layout = self.layout
        if reply is None and not self._array_found:
            self._check_array_exists()
        number = layout.number_of(key)
        is_inline = not where.target.path
        if not (is_inline or layout.learnt.pins.allow(number, reply and reply.info)):
            raise self.file.changed()

    def _check_array_exists(self) -> None:
        """Raise if the array's metadata is gone, for then an absent chunk is no fill value."""
        store, name = self.layout.objects.store(), self.layout.name
        if all(get_bytes(store, posixpath.join(name, n), None) is None for n in NODE_METADATA):
            raise SidrFileNotFoundError(
                f"the array {name!r} of {self.file!r} does not exist or was removed, though "
                "the store lists it; put its folder back, or leave it out with drop_variables="
            )
        self._array_found = True


def _units_met(positions: Positions, length: int) -> np.ndarray:
    """Return the sorted numbers of the objects that hold some positions along one axis.

    Each object covers ``length`` positions of that axis.
    """
    if isinstance(positions, range) and positions and abs(positions.step) <= length:
        low, high = sorted((positions[0], positions[-1]))
        return np.arange(low // length, high // length + 1)
    return np.unique(np.asarray(positions, np.int64) // length)
