"""Where the inputs of several stages lie on the common axes that their shared map tasks cut."""

from collections.abc import Sequence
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

    def cut(self, a: int, edges: Edges) -> Intervals:
        """Return the parts into which edges on the common axes cut the input's own axis ``a``."""
        common = self.axes[a]
        if common is None:
            return Intervals(np.array([0, 1]), np.array([0]))
        return Intervals(*chunk_runs(self.positions[common], edges[common]))

    def corner(self, edges: Edges) -> Position:
        """Return along each common axis the number of the interval that has the first cell."""
        pairs = zip(self.positions, edges, strict=True)
        return tuple(int(np.searchsorted(along, at[0], "right")) - 1 for at, along in pairs)


@dataclass(frozen=True, eq=False)
class CommonLayout:
    """The common boxes that map tasks read, and the pieces in which they read them."""

    footprints: Sequence[Footprint]
    split_edges: Edges
    piece_edges: Edges

    @cached_property
    def _splits(self) -> list[list[Intervals]]:
        """The common splits, along each axis of each stage's input."""
        return self._cut(self.split_edges)

    @cached_property
    def _pieces(self) -> list[list[Intervals]]:
        """The common pieces, along each axis of each stage's input."""
        return self._cut(self.piece_edges)

    def _cut(self, edges: Edges) -> list[list[Intervals]]:
        """Return the parts into which edges cut each own axis of each stage's input."""
        return [[at.cut(a, edges) for a in range(len(at.axes))] for at in self.footprints]

    def box_of(self, member: int, split: Position) -> Position:
        """Return the position of the common box that holds a split of the stage ``member``."""
        footprint = self.footprints[member]
        box = list(footprint.corner(self.split_edges))
        for common, along, number in zip(footprint.axes, self._splits[member], split, strict=True):
            if common is not None:
                box[common] = int(along.numbers[number])
        return tuple(box)

    def pieces(self, member: int, a: int, lo: int, hi: int) -> Intervals:
        """Return the common pieces in ``[lo, hi)`` of a stage's axis ``a``, counted from ``lo``."""
        edges, numbers = self._pieces[member][a]
        first, last = np.searchsorted(edges, [lo, hi])
        return Intervals(edges[first : last + 1] - lo, numbers[first:last])
