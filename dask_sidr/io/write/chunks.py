"""Writes and reads single blocks of a Zarr output. These objects travel to the workers."""

import io
from dataclasses import dataclass, field

import numcodecs
import numpy as np
from numcodecs.compat import ensure_bytes, ensure_contiguous_ndarray

from dask_sidr import buffers
from dask_sidr.errors import SidrOSError
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.record import FOLDER, Record, key_of, mark_of
from dask_sidr.io.write.sink import BlockGrid, Position

RESUME = "once that is fixed, submit the same query again to write what is missing"
# So many cells stay in cache while each of their bytes is taken out.
_SHUFFLED_CELLS = 2**15


@dataclass(frozen=True)
class BlockWriter:
    """Writes and reads the blocks of one variable in a Zarr output.

    A block is one whole Zarr chunk, or for a filter one ``.npz`` file of the cells that passed.
    Each is written atomically and without reading what was there, so two tasks may write the same
    block at once. ``owner`` is the store's ``Record.owner`` as the job knows it.
    """

    location: OutputPath
    owner: str
    variable: str
    grid: BlockGrid = field(repr=False)
    # The variable's ``.zarray``. It is None for a filter, whose blocks are lists of hits.
    metadata: dict | None = field(repr=False)

    def __call__(self, position: Position, values: np.ndarray) -> None:
        """Store one block and then mark it as final, unless the store is already complete."""
        data = self._encode(position, values)
        with self.location.errors("write", RESUME):
            if self._is_wanted():
                self.location.put(self._key(position), data, self._is_wanted)
                self.location.mark(mark_of(self._key(position), len(data)))

    def __dask_tokenize__(self) -> tuple[str, ...]:
        """Identify the writer to Dask by its store and variable, without any credentials."""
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
        """Return the key in the store of the block at ``position``."""
        return key_of(self.variable, position, sparse=self.metadata is None)

    def _encode(self, position: Position, values: np.ndarray) -> bytes:
        """Return the bytes to store for a block: a compressed Zarr chunk, or a filter's hits."""
        if self.metadata is None:
            buffer = io.BytesIO()
            np.savez(buffer, hits=values, allow_pickle=False)
            return buffer.getvalue()
        block = self.grid.to_stored(position, values)
        # Zarr stores a chunk at the array's edge at full size too.
        shortfall = np.subtract(self.metadata["chunks"], block.shape)
        if shortfall.any():
            block = np.pad(block, [(0, cells) for cells in shortfall])
        data = _contiguous(block, np.dtype(self.metadata["dtype"]))
        for codec in _codecs(self.metadata):
            is_ours = codec.codec_id == "shuffle" and codec.elementsize in (2, 4, 8)
            data = _shuffled(data, codec.elementsize) if is_ours else codec.encode(data)
        return ensure_bytes(data)

    def _decode(self, position: Position, data: bytes) -> np.ndarray:
        """Return the values of a block from its stored bytes. Raise if they are damaged."""
        if self.metadata is None:
            loaded = np.load(io.BytesIO(data))  # Before format 3 it was a ``.npy`` file.
            return loaded if isinstance(loaded, np.ndarray) else loaded["hits"]
        for codec in reversed(_codecs(self.metadata)):
            # Blosc trusts the length in its header, and would read past the end of a torn chunk.
            if codec.codec_id == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
                raise ValueError("the chunk is cut short")
            data = codec.decode(data)
        chunk = np.frombuffer(data, self.metadata["dtype"]).reshape(self.metadata["chunks"])
        return self.grid.from_stored(chunk[tuple(map(slice, self.grid.shape(position)))])

    def _is_wanted(self) -> bool:
        """Return whether the store still needs blocks. Raise if it was removed or overwritten.

        A task can outlive its job, and must not write into the store that replaced its own.
        """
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


def _contiguous(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a block in C order and of ``dtype``. A copy of numbers reuses freed memory."""
    if block.flags.c_contiguous or dtype.kind not in "biufc":
        return np.ascontiguousarray(block, dtype)
    copy = buffers.shared.lend(block.size * dtype.itemsize).view(dtype).reshape(block.shape)
    copy[...] = block
    return copy


def _shuffled(data: np.ndarray | bytes, itemsize: int) -> np.ndarray:
    """Return all the values' first bytes, then their second, and so on, as numcodecs's Shuffle.

    That takes longer than the compression which follows, since it moves one byte at a time.
    """
    words = ensure_contiguous_ndarray(data).view(f"<u{itemsize}")
    planes = buffers.shared.lend(words.nbytes).reshape(itemsize, -1)
    for start in range(0, len(words), _SHUFFLED_CELLS):
        part = slice(start, start + _SHUFFLED_CELLS)
        for place, plane in enumerate(planes):
            plane[part] = words[part] >> 8 * place
    return planes.reshape(-1)


def _codecs(metadata: dict) -> list[numcodecs.abc.Codec]:
    """Return the filters and the compressor that a ``.zarray`` names, in the order of encoding."""
    steps = (*(metadata["filters"] or ()), metadata["compressor"])
    return [numcodecs.get_codec(step) for step in steps if step]
