"""When a query should be fused with the query that makes its input."""

import math

from dask_sidr.graph.inputs import Input
from dask_sidr.graph.layers import ReduceLayer
from dask_sidr.graph.stage import Stage
from dask_sidr.operators.custom import Apply, UserMergeable
from dask_sidr.planner.axes import Regular
from dask_sidr.planner.budget import Budget
from dask_sidr.tasks.fusion import Fusion

# Every task that merges carries the size of each group.
_MOST_GROUPS = 100_000


def stage_to_fuse(data: Input, fusion: Fusion, budget: Budget) -> Stage | None:
    """The stage whose result is ``data``, if it is worth planning anew with the fusion."""
    layer = data.graph.layers.get(data.tree.token) if data.graph else None
    # A new plan would lose the annotations, and the keyblocks that a user has asked for.
    if not isinstance(layer, ReduceLayer) or layer.annotations or budget.keyblocks:
        return None
    first = layer.stage
    fit = first.budget == budget and _can_be_first(first) and _can_be_second(fusion)
    return first if fit and _is_large(first) else None


def _can_be_first(stage: Stage) -> bool:
    return (
        # Once pickled, a stage no longer knows the graph behind it.
        all(data.graph is not None for data in stage.all_inputs)
        # If its own result is wanted too, it runs twice, which users' code may not expect.
        and not isinstance(stage.reducer, Apply | UserMergeable)
        and not (stage.drop or stage.reducer.extra)
        # Then each task finishes runs of groups, which bounds the state that it holds.
        and all(isinstance(axis, Regular) and axis.smallest for axis in stage.plan.axes)
    )


def _can_be_second(fusion: Fusion) -> bool:
    """Its state has a fixed form, and each cell goes to one group at most."""
    return (
        fusion.reducer.needs.folds_quickly
        and fusion.reducer.needs.takes_values
        and not isinstance(fusion.reducer, UserMergeable)
        and all(a.disjoint and a.largest and a.n_out <= _MOST_GROUPS for a in fusion.axes if a)
    )


def _is_large(stage: Stage) -> bool:
    return 2 * math.prod(stage.plan.out_shape) >= math.prod(stage.plan.in_shape)


def pays(first: Stage, fused: Stage) -> bool:
    """Whether the new plan makes far less than the old one, and reads no more."""
    before, after = (
        math.prod(map(sum, stage.chunks)) * stage.dtype.itemsize for stage in (first, fused)
    )
    return 2 * after <= before and fused.plan.bytes_read <= first.plan.bytes_read
