"""What the package assumes of each undocumented name holds for the installed libraries."""

import importlib
import pkgutil

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

from dask_sidr import compat
from dask_sidr.compat import dask as dask_names
from dask_sidr.compat import xarray as xarray_names
from dask_sidr.compat import zarr as zarr_names

VALUES = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("module", [each.name for each in pkgutil.iter_modules(compat.__path__)])
def test_the_names_exist(module):
    if module == "icechunk":
        pytest.importorskip("icechunk")
    importlib.import_module(f"{compat.__name__}.{module}")


def test_layers_are_recognised():
    array = da.ones((2, 3, 4)).transpose(2, 0, 1)
    assert dask_names.from_array_chunks(array.dask.layers[array.name]) is None
    assert type(dask_names.empty_chunk(array)) is np.ndarray
    array = da.from_array(zarr.zeros((5,)), chunks=2, asarray=True)
    assert dask_names.from_array_chunks(array.dask.layers[array.name]) == ((2, 2, 1),)


@pytest.mark.parametrize("engine", ["netcdf4", "zarr"])
def test_wrappers_lead_to_the_stored_array(tmp_path, engine):
    path, dataset = str(tmp_path / "a"), xr.Dataset({"v": (("y", "x"), VALUES)})
    dataset.v.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    dataset.to_zarr(path, consolidated=False) if engine == "zarr" else dataset.to_netcdf(path)
    options = {"consolidated": False} if engine == "zarr" else {}
    with xr.open_dataset(path, engine=engine, **options) as opened:
        assert not xarray_names.in_memory(opened.v.variable)
        array, kind, found = xarray_names.unread_data(opened.v.variable), None, {}
        while kind not in ("zarr", "netcdf"):
            kind, array, found[kind] = xarray_names.unwrap(array)
        assert found["scale"]["scale_factor"] == 0.5
        assert list(found["mask"]["encoded_fill_values"]) == [-1]
        assert found["index"] == (slice(None),) * 2
        if engine == "zarr":
            np.testing.assert_array_equal(array[:], 2 * VALUES)
        else:
            facts = path, "NETCDF4", "/", "v", ("y", "x"), (2, 3), "contiguous"
            assert xarray_names.netcdf_facts(array) == facts
            assert xarray_names.open_handles(path) == 1
            assert xarray_names.managed_paths(array.datastore._manager) == [path]
            assert set(array.datastore.lock.locks) == set(xarray_names.netcdf_lock().locks)
        assert xarray_names.in_memory(opened.v.load().variable)


def test_a_lazy_variable_reads_only_what_is_asked_for():
    asked = []
    data = xarray_names.lazily_read(lambda i: asked.append(i) or VALUES[i], (2, 3), VALUES.dtype)
    assert xr.Variable(("y", "x"), data)[1, 2].values == 5
    assert asked == [(1, 2)]


def test_a_lone_zarr_array_becomes_a_variable():
    store = zarr.storage.MemoryStore()
    array = zarr.create_array(store, data=VALUES, dimension_names=("y", "x"), fill_value=7)
    variable = xarray_names.zarr_variable(zarr_names.group_at(array), array, fill_is_mask=True)
    xr.testing.assert_identical(variable, xr.Variable(("y", "x"), VALUES, {"_FillValue": 7}))
    assert zarr_names.wrapped_store(zarr.storage.WrapperStore(store)) is store
