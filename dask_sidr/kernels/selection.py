"""Quantiles of large groups: bracket the rank by a sample, then select within the bracket.

Inner loops seldom branch on the data, since a mispredicted branch costs more than a pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_sidr.kernels import simd
from dask_sidr.kernels.compiled import run, step
from dask_sidr.kernels.ranks import Wanted, blend, enough, position
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

u: Any = np.uint64
signed: Any = np.int64

# The most groups gathered together: one cache line of float32.
_LANES = 16
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@step
def _scatter(i: int, n: int) -> int:
    """A position below ``n`` that no period in the data keeps pace with."""
    return int(signed(u(i) * u(_GOLDEN_RATIO) >> u(12)) * 2.0**-52 * n)


@step
def _select(work: np.ndarray, n: int, rank: int) -> float:
    """Put the value of ``rank`` at that index, with none larger before and none smaller after."""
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
def _keep_between(cells: np.ndarray, n: int, least: float, most: float, work: np.ndarray) -> int:
    """Copy the cells that are within the bounds to ``work``, and count them."""
    kept, whole = u(0), n - n % 64
    for lo in range(0, whole, 64):
        bits = u(0)
        for k in range(0, 64, simd.LANES):
            bits |= simd.between(cells, lo + k, least, most) << u(k)
        while bits:
            work[kept] = cells[u(lo) + simd.lowest_bit(bits)]
            kept, bits = kept + u(1), bits & (bits - u(1))
    for i in range(whole, n):
        work[kept] = cells[i]
        kept += u((cells[i] >= least) & (cells[i] <= most))
    return signed(kept)


@step
def _gather(values: np.ndarray, rows: np.ndarray, start: int, length: int, to: np.ndarray) -> None:
    """Put one run of each row end to end, in whole vectors that may write past its end."""
    last = len(values) - length - simd.LANES
    for row in range(len(rows)):
        at, slot, i = rows[u(row)] + start, row * length, 0
        while at <= last and i < length:
            simd.copy(values, at + i, to, slot + i)
            i += simd.LANES
        while i < length:
            to[u(slot + i)] = values[u(at + i)]
            i += 1


@step
def _pair(cells: np.ndarray, n: int, low: int, high: int, work: np.ndarray) -> tuple[float, float]:
    """The values of two equal or neighbouring ranks among the first ``n`` cells."""
    below = kept = 0
    if n > 256:
        n_sample = int(n ** (2 / 3) / 2)
        for i in range(n_sample):
            work[i] = cells[_scatter(i + 1, n)]
        p = low / n
        margin = 2.5 * np.sqrt(n_sample * p * (1 - p)) + 2
        first, last = int(np.floor(p * n_sample - margin)), int(p * n_sample + margin)
        bounds = work[n_sample : n_sample + 2]
        bounds[0] = _select(work, n_sample, first) if first >= 0 else -np.inf
        first = max(first, 0)
        rest = work[first:n_sample]
        bounds[1] = _select(rest, len(rest), last - first) if last < n_sample else np.inf
        least, most = bounds[0], bounds[1]
        for i in range(u(n)):
            below += cells[i] < least
        kept = _keep_between(cells, n, least, most, work)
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
                    if lanes == 1:
                        _gather(values, rows[:n_rows], starts[r], signed(length), cells[0, size:])
                        size += length * u(n_rows)
                        continue
                    for row in range(n_rows):
                        at = u(rows[u(row)] + starts[r] * lanes + lo)
                        for i in range(length):
                            for k in range(u(taken)):
                                cells[k, size + i] = values[at + i * u(lanes) + k]
                        size += length
                for k in range(taken):
                    group, n = cells[k], 0
                    for i in range(size):
                        n += group[i] == group[i]
                    if 0 < n < signed(size):
                        slot = u(0)
                        for i in range(size):
                            x = group[i]
                            group[slot] = x
                            slot += u(x == x)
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
    # An odd pitch keeps the groups' rows out of each other's cache sets, and has room for
    # a copy's overrun.
    cells = np.empty((min(layout.lanes, _LANES, abreast), largest + simd.LANES + 1), values.dtype)
    work = np.empty(largest + 1, values.dtype)
    run(_select_groups, values.ravel(), layout, wanted, cells, work, out.reshape(-1))
