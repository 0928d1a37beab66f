"""Read the chunk files of a local Zarr array directly, and notice when they change."""

import hashlib
import itertools
import operator
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zarr

from dask_sidr.buffers import Buffers
from dask_sidr.io.files import File, Handle
from dask_sidr.io.formats.zarr_layout import ZarrLayout
from dask_sidr.io.read.layout import Fill, checked, chunks_in
from dask_sidr.io.read.source import Box
from dask_sidr.io.read.versions import ObjectVersions

SAMPLED_FILES = 1000
"""Directory entries of each array that are looked at on opening."""
_CHUNK_KEY = re.compile(r"[/\\]?(c|\d+)([/\\.]\d+)*")


class Listing(NamedTuple):
    """A summary of a local Zarr array's files, none of which had changed after ``newest_ns``.

    ``digest`` hashes every file that was seen, and ``chunk_digest`` the ``chunk_count`` that are
    chunks. The latter also changes when a chunk is replaced by a file of the same size and date.
    ``complete`` is False if the listing stopped early.
    """

    digest: str
    newest_ns: int
    complete: bool
    chunk_digest: int
    chunk_count: int


def list_files(folder: str, limit: int | None, chunk_limit: int | None = None) -> Listing:
    """Hash the names, sizes and dates of the files under a Zarr array's folder, to detect changes.

    The walk stops after ``limit`` entries or ``chunk_limit`` chunk files; None means no limit. The
    result also has the time of the latest change, and whether every file was seen.
    """
    newest_ns, walk = os.stat(folder).st_ctime_ns, _walk(folder)
    digest = chunk_digest = chunk_count = 0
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
            chunk_digest += term * (status.st_ino + 1)
            chunk_count += 1
    complete = chunk_count != chunk_limit and next(walk, None) is None
    newest_ns = newest_ns if complete else max(newest_ns, time.time_ns())
    return Listing(f"{digest:x}", newest_ns, complete, chunk_digest, chunk_count)


