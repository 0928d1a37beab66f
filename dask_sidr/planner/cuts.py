"""Where one axis may be cut into splits and keyblocks, and what each way of cutting it costs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_sidr.planner.axes import Axis
from dask_sidr.planner.groups import spread
from dask_sidr.planner.links import Links
from dask_sidr.positions import ascending

MAX_SEGMENTS = 2_000_000
"""The most splits, keyblocks or dependencies along one axis."""

_PARTS = (1, 2, 3, 4, 6, *(2**power for power in range(3, 21)))

Reading = tuple[int, int, int, float, float, float]
"""The fields of a `Cut` that its keyblocks have no say in."""


class Amount(NamedTuple):
    """A count of groups or cells along one axis: in all, and by the kind of group.

    A ``whole`` group lies in one map task's input, and a ``cut`` one spans several.
    """

    all: float
    whole: float
    cut: float


class Load(NamedTuple):
    """The dependencies, groups and cells along one axis, of the busiest task or of all tasks."""

    links: float
    groups: Amount
    cells: Amount


Loads = tuple[Load, Load, Load, float]
"""The last fields of a `Cut`."""


@dataclass(frozen=True, eq=False)
class Cut:
    """One way of dividing an axis into map tasks' inputs and output chunks, with its costs."""

    axis: Axis
    split_edges: np.ndarray
    block_length: int
    n_blocks: int
    n_splits: int
    split_length: int
    split_chunks: int
    covered_cells: float
    decoded_cells: float
    chunk_reads: float
    per_split: Load
    per_block: Load
    total: Load
    # The most cells that one split has for one keyblock.
    link_cells: float

    @cached_property
    def links(self) -> Links:
        """Which map tasks feed which output chunks along this axis.

        It is worked out on first use, since few of the candidates that a search tries need it.
        """
        return self.axis.links(self.split_edges, self.block_length)


