"""How a tree's sources lie, summed up as the one chunked array that the planner knows."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dask_sidr.expression.nodes import Cellwise, Concat, Flat, Node, View
from dask_sidr.expression.reading import reads, slab_size
from dask_sidr.expression.sources import DaskChunks, InMemory, edges_of
from dask_sidr.planner.budget import AHEAD_SLABS, Budget, Storage
from dask_sidr.positions import chunk_runs, chunks_holding, union

# Seconds per byte. They only rank plans.
_COPY, _DECODE, _UPSTREAM = 2e-10, 1.2e-9, 3e-9
_UPSTREAM_TASK_SECONDS, _REQUEST_SECONDS = 1e-3, 0.05
_FILE_RUN_SECONDS, _MEMORY_RUN_SECONDS = 2e-5, 5e-8
# An operand that is broadcast this many times, such as a mask, has no say in where to cut.
_MINOR_FROM = 4
# Two chunkings are cut where both have an edge, unless that makes chunks this many times longer.
_MOST_STRETCH = 8


def distinct_cells(node: Node) -> int:
    """How many cells of its largest source a node draws on."""
    if isinstance(node, View):
        return math.prod(len(union([along])) for along in node.positions)
    if isinstance(node, Concat):
        return sum(map(distinct_cells, node.parts))
    return max(map(distinct_cells, _children(node)))


def main_views(tree: Node) -> list[View]:
    """The views that bring new cells all along the tree, and so decide how it is best cut."""
    stored = [view for view in tree.views() if not isinstance(view.source, InMemory | DaskChunks)]
    return list(_unrepeated(tree)) or stored


def _unrepeated(node: Node) -> Iterator[View]:
    if isinstance(node, View):
        yield from [node] if distinct_cells(node) == node.size else []
    for child in _children(node):
        if isinstance(node, Concat) or child.size * _MINOR_FROM > node.size:
            yield from _unrepeated(child)


def _children(node: Node) -> Sequence[Node]:
    return getattr(node, "operands", None) or getattr(node, "parts", ())


def storage_of(trees: Sequence[Node], budget: Budget, upstream_seconds: float) -> Storage:
    """That of a stage's input, which is the first tree. The others are broadcast against it."""
    tree = trees[0]
    main = [v for each in trees if each.size * _MINOR_FROM > tree.size for v in main_views(each)]
    main = main if tree.size else list(tree.views())
    chunked = [view for view in main if not view.source.sliceable]
    edges = _edges([t for t in trees if t.shape == tree.shape], chunked or main, budget)
    itemsize, memory = tree.dtype.itemsize, _memory(trees, budget)
    if any(view.source.fetched for each in trees for view in each.views()):
        # A request that was merged is freed with its last range, and one in transit is copied.
        memory = memory[0] + AHEAD_SLABS * budget.slab_bytes * 3 // 2, memory[1]
    if any(isinstance(view.source, DaskChunks) for view in main):
        n_chunks = math.prod(len(along) - 1 for along in edges)
        seconds = upstream_seconds + n_chunks * _UPSTREAM_TASK_SECONDS
        cost = _UPSTREAM + seconds / max(tree.size * itemsize, 1)
        return Storage(edges, itemsize, False, False, memory[0], cost, operand_bytes=memory[1])
    in_memory = all(isinstance(view.source, InMemory) for view in main)
    run = _MEMORY_RUN_SECONDS if in_memory else _FILE_RUN_SECONDS
    ratio = sum(map(_decoded_bytes, main)) / (tree.size * itemsize) if main and tree.size else 1.0
    cost = _DECODE if chunked else _COPY
    wait = _REQUEST_SECONDS * any(view.source.fetched for view in main)
    return Storage(edges, itemsize, True, not chunked, memory[0], cost, run, ratio, memory[1], wait)


def _decoded_bytes(view: View) -> float:
    source = view.source
    if source.sliceable:
        return view.size * view.dtype.itemsize
    axes = zip(view.positions, edges_of(source), strict=True)
    lengths = [np.diff(edges)[chunks_holding(along, edges)].sum() for along, edges in axes]
    return math.prod(map(int, lengths)) * view.dtype.itemsize * getattr(source, "decoded_ratio", 1)


