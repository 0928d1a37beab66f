"""How much is read before a chosen block arrives, and during a pause."""

import time

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.report import table
from benchmarks.trials.runs import OURS, STOCK
from benchmarks.trials.sleeping import SleepingJob

WORKERS = 2
HEADER = ["Trial", OURS, STOCK]


def steering(session):
    job, stock_job = (
        SleepingJob(session.path(".log"), session.size(280, 28), session.size(0.03, 0.01))
        for _ in range(2)
    )
    with local_client(WORKERS) as client:
        first, second, paused = _steer(client, job, session.size(1.0, 0.1))
        stock = _stock_share(client, stock_job)
    rows = [
        ["Reads before a chosen middle keyblock is in the client", f"{first:.1%}", f"{stock:.1%}"],
        ["Further reads after choosing another one mid-run", f"{second:.1%}", "cannot choose"],
        ["Reads started while paused", paused, "cannot pause"],
        ["Reads in all", job.started(), stock_job.started()],
    ]
    return f"Simulated: {job}, {WORKERS} workers.\n\n{table(HEADER, rows)}"


def _steer(client, job, pause_seconds):
    middle, late = job.keyblocks // 2, job.keyblocks * 9 // 10
    handle = sidr.submit(job.ours(), client, first=job.region(middle))
    blocks = (block.index["t"].start for block in handle.as_completed())
    first = _reads_when(blocks, middle, job)
    _reads_when(blocks, job.keyblocks // 4, job)
    before = job.started()
    handle.prioritize(job.region(late))
    second = _reads_when(blocks, late, job) - before
    handle.pause()
    before = job.started()
    time.sleep(pause_seconds)
    paused = job.started() - before
    handle.resume()
    job.check(handle.result())
    return first / job.chunks, second / job.chunks, paused


def _reads_when(blocks, wanted, job):
    next(block for block in blocks if block == wanted)
    return job.started()


def _stock_share(client, job):
    futures = client.compute(list(job.stock().data.to_delayed().ravel()))
    futures[job.keyblocks // 2].result()
    share = job.started() / job.chunks
    job.check([block[0] for block in client.gather(futures)])
    return share
