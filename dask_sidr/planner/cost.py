"""What a plan will read, move and hold, from the product of its axes' cuts.

Memory figures are upper bounds, which tests hold against measurement. Times only rank plans.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from dask_sidr.planner.budget import Budget, Needs, Storage
from dask_sidr.planner.cuts import Amount, Cut, Cutter

# A plan must not depend on the cluster, so it is costed for a nominal one.
_THREADS = 4
_TASK_SECONDS = 3e-3
_EDGE_SECONDS = 1e-4
_CHUNK_SECONDS = 1e-4
_REDUCE_SECONDS_PER_BYTE = 4e-10
_MOVE_SECONDS_PER_BYTE = 2e-9
# Fresh pages must be faulted in, and of two equally quick plans the leaner is better.
_FOOTPRINT_SECONDS_PER_BYTE = 4e-10
_FIRST_RESULT_WEIGHT = 0.3

_GEOMETRY_BYTES_PER_GROUP = 160
_MAX_ARITY = 32


@dataclass(frozen=True, eq=False)
class Problem:
    """A query to be planned. With ``raw``, cut groups travel as values, otherwise as state."""

    cutters: tuple[Cutter, ...]
    storage: Storage
    needs: Needs
    budget: Budget
    raw: bool


class Estimate:
    """The costs of one way of cutting every axis."""

    def __init__(self, problem: Problem, cuts: Sequence[Cut]) -> None:
        self.problem, self.cuts = problem, tuple(cuts)
        storage, needs = problem.storage, problem.needs
        self.n_splits = prod(cut.n_splits for cut in cuts)
        self.n_blocks = prod(cut.n_blocks for cut in cuts)
        self.n_edges = prod(int(cut.total.links) for cut in cuts)
        self.fan_in = prod(cut.per_block.links for cut in cuts)
        self.fan_out = prod(cut.per_split.links for cut in cuts)
        self.covered_bytes = prod(cut.covered_cells for cut in cuts) * storage.itemsize
        decoded = prod(cut.decoded_cells for cut in cuts) * storage.decoded_ratio
        self.bytes_read = decoded * storage.itemsize
        self.passes = decoded / storage.decoded_ratio * storage.itemsize
        self.passes /= max(self.covered_bytes, 1)
        self.bytes_moved = self._fragment_bytes([cut.total for cut in cuts])
        self.piece = self._piece_shape()

        loads = [cut.per_split for cut in cuts]
        finished = needs.finished_bytes((load.groups.whole, load.links) for load in loads)
        self._map_fragments = self._fragment_bytes(loads)
        self._map_output = finished + self._map_fragments
        # Dask moves whole keys, so a large output for several keyblocks is taken apart.
        self.separate = self.fan_out > 1 and self._map_output > problem.budget.piece_bytes
        work = self._slab_bytes()
        self.map_bytes = self._map_output + self._reader_bytes() + self._open_bytes() + work
        self.map_bytes += self._geometry_bytes(loads, sum(load.groups.all for load in loads))
        self.arity = max(int(self.fan_in), 2)
        self.reduce_bytes = self._reduce_bytes() + work
        self.peak_bytes = max(self.map_bytes, self.reduce_bytes)
        self.held_bytes = self._held_bytes()
        self.seconds = self._seconds()

    @property
    def batch_bytes(self) -> float:
        """The Dask chunks that must be in memory together, if more than two."""
        storage = self.problem.storage
        if storage.direct or prod(cut.split_chunks for cut in self.cuts) <= 2:
            return 0
        return prod(cut.split_length for cut in self.cuts) * storage.itemsize

    def _fragment_bytes(self, loads: list) -> float:
        """What cut groups weigh on their way from maps to reduces."""
        if self.problem.raw:
            return _cut_share([load.cells for load in loads]) * self.problem.storage.itemsize
        return _cut_share([load.groups for load in loads]) * (self.problem.needs.state_bytes or 0)

    def _geometry_bytes(self, loads: list, groups: float) -> float:
        """The index arrays of a task. They matter where one axis holds nearly all the cells."""
        problem = self.problem
        cells = sum(load.cells.all for load in loads) if problem.raw else 0
        sizes = [cutter.axis.largest for cutter in problem.cutters]
        while sizes and sizes[-1] == 1:
            sizes.pop()
        rows = prod(sizes[:-1] if problem.raw else map(min, sizes[:-1], self.piece))
        return groups * _GEOMETRY_BYTES_PER_GROUP + cells * 32 + rows * 8

    def _piece_shape(self) -> list[int]:
        """The box that a map reads at a time."""
        problem = self.problem
        target = problem.budget.piece_bytes / problem.storage.itemsize
        limits = [cut.split_length for cut in self.cuts]
        piece = []
        for cutter, limit in zip(problem.cutters, limits, strict=True):
            length = 1 if cutter.sliceable else cutter.chunk_length
            if problem.raw and cutter.axis.sliding:
                # Windows across a piece's edge are gathered twice, so keep them a minority.
                length *= math.ceil(3 * cutter.axis.span / length)
            piece.append(min(length, limit))
        if problem.raw and problem.storage.sliceable:
            # Long reads come first, and then whole groups, which need no buffer.
            spans = [min(c.axis.span, n) for c, n in zip(problem.cutters, limits, strict=True)]
            whole = list(map(max, _grown(piece, limits, target / 256), spans))
            piece = whole if prod(whole) <= 2 * target else piece
        return _grown(piece, limits, target)

    def _reader_bytes(self) -> float:
        storage = self.problem.storage
        lengths = zip(self.piece, self.problem.cutters, strict=True)
        if not storage.direct and all(
            length <= cutter.chunk_length and (cut.split_chunks == 1 or cutter.uniform)
            for (length, cutter), cut in zip(lengths, self.cuts, strict=True)
        ):
            return 0
        return prod(self.piece) * storage.itemsize + storage.decode_bytes

    def _slab_bytes(self) -> float:
        """The slab being worked on, and the freed ones that are kept for reuse."""
        problem = self.problem
        needs, slab = problem.needs, problem.budget.slab_bytes
        if not problem.raw:
            return 3 * slab + needs.fixed_bytes + needs.fold_scratch.per_output
        group = prod(cutter.axis.largest for cutter in problem.cutters)
        least = group * problem.storage.itemsize + needs.scratch.bytes_for(group, group, 1)
        return max(slab, least) + 2 * slab + needs.fixed_bytes

    def _open_bytes(self) -> float:
        """Whole groups that a map has begun and not finished, as it walks its pieces in order."""
        problem = self.problem
        near, far, across = [], [], []
        for cutter, cut, length in zip(problem.cutters, self.cuts, self.piece, strict=True):
            axis, load = cutter.axis, cut.per_split
            density = 1 if problem.raw else axis.density
            whole = load.cells.whole if problem.raw else load.groups.whole
            if length >= cut.split_length or axis.span <= 1:
                straddling = 0.0
            elif axis.scattered:
                straddling = whole
            elif axis.sliding:
                # Windows across an edge share cells with those on both sides of it.
                straddling, whole = 4 * math.ceil(axis.span * density), whole * (1 + problem.raw)
            else:
                straddling = math.ceil(axis.span * density)
            across.append(min(straddling, whole))
            near.append(min(math.ceil(length * density) + 2 * straddling, whole))
            far.append(whole)
        amount = 0.0
        for a, straddling in enumerate(across):
            # All along the later axes one edge is open, and beside the piece the next one too.
            sweeps = any(
                n < c.split_length
                for n, c in zip(self.piece[a + 1 :], self.cuts[a + 1 :], strict=True)
            )
            later = prod(far[a + 1 :]) + sweeps * prod(near[a + 1 :])
            amount += prod(near[:a]) * straddling * later
        amount = min(amount, prod(far))
        if problem.raw:
            return amount * problem.storage.itemsize
        state_bytes = problem.needs.state_bytes or 0
        return amount * state_bytes + prod(near) * (
            state_bytes + problem.needs.fold_scratch.per_output
        )

    def _reduce_bytes(self) -> float:
        problem, cuts = self.problem, self.cuts
        needs = problem.needs
        loads = [cut.per_block for cut in cuts]
        fixed = needs.finished_bytes((cut.block_length, 1) for cut in cuts)
        if self.fan_in > 1 or not all(cutter.axis.smallest for cutter in problem.cutters):
            # Otherwise the one map's output becomes the block, with no copy.
            fixed += needs.finished_bytes((load.groups.whole, load.links) for load in loads)
        fixed += self._geometry_bytes(loads, sum(cut.block_length for cut in cuts))
        received = self._fragment_bytes(loads)
        foreign = 0 if self.separate or self.fan_out <= 1 else self._map_output
        if problem.raw or not received:
            return fixed + received + self.fan_in * foreign
        clipped = [
            Amount(*(min(amount, cut.block_length) for amount in load.groups))
            for load, cut in zip(loads, cuts, strict=True)
        ]
        state = min(_cut_share(clipped) * (needs.state_bytes or 0), received)
        largest = max(state, foreign)
        # Beside its inputs, a reduce holds the merged state and the temporaries of a step.
        fixed += state * (1 + max(1, needs.fold_scratch.per_output / (needs.state_bytes or 1)))
        room = problem.budget.memory_bytes - fixed - self._slab_bytes()
        received += self.fan_in * foreign
        if received > room or self.fan_in > _MAX_ARITY:
            self.arity = int(min(max(room // largest, 2), _MAX_ARITY))
        return fixed + (received if self.arity >= self.fan_in else self.arity * largest)

    def _held_bytes(self) -> float:
        """Map output alive at once, when keyblocks are finished in row-major order."""
        cuts = self.cuts
        alive = self.fan_in
        if self.arity < self.fan_in and self.fan_out == 1:
            alive = min(alive, self.arity * math.ceil(math.log(self.fan_in, self.arity)))
        held = alive * self._map_output
        shared = next((a for a, cut in enumerate(cuts) if cut.per_split.links > 1), None)
        if shared is not None:
            # A split shared along this axis waits while all later axes are swept.
            before = prod(cut.per_block.links for cut in cuts[:shared])
            waiting = min(cuts[shared].per_block.links, cuts[shared].n_splits) * before
            later = cuts[shared + 1 :]
            others = prod(cut.n_splits for cut in later) - prod(c.per_block.links for c in later)
            kept = self._map_fragments if cuts[shared].per_split.links <= 3 else self._map_output
            held += waiting * others * kept
        return held

    def _seconds(self) -> float:
        problem, cuts = self.problem, self.cuts
        storage = problem.storage
        self.work_seconds = mapping = (
            self.bytes_read * storage.seconds_per_byte
            + self.covered_bytes * _REDUCE_SECONDS_PER_BYTE
            + prod(cut.chunk_reads for cut in cuts) * _CHUNK_SECONDS
        )
        if storage.sliceable:
            mapping += self.covered_bytes / self._run_bytes() * storage.seconds_per_run
        if not storage.direct:
            # Batched Dask chunks meet on one worker, and are all in memory together.
            batch = prod(cut.split_chunks for cut in cuts)
            batch_bytes = prod(cut.split_length for cut in cuts) * storage.itemsize
            crowding = max(2 * batch_bytes / problem.budget.memory_bytes, 1)
            mapping += self.bytes_read * (1 - 1 / batch) * _MOVE_SECONDS_PER_BYTE * crowding**2
        outputs = zip(problem.cutters, cuts, strict=True)
        written = problem.needs.finished_bytes((c.axis.n_out, cut.n_blocks) for c, cut in outputs)
        share = problem.needs.likely_share
        reducing = self.bytes_moved * _MOVE_SECONDS_PER_BYTE
        reducing += written * share * _REDUCE_SECONDS_PER_BYTE
        n_tasks = self.n_splits + self.n_blocks + self.separate * self.n_edges / 3
        one_map = mapping * prod(cut.split_length / max(cut.covered_cells, 1) for cut in cuts)
        footprint = self.held_bytes + _THREADS * (self._map_output + written / self.n_blocks)
        first_result = one_map * self.fan_in / _THREADS
        return (
            mapping / min(max(self.n_splits, 1), _THREADS)
            + reducing / _THREADS
            + n_tasks * _TASK_SECONDS
            + self.n_edges * _EDGE_SECONDS
            + footprint * share * _FOOTPRINT_SECONDS_PER_BYTE
            + one_map
            + reducing / self.n_blocks
            + first_result * _FIRST_RESULT_WEIGHT
        )

    def _run_bytes(self) -> float:
        """The length of one contiguous read."""
        run = self.problem.storage.itemsize
        for length, cutter in zip(self.piece[::-1], self.problem.cutters[::-1], strict=True):
            run *= min(length, cutter.chunk_length)
            if length < cutter.chunk_length:
                break
        return run


def _grown(shape: list[int], limits: list[int], cells: float) -> list[int]:
    """The shape multiplied up to ``cells``, along its last axes first."""
    shape = list(shape)
    for a in reversed(range(len(shape))):
        shape[a] = min(shape[a] * max(int(cells / prod(shape)), 1), limits[a])
    return shape


def _cut_share(amounts: Sequence[Amount]) -> float:
    """How much of a product belongs to groups that are cut along some axis."""
    everything = prod(amount.all for amount in amounts)
    return everything and everything * (1 - prod(1 - a.cut / a.all for a in amounts))
