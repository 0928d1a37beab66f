"""The scheduler's record of one job, from its announcement to its end.

The plugin holds the keys of every job's blocks through a *stand-in*, a Dask client that exists only
by name. A block is *final* once a worker has written it or the job's client has fetched it, and its
key is then released.
"""

import asyncio
import itertools
import math
import secrets
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
from dask.task_spec import Task
from dask.typing import Key

from dask_sidr.cluster.policy.admission import ScheduledJob
from dask_sidr.cluster.policy.ready_queue import ReadyQueue
from dask_sidr.cluster.policy.task_stats import TaskStats
from dask_sidr.cluster.scheduler.dispatch import Dispatcher
from dask_sidr.compat.gate import KEEPER, call_by_name, serialize_bytes
from dask_sidr.errors import SidrTimeoutError

# For each of some Dask keys, the numbers of the blocks that it holds or writes.
BlockKeys = dict[Key, list[int]]

DROPPED = (
    "the scheduler dropped its tasks, as it does when the cluster is restarted; a store keeps its "
    "finished blocks, so submit the query again to resume it."
)
# A worker finds a job's commit by name, so the scheduler never imports the writers.
_COMMIT = "dask_sidr.cluster.client.destinations:commit_packed"


@dataclass(eq=False)
class JobRecord:
    """What the scheduler knows of one job.

    Attributes
    ----------
    scheduled
        The job as the policy knows it.
    owner
        The Dask client that submitted the job. Unless the job is ``detached``, it ends with that.
    expected
        The keys of a graph that is on its way to the scheduler.
    final, is_final
        The numbers of the final blocks in order of arrival, and the same as a mask.
    packed
        If workers write the blocks: a pickled destination, with which any process can read them.
    block_map
        A pickled ``BlockMap``, with which other clients turn regions into block numbers.
    captions
        The pickled ``Captions`` of the job's live page.
    commits
        Whether the job's last task, the *commit*, marks the store as whole. If not, its owner does.
    timeout
        The seconds that the job may take. The scheduler applies it to a detached job.
    numbers
        The job's keys that are on the scheduler and are not final. The commit and the early tasks
        of a job in waves are here too, with no blocks.
    computed
        Those of the keys whose values wait on a worker for the owner to fetch them.
    unsent
        For a job in waves, the numbers of the blocks that no wave has had, most urgent first.
    feeder
        For a job in waves, the asyncio task that sends them.
    ranks, lowest_rank
        Each block's turn, and the earliest of all. A block's turn is its number until it is
        prioritised, and negative afterwards.
    reason, error
        Why the job failed: in words, and as the serialised exception.
    refused
        Whether the scheduler has refused a graph of the owner, which may be the expected one.
    last_progress
        The job's progress when the plugin let go of it, or None until then.
    """

    dispatcher: Dispatcher
    scheduled: ScheduledJob
    expected: BlockKeys
    is_final: np.ndarray
    id: str
    owner: str
    packed: bytes = b""
    block_map: bytes = b""
    captions: bytes = b""
    detached: bool = False
    commits: bool = False
    timeout: float = math.inf
    numbers: BlockKeys = field(default_factory=dict)
    computed: BlockKeys = field(default_factory=dict)
    unsent: np.ndarray = field(default_factory=lambda: np.arange(0))
    feeder: asyncio.Task | None = None
    lowest_rank: int = 0
    token: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    started: float = field(default_factory=time.time)
    state: str = "running"
    reason: str = ""
    error: bytes = b""
    refused: bool = False
    last_progress: dict | None = None
    # The key of each block in ``numbers``.
    _keys: dict[int, Key] = field(default_factory=dict)
    # The final keys that have not been released yet.
    _spent: list[Key] = field(default_factory=list)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)
    _since: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        """Put the job's output chunks in their default order, and derive the names that it needs.

        Those are the key of the task that marks its store as complete, and the names of two made-up
        Dask clients through which the plugin holds the job's keys.
        """
        self.gate = self.dispatcher.gate
        self._seconds_left = self.timeout
        self.ranks = np.arange(len(self.is_final))
        self._later_ranks = itertools.count(len(self.is_final))
        self.final = array("q", np.flatnonzero(self.is_final).tolist())
        self._commit: Key = (f"sidr-commit-{self.id}", 0)
        # The second stand-in keeps the results that later waves need.
        self.stand_in, self.keeper = f"sidr-job-{self.id}", f"{KEEPER}{self.id}"

    @property
    def is_over(self) -> bool:
        """Whether the job is done, has failed or was cancelled."""
        return self.state not in ("running", "paused")

    def set_state(self, state: str) -> None:
        """Make a job "running" or "paused", or end it as "done", "failed" or "cancelled".

        A job that has ended keeps its state. Only a running job's tasks go to workers.
        """
        if not self.is_over:
            self._seconds_left, self._since = self.seconds_left(), time.monotonic()
            self.state = state
            self.scheduled.paused = state != "running"

    def seconds_left(self) -> float:
        """Return the seconds until the job's timeout, for which pauses do not count."""
        return self._seconds_left - (time.monotonic() - self._since) * (self.state == "running")

    def fail(self, reason: str, error: bytes = b"") -> None:
        """Fail the job, unless it is over, with a reason in words and as a serialised exception."""
        if not self.is_over:
            self.reason, self.error = reason, error
            self.set_state("failed")

    def submit(self, tasks: dict[Key, Task], order: dict[Key, int], keys: BlockKeys) -> None:
        """Add tasks to the scheduler and to this job, in Dask's ``order``, to compute ``keys``.

        ``keys`` gives, for each wanted key, the numbers of the output chunks that it holds or
        writes.
        """
        self.expected = keys
        self.gate.submit(tasks, order, set(keys), self.stand_in)

    def take_graph(self) -> None:
        """Take control of the tasks that the job announced, now that they are on the scheduler.

        Their results are kept alive, and the tasks are queued in the order of the output chunks.
        """
        keys, self.expected = self.expected, {}
        self.numbers |= keys
        self._keys |= {number: key for key, numbers in keys.items() for number in numbers}
        self.gate.scheduler.client_desires_keys(keys, self.stand_in)
        self._rank(keys)
        for key in keys:  # Other work may have computed it, and then it makes no transition.
            self.note(key, self.gate.state(key))

    def prioritize(self, numbers: Sequence[int]) -> None:
        """Put the output chunks with these numbers ahead of the job's others, in the order given.

        Any whose tasks are not on the scheduler yet get their turn when those arrive.
        """
        self.lowest_rank -= len(numbers)
        self.ranks[list(numbers)] = self.lowest_rank + np.arange(len(numbers))
        self.unsent = self.unsent[np.argsort(self.ranks[self.unsent], stable=True)]
        if keys := {self._keys[number] for number in numbers if number in self._keys}:
            self._rank(keys)

    def _rank(self, keys: Iterable[Key]) -> None:
        """Queue the tasks behind these keys, each key at the turn of its most urgent output chunk.

        Keys that hold no chunk follow all others, in the order in which they come.
        """
        ranks = {
            key: min(map(self.ranks.item, self.numbers[key]), default=next(self._later_ranks))
            for key in keys
        }
        self.dispatcher.rank(self.scheduled, dict(sorted(ranks.items(), key=itemgetter(1))))

    def note(self, key: Key, state: str) -> None:
        """Update the job now that one of the keys it asked for has reached this Dask task state.

        An error or a forgotten key fails the job. A result in memory is either finished or waits
        for the client to fetch it. That of the task that marks the store as complete makes the job
        done.
        """
        self.computed.pop(key, None)
        if state == "erred" and not self.is_over:
            self.fail(*self.gate.failure(key))
        elif state == "forgotten":
            self.fail(DROPPED)
        elif state == "memory" and key == self._commit:
            self.set_state("done")
        elif state == "memory" and (self.packed or not self.numbers[key]):
            self.deliver([key])
        elif state == "memory":
            self.computed[key] = self.numbers[key]

    def deliver(self, keys: Iterable[Key]) -> None:
        """Record that the output chunks of these keys have been written or fetched.

        ``settle`` later releases the keys.
        """
        for key in keys:
            for number in self.numbers.pop(key, []):
                self.is_final[number] = True
                self.final.append(number)
                del self._keys[number]
            self.computed.pop(key, None)
            self.scheduled.ready_queue.delivered(key)
            self._spent.append(key)

    def settle(self) -> None:
        """Do the job's steps that cannot be done during the scheduler's transitions.

        Those are to release the keys of finished chunks, to submit the task that marks the store as
        complete, to apply a detached job's timeout, and to end a job that no client will close.
        Callers of ``until`` are woken too.
        """
        self._changed.set()
        if spent := self._spent:
            self._spent = []
            self.gate.release(spent, self.stand_in)
            if self.packed:  # Until the owner lets go, a worker's death would repeat the writes.
                self.gate.release(spent, self.owner)
        is_adopted = self.detached and not self.expected
        is_orphan = not is_adopted and self.owner not in self.gate.scheduler.clients
        if is_orphan:
            self.set_state("cancelled")
        elif is_adopted and self.seconds_left() < 0:
            reason = f"it did not finish within timeout={self.timeout:g} seconds"
            error = SidrTimeoutError(f"job {self.id} failed: {reason}; allow it longer.")
            self.fail(reason, serialize_bytes(error))
        is_whole = len(self.final) == len(self.is_final)
        if self.is_over and (is_adopted or is_orphan):
            self.end()
        elif self.commits and is_whole and not (self.is_over or self.numbers):
            commit = Task(self._commit, call_by_name, _COMMIT, self.packed)
            self.submit({commit.key: commit}, {commit.key: 0}, {commit.key: []})

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Wait until ``condition()`` is true, the job has ended, or ``seconds`` have passed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.last_progress or condition()):
                    self._changed.clear()
                    await self._changed.wait()

    def end(self) -> None:
        """Release the job's tasks, and keep only what its ``Job`` handles and web page still need.

        Tasks of which its client has futures stay held back until the client releases them.
        """
        self.last_progress = self.progress()
        policy = self.dispatcher.policy
        policy.jobs = [job for job in policy.jobs if job is not self.scheduled]
        self.scheduled = ScheduledJob(ReadyQueue(self.gate.inputs, ()), TaskStats())
        self.expected, self.numbers, self.computed, self._keys = {}, {}, {}, {}
        self.ranks = self.unsent = np.arange(0)
        if self.feeder:
            self.feeder.cancel()
        self.gate.dismiss(self.stand_in)
        self.gate.dismiss(self.keeper)
        self._changed.set()

    def progress(self) -> dict:
        """Return the fields of the job's ``Progress``, as they are now or were when it ended."""
        stats, threads = self.scheduled.stats, [ws.nthreads for ws in self.dispatcher.available()]
        status = "waiting" if self.state == "running" and not threads else self.state
        seconds = stats.seconds_left() if status == "running" else None
        eta = seconds / max(1, min(sum(threads), stats.tasks_left)) if seconds else None
        return self.last_progress or {
            "status": status,
            "keyblocks_done": len(self.final),
            "keyblocks_total": len(self.is_final),
            "splits_done": stats.splits_done,
            "splits_total": stats.splits_total,
            "recomputed": stats.recomputed,
            "workers": len(threads),
            "eta": 0.0 if status == "done" else eta,
        }
