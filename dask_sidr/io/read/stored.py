"""The Source of an opened variable: a selection from a grid of files."""

from __future__ import annotations

import hashlib
import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.buffers import Buffers, borrow_buffers
from dask_sidr.io.read.decoding import Decoding
from dask_sidr.io.read.layout import Fill, Layout, shape_of, whole_box
from dask_sidr.io.read.source import Box, Read, Source

_SLAB_CELLS = 1 << 18
"""The most cells that are staged at once to be unpacked or thinned, unless a chunk is larger."""
_GAP_CELLS = 1 << 12
"""In an uncompressed file, a gap this long in a list of positions is skipped and not read."""


@dataclass(frozen=True)
class FilePart:
    """One file's share of a variable. It starts at ``origin`` there, if not at the corner."""

    layout: Layout
    decoding: Decoding
    origin: tuple[int, ...] = ()


class Join(NamedTuple):
    """The ``i``-th parts along a stored axis hold positions ``edges[i]`` to ``edges[i + 1]``."""

    axis: int
    edges: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class StoredSource(Source):
    """``parts`` lists, in row-major order, a grid that has one axis for each of ``joins``.

    The first ``stacked`` stored axes are not in the files, and the others are the files' own.
    ``ranges`` has the selected positions of each stored axis. ``kept`` lists the stored axes that
    are shown, in their order; the others have one position each.
    """

    parts: tuple[FilePart, ...]
    joins: tuple[Join, ...]
    stacked: int
    dtype: np.dtype
    ranges: tuple[range, ...]
    kept: tuple[int, ...]

    @classmethod
    def join(
        cls, parts: Sequence[FilePart], ndim: int, joins: Sequence[Join] = (), stacked: int = 0
    ) -> StoredSource:
        """``ndim`` leaves out a last stored axis that holds the characters of strings."""
        shape = ((1,) * stacked + parts[0].layout.shape)[:ndim]
        joins = tuple(joins) or (Join(0, (0, shape[0] if shape else 1)),)
        ends = {axis: edges[-1] for axis, edges in joins}
        ranges = tuple(range(ends.get(axis, length)) for axis, length in enumerate(shape))
        dtype = np.result_type(*{part.decoding.dtype for part in parts})
        return cls(tuple(parts), joins, stacked, dtype, ranges, tuple(range(ndim)))

    def __repr__(self) -> str:
        first = self.parts[0].layout
        return f"<{first.name!r} {self.shape} in {len(self.parts)} file(s) from {first.file!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __dask_tokenize__(self) -> str:
        return self.token

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(len(self.ranges[axis]) for axis in self.kept)

    @property
    def files(self) -> list[File]:
        return [part.layout.file for part in self.parts]

    @cached_property
    def chunks(self) -> tuple[tuple[int, ...], ...]:  # type: ignore[override]
        counts = (np.diff(_cuts(self.ranges[a], self._chunk_edges(a))) for a in self.kept)
        return tuple(tuple(count.tolist()) or (0,) for count in counts)

    @cached_property
    def sliceable(self) -> bool:  # type: ignore[override]
        return all(part.layout.chunk_shape is None for part in self.parts)

    @cached_property
    def decode_bytes(self) -> int:  # type: ignore[override]
        return max(part.layout.decode_bytes + self._staged_bytes(part) for part in self.parts)

    def _staged_bytes(self, part: FilePart) -> int:
        layout, decoding = part.layout, part.decoding
        cells = max(min(_SLAB_CELLS, math.prod(layout.shape)), math.prod(layout.chunk_shape or ()))
        unpacked = not decoding.in_place
        tiled = len(self.parts) > 1 and self.joins[-1].axis > self.stacked
        moved = unpacked or decoding.dtype != self.dtype or tiled
        thinned = any(positions.step != 1 for positions in self.ranges)
        return cells * (unpacked * layout.dtype.itemsize + (moved + thinned) * self.dtype.itemsize)

    @cached_property
    def decoded_ratio(self) -> float:  # type: ignore[override]
        if self.sliceable or not all(self.ranges):
            return 1.0
        return math.prod(int(self._decoded(a).sum()) / len(at) for a, at in enumerate(self.ranges))

    @cached_property
    def decoded_lengths(self) -> list[np.ndarray]:  # type: ignore[override]
        lengths = list(map(self._decoded, self.kept))
        dropped = (a for a in range(len(self.ranges)) if a not in self.kept)
        return [
            n * math.prod(int(self._decoded(a)[0]) for a in dropped) for n in lengths[:1]
        ] + lengths[1:]

    def _decoded(self, axis: int) -> np.ndarray:
        """The whole length of each stored chunk that the selection meets along a stored axis."""
        positions, edges = self.ranges[axis], self._chunk_edges(axis)
        firsts = positions.start + positions.step * _cuts(positions, edges)[:-1]
        return np.diff(edges)[np.searchsorted(edges, firsts, side="right") - 1]

    @cached_property
    def token(self) -> str:  # type: ignore[override]
        return self.digest(thorough=True)

    def description(self, thorough: bool = True) -> dict[str, Any]:
        """Unless ``thorough``, a huge store is judged by a sample."""
        files = [
            {
                "file": part.layout.file.description(),
                "variable": part.layout.name,
                "version": part.layout.version(thorough),
                "decoding": part.decoding.description(),
                "origin": part.origin,
            }
            for part in self.parts
        ]
        ranges = [[positions.start, positions.step, len(positions)] for positions in self.ranges]
        grid = {"joins": self.joins, "stacked": self.stacked}
        return {"files": files, **grid, "positions": ranges, "axes": self.kept}

    def digest(self, thorough: bool) -> str:
        """For Dask names. Format 1 knows an expression by those, so they stay where they can."""
        if any(file.selectors or file.name != file.path for file in self.files):
            return fingerprint(self.description(thorough))
        return self.format1_digest(thorough)

    def format1_digest(self, thorough: bool) -> str:
        """The identity of the values in checkpoint format 1, which must not change."""
        parts = [
            (p.layout.file.path, p.layout.name, p.layout.version(thorough), p.decoding)
            for p in self.parts
        ]
        origins = [part.origin for part in self.parts]
        series = len(self.joins) == 1 and not self.stacked and not any(origins)
        grid = self.joins[0] if series else ([*map(tuple, self.joins)], self.stacked, origins)
        text = repr((parts, *grid, self.dtype, self.ranges, self.kept))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def _chunk_edges(self, axis: int) -> np.ndarray:
        """Where stored chunks start along a stored axis, and where the last one ends."""
        own = axis - self.stacked
        edges = dict(self.joins).get(axis) or (0, self.parts[0].layout.shape[own])
        if own < 0:
            return np.arange(edges[0], edges[-1] + 1)
        stride = math.prod(len(join.edges) - 1 for join in self.joins if join.axis > axis)
        starts = []
        for part, start, stop in zip(self.parts[::stride], edges, edges[1:], strict=False):
            length = (part.layout.chunk_shape or part.layout.shape)[own] or 1
            skipped = part.origin[own] % length if part.origin else 0
            inside = np.arange(start - skipped, stop, length)
            starts.append(inside.clip(start) if skipped else inside)
        return np.concatenate([*starts, edges[-1:]])

    def crop(self, box: Box) -> StoredSource:
        return self.select(box)

    def select(self, index: Sequence[slice | int]) -> StoredSource:
        """As NumPy indexes with one slice or integer for each axis."""
        kept = tuple(a for a, i in zip(self.kept, index, strict=True) if isinstance(i, slice))
        ranges = self._ranges_of(index)
        return StoredSource(*self._used_by(ranges), self.stacked, self.dtype, ranges, kept)

    def transpose(self, order: Sequence[int]) -> StoredSource:
        return replace(self, kept=tuple(self.kept[axis] for axis in order))

    def _ranges_of(self, index: Sequence[Any]) -> tuple[Any, ...]:
        ranges: list[Any] = list(self.ranges)
        for axis, item in zip(self.kept, index, strict=True):
            if isinstance(item, np.ndarray):
                ranges[axis] = ranges[axis].start + ranges[axis].step * item
                continue
            chosen = ranges[axis][item]
            if isinstance(chosen, int):
                chosen = range(chosen, chosen + 1)
            ranges[axis] = chosen if len(chosen) != 1 else range(chosen[0], chosen[0] + 1)
        return tuple(ranges)

    def _used_by(self, ranges: tuple[range, ...]) -> tuple[tuple[FilePart, ...], tuple[Join, ...]]:
        """The smallest box of the grid that holds a selection."""
        joined = [ranges[join.axis] for join in self.joins] if len(self.parts) > 1 else []
        if not joined or not all(joined):
            return self.parts, self.joins
        spans, numbers = self._parts_in(_cover(joined))
        cuts = zip(self.joins, spans, strict=True)
        joins = [Join(axis, edges[span.start : span.stop + 1]) for (axis, edges), span in cuts]
        return tuple([self.parts[n] for n in numbers]), tuple(joins)

    def _parts_in(self, box: Box) -> tuple[list[range], list[int]]:
        """The parts that a box along the joined axes meets: by place in the grid, and by number."""
        spans, numbers = [], [0]
        for (_, edges), s in zip(self.joins, box, strict=True):
            spans.append(range(bisect_right(edges, s.start) - 1, bisect_right(edges, s.stop - 1)))
            numbers = [n * (len(edges) - 1) + i for n in numbers for i in spans[-1]]
        return spans, numbers

    @contextmanager
    def reader(self) -> Iterator[Read]:
        with borrow_buffers() as buffers, ExitStack() as open_part:
            yield _Reader(self, buffers, open_part).read

    def load(self) -> np.ndarray:
        """All the values, in an array of their own."""
        out = np.empty([len(positions) for positions in self.ranges], self.dtype)
        with borrow_buffers() as buffers, ExitStack() as open_part:
            return _Reader(self, buffers, open_part).gather(self.ranges, out)


