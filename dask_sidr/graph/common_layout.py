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
    """One stage's input on the common axes.

    ``positions`` are its cells along each common axis. ``axes`` says which common axis each of its
    own axes is, or None for one of length 1.
    """

    positions: tuple[Positions, ...]
    axes: tuple[int | None, ...]

    def cut(self, edges: Edges) -> list[Intervals]:
        """Return the parts into which edges on the common axes cut each of the input's own axes."""
        one_cell = Intervals(np.array([0, 1]), np.array([0]))
        return [
            one_cell if a is None else Intervals(*chunk_runs(self.positions[a], edges[a]))
            for a in self.axes
        ]

    def corner(self, edges: Edges) -> Position:
        """Return along each common axis the number of the interval that has the first cell."""
        pairs = zip(self.positions, edges, strict=True)
        return tuple(int(np.searchsorted(along, at[0], "right")) - 1 for at, along in pairs)


@dataclass(frozen=True, eq=False)
class Sharing:
    """One stage's place among the stages that share their map tasks.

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
        """The parts into which the common boxes cut each axis of the stage's input."""
        return self.footprint.cut(self.split_edges)

    @cached_property
    def _pieces(self) -> list[Intervals]:
        """The parts into which the common pieces cut each axis of the stage's input."""
        return self.footprint.cut(self.piece_edges)

    def box_of(self, split: Position) -> Position:
        """Return the position of the common box that holds one of the stage's own boxes."""
        box = list(self.footprint.corner(self.split_edges))
        for common, along, number in zip(self.footprint.axes, self._splits, split, strict=True):
            if common is not None:
                box[common] = int(along.numbers[number])
        return tuple(box)

    def pieces(self, a: int, lo: int, hi: int) -> Intervals:
        """Return the common pieces in ``[lo, hi)`` of the stage's axis ``a``, from ``lo`` on."""
        edges, numbers = self._pieces[a]
        first, last = np.searchsorted(edges, [lo, hi])
        return Intervals(edges[first : last + 1] - lo, numbers[first:last])
