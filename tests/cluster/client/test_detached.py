"""Jobs that run with no client, and what a later client can do with them."""

import json
import textwrap
from concurrent.futures import CancelledError

import pytest
import xarray as xr
from distributed import Client

import dask_sidr as sidr
from dask_sidr.cluster.scheduler import plugin
from tests.cli.conftest import ds, sh  # noqa: F401
from tests.cluster.trial import (
    PATIENCE,
    Trial,
    addresses,
    local_client,
    plugin_of,
    scheduler_of,
    wait_for,
)


def another(client):
    return Client(scheduler_of(client).address, set_as_default=False)


def leave(client, lazy, to, **options):
    """Submits from a client that is gone when this returns."""
    with another(client) as submitter:
        return sidr.submit(lazy, submitter, to=to, detach=True, **options).id


def find(client, id):
    return next(job for job in sidr.jobs(client, ended=True) if job.id == id)


@pytest.mark.slow
def test_a_killed_client_and_workers_that_come_and_go(start, turnstile, tmp_path):
    script = """
        import os, pathlib, sys, dask_sidr as sidr
        from distributed import Client
        from tests.cluster.trial import Trial

        trial = Trial(pathlib.Path("reads.log").resolve())
        sidr.submit(trial.lazy, Client(sys.argv[1]), to="o.zarr", detach=True)
        os.kill(os.getpid(), 9)
    """
    trial = Trial(tmp_path.resolve() / "reads.log")
    trial.on_read(turnstile)
    with local_client(1) as client:
        assert start("-c", textwrap.dedent(script), scheduler_of(client).address).wait() == -9
        for workers in (3, 1, 2):
            turnstile.allow(60)
            wait_for(lambda: turnstile.passed == turnstile.allowed)
            before = addresses(client)
            if workers < len(before):
                turnstile.allow(20)
                client.retire_workers(before[workers:], close_workers=True)
            else:
                client.cluster.scale(len(client.cluster.workers) + workers - len(before))
            wait_for(lambda: len(addresses(client)) == workers)  # noqa: B023
        assert not sidr.is_complete("o.zarr")
        turnstile.allow()
        wait_for(lambda: sidr.is_complete("o.zarr"))
        wait_for(lambda: not scheduler_of(client).tasks)
    xr.testing.assert_allclose(xr.load_dataset("o.zarr").v, trial.expected)
    assert sorted(trial.reads()) == list(range(trial.chunks))
    assert len(trial.reads_by_worker()) > 2


def test_a_later_client_steers_and_waits(client, make_trial, turnstile, tmp_path):
    trial = make_trial(140)
    id = leave(client, trial.lazy, tmp_path / "o.zarr", paused=True)
    trial.on_read(turnstile)
    [job] = sidr.jobs(client)
    assert (job.id, job.progress().status) == (id, "paused")
    job.prioritize(trial.region(40))
    job.resume()
    turnstile.allow(len(trial.cone(40)) + 2)
    first = next(iter(job.as_completed()))
    xr.testing.assert_allclose(first.data.load(), trial.expected[40:41])
    with pytest.raises(TimeoutError):
        job.result(0.01)
    turnstile.allow()
    trial.check(job)
    assert not sidr.jobs(client)
    trial.check(find(client, id))
    assert not trial.repeated()


def test_a_later_client_sees_why_it_failed_and_can_resume(client, trial, tmp_path):
    def fail(chunk):
        if chunk == 20:
            raise KeyError("no such tape")

    trial.on_read(fail)
    id = leave(client, trial.lazy, tmp_path / "o.zarr")
    with pytest.raises(KeyError, match="no such tape"):
        find(client, id).result(PATIENCE)
    assert find(client, id).progress().status == "failed"
    assert not sidr.is_complete(tmp_path / "o.zarr")
    trial.on_read(lambda chunk: None)
    again = find(client, leave(client, trial.lazy, tmp_path / "o.zarr", resume=True))
    trial.check(again)
    assert again.progress().splits_total < trial.chunks


