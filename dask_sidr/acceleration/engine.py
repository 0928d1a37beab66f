"""Calls the engine for an accelerated call, on Variables without labels and with default limits."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import xarray as xr
from dask.utils import key_split

from dask_sidr.acceleration.calls import Decline
from dask_sidr.api.limits import budget_of
from dask_sidr.expression.declared import declaring_step
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.storage import main_views
from dask_sidr.expression.tracing import trace
from dask_sidr.graph.layer import query_layers
from dask_sidr.graph.lookups import Lookup, expand_array
from dask_sidr.graph.running import cumsum_array
from dask_sidr.labels.variables import reduce_variable
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Regular
from dask_sidr.rules.rule import Grouping

# A task that reads less than this spends much of its time on starting.
_LEAST_BYTES_OF_BLOCK = 2**24


def whole(sizes: Mapping[Hashable, int]) -> list[Grouping]:
    """Return a grouping for each of these dimensions that makes it one group, and drops it."""
    return [Grouping(dim, Regular(n, 1, size=n, stride=n), "dropped") for dim, n in sizes.items()]


def reduced(
    values: xr.Variable,
    rules: Sequence[Grouping],
    statistic: Statistic,
    weights: xr.Variable | None = None,
    keyblocks: int | None = None,
) -> xr.Variable:
    """Return a lazy statistic of each group of the values, computed by dask_sidr.

    Each of ``rules`` divides one dimension into groups, and ``keyblocks`` is about how many chunks
    the result should have. Raise `Decline`, which leaves the intercepted call to its library, if
    the values' chunks may not have the dtype that they declare.
    """
    _require_known_dtype(values)
    weights = None if weights is None else widened(weights)
    return reduce_variable(values, rules, [statistic], budget_of(None, keyblocks), weights)[0]


def reduced_by_chunk(
    values: xr.Variable,
    rules: Sequence[Grouping],
    statistic: Statistic,
    weights: xr.Variable | None = None,
) -> xr.Variable:
    """Return a lazy statistic over whole dimensions, in chunks that each need little of the input.

    A selection from it, as in ``x.mean("lon")[0]``, then reads little more than it does in Dask.
    ``rules`` name the dimensions to reduce.
    """
    ours = reduced(values, rules, statistic, weights)
    theirs = math.prod(len(values.chunksizes[dim]) for dim in ours.dims)
    blocks = min(theirs, values.nbytes // _LEAST_BYTES_OF_BLOCK)
    is_coarser = ours.data.npartitions < blocks
    return reduced(values, rules, statistic, weights, blocks) if is_coarser else ours


def summed_up(values: xr.Variable, groups: Grouping) -> xr.Variable:
    """Return the lazy cumulative sum within each group along one dimension. NaN counts as 0."""
    _require_known_dtype(values)
    data = cumsum_array(
        values.data, values.dims.index(groups.dim), groups.axis, budget_of(None, None)
    )
    return xr.Variable(values.dims, data)


def expanded(stat: xr.Variable, dim: Hashable, new: Hashable, positions: np.ndarray) -> xr.Variable:
    """Lazily take ``stat`` at ``positions`` along ``dim``, and call that dimension ``new``.

    The position -1 gives NaN.
    """
    _require_known_dtype(stat)
    lookups = [
        Lookup(len(positions), a, positions) if each == dim else Lookup(length, a)
        for a, (each, length) in enumerate(stat.sizes.items())
    ]
    data = expand_array(stat.data, lookups, budget_of(None, None))
    return xr.Variable([new if each == dim else each for each in stat.dims], data)


def looked_up(table: np.ndarray, positions: xr.Variable) -> xr.Variable:
    """Return the entries of a loaded 1-d table at lazy positions. The position -1 is the last."""
    meta = np.empty((0,) * positions.ndim, table.dtype)
    return positions.copy(data=positions.data.map_blocks(partial(_picked, table), meta=meta))


def _picked(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the entries at these positions, as an array even if there is only one."""
    return table[np.ravel(positions)].reshape(np.shape(positions))


def widened(values: xr.Variable) -> xr.Variable:
    """Return the values as float64 if their Dask chunks may not have the declared dtype.

    That can happen after a step such as ``map_blocks``. Other values are returned as they are.
    """
    return values.astype(np.float64) if declaring_step(values.data) else values


def require_plain_gain(values: xr.Variable, force: bool) -> None:
    """Raise `Decline` if an ungrouped call, such as ``x.mean("time")``, is best left to Dask.

    That is so for float16, and for values that Dask must compute anyway: it reduces each chunk in
    the task that makes it, which leaves dask_sidr nothing to gain, unless the values are the
    results of queries. With ``force``, only the precision is checked.
    """
    if values.dtype == np.float16:
        raise Decline("Dask rounds and overflows in its own way in half precision")
    if force:
        return
    data = values.data
    queries = {layer.reduction.name for layer in query_layers(data.dask)}
    for view in main_views(trace(data.dask, data.name, data.dtype, data.chunks)):
        if isinstance(view.source, DaskChunks) and view.source.token not in queries:
            step = view.source.obstacle or key_split(view.source.token)
            raise Decline(f"Dask must compute its data anyway, because of the step {step!r}")


def _require_known_dtype(values: xr.Variable) -> None:
    """Raise `Decline` if the values' chunks may have another dtype than their Dask array declares.

    The intercepted call is then left to its library. Dask would work in the chunks' real dtype, and
    only float64, which always passes, is sure to hold their values.
    """
    if values.dtype != np.float64 and (step := declaring_step(values.data)):
        raise Decline(
            f"the step {step!r} only declares that its chunks are {values.dtype}, and they may "
            "not be; call astype(float) after that step"
        )
