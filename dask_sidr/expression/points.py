"""The node of a selection by points, such as stations or a forecast's valid times.

The product of the points' positions along each axis meets many chunks that hold no point. So a
reader takes the points *tile* by tile, where a tile is those that lie in one chunk.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_sidr.expression.nodes import Axes, Node, OfSource, OfStep
from dask_sidr.expression.steps import Step
from dask_sidr.positions import (
    Positions,
    arranged,
    as_indexer,
    clean_cuts,
    cuts_of,
    normalised,
    take_along,
)


class Tile(NamedTuple):
    """One read for a pointwise selection, such as ``vindex`` makes.

    ``cells`` is the expression to read, ``points`` has the indexes of some points in what is read,
    and ``target`` says where their values go in an array of the selection's ``listed_shape``.
    """

    cells: Node
    points: tuple[np.ndarray, ...]
    target: tuple[np.ndarray | slice, ...]


@dataclass(frozen=True, eq=False)
class Points(Node):
    """The cells of a node at some points, which have a position on each of the axes ``indexed``.

    Attributes
    ----------
    index
        For each of those axes, the points' positions. Each array has this node's axes, with length
        1 along those that are kept.
    kept
        For each axis of this node, the child's axis that it keeps, or None for one of the points.
    edges
        The edges of the child's chunks along each of its axes.
    sliceable
        Whether a part of a chunk can be read without the rest.
    """

    parts: tuple[Node]
    indexed: tuple[int, ...]
    index: tuple[np.ndarray, ...]
    kept: tuple[int | None, ...]
    edges: tuple[np.ndarray, ...]
    sliceable: bool

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """Return the shape of the result of this pointwise selection."""
        whole, pairs = self.parts[0].shape, zip(self.kept, self.index[0].shape, strict=True)
        return tuple(length if a is None else whole[a] for a, length in pairs)

    @property
    def other_axes(self) -> list[int]:
        """Return the axes of the indexed array for which the points give no index."""
        return [a for a in range(len(self.edges)) if a not in self.indexed]

    def select(self, index: Sequence[Positions]) -> "Points":
        """Return ``self[np.ix_(*index)]`` as another pointwise selection.

        The array that the points are taken from is cut down to the indexes that are still used.
        """
        cells: list[Positions] = list(map(range, self.parts[0].shape))
        points = list(self.index)
        for own, (a, chosen) in enumerate(zip(self.kept, index, strict=True)):
            if a is None:
                points = [take_along(each, own, chosen) for each in points]
            else:
                cells[a] = chosen
        part, inside = self._holding(points, cells)
        edges = tuple(map(cuts_of, cells, self.edges))
        return replace(self, parts=(part,), index=inside, edges=edges)

    def _holding(
        self, points: Sequence[np.ndarray], cells: list[Positions]
    ) -> tuple[Node, tuple[np.ndarray, ...]]:
        """Return the part of the indexed array that holds ``points``, and their indexes in it.

        ``cells`` has the indexes to take along each axis of that array. For the axes that the
        points index, they are replaced, in the list itself, by the ones that the points use.
        """
        inside = []
        for a, along in zip(self.indexed, points, strict=True):
            used, places = np.unique(along, return_inverse=True)
            cells[a] = normalised(used)
            inside.append(places.reshape(along.shape))
        return self.parts[0].select(cells), tuple(inside)

    def arrange(self, axes: Axes) -> "Points":
        """Return this pointwise selection transposed to the order ``axes``; None adds an axis."""
        index = tuple(arranged(each, axes) for each in self.index)
        kept = tuple(None if a is None else self.kept[a] for a in axes)
        return replace(self, index=index, kept=kept)

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> object:
        """Return plain data that identifies the indexed array and the points, for hashing."""
        return {"points": self.parts[0].description(of_source, of_step), "layout": self.layout}

    @property
    def layout(self) -> list[object]:
        """Return the points' indexes and the arrangement of the result's axes, for hashing."""
        return [self.indexed, self.kept, *map(np.ascontiguousarray, self.index)]

    @cached_property
    def chunk_numbers(self) -> np.ndarray:
        """Return a label from 0 up for each selected point, equal for points in the same chunk."""
        edges = [self.edges[a] for a in self.indexed]
        along = [e.searchsorted(p, "right") for e, p in zip(edges, self.index, strict=True)]
        numbers = np.ravel_multi_index(along, list(map(len, edges)))
        return np.unique(numbers, return_inverse=True)[1].reshape(numbers.shape)

    def tiles(self, most_cells: int) -> Iterator[Tile]:
        """Yield the reads that together fetch all the points of this pointwise selection.

        Each has the points of one stored chunk. It takes about ``most_cells`` cells, or one whole
        chunk if that is more.
        """
        numbers, others = self.chunk_numbers.ravel(), self.other_axes
        order, points = np.argsort(numbers, kind="stable"), [each.ravel() for each in self.index]
        for members in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            whole: list[Positions] = list(map(range, self.parts[0].shape))
            part, inside = self._holding([each[members] for each in points], whole)
            cells, size, runs = list(map(range, part.shape)), part.size, []
            for a in others:
                length = part.shape[a]
                cuts = np.arange(length) if self.sliceable else self.edges[a][:-1]
                starts = cuts[:: max(len(cuts) * most_cells // size, 1)].tolist()
                runs.append(list(itertools.starmap(range, itertools.pairwise([*starts, length]))))
                size = size // length * max(map(len, runs[-1]))
            for box in itertools.product(*runs):
                for a, run in zip(others, box, strict=True):
                    cells[a] = run
                yield Tile(part.select(cells), inside, (members, *map(as_indexer, box)))

    @property
    def listed_shape(self) -> tuple[int, ...]:
        """Return the shape of the selected values when all points lie along one leading axis.

        That is the number of points, then the lengths of the axes that the points do not index.
        """
        return (self.index[0].size, *(self.parts[0].shape[a] for a in self.other_axes))

    def from_listed(self, values: np.ndarray) -> np.ndarray:
        """Reshape and transpose the selected values into this pointwise selection's own shape.

        ``values`` has all the points along its first axis, then the axes that they do not index.
        """
        listed = [own for own, a in enumerate(self.kept) if a is None]
        listed += [self.kept.index(a) for a in self.other_axes if a in self.kept]
        return values.reshape([self.shape[own] for own in listed]).transpose(np.argsort(listed))

    def edges_along(self, axis: int, most_cells: float) -> np.ndarray:
        """Return boundaries that divide the points along ``axis`` into batches sharing no chunk.

        If a batch has more than ``most_cells`` cells in one chunk of the axes that the points do
        not index, it is divided further, along the first axis of the points that is long enough.
        """
        length = self.shape[axis]
        edges = clean_cuts(np.moveaxis(self.chunk_numbers, axis, 0).reshape(length, -1))
        depths = (1 if self.sliceable else np.diff(self.edges[a]).max() for a in self.other_axes)
        row = math.prod(self.index[0].shape[axis + 1 :]) * math.prod(map(int, depths))
        step = int(np.clip(most_cells / row, 1, length))
        inner = (range(low, high, step) for low, high in itertools.pairwise(edges.tolist()))
        return np.array([*itertools.chain.from_iterable(inner), length])


def points_in(node: Node) -> list[Points]:
    """Return an expression's pointwise selections, except those inside another such selection."""
    return list(node.find(Points, not_below=Points))
