"""Held memory follows the cluster, and a store outlives the plan that began it."""

import numpy as np
import pytest
import xarray as xr
from xarray.groupers import TimeResampler

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE, local_client


def record_median(path, **options):
    return sidr.query(sidr.open(path).v, day=..., **options).median()


@pytest.mark.slow
def test_a_larger_cluster_needs_no_scratch(tmp_path):
    path, chunks = tmp_path / "v.zarr", {"day": 10, "y": -1, "x": -1}
    empty = xr.DataArray(np.float32(0)).chunk().expand_dims(day=3650, y=500, x=500).chunk(chunks)
    empty.to_dataset(name="v").to_zarr(path, compute=False, consolidated=False)
    plans = {}
    for limit in "2GiB", "10GiB":
        with local_client(memory_limit=limit) as client, client.as_current():
            room = sum(w["memory_limit"] for w in client.scheduler_info()["workers"].values())
            plans[limit] = sidr.explain(record_median(path))
            given = sidr.explain(record_median(path, memory="256MiB"))
        assert plans[limit].peak_held_bytes <= 0.3 * room
        assert given.peak_held_bytes <= 2**30
    if room < 14 * 2**30:
        pytest.skip("the machine is too small for the larger cluster")
    assert plans["10GiB"].bytes_read == plans["2GiB"].bytes_read == empty.nbytes
    assert plans["10GiB"].bytes_staged == 0 < plans["2GiB"].bytes_staged


def test_a_whole_analysis_resumes_under_another_plan(tmp_path):
    values = np.random.default_rng(0).normal(size=(1461, 4, 6))
    loaded = xr.DataArray(values, {"date": xr.date_range("2001", periods=1461)}, ("date", "y", "x"))
    loaded.to_dataset(name="t").chunk(date=50).to_zarr(tmp_path / "t.zarr", consolidated=False)
    out = tmp_path / "hot.zarr"

    def share_of_hot_days(memory):
        t = sidr.open(tmp_path / "t.zarr").t
        months = sidr.query(t, date=sidr.Cycle("month"), memory=memory)
        hot = t > months.expand(months.quantile(0.9))
        return 100 * sidr.query(hot.rename("share"), date="YS", memory=memory, keyblocks=4).mean()

    with local_client() as client:
        sidr.submit(share_of_hot_days(None), client, to=out).result(PATIENCE)
        (out / "share" / "0.0.0").unlink()
        job = sidr.submit(share_of_hot_days("256KiB"), client, to=out, paused=True)
        assert 0 < job.progress().keyblocks_done == job.progress().keyblocks_total - 1
        job.resume()
        found = job.result(PATIENCE)
    p90 = loaded.groupby("date.month").map(lambda g: g.quantile(0.9, "date"))
    hot = loaded > p90.sel(month=loaded.date.dt.month)
    np.testing.assert_allclose(found, 100 * hot.resample(date="YS").mean())


def test_a_store_is_updated_under_an_equal_resampler(tmp_path):
    days = xr.DataArray(np.ones(59), {"time": xr.date_range("2001", periods=59)}, name="v")
    with local_client() as client:
        for length, rule in (31, TimeResampler("MS")), (59, TimeResampler("MS")):
            sums = sidr.query(days[:length], time=rule).sum()
            found = sidr.submit(sums, client, to=tmp_path / "v.zarr", update=True).result(PATIENCE)
    np.testing.assert_array_equal(found, [31, 28])
