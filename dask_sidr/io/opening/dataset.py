"""Build the lazy, decoded Dataset of one file or of a series."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from toolz import unique

from dask_sidr.compat.xarray import decode_cf_variables, lazily_read
from dask_sidr.errors import SidrError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.formats.months import in_seconds, make_writable
from dask_sidr.io.opening.comparison import Match, decode_each, equal
from dask_sidr.io.opening.conventions import harmonise
from dask_sidr.io.opening.grid import Cell, FileGrid
from dask_sidr.io.opening.headers import read_headers
from dask_sidr.io.opening.narrowing import narrowed
from dask_sidr.io.opening.series import arrange, split_by_variable
from dask_sidr.io.opening.statics import gained_dims
from dask_sidr.io.read.decoding import PACKING, Decoding, coding_key, decoding_for
from dask_sidr.io.read.header import Entry, Header, OpenRequest, decoding_errors, undecodable
from dask_sidr.io.read.layout import Layout
from dask_sidr.io.read.stored import FilePart, Join, StoredSource
from dask_sidr.io.recognise.lazy import Check, lazy_array

_BY_DIMENSION = ("chunks", "chunksizes", "shards", "preferred_chunks", "original_shape")
"""Encodings that have one item for each dimension."""


def open_files(
    files: Sequence[File], request: OpenRequest, needed: Collection[str] = ()
) -> xr.Dataset:
    """Open the files as one lazy, decoded Dataset.

    If they cannot be combined and the caller names the variables that are ``needed``, the Dataset
    has only those, so that a fault in another variable does not stand in the way.
    """
    headers = read_headers(files, request)
    try:
        return _combined(headers, request)
    except SidrValueError:
        if not (fewer := narrowed(headers, needed, request)):
            raise
    return _combined(fewer, request)


def _combined(headers: list[Header], request: OpenRequest) -> xr.Dataset:
    """Return one lazy Dataset of all the files, given their headers.

    Files that hold the same variables are concatenated, and the results are merged.
    """
    for header in headers if request.decode_times else ():
        _prepare_dates(header)
    if len(headers) > 1:
        harmonise(headers, request)
    return _merged([_open_series(series, request) for series in split_by_variable(headers)])


def _prepare_dates(header: Header) -> None:
    """Make a file's time variables ready for CF decoding, by changing its header in place.

    Bounds get the units and calendar of their coordinate, and times that count months or years are
    turned into seconds.
    """
    for entry in header.entries.values():
        bounds = header.entries.get(str(entry.attrs.get("bounds")))
        if bounds is not None and entry.dated:
            for name in {"units", "calendar"}.intersection(entry.attrs):
                bounds.attrs.setdefault(name, entry.attrs[name])
    header.entries |= {n: in_seconds(n, e) for n, e in header.entries.items() if e.dated}


def _merged(datasets: list[xr.Dataset]) -> xr.Dataset:
    """Merge Datasets of different variables. Refuse them if their coordinates or bounds differ."""
    for a, b in itertools.combinations(datasets, 2):
        faults = [dim for dim, size in a.sizes.items() if b.sizes.get(dim, size) != size]
        shared = [name for name in a.coords if name in b.coords and a[name].chunks is None]
        links = (c.attrs.get("bounds") for c in a.coords.values() if c.ndim == 1)
        shared += [name for name in links if name in a.data_vars and name in b.data_vars]
        faults += [name for name in shared if not _agree(a.variables[name], b.variables[name])]
        if faults:
            raise SidrValueError(
                f"cannot combine {a.encoding['source']!r} and {b.encoding['source']!r}: they hold "
                f"different variables, and differ in {faults[0]!r} too; open them separately"
            )
    if len(datasets) == 1:
        return datasets[0]
    return xr.merge(datasets, compat="override", join="override", combine_attrs="override")


def _agree(a: xr.Variable, b: xr.Variable) -> bool:
    """Return whether two Datasets have the same values of a coordinate, or of its lazy bounds."""
    if a.chunks is not None:
        x, y = (each.compute(scheduler="sync").values for each in (a, b))
        return equal(x, y, "bounds")
    match: Match = "index" if isinstance(a, xr.IndexVariable) else "rounded"
    dated = "since" in str(a.attrs.get("units"))
    return a.dims == b.dims and equal(a.values, b.values, match if a.ndim else "exact", dated)


def _open_series(headers: list[Header], request: OpenRequest) -> xr.Dataset:
    """Join files that hold the same variables into one lazy Dataset."""
    grid = arrange(headers, request)
    gained, checks = gained_dims(grid)
    templates, attrs, coordinates = _decode(grid.whole, request)
    variables = {}
    for name, template in templates.items():
        variables[name] = _joined(grid, name, gained[name], template, checks.get(name))
        make_writable(variables[name].encoding)
    coords = {n: v for n, v in variables.items() if n in coordinates or v.dims == (n,)}
    data_vars = _all_lazy({n: v for n, v in variables.items() if n not in coords}, grid)
    dataset = xr.Dataset(data_vars, coords, attrs)
    dataset.encoding = {"unlimited_dims": set(grid.whole.unlimited), "source": grid.whole.file.name}
    return dataset


def _decode(
    header: Header, request: OpenRequest
) -> tuple[dict[str, xr.Variable], Mapping[str, object], set[Hashable]]:
    """CF-decode a file lazily, and return its variables, global attributes and coordinate names."""
    stored = {name: _stored_variable(entry) for name, entry in header.entries.items()}
    options = {"decode_times": request.decode_times, "decode_coords": request.decode_coords}
    try:
        return decode_cf_variables(stored, header.attrs, **options)
    except (SidrError, Warning):
        raise
    except Exception as error:
        notes = " ".join(getattr(error, "__notes__", ()))
        for name in header.entries:
            if f"decoding variable {name!r}" in notes:
                raise undecodable(header.entries[name], name, error) from error
        raise header.file.damaged(f"its CF attributes make no sense ({error})") from error


def _stored_variable(entry: Entry) -> xr.Variable:
    """Return a file's variable as an undecoded xarray Variable that reads values only on demand.

    While decoding, xarray reads only the first and last of a variable's dates, to choose their
    type.
    """
    data, layout = entry.values, entry.layout
    if data is None:
        data = lazily_read(partial(_read, layout), layout.shape, layout.native_dtype)
    return xr.Variable(entry.dims, data, entry.attrs, entry.encoding)


def _read(layout: Layout, index: tuple[slice | int, ...]) -> np.ndarray:
    """Read a file's variable at an index of slices and integers, without CF decoding."""
    spans = [i if isinstance(i, slice) else slice(i, i + 1 or None) for i in index]
    box = tuple(slice(*s.indices(n)[:2]) for s, n in zip(spans, layout.shape, strict=True))
    within = tuple(slice(None, None, i.step) if isinstance(i, slice) else 0 for i in index)
    return layout.read(box)[(*within, ...)]


