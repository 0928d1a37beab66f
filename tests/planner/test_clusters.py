"""A plan follows the cluster, whether that is real, adaptive or only described."""

import dask
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from distributed import Client, LocalCluster

import dask_sidr as sidr
from dask_sidr.cli.queries import explain
from dask_sidr.cluster.client.size import with_scratch
from dask_sidr.planner.budget import Cluster
from graphs.archives import blank_archive


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("archives")


@pytest.fixture(scope="module")
def era5(folder):
    return blank_archive("era5-daily", folder)


def test_more_threads_get_more_splits_and_take_less_time(era5):
    monthly = sidr.query(era5, time="MS").mean()
    few, many = (sidr.explain(monthly, n_workers=n, threads_per_worker=4) for n in (1, 250))
    assert few.n_splits < 2000 <= many.n_splits
    assert many.seconds < few.seconds / 3


def test_an_adaptive_cluster_with_no_workers_is_planned_at_its_largest(era5):
    options = {"threads_per_worker": 4, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=50, interval="1h")
        assert sidr.explain(sidr.query(era5, time="YS").max()).n_splits >= 400
        assert not client.nthreads()


def test_a_result_that_keeps_time_is_cut_along_time():
    time = xr.date_range("1991", periods=10958)
    data = dask.array.zeros((len(time), 120, 240), dtype="f4", chunks=(100, -1, -1))
    array = xr.DataArray(data, {"time": time}, ("time", "lat", "lon"))
    result = sidr.query(array, time=sidr.Rolling(31), keyblocks=20).quantile(0.9)
    assert len(result.chunksizes["time"]) >= 10


def test_workers_on_other_hosts_have_scratch_only_if_the_user_names_it():
    assert with_scratch(Cluster(4, 2), is_local=False).scratch is None
    with dask.config.set({"sidr.scratch": "s3://bucket/tmp"}):
        assert with_scratch(Cluster(4, 2), is_local=False).scratch == "s3://bucket/tmp"


@pytest.mark.parametrize(
    "name, value", [("n_workers", 0), ("threads_per_worker", 1.5), ("memory_limit", "lots")]
)
def test_a_senseless_cluster_is_refused(name, value):
    result = sidr.query(xr.DataArray(np.arange(4.0), dims="x"), x=2).mean()
    with pytest.raises(sidr.SidrError, match=name):
        sidr.explain(result, **{name: value})


def test_the_command_line_explains_for_a_cluster(era5, folder):
    words = "--var v --over time=MS --op mean --workers 250 --threads 4 --memory-limit 16GiB"
    printed = CliRunner().invoke(explain, [str(folder / "era5-daily.zarr"), *words.split()]).output
    monthly = sidr.query(era5, time="MS").mean()
    plan = sidr.explain(monthly, n_workers=250, threads_per_worker=4, memory_limit="16GiB")
    assert f"splits        {plan.n_splits:,} " in printed
