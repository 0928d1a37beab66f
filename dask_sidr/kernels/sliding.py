"""Quantiles of wide sliding windows, in logarithmic time per cell.

Each line is ranked once. A Fenwick tree then counts which ranks are in the window.
"""

from __future__ import annotations

import numpy as np

from dask_sidr.kernels.compiled import loop, step
from dask_sidr.kernels.ranks import Wanted, blend, enough, position


@step
def _mark(tree: np.ndarray, ranks: np.ndarray, cell: int, cross: int, change: int) -> int:
    """Add one step of a series to a sliding window (``change`` 1), or remove it (-1).

    ``tree`` is a Fenwick tree that counts which ranks are in the window, and ``ranks`` has each
    value's rank in the series, or -1 for NaN. Step number ``cell`` has ``cross`` values. Return the
    change in the window's number of valid values.
    """
    first, marked = cell * cross % len(ranks), 0
    for i in range(first, first + cross):
        node = ranks[i] + 1
        marked += change * (node > 0)
        while 0 < node < len(tree):
            tree[node] += change
            node += node & -node
    return marked


@step
def _find(tree: np.ndarray, rank: int) -> int:
    """Return the rank in the whole series of the value that has ``rank`` in a sliding window.

    ``tree`` is a Fenwick tree that counts which of the series' ranks are in the window.
    """
    node, jump = 0, len(tree) // 2
    while jump:
        passed = tree[node + jump] <= rank
        rank -= tree[node + jump] * passed
        node += jump * passed
        jump //= 2
    return node


@loop
def _slide(
    lines: np.ndarray,
    order: np.ndarray,
    cross: int,
    runs: np.ndarray,
    wanted: Wanted,
    ranks: np.ndarray,
    tree: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the quantiles of sliding windows along each row of ``lines`` to ``out``.

    ``order`` is the rows' argsort, ``cross`` the number of values in one step, and ``runs`` the
    windows' starts and stops in steps. ``ranks`` and ``tree`` (a Fenwick tree) are scratch space.
    """
    for line in range(len(lines)):
        values, by_rank = lines[line], order[line]
        for rank in range(len(by_rank)):
            ranks[by_rank[rank]] = rank if values[by_rank[rank]] == values[by_rank[rank]] else -1
        tree[:] = 0
        lo = hi = n = 0
        for g in range(runs.shape[1]):
            start, stop = runs[0, g], runs[1, g]
            for cell in range(lo, min(start, hi)):
                n += _mark(tree, ranks, cell, cross, -1)
            for cell in range(max(start, hi), stop):
                n += _mark(tree, ranks, cell, cross, 1)
            lo, hi = start, stop
            for j in range(len(wanted.q)):
                out[line, g, j] = np.nan
                if enough(wanted, n, (stop - start) * cross):
                    low, high, weight = position(n, wanted.q[j], wanted.method)
                    a = values[by_rank[_find(tree, low)]]
                    b = values[by_rank[_find(tree, high)]] if high > low else a
                    out[line, g, j] = blend(a, b, weight, wanted.method)


def quantiles(lines: np.ndarray, runs: tuple[np.ndarray, np.ndarray], wanted: Wanted) -> np.ndarray:
    """Return the quantiles of sliding windows, with shape (line, window, q).

    ``lines`` has shape (line, step, cells of one step), and ``runs`` has the windows' starts and
    stops.
    """
    flat = lines.reshape(len(lines), -1)
    order = np.ascontiguousarray(np.argsort(flat, axis=1))
    ranks = np.empty(flat.shape[1], np.int64)
    tree = np.empty(1 << flat.shape[1].bit_length(), np.int32)
    out = np.empty((len(lines), len(runs[0]), len(wanted.q)))
    _slide(flat, order, lines.shape[2], np.stack(runs), wanted, ranks, tree, out)
    return out
