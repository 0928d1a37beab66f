"""Open a Zarr 2 or Zarr 3 store, and describe its arrays and attributes."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
import zarr
from xarray.backends import ZarrStore
from zarr.abc.store import Store

from dask_sidr.compat.xarray import zarr_variable
from dask_sidr.compat.zarr import group_at
from dask_sidr.errors import SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.formats.zarr_chunks import local_layout
from dask_sidr.io.formats.zarr_layout import ZarrLayout
from dask_sidr.io.formats.zarr_names import ome_levels, stored_dims, with_dims, with_nczarr_dims
from dask_sidr.io.formats.zarr_objects import Objects, StoreObjects, UrlObjects
from dask_sidr.io.formats.zarr_remote import Asked, ask_early, remote_layouts
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.remote.faults import is_transient


@contextmanager
def scan(file: File, request: OpenRequest, objects: Objects | None = None) -> Iterator[Scan]:
    """Open a Zarr group or array, and yield its header and a function that loads a variable.

    The header describes the variables and attributes. ``objects`` fetches the store's keys, and is
    by default made from ``file``.
    """
    objects = objects or objects_of(file)
    asked = ask_early(objects, request.group)
    node = _open_node(file, objects, request.group)
    if isinstance(node, zarr.Group):
        levels = ome_levels(node.attrs)
        arrays = {n: a for n, a in node.arrays() if n not in request.drop_variables}
        arrays = _one_level(arrays, levels)
        attrs = dict(ZarrStore(node, mode="r", cache_members=False).get_attrs())
    else:
        name, axes = _context_of(file, node)
        arrays, levels, attrs = {name: node}, {name: axes}, {}
    if request.indexes_only:
        arrays = {name: a for name, a in arrays.items() if stored_dims(a)[:1] == (name,)}
    n_chunks = math.inf if request.indexes_only else sum(a.nchunks for a in arrays.values())
    asked = asked if node.path == request.group else None  # Zarr may have tidied the path.
    layout_of = layouts_in(file, objects, node.path, n_chunks, asked)
    entries: dict[str, Entry] = {}
    sizes: dict[str, int] = {}
    # Zarr lists arrays in no fixed order, on which the names that we make up must not depend.
    for name, array in sorted(arrays.items(), key=lambda a: "" if stored_dims(a[1]) else a[0]):
        variable = _variable(array, levels.get(name, []), sizes)
        entries[name] = Entry.like(variable, layout_of(array, variable.dtype))
    yield Header(file, entries, attrs), lambda name: entries[name].load()


def _one_level(arrays: dict[str, zarr.Array], levels: Iterable[str]) -> dict[str, zarr.Array]:
    """Return a group's arrays without the coarser levels of a multiscale image.

    ``levels`` names the image's arrays, finest first. They have axes of one name and different
    lengths, so only the finest can stay in a Dataset.
    """
    found = {name: arrays[name] for name in levels if name in arrays}
    if (finest := next(iter(found.values()), None)) is None:
        return arrays
    alike = (name for name, array in found.items() if stored_dims(array) == stored_dims(finest))
    coarser = {name for name in alike if found[name].shape != finest.shape}
    return {name: array for name, array in arrays.items() if name not in coarser}


def _context_of(file: File, array: zarr.Array) -> tuple[str, list[str]]:
    """Return a variable name and axis names for a Zarr array that is opened without its group.

    Both come from the groups up to two folders above it, the axis names from their OME metadata.
    Without such groups they are "data" and an empty list. An array in a store object or in
    references gets its own name, if it has one, and no axis names.
    """
    if "store" in file.options or file.stamp:
        return posixpath.basename(array.path) or "data", []
    path, mark, query = (
        file.path.partition("?") if file.path.startswith("http") else (file.path, "", "")
    )
    folder, inside = posixpath.join(path, array.path).rstrip("/"), ""
    name = "data"
    for _ in range(2):  # a level is at "0", or at a path such as "s0/image"
        folder, last = posixpath.split(folder)
        inside = posixpath.join(last, inside).rstrip("/")
        try:
            group = zarr.open_group(_store_of(replace(file, path=folder + mark + query)), mode="r")
        except Exception as error:  # it need not be Zarr, nor be readable
            if is_transient(error):
                raise
            break
        name = posixpath.basename(inside)
        if axes := ome_levels(group.attrs).get(inside):
            return name, axes
    return name, []


def objects_of(file: File) -> Objects | None:
    """Return an object that fetches a Zarr store's keys, or None if the store is a local folder."""
    if not file.remote:
        return None
    return StoreObjects(file) if "store" in file.options else UrlObjects(file)


