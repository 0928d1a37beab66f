"""How many bytes a graph decodes, whether its maps read them or Dask's own tasks do."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull

from dask_sidr.expression.nodes import View
from dask_sidr.expression.positions import Positions, chunk_runs, equal
from dask_sidr.expression.reading import reads
from dask_sidr.expression.sources import DaskChunks, edges_of
from dask_sidr.expression.storage import main_views
from dask_sidr.graph.layers import MapLayer
from dask_sidr.graph.sharing import SharedMapLayer
from dask_sidr.graph.stage import Stage
from dask_sidr.identity.contents import layers_behind
from dask_sidr.io.read.source import Source
from dask_sidr.io.recognise.lazy import stored_layer
from dask_sidr.tasks.mapping import Split, schedule
from dask_sidr.tasks.walk import pieces

# Up to this many tasks, a graph with selections is culled to see which of them will run.
_MOST_CULLED = 20_000
# Up to this many map tasks of a layer are followed piece by piece, and stand for the others.
_SAMPLED_TASKS = 32


def decoded_bytes(graph: HighLevelGraph, keys: Any) -> int:
    wanted, total = _wanted_keys(graph, keys), 0.0
    stored = {name: found for name in graph.layers if (found := stored_layer(graph, name))}
    for name, layer in graph.layers.items():
        own = None if wanted is None else wanted[name]
        if name in stored:
            total += _of_dask_chunks(*stored[name], own)
        elif isinstance(layer, MapLayer | SharedMapLayer):
            total += _of_maps(layer, own)
            if isinstance(layer, MapLayer) and _has_unknown_input(layer.stage, graph, stored):
                total += layer.stage.plan.bytes_read * (
                    1 if own is None else len(own) / max(len(layer), 1)
                )
    return round(total)


def _wanted_keys(graph: HighLevelGraph, keys: Any) -> dict[str, list[tuple]] | None:
    """By layer, the keys that will be computed. None stands for all."""
    selects = any(name.startswith(("getitem", "blocks")) for name in graph.layers)
    if not selects or sum(map(len, graph.layers.values())) > _MOST_CULLED:
        return None
    wanted = defaultdict(list)
    # Culling by layer can keep a few tasks too many, which Dask too drops in a second step.
    for key in cull(dict(graph.cull(keys)), list(flatten(keys)))[0]:
        if isinstance(key, tuple):
            wanted[key[0]].append(key)
    return wanted


def _has_unknown_input(stage: Stage, graph: HighLevelGraph, stored: dict) -> bool:
    """Whether it takes Dask chunks that come neither from a query nor from a file that is known."""
    known = {id(graph.layers[name]) for name in stored}
    return any(
        not any(
            id(layer) in known or hasattr(layer, "stage") for layer in layers_behind(graph, name)
        )
        for view in main_views(stage.input.tree)
        if isinstance(view.source, DaskChunks)
        for name in [view.source.token]
    )


def _of_dask_chunks(source: Source, chunks: Sequence[Sequence[int]], keys: list | None) -> float:
    lengths = []
    for along, stored in zip(chunks, edges_of(source), strict=True):
        spans = np.cumsum([0, *along])
        first, last = (
            np.searchsorted(stored, spans[:-1], "right") - 1,
            np.searchsorted(stored, spans[1:]),
        )
        lengths.append(
            np.diff(spans) if source.sliceable else stored[last] - stored[first.clip(max=last)]
        )
    if keys is None:
        cells = math.prod(int(along.sum()) for along in lengths)
    else:
        cells = sum(
            math.prod(int(n[i]) for n, i in zip(lengths, key[1:], strict=True)) for key in keys
        )
    return cells * source.dtype.itemsize * source.decoded_ratio


def _of_maps(layer: Any, keys: list | None) -> float:
    if isinstance(layer, MapLayer) and (keys is None or len(keys) == len(layer)):
        stage, tree = layer.stage, layer.stage.input.tree
        if (
            len(stage.inputs) == 1
            and isinstance(tree, View)
            and all(isinstance(p, range) for p in tree.positions)
        ):
            return stage.plan.bytes_read * isinstance(tree.source, Source)
    count = len(layer) if keys is None else len(keys)
    sample = _spread_over(layer if keys is None else sorted(keys), count)
    return sum(_of_task(layer[key].args[0].value) for key in sample) * count / max(len(sample), 1)


def _spread_over(keys: Iterable[tuple], count: int) -> list[tuple]:
    # Steps of the golden ratio keep pace with no period of the splits.
    chosen = {int(count * (n * 0.6180339887 % 1)) for n in range(_SAMPLED_TASKS)}
    return [key for n, key in enumerate(keys) if count <= _SAMPLED_TASKS or n in chosen]


def _of_task(splits: Sequence[Split]) -> float:
    """Follows the reader, which keeps its latest read and the last chunk that it decoded."""
    total, latest = 0.0, dict[int, Sequence[Positions]]()
    for due in schedule(splits, [list(map(pieces, split.segments)) for split in splits]):
        for source, positions, _ in reads([tree for _, _, trees in due for tree in trees]):
            before = latest.get(id(source))
            if isinstance(source, Source) and not (before and all(map(equal, before, positions))):
                total += _cells(source, positions, before) * source.dtype.itemsize
            latest[id(source)] = positions
    return total


def _cells(source: Source, positions: Sequence[Positions], before: Any) -> float:
    if source.sliceable:
        return math.prod(map(len, positions))
    edges, extents = edges_of(source), source.decoded_lengths
    chunks = [chunk_runs(along, at)[1] for along, at in zip(positions, edges, strict=True)]
    cells = math.prod(int(n[numbers].sum()) for n, numbers in zip(extents, chunks, strict=True))
    if before:
        kept = [chunk_runs(along, at)[1][-1] for along, at in zip(before, edges, strict=True)]
        if kept == [numbers[0] for numbers in chunks]:
            cells -= math.prod(int(n[i]) for n, i in zip(extents, kept, strict=True))
    return cells
