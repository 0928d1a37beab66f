"""The Source of an opened variable: a selection from a grid of files."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.decoding import Decoding
from dask_sidr.io.read.layout import Layout
from dask_sidr.io.read.reader import SLAB_CELLS, Reader, cover, cuts_of
from dask_sidr.io.read.source import Box, Positions, Read, Source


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
        return [file for part in self.parts for file in part.layout.files]

    @property
    def fetched(self) -> bool:  # type: ignore[override]
        return any(part.layout.fetched for part in self.parts)

    @cached_property
    def chunks(self) -> tuple[tuple[int, ...], ...]:  # type: ignore[override]
        counts = (np.diff(cuts_of(self.ranges[a], self.chunk_edges(a))) for a in self.kept)
        return tuple(tuple(count.tolist()) or (0,) for count in counts)

    @cached_property
    def sliceable(self) -> bool:  # type: ignore[override]
        return all(part.layout.chunk_shape is None for part in self.parts)

    @cached_property
    def decode_bytes(self) -> int:  # type: ignore[override]
        return max(part.layout.decode_bytes + self._staged_bytes(part) for part in self.parts)

    def _staged_bytes(self, part: FilePart) -> int:
        layout, decoding = part.layout, part.decoding
        cells = max(min(SLAB_CELLS, math.prod(layout.shape)), math.prod(layout.chunk_shape or ()))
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
        positions, edges = self.ranges[axis], self.chunk_edges(axis)
        firsts = positions.start + positions.step * cuts_of(positions, edges)[:-1]
        return np.diff(edges)[np.searchsorted(edges, firsts, side="right") - 1]

    @cached_property
    def token(self) -> str:  # type: ignore[override]
        contents = self._contents(in_full=False)
        return fingerprint(self.digest(True), contents) if contents else self.digest(True)

    def _contents(self, in_full: bool) -> list[str]:
        return [found for part in self.parts if (found := part.layout.contents(in_full))]

    def description(self) -> dict[str, Any]:
        contents = self._contents(in_full=True)
        return self._description(thorough=True) | ({"contents": contents} if contents else {})

    def _description(self, thorough: bool) -> dict[str, Any]:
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
        files = (part.layout.file for part in self.parts)
        if any(file.selectors or file.name != file.path for file in files):
            return fingerprint(self._description(thorough))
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

    def unversioned(self) -> str | None:
        """Return the name of a file or store with an object that has no version, or None.

        A remote Zarr array is judged by the objects that have been looked up, so call this after
        ``versions`` has been indexed.
        """
        return next((p.layout.file.name for p in self.parts if not p.layout.has_version), None)

    def pin(self, positions: Sequence[Positions]) -> None:
        """Note the versions of the objects at these positions, so that reads refuse any other."""

    def versions(self) -> tuple[list[np.ndarray], np.ndarray]:
        """A grid over the stored axes, and for each box a number that changes with its values."""
        (first, *others), ndim = self.parts, len(self.ranges)
        alone = not (others or self.stacked or first.origin) and len(first.layout.shape) == ndim
        if alone and (found := first.layout.chunk_versions()):
            shape, name = first.layout.shape, fingerprint(_name_of(first), found[0])
            edges = [np.append(np.arange(0, n, k), n) for n, k in zip(shape, found[0], strict=True)]
            places = np.ndindex(*(len(along) - 1 for along in edges))
            texts = [f"{name}{at}{version}" for at, version in zip(places, found[1], strict=True)]
        else:
            joined = dict(self.joins)
            edges = [np.array(joined.get(a) or self.chunk_edges(a)[[0, -1]]) for a in range(ndim)]
            states = ((p, p.layout.version(True), p.layout.contents(True)) for p in self.parts)
            texts = [fingerprint(_name_of(part), *state) for part, *state in states]
        numbers = b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in texts)
        return edges, np.frombuffer(numbers, "<u8").reshape([len(along) - 1 for along in edges])

    def chunk_edges(self, axis: int) -> np.ndarray:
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
        ranges = self.ranges_of(index)
        return StoredSource(*self._used_by(ranges), self.stacked, self.dtype, ranges, kept)

    def transpose(self, order: Sequence[int]) -> StoredSource:
        return replace(self, kept=tuple(self.kept[axis] for axis in order))

    def ranges_of(self, index: Sequence[Any]) -> tuple[Any, ...]:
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
        spans, numbers = self.parts_in(cover(joined))
        cuts = zip(self.joins, spans, strict=True)
        joins = [Join(axis, edges[span.start : span.stop + 1]) for (axis, edges), span in cuts]
        return tuple([self.parts[n] for n in numbers]), tuple(joins)

    def parts_in(self, box: Box) -> tuple[list[range], list[int]]:
        """The parts that a box along the joined axes meets: by place in the grid, and by number."""
        spans, numbers = [], [0]
        for (_, edges), s in zip(self.joins, box, strict=True):
            spans.append(range(bisect_right(edges, s.start) - 1, bisect_right(edges, s.stop - 1)))
            numbers = [n * (len(edges) - 1) + i for n in numbers for i in spans[-1]]
        return spans, numbers

    @contextmanager
    def reader(self, *ahead: Any) -> Iterator[Read]:
        with Reader(self, *ahead) as reader:
            yield reader.read

    def load(self) -> np.ndarray:
        """All the values, in an array of their own."""
        out = np.empty([len(positions) for positions in self.ranges], self.dtype)
        with Reader(self) as reader:
            return reader.gather(self.ranges, out)


def _name_of(part: FilePart) -> list:
    layout = part.layout
    return [layout.file.description(), layout.name, part.decoding.description(), part.origin]
