"""Mergeable statistics, and the three loops that serve them all: fold, merge and slide.

A state is two numbers and the count of valid cells. ``join`` merges two states; ``add`` takes in
one valid cell.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import run, step
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

State = tuple[np.ndarray, np.ndarray, np.ndarray]

_SLIDE_LANES = 256
_NOT_A_TIME = np.iinfo(np.int64).min
u = np.uint64  # Unsigned indices spare numba its test for negative ones, which blocks SIMD.


@step
def _is_number(x: Any) -> bool:
    return x == x


@step
def _is_time(x: Any) -> bool:
    return x != _NOT_A_TIME


@step
def _add_total(a: Any, b: Any, n: Any, x: Any) -> tuple:
    return a + x, b


@step
def _join_total(a: Any, b: Any, n: Any, a2: Any, b2: Any, n2: Any) -> tuple:
    return a + a2, b


@step
def _add_least(a: Any, b: Any, n: Any, x: Any) -> tuple:
    return (a if a < x else x), b


@step
def _join_least(a: Any, b: Any, n: Any, a2: Any, b2: Any, n2: Any) -> tuple:
    return _add_least(a, b, n, a2)


@step
def _add_most(a: Any, b: Any, n: Any, x: Any) -> tuple:
    return (a if a > x else x), b


@step
def _join_most(a: Any, b: Any, n: Any, a2: Any, b2: Any, n2: Any) -> tuple:
    return _add_most(a, b, n, a2)


@step
def _add_spread(mean: Any, squares: Any, n: Any, x: Any) -> tuple:
    moved = mean + (x - mean) / (n + 1.0)
    return moved, squares + ((x - mean) * (x - moved).conjugate()).real


@step
def _join_spread(mean: Any, squares: Any, n: Any, mean2: Any, squares2: Any, n2: Any) -> tuple:
    gap, share = mean2 - mean, n2 / max(n + n2 + 0.0, 1.0)
    return mean + gap * share, squares + squares2 + (gap * (n * share) * gap.conjugate()).real


@step
def _the_identity(a: Any, identity: Any) -> Any:
    return identity


@step
def _the_mean(a: Any, identity: Any) -> Any:
    return a


@step
def _load(array: np.ndarray, i: Any) -> float:
    return array[i]


@step
def _store(array: np.ndarray, i: Any, value: float) -> None:
    array[i] = value


@step
def _no_load(array: np.ndarray, i: Any) -> float:
    return 0.0


@step
def _no_store(array: np.ndarray, i: Any, value: float) -> None:
    pass


@step
def _count_of_state(first: np.ndarray, counts: np.ndarray, i: Any) -> int:
    return counts[i]


@step
def _count_of_number(first: np.ndarray, counts: np.ndarray, i: Any) -> np.int8:
    return np.int8(_is_number(first[i]))


class Monoid(NamedTuple):
    """The steps of one statistic.

    ``neutral`` gives a cell that changes nothing. It stands in for invalid ones, since a loop
    that skipped them would not vectorise. ``load`` and ``store`` reach the second number, if any.
    """

    add: Callable
    join: Callable
    neutral: Callable = _the_identity
    load: Callable = _no_load
    store: Callable = _no_store


TOTAL = Monoid(_add_total, _join_total)
LEAST = Monoid(_add_least, _join_least)
MOST = Monoid(_add_most, _join_most)
SPREAD = Monoid(_add_spread, _join_spread, _the_mean, _load, _store)
"""The mean and the centred squares."""


@functools.cache
def _folder(monoid: Monoid, valid: Callable) -> Callable:
    add, _, neutral, load, store = monoid

    def fold(
        values: np.ndarray,
        s: Stencil,
        A: np.ndarray,
        B: np.ndarray,
        N: np.ndarray,
        identity: np.ndarray,
    ) -> None:
        nothing = identity[0]
        first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
        ptr, starts, stops, rows = s.ptr, s.starts, s.stops, s.rows
        for outer in range(s.n_outer):
            n_rows = find_rows(s, outer)
            if lanes == 1:
                for row in range(n_rows):
                    for g in range(n_groups):
                        out = u(outer * n_groups + g)
                        a, b, n = A[out], load(B, out), N[out]
                        for r in range(ptr[u(first + g)], ptr[u(first + g + 1)]):
                            for i in range(rows[u(row)] + starts[u(r)], rows[u(row)] + stops[u(r)]):
                                if valid(values[u(i)]):
                                    a, b = add(a, b, n, values[u(i)])
                                    n += 1
                        A[out], N[out] = a, n
                        store(B, out, b)
                continue
            for g in range(n_groups):
                for lo in range(0, lanes, 2048):  # Keeps the state in the nearest cache.
                    to, width = u((outer * n_groups + g) * lanes + lo), u(min(lanes - lo, 2048))
                    for row in range(n_rows):
                        for r in range(ptr[first + g], ptr[first + g + 1]):
                            for i in range(starts[r], stops[r]):
                                at = u(rows[row] + i * lanes + lo)
                                for k in range(width):
                                    x, a, b = values[at + k], A[to + k], load(B, to + k)
                                    y = x if valid(x) else neutral(a, nothing)
                                    A[to + k], b = add(a, b, N[to + k], y)
                                    store(B, to + k, b)
                                    N[to + k] += valid(x)

    return fold


@functools.cache
def _merger(monoid: Monoid) -> Callable:
    _, join, _, load, store = monoid

    def merge(
        A2: np.ndarray, B2: np.ndarray, N2: np.ndarray, A: np.ndarray, B: np.ndarray, N: np.ndarray
    ) -> None:
        for i in range(len(A)):
            A[i], b = join(A[i], load(B, i), N[i], A2[i], load(B2, i), N2[i])
            store(B, i, b)
            N[i] += N2[i]

    return merge


@functools.cache
def _slider(monoid: Monoid, count: Callable) -> Callable:
    _, join, _, load, store = monoid
    numbers = count is _count_of_number

    def slide(
        A1: np.ndarray,
        rest: tuple[np.ndarray, np.ndarray],
        runs: np.ndarray,
        shape: tuple[int, int, int],
        A: np.ndarray,
        B: np.ndarray,
        N: np.ndarray,
        spare: tuple[np.ndarray, np.ndarray, np.ndarray],
    ) -> None:
        # A window is a suffix of the cells before a pivot, joined with a prefix of those after
        # it. Nothing is ever subtracted, so cells that have left it leave no residue.
        n_outer, length, lanes = shape
        (B1, N1), (A2, B2, N2) = rest, spare
        block, nothing = min(lanes, _SLIDE_LANES), A2[0]
        # Row 0 of the spare state stays empty. The prefix alternates between rows 1 and 2, since
        # an update in place would not vectorise. The suffixes follow.
        for outer in range(n_outer):
            for lo in range(0, lanes, block):
                width = u(min(lanes - lo, block))
                pivot = reach = prefix = 0
                for g in range(runs.shape[1]):
                    start, stop = runs[0, g], runs[1, g]
                    rebuild = start >= pivot
                    if rebuild:
                        pivot, reach, prefix = stop, stop, 0
                    for j in range(stop - start if rebuild else stop - reach):
                        if rebuild:
                            i, to, before = stop - 1 - j, j + 3, j + 2 if j else 0
                        else:
                            i, to, before = reach + j, prefix % 2 + 1, prefix
                            prefix = to
                        i = i if i < length else i % length
                        at = u((outer * length + i) * lanes + lo)
                        p, q = u(to * block), u(before * block)
                        for k in range(width):
                            x, n2 = A1[at + k], count(A1, N1, at + k)
                            a, b, n = A2[q + k], load(B2, q + k), N2[q + k]
                            y = x if n2 else nothing
                            # A lone number has no spread, unless it is infinite.
                            b2 = abs(y - y) if numbers else load(B1, at + k)
                            A2[p + k], b = join(a, b, n, y, b2, n2)
                            store(B2, p + k, b)
                        for k in range(width):
                            N2[p + k] = N2[q + k] + count(A1, N1, at + k)
                    reach = stop
                    p, q = u((pivot - start + 2) * block), u(prefix * block)
                    at = u((outer * runs.shape[1] + g) * lanes + lo)
                    for k in range(width):
                        n, n2 = N2[p + k], N2[q + k]
                        a, b = A2[p + k], load(B2, p + k)
                        A[at + k], b = join(a, b, n, A2[q + k], load(B2, q + k), n2)
                        store(B, at + k, b)
                    for k in range(width):
                        N[at + k] = N2[p + k] + N2[q + k]

    return slide


def identity(monoid: Monoid, dtype: np.dtype) -> Any:
    """The first number of a state that has seen nothing."""
    if monoid not in (LEAST, MOST):
        return 0
    bounds = (np.iinfo(dtype).max, np.iinfo(dtype).min) if dtype.kind in "iu" else (np.inf, -np.inf)
    return bounds[monoid is MOST]


def _flat(state: State) -> tuple[np.ndarray, ...]:
    return tuple(array.reshape(-1) for array in state)


def fold(monoid: Monoid, state: State, values: np.ndarray, groups: Sequence[Ranges]) -> None:
    """Take each group's valid cells into its state, which is contiguous."""
    dates = values.dtype.kind in "mM"
    flat = np.ascontiguousarray(values).reshape(-1)
    loop = _folder(monoid, _is_time if dates else _is_number)
    flat = flat.view(np.int64) if dates else flat
    nothing = np.full(1, identity(monoid, flat.dtype), flat.dtype)
    run(loop, flat, stencil(values.shape, groups), *_flat(state), nothing)


