"""A plan's memory and time together. The time only ranks plans, so its constants are rough."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil, log2, prod

from dask_sidr.planner import memory
from dask_sidr.planner.budget import THREADS
from dask_sidr.planner.cuts import Cut
from dask_sidr.planner.traffic import Problem, Traffic

_TASK_SECONDS, _EDGE_SECONDS, _CHUNK_SECONDS = 3e-3, 1e-4, 1e-4
# Added in tuning. A map also opens its input, lays out its groups and faults in its output, and
# a cut's result is one more key to move.
_MAP_SECONDS, _CUT_SECONDS = 5e-3, 2e-3
_REDUCE_SECONDS_PER_BYTE, _MOVE_SECONDS_PER_BYTE = 4e-10, 2e-9
# Fresh pages must be faulted in, and of two equally quick plans the leaner is better.
_FOOTPRINT_SECONDS_PER_BYTE = 4e-10
# Large keyblocks spare tasks, and that saving grows with the record. So that the best size does
# not, each doubling beyond a lean one must save a share of the time.
_LEAN_BLOCK_BYTES, _DOUBLING_SHARE = 8 * 2**20, 0.06
_FIRST_RESULT_WEIGHT = 0.3
# By so much of their time, maps of one size differ.
_UNEVEN_SHARE = 0.15
# A remote map may wait for an index and then for its first data. Its other requests overlap.
_FIRST_REQUESTS, _REQUESTS_AT_ONCE = 2, 32


class Estimate(Traffic):
    """The costs of one way of cutting every axis."""

    def __init__(self, problem: Problem, cuts: Sequence[Cut], piece: Sequence[int] = ()) -> None:
        super().__init__(problem, cuts, piece)
        self.reduce_bytes, self.arity = memory.reduce_bytes(self)
        self.held_bytes = memory.held_bytes(self, self.arity)
        self.seconds = self._seconds()

    # Most plans lose on time alone, and never need these.

    @cached_property
    def map_bytes(self) -> float:
        return memory.map_bytes(self)

    @cached_property
    def batch_bytes(self) -> float:
        return memory.batch_bytes(self)

    @property
    def peak_bytes(self) -> float:
        return max(self.map_bytes, self.reduce_bytes)

    def _seconds(self) -> float:
        problem, cuts = self.problem, self.cuts
        storage = problem.storage
        folding = 0 if problem.raw else problem.needs.fold_seconds_per_byte
        self.work_seconds = mapping = (
            self.bytes_read * storage.seconds_per_byte
            + self.covered_bytes * (_REDUCE_SECONDS_PER_BYTE + folding)
            + prod(cut.chunk_reads for cut in cuts) * _CHUNK_SECONDS
        )
        requests = prod(cut.chunk_reads for cut in cuts)
        if storage.sliceable:
            requests = self.covered_bytes / self._run_bytes()
            mapping += requests * storage.seconds_per_run
        waits = self.n_splits * _FIRST_REQUESTS + requests / _REQUESTS_AT_ONCE
        mapping += waits * storage.request_seconds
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
        n_cuts = self.separate * self.n_edges
        n_tasks = self.n_splits + self.n_blocks + n_cuts / 3
        one_map = mapping * prod(cut.split_length / max(cut.covered_cells, 1) for cut in cuts)
        block_bytes = written / self.n_blocks
        threads = problem.threads
        footprint = self.held_bytes + threads * (self.map_output_bytes + block_bytes)
        bulk = _DOUBLING_SHARE * log2(max(block_bytes * share / _LEAN_BLOCK_BYTES, 1))
        first_result = one_map * self.fan_in / threads
        spread = mapping / min(max(self.n_splits, 1), threads)
        # The last maps leave threads idle. For how long is known only if their number is.
        last_turn = max(ceil(self.n_splits / threads) * one_map - spread, 0)
        idle = one_map if threads == THREADS else last_turn + _UNEVEN_SHARE * one_map
        return (
            (1 + bulk) * spread
            + reducing / threads
            + n_tasks * _TASK_SECONDS
            + (self.n_splits * _MAP_SECONDS + n_cuts * _CUT_SECONDS) * problem.tuning
            + self.n_edges * _EDGE_SECONDS
            + footprint * share * _FOOTPRINT_SECONDS_PER_BYTE
            + idle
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
