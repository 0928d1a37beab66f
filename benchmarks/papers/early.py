"""SIDR's early results: completion over time, more keyblocks, and variance between runs."""

import numpy as np

from benchmarks.clusters import local_client
from benchmarks.papers import barrier
from benchmarks.papers.barrier import BARRIER
from benchmarks.papers.timeline import (
    COLUMNS,
    barrier_stream,
    check_agree,
    draw,
    finished,
    new_axes,
    our_stream,
    record,
    stock_stream,
)
from benchmarks.papers.wind import warm_cluster
from benchmarks.report import table
from benchmarks.trials.runs import OURS, STOCK, warm_up
from benchmarks.trials.sleeping import TILE, SleepingJob

REDUCERS = 22


def record_all(client, starts):
    timelines = {name: record(client, start) for name, start in starts.items()}
    check_agree(timelines.values())
    return timelines


def _section(session, scale, timelines, name):
    rows = [[label, *timeline.cells()] for label, timeline in timelines.items()]
    picture = session.picture(draw(timelines), name, "Completion over time")
    return f"{scale}.\n\n{table(['Run', *COLUMNS], rows)}\n\n{picture}"


def _compare(session, name, starts_of):
    with warm_cluster(session) as (client, wind):
        return _section(session, f"Real: {wind}", record_all(client, starts_of(wind)), name)


def query_1(session):
    def starts(wind):
        return {
            f"{OURS}, keyblocks={REDUCERS}": wind.our_median(REDUCERS),
            f"{BARRIER}, {REDUCERS} reducers": wind.barrier_median(REDUCERS),
            STOCK: wind.stock_median(),
        }

    return _compare(session, "query-1", starts)


def query_2(session):
    def starts(wind):
        return {
            **{f"{OURS}, keyblocks={n}": wind.our_filter(n) for n in (22, 66, 176)},
            f"{BARRIER}, {REDUCERS} reducers": wind.barrier_filter(REDUCERS),
            f"{STOCK}, chunk by chunk": wind.stock_filter(),
        }

    return _compare(session, "query-2", starts)


def keyblocks(session):
    def starts(wind):
        return {f"{OURS}, keyblocks={n}": wind.our_median(n) for n in (22, 66, 176, 528)}

    return _compare(session, "keyblocks", starts)


def first_result(session):
    job = SleepingJob(session.path(".log"), session.size(560, 28), session.size(0.02, 0.01))
    reduces = barrier.reduce_tiles(job.input().data, (TILE, 1), np.mean, 2)
    starts = {
        OURS: lambda client: our_stream(client, job.ours()),
        BARRIER: lambda client: barrier_stream(client, reduces),
        STOCK: lambda client: stock_stream(client, job.stock().data.to_delayed().ravel()),
    }
    warm_up(session)
    with local_client(2) as client:
        timelines = record_all(client, starts)
    scale = f"Simulated: {job}, 2 workers"
    return _section(session, scale, timelines, "first-result")


def variance(session):
    many, few = session.size((10, 3), (2, 2))
    with warm_cluster(session) as (client, wind):
        plans = {
            **{f"{OURS}, keyblocks={n}": (wind.our_median(n), many) for n in (22, 88)},
            f"{BARRIER}, {REDUCERS} reducers": (wind.barrier_median(REDUCERS), few),
            STOCK: (wind.stock_median(), few),
        }
        runs = {name: [record(client, s) for _ in range(n)] for name, (s, n) in plans.items()}
    check_agree([timeline for timelines in runs.values() for timeline in timelines])
    shares = np.linspace(0.1, 1, 10)
    axes, rows = new_axes("seconds, mean and standard deviation", "blocks in the client, %"), []
    for name, timelines in runs.items():
        times = np.array([timeline.seconds_to(shares) for timeline in timelines])
        mean, spread = times.mean(axis=0), times.std(axis=0, ddof=1)
        axes.errorbar(mean, 100 * shares, xerr=spread, label=name, capsize=2)
        spreads = (f"{1e3 * seconds:.0f} ms" for seconds in (spread[-1], spread.mean()))
        rows.append([name, len(timelines), f"{mean[-1]:.2f} s", *spreads])
    header = ["Run", "Runs", "Mean time", "Its standard deviation", "Mean of that at each tenth"]
    picture = session.picture(finished(axes), "variance", "Variance between runs")
    return f"Real: {wind}.\n\n{table(header, rows)}\n\n{picture}"
