"""Decide how several files form one dataset, and refuse by name those that do not."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.conventions import decode_cf_variable

from dask_sidr.errors import SidrValueError
from dask_sidr.io.decoding import coding_key, coding_of
from dask_sidr.io.header import Entry, Header, Request

_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_BY_HAND = "open them separately, or combine them with xarray and pass that to sidr.query"


def split_by_variable(headers: list[Header]) -> list[list[Header]]:
    """Several series if the files hold different quantities, such as 'tas' and 'pr'; else one."""
    series = defaultdict(list)
    for header in headers:
        series[header.quantities].append(header)
    disjoint = all(series) and sum(map(len, series)) == len(frozenset().union(*series))
    return list(series.values()) if disjoint else [headers]


def arrange(headers: list[Header], request: Request) -> tuple[str, list[Header]]:
    """The dimension that the files continue each other along, and their order along it."""
    filled = [h for h in headers if all(h.sizes.get(dim, 1) for dim in h.unlimited)]
    headers = filled or headers[:1]
    dim = _joined_dimension(headers, request)
    for header in headers[1:]:
        _check_same_variables(headers[0], header, dim, request)
        _check_same_grid(headers[0], header, dim, request)
    if len(headers) == 1 or dim not in headers[0].indexes:
        _check_distinct(headers)
        return dim, headers
    return dim, _in_order(headers, dim, decode_each(headers, dim, request))


def decode_each(headers: Sequence[Header], name: str, request: Request) -> list[np.ndarray]:
    """A variable's decoded values in each file, all of one kind of date if they are dates."""
    new = [header for header in headers if header.entries[name].decoded is None]
    for header, piece in zip(new, _decode_in_batches(new, name, request.decode_times), strict=True):
        header.entries[name].decoded = piece
    pieces = [np.asarray(header.entries[name].decoded) for header in headers]
    if {piece.dtype.kind for piece in pieces} == {"M", "O"}:
        return _decode_in_batches(headers, name, xr.coders.CFDatetimeCoder(use_cftime=True))
    return pieces


def _decode_in_batches(headers: Sequence[Header], name: str, decode_times: Any) -> list[np.ndarray]:
    """Files that are coded alike are decoded together, since each call to xarray is slow."""
    entries = [header.entries[name] for header in headers]
    batches = defaultdict(list)
    for n, entry in enumerate(entries):
        batches[coding_key(entry.layout.dtype, entry.attrs), entry.layout.shape].append(n)
    pieces: dict[int, np.ndarray] = {}
    for batch in batches.values():
        first, stacked = entries[batch[0]], np.stack([entries[n].load() for n in batch])
        variable = xr.Variable(("", *first.dims), stacked, coding_of(first.attrs), first.encoding)
        spelt_out = first.layout.dtype == "S1" and len(first.dims) > (name in first.dims)
        try:
            values = decode_cf_variable(
                name, variable, decode_times=decode_times, stack_char_dim=spelt_out
            ).values
        except (ValueError, OverflowError) as error:
            raise undecodable(headers[batch[0]], name, error) from error
        pieces.update((n, values[row, ...]) for row, n in enumerate(batch))
    return [pieces[n] for n in range(len(entries))]


def undecodable(header: Header, name: str, error: Exception) -> SidrValueError:
    coding = coding_of(header.entries[name].attrs)
    return SidrValueError(
        f"cannot decode {name!r} in {header.file!r} by its attributes {coding} "
        f"({error.__cause__ or error}); pass decode_times=False or drop_variables={name!r}"
    )


def same_values(a: Header, b: Header, name: str, request: Request) -> bool:
    """Whether a variable that was read on opening has the same meaning in two files."""
    first, second = a.entries[name], b.entries[name]
    if first.layout.shape != second.layout.shape:
        return False
    if _key(first) == _key(second) and first.load().tobytes() == second.load().tobytes():
        return True
    x, y = decode_each([a, b], name, request)
    return _calendar(first) == _calendar(second) and bool(
        np.all((x == y) | pd.isna(x) & pd.isna(y))
    )


def _key(entry: Entry) -> tuple:
    return coding_key(entry.layout.dtype, entry.attrs)


def _joined_dimension(headers: list[Header], request: Request) -> str:
    first = headers[0]
    records = sorted(first.unlimited.intersection(first.sizes))
    if len(records) == 1 and records[0] not in first.indexes:
        return records[0]
    # The likeliest comes first; the grid check then names any other that differs.
    for dim in sorted(first.indexes, key=lambda d: (d not in records, not _is_time(first, d))):
        others = (header for header in headers[1:] if dim in header.indexes)
        if not all(same_values(first, header, dim, request) for header in others):
            return dim
    if len(headers) == 1 or records:
        return next(iter(records), "")
    raise SidrValueError(
        f"{first.file!r} and {headers[1].file!r} overlap: they have no record dimension, and no "
        f"dimension's coordinate differs to join them along; {_BY_HAND}"
    )


