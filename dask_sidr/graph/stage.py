"""One planned pass over an input, as Dask tasks.

A *split* is a box of input that one map task reads, and a *keyblock* is a box of output that one
reduce task finishes. Between them, cut tasks take a large map output apart, and combine tasks
merge many fragments in a tree. Each task is made on demand, and carries only its part of the plan.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar, cast

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import View
from dask_sidr.expression.reading import cropped, dask_keys
from dask_sidr.expression.storage import main_views
from dask_sidr.graph.common_layout import Sharing
from dask_sidr.graph.reduction import GroupedInput
from dask_sidr.operators.cellwise import Copy
from dask_sidr.operators.reducer import NewOutputBuffer, Reducer
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.bundles import bundled_plan
from dask_sidr.planner.groups import Groups, spread
from dask_sidr.planner.stage_plan import StagePlan
from dask_sidr.positions import ascending, normalised, shifted
from dask_sidr.tasks.fragments import Position, share
from dask_sidr.tasks.fusion import Fusion, state_buffer
from dask_sidr.tasks.gridding import grid_buffer
from dask_sidr.tasks.mapping import Split, map_splits
from dask_sidr.tasks.reducing import Keyblock, Side, combine, map_and_reduce, reduce_keyblock
from dask_sidr.tasks.scratch import ScratchFolder, open_scratch, watch_local_schedulers
from dask_sidr.tasks.staging import index_files, reduce_staged, stage_split
from dask_sidr.tasks.walk import Segment

T = TypeVar("T")
ChunkKey = tuple[str, *tuple[int, ...]]
"""The Dask key of a task: a name, and then a position."""

Wanted = Mapping[str, Collection[ChunkKey]]
"""The chunks that are wanted of some results, by name. A result that is absent is wanted whole."""

# The default of distributed.scheduler.rootish-taskgroup-dependencies.
_ROOTISH_BELOW = 5


class UnfusedTask(Task):
    """A task that Dask's fusion leaves alone. That would rename the keys by which jobs know it."""

    __slots__ = ()
    block_fusion = True


class ReadTask(UnfusedTask):
    """A task that reads stored data. Dask queues these, and does not start them all at once."""

    __slots__ = ()
    data_producer = True