def test_cancel_and_timeout(client, trial, turnstile, tmp_path):
    job = find(client, leave(client, trial.lazy, tmp_path / "a.zarr", paused=True))
    job.cancel()
    with pytest.raises(CancelledError):
        job.result(PATIENCE)
    trial.on_read(turnstile)
    job = find(client, leave(client, trial.lazy, tmp_path / "b.zarr", timeout=0.05))
    with pytest.raises(TimeoutError, match=r"timeout=0\.05"):
        job.result(PATIENCE)
    turnstile.allow()


def test_it_replaces_an_output_only_when_it_is_whole(client, trial, tmp_path):
    store = tmp_path / "o.zarr"
    sidr.submit(sidr.query(trial.input, t=14).max(), client, to=store).result(PATIENCE)
    old = xr.load_dataset(store)
    job = find(client, leave(client, trial.lazy, store, overwrite=True, paused=True))
    xr.testing.assert_identical(xr.load_dataset(store), old)
    job.resume()
    trial.check(job)
    xr.testing.assert_allclose(xr.load_dataset(store).v, trial.expected)


def test_a_finished_store_and_a_filter(client, trial, tmp_path):
    for _ in range(2):
        trial.check(find(client, leave(client, trial.lazy, tmp_path / "o.zarr", resume=True)))
    assert not trial.repeated()
    hits = sidr.query(trial.input, keyblocks=4).filter(above=1)
    job = find(client, leave(client, hits, tmp_path / "hits.zarr"))
    xr.testing.assert_equal(job.result(PATIENCE).load(), hits.compute(scheduler=client))


def test_ended_jobs_do_not_pile_up(client, trial, tmp_path, monkeypatch):
    monkeypatch.setattr(plugin, "ENDED_DETACHED", 2)
    ids = []
    for number in range(4):
        job = sidr.submit(trial.lazy, client, to=tmp_path / f"{number}.zarr", detach=True)
        trial.check(job)
        ids.append(job.id)
    assert [job.id for job in sidr.jobs(client, ended=True)] == ids[2:]
    assert not any(job.numbers or job.expected for job in plugin_of(client)._known.values())
    assert not any(name.startswith("sidr-job") for name in scheduler_of(client).clients)


@pytest.mark.parametrize("to", [None, "o.nc"])
def test_it_needs_a_zarr_store(client, trial, tmp_path, to):
    with pytest.raises(ValueError, match=r"detach=True.*[zZ]arr"):
        sidr.submit(trial.lazy, client, to=to and tmp_path / to, detach=True)


def test_the_embedded_cluster_is_refused_with_the_way_out(trial, tmp_path):
    with pytest.raises(ValueError, match="dask scheduler"):
        sidr.submit(trial.lazy, to=tmp_path / "o.zarr", detach=True)
    assert not (tmp_path / "o.zarr").exists()


def test_the_command_line(client, ds, sh, tmp_path, monkeypatch):  # noqa: F811
    on = f"--scheduler {scheduler_of(client).address}"
    run = "run tas_*.nc --var tas --op max --over time=MS -o o.zarr --detach"
    assert "--scheduler" in sh(run).output
    with monkeypatch.context() as environment:
        environment.setenv("DASK_SCHEDULER_ADDRESS", scheduler_of(client).address)
        id, url = sh(run).output.split()
    assert sh(f"wait {id[:6]} {on}").exit_code == 0
    assert sidr.is_complete("o.zarr")
    assert (xr.load_dataset("o.zarr").tas == ds.tas.resample(time="MS").max()).all()
    assert url in sh(f"jobs --ended {on}").output
    assert id not in sh(f"jobs {on}").output
    assert url.partition("=")[2] not in json.dumps(xr.load_dataset("o.zarr").attrs)

    lazy = sidr.query(sidr.open("tas_2003.nc").tas, time="MS").mean()
    job = sidr.submit(lazy, client, to="p.zarr", detach=True, paused=True)
    (tmp_path / "tas_2003.nc").unlink()
    job.resume()
    failed = sh(f"wait {on}")
    assert failed.exit_code == 1
    assert "tas_2003.nc" in failed.output