def merge(monoid: Monoid, state: State, other: State) -> None:
    """Join ``other`` into ``state``, which is contiguous."""
    rest = (np.require(array, requirements=["C", "W"]) for array in _flat(other)[1:])
    run(_merger(monoid), other[0].reshape(-1), *rest, *_flat(state))


def slide(
    monoid: Monoid,
    start: Callable[[tuple[int, ...]], State],
    cells: State | np.ndarray,
    axis: int,
    runs: tuple[np.ndarray, np.ndarray],
) -> State:
    """Join the cells in each advancing run along ``axis``, in constant time per cell.

    A cell is a state or a number. ``start`` makes empty states of a given shape.
    """
    first = cells if isinstance(cells, np.ndarray) else cells[0]
    before, length, after = first.shape[:axis], first.shape[axis], first.shape[axis + 1 :]
    lanes, size = math.prod(after), (*before, len(runs[0]), *after)
    spare = start((int((runs[1] - runs[0]).max()) + 3, min(lanes, _SLIDE_LANES)))
    a, b, n = (workspace.empty((*size, *like.shape[2:]), like.dtype) for like in spare)
    if isinstance(cells, np.ndarray):
        loop, rest = _slider(monoid, _count_of_number), spare
    else:
        loop, rest = _slider(monoid, _count_of_state), cells
    geometry = np.stack(runs), (math.prod(before), length, lanes)
    run(loop, first.reshape(-1), _flat(rest)[1:], *geometry, *_flat((a, b, n)), _flat(spare))
    return a, b, n
