"""Find the files that a user means, tell their formats apart, and read their headers."""

import glob
import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from urllib.parse import unquote

from dask_sidr.errors import SidrFileNotFoundError, SidrOSError, SidrValueError
from dask_sidr.io.files import NODE_METADATA, File, Handle, is_url
from dask_sidr.io.formats import fits, grib, hdf5, netcdf3, references, zarr_store
from dask_sidr.io.formats.hdf5_series import Series
from dask_sidr.io.formats.zarr_objects import UrlObjects
from dask_sidr.io.read.header import Header, OpenRequest
from dask_sidr.io.remote.faults import retried, status_of
from dask_sidr.io.remote.listing import matching
from dask_sidr.io.remote.requests import concurrently, is_http

_SNIFFED_BYTES = 4104
_PREAMBLE_BYTES = 1 << 20
"""How far into a file that is nothing else the first GRIB message is looked for."""

_SIGNATURES = {
    netcdf3: rb"CDF[\x01\x02\x05]",
    fits: rb"SIMPLE  =",
    references: references.SIGNATURE,
}
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_GRIB_SIGNATURE = re.compile(rb"GRIB...[\x01\x02]", re.DOTALL)
_LOOKALIKES = {
    rb"\Z": "is empty; fetch or write it again",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "is an HTML or XML page, as saved by a download that failed or asked for a login; "
        "fetch it again"
    ),
    rb"version https://git-lfs": "is a Git LFS pointer; run 'git lfs pull'",
    rb"\x1f\x8b|PK\x03\x04|BZh": "is a compressed archive; unpack it first",
    rb"\x0e\x03\x13\x01": "is HDF4; convert it to NetCDF or HDF5",
}


def find_files(pattern: str, options: Mapping[str, object]) -> list[File]:
    """Return the files that a path, URL or glob names, sorted with "run2" before "run10"."""
    if pattern.startswith("file://"):
        pattern = pattern.removeprefix("file://")
        pattern = pattern if os.path.exists(pattern) else unquote(pattern)
    if is_url(pattern):
        paths = _match_remote(File(pattern, options))
    else:
        paths = _match_local(os.path.expanduser(pattern))
    if not paths:
        raise SidrFileNotFoundError(
            f"no file matches {File(pattern)!r}; check the path"
            + ("" if is_url(pattern) else f" (the working folder is {os.getcwd()!r})")
        )
    return [File(path, options) for path in sorted(paths, key=_natural)]


def _match_local(pattern: str) -> list[str]:
    """Return the absolute paths that a local name or glob matches."""
    if os.path.exists(pattern):
        return [os.path.abspath(pattern)]
    # Brackets are more often part of a folder's name than a set of characters.
    folder, name = os.path.split(pattern)
    readings = pattern.replace("[", "[[]"), os.path.join(glob.escape(folder), name), pattern
    for reading in readings:
        _check_folders(reading)
        if matches := glob.glob(reading, recursive=True):
            return [os.path.abspath(path) for path in matches]
    return []


def _check_folders(pattern: str) -> None:
    """Raise if a folder that a glob must search cannot be read, since ``glob`` would skip it."""
    above, name = os.path.split(pattern)
    if not glob.has_magic(above):
        folders = [above or os.curdir]
    else:
        _check_folders(above)
        folders = glob.glob(os.path.join(above, ""), recursive=True)
    for folder in folders:
        try:
            if glob.has_magic(name):
                os.scandir(folder).close()
            else:
                os.lstat(os.path.join(folder, name))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise SidrOSError(
                f"cannot search the folder {folder!r} ({error.strerror}); check its permissions, "
                "or use a pattern that leaves it out"
            ) from error


def _match_remote(file: File) -> list[str]:
    """Expand a URL with wildcards into the URLs that match it. A plain URL gives itself."""
    with file.blamed("the listing"):
        system, path = file.locate()
        if not glob.has_magic(file.name.partition("://")[2]):
            return [file.path]
        # A name with wildcards is taken literally if such a file exists. That is not tried for "*"
        # on a web server, which may answer for any name.
        with suppress(FileNotFoundError):
            if not (is_http(system) and "*" in path) and retried(system.info, path):
                return [file.path]
        system.invalidate_cache()
        matches = matching(system, path, brackets=False)
        if not matches and "[" in path:
            matches = matching(system, path, brackets=True)
        if path not in file.path:
            return [system.unstrip_protocol(match) for match in matches]
        head, _, tail = file.path.rpartition(path)
        return [head + match + tail for match in matches]


def _natural(path: str) -> list[int | str]:
    """Return a sort key for a path, under which the numbers in it are compared by value."""
    return [int(p) if n % 2 else p for n, p in enumerate(re.split("([0-9]+)", path))]


def read_header(
    file: File, request: OpenRequest, grids: bool, series: Series | None = None
) -> Header:
    """Detect a file's format, and return a description of its variables and attributes.

    Small coordinates are loaded, and with ``grids`` the 2-d coordinates too. Files that are opened
    together share a ``series``, a cache through which similar remote HDF5 files are read faster.
    """
    with file.blamed("the header"):
        file, kind = _identify(file)
        _check_applies(file, kind, request)
        header = _scan(file, kind, request, grids, series)
        _inherit_indexes(header, kind, request)
    return header


