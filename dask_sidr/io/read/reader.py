"""Read a selection of a variable that may be spread over many files, and decode its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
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
"""The positions to read along each stored axis."""

SLAB_CELLS = 1 << 18
"""The most cells that go through a scratch array at once, unless a chunk is larger."""
_GAP_CELLS = 1 << 12
"""In an uncompressed file, a gap this long in a list of positions is skipped and not read."""


class Reader(ExitStack):
    """Makes a series of reads from a ``StoredSource`` on one thread.

    It keeps one file open at a time, so a long series needs few handles. Remote bytes are fetched
    ahead for the ``expected`` reads, and for each other read as it is made.
    """

    def __init__(
        self,
        source: StoredSource,
        expected: Sequence[Sequence[Index]] = (),
        ahead_bytes: int = WINDOW_BYTES,
    ) -> None:
        """Borrow buffers and, for a remote source, begin to fetch the ``expected`` reads."""
        super().__init__()
        self._source, self._buffers = source, self.enter_context(borrow_buffers())
        self._open_part = self.enter_context(ExitStack())
        self._current: tuple[Layout, Fill] | None = None
        self._rehearsed: list[tuple[Layout, Box]] | None = None
        self._ahead = (
            self.enter_context(closing(ReadAhead(ahead_bytes))) if source.fetched else None
        )
        if self._ahead:
            self._announce(self._ahead, map(source.ranges_of, expected))

    def read(self, index: Sequence[Index]) -> np.ndarray:
        """Return the decoded values at ``index``, in memory that the next read reuses."""
        ranges = self._source.ranges_of(index)
        return self.gather(ranges, self._room_for(ranges))

    def _room_for(self, ranges: Selection) -> np.ndarray:
        """Return a reused, uninitialised array with the shape of a selection."""
        return self._buffers.array("box", tuple(map(len, ranges)), self._source.dtype)

    def _announce(
        self, ahead: ReadAhead, reads: Iterable[Selection], out: np.ndarray | None = None
    ) -> None:
        """Tell ``ahead`` which bytes some coming reads need, so that it can start to fetch them.

        The reads are rehearsed without any data, to see which boxes of which files they take.
        """
        self._rehearsed = rehearsed = list[tuple[Layout, Box]]()
        with np.errstate(all="ignore"):
            for ranges in reads:
                self._gather(ranges, self._room_for(ranges) if out is None else out)
        self._rehearsed = None
        for _, run in itertools.groupby(rehearsed, key=lambda step: id(step[0])):
            layouts, boxes = zip(*run, strict=True)
            ahead.announce(partial(layouts[0].ranges, boxes), len(boxes))

    def gather(self, ranges: Selection, out: np.ndarray) -> np.ndarray:
        """Read a selection into ``out``, and return a view with the axes that the source shows.

        ``out`` has all the stored axes. Remote bytes are announced first, unless they already were.
        """
        if self._ahead and not self._ahead.reads_due:
            self._announce(self._ahead, [ranges], out)
        return self._gather(ranges, out)

    def _gather(self, ranges: Selection, out: np.ndarray) -> np.ndarray:
        """Read a selection into ``out`` without fetching ahead, and return the kept axes."""
        if out.size and all(map(_is_run, ranges)):
            self._fill(cover(ranges), out)
        elif out.size:
            for place in itertools.product(*map(self._chunk_spans, range(out.ndim), ranges)):
                inside = tuple(
                    positions[span] for positions, span in zip(ranges, place, strict=True)
                )
                self._fill_stepped(inside, out[place])
        kept = self._source.kept
        dropped = [axis for axis in range(out.ndim) if axis not in kept]
        return out.transpose(*dropped, *kept)[(0,) * len(dropped) + (...,)] if out.ndim else out

    def _chunk_spans(self, axis: int, positions: Positions) -> list[slice]:
        """Cut the positions along an axis where they enter another chunk or skip a wide gap.

        Returns slices into ``positions``.
        """
        source = self._source
        cuts = cuts_of(positions, source.chunk_edges(axis))
        if source.sliceable and not isinstance(positions, range):
            row_cells = math.prod(map(len, source.ranges[axis + 1 :]))
            wide = (abs(np.diff(positions)) - 1) * row_cells >= _GAP_CELLS
            cuts = np.union1d(cuts, np.flatnonzero(wide) + 1)
        return list(itertools.starmap(slice, itertools.pairwise(cuts.tolist())))

    def _fill_stepped(self, ranges: Selection, out: np.ndarray) -> None:
        """Fill ``out`` with a selection that has steps or gaps, by reading the box around it.

        If that box is large, each half of the selection is read by itself.
        """
        box = cover(ranges)
        if all(map(_is_run, ranges)):
            return self._fill(box, out)
        if math.prod(shape_of(box)) <= SLAB_CELLS:
            whole = self._buffers.array("cover", shape_of(box), out.dtype)
            self._fill(box, whole)
            for axis, (positions, span) in enumerate(zip(ranges, box, strict=True)):
                along = as_indexer(shifted(positions, -span.start))
                whole = whole[(*[slice(None)] * axis, along)]
            out[...] = whole
            return
        axis = next(axis for axis, positions in enumerate(ranges) if len(positions) > 1)
        middle = len(ranges[axis]) // 2
        for half in slice(middle), slice(middle, None):
            inside = (*ranges[:axis], ranges[axis][half], *ranges[axis + 1 :])
            self._fill_stepped(inside, out[(slice(None),) * axis + (half,)])

    def _fill(self, box: Box, out: np.ndarray) -> None:
        """Fill ``out`` with a box of the whole variable, from each file that the box meets."""
        source = self._source
        if not box:
            return self._fill_from(source.parts[0], box, out)
        spans, numbers = source.parts_in(tuple(box[join.axis] for join in source.joins))
        for index, n in zip(itertools.product(*spans), numbers, strict=True):
            inside, place = list(box), [slice(None)] * len(box)
            for (axis, edges), i in zip(source.joins, index, strict=True):
                start = box[axis].start
                low, high = max(start, edges[i]), min(box[axis].stop, edges[i + 1])
                inside[axis] = slice(low - edges[i], high - edges[i])
                place[axis] = slice(low - start, high - start)
            share = out[tuple(place)][(0,) * source.stacked + (...,)]
            part = source.parts[n]
            self._fill_from(part, _shifted_box(tuple(inside[source.stacked :]), part.origin), share)

    def _fill_from(self, part: FilePart, box: Box, out: np.ndarray) -> None:
        """Fill ``out`` with the decoded values of a box of one file.

        A large box that must go through a scratch array is read in halves. During a rehearsal, the
        box is only recorded.
        """
        layout, decoding = part.layout, part.decoding
        direct = out.flags.c_contiguous and out.dtype == decoding.dtype
        staged = not (direct and decoding.in_place)
        if staged and out.size > SLAB_CELLS and (halves := _halves(box, layout.chunk_shape)):
            for inside, place in halves:
                self._fill_from(part, inside, out[place])
            return
        box += whole_box(layout.shape[len(box) :])
        if self._rehearsed is not None:
            return self._rehearsed.append((layout, box))
        decoded = out if direct else self._buffers.array("part", out.shape, decoding.dtype)
        if decoding.in_place:
            raw = decoded.view(layout.native_dtype)
        else:
            raw = self._buffers.array("raw", shape_of(box), layout.native_dtype)
        serving = self._ahead.serving() if self._ahead else nullcontext()
        with layout.file.blamed(f"variable {layout.name!r}"), serving:
            self._opened(layout)(box, raw)
            decoding(raw, decoded)
        if not direct:
            out[...] = decoded

    def _opened(self, layout: Layout) -> Fill:
        """Return the function that reads a layout, closing the previous file if it is another."""
        if self._current is None or self._current[0] is not layout:
            self._current = None
            self._open_part.close()
            self._current = layout, self._open_part.enter_context(layout.open(self._buffers))
        return self._current[1]


def _shifted_box(box: Box, origin: tuple[int, ...]) -> Box:
    """Return a box moved by ``origin``, or the same box if ``origin`` is empty."""
    if not origin:
        return box
    return tuple(slice(s.start + n, s.stop + n) for s, n in zip(box, origin, strict=True))


def _halves(box: Box, chunk_shape: tuple[int, ...] | None) -> list[tuple[Box, Box]]:
    """Cut a box in two at a chunk boundary, and return each half with its index in the box.

    Returns an empty list if the box lies within one chunk.
    """
    for axis, (span, length) in enumerate(zip(box, chunk_shape or (1,) * len(box), strict=False)):
        first, last = span.start // length, (span.stop - 1) // length
        if first < last:
            cut = (first + last + 1) // 2 * length
            before, after, whole = box[:axis], box[axis + 1 :], (slice(None),) * axis
            return [
                ((*before, slice(span.start, cut), *after), (*whole, slice(cut - span.start))),
                ((*before, slice(cut, span.stop), *after), (*whole, slice(cut - span.start, None))),
            ]
    return []


def _is_run(positions: Positions) -> bool:
    """Return whether distinct, ordered positions ascend without gaps."""
    return positions[-1] - positions[0] == len(positions) - 1
