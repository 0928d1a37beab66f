"""Describe how one variable is stored in one file, and read rectangular boxes of it.

A *layout* holds all that a worker needs to find the values, so that it need not parse the file's
header again. Each format has its own. ``Strided`` reads uncompressed values, and ``chunk_walk``
serves the formats that decode whole chunks.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from dask_sidr.buffers import Buffers, as_bytes, borrow_buffers
from dask_sidr.io.files import File, Handle
from dask_sidr.io.read.source import Box
from dask_sidr.io.read.versions import ObjectVersions
from dask_sidr.io.remote.ahead import WINDOW_BYTES, ReadAhead
from dask_sidr.io.remote.requests import Range
from dask_sidr.positions import Positions

Fill = Callable[[Box, np.ndarray], None]
"""A function that writes a box's stored values into a C-contiguous array of the native dtype."""

Decode = Callable[[tuple[int, ...], np.ndarray], None]
"""A function that fills an array with the whole chunk at a position of the grid."""

_PIECE_BYTES = 256 << 10
"""Bytes that are read at once before being reordered: few enough to stay in cache."""

_GAP_BYTES = 16 << 10
"""Unwanted bytes that are cheaper to read through than to skip with another call."""

_REMOTE_GAP_BYTES = 64 << 10
# One value of each record, such as its time, is asked for by itself unless the records are tiny.
_LONE_VALUE_BYTES, _LONE_GAP_BYTES = 64, 2 << 10


@dataclass(frozen=True)
class Layout(ABC):
    """Where one variable's undecoded values are in a file.

    ``dtype`` has the stored byte order. ``chunk_shape`` is the shape of a stored chunk, or None if
    any box can be read by itself.
    """

    file: File
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_shape: tuple[int, ...] | None = field(default=None, kw_only=True)

    @property
    def native_dtype(self) -> np.dtype:
        """Return the stored dtype in this machine's byte order."""
        return self.dtype if self.dtype.isnative else self.dtype.newbyteorder("=")

    @property
    def decode_bytes(self) -> int:
        """Return the bytes of scratch memory that reading this variable needs.

        For a chunked variable that is three chunks: as stored, half decoded, and decoded.
        """
        if self.chunk_shape is None:
            return min(_PIECE_BYTES, math.prod(self.shape) * self.dtype.itemsize)
        return 3 * math.prod(self.chunk_shape) * self.dtype.itemsize

    def version(self, thorough: bool) -> tuple:
        """Return a value that changes when the variable's stored values do. Checkpoints hash it.

        By default it is the file's version. If ``thorough``, a store of many files may be listed
        for it, which can be slow.
        """
        return self.file.stamp

    def name_version(self, thorough: bool) -> tuple | None:
        """Return the stored variable's version for Dask's task names, or None if it is unreliable.

        None means that the values could change without a new version. If ``thorough``, a store of
        many files may be listed, which can be slow.
        """
        return self.version(thorough) if self.has_version else None

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        """Return a hash of the versions of the variable's stored chunks, or by default None.

        None means that ``version`` already covers them. The hash covers at least the chunks that
        hold the ``positions`` along each axis, or all if those are None, and may take long to find.
        Later reads refuse any other version of these chunks.
        """
        return None

    def object_versions(self, identity: list) -> ObjectVersions | None:
        """Return a lookup of the version of each stored chunk or shard of the variable.

        Return None, as by default, if they cannot change one by one. ``identity`` is plain data
        that tells this variable from any other.
        """
        return None

    def pin(self, positions: Sequence[Positions]) -> None:  # noqa: B027
        """Record the versions of the chunks that hold these positions, so that reads refuse others.

        This does nothing for a single file, whose version is recorded when it is opened.
        """

    def cropped(self, positions: Sequence[Positions]) -> Self:
        """Return this description of a stored variable, cut down for a task that reads only a part.

        ``positions`` are what the task reads along each axis. A format that records its chunks'
        versions may leave out those of the other chunks. By default nothing changes.
        """
        return self

    @property
    def has_version(self) -> bool:
        """Return whether all the variable's files have a version, such as an mtime or an ETag.

        Without one, a rewrite of the file cannot be noticed.
        """
        return self.file.has_version

    @property
    def files(self) -> list[File]:
        """Return the files and stores that hold the values."""
        return [self.file]

    @property
    def fetched(self) -> bool:
        """Return whether the variable is read by network requests, which are best made early."""
        return self.file.remote

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        """Return the remote byte ranges to prefetch for reading these boxes of cells in turn.

        Ranges that are not known in advance are left out, so by default the list is empty.
        """
        return []

    @abstractmethod
    def open(self, buffers: Buffers) -> AbstractContextManager[Fill]:
        """Return a context manager that opens the variable's file and yields ``fill(box, out)``.

        That function reads a box of undecoded values into ``out``, and is for one thread.
        ``buffers`` lends it scratch memory.
        """

    def read(self, box: Box) -> np.ndarray:
        """Open the file and return a box's undecoded values in a new array."""
        out = np.empty(shape_of(box), self.native_dtype)
        if out.size:
            blame = self.file.blamed(f"variable {self.name!r}")
            with blame, borrow_buffers() as buffers, closing(ReadAhead(WINDOW_BYTES)) as ahead:
                if self.fetched:
                    ahead.announce(partial(self.ranges, [box]), 1)
                with ahead.serving(), self.open(buffers) as fill:
                    fill(box, out)
        return out


