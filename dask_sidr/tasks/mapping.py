"""The map task: stream through one split, finish its whole groups and pack up the cut ones."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dask_sidr.expression.nodes import Node
from dask_sidr.expression.positions import located
from dask_sidr.expression.reading import TreeReader
from dask_sidr.kernels import workspace
from dask_sidr.operators.indexing import outer, shape_of
from dask_sidr.operators.reducer import Mergeable, NewOutputBuffer, OutputBuffer, Reducer
from dask_sidr.planner.budget import AHEAD_SLABS
from dask_sidr.tasks.fragments import Fragment, FragmentSet, Position
from dask_sidr.tasks.slabs import PlacedValues, finish_values, fold_values, part_of
from dask_sidr.tasks.walk import GroupBatch, Piece, Segment, Visit, pieces


@dataclass(frozen=True, eq=False)
class Split:
    """One stage's part of a map task.

    Attributes
    ----------
    trees
        The values, and then the operator's further inputs, on the cells that the segments use.
    earlier
        For an operator that goes in passes: the result of the pass before, and its corner.
    member, axes, corner
        If stages share the task: this one's number, which of their common axes each of its own
        is, and the number of its first piece along each common axis.
    count
        How many of the splits that ``explain`` shows it stands for.
    """

    segments: tuple[Segment, ...]
    trees: tuple[Node, ...]
    earlier: tuple[Node, Position] | None
    reducer: Reducer
    buffer: NewOutputBuffer
    raw: bool
    slab_bytes: int
    piece_bytes: int
    direct: bool
    member: Position = ()
    axes: tuple[int | None, ...] = ()
    corner: Position = ()
    count: int = 1


def map_splits(splits: Sequence[Split], keys: Sequence[tuple], *chunks: Any) -> FragmentSet:
    """``chunks`` are the Dask chunks that have these keys."""
    first = splits[0]
    reader = TreeReader(dict(zip(keys, chunks, strict=True)), first.piece_bytes)
    with reader, workspace.recycling(2 * first.slab_bytes):
        walks = [_Walk(split, _reducer_of(split, reader)) for split in splits]
        turns: Iterable = schedule(splits, [walk.pieces for walk in walks])
        if any(view.source.fetched for split in splits for t in split.trees for view in t.views()):
            turns = list(turns)
            wanted = [[tree for _, _, trees in due for tree in trees] for due in turns]
            reader.expect(wanted, AHEAD_SLABS * first.slab_bytes)
        for due in turns:
            reader.fetch([tree for _, _, trees in due for tree in trees])
            for number, piece, trees in due:
                walks[number].take(reader.evaluate(trees), piece)
    return FragmentSet({key: some for walk in walks for key, some in walk.fragments().items()})


def reads_in_place(splits: Sequence[Split]) -> bool:
    return any(split.direct for split in splits)


def _reducer_of(split: Split, reader: TreeReader) -> Reducer:
    if split.earlier is None:
        return split.reducer
    tree, corner = split.earlier
    reader.fetch([tree])
    return split.reducer.after(reader.evaluate([tree])[0].copy(), corner)


def schedule(
    splits: Sequence[Split], routes: Sequence[Sequence[list[Piece]]]
) -> Iterator[list[tuple[int, Sequence[Piece], list[Node]]]]:
    """Each read in turn: the splits that it serves, with their piece and their trees on it."""
    turns: dict[Position, list[tuple[int, Sequence[Piece]]]] = defaultdict(list)
    for number, (split, route) in enumerate(zip(splits, routes, strict=True)):
        for place, piece in enumerate(itertools.product(*route)):
            turns[_common_turn(split, piece) if split.member else (place,)].append((number, piece))
    for turn in sorted(turns):
        yield [(number, piece, _trees_on(splits[number], piece)) for number, piece in turns[turn]]


def _common_turn(split: Split, piece: Sequence[Piece]) -> Position:
    turn = list(split.corner)
    for common, segment, along in zip(split.axes, split.segments, piece, strict=True):
        if common is not None and segment.common_pieces:
            edges, numbers = segment.common_pieces
            turn[common] = int(numbers[np.searchsorted(edges, along.lo, "right") - 1])
    return tuple(turn)


def _trees_on(split: Split, piece: Sequence[Piece]) -> list[Node]:
    pairs = zip(piece, split.segments, strict=True)
    index = [located(range(along.lo, along.hi), segment.used) for along, segment in pairs]
    values, *others = split.trees
    return [values.select(index), *(tree.select_within(index) for tree in others)]


class _Collector:
    """Takes in the cells of a product of batches, as they arrive piece by piece."""

    def __init__(self, batches: Sequence[GroupBatch], reducer: Reducer, slab_bytes: int) -> None:
        self.batches, self.reducer, self.slab_bytes = batches, reducer, slab_bytes
        self.groups = [batch.groups for batch in batches]
        self.outputs = tuple(axis.outputs for axis in self.groups)
        self.cut = tuple(batch.cut for batch in batches)
        self.tally, self.due = 0, math.prod(axis.tally for axis in self.groups)


class _Values(_Collector):
    """Keeps the cells themselves."""

    values: np.ndarray

    def add(self, arrays: Sequence[np.ndarray], visits: Sequence[Visit]) -> None:
        (values,) = arrays
        if not self.tally:
            self.values = workspace.empty([len(axis.cover) for axis in self.groups], values.dtype)
        source, target = zip(*(visit.route for visit in visits), strict=True)
        self.values[target] = values[outer(source)]
        self.tally += math.prod(visit.tally for visit in visits)

    def finish(self, buffer: OutputBuffer) -> None:
        part = PlacedValues([axis.cover for axis in self.groups], self.values)
        finish_values(self.reducer, self.groups, [part], buffer, self.slab_bytes)

    def fragment(self) -> Fragment:
        cells = tuple(axis.origin + axis.cover for axis in self.groups)
        return Fragment(self.outputs, self.cut, self.tally, self.values, cells)


class _States(_Collector):
    """Folds the cells into partial state."""

    def add(self, arrays: Sequence[np.ndarray], visits: Sequence[Visit]) -> None:
        reducer = cast(Mergeable, self.reducer)
        if not self.tally:
            self.state = reducer.start(shape_of(self.groups))
        box, groups = zip(*(visit.crop for visit in visits), strict=True)
        values, *others = (part_of(array, box) for array in arrays)
        fold_values(reducer, self.state, values, groups, self.slab_bytes, values.dtype, others)
        self.tally += math.prod(visit.tally for visit in visits)

    def finish(self, buffer: OutputBuffer) -> None:
        buffer.put(self.outputs, cast(Mergeable, self.reducer).finish(self.state, self.groups))

    def fragment(self) -> Fragment:
        return Fragment(self.outputs, self.cut, self.tally, self.state)


class _Walk:
    """What a map has made so far."""

    def __init__(self, split: Split, reducer: Reducer) -> None:
        self.split, self.reducer = split, reducer
        self.pieces = [pieces(segment) for segment in split.segments]
        self.open: dict[tuple[GroupBatch, ...], _Values | _States] = {}
        self.buffers: dict[Position, OutputBuffer] = {}
        self.tallies: dict[Position, int] = defaultdict(int)
        self.whole = [
            {
                s.batch.block: s.batch.groups.outputs
                for p in along
                for s in p.large
                if not s.batch.cut
            }
            for along in self.pieces
        ]

    def take(self, arrays: Sequence[np.ndarray], piece: Sequence[Piece]) -> None:
        for visits in itertools.product(*(along.small for along in piece)):
            self._take_whole(arrays, visits)
        for visits in itertools.product(*(along.large for along in piece)):
            if any(visit.batch.cut for visit in visits):
                self._collector(visits).add(arrays, visits)

    def _take_whole(self, arrays: Sequence[np.ndarray], visits: Sequence[Visit]) -> None:
        collector = self._collector(visits)
        block = tuple(visit.batch.block for visit in visits)
        if self.split.raw and math.prod(visit.tally for visit in visits) == collector.due:
            part = PlacedValues([np.arange(visit.lo, visit.hi) for visit in visits], arrays[0])
            buffer = self._buffer(block)
            finish_values(self.reducer, collector.groups, [part], buffer, self.split.slab_bytes)
        else:
            collector.add(arrays, visits)
            if collector.tally < collector.due:
                return
            collector.finish(self._buffer(block))
        self.tallies[block] += collector.due
        del self.open[tuple(collector.batches)]

    def _collector(self, visits: Sequence[Visit]) -> _Values | _States:
        batches = tuple(visit.batch for visit in visits)
        if batches not in self.open:
            kind = _Values if self.split.raw else _States
            self.open[batches] = kind(batches, self.reducer, self.split.slab_bytes)
        return self.open[batches]

    def _outputs(self, block: Position) -> tuple[np.ndarray, ...]:
        return tuple(whole[b] for whole, b in zip(self.whole, block, strict=True))

    def _buffer(self, block: Position) -> OutputBuffer:
        if block not in self.buffers:
            self.buffers[block] = self.split.buffer(self.reducer, self._outputs(block), False)
        return self.buffers[block]

    def fragments(self) -> dict[Position, list[Fragment]]:
        fragments = defaultdict(list)
        for block, buffer in self.buffers.items():
            whole = (False,) * len(block)
            finished = Fragment(self._outputs(block), whole, self.tallies[block], buffer.values)
            fragments[block].append(finished)
        for batches, collector in self.open.items():
            if any(collector.cut):
                fragments[tuple(batch.block for batch in batches)].append(collector.fragment())
        return {(*self.split.member, *block): some for block, some in fragments.items()}
