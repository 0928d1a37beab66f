"""Recover the expression tree behind a Dask array from the layers of its graph.

A layer is understood only if its very function is known to be cell-wise, since
``map_blocks(np.cumsum)`` makes a layer of the same form. Any other layer becomes a leaf whose
chunks Dask computes.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import DataNode
from dask.utils import key_split

from dask_sidr.compat import dask as names
from dask_sidr.compat.dask import Chunks
from dask_sidr.expression.nodes import Node, View, broadcast, cellwise, concat
from dask_sidr.expression.points import Points
from dask_sidr.expression.rearranging import Rearrangement, Untraceable, lines_of, require
from dask_sidr.expression.running import running_sums
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.expression.steps import cast
from dask_sidr.expression.storage import storage_of
from dask_sidr.io.recognise.lazy import stored_layer
from dask_sidr.planner.budget import Budget
from dask_sidr.positions import normalised

Traced = tuple[Node, Chunks]

_OPERATORS = (
    "add sub mul truediv floordiv mod pow neg pos abs invert lt le gt ge eq ne and_ or_ xor"
)
_CELLWISE = (
    *(getattr(operator, name) for name in (*_OPERATORS.split(), "lshift", "rshift")),
    *(np.where, np.clip, np.round, np.around, np.nan_to_num),
    *(np.real, np.imag, np.angle, np.isclose),
)
_REARRANGING = ("getitem", "concatenate", "stack", "rechunk-merge", "broadcast_to", "blocks")
_GENERATED = ("zeros", "ones", "full", "empty", "arange", "linspace")
_SCALARS = bool | int | float | complex | np.generic | None
# Beyond these, building and carrying the tree costs more than Dask's own tasks do.
_MOST_VIEWS, _MOST_STEPS = 50_000, 200


def trace(graph: Mapping, name: str, dtype: np.dtype, chunks: Chunks, to_read: bool = True) -> Node:
    """Turn the graph of the Dask array ``name`` into an expression with the same values.

    The expression says how they come from stored arrays, by selections and element-wise operations.
    If nothing in the graph is understood, it just refers to the array's own chunks. With
    ``to_read=False`` it only describes the array, and so also takes in pointwise selections that
    Dask would compute with less memory.
    """
    if not isinstance(graph, HighLevelGraph):
        return View.of(DaskChunks.of(name, dtype, chunks, key_split(name)))
    tracer = _Tracer(graph, to_read)
    try:
        node, found = tracer.visit(name, chunks)
        require(found == chunks)
    except (Untraceable, RecursionError) as stop:
        return tracer.leaf(name, dtype, chunks, _step_at(stop, name))
    # A declared dtype that cannot hold what the steps give is not the dtype of the chunks.
    widens = node.dtype != dtype and np.can_cast(node.dtype, dtype)
    return cellwise(cast, node, dtype=dtype) if widens else node


class _Tracer:
    """Turns the layers of one Dask graph into expressions, visiting each layer once."""

    def __init__(self, graph: HighLevelGraph, to_read: bool) -> None:
        """Prepare to turn a Dask graph's layers into expressions.

        ``to_read`` says that the expressions will be evaluated, and not only described.
        """
        self._graph, self._to_read = graph, to_read
        self._found: dict[str, Traced] = {}
        self._sources: dict[str, DaskChunks] = {}

    def visit(self, name: str, chunks: Chunks | None = None) -> Traced:
        """Return the Dask layer ``name`` as an expression, with its chunks. The result is cached.

        ``chunks`` is what the layer's consumer expects of it. A layer that is not understood is
        left for Dask to compute, and the expression refers to its chunks. If their dtype or sizes
        are unknown, ``Untraceable`` is raised.
        """
        if name not in self._found:
            require(name in self._graph.layers)
            try:
                self._found[name] = self._understood(name, chunks)
            except Untraceable as stop:
                step = _step_at(stop, name)
                chunks = chunks or names.generated_chunks(self._graph.layers[name])
                if chunks is None or (dtype := self._noted(name, "dtype")) is None:
                    raise Untraceable(step) from None
                self._found[name] = self.leaf(name, dtype, chunks, step), chunks
        return self._found[name]

    def leaf(self, name: str, dtype: np.dtype, chunks: Chunks, step: str) -> View:
        """Return an expression that takes the chunks of the layer ``name`` as Dask computes them.

        ``step`` names the Dask operation that could not be turned into an expression. If Dask must
        read stored data to compute those chunks, it is recorded as the obstacle to reading that
        data directly.
        """
        reads = any(
            not self._graph.dependencies.get(each)
            and not _is_generated(each, layer)
            and not holds_arrays(layer)
            for each, layer in upstream(self._graph, name, _is_query)
        )
        return View.of(DaskChunks.of(name, dtype, chunks, step if reads else None))

    def _noted(self, name: str, key: str) -> Any:
        """Return an item, such as "shape", of a Dask layer's collection annotations, or None."""
        return (self._graph.layers[name].collection_annotations or {}).get(key)

    def _understood(self, name: str, chunks: Chunks | None) -> Traced:
        """Turn the Dask layer ``name`` into an expression, and return that with its chunks.

        ``chunks`` is what the layer's consumer expects, if known. Raise ``Untraceable`` unless the
        layer is of a known kind, such as a read, a selection or an element-wise operation.
        """
        layer: Any = self._graph.layers[name]
        if stored := stored_layer(self._graph, name):
            source, stored_chunks = stored
            return View.of(source), stored_chunks
        if _is_query(layer):
            return layer.traced
        # Annotations ask for resources or workers, which only Dask's own tasks would get.
        shape = self._noted(name, "shape")
        require(not layer.annotations and shape is not None and all(n > 0 for n in shape))
        if not self._graph.dependencies[name]:
            require(holds_arrays(layer))
            return _constant(name, layer)
        moves = Rearrangement(name, layer, self._source_of)
        if call := names.blockwise_call(layer):
            node, chunks = self._blockwise(chunks, *call)
        elif name.startswith("rechunk-p2p-") and chunks:
            node, _ = self._only_input(name)
        elif name.startswith("vindex-merge-"):
            node, chunks = self._points(*self._only_input(name), moves)
        elif name.rpartition("-")[0] == "reshape":
            node, chunks = _unflattened(self._only_input(name)[0], shape), moves.reshaped_chunks()
        else:
            require(name.rpartition("-")[0] in _REARRANGING and layer.is_materialized())
            parts, axis, chunks = moves.selections()
            nodes = [self._selected(part) for part in parts if all(part.shape)]
            require(len({node.dtype for node in nodes}) == 1)
            node = concat(nodes, axis) if shape else nodes[0]
        require(node.shape == shape and sum(1 for _ in node.views()) <= _MOST_VIEWS)
        return node, chunks

    def _only_input(self, name: str) -> Traced:
        """Return the expression and the chunks of the one layer that the layer ``name`` uses.

        Raise ``Untraceable`` unless there is exactly one.
        """
        require(len(self._graph.dependencies[name]) == 1)
        return self.visit(min(self._graph.dependencies[name]))

    def _points(self, node: Node, chunks: Chunks, vindex: Rearrangement) -> Traced:
        """Return the expression and the chunks for a Dask ``vindex`` of the expression ``node``.

        The points are the first axis of the result. ``chunks`` are the Dask chunks of ``node``.
        """
        # A task would hold all the computed chunks at once, where Dask takes points from each.
        computed = any(isinstance(view.source, DaskChunks) for view in node.views())
        require(not (self._to_read and (computed or running_sums(node))))
        taken, lengths = vindex.points()
        kept = [a for a in range(len(chunks)) if a not in taken]
        index = tuple(along.reshape(-1, *[1] * len(kept)) for along in taken.values())
        stored = storage_of([node], Budget(), 0)
        points = Points((node,), (*taken,), index, (None, *kept), stored.edges, stored.sliceable)
        return points.select(list(map(range, points.shape))), (lengths, *(chunks[a] for a in kept))

    def _source_of(self, name: str) -> DaskChunks:
        """Return a stand-in for the chunks of the Dask layer ``name``, the same on every call."""
        if name not in self._sources:
            node, chunks = self.visit(name)
            self._sources[name] = DaskChunks.of(name, node.dtype, chunks, None)
        return self._sources[name]

    def _selected(self, view: View) -> Node:
        """Apply a selection of a Dask layer's chunks to the expression that computes that layer."""
        node, chunks = self.visit(view.source.token)
        node = node.select(list(map(normalised, view.positions[: len(chunks)])))
        axes = [a if a in range(len(chunks)) else None for a in view.axes]
        return broadcast(node.arrange(axes), view.shape)

    def _blockwise(
        self,
        chunks: Chunks | None,
        function: Callable,
        arguments: list,
        options: dict,
        labels: tuple,
    ) -> Traced:
        """Return the expression and chunks of a blockwise layer that transposes or is elementwise.

        Each of ``arguments`` is a scalar with None, or an array's name with a label for each of its
        axes. ``labels`` are those of the result's axes. Any other ``function`` raises
        ``Untraceable``.
        """
        if function is np.transpose:
            ((name, own),) = arguments
            order = [own.index(label) for label in labels]
            node, below = self.visit(
                name, chunks and tuple(chunks[labels.index(each)] for each in own)
            )
            require(list(options.get("axes", ())) == order)
            return node.arrange(order), tuple(below[a] for a in order)
        functions = _cellwise_functions(function, options)
        lengths: dict[object, tuple[int, ...]] = dict(zip(labels, chunks or (), strict=False))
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


