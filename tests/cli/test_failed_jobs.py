"""The note that names a failed group reaches the user in every way that a job is followed."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from benchmarks.clusters import local_client

NOTE = "was working on the group at site=b"


def fussy(series):
    return 1 // int(series[0])


def test_the_failed_group_is_named(sh, tmp_path):
    array = xr.DataArray(np.eye(2), {"site": ["a", "b"]}, ("time", "site"), "v")
    result = sidr.query(array, time=...).apply(fussy)
    with local_client(1) as client:
        with pytest.raises(ZeroDivisionError, match=NOTE):
            result.compute(scheduler=client)
        with pytest.raises(ZeroDivisionError, match=NOTE):
            sidr.submit(result, client).result()
        job = sidr.submit(result, client, to=tmp_path / "out.zarr", detach=True)
        with pytest.raises(ZeroDivisionError, match=NOTE):
            job.result()
        waited = sh(f"wait {job.id} --scheduler {client.scheduler.address}")
    assert waited.exit_code == 1
    assert waited.output.count(NOTE) == 1
