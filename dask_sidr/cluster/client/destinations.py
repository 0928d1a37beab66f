"""Where a job keeps its final blocks: in this process, or in an output."""

import pickle
import threading

import numpy as np

from dask_sidr.cluster.client.result import JobResult, Labelled
from dask_sidr.io.write import Sink


class MemoryDestination:
    """Keeps a job's blocks in this process. They are joined only when the whole result is asked
    for.
    """

    # Whether workers store the blocks themselves, and whether an unfinished job keeps them.
    written, durable = False, True
    sink = None

    def __init__(self, job_result: JobResult) -> None:
        """Start with none of the result's blocks."""
        self.job_result = job_result
        self._blocks: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        self._whole: Labelled | None = None

    def finished(self) -> list[int]:
        """Return the numbers of the blocks that an earlier job left here, which is none."""
        return []

    def put(self, number: int, values: np.ndarray) -> None:
        """Keep the values of the block with this number."""
        self._blocks[number] = values

    def read(self, number: int) -> np.ndarray:
        """Return the values of the final block with this number."""
        return self._blocks[number]

    def commit(self) -> None:
        """Do nothing, since blocks in memory need no finishing."""

    def abort(self) -> None:
        """Do nothing, so the blocks that an unfinished job made can still be read."""

    def result(self) -> Labelled:
        """Return the whole result as a loaded xarray object, joining the blocks on the first
        call.
        """
        with self._lock:
            if self._whole is None:
                self._whole = self.job_result.whole(self.read, self.put)
            return self._whole


class SinkDestination:
    """Keeps a job's blocks in a Zarr store or a NetCDF file, through the ``Sink`` that writes
    it.
    """

    def __init__(self, job_result: JobResult, sink: Sink) -> None:
        """Prepare to store the blocks of ``job_result`` through ``sink``."""
        self.job_result, self.sink = job_result, sink
        self.written = self.durable = sink.parallel
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple:
        """Pickle the destination without the result's Dask graph.

        Any process can then read a Zarr store's blocks, and finish it.
        """
        return SinkDestination, (self.job_result.without_graph(), self.sink)

    def finished(self) -> list[int]:
        """Return the numbers of the blocks that the output already has."""
        grids = {str(name): grid for name, grid in self.job_result.block_map.numbers.items()}
        return sorted(int(grids[name][at]) for name, at in self.sink.finished() if name in grids)

    def put(self, number: int, values: np.ndarray) -> None:
        """Write the values of the block with this number to the output."""
        variable, position = self.job_result.block_map.address(number)
        with self._lock:
            self.sink.writer(str(variable))(position, values)

    def read(self, number: int) -> np.ndarray:
        """Read the values of the final block with this number from the output."""
        variable, position = self.job_result.block_map.address(number)
        with self._lock:
            return self.sink.read(str(variable), position)

    def commit(self) -> None:
        """Mark the output as whole, once every block is in it."""
        with self._lock:
            self.job_result.finish(self.sink, self.read)

    def abort(self) -> None:
        """Tidy up the output of a job that failed or was cancelled."""
        with self._lock:
            self.sink.abort()

    def result(self) -> Labelled:
        """Open the finished output lazily, as the kind of object that was submitted."""
        return self.job_result.opened(self.sink)


Destination = MemoryDestination | SinkDestination


def commit_packed(packed: bytes) -> None:
    """Mark the store of a pickled destination as whole. This runs as a task on a worker."""
    pickle.loads(packed).commit()
