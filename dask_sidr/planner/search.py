"""Choose where to cut: walk downhill in estimated time, within the user's limits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from dask_sidr.planner.cost import Estimate, Problem
from dask_sidr.planner.cuts import Cutter

MAX_PASSES = 8
"""Reading the input more often than this is worse than spilling."""

Point = tuple[tuple[int, int], ...]
"""For each axis, the rung of its split length and how often its keyblock length doubles that."""

_STEPS = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (2, 0), (-2, 0))
_SWAPS = ((1, 0), (1, 1), (0, -1))


def best_estimate(problem: Problem) -> Estimate:
    """The cheapest plan that fits, or else the one that comes nearest to fitting."""
    budget = problem.budget
    once = _search(problem, reread=False)
    fits = once.peak_bytes <= budget.memory_bytes
    may_help = problem.storage.direct and once.held_bytes > budget.held_bytes
    if fits and not may_help:
        return once
    if problem.storage.direct:
        waves = _search(problem, reread=True, hold=True)
        within = waves.peak_bytes <= budget.memory_bytes and waves.held_bytes <= budget.held_bytes
        if within and waves.passes <= MAX_PASSES:
            return waves
    return once if fits else _search(problem, reread=True)


def _search(problem: Problem, reread: bool, hold: bool = False) -> Estimate:
    """Honour ``keyblocks`` as far as memory allows."""
    wanted = problem.budget.keyblocks
    n_outputs = math.prod(cutter.axis.n_out for cutter in problem.cutters)
    free = _Descent(problem, reread, hold, None)
    if wanted is None:
        return free.run()[1]
    while True:
        found = [
            (*_Descent(problem, reread, hold, shape).run(), shape)
            for shape in _block_shapes(problem.cutters, wanted)
        ]
        found = [item for item in found if math.isfinite(item[0][0])]
        if not found:
            return free.run()[1]
        (excess, _), estimate, _ = min(found, key=lambda item: _rank(item[0], item[1], wanted))
        blocks_too_big = estimate.reduce_bytes > problem.budget.memory_bytes
        if not excess or not blocks_too_big or wanted >= n_outputs:
            return estimate
        wanted *= 2


def _rank(score: tuple[float, float], estimate: Estimate, wanted: int) -> tuple[float, float]:
    miss = abs(math.log(estimate.n_blocks / wanted))
    # Those who ask for keyblocks want early results, which few dependencies bring.
    return score[0], score[1] * math.exp(8 * miss) * max(estimate.n_edges, 1)


def _block_shapes(cutters: Sequence[Cutter], wanted: int) -> set[tuple[int, ...]]:
    """partition+: dense keyblock shapes that cut the output into about ``wanted`` parts.

    Axes are filled in each order, up to their length at once or first up to their chunks.
    """
    lengths = [max(cutter.axis.n_out, 1) for cutter in cutters]
    chunks = [min(len(c.edges) - 1, n) for c, n in zip(cutters, lengths, strict=True)]
    long_axes = [a for a, length in enumerate(lengths) if length > 1]
    orders = itertools.islice(itertools.permutations(long_axes), 24)
    shapes = set()
    for order, stages, rounding in itertools.product(
        orders, ([lengths], [chunks, lengths]), (math.floor, math.ceil)
    ):
        shape, counts = list(lengths), [1] * len(lengths)
        for limits, a in itertools.product(stages, order):
            parts = min(wanted / math.prod(counts) * counts[a], limits[a])
            if parts >= 1.5 * counts[a]:
                shape[a] = max(rounding(lengths[a] / parts), 1)
                counts[a] = math.ceil(lengths[a] / shape[a])
        shapes.add(tuple(shape))
    return shapes


class _Descent:
    """A walk from one split and one keyblock to the best plan near by."""

    def __init__(
        self, problem: Problem, reread: bool, hold: bool, block_shape: tuple[int, ...] | None
    ) -> None:
        self.problem, self.hold, self.block_shape = problem, hold, block_shape
        self.last_rungs = [
            len(cutter.lengths) - 1 if reread else cutter.chunk_rung for cutter in problem.cutters
        ]
        self.seen: dict[tuple, tuple[tuple[float, float], Estimate]] = {}

    def run(self) -> tuple[tuple[float, float], Estimate]:
        point: Point = ((0, 0),) * len(self.problem.cutters)
        best = self._score(point)
        if best is None:
            return (math.inf, math.inf), None  # type: ignore[return-value]
        while True:
            for moves in (self._steps, self._swaps):
                scored = [(found, p) for p in moves(point) if (found := self._score(p))]
                found, nearby = min(scored, key=lambda item: item[0][0], default=(best, point))
                if found[0] < best[0]:
                    best, point = found, nearby
                    break
            else:
                return best

    def _steps(self, point: Point) -> Iterator[Point]:
        for a, step in itertools.product(range(len(point)), _STEPS):
            yield _moved(point, a, step)

    def _swaps(self, point: Point) -> Iterator[Point]:
        """Finer along one axis and coarser along another; or finer keyblocks for finer splits."""
        for a, b in itertools.permutations(range(len(point)), 2):
            for finer, (rungs, doublings) in itertools.product(_SWAPS, repeat=2):
                yield _moved(_moved(point, a, finer), b, (-rungs, -doublings))
            for finer in _SWAPS:
                yield _moved(_moved(point, a, finer), b, (0, -1))

    def _score(self, point: Point) -> tuple[tuple[float, float], Estimate] | None:
        """How far the plan is over its limits, then its time. None if there is no such plan."""
        cutters, key = self.problem.cutters, []
        for a, (rung, doublings) in enumerate(point):
            if not 0 <= rung <= self.last_rungs[a]:
                return None
            fixed = self.block_shape
            key.append((rung, fixed[a] if fixed else cutters[a].block_length(rung, doublings)))
        if tuple(key) not in self.seen:
            follow = self.block_shape is not None
            cuts = [cutter.cut(*at, follow) for cutter, at in zip(cutters, key, strict=True)]
            if None in cuts:
                return None
            estimate = Estimate(self.problem, [cut for cut in cuts if cut])
            self.seen[tuple(key)] = (self._excess(estimate), estimate.seconds), estimate
        return self.seen[tuple(key)]

    def _excess(self, estimate: Estimate) -> float:
        budget = self.problem.budget
        ratios = [
            size / budget.memory_bytes for size in (estimate.map_bytes, estimate.reduce_bytes)
        ]
        if self.hold:
            ratios.append(estimate.held_bytes / budget.held_bytes)
        return sum(math.log(ratio) for ratio in ratios if ratio > 1)


def _moved(point: Point, axis: int, step: tuple[int, int]) -> Point:
    rung, doublings = point[axis]
    return (*point[:axis], (rung + step[0], doublings + step[1]), *point[axis + 1 :])