def _scan(
    file: File, kind: ModuleType, request: OpenRequest, grids: bool, series: Series | None = None
) -> Header:
    """Describe a file's variables and attributes, and load its coordinates and strings.

    ``kind`` is the module that reads the file's format. 2-d coordinates are loaded only with
    ``grids``. ``series`` caches the headers of similar HDF5 files.
    """
    scan = hdf5.scan(file, request, series) if kind is hdf5 else kind.scan(file, request)
    with scan as (header, load):
        for name in request.drop_variables:
            header.entries.pop(name, None)
        names = list(_read_on_opening(header, grids, request.concat_dim))
        each = concurrently if file.remote and kind in (zarr_store, references) else map
        for name, values in zip(names, each(load, names), strict=True):
            header.entries[name].values = values
    return header


def _inherit_indexes(header: Header, kind: ModuleType, request: OpenRequest) -> None:
    """Add to a group's header the index coordinates of its parent groups, as a DataTree does.

    One is left out if the group has a variable of that name, or another length for that dimension.
    ``kind`` is the module that reads the file's format.
    """
    path = request.group
    while path:
        path = posixpath.dirname(path)
        above = replace(request, group=path, indexes_only=True)
        try:
            parent = _scan(header.file, kind, above, grids=False)
        except SidrValueError:  # in Zarr, a folder on the way need not be a group
            continue
        for dim in parent.indexes:
            length = parent.sizes[dim]
            if dim not in header.entries and header.sizes.get(dim, length) == length:
                header.entries[dim] = parent.entries[dim]
                header.unlimited |= parent.unlimited & {dim}


def _identify(file: File) -> tuple[File, ModuleType]:
    """Detect a file's format. Return the file with its version noted, and the format's module.

    The format is told from the first bytes; a folder is taken for Zarr or Parquet references. If
    the format is not supported, the error says what the file seems to be.
    """
    if not (stamped := _unless_folder(file)):
        return file, references if references.is_parquet(file) else zarr_store
    file = stamped
    with file.open() as handle:
        start = handle.read(0, _SNIFFED_BYTES)
        kind = next((k for k, signature in _SIGNATURES.items() if re.match(signature, start)), None)
        if kind or _is_hdf5(handle, start):
            return file, kind or hdf5
        if file.remote and _has_zarr_metadata(file):  # It is a web page that lists a store.
            return replace(file, stamp=()), zarr_store
        fault = next((f for pattern, f in _LOOKALIKES.items() if re.match(pattern, start)), None)
        if _GRIB_SIGNATURE.search(start) or (
            fault is None and _GRIB_SIGNATURE.search(handle.read(0, _PREAMBLE_BYTES))
        ):
            return file, grib
    unknown = (
        f"is not NetCDF, HDF5, Zarr, GRIB or FITS (it starts with {start[:16]!r}); "
        "check the path, or open it with xarray and pass that to sidr.query"
    )
    raise SidrValueError(f"{file!r} {fault or unknown}")


def _is_hdf5(handle: Handle, start: bytes) -> bool:
    """Return whether a file that begins with ``start`` is HDF5.

    The signature comes first, or after a user block of 512 bytes times a power of two.
    """
    offsets = (1 << n for n in range(9, (handle.size - 1).bit_length()))
    found = (handle.read(offset, len(_HDF5_SIGNATURE)) for offset in offsets)
    return start.startswith(_HDF5_SIGNATURE) or _HDF5_SIGNATURE in found


def _unless_folder(file: File) -> File | None:
    """Return the file with its present version recorded, or None for a folder or a Zarr store.

    A URL at which there is no file is taken for a folder.
    """
    if not file.remote:
        return None if os.path.isdir(file.path) else file.stamped()
    if "store" in file.options or file.name.endswith(("/", ".zarr", ".parq", ".parquet")):
        return None
    try:
        return file.stamped()
    except OSError as error:
        absent = isinstance(error, FileNotFoundError | IsADirectoryError)
        # A web server may refuse to list a folder.
        if absent or (status_of(error) == 403 and _has_zarr_metadata(file)):
            return None
        raise


def _has_zarr_metadata(file: File) -> bool:
    """Return whether a remote path has Zarr metadata beneath it. A failed request counts as no."""
    with suppress(OSError):
        return any(UrlObjects(file).versions(NODE_METADATA).values())
    return False


def _check_applies(file: File, kind: ModuleType, request: OpenRequest) -> None:
    """Raise if ``request`` has a ``group`` or ``filter_by_keys`` that the file's format lacks.

    ``kind`` is the module that reads that format.
    """
    if request.group and kind not in (hdf5, zarr_store, references):
        raise SidrValueError(
            f"group={request.group!r} is not in {file!r}, whose format has no groups; leave it out"
        )
    if request.filter_by_keys and kind is not grib:
        raise SidrValueError(f"filter_by_keys= is for GRIB, which {file!r} is not; leave it out")


def _read_on_opening(header: Header, grids: bool, concat_dim: str | None) -> set[str]:
    """Return the names of the variables whose values are loaded when the file is opened.

    They are the coordinates (2-d ones only with ``grids``), their bounds, a scalar that is named
    ``concat_dim``, and strings, whose type depends on their values.
    """
    names = {str(header.entries[d].attrs.get("bounds")) for d in header.indexes}
    coordinates = header.coordinates
    for name, entry in header.entries.items():
        ndim = len(entry.dims) - (entry.layout.dtype == "S1")
        is_grid = grids and ndim == 2 and header.unlimited.isdisjoint(entry.dims)
        is_label = name in coordinates and (ndim < 2 or is_grid)
        if is_label or entry.layout.dtype.kind in "OT" or (name == concat_dim and entry.scalar):
            names.add(name)
    return names & header.entries.keys()
