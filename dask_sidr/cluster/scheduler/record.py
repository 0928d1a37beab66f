"""The scheduler's record of one job, from its announcement to its end."""

import secrets
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from dask.typing import Key

from dask_sidr.cluster.policy.admission import ScheduledJob


@dataclass(eq=False)
class JobRecord:
    """A job is announced before its graph arrives; until then ``scheduled`` is None.

    ``blocks`` maps the numbers of the blocks to be computed to their keys, in the default order.
    ``block_map`` is opaque here: other clients fetch it to turn regions into block numbers.
    So is ``packed``, with which any process can read a Zarr store's blocks. A detached job has the
    key of a last task, ``commit``. ``delivered`` has the final blocks in order of arrival.
    """

    id: str
    owner: str
    blocks: dict[int, Key]
    total: int
    packed: bytes
    block_map: bytes
    commit: Any = None
    timeout: float | None = None
    token: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    # Why it failed: in words, and for a detached job as the exception itself.
    reason: str = ""
    error: Any = None
    unpacked_map: Any = None
    scheduled: ScheduledJob | None = None
    state: str = "running"
    refused: bool = False
    early_requests: list[list[int]] = field(default_factory=list)
    delivered: dict[int, None] = field(default_factory=dict)
    _active_seconds: float = 0.0
    _since: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.keys = {*self.blocks.values(), *filter(None, [self.commit])}
        self.written, self.last_progress = bool(self.packed), dict[str, Any]()
        self._final = np.ones(self.total, bool)
        self._final[list(self.blocks)] = False
        self.earlier = np.flatnonzero(self._final)

    @cached_property
    def numbers(self) -> dict[Key, list[int]]:
        """The blocks that each key has."""
        numbers: dict[Key, list[int]] = {}
        for number, key in self.blocks.items():
            numbers.setdefault(key, []).append(number)
        return numbers

    def deliver(self, numbers: list[int]) -> None:
        self.delivered.update(dict.fromkeys(numbers))
        self._final[list(numbers)] = True
        for key in self.keys_of(numbers) if self.scheduled else ():
            self.scheduled.ready_queue.delivered(key)  # type: ignore[union-attr]

    def is_final(self) -> np.ndarray:
        return self._final

    def shrink(self, progress: dict) -> None:
        """Keep only what is still asked of a job that has ended."""
        self.last_progress, self.scheduled = progress, None
        self.earlier = np.append(self.earlier, np.array(list(self.delivered), np.int64))
        self.blocks, self.keys, self.delivered, self.numbers = {}, set(), {}, {}

    def keys_of(self, numbers: list[int]) -> list[Key]:
        return [self.blocks[number] for number in numbers if number in self.blocks]

    def set_state(self, state: str) -> None:
        if self.state in ("running", "paused"):
            self._active_seconds, self._since = self.active_seconds(), time.monotonic()
            self.state = state
        if self.scheduled:
            self.scheduled.paused = self.state != "running"

    def active_seconds(self) -> float:
        return self._active_seconds + (time.monotonic() - self._since) * (self.state == "running")

    def finished_blocks(self) -> list[int]:
        """The blocks that have been computed, whether or not they have reached the client."""
        stats = self.scheduled.stats if self.scheduled else None
        return [n for n, key in self.blocks.items() if stats and stats.has_finished(key)]

    def progress(self, workers: int, threads: int) -> dict:
        stats = self.scheduled.stats if self.scheduled else None
        status = "waiting" if self.state == "running" and not workers else self.state
        seconds = stats.seconds_left() if stats and status == "running" else None
        eta = seconds / max(1, min(threads, stats.tasks_left)) if stats and seconds else None
        return {
            "status": status,
            "keyblocks_done": self.total - len(self.blocks) + len(self.delivered),
            "keyblocks_total": self.total,
            "splits_done": stats.splits_done if stats else 0,
            "splits_total": stats.splits_total if stats else 0,
            "recomputed": stats.recomputed if stats else 0,
            "workers": workers,
            "eta": 0.0 if status == "done" else eta,
        }
