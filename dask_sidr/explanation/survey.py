"""Works out which of our tasks a computation runs, by the same steps as computing it takes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import dask.array as da
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull

from dask_sidr.graph.layer import LoweredLayer, QueryLayer
from dask_sidr.graph.lowering import Lowering, lower
from dask_sidr.graph.stage import ChunkKey

# Up to this many tasks, a graph with selections is culled to see which of them will run.
_MOST_CULLED = 20_000


class Survey(NamedTuple):
    """The graph of a computation, and the plans of its queries, from which costs are estimated.

    ``keys`` lists the keys that the computation needs, by the name of their layer. It is None if
    all the tasks of all the plans are counted.
    """

    graph: HighLevelGraph
    lowerings: list[Lowering]
    keys: dict[str, list[ChunkKey]] | None


def survey(graph: HighLevelGraph, outputs: Sequence[da.Array]) -> Survey:
    """Plan the queries behind the Dask arrays ``outputs``, as computing them would, but run none.

    If ``graph`` selects parts of arrays and is small enough to cull, the result also lists the keys
    that are needed.
    """
    selects = any(name.startswith(("getitem", "blocks")) for name in graph.layers)
    if not selects or sum(map(len, graph.layers.values())) > _MOST_CULLED:
        return _of_whole_results(graph, {array.name for array in outputs})
    keys = list(flatten([array.__dask_keys__() for array in outputs]))
    culled, wanted = graph.cull(keys), defaultdict(list)
    meetings = [
        layer.meeting for layer in culled.layers.values() if isinstance(layer, LoweredLayer)
    ]
    # Culling by layer can keep a few tasks too many, which Dask too drops in a second step.
    for key in cull(dict(culled), keys)[0]:
        if isinstance(key, tuple):
            wanted[key[0]].append(key)
    return Survey(graph, [each.lowering for each in dict.fromkeys(reversed(meetings))], wanted)


def _of_whole_results(graph: HighLevelGraph, outputs: set[str]) -> Survey:
    """Plan the queries behind the layers named ``outputs``, as if all their chunks were needed.

    The graph is not culled, and no tasks are listed.
    """
    names, results = list(outputs), []
    for name in names:
        layer, needed = graph.layers[name], graph.dependencies[name]
        if isinstance(layer, QueryLayer):
            results.append(layer)
            own = layer.reduction.walk()
            needed = {
                n for each in own for n in graph.dependencies[each.name] if n not in each.queries
            }
        names += needed.difference(names)
    together = [layer for layer in results if not layer.annotations]
    groups = filter(None, [*([layer] for layer in results if layer.annotations), together])
    lowerings = [
        lower([each.reduction for each in group], {}, group[0].cluster) for group in groups
    ]
    return Survey(graph, lowerings, None)
