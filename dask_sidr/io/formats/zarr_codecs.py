"""Work out from a Zarr array's metadata how to decode its chunks without zarr-python."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import google_crc32c
import numpy as np
import zarr

from dask_sidr.compat.zarr import ArrayV3Metadata
from dask_sidr.io.files import File
from dask_sidr.io.read import codecs

ABSENT = 2**64 - 1
"""The offset and the length that a shard's index gives to a chunk that was never written."""
_CHECKSUM_BYTES = 4
_CODECS = {"zstd": codecs.zstd, "blosc": codecs.blosc, "gzip": codecs.gzip, "zlib": codecs.zlib}

Chain = Sequence[dict]
"""The name and configuration of each codec, in the order of writing, as Zarr 3 lists them."""


@dataclass(frozen=True)
class ChunkFormat:
    """How to decode a chunk. ``per_shard`` counts the chunks of a shard along each axis."""

    dtype: np.dtype
    fill: np.number | float
    codecs: tuple[codecs.Codec, ...]
    per_shard: tuple[int, ...] | None = None
    index_at_end: bool = True

    @property
    def index_span(self) -> tuple[int, int | None]:
        """Return the start and stop of the slice of a shard's bytes that holds its index."""
        size = 16 * math.prod(self.per_shard or ()) + _CHECKSUM_BYTES
        return (-size, None) if self.index_at_end else (0, size)

    def extents(self, index: bytes | memoryview, file: File) -> np.ndarray:
        """Return the offset and length of each chunk of a shard, from the bytes of its index."""
        table, checksum = bytes(index[:-_CHECKSUM_BYTES]), bytes(index[-_CHECKSUM_BYTES:])
        if google_crc32c.value(table).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
            raise file.damaged("a shard is truncated, or its index is corrupt")
        return np.frombuffer(table, "<u8").reshape(*self.per_shard or (), 2)


def chunk_format_of(array: zarr.Array) -> ChunkFormat | None:
    """Return how to decode an array's chunks, or None if its type, order or codecs are unusual."""
    if array.dtype.kind not in "iuf" or not array.ndim:
        return None
    metadata = array.metadata
    fill = 0 if array.fill_value is None else array.fill_value
    if isinstance(metadata, ArrayV3Metadata):
        return _zarr3_format(array, [codec.to_dict() for codec in metadata.codecs], fill)
    steps = (
        codec.get_config() for codec in (*(metadata.filters or ()), metadata.compressor) if codec
    )
    undo = _decoders([{"name": step["id"], "configuration": step} for step in steps], array.dtype)
    return None if undo is None or metadata.order != "C" else ChunkFormat(array.dtype, fill, undo)


def _decoders(chain: Chain, dtype: np.dtype) -> tuple[codecs.Codec, ...] | None:
    """Return the functions that undo a chain of codecs, or None if we have none for it.

    We have them for one compressor at most, perhaps after a shuffle, as in references to NetCDF4,
    and perhaps before a checksum.
    """
    if len(chain) > 1 and chain[-1] == {"name": "crc32c"}:
        undo = _decoders(chain[:-1], dtype)
        return undo and (partial(_verified, undo[0]), *undo[1:])
    names, last = _names(chain), list[codecs.Codec]()
    if names[:1] == ["shuffle"] and chain[0]["configuration"].get("elementsize") == dtype.itemsize:
        names, last = names[1:], [partial(codecs.unshuffle, dtype.itemsize)]
    known = len(names) < 2 and set(names) <= _CODECS.keys()
    return (*(_CODECS[name] for name in names), *last) if known else None


def _verified(codec: codecs.Codec, data: np.ndarray, out: np.ndarray) -> None:
    """Decode bytes that end with their CRC32C into ``out``. Raise if they do not match it."""
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if google_crc32c.value(body) != int.from_bytes(checksum, "little"):
        raise ValueError("it does not match its checksum")
    codec(body, out)


def _zarr3_format(array: zarr.Array, chain: Chain, fill: np.number | float) -> ChunkFormat | None:
    """Return how to decode the chunks of a Zarr 3 array, or None if its codecs are unusual."""
    per_shard, index_at_end = None, True
    if array.shards and _names(chain) == ["sharding_indexed"]:
        settings = chain[0]["configuration"]
        index = settings["index_codecs"]
        if _names(index) != ["bytes", "crc32c"] or _byte_order(index) != "<":
            return None
        per_shard = tuple(s // c for s, c in zip(array.shards, array.chunks, strict=True))
        chain, index_at_end = settings["codecs"], settings["index_location"] == "end"
    if _names(chain)[0] != "bytes" or (undo := _decoders(chain[1:], array.dtype)) is None:
        return None
    dtype = array.dtype.newbyteorder(_byte_order(chain))
    return ChunkFormat(dtype, fill, undo, per_shard, index_at_end)


def _names(chain: Chain) -> list[str]:
    """Return the names of a chain's codecs, without the prefix of those from numcodecs."""
    return [codec["name"].removeprefix("numcodecs.") for codec in chain]


def _byte_order(chain: Chain) -> Literal["<", ">"]:
    """Return NumPy's sign for the byte order of a chain that starts with the "bytes" codec."""
    return ">" if chain[0].get("configuration", {}).get("endian") == "big" else "<"
