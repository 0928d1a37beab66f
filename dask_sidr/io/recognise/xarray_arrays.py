"""Read in place a local Zarr or NetCDF array that xarray opened, where that gives the same values.

Anything that is not recognised is left to xarray.
"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import zarr
from dask.array.core import getter
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep
from xarray.backends.file_manager import FILE_CACHE, CachingFileManager
from xarray.backends.netCDF4_ import NetCDF4ArrayWrapper
from xarray.backends.zarr import ZarrArrayWrapper
from zarr.storage import LocalStore

from dask_sidr.errors import SidrError
from dask_sidr.io.files import File
from dask_sidr.io.formats.hdf5 import Hdf5Layout
from dask_sidr.io.formats.scanning import read_header
from dask_sidr.io.formats.zarr_store import layout_of
from dask_sidr.io.read.decoding import Unpacking, matchable
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.read.layout import Layout
from dask_sidr.io.read.stored import FilePart, StoredSource

_TRANSPARENT = {"ImplicitToExplicitIndexingAdapter", "MemoryCachedArray", "CopyOnWriteArray"}


def opened_by_xarray(graph: HighLevelGraph, name: str) -> tuple[StoredSource, Any] | None:
    """The Source behind a layer that ``from_array`` made for xarray, and the layer's chunks."""
    layer, original = graph.layers[name], f"original-{name}"
    if not isinstance(layer, Blockwise) or getattr(layer.task, "func", None) is not getter:
        return None
    slices = [dep for dep in layer.io_deps.values() if isinstance(dep, ArraySliceDep)]
    if graph.dependencies[name] != {original} or len(slices) != 1:
        return None
    source = _unwrapped(graph.layers[original].get(original))
    return (source, slices[0].chunks) if source else None


def _unwrapped(array: Any) -> StoredSource | None:
    """None too if the file no longer has the shape and type that xarray's object remembers."""
    source = _behind(array)
    if source is None or source.shape != tuple(array.shape):
        return None
    return source if source.dtype == array.dtype.newbyteorder("=") else None


def _behind(array: Any) -> StoredSource | None:
    kind = type(array).__name__ if type(array).__module__.startswith("xarray.") else None
    if type(array) is ZarrArrayWrapper:
        return _undecoded(_zarr_layout(array.get_array()))
    if type(array) is NetCDF4ArrayWrapper:
        return _undecoded(_netcdf_layout(array))
    if kind not in (*_TRANSPARENT, "LazilyIndexedArray", "_ElementwiseFunctionArray"):
        return None
    source = _unwrapped(array.array)
    if source is None or kind in _TRANSPARENT:
        return source
    if kind == "_ElementwiseFunctionArray":
        return _decoded(source, array.func)
    basic = all(isinstance(item, slice | int) for item in array.key.tuple)
    return source.select(array.key.tuple) if basic else None


def _zarr_layout(array: zarr.Array) -> Layout | None:
    if type(array.store) is not LocalStore or not array.store.root.is_absolute():
        return None
    try:
        now = zarr.open_array(array.store, path=array.path, mode="r")
        layout = layout_of(File(str(array.store.root)), array, array.dtype, None)
    except (OSError, ValueError):
        return None
    # The store may have been rewritten since, and then it is for xarray to say what happens.
    return layout if layout.chunk_format and repr(now.metadata) == repr(array.metadata) else None


def _netcdf_layout(array: NetCDF4ArrayWrapper) -> Layout | None:
    store = array.datastore
    by_path = type(store._manager) is CachingFileManager and not store.is_remote
    if not (by_path and store._mode == "r" and array.dtype.kind in "iuf"):
        return None
    try:
        with store.lock:
            variable = array.get_array(needs_lock=False)
            shape, chunks, group = variable.shape, variable.chunking(), variable.group()
            path, model, dims = group.filepath(), group.data_model, variable.dimensions
        file = File(os.path.abspath(path)).stamped()
        if shape != array.shape or not _still_named(path):
            return None
        if model.startswith("NETCDF3"):
            header = read_header(file, OpenRequest(decode_times=False), grids=False)
            entry = header.entries[array.variable_name]
            return entry.layout if entry.dims == dims else None
    except (OSError, KeyError, SidrError, psutil.Error):
        return None
    # Opening and closing it a second time with the NetCDF library could break xarray's handle.
    name = f"{group.path}/{array.variable_name}".lstrip("/")
    chunks = None if chunks == "contiguous" else tuple(chunks)
    return Hdf5Layout(file, name, shape, array.dtype, chunks, netcdf_c=True)


def _still_named(path: str) -> bool:
    """Whether every file that xarray holds open under this path is the one that has it now."""
    handles = sum(isinstance(key, list) and key[1] == (path,) for key in FILE_CACHE)
    now, process = os.stat(path), psutil.Process()
    opened = [(file.path, os.fstat(file.fd)) for file in process.open_files()]
    others = {os.path.basename(name) for name, was in opened if not os.path.samestat(was, now)}
    if 0 < handles <= sum(os.path.samestat(was, now) for _, was in opened):
        return True
    # HDF5 gives several handles one descriptor, so they cannot be counted. But no file is left
    # behind if this one has not been touched since the process began, nor its folder swapped.
    untouched = now.st_ctime < process.create_time() and not os.path.islink(path)
    return untouched and os.path.basename(path) not in others


def _undecoded(layout: Layout | None) -> StoredSource | None:
    if layout is None:
        return None
    part = FilePart(layout, Unpacking(layout.native_dtype, layout.native_dtype, (), None, None))
    return StoredSource.join([part], len(layout.shape))


def _decoded(source: StoredSource, func: Any) -> StoredSource | None:
    """xarray's masking and then its scaling, which are the steps of our own unpacking."""
    step, options = getattr(func, "func", None), getattr(func, "keywords", {})
    name = f"{getattr(step, '__module__', '')}.{getattr(step, '__name__', '')}"
    [part] = source.parts
    before, dtype = part.decoding, np.dtype(options.get("dtype") or object)
    assert isinstance(before, Unpacking)
    if dtype.kind != "f" or before.scale is not None or before.offset is not None:
        return None
    untouched = before.in_place and not before.fills
    if name == "xarray.coding.variables._apply_mask" and untouched:
        if not np.isnan(options["decoded_fill_value"]):
            return None
        after = replace(before, fills=matchable(options["encoded_fill_values"], dtype))
    elif name == "xarray.coding.variables._scale_offset_decoding":
        if not untouched and before.dtype != dtype:
            return None
        after = replace(before, scale=options["scale_factor"], offset=options["add_offset"])
    else:
        return None
    return replace(source, parts=(FilePart(part.layout, replace(after, dtype=dtype)),), dtype=dtype)
