"""Finds splits and pieces that several stages can all use.

The stages are laid on common axes: their own if their inputs lie alike, and else those of a stored
array that they all select from. Any cuts give right results. The axes only decide whether the
stages then want the same stored chunks at the same time.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_sidr.expression.nodes import Cellwise, View
from dask_sidr.expression.positions import Positions, as_array, chunk_runs
from dask_sidr.expression.sources import edges_of
from dask_sidr.expression.storage import main_views
from dask_sidr.graph.stage import Stage
from dask_sidr.planner import memory
from dask_sidr.planner.cost import Estimate
from dask_sidr.planner.stage_plan import StagePlan, estimate_at, plan_from
from dask_sidr.tasks.fragments import Position

Edges = tuple[np.ndarray, ...]
_MOST_HALVINGS, _PIECE_SIZES = 24, 3
# The Python objects of one stage's walk, which count where a task has many.
_STAGE_BYTES = 2**12


class Footprint(NamedTuple):
    """A stage's input on the common axes: its positions along each, and which is each own axis."""

    positions: tuple[Positions, ...]
    axes: tuple[int | None, ...]

    def cut(self, a: int, edges: Edges) -> tuple[np.ndarray, np.ndarray]:
        """Along one own axis: where common edges fall, and the interval of each part."""
        common = self.axes[a]
        if common is None:
            return np.array([0, 1]), np.array([0])
        return chunk_runs(self.positions[common], edges[common])

    def corner(self, edges: Edges) -> Position:
        """The interval of its first cell along each common axis."""
        pairs = zip(self.positions, edges, strict=True)
        return tuple(int(np.searchsorted(along, at[0], "right")) - 1 for at, along in pairs)


@dataclass(frozen=True, eq=False)
class CommonSplits:
    """The edges of splits and pieces on the common axes, and each stage's plan for them."""

    footprints: Sequence[Footprint]
    split_edges: Edges
    piece_edges: Edges
    plans: Sequence[StagePlan]

    @cached_property
    def _boxes(self) -> list[tuple[Position, list[np.ndarray]]]:
        return [
            (
                at.corner(self.split_edges),
                [at.cut(a, self.split_edges)[1] for a in range(len(at.axes))],
            )
            for at in self.footprints
        ]

    def box_of(self, member: int, split: Position) -> Position:
        corner, intervals = self._boxes[member]
        box = list(corner)
        for common, along, number in zip(
            self.footprints[member].axes, intervals, split, strict=True
        ):
            if common is not None:
                box[common] = int(along[number])
        return tuple(box)

    @cached_property
    def members(self) -> dict[Position, list[tuple[int, Position]]]:
        """For each box, the stages that have a split in it, with that split."""
        found = defaultdict(list)
        for member, plan in enumerate(self.plans):
            for split in itertools.product(*(links.used.tolist() for links in plan.links)):
                found[self.box_of(member, split)].append((member, split))
        return dict(found)


def stored_tokens(stage: Stage) -> set[str]:
    """The stored arrays that make up most of what a stage reads."""
    trees = [each.tree for each in stage.inputs if each.shape == stage.input.shape]
    views = [view for tree in trees if tree.size for view in main_views(tree)]
    return {view.source.token for view in views if getattr(view.source, "files", None)}


def common_splits(stages: Sequence[Stage]) -> CommonSplits | None:
    """The quickest that keep to every stage's limits, if there are any."""
    laid = _on_own_axes(stages) or _on_stored_axes(stages)
    if laid is None or not all(stage.plan.n_splits for stage in stages):
        return None
    search = _Search(stages, *laid)
    while not (found := [fit for start in search.starts() if (fit := search.fitting(start))]):
        if not search.shrink_pieces():
            return None
    edges, estimates = min(found, key=lambda result: sum(e.seconds for e in result[1]))
    peak_bytes = search.map_bytes(estimates)
    plans = [
        plan_from(stage.plan.operator, estimate, peak_bytes)
        for stage, estimate in zip(stages, estimates, strict=True)
    ]
    return CommonSplits(laid[0], edges, search.piece_edges(edges), plans)


