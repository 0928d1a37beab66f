"""What a task costs the scheduler, as jobs grow, and how many workers that lets it feed.

The scheduler has a process to itself, so that its CPU time is its own. A job is taken in,
timed over its first reads, and then abandoned.
"""

import multiprocessing
import time
from contextlib import contextmanager
from dataclasses import dataclass

import dask
from distributed import Client

import dask_sidr as sidr
from benchmarks.clusters import PATIENCE_SECONDS, local_client, wait_for
from benchmarks.report import table
from benchmarks.runner import DASK_SETTINGS
from benchmarks.trials.sleeping import SleepingJob
from dask_sidr.cluster.policy.admission import Policy

MOST_READS = 700


@dataclass
class Costs:
    """Seconds of the scheduler's CPU for each task, and of waiting for a prioritised block."""

    tasks: int
    intake: float
    running: float
    decision: float = 0.0
    latency: float = 0.0

    @property
    def total(self):
        return self.intake + self.running


class Meter:
    """Lives on the scheduler, and times the policy's choices of a task and a worker."""

    def __init__(self):
        self.seconds, self.decisions = 0.0, 0
        admit = Policy.admit

        def timed(policy, now):
            start = time.thread_time()
            runs = admit(policy, now)
            self.seconds += time.thread_time() - start
            self.decisions += len(runs)
            return runs

        Policy.admit = timed


def _counters(dask_scheduler):
    meter = dask_scheduler.extensions["meter"]
    return time.process_time(), dask_scheduler.n_tasks, meter.seconds, meter.decisions


def _count_tasks(dask_scheduler):
    return len(dask_scheduler.tasks)


def _serve(pipe):
    with dask.config.set(DASK_SETTINGS), local_client(2, processes=True) as client:
        client.cluster.scheduler.extensions["meter"] = Meter()
        pipe.send(client.cluster.scheduler_address)
        pipe.recv()


@contextmanager
def remote_client():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    try:
        with Client(ours.recv(), timeout=PATIENCE_SECONDS, set_as_default=False) as client:
            yield client
    finally:
        ours.send(None)
        process.join()


def _measure(client, job, start):
    """Returns the costs, and the job's handle."""
    wait_for(lambda: not client.run_on_scheduler(_count_tasks))
    idle = client.run_on_scheduler(_counters)
    handle = start()
    wait_for(job.started)
    first, tasks = client.run_on_scheduler(_counters), client.run_on_scheduler(_count_tasks)
    wait_for(lambda: job.started() >= min(MOST_READS, job.chunks // 2))
    last = client.run_on_scheduler(_counters)
    cpu, sent, deciding, decisions = (
        after - before for before, after in zip(first, last, strict=True)
    )
    intake = (first[0] - idle[0]) / tasks
    return Costs(tasks, intake, cpu / max(sent, 1), deciding / max(decisions, 1)), handle


def _with_plugin(client, job):
    lazy = job.ours()
    costs, handle = _measure(client, job, lambda: sidr.submit(lazy, client))
    arrivals = (block.index["t"].start for block in handle.as_completed())
    for wanted in (job.keyblocks - 1, job.keyblocks - 3, job.keyblocks - 5):
        start = time.monotonic()
        handle.prioritize(job.region(wanted))
        next((block for block in arrivals if block == wanted), None)
        costs.latency = max(costs.latency, time.monotonic() - start)
    handle.cancel()
    return costs


def _without_plugin(client, job):
    lazy = job.ours()
    costs, future = _measure(client, job, lambda: client.compute(lazy))
    future.cancel()
    return costs


def _job_of(session, tasks):
    sample = SleepingJob(session.path(".log"), 280, 0)
    per_chunk = 1 + sidr.explain(sample.ours()).n_tasks / sample.chunks
    return SleepingJob(session.path(".log"), 14 * round(tasks / per_chunk / 14), 0)


def scheduler(session):
    sizes = session.size((1_000, 10_000, 100_000), (300, 600))
    with remote_client() as client:
        _without_plugin(client, _job_of(session, 200))  # the workers import and compile
        plain = [_without_plugin(client, _job_of(session, tasks)) for tasks in sizes]
        ours = [_with_plugin(client, _job_of(session, tasks)) for tasks in sizes]
    return "\n\n".join([_cost_table(ours, plain), _conclusions(ours, plain)])


def _cost_table(ours, plain):
    header = ["Tasks", "Scheduled by", "Intake per task", "Running per task", "Per decision"]
    rows = []
    for with_plugin, without in zip(ours, plain, strict=True):
        steering = f"{with_plugin.decision * 1e6:.0f} µs", f"{with_plugin.latency:.2f} s"
        rows += [
            _cost_row(with_plugin, "the plugin", *steering),
            _cost_row(without, "Dask", "", ""),
        ]
    return table([*header, "`prioritize` to block, worst of 3"], rows)


def _cost_row(costs, name, *steering):
    times = (f"{seconds * 1e3:.2f} ms" for seconds in (costs.intake, costs.running))
    return [f"{costs.tasks:,}", name, *times, *steering]


def _conclusions(ours, plain):
    small, large = ours[0], ours[-1]
    growth = [
        ["Cost per decision, largest job over smallest", f"{large.decision / small.decision:.2f}"],
        ["`prioritize` in the largest job", f"{large.latency:.2f} s"],
    ]
    fed = [
        [f"{seconds:g} s", *(f"{seconds / costs.total:,.0f}" for costs in (large, plain[-1]))]
        for seconds in (0.1, 1, 10)
    ]
    header = ["Mean task", "Worker threads fed, with the plugin", "By Dask alone"]
    return f"{table(['Trial', 'Measured'], growth)}\n\n{table(header, fed)}"