@lru_cache(maxsize=64)
def _confirmations(folder: str, sample: Listing) -> list[int]:
    """Return a cached, one-item list with the time up to which a Zarr folder is known unchanged.

    Up to that time, in nanoseconds, this process found the chunk files as the listing ``sample``
    has them. The caller updates the item, which spares later reads another listing of the folder.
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
    """Return an object that describes how a local Zarr array is stored, and reads it.

    It records the present sizes and dates of the metadata and of a sample of the chunk files, so
    that reads notice changes. ``dtype`` is that of the values that zarr-python gives.
    """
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
        """Return the bytes of memory needed to decode one chunk: fewer with at most one codec."""
        single = self.chunk_format and len(self.chunk_format.codecs) < 2
        return super().decode_bytes * 2 // 3 if single else super().decode_bytes

    def version(self, thorough: bool) -> tuple:
        """Return a value that changes when the array's files do, made from their sizes and dates.

        It covers all the files if ``thorough``, or else the sample that was listed on opening.
        """
        digest = self._full_digest if thorough and not self.sample.complete else self.sample.digest
        return digest, self.metadata.stamp

    has_version = True  # Every local file has a date.

    @cached_property
    def _full_digest(self) -> str:
        """Return a hash of the names, sizes and dates of all the array's files."""
        with self.file.blamed(f"the listing of {self.name!r}"):
            return list_files(self.folder, limit=None).digest

    def object_versions(self, identity: list) -> ObjectVersions | None:
        """Return a look-up of each chunk or shard file's size and date, to tell which have changed.

        ``identity`` is plain data that tells this array from any other. Return None for an array
        whose decoding is left to zarr-python.
        """
        if not self.chunk_format:
            return None
        absent = repr(self.chunk_format.fill)
        return ObjectVersions(
            identity, self.shape, self.unit, self._versions, self._present, absent
        )

    def _present(self, most: int) -> np.ndarray | None:
        """Return the sorted grid positions of the chunk or shard files that exist on disk.

        The result has a row for each axis, and a column for each file. Return None if the array's
        folder has more than ``most`` entries.
        """
        digits = re.escape(self.key_format).replace(r"\{\}", r"(\d+)")
        key = re.compile(f"/?{digits}", re.IGNORECASE)
        with self.file.blamed(f"the listing of {self.name!r}"):
            paths = [entry.path for entry in itertools.islice(_walk(self.folder), most + 1)]
        if len(paths) > most:
            return None
        matches = (key.fullmatch(path[len(self.folder) :].replace(os.sep, "/")) for path in paths)
        places = (tuple(map(int, match.groups())) for match in matches if match)
        inside = {place for place in places if all(map(operator.lt, place, self.grid))}
        return np.array(sorted(inside), np.int64).reshape(-1, len(self.grid)).T

    def _versions(self, numbers: np.ndarray) -> list:
        """Return the size and date of some chunk or shard files, given their flat grid indexes.

        An absent file gives the text of the array's fill value instead.
        """
        absent = self.chunk_format and repr(self.chunk_format.fill)
        return [_version_of_file(self.file_at(key)) or absent for key in self.keys_of(numbers)]

    def file_at(self, key: str) -> File:
        """Return the local file that holds the chunk or shard with this Zarr key."""
        return File(os.path.join(self.file.path, key))

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Yield a function ``fill(box, out)`` that reads slices of the Zarr array into ``out``.

        Both raise if the array's files have changed since the store was opened.
        """
        if self.metadata.stamped() != self.metadata:
            raise self.file.changed()

        @lru_cache(1)
        def opened(key: str) -> Handle | None:
            """Open the chunk or shard file ``key``, or return None if it is absent.

            The file opened before is closed, unless it is the same one, which is reused.
            """
            last_file.close()
            with suppress(FileNotFoundError):
                return last_file.enter_context(self.file_at(key).open())
            self._check(key)
            return None

        def read(
            key: str, start: int, stop: int | None, room: np.ndarray | None
        ) -> np.ndarray | None:
            """Read bytes ``start:stop`` of the chunk or shard file ``key``. Return None if absent.

            The bytes go into ``room`` if it has just their size, or else into a reused buffer.
            Raise if the file has changed since the store was opened.
            """
            if (handle := opened(key)) is None:
                return None
            span = range(handle.size)[start:stop]
            if room is None or room.size != len(span):
                room = buffers.bytes("stored", len(span))
            try:
                handle.read_into(room, span.start)
            finally:
                self._check_status(handle.file.path, os.fstat(handle.stream.fileno()))
            return room

        with ExitStack() as last_file:
            if self.chunk_format:
                yield self.decoder(self.chunk_format, read, buffers)
            else:
                yield checked(self.library_decoder(Path(self.file.path)), self._check_box)

    def _check_box(self, box: Box) -> None:
        """Raise if a chunk file in the slices ``box`` has changed since the store was opened."""
        for position in chunks_in([box], self.unit):
            self._check(self.key_of(position))

    def _check(self, key: str) -> None:
        """Raise if the chunk or shard file ``key`` has changed since the store was opened.

        Writing and removal both count. If the file is absent, the nearest folder above it shows
        whether it was removed.
        """
        path = self.file_at(key).path
        while path != self.folder and not os.path.lexists(path):
            path = os.path.dirname(path)
        self._check_status(path, os.stat(path))

    def _check_status(self, path: str, status: os.stat_result) -> None:
        """Raise if a path's ``os.stat`` result shows that the Zarr chunks changed since opening.

        Every change moves a file's ``ctime``, but so do links, permissions and stray files. A new
        ``ctime`` therefore only leads to a comparison of the chunk files with those that were
        listed on opening.
        """
        if status.st_ctime_ns <= self.sample.newest_ns:
            return
        # What lies beyond a sample was not recorded, so there any new date counts as a change.
        if not self.sample.complete:
            # A file that is moved into place keeps its own date, but changes that of its folder.
            folders = (Path(self.folder, up) for up in Path(path).relative_to(self.folder).parents)
            dates = status.st_mtime_ns, *(folder.stat().st_mtime_ns for folder in folders)
            if max(dates) > self.sample.newest_ns:
                raise self.file.changed()
        confirmations = _confirmations(self.folder, self.sample)
        if status.st_ctime_ns > confirmations[0]:
            limit = None if self.sample.complete else self.sample.chunk_count
            if list_files(self.folder, None, limit).chunk_digest != self.sample.chunk_digest:
                raise self.file.changed()
            confirmations[0] = status.st_ctime_ns


def _version_of_file(file: File) -> tuple | None:
    """Return the size and date of a file, or None if it does not exist."""
    with suppress(FileNotFoundError):
        return file.stamped().stamp
    return None
