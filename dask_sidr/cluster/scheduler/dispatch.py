"""Keeps the policy in step with the scheduler, and carries out its decisions.

``observe`` runs inside the scheduler's transitions and only takes notes. ``pump`` and ``tick``
run between them, and are the only places that cause any.

A *map* is a task that reads and summarises *splits*, which are pieces of a query's input. To
*rescue* a task is to start it afresh on another worker, because it is far slower than its peers.
"""

import time
from collections.abc import Collection, Iterable, Mapping

from dask.typing import Key

from dask_sidr.cluster.policy import admission, balance
from dask_sidr.cluster.policy.admission import Policy, Ready, Run, ScheduledJob, Worker
from dask_sidr.cluster.policy.silence import Silence
from dask_sidr.cluster.policy.task_stats import SPLIT
from dask_sidr.compat.gate import Gate, WorkerState
from dask_sidr.settings import setting_seconds

# A worker whose task was rescued gets nothing new until that thread returns, or for this long.
STALLED_SECONDS = 60.0
# A worker that has refused to give up a task is not asked again sooner.
RETRY_SECONDS = 0.5
# Large clusters have slow heartbeats. A worker is not silent until it has missed this many.
MISSED_HEARTBEATS = 4


class Dispatcher:
    """Keeps the jobs' ready tasks from running, and sends each to a worker when its turn comes."""

    def __init__(self, gate: Gate) -> None:
        """Start with no jobs, on the scheduler that ``gate`` gives access to."""
        self.gate = gate
        self.draining: list[str] = []
        self.silence = Silence()
        # How often results were given up. A client then stops waiting for those it asked for.
        self.losses = 0
        self.reset()

    def reset(self) -> None:
        """Forget all jobs, tasks and workers, and start the scheduling decisions afresh."""
        self.policy = Policy()
        # For each task that has been rescued, the worker on which it stalled.
        self.rescued_from: dict[Key, str] = {}
        self._moving: dict[Key, Worker] = {}
        self._stalled: dict[str, float] = {}

    def rank(self, job: ScheduledJob, ranks: Mapping[Key, int]) -> None:
        """Set the order of a job's output chunks, and hold back their new tasks until their turn.

        ``ranks`` maps the keys of new or more urgent chunks to their turns, earliest first. The new
        tasks are added to the job's statistics, as finished if they already are.
        """
        moved = self.policy.rank(job, ranks)
        keys = dict.fromkeys(key for key in moved if key not in job.stats.kinds)
        self.gate.capture(keys)
        for key in keys:
            job.stats.add(key, *self._kind(key))
        for key in keys:
            if self.gate.state(key) == "memory":
                self._finished_with_inputs(job, key)

    def _finished_with_inputs(self, job: ScheduledJob, key: Key) -> None:
        """Count a task, and everything that it depends on, as finished in the job's statistics."""
        stack = [key]
        while stack:
            if (key := stack.pop()) not in job.stats.finished:
                job.stats.finish(key)
                stack.extend(self.gate.inputs(key))

    def free(self, keys: Iterable[Key]) -> None:
        """Stop controlling when and where these tasks run, so that Dask schedules them as usual."""
        held = self.gate.keys.intersection(keys)
        self.gate.free(held)
        for key in held:
            self._forget(key)

    def _forget(self, key: Key) -> None:
        """Drop all that the scheduler plugin remembers about one task, such as where it runs."""
        self.gate.keys.discard(key)
        self.rescued_from.pop(key, None)
        self._moving.pop(key, None)
        self.policy.forget(key)

    def observe(self, key: Key, start: str, finish: str, details: dict) -> None:
        """Update the plugin's records as Dask moves a task from state ``start`` to ``finish``.

        ``details`` has the transition's keywords, such as timings. This only takes notes, and
        causes no transition itself.
        """
        if (start, finish) == ("processing", "memory") and not self.gate.is_parked(key):
            self._record(key, details)
        elif finish == "forgotten":
            self.policy.retire(key)
        if key not in self.gate.keys:
            return
        if start == "processing":
            self._leave_worker(key, finish)
        elif start == "no-worker":
            self.policy.ready.pop(key, None)
        if "memory" in (start, finish):
            self.policy.hold(key, self.gate.nbytes(key) if finish == "memory" else 0)
        if finish == "no-worker":
            self.policy.stop(key)
            self.gate.hold(key)
            self.policy.offer(key, self._ready(key))
        elif finish == "forgotten":
            self._forget(key)

    def _splits(self, key: Key) -> list:
        """Return the boxes of input that a map task reads, or an empty list for any other task."""
        splits = getattr(self.gate.first_argument(key), "value", None)
        return splits if isinstance(splits, list) and splits and hasattr(splits[0], "trees") else []

    def _kind(self, key: Key) -> tuple[str, int]:
        """Return the name under which a task is timed, and the number of input boxes that it reads.

        A map task that also writes its output chunk is named like a write, so the names of map
        tasks get a prefix.
        """
        name = self.gate.kind(key)
        if splits := self._splits(key):
            return SPLIT + name, splits[0].count
        return name, int(name.startswith(SPLIT))

    def _ready(self, key: Key) -> Ready:
        """Describe a task that can now run: its work, and its input's size and worker."""
        nbytes, home = self.gate.describe(key)
        if not (splits := self._splits(key)):
            return Ready(nbytes, home, max(nbytes, admission.SOURCE_BYTES))
        # The scheduler does not see what a map reads in place, so its cells are counted. Such a map
        # brings new data in, whatever it looks up.
        cells = sum(split.trees[0].size for split in splits)
        return (
            Ready(size=cells, direct=True)
            if any(split.direct for split in splits)
            else Ready(nbytes, home, cells)
        )

    def _record(self, key: Key, details: dict) -> None:
        """Count a task as finished, and record how long it took, in each job that needs it."""
        run = self.policy.runs.get(key)
        spans = (span for span in details["startstops"] if span["action"] == "compute")
        seconds = sum(span["stop"] - span["start"] for span in spans)
        for job in self.policy.jobs_of(key):
            job.stats.finish(key)
            if run:
                job.stats.record(key, seconds, run.ready.size, details["worker"])

    def _leave_worker(self, key: Key, finish: str) -> None:
        """Record that a task has left its worker for the state ``finish``.

        The task is held back again, so that it waits for its turn if it must be rerun. If its
        worker died, that death is counted against the task.
        """
        self.policy.stop(key)
        self._moving.pop(key, None)
        self.gate.hold(key)
        if finish == "memory":
            self.policy.deaths.pop(key, None)
            self.gate.take_suspicion(key)
        elif not self.policy.is_suspect(key) and self.gate.take_suspicion(key):
            self.policy.deaths[key] = self.policy.deaths.get(key, 0) + 1

    def pump(self) -> None:
        """Send ready tasks to workers that have room, and move waiting tasks to idle workers."""
        now = time.monotonic()
        self._settle_moves(now)
        self._update_workers()
        for run in self.policy.admit(now):
            if run.key in self.policy.runs:  # an earlier admission may have failed the job
                self.gate.admit(run.key, run.worker.name, run.priority)
        beat = self.gate.heartbeat_seconds()
        for run, thief in balance.moves(self.policy, self._moving, self.gate.elapsed, now, beat):
            self._moving[run.key] = thief
            self.gate.request_move(run.key, thief.name)

    def available(self) -> list[WorkerState]:
        """Return the workers that are running and have not gone silent."""
        return [ws for ws in self.gate.scheduler.running if ws.address not in self.silence.silent]

    def _update_workers(self) -> None:
        """Refresh the records of which workers exist, may get tasks, and have work of no job."""
        usable = {ws.address for ws in self.available()}.difference(self.draining)
        usable = usable.difference(self._stalled) or usable
        for name, ws in self.gate.scheduler.workers.items():
            if name not in self.policy.workers:
                self.policy.workers[name] = Worker(name, ws.nthreads, ws.memory_limit or 0)
            worker = self.policy.workers[name]
            worker.open, worker.shared = name in usable, len(ws.processing) > len(worker.runs)

    def _settle_moves(self, now: float) -> None:
        """Record the outcome of each request to move a task that has now been answered."""
        for key in [key for key in self._moving if self.gate.settled_worker(key)]:
            run, thief = self.policy.runs[key], self._moving.pop(key)
            run.since = now + RETRY_SECONDS
            if self.gate.settled_worker(key) == thief.name:
                self.policy.move(run, thief)
                self.gate.pin(key, thief.name)

    def is_busy(self, workers: Collection[str]) -> bool:
        """Return whether a job's task is on, or moving to, one of these workers that answers."""
        known = (self.policy.workers.get(name) for name in set(workers) - self.silence.silent)
        return any(w and (w.runs or w in self._moving.values()) for w in known)

    def tick(self) -> None:
        """Do the periodic work of scheduling.

        That is to take work from workers whose heartbeats have stopped, to send out ready tasks,
        and to restart very slow tasks on other workers.
        """
        now = time.monotonic()
        setting = setting_seconds("silence-timeout")
        limit = max(setting, MISSED_HEARTBEATS * self.gate.heartbeat_seconds())
        self.silence.look(self.gate.heartbeats(), now, limit)
        if not self.gate.keys:
            return self.silence.forget_survivals()
        for name in self.silence.silent:
            self._bypass(name)
        self.gate.keep_alive(now)
        self._stalled = {
            name: since
            for name, since in self._stalled.items()
            if now - since < STALLED_SECONDS and self.gate.is_executing(name)
        }
        self.pump()
        for run in balance.stragglers(self.policy, self.gate.elapsed):
            # A task that is slow on a second worker is left there. But one that is back on the
            # first, because no other was left, is waiting for the same stalled thread.
            first_try = self.rescued_from.get(run.key, run.worker.name) == run.worker.name
            if first_try and run.key not in self._moving:
                self._rescue(run, now)

    def _bypass(self, name: str) -> None:
        """Take the jobs' tasks and results from the worker ``name``, whose heartbeats have stopped.

        They are computed again elsewhere. If no other worker is available and this one is not being
        retired, only the tasks of paused jobs are taken.
        """
        replaceable = bool(self.available()) or name in self.draining
        worker = self.policy.workers.get(name)
        runs = [r for r in worker.runs.values() if replaceable or r.job.paused] if worker else []
        self.take_back(runs)
        if lost := replaceable and self.gate.give_up_results(name):
            self.losses += 1
        if runs or lost:
            self.silence.bypassed.add(name)
            self.gate.break_transfers_from(name)

    def take_back(self, runs: list[Run]) -> None:
        """Withdraw tasks from their workers, to wait for a new turn. A late result is ignored."""
        for run in runs:
            if self.policy.runs.get(run.key) is run:
                self.gate.restart(run.key)

    def _rescue(self, run: Run, now: float) -> None:
        """Start a straggling task afresh on another worker. Its old thread cannot be stopped,
        only ignored.
        """
        self.rescued_from[run.key] = run.worker.name
        self._stalled[run.worker.name] = now
        run.job.stats.recomputed += 1
        self.gate.restart(run.key)
