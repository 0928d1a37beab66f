"""Where a job keeps its final blocks: in this process, or in an output."""

import pickle
import threading

import numpy as np

from dask_sidr.cluster.client.result import JobResult, Labelled
from dask_sidr.io.write import Sink


class MemoryDestination:
    """Keeps a job's output chunks in this process, and joins them when the result is asked for."""

    # Whether workers store the blocks themselves, and whether an unfinished job keeps them.
    written, durable = False, True
    sink = None

    def __init__(self, job_result: JobResult) -> None:
        """Start an empty in-memory store for the chunks of ``job_result``."""
        self.job_result = job_result
        self._blocks: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        self._whole: Labelled | None = None

    def finished(self) -> list[int]:
        """Return an empty list, since memory has no output chunks left from an earlier job."""
        return []

    def put(self, number: int, values: np.ndarray) -> None:
        """Keep in memory the values of the output chunk with this number."""
        self._blocks[number] = values

    def read(self, number: int) -> np.ndarray:
        """Return the values of the finished output chunk with this number."""
        return self._blocks[number]

    def commit(self) -> None:
        """Do nothing: a result in memory, unlike a file, need not be marked as complete."""

    def abort(self) -> None:
        """Do nothing when a job fails or is cancelled, so its finished chunks can still be read."""

    def result(self) -> Labelled:
        """Return the whole result as a loaded xarray object. The first call joins its chunks."""
        with self._lock:
            if self._whole is None:
                self._whole = self.job_result.whole(self.read, self.put)
            return self._whole


class SinkDestination:
    """Keeps a job's output chunks in a Zarr store or a NetCDF file, which a ``Sink`` writes."""

    def __init__(self, job_result: JobResult, sink: Sink) -> None:
        """Prepare to store the chunks of ``job_result`` in the output that ``sink`` writes."""
        self.job_result, self.sink = job_result, sink
        self.written = self.durable = sink.parallel
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple:
        """Pickle the output's writer and the result's labels, without the result's Dask graph.

        Any process can then read a Zarr store's chunks, and mark the store as complete.
        """
        return SinkDestination, (self.job_result.without_graph(), self.sink)

    def finished(self) -> list[int]:
        """Return the numbers of the result's chunks that the store or file already has."""
        grids = {str(name): grid for name, grid in self.job_result.block_map.numbers.items()}
        return sorted(int(grids[name][at]) for name, at in self.sink.finished() if name in grids)

    def put(self, number: int, values: np.ndarray) -> None:
        """Write the values of the output chunk with this number to the store or file."""
        variable, position = self.job_result.block_map.address(number)
        with self._lock:
            self.sink.writer(str(variable))(position, values)

    def read(self, number: int) -> np.ndarray:
        """Read the finished output chunk with this number back from the store or file."""
        variable, position = self.job_result.block_map.address(number)
        with self._lock:
            return self.sink.read(str(variable), position)

    def commit(self) -> None:
        """Finish the store or file and mark it as complete, once every chunk has been written."""
        with self._lock:
            self.job_result.finish(self.sink, self.read)

    def abort(self) -> None:
        """Stop writing the store or file of a job that failed or was cancelled, and tidy up."""
        with self._lock:
            self.sink.abort()

    def result(self) -> Labelled:
        """Open the finished output lazily, as the kind of object that was submitted."""
        return self.job_result.opened(self.sink)


Destination = MemoryDestination | SinkDestination


def commit_packed(packed: bytes) -> None:
    """Mark a job's Zarr store as complete, given its pickled ``SinkDestination``.

    This runs as the job's last task, on a worker.
    """
    pickle.loads(packed).commit()
