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

from dask_sidr.kernels import simd, workspace
from dask_sidr.kernels.compiled import inlined_step, loop, step, u
from dask_sidr.kernels.ranks import Wanted, blend, enough, mirrored, position, tail
from dask_sidr.kernels.simd import LANES, Vector
from dask_sidr.kernels.stencil import Stencil, find_cells, find_rows

Array = np.ndarray

BLOCK = 8
"""Rows that are sorted or merged in registers. Going to memory for each pair is thrice as slow."""
# With more exchanges than this for each window, sorting it afresh is quicker.
_MOST_EXCHANGES = 4
# Each step along the axis has a fixed cost, so a tile is as wide as the nearest cache allows.
_SLIDING_TILE_BYTES = 28 << 10


def _sorting(wires: range) -> list[tuple[int, int]]:
    """Return a sorting network: the pairs of positions (``wires``) to compare and swap, in order.

    It is Batcher's odd-even merge sort, for a power of two of positions. Without the pairs that
    reach past some position, it sorts those up to that one.
    """
    if len(wires) == 1:
        return []
    low, high = wires[: len(wires) // 2], wires[len(wires) // 2 :]
    return _sorting(low) + _sorting(high) + _merging(low, high)


@functools.cache
def selecting(n: int, least: int) -> Array:
    """Return a short sorting network that puts the ``least`` smallest of ``n`` values first.

    They end up sorted. Each row of the result is a pair of positions to compare and swap.
    """
    pairs = [pair for pair in _sorting(range(1 << (n - 1).bit_length())) if pair[1] < n]
    inserting = []
    # Inserting more than a few values one by one would be far longer.
    for new in range(1, n if least <= n.bit_length() ** 2 else 0):
        last = min(new, least) - 1
        inserting += [(last, new), *((i - 1, i) for i in range(last, 0, -1))]
    return np.array(min(pairs, inserting or pairs, key=len), np.int64).reshape(-1, 2)


def _merging(low: Sequence[int], high: Sequence[int]) -> list[tuple[int, int]]:
    """Return the pairs of positions to compare and swap in order to merge two sorted sequences.

    ``low`` and ``high`` are the sequences' positions, a power of two of each (Batcher's odd-even
    merge).
    """
    if len(low) == 1:
        return [(low[0], high[0])]
    inner = [*low[1:], *high[:-1]]
    halves = _merging(low[::2], high[::2]) + _merging(low[1::2], high[1::2])
    return halves + list(zip(inner[::2], inner[1::2], strict=True))


_sort_block = simd.network_step(_sorting(range(BLOCK)), BLOCK)
_merge_blocks = simd.network_step(_merging(range(BLOCK), range(BLOCK, 2 * BLOCK)), BLOCK)


@step
def sort_tile(tile: Array, filled: int, depth: int, pairs: Array) -> None:
    """Sort each column of ``tile[:depth, :filled]`` in place, many columns at once.

    Blocks of eight rows are sorted first. The sorting network ``pairs`` is then applied to whole
    blocks, with a merge for each comparison. It may be one that sorts only the least values.
    """
    n_blocks, width = -(-depth // BLOCK), tile.shape[1]
    pitch = BLOCK * width
    for block in range(n_blocks):
        for k in range(0, filled, LANES):
            _sort_block(tile, (block * pitch + k,), width)
    for c in range(len(pairs)):
        if pairs[c, 1] < n_blocks:
            for k in range(0, filled, LANES):
                _merge_blocks(tile, (pairs[c, 0] * pitch + k, pairs[c, 1] * pitch + k), width)


@inlined_step
def fill_columns(
    values: Array, lane: int, cells: Array, sign: int, tile: Array, column: int, valid: Array
) -> None:
    """Copy one group's values in 16 neighbouring series, times ``sign``, to 16 columns of ``tile``.

    The first series has them at the offsets ``cells + lane`` in ``values``, and goes to ``column``.
    NaN becomes infinity, so that it sorts last, as do the rows after the group's last. ``valid``
    gets each column's number of values that were not NaN.
    """
    counts, (depth, width) = simd.full_like(valid, 0.0), tile.shape
    for row in range(len(cells)):
        x = simd.load_until(values, cells[u(row)] + lane, len(values))
        x, is_number = simd.multiply(x, np.float32(sign)), simd.is_number(x)
        simd.store(tile, row * width + column, simd.where(x, is_number, np.inf))
        counts = simd.tally(counts, is_number, 1)
    for row in range(len(cells), depth):
        simd.store(tile, row * width + column, np.inf)
    simd.store(valid, column, counts)


@inlined_step
def _fill_column(
    values: Array, cells: Array, sign: int, tile: Array, column: int, valid: Array
) -> None:
    """Copy ``values[cells] * sign`` to one column of ``tile``, for sorting.

    NaN and the unused rows become infinity, and ``valid[column]`` gets the number of values that
    were not NaN. For a single series this is quicker than `fill_columns`.
    """
    n = 0
    for row in range(u(len(tile))):
        x = values[u(cells[row])] * np.float32(sign) if row < u(len(cells)) else np.float32(np.nan)
        tile[row, u(column)] = x if x == x else np.float32(np.inf)
        n += x == x
    valid[u(column)] = n


@inlined_step
def _exchange(
    tile: Array, k: int, depth: int, leaving: Vector, entering: Vector, counts: Vector
) -> Vector:
    """Replace one value by another in each of 16 sorted columns of ``tile``, keeping them sorted.

    The columns start at ``k``, and have infinity after their ``depth`` rows. NaN in ``leaving`` or
    ``entering`` stands for no value, and is infinity in the tile. Return the columns' new
    ``counts`` of valid values.
    """
    leaves, enters = simd.is_number(leaving), simd.is_number(entering)
    leaving, entering = simd.where(leaving, leaves, np.inf), simd.where(entering, enters, np.inf)
    # The larger of the entering value and the row above is the next to be placed.
    carried, own = entering, simd.load(tile, k)
    for row in range(depth):
        below = simd.load(tile, (row + 1) * tile.shape[1] + k)
        stays = simd.where(own, simd.less(own, leaving), below)
        simd.store(tile, row * tile.shape[1] + k, simd.minimum(carried, stays))
        carried, own = simd.maximum(stays, entering), below
    return simd.tally(simd.tally(counts, leaves, -1), enters, 1)


@inlined_step
def _pick(tile: Array, counts: Array, wanted: Wanted, sign: int, out: Array) -> None:
    """Write the quantiles of the first ``len(counts)`` sorted columns of ``tile`` to ``out``.

    Column ``k`` holds ``counts[k]`` of a group's values times ``sign``. A count of 0 gives NaN.
    ``out`` is flat, with each column's quantiles side by side.
    """
    n_q, lo, is_even = len(wanted.q), 0, True
    for k in range(u(len(counts))):
        is_even &= counts[k] == counts[0]
    while lo < len(counts):
        # Neighbours mostly have as many valid cells, and so the same ranks.
        n, hi = counts[lo], len(counts) if is_even else lo + 1
        while hi < len(counts) and counts[u(hi)] == n:
            hi += 1
        size, scale = max(n, 1), np.float32(sign if n else np.nan)
        for j in range(n_q):
            low, high, weight = position(size, wanted.q[j], wanted.method)
            x, y = tile[u(mirrored(low, size, sign))], tile[u(mirrored(high, size, sign))]
            for k in range(u(lo), u(hi)):
                out[k * u(n_q) + u(j)] = blend(x[k] * scale, y[k] * scale, weight, wanted.method)
        lo = hi


@loop
def _sort_tiles(
    values: Array,
    s: Stencil,
    pairs: Array,
    wanted: Wanted,
    sign: int,
    tile: Array,
    valid: Array,
    cells: Array,
    out: Array,
) -> None:
    """Write each group's quantiles to ``out``, sorting many groups at once as columns of ``tile``.

    ``s`` says where the groups lie in the flat ``values``, which are multiplied by ``sign`` and
    sorted by the network ``pairs``. ``tile``, ``valid`` (a count for each column) and ``cells``
    (the offsets of one group) are scratch space.
    """
    width, filled, depth = len(valid), 0, 0
    for outer in range(s.n_outer):
        n_rows = find_rows(s, outer)
        for g in range(s.n_groups):
            size = find_cells(s, n_rows, g, cells)
            for lane in range(0, s.lanes, LANES):
                if s.lanes == 1:
                    _fill_column(values, cells[:size], sign, tile, filled, valid)
                else:
                    fill_columns(values, lane, cells[:size], sign, tile, filled, valid)
                taken = min(s.lanes - lane, LANES)
                if not enough(wanted, 1, size):  # Some counts are too low to give a result.
                    for k in range(u(filled), u(filled + taken)):
                        valid[k] *= enough(wanted, valid[k], size)
                filled, depth = filled + taken, max(depth, size)
                is_full = filled + (1 if s.lanes == 1 else LANES) > width
                if is_full or filled * len(wanted.q) == len(out):
                    sort_tile(tile, filled, depth, pairs)
                    _pick(tile, valid[:filled], wanted, sign, out)
                    out, filled, depth = out[filled * len(wanted.q) :], 0, 0


@loop
def _slide_tiles(
    values: Array, s: Stencil, wanted: Wanted, tile: Array, valid: Array, usable: Array, out: Array
) -> None:
    """Write the quantiles of sliding windows to ``out``, keeping each window sorted as it moves.

    ``s`` says where the windows lie in the flat ``values``. ``tile`` is scratch space with a column
    for each series' window, and ``valid`` and ``usable`` for a count for each column.
    """
    width = len(valid)
    for outer in range(s.n_outer):
        find_rows(s, outer)
        for lane in range(0, s.lanes, width):
            taken, line, lo, hi = min(s.lanes - lane, width), values[s.rows[0] + lane :], 0, 0
            for g in range(s.n_groups):
                start, stop = s.starts[g], s.stops[g]
                if start >= hi:  # It shares no cell with the window before.
                    lo = hi = start
                    tile[:], valid[:] = np.inf, 0
                while lo < start or hi < stop:
                    leaves, enters = int(lo < start), int(hi < stop)
                    depth = hi - lo + (enters > leaves)
                    for k in range(0, taken, LANES):
                        old, new = lo * s.pitch + k, hi * s.pitch + k
                        leaving = simd.load_until(line, old, len(line) if leaves else old)
                        entering = simd.load_until(line, new, len(line) if enters else new)
                        counts = _exchange(tile, k, depth, leaving, entering, simd.load(valid, k))
                        simd.store(valid, k, counts)
                    lo, hi = lo + leaves, hi + enters
                for k in range(u(taken)):
                    usable[k] = valid[k] * enough(wanted, valid[k], hi - lo)
                done = (outer * s.n_groups + g) * s.lanes + lane
                _pick(tile, usable[:taken], wanted, 1, out[done * len(wanted.q) :])


def slides(s: Stencil) -> bool:
    """Return whether the groups are windows along one axis that each move on by a few cells.

    There must also be at least eight series side by side. Keeping such windows sorted as they move
    is quicker than sorting each afresh.
    """
    if len(s.rows) > 1 or s.lanes < LANES // 2 or s.ptr[s.n_groups] != s.n_groups:
        return False
    starts, stops = s.starts[: s.n_groups], s.stops[: s.n_groups]
    onwards = (np.diff(starts) >= 0) & (np.diff(stops) >= 0)
    entering = stops - np.maximum(starts, np.append(0, stops[:-1]))
    return bool(onwards.all() and entering.sum() <= _MOST_EXCHANGES * s.n_groups)


def sliding_quantiles(
    values: Array, s: Stencil, largest: int, abreast: int, wanted: Wanted, out: Array
) -> None:
    """Write the quantiles of windows that each move on by a few cells to the flat ``out``.

    ``s`` says where the windows lie in the flat ``values``, and must pass `slides`. A window has at
    most ``largest`` cells, and about ``abreast`` windows are kept sorted at a time.
    """
    fitting = _SLIDING_TILE_BYTES // ((largest + 1) * values.itemsize)
    width = -(-min(max(fitting, 2 * LANES), 16 * LANES, abreast) // LANES) * LANES
    tile = workspace.aligned((largest + 1, width), values.dtype)
    _slide_tiles(values, s, wanted, tile, np.empty(width, np.int32), np.empty(width, np.int32), out)


def quantiles(
    values: Array, s: Stencil, largest: int, abreast: int, wanted: Wanted, out: Array
) -> None:
    """Write each group's quantiles to the flat ``out``, using a sorting network.

    ``s`` says where the groups lie in the flat ``values``. A group has at most ``largest`` cells,
    and about ``abreast`` groups are sorted at a time.
    """
    n_blocks = -(-largest // BLOCK)
    abreast = max(abreast * largest // (n_blocks * BLOCK), 1)
    width = -(-min(128 if largest <= 64 else 64, abreast) // LANES) * LANES
    tile = workspace.aligned((n_blocks * BLOCK, width), values.dtype)
    scratch = tile, np.empty(width, np.int32), np.empty(largest, np.int64)
    sign, length = tail(largest, wanted)
    _sort_tiles(values, s, selecting(n_blocks, -(-length // BLOCK)), wanted, sign, *scratch, out)
