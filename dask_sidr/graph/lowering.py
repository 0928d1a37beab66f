"""Decides how the queries of one computation run, given all of them and the cluster.

`lower` turns logical reductions into stages. A *stage* is one pass over an input: map tasks that
each read one box of it, and reduce tasks that each finish one box of output. It makes three
choices, which combine freely:

- Queries that reduce one large result again run inside that result's tasks (``fusing``).
- Operators on the same groups of the same input become one stage.
- Stages that read the same stored data share their map tasks (``sharing``).
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from dask.task_spec import Task
from dask.tokenize import tokenize
from toolz import groupby

from dask_sidr.errors import SidrError, SidrMemoryError
from dask_sidr.graph import fusing, sharing
from dask_sidr.graph.planning import after, planned_stage
from dask_sidr.graph.reduction import GroupedInput, Reduction
from dask_sidr.graph.stage import ChunkKey, Maps, Stage, Wanted
from dask_sidr.operators import narrowing
from dask_sidr.operators.aggregate import Aggregate
from dask_sidr.operators.order import Quantile
from dask_sidr.operators.reducer import OutputBuffer, Reducer
from dask_sidr.planner.budget import Cluster
from dask_sidr.planner.stage_plan import StagePlan
from dask_sidr.tasks.fusion import Merge
from dask_sidr.tasks.scratch import ScratchFolder

# Without files, each wanted keyblock takes a task for each split.
_FEW_BLOCKS = 4


class Lowering:
    """The plan of all the queries of one computation. It makes a task only when asked for it."""

    def __init__(self, maps: Sequence[Maps]) -> None:
        """Assemble a computation's plan from its map tasks and the passes that they serve."""
        self.maps = maps
        self.stages = [stage for each in maps for stage in each.stages]
        self._made: dict[ChunkKey, Task] = {}
        # For each name that keys begin with, the function that makes the task of such a key.
        self._makers: dict[str, Callable[[ChunkKey], Task]] = {m.name: m.task for m in maps}
        for stage in self.stages:
            self._makers |= stage.makers()

    @property
    def n_tasks(self) -> int:
        """The number of tasks that compute every result whole."""
        own_maps = sum(len(each) for each in self.maps if not each.stages[0].is_one_to_one)
        return own_maps + sum(stage.n_tasks_after_maps for stage in self.stages)

    @property
    def names(self) -> Collection[str]:
        """The names that the keys of the plan's tasks begin with."""
        return self._makers.keys()

    def task(self, key: ChunkKey) -> Task:
        """Make the planned Dask task that has this key, without caching it."""
        return self._makers[key[0]](key)

    def tasks(self, keys: Iterable[ChunkKey]) -> dict[ChunkKey, Task]:
        """Return the tasks that make these keys, and all the tasks of this plan that they need."""
        found, due = {}, list(keys)
        while due:
            key = due.pop()
            if key not in found and key[0] in self._makers:
                if key not in self._made:
                    self._made[key] = self.task(key)
                found[key] = self._made[key]
                due += found[key].dependencies
        return found


def lower(outputs: Sequence[Reduction], wanted: Wanted, cluster: Cluster | None) -> Lowering:
    """Plan the map and reduce tasks that compute the queries ``outputs`` together.

    This reads no data and changes nothing. ``wanted`` has the chunks that are needed of each
    output. With no ``cluster``, each query is planned for the cluster that was there when the query
    was written.
    """
    needed = {each.name: each for output in outputs for each in output.walk()}
    reductions = [
        replace(each, budget=each.budget.on(cluster or each.budget.cluster))
        for each in sorted(needed.values(), key=lambda each: (len(each.earlier), each.name))
    ]
    readers = defaultdict(list)
    for each in reductions:
        for name in each.queries:
            readers[name].append(each)
    # What is wanted of a result that another query reads is only known task by task.
    parts = {
        name: keys
        for name, keys in wanted.items()
        if not readers[name] and len(keys) < needed[name].n_chunks
    }
    stages: list[Stage] = []
    for first in (each for each in reductions if each.name not in {out.name for out in outputs}):
        done = {name for stage in stages for name in stage.queries}
        if first.name not in done:
            stages += _fused(first, _siblings(readers[first.name], parts))
    done = {name for stage in stages for name in stage.queries}
    for members in _siblings([each for each in reductions if each.name not in done], parts):
        stages += _stages(members)
    order = {each.name: place for place, each in enumerate(reductions)}
    stages = [_with_scratch(s, parts) for s in sorted(stages, key=lambda s: order[s.queries[0]])]
    return Lowering(list(_with_maps(stages, reductions, parts)))


