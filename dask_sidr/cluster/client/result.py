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
    """Return Dask chunks that a store can have: equal along each axis, but for a shorter last.

    Chunks that are not so already are replaced by the longest length along each axis.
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
        """Wrap the lazy xarray object that a job computes, and number its Dask chunks (blocks).

        With ``regular``, it is rechunked to equal lengths if need be, as a store requires.
        """
        self._array = result if isinstance(result, xr.DataArray) else None
        self.dataset = _copied(result if self._array is None else self._as_dataset(result))
        self.variables = variables_of(self.dataset)
        self._given = {key: self.variables[key].data for key in BlockMap(self.dataset).homes}
        self.cut({key: _regular(array.chunks) for key, array in self._given.items() if regular})

    def cut(self, chunks: Mapping[Hashable, tuple]) -> None:
        """Rechunk the variables named in ``chunks``, and number all the chunks again.

        Call it before the job starts.
        """
        for key, array in self._given.items():
            if key in chunks:
                recut = self.sparse and chunks[key] != array.chunks
                cut = recut_hits if recut else partial(da.rechunk, method="tasks")
                self.variables[key].data = cut(array, chunks[key])
        self.block_map = BlockMap(self.dataset)

    def lineage(self, keys: Sequence[Hashable]) -> Lineage:
        """Return how the variables ``keys`` are derived, which identifies their values."""
        return Lineage({str(key): self._given[key] for key in keys})

    def without_graph(self) -> Self:
        """Return a copy without the Dask graph, which is small and can still label chunks."""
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
        """Return the size in bytes of the result's largest Dask chunk."""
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
        """Convert a Dataset or DataTree of results to the type of object that the user submitted.

        If that was a DataArray, return the one variable under its original name. Otherwise return
        ``dataset`` as it is.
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
        """Return each lazy variable as a DataArray with its labels and dummy values.

        It is quicker to slice than a Dask array, when a finished chunk needs its labels.
        """
        nodes, homes = nodes_of(self.frame, inherit=True), self.block_map.homes
        arrays = {key: nodes[path][name] for key, (path, name) in homes.items()}
        return {k: a.copy(False, np.broadcast_to(False, a.shape)) for k, a in arrays.items()}

    def block(self, number: int, read: Read) -> Block:
        """Read the output chunk with this number, and return it with its labels and position."""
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
        """Mark the store or file that ``sink`` writes as complete, once every chunk is in it.

        ``read`` is not used.
        """
        sink.commit()

    def opened(self, sink: Sink) -> Labelled:
        """Open the finished store or file lazily, as the kind of object that was submitted.

        Coordinate bounds that were added for writing are left out, as they are from a computed
        result.
        """
        stored = sink.open()
        drop_bounds(stored, added_bounds(self.dataset))
        return self._as_given(stored)

    def partial(self, numbers: Iterable[int], read: Read) -> Labelled:
        """Return the loaded result with the values of the chunks ``numbers``, and NaN elsewhere.

        ``read`` returns a chunk's values, given its number.
        """
        return self._assemble(numbers, read, _blank)

    def whole(self, read: Read, moved: Callable[[int, np.ndarray], None]) -> Labelled:
        """Read all the output chunks, and return the result as a loaded xarray object.

        ``moved`` is called with each chunk's number and its NumPy view in the result, so that the
        caller can drop its own copy.
        """
        numbers = range(len(self.block_map))
        return self._assemble(numbers, read, lambda v: np.empty(v.shape, v.dtype), moved)

    def _assemble(
        self, numbers: Iterable[int], read: Read, allocate: Callable, moved: Callable | None = None
    ) -> Labelled:
        """Copy the output chunks ``numbers`` into full-size arrays, and return the labelled result.

        ``allocate`` makes the array for a variable. ``moved`` is called with each chunk's number
        and its NumPy view in that array.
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
    """A filter's result: each chunk lists the cells that passed (hits) in one box of a grid."""

    sparse = True

    def __init__(self, hits: Hits) -> None:
        """Wrap the lazy list of the cells that pass a filter, with its chunks as they are."""
        super().__init__(hits._grid, regular=False)
        self._label, self.listed = hits._label, hits._label.dim

    def block(self, number: int, read: Read) -> Block:
        """Read one output chunk of a filter, and return the cells that passed, with labels."""
        return Block(self._label([read(number)]), self.block_map.index(number))

    def finish(self, sink: Sink, read: Read) -> None:
        """Write the cells that passed a filter as one list, and mark the output as complete.

        ``read`` returns each chunk's rows. A long list is sorted and written a part at a time.
        """
        places = self._leading_places(read)
        if sum(int(counts.sum()) for _, counts in places.values()) > _CHUNK_ROWS:
            sink.stream_hits(self._chunks(places, read), self._sample)
        else:
            sink.set_hits(self.partial(range(len(self.block_map)), read))
        sink.commit()

    def opened(self, sink: Sink) -> Labelled:
        """Open a filter's finished output lazily, even if another process wrote it."""
        if sink.parallel:
            sink.set_hits(self._sample)  # The sink learns from it which columns are times.
        return sink.open()

    @property
    def _sample(self) -> xr.Dataset:
        """Return made-up rows of a filter's result, with the dtypes and labels of the real ones."""
        (blocks,) = self._given.values()
        return self._label.sample(blocks.dtype)

    def _leading_places(self, read: Read) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Count the cells that passed a filter by their position along the first dimension.

        For each output chunk's number, return the positions that occur and how often each does.
        """
        keys = ((n, self._label.sort_keys(read(n))[0]) for n in range(len(self.block_map)))
        return {number: np.unique(key, return_counts=True) for number, key in keys}

    def _chunks(
        self, places: Mapping[int, tuple[np.ndarray, np.ndarray]], read: Read
    ) -> Iterator[xr.Dataset]:
        """Yield all the cells that passed a filter, in row-major order, as Datasets of many rows.

        ``places`` counts each output chunk's rows by their position along the first dimension. Only
        a range of those positions is held in memory at once.
        """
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
        """Return the cells that passed a filter in the chunks ``numbers``, as one Dataset.

        ``allocate`` and ``moved`` are not used.
        """
        return self._label([read(number) for number in sorted(numbers)])
