"""Fails the jobs of a cluster whose workers have all paused for lack of memory, and stay paused.

Dask pauses a worker at 80% of its memory limit. If the worker runs no task and has no result left
to spill, nothing will lower its memory, and a job would wait for ever.
"""

import time
from collections.abc import Iterable

from dask.utils import format_bytes

from dask_sidr.cluster.scheduler.record import JobRecord
from dask_sidr.compat.gate import Gate, serialize_bytes
from dask_sidr.errors import SidrMemoryError
from dask_sidr.settings import setting_seconds


class PausedWorkers:
    """Measures how long every worker has been paused, with no task running and no data moving."""

    def __init__(self, gate: Gate) -> None:
        """Watch the workers of the scheduler that ``gate`` gives access to."""
        self._gate, self._since = gate, 0.0
        self._held_bytes: dict[str, int] = {}

    def check(self, jobs: Iterable[JobRecord]) -> None:
        """Fail the running jobs if all workers have been paused for lack of memory for too long.

        That is for ``sidr.paused-timeout``, with no task running and no change in the data that
        they hold.
        """
        running = [job for job in jobs if job.state == "running"]
        workers, now = self._gate.scheduler.workers.values(), time.monotonic()
        stuck = running and all(
            worker.status.name == "paused" and not self._gate.is_executing(worker.address)
            for worker in workers
        )
        held_bytes = {w.address: w.memory.managed for w in workers} if stuck else {}
        if not held_bytes or held_bytes != self._held_bytes:
            self._held_bytes, self._since = held_bytes, now
        elif now - self._since > setting_seconds("paused-timeout"):
            worker = next(iter(workers))
            reason = (
                f"every worker has been paused for lack of memory for {now - self._since:.0f} s, "
                f"with no task running ({worker.address} uses "
                f"{format_bytes(worker.memory.process)} of its limit of "
                f"{format_bytes(worker.memory_limit or 0)}); give each worker more memory, or "
                "restart the workers if earlier work has filled them."
            )
            for job in running:
                job.fail(reason, serialize_bytes(SidrMemoryError(f"job {job.id} failed: {reason}")))
