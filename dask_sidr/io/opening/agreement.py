"""Check that the files of a grid hold the same variables, and say which gain its dimensions."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import BOUNDS_KEYS
from dask_sidr.io.opening.coordinates import (
    calendar_of,
    decode_each,
    epochs_differ,
    equal,
    same_values,
)
from dask_sidr.io.opening.grid import Cell, FileGrid
from dask_sidr.io.read.decoding import PACKING
from dask_sidr.io.read.header import Entry, Header, OpenRequest

SEPARATELY = "open them separately, or rewrite them so that they agree"
_SORT = "sort the rows of each file into one order, or open the files separately"

_LABEL_NAME = re.compile(
    r"(?i:(^|_)(ids?|(st|stn|station|site)id|names?|wmo|lat|latitude|lon|longitude))$|[a-z]I[Dd]$"
)
_PLACE_NAME = re.compile(r"(^|_)(lat|latitude|lon|longitude)$", re.IGNORECASE)
_LABEL_UNITS = re.compile(r"degrees?_?(north|east|N|E)$")


def mismatch(a: Header, b: Header, fault: str, way_out: str = SEPARATELY) -> SidrValueError:
    return SidrValueError(f"cannot join {a.file!r} and {b.file!r}: {fault}; {way_out}")


def locating(header: Header) -> set[str]:
    """Return the arrays that say where cells are: coordinates, and latitudes and longitudes."""
    arrays = {name: entry for name, entry in header.entries.items() if not entry.scalar}
    named = {name for name in arrays if _PLACE_NAME.search(name)}
    marked = {n for n, e in arrays.items() if _LABEL_UNITS.match(str(e.attrs.get("units", "")))}
    return (named | marked | (header.coordinates & arrays.keys())) - bounds_of(header).keys()


def without(header: Header, name: str) -> str:
    """Advise dropping a variable, unless it shows that the files' cells are in other places."""
    if name in locating(header):
        return SEPARATELY
    return f"if {name!r} is not needed, pass drop_variables={name!r}; or else {SEPARATELY}"


def gained_dims(grid: FileGrid, whole: Header, request: OpenRequest) -> dict[str, tuple[str, ...]]:
    """Return the grid's dimensions that each variable lacks in the files, and has in the dataset.

    ``whole`` has every variable of any file. Files that disagree are refused. The values of the
    variables that ``uncompared`` names are not looked at here.
    """
    labels, bounds = labels_of(whole), bounds_of(whole)
    read = _read_coordinates(grid, whole)
    constant = read | labels | bounds.keys() | grid_mappings(whole) | set(grid.new)
    stacked = _stacked_dims(grid, whole)
    gained = dict.fromkeys(whole.entries, stacked) | dict.fromkeys(locating(whole), grid.new)
    gained |= dict.fromkeys(constant & whole.entries.keys(), ())
    for header in grid.files[1:]:
        for name in whole.entries:
            check_variable(grid.files[0], header, name, grid.edges, request, bool(gained[name]))
    for name, entry in whole.entries.items():
        if name in grid.edges:
            gained[name] = (name,) if name in grid.new else ()
        elif name in read or name in labels:
            gained[name] = varying_dims(grid, whole, name, request)
        elif (name in constant or not grid.new) and _lacks_index(whole, name):
            _check_not_reordered(grid, name, entry, request)
    for name in bounds.keys() & whole.entries.keys() - read:
        gained[name] = tuple(dim for dim in gained[bounds[name]] if dim in grid.new)
        for header in grid.files[1:] if gained[name] else ():
            check_variable(grid.files[0], header, name, grid.edges, request, joined=True)
    for name in grid_mappings(whole) & whole.entries.keys():
        _check_projection(grid, name)
    return gained


def uncompared(grid: FileGrid, whole: Header) -> list[str]:
    """Return the variables whose values may differ between files without changing the grid.

    The value of a grid mapping means nothing. The corners of a 2-d grid's cells are taken to
    agree, since their centres do.
    """
    corners = {name for name, owner in bounds_of(whole).items() if whole.entries[owner].dims[1:]}
    settled = _read_coordinates(grid, whole) | labels_of(whole) | grid_mappings(whole) | corners
    return [name for name in whole.entries if name not in settled and name not in grid.edges]


def _lacks_index(header: Header, name: str) -> bool:
    return header.is_column(name) and header.entries[name].dims[0] not in header.indexes


