"""The Dask layer of a query, and the moment at which the queries of one computation meet.

Every optimiser of Dask culls a graph, layer by layer, and hands the same set of keys from each
layer to the next. The first query's layer puts a `Meeting` into that set, and the others find it
there. Each gives back a layer that is filled only when it is read, after the culling. So all the
queries are lowered together, and nothing of Dask's is patched.

A graph that is never culled is right too: each layer then has the tasks of its own query alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import cast

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task
from dask.typing import Key

from dask_sidr.expression.nodes import Node, View
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.graph.lowering import Lowering, lower
from dask_sidr.graph.reduction import Chunks, Reduction
from dask_sidr.graph.stage import ChunkKey
from dask_sidr.identity.derivation import Derivation
from dask_sidr.planner.budget import Cluster


class Meeting:
    """Collects the queries of one computation while Dask culls it, so they are planned together.

    ``wanted`` has the chunks that are needed of each.
    """

    def __init__(self) -> None:
        """Start an empty collection of the queries that one Dask computation will plan together."""
        self.layers: list[QueryLayer] = []
        self.wanted: dict[str, Collection[ChunkKey]] = {}

    @cached_property
    def lowering(self) -> Lowering:
        """The joint plan of all the queries in one Dask computation, made on first use."""
        return lower(
            [layer.reduction for layer in self.layers], self.wanted, self.layers[0].cluster
        )


class LoweredLayer(MaterializedLayer):
    """A Dask layer with the tasks for some chunks of one query, from a plan shared with others."""

    has_legacy_tasks = False

    def __init__(self, meeting: Meeting, chunks: Collection[ChunkKey], like: Layer) -> None:
        """Make a Dask layer for these ``chunks`` of a query, whose tasks are made on first use.

        ``meeting`` has the queries that are planned together. The annotations are taken from
        ``like``.
        """
        self.meeting, self._chunks = meeting, chunks
        self.annotations, self.collection_annotations = like.annotations, None

    @cached_property
    def mapping(self) -> dict[ChunkKey, Task]:  # type: ignore[override]
        """The tasks that compute this layer's chunks of a query, by key; made on first use."""
        return self.meeting.lowering.tasks(self._chunks)


