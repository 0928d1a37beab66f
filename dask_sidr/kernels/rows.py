"""Lay the cells of a few groups out in a row each, for loops that take one group at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dask_sidr.kernels import simd, workspace
from dask_sidr.kernels.compiled import inlined_step, step, u
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import Stencil, find_cells

_ROWS_IN_TURN = 64


class Rows(NamedTuple):
    """Scratch space with a row of ``cells`` for each of a few groups, and each group's size.

    A row has room for a vector to overrun it. ``starts`` is room for the offsets of one group's
    cells.
    """

    cells: np.ndarray
    sizes: np.ndarray
    starts: np.ndarray


@inlined_step
def _can_overrun(values: np.ndarray, starts: np.ndarray) -> bool:
    """Return whether a whole SIMD vector can be read from ``values`` at each of ``starts``."""
    last = 0
    for i in range(u(len(starts))):
        last = max(last, starts[i])
    return last + LANES <= len(values)


@inlined_step
def _copy_runs(
    values: np.ndarray, rows: np.ndarray, start: int, length: int, to: np.ndarray
) -> None:
    """Copy ``length`` cells from ``start`` of each of the input's ``rows`` to ``to``, end to end.

    It copies whole vectors, and so may write past the last cell.
    """
    if length <= LANES and _can_overrun(values[start:], rows):
        for row in range(len(rows)):
            simd.copy(values, rows[u(row)] + start, to, row * length)
        return
    last = len(values) - length - LANES
    for row in range(len(rows)):
        at, slot, i = rows[u(row)] + start, row * length, 0
        while at <= last and i < length:
            simd.copy(values, at + i, to, slot + i)
            i += LANES
        while i < length:
            to[u(slot + i)] = values[u(at + i)]
            i += 1


@step
def _gather_runs(
    values: np.ndarray, s: Stencil, n_rows: int, g: int, cells: np.ndarray, sizes: np.ndarray
) -> None:
    """Copy the groups from number ``g`` on to a row of ``cells`` each, and set their ``sizes``.

    Neighbouring groups share cache lines, so they take turns with a few input rows at a time.
    """
    sizes[:] = 0
    for row in range(0, n_rows, _ROWS_IN_TURN):
        rows = s.rows[row : min(row + _ROWS_IN_TURN, n_rows)]
        for k in range(len(sizes)):
            for r in range(s.ptr[g + k], s.ptr[g + k + 1]):
                length = s.stops[r] - s.starts[r]
                _copy_runs(values, rows, s.starts[r], length, cells[k, sizes[k] :])
                sizes[k] += length * len(rows)


@step
def _gather_lanes(values: np.ndarray, s: Stencil, n_rows: int, g: int, cells: np.ndarray) -> int:
    """Copy group ``g`` of consecutive lanes to a row of ``cells`` each, and return its size."""
    size, pitch = 0, s.axes[-1, 2]
    for row in range(n_rows):
        for r in range(s.ptr[g], s.ptr[g + 1]):
            for i in range(s.starts[r], s.stops[r]):
                for k in range(u(len(cells))):
                    cells[k, u(size)] = values[u(s.rows[u(row)] + i * pitch) + k]
                size += 1
    return size


@step
def _gather_squares(values: np.ndarray, starts: np.ndarray, cells: np.ndarray) -> None:
    """Copy one group of a whole vector of lanes to a row of ``cells`` each, by SIMD transposes.

    ``starts`` has the offsets of the group's cells, and is at least one vector long.
    """
    for top in range(0, len(starts), LANES):
        i = min(top, len(starts) - LANES)  # The last square overlaps the one before.
        for ahead in range(i + 2 * LANES, min(i + 3 * LANES, len(starts))):
            simd.prefetch(values, starts[u(ahead)])
            simd.prefetch(values, starts[u(ahead)] + LANES - 1)
        simd.transpose(values, starts[i:], cells, i, cells.shape[1])


@step
def gather(values: np.ndarray, s: Stencil, n_rows: int, done: int, rows: Rows) -> int:
    """Copy the groups after the first ``done`` into ``rows``, and return how many were copied.

    Calls go in order through the groups that lie in the rows that ``find_rows`` found last.
    """
    cells, sizes, starts = rows
    g, lane = done // s.lanes, done % s.lanes
    if s.lanes == 1:
        taken = min(s.axes[-1, 1] - g, len(cells))
        _gather_runs(values, s, n_rows, s.axes[-1, 0] + g, cells, sizes[:taken])
        return taken
    taken = min(s.lanes - lane, len(cells))
    if len(starts) and lane == 0:
        sizes[:] = find_cells(s, n_rows, g, starts)
    squares = len(starts) > 0 and sizes[0] >= LANES
    # The last lanes are read with those that follow them in memory, as long as there are some.
    if squares and (taken == LANES or _can_overrun(values[lane:], starts[: sizes[0]])):
        _gather_squares(values[lane:], starts[: sizes[0]], cells)
    else:
        sizes[:] = _gather_lanes(values[lane:], s, n_rows, s.axes[-1, 0] + g, cells[:taken])
    return taken


def rows_for(s: Stencil, largest: int, abreast: int, dtype: DTypeLike) -> Rows:
    """Allocate ``Rows`` for at most ``abreast`` groups of up to ``largest`` cells."""
    abreast = min(abreast, LANES, s.lanes if s.lanes > 1 else s.axes[-1, 1])
    # An odd pitch keeps the groups' rows out of each other's cache sets.
    cells = workspace.empty((abreast, largest + LANES + 1), dtype)
    starts = np.empty(largest * (min(abreast, s.lanes) == LANES), np.int64)
    return Rows(cells, np.empty(abreast, np.int64), starts)