@dataclass(frozen=True, eq=False)
class Stage:
    """One pass over an input.

    Attributes
    ----------
    name
        The name of the Dask array whose chunks its reduce tasks make.
    earlier
        For an operator that goes in passes, the whole result of the pass before.
    queries
        The names of the reductions that it works for.
    parts
        If each chunk holds the chunks of several arrays: their names, and each one's index in it.
    fusions
        If there are any, its chunks are the partial state of these later queries.
    planned_splits
        If its keyblocks are bundles: along each axis, where the splits of their members start.
    scratch
        If its values go through files, the folder of those.
    """

    name: str
    input: GroupedInput
    reducer: Reducer
    budget: Budget
    plan: StagePlan
    earlier: View | None = None
    queries: tuple[str, ...] = ()
    parts: Mapping[str, str | int] = field(default_factory=dict)
    fusions: tuple[Fusion, ...] = ()
    sharing: Sharing | None = None
    planned_splits: tuple[np.ndarray, ...] = ()
    scratch: ScratchFolder | None = None
    # Many tasks share each axis's part of the plan, so that is worked out once.
    _cache: dict[tuple[str, int, int], object] = field(default_factory=dict, init=False)

    @cached_property
    def _token(self) -> str:
        """A hash of this pass's input and plan, for task keys: a result may have many plans."""
        if self.sharing:
            return f"{self.sharing.token}{self.sharing.member:x}"
        trees = [*self.input.trees, *filter(None, [self.earlier])]
        return tokenize(
            self.name,
            [tree.token for tree in trees],
            self.plan.signature,
            self.scratch and self.scratch.id,
        )

    def name_of(self, kind: str) -> str:
        """Return the name that begins the keys of this pass's tasks of one kind, such as "map"."""
        return (
            f"sidr-{kind}-{self.sharing.token if self.sharing and kind == 'map' else self._token}"
        )

    @cached_property
    def stored_tokens(self) -> set[str]:
        """The hashes that identify the arrays in files that make up most of this pass's input."""
        trees = [t for t in self.input.trees if t.size and t.shape == self.plan.in_shape]
        sources = (view.source for tree in trees for view in main_views(tree))
        return {source.token for source in sources if getattr(source, "files", None)}

    @property
    def is_one_to_one(self) -> bool:
        """Whether each output chunk has one input box to itself, and so takes only one task."""
        return self.plan.is_one_to_one and not self.sharing

    @property
    def n_tasks_after_maps(self) -> int:
        """The number of tasks in this map-and-reduce pass, not counting its map tasks."""
        plan = self.plan
        return plan.n_tasks - plan.n_splits + len(self.parts) * plan.n_keyblocks

    def bundled(self, shape: Sequence[int]) -> Stage:
        """Return this pass with its output chunks joined into larger ones of this ``shape``."""
        starts = tuple(links.split_edges[links.used] for links in self.plan.links)
        return replace(
            self, plan=bundled_plan(self.plan, self.budget, shape), planned_splits=starts
        )

    def splits_of(self, block: Position) -> Iterator[Position]:
        """Yield the index of each input box (split) that the output chunk ``block`` needs."""
        pairs = zip(self.plan.links, block, strict=True)
        return itertools.product(*(links.splits_of(b) for links, b in pairs))

    def splits_for(self, wanted: Wanted) -> set[Position] | None:
        """Return the indexes of the input boxes that ``wanted`` chunks need, or None for all."""
        if self.fusions or not all(name in wanted for name in self.queries):
            return None
        blocks = {self.block_of(key) for name in self.queries for key in wanted[name]}
        return {split for block in blocks for split in self.splits_of(block)}

    def block_of(self, key: ChunkKey) -> Position:
        """Return the chunk index in a result's key, with a 0 put in for each axis that was dropped.

        Axes that the operator adds are left out.
        """
        kept = iter(key[1:])
        return tuple(
            0 if a in self.input.drop else int(next(kept)) for a in range(len(self.plan.axes))
        )

    def reduce_task(self, key: ChunkKey) -> Task:
        """Return the task that finishes one chunk of the result."""
        plan, block = self.plan, self.block_of(key)
        sides = tuple(self._once(self._side, *along) for along in enumerate(block))
        box = [side.outputs for side in sides]
        reducer, buffer = self.reducer.within(box), self._buffer(box)
        is_copy = isinstance(reducer, Copy) and not self.fusions
        keyblock = Keyblock(
            block, sides, reducer, buffer, plan.raw, plan.slab_bytes, self.input.drop, is_copy
        )
        if self.scratch:
            needed = TaskRef(self.scratch_key), TaskRef((self.name_of("barrier"), 0))
            return UnfusedTask(key, reduce_staged, keyblock, self.input.trees[0].dtype, *needed)
        if self.is_one_to_one:
            return map_task(
                key, map_and_reduce, [self.split(next(self.splits_of(block)))], keyblock
            )
        level = len(plan.tree(self._fan_in(block))) - 1
        return UnfusedTask(key, reduce_keyblock, keyblock, *self._inputs(block, level, 0))

    def makers(self) -> dict[str, Callable[[ChunkKey], Task]]:
        """Return the functions that make a task from its key, by the name that keys begin with.

        Map tasks are not among them, since several stages may share those.
        """
        return {
            self.name: self.reduce_task,
            self.name_of("cut"): self.cut_task,
            self.name_of("combine"): self.combine_task,
            self.name_of("scratch"): self.scratch_task,
            self.name_of("barrier"): self.barrier_task,
            **dict.fromkeys(self.parts, self.part_task),
        }

    def part_task(self, key: ChunkKey) -> Task:
        """Return the task that picks one result's chunk from a task that makes several."""
        whole = (self.name, *key[1 : 1 + len(self.plan.axes) - len(self.input.drop)])
        return UnfusedTask(key, operator.getitem, TaskRef(whole), self.parts[key[0]])

    @property
    def scratch_key(self) -> ChunkKey:
        """The key of the task that makes the scratch folder, which lasts as long as this key."""
        return self.name_of("scratch"), 0

    def scratch_task(self, key: ChunkKey) -> Task:
        """Return the task that makes the folder for this pass's intermediate files.

        Dask's local schedulers are also set to remove such folders when a computation ends.
        """
        watch_local_schedulers()
        return UnfusedTask(key, open_scratch, self.scratch, DataNode(None, key))

    def map_keys(self) -> Iterator[ChunkKey]:
        """Yield the keys of all map tasks of a pass that sends its values through scratch files."""
        return ((self.name_of("map"), *split) for split in self.plan.splits())

    def barrier_task(self, key: ChunkKey, is_written: bool = False) -> Task:
        """Return the task that works out where each output chunk's values lie in the scratch files.

        It waits for the map tasks that write those, unless the caller sees to it that every file
        ``is_written`` by then.
        """
        maps = () if is_written else map(TaskRef, self.map_keys())
        geometry = DataNode(None, self.plan.axes), DataNode(None, self.plan.links)
        return UnfusedTask(key, index_files, *geometry, *maps)

    def combine_task(self, key: ChunkKey) -> Task:
        """Return a task that merges some of the partial results for one output chunk.

        Many partial results are merged in a tree of such tasks. ``key`` ends with the task's level
        in that tree and its position in the level.
        """
        index = key[1:]
        block, level, place = index[:-2], index[-2], index[-1]
        below = self._inputs(block, level - 1, place * self.plan.arity)
        return UnfusedTask(key, combine, self.reducer, block, *below)

    def cut_task(self, key: ChunkKey) -> Task:
        """Return the task that extracts one output chunk's share from one map task's output.

        ``key`` has the index of the map's input box, and then that of the output chunk.
        """
        index, ndim = key[1:], len(self.plan.axes)
        split, block = index[:ndim], index[ndim:]
        member = (self.sharing.member,) if self.sharing else ()
        box = self.sharing.box_of(split) if self.sharing else split
        needed = [TaskRef((self.name_of("map"), *box))]
        if self.plan.n_splits < _ROOTISH_BELOW:
            # Dask takes many tasks on so few inputs for roots, and sends them to any worker, with
            # all of the map's output. A layer that depends on itself is never taken for roots.
            fed = (links.blocks_of(s) for links, s in zip(self.plan.links, split, strict=True))
            first, last = zip(*((blocks[0], blocks[-1]) for blocks in fed), strict=True)
            if block == last != first:
                needed.append(TaskRef((key[0], *split, *first)))
        return UnfusedTask(key, share, block, member, *needed)

    def _fan_in(self, block: Position) -> int:
        """Return how many map tasks contribute to the output chunk ``block``."""
        return math.prod(int(at.fan_in[b]) for at, b in zip(self.plan.links, block, strict=True))

    def _inputs(self, block: Position, level: int, first: int) -> list[TaskRef]:
        """Return references to the tasks whose partial results one task merges for chunk ``block``.

        They are merged in a tree, whose level 0 has the maps' outputs. The references are to tasks
        of ``level``, from number ``first`` on, as many as one task may merge.
        """
        last = min(first + self.plan.arity, self.plan.tree(self._fan_in(block))[level])
        if level:
            name = self.name_of("combine")
            return [TaskRef((name, *block, level, place)) for place in range(first, last)]
        splits = itertools.islice(self.splits_of(block), first, last)
        if self.plan.separate:
            return [TaskRef((self.name_of("cut"), *split, *block)) for split in splits]
        return [TaskRef((self.name_of("map"), *split)) for split in splits]

    def split(self, index: Position) -> Split:
        """Return what a map task needs to process the input box at ``index`` (a split).

        That is the box's groups, the expressions for its cells, the operator and the working sizes.
        """
        plan = self.plan
        segments = tuple(self._once(self._segment, *along) for along in enumerate(index))
        cells = [shifted(segment.used, segment.bounds[0]) for segment in segments]
        values, *others = self.input.trees
        fed = [self._once(self._fed, *along) for along in enumerate(index)]
        split = Split(
            segments=segments,
            trees=(values.select(cells), *(tree.select_within(cells) for tree in others)),
            reducer=self.reducer.within(fed),
            buffer=self._buffer(fed),
            raw=plan.raw,
            slab_bytes=plan.slab_bytes,
            piece_bytes=self.budget.piece_bytes,
            direct=plan.storage.direct,
        )
        if self.earlier:
            outputs = [segment.groups.touching(*segment.bounds).outputs for segment in segments]
            box = [range(int(along[0]), int(along[-1]) + 1) for along in outputs]
            corner = tuple(along.start for along in box)
            split = replace(
                split, trees=(*split.trees, self.earlier.select(box)), earlier_at=corner
            )
        if self.planned_splits:
            pairs = zip(self.planned_splits, segments, strict=True)
            counts = (int(np.ptp(np.searchsorted(starts, s.bounds))) for starts, s in pairs)
            split = replace(split, count=max(math.prod(counts), 1))
        if self.sharing:
            at = self.sharing.footprint
            corner = at.corner(self.sharing.piece_edges)
            split = replace(split, member=(self.sharing.member,), axes=at.axes, corner=corner)
        return split

    def _once(self, make: Callable[[int, int], T], axis: int, position: int) -> T:
        """Return ``make(axis, position)``, which is worked out only the first time."""
        key = make.__name__, axis, position
        if key not in self._cache:
            self._cache[key] = make(axis, position)
        return cast(T, self._cache[key])

    def _fed(self, a: int, split: int) -> range:
        """Return the output range along axis ``a`` of the chunks that input box ``split`` feeds."""
        links = self.plan.links[a]
        blocks = links.blocks_of(split)
        return range(int(links.block_edges[blocks[0]]), int(links.block_edges[blocks[-1] + 1]))

    def _buffer(self, box: Sequence[range]) -> NewOutputBuffer:
        """Return a factory for the buffer that collects a task's results in a box of output."""
        buffer: NewOutputBuffer = self.reducer.buffer
        if self.fusions:
            pairs = zip(self.plan.axes, box, strict=True)
            ends = (axis.result_edges(np.array([side.start, side.stop])) for axis, side in pairs)
            buffer = state_buffer(self.fusions, [range(*each) for each in ends])
        return grid_buffer(buffer, self.plan.axes, box)

    def _side(self, a: int, block: int) -> Side:
        """Return the output positions and groups of output chunk ``block`` along axis ``a``."""
        lo, hi = self.plan.links[a].block_edges[block : block + 2].tolist()
        groups = self.plan.axes[a].for_outputs(lo, hi)
        is_state = isinstance(groups, Groups) and not self.plan.raw
        return Side(cast(Groups, groups).sized() if is_state else groups, range(lo, hi))

    def _segment(self, a: int, split: int) -> Segment:
        """Return the extent, chunks and groups of input box number ``split`` along axis ``a``."""
        plan, edges = self.plan, self._chunk_edges[a]
        lo, hi = plan.links[a].split_edges[split : split + 2].tolist()
        chunk_edges = ascending(edges[edges.searchsorted(lo) : edges.searchsorted(hi)], [lo, hi])
        is_used = self._used_chunks[a][np.searchsorted(edges, chunk_edges[:-1], "right") - 1]
        starts, lengths = chunk_edges[:-1][is_used] - lo, np.diff(chunk_edges)[is_used]
        return Segment(
            groups=plan.axes[a].for_inputs(lo, hi),
            chunk_edges=chunk_edges,
            block_length=plan.keyblock_shape[a],
            piece_length=plan.piece_shape[a],
            sliceable=plan.storage.sliceable,
            scattered=plan.axes[a].scattered,
            used=range(hi - lo) if is_used.all() else normalised(spread(starts, lengths)),
            common_pieces=self.sharing.pieces(a, lo, hi) if self.sharing else None,
        )

    @cached_property
    def _chunk_edges(self) -> list[np.ndarray]:
        """Along each axis, the edges of the input's chunks."""
        storage = self.plan.storage
        return [storage.piece_edges.get(a, edges) for a, edges in enumerate(storage.edges)]

    @cached_property
    def _used_chunks(self) -> list[np.ndarray]:
        """Along each axis, whether some group has a cell in each chunk of the input."""
        pairs = zip(self.plan.axes, self._chunk_edges, strict=True)
        return [axis.used(edges) for axis, edges in pairs]


