"""NetCDF output: one writer fills a hidden draft, which takes the output's name when whole.

The NetCDF library writes the header. Workers compress the chunks, and the client hands them to HDF5
as they are, through h5py. A file with settings that only the NetCDF library can apply, such as
quantisation, stays with that library, which then compresses in the client.
"""

import json
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeAlias, cast

import h5py
import netCDF4
import numpy as np
import xarray as xr

from dask_sidr.compat.xarray import ArrayWriter, netcdf_lock
from dask_sidr.errors import SidrRuntimeError
from dask_sidr.io import uncached
from dask_sidr.io.formats.hdf5_remote import find_dataset
from dask_sidr.io.trees import Tree, map_nodes, nodes_of, variables_of
from dask_sidr.io.write.encoding import VALID_RANGES
from dask_sidr.io.write.header import (
    encoding_errors,
    header_of,
    uneven_rows,
    with_numbered_dates,
    with_values,
)
from dask_sidr.io.write.netcdf_blocks import BlockEncoder, EncodedBlock, codec_of
from dask_sidr.io.write.output_path import LocalOutputPath
from dask_sidr.io.write.reopening import open_nodes
from dask_sidr.io.write.single_file import WAY_OUT, FileSink
from dask_sidr.io.write.sink import BlockGrid, Position

_QUANTISATION = ("least_significant_digit", "significant_digits")
# After so many bytes the disk is set to work, so that it has little left to do at the end.
_MOST_CACHED_BYTES = 16 << 20
Stored: TypeAlias = "netCDF4.Variable | h5py.Dataset"


