"""Choose where to cut: take the step that saves most time, until none does within the limits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from dask_sidr.planner.budget import THREADS
from dask_sidr.planner.cost import Estimate
from dask_sidr.planner.cuts import Cutter
from dask_sidr.planner.memory import excess
from dask_sidr.planner.traffic import Problem

MAX_PASSES = 8
"""Reading the input more often than this is worse than spilling."""

Point = tuple[tuple[int, int], ...]
"""For each axis, the level of its split length and how often its keyblock length doubles that."""

# How much exceeding a limit counts against time, in successive rounds. With a high penalty from the
# start, the search takes whatever step saves memory soonest, and ends among slow plans.
_PENALTIES = (0.2, 1.5, 1e6)
_FINE_LEVEL = 9
# A job that takes no longer is over before a new worker could start and help.
_BRIEF_SECONDS = 5
_STEPS = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (2, 0), (-2, 0))
# On few threads, a number of splits that they share out unevenly is worse than those around it.
_LEAP = (-3, 0)
_FINER = ((1, 0), (1, 1), (0, -1))
_COARSER = ((-1, 0), (-1, -1), (0, 1))


def best_estimate(problem: Problem, keyblock_shape: tuple[int, ...]) -> Estimate:
    """Search for a query's quickest plan that fits in memory, or else one that nearly fits.

    ``keyblock_shape`` fixes the output chunks unless it is empty. Otherwise the number of chunks
    that the user asked for is honoured as far as memory allows.
    """
    wanted = problem.budget.keyblocks
    if keyblock_shape:
        best = _LocalSearch(problem, keyblock_shape, follow_blocks=bool(wanted)).best()
        return best if wanted else _read_once(best)
    n_outputs = math.prod(cutter.axis.n_out for cutter in problem.cutters)
    while wanted:
        shapes = _along_the_record(_block_shapes(problem.cutters, wanted), problem)
        searches = (_LocalSearch(problem, shape) for shape in shapes)
        found = [search.best() for search in searches if search.estimate(search.start)]
        if not found:
            break
        estimate = min(found, key=lambda estimate: _rank(estimate, wanted))
        if estimate.reduce_bytes <= problem.budget.memory_bytes:
            return estimate
        wanted = 2 * wanted if wanted < n_outputs else None
    return _read_once(_LocalSearch(problem, None).best())


def _read_once(first: Estimate) -> Estimate:
    """Return the plan ``first``, or a quicker one with its output chunks that rereads less.

    A map task that reaches into a second output chunk holds partial results for both. One that ends
    with its chunk needs half the memory, and so may have room for all of an input chunk, which is
    then not decoded again.
    """
    problem = first.problem
    if problem.raw or first.passes <= 1.01 or not problem.storage.direct:
        return first
    shape = tuple(cut.block_length for cut in first.cuts)
    search = _LocalSearch(replace(problem, may_reread=False), shape)
    found = search.best() if search.estimate(search.start) else first
    return found if found.seconds < first.seconds and not _excess(found, hold=True) else first


def tuned(first: Estimate) -> Estimate:
    """Return the quickest plan that has the same output chunks as the plan ``first``.

    This is the search's second step. Map tasks may get more input and read more at a time, or send
    only the largest or smallest values of a quantile's groups in place of all.
    """
    problem = replace(first.problem, tuning=True, threads=_threads_for(first))
    found = first
    if problem.storage.direct and first.passes <= 1.01 and not problem.staged:
        found = _coarsened(problem, first) or first
    if not (problem.raw and problem.needs.fold_seconds_per_byte):
        return found
    sending = Estimate(problem, found.cuts)
    if not sending.bytes_moved and sending.passes <= 1.01:
        return found
    merging = _coarsened(replace(problem, raw=False, staged=False), first)
    if merging and problem.staged:
        return min(merging, found, key=lambda estimate: estimate.wall_seconds)
    is_better = merging and (merging.seconds < sending.seconds or _excess(sending, hold=True))
    return merging if merging and is_better else found


def _threads_for(first: Estimate) -> int:
    """Return the threads to tune a plan for: the cluster's, but at least 2, or 4 for a long job."""
    # One split would leave a second thread nothing to do, should there be one after all.
    threads = max(first.problem.budget.cluster.threads, 2)
    brief = first.work_seconds < _BRIEF_SECONDS * threads
    return threads if brief else max(threads, THREADS)


