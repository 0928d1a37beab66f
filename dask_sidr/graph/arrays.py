"""Records queries on bare arrays, and returns the lazy Dask arrays that stand for their results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple, Self

import dask.array as da
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph

from dask_sidr.errors import SidrValueError
from dask_sidr.expression.nodes import Node, View
from dask_sidr.expression.running import in_one_pass
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.expression.storage import distinct_cells, main_views
from dask_sidr.expression.tracing import trace
from dask_sidr.graph.flattening import flatten_maps
from dask_sidr.graph.layer import QueryLayer, array_of, query_layers
from dask_sidr.graph.lowering import with_keyblocks
from dask_sidr.graph.point_order import by_chunks
from dask_sidr.graph.reduction import GroupedInput, Reduction
from dask_sidr.graph.thinning import thinned
from dask_sidr.identity.derivation import Derivation, derivations_behind
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.operators import table
from dask_sidr.operators.cellwise import Filter, Stretch
from dask_sidr.operators.reducer import Reducer, Setting
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import Budget

Data = np.ndarray | da.Array
Options = Mapping[str, object]
"""An operator's name, under the key ``name``, and its options that differ from their defaults."""

# A larger constant is sent once, as Dask chunks, and not inside each of the tasks that use it.
_CARRIED_BYTES = 2**16
_CONSTANT_CHUNK = "16MiB"


class Input(NamedTuple):
    """An array as an expression that map tasks evaluate, with the Dask layers that it reads.

    If the array is an anomaly, or a statistic repeated for each cell of its groups, ``lookup`` is
    the query that made it.
    """

    tree: Node
    graph: HighLevelGraph
    lookup: Derivation | None = None

    @classmethod
    def of(cls, data: Data, cells: int | None = None) -> "Input":
        """Recover from an array's Dask graph an expression that map tasks can evaluate in parts.

        A NumPy array is wrapped as it is. ``cells`` is the size of any array that ``data`` is
        broadcast against.
        """
        if not isinstance(data, da.Array):
            values = cls(View.of(InMemory(np.asarray(data))), HighLevelGraph({}, {}))
            return values.with_shared_constants(cells or data.size)
        if math.isnan(data.size):
            raise SidrValueError(
                "the input's chunk sizes are unknown; call compute_chunk_sizes() on its Dask array"
            )
        tree = trace(data.dask, data.name, data.dtype, data.chunks)
        # Where Dask must make a whole operand anyway, reading beside it would decode twice.
        for view in main_views(tree):
            if obstacle := getattr(view.source, "obstacle", None):
                tree = View.of(DaskChunks.of(data.name, data.dtype, data.chunks, obstacle))
        for view in tree.views():
            if isinstance(view.source, StoredSource):
                view.source.pin(view.positions)
        graph = HighLevelGraph.merge(data.dask)
        lookup = getattr(graph.layers.get(data.name), "lookup", None)
        return cls(tree, graph, lookup).with_shared_constants(cells or data.size)

    @classmethod
    def of_chunks(cls, data: Data) -> "Input":
        """Wrap an array so that tasks read its computed Dask chunks, not the data behind them.

        This suits an array whose cells are used again and again.
        """
        if not isinstance(data, da.Array):
            return cls.of(data)
        return cls(View.of(DaskChunks.of(data.name, data.dtype, data.chunks, None)), data.dask)

    @classmethod
    def combining(cls, tree: Node, *inputs: Self) -> "Input":
        """Wrap an expression that was built from ``inputs``, with their Dask graphs merged."""
        graph = HighLevelGraph.merge(*(each.graph for each in inputs))
        return cls(tree, graph).with_shared_constants(tree.size)

    def with_shared_constants(self, cells: int) -> "Input":
        """Return this input with its large, broadcast NumPy operands turned into Dask arrays.

        They are then sent once, and not inside every task. ``cells`` is the size of the whole array
        that the query works on.
        """
        main = set(map(id, main_views(self.tree))) if self.tree.size == cells else set()
        graphs = [self.graph]

        def shared(view: View) -> View:
            """Redirect a selection of a large, broadcast NumPy array to a Dask copy of it.

            Any other selection is returned as it is.
            """
            source = view.source
            if id(view) in main or not isinstance(source, InMemory):
                return view
            if distinct_cells(view) * view.dtype.itemsize <= _CARRIED_BYTES:
                return view
            array = da.from_array(source.array, _CONSTANT_CHUNK, name=f"constant-{source.token}")
            graphs.append(array.dask)
            return replace(view, source=DaskChunks.of(array.name, array.dtype, array.chunks, None))

        return Input(self.tree.with_each(View, shared), HighLevelGraph.merge(*graphs), self.lookup)


