"""xarray's undocumented names, and the insides of its lazy arrays."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from xarray.backends import BackendArray, CachingFileManager, ZarrStore

from dask_sidr.compat import need, need_attribute, needed_function, optional, optional_attributes

decode_cf_variable = needed_function("xarray.conventions:decode_cf_variable")
encode_cf_variable = needed_function("xarray.conventions:encode_cf_variable")
decode_cf_variables = needed_function("xarray.conventions:decode_cf_variables")
array_writer = needed_function("xarray.backends.common:ArrayWriter")

_FILE_CACHE = optional("xarray.backends.file_manager:FILE_CACHE")
_LAZY = optional("xarray.core.indexing:LazilyIndexedArray")
_ADAPTER = optional("xarray.core.indexing:explicit_indexing_adapter")
_BASIC = optional("xarray.core.indexing:IndexingSupport.BASIC")
_KINDS = {
    optional("xarray.backends.zarr:ZarrArrayWrapper"): "zarr",
    optional("xarray.backends.netCDF4_:NetCDF4ArrayWrapper"): "netcdf",
    optional("xarray.core.indexing:ImplicitToExplicitIndexingAdapter"): "same",
    optional("xarray.core.indexing:MemoryCachedArray"): "same",
    optional("xarray.core.indexing:CopyOnWriteArray"): "same",
    _LAZY: "index",
    optional("xarray.coding.common:_ElementwiseFunctionArray"): "function",
    optional("xarray.coding.variables:_apply_mask"): "mask",
    optional("xarray.coding.variables:_scale_offset_decoding"): "scale",
}
_KINDS.pop(None, None)


def netcdf_lock() -> Any:
    """The lock that xarray holds over every call into the NetCDF and HDF5 libraries."""
    return need("xarray.backends.netCDF4_:NETCDF4_PYTHON_LOCK")


def in_memory(variable: xr.Variable) -> bool:
    return need_attribute(variable, "_in_memory")


def unread_data(variable: xr.Variable) -> Any:
    """The array that a variable holds. Unlike ``data``, this never reads a file."""
    return need_attribute(variable, "_data")


def managed_paths(manager: CachingFileManager) -> list[str]:
    return [path for path in need_attribute(manager, "_args")[:1] if isinstance(path, str)]


def zarr_variable(group: Any, array: Any, fill_is_mask: bool) -> xr.Variable:
    """What xarray makes of a Zarr array, if it were the one member of ``group``."""
    store = ZarrStore(group, "r", use_zarr_fill_value_as_mask=fill_is_mask, cache_members=False)
    for name, value in {"_cache_members": True, "_members": {"array": array}}.items():
        need_attribute(store, name)
        setattr(store, name, value)
    return store.open_store_variable("array")


@optional_attributes
def unwrap(array: Any) -> tuple[str | None, Any, Any] | None:
    """The kind of one of xarray's wrappers, the array inside, and its index or its options."""
    kind = _KINDS.get(type(array))
    if kind == "zarr":
        return kind, array.get_array(), None
    if kind == "netcdf":
        store = array.datastore
        by_path = type(store._manager) is CachingFileManager and not store.is_remote
        usable = by_path and store._mode == "r" and _FILE_CACHE is not None
        return (kind, array, None) if usable else None
    if kind == "function":
        step = getattr(array.func, "func", None)
        return _KINDS.get(step), array.array, getattr(array.func, "keywords", {})
    return (kind, array.array, array.key.tuple if kind == "index" else None) if kind else None


@optional_attributes
def netcdf_facts(array: Any) -> tuple | None:
    """The path, data model, group, name, dimensions, shape and chunking of a "netcdf" array."""
    with array.datastore.lock:
        variable = array.get_array(needs_lock=False)
        group = variable.group()
        where = group.filepath(), group.data_model, group.path, array.variable_name
        return *where, variable.dimensions, variable.shape, variable.chunking()


def open_handles(path: str) -> int:
    return sum(isinstance(key, list) and key[1] == (path,) for key in _FILE_CACHE)


def lazily_read(read: Callable, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Data for a Variable, which calls ``read`` with integers and slices when values are wanted."""
    if None in (_LAZY, _ADAPTER, _BASIC):
        return da.from_delayed(dask.delayed(read)((slice(None),) * len(shape)), shape, dtype)
    return _LAZY(_ReadArray(read, shape, dtype))


class _ReadArray(BackendArray):
    def __init__(self, read: Callable, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.read, self.shape, self.dtype = read, shape, dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        return _ADAPTER(key, self.shape, _BASIC, self.read)
