"""Cuts a large job into waves, so that the scheduler never has more than a part of its tasks.

A *wave* is the next few blocks in order of priority, with all the tasks that they need and that no
earlier wave had. A result that a later wave needs is *kept* until that wave is on the scheduler.

Every block of an all-to-all needs all the maps that write its scratch files. If those are many,
they are *early* tasks: they go in waves of their own, and no block is sent until all have finished.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dask.task_spec import Task
from dask.typing import Key
from toolz import partition_all

from dask_sidr.cluster.scheduler.record import BlockKeys
from dask_sidr.compat.graphs import order
from dask_sidr.graph.writes import join_writes

# A job of up to this many tasks is sent whole.
WHOLE_TASKS = 20_000
# A wave is closed once it has this many tasks. The scheduler stands still while it takes them in.
WAVE_TASKS = 1_000
# The next wave is due when fewer tasks and blocks than this are unfinished on the scheduler.
AHEAD = 8_000


@dataclass
class Wave:
    """One batch of a large job's tasks, in Dask's ``order``, with the ``keys`` that are wanted.

    The results in ``keep`` must stay for a later batch. Those in ``drop`` no longer have to.
    """

    keys: BlockKeys
    tasks: dict[Key, Task] = field(default_factory=dict)
    order: dict[Key, int] = field(default_factory=dict)
    keep: set[Key] = field(default_factory=set)
    drop: set[Key] = field(default_factory=set)

    def closed(self) -> "Wave":
        """Finish this batch of tasks once all are added, and return it.

        Writes are fused with the tasks that make their chunks, keys to drop are no longer kept, and
        Dask's order of the tasks is computed.
        """
        join_writes(self.tasks, [*self.keep, *self.keys])
        self.keep -= self.drop
        self.order = order(dict(self.tasks))
        return self


@dataclass
class Supply:
    """Makes the waves of one job. The client builds it, and the scheduler uses it in a thread.

    Attributes
    ----------
    ends
        Given block numbers, returns the keys of their chunks, their last keys, and any tasks
        between the two. It adds the blocks that share a chunk with those given.
    tasks
        Given keys, yields each with its task.
    early_keys
        Yields the keys of the early tasks.
    uses
        For each key that has several uses, the number that no wave has had yet.
    """

    ends: Callable[[Iterable[int]], tuple[list[Key], BlockKeys, dict[Key, Task]]]
    tasks: Callable[[Iterable[Key]], Iterable[tuple[Key, Task]]]
    early_keys: Callable[[], Iterator[Key]]
    uses: dict[Key, int]
    _kept: set[Key] = field(default_factory=set)

    def wave(self, numbers: Sequence[int]) -> Wave:
        """Return the next batch (wave) of a job's tasks, for the output chunks with these numbers.

        It covers as many of the chunks as fit, from the first on.
        """
        wave, taken = Wave({}), 0
        while taken < len(numbers) and (room := WAVE_TASKS - len(wave.tasks)) > 0:
            step = max(1, min(taken, room * taken // max(1, len(wave.tasks))))
            added = set(itertools.chain(*wave.keys.values()))
            chunks, keys, writes = self.ends(n for n in numbers[taken:][:step] if n not in added)
            wave.keys |= keys
            wave.tasks |= writes
            self._make(wave, chunks)
            taken += step
        return wave.closed()

    def early_waves(self) -> Iterator[Wave]:
        """Yield the batches of tasks that must all finish before any output chunk is submitted.

        Those are the map tasks that write the scratch files of a large all-to-all.
        """
        for keys in partition_all(WAVE_TASKS, self.early_keys()):
            wave = Wave({key: [] for key in keys})
            self._make(wave, keys)
            yield wave.closed()

    def _make(self, wave: Wave, used: list[Key]) -> None:
        """Add to a batch the tasks of the keys ``used``, and all that they depend on.

        Tasks that this batch or an earlier one already has are left out.
        """
        while used:
            made = dict(self.tasks([key for key in used if self._use(key, wave)]))
            wave.tasks |= made
            used = [key for task in made.values() for key in task.dependencies]

    def _use(self, key: Key, wave: Wave) -> bool:
        """Count one use of a key by a batch of tasks; return whether its task is yet to be made.

        The batch keeps the key's result if uses remain, and drops it at the last of several.
        """
        is_first = key not in self._kept
        if (left := self.uses.pop(key, 1) - 1) > 0:
            self.uses[key] = left
            self._kept.add(key)
            wave.keep.add(key)
        elif not is_first:
            self._kept.remove(key)
            wave.drop.add(key)
        return is_first
