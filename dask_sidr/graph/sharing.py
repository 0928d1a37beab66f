"""Lets the stages of one computation that read the same stored data do so in the same tasks.

Each stage was planned alone. When Dask optimises a graph, which is the first time that all of its
results are seen together, such stages get common splits. Their keyblocks stay as they are, so
nothing downstream changes.
"""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_sidr.compat.dask import before_array_optimisation
from dask_sidr.graph.common_splits import CommonSplits, common_splits, stored_tokens
from dask_sidr.graph.layers import LazyLayer, ReduceLayer, merge_maps, with_stage
from dask_sidr.graph.stage import Stage, map_task
from dask_sidr.tasks.fragments import Position


def share_reads(graph: Any, keys: Any = ()) -> Any:
    """The graph with common map tasks wherever that saves reading. ``keys`` are those wanted."""
    if not isinstance(graph, HighLevelGraph):
        return graph
    layers = {name: layer for name, layer in graph.layers.items() if isinstance(layer, ReduceLayer)}
    if len(layers) < 2:
        return graph
    for stages in _independent(graph, layers):
        for group in _linked(stages):
            for members, splits in _plans(group):
                graph = _rewritten(graph, members, splits, keys)
    return graph


def _independent(graph: HighLevelGraph, layers: dict[str, ReduceLayer]) -> Iterable[list[Stage]]:
    """The stages that read, by how many others that read must follow them.

    Of two with the same count, neither needs the other's result.
    """
    following: dict[str, int] = defaultdict(int)
    found = defaultdict(list)
    for name in reversed([*graphlib.TopologicalSorter(graph.dependencies).static_order()]):
        layer = layers.get(name)
        reads = layer is not None and bool(stored_tokens(layer.stage))
        stage = layer.stage if layer is not None and reads and not layer.annotations else None
        if stage and not (stage.shared or stage.planned_splits):
            found[following[name]].append(stage)
        for needed in graph.dependencies.get(name, ()):
            following[needed] = max(following[needed], following[name] + reads)
    return (sorted(stages, key=lambda stage: stage.token) for stages in found.values())


def _linked(stages: list[Stage]) -> list[list[Stage]]:
    """Groups of stages that are connected by the stored data that they read."""
    groups: list[tuple[set[str], list[Stage]]] = []
    for stage in stages:
        tokens, members = stored_tokens(stage), [stage]
        for other in [group for group in groups if group[0] & tokens]:
            groups.remove(other)
            tokens, members = tokens | other[0], other[1] + members
        groups.append((tokens, members))
    return [members for _, members in groups]


def _plans(stages: list[Stage]) -> Iterator[tuple[list[Stage], CommonSplits]]:
    """Common splits for all the stages or, if there are none, for smaller groups of them."""
    if len(stages) < 2:
        return
    sending = list(map(_sending_values, stages))
    if splits := common_splits(stages) or (sending != stages and common_splits(sending)):
        yield stages, splits
        return
    # Those that cut their input alike are the likeliest to go together.
    alike = defaultdict(list)
    for stage in stages:
        alike[stage.input.shape, stage.plan.strategy].append(stage)
    halves = stages[: len(stages) // 2], stages[len(stages) // 2 :]
    for part in alike.values() if len(alike) > 1 else halves:
        for group in _linked(part):
            yield from _plans(group)


def _sending_values(stage: Stage) -> Stage:
    """State that was chosen for a stage alone may leave no room in its maps for others."""
    plan, first = stage.plan, stage.plan.untuned
    if first and first.raw and not plan.raw and first.bytes_read == plan.bytes_read:
        return replace(stage, plan=first)
    return stage


def _rewritten(
    graph: HighLevelGraph, stages: list[Stage], splits: CommonSplits, keys: Any
) -> HighLevelGraph:
    # What a task does depends on which results are wanted, so its key must too.
    wanted = sorted(map(str, flatten([keys], container=list | set)))
    token = tokenize([stage.token for stage in stages], splits.plans, wanted)
    layer = SharedMapLayer(f"sidr-map-{token}", splits)
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    for number, (stage, plan) in enumerate(zip(stages, splits.plans, strict=True)):
        for kind in "map", "cut", "combine":
            layers.pop(stage.name(kind), None)
            dependencies.pop(stage.name(kind), None)
        layer.stages.append(replace(stage, plan=plan, shared=(layer, number)))
    layers[layer.name] = layer
    dependencies[layer.name] = {name for stage in stages for name in stage.dask_names}
    graph = HighLevelGraph(layers, dependencies)
    for stage in layer.stages:
        graph = with_stage(graph, stage)
    return graph


class SharedMapLayer(LazyLayer):
    """One task for each box of the common splits. It serves the stages that want that box."""

    def __init__(self, name: str, splits: CommonSplits) -> None:
        super().__init__(name)
        self.splits, self.stages = splits, list[Stage]()
        self._wanted: dict[Position, set[int]] = defaultdict(set)
        self._culled = False

    def key_for(self, member: int, split: Position) -> tuple:
        """The key of the task that maps a stage's split. Asking for it is what makes it wanted."""
        box = self.splits.box_of(member, split)
        self._wanted[box].add(member)
        return (self.name, *box)

    def cull(self, keys: set, all_hlg_keys: Collection) -> tuple[Layer, dict]:
        # Dask culls a layer after all that depend on it, so by now they have said what they want.
        self._culled = True
        return super().cull(keys, all_hlg_keys)

    def __len__(self) -> int:
        return len(self.splits.members)

    def _indexes(self) -> Iterable[Position]:
        return self.splits.members

    def _has(self, index: Position) -> bool:
        return index in self.splits.members

    def _task(self, key: tuple, index: Position) -> Task:
        splits = [
            self.stages[member].split(split)
            for member, split in self.splits.members[index]
            if member in self._wanted[index] or not self._culled
        ]
        return map_task(key, splits)


def rewrite(graph: Any, keys: Any = ()) -> Any:
    return merge_maps(share_reads(graph, keys))


optimise: Callable = before_array_optimisation(rewrite)
"""How Dask optimises arrays from now on."""
