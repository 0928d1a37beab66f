"""Mergeable statistics (monoids), and the three loops that serve them all.

The state of a group has a *main* number (the total, extreme or mean), an *extra* one (the sum of
centred squares, if needed) and the count ``n`` of valid cells. ``fold`` adds cells to states,
``merge`` joins two states, and ``slide`` gives the states of overlapping windows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import run, step, u
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, flattened, laid_out

Array = np.ndarray
State = tuple[Array, Array, Array]

SLIDE_LANES = 1024
"""So many lanes slide together. With fewer, the processor cannot fetch their cells ahead."""
_NOT_A_TIME = np.iinfo(np.int64).min


@step
def is_number(x: float) -> bool:
    """Return whether a value is not NaN."""
    return x == x


@step
def is_time(x: float) -> bool:
    """Return whether the 64-bit ticks of a date or duration are not NaT."""
    return x != _NOT_A_TIME


@step
def _add_total(main: float, extra: float, n: int, x: float) -> tuple[float, float]:
    """Return the main and extra numbers of a sum after adding the cell ``x``."""
    return main + x, extra


@step
def _join_total(
    main: float, extra: float, n: int, main2: float, extra2: float, n2: int
) -> tuple[float, float]:
    """Return the main and extra numbers of two partial sums merged."""
    return main + main2, extra


@step
def _add_least(main: float, extra: float, n: int, x: float) -> tuple[float, float]:
    """Return the main and extra numbers of a minimum after adding the cell ``x``."""
    return (main if main < x else x), extra


@step
def _join_least(
    main: float, extra: float, n: int, main2: float, extra2: float, n2: int
) -> tuple[float, float]:
    """Return the main and extra numbers of two partial minima merged."""
    return _add_least(main, extra, n, main2)


@step
def _add_most(main: float, extra: float, n: int, x: float) -> tuple[float, float]:
    """Return the state of a running maximum after it takes in the value ``x``.

    Every statistic's state is two numbers. A maximum keeps the largest value so far in ``main``,
    and uses neither ``extra`` nor the count of values ``n``.
    """
    return (main if main > x else x), extra


@step
def _join_most(
    main: float, extra: float, n: int, main2: float, extra2: float, n2: int
) -> tuple[float, float]:
    """Return the main and extra numbers of two partial maxima merged."""
    return _add_most(main, extra, n, main2)


@step
def _add_spread(mean: float, squares: float, n: int, x: float) -> tuple[float, float]:
    """Return the mean and centred squares of ``n`` cells after adding ``x`` (Welford's update)."""
    moved = mean + (x - mean) / (n + 1.0)
    return moved, squares + ((x - mean) * (x - moved).conjugate()).real


@step
def _join_spread(
    mean: float, squares: float, n: int, mean2: float, squares2: float, n2: int
) -> tuple[float, float]:
    """Return the mean and centred squares of two sets of ``n`` and ``n2`` cells merged."""
    gap, weight = mean2 - mean, n2 / max(n + n2 + 0.0, 1.0)
    return mean + gap * weight, squares + squares2 + (gap * (n * weight) * gap.conjugate()).real


@step
def _the_identity(main: float, identity: float) -> float:
    """Return ``identity``, the cell value that leaves a sum or an extreme unchanged."""
    return identity


@step
def _the_mean(main: float, identity: float) -> float:
    """Return the current mean, the cell value that leaves a mean and its squares unchanged."""
    return main


@step
def _load(array: Array, i: int) -> float:
    """Return the extra number of state ``i``, for a monoid that has one."""
    return array[i]


@step
def _store(array: Array, i: int, value: float) -> None:
    """Set the extra number of state ``i``, for a monoid that has one."""
    array[i] = value


@step
def _no_load(array: Array, i: int) -> float:
    """Return 0 in place of the extra number, for a monoid that has none."""
    return 0.0


@step
def _no_store(array: Array, i: int, value: float) -> None:
    """Do nothing, in place of storing the extra number of a monoid that has none."""


@step
def _count_of_state(mains: Array, counts: Array, i: int) -> int:
    """Return how many valid cells input ``i`` stands for, where the inputs are states."""
    return counts[i]


@step
def _count_of_number(mains: Array, counts: Array, i: int) -> np.int8:
    """Return 1 if input ``i`` is valid and 0 if it is NaN, where the inputs are plain numbers."""
    return np.int8(is_number(mains[i]))


class Monoid(NamedTuple):
    """The steps of one statistic.

    ``neutral`` gives a cell that changes nothing. It stands in for invalid ones, since a loop
    that skipped them would not vectorise. ``load`` and ``store`` reach the extra number, if any.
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
    """Return the loop that adds the cells that pass ``valid`` to their groups' states."""
    add, _, neutral, load, store = monoid

    def fold(
        values: Array, s: Stencil, mains: Array, extras: Array, counts: Array, identity: Array
    ) -> None:
        """Add every group's valid cells to its entry of the three state arrays (compiled)."""
        nothing = identity[0]
        first, n_groups, pitch, lanes = s.axes[-1, 0], s.axes[-1, 1], s.axes[-1, 2], s.lanes
        ptr, starts, stops, rows = s.ptr, s.starts, s.stops, s.rows
        for outer in range(s.n_outer):
            n_rows = find_rows(s, outer)
            if lanes == 1:
                for row in range(n_rows):
                    for g in range(n_groups):
                        out = u(outer * n_groups + g)
                        main, extra, n = mains[out], load(extras, out), counts[out]
                        for r in range(ptr[u(first + g)], ptr[u(first + g + 1)]):
                            for i in range(rows[u(row)] + starts[u(r)], rows[u(row)] + stops[u(r)]):
                                if valid(values[u(i)]):
                                    main, extra = add(main, extra, n, values[u(i)])
                                    n += 1
                        mains[out], counts[out] = main, n
                        store(extras, out, extra)
                continue
            for g in range(n_groups):
                for lo in range(0, lanes, 2048):  # Keeps the state in the nearest cache.
                    to, width = u((outer * n_groups + g) * lanes + lo), u(min(lanes - lo, 2048))
                    for row in range(n_rows):
                        for r in range(ptr[first + g], ptr[first + g + 1]):
                            # Four cells at a time spare three loads and stores of the state.
                            # A step shared with the loop for the rest does not vectorise.
                            fours = stops[r] - (stops[r] - starts[r]) % 4
                            for i in range(starts[r], fours, 4):
                                at = u(rows[row] + i * pitch + lo)
                                for k in range(width):
                                    out = to + k
                                    main, extra, n = mains[out], load(extras, out), counts[out]
                                    for j in range(4):
                                        x = values[at + u(j * pitch) + k]
                                        cell = x if valid(x) else neutral(main, nothing)
                                        main, extra = add(main, extra, n, cell)
                                        n += valid(x)
                                    mains[out], counts[out] = main, n
                                    store(extras, out, extra)
                            for i in range(fours, stops[r]):
                                at = u(rows[row] + i * pitch + lo)
                                for k in range(width):
                                    x, out = values[at + k], to + k
                                    main, extra = mains[out], load(extras, out)
                                    cell = x if valid(x) else neutral(main, nothing)
                                    mains[out], extra = add(main, extra, counts[out], cell)
                                    store(extras, out, extra)
                                    counts[out] += valid(x)

    return fold


@functools.cache
def _merger(monoid: Monoid) -> Callable:
    """Return the loop that merges two arrays of a monoid's states, entry by entry."""
    _, join, _, load, store = monoid

    def merge(
        new_mains: Array,
        new_extras: Array,
        new_counts: Array,
        mains: Array,
        extras: Array,
        counts: Array,
    ) -> None:
        """Merge each new state into the state at the same index (compiled)."""
        for i in range(len(mains)):
            main, extra, n = mains[i], load(extras, i), counts[i]
            mains[i], extra = join(main, extra, n, new_mains[i], load(new_extras, i), new_counts[i])
            store(extras, i, extra)
            counts[i] += new_counts[i]

    return merge


@functools.cache
def _slider(monoid: Monoid, count: Callable) -> Callable:
    """Return the loop that computes a monoid's state for each sliding window.

    ``count`` tells how many valid cells an input stands for, and so whether inputs are states or
    numbers.
    """
    _, join, _, load, store = monoid
    numbers = count is _count_of_number

    def slide(
        in_mains: Array,
        rest: tuple[Array, Array],
        runs: Array,
        shape: tuple[int, int, int],
        strides: tuple[int, int],
        out_mains: Array,
        out_extras: Array,
        out_counts: Array,
        spare: State,
    ) -> None:
        """Write the state of each window in ``runs`` to the three output arrays (compiled)."""
        # A window is a suffix of the cells before a pivot, joined with a prefix of those after
        # it. Nothing is ever subtracted, so cells that have left it leave no residue.
        n_outer, length, lanes = shape
        (in_extras, in_counts), (mains, extras, counts) = rest, spare
        block, nothing = min(lanes, SLIDE_LANES), mains[0]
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
                        at = u(outer * strides[0] + i * strides[1] + lo)
                        new, old = u(to * block), u(before * block)
                        for k in range(width):
                            x, n2 = in_mains[at + k], count(in_mains, in_counts, at + k)
                            main, extra, n = mains[old + k], load(extras, old + k), counts[old + k]
                            main2 = x if n2 else nothing
                            # A lone number has no spread, unless it is infinite.
                            extra2 = abs(main2 - main2) if numbers else load(in_extras, at + k)
                            mains[new + k], extra = join(main, extra, n, main2, extra2, n2)
                            store(extras, new + k, extra)
                        for k in range(width):
                            counts[new + k] = counts[old + k] + count(in_mains, in_counts, at + k)
                    reach = stop
                    left, right = u((pivot - start + 2) * block), u(prefix * block)
                    at = u((outer * runs.shape[1] + g) * lanes + lo)
                    for k in range(width):
                        n, n2 = counts[left + k], counts[right + k]
                        main, extra = mains[left + k], load(extras, left + k)
                        main2, extra2 = mains[right + k], load(extras, right + k)
                        out_mains[at + k], extra = join(main, extra, n, main2, extra2, n2)
                        store(out_extras, at + k, extra)
                    for k in range(width):
                        out_counts[at + k] = counts[left + k] + counts[right + k]

    return slide


def identity(monoid: Monoid, dtype: np.dtype) -> float:
    """Return the main number of a state without cells: 0, or the far end of the dtype's range."""
    if monoid not in (LEAST, MOST):
        return 0
    bounds = (np.iinfo(dtype).max, np.iinfo(dtype).min) if dtype.kind in "iu" else (np.inf, -np.inf)
    return bounds[monoid is MOST]


def _flat(state: State) -> tuple[Array, ...]:
    """Return the three arrays of a state, each reshaped to one axis."""
    return tuple(array.reshape(-1) for array in state)


def fold(monoid: Monoid, state: State, values: Array, groups: Sequence[Ranges]) -> None:
    """Add each group's valid cells to its entry of the contiguous ``state``, in place."""
    dates = values.dtype.kind in "mM"
    flat, layout = laid_out(values.view(np.int64) if dates else values, groups)
    loop = _folder(monoid, is_time if dates else is_number)
    nothing = np.full(1, identity(monoid, flat.dtype), flat.dtype)
    run(loop, flat, layout, *_flat(state), nothing)


def merge(monoid: Monoid, state: State, other: State) -> None:
    """Merge ``other`` into the contiguous ``state`` of the same groups, in place."""
    rest = (np.require(array, requirements=["C", "W"]) for array in _flat(other)[1:])
    run(_merger(monoid), other[0].reshape(-1), *rest, *_flat(state))


def slide(
    monoid: Monoid,
    start: Callable[[tuple[int, ...]], State],
    cells: State | Array,
    axis: int,
    runs: tuple[Array, Array],
) -> State:
    """Return the state of each sliding window along ``axis``, in constant time per cell.

    ``runs`` has the windows' starts and stops, which never go back. ``cells`` is an array of
    numbers or of states, and ``start`` makes empty states of a given shape.
    """
    first = cells if isinstance(cells, np.ndarray) else cells[0]
    before, length, after = first.shape[:axis], first.shape[axis], first.shape[axis + 1 :]
    lanes, size = math.prod(after), (*before, len(runs[0]), *after)
    spare = start((int((runs[1] - runs[0]).max()) + 3, min(lanes, SLIDE_LANES)))
    mains, extras, counts = (workspace.empty((*size, *s.shape[2:]), s.dtype) for s in spare)
    out = mains, extras, counts
    shape = math.prod(before), length, lanes
    if isinstance(cells, np.ndarray):
        loop, rest = _slider(monoid, _count_of_number), spare
    else:
        loop, rest = _slider(monoid, _count_of_state), cells
    flat, strides = flattened(first.reshape(shape))
    geometry = np.stack(runs), shape, tuple(strides[:2])
    run(loop, flat, _flat(rest)[1:], *geometry, *_flat(out), _flat(spare))
    return out