def _is_time(header: Header, name: str) -> bool:
    return "since" in str(header.entries[name].attrs.get("units"))


def _calendar(entry: Entry) -> str:
    name = str(entry.attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name).replace("proleptic_gregorian", "standard")


def _mismatch(a: Header, b: Header, fault: str) -> SidrValueError:
    return SidrValueError(f"cannot join {a.file!r} and {b.file!r}: {fault}; {_BY_HAND}")


def _check_same_variables(a: Header, b: Header, dim: str, request: Request) -> None:
    for name in sorted(a.entries.keys() ^ b.entries.keys()):
        holder = a if name in a.entries else b
        if dim in holder.entries[name].dims or name in holder.indexes:
            raise SidrValueError(
                f"cannot join {a.file!r} and {b.file!r}: only {holder.file!r} has {name!r}; "
                f"narrow the pattern, or pass drop_variables={name!r}"
            )
    for name, first in a.entries.items():
        if name in b.entries and (fault := _difference(first, b.entries[name], dim, request)):
            raise _mismatch(a, b, f"{name!r} has {fault}")


def _difference(a: Entry, b: Entry, dim: str, request: Request) -> str | None:
    """What keeps two files' shares of a variable from being one variable."""
    spelt_out = a.layout.dtype == "S1" and a.values is not None and len(a.dims) > 1
    sizes = [
        [(d, "any" if d == dim else n) for d, n in zip(e.dims, e.layout.shape, strict=True)]
        for e in (a, b)
    ]
    if sizes[0][: -1 if spelt_out else None] != sizes[1][: -1 if spelt_out else None]:
        return f"different grids, {dict(sizes[0])} and {dict(sizes[1])}"
    if dim not in a.dims:
        return None
    kinds = {a.layout.dtype.kind, b.layout.dtype.kind}
    widened = kinds <= set("iuf") or (a.values is not None and len(kinds) == 1)
    if a.layout.native_dtype != b.layout.native_dtype and not widened:
        return f"different types, {a.layout.dtype} and {b.layout.dtype}"
    units = [str(entry.attrs.get("units", "")).strip() for entry in (a, b)]
    dated = ["since" in text for text in units]
    if all(dated) and _calendar(a) != _calendar(b):
        return f"different calendars, {_calendar(a)!r} and {_calendar(b)!r}"
    if units[0] != units[1] and (all(units) or any(dated)):
        converted = all(dated) and request.decode_times
        return None if converted else f"different units, {units[0]!r} and {units[1]!r}"
    return None


def _check_same_grid(a: Header, b: Header, dim: str, request: Request) -> None:
    for name in sorted(a.coordinates.intersection(b.entries)):
        first, second = a.entries[name], b.entries[name]
        read = first.values is not None and second.values is not None
        if read and first.dims and dim not in first.dims and not same_values(a, b, name, request):
            raise _mismatch(a, b, f"their grids differ in the values of {name!r}")


def _check_distinct(headers: list[Header]) -> None:
    seen = set()
    for header in headers:
        if header.file.path in seen:
            raise SidrValueError(f"{header.file!r} is listed twice and overlaps itself; drop one")
        seen.add(header.file.path)


def _in_order(headers: list[Header], dim: str, labels: list[np.ndarray]) -> list[Header]:
    files = [(h, values) for h, values in zip(headers, labels, strict=True) if values.size]
    files = files or [(headers[0], labels[0])]
    for header, values in files:
        _check_labels(header, dim, values, (headers[0], labels[0]))
    falling = next((bool(v[0] > v[-1]) for _, v in files if v[0:1] != v[-1:]), False)
    for header, values in files:
        if np.any(values[:-1] < values[1:] if falling else values[:-1] > values[1:]):
            raise SidrValueError(
                f"{dim!r} is not sorted in {header.file!r}, or runs against the other files; "
                "sort that file, or open it by itself"
            )
    files.sort(key=lambda file: file[1][:1].tolist(), reverse=falling)
    for (a, x), (b, y) in itertools.pairwise(files):
        if x[-1] <= y[0] if falling else x[-1] >= y[0]:
            raise SidrValueError(
                f"{a.file!r} and {b.file!r} overlap: {dim!r} runs from {x[0]} to {x[-1]} in one "
                f"and from {y[0]} to {y[-1]} in the other; leave one out, or trim it"
            )
    return [header for header, _ in files]


def _check_labels(
    header: Header, dim: str, values: np.ndarray, first: tuple[Header, np.ndarray]
) -> None:
    if pd.isna(values).any():
        raise SidrValueError(
            f"{dim!r} has missing values in {header.file!r}, so the file has no place in the "
            "series; repair it or leave it out"
        )
    if values.dtype.kind == "O" and first[1].size and type(values[0]) is not type(first[1][0]):
        kinds = type(first[1][0]).__name__, type(values[0]).__name__
        raise _mismatch(first[0], header, f"{dim!r} has different calendars, {kinds}")
