"""A remote file as a stream for the libraries that parse headers, with a cache of its blocks."""

import io
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from dask_sidr.io.remote import ahead
from dask_sidr.io.remote.requests import Info, Range, Reply, Target

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
T = TypeVar("T")
BLOCK_BYTES = 32 << 10
_CACHED_BLOCKS = 512
# Longer reads are of data, which is not read twice.
_MOST_CACHED_READ_BYTES = 8 * BLOCK_BYTES
_MOST_ROUNDS = 16

_cache: OrderedDict[tuple, bytes | memoryview] = OrderedDict()
_lock = threading.Lock()


def remember(name: tuple, number: int, block: bytes | memoryview) -> None:
    """Put the bytes of block ``number`` of a remote file in this process's cache.

    Files are cached in blocks of a fixed size, and the oldest blocks are dropped. ``name`` is the
    cache key, and must stand for one version of the file.
    """
    with _lock:
        _cache[name, number] = block
        while len(_cache) > _CACHED_BLOCKS:
            _cache.popitem(last=False)


class RemoteStream(io.RawIOBase):
    """A seekable, read-only stream over range requests, for one version of a remote file.

    Libraries may swallow an error of their stream, so the first stays in ``failure``.
    """

    mode = "rb"

    def __init__(
        self, target: Target, name: tuple, size: int, check: Callable[[Info], None]
    ) -> None:
        """Make a seekable stream over the remote file ``target``, which is ``size`` bytes long.

        Fetched bytes are cached under the key ``name``. ``check`` is given the version in each
        reply, and raises if that is not the expected one.
        """
        self.target, self._name, self.size, self._check = target, name, size, check
        self.failure: Exception | None = None
        self._position = 0
        self._blocks: dict[int, bytes | memoryview] = {}
        self._missed: set[int] | None = None
        # A read into this array's memory is not made, and its range is added to ``spotted``.
        self.decoy: np.ndarray | None = None
        self.spotted: list[Range] = []

    def readable(self) -> bool:
        """Return True: the stream can be read, and can seek."""
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to a position in the file, without any request, and return it."""
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Fill ``buffer`` from the present position, and return the number of bytes read."""
        out = np.frombuffer(memoryview(buffer), np.uint8)[: max(self.size - self._position, 0)]
        start, stop = self._position, self._position + out.size
        if self.decoy is not None and out.ctypes.data == self.decoy.ctypes.data:
            self.spotted.append(Range(self.target, start, stop, out.size))
        elif out.size:
            try:
                out[...] = np.frombuffer(self._read(start, stop), np.uint8)
            except Exception as error:
                self.failure = self.failure or (
                    None if isinstance(error, BlockingIOError) else error
                )
                raise
        self._position = stop
        return out.size

    def _read(self, start: int, stop: int) -> bytes | memoryview:
        """Return bytes ``start:stop`` of the remote file, fetching them unless they are cached.

        Within ``without_waiting``, missing bytes are noted instead, and BlockingIOError is raised.
        """
        if reply := ahead.announced(Range(self.target, start, stop)):
            return self._checked(reply)
        if stop - start > _MOST_CACHED_READ_BYTES and self._missed is None:
            return self._checked(self.target.fetch(start, stop).result())
        numbers = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
        lacking = [number for number in numbers if not self._has(number)]
        if lacking and self._missed is not None:
            self._missed.update(lacking)
            raise BlockingIOError("the block has not been fetched")
        self.prefetch(lacking)
        data = b"".join(self._blocks[number] for number in numbers)
        if len(self._blocks) > _CACHED_BLOCKS and self._missed is None:
            self._blocks.clear()
        return memoryview(data)[start % BLOCK_BYTES :][: stop - start]

    def _has(self, number: int) -> bool:
        """Return whether the file's block of bytes with this index is cached, and needs no request.

        A block found in the process's cache is also kept in this stream's own.
        """
        if number not in self._blocks and (block := _cache.get((self._name, number))):
            self._blocks[number] = block
        return number in self._blocks

    def _checked(self, reply: Reply) -> bytes | memoryview:
        """Return the bytes of a server's reply. Raise if the file has changed since opening."""
        self._check(reply.info)
        return reply.data

    def prefetch(self, numbers: Iterable[int]) -> None:
        """Fetch and cache the file's fixed-size blocks with these indexes, unless they are cached.

        The requests run concurrently, and this waits for them. Consecutive blocks share a request.
        """
        lacking = sorted(number for number in numbers if not self._has(number))
        groups = itertools.groupby(enumerate(lacking), lambda pair: pair[1] - pair[0])
        runs = [[number for _, number in group] for _, group in groups]
        requests = [self.target.fetch(r[0] * BLOCK_BYTES, (r[-1] + 1) * BLOCK_BYTES) for r in runs]
        for run, request in zip(runs, requests, strict=True):
            data = self._checked(request.result())
            for n, number in enumerate(run):
                self._blocks[number] = bytes(data[n * BLOCK_BYTES : (n + 1) * BLOCK_BYTES])
                remember(self._name, number, self._blocks[number])

    def held(self) -> list[int]:
        """Return the indexes of the remote file's fixed-size blocks that this stream has cached."""
        return list(self._blocks)

    def whole(self) -> bytes | None:
        """Return the remote file's whole contents if they are all cached, or else None."""
        numbers = range(-(-self.size // BLOCK_BYTES))
        return b"".join(self._blocks[n] for n in numbers) if all(map(self._has, numbers)) else None

    def without_waiting(self, parse: Callable[[], T]) -> T:
        """Call ``parse``, which reads this stream, so that it does not wait for the network.

        This is for a function that holds a lock. A read of bytes that are not cached raises, and
        ``parse`` is run again once they have been fetched. After many such rounds, its reads are
        allowed to wait. Return its result.
        """
        for _ in range(_MOST_ROUNDS):
            self._missed = missed = set[int]()
            try:
                result = parse()
                if not missed:
                    return result
            except Exception:
                if not missed:
                    raise
            finally:
                self._missed = None
            self.prefetch(missed)
        return parse()
