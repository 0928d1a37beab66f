"""The scheduler's record of one job, from its announcement to its end."""

import asyncio
import pickle
import secrets
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
from dask.typing import Key
from toolz import groupby

from dask_sidr.cluster.policy.admission import ScheduledJob
from dask_sidr.cluster.policy.task_stats import TaskStats
from dask_sidr.cluster.scheduler.waves import Backlog
from dask_sidr.compat.gate import KEEPER

if TYPE_CHECKING:
    from dask_sidr.cluster.scheduler.block_map import BlockMap
    from dask_sidr.cluster.scheduler.pixels import Captions, Pixels

DROPPED = (
    "the scheduler dropped its tasks, as it does when the cluster is restarted; a store keeps its "
    "finished blocks, so submit the query again to resume it."
)


@dataclass(eq=False)
class JobRecord:
    """What the scheduler knows of one job.

    A job is announced before its graph arrives, and until then ``scheduled`` is None.

    Attributes
    ----------
    owner
        The Dask client with which the job ends. For a detached job, the plugin stands in.
    blocks
        The key of each block that is to be computed, by block number. A managed job has only
        those that are on the scheduler and are not final.
    numbers
        The numbers of the blocks behind each of those keys. The commit is here too, with none,
        once it has been submitted.
    packed
        If workers write the blocks: a pickled destination, with which any process can read them.
    block_map
        A pickled ``BlockMap``, with which other clients turn regions into block numbers.
    captions
        The pickled ``Captions`` of the job's live page.
    detached
        Whether the job outlives its client. Its last task, the *commit*, marks the store as whole.
    timeout
        The seconds that the job may take. The scheduler applies it to a detached job.
    backlog
        For a job in waves, the blocks that have not been sent.
    final, is_final
        The numbers of the final blocks in order of arrival, and the same as a mask.
    ranks
        Each block's turn. That is its number until it is prioritised, and negative afterwards.
    settled
        The keys that have finished or failed, and that the plugin has yet to act on.
    """

    id: str
    owner: str
    blocks: dict[int, Key]
    is_final: np.ndarray
    packed: bytes
    block_map: bytes
    captions: bytes
    detached: bool
    timeout: float | None = None
    backlog: Backlog | None = None
    token: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    started: float = field(default_factory=time.time)
    # The pixels of the axes that the live page has shown.
    pixels: dict[tuple, "Pixels"] = field(default_factory=dict)
    # The page's requests that the job's client has yet to answer, by ticket.
    awaited_previews: dict[str, asyncio.Future] = field(default_factory=dict)
    # Why it failed: in words, and for a detached job as the exception itself.
    reason: str = ""
    error: bytes = b""
    scheduled: ScheduledJob | None = None
    state: str = "running"
    refused: bool = False
    settled: list[Key] = field(default_factory=list)
    last_progress: dict | None = None
    _active_seconds: float = 0.0
    _since: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        """Rank the job's blocks in their default order, and index them by key."""
        self.ranks = np.arange(len(self.is_final))
        self.final = array("q", np.flatnonzero(self.is_final).tolist())
        self.numbers: dict[Key, list[int]] = groupby(self.blocks.get, self.blocks)
        self.detached_store = self.packed if self.detached else b""
        self.commit: Key = (f"sidr-commit-{self.id}", 0)
        # The plugin's stand-in clients, for the keys of blocks and for what later waves need.
        self.stand_in, self.keeper = f"sidr-job-{self.id}", f"{KEEPER}{self.id}"
        # For a job in waves, the keys of the blocks that its owner can fetch.
        self.computed: dict[Key, None] = {}

    @property
    def is_managed(self) -> bool:
        """Whether the plugin holds the job's keys and follows them, as no client has futures."""
        return self.detached or self.backlog is not None

    @property
    def is_over(self) -> bool:
        """Whether the job is done, has failed or was cancelled."""
        return self.state not in ("running", "paused")

    def prioritize(self, numbers: Sequence[int]) -> None:
        """Rank these blocks ahead of all others, in the order given."""
        self.ranks[list(numbers)] = self.ranks.min(initial=0) + np.arange(-len(numbers), 0)
        if self.backlog:
            self.backlog.line_up()

    def ranks_of(self, keys: Iterable[Key]) -> dict[Key, int]:
        """Return the rank of each of these blocks, early tasks or commit, lowest first."""
        ranks = {key: self._rank_of(key) for key in keys}
        return dict(sorted(ranks.items(), key=itemgetter(1)))

    def _rank_of(self, key: Key) -> int:
        """Return the rank of a key. One that holds several blocks has that of the most urgent."""
        if self.backlog and key in self.backlog.running:
            return self.backlog.running[key]
        return min(map(self.ranks.item, self.numbers[key]), default=len(self.ranks))

    def add_blocks(self, blocks: dict[int, Key]) -> None:
        """Record the keys of a wave's blocks, by block number."""
        self.blocks |= blocks
        self.numbers |= groupby(blocks.get, blocks)

    def remove_blocks(self, keys: Iterable[Key]) -> None:
        """Drop the records of the final blocks that these keys hold."""
        for key in keys:
            self.computed.pop(key, None)
            for number in self.numbers.pop(key, ()):
                del self.blocks[number]

    @cached_property
    def unpacked_map(self) -> "BlockMap":
        """Unpickle the block map. The scheduler needs it only for a job whose page is open."""
        return pickle.loads(self.block_map)

    @cached_property
    def unpacked_captions(self) -> "Captions":
        """Unpickle the captions, for a page that is open."""
        return pickle.loads(self.captions)

    def deliver(self, numbers: Iterable[int]) -> None:
        """Record that these blocks are final."""
        for number in numbers:
            if not self.is_final[number]:
                self.is_final[number] = True
                self.final.append(number)
                if self.scheduled:
                    self.scheduled.ready_queue.delivered(self.blocks[number])

    def fail(self, reason: str, error: bytes = b"") -> None:
        """Mark the job as failed, with the reason in words and as a serialised exception."""
        self.reason, self.error = reason, error
        self.set_state("failed")

    def shrink(self, progress: dict) -> None:
        """Drop the keys of a job that has ended, and keep its last progress."""
        self.last_progress, self.scheduled, self.backlog = progress, None, None
        self.blocks, self.numbers, self.computed, self.ranks = {}, {}, {}, np.arange(0)

    def set_state(self, state: str) -> None:
        """Change the job's state, unless it has ended. Only a running job has tasks admitted."""
        if not self.is_over:
            self._active_seconds, self._since = self.active_seconds(), time.monotonic()
            self.state = state
        if self.scheduled:
            self.scheduled.paused = self.state != "running"

    def active_seconds(self) -> float:
        """Return the seconds for which the job has run, not counting pauses."""
        return self._active_seconds + (time.monotonic() - self._since) * (self.state == "running")

    def progress(self, workers: int, threads: int) -> dict:
        """Return the fields of the job's ``Progress``, on a cluster of this size."""
        stats = self.scheduled.stats if self.scheduled else TaskStats()
        status = "waiting" if self.state == "running" and not workers else self.state
        seconds = stats.seconds_left() if status == "running" else None
        eta = seconds / max(1, min(threads, stats.tasks_left)) if seconds else None
        return {
            "status": status,
            "keyblocks_done": len(self.final),
            "keyblocks_total": len(self.is_final),
            "splits_done": stats.splits_done,
            "splits_total": stats.splits_total,
            "recomputed": stats.recomputed,
            "workers": workers,
            "eta": 0.0 if status == "done" else eta,
        }
