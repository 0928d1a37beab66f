"""What to do with idle threads: take over tasks that are waiting, and rescue stragglers.

Plain data, like the policy. ``elapsed`` gives the seconds for which a task has been executing, as
its worker last reported, or None if it has not been seen executing.
"""

from collections.abc import Callable, Iterator, Mapping

from dask.typing import Key

from dask_sidr.cluster.policy.admission import Policy, Run, Worker

Elapsed = Callable[[Key], float | None]

# A task sent to its input is left there for this long before the input is sent after it.
PATIENCE_SECONDS = 0.25
# A task that is not seen executing after so many heartbeats is stuck behind something.
UNSEEN_HEARTBEATS = 2
STRAGGLER_SECONDS, STRAGGLER_FACTOR = 1.5, 4.0
# A worker's first task of a kind may import libraries and compile kernels.
COLD_SECONDS = 20.0


def spare_threads(policy: Policy, moving: Mapping[Key, Worker]) -> list[Worker]:
    """List each worker once for every idle thread that it has.

    ``moving`` gives the new worker of each task that is being transferred; each such task takes up
    a thread. Workers that also have tasks of no job are left out.
    """
    expected = list(moving.values())
    return [
        worker
        for worker in policy.workers.values()
        if worker.idle and not worker.shared
        for _ in range(worker.threads - len(worker.runs) - expected.count(worker))
    ]


def moves(
    policy: Policy,
    moving: Mapping[Key, Worker],
    elapsed: Elapsed,
    now: float,
    heartbeat_seconds: float = 0.5,
) -> Iterator[tuple[Run, Worker]]:
    """Yield the tasks that seem to be queued on a busy worker, each with an idle one to take it.

    ``moving`` has the tasks that are already being transferred. ``elapsed`` gives a task's seconds
    of execution, or None if it was not seen to start.
    """
    spare, unseen_seconds = spare_threads(policy, moving), UNSEEN_HEARTBEATS * heartbeat_seconds
    for run in list(policy.runs.values()) if spare else ():
        stays = run.key in moving or policy.is_suspect(run.key)
        if stays or not _is_waiting(run, elapsed, now, unseen_seconds):
            continue
        if thief := next((worker for worker in spare if worker is not run.worker), None):
            spare.remove(thief)
            yield run, thief


def _is_waiting(run: Run, elapsed: Elapsed, now: float, unseen_seconds: float) -> bool:
    """Return whether a task seems to be stuck in its worker's queue, and is worth moving.

    It must not have been seen to start, and either be older than ``unseen_seconds``, or be the last
    task of a worker whose threads are all taken.
    """
    age, worker = now - run.since, run.worker
    if age < (0 if run.ready.source else PATIENCE_SECONDS) or elapsed(run.key) is not None:
        return False
    last = run.key == next(reversed(worker.runs))
    return age > unseen_seconds or (last and worker.load - run.weight >= worker.threads)


def stragglers(policy: Policy, elapsed: Elapsed) -> Iterator[Run]:
    """Yield the running tasks that are far slower than similar ones, if another worker is idle."""
    spare = spare_threads(policy, {})
    for run in list(policy.runs.values()) if spare else ():
        slow = not run.job.paused and _is_slow(run, elapsed(run.key) or 0.0)
        if slow and any(worker is not run.worker for worker in spare):
            yield run


def _is_slow(run: Run, seconds: float) -> bool:
    """Return whether a task that has run for ``seconds`` is far slower than others of its kind
    and size.
    """
    kind = run.job.stats.kind(run.key)
    if seconds < (STRAGGLER_SECONDS if run.worker.name in kind.workers else COLD_SECONDS):
        return False
    expected = kind.expected_seconds(run.ready.size)
    return expected is not None and seconds > STRAGGLER_FACTOR * expected
