"""The graph that a job sends: the result's own, culled to the missing blocks, plus any writes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_sidr.cluster.client.result import JobResult
from dask_sidr.cluster.client.size import size_of
from dask_sidr.compat.dask import collections_to_expr
from dask_sidr.graph.bundles import Bundle, bundled, bundles_of
from dask_sidr.graph.layer import on_cluster
from dask_sidr.graph.stage import ChunkKey
from dask_sidr.io.write import Sink

if TYPE_CHECKING:
    from distributed import Client, Future


class WriteTask(Task):
    """A write, which Dask must not fuse with its input. That may run twice, and a write may not."""

    __slots__ = ()
    block_fusion = True


@dataclass(frozen=True)
class Contents:
    """The numbers of the blocks that one Dask key holds.

    They are the parts of a ``bundle``, or else they all have the key's whole value.
    """

    numbers: list[int]
    bundle: Bundle | None = None

    def blocks(self, value: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the number and the values of each block, given the value of the key."""
        values = self.bundle.blocks(value) if self.bundle else [value] * len(self.numbers)
        return zip(self.numbers, values, strict=True)


def _write_bundle(writer: Callable, bundle: Bundle, chunk: np.ndarray) -> None:
    """Take a bundle's values apart, and write each of its blocks."""
    for position, values in zip(bundle.positions, bundle.blocks(chunk), strict=True):
        writer(position, values)


class JobGraph:
    """A Dask collection of some blocks of a result. ``keys`` has them by block number."""

    __dask_optimize__ = staticmethod(da.optimize)

    def __init__(self, job_result: JobResult, numbers: Iterable[int]) -> None:
        self._block_map = job_result.block_map
        self._addresses = {number: job_result.block_map.addresses[number] for number in numbers}
        variables = {address.variable for address in self._addresses.values()}
        self._arrays = {name: job_result.variables[name].data for name in variables}
        self._graph = HighLevelGraph.merge(*(array.dask for array in self._arrays.values()))
        self._outputs = {name for a in self._arrays.values() for name in a.__dask_layers__()}
        self._added: list[Key] = []
        self._bundles: dict[Key, Bundle] = {}
        self.keys: dict[int, Key] = {
            number: (self._arrays[variable].name, *position)
            for number, (variable, position) in self._addresses.items()
        }

    def bundle(self, first: Iterable[int], paused: bool = False) -> None:
        """Compute small blocks a box at a time, where all in it are wanted and none ``first``."""
        if paused:  # Whoever starts a job paused means to steer it, block by block.
            return
        urgent, graph = set(first), self._graph
        names = Counter(array.name for array in self._arrays.values())
        for variable, array in self._arrays.items():
            found = bundled(array, graph) if names[array.name] == 1 else None
            if found is None:
                continue
            grid, bundles = self._block_map.numbers(variable), list(bundles_of(array, found.array))
            members = {bundle: [int(grid[at]) for at in bundle.positions] for bundle in bundles}
            whole = {
                bundle: numbers
                for bundle, numbers in members.items()
                if all(n in self.keys and n not in urgent for n in numbers)
            }
            if found.is_separable or len(whole) == len(members):
                self._graph = HighLevelGraph.merge(self._graph, found.array.dask)
                self._outputs.add(found.array.name)
                for bundle, numbers in whole.items():
                    self._bundles[bundle.key] = bundle
                    self.keys.update(dict.fromkeys(numbers, bundle.key))

    def contents(self) -> dict[Key, Contents]:
        """Return the blocks that each of the graph's output keys holds."""
        numbers = defaultdict(list)
        for number, key in sorted(self.keys.items()):
            numbers[key].append(number)
        return {key: Contents(own, self._bundles.get(key)) for key, own in numbers.items()}

    def write_to(self, sink: Sink, job_id: str) -> None:
        """Make each block's last task its write, under a key that no other job has."""
        name, tasks = f"sidr-write-{job_id}", {}
        writers = {variable: sink.writer(str(variable)) for variable in self._arrays}
        for key, contents in self.contents().items():
            bundle = contents.bundle
            for numbers in [contents.numbers] if bundle else ([n] for n in contents.numbers):
                variable, position = self._addresses[numbers[0]]
                writer, own = writers[variable], (name, numbers[0])
                call = (_write_bundle, writer, bundle) if bundle else (writer, position)
                tasks[own] = WriteTask(own, *call, TaskRef(key))
                self.keys.update(dict.fromkeys(numbers, own))
        self._graph = HighLevelGraph(
            {**self._graph.layers, name: MaterializedLayer(tasks)},
            {**self._graph.dependencies, name: self._outputs},
        )
        self._outputs = {name}

    def add(self, task: Task) -> Key:
        """Send a further task that depends on nothing, and is no block."""
        name = cast(ChunkKey, task.key)[0]
        layers = {**self._graph.layers, name: MaterializedLayer({task.key: task})}
        self._graph = HighLevelGraph(layers, {**self._graph.dependencies, name: set()})
        self._added.append(task.key)
        return task.key

    def send(self, client: "Client") -> list["Future"]:
        """Submit the graph. The scheduler plans it for this cluster, and makes its tasks."""
        self._graph = on_cluster(self._graph, size_of(client))
        return client.get(collections_to_expr(self), self.__dask_keys__(), sync=False)

    def __dask_graph__(self) -> HighLevelGraph:
        return self._graph

    def __dask_keys__(self) -> list[Key]:
        return [*dict.fromkeys(self.keys.values()), *self._added]

    def __dask_postcompute__(self) -> tuple[type, tuple[()]]:
        return list, ()
