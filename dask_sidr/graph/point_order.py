"""Sorts a selection by points, such as stations, by the chunks that hold them.

A task takes neighbouring points of the list. If it cannot hold them all, and they come in no order,
each task would decode nearly every chunk. Sorted, each chunk is decoded once, and a rule with a
group for each point puts the results back in the user's order.
"""

from dataclasses import replace

import numpy as np

from dask_sidr.expression.points import points_in
from dask_sidr.expression.running import running_sums
from dask_sidr.expression.storage import room_for_points
from dask_sidr.graph.reduction import GroupedInput
from dask_sidr.planner.axes import Listed
from dask_sidr.planner.budget import Budget
from dask_sidr.positions import Positions

# Putting the results in order is worth it if sorting saves this share of the decoding.
_LEAST_SAVING = 0.25


def by_chunks(source: GroupedInput, budget: Budget) -> GroupedInput | None:
    """Sort an input that is selected by points, such as stations, by the chunks that hold them.

    Fewer chunks are then decoded twice, and the results still come in the original order. Return
    None if the input is no such selection, or if sorting saves too little.
    """
    (tree,) = source.trees
    points = next((each for each in points_in(tree) if each.shape == tree.shape), None)
    if points is None or not tree.size or running_sums(tree):
        return None
    numbers, room = points.chunk_numbers.ravel(), room_for_points(tree, budget)
    a = int(np.argmax(points.chunk_numbers.shape))
    if source.rules[a] or points.kept[a] is not None or tree.shape[a] != numbers.size:
        return None
    order = np.argsort(numbers, stable=True)
    index: list[Positions] = [order if b == a else range(n) for b, n in enumerate(tree.shape)]
    before = _decodings(numbers, points.edges_along(a, room))
    after = _decodings(numbers[order], points.select(index).edges_along(a, room))
    if after > (1 - _LEAST_SAVING) * before:
        return None
    places = np.argsort(order)
    back = Listed(order.size, np.arange(order.size + 1), places, places + 1)
    rules = (*source.rules[:a], back, *source.rules[a + 1 :])
    return replace(source, trees=(tree.select(index),), rules=rules)


def _decodings(numbers: np.ndarray, edges: np.ndarray) -> int:
    """Return how many chunks are decoded if the points between each two edges are read together.

    ``numbers`` has the number of the chunk that each point lies in.
    """
    return sum(len(np.unique(some)) for some in np.split(numbers, edges[1:-1]))
