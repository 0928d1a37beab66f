"""Quantiles of large groups: bracket the rank by a sample, then select within the bracket.

No inner loop branches on the data, since a mispredicted branch costs more than a pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_sidr.kernels.compiled import run, step
from dask_sidr.kernels.ranks import Wanted, blend, enough, position
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

u: Any = np.uint64
signed: Any = np.int64

# The most groups gathered together: one cache line of float32.
_LANES = 16


@step
def _scatter(i: int, n: int) -> int:
    """A position below ``n`` that no period in the data keeps pace with."""
    return int((i * 0.6180339887498949) % 1.0 * n)


@step
def _select(work: np.ndarray, n: int, rank: int) -> float:
    """Put the value of ``rank`` in its place, with none larger before it and none smaller after."""
    lo, hi, draw = 0, n, 0
    while hi - lo > 1:
        x = work[lo + _scatter(draw + 1, hi - lo)]
        y = work[lo + _scatter(draw + 2, hi - lo)]
        z = work[lo + _scatter(draw + 3, hi - lo)]
        pivot, draw = max(min(x, y), min(max(x, y), z)), draw + 3
        edge = u(lo)
        for i in range(u(lo), u(hi)):
            x = work[i]
            work[i] = work[edge]
            work[edge] = x
            edge += u(x < pivot)
        if edge == u(lo):  # The pivot is the least, so set aside all that equal it.
            for i in range(u(lo), u(hi)):
                x = work[i]
                work[i] = work[edge]
                work[edge] = x
                edge += u(x <= pivot)
            if u(rank) < edge:
                break
        if u(rank) < edge:
            hi = signed(edge)
        else:
            lo = signed(edge)
    return work[rank]


@step
def _pair(cells: np.ndarray, n: int, low: int, high: int, work: np.ndarray) -> tuple[float, float]:
    """The values of two equal or neighbouring ranks among the first ``n`` cells."""
    below, inside = 0, u(0)
    if n > 256:
        n_sample = int(n ** (2 / 3) / 2)
        for i in range(n_sample):
            work[i] = cells[_scatter(i + 1, n)]
        p = low / n
        margin = 2.5 * np.sqrt(n_sample * p * (1 - p)) + 2
        first, last = int(np.floor(p * n_sample - margin)), int(p * n_sample + margin)
        bounds = work[n_sample : n_sample + 2]
        bounds[0] = _select(work, n_sample, first) if first >= 0 else -np.inf
        bounds[1] = _select(work, n_sample, last) if last < n_sample else np.inf
        least, most = bounds[0], bounds[1]
        for i in range(u(n)):
            below += cells[i] < least
        for i in range(u(n)):
            x = cells[i]
            work[inside] = x
            inside += u((x >= least) & (x <= most))
    kept = signed(inside)
    if low < below or high >= below + kept:  # The bracket missed.
        for i in range(n):
            work[i] = cells[i]
        below, kept = 0, n
    a = b = _select(work, kept, low - below)
    if high > low:
        b = work[high - below]
        for i in range(high - below, kept):
            b = min(b, work[i])
    return a, b


def _select_groups(
    values: np.ndarray,
    s: Stencil,
    wanted: Wanted,
    cells: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> None:
    first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
    ptr, starts, stops, rows = s.ptr, s.starts, s.stops, s.rows
    done = 0
    for outer in range(s.n_outer):
        n_rows = find_rows(s, outer)
        for g in range(first, first + n_groups):
            for lo in range(0, lanes, len(cells)):
                taken, size = min(lanes - lo, len(cells)), u(0)
                for r in range(ptr[g], ptr[g + 1]):
                    length = u(stops[r] - starts[r])
                    for row in range(n_rows):
                        at = u(rows[u(row)] + starts[r] * lanes + lo)
                        if lanes == 1:
                            for i in range(length):
                                cells[0, size + i] = values[at + i]
                        else:
                            for i in range(length):
                                for k in range(u(taken)):
                                    cells[k, size + i] = values[at + i * u(lanes) + k]
                        size += length
                for k in range(taken):
                    group, n = cells[k], 0
                    for i in range(size):
                        n += group[i] == group[i]
                    if 0 < n < signed(size):
                        place = u(0)
                        for i in range(size):
                            x = group[i]
                            group[place] = x
                            place += u(x == x)
                    for q in wanted.q:
                        out[done] = np.nan
                        if enough(wanted, n, signed(size)):
                            low, high, weight = position(n, q, wanted.method)
                            a, b = _pair(group, n, low, high, work)
                            out[done] = blend(a, b, weight, wanted.method)
                        done += 1


def quantiles(
    values: np.ndarray,
    groups: Sequence[Ranges],
    largest: int,
    abreast: int,
    wanted: Wanted,
    out: np.ndarray,
) -> None:
    """Fill the contiguous float64 ``out``, taking at most ``abreast`` groups at a time."""
    layout = stencil(values.shape, groups)
    # An odd pitch keeps the groups' rows out of each other's cache sets.
    cells = np.empty((min(layout.lanes, _LANES, abreast), largest + 17), values.dtype)
    work = np.empty(largest + 1, values.dtype)
    flat = np.ascontiguousarray(values).reshape(-1)
    run(_select_groups, flat, layout, wanted, cells, work, out.reshape(-1))
