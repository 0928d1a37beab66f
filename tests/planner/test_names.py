"""A result's name and chunks say what it is, and nothing of how it will run."""

import numpy as np
import xarray as xr

import dask_sidr as sidr
from dask_sidr.graph.lowering import lower
from dask_sidr.planner.budget import Cluster


def blank_store(path, days):
    time = {"time": xr.date_range("1991", periods=days)}
    blank = xr.DataArray(np.broadcast_to(np.float32(0), (days, 120, 240)), time, ("time", "y", "x"))
    blank.rename("v").chunk(time=100).to_zarr(path, compute=False, consolidated=False)
    return path


def test_the_cluster_changes_the_maps_and_not_the_result(tmp_path):
    store = blank_store(tmp_path / "v.zarr", 4000)
    array = sidr.query(sidr.open(store).v, time=...).median().data
    reduction = array.dask.layers[array.name].reduction
    small, large = (lower([reduction], {}, Cluster(1, 2, n)).stages[0] for n in (2**30, 2**34))
    assert small.plan.bytes_read > large.plan.bytes_read
    assert small.name_of("map") != large.name_of("map")
    assert (small.name, small.plan.keyblock_shape) == (array.name, large.plan.keyblock_shape)
