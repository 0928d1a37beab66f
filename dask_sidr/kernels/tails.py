"""Keep the values at one end of each group as its cells go by.

That is all that a high or a low quantile needs. A group has room for more values than it must
keep, and a cell goes in only if it is beyond the group's *bound*. When the room is full, the bound
moves out as far as the tail allows. So ever fewer cells cost more than one comparison. A value
that equals the bound is not kept: all places of the tail past the kept values have that value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sidr.kernels import simd, workspace
from dask_sidr.kernels.compiled import inlined_step, run, step, u
from dask_sidr.kernels.ranks import Tail, Wanted, blend, enough, mirrored, position
from dask_sidr.kernels.rows import Rows, gather, rows_for
from dask_sidr.kernels.selection import pair, present
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, laid_out

# A larger room is thinned less often, but is more to hold and to send.
_ROOM_RATIO = 1.375
_MOST_TRIES = 7


class Kept(NamedTuple):
    """For each group: its room, how much of that is filled, its bound and its valid cells."""

    rooms: np.ndarray
    filled: np.ndarray
    bounds: np.ndarray
    counts: np.ndarray


@inlined_step
def _beyond(cells: np.ndarray, i: int, stop: int, bound: float, sign: int) -> int:
    """Return a bit for each cell of the vector at ``i`` that is further out than the bound.

    That is below it if ``sign`` is positive, and otherwise above it. Cells from ``stop`` on are
    left out.
    """
    bits = simd.less(cells, i, bound) if sign > 0 else simd.greater(cells, i, bound)
    return bits & present(stop - i)


@inlined_step
def _pack_beyond(
    cells: np.ndarray, start: int, stop: int, bound: float, sign: int, room: np.ndarray, n: int
) -> int:
    """Append the cells that are beyond the bound to ``room[:n]``, and return its new length."""
    for i in range(start, stop, LANES):
        bits = _beyond(cells, i, stop, bound, sign)
        simd.pack(cells, i, bits, room, n)
        n += simd.count_bits(bits)
    return n


@step
def _pair_among(kept: Kept, g: int, low: int, high: int, work: np.ndarray) -> tuple[float, float]:
    """Return the values at two equal or neighbouring ranks among those kept for group ``g``.

    A rank just outside the kept values gives the group's bound.
    """
    n = kept.filled[g]
    a = b = float(kept.bounds[g])
    if high >= 0 and low < n and n:
        x, y = pair(kept.rooms[g], n, max(low, 0), min(high, n - 1), work)
        a, b = x if low >= 0 else a, y if high < n else b
    return a, b


@inlined_step
def _count_beyond(room: np.ndarray, n: int, bound: float, sign: int) -> int:
    """Return how many of ``room[:n]`` are further out than the bound."""
    count, whole = 0, n - n % LANES
    for i in range(0, whole, LANES):
        count += simd.count_bits(_beyond(room, i, i + LANES, bound, sign))
    return count + simd.count_bits(_beyond(room, whole, n, bound, sign))


@step
def _next_bound(room: np.ndarray, n: int, tail: Tail, work: np.ndarray) -> float:
    """Return a threshold that the most extreme values in ``room[:n]`` pass, and few others.

    ``tail`` says how many values must pass, and whether they are the largest or the smallest. The
    caller drops the values that do not pass. ``work`` is scratch space.

    Counting is far quicker than selecting, so the secant method gets a few tries first.
    """
    slack = (n - tail.length) // 16
    target, x, y = tail.length + slack, np.inf, -np.inf
    for i in range(4):
        x, y = min(x, room[i * n // 4]), max(y, room[i * n // 4])
    at_x = _count_beyond(room, n, x, tail.sign)
    for _ in range(_MOST_TRIES):
        at_y = _count_beyond(room, n, y, tail.sign)
        if abs(at_y - target) <= slack:
            return y
        if at_y == at_x:
            break
        x, y, at_x = y, y + (target - at_y) * (y - x) / (at_y - at_x), at_y
    last = mirrored(tail.length - 1, n, tail.sign)
    return pair(room, n, last, last, work)[0]


@inlined_step
def _move_bound(kept: Kept, g: int, bound: float, sign: int) -> None:
    """Set the bound of group ``g``, and drop its kept values that are not beyond it."""
    room, kept.bounds[g] = kept.rooms[g], bound
    kept.filled[g] = _pack_beyond(room, 0, kept.filled[g], bound, sign, room, 0)


@inlined_step
def _take(cells: np.ndarray, size: int, tail: Tail, kept: Kept, g: int, work: np.ndarray) -> None:
    """Add ``cells[:size]`` to the tail of group ``g``, tightening its bound as its room fills."""
    room, filled, start = kept.rooms[g], kept.filled, 0
    while start < size:
        if filled[g] + 2 * LANES > len(room):
            _move_bound(kept, g, _next_bound(room, filled[g], tail, work), tail.sign)
        stop = min(start + len(room) - LANES - filled[g], size)
        filled[g] = _pack_beyond(cells, start, stop, kept.bounds[g], tail.sign, room, filled[g])
        start = stop


def _keep(
    values: np.ndarray, s: Stencil, tail: Tail, kept: Kept, rows: Rows, work: np.ndarray
) -> None:
    """Add every group's cells to its kept tail, and count the valid ones (compiled)."""
    per_outer, rooms = s.axes[-1, 1] * s.lanes, kept.rooms
    for outer in range(s.n_outer):
        n_rows, done = find_rows(s, outer), 0
        while done < per_outer:
            for k in range(gather(values, s, n_rows, done, rows)):
                g, done = outer * per_outer + done, done + 1
                cells, size, valid = rows.cells[k], rows.sizes[k], 0
                ahead = min(g + LANES, len(rooms) - 1)
                end = ahead * rooms.shape[1] + kept.filled[u(ahead)]
                for i in range(0, size, LANES):
                    simd.prefetch(rooms, end + i)
                    valid += simd.count_bits(simd.at_most(cells, i, np.inf) & present(size - i))
                kept.counts[g] += valid
                _take(cells, size, tail, kept, g, work)


