"""Undo a stored chunk's compression and filters, into memory that the caller provides."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial

import imagecodecs
import numcodecs.blosc
import numpy as np
import zstandard

from dask_sidr.buffers import Buffers
from dask_sidr.io.read import loops

Codec = Callable[[np.ndarray, np.ndarray], None]
"""A function that decodes its first byte array into its second, or raises."""

_BLOSC_HEADER_BYTES = 16
_UNSHUFFLE = {2: loops.unshuffle_2, 4: loops.unshuffle_4, 8: loops.unshuffle_8}


def decode_chunk(
    codecs: Sequence[Codec], data: np.ndarray, out: np.ndarray, spare: Buffers
) -> None:
    """Decode the bytes ``data`` into ``out`` by applying ``codecs`` in order.

    Only the first may change the length. ``spare`` holds the bytes between two codecs.
    """
    for step, codec in enumerate(codecs[:-1]):
        staged = spare.bytes(f"stage {step % 2}", out.size)
        codec(data, staged)
        data = staged
    (codecs[-1] if codecs else _copy)(data, out)


def _decompress(name: str, data: np.ndarray, out: np.ndarray) -> None:
    """Decompress ``data`` with the named codec of imagecodecs. It must exactly fill ``out``."""
    # Unlike the usual bindings of these codecs, imagecodecs writes into the memory it is given.
    _check_length(len(getattr(imagecodecs, f"{name}_decode")(data, out=out)), out)


zlib: Codec = partial(_decompress, "deflate")
gzip: Codec = partial(_decompress, "gzip")


class _Decoders(threading.local):
    """Each thread's own decompressor, since making one is slow beside decoding a small chunk."""

    def __init__(self) -> None:
        """Make this thread's Zstandard decompressor, which accepts any size of window."""
        self.zstd = zstandard.ZstdDecompressor(max_window_size=2**zstandard.WINDOWLOG_MAX)


_decoders = _Decoders()


def zstd(data: np.ndarray, out: np.ndarray) -> None:
    """Decompress Zstandard bytes, which must exactly fill ``out``."""
    if zstandard.get_frame_parameters(data.data).has_checksum:
        # The stream below would accept a frame whose checksum is cut off.
        return _decompress("zstd", data, out)
    # This build of the decoder takes a sixth less time than that of imagecodecs.
    stream = _decoders.zstd.stream_reader(data.data, read_across_frames=True)
    count = stream.readinto(out.data)
    if stream.read(1):
        raise ValueError(f"it holds more than the {out.size} bytes that are expected")
    _check_length(count, out)


def blosc(data: np.ndarray, out: np.ndarray) -> None:
    """Decompress Blosc bytes into ``out``, after checking the lengths in their header."""
    # Blosc trusts the lengths in its header, and would read past the end of a torn chunk.
    if data.size < _BLOSC_HEADER_BYTES:
        raise ValueError("the Blosc header is cut short")
    _, decoded_bytes, _, stored_bytes = data[:_BLOSC_HEADER_BYTES].view("<u4").tolist()
    _check_length(decoded_bytes, out)
    if stored_bytes != data.size:
        raise ValueError(f"the Blosc header declares {stored_bytes} bytes, not {data.size}")
    numcodecs.blosc.decompress(data, out)


def unshuffle(itemsize: int, data: np.ndarray, out: np.ndarray) -> None:
    """Undo a byte shuffle, which stores all the values' first bytes, then their second, etc."""
    _check_length(data.size, out)
    if itemsize in _UNSHUFFLE and sys.byteorder == "little":
        _UNSHUFFLE[itemsize](data, out.view(f"u{itemsize}"))
    else:
        out.reshape(-1, itemsize)[...] = data.reshape(itemsize, -1).T


def _copy(data: np.ndarray, out: np.ndarray) -> None:
    """Copy the bytes of an uncompressed chunk, which must exactly fill ``out``."""
    _check_length(data.size, out)
    out[...] = data


def _check_length(count: int, out: np.ndarray) -> None:
    """Raise unless ``count`` is the number of bytes in ``out``."""
    if count != out.size:
        raise ValueError(f"it holds {count} bytes where {out.size} are expected")
