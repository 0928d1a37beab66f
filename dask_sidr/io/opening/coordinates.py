"""Decode the coordinates of many files, and compare them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.compat.xarray import decode_cf_variable
from dask_sidr.io.read.decoding import coding_of
from dask_sidr.io.read.header import Entry, OpenRequest, undecodable

_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def decode_each(entries: Sequence[Entry], name: str, request: OpenRequest) -> list[np.ndarray]:
    """A variable's decoded values in each file, all of one kind of date if they are dates."""
    new = [entry for entry in entries if entry.decoded is None]
    for entry, piece in zip(new, _decode_in_batches(new, name, request.decode_times), strict=True):
        entry.decoded = piece
    pieces = [np.asarray(entry.decoded) for entry in entries]
    if {piece.dtype.kind for piece in pieces} == {"M", "O"}:
        return _decode_in_batches(entries, name, xr.coders.CFDatetimeCoder(use_cftime=True))
    return pieces


def _decode_in_batches(entries: Sequence[Entry], name: str, decode_times: Any) -> list[np.ndarray]:
    """Files that are coded alike are decoded together, since each call to xarray is slow."""
    batches = defaultdict(list)
    for n, entry in enumerate(entries):
        batches[entry.coding, entry.layout.shape].append(n)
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
            raise undecodable(first, name, error) from error
        pieces.update((n, values[row, ...]) for row, n in enumerate(batch))
    return [pieces[n] for n in range(len(entries))]


def calendar_of(entry: Entry) -> str:
    name = str(entry.attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name).replace("proleptic_gregorian", "standard")


def epochs_differ(a: Entry, b: Entry, request: OpenRequest) -> bool:
    """Return whether two files' times stay undecoded, and one number is another date in each."""
    if request.decode_times or not (a.dated or b.dated):
        return False
    return str(a.attrs.get("units")).split() != str(b.attrs.get("units")).split()


def stored_alike(a: Entry, b: Entry) -> bool:
    """The quick proof that two files have the same values of a variable."""
    same_form = a.layout.shape == b.layout.shape and a.coding == b.coding
    return same_form and a.load().tobytes() == b.load().tobytes()


def same_values(a: Entry, b: Entry, name: str, request: OpenRequest, rounded: bool) -> bool:
    """Whether a variable means the same in two files, exactly or if both are ``rounded``."""
    if stored_alike(a, b):
        return True
    if epochs_differ(a, b, request):
        return False
    x, y = decode_each([a, b], name, request)
    rounded = rounded and not a.dated
    return calendar_of(a) == calendar_of(b) and equal(x, y, rounded, index=a.dims == (name,))


def equal(x: np.ndarray, y: np.ndarray, rounded: bool, index: bool) -> bool:
    if x.shape != y.shape:
        return False
    same = (x == y) | pd.isna(x) & pd.isna(y)
    if rounded and not np.all(same) and (slack := rounding([x, y], index)):
        same = same | np.isclose(x, y, rtol=0, atol=slack)
    return bool(np.all(same))


def rounding(pieces: Sequence[np.ndarray], index: bool) -> float:
    """How far apart two of these values may be and still be one, to the precision of float32.

    Whole numbers may be identifiers, so they are exact. So are the steps of an ``index``: it is
    never taken for one that is shifted by a tenth of a step.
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
