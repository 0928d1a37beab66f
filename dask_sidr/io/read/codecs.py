"""Undo a stored chunk's compression and filters, into memory that the caller provides."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial

import google_crc32c
import imagecodecs
import numcodecs.blosc
import numpy as np
import zstandard

from dask_sidr.buffers import Buffers
from dask_sidr.io.read import loops

Codec = Callable[[np.ndarray, np.ndarray], None]
"""A function that decodes its first byte array into its second, or raises."""

Chain = Sequence[dict]
"""The name and configuration of each codec, in the order of writing, as Zarr 3 lists them."""

CHECKSUM_BYTES = 4
_BLOSC_HEADER_BYTES = 16
_UNSHUFFLE = {2: loops.unshuffle_2, 4: loops.unshuffle_4, 8: loops.unshuffle_8}


def decode_chunk(
    codecs: Sequence[Codec], data: np.ndarray, out: np.ndarray, spare: Buffers
) -> None:
    """Decode the stored bytes ``data`` into ``out`` by applying ``codecs`` in order.

    Only the first may change the length. ``spare`` lends the scratch memory between two codecs.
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


# Each thread keeps a decompressor, since making one is slow beside decoding a small chunk.
_thread = threading.local()


def zstd(data: np.ndarray, out: np.ndarray) -> None:
    """Decompress Zstandard bytes, which must exactly fill ``out``."""
    if zstandard.get_frame_parameters(data.data).has_checksum:
        # The stream below would accept a frame whose checksum is cut off.
        return _decompress("zstd", data, out)
    # This build of the decoder takes a sixth less time than that of imagecodecs.
    if not hasattr(_thread, "zstd"):
        _thread.zstd = zstandard.ZstdDecompressor(max_window_size=2**zstandard.WINDOWLOG_MAX)
    stream = _thread.zstd.stream_reader(data.data, read_across_frames=True)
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


def checked_bytes(data: np.ndarray) -> np.ndarray | None:
    """Return some bytes without the CRC32C at their end, or None if they do not match it."""
    body, checksum = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
    expected = google_crc32c.value(body).to_bytes(CHECKSUM_BYTES, "little")
    return body if checksum.tobytes() == expected else None


def _verified(codec: Codec, data: np.ndarray, out: np.ndarray) -> None:
    """Check and strip the CRC32C at the end of ``data``, and decode the rest into ``out``.

    Raise if the checksum does not match.
    """
    if (body := checked_bytes(data)) is None:
        raise ValueError("it does not match its checksum")
    codec(body, out)


_DECOMPRESSORS: dict[str, Codec] = {
    "zstd": zstd,
    "blosc": blosc,
    "gzip": partial(_decompress, "gzip"),
    "zlib": partial(_decompress, "deflate"),
}


def decoders(chain: Chain, dtype: np.dtype) -> tuple[Codec, ...] | None:
    """Return the functions that decode a chunk written with these Zarr codecs, in decoding order.

    Return None if the chain is not supported. It may have one compressor at most, perhaps after a
    shuffle of values of this ``dtype``, and perhaps before a checksum.
    """
    if len(chain) > 1 and chain[-1] == {"name": "crc32c"}:
        undo = decoders(chain[:-1], dtype)
        return undo and (partial(_verified, undo[0]), *undo[1:])
    names, last = names_in(chain), list[Codec]()
    if names[:1] == ["shuffle"] and chain[0]["configuration"].get("elementsize") == dtype.itemsize:
        names, last = names[1:], [partial(unshuffle, dtype.itemsize)]
    known = len(names) < 2 and set(names) <= _DECOMPRESSORS.keys()
    return (*(_DECOMPRESSORS[name] for name in names), *last) if known else None


def names_in(chain: Chain) -> list[str]:
    """Return the names in a list of Zarr codec entries, without any ``numcodecs.`` prefix."""
    return [codec["name"].removeprefix("numcodecs.") for codec in chain]


def _check_length(count: int, out: np.ndarray) -> None:
    """Raise unless ``count`` is the number of bytes in ``out``."""
    if count != out.size:
        raise ValueError(f"it holds {count} bytes where {out.size} are expected")