def with_keyblocks(siblings: Sequence[Reduction]) -> list[Reduction]:
    """Plan some operators on one input, and return them with their output chunk shapes filled in.

    They get the same chunks (keyblocks) wherever they can run in one pass. A query that cannot run
    within its limits is refused here, when it is written.
    """
    chosen: dict[str, StagePlan] = {}
    for stage in (stage for members in _siblings(siblings, {}) for stage in _stages(members)):
        chosen |= dict.fromkeys(stage.queries, stage.plan)
    plans = (chosen[each.name] for each in siblings)
    return [
        replace(each, keyblock_shape=plan.keyblock_shape, seconds=plan.making_seconds)
        for each, plan in zip(siblings, plans, strict=True)
    ]


def _siblings(reductions: Sequence[Reduction], parts: Wanted) -> list[list[Reduction]]:
    """Group the queries that differ only in their operator, and so can run in one pass.

    ``parts`` has the wanted chunks of the results that are not wanted whole. Those must match too.
    """

    def likeness(each: Reduction) -> object:
        """Return a key that is equal for queries with the same input, groups, limits and chunks.

        A query that cannot share a pass with other operators gets a key of its own.
        """
        is_plain = each.reducer.buffer is OutputBuffer and not each.input.on_grid
        if len(each.input.trees) > 1 or not is_plain:
            return each.name
        n_kept = len(each.input.axes) - len(each.input.drop)
        places = frozenset(key[1 : 1 + n_kept] for key in parts.get(each.name, ()))
        return each.input.token, each.budget, each.keyblock_shape, each.bundle_shape, places

    groups = []
    for members in groupby(likeness, reductions).values():
        needs = _reducer_of(members).needs
        # One operator may need whole groups, and another the places of their cells.
        suits = needs.folds_quickly or needs.takes_values
        groups += [members] if suits else [[member] for member in members]
    return groups


def _reducer_of(members: Sequence[Reduction]) -> Reducer:
    """Return one operator that computes the operators of all these queries at once."""
    return members[0].reducer if len(members) == 1 else Aggregate([m.reducer for m in members])


def _last_stage(members: Sequence[Reduction], source: GroupedInput, reducer: Reducer) -> Stage:
    """Plan the pass of ``reducer`` over ``source`` that gives the final results of ``members``."""
    first, names = members[0], tuple(member.name for member in members)
    stage = replace(
        planned_stage(source, reducer, first.budget, first.keyblock_shape),
        name=first.name if len(names) == 1 else f"sidr-reduce-{tokenize(names)}",
        queries=names,
        parts={name: f"f{number}" for number, name in enumerate(names) if len(names) > 1},
    )
    return stage.bundled(first.bundle_shape) if first.bundle_shape else stage


def _stages(members: Sequence[Reduction]) -> list[Stage]:
    """Plan queries that differ only in their operator as one pass over their input.

    If that does not fit in memory, each gets its own pass, and a quantile that still does not fit
    gets several.
    """
    first = members[0]
    try:
        return [_last_stage(members, first.input, _reducer_of(members))]
    except SidrMemoryError as refusal:
        if len(members) > 1:
            return [stage for member in members for stage in _stages([member])]
        if not isinstance(first.reducer, Quantile):
            raise
        try:
            return _narrowing_stages(first, first.reducer)
        except SidrMemoryError as other:
            raise min(refusal, other, key=lambda error: error.needed_bytes) from None


