"""Mergeable statistics (monoids), and the three loops that serve them all.

A *part* sums up some cells as a *main* number (the total, extreme or mean), an *extra* one (such as
the sum of centred squares) and the count of valid cells. A monoid is a function that joins two
parts. A *state* has the parts of many groups as three arrays. ``fold`` adds cells to a state,
``merge`` joins two states, and ``slide`` gives the state of overlapping windows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import inlined_step, loop, read_only, step, u
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, flattened, laid_out

Array = np.ndarray
Part = tuple[float, float, int]
State = tuple[Array, ...]
Monoid = Callable[[Part, Part], Part]

SLIDE_LANES = 1024
"""So many lanes slide together. With fewer, the processor cannot fetch their cells ahead."""
# The state of so many lanes stays in the nearest cache.
_FOLD_LANES = 2048
_NOT_A_TIME = np.iinfo(np.int64).min


@step
def is_number(x: float) -> bool:
    """Return whether a value is not NaN."""
    return x == x


@step
def is_time(x: float) -> bool:
    """Return whether the 64-bit ticks of a date or duration are not NaT."""
    return x != _NOT_A_TIME


@inlined_step
def total(a: Part, b: Part) -> Part:
    """Merge two partial sums, each a tuple (sum, 0, count of cells)."""
    return a[0] + b[0], 0.0, a[2] + b[2]


@inlined_step
def least(a: Part, b: Part) -> Part:
    """Merge two partial minima, each a tuple (minimum, 0, count of cells)."""
    return a[0] if a[0] < b[0] else b[0], 0.0, a[2] + b[2]


@inlined_step
def most(a: Part, b: Part) -> Part:
    """Merge two partial maxima, each a tuple (maximum, 0, count of cells)."""
    return a[0] if a[0] > b[0] else b[0], 0.0, a[2] + b[2]


@inlined_step
def spread(a: Part, b: Part) -> Part:
    """Merge two partial variances, each a tuple (mean, sum of centred squares, count of cells)."""
    gap, n = b[0] - a[0], a[2] + b[2]
    weight = b[2] / max(n + 0.0, 1.0)
    return a[0] + gap * weight, a[1] + b[1] + (gap * (a[2] * weight) * gap.conjugate()).real, n


@inlined_step
def weighted_total(a: Part, b: Part) -> Part:
    """Merge two partial weighted sums, each a tuple (weighted sum, sum of weights, count)."""
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


WITH_EXTRA = spread, weighted_total
"""The monoids that use the extra number. The state of any other has an empty array for it."""


@inlined_step
def _alone(x: float, is_valid: bool, nothing: float) -> Part:
    """Return the partial result (value, spread, count) of the single cell ``x``.

    An invalid cell has the count 0 and the neutral value ``nothing``, so that merging it changes
    nothing. A loop that skipped invalid cells would not vectorise.
    """
    main = x if is_valid else nothing
    # A lone number has no spread, unless it is infinite.
    return main, (main - main).real, np.int8(is_valid)  # type: ignore[return-value]


@inlined_step
def _get(state: State, i: int, has_extra: bool) -> Part:
    """Return entry ``i`` of three arrays of partial results, as (value, extra number, count).

    The extra number is a sum of squares or of weights, and is 0 without ``has_extra``.
    """
    return state[0][i], state[1][i] if has_extra else 0.0, state[2][i]


@inlined_step
def _put(state: State, i: int, has_extra: bool, part: Part) -> None:
    """Write one partial result (value, extra number, count) to entry ``i`` of three arrays.

    The extra number is a sum of squares or of weights, and is written only with ``has_extra``.
    """
    state[0][i], state[2][i] = part[0], part[2]
    if has_extra:
        state[1][i] = part[1]


@functools.cache
def _folder(join: Monoid, valid: Callable) -> Callable:
    """Return a compiled loop that accumulates each group's cells into a sum, extreme or the like.

    ``join`` merges two partial results, and ``valid`` says whether a value is not missing.
    """
    has_extra = join in WITH_EXTRA

    @loop
    def fold(values: Array, s: Stencil, nothing: float, *state: Array) -> None:
        """Accumulate every group's valid cells into its partial result, such as a sum and count.

        ``state`` is three flat arrays with an entry for each group. ``s`` says where the groups lie
        in the flat ``values``, and ``nothing`` is the neutral value that stands in for a missing
        cell.
        """
        ptr, starts, stops, rows, lanes = s.ptr, s.starts, s.stops, s.rows, s.lanes
        for outer in range(s.n_outer):
            n_rows = find_rows(s, outer)
            if lanes == 1:
                for row in range(n_rows):
                    for g in range(s.n_groups):
                        part = _get(state, u(outer * s.n_groups + g), has_extra)
                        for r in range(ptr[u(g)], ptr[u(g + 1)]):
                            for i in range(rows[u(row)] + starts[u(r)], rows[u(row)] + stops[u(r)]):
                                x = values[u(i)]
                                part = join(part, _alone(x, valid(x), nothing))
                        _put(state, u(outer * s.n_groups + g), has_extra, part)
                continue
            for g in range(s.n_groups):
                for lo in range(0, lanes, _FOLD_LANES):
                    to = u((outer * s.n_groups + g) * lanes + lo)
                    width = u(min(lanes - lo, _FOLD_LANES))
                    for row in range(n_rows):
                        for r in range(ptr[g], ptr[g + 1]):
                            fours = stops[r] - (stops[r] - starts[r]) % 4
                            # Four rows at a time halve the time, by loading the state less often.
                            for i in range(starts[r], fours, 4):
                                at = u(rows[row] + i * s.pitch + lo)
                                for k in range(width):
                                    part = _get(state, to + k, has_extra)
                                    for j in range(4):
                                        x = values[at + u(j * s.pitch) + k]
                                        part = join(part, _alone(x, valid(x), nothing))
                                    _put(state, to + k, has_extra, part)
                            for i in range(fours, stops[r]):
                                at = u(rows[row] + i * s.pitch + lo)
                                for k in range(width):
                                    x, part = values[at + k], _get(state, to + k, has_extra)
                                    part = join(part, _alone(x, valid(x), nothing))
                                    _put(state, to + k, has_extra, part)

    return fold


@functools.cache
def _merger(join: Monoid) -> Callable:
    """Return a compiled loop that merges two arrays of partial results by ``join``, entrywise."""
    has_extra = join in WITH_EXTRA

    @loop
    def merge(mains: Array, extras: Array, counts: Array, *state: Array) -> None:
        """Merge partial results into the three arrays of ``state``, entry by entry, in place.

        ``mains`` has sums, extremes or means, ``extras`` any sums of squares or of weights, and
        ``counts`` the numbers of valid cells.
        """
        for i in range(u(len(mains))):
            part = join(_get(state, i, has_extra), _get((mains, extras, counts), i, has_extra))
            _put(state, i, has_extra, part)

    return merge


@functools.cache
def _slider(join: Monoid, of_numbers: bool) -> Callable:
    """Return a compiled loop that computes a sum, extreme or the like over each sliding window.

    ``join`` merges two partial results. The loop's input is plain numbers if ``of_numbers``, and
    otherwise partial results.
    """
    has_extra = join in WITH_EXTRA

    @loop
    def slide(
        mains: Array,
        extras: Array,
        counts: Array,
        runs: Array,
        shape: tuple[int, int, int],
        strides: tuple[int, int],
        spare: State,
        *out: Array,
    ) -> None:
        """Write each sliding window's partial result, such as its sum and count, to ``out``.

        ``runs`` has the windows' starts and stops. The input is numbers in ``mains``, or partial
        results in the first three arrays. Those are flat, and hold an array of ``shape`` and
        ``strides`` along whose middle axis the windows move. ``spare`` is scratch space.
        """
        # A window is a suffix of the cells before a pivot, joined with a prefix of those after
        # it. Nothing is ever subtracted, so cells that have left it leave no residue.
        n_outer, length, lanes = shape
        block, nothing = min(lanes, SLIDE_LANES), spare[0][0]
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
                        for k in range(width):
                            if of_numbers:
                                new = _alone(mains[at + k], is_number(mains[at + k]), nothing)
                            else:
                                new = _get((mains, extras, counts), at + k, has_extra)
                            part = join(_get(spare, u(before * block) + k, has_extra), new)
                            _put(spare, u(to * block) + k, has_extra, part)
                    reach, at = stop, u((outer * runs.shape[1] + g) * lanes + lo)
                    for k in range(width):
                        left = _get(spare, u((pivot - start + 2) * block) + k, has_extra)
                        right = _get(spare, u(prefix * block) + k, has_extra)
                        _put(out, at + k, has_extra, join(left, right))

    return slide


def identity(monoid: Monoid, dtype: np.dtype) -> np.generic:
    """Return the starting value of an accumulation: 0, or for min or max the dtype's far end."""
    ends = (np.iinfo(dtype).max, np.iinfo(dtype).min) if dtype.kind in "iu" else (np.inf, -np.inf)
    return dtype.type(ends[monoid is most] if monoid in (least, most) else 0)


