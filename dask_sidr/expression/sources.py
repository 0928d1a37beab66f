"""The sources that are not files: a NumPy array, and the chunks of a Dask array."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import EllipsisType
from typing import Self

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import DTypeLike

from dask_sidr.errors import SidrValueError
from dask_sidr.expression.snapshots import shared_snapshot
from dask_sidr.io.read.source import Box, Read, Source
from dask_sidr.kernels import workspace
from dask_sidr.positions import (
    Index,
    Positions,
    as_indexer,
    chunk_runs,
    chunks_holding,
    outer,
    shifted,
)


class InMemory(Source):
    """A source that holds a NumPy array's values as they were when it was made.

    If a ``token`` is given, the array is not copied, and so must never change.
    """

    sliceable = True
    decode_bytes = 0

    def __init__(self, array: np.ndarray, token: str | None = None) -> None:
        """Take a snapshot of ``array`` and hash it, unless its hash is given as ``token``."""
        self.token = token or tokenize(array)
        self.array = array if token else shared_snapshot(array, self.token)
        self.shape, self.dtype = array.shape, array.dtype
        self.chunks = tuple((length,) for length in array.shape)

    def description(self) -> dict[str, object]:
        """Return the values themselves, which are what identifies this source."""
        return {"values": self.array}

    def crop(self, box: Box) -> "InMemory":
        """Return a source of the cells in ``box``, with the same token and no copy."""
        return InMemory(part(self.array, box), self.token)

    def reader(self, *ahead: object) -> AbstractContextManager[Read]:
        """Return a context that gives a function which indexes the array, each axis on its own."""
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
        """Return the source for the whole Dask array with this name, dtype and chunks."""
        edges = tuple(np.cumsum([0, *lengths]) for lengths in chunks)
        return cls(name, np.dtype(dtype), edges, obstacle, (0,) * len(edges))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Return the length of each axis, up to the end of its last chunk."""
        return tuple(int(edges[-1]) for edges in self.edges)

    def crop(self, box: Box) -> Self:
        """Return a source of only the chunks that meet ``box``, with positions counted from its
        corner.
        """
        edges, first = [], []
        for along, span, number in zip(self.edges, box, self.first, strict=True):
            low = int(along.searchsorted(span.start, "right")) - 1
            edges.append(along[low : along.searchsorted(span.stop) + 1] - span.start)
            first.append(number + low)
        return replace(self, edges=tuple(edges), first=tuple(first))

    def keys(self, positions: Sequence[Positions]) -> Iterator[tuple]:
        """Return the Dask keys of the chunks that hold the product of these positions."""
        axes = zip(positions, self.edges, self.first, strict=True)
        numbers = [(chunks_holding(p, edges) + n).tolist() for p, edges, n in axes]
        return itertools.product([self.token], *numbers)

    def reader(self, given: Mapping[tuple, object]) -> AbstractContextManager[Read]:
        """Return a context that gives a function which reads cells from the computed chunks
        ``given``.
        """
        return nullcontext(partial(self._take, given))

    def _take(self, given: Mapping[tuple, object], index: Sequence[Index]) -> np.ndarray:
        """Return the product of ascending positions: a view if it is a box in one chunk.

        The values have the chunks' own dtype, which may not be the declared one.
        """
        positions = [range(i.start, i.stop, i.step) if isinstance(i, slice) else i for i in index]
        routes = [
            list(_routes(*axis)) for axis in zip(positions, self.edges, self.first, strict=True)
        ]
        parts = []
        for route in itertools.product(*routes):
            number, shape, source, target = zip(*route, strict=True) if route else [()] * 4
            chunk = np.asanyarray(given[self.token, *number])
            if chunk.shape != shape:
                raise SidrValueError(
                    f"a chunk of the Dask array {self.token} has shape {chunk.shape} where its "
                    f"chunks say {shape}; give the function that makes it the right chunks"
                )
            parts.append((target, _unmasked(chunk[(*outer(source), ...)])))
        dtypes = {cells.dtype for _, cells in parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)
        dtype = self.dtype if np.can_cast(dtype, self.dtype, "equiv") else dtype
        if len(parts) == 1:
            return parts[0][1].astype(dtype, copy=False)
        shape = tuple(map(len, positions))
        out = np.empty(shape, dtype) if dtype.hasobject else workspace.empty(shape, dtype)
        for target, cells in parts:
            out[target] = cells
        return out


def _unmasked(cells: np.ndarray) -> np.ndarray:
    """Return a plain array in which masked cells are NaN or NaT."""
    if not isinstance(cells, np.ma.MaskedArray) or not np.ma.is_masked(cells):
        return np.asarray(cells)
    if cells.dtype.kind in "mM":
        return cells.filled(cells.dtype.type("NaT"))
    return np.ma.filled(cells.astype(float) if cells.dtype.kind in "biu" else cells, np.nan)


def _routes(
    positions: Positions, edges: np.ndarray, first: int
) -> Iterator[tuple[int, int, Index, slice]]:
    """Yield how to copy positions of one axis out of each chunk that holds some.

    Each item has the chunk's number, its length, the index into the chunk and the slice of the
    result.
    """
    cuts, chunks = chunk_runs(positions, edges)
    for i, low, high in zip(chunks.tolist(), cuts.tolist(), cuts[1:].tolist(), strict=False):
        inside = shifted(positions[low:high], -int(edges[i]))
        yield first + i, int(edges[i + 1] - edges[i]), as_indexer(inside), slice(low, high)


AnySource = Source | DaskChunks
