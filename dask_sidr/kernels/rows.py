"""Copy groups out of an array so that each is contiguous, for code that takes one at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from dask_sidr.kernels import simd, workspace
from dask_sidr.kernels.compiled import inlined_step, loop, step, u
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import Stencil, find_cells

Array = np.ndarray
_ROWS_IN_TURN = 64


@inlined_step
def _copy_runs(values: Array, starts: Array, length: int, to: Array) -> None:
    """Copy the ``length`` values from each of ``starts`` to ``to``, end to end.

    Whole vectors are stored, so ``to`` needs room for one more than is copied.
    """
    last = 0
    for row in range(u(len(starts))):
        last = max(last, starts[row])
    if length <= LANES and last + LANES <= len(values):  # Each run is one vector.
        for row in range(len(starts)):
            simd.store(to, row * length, simd.load(values, starts[u(row)]))
        return
    for row in range(len(starts)):
        i = 0
        while i < length:
            some = simd.load_until(values, starts[u(row)] + i, len(values))
            simd.store(to, row * length + i, some)
            i += LANES


@step
def _gather_runs(values: Array, s: Stencil, n_rows: int, g: int, rows: Array, sizes: Array) -> None:
    """Copy the cells of groups ``g``, ``g + 1``, ... to one of ``rows`` each, and set ``sizes``.

    This is for groups along the last axis. ``s`` says where they lie in the flat ``values``, across
    ``n_rows`` input rows. Neighbouring groups share cache lines, so they take turns with a few
    input rows at a time. Whole SIMD vectors are copied, which may write past a group's last cell.
    """
    sizes[:] = 0
    for first in range(0, n_rows, _ROWS_IN_TURN):
        some = s.rows[first : min(first + _ROWS_IN_TURN, n_rows)]
        for k in range(len(sizes)):
            for r in range(s.ptr[g + k], s.ptr[g + k + 1]):
                length = s.stops[r] - s.starts[r]
                _copy_runs(values[s.starts[r] :], some, length, rows[k, sizes[k] :])
                sizes[k] += length * len(some)


@step
def _gather_lanes(values: Array, s: Stencil, n_rows: int, g: int, rows: Array) -> int:
    """Copy group ``g`` of several neighbouring series to one of ``rows`` each, and return its size.

    The series lie side by side in the flat ``values``. ``s`` says where the group's cells are,
    across ``n_rows`` input rows.
    """
    size = 0
    for row in range(n_rows):
        for r in range(s.ptr[g], s.ptr[g + 1]):
            for i in range(s.starts[r], s.stops[r]):
                for k in range(u(len(rows))):
                    rows[k, u(size)] = values[u(s.rows[u(row)] + i * s.pitch) + k]
                size += 1
    return size


@step
def _gather_squares(values: Array, cells: Array, rows: Array) -> None:
    """Set ``rows[k, i] = values[cells[i] + k]`` for 16 series ``k``, by SIMD transposes.

    ``cells`` has the offsets of one group's cells, of which there must be at least 16.
    """
    for top in range(0, len(cells), LANES):
        i = min(top, len(cells) - LANES)  # The last square overlaps the one before.
        for ahead in range(i + 2 * LANES, min(i + 3 * LANES, len(cells))):
            simd.prefetch(values, cells[u(ahead)])
            simd.prefetch(values, cells[u(ahead)] + LANES - 1)
        simd.transpose(values, cells[i:], rows[0, i:], rows.shape[1])


@step
def gather(
    values: Array, s: Stencil, n_rows: int, done: int, rows: Array, sizes: Array, cells: Array
) -> int:
    """Copy the cells of the next few groups to one of ``rows`` each, and return how many groups.

    ``s`` says where the groups lie in the flat ``values``. Calls go in order through those in the
    ``n_rows`` input rows that ``find_rows`` found last, of which ``done`` have been copied. The
    last three arguments come from `scratch`, and ``sizes`` gets the size of each group.
    """
    g, lane = done // s.lanes, done % s.lanes
    if s.lanes == 1:
        taken = min(s.n_groups - g, len(rows))
        _gather_runs(values, s, n_rows, g, rows, sizes[:taken])
        return taken
    # The odd lanes go first, so that a whole vector can be read with them.
    taken = (s.lanes - lane - 1) % len(rows) + 1
    if len(cells) and lane == 0:
        sizes[:] = find_cells(s, n_rows, g, cells)
    if len(cells) and sizes[0] >= LANES:
        _gather_squares(values[lane:], cells[: sizes[0]], rows)
    else:
        sizes[:] = _gather_lanes(values[lane:], s, n_rows, g, rows[:taken])
    return taken


def scratch(values: Array, s: Stencil, largest: int, abreast: int) -> tuple[Array, Array, Array]:
    """Allocate the buffers with which `gather` copies groups out of ``values``, one to a row.

    They are the rows, the groups' sizes and one group's offsets, for at most ``abreast`` groups of
    up to ``largest`` cells at a time.
    """
    abreast = min(abreast, LANES, s.lanes if s.lanes > 1 else s.n_groups)
    # A vector may overrun a row. An odd pitch keeps the rows out of each other's cache sets.
    rows = workspace.empty((abreast, largest + LANES + 1), values.dtype)
    cells = np.empty(largest * (min(abreast, s.lanes) == LANES), np.int64)
    return rows, np.empty(abreast, np.int64), cells


def stacked(slab: Array, cells: Array, lanes: Array) -> Array:
    """Return ``stack[g, l, m] = slab.flat[cells[g, m] + lanes[l]]``, for a contiguous ``slab``.

    This makes each group contiguous: ``g`` numbers the groups, ``l`` the positions along the axes
    that are not grouped, and ``m`` a group's cells.
    """
    if slab.itemsize > 8:
        return slab.ravel()[cells[:, None] + lanes[:, None]]
    stack = workspace.empty((len(cells), len(lanes), cells.shape[1]), slab.dtype)
    in_a_row = lanes[-1] - lanes[0] == len(lanes) - 1
    if in_a_row and slab.itemsize in (4, 8) and min(stack.shape[1:]) >= LANES:
        floats = f"f{slab.itemsize}"
        _turn(slab.view(floats).ravel()[lanes[0] :], cells, stack.view(floats))
    else:
        _copier(to_stack=True)(_bits(slab).ravel(), cells, lanes, _bits(stack))
    return stack


def unstack(stack: Array, cells: Array, lanes: Array, slab: Array) -> None:
    """Set ``slab.flat[cells[g, m] + lanes[l]] = stack[g, l, m]``, which undoes `stacked`.

    ``slab`` must be contiguous.
    """
    if slab.itemsize > 8:
        slab.ravel()[cells[:, None] + lanes[:, None]] = stack
    else:
        _copier(to_stack=False)(_bits(stack), cells, lanes, _bits(slab).ravel())


def _bits(array: Array) -> Array:
    """Return a view as unsigned integers, so that one loop serves all dtypes of a size."""
    return array.view(f"u{array.itemsize}")


@loop
def _turn(slab: Array, cells: Array, stack: Array) -> None:
    """Set ``stack[g, l, m] = slab[cells[g, m] + l]`` for all indexes, by SIMD transposes."""
    for g in range(len(stack)):
        for left in range(0, stack.shape[1], LANES):
            lane = min(left, stack.shape[1] - LANES)  # The last vector overlaps the one before.
            _gather_squares(slab[lane:], cells[g], stack[g, lane:])


@functools.cache
def _copier(to_stack: bool) -> Callable:
    """Return a compiled loop that gathers a flat array's cells group by group, or scatters them.

    With ``to_stack`` it sets ``stack[g, l, m] = flat[cells[g, m] + lanes[l]]``, and otherwise the
    reverse.
    """

    @loop
    def copy(source: Array, cells: Array, lanes: Array, target: Array) -> None:
        """Copy between ``flat[cells[g, m] + lanes[l]]`` and ``stack[g, l, m]``, for all indexes.

        The enclosing ``to_stack`` says whether ``target`` is the stack or the flat array.
        Neighbouring ``l`` are copied together, so that whole cache lines are used.
        """
        for g in range(cells.shape[0]):
            for first in range(0, len(lanes), LANES):
                for m in range(cells.shape[1]):
                    cell = cells[g, m]
                    for lane in range(u(first), u(min(first + LANES, len(lanes)))):
                        if to_stack:
                            target[g, lane, m] = source[u(cell + lanes[lane])]
                        else:
                            target[u(cell + lanes[lane])] = source[g, lane, m]

    return copy
