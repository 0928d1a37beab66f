"""A stage as lazy HighLevelGraph layers, which make only the tasks that a result needs."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Set
from typing import Any

from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task

from dask_sidr.expression.nodes import Node, View
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.graph.stage import Stage, map_task
from dask_sidr.operators.cellwise import Copy
from dask_sidr.tasks.fragments import Position


class LazyLayer(Layer):
    """Tasks whose keys are the layer's name followed by an index."""

    has_legacy_tasks = False

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    @abstractmethod
    def _indexes(self) -> Iterable[Position]: ...

    @abstractmethod
    def _has(self, index: Position) -> bool: ...

    @abstractmethod
    def _task(self, key: tuple, index: Position) -> Task: ...

    def __iter__(self) -> Iterator[tuple]:
        return ((self.name, *index) for index in self._indexes())

    def __contains__(self, key: Any) -> bool:
        return isinstance(key, tuple) and key[:1] == (self.name,) and self._has(key[1:])

    def __getitem__(self, key: Any) -> Task:
        if key not in self:
            raise KeyError(key)
        return self._task(key, tuple(int(i) for i in key[1:]))

    def __dask_tokenize__(self) -> str:
        return self.name

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> Set:
        return self.keys()

    def cull(self, keys: set, all_hlg_keys: Collection) -> tuple[Layer, dict]:
        tasks, due = {}, [key for key in keys if key in self]
        while due:
            key = due.pop()
            if key not in tasks:
                tasks[key] = self[key]
                due += (needed for needed in tasks[key].dependencies if needed[0] == self.name)
        # Once no key is wanted, Dask keeps all earlier layers whole. The name is never a key.
        dependencies = {
            key: {needed for needed in task.dependencies if needed not in tasks} or {self.name}
            for key, task in tasks.items()
        }
        return MaterializedLayer(tasks, annotations=self.annotations), dependencies


class StageLayer(LazyLayer):
    """One kind of a stage's tasks."""

    kind: str

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.name(self.kind))
        self.stage = stage

    @property
    def _grid(self) -> tuple[int, ...]:
        return tuple(len(links.block_edges) - 1 for links in self.stage.plan.links)

    def _blocks(self) -> Iterable[Position]:
        return itertools.product(*map(range, self._grid))


class MapLayer(StageLayer):
    """One task for each split that feeds something."""

    kind = "map"

    def __len__(self) -> int:
        return self.stage.plan.n_splits

    def _indexes(self) -> Iterable[Position]:
        return itertools.product(*(links.used.tolist() for links in self.stage.plan.links))

    def _has(self, index: Position) -> bool:
        links = self.stage.plan.links
        pairs = zip(links, index, strict=False)
        return len(index) == len(links) and all(along.blocks_of(s) for along, s in pairs)

    def _task(self, key: tuple, index: Position) -> Task:
        return map_task(key, [self.stage.split(index)])


