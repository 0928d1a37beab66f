"""Runs the simulated job on an engine, while the caller does something to the cluster."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import dask_sidr as sidr
from benchmarks.clusters import PATIENCE_SECONDS, local_client, wait_for
from benchmarks.trials.sleeping import SleepingJob

OURS, STOCK = "dask-sidr", "stock xarray"

# An engine starts the job, and returns something with the methods result(timeout) and cancel().
ENGINES = {
    OURS: lambda client, job: sidr.submit(job.ours(), client),
    STOCK: lambda client, job: client.compute(job.stock()),
}


@dataclass
class Run:
    """A job under way. ``seconds`` is set once the result is in the client."""

    job: SleepingJob
    start: float
    seconds: float | None = None

    @property
    def ended(self):
        return self.seconds is not None

    @property
    def elapsed(self):
        return time.time() - self.start

    def reach(self, share):
        """Wait until this share of the chunks has been started, and return the time so far."""
        wait_for(lambda: self.ended or self.job.share_read() >= share)
        return self.elapsed


@contextmanager
def running(engine, client, job):
    """Leaving the block waits for the result, and checks its values."""
    run = Run(job, time.time())
    handle = engine(client, job)

    def finish():
        try:
            return handle.result(PATIENCE_SECONDS)
        finally:
            run.seconds = run.elapsed

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(finish)
        try:
            yield run
        except BaseException:
            handle.cancel()
            raise
        job.check(result.result())


def warm_up(session):
    """Import and compile, so that no timed run in this process does."""
    with local_client(1) as client:
        for engine in ENGINES.values():
            with running(engine, client, SleepingJob(session.path(".log"), 14, 0)):
                pass


def ideal_seconds(job, workers, share=0.0, later_workers=None):
    """The reads' time alone, spread evenly, if the cluster changes size at ``share`` of them."""
    return job.chunks * job.seconds * (share / workers + (1 - share) / (later_workers or workers))
