"""Cuts a large job into waves, so that the scheduler never has more than a part of its tasks.

A *wave* is the next few blocks in order of priority, with all the tasks that they need and that no
earlier wave had. A result that a later wave needs is *kept* until that wave is on the scheduler.

Every block of an all-to-all needs all the maps that write its scratch files. If those are many,
they are *early* tasks: they go in waves of their own, and no block is sent until all have finished.
"""

import asyncio
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from dask.task_spec import Task
from dask.typing import Key

from dask_sidr.compat.graphs import order
from dask_sidr.graph.writes import join_writes

# A job of up to this many tasks is sent whole.
WHOLE_TASKS = 20_000
# A wave is closed once it has this many tasks. The scheduler stands still while it takes them in.
WAVE_TASKS = 1_000
# The next wave is due when fewer tasks and blocks than this are unfinished on the scheduler.
AHEAD = 8_000
# The ranks of early tasks count up to this, and so follow those of all blocks.
_LAST_RANK = 2**30


@dataclass
class Wave:
    """Tasks to add to the scheduler, in Dask's ``order``, and the key of each block by number.

    The keys in ``keep`` must stay for a later wave. Those in ``drop`` no longer have to. A wave
    has either blocks or ``early`` tasks.
    """

    early: list[Key] = field(default_factory=list)
    blocks: dict[int, Key] = field(default_factory=dict)
    tasks: dict[Key, Task] = field(default_factory=dict)
    order: dict[Key, int] = field(default_factory=dict)
    keep: set[Key] = field(default_factory=set)
    drop: set[Key] = field(default_factory=set)

    def closed(self) -> "Wave":
        """Order the tasks and settle what is kept, once all are added, and return the wave."""
        join_writes(self.tasks, [*self.keep, *self.blocks.values()])
        self.keep -= self.drop
        self.order = order(dict(self.tasks))
        return self


@dataclass
class Supply:
    """Makes the waves of one job. The client builds it, and the scheduler uses it in a thread.

    Attributes
    ----------
    ends
        Given block numbers, returns the keys of their chunks, the last key of each block, and any
        tasks between the two. It adds the blocks that share a chunk with those given.
    tasks
        Given keys, yields each with its task.
    early_keys
        Yields the keys of the early tasks.
    uses
        For each key that has several uses, the number that no wave has had yet.
    """

    ends: Callable[[Iterable[int]], tuple[list[Key], dict[int, Key], dict[Key, Task]]]
    tasks: Callable[[Iterable[Key]], Iterable[tuple[Key, Task]]]
    early_keys: Callable[[], Iterator[Key]]
    uses: dict[Key, int]
    _kept: set[Key] = field(default_factory=set)

    def wave(self, numbers: Sequence[int]) -> Wave:
        """Return a wave of as many of these blocks as fit, from the first on."""
        wave, taken = Wave(), 0
        while taken < len(numbers) and (room := WAVE_TASKS - len(wave.tasks)) > 0:
            step = max(1, min(taken, room * taken // max(1, len(wave.tasks))))
            self._add(wave, [n for n in numbers[taken : taken + step] if n not in wave.blocks])
            taken += step
        return wave.closed()

    @cached_property
    def _early(self) -> Iterator[Key]:
        """Return an iterator over the early tasks that no wave has had yet."""
        return self.early_keys()

    def early_wave(self) -> Wave:
        """Return a wave of the next early tasks."""
        wave = Wave(early=list(itertools.islice(self._early, WAVE_TASKS)))
        self._make(wave, wave.early)
        return wave.closed()

    def _add(self, wave: Wave, numbers: list[int]) -> None:
        """Add blocks to a wave, with those of their tasks that have not been made before."""
        used, blocks, writes = self.ends(numbers)
        wave.blocks |= blocks
        wave.tasks |= writes
        self._make(wave, used)

    def _make(self, wave: Wave, used: list[Key]) -> None:
        """Add to a wave the tasks behind these keys that have not been made before."""
        while used:
            made = dict(self.tasks([key for key in used if self._use(key, wave)]))
            wave.tasks |= made
            used = [key for task in made.values() for key in task.dependencies]

    def _use(self, key: Key, wave: Wave) -> bool:
        """Count one use of a key by a wave, and return whether it is the first."""
        is_first = key not in self._kept
        if (left := self.uses.pop(key, 1) - 1) > 0:
            self.uses[key] = left
            self._kept.add(key)
            wave.keep.add(key)
        elif not is_first:
            self._kept.remove(key)
            wave.drop.add(key)
        return is_first


class Backlog:
    """The part of a job that no wave has had yet.

    Attributes
    ----------
    unsent
        A mask of the blocks that have not been sent.
    n_early
        The number of early tasks that have not been sent.
    running
        The rank of each early task that has been sent and has not finished.
    making
        The asyncio task that is making the next wave, if there is one.
    """

    def __init__(self, supply: bytes, unsent: np.ndarray, ranks: np.ndarray, n_early: int) -> None:
        """Keep a pickled ``Supply``, and the job's own array of its blocks' ``ranks``."""
        self._pickled, self._ranks = supply, ranks
        self.unsent, self.n_early = unsent, n_early
        self.running: dict[Key, int] = {}
        self.making: asyncio.Task | None = None
        self.line_up()

    @cached_property
    def supply(self) -> Supply:
        """Unpickle what makes the waves."""
        return pickle.loads(vars(self).pop("_pickled"))

    def line_up(self) -> None:
        """List the unsent blocks by rank. Call this again whenever the ranks have changed."""
        numbers = np.flatnonzero(self.unsent)
        self._line = numbers[np.argsort(self._ranks[numbers], stable=True)]
        self._lowest_rank = self._ranks.min()

    def due(self, unfinished: int) -> list[int]:
        """Return the blocks to offer to the next wave, or none if the scheduler has enough.

        Urgent blocks do not wait for the others to drain, nor a new request for an older one.
        """
        if self.n_early or self.running:
            return []
        head = self._line[:WAVE_TASKS]
        while len(head) and not (is_unsent := self.unsent[head]).all():
            self._line = self._line[len(head) - is_unsent.sum() :]
            self._line[: is_unsent.sum()] = head[is_unsent]
            head = self._line[:WAVE_TASKS]
        urgent = head[self._ranks[head] < 0]
        if not len(urgent):
            return head.tolist() if unfinished < AHEAD else []
        is_new = self._ranks[urgent[0]] < self._lowest_rank + WAVE_TASKS
        return urgent.tolist() if unfinished < AHEAD * (4 if is_new else 2) else []

    @property
    def is_early_due(self) -> bool:
        """Whether early tasks remain to be sent, and the scheduler has room for more of them."""
        return self.n_early > 0 and len(self.running) < AHEAD

    def sent(self, wave: Wave) -> None:
        """Record that a wave's blocks or early tasks have been sent."""
        self.unsent[list(wave.blocks)] = False
        for key in wave.early:
            self.running[key] = _LAST_RANK - self.n_early
            self.n_early -= 1
