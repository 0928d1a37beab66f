"""Tell what role each variable plays in a file, and refuse files whose variables differ in form.

Only metadata is looked at here: dimensions, types and attributes. ``statics`` compares values.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np

from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import BOUNDS_KEYS
from dask_sidr.io.opening.comparison import calendar_of, epochs_differ
from dask_sidr.io.read.decoding import PACKING
from dask_sidr.io.read.header import Entry, Header, OpenRequest

SEPARATELY = "open them separately, or rewrite them so that they agree"
_DECODE = "leave out decode_times=False, or open them separately"

_LABEL_NAME = re.compile(
    r"(?i:(^|_)(ids?|(st|stn|station|site)id|names?|wmo|lat|latitude|lon|longitude))$|[a-z]I[Dd]$"
)
_PLACE_NAME = re.compile(r"(^|_)(lat|latitude|lon|longitude)$", re.IGNORECASE)
_LABEL_UNITS = re.compile(r"degrees?_?(north|east|N|E)$")


def mismatch(a: Header, b: Header, fault: str, way_out: str = SEPARATELY) -> SidrValueError:
    """Return the error that two files cannot be joined, for the reason ``fault``.

    ``way_out`` is the advice that ends the message.
    """
    return SidrValueError(f"cannot join {a.file!r} and {b.file!r}: {fault}; {way_out}")


def locating(header: Header) -> set[str]:
    """Return the names of a file's non-scalar coordinates, latitudes and longitudes.

    These variables say where cells are. Bounds are left out.
    """
    arrays = {name: entry for name, entry in header.entries.items() if not entry.scalar}
    named = {name for name in arrays if _PLACE_NAME.search(name)}
    marked = {n for n, e in arrays.items() if _LABEL_UNITS.match(str(e.attrs.get("units", "")))}
    return (named | marked | (header.coordinates & arrays.keys())) - bounds_of(header).keys()


def check_variable(
    headers: Sequence[Header], name: str, dims: Collection[str], request: OpenRequest, joined: bool
) -> None:
    """Raise if files disagree in the dimensions or shape of the variable ``name``.

    ``dims`` are the dimensions along which the files are joined, so their lengths may differ. A
    variable that has one of them, or is ``joined`` for another reason, must also be in every file,
    with compatible types, units, calendars and flags.
    """
    a = next(header for header in headers if name in header.entries)
    first = a.entries[name]
    is_joined = joined or any(dim in dims for dim in first.dims)
    for b in headers:
        second = b.entries.get(name)
        if second is None and (is_joined or name in a.indexes):
            needed = name in a.indexes or name in dims
            way_out = f"{dropping(name)}; or else open only the files that have it"
            raise mismatch(a, b, f"only {a.file!r} has {name!r}", SEPARATELY if needed else way_out)
        if second and (fault := _other_shape(first, second, dims)):
            raise mismatch(a, b, f"{name!r} has {fault}")
        if second and is_joined and (fault := _other_kind(first, second, request)):
            way_out = _DECODE if epochs_differ(first, second, request) else SEPARATELY
            raise mismatch(a, b, f"{name!r} has {fault}", way_out)


def dropping(name: str) -> str:
    """Return the words of an error message that advise passing ``drop_variables=name``."""
    return f"if {name!r} is not needed, pass drop_variables={name!r}"


def check_projection(headers: Sequence[Header], name: str) -> None:
    """Refuse files whose grid mapping ``name`` has different parameters, as two UTM zones do."""
    first, *others = (header for header in headers if name in header.entries)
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
    """Return words for how a variable's shape differs between two files, or None if it does not.

    Lengths along ``dims`` may differ, and so may the number of characters of texts that are in
    memory.
    """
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
    """Return words for why a variable of two files cannot be concatenated, or None if it can.

    The reason is a difference in flags, type, calendar or units.
    """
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


def bounds_of(header: Header) -> dict[str, str]:
    """Map the name of each CF bounds variable in a file to the name of its coordinate."""
    links = ((owner, e.attrs, key) for owner, e in header.entries.items() for key in BOUNDS_KEYS)
    return {str(attrs[key]): owner for owner, attrs, key in links if key in attrs}


def grid_mappings(header: Header) -> set[str]:
    """Return the names of the variables that describe a map projection, as CF defines them."""
    marked = {name for name, entry in header.entries.items() if "grid_mapping_name" in entry.attrs}
    links = " ".join(str(entry.attrs.get("grid_mapping", "")) for entry in header.entries.values())
    return marked | {word.rstrip(":") for word in links.split()}


def labels_of(header: Header) -> set[str]:
    """Return the names of a file's 1-d data variables that identify rows, as station names do.

    Rows that have dates need no other label, so a storm's latitude at each time is data.
    """
    dated = {dim for dim in header.indexes if header.entries[dim].dated}
    entries = {name: header.entries[name] for name in header.quantities if header.is_column(name)}
    return {n for n, e in entries.items() if e.dims[0] not in dated and _names_rows(n, e)}


def _names_rows(name: str, entry: Entry) -> bool:
    """Return whether a file's 1-d variable seems to identify its positions, as station IDs do.

    It does if it holds text, has a ``cf_role``, or has the name or units that are usual for a
    label.
    """
    return bool(
        entry.layout.dtype.kind in "SUOT"
        or "cf_role" in entry.attrs
        or _LABEL_NAME.search(name)
        or _LABEL_NAME.search(str(entry.attrs.get("standard_name", "")))
        or _LABEL_UNITS.match(str(entry.attrs.get("units", "")))
    )
