"""Turns blocks into the chunks of a NetCDF4 variable, ready to be stored. This runs on workers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import h5py
import numcodecs
import numpy as np

from dask_sidr.io.write.chunk_codec import ChunkCodec
from dask_sidr.io.write.sink import BlockGrid, Position

# The codec that does what each of HDF5's filters does, given that filter's parameters.
_CODECS = {
    h5py.h5z.FILTER_FLETCHER32: numcodecs.Fletcher32,
    h5py.h5z.FILTER_SHUFFLE: numcodecs.Shuffle,
    h5py.h5z.FILTER_DEFLATE: numcodecs.Zlib,
}


class EncodedBlock(TypedDict):
    """A block as it goes to the client.

    ``parts`` has the bytes of each chunk, or else the block's stored numbers as one part.
    ``corners`` has a row for each part, with the position of its first cell. ``exceeded`` names the
    ``valid_*`` attributes that the block contradicts.

    Dask sends the arrays of a dict without copying them, if its first value is one. It would pickle
    any other object, and on the way to a client that copies all the bytes twice.
    """

    corners: np.ndarray
    parts: list[np.ndarray]
    exceeded: list[str]


@dataclass(frozen=True)
class BlockEncoder:
    """Packs the blocks of one variable, and with a ``codec`` compresses their chunks too.

    ``limits`` has the variable's ``valid_*`` attributes.
    """

    grid: BlockGrid
    limits: Mapping[str, np.ndarray]
    codec: ChunkCodec | None

    def __call__(self, position: Position, values: np.ndarray) -> EncodedBlock:
        """Return what the client is to store for the block at ``position``."""
        block = self.grid.to_stored(position, values)
        exceeded = [
            key
            for key, limits in self.limits.items()
            if (key != "valid_max" and (block < limits[0]).any())
            or (key != "valid_min" and (block > limits[-1]).any())
        ]
        first = np.array([side.start for side in self.grid.box(position)])
        corners, parts = [first], [block]
        if self.codec:
            boxes = [box for _, box in self.codec.chunks_in(block.shape)]
            corners = [np.add(first, [side.start for side in box]) for box in boxes]
            parts = [np.frombuffer(self.codec.encode(block[box]), np.uint8) for box in boxes]
        return EncodedBlock(corners=np.array(corners), parts=parts, exceeded=exceeded)


def codec_of(stored: h5py.Dataset) -> ChunkCodec | None:
    """Return the codec of a variable that has only HDF5's own filters, or None if it has no chunks.

    The order of the filters is read from the file, since it varies with the NetCDF library.
    """
    if stored.chunks is None:
        return None
    pipeline = stored.id.get_create_plist()
    filters = map(pipeline.get_filter, range(pipeline.get_nfilters()))
    codecs = tuple(_CODECS[code](*parameters) for code, _, parameters, _ in filters)
    return ChunkCodec(stored.dtype, stored.chunks, codecs)
