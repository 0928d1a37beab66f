"""Numbers the blocks of a result, and finds those that a region of labels touches."""

import itertools
import math
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_sidr.errors import SidrTypeError, SidrValueError

Region = Mapping[Hashable, Any]


class Address(NamedTuple):
    """A block: its variable, and its position among that variable's Dask chunks."""

    variable: Hashable
    position: tuple[int, ...]


class Layout:
    """The grids and labels of a result, without its graph: enough to steer it from any client."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self._sizes = dict(dataset.sizes)
        self._labels = {dim: dataset.indexes[dim] for dim in dataset.dims if dim in dataset.indexes}
        self._edges = {
            name: {dim: np.cumsum([0, *sizes]) for dim, sizes in array.chunksizes.items()}
            for name in dataset.data_vars
            if (array := dataset.variables[name]).chunks is not None
        }

    def _shape(self, variable: Hashable) -> list[int]:
        return [len(edges) - 1 for edges in self._edges[variable].values()]

    @cached_property
    def addresses(self) -> list[Address]:
        """The blocks by number: row-major, and the variables in step, as they may share reads."""
        progress = [
            ((i + 1) / math.prod(shape), Address(variable, position))
            for variable in self._edges
            for shape in [self._shape(variable)]
            for i, position in enumerate(itertools.product(*map(range, shape)))
        ]
        return [address for _, address in sorted(progress, key=lambda pair: pair[0])]

    @cached_property
    def _numbers(self) -> dict[Address, int]:
        return {address: number for number, address in enumerate(self.addresses)}

    def index(self, number: int) -> dict[Hashable, slice]:
        variable, position = self.addresses[number]
        return {
            dim: slice(int(edges[i]), int(edges[i + 1]))
            for (dim, edges), i in zip(self._edges[variable].items(), position, strict=True)
        }

    def find(self, regions: Region | list[Region], argument: str) -> list[int]:
        """The numbers of the blocks that the regions touch, the first region's first."""
        listed = regions if isinstance(regions, list | tuple) else [regions]
        if not all(isinstance(region, Mapping) for region in listed):
            raise SidrTypeError(
                f"{argument} is {regions!r}, but a region maps dimensions to labels or slices; "
                "write it like {'time': '2020', 'lat': slice(20, 60)}."
            )
        found = (number for region in listed for number in self._touched(region, argument))
        return list(dict.fromkeys(found))

    def _touched(self, region: Region, argument: str) -> list[int]:
        cells = {dim: self._cells(dim, label, argument) for dim, label in region.items()}
        numbers = []
        for variable, axes in self._edges.items():
            along = [
                np.unique(np.searchsorted(edges, cells[dim], "right") - 1).tolist()
                if dim in cells
                else range(len(edges) - 1)
                for dim, edges in axes.items()
            ]
            numbers += [self._numbers[Address(variable, p)] for p in itertools.product(*along)]
        return sorted(numbers)

    def _cells(self, dim: Hashable, label: Any, argument: str) -> np.ndarray:
        if dim not in self._sizes:
            raise SidrValueError(
                f"{argument} names {dim!r}, which is not a dimension of the result; "
                f"choose from {', '.join(map(repr, self._sizes))}."
            )
        cells = self._select(dim, label)
        descending = dim in self._labels and self._labels[dim].is_monotonic_decreasing
        if not cells.size and descending and isinstance(label, slice):
            cells = self._select(dim, slice(label.stop, label.start, label.step))
        if not cells.size:
            labels = self._labels.get(dim, range(self._sizes[dim]))
            span = f"runs from {labels[0]} to {labels[-1]}" if len(labels) else "is empty"
            raise SidrValueError(
                f"{argument} has {dim}={label!r}, which matches nothing: {dim!r} {span} in the "
                "result; give one of its labels, or a slice that covers some."
            )
        return cells

    def _select(self, dim: Hashable, label: Any) -> np.ndarray:
        axis = xr.DataArray(np.arange(self._sizes[dim]), dims=[dim])
        if dim in self._labels:
            axis = axis.assign_coords({dim: self._labels[dim]})
        try:
            return axis.sel({dim: label}).values.ravel()
        except (LookupError, TypeError, ValueError):
            return np.empty(0, int)