class Maps:
    """The map tasks of one map-and-reduce pass, or of several that read in the same tasks."""

    def __init__(
        self, stages: Sequence[Stage], wanted: Sequence[set[Position] | None] = ()
    ) -> None:
        """Stand for the map tasks of one pass, or of several that share them. No task is made yet.

        If they are shared, ``wanted`` has for each pass the input boxes that are needed, or None if
        all are.
        """
        self.stages, self._wanted, self.name = stages, wanted, stages[0].name_of("map")

    @cached_property
    def _members(self) -> dict[Position, list[tuple[Stage, Position]]]:
        """By the index of each shared map task: the passes that it serves, with their boxes."""
        found = defaultdict(list)
        for stage, wanted in zip(self.stages, self._wanted, strict=True):
            assert stage.sharing
            for split in sorted(wanted) if wanted is not None else stage.plan.splits():
                found[stage.sharing.box_of(split)].append((stage, split))
        return found

    def __len__(self) -> int:
        """Return the number of map tasks."""
        return len(self._members) if self._wanted else self.stages[0].plan.n_splits

    def __iter__(self) -> Iterator[Position]:
        """Iterate over the index of each map task in the grid of input boxes."""
        return iter(self._members) if self._wanted else self.stages[0].plan.splits()

    def splits(self, index: Position) -> list[Split]:
        """Return the work of the map task at ``index``: an input box for each of its passes."""
        members = self._members[index] if self._wanted else [(self.stages[0], index)]
        return [stage.split(split) for stage, split in members]

    def task(self, key: ChunkKey) -> Task:
        """Return the map task that has this key."""
        stage = self.stages[0]
        if stage.scratch:
            return map_task(
                key, stage_split, self.splits(key[1:]), key[1:], TaskRef(stage.scratch_key)
            )
        return map_task(key, map_splits, self.splits(key[1:]))


def carried(splits: Sequence[Split]) -> list[Split]:
    """Trim a map task's input boxes for sending, to hold only the needed part of each array."""
    trees = iter(cropped([tree for split in splits for tree in split.trees]))
    return [replace(each, trees=tuple(itertools.islice(trees, len(each.trees)))) for each in splits]


def map_task(
    key: ChunkKey, work: Callable[..., object], splits: Sequence[Split], *more: object
) -> Task:
    """Return the Dask task ``work(splits, keys, *more, *chunks)`` for the input boxes ``splits``.

    ``chunks`` are the Dask chunks that the boxes read, on which the task depends, and ``keys`` are
    their keys.
    """
    splits = carried(splits)
    keys = dask_keys([tree for split in splits for tree in split.trees])
    kind = ReadTask if any(split.direct for split in splits) else UnfusedTask
    return kind(key, work, DataNode(None, splits), DataNode(None, keys), *more, *map(TaskRef, keys))
