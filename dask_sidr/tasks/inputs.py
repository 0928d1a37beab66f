"""Where a map's values come from: a source that it reads in place, or Dask chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.tokenize import tokenize

from dask_sidr.errors import SidrValueError
from dask_sidr.identity import description, format1
from dask_sidr.io.read.source import Box, Read, Source
from dask_sidr.io.recognise.lazy import source_of
from dask_sidr.kernels import workspace
from dask_sidr.operators.indexing import as_index, outer
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import Storage
from dask_sidr.planner.groups import Groups, offsets

# Seconds per byte. They only rank plans.
_COPY, _DECODE, _UPSTREAM = 2e-10, 1.2e-9, 3e-9
_UPSTREAM_TASK_SECONDS = 1e-3
_FILE_RUN_SECONDS, _MEMORY_RUN_SECONDS = 2e-5, 5e-8


class InMemory(Source):
    """A NumPy array, as a source."""

    sliceable = True
    decode_bytes = 0

    def __init__(self, array: np.ndarray, token: str) -> None:
        self.array, self.token = array, token
        self.shape, self.dtype = array.shape, array.dtype
        self.chunks = tuple((length,) for length in array.shape)

    def description(self) -> dict[str, Any]:
        return {"values": self.array}

    def crop(self, box: Box) -> InMemory:
        return InMemory(self.array[box], self.token)

    def reader(self) -> AbstractContextManager[Read]:
        return nullcontext(self.array.__getitem__)


class Input:
    """A whole input array, as the planner and the layers see it.

    ``source`` is set if maps read it themselves, and ``collection`` if they wait for its chunks.
    """

    def __init__(self, data: np.ndarray | da.Array, direct: bool = True) -> None:
        origin: Source | da.Array
        if isinstance(data, da.Array):
            origin = (direct and source_of(data)) or data
        else:
            origin = InMemory(np.asarray(data), tokenize(data))
        if math.isnan(sum(origin.shape)):
            raise SidrValueError(
                "the input's chunk sizes are unknown; call compute_chunk_sizes() on its Dask array"
            )
        self.source = origin if isinstance(origin, Source) else None
        self.collection: Any = None if self.source else origin
        self.shape, self.dtype = origin.shape, np.dtype(origin.dtype)
        self.token = origin.token if isinstance(origin, Source) else origin.name
        self.origin = origin if isinstance(origin, Source) else description.origin_of(origin)
        self.format1_identity = format1.identity_of(origin)
        self.edges = tuple(offsets(np.array(lengths)) for lengths in origin.chunks)

    def __getstate__(self) -> dict:
        # The collection's graph travels as layers of its own.
        return {**vars(self), "collection": None}

    def storage(self, upstream_seconds: float) -> Storage:
        itemsize, source = self.dtype.itemsize, self.source
        if source:
            cost = _COPY if source.sliceable else _DECODE
            run = _MEMORY_RUN_SECONDS if isinstance(source, InMemory) else _FILE_RUN_SECONDS
            traits = source.sliceable, source.decode_bytes, cost, run, source.decoded_ratio
            return Storage(self.edges, itemsize, True, *traits)
        n_chunks = math.prod(len(edges) - 1 for edges in self.edges)
        seconds = upstream_seconds + n_chunks * _UPSTREAM_TASK_SECONDS
        cost = _UPSTREAM + seconds / max(math.prod(self.shape) * itemsize, 1)
        return Storage(self.edges, itemsize, False, False, 0, cost)


@dataclass(frozen=True, eq=False)
class ChunkGrid:
    """Some chunks of a Dask array: along each axis, their numbers, starts and stops."""

    name: str
    dtype: np.dtype
    axes: tuple[np.ndarray, ...]

    @property
    def keys(self) -> list[tuple]:
        numbers = (axis[0].tolist() for axis in self.axes)
        return [(self.name, *index) for index in itertools.product(*numbers)]

    def take(self, chunks: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> np.ndarray:
        """The product of ascending positions: a view if it is a box in one chunk."""
        routes = [list(_routes(*pair)) for pair in zip(self.axes, positions, strict=True)]
        grid, out = [axis.shape[1] for axis in self.axes], None
        for route in itertools.product(*routes):
            index, shape, source, target = zip(*route, strict=True)
            chunk = np.asarray(chunks[np.ravel_multi_index(index, grid)])
            if chunk.shape != shape:
                raise SidrValueError(
                    f"a chunk of the Dask array {self.name} has shape {chunk.shape} where its "
                    f"chunks say {shape}; give the function that makes it the right chunks"
                )
            if all(len(along) == 1 for along in routes):
                return chunk[outer(source)].astype(self.dtype, copy=False)
            out = workspace.empty([len(p) for p in positions], self.dtype) if out is None else out
            out[target] = chunk[outer(source)]
        assert out is not None
        return out


def _routes(axis: np.ndarray, positions: np.ndarray) -> Iterator[tuple]:
    """For each chunk that has some positions: which it is, its length, and from where to where."""
    _, starts, stops = axis
    firsts, lasts = np.searchsorted(positions, axis[1:])
    for i in np.flatnonzero(lasts > firsts).tolist():
        target = slice(firsts[i], lasts[i])
        yield i, stops[i] - starts[i], as_index(positions[target] - starts[i]), target


def chunks_along(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """One axis of a ``ChunkGrid``."""
    return np.stack([numbers, edges[numbers], edges[numbers + 1]])


@dataclass(frozen=True, eq=False)
class SourceFeed:
    """A split of a source."""

    source: Source
    keys = ()

    def reader(self, chunks: Sequence[np.ndarray]) -> AbstractContextManager[Read]:
        return self.source.reader()


@dataclass(frozen=True, eq=False)
class ChunkFeed:
    """A split of a Dask array, whose corner is ``origin``."""

    grid: ChunkGrid
    origin: tuple[int, ...]

    @property
    def keys(self) -> list[tuple]:
        return self.grid.keys

    @contextmanager
    def reader(self, chunks: Sequence[np.ndarray]) -> Iterator[Read]:
        def read(box: Box) -> np.ndarray:
            spans = zip(self.origin, box, strict=True)
            return self.grid.take(chunks, [np.arange(o + s.start, o + s.stop) for o, s in spans])

        yield read


Feed = SourceFeed | ChunkFeed


@dataclass(frozen=True, eq=False)
class SideFeed:
    """The part of a second array that a split consults. ``axes`` group the input onto it."""

    grid: ChunkGrid
    axes: tuple[Axis | Groups, ...]

    def lookup(self, chunks: Sequence[np.ndarray]) -> _Lookup:
        return _Lookup(self, chunks)


@dataclass(frozen=True, eq=False)
class _Lookup:
    feed: SideFeed
    chunks: Sequence[np.ndarray]

    def at_outputs(self, positions: Sequence[np.ndarray]) -> np.ndarray:
        return self.feed.grid.take(self.chunks, positions)

    def at_cells(self, positions: Sequence[np.ndarray]) -> np.ndarray:
        found = [_owners(*pair) for pair in zip(self.feed.axes, positions, strict=True)]
        if not all(len(outputs) for outputs, _ in found):
            return np.array(np.nan)
        values = self.at_outputs([outputs for outputs, _ in found])
        for a, (outputs, owner) in enumerate(found):
            if (owner < 0).any():
                values = values.take(owner, a)
                values[(slice(None),) * a + (owner < 0,)] = np.nan
            elif len(outputs) > 1 and not np.array_equal(owner, np.arange(len(outputs))):
                values = values.take(owner, a)
        return values


def _owners(axis: Axis | Groups, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outputs that have some of the cells, and which of them has each; -1 if none does."""
    lo, hi = int(cells[0]), int(cells[-1]) + 1
    groups = axis.touching(lo, hi)
    owner = np.full(hi - lo, -1)
    owner[groups.members()] = np.repeat(np.arange(len(groups)), groups.sizes)
    return groups.outputs, owner[cells - lo]