def _stacked_dims(grid: FileGrid, whole: Header) -> tuple[str, ...]:
    """Return the dimensions that all data gain.

    These are the new ones, and any along which each file has one step and no data, since such a
    coordinate stamps the whole file, as a scalar does.
    """
    used = {dim for name in whole.quantities for dim in whole.entries[name].dims}
    stamps = (dim for dim in grid.dims if dim not in used and grid.has_single_steps(dim))
    return tuple(dict.fromkeys((*grid.new, *stamps))) if used else grid.new


def check_variable(
    a: Header, b: Header, name: str, dims: Collection[str], request: OpenRequest, joined: bool
) -> None:
    """Refuse a variable that has two forms, or that is to be joined but is in one file only."""
    first, second = a.entries.get(name), b.entries.get(name)
    if (entry := first or second) is None:
        return
    joined = joined or any(dim in dims for dim in entry.dims)
    holder = a if first else b
    if first and second:
        shape_fault = _other_shape(first, second, dims)
        if fault := shape_fault or (joined and _other_kind(first, second, request)):
            undecoded = not shape_fault and epochs_differ(first, second, request)
            way_out = "leave out decode_times=False, or open them separately"
            raise mismatch(a, b, f"{name!r} has {fault}", way_out if undecoded else SEPARATELY)
    elif joined or name in holder.indexes:
        fault = f"only {holder.file!r} has {name!r}"
        if name in holder.indexes or name in dims:
            raise mismatch(a, b, fault)
        way_out = f"if {name!r} is not needed, pass drop_variables={name!r}"
        raise mismatch(a, b, fault, f"{way_out}; or else open only the files that have it")


def _check_projection(grid: FileGrid, name: str) -> None:
    """Refuse files whose x and y mean other places, as in two zones of UTM."""
    first, *others = (header for header in grid.files if name in header.entries)
    ours = first.entries[name].attrs
    for header in others:
        for key, value in header.entries[name].attrs.items():
            x, y = np.asarray(ours.get(key, value)), np.asarray(value)
            if x.tobytes() == y.tobytes() or key in (*PACKING, "actual_range") or key[:1] == "_":
                continue
            numbers = {x.dtype.kind, y.dtype.kind} <= set("iuf") and x.size == y.size
            if key == "grid_mapping_name" or (numbers and not np.allclose(x, y, equal_nan=True)):
                raise mismatch(first, header, f"the grid mapping {name!r} has {key} {x} and {y}")


def _other_shape(a: Entry, b: Entry, dims: Collection[str]) -> str | None:
    if a.dims == b.dims and a.layout.shape == b.layout.shape:
        return None
    spelt_out = a.layout.dtype == "S1" and a.values is not None and (len(a.dims) > 1 or a.scalar)
    sizes = [
        [(d, "any" if d in dims else n) for d, n in zip(e.dims, e.layout.shape, strict=True)]
        for e in (a, b)
    ]
    if sizes[0][: -1 if spelt_out else None] != sizes[1][: -1 if spelt_out else None]:
        return f"different grids, {dict(sizes[0])} and {dict(sizes[1])}"
    return None


def _other_kind(a: Entry, b: Entry, request: OpenRequest) -> str | None:
    """What keeps two files' values from being joined in one array."""
    for key in "flag_values", "flag_masks", "flag_meanings":
        if key in a.attrs and key in b.attrs and not np.array_equal(a.attrs[key], b.attrs[key]):
            return f"different {key}, {a.attrs[key]!r} and {b.attrs[key]!r}"
    if a.coding == b.coding:
        return None
    kinds = {a.layout.dtype.kind, b.layout.dtype.kind}
    widened = kinds <= set("iuf") or (a.values is not None and len(kinds) == 1)
    if a.layout.native_dtype != b.layout.native_dtype and not widened:
        return f"different types, {a.layout.dtype} and {b.layout.dtype}"
    units = [str(entry.attrs.get("units", "")).strip() for entry in (a, b)]
    dated = ["since" in text for text in units]
    if all(dated) and calendar_of(a) != calendar_of(b):
        return f"different calendars, {calendar_of(a)!r} and {calendar_of(b)!r}"
    if units[0] != units[1] and (all(units) or any(dated)):
        converted = all(dated) and request.decode_times
        return None if converted else f"different units, {units[0]!r} and {units[1]!r}"
    return None


def _read_coordinates(grid: FileGrid, whole: Header) -> set[str]:
    """Return the coordinates whose values were read on opening, from every file that has them."""
    return {
        name
        for name in whole.coordinates
        if all(h.entries[name].values is not None for h in grid.files if name in h.entries)
    }


