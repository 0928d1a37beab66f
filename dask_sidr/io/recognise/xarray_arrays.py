"""Find the Zarr array or NetCDF variable behind a Dask array that xarray opened.

Queries then read the stored data themselves. That is done only where it is sure to give the values
that xarray would, and any other array is left to xarray.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import numpy as np
import psutil
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph
from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, ObjectStore

from dask_sidr.compat.dask import Chunks, from_array_chunks
from dask_sidr.compat.xarray import (
    H5NetCDFArrayWrapper,
    NetCDF4ArrayWrapper,
    netcdf_facts,
    open_handles,
    stream_facts,
    undecoded_member,
    unwrap,
)
from dask_sidr.errors import SidrError
from dask_sidr.io.files import File, version_of
from dask_sidr.io.formats.hdf5 import Hdf5Layout
from dask_sidr.io.formats.hdf5_remote import hdf5_lock
from dask_sidr.io.formats.scanning import read_header
from dask_sidr.io.formats.zarr_remote import ask_early
from dask_sidr.io.formats.zarr_store import layouts_in, objects_of
from dask_sidr.io.read.decoding import Unpacking, matchable
from dask_sidr.io.read.header import Entry, OpenRequest
from dask_sidr.io.read.layout import Layout
from dask_sidr.io.read.stored import FilePart, StoredSource
from dask_sidr.io.stores import file_behind, file_of, file_on, session_of

_SERVED = ("http://", "https://", "s3://", "gs://", "gcs://", "abfs://")


class _Wrapper(Protocol):
    """One of the lazy wrappers that xarray nests around an array in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype


def opened_by_xarray(graph: HighLevelGraph, name: str) -> tuple[StoredSource, Chunks] | None:
    """Return the stored array and the chunks of a Dask layer that xarray made on opening a file.

    Return None for any other layer, or if reading the file directly might give other values.
    """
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
    """Return a directly readable stored array with the values of one of xarray's lazy arrays.

    Return None if there is none, or if the file no longer has the shape and type that xarray
    remembers.
    """
    source = _behind(array)
    if source is None or source.shape != tuple(array.shape):
        return None
    return source if source.dtype == array.dtype.newbyteorder("=") else None


def _behind(array: _Wrapper) -> StoredSource | None:
    """Return the stored array inside one of xarray's lazy wrappers, with what the wrapper does.

    The operations that are known are slicing, masking and scaling. Any other gives None.
    """
    if not (wrapper := unwrap(array)):
        return None
    kind, inner, details = wrapper
    if kind in _LAYOUT_FINDERS:
        return _undecoded(inner, _LAYOUT_FINDERS[kind])
    source = _unwrapped(inner) if kind else None
    if source is None or kind == "same":
        return source
    if kind == "index":
        return source.select(details) if all(isinstance(i, slice | int) for i in details) else None
    return _decoded(source, kind, details)


def _zarr_layout(array: zarr.Array) -> Layout | None:
    """Return how a Zarr array is stored, or None if a direct read might differ from xarray's."""
    if not array.ndim or not (file := _file_of(array.store)):
        return None
    objects, version = objects_of(file), array.metadata.zarr_format
    with file.blamed("the metadata"):
        asked = ask_early(objects, array.path)
        store = objects.store() if objects else array.store
        now = zarr.open_array(store, path=array.path, zarr_format=version, mode="r")
        # The store may have been rewritten since, and then it is for xarray to say what happens.
        if repr(now.metadata) != repr(array.metadata):
            return None
        return layouts_in(file, objects, array.path, array.nchunks, asked)(array, array.dtype)


def _file_of(store: Store) -> File | None:
    """Return the location of a Zarr store, or None if a direct read might give other bytes."""
    if type(store) is LocalStore:
        return File(str(store.root)) if store.root.is_absolute() else None
    if session := session_of(store):
        return file_of(store) if session.read_only else None
    if type(store) is ObjectStore:
        return file_of(store)
    if type(store) is not FsspecStore or not (file := file_behind(store)):
        return None
    # xarray's store would append its keys to a query string.
    return file if "?" not in file.path and _is_served_by(file, store.fs) else None


