"""How a loop walks the groups of an N-d array, whatever N is.

The array is seen as rows x middle x lanes. The middle is the last axis that has real groups, the
lanes are the untouched axes after it, which lie side by side in memory and so vectorise, and the
rows are all the axes before it. An untouched axis that has gaps in memory counts as having groups.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import step, u

# Shorter stretches of memory cost more to visit than to copy together.
_SHORTEST_STRETCH = 64


class Ranges(Protocol):
    """The groups of one axis: group ``g`` is the index ranges from ``ptr[g]`` to ``ptr[g + 1]``."""

    @property
    def ptr(self) -> np.ndarray:
        """Offsets as in a CSR matrix: group ``g`` has the index ranges ``ptr[g]:ptr[g + 1]``."""

    @property
    def starts(self) -> np.ndarray:
        """The first position of each of the index ranges that make up the groups of an axis."""

    @property
    def stops(self) -> np.ndarray:
        """One past the last position of each index range that is part of a group on this axis."""

    @property
    def sizes(self) -> np.ndarray:
        """The number of cells in each group."""

    @property
    def is_identity(self) -> bool:
        """Whether group ``g`` is cell ``g`` alone, for every group."""


class Stencil(NamedTuple):
    """Where the groups of an array lie in its flat memory.

    Attributes
    ----------
    ptr, starts, stops
        The `Ranges` of the middle axis, followed by those of the row axes from last to first.
    axes
        For each of those axes: its first entry in ``ptr``, its groups and its stride in cells.
    rows
        Room for the offsets of the rows of one *outer group*, which is a group of each row axis.
    n_outer, n_groups, lanes
        The number of outer groups, of groups along the middle axis, and of lanes.
    pitch
        The stride of the middle axis.
    """

    ptr: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    axes: np.ndarray
    rows: np.ndarray
    n_outer: int
    n_groups: int
    lanes: int
    pitch: int


def flattened(values: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return a flat array over the memory that ``values`` spans, and its strides in cells.

    A slice of a larger array is not copied, so loops read data where it was decoded, unless its
    contiguous parts are short or its strides irregular.
    """
    size, strides = values.itemsize, [math.prod(values.shape[a + 1 :]) for a in range(values.ndim)]
    if values.flags.c_contiguous or not _has_long_stretches(values):
        return workspace.contiguous(values, values.dtype).reshape(-1), strides
    for a in reversed(range(values.ndim - 1)):
        length, stride = values.shape[a], values.strides[a]
        strides[a] = stride // size if length > 1 else strides[a + 1] * values.shape[a + 1]
    span = 1 + sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True))
    return as_strided(values, (span,), (size,), writeable=False), strides


def _has_long_stretches(values: np.ndarray) -> bool:
    """Return whether an array has contiguous parts of 64 cells or more, and regular strides.

    Such an array is quicker to read where it is than to copy.
    """
    inner = (values[(0,) * a + (...,)] for a in range(values.ndim + 1))
    stretch = next(part.size for part in inner if part.flags.c_contiguous)
    strides = [stride for n, stride in zip(values.shape, values.strides, strict=True) if n > 1]
    regular = values.flags.aligned and all(s > 0 and s % values.itemsize == 0 for s in strides)
    return regular and stretch >= _SHORTEST_STRETCH


def laid_out(values: np.ndarray, groups: Sequence[Ranges]) -> tuple[np.ndarray, Stencil]:
    """Return ``values`` as a flat array, and the offsets by which compiled loops find its groups.

    ``groups`` has the groups of each axis. The flat array has gaps if ``values`` is a slice of a
    larger array.
    """
    flat, strides = flattened(values)
    middle, lanes = values.ndim - 1, 1
    while middle and strides[middle] == lanes and _untouched(groups[middle], values.shape[middle]):
        middle, lanes = middle - 1, lanes * values.shape[middle]
    groups = groups[middle::-1]
    axes, ptrs, n_ranges, n_entries = [], [], 0, 0
    for ranges, stride in zip(groups, strides[middle::-1], strict=True):
        axes.append((n_entries, len(ranges.ptr) - 1, stride))
        ptrs.append(ranges.ptr + n_ranges)
        n_entries, n_ranges = n_entries + len(ranges.ptr), n_ranges + len(ranges.starts)
    most_rows = math.prod(int(ranges.sizes.max(initial=1)) for ranges in groups[1:])
    return flat, Stencil(
        ptr=np.concatenate(ptrs),
        starts=np.concatenate([ranges.starts for ranges in groups]),
        stops=np.concatenate([ranges.stops for ranges in groups]),
        axes=np.array(axes, np.int64),
        rows=np.empty(most_rows, np.int64),
        n_outer=math.prod(n_groups for _, n_groups, _ in axes[1:]),
        n_groups=len(groups[0].ptr) - 1,
        lanes=lanes,
        pitch=strides[middle],
    )


def _untouched(ranges: Ranges, length: int) -> bool:
    """Return whether each cell of an axis of this length is a group of its own."""
    return len(ranges.ptr) == length + 1 and ranges.is_identity


@step
def find_rows(s: Stencil, outer: int) -> int:
    """Write to ``s.rows`` where each row of one group begins in the flat array; return how many.

    The array is seen as rows x a middle axis x lanes. ``outer`` is the group's flat number among
    the groups of all the axes before the middle one.
    """
    s.rows[0] = 0
    n_rows = 1
    for a in range(1, len(s.axes)):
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


@step
def find_cells(s: Stencil, n_rows: int, g: int, cells: np.ndarray) -> int:
    """Write to ``cells`` where one group's values lie in the flat array, and return how many.

    The array is seen as rows x a middle axis x lanes, and the lanes are not grouped. The group is
    number ``g`` along the middle axis, in the ``n_rows`` rows that ``find_rows`` last put in ``s``.
    The offsets are those of lane 0; the caller adds a lane's number to them.
    """
    size = 0
    for row in range(n_rows):
        for r in range(s.ptr[g], s.ptr[g + 1]):
            for i in range(s.starts[r], s.stops[r]):
                cells[u(size)] = s.rows[u(row)] + i * s.pitch
                size += 1
    return size
