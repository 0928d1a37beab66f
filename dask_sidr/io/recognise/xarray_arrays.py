"""Read in place a Zarr array or local NetCDF variable that xarray opened, if its values are equal.

Anything that is not recognised is left to xarray.
"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import numpy as np
import psutil
import zarr
from dask.highlevelgraph import HighLevelGraph
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from dask_sidr.compat.dask import Chunks, from_array_chunks
from dask_sidr.compat.xarray import NetCDF4ArrayWrapper, netcdf_facts, open_handles, unwrap
from dask_sidr.errors import SidrError
from dask_sidr.io.files import File
from dask_sidr.io.formats.hdf5 import Hdf5Layout
from dask_sidr.io.formats.scanning import read_header
from dask_sidr.io.formats.zarr_remote import ask_early
from dask_sidr.io.formats.zarr_store import layouts_in, objects_of
from dask_sidr.io.read.decoding import Unpacking, matchable
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.read.layout import Layout
from dask_sidr.io.read.stored import FilePart, StoredSource
from dask_sidr.io.stores import file_behind, file_of, session_of


class _Wrapper(Protocol):
    """One of the lazy wrappers that xarray nests around an array in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype


def opened_by_xarray(graph: HighLevelGraph, name: str) -> tuple[StoredSource, Chunks] | None:
    """Return the source and the chunks of a layer that xarray made on opening a file, or None."""
    chunks, original = from_array_chunks(graph.layers[name]), f"original-{name}"
    if (
        chunks is None
        or graph.dependencies[name] != {original}
        or original not in graph.layers[original]
    ):
        return None
    source = _unwrapped(graph.layers[original][original])
    return (source, chunks) if source else None


def _unwrapped(array: _Wrapper) -> StoredSource | None:
    """Return a source with the same values as one of xarray's lazy arrays, or None.

    It is also None if the file no longer has the shape and type that xarray remembers.
    """
    source = _behind(array)
    if source is None or source.shape != tuple(array.shape):
        return None
    return source if source.dtype == array.dtype.newbyteorder("=") else None


def _behind(array: _Wrapper) -> StoredSource | None:
    """Return the source inside one of xarray's wrappers, with the wrapper's step applied.

    The steps that are known are slicing, masking and scaling. Any other gives None.
    """
    if not (wrapper := unwrap(array)):
        return None
    kind, inner, details = wrapper
    if kind in ("zarr", "netcdf"):
        return _undecoded(_zarr_layout(inner) if kind == "zarr" else _netcdf_layout(inner))
    source = _unwrapped(inner) if kind else None
    if source is None or kind == "same":
        return source
    if kind == "index":
        return source.select(details) if all(isinstance(i, slice | int) for i in details) else None
    return _decoded(source, kind, details)


def _zarr_layout(array: zarr.Array) -> Layout | None:
    """Return the layout of a numeric Zarr array, or None if we cannot read it as xarray would."""
    if array.dtype.kind not in "iuf" or not array.ndim or not (file := _file_of(array.store)):
        return None
    objects, version = objects_of(file), array.metadata.zarr_format
    with suppress(SidrError), file.blamed("the metadata"):
        asked = ask_early(objects, array.path)
        store = objects.store() if objects else array.store
        now = zarr.open_array(store, path=array.path, zarr_format=version, mode="r")
        # The store may have been rewritten since, and then it is for xarray to say what happens.
        if repr(now.metadata) != repr(array.metadata):
            return None
        return layouts_in(file, objects, array.path, array.nchunks, asked)(array, array.dtype)
    return None


def _file_of(store: Store) -> File | None:
    """Return the File of a store, if reading that gives exactly what the store gives."""
    if type(store) is LocalStore:
        return File(str(store.root)) if store.root.is_absolute() else None
    if session := session_of(store):
        return file_of(store) if session.read_only else None
    if type(store) is not FsspecStore or not (file := file_behind(store)):
        return None
    if not file.name.startswith(("http://", "https://", "s3://", "gs://", "gcs://", "abfs://")):
        return None
    # xarray's store would append its keys to a query string, and a subclass may do anything.
    return file if "?" not in file.path and type(file.locate()[0]) is type(store.fs) else None


def _netcdf_layout(array: NetCDF4ArrayWrapper) -> Layout | None:
    """Return the layout of a numeric variable that xarray opened with netCDF4, or None."""
    try:
        if array.dtype.kind not in "iuf" or not (facts := netcdf_facts(array)):
            return None
        path, model, group, name, dims, shape, chunks = facts
        file = File(os.path.abspath(path)).stamped()
        if shape != array.shape or not _is_file_xarray_holds(path):
            return None
        if model.startswith("NETCDF3"):
            header = read_header(file, OpenRequest(decode_times=False), grids=False)
            entry = header.entries[name]
            return entry.layout if entry.dims == dims else None
    except (OSError, KeyError, SidrError, psutil.Error):
        return None
    # Opening and closing it a second time with the NetCDF library could break xarray's handle.
    name = f"{group}/{name}".lstrip("/")
    chunks = None if chunks == "contiguous" else tuple(chunks)
    return Hdf5Layout(file, name, shape, array.dtype, chunks, netcdf_c=True)


def _is_file_xarray_holds(path: str) -> bool:
    """Return whether ``path`` still names the file that xarray holds open under that path.

    If the file has been moved or replaced, xarray goes on reading the old one, and we would not.
    """
    handles, now, process = open_handles(path), os.stat(path), psutil.Process()
    opened = [(file.path, os.fstat(file.fd)) for file in process.open_files()]
    others = {os.path.basename(name) for name, was in opened if not os.path.samestat(was, now)}
    if 0 < handles <= sum(os.path.samestat(was, now) for _, was in opened):
        return True
    # HDF5 gives several handles one descriptor, so they cannot be counted. But no file is left
    # behind if this one has not been touched since the process began, nor its folder swapped.
    untouched = now.st_ctime < process.create_time() and not os.path.islink(path)
    return untouched and os.path.basename(path) not in others


def _undecoded(layout: Layout | None) -> StoredSource | None:
    """Return a source of a layout's values as they are stored, or None if there is no layout."""
    if layout is None:
        return None
    part = FilePart(layout, Unpacking(layout.native_dtype, layout.native_dtype, (), None, None))
    return StoredSource.join([part], len(layout.shape))


def _decoded(source: StoredSource, kind: str | None, options: dict) -> StoredSource | None:
    """Return the source with xarray's "mask" or "scale" step added to its decoding.

    Returns None unless the steps come in that order and give floats, as in our own decoding.
    """
    [part] = source.parts
    before, dtype = part.decoding, np.dtype(options.get("dtype") or object)
    assert isinstance(before, Unpacking)
    if dtype.kind != "f" or before.scale is not None or before.offset is not None:
        return None
    untouched = before.in_place and not before.fills
    if kind == "mask" and untouched and np.isnan(options["decoded_fill_value"]):
        after = replace(before, fills=matchable(options["encoded_fill_values"], dtype))
    elif kind == "scale" and (untouched or before.dtype == dtype):
        after = replace(before, scale=options["scale_factor"], offset=options["add_offset"])
    else:
        return None
    return replace(source, parts=(FilePart(part.layout, replace(after, dtype=dtype)),), dtype=dtype)
