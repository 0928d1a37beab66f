"""Results on the input's own grid, in which each cell looks up a value of its group.

Such a result is a stage that only copies its tree. A later query reads the tree in its place, so
nothing of the input's size is ever built.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import dask.array as da
import numpy as np

from dask_sidr.errors import SidrTypeError
from dask_sidr.expression.nodes import Node, View, broadcast, cellwise
from dask_sidr.expression.sources import InMemory
from dask_sidr.expression.steps import cast
from dask_sidr.graph.arrays import ArrayQuery, Data, Input
from dask_sidr.identity.derivation import Derivation, derivations_behind
from dask_sidr.operators import table
from dask_sidr.operators.algebraic import Divisor
from dask_sidr.operators.cellwise import Copy
from dask_sidr.operators.reducer import as_times, float_like, missing
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import Budget
from dask_sidr.positions import Positions, normalised


class Lookup(NamedTuple):
    """One axis of the result, and the statistic's ``axis`` behind it, if there is one.

    ``positions`` has each cell's place along that, or -1 for none. By default it is its own.
    """

    length: int
    axis: int | None = None
    positions: np.ndarray | None = None


def expand_array(stat: Data, lookups: Sequence[Lookup], budget: Budget) -> da.Array:
    """Return the lazy array in which each cell has the value of ``stat`` for its group."""
    values = Input.of_chunks(stat)
    return _copied(Input.combining(_looked_up(values.tree, lookups), values), "expand", budget)


def anomaly_array(
    data: Data,
    axes: Sequence[Axis | None],
    lookups: Sequence[Lookup],
    baseline: Sequence[np.ndarray | None],
    standardize: bool,
    budget: Budget,
) -> da.Array:
    """Return each cell minus the mean of its group, and divided by the spread if asked.

    ``baseline`` has along each axis the cells that the mean is taken over, or None for all of them.
    ``axes`` has the groups of those cells, and ``lookups`` the group of each cell of the data.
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
    return _copied(cells, "anomaly", budget, first.derivation(options))


def _moments(query: ArrayQuery, with_spread: bool, has_baseline: bool) -> list[da.Array]:
    """Return each group's mean, and its spread if asked, in float64 so that neither is rounded."""
    reducers = {"mean": table.build([Statistic("mean")], query.setting)}
    if with_spread:
        reducers["std"] = Divisor(table.OPERATORS["std"], Statistic("std"), query.setting)
    for reducer in reducers.values():
        reducer.dtype = np.dtype(np.float64)
    # A cell differs from a constant's mean only by rounding in 64 bits, or outside a baseline.
    differs = with_spread and (has_baseline or query.setting.dtype.itemsize >= 8)
    options = {"dtype": "f8"} | ({"no spread": "missing"} if differs else {})
    return query.apply([(reducer, {"name": name, **options}) for name, reducer in reducers.items()])


def _copied(cells: Input, name: str, budget: Budget, asked: Derivation | None = None) -> da.Array:
    """Return the lazy array of an input's own values. ``asked`` is the query that gave those."""
    drop = () if cells.tree.shape else (0,)
    cells = cells._replace(tree=cells.tree.arrange([None])) if drop else cells
    query, options = (
        ArrayQuery([cells], [None] * len(cells.tree.shape), budget, drop),
        {"name": name},
    )
    lookup = asked or query.derivation(options)
    return query.apply([(Copy(name, cells.tree.dtype), options)], lookup=lookup)[0]


def _looked_up(stat: Node, lookups: Sequence[Lookup]) -> Node:
    """Return the tree that repeats a statistic for every cell, with NaN for cells in no group."""
    shape = tuple(each.length for each in lookups)
    index: list[Positions] = list(map(range, stat.shape))
    masks = []
    for a, (_, axis, positions) in enumerate(lookups):
        if axis is not None and positions is not None:
            found = positions >= 0
            # A cell in no group repeats the one before it, and so needs no further chunk.
            latest = np.maximum.accumulate(np.where(found, np.arange(len(found)), found.argmax()))
            index[axis] = normalised(positions[latest].clip(0))
            if not found.all():
                lengths = [len(found) if b == a else 1 for b in range(len(shape))]
                masks.append(View.of(InMemory(found.reshape(lengths))))
    if not (stat.size and all(shape)):
        blank = np.full((1,) * len(shape), missing(_with_missing(stat.dtype)))
        return broadcast(View.of(InMemory(blank)), shape)
    tree = stat.select(index).arrange([each.axis for each in lookups])
    for mask in masks:
        dtype = _with_missing(tree.dtype)
        tree = tree if tree.dtype == dtype else cellwise(cast, tree, dtype=dtype)
        tree = cellwise(np.where, mask, tree, missing(dtype))
    return broadcast(tree, shape)


def _with_missing(dtype: np.dtype) -> np.dtype:
    """Return the nearest dtype that can hold missing values."""
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype.newbyteorder("=")
