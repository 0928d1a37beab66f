"""Quantiles of small groups: a sorting network that orders many groups side by side."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels.compiled import run, step
from dask_sidr.kernels.ranks import Wanted, blend, enough, position
from dask_sidr.kernels.simd import LANES, copy_valid, exchange
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

u = np.uint64


@functools.cache
def _comparators(n: int) -> np.ndarray:
    """Batcher's merge exchange. Without the pairs that reach past m, it sorts m values."""
    pairs = []
    top = 1 << max(n - 1, 1).bit_length() - 1
    p = top
    while p:
        q, r, d = top, 0, p
        while d:
            pairs += [(i, i + d) for i in range(n - d) if i & p == r]
            d, q, r = q - p, q // 2, p
        p //= 2
    return np.array(pairs, np.int64).reshape(-1, 2)


@step
def _finish(
    tile: np.ndarray,
    counts: np.ndarray,
    filled: int,
    pairs: np.ndarray,
    wanted: Wanted,
    out: np.ndarray,
    done: int,
) -> None:
    """Sort the tile's first lanes and pick their quantiles. ``counts`` has valid and all cells."""
    width, n_q, depth = counts.shape[1], len(wanted.q), 0
    for k in range(filled):
        depth = max(depth, counts[1, k])
    for c in range(len(pairs)):
        if pairs[c, 1] < depth:
            p, q = pairs[c, 0] * width, pairs[c, 1] * width
            for k in range(0, filled, LANES):
                exchange(tile, p + k, q + k)
    for j in range(n_q):
        known, low, high, weight = -1, 0, 0, 0.0
        for k in range(filled):
            n, value = counts[0, k], np.nan
            if enough(wanted, n, counts[1, k]):
                if n != known:
                    known = n
                    low, high, weight = position(n, wanted.q[j], wanted.method)
                x, y = tile[u(low * width + k)], tile[u(high * width + k)]
                value = blend(x, y, weight, wanted.method)
            out[u((done + k) * n_q + j)] = value


def _sort_tiles(
    values: np.ndarray,
    s: Stencil,
    pairs: np.ndarray,
    wanted: Wanted,
    tile: np.ndarray,
    counts: np.ndarray,
    out: np.ndarray,
) -> None:
    first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
    ptr, starts, stops, rows = s.ptr, s.starts, s.stops, s.rows
    width, valid = counts.shape[1], counts[0]
    filled = done = 0
    for outer in range(s.n_outer):
        n_rows = find_rows(s, outer)
        for g in range(first, first + n_groups):
            lo = 0
            while lo < lanes:
                taken, size = min(lanes - lo, width - filled), 0
                even = taken - taken % LANES
                for k in range(taken):
                    valid[filled + k] = 0
                for row in range(n_rows):
                    for r in range(ptr[g], ptr[g + 1]):
                        for i in range(starts[r], stops[r]):
                            at, to = rows[row] + i * lanes + lo, size * width + filled
                            for k in range(0, even, LANES):
                                copy_valid(values, at + k, tile, to + k, valid, filled + k)
                            for k in range(even, taken):
                                x = values[u(at + k)]
                                tile[u(to + k)] = x if x == x else np.inf
                                valid[u(filled + k)] += x == x
                            size += 1
                for k in range(taken):
                    counts[1, filled + k] = size
                for place in range(size, len(tile) // width):
                    for k in range(u(taken)):
                        tile[u(place * width + filled) + k] = np.inf
                lo, filled = lo + taken, filled + taken
                if filled == width or (done + filled) * len(wanted.q) == len(out):
                    _finish(tile, counts, filled, pairs, wanted, out, done)
                    filled, done = 0, done + filled


def quantiles(
    values: np.ndarray,
    groups: Sequence[Ranges],
    largest: int,
    abreast: int,
    wanted: Wanted,
    out: np.ndarray,
) -> None:
    """Fill the contiguous float64 ``out``, taking at most ``abreast`` groups at a time."""
    width = min(128 if largest <= 64 else 64, abreast, out.size // len(wanted.q))
    width = -(-width // LANES) * LANES
    # Vectors that straddle cache lines take twice as long.
    room = np.zeros(largest * width + 64, values.dtype)
    tile = room[-room.ctypes.data % 64 // room.itemsize :][: largest * width]
    scratch = tile, np.empty((2, width), np.int32)
    layout = stencil(values.shape, groups)
    flat = np.ascontiguousarray(values).reshape(-1)
    run(_sort_tiles, flat, layout, _comparators(largest), wanted, *scratch, out.reshape(-1))
