"""The thread that sees a job through: it collects final blocks, and ends the job exactly once.

It rests on Dask's futures alone, so a job finishes even if the plugin does not last.
"""

import atexit
import logging
import math
import os
import queue
import threading
import time
import uuid
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask.typing import Key
from distributed import Client, Future

from dask_sidr.cluster.client import connection, previews
from dask_sidr.cluster.client.destinations import Destination, SinkDestination
from dask_sidr.cluster.client.graph import Contents, JobGraph
from dask_sidr.cluster.client.progress import Progress
from dask_sidr.cluster.scheduler.commands import LANDING_SECONDS
from dask_sidr.compat.distributed import done_callback
from dask_sidr.errors import SidrTimeoutError

logger = logging.getLogger("dask_sidr")

# Blocks are pushed. This only paces timeouts, and news of what other clients have asked for.
REPORT_SECONDS = 0.1
# How long a job waits for workers before it says so.
QUIET_SECONDS = 5.0
# The most that is fetched at once, unless one block is larger.
BATCH_BYTES = 2**26

# How long the end of a job waits for the scheduler.
CLOSING_SECONDS = LANDING_SECONDS + 2

_running: set["Driver"] = set()


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def unfinished(client: Client | None = None) -> list["Driver"]:
    """The jobs that this process, or the one it was forked from, has on one client or on all."""
    return [driver for driver in list(_running) if client in (None, driver.client)]


@atexit.register
def cancel_jobs(client: Client | None = None) -> None:
    """Cancel this process's jobs on one client, or on all, and wait until they have tidied up."""
    drivers = [driver for driver in unfinished(client) if driver.process == os.getpid()]
    for driver in drivers:
        driver.cancel()
    for driver in drivers:
        driver.cancel_and_wait()


