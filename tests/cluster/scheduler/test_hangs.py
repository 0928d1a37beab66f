"""Processes that are frozen with SIGSTOP, workers that are only busy, and tasks that never end."""

import contextlib
import ctypes
import os
import signal
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client, get_worker

import dask_sidr as sidr
from dask_sidr.cluster.policy.silence import Silence
from dask_sidr.errors import SidrTimeoutError
from tests.cluster.client.test_deployments import LOOPBACK, load_the_kernels
from tests.cluster.trial import PATIENCE, local_client, wait_for

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")

SOON = 15
CELLS = np.random.default_rng(0).normal(size=(24, 3))


def soon(function, *arguments):
    """Fails, instead of hanging, if the call does not return."""
    pool = ThreadPoolExecutor(1)
    call = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    call.exception(SOON)
    return call.result()


def freeze_once(marker):
    """Stop the first worker that gets here, and leave its process id in the marker."""
    with contextlib.suppress(FileExistsError):
        os.symlink(str(os.getpid()), marker)
        os.kill(os.getpid(), signal.SIGSTOP)


def trap(dask_worker, moment, marker):
    """Make a worker freeze as it is asked for data, or as it is about to store a block."""
    get_data, replace = dask_worker.handlers["get_data"], os.replace

    async def asked(comm, keys, who=None, **options):
        if moment == ("transfer" if who else "fetch"):
            freeze_once(marker)
        return await get_data(comm, keys, who, **options)

    def store(source, target, **options):
        if moment == "write" and ".zarr" in str(target):
            freeze_once(marker)
        replace(source, target, **options)

    dask_worker.handlers["get_data"], os.replace = asked, store


def read(moment, marker, block_id=None):
    if moment == "compute" and block_id[0] >= 6:
        freeze_once(marker)
    time.sleep(0.02)
    return CELLS[2 * block_id[0] : 2 * block_id[0] + 2]


@pytest.fixture(scope="module")
def processes(quiet_workers):
    with dask.config.set({"sidr.silence-timeout": "2s"}), local_client(processes=True) as client:
        client.run(load_the_kernels)
        yield client


@pytest.fixture
def frozen(processes, tmp_path):
    """Submits a job in which one worker freezes, and returns it with a function that wakes that."""
    marker = tmp_path / "frozen"

    def wake():
        os.kill(int(os.readlink(marker)), signal.SIGCONT)
        soon(processes.run, os.getpid)

    def submit(moment, **options):
        processes.run(trap, moment=moment, marker=str(marker))
        data = da.map_blocks(read, moment, str(marker), chunks=((2,) * 12, (3,)), meta=CELLS[:0])
        # Every block needs many chunks, so that some must travel between the workers.
        means = sidr.query(xr.DataArray(data, dims=("t", "y"), name="v"), t=6, keyblocks=4).mean()
        lazy = means + means.sum("t") if moment == "transfer" else means
        job = sidr.submit(lazy.rename("v"), processes, **options)
        wait_for(marker.is_symlink)
        return job, wake

    yield submit
    wake()
    wait_for(lambda: not processes.cluster.scheduler.tasks)
    wait_for(lambda: not processes.cluster.scheduler.plugins["sidr"]._dispatcher.silence.silent)
    assert len(processes.nthreads()) == 2


def expected(moment):
    means = CELLS.reshape(4, 6, 3).mean(1)
    return means + means.sum(0) if moment == "transfer" else means


@pytest.mark.parametrize(
    "moment",
    ["compute", *(pytest.param(m, marks=pytest.mark.slow) for m in ("fetch", "transfer", "write"))],
)
def test_the_healthy_worker_finishes_the_job(frozen, moment, tmp_path):
    to = tmp_path / "o.zarr" if moment == "write" else None
    job, wake = frozen(moment, to=to)
    assert len(soon(list, job.as_completed())) == job.progress().keyblocks_total
    np.testing.assert_allclose(job.result(), expected(moment))
    wake()
    np.testing.assert_allclose(job.result(), expected(moment))
    assert to is None or sidr.is_complete(to)


@pytest.mark.parametrize("moment", ["fetch", pytest.param("write", marks=pytest.mark.slow)])
def test_cancel_does_not_wait_for_a_frozen_worker(frozen, moment, tmp_path):
    with dask.config.set({"sidr.silence-timeout": "1h"}):
        job, _ = frozen(moment, to=tmp_path / "o.zarr" if moment == "write" else None)
        with pytest.raises(SidrTimeoutError, match="it goes on"):
            soon(job.result, 0.3)
        soon(job.cancel)
    with pytest.raises(CancelledError):
        job.result()


@pytest.mark.slow
def test_the_timeout_acts_during_a_fetch_from_a_frozen_worker(frozen):
    with dask.config.set({"sidr.silence-timeout": "1h"}):
        job, _ = frozen("fetch", timeout=2)
        with pytest.raises(SidrTimeoutError, match="within timeout=2"):
            soon(job.result)


