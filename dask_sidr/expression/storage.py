"""Sum up how a tree's sources are stored, as the one chunked array that the planner works with."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dask_sidr.expression.nodes import Cellwise, Concat, Flat, Node, View, find_in
from dask_sidr.expression.points import Points
from dask_sidr.expression.reading import reads, slab_size
from dask_sidr.expression.running import RunningSum, running_sums
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.planner.budget import AHEAD_SLABS, Budget, LookedUp, Storage
from dask_sidr.positions import as_array, ascending, chunk_runs, chunks_holding, clean_cuts, union

# Seconds per byte. They only rank plans.
_COPY, _DECODE, _UPSTREAM = 2e-10, 1.2e-9, 3e-9
_UPSTREAM_TASK_SECONDS, _REQUEST_SECONDS = 1e-3, 0.05
_FILE_RUN_SECONDS, _MEMORY_RUN_SECONDS = 2e-5, 5e-8
# An operand that is broadcast this many times, such as a mask, has no say in where to cut.
_MINOR_FROM = 4
# Two chunkings are cut where both have an edge, unless that makes chunks this many times longer.
_MOST_STRETCH = 8


def distinct_cells(view: View) -> int:
    """Return how many different cells a selection takes from its array, counting repeats once."""
    return math.prod(len(union([along])) for along in view.positions)


def main_views(tree: Node) -> list[View]:
    """Return the selections of source arrays that supply most of an expression's data.

    Their chunks decide where the input is best divided among tasks. Selections that are broadcast
    or repeated, such as masks, are left out. If that leaves none, those of variables in files are
    returned.
    """
    stored = [view for view in tree.views() if not isinstance(view.source, InMemory | DaskChunks)]
    return list(_unrepeated(tree)) or stored


def _unrepeated(node: Node) -> Iterator[View]:
    """Yield an expression's array selections that repeat no cell and are not widely broadcast."""
    if isinstance(node, View) and distinct_cells(node) == node.size:
        yield node
    for child in node.parts[:1] if isinstance(node, RunningSum) else node.parts:
        if isinstance(node, Concat) or child.size * _MINOR_FROM > node.size:
            yield from _unrepeated(child)


def storage_of(trees: Sequence[Node], budget: Budget, upstream_seconds: float) -> Storage:
    """Return the chunking, reading cost and memory needs of a query's input, for the planner.

    The input is the first expression in ``trees``, and the others, such as weights, are broadcast
    against it. ``upstream_seconds`` is the estimated time for Dask to compute any chunks that they
    use.
    """
    storage = _storage(trees, budget, upstream_seconds)
    edges, piece_edges = list(storage.edges), {}
    for a, own in enumerate(storage.edges):
        spanning = (tree for tree in trees if tree.shape[a] == trees[0].shape[a])
        if found := [at for tree in spanning for at in _edges_along(tree, a, None)]:
            edges[a], piece_edges[a] = min(found, key=len), own
            if not storage.sliceable:
                # Of several starts in one chunk, only the nearest to its edge is worth a split.
                edges[a] = ascending(edges[a][np.searchsorted(edges[a], own, "right") - 1])
    looked_up = tuple(each for tree in trees for each in _looked_up(tree) if storage.direct)
    return replace(storage, edges=tuple(edges), piece_edges=piece_edges, looked_up=looked_up)


def _looked_up(node: Node) -> Iterator[LookedUp]:
    """Yield the size and number of the chunks of each Dask array that is an element-wise operand.

    Such an array is, for example, the climatology that an anomaly subtracts. An item also says how
    often, along each axis, the expression ``node`` passes from one of those chunks to the next.
    """
    if isinstance(node, Cellwise):
        yield from (each for part in node.parts for each in _looked_up(part))
    elif isinstance(node, View) and isinstance(node.source, DaskChunks) and node.size:
        edges = node.source.edges
        one_run = np.array([0, 1]), np.array([0])
        runs = [
            one_run if a is None else chunk_runs(node.positions[a], edges[a]) for a in node.axes
        ]
        yield LookedUp(
            math.prod(map(_longest, edges)) * node.dtype.itemsize,
            tuple(len(np.unique(numbers)) for _, numbers in runs),
            # A mean would hide how quickly chunks change outside one long run, such as a baseline.
            tuple(1 / float(np.median(np.diff(cuts))) for cuts, _ in runs),
        )


