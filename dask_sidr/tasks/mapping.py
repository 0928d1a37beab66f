"""The map task: stream through one split, finish its whole groups and pack up the cut ones."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from dask_sidr.errors import SidrRuntimeError
from dask_sidr.kernels import workspace
from dask_sidr.operators.indexing import outer, shape_of
from dask_sidr.operators.reducer import Mergeable, NewOutputBuffer, OutputBuffer, Reducer
from dask_sidr.tasks.fragments import Fragment, FragmentSet, Position
from dask_sidr.tasks.inputs import Feed, SideFeed
from dask_sidr.tasks.slabs import PlacedValues, finish_values, fold_values
from dask_sidr.tasks.walk import GroupBatch, Piece, Segment, Step, pieces


@dataclass(frozen=True, eq=False)
class Split:
    """A map task's own piece of the plan."""

    segments: tuple[Segment, ...]
    feed: Feed
    side: SideFeed | None
    reducer: Reducer
    buffer: NewOutputBuffer
    raw: bool
    slab_bytes: int


def map_split(split: Split, *chunks: np.ndarray) -> FragmentSet:
    """``chunks`` are the Dask chunks of the split's feed, and then those of its side feed."""
    reducer, n_own = split.reducer, len(split.feed.keys)
    if split.side is not None:
        reducer = reducer.with_lookup(split.side.lookup(chunks[n_own:]))
    walk = _Walk(split, reducer)
    with split.feed.reader(chunks[:n_own]) as read, workspace.recycling(2 * split.slab_bytes):
        for piece in itertools.product(*walk.pieces):
            values = read(tuple(slice(along.lo, along.hi) for along in piece))
            if values.shape != (shape := tuple(along.hi - along.lo for along in piece)):
                raise SidrRuntimeError(f"a read of shape {shape} returned shape {values.shape}")
            walk.take(values, piece)
    return walk.fragment_set()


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

    def add(self, values: np.ndarray, steps: Sequence[Step]) -> None:
        if not self.tally:
            self.values = workspace.empty([len(axis.cover) for axis in self.groups], values.dtype)
        source, target = zip(*(step.route for step in steps), strict=True)
        self.values[target] = values[outer(source)]
        self.tally += math.prod(step.tally for step in steps)

    def finish(self, buffer: OutputBuffer) -> None:
        part = PlacedValues([axis.cover for axis in self.groups], self.values)
        finish_values(self.reducer, self.groups, [part], buffer, self.slab_bytes)

    def fragment(self) -> Fragment:
        cells = tuple(axis.origin + axis.cover for axis in self.groups)
        return Fragment(self.outputs, self.cut, self.tally, self.values, cells)


class _States(_Collector):
    """Folds the cells into partial state."""

    def add(self, values: np.ndarray, steps: Sequence[Step]) -> None:
        reducer = cast(Mergeable, self.reducer)
        if not self.tally:
            self.state = reducer.start(shape_of(self.groups))
        box, groups = zip(*(step.crop for step in steps), strict=True)
        fold_values(reducer, self.state, values[box], groups, self.slab_bytes, values.dtype)
        self.tally += math.prod(step.tally for step in steps)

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

    def take(self, values: np.ndarray, piece: Sequence[Piece]) -> None:
        for steps in itertools.product(*(along.small for along in piece)):
            self._take_whole(values, steps)
        for steps in itertools.product(*(along.large for along in piece)):
            if any(step.batch.cut for step in steps):
                self._collector(steps).add(values, steps)

    def _take_whole(self, values: np.ndarray, steps: Sequence[Step]) -> None:
        collector = self._collector(steps)
        block = tuple(step.batch.block for step in steps)
        if self.split.raw and math.prod(step.tally for step in steps) == collector.due:
            part = PlacedValues([np.arange(step.lo, step.hi) for step in steps], values)
            buffer = self._buffer(block)
            finish_values(self.reducer, collector.groups, [part], buffer, self.split.slab_bytes)
        else:
            collector.add(values, steps)
            if collector.tally < collector.due:
                return
            collector.finish(self._buffer(block))
        self.tallies[block] += collector.due
        del self.open[tuple(collector.batches)]

    def _collector(self, steps: Sequence[Step]) -> _Values | _States:
        batches = tuple(step.batch for step in steps)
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

    def fragment_set(self) -> FragmentSet:
        fragments = defaultdict(list)
        for block, buffer in self.buffers.items():
            whole = (False,) * len(block)
            finished = Fragment(self._outputs(block), whole, self.tallies[block], buffer.values)
            fragments[block].append(finished)
        for batches, collector in self.open.items():
            if any(collector.cut):
                fragments[tuple(batch.block for batch in batches)].append(collector.fragment())
        return FragmentSet(dict(fragments))
