"""The package in a process whose libraries have lost some of their undocumented names."""

import subprocess
import sys

import pytest

SCRIPT = """
import importlib, sys, types
import dask.array, distributed, numba, numpy as np, pandas as pd, pytest, xarray as xr

days = pd.date_range("2001-01-01", periods=6)
data = xr.Dataset({"v": (("time", "x"), np.arange(18.0).reshape(6, 3))}, {"time": days})
data["seen"] = data.time.broadcast_like(data.v)
data.to_netcdf("a.nc")
data.to_zarr("a.zarr", consolidated=False)
numba.njit(lambda: 0)()

# A library keeps its own references, as after a rename. Whoever imports the name fails.
optional, essential = sys.argv[1].split(), "distributed.client.done_callback"
for path in [*optional, essential]:
    module, _, name = path.rpartition(".")
    without = types.ModuleType(module)
    vars(without).update(vars(importlib.import_module(module)))
    delattr(without, name)
    sys.modules[module] = without

import dask_sidr as sidr

expected = data.v.values[:, 1:].reshape(3, 2, 2).mean(axis=1).T
for opened in (
    sidr.open("a.nc"),
    sidr.open("a.zarr"),
    xr.open_dataset("a.nc", chunks={"time": 3}),
    xr.open_zarr("a.zarr", consolidated=False),
):
    result = sidr.query(opened.v[:, 1:].T, time=2).mean()
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(opened.seen, data.seen)
    assert [path for path in optional if path not in repr(sidr.explain(result))] == []
with pytest.raises(sidr.SidrError, match=f"lacks {essential}"):
    sidr.submit(result).result()
"""

INNER = """
    xarray.backends.file_manager.FILE_CACHE xarray.backends.zarr.ZarrArrayWrapper
    numba.core.caching.FunctionCache numba.core.caching.IndexDataCacheFile
"""
OUTER = """
    xarray.backends.netCDF4_.NetCDF4ArrayWrapper xarray.core.indexing.explicit_indexing_adapter
    xarray.core.indexing.CopyOnWriteArray dask.array.core.getter dask.layers.ArraySliceDep
    dask.array.chunk.getitem
"""


@pytest.mark.parametrize("names", [INNER, OUTER], ids=["inner", "outer"])
def test_queries_work_and_explain_says_what_is_missing(tmp_path, names):
    command = [sys.executable, "-c", SCRIPT, names]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
