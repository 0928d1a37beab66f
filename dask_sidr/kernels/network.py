"""Quantiles of small groups, many side by side.

The groups are copied into a *tile*, a scratch array with one column (lane) for each group. A
sorting network, which is a fixed list of pairs of rows (wires) to compare and swap, then orders all
columns at once, or only the end that has the wanted ranks. Windows that move by little are kept in
order instead.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import run, step, u
from dask_sidr.kernels.ranks import Wanted, blend, enough, mirrored, position, tail
from dask_sidr.kernels.simd import LANES, exchange, gather_valid, network_step
from dask_sidr.kernels.stencil import Ranges, Stencil, find_cells, find_rows

BLOCK = 8
"""Rows that are sorted or merged in registers. Going to memory for each pair is thrice as slow."""
# With more exchanges than this for each window, sorting it afresh is quicker.
_MOST_EXCHANGES = 4
# Each step along the axis has a fixed cost, so a tile is as wide as the nearest cache allows.
_SLIDING_TILE_BYTES = 28 << 10


@functools.cache
def _comparators(n: int) -> np.ndarray:
    """Return the pairs of wires of Batcher's merge-exchange network, which sorts ``n`` values.

    Without the pairs that reach past m, it sorts m values.
    """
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


@functools.cache
def selecting(n: int, least: int) -> np.ndarray:
    """Return a short network that brings the ``least`` smallest of ``n`` values to the front,
    sorted.
    """
    if least > n.bit_length() ** 2:  # Inserting them one by one would be far longer.
        return _comparators(n)
    inserting = []
    for new in range(1, n):
        last = min(new, least) - 1
        inserting += [(last, new), *((i - 1, i) for i in range(last, 0, -1))]
    return min(_comparators(n), np.array(inserting, np.int64).reshape(-1, 2), key=len)


def _merging(low: Sequence[int], high: Sequence[int]) -> list[tuple[int, int]]:
    """Return the pairs of wires that merge two sorted runs (Batcher's odd-even merge).

    The runs' length is a power of two.
    """
    if len(low) == 1:
        return [(low[0], high[0])]
    inner = [*low[1:], *high[:-1]]
    halves = _merging(low[::2], high[::2]) + _merging(low[1::2], high[1::2])
    return halves + list(zip(inner[::2], inner[1::2], strict=True))


_sort_block = network_step(_comparators(BLOCK).tolist(), 1, BLOCK)
_merge_blocks = network_step(_merging(range(BLOCK), range(BLOCK, 2 * BLOCK)), 2, BLOCK)


@step
def sort_tile(tile: np.ndarray, width: int, filled: int, depth: int, pairs: np.ndarray) -> None:
    """Sort the first ``depth`` rows of the tile in each of its first ``filled`` columns.

    Blocks of rows are sorted first. The network ``pairs`` is then applied with a block for each
    wire and a merge for each comparison.
    """
    n_blocks, pitch = -(-depth // BLOCK), BLOCK * width
    for block in range(n_blocks):
        for k in range(0, filled, LANES):
            _sort_block(tile, (block * pitch + k,), width)
    for c in range(len(pairs)):
        if pairs[c, 1] < n_blocks:
            for k in range(0, filled, LANES):
                _merge_blocks(tile, (pairs[c, 0] * pitch + k, pairs[c, 1] * pitch + k), width)


@step
def _pick(
    tile: np.ndarray,
    counts: np.ndarray,
    filled: int,
    wanted: Wanted,
    sign: int,
    out: np.ndarray,
    done: int,
) -> None:
    """Write the quantiles of the tile's first ``filled`` columns to ``out``, after ``done`` groups.

    Each column holds a group's values times ``sign``, sorted. The two rows of ``counts`` have the
    numbers of its valid cells and of all its cells.
    """
    width, n_q, method = counts.shape[1], len(wanted.q), wanted.method
    for j in range(n_q):
        lo = 0
        while lo < filled:
            # Neighbours mostly have as many valid cells, and so the same ranks.
            n, size, hi, unlike = counts[0, lo], counts[1, lo], lo + 1, False
            for k in range(u(filled if lo == 0 else 0)):
                unlike |= (counts[0, k] != n) | (counts[1, k] != size)
            hi = filled if lo == 0 and not unlike else hi
            while hi < filled and counts[0, u(hi)] == n and counts[1, u(hi)] == size:
                hi += 1
            to = (done + lo) * n_q + j
            if enough(wanted, n, size):
                low, high, weight = position(n, wanted.q[j], method)
                x = u(mirrored(low, n, sign) * width + lo)
                y = u(mirrored(high, n, sign) * width + lo)
                for k in range(u(hi - lo)):
                    a, b = tile[x + k] * np.float32(sign), tile[y + k] * np.float32(sign)
                    out[u(to) + k * u(n_q)] = blend(a, b, weight, method)
            else:
                for k in range(hi - lo):
                    out[u(to + k * n_q)] = np.nan
            lo = hi


def _sort_tiles(
    values: np.ndarray,
    s: Stencil,
    pairs: np.ndarray,
    wanted: Wanted,
    sign: int,
    tile: np.ndarray,
    counts: np.ndarray,
    cells: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copy groups into the tile, sort it when it is full, and write their quantiles (compiled)."""
    lanes, width, valid = s.lanes, counts.shape[1], counts[0]
    filled = done = 0
    for outer in range(s.n_outer):
        n_rows = find_rows(s, outer)
        for g in range(s.axes[-1, 1]):
            size, lo = find_cells(s, n_rows, g, cells), 0
            while lo < lanes:
                taken = min(lanes - lo, width - filled)
                even = taken - taken % LANES
                for k in range(0, even, LANES):
                    to = filled + k
                    gather_valid(values, cells[:size], lo + k, tile[to:], width, valid[to:], sign)
                for k in range(even, taken):
                    n = 0
                    for c in range(size):
                        x = values[u(cells[u(c)] + lo + k)]
                        tile[u(c * width + filled + k)] = x * sign if x == x else np.inf
                        n += x == x
                    valid[filled + k] = n
                for k in range(taken):
                    counts[1, filled + k] = size
                for wire in range(size, len(tile) // width):
                    for k in range(u(taken)):
                        tile[u(wire * width + filled) + k] = np.inf
                lo, filled = lo + taken, filled + taken
                if filled == width or (done + filled) * len(wanted.q) == len(out):
                    depth = 0
                    for k in range(filled):
                        depth = max(depth, counts[1, k])
                    sort_tile(tile, width, filled, depth, pairs)
                    _pick(tile, counts, filled, wanted, sign, out, done)
                    filled, done = 0, done + filled


@step
def _take_row(
    values: np.ndarray, at: int, taken: int, to: np.ndarray, valid: np.ndarray, sign: int
) -> None:
    """Copy ``taken`` values to ``to`` with infinity for NaN, and add ``sign`` to the valid ones'
    counts.

    A ``sign`` of 0 writes only infinities.
    """
    if not sign:
        for k in range(u(taken)):
            to[k] = np.inf
        return
    for k in range(u(taken)):
        x = values[u(at) + k]
        to[k] = x if x == x else np.inf
        valid[k] += sign * (x == x)


def _slide_tiles(
    values: np.ndarray,
    s: Stencil,
    wanted: Wanted,
    tile: np.ndarray,
    counts: np.ndarray,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write quantiles of sliding windows, keeping each window sorted as it moves (compiled)."""
    first, n_groups, pitch, lanes = s.axes[-1, 0], s.axes[-1, 1], s.axes[-1, 2], s.lanes
    width, valid, entering = counts.shape[1], counts[0], ends[counts.shape[1] :]
    for outer in range(s.n_outer):
        find_rows(s, outer)
        for lane in range(0, lanes, width):
            taken, at = min(lanes - lane, width), s.rows[0] + lane
            lo = hi = 0
            for g in range(n_groups):
                start, stop = s.starts[s.ptr[first + g]], s.stops[s.ptr[first + g]]
                if start >= hi:  # It shares no cell with the window before.
                    lo = hi = start
                    for i in range(u(len(tile))):
                        tile[i] = np.inf
                    for k in range(width):
                        valid[k] = 0
                while lo < start or hi < stop:
                    leaves, enters = int(lo < start), int(hi < stop)
                    _take_row(values, at + lo * pitch, taken, ends, valid, -leaves)
                    _take_row(values, at + hi * pitch, taken, entering, valid, enters)
                    depth = hi - lo + (enters > leaves)
                    for k in range(0, taken, LANES):
                        exchange(tile, k, width, depth, ends)
                    lo, hi = lo + leaves, hi + enters
                for k in range(u(taken)):
                    counts[1, k] = hi - lo
                _pick(tile, counts, taken, wanted, 1, out, (outer * n_groups + g) * lanes + lane)


def slides(s: Stencil, groups: Sequence[Ranges]) -> bool:
    """Return whether the groups are windows along one axis that each move on by a few cells."""
    along = groups[len(s.axes) - 1]
    n_groups, starts, stops = len(along.ptr) - 1, along.starts, along.stops
    if len(s.rows) > 1 or s.lanes < LANES // 2 or len(starts) != n_groups:
        return False
    onwards = (np.diff(starts) >= 0) & (np.diff(stops) >= 0)
    entering = stops - np.maximum(starts, np.append(0, stops[:-1]))
    return bool(onwards.all() and entering.sum() <= _MOST_EXCHANGES * n_groups)


def sliding_quantiles(
    values: np.ndarray,
    layout: Stencil,
    largest: int,
    abreast: int,
    wanted: Wanted,
    out: np.ndarray,
) -> None:
    """Write the quantiles of windows for which ``slides`` is true to the contiguous ``out``.

    A window has at most ``largest`` cells, and about ``abreast`` of them are kept sorted at a time.
    """
    fitting = _SLIDING_TILE_BYTES // ((largest + 1) * values.itemsize)
    width = -(-min(max(fitting, 2 * LANES), 16 * LANES, abreast) // LANES) * LANES
    tile, ends = (workspace.aligned(rows * width, values.dtype) for rows in (largest + 1, 2))
    counts = np.empty((2, width), np.int32)
    run(_slide_tiles, values, layout, wanted, tile, counts, ends, out.reshape(-1))


def quantiles(
    values: np.ndarray,
    layout: Stencil,
    largest: int,
    abreast: int,
    wanted: Wanted,
    out: np.ndarray,
) -> None:
    """Write each group's quantiles to the contiguous ``out``, using a sorting network.

    A group has at most ``largest`` cells, and about ``abreast`` groups are sorted at a time.
    """
    n_blocks = -(-largest // BLOCK)
    abreast = max(abreast * largest // (n_blocks * BLOCK), 1)
    width = min(128 if largest <= 64 else 64, abreast, out.size // len(wanted.q))
    width = -(-width // LANES) * LANES
    tile = workspace.aligned(n_blocks * BLOCK * width, values.dtype)
    scratch = tile, np.empty((2, width), np.int32), np.empty(largest, np.int64)
    sign, length = tail(largest, wanted)
    pairs = selecting(n_blocks, -(-length // BLOCK))
    run(_sort_tiles, values, layout, pairs, wanted, sign, *scratch, out.reshape(-1))
