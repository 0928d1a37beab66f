"""NetCDF output: one writer fills a hidden draft, which takes the output's name when whole."""

import json
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from dask_sidr.compat.xarray import ArrayWriter, netcdf_lock
from dask_sidr.errors import SidrFileExistsError, SidrRuntimeError, SidrValueError
from dask_sidr.io.trees import Tree, map_nodes, nodes_of, variables_of
from dask_sidr.io.write import drafts
from dask_sidr.io.write.header import encoding_errors
from dask_sidr.io.write.output_path import LocalOutputPath, OutputPath, publish
from dask_sidr.io.write.reopening import open_netcdf
from dask_sidr.io.write.sink import Grids, Position, Sink, Writer

_WAY_OUT = "check the path, its permissions and the free space, then run the query again"


class NetCDFSink(Sink):
    """A NetCDF4 file with one chunk per block, each with a checksum.

    The C library is not thread-safe, so every call takes the lock that xarray's readers take.
    """

    parallel = False

    def __init__(
        self, location: OutputPath, header: Tree, grids: Grids, *, overwrite: bool
    ) -> None:
        super().__init__(location.name, header, grids)
        self._location, self._overwrite = location, overwrite
        self._path = Path(location.url)
        self._done: dict[tuple[str, Position], Any] = {}
        self._file: Any = None
        self._committed = False
        with location.errors("write", _WAY_OUT):
            self._check_target()
            with drafts.turn_at(location):
                folder, self._draft_lock = drafts.new_draft(location)
        self._draft = Path(folder.url, "draft.nc")
        self._remove_draft = weakref.finalize(self, shutil.rmtree, folder.url, ignore_errors=True)
        try:
            self._create(header)
        except BaseException:
            self.abort()
            raise

    def commit(self) -> None:
        if self._committed:
            return
        self._require_all()
        with self._library():
            self._close()
            self._check_target()
            publish(self._draft, self._path.resolve())
            self._committed = True
        self.abort()
        with drafts.turn_at(self._location):
            drafts.remove_abandoned_drafts(self._location)

    def abort(self) -> None:
        with netcdf_lock(), suppress(OSError, RuntimeError):  # A full disk fails this too.
            self._close()
        self._remove_draft()
        self._draft_lock.release()

    def open(self) -> Tree:
        with self._location.errors("open", "check that it is still there"):
            return open_netcdf(self._location.url, self._header)

    def _written(self) -> set[tuple[str, Position]]:
        return set(self._done)

    def _writer(self, variable: str) -> Writer:
        return partial(self._write, variable)

    def _write(self, variable: str, position: Position, values: np.ndarray) -> None:
        if not self._committed:
            grid = self._streamed[variable]
            block = grid.to_stored(position, values)
            with self._library():
                stored = self._variable(self._file, variable)
                stored[grid.box(position)] = block.astype(stored.dtype, copy=False)
                _drop_broken_limits(stored, block)
        self._done[variable, position] = True

    def _read(self, variable: str, position: Position) -> np.ndarray:
        grid = self._streamed[variable]
        with self._location.errors("read", _WAY_OUT), netcdf_lock():
            if not self._committed:
                return grid.from_stored(self._variable(self._file, variable)[grid.box(position)])
            with netCDF4.Dataset(self._path) as file:
                return grid.from_stored(self._variable(file, variable)[grid.box(position)])

    def _variable(self, file: Any, name: str) -> Any:
        if file is None:
            raise SidrRuntimeError(
                f"the unfinished output {self.name!r} was discarded when its job stopped; "
                "write to a .zarr store to keep finished blocks."
            )
        file[name].set_auto_maskandscale(False)
        return file[name]

    def _check_target(self) -> None:
        if not isinstance(self._location, LocalOutputPath):
            raise SidrValueError(
                f"output {self.name!r} is a URL, and NetCDF can only be written to a local path; "
                "write a .zarr store there instead."
            )
        if self._path.is_dir():
            raise SidrFileExistsError(
                f"output {self.name!r} is a folder, not a file; remove it or choose another path."
            )
        if self._path.exists() and not self._overwrite:
            raise SidrFileExistsError(
                f"output {self.name!r} already exists; choose another path, or pass "
                "overwrite=True to replace it."
            )

    def _create(self, header: Tree) -> None:
        header = map_nodes(_with_netcdf_attributes, header)
        for name, variable in variables_of(header).items():
            if grid := self._streamed.get(name) if variable.chunks else None:
                variable.encoding.setdefault("chunksizes", tuple(map(max, grid.chunks)) or None)
            if variable.ndim and variable.size and variable.dtype.kind in "biufmM":
                variable.encoding.setdefault("fletcher32", True)
        with self._library(), encoding_errors(self.name):
            self._close()
            self._file = netCDF4.Dataset(self._draft, "w")
            for path, node in nodes_of(header).items():
                store = xr.backends.NetCDF4DataStore(self._file, path or None, "w", lock=False)
                # A writer that is never synced leaves the placeholders uncomputed.
                node.dump_to_store(store, writer=ArrayWriter())

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    @contextmanager
    def _library(self) -> Iterator[None]:
        with self._location.errors("write", _WAY_OUT), netcdf_lock():
            try:
                yield
            except (RuntimeError, PermissionError):
                # The library says "HDF error" or "Permission denied" for a full disk as for much
                # else. A plain write to the doomed draft raises the real cause.
                if self._draft.exists():
                    with self._draft.open("ab") as draft:
                        draft.write(bytes(2**20))
                raise


def is_whole_netcdf(location: OutputPath) -> bool:
    """A draft never has the output's name, and HDF5 will not open a file that was cut short."""
    if not isinstance(location, LocalOutputPath):
        return False
    try:
        with netcdf_lock(), netCDF4.Dataset(location.url) as file:
            return file.disk_format == "HDF5"
    except OSError:
        return False


def _drop_broken_limits(stored: netCDF4.Variable, block: np.ndarray) -> None:
    """CDO and netCDF4 mask whatever exceeds the input's valid range, as a sum or a count may."""
    for key in {"valid_min", "valid_max", "valid_range"}.intersection(stored.ncattrs()):
        limits = np.ravel(stored.getncattr(key))
        if limits.dtype.kind in "iuf" and (
            (key != "valid_max" and (block < limits[0]).any())
            or (key != "valid_min" and (block > limits[-1]).any())
        ):
            stored.delncattr(key)


def _with_netcdf_attributes(header: xr.Dataset) -> xr.Dataset:
    header = header.copy()
    for attrs in (header.attrs, *(variable.attrs for variable in header.variables.values())):
        attrs.update({key: _attribute(value) for key, value in attrs.items()})
    return header


def _attribute(value: Any) -> Any:
    """Zarr and FITS inputs bring booleans, nulls and nested values, which NetCDF holds as JSON."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, bool | np.bool_ | dict | list | None) for item in items):
        return json.dumps(value, default=lambda item: np.asarray(item).tolist())
    return value