def _coarsened(problem: Problem, first: Estimate) -> Estimate | None:
    """Return the best plan with the output chunks of ``first``, and map tasks at least as large.

    Return None unless it keeps to the memory limits, and decodes each chunk once.
    """
    shape = tuple(cut.block_length for cut in first.cuts)
    search = _LocalSearch(problem, shape, follow_blocks=bool(problem.budget.keyblocks))
    found = search.coarsened(_levels_of(first))
    return found if found and not _excess(found, hold=True) and found.passes <= 1.01 else None


def _levels_of(estimate: Estimate) -> Point:
    """Return search coordinates whose map inputs are whole chunks, and as long as a plan's.

    For each axis they are an index into its list of candidate lengths, and 0 doublings of the
    output chunk.
    """
    alike = (
        sum(n >= cut.split_length for n in cutter.lengths[: cutter.chunk_level + 1])
        for cutter, cut in zip(estimate.problem.cutters, estimate.cuts, strict=True)
    )
    return tuple((max(count - 1, 0), 0) for count in alike)


def _excess(estimate: Estimate, hold: bool = False) -> float:
    """Return how far a plan exceeds its memory limits, as a sum of logarithms; 0 if it fits.

    The limit on all intermediate data alive at once counts only with ``hold``.
    """
    budget = estimate.problem.budget
    sizes = estimate.map_bytes, estimate.reduce_bytes, estimate.batch_bytes
    return excess(sizes, budget.memory_bytes, hold * estimate.held_bytes / budget.held_bytes)


def _rank(estimate: Estimate, wanted: int | None) -> tuple[float, float]:
    """Return the key that sorts plans, best first, for a user who wants ``wanted`` output chunks.

    Plans that fit in memory come first. Such a user wants early results, so each chunk should need
    little of the input.
    """
    miss = abs(math.log(estimate.n_blocks / (wanted or 1)))
    share = estimate.n_edges / max(estimate.n_splits, 1) / estimate.n_blocks * estimate.passes
    return _excess(estimate), estimate.seconds * share * math.exp(6 * miss)


def _along_the_record(shapes: list[tuple[int, ...]], problem: Problem) -> list[tuple[int, ...]]:
    """Keep the output chunk shapes that are short along the axis on which the input may grow.

    Updating the result then stays cheap. Being shorter than the input's chunks or files would gain
    nothing. With no such axis, all shapes are kept.
    """
    a = problem.record_axis
    if a is None:
        return shapes
    cutter = problem.cutters[a]
    one_chunk = cutter.axis.n_out / (len(cutter.edges) - 1)
    longest = 2 * max(min(shape[a] for shape in shapes), one_chunk)
    return [shape for shape in shapes if shape[a] < longest]


def _block_shapes(cutters: Sequence[Cutter], wanted: int) -> list[tuple[int, ...]]:
    """Return candidate chunk shapes that cut the output into about ``wanted`` chunks.

    This is SIDR's partition+. Axes are filled in each order, up to their length at once or first up
    to their input chunks. Lengths are rounded both ways, and to where chunks and groups end
    together.
    """
    lengths = [max(cutter.axis.n_out, 1) for cutter in cutters]
    chunks = [min(len(c.edges) - 1, n) for c, n in zip(cutters, lengths, strict=True)]
    long_axes = [a for a, length in enumerate(lengths) if length > 1]
    orders = itertools.islice(itertools.permutations(long_axes), 24)
    misses = {}
    for order, stages, rounding, aligned in itertools.product(
        orders, ([lengths], [chunks, lengths]), (math.floor, math.ceil), (False, True)
    ):
        shape, counts = list(lengths), [1] * len(lengths)
        for limits, a in itertools.product(stages, order):
            parts = min(wanted / math.prod(counts) * counts[a], limits[a])
            if parts >= 1.5 * counts[a]:
                period = cutters[a].period
                unit = period if aligned and lengths[a] / parts >= period else 1
                shape[a] = min(max(rounding(lengths[a] / parts / unit), 1) * unit, lengths[a])
                counts[a] = math.ceil(lengths[a] / shape[a])
        misses[tuple(shape)] = abs(math.log(math.prod(counts) / wanted))
    nearest = min(misses.values())
    return sorted(shape for shape, miss in misses.items() if miss <= nearest + 0.25)


