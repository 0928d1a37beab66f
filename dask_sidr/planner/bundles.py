"""Keyblocks that take less time than a task's overhead, put together in boxes."""

import math
import operator
from collections.abc import Sequence

from dask_sidr.planner.budget import Budget
from dask_sidr.planner.stage_plan import StagePlan, estimate_at, plan_from
from dask_sidr.positions import ascending

# A bundle is at most this much work, so it hardly delays any of its blocks.
_MOST_SECONDS = 0.05
# What it adds to that work to pass values through a scratch file.
_SCRATCH_SECONDS_PER_BYTE = 2e-9
# So many are left, to keep workers busy and results coming.
_FEWEST_BUNDLES = 32


def bundle_shape(plan: StagePlan, budget: Budget) -> tuple[int, ...] | None:
    """Return a larger output chunk shape that joins chunks too quick to be worth a task each.

    Return None if there are too few chunks to join, or if joining needs too much memory or more
    reading.
    """
    counts = [len(links.block_edges) - 1 for links in plan.links]
    seconds = plan.work_seconds + plan.bytes_staged * _SCRATCH_SECONDS_PER_BYTE
    fewest = max(_FEWEST_BUNDLES, math.ceil(seconds / _MOST_SECONDS))
    while 2 * fewest <= plan.n_keyblocks:
        shape = tuple(map(operator.mul, plan.keyblock_shape, _factors(counts, fewest)))
        found = bundled_plan(plan, budget, shape)
        if (
            found.peak_task_bytes <= budget.memory_bytes
            and found.peak_held_bytes <= max(budget.held_bytes, plan.peak_held_bytes)
            and found.bytes_read <= plan.bytes_read
            and found.n_keyblocks < plan.n_keyblocks
        ):
            return shape
        fewest *= 2
    return None


def bundled_plan(plan: StagePlan, budget: Budget, shape: Sequence[int]) -> StagePlan:
    """Return the plan with its output chunks enlarged to ``shape``.

    The map tasks' input boxes stay as they are, unless each chunk had one to itself. Then they are
    joined too.
    """
    edges = [links.split_edges for links in plan.links]
    if plan.is_one_to_one:
        factors = map(operator.floordiv, shape, plan.keyblock_shape)
        edges = [
            ascending(at.split_edges[at.used[::factor]], at.split_edges[[0, -1]])
            for at, factor in zip(plan.links, factors, strict=True)
        ]
    return plan_from(plan.operator, estimate_at(plan, budget, edges, keyblock_shape=shape))


def _factors(counts: list[int], fewest: int) -> list[int]:
    """Return how many chunks to join along each axis, so that about ``fewest`` chunks are left.

    ``counts`` has the number of chunks along each axis. The last axes are joined first, which keeps
    the chunks' order and makes long runs of bytes.
    """
    left, factors = list(counts), [1] * len(counts)
    for a in reversed(range(len(counts))):
        parts = math.ceil(fewest / (math.prod(left) // counts[a]))
        left[a] = math.ceil(counts[a] / max(counts[a] // parts, 1))
        factors[a] = math.ceil(counts[a] / left[a])
    return factors
