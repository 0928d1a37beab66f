"""Show a Source as an ordinary Dask array, and find the Source behind such an array again.

The arrays are not of a subclass, since xarray refuses to compute two array types together.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import DataNode, Task
from dask.tokenize import tokenize
from dask.typing import Key

from dask_sidr.compat.dask import Chunks
from dask_sidr.errors import SidrError
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.io.recognise.xarray_arrays import opened_by_xarray

_DASK_CHUNK_BYTES = 32 << 20

Check = Callable[[], None]
"""A function that finishes comparing a variable between files, and raises if they differ in it."""


def lazy_array(
    source: StoredSource, chunks: Chunks | None = None, check: Check | None = None
) -> da.Array:
    """Return a Dask array that reads the stored array ``source``.

    It has ``chunks`` if they are given, and otherwise whole stored chunks joined to a useful size.
    ``check`` is called before a query or Dask can read from the array, and raises if its files
    disagree.
    """
    name, usual = f"open-{source.digest(thorough=False)}", _dask_chunks(source)
    if chunks is not None and chunks != usual:
        # A key stands for one box, so other chunks need another name.
        name = f"open-{tokenize(name, chunks)}"
    layer = SourceLayer(name, source, usual if chunks is None else chunks, check)
    graph = HighLevelGraph({name: layer}, {name: set()})
    return da.Array(
        graph, name, layer.chunks, meta=np.empty((0,) * len(source.shape), source.dtype)
    )


def stored_layer(graph: HighLevelGraph, name: str) -> tuple[StoredSource, Chunks] | None:
    """Return the stored array that the Dask layer ``name`` reads, and the layer's chunks.

    The layer may come from ``sidr.open`` or from xarray's own openers. Any other layer gives None.
    """
    layer = getattr(graph, "layers", {}).get(name)
    if isinstance(layer, SourceLayer):
        return layer.source, layer.chunks
    return None if layer is None else opened_by_xarray(graph, name)


class SourceLayer(Layer):
    """A Dask layer that reads a stored array, with one task for each chunk, made on demand."""

    has_legacy_tasks = False

    def __init__(
        self, name: str, source: StoredSource, chunks: Chunks, check: Check | None
    ) -> None:
        """Make the layer of the Dask array ``name``, which reads ``source`` in these ``chunks``.

        ``check``, if given, is called before any read, and raises if the array's files disagree.
        """
        super().__init__()
        self.name, self._source, self.chunks, self._check = name, source, chunks, check

    @property
    def source(self) -> StoredSource:
        """Return the stored array that this layer reads.

        Any comparison of its files that opening put off is made first, and raises if they disagree.
        """
        if self._check:
            self._check()
        return self._source

    def __getstate__(self) -> dict[str, object]:
        """Return the state to pickle, after making any comparison of files that opening put off.

        Only the outcome is pickled, and not the headers of all the files that the comparison needs.
        """
        try:
            return vars(self) | {"_source": self.source, "_check": None}
        except SidrError as refusal:
            return vars(self) | {"_check": partial(_raise, refusal)}

    @cached_property
    def _edges(self) -> list[list[int]]:
        """Return where the Dask chunks start along each axis, and where the last one ends."""
        return [list(itertools.accumulate(axis, initial=0)) for axis in self.chunks]

    def __len__(self) -> int:
        """Return the number of Dask chunks, each of which has one task."""
        return math.prod(map(len, self.chunks))

    def __iter__(self) -> Iterator[tuple]:
        """Iterate over the keys of the Dask chunks, in row-major order."""
        return itertools.product([self.name], *(range(len(axis)) for axis in self.chunks))

    def __contains__(self, key: object) -> bool:
        """Return whether ``key`` is that of one of the array's Dask chunks."""
        return (
            isinstance(key, tuple)
            and len(key) == 1 + len(self.chunks)
            and key[0] == self.name
            and all(0 <= i < len(axis) for i, axis in zip(key[1:], self.chunks, strict=True))
        )

    def __getitem__(self, key: object) -> Task:
        """Make the task that reads the Dask chunk ``key``, or raise ``KeyError``."""
        if not isinstance(key, tuple) or key not in self:
            raise KeyError(key)
        box = tuple(slice(e[i], e[i + 1]) for i, e in zip(key[1:], self._edges, strict=True))
        return _ReadTask(key, StoredSource.load, DataNode(None, self.source.crop(box)))

    def is_materialized(self) -> bool:
        """Return False, since the tasks are made on demand."""
        return False

    def get_output_keys(self) -> set:
        """Return the Dask keys of all the chunks that this layer reads."""
        return set(self)

    def cull(self, keys: set, all_hlg_keys: Collection) -> tuple[Layer, Mapping[Key, set]]:
        """Return a layer with only the tasks for ``keys``, and their empty dependencies."""
        tasks = {key: self[key] for key in keys if key in self}
        return MaterializedLayer(tasks, self.annotations), {key: set() for key in tasks}


def _raise(refusal: SidrError) -> None:
    """Raise ``refusal``. In a pickled layer this stands in for a check that has already failed."""
    raise refusal


class _ReadTask(Task):
    """A task that the distributed scheduler queues, so that reads do not all start at once."""

    __slots__ = ()

    @property
    def data_producer(self) -> bool:
        """Return True, which tells Dask that the task loads data."""
        return True


def _dask_chunks(source: StoredSource) -> Chunks:
    """Return Dask chunks of about 32 MiB that consist of whole stored chunks.

    They grow from the last axis to the first, so that each is compact in the file.
    """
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
    """Return chunk lengths with short ones joined and long ones cut, so none exceeds ``limit``."""
    batches: list[int] = []
    for length in lengths:
        if batches and batches[-1] + length <= limit:
            batches[-1] += length
        else:
            batches += [min(limit, length - start) for start in range(0, length, limit)]
    return tuple(batches) or (0,)
