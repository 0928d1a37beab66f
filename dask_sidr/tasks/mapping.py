"""The map task. It streams through a *split*, which is a box of the input, one piece at a time.

It finishes the groups that lie wholly in the split. For the groups that are cut by the split's
edges, it keeps their values or their partial state, for a reduce task to finish.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from dask_sidr import buffers
from dask_sidr.expression.nodes import Node
from dask_sidr.expression.reading import TreeReader
from dask_sidr.expression.running import Progress
from dask_sidr.kernels import workspace
from dask_sidr.operators.indexing import shape_of
from dask_sidr.operators.reducer import Mergeable, NewOutputBuffer, OutputBuffer, Reducer
from dask_sidr.planner.budget import AHEAD_SLABS
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import located, outer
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
    earlier_at
        For an operator that goes in passes, the last tree is a box of the result of the pass
        before. This is the position of that box in that result.
    member, axes, corner
        If stages share the task: this one's number, which of their common axes each of its own
        is, and the number of its first piece along each common axis.
    count
        How many of the splits that ``explain`` shows it stands for.
    """

    segments: tuple[Segment, ...]
    trees: tuple[Node, ...]
    reducer: Reducer
    buffer: NewOutputBuffer
    raw: bool
    slab_bytes: int
    piece_bytes: int
    direct: bool
    earlier_at: Position | None = None
    member: Position = ()
    axes: tuple[int | None, ...] = ()
    corner: Position = ()
    count: int = 1


class Share(NamedTuple):
    """What one pass takes from one read of a map task that may serve several passes.

    ``split`` is the number of its input box in the task, ``piece`` the part of the box that is
    read, and ``trees`` the expressions for its values there.
    """

    split: int
    piece: Sequence[Piece]
    trees: list[Node]


def map_splits(splits: Sequence[Split], keys: Sequence[tuple], *chunks: np.ndarray) -> FragmentSet:
    """Run a map task: read its input boxes, and return what they contribute to each output chunk.

    ``splits`` has a box for each pass that the task serves. ``chunks`` are the Dask chunks that
    they need, and ``keys`` are the keys of those.
    """
    with _reading(splits, dict(zip(keys, chunks, strict=True))) as reader:
        walks = [_Walk(split, _reducer_of(split, reader)) for split in splits]
        for share, arrays in _read(reader, splits, [walk.pieces for walk in walks]):
            walks[share.split].take(arrays, share.piece)
    return FragmentSet({key: some for walk in walks for key, some in walk.fragments().items()})


def read_pieces(
    split: Split, chunks: Mapping[tuple, np.ndarray]
) -> Iterator[tuple[Sequence[Piece], list[np.ndarray]]]:
    """Read a map task's input box part by part, and yield each part's extent with its arrays.

    The arrays are valid until the next part is asked for. ``chunks`` has the Dask chunks that are
    needed, by key.
    """
    # Which keyblock a group belongs to does not matter for reading.
    route = [pieces(replace(segment, block_length=2**62)) for segment in split.segments]
    with _reading([split], chunks) as reader:
        for share, arrays in _read(reader, [split], [route]):
            yield share.piece, arrays


@contextmanager
def _reading(splits: Sequence[Split], chunks: Mapping[tuple, np.ndarray]) -> Iterator[TreeReader]:
    """Open a reader for a map task's input, and recycle buffers and temporaries while it is open.

    ``chunks`` has the Dask chunks that the input boxes ``splits`` need, by key.
    """
    first = splits[0]
    with TreeReader(chunks, first.piece_bytes) as reader, buffers.recycling(2 * first.slab_bytes):
        yield reader


def _read(
    reader: TreeReader, splits: Sequence[Split], routes: Sequence[Sequence[list[Piece]]]
) -> Iterator[tuple[Share, list[np.ndarray]]]:
    """Read a map task's input part by part, and yield which box and part each is, with its arrays.

    ``routes`` has the parts of each input box along each axis. Remote bytes are fetched ahead.
    """
    turns: Iterable[list[Share]] = schedule(splits, routes)
    if any(view.source.fetched for split in splits for t in split.trees for view in t.views()):
        turns = list(turns)
        wanted = [[tree for share in turn for tree in share.trees] for turn in turns]
        reader.expect(wanted, AHEAD_SLABS * splits[0].slab_bytes)
    for turn in turns:
        reader.fetch([tree for share in turn for tree in share.trees])
        for share in turn:
            yield share, reader.evaluate(share.trees)


