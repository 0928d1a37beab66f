"""Turns a block into the bytes of a chunk or shard, and back, for Zarr and for NetCDF4.

Codecs are named as in numcodecs, which Zarr also uses. They are called directly, because Zarr's own
arrays copy each chunk and hand it to another thread. The common ones have quicker encoders here,
whose bytes any decoder reads.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self, cast

import imagecodecs
import numcodecs
import numpy as np
import zstandard
from isal import isal_zlib
from numcodecs.abc import Codec
from numcodecs.compat import ensure_bytes, ensure_contiguous_ndarray

from dask_sidr import buffers
from dask_sidr.io.formats.zarr_codecs import ABSENT
from dask_sidr.io.read import loops
from dask_sidr.io.write.encoding import as_numcodec

_INDEX_CHECKSUM = numcodecs.get_codec({"id": "crc32c"})
# Shuffled numbers repeat little. A smaller table than the level's own finds their long repeats,
# and passes over the short ones that cost more time than they save bytes.
_QUICK_ZSTD = zstandard.ZstdCompressionParameters.from_level(1, hash_log=10, write_checksum=True)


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
        """Return the encoder and decoder of a Zarr array's chunks, given the array's metadata.

        ``array`` is the parsed ``.zarray`` or ``zarr.json`` of an array in an output.
        """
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

    def encode(self, block: np.ndarray) -> bytes | memoryview:
        """Compress an array into the bytes of one stored chunk, or of one shard with its index."""
        if not self.per_shard:
            return self._encode_chunk(block)
        index, parts, offset = np.full((*self.per_shard, 2), ABSENT, "<u8"), [], 0
        for position, box in self.chunks_in(block.shape):
            parts.append(self._encode_chunk(block[box]))
            index[position] = offset, len(parts[-1])
            offset += len(parts[-1])
        return b"".join([*parts, ensure_bytes(_INDEX_CHECKSUM.encode(index))])

    def decode(self, data: bytes, shape: tuple[int, ...]) -> np.ndarray:
        """Decompress one stored chunk or shard into an array. Raise if the bytes are damaged.

        The array is cropped to ``shape``, which drops the padding at the variable's edge.
        """
        if not self.per_shard:
            return self._decode_chunk(data, shape)
        index = _INDEX_CHECKSUM.decode(data[-16 * np.prod(self.per_shard) - 4 :])
        index = np.frombuffer(index, "<u8").reshape(*self.per_shard, 2)
        block = np.empty(shape, self.dtype)
        for position, box in self.chunks_in(shape):
            offset, length = index[position]
            block[box] = self._decode_chunk(data[offset : offset + length], block[box].shape)
        return block

    def chunks_in(self, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple]]:
        """Yield the grid position and the slices of each stored chunk in an array of this shape."""
        counts = (-(-length // step) for length, step in zip(shape, self.shape, strict=True))
        for position in itertools.product(*map(range, counts)):
            steps = zip(position, self.shape, strict=True)
            yield position, tuple(slice(i * step, (i + 1) * step) for i, step in steps)

    def _encode_chunk(self, cells: np.ndarray) -> memoryview:
        """Compress the values of one chunk to bytes, padding an edge chunk to full size first."""
        if cells.shape != self.shape:
            cells = np.pad(cells, [(0, short) for short in np.subtract(self.shape, cells.shape)])
        data: np.ndarray | bytes = _contiguous(cells, self.dtype)
        for codec in self.codecs:
            data = _encoded(data, codec)
        return _raw(data).data

    def _decode_chunk(self, data: bytes, shape: tuple[int, ...]) -> np.ndarray:
        """Decompress the bytes of one chunk, and crop it to ``shape`` to drop any edge padding."""
        for codec in reversed(self.codecs):
            # Blosc trusts the length in its header, and would read past the end of a torn chunk.
            if codec.codec_id == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
                raise ValueError("the chunk is cut short")
            data = codec.decode(data)
        return np.frombuffer(data, self.dtype).reshape(self.shape)[tuple(map(slice, shape))]


def _contiguous(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return an array in C order and of ``dtype``, copying it only if necessary.

    Numbers that need reordering are copied into memory from the shared pool of buffers.
    """
    if block.flags.c_contiguous or dtype.kind not in "biufc":
        return np.ascontiguousarray(block, dtype)
    copy = buffers.shared.lend(block.size * dtype.itemsize).view(dtype).reshape(block.shape)
    copy[...] = block
    return copy


def _raw(data: np.ndarray | bytes) -> np.ndarray:
    """Return the bytes of an array or a buffer as a read-only vector, without copying them."""
    return np.frombuffer(ensure_contiguous_ndarray(data).data.toreadonly(), np.uint8)


def _encoded(data: np.ndarray | bytes, codec: Codec) -> np.ndarray | bytes:
    """Return ``data`` encoded with ``codec``, by a quicker encoder than its own if there is one."""
    match codec:
        case numcodecs.Shuffle(elementsize=2 | 4 | 8):
            return _shuffled(_raw(data), codec.elementsize)
        case numcodecs.Fletcher32():
            return _with_fletcher32(_raw(data))
        case numcodecs.Zstd(level=1, checksum=True):
            return _quick_zstd(_raw(data))
        case numcodecs.Zlib(level=1):
            # ISA-L compresses about as well as zlib does at this level, and several times as fast.
            return isal_zlib.compress(_raw(data).data, 1)
        case numcodecs.Zlib(level=level) if level > 1:
            return cast(bytes, imagecodecs.deflate_encode(cast(bytes, _raw(data)), level=level))
    return codec.encode(data)


def _quick_zstd(raw: np.ndarray) -> np.ndarray:
    """Compress bytes into one Zstandard frame that records its length and a checksum.

    The result lies in memory from the shared pool of buffers.
    """
    # This is more than the library's bound on a frame, so one read takes it all.
    frame = buffers.shared.lend(raw.size + raw.size // 128 + 1024)
    stream = zstandard.ZstdCompressor(compression_params=_QUICK_ZSTD).stream_reader(
        raw.data, raw.size
    )
    return frame[: stream.readinto(frame.data)]


def _with_fletcher32(raw: np.ndarray) -> np.ndarray:
    """Return a copy of the bytes with HDF5's Fletcher-32 checksum appended, in a pooled buffer."""
    checked = buffers.shared.lend(raw.size + 4)
    checked[:-4] = raw
    checked[-4:].view("<u4")[0] = imagecodecs.h5checksum_fletcher32(cast(bytes, raw))
    return checked


def _shuffled(raw: np.ndarray, itemsize: int) -> np.ndarray:
    """Return a byte shuffle of ``raw``: all the values' first bytes, then their second, and so on.

    This replaces numcodecs's Shuffle, which moves one byte at a time and so takes longer than the
    compression that follows. As in HDF5, any bytes beyond the last whole value stay at the end.
    """
    shuffled, whole = buffers.shared.lend(raw.size), raw.size - raw.size % itemsize
    loops.shuffle(raw[:whole], shuffled[:whole].reshape(itemsize, -1))
    shuffled[whole:] = raw[whole:]
    return shuffled
