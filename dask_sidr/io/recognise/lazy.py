"""Show a Source as an ordinary Dask array, and find the Source behind such an array again.

The arrays are not of a subclass, since xarray refuses to compute two array types together. So a
selection is recognised afterwards, from the tasks that Dask made for it.
"""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.tokenize import tokenize

from dask_sidr.compat.dask import getitem, transposed_axes
from dask_sidr.io.read.source import Source
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.io.recognise.xarray_arrays import opened_by_xarray

Chunks = tuple[tuple[int, ...], ...]

_DASK_CHUNK_BYTES = 32 << 20


def lazy_array(source: StoredSource, chunks: Chunks | None = None) -> da.Array:
    """A Dask array with ``chunks``, or else with whole stored chunks batched to a useful size."""
    name, usual = f"open-{source.digest(thorough=False)}", _dask_chunks(source)
    if chunks is not None and chunks != usual:
        # A key stands for one box, so other chunks need another name.
        name = f"open-{tokenize(name, chunks)}"
    layer = SourceLayer(name, source, usual if chunks is None else chunks)
    graph = HighLevelGraph({name: layer}, {name: set()})
    return da.Array(
        graph, name, layer.chunks, meta=np.empty((0,) * len(source.shape), source.dtype)
    )


def source_of(array: da.Array) -> Source | None:
    """The stored data that ``array`` provably is: an opened variable, sliced or transposed."""
    graph = getattr(array, "dask", None)
    found = _trace(graph, array.name) if isinstance(graph, HighLevelGraph) else None
    if found is None or found[1] != array.chunks or found[0].dtype != array.dtype:
        return None
    return found[0]


class SourceLayer(Layer):
    """One read for each Dask chunk, made only when it is asked for."""

    has_legacy_tasks = False

    def __init__(self, name: str, source: StoredSource, chunks: Chunks) -> None:
        super().__init__()
        self.name, self.source, self.chunks = name, source, chunks

    @cached_property
    def _edges(self) -> list[list[int]]:
        return _edges_of(self.chunks)

    def __len__(self) -> int:
        return math.prod(map(len, self.chunks))

    def __iter__(self) -> Iterator[tuple]:
        return itertools.product([self.name], *(range(len(axis)) for axis in self.chunks))

    def __contains__(self, key: object) -> bool:
        return (
            isinstance(key, tuple)
            and len(key) == 1 + len(self.chunks)
            and key[0] == self.name
            and all(0 <= i < len(axis) for i, axis in zip(key[1:], self.chunks, strict=True))
        )

    def __getitem__(self, key: Any) -> Task:
        if key not in self:
            raise KeyError(key)
        box = tuple(slice(e[i], e[i + 1]) for i, e in zip(key[1:], self._edges, strict=True))
        return _ReadTask(key, StoredSource.load, DataNode(None, self.source.crop(box)))

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> set:
        return set(self)

    def cull(self, keys: set, all_hlg_keys: Collection) -> tuple[Layer, Mapping[Any, set]]:
        tasks = {key: self[key] for key in keys if key in self}
        return MaterializedLayer(tasks, self.annotations), {key: set() for key in tasks}


class _ReadTask(Task):
    """Tells the distributed scheduler to queue reads, which it would else start all at once."""

    __slots__ = ()

    @property
    def data_producer(self) -> bool:
        return True


def _dask_chunks(source: StoredSource) -> Chunks:
    """Grow from the last axis to the first, so that each Dask chunk is compact in the file."""
    units = [1 if source.sliceable else max(max(axis), 1) for axis in source.chunks]
    cells = _DASK_CHUNK_BYTES // max(source.dtype.itemsize, 1)
    chunks: list[tuple[int, ...]] = []
    for axis in reversed(range(len(units))):
        limit = max(units[axis], cells // (math.prod(units) // units[axis]))
        lengths = _batched(source.chunks[axis], limit)
        units[axis] = max(*lengths, 1)
        chunks.insert(0, lengths)
    return tuple(chunks)


def _batched(lengths: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """Join short lengths and cut long ones, so that none exceeds ``limit``."""
    batches: list[int] = []
    for length in lengths:
        if batches and batches[-1] + length <= limit:
            batches[-1] += length
        else:
            batches += [min(limit, length - start) for start in range(0, length, limit)]
    return tuple(batches) or (0,)


def _edges_of(chunks: Chunks) -> list[list[int]]:
    return [list(itertools.accumulate(axis, initial=0)) for axis in chunks]


def _trace(graph: HighLevelGraph, name: str) -> tuple[StoredSource, Chunks] | None:
    """The Source that a layer gives, and its Dask chunks."""
    layer = graph.layers.get(name)
    if isinstance(layer, SourceLayer):
        return layer.source, layer.chunks
    step = {"getitem": _sliced, "transpose": _transposed}.get(name.partition("-")[0])
    if layer is None or len(graph.dependencies[name]) != 1:
        return None
    if step is None:
        return opened_by_xarray(graph, name)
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
    edges = _edges_of(chunks)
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
