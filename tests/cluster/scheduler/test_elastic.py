"""Workers that join, leave and straggle."""

import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Worker

import dask_sidr as sidr
from dask_sidr.cluster.policy import balance
from tests.cluster.trial import (
    PATIENCE,
    addresses,
    assert_nothing_left,
    local_client,
    on_scheduler,
    plugin_of,
    scheduler_of,
    wait_for,
)


def scale(client, workers):
    client.cluster.scale(workers)
    wait_for(lambda: len(addresses(client)) == len(client.cluster.workers) == workers)


def target(client):
    return client.sync(client.scheduler.adaptive_target, target_duration=1)


@pytest.mark.slow
def test_workers_go_0_4_1_4_2_and_no_read_is_repeated(make_trial):
    trial = make_trial(280, seconds=0.02)
    with local_client(0) as client:
        job = sidr.submit(trial.lazy, client)
        for workers, reads in (4, 0), (1, 50), (4, 100), (2, 170):
            wait_for(lambda: len(trial.reads()) >= reads)  # noqa: B023
            scale(client, workers)
        trial.check(job)
        assert_nothing_left(client)
    assert sorted(trial.reads()) == list(range(280))
    assert job.progress().recomputed == 0


def test_a_newcomer_gets_work_at_once_even_if_all_of_it_had_been_handed_out(make_trial, turnstile):
    trial = make_trial(14)
    trial.on_read(turnstile)
    with local_client(1, threads=2) as client:
        job = sidr.submit(sidr.query(trial.input[:15], t=5, keyblocks=3).sum(), client)
        wait_for(lambda: turnstile.waiting == 2)
        scale(client, 2)
        wait_for(lambda: turnstile.waiting == 3)
        turnstile.allow()
        job.result(PATIENCE)
    assert sorted(trial.reads_by_worker().values()) == [1, 2]


@pytest.mark.parametrize("how", ["address", "name", "count", "lifetime"])
def test_a_retiring_worker_finishes_its_tasks_first(trial, turnstile, how):
    trial.on_read(turnstile)
    with local_client() as client, ThreadPoolExecutor(1) as pool:
        job = sidr.submit(trial.lazy, client)
        wait_for(lambda: turnstile.waiting == 2)
        worker = client.cluster.workers[0]
        retire = {
            "address": lambda: client.retire_workers([worker.address]),
            "name": lambda: client.sync(client.scheduler.retire_workers, names=[worker.name]),
            "count": lambda: client.retire_workers(n=1),
            "lifetime": lambda: client.sync(worker.close_gracefully),
        }
        retiring = pool.submit(retire[how])
        wait_for(lambda: plugin_of(client)._dispatcher.draining)
        assert len(addresses(client)) == 2
        turnstile.allow()
        retiring.result(PATIENCE)
        trial.check(job)
        assert len(addresses(client)) == 1
    assert (trial.repeated(), job.progress().recomputed) == (0, 0)


def test_a_drain_gives_up_on_a_task_that_does_not_end(trial, turnstile):
    trial.on_read(turnstile)
    with dask.config.set({"sidr.drain-timeout": "10ms"}), local_client() as client:
        job = sidr.submit(trial.lazy, client)
        wait_for(lambda: turnstile.waiting == 2)
        assert client.retire_workers(addresses(client)[:1], close_workers=False)
        turnstile.allow()
        trial.check(job)


@pytest.mark.parametrize("overlap", [True, False])
def test_all_workers_can_be_replaced_by_unlike_ones(make_trial, overlap):
    """With no overlap there is nowhere to move data to, so the scheduler keeps it meanwhile."""
    trial = make_trial(56, seconds=0.01)
    with local_client() as client:
        job = sidr.submit(trial.lazy, client)
        wait_for(lambda: len(trial.reads()) > 10)
        job.pause()
        old = addresses(client)
        assert on_scheduler(client, lambda _: plugin_of(client)._dispatcher.policy.held_bytes)
        if not overlap:
            assert len(client.retire_workers(old)) == 2

        async def start(threads):
            return await Worker(client.scheduler.address, nthreads=threads, host="127.0.0.1")

        new = [client.sync(start, threads) for threads in (1, 3)]
        client.retire_workers(old)
        job.resume()
        trial.check(job)
        assert_nothing_left(client)
        for worker in new:
            client.sync(worker.close)
    assert (trial.repeated(), job.progress().recomputed) == (0, 0)
    assert {worker.address for worker in new} <= set(trial.reads_by_worker())


@pytest.mark.slow
def test_a_job_outlasts_the_lifetime_of_every_worker(make_trial, tmp_path):
    trial, lives = make_trial(112, seconds=0.02), 0

    async def live():
        worker = await Worker(
            client.scheduler.address, nthreads=1, host="127.0.0.1", lifetime="700ms"
        )
        await worker.finished()

    with local_client(0) as client:
        job = sidr.submit(trial.lazy, client, to=tmp_path / "o.zarr")
        while job.progress().keyblocks_done < trial.blocks:
            client.sync(live)
            lives += 1
        trial.check(job)
    assert lives >= 3
    assert trial.repeated() == 0


@pytest.mark.slow
def test_an_adaptive_cluster_grows_from_nothing_and_shrinks_for_a_pause_and_at_the_end(make_trial):
    trial = make_trial(280, seconds=0.02)
    with local_client(0) as client:
        client.cluster.adapt(minimum=0, maximum=6, interval="50ms", target_duration="500ms")
        job = sidr.submit(trial.lazy, client)
        wait_for(lambda: len(trial.reads_by_worker()) >= 6)
        job.pause()
        wait_for(lambda: not addresses(client))
        job.resume()
        trial.check(job)
        wait_for(lambda: not addresses(client) and not client.cluster.workers)
    assert sorted(trial.reads()) == list(range(280))


def test_the_adaptive_target_keeps_the_backlog_of_other_work(trial):
    with local_client(0) as client:
        job = sidr.submit(trial.lazy, client, paused=True)
        job.progress()
        assert target(client) == 0
        backlog = client.map(abs, range(20))
        wait_for(lambda: backlog[-1].key in scheduler_of(client).tasks)
        assert target(client) == 10
        job.resume()
        assert target(client) > 20


@pytest.mark.slow
def test_stalled_reads_are_rescued_and_nothing_else_is_repeated(make_trial, monkeypatch):
    """The first tries never return while the job runs."""
    monkeypatch.setattr(balance, "COLD_SECONDS", 3.0)
    trial, stalled, over = make_trial(140, seconds=0.01), {120, 131}, threading.Event()

    def stall(chunk):
        if chunk in stalled:
            stalled.remove(chunk)
            over.wait(2 * PATIENCE)

    trial.on_read(stall)
    with local_client(4) as client:
        try:
            job = sidr.submit(trial.lazy, client)
            trial.check(job)
            assert sorted(trial.reads()) == sorted([*range(140), 120, 131])
            assert job.progress().recomputed == 2
            later = make_trial(28)
            later.check(sidr.submit(later.lazy, client))
        finally:
            over.set()
