"""Turns a block into the bytes of a Zarr chunk or shard, and back, in either format of Zarr.

The codecs are those of numcodecs, which Zarr also uses. They are called directly, because Zarr's
own arrays copy each chunk and hand it to another thread.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numcodecs
import numpy as np
from numcodecs.abc import Codec
from numcodecs.compat import ensure_bytes, ensure_contiguous_ndarray

from dask_sidr import buffers
from dask_sidr.io.formats.zarr_codecs import ABSENT
from dask_sidr.io.read import loops
from dask_sidr.io.write.encoding import as_numcodec

_INDEX_CHECKSUM = numcodecs.get_codec({"id": "crc32c"})


@dataclass(frozen=True)
class ChunkCodec:
    """How an array's chunks are stored. ``codecs`` are in the order of encoding.

    A *shard* is one file of several chunks, which ends with an *index* of each one's offset and
    length. ``per_shard`` counts its chunks along each axis, and is empty if there are no shards.
    """

    dtype: np.dtype
    shape: tuple[int, ...]
    codecs: tuple[Codec, ...]
    per_shard: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: Mapping) -> Self:
        """Return the codec for an array of an output, from its ``.zarray`` or ``zarr.json``."""
        if array["zarr_format"] == 2:
            steps = filter(None, (*(array["filters"] or ()), array["compressor"]))
            codecs = tuple(map(numcodecs.get_codec, steps))
            return cls(np.dtype(array["dtype"]), tuple(array["chunks"]), codecs)
        inner = {**array["chunk_grid"]["configuration"], "codecs": array["codecs"]}
        per_shard = []
        if array["codecs"][0]["name"] == "sharding_indexed":
            shard, inner = inner["chunk_shape"], array["codecs"][0]["configuration"]
            per_shard = np.floor_divide(shard, inner["chunk_shape"]).tolist()
        # The first codec says that the numbers are little-endian.
        dtype, codecs = np.dtype(array["data_type"]), tuple(map(as_numcodec, inner["codecs"][1:]))
        return cls(dtype.newbyteorder("<"), tuple(inner["chunk_shape"]), codecs, tuple(per_shard))

    def encode(self, block: np.ndarray) -> bytes:
        """Return the bytes of the chunk or shard that holds ``block``."""
        if not self.per_shard:
            return self._encode_chunk(block)
        index, parts, offset = np.full((*self.per_shard, 2), ABSENT, "<u8"), [], 0
        for position, box in self._chunks_in(block.shape):
            parts.append(self._encode_chunk(block[box]))
            index[position] = offset, len(parts[-1])
            offset += len(parts[-1])
        return b"".join([*parts, ensure_bytes(_INDEX_CHECKSUM.encode(index))])

    def decode(self, data: bytes, shape: tuple[int, ...]) -> np.ndarray:
        """Return the block of this shape that ``data`` holds. Raise if it is damaged."""
        if not self.per_shard:
            return self._decode_chunk(data, shape)
        index = _INDEX_CHECKSUM.decode(data[-16 * np.prod(self.per_shard) - 4 :])
        index = np.frombuffer(index, "<u8").reshape(*self.per_shard, 2)
        block = np.empty(shape, self.dtype)
        for position, box in self._chunks_in(shape):
            offset, length = index[position]
            block[box] = self._decode_chunk(data[offset : offset + length], block[box].shape)
        return block

    def _chunks_in(self, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple]]:
        """Yield the position and the slices of each chunk that has cells of a shard's block."""
        counts = (-(-length // step) for length, step in zip(shape, self.shape, strict=True))
        for position in itertools.product(*map(range, counts)):
            steps = zip(position, self.shape, strict=True)
            yield position, tuple(slice(i * step, (i + 1) * step) for i, step in steps)

    def _encode_chunk(self, cells: np.ndarray) -> bytes:
        """Return the bytes of one chunk. Zarr stores one at the array's edge at full size too."""
        if cells.shape != self.shape:
            cells = np.pad(cells, [(0, short) for short in np.subtract(self.shape, cells.shape)])
        data = _contiguous(cells, self.dtype)
        for codec in self.codecs:
            is_ours = codec.codec_id == "shuffle" and codec.elementsize in (2, 4, 8)
            data = _shuffled(data, codec.elementsize) if is_ours else codec.encode(data)
        return ensure_bytes(data)

    def _decode_chunk(self, data: bytes, shape: tuple[int, ...]) -> np.ndarray:
        """Return the cells of one chunk that lie within ``shape``."""
        for codec in reversed(self.codecs):
            # Blosc trusts the length in its header, and would read past the end of a torn chunk.
            if codec.codec_id == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
                raise ValueError("the chunk is cut short")
            data = codec.decode(data)
        return np.frombuffer(data, self.dtype).reshape(self.shape)[tuple(map(slice, shape))]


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
    raw = np.frombuffer(ensure_contiguous_ndarray(data).data.toreadonly(), np.uint8)
    planes = buffers.shared.lend(raw.size).reshape(itemsize, -1)
    loops.shuffle(raw, planes)
    return planes.reshape(-1)
