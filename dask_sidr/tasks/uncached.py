"""Writes and reads local files without Linux's page cache.

Files that are larger than memory gain nothing from the cache. Filling it costs more processor time
than decoding the input does, and evicts the input. A transfer that bypasses the cache must begin
and end on a page, in the file and in memory, so all bytes pass through one small aligned buffer.
"""

import io
import os
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from dask_sidr import buffers

_PAGE_BYTES, _BUFFER_BYTES = 4096, 2 << 20


def _open(path: str, mode: str) -> io.FileIO:
    """Open a file to bypass the cache. If its file system cannot, open it in the usual way."""
    with suppress(OSError, AttributeError):
        return io.FileIO(path, mode, opener=lambda p, flags: os.open(p, flags | os.O_DIRECT, 0o600))
    return io.FileIO(path, mode)


def _buffer() -> np.ndarray:
    """Return uninitialised bytes that start on a page."""
    room = buffers.shared.lend(_BUFFER_BYTES + _PAGE_BYTES)
    return room[-room.ctypes.data % _PAGE_BYTES :][:_BUFFER_BYTES]


def _in_pages(n_bytes: int) -> int:
    """Round a number of bytes up to whole pages."""
    return n_bytes + -n_bytes % _PAGE_BYTES


def write(path: str, parts: Iterable[np.ndarray]) -> None:
    """Write vectors of bytes end to end into a new file."""
    buffer, n_bytes = _buffer(), 0
    with _open(path, "w") as file:

        def flush(length: int) -> None:
            if file.write(buffer[:length].data) != length:
                raise OSError("the disk is full")

        for part in parts:
            while part.size:
                filled = n_bytes % _BUFFER_BYTES
                head, part = part[: _BUFFER_BYTES - filled], part[_BUFFER_BYTES - filled :]
                buffer[filled : filled + head.size] = head
                n_bytes += head.size
                if n_bytes % _BUFFER_BYTES == 0:
                    flush(_BUFFER_BYTES)
        flush(_in_pages(n_bytes % _BUFFER_BYTES))
        file.truncate(n_bytes)


def read_into(out: np.ndarray, path: str, offset: int) -> int:
    """Fill a vector with a file's bytes from ``offset`` on, and return how many the file had."""
    buffer, n_read = _buffer(), 0
    with _open(path, "r") as file:
        while n_read < out.size:
            skipped = (offset + n_read) % _PAGE_BYTES
            end = min(skipped + out.size - n_read, _BUFFER_BYTES)
            file.seek(offset + n_read - skipped)
            found = buffer[skipped : min(file.readinto(buffer[: _in_pages(end)].data), end)]
            if not found.size:
                break
            out[n_read : n_read + found.size] = found
            n_read += found.size
    return n_read
