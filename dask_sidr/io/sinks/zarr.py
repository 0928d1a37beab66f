"""Zarr output, which workers fill in parallel and a later job can resume."""

from __future__ import annotations

import json
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

import numcodecs
import numpy as np
import xarray as xr
from zarr.storage import LocalStore, MemoryStore

from dask_sidr.errors import SidrFileExistsError, SidrValueError
from dask_sidr.io.sinks.chunks import RESUME, BlockWriter, DenseWriter, SparseWriter
from dask_sidr.io.sinks.header import encoding_errors, header_of
from dask_sidr.io.sinks.place import SCRATCH, LocalPlace, Place
from dask_sidr.io.sinks.record import COMPLETE, FINAL, FOLDER, RECORD, Record, is_committed
from dask_sidr.io.sinks.sink import Grid, Position, Sink

_COMPRESSOR = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
_GROUP = b'{"zarr_format": 2}'
_START_AGAIN = "choose another path, or pass overwrite=True to replace it"


class ZarrSink(Sink):
    """A Zarr format 2 store with one chunk per block.

    Format 2 is the one whose specification covers text and consolidated metadata.
    """

    parallel = True

    def __init__(
        self,
        place: Place,
        header: xr.Dataset,
        grids: dict[Hashable, Grid],
        *,
        fingerprint: str,
        overwrite: bool,
        sparse: bool,
    ) -> None:
        super().__init__(place.name, header, grids, sparse)
        self._place = place
        self._record = Record.of(fingerprint, sparse, self._streamed)
        # Encoded first, so that a result that cannot be stored destroys nothing.
        files = _encode(header, {} if sparse else self._streamed, self.name)
        with place.errors("write", "check the path, its permissions and the free space"):
            if overwrite or not self._is_resumable():
                self._clear()
                self._create(files)
            for name, grid in self._streamed.items():
                chunks = tuple(map(tuple, self._record.blocks[str(name)]))
                self._grids[name] = self._streamed[name] = replace(grid, chunks=chunks)
            self._writers = {name: self._new_writer(str(name)) for name in self._streamed}

    def commit(self, hits: xr.Dataset | None = None) -> None:
        with self._place.errors("finish", RESUME):
            self._checked(Record.load(self._place), same_blocks=True)
            self._require_all()
            if not is_committed(self._place):
                if hits is not None:
                    self._put_all(_encode(header_of(hits), {}, self.name))
                self._place.put(COMPLETE, b"")
                self._tidy()

    def abort(self) -> None:
        """Every final block is already on record."""

    def open(self) -> xr.Dataset:
        url, options = self._place.url, self._place.options or None
        # Zarr takes a string for a URL, and would cut a local name at "?" or "#".
        store = LocalStore(url, read_only=True) if isinstance(self._place, LocalPlace) else url
        with self._place.errors("open", "check that it is still there"):
            return xr.open_zarr(store, storage_options=options, zarr_format=2)

    def _written(self) -> set[tuple[str, Position]]:
        with self._place.errors("read", RESUME):
            return self._record.finished(self._place)

    def _writer(self, variable: str) -> BlockWriter:
        return self._writers[variable]

    def _read(self, variable: str, position: Position) -> np.ndarray:
        return self._writers[variable].read(position)

    def _is_resumable(self) -> bool:
        """Whether this query has begun here. Anything else that is here is refused."""
        found = Record.load(self._place)
        if found is None and not self._place.is_file() and self._place.children() <= {FOLDER}:
            return False
        found = self._checked(found, same_blocks=self._record.sparse)
        # This key is written last, so it vouches for the rest of the header.
        if resumable := ".zmetadata" in self._place.children():
            self._record = found
        return resumable

    def _checked(self, found: Record | None, same_blocks: bool) -> Record:
        ours = self._record
        if found is None:
            held = "something that dask_sidr did not write"
        elif found.fingerprint != ours.fingerprint:
            held = "the result of another query, or of an input that has changed since"
        elif same_blocks and found.blocks != ours.blocks:
            held = "this query in other blocks, because memory, keyblocks or the release differ"
        else:
            return found
        raise SidrFileExistsError(f"output {self.name!r} already holds {held}; {_START_AGAIN}.")

    def _clear(self) -> None:
        if self._place.is_file():
            self._place.remove("")
        # The record goes first: a half-removed store must not pass for a result.
        if FOLDER in self._place.children():
            self._place.remove(RECORD)
        for child in self._place.children():
            self._place.remove(child)

    def _create(self, files: dict[str, bytes]) -> None:
        self._record.save(self._place)
        # As a group, the folder draws no warning from readers that list the store.
        self._put_all({f"{FOLDER}/.zgroup": _GROUP, **files})

    def _put_all(self, files: dict[str, bytes]) -> None:
        for key in sorted(files, key=lambda key: key == ".zmetadata"):
            self._place.put(key, files[key])

    def _new_writer(self, name: str) -> BlockWriter:
        if self._record.sparse:
            return SparseWriter(self._place, self._record.owner, name)
        # The store's own metadata rules, since an earlier release may have chosen another codec.
        metadata = json.loads(self._place.get(f"{name}/.zarray"))
        grid = self._streamed[name]
        return DenseWriter(self._place, self._record.owner, name, grid, metadata)

    def _tidy(self) -> None:
        with suppress(OSError):  # A straggler may still be writing its copy of a block.
            self._place.remove(FINAL)
            self._place.remove(SCRATCH)


def _encode(header: xr.Dataset, grids: dict[Hashable, Grid], output: str) -> dict[str, bytes]:
    """The files of a store that has everything but its blocks."""
    header = header.copy()
    for name, variable in header.variables.items():
        if not isinstance(name, str) or "/" in name or name.startswith("."):
            raise SidrValueError(
                f"variable {name!r} cannot be stored in {output!r}: a name in Zarr is text with "
                "no '/' and no leading '.'; rename it."
            )
        variable.encoding["compressors"] = (_COMPRESSOR,)
        if name in grids:
            variable.encoding["chunks"] = _chunk_shape(name, grids[name])
    files: dict = {}
    with encoding_errors(output):
        header.to_zarr(
            MemoryStore(files), zarr_format=2, consolidated=True, compute=False, safe_chunks=False
        )
    return {key: buffer.to_bytes() for key, buffer in files.items()}


def _chunk_shape(name: str, grid: Grid) -> tuple[int, ...]:
    for sizes in grid.chunks:
        if len(set(sizes[:-1])) > 1 or not 0 < sizes[-1] <= sizes[0]:
            raise SidrValueError(
                f"variable {name!r} has Dask chunks of {sorted(set(sizes))} along one axis, so two "
                "writers would share a Zarr chunk; make them equal with .chunk()."
            )
    return tuple(sizes[0] for sizes in grid.chunks)