def _step_at(stop: Exception, name: str) -> str:
    """Return the name of the Dask operation that kept a layer from becoming an expression.

    That is the one that the exception ``stop`` names, or else the prefix of the layer's ``name``.
    """
    return stop.args[0] if isinstance(stop, Untraceable) and stop.args else key_split(name)


def _unflattened(node: Node, shape: tuple[int, ...]) -> Node:
    """Return a pointwise selection reshaped to ``shape``, as ``vindex`` does for N-d indexers.

    Raise ``Untraceable`` unless ``node`` is such a selection, and only its first axis, which lists
    the points, is reshaped.
    """
    if not isinstance(node, Points) or node.kept[:1] != (None,):
        raise Untraceable
    count = len(shape) - len(node.shape) + 1
    require(count > 0 and (math.prod(shape[:count]), *shape[count:]) == node.shape)
    index = tuple(each.reshape(*shape[:count], *each.shape[1:]) for each in node.index)
    return replace(node, index=index, kept=(*[None] * count, *node.kept[1:]))


def _cellwise_functions(function: Callable, options: dict) -> list[tuple[Callable, dict]]:
    """Return a blockwise layer's function as element-wise functions to apply in turn.

    Each comes with its keywords. Raise ``Untraceable`` if the function is not known to be
    element-wise.
    """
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
    """Return whether a function is known to be element-wise, as a plain ufunc or ``where`` is."""
    if isinstance(function, np.ufunc):
        return function.signature is None and function.nout == 1
    marked = getattr(function, "is_cellwise", False) is True
    return marked or any(function is known for known in _CELLWISE)


