"""Counts the bytes that a computation decodes, whether our map tasks read them or Dask's own do."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_sidr.explanation.survey import Survey
from dask_sidr.expression.nodes import Node, View
from dask_sidr.expression.points import points_in
from dask_sidr.expression.reading import NeededRead, reads
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.storage import main_views
from dask_sidr.graph.layer import QueryLayer
from dask_sidr.graph.stage import ChunkKey, Maps, Stage, carried
from dask_sidr.io.read.source import Source
from dask_sidr.io.recognise.lazy import stored_layer
from dask_sidr.positions import Positions, chunks_holding, equal
from dask_sidr.tasks.fragments import Position
from dask_sidr.tasks.mapping import Split, schedule
from dask_sidr.tasks.walk import pieces

# Up to this many map tasks of a stage are followed piece by piece, and stand for the others.
# Fewer are if they would have more than so many pieces.
_SAMPLED_TASKS, _SAMPLED_PIECES = 32, 2000


def decoded_bytes(survey: Survey) -> int:
    """Estimate how many bytes of input a computation decodes, in our map tasks and Dask's own.

    ``survey`` has the computation's graph and the plans of its queries.
    """
    graph, keys, total = survey.graph, survey.keys, 0.0
    for name in graph.layers:
        if stored := stored_layer(graph, name):
            total += _of_dask_chunks(*stored, None if keys is None else keys[name])
    for maps in (maps for lowering in survey.lowerings for maps in lowering.maps):
        stage, run = maps.stages[0], maps_run(maps, survey)
        share = 1 if run is None else len(run) / max(len(maps), 1)
        if _has_unknown_input(stage, graph) or (share == 1 and _reads_one_box(maps)):
            total += stage.plan.bytes_read * share
        elif stage.stored_tokens or stage.plan.storage.direct:
            total += _of_sample(maps, run)
    return round(total)


def maps_run(maps: Maps, survey: Survey) -> list[Position] | None:
    """Return which of the input-reading tasks ``maps`` a computation runs, or None for all.

    Each task is given by the position of its box in the grid of boxes that the input is cut into.
    ``survey`` has the Dask keys that the computation needs, unless it needs whole results.
    """
    if survey.keys is None:
        return None
    stage = maps.stages[0]
    if stage.is_one_to_one:
        return [next(stage.splits_of(stage.block_of(key))) for key in survey.keys[stage.name]]
    return [key[1:] for key in survey.keys[maps.name]]


def _has_unknown_input(stage: Stage, graph: HighLevelGraph) -> bool:
    """Return whether a map-and-reduce pass reads Dask chunks from no query and no known file."""
    sources = (view.source for view in main_views(stage.input.trees[0]))
    for name in (s.token for s in sources if isinstance(s, DaskChunks) and s.token in graph.layers):
        behind = graph.cull_layers([name]).layers.items()
        if not any(isinstance(layer, QueryLayer) or stored_layer(graph, n) for n, layer in behind):
            return True
    return False


def _reads_one_box(maps: Maps) -> bool:
    """Return whether these map tasks together read just one slice of one stored or loaded array.

    Their plan's count of the bytes read is then exact.
    """
    tree, *others = (tree for stage in maps.stages for tree in stage.input.trees)
    is_source = isinstance(tree, View) and isinstance(tree.source, Source) and not others
    return is_source and all(
        isinstance(at, range) for view in tree.views() for at in view.positions
    )


def _of_dask_chunks(
    source: Source, chunks: Sequence[Sequence[int]], keys: list[ChunkKey] | None
) -> float:
    """Return the bytes that Dask's own tasks decode to load chunks of the stored array ``source``.

    ``chunks`` are its Dask chunk lengths, and ``keys`` the chunks to load, or None for all.
    """
    lengths = []
    for along, stored in zip(chunks, source.edges, strict=True):
        spans = np.cumsum([0, *along])
        last = np.searchsorted(stored, spans[1:])
        first = (np.searchsorted(stored, spans[:-1], "right") - 1).clip(max=last)
        lengths.append(np.diff(spans) if source.sliceable else stored[last] - stored[first])
    if keys is None:
        cells = math.prod(int(along.sum()) for along in lengths)
    else:
        cells = sum(
            math.prod(int(n[i]) for n, i in zip(lengths, key[1:], strict=True)) for key in keys
        )
    return cells * source.dtype.itemsize * source.decoded_ratio


def _of_sample(maps: Maps, run: list[Position] | None) -> float:
    """Estimate the bytes that map tasks decode, by counting those of a sample and scaling up.

    ``run`` has the grid indexes of the tasks to estimate, or is None for all of ``maps``.
    """
    count, plan = len(maps if run is None else run), maps.stages[0].plan
    n_pieces = math.prod(plan.split_shape) // max(math.prod(plan.piece_shape), 1)
    size = min(max(_SAMPLED_PIECES // max(n_pieces, 1), 1), _SAMPLED_TASKS)
    # Steps of the golden ratio keep pace with no period of the splits.
    chosen = {int(count * (n * 0.6180339887 % 1)) for n in range(size)}
    is_chosen = (count <= size or n in chosen for n in range(count))
    positions = itertools.compress(maps if run is None else sorted(run), is_chosen)
    sample = [maps.splits(index) for index in positions]
    decoded = sum(map(_of_task, sample))
    if run is not None or count <= size:
        return decoded * count / max(len(sample), 1)
    # Splits differ in size, so the sample stands for its share of the cells.
    bounds = ([each.bounds for each in split.segments] for task in sample for split in task)
    sampled_cells = sum(math.prod(hi - lo for lo, hi in box) for box in bounds)
    all_cells = sum(
        math.prod(int(np.diff(links.split_edges)[links.used].sum()) for links in stage.plan.links)
        for stage in maps.stages
    )
    return decoded * all_cells / max(sampled_cells, 1)


def _of_task(splits: Sequence[Split]) -> float:
    """Return the bytes that one map task decodes to read the input boxes ``splits``.

    A read that repeats the last one from the same array is not counted again.
    """
    total, latest, splits = 0.0, dict[int, Sequence[Positions]](), carried(splits)
    for turn in schedule(splits, [list(map(pieces, split.segments)) for split in splits]):
        for source, positions, _ in _all_reads([tree for share in turn for tree in share.trees]):
            before = latest.get(id(source))
            if isinstance(source, Source) and not (before and all(map(equal, before, positions))):
                total += _cells(source, positions, before) * source.dtype.itemsize
            latest[id(source)] = positions
    return total


def _all_reads(trees: Sequence[Node]) -> Iterator[NeededRead]:
    """Yield each read of an input array that evaluating the expressions ``trees`` needs.

    That includes the tiles that are read to pick scattered points from.
    """
    yield from reads(trees)
    for points in (each for tree in trees for each in points_in(tree)):
        for tile in points.tiles(points.parts[0].size):
            yield from _all_reads([tile.cells])


def _cells(
    source: Source, positions: Sequence[Positions], before: Sequence[Positions] | None
) -> float:
    """Return how many cells are decoded to read ``positions``, per axis, of a stored array.

    Whole stored chunks count, unless the array can be read in slices. ``before`` has the positions
    of the previous read, whose last chunk is still cached and is free if this read starts in it.
    """
    if source.sliceable:
        return math.prod(map(len, positions))
    edges, extents = source.edges, source.decoded_lengths
    chunks = [chunks_holding(along, at) for along, at in zip(positions, edges, strict=True)]
    cells = math.prod(int(n[numbers].sum()) for n, numbers in zip(extents, chunks, strict=True))
    if before:
        kept = [at.searchsorted(p[-1], "right") - 1 for p, at in zip(before, edges, strict=True)]
        if kept == [numbers[0] for numbers in chunks]:
            cells -= math.prod(int(n[i]) for n, i in zip(extents, kept, strict=True))
    return cells
