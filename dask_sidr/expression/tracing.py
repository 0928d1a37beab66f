"""Recovers the tree behind a Dask array from the layers of its graph.

A layer is understood only if its very function is known to be cell-wise, since
``map_blocks(np.cumsum)`` makes a layer of the same form. Any other layer becomes a leaf whose
chunks Dask computes.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode
from dask.utils import key_split

from dask_sidr.compat import dask as names
from dask_sidr.expression.nodes import Node, View, broadcast, cellwise, concat
from dask_sidr.expression.rearranging import (
    Chunks,
    Selection,
    Untraceable,
    grid_of,
    line,
    require,
    selections,
)
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.expression.steps import cast
from dask_sidr.io.recognise.lazy import stored_layer
from dask_sidr.positions import normalised

Traced = tuple[Node, Chunks]

_OPERATORS = (
    "add sub mul truediv floordiv mod pow neg pos abs invert lt le gt ge eq ne and_ or_ xor"
)
_CELLWISE = (
    *(getattr(operator, name) for name in (*_OPERATORS.split(), "lshift", "rshift")),
    *(
        np.where,
        np.clip,
        np.round,
        np.around,
        np.real,
        np.imag,
        np.angle,
        np.isclose,
        np.nan_to_num,
    ),
)
_REARRANGING = ("getitem", "concatenate", "stack", "rechunk-merge", "broadcast_to", "blocks")
_GENERATED = ("zeros", "ones", "full", "empty", "arange", "linspace")
_SCALARS = bool | int | float | complex | np.generic | None
# Beyond these, building and carrying the tree costs more than Dask's own tasks do.
_MOST_VIEWS, _MOST_STEPS = 50_000, 200


def trace(graph: Any, name: str, dtype: np.dtype, chunks: Chunks) -> Node:
    """A tree with the values of a Dask array. At the least, it is a view of its own chunks."""
    if not isinstance(graph, HighLevelGraph):
        return View.of(DaskChunks.of(name, dtype, chunks, key_split(name)))
    tracer = _Tracer(graph)
    try:
        node, found = tracer.visit(name, chunks)
        require(found == chunks)
    except (Untraceable, RecursionError):
        return tracer.leaf(name, dtype, chunks)
    # A declared dtype that cannot hold what the steps give is not the dtype of the chunks.
    widens = node.dtype != dtype and np.can_cast(node.dtype, dtype)
    return cellwise(cast, node, dtype=dtype) if widens else node


class _Tracer:
    """Visits each layer once. A layer's chunks come from below, or else from the layer above."""

    def __init__(self, graph: HighLevelGraph) -> None:
        self._graph = graph
        self._found: dict[str, Traced] = {}
        self._obstacles: dict[str, str] = {}
        self._chunk_edges: dict[str, list] = {}

    def visit(self, name: str, chunks: Chunks | None = None) -> Traced:
        if name not in self._found:
            require(name in self._graph.layers)
            try:
                self._found[name] = self._understood(name, chunks)
            except Untraceable:
                below = (self._obstacles.get(each) for each in self._graph.dependencies[name])
                self._obstacles[name] = next(filter(None, below), key_split(name))
                chunks = chunks or names.generated_chunks(self._graph.layers[name])
                if chunks is None or (dtype := self._noted(name, "dtype")) is None:
                    raise
                self._found[name] = self.leaf(name, dtype, chunks), chunks
                del self._obstacles[name]
        return self._found[name]

    def leaf(self, name: str, dtype: np.dtype, chunks: Chunks) -> View:
        obstacle = self._obstacles.get(name, key_split(name)) if self._reads(name) else None
        return View.of(DaskChunks.of(name, dtype, chunks, obstacle))

    def _noted(self, name: str, key: str) -> Any:
        return (self._graph.layers[name].collection_annotations or {}).get(key)

    def _reads(self, name: str) -> bool:
        """Whether anything behind a layer may be stored data that no query reads for it."""
        due, seen = [name], {name}
        for each in due:
            layer, needed = self._graph.layers.get(each), self._graph.dependencies.get(each, set())
            if hasattr(type(layer), "traced"):
                continue
            if not needed and not _is_generated(each, layer) and not _holds_arrays(layer):
                return True
            due += needed - seen
            seen |= needed
        return False

    def _understood(self, name: str, chunks: Chunks | None) -> Traced:
        layer: Any = self._graph.layers[name]
        if stored := stored_layer(self._graph, name):
            return View.of(stored[0]), stored[1]
        if hasattr(type(layer), "traced"):
            return layer.traced
        # Annotations ask for resources or workers, which only Dask's own tasks would get.
        shape = self._noted(name, "shape")
        require(not layer.annotations and shape is not None and all(n > 0 for n in shape))
        if not self._graph.dependencies[name]:
            require(_holds_arrays(layer))
            return _constant(name, layer)
        if call := names.blockwise_call(layer):
            node, chunks = self._blockwise(chunks, *call)
        elif name.startswith("rechunk-p2p-") and chunks:
            node = self.visit(*self._only_input(name))[0]
        else:
            require(name.rpartition("-")[0] in _REARRANGING and layer.is_materialized())
            parts, axis, chunks = selections(name, layer, self._edges)
            nodes = [self._selected(part) for part in parts if all(part.shape)]
            require(len({node.dtype for node in nodes}) == 1)
            node = concat(nodes, axis) if shape else nodes[0]
        require(node.shape == shape and sum(1 for _ in node.views()) <= _MOST_VIEWS)
        return node, chunks

    def _only_input(self, name: str) -> tuple[str]:
        require(len(self._graph.dependencies[name]) == 1)
        return (next(iter(self._graph.dependencies[name])),)

    def _edges(self, name: str) -> list[np.ndarray]:
        if name not in self._chunk_edges:
            self._chunk_edges[name] = [
                np.cumsum([0, *along]).tolist() for along in self.visit(name)[1]
            ]
        return self._chunk_edges[name]

    def _selected(self, part: Selection) -> Node:
        node = self.visit(part.name)[0].select(list(map(normalised, part.positions)))
        return broadcast(node.arrange(part.axes), part.shape)

    def _blockwise(
        self,
        chunks: Chunks | None,
        function: Callable,
        arguments: list,
        options: dict,
        labels: tuple,
    ) -> Traced:
        """``arguments`` are scalars, or the names of arrays with a label for each of their axes."""
        if function is np.transpose:
            ((name, own),) = arguments
            order = [own.index(label) for label in labels]
            node, below = self.visit(
                name, chunks and tuple(chunks[labels.index(each)] for each in own)
            )
            require(list(options.get("axes", ())) == order)
            return node.arrange(order), tuple(below[a] for a in order)
        functions = _cellwise_functions(function, options)
        lengths: dict[Any, tuple[int, ...]] = dict(zip(labels, chunks or (), strict=False))
        values: list = []
        for value, own in arguments:
            if own is None:
                require(
                    isinstance(value, _SCALARS) or (type(value) is np.ndarray and not value.ndim)
                )
                values.append(value.copy() if isinstance(value, np.ndarray) else value)
                continue
            # A block is given to the function as it is, so its axes must be the last, in order.
            require(own == labels[len(labels) - len(own) :] and value in self._graph.layers)
            hint: list = [
                (1,) if n == 1 else lengths.get(each)
                for each, n in zip(own, self._noted(value, "shape") or (), strict=False)
            ]
            node, below = self.visit(
                value, tuple(hint) if all(hint) and len(hint) == len(own) else None
            )
            for label, along in zip(own, below, strict=True):
                require(along == (1,) or lengths.setdefault(label, along) == along)
            values.append(node.arrange([*[None] * (len(labels) - len(own)), *range(len(own))]))
        for step, keywords in functions:
            values = [_tried(step, values, keywords)]
        return values[0], tuple(lengths.get(label, (1,)) for label in labels)


