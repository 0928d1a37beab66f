"""Some groups of one axis, spelt out as ranges: the geometry that a task works with."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np


def spread(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every position of the ranges ``[start, start + length)``, in order."""
    before = np.cumsum(lengths) - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum())


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Zero, then the running total."""
    return np.concatenate(([0], np.cumsum(lengths))).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Groups:
    """Group ``g`` holds the half-open ranges ``ptr[g]`` to ``ptr[g + 1]`` of ``starts, stops``."""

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

    def __len__(self) -> int:
        return len(self.outputs)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The cells that each group has here."""
        return np.diff(offsets(self.stops - self.starts)[self.ptr])

    @cached_property
    def tally(self) -> int:
        """The cells of all groups; a cell in two groups counts twice."""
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
        """Whether group ``g`` is cell ``g`` alone."""
        cells = np.arange(len(self))
        return (
            np.array_equal(self.starts, cells)
            and np.array_equal(self.stops, cells + 1)
            and np.array_equal(self.ptr[:-1], cells)
        )

    @cached_property
    def compact(self) -> Self:
        """The same groups, as positions in ``cover``."""
        starts = np.searchsorted(self.cover, self.starts)
        return replace(self, starts=starts, stops=starts + self.stops - self.starts)

    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Each group's lowest position, and one past its highest. No group may be empty."""
        first = self.ptr[:-1]
        return np.minimum.reduceat(self.starts, first), np.maximum.reduceat(self.stops, first)

    def take(self, index: np.ndarray) -> Self:
        """The groups at the ascending ``index``."""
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
        )

    def clip(self, lo: int, hi: int) -> Self:
        """Each group's part in ``[lo, hi)``, counted from ``lo``. Groups may become empty."""
        starts, stops = np.maximum(self.starts, lo) - lo, np.minimum(self.stops, hi) - lo
        kept = stops > starts
        ptr, origin = offsets(kept)[self.ptr], self.origin + lo
        return replace(self, ptr=ptr, starts=starts[kept], stops=stops[kept], origin=origin)

    def touching(self, lo: int, hi: int) -> Self:
        """The groups with cells in ``[lo, hi)`` of the whole axis, clipped to it."""
        clipped = self.clip(lo - self.origin, hi - self.origin)
        return clipped.take(np.flatnonzero(clipped.sizes))

    def among(self, positions: np.ndarray) -> Self:
        """The groups with cells at ascending positions of the whole axis, as places among them."""
        starts, stops = np.searchsorted(positions - self.origin, (self.starts, self.stops))
        return replace(self, starts=starts, stops=stops, origin=0).touching(0, len(positions))

    def groups(self, lo: int, hi: int) -> Self:
        """The groups of the output positions ``[lo, hi)``."""
        return self.take(np.arange(*np.searchsorted(self.outputs, [lo, hi])))

    def sized(self) -> Self:
        """Groups of the same sizes with one range each, which is all that finishing state needs."""
        ptr = np.arange(len(self) + 1)
        return replace(self, ptr=ptr, starts=np.zeros_like(self.sizes), stops=self.sizes)

    def members(self) -> np.ndarray:
        """The positions of each group in turn."""
        return spread(self.starts, self.stops - self.starts)

    def runs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Sliding groups as advancing runs, whose positions are taken modulo ``length``."""
        starts = self.starts[self.ptr[:-1]]
        starts = starts + length * offsets(np.diff(starts) < 0)
        return starts, starts + self.sizes


def singles(length: int) -> Groups:
    """Each of ``length`` cells as its own group."""
    cells = np.arange(length)
    return Groups(cells, np.arange(length + 1), cells, cells + 1, np.ones(length, np.int64))
