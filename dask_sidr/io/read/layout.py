"""How one variable lies in one file, and the two ways of walking it: by strides and by chunks."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dask_sidr.buffers import Buffers, as_bytes, borrow_buffers
from dask_sidr.io.files import File, Handle
from dask_sidr.io.read.source import Box, Positions
from dask_sidr.io.remote.ahead import WINDOW_BYTES, ReadAhead
from dask_sidr.io.remote.requests import Range

Fill = Callable[[Box, np.ndarray], None]
"""Writes a box's stored values into a C-contiguous array of the layout's native dtype."""

Decode = Callable[[tuple[int, ...], np.ndarray], None]
"""Fills an array with the whole chunk at a position of the grid."""

_PIECE_BYTES = 256 << 10
"""Bytes that are read at once before being reordered: few enough to stay in cache."""

_GAP_BYTES = 16 << 10
"""Unwanted bytes that are cheaper to read through than to skip with another call."""

_REMOTE_GAP_BYTES = 64 << 10
# One value of each record, such as its time, is asked for by itself unless the records are tiny.
_LONE_VALUE_BYTES, _LONE_GAP_BYTES = 64, 2 << 10


class ChunkVersions(NamedTuple):
    """``unit`` is the shape of what one object holds, and the objects are numbered row by row.

    ``look_up`` is given sorted numbers, and returns the versions that those objects have now.
    """

    unit: tuple[int, ...]
    look_up: Callable[[np.ndarray], list]


@dataclass(frozen=True)
class Layout(ABC):
    """A variable's stored values, before CF decoding. ``dtype`` has the stored byte order."""

    file: File
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def native_dtype(self) -> np.dtype:
        return self.dtype if self.dtype.isnative else self.dtype.newbyteorder("=")

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        """The unit of reading, or None if any box can be read by itself."""
        return None

    @property
    def decode_bytes(self) -> int:
        """Room for a chunk as stored, between two codecs, and decoded."""
        if self.chunk_shape is None:
            return min(_PIECE_BYTES, math.prod(self.shape) * self.dtype.itemsize)
        return 3 * math.prod(self.chunk_shape) * self.dtype.itemsize

    def version(self, thorough: bool) -> tuple:
        """What changes with the values. Only a ``thorough`` one may take long to find."""
        return self.file.stamp

    def name_version(self, thorough: bool) -> tuple | None:
        """Return the version for Dask's names, or None if the values could change without it."""
        return self.version(thorough) if self.has_version else None

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        """Return a hash of the versions that ``version`` leaves out, and pin reads to those.

        It covers at least the values at ``positions``, or all of them, and may take long to find.
        """
        return None

    def chunk_versions(self) -> ChunkVersions | None:
        """Return the versions of the variable's objects, if those can change one by one."""
        return None

    def pin(self, positions: Sequence[Positions]) -> None:  # noqa: B027
        """Note the versions of the objects at these positions, if that is quick."""

    def cropped(self, positions: Sequence[Positions]) -> Self:
        """Return the layout with no more than a task needs to read these positions."""
        return self

    @property
    def has_version(self) -> bool:
        """Whether every object that it reads has a version, which shows when it is rewritten."""
        return self.file.has_version

    @property
    def files(self) -> list[File]:
        return [self.file]

    @property
    def fetched(self) -> bool:
        """Whether it is read by requests, which are best made ahead of time."""
        return self.file.remote

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        """The bytes that a ``Fill`` will ask for, given these boxes in turn, as far as is known."""
        return []

    @abstractmethod
    def open(self, buffers: Buffers) -> AbstractContextManager[Fill]:
        """Open for a run of reads on one thread."""

    def read(self, box: Box) -> np.ndarray:
        """A box's stored values, in an array of their own."""
        out = np.empty(shape_of(box), self.native_dtype)
        if out.size:
            blame = self.file.blamed(f"variable {self.name!r}")
            with blame, borrow_buffers() as buffers, ExitStack() as stack:
                if self.fetched:
                    ahead = stack.enter_context(closing(ReadAhead(WINDOW_BYTES)))
                    ahead.announce(partial(self.ranges, [box]), 1)
                    stack.enter_context(ahead.serving())
                stack.enter_context(self.open(buffers))(box, out)
        return out


@dataclass(frozen=True)
class Wrapping(Layout):
    """A layout whose values are made from those of another, and so have its files and versions."""

    stored: Layout

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        return self.stored.chunk_shape

    def version(self, thorough: bool) -> tuple:
        return self.stored.version(thorough)

    def name_version(self, thorough: bool) -> tuple | None:
        inner = self.stored.name_version(thorough)
        return None if inner is None else (inner, self.version(False))

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        return self.stored.contents(None)

    @property
    def has_version(self) -> bool:
        return self.stored.has_version

    @property
    def files(self) -> list[File]:
        return self.stored.files

    @property
    def fetched(self) -> bool:
        return self.stored.fetched


