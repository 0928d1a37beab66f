"""Writes and reads single blocks of a Zarr output. These objects travel to the workers."""

import io
from dataclasses import dataclass, field

import numpy as np

from dask_sidr.io.write.chunk_codec import ChunkCodec
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.record import FOLDER, key_of, mark_of, require_owner
from dask_sidr.io.write.sink import BlockGrid, Position
from dask_sidr.io.write.zarr_metadata import ZarrFormat

RESUME = "once that is fixed, submit the same query again to write what is missing"


@dataclass(frozen=True)
class BlockWriter:
    """Writes and reads the blocks (chunks of the result) of one variable in a Zarr output.

    A block is one whole Zarr chunk or shard or, for a filter, one ``.npz`` file of the cells that
    passed. Each is written atomically and without reading what was there, so two tasks may write
    the same block at once. ``owner`` is the store's ``Record.owner`` as the job knows it.
    """

    location: OutputPath
    owner: str
    variable: str
    grid: BlockGrid = field(repr=False)
    form: ZarrFormat = field(repr=False)
    # It is None for a filter, whose blocks are lists of hits.
    codec: ChunkCodec | None = field(repr=False)

    def __call__(self, position: Position, values: np.ndarray) -> None:
        """Write one chunk of the result to the Zarr store, and then record it as fully written.

        ``position`` is its index in the grid of chunks. Nothing is written if another job has
        completed the store.
        """
        data = self._encode(position, values)
        with self.location.errors("write", RESUME):
            if self._is_wanted():
                self.location.put(self._key(position), data, self._is_wanted)
                self.location.mark(mark_of(self._key(position), len(data)))

    def read(self, position: Position) -> np.ndarray:
        """Read back the chunk of the result at this index in the Zarr store's grid of chunks.

        Raise an OSError if it is missing or damaged.
        """
        with self.location.errors("read", "submit the same query again to restore it"):
            return self._decode(position, self.location.get(self._key(position)))

    def is_intact(self, position: Position) -> bool:
        """Read the stored chunk at this grid index, and return whether it decodes without error.

        Decoding tests the chunk's checksum.
        """
        data = self.location.get(self._key(position))
        try:
            self._decode(position, data)
        except Exception:  # Each codec has errors of its own.
            return False
        return True

    def _key(self, position: Position) -> str:
        """Return the path within the Zarr store of the file for the chunk at this grid index."""
        return key_of(self.variable, position, self.codec is None, self.form)

    def _encode(self, position: Position, values: np.ndarray) -> bytes | memoryview:
        """Return the bytes to store for the chunk of the result at this grid index.

        They are a compressed Zarr chunk or, for a filter, an ``.npz`` file of the cells that
        passed.
        """
        if self.codec is None:
            buffer = io.BytesIO()
            np.savez(buffer, hits=values, allow_pickle=False)
            return buffer.getvalue()
        return self.codec.encode(self.grid.to_stored(position, values))

    def _decode(self, position: Position, data: bytes) -> np.ndarray:
        """Return the values of one chunk of the result from its stored bytes. Raise if damaged."""
        if self.codec is None:
            loaded = np.load(io.BytesIO(data))  # Before format 3 it was a ``.npy`` file.
            return loaded if isinstance(loaded, np.ndarray) else loaded["hits"]
        return self.grid.from_stored(self.codec.decode(data, self.grid.shape(position)))

    def _is_wanted(self) -> bool:
        """Return whether the Zarr store is still unfinished, so that chunks should be written.

        Raise if the store was removed, or overwritten by another query.
        """
        require_owner(self.location, self.owner)
        # Another job of the query may have finished the store, and be reading it by now.
        return "complete" not in self.location.children(FOLDER)
