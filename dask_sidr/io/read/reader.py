"""Read a selection of a variable that may be spread over many files, and decode its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dask_sidr.buffers import borrow_buffers
from dask_sidr.io.read.layout import Fill, Layout, shape_of, whole_box
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.ahead import WINDOW_BYTES, ReadAhead
from dask_sidr.positions import Index, Positions, as_indexer, cover, cuts_of, shifted

if TYPE_CHECKING:
    from dask_sidr.io.read.stored import FilePart, StoredSource

Selection = Sequence[Positions]
"""The positions to read along each axis."""

SLAB_CELLS = 1 << 18
"""The most cells that go through a scratch array at once, unless a chunk is larger."""

_GAP_CELLS = 1 << 12
"""In an uncompressed file, a gap this long in a list of positions is skipped and not read."""


class Reader(ExitStack):
    """Makes a series of reads from a ``StoredSource`` on one thread.

    Each read is cut into *steps*, which each take one box of one file. One file is open at a time,
    so a long series needs few handles. Remote bytes are fetched ahead for the ``expected`` reads,
    and for each other read as it is made.
    """

    def __init__(
        self,
        source: StoredSource,
        expected: Sequence[Sequence[Index]] = (),
        ahead_bytes: int = WINDOW_BYTES,
    ) -> None:
        """Prepare a series of reads of a stored array, with reusable buffers.

        If the array is remote, start to prefetch the bytes for the ``expected`` indexes, with up to
        ``ahead_bytes`` fetched ahead.
        """
        super().__init__()
        self._source, self._buffers = source, self.enter_context(borrow_buffers())
        self._open_file = self.enter_context(ExitStack())
        self._current: tuple[Layout, Fill] | None = None
        self._ahead = (
            self.enter_context(closing(ReadAhead(ahead_bytes))) if source.fetched else None
        )
        selections = map(source.ranges_of, expected)
        self._announce((ranges, self._room_for(ranges)) for ranges in selections)

    def read(self, index: Sequence[Index]) -> np.ndarray:
        """Return the decoded values at ``index``, in memory that the next read reuses."""
        ranges = self._source.ranges_of(index)
        return self.gather(ranges, self._room_for(ranges))

    def _room_for(self, ranges: Selection) -> np.ndarray:
        """Return a reused, uninitialised array to read into, given the positions on each axis."""
        return self._buffers.array("box", tuple(map(len, ranges)), self._source.dtype)

    def _announce(self, reads: Iterable[tuple[Selection, np.ndarray]]) -> None:
        """Have the remote bytes of some coming calls of ``gather`` fetched ahead.

        ``reads`` has the arguments of each call. Nothing is done for a local source, or if
        announced reads are still to be made.
        """
        if not self._ahead or self._ahead.reads_due:
            return
        steps = itertools.chain.from_iterable(itertools.starmap(self._steps, reads))
        wanted = ((part.layout, _box_around(ranges, part.layout)) for part, ranges, _ in steps)
        for _, run in itertools.groupby(wanted, key=lambda step: id(step[0])):
            layouts, boxes = zip(*run, strict=True)
            self._ahead.announce(partial(layouts[0].ranges, boxes), len(boxes))

    def gather(self, ranges: Selection, out: np.ndarray) -> np.ndarray:
        """Read and decode the cells at the positions ``ranges`` along each axis into ``out``.

        Both have all the axes of the variable as it is stored. Return a view of ``out`` without the
        axes that an integer index dropped, and transposed as the array being read is.
        """
        self._announce([(ranges, out)])
        for step in self._steps(ranges, out):
            self._fill(*step)
        kept = self._source.kept
        dropped = [axis for axis in range(out.ndim) if axis not in kept]
        return out.transpose(*dropped, *kept)[(0,) * len(dropped) + (...,)] if out.ndim else out

    def _steps(
        self, ranges: Selection, out: np.ndarray
    ) -> Iterator[tuple[FilePart, Selection, np.ndarray]]:
        """Cut a read of the positions ``ranges`` into smaller reads, each of one box of one file.

        Yield each one's file, its positions in that file, and the view of ``out`` that it fills.
        """
        for number, own, place in self._source.shares(ranges):
            part, share = self._source.parts[number], out[place]
            if all(map(_is_run, own)):
                yield from _in_slabs(part, own, share)
                continue
            spans = [self._spans(part.layout, axis, along) for axis, along in enumerate(own)]
            for cut in itertools.product(*spans):
                inside = [along[span] for along, span in zip(own, cut, strict=True)]
                yield from _in_slabs(part, inside, share[cut])

    def _spans(self, layout: Layout, axis: int, positions: Positions) -> list[slice]:
        """Cut positions along an axis of a file where they enter another chunk or skip a wide gap.

        Return slices into ``positions``.
        """
        cuts = np.array([0, len(positions)])
        if layout.chunk_shape:
            length = layout.chunk_shape[axis]
            cuts = cuts_of(positions, np.arange(0, layout.shape[axis] + length, length))
        elif not isinstance(positions, range):
            row_cells = math.prod(map(len, self._source.ranges[self._source.stacked + axis + 1 :]))
            wide = (abs(np.diff(positions)) - 1) * row_cells >= _GAP_CELLS
            cuts = np.union1d(cuts, np.flatnonzero(wide) + 1)
        return list(itertools.starmap(slice, itertools.pairwise(cuts.tolist())))

    def _fill(self, part: FilePart, ranges: Selection, out: np.ndarray) -> None:
        """Read and decode the cells at the positions ``ranges`` of one file into ``out``.

        The whole box around the positions is read, and the wanted cells are taken from it.
        """
        layout, decoding, box = part.layout, part.decoding, _box_around(ranges, part.layout)
        shape, direct = shape_of(box), _is_direct(part, ranges, out)
        decoded = out if direct else self._buffers.array("part", shape[: out.ndim], decoding.dtype)
        if decoding.in_place:
            raw = decoded.view(layout.native_dtype)
        else:
            raw = self._buffers.array("raw", shape, layout.native_dtype)
        serving = self._ahead.serving() if self._ahead else nullcontext()
        with layout.file.blamed(f"variable {layout.name!r}"), serving:
            self._opened(layout)(box, raw)
            decoding(raw, decoded)
        if not direct:
            for axis, positions in enumerate(ranges):
                along = as_indexer(shifted(positions, -box[axis].start))
                decoded = decoded[(*[slice(None)] * axis, along)]
            out[...] = decoded

    def _opened(self, layout: Layout) -> Fill:
        """Return ``fill(box, out)`` for reading a variable of a file, opening the file if needed.

        Only one is kept open, so the previous one is closed first.
        """
        if self._current is None or self._current[0] is not layout:
            self._current = None
            self._open_file.close()
            self._current = layout, self._open_file.enter_context(layout.open(self._buffers))
        return self._current[1]


def _box_around(ranges: Selection, layout: Layout) -> Box:
    """Return the smallest box of a file's variable that holds these positions along each axis.

    A last axis that holds the characters of strings is taken whole.
    """
    return cover(ranges) + whole_box(layout.shape[len(ranges) :])


def _is_direct(part: FilePart, ranges: Selection, out: np.ndarray) -> bool:
    """Return whether the cells at ``ranges`` of one file can be decoded straight into ``out``.

    The positions must have no gaps, and ``out`` must be contiguous and of the decoded dtype.
    """
    return out.flags.c_contiguous and out.dtype == part.decoding.dtype and all(map(_is_run, ranges))


def _in_slabs(
    part: FilePart, ranges: Selection, out: np.ndarray
) -> Iterator[tuple[FilePart, Selection, np.ndarray]]:
    """Halve a read of one file repeatedly, until the scratch arrays that each half needs are small.

    Yield the file, the positions along each axis, and the view of ``out`` for each smaller read. A
    read without gaps is cut only between stored chunks.
    """
    is_box = all(map(_is_run, ranges))
    is_large = (out.size if is_box else math.prod(shape_of(cover(ranges)))) > SLAB_CELLS
    is_cut = is_large and not (part.decoding.in_place and _is_direct(part, ranges, out))
    chunks = part.layout.chunk_shape if is_box else None
    for axis, positions in enumerate(ranges if is_cut else ()):
        length = chunks[axis] if chunks else 1
        first, last = positions[0] // length, positions[-1] // length
        if first != last:
            cut = (first + last + 1) // 2 * length - positions[0] if chunks else len(positions) // 2
            for half in slice(cut), slice(cut, None):
                inside = (*ranges[:axis], positions[half], *ranges[axis + 1 :])
                yield from _in_slabs(part, inside, out[(slice(None),) * axis + (half,)])
            return
    yield part, ranges, out


def _is_run(positions: Positions) -> bool:
    """Return whether distinct, ordered positions ascend without gaps."""
    return positions[-1] - positions[0] == len(positions) - 1
