"""Decides whether queries of another query's result should run inside that query's tasks.

A rolling statistic is as large as its input, and is often made only to be reduced again. Fused,
each part of it is folded into the later queries' state while it is still in cache, and the large
result never exists. ``tasks.fusion`` has the work that the tasks do.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import Cellwise, Node, View
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.graph.planning import planned_stage
from dask_sidr.graph.reduction import GroupedInput, Reduction
from dask_sidr.graph.stage import Stage
from dask_sidr.operators.custom import UserMergeable
from dask_sidr.operators.reducer import Mergeable, Reducer
from dask_sidr.planner.axes import Regular
from dask_sidr.tasks.fusion import Fusion, fused_needs

# Every task that merges carries the size of each group.
_MOST_GROUPS = 100_000

Seconds = Sequence[tuple[Reduction, Reducer]]
"""The later queries. Each is a reduction, with the reducer of all operators on the same groups."""


def fused_stage(first: Reduction, seconds: Seconds) -> Stage | None:
    """Plan a pass that computes the query ``first`` and reduces its result further at once.

    ``seconds`` are the queries that read that result, and only their partial results are kept.
    Return None if they cannot run inside these tasks, or if that would not save at least half of
    the result.
    """
    if not (_can_be_first(first) and _is_large(first)):
        return None
    if not all(_can_be_second(second, reducer, first) for second, reducer in seconds):
        return None
    budget, source = first.budget, first.input
    fusions = tuple(
        Fusion(cast(Mergeable, reducer), second.input.rules, budget.slab_bytes, _between(second))
        for second, reducer in seconds
    )
    label = f"{', '.join(fusion.reducer.name for fusion in fusions)} of {first.reducer.name}"
    stage = planned_stage(source, first.reducer, budget, needs=fused_needs(first.reducer, fusions))
    plan = replace(stage.plan, operator=label)
    names = [(second.name, reducer.name) for second, reducer in seconds]
    token = tokenize(first.name, names, [fusion.dtype for fusion in fusions], plan.signature)
    stage = replace(
        stage,
        name=f"sidr-reduce-{token}",
        plan=plan,
        queries=(first.name,),
        fusions=fusions,
        parts={f"sidr-state-{token}{n:x}": n for n in range(len(fusions)) if len(fusions) > 1},
    )
    plain = planned_stage(source, first.reducer, budget, first.keyblock_shape).plan
    state_bytes = sum(
        x.trees[0].size * x.trees[0].dtype.itemsize for x in state_inputs(stage, seconds)
    )
    result_bytes = math.prod(plan.out_shape) * first.reducer.dtype.itemsize
    return stage if pays(state_bytes / result_bytes, plan.bytes_read - plain.bytes_read) else None


def state_inputs(stage: Stage, seconds: Seconds) -> Iterator[GroupedInput]:
    """Yield for each query in ``seconds`` the partial results that ``stage`` makes for it.

    Each is an input for a final pass, grouped so that a group has the partial results of one output
    cell.
    """
    sides = zip(stage.plan.axes, stage.plan.links, strict=True)
    edges = [axis.result_edges(links.block_edges) for axis, links in sides]
    for name, fusion, (second, _) in zip(
        stage.parts or [stage.name], stage.fusions, seconds, strict=True
    ):
        chunks = [fusion.n_records(*along).tolist() for along in enumerate(edges)]
        records = View.of(DaskChunks.of(name, fusion.dtype, chunks, None))
        rules = tuple(fusion.record_groups(*along) for along in enumerate(edges))
        yield GroupedInput((records,), rules, second.input.drop, stage.plan.making_seconds)


def pays(state_share: float, more_bytes_read: int) -> bool:
    """Return whether it is worth running later queries inside the tasks of the one that they read.

    It is if their partial results are at most half the size of its result (``state_share``), and no
    more input is read.
    """
    return state_share <= 0.5 and more_bytes_read <= 0


def _is_large(first: Reduction) -> bool:
    """Return whether a query's result is large enough that it is better never to build it.

    It is if it has at least half as many cells as the input, or is on the input's grid or
    regridded.
    """
    cells, size = math.prod(axis.n_results for axis in first.input.axes), first.input.trees[0].size
    regrids = any(axis.weights is not None for axis in first.input.axes)
    return size > 0 and (first.input.on_grid or regrids or 2 * cells >= size)


def _can_be_first(first: Reduction) -> bool:
    """Return whether a query's tasks can also run later queries that reduce its result.

    Each of its tasks must finish runs of neighbouring groups, which bounds the partial results that
    the task holds. Its result must have the input's axes. The user must not have asked for a number
    of chunks.
    """
    has_runs = all(
        a.weights is not None or (a.smallest and (isinstance(a, Regular) or a.on_grid))
        for a in first.input.axes
    )
    return has_runs and not (first.input.drop or first.reducer.extra or first.budget.keyblocks)


def _between(second: Reduction) -> Cellwise | None:
    """Return the cell-wise arithmetic that a query applies to an earlier result, or None if none.

    Its operands are replaced by placeholders, so that tasks can carry it and fill in their own
    values.
    """
    (tree,) = second.input.trees
    if not isinstance(tree, Cellwise):
        return None
    stand_in = View.of(InMemory(np.zeros((), tree.parts[0].dtype)))
    return tree.with_parts(lambda _: stand_in)


def _operands(tree: Node) -> tuple[Node, ...]:
    """Return the operands of a cell-wise expression, if all have its shape, or else ``(tree,)``."""
    is_arithmetic = isinstance(tree, Cellwise) and all(p.shape == tree.shape for p in tree.parts)
    return tree.parts if is_arithmetic else (tree,)


def _can_be_second(second: Reduction, reducer: Reducer, first: Reduction) -> bool:
    """Return whether the query ``second`` can run inside the tasks of ``first``, which it reads.

    It must read that result as it is or through arithmetic with numbers, under the same limits. Its
    partial results must have a fixed form, and no cell may be in two of its groups.
    """
    rules = filter(None, second.input.rules)
    return (
        len(second.input.trees) == 1
        and all(operand.token == first.name for operand in _operands(second.input.trees[0]))
        and second.budget == first.budget
        and reducer.needs.folds_quickly
        and reducer.needs.takes_values
        and not any(isinstance(r, UserMergeable) for r in getattr(reducer, "members", [reducer]))
        and all(rule.disjoint and rule.largest and rule.n_out <= _MOST_GROUPS for rule in rules)
    )
