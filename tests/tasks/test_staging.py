"""An all-to-all through scratch files gives the right values, and leaves nothing behind."""

import asyncio
import shutil
import threading
from types import SimpleNamespace

import dask
import fsspec
import numpy as np
import pytest
import xarray as xr
from distributed import Client, Event
from distributed.utils_test import async_poll_for

import dask_sidr as sidr
from dask_sidr.tasks import staging
from dask_sidr.tasks.slabs import finish_values
from tests import oracle

DAYS = sidr.Cycle("dayofyear", 5)


@pytest.fixture
def scratch(tmp_path):
    """A scratch folder, with so little memory to hold values in that plans use it."""
    folder = tmp_path / "scratch"
    with dask.config.set({"sidr.scratch": str(folder), "sidr.held-memory": "1kB"}):
        yield folder


def field(seed=0, days=800, shape=(7, 9)):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(days, *shape)).astype("f4")
    values[rng.random(values.shape) < 0.05] = np.nan
    time = xr.date_range("2003-02-01", periods=days)
    return xr.DataArray(values, {"time": time}, ("time", "y", "x"), name="v")


def stored(array, folder, chunks):
    array.to_zarr(folder / "in.zarr", encoding={"v": {"chunks": chunks}}, consolidated=False)
    return sidr.open(folder / "in.zarr").v


def staged_median(array):
    result = sidr.query(array, time=..., memory="150kB").median()
    assert sidr.explain(result).bytes_staged == array.nbytes
    return result


@pytest.mark.parametrize("seed", range(12))
def test_values_are_the_oracles(seed, scratch, tmp_path):
    rng = np.random.default_rng(seed)
    array = field(seed).transpose(*rng.permutation(["time", "y", "x"]))
    lengths = {"time": int(rng.integers(5, 40)), "y": 7, "x": int(rng.choice([4, 9]))}
    lazy = stored(array, tmp_path, [lengths[dim] for dim in array.dims])
    if seed % 3 == 0:
        lazy = array.chunk(lengths)
    if seed % 4 == 1:  # Some days of the year are left with no cell at all.
        keep = {"time": np.flatnonzero(array.time.dt.month % 5), "x": slice(1, None)}
        array, lazy = array.isel(keep), lazy.isel(keep)
    rules = [{"time": ...}, {"time": DAYS}, {"time": ..., "x": sidr.Rolling(3)}][seed // 4]
    result = sidr.query(lazy, **rules, memory="120kB", keyblocks=9).median()
    assert sidr.explain(result).bytes_staged
    expected = oracle.reduction(array, rules, "exact", "median")
    np.testing.assert_allclose(result.compute(scheduler="sync").values, expected, rtol=1e-6)
    assert not list(scratch.iterdir())


def test_tasks_grow_with_splits_and_keyblocks_and_not_with_their_product(scratch):
    result = staged_median(field().chunk(time=10))
    plan = sidr.explain(result)
    assert min(plan.n_splits, plan.n_keyblocks) > 2
    (graph,) = (dict(each.dask) for each in dask.optimize(result.data))
    assert len(graph) <= 80 + plan.n_splits + plan.n_keyblocks + 2


@pytest.mark.parametrize(
    "scheduler", ["threads", pytest.param("processes", marks=pytest.mark.slow)]
)
def test_local_schedulers(scheduler, scratch, tmp_path):
    result = staged_median(stored(field(), tmp_path, (10, 7, 9)))
    for _ in range(1 if scheduler == "processes" else 2):
        xr.testing.assert_allclose(result.compute(scheduler=scheduler), field().median("time"))
        assert not list(scratch.iterdir())


def test_a_url_serves_as_scratch(scratch):
    with dask.config.set({"sidr.scratch": "memory://somewhere/scratch"}):
        result = staged_median(field().chunk(time=10))
        xr.testing.assert_allclose(result.compute(), field().median("time"))
    assert not fsspec.filesystem("memory").find("/somewhere")


def test_no_scratch_is_used_once_it_is_turned_off(scratch):
    with dask.config.set({"sidr.scratch": False}):
        result = sidr.query(field().chunk(time=10), time=..., memory="150kB").median()
        assert not sidr.explain(result, n_workers=4).bytes_staged
        xr.testing.assert_allclose(result.compute(), field().median("time"))


def fails_once_files_exist(block, scratch):
    if list(scratch.glob("*/*.0")):
        raise ZeroDivisionError
    return block


def test_a_failure_leaves_no_files(scratch):
    array = field().chunk(time=10)
    failing = array.data.map_blocks(fails_once_files_exist, scratch, dtype="f4")
    result = staged_median(array.copy(data=failing))
    with pytest.raises(ZeroDivisionError) as failure:
        result.compute(scheduler="sync")
    assert failure.tb and not list(scratch.iterdir())


def test_a_disk_without_room_is_refused_before_anything_is_written(scratch, monkeypatch):
    result = staged_median(field().chunk(time=10))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"196.88 kiB .* only 0.98 kiB is free.*sidr\.scratch"):
        result.compute()
    assert not list(scratch.iterdir())


