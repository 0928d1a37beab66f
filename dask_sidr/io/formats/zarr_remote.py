"""Read a Zarr array by requests: from a URL, from a user's store object, or through references.

An object is *pinned* once its version has been noted. A later read that finds another version then
raises, so that a result never mixes old data with new. Small arrays are pinned whole, and large
ones only where a query reads them.
"""

import itertools
import math
import operator
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Self

import numpy as np
import zarr

from dask_sidr.buffers import Buffers
from dask_sidr.errors import SidrFileNotFoundError
from dask_sidr.io.files import NODE_METADATA, File, is_version, version_of
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.formats.zarr_codecs import ABSENT, ChunkFormat
from dask_sidr.io.formats.zarr_layout import Position, ZarrLayout
from dask_sidr.io.formats.zarr_objects import (
    METADATA,
    Objects,
    ReadOnlyStore,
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
from dask_sidr.io.read.layout import Fill, c_strides, chunks_in
from dask_sidr.io.read.source import Box
from dask_sidr.io.read.versions import ObjectVersions
from dask_sidr.io.remote.requests import Range, Reply, in_background
from dask_sidr.positions import Positions

_LISTED_ON_OPENING = 10_000
_MOST_ASKED = 4096
"""The most objects that making a query asks for their versions one by one."""
_LARGE = 200_000
"""An array of more objects is never looked at whole, but only where it is read."""
_VERSIONED_METADATA = ("zarr.json", ".zarray", ".zmetadata")

Asked = Future[Versions] | None


def ask_early(objects: Objects | None, node: str) -> Asked:
    """Start asking a web server for the versions of the metadata of the group or array ``node``.

    Return None for any other kind of store, since a listing may give them.
    """
    is_on_web = objects and objects.on_web_server
    return in_background(_metadata_versions, objects, node) if is_on_web else None


def _metadata_versions(objects: Objects, node: str) -> Versions:
    """Ask for the versions of the metadata of the group or array at ``node``."""
    return objects.versions(posixpath.join(node, name) for name in _VERSIONED_METADATA)


def remote_layouts(
    objects: Objects, node: str, n_chunks: float, asked: Asked
) -> Callable[[zarr.Array, np.dtype], ZarrLayout]:
    """Record the version of a group or array, and return a function that makes its arrays' layouts.

    ``node`` is its path in the store. If ``n_chunks`` is small, it is listed and all its objects
    are pinned. ``asked`` is what ``ask_early`` gave for it.
    """
    file, now = objects.file, time.time()
    is_url = isinstance(objects, UrlObjects)
    small = n_chunks <= _LISTED_ON_OPENING or not is_url
    listing = objects.listing(node) if small else None
    versions = listing or (asked.result() if asked else _metadata_versions(objects, node))
    # The server's clock counts, where it tells its time.
    infos = filter(None, versions.values())
    times = (max(seconds_of(info, ["Date"]) or now, seconds_of(info)) for info in infos)
    # References have a stamp. They may name files of any date, so only pins show a change there.
    seconds = 0 if file.stamp else max(times, default=now)
    version = file.stamp or (digest_of(versions, file), None)

    def layout_of(array: zarr.Array, dtype: np.dtype) -> ZarrLayout:
        """Return the layout of an array whose values zarr-python gives as ``dtype``."""
        digest = "" if isinstance(objects, StoreObjects) else None
        pins = Pins(seconds, digest, unversioned=not (is_url or file.has_version))
        layout = RemoteZarrLayout.of(file, array, dtype, objects, version, small, pins)
        if listing:
            own = layout._pin(layout._numbers(None), listing)
            pins.digest = digest_of(own, file) if own else ""
        return layout

    return layout_of


@dataclass(frozen=True)
class RemoteZarrLayout(ZarrLayout):
    """A Zarr array whose objects are fetched by requests. They are numbered row by row.

    ``opened_version`` is that of the array's group when it was opened. It covers the chunks too if
    the group was ``small`` and could be listed.
    """

    objects: Objects
    opened_version: tuple
    small: bool
    pins: Pins = field(compare=False, repr=False)

    fetched = True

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
        return not self.pins.unversioned

    @property
    def _count(self) -> int:
        """Return the number of objects in the array."""
        return math.prod(self.grid)

    def _number_of(self, key: str) -> int:
        """Return the number of the object that has this key in the store."""
        return number_in_grid(key[len(self.name) :], self.grid)

    def _numbers(self, positions: Sequence[Positions] | None) -> np.ndarray:
        """Return the sorted numbers of the objects that hold these positions, or of them all."""
        met = map(_units_met, positions or map(range, self.shape), self.unit)
        offsets = map(operator.mul, np.ix_(*met), c_strides(self.grid, 1))
        return np.ravel(sum(offsets, np.int64(0)))

    def _listing(self) -> Versions | None:
        """List the versions of all the array's objects, or return None if the store cannot."""
        with self.file.blamed(f"the listing of {self.name!r}"):
            return self.objects.listing(self.name)

    def _pin(self, numbers: np.ndarray, listing: Versions | None) -> Versions:
        """Pin the numbered objects, and return the versions of the files that hold them, by path.

        The versions come from ``listing``, or else from a request for each. Raises if an object is
        already pinned to another version.
        """
        with self.file.blamed(f"the versions of {self.name!r}"):
            keys = self.keys_of(numbers)
            paths = list(map(self.objects.path_of, keys))
            found = {p: listing.get(p) for p in paths} if listing else self.objects.versions(keys)
        if not self.pins.add(numbers, list(map(found.get, paths))):
            raise self.file.changed()
        self.pins.unversioned |= any(not is_version(version_of(i)) for i in found.values() if i)
        return found

    def _digest(self, most_asked: int) -> str | None:
        """Pin all the objects and return a hash of their versions, or None if that costs too much.

        Without a listing, at most ``most_asked`` objects are asked for their versions.
        """
        if self.pins.digest is None and self._count <= _LARGE:
            listing = self._listing()
            if listing or self._count <= most_asked or not isinstance(self.objects, UrlObjects):
                found = self._pin(self._numbers(None), listing)
                self.pins.digest = digest_of(listing or found, self.file) if found else ""
        return self.pins.digest

    def pin(self, positions: Sequence[Positions]) -> None:
        """Note the versions of the objects that hold these positions, unless they are too many."""
        most = _MOST_ASKED if isinstance(self.objects, UrlObjects) else _LARGE
        wanted = math.prod(map(len, map(_units_met, positions, self.unit)))
        if self._digest(_MOST_ASKED) is None and wanted <= most:
            numbers = self._numbers(positions)
            self._pin(np.setdiff1d(numbers, self.pins.of(numbers)["number"]), None)

    def cropped(self, positions: Sequence[Positions]) -> Self:
        """Return the layout with only the pins for these positions, if it has many pins."""
        if self.pins.rows.size <= _MOST_ASKED:
            return self
        return replace(self, pins=replace(self.pins, rows=self.pins.of(self._numbers(positions))))

    def version(self, thorough: bool) -> tuple:
        """Return a hash of the store's state when it was opened.

        For a store that was too large to list then, ``thorough`` gives a hash of the array's
        objects instead, or of its metadata if those cannot be listed.
        """
        if not thorough or self.small:
            return self.opened_version
        listed = not self.objects.on_web_server and self._digest(_MOST_ASKED)
        return listed or self._metadata_digest, None

    @cached_property
    def _metadata_digest(self) -> str:
        """Return a hash of the versions of the array's metadata objects."""
        with self.file.blamed(f"the metadata of {self.name!r}"):
            return digest_of(_metadata_versions(self.objects, self.name), self.file)

    def name_version(self, thorough: bool) -> tuple | None:
        """Return a version for Dask's names, or None unless it covers every object."""
        digest = self._digest(_MOST_ASKED) if thorough else self.pins.digest
        return None if digest is None or self.pins.unversioned else (*self.opened_version, digest)

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        """Pin the objects and return a hash of their versions, or None if there are none.

        A very large array is covered only at ``positions``.
        """
        if isinstance(self.objects, StoreObjects):
            return None
        if self._count > _LARGE:
            return fingerprint(self._versions(self._listing, self._numbers(positions)))
        if self.pins.digest is not None:  # The objects may have changed since it was made.
            self._pin(self._numbers(None), self._listing())
        return self._digest(_LARGE) or None

    def object_versions(self, identity: list) -> ObjectVersions | None:
        """Return the version of each object, or None if only the whole array has one."""
        # Stores know a smaller array that is not read directly from a URL by its ``contents``.
        least = 1 if self._is_direct else _LARGE + 1
        if isinstance(self.objects, StoreObjects) or self._count < least:
            return None
        look_up = partial(self._versions, cache(self._listing))
        return ObjectVersions(identity, self.shape, self.unit, look_up)

    @property
    def _is_direct(self) -> bool:
        """Return whether each object has a URL of its own, and is decoded without zarr-python."""
        return isinstance(self.objects, UrlObjects) and self.chunk_format is not None

    def _versions(self, listing: Callable[[], Versions | None], numbers: np.ndarray) -> list:
        """Return the versions that the numbered objects have now, as checkpoints hold them.

        ``listing`` lists the array's objects, and is called if that is quicker than to ask each.
        """
        is_quicker = self._count <= max(_LARGE, 4 * numbers.size)
        found = self._pin(numbers, listing() if is_quicker else None)
        infos = (found.get(self.objects.path_of(key)) for key in self.keys_of(numbers))
        absent = self.chunk_format and repr(self.chunk_format.fill)
        tags = [
            tag_of(info) or self.file.recorded_version(info) if info else absent for info in infos
        ]
        if self._is_direct:
            return tags
        # The references or the codecs decide what an object's bytes mean.
        meaning = fingerprint(self.version(True))
        return [(meaning, tag) for tag in tags]

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        """Return the byte ranges that reading these boxes needs, so they can be fetched ahead."""
        if (form := self.chunk_format) is None:
            return []
        chunks = chunks_in(boxes, self.chunk_shape)
        found = self._shard_ranges(form, chunks) if form.per_shard else map(self._range_of, chunks)
        return list(filter(None, found))

    def _range_of(self, index: Position) -> Range | None:
        """Return the range of an unsharded chunk, or None if it is known to be absent.

        Unless its size is known, it gets that of its values, which is seldom less.
        """
        key = self.key_of(index)
        pinned_bytes = int(self.pins.of([self._number_of(key)])["size"].sum())
        size = pinned_bytes or math.prod(self.chunk_shape) * self.dtype.itemsize
        where = self.objects.locate(key)
        return where and where._replace(size=where.size or size)

    def _shard_ranges(
        self, form: ChunkFormat, chunks: Iterable[Position]
    ) -> Iterator[Range | None]:
        """Fetch the indexes of the shards that hold some chunks. Yield the ranges of both."""
        places = list(map(self.find_chunk, chunks))
        located = {key: self.objects.locate(key, *form.index_span) for key, _ in places}
        asked = {key: at._replace(request=at.fetch()) for key, at in located.items() if at}
        for key, some in itertools.groupby(places, key=operator.itemgetter(0)):
            if key in asked and (reply := self.objects.read(key, asked[key])):
                yield asked[key]._replace(size=len(reply.data))
                extents = form.extents(np.frombuffer(reply.data, np.uint8), self.file)
                for offset, count in (extents[inner].tolist() for _, inner in some):
                    if offset != ABSENT:
                        yield self.objects.locate(key, offset, offset + count)

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Yield a function that reads boxes, and raises unless each object is as it is pinned."""
        check_exists = cache(self._check_exists)
        seen: dict[str, object] = {}

        def get(key: str, start: int, stop: int | None) -> Reply | None:
            """Return the bytes ``[start:stop]`` of an object, or None if it is absent."""
            reply = self.objects.get(key, start, stop)
            if posixpath.basename(key) not in METADATA:
                if reply is None:
                    check_exists()
                version = agreed_version(reply and reply.info)
                # A shard's chunks must come from the same version as its index.
                is_torn = seen.setdefault(key, version) != version
                if is_torn or not self.pins.allow(self._number_of(key), reply and reply.info):
                    raise self.file.changed()
            return reply

        def read(key: str, start: int, stop: int | None, room: object) -> np.ndarray | None:
            """Return what ``get`` does, as an array of bytes."""
            reply = get(key, start, stop)
            return reply and np.frombuffer(reply.data, np.uint8)

        self.file.check_archives()
        try:
            if self.chunk_format:
                yield self.decoder(self.chunk_format, read, buffers)
            else:
                yield self.library_decoder(ReadOnlyStore(self.objects, get))
        except FileNotFoundError:
            check_exists()
            raise
        finally:
            self.file.check_archives()

    def _check_exists(self) -> None:
        """Raise if the array's metadata is gone, for then an absent chunk is no fill value."""
        if not any(self.objects.get(posixpath.join(self.name, name)) for name in NODE_METADATA):
            raise SidrFileNotFoundError(
                f"the array {self.name!r} of {self.file!r} does not exist or was removed, though "
                "the store lists it; put its folder back, or leave it out with drop_variables="
            )


def _units_met(positions: Positions, length: int) -> np.ndarray:
    """Return the sorted numbers of the objects that hold some positions along one axis.

    Each object covers ``length`` positions of that axis.
    """
    if isinstance(positions, range) and positions and abs(positions.step) <= length:
        low, high = sorted((positions[0], positions[-1]))
        return np.arange(low // length, high // length + 1)
    return np.unique(np.asarray(positions, np.int64) // length)
