"""The handle: streaming, steering, waiting and ending."""

import gc
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from distributed import Client

import dask_sidr as sidr
from dask_sidr.cluster.client import runner, views
from tests.cluster.trial import PATIENCE, local_client, plugin_of, wait_for


def is_final(job, block):
    return bool(job.partial()[block].notnull().all())


def pause_while_held(job, turnstile):
    """Pause with reads on the workers, and check that the call waits for them."""
    with ThreadPoolExecutor(1) as pool:
        pausing = pool.submit(job.pause)
        wait_for(lambda: job.progress().status == "paused")
        assert not pausing.done()
        turnstile.allow()
        pausing.result(PATIENCE)


def test_steering_the_280_chunk_job(client, make_trial, turnstile):
    """Reads beyond the allowed share are held, so a block arrives within it or never."""
    trial = make_trial(280)
    trial.on_read(lambda chunk: (turnstile(), threading.Event().wait(0.05 * slow)))
    slow = True
    turnstile.allow(12)
    job = sidr.submit(trial.lazy, client, first=trial.region(50))
    wait_for(lambda: is_final(job, 50))
    assert len(trial.reads()) <= 0.05 * 280

    wait_for(lambda: turnstile.passed == 12 and turnstile.waiting == 2)
    job.prioritize(**trial.region(80))
    turnstile.allow(16)
    wait_for(lambda: is_final(job, 80))
    assert len(trial.reads()) - 14 <= 0.06 * 280

    wait_for(lambda: turnstile.passed == 28 and turnstile.waiting == 2)
    slow = False
    pause_while_held(job, turnstile)
    reads, progress = trial.reads(), job.progress()
    client.gather(client.map(abs, range(50)))  # gives the scheduler and the workers their turns
    assert (trial.reads(), job.progress()) == (reads, progress)
    assert progress.keyblocks_done == job.partial().notnull().all("y").sum() < 100

    job.resume()
    blocks = list(job.as_completed())
    assert sorted(block.index["t"].start for block in blocks) == list(range(100))
    for block in blocks:
        xr.testing.assert_identical(block.data, job.result().isel(block.index))
    trial.check(job)
    assert sorted(trial.reads()) == list(range(280))
    progress = job.progress()
    assert (progress.status, progress.keyblocks_done, progress.recomputed) == ("done", 100, 0)
    assert progress.splits_done == progress.splits_total == sidr.explain(trial.lazy).n_splits


def test_a_command_sent_before_the_graph_arrives_takes_effect(client, trial):
    job = sidr.submit(trial.lazy, client, paused=True, first=trial.region(3))
    job.prioritize(trial.region(7))
    assert (job.progress().status, job.progress().eta, trial.reads()) == ("paused", None, [])
    assert job.partial().isnull().all()
    job.resume()
    trial.check(job)
    assert trial.reads()[0] in trial.cone(7)


def test_progress_has_an_eta_once_tasks_have_been_timed(client, make_trial, turnstile):
    trial = make_trial(28, seconds=0.02)
    trial.on_read(turnstile)
    job = sidr.submit(trial.lazy, client)
    assert (job.progress().eta, job.progress().workers) == (None, 2)
    turnstile.allow(8)
    assert wait_for(lambda: job.progress().eta) >= 20 * 0.02 / 2
    turnstile.allow()
    trial.check(job)


@pytest.mark.parametrize("at_once", [True, False])
def test_cancel_starts_nothing_more(client, trial, turnstile, at_once):
    trial.on_read(turnstile)
    job = sidr.submit(trial.lazy, client)
    wait_for(lambda: at_once or turnstile.waiting == 2)
    job.cancel()
    assert job.progress().status == "cancelled"
    with pytest.raises(CancelledError):
        job.result()
    with pytest.raises(CancelledError):
        list(job.as_completed())
    wait_for(lambda: not plugin_of(client)._gate.keys)
    assert len(trial.reads()) <= 2
    for harmless in job.pause, job.resume, job.cancel:
        harmless()


def test_a_cancelled_query_can_be_submitted_again_at_once(client, trial):
    sidr.submit(trial.lazy, client, paused=True).cancel()
    trial.check(sidr.submit(trial.lazy, client))


def test_a_task_that_raises_fails_the_job_with_its_exception(client, make_trial):
    trial = make_trial(280)
    trial.on_read(lambda chunk: 1 / (chunk - 5))
    job = sidr.submit(trial.lazy, client)
    with pytest.raises(ZeroDivisionError):
        job.result(PATIENCE)
    with pytest.raises(ZeroDivisionError):
        list(job.as_completed())
    assert job.progress().status == "failed"
    assert len(trial.reads()) < 140


def test_the_timeout_of_result_only_ends_the_wait(client, trial):
    job = sidr.submit(trial.lazy, client, paused=True)
    with pytest.raises(TimeoutError, match="paused: 0/10 blocks"):
        job.result(timeout=0.01)
    job.resume()
    trial.check(job)


