"""Workers that die. The scheduler is told of each death while events hold the tasks in place."""

import threading

import numpy as np
import pytest
import xarray as xr
from distributed import KilledWorker, Worker, get_worker

import dask_sidr as sidr
from dask_sidr.graph.stage import Stage
from dask_sidr.io.write.zarr import ZarrSink
from tests.cluster import trial as trials
from tests.cluster.trial import PATIENCE, addresses, kill, wait_for


class Fleet:
    """Workers that are replaced as they die, as a nanny or a batch system would."""

    def __init__(self, client):
        self.client, self.workers, self.deaths = client, [], 0

    def add(self, threads=1):
        async def start():
            address = self.client.scheduler.address
            return await Worker(address, nthreads=threads, host="127.0.0.1", memory_limit=0)

        self.workers.append(self.client.sync(start))

    def replace(self, address, threads=1):
        self.deaths += 1
        kill(self.client, address)
        self.add(threads)

    def die(self, threads=1):
        """Called by a task. Whatever it does afterwards, the scheduler no longer listens."""
        address = get_worker().address
        threading.Thread(target=self.replace, args=(address, threads)).start()
        wait_for(lambda: address not in trials.scheduler_of(self.client).workers)
        raise InterruptedError


@pytest.fixture
def fleet():
    with trials.local_client(0) as client:
        fleet = Fleet(client)
        yield fleet
        wait_for(lambda: not any("replace" in thread.name for thread in threading.enumerate()))
        for worker in fleet.workers:
            client.sync(worker.close)


class Hooked:
    """Runs a function between two hooks. It travels to workers as a real task's function does."""

    def __init__(self, function, name):
        self.function, self.name = function, name

    def __call__(self, *arguments):
        trials.HOOKS.get(f"before {self.name}", int)()
        value = self.function(*arguments)
        trials.HOOKS.get(f"after {self.name}", int)()
        return value


def on_call(number, action):
    calls = iter(range(10**6))
    return lambda *_: next(calls) == number and action()


def test_a_death_in_each_phase_changes_no_bit(fleet, make_trial, tmp_path, monkeypatch):
    trial = make_trial(56)
    fleet.add(), fleet.add()
    clean = sidr.submit(trial.lazy, fleet.client).result(PATIENCE)

    def hooked_writer(sink, variable, original=ZarrSink.writer):
        return Hooked(original(sink, variable), "write")

    def hooked_reduce(*arguments, original=Stage.reduce_task):
        task = original(*arguments)
        return type(task)(task.key, Hooked(task.func, "reduce"), *task.args)

    monkeypatch.setattr(ZarrSink, "writer", hooked_writer)
    monkeypatch.setattr(Stage, "reduce_task", hooked_reduce)
    trial.on_read(on_call(5, fleet.die))
    trials.HOOKS["before reduce"] = on_call(6, fleet.die)
    trials.HOOKS["before write"] = on_call(10, fleet.die)
    trials.HOOKS["after write"] = on_call(15, fleet.die)
    job = sidr.submit(trial.lazy, fleet.client, to=tmp_path / "o.zarr")
    np.testing.assert_array_equal(job.result(PATIENCE), clean)
    assert fleet.deaths == 4


@pytest.mark.parametrize("to", [None, "o.zarr", "o.nc"])
def test_losing_every_worker_repeats_no_finished_block(fleet, make_trial, tmp_path, to):
    trial = make_trial(56, seconds=0.01)
    fleet.add(), fleet.add()
    job = sidr.submit(trial.lazy, fleet.client, to=to and tmp_path / to)
    wait_for(lambda: len(trial.reads()) > 20)
    job.pause()
    missing, before = np.flatnonzero(job.partial().isnull().any("y")), len(trial.reads())
    wait_for(
        lambda: (
            len(trials.scheduler_of(fleet.client).clients[fleet.client.id].wants_what)
            == len(missing)
        )
    )
    for address in addresses(fleet.client):
        kill(fleet.client, address)
    fleet.add()
    fleet.client.gather(fleet.client.map(abs, range(20)))
    assert len(trial.reads()) == before  # lost tasks are held again
    job.resume()
    with job.result(PATIENCE):
        trial.check(job)
    assert sorted(trial.reads()[before:]) == sorted(set().union(*map(trial.cone, missing)))


