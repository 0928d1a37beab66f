"""A detached job fails with its cluster, and the embedded cluster serves its own process alone."""

import textwrap
from contextlib import ExitStack

import dask
import pytest
import xarray as xr
from distributed import Client

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE, local_client, on_scheduler, scheduler_of, wait_for


def sums():
    return sidr.query(xr.DataArray([1.0, 2, 3, 4], dims="x", name="v"), x=2).sum()


@pytest.mark.parametrize("detach", [False, True])
def test_a_restart_fails_a_job_and_its_store_resumes(tmp_path, detach):
    with local_client(0) as client:
        job = sidr.submit(sums(), client, to=tmp_path / "o.zarr", detach=detach)
        assert job.progress().status == "waiting"
        client.restart(wait_for_workers=False)
        with pytest.raises(RuntimeError, match=r"failed: .*restarted.*resume"):
            job.result(PATIENCE)
        assert job.progress().status == "failed"
        client.cluster.scale(1)
        again = sidr.submit(sums(), client, to=tmp_path / "o.zarr", detach=True)
        assert again.result(PATIENCE).values.tolist() == [3, 7]


@pytest.mark.parametrize("followed", [False, True])
def test_a_lost_scheduler_fails_a_detached_job(tmp_path, followed):
    with ExitStack() as settings, local_client(0) as owner:
        scheduler = scheduler_of(owner)
        with Client(scheduler.address, set_as_default=False, timeout=1) as client:
            job = sidr.submit(sums(), client, to=tmp_path / "o.zarr", detach=True)
            if followed:
                assert job.partial().isnull().all()
            # Closing the cluster tries to reach its scheduler for this long.
            settings.enter_context(dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}))
            on_scheduler(owner, lambda _: owner.loop.add_callback(scheduler.close))
            wait_for(lambda: client.status != "running")
            with pytest.raises(RuntimeError, match=r"failed.*scheduler was lost.*resumes"):
                job.result(PATIENCE)
            assert job.progress().status == "failed"


def test_the_embedded_cluster_has_one_port_which_serves_only_the_live_page(start, tmp_path):
    script = """
        import http.client, pathlib, urllib.parse, psutil, xarray as xr, dask_sidr as sidr

        job = sidr.submit(sidr.query(xr.DataArray([1, 2], dims="x"), x=2).sum(), paused=True)
        url = urllib.parse.urlsplit(job.url)
        ports = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert ports == [("127.0.0.1", url.port)] and url.hostname == "127.0.0.1", ports

        def status(method, path, **headers):
            connection = http.client.HTTPConnection(url.netloc)
            connection.request(method, path, headers=headers)
            return connection.getresponse().status

        for path in "/info/main/logs.html", "/json/identity.json", "/metrics", "/health":
            assert status("GET", path) == 404, path
        assert status("GET", url.path) == 200
        assert status("POST", f"{url.path}/resume") == 403
        token = {"X-Sidr-Token": url.query.removeprefix("token=")}
        assert status("POST", f"{url.path}/resume", **token) == 200
        pathlib.Path("sum").write_text(str(job.result().values[0]))
    """
    assert start("-c", textwrap.dedent(script)).wait() == 0
    assert (tmp_path / "sum").read_text() == "3"