def _reducer_of(split: Split, reader: TreeReader) -> Reducer:
    """Return the operator for a map task's input box, loaded with any earlier pass's result."""
    if split.earlier_at is None:
        return split.reducer
    reader.fetch(split.trees[-1:])
    return split.reducer.after(reader.evaluate(split.trees[-1:])[0].copy(), split.earlier_at)


def schedule(
    splits: Sequence[Split], routes: Sequence[Sequence[list[Piece]]]
) -> Iterator[list[Share]]:
    """Yield a map task's reads in order, each as a list of what every input box takes from it.

    Nothing is read here. ``splits`` has a box for each pass that the task serves, and ``routes``
    the parts of each box along each axis.
    """
    turns: dict[Position, list[tuple[int, Sequence[Piece]]]] = defaultdict(list)
    for number, (split, route) in enumerate(zip(splits, routes, strict=True)):
        for place, piece in enumerate(itertools.product(*route)):
            turns[_common_turn(split, piece) if split.member else (place,)].append((number, piece))
    progress = Progress()
    for turn in sorted(turns):
        yield [
            Share(number, piece, progress.resumed(number, _trees_on(splits[number], piece)))
            for number, piece in turns[turn]
        ]


def _common_turn(split: Split, piece: Sequence[Piece]) -> Position:
    """Return the index of the read that brings ``piece`` of one pass's input, in a shared map task.

    The index is on the axes that all the task's passes share, so parts with equal indexes are read
    together.
    """
    turn = list(split.corner)
    for common, segment, along in zip(split.axes, split.segments, piece, strict=True):
        if common is not None and segment.common_pieces:
            edges, numbers = segment.common_pieces
            turn[common] = int(numbers[np.searchsorted(edges, along.lo, "right") - 1])
    return tuple(turn)


def _trees_on(split: Split, piece: Sequence[Piece]) -> list[Node]:
    """Return a map task's input expressions, narrowed to the part ``piece`` of its input."""
    pairs = zip(piece, split.segments, strict=True)
    index = [located(range(along.lo, along.hi), segment.used) for along, segment in pairs]
    values, *others = split.trees[: None if split.earlier_at is None else -1]
    return [values.select(index), *(tree.select_within(index) for tree in others)]


class _Collector:
    """Takes in the cells of a box of groups, as a map task reads its input part by part."""

    def __init__(self, batches: Sequence[GroupBatch], reducer: Reducer, slab_bytes: int) -> None:
        """Start to collect the cells of a box of groups, which ``batches`` gives for each axis.

        ``slab_bytes`` is how much the operator may work on at a time.
        """
        self.batches, self.reducer, self.slab_bytes = batches, reducer, slab_bytes
        self.groups = [batch.groups for batch in batches]
        self.outputs = tuple(axis.outputs for axis in self.groups)
        self.cut = tuple(batch.cut for batch in batches)
        self.tally, self.due = 0, math.prod(axis.tally for axis in self.groups)


class _Values(_Collector):
    """Collects the unreduced values of some groups in a map task."""

    values: np.ndarray

    def add(self, arrays: Sequence[np.ndarray], visits: Sequence[Visit]) -> None:
        """Copy these groups' cells from the part of the input that was just read.

        ``arrays`` has that part alone, and ``visits`` says along each axis where the cells lie in
        it.
        """
        (values,) = arrays
        if not self.tally:
            self.values = workspace.empty([len(axis.cover) for axis in self.groups], values.dtype)
        source, target = zip(*(visit.route for visit in visits), strict=True)
        self.values[target] = values[outer(source)]
        self.tally += math.prod(visit.tally for visit in visits)

    def finish(self, buffer: OutputBuffer) -> None:
        """Apply the operator to the groups' collected values, and put the results in ``buffer``."""
        part = PlacedValues([axis.cover for axis in self.groups], self.values)
        finish_values(self.reducer, self.groups, [part], buffer, self.slab_bytes)

    def fragment(self) -> Fragment:
        """Return the groups' unreduced values with their positions, to be sent to a reduce task."""
        cells = tuple(axis.origin + axis.cover for axis in self.groups)
        return Fragment(self.outputs, self.cut, self.tally, self.values, cells)


