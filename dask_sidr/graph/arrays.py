"""Compile queries on bare arrays into lazy Dask arrays."""

import contextlib
import graphlib
import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from dask_sidr.errors import SidrError, SidrMemoryError, SidrRuntimeError
from dask_sidr.graph import fusing
from dask_sidr.graph.layers import ReduceLayer, layers_of
from dask_sidr.graph.stage import Side, Stage
from dask_sidr.identity import description, format1
from dask_sidr.identity.marks import mark
from dask_sidr.operators import narrowing, table
from dask_sidr.operators.cellwise import Anomaly, Filter, Stretch
from dask_sidr.operators.order import Quantile
from dask_sidr.operators.reducer import Mergeable, Reducer, Setting
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis, Regular
from dask_sidr.planner.budget import Budget, Storage
from dask_sidr.planner.stage_plan import StagePlan, make_plan
from dask_sidr.tasks.fusion import Fusion, Merge
from dask_sidr.tasks.inputs import Input

Data = np.ndarray | da.Array
Rules = Sequence[Axis | None]
"""For each axis of the data, its groups, or None to leave it as it is."""


def reduce_array(
    data: Data,
    axes: Rules,
    statistics: Sequence[Statistic],
    budget: Budget,
    *,
    drop: tuple[int, ...] = (),
    weights: Data | None = None,
) -> list[da.Array]:
    """One array for each statistic, from one read.

    The axes in ``drop`` have one group and are left out. ``weights`` has length 1 on the axes
    over which it is broadcast.
    """
    if not data.ndim:
        weights = None if weights is None else weights[None]
        return reduce_array(data[None], [None], statistics, budget, drop=(0,), weights=weights)
    side = None if weights is None else _weights(weights, data.shape)
    query = _Query(Input(data), axes, budget, tuple(drop))
    results = query.reduce(statistics, side)
    return [
        query.identify(result, options_of(statistic), side)
        for result, statistic in zip(results, statistics, strict=True)
    ]


def anomaly_array(data: Data, axes: Rules, budget: Budget) -> da.Array:
    """Each cell minus the mean of its group. The groups are disjoint."""
    source = Input(data)
    # The user's keyblocks are those of the result, and the means are not rounded before use.
    first = _Query(source, axes, Budget(budget.memory_bytes, budget.held_bytes))
    mean = table.build([Statistic("mean")], first.setting)
    mean.dtype = np.dtype(np.float64)
    side = Side(Input(first.compile(mean, "float64 mean")), first.axes)
    second = _Query(source, [None] * data.ndim, budget)
    return first.identify(
        second.compile(Anomaly(source.dtype), "anomaly", side), {"name": "anomaly"}
    )


def stretch_array(array: da.Array, axis: int, n_out: int, budget: Budget) -> da.Array:
    """Interpolate one axis linearly to ``n_out`` positions, keeping its ends."""
    stretch = Stretch(array.dtype, axis, array.shape[axis], n_out)
    axes = [stretch.rule() if a == axis else None for a in range(array.ndim)]
    query = _Query(Input(array), axes, budget)
    return query.identify(query.compile(stretch, "stretch"), {"name": "stretch"})


def filter_array(data: Data, above: Any, below: Any, budget: Budget) -> da.Array:
    """An array of the data's shape whose chunks are really lists of hits: index and value."""
    drop = () if data.ndim else (0,)
    source = Input(data if data.ndim else data[None])
    query = _Query(source, [None] * len(source.shape), budget, drop)
    options = "filter", above, below
    hits = query.compile(Filter(source.dtype, source.shape, above, below, budget), options)
    return query.identify(hits, {"name": "filter", "above": above, "below": below})


def stage_plans(collection: Any) -> list[StagePlan]:
    """The plan of each stage in a collection's graph, upstream first."""
    graph = collection.__dask_graph__()
    if not isinstance(graph, HighLevelGraph):
        return []
    order = graphlib.TopologicalSorter({k: sorted(v) for k, v in graph.dependencies.items()})
    layers = (graph.layers.get(name) for name in order.static_order())
    return [layer.stage.plan for layer in layers if isinstance(layer, ReduceLayer)]


