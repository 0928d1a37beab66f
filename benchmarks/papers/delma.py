"""DELMA's experiments: workers added, removed and replaced while a simulated job runs."""

import time
from itertools import pairwise

import dask
import numpy as np

from benchmarks.clusters import local_client, replace, resize, retire, wait_for
from benchmarks.papers import barrier
from benchmarks.papers.barrier import BARRIER
from benchmarks.papers.timeline import finished, new_axes
from benchmarks.report import table
from benchmarks.trials import runs
from benchmarks.trials.runs import OURS, STOCK, Run, ideal_seconds, running, warm_up
from benchmarks.trials.sleeping import TILE, WIDTH, SleepingJob

WORKERS = 8
# How much faster than a fixed cluster the paper's jobs ran, by when its workers were doubled.
PAPER_GAINS = {0.1: "up to 52%", 0.5: "up to 30%", 0.75: "plotted only", 0.9: "plotted only"}


def _barrier_engine(client, job):
    reduces = barrier.reduce_tiles(job.input().data, (TILE, 1), np.mean, WORKERS)
    return client.compute(dask.delayed(_assembled)(reduces))


def _assembled(pairs):
    return barrier.merge(pairs)[1].reshape(-1, WIDTH)


ENGINES = {**runs.ENGINES, BARRIER: _barrier_engine}


def _job(session, seconds=0.2):
    return SleepingJob(session.path(".log"), session.size(168, 28), session.size(seconds, 0.02))


def _long_job(session):
    """The shared interpreter stalls for tenths of a second, which would hide a small gain."""
    return _job(session, 0.8)


def _run(job, name, share, change):
    """One run on ``WORKERS`` workers, with a change to the cluster at a share of the reads."""
    with local_client(WORKERS) as client, running(ENGINES[name], client, job) as run:
        run.reach(share)
        change(client, run)
    return run


def _grown(session, name, share, more):
    job = _long_job(session)
    return _run(job, name, share, lambda client, _: resize(client, WORKERS + more)).seconds


def _fixed(session, name):
    return _grown(session, name, 0.0, 0)


def _saved(seconds, fixed):
    return f"{1 - seconds / fixed:.0%}"


def _restarted(session, share):
    """What a framework without elasticity has to do: stop, and start again on more workers."""
    with local_client(WORKERS) as client:
        first = Run(_long_job(session), time.time())
        future = _barrier_engine(client, first.job)
        first.reach(share)
        future.cancel()
        resize(client, 2 * WORKERS)
        with running(_barrier_engine, client, _long_job(session)) as second:
            pass
    return second.start + second.seconds - first.start


def _seconds(times):
    return [f"{seconds:.2f} s" for seconds in times]


def _method(fixed):
    times = ", ".join(f"{name} {fixed[name]:.2f} s" for name in (OURS, STOCK))
    return f"Time saved is against the same engine on {WORKERS} fixed workers: {times}."


def doubling(session):
    warm_up(session)
    job, shares = _long_job(session), session.size(list(PAPER_GAINS), [0.5])
    fixed = {name: _fixed(session, name) for name in (BARRIER, STOCK, OURS)}
    fixed["ideal"] = ideal_seconds(job, WORKERS)
    series = {
        **{f"fixed cluster, {name}": [fixed[name]] * len(shares) for name in (BARRIER, OURS)},
        f"stop and restart, {BARRIER}": [_restarted(session, share) for share in shares],
        **{name: [_grown(session, name, s, WORKERS) for s in shares] for name in (STOCK, OURS)},
        "ideal": [ideal_seconds(job, WORKERS, share, 2 * WORKERS) for share in shares],
    }
    axes = new_axes("share of the job at which the workers are doubled, %", "seconds")
    for name, times in series.items():
        axes.plot(100 * np.array(shares), times, ":" if name == "ideal" else "o-", label=name)
    rows = [
        *([name, *_seconds(times)] for name, times in series.items()),
        *(
            [f"time saved, {name}", *(_saved(seconds, fixed[name]) for seconds in series[name])]
            for name in (STOCK, OURS, "ideal")
        ),
        ["the paper's gain", *map(PAPER_GAINS.get, shares)],
    ]
    header = ["Workers doubled at", *map("{:.0%}".format, shares)]
    picture = session.picture(finished(axes), "doubling", "Time by when workers are doubled")
    scale = f"Simulated: {job}, {WORKERS} workers doubled. {_method(fixed)}"
    return f"{scale}\n\n{table(header, rows)}\n\n{picture}"


