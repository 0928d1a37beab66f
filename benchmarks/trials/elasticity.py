"""Clusters that grow, shrink, adapt or have slow reads while a job runs."""

from dataclasses import replace

from benchmarks.clusters import local_client, resize, size, wait_for
from benchmarks.report import table
from benchmarks.trials.runs import ENGINES, ideal_seconds, running, warm_up
from benchmarks.trials.sleeping import SleepingJob
from benchmarks.trials.steering import HEADER

SIZES = (4, 1, 4, 2)
ADAPT_MAXIMUM = 6


def _job(session, seconds):
    return SleepingJob(session.path(".log"), session.size(280, 28), seconds)


def doubling(session):
    warm_up(session)
    rows = []
    for share in (0.1, 0.5):
        ratios = []
        for engine in ENGINES.values():
            job = _job(session, session.size(0.15, 0.02))
            with local_client(4) as client, running(engine, client, job) as run:
                run.reach(share)
                resize(client, 8)
            ratios.append(run.seconds / (ideal := ideal_seconds(job, 4, share, 8)))
        title = f"Workers doubled from 4 to 8 at {share:.0%}: time over the ideal {ideal:.1f} s"
        cells = [f"{ratio:.2f}" for ratio in ratios]
        rows.append([title, *cells])
    return f"Simulated: {job}.\n\n{table(HEADER, rows)}"


def scaling(session):
    repeated = []
    for engine in ENGINES.values():
        job = _job(session, 0.04)
        with local_client(0) as client, running(engine, client, job) as run:
            for step, workers in enumerate(SIZES):
                run.reach(step / len(SIZES))
                resize(client, workers)
        repeated.append(job.repeated())
    title = f"Workers go 0, {', '.join(map(str, SIZES))} by `cluster.scale`: reads repeated"
    row = [title, *repeated]
    return f"Simulated: {job}.\n\n{table(HEADER, [row])}"


def stragglers(session):
    warm_up(session)
    cells = []
    for engine in ENGINES.values():
        job = _job(session, 0.15)
        late = int(job.chunks * 0.9), int(job.chunks * 0.95)
        clean = _seconds(engine, job)
        slow = replace(job, log=session.path(".log"), stalled=late, stall_seconds=clean)
        cells.append(f"{_seconds(engine, slow) / clean:.2f} of {clean:.1f} s")
    title = "Two reads, at 90% and 95%, stall for a whole clean run: time over the clean time"
    row = [title, *cells]
    return f"Simulated: {job}, 8 workers.\n\n{table(HEADER, [row])}"


def _seconds(engine, job):
    with local_client(8) as client, running(engine, client, job) as run:
        pass
    return run.seconds


def adaptive(session):
    jobs = [_job(session, 0.15) for _ in ENGINES]
    most, seconds, idle = zip(*map(_adapt, ENGINES.values(), jobs), strict=True)
    repeated = [job.repeated() for job in jobs]
    rows = [
        ["Most workers", *most],
        ["Reads repeated", *repeated],
        ["Time of the job", *(f"{time:.1f} s" for time in seconds)],
        ["Back at 0 workers after", *(f"{time:.1f} s" for time in idle)],
    ]
    call = f"`cluster.adapt(minimum=0, maximum={ADAPT_MAXIMUM})`"
    return f"Simulated: {jobs[0]}, under {call} from no workers.\n\n{table(HEADER, rows)}"


def _adapt(engine, job):
    """A cluster that does not return to no workers fails the trial with a timeout."""
    sizes = set()
    with local_client(0) as client:
        client.cluster.adapt(minimum=0, maximum=ADAPT_MAXIMUM)
        with running(engine, client, job) as run:
            wait_for(lambda: sizes.add(size(client)) or run.ended)
        wait_for(lambda: size(client) == 0)
        return max(sizes), run.seconds, run.elapsed - run.seconds
