"""The graph that a job sends: the result's own, culled to the missing blocks, plus any writes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
from dask_sidr.cluster.scheduler.block_map import BlockMap
from dask_sidr.compat.dask import collections_to_expr
from dask_sidr.compat.distributed import dumps
from dask_sidr.graph.bundles import Bundle, bundled, bundles_of
from dask_sidr.graph.layer import on_cluster
from dask_sidr.graph.on_demand import OnDemand
from dask_sidr.graph.writes import join_writes, write_task
from dask_sidr.io.write.sink import Position, Sink, Writer

if TYPE_CHECKING:
    from distributed import Client, Future


@dataclass(frozen=True)
class Contents:
    """The numbers of the blocks that one Dask key holds.

    They are the parts of a ``bundle``, or else they all have the key's whole value. The key of a
    write has a list, with what the output's step on the worker has made of each block.
    """

    numbers: list[int]
    bundle: Bundle | None = None
    is_write: bool = False

    def blocks(self, value: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the number and the values of each block, given the value of the key."""
        if self.is_write:
            return zip(self.numbers, value, strict=True)
        values = self.bundle.blocks(value) if self.bundle else [value] * len(self.numbers)
        return zip(self.numbers, values, strict=True)


def _optimized(graph: HighLevelGraph, keys: list[Key], **options: object) -> Mapping[Key, Task]:
    """Optimise a graph as that of an array, and let the tasks that make blocks write them.

    As with Dask's own fusion, a user can turn that off. Annotations turn it off too, since they
    belong to keys.
    """
    tasks = da.optimize(graph, keys, **options)
    if isinstance(tasks, dict) and not any(layer.annotations for layer in graph.layers.values()):
        join_writes(tasks, flatten(keys))
    return tasks


@dataclass
class Outputs:
    """Finds the Dask keys of some of a job's blocks, and makes the tasks that write them.

    A block's *last key* is that of its write if a worker writes it, and otherwise that of the chunk
    that holds it. *Twins* are the blocks at one position of variables that share a Dask array.

    Attributes
    ----------
    names
        The name of each variable's Dask array.
    wanted
        A mask of the blocks that the job computes.
    bundled
        For each block that is computed in a bundle, all of that bundle's contents.
    writers
        The writer of each variable whose blocks the workers store, or encode for the client to
        store. The writes' keys have ``write_name``.
    """

    block_map: BlockMap
    names: dict[Hashable, str]
    wanted: np.ndarray
    bundled: dict[int, Contents] = field(default_factory=dict)
    writers: dict[Hashable, Writer] = field(default_factory=dict)
    write_name: str = ""

    def chunk_places(self) -> dict[str, np.ndarray]:
        """Return by array name the chunks that hold the wanted blocks, one position to a row."""
        alone = self.wanted & self.block_map.all_but(list(self.bundled))
        places = {
            name: np.argwhere(np.any([alone[self.block_map.numbers(v)] for v in twins], axis=0))
            for name, twins in groupby(self.names.get, self.names).items()
        }
        bundles = {each.bundle.key for each in self.bundled.values() if each.bundle}
        for name, keys in groupby(0, bundles).items():
            rows = {key[1:] for key in keys}.union(
                map(tuple, np.array(places.get(name, [])).tolist())
            )
            places[name] = np.array(list(rows), np.int64)
        return {name: rows for name, rows in places.items() if len(rows)}

    def contents(self, numbers: Iterable[int]) -> dict[Key, Contents]:
        """Return the keys of the chunks that hold these blocks, each with all its wanted blocks."""
        found: dict[Key, Contents] = {}
        variables = groupby(self.names.get, self.names)
        for number in numbers:
            if (contents := self.bundled.get(number)) and contents.bundle:
                found[contents.bundle.key] = contents
                continue
            variable, at = self.block_map.address(number)
            name = self.names[variable]
            twins = sorted(int(self.block_map.numbers(each)[at]) for each in variables[name])
            found[(name, *at)] = Contents([twin for twin in twins if self.wanted[twin]])
        return found

    def results(self, numbers: Iterable[int]) -> dict[Key, Contents]:
        """Return the last keys of these blocks, each with all the wanted blocks that it holds."""
        return {last: contents for _, last, contents, _ in self._last_steps(numbers)}

    def ends(self, numbers: Iterable[int]) -> tuple[list[Key], dict[int, Key], dict[Key, Task]]:
        """Return the keys of these blocks' chunks, each block's last key, and any writes."""
        steps = list(self._last_steps(numbers))
        keys = {number: last for _, last, contents, _ in steps for number in contents.numbers}
        writes = {last: write_task(last, *call, key) for key, last, _, call in steps if call}
        return list(dict.fromkeys(key for key, *_ in steps)), keys, writes

    def _last_steps(
        self, numbers: Iterable[int]
    ) -> Iterator[tuple[Key, Key, Contents, tuple[Writer, Bundle | Position] | None]]:
        """Yield one item for each last key of these blocks.

        It has the key of the chunk, the last key itself, its contents, and, if it is a write, the
        writer and the place to write to.
        """
        for key, contents in self.contents(numbers).items():
            bundle, unwritten = contents.bundle, []
            for own in [contents.numbers] if bundle else ([n] for n in contents.numbers):
                variable, position = self.block_map.address(own[0])
                if writer := self.writers.get(variable):
                    call = writer, bundle or position
                    yield key, (self.write_name, own[0]), Contents(own, is_write=True), call
                else:
                    unwritten += own
            if unwritten:
                yield key, key, Contents(unwritten, bundle), None


