"""Finds splits and pieces that several stages can all use.

The stages are laid on common axes: their own if their inputs lie alike, and else those of a stored
array that they all select from. Any cuts give right results. The axes only decide whether the
stages then want the same stored chunks at the same time.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import Cellwise, View
from dask_sidr.expression.storage import main_views
from dask_sidr.graph.common_layout import Edges, Footprint, Sharing
from dask_sidr.graph.stage import Maps, Stage, Wanted
from dask_sidr.planner import memory
from dask_sidr.planner.cost import Estimate
from dask_sidr.planner.stage_plan import estimate_at, plan_from
from dask_sidr.positions import Positions, as_array, ascending, chunk_runs, picked

_MOST_HALVINGS, _PIECE_SIZES = 24, 3
# The Python objects of one stage's walk, which count where a task has many.
_STAGE_BYTES = 2**12


def common_splits(stages: Sequence[Stage], wanted: Wanted) -> Maps | None:
    """Return the fastest map tasks that can read the input once for several queries' passes.

    Return None if no such tasks keep to the memory limits, or if the inputs cannot be aligned.
    ``wanted`` has, by a result's name, the chunks that are needed of it, if not all are.
    """
    if not (stages and all(stage.plan.n_splits for stage in stages)):
        return None
    search = _on_own_axes(stages) or _on_stored_axes(stages)
    fit = search and search.fastest()
    if not (search and fit):
        return None
    peak_bytes = search.map_bytes(fit.estimates)
    stages = [
        replace(stage, plan=plan_from(stage.plan.operator, estimate, peak_bytes))
        for stage, estimate in zip(stages, fit.estimates, strict=True)
    ]
    splits = [stage.splits_for(wanted) for stage in stages]
    # What a task does depends on which results are wanted, so its key must too.
    token = tokenize([stage.name_of("map") for stage in stages], [s and sorted(s) for s in splits])
    pieces = search.piece_edges(fit.edges)
    members = [
        replace(stage, sharing=Sharing(token, n, search.footprints[n], fit.edges, pieces))
        for n, stage in enumerate(stages)
    ]
    return Maps(members, splits)


def _on_own_axes(stages: Sequence[Stage]) -> _Search | None:
    """Set up a search for map tasks that several passes share, if their inputs line up as they are.

    They do if they have one shape, and draw on the same cells of each array that several of them
    read. Otherwise return None.
    """
    shape, seen = stages[0].plan.in_shape, dict[str, set[str]]()
    for stage in stages:
        own = defaultdict(set)
        for view in main_views(stage.input.trees[0]):
            own[view.source.token].add(view.token)
        if stage.plan.in_shape != shape or not all(
            seen.setdefault(s, v) & v for s, v in own.items()
        ):
            return None
    axes = zip(*(stage.plan.storage.edges for stage in stages), strict=True)
    whole = Footprint(tuple(map(range, shape)), tuple(range(len(shape))))
    return _Search(stages, [whole] * len(stages), tuple(min(several, key=len) for several in axes))


def _on_stored_axes(stages: Sequence[Stage]) -> _Search | None:
    """Set up a search for map tasks that several passes share, along one stored array's axes.

    Return None unless there is a stored array from which every pass selects in the stored order.
    """
    for token in sorted(set.intersection(*(stage.stored_tokens for stage in stages))):
        views = [_anchor(stage, token) for stage in stages]
        if all(views):
            anchors = list(filter(None, views))
            footprints = [Footprint(view.positions, view.axes) for view in anchors]
            return _Search(stages, footprints, anchors[0].source.edges)
    return None


def _anchor(stage: Stage, token: str) -> View | None:
    """Return the selection of the stored array ``token`` that a pass's input is computed from.

    Return None unless there is one that has the input's shape and meets the stored chunks in order.
    """
    tree = stage.input.trees[0]
    for node in tree.parts if isinstance(tree, Cellwise) else [tree]:
        whole = node.shape == tree.shape
        if (
            isinstance(node, View)
            and whole
            and node.source.token == token
            and all(map(_meets_chunks_in_turn, node.positions, node.source.edges))
        ):
            return node
    return None


def _meets_chunks_in_turn(positions: Positions, edges: np.ndarray) -> bool:
    """Return whether positions meet the chunks between ``edges`` in ascending order."""
    if isinstance(positions, range):
        return positions.step > 0 or len(chunk_runs(positions, edges)[1]) == 1
    return bool((np.diff(positions) > 0).all())


class _Fit(NamedTuple):
    """Where shared map tasks would cut the input, and what each pass would then cost."""

    edges: Edges
    estimates: list[Estimate]


class _Search:
    """A search for input boxes that suit several passes, so that one map task can serve them all.

    It starts from each pass's own boxes, and halves them until all passes fit in one task.
    """

    def __init__(self, stages: Sequence[Stage], footprints: list[Footprint], chunks: Edges) -> None:
        """Set up a search for input boxes that several passes can read in the same map tasks.

        ``footprints`` says where each input lies on common axes, and ``chunks`` has the chunks'
        edges along those.
        """
        self._stages, self.footprints, self._chunks = stages, footprints, chunks
        self._sliceable = all(stage.plan.storage.sliceable for stage in stages)
        self._memory_bytes = min(stage.budget.memory_bytes for stage in stages)
        own_held = sum(stage.plan.peak_held_bytes for stage in stages)
        self._held_bytes = max(own_held, *(stage.budget.held_bytes for stage in stages))
        leanest = min(range(len(stages)), key=lambda n: math.prod(stages[n].plan.piece_shape))
        lengths = dict(zip(footprints[leanest].axes, stages[leanest].plan.piece_shape, strict=True))
        # Part of a chunk costs as much to decode as the whole.
        self._least = [1 if self._sliceable else _longest(along) for along in chunks]
        self._piece = [max(lengths.get(a, 1), least) for a, least in enumerate(self._least)]

    def fastest(self) -> _Fit | None:
        """Return the fastest way to cut the input for shared map tasks within the memory limits.

        If none fits, tasks are made to read less at a time, and the search is repeated. Return None
        if that fails too.
        """
        for _ in range(_PIECE_SIZES):
            if found := list(filter(None, map(self.fitting, self.starts()))):
                return min(found, key=lambda fit: sum(each.seconds for each in fit.estimates))
            a = max(range(len(self._piece)), key=lambda a: self._piece[a] / self._least[a])
            if self._piece[a] == self._least[a]:
                break
            self._piece[a] = max(self._piece[a] // 4, self._least[a])
        return None

    def starts(self) -> Iterator[Edges]:
        """Yield the first guesses at where to cut the input for map tasks that passes share.

        They are each pass's own cuts, and then the cuts of all passes together, without repeats.
        """
        own = list(map(self._own_edges, self._stages, self.footprints))
        # Those who ask for keyblocks want each of them to need little of the input.
        asked = [edges for edges, s in zip(own, self._stages, strict=True) if s.budget.keyblocks]
        seen = set()
        for several in [*([edges, *asked] for edges in own), own]:
            edges = tuple(ascending(np.concatenate(along)) for along in zip(*several, strict=True))
            if (key := tuple(along.tobytes() for along in edges)) not in seen:
                seen.add(key)
                yield edges

    def _own_edges(self, stage: Stage, at: Footprint) -> Edges:
        """Return the edges of one pass's own input boxes, on the axes that all the passes share.

        ``at`` is where its input lies on those. Cuts as far apart continue over what it does not
        read.
        """
        found = [chunks[[0, -1]] for chunks in self._chunks]
        for a, common in enumerate(at.axes):
            inner = stage.plan.links[a].split_edges[1:-1]
            if common is not None and len(inner):
                along, chunks = at.positions[common], self._chunks[common]
                edges = as_array(picked(along, inner))
                if not self._sliceable and np.isin(inner, stage.plan.storage.edges[a]).all():
                    edges = chunks[np.searchsorted(chunks, edges, "right") - 1]
                longest = int(np.diff(ascending([along[0], *edges, along[-1] + 1])).max())
                edges = ascending(found[common], edges)
                found[common] = self._every(
                    common, edges, max(longest, _longest(chunks) * (not self._sliceable))
                )
        return tuple(found)

    def _every(self, a: int, edges: np.ndarray, length: int) -> np.ndarray:
        """Add edges along axis ``a``, at chunks if possible, so no gap exceeds ``length``."""
        chunks, found = self._chunks[a], [int(edges[0])]
        for end in edges[1:].tolist():
            while end - found[-1] > length:
                at_chunk = int(chunks[np.searchsorted(chunks, found[-1] + length, "right") - 1])
                found.append(at_chunk if at_chunk > found[-1] else found[-1] + length)
            found.append(end)
        return np.array(found)

    def piece_edges(self, edges: Edges) -> Edges:
        """Subdivide the input boxes between ``edges`` into the parts that are read at a time."""
        return tuple(map(self._every, itertools.count(), edges, self._piece))

    def fitting(self, edges: Edges) -> _Fit | None:
        """Halve the input boxes between ``edges`` until shared map tasks fit the memory limits.

        Return the final edges with each pass's costs, or None if halving stops helping.
        """
        best = _Fit(edges, self._estimates(edges))
        for _ in range(_MOST_HALVINGS):
            excess = self._excess(best.estimates)
            if excess <= 0:
                return best
            finer = [_Fit(each, self._estimates(each)) for each in self._halved(best.edges)]
            best = min(finer, key=lambda fit: self._excess(fit.estimates), default=best)
            if self._excess(best.estimates) >= excess:
                break
        return None

    def _halved(self, edges: Edges) -> Iterator[Edges]:
        """Yield for each axis in turn a copy of ``edges`` with the boxes halved along that axis.

        A chunk that must be decoded whole is never divided. An axis that cannot be cut further is
        skipped.
        """
        for a, along in enumerate(edges):
            finer = self._every(a, along, max(_longest(along) // 2, self._least[a]))
            if len(finer) > len(along):
                yield (*edges[:a], finer, *edges[a + 1 :])

    def _estimates(self, edges: Edges) -> list[Estimate]:
        """Return each pass's time and memory if shared map tasks cut the input at ``edges``."""
        pieces, found = self.piece_edges(edges), []
        for stage, at in zip(self._stages, self.footprints, strict=True):
            splits = [along.edges for along in at.cut(edges)]
            piece = [_longest(along.edges) for along in at.cut(pieces)]
            found.append(estimate_at(stage.plan, stage.budget, splits, piece))
        return found

    def map_bytes(self, estimates: Sequence[Estimate]) -> float:
        """Return the peak memory of a map task that serves several passes, given each one's costs.

        The passes take turns with each part that is read, so they share buffers and temporaries.
        """
        reading: dict[frozenset, float] = defaultdict(float)
        for stage, estimate in zip(self._stages, estimates, strict=True):
            sources = frozenset(view.source.token for view in stage.input.views())
            reading[sources] = max(reading[sources], memory.reading_bytes(estimate))
        working = list(map(memory.working_bytes, estimates))
        own = sum(e.map_bytes - memory.reading_bytes(e) for e in estimates) - sum(working)
        # A piece is read for all at once, so a selection from it may be a copy.
        piece = math.prod(self._piece) * max(e.problem.storage.itemsize for e in estimates)
        return own + max(working) + sum(reading.values()) + piece + len(estimates) * _STAGE_BYTES

    def _excess(self, estimates: Sequence[Estimate]) -> float:
        """Return how far passes that share map tasks exceed their memory limits; 0 if they fit.

        The figure is a sum of the logarithms of size over limit.
        """
        sizes = [self.map_bytes(estimates), *(e.reduce_bytes for e in estimates)]
        sizes.append(sum(e.batch_bytes for e in estimates))
        held = sum(e.held_bytes for e in estimates) / self._held_bytes
        return memory.excess(sizes, self._memory_bytes, held)


def _longest(edges: np.ndarray) -> int:
    """Return the length of the longest interval between edges."""
    return int(np.diff(edges).max(initial=1))
