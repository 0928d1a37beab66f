"""Chooses the sink for a path, and keeps every output off the query's inputs."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from dask_sidr.errors import SidrOSError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.trees import Tree, map_nodes, nodes_of, variables_of
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.header import encoding_errors, header_of
from dask_sidr.io.write.hits import HitsNetCDFSink, HitsZarrSink
from dask_sidr.io.write.netcdf import NetCDFSink, is_whole_netcdf
from dask_sidr.io.write.output_path import OutputPath, locate
from dask_sidr.io.write.provenance import Lineage, Provenance
from dask_sidr.io.write.record import Record, is_unfinished
from dask_sidr.io.write.reuse import Reuse
from dask_sidr.io.write.sink import Sink, grids_of, streamed_keys
from dask_sidr.io.write.zarr import ZarrSink

_NETCDF = (".nc", ".nc4")
# The URL of a store up to the end of its name, and any query string.
_ZARR_URL = re.compile(r"([^?]*\.zarr)(?:/[^?]*)?(\?.*)?$", re.IGNORECASE)


def open_sink(
    to: Any,
    template: Tree,
    *,
    lineage_of: Callable[[list[Hashable]], Lineage],
    inputs: Iterable[str],
    reuse: Reuse,
    storage_options: Mapping[str, Any] | None = None,
    sparse: bool = False,
    options: WriteOptions | None = None,
) -> Sink:
    """Refuse the output ``to``, or make it ready for the blocks of ``template``.

    A block is a Dask chunk, and ``inputs`` are the paths that the blocks read. With ``sparse``,
    ``template`` has the shape of a filter's input. ``lineage_of`` gives what the values of some of
    its variables depend on.
    """
    location = locate(to, storage_options)
    if location.suffix not in (".zarr", *_NETCDF):
        raise SidrValueError(
            f"output {location.name!r} names no format; end it in .zarr for a Zarr store or .nc "
            "for a NetCDF file."
        )
    _refuse_inputs(location, {*inputs, *_sources(template)})
    grids = grids_of(template)
    with encoding_errors(location.name):
        header = map_nodes(_coordinates if sparse else header_of, template)
    streamed, options, bare = streamed_keys(header, grids), options or WriteOptions(), header
    netcdf, zarr = NetCDFSink, ZarrSink
    if sparse:
        netcdf, zarr = HitsNetCDFSink, HitsZarrSink
        header, grids = xr.Dataset(), {name: grids[name] for name in streamed}
    else:
        header = options.applied(header, location)
    sink: Sink
    if location.suffix in _NETCDF:
        sink = netcdf(location, header, grids, overwrite=reuse.overwrite)
    else:
        provenance = Provenance(lineage_of(streamed), bare, options)
        sink = zarr(location, header, grids, provenance, reuse)
    if isinstance(sink, HitsNetCDFSink | HitsZarrSink):
        sink.describe = partial(options.applied, location=location)
    return sink


def is_whole(path: Any, storage_options: Mapping[str, Any] | None = None) -> bool:
    """Whether ``path`` holds a committed output."""
    location = locate(path, storage_options)
    if location.suffix in _NETCDF:
        return is_whole_netcdf(location)
    with location.errors("read", "check the path and its permissions"):
        record = Record.load(location)
        return record is not None and record.is_whole(location)


def refuse_unfinished(files: Iterable[File]) -> None:
    """Raise if a file is an output that lacks blocks, or is a group or an array inside one."""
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


def _coordinates(template: xr.Dataset) -> xr.Dataset:
    return header_of(template.drop_vars(template.data_vars))


def _sources(template: Tree) -> set[str]:
    """The files that xarray says the variables came from."""
    holders: Any = (*nodes_of(template).values(), *variables_of(template).values())
    return {s for holder in holders if isinstance(s := holder.encoding.get("source"), str)}


def _refuse_inputs(output: OutputPath, inputs: set[str]) -> None:
    for source in filter(output.overlaps, map(locate, sorted(inputs))):
        raise SidrValueError(
            f"output {output.name!r} overlaps the input {source.name!r}, which is never "
            "written to, even with overwrite=True; choose another path."
        )
