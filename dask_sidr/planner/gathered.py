"""An axis whose groups are gathered from several operands, or give a result for each cell.

The planner and the tasks know one array, and one result for each group. Two things are put into
that form here.

- Further operands are laid end to end with the input, and a group has its cells of each. An
  operand that is a slice of another, such as a baseline, lies inside that one.
- A result on the input's grid is made by *stretches*: the shortest runs of cells that hold whole
  groups, and together cover the axis. A year is a stretch of yearly bins, and the whole record is
  one of a cycle. To the planner a stretch is one group, with one result for each of its cells.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_sidr.planner.axes import Axis, Listed
from dask_sidr.planner.groups import Groups, offsets, spread


class Gathered(Listed):
    """Groups along one axis that unite the matching groups of several concatenated arrays.

    With ``on_grid``, the result has a value for each cell of the first array, which is the input.
    """

    def __init__(self, operands: Sequence[Axis], on_grid: bool, starts: Sequence[int] = ()) -> None:
        """Unite the matching groups of several concatenated arrays, which have equally many groups.

        ``operands`` has each array's groups, the input's first. ``starts`` has each array's first
        cell, and by default they follow each other. With ``on_grid``, the result has the input's
        cells, and groups are joined into the shortest runs of cells that hold whole groups.
        """
        self.operands, self.on_grid = tuple(operands), on_grid
        self.spelling = " beside ".join(axis.spelling for axis in operands)
        lengths = np.array([axis.n_in for axis in operands])
        self.starts = np.array(starts) if starts else offsets(lengths)[:-1]
        each = [axis.groups(0, axis.n_out) for axis in operands]
        main, n_out = each[0], operands[0].n_out
        # For each of the operands' groups, the output that it is part of, or -1 if it has no input.
        self._owners = np.where(main.sizes > 0, main.outputs, -1)
        ranges = []
        if on_grid:
            lows, highs = main.take(np.flatnonzero(main.sizes)).extents()
            self._edges = edges = _stretch_edges(lows, highs, operands[0].n_in)
            self._owners[main.sizes > 0] = np.searchsorted(edges, lows, "right") - 1
            n_out, self.results_per_group = len(edges) - 1, int(np.diff(edges).max())
            ranges.append((np.arange(n_out), edges[:-1], edges[1:]))
        for groups, start in zip(each, self.starts, strict=True):
            owners = np.repeat(self._owners, np.diff(groups.ptr))
            kept = owners >= 0
            ranges.append((owners[kept], groups.starts[kept] + start, groups.stops[kept] + start))
        n_in = int((self.starts + lengths).max())
        owners, lows, highs = _united(n_in, *map(np.concatenate, zip(*ranges, strict=True)))
        super().__init__(n_in, offsets(np.bincount(owners, minlength=n_out)), lows, highs)
        # Whether some cell of the input is in no group, and the mean number of groups of a cell.
        self.has_gaps = len(main.cover) < operands[0].n_in
        self.copies = max(sum(groups.tally for groups in each) / max(self._all.tally, 1), 1)

    def __dask_tokenize__(self) -> tuple:
        """Return for Dask to hash each array's groups and offset, and if results are per cell."""
        operands = (axis.__dask_tokenize__() for axis in self.operands)
        return "Gathered", self.on_grid, *operands, *self.starts[1:].tolist()

    def result_edges(self, edges: np.ndarray) -> np.ndarray:
        """Convert group numbers to the indexes in the result at which those groups' values start.

        The two are the same unless a group gives a result for each of its cells.
        """
        return self._edges[edges] if self.on_grid else edges

    def makers(self, places: np.ndarray) -> np.ndarray:
        """Return the number of the group that produces each of these indexes of the result."""
        return np.searchsorted(self._edges, places, "right") - 1 if self.on_grid else places

    def places(self, outputs: np.ndarray) -> np.ndarray:
        """Return all the indexes of the result that the groups numbered ``outputs`` produce."""
        starts = self.result_edges(outputs)
        return spread(starts, self.result_edges(outputs + 1) - starts)

    def inner(self, outputs: np.ndarray) -> list[Groups]:
        """Return for each array its original groups inside the united groups numbered ``outputs``.

        ``outputs`` ascends. Cells are numbered by their place among all the cells of those united
        groups, as an operator gets them. The input's cells come first. A group with none of those
        is left out.
        """
        cover = self._all.take(outputs).cover
        numbers, found = np.flatnonzero(np.isin(self._owners, outputs)), []
        for axis, start in zip(self.operands, self.starts, strict=True):
            lo, hi = (int(numbers[0]), int(numbers[-1]) + 1) if len(numbers) else (0, 0)
            own = axis.groups(lo, hi).take(numbers - lo)
            starts = np.searchsorted(cover, own.starts + start)
            found.append(replace(own, starts=starts, stops=starts + own.stops - own.starts))
        return found


def _stretch_edges(lows: np.ndarray, highs: np.ndarray, length: int) -> np.ndarray:
    """Return the edges that cut an axis into the shortest runs of cells that hold whole groups.

    The groups extend over ``[lows, highs)``. A cell in no group belongs to the run before it, or to
    the first.
    """
    order = np.argsort(lows, kind="stable")
    later, reach = lows[order][1:], np.maximum.accumulate(highs[order])[:-1]
    return np.concatenate(([0], later[later >= reach], [length]))


def _united(
    length: int, owners: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the ranges that touch or overlap and have the same owner, on an axis of ``length``.

    Return the owners, starts and stops of the merged ranges, sorted by owner and then by start.
    """
    shift = owners * (length + 1)
    order = np.argsort(starts + shift, kind="stable")
    lows, reach = (starts + shift)[order], np.maximum.accumulate((stops + shift)[order])
    opens = lows > np.append(-1, reach)[:-1]
    owners, starts = np.divmod(lows[opens], length + 1)
    return owners, starts, reach[np.roll(opens, -1)] % (length + 1)