def _joined(
    grid: FileGrid, name: str, gained: tuple[str, ...], template: xr.Variable, check: Check | None
) -> xr.Variable:
    """Return the variable ``name`` concatenated over all the files, as one decoded Variable.

    It is lazy unless its values were read on opening. ``gained`` are leading dimensions that it
    lacks in the files. ``template`` is xarray's decoding of it in the first file. ``check``
    finishes comparing it between the files, and is called before a lazy variable is read.
    """
    dims = (*gained, *map(str, template.dims))
    joined = [dim for dim in dims if dim in grid.edges]
    cells = grid.cells(joined) if joined else [Cell(grid.whole, {}, {})]
    entries = [cell.header.entries[name] for cell in cells]
    data: da.Array | np.ndarray
    if any(entry.values is None for entry in entries):
        decodings = _decodings(entries, name, template.dtype, grid.request)
        origins = (_origin(cell, dims[len(gained) :]) for cell in cells)
        parts = list(map(FilePart, (entry.layout for entry in entries), decodings, origins))
        joins = [Join(dims.index(dim), grid.edges[dim]) for dim in joined]
        data = lazy_array(StoredSource.join(parts, len(dims), joins, len(gained)), check=check)
    elif gained or (joined and len(grid.files) > 1):
        sizes = {d: grid.edges[d][-1] if d in joined else template.sizes[d] for d in dims}
        data = _assembled(cells, decode_each(entries, name, grid.request), sizes)
    else:
        with decoding_errors(entries[0], name):
            return template.load()
    encoding = _shared_encoding(entries, template)
    if gained:
        encoding = {key: value for key, value in encoding.items() if key not in _BY_DIMENSION}
    return xr.Variable(dims, data, template.attrs, encoding)


