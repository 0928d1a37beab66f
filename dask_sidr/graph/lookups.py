"""Results on the input's own grid, in which each cell looks up a value of its group.

Such a result is a stage that only copies its tree. A later query reads the tree in its place, so
nothing of the input's size is ever built.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import dask.array as da
import numpy as np

from dask_sidr.errors import SidrTypeError
from dask_sidr.expression.nodes import Node, View, broadcast, cellwise
from dask_sidr.expression.sources import InMemory
from dask_sidr.expression.steps import cast
from dask_sidr.expression.storage import storage_of
from dask_sidr.graph.arrays import ArrayQuery, Data, Input
from dask_sidr.identity.derivation import Derivation, derivations_behind
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.kernels.bootstrap import Baseline
from dask_sidr.operators import table
from dask_sidr.operators.algebraic import Divisor
from dask_sidr.operators.bootstrap import Bootstrap, exceeding
from dask_sidr.operators.cellwise import Copy
from dask_sidr.operators.reducer import as_times, float_like, missing
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis, Regular
from dask_sidr.planner.budget import Budget
from dask_sidr.positions import Positions, normalised


class Lookup(NamedTuple):
    """How one axis of a result takes its values from an array of statistics of groups.

    ``axis`` is that array's axis, or None if values are only repeated. ``positions`` has each
    cell's index along that, or -1 for none. By default it is the cell's own index.
    """

    length: int
    axis: int | None = None
    positions: np.ndarray | None = None


def expand_array(stat: Data, lookups: Sequence[Lookup], budget: Budget) -> da.Array:
    """Return the lazy array in which each cell has the value of ``stat`` for its group."""
    values = Input.of_chunks(stat)
    return copied(Input.combining(_looked_up(values.tree, lookups), values), "expand", budget)


def anomaly_array(
    data: Data,
    axes: Sequence[Axis | None],
    lookups: Sequence[Lookup],
    baseline: Sequence[np.ndarray | None],
    standardize: bool,
    budget: Budget,
) -> da.Array:
    """Return each cell minus its group's mean, as a lazy array of the data's shape.

    With ``standardize``, divide by the group's standard deviation (``ddof=0``). ``baseline`` has
    along each axis the indexes that both are taken over, or None for all. ``axes`` has the groups
    of those indexes, or None for an axis that is not grouped. ``lookups`` has the group of each
    index of the whole data.
    """
    source = Input.of(data)
    table.require("anomaly", source.tree.dtype)
    is_span, native = source.tree.dtype.kind == "m", source.tree.dtype.newbyteorder("=")
    if standardize and is_span:
        raise SidrTypeError("durations cannot be standardised; divide them by a unit of time first")
    period = source
    if any(cells is not None for cells in baseline):
        index = [
            range(n) if at is None else normalised(at)
            for at, n in zip(baseline, data.shape, strict=True)
        ]
        period = Input.combining(source.tree.select(index), source)
    # The user's keyblocks are those of the result.
    first = ArrayQuery([period], axes, replace(budget, keyblocks=None))
    moments = list(map(Input.of_chunks, _moments(first, standardize, period is not source)))
    mean, *spread = (_looked_up(each.tree, lookups) for each in moments)
    tree = cellwise(
        np.subtract, source.tree, cellwise(as_times, mean, dtype=native) if is_span else mean
    )
    tree = cellwise(np.divide, tree, *spread) if spread else tree
    dtype = native if is_span else float_like(native)
    tree = tree if tree.dtype == dtype else cellwise(cast, tree, dtype=dtype)
    cells = Input.combining(tree, source, *moments)
    options: dict[str, object] = {"name": "anomaly"}
    if standardize or period is not source or not all(axis.disjoint for axis in filter(None, axes)):
        options["cells"] = Derivation((cells.tree,), derivations_behind(cells.tree, cells.graph))
    return copied(cells, "anomaly", budget, first.derivation(options))


def _moments(query: ArrayQuery, with_spread: bool, has_baseline: bool) -> list[da.Array]:
    """Return each group's mean, and its spread if asked, in float64 so that neither is rounded."""
    reducers = {"mean": table.build(Statistic("mean"), query.setting)}
    if with_spread:
        reducers["std"] = Divisor(table.OPERATORS["std"], Statistic("std"), query.setting)
    for reducer in reducers.values():
        reducer.dtype = np.dtype(np.float64)
    # A cell differs from a constant's mean only by rounding in 64 bits, or outside a baseline.
    differs = with_spread and (has_baseline or query.setting.dtype.itemsize >= 8)
    options = {"dtype": "f8"} | ({"no spread": "missing"} if differs else {})
    return query.apply([(reducer, {"name": name, **options}) for name, reducer in reducers.items()])


