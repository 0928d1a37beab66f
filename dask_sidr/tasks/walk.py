"""A map's route along one axis of its split: the pieces it reads and the groups each one feeds."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_sidr.planner.axes import Axis
from dask_sidr.planner.groups import Groups, spread
from dask_sidr.positions import Index, Positions, as_index, ascending


class Intervals(NamedTuple):
    """Parts of an axis: their edges, and a number for each that all passes of a shared task use."""

    edges: np.ndarray
    numbers: np.ndarray


@dataclass(frozen=True, eq=False)
class Segment:
    """One axis of a split, as its task carries it.

    Attributes
    ----------
    chunk_edges
        The chunks' edges within the split, from its start to its end.
    used
        The cells of the chunks that some group touches, counted from the split's start.
    common_pieces
        If other stages share the task: the edges of the pieces, counted likewise, and the number
        by which all the stages know each piece.
    """

    groups: Axis | Groups
    chunk_edges: np.ndarray
    block_length: int
    piece_length: int
    sliceable: bool
    scattered: bool
    used: Positions
    common_pieces: Intervals | None = None

    @property
    def bounds(self) -> tuple[int, int]:
        """The first position of a map task's input along this axis, and one past its last."""
        return int(self.chunk_edges[0]), int(self.chunk_edges[-1])


@dataclass(frozen=True, eq=False)
class GroupBatch:
    """Groups along one axis of one output chunk, ``block``, that a map task works on together.

    If ``cut``, all of them reach into other map tasks, and otherwise none does.
    """

    groups: Groups
    block: int
    cut: bool


@dataclass(eq=False)
class Visit:
    """The cells of a batch of groups in one read ``[lo, hi)`` of a map task, on one axis."""

    batch: GroupBatch
    lo: int
    hi: int

    @cached_property
    def _cover(self) -> tuple[int, int]:
        """The start and stop, among a batch of groups' sorted cells, of those in one read."""
        first, last = np.searchsorted(self.batch.groups.cover, (self.lo, self.hi))
        return int(first), int(last)

    @cached_property
    def route(self) -> tuple[Index, Index]:
        """The indexes for copying a batch of groups' cells out of one read, along one axis.

        The first is into what was read, and the second into the array of all the batch's cells.
        """
        target = slice(*self._cover)
        return as_index(self.batch.groups.cover[target] - self.lo), target

    @cached_property
    def crop(self) -> tuple[slice, Groups]:
        """The slice of one read that a batch of groups touches, and the groups clipped to it.

        For scattered groups that span most of the read, the slice is all of it.
        """
        groups = self.batch.groups
        inside = (groups.stops > self.lo) & (groups.starts < self.hi)
        lo = max(int(groups.starts[inside].min()), self.lo)
        hi = min(int(groups.stops[inside].max()), self.hi)
        if len(groups.starts) > len(groups) and 2 * (hi - lo) > self.hi - self.lo:
            # Cropping would cost a copy, and such groups skip cells anyway.
            lo, hi = self.lo, self.hi
        return slice(lo - self.lo, hi - self.lo), groups.clip(lo, hi)

    @property
    def tally(self) -> int:
        """How many cells a batch of groups has in one read. A cell in two groups counts twice."""
        return self.crop[1].tally


@dataclass(eq=False)
class Piece:
    """An interval of one axis that a map task reads at once, counted from the start of its input.

    ``small`` has the groups that lie wholly in the task, batched by the pieces that they span so
    that each batch can be finished and freed early. ``large`` has all groups, in two batches per
    output chunk at most.
    """

    lo: int
    hi: int
    small: list[Visit] = field(default_factory=list)
    large: list[Visit] = field(default_factory=list)


def pieces(segment: Segment) -> list[Piece]:
    """Divide one axis of a map task's input into the intervals that are read at once.

    Each comes with the batches of groups that have cells in it. Intervals that no group needs are
    left out.
    """
    groups = segment.groups.touching(*segment.bounds)
    edges = _piece_edges(segment, groups)
    found = [Piece(int(lo), int(hi)) for lo, hi in itertools.pairwise(edges)]
    block, cut = groups.outputs // segment.block_length, groups.sizes < groups.full
    if len(found) == 1:  # The usual case along most axes, in which both kinds of batch are alike.
        for index in _alike([block, cut]):
            batch = GroupBatch(groups.take(index), int(block[index[0]]), bool(cut[index[0]]))
            found[0].large.append(Visit(batch, found[0].lo, found[0].hi))
        found[0].small = [visit for visit in found[0].large if not visit.batch.cut]
        return found
    lows, highs = groups.extents()
    spans = (
        [] if segment.scattered else [np.searchsorted(edges, e, "right") for e in (lows, highs - 1)]
    )
    for kind, keys in (("small", [block, cut, *spans]), ("large", [block, cut])):
        for index in _alike(keys):
            if kind == "large" or not cut[index[0]]:
                batch = GroupBatch(groups.take(index), int(block[index[0]]), bool(cut[index[0]]))
                for p in touched(batch.groups, edges):
                    getattr(found[p], kind).append(Visit(batch, found[p].lo, found[p].hi))
    return [piece for piece in found if piece.large]


def touched(groups: Groups, edges: np.ndarray) -> np.ndarray:
    """Return the numbers of the intervals between ``edges`` in which some group has a cell."""
    first = np.searchsorted(edges, groups.starts, "right") - 1
    return ascending(spread(first, np.searchsorted(edges, groups.stops) - first))


def _alike(keys: list[np.ndarray]) -> list[np.ndarray]:
    """Return, for each distinct combination of the keys' values, the positions that have it."""
    if all((key == key[0]).all() for key in keys):
        return [np.arange(len(keys[0]))]
    order = np.lexsort(keys)
    changes = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    return np.split(order, np.flatnonzero(changes) + 1)


def _piece_edges(segment: Segment, groups: Groups) -> np.ndarray:
    """Return the edges of the intervals that a map task reads at once along one axis of its input.

    They are counted from the input's start, and lie at chunk edges or, where storage allows, where
    groups start. No interval holds both a chunk that is needed and one that is not.
    """
    chunks = segment.chunk_edges - segment.chunk_edges[0]
    if len(chunks) == 2 and chunks[1] <= segment.piece_length and not segment.common_pieces:
        return chunks
    used = np.zeros(len(chunks) - 1, bool)
    used[touched(groups, chunks)] = True
    allowed = np.sort(groups.extents()[0]) if segment.sliceable else chunks
    ends = chunks[1:][np.append(used[1:] != used[:-1], True)]
    if segment.common_pieces:
        return ascending(segment.common_pieces.edges, ends)
    edges = [0]
    for end in ends.tolist():
        while end - edges[-1] > segment.piece_length:
            reach = edges[-1] + segment.piece_length
            place = np.searchsorted(allowed, reach, "right") - 1
            edges.append(
                int(allowed[place]) if place >= 0 and allowed[place] > edges[-1] else reach
            )
        edges.append(end)
    return np.array(edges)
