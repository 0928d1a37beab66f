"""Quantiles of large groups: bracket the rank by a sample, then select within the bracket.

Inner loops seldom branch on the data, since a mispredicted branch costs more than a pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_sidr.kernels import simd
from dask_sidr.kernels.compiled import inlined_step, run, step
from dask_sidr.kernels.ranks import Wanted, blend, enough, position
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

u: Any = np.uint64
signed: Any = np.int64

# The most groups gathered together: one cache line of float32.
_LANES = simd.LANES
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@step
def _scatter(i: int, n: int) -> int:
    """A position below ``n`` that no period in the data keeps pace with."""
    return int(signed(u(i) * u(_GOLDEN_RATIO) >> u(12)) * 2.0**-52 * n)


@inlined_step
def _present(left: int) -> int:
    """A bit for each lane of a vector that starts ``left`` cells before the end."""
    return (1 << min(left, simd.LANES)) - 1


@step
def _select(work: np.ndarray, n: int, low: int, high: int) -> tuple[float, float]:
    """The values of two equal or neighbouring ranks. It keeps ever fewer cells, in place."""
    draw = 0
    while True:
        x, y = work[_scatter(draw + 1, n)], work[_scatter(draw + 2, n)]
        pivot, draw = max(min(x, y), min(max(x, y), work[_scatter(draw + 3, n)])), draw + 3
        below = above = kept = 0
        for i in range(0, n, simd.LANES):
            below += simd.count_bits(simd.less(work, i, pivot) & _present(n - i))
            above += simd.count_bits(simd.greater(work, i, pivot) & _present(n - i))
        if high >= below and low < n - above:
            break
        for i in range(0, n, simd.LANES):
            side = simd.less(work, i, pivot) if high < below else simd.greater(work, i, pivot)
            simd.pack(work, i, side & _present(n - i), work, kept)
            kept += simd.count_bits(side & _present(n - i))
        if high >= below:
            low, high = low - (n - above), high - (n - above)
        n = kept
    before, after = -np.inf, np.inf
    if low < below or high >= n - above:  # One of the two is the pivot's neighbour.
        for i in range(n):
            before = max(before, work[u(i)] if work[u(i)] < pivot else -np.inf)
            after = min(after, work[u(i)] if work[u(i)] > pivot else np.inf)
    return before if low < below else pivot, after if high >= n - above else pivot


@step
def _keep_between(
    cells: np.ndarray, n: int, least: float, most: float, work: np.ndarray
) -> tuple[int, int]:
    """Copy the cells that are within the bounds to ``work``. Count those below, and those."""
    below = kept = 0
    for i in range(0, n, simd.LANES):
        under = simd.less(cells, i, least) & _present(n - i)
        within = _present(n - i) & ~(under | simd.greater(cells, i, most))
        simd.pack(cells, i, within, work, kept)
        below, kept = below + simd.count_bits(under), kept + simd.count_bits(within)
    return below, kept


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
        second = work[n_sample + simd.LANES :]
        for i in range(n_sample):
            work[i] = second[i] = cells[_scatter(i + 1, n)]
        p = low / n
        margin = 2.5 * np.sqrt(n_sample * p * (1 - p)) + 2
        first, last = int(np.floor(p * n_sample - margin)), int(p * n_sample + margin)
        least = _select(work, n_sample, first, first)[0] if first >= 0 else -np.inf
        most = _select(second, n_sample, last, last)[0] if last < n_sample else np.inf
        below, kept = _keep_between(cells, n, least, most, work)
    if low < below or high >= below + kept:  # The bracket missed.
        below, kept = _keep_between(cells, n, -np.inf, np.inf, work)
    return _select(work, kept, low - below, high - below)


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
                        squares = length // u(_LANES) * u(_LANES if taken == _LANES else 0)
                        for i in range(u(0), squares, u(_LANES)):
                            source, to = signed(at + i * u(lanes)), signed(size + i)
                            simd.transpose(values, source, lanes, cells, to, cells.shape[1])
                        for i in range(squares, length):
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
    # a vector's overrun.
    cells = np.empty((min(layout.lanes, _LANES, abreast), largest + simd.LANES + 1), values.dtype)
    work = np.empty(largest + simd.LANES, values.dtype)
    run(_select_groups, values.ravel(), layout, wanted, cells, work, out.reshape(-1))
