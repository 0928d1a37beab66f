"""A plan's memory and time together. The time only ranks plans, so its constants are rough."""

from collections.abc import Sequence
from math import prod

from dask_sidr.planner import memory
from dask_sidr.planner.cuts import Cut
from dask_sidr.planner.traffic import Problem, Traffic

# Workers come and go without changing a plan, so it is timed for a nominal cluster.
_THREADS = 4
_TASK_SECONDS, _EDGE_SECONDS, _CHUNK_SECONDS = 3e-3, 1e-4, 1e-4
_REDUCE_SECONDS_PER_BYTE, _MOVE_SECONDS_PER_BYTE = 4e-10, 2e-9
# Fresh pages must be faulted in, and of two equally quick plans the leaner is better.
_FOOTPRINT_SECONDS_PER_BYTE = 4e-10
_FIRST_RESULT_WEIGHT = 0.3
# A remote map waits for a header, an index and its first data in turn. Its other requests overlap.
_FIRST_REQUESTS, _REQUESTS_AT_ONCE = 3, 32


class Estimate(Traffic):
    """The costs of one way of cutting every axis."""

    def __init__(self, problem: Problem, cuts: Sequence[Cut], piece: Sequence[int] = ()) -> None:
        super().__init__(problem, cuts, piece)
        self.map_bytes, self.batch_bytes = memory.map_bytes(self), memory.batch_bytes(self)
        self.reduce_bytes, self.arity = memory.reduce_bytes(self)
        self.peak_bytes = max(self.map_bytes, self.reduce_bytes)
        self.held_bytes = memory.held_bytes(self, self.arity)
        self.seconds = self._seconds()

    def _seconds(self) -> float:
        problem, cuts = self.problem, self.cuts
        storage = problem.storage
        self.work_seconds = mapping = (
            self.bytes_read * storage.seconds_per_byte
            + self.covered_bytes * _REDUCE_SECONDS_PER_BYTE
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
        n_tasks = self.n_splits + self.n_blocks + self.separate * self.n_edges / 3
        one_map = mapping * prod(cut.split_length / max(cut.covered_cells, 1) for cut in cuts)
        footprint = self.held_bytes + _THREADS * (self.map_output_bytes + written / self.n_blocks)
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
