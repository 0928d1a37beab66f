"""Keep the values at one end of each group as its cells go by.

That is all that a high or a low quantile needs. A group has room for more values than it must
keep, and a cell goes in only if it is beyond the group's *bound*. When the room is full, the bound
moves out as far as the tail allows. So ever fewer cells cost more than one comparison. A value
that equals the bound is not kept: all places of the tail past the kept values have that value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_sidr.kernels import simd, workspace
from dask_sidr.kernels.compiled import inlined_step, run, step
from dask_sidr.kernels.ranks import Tail, Wanted, blend, enough, mirrored, position
from dask_sidr.kernels.rows import Rows, gather, rows_for
from dask_sidr.kernels.selection import pair, present
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, laid_out

u: Any = np.uint64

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
    """A bit for each cell of one vector that is further out than the bound."""
    bits = simd.less(cells, i, bound) if sign > 0 else simd.greater(cells, i, bound)
    return bits & present(stop - i)


@inlined_step
def _pack_beyond(
    cells: np.ndarray, start: int, stop: int, bound: float, sign: int, room: np.ndarray, n: int
) -> int:
    """Put the cells that are beyond the bound after the first ``n`` in the room, and count all."""
    for i in range(start, stop, LANES):
        bits = _beyond(cells, i, stop, bound, sign)
        simd.pack(cells, i, bits, room, n)
        n += simd.count_bits(bits)
    return n


@step
def _pair_among(kept: Kept, g: int, low: int, high: int, work: np.ndarray) -> tuple[float, float]:
    """The values of two equal or neighbouring ranks among the kept ones, or just outside them."""
    n = kept.filled[g]
    a = b = float(kept.bounds[g])
    if high >= 0 and low < n and n:
        x, y = pair(kept.rooms[g], n, max(low, 0), min(high, n - 1), work)
        a, b = x if low >= 0 else a, y if high < n else b
    return a, b


@inlined_step
def _count_beyond(room: np.ndarray, n: int, bound: float, sign: int) -> int:
    count, whole = 0, n - n % LANES
    for i in range(0, whole, LANES):
        count += simd.count_bits(_beyond(room, i, i + LANES, bound, sign))
    return count + simd.count_bits(_beyond(room, whole, n, bound, sign))


@step
def _next_bound(room: np.ndarray, n: int, tail: Tail, work: np.ndarray) -> float:
    """A bound that keeps the tail and little more.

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
    room, kept.bounds[g] = kept.rooms[g], bound
    kept.filled[g] = _pack_beyond(room, 0, kept.filled[g], bound, sign, room, 0)


@inlined_step
def _take(cells: np.ndarray, size: int, tail: Tail, kept: Kept, g: int, work: np.ndarray) -> None:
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
    filled, bounds, counts = rest
    for g in range(len(rooms)):
        if bounds[g] * tail.sign < kept.bounds[g] * tail.sign:
            _move_bound(kept, g, bounds[g], tail.sign)
        _take(rooms[g], filled[g], tail, kept, g, work)
        kept.counts[g] += counts[g]


def _finish(
    sizes: np.ndarray, kept: Kept, sign: int, wanted: Wanted, work: np.ndarray, out: np.ndarray
) -> None:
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
    """The state of groups that have seen nothing."""
    rooms = workspace.empty((*shape, room_length(tail)), dtype)
    bounds = np.full(shape, tail.sign * np.inf, dtype)
    return Kept(rooms, np.zeros(shape, np.int64), bounds, np.zeros(shape, np.int64))


def room_length(tail: Tail) -> int:
    return int(tail.length * _ROOM_RATIO) + 2 * LANES


def _flat(kept: Kept) -> Kept:
    return Kept(kept.rooms.reshape(-1, kept.rooms.shape[-1]), *(a.reshape(-1) for a in kept[1:]))


def _work(kept: Kept) -> np.ndarray:
    return np.empty(kept.rooms.shape[-1], kept.rooms.dtype)


def keep(kept: Kept, tail: Tail, values: np.ndarray, groups: Sequence[Ranges]) -> None:
    """Take each group's cells into ``kept``, which is contiguous."""
    flat, layout = laid_out(values, groups)
    largest = math.prod(int(axis.sizes.max()) for axis in groups)
    rows = rows_for(layout, largest, LANES, values.dtype)
    run(_keep, flat, layout, tail, _flat(kept), rows, _work(kept))


def join(kept: Kept, tail: Tail, other: Kept) -> None:
    """Merge ``other`` into ``kept``, which is contiguous."""
    rooms, *rest = _flat(other)
    run(_join, rooms, tuple(map(np.array, rest)), tail, _flat(kept), _work(kept))


def quantiles(kept: Kept, tail: Tail, sizes: np.ndarray, wanted: Wanted) -> np.ndarray:
    """Those of groups that have seen all their cells, of which they have ``sizes``."""
    out = np.empty((kept.counts.size, len(wanted.q)))
    sizes = np.broadcast_to(sizes, kept.counts.shape).reshape(-1)
    run(_finish, sizes, _flat(kept), tail.sign, wanted, _work(kept), out)
    return out
