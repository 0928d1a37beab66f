"""``sidr.open``: check its arguments, and open files for reading in place."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import UnionType
from typing import Literal, cast

import xarray as xr
from zarr.abc.store import Store

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.formats.scanning import find_files
from dask_sidr.io.opening.dataset import open_files
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.remote.requests import meanwhile
from dask_sidr.io.stores import file_of
from dask_sidr.io.write import refuse_unfinished
from dask_sidr.rules.intervals import with_middles

PathLike = str | os.PathLike[str]


def open(
    source: PathLike | Store | Iterable[PathLike | Store],
    *,
    group: str | None = None,
    concat_dim: str | None = None,
    overlap: Literal["first", "last"] | None = None,
    storage_options: Mapping[str, object] | None = None,
    drop_variables: str | Iterable[str] | None = None,
    decode_times: bool | xr.coders.CFDatetimeCoder = True,
    decode_coords: bool | Literal["coordinates", "all"] = True,
    filter_by_keys: Mapping[str, object] | None = None,
) -> xr.Dataset:
    """Open files as one lazy Dataset, which queries read in place.

    Only metadata and coordinates are read, no file stays open, and nothing is written.

    Parameters
    ----------
    source : path, URL, glob, Zarr store, or a list of them
        NetCDF3, NetCDF4, HDF5, Zarr, GRIB, FITS or kerchunk's references, told apart by content.
        A store may be that of a read-only Icechunk session. Several files are
        joined in coordinate order along the dimensions that they tile, and stacked along
        a scalar coordinate that differs.
    group : str, optional
        The path of a group in a NetCDF4, HDF5 or Zarr source, or of one Zarr array.
    concat_dim : str, optional
        A new dimension to stack the files along: a list in its order, a glob by name.
    overlap : {"first", "last"}, optional
        Which file, in coordinate order, supplies a step that two have. By default such files
        are refused.
    storage_options : mapping, optional
        Passed to fsspec for a URL: credentials, an endpoint and the like.
    drop_variables : str or list of str, optional
        Variables to leave out.
    decode_times, decode_coords : optional
        As in ``xarray.open_dataset``.
    filter_by_keys : mapping, optional
        For GRIB, the messages to use, as in cfgrib: ``{"typeOfLevel": "surface"}``.

    Returns
    -------
    xarray.Dataset
        Backed by Dask, and equal to what xarray gives for the same files.

    Raises
    ------
    SidrError
        If nothing matches, a file is damaged, the files do not form one series, or a store is
        the unfinished output of a job.

    Notes
    -----
    **Decoding.** The units ``months since`` and ``years since`` count calendar months and years.
    In a Zarr array without dimension names, the fill value is an ordinary value, so an image's
    zeros stay zeros. An HDF5 variable whose values lie in other files is read only if those files
    are local.

    **Names.** The primary image of a FITS file is the variable ``image``, and a Zarr array that is
    in no group is the variable ``data``. An OME-Zarr image opens at its finest level, with the
    dimensions of its ``multiscales``. Unnamed dimensions are called ``phony_dim_0`` and so on in
    HDF5, and ``dim_0`` and so on in Zarr.

    **The order of files.** A list keeps its order, and a glob is sorted by name, with ``run2``
    before ``run10``. If each member of an ensemble has several files, the n-th file listed for a
    period belongs to member n.

    **What files must share.** Files may differ in format, packing, time units, the spelling of
    units and the direction of a coordinate. The first file supplies the attributes. Calendars,
    units, grids and labels such as station names must agree, and a joined variable must be in every
    file. Floating coordinates need agree only to float32 precision and a tenth of their step. The
    joined coordinate must be sorted, with no missing values.

    A variable that lacks the joined dimension is kept if it is the same in all files. If it
    differs, it gains that dimension when it is a scalar or each file has one step. Otherwise it is
    refused, and ``drop_variables`` leaves it out. In a long series, that refusal may come only when
    the variable is first used.

    **Long series.** A terminal or notebook shows a progress bar after a second. Remote files are
    read 50 at a time. Those in NetCDF4 are quickest when they have the same variables, shapes and
    attribute names as an earlier file; the values of attributes may differ. With 400 or more NetCDF
    or HDF5 files, the workers of the current Dask client read headers too. Opening never waits for
    them: it reads for itself whatever they have not delivered, as when they are busy or cannot see
    the files.

    Examples
    --------
    >>> import iris_sample_data
    >>> import dask_sidr as sidr
    >>> ds = sidr.open(f"{iris_sample_data.path}/A1B_north_america.nc")
    >>> ds.air_temperature.shape
    (240, 37, 49)
    """
    _require_type("group", group, str | None, "a path such as 'forecast/surface'")
    _require_type("concat_dim", concat_dim, str | None, "the name of a dimension, such as 'member'")
    if concat_dim == "":
        raise SidrValueError("concat_dim='' names no dimension; pass a name such as 'member'")
    if overlap not in (None, "first", "last"):
        raise SidrValueError(f"overlap={overlap!r} names no file; pass 'first' or 'last'")
    _require_type("storage_options", storage_options, Mapping | None, "a dict")
    _require_type("filter_by_keys", filter_by_keys, Mapping | None, "a dict")
    _require_type("drop_variables", drop_variables, Iterable | None, "a name or a list of names")
    _require_type("decode_times", decode_times, bool | xr.coders.CFDatetimeCoder, "True or False")
    if decode_coords not in (True, False, "coordinates", "all"):
        raise SidrValueError(f"decode_coords={decode_coords!r} is not True, False or 'all'")
    dropped = [drop_variables] if isinstance(drop_variables, str) else drop_variables or ()
    request = OpenRequest(
        group=(group or "").strip("/"),
        drop_variables=frozenset(dropped),
        decode_times=decode_times,
        decode_coords=decode_coords,
        filter_by_keys=filter_by_keys or {},
        concat_dim=concat_dim,
        overlap=overlap,
    )
    options = dict(storage_options or {})
    files = [
        file
        for item in _sources_in(source)
        for file in ([file_of(item)] if isinstance(item, Store) else find_files(item, options))
    ]
    return open_found(files, request)


def open_found(
    files: Sequence[File], request: OpenRequest, needed: Collection[str] = ()
) -> xr.Dataset:
    """Open files that have been located already as one lazy Dataset, with the options ``request``.

    Raise if one is the unfinished output of a job. If variables are named in ``needed``, a fault in
    any other variable is no error.
    """
    checks.no_query_planning()
    refuse_unfinished(file for file in files if not file.remote)
    with meanwhile(refuse_unfinished, [[file] for file in files if file.remote]):
        return with_middles(open_files(files, request, needed))


def _require_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Raise unless ``value``, the argument ``name``, is a ``kind``; advise passing ``wanted``."""
    # Only the type is shown, because the value may be a credential.
    if not isinstance(value, kind):
        raise SidrTypeError(f"{name} is of type {type(value).__name__}; pass {wanted}")


def _sources_in(source: object) -> list[str | Store]:
    """Return the argument ``source`` as a list of Zarr stores and of paths, URLs or globs."""
    if isinstance(source, xr.Dataset | xr.DataArray):
        raise SidrTypeError("source is an xarray object already; pass it straight to sidr.query")
    several = isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)
    items: list = list(cast(Iterable, source)) if several else [source]
    if not items:
        raise SidrValueError("source is an empty list; pass at least one path, URL or glob")
    for item in items:
        _require_type(
            "source", item, str | os.PathLike | Store, "a path, URL, glob or store, or a list"
        )
    return [item if isinstance(item, Store) else os.fsdecode(item) for item in items]
