"""An array of a Zarr store that is read by requests: at a URL, in a store object, by references."""

import itertools
import math
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import zarr

from dask_sidr.io.files import File, is_version, version_of
from dask_sidr.io.formats.zarr_chunks import ABSENT, ChunkFormat, chunk_format_of, key_format_of
from dask_sidr.io.formats.zarr_objects import (
    MOST_PINNED,
    Objects,
    Pins,
    UrlObjects,
    Versions,
    digest_of,
    seconds_of,
    tag_of,
)
from dask_sidr.io.read import codecs
from dask_sidr.io.read.buffers import Buffers, as_bytes
from dask_sidr.io.read.layout import ChunkWalk, Fill, Layout, chunks_in
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote import ahead
from dask_sidr.io.remote.requests import Range, Reply

_LISTED_ON_OPENING = 10_000
_MOST_LISTED = 200_000
"""The most objects, of a group and of an array, whose versions are looked up."""
_METADATA = ("zarr.json", ".zarray", ".zmetadata")
Position = tuple[int, ...]


@dataclass(frozen=True)
class Opened:
    """How a group stood when it was opened. ``versions`` has its chunks too if it is ``listed``."""

    versions: Versions
    listed: bool

    @classmethod
    def of(cls, objects: Objects, node: str, n_chunks: float) -> Self:
        if not isinstance(objects, UrlObjects):
            return cls({}, True)
        small = n_chunks <= _LISTED_ON_OPENING
        if small and objects.can_list and (versions := objects.listing(node)):
            return cls(versions, True)
        return cls(objects.versions(posixpath.join(node, name) for name in _METADATA), small)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.versions)


