"""Jobs that go to the scheduler in waves, with limits so low that small jobs do."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client, SchedulerPlugin

import dask_sidr as sidr
from dask_sidr.cluster.scheduler import waves
from tests.cluster.trial import (
    PATIENCE,
    addresses,
    kill,
    local_client,
    on_scheduler,
    plugin_of,
    scheduler_of,
    wait_for,
)


@pytest.fixture(autouse=True)
def small_waves(monkeypatch):
    for name, value in {"WHOLE_TASKS": 10, "WAVE_TASKS": 8, "AHEAD": 12}.items():
        monkeypatch.setattr(waves, name, value)


class Watcher(SchedulerPlugin):
    """Counts graphs, the most tasks on the scheduler and in memory, and the tasks that ran."""

    def __init__(self):
        self.graphs = self.most = self.most_in_memory = 0
        self.ran = []

    def update_graph(self, scheduler, **_):
        self.scheduler = scheduler
        self.graphs += 1
        self.most = max(self.most, len(scheduler.tasks))

    def transition(self, key, start, finish, *_, **__):
        if (start, finish) == ("processing", "memory"):
            self.ran.append(key)
            held = sum(bool(ts.who_has) for ts in self.scheduler.tasks.values())
            self.most_in_memory = max(self.most_in_memory, held)

    def saw_waves_and_no_repeat(self):
        return self.graphs > 2 and len(self.ran) == len(set(self.ran))


@pytest.fixture
def watcher(client):
    watcher = Watcher()
    on_scheduler(client, lambda scheduler: scheduler.add_plugin(watcher, name="watcher"))
    yield watcher
    on_scheduler(client, lambda scheduler: scheduler.remove_plugin("watcher"))


@pytest.mark.parametrize("to", [None, "out.zarr", "out.nc"])
def test_the_scheduler_has_a_part_of_the_job_and_nothing_runs_twice(
    client, watcher, make_trial, tmp_path, to
):
    trial = make_trial(84)
    job = sidr.submit(trial.lazy, client, to=to and tmp_path / to)
    trial.check(job)
    assert sorted(trial.reads()) == list(range(84))
    assert watcher.saw_waves_and_no_repeat() and watcher.most < len(watcher.ran) / 2
    progress = job.progress()
    assert progress.splits_done == progress.splits_total > 0
    assert (progress.keyblocks_done, progress.recomputed) == (30, 0)


def derived(trial, kind):
    lazy, expected = trial.lazy, trial.expected
    if kind == "rechunked":
        return (lazy - 273.15).chunk(t=3)[1:], (expected - 273.15)[1:]
    if kind == "twins":
        return [xr.Dataset({"a": x, "b": x, "c": x.shift(t=-9) + 1}) for x in (lazy, expected)]
    if kind == "all of it":
        return lazy - lazy.mean("t"), expected - expected.mean("t")
    means = sidr.query(abs(lazy).map_blocks(np.sqrt), t=2, keyblocks=10).mean()
    return means, np.sqrt(abs(expected)).coarsen(t=2).mean()


@pytest.mark.parametrize("kind", ["rechunked", "twins", "all of it", "query"])
def test_steps_after_a_query_go_in_waves_too(client, watcher, make_trial, kind):
    trial = make_trial(56)
    lazy, expected = derived(trial, kind)
    xr.testing.assert_allclose(sidr.submit(lazy, client).result(PATIENCE), expected)
    assert watcher.saw_waves_and_no_repeat() and not trial.repeated()


def test_a_query_on_a_result_does_not_hold_that_result(client, watcher, make_trial):
    trial = make_trial(168)
    lazy = sidr.query(trial.lazy, t=2, keyblocks=30).median()
    found = sidr.submit(lazy, client).result(PATIENCE)
    np.testing.assert_allclose(found, np.median(trial.expected.values.reshape(-1, 2, 3), axis=1))
    assert watcher.saw_waves_and_no_repeat() and watcher.most_in_memory < trial.blocks / 2


def test_stored_variables_share_their_reads_across_waves(client, watcher, tmp_path):
    values = xr.DataArray(np.random.default_rng(0).normal(size=(120, 4)), dims=("t", "x"), name="v")
    values.chunk(t=5).to_zarr(tmp_path / "in.zarr", consolidated=False)
    stored = sidr.open(tmp_path / "in.zarr").v
    means = sidr.query(stored, t=6, keyblocks=20).mean()
    peaks = sidr.query(stored, t=4, keyblocks=30).max().rename(t="u")
    found = sidr.submit(xr.Dataset({"means": means, "peaks": peaks}), client).result(PATIENCE)
    np.testing.assert_allclose(found.means, values.coarsen(t=6).mean())
    np.testing.assert_array_equal(found.peaks, values.coarsen(t=4).max())
    assert watcher.saw_waves_and_no_repeat()


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"to": "out.zarr", "detach": True}, marks=pytest.mark.slow)]
)
def test_the_maps_of_an_all_to_all_go_in_waves(client, watcher, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).normal(size=(600, 400))
    xr.DataArray(values, dims=("t", "x"), name="v").to_zarr(
        "in.zarr", zarr_format=2, encoding={"v": {"chunks": (5, 400)}}
    )
    with dask.config.set({"sidr.scratch": str(tmp_path / "scratch"), "sidr.held-memory": "1kB"}):
        lazy = sidr.query(sidr.open("in.zarr").v, t=..., memory="150kB").median()
        job = sidr.submit(lazy, client, first={"x": 399}, **options)
    np.testing.assert_allclose(job.result(PATIENCE), np.median(values, axis=0))
    n_maps = sum(key[0].startswith("sidr-map") for key in watcher.ran)
    assert 2 * watcher.most < n_maps == job.progress().splits_done
    assert watcher.saw_waves_and_no_repeat()
    wait_for(lambda: not list((tmp_path / "scratch").iterdir()))


@pytest.mark.slow
def test_forgotten_maps_are_not_missed_when_the_worker_that_made_the_folder_dies(tmp_path):
    values = np.random.default_rng(0).normal(size=(600, 400))
    xr.DataArray(values, dims=("t", "x"), name="v").to_zarr(
        path := tmp_path / "in.zarr", zarr_format=2, encoding={"v": {"chunks": (5, 400)}}
    )
    settings = {"sidr.scratch": str(tmp_path / "scratch"), "sidr.held-memory": "1kB"}
    with dask.config.set(settings), local_client() as client:
        job = sidr.submit(sidr.query(sidr.open(path).v, t=..., memory="150kB").median(), client)
        wait_for(lambda: job.progress().splits_done > 20)
        job.pause()
        tasks = list(scheduler_of(client).tasks.values())
        (lease,) = (task for task in tasks if task.key[0].startswith("sidr-scratch"))
        for address in [worker.address for worker in lease.who_has]:
            kill(client, address)
        client.cluster.scale(3)
        job.resume()
        np.testing.assert_allclose(job.result(PATIENCE), np.median(values, axis=0))


def test_the_error_of_a_map_before_a_barrier_is_raised(client, tmp_path):
    xr.DataArray(np.ones((600, 400)), dims=("t", "x"), name="v").to_zarr(
        path := tmp_path / "in.zarr", zarr_format=2, encoding={"v": {"chunks": (5, 400)}}
    )
    (path / "v" / "39.0").write_bytes(b"torn")
    with dask.config.set({"sidr.scratch": str(tmp_path / "scratch"), "sidr.held-memory": "1kB"}):
        job = sidr.submit(sidr.query(sidr.open(path).v, t=..., memory="150kB").median(), client)
    with pytest.raises(OSError, match=r"39\.0"):
        job.result(PATIENCE)
    wait_for(lambda: not list((tmp_path / "scratch").iterdir()))


def test_scratch_files_last_from_the_first_wave_to_the_last(client, watcher, tmp_path):
    values = xr.DataArray(np.random.default_rng(0).normal(size=(400, 120)), dims=("t", "x"))
    with dask.config.set({"sidr.scratch": str(tmp_path), "sidr.held-memory": "1kB"}):
        lazy = sidr.query(values.chunk(t=20), t=..., memory="150kB", keyblocks=40).median()
        found = sidr.submit(lazy, client, paused=True)
    found.resume()
    np.testing.assert_allclose(found.result(PATIENCE), np.median(values.values, axis=0))
    assert any(key[0].startswith("sidr-barrier") for key in watcher.ran)
    assert watcher.saw_waves_and_no_repeat()
    wait_for(lambda: not list(tmp_path.iterdir()))


def test_blocks_that_were_not_sent_can_be_put_first(client, make_trial, turnstile):
    trial = make_trial(84)
    job = sidr.submit(trial.lazy, client, first=trial.region(20), paused=True)
    record = plugin_of(client)._jobs[job.id]
    wait_for(lambda: 0 not in record.unsent)
    assert 29 in record.unsent and not trial.reads()
    job.prioritize(trial.region(29))
    wait_for(lambda: 29 not in record.unsent)
    job.resume()
    starts = [block.index["t"].start for block in job.as_completed()]
    assert {20, 29} <= set(starts[:4]) and trial.reads()[0] in trial.cone(29)
    assert not trial.repeated()
    trial.check(job)


def test_a_cancelled_job_is_resumed_from_its_store(client, make_trial, turnstile, tmp_path):
    trial = make_trial(84)
    trial.on_read(turnstile)
    turnstile.allow(30)
    job = sidr.submit(trial.lazy, client, to=tmp_path / "out.zarr")
    wait_for(lambda: job.progress().keyblocks_done >= 5)
    plugin_of(client)._loop.call_soon_threadsafe(
        lambda: (plugin_of(client)._jobs[job.id].set_state("paused"), turnstile.allow())
    )
    job.pause()
    done, before = job.progress().keyblocks_done, len(trial.reads())
    job.cancel()
    wait_for(lambda: not scheduler_of(client).tasks)
    assert done < 30 and len(trial.reads()) == before
    trial.check(sidr.submit(trial.lazy, client, to=tmp_path / "out.zarr", resume=True))
    assert len(trial.reads()) - before <= 84 - 2 * done


def test_a_detached_job_is_fed_after_its_client_has_gone(client, watcher, make_trial, tmp_path):
    trial = make_trial(56)
    with Client(client.scheduler.address, set_as_default=False) as other:
        sidr.submit(trial.lazy, other, to=tmp_path / "out.zarr", detach=True, paused=True)
    (job,) = sidr.jobs(client)
    job.resume()
    trial.check(job)
    assert watcher.saw_waves_and_no_repeat()


def test_the_error_of_a_late_wave_is_raised(client, make_trial):
    trial = make_trial(56)
    trial.on_read(lambda chunk: 1 / (chunk - 50))
    with pytest.raises(ZeroDivisionError):
        sidr.submit(trial.lazy, client).result(PATIENCE)


def test_a_persisted_input_goes_whole(client, watcher):
    values = client.persist(da.arange(60, chunks=2))
    job = sidr.submit(xr.DataArray(values + 1), client)
    np.testing.assert_array_equal(job.result(PATIENCE), np.arange(1, 61))
    assert watcher.graphs == 2


def test_unsent_tasks_count_for_the_adaptive_target_and_a_worker_may_die(make_trial, turnstile):
    trial = make_trial(84)
    trial.on_read(turnstile)
    with local_client() as client:
        job = sidr.submit(trial.lazy, client)
        wait_for(lambda: turnstile.waiting == 2)
        target = client.sync(client.scheduler.adaptive_target, target_duration=0.5)
        assert target > 84 > len(scheduler_of(client).tasks)
        turnstile.allow(40)
        wait_for(lambda: turnstile.passed == 40)
        kill(client, addresses(client)[0])
        turnstile.allow()
        trial.check(job)
