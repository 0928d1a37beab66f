"""The finished plan of one reduction: its cuts, its strategy and its costs."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
from dask.tokenize import tokenize
from dask.utils import format_bytes

from dask_sidr.errors import SidrMemoryError, SidrValueError
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import THREADS, Budget, Needs, Storage
from dask_sidr.planner.cost import Estimate
from dask_sidr.planner.cuts import Cutter
from dask_sidr.planner.links import Links
from dask_sidr.planner.search import MAX_PASSES, best_estimate, tuned
from dask_sidr.planner.traffic import Problem

MAX_TASKS = 200_000_000
# An all-to-all with more dependencies than this is too much for a scheduler.
_MOST_EDGES = 50_000
_MOST_SENT_BYTES = 256 * 2**20


@dataclass(frozen=True, eq=False)
class StagePlan:
    """How one array is cut and routed.

    Attributes
    ----------
    raw
        Whether cut groups travel as values rather than as partial state.
    separate
        Whether each keyblock's share of a map's output becomes a Dask key of its own.
    arity
        The most inputs that one task merges.
    piece_shape
        The box that a map reads at a time.
    bytes_staged
        What is written to scratch files. If that is anything, all values go through them.
    passes
        How often each chunk is decoded.
    seconds, work_seconds
        The estimated time from start to end, and that for one thread to decode and reduce.
    """

    operator: str
    axes: tuple[Axis, ...]
    storage: Storage
    needs: Needs
    links: tuple[Links, ...]
    raw: bool
    separate: bool
    arity: int
    piece_shape: tuple[int, ...]
    slab_bytes: int
    split_shape: tuple[int, ...]
    keyblock_shape: tuple[int, ...]
    n_splits: int
    n_keyblocks: int
    n_edges: int
    bytes_read: int
    bytes_moved: int
    bytes_staged: int
    passes: float
    seconds: float
    peak_task_bytes: int
    peak_held_bytes: int
    work_seconds: float
    strategy: str
    reason: str

    @cached_property
    def signature(self) -> str:
        """A hash of all that decides what the plan's tasks do."""
        edges = [links.split_edges for links in self.links]
        routing = self.raw, self.separate, self.arity, self.piece_shape, self.slab_bytes
        return tokenize(self.axes, edges, self.keyblock_shape, routing, bool(self.bytes_staged))

    def splits(self) -> Iterator[tuple[int, ...]]:
        """Yield the index of each input box (split) that some output chunk needs."""
        return itertools.product(*(links.used.tolist() for links in self.links))

    @property
    def in_shape(self) -> tuple[int, ...]:
        """The shape of the input."""
        return tuple(axis.n_in for axis in self.axes)

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the output, with a length of 1 for each axis that is dropped."""
        return tuple(axis.n_results for axis in self.axes)

    @property
    def n_combines(self) -> int:
        """The number of tasks that merge partial results between the map and the reduce tasks."""
        histograms = [Counter(links.fan_in.tolist()).items() for links in self.links]
        return sum(
            math.prod(count for _, count in case)
            * sum(self.tree(math.prod(fan_in for fan_in, _ in case))[1:])
            for case in itertools.product(*histograms)
        )

    @property
    def n_tasks(self) -> int:
        """The number of the plan's tasks. A map and a reduce that run as one task count as two."""
        if self.bytes_staged:  # One task makes the folder, and one waits for all its files.
            return self.n_splits + self.n_keyblocks + 2
        return self.n_splits + self.separate * self.n_edges + self.n_combines + self.n_keyblocks

    @property
    def making_seconds(self) -> float:
        """One thread's estimated time to make the result, for planning queries that read it."""
        return self.work_seconds + self.n_tasks * 1e-3

    @property
    def is_one_to_one(self) -> bool:
        """Whether each output chunk needs exactly one map task, which no other chunk needs."""
        paired = self.n_splits == self.n_edges == self.n_keyblocks and not self.bytes_staged
        return paired and all(links.fan_in.max(initial=0) == 1 for links in self.links)

    def tree(self, fan_in: int) -> list[int]:
        """Return how many tasks each level has in the tree that merges ``fan_in`` maps' outputs.

        The first level is the maps themselves, and the last is what the reduce task takes.
        """
        widths = [fan_in]
        while widths[-1] > self.arity:
            widths.append(math.ceil(widths[-1] / self.arity))
        return widths


def make_plan(
    operator: str,
    axes: Sequence[Axis],
    storage: Storage,
    needs: Needs,
    budget: Budget,
    keyblock_shape: tuple[int, ...] = (),
) -> StagePlan:
    """Choose a query's map inputs and output chunks, or raise if it cannot fit in memory.

    ``keyblock_shape`` fixes the output chunks, unless it is empty. Plans are cached in ``budget``.
    """
    if any(axis.on_grid for axis in axes):
        needs = replace(needs, results_per_group=tuple(axis.results_per_group for axis in axes))
    token = tokenize(
        operator,
        repr(budget),
        bool(budget.cluster.scratch),
        repr(needs),
        axes,
        storage.edges,
        storage.piece_edges,
        repr(replace(storage, edges=())),
    )
    if f"{token}{keyblock_shape}" not in budget.plans:
        plan = _plan(operator, axes, storage, needs, budget, keyblock_shape)
        for shape in keyblock_shape, plan.keyblock_shape:
            budget.plans[f"{token}{shape}"] = plan
    return cast(StagePlan, budget.plans[f"{token}{keyblock_shape}"])