def _is_served_by(file: File, system: AbstractFileSystem) -> bool:
    """Return whether a file has an HTTP or cloud URL that fsspec opens with ``type(system)``."""
    # A subclass may do anything.
    return file.name.startswith(_SERVED) and type(file.locate()[0]) is type(system)


def _stream_layout(array: H5NetCDFArrayWrapper) -> Layout | None:
    """Return how a variable is stored in a remote file that xarray opened with h5netcdf.

    Return None unless the file surely is the one that xarray has. fsspec may know no more of the
    version that xarray opened than its size, so the variable's attributes and coordinates must also
    be those that xarray has.
    """
    stream, group, name = stream_facts(array)
    if not isinstance(stream, AbstractBufferedFile):
        return None
    file = file_on(stream.fs, stream.path)
    # Options of this one opening may choose other data.
    options = {k: v for k, v in stream.kwargs.items() if k != "asynchronous"}
    has_own_options = any(file.options.get(k) != v for k, v in options.items())
    with file.blamed("the header"):
        if has_own_options or not _is_served_by(file, stream.fs):
            return None
        header = read_header(file, OpenRequest(group, decode_times=False), grids=False)
        opened = version_of(stream.details)[:2]  # its size, and any tag or date
        entry = header.entries[name]
        labels = set(entry.dims).intersection(header.indexes)
        same = (_is_same(header.entries[n], array, n) for n in {name, *labels})
        return entry.layout if header.file.stamp[: len(opened)] == opened and all(same) else None


def _is_same(entry: Entry, array: H5NetCDFArrayWrapper, name: str) -> bool:
    """Return whether the variable ``name`` in the file that xarray holds open matches ``entry``.

    ``entry`` is this package's own reading of the variable, and ``array`` is any variable of
    xarray's file. Dimensions and attributes are compared, and values if ``entry`` has them.
    """
    with hdf5_lock():
        held = undecoded_member(array, name, load=entry.values is not None)
    ours, theirs = (xr.Variable((), 0, each.attrs) for each in (entry, held))
    if entry.dims != held.dims or not ours.identical(theirs):
        return False
    return entry.values is None or xr.Variable(entry.dims, entry.values).equals(held)


def _netcdf_layout(array: NetCDF4ArrayWrapper) -> Layout | None:
    """Return how a variable that xarray opened with netCDF4 is stored in its file.

    Return None if the file may have changed since xarray opened it.
    """
    path, model, group, name, dims, shape, chunks = netcdf_facts(array)
    file = File(os.path.abspath(path)).stamped()
    if shape != array.shape or not _is_file_xarray_holds(path):
        return None
    if model.startswith("NETCDF3"):
        entry = read_header(file, OpenRequest(decode_times=False), grids=False).entries[name]
        return entry.layout if entry.dims == dims else None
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


_LAYOUT_FINDERS: dict[str | None, Callable[..., Layout | None]] = {
    "zarr": _zarr_layout,
    "netcdf": _netcdf_layout,
    "stream": _stream_layout,
}


def _undecoded(array: _Wrapper, find_layout: Callable[..., Layout | None]) -> StoredSource | None:
    """Return one of xarray's backend arrays as a directly readable array, with no CF decoding.

    ``find_layout(array)`` says how it is stored. Return None if that fails or gives None, or if the
    array is not numeric.
    """
    with suppress(SidrError, OSError, KeyError, psutil.Error):
        if array.dtype.kind in "iuf" and (layout := find_layout(array)):
            as_stored = Unpacking(layout.native_dtype, layout.native_dtype, (), None, None)
            return StoredSource.join([FilePart(layout, as_stored)], len(layout.shape))
    return None


def _decoded(source: StoredSource, kind: str | None, options: dict) -> StoredSource | None:
    """Return a stored array with xarray's "mask" or "scale" step, ``kind``, added to its decoding.

    ``options`` are that step's parameters. Return None unless the steps come in that order and give
    floats, as in this package's own decoding.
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