class _Reader:
    """A run of reads. It keeps one file open at a time, so a long series needs few handles."""

    def __init__(self, source: StoredSource, buffers: Buffers, open_part: ExitStack) -> None:
        self._source, self._buffers, self._open_part = source, buffers, open_part
        self._current: tuple[FilePart, Fill] | None = None

    def read(self, index: Sequence[slice | np.ndarray]) -> np.ndarray:
        ranges = self._source._ranges_of(index)
        out = self._buffers.array("box", tuple(map(len, ranges)), self._source.dtype)
        return self.gather(ranges, out)

    def gather(self, ranges: tuple[range, ...], out: np.ndarray) -> np.ndarray:
        """Fill ``out``, which has the stored axes, and give the view with the kept ones."""
        if out.size and all(map(_is_run, ranges)):
            self._fill(_cover(ranges), out)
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
        cuts = _cuts(positions, source._chunk_edges(axis))
        if source.sliceable and not isinstance(positions, range):
            row_cells = math.prod(map(len, source.ranges[axis + 1 :]))
            wide = (abs(np.diff(positions)) - 1) * row_cells >= _GAP_CELLS
            cuts = np.union1d(cuts, np.flatnonzero(wide) + 1)
        return list(itertools.starmap(slice, itertools.pairwise(cuts.tolist())))

    def _fill_stepped(self, ranges: tuple[range, ...], out: np.ndarray) -> None:
        box = _cover(ranges)
        if all(map(_is_run, ranges)):
            return self._fill(box, out)
        if math.prod(shape_of(box)) <= _SLAB_CELLS:
            cover = self._buffers.array("cover", shape_of(box), out.dtype)
            self._fill(box, cover)
            for axis, (positions, span) in enumerate(zip(ranges, box, strict=True)):
                listed = not isinstance(positions, range)
                along = (
                    np.subtract(positions, span.start)
                    if listed
                    else slice(None, None, positions.step)
                )
                cover = cover[(*[slice(None)] * axis, along)]
            out[...] = cover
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
        spans, numbers = source._parts_in(tuple(box[join.axis] for join in source.joins))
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

    def _fill_from(self, part: FilePart, box: Box, out: np.ndarray) -> None:
        layout, decoding = part.layout, part.decoding
        direct = out.flags.c_contiguous and out.dtype == decoding.dtype
        staged = not (direct and decoding.in_place)
        if staged and out.size > _SLAB_CELLS and (halves := _halves(box, layout.chunk_shape)):
            for inside, place in halves:
                self._fill_from(part, inside, out[place])
            return
        box += whole_box(layout.shape[len(box) :])
        decoded = out if direct else self._buffers.array("part", out.shape, decoding.dtype)
        if decoding.in_place:
            raw = decoded.view(layout.native_dtype)
        else:
            raw = self._buffers.array("raw", shape_of(box), layout.native_dtype)
        with layout.file.blamed(f"variable {layout.name!r}"):
            self._opened(part)(box, raw)
            decoding(raw, decoded)
        if not direct:
            out[...] = decoded

    def _opened(self, part: FilePart) -> Fill:
        if self._current is None or self._current[0].layout is not part.layout:
            self._current = None
            self._open_part.close()
            self._current = part, self._open_part.enter_context(part.layout.open(self._buffers))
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


def _cover(ranges: Sequence[range]) -> Box:
    return tuple(slice(int(min(r[0], r[-1])), int(max(r[0], r[-1])) + 1) for r in ranges)


def _cuts(positions: Any, edges: np.ndarray) -> np.ndarray:
    """The indexes into ``positions`` at which it enters another chunk, with both its ends."""
    if not isinstance(positions, range):
        changes = np.flatnonzero(np.diff(np.searchsorted(edges, positions, "right"))) + 1
        return np.concatenate(([0], changes, [len(positions)]))
    beyond = edges - positions.start if positions.step > 0 else positions.start + 1 - edges
    return np.unique(np.clip(-(-beyond // abs(positions.step)), 0, len(positions)))