class QueryLayer(Layer):
    """The lazy Dask layer behind the array of one query's result.

    If the result is an anomaly, or a statistic repeated for each cell of its groups, its operator
    only copies an expression, and ``lookup`` is the query that the user wrote. ``cluster`` is the
    cluster to plan for, if not the one that was there when the query was written.
    """

    has_legacy_tasks = False
    cluster: Cluster | None = None

    def __init__(self, reduction: Reduction, lookup: Derivation | None = None) -> None:
        """Make the Dask layer for the query ``reduction``, without making any task.

        If the query only copies an expression, such as an anomaly, ``lookup`` is what the user
        wrote.
        """
        super().__init__()
        self.reduction, self.lookup = reduction, lookup

    @property
    def derivation(self) -> Derivation | None:
        """The description of the query whose hash identifies its result.

        It is None if the query only copies an expression, since that expression then identifies it.
        """
        return None if self.lookup else self.reduction.derivation

    @property
    def traced(self) -> tuple[Node, Chunks]:
        """The expression through which a later query reads this result, and the result's chunks.

        That is the result's own Dask chunks, unless this query only copies an expression. Then it
        is that expression.
        """
        own, source = self.reduction, self.reduction.input
        if self.lookup:
            kept = [a for a in range(len(source.axes)) if a not in source.drop]
            return source.trees[0].arrange(kept), own.chunks
        return View.of(DaskChunks.of(own.name, own.reducer.dtype, own.chunks, None)), own.chunks

    def cull(
        self, keys: set[Key], all_hlg_keys: Collection[Key]
    ) -> tuple[Layer, Mapping[Key, set[Key]]]:
        """Return a layer for this query's chunks among ``keys``, and the other keys it needs.

        Where it can, the query also joins the others of the computation, so that they get one plan.
        """
        tuples = [key for key in keys if isinstance(key, tuple) and key]
        chunks = [cast(ChunkKey, key) for key in tuples if key[0] == self.reduction.name]
        if not chunks:
            return MaterializedLayer({}), {}
        is_part = len(chunks) < self.reduction.n_chunks
        # Dask must be told now which of its own chunks are needed. For a part of the result that
        # depends on the plan, so such a query cannot wait for the others.
        is_alone = bool(self.annotations) or (is_part and self.reduction.needs_foreign_input)
        found = (key[1] for key in tuples if key[0] == "sidr-meeting" and not is_alone)
        meeting = cast(Meeting, next(found, None) or Meeting())
        meeting.layers.append(self)
        meeting.wanted[self.reduction.name] = chunks
        layer = LoweredLayer(meeting, chunks, self)
        if is_alone:
            needed = {key for task in layer.values() for key in task.dependencies} - layer.keys()
        else:
            needed = {*self._foreign_keys(), ("sidr-meeting", meeting)}
        # Once no key is wanted, Dask keeps all earlier layers whole. The name is never a key.
        return layer, {key: set() for key in chunks} | {chunks[0]: needed | {self.reduction.name}}

    def _foreign_keys(self) -> Iterator[ChunkKey]:
        """Yield the keys of the chunks of ordinary Dask arrays that the whole query reads.

        That includes what the earlier queries behind it read, and is the same for any plan.
        """
        for each in self.reduction.walk():
            if any(map(each.is_foreign, each.input.views())):
                for view in filter(each.is_foreign, each.input.used_views(each.budget)):
                    yield from cast(DaskChunks, view.source).keys(view.positions)

    @cached_property
    def _alone(self) -> Lowering:
        """The plan of this query by itself, which reads other queries' results as chunks."""
        return lower([replace(self.reduction, queries={})], {}, self.cluster)

    @cached_property
    def _tasks(self) -> dict[ChunkKey, Task]:
        """All the tasks of this query by itself, for a graph that is never culled."""
        return self._alone.tasks(self.get_output_keys())

    def __len__(self) -> int:
        """Return the number of tasks that the query has when planned alone, without making them."""
        return self._alone.n_tasks

    def __iter__(self) -> Iterator[ChunkKey]:
        """Iterate over the keys of all tasks of the query, planned alone. This makes the tasks."""
        return iter(self._tasks)

    def __getitem__(self, key: Key) -> Task:
        """Return the task for ``key`` from the plan of this query alone, or raise KeyError."""
        if not (isinstance(key, tuple) and str(key[0]).startswith("sidr-")):
            raise KeyError(key)
        return self._tasks[cast(ChunkKey, key)]

    def __getstate__(self) -> dict[str, object]:
        """Return the layer's attributes for pickling, without its cached plan and tasks."""
        return {k: v for k, v in vars(self).items() if k not in ("_alone", "_tasks")}

    def __dask_tokenize__(self) -> str:
        """Identify the layer to Dask by the name of the query's result, which is a hash of it."""
        return self.reduction.name

    def is_materialized(self) -> bool:
        """Return False, since tasks are made only when they are asked for."""
        return False

    def get_output_keys(self) -> set[ChunkKey]:
        """Return the keys of the result's chunks."""
        places = itertools.product(*(range(len(along)) for along in self.reduction.chunks))
        return {(self.reduction.name, *place) for place in places}


def query_layers(graph: HighLevelGraph) -> list[QueryLayer]:
    """Return the layers of a Dask graph that stand for dask_sidr's queries."""
    return [layer for layer in graph.layers.values() if isinstance(layer, QueryLayer)]


def array_of(layer: QueryLayer, graph: HighLevelGraph) -> da.Array:
    """Return the Dask array of a query's layer. ``graph`` has the layers that its input needs."""
    own = layer.reduction
    graph = HighLevelGraph(
        {**graph.layers, own.name: layer},
        {**graph.dependencies, own.name: set(own.input.dask_names)},
    )
    meta = np.empty((0,) * len(own.chunks), own.reducer.dtype)
    return da.Array(graph.cull_layers([own.name]), own.name, own.chunks, meta=meta)


def on_cluster(graph: HighLevelGraph, cluster: Cluster) -> HighLevelGraph:
    """Return the same graph, with its queries to be planned for another cluster."""
    layers = dict(graph.layers)
    for layer in query_layers(graph):
        moved = layers[layer.reduction.name] = QueryLayer.__new__(QueryLayer)
        vars(moved).update(layer.__getstate__(), cluster=cluster)
    return HighLevelGraph(layers, graph.dependencies)
