"""Real processes, killed with SIGKILL while a job writes a Zarr store."""

import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace as changed
from pathlib import Path

import dask
import xarray as xr
from distributed import KilledWorker, WorkerPlugin

import dask_sidr as sidr
from benchmarks.clusters import PATIENCE_SECONDS, local_client, replace, size, wait_for
from benchmarks.report import table
from benchmarks.runner import DASK_SETTINGS
from benchmarks.trials.runs import OURS, STOCK
from benchmarks.trials.sleeping import SleepingJob
from benchmarks.trials.steering import HEADER

# Each phase's kill comes at the first chance after this share of the chunks has been read.
PHASES = {"read": 0.2, "combine": 0.4, "write": 0.6, "record": 0.8}


def _write_ours(client, job, store):
    sidr.submit(job.ours(), client, to=store, resume=True).result(PATIENCE_SECONDS)


def _write_stock(client, job, store):
    writes = job.stock().to_zarr(store, mode="w", compute=False, consolidated=False)
    client.compute(writes).result(PATIENCE_SECONDS)


WRITERS = {OURS: _write_ours, STOCK: _write_stock}


def _stored(store):
    return xr.open_zarr(store, chunks=None, consolidated=False).v.values


def _job(session, seconds):
    return SleepingJob(session.path(".log"), session.size(280, 56), seconds)


def _repeated(job):
    return f"{job.repeated() / job.chunks:.0%}"


def worker_kills(session):
    count = session.size(6, 1)
    jobs = [_job(session, 0.04) for _ in WRITERS]
    outcomes = [
        _kill_workers(write, job, session.path(".zarr"), count)
        for write, job in zip(WRITERS.values(), jobs, strict=True)
    ]
    kills, outputs = zip(*outcomes, strict=True)
    rows = [
        ["Kills during the job", *kills],
        ["Output", *outputs],
        ["Reads repeated", *map(_repeated, jobs)],
    ]
    return f"Simulated reads: {jobs[0]}, 2 worker processes.\n\n{table(HEADER, rows)}"


def _kill_workers(write, job, store, count):
    """Kill the two workers in turn, at even steps through the job. Their nannies restart them."""
    with local_client(2, processes=True) as client, ThreadPoolExecutor(1) as pool:
        written, kills = pool.submit(write, client, job, store), 0
        while kills < count:
            share, nanny = (kills + 1) / (count + 1), client.cluster.workers[kills % 2]
            wait_for(lambda: written.done() or job.share_read() >= share)  # noqa: B023
            wait_for(lambda: written.done() or _is_up(client, nanny))  # noqa: B023
            if written.done():
                break
            os.kill(nanny.pid, signal.SIGKILL)
            address, kills = nanny.worker_address, kills + 1
            wait_for(lambda: address not in client.cluster.scheduler.workers)  # noqa: B023
        if isinstance(written.exception(), KilledWorker):
            return kills, "fails with `KilledWorker`"
        written.result()
        wait_for(lambda: size(client) == 2)  # a nanny is slow to close during a restart
    job.check(_stored(store))
    return kills, "right"


def _is_up(client, nanny):
    return nanny.worker_address in client.cluster.scheduler.workers


def resuming(session):
    jobs, stores = [_job(session, 0.02) for _ in WRITERS], [session.path(".zarr") for _ in WRITERS]
    complete = list(map(_kill_and_repeat, WRITERS.values(), jobs, stores))
    between = "yes" if complete[0] else "no"
    rows = [
        ["`is_complete` in between", between, "cannot tell"],
        ["Output", "right", "right"],
        ["Reads repeated", *map(_repeated, jobs)],
    ]
    return f"Simulated reads: {jobs[0]}, 2 workers.\n\n{table(HEADER, rows)}"


def _kill_and_repeat(write, job, store):
    """Returns whether the store passed for complete after the kill. Wrong values raise."""
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_whole_program, args=(write, job, store))
    process.start()
    try:
        wait_for(lambda: job.share_read() >= 0.6)
    finally:
        process.kill()
        process.join()
    complete = sidr.is_complete(store)
    _whole_program(write, job, store)
    job.check(_stored(store))
    return complete


def _whole_program(write, job, store):
    with dask.config.set(DASK_SETTINGS), local_client(2) as client:
        write(client, job, store)


class Saboteur(WorkerPlugin):
    """Kills its own worker, once for each phase over the whole cluster."""

    def __init__(self, job, store, marks):
        self.job, self.store, self.marks = job, store, marks

    def setup(self, worker):
        sys.addaudithook(self._audit)

    def transition(self, key, start, finish, **_):
        if finish == "executing" and str(key[0]).startswith("sidr-reduce"):
            self._strike("combine")

    def _audit(self, event, arguments):
        if event == "open" and arguments[:2] == (str(self.job.log), "a"):
            self._strike("read")
        elif event == "os.rename" and Path(arguments[1]).is_relative_to(self.store / "v"):
            self._strike("write")  # the chunk is drafted, but not yet under its name
        elif event == "open" and str(arguments[0]).startswith(str(self.store / ".sidr/final")):
            self._strike("record")  # the chunk is in place, but not yet marked as final

    def _strike(self, phase):
        if self.job.share_read() >= PHASES[phase]:
            try:
                (self.marks / phase).mkdir()
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


def phase_kills(session):
    job, store, marks = _job(session, 0.1), session.path(".zarr"), session.path(".marks")
    marks.mkdir()
    replaced = 0
    with local_client(2, processes=True) as client, ThreadPoolExecutor(1) as pool:
        client.register_plugin(Saboteur(job, store, marks))
        written = pool.submit(_write_ours, client, job, store)
        while not _ends_within(written, 2.0):
            replace(client, 1)
            replaced += 1
        written.result()
    undisturbed = session.path(".zarr")
    _whole_program(_write_ours, changed(job, log=session.path(".log"), seconds=0), undisturbed)
    job.check(_stored(store))
    same = _stored(store).tobytes() == _stored(undisturbed).tobytes()
    struck = [phase for phase in PHASES if (marks / phase).exists()]
    rows = [
        ["Workers replaced", replaced],
        ["Kills", ", ".join(struck)],
        ["Output equals an undisturbed run's, bit for bit", "yes" if same else "no"],
        ["Reads repeated", _repeated(job)],
    ]
    header = [column for column in HEADER if column != STOCK]
    return f"Simulated reads: {job}, 2 worker processes.\n\n{table(header, rows)}"


def _ends_within(future, seconds):
    deadline = time.monotonic() + seconds
    wait_for(lambda: future.done() or time.monotonic() > deadline)
    return future.done()