def additions(session):
    warm_up(session)
    job, rows = _long_job(session), []
    fixed = {name: _fixed(session, name) for name in (OURS, STOCK)}
    for share in (0.1, 0.5):
        for more in session.size((1, 3), (1,)):
            ours, stock = (_grown(session, name, share, more) for name in (OURS, STOCK))
            times = _seconds([ours, stock, ideal_seconds(job, WORKERS, share, WORKERS + more)])
            rows.append([more, f"{share:.0%}", *times, _saved(ours, fixed[OURS])])
    header = ["Workers added", "At", OURS, STOCK, "Ideal", "Our time saved"]
    return f"Simulated: {job}. {_method(fixed)}\n\n{table(header, rows)}"


def reconfiguration(session):
    warm_up(session)
    cases = session.size([(280, 8), (1120, 8), (4480, 8), (1120, 2), (1120, 32)], [(280, 2)])
    seconds, rows = session.size(0.3, 0.05), []
    for chunks, workers in cases:
        rows.append([f"{chunks:,}", workers])
        for engine in runs.ENGINES.values():
            job = SleepingJob(session.path(".log"), chunks, seconds)
            rows[-1] += [f"{1e3 * cost:.0f} ms" for cost in _reconfigure(engine, job, workers)]
    costs = "until the newcomer reads", "longest gap on the others"
    header = ["Chunks", "Workers", *(f"{name}: {cost}" for name in runs.ENGINES for cost in costs)]
    return f"Simulated: reads of {seconds:g} s; one worker is added.\n\n{table(header, rows)}"


def _reconfigure(engine, job, workers):
    with local_client(workers) as client:
        handle = engine(client, job)
        wait_for(lambda: job.started() >= 2 * workers)
        asked, newcomer = time.time(), str(workers)
        resize(client, workers + 1)
        joined = wait_for(lambda: [r.time for r in job.reads() if r.worker == newcomer])[0]
        time.sleep(job.seconds)
        reads = job.reads()
        handle.cancel()
    starts = ([read.time for read in reads if read.worker == str(n)] for n in range(workers))
    gaps = [b - a - job.seconds for times in starts for a, b in pairwise(times) if b > asked]
    return joined - asked, max(gaps, default=float("nan"))


def _each_engine(session, what, share, change, later_workers=WORKERS):
    warm_up(session)
    job, rows = _job(session), []
    ideal = ideal_seconds(job, WORKERS, share, later_workers)
    for name in ENGINES:
        run = _run(_job(session), name, share, change)
        rows.append(
            [name, f"{run.seconds:.2f} s", f"{run.seconds / ideal:.2f}", run.job.repeated()]
        )
    header = ["Run", "Time", f"Over the ideal {ideal:.2f} s", "Reads repeated"]
    return f"Simulated: {job}, {WORKERS} workers; {what}.\n\n{table(header, rows)}"


def removal(session):
    half = WORKERS // 2
    what = f"{half} are retired halfway"
    return _each_engine(session, what, 0.5, lambda client, _: retire(client, half), WORKERS - half)


def replacement(session):
    what = "all are replaced halfway"
    return _each_engine(session, what, 0.5, lambda client, _: replace(client, WORKERS))


def churn(session):
    period = 0.5

    def keep_replacing(client, run):
        while not run.ended:
            due = run.elapsed + period
            replace(client, 1)
            wait_for(lambda: run.ended or run.elapsed >= due)  # noqa: B023

    return _each_engine(session, f"the oldest is replaced every {period:g} s", 0.0, keep_replacing)
