"""Estimates the memory and the time of one way of cutting a query. The constants are rough."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil, log2, prod

from dask_sidr.planner import memory
from dask_sidr.planner.budget import THREADS
from dask_sidr.planner.cuts import Cut
from dask_sidr.planner.traffic import Problem, Traffic

# What a task, a dependency and the read of a chunk each cost, whatever their size.
_TASK_SECONDS, _EDGE_SECONDS, _CHUNK_SECONDS = 3e-3, 1e-4, 1e-4
# The part of a task's cost that falls on the scheduler, which more threads do not shorten.
_SCHEDULER_SECONDS = 1e-3
# Added in tuning. A map also opens its input, lays out its groups and faults in its output, and
# a cut's result is one more key to move.
_MAP_SECONDS, _CUT_SECONDS = 5e-3, 2e-3
_REDUCE_SECONDS_PER_BYTE, _MOVE_SECONDS_PER_BYTE = 4e-10, 2e-9
# Writing to a scratch file, each write and read of one range of it, and gathering one row of that.
_STAGE_SECONDS_PER_BYTE, _RANGE_SECONDS, _ROW_SECONDS = 2e-9, 1e-4, 1e-7
# A solid-state disk writes a byte in about this time, and reads it in as much again.
_QUICK_STAGE_SECONDS_PER_BYTE = 7e-10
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
# A job with more work than one long split has this many splits for each thread, and none longer.
_SPLITS_PER_THREAD, _LONGEST_SPLIT_SECONDS = 2, 10
# Against a result whose every block would change if the record grew.
_UNCUT_RECORD_FACTOR = 1.5


class Estimate(Traffic):
    """The costs of one way of cutting every axis.

    Attributes
    ----------
    work_seconds
        The time that one thread takes to decode the input and apply the operator.
    seconds
        The figure by which the search ranks plans. It is a time, with penalties for what makes a
        plan worse in other ways: large blocks, a late first result, or too few splits.
    """

    def __init__(self, problem: Problem, cuts: Sequence[Cut], piece: Sequence[int] = ()) -> None:
        """Estimate a query's time and memory if its axes are divided among tasks as in ``cuts``.

        ``piece`` is the shape that a map task reads at a time, given only if other passes share the
        task.
        """
        super().__init__(problem, cuts, piece)
        self.reduce_bytes, self.arity = memory.reduce_bytes(self)
        self.held_bytes = memory.held_bytes(self, self.arity)
        folding = 0 if problem.raw else problem.needs.fold_seconds_per_byte
        self.work_seconds = (
            self.bytes_read * problem.storage.seconds_per_byte
            + self.covered_bytes * (_REDUCE_SECONDS_PER_BYTE + folding)
            + prod(cut.chunk_reads for cut in cuts) * _CHUNK_SECONDS
        )
        outputs = zip(problem.cutters, cuts, strict=True)
        self._written = problem.needs.finished_bytes(
            (c.axis.n_out, cut.n_blocks) for c, cut in outputs
        )
        self._mapping, self._reducing = self._map_seconds(), self._reduce_seconds()
        self.seconds = self._ranking_seconds() * self._penalty()

    # Most plans lose on time alone, and never need the next two.
    @cached_property
    def map_bytes(self) -> float:
        """The most memory that one map task uses."""
        return memory.map_bytes(self)

    @cached_property
    def batch_bytes(self) -> float:
        """The size of the Dask chunks that one map task needs at once."""
        return memory.batch_bytes(self)

    @property
    def peak_bytes(self) -> float:
        """The most memory that any one task uses."""
        return max(self.map_bytes, self.reduce_bytes)

    @property
    def wall_seconds(self) -> float:
        """The estimated run time if scratch files are on a slow disk. Plans are chosen by this."""
        return self._elapsed_seconds(_STAGE_SECONDS_PER_BYTE)

    @property
    def expected_seconds(self) -> float:
        """The estimated run time with scratch files on a solid-state disk. Users are told this."""
        return self._elapsed_seconds(_QUICK_STAGE_SECONDS_PER_BYTE)

    def _elapsed_seconds(self, disk_seconds_per_byte: float) -> float:
        """Estimate the plan's run time on the actual cluster, for a scratch disk of this speed."""
        threads = self.problem.budget.cluster.threads
        n_tasks = self.n_splits + self.n_blocks + self.separate * self.n_edges
        saved = self.bytes_staged * (_STAGE_SECONDS_PER_BYTE - disk_seconds_per_byte)
        mapping = (self._mapping - saved) / min(max(self.n_splits, 1), threads)
        reducing = (self._reducing - saved) / min(self.n_splits + self.n_blocks, threads)
        return mapping + reducing + n_tasks * (_SCHEDULER_SECONDS + _TASK_SECONDS / threads)

    def _map_seconds(self) -> float:
        """Return the estimated time of all the plan's map tasks, added up."""
        storage, cuts, seconds = self.problem.storage, self.cuts, self.work_seconds
        requests = prod(cut.chunk_reads for cut in cuts)
        if storage.sliceable:
            requests = self.covered_bytes / self._run_bytes()
            seconds += requests * storage.seconds_per_run
        waits = self.n_splits * _FIRST_REQUESTS + requests / _REQUESTS_AT_ONCE
        seconds += waits * storage.request_seconds
        if not storage.direct:
            # Batched Dask chunks meet on one worker, and are all in memory together.
            batch = prod(cut.split_chunks for cut in cuts)
            batch_bytes = prod(cut.split_length for cut in cuts) * storage.itemsize
            crowding = max(2 * batch_bytes / self.problem.budget.memory_bytes, 1)
            seconds += self.bytes_read * (1 - 1 / batch) * _MOVE_SECONDS_PER_BYTE * crowding**2
        if not self.problem.staged:
            return seconds
        last = cuts[-1].total
        row_bytes = max(last.cells.all / max(last.links, 1), 1) * storage.itemsize
        return seconds + self.bytes_staged * (_STAGE_SECONDS_PER_BYTE + _ROW_SECONDS / row_bytes)

    def _reduce_seconds(self) -> float:
        """Return the time that it takes to move all intermediate data and write the result."""
        writing = self._written * self.problem.needs.likely_share * _REDUCE_SECONDS_PER_BYTE
        ranges = self.problem.staged * self.n_edges * _RANGE_SECONDS
        return self.bytes_moved * _MOVE_SECONDS_PER_BYTE + writing + ranges

    def _ranking_seconds(self) -> float:
        """Return the score by which candidate plans are compared, before any penalty factor.

        It is the run time on the threads that are planned for, plus charges for the number of
        tasks, memory in use, large output chunks, idle threads and a late first result.
        """
        problem = self.problem
        threads, share = problem.threads, problem.needs.likely_share
        n_cuts = self.separate * self.n_edges
        n_tasks = self.n_splits + self.n_blocks + n_cuts / 3
        one_map = self._mapping * prod(c.split_length / max(c.covered_cells, 1) for c in self.cuts)
        block_bytes = self._written / self.n_blocks
        # Threads fault their pages in side by side, so a wide cluster pays no more for that.
        narrow = min(threads, THREADS)
        footprint = self.held_bytes * narrow / threads + narrow * (
            self.map_output_bytes + block_bytes
        )
        bulk = _DOUBLING_SHARE * log2(max(block_bytes * share / _LEAN_BLOCK_BYTES, 1))
        first_result = one_map * self.fan_in / threads
        spread = self._mapping / min(max(self.n_splits, 1), threads)
        # The last maps leave threads idle. For how long is known only if their number is.
        last_turn = max(ceil(self.n_splits / threads) * one_map - spread, 0)
        idle = one_map if threads >= THREADS else last_turn + _UNEVEN_SHARE * one_map
        return (
            (1 + bulk) * spread
            + self._reducing / threads
            + n_tasks * _TASK_SECONDS
            + (self.n_splits * _MAP_SECONDS + n_cuts * _CUT_SECONDS) * problem.tuning
            + self.n_edges * _EDGE_SECONDS * (not problem.staged)
            + footprint * share * _FOOTPRINT_SECONDS_PER_BYTE
            + idle
            + self._reducing / self.n_blocks
            + first_result * _FIRST_RESULT_WEIGHT
        )

    def _penalty(self) -> float:
        """Return a factor of 1 or more by which a plan's score is worsened.

        It is above 1 for a long job with too few map tasks, and for a result that is not chunked
        along the axis on which the input is likely to grow.
        """
        problem, factor = self.problem, 1.0
        decoding = problem.storage.seconds_per_byte * problem.storage.decoded_ratio
        once = self.covered_bytes * (decoding + _REDUCE_SECONDS_PER_BYTE)
        if once > _LONGEST_SPLIT_SECONDS:
            brief = once / _LONGEST_SPLIT_SECONDS
            if not problem.raw:  # Each further split is one more state to move and to hold.
                brief = min(brief, problem.budget.held_bytes / max(2 * self.map_output_bytes, 1))
            threads, n = problem.budget.cluster.threads, self.n_splits
            possible = prod(cutter.most_splits for cutter in problem.cutters)
            wanted = min(max(_SPLITS_PER_THREAD * threads, brief), possible)
            # The power outweighs what the tasks cost, which grows in step with their number.
            factor = 2 * (wanted / n) ** 2 if n < wanted else 1
            if problem.tuning and threads < n < _SPLITS_PER_THREAD * threads <= possible:
                # The second round of splits leaves threads idle, so one full round is better.
                factor = 4 * (wanted / threads) ** 2
        a = problem.record_axis
        is_uncut = a is not None and self.n_blocks > 1 and self.cuts[a].n_blocks == 1
        return factor * (_UNCUT_RECORD_FACTOR if is_uncut else 1)

    def _run_bytes(self) -> float:
        """Return the bytes in one contiguous read that a map task makes of an uncompressed file."""
        run = self.problem.storage.itemsize
        for length, cutter in zip(self.piece[::-1], self.problem.cutters[::-1], strict=True):
            run *= min(length, cutter.chunk_length)
            if length < cutter.chunk_length:
                break
        return run