def test_tasks_outlive_more_deaths_than_dask_allows(fleet, trial, turnstile):
    trial.on_read(turnstile)
    fleet.add()
    job = sidr.submit(trial.lazy, fleet.client)
    for deaths in range(5):
        wait_for(lambda: turnstile.waiting > deaths)  # noqa: B023
        fleet.replace(*addresses(fleet.client))
    turnstile.allow()
    trial.check(job)


def test_a_task_that_kills_its_workers_fails_the_job_and_is_named(fleet, trial):
    trial.on_read(lambda chunk: chunk == 13 and fleet.die(threads=3))
    fleet.add(threads=3)
    job = sidr.submit(trial.lazy, fleet.client)
    with pytest.raises(KilledWorker, match=r"\('read-\w+', 13, 0\)"):
        job.result(PATIENCE)
    assert (trial.reads().count(13), job.progress().status) == (6, "failed")


@pytest.mark.slow
def test_a_death_during_a_rescue(fleet, trial, turnstile, monkeypatch):
    monkeypatch.setattr("dask_sidr.cluster.policy.balance.COLD_SECONDS", 1.5)
    tries = iter([turnstile, fleet.die, int])
    trial.on_read(lambda chunk: chunk == 25 and next(tries)())
    fleet.add(), fleet.add()
    job = sidr.submit(trial.lazy, fleet.client)
    wait_for(lambda: trial.reads().count(25) == 3)
    turnstile.allow()
    trial.check(job)


@pytest.mark.slow
def test_a_straggler_that_returns_to_its_stalled_worker_is_rescued_again(
    fleet, trial, turnstile, monkeypatch
):
    monkeypatch.setattr("dask_sidr.cluster.policy.balance.COLD_SECONDS", 1.5)
    scheduler, lost = trials.scheduler_of(fleet.client), []
    stall_ended = threading.Event()

    def stall():
        try:
            turnstile()
        finally:
            stall_ended.set()

    def die_unreplaced():
        address = get_worker().address
        lost.append(scheduler.tasks[get_worker().get_current_task()])
        threading.Thread(target=kill, args=(fleet.client, address)).start()
        wait_for(lambda: address not in scheduler.workers)
        raise InterruptedError

    tries = iter([stall, die_unreplaced, int])
    trial.on_read(lambda chunk: chunk == 25 and next(tries)())
    # A second thread leaves the stalled worker room to take the task back.
    fleet.add(2), fleet.add(2)
    job = sidr.submit(trial.lazy, fleet.client)
    wait_for(lambda: lost and len(scheduler.workers) == 1 and lost[0].processing_on)
    fleet.add()
    wait_for(lambda: trial.reads().count(25) == 3)
    assert not stall_ended.is_set()
    turnstile.allow()
    trial.check(job)


def test_a_block_lost_before_it_was_fetched_is_made_again(fleet, trial, monkeypatch):
    handlers = trials.scheduler_of(fleet.client).handlers
    gather = handlers["gather"]

    async def gather_after_a_death(keys):
        scheduler, handlers["gather"] = trials.scheduler_of(fleet.client), gather
        (holder,) = scheduler.tasks[keys[0]].who_has
        await scheduler.remove_worker(holder.address, stimulus_id="kill")
        return await gather(keys)

    handlers["gather"] = gather_after_a_death
    fleet.add(), fleet.add()
    job = sidr.submit(trial.lazy, fleet.client)
    trial.check(job)
    assert job.progress().recomputed > 0


def test_an_unwritable_store_fails_the_job_and_stays_resumable(fleet, trial, tmp_path):
    fleet.add()
    store = tmp_path / "o.zarr"
    job = sidr.submit(trial.lazy, fleet.client, to=store, paused=True)
    obstacle = store / "v" / "6.0"
    obstacle.mkdir()  # a folder where the block's file must go
    job.resume()
    with pytest.raises(OSError, match=r"o\.zarr"):
        job.result(PATIENCE)
    assert not sidr.is_complete(store)
    obstacle.rmdir()
    before = len(trial.reads())
    trial.check(sidr.submit(trial.lazy, fleet.client, to=store, resume=True))
    assert min(trial.reads()[before:]) > 10
    xr.testing.assert_allclose(xr.open_zarr(store, consolidated=False).v.load(), trial.expected)