def test_the_timeout_of_a_job_does_not_count_pauses(client, trial, turnstile):
    trial.on_read(turnstile)
    job = sidr.submit(trial.lazy, client, paused=True, timeout=0.2)
    with pytest.raises(TimeoutError, match="it goes on"):
        job.result(timeout=0.5)
    job.resume()
    with pytest.raises(TimeoutError, match=r"within timeout=0\.2") as caught:
        job.result(PATIENCE)
    assert isinstance(caught.value, sidr.SidrError)
    assert job.progress().status == "failed"


def test_a_job_without_workers_says_so_and_starts_on_the_first(trial, caplog, monkeypatch):
    monkeypatch.setattr(runner, "QUIET_SECONDS", 0.0)
    with local_client(0) as client:
        job = sidr.submit(trial.lazy, client)
        assert (job.progress().status, job.progress().workers) == ("waiting", 0)
        assert "waiting for workers" in repr(job)
        wait_for(lambda: "no running workers" in caplog.text)
        client.cluster.scale(1)
        trial.check(job)


def test_dropping_the_handle_cancels_only_a_job_without_an_output(client, make_trial, tmp_path):
    sidr.submit(make_trial(28).lazy, client, paused=True)
    kept = sidr.submit(make_trial(28).lazy, client, paused=True, to=tmp_path / "o.zarr").id
    gc.collect()
    wait_for(lambda: [job.id for job in sidr.jobs(client)] == [kept])
    sidr.jobs(client)[0].resume()
    wait_for(lambda: sidr.is_complete(tmp_path / "o.zarr"))


def test_a_job_ends_with_its_client(client, trial):
    with Client(client.scheduler.address, set_as_default=False) as owner:
        job = sidr.submit(trial.lazy, owner, paused=True)
        (seen,) = sidr.jobs(client)
        assert seen.progress().status == "paused"
    with pytest.raises(CancelledError):
        job.result(PATIENCE)
    wait_for(lambda: seen.progress().status == "cancelled")
    assert (job.progress().status, trial.reads()) == ("cancelled", [])


def test_another_client_watches_and_steers(client, make_trial, turnstile):
    trial = make_trial(56)
    trial.on_read(turnstile)
    job = sidr.submit(trial.lazy, client, paused=True)
    with Client(client.scheduler.address, set_as_default=False) as other:
        (seen,) = sidr.jobs(other)
        assert (seen.id, seen.progress()) == (job.id, job.progress())
        with pytest.raises(sidr.SidrError, match="matches nothing"):
            seen.prioritize(t=-1)
        with pytest.raises(sidr.SidrError, match="only watch and steer"):
            seen.result()
        seen.prioritize(trial.region(6))
        seen.resume()
        wait_for(lambda: turnstile.waiting == 2)
        assert set(trial.reads()) <= trial.cone(6)
        pause_while_held(seen, turnstile)
        seen.cancel()
        with pytest.raises(CancelledError):
            job.result(PATIENCE)
        assert (seen.progress().status, sidr.jobs(other)) == ("cancelled", [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"first": {"t": -5}}, "matches nothing"),
        ({"first": {"time": 0}}, "not a dimension"),
        ({"timeout": 0}, "not positive"),
        ({"timeout": "1h"}, "not a number"),
        ({"client": "tcp://127.0.0.1:8786"}, r"Client\(address\)"),
        ({"result": np.zeros(3)}, "is a ndarray"),
        ({"result": xr.DataArray([1.0])}, "not backed by Dask"),
    ],
)
def test_refusals_come_before_any_work_or_output(client, trial, tmp_path, arguments, words):
    with pytest.raises(sidr.SidrError, match=words):
        sidr.submit(**{"result": trial.lazy, "client": client, **arguments}, to=tmp_path / "o.zarr")
    assert not trial.reads()
    assert not (tmp_path / "o.zarr").exists()


def test_the_current_client_is_used(client, trial):
    with client.as_current():
        job = sidr.submit(trial.lazy)
    trial.check(job)
    assert set(trial.reads_by_worker()) <= set(client.nthreads())


def test_views(client, trial):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    job = sidr.submit(trial.lazy, client, paused=True)
    assert '<progress value="0" max="10">' in job._repr_html_()
    assert job.plot().get_title().startswith("paused")
    job.resume()
    np.testing.assert_array_equal(job.result(PATIENCE), job.plot().collections[0].get_array())
    pyplot.close("all")


def test_the_largest_variable_of_a_tree_is_drawn():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    leaf = xr.Dataset({"v": ("x", [4.0, 6.0])})
    tree = xr.DataTree.from_dict({"/": xr.Dataset({"n": 1}, {"x": [10, 20]}), "/a": leaf})
    (line,) = views.draw(tree, "title", None).lines
    assert line.get_xydata().tolist() == [[10, 4], [20, 6]]
    pyplot.close("all")


@pytest.mark.parametrize("ndim", range(4))
def test_results_of_any_shape_can_be_drawn(ndim):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    coords = {"time": xr.date_range("2000", periods=2, calendar="noleap"), "season": ["a", "b"]}
    array = xr.DataArray(np.ones((2, 2, 2)), coords, ("time", "season", "x"), name="v")
    ax = views.draw(array[(0,) * (3 - ndim)].to_dataset(), "title", None)
    assert ax.lines or ax.collections
    pyplot.close("all")
