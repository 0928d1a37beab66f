"""Running sums on the input's own grid."""

import math
from dataclasses import replace

import dask.array as da
import numpy as np
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import Node, View, cellwise
from dask_sidr.expression.running import RunningSum
from dask_sidr.expression.sources import InMemory
from dask_sidr.expression.storage import storage_of
from dask_sidr.graph.arrays import ArrayQuery, Data, Input
from dask_sidr.graph.lookups import copied
from dask_sidr.kernels.running import FROM_ZERO
from dask_sidr.operators import table
from dask_sidr.operators.running import ScatteredSums, running_dtype
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis, Listed
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.gathered import Gathered

# The cells between two checkpoints take this share of a task's memory, and are at least so many.
_SEGMENT_SHARE, _LEAST_SEGMENT = 1 / 8, 4


def cumsum_array(data: Data, axis: int, rule: Axis, budget: Budget) -> da.Array:
    """Return the lazy cumulative sum along ``axis`` within each of the disjoint groups of ``rule``.

    A cell that is in no group gets NaN.
    """
    source, groups = Input.of(data), rule.groups(0, rule.n_out)
    has_holes = groups.tally < rule.n_in
    dtype = running_dtype(data.dtype, has_holes)
    if not data.size:
        return da.zeros(data.shape, dtype=dtype, chunks=-1)
    lows, highs = groups.take(np.flatnonzero(groups.sizes)).extents()
    if (highs - lows).sum() > groups.tally:
        # Groups that take turns, such as the months of a cycle, would each need a carry of its own.
        gathered = Gathered([rule], on_grid=True)
        query = ArrayQuery([source], _along(gathered, axis, data.ndim), budget)
        return query.apply([(ScatteredSums(dtype, axis, gathered), {"name": "cumsum"})])[0]
    starts = np.setdiff1d(np.concatenate(([0], lows, highs)), [rule.n_in])
    sums = _running(source, axis, starts, dtype, True, budget)
    if has_holes:
        inside = np.isin(np.arange(rule.n_in), groups.cover)
        mask = View.of(InMemory(inside)).arrange(
            [0 if a == axis else None for a in range(data.ndim)]
        )
        sums = Input.combining(cellwise(np.where, mask, sums.tree, np.nan), sums)
    return copied(sums, "cumsum", budget)


def _along(rule: Axis, axis: int, ndim: int) -> list[Axis | None]:
    """Return a list of ``ndim`` groupings that has ``rule`` at ``axis`` and None elsewhere."""
    return [rule if a == axis else None for a in range(ndim)]


def _running(
    source: Input, axis: int, starts: np.ndarray, dtype: np.dtype, skipna: bool, budget: Budget
) -> Input:
    """Return an expression for the cumulative sum along ``axis``, restarting at each of ``starts``.

    For long groups it also reads precomputed sums so far, so that a task can begin inside a group.
    """
    tree = source.tree
    checkpoints = _checkpoints(tree, axis, starts, budget)
    carries = (
        [_carries(source, axis, starts, checkpoints, skipna, budget)] if len(checkpoints) else []
    )
    node = RunningSum(
        parts=(tree, *(each.tree for each in carries)),
        name=tokenize(tree.token, axis, starts),
        dtype=dtype,
        skipna=skipna,
        axis=axis,
        positions=tuple(map(range, tree.shape)),
        axes=tuple(range(len(tree.shape))),
        cells=range(tree.shape[axis]),
        starts=starts,
        rows=np.full(len(starts), FROM_ZERO),
        checkpoints=checkpoints,
    )
    return Input.combining(node, source, *carries)


def _checkpoints(tree: Node, axis: int, starts: np.ndarray, budget: Budget) -> np.ndarray:
    """Return the indexes along ``axis`` at which a task may take up a cumulative sum midway.

    They lie only in groups that are too long for one output chunk. ``starts`` has each group's
    first index.
    """
    storage, n = storage_of([tree], budget, 0), tree.shape[axis]
    across = math.prod(int(np.diff(e).max()) for a, e in enumerate(storage.edges) if a != axis)
    length = int(_SEGMENT_SHARE * budget.memory_bytes / across / max(storage.itemsize, 4))
    length = max(length, _LEAST_SEGMENT)
    places = np.arange(0, n, length)
    if not storage.sliceable:
        edges = storage.edges[axis]
        places = edges[np.searchsorted(edges, places, "right") - 1]
    is_long = np.diff(starts, append=n) > length
    return np.setdiff1d(places[is_long[np.searchsorted(starts, places, "right") - 1]], starts)


def _carries(
    source: Input,
    axis: int,
    starts: np.ndarray,
    checkpoints: np.ndarray,
    skipna: bool,
    budget: Budget,
) -> Input:
    """Return the value that a cumulative sum has reached before each index in ``checkpoints``.

    The sum restarts at ``starts``. It is computed lazily, as a running sum of the totals between
    checkpoints.
    """
    budget, edges = replace(budget, keyblocks=None), np.union1d(starts, checkpoints)
    lows = edges[np.searchsorted(edges, checkpoints) - 1]
    segments = Listed(source.tree.shape[axis], np.arange(len(lows) + 1), lows, checkpoints)
    query = ArrayQuery([source], _along(segments, axis, len(source.tree.shape)), budget)
    total = table.build(Statistic("sum", skipna=skipna), query.setting)
    total.dtype = np.dtype(np.float64) if total.dtype.kind == "f" else total.dtype
    (totals,) = query.apply([(total, {"name": "sum", "dtype": "f8", "skipna": skipna})])
    firsts = np.flatnonzero(np.isin(lows, starts))
    if len(firsts) == len(lows):
        return Input.of_chunks(totals)
    # A total is NaN only if it has infinities of both signs, and then so are all later sums.
    sums = _running(Input.of_chunks(totals), axis, firsts, total.dtype, False, budget)
    return Input.of_chunks(copied(sums, "carries", budget))
