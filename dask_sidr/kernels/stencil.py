"""How a loop walks the groups of an N-d array, whatever N is.

The array is seen as rows x middle x lanes. The middle is the last axis that has real groups, the
lanes are the untouched axes after it, which lie side by side in memory and so vectorise, and the
rows are all the axes before it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dask_sidr.kernels.compiled import step


class Ranges(Protocol):
    """One axis's groups: group ``g`` is the ranges ``ptr[g]`` to ``ptr[g + 1]``."""

    @property
    def ptr(self) -> np.ndarray: ...
    @property
    def starts(self) -> np.ndarray: ...
    @property
    def stops(self) -> np.ndarray: ...
    @property
    def sizes(self) -> np.ndarray: ...
    @property
    def is_identity(self) -> bool: ...


class Stencil(NamedTuple):
    """The ranges of the row axes and the middle, end to end.

    ``axes`` has, for each of them, its first entry in ``ptr``, its groups and its stride in cells.
    ``rows`` is room for the offsets of one group's rows.
    """

    axes: np.ndarray
    ptr: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    rows: np.ndarray
    n_outer: int
    lanes: int


def stencil(shape: tuple[int, ...], groups: Sequence[Ranges]) -> Stencil:
    """Lay out ``groups`` for a C-contiguous array of ``shape``."""
    n_axes = len(shape)
    while n_axes > 1 and _untouched(groups[n_axes - 1], shape[n_axes - 1]):
        n_axes -= 1
    groups = groups[:n_axes]
    axes, ptrs, n_ranges, n_entries = [], [], 0, 0
    for a, ranges in enumerate(groups):
        axes.append((n_entries, len(ranges.ptr) - 1, math.prod(shape[a + 1 :])))
        ptrs.append(ranges.ptr + n_ranges)
        n_entries, n_ranges = n_entries + len(ranges.ptr), n_ranges + len(ranges.starts)
    most_rows = math.prod(int(ranges.sizes.max(initial=1)) for ranges in groups[:-1])
    return Stencil(
        np.array(axes, np.int64),
        np.concatenate(ptrs),
        np.concatenate([ranges.starts for ranges in groups]),
        np.concatenate([ranges.stops for ranges in groups]),
        np.empty(most_rows, np.int64),
        math.prod(n_groups for _, n_groups, _ in axes[:-1]),
        axes[-1][2],
    )


def _untouched(ranges: Ranges, length: int) -> bool:
    return len(ranges.ptr) == length + 1 and ranges.is_identity


@step
def find_rows(s: Stencil, outer: int) -> int:
    """Fill ``s.rows`` with the offsets of the rows of one outer group, and count them."""
    s.rows[0] = 0
    n_rows = 1
    for a in range(len(s.axes) - 2, -1, -1):
        group = s.axes[a, 0] + outer % s.axes[a, 1]
        outer //= s.axes[a, 1]
        size = 0
        for r in range(s.ptr[group], s.ptr[group + 1]):
            size += s.stops[r] - s.starts[r]
        # Copies are laid out backwards, so that the rows being copied are overwritten last.
        slot = size * n_rows
        for r in range(s.ptr[group + 1] - 1, s.ptr[group] - 1, -1):
            for i in range(s.stops[r] - 1, s.starts[r] - 1, -1):
                slot -= n_rows
                for row in range(n_rows):
                    s.rows[slot + row] = s.rows[row] + i * s.axes[a, 2]
        n_rows *= size
    return n_rows
