"""Zarr v2 and v3: the header of a store, and its arrays as zarr-python reads them."""

import math
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from xarray.backends import ZarrStore

from dask_sidr.compat.xarray import zarr_variable
from dask_sidr.compat.zarr import group_at
from dask_sidr.errors import SidrOSError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.formats import zarr_chunks
from dask_sidr.io.formats.zarr_chunks import ChunkFiles, ChunkFormat, ChunkReader
from dask_sidr.io.formats.zarr_names import ome_levels, stored_dims, with_dims, with_nczarr_dims
from dask_sidr.io.formats.zarr_objects import Objects, StoreObjects, UrlObjects
from dask_sidr.io.formats.zarr_remote import Opened, RemoteZarrLayout
from dask_sidr.io.read.buffers import Buffers
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import ChunkVersions, ChunkWalk, Fill, Layout, chunks_in
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.faults import is_transient


@contextmanager
def scan(file: File, request: OpenRequest, objects: Objects | None = None) -> Iterator[Scan]:
    objects = objects or objects_of(file)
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
    opened = objects and Opened.of(objects, node.path, n_chunks)
    entries: dict[str, Entry] = {}
    sizes: dict[str, int] = {}
    for name, array in _unnamed_sorted(arrays):
        variable = _variable(array, levels.get(name, []), sizes)
        layout: Layout
        if objects and opened:
            layout = RemoteZarrLayout.of(objects, array, variable.dtype, opened)
        else:
            layout = layout_of(file, array, variable.dtype)
        entries[name] = Entry.like(variable, layout)
    yield Header(file, entries, attrs), lambda name: entries[name].load()


def _unnamed_sorted(arrays: dict[str, zarr.Array]) -> list[tuple[str, zarr.Array]]:
    """Zarr lists arrays in no fixed order, on which the names that we make up must not depend."""
    return sorted(arrays.items(), key=lambda item: "" if stored_dims(item[1]) else item[0])


def _one_level(arrays: dict[str, zarr.Array], levels: Mapping[str, Any]) -> dict[str, zarr.Array]:
    """The levels of an image have axes of one name and different lengths, so the finest stays."""
    found = {name: arrays[name] for name in levels if name in arrays}
    if (finest := next(iter(found.values()), None)) is None:
        return arrays
    alike = (name for name, array in found.items() if stored_dims(array) == stored_dims(finest))
    coarser = {name for name in alike if found[name].shape != finest.shape}
    return {name: array for name, array in arrays.items() if name not in coarser}


def _context_of(file: File, array: zarr.Array) -> tuple[str, list[str]]:
    """The name of an array that is opened by itself, and the axes that a group above gives it."""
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
    """Return the objects of a store, or None if it is a local folder."""
    if not file.remote:
        return None
    return StoreObjects(file) if "store" in file.options else UrlObjects(file)


def _store_of(file: File, objects: Objects | None = None) -> Any:
    # Zarr takes a string for a URL, and would cut a local name at "?" or "#".
    objects = objects or objects_of(file)
    return objects.store() if objects else Path(file.path)


def group_paths(file: File, top: str) -> list[str]:
    """The groups below one, by their paths from it."""
    members = zarr.open_group(_store_of(file), path=top, mode="r").members(max_depth=None)
    return [name for name, member in members if isinstance(member, zarr.Group)]


def _open_node(file: File, objects: Objects | None, path: str) -> zarr.Group | zarr.Array:
    root = _open_root(file, _store_of(file, objects))
    if not path:
        return root
    if isinstance(root, zarr.Group) and (node := root.get(path)) is not None:
        return node
    found = sorted(root.group_keys()) if isinstance(root, zarr.Group) else []
    raise SidrValueError(f"group={path!r} is not in {file!r}; its top groups are {found}")


