"""Loops that find runs of true cells. They see an array as outer x cells x lanes.

A *stretch* is the consecutive part of a group that a task has seen. The runs at its two ends may go
on in its neighbours, so they stay open. All its other runs are closed, and only their *summary* is
kept. A *spell* is some runs that count as one, because the gaps between them are short.
"""

import numpy as np

from dask_sidr.kernels.compiled import loop, step, u
from dask_sidr.kernels.ordered import Geometry

Array = np.ndarray
MEASURES = ("total", "count", "longest", "start", "end")
_TOTAL, _COUNT, _LONGEST, _START, _END = range(5)

# Compiled loops take these as plain tuples.
Rule = tuple[int, int, int]
"""The shortest run that counts, the longest gap in a spell, and a place in ``MEASURES``."""
Ends = tuple[int, int, int, int]
"""A stretch's first position, one past its last (0 if it is empty), and the lengths of the runs at
its two ends. A stretch that is one run from end to end has it as both."""
Summary = tuple[int, int, int, int, int]
"""A score, and four numbers that only some rules need.

With gaps, they are the start and stop of the first and of the last spell, which may still grow and
are not yet in the score. For a start or an end, the score says whether there is a run, and they are
the label of that run, 0, and the labels of the two open runs.
"""
Stretch = tuple[Ends, Summary]

_LOW, _HIGH, _LEAD, _TRAIL = range(4)
SCORE, LABEL = 4, 5
"""Where a finished state has the score, and the label of a start or an end."""
_PLAIN_FIELDS, _ALL_FIELDS = 5, 9
_NOTHING = 0, 0, 0, 0, 0
# Two spells of no length that are too far from any other to join it. They mark skipped cells.
_FAR = 2**61
_BARRIER = 0, _FAR, _FAR, -_FAR, -_FAR
_LANES = 512
SPARE_SHAPE = 8, _LANES


