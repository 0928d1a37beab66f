"""Centred moments of two variables, or of one with weights.

A state's last axis has the fields below. The cells of one call are summed as distances from their
group's first, which takes no division and leaves a constant with no spread at all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_sidr.kernels.compiled import run, step
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

Array = np.ndarray
COUNT, WEIGHT, MEAN_X, MEAN_Y, XX, YY, XY = range(7)
FIELDS = 7
_SUMS, _LANES = 9, 256
SPARE_BYTES = 8 * _SUMS * _LANES
u = np.uint64  # Unsigned indices spare numba its test for negative ones, which blocks SIMD.


@step
def paired(x: Any, other: Any) -> tuple:
    """A cell's weight, and its second variable."""
    return 1.0, other


@step
def weighted(x: Any, other: Any) -> tuple:
    return other, 0.0


@step
def _join(state: Array, out: Any, new: tuple) -> None:
    n, w, mean_x, mean_y, xx, yy, xy = new
    state[out, COUNT] += n
    if w > 0:
        before = state[out, WEIGHT]
        share = w / (before + w)
        dx, dy = mean_x - state[out, MEAN_X], mean_y - state[out, MEAN_Y]
        state[out, WEIGHT] += w
        state[out, MEAN_X] += dx * share
        state[out, MEAN_Y] += dy * share
        state[out, XX] += xx + dx * (before * share) * dx
        state[out, YY] += yy + dy * (before * share) * dy
        state[out, XY] += xy + dx * (before * share) * dy


@step
def _join_sums(state: Array, out: Any, sums: tuple) -> None:
    n, w, x0, y0, x, y, xx, yy, xy = sums
    dx, dy = x / w, y / w
    _join(state, out, (n, w, x0 + dx, y0 + dy, xx - x * dx, yy - y * dy, xy - x * dy))


@step
def _added(sums: tuple, cell: Any, other: Any, weight: Any, second: Any) -> tuple:
    n, w, x0, y0, x, y, xx, yy, xy = sums
    valid = (cell == cell) & (other == other)
    counts = valid & (weight > 0)
    first = counts & (w == 0)
    x0, y0 = cell + 0.0 if first else x0, second + 0.0 if first else y0
    a, b = cell - x0 if counts else 0.0, second - y0 if counts else 0.0
    k = weight + 0.0 if counts else 0.0
    ka, kb = k * a, k * b
    return n + valid, w + k, x0, y0, x + ka, y + kb, xx + ka * a, yy + kb * b, xy + ka * b


@step
def _load(spare: Array, k: Any) -> tuple:
    n = u(_LANES)
    return (
        spare[k],
        spare[n + k],
        spare[u(2) * n + k],
        spare[u(3) * n + k],
        spare[u(4) * n + k],
        spare[u(5) * n + k],
        spare[u(6) * n + k],
        spare[u(7) * n + k],
        spare[u(8) * n + k],
    )


@step
def _store(spare: Array, k: Any, sums: tuple) -> None:
    n = u(_LANES)
    spare[k], spare[n + k], spare[u(2) * n + k] = sums[0], sums[1], sums[2]
    spare[u(3) * n + k], spare[u(4) * n + k], spare[u(5) * n + k] = sums[3], sums[4], sums[5]
    spare[u(6) * n + k], spare[u(7) * n + k], spare[u(8) * n + k] = sums[6], sums[7], sums[8]


@functools.cache
def _folder(kind: Callable) -> Callable:
    def fold(values: Array, others: Array, s: Stencil, spare: Array, state: Array) -> None:
        first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
        ptr, starts, stops, rows = s.ptr, s.starts, s.stops, s.rows
        nothing = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
        for outer in range(s.n_outer):
            n_rows = find_rows(s, outer)
            for g in range(n_groups):
                to = (outer * n_groups + g) * lanes
                if lanes == 1:
                    sums = nothing
                    for row in range(n_rows):
                        for r in range(ptr[first + g], ptr[first + g + 1]):
                            for i in range(rows[row] + starts[r], rows[row] + stops[r]):
                                x, other = values[u(i)], others[u(i)]
                                weight, second = kind(x, other)
                                sums = _added(sums, x, other, weight, second)
                    _join_sums(state, to, sums)
                    continue
                for lo in range(
                    0, lanes * (n_rows > 0 and ptr[first + g + 1] > ptr[first + g]), _LANES
                ):
                    width = u(min(lanes - lo, _LANES))
                    for k in range(width):
                        _store(spare, k, nothing)
                    for row in range(n_rows):
                        for r in range(ptr[first + g], ptr[first + g + 1]):
                            for i in range(starts[r], stops[r]):
                                at = u(rows[row] + i * lanes + lo)
                                for k in range(width):
                                    x, other = values[at + k], others[at + k]
                                    weight, second = kind(x, other)
                                    _store(
                                        spare, k, _added(_load(spare, k), x, other, weight, second)
                                    )
                    for k in range(width):
                        _join_sums(state, u(to + lo) + k, _load(spare, k))

    return fold


def _merge(new: Array, state: Array) -> None:
    for i in range(len(state)):
        _join(
            state, i, (new[i, 0], new[i, 1], new[i, 2], new[i, 3], new[i, 4], new[i, 5], new[i, 6])
        )


def fold(
    kind: Callable, state: Array, values: Array, others: Array, groups: Sequence[Ranges]
) -> None:
    """Take in the cells that are valid in both arrays, which are contiguous and of one shape."""
    others = others.reshape(-1).view()
    others.flags.writeable = False
    where, spare = stencil(values.shape, groups), np.empty(_SUMS * _LANES)
    run(_folder(kind), values.reshape(-1), others, where, spare, state.reshape(-1, FIELDS))


def merge(state: Array, other: Array) -> None:
    run(_merge, other.reshape(-1, FIELDS), state.reshape(-1, FIELDS))