class NetCDFSink(FileSink):
    """Writes a job's result to a NetCDF4 file, by default with a stored chunk per Dask chunk.

    Each chunk has a checksum. The C library is not thread-safe, so every call takes the lock that
    xarray's readers take.
    """

    _file: netCDF4.Dataset | h5py.File | None = None
    _encoders: Mapping[str, BlockEncoder] = {}
    # Each variable and ``valid_*`` attribute of it that some value is outside.
    _exceeded: frozenset[tuple[str, str]] = frozenset()
    _cached_bytes = 0

    def abort(self) -> None:
        """Close and delete the hidden, unfinished file. A NetCDF output cannot be resumed."""
        with netcdf_lock(), suppress(OSError, RuntimeError):  # A full disk fails this too.
            self._close()
        super().abort()

    def open(self) -> Tree:
        """Open the finished file as a lazy Dataset or DataTree.

        xarray keeps the file open, so the result can be read even after the file is replaced.
        """
        open_node = partial(xr.open_dataset, self._output.url, engine="netcdf4", chunks={})
        with self._output.errors("open", "check that it is still there"):
            return open_nodes(open_node, self._header)

    def worker_step(self, variable: str) -> BlockEncoder | None:
        """Return the function with which a worker packs and compresses chunks of ``variable``.

        Return None for a filter's result, and for a variable that was written whole with the
        coordinates.
        """
        return self._encoders.get(variable)

    def stream_hits(self, chunks: Iterable[xr.Dataset], sample: xr.Dataset) -> None:
        """Write the cells that passed a filter to the NetCDF file, appending batch after batch.

        ``chunks`` are the batches of rows, which go along an unlimited dimension. The encodings are
        chosen for ``sample``, whose rows have all the labels that can occur.
        """
        like = cast(xr.Dataset, self._options.applied(header_of(sample), self._output))
        (dim,), start, first = sample.dims, 0, None
        for chunk in chunks:
            rows = with_values(like, {name: chunk[name].values for name in like.variables})
            if not start:
                for variable in rows.variables.values():
                    if variable.ndim and variable.dtype.kind in "biufmM":
                        variable.encoding.setdefault("chunksizes", variable.shape)
                self._header = rows
                self._encode_header(unlimited=[dim])
            with self._locked_for_writing(), encoding_errors(self.name):
                store = xr.backends.NetCDF4DataStore(self._file, None, "w", lock=False)
                variables = with_numbered_dates(rows).variables
                columns, _ = store.encode({n: v for n, v in variables.items() if v.ndim}, {})
                form = [(v.dtype.kind, v.shape[1:], v.attrs.get("units")) for v in columns.values()]
                if form != (first := first or form):
                    raise uneven_rows(self.name)
                for name, column in columns.items() if start else ():
                    self._variable(self._file, name)[start : start + len(column)] = column.values
            start += rows.sizes[dim]

    def _choose_encoders(self) -> None:
        """Set up, for each lazy variable, the function that prepares its chunks for the file.

        If workers can compress the chunks of all variables, the file is reopened with h5py, which
        stores such chunks as they are.
        """
        grids = {str(name): grid for name, grid in self._streamed.items()}
        stored = {name: self._variable(self._file, name) for name in grids}
        limits = {name: _valid_limits(stored[name]) for name in grids}
        written = variables_of(self._header)
        codecs = {}
        if all(_takes_chunks(stored[n], written[n].encoding, grids[n]) for n in grids):
            self._close()
            self._file = h5py.File(self._draft, "r+")
            codecs = {name: codec_of(self._variable(self._file, name)) for name in grids}
        self._encoders = {n: BlockEncoder(grids[n], limits[n], codecs.get(n)) for n in grids}

    def _finish(self) -> None:
        """Close the temporary NetCDF file, and delete the ``valid_*`` attributes that data exceed.

        CDO and netCDF4 would mask such values, and a sum may well exceed the input's range.
        """
        with self._locked_for_writing():
            self._close()
            if self._exceeded:
                with netCDF4.Dataset(self._draft, "a") as file:
                    for name, key in self._exceeded:
                        file[name].delncattr(key)

    def _write(self, variable: str, position: Position, values: np.ndarray | EncodedBlock) -> None:
        """Write one chunk of the result, at this grid index, into the unfinished NetCDF file.

        ``values`` are as computed, or as a worker encoded them. A filter's chunks wait in a scratch
        file instead. Once the file is finished this does nothing.
        """
        if self._sparse:
            super()._write(variable, position, cast(np.ndarray, values))
        elif not self._published:
            encoder = self._encoders[variable]
            block = values if isinstance(values, dict) else encoder(position, values)
            with self._locked_for_writing():
                stored = self._variable(self._file, variable)
                for corner, part in zip(block["corners"].tolist(), block["parts"], strict=True):
                    if encoder.codec:
                        stored.id.write_direct_chunk(tuple(corner), part)
                    else:
                        stored[encoder.grid.box(position)] = part.astype(stored.dtype, copy=False)
                    self._cached_bytes += part.nbytes
                if self._cached_bytes > _MOST_CACHED_BYTES:
                    uncached.write_back(str(self._draft))
                    self._cached_bytes = 0
            self._exceeded |= {(variable, key) for key in block["exceeded"]}
            self._done.add((variable, position))

    def _read(self, variable: str, position: Position) -> np.ndarray:
        """Read back the chunk of the result at this grid index, even if the file is unfinished.

        Raise if the finished file has been replaced since.
        """
        if self._sparse:
            return super()._read(variable, position)
        grid = self._streamed[variable]
        with self._output.errors("read", WAY_OUT), netcdf_lock():
            if not self._published:
                return grid.from_stored(self._variable(self._file, variable)[grid.box(position)])
            with netCDF4.Dataset(self._path) as file:
                self._published.check_unchanged()
                return grid.from_stored(self._variable(file, variable)[grid.box(position)])

    def _variable(self, file: netCDF4.Dataset | h5py.File | None, name: str) -> Stored:
        """Return a variable of an open NetCDF file, with masking and scaling turned off.

        Raise if ``file`` is None, which means that the unfinished output was discarded.
        """
        if file is None:
            raise SidrRuntimeError(
                f"the unfinished output {self.name!r} was discarded when its job stopped; "
                "write to a .zarr store to keep finished blocks."
            )
        if isinstance(file, h5py.File):
            # NetCDF stores names in this normal form.
            return find_dataset(file, unicodedata.normalize("NFC", name))
        file[name].set_auto_maskandscale(False)
        return file[name]

    def _encode_header(self, unlimited: Iterable[Hashable] = ()) -> None:
        """Create the temporary NetCDF file anew, with attributes, coordinates and empty variables.

        ``unlimited`` names the dimensions that can grow.
        """
        header = map_nodes(_with_netcdf_attributes, self._header)
        for name, variable in variables_of(header).items():
            if grid := self._streamed.get(name) if variable.chunks else None:
                variable.encoding.setdefault("chunksizes", tuple(map(max, grid.chunks)) or None)
            if variable.ndim and variable.size and variable.dtype.kind in "biufmM":
                variable.encoding.setdefault("fletcher32", True)
        with self._locked_for_writing(), encoding_errors(self.name):
            self._close()
            self._file = netCDF4.Dataset(self._draft, "w")
            for path, node in nodes_of(header).items():
                store = xr.backends.NetCDF4DataStore(self._file, path or None, "w", lock=False)
                # A writer that is never synced leaves the placeholders uncomputed.
                with_numbered_dates(node).dump_to_store(
                    store, writer=ArrayWriter(), unlimited_dims=unlimited
                )
            if not self._sparse:
                self._choose_encoders()

    def _close(self) -> None:
        """Close the unfinished file if it is open. The caller holds the NetCDF library's lock."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    @contextmanager
    def _locked_for_writing(self) -> Iterator[None]:
        """Hold the NetCDF library's lock, and report a failed write with its real cause."""
        with self._output.errors("write", WAY_OUT), netcdf_lock():
            try:
                yield
            except (RuntimeError, OSError):
                # The library says "HDF error" or "Permission denied" for a full disk as for much
                # else. A plain write to the doomed draft raises the real cause.
                if self._draft.exists():
                    with self._draft.open("ab") as draft:
                        draft.write(bytes(2**20))
                raise


