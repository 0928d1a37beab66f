"""Which file supplies which box of a dataset, given each file's positions along some dimensions.

Each dimension is cut wherever a file starts or ends, so a cell of the grid lies in one file::

    time ->   0        4    6         10
    member 0  | a      : a  | b       |
    member 1  | c      | d  : d       |
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from toolz import first, merge_with

from dask_sidr.io.read.header import Header, OpenRequest

Index = tuple[int, ...]
Run = tuple[int, int, int]
"""Consecutive positions of one file: their start and stop in the grid, and start in the file."""


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the files lie along one dimension of the joined dataset.

    ``positions`` has, for each file, the positions of its steps along ``dim``. ``new`` says that
    the files lack the dimension and are stacked along it. ``labels`` has the coordinate at each
    position, if there is one.
    """

    dim: str
    new: bool
    positions: Sequence[np.ndarray]
    labels: np.ndarray | None = None

    @cached_property
    def runs(self) -> list[list[Run]]:
        """Return for each file the runs of consecutive dataset indexes that it has on this axis.

        A run is its start and stop in the joined dataset, and its start in the file.
        """
        return [_runs(positions) for positions in self.positions]

    @property
    def edges(self) -> tuple[int, ...]:
        """Return the sorted dataset indexes on this axis at which a file's data starts or stops."""
        return tuple(sorted({end for runs in self.runs for *ends, _ in runs for end in ends}))

    def same(self, m: int, n: int) -> bool:
        """Return whether files number ``m`` and ``n`` lie at the same indexes on this dimension."""
        return self.runs[m] == self.runs[n]


def _runs(positions: np.ndarray) -> list[Run]:
    """Cut an array of indexes into runs that rise by one at each step.

    A run is its first index, its last index plus one, and its offset in the array.
    """
    breaks = (positions[1:] != positions[:-1] + 1).nonzero()[0] + 1
    spans = itertools.pairwise([0, *breaks.tolist(), len(positions)])
    return [(int(positions[a]), int(positions[b - 1]) + 1, a) for a, b in spans if a < b]


@dataclass(frozen=True, eq=False)
class Cell:
    """The part of the dataset that one file supplies.

    For each joined dimension, ``inside`` is its slice of the file, and ``overall`` its slice of
    the dataset.
    """

    header: Header
    inside: dict[str, slice]
    overall: dict[str, slice]


Pair = tuple[Cell, Cell]


