"""Stores of checkpoint format 1 know some results by their Dask names, which tuning keeps."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.graph.arrays import stages_of
from dask_sidr.planner import stage_plan


@pytest.mark.parametrize("rule", ["MS", sidr.Rolling(31)])
def test_tuning_changes_the_maps_and_not_the_result(tmp_path, monkeypatch, rule):
    time = {"time": xr.date_range("1991", periods=4000)}
    blank = xr.DataArray(np.broadcast_to(np.float32(0), (4000, 120, 240)), time, ("time", "y", "x"))
    blank.rename("v").chunk(time=100).to_zarr(
        tmp_path / "v.zarr", compute=False, consolidated=False
    )

    def build():
        array = sidr.query(sidr.open(tmp_path / "v.zarr").v, time=rule).mean().data
        return array.name, array.chunks, stages_of(array.dask)[0].name("map")

    *tuned, tuned_maps = build()
    monkeypatch.setattr(stage_plan, "tuned", lambda estimate: estimate)
    *first, first_maps = build()
    assert tuned == first and tuned_maps != first_maps
