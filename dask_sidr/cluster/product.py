"""What a job produces: the Dask arrays behind a result, and labels for their finished blocks."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.cluster.layout import Layout
from dask_sidr.compiler.hits import Hits
from dask_sidr.compiler.identity import identity_of
from dask_sidr.compiler.variables import load_here

Read = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Block:
    """One final piece of a job's result, as :meth:`Job.as_completed` yields it.

    Attributes
    ----------
    data : xarray.DataArray
        The values, loaded and labelled. For a filter, a Dataset of the block's hits.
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


def _blank(variable: xr.Variable) -> np.ndarray:
    """Missing values, in the nearest type that has them."""
    kind = variable.dtype.kind
    dtype = variable.dtype if kind in "fcMm" else float if kind in "biu" else object
    return np.full(variable.shape, "NaT" if kind in "Mm" else np.nan, dtype)


class Product:
    """A lazy DataArray or Dataset. ``regular`` rechunks it, if need be, to suit a store."""

    sparse = False

    def __init__(self, result: Any, regular: bool) -> None:
        self._array = result if isinstance(result, xr.DataArray) else None
        self.dataset = result.copy() if self._array is None else self._as_dataset(result)
        variables = ((name, self.dataset.variables[name]) for name in self.dataset.data_vars)
        self._lazy = {name: variable for name, variable in variables if variable.chunks is not None}
        self.identities = {name: identity_of(old.data) for name, old in self._lazy.items()}
        self.cut({name: _regular(old.data.chunks) for name, old in self._lazy.items() if regular})

    def cut(self, chunks: Mapping[Hashable, tuple]) -> None:
        """Make these the blocks of the variables. Only for a job that has not started."""
        for name, old in self._lazy.items():
            if name in chunks:
                self.dataset[name] = old.copy(data=old.data.rechunk(chunks[name], method="tasks"))
        self.layout = Layout(self.dataset)

    def _as_dataset(self, array: xr.DataArray) -> xr.Dataset:
        name = "value" if array.name is None else array.name
        while name in array.coords or name in array.dims:
            name = f"{name}_"
        return array.to_dataset(name=name)

    @cached_property
    def block_bytes(self) -> int:
        """The size of the largest block."""
        arrays = (v.data for v in self.dataset.data_vars.values() if v.chunks is not None)
        return max([1, *(math.prod(array.chunksize) * array.itemsize for array in arrays)])

    @cached_property
    def _frame(self) -> xr.Dataset:
        """The dataset with its coordinates loaded."""
        frame = self.dataset.copy()
        for name in frame.coords:
            if frame.variables[name].chunks is not None:
                frame.variables[name].data = load_here(frame.variables[name])
        return frame

    def as_given(self, dataset: xr.Dataset) -> Any:
        """A Dataset, or the DataArray in it if that is what was submitted."""
        if self._array is None:
            return dataset
        (name,) = self.dataset.data_vars
        array = dataset[name]
        array.name = self._array.name
        array.set_close(dataset.close)
        return array

    def block(self, number: int, values: np.ndarray) -> Block:
        index = self.layout.index(number)
        name = self.layout.addresses[number].variable
        data = self._frame[name].isel(index).copy(data=np.array(values))
        data.name = name if self._array is None else self._array.name
        return Block(data, index)

    def partial(self, numbers: Iterable[int], read: Read) -> Any:
        return self._assemble(numbers, read, _blank)

    def whole(self, read: Read, moved: Callable[[int, np.ndarray], None]) -> Any:
        """The result. ``moved`` is told each block's new home, so that the old one can go."""
        numbers = range(len(self.layout.addresses))
        return self._assemble(numbers, read, lambda v: np.empty(v.shape, v.dtype), moved)

    def _assemble(
        self, numbers: Iterable[int], read: Read, allocate: Callable, moved: Callable | None = None
    ) -> Any:
        dataset = self._frame.copy()
        lazy = {name: v for name, v in dataset.variables.items() if v.chunks is not None}
        arrays = {name: allocate(variable) for name, variable in lazy.items()}
        for number in numbers:
            array = arrays[self.layout.addresses[number].variable]
            home = array[(*self.layout.index(number).values(), ...)]
            home[...] = read(number)
            if moved:
                moved(number, home)
        for name, variable in lazy.items():
            variable.data = arrays[name]
        return self.as_given(dataset.load())


class SparseProduct(Product):
    """The result of a filter: its blocks lie on the input's grid, and each lists its hits."""

    sparse = True

    def __init__(self, hits: Hits) -> None:
        super().__init__(hits._grid, regular=False)
        self._hits = hits

    def as_given(self, dataset: xr.Dataset) -> Any:
        return dataset

    def block(self, number: int, values: np.ndarray) -> Block:
        return Block(self._hits._label([values]), self.layout.index(number))

    def _assemble(
        self, numbers: Iterable[int], read: Read, allocate: Callable, moved: Callable | None = None
    ) -> Any:
        return self._hits._label([read(number) for number in sorted(numbers)])
