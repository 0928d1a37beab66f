"""A whole computation, whose tasks are made only when they are asked for.

A job that is sent in waves takes them all from here, so its queries have one plan and its keys
mean the same in every wave. Dask's linear fusion is left out, since it names a key after the
neighbours that happen to be in the same graph.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from typing import NamedTuple

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task
from dask.typing import Key
from toolz import groupby

from dask_sidr.compat.dask import convert_legacy_graph
from dask_sidr.compat.graphs import Blockwise, optimize_blockwise
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.graph.layer import QueryLayer, query_layers
from dask_sidr.graph.lowering import lower
from dask_sidr.graph.stage import Stage
from dask_sidr.planner.budget import Cluster


class Census(NamedTuple):
    """The size of a computation. ``shared`` has the number of uses of each key that has several."""

    n_tasks: int
    n_splits: int
    shared: dict[Key, int]


class OnDemand(Container):
    """The tasks behind the Dask arrays with these ``names``, planned for one cluster."""

    def __init__(self, graph: HighLevelGraph, names: Collection[str], cluster: Cluster) -> None:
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
        queries = (layer.reduction for layer in query_layers(graph))
        self._lowering = lower([each for each in queries if each.name in needed], {}, cluster)
        self._listed: dict = listed  # The conversion asks which values are keys.
        self._listed = convert_legacy_graph(listed, self)

    def __contains__(self, key: object) -> bool:
        name = _name_of(key)
        return key in self._listed or name in self._blockwise or name in self._lowering.names

    def tasks(self, keys: Iterable[Key]) -> Iterator[tuple[Key, Task]]:
        """Yield each of these keys with its task, but not the tasks that those need."""
        for name, own in groupby(_name_of, keys).items():
            if name in self._blockwise:
                yield from self._blockwise[name].cull(set(own), ())[0].items()
            elif name in self._lowering.names:
                yield from ((key, self._lowering.task(key)) for key in own)
            else:
                yield from ((key, self._listed[key]) for key in own)

    def census(self, keys: Iterable[Key]) -> Census | None:
        """Count the tasks behind some keys, and how often each is used. To be wanted is one use.

        Return None if the tasks cannot be sent apart. That is so if they need a future, which may
        be gone by then, or a peer-to-peer shuffle, which Dask manages as a whole.
        """
        readers = {each.name: each.stages for each in self._lowering.maps}
        readers |= {stage.name: [stage] for stage in self._lowering.stages if stage.is_one_to_one}
        uses, n_splits = Counter(dict.fromkeys(keys, 1)), 0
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
        return Census(len(uses), n_splits, {key: n for key, n in uses.items() if n > 1})


def _name_of(key: object) -> object:
    """Return the name that a chunk's key begins with, or None for any other kind of key."""
    return key[0] if isinstance(key, tuple) and key else None


def _is_shuffle(key: Key) -> bool:
    """Return whether a key is the barrier of Dask's peer-to-peer shuffle."""
    return isinstance(key, str) and key.startswith("shuffle-barrier-")


def _reads_keys(stage: Stage) -> bool:
    """Return whether a stage's maps read the chunks of a Dask array."""
    sources = (view.source for tree in stage.input.trees for view in tree.views())
    return bool(stage.earlier) or any(isinstance(source, DaskChunks) for source in sources)
