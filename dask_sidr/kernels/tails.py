"""Keep the values at one end of each group as its cells go by.

That is all that a high or a low quantile needs. Values are multiplied by the tail's sign, so it is
always the least that are kept. A group has room for more values than it must keep, and a cell goes
in only if it is below the group's *bound*. When the room is full, the bound moves down as far as
the tail allows. So ever fewer cells cost more than one comparison. A value that equals the bound
is not kept: all places of the tail past the kept values have that value.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dask_sidr.kernels import simd
from dask_sidr.kernels.compiled import inlined_step, loop, step, u
from dask_sidr.kernels.ranks import Tail, Wanted, blend, enough, mirrored, position
from dask_sidr.kernels.rows import gather
from dask_sidr.kernels.selection import count_valid, pair, present
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import Stencil, find_rows

Array = np.ndarray
_MOST_TRIES = 7


class Kept(NamedTuple):
    """The least values seen so far in each group, from which a quantile near 0 or 1 is found.

    For each group: a buffer, how much of that is filled, the bound that a value must be below to be
    kept, and the number of valid cells seen.
    """

    rooms: Array
    filled: Array
    bounds: Array
    counts: Array


@inlined_step
def _append(cells: Array, sign: int, bound: float, room: Array, n: int) -> int:
    """Append to ``room[:n]`` the values of ``cells * sign`` that are below ``bound``.

    Return the new length. Both arrays must have space for a SIMD vector after their ends.
    """
    for i in range(0, len(cells), LANES):
        some = simd.multiply(simd.load(cells, i), np.float32(sign))
        n = simd.pack(room, n, some, simd.less(some, bound) & present(len(cells) - i))
    return n


@inlined_step
def _count_below(room: Array, n: int, bound: float) -> int:
    """Return how many of ``room[:n]`` are below the bound."""
    count = 0
    for i in range(0, n, LANES):
        count += simd.count_bits(simd.less(simd.load(room, i), bound) & present(n - i))
    return count


@step
def _next_bound(room: Array, n: int, length: int, work: Array) -> float:
    """Return a bound that the ``length`` least of ``room[:n]`` do not exceed, and most others do.

    Counting is far quicker than selecting, so the secant method gets a few tries first. ``work``
    is scratch space.
    """
    slack = (n - length) // 16
    target, x, y = length + slack, np.inf, -np.inf
    for i in range(4):
        x, y = min(x, room[i * n // 4]), max(y, room[i * n // 4])
    at_x = _count_below(room, n, x)
    for _ in range(_MOST_TRIES):
        at_y = _count_below(room, n, y)
        if abs(at_y - target) <= slack:
            return y
        if at_y == at_x:
            break
        x, y, at_x = y, y + (target - at_y) * (y - x) / (at_y - at_x), at_y
    return pair(room, n, length - 1, length - 1, work)[0]


@inlined_step
def _move_bound(kept: Kept, g: int, bound: float) -> None:
    """Lower the cut-off for the least values that group ``g`` keeps; drop those not below it."""
    room, kept.bounds[g] = kept.rooms[g], bound
    kept.filled[g] = _append(room[: kept.filled[g]], 1, bound, room, 0)


@inlined_step
def _take(cells: Array, sign: int, length: int, kept: Kept, g: int, work: Array) -> None:
    """Add ``cells * sign`` to the buffer in which group ``g`` keeps its ``length`` least values.

    Only values below the group's cut-off go in, and that is lowered whenever the buffer is full.
    ``work`` is scratch space.
    """
    room, filled = kept.rooms[g], kept.filled
    while len(cells):
        if filled[g] + 2 * LANES > len(room):
            _move_bound(kept, g, _next_bound(room, filled[g], length, work))
        free = len(room) - LANES - 1 - filled[g]  # A vector must fit after the bound too.
        filled[g] = _append(cells[:free], sign, kept.bounds[g], room, filled[g])
        cells = cells[free:]


@loop
def keep(values: Array, s: Stencil, tail: Tail, kept: Kept, scratch: tuple, work: Array) -> None:
    """Update the least or greatest values kept for each group with its cells in ``values``.

    ``tail`` says which end and how many, and ``s`` where the groups lie in the flat ``values``.
    Valid cells are counted too. ``scratch`` comes from ``rows.scratch``, and ``work`` is scratch
    space as long as one group's buffer.
    """
    (rows, sizes, _), per_outer = scratch, s.n_groups * s.lanes
    for outer in range(s.n_outer):
        n_rows, done = find_rows(s, outer), 0
        while done < per_outer:
            for k in range(gather(values, s, n_rows, done, *scratch)):
                g, done = outer * per_outer + done, done + 1
                ahead = u(min(g + LANES, len(kept.rooms) - 1))
                for i in range(0, sizes[k], LANES):
                    simd.prefetch(kept.rooms[ahead], kept.filled[ahead] + i)
                kept.counts[g] += count_valid(rows[k], sizes[k])
                _take(rows[k, : sizes[k]], tail.sign, tail.length, kept, g, work)


@loop
def join(
    rooms: Array, filled: Array, bounds: Array, counts: Array, tail: Tail, kept: Kept, work: Array
) -> None:
    """Merge the extreme values that were kept from other cells of the same groups into ``kept``.

    The first four arrays are the fields of another `Kept`. ``tail`` says how many values a group
    must keep, and ``work`` is scratch space as long as one group's buffer.
    """
    for g in range(len(rooms)):
        if bounds[g] < kept.bounds[g]:
            _move_bound(kept, g, bounds[g])
        _take(rooms[g, : filled[g]], 1, tail.length, kept, g, work)
        kept.counts[g] += counts[g]


@loop
def quantiles(sizes: Array, kept: Kept, sign: int, wanted: Wanted, work: Array, out: Array) -> None:
    """Write each group's quantiles to a row of ``out``, from the extreme values that were kept.

    Those are the least (``sign`` 1) or greatest (-1) of all its cells. ``sizes`` has each group's
    number of cells, NaN included. ``work`` is scratch space as long as one group's buffer.
    """
    for g in range(len(out)):
        n, last = kept.counts[g], kept.filled[g]
        kept.rooms[g, last] = kept.bounds[g]
        for j in range(len(wanted.q)):
            out[g, j] = np.nan
            if enough(wanted, n, sizes[g]):
                low, high, weight = position(n, wanted.q[j], wanted.method)
                low, high = min(mirrored(low, n, sign), last), min(mirrored(high, n, sign), last)
                a, b = pair(kept.rooms[g], last + 1, min(low, high), max(low, high), work)
                a, b = (a, b) if sign > 0 else (-b, -a)
                out[g, j] = blend(a, b, weight, wanted.method)
