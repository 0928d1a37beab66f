"""Opens a job's output in the right format, and tells finished outputs from unfinished ones."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path

import xarray as xr

from dask_sidr.errors import SidrOSError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.trees import Tree, map_nodes, nodes_of, variables_of
from dask_sidr.io.write.bounds import with_bounds
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.header import encoding_errors, header_of
from dask_sidr.io.write.netcdf import NetCDFSink, is_whole_netcdf
from dask_sidr.io.write.output_path import LocalOutputPath, OutputPath, locate
from dask_sidr.io.write.provenance import Lineage, Provenance
from dask_sidr.io.write.record import Record, is_unfinished
from dask_sidr.io.write.reuse import Reuse
from dask_sidr.io.write.sink import Sink, grids_of, streamed_keys
from dask_sidr.io.write.table import ENDINGS, TableSink, is_whole_table
from dask_sidr.io.write.zarr import ZarrSink

_NETCDF = (".nc", ".nc4")
# The URL of a store up to the end of its name, and any query string.
_ZARR_URL = re.compile(r"([^?]*\.zarr)(?:/[^?]*)?(\?.*)?$", re.IGNORECASE)


def open_sink(
    to: object,
    template: Tree,
    *,
    lineage_of: Callable[[list[Hashable]], Lineage],
    inputs: Iterable[str],
    reuse: Reuse,
    options: WriteOptions,
    storage_options: Mapping[str, object] | None = None,
    sparse: bool = False,
) -> Sink:
    """Open the Zarr store, NetCDF file or table ``to`` for writing the lazy result ``template``.

    Return an object through which the result is written, one Dask chunk at a time. ``inputs`` are
    the paths that the query reads, which ``to`` must not overlap. ``reuse`` says what may be done
    with an output that exists. ``lineage_of`` takes the names of variables and returns what their
    values depend on. With ``sparse`` the output lists the cells that pass a filter, and
    ``template`` has the shape of the filter's input.
    """
    location = locate(to, storage_options)
    if location.suffix not in (".zarr", *_NETCDF, *ENDINGS):
        raise SidrValueError(
            f"output {location.name!r} names no format; end it in .zarr for a Zarr store, .nc "
            "for a NetCDF file, or .parquet or .csv for a table."
        )
    _refuse_inputs(location, {*inputs, *_sources(template)})
    grids = grids_of(template)
    with encoding_errors(location.name):
        is_table = sparse or location.suffix in ENDINGS
        written = template if is_table else map_nodes(with_bounds, template)
        header = map_nodes(_header_of_coordinates if sparse else header_of, written)
    if location.suffix == ".zarr":
        added = variables_of(written).keys() - variables_of(template)
        query = Provenance(lineage_of(streamed_keys(header, grids)), header, options, added)
        return ZarrSink(location, query, grids, sparse, reuse)
    if location.suffix in ENDINGS and options.encoding:
        raise SidrValueError(
            f"output {location.name!r} is a table, which takes no encoding; leave that out, "
            "and use astype to choose a column's type."
        )
    kind = TableSink if location.suffix in ENDINGS else NetCDFSink
    return kind(location, header, grids, options, sparse, overwrite=reuse.overwrite)


def is_whole(path: object, storage_options: Mapping[str, object] | None = None) -> bool:
    """Return whether ``path`` holds a finished output, with none of its files lost."""
    location = locate(path, storage_options)
    with location.errors("read", "check the path and its permissions"):
        if location.suffix not in (*_NETCDF, *ENDINGS):
            record = Record.load(location)
            return record is not None and record.is_whole(location)
        # A single file gets the output's name only when it is finished, but may be cut short later.
        is_intact = is_whole_netcdf if location.suffix in _NETCDF else is_whole_table
        return isinstance(location, LocalOutputPath) and location.is_file() and is_intact(location)


def refuse_unfinished(files: Iterable[File]) -> None:
    """Raise if any input is a job's Zarr output that lacks chunks, or a group or array in one."""
    for file in files:
        # Only a folder can be an output. A remote one is known by its name, to spare requests.
        store = _ZARR_URL.match(file.path) if file.remote else None
        if store:
            roots = [store[1] + (store[2] or "")]
        elif not file.remote and os.path.isdir(file.path):
            roots = [file.path, *(str(p) for p in Path(file.path).parents if p.suffix == ".zarr")]
        else:
            continue
        for location in (locate(root, file.options) for root in roots):
            with location.errors("read", "check the path and its permissions"):
                unfinished = is_unfinished(location)
            if unfinished:
                raise SidrOSError(
                    f"{location.name!r} is an output that lacks some of its blocks, since its job "
                    "has not finished or files were lost; submit its query to it again to finish "
                    "it, or look at the finished blocks with xarray.open_zarr."
                )


def _header_of_coordinates(template: xr.Dataset) -> xr.Dataset:
    """Return the coordinates and attributes of ``template``, ready to be written, without data."""
    return header_of(template.drop_vars(template.data_vars))


def _sources(template: Tree) -> set[str]:
    """Return the paths of the files that xarray says the result's variables came from."""
    sources = [node.encoding.get("source") for node in nodes_of(template).values()]
    sources += [variable.encoding.get("source") for variable in variables_of(template).values()]
    return {source for source in sources if isinstance(source, str)}


def _refuse_inputs(output: OutputPath, inputs: set[str]) -> None:
    """Raise if the output is one of the input paths, or lies inside one, or contains one."""
    for source in filter(output.overlaps, map(locate, sorted(inputs))):
        raise SidrValueError(
            f"output {output.name!r} overlaps the input {source.name!r}, which is never "
            "written to, even with overwrite=True; choose another path."
        )
