"""The plugin beside Dask's own scheduling, and the ways in which that can go wrong silently."""

import dask
import dask.array
import numpy as np
import pytest
import xarray as xr
from distributed import Client, SchedulerPlugin

import dask_sidr as sidr
from dask_sidr.cluster.scheduler.plugin import SidrPlugin
from dask_sidr.compat import gate
from tests.cluster import trial as trials
from tests.cluster.trial import PATIENCE, local_client, on_scheduler, plugin_of, wait_for


class Watcher(SchedulerPlugin):
    """Records the order in which tasks finish, and the most that were in memory."""

    name = "watcher"

    def __init__(self, scheduler):
        self.scheduler, self.finished, self.peak_results, self.peak_bytes = scheduler, [], 0, 0

    def transition(self, key, start, finish, *args, **kwargs):
        if finish == "memory":
            self.finished.append(key)
            held = {ts for ws in self.scheduler.workers.values() for ts in ws.has_what}
            held = [ts for ts in held if not ts.who_wants]
            self.peak_results = max(self.peak_results, len(held))
            self.peak_bytes = max(self.peak_bytes, sum(ts.nbytes for ts in held))


def watch(client):
    watcher = Watcher(trials.scheduler_of(client))
    on_scheduler(client, lambda scheduler: scheduler.plugins.update(watcher=watcher))
    return watcher


