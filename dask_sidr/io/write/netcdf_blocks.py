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
    """One chunk of a result, as a worker sends it to the client to be stored in a NetCDF file.

    ``parts`` has the bytes of each NetCDF chunk in it, or else all its packed numbers as one part.
    ``corners`` has a row for each part, with the position of its first cell. ``exceeded`` names the
    ``valid_*`` attributes that the values contradict.

    Dask sends the arrays of a dict without copying them, if its first value is one. It would pickle
    any other object, and on the way to a client that copies all the bytes twice.
    """

    corners: np.ndarray
    parts: list[np.ndarray]
    exceeded: list[str]


@dataclass(frozen=True)
class BlockEncoder:
    """Packs the Dask chunks of one NetCDF variable and, given a ``codec``, compresses them too.

    ``limits`` has the variable's ``valid_*`` attributes.
    """

    grid: BlockGrid
    limits: Mapping[str, np.ndarray]
    codec: ChunkCodec | None

    def __call__(self, position: Position, values: np.ndarray) -> EncodedBlock:
        """Pack, and if possible compress, one chunk of the result for writing to a NetCDF file.

        ``position`` is its index in the grid of Dask chunks. Return the data to store, where they
        go, and the names of the ``valid_*`` attributes that the values exceed.
        """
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
    """Return an encoder that does to a chunk what an HDF5 dataset's filters would do.

    Return None if the dataset is not chunked. It must use only shuffle, deflate and Fletcher-32.
    The order of the filters is read from the file, since it varies with the NetCDF library.
    """
    if stored.chunks is None:
        return None
    pipeline = stored.id.get_create_plist()
    filters = map(pipeline.get_filter, range(pipeline.get_nfilters()))
    codecs = tuple(_CODECS[code](*parameters) for code, _, parameters, _ in filters)
    return ChunkCodec(stored.dtype, stored.chunks, codecs)
