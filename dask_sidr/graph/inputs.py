"""A stage's inputs: each is a tree, with the Dask layers that make the chunks among its leaves."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_sidr.errors import SidrValueError
from dask_sidr.expression.nodes import Node, View
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.expression.storage import distinct_cells, main_views
from dask_sidr.expression.tracing import trace
from dask_sidr.identity.derivation import Derivation, derivations_behind, marked
from dask_sidr.io.read.stored import StoredSource

# A larger constant is sent once, as Dask chunks, and not inside each of the tasks that use it.
_CARRIED_BYTES = 2**16
_CONSTANT_CHUNK = "16MiB"


@dataclass(frozen=True, eq=False)
class Input:
    """An array that maps evaluate for themselves.

    Attributes
    ----------
    graph
        Has the layers behind the tree's Dask chunks. A stage that was pickled has lost it.
    token
        A hash of the tree, for Dask names.
    lookup
        If the array is an anomaly or an expansion, the query that made it.
    """

    tree: Node
    graph: HighLevelGraph | None
    token: str
    lookup: Derivation | None = None

    @classmethod
    def of(cls, data: np.ndarray | da.Array, cells: int | None = None) -> Self:
        """``cells`` is the size of the array that this one is broadcast against, if any."""
        if not isinstance(data, da.Array):
            view, graph = View.of(InMemory(np.asarray(data))), HighLevelGraph({}, {})
            return cls(*_with_shared_constants(view, graph, cells or data.size), view.token)
        if math.isnan(data.size):
            raise SidrValueError(
                "the input's chunk sizes are unknown; call compute_chunk_sizes() on its Dask array"
            )
        tree = traced = trace(data.dask, data.name, data.dtype, data.chunks)
        # Where Dask must make a whole operand anyway, reading beside it would decode twice.
        for view in main_views(traced):
            if obstacle := getattr(view.source, "obstacle", None):
                tree = View.of(DaskChunks.of(data.name, data.dtype, data.chunks, obstacle))
        for view in tree.views():
            if isinstance(view.source, StoredSource):
                view.source.pin(view.positions)
        lookup = marked(data.dask, data.name, "lookup")
        return cls(*_with_shared_constants(tree, data.dask, cells or data.size), tree.token, lookup)

    @classmethod
    def of_chunks(cls, data: np.ndarray | da.Array) -> Self:
        """An array whose cells are used again and again, and so are best computed once."""
        if not isinstance(data, da.Array):
            return cls.of(data)
        view = View.of(DaskChunks.of(data.name, data.dtype, data.chunks, None))
        return cls(view, data.dask, data.name)

    @classmethod
    def combining(cls, tree: Node, *inputs: Self) -> Self:
        """A tree that was built from those of other inputs."""
        graph = HighLevelGraph.merge(*(each.graph for each in inputs if each.graph is not None))
        return cls(*_with_shared_constants(tree, graph, tree.size), tree.token)

    def __getstate__(self) -> dict:
        # The layers travel as part of the result's own graph.
        return {**vars(self), "graph": None}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tree.shape

    @property
    def dtype(self) -> np.dtype:
        return self.tree.dtype

    @property
    def dask_names(self) -> set[str]:
        sources = (view.source for view in self.tree.views())
        return {source.token for source in sources if isinstance(source, DaskChunks)}

    @cached_property
    def derivations(self) -> dict[str, Derivation]:
        """Those of the Dask arrays among its leaves."""
        assert self.graph is not None
        return derivations_behind(self.tree, self.graph)

    @property
    def origin(self) -> Derivation:
        """The derivation of the array itself."""
        return Derivation((self.tree,), self.derivations)

    def upstream(self) -> HighLevelGraph:
        """The layers that the tree needs, without those that it stands in for."""
        assert self.graph is not None
        return self.graph.cull_layers(self.dask_names)


def _with_shared_constants(tree: Node, graph: Any, cells: int) -> tuple[Node, HighLevelGraph]:
    main = set(map(id, main_views(tree))) if tree.size == cells else set()
    graphs = [graph]

    def shared(view: View) -> View:
        if id(view) in main or not isinstance(source := view.source, InMemory):
            return view
        if distinct_cells(view) * view.dtype.itemsize <= _CARRIED_BYTES:
            return view
        array = da.from_array(source.array, _CONSTANT_CHUNK, name=f"constant-{source.token}")
        graphs.append(array.dask)
        chunks = DaskChunks.of(array.name, array.dtype, array.chunks, None)
        return View(chunks, view.positions, view.axes)

    return tree.with_views(shared), HighLevelGraph.merge(*graphs)