class CutLayer(StageLayer):
    """One task for each dependency. Its index is the split's followed by the keyblock's."""

    kind = "cut"

    def __len__(self) -> int:
        return self.stage.plan.n_edges

    def _indexes(self) -> Iterable[Position]:
        for block in self._blocks():
            yield from ((*s, *block) for s in itertools.product(*self.stage.splits_of(block)))

    def _has(self, index: Position) -> bool:
        links = self.stage.plan.links
        ends = zip(links, index, index[len(links) :], strict=False)
        return len(index) == 2 * len(links) and all(b in at.blocks_of(s) for at, s, b in ends)

    def _task(self, key: tuple, index: Position) -> Task:
        return self.stage.cut_task(key, index[: len(index) // 2], index[len(index) // 2 :])


class CombineLayer(StageLayer):
    """The inner nodes of each keyblock's tree, by keyblock, level and place."""

    kind = "combine"

    def __len__(self) -> int:
        return self.stage.plan.n_combines

    def _indexes(self) -> Iterable[Position]:
        for block in self._blocks():
            for level, width in enumerate(self.stage.tree(block)[1:], start=1):
                yield from ((*block, level, place) for place in range(width))

    def _has(self, index: Position) -> bool:
        if not _within(index[:-2], self._grid):
            return False
        widths = self.stage.tree(index[:-2])
        return 0 < index[-2] < len(widths) and 0 <= index[-1] < widths[index[-2]]

    def _task(self, key: tuple, index: Position) -> Task:
        return self.stage.combine_task(key, index[:-2], *index[-2:])


class ReduceLayer(StageLayer):
    """The result's chunks: one for each keyblock, less the dropped axes, plus the operator's."""

    kind = "reduce"

    @property
    def traced(self) -> tuple[Node, tuple[tuple[int, ...], ...]]:
        """What a later query reads in this array's place, and the array's Dask chunks."""
        stage, chunks = self.stage, self.stage.chunks
        if isinstance(stage.reducer, Copy) and not stage.fusion:
            kept = [a for a in range(len(stage.input.shape)) if a not in stage.drop]
            return stage.input.tree.arrange(kept), chunks
        return View.of(DaskChunks.of(self.name, stage.dtype, chunks, None)), chunks

    @property
    def _chunk_grid(self) -> tuple[int, ...]:
        kept = (n for a, n in enumerate(self._grid) if a not in self.stage.drop)
        return (*kept, *(1 for _ in self.stage.reducer.extra))

    def __len__(self) -> int:
        return self.stage.plan.n_keyblocks

    def _indexes(self) -> Iterable[Position]:
        return itertools.product(*map(range, self._chunk_grid))

    def _has(self, index: Position) -> bool:
        return _within(index, self._chunk_grid)

    def _task(self, key: tuple, index: Position) -> Task:
        return self.stage.reduce_task(key, self._block(index))

    def _block(self, index: Position) -> Position:
        kept = iter(index)
        return tuple(0 if a in self.stage.drop else next(kept) for a in range(len(self._grid)))


class WholeLayer(ReduceLayer):
    """Keyblocks that map their own splits."""

    def _task(self, key: tuple, index: Position) -> Task:
        return self.stage.whole_task(key, self._block(index))


def merge_maps(graph: Any) -> Any:
    """The graph with one task for a map and a reduce, where neither has anything else to do."""
    if not isinstance(graph, HighLevelGraph):
        return graph
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    for name, layer in graph.layers.items():
        if type(layer) is ReduceLayer and not layer.annotations and layer.stage.is_one_to_one:
            maps = layer.stage.name("map")
            if dependencies[name] == {maps} and layers.pop(maps, None) is not None:
                layers[name], dependencies[name] = WholeLayer(layer.stage), dependencies.pop(maps)
    return graph if len(layers) == len(graph.layers) else HighLevelGraph(layers, dependencies)


def with_stage(graph: HighLevelGraph, stage: Stage) -> HighLevelGraph:
    """A graph that has what a stage needs, with the stage's own layers added."""
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    if not stage.shared:
        layers[stage.name("map")] = MapLayer(stage)
        dependencies[stage.name("map")] = stage.dask_names
    needed = {stage.name("map")}
    for kind, wanted in (
        (CutLayer, stage.plan.separate),
        (CombineLayer, stage.plan.n_combines),
        (ReduceLayer, True),
    ):
        if wanted:
            layer = layers[stage.name(kind.kind)] = kind(stage)
            dependencies[layer.name] = needed
            # Keyblocks with few splits need no tree, so their reduce reaches past the combines.
            needed = {layer.name} | (needed if kind is CombineLayer else set())
    return HighLevelGraph(layers, dependencies)


def _within(index: Position, grid: tuple[int, ...]) -> bool:
    return len(index) == len(grid) and all(0 <= i < n for i, n in zip(index, grid, strict=True))
