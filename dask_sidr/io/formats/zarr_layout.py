"""Read the chunks of a Zarr array, wherever it is stored.

An *object* is one file or key of a store. It holds one chunk or, in a sharded array, a *shard*:
several chunks and an index of their places. This module finds a chunk within its object and
decodes it. Subclasses say how to get an object's bytes and its version: ``zarr_chunks`` for a local
folder, and ``zarr_remote`` for everything else.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import zarr

from dask_sidr.buffers import Buffers, as_bytes
from dask_sidr.io.files import File
from dask_sidr.io.formats.zarr_codecs import ABSENT, ChunkFormat, chunk_format_of
from dask_sidr.io.read import codecs
from dask_sidr.io.read.layout import ChunkWalk, Fill, Layout
from dask_sidr.io.read.source import Box

Position = tuple[int, ...]
"""The place of a chunk, or of an object, in its grid."""


@dataclass(frozen=True)
class ZarrLayout(Layout):
    """An array of a Zarr store. ``name`` is its path in the store.

    Attributes
    ----------
    chunks, unit
        The shape of a chunk, and that of what one object holds: a shard, or else a chunk.
    key_format
        An object's key within the array, with ``{}`` for each number of its position.
    chunk_format
        How to decode a chunk, or None if that is left to zarr-python.
    """

    chunks: tuple[int, ...]
    unit: tuple[int, ...]
    key_format: str
    chunk_format: ChunkFormat | None

    @classmethod
    def of(cls, file: File, array: zarr.Array, dtype: np.dtype, *own_fields: object) -> Self:
        """Return the layout of an array. ``dtype`` is that of the values that zarr-python gives."""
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

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        """Return the shape of a chunk, which is decoded as a whole."""
        return self.chunks

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """Return the number of objects along each axis."""
        return tuple(-(-n // length) for n, length in zip(self.shape, self.unit, strict=True))

    def positions_of(self, numbers: np.ndarray) -> list[list[int]]:
        """Return the places in the grid of some objects, which are numbered row by row."""
        if not (self.shape and numbers.size):
            return [[]] * numbers.size
        return np.transpose(np.unravel_index(numbers, self.grid)).tolist()

    def find_chunk(self, index: Position) -> tuple[Position, Position]:
        """Return the position of the object that holds a chunk, and the chunk's place within it."""
        per_object = map(operator.floordiv, self.unit, self.chunks)
        outer, inner = zip(*map(divmod, index, per_object), strict=True)
        return outer, inner

    @abstractmethod
    def chunk_reader(self, buffers: Buffers) -> "ChunkReader":
        """Return a reader of the array's objects, or raise if the store has been replaced."""

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Yield a function that reads boxes, with our own decoders if they know the codecs."""
        with self.chunk_reader(buffers) as reader:
            if self.chunk_format:
                yield ChunkWalk(self.chunks, self.dtype, reader.decode, buffers)
            elif (array := reader.open_array()).shape == self.shape:
                yield partial(reader.fill_by_zarr, array)
            else:
                raise self.file.changed()


class ChunkReader(ExitStack, ABC):
    """Decodes chunks on one thread. It keeps the index of the shard that it read last."""

    def __init__(self, layout: ZarrLayout, buffers: Buffers) -> None:
        """Prepare to read the array of ``layout``, with ``buffers`` as scratch memory."""
        super().__init__()
        self.layout, self.buffers = layout, buffers
        self.file = layout.file
        """The file or store that an error names."""
        self._position: Position | None = None
        self._extents: np.ndarray | None = None

    @abstractmethod
    def move_to(self, position: Position) -> None:
        """Make ``read`` use the object at a position of the grid."""

    @abstractmethod
    def read(self, start: int, stop: int | None, room: np.ndarray | None) -> np.ndarray | None:
        """Return the bytes ``[start:stop]`` of the current object, or None if it is absent.

        They are valid until the next read, and may have been put in ``room`` if they just fill it.
        Raises if the object has changed since the store was opened.
        """

    @abstractmethod
    def open_array(self) -> zarr.Array:
        """Return the array as zarr-python opens it now."""

    def fill_by_zarr(self, array: zarr.Array, box: Box, out: np.ndarray) -> None:
        """Fill ``out`` with the values in a box, as zarr-python decodes them."""
        out[...] = array[box]

    def decode(self, index: Position, out: np.ndarray) -> None:
        """Fill ``out`` with the chunk at ``index``, or with the fill value if it is absent."""
        form, target = self.layout.chunk_format, as_bytes(out)
        assert form
        data = self._stored_bytes(form, index, None if form.codecs else target)
        if data is None:
            out[...] = form.fill
        elif data is not target:
            with self.file.blamed(f"a chunk of variable {self.layout.name!r}"):
                codecs.decode_chunk(form.codecs, data, target, self.buffers)

    def _stored_bytes(
        self, form: ChunkFormat, index: Position, room: np.ndarray | None
    ) -> np.ndarray | None:
        """Return the bytes of a chunk as they are stored, or None if the chunk is absent."""
        outer, inner = self.layout.find_chunk(index)
        if outer != self._position:
            self._position = None
            self.move_to(outer)
            table = self.read(*form.index_span, None) if form.per_shard else None
            self._extents = None if table is None else form.extents(table.data, self.file)
            self._position = outer
        if not form.per_shard:
            return self.read(0, None, room)
        if self._extents is None:
            return None
        offset, count = self._extents[inner].tolist()
        if offset == count == ABSENT:
            return None
        data = self.read(offset, offset + count, room)
        if data is None or data.size != count:
            raise self.file.damaged("the index of a shard points past its end")
        return data