def _on_own_axes(stages: Sequence[Stage]) -> tuple[list[Footprint], Edges] | None:
    """For inputs that draw on the same cells of each source that they share."""
    shape, seen = stages[0].input.shape, dict[str, set[str]]()
    for stage in stages:
        own = defaultdict(set)
        for view in main_views(stage.input.tree):
            own[view.source.token].add(view.token)
        if stage.input.shape != shape or not all(seen.setdefault(s, v) & v for s, v in own.items()):
            return None
    axes = zip(*(stage.plan.storage.edges for stage in stages), strict=True)
    whole = Footprint(tuple(map(range, shape)), tuple(range(len(shape))))
    return [whole] * len(stages), tuple(min(several, key=len) for several in axes)


def _on_stored_axes(stages: Sequence[Stage]) -> tuple[list[Footprint], Edges] | None:
    """For different selections from one source, each in the order in which it is stored."""
    for token in sorted(set.intersection(*map(stored_tokens, stages))):
        views = [_anchor(stage, token) for stage in stages]
        if all(views):
            anchors = list(filter(None, views))
            return [Footprint(v.positions, v.axes) for v in anchors], edges_of(anchors[0].source)
    return None


def _anchor(stage: Stage, token: str) -> View | None:
    tree = stage.input.tree
    for node in tree.operands if isinstance(tree, Cellwise) else [tree]:
        whole = node.shape == tree.shape
        if (
            isinstance(node, View)
            and whole
            and node.source.token == token
            and all(map(_meets_chunks_in_turn, node.positions, edges_of(node.source)))
        ):
            return node
    return None


def _meets_chunks_in_turn(positions: Positions, edges: np.ndarray) -> bool:
    if isinstance(positions, range):
        return positions.step > 0 or len(chunk_runs(positions, edges)[1]) == 1
    return bool((np.diff(positions) > 0).all())


