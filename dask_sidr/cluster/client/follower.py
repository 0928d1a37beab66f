"""A detached job, as any client sees it: the scheduler has the news, and the store the blocks."""

import math
import pickle
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from dask.task_spec import Task
from distributed import Client

from dask_sidr.cluster.client import connection
from dask_sidr.cluster.client.destinations import SinkDestination
from dask_sidr.cluster.client.graph import JobGraph
from dask_sidr.cluster.client.progress import ENDED, Progress
from dask_sidr.compat.distributed import deserialize_bytes
from dask_sidr.errors import SidrRuntimeError, SidrTimeoutError


def start_detached(client: Client, id: str, destination: SinkDestination, **details: Any) -> None:
    """Returns once the scheduler has the whole job, so that this process may end."""
    job_result, packed = destination.job_result, destination.packed()
    missing = set(range(len(job_result.block_map.addresses))).difference(destination.finished())
    graph = JobGraph(job_result, sorted(missing))
    graph.bundle(details["first"], details["paused"])
    graph.write_to(destination.sink, id)
    commit = graph.add(Task((f"sidr-commit-{id}", 0), _commit, packed))
    if not connection.announce(client, id, graph, destination, packed, commit=commit, **details):
        raise _unreachable(id)
    futures = graph.send(client)
    try:
        sent = connection.send(client, "adopted", id=id)
        if not connection.answer(client, sent, math.inf):
            futures[0].result(connection.patience())  # It says why the graph was refused.
            raise _unreachable(id)
    finally:
        for future in futures:
            future.release()


def _commit(packed: bytes) -> None:
    pickle.loads(packed).commit()


def _unreachable(id: str) -> SidrRuntimeError:
    return SidrRuntimeError(
        f"job {id} has failed or is out of reach: the connection to its scheduler was lost or "
        "closed, or the scheduler no longer knows the job. If the scheduler still runs, connect "
        "again and look in sidr.jobs(client, ended=True). Otherwise submit the query again: a Zarr "
        "store keeps its finished blocks, and the new job resumes it."
    )


def ask_about(client: Client, id: str, command: str, **arguments: object) -> Any:
    """Send a command about a job, and raise if the job or its scheduler has gone."""
    try:
        reply = connection.call(client, command, id=id, **arguments)
    except SidrTimeoutError:
        raise
    except OSError as error:
        raise _unreachable(id) from error
    if reply is None:
        raise _unreachable(id)
    return reply


class Follower:
    """Has what a `Job` uses of a `Driver`, and asks for news only while somebody waits."""

    def __init__(self, client: Client, id: str, packed: bytes) -> None:
        self.client, self.id = client, id
        self.destination: SinkDestination = pickle.loads(packed)
        self.progress = Progress("running", 0, 0)
        self.error: BaseException | None = None
        self._done: list[int] = []

    @property
    def ended(self) -> bool:
        return self.progress.status in ENDED

    def _ask(self) -> None:
        if not self.ended:
            news = ask_about(self.client, self.id, "news", seen=len(self._done))
            self._done += news["final"]
            self.progress = Progress(**news["progress"])
            self.error = self._error_of(news["reason"], news["error"])

    def _error_of(self, reason: str, packed: Any) -> BaseException | None:
        if self.progress.status == "cancelled":
            return CancelledError(f"job {self.id} was cancelled.")
        if self.progress.status != "failed":
            return None
        if packed == "timeout":
            return SidrTimeoutError(f"job {self.id} failed: {reason}; allow it longer.")
        with suppress(Exception):  # Its class may be one that only the submitter has.
            error = deserialize_bytes(packed)
            # A worker sends its exception pickled, and the scheduler's own is as it is.
            return error if isinstance(error, BaseException) else pickle.loads(error)
        return SidrRuntimeError(f"job {self.id} failed: {reason}")

    def final_blocks(self) -> list[int]:
        self._ask()
        return list(self._done)

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        self._ask()
        while not self.ended and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, connection.POLL_SECONDS))
            self._ask()
        return self.ended

    def wait_for_block(self, count: int) -> int | None:
        while len(self._done) <= count and not self.ended:
            self.wait(connection.POLL_SECONDS)
        return self._done[count] if len(self._done) > count else None
