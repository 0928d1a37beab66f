"""Chooses the sink for a path, and keeps every output off the query's inputs."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.io.stores import ICECHUNK
from dask_sidr.io.trees import Tree, map_nodes, nodes_of, variables_of
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.header import encoding_errors, header_of
from dask_sidr.io.write.hits import HitsNetCDFSink, HitsZarrSink
from dask_sidr.io.write.netcdf import NetCDFSink, is_whole_netcdf
from dask_sidr.io.write.output_path import OutputPath, locate
from dask_sidr.io.write.record import Record
from dask_sidr.io.write.sink import Sink, grids_of, streamed_keys
from dask_sidr.io.write.updating import Updates
from dask_sidr.io.write.zarr import ZarrSink

_NETCDF = (".nc", ".nc4")

Identify = Callable[[list[Hashable], Tree, int, OutputPath], str]
"""Gives the fingerprint of these lazy variables and this header, in a format and for an output."""


def open_sink(
    to: Any,
    template: Tree,
    *,
    identify: Identify,
    inputs: Iterable[str],
    overwrite: bool,
    storage_options: Mapping[str, Any] | None = None,
    sparse: bool = False,
    options: WriteOptions | None = None,
    ancestry: Any = None,
    update: bool = False,
) -> Sink:
    """Refuse the output ``to``, or make it ready for the blocks of ``template``.

    A block is a Dask chunk, and ``inputs`` are the paths that the blocks read. With ``sparse``,
    ``template`` has the shape of a filter's input. ``ancestry`` gives what an update needs:
    the ``lineage`` and the ``cell_methods`` of some variables.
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
    stamp = partial(identify, streamed := streamed_keys(header, grids), header)
    options = options or WriteOptions()
    netcdf, zarr = NetCDFSink, ZarrSink
    if sparse:
        netcdf, zarr = HitsNetCDFSink, HitsZarrSink
        header, grids = xr.Dataset(), {name: grids[name] for name in streamed}
    else:
        header = options.applied(header, location)
    sink: Sink
    updates = ancestry and Updates(
        partial(ancestry.lineage, streamed, location),
        partial(ancestry.cell_methods, streamed),
        options.marking(str)(),
        update,
    )
    if location.suffix in _NETCDF:
        sink = netcdf(location, header, grids, overwrite=overwrite)
    else:
        sink = zarr(
            location,
            header,
            grids,
            identify=options.marking(stamp),
            overwrite=overwrite,
            updates=updates,
        )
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


def _coordinates(template: xr.Dataset) -> xr.Dataset:
    return header_of(template.drop_vars(template.data_vars))


def _sources(template: Tree) -> set[str]:
    """The files that xarray says the variables came from."""
    holders: Any = (*nodes_of(template).values(), *variables_of(template).values())
    return {s for holder in holders if isinstance(s := holder.encoding.get("source"), str)}


def _refuse_inputs(output: OutputPath, inputs: set[str]) -> None:
    snapshots = {name for name in inputs if name.startswith(ICECHUNK)}
    with output.errors("read", "check the path and its permissions"):
        # A session does not say where its repository is, but a repository lists its snapshots.
        if snapshots and snapshots & {ICECHUNK + name for name in output.children("snapshots")}:
            inputs = {output.url}
    for source in filter(output.overlaps, map(locate, sorted(inputs))):
        raise SidrValueError(
            f"output {output.name!r} overlaps the input {source.name!r}, which is never "
            "written to, even with overwrite=True; choose another path."
        )
