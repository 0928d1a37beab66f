"""Read the chunk files of a local Zarr array directly, and notice when they change."""

import hashlib
import itertools
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple, Self

import google_crc32c
import numpy as np
import zarr

from dask_sidr.io.files import File, Handle
from dask_sidr.io.read import codecs
from dask_sidr.io.read.buffers import Buffers, as_bytes

ABSENT = 2**64 - 1
_CHECKSUM_BYTES = 4
_CHUNK_KEY = re.compile(r"[/\\]?(c|\d+)([/\\.]\d+)*")
_CODECS = {"zstd": codecs.zstd, "blosc": codecs.blosc, "gzip": codecs.gzip, "zlib": codecs.zlib}


class Listing(NamedTuple):
    """The state of an array's files. Nothing in it had changed after ``newest_ns``.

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
    """Look at the files under ``folder``, up to ``limit`` entries or ``chunk_limit`` chunks."""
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
    """The times up to which this process has found an array's chunks to be those of ``sample``."""
    return [sample.newest_ns]


def _walk(folder: str) -> Iterator[os.DirEntry]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield entry
            if entry.is_dir():
                yield from _walk(entry.path)


def key_format_of(array: zarr.Array) -> str:
    """A chunk's key within its array, with ``{}`` for each number."""
    return array.metadata.encode_chunk_key((1,) * array.ndim).replace("1", "{}")


@dataclass(frozen=True)
class ChunkFiles:
    """Where an array's files are, and how they stood when the store was opened."""

    SAMPLED_FILES: ClassVar[int] = 1000
    """Directory entries of each array that are looked at on opening."""

    store: File
    folder: str
    key_format: str
    metadata: File
    sample: Listing

    @classmethod
    def of(cls, store: File, array: zarr.Array) -> Self:
        folder = os.path.join(store.path, array.path) if array.path else store.path
        key_format = key_format_of(array)
        name = ".zarray" if array.metadata.zarr_format == 2 else "zarr.json"
        if not os.path.exists(path := os.path.join(folder, name)):
            raise store.damaged(f"it lists the array {array.path!r}, whose {name} is missing")
        metadata = File(path).stamped()
        return cls(store, folder, key_format, metadata, list_files(folder, cls.SAMPLED_FILES))

    def path_of(self, index: Sequence[int]) -> str:
        return os.path.join(self.folder, self.key_format.format(*index))

    def check_metadata(self) -> None:
        if self.metadata.stamped() != self.metadata:
            raise self.store.changed()

    def check(self, path: str) -> None:
        """An absent chunk is all fill value, unless its folder shows that it was removed."""
        while path != self.folder and not os.path.lexists(path):
            path = os.path.dirname(path)
        self.check_status(path, os.stat(path))

    def check_status(self, path: str, status: os.stat_result) -> None:
        """Every change moves a file's ``ctime``, but so do links, permissions and stray files."""
        if status.st_ctime_ns <= self.sample.newest_ns:
            return
        # What lies beyond a sample was not recorded, so there any new date counts as a change.
        if not self.sample.complete:
            written_ns = max(status.st_mtime_ns, self._replaced_ns(path))
            if written_ns > self.sample.newest_ns:
                raise self.store.changed()
        confirmations = _confirmations(self.folder, self.sample)
        if status.st_ctime_ns > confirmations[0]:
            limit = None if self.sample.complete else self.sample.chunk_count
            now = list_files(self.folder, None, limit)
            if (now.chunk_digest, now.inodes) != (self.sample.chunk_digest, self.sample.inodes):
                raise self.store.changed()
            confirmations[0] = status.st_ctime_ns

    def _replaced_ns(self, path: str) -> int:
        """When another file may last have been moved to ``path``, with an old date of its own."""
        if path == self.folder:
            return 0
        parent = os.path.dirname(path)
        above = self._replaced_ns(parent) if len(parent) > len(self.folder) else 0
        return max(os.stat(parent).st_mtime_ns, above)


@dataclass(frozen=True)
class ChunkFormat:
    """How to decode a chunk. ``per_shard`` counts the chunks of a shard along each axis."""

    dtype: np.dtype
    fill: Any
    codecs: tuple[codecs.Codec, ...]
    per_shard: tuple[int, ...] | None = None
    index_at_end: bool = True

    @property
    def index_span(self) -> tuple[int, int | None]:
        """Where a shard has its index, as the ends of a slice."""
        size = 16 * math.prod(self.per_shard or ()) + _CHECKSUM_BYTES
        return (-size, None) if self.index_at_end else (0, size)

    def extents(self, index: Any, file: File) -> np.ndarray:
        """The offset and length of each chunk of a shard, from the bytes of its index."""
        table, checksum = bytes(index[:-_CHECKSUM_BYTES]), bytes(index[-_CHECKSUM_BYTES:])
        if google_crc32c.value(table).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
            raise file.damaged("a shard is truncated, or its index is corrupt")
        return np.frombuffer(table, "<u8").reshape(*self.per_shard or (), 2)