@dataclass(frozen=True)
class RemoteZarrLayout(Layout):
    """Its chunks are decoded here if it has a ``chunk_format``, and otherwise by zarr-python.

    ``unit`` is the shape of what one object holds: a shard, or else a chunk.
    """

    chunks: tuple[int, ...]
    unit: tuple[int, ...]
    key_format: str
    chunk_format: ChunkFormat | None
    objects: Objects
    # The digest of the group's listing, whether that saw every chunk, and the server's time then.
    opened: tuple[str, bool, float]
    # What was learnt later about its objects. Only the pins go with a task.
    learnt: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, objects: Objects, array: zarr.Array, dtype: np.dtype, opened: Opened) -> Self:
        chunk_format = chunk_format_of(array)
        place = objects.file, array.path, array.shape, chunk_format.dtype if chunk_format else dtype
        grid = tuple(array.chunks), tuple(array.shards or array.chunks), key_format_of(array)
        dates = (seconds_of(info, ["Date"]) for info in opened.versions.values() if info)
        state = opened.digest, opened.listed, max(dates, default=0)
        layout = cls(*place, *grid, chunk_format, objects, state)
        if isinstance(objects, UrlObjects) and objects.can_list and opened.listed:
            layout._learn(layout._own(opened.versions))
        return layout

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "learnt": {"pins": self.learnt.get("pins")}}

    @property
    def fetched(self) -> bool:
        return True

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunks

    @property
    def files(self) -> list[File]:
        backing = self.file.options.get("backing")
        behind = [backing.place] if backing and backing.place else []
        return [self.file, *behind, *getattr(self.objects, "local_files", ())]

    @property
    def has_version(self) -> bool:
        if backing := self.file.options.get("backing"):
            return backing.has_version
        self.contents(in_full=False)
        infos = filter(None, self.learnt.get("versions", {}).values())
        return all(is_version(version_of(info)) for info in infos)

    @property
    def _grid(self) -> list[range]:
        return [range(-(-n // length)) for n, length in zip(self.shape, self.unit, strict=True)]

    def _key(self, position: Sequence[int]) -> str:
        return posixpath.join(self.name, self.key_format.format(*position))

    def _own(self, listing: Versions) -> Versions:
        paths = (self.objects.path_of(self._key(p)) for p in itertools.product(*self._grid))  # type: ignore[attr-defined]
        return {path: listing.get(path) for path in paths}

    def _learn(self, versions: Versions, digest: str | None = None) -> None:
        self.learnt.update(versions=versions, pins=Pins.of(versions, digest) if versions else None)

    def _look(self, most_asked: int) -> None:
        """Find the objects' versions, unless more than so many would have to be asked for."""
        count = math.prod(map(len, self._grid))
        if self.learnt.get("pins") or "versions" in self.learnt or count > _MOST_LISTED:
            return
        with self.file.blamed(f"the listing of {self.name!r}"):
            if isinstance(self.objects, UrlObjects) and self.objects.can_list:
                listing = self.objects.listing(self.name)
                self._learn(self._own(listing), digest_of(listing))
            elif count <= most_asked or not isinstance(self.objects, UrlObjects):
                self._learn(self.objects.versions(map(self._key, itertools.product(*self._grid))))

    def version(self, thorough: bool) -> tuple:
        digest, listed, _ = self.opened
        if thorough and not listed and isinstance(self.objects, UrlObjects):
            if self.objects.can_list and self.contents(in_full=False):
                return self.learnt["pins"].digest, None
            keys = (posixpath.join(self.name, name) for name in _METADATA)
            if "metadata" not in self.learnt:
                with self.file.blamed(f"the metadata of {self.name!r}"):
                    self.learnt["metadata"] = digest_of(self.objects.versions(keys))
            digest = self.learnt["metadata"]
        return (digest, None) if not self.file.stamp else self.file.stamp

    def contents(self, in_full: bool) -> str | None:
        self._look(_MOST_LISTED if in_full else MOST_PINNED)
        return pins.digest if (pins := self.learnt.get("pins")) else None

    def chunk_versions(self) -> tuple[tuple[int, ...], list] | None:
        if not (isinstance(self.objects, UrlObjects) and self.chunk_format and self.contents(True)):
            return None
        versions = self.learnt.get("versions", {}).values()
        tags = [tag_of(info) or repr(self.chunk_format.fill) for info in versions]
        return (self.unit, tags) if tags else None

    @property
    def _pins(self) -> Pins | None:
        """An object that is newer than the opening has changed, even if it was never pinned."""
        since = self.opened[2]
        return self.learnt.get("pins") or (Pins("", None, since, False) if since else None)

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
            if where and (reply := self.objects.checked(where, requests[outer].result, self._pins)):
                yield where._replace(reply=reply, size=len(reply.data))
                extents = self.chunk_format.extents(reply.data, self.file)
                for offset, count in (extents[inner].tolist() for _, inner in some):
                    if offset != ABSENT:
                        yield self.objects.locate(self._key(outer), offset, offset + count)  # type: ignore[misc]

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        if self.chunk_format is not None:
            decode = partial(self._decode, self.chunk_format, buffers, {})
            yield ChunkWalk(self.chunks, self.dtype, decode, buffers)
            return
        array = zarr.open_array(self.objects.store(self._pins), path=self.name, mode="r")
        if array.shape != self.shape:
            raise self.file.changed()

        def fill(box: Box, out: np.ndarray) -> None:
            out[...] = array[box]

        yield fill

    def _read(self, where: Range | None) -> Reply | None:
        return where and self.objects.checked(where, partial(ahead.read, *where[:3]), self._pins)

    def _decode(
        self, form: ChunkFormat, buffers: Buffers, latest: dict, index: Position, out: np.ndarray
    ) -> None:
        """``latest`` keeps the index of the shard that was read last."""
        outer, inner = self._divided(index)
        if form.per_shard is None:
            reply = self._read(self.objects.locate(self._key(outer)))
        else:
            if outer not in latest:
                latest.clear()
                reply = self._read(self._index_range(outer))
                latest[outer] = reply and (form.extents(reply.data, self.file), tag_of(reply.info))
            reply = latest[outer] and self._read_in_shard(outer, inner, *latest[outer])
        if reply is None:
            out[...] = form.fill
        else:
            data = np.frombuffer(reply.data, np.uint8)
            codecs.decode_chunk(form.codecs, data, as_bytes(out), buffers)

    def _read_in_shard(
        self, outer: Position, inner: Position, extents: np.ndarray, tag: Any
    ) -> Reply | None:
        offset, count = extents[inner].tolist()
        if offset == count == ABSENT:
            return None
        reply = self._read(self.objects.locate(self._key(outer), offset, offset + count))
        if reply is None or tag_of(reply.info) != tag:
            raise self.file.changed()
        return reply