class _LocalSearch:
    """A greedy search for a query's best sizes of map inputs and output chunks, largest first."""

    def __init__(
        self, problem: Problem, block_shape: tuple[int, ...] | None, follow_blocks: bool = True
    ) -> None:
        """Set up a greedy search for the sizes of a query's map inputs and output chunks.

        ``block_shape`` fixes the output chunks, unless it is None. With that and ``follow_blocks``,
        input chunks that feed different output chunks never go to one map task.
        """
        self.problem, self.block_shape = problem, block_shape
        self.follow_blocks = follow_blocks and bool(block_shape)
        self.seen: dict[tuple, Estimate | None] = {}
        self.start: Point = ((0, 0),) * len(problem.cutters)
        if self.follow_blocks and (first := self.estimate(self.start)):
            # The keyblocks have cut the splits already, so the highest levels are all alike.
            self.start = _levels_of(first)

    def coarsened(self, point: Point) -> Estimate | None:
        """Search on from the candidate ``point`` for the best plan whose map inputs are no smaller.

        Memory limits come before time. Return None if ``point`` itself has too many tasks.
        """
        if not self.estimate(point):
            return None
        finest = [level for level, _ in point]
        return self.estimate(self._improve(point, finest, _PENALTIES[-1], hold=True))

    def best(self) -> Estimate:
        """Search for a query's best plan, which decodes chunks again only if memory demands."""
        point, once = self._run(self.start, _PENALTIES, reread=False, hold=False)
        if _excess(once) and self.estimate(self._fine_start):
            # The first cut through groups costs memory and later ones save it, so a search
            # from large splits can stop before it. Try again from small ones.
            again = self._run(self._fine_start, _PENALTIES[1:], reread=False, hold=False)
            point, once = min((point, once), again, key=lambda found: _excess(found[1]))
        direct = self.problem.storage.direct
        if not _excess(once, hold=direct) or not self.problem.may_reread:
            return once
        if direct:
            reread = self._reread(point, hold=True)
            if not _excess(reread, hold=True) and reread.passes <= MAX_PASSES:
                return reread
        return self._reread(point, hold=False) if _excess(once) else once

    @property
    def _fine_start(self) -> Point:
        """A candidate plan with small map inputs, to search again from if nothing fitted."""
        pairs = zip(self.problem.cutters, self.start, strict=True)
        return tuple((max(min(c.chunk_level, _FINE_LEVEL), level), 0) for c, (level, _) in pairs)

    def _reread(self, point: Point, hold: bool) -> Estimate:
        """Search on from a candidate that nearly fits, letting plans decode chunks more than once.

        Return the best plan. With ``hold``, the limit on all intermediate data counts too.
        """
        schedules = _PENALTIES[-1:], _PENALTIES
        found = [self._run(point, penalties, True, hold)[1] for penalties in schedules]
        return min(
            found, key=lambda e: (_excess(e, hold), hold and e.passes > MAX_PASSES, e.seconds)
        )

    def estimate(self, point: Point) -> Estimate | None:
        """Return a candidate plan's costs, or None if it has too many tasks or dependencies.

        ``point`` has for each axis the index of the map inputs' length among those to try, and how
        often the output chunks' length is doubled.
        """
        cutters, fixed = self.problem.cutters, self.block_shape
        key = tuple(
            (level, fixed[a] if fixed else cutters[a].block_length(level, doublings))
            for a, (level, doublings) in enumerate(point)
        )
        if key not in self.seen:
            pairs = zip(cutters, key, strict=True)
            cuts = [cutter.cut(*at, self.follow_blocks) for cutter, at in pairs]
            valid = [cut for cut in cuts if cut]
            self.seen[key] = Estimate(self.problem, valid) if len(valid) == len(cuts) else None
        return self.seen[key]

    def _run(
        self, point: Point, penalties: Sequence[float], reread: bool, hold: bool
    ) -> tuple[Point, Estimate]:
        """Improve a candidate plan until it fits in memory, and return it with its costs.

        Each round weighs excess memory against time by the next of ``penalties``, so the last may
        still not fit. With ``reread``, chunks may be decoded again. With ``hold``, the limit on all
        intermediate data counts too.
        """
        last = [len(c.lengths) - 1 if reread else c.chunk_level for c in self.problem.cutters]
        for penalty in penalties:
            point = self._improve(point, last, penalty, hold)
            estimate = cast(Estimate, self.estimate(point))
            if not _excess(estimate, hold):
                break
        return point, estimate

    def _improve(self, point: Point, last_levels: list[int], penalty: float, hold: bool) -> Point:
        """Step from a candidate plan to its best neighbour until none is better; return the last.

        ``last_levels`` limits how small map inputs may get along each axis. ``penalty`` weighs
        excess memory against time. With ``hold``, the limit on all intermediate data counts too.
        """

        def score(point: Point, best: float = math.inf) -> float:
            """Return the logarithm of a candidate plan's time, plus a penalty for excess memory.

            Return infinity if the plan is not allowed, or if its time alone cannot beat ``best``.
            """
            allowed = all(0 <= r <= last for (r, _), last in zip(point, last_levels, strict=True))
            found = self.estimate(point) if allowed else None
            if not found or (time := math.log(found.seconds)) >= best:
                return math.inf
            return _excess(found, hold) * penalty + time

        while True:
            for moves in (partial(_steps, leaps=self.problem.tuning), _swaps):
                best, nearby = score(point) - 1e-3, None
                for moved in moves(point):
                    if (its := score(moved, best)) < best:
                        best, nearby = its, moved
                if nearby:
                    point = self._normalised(nearby)
                    break
            else:
                return point

    def _normalised(self, point: Point) -> Point:
        """Return a candidate plan's coordinates without doublings that change no output chunk.

        Such doublings, beyond the axis's length or below one cell, would take the search steps to
        undo.
        """
        for a, cutter in enumerate(self.problem.cutters):
            level, doublings = point[a]
            step, length = -1 if doublings > 0 else 1, cutter.block_length(level, doublings)
            while point[a][1] and cutter.block_length(level, point[a][1] + step) == length:
                point = _moved(point, a, (0, step))
        return point


def _steps(point: Point, leaps: bool) -> Iterator[Point]:
    """Yield the candidate plans whose map inputs or output chunks differ a little along one axis.

    With ``leaps``, also yield those whose map inputs are three sizes larger.
    """
    for a, step in itertools.product(range(len(point)), (*_STEPS, _LEAP) if leaps else _STEPS):
        yield _moved(point, a, step)


def _swaps(point: Point) -> Iterator[Point]:
    """Yield the candidate plans that are cut finer along one axis, and changed along another."""
    for a, b in itertools.permutations(range(len(point)), 2):
        for finer, other in itertools.product(_FINER, (*_COARSER, (0, -1))):
            yield _moved(_moved(point, a, finer), b, other)


def _moved(point: Point, axis: int, step: tuple[int, int]) -> Point:
    """Return a candidate plan's search coordinates with ``step`` added to those of one axis.

    They are the index of the map inputs' length, longest first, and the doublings of the output
    chunks' length.
    """
    level, doublings = point[axis]
    return (*point[:axis], (level + step[0], doublings + step[1]), *point[axis + 1 :])
