"""The dependencies along one axis. Those of a query are their product."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Links:
    """One row for each split that feeds a keyblock, ordered by split and then keyblock.

    A group is *whole* when it lies in one split, and *cut* otherwise.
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
        """The splits that feed something."""
        return self.split[np.diff(self.split, prepend=-1) > 0]

    @cached_property
    def fan_in(self) -> np.ndarray:
        """How many splits each keyblock needs."""
        return np.bincount(self.block, minlength=len(self.block_edges) - 1)

    @cached_property
    def _by_block(self) -> list[np.ndarray]:
        """For each keyblock, the splits that it needs."""
        order = np.argsort(self.block, kind="stable")
        return np.split(self.split[order], np.cumsum(self.fan_in)[:-1])

    def splits_of(self, block: int) -> list[int]:
        """Return the splits that a keyblock needs, in ascending order."""
        return self._by_block[block].tolist()

    def blocks_of(self, split: int) -> list[int]:
        """Return the keyblocks that a split feeds, in ascending order."""
        lo, hi = np.searchsorted(self.split, [split, split + 1])
        return self.block[lo:hi].tolist()


def even_edges(length: int, step: int) -> np.ndarray:
    """Return the edges that cut a length into parts of ``step``, of which the last may be short."""
    return np.append(np.arange(0, max(length, 1), step), length)
