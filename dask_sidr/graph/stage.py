"""One planned reduction, as tasks. Each is made on demand and carries only its own part."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import Node
from dask_sidr.expression.positions import normalised, shifted
from dask_sidr.expression.reading import cropped, dask_keys
from dask_sidr.graph.inputs import Input
from dask_sidr.operators.reducer import NewOutputBuffer, Reducer
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.groups import Groups, spread
from dask_sidr.planner.stage_plan import StagePlan
from dask_sidr.tasks.fragments import Position, share
from dask_sidr.tasks.fusion import Fusion
from dask_sidr.tasks.mapping import Split, map_splits, reads_in_place
from dask_sidr.tasks.reducing import Keyblock, combine, map_and_reduce, reduce_keyblock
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
class Stage:
    """One pass over an input.

    Attributes
    ----------
    inputs
        The values, and then the operator's further inputs, which broadcast against them.
    earlier
        For an operator that goes in passes, the result of the pass before.
    fusion
        If set, the stage's chunks are a later query's partial state, and not its own result.
    shared
        If other stages share its maps: their layer, and this stage's number among them.
    planned_splits
        If its keyblocks are bundles: along each axis, where the splits of their members start.
    """

    token: str
    budget: Budget
    plan: StagePlan
    reducer: Reducer
    inputs: tuple[Input, ...]
    earlier: Input | None
    drop: tuple[int, ...]
    fusion: Fusion | None = None
    shared: tuple[Any, int] | None = None
    planned_splits: tuple[np.ndarray, ...] = ()
    # Many tasks share each axis's part, so it is worked out once.
    _parts: dict[tuple, Any] = field(default_factory=dict, init=False)

    def name(self, kind: str) -> str:
        if self.shared and kind != "reduce":
            layer, member = self.shared
            return layer.name if kind == "map" else f"{layer.name.replace('map', kind)}{member:x}"
        return f"sidr-{kind}-{self.token if kind == 'reduce' else self._work_token}"

    @cached_property
    def _work_token(self) -> str:
        """One result can be tuned in two ways, whose maps must not be taken for each other."""
        return tokenize(self.token, self.plan.signature) if self.plan.untuned else self.token

    @property
    def input(self) -> Input:
        return self.inputs[0]

    @property
    def all_inputs(self) -> tuple[Input, ...]:
        return (*self.inputs, self.earlier) if self.earlier else self.inputs

    @property
    def obstacles(self) -> list[str]:
        """The steps that keep stored data from being read in place."""
        sources = (view.source for each in self.inputs for view in each.tree.views())
        return sorted({name for source in sources if (name := getattr(source, "obstacle", None))})

    @property
    def dask_names(self) -> set[str]:
        return {name for each in self.all_inputs for name in each.dask_names}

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

    def split(self, index: Position) -> Split:
        segments = tuple(self._once(self._segment, *at) for at in enumerate(index))
        cells = [shifted(segment.used, segment.bounds[0]) for segment in segments]
        values, *others = (each.tree for each in self.inputs)
        trees = values.select(cells), *(tree.select_within(cells) for tree in others)
        buffer = self._buffer(self._once(self._fed, *at) for at in enumerate(index))
        sizes = (
            self.plan.raw,
            self.plan.slab_bytes,
            self.budget.piece_bytes,
            self.plan.storage.direct,
        )
        split = Split(segments, trees, self._earlier(segments), self.reducer, buffer, *sizes)
        if self.planned_splits:
            pairs = zip(self.planned_splits, segments, strict=True)
            count = math.prod(int(np.ptp(np.searchsorted(at, s.bounds))) for at, s in pairs)
            return replace(split, count=count)
        if not self.shared:
            return split
        common, member = self.shared[0].splits, self.shared[1]
        at = common.footprints[member]
        return replace(split, member=(member,), axes=at.axes, corner=at.corner(common.piece_edges))

    def _earlier(self, segments: Sequence[Segment]) -> tuple[Node, Position] | None:
        if self.earlier is None:
            return None
        outputs = [segment.groups.touching(*segment.bounds).outputs for segment in segments]
        box = [range(int(along[0]), int(along[-1]) + 1) for along in outputs]
        return self.earlier.tree.select(box), tuple(along.start for along in box)

    def cut_task(self, key: tuple, split: Position, block: Position) -> Task:
        member: Position = ()
        source: tuple = (self.name("map"), *split)
        if self.shared:
            member, source = self.shared[1:], self.shared[0].key_for(self.shared[1], split)
        needed = [TaskRef(source)]
        if self.plan.n_splits < _ROOTISH_BELOW:
            # Dask takes many tasks on so few inputs for roots, and sends them to any worker, with
            # all of the map's output. A layer that depends on itself is never taken for roots.
            fed = (links.blocks_of(s) for links, s in zip(self.plan.links, split, strict=True))
            first, last = zip(*((blocks[0], blocks[-1]) for blocks in fed), strict=True)
            if block == last != first:
                needed.append(TaskRef((self.name("cut"), *split, *first)))
        return _Unfused(key, share, block, member, *needed)

    def combine_task(self, key: tuple, block: Position, level: int, place: int) -> Task:
        first = place * self.plan.arity
        below = self._inputs(block, level - 1, first, first + self.plan.arity)
        return _Unfused(key, combine, self.reducer, block, *below)

    @property
    def is_one_to_one(self) -> bool:
        """Whether each keyblock has one split, which no other task needs."""
        return self.plan.is_one_to_one and not self.shared

    def whole_task(self, key: tuple, block: Position) -> Task:
        """The map and the reduce of a keyblock in one, for a stage that ``is_one_to_one``."""
        split = self.split(tuple(splits[0] for splits in self.splits_of(block)))
        return map_task(key, [split], self._keyblock(block))

    def reduce_task(self, key: tuple, block: Position) -> Task:
        needed = self._inputs(block, len(self.tree(block)) - 1, 0, self.plan.arity)
        return _Unfused(key, reduce_keyblock, self._keyblock(block), *needed)

    def _keyblock(self, block: Position) -> Keyblock:
        plan = self.plan
        axes, bounds = zip(
            *(self._once(self._side_of, *at) for at in enumerate(block)), strict=True
        )
        work = self.reducer, self._buffer(bounds), plan.raw, plan.slab_bytes
        return Keyblock(block, axes, bounds, *work, self.drop)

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
        groups = self.plan.axes[a].for_outputs(lo, hi)
        if isinstance(groups, Groups) and not self.plan.raw:
            groups = groups.sized()
        return groups, (lo, hi)

    def _segment(self, a: int, split: int) -> Segment:
        plan, (lo, hi) = self.plan, self._bounds(a, split)
        edges = plan.storage.edges[a]
        inner = edges[np.searchsorted(edges, lo) : np.searchsorted(edges, hi)]
        chunk_edges = np.union1d(inner, [lo, hi])
        chunks = np.searchsorted(edges, chunk_edges[:-1], "right") - 1
        is_used = self._once(self._used_chunks, a, 0)[chunks]
        starts, lengths = chunk_edges[:-1][is_used] - lo, np.diff(chunk_edges)[is_used]
        return Segment(
            groups=plan.axes[a].for_inputs(lo, hi),
            chunk_edges=chunk_edges,
            block_length=plan.keyblock_shape[a],
            piece_length=plan.piece_shape[a],
            sliceable=plan.storage.sliceable,
            scattered=plan.axes[a].scattered,
            used=range(hi - lo) if is_used.all() else normalised(spread(starts, lengths)),
            common_pieces=self._common_pieces(a, lo, hi),
        )

    def _used_chunks(self, a: int, _: int) -> np.ndarray:
        edges = self.plan.storage.edges[a]
        return np.isin(np.arange(len(edges) - 1), self.plan.axes[a].used(edges))

    def _common_pieces(self, a: int, lo: int, hi: int) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.shared:
            return None
        edges, numbers = self._once(self._all_common_pieces, a, 0)
        first, last = np.searchsorted(edges, [lo, hi])
        return edges[first : last + 1] - lo, numbers[first:last]

    def _all_common_pieces(self, a: int, _: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.shared
        common = self.shared[0].splits
        return common.footprints[self.shared[1]].cut(a, common.piece_edges)


def map_task(key: tuple, splits: Sequence[Split], block: Keyblock | None = None) -> Task:
    """The task that maps these splits, and may finish a block. It has its part of each source."""
    groups = [[*split.trees, *(split.earlier or ())[:1]] for split in splits]
    trees = cropped([tree for group in groups for tree in group])
    keys, rest, carried = dask_keys(trees), iter(trees), []
    for split in splits:
        own = tuple(itertools.islice(rest, len(split.trees)))
        earlier = split.earlier and (next(rest), split.earlier[1])
        carried.append(replace(split, trees=own, earlier=earlier))
    kind = _Read if reads_in_place(carried) else _Unfused
    given = DataNode(None, carried), DataNode(None, keys)
    if block:
        return kind(key, map_and_reduce, *given, block, *map(TaskRef, keys))
    return kind(key, map_splits, *given, *map(TaskRef, keys))