@pytest.mark.slow
def test_pause_beside_a_frozen_worker_that_wakes_before_the_end(frozen):
    job, wake = frozen("fetch")
    soon(job.pause)
    assert (job.progress().status, job.progress().workers) == ("paused", 1)
    wake()
    wait_for(lambda: job.progress().workers == 2)
    job.resume()
    np.testing.assert_allclose(job.result(PATIENCE), expected("fetch"))


def hold_the_gil(log, block_id=None):
    if block_id[0] == 1:
        with open(log, "a") as file:
            file.write(f"{get_worker().address}\n")
        ctypes.PyDLL(None).sleep(3)
    return np.ones(2)


@pytest.mark.slow
def test_a_task_that_silences_each_worker_in_turn_still_finishes(processes, tmp_path):
    data = da.map_blocks(hold_the_gil, str(tmp_path / "log"), chunks=((2, 2),), meta=np.ones(0))
    job = sidr.submit(sidr.query(xr.DataArray(data, dims="x"), x=4).sum(), processes)
    assert job.result(PATIENCE).values.tolist() == [4]
    assert len((tmp_path / "log").read_text().split()) <= 2
    assert len(processes.nthreads()) == 2


@pytest.mark.slow
def test_a_frozen_worker_can_be_retired_even_if_it_is_the_last(make_trial):
    with dask.config.set({"sidr.silence-timeout": "2s"}), local_client(processes=True) as client:
        client.run(load_the_kernels)
        for last, (address, process) in enumerate(client.run(os.getpid).items()):
            trial = make_trial(56, seconds=0.03)
            job = sidr.submit(trial.lazy, client)
            wait_for(lambda: trial.reads_by_worker()[address] >= 4)  # noqa: B023
            os.kill(process, signal.SIGSTOP)
            try:
                assert list(soon(client.retire_workers, [address])) == [address]
                soon(job.cancel) if last else trial.check(job)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGCONT)


def test_a_stalled_scheduler_does_not_take_its_workers_for_silent():
    silence = Silence()
    for now in (0, 100):
        silence.look({"a": 0.0}, now, limit=2)
    assert not silence.silent
    for step in range(20):
        silence.look({"a": 0.0, "b": step}, 100 + step / 10, limit=2)
    assert silence.silent == {"a"}


@pytest.mark.slow
def test_pause_and_cancel_with_a_task_that_never_returns(trial, turnstile, tmp_path, caplog):
    trial.on_read(turnstile)
    with local_client(1) as client, dask.config.set({"sidr.pause-timeout": "1.5s"}):
        job = sidr.submit(trial.lazy, client, to=tmp_path / "o.zarr")
        wait_for(lambda: turnstile.waiting)
        soon(job.pause)
        assert "1 of its tasks are still running" in caplog.text
        turnstile.allow(1)
        job.pause()
        assert len(trial.reads()) == 1
        job.resume()
        wait_for(lambda: len(trial.reads()) == 2)
        soon(job.cancel)
        turnstile.allow()


@pytest.mark.slow
def test_a_program_ends_beside_a_task_that_never_returns(start):
    script = """if True:
        import pathlib, threading, dask_sidr as sidr
        from tests.cluster.trial import Trial, wait_for

        trial = Trial(pathlib.Path("reads.log").resolve())
        trial.on_read(lambda chunk: threading.Event().wait())
        job = sidr.submit(trial.lazy, to="o.zarr")
        wait_for(trial.reads)
    """
    process = start("-c", script)
    wait_for(lambda: Path("reads.log").exists() and Path("reads.log").read_text())
    assert process.wait(SOON) == 0


@pytest.mark.slow
def test_a_frozen_scheduler(start, trial, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sidr.cluster.client.job.PROGRESS_SECONDS", 0.3)
    monkeypatch.setattr("dask_sidr.cluster.client.runner.CLOSING_SECONDS", 0.3)
    file = tmp_path / "scheduler.json"
    scheduler = start("-m", "dask", "scheduler", "--port", 0, "--scheduler-file", file, *LOOPBACK)
    wait_for(lambda: file.exists() and file.read_text().endswith("}"))
    with Client(scheduler_file=str(file), set_as_default=False) as client:
        job, limited = sidr.submit(trial.lazy, client), sidr.submit(trial.lazy, client, timeout=2)
        scheduler.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(SidrTimeoutError, match="within timeout=2"):
                soon(limited.result)
            assert soon(job.progress).keyblocks_done == 0
            with pytest.raises(SidrTimeoutError, match="it goes on"):
                soon(job.result, 0.3)
            with dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
                for call in (job.resume, lambda: sidr.submit(trial.lazy, client)):
                    with pytest.raises(SidrTimeoutError, match="has not answered"):
                        soon(call)
            soon(job.cancel)
            assert job.progress().status == "cancelled"
        finally:
            scheduler.send_signal(signal.SIGCONT)
        wait_for(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