class JobGraph:
    """A Dask collection of the blocks of a result that the mask ``wanted`` selects."""

    __dask_optimize__ = staticmethod(_optimized)

    def __init__(self, job_result: JobResult, wanted: np.ndarray) -> None:
        """Build the Dask graph that computes the ``wanted`` blocks of the result."""
        block_map = job_result.block_map
        variables = (each for each in block_map.homes if wanted[block_map.numbers(each)].any())
        self._arrays = {name: job_result.variables[name].data for name in variables}
        self._graph = HighLevelGraph.merge(*(array.dask for array in self._arrays.values()))
        self._layers = {name for a in self._arrays.values() for name in a.__dask_layers__()}
        self._keys: list[Key] = []
        self.outputs = Outputs(block_map, {v: a.name for v, a in self._arrays.items()}, wanted)

    @property
    def numbers(self) -> list[int]:
        """The numbers of the wanted blocks."""
        return np.flatnonzero(self.outputs.wanted).tolist()

    def bundle(self, first: Sequence[int], paused: bool = False) -> None:
        """Compute neighbouring small blocks as one task, to save the scheduler's time.

        A bundle is used only if all its blocks are wanted, and none of them is among the ``first``.
        """
        if paused:  # Whoever starts a job paused means to steer it, block by block.
            return
        outputs, graph = self.outputs, self._graph
        may_wait = outputs.wanted & outputs.block_map.all_but(first)
        names = Counter(outputs.names.values())
        for variable, array in self._arrays.items():
            found = bundled(array, graph) if names[array.name] == 1 else None
            if found is None:
                continue
            grid = outputs.block_map.numbers(variable)
            members = [
                Contents([int(grid[at]) for at in bundle.positions], bundle)
                for bundle in bundles_of(array, found.array)
            ]
            whole = [each for each in members if may_wait[each.numbers].all()]
            if found.is_separable or len(whole) == len(members):
                self._graph = HighLevelGraph.merge(self._graph, found.array.dask)
                self._layers.add(found.array.name)
                outputs.bundled |= {number: each for each in whole for number in each.numbers}

    def write_to(self, sink: Sink, job_id: str) -> None:
        """Make each block's last task its write, under a key that no other job has."""
        steps = {variable: sink.worker_step(str(variable)) for variable in self._arrays}
        self.outputs.writers = {variable: step for variable, step in steps.items() if step}
        self.outputs.write_name = f"sidr-write-{job_id}"

    def in_waves(self, client: "Client") -> dict[str, object] | None:
        """Return what the scheduler needs to make the job's waves, or None if it goes whole.

        A graph with annotations always goes whole, since waves would not carry them.
        """
        layers = self._graph.layers.values()
        is_small = sum(map(len, layers)) <= waves.WHOLE_TASKS
        if is_small or dask.get_annotations() or any(layer.annotations for layer in layers):
            return None
        places = self.outputs.chunk_places()
        source = OnDemand(self._graph, set(places), size_of(client))
        census = source.census(places)
        if census is None or census.n_tasks <= waves.WHOLE_TASKS:
            return None
        n_early = source.detach_maps(census.staged, beyond=waves.WHOLE_TASKS)
        makers = self.outputs.ends, source.tasks, source.early_keys
        return {
            "supply": dumps(waves.Supply(*makers, census.shared)),
            "n_early": n_early,
            "n_tasks": census.n_tasks,
            "n_splits": census.n_splits,
        }

    def whole(self) -> dict[int, Key]:
        """Add any writes to the graph, and return each block's last key, by number."""
        _, keys, writes = self.outputs.ends(self.numbers)
        keys = dict(sorted(keys.items()))
        self._keys = list(dict.fromkeys(keys.values()))
        if writes:
            name, graph = self.outputs.write_name, self._graph
            layers = {**graph.layers, name: MaterializedLayer(writes)}
            self._graph = HighLevelGraph(layers, {**graph.dependencies, name: self._layers})
        return keys

    def send(self, client: "Client") -> list["Future"]:
        """Submit the whole graph. The scheduler plans it for this cluster, and makes its tasks."""
        self._graph = on_cluster(self._graph, size_of(client))
        return client.get(collections_to_expr(self), self.__dask_keys__(), sync=False)

    def __dask_graph__(self) -> HighLevelGraph:
        """Return the graph that computes the blocks."""
        return self._graph

    def __dask_keys__(self) -> list[Key]:
        """Return the keys to compute: each block's last key, once."""
        return self._keys

    def __dask_postcompute__(self) -> tuple[type, tuple[()]]:
        """Tell Dask to give the computed values as a list."""
        return list, ()
