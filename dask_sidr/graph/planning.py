"""Plans one stage, with as little memory for each task as serves it well."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dask_sidr.errors import SidrMemoryError, SidrValueError
from dask_sidr.expression.nodes import View
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.graph.reduction import GroupedInput
from dask_sidr.graph.stage import Stage
from dask_sidr.operators.reducer import Reducer
from dask_sidr.planner.budget import Budget, Needs
from dask_sidr.planner.stage_plan import make_plan

# More memory must save at least this share of the time.
_WORTHWHILE_SHARE = 0.1
# A smaller range of a scratch file takes longer to ask for than to move.
_SMALL_RANGE_BYTES = 32 * 2**10


def planned_stage(
    source: GroupedInput,
    reducer: Reducer,
    budget: Budget,
    keyblock_shape: tuple[int, ...] = (),
    needs: Needs | None = None,
) -> Stage:
    """Plan one map-and-reduce pass of an operator over an input. The pass has no name yet.

    The planner picks the output chunks if ``keyblock_shape`` is empty. ``needs`` replaces the
    operator's own memory needs.

    Unless the user has set it, a task's memory is raised step by step: to a roomy size for any plan
    that strains, to a thread's share of its worker for one that decodes chunks again or reads
    scratch files in small ranges, and to the whole worker for one that fits in nothing less.
    """
    best: Stage | None = None
    budgets = [budget, *budget.larger()]
    for step, allowed in enumerate(budgets):
        if best and not list(_reasons_to_grow(best))[step - 1]:
            break
        storage = source.storage(allowed)
        # No plan fits if the decoder alone does not. The last search still finds what would.
        if storage.decode_bytes > allowed.memory_bytes and allowed is not budgets[-1]:
            continue
        problem = source.axes, storage, needs or reducer.needs
        try:
            plan = make_plan(reducer.name, *problem, allowed, keyblock_shape)
        except (SidrMemoryError, SidrValueError) as error:
            refusal = error
            continue
        if best is None or plan.seconds < (1 - _WORTHWHILE_SHARE) * best.plan.seconds:
            best = Stage("", source, reducer, allowed, plan)
    if best is None:
        raise refusal
    return best


def _reasons_to_grow(stage: Stage) -> Iterator[bool]:
    """Yield for each of three ever larger limits on a task's memory whether to plan again with it.

    The first is tried if the plan decodes chunks again or uses scratch files, the second if it
    decodes again or reads those files in small ranges, and the third never.
    """
    rereads = stage.plan.passes > 1.01 and stage.plan.storage.direct
    yield rereads or stage.plan.bytes_staged > 0
    yield rereads or 0 < stage.plan.bytes_staged < _SMALL_RANGE_BYTES * stage.plan.n_edges
    yield False


def after(stage: Stage, earlier: Stage) -> Stage:
    """Return the pass ``stage`` of a multi-pass operator, set to read ``earlier``'s result."""
    chunks = [np.diff(links.block_edges).tolist() for links in earlier.plan.links]
    result = View.of(DaskChunks.of(earlier.name, earlier.reducer.dtype, chunks, None))
    return replace(stage, earlier=result)