def _storage(trees: Sequence[Node], budget: Budget, upstream_seconds: float) -> Storage:
    """Return the chunking, reading cost and memory needs of a query's input expressions.

    ``upstream_seconds`` is the estimated time for Dask to compute any chunks that they use. Unlike
    `storage_of`, this ignores that a running sum can start only at certain indexes.
    """
    tree = trees[0]
    main = [v for each in trees if each.size * _MINOR_FROM > tree.size for v in main_views(each)]
    main = main if tree.size else list(tree.views())
    chunked = [view for view in main if not view.source.sliceable]
    edges = _edges([t for t in trees if t.shape == tree.shape], chunked or main, budget)
    itemsize = tree.dtype.itemsize
    fixed, per_cell = _memory(trees, budget)
    if any(view.source.fetched for view in find_in(trees, View)):
        # A request that was merged is freed with its last range, and one in transit is copied.
        fixed += AHEAD_SLABS * budget.slab_bytes * 3 // 2
    if any(isinstance(view.source, DaskChunks) for view in main):
        n_chunks = math.prod(len(along) - 1 for along in edges)
        seconds = upstream_seconds + n_chunks * _UPSTREAM_TASK_SECONDS
        cost = _UPSTREAM + seconds / max(tree.size * itemsize, 1)
        return Storage(edges, itemsize, False, False, fixed, cost, operand_bytes=per_cell)
    in_memory = all(isinstance(view.source, InMemory) for view in main)
    run = _MEMORY_RUN_SECONDS if in_memory else _FILE_RUN_SECONDS
    ratio = sum(map(_decoded_bytes, main)) / (tree.size * itemsize) if main and tree.size else 1.0
    cost = _DECODE if chunked else _COPY
    wait = _REQUEST_SECONDS * any(view.source.fetched for view in main)
    return Storage(edges, itemsize, True, not chunked, fixed, cost, run, ratio, per_cell, wait)


def _decoded_bytes(view: View) -> float:
    """Return how many bytes are decoded to read a selection of an array.

    Whole chunks are counted, unless parts of a chunk can be read on their own.
    """
    source = view.source
    if source.sliceable:
        return view.size * view.dtype.itemsize
    axes = zip(view.positions, source.edges, strict=True)
    lengths = [np.diff(edges)[chunks_holding(along, edges)].sum() for along, edges in axes]
    return math.prod(map(int, lengths)) * view.dtype.itemsize * getattr(source, "decoded_ratio", 1)