class _Search:
    """Starts from each stage's own splits, and halves them until all stages fit in one task."""

    def __init__(self, stages: Sequence[Stage], footprints: list[Footprint], chunks: Edges) -> None:
        self._stages, self._footprints, self._chunks = stages, footprints, chunks
        self._sliceable = all(stage.plan.storage.sliceable for stage in stages)
        self._memory_bytes = min(stage.budget.memory_bytes for stage in stages)
        own_held = sum(stage.plan.peak_held_bytes for stage in stages)
        self._held_bytes = max(own_held, *(stage.budget.held_bytes for stage in stages))
        leanest = min(range(len(stages)), key=lambda n: math.prod(stages[n].plan.piece_shape))
        lengths = dict(zip(footprints[leanest].axes, stages[leanest].plan.piece_shape, strict=True))
        # Part of a chunk costs as much to decode as the whole.
        self._least = [1 if self._sliceable else _longest(along) for along in chunks]
        self._piece = [max(lengths.get(a, 1), least) for a, least in enumerate(self._least)]
        self._tries = _PIECE_SIZES

    def shrink_pieces(self) -> bool:
        """Read less at a time from now on, if that can be done."""
        a = max(range(len(self._piece)), key=lambda a: self._piece[a] / self._least[a])
        before, self._piece[a] = self._piece[a], max(self._piece[a] // 4, self._least[a])
        self._tries -= 1
        return self._piece[a] < before and self._tries > 0

    def starts(self) -> Iterator[Edges]:
        own = list(map(self._own_edges, self._stages, self._footprints))
        # Those who ask for keyblocks want each of them to need little of the input.
        asked = [edges for edges, s in zip(own, self._stages, strict=True) if s.budget.keyblocks]
        seen = set()
        for several in [*([edges, *asked] for edges in own), own]:
            edges = tuple(np.unique(np.concatenate(along)) for along in zip(*several, strict=True))
            if (key := tuple(along.tobytes() for along in edges)) not in seen:
                seen.add(key)
                yield edges

    def _own_edges(self, stage: Stage, at: Footprint) -> Edges:
        """A stage's splits, continued at their length over what it does not read."""
        found = [chunks[[0, -1]] for chunks in self._chunks]
        for a, common in enumerate(at.axes):
            inner = stage.plan.links[a].split_edges[1:-1]
            if common is not None and len(inner):
                along, chunks = at.positions[common], self._chunks[common]
                edges = _at(along, inner)
                if not self._sliceable and np.isin(inner, stage.plan.storage.edges[a]).all():
                    edges = chunks[np.searchsorted(chunks, edges, "right") - 1]
                longest = int(np.diff(np.unique([along[0], *edges, along[-1] + 1])).max())
                edges = np.union1d(found[common], edges)
                found[common] = self._every(
                    common, edges, max(longest, _longest(chunks) * (not self._sliceable))
                )
        return tuple(found)

    def _every(self, a: int, edges: np.ndarray, length: int) -> np.ndarray:
        """Edges with more between them, at most ``length`` apart, at chunks' edges if they can."""
        chunks, found = self._chunks[a], [int(edges[0])]
        for end in edges[1:].tolist():
            while end - found[-1] > length:
                at_chunk = int(chunks[np.searchsorted(chunks, found[-1] + length, "right") - 1])
                found.append(at_chunk if at_chunk > found[-1] else found[-1] + length)
            found.append(end)
        return np.array(found)

    def piece_edges(self, edges: Edges) -> Edges:
        return tuple(map(self._every, itertools.count(), edges, self._piece))

    def fitting(self, edges: Edges) -> tuple[Edges, list[Estimate]] | None:
        estimates = self._estimates(edges)
        for _ in range(_MOST_HALVINGS):
            if (excess := self._excess(estimates)) <= 0:
                return edges, estimates
            finer = [(self._estimates(each), each) for each in self._halved(edges)]
            estimates, edges = min(
                finer, key=lambda f: self._excess(f[0]), default=(estimates, edges)
            )
            if self._excess(estimates) >= excess:
                break
        return None

    def _halved(self, edges: Edges) -> Iterator[Edges]:
        """Never into parts of a chunk, which would decode it twice."""
        for a, along in enumerate(edges):
            finer = self._every(a, along, max(_longest(along) // 2, self._least[a]))
            if len(finer) > len(along):
                yield (*edges[:a], finer, *edges[a + 1 :])

    def _estimates(self, edges: Edges) -> list[Estimate]:
        pieces, found = self.piece_edges(edges), []
        for stage, at in zip(self._stages, self._footprints, strict=True):
            axes = range(len(at.axes))
            piece = [_longest(at.cut(a, pieces)[0]) for a in axes]
            found.append(
                estimate_at(stage.plan, stage.budget, [at.cut(a, edges)[0] for a in axes], piece)
            )
        return found

    def map_bytes(self, estimates: Sequence[Estimate]) -> float:
        """The stages take turns with their slabs, and with each piece of a source."""
        reading: dict[frozenset, float] = defaultdict(float)
        for stage, estimate in zip(self._stages, estimates, strict=True):
            sources = frozenset(v.source.token for each in stage.inputs for v in each.tree.views())
            reading[sources] = max(reading[sources], memory.reading_bytes(estimate))
        working = list(map(memory.working_bytes, estimates))
        own = sum(e.map_bytes - memory.reading_bytes(e) for e in estimates) - sum(working)
        # A piece is read for all at once, so a selection from it may be a copy.
        piece = math.prod(self._piece) * max(e.problem.storage.itemsize for e in estimates)
        return own + max(working) + sum(reading.values()) + piece + len(estimates) * _STAGE_BYTES

    def _excess(self, estimates: Sequence[Estimate]) -> float:
        ratios = [self.map_bytes(estimates), *(e.reduce_bytes for e in estimates)]
        ratios = [size / self._memory_bytes for size in ratios]
        ratios.append(sum(e.held_bytes for e in estimates) / self._held_bytes)
        return sum(math.log(ratio) for ratio in ratios if ratio > 1)


def _at(positions: Positions, index: np.ndarray) -> np.ndarray:
    if isinstance(positions, range):
        return positions.start + positions.step * index
    return as_array(positions)[index]


def _longest(edges: np.ndarray) -> int:
    return int(np.diff(edges).max(initial=1))