class Cutter:
    """Lists the ways of dividing one axis into map tasks' inputs (splits) and output chunks.

    ``lengths`` lists split lengths by *level*, from the whole axis to one cell. They are whole
    chunks down to ``chunk_level``, and parts of a chunk below it.
    """

    def __init__(self, axis: Axis, edges: np.ndarray, sliceable: bool) -> None:
        """List the lengths that a map task's input may have along one grouped axis.

        ``edges`` are those of the input's chunks. ``sliceable`` says that part of a chunk can be
        read alone.
        """
        self.axis, self.edges, self.sliceable = axis, ascending(edges), sliceable
        if len(self.edges) < 2:
            self.edges = np.array([0, 0])
        self.chunk_length = max(int(np.diff(self.edges).max()), 1)
        self._cuts: dict[tuple[int, int, bool], Cut | None] = {}
        self._forced: dict[int, np.ndarray] = {}
        self._readings: dict[bytes, Reading] = {}
        self._splits: dict[tuple[int, int], np.ndarray] = {}
        self.lengths, self.chunk_level = self._split_lengths()

    @cached_property
    def uniform(self) -> bool:
        """Whether no two neighbouring chunks together fit in the length of the longest."""
        return bool((self.edges[2:] - self.edges[:-2] > self.chunk_length).all())

    @cached_property
    def _clean_edges(self) -> np.ndarray:
        """The edges of input chunks along this axis that do not fall inside a group."""
        if self.axis.is_identity:
            return self.edges
        if self.axis.sliding or self.axis.scattered:
            return self.edges[[0, -1]]
        inner = self.edges[1:-1]
        return np.concatenate(([0], inner[self.axis.group_start(inner) == inner], self.edges[-1:]))

    @cached_property
    def _clean_length(self) -> int:
        """The longest distance between successive chunk edges that do not fall inside a group."""
        return max(int(np.diff(self._clean_edges).max()), 1)

    @property
    def period(self) -> int:
        """The number of outputs after which a group and a chunk end together again."""
        return max(round(self._clean_length * self.axis.n_out / max(self.axis.n_in, 1)), 1)

    def _split_lengths(self) -> tuple[list[int], int]:
        """Return the lengths to try for a map task's input along this axis, longest first.

        Also return the index of the last length that needs no chunk to be decoded twice.
        """
        n, chunk = max(self.axis.n_in, 1), self.chunk_length
        span = max(self.axis.span, 1) if self.axis.disjoint and not self.axis.scattered else 1
        if self.sliceable:
            lengths = {*_multiples(n, span), *_multiples(span, 1)}
            return sorted(lengths, reverse=True), len(lengths) - 1
        clean = self._clean_length
        coarse = {*_multiples(n, clean), *_multiples(clean, chunk)}
        fine = {*_multiples(chunk, min(span, chunk)), *_multiples(min(span, chunk), 1)}
        lengths = coarse | {length for length in fine if length < min(coarse)}
        return sorted(lengths, reverse=True), len(coarse) - 1

    def block_length(self, level: int, doublings: int) -> int:
        """Return a candidate length for the output chunks along this axis.

        It is the output's share of a map task that reads ``lengths[level]`` cells, doubled
        ``doublings`` times.
        """
        share = self.lengths[level] * self.axis.n_out / max(self.axis.n_in, 1)
        return int(min(max(round(share * 2.0**doublings), 1), max(self.axis.n_out, 1)))

    def cut(self, level: int, block_length: int, follow_blocks: bool) -> Cut | None:
        """Divide this axis among map tasks of ``lengths[level]`` cells, and return the costs.

        Output chunks have ``block_length`` groups. With ``follow_blocks``, input chunks that feed
        different output chunks never go to one task. Return None if there would be too many tasks
        or dependencies.
        """
        key = level, block_length, follow_blocks
        if key not in self._cuts:
            length = self.lengths[level]
            n_splits, n_blocks = self.axis.n_in / length, self.axis.n_out / block_length
            reach = min(self.axis.span / length, n_splits) * n_blocks
            n_ranges = self.axis.range_density * self.axis.n_in + self.axis.n_out
            reach = min(reach, n_ranges + self.axis.n_out * self.axis.largest / length)
            if max(n_splits, n_blocks, reach) > MAX_SEGMENTS:
                self._cuts[key] = None
            else:
                base = self._block_borders(block_length) if follow_blocks else self.edges[[0, -1]]
                if (way := (length, follow_blocks * block_length)) not in self._splits:
                    self._splits[way] = self._subdivide(base, length)
                self._cuts[key] = self.cut_at(self._splits[way], block_length)
        return self._cuts[key]

    def _block_borders(self, block_length: int) -> np.ndarray:
        """Return the input positions at which the set of output chunks being fed changes.

        An output chunk has ``block_length`` groups.
        """
        if block_length not in self._forced:
            axis, edges = self.axis, self.edges
            if self.sliceable and not axis.scattered:
                borders = np.arange(0, axis.n_out, block_length) * (axis.n_in / max(axis.n_out, 1))
                nearest = axis.group_start((borders + axis.span // 2 * axis.disjoint).astype(int))
                edges = ascending(np.minimum(nearest, axis.n_in), edges[[0, -1]])
            links = axis.links(edges, block_length)
            fed = [np.bincount(links.split, w, len(edges) - 1) for w in (None, links.block)]
            changes = (np.diff(fed[0]) != 0) | (np.diff(fed[1]) != 0)
            self._forced[block_length] = edges[np.concatenate(([True], changes, [True]))]
        return self._forced[block_length]

    def _subdivide(self, base: np.ndarray, length: int) -> np.ndarray:
        """Return the edges ``base`` with more added about every ``length`` cells.

        The new edges are moved to where chunks or groups start, if possible.
        """
        in_chunks = self.sliceable or length < self.chunk_length
        if in_chunks and not self.sliceable:
            base = ascending(base, self.edges)
        counts = np.maximum(-(-np.diff(base) // length), 1)
        wanted = np.repeat(base[:-1], counts) + spread(np.zeros_like(counts), counts) * length
        if not in_chunks and length < self._clean_length:
            wanted = self.edges[self._chunks_at(wanted)]
        elif not in_chunks:
            wanted = self._clean_edges[np.searchsorted(self._clean_edges, wanted, "right") - 1]
        elif length >= self.axis.span and not self.axis.scattered:
            aligned = self.axis.group_start(wanted)
            wanted = np.where(wanted - aligned < length, aligned, wanted)
        edges = ascending(base, wanted)
        return edges if len(edges) > 1 else base

    @cached_property
    def used_chunks(self) -> np.ndarray:
        """For each chunk, whether some group has a cell in it."""
        return self.axis.used(self.edges)

    @cached_property
    def most_splits(self) -> int:
        """The most map tasks that this axis can be divided among without decoding a chunk twice."""
        return self.axis.n_in if self.sliceable else int(self.used_chunks.sum())

    @cached_property
    def _used_before(self) -> tuple[np.ndarray, np.ndarray]:
        """For each chunk edge, how many chunks before it are used, and how many cells they have."""
        cells = np.diff(self.edges) * self.used_chunks
        return np.append(0, np.cumsum(self.used_chunks)), np.append(0, np.cumsum(cells))

    def cut_at(self, split_edges: np.ndarray, block_length: int) -> Cut:
        """Return the costs along this axis if map tasks divide the input at ``split_edges``.

        An output chunk has ``block_length`` groups.
        """
        axis = self.axis
        if axis.is_identity and split_edges[-1] - split_edges[0] == axis.n_in:
            used = np.flatnonzero(split_edges[1:] > split_edges[:-1])
            loads = _identity_loads(split_edges[used], split_edges[used + 1], block_length)
        else:
            links = axis.links(split_edges, block_length)
            used, loads = links.used, _loads(links)
        if (key := split_edges.tobytes()) not in self._readings:
            self._readings[key] = self._reading(split_edges[used], split_edges[used + 1])
        n_blocks = math.ceil(max(axis.n_out, 1) / block_length)
        return Cut(axis, split_edges, block_length, n_blocks, *self._readings[key], *loads)

    def _chunks_at(self, positions: np.ndarray) -> np.ndarray:
        """Return the number of the chunk that holds each position."""
        return np.searchsorted(self.edges, positions, "right") - 1

    def _reading(self, lo: np.ndarray, hi: np.ndarray) -> Reading:
        """Sum up what map tasks read along this axis if their inputs are the ranges ``[lo, hi)``.

        Return the number of ranges, the longest, the most chunks in one, the cells that are needed,
        the cells that are decoded, and the number of chunk reads.
        """
        first, last = self._chunks_at(lo), self._chunks_at(hi - 1) + 1
        chunks, cells = (before[last] - before[first] for before in self._used_before)
        covered = float(np.minimum(cells, hi - lo).sum())
        decoded = covered if self.sliceable else float(cells.sum())
        longest, most_chunks = int((hi - lo).max(initial=1)), int(chunks.max(initial=1))
        return len(lo), longest, most_chunks, covered, decoded, float(chunks.sum())


def _multiples(length: int, unit: int) -> set[int]:
    """Return the multiples of ``unit`` that cut ``length`` into 1, 2, 3, 4, 6, 8, 16, ... parts."""
    units = math.ceil(length / unit)
    return {math.ceil(units / parts) * unit for parts in _PARTS} | {unit}


def _loads(links: Links) -> Loads:
    """Sum up one axis's dependencies, groups and cells from its table of map-to-reduce links.

    Return the most for any map task, the most for any output chunk, the totals, and the most cells
    that one map task has for one chunk.
    """
    columns = np.array(
        [
            np.ones(len(links.split)),
            *(links.whole + links.cut, links.whole, links.cut),
            *(links.whole_cells + links.cut_cells, links.whole_cells, links.cut_cells),
        ],
        float,
    )
    total = _load(columns.sum(axis=1).tolist())
    link_cells = float(columns[4].max(initial=0))
    return _heaviest(links.split, columns), _heaviest(links.block, columns), total, link_cells


def _identity_loads(lo: np.ndarray, hi: np.ndarray, block_length: int) -> Loads:
    """Sum up the dependencies and cells of an ungrouped axis that map tasks read as ``[lo, hi)``.

    Return the most for any map task, the most for any output chunk of ``block_length``, the totals,
    and the most cells that one map task has for one chunk. Most axes are such, and this needs no
    list of their dependencies.
    """
    first, length = lo // block_length, int(hi[-1])
    fan_out = (hi - 1) // block_length - first + 1
    # A keyblock needs the split that it starts in, and those that start further inside it.
    fan_in = 1 + np.bincount(first[lo > first * block_length], minlength=1).max()
    counts = fan_out.max(), fan_in, fan_out.sum()
    sizes = (hi - lo).max(), min(block_length, length), length
    per_split, per_block, total = (
        _load([float(count), *[float(size), float(size), 0.0] * 2])
        for count, size in zip(counts, sizes, strict=True)
    )
    border = np.minimum((first + 1) * block_length, hi)
    link_cells = max((border - lo).max(), min((hi - border).max(), block_length))
    return per_split, per_block, total, float(link_cells)


def _heaviest(owner: np.ndarray, columns: np.ndarray) -> Load:
    """Return the most dependencies, groups and cells that any one task has along an axis.

    ``columns`` has seven counts for each dependency, and ``owner`` the task that each dependency
    belongs to.
    """
    return _load([float(np.bincount(owner, column, 1).max()) for column in columns])


def _load(values: list[float]) -> Load:
    """Pack seven counts into a record: dependencies, then three of groups and three of cells.

    Each three are for all groups, those within one map task, and those that span several.
    """
    return Load(values[0], Amount(*values[1:4]), Amount(*values[4:7]))
