"""Chooses the sink for a path, and keeps every output off the query's inputs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.sinks.header import encoding_errors, header_of
from dask_sidr.io.sinks.netcdf import NetCDFSink, is_whole_netcdf
from dask_sidr.io.sinks.place import Place, locate
from dask_sidr.io.sinks.record import Record
from dask_sidr.io.sinks.sink import Sink, grids_of
from dask_sidr.io.sinks.zarr import ZarrSink

_NETCDF = (".nc", ".nc4")


def open_sink(
    to: Any,
    template: xr.Dataset,
    *,
    identities: Mapping[Hashable, str],
    inputs: Iterable[str],
    overwrite: bool,
    storage_options: Mapping[str, Any] | None = None,
    sparse: bool = False,
) -> Sink:
    """Refuse the output ``to``, or make it ready for the blocks of ``template``.

    A block is a Dask chunk. ``identities`` tell each lazy variable from any other, and ``inputs``
    are the paths that they read. With ``sparse``, ``template`` has the shape of a filter's input.
    """
    place = locate(to, storage_options)
    if place.suffix not in (".zarr", *_NETCDF):
        raise SidrValueError(
            f"output {place.name!r} names no format; end it in .zarr for a Zarr store or .nc "
            "for a NetCDF file."
        )
    _refuse_inputs(place, {*inputs, *_sources(template)})
    grids = grids_of(template)
    with encoding_errors(place.name):
        header = header_of(template.drop_vars(template.data_vars) if sparse else template)
    streamed = [n for n in grids if n not in header.variables or header[n].chunks is not None]
    stamp = fingerprint(
        {str(n): identities[n] for n in sorted(streamed, key=str)}, _contents(header)
    )
    if sparse:
        header, grids = xr.Dataset(), {name: grids[name] for name in streamed}
    if place.suffix in _NETCDF:
        return NetCDFSink(place, header, grids, overwrite=overwrite, sparse=sparse)
    return ZarrSink(place, header, grids, fingerprint=stamp, overwrite=overwrite, sparse=sparse)


def is_whole(path: Any, storage_options: Mapping[str, Any] | None = None) -> bool:
    """Whether ``path`` holds a committed output."""
    place = locate(path, storage_options)
    if place.suffix in _NETCDF:
        return is_whole_netcdf(place)
    with place.errors("read", "check the path and its permissions"):
        record = Record.load(place)
        return record is not None and record.is_whole(place)


def _contents(header: xr.Dataset) -> list:
    def attributes(holder: Any) -> dict:
        return {str(key): holder.attrs[key] for key in sorted(holder.attrs, key=str)}

    variables = sorted(header.variables.items(), key=lambda item: str(item[0]))
    return [
        attributes(header),
        *(
            [name, v.dims, attributes(v), v.values if v.chunks is None else v.shape]
            for name, v in variables
        ),
    ]


def _sources(template: xr.Dataset) -> set[str]:
    """The files that xarray says the variables came from."""
    encodings = (template.encoding, *(v.encoding for v in template.variables.values()))
    return {e["source"] for e in encodings if isinstance(e.get("source"), str)}


def _refuse_inputs(output: Place, inputs: set[str]) -> None:
    spellings = output.spellings()
    for source in map(locate, sorted(inputs)):
        for ours, theirs in itertools.product(spellings, source.spellings()):
            if theirs.is_relative_to(ours) or ours.is_relative_to(theirs):
                raise SidrValueError(
                    f"output {output.name!r} overlaps the input {source.name!r}, which is never "
                    "written to, even with overwrite=True; choose another path."
                )
