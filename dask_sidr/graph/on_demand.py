"""A whole computation, whose tasks are made only when they are asked for.

A job that is sent in waves takes them all from here, so its queries have one plan and its keys
mean the same in every wave. Dask's linear fusion is left out, since it names a key after the
neighbours that happen to be in the same graph.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task
from dask.typing import Key
from toolz import groupby

from dask_sidr.compat.blockwise import input_axes, is_chunkwise
from dask_sidr.compat.dask import convert_legacy_graph
from dask_sidr.compat.graphs import Blockwise, optimize_blockwise
from dask_sidr.graph.layer import QueryLayer, query_layers
from dask_sidr.graph.lowering import lower
from dask_sidr.graph.stage import Stage
from dask_sidr.planner.budget import Cluster


class Census(NamedTuple):
    """The size of a computation: its tasks, and how many of them are map tasks (``n_splits``).

    ``shared`` has the number of uses of each key that has several. ``staged`` has each pass that
    writes scratch files from input that its maps read for themselves, by the key of the task that
    waits for those files.
    """

    n_tasks: int
    n_splits: int
    shared: dict[Key, int]
    staged: dict[Key, Stage]


class OnDemand(Container):
    """The task graph of some Dask arrays, whose queries' tasks are made only when asked for."""

    def __init__(self, graph: HighLevelGraph, names: Collection[str], cluster: Cluster) -> None:
        """Plan the queries behind the Dask arrays ``names``, without making their tasks."""
        graph = optimize_blockwise(graph.cull_layers(names), keys=list(names))
        needed, listed = set(names), dict[Key, object]()
        self._blockwise: dict[object, Blockwise] = {}
        for name, layer in graph.layers.items():
            inside = layer.reduction.queries if isinstance(layer, QueryLayer) else ()
            needed |= graph.dependencies[name].difference(inside)
            if isinstance(layer, Blockwise):
                self._blockwise[layer.output] = layer
            elif not isinstance(layer, QueryLayer):
                listed.update(layer)
        # The last layers, if they are cell-wise, each before those that it reads.
        self._last: dict[str, Blockwise] = {}
        for name in TopologicalSorter(graph.dependents).static_order():
            last = self._blockwise.get(name)
            if last is not None and graph.dependents[name] <= self._last.keys():
                self._last |= {name: last} if is_chunkwise(last) else {}
        queries = (layer.reduction for layer in query_layers(graph))
        self._lowering = lower([each for each in queries if each.name in needed], {}, cluster)
        # By the key of its barrier, each stage whose maps the caller runs before all else.
        self._early: dict[Key, Stage] = {}
        self._listed: dict = listed  # The conversion asks which values are keys.
        self._listed = convert_legacy_graph(listed, self)

    def __contains__(self, key: object) -> bool:
        """Return whether a key is in this computation. Lazy layers are matched by name alone."""
        name = _name_of(key)
        return key in self._listed or name in self._blockwise or name in self._lowering.names

    def tasks(self, keys: Iterable[Key]) -> Iterator[tuple[Key, Task]]:
        """Yield each of these keys with its task, but not the tasks that those need."""
        for name, own in groupby(_name_of, keys).items():
            if name in self._blockwise:
                yield from self._blockwise[name].cull(set(own), ())[0].items()
            elif stage := self._early.get(own[0]):
                yield own[0], stage.barrier_task((str(name), 0), is_written=True)
            elif name in self._lowering.names:
                yield from ((key, self._lowering.task(key)) for key in own)
            else:
                yield from ((key, self._listed[key]) for key in own)

    def census(self, wanted: Mapping[str, np.ndarray]) -> Census | None:
        """Count the tasks that some chunks need, and how often each is used. Being wanted is a use.

        ``wanted`` has, by array name, the distinct positions of the chunks, one to a row.

        Return None if the tasks cannot be sent to the scheduler in separate batches. That is so if
        they need a future, which may be gone by then, or a peer-to-peer shuffle, which Dask manages
        as a whole.
        """
        readers = {each.name: each.stages for each in self._lowering.maps}
        readers |= {stage.name: [stage] for stage in self._lowering.stages if stage.is_one_to_one}
        (uses, n_last, shared), n_splits = self._count_last(wanted), 0
        due = list(uses)
        while due:
            found: Counter[Key] = Counter()
            for name, own in groupby(_name_of, due).items():
                if not all(
                    key in self and not _is_shuffle(key) for key in own[: 1 if name else None]
                ):
                    return None
                n_splits += len(own) * (name in readers)
                if name in self._blockwise:
                    for inputs in self._blockwise[name].cull(set(own), ())[1].values():
                        found.update(inputs)
                elif name in readers and not any(map(_reads_keys, readers[name])):
                    # Such maps all need the same, so one of them speaks for the rest.
                    ((_, task),) = self.tasks(own[:1])
                    found.update(dict.fromkeys(task.dependencies, len(own)))
                else:
                    found.update(key for _, task in self.tasks(own) for key in task.dependencies)
            due = [key for key in found if key not in uses]
            uses.update(found)
        shared |= {key: n for key, n in uses.items() if n > 1}
        barriers = {(s.name_of("barrier"), 0): s for s in self._lowering.stages if s.scratch}
        staged: dict[Key, Stage] = {
            key: stage for key, stage in barriers.items() if key in uses and not _reads_keys(stage)
        }
        return Census(n_last + len(uses), n_splits, shared, staged)

    def detach_maps(self, staged: dict[Key, Stage], beyond: int) -> None:
        """Take the maps that write scratch files out of the graph, if there are over ``beyond``.

        ``staged`` has their passes, by the key of the task that would wait for the maps. The caller
        must run ``early_keys`` before it asks for any other task. Files outlast workers, so the
        scheduler can forget a map that has run.
        """
        n_maps = sum(stage.plan.n_splits for stage in staged.values())
        self._early = staged if n_maps > beyond else {}

    def early_keys(self) -> Iterator[Key]:
        """Yield the keys of the map tasks that write scratch files and must be run before all else.

        They are those that ``detach_maps`` has taken out of the graph.
        """
        for stage in self._early.values():
            yield from stage.map_keys()

    def _count_last(
        self, wanted: Mapping[str, np.ndarray]
    ) -> tuple[Counter[Key], int, dict[Key, int]]:
        """Count the tasks of the graph's final blockwise layers for the ``wanted`` chunks.

        This works on arrays of chunk positions, without making keys. Return how often each other
        key is used by those tasks or is wanted itself, the number of those tasks, and the uses of
        each of them that has several.
        """
        used = {name: [places] for name, places in wanted.items()}
        n_tasks, shared, uses = 0, dict[Key, int](), Counter[Key]()
        for name, layer in self._last.items():
            if name not in used:
                continue
            places, counts = _distinct(used.pop(name))
            n_tasks += len(places)
            shared |= _by_key(name, places[counts > 1], counts[counts > 1])
            for below, columns in input_axes(layer).items():
                is_cut = np.greater(layer.numblocks[below], 1)  # A single chunk is broadcast.
                used.setdefault(below, []).append(places[:, columns] * is_cut)
        for name, several in used.items():
            dict.update(uses, _by_key(name, *_distinct(several)))
        return uses, n_tasks, shared


def _distinct(several: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of some tables of positions, and how often each occurs."""
    places = np.concatenate(several)
    numbers = np.zeros(len(places), np.int64)
    for column in places.T:
        numbers = numbers * (column.max() + 1) + column
    _, firsts, counts = np.unique(numbers, return_index=True, return_counts=True)
    return places[firsts], counts


def _by_key(name: str, places: np.ndarray, counts: np.ndarray) -> Iterator[tuple[Key, int]]:
    """Pair the key of each of an array's chunks at these positions with its count."""
    keys = zip([name] * len(places), *places.T.tolist(), strict=True)
    return zip(keys, counts.tolist(), strict=True)


def _name_of(key: object) -> object:
    """Return the name that a chunk's key begins with, or None for any other kind of key."""
    return key[0] if isinstance(key, tuple) and key else None


def _is_shuffle(key: Key) -> bool:
    """Return whether a key is the barrier of Dask's peer-to-peer shuffle."""
    return isinstance(key, str) and key.startswith("shuffle-barrier-")


def _reads_keys(stage: Stage) -> bool:
    """Return whether a pass's map tasks take Dask chunks as input, and so depend on other tasks."""
    return bool(stage.earlier or stage.input.dask_names)
