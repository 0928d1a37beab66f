"""Zarr v2 and v3: the header of a store, and its arrays as zarr-python reads them."""

from __future__ import annotations

import itertools
import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
import zarr
from xarray.backends import ZarrStore

from dask_sidr.errors import SidrValueError
from dask_sidr.io.buffers import Buffers
from dask_sidr.io.files import File, version_of
from dask_sidr.io.formats.zarr_chunks import ChunkFiles, ChunkReader, Recipe, recipe_of, survey
from dask_sidr.io.header import Entry, Header, Request, Scan
from dask_sidr.io.layout import ChunkWalk, Fill, Layout
from dask_sidr.io.source import Box

_LISTED_OBJECTS = 100_000
"""The most remote chunks that are listed to tell whether an array has changed."""


@contextmanager
def scan(file: File, request: Request) -> Iterator[Scan]:
    group = _open_group(file, request.group)
    fill_is_mask = group.metadata.zarr_format == 2
    store = ZarrStore(group, mode="r", use_zarr_fill_value_as_mask=fill_is_mask)
    entries = {}
    for name, array in store.arrays():
        if name not in request.drop_variables:
            variable = _variable(file, store, name)
            entries[name] = Entry.like(variable, _layout(file, array, variable.dtype))
    yield Header(file, entries, dict(store.get_attrs())), lambda name: entries[name].load()


def _store_of(file: File) -> dict[str, Any]:
    options = dict(file.options) if file.remote and file.options else None
    return {"store": file.path, "storage_options": options, "mode": "r"}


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


def _layout(file: File, array: zarr.Array, dtype: np.dtype) -> ZarrLayout:
    recipe = None if file.remote else recipe_of(array)
    files = None if file.remote else ChunkFiles.of(file, array)
    stored = recipe.dtype if recipe else dtype
    return ZarrLayout(file, array.path, array.shape, stored, tuple(array.chunks), files, recipe)


@dataclass(frozen=True)
class ZarrLayout(Layout):
    """``name`` is the array's path in the store. A local one has ``files``, and most a ``recipe``.

    Remote arrays are left to zarr-python, which fetches a box's chunks concurrently.
    """

    chunks: tuple[int, ...]
    files: ChunkFiles | None
    recipe: Recipe | None

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunks

    def version(self, thorough: bool) -> tuple:
        if self.files is not None and (self.files.sample.complete or not thorough):
            return (self.files.metadata.stamp, self.files.sample.digest)
        return self._full_version if thorough else (self.shape, self.chunks)

    @cached_property
    def _full_version(self) -> tuple:
        with self.file.blamed(f"the listing of {self.name!r}"):
            if self.files is not None:
                return (survey(self.files.folder, limit=None).digest,)
            system, root = self.file.locate()
            folder = posixpath.join(root, self.name)
            system.invalidate_cache(folder)
            if math.prod(-(-n // c) for n, c in zip(self.shape, self.chunks, strict=True)) <= (
                _LISTED_OBJECTS
            ) and (listing := system.find(folder, detail=True)):
                return tuple((name, version_of(listing[name])) for name in sorted(listing))
            names = (posixpath.join(folder, name) for name in ("zarr.json", ".zarray"))
            return tuple(version_of(system.info(name)) for name in names if system.exists(name))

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
            out[...] = array[box]
            self._check_files(box, array.shards or array.chunks)

        yield fill

    def _check_files(self, box: Box, unit: tuple[int, ...]) -> None:
        if self.files is not None:
            spans = (range(s.start // n, -(-s.stop // n)) for s, n in zip(box, unit, strict=True))
            for index in itertools.product(*spans):
                self.files.check(self.files.path_of(index))
