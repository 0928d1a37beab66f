"""Sends a job to the scheduler, and follows it to its end.

A *block* is one Dask chunk of the job's result, known by its number. It is *final* once it is in
the job's destination: this process's memory, or an output.

Every client follows a job by asking the scheduler's plugin for ``news``. The runner of a job that
is not detached also holds the job's futures, and has a thread that collects their blocks. That
thread needs only Dask, so such a job finishes even if the plugin fails or is removed.

A large job has no futures. The plugin sends it to the scheduler in waves, and its news says which
blocks can be collected.
"""

import atexit
import logging
import math
import pickle
import queue
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace

import numpy as np
from dask.typing import Key
from distributed import Client, Future
from tornado.ioloop import IOLoop

from dask_sidr.cluster.client import connection, previews
from dask_sidr.cluster.client.captions import captions_of
from dask_sidr.cluster.client.connection import POLL_SECONDS
from dask_sidr.cluster.client.destinations import Destination, SinkDestination, commit_packed
from dask_sidr.cluster.client.graph import Contents, JobGraph, Outputs
from dask_sidr.cluster.client.progress import ENDED, Progress
from dask_sidr.cluster.scheduler.commands import LANDING_SECONDS
from dask_sidr.compat.distributed import deserialize_bytes, done_callback, gather
from dask_sidr.errors import SidrRuntimeError, SidrTimeoutError, with_notes

logger = logging.getLogger("dask_sidr")

# The shortest time between two requests for news, while blocks keep arriving.
NEWS_SECONDS = 0.02
# How long a job waits for workers before it says so.
QUIET_SECONDS = 5.0
# The most that is fetched at once, unless one block is larger.
BATCH_BYTES = 2**26
# How long the end of a job waits for the scheduler.
CLOSING_SECONDS = LANDING_SECONDS + 2

_running: set["Runner"] = set()


@atexit.register
def cancel_jobs(client: Client | None = None) -> None:
    """Cancel this process's jobs on one client, or on all, and wait until they have tidied up."""
    runners = [runner for runner in list(_running) if client in (None, runner.client)]
    for runner in runners:
        runner.cancel()
    for runner in runners:
        runner.thread.join()


