"""Workers with little memory finish their jobs, or the jobs fail and say why."""

import sys

import dask
import numpy as np
import psutil
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr import buffers
from dask_sidr.compat import worker
from tests.cluster import trial as trials

MIB = 2**20


def limit_of_shared_pool():
    with buffers.recycling(MIB):
        pass
    return buffers.shared.limit_bytes


@pytest.mark.parametrize(
    ("threads", "limit_mib", "pool_mib"), [(2, 512, 32), (1, 4096, 128), (16, 32768, 1024)]
)
def test_the_shared_pool_follows_the_worker(monkeypatch, threads, limit_mib, pool_mib):
    monkeypatch.setattr(buffers.shared, "limit_bytes", 0)
    monkeypatch.setattr(buffers, "host", lambda: worker.Host(threads, limit_mib * MIB))
    assert limit_of_shared_pool() == pool_mib * MIB


@pytest.mark.parametrize(("used_mib", "keeps"), [(300, True), (400, False)])
def test_a_worker_short_of_memory_keeps_no_idle_blocks(monkeypatch, used_mib, keeps):
    monkeypatch.setattr(buffers, "shared", buffers.Pool(8 * MIB, 2))
    monkeypatch.setattr(buffers, "host", lambda: worker.Host(2, 512 * MIB, used_mib * MIB))
    with buffers.borrow_buffers() as borrowed, buffers.recycling(4 * MIB):
        borrowed.bytes("stored", MIB)
        buffers.empty((MIB,), "u1")
    assert (bool(buffers.shared.idle), any(buffers._left)) == (keeps, keeps)


def test_a_task_sees_the_size_of_its_worker():
    with trials.local_client(1, 3, memory_limit=psutil.virtual_memory().total // 2) as client:
        [limit] = [each["memory_limit"] for each in client.scheduler_info()["workers"].values()]
        host = client.submit(worker.host).result()
    assert host[:2] == (3, limit)
    assert host.used_bytes > 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux unloads pages")
def test_the_compiler_works_after_its_pages_are_unloaded():
    import numba

    def resident_bytes():
        return sum(m.rss for m in psutil.Process().memory_maps() if "libllvmlite" in m.path)

    assert numba.njit(lambda n: n + 1)(1) == 2
    before = resident_bytes()
    worker.unload_compiler()
    assert resident_bytes() < before / 2
    assert numba.njit(lambda n: n * 3)(2) == 6


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.slow
def test_a_job_fails_if_every_worker_stays_paused(trial, tmp_path, detach):
    # These workers live in this process, which is far above their limit.
    with (
        dask.config.set({"sidr.paused-timeout": "300ms"}),
        trials.local_client(memory_limit="20MiB") as client,
    ):
        trials.wait_for(lambda: not trials.scheduler_of(client).running)
        job = sidr.submit(trial.lazy, client, to=tmp_path / "out.zarr", detach=detach)
        with pytest.raises(MemoryError, match=r"paused for lack of memory.*limit of 20\.00 MiB"):
            job.result(timeout=30)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux unloads pages")
def test_a_worker_of_512_mib_compiles_and_finishes(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((1095, 180, 360), "f4")
    coords = {"time": xr.date_range("2001", periods=1095)}
    data = xr.Dataset({"t": (("time", "y", "x"), values)}, coords)
    data.to_zarr(tmp_path / "in.zarr", encoding={"t": {"chunks": (73, 90, 180)}}, zarr_format=2)
    cells, some = sidr.open(tmp_path / "in.zarr").t, data.t[:, ::45, ::45].astype("f8")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    with trials.local_client(1, 2, processes=True, memory_limit="512MiB") as client:
        workers = set(client.nthreads())
        with client.as_current():
            cases = [
                (
                    sidr.query(cells, time=1095).median(),
                    some.median("time").expand_dims("time"),
                ),
                (
                    sidr.query(cells, time=sidr.Rolling(30)).mean(),
                    some.rolling(time=30).mean(),
                ),
                (
                    sidr.query(cells, time="YS").quantile(0.9),
                    some.resample(time="YS").quantile(0.9),
                ),
            ]
        for number, (result, expected) in enumerate(cases):
            written = sidr.submit(result, client, to=tmp_path / f"{number}.zarr").result(
                timeout=120
            )
            np.testing.assert_allclose(written[:, ::45, ::45], expected, rtol=1e-5)
        assert set(client.nthreads()) == workers
