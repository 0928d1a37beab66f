"""Fills arrays with a selection from a grid of files, part by part."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import numpy as np

from dask_sidr.buffers import borrow_buffers
from dask_sidr.io.read.layout import Fill, Layout, shape_of, whole_box
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.ahead import WINDOW_BYTES, ReadAhead

SLAB_CELLS = 1 << 18
"""The most cells that are staged at once to be unpacked or thinned, unless a chunk is larger."""
_GAP_CELLS = 1 << 12
"""In an uncompressed file, a gap this long in a list of positions is skipped and not read."""


class Reader(ExitStack):
    """A run of reads of a ``StoredSource``.

    It keeps one file open at a time, so a long series needs few handles. Remote bytes are fetched
    ahead for the ``expected`` reads, and for each other read as it is made.
    """

    def __init__(
        self, source: Any, expected: Sequence[Sequence] = (), ahead_bytes: int = WINDOW_BYTES
    ) -> None:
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

    def read(self, index: Sequence[slice | np.ndarray]) -> np.ndarray:
        ranges = self._source.ranges_of(index)
        return self.gather(ranges, self._box(ranges))

    def _box(self, ranges: tuple[range, ...]) -> np.ndarray:
        return self._buffers.array("box", tuple(map(len, ranges)), self._source.dtype)

    def _announce(self, ahead: ReadAhead, reads: Any, out: np.ndarray | None = None) -> None:
        """Go through the reads without any data, to see which boxes of which files they take."""
        self._rehearsed = rehearsed = list[Any]()
        with np.errstate(all="ignore"):
            for ranges in reads:
                self._gather(ranges, self._box(ranges) if out is None else out)
        self._rehearsed = None
        for _, run in itertools.groupby(rehearsed, key=lambda step: id(step[0])):
            layouts, boxes = zip(*run, strict=True)
            ahead.announce(partial(layouts[0].ranges, boxes), len(boxes))

    def gather(self, ranges: tuple[range, ...], out: np.ndarray) -> np.ndarray:
        """Fill ``out``, which has the stored axes, and give the view with the kept ones."""
        if self._ahead and not self._ahead.reads_due:
            self._announce(self._ahead, [ranges], out)
        return self._gather(ranges, out)

    def _gather(self, ranges: tuple[range, ...], out: np.ndarray) -> np.ndarray:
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

    def _chunk_spans(self, axis: int, positions: Any) -> list[slice]:
        source = self._source
        cuts = cuts_of(positions, source.chunk_edges(axis))
        if source.sliceable and not isinstance(positions, range):
            row_cells = math.prod(map(len, source.ranges[axis + 1 :]))
            wide = (abs(np.diff(positions)) - 1) * row_cells >= _GAP_CELLS
            cuts = np.union1d(cuts, np.flatnonzero(wide) + 1)
        return list(itertools.starmap(slice, itertools.pairwise(cuts.tolist())))

    def _fill_stepped(self, ranges: tuple[range, ...], out: np.ndarray) -> None:
        box = cover(ranges)
        if all(map(_is_run, ranges)):
            return self._fill(box, out)
        if math.prod(shape_of(box)) <= SLAB_CELLS:
            whole = self._buffers.array("cover", shape_of(box), out.dtype)
            self._fill(box, whole)
            for axis, (positions, span) in enumerate(zip(ranges, box, strict=True)):
                listed = not isinstance(positions, range)
                along = (
                    np.subtract(positions, span.start)
                    if listed
                    else slice(None, None, positions.step)
                )
                whole = whole[(*[slice(None)] * axis, along)]
            out[...] = whole
            return
        axis = next(axis for axis, positions in enumerate(ranges) if len(positions) > 1)
        middle = len(ranges[axis]) // 2
        for half in slice(middle), slice(middle, None):
            inside = (*ranges[:axis], ranges[axis][half], *ranges[axis + 1 :])
            self._fill_stepped(inside, out[(slice(None),) * axis + (half,)])

    def _fill(self, box: Box, out: np.ndarray) -> None:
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
            self._fill_from(part, _shifted(tuple(inside[source.stacked :]), part.origin), share)

    def _fill_from(self, part: Any, box: Box, out: np.ndarray) -> None:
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
        if self._current is None or self._current[0] is not layout:
            self._current = None
            self._open_part.close()
            self._current = layout, self._open_part.enter_context(layout.open(self._buffers))
        return self._current[1]


def _shifted(box: Box, origin: tuple[int, ...]) -> Box:
    if not origin:
        return box
    return tuple(slice(s.start + n, s.stop + n) for s, n in zip(box, origin, strict=True))


def _halves(box: Box, chunk_shape: tuple[int, ...] | None) -> list[tuple[Box, Box]]:
    """A box cut in two between chunks, with each half's place in it; nothing if it is in one."""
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


def _is_run(positions: Any) -> bool:
    return positions[-1] - positions[0] == len(positions) - 1


def cover(ranges: Sequence[range]) -> Box:
    return tuple(slice(int(min(r[0], r[-1])), int(max(r[0], r[-1])) + 1) for r in ranges)


def cuts_of(positions: Any, edges: np.ndarray) -> np.ndarray:
    """The indexes into ``positions`` at which it enters another chunk, with both its ends."""
    if not isinstance(positions, range):
        changes = np.flatnonzero(np.diff(np.searchsorted(edges, positions, "right"))) + 1
        return np.concatenate(([0], changes, [len(positions)]))
    beyond = edges - positions.start if positions.step > 0 else positions.start + 1 - edges
    return np.unique(np.clip(-(-beyond // abs(positions.step)), 0, len(positions)))