def _origin(cell: Cell, dims: Sequence[str]) -> tuple[int, ...]:
    """Return the index along ``dims`` in a file at which the part that the dataset uses starts.

    ``cell`` describes that part. Return () if the index is 0 on every dimension.
    """
    origin = tuple(cell.inside[dim].start if dim in cell.inside else 0 for dim in dims)
    return origin if any(origin) else ()


def _assembled(cells: list[Cell], pieces: list[np.ndarray], sizes: dict[str, int]) -> np.ndarray:
    """Join a variable's values from several files into one array, with dimensions of ``sizes``.

    ``pieces`` has each file's whole array, and ``cells`` says for each which part of it goes where.
    A file's values are repeated along the leading dimensions that they lack.
    """
    out = np.empty(tuple(sizes.values()), np.result_type(*{piece.dtype for piece in pieces}))
    own = list(sizes)[out.ndim - pieces[0].ndim :]
    for cell, piece in zip(cells, pieces, strict=True):
        inside = tuple(cell.inside.get(dim, slice(None)) for dim in own)
        out[tuple(cell.overall.get(dim, slice(None)) for dim in sizes)] = piece[inside]
    return out


def _decodings(
    entries: list[Entry], name: str, like: np.dtype, request: OpenRequest
) -> list[Decoding]:
    """Return for each file the recipe that CF-decodes its variable ``name`` to the dtype ``like``.

    Files with the same attributes share one recipe.
    """
    known: dict[tuple, Decoding] = {}
    for entry in unique(entries, key=lambda entry: entry.coding):
        stored = entry.layout.native_dtype
        with decoding_errors(entry, name):
            known[entry.coding] = decoding_for(stored, entry.attrs, like, request.decode_times)
    return [known[entry.coding] for entry in entries]


def _shared_encoding(entries: list[Entry], template: xr.Variable) -> dict[str, object]:
    """Return the xarray ``encoding`` for a variable that is joined from several files.

    It is that of the first file, ``template``, but without packing and dtype if the files are
    packed differently. Writing with the first file's packing would corrupt the values of the
    others.
    """
    packings = {
        coding_key(e.layout.native_dtype, {n: e.attrs[n] for n in PACKING if n in e.attrs})
        for e in entries
    }
    dropped = (*PACKING, "dtype") if len(packings) > 1 else ()
    return {name: value for name, value in template.encoding.items() if name not in dropped}


def _all_lazy(variables: dict[str, xr.Variable], grid: FileGrid) -> dict[str, xr.Variable]:
    """Return the variables with those in memory turned into Dask arrays.

    They are chunked like the largest variable, so that ``Dataset.chunks`` works.
    """
    lengths: dict[Hashable, tuple[int, ...]] = {}
    for variable in sorted(variables.values(), key=lambda variable: variable.size):
        lengths.update(variable.chunksizes)
    lazy = dict(variables)
    for name, variable in variables.items():
        if variable.chunks is None:
            chunks = [lengths.get(dim, size) for dim, size in variable.sizes.items()]
            token = tokenize(_identity(variable, name, grid), chunks)
            lazy[name] = variable.copy(data=da.from_array(variable.data, chunks, f"open-{token}"))
    return lazy


def _identity(variable: xr.Variable, name: str, grid: FileGrid) -> object:
    """Return what to hash for the Dask name of a variable that is in memory.

    That is its data. For an object dtype it is the files' undecoded values instead, since Dask is
    slow to hash cftime dates.
    """
    if variable.dtype.kind != "O":
        return variable.data
    entries = [header.entries[name] for header in grid.headers if name in header.entries]
    stored = [(entry.values, coding_key(entry.layout.dtype, entry.attrs)) for entry in entries]
    series = len(grid.dims) < 2 and not grid.new and not grid.clashes
    in_full = series and len(grid.owners) == len(grid.headers)
    return stored if in_full else (stored, variable.dims, grid.edges, sorted(grid.owners.items()))
