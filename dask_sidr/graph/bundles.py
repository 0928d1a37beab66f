"""A result with many small keyblocks, computed a box of them at a time.

Each keyblock is a Dask chunk of the result, and so a task. A job needs only their values, so it
asks for the chunks of a coarser array in their place, and takes those apart.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_sidr.graph.layer import QueryLayer, array_of, query_layers
from dask_sidr.graph.lowering import lower
from dask_sidr.graph.stage import ChunkKey, Stage
from dask_sidr.operators.apply import Apply
from dask_sidr.operators.custom import UserMergeable
from dask_sidr.planner.bundles import bundle_shape
from dask_sidr.tasks.fragments import Position


@dataclass(frozen=True, eq=False)
class Bundle:
    """Several small chunks of a result, its blocks, that are computed as the one Dask key ``key``.

    The first block is at ``corner`` in the result's grid of chunks, and ``edges`` are those of the
    blocks. For a filter, ``hits_in`` is the shape of the whole input.
    """

    key: ChunkKey
    corner: Position
    edges: tuple[np.ndarray, ...]
    hits_in: tuple[int, ...] | None

    @property
    def positions(self) -> list[Position]:
        """The chunk indexes of the small result chunks that are computed as one here, row-major."""
        pairs = zip(self.corner, self.edges, strict=True)
        return list(itertools.product(*(range(i, i + len(at) - 1) for i, at in pairs)))

    def blocks(self, chunk: np.ndarray) -> list[np.ndarray]:
        """Divide a large computed chunk into the small result chunks in it, in row-major order.

        For a filter, the chunk is a list of matching cells, and each goes to the chunk that it lies
        in.
        """
        if self.hits_in is None:
            spans = (itertools.pairwise((at - at[0]).tolist()) for at in self.edges)
            return [
                chunk[tuple(itertools.starmap(slice, box))] for box in itertools.product(*spans)
            ]
        block = np.zeros(len(chunk), np.int64)
        for a, at in enumerate(self.edges):
            if len(at) > 2:
                cells = chunk["index"] // math.prod(self.hits_in[a + 1 :]) % self.hits_in[a]
                block = block * (len(at) - 1) + np.searchsorted(at[1:], cells, "right")
        ends = np.cumsum(np.bincount(block, minlength=len(self.positions)))
        return np.split(chunk.take(np.argsort(block, kind="stable")), ends[:-1])


class Coarser(NamedTuple):
    """A second Dask array with the same values as a query's result, in larger chunks.

    With ``is_separable``, some chunks can come from this array and others from the original, and
    nothing is read twice.
    """

    array: da.Array
    is_separable: bool


def bundled(array: da.Array, graph: HighLevelGraph) -> Coarser | None:
    """Return a query's result again in larger chunks, so that a job needs fewer tasks for it.

    Return None if that is not worth it, or if ``array`` is no direct result of a query or is read
    by another array. ``graph`` has all that is computed with the result.
    """
    layer = graph.layers.get(array.name)
    is_read = any(array.name in names for names in graph.dependencies.values())
    if not isinstance(layer, QueryLayer) or layer.annotations or is_read or not array.size:
        return None
    stage, *others = lower([layer.reduction], {}, layer.cluster).stages
    shape = None if others or not _has_known_cost(stage) else bundle_shape(stage.plan, stage.budget)
    if shape is None:
        return None
    coarser = QueryLayer(replace(layer.reduction, bundle_shape=shape), layer.lookup)
    return Coarser(array_of(coarser, graph), stage.is_one_to_one and len(query_layers(graph)) == 1)


def bundles_of(array: da.Array, coarser: da.Array) -> Iterator[Bundle]:
    """Yield for each chunk of ``coarser`` its key and the chunks of ``array`` in it."""
    along = []
    for small, large in zip(array.chunks, coarser.chunks, strict=True):
        edges = np.cumsum((0, *small))
        firsts = np.searchsorted(edges, np.cumsum((0, *large))).tolist()
        along.append([(lo, edges[lo : hi + 1]) for lo, hi in itertools.pairwise(firsts)])
    hits_in = array.shape if array.dtype.names else None
    for place, sides in zip(np.ndindex(coarser.numblocks), itertools.product(*along), strict=True):
        corner, edges = zip(*sides, strict=True)
        yield Bundle((coarser.name, *place), corner, edges, hits_in)


def _has_known_cost(stage: Stage) -> bool:
    """Return whether the planner can estimate how long a map-and-reduce pass takes.

    It cannot if the pass reads from a server or from Dask's chunks, or calls a user's function.
    """
    return not (
        stage.plan.storage.request_seconds
        or stage.input.dask_names
        or isinstance(stage.reducer, Apply | UserMergeable)
    )
