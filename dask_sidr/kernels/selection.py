"""Quantiles of large groups: bracket the rank by a sample, then select within the bracket.

Inner loops seldom branch on the data, since a mispredicted branch costs more than a pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import numpy as np

from dask_sidr.kernels import simd
from dask_sidr.kernels.compiled import inlined_step, run, step, u
from dask_sidr.kernels.ranks import Wanted, blend, enough, position
from dask_sidr.kernels.rows import Rows, gather, rows_for
from dask_sidr.kernels.stencil import Stencil, find_rows

signed = cast(Callable[[int], int], np.int64)

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@step
def _scatter(i: int, n: int) -> int:
    """Return the ``i``-th pseudo-random position below ``n``, for sampling cells."""
    return int(signed(u(i) * u(_GOLDEN_RATIO) >> u(12)) * 2.0**-52 * n)


@inlined_step
def present(left: int) -> int:
    """Return a bit mask of the lanes that exist in a vector that starts ``left`` cells from the
    end.
    """
    return (1 << min(left, simd.LANES)) - 1


@step
def _select(work: np.ndarray, n: int, low: int, high: int) -> tuple[float, float]:
    """Return the values at two equal or neighbouring ranks among ``work[:n]``, by quickselect.

    ``work`` is overwritten.
    """
    draw = 0
    while True:
        x, y = work[_scatter(draw + 1, n)], work[_scatter(draw + 2, n)]
        pivot, draw = max(min(x, y), min(max(x, y), work[_scatter(draw + 3, n)])), draw + 3
        below = above = kept = 0
        for i in range(0, n, simd.LANES):
            below += simd.count_bits(simd.less(work, i, pivot) & present(n - i))
            above += simd.count_bits(simd.greater(work, i, pivot) & present(n - i))
        if high >= below and low < n - above:
            break
        for i in range(0, n, simd.LANES):
            side = simd.less(work, i, pivot) if high < below else simd.greater(work, i, pivot)
            simd.pack(work, i, side & present(n - i), work, kept)
            kept += simd.count_bits(side & present(n - i))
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
    """Copy the cells from ``least`` to ``most`` to ``work``; count those below and within."""
    below = kept = 0
    for i in range(0, n, simd.LANES):
        under = simd.less(cells, i, least) & present(n - i)
        within = present(n - i) & ~(under | simd.greater(cells, i, most))
        simd.pack(cells, i, within, work, kept)
        below, kept = below + simd.count_bits(under), kept + simd.count_bits(within)
    return below, kept


@step
def _drop_nan(cells: np.ndarray, size: int) -> int:
    """Move the cells that are not NaN to the front, and return their number."""
    n = kept = 0
    for i in range(0, size, simd.LANES):
        n += simd.count_bits(simd.at_most(cells, i, np.inf) & present(size - i))
    for i in range(0, size if 0 < n < size else 0, simd.LANES):
        valid = simd.at_most(cells, i, np.inf) & present(size - i)
        simd.pack(cells, i, valid, cells, kept)
        kept += simd.count_bits(valid)
    return n


@step
def pair(cells: np.ndarray, n: int, low: int, high: int, work: np.ndarray) -> tuple[float, float]:
    """Return the values at two equal or neighbouring ranks among the first ``n`` cells.

    No cell is NaN, and ``work`` is scratch space.
    """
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
    rows: Rows,
    work: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copy out each group in turn, and write its quantiles to ``out`` by selection (compiled)."""
    cells, sizes, done = rows.cells, rows.sizes, 0
    for outer in range(s.n_outer):
        n_rows, here = find_rows(s, outer), 0
        while here < s.axes[-1, 1] * s.lanes:
            taken = gather(values, s, n_rows, here, rows)
            here += taken
            for k in range(taken):
                n = _drop_nan(cells[k], sizes[k])
                for q in wanted.q:
                    out[done] = np.nan
                    if enough(wanted, n, sizes[k]):
                        low, high, weight = position(n, q, wanted.method)
                        a, b = pair(cells[k], n, low, high, work)
                        out[done] = blend(a, b, weight, wanted.method)
                    done += 1


def quantiles(
    values: np.ndarray,
    layout: Stencil,
    largest: int,
    abreast: int,
    wanted: Wanted,
    out: np.ndarray,
) -> None:
    """Write each group's quantiles to the contiguous ``out``, by selection instead of sorting.

    A group has at most ``largest`` cells, and at most ``abreast`` groups are copied out at a time.
    """
    scratch = (
        rows_for(layout, largest, abreast, values.dtype),
        np.empty(largest + simd.LANES, values.dtype),
    )
    run(_select_groups, values, layout, wanted, *scratch, out.reshape(-1))
