"""Jobs on real processes: command-line clusters, kill -9, batch systems and plain scripts."""

import gc
import json
import subprocess
import textwrap
from pathlib import Path

import pytest
import xarray as xr
from distributed import Client

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE, Trial, local_client, wait_for

ROOT = Path(__file__).resolve().parents[3]
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def load_the_kernels():
    cells = xr.DataArray([[1.0, 2.0]] * 4).chunk(1)
    sidr.query(cells, dim_0=4).mean().compute(scheduler="sync")


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_six_kills_of_one_of_two_command_line_workers(start, make_trial, tmp_path, zarr_format):
    trial, file = make_trial(280, seconds=0.02), tmp_path / "scheduler.json"
    shared = ["--scheduler-file", file, *LOOPBACK]
    start("-m", "dask", "scheduler", "--port", 0, "--preload", "dask_sidr.preload", *shared)
    options = ["--nthreads", 1, "--no-nanny", *shared]
    workers = [start("-m", "dask", "worker", "--name", name, *options) for name in range(2)]

    def address_of(name):
        known = client.scheduler_info()["workers"].items()
        return next((address for address, info in known if info["name"] == name), None)

    wait_for(lambda: file.exists() and file.read_text().endswith("}"))
    with Client(json.loads(file.read_text())["address"], set_as_default=False) as client:
        assert client.run_on_scheduler(lambda dask_scheduler: "sidr" in dask_scheduler.plugins)
        job = sidr.submit(
            trial.lazy, client, to=tmp_path / "o.zarr", paused=True, zarr_format=zarr_format
        )
        for name in range(1, 7):
            victim = wait_for(lambda: address_of(name))  # noqa: B023
            client.run(load_the_kernels)  # or the other worker would do the job meanwhile
            job.resume()
            wait_for(lambda: trial.reads_by_worker()[victim] >= 5)  # noqa: B023
            workers[name].kill()
            job.pause()  # or the other worker would finish before the next one has started
            if name < 6:
                workers.append(start("-m", "dask", "worker", "--name", name + 1, *options))
        assert job.progress().keyblocks_done < 100
        job.resume()
        trial.check(job)
    assert 0 < trial.repeated() <= 0.2 * 280


@pytest.mark.slow
def test_client_and_cluster_killed_at_60_percent(start, client, tmp_path):
    script = """
        import pathlib, threading, dask_sidr as sidr
        from dask_sidr.cluster.client.embedded import embedded_client
        from tests.cluster.trial import Trial

        trial = Trial(pathlib.Path("reads.log").resolve())
        trial.on_read(lambda chunk: len(trial.reads()) > 170 and threading.Event().wait())
        sidr.submit(trial.lazy, embedded_client(2), to="o.zarr").result()
    """
    trial = Trial(tmp_path.resolve() / "reads.log")
    process = start("-c", textwrap.dedent(script))
    wait_for(lambda: len(trial.reads()) >= 168)
    process.kill()
    process.wait()
    assert not sidr.is_complete("o.zarr")
    trial.check(sidr.submit(trial.lazy, client, to="o.zarr", resume=True))
    assert sidr.is_complete("o.zarr")
    assert trial.repeated() <= 0.15 * 280


def test_a_script_with_no_client_and_no_main_guard(start, tmp_path):
    script = """
        import dask, distributed, numpy as np, psutil, xarray as xr, dask_sidr as sidr

        sums = sidr.query(xr.DataArray(np.arange(6), dims="x", name="v"), x=2).sum()
        print(sidr.submit(sums).result().values)
        try:
            distributed.default_client()
        except ValueError:
            print(dask.base.get_scheduler(collections=[sums.data]).__module__)
        print({c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"})
        unfinished = sidr.submit(sums, to="unfinished.nc", paused=True)
    """
    Path("script.py").write_text(textwrap.dedent(script))
    process = start("script.py", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.communicate(timeout=PATIENCE) == ("[1 5 9]\ndask.threaded\n{'127.0.0.1'}\n", "")
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.slow
def test_a_local_cluster_of_processes_scales_down_without_repeating_a_read(make_trial):
    trial = make_trial(56, seconds=0.05)
    with local_client(2, processes=True) as client:
        job = sidr.submit(trial.lazy, client)
        wait_for(lambda: len(trial.reads_by_worker()) == 2)
        client.cluster.scale(1)
        trial.check(job)
    assert trial.repeated() == 0


# dask-jobqueue never waits for the processes of its local jobs.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.slow
def test_a_batch_system_whose_jobs_hold_several_workers(start, make_trial, tmp_path):
    local = pytest.importorskip("dask_jobqueue.local")
    trial = make_trial(84, seconds=0.05)
    with (
        local.LocalCluster(
            cores=2,
            processes=2,
            memory="2GB",
            nanny=True,
            local_directory=str(tmp_path),
            worker_extra_args=LOOPBACK,
            scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        job = sidr.submit(trial.lazy, client, to=tmp_path / "o.zarr")
        assert job.progress().status == "waiting"
        cluster.scale(jobs=1)
        wait_for(lambda: len(trial.reads()) > 10)
        cluster.scale(jobs=0)
        wait_for(lambda: not cluster.workers and job.progress().status == "waiting")
        cluster.scale(jobs=1)
        xr.testing.assert_allclose(job.result(PATIENCE).load(), trial.expected)
    gc.collect()
    assert trial.repeated() == 0