def _plan(
    operator: str,
    axes: Sequence[Axis],
    storage: Storage,
    needs: Needs,
    budget: Budget,
    keyblock_shape: tuple[int, ...],
) -> StagePlan:
    """Search for a query's best plan. Raise if it needs too much memory or too many tasks.

    ``keyblock_shape`` fixes the output chunks, unless it is empty.
    """
    estimate = _cheapest(_cutters(axes, storage), storage, needs, budget, keyblock_shape)
    if estimate.peak_bytes > budget.memory_bytes:
        raise _too_large(operator, estimate)
    if not estimate.problem.staged and estimate.n_splits + estimate.n_edges > MAX_TASKS:
        raise SidrValueError(
            f"{operator} would need {estimate.n_splits + estimate.n_edges:,} tasks and "
            f"dependencies, and the limit is {MAX_TASKS:,}; set the Dask setting sidr.scratch, "
            "raise memory, lower keyblocks, use larger chunks or select less"
        )
    return plan_from(operator, tuned(estimate))


def estimate_at(
    plan: StagePlan,
    budget: Budget,
    split_edges: Sequence[np.ndarray],
    piece: Sequence[int] = (),
    keyblock_shape: Sequence[int] = (),
) -> Estimate:
    """Return what a plan would cost if its map tasks divided the input at ``split_edges``.

    ``keyblock_shape`` gives other output chunks. ``piece`` is the shape that a map task reads at a
    time, given only if other passes share the task.
    """
    cutters = _cutters(plan.axes, plan.storage)
    cuts = list(map(Cutter.cut_at, cutters, split_edges, keyblock_shape or plan.keyblock_shape))
    threads = max(budget.cluster.threads, THREADS)
    problem = Problem(cutters, plan.storage, plan.needs, budget, plan.raw, not piece, threads)
    return Estimate(replace(problem, staged=bool(plan.bytes_staged)), cuts, piece)


def _cutters(axes: Sequence[Axis], storage: Storage) -> tuple[Cutter, ...]:
    """Return for each axis the cached object that lists the ways of dividing it among tasks."""
    found = []
    for a, (axis, edges) in enumerate(zip(axes, storage.edges, strict=True)):
        sliceable = storage.sliceable and a not in storage.piece_edges
        if (key := (edges.tobytes(), sliceable)) not in axis.cutters:
            axis.cutters[key] = Cutter(axis, edges, sliceable)
        found.append(cast(Cutter, axis.cutters[key]))
    return tuple(found)


def plan_from(operator: str, estimate: Estimate, shared_map_bytes: float = 0) -> StagePlan:
    """Turn a candidate from the planner's search into the finished plan for the named operator.

    ``shared_map_bytes`` is the peak memory of a map task, if other passes share it.
    """
    problem, (strategy, reason) = estimate.problem, _strategy(estimate)
    return StagePlan(
        operator=operator,
        axes=tuple(cutter.axis for cutter in problem.cutters),
        storage=problem.storage,
        needs=problem.needs,
        links=tuple(cut.links for cut in estimate.cuts),
        raw=estimate.problem.raw,
        separate=estimate.separate,
        arity=estimate.arity,
        piece_shape=tuple(estimate.piece),
        slab_bytes=problem.budget.slab_bytes,
        split_shape=tuple(cut.split_length for cut in estimate.cuts),
        keyblock_shape=tuple(cut.block_length for cut in estimate.cuts),
        n_splits=estimate.n_splits,
        n_keyblocks=estimate.n_blocks,
        n_edges=estimate.n_edges,
        bytes_read=round(estimate.bytes_read),
        bytes_moved=round(estimate.bytes_moved),
        bytes_staged=round(estimate.bytes_staged),
        passes=estimate.passes,
        seconds=estimate.expected_seconds,
        peak_task_bytes=math.ceil(max(estimate.peak_bytes, shared_map_bytes)),
        peak_held_bytes=math.ceil(estimate.held_bytes),
        work_seconds=estimate.work_seconds,
        strategy=strategy,
        reason=reason,
    )


