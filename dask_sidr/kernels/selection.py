"""Quantiles of large groups: bracket the rank by a sample, then select within the bracket.

Inner loops seldom branch on the data, since a mispredicted branch costs more than a pass. They
take whole vectors, so every array has room for a vector of NaN after its cells.
"""

from __future__ import annotations

import numpy as np

from dask_sidr.kernels import simd
from dask_sidr.kernels.compiled import inlined_step, loop, step, u
from dask_sidr.kernels.ranks import Wanted, blend, enough, position
from dask_sidr.kernels.rows import gather
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import Stencil, find_rows

Array = np.ndarray
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@step
def _scatter(i: int, n: int) -> int:
    """Return the ``i``-th pseudo-random position below ``n``, for sampling cells."""
    return int(np.int64(u(i) * u(_GOLDEN_RATIO) >> u(12)) * 2.0**-52 * n)


@step
def _select(work: Array, n: int, low: int, high: int) -> tuple[float, float]:
    """Return the values at two equal or neighbouring ranks among ``work[:n]``, by quickselect.

    ``work`` is overwritten.
    """
    draw = 0
    while True:
        x, y = work[_scatter(draw + 1, n)], work[_scatter(draw + 2, n)]
        pivot, draw = max(min(x, y), min(max(x, y), work[_scatter(draw + 3, n)])), draw + 3
        below = above = kept = 0
        simd.store(work, n, np.nan)
        for i in range(0, n, LANES):
            some = simd.load(work, i)
            below += simd.count_bits(simd.less(some, pivot))
            above += simd.count_bits(simd.greater(some, pivot))
        if high >= below and low < n - above:
            break
        for i in range(0, n, LANES):
            some = simd.load(work, i)
            side = simd.less(some, pivot) if high < below else simd.greater(some, pivot)
            kept = simd.pack(work, kept, some, side)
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
def _keep_between(cells: Array, n: int, least: float, most: float, work: Array) -> tuple[int, int]:
    """Copy those of ``cells[:n]`` that lie from ``least`` to ``most`` to the front of ``work``.

    Return how many lie below, and how many were copied. NaN is neither.
    """
    below = kept = 0
    simd.store(cells, n, np.nan)
    for i in range(0, n, LANES):
        some = simd.load(cells, i)
        under = simd.less(some, least)
        kept = simd.pack(work, kept, some, simd.at_most(some, most) & ~under)
        below += simd.count_bits(under)
    return below, kept


@inlined_step
def present(n: int) -> int:
    """Return a bit mask of the first ``n`` lanes of a SIMD vector, or of all if it has fewer."""
    return (1 << min(n, LANES)) - 1


@inlined_step
def count_valid(cells: Array, size: int) -> int:
    """Return how many of ``cells[:size]`` are not NaN."""
    n = 0
    for i in range(0, size, LANES):
        n += simd.count_bits(simd.is_number(simd.load(cells, i)) & present(size - i))
    return n


@step
def pair(cells: Array, n: int, low: int, high: int, work: Array) -> tuple[float, float]:
    """Return ``sorted(cells[:n])[low]`` and ``[high]``, for equal or neighbouring ranks.

    Nothing is sorted: a sample brackets the ranks, and quickselect finds them. No cell is NaN, and
    ``work`` is scratch space. The 16 cells after the first ``n`` are overwritten.
    """
    below = kept = 0
    if n > 256:
        n_sample = int(n ** (2 / 3) / 2)
        second = work[n_sample + LANES :]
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


@loop
def quantiles(
    values: Array, s: Stencil, wanted: Wanted, scratch: tuple, work: Array, out: Array
) -> None:
    """Write each group's quantiles to ``out``, by copying its cells and selecting among them.

    ``s`` says where the groups lie in the flat ``values``. ``out`` is flat too, with all the
    quantiles of one group and then those of the next. ``scratch`` has the arrays that a few groups
    at a time are copied to, and ``work`` is room for partitioning one group.
    """
    (rows, sizes, _), done = scratch, 0
    for outer in range(s.n_outer):
        n_rows, here = find_rows(s, outer), 0
        while here < s.n_groups * s.lanes:
            taken = gather(values, s, n_rows, here, *scratch)
            here += taken
            for k in range(taken):
                n = count_valid(rows[k], sizes[k])
                if 0 < n < sizes[k]:
                    _keep_between(rows[k], sizes[k], -np.inf, np.inf, rows[k])
                for q in wanted.q:
                    out[done] = np.nan
                    if enough(wanted, n, sizes[k]):
                        low, high, weight = position(n, q, wanted.method)
                        a, b = pair(rows[k], n, low, high, work)
                        out[done] = blend(a, b, weight, wanted.method)
                    done += 1
