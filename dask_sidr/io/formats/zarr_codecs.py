"""Work out from a Zarr array's metadata how to decode its chunks without zarr-python."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import zarr

from dask_sidr.compat.zarr import ArrayV3Metadata
from dask_sidr.io.files import File
from dask_sidr.io.read import codecs
from dask_sidr.io.read.codecs import Chain, names_in

ABSENT = 2**64 - 1
"""The offset and the length that a shard's index gives to a chunk that was never written."""


@dataclass(frozen=True)
class ChunkFormat:
    """The dtype, fill value and codecs with which a Zarr chunk is decoded without zarr-python.

    ``per_shard`` counts the chunks of a shard along each axis, and is None without shards.
    """

    dtype: np.dtype
    fill: np.number | float
    codecs: tuple[codecs.Codec, ...]
    per_shard: tuple[int, ...] | None = None
    index_at_end: bool = True

    @property
    def index_span(self) -> tuple[int, int | None]:
        """Return the start and stop of the slice of a shard's bytes that holds its index."""
        size = 16 * math.prod(self.per_shard or ()) + codecs.CHECKSUM_BYTES
        return (-size, None) if self.index_at_end else (0, size)

    def extents(self, index: np.ndarray, file: File) -> np.ndarray:
        """Return the offset and length of each chunk of a shard, from the bytes of its index.

        If those do not match their checksum, ``file`` is refused as damaged.
        """
        if (table := codecs.checked_bytes(index)) is None:
            raise file.damaged("a shard is truncated, or its index is corrupt")
        return np.frombuffer(table.tobytes(), "<u8").reshape(*self.per_shard or (), 2)


def chunk_format_of(array: zarr.Array) -> ChunkFormat | None:
    """Return the dtype, codecs and sharding with which to decode an array without zarr-python.

    Return None for a scalar, or if the type, memory order or codecs are not supported here.
    """
    if array.dtype.kind not in "iuf" or not array.ndim:
        return None
    metadata = array.metadata
    fill = 0 if array.fill_value is None else array.fill_value
    if isinstance(metadata, ArrayV3Metadata):
        return _zarr3_format(array, [codec.to_dict() for codec in metadata.codecs], fill)
    steps = (
        codec.get_config() for codec in (*(metadata.filters or ()), metadata.compressor) if codec
    )
    undo = codecs.decoders(
        [{"name": step["id"], "configuration": step} for step in steps], array.dtype
    )
    return None if undo is None or metadata.order != "C" else ChunkFormat(array.dtype, fill, undo)


def _zarr3_format(array: zarr.Array, chain: Chain, fill: np.number | float) -> ChunkFormat | None:
    """Return the dtype, codecs and sharding with which to decode a Zarr 3 array's chunks directly.

    ``chain`` lists the array's codecs as dicts, and ``fill`` is the value of absent chunks. Return
    None if a codec is not supported here.
    """
    per_shard, index_at_end = None, True
    if array.shards and names_in(chain) == ["sharding_indexed"]:
        settings = chain[0]["configuration"]
        index = settings["index_codecs"]
        if names_in(index) != ["bytes", "crc32c"] or _byte_order(index) != "<":
            return None
        per_shard = tuple(s // c for s, c in zip(array.shards, array.chunks, strict=True))
        chain, index_at_end = settings["codecs"], settings["index_location"] == "end"
    if names_in(chain)[0] != "bytes" or (undo := codecs.decoders(chain[1:], array.dtype)) is None:
        return None
    dtype = array.dtype.newbyteorder(_byte_order(chain))
    return ChunkFormat(dtype, fill, undo, per_shard, index_at_end)


def _byte_order(chain: Chain) -> Literal["<", ">"]:
    """Return the byte order, "<" or ">", of a list of Zarr codecs that starts with "bytes"."""
    return ">" if chain[0].get("configuration", {}).get("endian") == "big" else "<"
