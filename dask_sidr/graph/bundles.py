"""A result with many small keyblocks, computed a box of them at a time.

Each keyblock is a Dask chunk of the result, and so a task. A job needs only their values, so it
asks for the chunks of a coarser array in their place, and takes those apart.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from dask_sidr.graph.arrays import array_of, stages_of
from dask_sidr.graph.common_splits import stored_tokens
from dask_sidr.graph.layers import ReduceLayer
from dask_sidr.graph.stage import Stage
from dask_sidr.operators.cellwise import Filter
from dask_sidr.operators.custom import Apply, UserMergeable
from dask_sidr.planner.bundles import bundled_plan
from dask_sidr.tasks.fragments import Position


@dataclass(frozen=True, eq=False)
class Bundle:
    """A chunk of the coarser array. Its first block is at ``corner`` in the result's grid.

    ``edges`` are those of its blocks. For a filter, ``hits_in`` is the shape of the whole input.
    """

    key: tuple
    corner: Position
    edges: tuple[np.ndarray, ...]
    hits_in: tuple[int, ...] | None

    @property
    def positions(self) -> list[Position]:
        """Those of its blocks in the result's grid, in row-major order."""
        pairs = zip(self.corner, self.edges, strict=True)
        return list(itertools.product(*(range(i, i + len(at) - 1) for i, at in pairs)))

    def blocks(self, chunk: np.ndarray) -> list[np.ndarray]:
        """The values of its blocks, in that order."""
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


class Bundling:
    """The coarser array of a stage's result.

    It is ``separable`` if some blocks can come from it and others from the result's own tasks,
    with nothing read twice.
    """

    def __init__(self, stage: Stage, coarser: Stage) -> None:
        self.array, self.separable = array_of(coarser), stage.is_one_to_one
        self._chunks = stage.chunks
        self._hits_in = stage.plan.in_shape if isinstance(stage.reducer, Filter) else None

    def __iter__(self) -> Iterator[Bundle]:
        along = []
        for small, large in zip(self._chunks, self.array.chunks, strict=True):
            edges = np.cumsum((0, *small))
            firsts = np.searchsorted(edges, np.cumsum((0, *large))).tolist()
            along.append([(lo, edges[lo : hi + 1]) for lo, hi in itertools.pairwise(firsts)])
        places = np.ndindex(self.array.numblocks)
        for place, sides in zip(places, itertools.product(*along), strict=True):
            corner, edges = zip(*sides, strict=True)
            yield Bundle((self.array.name, *place), corner, edges, self._hits_in)


def bundling(array: da.Array, graph: HighLevelGraph) -> Bundling | None:
    """For a query's own result, within the graph of all that is computed with it."""
    layer = graph.layers.get(array.name)
    if type(layer) is not ReduceLayer or layer.annotations or not array.size:
        return None
    stage = layer.stage
    if not _has_known_cost(stage) or not (plan := bundled_plan(stage.plan, stage.budget)):
        return None
    others = (other for other in stages_of(graph) if other is not stage)
    needed = any(array.name in names for names in graph.dependencies.values())
    if needed or any(stored_tokens(stage) & stored_tokens(other) for other in others):
        return None  # Its own tasks would run too, or it would no longer share its reads.
    starts = tuple(links.split_edges[links.used] for links in stage.plan.links)
    token = tokenize(stage.token, plan)
    return Bundling(stage, replace(stage, token=token, plan=plan, planned_splits=starts))


def _has_known_cost(stage: Stage) -> bool:
    """The plan cannot tell how long a user's function, a Dask task or a server will take."""
    storage, members = stage.plan.storage, getattr(stage.reducer, "members", [stage.reducer])
    return (
        storage.direct
        and not (storage.request_seconds or stage.dask_names or stage.fusion)
        and not any(isinstance(member, Apply | UserMergeable) for member in members)
    )