class Driver:
    """``done`` lists the final blocks in order of arrival; ``changed`` is notified as it grows."""

    def __init__(self, client: Client, destination: Destination, timeout: float | None) -> None:
        self.id = new_id()
        self.client, self.destination, self.process = client, destination, os.getpid()
        self._loop: Any = client.loop
        self.changed = threading.Condition()
        self.done = destination.finished()
        self.ended = False
        self.error: BaseException | None = None
        total = len(destination.job_result.block_map.addresses)
        self.progress = Progress("running", len(self.done), total)
        self._timeout, self._seconds, self._reported = timeout, 0.0, time.monotonic()
        self._waiting_seconds, self._losses = 0.0, 0
        self._supervised = self._sent = False
        self._contents: dict[Key, Contents] = {}
        self._batch_size = 1
        self._futures: dict[Key, Future] = {}
        self._lost: list[Future] = []
        self._unreported: list[int] = []
        self._news: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._cancelled = False
        self._thread = threading.Thread(target=self._run, name=f"sidr-{self.id}", daemon=True)

    def start(self, first: list[int], paused: bool) -> None:
        self.progress = replace(self.progress, status="paused" if paused else "running")
        try:
            missing = sorted(set(range(self.progress.keyblocks_total)).difference(self.done))
            if missing:
                self._send(JobGraph(self.destination.job_result, missing), first, paused)
        except BaseException as error:
            self._end("failed", error)
            raise
        _running.add(self)
        self._thread.start()

    def _send(self, graph: JobGraph, first: list[int], paused: bool) -> None:
        packed = b""
        graph.bundle(first, paused)
        if isinstance(self.destination, SinkDestination) and self.destination.written:
            graph.write_to(self.destination.sink, self.id)
            packed = self.destination.packed()
        else:
            previews.offer(self.client, self.id, self.destination)
        self._contents = graph.contents()
        most = max(len(contents.numbers) for contents in self._contents.values())
        self._batch_size = max(1, BATCH_BYTES // (most * self.destination.job_result.block_bytes))
        self._supervised = True
        self._supervised = connection.announce(
            self.client, self.id, graph, self.destination, packed, paused=paused, first=first
        )
        self._futures = {future.key: future for future in graph.send(self.client)}
        self._sent = True

    @property
    def keys(self) -> set[Key]:
        """The keys of the blocks that are not final yet."""
        return set(self._futures.copy())

    def cancel(self) -> None:
        """Safe to call from a finalizer: it takes no lock and waits for nothing."""
        self._cancelled = True
        self._news.put(None)

    def cancel_and_wait(self) -> None:
        self.cancel()
        self._thread.join()

    def final_blocks(self) -> list[int]:
        return list(self.done)

    def wait(self, seconds: float) -> bool:
        """Whether the job has ended, after so long at most."""
        with self.changed:
            return self.changed.wait_for(lambda: self.ended, seconds)

    def wait_for_block(self, count: int) -> int | None:
        """The block that arrives after ``count`` others, or None if the job ends without one."""
        with self.changed:
            self.changed.wait_for(lambda: self.ended or len(self.done) > count)
            return self.done[count] if len(self.done) > count else None

    def _run(self) -> None:
        try:
            self._loop.add_callback(self._watch, done_callback(), list(self._futures.values()))
            while self._futures:
                self._step()
            self.destination.commit()
        except CancelledError as error:
            self._end("cancelled", CancelledError(f"job {self.id} was cancelled. {error}".strip()))
        except BaseException as error:
            self._end("failed", error)
        else:
            self._end("done", None)
        _running.discard(self)

    def _watch(self, when_done: Any, futures: list[Future]) -> None:
        # Future.add_done_callback would put our news in one queue with every user's callbacks.
        for future in futures:
            self._loop.add_callback(when_done, future, self._news.put)

    def _step(self) -> None:
        batch = self._next_batch()
        self._check_wanted()
        try:
            self._collect(batch)
            if self._futures and time.monotonic() - self._reported > REPORT_SECONDS / 5:
                self._report()
        except (OSError, RuntimeError):
            self._check_wanted()
            raise

    def _check_wanted(self) -> None:
        if self.client.status != "running":
            raise CancelledError("Its client closed, or lost its scheduler.")
        if self._cancelled:
            raise CancelledError()

    def _next_batch(self) -> list[Future]:
        batch: list[Future] = []
        seconds = REPORT_SECONDS / 5 if self._unreported else REPORT_SECONDS
        with suppress(queue.Empty):
            while len(batch) < self._batch_size and (future := self._news.get(not batch, seconds)):
                batch.append(future)
        return batch

    def _collect(self, batch: list[Future]) -> None:
        for future in batch:
            if future.status == "error":
                self._sent = False  # the graph has arrived, or has been refused
            if future.status in ("error", "cancelled"):
                future.result()
        if self.destination.written:  # a write that has been lost since has still been made
            return self._deliver([future.key for future in batch])
        values = self._fetch(batch)
        for key, value in values.items():
            for number, block in self._contents[key].blocks(value):
                self.destination.put(number, block)
        self._deliver(list(values))

    def _fetch(self, batch: list[Future]) -> dict[Key, Any]:
        """Unlike ``Client.gather``, this does not wait for a lost block to be made again."""
        self._lost += [future for future in batch if future.status != "finished"]
        wanted = {future.key: future for future in batch if future.status == "finished"}
        while wanted:
            reply = self._gather(list(wanted)) or {"status": "error", "keys": list(wanted)}
            if reply["status"] == "OK":
                return reply["data"]
            self._lost += [wanted.pop(key) for key in reply["keys"]]
        return {}

    def _gather(self, keys: list[Key]) -> dict | None:
        """None if the plugin gives up a worker meanwhile, since that one may never answer."""
        losses = self._losses
        reply = connection.begin(self.client, lambda: self.client.scheduler.gather(keys=keys))

        def attend() -> None:
            self._check_wanted()
            self._report()
            if self._losses != losses:
                reply.cancel()

        try:
            return connection.answer(self.client, reply, math.inf, attend)
        finally:
            reply.cancel()

    def _deliver(self, keys: list[Key]) -> None:
        for key in keys:
            self._futures.pop(key).release()
        numbers = [number for key in keys for number in self._contents[key].numbers]
        self._unreported += numbers
        with self.changed:
            self.done += numbers
            self.changed.notify_all()

    def _report(self) -> None:
        reply = None
        if self._supervised:
            sent = connection.send(self.client, "report", id=self.id, delivered=self._unreported)
            reply = connection.answer(self.client, sent, math.inf, self._check_unheard)
        self._supervised, self._unreported = reply is not None, []
        before, self._reported = self._reported, time.monotonic()
        if reply:
            self.progress, self._seconds = Progress(**reply["progress"]), reply["seconds"]
            self._losses = reply["losses"]
        else:
            self.progress = replace(self.progress, status="running", eta=None)
            self._seconds += self._reported - before
        self._note_waiting(self._reported - before)
        self._retry_lost()
        if self.progress.status == "cancelled":
            raise CancelledError()
        self._check_time(self._seconds)

    def _check_unheard(self) -> None:
        """While the scheduler does not answer, the job is taken to be as it last was."""
        self._check_wanted()
        if self.progress.status != "paused":
            self._check_time(self._seconds + time.monotonic() - self._reported)

    def _check_time(self, seconds: float) -> None:
        if self._timeout is not None and seconds > self._timeout:
            raise SidrTimeoutError(
                f"job {self.id} did not finish within timeout={self._timeout:g} seconds "
                f"({self.progress}); allow it longer, or add workers."
            )

    def _retry_lost(self) -> None:
        lost, self._lost = self._lost, []
        for future in lost:
            back = future.status not in ("lost", "pending")
            self._news.put(future) if back else self._lost.append(future)

    def _note_waiting(self, seconds: float) -> None:
        before = self._waiting_seconds
        self._waiting_seconds = before + seconds if self.progress.status == "waiting" else 0.0
        if before <= QUIET_SECONDS < self._waiting_seconds:
            logger.warning(
                "Job %s is waiting: the cluster has no running workers. It goes on when one joins.",
                self.id,
            )

    def _end(self, status: str, error: BaseException | None) -> None:
        try:
            self._close(status, f"{type(error).__name__}: {error}" if status == "failed" else "")
        except Exception as failure:
            logger.warning("Could not tell the scheduler that job %s ended: %s", self.id, failure)
        try:
            if error:
                self.destination.abort()
        finally:
            self._publish_end(status, error)

    def _close(self, status: str, reason: str) -> None:
        if not self._supervised:
            return self._release()
        details = {"status": status, "delivered": self._unreported, "sent": self._sent}
        sent = connection.send(self.client, "close", id=self.id, reason=reason, **details)
        try:
            reply = connection.answer(self.client, sent, CLOSING_SECONDS)
            self.progress = Progress(**reply) if reply else self.progress
        finally:
            # Not before the reply, however late: a release that overtakes the graph is ignored.
            sent.add_done_callback(lambda _: self._release())

    def _release(self) -> None:
        while self._futures:
            self._futures.popitem()[1].release()

    def _publish_end(self, status: str, error: BaseException | None) -> None:
        with self.changed:
            eta = None if error else 0.0
            count = len(self.done)
            self.progress = replace(self.progress, status=status, keyblocks_done=count, eta=eta)
            if error and not self.destination.durable:
                self.done = []
            self.error, self.ended = error, True
            self.changed.notify_all()