class _Query:
    """An input with its groups, ready to be compiled with an operator."""

    def __init__(
        self, data: Input, axes: Rules, budget: Budget, drop: tuple[int, ...] = ()
    ) -> None:
        self.input, self.rules, self.budget, self.drop = data, tuple(axes), budget, drop
        self.axes = tuple(axis or Regular(n, n) for axis, n in zip(axes, data.shape, strict=True))
        self.setting = Setting(
            dtype=data.dtype,
            queried=tuple(axis is not None for axis in axes),
            smallest=math.prod(axis.smallest if axis.n_out else 1 for axis in self.axes),
            largest=math.prod(axis.largest for axis in self.axes),
            window=max(axis.overlap for axis in self.axes),
            kernel_bytes=budget.piece_bytes,
        )

    def identify(
        self, result: da.Array, operator: dict[str, Any], weights: Side | None = None
    ) -> da.Array:
        """Note on a result which query made it, for each checkpoint format."""
        groups = [rule and rule.description() for rule in self.rules]
        query = {"input": self.input.origin, "groups": groups, "dropped": self.drop}
        query |= {"operator": operator, **({"weights": weights.input.origin} if weights else {})}
        former = format1.query_identity(
            self.input.format1_identity,
            ([axis.__dask_tokenize__() for axis in self.axes], self.setting.queried, self.drop),
            operator,
            weights.input.format1_identity if weights else None,
        )
        return mark(mark(result, "query", query), "identity", former)

    def reduce(self, statistics: Sequence[Statistic], side: Side | None) -> list[da.Array]:
        reducer = table.build(statistics, self.setting, side.input.dtype if side else None)
        options = [description.options_token(options_of(statistic)) for statistic in statistics]
        try:
            array = None if side else self._fused(reducer, options)
            array = self.compile(reducer, options, side) if array is None else array
        except SidrMemoryError as refusal:
            if len(statistics) > 1:
                return [self.reduce([statistic], side)[0] for statistic in statistics]
            if not isinstance(reducer, Quantile):
                raise
            try:
                return [self._narrow(reducer, options)]
            except SidrMemoryError as other:
                raise min(refusal, other, key=lambda error: error.needed_bytes) from None
        return [array] if len(statistics) == 1 else [array[f] for f in array.dtype.names]

    def _narrow(self, quantile: Quantile, options: Any) -> da.Array:
        *earlier, last = narrowing.passes(quantile)
        side = None
        for step in earlier:
            found = self.compile(step, (options, step.known_bits, step.digit_bits), side, drop=())
            side = Side(Input(found), self.axes)
        return self.compile(last, (options, last.known_bits, last.digit_bits), side)

    def compile(
        self,
        reducer: Reducer,
        options: Any,
        side: Side | None = None,
        drop: tuple[int, ...] | None = None,
    ) -> da.Array:
        """One stage. ``options`` go into its Dask keys, so they must identify the reducer."""
        data, drop = self.input, self.drop if drop is None else drop
        plan = make_plan(reducer.name, self.axes, _storage(data), reducer.needs, self.budget)
        beside = side and (side.input.token, side.axes)
        token = tokenize(data.token, options, self.setting.queried, beside, drop, plan)
        # The stage is pickled, so it gets a copy of the budget, which has no cache of plans.
        return _array(Stage(token, replace(self.budget), plan, reducer, data, side, drop))

    def _fused(self, reducer: Reducer, options: Any) -> da.Array | None:
        """This query inside the tasks of the one that makes its input, where that pays."""
        fusion = Fusion(cast(Mergeable, reducer), self.rules, self.budget.slab_bytes)
        if not (first := fusing.stage_to_fuse(self.input, fusion, self.budget)):
            return None
        axes, name = first.plan.axes, f"{reducer.name} of {first.plan.operator}"
        needs = fusion.needs(first.reducer.needs)
        # Where the fused plan is refused, the plain one may not be.
        with contextlib.suppress(SidrError):
            plan = make_plan(name, axes, _storage(first.input), needs, self.budget)
            token = tokenize(first.token, options, self.rules, plan)
            fused = replace(first, token=token, plan=plan, fusion=fusion)
            if fusing.pays(first, fused):
                edges = (links.block_edges for links in plan.links)
                groups = [fusion.record_groups(*at) for at in enumerate(edges)]
                merging = _Query(Input(_array(fused)), groups, self.budget, self.drop)
                return merging.compile(Merge(fusion), "merge")
        return None


def options_of(statistic: Statistic) -> dict[str, Any]:
    """Only those that are set, so that adding an option changes no identity."""
    values = (
        (field, getattr(statistic, field.name)) for field in fields(statistic) if field.compare
    )
    return {
        field.name: value
        for field, value in values
        if value is not None and (field.default is None or value != field.default)
    }


def _storage(data: Input) -> Storage:
    upstream = stage_plans(data.collection) if data.collection is not None else []
    return data.storage(sum(u.work_seconds + u.n_tasks * 1e-3 for u in upstream))


def _weights(weights: Data, shape: tuple[int, ...]) -> Side:
    axes = tuple(
        Regular(n, n) if length == n else Regular(n, 1, size=n, stride=n)
        for length, n in zip(weights.shape, shape, strict=True)
    )
    return Side(Input(da.asarray(weights), direct=False), axes)


def _array(stage: Stage) -> da.Array:
    """The one place where a Dask array is made."""
    if da.array_expr_enabled():
        raise SidrRuntimeError(
            "dask_sidr builds HighLevelGraphs, which the Dask setting array.query-planning=True "
            "cannot use; turn that setting off"
        )
    inputs = [stage.input, *([stage.side.input] if stage.side else [])]
    upstream = [data.collection for data in inputs if data.collection is not None]
    first, *rest = layers_of(stage)
    graph = HighLevelGraph.from_collections(first.name, first, upstream)
    layers, dependencies, names = dict(graph.layers), dict(graph.dependencies), [first.name]
    for layer in rest:
        # Keyblocks with few splits need no tree, so their reduce reaches past the combines.
        layers[layer.name] = layer
        dependencies[layer.name] = set(names[-2:] if "combine" in names[-1] else names[-1:])
        names.append(layer.name)
    chunks = stage.chunks
    meta = np.empty((0,) * len(chunks), stage.dtype)
    return da.Array(HighLevelGraph(layers, dependencies), names[-1], chunks, meta=meta)
