"""Where the inputs of several stages lie on the common axes that their shared map tasks cut."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_sidr.positions import Positions, chunk_runs
from dask_sidr.tasks.fragments import Position
from dask_sidr.tasks.walk import Intervals

Edges = tuple[np.ndarray, ...]
"""For each axis, the positions at which it is cut, with both of its ends."""


class Footprint(NamedTuple):
    """Where one query's input lies on the axes common to the queries that share map tasks.

    ``positions`` are its cells along each common axis. ``axes`` says which common axis each of its
    own axes is, or None for one of length 1.
    """

    positions: tuple[Positions, ...]
    axes: tuple[int | None, ...]

    def cut(self, edges: Edges) -> list[Intervals]:
        """Translate cuts on the axes that several queries share to this query's own input axes.

        Return for each own axis the edges of its parts, and the number of each part's interval of
        ``edges``.
        """
        one_cell = Intervals(np.array([0, 1]), np.array([0]))
        return [
            one_cell if a is None else Intervals(*chunk_runs(self.positions[a], edges[a]))
            for a in self.axes
        ]

    def corner(self, edges: Edges) -> Position:
        """Return the index of the box with this input's first cell, in a grid cut at ``edges``."""
        pairs = zip(self.positions, edges, strict=True)
        return tuple(int(np.searchsorted(along, at[0], "right")) - 1 for at, along in pairs)


@dataclass(frozen=True, eq=False)
class Sharing:
    """How one map-and-reduce pass, a stage, fits into map tasks that it shares with others.

    ``token`` names those tasks, and ``member`` is the stage's number among the stages. The edges
    are those of the common boxes that the tasks read, and of the pieces that they read at a time.
    """

    token: str
    member: int
    footprint: Footprint
    split_edges: Edges
    piece_edges: Edges

    @cached_property
    def _splits(self) -> list[Intervals]:
        """For each axis of this query's input, the parts in different shared map tasks."""
        return self.footprint.cut(self.split_edges)

    @cached_property
    def _pieces(self) -> list[Intervals]:
        """For each axis of this query's input, the parts that shared map tasks read at a time."""
        return self.footprint.cut(self.piece_edges)

    def box_of(self, split: Position) -> Position:
        """Return the index of the shared map task that reads this query's input box ``split``."""
        box = list(self.footprint.corner(self.split_edges))
        for common, along, number in zip(self.footprint.axes, self._splits, split, strict=True):
            if common is not None:
                box[common] = int(along.numbers[number])
        return tuple(box)

    def pieces(self, a: int, lo: int, hi: int) -> Intervals:
        """Return the parts in which a shared map task reads ``[lo, hi)`` of a query's axis ``a``.

        Their edges are counted from ``lo``. Each has a number that is the same for all the task's
        queries.
        """
        edges, numbers = self._pieces[a]
        first, last = np.searchsorted(edges, [lo, hi])
        return Intervals(edges[first : last + 1] - lo, numbers[first:last])
