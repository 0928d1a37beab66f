"""Fetches the byte ranges of a run of reads before the decoder needs them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from dask_sidr.io.remote.requests import CONCURRENCY, Range, Reply

WINDOW_BYTES = 32 << 20
"""How much is fetched ahead where no plan says."""
# The window is refilled in this many parts, within each of which neighbours are merged.
_BATCHES = 4
# However small a range is, it counts as this share of the window, which bounds their number.
_MOST_RANGES = 256
_GAP_BYTES, _GAP_SHARE = 4 << 10, 16
_LOCATED_AHEAD = CONCURRENCY // 2


class ReadAhead:
    """Keeps requests under way for about ``window_bytes`` of the reads that have been announced.

    It is only a cache: a range that it does not have is fetched by whoever wants it.
    """

    def __init__(self, window_bytes: int) -> None:
        """Make an idle prefetcher, which will fetch about ``window_bytes`` ahead of the reader."""
        self._window_bytes = window_bytes
        self._pool = ThreadPoolExecutor(_LOCATED_AHEAD, "sidr-locate")
        # Runs of reads, on their way from being announced to having their ranges known.
        self._announced: deque[tuple[Callable[[], list[Range]], int]] = deque()
        self._locating: deque[tuple[Future, int]] = deque()
        self._waiting: deque[Range] = deque()
        self._sent: deque[Range] = deque()
        self._sent_bytes = 0
        # The reads still to be made: all of them, and those whose ranges are known.
        self.reads_due = self._reads_located = 0

    def announce(self, locate: Callable[[], list[Range]], n_reads: int) -> None:
        """Queue ``n_reads`` coming reads, so that their bytes are prefetched.

        ``locate`` returns their byte ranges in order. It is called in another thread, and may make
        requests itself.
        """
        self._announced.append((locate, n_reads))
        self.reads_due += n_reads

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Make this prefetcher's bytes available to the one read that the ``with`` block makes.

        That read gets them from the function ``announced``. On entry, this waits until the read's
        byte ranges are known, while the caller holds no lock.
        """
        if self.reads_due:
            self._advance(wait=not self._reads_located)
            self.reads_due, self._reads_located = self.reads_due - 1, self._reads_located - 1
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def close(self) -> None:
        """Stop prefetching: cancel the pending requests and look-ups of byte ranges."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        for each in self._sent:
            each.fetch().cancel()

    def _advance(self, wait: bool = False) -> None:
        """Look up the byte ranges of more queued reads, and request them up to the prefetch limit.

        With ``wait``, block until the ranges of the next reads are known.
        """
        while self._announced and len(self._locating) < _LOCATED_AHEAD:
            locate, n_reads = self._announced.popleft()
            self._locating.append((self._pool.submit(locate), n_reads))
        while self._locating and (wait or len(self._waiting) < _MOST_RANGES):
            future, n_reads = self._locating[0]
            # A failure waits for its own read, which names the right file.
            if not wait and (not future.done() or future.exception()):
                break
            self._waiting += future.result()
            self._reads_located, wait = self._reads_located + n_reads, False
            self._locating.popleft()
        while self._waiting and (not self._sent or self._has_room()):
            self._send(self._next_batch())

    def _cost(self, each: Range) -> int:
        """Return the bytes that a range counts against the prefetch limit: its size or a floor."""
        return max(each.size, self._window_bytes // _MOST_RANGES)

    def _has_room(self) -> bool:
        """Return whether another batch of byte ranges fits within the prefetch limit."""
        batch_bytes = max(self._window_bytes // _BATCHES, self._cost(self._waiting[0]))
        return self._sent_bytes + batch_bytes <= self._window_bytes

    def _next_batch(self) -> list[Range]:
        """Remove and return the queued byte ranges that are to be requested together next."""
        batch = [self._waiting.popleft()]
        # The decoder is waiting for the first, which is kept short.
        share = _BATCHES if self._sent else 4 * _BATCHES
        room = self._window_bytes // share - self._cost(batch[0])
        while self._waiting and (room := room - self._cost(self._waiting[0])) >= 0:
            batch.append(self._waiting.popleft())
        return batch

    def _send(self, batch: list[Range]) -> None:
        """Start the requests for a batch of ranges, one for each run of neighbouring ranges."""
        sent: dict[int, Range] = {}
        for run in _neighbours(batch):
            stop = run[0].stop and max(each.stop or 0 for each in run)
            request = run[0]._replace(stop=stop).fetch()
            for each in run:
                sent[id(each)] = each._replace(request=request, lead=each.start - run[0].start)
        self._sent += (sent[id(each)] for each in batch)
        self._sent_bytes += sum(map(self._cost, batch))

    def take(self, wanted: Range) -> Reply | None:
        """Return the prefetched bytes of a range, or None if it is not among those soon to be read.

        This waits for the bytes to arrive, and drops the ranges that were queued before them.
        """
        near = itertools.islice(itertools.chain(self._sent, self._waiting), 2 * _MOST_RANGES)
        place = next((n for n, each in enumerate(near) if _covers(each, wanted)), None)
        if place is None:
            return None
        for _ in range(place):
            if self._sent:
                self._sent_bytes -= self._cost(self._sent.popleft())
            else:
                self._waiting.popleft()
        self._advance()
        found = self._sent[0]
        data, info = found.fetch().result()
        offset = found.start - found.lead
        stop = None if wanted.stop is None else wanted.stop - offset
        return Reply(memoryview(data)[wanted.start - offset : stop], info)


_current: ContextVar[ReadAhead | None] = ContextVar("read ahead", default=None)


def announced(wanted: Range) -> Reply | None:
    """Return the bytes of a range if they were fetched ahead for this thread's read, or None."""
    ahead = _current.get()
    return ahead.take(wanted) if ahead else None


def _covers(outer: Range, inner: Range) -> bool:
    """Return whether the range ``outer`` includes all the bytes of ``inner``."""
    if outer.target.path != inner.target.path:
        return False
    if outer.stop is None or inner.stop is None:
        return (outer.start, outer.stop) == (inner.start, inner.stop)
    return outer.start <= inner.start and inner.stop <= outer.stop


def _neighbours(batch: Sequence[Range]) -> Iterator[list[Range]]:
    """Sort byte ranges, and yield them in lists that lie close enough to share one request."""
    run: list[Range] = []
    for each in sorted(batch, key=lambda each: (each.target.path, each.start)):
        if run and not _adjoins(run[-1], each):
            yield run
            run = []
        run.append(each)
    yield run


def _adjoins(a: Range, b: Range) -> bool:
    """Return whether range ``b`` follows ``a`` so closely that one request should fetch both."""
    if a.target.path != b.target.path or a.stop is None or b.stop is None or a.request or b.request:
        return False
    return b.start - a.stop <= max(_GAP_BYTES, b.size // _GAP_SHARE)
