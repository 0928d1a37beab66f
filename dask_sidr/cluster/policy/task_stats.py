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
        self.samples.append((seconds, size))
        self.workers.add(worker)
        # The median ignores the first runs, which import and compile.
        self.seconds = sorted(self.samples)[(len(self.samples) - 1) // 2][0]

    def expected_seconds(self, size: int) -> float | None:
        """How long the slower peers would take over a task of this size."""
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
        """A map that has not finished stands for so many of the plan's splits."""
        self.splits_total += splits - self._splits[key]
        self._splits[key] = splits

    @property
    def tasks_left(self) -> int:
        return len(self._names) - len(self._finished)

    def kind(self, key: Key) -> Timings:
        return self._kinds[self._names[key]]

    def is_cut(self, key: Key) -> bool:
        return self._names[key].startswith(CUT)

    def is_combine(self, key: Key) -> bool:
        return self._names[key].startswith(COMBINE)

    def has_finished(self, key: Key) -> bool:
        return key in self._finished

    def finish(self, key: Key) -> None:
        if key in self._finished:
            self.recomputed += 1
        else:
            self._finished.add(key)
            self.splits_done += self._splits.get(key, 0)
            self._todo[self._names[key]] -= 1

    def seconds_left(self) -> float | None:
        """The thread time still needed, or None before anything has been timed."""
        timed = [kind.seconds for kind in self._kinds.values() if kind.seconds is not None]
        if not timed:
            return None
        guess = sum(timed) / len(timed)
        seconds = {name: kind.seconds for name, kind in self._kinds.items()}
        return sum(n * (seconds[name] or guess) for name, n in self._todo.items())