def chunk_format_of(array: zarr.Array) -> ChunkFormat | None:
    """None for the types, orders and codecs that are left to zarr-python."""
    if array.dtype.kind not in "iuf" or not array.ndim:
        return None
    metadata: Any = array.metadata
    fill = 0 if array.fill_value is None else array.fill_value
    if metadata.zarr_format == 3:
        return _from_codec_chain(array, [codec.to_dict() for codec in metadata.codecs], fill)
    steps = (
        codec.get_config() for codec in (*(metadata.filters or ()), metadata.compressor) if codec
    )
    undo = _undoing([{"name": step["id"], "configuration": step} for step in steps], array.dtype)
    return None if undo is None or metadata.order != "C" else ChunkFormat(array.dtype, fill, undo)


def _undoing(chain: Sequence[dict], dtype: np.dtype) -> tuple[codecs.Codec, ...] | None:
    """For one compressor at most, after a shuffle or none, as in references to NetCDF4."""
    names, last = _names(chain), list[codecs.Codec]()
    if names[:1] == ["shuffle"] and chain[0]["configuration"].get("elementsize") == dtype.itemsize:
        names, last = names[1:], [partial(codecs.unshuffle, dtype.itemsize)]
    known = len(names) < 2 and set(names) <= _CODECS.keys()
    return (*(_CODECS[name] for name in names), *last) if known else None


def _from_codec_chain(array: zarr.Array, chain: Sequence[dict], fill: Any) -> ChunkFormat | None:
    per_shard, index_at_end = None, True
    if array.shards and _names(chain) == ["sharding_indexed"]:
        settings = chain[0]["configuration"]
        index = settings["index_codecs"]
        if _names(index) != ["bytes", "crc32c"] or _byte_order(index) != "<":
            return None
        per_shard = tuple(s // c for s, c in zip(array.shards, array.chunks, strict=True))
        chain, index_at_end = settings["codecs"], settings["index_location"] == "end"
    if _names(chain)[0] != "bytes" or (undo := _undoing(chain[1:], array.dtype)) is None:
        return None
    dtype = array.dtype.newbyteorder(_byte_order(chain))
    return ChunkFormat(dtype, fill, undo, per_shard, index_at_end)


def _names(chain: Sequence[dict]) -> list[str]:
    return [codec["name"].removeprefix("numcodecs.") for codec in chain]


def _byte_order(chain: Sequence[dict]) -> Any:
    return ">" if chain[0].get("configuration", {}).get("endian") == "big" else "<"


class ChunkReader(ExitStack):
    """Decodes chunks, keeping the last file open since a shard holds many."""

    def __init__(self, files: ChunkFiles, chunk_format: ChunkFormat, buffers: Buffers) -> None:
        super().__init__()
        self._files, self._chunk_format, self._buffers = files, chunk_format, buffers
        self._per_file = chunk_format.per_shard or (1,) * files.key_format.count("{}")
        self._path: str | None = None
        self._handle: Handle | None = None

    def decode(self, index: tuple[int, ...], out: np.ndarray) -> None:
        outer, inner = zip(*map(divmod, index, self._per_file), strict=True)
        handle = self._open(self._files.path_of(outer))
        offset, count = self._extents[inner].tolist() if handle else (ABSENT, ABSENT)
        if handle is None or offset == count == ABSENT:
            out[...] = self._chunk_format.fill
            return
        try:
            self._decode(handle, offset, count, as_bytes(out))
        finally:
            self._files.check_status(handle.file.path, os.fstat(handle.stream.fileno()))

    def _decode(self, handle: Handle, offset: int, count: int, out: np.ndarray) -> None:
        if offset + count > handle.size:
            raise handle.file.damaged("its index points past its end")
        if not self._chunk_format.codecs and count == out.size:
            return handle.read_into(out, offset)
        data = self._buffers.bytes("stored", count)
        handle.read_into(data, offset)
        with handle.file.blamed("the chunk"):
            codecs.decode_chunk(self._chunk_format.codecs, data, out, self._buffers)

    def _open(self, path: str) -> Handle | None:
        if path != self._path:
            self.close()
            self._path = self._handle = None
            try:
                self._handle = self.enter_context(File(path).open())
            except FileNotFoundError:
                self._files.check(path)
            else:
                self._files.check_status(path, os.fstat(self._handle.stream.fileno()))
                self._extents = self._read_extents(self._handle).reshape(*self._per_file, 2)
            self._path = path
        return self._handle

    def _read_extents(self, handle: Handle) -> np.ndarray:
        """The offset and length of each chunk in a file."""
        if self._chunk_format.per_shard is None:
            return np.array([0, handle.size], "u8")
        start, stop = self._chunk_format.index_span
        index = np.empty(stop or -start, np.uint8)
        handle.read_into(index, max(handle.size + start, 0) if start else 0)
        return self._chunk_format.extents(index, handle.file)
