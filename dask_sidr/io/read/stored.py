"""The ``Source`` of an opened variable: a selection from one file or from a grid of files.

A *part* is one file's share of the variable. The *stored axes* are those of the whole variable,
before any is dropped by an integer index or moved by a transpose.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import secrets
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.decoding import Decoding
from dask_sidr.io.read.layout import Layout
from dask_sidr.io.read.reader import SLAB_CELLS, Reader, Selection
from dask_sidr.io.read.source import Box, Read, Source
from dask_sidr.io.read.versions import ObjectVersions, hash64
from dask_sidr.positions import Index, Positions, chunk_runs, cuts_of, picked, shifted, union


@dataclass(frozen=True)
class FilePart:
    """One file's share of a variable. It starts at ``origin`` there, if not at the corner.

    ``opening`` is a random number. It stands in Dask's names for the version of a file that has
    none, so that results from an earlier opening are not reused.
    """

    layout: Layout
    decoding: Decoding
    origin: tuple[int, ...] = ()
    opening: int = field(default_factory=partial(secrets.randbits, 63), compare=False)


class Join(NamedTuple):
    """An axis along which files are joined. File ``i`` has ``edges[i]`` to ``edges[i + 1]``."""

    axis: int
    edges: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class StoredSource(Source):
    """A selection from a variable that is stored in one or more files.

    ``parts`` lists, in row-major order, a grid that has one axis for each of ``joins``.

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
        """Return one lazy array made by concatenating a variable's ``parts``, one from each file.

        ``joins`` gives each axis of concatenation and the files' edges along it. ``stacked`` counts
        new leading axes, which the files lack. ``ndim`` leaves out a last stored axis that holds
        the characters of strings.
        """
        shape = ((1,) * stacked + parts[0].layout.shape)[:ndim]
        joins = tuple(joins) or (Join(0, (0, shape[0] if shape else 1)),)
        ends = {axis: edges[-1] for axis, edges in joins}
        ranges = tuple(range(ends.get(axis, length)) for axis, length in enumerate(shape))
        dtype = np.result_type(*{part.decoding.dtype for part in parts})
        return cls(tuple(parts), joins, stacked, dtype, ranges, tuple(range(ndim)))

    def __repr__(self) -> str:
        """Return the variable's name and shape, the number of its files and the first one."""
        first = self.parts[0].layout
        return f"<{first.name!r} {self.shape} in {len(self.parts)} file(s) from {first.file!r}>"

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields, and none of the cached properties."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __dask_tokenize__(self) -> str:
        """Return the hash by which Dask names the tasks that read this stored array."""
        return self.token

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """Return the shape of this array, which is a selection from a stored variable."""
        return tuple(len(self.ranges[axis]) for axis in self.kept)

    @property
    def files(self) -> list[File]:
        """Return all the files and stores that this array is read from."""
        return [file for part in self.parts for file in part.layout.files]

    @cached_property
    def fetched(self) -> bool:  # type: ignore[override]
        """Return whether any of this array's files is read by network requests."""
        return any(part.layout.fetched for part in self.parts)

    @cached_property
    def chunks(self) -> tuple[tuple[int, ...], ...]:  # type: ignore[override]
        """Return the number of selected positions in each stored chunk, along each axis."""
        counts = (np.diff(cuts_of(self.ranges[a], self.chunk_edges(a))) for a in self.kept)
        return tuple(tuple(count.tolist()) or (0,) for count in counts)

    @cached_property
    def sliceable(self) -> bool:  # type: ignore[override]
        """Return whether no file stores the variable in chunks, so any box can be read alone."""
        return all(part.layout.chunk_shape is None for part in self.parts)

    @cached_property
    def decode_bytes(self) -> int:  # type: ignore[override]
        """Return the most bytes of scratch memory that reading one of the array's files needs."""
        return max(part.layout.decode_bytes + self._staged_bytes(part) for part in self.parts)

    def _staged_bytes(self, part: FilePart) -> int:
        """Return the bytes of scratch memory to unpack, cast and subsample one file's values."""
        layout, decoding = part.layout, part.decoding
        cells = max(min(SLAB_CELLS, math.prod(layout.shape)), math.prod(layout.chunk_shape or ()))
        unpacked = not decoding.in_place
        tiled = len(self.parts) > 1 and self.joins[-1].axis > self.stacked
        moved = unpacked or decoding.dtype != self.dtype or tiled
        thinned = any(positions.step != 1 for positions in self.ranges)
        return cells * (unpacked * layout.dtype.itemsize + (moved + thinned) * self.dtype.itemsize)

    @cached_property
    def decoded_ratio(self) -> float:  # type: ignore[override]
        """Return how many cells are decoded for each that is selected, as chunks are read whole."""
        if self.sliceable or not all(self.ranges):
            return 1.0
        return math.prod(
            int(self._whole_chunk_lengths(a).sum()) / len(at) for a, at in enumerate(self.ranges)
        )

    @cached_property
    def decoded_lengths(self) -> list[np.ndarray]:  # type: ignore[override]
        """Return, for each axis, the whole lengths of the stored chunks that the selection meets.

        Those of the first axis are multiplied by the chunk lengths of any dropped axes.
        """
        lengths = list(map(self._whole_chunk_lengths, self.kept))
        dropped = (a for a in range(len(self.ranges)) if a not in self.kept)
        return [
            n * math.prod(int(self._whole_chunk_lengths(a)[0]) for a in dropped)
            for n in lengths[:1]
        ] + lengths[1:]

    def _whole_chunk_lengths(self, axis: int) -> np.ndarray:
        """Return the full length of each stored chunk that this selection meets along ``axis``.

        ``axis`` counts the axes of the stored variable, before any is dropped or transposed.
        """
        edges = self.chunk_edges(axis)
        _, chunks = chunk_runs(self.ranges[axis], edges)
        return np.diff(edges)[chunks]

    @cached_property
    def token(self) -> str:  # type: ignore[override]
        """Return a hash that changes whenever the selected values may have changed."""
        return self.digest(thorough=True)

    def digest(self, thorough: bool) -> str:
        """Return a hash of the files, their versions, the decoding and the selection.

        Dask's names are made of it. If ``thorough``, the chunks of large Zarr stores are listed.
        """
        parts = [
            (
                part.layout.file.description(),
                part.layout.name,
                part.layout.name_version(thorough) or part.opening,
                part.decoding,
                part.origin,
            )
            for part in self.parts
        ]
        text = repr((parts, self.joins, self.stacked, self.dtype, self.ranges, self.kept))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def description(self) -> dict[str, Any]:
        """Return the files, versions, decoding and selection as plain data. Outputs hash it."""
        contents = list(filter(None, self._contents()))
        files = [
            {
                "file": part.layout.file.description(),
                "variable": part.layout.name,
                "version": part.layout.version(True),
                "decoding": part.decoding.description(),
                "origin": part.origin,
            }
            for part in self.parts
        ]
        ranges = [[positions.start, positions.step, len(positions)] for positions in self.ranges]
        grid = {"joins": self.joins, "stacked": self.stacked}
        described = {"files": files, **grid, "positions": ranges, "axes": self.kept}
        return described | ({"contents": contents} if contents else {})

    def _contents(self) -> list[str | None]:
        """Return, for each file or store, a hash of the versions of the chunks selected from it.

        An item is None if the file's own version covers its chunks.
        """
        shares = self._in_each_file(self.ranges) if self.fetched else [None] * len(self.parts)
        return [p.layout.contents(share) for p, share in zip(self.parts, shares, strict=True)]

    def unversioned(self) -> str | None:
        """Return the name of an input file or store in which a rewrite would go unnoticed, or None.

        That is one with an object that has no version, such as an ETag. A remote Zarr array is
        judged by the objects that have been looked up, so call this after ``versions`` has been
        indexed.
        """
        return next((p.layout.file.name for p in self.parts if not p.layout.has_version), None)

    def pin(self, positions: Sequence[Positions]) -> None:
        """Record the versions of the remote chunks that hold these positions along each axis.

        Later reads refuse any other version. Nothing is done for a local array.
        """
        if not self.fetched:
            return
        selected: list[Positions] = list(self.ranges)
        for axis, along in zip(self.kept, positions, strict=True):
            selected[axis] = union([picked(self.ranges[axis], along)])
        for part, share in zip(self.parts, self._in_each_file(selected), strict=True):
            part.layout.pin(share)

    def _in_each_file(self, ranges: Selection) -> Iterator[list[Positions]]:
        """Yield, for each of the array's files, the positions in it that ``ranges`` selects.

        Both have positions for each axis. A file that holds none of the cells gives empty ranges.
        """
        held = {number: own for number, own, _ in self.shares(ranges)}
        for number, part in enumerate(self.parts):
            own = held.get(number, [range(0)] * len(part.layout.shape))
            yield [*own, *map(range, part.layout.shape[len(own) :])]

    def shares(self, ranges: Selection) -> Iterator[tuple[int, list[Positions], tuple]]:
        """Divide a selection from a variable in several files among the files that hold any of it.

        ``ranges`` has ordered positions along each axis of the whole variable. Yield each such
        file's number, the positions counted within that file, and the NumPy index that takes those
        cells from an array of the whole selection.
        """
        joins = self.joins if ranges else ()
        if not all(map(len, ranges)):
            return
        for runs in itertools.product(*(_runs(ranges[axis], edges) for axis, edges in joins)):
            number, inside, place = 0, list(ranges), [slice(None)] * len(ranges)
            for (axis, edges), (i, span) in zip(joins, runs, strict=True):
                number = number * (len(edges) - 1) + i
                inside[axis], place[axis] = shifted(ranges[axis][span], -edges[i]), span
            origin = self.parts[number].origin or itertools.repeat(0)
            own = list(map(shifted, inside[self.stacked :], origin))
            yield (
                number,
                own,
                (*[p.start or 0 for p in place[: self.stacked]], *place[self.stacked :], ...),
            )

    def versions(self) -> tuple[list[np.ndarray], np.ndarray | ObjectVersions]:
        """Return where the variable's files or Zarr chunks lie, and a hash of each one's version.

        The first item has their edges along each axis of the stored variable. The second is a grid
        of hashes, one for each file, or for each chunk or shard of a single Zarr array. Index it
        with ``np.ix_``. A Zarr array's versions are looked up only then.
        """
        (first, *others), ndim = self.parts, len(self.ranges)
        alone = not (others or self.stacked or first.origin) and len(first.layout.shape) == ndim
        if alone and ndim and (found := first.layout.object_versions(_identity_of(first))):
            return found.edges, found
        joined = dict(self.joins)
        edges = [np.array(joined.get(a) or self.chunk_edges(a)[[0, -1]]) for a in range(ndim)]
        texts = [
            fingerprint(_identity_of(part), part.layout.version(True), contents)
            for part, contents in zip(self.parts, self._contents(), strict=True)
        ]
        numbers = np.array(list(map(hash64, texts)), "<u8")
        return edges, numbers.reshape([len(along) - 1 for along in edges])

    def chunk_edges(self, axis: int) -> np.ndarray:
        """Return where stored chunks start along an axis, in all files, and where the last ends.

        ``axis`` and the positions are those of the stored variable, before any selection.
        """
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
        """Return a lazy array of the cells in ``box``, with only the files that it needs.

        For a remote array, the recorded versions of other chunks may be left out too.
        """
        source = self.select(box)
        if not source.fetched:
            return source
        shares = zip(source.parts, source._in_each_file(source.ranges), strict=True)
        parts = (replace(part, layout=part.layout.cropped(share)) for part, share in shares)
        return replace(source, parts=tuple(parts))

    def select(self, index: Sequence[slice | int]) -> StoredSource:
        """Return this stored array lazily indexed as in NumPy, by a slice or integer per axis."""
        kept = tuple(a for a, i in zip(self.kept, index, strict=True) if isinstance(i, slice))
        ranges = self.ranges_of(index)
        return StoredSource(*self._parts_holding(ranges), self.stacked, self.dtype, ranges, kept)

    def transpose(self, order: Sequence[int]) -> StoredSource:
        """Return this stored array with its axes in the given order, without reading it."""
        return replace(self, kept=tuple(self.kept[axis] for axis in order))

    def ranges_of(self, index: Sequence[Index | int]) -> tuple[Any, ...]:
        """Translate an index into this array to positions along each axis of the stored variable.

        This array may itself be a sliced or transposed selection from that variable.
        """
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

    def _parts_holding(
        self, ranges: tuple[range, ...]
    ) -> tuple[tuple[FilePart, ...], tuple[Join, ...]]:
        """Return the smallest grid of this array's files that holds the positions ``ranges``.

        The result is the files, in row-major order, and their edges along each axis of
        concatenation.
        """
        if len(self.parts) == 1 or not all(ranges[join.axis] for join in self.joins):
            return self.parts, self.joins
        joins, numbers = [], [0]
        for axis, edges in self.joins:
            met = _files_between(ranges[axis], edges)
            joins.append(Join(axis, edges[met.start : met.stop + 1]))
            numbers = [n * (len(edges) - 1) + i for n in numbers for i in met]
        return tuple([self.parts[n] for n in numbers]), tuple(joins)

    @contextmanager
    def reader(self, *ahead: Any) -> Iterator[Read]:
        """Yield a function that takes an index and returns this array's decoded values there.

        Each read reuses the memory of the last. ``ahead`` may give the indexes to come, and how
        many bytes of them to prefetch from remote files.
        """
        with Reader(self, *ahead) as reader:
            yield reader.read

    def load(self) -> np.ndarray:
        """Read all the selected values into a new array."""
        out = np.empty([len(positions) for positions in self.ranges], self.dtype)
        with Reader(self) as reader:
            return reader.gather(self.ranges, out)


