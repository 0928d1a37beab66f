"""Compile queries on bare arrays into lazy Dask arrays."""

import contextlib
import graphlib
import itertools
import math
import uuid
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, cast

import dask.array as da
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_sidr.errors import SidrError, SidrMemoryError
from dask_sidr.expression.storage import storage_of
from dask_sidr.graph import fusing
from dask_sidr.graph.flattening import MOST_STRIPS_ALONG, by_strips, flattened
from dask_sidr.graph.inputs import Input
from dask_sidr.graph.layers import ReduceLayer, with_stage
from dask_sidr.graph.stage import Stage
from dask_sidr.identity.derivation import Derivation, mark
from dask_sidr.operators import narrowing, table
from dask_sidr.operators.cellwise import Filter, Stretch
from dask_sidr.operators.order import Quantile
from dask_sidr.operators.reducer import Mergeable, Reducer, Setting
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis, Regular
from dask_sidr.planner.budget import Budget, Storage
from dask_sidr.planner.stage_plan import make_plan
from dask_sidr.tasks.fusion import Fusion, Merge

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
    maps: Mapping[int, int] | None = None,
    labels: Mapping[str, pd.Index] | None = None,
) -> list[da.Array]:
    """One array for each statistic, from one read.

    The axes in ``drop`` have one group and are left out. ``weights`` is the operator's further
    array, of any kind. It has length 1 on the axes over which it is broadcast. ``maps`` has the
    ``axes`` that cover several of the data's, end to end, with how many. ``labels`` has the
    input's labels along each queried dimension that the result keeps.
    """
    if not data.ndim:
        weights = None if weights is None else weights[None]
        return reduce_array(data[None], [None], statistics, budget, drop=(0,), weights=weights)
    others = [] if weights is None else [Input.of(da.asarray(weights), data.size)]
    inputs, maps = [Input.of(data), *others], maps or {}
    query = planned = _flat_query(inputs, axes, budget, drop, maps, by_chunks=False)
    # A user's function sees the order of a group's cells, which must not depend on the chunks.
    if maps and not any(statistic.func for statistic in statistics):
        planned = _flat_query(inputs, axes, budget, drop, maps, by_chunks=True)
    results = planned.reduce(statistics)
    return [
        query.identify(result, options_of(statistic), labels)
        for result, statistic in zip(results, statistics, strict=True)
    ]