@dataclass(frozen=True, eq=False)
class FileGrid:
    """Several files, laid out along the dimensions that join them.

    ``edges`` has the positions along each dimension at which a file starts or ends. They cut the
    dataset into boxes, called *cells* here. For each cell, ``owners`` has the number of its file,
    and what to subtract from a position in the grid to get the position in that file. ``clashes``
    lists the pairs of files that have a cell in common.
    """

    files: Sequence[Header]
    placements: Sequence[Placement]
    edges: dict[str, tuple[int, ...]]
    owners: dict[Index, tuple[int, Index]]
    clashes: Sequence[tuple[int, int]]
    request: OpenRequest

    @classmethod
    def of(
        cls, files: Sequence[Header], placements: Sequence[Placement], request: OpenRequest
    ) -> Self:
        """Work out which file supplies each box of the joined dataset, and return that grid.

        ``placements`` has the files' indexes along each joined dimension. Where two files overlap,
        the one that starts first supplies the values, unless the request has ``overlap="last"``.
        """
        edges = {p.dim: p.edges for p in placements}
        numbers = [{edge: n for n, edge in enumerate(cuts)} for cuts in edges.values()]
        owners: dict[Index, tuple[int, Index]] = {}
        clashes = []
        starts = [[sorted(p.runs[n])[:1] for p in placements] for n in range(len(files))]
        for n in sorted(range(len(files)), key=starts.__getitem__):
            claims = map(_claims, (p.runs[n] for p in placements), numbers)
            for claim in itertools.product(*claims):
                index, shifts = tuple(i for i, _ in claim), tuple(shift for _, shift in claim)
                if index in owners:
                    clashes.append((owners[index][0], n))
                if request.overlap == "last" or index not in owners:
                    owners[index] = n, shifts
        return cls(files, placements, edges, owners, clashes, request)

    @cached_property
    def new(self) -> tuple[str, ...]:
        """Return the dimensions that the files lack and are stacked along.

        They are in the order of the first file's scalar variables of those names.
        """
        order = {name: n for n, name in enumerate(self.files[0].entries)}
        new = (placement.dim for placement in self.placements if placement.new)
        return tuple(sorted(new, key=lambda dim: order.get(dim, -1)))

    @cached_property
    def dims(self) -> tuple[str, ...]:
        """Return all the dimensions that the files are joined along, the new ones first."""
        return (*self.new, *(dim for dim in self.edges if dim not in self.new))

    @cached_property
    def headers(self) -> list[Header]:
        """Return the headers of the files that supply any values, in the order of the dataset."""
        numbers = dict.fromkeys(n for _, (n, _) in sorted(self.owners.items()))
        return [self.files[n] for n in numbers]

    @cached_property
    def whole(self) -> Header:
        """Return the header of the first file, with the variables that only later files have."""
        return replace(
            self.headers[0], entries=merge_with(first, [h.entries for h in self.headers])
        )

    @cached_property
    def hole(self) -> dict[str, int] | None:
        """Return the index by dimension of a gap that no file fills, or None if there is none."""
        for index in itertools.product(*(range(len(cuts) - 1) for cuts in self.edges.values())):
            if index not in self.owners:
                return {d: cuts[i] for i, (d, cuts) in zip(index, self.edges.items(), strict=True)}
        return None

    def has_single_steps(self, dim: str) -> bool:
        """Return whether the part that each file supplies is one step long along ``dim``."""
        return self.edges[dim][-1] == len(self.edges[dim]) - 1

    def without_needless_cuts(self) -> Self:
        """Return this grid of files with adjacent boxes merged where the same file supplies both.

        Such a boundary is left where an overlapping file's steps were dropped, and would split
        chunks.
        """
        kept: list[set[int]] = [{0} for _ in self.edges]
        for index, owner in self.owners.items():
            for axis, i in enumerate(index):
                if i and self.owners[_moved(index, axis, i - 1)] != owner:
                    kept[axis].add(i)
        starts = [sorted(numbers) for numbers in kept]
        cuts = zip(self.edges.items(), starts, strict=True)
        edges = {dim: (*(old[i] for i in numbers), old[-1]) for (dim, old), numbers in cuts}
        indexes = itertools.product(*(range(len(numbers)) for numbers in starts))
        owners = (self.owners[index] for index in itertools.product(*starts))
        return replace(self, edges=edges, owners=dict(zip(indexes, owners, strict=True)))

    @cached_property
    def _cells(self) -> dict[Index, Cell]:
        """Return each box of the dataset with the file that supplies it, by its grid index."""
        cells = {}
        for index, (n, shifts) in self.owners.items():
            cells[index] = cell = Cell(self.files[n], {}, {})
            for (dim, cuts), i, shift in zip(self.edges.items(), index, shifts, strict=True):
                cell.overall[dim] = slice(cuts[i], cuts[i + 1])
                cell.inside[dim] = slice(cuts[i] - shift, cuts[i + 1] - shift)
        return cells

    def cells(self, dims: Sequence[str]) -> list[Cell]:
        """Return the parts of files that make up a variable which is joined along ``dims``.

        Each says which file supplies which box of the dataset. They are in row-major order, and lie
        at the start of the other joined dimensions.
        """
        order = [dims.index(dim) if dim in dims else None for dim in self.edges]
        indexes = itertools.product(*(range(len(self.edges[dim]) - 1) for dim in dims))
        return [self._cells[tuple(0 if a is None else i[a] for a in order)] for i in indexes]

    def pairs(self, dim: str) -> list[Pair]:
        """Return the pairs of files' parts in which a variable that lacks ``dim`` should be equal.

        Each part that is not the first along ``dim`` is paired with the first one that has the same
        place along the other dimensions.
        """
        axis = list(self.edges).index(dim)
        later = ((index, cell) for index, cell in self._cells.items() if index[axis])
        return [(self._cells[_moved(index, axis, 0)], cell) for index, cell in later]

    def file_pairs(self, name: str) -> list[Pair]:
        """Return the first file that has the variable ``name``, paired with each other that does.

        The pairs are of whole files, for comparing the variable between them.
        """
        lead, *others = (Cell(header, {}, {}) for header in self.files if name in header.entries)
        return [(lead, other) for other in others]

    def all_have(self, name: str) -> bool:
        """Return whether every file has the variable."""
        return all(name in header.entries for header in self.files)


def listed(dim: str, headers: Sequence[Header], others: Sequence[Placement]) -> Placement:
    """Return each file's indexes along ``dim`` when the files are joined in the order of the list.

    ``others`` has their indexes along the other joined dimensions. Only files that lie at the same
    place on all of those follow each other.
    """
    counts: dict[tuple, Iterator[int]] = defaultdict(itertools.count)
    ranks = [next(counts[tuple(tuple(p.runs[n]) for p in others)]) for n in range(len(headers))]
    lengths = [header.sizes.get(dim, 1) for header in headers]
    longest = np.zeros(max(ranks) + 1, int)
    np.maximum.at(longest, ranks, lengths)
    starts = np.cumsum(longest) - longest
    positions = [starts[rank] + np.arange(n) for rank, n in zip(ranks, lengths, strict=True)]
    return Placement(dim, dim not in headers[0].sizes, positions)


def _claims(runs: list[Run], numbers: dict[int, int]) -> list[tuple[int, int]]:
    """Return which intervals between file boundaries one file covers along a dimension.

    Each of its ``runs`` is a start and stop in the dataset, and a start in the file. ``numbers``
    gives the number of the interval that starts at each boundary. An item of the result is such a
    number, and what to subtract from an index in the dataset to get the one in the file.
    """
    return [
        (cell, start - inside)
        for start, stop, inside in runs
        for cell in range(numbers[start], numbers[stop])
    ]


def _moved(index: Index, axis: int, to: int) -> Index:
    """Return the index with its item at ``axis`` replaced by ``to``."""
    return (*index[:axis], to, *index[axis + 1 :])
