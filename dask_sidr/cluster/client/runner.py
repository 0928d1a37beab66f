"""Sends a job to the scheduler, and follows it to its end.

A *block* is one Dask chunk of the job's result, known by its number. It is *final* once it is in
the job's destination: this process's memory, or an output.

Every job is followed in one way, by asking the scheduler's plugin for ``news``. That says which
blocks workers have written, and which can be fetched. A job that was sent as one graph also has
Dask's futures, and finishes by those if the plugin fails or is removed.
"""

import atexit
import itertools
import logging
import math
import pickle
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace

import cloudpickle
from dask.typing import Key
from distributed import Client, Future
from toolz import groupby

from dask_sidr.cluster.client import connection, previews
from dask_sidr.cluster.client.captions import captions_of
from dask_sidr.cluster.client.connection import POLL_SECONDS
from dask_sidr.cluster.client.destinations import Destination
from dask_sidr.cluster.client.graph import JobGraph
from dask_sidr.cluster.client.progress import ENDED, Progress
from dask_sidr.cluster.scheduler.commands import BATCH_SECONDS, LANDING_SECONDS
from dask_sidr.cluster.scheduler.record import BlockKeys
from dask_sidr.compat.distributed import deserialize_bytes, gather
from dask_sidr.errors import SidrRuntimeError, SidrTimeoutError, with_notes

