"""Writes and reads local files without Linux's page cache.

The cache is of little use to a file that is larger than memory, or that must be on the disk before
its writer goes on. Filling it costs as much processor time as decoding the input does, and evicts
the input. A transfer that bypasses the cache must begin and end on a page, in the file and in
memory. Bytes that do not lie so pass through one small buffer that does.
"""

import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from dask_sidr import buffers
from dask_sidr.buffers import PAGE_BYTES

_BUFFER_BYTES = 2 << 20
# Linux takes less than 2 GiB in one call.
_LONGEST_WRITE_BYTES = 1 << 30


def _open(path: str, mode: str) -> io.FileIO:
    """Open a file so as to bypass the page cache, or in the usual way if its file system cannot."""
    with suppress(OSError, AttributeError):
        return io.FileIO(path, mode, opener=lambda p, flags: os.open(p, flags | os.O_DIRECT, 0o666))
    return io.FileIO(path, mode)


def _in_pages(n_bytes: int) -> int:
    """Round a number of bytes up to a multiple of the size of a memory page."""
    return n_bytes + -n_bytes % PAGE_BYTES


def write(path: str, parts: Iterable[np.ndarray]) -> None:
    """Write vectors of bytes end to end into a new local file, bypassing the page cache."""
    buffer, n_bytes = buffers.shared.lend(_BUFFER_BYTES), 0
    with _open(path, "w") as file:

        def put(pages: np.ndarray) -> None:
            """Append whole memory pages of bytes to the file. Raise if the disk takes only some."""
            if file.write(pages.data) != pages.size:
                raise OSError("the disk is full")

        for part in parts:
            while part.size:
                filled = n_bytes % _BUFFER_BYTES
                if not filled and part.size >= _BUFFER_BYTES and not part.ctypes.data % PAGE_BYTES:
                    length = min(part.size - part.size % _BUFFER_BYTES, _LONGEST_WRITE_BYTES)
                    put(part[:length])
                else:
                    length = min(part.size, _BUFFER_BYTES - filled)
                    buffer[filled : filled + length] = part[:length]
                    if filled + length == _BUFFER_BYTES:
                        put(buffer)
                part, n_bytes = part[length:], n_bytes + length
        put(buffer[: _in_pages(n_bytes % _BUFFER_BYTES)])
        file.truncate(n_bytes)


def read_into(out: np.ndarray, path: str, offset: int) -> int:
    """Fill a vector with a file's bytes from ``offset`` on, bypassing the page cache.

    Return the number of bytes that were read, which is less if the file ends too soon.
    """
    buffer, n_read = buffers.shared.lend(_BUFFER_BYTES), 0
    with _open(path, "r") as file:
        while n_read < out.size:
            skipped = (offset + n_read) % PAGE_BYTES
            end = min(skipped + out.size - n_read, _BUFFER_BYTES)
            file.seek(offset + n_read - skipped)
            found = buffer[skipped : min(file.readinto(buffer[: _in_pages(end)].data), end)]
            if not found.size:
                break
            out[n_read : n_read + found.size] = found
            n_read += found.size
    return n_read


def write_back(path: str) -> None:
    """On Linux, start to write a file's cached pages to disk, and free those that are written."""
    if sys.platform == "linux":
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