def _store_of(file: File, objects: Objects | None = None) -> Store | Path:
    """Return what zarr-python needs to open a store: a local path, or a store object."""
    # Zarr takes a string for a URL, and would cut a local name at "?" or "#".
    objects = objects or objects_of(file)
    return objects.store() if objects else Path(file.path)


def group_paths(file: File, top: str) -> list[str]:
    """Return the paths of all the groups below the group ``top``, relative to it."""
    members = zarr.open_group(_store_of(file), path=top, mode="r").members(max_depth=None)
    return [name for name, member in members if isinstance(member, zarr.Group)]


def _open_node(file: File, objects: Objects | None, path: str) -> zarr.Group | zarr.Array:
    """Open the group or array at ``path`` in a store, or raise an error that lists the groups."""
    root = _open_root(file, _store_of(file, objects))
    if not path:
        return root
    if isinstance(root, zarr.Group) and (node := root.get(path)) is not None:
        return node
    found = sorted(root.group_keys()) if isinstance(root, zarr.Group) else []
    raise SidrValueError(f"group={path!r} is not in {file!r}; its top groups are {found}")


def _open_root(file: File, store: Store | Path) -> zarr.Group | zarr.Array:
    """Open the group or array at the top of a store, or raise if it is missing or not Zarr."""
    with suppress(zarr.errors.GroupNotFoundError, zarr.errors.ContainsArrayError):
        return zarr.open_group(store, mode="r")
    with suppress(FileNotFoundError):
        return zarr.open_array(store, mode="r")
    objects = objects_of(file)
    if isinstance(objects, UrlObjects) and (objects.on_web_server or not objects.names("")):
        raise FileNotFoundError
    raise SidrValueError(
        f"{file!r} is a folder but not a Zarr group or array; name the top of a store, or match "
        "the files in a folder with a pattern such as '*.nc'"
    )


def _variable(array: zarr.Array, axes: list[str], sizes: dict[str, int]) -> xr.Variable:
    """Return the lazy Variable that xarray makes of a Zarr array, naming any unnamed dimensions.

    ``axes`` has the names from OME's metadata, if any. ``sizes`` gains the length of each dimension
    that is named here.
    """
    group = group_at(array)  # xarray opens only the members of a group.
    named = with_nczarr_dims(array)
    has_names = array.metadata.zarr_format == 3 or "_ARRAY_DIMENSIONS" in named.attrs
    if has_names and len(stored_dims(named)) == array.ndim and all(stored_dims(named)):
        return zarr_variable(group, named, fill_is_mask=array.metadata.zarr_format == 2)
    # Only for xarray does a fill value mean "missing". In an image it is 0, which is black.
    return zarr_variable(group, with_dims(array, axes, sizes), fill_is_mask=False)


def layouts_in(
    file: File, objects: Objects | None, node: str, n_chunks: float, asked: Asked
) -> Callable[[zarr.Array, np.dtype], ZarrLayout]:
    """Return a function that makes the reader of each array in a local or remote Zarr group.

    That function takes an array and its dtype, and gives its layout: the object that says how it is
    stored, reads it, and notices changes. ``node`` is the path of the group, or of a lone array.
    ``objects`` fetches a remote store's keys, and is None for a local folder. A remote store's
    version is recorded now, from a listing if ``n_chunks`` is small. ``asked`` is None, or a future
    of the metadata's versions from ``ask_early``.
    """
    return (
        remote_layouts(objects, node, n_chunks, asked) if objects else partial(local_layout, file)
    )
