"""Read the chunk files of a local Zarr array directly, and notice when they change."""

import hashlib
import itertools
import operator
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zarr

from dask_sidr.buffers import Buffers
from dask_sidr.io.files import File, Handle
from dask_sidr.io.formats.zarr_layout import ChunkReader, Position, ZarrLayout
from dask_sidr.io.read.layout import ChunkVersions, chunks_in
from dask_sidr.io.read.source import Box

SAMPLED_FILES = 1000
"""Directory entries of each array that are looked at on opening."""
_CHUNK_KEY = re.compile(r"[/\\]?(c|\d+)([/\\.]\d+)*")


class Listing(NamedTuple):
    """The state of an array's files, none of which had changed after ``newest_ns``.

    ``digest`` covers every file that was seen, and ``chunk_digest`` the ``chunk_count`` that are
    chunks. ``inodes`` also changes when a chunk is replaced by a file of the same size and date.
    """

    digest: str
    newest_ns: int
    complete: bool
    chunk_digest: str = ""
    chunk_count: int = 0
    inodes: int = 0


def list_files(folder: str, limit: int | None, chunk_limit: int | None = None) -> Listing:
    """Summarise the files under ``folder``, up to ``limit`` entries or ``chunk_limit`` chunks."""
    newest_ns, walk = os.stat(folder).st_ctime_ns, _walk(folder)
    digest = chunk_digest = chunk_count = inodes = 0
    for entry in itertools.islice(walk, limit):
        if chunk_count == chunk_limit:
            break
        status = entry.stat()
        newest_ns = max(newest_ns, status.st_ctime_ns)
        if entry.is_dir():
            continue
        facts = entry.path[len(folder) :], status.st_size, status.st_mtime_ns
        # A sum does not depend on the order of the listing.
        term = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=16).digest())
        digest += term
        if _CHUNK_KEY.fullmatch(facts[0]):
            chunk_digest, chunk_count = chunk_digest + term, chunk_count + 1
            inodes ^= term ^ (term * status.st_ino)
    complete = chunk_count != chunk_limit and next(walk, None) is None
    newest_ns = newest_ns if complete else max(newest_ns, time.time_ns())
    return Listing(f"{digest:x}", newest_ns, complete, f"{chunk_digest:x}", chunk_count, inodes)


@lru_cache(maxsize=64)
def _confirmations(folder: str, sample: Listing) -> list[int]:
    """Return a list of one time: up to then, this process found the chunks as in ``sample``.

    The caller updates the time, which spares later reads another listing of the folder.
    """
    return [sample.newest_ns]


def _walk(folder: str) -> Iterator[os.DirEntry]:
    """Yield every file and folder under a folder, at any depth."""
    with os.scandir(folder) as entries:
        for entry in entries:
            yield entry
            if entry.is_dir():
                yield from _walk(entry.path)


def local_layout(store: File, array: zarr.Array, dtype: np.dtype) -> "LocalZarrLayout":
    """Return an array's layout, with the present state of its metadata and of some of its files."""
    folder = os.path.join(store.path, array.path) if array.path else store.path
    name = ".zarray" if array.metadata.zarr_format == 2 else "zarr.json"
    if not os.path.exists(path := os.path.join(folder, name)):
        raise store.damaged(f"it lists the array {array.path!r}, whose {name} is missing")
    metadata = File(path).stamped()
    sample = list_files(folder, SAMPLED_FILES)
    return LocalZarrLayout.of(store, array, dtype, folder, metadata, sample)