def _open_root(file: File, store: Any) -> zarr.Group | zarr.Array:
    with suppress(zarr.errors.GroupNotFoundError, zarr.errors.ContainsArrayError):
        return zarr.open_group(store, mode="r")
    with suppress(FileNotFoundError):
        return zarr.open_array(store, mode="r")
    objects = objects_of(file)
    if isinstance(objects, UrlObjects):
        if objects.on_web_server:
            raise FileNotFoundError
        try:
            objects.names("")
        except SidrOSError:
            raise FileNotFoundError from None
    raise SidrValueError(
        f"{file!r} is a folder but not a Zarr group or array; name the top of a store, or match "
        "the files in a folder with a pattern such as '*.nc'"
    )


def _variable(array: zarr.Array, axes: list[str], sizes: dict[str, int]) -> xr.Variable:
    group = group_at(array)  # xarray opens only the members of a group.
    named = with_nczarr_dims(array)
    has_names = array.metadata.zarr_format == 3 or "_ARRAY_DIMENSIONS" in named.attrs
    if has_names and len(stored_dims(named)) == array.ndim and all(stored_dims(named)):
        return zarr_variable(group, named, fill_is_mask=array.metadata.zarr_format == 2)
    # Only for xarray does a fill value mean "missing". In an image it is 0, which is black.
    return zarr_variable(group, with_dims(array, axes, sizes), fill_is_mask=False)


def layout_of(file: File, array: zarr.Array, dtype: np.dtype) -> "ZarrLayout":
    files, chunk_format = ChunkFiles.of(file, array), zarr_chunks.chunk_format_of(array)
    stored = chunk_format.dtype if chunk_format else dtype
    return ZarrLayout(file, array.path, array.shape, stored, array.chunks, files, chunk_format)


@dataclass(frozen=True)
class ZarrLayout(Layout):
    """An array of a local store. ``name`` is its path there.

    Its chunks are decoded here if it has a ``chunk_format``, and otherwise by zarr-python.
    """

    chunks: tuple[int, ...]
    chunk_files: ChunkFiles
    chunk_format: ChunkFormat | None

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunks

    @property
    def decode_bytes(self) -> int:
        # With one codec, nothing is held between two.
        single = self.chunk_format and len(self.chunk_format.codecs) < 2
        return super().decode_bytes * 2 // 3 if single else super().decode_bytes

    def version(self, thorough: bool) -> tuple:
        sample = self.chunk_files.sample
        digest = self._full_digest if thorough and not sample.complete else sample.digest
        return digest, self.chunk_files.metadata.stamp

    @property
    def has_version(self) -> bool:
        return True

    @cached_property
    def _full_digest(self) -> str:
        with self.file.blamed(f"the listing of {self.name!r}"):
            return zarr_chunks.list_files(self.chunk_files.folder, limit=None).digest

    def chunk_versions(self) -> ChunkVersions | None:
        if not (form := self.chunk_format):
            return None
        unit = tuple(np.multiply(self.chunks, form.per_shard or 1).tolist())
        grid = [-(-n // length) for n, length in zip(self.shape, unit, strict=True)]

        def look_up(numbers: np.ndarray) -> list:
            places = np.transpose(np.unravel_index(numbers, grid)).tolist()
            paths = map(self.chunk_files.path_of, places)
            return [_version_of_file(path) or repr(form.fill) for path in paths]

        return ChunkVersions(unit, look_up)

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        files = self.chunk_files
        files.check_metadata()
        if self.chunk_format is not None:
            with ChunkReader(files, self.chunk_format, buffers) as reader:
                yield ChunkWalk(self.chunks, self.dtype, reader.decode, buffers)
            return
        array = zarr.open_array(Path(self.file.path), path=self.name, mode="r")
        if array.shape != self.shape:
            raise self.file.changed()

        def fill(box: Box, out: np.ndarray) -> None:
            try:
                out[...] = array[box]
            finally:
                for index in chunks_in([box], array.shards or array.chunks):
                    files.check(files.path_of(index))

        yield fill


def _version_of_file(path: str) -> tuple | None:
    with suppress(FileNotFoundError):
        return File(path).stamped().stamp
    return None
