"""Build the lazy, decoded Dataset of one file or of a series."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from xarray.backends import BackendArray
from xarray.conventions import decode_cf_variables
from xarray.core import indexing

from dask_sidr.errors import SidrError, SidrValueError
from dask_sidr.io.decoding import PACKING, Decoding, coding_key, decoding_for
from dask_sidr.io.files import File
from dask_sidr.io.header import Entry, Header, Request
from dask_sidr.io.layout import Layout
from dask_sidr.io.lazy import lazy_array
from dask_sidr.io.scanning import read_header
from dask_sidr.io.series import arrange, decode_each, same_values, split_by_variable, undecodable
from dask_sidr.io.stored import Part, StoredSource


def open_files(files: Sequence[File], request: Request) -> xr.Dataset:
    series = split_by_variable(_read_headers(files, request))
    return _merged([_open_series(headers, request) for headers in series])


def _merged(datasets: list[xr.Dataset]) -> xr.Dataset:
    for a, b in itertools.combinations(datasets, 2):
        faults = [dim for dim, size in a.sizes.items() if b.sizes.get(dim, size) != size]
        shared = (name for name in a.coords if name in b.coords and a[name].chunks is None)
        faults += [name for name in shared if not a.variables[name].equals(b.variables[name])]
        if faults:
            raise SidrValueError(
                f"cannot combine {a.encoding['source']!r} and {b.encoding['source']!r}: they hold "
                f"different variables, and differ in {faults[0]!r} too; open them separately"
            )
    if len(datasets) == 1:
        return datasets[0]
    return xr.merge(datasets, compat="override", join="exact", combine_attrs="override")


def _open_series(headers: list[Header], request: Request) -> xr.Dataset:
    dim, headers = arrange(headers, request) if len(headers) > 1 else ("", headers)
    first = _with_every_variable(headers)
    templates, attrs, coordinates = _decode(first, request)
    variables = {}
    for name, template in templates.items():
        holders = headers if dim in template.dims else [first]
        if len(headers) > 1 and not template.dims and name in coordinates:
            variables[name] = _scalar_coordinate(headers, name, dim, template, request)
        else:
            variables[name] = _joined(holders, name, dim, template, request)
    coords = {n: v for n, v in variables.items() if n in coordinates or v.dims == (n,)}
    data_vars = _all_lazy({n: v for n, v in variables.items() if n not in coords}, headers)
    dataset = xr.Dataset(data_vars, coords, attrs)
    dataset.encoding = {"unlimited_dims": set(first.unlimited), "source": first.file.name}
    return dataset


def _read_headers(files: Sequence[File], request: Request) -> list[Header]:
    headers: list[Header] = []
    for file in files:
        headers.append(read_header(file, request, grids=len(files) > 1))
        _share_grids(headers[0], headers[-1])
    return headers


def _share_grids(first: Header, header: Header) -> None:
    """Keep one copy of a 2-d grid in memory, and not one for each file."""
    for name, entry in header.entries.items():
        kept = first.entries.get(name, entry).values
        if kept is not None and entry.values is not None and _same_grid(kept, entry.values):
            entry.values = kept


def _same_grid(a: np.ndarray, b: np.ndarray) -> bool:
    return a.ndim > 1 and (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def _with_every_variable(headers: list[Header]) -> Header:
    """The first header, plus the constant variables that only later files have."""
    first, entries = headers[0], dict(headers[0].entries)
    for header in headers[1:]:
        entries.update({name: e for name, e in header.entries.items() if name not in entries})
    return Header(first.file, entries, first.attrs, first.unlimited)


def _decode(header: Header, request: Request) -> tuple[dict[str, xr.Variable], Any, set[Hashable]]:
    """What xarray makes of one file: lazy variables, attributes and the names of coordinates."""
    stored: Any = {name: _stored_variable(entry) for name, entry in header.entries.items()}
    options = {"decode_times": request.decode_times, "decode_coords": request.decode_coords}
    try:
        return decode_cf_variables(stored, header.attrs, **options)  # type: ignore[return-value]
    except (SidrError, Warning):
        raise
    except Exception as error:
        notes = " ".join(getattr(error, "__notes__", ()))
        for name in header.entries:
            if f"decoding variable {name!r}" in notes:
                raise undecodable(header, name, error) from error
        raise header.file.damaged(f"its CF attributes make no sense ({error})") from error


def _stored_variable(entry: Entry) -> xr.Variable:
    lazy = indexing.LazilyIndexedArray(_StoredArray(entry.layout))
    data = lazy if entry.values is None else entry.values
    return xr.Variable(entry.dims, data, entry.attrs, entry.encoding)


class _StoredArray(BackendArray):
    """Lets xarray look at the first and last of a variable's dates, to choose their type."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.shape, self.dtype = layout, layout.shape, layout.native_dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, index: tuple[slice | int, ...]) -> np.ndarray:
        spans = [i if isinstance(i, slice) else slice(i, i + 1 or None) for i in index]
        box = tuple(slice(*s.indices(n)[:2]) for s, n in zip(spans, self.shape, strict=True))
        within = tuple(slice(None, None, i.step) if isinstance(i, slice) else 0 for i in index)
        return self.layout.read(box)[(*within, ...)]


