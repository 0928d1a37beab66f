"""The graph that a job sends: the result's own, culled to the missing blocks, plus any writes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import dask
import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from dask.typing import Key
from toolz import groupby

from dask_sidr.cluster.client.result import JobResult
from dask_sidr.cluster.client.size import size_of
from dask_sidr.cluster.scheduler import waves
from dask_sidr.cluster.scheduler.record import BlockKeys
from dask_sidr.compat.distributed import dumps
from dask_sidr.compat.graphs import HLGExpr
from dask_sidr.graph.bundles import Bundle, bundled, bundles_of
from dask_sidr.graph.layer import on_cluster
from dask_sidr.graph.on_demand import OnDemand
from dask_sidr.graph.writes import join_writes, write_task
from dask_sidr.io.write.sink import Sink, Writer

if TYPE_CHECKING:
    from distributed import Client, Future


def optimized(graph: HighLevelGraph, keys: list[Key], **options: object) -> Mapping[Key, Task]:
    """Optimise a graph as Dask does an array's, and fuse writes with the tasks of their chunks.

    As with Dask's own fusion, a user can turn that off. Annotations turn it off too, since they
    belong to keys.
    """
    tasks = da.optimize(graph, keys, **options)
    if isinstance(tasks, dict) and not any(layer.annotations for layer in graph.layers.values()):
        join_writes(tasks, flatten(keys))
    return tasks


class JobGraph:
    """The Dask graph of some blocks of a result, and the keys under which those blocks are found.

    A block's *last key* is that of its write if a worker writes it, and otherwise that of the chunk
    that holds it. *Twins* are the blocks at one position of variables that share a Dask array.

    Attributes
    ----------
    wanted
        A mask of the blocks that the job computes.
    bundled
        The bundle of each block that is computed together with its neighbours.
    graph
        The graph of the result's variables, with their bundles and, after ``whole``, their writes.
    """

    def __init__(self, job_result: JobResult, wanted: np.ndarray) -> None:
        """Gather the Dask graph of the result's chunks that are True in the mask ``wanted``."""
        self._map, self.wanted = job_result.block_map, wanted
        variables = (each for each, grid in self._map.numbers.items() if wanted[grid].any())
        self._arrays = {each: job_result.variables[each].data for each in variables}
        self._names = {variable: array.name for variable, array in self._arrays.items()}
        self.graph = HighLevelGraph.merge(*(array.dask for array in self._arrays.values()))
        self.bundled: dict[int, Bundle] = {}
        # The writer of each variable whose blocks workers store, or encode for the client to store.
        self._writers: dict[Hashable, Writer] = {}

    def __getstate__(self) -> dict[str, object]:
        """Return the state to pickle for the scheduler, without the Dask graph and arrays.

        What is left suffices for ``ends``, which finds the keys and writes of output chunks.
        """
        return {**vars(self), "graph": None, "_arrays": None}

    def bundle(self, first: Sequence[int]) -> None:
        """Arrange for neighbouring small output chunks to be computed as one, to need fewer tasks.

        Such a bundle is used only if all its chunks are wanted, and none of them is among the
        urgent ones, whose numbers are in ``first``.
        """
        may_wait, graph = self.wanted & self._map.all_but(first), self.graph
        n_twins = Counter(self._names.values())
        for variable, array in self._arrays.items():
            found = bundled(array, graph) if n_twins[array.name] == 1 else None
            if found is None:
                continue
            members = {b: self._members(variable, b) for b in bundles_of(array, found.array)}
            whole = [bundle for bundle, numbers in members.items() if may_wait[numbers].all()]
            if found.is_separable or len(whole) == len(members):
                self.graph = HighLevelGraph.merge(self.graph, found.array.dask)
                self.bundled |= {number: bundle for bundle in whole for number in members[bundle]}

    def _members(self, variable: Hashable, bundle: Bundle) -> list[int]:
        """Return the numbers of a variable's output chunks that ``bundle`` computes as one."""
        return [int(self._map.numbers[variable][at]) for at in bundle.positions]

    def write_to(self, sink: Sink, job_id: str) -> None:
        """Arrange for workers to write, or encode, each output chunk for the output ``sink``.

        The tasks are made later, under keys that contain ``job_id``, so no other job has them.
        """
        steps = {variable: sink.worker_step(str(variable)) for variable in self._arrays}
        self._writers = {variable: step for variable, step in steps.items() if step}
        self._write_name = f"sidr-write-{job_id}"

    def chunks(self, numbers: Iterable[int]) -> BlockKeys:
        """Return the Dask keys that compute the output chunks with these numbers.

        Each key comes with the numbers of all the wanted chunks that it holds. There are several if
        small chunks are computed as one, or if variables share a Dask array.
        """
        found: BlockKeys = {}
        variables = groupby(self._names.get, self._names)
        for number in numbers:
            if (bundle := self.bundled.get(number)) is None:
                variable, at = self._map.address(number)
                name = self._names[variable]
                twins = sorted(int(self._map.numbers[each][at]) for each in variables[name])
                found[(name, *at)] = [twin for twin in twins if self.wanted[twin]]
            elif bundle.key not in found:
                found[bundle.key] = self._members(self._map.address(number).variable, bundle)
        return found

    def ends(self, numbers: Iterable[int]) -> tuple[list[Key], BlockKeys, dict[Key, Task]]:
        """Return the last steps of the graph for the output chunks with these numbers.

        The answer has the keys that compute the chunks, the keys to ask the scheduler for, and any
        write tasks. A key to ask for is that of a chunk's write, or else that of the chunk. Each
        comes with its chunks' numbers, including the wanted ones that are computed together with
        those given.
        """
        chunks, last, writes = self.chunks(numbers), BlockKeys(), dict[Key, Task]()
        for chunk, held in chunks.items():
            bundle = self.bundled.get(held[0])
            for own in [held] if bundle else ([twin] for twin in held):
                variable, position = self._map.address(own[0])
                key = chunk
                if writer := self._writers.get(variable):
                    key = (self._write_name, own[0])
                    writes[key] = write_task(key, writer, bundle or position, chunk)
                last.setdefault(key, []).extend(own)
        return list(chunks), last, writes

    def blocks(self, numbers: list[int], value: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Split one task's fetched ``value`` into output chunks, and yield each with its number.

        ``numbers`` are the chunks that the task holds. The value of a write is a list, with what
        the worker has made of each chunk.
        """
        if self._map.address(numbers[0]).variable in self._writers:
            return zip(numbers, value, strict=True)
        bundle = self.bundled.get(numbers[0])
        return zip(numbers, bundle.blocks(value) if bundle else [value] * len(numbers), strict=True)

    def in_waves(self, client: "Client") -> dict[str, object] | None:
        """Return what the scheduler needs to make a large job's tasks in batches (waves).

        That is a pickled maker of batches, and the counts of tasks and map tasks. Return None if
        the graph is to be sent whole, because it is small or cannot be made in parts. A graph with
        annotations always goes whole, since batches would not carry them.
        """
        layers = self.graph.layers.values()
        is_small = sum(map(len, layers)) <= waves.WHOLE_TASKS
        if is_small or dask.get_annotations() or any(layer.annotations for layer in layers):
            return None
        places = self._chunk_places()
        source = OnDemand(self.graph, set(places), size_of(client))
        census = source.census(places)
        if census is None or census.n_tasks <= waves.WHOLE_TASKS:
            return None
        source.detach_maps(census.staged, beyond=waves.WHOLE_TASKS)
        supply = waves.Supply(self.ends, source.tasks, source.early_keys, census.shared)
        return {"supply": dumps(supply), "n_tasks": census.n_tasks, "n_splits": census.n_splits}

    def _chunk_places(self) -> dict[str, np.ndarray]:
        """Return, by Dask array name, the grid positions of the chunks to compute, one to a row."""
        alone = self.wanted & self._map.all_but(list(self.bundled))
        places = {
            name: np.argwhere(np.any([alone[self._map.numbers[each]] for each in twins], axis=0))
            for name, twins in groupby(self._names.get, self._names).items()
        }
        for name, keys in groupby(0, {bundle.key for bundle in self.bundled.values()}).items():
            places[name] = np.array([key[1:] for key in keys], np.int64)
        return {name: rows for name, rows in places.items() if len(rows)}

    def whole(self) -> BlockKeys:
        """Add any write tasks to the graph, and return all the keys that the job must compute.

        Each key comes with the numbers of the output chunks that it holds or writes.
        """
        _, keys, writes = self.ends(np.flatnonzero(self.wanted).tolist())
        if writes:
            read = {*self._names.values(), *(bundle.key[0] for bundle in self.bundled.values())}
            layers = {**self.graph.layers, self._write_name: MaterializedLayer(writes)}
            self.graph = HighLevelGraph(layers, {**self.graph.dependencies, self._write_name: read})
        return keys

    def send(self, client: "Client", keys: list[Key]) -> list["Future"]:
        """Submit the whole graph, and return the futures of these keys.

        The scheduler plans the graph for this cluster, and makes its tasks.
        """
        graph = on_cluster(self.graph, size_of(client))
        expression = HLGExpr(dsk=graph, low_level_optimizer=optimized, output_keys=keys)
        return client.get(expression, keys, sync=False)
