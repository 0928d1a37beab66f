"""The scheduler's record of one job, from its announcement to its end."""

import time
from dataclasses import dataclass, field

from dask.typing import Key

from dask_sidr.cluster.policy.admission import ScheduledJob


@dataclass(eq=False)
class JobRecord:
    """A job is announced before its graph arrives; until then ``scheduled`` is None.

    ``blocks`` maps the numbers of the blocks to be computed to their keys, in the default order.
    ``block_map`` is opaque here: other clients fetch it to turn regions into block numbers.
    """

    id: str
    owner: str
    blocks: dict[int, Key]
    total: int
    written: bool
    block_map: bytes
    scheduled: ScheduledJob | None = None
    state: str = "running"
    refused: bool = False
    early_requests: list[list[int]] = field(default_factory=list)
    delivered: set[int] = field(default_factory=set)
    _active_seconds: float = 0.0
    _since: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.keys = set(self.blocks.values())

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
