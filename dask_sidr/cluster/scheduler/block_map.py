"""Numbers the blocks of a result, and finds those that a region of labels touches."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.io.trees import Tree, key_in, nodes_of
from dask_sidr.labels.matching import in_region, no_match
from dask_sidr.positions import chunks_holding

# Dimensions, each with a label or a slice of labels.
Region = Mapping[Any, object]


class Address(NamedTuple):
    """Where a chunk of a result lies: its variable, and its position in the chunk grid."""

    variable: Hashable
    position: tuple[int, ...]


class BlockMap:
    """Numbers the blocks of a result, which are the Dask chunks of its lazy variables.

    It has the labels but not the graph, so it is small enough to send to any client. ``homes``
    gives each lazy variable's path in the tree and its name there. ``edges`` gives, for each of its
    dimensions, the positions at which its blocks begin and then its length.
    """

    def __init__(self, tree: Tree) -> None:
        """Record the labels and chunk edges of the Dask variables of a Dataset or DataTree."""
        nodes = nodes_of(tree, inherit=True)
        # For each node and dimension, its labels, or its length if it has none.
        self._axes = {
            path: {dim: node.indexes.get(dim, size) for dim, size in node.sizes.items()}
            for path, node in nodes.items()
        }
        self.homes = {
            key_in(path, name): (path, name)
            for path, node in nodes.items()
            for name in node.data_vars
            if node.variables[name].chunks is not None
        }
        self.edges = {
            key: {
                dim: np.cumsum([0, *sizes])
                for dim, sizes in nodes[path].variables[name].chunksizes.items()
            }
            for key, (path, name) in self.homes.items()
        }

    def __getstate__(self) -> dict[str, object]:
        """Return the labels and chunk edges to pickle, without the cached numbering of chunks."""
        return {name: getattr(self, name) for name in ("_axes", "homes", "edges")}

    def labels(self, variable: Hashable, dim: Hashable) -> pd.Index | int:
        """Return the labels of a variable along a dimension, or the length if there are none."""
        return self._axes[self.homes[variable][0]][dim]

    @cached_property
    def numbers(self) -> dict[Hashable, np.ndarray]:
        """For each variable, the serial numbers of its chunks, in an array shaped like their grid.

        One numbering covers all variables. It is in row-major order, and the variables are
        interleaved, since they may share reads.
        """
        shapes = {v: [len(along) - 1 for along in axes.values()] for v, axes in self.edges.items()}
        counts = list(map(math.prod, shapes.values()))
        progress = np.concatenate([np.arange(1, count + 1) / count for count in [0, *counts]])
        numbers = np.split(np.argsort(np.argsort(progress, stable=True)), np.cumsum(counts))
        return {v: own.reshape(shapes[v]) for v, own in zip(shapes, numbers, strict=False)}

    @cached_property
    def _owners(self) -> np.ndarray:
        """An array that gives, for each chunk's serial number, the variable that it belongs to."""
        variables = np.fromiter(self.numbers, object)
        counts = [numbers.size for numbers in self.numbers.values()]
        order = np.argsort(np.concatenate(list(self.numbers.values()), axis=None))
        return np.repeat(variables, counts)[order]

    def __len__(self) -> int:
        """Return the number of Dask chunks in all the variables of the result."""
        return sum(numbers.size for numbers in self.numbers.values())

    def address(self, number: int) -> Address:
        """Return the variable and the chunk-grid position of the chunk with this number."""
        variable = self._owners[number]
        numbers = self.numbers[variable]
        position = np.unravel_index(numbers.ravel().searchsorted(number), numbers.shape)
        return Address(variable, tuple(map(int, position)))

    def all_but(self, numbers: Sequence[int]) -> np.ndarray:
        """Return a mask over the result's chunks that is False at these numbers, and else True."""
        mask = np.ones(len(self), bool)
        mask[list(numbers)] = False
        return mask

    def index(self, number: int) -> dict[Hashable, slice]:
        """Return the slice that the chunk with this number covers along each of its dimensions."""
        variable, position = self.address(number)
        return {
            dim: slice(int(edges[i]), int(edges[i + 1]))
            for (dim, edges), i in zip(self.edges[variable].items(), position, strict=True)
        }

    def find(self, regions: Region | Sequence[Region], argument: str) -> list[int]:
        """Return the numbers of the result's chunks that overlap some regions, region by region.

        A region maps dimensions to labels or slices of labels. ``argument`` names the regions in
        errors.
        """
        listed: Sequence = regions if isinstance(regions, list | tuple) else [regions]
        if not all(isinstance(region, Mapping) for region in listed):
            raise SidrTypeError(
                f"{argument} is {regions!r}, but a region maps dimensions to labels or slices; "
                "write it like {'time': '2020', 'lat': slice(20, 60)}."
            )
        found = (number for region in listed for number in self._touched(region, argument))
        return list(dict.fromkeys(found))

    def _touched(self, region: Region, argument: str) -> list[int]:
        """Return the numbers of the result's chunks that overlap a region of labels, ascending.

        ``argument`` names the region in errors.
        """
        cells = {dim: self._cells(dim, label, argument) for dim, label in region.items()}
        numbers = []
        for variable, axes in self.edges.items():
            path = self.homes[variable][0]
            along = [
                chunks_holding(cells[dim][path], edges).tolist()
                if dim in cells
                else range(len(edges) - 1)
                for dim, edges in axes.items()
            ]
            numbers += [int(self.numbers[variable][p]) for p in itertools.product(*along)]
        return sorted(numbers)

    def _cells(self, dim: Hashable, label: object, argument: str) -> dict[str, np.ndarray]:
        """Return the positions along ``dim`` that match a label or slice, by DataTree node.

        Raise if no node has the dimension, or if nothing matches. ``argument`` names the region in
        errors.
        """
        axes = {path: axes[dim] for path, axes in self._axes.items() if dim in axes}
        if not axes:
            known = dict.fromkeys(itertools.chain(*self._axes.values()))
            raise SidrValueError(
                f"{argument} names {dim!r}, which is not a dimension of the result; "
                f"choose from {', '.join(map(repr, known))}."
            )
        cells = {path: in_region(axis, label) for path, axis in axes.items()}
        if not any(found.size for found in cells.values()):
            raise no_match(argument, dim, label, next(iter(axes.values())), "result")
        return cells
