"""Read the chunks of a Zarr array, wherever it is stored.

An *object* is one file or key of a store. It holds one chunk or, in a sharded array, a *shard*:
several chunks and an index of their places. This module finds a chunk within its object and
decodes it. Subclasses say how to get an object's bytes and its version: ``zarr_chunks`` for a local
folder, and ``zarr_remote`` for everything else.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import zarr
from zarr.abc.store import Store

from dask_sidr.buffers import Buffers, as_bytes
from dask_sidr.io.files import File
from dask_sidr.io.formats.zarr_codecs import ABSENT, ChunkFormat, chunk_format_of
from dask_sidr.io.read import codecs
from dask_sidr.io.read.layout import Fill, Layout, chunk_walk
from dask_sidr.io.read.source import Box

Position = tuple[int, ...]
"""The place of a chunk, or of an object, in its grid."""

ReadObject = Callable[[str, int, int | None, np.ndarray | None], np.ndarray | None]
"""A function of ``key, start, stop, room`` that returns the bytes ``[start:stop]`` of an object.

It returns None if the object is absent, and raises if that has changed since the store was opened.
The bytes are valid until the next call, and may have been put in ``room`` if they just fill it.
"""


@dataclass(frozen=True)
class ZarrLayout(Layout):
    """An array of a Zarr store. ``name`` is its path in the store.

    Attributes
    ----------
    unit
        The shape of what one object holds: a shard, or else a chunk.
    key_format
        An object's key within the array, with ``{}`` for each number of its position.
    chunk_format
        How to decode a chunk, or None if that is left to zarr-python.
    """

    chunk_shape: tuple[int, ...] = field()
    unit: tuple[int, ...]
    key_format: str
    chunk_format: ChunkFormat | None

    @classmethod
    def of(cls, file: File, array: zarr.Array, dtype: np.dtype, *own_fields: object) -> Self:
        """Make the description of how a Zarr array is stored, from its metadata.

        ``file`` is the store, and ``dtype`` that of the values that zarr-python gives.
        ``own_fields`` are the values of the fields that a subclass adds.
        """
        chunk_format = chunk_format_of(array)
        return cls(
            file,
            array.path,
            array.shape,
            chunk_format.dtype if chunk_format else dtype,
            tuple(array.chunks),
            tuple(array.shards or array.chunks),
            array.metadata.encode_chunk_key((1,) * array.ndim).replace("1", "{}"),
            chunk_format,
            *own_fields,
        )

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """Return the number of shards along each axis, or of chunks if the array is not sharded."""
        return tuple(-(-n // length) for n, length in zip(self.shape, self.unit, strict=True))

    def key_of(self, position: Sequence[int]) -> str:
        """Return the Zarr key of the chunk (or shard, if sharded) at a position of their grid."""
        return f"{self.name}/{self.key_format.format(*position)}".lstrip("/")

    def keys_of(self, numbers: np.ndarray) -> list[str]:
        """Return the Zarr keys of the chunks (or shards) with these flat, C-order indexes."""
        places = np.unravel_index(numbers, self.grid or (1,)) if numbers.size else []
        return list(map(self.key_of, np.transpose(places).tolist()))

    def find_chunk(self, index: Position) -> tuple[str, Position]:
        """Return the Zarr key that holds the chunk at grid ``index``, and its place in the shard.

        Without shards, the key is the chunk's own and the place is all zeros.
        """
        per_object = map(operator.floordiv, self.unit, self.chunk_shape)
        outer, inner = zip(*map(divmod, index, per_object), strict=True)
        return self.key_of(outer), inner

    def file_at(self, key: str) -> File:
        """Return the file to name in an error about the chunk ``key``: by default the store."""
        return self.file

    def decoder(self, form: ChunkFormat, read: ReadObject, buffers: Buffers) -> Fill:
        """Return a function ``fill(box, out)`` that reads slices of the array without zarr-python.

        It gets stored bytes from ``read``, and decodes them with the codecs in ``form``.
        """

        file_at = lru_cache(1)(self.file_at)

        @lru_cache(1)
        def extents_in(key: str) -> np.ndarray | None:
            """Return the offset and length of each chunk of a shard, or None if it is absent."""
            table = read(key, *form.index_span, None)
            return None if table is None else form.extents(table, file_at(key))

        def from_shard(key: str, inner: Position, room: np.ndarray | None) -> np.ndarray | None:
            """Read the still encoded bytes of the chunk at position ``inner`` in the shard ``key``.

            Return None if the chunk or shard is absent. ``room`` is a buffer that may receive the
            bytes.
            """
            extents = extents_in(key)
            offset, count = (ABSENT, ABSENT) if extents is None else extents[inner].tolist()
            if offset == count == ABSENT:
                return None
            data = read(key, offset, offset + count, room)
            if data is None or data.size != count:
                raise file_at(key).damaged("the index of a shard points past its end")
            return data

        def decode(index: Position, out: np.ndarray) -> None:
            """Fill ``out`` with the chunk at ``index``, or with the fill value if it is absent."""
            key, inner = self.find_chunk(index)
            room = None if form.codecs else as_bytes(out)
            data = from_shard(key, inner, room) if form.per_shard else read(key, 0, None, room)
            if data is None:
                out[...] = form.fill
            elif data is not room:
                with file_at(key).blamed(f"a chunk of variable {self.name!r}"):
                    codecs.decode_chunk(form.codecs, data, as_bytes(out), buffers)

        return chunk_walk(self.chunk_shape, self.dtype, decode, buffers)

    def library_decoder(self, store: Store | Path) -> Fill:
        """Return a function ``fill(box, out)`` that reads slices of the array with zarr-python.

        Raise if the array in ``store`` no longer has the shape that it had on opening.
        """
        array = zarr.open_array(store, path=self.name, mode="r")
        if array.shape != self.shape:
            raise self.file.changed()

        def fill(box: Box, out: np.ndarray) -> None:
            """Read the slices ``box`` of the Zarr array into ``out``, with zarr-python."""
            out[...] = array[box]

        return fill
