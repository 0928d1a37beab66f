"""Queries that take the groups of several arrays together, or give a result for each cell.

The arrays are laid end to end as one input, so they go through one stage. ``planner.gathered`` has
the groups of that input.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import dask.array as da
import numpy as np
from dask.tokenize import tokenize

from dask_sidr.errors import SidrValueError
from dask_sidr.expression.nodes import Concat, Node, View, broadcast, cellwise
from dask_sidr.expression.sources import InMemory
from dask_sidr.expression.steps import cast
from dask_sidr.expression.storage import distinct_cells, main_views, storage_of
from dask_sidr.graph.arrays import ArrayQuery, Data, Input, options_of
from dask_sidr.operators import table
from dask_sidr.operators.cellwise import Copy
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.gathered import Gathered
from dask_sidr.positions import as_array

# Chunks are unlike if one holds the series of so many times more cells than another.
_UNLIKE = 16
# The share of a task's memory that a block of a rechunked operand takes.
_BLOCK_SHARE = 1 / 8


def gather_array(
    arrays: Sequence[Data],
    axes: Mapping[int, Sequence[Axis]],
    statistic: Statistic,
    budget: Budget,
    on_grid: bool,
    drop: tuple[int, ...] = (),
) -> da.Array:
    """Return the lazy result of an operator that gets each group of all the arrays at once.

    ``axes`` has the groups of each array along each queried axis. Along the other axes the arrays
    are equally long. With ``on_grid``, the result has the shape of the first array.
    """
    if not axes:
        raise SidrValueError(f"{statistic.name} needs groups; give a rule, such as time=...")
    inputs = [Input.of(array) for array in arrays]
    source, apart, starts = inputs[0], [], list[int]()
    if len(inputs) > 1:
        apart = [a for a, each in axes.items() if len(set(map(tokenize, each))) > 1] or [min(axes)]
        # A stretch must begin with the input's cells, which is certain only if it is the only one.
        if len(apart) == 1 and (not on_grid or Gathered(axes[apart[0]][:1], True).n_out == 1):
            inputs, starts = _without_slices(inputs, apart[0])
        inputs = _chunked_alike(inputs, list(axes), replace(budget, keyblocks=None))
        source = Input.combining(_end_to_end([each.tree for each in inputs], apart), *inputs)
    rules: list[Axis | None] = [None] * arrays[0].ndim
    for a, each in axes.items():
        if a in apart:
            rules[a] = Gathered(each, on_grid, starts)
        else:
            rules[a] = Gathered(each[:1], on_grid) if on_grid else each[0]
    query = ArrayQuery([source], rules, budget, drop)
    return query.apply([(table.build(statistic, query.setting), options_of(statistic))])[0]


def _without_slices(inputs: Sequence[Input], axis: int) -> tuple[list[Input], list[int]]:
    """Drop each input that is a slice of an earlier one along ``axis``, so no cell is read twice.

    Return the inputs that are kept, and where each of the original inputs starts in their
    concatenation.
    """
    kept: dict[int, Input] = {}
    starts, end = [], 0
    for each in inputs:
        found = ((at, _start_in(whole.tree, each.tree, axis)) for at, whole in kept.items())
        starts.append(next((at + start for at, start in found if start is not None), end))
        if starts[-1] == end and each.tree.shape[axis]:
            kept[end] = each
            end += each.tree.shape[axis]
    return list(kept.values()) or [inputs[0]], starts


def _start_in(whole: Node, part: Node, axis: int) -> int | None:
    """Return where ``part`` starts along an axis of ``whole``, or None if it is no slice of it."""
    for outer, inner in zip(main_views(whole), main_views(part), strict=False):
        a, b = outer.axes[axis], inner.axes[axis]
        if a is not None and b is not None and part.size and whole.size:
            start = int(np.argmax(as_array(outer.positions[a]) == inner.positions[b][0]))
            cells = range(start, start + part.shape[axis])
            fits = cells.stop <= whole.shape[axis]
            return start if fits and whole.take(axis, cells).token == part.token else None
    return None


def _chunked_alike(inputs: list[Input], queried: Sequence[int], budget: Budget) -> list[Input]:
    """Rechunk those inputs whose chunks are far wider than another's across the unqueried axes.

    That is so where one is stored as maps and another as time series. One pass cuts all its input
    alike, and any cut would decode one of the two again and again. Only stored chunks decide this,
    so that a result's identity depends on no plan.
    """
    shapes = {}
    for k, tree in enumerate(each.tree for each in inputs):
        storage = storage_of([tree], budget, 0)
        is_full = 0 < tree.size <= sum(map(distinct_cells, main_views(tree)))
        if is_full and storage.direct and not storage.sliceable:
            lengths = (int(np.diff(edges).max()) for edges in storage.edges)
            shapes[k] = [1 if a in queried else n for a, n in enumerate(lengths)]
    finest, found = min(shapes.values(), key=math.prod, default=[]), list(inputs)
    for k in (k for k in shapes if math.prod(shapes[k]) >= _UNLIKE * math.prod(finest)):
        tree, block = inputs[k].tree, list(finest)
        cells = _BLOCK_SHARE * budget.memory_bytes / tree.dtype.itemsize
        for a in sorted(range(len(block)), key=lambda a: (a not in queried, -a)):
            block[a] = min(block[a] * max(int(cells / math.prod(block)), 1), tree.shape[a])
        copy = Copy("rechunk", tree.dtype), {"name": "rechunk"}
        query = ArrayQuery([inputs[k]], [None] * len(block), budget)
        found[k] = Input.of(query.apply([copy], keyblock_shape=tuple(block))[0])
    return found


def _end_to_end(trees: Sequence[Node], axes: Sequence[int]) -> Node:
    """Return one expression that concatenates several along all of ``axes`` at once.

    With several axes they lie on a diagonal, with zeros beside it. The dtype holds every value.
    """
    dtypes = [tree.dtype for tree in trees]
    dtype = np.result_type(*dtypes)
    if dtype.kind in "fc" and any(each.kind in "iu" and each.itemsize == 8 for each in dtypes):
        dtype = np.result_type(dtype, np.longdouble)
    zero, parts = View.of(InMemory(np.zeros((1,) * len(trees[0].shape), dtype))), []
    for k, tree in enumerate(trees):
        tree = tree if tree.dtype == dtype else cellwise(cast, tree, dtype=dtype)
        for a in axes[1:]:
            shapes = [(*tree.shape[:a], each.shape[a], *tree.shape[a + 1 :]) for each in trees]
            row = [tree if j == k else broadcast(zero, shape) for j, shape in enumerate(shapes)]
            tree = _joined(row, a)
        parts.append(tree)
    return _joined(parts, axes[0])


def _joined(parts: Sequence[Node], axis: int) -> Node:
    """Return the concatenation of those parts that are not empty along the axis."""
    return Concat(tuple(part for part in parts if part.shape[axis]) or (parts[0],), axis)