@dataclass(frozen=True)
class Wrapping(Layout):
    """A variable made from another stored variable, whose files and versions it shares."""

    stored: Layout

    def __post_init__(self) -> None:
        """Copy the chunk shape from the stored variable that this one's values are made from."""
        object.__setattr__(self, "chunk_shape", self.stored.chunk_shape)

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Open the underlying stored variable, and yield ``fill(box, out)`` to read this one."""
        with self.stored.open(buffers) as fill_stored:
            yield partial(self.fill, fill_stored)

    @abstractmethod
    def fill(self, fill_stored: Fill, box: Box, out: np.ndarray) -> None:
        """Compute a box of this variable into ``out``, from the stored variable that underlies it.

        ``fill_stored(box, out)`` reads that stored variable.
        """

    def name_version(self, thorough: bool) -> tuple | None:
        """Return the versions of this variable and the one it is made from, for Dask's task names.

        Return None if the latter has no reliable version. If ``thorough``, a store of many files
        may be listed.
        """
        inner = self.stored.name_version(thorough)
        return None if inner is None else (inner, self.version(False))

    def contents(self, positions: Sequence[Positions] | None) -> str | None:
        """Return a hash of the versions of all the chunks of the underlying stored variable.

        Return None if its own version covers them. ``positions`` is not used.
        """
        return self.stored.contents(None)

    @property
    def has_version(self) -> bool:
        """Return whether the underlying variable's files have versions that show a rewrite."""
        return self.stored.has_version

    @property
    def files(self) -> list[File]:
        """Return the files of the stored variable that this one's values are made from."""
        return self.stored.files

    @property
    def fetched(self) -> bool:
        """Return whether the underlying stored variable is read by network requests."""
        return self.stored.fetched


