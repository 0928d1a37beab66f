"""What a job produces: the Dask arrays behind a result, and labels for their finished blocks."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from dask_sidr.cluster.scheduler.block_map import BlockMap
from dask_sidr.graph.arrays import recut_hits
from dask_sidr.identity.lineage import Lineage
from dask_sidr.inspection import load_here
from dask_sidr.io.trees import Tree, map_nodes, nodes_of, variables_of
from dask_sidr.io.write.bounds import added_bounds, drop_bounds
from dask_sidr.io.write.sink import Sink, as_declared
from dask_sidr.labels.hits import Hits

# Returns the values of the block with a given number.
Read = Callable[[int], np.ndarray]
# A DataArray, Dataset or DataTree: the kind of object that was submitted.
Labelled = Any
# The rows in one chunk of a long list of hits, and about how many such chunks are sorted at once.
_CHUNK_ROWS, _SORTED_CHUNKS = 2**18, 4


@dataclass(frozen=True)
class Block:
    """One final piece of a job's result, as :meth:`Job.as_completed` yields it.

    Attributes
    ----------
    data : xarray.DataArray
        The values, loaded and labelled; in a DataTree, named by their path.
        For a filter, a Dataset of the block's hits.
    index : dict
        Where the block lies: a slice of integers for each dimension, as ``isel`` takes.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> sums = sidr.query(xr.DataArray(np.arange(4), dims="x"), x=2, keyblocks=1).sum()
    >>> [(block.index, block.data.values) for block in sidr.submit(sums).as_completed()]
    [({'x': slice(0, 2, None)}, array([1, 5]))]
    """

    data: Labelled
    index: dict[Hashable, slice]


def _regular(chunks: tuple[tuple[int, ...], ...]) -> tuple:
    """Return Dask chunks that a store can have: equal along each axis, but for a shorter last
    one.
    """
    if all(len(set(sizes[:-1])) <= 1 and sizes[-1] <= sizes[0] for sizes in chunks):
        return chunks
    return tuple(map(max, chunks))


def _copied(tree: Tree) -> Labelled:
    """Return a shallow copy of a Dataset or DataTree, whose variables can be given other data."""
    return map_nodes(xr.Dataset.copy, tree)


def _blank(variable: xr.Variable) -> np.ndarray:
    """Return an array of NaN or NaT with a variable's shape, in the nearest dtype that can hold
    them.
    """
    kind = variable.dtype.kind
    dtype = variable.dtype if kind in "fcMm" else float if kind in "biu" else object
    return np.full(variable.shape, "NaT" if kind in "Mm" else np.nan, dtype)


class JobResult:
    """The lazy DataArray, Dataset or DataTree that a job computes, cut into numbered blocks.

    ``sparse`` says that its blocks list the hits of a filter. ``listed`` is then the name of the
    list's dimension, such as "event".
    """

    sparse, listed = False, ""

    def __init__(self, result: Labelled, regular: bool) -> None:
        """Cut ``result`` into blocks; with ``regular``, of equal lengths, as a store needs."""
        self._array = result if isinstance(result, xr.DataArray) else None
        self.dataset = _copied(result if self._array is None else self._as_dataset(result))
        self.variables = variables_of(self.dataset)
        self._given = {key: self.variables[key].data for key in BlockMap(self.dataset).homes}
        self.cut({key: _regular(array.chunks) for key, array in self._given.items() if regular})

    def cut(self, chunks: Mapping[Hashable, tuple]) -> None:
        """Rechunk the variables named in ``chunks``, and number the blocks again. Call it before
        the job starts.
        """
        for key, array in self._given.items():
            if key in chunks:
                recut = self.sparse and chunks[key] != array.chunks
                cut = recut_hits if recut else partial(da.rechunk, method="tasks")
                self.variables[key].data = cut(array, chunks[key])
        self.block_map = BlockMap(self.dataset)

    def lineage(self, keys: Sequence[Hashable]) -> Lineage:
        """Return what the values of some of the lazy variables depend on."""
        return Lineage({str(key): self._given[key] for key in keys})

    def without_graph(self) -> Self:
        """Return a copy without the Dask graph, which is small to send and can still label
        blocks.
        """
        bare = copy.copy(self)
        bare.dataset = bare.frame = _copied(self.frame)
        bare.variables = variables_of(bare.dataset)
        for key in self._given:
            like = self.variables[key].data
            bare.variables[key].data = da.empty(like.shape, dtype=like.dtype, chunks=like.chunks)
        bare._given = {key: bare.variables[key].data for key in self._given}
        bare._array = None if self._array is None else xr.DataArray(0, name=self._array.name)
        return bare

    def _as_dataset(self, array: xr.DataArray) -> xr.Dataset:
        """Wrap a DataArray in a Dataset, under a name that none of its coordinates or dimensions
        has.
        """
        name = "value" if array.name is None else array.name
        while name in array.coords or name in array.dims:
            name = f"{name}_"
        return array.to_dataset(name=name)

    @cached_property
    def block_bytes(self) -> int:
        """Return the size in bytes of the largest block."""
        arrays = (self.variables[key].data for key in self._given)
        return max([1, *(math.prod(array.chunksize) * array.itemsize for array in arrays)])

    @cached_property
    def frame(self) -> Tree:
        """Return a copy of the result whose coordinates are loaded, and whose data variables are
        still lazy.
        """
        frame = _copied(self.dataset)
        for key, variable in variables_of(frame).items():
            if variable.chunks is not None and key not in self._given:
                variable.data = load_here(variable)
        return frame

    def _as_given(self, dataset: Labelled) -> Labelled:
        """Return a Dataset or DataTree as it is, or its one DataArray if a DataArray was
        submitted.
        """
        if self._array is None:
            return dataset
        (name,) = self.dataset.data_vars
        array = dataset[name]
        array.name = self._array.name
        array.set_close(dataset.close)
        return array

    @cached_property
    def _outlines(self) -> dict[Hashable, xr.DataArray]:
        """Return each variable with its labels and dummy values, which is quicker to slice than
        a Dask array.
        """
        nodes, homes = nodes_of(self.frame, inherit=True), self.block_map.homes
        arrays = {key: nodes[path][name] for key, (path, name) in homes.items()}
        return {k: a.copy(False, np.broadcast_to(False, a.shape)) for k, a in arrays.items()}

    def block(self, number: int, read: Read) -> Block:
        """Read the block with this number, and return it with its labels and its place in the
        result.
        """
        values = read(number)
        index = self.block_map.index(number)
        key = self.block_map.address(number).variable
        data = self._outlines[key].isel(index)
        # Indexes cannot be changed, so only other coordinates make a slow copy necessary.
        if len(data.coords) > len(data.xindexes):
            data = data.copy(data=values)
        data.data = np.array(values)
        data.name = key if self._array is None else self._array.name
        return Block(data, index)

    def finish(self, sink: Sink, read: Read) -> None:
        """Mark the output that ``sink`` writes as whole, once every block is in it."""
        sink.commit()

    def opened(self, sink: Sink) -> Labelled:
        """Open the finished output lazily, as the kind of object that was submitted.

        The bounds that only the output has are left out, as they are from a computed result.
        """
        stored = sink.open()
        drop_bounds(stored, added_bounds(self.dataset))
        return self._as_given(stored)

    def partial(self, numbers: Iterable[int], read: Read) -> Labelled:
        """Return the loaded result with the values of the numbered blocks, and NaN elsewhere."""
        return self._assemble(numbers, read, _blank)

    def whole(self, read: Read, moved: Callable[[int, np.ndarray], None]) -> Labelled:
        """Read all the blocks, and return the loaded result.

        ``moved`` is called with each block's number and its view in the result, so that the
        caller can drop its own copy.
        """
        numbers = range(len(self.block_map))
        return self._assemble(numbers, read, lambda v: np.empty(v.shape, v.dtype), moved)

    def _assemble(
        self, numbers: Iterable[int], read: Read, allocate: Callable, moved: Callable | None = None
    ) -> Labelled:
        """Copy the numbered blocks into arrays that ``allocate`` makes, and return them with
        their labels.
        """
        dataset = _copied(self.frame)
        lazy = {name: v for name, v in variables_of(dataset).items() if v.chunks is not None}
        arrays = {name: allocate(variable) for name, variable in lazy.items()}
        for number in numbers:
            array = arrays[self.block_map.address(number).variable]
            home = array[(*self.block_map.index(number).values(), ...)]
            home[...] = as_declared(read(number), array.dtype)
            if moved:
                moved(number, home)
        for name, variable in lazy.items():
            variable.data = arrays[name]
        return self._as_given(dataset.load())


class HitsResult(JobResult):
    """The result of a filter: its blocks lie on the input's grid, and each lists its hits."""

    sparse = True

    def __init__(self, hits: Hits) -> None:
        """Take the blocks of a filter's lazy ``hits`` as they are."""
        super().__init__(hits._grid, regular=False)
        self._label, self.listed = hits._label, hits._label.dim

    def block(self, number: int, read: Read) -> Block:
        """Read the block with this number, and return its hits as a labelled Dataset."""
        return Block(self._label([read(number)]), self.block_map.index(number))

    def finish(self, sink: Sink, read: Read) -> None:
        """Write the hits of all the blocks to the output as one list, and mark the output as
        whole.
        """
        places = self._leading_places(read)
        if sum(int(counts.sum()) for _, counts in places.values()) > _CHUNK_ROWS:
            sink.stream_hits(self._chunks(places, read), self._sample)
        else:
            sink.set_hits(self.partial(range(len(self.block_map)), read))
        sink.commit()

    def opened(self, sink: Sink) -> Labelled:
        """Open the finished list lazily, even if another process wrote it."""
        if sink.parallel:
            sink.set_hits(self._sample)  # The sink learns from it which columns are times.
        return sink.open()

    @property
    def _sample(self) -> xr.Dataset:
        """Return some labelled rows that have the dtypes and the labels of any list of hits."""
        (blocks,) = self._given.values()
        return self._label.sample(blocks.dtype)

    def _leading_places(self, read: Read) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Return for each block the values of its first sort key, and how often each occurs."""
        keys = ((n, self._label.sort_keys(read(n))[0]) for n in range(len(self.block_map)))
        return {number: np.unique(key, return_counts=True) for number, key in keys}

    def _chunks(
        self, places: Mapping[int, tuple[np.ndarray, np.ndarray]], read: Read
    ) -> Iterator[xr.Dataset]:
        """Yield all the hits in order, as labelled chunks. Only a range of them is held at once."""
        keys, counts = map(np.concatenate, zip(*places.values(), strict=True))
        keys, where = np.unique(keys, return_inverse=True)
        turns = np.cumsum(np.bincount(where, counts)) // (_SORTED_CHUNKS * _CHUNK_ROWS)
        due = read(0)[:0]
        for some in np.split(keys, np.flatnonzero(np.diff(turns)) + 1):
            blocks = (read(n) for n, (own, _) in places.items() if np.isin(own, some).any())
            due = np.concatenate(
                [due, *(b[np.isin(self._label.sort_keys(b)[0], some)] for b in blocks)]
            )
            due = due[np.lexsort(self._label.sort_keys(due)[::-1])]
            while len(due) >= _CHUNK_ROWS:
                yield self._label([due[:_CHUNK_ROWS]])
                due = due[_CHUNK_ROWS:]
        if len(due):
            yield self._label([due])

    def _assemble(
        self, numbers: Iterable[int], read: Read, allocate: Callable, moved: Callable | None = None
    ) -> Labelled:
        """Return the hits of the numbered blocks as one labelled Dataset."""
        return self._label([read(number) for number in sorted(numbers)])