class ArrayQuery:
    """Unlabelled arrays divided into groups, to which operators can be applied.

    The first input has the values, and any other is broadcast against it. ``maps`` has the rules
    that cover several of the inputs' axes, laid end to end, with the number of those axes.

    ``input`` may be replaced by one that gives the same results sooner. The query's identity, which
    names its results in Dask and in stores, stays that of the input as it was given.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        rules: Sequence[Axis | None],
        budget: Budget,
        drop: tuple[int, ...] = (),
        maps: Mapping[int, int] | None = None,
        keep_order: bool = True,
    ) -> None:
        """Record a query's arrays, how each axis is grouped, and its limits. Nothing is read.

        ``drop`` has the axes that the results leave out. ``maps`` has the first axis and the number
        of axes of each array of group labels that spans several. Without ``keep_order``, the cells
        of such groups may be taken in the order of the chunks, and not row by row.
        """
        graph = HighLevelGraph.merge(*(each.graph for each in inputs))
        given = GroupedInput(tuple(each.tree for each in inputs), tuple(rules), drop)
        # The layers that the trees stand in for are left out.
        self._graph, self._budget = graph.cull_layers(given.dask_names), budget
        seconds = sum(layer.reduction.seconds for layer in query_layers(self._graph))
        given = replace(given, making_seconds=seconds)
        by_rows = flatten_maps(given, maps or {})
        self.input = by_rows if keep_order else flatten_maps(given, maps or {}, budget)
        behind = {k: v for tree in given.trees for k, v in derivations_behind(tree, graph).items()}
        self._derivation = Derivation(
            by_rows.trees, behind, by_rows.rules, drop, lookup=inputs[0].lookup
        )

    @property
    def setting(self) -> Setting:
        """What an operator needs to choose its method and its result's dtype for this input.

        That is chiefly the input's dtype, and the fewest and most cells in a group.
        """
        return self.input.setting(self._budget)

    def derivation(
        self, options: Options, labels: Mapping[str, pd.Index] | None = None
    ) -> Derivation:
        """Return a description of one operator on this input, whose hash identifies the result.

        ``options`` has the operator's name and arguments. ``labels`` has the input's coordinates
        along the queried dimensions that the result keeps.
        """
        return replace(self._derivation, operator=options, labels=labels or {})

    def apply(
        self,
        operators: Sequence[tuple[Reducer, Options]],
        labels: Mapping[str, pd.Index] | None = None,
        lookup: Derivation | None = None,
        keyblock_shape: tuple[int, ...] = (),
    ) -> list[da.Array]:
        """Return a lazy Dask array for each operator, applied to the groups of this input.

        The arrays get the same chunks if they can. The planner picks those, unless
        ``keyblock_shape`` gives the groups per chunk along each axis. ``labels`` are coordinates
        that go into the results' identity. If an operator only copies an expression, ``lookup`` is
        the query that the user wrote.
        """
        layers = query_layers(self._graph)
        earlier = frozenset(layer.reduction.name for layer in layers).union(
            *(layer.reduction.earlier for layer in layers)
        )
        # A layer with annotations must keep its own tasks, so it is read as any Dask array is.
        direct = (layer.reduction for layer in layers if not layer.annotations)
        queries = {each.name: each for each in direct if each.name in self.input.dask_names}
        reductions = [
            Reduction(
                self.derivation(options, labels),
                self.input,
                reducer,
                self._budget,
                queries,
                earlier,
                keyblock_shape,
            )
            for reducer, options in operators
        ]
        return [
            array_of(QueryLayer(each, lookup), self._graph) for each in with_keyblocks(reductions)
        ]


def reduce_array(
    data: Data,
    axes: Sequence[Axis | None],
    statistics: Sequence[Statistic],
    budget: Budget,
    *,
    drop: tuple[int, ...] = (),
    weights: Data | None = None,
    maps: Mapping[int, int] | None = None,
    labels: Mapping[str, pd.Index] | None = None,
    added: Sequence[int] = (),
) -> list[da.Array]:
    """Return one lazy array for each statistic of the groups of ``data``.

    Parameters
    ----------
    axes
        The groups of each axis, or None to leave an axis as it is.
    drop
        The axes that have one group and are left out of the results.
    weights
        The operator's further array, of any kind. It has length 1 where it is broadcast.
    maps
        The ``axes`` that cover several of the data's, laid end to end, with how many.
    labels
        The input's labels along each queried dimension that the results keep.
    added
        The axes along which ``data`` is only repeated, to match the weights.
    """
    if not data.ndim:
        weights = None if weights is None else weights[None]
        return reduce_array(data[None], [None], statistics, budget, drop=(0,), weights=weights)
    others = [] if weights is None else [Input.of(da.asarray(weights), data.size)]
    # A user's function sees the order of a group's cells, which must not depend on the chunks.
    keep_order = any(statistic.func for statistic in statistics)
    source, specs = Input.of(data), [table.OPERATORS[each.name] for each in statistics]
    if not maps and all(spec.monoids or spec.ordered for spec in specs):
        source = source._replace(tree=in_one_pass(source.tree, axes))
    query = ArrayQuery([source, *others], axes, budget, drop, maps, keep_order)
    if not (maps or others) and all(_takes_any_groups(each) for each in statistics):
        query.input = by_chunks(query.input, budget) or query.input
    dtypes = [each.tree.dtype for each in others]
    may_thin = len(added) == len(others) == 1 and not (maps or query.setting.weights)
    if may_thin and (thin := thinned(query.input, weights, added[0], statistics[0], budget)):
        query.input, dtypes = thin, []
    operators = [
        (table.build(each, query.setting, *dtypes), options_of(each)) for each in statistics
    ]
    return query.apply(operators, labels)


def _takes_any_groups(statistic: Statistic) -> bool:
    """Return whether a statistic stays the same if another axis gets groups of one cell."""
    return bool(table.OPERATORS[statistic.name].monoids) or statistic.name in ("median", "quantile")


def options_of(statistic: Statistic) -> Options:
    """Return a statistic's name and those of its options that differ from their defaults.

    They are hashed to identify a result, so a new option with a default changes no old hash.
    """
    compared = [field for field in fields(statistic) if field.compare]
    values = [getattr(statistic, field.name) for field in compared]
    return {
        field.name: value
        for field, value in zip(compared, values, strict=True)
        if value is not None and (field.default is None or value != field.default)
    }


def stretch_array(
    array: da.Array, axis: int, n_out: int, budget: Budget, has_holes: bool = False
) -> da.Array:
    """Interpolate one axis linearly to ``n_out`` positions, keeping its ends."""
    stretch = Stretch(array.dtype, axis, array.shape[axis], n_out)
    rules = [stretch.rule() if a == axis else None for a in range(array.ndim)]
    # Stores from before the holes in a part of the year were bridged must not pass for this.
    options = {"name": "stretch"} | ({"holes": "bridged"} if has_holes else {})
    return ArrayQuery([Input.of(array)], rules, budget).apply([(stretch, options)])[0]


def filter_array(data: Data, above: float | None, below: float | None, budget: Budget) -> da.Array:
    """Return a lazy array that finds the cells whose values lie between ``above`` and ``below``.

    The array claims the data's shape, but each chunk is really a list of hits: the flat index and
    the value of each such cell.
    """
    source = Input.of(data if data.ndim else data[None])
    query = ArrayQuery([source], [None] * len(source.tree.shape), budget, () if data.ndim else (0,))
    reducer = Filter(source.tree.dtype, source.tree.shape, above, below, budget)
    return query.apply([(reducer, {"name": "filter", "above": above, "below": below})])[0]


def recut_hits(hits: da.Array, chunks: Sequence[Sequence[int]]) -> da.Array:
    """Return a filter's lazy lists of matching cells, divided as an output store's ``chunks`` are.

    The filter is planned again, since Dask's ``rechunk`` cannot divide such lists.
    """
    layer = hits.dask.layers.get(hits.name)
    if not isinstance(layer, QueryLayer):
        raise SidrValueError(
            "the store has other blocks than these hits, which were persisted; submit the filter "
            "itself, or pass overwrite=True."
        )
    kept, source = iter(chunks), layer.reduction.input
    shape = tuple(1 if a in source.drop else next(kept)[0] for a in range(len(source.axes)))
    # A block of the store must be made whole, even if it could have more hits than memory allows.
    needs = layer.reduction.reducer.needs
    each = max(hits.dtype.itemsize, math.ceil(needs.output_bytes) + (needs.state_bytes or 0))
    most_bytes = 4 * math.prod(shape) * each + layer.reduction.budget.memory_bytes
    budget = replace(layer.reduction.budget, memory=most_bytes)
    recut = replace(layer.reduction, budget=budget, keyblock_shape=shape)
    return array_of(QueryLayer(recut), hits.dask)
