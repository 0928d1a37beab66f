"""What one job has finished and how long its tasks take: the basis of progress and of sizing."""

from collections import Counter, deque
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
    """The recent timings of the tasks of one layer."""

    samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=32))
    workers: set[str] = field(default_factory=set)
    seconds: float | None = None

    def record(self, seconds: float, size: int, worker: str) -> None:
        """Add the timing of a task of this size that ran on a worker, and update the median
        ``seconds``.
        """
        self.samples.append((seconds, size))
        self.workers.add(worker)
        # The median ignores the first runs, which import and compile.
        self.seconds = sorted(self.samples)[(len(self.samples) - 1) // 2][0]

    def expected_seconds(self, size: int) -> float | None:
        """Return how long a task of this size takes at its peers' upper-quartile rate, or None
        if too few ran.
        """
        if len(self.samples) < MIN_PEERS:
            return None
        rates = sorted(seconds / size for seconds, size in self.samples)
        return rates[(len(rates) - 1) * 3 // 4] * size


class TaskStats:
    """Counts a job's tasks by kind. Finished tasks are a set, because a task can run again."""

    def __init__(self, kinds: dict[Key, str]) -> None:
        self._names = kinds
        self._todo = Counter(kinds.values())
        self._kinds = {name: Timings() for name in self._todo}
        self._finished: set[Key] = set()
        self._splits = {key: 1 for key, name in kinds.items() if name.startswith(SPLIT)}
        self.splits_total, self.splits_done, self.recomputed = len(self._splits), 0, 0

    def count_as(self, key: Key, splits: int) -> None:
        """Count an unfinished task as reading so many splits (pieces of the input), and not just
        one.
        """
        self.splits_total += splits - self._splits[key]
        self._splits[key] = splits

    @property
    def tasks_left(self) -> int:
        """Return how many of the job's tasks have never finished."""
        return len(self._names) - len(self._finished)

    def kind(self, key: Key) -> Timings:
        """Return the timings of the tasks of the same kind as this one."""
        return self._kinds[self._names[key]]

    def is_cut(self, key: Key) -> bool:
        """Return whether a task takes one block's share out of the result of reading a split."""
        return self._names[key].startswith(CUT)

    def is_combine(self, key: Key) -> bool:
        """Return whether a task merges several partial results into one."""
        return self._names[key].startswith(COMBINE)

    def has_finished(self, key: Key) -> bool:
        """Return whether a task has finished at least once."""
        return key in self._finished

    def finish(self, key: Key) -> None:
        """Count a task as finished, or as recomputed if it had finished before."""
        if key in self._finished:
            self.recomputed += 1
        else:
            self._finished.add(key)
            self.splits_done += self._splits.get(key, 0)
            self._todo[self._names[key]] -= 1

    def seconds_left(self) -> float | None:
        """Return the thread time that the unfinished tasks need, or None before any has been
        timed.
        """
        timed = [kind.seconds for kind in self._kinds.values() if kind.seconds is not None]
        if not timed:
            return None
        guess = sum(timed) / len(timed)
        seconds = {name: kind.seconds for name, kind in self._kinds.items()}
        return sum(n * (seconds[name] or guess) for name, n in self._todo.items())