def _flat_query(
    inputs: Sequence[Input],
    axes: Rules,
    budget: Budget,
    drop: tuple[int, ...],
    maps: Mapping[int, int],
    by_chunks: bool,
) -> "ArrayQuery":
    rules: list[Any] = list(axes)
    for a, count in sorted(maps.items()):
        shape = inputs[0].shape[a : a + count]
        strips = [np.array([0, length]) for length in shape[1:]]
        if by_chunks and inputs[0].tree.size:
            edges = storage_of([inputs[0].tree], budget, 0).edges[a + 1 : a + count]
            strips = [np.union1d(e[:: len(e) // MOST_STRIPS_ALONG + 1], e[-1:]) for e in edges]
        inputs = [flattened(each, a, shape, strips) for each in inputs]
        rules[a] = by_strips(rules[a], shape, strips)
    return ArrayQuery(inputs[0], rules, budget, tuple(drop), *inputs[1:])


def stretch_array(
    array: da.Array, axis: int, n_out: int, budget: Budget, has_holes: bool = False
) -> da.Array:
    """Interpolate one axis linearly to ``n_out`` positions, keeping its ends."""
    stretch = Stretch(array.dtype, axis, array.shape[axis], n_out)
    axes = [stretch.rule() if a == axis else None for a in range(array.ndim)]
    query = ArrayQuery(Input.of(array), axes, budget)
    # Stores from before the holes in a part of the year were bridged must not pass for this.
    operator = {"name": "stretch"} | ({"holes": "bridged"} if has_holes else {})
    return query.identify(query.compile(stretch, "stretch"), operator)


def filter_array(data: Data, above: Any, below: Any, budget: Budget) -> da.Array:
    """An array of the data's shape whose chunks are really lists of hits: index and value."""
    drop = () if data.ndim else (0,)
    source = Input.of(data if data.ndim else data[None])
    query = ArrayQuery(source, [None] * len(source.shape), budget, drop)
    options = "filter", above, below
    hits = query.compile(Filter(source.dtype, source.shape, above, below, budget), options)
    return query.identify(hits, {"name": "filter", "above": above, "below": below})


def recut_hits(hits: da.Array, chunks: Sequence[Sequence[int]]) -> da.Array:
    """Return a filter's lists of hits for other blocks. It is to a filter what ``rechunk`` is."""
    name, sides = f"sidr-recut-{tokenize(hits.name, chunks)}", []
    for old, new in zip(hits.chunks, chunks, strict=True):
        ends, edges = np.cumsum(old).tolist(), np.cumsum([0, *new]).tolist()
        boxes = itertools.starmap(range, itertools.pairwise(edges))
        sides.append(
            [(box, range(bisect(ends, box[0]), bisect(ends, box[-1]) + 1)) for box in boxes]
        )
    tasks: dict[Key, Task] = {}
    for place in np.ndindex(*map(len, sides)):
        box, met = zip(*(side[i] for side, i in zip(sides, place, strict=True)), strict=True)
        parts = (TaskRef((hits.name, *index)) for index in itertools.product(*met))
        tasks[name, *place] = Task((name, *place), hits_within, box, hits.shape, *parts)
    graph = HighLevelGraph.from_collections(name, tasks, [hits])  # type: ignore[list-item]
    return da.Array(graph, name, chunks, dtype=hits.dtype)


def hits_within(box: Sequence[range], shape: tuple[int, ...], *parts: np.ndarray) -> np.ndarray:
    """Return those hits of some lists that lie in a box of the filter's input."""
    hits = np.concatenate(parts)
    pairs = zip(np.unravel_index(hits["index"], shape), box, strict=True)
    return hits[np.all([(at >= side.start) & (at < side.stop) for at, side in pairs], axis=0)]


def stages_of(graph: Any) -> list[Stage]:
    """The stages in a graph, upstream first."""
    if not isinstance(graph, HighLevelGraph):
        return []
    order = graphlib.TopologicalSorter({k: sorted(v) for k, v in graph.dependencies.items()})
    layers = (graph.layers.get(name) for name in order.static_order())
    return [layer.stage for layer in layers if isinstance(layer, ReduceLayer)]


class ArrayQuery:
    """An input with its groups, ready to be compiled with an operator."""

    def __init__(
        self, data: Input, axes: Rules, budget: Budget, drop: tuple[int, ...] = (), *others: Input
    ) -> None:
        """``others`` are the operator's further inputs, such as weights."""
        self.others = others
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
        self,
        result: da.Array,
        operator: Mapping[str, object],
        labels: Mapping[str, pd.Index] | None = None,
    ) -> da.Array:
        """Leave on a result the record of the query that made it, and return the result."""
        inputs = self.input, *self.others
        trees = tuple(each.tree for each in inputs)
        behind = {token: d for each in inputs for token, d in each.derivations.items()}
        query = self.rules, self.drop, operator, labels or {}, self.input.lookup
        # The lineage of these two follows their tree, as a later query does.
        role = "lookup" if operator["name"] in ("anomaly", "expand") else "derivation"
        return mark(result, Derivation(trees, behind, *query), role)

    def reduce(self, statistics: Sequence[Statistic]) -> list[da.Array]:
        reducer = table.build(statistics, self.setting, *(each.dtype for each in self.others))
        if not (reducer.needs.folds_quickly or reducer.needs.takes_values):
            # One needs whole groups and another their places. The stages still share their reads.
            return [self.reduce([statistic])[0] for statistic in statistics]
        options = [_options_token(statistic) for statistic in statistics]
        try:
            array = None if self.others else self._fused(reducer, options)
            array = self.compile(reducer, options) if array is None else array
        except SidrMemoryError as refusal:
            if len(statistics) > 1:
                return [self.reduce([statistic])[0] for statistic in statistics]
            if not isinstance(reducer, Quantile):
                raise
            try:
                return [self._narrow(reducer, options)]
            except SidrMemoryError as other:
                raise min(refusal, other, key=lambda error: error.needed_bytes) from None
        return [array] if len(statistics) == 1 else [array[f] for f in array.dtype.names]

    def _narrow(self, quantile: Quantile, options: Any) -> da.Array:
        *earlier, last = narrowing.passes(quantile)
        found = None
        for step in earlier:
            bits = step.known_bits, step.digit_bits
            found = Input.of_chunks(self.compile(step, (options, *bits), found, drop=()))
        return self.compile(last, (options, last.known_bits, last.digit_bits), found)

    def compile(
        self,
        reducer: Reducer,
        options: Any,
        earlier: Input | None = None,
        drop: tuple[int, ...] | None = None,
    ) -> da.Array:
        """One stage. ``options`` go into its Dask keys, so they must identify the reducer."""
        inputs, drop = (self.input, *self.others), self.drop if drop is None else drop
        storage = _storage(inputs, self.budget)
        plan = make_plan(reducer.name, self.axes, storage, reducer.needs, self.budget)
        beside = [each.token for each in (*self.others, earlier) if each] or None
        token = tokenize(self.input.token, options, self.setting.queried, beside, drop, plan)
        # The stage is pickled, so it gets a copy of the budget, which has no cache of plans.
        return array_of(Stage(token, replace(self.budget), plan, reducer, inputs, earlier, drop))

    def _fused(self, reducer: Reducer, options: Any) -> da.Array | None:
        """This query inside the tasks of the one that makes its input, where that pays."""
        fusion = Fusion(cast(Mergeable, reducer), self.rules, self.budget.slab_bytes)
        if not (first := fusing.stage_to_fuse(self.input, fusion, self.budget)):
            return None
        axes, name = first.plan.axes, f"{reducer.name} of {first.plan.operator}"
        needs = fusion.needs(first.reducer.needs)
        # Where the fused plan is refused, the plain one may not be.
        with contextlib.suppress(SidrError):
            plan = make_plan(name, axes, first.plan.storage, needs, self.budget)
            token = tokenize(first.token, options, self.rules, plan)
            fused = replace(first, token=token, plan=plan, fusion=fusion)
            if fusing.pays(first, fused):
                edges = (links.block_edges for links in plan.links)
                groups = [fusion.record_groups(*at) for at in enumerate(edges)]
                merging = ArrayQuery(Input.of(array_of(fused)), groups, self.budget, self.drop)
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


def _options_token(statistic: Statistic) -> dict[str, object]:
    """Return an operator's options for a Dask name.

    A user's function can give other values whenever it is called, since it may read a global or a
    file. So each query of one gets a name of its own, and never takes an earlier query's results.
    """
    is_users = statistic.func is not None or statistic.mergeable is not None
    unique = {"func": uuid.uuid4().hex, "mergeable": None} if is_users else {}
    return options_of(statistic) | unique


def _storage(inputs: Sequence[Input], budget: Budget) -> Storage:
    seconds = sum(stage.plan.making_seconds for stage in stages_of(inputs[0].upstream()))
    return storage_of([each.tree for each in inputs], budget, seconds)


def array_of(stage: Stage) -> da.Array:
    """The one place where a Dask array is made."""
    graph = with_stage(HighLevelGraph.merge(*(each.upstream() for each in stage.all_inputs)), stage)
    chunks = stage.chunks
    meta = np.empty((0,) * len(chunks), stage.dtype)
    return da.Array(graph, stage.name("reduce"), chunks, meta=meta)
