"""Stores of checkpoint format 1 know some results by their Dask names, which tuning keeps."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.graph.arrays import stages_of
from dask_sidr.planner import stage_plan


def blank_store(path, days):
    time = {"time": xr.date_range("1991", periods=days)}
    blank = xr.DataArray(np.broadcast_to(np.float32(0), (days, 120, 240)), time, ("time", "y", "x"))
    blank.rename("v").chunk(time=100).to_zarr(path, compute=False, consolidated=False)
    return path


@pytest.mark.parametrize("rule", ["MS", sidr.Rolling(31)])
def test_tuning_changes_the_maps_and_not_the_result(tmp_path, monkeypatch, rule):
    store = blank_store(tmp_path / "v.zarr", 4000)

    def build():
        array = sidr.query(sidr.open(store).v, time=rule).mean().data
        return array.name, array.chunks, stages_of(array.dask)[0].name("map")

    *tuned, tuned_maps = build()
    monkeypatch.setattr(stage_plan, "tuned", lambda estimate: estimate)
    *first, first_maps = build()
    assert tuned == first and tuned_maps != first_maps


@pytest.mark.parametrize(("days", "brief"), [(1000, True), (80_000, False)])
def test_only_a_brief_job_is_fitted_to_a_small_cluster(tmp_path, monkeypatch, days, brief):
    store, results = blank_store(tmp_path / "v.zarr", days), []
    for threads in 2, 4, 64:
        monkeypatch.setattr("dask_sidr.api.limits.machine_size", lambda n=threads: (n, 2**34))
        medians = sidr.query(sidr.open(store).v, time=sidr.Rolling(31)).median()
        results.append(sidr.query(medians, time=...).sum().data)
    small, nominal, large = (stages_of(result.dask)[0].plan.n_splits for result in results)
    assert (small == 2 < nominal if brief else small == nominal) and nominal == large
    assert len({(result.name, result.chunks) for result in results}) == 1
