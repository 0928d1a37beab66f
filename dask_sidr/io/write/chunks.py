"""Writes and reads single blocks of a Zarr output. These objects travel to the workers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numcodecs
import numpy as np
from numcodecs.compat import ensure_bytes

from dask_sidr.errors import SidrOSError
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.record import FOLDER, Record, key_of, mark_of
from dask_sidr.io.write.sink import BlockGrid, Position

RESUME = "once that is fixed, submit the same query again to write what is missing"


@dataclass(frozen=True)
class BlockWriter(ABC):
    """Stores the blocks of one variable. Every put is atomic, so a twin can do no harm."""

    location: OutputPath
    owner: str
    variable: str

    def __call__(self, position: Position, values: np.ndarray) -> None:
        data = self._encode(position, values)
        with self.location.errors("write", RESUME):
            if self._is_wanted():
                self.location.put(self._key(position), data, self._is_wanted)
                self.location.mark(mark_of(self._key(position), len(data)))

    def __dask_tokenize__(self) -> tuple[str, ...]:
        return type(self).__name__, self.location.name, self.owner, self.variable

    def read(self, position: Position) -> np.ndarray:
        """Return the values of a stored block. Raise an OSError if it is missing or damaged."""
        with self.location.errors("read", "submit the same query again to restore it"):
            return self._decode(position, self.location.get(self._key(position)))

    def is_intact(self, position: Position) -> bool:
        """Return whether a stored block decodes, which includes the test of its checksum."""
        data = self.location.get(self._key(position))
        try:
            self._decode(position, data)
        except Exception:  # Each codec has errors of its own.
            return False
        return True

    def _key(self, position: Position) -> str:
        return f"{self.variable}/{key_of(position)}"

    @abstractmethod
    def _encode(self, position: Position, values: np.ndarray) -> bytes: ...

    @abstractmethod
    def _decode(self, position: Position, data: bytes) -> np.ndarray: ...

    def _is_wanted(self) -> bool:
        """A task can outlive its job, and must not write into the store that replaced its own."""
        record = Record.load(self.location)
        if record is None:
            raise SidrOSError(
                f"output {self.location.name!r} was removed, or this worker cannot see it; "
                "write to a file system or bucket that the client and all workers share."
            )
        if record.owner != self.owner:
            raise SidrOSError(
                f"output {self.location.name!r} was overwritten by another query while this one "
                "ran; give each query its own output."
            )
        # Another job of the query may have finished the store, and be reading it by now.
        return "complete" not in self.location.children(FOLDER)


@dataclass(frozen=True)
class DenseWriter(BlockWriter):
    """One block is one whole Zarr chunk, so whatever was there before is never read."""

    grid: BlockGrid = field(repr=False)
    metadata: dict = field(repr=False)

    def _decode(self, position: Position, data: bytes) -> np.ndarray:
        for codec in reversed(self._codecs()):
            # Blosc trusts the length in its header, and would read past the end of a torn chunk.
            if codec.codec_id == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
                raise ValueError("the chunk is cut short")
            data = codec.decode(data)
        chunk = np.frombuffer(data, self.metadata["dtype"]).reshape(self.metadata["chunks"])
        return self.grid.from_stored(chunk[tuple(map(slice, self.grid.shape(position)))])

    def _encode(self, position: Position, values: np.ndarray) -> bytes:
        block = self.grid.to_stored(position, values)
        if block.shape != tuple(self.metadata["chunks"]):
            chunk = np.zeros(self.metadata["chunks"], block.dtype)
            chunk[tuple(map(slice, block.shape))] = block
            block = chunk
        data = np.ascontiguousarray(block, self.metadata["dtype"])
        for codec in self._codecs():
            data = codec.encode(data)
        return ensure_bytes(data)

    def _codecs(self) -> list[numcodecs.abc.Codec]:
        steps = (*(self.metadata["filters"] or ()), self.metadata["compressor"])
        return [numcodecs.get_codec(step) for step in steps if step]