@dataclass(frozen=True)
class Strided(Layout):
    """Uncompressed values at fixed byte strides from ``offset``."""

    offset: int
    strides: tuple[int, ...]

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Open the file, and yield ``fill(box, out)``, which reads a box of uncompressed values."""
        with self.file.open() as handle:
            yield partial(self.fill, handle, buffers)

    def fill(self, handle: Handle, buffers: Buffers, box: Box, out: np.ndarray) -> None:
        """Read a box's values from the open file into ``out``, in native byte order."""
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
        """Return the byte ranges that ``fill`` reads for these boxes, if the file is remote."""
        url = self.file.url
        reads = (read for box in boxes for read in self._reads(box))
        return [Range(url, start, start + n, n) for _, start, n, _ in reads] if url else []

    def _reads(self, box: Box) -> Iterator[tuple[tuple, int, int, tuple[int, ...]]]:
        """Yield the byte ranges of the file to read for a box of an uncompressed variable.

        Each is given as the index of its cells in the box (which gets a leading axis of length
        one), its offset and length in bytes, and the strides of its cells.
        """
        # A leading axis of length one spares scalars a case of their own.
        shape, strides = (1, *shape_of(box)), (0, *self.strides)
        corner = self.offset + sum(s.start * n for s, n in zip(box, self.strides, strict=True))
        axis, batch, span = self._read_size(shape, strides)
        for outer in itertools.product(*map(range, shape[:axis])):
            start = corner + sum(map(int.__mul__, outer, strides))
            for first in range(0, shape[axis], batch):
                count = span + (min(batch, shape[axis] - first) - 1) * strides[axis]
                place = (*outer, slice(first, first + batch))
                yield place, start + first * strides[axis], count, strides[axis:]

    def _read_size(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int]:
        """Choose how much of a box each read covers, so that it is small and has no wide gaps.

        Returns the axis to step along, the number of its positions in each read, and the bytes that
        one such position spans.
        """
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


def chunk_walk(shape: tuple[int, ...], dtype: np.dtype, decode: Decode, buffers: Buffers) -> Fill:
    """Return ``fill(box, out)``, which reads a box of an array stored in chunks of this ``shape``.

    ``decode(index, out)`` decodes the whole chunk at a grid index. The last chunk that was used in
    part is kept for the next call.
    """
    held: dict[tuple[int, ...], np.ndarray] = {}

    def fill(box: Box, out: np.ndarray) -> None:
        """Read a box of a chunked array into ``out``, decoding straight into it if possible."""
        for overlaps in itertools.product(*map(_overlaps, box, shape)):
            index, inside, in_out = zip(*overlaps, strict=True) if overlaps else ((), (), ())
            target = out[(*in_out, ...)]
            if index not in held:
                if target.shape == shape and target.dtype == dtype and target.flags.c_contiguous:
                    decode(index, target)
                    continue
                held.clear()
                chunk = buffers.array("chunk", shape, dtype)
                decode(index, chunk)
                held[index] = chunk
            target[...] = held[index][inside]

    return fill


def checked(fill: Fill, check: Callable[[Box], None]) -> Fill:
    """Return a function that reads a box with ``fill``, and then calls ``check`` on that box.

    The check is made after a failed read too, since a changed file explains the failure best.
    """

    def fill_and_check(box: Box, out: np.ndarray) -> None:
        """Read a box of a stored array into ``out``, then run the check, even if the read failed.

        The check raises if, for example, the file has changed.
        """
        try:
            fill(box, out)
        finally:
            check(box)

    return fill_and_check


def chunks_in(boxes: Sequence[Box], chunk_shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Yield the index of each chunk that these boxes meet, in order, without direct repeats."""
    spans = (
        [range(s.start // n, -(-s.stop // n)) for s, n in zip(box, chunk_shape, strict=True)]
        for box in boxes
    )
    met = itertools.chain.from_iterable(itertools.starmap(itertools.product, spans))
    return (index for index, _ in itertools.groupby(met))


def _overlaps(span: slice, length: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each chunk that ``span`` meets along an axis whose chunks have this ``length``.

    Each item is the chunk's number, the overlap within the chunk, and the overlap within the span.
    """
    for index in range(span.start // length, -(-span.stop // length)):
        edge = index * length
        low, high = max(span.start, edge), min(span.stop, edge + length)
        yield index, slice(low - edge, high - edge), slice(low - span.start, high - span.start)


def shape_of(box: Box) -> tuple[int, ...]:
    """Return the length of a box along each axis."""
    return tuple(span.stop - span.start for span in box)


def chunk_box(index: tuple[int, ...], shape: tuple[int, ...]) -> Box:
    """Return the box that the chunk at ``index`` covers in a grid of chunks of this shape."""
    return tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, shape, strict=True))


def whole_box(shape: tuple[int, ...]) -> Box:
    """Return the box that covers all of an array of this shape."""
    return tuple(slice(0, length) for length in shape)


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return the strides in bytes of a C-ordered array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