class Runner:
    """The state of one job as its client knows it.

    ``done`` lists the numbers of the final blocks in order of arrival. Once the job has ``ended``,
    ``error`` is the exception that ended it, or None. To follow a detached job that is already on
    the scheduler, make a runner and do not ``start`` it.
    """

    def __init__(self, client: Client, id: str, destination: Destination, detached: bool) -> None:
        """Set up the state of the job ``id``, and a thread for it that is not yet started."""
        self.client, self.id = client, id
        self.destination, self.detached = destination, detached
        self.done: list[int] = []
        self.ended = False
        self.error: BaseException | None = None
        self.progress = Progress("running", 0, len(destination.job_result.block_map))
        self.thread = threading.Thread(target=self._run, name=f"sidr-{id}", daemon=True)
        self._changed = threading.Condition()
        self._cancelled = False
        # Whether the plugin may know of the job, and whether the graph may be on its way to it.
        self._announced = self._in_transit = False
        self._futures: dict[Key, Future] = {}
        # Futures that have finished or failed. None wakes the thread for a cancellation.
        self._arrivals: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._lost: list[Future] = []
        # For a job in waves: how to find its blocks, and those that are ready to be fetched.
        self._waves: Outputs | None = None
        self._computed: list[int] = []
        self._unreported: list[int] = []
        # When the last news came, and what it said: the job's time without its pauses, and how
        # often the plugin had given up a worker's results.
        self._heard_at = time.monotonic()
        self._active_seconds, self._losses = 0.0, 0
        self._waiting_seconds = 0.0

    def start(self, first: list[int], paused: bool, timeout: float | None) -> None:
        """Send the blocks that the destination lacks to the cluster, with ``first`` at the front.

        For a detached job, this returns once the scheduler has all of it, so the process may end.
        """
        self._timeout = timeout
        self.done = self.destination.finished()
        missing = self.destination.job_result.block_map.all_but(self.done)
        status = "paused" if paused else "running"
        self.progress = replace(self.progress, status=status, keyblocks_done=len(self.done))
        if self.detached:
            self._send(missing, first, paused)
            return self._hand_over()
        try:
            if missing.any():
                self._send(missing, first, paused)
        except BaseException as error:
            self._end("failed", error)
            raise
        _running.add(self)
        self.thread.start()

    def _send(self, wanted: np.ndarray, first: list[int], paused: bool) -> None:
        """Announce the job to the plugin, and submit the ``wanted`` blocks, whole or in waves."""
        job_result, packed = self.destination.job_result, b""
        graph = JobGraph(job_result, wanted)
        graph.bundle(first, paused)
        if isinstance(self.destination, SinkDestination):
            graph.write_to(self.destination.sink, self.id)
        if isinstance(self.destination, SinkDestination) and self.destination.written:
            packed = self.destination.packed()
        else:
            previews.offer(self.client, self.id, self.destination)
        most = max((len(each.numbers) for each in graph.outputs.bundled.values()), default=1)
        self._batch_size = max(1, BATCH_BYTES // (most * job_result.block_bytes))
        waves = graph.in_waves(self.client)
        blocks = {} if waves else graph.whole()
        self._contents: dict[Key, Contents] = graph.outputs.results(blocks)
        captions = pickle.dumps(captions_of(self.destination))
        self._announced = True  # even if the call is interrupted
        self._announced = connection.call(
            self.client,
            "open",
            id=self.id,
            owner=self.client.id,
            blocks=list(blocks.items()),
            waves=waves,
            wanted=wanted.tobytes(),
            packed=packed,
            block_map=pickle.dumps(job_result.block_map),
            captions=captions,
            detached=self.detached,
            timeout=self._timeout,
            first=first,
            paused=paused,
        )
        if (self.detached or waves) and not self._announced:
            raise connection.unreachable(self.id)
        if waves:
            self._waves = graph.outputs
        elif blocks:
            self._futures = {future.key: future for future in graph.send(self.client)}
            self._in_transit = True

    def _hand_over(self) -> None:
        """Wait until the scheduler holds a detached job's tasks, then release the futures."""
        try:
            sent = connection.send(self.client, "adopted", id=self.id)
            if not connection.answer(self.client, sent, math.inf):
                # Any future says why the graph was refused.
                for future in list(self._futures.values())[:1]:
                    future.result(connection.patience())
                raise connection.unreachable(self.id)
        finally:
            self._release()

    def cancel(self) -> None:
        """Tell the job's thread to cancel it. This takes no lock, so a finalizer may call it."""
        self._cancelled = True
        self._arrivals.put(None)

    def wait(self, seconds: float, blocks: float = math.inf) -> bool:
        """Wait until the job ends or so many ``blocks`` are final, for ``seconds`` at most.

        Return whether the job has ended. A detached job's news is fetched here, at least once.
        """
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self.ended and len(self.done) < blocks:
                if self.detached:
                    self._follow()
                if self.ended or (left := deadline - time.monotonic()) <= 0:
                    break
                if len(self.done) < blocks:
                    self._changed.wait(min(left, POLL_SECONDS))
        return self.ended

    def _follow(self) -> None:
        """Fetch a detached job's progress, its newly final blocks and, if it failed, its error."""
        news = connection.ask_about(self.client, self.id, "news", seen=len(self.done))
        self.done += news["final"]
        self.progress = Progress(**news["progress"])
        if self.progress.status == "cancelled":
            self.error = CancelledError(f"job {self.id} was cancelled.")
        elif self.progress.status == "failed":
            self.error = unpacked_error(news["error"], f"job {self.id} failed: {news['reason']}")
        self.ended = self.progress.status in ENDED

    def _run(self) -> None:
        """Collect blocks until all are final, commit the output, and end the job exactly once."""
        try:
            self._collect_all()
            self._commit()
        except CancelledError as error:
            self._end("cancelled", CancelledError(f"job {self.id} was cancelled. {error}".strip()))
        except BaseException as error:
            self._end("failed", error)
        else:
            self._end("done", None)
        _running.discard(self)

    def _collect_all(self) -> None:
        """Follow the job until all its blocks are final, or raise the error that ends it."""
        try:
            connection.begin(self.client, self._watch_futures)
            while self._futures:
                self._step()
            while self._waves and len(self.done) < self.progress.keyblocks_total:
                self._step_in_waves(self._waves)
        except (OSError, RuntimeError):
            self._raise_if_cancelled()  # A client that closes breaks its connections.
            raise

    def _commit(self) -> None:
        """Mark the output as whole. Hits that workers have just stored are listed by a worker."""
        output = self.destination
        is_listed = output.job_result.sparse and self._announced
        if not (is_listed and isinstance(output, SinkDestination) and output.written):
            return output.commit()
        future = self.client.submit(commit_packed, output.packed(), key=f"sidr-list-{self.id}")
        try:
            while not future.done():
                if self._cancelled:
                    raise CancelledError
                with suppress(TimeoutError):
                    future.exception(POLL_SECONDS)
            future.result()
        finally:
            future.release()
        output.abort()  # The store is whole, so this only lets go of its draft's lock.

    async def _watch_futures(self) -> None:
        """Have the client's event loop put each future in ``_arrivals`` when it is done."""
        # Future.add_done_callback would put ours in one queue with every user's callbacks.
        for future in self._futures.copy().values():
            IOLoop.current().add_callback(done_callback, future, self._arrivals.put)

    def _step(self) -> None:
        """Collect one batch of finished futures, and exchange news with the plugin when due."""
        batch: list[Future] = []
        seconds = NEWS_SECONDS if self._unreported else POLL_SECONDS
        with suppress(queue.Empty):
            while len(batch) < self._batch_size and (
                future := self._arrivals.get(block=not batch, timeout=seconds)
            ):
                batch.append(future)
        self._raise_if_cancelled()
        self._collect(batch)
        if self._futures and time.monotonic() - self._heard_at > NEWS_SECONDS:
            self._exchange_news()

    def _step_in_waves(self, outputs: Outputs) -> None:
        """Exchange news about a job in waves, and fetch the blocks that the news offers."""
        self._exchange_news()
        self._contents = outputs.results(self._computed)
        keys = self._copy(list(self._contents))
        self._finalize(keys)
        if not keys:
            with suppress(queue.Empty):
                self._arrivals.get(timeout=2 * NEWS_SECONDS)

    def _raise_if_cancelled(self) -> None:
        """Raise ``CancelledError`` if anyone has cancelled the job, or its client has closed."""
        if self.client.status != "running":
            raise CancelledError("Its client closed, or lost its scheduler.")
        if self._cancelled or self.progress.status == "cancelled":
            raise CancelledError()

    def _collect(self, batch: list[Future]) -> None:
        """Make the blocks of these futures final and release them, or raise a future's error."""
        for future in batch:
            if future.status == "error":
                self._in_transit = False  # the graph has arrived, or has been refused
            if future.status in ("error", "cancelled"):
                future.result()
        # A write whose future has been lost since has still been made.
        keys = [future.key for future in batch] if self.destination.written else self._fetch(batch)
        for key in keys:
            self._futures.pop(key).release()
        self._finalize(keys)

    def _finalize(self, keys: list[Key]) -> None:
        """Record that the blocks of these keys are in the destination, and wake all waiters."""
        numbers = [number for key in keys for number in self._contents[key].numbers]
        self._unreported += numbers
        with self._changed:
            self.done += numbers
            self._changed.notify_all()

    def _fetch(self, batch: list[Future]) -> list[Key]:
        """Copy blocks from the workers to the destination, and return the keys that were copied.

        Unlike ``Client.gather``, this does not wait for a lost block to be computed again. Its
        future goes to ``_lost``, to be tried later.
        """
        keys = self._copy([future.key for future in batch if future.status == "finished"])
        copied = set(keys)
        self._lost += [future for future in batch if future.key not in copied]
        return keys

    def _copy(self, keys: list[Key]) -> list[Key]:
        """Put the blocks of those keys that workers can supply now in the destination, and return
        those keys.
        """
        values = self._gather(keys) if keys else {}
        for key, value in values.items():
            for number, block in self._contents[key].blocks(value):
                self.destination.put(number, block)
        return list(values)

    def _gather(self, keys: list[Key]) -> dict[Key, np.ndarray]:
        """Return the values of those of the keys that workers can supply now.

        If the plugin gives up a worker meanwhile, return none, since that one may never answer.
        """
        losses = self._losses
        sent = connection.begin(self.client, lambda: gather(self.client, keys))

        def attend() -> None:
            """Keep up with the job while the values are on their way."""
            self._raise_if_cancelled()
            self._exchange_news()
            if self._losses != losses:
                sent.cancel()

        try:
            reply = connection.answer(self.client, sent, math.inf, attend)
        finally:
            sent.cancel()
        if not reply or reply["status"] == "OK":
            return reply["data"] if reply else {}
        others = list(set(keys).difference(reply["keys"]))
        return self._gather(others) if others else {}

    def _exchange_news(self) -> None:
        """Tell the plugin which blocks became final, and update the progress from its reply.

        Lost blocks are then tried again. Raise if the job was cancelled or has run out of time.
        """
        news = None
        if self._announced:
            asked = {"seen": len(self.done), "most": self._batch_size} if self._waves else {}
            sent = connection.send(
                self.client, "news", id=self.id, delivered=self._unreported, **asked
            )
            news = connection.answer(self.client, sent, math.inf, self._raise_if_over)
        self._announced, self._unreported = news is not None, []
        seconds = time.monotonic() - self._heard_at
        self._heard_at += seconds
        if news:
            self.progress = Progress(**news["progress"])
            self._active_seconds, self._losses = news["seconds"], news["losses"]
        else:
            self.progress = replace(self.progress, status="running", eta=None)
            self._active_seconds += seconds
        if self._waves:
            self._hear_of_waves(news)
        if news and self.progress.status == "failed":
            raise unpacked_error(news["error"], f"job {self.id} failed: {news['reason']}")
        self._warn_if_waiting(seconds)
        while self._lost:
            self._arrivals.put(self._lost.pop())
        self._raise_if_over()

    def _hear_of_waves(self, news: dict | None) -> None:
        """Take in which blocks were written or can be fetched, or raise if the plugin has gone."""
        if news is None:
            self._raise_if_cancelled()
            raise connection.unreachable(self.id)
        self._computed = news["computed"]
        with self._changed:
            self.done += news["final"]
            self._changed.notify_all()

    def _raise_if_over(self) -> None:
        """Raise if the job is cancelled or past its timeout, going by the last news."""
        self._raise_if_cancelled()
        unheard = 0 if self.progress.status == "paused" else time.monotonic() - self._heard_at
        if self._timeout is not None and self._active_seconds + unheard > self._timeout:
            raise SidrTimeoutError(
                f"job {self.id} did not finish within timeout={self._timeout:g} seconds "
                f"({self.progress}); allow it longer, or add workers."
            )

    def _warn_if_waiting(self, seconds: float) -> None:
        """Add ``seconds`` to the time spent without workers, and warn once when that is long."""
        before = self._waiting_seconds
        self._waiting_seconds = before + seconds if self.progress.status == "waiting" else 0.0
        if before <= QUIET_SECONDS < self._waiting_seconds:
            logger.warning(
                "Job %s is waiting: the cluster has no running workers. It goes on when one "
                "joins, or when one that has paused for lack of memory resumes.",
                self.id,
            )

    def _end(self, status: str, error: BaseException | None) -> None:
        """Close the job on the scheduler, abort the output after an error, and wake all waiters."""
        try:
            reason = with_notes(f"{type(error).__name__}: {error}", error)
            self._close(status, reason if status == "failed" else "")
        except Exception as failure:
            logger.warning("Could not tell the scheduler that job %s ended: %s", self.id, failure)
        try:
            if error:
                self.destination.abort()
        finally:
            with self._changed:
                self.progress = replace(
                    self.progress,
                    status=status,
                    keyblocks_done=len(self.done),
                    eta=None if error else 0.0,
                )
                if error and not self.destination.durable:
                    self.done = []
                self.error, self.ended = error, True
                self._changed.notify_all()

    def _close(self, status: str, reason: str) -> None:
        """Tell the plugin how the job ended, and release the job's futures once it has replied."""
        if not self._announced:
            return self._release()
        sent = connection.send(
            self.client,
            "close",
            id=self.id,
            status=status,
            reason=reason,
            delivered=self._unreported,
            sent=self._in_transit,
        )
        try:
            if reply := connection.answer(self.client, sent, CLOSING_SECONDS):
                self.progress = Progress(**reply)
        finally:
            # Not before the reply, however late: a release that overtakes the graph is ignored.
            sent.add_done_callback(lambda _: self._release())

    def _release(self) -> None:
        """Release all the futures that the job still holds."""
        while self._futures:
            self._futures.popitem()[1].release()


def unpacked_error(packed: bytes, message: str) -> BaseException:
    """Return the exception that the scheduler serialised, or else an error with this message."""
    with suppress(Exception):  # Its class may be one that only the submitter has.
        error = deserialize_bytes(packed)
        # A worker sends its exception pickled, and the scheduler's own is as it is.
        return error if isinstance(error, BaseException) else pickle.loads(error)
    return SidrRuntimeError(message)