def _memory(trees: Sequence[Node], budget: Budget) -> tuple[int, int]:
    """Estimate the working memory to evaluate expressions: fixed bytes, and bytes per cell read.

    Both are in addition to the values of the first expression.
    """
    tree = trees[0]
    while isinstance(tree, Flat) and _in_stored_order(tree.parts[0]):
        tree = tree.parts[0]
    if len(trees) == 1 and isinstance(tree, View) and _is_ascending(tree):
        return tree.source.decode_bytes, 0
    typical = list(map(_one_of_each_part, trees))
    constant = sum(slab_size(node, budget.piece_bytes)[1] for node in find_in(typical, Cellwise))
    per_cell = 2 * sum(node.dtype.itemsize for node in find_in(trees, Concat))
    for source, _, views in reads(typical):
        needed = sum(map(distinct_cells, views)) * source.dtype.itemsize
        small = needed <= budget.piece_bytes // _MINOR_FROM
        constant += source.decode_bytes + small * needed
        per_cell += (not small) * len(views) * source.dtype.itemsize
    for node in find_in(trees, RunningSum):
        # Each wanted cell of a strided selection brings the cells that it adds up.
        cells = 1 if node.is_unbroken else len(node.from_checkpoints().cells) / len(node.wanted)
        per_cell += math.ceil(2 * cells * node.dtype.itemsize)
    for points in find_in(typical, Points, not_below=Points):
        fixed, per_tile_cell = _memory(points.parts, budget)
        chunk = 1 if points.sliceable else math.prod(map(_longest, points.edges))
        tile = min(max(chunk, budget.piece_bytes // points.dtype.itemsize), points.parts[0].size)
        constant += fixed + tile * (per_tile_cell + points.dtype.itemsize)
        per_cell += 2 * points.dtype.itemsize
    return constant, per_cell + sum(each.dtype.itemsize for each in trees[1:])


def _in_stored_order(node: Node) -> bool:
    """Return whether an expression is a plain selection of one array, with no transposition."""
    if not isinstance(node, View):
        return False
    axes = [a for a in node.axes if a is not None]
    return axes == sorted(axes)


def _is_ascending(view: View) -> bool:
    """Return whether every list of indexes in a selection ascends, so that a read needs no copy."""
    return all(isinstance(p, range) or (np.diff(p) > 0).all() for p in view.positions)


def _one_of_each_part(node: Node) -> Node:
    """Return an expression with each concatenation replaced by the largest array that it joins.

    One read meets few of those arrays, so for an estimate of memory the largest stands for them
    all.
    """
    if isinstance(node, Concat):
        return _one_of_each_part(max(node.parts, key=lambda part: part.size))
    return node if isinstance(node, View | Points) else node.with_parts(_one_of_each_part)


def _edges(trees: Sequence[Node], views: Sequence[View], budget: Budget) -> tuple[np.ndarray, ...]:
    """Return the chunk boundaries along each axis at which to divide expressions among tasks.

    ``views`` are the selections of source arrays whose chunks count. The result has the boundaries
    that they all share if the boxes between those fit in memory, and otherwise those of the one
    with the fewest chunks.
    """
    shape, deciding = trees[0].shape, set(map(id, views))
    room = room_for_points(trees[0], budget)
    found = [
        [e for tree in trees for e in _edges_along(tree, a, deciding, room)]
        for a in range(len(shape))
    ]
    coarsest = tuple(map(_coarsest, found, shape))
    common = tuple(map(_common, found, coarsest))
    cell_bytes = trees[0].dtype.itemsize + sum(view.dtype.itemsize for view in views[:8])
    fits = 4 * math.prod(map(_longest, common)) * cell_bytes <= budget.memory_bytes
    return common if fits and trees[0].size else coarsest


def room_for_points(tree: Node, budget: Budget) -> float:
    """Return how many cells of a pointwise selection fit in one read, given a memory budget."""
    return budget.memory_bytes / (8 * tree.dtype.itemsize)


def _common(several: Sequence[np.ndarray], coarsest: np.ndarray) -> np.ndarray:
    """Return the chunk boundaries that all of ``several`` chunkings of an axis share.

    ``coarsest`` is the chunking with the fewest chunks. It is returned instead if the shared
    boundaries would make far longer chunks.
    """
    others = (edges for edges in several if edges is not coarsest)
    shared = functools.reduce(
        functools.partial(np.intersect1d, assume_unique=True), others, coarsest
    )
    return shared if _longest(shared) <= _MOST_STRETCH * _longest(coarsest) else coarsest


def _coarsest(several: Sequence[np.ndarray], length: int) -> np.ndarray:
    """Return the shortest of several arrays of chunk boundaries, or ``[0, length]`` for none."""
    return min(several, key=len, default=np.array([0, length]))


def _longest(edges: np.ndarray) -> int:
    """Return the length of the longest chunk, given the chunks' boundaries along an axis."""
    return int(np.diff(edges).max(initial=0))


def _edges_along(
    node: Node, axis: int, deciding: set[int] | None, room: float = math.inf
) -> list[np.ndarray]:
    """Return the chunk boundaries along an expression's axis, one array for each of some inputs.

    ``deciding`` has the ``id`` of each of those inputs, which are leaves of the expression. If it
    is None, return instead for each running sum along that axis the indexes at which it can start.
    In a pointwise selection, points that share chunks are kept together while they have no more
    than ``room`` cells.
    """
    if deciding is None and not running_sums(node):
        return []
    if isinstance(node, RunningSum):
        return _edges_of_sums(node, node.axes[axis], deciding)
    if isinstance(node, View):
        own = node.axes[axis]
        return [_view_edges(node, own)] if id(node) in (deciding or ()) and own is not None else []
    if isinstance(node, Points):
        if (own := node.kept[axis]) is not None:
            return _edges_along(node.parts[0], own, deciding, room)
        decides = not (deciding or set()).isdisjoint(map(id, node.views()))
        return [node.edges_along(axis, room)] if decides else []
    if isinstance(node, Concat) and node.axis == axis:
        parts = [
            _coarsest(_edges_along(p, axis, deciding, room), p.shape[axis]) for p in node.parts
        ]
        return [ascending(np.concatenate(list(map(np.add, parts, node.edges))))]
    if isinstance(node, Flat):
        inner = axis + (axis > node.axis) * (node.count - 1)
        row = math.prod(node.row_shape) if axis == node.axis else 1
        return [edges * row for edges in _edges_along(node.parts[0], inner, deciding)]
    spanning = (child for child in node.parts if child.shape[axis] == node.shape[axis])
    return [edges for child in spanning for edges in _edges_along(child, axis, deciding, room)]


def _edges_of_sums(
    node: RunningSum, axis: int | None, deciding: set[int] | None
) -> list[np.ndarray]:
    """Return the chunk boundaries of a running sum's inputs, as indexes into its selected result.

    ``axis`` is an axis of the summed values, or None for an added one, which has no boundaries.
    ``deciding`` has the ``id`` of each input whose chunks count. If it is None, return instead the
    indexes at which summing can start.
    """
    if axis != node.axis:
        return [] if axis is None else _edges_along(node.parts[0], axis, deciding)
    if deciding is None:
        found = [np.union1d(node.starts, node.checkpoints[node.checkpoints <= node.cells[-1]])]
    else:
        cells = as_array(node.cells)
        found = [cells[at[:-1]] for at in _edges_along(node.parts[0], axis, deciding)]
    return [chunk_runs(node.wanted, np.append(at, node.cells[-1] + 1))[0] for at in found]


def _view_edges(view: View, axis: int) -> np.ndarray:
    """Return the offsets in a selection at which it enters another chunk of its source array.

    ``axis`` is an axis of that array. If the selection keeps coming back to its chunks, only
    offsets with no chunk needed on both sides are returned.
    """
    edges = view.source.edges[axis]
    if view.is_whole:
        return edges
    cuts, chunks = chunk_runs(view.positions[axis], edges)
    if len(chunks) <= 2 * len(ascending(chunks)):
        return cuts
    # The selection keeps coming back to its chunks. Cut only where none is needed on both sides.
    return cuts[clean_cuts(chunks[:, None])]