def _tried(function: Callable, values: list, options: dict) -> Node:
    """Return the expression for an element-wise ``function`` of expressions and scalars.

    Raise ``Untraceable`` if ``values`` are not numbers or dates, if the function fails on a trial
    cell, or if the expression would have too many operations.
    """
    nodes = [value for value in values if isinstance(value, Node)]
    require(nodes and all(node.dtype.kind in "biufcmM" for node in nodes))
    require(function is not np.where or len(values) == 3)
    # Dask's chunks may have another dtype than they declare, so a cast of them is never idle.
    idle = function is cast and nodes[0].dtype == options["dtype"]
    if idle and not any(getattr(view.source, "obstacle", None) for view in nodes[0].views()):
        return nodes[0]
    try:
        node = cellwise(function, *values, **options)
    except Exception:  # Dask raises the same when it is computed, and says where.
        raise Untraceable from None
    require(node.dtype.kind in "biufcmM" and len(node.steps) <= _MOST_STEPS)
    return node


def upstream(
    graph: HighLevelGraph, name: str, stops: Callable[[Layer], bool]
) -> Iterator[tuple[str, Layer | None]]:
    """Yield the layer ``name`` and those that it depends on, nearest first, with their names.

    A layer for which ``stops`` is true is left out, and so is what lies only behind it. One that
    the graph lacks is None.
    """
    due, seen = [name], {name}
    for each in due:
        layer = graph.layers.get(each)
        if layer is None or not stops(layer):
            yield each, layer
            needed = graph.dependencies.get(each, set())
            due += sorted(needed - seen)
            seen |= needed


def _is_query(layer: Layer) -> bool:
    """Return whether a Dask layer is a query's result, and so has its expression as ``traced``."""
    return hasattr(type(layer), "traced")


def _value(task: object) -> Any:
    """Return the data that a graph entry holds, unwrapping Dask's ``DataNode``."""
    return task.value if isinstance(task, DataNode) else task


def _is_generated(name: str, layer: Layer | None) -> bool:
    """Return whether a layer makes its values from nothing, as ``zeros`` and ``arange`` do."""
    return key_split(name) in _GENERATED or names.generated_chunks(layer) is not None


def holds_arrays(layer: Layer | None) -> bool:
    """Return whether a layer's entries are NumPy arrays instead of tasks, judging by the first."""
    if layer is None or not layer.is_materialized() or not len(layer):
        return False
    return type(_value(next(iter(layer.values())))) is np.ndarray


def _constant(name: str, layer: Mapping) -> Traced:
    """Return the expression and the chunks of a Dask array whose graph holds its NumPy chunks."""
    lines, arrays = lines_of(name, layer), {key: _value(layer[key]) for key in layer}
    require(set(map(type, arrays.values())) == {np.ndarray})
    first = arrays[name, *[0] * len(lines)]
    chunks = tuple(tuple(_value(each).shape[a] for each in line) for a, line in enumerate(lines))
    if len(layer) == 1:
        return View.of(InMemory(first, name)), chunks
    return View.of(DaskChunks.of(name, first.dtype, chunks, None)), chunks