def _join(rooms: np.ndarray, rest: tuple, tail: Tail, kept: Kept, work: np.ndarray) -> None:
    """Merge another ``Kept``, given as its rooms and its other fields, into ``kept`` (compiled)."""
    filled, bounds, counts = rest
    for g in range(len(rooms)):
        if bounds[g] * tail.sign < kept.bounds[g] * tail.sign:
            _move_bound(kept, g, bounds[g], tail.sign)
        _take(rooms[g], filled[g], tail, kept, g, work)
        kept.counts[g] += counts[g]


def _finish(
    sizes: np.ndarray, kept: Kept, sign: int, wanted: Wanted, work: np.ndarray, out: np.ndarray
) -> None:
    """Write each group's quantiles to ``out``, from its kept tail (compiled)."""
    for g in range(len(out)):
        n, filled = kept.counts[g], kept.filled[g]
        for j in range(len(wanted.q)):
            out[g, j] = np.nan
            if enough(wanted, n, sizes[g]):
                low, high, weight = position(n, wanted.q[j], wanted.method)
                # So many of the group's cells come before the kept ones.
                before = n - filled if sign < 0 else 0
                a, b = _pair_among(kept, g, low - before, high - before, work)
                out[g, j] = blend(a, b, weight, wanted.method)


def start(shape: tuple[int, ...], tail: Tail, dtype: np.dtype) -> Kept:
    """Return an empty ``Kept`` for an array of groups of ``shape``."""
    rooms = workspace.empty((*shape, room_length(tail)), dtype)
    bounds = np.full(shape, tail.sign * np.inf, dtype)
    return Kept(rooms, np.zeros(shape, np.int64), bounds, np.zeros(shape, np.int64))


def room_length(tail: Tail) -> int:
    """Return how many values a group has room for: its tail, and a margin."""
    return int(tail.length * _ROOM_RATIO) + 2 * LANES


def _flat(kept: Kept) -> Kept:
    """Return views of ``kept`` in which the groups lie along one axis."""
    return Kept(kept.rooms.reshape(-1, kept.rooms.shape[-1]), *(a.reshape(-1) for a in kept[1:]))


def _work(kept: Kept) -> np.ndarray:
    """Allocate scratch space as long as one group's room."""
    return np.empty(kept.rooms.shape[-1], kept.rooms.dtype)


def keep(kept: Kept, tail: Tail, values: np.ndarray, groups: Sequence[Ranges]) -> None:
    """Add each group's cells to its tail in the contiguous ``kept``, in place."""
    flat, layout = laid_out(values, groups)
    largest = math.prod(int(axis.sizes.max()) for axis in groups)
    rows = rows_for(layout, largest, LANES, values.dtype)
    run(_keep, flat, layout, tail, _flat(kept), rows, _work(kept))


def join(kept: Kept, tail: Tail, other: Kept) -> None:
    """Merge ``other`` into ``kept``, which is contiguous."""
    rooms, *rest = _flat(other)
    run(_join, rooms, tuple(map(np.array, rest)), tail, _flat(kept), _work(kept))


def quantiles(kept: Kept, tail: Tail, sizes: np.ndarray, wanted: Wanted) -> np.ndarray:
    """Return the quantiles, with shape (group, q), of groups whose cells have all been added.

    ``sizes`` has each group's number of cells, NaN included.
    """
    out = np.empty((kept.counts.size, len(wanted.q)))
    sizes = np.broadcast_to(sizes, kept.counts.shape).reshape(-1)
    run(_finish, sizes, _flat(kept), tail.sign, wanted, _work(kept), out)
    return out