def _cheapest(
    cutters: tuple[Cutter, ...],
    storage: Storage,
    needs: Needs,
    budget: Budget,
    keyblock_shape: tuple[int, ...],
) -> Estimate:
    """Search for the best plan, over the ways of handling groups that span several map tasks.

    Maps can send partial results, send unreduced values, or write those to scratch files.
    ``keyblock_shape`` fixes the output chunks, unless it is empty.
    """
    modes = [False] * (needs.state_bytes is not None) + [True] * needs.takes_values
    # Only whole windows can be slid over, in time that does not grow with the window.
    if needs.fold_seconds_per_byte or any(cutter.axis.overlap > 3 for cutter in cutters):
        modes.reverse()
    problem = Problem(
        cutters, storage, needs, budget, True, threads=max(budget.cluster.threads, THREADS)
    )
    cells = math.prod(cutter.axis.n_in for cutter in cutters)
    can_stage = bool(budget.cluster.scratch and needs.takes_values and cells)
    has_room = can_stage and cells * storage.itemsize <= budget.cluster.scratch_bytes
    # Values that would take more passes than are ever worth it are not searched for with passes.
    is_vast = can_stage and cells * storage.itemsize > MAX_PASSES * budget.held_bytes
    found = []
    for raw in modes:
        may_reread = not (raw and is_vast and has_room)
        last = best_estimate(replace(problem, raw=raw, may_reread=may_reread), keyblock_shape)
        found.append(last)
        bulky = not raw and last.bytes_moved > last.covered_bytes
        # State that is slow to fold is left to the second step, unless values do not fit.
        settled = needs.fold_seconds_per_byte or (not bulky and last.passes < 1.01)
        if last.peak_bytes <= budget.memory_bytes and settled:
            break
    best = min(found, key=lambda e: (max(e.peak_bytes, budget.memory_bytes), e.seconds))
    is_quadratic = best.n_edges > max(_MOST_EDGES, 8 * (best.n_splits + best.n_blocks))
    cannot_run = (is_quadratic and best.problem.raw) or best.peak_bytes > budget.memory_bytes
    overflows = best.problem.raw and best.held_bytes > budget.held_bytes and best.fan_in > 2
    # Between processes, a whole array goes quicker through files than through sockets.
    is_bulk = needs.results_per_group and best.fan_in > 2 and best.bytes_moved > _MOST_SENT_BYTES
    may_gain = overflows or best.passes > 1.01 or (is_bulk and budget.cluster.workers > 1)
    if can_stage and (cannot_run or (has_room and may_gain)):
        staged = best_estimate(replace(problem, staged=True, may_reread=False), keyblock_shape)
        is_better = cannot_run or overflows or staged.wall_seconds < best.wall_seconds
        if is_better and staged.bytes_staged and staged.peak_bytes <= budget.memory_bytes:
            return staged
    return best


def _too_large(operator: str, estimate: Estimate) -> SidrMemoryError:
    """Return the error for a query whose smallest task exceeds memory, naming a size that fits."""
    problem = estimate.problem
    group = math.prod(cutter.axis.largest for cutter in problem.cutters)
    # Slabs and pieces take their share of a larger allowance too.
    needed = estimate.peak_bytes + min(estimate.peak_bytes, 16 * 2**20) + 4096
    if problem.raw and group * problem.storage.itemsize > problem.storage.decode_bytes:
        cause = f"it takes a whole group of {group:,} cells at once"
    else:
        cause = "its smallest task does not fit"
    size = format_bytes(math.ceil(1.02 * needed)).replace(" ", "")
    error = SidrMemoryError(
        f"{operator} needs about {size} for one task, because {cause}, but memory is "
        f"{format_bytes(problem.budget.memory_bytes)}; pass memory='{size}' or more"
    )
    error.needed_bytes = needed
    return error


def _strategy(estimate: Estimate) -> tuple[str, str]:
    """Return a plan's kind ("route", "window", "passes" or "shuffle"), and why it was chosen."""
    problem, cuts = estimate.problem, estimate.cuts
    held = format_bytes(problem.budget.held_bytes)
    if problem.staged:
        cause = "Groups reach across more chunks than memory can hold"
        if problem.needs.results_per_group and estimate.bytes_staged <= problem.budget.held_bytes:
            cause = "The whole array must move between workers"
        return "shuffle", (
            f"{cause}, so each split is written to a file in a scratch folder that all workers "
            "share, and each keyblock reads its part."
        )
    if estimate.passes > 1.01 and problem.storage.direct:
        return "passes", (
            f"Chunks are decoded {estimate.passes:.2g} times, each time for some of the "
            "keyblocks, so that tasks keep within memory and less intermediate data is held."
        )
    far_reaching = [
        cut
        for cutter, cut in zip(problem.cutters, cuts, strict=True)
        if cutter.axis.span > max(cutter.axis.n_in / 2, 1)
    ]
    whole = math.prod(cut.total.groups.whole / max(cut.total.groups.all, 1) for cut in cuts)
    all_to_all = estimate.n_edges > max(estimate.n_splits, estimate.n_blocks)
    if all_to_all and whole < 0.5 and (far_reaching or estimate.fan_in > 4):
        spills = estimate.held_bytes > problem.budget.held_bytes
        return "shuffle", (
            "Groups reach across many chunks, so each split is read once and sends a fragment "
            "to each of several keyblocks."
            + (f" More than {held} is alive at once, which workers may spill." if spills else "")
        )
    if far_reaching and estimate.n_splits > 1 and np.isclose(whole, 1):
        return "window", (
            "Groups span the record, but storage can be read in parts across it, so each split "
            "holds whole groups and nothing is moved."
        )
    return "route", "Each group lies in a few splits, so the input is read once and little moves."