def two_workers():
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, threads_per_worker=2, processes=False, **local)


def held_at_the_end(block, block_id=None):
    if block_id[0] == 79:
        Event("reached").set()
        Event("go").wait()
    return block


def held_median():
    array = field().chunk(time=10)
    return staged_median(array.copy(data=array.data.map_blocks(held_at_the_end, dtype="f4")))


@pytest.mark.parametrize("ending", ["finish", "cancel", "close a worker"])
def test_a_cluster_leaves_no_files_however_it_ends(ending, scratch):
    with two_workers() as client:
        future = client.compute(held_median())
        # The held task is Dask's own, so it may start before the one that makes the folder.
        client.sync(async_poll_for, lambda: any(scratch.glob("*")), timeout=20)
        assert Event("reached").wait(30) and list(scratch.iterdir())
        if ending == "cancel":
            future.cancel()
        Event("go").set()
        if ending == "close a worker":
            client.sync(client.cluster.workers[0].close)
        if ending != "cancel":
            xr.testing.assert_allclose(future.result(), field().median("time"))
        client.sync(async_poll_for, lambda: not list(scratch.iterdir()), timeout=20)


@pytest.mark.parametrize("output", [None, "out.zarr"])
def test_submit(output, scratch, tmp_path):
    with two_workers() as client:
        result = staged_median(stored(field(), tmp_path, (10, 7, 9)))
        job = sidr.submit(result, to=output and tmp_path / output)
        found = job.result()
        np.testing.assert_allclose(found, field().median("time"), 1e-6)
        client.sync(async_poll_for, lambda: not list(scratch.iterdir()), timeout=20)


@pytest.mark.parametrize("leaving", ["retire", "die"])
def test_workers_that_leave_midway_repeat_no_read(leaving, scratch, tmp_path, monkeypatch):
    reads, read_pieces = [], staging.read_pieces
    reached, go = threading.Event(), threading.Event()

    def counted(split, chunks):
        reads.append(split.segments[0].bounds)
        return read_pieces(split, chunks)

    def held(*arguments):
        reached.set()
        assert go.wait(60)
        return finish_values(*arguments)

    monkeypatch.setattr(staging, "read_pieces", counted)
    monkeypatch.setattr(staging, "finish_values", held)
    with two_workers() as client:
        job = sidr.submit(staged_median(stored(field(), tmp_path, (10, 7, 9))))
        assert reached.wait(60)
        n_reads, worker = len(reads), client.cluster.workers[0]
        if leaving == "retire":
            gone = client.retire_workers([worker.address], asynchronous=True)
        else:
            gone = worker.close(executor_wait=False)
        left = asyncio.run_coroutine_threadsafe(gone, client.loop.asyncio_loop)
        if leaving == "die":
            left.result(60)
        go.set()
        xr.testing.assert_allclose(job.result(), field().median("time"))
        left.result(60)
    assert len(reads) == n_reads > 2
