"""xarray's undocumented names, and functions that look inside its lazy arrays."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from xarray import conventions
from xarray.backends import BackendArray, CachingFileManager, ZarrStore
from xarray.backends.common import ArrayWriter
from xarray.backends.file_manager import FILE_CACHE, PickleableFileManager
from xarray.backends.h5netcdf_ import H5NetCDFArrayWrapper
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK, NetCDF4ArrayWrapper
from xarray.backends.zarr import ZarrArrayWrapper
from xarray.coding.common import _ElementwiseFunctionArray
from xarray.coding.variables import _apply_mask, _scale_offset_decoding
from xarray.conventions import decode_cf_variable, encode_cf_variable
from xarray.core import indexing

if TYPE_CHECKING:
    import zarr

__all__ = ["ArrayWriter", "decode_cf_variable", "encode_cf_variable"]

decode_cf_variables: Callable = conventions.decode_cf_variables

# What each of xarray's lazy wrappers, or the function that it applies, does to the array inside.
_KINDS: dict[object, str] = {
    ZarrArrayWrapper: "zarr",
    NetCDF4ArrayWrapper: "netcdf",
    H5NetCDFArrayWrapper: "stream",
    indexing.ImplicitToExplicitIndexingAdapter: "same",
    indexing.MemoryCachedArray: "same",
    indexing.CopyOnWriteArray: "same",
    indexing.LazilyIndexedArray: "index",
    _ElementwiseFunctionArray: "function",
    _apply_mask: "mask",
    _scale_offset_decoding: "scale",
}


def netcdf_lock() -> AbstractContextManager:
    """Return the lock that xarray holds over every call into the NetCDF and HDF5 libraries."""
    return NETCDF4_PYTHON_LOCK


def in_memory(variable: xr.Variable) -> bool:
    """Return whether a variable's values are loaded, and so neither in a file nor in Dask."""
    return variable._in_memory


def unread_data(variable: xr.Variable) -> Any:
    """Return the array that a variable holds. Unlike ``data``, this never reads a file."""
    return variable._data


def managed_paths(manager: CachingFileManager) -> list[str]:
    """Return a list of the one path that a file manager opens, or an empty list if it has none."""
    return [path for path in manager._args[:1] if isinstance(path, str)]


def zarr_variable(group: "zarr.Group", array: "zarr.Array", fill_is_mask: bool) -> xr.Variable:
    """Return the Variable that xarray would make of a Zarr array, were it a member of ``group``."""
    store = ZarrStore(group, "r", use_zarr_fill_value_as_mask=fill_is_mask, cache_members=False)
    store._cache_members = True
    store._members = {"array": array}
    return store.open_store_variable("array")


def unwrap(array: Any) -> tuple[str | None, Any, Any] | None:
    """Take one of xarray's lazy wrappers off an array. Return None if the wrapper is not known.

    The result is the kind of the wrapper, the array inside it, and the wrapper's details: the
    index for the kind "index", and the decoding options for "mask" and "scale". The kinds "zarr",
    "netcdf" and "stream" are the innermost, and "same" changes nothing.
    """
    kind = _KINDS.get(type(array))
    if kind == "zarr":
        return kind, array.get_array(), None
    if kind == "netcdf":
        store = array.datastore
        by_path = type(store._manager) is CachingFileManager and not store.is_remote
        return (kind, array, None) if by_path and store._mode == "r" else None
    if kind == "stream":
        return kind, array, None
    if kind == "function":
        step = getattr(array.func, "func", None)
        return _KINDS.get(step), array.array, getattr(array.func, "keywords", {})
    return (kind, array.array, array.key.tuple if kind == "index" else None) if kind else None


def netcdf_facts(array: NetCDF4ArrayWrapper) -> tuple:
    """Return the path, data model, group, name, dimensions, shape and chunking of a variable."""
    with array.datastore.lock:
        variable = array.get_array(needs_lock=False)
        group = variable.group()
        where = group.filepath(), group.data_model, group.path, array.variable_name
        return *where, variable.dimensions, variable.shape, variable.chunking()


def stream_facts(array: H5NetCDFArrayWrapper) -> tuple[object, str, str]:
    """Return the file object, group and name of a variable that xarray opened with h5netcdf.

    The file object is None unless the dataset was opened from one, and only for reading.
    """
    store = array.datastore
    is_stream = type(store._manager) is PickleableFileManager and store._mode == "r"
    stream = next(iter(store._manager._args), None) if is_stream else None
    return stream, (store._group or "").strip("/"), array.variable_name


def undecoded_member(array: H5NetCDFArrayWrapper, name: str, load: bool) -> xr.Variable:
    """Return the variable ``name`` from the same NetCDF group as ``array``, before CF decoding.

    It comes from xarray's open handle. The caller holds the HDF5 lock, and so must not read the
    values unless it asked to ``load``.
    """
    stored = array.datastore.ds.variables[name]
    variable = array.datastore.open_store_variable(name, stored)
    return xr.Variable(variable.dims, stored[...], variable.attrs) if load else variable


def open_handles(path: str) -> int:
    """Return how many times xarray's cache of open files holds the file at ``path``."""
    return sum(isinstance(key, list) and key[1] == (path,) for key in FILE_CACHE)


def lazily_read(read: Callable, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Return data for a Variable that calls ``read`` with integers and slices when it is used."""
    return indexing.LazilyIndexedArray(_ReadArray(read, shape, dtype))


class _ReadArray(BackendArray):
    """An array whose values come from a function of a tuple of integers and slices."""

    def __init__(self, read: Callable, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Keep the function that reads values, with the array's shape and dtype."""
        self.read, self.shape, self.dtype = read, shape, dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        """Read the box that encloses ``key``, and let xarray apply any finer index to it."""
        basic = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, self.read)