def _flat(state: Sequence[Array]) -> tuple[Array, ...]:
    """Return each of the arrays of partial results reshaped to one axis."""
    return tuple(array.reshape(-1) for array in state)


def fold(monoid: Monoid, state: Sequence[Array], values: Array, groups: Sequence[Ranges]) -> None:
    """Accumulate each group's valid cells into its partial result in ``state``, in place.

    ``monoid`` merges two partial results, such as sums or minima. ``state`` is three contiguous
    arrays: those values, any sums of squares or of weights, and the counts.
    """
    dates = values.dtype.kind in "mM"
    flat, layout = laid_out(values.view(np.int64) if dates else values, groups)
    add = _folder(monoid, is_time if dates else is_number)
    add(flat, layout, identity(monoid, flat.dtype), *_flat(state))


def merge(monoid: Monoid, state: Sequence[Array], other: Sequence[Array]) -> None:
    """Merge the partial results ``other`` into those of the same groups in ``state``, in place.

    ``monoid`` merges one pair of them, such as two sums. ``state`` must be contiguous.
    """
    _merger(monoid)(*map(read_only, _flat(other)), *_flat(state))


def slide(
    monoid: Monoid,
    start: Callable[[tuple[int, ...]], Sequence[Array]],
    cells: Sequence[Array],
    axis: int,
    runs: tuple[Array, Array],
) -> list[Array]:
    """Return the partial results, such as sums and counts, of sliding windows along ``axis``.

    It takes constant time per cell. ``monoid`` merges two partial results, and ``start`` makes
    empty ones of a given shape. ``cells`` is a list of one array of numbers, or three arrays of
    partial results. ``runs`` has the windows' starts and stops, which never go back.
    """
    before, after = cells[0].shape[:axis], cells[0].shape[axis + 1 :]
    shape = math.prod(before), cells[0].shape[axis], math.prod(after)
    spare = start((int((runs[1] - runs[0]).max()) + 3, min(shape[2], SLIDE_LANES)))
    out = [workspace.empty((*before, len(runs[0]), *after, *a.shape[2:]), a.dtype) for a in spare]
    mains, strides = flattened(cells[0].reshape(shape))
    rest, geometry = _flat(cells[1:] or spare[1:]), (np.stack(runs), shape, tuple(strides[:2]))
    _slider(monoid, len(cells) == 1)(mains, *rest, *geometry, _flat(spare), *_flat(out))
    return out