def _memory(trees: Sequence[Node], budget: Budget) -> tuple[int, int]:
    """What reading takes beside a piece of the first tree: a constant, and bytes for each cell."""
    tree = trees[0]
    while isinstance(tree, Flat) and _in_stored_order(tree.parts[0]):
        tree = tree.parts[0]
    if len(trees) == 1 and isinstance(tree, View) and _is_ascending(tree):
        return tree.source.decode_bytes, 0
    constant, per_cell = 0, 0
    for source, _, views in reads([_one_of_each_part(each) for each in trees]):
        needed = sum(map(distinct_cells, views)) * source.dtype.itemsize
        small = needed <= budget.piece_bytes // _MINOR_FROM
        constant += source.decode_bytes + small * needed
        per_cell += (not small) * len(views) * source.dtype.itemsize
    nodes = [node for each in trees for node in _nodes(_one_of_each_part(each))]
    constant += sum(slab_size(n, budget.piece_bytes)[1] for n in nodes if isinstance(n, Cellwise))
    joined = [node for each in trees for node in _nodes(each) if isinstance(node, Concat)]
    per_cell += 2 * sum(node.dtype.itemsize for node in joined)
    return constant, per_cell + sum(each.dtype.itemsize for each in trees[1:])


def _in_stored_order(node: Node) -> bool:
    """Whether its cells are read as they lie, so that laying axes end to end copies nothing."""
    axes = [a for a in node.axes if a is not None] if isinstance(node, View) else None
    return axes is not None and axes == sorted(axes)


def _is_ascending(view: View) -> bool:
    return all(isinstance(p, range) or (np.diff(p) > 0).all() for p in view.positions)


def _one_of_each_part(node: Node) -> Node:
    """A piece meets few parts of a concatenation, so the largest stands for them all."""
    if isinstance(node, Concat):
        return _one_of_each_part(max(node.parts, key=lambda part: part.size))
    if isinstance(node, Cellwise):
        return Cellwise(tuple(map(_one_of_each_part, node.operands)), node.steps, node.shape)
    if isinstance(node, Flat):
        return replace(node, parts=(_one_of_each_part(node.parts[0]),))
    return node


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in _children(node):
        yield from _nodes(child)


def _edges(trees: Sequence[Node], views: Sequence[View], budget: Budget) -> tuple[np.ndarray, ...]:
    """The edges that all views share if that gives small boxes, and else the coarsest view's."""
    shape, deciding = trees[0].shape, set(map(id, views))
    found = [
        [e for tree in trees for e in _edges_along(tree, a, deciding)] for a in range(len(shape))
    ]
    coarsest = tuple(map(_coarsest, found, shape))
    common = tuple(
        shared if _longest(shared) <= _MOST_STRETCH * _longest(coarse) else coarse
        for along, coarse in zip(found, coarsest, strict=True)
        for shared in [functools.reduce(np.intersect1d, along, coarse)]
    )
    cell_bytes = trees[0].dtype.itemsize + sum(view.dtype.itemsize for view in views[:8])
    fits = 4 * math.prod(map(_longest, common)) * cell_bytes <= budget.memory_bytes
    return common if fits and trees[0].size else coarsest


def _coarsest(several: Sequence[np.ndarray], length: int) -> np.ndarray:
    return min(several, key=len, default=np.array([0, length]))


def _longest(edges: np.ndarray) -> int:
    return int(np.diff(edges).max(initial=0))


def _edges_along(node: Node, axis: int, deciding: set[int]) -> list[np.ndarray]:
    if isinstance(node, View):
        own = node.axes[axis]
        return [_view_edges(node, own)] if id(node) in deciding and own is not None else []
    if isinstance(node, Concat) and node.axis == axis:
        parts = [_coarsest(_edges_along(p, axis, deciding), p.shape[axis]) for p in node.parts]
        return [np.unique(np.concatenate(list(map(np.add, parts, node.edges))))]
    if isinstance(node, Flat):
        inner = axis + (axis > node.axis) * (node.count - 1)
        row = math.prod(node.row_shape) if axis == node.axis else 1
        return [edges * row for edges in _edges_along(node.parts[0], inner, deciding)]
    spanning = (child for child in _children(node) if child.shape[axis] == node.shape[axis])
    return [edges for child in spanning for edges in _edges_along(child, axis, deciding)]


def _view_edges(view: View, axis: int) -> np.ndarray:
    edges = edges_of(view.source)[axis]
    if view.is_whole:
        return edges
    cuts, chunks = chunk_runs(view.positions[axis], edges)
    if len(chunks) <= 2 * len(np.unique(chunks)):
        return cuts
    # The selection keeps coming back to its chunks. Cut only where none is needed on both sides.
    last_run = np.zeros(len(edges), int)
    last_run[chunks] = np.arange(len(chunks))
    done = np.maximum.accumulate(last_run[chunks]) == np.arange(len(chunks))
    return np.append(0, cuts[1:][done])