def test_reduces_are_not_starved_and_little_is_held(client, make_trial):
    trial, watcher = make_trial(84), watch(client)
    trial.check(sidr.submit(trial.lazy, client))
    kinds = [dask.utils.key_split(key) for key in watcher.finished]
    assert kinds[: len(kinds) // 2].count("sidr-reduce") >= 9
    assert watcher.peak_results <= 30


@pytest.mark.parametrize("saturation", [1.1, "inf"])
def test_priority_holds_for_reads_that_are_not_root_tasks(trial, saturation):
    log = dask.delayed(str)(trial.log)
    reads = [dask.delayed(trials.read)(log, 0, (chunk,)) for chunk in range(28)]
    data = dask.array.vstack([dask.array.from_delayed(read, (5, 3), float) for read in reads])
    lazy = sidr.query(trial.input.copy(data=data), t=14, keyblocks=10).mean()
    config = {"distributed.scheduler.worker-saturation": saturation}
    with dask.config.set(config), local_client(1) as client:
        trial.check(sidr.submit(lazy, client, first=trial.region(6)))
    assert set(trial.reads()[: len(trial.cone(6))]) == trial.cone(6)


OTHER_WORK = trials.Turnstile()


def other_work(number):
    OTHER_WORK()


def test_a_backlog_of_other_work_and_a_job_take_turns(client, trial):
    """Neither waits for the whole of the other."""
    watcher = watch(client)
    backlog = client.map(other_work, range(1000))
    job = sidr.submit(trial.lazy, client)
    try:
        wait_for(lambda: job.progress() and plugin_of(client)._dispatcher.policy.runs)
        while job.progress().status != "done" and OTHER_WORK.allowed < 600:
            OTHER_WORK.allow(1)
            wait_for(lambda: OTHER_WORK.passed == OTHER_WORK.allowed)
        trial.check(job)
    finally:
        OTHER_WORK.allow()
    assert sum(str(key).startswith("other_work") for key in watcher.finished) > 5
    client.cancel(backlog)


def test_other_work_runs_while_a_job_does(client, make_trial):
    trial = make_trial(280, seconds=0.01)
    job = sidr.submit(trial.lazy, client)
    wait_for(trial.reads)
    assert client.gather(client.map(abs, range(-20, 0))) == list(range(20, 0, -1))
    assert job.progress().keyblocks_done < 80
    job.cancel()


def test_compute_is_not_held_up_by_a_paused_job_with_the_same_tasks(client, trial):
    job = sidr.submit(trial.lazy, client, paused=True)
    job.progress()
    part = client.compute(trial.lazy[:3].data).result(PATIENCE)
    np.testing.assert_allclose(part, trial.expected[:3])
    assert set(trial.reads()) == set(range(9))
    job.resume()
    trial.check(job)


def test_jobs_take_turns(client, make_trial):
    long, short = make_trial(280), make_trial(28)
    jobs = [sidr.submit(trial.lazy, client, paused=True) for trial in (long, short)]
    for job in jobs:
        job.progress()
    for job in jobs:
        job.resume()
    short.check(jobs[1])
    assert 5 < len(long.reads()) < 200
    jobs[0].cancel()


def test_jobs_that_share_tasks_run_them_once_and_end_apart(client, trial):
    with Client(client.scheduler.address, set_as_default=False) as other:
        doomed, twin, kept = (
            sidr.submit(trial.lazy, owner, paused=True) for owner in (client, other, client)
        )
        assert twin.progress().splits_total == kept.progress().splits_total
        doomed.cancel()
        kept.resume()
        trial.check(kept)
        trial.check(twin)
    assert trial.repeated() == 0


def test_removing_the_plugin_hands_the_job_to_dask(trial, turnstile):
    trial.on_read(turnstile)
    with local_client() as client:
        handlers = dict(trials.scheduler_of(client).handlers)
        job = sidr.submit(trial.lazy, client, paused=True)
        job.progress()
        client.unregister_scheduler_plugin("sidr")
        wait_for(lambda: turnstile.waiting == 2)
        assert trials.scheduler_of(client).handlers == handlers
        assert trials.scheduler_of(client).queued
        with pytest.raises(sidr.SidrError, match="plugin failed or was removed"):
            job.pause()
        turnstile.allow()
        trial.check(job)
        assert (job.progress().status, trial.repeated()) == ("done", 0)
        trial.check(sidr.submit(trial.lazy, client))


def test_a_task_that_raises_fails_a_job_that_has_lost_the_plugin(trial):
    trial.on_read(lambda chunk: 1 / (chunk - 5))
    with local_client() as client:
        job = sidr.submit(trial.lazy, client, paused=True)
        job.progress()
        client.unregister_scheduler_plugin("sidr")
        with pytest.raises(ZeroDivisionError):
            job.result(PATIENCE)


def test_a_job_finds_blocks_that_other_work_has_computed(client, trial):
    kept = client.persist(trial.lazy.data, optimize_graph=False)
    client.compute(kept.sum()).result(PATIENCE)
    trial.check(sidr.submit(trial.lazy.copy(data=kept), client))
    assert trial.repeated() == 0


@pytest.mark.parametrize("method", ["capture", "describe", "admit", "keep_alive"])
def test_an_error_in_the_plugin_hands_the_job_to_dask(
    client, trial, tmp_path, monkeypatch, plugin_errors, method
):
    def fail_afterwards(*arguments):
        original(*arguments)
        raise ZeroDivisionError

    original = getattr(gate.Gate, method)
    monkeypatch.setattr(gate.Gate, method, fail_afterwards)
    trial.check(sidr.submit(trial.lazy, client, paused=method != "admit", to=tmp_path / "o.zarr"))
    assert plugin_errors.pop().exc_info[0] is ZeroDivisionError
    plugin_errors.clear()
    assert trial.repeated() == 0


def test_the_timer_covers_missed_wake_ups(client, make_trial, monkeypatch):
    trial = make_trial(14)
    monkeypatch.setattr(SidrPlugin, "_wake", lambda self: None)
    monkeypatch.setattr("dask_sidr.cluster.scheduler.plugin.TICK_SECONDS", 0.01)
    trial.check(sidr.submit(trial.lazy, client))


def test_no_transition_is_started_from_inside_another(client, trial, tmp_path, monkeypatch):
    scheduler, depths, depth = trials.scheduler_of(client), [], [0]
    original = scheduler._transitions

    def counted(*arguments):
        depth[0] += 1
        depths.append(depth[0])
        original(*arguments)
        depth[0] -= 1

    monkeypatch.setattr(scheduler, "_transitions", counted)
    trial.check(sidr.submit(trial.lazy, client, to=tmp_path / "o.zarr"))
    assert set(depths) == {1}


def test_no_workers_timeout_spares_held_tasks(trial):
    with dask.config.set({"distributed.scheduler.no-workers-timeout": "1s"}), local_client() as c:
        job = sidr.submit(trial.lazy, c, paused=True)
        job.progress()
        with pytest.raises(Exception, match="restrictions"):
            c.submit(abs, 1, workers="nobody").result(PATIENCE)
        job.resume()
        trial.check(job)


def test_registering_again_changes_nothing(client, trial):
    job = sidr.submit(trial.lazy, client, paused=True)
    plugin = plugin_of(client)
    client.register_plugin(sidr.SidrPlugin())
    assert plugin_of(client) is plugin
    job.resume()
    trial.check(job)


def test_a_plugin_of_another_version_is_refused(client, trial, monkeypatch):
    monkeypatch.setattr("dask_sidr.cluster.scheduler.plugin.PROTOCOL", 0)
    with pytest.raises(sidr.SidrError, match="same version"):
        sidr.submit(trial.lazy, client)


def test_a_graph_that_the_scheduler_cannot_load_fails_the_job(client, monkeypatch, tmp_path):
    class Unloadable:
        def __call__(self, values):
            return values

        def __reduce__(self):
            return trials.load_only_in_the_main_thread, ()

    data = dask.array.ones(4).map_blocks(Unloadable(), meta=np.empty(0), name="unloadable")
    with pytest.raises(RuntimeError, match="deserialization"):
        sidr.submit(xr.DataArray(data), client).result(PATIENCE)
    with pytest.raises(RuntimeError, match="deserialization"):
        sidr.submit(xr.DataArray(data), client, to=tmp_path / "o.zarr", detach=True)
    monkeypatch.setattr("dask_sidr.cluster.scheduler.commands.PATIENCE_SECONDS", 3600)
    job = sidr.submit(xr.DataArray(data), client)
    job.cancel()  # must not wait for the graph, which will never be taken
    assert job.progress().status in ("cancelled", "failed")


def test_held_data_stays_within_the_workers_memory(turnstile):
    """Every block waits for one stalled read, so without a budget all the others would pile up."""
    trials.HOOKS["slow"] = turnstile
    slow = dask.array.from_delayed(dask.delayed(trials.call_hook)("slow"), (), float)
    data = dask.array.ones((40, 12_500), chunks=(1, -1))
    lazy = sidr.query(xr.DataArray(data, dims=("t", "x")), t=1, keyblocks=40).max() + slow
    with local_client() as client:
        for worker in trials.scheduler_of(client).workers.values():
            worker.memory_limit = 10**6
        watcher = watch(client)
        job = sidr.submit(lazy, client)
        policy = plugin_of(client)._dispatcher.policy
        wait_for(
            lambda: on_scheduler(client, lambda _: policy.held_bytes and len(policy.runs) == 1)
        )
        turnstile.allow()
        assert job.result(PATIENCE).min() == 1
    assert 8 * 10**5 <= watcher.peak_bytes <= 2 * 10**6