def _cellwise_functions(function: Callable, options: dict) -> list[tuple[Callable, dict]]:
    """What a layer's function does to each cell, as steps with their keywords."""
    if function is names.astype:
        return [(cast, {"dtype": np.dtype(options["astype_dtype"])})]
    if function is names.enforce_dtype:
        rest = dict(options)
        dtype, inner = np.dtype(rest.pop("enforce_dtype")), rest.pop("enforce_dtype_function")
        return [*_cellwise_functions(inner, rest), (cast, {"dtype": dtype})]
    require(is_cellwise(function))
    require(all(isinstance(value, _SCALARS | np.dtype) for value in options.values()))
    require(options.keys().isdisjoint(("where", "out", "copy")))
    return [(function, options)]


def is_cellwise(function: Callable) -> bool:
    """Return whether each cell of the function's result is known to depend on one cell alone."""
    if isinstance(function, np.ufunc):
        return function.signature is None and function.nout == 1
    marked = getattr(function, "is_cellwise", False) is True
    return marked or any(function is known for known in _CELLWISE)


def _tried(function: Callable, values: list, options: dict) -> Node:
    nodes = [value for value in values if isinstance(value, Node)]
    require(nodes and all(node.dtype.kind in "biufcmM" for node in nodes))
    require(function is not np.where or len(values) == 3)
    # Dask's chunks may have another dtype than they declare, so a cast of them is never idle.
    idle = function is cast and nodes[0].dtype == options["dtype"]
    if idle and not any(getattr(view.source, "obstacle", None) for view in nodes[0].views()):
        return nodes[0]
    try:
        node: Any = cellwise(function, *values, **options)
    except Exception:  # Dask raises the same when it is computed, and says where.
        raise Untraceable from None
    require(node.dtype.kind in "biufcmM" and len(node.steps) <= _MOST_STEPS)
    return node


def _value(task: Any) -> Any:
    return task.value if isinstance(task, DataNode) else task


def _is_generated(name: str, layer: object) -> bool:
    return key_split(name) in _GENERATED or names.generated_chunks(layer) is not None


def _holds_arrays(layer: Any) -> bool:
    plain = layer is not None and layer.is_materialized() and len(layer)
    return bool(plain) and type(_value(next(iter(layer.values())))) is np.ndarray


def _constant(name: str, layer: Mapping) -> Traced:
    """An array that is in the graph itself, whole or in chunks."""
    grid = grid_of(name, layer)
    require(all(type(_value(task)) is np.ndarray for task in layer.values()))
    first = _value(layer[name, *[0] * len(grid)])
    chunks = tuple(
        tuple(_value(layer[name, *index]).shape[a] for index in line([0] * len(grid), a, n))
        for a, n in enumerate(grid)
    )
    source = (
        InMemory(first, name) if len(layer) == 1 else DaskChunks.of(name, first.dtype, chunks, None)
    )
    return View.of(source), chunks