def _narrowing_stages(reduction: Reduction, quantile: Quantile) -> list[Stage]:
    """Plan a quantile of groups beyond memory, as passes that each find more bits of it."""
    *steps, last = narrowing.passes(quantile)
    source, stages = replace(reduction.input, drop=()), list[Stage]()
    for number, step in enumerate(steps):
        stage = planned_stage(source, step, reduction.budget)
        name = f"sidr-reduce-{tokenize(reduction.name, number, stage.plan.signature)}"
        stages.append(replace(stage, name=name, queries=(reduction.name,)))
    stages.append(_last_stage([reduction], reduction.input, last))
    return [stages[0], *map(after, stages[1:], stages)]


def _with_scratch(stage: Stage, parts: Wanted) -> Stage:
    """Give a pass a scratch folder of its own, if its plan sends values through files.

    ``parts`` has the wanted chunks of results. If those are so few that memory can hold their
    values, the plan is changed to send them as Dask keys.
    """
    plan, root = stage.plan, stage.budget.cluster.scratch
    if not (plan.bytes_staged and root):
        return stage
    if not stage.fusions and all(name in parts for name in stage.queries):
        n_wanted = len(parts[stage.queries[0]])
        wanted_bytes = n_wanted * plan.bytes_staged / plan.n_keyblocks
        if n_wanted <= _FEW_BLOCKS and wanted_bytes <= stage.budget.held_bytes:
            return replace(stage, plan=replace(plan, bytes_staged=0, separate=True))
    return replace(stage, scratch=ScratchFolder(root, plan.bytes_staged))


def _fused(first: Reduction, readers: Sequence[Sequence[Reduction]]) -> list[Stage]:
    """Plan a query so that all the queries that read its result run inside its tasks.

    Return that pass, and a merging pass for each set of ``readers``. The list is empty if that is
    impossible or does not pay.
    """
    seconds = [(members[0], _reducer_of(members)) for members in readers]
    # Where the fused plan is refused, the plain one may not be.
    with suppress(SidrError):
        if stage := fusing.fused_stage(first, seconds):
            merges = zip(readers, stage.fusions, fusing.state_inputs(stage, seconds), strict=True)
            return [
                stage,
                *(_last_stage(members, x, Merge(fusion)) for members, fusion, x in merges),
            ]
    return []


def _with_maps(
    stages: Sequence[Stage], reductions: Sequence[Reduction], parts: Wanted
) -> Iterator[Maps]:
    """Yield the sets of map tasks for all the passes, shared between them where that saves reading.

    Passes can share only if neither needs the other's result. That holds for two that are followed
    by equally many rounds of reading. ``parts`` has the wanted chunks of the results that are not
    wanted whole.
    """
    reading = {name for stage in stages if stage.stored_tokens for name in stage.queries}
    rounds_after: dict[str, int] = defaultdict(int)
    for each in reversed(reductions):
        for name in each.earlier:
            rounds = rounds_after[each.name] + (each.name in reading)
            rounds_after[name] = max(rounds_after[name], rounds)
    # Passes of one query follow each other, and one query in two chunkings reads no chunk twice.
    tokens = {each.name: each.derivation.token for each in reductions}
    passes = Counter(tokens[name] for stage in stages for name in stage.queries)

    def company(stage: Stage) -> int | str:
        """Return a key that is equal for map-and-reduce passes that may share their map tasks."""
        is_alone = (
            stage.scratch
            or not stage.stored_tokens
            or any(passes[tokens[n]] > 1 for n in stage.queries)
        )
        return stage.name if is_alone else max(rounds_after[name] for name in stage.queries)

    for together in groupby(company, stages).values():
        yield from sharing.shared_maps(together, parts)
