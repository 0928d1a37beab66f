"""The sources that are not files: a NumPy array, and the chunks of a Dask array."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import EllipsisType
from typing import Self

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import DTypeLike

from dask_sidr import buffers
from dask_sidr.checks import unmasked
from dask_sidr.errors import SidrValueError
from dask_sidr.expression.snapshots import shared_snapshot
from dask_sidr.io.read.source import Box, Read, Source
from dask_sidr.positions import (
    Index,
    Positions,
    as_indexer,
    by_chunk,
    chunks_holding,
    outer,
)


class InMemory(Source):
    """A source that holds a NumPy array's values as they were when it was made.

    If a ``token`` is given, the array is not copied, and so must never change.
    """

    sliceable = True
    decode_bytes = 0

    def __init__(self, array: np.ndarray, token: str | None = None) -> None:
        """Keep a read-only copy of ``array``, if it can be written to, and hash its values.

        If the hash is given as ``token``, the array is kept as it is, and so must never change.
        """
        self.token = token or tokenize(array)
        self.array = array if token else shared_snapshot(array, self.token)
        self.shape, self.dtype = array.shape, array.dtype
        self.chunks = tuple((length,) for length in array.shape)

    def description(self) -> dict[str, object]:
        """Return the array's values in a dict, as the data to hash to identify this input."""
        return {"values": self.array}

    def crop(self, box: Box) -> "InMemory":
        """Return this in-memory array cut down to the slices ``box``, with no copy or new hash."""
        return InMemory(part(self.array, box), self.token)

    def reader(self, *ahead: object) -> AbstractContextManager[Read]:
        """Return a context that gives a function to read cells of the in-memory array.

        The function takes a slice or index array for each axis, as ``np.ix_`` would combine them.
        ``ahead`` is not used.
        """
        return nullcontext(lambda index: self.array[(*outer(index), ...)])


def part(array: np.ndarray, box: Sequence[slice]) -> np.ndarray:
    """Return ``array[box]``, as an array even if it has no axes."""
    index: tuple[slice | EllipsisType, ...] = (*box, ...)
    return array[index]


@dataclass(frozen=True, eq=False)
class DaskChunks:
    """A source whose values are chunks of a Dask array, which Dask computes and hands to a task.

    Attributes
    ----------
    token
        The Dask array's name.
    edges, first
        Along each axis, the edges of consecutive chunks, and the number of the first.
    obstacle
        The step that keeps it from being read in place. None for a query's result or a constant.
    """

    token: str
    dtype: np.dtype
    edges: tuple[np.ndarray, ...]
    obstacle: str | None = None
    first: tuple[int, ...] = ()
    sliceable = fetched = False
    decode_bytes = 0

    @classmethod
    def of(
        cls, name: str, dtype: DTypeLike, chunks: Sequence[Sequence[int]], obstacle: str | None
    ) -> Self:
        """Return a stand-in for the Dask array ``name``, for tasks that are given its chunks.

        ``obstacle`` names the Dask operation that keeps tasks from reading the stored data
        themselves, or is None if there is none.
        """
        edges = tuple(np.cumsum([0, *lengths]) for lengths in chunks)
        return cls(name, np.dtype(dtype), edges, obstacle, (0,) * len(edges))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the Dask array, or of a cropped part up to its last chunks' ends."""
        return tuple(int(edges[-1]) for edges in self.edges)

    def crop(self, box: Box) -> Self:
        """Return this Dask array cut down to the chunks that overlap the slices ``box``.

        Indexes into the result count from the start of ``box``.
        """
        edges, first = [], []
        for along, span, number in zip(self.edges, box, self.first, strict=True):
            low = int(along.searchsorted(span.start, "right")) - 1
            edges.append(along[low : along.searchsorted(span.stop) + 1] - span.start)
            first.append(number + low)
        return replace(self, edges=tuple(edges), first=tuple(first))

    def keys(self, positions: Sequence[Positions]) -> Iterator[tuple]:
        """Return the Dask keys of the chunks that hold the cells ``np.ix_(*positions)``."""
        axes = zip(positions, self.edges, self.first, strict=True)
        numbers = [(chunks_holding(p, edges) + n).tolist() for p, edges, n in axes]
        return itertools.product([self.token], *numbers)

    def reader(self, given: Mapping[tuple, object]) -> AbstractContextManager[Read]:
        """Return a context that gives a function to read cells of this Dask array by index.

        ``given`` has the computed chunks to read from, by Dask key.
        """
        return nullcontext(partial(self._take, given))

    def _take(self, given: Mapping[tuple, object], index: Sequence[Index]) -> np.ndarray:
        """Return this Dask array's cells at ``index``, one ascending slice or array for each axis.

        ``given`` has the computed chunks, by Dask key. A box in one chunk is not copied. The values
        have the chunks' own dtype, which may not be the declared one.
        """
        positions = [range(i.start, i.stop, i.step) if isinstance(i, slice) else i for i in index]
        parts = []
        for runs in itertools.product(*map(by_chunk, positions, self.edges)):
            numbers, target, inside = zip(*runs, strict=True) if runs else [()] * 3
            chunk = np.asanyarray(given[self.token, *map(operator.add, self.first, numbers)])
            shape = tuple(int(e[n + 1] - e[n]) for e, n in zip(self.edges, numbers, strict=True))
            if chunk.shape != shape:
                raise SidrValueError(
                    f"a chunk of the Dask array {self.token} has shape {chunk.shape} where its "
                    f"chunks say {shape}; give the function that makes it the right chunks"
                )
            parts.append((target, unmasked(chunk[(*outer(list(map(as_indexer, inside))), ...)])))
        dtype = np.result_type(*{cells.dtype for _, cells in parts})
        dtype = self.dtype if np.can_cast(dtype, self.dtype, "equiv") else dtype
        if len(parts) == 1:
            return parts[0][1].astype(dtype, copy=False)
        out = buffers.empty(tuple(map(len, positions)), dtype)
        for target, cells in parts:
            out[target] = cells
        return out


AnySource = Source | DaskChunks
