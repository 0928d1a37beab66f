"""The graph that a job sends: the result's own, culled to the missing blocks, plus any writes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_sidr.cluster.client.result import JobResult
from dask_sidr.compat.dask import collections_to_expr
from dask_sidr.graph.sharing import optimise
from dask_sidr.io.write import Sink

if TYPE_CHECKING:
    from distributed import Client, Future


class WriteTask(Task):
    """Stays apart from its input, which may be rescued or shared, while a write may not."""

    __slots__ = ()
    block_fusion = True


class JobGraph:
    """A Dask collection of some blocks of a result. ``keys`` has them by block number."""

    __dask_optimize__ = staticmethod(optimise)

    def __init__(self, job_result: JobResult, numbers: Iterable[int]) -> None:
        self._addresses = {number: job_result.block_map.addresses[number] for number in numbers}
        self._variables = {address.variable for address in self._addresses.values()}
        arrays = {name: job_result.variables[name].data for name in self._variables}
        self._graph = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
        self._outputs = {layer for array in arrays.values() for layer in array.__dask_layers__()}
        self._added: list[Key] = []
        self.keys: dict[int, Key] = {
            number: (arrays[variable].name, *position)
            for number, (variable, position) in self._addresses.items()
        }

    def write_to(self, sink: Sink, job_id: str) -> None:
        """Make each block's last task its write, under a key that no other job has."""
        name = f"sidr-write-{job_id}"
        writers = {variable: sink.writer(str(variable)) for variable in self._variables}
        tasks = {
            (name, n): WriteTask((name, n), writers[variable], position, TaskRef(self.keys[n]))
            for n, (variable, position) in self._addresses.items()
        }
        self.keys = {number: (name, number) for number in self.keys}
        self._graph = HighLevelGraph(
            {**self._graph.layers, name: MaterializedLayer(tasks)},
            {**self._graph.dependencies, name: self._outputs},
        )
        self._outputs = {name}

    def add(self, task: Any) -> Key:
        """Send a further task that depends on nothing, and is no block."""
        layers = {**self._graph.layers, task.key[0]: MaterializedLayer({task.key: task})}
        self._graph = HighLevelGraph(layers, {**self._graph.dependencies, task.key[0]: set()})
        self._added.append(task.key)
        return task.key

    def send(self, client: "Client") -> list["Future"]:
        """The lazy layers are culled and materialised on the scheduler."""
        return client.get(collections_to_expr(self), self.__dask_keys__(), sync=False)

    def __dask_graph__(self) -> HighLevelGraph:
        return self._graph

    def __dask_keys__(self) -> list[Key]:
        return [*dict.fromkeys(self.keys.values()), *self._added]

    def __dask_postcompute__(self) -> tuple[Any, tuple]:
        return list, ()
