"""Keyblocks that take less time than a task's overhead, put together in boxes."""

import math

import numpy as np

from dask_sidr.planner.budget import Budget
from dask_sidr.planner.stage_plan import StagePlan, estimate_at, plan_from

# A bundle is at most this much work, so it hardly delays any of its blocks.
_MOST_SECONDS = 0.05
# So many are left, to keep workers busy and results coming.
_FEWEST_BUNDLES = 32


def bundled_plan(plan: StagePlan, budget: Budget) -> StagePlan | None:
    """A plan whose keyblocks are boxes of this one's, if that is worth having and fits."""
    counts = [len(links.block_edges) - 1 for links in plan.links]
    fewest = max(_FEWEST_BUNDLES, math.ceil(plan.work_seconds / _MOST_SECONDS))
    while 2 * fewest <= plan.n_keyblocks:
        factors = _factors(counts, fewest)
        shape = [n * factor for n, factor in zip(plan.keyblock_shape, factors, strict=True)]
        edges = [links.split_edges for links in plan.links]
        if plan.is_one_to_one:
            edges = [
                _joined(at.split_edges, at.used[::factor])
                for at, factor in zip(plan.links, factors, strict=True)
            ]
        found = estimate_at(plan, budget, edges, keyblock_shape=shape)
        if (
            found.peak_bytes <= budget.memory_bytes
            and found.held_bytes <= max(budget.held_bytes, plan.peak_held_bytes)
            and round(found.bytes_read) <= plan.bytes_read
            and found.n_blocks < plan.n_keyblocks
        ):
            return plan_from(plan.operator, found)
        fewest *= 2
    return None


def _factors(counts: list[int], fewest: int) -> list[int]:
    """Along the last axes first, which keeps the blocks' order and makes long runs of bytes."""
    left, factors = list(counts), [1] * len(counts)
    for a in reversed(range(len(counts))):
        parts = math.ceil(fewest / (math.prod(left) // counts[a]))
        left[a] = math.ceil(counts[a] / max(counts[a] // parts, 1))
        factors[a] = math.ceil(counts[a] / left[a])
    return factors


def _joined(edges: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """The edges of splits that start where the splits ``firsts`` do."""
    return np.union1d(edges[firsts], edges[[0, -1]])
