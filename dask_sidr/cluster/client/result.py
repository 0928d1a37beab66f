"""What a job produces: the Dask arrays behind a result, and labels for their finished blocks."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from dask_sidr.cluster.client.block_map import BlockMap
from dask_sidr.graph.arrays import recut_hits
from dask_sidr.identity.lineage import Lineage
from dask_sidr.inspection import load_here
from dask_sidr.io.trees import Tree, map_nodes, nodes_of, variables_of
from dask_sidr.io.write.sink import as_declared
from dask_sidr.labels.hits import Hits

Read = Callable[[int], np.ndarray]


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

    data: Any
    index: dict[Hashable, slice]


def _regular(chunks: tuple[tuple[int, ...], ...]) -> tuple:
    """Chunks that a store can have: equal, but for a shorter last one."""
    if all(len(set(sizes[:-1])) <= 1 and sizes[-1] <= sizes[0] for sizes in chunks):
        return chunks
    return tuple(map(max, chunks))


def _copied(tree: Tree) -> Any:
    """With variables of its own, which share their values."""
    return map_nodes(xr.Dataset.copy, tree)


def _blank(variable: xr.Variable) -> np.ndarray:
    """Missing values, in the nearest type that has them."""
    kind = variable.dtype.kind
    dtype = variable.dtype if kind in "fcMm" else float if kind in "biu" else object
    return np.full(variable.shape, "NaT" if kind in "Mm" else np.nan, dtype)


class JobResult:
    """A lazy DataArray, Dataset or DataTree. ``regular`` rechunks it to suit a store."""

    sparse = False

    def __init__(self, result: Any, regular: bool) -> None:
        self._array = result if isinstance(result, xr.DataArray) else None
        self.dataset = _copied(result if self._array is None else self._as_dataset(result))
        self.variables = variables_of(self.dataset)
        self._given = {key: self.variables[key].data for key in BlockMap(self.dataset).homes}
        self.cut({key: _regular(array.chunks) for key, array in self._given.items() if regular})

    def cut(self, chunks: Mapping[Hashable, tuple]) -> None:
        """Make these the blocks of the variables. Only for a job that has not started."""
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
        """A copy that can label blocks and finish an output, and is small to send."""
        bare = copy.copy(self)
        bare.dataset = bare._frame = _copied(self._frame)
        bare.variables = variables_of(bare.dataset)
        for key in self._given:
            like = self.variables[key].data
            bare.variables[key].data = da.empty(like.shape, dtype=like.dtype, chunks=like.chunks)
        bare._given = {key: bare.variables[key].data for key in self._given}
        bare._array = None if self._array is None else xr.DataArray(0, name=self._array.name)
        return bare

    def _as_dataset(self, array: xr.DataArray) -> xr.Dataset:
        name = "value" if array.name is None else array.name
        while name in array.coords or name in array.dims:
            name = f"{name}_"
        return array.to_dataset(name=name)

    @cached_property
    def block_bytes(self) -> int:
        """The size of the largest block."""
        arrays = (self.variables[key].data for key in self._given)
        return max([1, *(math.prod(array.chunksize) * array.itemsize for array in arrays)])

    @cached_property
    def _frame(self) -> Tree:
        """The result with its coordinates loaded."""
        frame = _copied(self.dataset)
        for key, variable in variables_of(frame).items():
            if variable.chunks is not None and key not in self._given:
                variable.data = load_here(variable)
        return frame

    def as_given(self, dataset: Any) -> Any:
        """A Dataset or DataTree, or the DataArray in it if that is what was submitted."""
        if self._array is None:
            return dataset
        (name,) = self.dataset.data_vars
        array = dataset[name]
        array.name = self._array.name
        array.set_close(dataset.close)
        return array

    @cached_property
    def _outlines(self) -> dict[Hashable, xr.DataArray]:
        """Each variable's labels, around one repeated value. Slicing a Dask array takes longer."""
        nodes, homes = nodes_of(self._frame, inherit=True), self.block_map.homes
        arrays = {key: nodes[path][name] for key, (path, name) in homes.items()}
        return {k: a.copy(False, np.broadcast_to(False, a.shape)) for k, a in arrays.items()}

    def block(self, number: int, values: np.ndarray) -> Block:
        index = self.block_map.index(number)
        key = self.block_map.addresses[number].variable
        data = self._outlines[key].isel(index)
        # Indexes cannot be changed, so only other coordinates make a slow copy necessary.
        if len(data.coords) > len(data.xindexes):
            data = data.copy(data=values)
        data.data = np.array(values)
        data.name = key if self._array is None else self._array.name
        return Block(data, index)

    def finish(self, sink: Any, read: Read) -> None:
        """Declare an output whole, once every block is in it."""
        sink.commit()

    def partial(self, numbers: Iterable[int], read: Read) -> Any:
        return self._assemble(numbers, read, _blank)

    def whole(self, read: Read, moved: Callable[[int, np.ndarray], None]) -> Any:
        """The result. ``moved`` is told each block's new home, so that the old one can go."""
        numbers = range(len(self.block_map.addresses))
        return self._assemble(numbers, read, lambda v: np.empty(v.shape, v.dtype), moved)

    def _assemble(
        self, numbers: Iterable[int], read: Read, allocate: Callable, moved: Callable | None = None
    ) -> Any:
        dataset = _copied(self._frame)
        lazy = {name: v for name, v in variables_of(dataset).items() if v.chunks is not None}
        arrays = {name: allocate(variable) for name, variable in lazy.items()}
        for number in numbers:
            array = arrays[self.block_map.addresses[number].variable]
            home = array[(*self.block_map.index(number).values(), ...)]
            home[...] = as_declared(read(number), array.dtype)
            if moved:
                moved(number, home)
        for name, variable in lazy.items():
            variable.data = arrays[name]
        return self.as_given(dataset.load())


class HitsResult(JobResult):
    """The result of a filter: its blocks lie on the input's grid, and each lists its hits."""

    sparse = True

    def __init__(self, hits: Hits) -> None:
        super().__init__(hits._grid, regular=False)
        self._label = hits._label

    def as_given(self, dataset: Any) -> Any:
        return dataset

    def block(self, number: int, values: np.ndarray) -> Block:
        return Block(self._label([values]), self.block_map.index(number))

    def finish(self, sink: Any, read: Read) -> None:
        sink.set_hits(self.partial(range(len(self.block_map.addresses)), read))
        sink.commit()

    def _assemble(
        self, numbers: Iterable[int], read: Read, allocate: Callable, moved: Callable | None = None
    ) -> Any:
        return self._label([read(number) for number in sorted(numbers)])