def exceedance_array(
    data: Data,
    axis: int,
    cells: np.ndarray,
    base: Baseline,
    owners: np.ndarray,
    statistic: Statistic,
    below: bool,
    budget: Budget,
) -> da.Array:
    """Return for each cell the share of its percentile thresholds that it is above, or ``below``.

    A cell outside the baseline period has one threshold. One inside has several, from a bootstrap
    over the other years. ``base`` describes the baseline's time steps, ``cells`` along ``axis``,
    and ``owners`` has the number of every step's threshold. One pass over the baseline gives the
    thresholds and a count for each of its cells, and the result looks those up.
    """
    source, n = Input.of(data), len(cells)
    period = Input.combining(source.tree.take(axis, normalised(cells)), source)
    whole = [Regular(n, 1, n, n) if a == axis else None for a in range(data.ndim)]
    first = ArrayQuery([period], whole, replace(budget, keyblocks=None), (axis,))
    options = {"q": statistic.q, "method": statistic.method, "baseline": fingerprint(*base)}
    reducers = [Bootstrap(statistic, first.setting, base, below, kind) for kind in (False, True)]
    found = first.apply([(r, {"name": r.name, "below": below, **options}) for r in reducers])
    limits, counts = (_chunked_like(source.tree, each, axis, budget) for each in found)
    places = np.full(len(owners), -1)
    places[cells] = range(n)
    # A cell looks up either its count or its threshold, and repeats one position of the other.
    looked_up = [
        each.tree.take(axis, normalised(_filled(at)))
        for each, at in [(limits, np.where(places < 0, owners, -1)), (counts, places)]
    ]
    shape = [-1 if a == axis else 1 for a in range(data.ndim)]
    inside, dated = (View.of(InMemory(at.reshape(shape) >= 0)) for at in (places, owners))
    dtype = np.result_type(float_like(source.tree.dtype), np.float32)
    how = {"below": below, "n_years": base.donors.shape[1], "dtype": dtype}
    tree = cellwise(exceeding, source.tree, *looked_up, inside, **how)
    tree = tree if owners.min() >= 0 else cellwise(np.where, dated, tree, np.nan)
    return copied(Input.combining(tree, source, limits, counts), "exceeds", budget)


def _chunked_like(source: Node, stat: da.Array, axis: int, budget: Budget) -> Input:
    """Move the last axis of ``stat`` to ``axis``, and rechunk it into short chunks along that.

    ``stat`` is computed from whole time series of ``source``. A task that reads a few time steps of
    ``source`` then needs only a few steps of the statistic.
    """
    order = [*range(axis), stat.ndim - 1, *range(axis, stat.ndim - 1)]
    turned = Input.of_chunks(stat)
    turned = turned._replace(tree=turned.tree.arrange(order))
    stored = (np.diff(edges).max(initial=1) for edges in storage_of([source], budget, 0).edges)
    shape = [int(max(length, stat.chunksize[a])) for length, a in zip(stored, order, strict=True)]
    step_bytes = math.prod(shape) // shape[axis] * stat.itemsize
    shape[axis] = min(max(budget.slab_bytes // step_bytes, 1), stat.shape[-1])
    query = ArrayQuery([turned], [None] * stat.ndim, replace(budget, keyblocks=None))
    copy = Copy("transpose", stat.dtype), {"name": "transpose"}
    return Input.of_chunks(query.apply([copy], keyblock_shape=tuple(shape))[0])


def _filled(positions: np.ndarray) -> np.ndarray:
    """Replace each -1 among indexes by the last valid one before it, or else by the first.

    Indexing with the result then reads no further chunk.
    """
    found = positions >= 0
    latest = np.maximum.accumulate(np.where(found, np.arange(len(found)), found.argmax()))
    return positions[latest].clip(0)


def copied(cells: Input, name: str, budget: Budget, asked: Derivation | None = None) -> da.Array:
    """Return a lazy Dask array of the values of ``cells``, an unevaluated array expression.

    A later query of the array evaluates the expression in its own tasks, so the array is never
    built. ``name`` labels the step in plans and in the result's hash, and ``budget`` has the limits
    of memory. ``asked`` identifies the query that the user wrote, such as an anomaly, if that led
    to the expression.
    """
    drop = () if cells.tree.shape else (0,)
    cells = cells._replace(tree=cells.tree.arrange([None])) if drop else cells
    query, options = (
        ArrayQuery([cells], [None] * len(cells.tree.shape), budget, drop),
        {"name": name},
    )
    lookup = asked or query.derivation(options)
    return query.apply([(Copy(name, cells.tree.dtype), options)], lookup=lookup)[0]


def _looked_up(stat: Node, lookups: Sequence[Lookup]) -> Node:
    """Return an expression in which each cell has its group's value of ``stat``, or NaN if in none.

    ``lookups`` has, for each axis of the result, the index into ``stat`` of each cell.
    """
    shape = tuple(each.length for each in lookups)
    if not (stat.size and all(shape)):
        blank = np.full((1,) * len(shape), missing(_with_missing(stat.dtype)))
        return broadcast(View.of(InMemory(blank)), shape)
    index: list[Positions] = list(map(range, stat.shape))
    masks = []
    for a, (_, axis, positions) in enumerate(lookups):
        if axis is not None and positions is not None:
            found, index[axis] = positions >= 0, normalised(_filled(positions))
            if not found.all():
                lengths = [len(found) if b == a else 1 for b in range(len(shape))]
                masks.append(View.of(InMemory(found.reshape(lengths))))
    tree = stat.select(index).arrange([each.axis for each in lookups])
    for mask in masks:
        dtype = _with_missing(tree.dtype)
        tree = tree if tree.dtype == dtype else cellwise(cast, tree, dtype=dtype)
        tree = cellwise(np.where, mask, tree, missing(dtype))
    return broadcast(tree, shape)


def _with_missing(dtype: np.dtype) -> np.dtype:
    """Return the nearest dtype that can hold missing values."""
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype.newbyteorder("=")
