"""Expansions that are many times larger than their input, as those of 50 quantiles are.

A query never builds an expansion, but ``xarray.apply_ufunc`` does. Its chunks need only a small
statistic, so Dask's schedulers would make them all before reading the input that they are used
with. So each chunk of a wide one lies within a chunk of the input, and waits for that. It can then
be used and freed at once, at the price of reading an input that is much smaller than itself.
"""

import math
from collections.abc import Sequence
from typing import cast

import dask.array as da
import numpy as np

from dask_sidr.compat.blockwise import mark_traced
from dask_sidr.expression.nodes import View
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.graph.arrays import Data
from dask_sidr.graph.layer import QueryLayer
from dask_sidr.graph.lookups import Lookup, expand_array
from dask_sidr.planner.budget import Budget
from dask_sidr.positions import as_array, equal

# A chunk gets this share of a task's memory, which leaves the rest to the function that uses it.
_CHUNK_SHARE = 1 / 8


def paced_by_input(array: da.Array, data: Data, budget: Budget) -> da.Array:
    """Make each chunk of a large broadcast statistic wait for the matching chunk of ``data``.

    Dask would otherwise make all those chunks early, and hold them. ``array`` repeats a statistic
    of groups for each cell of ``data``. It has the data's axes, and then further ones, which stay
    whole. It is returned as it is if it is small, if the user has chosen its number of chunks, or
    if the statistic is too large.
    """
    layer = cast(QueryLayer, array.dask.layers[array.name])
    view = layer.traced[0]
    is_wide = array.size > data.size and array.nbytes > budget.memory_bytes
    if not (is_wide and array.shape[: data.ndim] == data.shape and isinstance(view, View)):
        return array
    if None in view.axes or budget.keyblocks:
        return array
    axes, stat = cast(tuple[int, ...], view.axes), _whole_source(view, array)
    # Along these axes a chunk picks from the whole statistic. Along the others it has its own part.
    picked = [a for a, s in enumerate(axes) if not equal(view.positions[s], range(stat.shape[s]))]
    limit = _CHUNK_SHARE * budget.memory_bytes / array.itemsize
    # A query turns the statistic, so that `explain` finds one even if the statistic is in memory.
    stat = expand_array(stat, [Lookup(stat.shape[s], s) for s in axes], budget)
    guide = da.asarray(data)
    chunks = [*guide.chunks, *((n,) for n in array.shape[data.ndim :])]
    for a in sorted(range(data.ndim), key=picked.__contains__):
        needed = (stat.shape[b] if b in picked else max(each) for b, each in enumerate(chunks))
        cells = max(math.prod(map(max, chunks)), math.prod(needed) * (a not in picked))
        longest = max(int(max(chunks[a]) * limit / cells), 1)
        chunks[a] = tuple(min(longest, n - at) for n in chunks[a] for at in range(0, n, longest))
    parts = [-1 if a in picked else each for a, each in enumerate(chunks)]
    stat, order = stat.rechunk(parts, method="tasks"), tuple(range(array.ndim))
    if stat.nbytes > budget.held_bytes or math.prod(stat.chunksize) > limit:
        return array
    arguments: list[object] = [
        guide.rechunk(tuple(chunks[: data.ndim])),
        order[: data.ndim],
        stat,
        order,
    ]
    for a in picked:
        arguments += [da.from_array(as_array(view.positions[axes[a]]), (chunks[a],)), (a,)]
    result = da.blockwise(
        _take,
        order,
        *arguments,
        axes=picked,
        adjust_chunks=dict(enumerate(chunks)),
        align_arrays=False,
        token="sidr-expand",
        meta=np.empty((0,) * array.ndim, array.dtype),
    )
    mark_traced(result.dask.layers[result.name], (view, result.chunks), layer.lookup)
    return result


def _whole_source(view: View, array: da.Array) -> da.Array:
    """Return the whole array that ``view`` selects from, as a Dask array from ``array``'s graph.

    An array in memory becomes one chunk.
    """
    source = cast(DaskChunks | InMemory, view.source)
    if isinstance(source, InMemory):
        return da.from_array(source.array, -1)
    chunks = tuple(tuple(np.diff(edges).tolist()) for edges in source.edges)
    return da.Array(array.dask.cull_layers([source.token]), source.token, chunks, source.dtype)


def _take(_: object, values: np.ndarray, *positions: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Return ``values`` indexed by ``positions`` along each of ``axes``.

    The first argument is a chunk that is passed only to make the task wait for it.
    """
    # The axes that shrink go first, so that no step is larger than the values or the result.
    along = dict(zip(axes, positions, strict=True))
    for a in sorted(axes, key=lambda a: len(along[a]) > values.shape[a]):
        values = values.take(along[a], a)
    return values
