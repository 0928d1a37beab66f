"""Zarr v2 and v3: the header of a store, and its arrays as zarr-python reads them."""

from __future__ import annotations

import hashlib
import itertools
import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from xarray.backends import ZarrStore

from dask_sidr.errors import SidrValueError
from dask_sidr.io.buffers import Buffers
from dask_sidr.io.files import File, version_of
from dask_sidr.io.formats.zarr_chunks import (
    ChunkFiles,
    ChunkReader,
    Recipe,
    Survey,
    recipe_of,
    survey,
)
from dask_sidr.io.header import Entry, Header, Request, Scan
from dask_sidr.io.layout import ChunkWalk, Fill, Layout
from dask_sidr.io.source import Box

_LISTED_ON_OPENING = 10_000
_LISTED_ON_QUERYING = 200_000
"""The most remote chunks, of a group and of an array, that are listed to notice a change."""


@contextmanager
def scan(file: File, request: Request) -> Iterator[Scan]:
    group = _open_group(file, request.group)
    fill_is_mask = group.metadata.zarr_format == 2
    store = ZarrStore(group, mode="r", use_zarr_fill_value_as_mask=fill_is_mask)
    arrays = {name: array for name, array in store.arrays() if name not in request.drop_variables}
    small = sum(array.nchunks for array in arrays.values()) <= _LISTED_ON_OPENING
    listing = _remote_version(file, group.path, small) if file.remote else None
    entries = {}
    for name, array in arrays.items():
        variable = _variable(file, store, name)
        entries[name] = Entry.like(variable, layout_of(file, array, variable.dtype, listing))
    yield Header(file, entries, dict(store.get_attrs())), lambda name: entries[name].load()


def _remote_version(file: File, node: str, with_chunks: bool) -> Survey:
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
    return Survey(hashlib.sha256(repr(versions).encode()).hexdigest(), 0, with_chunks)


def _store_of(file: File) -> dict[str, Any]:
    options = dict(file.options) if file.remote and file.options else None
    # Zarr takes a string for a URL, and would cut a local name at "?" or "#".
    store = file.path if file.remote else Path(file.path)
    return {"store": store, "storage_options": options, "mode": "r"}


def _open_group(file: File, path: str) -> zarr.Group:
    try:
        root = zarr.open_group(**_store_of(file))
    except (zarr.errors.GroupNotFoundError, zarr.errors.ContainsArrayError):
        if file.remote and not (place := file.locate())[0].exists(place[1]):
            raise FileNotFoundError from None
        raise SidrValueError(
            f"{file!r} is a folder but not a Zarr group; name the top of a store, or match the "
            "files in a folder with a pattern such as '*.nc'"
        ) from None
    if isinstance(group := root.get(path) if path else root, zarr.Group):
        return group
    found = sorted(root.group_keys())
    raise SidrValueError(f"group={path!r} is not in {file!r}; its top groups are {found}")


def _variable(file: File, store: ZarrStore, name: str) -> xr.Variable:
    try:
        return store.open_store_variable(name)
    except KeyError:
        raise SidrValueError(
            f"array {name!r} in {file!r} has no dimension names; write it with dimension_names= "
            "(in Zarr v2, the attribute _ARRAY_DIMENSIONS), or leave it out with drop_variables="
        ) from None


def layout_of(file: File, array: zarr.Array, dtype: np.dtype, listing: Survey | None) -> ZarrLayout:
    chunks = tuple(array.chunks)
    if listing is not None:
        return ZarrLayout(file, array.path, array.shape, dtype, chunks, listing)
    files, recipe = ChunkFiles.of(file, array), recipe_of(array)
    stored = recipe.dtype if recipe else dtype
    return ZarrLayout(file, array.path, array.shape, stored, chunks, files.sample, files, recipe)


@dataclass(frozen=True)
class ZarrLayout(Layout):
    """``name`` is the array's path in the store. A local one has ``files``, and most a ``recipe``.

    Remote arrays are left to zarr-python, which fetches a box's chunks concurrently.
    """

    chunks: tuple[int, ...]
    sample: Survey
    files: ChunkFiles | None = None
    recipe: Recipe | None = None

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunks

    @property
    def decode_bytes(self) -> int:
        # A recipe has one codec at most, so nothing is held between two.
        return super().decode_bytes * 2 // 3 if self.recipe else super().decode_bytes

    def version(self, thorough: bool) -> tuple:
        digest = self._full_digest if thorough and not self.sample.complete else self.sample.digest
        return digest, self.files and self.files.metadata.stamp

    @cached_property
    def _full_digest(self) -> str:
        count = math.prod(-(-n // c) for n, c in zip(self.shape, self.chunks, strict=True))
        with self.file.blamed(f"the listing of {self.name!r}"):
            if self.files is not None:
                return survey(self.files.folder, limit=None).digest
            return _remote_version(self.file, self.name, count <= _LISTED_ON_QUERYING).digest

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        if self.files is not None:
            self.files.check_metadata()
        if self.files is not None and self.recipe is not None:
            with ChunkReader(self.files, self.recipe, buffers) as reader:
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
