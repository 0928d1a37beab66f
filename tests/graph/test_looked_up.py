"""What `explain` says that a task looks up is what the real tasks depend on."""

import re

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.utils import parse_bytes

import dask_sidr as sidr
from dask_sidr.graph.layer import query_layers
from dask_sidr.graph.lowering import lower
from dask_sidr.planner.budget import Cluster


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("baseline", [("1999", "2002"), ("2001", "2005"), ("1999", "2007")])
def test_no_map_task_needs_more_thresholds_than_its_memory(tmp_path, shared, baseline):
    times, shape = xr.date_range("1999", "2008-12-31"), (3653, 720, 1440)
    blank = xr.DataArray(
        da.empty(shape, chunks=(1, -1, -1), dtype="f4"), {"time": times}, ("time", "y", "x")
    )
    blank.rename("v").to_zarr(tmp_path / "in.zarr", compute=False, zarr_format=2)
    maps = sidr.open(tmp_path / "in.zarr").v
    days = sidr.query(maps, time=sidr.Cycle("dayofyear", 5, "interpolate"))
    hot = days.exceeds(0.9, {"time": slice(*baseline)})
    results = xr.Dataset({"hot": sidr.query(hot, time="YS").sum()})
    if shared:
        results["mean"] = sidr.query(maps, time="YS").mean()
    plan = sidr.explain(results, n_workers=2, threads_per_worker=1, memory_limit="2GiB")
    (stated,) = re.findall(r"looked up +about (\S+ \S+)", str(plan))

    queries = {
        each.reduction.name: each.reduction for each in query_layers(results.__dask_graph__())
    }
    outputs = [queries[variable.data.name] for variable in results.values()]
    lowering = lower(outputs, {}, Cluster(2, 1, 2**31))
    (reading,) = (m for m in lowering.maps if any(outputs[0].name in s.queries for s in m.stages))
    sizes = [
        sum(_chunk_bytes(queries[name], index) for name, *index in task.dependencies)
        for task in (reading.task((reading.name, *place)) for place in reading)
    ]
    assert max(sizes) < 1.2 * 2**28
    assert max(sizes) == pytest.approx(parse_bytes(stated), rel=0.25)


def _chunk_bytes(reduction, index):
    lengths = [along[i] for along, i in zip(reduction.chunks, index, strict=True)]
    return np.prod(lengths) * reduction.reducer.dtype.itemsize
