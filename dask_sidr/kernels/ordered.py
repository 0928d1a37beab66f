"""Loops that follow the order of one axis. They see an array as outer x cells x lanes.

A state is outer x groups x lanes. ``origin`` is the position of the first cell on the whole axis.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels.compiled import run, step, u
from dask_sidr.kernels.monoids import is_number, is_time
from dask_sidr.kernels.stencil import Ranges

Array = np.ndarray
# Compiled loops take these as plain tuples.
Geometry = tuple[Array, Array, Array, int, int, int, int]
"""The groups' ``ptr``, ``starts`` and ``stops``; the outer, cell and lane counts; the origin."""
RunRule = tuple[int, bool, bool]
"""The shortest run that counts, whether each counts as 1, and whether the score is a maximum."""
Stretch = tuple[int, int, int, int, int]
"""The runs in consecutive cells of a group: the fields ``LOW`` to ``SCORE`` below."""
_LANES = 512
SPARE_BYTES = 3 * 8 * _LANES


@step
def earliest(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the cell at position ``at`` comes before the best so far."""
    return at < best_at


@step
def latest(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the cell at position ``at`` comes after the best so far."""
    return at > best_at


@step
def least(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the value ``x`` is below the best so far, or equal to it and earlier."""
    return (x < best) | ((x == best) & (at < best_at))


@step
def most(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the value ``x`` is above the best so far, or equal to it and earlier."""
    return (x > best) | ((x == best) & (at < best_at))


@functools.cache
def _chooser(beats: Callable, valid: Callable) -> Callable:
    """Return the loop that keeps, for each group, the cell that ``beats`` all the others."""

    def choose(
        values: Array,
        labels: Array,
        geometry: Geometry,
        skipna: bool,
        bests: Array,
        places: Array,
        marks: Array,
        counts: Array,
    ) -> None:
        """Update each group's best value, position, label and valid count (compiled)."""
        ptr, starts, stops, n_outer, length, lanes, origin = geometry
        for outer in range(n_outer):
            for g in range(len(ptr) - 1):
                to = u((outer * (len(ptr) - 1) + g) * lanes)
                for r in range(ptr[g], ptr[g + 1]):
                    for i in range(starts[r], stops[r]):
                        at, place, label = u((outer * length + i) * lanes), origin + i, labels[i]
                        for k in range(u(lanes)):
                            x, out = values[at + k], to + k
                            wins = (places[out] < 0) | beats(x, place, bests[out], places[out])
                            wins &= valid(x) | (not skipna)
                            bests[out] = x if wins else bests[out]
                            places[out] = place if wins else places[out]
                            marks[out] = label if wins else marks[out]
                            counts[out] += valid(x)

    return choose


def _geometry(shape: tuple[int, ...], axis: int, groups: Ranges, origin: int) -> Geometry:
    """Return the ``Geometry`` of groups along one axis of a C-ordered array of ``shape``."""
    ptr, starts, stops = (np.array(a, np.int64) for a in (groups.ptr, groups.starts, groups.stops))
    n_outer, lanes = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return ptr, starts, stops, n_outer, shape[axis], lanes, int(origin)


def choose(
    beats: Callable,
    state: Sequence[Array],
    values: Array,
    labels: Array,
    where: tuple[int, Ranges, int],
    skipna: bool,
) -> None:
    """Update ``state`` with each group's winning cell, such as its first or its largest.

    The state has the value, position (-1 for none) and label of the winner, and a count of valid
    cells.

    ``where`` is the axis, its groups and their origin.
    """
    dates, geometry = values.dtype.kind in "mM", _geometry(values.shape, *where)
    flat = values.reshape(-1).view(np.int64) if dates else values.reshape(-1)
    loop = _chooser(beats, is_time if dates else is_number)
    run(loop, flat, labels, geometry, skipna, *(array.reshape(-1) for array in state))


# The runs in a stretch of a group, as the last axis of a state. The stretch is [LOW, HIGH), and
# empty if HIGH is 0. LEAD and TRAIL are the runs at its ends, and SCORE is that of all the others.
# A stretch that is one run from end to end has it as both.
LOW, HIGH, LEAD, TRAIL, SCORE = range(5)
RUN_FIELDS = 5


@step
def _add(score: int, more: int, rule: RunRule) -> int:
    """Return two scores of runs combined: their maximum or their sum, as the rule says."""
    return max(score, more) if rule[2] else score + more


@step
def _worth(length: int, rule: RunRule) -> int:
    """Return the score of one run: 0 if it is too short, 1 if runs are counted, or its length."""
    shortest, counted, _ = rule
    return (1 if counted else length) if length >= shortest else 0


@step
def _joined(a: Stretch, b: Stretch, rule: RunRule) -> Stretch:
    """Return the summary of two stretches of a group, joining their end runs if they touch."""
    if a[HIGH] == 0 or b[HIGH] == 0:
        return a if b[HIGH] == 0 else b
    if b[LOW] < a[LOW]:
        a, b = b, a
    a_whole, b_whole = a[LEAD] == a[HIGH] - a[LOW], b[LEAD] == b[HIGH] - b[LOW]
    lead, trail, score = a[LEAD], b[TRAIL], _add(a[SCORE], b[SCORE], rule)
    if a[HIGH] == b[LOW]:
        middle = a[TRAIL] + b[LEAD]
        lead, trail = middle if a_whole else lead, middle if b_whole else trail
        score = _add(score, 0 if a_whole or b_whole else _worth(middle, rule), rule)
    else:
        score = _add(score, 0 if a_whole else _worth(a[TRAIL], rule), rule)
        score = _add(score, 0 if b_whole else _worth(b[LEAD], rule), rule)
    return a[LOW], b[HIGH], lead, trail, score


@step
def _take(state: Array, out: int, b: Stretch, rule: RunRule) -> None:
    """Join the stretch ``b`` to the one in row ``out`` of the state, in place."""
    a = state[out, 0], state[out, 1], state[out, 2], state[out, 3], state[out, 4]
    for field, value in enumerate(_joined(a, b, rule)):
        state[out, field] = value


def _fold_runs(
    truths: Array, geometry: Geometry, shifts: Array, rule: RunRule, spare: Array, state: Array
) -> None:
    """Find the runs of true cells in each group's ranges, and add them to ``state`` (compiled)."""
    ptr, starts, stops, n_outer, length, lanes, origin = geometry
    leads, trails, scores = spare[0], spare[1], spare[2]
    for outer in range(n_outer):
        for g in range(len(ptr) - 1):
            for lo in range(0, lanes, _LANES):
                to, width = (outer * (len(ptr) - 1) + g) * lanes + lo, min(lanes - lo, _LANES)
                for r in range(ptr[g], ptr[g + 1]):
                    for k in range(u(width)):
                        leads[k] = trails[k] = scores[k] = 0
                    for i in range(starts[r], stops[r]):
                        at, seen = u((outer * length + i) * lanes + lo), i - starts[r]
                        for k in range(u(width)):
                            true, trail = truths[at + k] != 0, trails[k]
                            leading = trail == seen
                            ended = 0 if true | leading else _worth(trail, rule)
                            scores[k] = _add(scores[k], ended, rule)
                            leads[k] += true & leading
                            trails[k] = trail + 1 if true else 0
                    low, high = origin + shifts[r] + starts[r], origin + shifts[r] + stops[r]
                    for k in range(width):
                        _take(state, to + k, (low, high, leads[k], trails[k], scores[k]), rule)


def _merge_runs(new: Array, rule: RunRule, state: Array) -> None:
    """Join each row of ``new`` to the same row of ``state`` (compiled)."""
    for i in range(len(state)):
        _take(state, i, (new[i, 0], new[i, 1], new[i, 2], new[i, 3], new[i, 4]), rule)


def fold_runs(
    rule: RunRule, state: Array, truths: Array, where: tuple[int, Ranges, int], shifts: Array
) -> None:
    """Add the runs in each group's ranges to its state.

    ``rule`` is the shortest run that counts, whether each counts as 1, and whether the score is
    their maximum and not their sum. ``shifts`` has the number of jumps in time before each range.
    Each jump counts as a skipped cell, so no run is joined across it.
    """
    geometry, spare = _geometry(truths.shape, *where), np.empty((3, _LANES), np.int64)
    flat = truths.reshape(-1).view(np.uint8)
    run(_fold_runs, flat, geometry, shifts, rule, spare, state.reshape(-1, RUN_FIELDS))


def merge_runs(rule: RunRule, state: Array, other: Array) -> None:
    """Join the runs in ``other`` to those of the same groups in ``state``, in place.

    Each stretch of ``other`` must be the next of its group, before or after that of ``state``.
    """
    run(_merge_runs, other.reshape(-1, RUN_FIELDS), rule, state.reshape(-1, RUN_FIELDS))


def _longest_repeats(repeats: Array, out: Array) -> None:
    """Write an index within each row's first longest run of true values to ``out`` (compiled)."""
    for row in range(len(out)):
        best = length = out[row] = 0
        for i in range(repeats.shape[1]):
            length = length + 1 if repeats[row, i] else 0
            if length > best:
                best, out[row] = length, i


def commonest(cells: Array) -> Array:
    """Return the index of the commonest value in each sorted row; the least value wins a tie."""
    repeats = cells[..., 1:] == cells[..., :-1]
    out = np.empty(cells.shape[:-1], np.int64)
    run(_longest_repeats, repeats.reshape(out.size, cells.shape[-1] - 1), out.reshape(-1))
    return out
