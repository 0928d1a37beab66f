"""The commands that clients send about one job: an ``on_`` function for each.

The plugin calls them with the job's record, which may be that of a job that has ended.
"""

import itertools
from collections.abc import Sequence

from dask.typing import Key

from dask_sidr.cluster.scheduler import previews
from dask_sidr.cluster.scheduler.record import JobRecord

# How long a command waits for a graph that is on its way.
PATIENCE_SECONDS = 60.0
# How long the end of a job waits for writes under way to land.
LANDING_SECONDS = 3.0
# How long a request for news waits for more blocks, and how long for any block at all.
BATCH_SECONDS, IDLE_SECONDS = 0.02, 0.08
# It waits for no more blocks once one part in so many of the most that it can offer is there.
_WORTH_FETCHING = 16


async def on_field(job: JobRecord, name: str) -> object:
    """Answer a client's request for the attribute ``name`` of the scheduler's record of a job.

    That is the ``token`` of its web page, its pickled ``block_map``, or ``packed``, its pickled
    output. Other clients may read the output only if the job is detached, so otherwise that is
    empty.
    """
    return b"" if name == "packed" and not job.detached else getattr(job, name)


async def on_previewed(job: JobRecord, ticket: str, reply: dict | None) -> None:
    """Hand a client's summary of finished chunks to the web page's request that waits for it.

    ``ticket`` identifies the request. The ``reply`` is dropped if that no longer waits.
    """
    if (future := previews.awaited.get(ticket)) and not future.done():
        future.set_result(reply)


async def on_arrived(job: JobRecord, seconds: float | None = None) -> bool:
    """Wait until a job's graph has reached the scheduler, and return whether it has.

    The wait also ends if a graph of its client is refused, if the job ends, or after ``seconds``.
    """
    await job.until(lambda: job.refused or not job.expected, seconds)
    return not job.expected


async def on_news(
    job: JobRecord, delivered: Sequence[Key] = (), seen: int = 0, most: int = 0
) -> dict:
    """Answer a client's poll with a job's progress, newly finished chunks and any error.

    ``delivered`` has the keys that the client has fetched since its last poll. The reply lists the
    output chunks that were finished after the first ``seen``, and offers up to ``most`` keys to
    fetch, each with its chunks' numbers. With ``most``, this waits a moment for something to tell.
    """
    job.deliver(delivered)
    if most:
        enough = most // _WORTH_FETCHING
        await job.until(
            lambda: len(job.computed) >= min(enough, len(job.numbers or job.expected)),
            BATCH_SECONDS,
        )
        await job.until(lambda: job.is_over or job.computed or len(job.final) > seen, IDLE_SECONDS)
    return {
        "computed": list(itertools.islice(job.computed.items(), most)),
        "final": job.final[seen:].tolist(),
        "progress": job.progress(),
        "seconds_left": job.seconds_left(),
        "losses": job.dispatcher.losses,
        "refused": job.refused and bool(job.expected),
        "reason": job.reason,
        "error": job.error,
    }


async def on_steer(job: JobRecord, action: str) -> None:
    """Pause, resume or cancel a job, without waiting for the effect."""
    job.set_state({"pause": "paused", "resume": "running", "cancel": "cancelled"}[action])


async def on_prioritize(job: JobRecord, numbers: list[int]) -> dict:
    """Move the output chunks with these numbers to the front of a job; reply with their count."""
    if not job.is_over:
        job.prioritize(numbers)
    return {"blocks": 0 if job.is_over else len(numbers)}


async def on_pause(job: JobRecord, seconds: float) -> dict:
    """Pause a job, and wait until none of its tasks runs and its client has fetched all it can.

    Wait for ``seconds`` at most, and then withdraw the tasks that have not started. The reply
    counts the tasks that still run, and the finished output chunks.
    """
    dispatcher = job.dispatcher

    def is_busy() -> bool:
        """Return whether the job has a task on a worker, or a chunk to fetch from a live one."""
        holders = (job.gate.holders(key) - dispatcher.silence.silent for key in job.computed)
        return job.scheduled.running > 0 or any(holders)

    job.set_state("paused")
    await job.until(lambda: job.state != "paused" or not is_busy(), seconds)
    runs = dispatcher.policy.runs_of(job.scheduled) if job.state == "paused" else []
    unstarted = [run for run in runs if job.gate.elapsed(run.key) is None]
    dispatcher.take_back(unstarted)
    return {"running": len(runs) - len(unstarted), "final": len(job.final)}


async def on_close(
    job: JobRecord, status: str, reason: str, delivered: list[Key], seen: int, sent: bool
) -> dict:
    """End a job with the ``status`` that its client gives, and reply with its last progress.

    ``delivered``, ``seen`` and the reply are as in ``on_news``. ``sent`` says that the client has
    sent the job's graph, which may still be on its way.
    """
    job.set_state(status)
    job.reason = reason
    job.deliver(delivered)
    if sent:  # A release that overtook the graph would be ignored, and the graph would run.
        await on_arrived(job, PATIENCE_SECONDS)
    if job.packed:  # A late write could land in whatever replaces the output.
        await job.until(
            lambda: job.numbers.keys().isdisjoint(job.dispatcher.policy.runs), LANDING_SECONDS
        )
    job.end()
    return await on_news(job, seen=seen)
