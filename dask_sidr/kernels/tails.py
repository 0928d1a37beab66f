"""Keep each group's least values as its cells go by, which is all that a low quantile needs.

A group has room for more values than it must keep. A cell goes in only if it is below the
group's *bound*. When the room is full, the least values stay, and the last of them is the new
bound. So ever fewer cells cost more than one comparison.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_sidr.kernels import simd
from dask_sidr.kernels.compiled import run, step
from dask_sidr.kernels.ranks import Tail
from dask_sidr.kernels.selection import select
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

u: Any = np.uint64  # Unsigned indices spare numba its test for negative ones, which blocks SIMD.

# So many groups side by side have the ends of their rooms in the nearest cache.
_ABREAST = 256


class Kept(NamedTuple):
    """For each group: its room, infinite where it is not ``filled``, and its valid cells."""

    rooms: np.ndarray
    filled: np.ndarray
    bounds: np.ndarray
    counts: np.ndarray


@step
def _thin(room: np.ndarray, length: int, work: np.ndarray) -> float:
    """Leave the ``length`` least values of a full room, and give the last."""
    for i in range(u(len(room))):
        work[i] = room[i]
    bound, n = select(work, len(room), length - 1, length - 1)[0], 0
    for i in range(u(len(room))):
        x = room[i]
        room[u(n)] = x
        n += x < bound
    for i in range(n, len(room)):
        room[u(i)] = bound if i < length else np.inf
    return bound


def _keep(
    values: np.ndarray, s: Stencil, tail: Tail, kept: Kept, work: np.ndarray, hits: np.ndarray
) -> None:
    first, n_groups, lanes, sign = s.axes[-1, 0], s.axes[-1, 1], s.lanes, np.float32(tail.sign)
    rooms, filled, bounds, counts = kept
    for outer in range(s.n_outer):
        n_rows = find_rows(s, outer)
        for g in range(n_groups):
            for lo in range(0, lanes, _ABREAST):
                to = u((outer * n_groups + g) * lanes + lo)
                for row in range(n_rows):
                    for r in range(s.ptr[first + g], s.ptr[first + g + 1]):
                        # A stretch of cells goes to a group each, or all to one group.
                        start, stop = s.starts[r], s.stops[r]
                        for i in range(start, stop, _ABREAST if lanes == 1 else 1):
                            at, n_hits = u(s.rows[row] + i * lanes + lo), u(0)
                            if lanes == 1:
                                bound, valid = bounds[to], 0
                                for k in range(u(min(stop - i, _ABREAST))):
                                    x, hits[n_hits] = values[at + k], k
                                    n_hits, valid = n_hits + u(x * sign < bound), valid + (x == x)
                                counts[to] += valid
                            else:
                                width = u(min(lanes - lo, _ABREAST))
                                for k in range(width):
                                    counts[to + k] += values[at + k] == values[at + k]
                                for k in range(width):
                                    hits[n_hits] = k
                                    n_hits += u(values[at + k] * sign < bounds[to + k])
                            for h in range(n_hits):
                                out = to if lanes == 1 else to + hits[h]
                                rooms[out, u(filled[out])] = values[at + hits[h]] * sign
                                filled[out] += 1
                                if filled[out] == rooms.shape[1]:
                                    bounds[out] = _thin(rooms[out], tail.length, work)
                                    filled[out] = tail.length


def keep(kept: Kept, tail: Tail, values: np.ndarray, groups: Sequence[Ranges]) -> None:
    """Take each group's cells, times the tail's sign, into ``kept``, which is contiguous."""
    room = kept.rooms.shape[-1]
    flat = Kept(kept.rooms.reshape(-1, room), *(array.reshape(-1) for array in kept[1:]))
    scratch = np.empty(room + simd.LANES, values.dtype), np.empty(_ABREAST, np.uint64)
    run(_keep, values.ravel(), stencil(values.shape, groups), tail, flat, *scratch)
