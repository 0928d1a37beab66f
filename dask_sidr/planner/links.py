"""The dependencies along one axis. Those of a query are their product."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Links:
    """A table of which map tasks feed which output chunks along one axis.

    It has a row for each such pair of an input interval (split) and a chunk (block), ordered by
    split and then block. A group is *whole* when it lies in one split, and *cut* otherwise.
    """

    # Where the input and the output are cut. A split that feeds nothing has no row.
    split_edges: np.ndarray
    block_edges: np.ndarray
    # The two ends of each dependency.
    split: np.ndarray
    block: np.ndarray
    # How many of the keyblock's groups of each kind have cells in the split.
    whole: np.ndarray
    cut: np.ndarray
    # At most how many of the split's cells lie in those groups.
    whole_cells: np.ndarray
    cut_cells: np.ndarray

    @cached_property
    def used(self) -> np.ndarray:
        """The numbers of the maps' input intervals on this axis that feed some output chunk."""
        return self.split[np.diff(self.split, prepend=-1) > 0]

    @cached_property
    def fan_in(self) -> np.ndarray:
        """For each output chunk along this axis, how many map tasks' input intervals it needs."""
        return np.bincount(self.block, minlength=len(self.block_edges) - 1)

    @cached_property
    def _by_block(self) -> list[np.ndarray]:
        """For each output chunk on this axis, the numbers of the input intervals that it needs."""
        order = np.argsort(self.block, kind="stable")
        return np.split(self.split[order], np.cumsum(self.fan_in)[:-1])

    def splits_of(self, block: int) -> list[int]:
        """Return the ascending numbers of the input intervals that output chunk ``block`` needs."""
        return self._by_block[block].tolist()

    def blocks_of(self, split: int) -> list[int]:
        """Return the ascending numbers of the output chunks that input interval ``split`` feeds."""
        lo, hi = np.searchsorted(self.split, [split, split + 1])
        return self.block[lo:hi].tolist()


def even_edges(length: int, step: int) -> np.ndarray:
    """Return the edges that cut a length into parts of ``step``, of which the last may be short."""
    return np.append(np.arange(0, max(length, 1), step), length)