@dataclass(frozen=True)
class Strided(Layout):
    """Uncompressed values at fixed byte strides from ``offset``."""

    offset: int
    strides: tuple[int, ...]

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        with self.file.open() as handle:
            yield partial(self.fill, handle, buffers)

    def fill(self, handle: Handle, buffers: Buffers, box: Box, out: np.ndarray) -> None:
        out, as_stored = out[np.newaxis], out.dtype == self.dtype
        for place, start, count, strides in self._reads(box):
            piece = out[place]
            if as_stored and count == piece.nbytes:
                handle.read_into(as_bytes(piece), start)
            else:
                staged = buffers.bytes("piece", count)
                handle.read_into(staged, start)
                piece[...] = np.ndarray(piece.shape, self.dtype, staged, 0, strides)
        handle.check_unchanged()

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        url = self.file.url
        reads = (read for box in boxes for read in self._reads(box))
        return [Range(url, start, start + n, n) for _, start, n, _ in reads] if url else []

    def _reads(self, box: Box) -> Iterator[tuple[tuple, int, int, tuple[int, ...]]]:
        """Each read's place in the box, its first byte, its length and its strides."""
        # A leading axis of length one spares scalars a case of their own.
        shape, strides = (1, *shape_of(box)), (0, *self.strides)
        corner = self.offset + sum(s.start * n for s, n in zip(box, self.strides, strict=True))
        axis, batch, span = self._cut(shape, strides)
        for outer in itertools.product(*map(range, shape[:axis])):
            start = corner + sum(map(int.__mul__, outer, strides))
            for first in range(0, shape[axis], batch):
                count = span + (min(batch, shape[axis] - first) - 1) * strides[axis]
                place = (*outer, slice(first, first + batch))
                yield place, start + first * strides[axis], count, strides[axis:]

    def _cut(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int]:
        """The axis to step along, the positions in each read, and the bytes one position spans."""
        gap_bytes = _REMOTE_GAP_BYTES if self.file.remote else _GAP_BYTES
        span = self.dtype.itemsize
        for axis in reversed(range(len(shape))):
            if self.file.remote and axis == 1 and span <= _LONE_VALUE_BYTES:
                gap_bytes = _LONE_GAP_BYTES
            if shape[axis] > 1 and strides[axis] - span > gap_bytes:
                return axis, 1, span
            if span + (shape[axis] - 1) * strides[axis] > _PIECE_BYTES:
                return axis, 1 + (_PIECE_BYTES - span) // strides[axis], span
            span += (shape[axis] - 1) * strides[axis]
        return 0, 1, span


class ChunkWalk:
    """A ``Fill`` over a regular grid of chunks, which remembers the last one that it cut."""

    def __init__(
        self, chunk_shape: tuple[int, ...], dtype: np.dtype, decode: Decode, buffers: Buffers
    ) -> None:
        self._shape, self._dtype, self._decode, self._buffers = chunk_shape, dtype, decode, buffers
        self._held: tuple[int, ...] | None = None

    def __call__(self, box: Box, out: np.ndarray) -> None:
        for overlaps in itertools.product(*map(_overlaps, box, self._shape)):
            index, inside, in_out = zip(*overlaps, strict=True) if overlaps else ((), (), ())
            target = out[(*in_out, ...)]
            whole = target.shape == self._shape and target.dtype == self._dtype
            if whole and target.flags.c_contiguous and index != self._held:
                self._decode(index, target)
            else:
                target[...] = self._hold(index)[inside]

    def _hold(self, index: tuple[int, ...]) -> np.ndarray:
        if index != self._held:
            self._held = None
            self._chunk = self._buffers.array("chunk", self._shape, self._dtype)
            self._decode(index, self._chunk)
            self._held = index
        return self._chunk


def chunks_in(boxes: Sequence[Box], chunk_shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The chunks that a ``ChunkWalk`` decodes for these boxes, in order."""
    spans = (
        [range(s.start // n, -(-s.stop // n)) for s, n in zip(box, chunk_shape, strict=True)]
        for box in boxes
    )
    met = itertools.chain.from_iterable(itertools.starmap(itertools.product, spans))
    return (index for index, _ in itertools.groupby(met))


def _overlaps(span: slice, length: int) -> Iterator[tuple[int, slice, slice]]:
    """Each chunk that ``span`` meets, with the overlap as the chunk and as the span see it."""
    for index in range(span.start // length, -(-span.stop // length)):
        edge = index * length
        low, high = max(span.start, edge), min(span.stop, edge + length)
        yield index, slice(low - edge, high - edge), slice(low - span.start, high - span.start)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def chunk_box(index: tuple[int, ...], shape: tuple[int, ...]) -> Box:
    return tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, shape, strict=True))


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
