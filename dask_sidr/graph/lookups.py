"""Results on the input's own grid, in which each cell looks up a value of its group.

Such a result is a stage that only copies its tree. A later query reads the tree in its place, so
nothing of the input's size is ever built.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_sidr.errors import SidrTypeError
from dask_sidr.expression.nodes import Node, View, broadcast, cellwise
from dask_sidr.expression.positions import normalised
from dask_sidr.expression.sources import InMemory
from dask_sidr.expression.steps import cast
from dask_sidr.graph.arrays import ArrayQuery, Data, Rules
from dask_sidr.graph.inputs import Input
from dask_sidr.operators import table
from dask_sidr.operators.aggregate import Aggregate
from dask_sidr.operators.algebraic import Divisor
from dask_sidr.operators.cellwise import Copy
from dask_sidr.operators.reducer import as_times, float_like, missing
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Budget


class Lookup(NamedTuple):
    """One axis of the result, and the statistic's ``axis`` behind it, if there is one.

    ``positions`` has each cell's place along that, or -1 for none. By default it is its own.
    """

    length: int
    axis: int | None = None
    positions: np.ndarray | None = None


def expand_array(stat: Data, lookups: Sequence[Lookup], budget: Budget) -> da.Array:
    """Each cell's value of ``stat``."""
    values = Input.of_chunks(stat)
    query = _copying(_looked_up(values.tree, lookups), [values], budget)
    return query.identify(
        query.compile(Copy("expand", query.input.dtype), "expand"), {"name": "expand"}
    )


def anomaly_array(
    data: Data,
    axes: Rules,
    lookups: Sequence[Lookup],
    baseline: Sequence[np.ndarray | None],
    standardize: bool,
    budget: Budget,
) -> da.Array:
    """Each cell minus the mean of its group. ``axes`` group the cells of the ``baseline``."""
    source = Input.of(data)
    table.require("anomaly", source.dtype)
    is_span, native = source.dtype.kind == "m", source.dtype.newbyteorder("=")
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
    first = ArrayQuery(period, axes, replace(budget, keyblocks=None))
    moments = [
        Input.of_chunks(array) for array in _moments(first, standardize, period is not source)
    ]
    mean, *spread = (_looked_up(each.tree, lookups) for each in moments)
    tree = cellwise(
        np.subtract, source.tree, cellwise(as_times, mean, dtype=native) if is_span else mean
    )
    tree = cellwise(np.divide, tree, *spread) if spread else tree
    dtype = native if is_span else float_like(native)
    tree = tree if tree.dtype == dtype else cellwise(cast, tree, dtype=dtype)
    second = _copying(tree, [source, *moments], budget)
    operator: dict[str, Any] = {"name": "anomaly"}
    if standardize or period is not source or not all(axis.disjoint for axis in first.axes):
        operator["cells"] = second.input.origin
    return first.identify(second.compile(Copy("anomaly", dtype), "anomaly"), operator)


def _moments(query: ArrayQuery, with_spread: bool, has_baseline: bool) -> list[da.Array]:
    """The mean and the standard deviation in float64, so that they are not rounded before use."""
    names = ["mean", "std"][: 1 + with_spread]
    reducers = [table.build([Statistic("mean")], query.setting)]
    if with_spread:
        reducers.append(Divisor(table.OPERATORS["std"], Statistic("std"), query.setting))
    for reducer in reducers:
        reducer.dtype = np.dtype(np.float64)
    both = query.compile(Aggregate(reducers) if with_spread else reducers[0], ("float64", names))
    arrays = [both[field] for field in both.dtype.names] if with_spread else [both]
    # A cell differs from a constant's mean only by rounding in 64 bits, or outside a baseline.
    differs = with_spread and (has_baseline or query.input.dtype.itemsize >= 8)
    options = {"dtype": "f8"} | ({"no spread": "missing"} if differs else {})
    return [
        query.identify(a, {"name": name, **options}) for a, name in zip(arrays, names, strict=True)
    ]


def _copying(tree: Node, inputs: Sequence[Input], budget: Budget) -> ArrayQuery:
    drop = () if tree.shape else (0,)
    tree = tree.arrange([None]) if drop else tree
    return ArrayQuery(Input.combining(tree, *inputs), [None] * len(tree.shape), budget, drop)


def _looked_up(stat: Node, lookups: Sequence[Lookup]) -> Node:
    shape = tuple(each.length for each in lookups)
    index: list[Any] = list(map(range, stat.shape))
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
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype.newbyteorder("=")
