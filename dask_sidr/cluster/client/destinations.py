"""Where a job keeps its final blocks: in this process, or in an output."""

import threading
from typing import Any

import cloudpickle
import numpy as np

from dask_sidr.cluster.client.result import JobResult
from dask_sidr.io.write import Sink


class MemoryDestination:
    """Keeps blocks apart until the whole is asked for, so a job may be far larger than memory."""

    # Whether workers store the blocks themselves, and whether an unfinished job keeps them.
    written, durable = False, True

    def __init__(self, job_result: JobResult) -> None:
        self.job_result = job_result
        self._blocks: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        self._whole = None

    def finished(self) -> list[int]:
        return []

    def put(self, number: int, values: np.ndarray) -> None:
        self._blocks[number] = values

    def read(self, number: int) -> np.ndarray:
        return self._blocks[number]

    def commit(self) -> None:
        pass

    def abort(self) -> None:
        pass

    def result(self) -> Any:
        with self._lock:
            if self._whole is None:
                self._whole = self.job_result.whole(self.read, self.put)
            return self._whole


class SinkDestination:
    """Keeps blocks in a Zarr store or a NetCDF file."""

    def __init__(self, job_result: JobResult, sink: Sink) -> None:
        self.job_result, self.sink = job_result, sink
        self.written = self.durable = sink.parallel
        self._addresses = [(str(name), at) for name, at in job_result.block_map.addresses]
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple:
        return SinkDestination, (self.job_result.without_graph(), self.sink)

    def packed(self) -> bytes:
        """With this, any process can read the blocks of a Zarr store, and finish it."""
        return cloudpickle.dumps(self)

    def finished(self) -> list[int]:
        final = self.sink.finished()
        return [number for number, address in enumerate(self._addresses) if address in final]

    def put(self, number: int, values: np.ndarray) -> None:
        variable, position = self._addresses[number]
        with self._lock:
            self.sink.writer(variable)(position, values)

    def read(self, number: int) -> np.ndarray:
        with self._lock:
            return self.sink.read(*self._addresses[number])

    def commit(self) -> None:
        with self._lock:
            self.job_result.finish(self.sink, self.read)

    def abort(self) -> None:
        with self._lock:
            self.sink.abort()

    def result(self) -> Any:
        return self.job_result.as_given(self.sink.open())


Destination = MemoryDestination | SinkDestination
