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
    """The state of an array's files, none of which had changed after ``newest_ns``.

    ``digest`` covers every file that was seen, and ``chunk_digest`` the ``chunk_count`` that are
    chunks. The latter also changes when a chunk is replaced by a file of the same size and date.
    """

    digest: str
    newest_ns: int
    complete: bool
    chunk_digest: int
    chunk_count: int


def list_files(folder: str, limit: int | None, chunk_limit: int | None = None) -> Listing:
    """Summarise the files under ``folder``, up to ``limit`` entries or ``chunk_limit`` chunks."""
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

    has_version = True  # Every local file has a date.

    @cached_property
    def _full_digest(self) -> str:
        """Return a hash of the names, sizes and dates of all the array's files."""
        with self.file.blamed(f"the listing of {self.name!r}"):
            return list_files(self.folder, limit=None).digest

    def object_versions(self, identity: list) -> ObjectVersions | None:
        """Return the version of each chunk file, or None if zarr-python decodes the array."""
        if not self.chunk_format:
            return None
        absent = repr(self.chunk_format.fill)
        return ObjectVersions(
            identity, self.shape, self.unit, self._versions, self._present, absent
        )

    def _present(self, most: int) -> np.ndarray | None:
        """Return the sorted places in the grid of the objects that exist, with a row for each axis.

        Return None if the folder has more than ``most`` entries.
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
        """Return the size and date of each numbered object, or the fill value if it is absent."""
        absent = self.chunk_format and repr(self.chunk_format.fill)
        return [_version_of_file(self.file_at(key)) or absent for key in self.keys_of(numbers)]

    def file_at(self, key: str) -> File:
        """Return the file of the object at a key of the store."""
        return File(os.path.join(self.file.path, key))

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Yield a function that reads boxes, and raises if the array's files have changed."""
        if self.metadata.stamped() != self.metadata:
            raise self.file.changed()

        @lru_cache(1)
        def opened(key: str) -> Handle | None:
            """Close the last file, and open that of an object. Return None if it is absent."""
            last_file.close()
            with suppress(FileNotFoundError):
                return last_file.enter_context(self.file_at(key).open())
            self._check(key)
            return None

        def read(
            key: str, start: int, stop: int | None, room: np.ndarray | None
        ) -> np.ndarray | None:
            """Return the bytes ``[start:stop]`` of an object, in ``room`` if they just fill it."""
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
        """Raise if a file that holds part of a box was written or removed since the opening."""
        for position in chunks_in([box], self.unit):
            self._check(self.key_of(position))

    def _check(self, key: str) -> None:
        """Raise if the file of the object at ``key`` has been written or removed since the opening.

        If the file is absent, the nearest folder above it shows whether it was removed.
        """
        path = self.file_at(key).path
        while path != self.folder and not os.path.lexists(path):
            path = os.path.dirname(path)
        self._check_status(path, os.stat(path))

    def _check_status(self, path: str, status: os.stat_result) -> None:
        """Raise if the file or folder with this ``os.stat`` result shows that chunks have changed.

        Every change moves a file's ``ctime``, but so do links, permissions and stray files. A new
        ``ctime`` therefore only leads to a comparison of the chunks with the sample.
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
