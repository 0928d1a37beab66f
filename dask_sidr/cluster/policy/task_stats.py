"""What one job has finished and how long its tasks take: the basis of progress and of sizing."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from dask.typing import Key

SPLIT = "sidr-map"
CUT = "sidr-cut"
COMBINE = "sidr-combine"

# Assumed until a task has been timed, as Dask does.
UNKNOWN_SECONDS = 0.5
# Fewer peers than this say nothing about what is slow.
MIN_PEERS = 3


@dataclass(slots=True)
class Timings:
    """The recent running times of the tasks of one Dask layer."""

    samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=32))
    workers: set[str] = field(default_factory=set)
    seconds: float | None = None

    def record(self, seconds: float, size: int, worker: str) -> None:
        """Add one task's running time, and update the median of the recent ones.

        ``size`` measures the task's work, in cells or bytes, and ``worker`` is where it ran.
        """
        self.samples.append((seconds, size))
        self.workers.add(worker)
        # The median ignores the first runs, which import and compile.
        self.seconds = sorted(self.samples)[(len(self.samples) - 1) // 2][0]

    def expected_seconds(self, size: int) -> float | None:
        """Return how long a task with ``size`` cells or bytes should take, going by similar tasks.

        The estimate uses the upper quartile of their seconds per unit. It is None if too few have
        run.
        """
        if len(self.samples) < MIN_PEERS:
            return None
        rates = sorted(seconds / size for seconds, size in self.samples)
        return rates[(len(rates) - 1) * 3 // 4] * size


class TaskStats:
    """Counts a job's tasks by kind.

    ``kinds`` has the name of the kind of each task that is on the scheduler, and ``finished`` those
    of these tasks that have run at least once.
    """

    def __init__(self, unsent: int = 0, unsent_splits: int = 0) -> None:
        """Start the counts and timings of one job's tasks.

        A job that reaches the scheduler in batches gives the number of tasks that are yet to come
        as ``unsent``, and the number of map tasks among them as ``unsent_splits``.
        """
        self.kinds: dict[Key, str] = {}
        self._todo: Counter[str] = Counter()
        self._timings: dict[str, Timings] = defaultdict(Timings)
        self._longest = Timings()
        self.finished: set[Key] = set()
        self._splits: dict[Key, int] = {}
        self.unsent, self._unsent_splits = unsent, unsent_splits
        self.splits_total, self.splits_done, self.recomputed = unsent_splits, 0, 0

    def add(self, key: Key, kind: str, splits: int) -> None:
        """Count a task that has reached the scheduler, and reads ``splits`` boxes of the input.

        ``kind`` names the set of similar tasks with which it is timed.
        """
        self.kinds[key] = kind
        self._todo[kind] += 1
        self.unsent = max(0, self.unsent - 1)
        if splits:
            self._splits[key] = splits
            self.splits_total += splits - (self._unsent_splits > 0)
            self._unsent_splits -= 1

    def forget(self, key: Key) -> None:
        """Drop the record of a task that has left the scheduler. It counts as finished."""
        if key not in self.finished:
            self.finish(key)
        self.finished.remove(key)
        self._splits.pop(key, None)
        del self.kinds[key]

    @property
    def tasks_left(self) -> int:
        """Return how many of the job's tasks have never finished."""
        return self.unsent + len(self.kinds) - len(self.finished)

    def kind(self, key: Key) -> Timings:
        """Return the recent running times of the tasks that are like ``key``, usually its layer."""
        return self._timings[self.kinds[key]]

    def record(self, key: Key, seconds: float, size: int, worker: str) -> None:
        """Add a task's running time to those of similar tasks. ``size`` is its cells or bytes."""
        (kind := self.kind(key)).record(seconds, size, worker)
        if (kind.seconds or 0) > self.longest_seconds:
            self._longest = kind

    @property
    def longest_seconds(self) -> float:
        """Return how long the slowest kind of task usually takes, or 0 before any is timed."""
        return self._longest.seconds or 0.0

    def is_cut(self, key: Key) -> bool:
        """Return whether a task extracts one output chunk's share from a map task's result."""
        return self.kinds[key].startswith(CUT)

    def is_combine(self, key: Key) -> bool:
        """Return whether a task merges several partial results into one."""
        return self.kinds[key].startswith(COMBINE)

    def finish(self, key: Key) -> None:
        """Count a task as finished, or as recomputed if it had finished before."""
        if key in self.finished:
            self.recomputed += 1
        else:
            self.finished.add(key)
            self.splits_done += self._splits.get(key, 0)
            self._todo[self.kinds[key]] -= 1

    def seconds_left(self) -> float | None:
        """Return the thread time that the unfinished tasks need, or None before any has been
        timed.
        """
        timed = [kind.seconds for kind in self._timings.values() if kind.seconds is not None]
        if not timed:
            return None
        guess = sum(timed) / len(timed)
        sent = sum(n * (self._timings[name].seconds or guess) for name, n in self._todo.items())
        return sent + self.unsent * guess