def bounds_of(header: Header) -> dict[str, str]:
    """Return the name of each bounds variable, with that of the coordinate that it belongs to."""
    links = ((owner, e.attrs, key) for owner, e in header.entries.items() for key in BOUNDS_KEYS)
    return {str(attrs[key]): owner for owner, attrs, key in links if key in attrs}


def grid_mappings(header: Header) -> set[str]:
    marked = {name for name, entry in header.entries.items() if "grid_mapping_name" in entry.attrs}
    links = " ".join(str(entry.attrs.get("grid_mapping", "")) for entry in header.entries.values())
    return marked | {word.rstrip(":") for word in links.split()}


def labels_of(header: Header) -> set[str]:
    """The variables that say what the rows of others are, without being listed as coordinates.

    Rows that have dates need no other label, so a storm's latitude at each time is data.
    """
    dated = {dim for dim in header.indexes if header.entries[dim].dated}
    entries = {name: header.entries[name] for name in header.quantities if header.is_column(name)}
    return {n for n, e in entries.items() if e.dims[0] not in dated and _names_rows(n, e)}


def _names_rows(name: str, entry: Entry) -> bool:
    return bool(
        entry.layout.dtype.kind in "SUOT"
        or "cf_role" in entry.attrs
        or _LABEL_NAME.search(name)
        or _LABEL_NAME.search(str(entry.attrs.get("standard_name", "")))
        or _LABEL_UNITS.match(str(entry.attrs.get("units", "")))
    )


def varying_dims(grid: FileGrid, whole: Header, name: str, request: OpenRequest) -> tuple[str, ...]:
    """Only a scalar may differ between files, or dates between stacked ones, as valid times do."""
    entry, varying = whole.entries[name], []
    for dim, a, b in _differences(grid, name, entry, request):
        if not (whole.is_scalar(name) or (entry.dated and dim in grid.new)):
            way_out = "put the files on one grid, in one order, or open them separately"
            raise mismatch(a, b, f"their grids differ in the values of {name!r}", way_out)
        varying.append(dim)
    for header in grid.files[1:] if varying else ():
        check_variable(grid.files[0], header, name, grid.edges, request, joined=True)
    return tuple(dim for dim in grid.dims if dim in varying)


def _check_not_reordered(grid: FileGrid, name: str, entry: Entry, request: OpenRequest) -> None:
    """Whatever a column is, the same values in another order show that the rows are too."""
    for _, a, b in _differences(grid, name, entry, request):
        x, y = decode_each([a.entries[name], b.entries[name]], name, request)
        if equal(np.sort(x), np.sort(y), rounded=False, index=False):
            raise mismatch(a, b, f"{name!r} shows {entry.dims[0]!r} in different orders", _SORT)


def _differences(
    grid: FileGrid, name: str, entry: Entry, request: OpenRequest
) -> Iterator[tuple[str | None, Header, Header]]:
    """Pairs of files that differ in a variable, and the dimension that it lacks between them."""
    if all(dim in entry.dims for dim in grid.dims) and grid.dims:
        return
    # Entries of their own keep the values, so that the dataset's variable stays lazy.
    holders = [header for header in grid.files if name in header.entries]
    entries = {id(header): _with_values(header.entries[name]) for header in holders}
    tiled = any(dim in grid.edges for dim in entry.dims)
    partial = len(holders) < len(grid.files)
    if partial or not (tiled or entry.scalar or (entry.dated and grid.new)):
        for other in holders[1:]:
            if not same_values(entries[id(holders[0])], entries[id(other)], name, request, True):
                yield None, holders[0], other
        return
    for dim in (dim for dim in grid.dims if dim not in entry.dims):
        for a, b in grid.pairs(dim):
            if not _same_part([entries[id(c.header)] for c in (a, b)], [a, b], name, request):
                yield dim, a.header, b.header
                if entry.scalar:
                    break


def _with_values(entry: Entry) -> Entry:
    return entry if entry.values is not None else replace(entry, values=entry.load())


def _same_part(entries: list[Entry], cells: list[Cell], name: str, request: OpenRequest) -> bool:
    first, second = entries
    spans = [tuple(cell.inside.get(dim, slice(None)) for dim in first.dims) for cell in cells]
    if spans[0] == spans[1] and same_values(first, second, name, request, not first.scalar):
        return True
    if first.scalar or epochs_differ(first, second, request):
        return False
    x, y = decode_each(entries, name, request)
    return equal(x[spans[0][: x.ndim]], y[spans[1][: y.ndim]], not first.dated, index=False)
