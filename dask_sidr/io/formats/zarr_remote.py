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
    """Start fetching the ETags and dates of a Zarr group's or array's metadata from a web server.

    ``node`` is its path in the store that ``objects`` reads. Return a future of them, or None for
    any other kind of store, where a listing may give them.
    """
    is_on_web = objects and objects.on_web_server
    return in_background(_metadata_versions, objects, node) if is_on_web else None


def _metadata_versions(objects: Objects, node: str) -> Versions:
    """Fetch the size, date and ETag of each metadata file of the Zarr group or array ``node``."""
    return objects.versions(posixpath.join(node, name) for name in _VERSIONED_METADATA)


def remote_layouts(
    objects: Objects, node: str, n_chunks: float, asked: Asked
) -> Callable[[zarr.Array, np.dtype], ZarrLayout]:
    """Record a remote Zarr group's present version, and return a maker of readers for its arrays.

    The returned function takes an array and its dtype, and gives its layout: the object that says
    how it is stored, and reads it. ``node`` is the path of the group, or of a lone array. If
    ``n_chunks``, their total, is small, the version of every chunk is recorded from a listing, so
    that reads refuse any other. ``asked`` is None, or a future of the metadata's versions from
    ``ask_early``.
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
        """Return an object that describes how a remote Zarr array is stored, and reads it.

        If the group was listed, it holds the chunks' versions, so that reads notice changes.
        ``dtype`` is that of the values that zarr-python gives.
        """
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
    """A Zarr array whose chunks or shards are fetched by requests. They are numbered in C order.

    ``opened_version`` is that of the array's group when it was opened. It covers the chunks too if
    the group was ``small`` and could be listed. ``pins`` has the versions that reads must find.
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
        """Return whether a rewrite of the store, or of any chunk seen so far, would be noticed.

        That takes a version, such as an ETag or date, for each. The versions of a small array's
        chunks are fetched first.
        """
        self._digest(_MOST_ASKED)
        return not self.pins.unversioned

    @property
    def _count(self) -> int:
        """Return the number of shards in the array, or of chunks if it is not sharded."""
        return math.prod(self.grid)

    def _number_of(self, key: str) -> int:
        """Return the flat grid index, in C order, of the chunk or shard with this Zarr key."""
        return number_in_grid(key[len(self.name) :], self.grid)

    def _numbers(self, positions: Sequence[Positions] | None) -> np.ndarray:
        """Return the sorted flat grid indexes of the chunks or shards that a selection touches.

        ``positions`` has the selected indexes along each axis. None selects the whole array.
        """
        met = map(_units_met, positions or map(range, self.shape), self.unit)
        offsets = map(operator.mul, np.ix_(*met), c_strides(self.grid, 1))
        return np.ravel(sum(offsets, np.int64(0)))

    def _listing(self) -> Versions | None:
        """List the size, date and ETag of the array's files, or return None if impossible."""
        with self.file.blamed(f"the listing of {self.name!r}"):
            return self.objects.listing(self.name)

    def _pin(self, numbers: np.ndarray, listing: Versions | None) -> Versions:
        """Record the present versions of some chunks or shards, so that reads refuse any other.

        ``numbers`` are their flat grid indexes. The versions come from ``listing``, or else from a
        request for each, and are returned by file path. Raise if another version was recorded
        earlier.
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
        """Record the versions of all the array's chunks or shards, once, and return a hash of them.

        Return None if that costs too much: if the array is very large, or is under a URL that
        cannot be listed and would need over ``most_asked`` requests. Return "" if the chunks have
        no files of their own.
        """
        if self.pins.digest is None and self._count <= _LARGE:
            listing = self._listing()
            if listing or self._count <= most_asked or not isinstance(self.objects, UrlObjects):
                found = self._pin(self._numbers(None), listing)
                self.pins.digest = digest_of(listing or found, self.file) if found else ""
        return self.pins.digest

    def pin(self, positions: Sequence[Positions]) -> None:
        """Record the versions of the chunks that a selection touches, so that reads refuse others.

        ``positions`` has the selected indexes along each axis. Nothing is recorded if the chunks
        are too many. A small array has those of all its chunks recorded.
        """
        most = _MOST_ASKED if isinstance(self.objects, UrlObjects) else _LARGE
        wanted = math.prod(map(len, map(_units_met, positions, self.unit)))
        if self._digest(_MOST_ASKED) is None and wanted <= most:
            numbers = self._numbers(positions)
            self._pin(np.setdiff1d(numbers, self.pins.of(numbers)["number"]), None)

    def cropped(self, positions: Sequence[Positions]) -> Self:
        """Return a lighter copy, for a task that reads only these ``positions`` along each axis.

        The copy keeps the recorded versions of only the chunks that the task reads. If few are
        recorded, this object itself is returned.
        """
        if self.pins.rows.size <= _MOST_ASKED:
            return self
        return replace(self, pins=replace(self.pins, rows=self.pins.of(self._numbers(positions))))

    def version(self, thorough: bool) -> tuple:
        """Return a value that identifies the state of the Zarr store when it was opened.

        For a store that was too large to list then, ``thorough`` gives a hash of the versions of
        this array's chunks instead, or of its metadata if those cannot be listed.
        """
        if not thorough or self.small:
            return self.opened_version
        listed = not self.objects.on_web_server and self._digest(_MOST_ASKED)
        return listed or self._metadata_digest, None

    @cached_property
    def _metadata_digest(self) -> str:
        """Return a hash of the sizes, dates and ETags of the array's metadata files."""
        with self.file.blamed(f"the metadata of {self.name!r}"):
            return digest_of(_metadata_versions(self.objects, self.name), self.file)

    def name_version(self, thorough: bool) -> tuple | None:
        """Return the array's version for hashing into Dask keys, or None if it could miss a change.

        It must cover every chunk. With ``thorough``, versions of chunks that are not yet known are
        fetched, unless they are too many.
        """
        digest = self._digest(_MOST_ASKED) if thorough else self.pins.digest
        return None if digest is None or self.pins.unversioned else (*self.opened_version, digest)

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        """Return a hash of the chunks' present versions, and make later reads refuse any others.

        A very large array is covered only at ``positions``, the selected indexes along each axis.
        Return None if the chunks have no versions of their own, as in a user's store object.
        """
        if isinstance(self.objects, StoreObjects):
            return None
        if self._count > _LARGE:
            return fingerprint(self._versions(self._listing, self._numbers(positions)))
        if self.pins.digest is not None:  # The objects may have changed since it was made.
            self._pin(self._numbers(None), self._listing())
        return self._digest(_LARGE) or None

    def object_versions(self, identity: list) -> ObjectVersions | None:
        """Return a look-up of each chunk's or shard's version, to tell which have changed.

        ``identity`` is plain data that tells this array from any other. Return None if the array is
        versioned only as a whole.
        """
        # Stores know a smaller array that is not read directly from a URL by its ``contents``.
        least = 1 if self._is_direct else _LARGE + 1
        if isinstance(self.objects, StoreObjects) or self._count < least:
            return None
        look_up = partial(self._versions, cache(self._listing))
        return ObjectVersions(identity, self.shape, self.unit, look_up)

    @property
    def _is_direct(self) -> bool:
        """Return whether each chunk or shard has its own URL and is decoded without zarr-python."""
        return isinstance(self.objects, UrlObjects) and self.chunk_format is not None

    def _versions(self, listing: Callable[[], Versions | None], numbers: np.ndarray) -> list:
        """Return the present version of some chunks or shards, as resumable outputs record it.

        ``numbers`` are their flat grid indexes. Later reads refuse any other version. ``listing``
        lists the array's files, and is called if that is quicker than a request for each.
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
        """Return the byte ranges to prefetch for reading these slices of the Zarr array.

        The indexes of shards are fetched to find them. The list is empty if zarr-python decodes the
        array.
        """
        if (form := self.chunk_format) is None:
            return []
        chunks = chunks_in(boxes, self.chunk_shape)
        found = self._shard_ranges(form, chunks) if form.per_shard else map(self._range_of, chunks)
        return list(filter(None, found))

    def _range_of(self, index: Position) -> Range | None:
        """Return the byte range to fetch for the unsharded chunk at ``index`` of the chunk grid.

        Return None if the chunk is known to be absent. If its stored size is unknown, its decoded
        size is given as an estimate, which is seldom less.
        """
        key = self.key_of(index)
        pinned_bytes = int(self.pins.of([self._number_of(key)])["size"].sum())
        size = pinned_bytes or math.prod(self.chunk_shape) * self.dtype.itemsize
        where = self.objects.locate(key)
        return where and where._replace(size=where.size or size)

    def _shard_ranges(
        self, form: ChunkFormat, chunks: Iterable[Position]
    ) -> Iterator[Range | None]:
        """Yield the byte ranges needed to read some chunks of a sharded array.

        The shards' indexes are fetched to find them. The range of each index is yielded before
        those of its chunks.
        """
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
        """Yield a function ``fill(box, out)`` that reads slices of the Zarr array into ``out``.

        That function raises if a chunk has changed since its version was recorded.
        """
        check_exists = cache(self._check_exists)
        seen: dict[str, object] = {}

        def get(key: str, start: int, stop: int | None) -> Reply | None:
            """Fetch bytes ``start:stop`` of the Zarr object ``key``, or return None if absent.

            Raise if it is a chunk or shard that has changed since its version was recorded.
            """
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
            """Fetch bytes ``start:stop`` of the Zarr object ``key`` as an array, or None if absent.

            Raise if the object has changed since its version was recorded. ``room`` is not used.
            """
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
        """Raise if the Zarr array's metadata is no longer in the store.

        An absent chunk then means that the array was removed, and must not be read as fill values.
        """
        if not any(self.objects.get(posixpath.join(self.name, name)) for name in NODE_METADATA):
            raise SidrFileNotFoundError(
                f"the array {self.name!r} of {self.file!r} does not exist or was removed, though "
                "the store lists it; put its folder back, or leave it out with drop_variables="
            )


def _units_met(positions: Positions, length: int) -> np.ndarray:
    """Return the sorted indexes of the chunks or shards that hold some positions along one axis.

    Each of them covers ``length`` positions of that axis.
    """
    if isinstance(positions, range) and positions and abs(positions.step) <= length:
        low, high = sorted((positions[0], positions[-1]))
        return np.arange(low // length, high // length + 1)
    return np.unique(np.asarray(positions, np.int64) // length)
