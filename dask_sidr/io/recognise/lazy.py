"""Show a Source as an ordinary Dask array, and find the Source behind such an array again.

The arrays are not of a subclass, since xarray refuses to compute two array types together.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import DataNode, Task
from dask.tokenize import tokenize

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


def stored_layer(graph: Any, name: str) -> tuple[StoredSource, Chunks] | None:
    """The source and the Dask chunks of a layer that ``sidr.open`` or xarray's openers made."""
    layer = getattr(graph, "layers", {}).get(name)
    if isinstance(layer, SourceLayer):
        return layer.source, layer.chunks
    return None if layer is None else opened_by_xarray(graph, name)


class SourceLayer(Layer):
    """One read for each Dask chunk, made only when it is asked for."""

    has_legacy_tasks = False

    def __init__(self, name: str, source: StoredSource, chunks: Chunks) -> None:
        super().__init__()
        self.name, self.source, self.chunks = name, source, chunks

    @cached_property
    def _edges(self) -> list[list[int]]:
        return edges_from(self.chunks)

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


def edges_from(chunks: Chunks) -> list[list[int]]:
    return [list(itertools.accumulate(axis, initial=0)) for axis in chunks]