def _files_between(positions: Positions, edges: tuple[int, ...]) -> range:
    """Return the range of file numbers that ordered ``positions`` span along a concatenated axis.

    File ``i`` holds ``edges[i]`` to ``edges[i + 1]``.
    """
    low, high = sorted((positions[0], positions[-1]))
    return range(bisect_right(edges, low) - 1, bisect_right(edges, high))


def _runs(positions: Positions, edges: tuple[int, ...]) -> list[tuple[int, slice]]:
    """Split ordered ``positions`` along a concatenated axis by the files that hold them.

    Return each such file's number, with its slice of ``positions``. File ``i`` holds ``edges[i]``
    to ``edges[i + 1]``.
    """
    met = _files_between(positions, edges)
    if len(met) == 1:
        return [(met.start, slice(None))]
    cuts, files = chunk_runs(positions, np.array(edges[met.start : met.stop + 1]))
    spans = itertools.starmap(slice, itertools.pairwise(cuts.tolist()))
    return list(zip((files + met.start).tolist(), spans, strict=True))


def _identity_of(part: FilePart) -> list:
    """Return the file, name, decoding and origin of one file's variable, as data to hash.

    The file's version is left out.
    """
    layout = part.layout
    return [layout.file.description(), layout.name, part.decoding.description(), part.origin]