def is_whole_netcdf(location: LocalOutputPath) -> bool:
    """Return whether ``location`` is a NetCDF4 file. HDF5 will not open one that was cut short."""
    try:
        with netcdf_lock(), netCDF4.Dataset(location.url) as file:
            return file.disk_format == "HDF5"
    except OSError:
        return False


def _valid_limits(stored: netCDF4.Variable) -> dict[str, np.ndarray]:
    """Return the numbers in each ``valid_*`` attribute of a stored variable."""
    found = {key: np.ravel(stored.getncattr(key)) for key in VALID_RANGES & {*stored.ncattrs()}}
    return {key: limits for key, limits in found.items() if limits.dtype.kind in "iuf"}


def _takes_chunks(stored: netCDF4.Variable, encoding: dict, grid: BlockGrid) -> bool:
    """Return whether workers can compress a NetCDF variable's chunks for h5py to store directly.

    The variable must need neither quantisation nor a compressor but zlib, and no stored chunk may
    span two of the Dask chunks in ``grid``.
    """
    is_quantised = any(encoding.get(key) is not None for key in _QUANTISATION)
    if is_quantised or encoding.get("compression") not in (None, False, "zlib"):
        return False
    if (steps := stored.chunking()) == "contiguous":
        return True
    pairs = zip(grid.chunks, steps, strict=True)
    return not any(size % step for sizes, step in pairs for size in sizes[:-1])


def _with_netcdf_attributes(header: xr.Dataset) -> xr.Dataset:
    """Return a copy of a Dataset in which attributes that NetCDF cannot hold are JSON text."""
    header = header.copy()
    for attrs in (header.attrs, *(variable.attrs for variable in header.variables.values())):
        attrs.update({key: _as_netcdf_attribute(value) for key, value in attrs.items()})
    return header


def _as_netcdf_attribute(value: object) -> object:
    """Return an attribute's value as it is, or as JSON text if NetCDF cannot hold it.

    Zarr and FITS inputs bring booleans, nulls and nested values.
    """
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, bool | np.bool_ | dict | list | None) for item in items):
        return json.dumps(value, default=lambda item: np.asarray(item).tolist())
    return value