def _joined(
    headers: list[Header], name: str, dim: str, template: xr.Variable, request: Request
) -> xr.Variable:
    entries = [header.entries[name] for header in headers]
    axis = template.dims.index(dim) if dim in template.dims else 0
    data: Any
    if any(entry.values is None for entry in entries):
        parts = _parts(headers, name, template.dtype, request)
        data = lazy_array(StoredSource.join(parts, axis, template.ndim))
    elif len(headers) > 1:
        data = np.concatenate(decode_each(headers, name, request), axis)
    else:
        return _loaded(headers[0], name, template)
    return xr.Variable(template.dims, data, template.attrs, _shared_encoding(entries, template))


def _loaded(header: Header, name: str, template: xr.Variable) -> xr.Variable:
    try:
        return template.load()
    except (ValueError, TypeError, OverflowError) as error:
        raise undecodable(header, name, error) from error


def _parts(headers: list[Header], name: str, like: np.dtype, request: Request) -> list[Part]:
    decodings: dict[tuple, Decoding] = {}
    parts = []
    for header in headers:
        entry = header.entries[name]
        stored = entry.layout.native_dtype
        if (key := coding_key(stored, entry.attrs)) not in decodings:
            try:
                decodings[key] = decoding_for(stored, entry.attrs, like, request.decode_times)
            except (ValueError, TypeError, OverflowError) as error:
                raise undecodable(header, name, error) from error
        parts.append(Part(entry.layout, decodings[key]))
    return parts


def _shared_encoding(entries: list[Entry], template: xr.Variable) -> dict[Any, Any]:
    """Writing with the first file's packing would corrupt values that others packed differently."""
    packings = {
        coding_key(
            entry.layout.native_dtype, {n: entry.attrs[n] for n in PACKING if n in entry.attrs}
        )
        for entry in entries
    }
    dropped = (*PACKING, "dtype") if len(packings) > 1 else ()
    return {name: value for name, value in template.encoding.items() if name not in dropped}


def _scalar_coordinate(
    headers: list[Header], name: str, dim: str, template: xr.Variable, request: Request
) -> xr.Variable:
    """One that differs between the files, as a forecast's start does, gains their dimension."""
    first = next(header for header in headers if name in header.entries)
    everywhere = all(name in header.entries for header in headers)
    if not everywhere or all(same_values(first, other, name, request) for other in headers[1:]):
        return _joined([first], name, dim, template, request)
    lengths = [header.sizes[dim] for header in headers]
    values = np.repeat(np.stack(decode_each(headers, name, request)), lengths)
    return xr.Variable(dim, values, template.attrs, template.encoding)


def _all_lazy(variables: dict[str, xr.Variable], headers: list[Header]) -> dict[str, xr.Variable]:
    """Chunk bounds and strings like the largest variable, so that ``Dataset.chunks`` works."""
    lengths: dict[Hashable, tuple[int, ...]] = {}
    for variable in sorted(variables.values(), key=lambda variable: variable.size):
        lengths.update(variable.chunksizes)
    lazy = dict(variables)
    for name, variable in variables.items():
        if variable.chunks is None:
            chunks = [lengths.get(dim, size) for dim, size in variable.sizes.items()]
            token = tokenize(_identity(variable, name, headers), chunks)
            lazy[name] = variable.copy(data=da.from_array(variable.data, chunks, f"open-{token}"))
    return lazy


def _identity(variable: xr.Variable, name: str, headers: list[Header]) -> Any:
    """Dates as objects take Dask far longer to hash than the numbers that they came from."""
    entries = [header.entries[name] for header in headers if name in header.entries]
    if variable.dtype.kind != "O":
        return variable.data
    return [(entry.values, coding_key(entry.layout.dtype, entry.attrs)) for entry in entries]
