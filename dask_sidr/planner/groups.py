"""Some groups of one axis, spelt out as ranges: the geometry that a task works with."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np


def spread(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return every position of the ranges ``[start, start + length)``, in order."""
    edges = offsets(lengths)
    return (starts - edges[:-1]).repeat(lengths) + np.arange(edges[-1])


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Return zero, followed by the running total of the lengths."""
    totals = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=totals[1:])
    return totals


@dataclass(frozen=True, eq=False)
class Groups:
    """Some groups of one axis, each listed as ranges of input cells.

    Group ``g`` holds the half-open ranges ``ptr[g]`` to ``ptr[g + 1]`` of ``starts, stops``.
    """

    # The output position of each group, ascending.
    outputs: np.ndarray
    ptr: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    # The size of each group on the whole axis. Clipping leaves it alone.
    full: np.ndarray
    # Where position 0 of the ranges lies on the whole axis.
    origin: int = 0
    # Whether the groups are overlapping runs that advance along the axis, or round a ring.
    sliding: bool = False
    # If cells have weights: those, and the place among them of each range's first.
    weights: np.ndarray | None = None
    at: np.ndarray | None = None

    def __len__(self) -> int:
        """Return the number of groups."""
        return len(self.outputs)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of cells of each group, not counting any that were clipped off."""
        totals = offsets(self.stops - self.starts)[self.ptr]
        return totals[1:] - totals[:-1]

    @cached_property
    def tally(self) -> int:
        """The number of cells of all groups. A cell in two groups counts twice."""
        return int(self.sizes.sum())

    @cached_property
    def cover(self) -> np.ndarray:
        """The positions that lie in some group, ascending."""
        order = np.argsort(self.starts, kind="stable")
        stops = np.maximum.accumulate(self.stops[order])
        starts = np.maximum(self.starts[order], np.concatenate(([0], stops[:-1])))
        return spread(starts, stops - starts)

    @cached_property
    def is_identity(self) -> bool:
        """Whether group ``g`` is cell ``g`` alone, without a weight."""
        cells = np.arange(len(self))
        return (
            self.weights is None
            and np.array_equal(self.starts, cells)
            and np.array_equal(self.stops, cells + 1)
            and np.array_equal(self.ptr[:-1], cells)
        )

    @cached_property
    def compact(self) -> Self:
        """The same groups, with their cells renumbered to skip those that are in no group."""
        starts = np.searchsorted(self.cover, self.starts)
        return replace(self, starts=starts, stops=starts + self.stops - self.starts)

    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's lowest position, and one past its highest. No group may be empty."""
        first = self.ptr[:-1]
        return np.minimum.reduceat(self.starts, first), np.maximum.reduceat(self.stops, first)

    def take(self, index: np.ndarray) -> Self:
        """Return the groups at the ascending ``index``."""
        if len(index) == len(self):
            return self
        counts = self.ptr[index + 1] - self.ptr[index]
        ranges = spread(self.ptr[index], counts)
        return replace(
            self,
            outputs=self.outputs[index],
            ptr=offsets(counts),
            starts=self.starts[ranges],
            stops=self.stops[ranges],
            full=self.full[index],
            at=None if self.at is None else self.at[ranges],
        )

    def clip(self, lo: int, hi: int) -> Self:
        """Return each group's part in ``[lo, hi)``, counted from ``lo``. It may be empty."""
        starts, stops = np.maximum(self.starts, lo) - lo, np.minimum(self.stops, hi) - lo
        kept = stops > starts
        ptr, origin = offsets(kept)[self.ptr], self.origin + lo
        at = None if self.at is None else (self.at + starts + lo - self.starts)[kept]
        return replace(self, ptr=ptr, starts=starts[kept], stops=stops[kept], origin=origin, at=at)

    def touching(self, lo: int, hi: int) -> Self:
        """Return the groups that have cells in ``[lo, hi)`` of the whole axis, clipped to that."""
        clipped = self.clip(lo - self.origin, hi - self.origin)
        return clipped.take(np.flatnonzero(clipped.sizes))

    def among(self, positions: np.ndarray) -> Self:
        """Return the groups restricted to ascending ``positions``, less any that become empty.

        Each cell is renumbered by its index in ``positions``.
        """
        starts, stops = np.searchsorted(positions - self.origin, (self.starts, self.stops))
        return replace(self, starts=starts, stops=stops, origin=0).touching(0, len(positions))

    def groups(self, lo: int, hi: int) -> Self:
        """Return the groups of the output positions ``[lo, hi)``."""
        return self.take(np.arange(*np.searchsorted(self.outputs, [lo, hi])))

    def sized(self) -> Self:
        """Return stand-ins for the groups that keep only their sizes and output positions.

        Each is one range from 0. A reduce task needs no more to finish partial results.
        """
        ptr, starts = np.arange(len(self) + 1), np.zeros_like(self.sizes)
        return replace(self, ptr=ptr, starts=starts, stops=self.sizes, weights=None, at=None)

    def weights_by_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells' weights, and the index in them at which each range of cells starts.

        Groups without weights get ones.
        """
        if self.weights is None or self.at is None:
            return np.ones((self.stops - self.starts).max(initial=0)), np.zeros_like(self.starts)
        return self.weights, self.at

    def member_weights(self) -> np.ndarray:
        """Return the weights of the cells of each group in turn."""
        weights, at = self.weights_by_range()
        return weights[spread(at, self.stops - self.starts)]

    def with_weights(self, weights: np.ndarray | None) -> Self:
        """Return the same groups with a weight for each cell of each group in turn, or none."""
        at = None if weights is None else offsets(self.stops - self.starts)[:-1]
        return replace(self, weights=weights, at=at)

    def packed(self) -> Self:
        """Return the same groups, holding no weights but those of their own cells."""
        is_packed = self.weights is None or len(self.weights) == self.tally
        return self if is_packed else self.with_weights(self.member_weights())

    def members(self) -> np.ndarray:
        """Return the positions of the cells of each group in turn."""
        return spread(self.starts, self.stops - self.starts)

    def runs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and stops of sliding windows, unwrapped so that the starts never fall.

        On an axis of ``length`` cells whose ends are joined, they are to be read modulo ``length``.
        """
        starts = self.starts[self.ptr[:-1]]
        starts = starts + length * offsets(np.diff(starts) < 0)
        return starts, starts + self.sizes


def singles(length: int) -> Groups:
    """Return groups in which each of ``length`` cells is alone."""
    cells = np.arange(length)
    return Groups(cells, np.arange(length + 1), cells, cells + 1, np.ones(length, np.int64))
