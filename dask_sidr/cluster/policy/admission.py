"""Which task runs next, and where. Plain data: no scheduler, no clock, no I/O.

Every task of a job is held when it becomes ready, and admitted to a short window on one worker.
That one mechanism gives priority, pause, fairness, locality, draining and a memory budget.

A worker's *window* is the few tasks that it is given at a time: one for each thread, and one more.
A *map* reads a piece of the input. A *cut* takes one block's share from a map's result, and a
*combine* merges several partial results.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from dask.typing import Key

from dask_sidr.cluster.policy.ready_queue import ReadyQueue
from dask_sidr.cluster.policy.task_stats import UNKNOWN_SECONDS, TaskStats

# A task with less input than this brings new data into memory rather than consuming any.
SOURCE_BYTES = 2**16
# Input that is worth a wait for the worker that holds it.
BULKY_BYTES = 2**22
# Tasks shorter than a round trip to the scheduler take a fraction of a slot in the window.
LIGHT_SECONDS, LIGHT_WEIGHT = 0.005, 0.25
# In a job with tasks this long, the slot in reserve is shared out in so many parts, by time.
LONG_SECONDS, RESERVE_PARTS = 0.5, 8
# Short maps fill a slot with about this much work, which lasts through a busy round trip.
SLOT_SECONDS = 0.02
# Dask starts to spill at 0.6; running tasks and copies in transit need the difference.
HELD_FRACTION = 0.4
# A task that was on this many dying workers runs alone, so that the next death is its own.
SUSPECT_DEATHS = 2


class Ready(NamedTuple):
    """A description of a task that could run now, but has not yet been sent to a worker.

    ``home`` is the worker that has most of its ``input_bytes``. ``size`` measures its work against
    that of similar tasks: cells for a map task, and otherwise bytes. ``direct`` marks a map task
    that reads stored data itself, and not from other tasks' results.
    """

    input_bytes: int = 0
    home: str | None = None
    size: int = 1
    direct: bool = False

    @property
    def source(self) -> bool:
        """Return whether this task takes almost no input from other tasks, so it adds to memory."""
        return self.input_bytes < SOURCE_BYTES


@dataclass(eq=False)
class ScheduledJob:
    """One job, as the policy sees it.

    Attributes
    ----------
    running
        The number of its tasks that are admitted to workers.
    last_turn
        The serial number of its latest admission, by which jobs take turns.
    freeing
        Ready tasks that may run out of turn, because they free the memory of their input.
    """

    ready_queue: ReadyQueue
    stats: TaskStats
    paused: bool = False
    running: int = 0
    last_turn: int = 0
    freeing: list[Key] = field(default_factory=list)


@dataclass(eq=False)
class Worker:
    """A Dask worker, with the tasks of jobs that have been sent to it.

    ``open`` says that it may be given more, and ``shared`` that it also has tasks of no job.
    ``load`` is the sum of the weights of its ``runs``, in threads.
    """

    name: str
    threads: int = 1
    memory_bytes: int = 0
    open: bool = True
    shared: bool = False
    load: float = 0.0
    runs: dict[Key, "Run"] = field(default_factory=dict)

    @property
    def idle(self) -> bool:
        """Return whether the worker may be given tasks and has a thread free."""
        return self.open and self.load < self.threads

    @property
    def has_room(self) -> bool:
        """Return whether the worker may be given another task, to run now or to keep in reserve."""
        # One task in reserve hides the round trip, but would starve other work of its turns.
        return self.open and self.load < self.threads + (not self.shared)


@dataclass(eq=False, slots=True)
class Run:
    """A task that has been sent to a worker. Workers start those with a lower ``priority`` first.

    ``weight`` is how much of the worker's capacity the task takes, in threads.
    """

    key: Key
    ready: Ready
    job: ScheduledJob
    worker: Worker
    weight: float
    priority: tuple[int, int]
    since: float


class Policy:
    """Decides which ready tasks of all jobs are sent to workers next, and to which workers."""

    def __init__(self) -> None:
        """Start with no jobs and no workers."""
        self.jobs: list[ScheduledJob] = []
        self.workers: dict[str, Worker] = {}
        self.ready: dict[Key, Ready] = {}
        self.runs: dict[Key, Run] = {}
        self.deaths: dict[Key, int] = {}
        self.held_bytes = 0
        self._held: dict[Key, int] = {}
        self._turns = itertools.count(1)

    def add_job(self, inputs: Callable[[Key], Iterable[Key]], stats: TaskStats) -> ScheduledJob:
        """Register a new job for scheduling, and return its record.

        ``inputs`` returns the keys that a task depends on. The job has nothing to compute until
        ``rank`` gives it some output chunks.
        """
        job = ScheduledJob(ReadyQueue(inputs, self.ready), stats)
        self.jobs.append(job)
        return job

    def rank(self, job: ScheduledJob, ranks: Mapping[Key, int]) -> Iterable[Key]:
        """Set the order of a job's output chunks, and return the tasks that are new or moved up.

        ``ranks`` maps the keys of new or more urgent chunks to their turns, earliest first. The
        caller adds the new tasks to the job's statistics.
        """
        moved = job.ready_queue.rank(ranks)
        for key in moved:
            if key in self.ready:
                job.ready_queue.offer(key, self.ready[key].source)
        return moved

    def retire(self, key: Key) -> None:
        """Remove a task that Dask has forgotten from the queue and the statistics of every job."""
        for job in self.jobs:
            if job.ready_queue.places.pop(key, None) is not None:
                job.stats.forget(key)

    def jobs_of(self, key: Key) -> list[ScheduledJob]:
        """Return the jobs that need a task. There can be several, since keys are deterministic."""
        return [job for job in self.jobs if key in job.ready_queue.places]

    def runs_of(self, job: ScheduledJob) -> list[Run]:
        """Return the records of the job's tasks that are on workers now, started or not."""
        return [run for run in self.runs.values() if run.job is job]

    def remove_worker(self, name: str) -> None:
        """Forget a worker, and let the other workers take the tasks that were reserved for it."""
        self.workers.pop(name, None)
        for job in self.jobs:
            job.ready_queue.unclaim(name)

    def offer(self, key: Key, ready: Ready) -> None:
        """Record that a task's inputs exist, and queue it in every job that needs it."""
        self.ready[key] = ready
        for job in self.jobs_of(key):
            job.ready_queue.offer(key, ready.source)
            bulky = ready.input_bytes > BULKY_BYTES
            if job.stats.is_cut(key) or (bulky and job.stats.is_combine(key)):
                job.freeing.append(key)

    def stop(self, key: Key) -> Run | None:
        """Record that a task has left its worker, which frees room there for another.

        Return the record of its run, or None if it was not on a worker.
        """
        if run := self.runs.pop(key, None):
            del run.worker.runs[key]
            run.worker.load -= run.weight
            run.job.running -= 1
        return run

    def move(self, run: Run, worker: Worker) -> None:
        """Record that a task which was sent to one worker has been transferred to ``worker``."""
        self.stop(run.key)
        run.worker = worker
        self._enter(run)

    def _enter(self, run: Run) -> None:
        """Record that a task is on a worker: add it to that worker's load and its job's count."""
        self.runs[run.key] = run.worker.runs[run.key] = run
        run.worker.load += run.weight
        run.job.running += 1

    def hold(self, key: Key, nbytes: int) -> None:
        """Record the bytes that a task's result now takes on the workers; 0 once it is gone."""
        self.held_bytes += nbytes - self._held.pop(key, 0)
        if nbytes:
            self._held[key] = nbytes

    def forget(self, key: Key) -> None:
        """Remove the records of a task's run, result size, readiness and worker deaths."""
        self.stop(key)
        self.hold(key, 0)
        self.ready.pop(key, None)
        self.deaths.pop(key, None)

    def is_suspect(self, key: Key) -> bool:
        """Return whether so many workers have died with this task that it must run alone."""
        return self.deaths.get(key, 0) >= SUSPECT_DEATHS

    def admit(self, now: float) -> list[Run]:
        """Assign ready tasks to the workers that have room, emptiest first; return the new runs.

        This only records the decisions. The caller sends the tasks.
        """
        jobs = [job for job in self.jobs if not job.paused]
        if not jobs or not self.ready:
            return []
        runs = list(self._admit_freeing(jobs, now))
        full = self.held_bytes > self._budget_bytes()
        queue = [(w.load / w.threads, name) for name, w in self.workers.items() if w.has_room]
        heapify(queue)
        while queue:
            worker = self.workers[heappop(queue)[1]]
            if worker.has_room and (run := self._admit_one(jobs, worker, full, now)):
                runs.append(run)
                heappush(queue, (worker.load / worker.threads, worker.name))
        return runs

    def _budget_bytes(self) -> float:
        """Return how many bytes of task results all the workers together may hold.

        Beyond that, a job reads new input only for its first unfinished output chunk.
        """
        return HELD_FRACTION * sum(w.memory_bytes or math.inf for w in self.workers.values())

    def _admit_freeing(self, jobs: list[ScheduledJob], now: float) -> Iterator[Run]:
        """Assign the tasks that free memory ahead of their turn, and yield their runs.

        Those are the tasks that take a map task's result apart, or merge large partial results.
        Each goes to the worker that has its input, even if that worker's queue is full.
        """
        for job in jobs:
            keys, job.freeing = job.freeing, []
            for key in keys:
                home = self._home(key) if key in self.ready else None
                if home and home.open and not self.is_suspect(key):
                    yield self._start(key, job, home, now)

    def _admit_one(
        self, jobs: list[ScheduledJob], worker: Worker, full: bool, now: float
    ) -> Run | None:
        """Assign one task when ``worker`` has room, and return its run, or None if none suits.

        The job with the fewest running tasks goes first. The task may go to another worker that has
        its input. If memory is ``full``, only a job's first unfinished output chunk may read more
        input.
        """
        for job in sorted(jobs, key=lambda job: (job.running, job.last_turn)):
            key = job.ready_queue.peek(worker.name, front_only=full)
            if key is None:
                continue
            if self.is_suspect(key):
                return None if worker.runs else self._start(key, job, worker, now)
            # A task in reserve would delay the reduce of an urgent block by its whole length.
            if worker.idle or not job.ready_queue.front() < 0 <= job.ready_queue.places[key]:
                return self._start(key, job, self._choose_worker(key, job, worker), now)
        return None

    def _home(self, key: Key) -> Worker | None:
        """Return the worker that has most of a ready task's input, or None."""
        return self.workers.get(self.ready[key].home or "")

    def _choose_worker(self, key: Key, job: ScheduledJob, asking: Worker) -> Worker:
        """Return the worker for a task: the one with its input, or the one ``asking`` for work.

        The worker with the input is chosen if it has room, unless the input is cheap to move and
        the task would start sooner on the other, or the input is tiny and the job's tasks are
        short.
        """
        ready, home = self.ready[key], self._home(key)
        anywhere = ready.source and job.stats.longest_seconds < LONG_SECONDS
        if anywhere or home is None or not home.has_room:
            return asking
        return home if home.idle or not asking.idle or ready.input_bytes > BULKY_BYTES else asking

    def _start(self, key: Key, job: ScheduledJob, worker: Worker, now: float) -> Run:
        """Record that a ready task is assigned to a worker, and return the record of its run.

        The run has the share of the worker that the task takes, and its priority among the tasks
        there.
        """
        weight = worker.threads + 1 if self.is_suspect(key) else self._weight(key, job, worker)
        ready = self.ready.pop(key)
        job.last_turn = next(self._turns)
        ahead = (job.ready_queue.places[key] < 0) + (
            (weight < 1 and not ready.direct) or not ready.source
        )
        run = Run(key, ready, job, worker, weight, (-ahead, job.last_turn), now)
        self._enter(run)
        job.ready_queue.claim(worker.name, key)
        return run

    def _weight(self, key: Key, job: ScheduledJob, worker: Worker) -> float:
        """Return how much of a worker's capacity a task counts for, as a share of one thread.

        Short tasks count for less, so that a worker can be given several at a time.
        """
        kind, ready, longest = job.stats.kind(key), self.ready[key], job.stats.longest_seconds
        follows_up = ready.home and ready.input_bytes <= BULKY_BYTES
        if follows_up and longest >= LONG_SECONDS and not worker.idle:
            # If a short task took the whole reserve, the worker would soon wait for a round trip.
            # A kind that has not been timed takes half of it.
            share = 0.5 if kind.seconds is None else min(kind.seconds / longest, 1.0)
            return max(math.ceil(share * RESERVE_PARTS), 1) / RESERVE_PARTS
        # A worker's first task of a kind may import and compile, and hold up all behind it.
        seconds = kind.seconds if worker.name in kind.workers else None
        if ready.direct and seconds is not None:
            return min(max(math.ceil(seconds / SLOT_SECONDS / LIGHT_WEIGHT), 1) * LIGHT_WEIGHT, 1.0)
        light = ready.home and seconds is not None and seconds < LIGHT_SECONDS
        return LIGHT_WEIGHT if light or job.stats.is_cut(key) else 1.0

    def threads_wanted(self, target_seconds: float) -> int:
        """Return how many threads would finish the jobs that are not paused in the time given."""
        total = 0
        for stats in (job.stats for job in self.jobs if not job.paused):
            seconds = stats.seconds_left() or stats.tasks_left * UNKNOWN_SECONDS
            total += max(1, min(stats.tasks_left, math.ceil(seconds / target_seconds)))
        return total

    def workers_to_hold(self) -> int:
        """Return how many workers of the present size can hold the jobs' results now in memory."""
        used = self.held_bytes / (self._budget_bytes() or math.inf)
        return max(1, math.ceil(used * len(self.workers)))