def rule_of(measure: str, min_length: int, max_gap: int) -> Rule:
    """Return the options of a statistic of runs of true cells, as three integers for compiled code.

    They are the shortest run that counts, the longest gap that is bridged, and the index of
    ``measure`` in ``MEASURES``. The gap is 0 for a first start or a last end, which gaps do not
    move.
    """
    number = MEASURES.index(measure)
    return min(min_length, _FAR), 0 if number >= _START else min(max_gap, _FAR // 2), number


def n_fields(rule: Rule) -> int:
    """Return how many integers hold one group's partial result for this statistic of runs."""
    return _ALL_FIELDS if rule[1] or rule[2] >= _START else _PLAIN_FIELDS


@step
def _add(score: int, more: int, rule: Rule) -> int:
    """Combine two partial values of a statistic of runs of true cells.

    Total lengths and counts are added. For the other statistics the larger value is kept.
    """
    return max(score, more) if rule[2] >= _LONGEST else score + more


@step
def _worth(length: int, rule: Rule) -> int:
    """Return what one run of true cells adds to a statistic of runs, such as their total length.

    That is 0 if it is too short, 1 if runs are counted, and otherwise its length.
    """
    return (1 if rule[2] == _COUNT else length) if length >= rule[0] else 0


@step
def _of_run(start: int, length: int, label: int, rule: Rule) -> Summary:
    """Return the partial result of a statistic of runs for one finished run of true cells.

    It is all zeros if the run is shorter than ``rule`` allows. ``label`` is the coordinate's value
    at the run's start or end, for a statistic that asks for one.
    """
    if length < rule[0]:
        return _NOTHING
    if rule[1]:
        return 0, start, start + length, start, start + length
    return _worth(length, rule), label, 0, 0, 0


@step
def _then(a: Summary, b: Summary, rule: Rule) -> Summary:
    """Merge two partial results of a statistic of runs of true cells, where ``b`` follows ``a``.

    Both cover finished runs only. The last run of ``a`` and the first of ``b`` count as one if
    ``rule`` allows the gap between them.
    """
    score = _add(a[0], b[0], rule)
    if not rule[1]:
        takes_a = a[0] > 0 if rule[2] == _START else b[0] == 0
        return score, a[1] if takes_a else b[1], 0, 0, 0
    if a[2] == 0 or b[2] == 0:
        return a if b[2] == 0 else b
    a_single, b_single = a[1] == a[3], b[1] == b[3]
    if b[1] - a[4] <= rule[1]:
        score = _add(score, 0 if a_single or b_single else _worth(b[2] - a[3], rule), rule)
        return score, a[1], b[2] if a_single else a[2], a[3] if b_single else b[3], b[4]
    score = _add(score, 0 if a_single else _worth(a[4] - a[3], rule), rule)
    score = _add(score, 0 if b_single else _worth(b[2] - b[1], rule), rule)
    return score, a[1], a[2], b[3], b[4]


@step
def _joined(first: Stretch, second: Stretch, rule: Rule) -> Stretch:
    """Merge the partial results of a statistic of runs for two parts of a series, in either order.

    Each has its part's extent, the lengths of the unfinished runs of true cells at its ends, and a
    summary of the runs between. If the parts touch, the runs at their meeting ends become one.
    """
    if first[0][_HIGH] == 0 or second[0][_HIGH] == 0:
        return first if second[0][_HIGH] == 0 else second
    if second[0][_LOW] < first[0][_LOW]:
        first, second = second, first
    (a, before), (b, after) = first, second
    a_whole, b_whole = a[_LEAD] == a[_HIGH] - a[_LOW], b[_LEAD] == b[_HIGH] - b[_LOW]
    lead, lead_label, trail, trail_label = a[_LEAD], before[3], b[_TRAIL], after[4]
    start = a[_HIGH] - a[_TRAIL]
    if a[_HIGH] == b[_LOW]:
        length = a[_TRAIL] + b[_LEAD]
        takes_a = a[_TRAIL] > 0 if rule[2] == _START else b[_LEAD] == 0
        label = before[4] if takes_a else after[3]
        if a_whole:
            lead, lead_label = length, label
        if b_whole:
            trail, trail_label = length, label
        middle = _of_run(start, 0 if a_whole or b_whole else length, label, rule)
    else:
        left = _of_run(start, 0 if a_whole else a[_TRAIL], before[4], rule)
        right = _of_run(b[_LOW], 0 if b_whole else b[_LEAD], after[3], rule)
        middle = _then(_then(left, _BARRIER, rule), right, rule)
    closed = _then(_then(before, middle, rule), after, rule)
    if not rule[1]:
        closed = closed[0], closed[1], 0, lead_label, trail_label
    return (a[_LOW], b[_HIGH], lead, trail), closed


@step
def _load(state: Array, at: int) -> Stretch:
    """Read one group's partial result for a statistic of runs from row ``at`` of ``state``.

    Return two tuples: the extent seen with the lengths of the unfinished runs at its ends, and the
    summary of the finished runs.
    """
    ends = state[at, 0], state[at, 1], state[at, 2], state[at, 3]
    if state.shape[1] == _PLAIN_FIELDS:
        return ends, (state[at, 4], 0, 0, 0, 0)
    return ends, (state[at, 4], state[at, 5], state[at, 6], state[at, 7], state[at, 8])


@step
def _store(state: Array, at: int, stretch: Stretch) -> None:
    """Write one group's partial result for a statistic of runs to row ``at`` of ``state``.

    ``stretch`` is two tuples: the extent seen with the lengths of the unfinished runs at its ends,
    and the summary of the finished runs.
    """
    (state[at, 0], state[at, 1], state[at, 2], state[at, 3]), closed = stretch
    state[at, 4] = closed[0]
    if state.shape[1] > _PLAIN_FIELDS:
        state[at, 5], state[at, 6], state[at, 7], state[at, 8] = closed[1:]


@step
def _in_column(spare: Array, k: int) -> Summary:
    """Return ``spare[:5, k]`` as a tuple: the summary of the finished runs of series ``k``."""
    return spare[0, k], spare[1, k], spare[2, k], spare[3, k], spare[4, k]


@step
def _close_spells(truths: Array, at: int, width: int, here: int, rule: Rule, spare: Array) -> None:
    """Record each run of true cells that ends just before position ``here``, in ``width`` series.

    ``truths[at:]`` has the series' cells at that position, and ``spare`` a column for each, with
    its current run and its summary of finished ones. A run is left out if it is too short, or if it
    starts at the first cell seen, since it may go on before that.
    """
    for k in range(width):
        trail = spare[6, k]
        if trail >= rule[0] and truths[u(at) + u(k)] == 0 and spare[7, k] + trail < here:
            closed = _then(_in_column(spare, k), _of_run(here - trail, trail, 0, rule), rule)
            spare[0, k], spare[1, k], spare[2, k], spare[3, k], spare[4, k] = closed


@loop
def fold(
    truths: Array,
    geometry: Geometry,
    shifts: Array,
    labels: Array,
    rule: Rule,
    spare: Array,
    state: Array,
) -> None:
    """Find the runs of true cells in each group, and add them to its partial result in ``state``.

    ``geometry`` has the groups' index ranges and the array's shape, and ``rule`` says which runs
    count and what is measured. ``labels`` is the coordinate, for a start or an end. ``shifts`` has
    the number of jumps in time before each range. Each jump counts as a skipped cell, so no run is
    joined across it. ``spare`` is zeros of shape ``SPARE_SHAPE``.
    """
    ptr, starts, stops, n_outer, length, lanes, origin = geometry
    shortest, gap, measure = rule
    scores, leads, trails, lows = spare[0], spare[5], spare[6], spare[7]
    # A closed run scores ``base + slope * length``. For a start or an end, that gives its place.
    slope = 0 if measure in (_COUNT, _END) else 1
    for outer in range(n_outer):
        for g in range(len(ptr) - 1):
            for lo in range(0, lanes, _LANES):
                to, width = (outer * (len(ptr) - 1) + g) * lanes + lo, min(lanes - lo, _LANES)
                for r in range(ptr[g], ptr[g + 1]):
                    first, stop, shift = starts[r], stops[r], origin + shifts[r]
                    for k in range(u(width)):
                        leads[k] = trails[k] = scores[k] = spare[2, k] = 0
                        lows[k] = shift + first
                    for i in range(first, stop):
                        at, seen = u((outer * length + i) * lanes + lo), i - first
                        if gap:
                            _close_spells(truths, at, width, shift + i, rule, spare)
                        base = (
                            stop - i if measure == _START else i if measure == _END else 1 - slope
                        )
                        least = _FAR if gap else shortest
                        for k in range(u(width)):
                            true, trail = truths[at + k] != 0, trails[k]
                            leading = trail == seen
                            worth = base + (trail if slope else 0)
                            ended = 0 if true | leading | (trail < least) else worth
                            scores[k] = _add(scores[k], ended, rule)
                            leads[k] += true & leading
                            trails[k] = trail + 1 if true else 0
                    for k in range(width):
                        closed, lead, trail = _in_column(spare, k), leads[k], trails[k]
                        if measure == _START:
                            best, last = labels[stop - max(closed[0], 1)], stop - max(trail, 1)
                            closed = closed[0], best, 0, labels[first], labels[last]
                        elif measure == _END:
                            best, last = labels[max(closed[0], 1) - 1], first + max(lead, 1) - 1
                            closed = closed[0], best, 0, labels[last], labels[stop - 1]
                        new = (shift + first, shift + stop, lead, trail), closed
                        _store(state, to + k, _joined(_load(state, to + k), new, rule))


@loop
def merge(new: Array, rule: Rule, state: Array) -> None:
    """Merge each row of ``new`` into that row of ``state``: partial results of a statistic of runs.

    The cells behind a row of ``new`` must be the next of their group, before or after those behind
    ``state``.
    """
    for at in range(len(state)):
        _store(state, at, _joined(_load(state, at), _load(new, at), rule))


@loop
def close(old: Array, rule: Rule, state: Array) -> None:
    """Finish a statistic of runs by counting the runs still open at the two ends of each group.

    ``old`` has a row of partial results for each group, which must cover all its cells. The
    finished rows go to ``state``.
    """
    for at in range(len(state)):
        (low, high, lead, trail), closed = _load(old, at)
        first = _then(_BARRIER, _of_run(low, lead, closed[3], rule), rule)
        last = _of_run(high - trail, 0 if lead == high - low else trail, closed[4], rule)
        closed = _then(_then(first, closed, rule), _then(last, _BARRIER, rule), rule)
        _store(state, at, ((low, high, 0, 0), closed))