class _States(_Collector):
    """Accumulates the cells of some groups into partial results in a map task."""

    def add(self, arrays: Sequence[np.ndarray], visits: Sequence[Visit]) -> None:
        """Accumulate the part of the input just read into these groups' partial results.

        ``arrays`` has its values and any further operands. ``visits`` says along each axis where
        the groups' cells lie in it.
        """
        reducer = cast(Mergeable, self.reducer)
        if not self.tally:
            self.state = reducer.start(shape_of(self.groups))
        box, groups = zip(*(visit.crop for visit in visits), strict=True)
        values, *others = (part_of(array, box) for array in arrays)
        fold_values(reducer, self.state, values, groups, self.slab_bytes, values.dtype, others)
        self.tally += math.prod(visit.tally for visit in visits)

    def finish(self, buffer: OutputBuffer) -> None:
        """Turn complete groups' partial results into final values, and put them in ``buffer``."""
        buffer.put(self.outputs, cast(Mergeable, self.reducer).finish(self.state, self.groups))

    def fragment(self) -> Fragment:
        """Return the groups' partial results with their positions, to be sent to a reduce task."""
        return Fragment(self.outputs, self.cut, self.tally, self.state)


class _Walk:
    """A map task's progress through one input box: its unfinished groups and its results."""

    def __init__(self, split: Split, reducer: Reducer) -> None:
        """Start a map task's work on the input box ``split``, by dividing it into reads."""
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
        """Feed ``arrays``, the part ``piece`` of a map's input, to all groups with cells in it."""
        for visits in itertools.product(*(along.small for along in piece)):
            self._take_whole(arrays, visits)
        for visits in itertools.product(*(along.large for along in piece)):
            if any(visit.batch.cut for visit in visits):
                self._collector(visits).add(arrays, visits)

    def _take_whole(self, arrays: Sequence[np.ndarray], visits: Sequence[Visit]) -> None:
        """Feed one read to groups that lie wholly in this map task, and finish them if complete.

        ``visits`` says along each axis which groups those are, and where their cells lie in
        ``arrays``.
        """
        collector = self._collector(visits)
        block = tuple(visit.batch.block for visit in visits)
        in_slabs = self.split.raw or (len(arrays) == 1 and self._has_large_state(collector.groups))
        if in_slabs and math.prod(visit.tally for visit in visits) == collector.due:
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

    def _has_large_state(self, groups: Sequence[Groups]) -> bool:
        """Return whether weighted groups' partial results are too large to work on in cache.

        That happens in regridding to a finer grid. It is False for unweighted or sliding groups.
        """
        if all(axis.weights is None for axis in groups) or any(axis.sliding for axis in groups):
            return False
        state_bytes = math.prod(shape_of(groups)) * (self.reducer.needs.state_bytes or 0)
        return state_bytes > self.split.slab_bytes

    def _collector(self, visits: Sequence[Visit]) -> _Values | _States:
        """Return the object that collects the values or partial results of one box of groups.

        ``visits`` names those groups along each axis. The object is made on first use.
        """
        batches = tuple(visit.batch for visit in visits)
        if batches not in self.open:
            kind = _Values if self.split.raw else _States
            self.open[batches] = kind(batches, self.reducer, self.split.slab_bytes)
        return self.open[batches]

    def _outputs(self, block: Position) -> tuple[np.ndarray, ...]:
        """Return for each axis the output positions that this map finishes for chunk ``block``."""
        return tuple(whole[b] for whole, b in zip(self.whole, block, strict=True))

    def _buffer(self, block: Position) -> OutputBuffer:
        """Return the buffer for the results that this map finishes for output chunk ``block``."""
        if block not in self.buffers:
            self.buffers[block] = self.split.buffer(self.reducer, self._outputs(block))
        return self.buffers[block]

    def fragments(self) -> dict[Position, list[Fragment]]:
        """Return what a map task sends to each output chunk, once it has read all its input box.

        That is the results of its whole groups, and values or partial results for those that span
        several tasks.
        """
        fragments = defaultdict(list)
        for block, buffer in self.buffers.items():
            whole = (False,) * len(block)
            finished = Fragment(self._outputs(block), whole, self.tallies[block], buffer.values)
            fragments[block].append(finished)
        for batches, collector in self.open.items():
            if any(collector.cut):
                fragments[tuple(batch.block for batch in batches)].append(collector.fragment())
        return {(*self.split.member, *block): some for block, some in fragments.items()}
