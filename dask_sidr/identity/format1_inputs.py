"""Which Dask arrays checkpoint format 1 knew as stored data: variables, sliced or transposed.

Its identity of such an array holds the very ranges that are worked out here, so this must stay as
it is. Queries are traced by ``expression.tracing``.
"""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Alias, DataNode, Task, TaskRef

from dask_sidr.compat.dask import getitem, transposed_axes
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.io.recognise.lazy import Chunks, edges_from, stored_layer


def source_of(array: da.Array) -> StoredSource | None:
    """The stored data that ``array`` provably is: an opened variable, sliced or transposed."""
    graph = getattr(array, "dask", None)
    found = _trace(graph, array.name) if isinstance(graph, HighLevelGraph) else None
    if found is None or found[1] != array.chunks or found[0].dtype != array.dtype:
        return None
    return found[0]


def _trace(graph: HighLevelGraph, name: str) -> tuple[StoredSource, Chunks] | None:
    """The Source that a layer gives, and its Dask chunks."""
    layer = graph.layers.get(name)
    if stored := stored_layer(graph, name):
        return stored
    step = {"getitem": _sliced, "transpose": _transposed}.get(name.partition("-")[0])
    if layer is None or step is None or len(graph.dependencies[name]) != 1:
        return None
    (parent,) = graph.dependencies[name]
    found = _trace(graph, parent)
    return found and step(layer, parent, *found)


def _transposed(
    layer: Layer, parent: str, source: StoredSource, chunks: Chunks
) -> tuple[StoredSource, Chunks] | None:
    if (order := transposed_axes(layer)) is None:
        return None
    return source.transpose(order), tuple(chunks[axis] for axis in order)


def _sliced(
    layer: Layer, parent: str, source: StoredSource, chunks: Chunks
) -> tuple[StoredSource, Chunks] | None:
    """The selection that a layer makes, if its tasks together take one slice or index per axis."""
    edges = edges_from(chunks)
    taken: list[dict[int, Any]] = [{} for _ in chunks]
    tasks: Mapping[Any, Any] = layer
    for key, task in tasks.items():
        picks = _picks(task, parent, edges)
        if picks is None or sum(isinstance(pick, range) for pick in picks) != len(key) - 1:
            return None
        block = iter(key[1:])
        for seen, pick in zip(taken, picks, strict=True):
            position = next(block) if isinstance(pick, range) else -1  # an index drops its axis
            if seen.setdefault(position, pick) != pick:
                return None
    runs = [[seen[position] for position in sorted(seen)] for seen in taken]
    index = [item for run in runs if (item := _joined(run)) is not None]
    if len(index) != len(runs):
        return None
    kept = (run for run in runs if isinstance(run[0], range))
    return source.select(index), tuple(tuple(map(len, run)) for run in kept)


def _picks(task: Any, parent: str, edges: list[list[int]]) -> list[range | int] | None:
    """The positions in the whole parent that one task takes along each axis."""
    key: Any
    index: Any
    if isinstance(task, Alias):
        key, index = task.target, (slice(None),) * len(edges)
    elif isinstance(task, Task) and task.func in (getitem, operator.getitem):
        block, index = task.args
        key = block.key if isinstance(block, TaskRef | Alias) else None
        index = index.value if isinstance(index, DataNode) else index
    else:
        return None
    if not (isinstance(key, tuple) and key[0] == parent and isinstance(index, tuple)):
        return None
    if len(index) != len(edges) or not all(isinstance(i, slice | int | np.integer) for i in index):
        return None
    return [range(e[n], e[n + 1])[i] for e, n, i in zip(edges, key[1:], index, strict=True)]


def _joined(run: list[Any]) -> slice | int | None:
    """The one slice or index that takes what ``run`` does, block by block."""
    if not all(isinstance(pick, range) for pick in run):
        return run[0] if len(run) == 1 else None
    heads = list(itertools.islice(itertools.chain(*run), 2))
    if not heads:
        return slice(0, 0)
    start, step = heads[0], heads[-1] - heads[0] or 1
    stop = start
    for pick in run:
        if pick != range(stop, stop + len(pick) * step, step):
            return None
        stop += len(pick) * step
    return slice(start, stop if stop >= 0 else None, step)