logger = logging.getLogger("dask_sidr")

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
        """Set up this process's state of the job ``id``, and a thread, not started, to follow it.

        ``destination`` is where the result goes. A ``detached`` job runs on without this process.
        """
        self.client, self.id = client, id
        self.destination, self.detached = destination, detached
        self.done: list[int] = []
        self.ended = False
        self.error: BaseException | None = None
        self.progress = Progress("running", 0, len(destination.job_result.block_map))
        self.thread = threading.Thread(target=self._run, name=f"sidr-{id}", daemon=True)
        self._changed = threading.Condition()
        self._cancelled = False
        # Whether the plugin may know of the job.
        self._announced = False
        # The future of each block that is not final, if the job was sent as one graph.
        self._futures: dict[int, Future] = {}
        # The keys that were fetched since the last news.
        self._fetched: list[Key] = []
        # How often the plugin had given up a worker's results, by the last news.
        self._losses = 0
        self._warn_at = time.monotonic() + QUIET_SECONDS

    def start(self, first: list[int], paused: bool, timeout: float | None) -> None:
        """Submit the output chunks that are not stored yet, and start the thread that follows them.

        ``first`` has the numbers of the chunks to compute first. A detached job gets no thread:
        this returns once the scheduler has all of it, so the process may end.
        """
        self._timeout = timeout or math.inf
        self.done = self.destination.finished()
        self.progress = replace(self.progress, status="paused" if paused else "running")
        try:
            if self.detached or self._lacks_blocks:
                self._send(first, paused)
            if self.detached:
                return self._hand_over()
        except BaseException as error:
            self._end(error)
            raise
        self._deadline = time.monotonic() + self._timeout
        _running.add(self)
        self.thread.start()

    @property
    def _lacks_blocks(self) -> bool:
        """Whether any chunk of the result has yet to be written or fetched."""
        return len(self.done) < self.progress.keyblocks_total

    @property
    def _worker_commits(self) -> bool:
        """Whether a worker, and not this process, marks the finished output as complete.

        That is so for a detached job, and for a filter's Zarr store, whose rows must be gathered.
        """
        return self.detached or (self.destination.written and self.destination.job_result.sparse)

    def _send(self, first: list[int], paused: bool) -> None:
        """Announce the job to the scheduler plugin, and submit the tasks of the missing chunks.

        A large job is sent as a recipe, from which the scheduler makes tasks in batches. ``first``
        has the numbers of the chunks to compute first.
        """
        destination, job_result = self.destination, self.destination.job_result
        self._graph = graph = JobGraph(job_result, job_result.block_map.all_but(self.done))
        if not paused:  # Whoever starts a job paused means to steer it, block by block.
            graph.bundle(first)
        if destination.sink:
            graph.write_to(destination.sink, self.id)
        if not destination.written:
            previews.offer(self.client, self.id, destination)
        most = max(Counter(graph.bundled.values()).values(), default=1)
        self._batch_size = max(1, BATCH_BYTES // (most * job_result.block_bytes))
        waves = graph.in_waves(self.client)
        keys = {} if waves else graph.whole()
        self._announced = True  # even if the call is interrupted
        self._announced = connection.call(
            self.client,
            "open",
            id=self.id,
            owner=self.client.id,
            keys=list(keys.items()),
            waves=waves,
            wanted=graph.wanted.tobytes(),
            packed=cloudpickle.dumps(destination) if destination.written else b"",
            block_map=pickle.dumps(job_result.block_map),
            captions=pickle.dumps(captions_of(destination)),
            detached=self.detached,
            commits=self._worker_commits,
            timeout=self._timeout,
            first=first,
            paused=paused,
        )
        if (self.detached or waves) and not self._announced:
            raise connection.unreachable(self.id)
        if keys:
            futures = graph.send(self.client, list(keys))
            self._futures = {number: each for each in futures for number in keys[each.key]}

    def _hand_over(self) -> None:
        """Wait until the scheduler has a detached job's tasks, then release this client's futures.

        The job then goes on without this process. Raise if its graph was refused.
        """
        if not connection.call(self.client, "arrived", math.inf, id=self.id):
            for future in itertools.islice(self._futures.values(), 1):
                future.result(connection.patience())  # It says why the graph was refused.
            raise connection.unreachable(self.id)
        self._release()

    def cancel(self) -> None:
        """Ask the thread that follows the job to cancel it, without waiting.

        This takes no lock, so a finalizer may call it.
        """
        self._cancelled = True

    def known_progress(self, reply: dict | None = None) -> Progress:
        """Return the job's progress, without asking the scheduler.

        It comes from the scheduler's ``reply``, or else its last one, with this client's own count
        of finished chunks. The job is not done or failed until this client has ended it.
        """
        if self.ended:
            return self.progress
        # The job has not ended until its runner has, whatever the scheduler has heard.
        known = Progress(**reply) if reply else self.progress
        status = "running" if known.status in ("done", "failed") else known.status
        return replace(known, status=status, keyblocks_done=len(self.done))

    def wait(self, seconds: float, blocks: float = math.inf) -> bool:
        """Wait, ``seconds`` at most, until the job ends or ``blocks`` output chunks are finished.

        Return whether the job has ended. For a detached job this polls the scheduler, even if
        ``seconds`` is 0.
        """
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self.ended and len(self.done) < blocks:
                if self.detached:
                    seen = len(self.done)
                    self._hear(connection.ask_about(self.client, self.id, "news", seen=seen))
                    self.ended = self.progress.status in ENDED
                left = deadline - time.monotonic()
                if self.ended or len(self.done) >= blocks or left <= 0:
                    break
                self._changed.wait(min(left, POLL_SECONDS))
        return self.ended

    def _hear(self, news: dict) -> None:
        """Record the scheduler's report of the job's progress, newly finished chunks and error."""
        self.progress = Progress(**news["progress"])
        self._deadline = time.monotonic() + news["seconds_left"]
        self._losses = news["losses"]
        self._finalize(news["final"])
        if self.progress.status == "cancelled":
            self.error = CancelledError(f"job {self.id} was cancelled.")
        elif self.progress.status == "failed":
            self.error = unpacked_error(news["error"], f"job {self.id} failed: {news['reason']}")

    def _finalize(self, numbers: Sequence[int]) -> None:
        """Record these output chunks as finished, release their futures, and wake all waiters."""
        for number in self._futures.keys() & numbers:
            self._futures.pop(number).release()
        with self._changed:
            self.done += numbers
            self._changed.notify_all()

    def _run(self) -> None:
        """Follow the job in its thread: collect all chunks, complete the output, and end the job.

        The job is ended exactly once, with any error that occurs on the way.
        """
        try:
            self._collect_all()
            if self.progress.status == "done":
                self.destination.abort()  # A worker has committed, so this only frees a lock.
            else:
                self.destination.commit()
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)
        finally:
            _running.discard(self)

    def _collect_all(self) -> None:
        """Poll the cluster until every output chunk has been written there or fetched from it.

        Raise the error that ends the job, if any. If the scheduler plugin goes, Dask's futures are
        polled instead.
        """
        try:
            while self._announced and self.progress.status != "done":
                if not (self._lacks_blocks or self._worker_commits):
                    return
                self._fetch(self._exchange_news(self._batch_size))
            while self._futures:
                self._fetch(self._poll_futures())
            if self._lacks_blocks:
                raise connection.unreachable(self.id)
        except (OSError, RuntimeError):
            self._raise_if_cancelled()  # A client that closes breaks its connections.
            raise

    def _exchange_news(self, most: int = 0) -> BlockKeys:
        """Poll the scheduler plugin once, and return up to ``most`` keys that are ready to fetch.

        This reports the keys fetched since the last poll, and records the job's progress. Each key
        comes with its output chunks' numbers. Raise if the job is over. If the plugin has gone, it
        is not asked again.
        """
        self._raise_if_over()
        told = {"delivered": self._fetched, "seen": len(self.done), "most": most}
        sent = connection.send(self.client, "news", id=self.id, **told)
        if not (news := connection.answer(self.client, sent, math.inf, self._raise_if_over)):
            self._announced = False
            self.progress = replace(self.progress, status="running", eta=None)
            return {}
        self._fetched = []
        self._hear(news)
        self._warn_if_waiting()
        if news["refused"]:
            self._raise_error_of_futures()
        return dict(news["computed"])

    def _poll_futures(self) -> BlockKeys:
        """Check the job's Dask futures once, as is needed when the scheduler plugin has gone.

        If workers write the output chunks, record those that are finished. Otherwise return some
        keys that are ready to fetch, each with its chunks' numbers.
        """
        time.sleep(BATCH_SECONDS)
        self._raise_if_over()
        self._raise_error_of_futures()
        # Chunks may share a future, which must be asked only once, since it can finish at any time.
        by_key = groupby(lambda number: self._futures[number].key, self._futures)
        ready = {k: own for k, own in by_key.items() if self._futures[own[0]].status == "finished"}
        if self.destination.written:
            self._finalize([number for own in ready.values() for number in own])
            return {}
        return dict(itertools.islice(ready.items(), self._batch_size))

    def _raise_error_of_futures(self) -> None:
        """Raise the error of any future of the job that has failed or was cancelled."""
        for future in self._futures.values():
            if future.status in ("error", "cancelled"):
                future.result()

    def _fetch(self, keys: BlockKeys) -> None:
        """Fetch these keys from the workers, and store their output chunks in memory or the file.

        The chunks then count as finished. If any key has been lost meanwhile, none is stored, and
        they are offered again.
        """
        for key, value in (self._gather(list(keys)) if keys else {}).items():
            for number, block in self._graph.blocks(keys[key], value):
                self.destination.put(number, block)
            self._fetched.append(key)
            self._finalize(keys[key])

    def _gather(self, keys: list[Key]) -> dict:
        """Fetch the values of these keys from the workers: all, or none if any is unavailable now.

        Unlike ``Client.gather``, this does not wait for a lost value to be computed again, nor for
        a worker that the scheduler plugin gives up meanwhile, since that one may never answer.
        """
        losses = self._losses
        sent = connection.begin(self.client, lambda: gather(self.client, keys))

        def attend() -> None:
            """Check on the job during a fetch from workers, and raise if the job is over.

            The fetch is cancelled if the scheduler has given up a worker's results since it began.
            """
            self._raise_if_over()
            if self._announced:
                self._exchange_news()
            if self._losses != losses:
                sent.cancel()

        try:
            reply = connection.answer(self.client, sent, math.inf, attend)
        finally:
            sent.cancel()
        if reply and reply["status"] == "OK":
            return reply["data"]
        time.sleep(BATCH_SECONDS)
        return {}

    def _raise_if_cancelled(self) -> None:
        """Raise ``CancelledError`` if this process has cancelled the job or closed its client."""
        if self.client.status != "running":
            raise CancelledError(
                f"job {self.id} was cancelled. Its client closed, or lost its scheduler."
            )
        if self._cancelled:
            raise CancelledError(f"job {self.id} was cancelled.")

    def _raise_if_over(self) -> None:
        """Raise if the job is cancelled, has failed or is past its timeout, as last reported."""
        self._raise_if_cancelled()
        if self.error:
            raise self.error
        if self.progress.status != "paused" and time.monotonic() > self._deadline:
            raise SidrTimeoutError(
                f"job {self.id} did not finish within timeout={self._timeout:g} seconds "
                f"({self.known_progress()}); allow it longer, or add workers."
            )

    def _warn_if_waiting(self) -> None:
        """Warn once whenever the job has been without workers for a while."""
        if self.progress.status != "waiting":
            self._warn_at = time.monotonic() + QUIET_SECONDS
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            logger.warning(
                "Job %s is waiting: the cluster has no running workers. It goes on when one "
                "joins, or when one that has paused for lack of memory resumes.",
                self.id,
            )

    def _end(self, error: BaseException | None) -> None:
        """End the job as done or, with an ``error``, as failed or cancelled, and wake all waiters.

        The scheduler is told, and after an error the writing of the output is aborted.
        """
        failure = "cancelled" if isinstance(error, CancelledError) else "failed"
        status = failure if error else "done"
        try:
            reason = with_notes(f"{type(error).__name__}: {error}", error)
            self._close(status, reason if status == "failed" else "")
        except Exception as fault:
            logger.warning("Could not tell the scheduler that job %s ended: %s", self.id, fault)
        try:
            if error:
                self.destination.abort()
        finally:
            with self._changed:
                eta = None if error else 0.0
                self.progress = replace(self.known_progress(), status=status, eta=eta)
                if error and not self.destination.durable:
                    self.done = []
                self.error, self.ended = error, True
                self._changed.notify_all()

    def _close(self, status: str, reason: str) -> None:
        """Tell the scheduler how the job ended, and on its reply release the job's futures."""
        if not self._announced:
            return self._release()
        told = {"delivered": self._fetched, "seen": len(self.done), "sent": bool(self._futures)}
        sent = connection.send(
            self.client, "close", id=self.id, status=status, reason=reason, **told
        )
        try:
            if news := connection.answer(self.client, sent, CLOSING_SECONDS):
                self._hear(news)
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
