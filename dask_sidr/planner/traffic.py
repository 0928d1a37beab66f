"""What one way of cutting a query reads and moves, from the product of its axes' cuts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from dask_sidr.planner.budget import THREADS, Budget, Needs, Storage
from dask_sidr.planner.cuts import Amount, Cut, Cutter, Load

# A piece of an uncompressed file starts as this share of its size, all in one run of bytes.
_LEAST_RUN_SHARE = 1 / 256
# How many cells of each group a piece should have, for an operator that folds slowly.
_CELLS_PER_FOLD = 32


@dataclass(frozen=True, eq=False)
class Problem:
    """A query to be planned, and the way in which map tasks are to send their output.

    With ``raw``, groups that span several map tasks travel as unreduced values, and otherwise as
    partial results. With ``staged``, all values go through scratch files. ``tuning`` marks the
    search's second step, in which the output chunks are settled. ``threads`` is the number of
    threads to plan for.
    """

    cutters: tuple[Cutter, ...]
    storage: Storage
    needs: Needs
    budget: Budget
    raw: bool
    tuning: bool = False
    threads: int = THREADS
    staged: bool = False
    # Whether the search may decode chunks more than once, to keep within the limits.
    may_reread: bool = True

    @cached_property
    def record_axis(self) -> int | None:
        """The axis along which the input is likeliest to grow, as a rule time.

        That is the first axis that has several chunks or files, with queried axes before others. It
        is None if there is no such axis, if the result lacks it, or if a group spans over half of
        it.
        """
        chunked = [a for a, cutter in enumerate(self.cutters) if len(cutter.edges) > 2]
        a = min(chunked, key=lambda a: self.cutters[a].axis.largest == 1, default=None)
        axis = None if a is None else self.cutters[a].axis
        return a if axis and axis.n_out > 1 and 2 * axis.span <= axis.n_in else None


class Traffic:
    """The numbers of tasks, and the bytes read and moved, of one candidate plan for a query.

    ``fan_in`` and ``fan_out`` are the most of any task.
    """

    def __init__(self, problem: Problem, cuts: Sequence[Cut], piece: Sequence[int] = ()) -> None:
        """Count the tasks and bytes of a query whose axes are divided among tasks as in ``cuts``.

        ``piece`` is the shape that a map task reads at a time, given only if other passes share the
        task.
        """
        self.problem, self.cuts = problem, tuple(cuts)
        storage = problem.storage
        self.n_splits = prod(cut.n_splits for cut in cuts)
        self.n_blocks = prod(cut.n_blocks for cut in cuts)
        self.n_edges = prod(int(cut.total.links) for cut in cuts)
        self.fan_in = prod(cut.per_block.links for cut in cuts)
        self.fan_out = prod(cut.per_split.links for cut in cuts)
        self.covered_bytes = prod(cut.covered_cells for cut in cuts) * storage.itemsize
        decoded_bytes = prod(cut.decoded_cells for cut in cuts) * storage.itemsize
        self.bytes_read = decoded_bytes * storage.decoded_ratio
        self.passes = decoded_bytes / max(self.covered_bytes, 1)
        self.bytes_moved = self.fragment_bytes([cut.total for cut in cuts])
        self.piece = list(piece) or self._piece_shape()

        loads = [cut.per_split for cut in cuts]
        self.map_fragment_bytes = self.fragment_bytes(loads)
        self.map_output_bytes = self.finished_bytes(loads) + self.map_fragment_bytes
        # Dask moves whole keys, so a large output for several keyblocks is taken apart.
        bulky = self.fan_out > 1 and self.map_output_bytes > problem.budget.piece_bytes
        self.separate = bulky or bool(piece)
        self.bytes_staged = 0.0
        if problem.staged:
            self.bytes_staged = prod(cut.total.cells.all for cut in cuts) * storage.itemsize
            self.bytes_moved, self.separate = self.bytes_staged, False
            self.map_fragment_bytes = self.map_output_bytes = 0

    def finished_bytes(self, loads: Sequence[Load]) -> float:
        """Return the bytes of the results that map tasks finish themselves, having whole groups.

        ``loads`` counts the groups in question along each axis.
        """
        return self.problem.needs.finished_bytes((load.groups.whole, load.links) for load in loads)

    def fragment_bytes(self, loads: Sequence[Load]) -> float:
        """Return the bytes that maps send to reduces for groups that span several map tasks.

        ``loads`` counts the groups and cells in question along each axis.
        """
        if self.problem.raw:
            return cut_share([load.cells for load in loads]) * self.problem.storage.itemsize
        return cut_share([load.groups for load in loads]) * (self.problem.needs.state_bytes or 0)

    def _piece_shape(self) -> list[int]:
        """Choose the shape of the part of its input that a map task reads at a time."""
        problem = self.problem
        storage = problem.storage
        target = problem.budget.piece_bytes / max(storage.itemsize, storage.operand_bytes)
        limits = [cut.split_length for cut in self.cuts]
        piece = []
        for a, (cutter, limit) in enumerate(zip(problem.cutters, limits, strict=True)):
            length = 1 if storage.sliceable else cutter.chunk_length
            if a in storage.piece_edges and not storage.sliceable:
                length = int(np.diff(storage.piece_edges[a]).max())
            if problem.raw and cutter.axis.sliding:
                # A window that crosses a piece's edge is gathered twice. In a piece several
                # windows long, most do not.
                length *= math.ceil((6 if problem.tuning else 3) * cutter.axis.span / length)
            piece.append(min(length, limit))
        if problem.raw and problem.storage.sliceable:
            # Long runs of bytes matter most. Then come whole groups, which need no buffer.
            spans = [min(c.axis.span, n) for c, n in zip(problem.cutters, limits, strict=True)]
            whole = list(map(max, _grown(piece, limits, target * _LEAST_RUN_SHARE), spans))
            if prod(whole) <= 2 * target and whole[0] > 1:
                # Whole groups break the runs up, and a larger piece makes up for that.
                target *= max(problem.budget.slab_bytes / problem.budget.piece_bytes / 2, 1)
            piece = whole if prod(whole) <= 2 * target else piece
        if not problem.raw and problem.needs.fold_seconds_per_byte:
            # Such a fold takes one group at a time, so a piece should have many cells of each.
            spans = [min(c.axis.span, n) for c, n in zip(problem.cutters, limits, strict=True)]
            times = _CELLS_PER_FOLD / max(prod(map(min, piece, spans)), 1)
            most = target * problem.budget.memory_bytes / problem.budget.piece_bytes / 8
            piece = _grown(piece, list(map(max, piece, spans)), min(prod(piece) * times, most))
        piece = _grown(piece, limits, target)
        if problem.tuning:  # A small remainder would be a piece of its own, in short runs of bytes.
            piece = [end if 3 * end <= 4 * n else n for n, end in zip(piece, limits, strict=True)]
        return piece


def _grown(shape: list[int], limits: list[int], cells: float) -> list[int]:
    """Enlarge a shape by whole factors, last axes first, within ``cells`` cells and ``limits``."""
    shape = list(shape)
    for a in reversed(range(len(shape))):
        shape[a] = min(shape[a] * max(int(cells / prod(shape)), 1), limits[a])
    return shape


def cut_share(amounts: Sequence[Amount]) -> float:
    """Return how many groups or cells of a box belong to groups that span several map tasks.

    ``amounts`` has, for each axis, the count in all and the count that spans tasks along that axis.
    """
    everything = prod(amount.all for amount in amounts)
    return everything and everything * (1 - prod(1 - a.cut / a.all for a in amounts))
