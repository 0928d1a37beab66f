"""Lays the axes of a map of labels end to end, so that the map is a rule of one axis.

In row-major order each chunk would be scattered along that axis. So the cells go strip by strip,
where a strip is one chunk wide along all the map's axes but the first. Each chunk is then one
stretch, and one that holds no labelled cell is never read.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from dask_sidr.expression.nodes import Concat, Flat, Node, broadcast
from dask_sidr.expression.storage import storage_of
from dask_sidr.graph.reduction import GroupedInput
from dask_sidr.planner.axes import Axis, Listed
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.groups import offsets, spread

Strips = Sequence[np.ndarray]
"""The strips' edges along each of the map's axes but the first."""
_MOST_STRIPS_ALONG = 128


def flatten_maps(
    source: GroupedInput, maps: Mapping[int, int], budget: Budget | None = None
) -> GroupedInput:
    """Return the input with the axes under each array of group labels flattened into one axis.

    ``maps`` has the first axis of each such array, and the number of its axes. With a ``budget``,
    cells are ordered in strips that are one chunk wide, so that each chunk stays together. Without
    one they go row by row.
    """
    trees, rules = source.trees, list(source.rules)
    for a, count in sorted(maps.items()):
        shape = trees[0].shape[a : a + count]
        strips = [np.array([0, length]) for length in shape[1:]]
        if budget and trees[0].size:
            edges = storage_of(trees[:1], budget, 0).edges[a + 1 : a + count]
            strips = [np.union1d(e[:: len(e) // _MOST_STRIPS_ALONG + 1], e[-1:]) for e in edges]
        trees = tuple(_flattened(tree, a, shape, strips) for tree in trees)
        rules[a] = _by_strips(cast(Axis, rules[a]), shape, strips)
    return replace(source, trees=trees, rules=tuple(rules))


def _flattened(tree: Node, axis: int, shape: Sequence[int], strips: Strips) -> Node:
    """Return an expression with the axes from ``axis`` on flattened into one, strip by strip.

    Those axes have this ``shape`` or are broadcast to it. ``strips`` has the strips' edges along
    all of them but the first.
    """
    end = axis + len(shape)
    if math.prod(tree.shape[axis:end]) == 1:
        return tree.arrange([*range(axis + 1), *range(end, len(tree.shape))])
    tree = broadcast(tree, (*tree.shape[:axis], *shape, *tree.shape[end:]))
    boxes = itertools.product(*(itertools.pairwise(edges.tolist()) for edges in strips))
    parts = tuple(_strip(tree, axis, box) for box in boxes)
    return Concat(parts, axis) if len(parts) > 1 else parts[0]


def _strip(tree: Node, axis: int, box: Sequence[tuple[int, int]]) -> Flat:
    """Return one strip of an expression, with ``axis`` and the axes of ``box`` flattened into one.

    ``box`` has the strip's bounds on the axes that follow ``axis``.
    """
    index = list(map(range, tree.shape))
    index[axis + 1 : axis + 1 + len(box)] = itertools.starmap(range, box)
    part = tree.select(index) if tree.size else tree
    return Flat((part,), axis, len(box) + 1, range(math.prod(part.shape[axis:][: len(box) + 1])))


def _by_strips(groups: Axis, shape: Sequence[int], strips: Strips) -> Axis:
    """Renumber the cells of groups on a flattened array from row-major to strip-by-strip order.

    ``shape`` is the array's before flattening. ``strips`` has the strips' edges along all its axes
    but the first.
    """
    if all(len(edges) == 2 for edges in strips):
        return groups
    ranges = groups.groups(0, groups.n_out)
    rows = np.arange(0, groups.n_in, shape[-1])
    edges = np.append(rows[:, None] + strips[-1][:-1], groups.n_in)
    first = np.searchsorted(edges, ranges.starts, "right") - 1
    counts = np.searchsorted(edges, ranges.stops) - first
    parts = spread(first, counts)
    starts = np.maximum(np.repeat(ranges.starts, counts), edges[parts])
    lengths = np.minimum(np.repeat(ranges.stops, counts), edges[parts + 1]) - starts
    starts, ptr = _renumbered(starts, shape, strips), offsets(counts)[ranges.ptr]
    order = np.argsort(starts + np.repeat(ranges.outputs * groups.n_in, np.diff(ptr)), stable=True)
    weights = groups.weights
    if weights is not None:
        weights = weights[spread(offsets(lengths)[order], lengths[order])]
    return Listed(groups.n_in, ptr, starts[order], (starts + lengths)[order], weights=weights)


def _renumbered(cells: np.ndarray, shape: Sequence[int], strips: Strips) -> np.ndarray:
    """Convert row-major flat indexes into ``shape`` to flat indexes that go strip by strip.

    ``strips`` has the strips' edges along all axes but the first. Within a strip the order is
    row-major.
    """
    inside, *places = np.unravel_index(cells, shape)
    strip = np.zeros_like(cells)
    for place, edges in zip(places, strips, strict=True):
        number = np.searchsorted(edges, place, "right") - 1
        strip = strip * (len(edges) - 1) + number
        inside = inside * np.diff(edges)[number] + place - edges[number]
    sizes = shape[0] * math.prod(np.ix_(*map(np.diff, strips)), start=np.ones((), np.int64))
    return offsets(sizes.ravel())[strip] + inside