@dataclass(frozen=True)
class LocalZarrLayout(ZarrLayout):
    """A Zarr array in a local ``folder``, where each object is a file.

    ``metadata`` and ``sample`` have the state of its files when the store was opened.
    """

    folder: str
    metadata: File
    sample: Listing

    @property
    def decode_bytes(self) -> int:
        """Return the memory needed to decode a chunk, which is less if there is only one codec."""
        single = self.chunk_format and len(self.chunk_format.codecs) < 2
        return super().decode_bytes * 2 // 3 if single else super().decode_bytes

    def version(self, thorough: bool) -> tuple:
        """Return a hash of the files' sizes and dates: all if ``thorough``, or else a sample."""
        digest = self._full_digest if thorough and not self.sample.complete else self.sample.digest
        return digest, self.metadata.stamp

    @property
    def has_version(self) -> bool:
        """Return True, since every local file has a date."""
        return True

    @cached_property
    def _full_digest(self) -> str:
        """Return a hash of the names, sizes and dates of all the array's files."""
        with self.file.blamed(f"the listing of {self.name!r}"):
            return list_files(self.folder, limit=None).digest

    def chunk_versions(self) -> ChunkVersions | None:
        """Return a way to look up each file's version, unless zarr-python decodes the array."""
        if not self.chunk_format:
            return None
        return ChunkVersions(self.unit, self._versions, self._present, repr(self.chunk_format.fill))

    def _present(self, most: int) -> np.ndarray | None:
        """Return the sorted numbers of the objects that exist, or None beyond ``most`` entries."""
        digits = re.escape(self.key_format).replace(r"\{\}", r"(\d+)")
        key = re.compile(f"/?{digits}", re.IGNORECASE)
        with self.file.blamed(f"the listing of {self.name!r}"):
            paths = [entry.path for entry in itertools.islice(_walk(self.folder), most + 1)]
        if len(paths) > most:
            return None
        matches = (key.fullmatch(path[len(self.folder) :].replace(os.sep, "/")) for path in paths)
        places = (tuple(map(int, match.groups())) for match in matches if match)
        inside = [place for place in places if all(map(operator.lt, place, self.grid))]
        columns = np.array(inside, np.int64).reshape(-1, len(self.grid)).T
        return np.unique(np.ravel_multi_index(tuple(columns), self.grid))

    def _versions(self, numbers: np.ndarray) -> list:
        """Return the size and date of each numbered object, or the fill value if it is absent."""
        absent = self.chunk_format and repr(self.chunk_format.fill)
        return [_version_of_file(self.path_of(at)) or absent for at in self.positions_of(numbers)]

    def path_of(self, position: Sequence[int]) -> str:
        """Return the path of the file at a position of the grid."""
        return os.path.join(self.folder, self.key_format.format(*position))

    def chunk_reader(self, buffers: Buffers) -> ChunkReader:
        """Return a reader of the array's files, or raise if its metadata has been rewritten."""
        if self.metadata.stamped() != self.metadata:
            raise self.file.changed()
        return _FileReader(self, buffers)

    def check(self, path: str) -> None:
        """Raise if the chunk file at ``path`` has been written or removed since the opening.

        If the file is absent, the nearest folder above it shows whether it was removed.
        """
        while path != self.folder and not os.path.lexists(path):
            path = os.path.dirname(path)
        self.check_status(path, os.stat(path))

    def check_status(self, path: str, status: os.stat_result) -> None:
        """Raise if the file or folder with this ``os.stat`` result shows that chunks have changed.

        Every change moves a file's ``ctime``, but so do links, permissions and stray files. A new
        ``ctime`` therefore only leads to a comparison of the chunks with the sample.
        """
        if status.st_ctime_ns <= self.sample.newest_ns:
            return
        # What lies beyond a sample was not recorded, so there any new date counts as a change.
        if not self.sample.complete:
            written_ns = max(status.st_mtime_ns, self._replaced_ns(path))
            if written_ns > self.sample.newest_ns:
                raise self.file.changed()
        confirmations = _confirmations(self.folder, self.sample)
        if status.st_ctime_ns > confirmations[0]:
            limit = None if self.sample.complete else self.sample.chunk_count
            now = list_files(self.folder, None, limit)
            if (now.chunk_digest, now.inodes) != (self.sample.chunk_digest, self.sample.inodes):
                raise self.file.changed()
            confirmations[0] = status.st_ctime_ns

    def _replaced_ns(self, path: str) -> int:
        """Return the newest date of the array's folders above ``path``.

        That is when another file, with an old date of its own, may last have been moved there.
        """
        if path == self.folder:
            return 0
        parent = os.path.dirname(path)
        above = self._replaced_ns(parent) if len(parent) > len(self.folder) else 0
        return max(os.stat(parent).st_mtime_ns, above)


def _version_of_file(path: str) -> tuple | None:
    """Return the size and date of a file, or None if it does not exist."""
    with suppress(FileNotFoundError):
        return File(path).stamped().stamp
    return None


class _FileReader(ChunkReader):
    """Reads a local array's files, and keeps the last one open since a shard holds many chunks."""

    layout: LocalZarrLayout
    _handle: Handle | None

    def move_to(self, position: Position) -> None:
        """Close the last file, and open the one at a position of the grid if it exists."""
        self.close()
        self.file, self._handle = File(self.layout.path_of(position)), None
        try:
            self._handle = self.enter_context(self.file.open())
        except FileNotFoundError:
            self.layout.check(self.file.path)

    def read(self, start: int, stop: int | None, room: np.ndarray | None) -> np.ndarray | None:
        """Return the bytes ``[start:stop]`` of the current chunk file, or None if it is absent.

        They are read into ``room`` if it has just their size.
        """
        if (handle := self._handle) is None:
            return None
        span = range(handle.size)[start:stop]
        if room is None or room.size != len(span):
            room = self.buffers.bytes("stored", len(span))
        try:
            handle.read_into(room, span.start)
        finally:
            self.layout.check_status(self.file.path, os.fstat(handle.stream.fileno()))
        return room

    def open_array(self) -> zarr.Array:
        """Return the array as zarr-python opens it from the folder."""
        return zarr.open_array(Path(self.layout.file.path), path=self.layout.name, mode="r")

    def fill_by_zarr(self, array: zarr.Array, box: Box, out: np.ndarray) -> None:
        """Let zarr-python read a box, and then raise if any of the box's files has changed."""
        try:
            super().fill_by_zarr(array, box, out)
        finally:
            for position in chunks_in([box], self.layout.unit):
                self.layout.check(self.layout.path_of(position))
