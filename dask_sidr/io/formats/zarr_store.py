"""Zarr v2 and v3: the header of a store, and its arrays as zarr-python reads them."""

import hashlib
import itertools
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
from dask_sidr.errors import SidrValueError
from dask_sidr.io.files import File, version_of
from dask_sidr.io.formats import zarr_chunks
from dask_sidr.io.formats.zarr_chunks import ChunkFiles, ChunkFormat, ChunkReader, Listing
from dask_sidr.io.formats.zarr_names import ome_levels, stored_dims, with_dims
from dask_sidr.io.read.buffers import Buffers
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import ChunkWalk, Fill, Layout
from dask_sidr.io.read.source import Box

_LISTED_ON_OPENING = 10_000
_LISTED_ON_QUERYING = 200_000
"""The most remote chunks, of a group and of an array, that are listed to notice a change."""


@contextmanager
def scan(file: File, request: OpenRequest) -> Iterator[Scan]:
    node = _open_node(file, request.group)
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
    small = sum(array.nchunks for array in arrays.values()) <= _LISTED_ON_OPENING
    listed = small and not request.indexes_only
    listing = _remote_version(file, node.path, listed) if file.remote else None
    entries: dict[str, Entry] = {}
    sizes: dict[str, int] = {}
    for name, array in _unnamed_sorted(arrays):
        variable = _variable(array, levels.get(name, []), sizes)
        entries[name] = Entry.like(variable, layout_of(file, array, variable.dtype, listing))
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
    folder, inside = posixpath.join(file.path, array.path).rstrip("/"), ""
    name = "data"
    for _ in range(2):  # a level is at "0", or at a path such as "s0/image"
        folder, last = posixpath.split(folder)
        last = last.partition("?")[0] if file.remote else last
        inside = posixpath.join(last, inside).rstrip("/")
        try:
            group = zarr.open_group(**_store_of(replace(file, path=folder)))
        except Exception:  # it need not be Zarr, nor be readable
            break
        name = posixpath.basename(inside)
        if axes := ome_levels(group.attrs).get(inside):
            return name, axes
    return name, []


def _remote_version(file: File, node: str, with_chunks: bool) -> Listing:
    """A digest of the objects under a group or an array, or else of its metadata alone."""
    system, root = file.locate()
    folder = posixpath.join(root, node)
    system.invalidate_cache()
    listing = {}
    if with_chunks and not file.path.startswith("http"):  # a web server has no listings
        listing = system.find(folder, detail=True)
    if not listing:
        paths = (posixpath.join(folder, name) for name in ("zarr.json", ".zarray", ".zmetadata"))
        listing = {path: system.info(path) for path in paths if system.exists(path)}
    versions = sorted((path, version_of(info)) for path, info in listing.items())
    return Listing(hashlib.sha256(repr(versions).encode()).hexdigest(), 0, with_chunks)


def _store_of(file: File) -> dict[str, Any]:
    options = dict(file.options) if file.remote and file.options else None
    # Zarr takes a string for a URL, and would cut a local name at "?" or "#".
    store = file.path if file.remote else Path(file.path)
    return {"store": store, "storage_options": options, "mode": "r"}


def _open_node(file: File, path: str) -> zarr.Group | zarr.Array:
    root = _open_root(file)
    if not path:
        return root
    if isinstance(root, zarr.Group) and (node := root.get(path)) is not None:
        return node
    found = sorted(root.group_keys()) if isinstance(root, zarr.Group) else []
    raise SidrValueError(f"group={path!r} is not in {file!r}; its top groups are {found}")


def _open_root(file: File) -> zarr.Group | zarr.Array:
    with suppress(zarr.errors.GroupNotFoundError, zarr.errors.ContainsArrayError):
        return zarr.open_group(**_store_of(file))
    with suppress(FileNotFoundError):
        return zarr.open_array(**_store_of(file))
    if file.remote and not (located := file.locate())[0].exists(located[1]):
        raise FileNotFoundError
    raise SidrValueError(
        f"{file!r} is a folder but not a Zarr group or array; name the top of a store, or match "
        "the files in a folder with a pattern such as '*.nc'"
    )


def _variable(array: zarr.Array, axes: list[str], sizes: dict[str, int]) -> xr.Variable:
    group = group_at(array)  # xarray opens only the members of a group.
    with suppress(KeyError):
        if all(stored_dims(array)):
            return zarr_variable(group, array, fill_is_mask=array.metadata.zarr_format == 2)
    # Only for xarray does a fill value mean "missing". In an image it is 0, which is black.
    return zarr_variable(group, with_dims(array, axes, sizes), fill_is_mask=False)


def layout_of(
    file: File, array: zarr.Array, dtype: np.dtype, listing: Listing | None
) -> "ZarrLayout":
    place, chunks = (file, array.path, array.shape), tuple(array.chunks)
    if listing is not None:
        return ZarrLayout(*place, dtype, chunks, listing)
    files, chunk_format = ChunkFiles.of(file, array), zarr_chunks.chunk_format_of(array)
    stored = chunk_format.dtype if chunk_format else dtype
    return ZarrLayout(*place, stored, chunks, files.sample, files, chunk_format)


@dataclass(frozen=True)
class ZarrLayout(Layout):
    """``name`` is the array's path in the store. A local one has ``files``.

    Its chunks are decoded here if it has a ``chunk_format``, and otherwise by zarr-python.
    Remote arrays are left to zarr-python, which fetches a box's chunks concurrently.
    """

    chunks: tuple[int, ...]
    sample: Listing
    files: ChunkFiles | None = None
    chunk_format: ChunkFormat | None = None

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunks

    @property
    def decode_bytes(self) -> int:
        # A ChunkFormat has one codec at most, so nothing is held between two.
        return super().decode_bytes * 2 // 3 if self.chunk_format else super().decode_bytes

    def version(self, thorough: bool) -> tuple:
        digest = self._full_digest if thorough and not self.sample.complete else self.sample.digest
        return digest, self.files and self.files.metadata.stamp

    @cached_property
    def _full_digest(self) -> str:
        count = math.prod(-(-n // c) for n, c in zip(self.shape, self.chunks, strict=True))
        with self.file.blamed(f"the listing of {self.name!r}"):
            if self.files is not None:
                return zarr_chunks.list_files(self.files.folder, limit=None).digest
            return _remote_version(self.file, self.name, count <= _LISTED_ON_QUERYING).digest

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        if self.files is not None:
            self.files.check_metadata()
        if self.files is not None and self.chunk_format is not None:
            with ChunkReader(self.files, self.chunk_format, buffers) as reader:
                yield ChunkWalk(self.chunks, self.dtype, reader.decode, buffers)
            return
        array = zarr.open_array(path=self.name, **_store_of(self.file))
        if array.shape != self.shape:
            raise self.file.changed()

        def fill(box: Box, out: np.ndarray) -> None:
            try:
                out[...] = array[box]
            finally:
                self._check_files(box, array.shards or array.chunks)

        yield fill

    def _check_files(self, box: Box, unit: tuple[int, ...]) -> None:
        if self.files is not None:
            spans = (range(s.start // n, -(-s.stop // n)) for s, n in zip(box, unit, strict=True))
            for index in itertools.product(*spans):
                self.files.check(self.files.path_of(index))
