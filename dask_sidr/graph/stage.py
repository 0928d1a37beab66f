"""One planned reduction, as tasks. Each is made on demand and carries only its own part."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from dask_sidr.operators.reducer import NewOutputBuffer, Reducer
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.stage_plan import StagePlan
from dask_sidr.tasks.fragments import Position, share
from dask_sidr.tasks.fusion import Fusion
from dask_sidr.tasks.inputs import (
    ChunkFeed,
    ChunkGrid,
    Feed,
    Input,
    SideFeed,
    SourceFeed,
    chunks_along,
)
from dask_sidr.tasks.mapping import Split, map_split
from dask_sidr.tasks.reducing import Keyblock, combine, reduce_keyblock
from dask_sidr.tasks.walk import Segment

# The default of distributed.scheduler.rootish-taskgroup-dependencies.
_ROOTISH_BELOW = 5


class _Unfused(Task):
    """Fusion would rename the keys by which jobs know their tasks."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


class _Read(_Unfused):
    """Marked as a root, so that Dask queues it rather than reading far ahead."""

    __slots__ = ()

    @property
    def data_producer(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Side:
    """A second Dask array that maps consult, with the axes that group the input's cells onto it."""

    input: Input
    axes: tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """With ``fusion``, its chunks are a later query's partial state, and not its own result."""

    token: str
    budget: Budget
    plan: StagePlan
    reducer: Reducer
    input: Input
    side: Side | None
    drop: tuple[int, ...]
    fusion: Fusion | None = None
    # Many tasks share each axis's part, so it is worked out once.
    _parts: dict[tuple, Any] = field(default_factory=dict, init=False)

    def name(self, kind: str) -> str:
        return f"sidr-{kind}-{self.token}"

    @property
    def dtype(self) -> np.dtype:
        return (self.fusion or self.reducer).dtype

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        """One for each keyblock, less the dropped axes, plus the operator's."""
        lengths = (
            self.fusion.n_records(a, at.block_edges) if self.fusion else np.diff(at.block_edges)
            for a, at in enumerate(self.plan.links)
            if a not in self.drop
        )
        return (*(tuple(n.tolist()) for n in lengths), *((n,) for n in self.reducer.extra))

    def splits_of(self, block: Position) -> list[list[int]]:
        """Along each axis, the splits that a keyblock needs."""
        return [links.splits_of(b) for links, b in zip(self.plan.links, block, strict=True)]

    def tree(self, block: Position) -> list[int]:
        fan_ins = (int(links.fan_in[b]) for links, b in zip(self.plan.links, block, strict=True))
        return self.plan.tree(math.prod(fan_ins))

    def map_task(self, key: tuple, split: Position) -> Task:
        segments = tuple(self._once(self._segment, a, s) for a, s in enumerate(split))
        feed, side = self._feed(split, segments), self._side_feed(split)
        buffer = self._buffer(self._once(self._fed, *at) for at in enumerate(split))
        plan = self.plan
        spec = Split(segments, feed, side, self.reducer, buffer, plan.raw, plan.slab_bytes)
        keys = [*feed.keys, *(side.grid.keys if side else ())]
        return (_Unfused if keys else _Read)(key, map_split, spec, *map(TaskRef, keys))

    def cut_task(self, key: tuple, split: Position, block: Position) -> Task:
        needed = [TaskRef((self.name("map"), *split))]
        if self.plan.n_splits < _ROOTISH_BELOW:
            # Dask takes many tasks on so few inputs for roots, and sends them to any worker, with
            # all of the map's output. A layer that depends on itself is never taken for roots.
            fed = (links.blocks_of(s) for links, s in zip(self.plan.links, split, strict=True))
            first, last = zip(*((blocks[0], blocks[-1]) for blocks in fed), strict=True)
            if block == last != first:
                needed.append(TaskRef((self.name("cut"), *split, *first)))
        return _Unfused(key, share, block, *needed)

    def combine_task(self, key: tuple, block: Position, level: int, place: int) -> Task:
        first = place * self.plan.arity
        below = self._inputs(block, level - 1, first, first + self.plan.arity)
        return _Unfused(key, combine, self.reducer, block, *below)

    def reduce_task(self, key: tuple, block: Position) -> Task:
        plan = self.plan
        axes, bounds = zip(
            *(self._once(self._side_of, *at) for at in enumerate(block)), strict=True
        )
        work = self.reducer, self._buffer(bounds), plan.raw, plan.slab_bytes
        spec = Keyblock(block, axes, bounds, *work, self.drop)
        top = len(self.tree(block)) - 1
        return _Unfused(key, reduce_keyblock, spec, *self._inputs(block, top, 0, plan.arity))

    def _inputs(self, block: Position, level: int, lo: int, hi: int) -> list[TaskRef]:
        """Some of the tasks at one level of a keyblock's tree; level 0 has its splits."""
        places = range(lo, min(hi, self.tree(block)[level]))
        if level:
            return [TaskRef((self.name("combine"), *block, level, place)) for place in places]
        splits = itertools.islice(itertools.product(*self.splits_of(block)), lo, hi)
        if self.plan.separate:
            return [TaskRef((self.name("cut"), *split, *block)) for split in splits]
        return [TaskRef((self.name("map"), *split)) for split in splits]

    def _once(self, make: Any, axis: int, position: int) -> Any:
        key = make.__name__, axis, position
        if key not in self._parts:
            self._parts[key] = make(axis, position)
        return self._parts[key]

    def _bounds(self, a: int, split: int) -> tuple[int, int]:
        lo, hi = self.plan.links[a].split_edges[split : split + 2].tolist()
        return lo, hi

    def _fed(self, a: int, split: int) -> tuple[int, int]:
        """The stretch of output that the split's keyblocks span."""
        links = self.plan.links[a]
        blocks = links.blocks_of(split)
        return int(links.block_edges[blocks[0]]), int(links.block_edges[blocks[-1] + 1])

    def _buffer(self, bounds: Iterable[tuple[int, int]]) -> NewOutputBuffer:
        return self.fusion.buffer(bounds) if self.fusion else self.reducer.buffer

    def _side_of(self, a: int, block: int) -> tuple:
        lo, hi = self.plan.links[a].block_edges[block : block + 2].tolist()
        return self.plan.axes[a].for_outputs(lo, hi), (lo, hi)

    def _segment(self, a: int, split: int) -> Segment:
        plan, source, (lo, hi) = self.plan, self.input.source, self._bounds(a, split)
        edges = self.input.edges[a]
        inner = edges[np.searchsorted(edges, lo) : np.searchsorted(edges, hi)]
        return Segment(
            groups=plan.axes[a].for_inputs(lo, hi),
            chunk_edges=np.union1d(inner, [lo, hi]),
            block_length=plan.keyblock_shape[a],
            piece_length=plan.piece_shape[a],
            sliceable=bool(source and source.sliceable),
            scattered=plan.axes[a].scattered,
        )

    def _feed(self, split: Position, segments: tuple[Segment, ...]) -> Feed:
        if self.input.source:
            return SourceFeed(self.input.source.crop(tuple(slice(*s.bounds) for s in segments)))
        axes = tuple(self._once(self._chunks, *at) for at in enumerate(split))
        grid = ChunkGrid(self.input.token, self.input.dtype, axes)
        return ChunkFeed(grid, tuple(segment.bounds[0] for segment in segments))

    def _chunks(self, a: int, split: int) -> np.ndarray:
        """The Dask chunks in which the split's groups have cells."""
        edges, (lo, hi) = self.input.edges[a], self._bounds(a, split)
        limits = np.searchsorted(edges, lo, "right") - 1, np.searchsorted(edges, hi)
        used = self._once(self._used_chunks, a, 0)
        return chunks_along(edges, used[slice(*np.searchsorted(used, limits))])

    def _used_chunks(self, a: int, _: int) -> np.ndarray:
        return self.plan.axes[a].used(self.input.edges[a])

    def _side_feed(self, split: Position) -> SideFeed | None:
        if self.side is None:
            return None
        axes, chunks = zip(*(self._once(self._beside, *at) for at in enumerate(split)), strict=True)
        return SideFeed(ChunkGrid(self.side.input.token, self.side.input.dtype, chunks), axes)

    def _beside(self, a: int, split: int) -> tuple:
        assert self.side is not None
        axis, edges, bounds = self.side.axes[a], self.side.input.edges[a], self._bounds(a, split)
        numbers = np.searchsorted(edges, axis.touching(*bounds).outputs, "right") - 1
        return axis.for_inputs(*bounds), chunks_along(edges, np.unique(numbers))
