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
from dask_sidr.kernels.compiled import step

# Shorter stretches of memory cost more to visit than to copy together.
_SHORTEST_STRETCH = 64


class Ranges(Protocol):
    """One axis's groups: group ``g`` is the ranges ``ptr[g]`` to ``ptr[g + 1]``."""

    @property
    def ptr(self) -> np.ndarray:
        """Where each group's ranges begin in ``starts`` and ``stops``, followed by their number."""

    @property
    def starts(self) -> np.ndarray:
        """The first position of each range."""

    @property
    def stops(self) -> np.ndarray:
        """One past the last position of each range."""

    @property
    def sizes(self) -> np.ndarray:
        """The number of cells in each group."""

    @property
    def is_identity(self) -> bool:
        """Whether group ``g`` is cell ``g`` alone, for every group."""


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


def flattened(values: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return a flat array over the memory that ``values`` spans, and its strides in cells.

    A box within a larger array stays where it is, so loops read a piece as it was decoded.
    """
    size, strides = values.itemsize, _strides(values.shape)
    if values.flags.c_contiguous or not _has_long_stretches(values):
        return workspace.contiguous(values, values.dtype).reshape(-1), strides
    for a in reversed(range(values.ndim - 1)):
        length, stride = values.shape[a], values.strides[a]
        strides[a] = stride // size if length > 1 else strides[a + 1] * values.shape[a + 1]
    span = 1 + sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True))
    return as_strided(values, (span,), (size,), writeable=False), strides


def _has_long_stretches(values: np.ndarray) -> bool:
    """Return whether an array lies in long contiguous stretches, with regular strides."""
    size, stretch = values.itemsize, 1
    steps = [step for step in zip(values.shape, values.strides, strict=True) if step[0] > 1]
    for length, stride in reversed(steps):
        if stride != stretch * size:
            break
        stretch *= length
    regular = values.flags.aligned and all(s > 0 and s % size == 0 for _, s in steps)
    return regular and stretch >= _SHORTEST_STRETCH


def _strides(shape: Sequence[int]) -> list[int]:
    """Return the strides, in cells, of a C-ordered array of ``shape``."""
    return [math.prod(shape[a + 1 :]) for a in range(len(shape))]


def laid_out(values: np.ndarray, groups: Sequence[Ranges]) -> tuple[np.ndarray, Stencil]:
    """Return ``values`` as flat memory, and the ``Stencil`` that finds the groups in it.

    The memory may have gaps, so the loop must use the middle axis's stride.
    """
    flat, strides = flattened(values)
    return flat, stencil(values.shape, groups, strides)


def stencil(
    shape: tuple[int, ...], groups: Sequence[Ranges], strides: Sequence[int] = ()
) -> Stencil:
    """Return the ``Stencil`` of ``groups`` in an array of ``shape``, C-ordered unless it has
    ``strides``.
    """
    n_axes, lanes, strides = len(shape), 1, strides or _strides(shape)
    while n_axes > 1 and _untouched(groups[a := n_axes - 1], shape[a]) and strides[a] == lanes:
        n_axes, lanes = a, lanes * shape[a]
    groups = groups[:n_axes]
    axes, ptrs, n_ranges, n_entries = [], [], 0, 0
    for a, ranges in enumerate(groups):
        axes.append((n_entries, len(ranges.ptr) - 1, strides[a]))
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
        lanes,
    )


def _untouched(ranges: Ranges, length: int) -> bool:
    """Return whether each cell of an axis of this length is a group of its own."""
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


@step
def find_cells(s: Stencil, n_rows: int, g: int, cells: np.ndarray) -> int:
    """Write to ``cells`` where one group's values lie in the flat array, and return how many.

    The array is seen as rows x a middle axis x lanes, and the lanes are not grouped. The group is
    number ``g`` along the middle axis, in the ``n_rows`` rows that ``find_rows`` last put in ``s``.
    The offsets are those of lane 0; the caller adds a lane's number to them.
    """
    size, group, pitch = 0, s.axes[-1, 0] + g, s.axes[-1, 2]
    for row in range(n_rows):
        for r in range(s.ptr[group], s.ptr[group + 1]):
            for i in range(s.starts[r], s.stops[r]):
                cells[np.uint64(size)] = s.rows[np.uint64(row)] + i * pitch
                size += 1
    return size
