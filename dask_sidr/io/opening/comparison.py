"""Decode a variable's values in several files, and compare them.

``equal`` compares two arrays, ``same_values`` a variable in two files, and ``differences`` a
variable in many pairs of files. All take a ``Match``, which says how close the values must be.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from toolz import groupby

from dask_sidr.compat.xarray import decode_cf_variable
from dask_sidr.io.files import File
from dask_sidr.io.opening.grid import Cell, Pair
from dask_sidr.io.read.decoding import DecodeTimes, coding_of
from dask_sidr.io.read.header import Entry, OpenRequest, decoding_errors
from dask_sidr.io.remote.requests import concurrently

Match = Literal["exact", "narrowest", "rounded", "index", "bounds"]
"""How close two files' values must be to count as the same.

``exact``: equal. ``narrowest``: equal in the narrower of two float types. ``rounded``: equal to the
precision of float32. ``index``: rounded, but by less than a tenth of the coordinate's step.
``bounds``: rounded, with the vertices of each cell in any order.
"""

_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def decode_each(entries: Sequence[Entry], name: str, request: OpenRequest) -> list[np.ndarray]:
    """Return the CF-decoded values of the variable ``name`` in each of several files.

    ``entries`` has each file's record of the variable, on which the result is cached. If some files
    need cftime dates, all get cftime dates, so that they can be compared.
    """
    _decode([entry for entry in entries if entry.decoded is None], name, request.decode_times)
    if {np.asarray(entry.decoded).dtype.kind for entry in entries} == {"M", "O"}:
        entries = [replace(entry) for entry in entries]
        _decode(entries, name, xr.coders.CFDatetimeCoder(use_cftime=True))
    return [np.asarray(entry.decoded) for entry in entries]


def _decode(entries: Sequence[Entry], name: str, decode_times: DecodeTimes) -> None:
    """CF-decode the variable ``name`` of several files, and store each result as ``decoded``.

    ``entries`` has each file's record of the variable. Those with the same encoding and shape share
    one xarray call.
    """
    for batch in groupby(lambda entry: (entry.coding, entry.layout.shape), entries).values():
        first, stacked = batch[0], np.stack([entry.load() for entry in batch])
        variable = xr.Variable(("", *first.dims), stacked, coding_of(first.attrs), first.encoding)
        spelt_out = first.layout.dtype == "S1" and len(first.dims) > (name in first.dims)
        with decoding_errors(first, name):
            values = decode_cf_variable(
                name, variable, decode_times=decode_times, stack_char_dim=spelt_out
            ).values
        for row, entry in enumerate(batch):
            entry.decoded = values[row, ...]


def calendar_of(entry: Entry) -> str:
    """Return the variable's calendar, under one name for all of that calendar's aliases."""
    name = str(entry.attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name).replace("proleptic_gregorian", "standard")


def epochs_differ(a: Entry, b: Entry, request: OpenRequest) -> bool:
    """Return whether times stay undecoded while two files give a time variable different units.

    The same number is then another date in each file.
    """
    if request.decode_times or not (a.dated or b.dated):
        return False
    return str(a.attrs.get("units")).split() != str(b.attrs.get("units")).split()


def same_values(a: Entry, b: Entry, name: str, request: OpenRequest, match: Match) -> bool:
    """Return whether a variable has the same decoded values in two files, as closely as ``match``.

    Equal bytes under equal attributes settle the question without decoding.
    """
    same_form = a.layout.shape == b.layout.shape and a.coding == b.coding
    if same_form and a.load().tobytes() == b.load().tobytes():
        return True
    if epochs_differ(a, b, request) or calendar_of(a) != calendar_of(b):
        return False
    x, y = decode_each([a, b], name, request)
    return equal(x, y, match, dated=a.dated)


def equal(x: np.ndarray, y: np.ndarray, match: Match, dated: bool = False) -> bool:
    """Return whether two arrays are equal within the tolerance that ``match`` names.

    NaN equals NaN. ``dated`` says that the numbers stand for times, which are allowed no rounding
    error.
    """
    if x.shape != y.shape:
        return False
    if match == "bounds" and x.ndim:
        x, y = np.sort(x), np.sort(y)
    if match == "narrowest" and x.dtype.kind == y.dtype.kind == "f":
        narrower = min(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
        x, y = x.astype(narrower), y.astype(narrower)
    same = (x == y) | pd.isna(x) & pd.isna(y)
    rounded = match not in ("exact", "narrowest") and not dated
    if rounded and not np.all(same) and (slack := rounding([x, y], match == "index")):
        same = same | np.isclose(x, y, rtol=0, atol=slack)
    return bool(np.all(same))


def rounding(pieces: Sequence[np.ndarray], index: bool) -> float:
    """Return the absolute tolerance within which values of these arrays are equal in float32.

    The result is 0 for whole numbers, which may be identifiers. If the arrays are a dimension's
    coordinate (``index``), it is at most a tenth of the smallest step, so that a shifted grid is
    not taken for the same one.
    """
    kinds = {piece.dtype.kind for piece in pieces}
    if "f" not in kinds or not kinds <= set("iuf"):
        return 0
    values = np.concatenate([piece.ravel() for piece in pieces])
    values = values[np.isfinite(values)]
    if not np.any(values % 1):
        return 0
    slack = _ROUNDING * float(np.abs(values).max())
    if not index:
        return slack
    steps = np.abs(np.concatenate([np.diff(piece.astype(float)) for piece in pieces]))
    return min(slack, float(steps[steps > 0].min()) / 10) if np.any(steps > 0) else slack


def are_fetched(files: Iterable[File]) -> bool:
    """Return whether all the files are read by network requests, which are best made together."""
    return all(file.remote and "store" not in file.options and file.url for file in files)


def differences(
    name: str,
    pairs: Sequence[Pair],
    match: Match,
    request: OpenRequest,
    slabs: int = 1,
    steps: Sequence[int] | None = None,
) -> Iterator[Pair]:
    """Compare the variable ``name`` between pairs of files, and yield the pairs that differ.

    Each side of a pair is a box of one file, and ``match`` names the tolerance. To bound memory,
    each box is cut along its first axis into ``slabs`` parts. A step compares one part of one pair,
    and has the number ``slab * len(pairs) + pair``. ``steps`` chooses some of them; the default is
    all.
    """
    # Most pairs have the same first cell, which is then read once.
    read_first = functools.lru_cache(maxsize=1)(_read_slab)

    def agrees(step: int) -> bool:
        """Return whether one part of a variable is equal in one pair of files.

        ``step`` is ``part * len(pairs) + pair``.
        """
        slab, number = divmod(step, len(pairs))
        first, other = pairs[number]
        a = read_first(first, name, slab, slabs)
        return same_values(a, _read_slab(other, name, slab, slabs), name, request, match)

    steps = range(len(pairs) * slabs) if steps is None else steps
    entries = [cell.header.entries[name] for pair in pairs[:1] for cell in pair]
    unread = [entry.layout.file for entry in entries if entry.values is None]
    each = concurrently if unread and are_fetched(unread) else map
    for step, same in zip(steps, each(agrees, steps), strict=True):
        if not same:
            yield pairs[step % len(pairs)]


def _read_slab(cell: Cell, name: str, slab: int, slabs: int) -> Entry:
    """Read one part of the variable ``name`` from a file, and return a record with those values.

    ``cell`` gives the file and a box in it. The box is cut along its first axis into ``slabs``
    parts, and part number ``slab`` is read, undecoded. The file's own record does not keep the
    values, so the dataset's variable stays lazy.
    """
    entry = cell.header.entries[name]
    if entry.values is not None and slabs == 1 and cell.inside.keys().isdisjoint(entry.dims):
        return entry
    sizes = zip(entry.dims, entry.layout.shape, strict=True)
    box = [cell.inside.get(dim, slice(0, size)) for dim, size in sizes]
    if slabs > 1:
        start, rows = box[0].start, box[0].stop - box[0].start
        box[0] = slice(*(start + rows * n // slabs for n in (slab, slab + 1)))
    values = entry.layout.read(tuple(box)) if entry.values is None else entry.values[tuple(box)]
    return replace(entry, values=values, decoded=None)
